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

/* With `local` matrices, the variances multiply those. Otherwise the kernels are built in, by order:
 * 0 for none; 1, 2, 3 for Matern 1/2, 3/2, 5/2; or EXP_QUAD. Negated orders ask for the dense
 * solver. A kernel that takes one starts with CHECK_COVARIANCE. */
RECORD {
    Reals(n, p) x;
    Ints(n) order BELOW(n); /* the inputs by rising x */
    Ints(regimes, 2) orders WITHIN(-4, 5);
    Reals(regimes, 6) kernels; /* PARAMETERS for each regime */
    Reals(3, r) weights;
    Reals(locals, local_n, local_n) local; /* (regimes, n, n), or empty */
    Reals(shareds, shared_n, shared_n) shared;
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

static int is_well_formed(const Covariance *c) {
    Index n = c->x.rows, regimes = c->kernels.rows;
    int sound = regimes > 0 && c->x.columns > 0 && (c->local.rows || !c->shared.rows);
    sound &= !c->local.rows || (c->local.rows == regimes && c->local.columns == n);
    sound &= !c->shared.rows || (c->shared.rows == regimes && c->shared.columns == n);
    FOR(i, 2 * regimes) sound &= is_dense(c) ? c->orders.at[i] <= 0 : c->orders.at[i] < EXP_QUAD;
    return sound;
}

/* `columns` is the width of the rotated data. */
#define CHECK_COVARIANCE(c, columns)                                                               \
    REQUIRE(is_well_formed(&c), "Each regime needs kernels over all of the GP's inputs.");         \
    REQUIRE(n_shared(&c) <= (columns), "There are amplitudes for more loadings than outputs.")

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

typedef struct {
    Index label, place;
} Labelled;

static int by_label(const void *first, const void *second) {
    const Labelled *a = (const Labelled *)first, *b = (const Labelled *)second;
    return a->label != b->label ? (a->label < b->label ? -1 : 1) : a->place < b->place ? -1 : 1;
}

/* The pieces among the inputs in `order`, by rising label. A label is any integer, and its
 * remainder is its regime. */
static Pieces find_pieces(Scratch *scratch, Ints order, const Index *labels, Index regimes) {
    Index n = order.rows, count = n > 0, *members = (Index *)order.at;
    int sorted = 1; /* As on a line, where pieces are intervals. */
    FOR(i, n - 1) sorted &= labels[members[i]] <= labels[members[i + 1]];
    if (!sorted) {
        Labelled *entries = NEW(Labelled, n);
        members = NEW(Index, n);
        if (scratch->failed) return (Pieces){NULL, 0, 0};
        FOR(i, n) entries[i] = (Labelled){labels[order.at[i]], i};
        qsort(entries, n, sizeof(Labelled), by_label);
        FOR(i, n) members[i] = order.at[entries[i].place];
    }
    FOR(i, n - 1) count += labels[members[i]] != labels[members[i + 1]];
    Pieces pieces = {NEW(Piece, count), 0, 0};
    for (Index first = 0, end = 0; first < n && !scratch->failed; first = end) {
        Index label = labels[members[first]];
        while (end < n && labels[members[end]] == label) end++;
        Index regime = (label % regimes + regimes) % regimes;
        pieces.at[pieces.count++] = (Piece){members + first, end - first, regime};
        pieces.longest = larger(pieces.longest, end - first);
    }
    return pieces;
}

/* What conditioning on one column says at each input; all are (N, columns). `solved` is the
 * precision times the data. `variance` is the precision's diagonal at observed inputs, and the
 * variance of the kernels' part at the others. */
typedef struct {
    double *solved, *mean, *local_mean, *variance;
} Smoothed;
