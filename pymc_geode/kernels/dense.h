/* The dense solver: see solver.h for what each function does. Each returns nonzero if a block is
 * not positive definite. */
#include "covariance.h"

typedef struct {
    double *matrix, *values, *cross;
    Index *seen;
} Blocks;

static Blocks new_blocks(Scratch *scratch, Index n, Index columns, int crossed) {
    return (Blocks){NEW(double, n *n), NEW(double, n *(columns + 2)), NEW(double, crossed * n * n),
                    NEW(Index, n)};
}

/* A regime's kernel matrices, scaled for one column. */
typedef struct {
    const double *local, *shared;
    Index n;
    Variances v;
} Entries;

INLINE Entries entries_of(const Covariance *c, Index regime, Index column) {
    Index n = c->local.columns;
    int shares = c->shared.rows && column < n_shared(c);
    return (Entries){c->local.at + regime * n * n, shares ? c->shared.at + regime * n * n : NULL, n,
                     variances_of(c, regime, column)};
}

INLINE double entry(const Entries *k, Index i, Index j) {
    double value = k->v.local * k->local[i * k->n + j];
    return k->shared ? value + k->v.shared * k->shared[i * k->n + j] : value;
}

static int factorise(double *matrix, const Entries *k, const Index *members, Index n,
                     double jitter) {
    FOR(a, n) {
        FOR(b, a + 1) matrix[a * n + b] = entry(k, members[a], members[b]);
        matrix[a * n + a] += k->v.white + jitter * matrix[a * n + a] + 1e-300;
    }
    return cholesky(matrix, n);
}

/* Fill `values` (n, width) for one shared column less a level, beside a constant, or for all the
 * unshared columns. Returns the width. */
static Index load_values(double *values, const Covariance *c, Reals data, Piece piece, Index column,
                         double level, double constant) {
    Index width = column < n_shared(c) ? 2 : data.columns - column;
    FOR(a, piece.n) {
        const double *row = data.at + piece.members[a] * data.columns + column;
        if (column < n_shared(c))
            values[2 * a] = *row - level, values[2 * a + 1] = constant;
        else
            copy(values + a * width, row, width);
    }
    return width;
}

static int dense_sums(Blocks *work, const Covariance *c, Reals data, double rest, Piece piece,
                      const Index *stops, Index n_stops, double *sums) {
    Index R = n_shared(c);
    FOR(column, R + (rest > 0)) {
        Entries k = entries_of(c, piece.regime, column);
        if (factorise(work->matrix, &k, piece.members, piece.n, 0)) return 1;
        Index width = load_values(work->values, c, data, piece, column, 0, 1), a = 0;
        solve_columns(work->matrix, work->values, piece.n, width, 0);
        LogSum log_sd = EMPTY_LOG_SUM;
        double yy = 0, ones = 0, cross = 0;
        FOR(stop, n_stops) {
            for (; a < stops[stop]; a++) {
                const double *e = work->values + a * width;
                add_log(&log_sd, work->matrix[a * piece.n + a]);
                yy += dot(e, e, column < R ? 1 : width);
                if (column < R) ones += e[1] * e[1], cross += e[0] * e[1];
            }
            double *out = sums + stop * (1 + 2 * R);
            out[0] -= (column < R ? 1 : rest) * (log_total(log_sd) + 0.5 * a * LOG_2PI) + 0.5 * yy;
            if (column < R) out[1 + column] = ones, out[1 + R + column] = cross;
        }
    }
    return 0;
}

static void dense_gradient(Blocks *work, const Covariance *c, Reals data, double rest, Piece piece,
                           const double *level_mean, const double *level_sd, Gradient *g) {
    Index R = n_shared(c), n = piece.n;
    FOR(column, R + (rest > 0)) {
        Entries k = entries_of(c, piece.regime, column);
        int shared = column < R;
        double count = shared ? 1 : rest;
        factorise(work->matrix, &k, piece.members, n, 0);
        Index width = load_values(work->values, c, data, piece, column,
                                  shared ? level_mean[column] : 0, shared ? level_sd[column] : 0);
        solve_columns(work->matrix, work->values, n, width, 0);
        solve_columns(work->matrix, work->values, n, width, 1);
        invert(work->matrix, n);
        add_row_products(work->matrix, -1 / count, work->values, n, width);
        Variances slope = {0, 0, 0};
        Index origin = piece.regime * k.n * k.n;
        FOR(a, n) {
            copy(g->data + piece.members[a] * data.columns + column, work->values + a * width,
                 shared ? 1 : width);
            slope.white -= 0.5 * count * work->matrix[a * n + a];
            FOR(b, a + 1) { /* Only the entries that were read get a gradient. */
                Index at = piece.members[a] * k.n + piece.members[b];
                double by_entry = (a == b ? -0.5 : -1) * count * work->matrix[a * n + b];
                slope.local += by_entry * k.local[at],
                    g->local[origin + at] += by_entry * k.v.local;
                if (k.shared)
                    slope.shared += by_entry * k.shared[at],
                        g->shared[origin + at] += by_entry * k.v.shared;
            }
        }
        pull_back(c, piece.regime, column, slope, g);
    }
}

static int dense_simulate(Blocks *work, const Covariance *c, Reals noise, Piece piece,
                          double *draws) {
    FOR(column, noise.columns) {
        Entries k = entries_of(c, piece.regime, column);
        if (column <= n_shared(c) && factorise(work->matrix, &k, piece.members, piece.n, 1e-9))
            return 1;
        FOR(a, piece.n) {
            work->values[a] = noise.at[piece.members[a] * noise.columns + column];
            draws[piece.members[a] * noise.columns + column] =
                dot(work->matrix + a * piece.n, work->values, a + 1);
        }
    }
    return 0;
}

static int dense_smooth(Blocks *work, const Covariance *c, Reals data, Piece piece,
                        const Smoothed *out) {
    Index n = -1, *seen = work->seen, width = data.columns;
    FOR(column, width) {
        Entries k = entries_of(c, piece.regime, column), local = k;
        local.shared = NULL;
        Index count = 0;
        int same = column > n_shared(c); /* As the last column: its factor then serves again. */
        FOR(a, piece.n) {
            Index i = piece.members[a];
            if (isnan(data.at[i * width + column])) continue;
            same &= count < n && seen[count] == i;
            seen[count] = i, work->values[count++] = data.at[i * width + column];
        }
        same &= count == n, n = count;
        if (!same && factorise(work->matrix, &k, seen, n, 0)) return 1;
        solve_lower(work->matrix, work->values, n), solve_upper(work->matrix, work->values, n);
        FOR(b, n) out->solved[seen[b] * width + column] = work->values[b];
        FOR(a, piece.n) {
            Index i = piece.members[a], at = i * width + column;
            double mean = 0, local_mean = 0;
            FOR(b, n)
                mean += entry(&k, i, seen[b]) * work->values[b],
                    local_mean += entry(&local, i, seen[b]) * work->values[b];
            out->mean[at] = mean, out->local_mean[at] = local_mean;
            if (out->variance && same)
                out->variance[at] = out->variance[at - 1];
            else if (out->variance)
                FOR(b, n)
                    work->cross[b * piece.n + a] =
                        isnan(data.at[at]) ? entry(&k, i, seen[b]) : seen[b] == i;
        }
        if (!out->variance || same) continue;
        solve_columns(work->matrix, work->cross, n, piece.n, 0);
        FOR(a, piece.n) {
            Index i = piece.members[a], at = i * width + column;
            double explained = 0;
            FOR(b, n) explained += square(work->cross[b * piece.n + a]);
            out->variance[at] = isnan(data.at[at]) ? entry(&k, i, i) - explained : explained;
        }
    }
    return 0;
}
