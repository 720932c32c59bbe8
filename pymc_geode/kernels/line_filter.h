/* The line model's processes as Kalman filters, one in each lane of a pack.
 *
 * docs/panel-model.md defines the model. The recursions and their names follow Durbin and Koopman
 * (2012), Time Series Analysis by State Space Methods, chapter 4. Time is counted in usual steps. */
#include "packs.h"

/* The parts of a process, each with a variance. The last two exist only with a season. */
enum {
    PART_NOISE,
    PART_SHORT,
    PART_SMOOTH,
    PART_LEVEL,
    PART_SLOPE,
    PART_TREND,
    PART_DRIFT,
    PART_SEASON,
    MAX_PARTS
};
/* The state: the short part, the smooth part and its derivative, the level and its slope, and
 * perhaps the drifting coefficients of four waves. */
enum { X_SHORT, X_SMOOTH, X_DERIVATIVE, X_LEVEL, X_SLOPE, X_WAVES, N_WAVES = 4, X_ALL = 9 };
enum { JUMP = 1, BEND = 2 }; /* The bits of an event. */

/* What is fixed about l processes at n rising inputs. */
RECORD {
    Size n, l, w;
    Reals(n) interval;                          /* Since the input before. */
    Reals(n, w) waves;                          /* None, or N_WAVES. */
    Reals(l) floor, start_sd, jump_sd, bend_sd; /* The floor is a variance, added to the noise. */
    Reals(6) rungs;                             /* An outlier's extra variance; rungs[0] is 0. */
} Layout;
enum { N_RUNGS = 6 };

/* One step of the stationary parts at unit variance: x becomes A x + N(0, Q), and Q = R R'. */
typedef struct {
    double interval, short_a, short_q, short_r, a[2][2], q[3], r[3], root_interval;
} Transition;

/* The short part is Ornstein-Uhlenbeck with unit diffusion. The smooth part is Matern 3/2 with a
 * derivative of unit variance (Hartikainen and Sarkka 2010). Both start out stationary. */
static void set_transitions(Transition *steps, const Layout *layout, const double *log_time_scale) {
    double time = exp(log_time_scale[0]), rate = sqrt(3.0) * exp(-log_time_scale[1]);
    FOR(t, layout->n) {
        double d = t ? layout->interval.at[t] : 0;
        if (t > 1 && d == steps[t - 1].interval) {
            steps[t] = steps[t - 1];
            continue;
        }
        Transition *s = steps + t;
        double decay = t ? exp(-rate * d) : 0, spread = 1 / square(rate);
        s->interval = d, s->root_interval = sqrt(d);
        s->short_a = t ? exp(-d / time) : 0;
        s->short_q = time / 2 * (1 - square(s->short_a)), s->short_r = sqrt(s->short_q);
        s->a[0][0] = decay * (1 + rate * d), s->a[0][1] = decay * d;
        s->a[1][0] = -decay * square(rate) * d, s->a[1][1] = decay * (1 - rate * d);
        s->q[0] = fmax(spread * (1 - square(s->a[0][0])) - square(s->a[0][1]), 0);
        s->q[2] = fmax(1 - spread * square(s->a[1][0]) - square(s->a[1][1]), 0);
        s->q[1] = -spread * s->a[0][0] * s->a[1][0] - s->a[0][1] * s->a[1][1];
        s->q[1] = fmin(fmax(s->q[1], 0), sqrt(s->q[0] * s->q[2])); /* Against rounding. */
        s->r[0] = sqrt(s->q[0]), s->r[1] = s->r[0] > 0 ? s->q[1] / s->r[0] : 0;
        s->r[2] = sqrt(fmax(s->q[2] - square(s->r[1]), 0));
    }
}

/* All that the filters read. Tables have `width` columns: the processes, then padding. */
typedef struct {
    Layout layout;
    Index n, width, parts, m;
    Transition *steps;
    double *volatility;                           /* (n): multiplies the parts' variances. */
    double *log_variance;                         /* (parts, width) */
    double *floor, *start_sd, *jump_sd, *bend_sd; /* (width) */
    double *residual;                             /* (n, width), NaN at gaps */
    double *excess;              /* (n, width): each entry's rung, as a variance. */
    const Index *events;         /* (n, l) */
    char *cut;                   /* (n): whether any process has an event. */
    double *jump, *bend, *spike; /* (n, width): sizes of events and outliers. */
} Processes;

static Processes take_processes(Arena *arena, Layout layout, Index parts) {
    Index n = layout.n, width = padded(layout.l);
    Processes p = {layout, n, width, parts, X_WAVES + layout.w};
    p.steps = TAKE(Transition, n), p.volatility = TAKE(double, n), p.cut = TAKE(char, n);
    p.log_variance = TAKE(double, parts *width);
    double **rows[] = {&p.floor, &p.start_sd, &p.jump_sd, &p.bend_sd};
    double **tables[] = {&p.residual, &p.excess, &p.jump, &p.bend, &p.spike};
    for (double **row : rows) *row = TAKE(double, width);
    for (double **table : tables) *table = TAKE(double, n *width);
    return p;
}

/* Copy a table into one with longer rows, and fill the rest. */
static void widen(double *wide, Index width, const double *table, Index rows, Index columns,
                  double fill) {
    FOR(i, rows)
        FOR(j, width) wide[i * width + j] = j < columns ? table[i * columns + j] : fill;
}

static void narrow(double *table, Index rows, Index columns, const double *wide, Index width) {
    FOR(i, rows) copy(table + i * columns, wide + i * width, columns);
}

static void load_processes(Processes *p, const double *log_variance, const Index *events,
                           const Index *outliers) {
    const Layout *layout = &p->layout;
    Index l = layout->l;
    widen(p->log_variance, p->width, log_variance, p->parts, l, 0);
    widen(p->floor, p->width, layout->floor.at, 1, l, 1);
    widen(p->start_sd, p->width, layout->start_sd.at, 1, l, 0);
    widen(p->jump_sd, p->width, layout->jump_sd.at, 1, l, 0);
    widen(p->bend_sd, p->width, layout->bend_sd.at, 1, l, 0);
    p->events = events;
    FOR(t, p->n) {
        p->cut[t] = 0;
        FOR(j, l) {
            p->cut[t] |= events[t * l + j] != 0;
            p->excess[t * p->width + j] = layout->rungs.at[outliers[t * l + j]];
        }
    }
}

/* The variances of the pack of processes that begins at `first`. Outliers are measured against
 * `usual`, which is about the variance of one step. */
typedef struct {
    Pack of[MAX_PARTS], floor, usual;
} Variances;

static Variances variances_at(const Processes *p, Index first) {
    Variances v = {{NOTHING}, AT(p->floor + first)};
    FOR(c, p->parts) v.of[c] = pack_exp(AT(p->log_variance + c * p->width + first));
    v.usual = v.floor + v.of[PART_NOISE] + v.of[PART_SHORT] + v.of[PART_SMOOTH] + v.of[PART_LEVEL];
    return v;
}

/* The prior deviation of the jumps or of the bends at one input: 0 where there is none. */
INLINE Pack event_sd(const Processes *p, Index t, Index first, Index kind) {
    Pack sd = NOTHING;
    FOR(i, smaller(PACK, p->layout.l - first))
        if (p->events[t * p->layout.l + first + i] & kind)
            sd[i] = (kind == JUMP ? p->jump_sd : p->bend_sd)[first + i];
    return sd;
}

/* x becomes T x, or T'x if `back`. */
INLINE void transit(const Transition *s, Pack *x, int back) {
    Pack value = x[X_SMOOTH], derivative = x[X_DERIVATIVE];
    x[X_SHORT] *= s->short_a;
    x[X_SMOOTH] = s->a[0][0] * value + s->a[back][!back] * derivative;
    x[X_DERIVATIVE] = s->a[!back][back] * value + s->a[1][1] * derivative;
    x[back ? X_SLOPE : X_LEVEL] += s->interval * x[back ? X_LEVEL : X_SLOPE];
}

/* A symmetric matrix, of which the lower triangle is kept, becomes T P T', or T'P T. */
INLINE void transit_both_sides(const int m, const Transition *s, Pack P[][X_ALL], int back) {
    Pack rows[X_ALL][X_ALL];
    EACH(i, m) {
        EACH(j, m) rows[i][j] = j <= i ? P[i][j] : P[j][i];
        transit(s, rows[i], back);
    }
    EACH(j, m) {
        Pack column[X_ALL];
        EACH(i, m) column[i] = rows[i][j];
        transit(s, column, back);
        EACH(i, m)
            if (i >= j) P[i][j] = column[i];
    }
}

/* Z x: the noiseless value of a state. */
INLINE Pack observe(const int m, const double *waves, const Pack *x) {
    Pack value = x[X_SHORT] + x[X_SMOOTH] + x[X_LEVEL];
    EACH(j, m - X_WAVES) value += waves[j] * x[X_WAVES + j];
    return value;
}

/* target += Z[i] u */
INLINE void add_seen(Pack *target, int i, const double *waves, Pack u) {
    if (i >= X_WAVES)
        *target += waves[i - X_WAVES] * u;
    else if (i != X_DERIVATIVE && i != X_SLOPE)
        *target += u;
}

INLINE const double *waves_at(const Processes *p, const int m, Index t) {
    return p->layout.waves.at + t * (m - X_WAVES);
}

/* Call a function whose first argument is the state's size, with that size as a constant. */
#define SIZED(p, function, ...)                                                                    \
    ((p)->m == X_WAVES ? function(X_WAVES, __VA_ARGS__) : function(X_ALL, __VA_ARGS__))

/* The filter can leave m + 2 packs for each input: P Z', then these. At a gap the precision 1 / F
 * is 0, and the innovation is as if the value were 0. */
#define PRECISION(record) (record)[m]
#define INNOVATION(record) (record)[m + 1]

/* Sizes are integrated out, except for one kind that may be taken as known. */
typedef enum { KNOWN_NEITHER, KNOWN_EVENTS, KNOWN_OUTLIERS } Known;

INLINE Pack filter_sized(const int m, const Processes *p, Index first, Known known, Pack *records,
                         Pack *surprise) {
    const Variances v = variances_at(p, first);
    Pack a[X_ALL] = {NOTHING}, P[X_ALL][X_ALL] = {{NOTHING}};
    Pack squares = NOTHING, product = all(1), log_product = NOTHING;
    P[X_LEVEL][X_LEVEL] = AT(p->start_sd + first) * AT(p->start_sd + first);
    P[X_SLOPE][X_SLOPE] = v.of[PART_TREND];
    FOR(t, p->n) {
        const Transition *s = p->steps + t;
        const double *waves = waves_at(p, m, t), h = p->volatility[t], d = s->interval;
        const Index at = t * p->width + first;
        AHEAD(p->residual + at, p->width), AHEAD(p->excess + at, p->width);
        transit(s, a, 0);
        transit_both_sides(m, s, P, 0);
        Pack smooth = h * v.of[PART_SMOOTH], slope = h * d * v.of[PART_SLOPE];
        P[X_SHORT][X_SHORT] += h * s->short_q * v.of[PART_SHORT];
        P[X_SMOOTH][X_SMOOTH] += s->q[0] * smooth;
        P[X_DERIVATIVE][X_SMOOTH] += s->q[1] * smooth;
        P[X_DERIVATIVE][X_DERIVATIVE] += s->q[2] * smooth;
        P[X_LEVEL][X_LEVEL] += h * d * v.of[PART_LEVEL] + d * d * (1.0 / 3) * slope;
        P[X_SLOPE][X_LEVEL] += d / 2 * slope;
        P[X_SLOPE][X_SLOPE] += slope;
        EACH(j, m - X_WAVES) P[X_WAVES + j][X_WAVES + j] += h * d * v.of[PART_DRIFT];
        if (p->cut[t] && known == KNOWN_EVENTS)
            a[X_LEVEL] += AT(p->jump + at), a[X_SLOPE] += AT(p->bend + at);
        else if (p->cut[t]) {
            Pack jump = event_sd(p, t, first, JUMP), bend = event_sd(p, t, first, BEND);
            P[X_LEVEL][X_LEVEL] += jump * jump, P[X_SLOPE][X_SLOPE] += bend * bend;
        }

        Pack y = AT(p->residual + at), noise = h * v.of[PART_NOISE], cross[X_ALL];
        if (known == KNOWN_OUTLIERS)
            y -= AT(p->spike + at);
        else
            noise += AT(p->excess + at) * v.usual;
        EACH(i, m) {
            Pack row[X_ALL];
            EACH(j, m) row[j] = j <= i ? P[i][j] : P[j][i];
            cross[i] = observe(m, waves, row);
        }
        Pack variance = at_least(observe(m, waves, cross), 0) + (v.floor + noise);
        Pack precision = y == y ? 1 / variance : NOTHING;
        Pack innovation = (y == y ? y : NOTHING) - observe(m, waves, a);
        EACH(i, m) {
            Pack gain = cross[i] * precision;
            a[i] += gain * innovation;
            EACH(j, m)
                if (j <= i) P[i][j] -= gain * cross[j];
        }
        Pack scaled = innovation * innovation * precision;
        squares += scaled, product *= y == y ? variance * (2 * M_PI) : all(1);
        if (t % 16 == 15) log_product += pack_log(product), product = all(1);
        if (surprise) surprise[t] += scaled;
        if (records) {
            EACH(i, m) records[i] = cross[i];
            PRECISION(records) = precision, INNOVATION(records) = innovation;
            records += m + 2;
        }
    }
    return -(squares + log_product + pack_log(product)) / 2;
}

/* The log likelihood of the pack of processes that begins at `first`. If given, `surprise`
 * gathers each input's squared standardised innovations. */
static Pack run_filter(const Processes *p, Index first, Known known, Pack *records,
                       Pack *surprise) {
    return SIZED(p, filter_sized, p, first, known, records, surprise);
}

/* Take one more value into a state's mean, with the gains on record. Returns the innovation. */
INLINE Pack absorb(const int m, const double *waves, const Pack *record, Pack *a, Pack y) {
    Pack innovation = y - observe(m, waves, a), weighted = innovation * PRECISION(record);
    EACH(i, m) a[i] += record[i] * weighted;
    return innovation;
}

/* Carry the score r of a state back over one input. Returns the score u of that input's value. */
INLINE Pack score_back(const int m, const Processes *p, Index t, const Pack *record,
                       Pack innovation, Pack *r) {
    if (t + 1 < p->n) transit(p->steps + t + 1, r, 1);
    EACH(i, m) innovation -= record[i] * r[i];
    Pack u = innovation * PRECISION(record);
    EACH(i, m) add_seen(r + i, i, waves_at(p, m, t), u);
    return u;
}

/* What the inputs from t on say about a shock to the state at t, as a score r and an information
 * N, and about a shock to the value at t, as u and D (de Jong and Penzer 1998). `link` is the
 * information that the two shocks share. */
typedef struct {
    Pack r[X_ALL], N[X_ALL][X_ALL], u, D, link[X_ALL];
} Evidence;

INLINE void evidence_back_sized(const int m, const Processes *p, Index t, const Pack *record,
                                Evidence *e) {
    const double *waves = waves_at(p, m, t);
    Pack N[X_ALL][X_ALL], link[X_ALL], D = PRECISION(record);
    e->u = score_back(m, p, t, record, INNOVATION(record), e->r);
    EACH(i, m)
        EACH(j, m)
            if (j <= i) N[i][j] = e->N[i][j];
    transit_both_sides(m, p->steps + smaller(t + 1, p->n - 1), N, 1);
    EACH(i, m) {
        link[i] = NOTHING;
        EACH(j, m) link[i] -= (j <= i ? N[i][j] : N[j][i]) * (record[j] * PRECISION(record));
        D -= link[i] * (record[i] * PRECISION(record));
    }
    EACH(i, m) {
        Pack whole = link[i];
        add_seen(&whole, i, waves, D);
        EACH(j, m)
            if (j <= i) {
                add_seen(&N[i][j], j, waves, whole);
                add_seen(&N[i][j], i, waves, link[j]);
                e->N[i][j] = N[i][j];
            }
        e->link[i] = whole;
    }
    e->D = D;
}

static void evidence_back(const Processes *p, Index t, const Pack *record, Evidence *e) {
    SIZED(p, evidence_back_sized, p, t, record, e);
}

INLINE Pack information(const Evidence *e, Index i, Index j) {
    return j <= i ? e->N[i][j] : e->N[j][i];
}
