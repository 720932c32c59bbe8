/* Partitions of the distinct input locations, the sites.
 *
 * A partition's state is a mark per site: -1, or the regime of the piece that the site starts (on
 * a line) or is the centre of (in cells). An input's label is its piece's number times the number
 * of regimes, plus the regime. On a line pieces are numbered in order, and cells by their centre. */
#include "covariance.h"

RECORD {
    Reals(l, q) at; /* sorted */
    Ints(n) of_input BELOW(l);
} Sites;

#define CHECK_SITES(sites, regimes)                                                                \
    REQUIRE(sites.at.rows > 0 && (regimes) > 0, "A partition needs a site and a regime.")

static Index nearest_centre(Reals sites, const Index *centres, Index count, Index site) {
    double best = INFINITY;
    Index found = 0;
    FOR(k, count) {
        double distance = 0;
        FOR(p, sites.columns)
            distance += square(sites.at[site * sites.columns + p] -
                               sites.at[centres[k] * sites.columns + p]);
        if (distance < best * (1 - 1e-9)) best = distance, found = centres[k];
    }
    return found;
}

/* Each site's label. `centres` is room for one number per site. Returns the number of pieces. */
static Index label_sites(Reals sites, const Index *marks, Index regimes, Index *centres,
                         Index *labels) {
    Index count = 0;
    FOR(s, sites.rows) {
        if (marks[s] >= 0) centres[count++] = s;
        labels[s] = count ? (count - 1) * regimes + marks[centres[count - 1]] : -1;
    }
    if (sites.columns > 1 && count)
        FOR(s, sites.rows) {
            Index centre = nearest_centre(sites, centres, count, s);
            labels[s] = centre * regimes + marks[centre];
        }
    return count;
}

KERNEL labels_from_marks(Sites places, Index regimes, Ints(l) marks WITHIN(-1, regimes),
                         IntsOut(n) labels) {
    CHECK_SITES(places, regimes);
    Reals sites = places.at;
    Ints site_of = places.of_input;
    SCRATCH;
    Index *centres = NEW(Index, sites.rows), *by_site = NEW(Index, sites.rows);
    if (scratch->failed) return NO_MEMORY;
    label_sites(sites, marks.at, regimes, centres, by_site);
    FOR(i, site_of.rows) labels.at[i] = by_site[site_of.at[i]];
    return 0;
}

/* Of a partition into K pieces. Each site beyond the first starts a piece with a probability whose
 * prior is Beta(1, sparsity). */
static double log_prior(Reals sites, Index K, Index regimes, double sparsity) {
    Index L = sites.rows;
    return log(sparsity) + lgamma(K) + lgamma(sparsity + L - K) - lgamma(sparsity + L) -
           K * log(regimes) + (sites.columns > 1 ? log((double)K / L) : 0);
}

/* The marks that give some labels, and the labels' log prior: -inf if no marks give them. */
KERNEL read_labels(Sites places, Index regimes, double sparsity, Ints(n) labels, RealsOut() logp,
                   IntsOut(l) marks) {
    CHECK_SITES(places, regimes);
    Reals sites = places.at;
    Ints site_of = places.of_input;
    Index L = sites.rows;
    *logp.at = -INFINITY;
    SCRATCH;
    Index *centres = NEW(Index, L), *by_site = NEW(Index, L);
    if (scratch->failed) return NO_MEMORY;
    FOR(i, labels.rows) by_site[site_of.at[i]] = larger(labels.at[i], 0);
    FOR(s, L) {
        int on = sites.columns > 1 ? by_site[s] / regimes == s : !s || by_site[s] != by_site[s - 1];
        marks.at[s] = on ? by_site[s] % regimes : -1;
    }
    Index K = label_sites(sites, marks.at, regimes, centres, by_site);
    FOR(i, labels.rows)
        if (!K || labels.at[i] != by_site[site_of.at[i]]) return 0;
    *logp.at = log_prior(sites, K, regimes, sparsity);
    return 0;
}

/* The mean input of each piece, by rising label, in the first `count` rows of `centres`. */
KERNEL piece_centres(Reals(n, p) x, Ints(n) order BELOW(n), Ints(n) labels, RealsOut(n, p) centres,
                     IntsOut() count) {
    SCRATCH;
    Pieces pieces = find_pieces(scratch, order, labels.at, 1);
    if (scratch->failed) return NO_MEMORY;
    FOR(k, pieces.count)
        FOR(n, pieces.at[k].n)
            add_scaled(centres.at + k * x.columns, 1.0 / pieces.at[k].n,
                       x.at + pieces.at[k].members[n] * x.columns, x.columns);
    *count.at = pieces.count;
    return 0;
}
