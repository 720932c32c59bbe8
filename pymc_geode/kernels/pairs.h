/* Rows paired with nodes of a tree, and their densities there. A node's axes come in bands, each
 * of which shares one u. */
#include "row.h"

/* Node t owns the bands from first_band[t] up to first_band[t + 1]. */
RECORD {
    Size T, B;
    Ints(T + 1) first_band SPLITS(B);
    Ints(B) band_size;
} Bands;

/* Row i meets the nodes node[start[i]:start[i + 1]]. A pair is summarised by band, unless it has
 * gaps to integrate out: then `exact` names its row in `detail`. */
RECORD {
    Size rows, P, most;
    Ints(rows + 1) start SPLITS(P);
    Ints(P) node BELOW(T), exact WITHIN(-1, n);
    Reals(P) entries, residual, offset;
    Reals(P, most) squares;
    Statistics detail;
    double nu;
} Pairs;

static int check_pairs(const Bands *bands, const Pairs *pairs) {
    REQUIRE_REDUCED(pairs->detail);
    REQUIRE(pairs->nu > 0, "nu must be positive.");
    FOR(t, bands->T) {
        Index first = bands->first_band.at[t], count = bands->first_band.at[t + 1] - first, rank = 0;
        REQUIRE(count <= pairs->most, "A node has more bands than `pairs.squares`.");
        FOR(b, count) {
            Index size = bands->band_size.at[first + b];
            REQUIRE(size > 0 && (rank += size) <= pairs->detail.d, "A node's bands exceed its axes.");
        }
    }
    return 0;
}

/* The nodes' variances, and room to score one pair at a time. */
typedef struct {
    const Bands *bands;
    const Pairs *pairs;
    double tail, *u; /* u (T, most), and 1 where a band is unused */
    Normaliser *normalisers;
    double *axis_u, *scores; /* by axis, for an exact pair */
    Conditional conditional;
} Scorer;

static Scorer new_scorer(Scratch *scratch, const Bands *bands, const Pairs *pairs) {
    Index d = pairs->detail.d;
    return (Scorer){bands,
                    pairs,
                    1 / pairs->nu,
                    NEW(double, bands->T *pairs->most),
                    NEW(Normaliser, bands->T),
                    NEW(double, d),
                    NEW(double, d),
                    new_conditional(scratch, d, pairs->detail.n > 0)};
}

INLINE Index first_band(const Scorer *s, Index t) { return s->bands->first_band.at[t]; }
INLINE Index count_bands(const Scorer *s, Index t) { return first_band(s, t + 1) - first_band(s, t); }
INLINE Index band_size(const Scorer *s, Index t, Index b) {
    return s->bands->band_size.at[first_band(s, t) + b];
}

INLINE double *node_u(const Scorer *s, Index t) { return s->u + t * s->pairs->most; }

/* Every pair takes as many steps, which the processor can then predict. */
INLINE double banded_quadratic(const Scorer *s, Index p) {
    const Pairs *pairs = s->pairs;
    const double *squares = pairs->squares.at + p * pairs->most, *u = node_u(s, pairs->node.at[p]);
    if (pairs->most > 8) return pairs->residual.at[p] + dot(squares, u, pairs->most);
    double total = pairs->residual.at[p];
    FOR(b, 8)
        if (b < pairs->most) total += squares[b] * u[b];
    return total;
}

/* Condition a pair on its node's u, which leaves its quadratic form in the conditional. */
INLINE Row condition_pair(Scorer *s, Index p) {
    const Pairs *pairs = s->pairs;
    Index t = pairs->node.at[p], axis = 0;
    const double *u = node_u(s, t);
    if (pairs->exact.at[p] < 0) {
        s->conditional.quadratic = banded_quadratic(s, p);
        s->conditional.log_det = 0;
        return (Row){.count = pairs->entries.at[p], .tail = s->tail, .offset = pairs->offset.at[p]};
    }
    Row row = row_at(&pairs->detail, pairs->exact.at[p]);
    FOR(b, count_bands(s, t))
        FOR(k, band_size(s, t, b)) s->axis_u[axis++] = u[b];
    while (axis < row.d) s->axis_u[axis++] = 1;
    condition(&s->conditional, &row, s->axis_u);
    return row;
}

/* Add `weight` times the squares of some scores to their node's bands. */
INLINE void add_by_band(const Scorer *s, Index t, const double *scores, double weight, double *to) {
    FOR(b, count_bands(s, t))
        FOR(k, band_size(s, t, b)) to[b] += weight * square(*scores++);
}
