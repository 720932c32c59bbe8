/* The state-space solver: see solver.h for what each function does. */
#include "covariance.h"
#include "recursion.h"

static const double MATERN[4][3] = {{0, 0, 0}, {1, 0, 0}, {1, 1, 0}, {1, 1, 2.0 / 3}};

INLINE Index lane_groups(Index columns) { return (columns + LANES - 1) / LANES; }

/* Buffers for runs over at most n inputs and `columns` columns. */
static Run new_run(Scratch *scratch, const Covariance *c, Index n, Index columns, int taped) {
    Index q = larger(lane_groups(columns - n_shared(c)), 2), m = 1;
    FOR(i, 2 * c->orders.rows) m = larger(m, c->orders.at[i]);
    Run run = {0};
    run.x = c->x.at;
    run.values = NEW(Lanes, n * q + 4 * n), run.inverse = NEW(Lanes, n),
    run.state = NEW(Lanes, q * MAX_STATE);
    if (taped)
        run.tape = NEW(Lanes, n * larger(m * m + q * m, 4 * m * m + 4 * m)),
        run.steps = NEW(double, 4 * n);
    return run;
}

/* Set a run's lanes to the covariances of the columns from `first` on. */
static void load_kernels(Run *run, const Covariance *c, Piece piece, Index first, Index q) {
    const Index *orders = c->orders.at + 2 * piece.regime;
    const double *k = c->kernels.at + piece.regime * PARAMETERS;
    run->piece = piece, run->q = q, run->count = ZERO + 1;
    run->blocks = first < n_shared(c) && orders[1] ? 2 : 1;
    run->m = larger(1, run->blocks > 1 ? larger(orders[0], orders[1]) : orders[0]);
    run->rate[0] = k[LOCAL_RATE], run->rate[1] = k[SHARED_RATE];
    FOR(lane, LANES) {
        Variances v = variances_of(c, piece.regime, first + lane);
        run->white[lane] = v.white;
        FOR(i, run->m) {
            run->p[i][lane] = v.local * MATERN[orders[0]][i];
            run->p[run->m + i][lane] = v.shared * MATERN[orders[1]][i];
        }
    }
}

/* Copy `width` columns of the piece's rows into the run, padded with zeros to `padded`. */
static void gather(Run *run, Reals data, Index first, Index width, Index padded) {
    FOR(n, run->piece.n) {
        double *target = (double *)(run->values + n * run->q);
        copy(target, data.at + run->piece.members[n] * data.columns + first, width);
        clear(target + width, padded - width);
    }
}

static void scatter(const Run *run, const Lanes *source, Index stride, double *target,
                    Index columns, Index first, Index width) {
    FOR(n, run->piece.n)
        copy(target + run->piece.members[n] * columns + first,
             (const double *)(source + n * stride), width);
}

/* The unshared columns share one covariance, so they ride as right-hand sides. */
static void load_rest(Run *run, const Covariance *c, Reals data, double rest, Piece piece) {
    Index width = data.columns - n_shared(c);
    load_kernels(run, c, piece, n_shared(c), lane_groups(width));
    gather(run, data, n_shared(c), width, run->q * LANES);
    run->count = ZERO + rest / LANES;
}

/* Up to LANES shared columns less `levels`, and a second right-hand side that is constant. */
static Index load_shared(Run *run, const Covariance *c, Reals data, Piece piece, Index first,
                         Lanes levels, Lanes constant) {
    Index width = smaller(LANES, n_shared(c) - first);
    load_kernels(run, c, piece, first, 2);
    gather(run, data, first, width, LANES);
    FOR(n, piece.n) run->values[2 * n] -= levels, run->values[2 * n + 1] = constant;
    return width;
}

static void state_space_sums(Run *run, const Covariance *c, Reals data, double rest, Piece piece,
                             const Index *stops, Index n_stops, double *sums) {
    Index R = n_shared(c), stride = 1 + 2 * R;
    for (Index first = rest > 0 ? -LANES : 0; first < R; first += LANES) {
        Index width = 1, n = 0;
        if (first < 0)
            load_rest(run, c, data, rest, piece);
        else
            width = load_shared(run, c, data, piece, first, ZERO, ZERO + 1);
        forward(run);
        LogSum log_precision = EMPTY_LOG_SUM;
        Lanes yy = ZERO, ones = ZERO, cross = ZERO;
        FOR(stop, n_stops) {
            for (; n < stops[stop]; n++) {
                const Lanes *e = run->values + n * run->q, inverse = run->inverse[n];
                FOR(lane, width) add_log(&log_precision, inverse[lane]);
                FOR(k, first < 0 ? run->q : 1) yy += e[k] * e[k] * inverse;
                if (first >= 0) ones += e[1] * e[1] * inverse, cross += e[0] * e[1] * inverse;
            }
            double *out = sums + stop * stride,
                   log_part = log_total(log_precision) - n * width * LOG_2PI;
            out[0] += 0.5 * ((first < 0 ? rest : 1) * log_part - sum((double *)&yy, LANES));
            if (first >= 0)
                FOR(lane, width)
                    out[1 + first + lane] = ones[lane], out[1 + R + first + lane] = cross[lane];
        }
    }
}

static void state_space_gradient(Run *run, const Covariance *c, Reals data, double rest,
                                 Piece piece, const double *level_mean, const double *level_sd,
                                 Gradient *g) {
    Index R = n_shared(c);
    const Index *orders = c->orders.at + 2 * piece.regime;
    double *by_kernel = g->kernels + piece.regime * PARAMETERS;
    for (Index first = rest > 0 ? -LANES : 0; first < R; first += LANES) {
        Index column = first < 0 ? R : first, width = data.columns - R;
        if (first < 0)
            load_rest(run, c, data, rest, piece);
        else {
            Lanes mean = ZERO, sd = ZERO;
            FOR(lane, smaller(LANES, R - first))
                mean[lane] = level_mean[first + lane], sd[lane] = level_sd[first + lane];
            width = load_shared(run, c, data, piece, first, mean, sd);
        }
        RunGradient slope = {};
        forward(run), backward(run, &slope, NULL);
        scatter(run, run->values, run->q, g->data, data.columns, column, width);
        FOR(lane, first < 0 ? (Index)LANES : width) {
            Variances v = {0, 0, slope.white[lane]};
            FOR(i, run->m) {
                v.local += slope.p[i][lane] * MATERN[orders[0]][i];
                if (run->blocks > 1) v.shared += slope.p[run->m + i][lane] * MATERN[orders[1]][i];
            }
            pull_back(c, piece.regime, column + lane, v, g);
            FOR(b, run->blocks)
                by_kernel[b ? SHARED_RATE : LOCAL_RATE] += slope.log_rate[b][lane] / run->rate[b];
        }
    }
}

static void state_space_simulate(Run *run, const Covariance *c, Reals noise, Piece piece,
                                 double *draws) {
    run->generate = 1;
    for (Index first = 0; first < noise.columns; first += LANES) {
        Index width = smaller(LANES, noise.columns - first);
        load_kernels(run, c, piece, first, 1);
        gather(run, noise, first, width, LANES);
        forward(run);
        scatter(run, run->values, 1, draws, noise.columns, first, width);
    }
}

static void state_space_smooth(Run *run, const Covariance *c, Reals data, Piece piece,
                               const Smoothed *out) {
    Lanes *observed = run->values + piece.n;
    RunMoments moments = {observed + piece.n, observed + 2 * piece.n, observed + 3 * piece.n};
    RunGradient unused = {};
    run->observed = observed;
    for (Index first = 0; first < data.columns; first += LANES) {
        Index width = smaller(LANES, data.columns - first);
        load_kernels(run, c, piece, first, 1);
        gather(run, data, first, width, LANES);
        FOR(n, piece.n) {
            observed[n] = run->values[n] == run->values[n] ? ZERO + 1 : ZERO;
            run->values[n] = observed[n] > ZERO ? run->values[n] : ZERO;
        }
        forward(run), backward(run, &unused, &moments);
        scatter(run, run->values, 1, out->solved, data.columns, first, width);
        scatter(run, moments.mean, 1, out->mean, data.columns, first, width);
        scatter(run, moments.local_mean, 1, out->local_mean, data.columns, first, width);
        if (!out->variance) continue;
        run->q = 0;
        forward(run), backward(run, &unused, &moments);
        scatter(run, moments.variance, 1, out->variance, data.columns, first, width);
    }
}
