/* The covariance of one column of the rotated data within one piece, and the pieces themselves.
 *
 * The first R columns are shared ones: local kernel + noise + weighted shared kernel, over a
 * level. The others have the local kernel and noise alone, and stand for `rest` outputs. */

enum {
    LOCAL_VARIANCE,
    LOCAL_RATE,
    LOCAL_WHITE,
    SHARED_VARIANCE,
    SHARED_RATE,
    SHARED_WHITE,
    PARAMETERS
};
enum { LEVEL_WEIGHT, SMOOTH_WEIGHT, WHITE_WEIGHT };

enum { EXP_QUAD = 4 };

/* As Python's Covariance. With `local` matrices, the variances multiply those. Otherwise the kernels
 * are built in, by order: 0 for none; 1, 2, 3 for Matern 1/2, 3/2, 5/2; or EXP_QUAD. Negated orders
 * ask for the dense solver. */
typedef struct {
    Reals x;             /* (N, P) */
    Ints order;          /* (N) the inputs by rising x */
    Ints orders;         /* (regimes, 2) */
    Reals kernels;       /* (regimes, PARAMETERS) */
    Reals weights;       /* (3, R) */
    Reals local, shared; /* (regimes, N, N) each, or empty */
} Covariance;

typedef struct {
    double *kernels, *weights, *local, *shared, *data;
} Gradient;

INLINE Index n_shared(const Covariance *c) { return c->weights.columns; }

INLINE int is_dense(const Covariance *c) {
    int dense = c->local.rows > 0 || c->x.columns > 1;
    FOR(i, 2 * c->orders.rows) dense |= c->orders.at[i] < 0;
    return dense;
}

INLINE double weight_of(const Covariance *c, Index kind, Index column) {
    return column < n_shared(c) ? c->weights.at[kind * n_shared(c) + column] : 0;
}

/* A column's three variances. */
typedef struct {
    double local, shared, white;
} Variances;

INLINE Variances variances_of(const Covariance *c, Index regime, Index column) {
    const double *k = c->kernels.at + regime * PARAMETERS;
    return (Variances){k[LOCAL_VARIANCE], k[SHARED_VARIANCE] * weight_of(c, SMOOTH_WEIGHT, column),
                       k[LOCAL_WHITE] + k[SHARED_WHITE] * weight_of(c, WHITE_WEIGHT, column)};
}

/* The chain rule for variances_of. */
static void pull_back(const Covariance *c, Index regime, Index column, Variances slope,
                      Gradient *g) {
    const double *k = c->kernels.at + regime * PARAMETERS;
    double *by_kernel = g->kernels + regime * PARAMETERS;
    by_kernel[LOCAL_VARIANCE] += slope.local;
    by_kernel[LOCAL_WHITE] += slope.white;
    if (column >= n_shared(c)) return;
    by_kernel[SHARED_VARIANCE] += slope.shared * weight_of(c, SMOOTH_WEIGHT, column);
    by_kernel[SHARED_WHITE] += slope.white * weight_of(c, WHITE_WEIGHT, column);
    g->weights[SMOOTH_WEIGHT * n_shared(c) + column] += slope.shared * k[SHARED_VARIANCE];
    g->weights[WHITE_WEIGHT * n_shared(c) + column] += slope.white * k[SHARED_WHITE];
}

/* Its inputs, by rising x. */
typedef struct {
    const Index *members;
    Index n, regime;
} Piece;

typedef struct {
    Piece *at;
    Index count, longest;
} Pieces;

/* The pieces by rising label. A label's remainder is its regime; negative labels are left out. */
static Pieces find_pieces(Scratch *scratch, Ints order, Ints labels, Index regimes) {
    Index n = labels.rows, top = 0;
    FOR(i, n) top = larger(top, labels.at[i]);
    Index *next = NEW(Index, top + 1), *members = NEW(Index, n), filled = 0;
    Pieces pieces = {NEW(Piece, smaller(n, top + 1)), 0, 0};
    if (scratch->failed) return pieces;
    FOR(i, n)
        if (labels.at[i] >= 0) next[labels.at[i]]++;
    FOR(label, top + 1)
        if (next[label]) {
            Index size = next[label];
            pieces.at[pieces.count++] = (Piece){members + filled, size, label % regimes};
            pieces.longest = larger(pieces.longest, size);
            next[label] = filled, filled += size;
        }
    FOR(i, n)
        if (labels.at[order.at[i]] >= 0) members[next[labels.at[order.at[i]]]++] = order.at[i];
    return pieces;
}

/* What conditioning on one column says at each input; all are (N, columns). `solved` is the
 * precision times the data. `variance` is the precision's diagonal at observed inputs, and the
 * variance of the kernels' part at the others. */
typedef struct {
    double *solved, *mean, *local_mean, *variance;
} Smoothed;
