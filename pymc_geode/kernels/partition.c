/* Partitions of the distinct input locations, the sites.
 *
 * A partition's state is a mark per site: -1, or the regime of the piece that the site starts (on
 * a line) or is the centre of (in cells). An input's label is its piece's number times the number
 * of regimes, plus the regime. On a line pieces are numbered in order, and cells by their centre. */
#include "solver.h"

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

KERNEL labels_from_marks(Reals sites, Ints site_of, Index regimes, Ints marks, IntsOut labels) {
    SCRATCH;
    Index *centres = NEW(Index, sites.rows), *by_site = NEW(Index, sites.rows);
    if (scratch->failed) return NO_MEMORY;
    label_sites(sites, marks.at, regimes, centres, by_site);
    FOR(i, site_of.rows) labels.at[i] = by_site[site_of.at[i]];
    return 0;
}

/* The marks that give some labels, and the labels' log prior: -inf if no marks give them. Each
 * site beyond the first starts a piece with a probability whose prior is Beta(1, sparsity). */
KERNEL read_labels(Reals sites, Ints site_of, Index regimes, double sparsity, Ints labels,
                   RealsOut logp, IntsOut marks) {
    Index L = sites.rows;
    *logp.at = -INFINITY;
    if (labels.rows != site_of.rows) return 0;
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
    *logp.at = log(sparsity) + lgamma(K) + lgamma(sparsity + L - K) - lgamma(sparsity + L) -
               K * log(regimes);
    if (sites.columns > 1) *logp.at += log((double)K / L);
    return 0;
}

/* The mean input of each piece, by rising label, in the first `count` rows of `centres`. */
KERNEL piece_centres(Reals x, Ints order, Ints labels, RealsOut centres, IntsOut count) {
    SCRATCH;
    Pieces pieces = find_pieces(scratch, order, labels, 1);
    if (scratch->failed) return NO_MEMORY;
    FOR(k, pieces.count)
        FOR(n, pieces.at[k].n)
            add_scaled(centres.at + k * x.columns, 1.0 / pieces.at[k].n,
                       x.at + pieces.at[k].members[n] * x.columns, x.columns);
    *count.at = pieces.count;
    return 0;
}

/* An exact draw of the cuts and regimes on a line, among some candidates, with independent levels.
 *
 * `places` are the candidates as positions in `order`, from 0 to N. A cut at one has prior log odds
 * `odds`, which is infinite where a cut must stay, as at both ends. Between those, a forward pass
 * sums over every way to reach each candidate and keeps one last piece, drawn in proportion. */
KERNEL resample_cuts(Random rng, Reals x, Ints order, Ints orders, Reals kernels, Reals weights,
                     Reals local, Reals shared, Reals data, double rest, double level_variance,
                     Ints places, Reals odds, IntsOut marks) {
    Covariance c = {x, order, orders, kernels, weights, local, shared};
    Index last = places.rows - 1, stride = 1 + 2 * n_shared(&c), regimes = kernels.rows,
          longest = 0;
    for (Index from = 0, to = 1; to <= last; to++)
        if (isinf(odds.at[to]))
            longest = larger(longest, places.at[to] - places.at[from]), from = to;
    SCRATCH;
    Solver solver = new_solver(scratch, &c, longest, data.columns, SUMS);
    double *sums = NEW(double, last *stride), *reach = NEW(double, last + 1);
    Index *stops = NEW(Index, last), *came_from = NEW(Index, last + 1),
          *came_as = NEW(Index, last + 1);
    if (scratch->failed) return NO_MEMORY;
    for (Index first = 0, end; first < last; first = end) {
        for (end = first + 1; !isinf(odds.at[end]);) end++;
        for (Index e = first + 1; e <= end; e++) reach[e] = -INFINITY;
        for (Index s = first; s < end; s++)
            FOR(regime, regimes) {
                double before = s == first ? 0 : reach[s] + odds.at[s] - log(regimes);
                FOR(k, end - s) stops[k] = places.at[s + 1 + k] - places.at[s];
                Piece piece = {order.at + places.at[s], stops[end - s - 1], regime};
                prefix_sums(&solver, data, rest, piece, stops, end - s, sums);
                FOR(k, end - s) {
                    const double *own = sums + k * stride;
                    double way = before + own[0] + independent_levels(&c, own, level_variance),
                           *total = reach + s + 1 + k;
                    if (!isfinite(way)) continue;
                    *total = fmax(*total, way) + log1p(exp(-fabs(*total - way)));
                    if (accept(rng, way - *total))
                        came_from[s + 1 + k] = s, came_as[s + 1 + k] = regime;
                }
            }
        if (isinf(reach[end])) continue; /* Nothing here has a density: leave it as it is. */
        for (Index s = first; s < end; s++) marks.at[s] = -1;
        for (Index e = end; e > first; e = came_from[e]) marks.at[came_from[e]] = came_as[e];
    }
    return 0;
}
