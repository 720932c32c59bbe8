/* The dense solver: see solver.h for what each function does. Each returns nonzero if a block is
 * not positive definite. */
#include "covariance.h"

/* Room for a piece. `kernel` holds its local and shared kernels at unit variance, and `slope` their
 * derivatives in the rates. */
typedef struct {
    double *matrix, *values, *cross, *kernel[2], *slope[2];
    Index *seen;
} Blocks;

static Blocks new_blocks(Scratch *scratch, Index n, Index columns, int sloped, int crossed) {
    Index size = n * n;
    return (Blocks){NEW(double, size),
                    NEW(double, (columns + 2) * n),
                    NEW(double, crossed ? size : 0),
                    {NEW(double, size), NEW(double, size)},
                    {sloped ? NEW(double, size) : NULL, sloped ? NEW(double, size) : NULL},
                    NEW(Index, n)};
}

/* A built-in kernel at r, the distance times the rate, and minus its derivative in r. */
INLINE double correlation(Index order, double r, double *fall) {
    double power = order == EXP_QUAD ? 0.5 * r * r : r, decay = power < 60 ? exp(-power) : 0;
    *fall = decay * (order == 1 ? 1 : order == 3 ? r * (1 + r) / 3 : r);
    return decay * (order == 2 ? 1 + r : order == 3 ? 1 + r + r * r / 3 : 1);
}

/* Fill in a piece's kernels: from the given matrices, or from its inputs if there are none. */
static void load_piece(Blocks *work, const Covariance *c, Piece piece) {
    Index n = piece.n, P = c->x.columns;
    FOR(block, 2) {
        Reals given = block ? c->shared : c->local;
        Index order = -c->orders.at[2 * piece.regime + block];
        double rate = c->kernels.at[piece.regime * PARAMETERS + (block ? SHARED_RATE : LOCAL_RATE)];
        double *kernel = work->kernel[block], *slope = work->slope[block];
        FOR(a, n)
            FOR(b, a + 1) {
                Index i = piece.members[a], j = piece.members[b];
                double value = 0, fall = 0, distance = 0;
                if (given.rows)
                    value = given.at[(piece.regime * given.columns + i) * given.columns + j];
                else if (order) {
                    FOR(p, P) distance += square(c->x.at[i * P + p] - c->x.at[j * P + p]);
                    value = correlation(order, rate * (distance = sqrt(distance)), &fall);
                }
                kernel[a * n + b] = value;
                if (slope) slope[a * n + b] = -distance * fall;
            }
    }
}

/* A piece's kernels, scaled for one column. */
typedef struct {
    const double *local, *shared;
    Index n;
    Variances v;
} Entries;

INLINE Entries entries_of(const Blocks *work, const Covariance *c, Piece piece, Index column) {
    return (Entries){work->kernel[0], work->kernel[1], piece.n,
                     variances_of(c, piece.regime, column)};
}

/* Between two places in the piece, with b <= a unless the kernels have been mirrored. */
INLINE double entry(const Entries *k, Index a, Index b) {
    return k->v.local * k->local[a * k->n + b] + k->v.shared * k->shared[a * k->n + b];
}

/* The Cholesky factor over some places, or over the first n if `places` is NULL. */
static int factorise(double *matrix, const Entries *k, const Index *places, Index n,
                     double jitter) {
    FOR(a, n) {
        FOR(b, a + 1) matrix[a * n + b] = places ? entry(k, places[a], places[b]) : entry(k, a, b);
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
    load_piece(work, c, piece);
    FOR(column, R + (rest > 0)) {
        Entries k = entries_of(work, c, piece, column);
        if (factorise(work->matrix, &k, NULL, piece.n, 0)) return 1;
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
    load_piece(work, c, piece);
    FOR(column, R + (rest > 0)) {
        Entries k = entries_of(work, c, piece, column);
        int shared = column < R;
        double count = shared ? 1 : rest;
        factorise(work->matrix, &k, NULL, n, 0);
        Index width = load_values(work->values, c, data, piece, column,
                                  shared ? level_mean[column] : 0, shared ? level_sd[column] : 0);
        solve_columns(work->matrix, work->values, n, width, 0);
        solve_columns(work->matrix, work->values, n, width, 1);
        invert(work->matrix, n);
        add_row_products(work->matrix, -1 / count, work->values, n, width);
        Variances slope = {0, 0, 0};
        Index N = c->local.columns;
        double *by_kernel = g->kernels + piece.regime * PARAMETERS;
        FOR(a, n) {
            copy(g->data + piece.members[a] * data.columns + column, work->values + a * width,
                 shared ? 1 : width);
            double *by_entry = work->matrix + a * n; /* Only entries that were read get one. */
            FOR(b, a + 1) by_entry[b] *= (a == b ? -0.5 : -1) * count;
            slope.white += by_entry[a];
            slope.local += dot(by_entry, k.local + a * n, a + 1);
            slope.shared += dot(by_entry, k.shared + a * n, a + 1);
            by_kernel[LOCAL_RATE] += k.v.local * dot(by_entry, work->slope[0] + a * n, a + 1);
            by_kernel[SHARED_RATE] += k.v.shared * dot(by_entry, work->slope[1] + a * n, a + 1);
            if (!c->local.rows) continue;
            FOR(b, a + 1) {
                Index at = (piece.regime * N + piece.members[a]) * N + piece.members[b];
                g->local[at] += by_entry[b] * k.v.local;
                if (c->shared.rows) g->shared[at] += by_entry[b] * k.v.shared;
            }
        }
        pull_back(c, piece.regime, column, slope, g);
    }
}

static int dense_simulate(Blocks *work, const Covariance *c, Reals noise, Piece piece,
                          double *draws) {
    load_piece(work, c, piece);
    FOR(column, noise.columns) {
        Entries k = entries_of(work, c, piece, column);
        if (column <= n_shared(c) && factorise(work->matrix, &k, NULL, piece.n, 1e-9)) return 1;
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
    load_piece(work, c, piece);
    FOR(block, 2) mirror(work->kernel[block], piece.n);
    FOR(column, width) {
        Entries k = entries_of(work, c, piece, column);
        Index count = 0;
        int same = column > n_shared(c); /* As the last column: its factor then serves again. */
        FOR(a, piece.n) {
            double value = data.at[piece.members[a] * width + column];
            if (isnan(value)) continue;
            same &= count < n && seen[count] == a;
            seen[count] = a, work->values[count++] = value;
        }
        same &= count == n, n = count;
        if (!same && factorise(work->matrix, &k, seen, n, 0)) return 1;
        solve_lower(work->matrix, work->values, n), solve_upper(work->matrix, work->values, n);
        FOR(b, n) out->solved[piece.members[seen[b]] * width + column] = work->values[b];
        FOR(a, piece.n) {
            Index at = piece.members[a] * width + column;
            double local = 0, shared = 0;
            FOR(b, n)
                local += k.local[a * k.n + seen[b]] * work->values[b],
                    shared += k.shared[a * k.n + seen[b]] * work->values[b];
            out->local_mean[at] = k.v.local * local;
            out->mean[at] = out->local_mean[at] + k.v.shared * shared;
            if (out->variance && same)
                out->variance[at] = out->variance[at - 1];
            else if (out->variance)
                FOR(b, n)
                    work->cross[b * piece.n + a] =
                        isnan(data.at[at]) ? entry(&k, a, seen[b]) : seen[b] == a;
        }
        if (!out->variance || same) continue;
        solve_columns(work->matrix, work->cross, n, piece.n, 0);
        FOR(a, piece.n) {
            Index at = piece.members[a] * width + column;
            double explained = 0;
            FOR(b, n) explained += square(work->cross[b * piece.n + a]);
            out->variance[at] = isnan(data.at[at]) ? entry(&k, a, a) - explained : explained;
        }
    }
    return 0;
}
