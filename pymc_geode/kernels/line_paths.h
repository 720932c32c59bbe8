/* Draws of each part of the processes, by the simulation smoother of Durbin and Koopman (2002): a
 * draw from the prior, plus the smoothed difference between the data and that draw. */
#include "line_filter.h"

/* The parts that wander have a table each. The others have a row of coefficients. */
typedef struct {
    Index width;
    double *of[MAX_PARTS], *start, *trend;
} Paths;

INLINE int wanders(Index part) { return part != PART_TREND && part != PART_SEASON; }

static Paths take_paths(Arena *arena, Index n, Index width, Index parts) {
    Paths paths = {width};
    FOR(c, parts)
        if (wanders(c)) paths.of[c] = TAKE(double, n *width);
    paths.start = TAKE(double, width), paths.trend = TAKE(double, width);
    return paths;
}

/* The state, with the random walk apart from the level that the slope has built up. */
typedef struct {
    Pack x[X_ALL], walk;
} Wanderer;

INLINE void write_parts(const int m, const double *waves, const Wanderer *w, Pack noise,
                        const Paths *paths, Index at, int adding) {
    Pack values[MAX_PARTS] = {noise, w->x[X_SHORT], w->x[X_SMOOTH], w->walk, w->x[X_LEVEL]};
    EACH(j, m - X_WAVES) values[PART_DRIFT] += waves[j] * w->x[X_WAVES + j];
    EACH(c, m == X_WAVES ? PART_TREND : PART_SEASON)
        if (wanders(c)) {
            AHEAD(paths->of[c] + at, paths->width);
            AT(paths->of[c] + at) = values[c] + (adding ? AT(paths->of[c] + at) : NOTHING);
        }
}

INLINE void prior_paths_sized(const int m, const Processes *p, Streams *streams,
                              const Pack *variance, const Paths *paths, Index first) {
    Pack sd[MAX_PARTS], normals[16][8 + N_WAVES];
    EACH(c, MAX_PARTS) sd[c] = pack_sqrt(variance[c]);
    Wanderer w = {{NOTHING}};
    FOR(t, p->n) {
        const Transition *s = p->steps + t;
        double root = sqrt(p->volatility[t]), walk = root * s->root_interval;
        const Index each = 7 + m - X_WAVES; /* Normals come faster in long runs. */
        if (t % 16 == 0) pack_normals(streams, normals[0], each * smaller(16, p->n - t));
        const Pack *z = normals[0] + each * (t % 16);
        transit(s, w.x, 0);
        w.x[X_SHORT] += root * s->short_r * sd[PART_SHORT] * z[0];
        w.x[X_SMOOTH] += root * s->r[0] * sd[PART_SMOOTH] * z[1];
        w.x[X_DERIVATIVE] += root * sd[PART_SMOOTH] * (s->r[1] * z[1] + s->r[2] * z[2]);
        w.x[X_SLOPE] += walk * sd[PART_SLOPE] * z[3];
        w.x[X_LEVEL] += walk * s->interval / 2 * sd[PART_SLOPE] * (z[3] + z[4] * (1 / sqrt(3.0)));
        w.walk += walk * sd[PART_LEVEL] * z[5];
        EACH(j, m - X_WAVES) w.x[X_WAVES + j] += walk * sd[PART_DRIFT] * z[7 + j];
        Pack noise = root * sd[PART_NOISE] * z[6];
        write_parts(m, waves_at(p, m, t), &w, noise, paths, t * paths->width + first, 0);
    }
}

/* Draw the wandering parts of one pack from their prior. */
static void prior_paths(const Processes *p, Streams *streams, const Pack *variance,
                        const Paths *paths, Index first) {
    SIZED(p, prior_paths_sized, p, streams, variance, paths, first);
}

static double largest_volatility(const Processes *p) {
    double largest = 0;
    FOR(t, p->n) largest = p->volatility[t] > largest ? p->volatility[t] : largest;
    return largest;
}

INLINE void draw_paths_sized(const int m, const Processes *p, Streams *streams, Pack *records,
                             const Paths *paths, Index first, double largest) {
    /* The noise's path takes as much of the floor as can follow the volatility. */
    Variances v = variances_at(p, first);
    v.of[PART_NOISE] += v.floor / largest;
    prior_paths(p, streams, v.of, paths, first);

    Pack z[4], a[X_ALL] = {NOTHING}, r[X_ALL] = {NOTHING}, start_sd = AT(p->start_sd + first);
    pack_normals(streams, z, 2);
    Pack level = AT(paths->start + first) = start_sd * z[0];
    Pack slope = AT(paths->trend + first) = pack_sqrt(v.of[PART_TREND]) * z[1];
    FOR(t, p->n) {
        Index at = t * p->width + first;
        double h = p->volatility[t];
        AHEAD(p->spike + at, p->width);
        level += p->steps[t].interval * slope;
        if (p->cut[t]) {
            pack_normals(streams, z, 2);
            level += AT(p->jump + at) = event_sd(p, t, first, JUMP) * z[0];
            slope += AT(p->bend + at) = event_sd(p, t, first, BEND) * z[1];
        }
        Pack y = AT(p->residual + at) - level, spike = NOTHING;
        if (h < largest || pack_sum(AT(p->excess + at)) > 0) {
            pack_normals(streams, z, 2);
            spike = pack_sqrt(AT(p->excess + at) * v.usual) * z[0];
            y -= spike + pack_sqrt(v.floor * (1 - h / largest)) * z[1];
        }
        AT(p->spike + at) = spike;
        EACH(c, m == X_WAVES ? PART_TREND : PART_SEASON)
            if (wanders(c)) y -= AT(paths->of[c] + at);
        Pack *record = records + t * (m + 2);
        transit(p->steps + t, a, 0);
        INNOVATION(record) = absorb(m, waves_at(p, m, t), record, a, y == y ? y : NOTHING);
    }

    for (Index t = p->n - 1; t >= 0; t--) { /* Each record becomes r, then u. */
        Pack *record = records + t * (m + 2);
        record[m] = score_back(m, p, t, record, INNOVATION(record), r);
        EACH(i, m) record[i] = r[i];
    }

    /* A shock's smoothed value is its covariance times its score. */
    AT(paths->start + first) += start_sd * start_sd * r[X_LEVEL];
    AT(paths->trend + first) += v.of[PART_TREND] * r[X_SLOPE];
    Wanderer w = {{NOTHING}};
    FOR(t, p->n) {
        const Transition *s = p->steps + t;
        const Pack *score = records + t * (m + 2), u = score[m];
        Index at = t * p->width + first;
        double h = p->volatility[t], d = s->interval;
        Pack smooth = h * v.of[PART_SMOOTH], bending = h * d * v.of[PART_SLOPE];
        transit(s, w.x, 0);
        w.x[X_SHORT] += h * s->short_q * v.of[PART_SHORT] * score[X_SHORT];
        w.x[X_SMOOTH] += smooth * (s->q[0] * score[X_SMOOTH] + s->q[1] * score[X_DERIVATIVE]);
        w.x[X_DERIVATIVE] += smooth * (s->q[1] * score[X_SMOOTH] + s->q[2] * score[X_DERIVATIVE]);
        w.x[X_LEVEL] += bending * (d * d * (1.0 / 3) * score[X_LEVEL] + d / 2 * score[X_SLOPE]);
        w.x[X_SLOPE] += bending * (d / 2 * score[X_LEVEL] + score[X_SLOPE]);
        w.walk += h * d * v.of[PART_LEVEL] * score[X_LEVEL];
        EACH(j, m - X_WAVES) w.x[X_WAVES + j] += h * d * v.of[PART_DRIFT] * score[X_WAVES + j];
        write_parts(m, waves_at(p, m, t), &w, h * v.of[PART_NOISE] * u, paths, at, 1);
        AT(p->spike + at) += AT(p->excess + at) * v.usual * u;
        if (p->cut[t]) {
            Pack jump = event_sd(p, t, first, JUMP), bend = event_sd(p, t, first, BEND);
            AT(p->jump + at) += jump * jump * score[X_LEVEL];
            AT(p->bend + at) += bend * bend * score[X_SLOPE];
        }
    }
}

/* Draw one pack's parts and the sizes of its events and outliers, given its residuals. This uses
 * up the filter's records. `largest` is the largest volatility. */
static void draw_paths(const Processes *p, Streams *streams, Pack *records, const Paths *paths,
                       Index first, double largest) {
    SIZED(p, draw_paths_sized, p, streams, records, paths, first, largest);
}

/* Write the noiseless processes that one pack's paths and events add up to. */
static void add_up(const Processes *p, const Paths *paths, Index first, Pack *signal) {
    Pack level = AT(paths->start + first), slope = AT(paths->trend + first);
    FOR(t, p->n) {
        Index at = t * p->width + first;
        level += p->steps[t].interval * slope;
        if (p->cut[t]) level += AT(p->jump + at), slope += AT(p->bend + at);
        signal[t] = level;
        FOR(c, p->parts)
            if (c != PART_NOISE && wanders(c)) signal[t] += AT(paths->of[c] + at);
    }
}
