/* Moves on a partition's marks, which partition.c describes. */
#include "solver.h"

INLINE Index below(Random rng, Index n) { return smaller((Index)(uniform(rng) * n), n - 1); }

/* A random site from `first` on, among the `count` that are marked, or that are not. */
static Index pick_site(Random rng, const Index *marks, Index first, Index count, int marked) {
    for (Index site = first, left = below(rng, count);; site++)
        if ((marks[site] >= 0) == marked && !left--) return site;
}

/* The site nearest to the image of `site` in the mirror that swaps sites a and b. */
static Index reflect(Reals sites, Index a, Index b, Index site) {
    Index P = sites.columns, found = 0;
    const double *from = sites.at + a * P, *to = sites.at + b * P, *at = sites.at + site * P;
    double across = 0, length = 0, best = INFINITY;
    FOR(p, P)
        across += (to[p] + from[p] - 2 * at[p]) * (to[p] - from[p]),
            length += square(to[p] - from[p]);
    FOR(s, sites.rows) {
        double distance = 0;
        FOR(p, P)
            distance += square(at[p] + across / length * (to[p] - from[p]) - sites.at[s * P + p]);
        if (distance < best) best = distance, found = s;
    }
    return found;
}

/* Move two centres at once, nearly keeping the edge between them, which neither could do alone. */
static double move_pair(Random rng, Reals sites, Index on, Index *marks) {
    Index a = pick_site(rng, marks, 0, on, 1), b = pick_site(rng, marks, 0, on, 1);
    Index new_a = below(rng, sites.rows), mark_a = marks[a], mark_b = marks[b];
    if (a == b) return -INFINITY;
    Index new_b = reflect(sites, a, b, new_a);
    marks[a] = marks[b] = -1;
    if (new_a == new_b || marks[new_a] >= 0 || marks[new_b] >= 0 ||
        reflect(sites, new_a, new_b, a) != b)
        return -INFINITY;
    marks[new_a] = mark_a, marks[new_b] = mark_b;
    return 0;
}

/* A birth, a death, a shift or a change of regime, made in place. On a line the first site stays
 * marked. Returns the log ratio of proposal chances, or -inf if the move drawn is impossible. */
static double propose(Random rng, Reals sites, Ints neighbours, Index regimes, Index *marks) {
    Index fixed = sites.columns == 1;
    Index on = 0, kind = below(rng, 4 + (regimes > 1)), k = neighbours.columns;
    for (Index s = fixed; s < neighbours.rows; s++) on += marks[s] >= 0;
    Index off = neighbours.rows - fixed - on;
    if (kind == 3 && !fixed) return move_pair(rng, sites, on, marks);
    if (kind == 4) {
        Index site = pick_site(rng, marks, 0, on + fixed, 1);
        marks[site] = below(rng, regimes);
        return 0;
    }
    if ((kind != 1 && !off) || (kind != 0 && !on) || (kind == 1 && on + fixed < 2))
        return -INFINITY;
    Index site = pick_site(rng, marks, fixed, kind ? on : off, kind > 0);
    if (kind < 2) {
        marks[site] = kind ? -1 : below(rng, regimes);
        return kind ? -log((off + 1.0) * regimes / on) : log(off * regimes / (on + 1.0));
    }
    int far = uniform(rng) < 0.2 || !k, mutual = far;
    Index target =
        far ? pick_site(rng, marks, fixed, off, 0) : neighbours.at[site * k + below(rng, k)];
    FOR(j, k) mutual |= neighbours.at[target * k + j] == site;
    if (!mutual || marks[target] >= 0) return -INFINITY;
    marks[target] = marks[site], marks[site] = -1;
    return 0;
}

/* Whether every mark is -1 or a regime, with a site marked: on a line, the first. */
static int are_marks(const Index *marks, Reals sites, Index regimes) {
    int sound = 1, any = 0;
    FOR(s, sites.rows) sound &= marks[s] >= -1 && marks[s] < regimes, any |= marks[s] >= 0;
    return sound && any && (sites.columns > 1 || marks[0] >= 0);
}

KERNEL propose_marks(Random rng, Reals(l, q) sites, Ints(l, k) neighbours BELOW(l), Index regimes,
                     IntsOut(l) marks, RealsOut() log_ratio) {
    REQUIRE(are_marks(marks.at, sites, regimes), "`marks` describes no partition.");
    *log_ratio.at = propose(rng, sites, neighbours, regimes, marks.at);
    return 0;
}

/* Set scores[centre] to the log density of each cell among some inputs. */
static int score_cells(Solver *solver, Reals data, double rest, double level_variance, Ints inputs,
                       const Index *labels, double *sums, double *scores) {
    const Covariance *c = solver->c;
    SCRATCH;
    Pieces cells = find_pieces(scratch, inputs, labels, c->kernels.rows);
    if (scratch->failed) return NO_MEMORY;
    FOR(k, cells.count) {
        prefix_sums(solver, data, rest, cells.at[k], &cells.at[k].n, 1, sums);
        scores[labels[*cells.at[k].members] / c->kernels.rows] =
            *sums + independent_levels(c, sums, level_variance);
    }
    return 0;
}

/* `count` Metropolis steps on cells with independent levels. Each scores the cells that it alters. */
KERNEL move_cells(Random rng, Covariance c, Reals(n, d) data, double rest, double level_variance,
                  Sites places, Ints(l, k) neighbours BELOW(l), double sparsity, Index count,
                  IntsOut(l) marks) {
    Reals sites = places.at;
    Index L = sites.rows, N = c.order.rows, regimes = c.kernels.rows;
    CHECK_COVARIANCE(c, data.columns);
    REQUIRE(sites.columns > 1 && are_marks(marks.at, sites, regimes), "`marks` describes no cells.");
    SCRATCH;
    Solver solver = new_solver(scratch, &c, N, data.columns, SUMS);
    Index *trial = NEW(Index, L), *now = NEW(Index, L), *next = NEW(Index, L);
    Index *centres = NEW(Index, L), *altered = NEW(Index, L), *wanted = NEW(Index, N);
    Index *labels = NEW(Index, N);
    double *scores = NEW(double, L), *next_scores = NEW(double, L), logp = -INFINITY;
    double *sums = NEW(double, 1 + 2 * n_shared(&c));
    if (scratch->failed) return NO_MEMORY;
    FOR(step, count + 1) { /* The first scores the cells as they stand. */
        memcpy(trial, marks.at, sizeof(Index) * L);
        double log_ratio = step ? propose(rng, sites, neighbours, regimes, trial) : 0;
        if (isinf(log_ratio)) continue;
        Index K = label_sites(sites, trial, regimes, centres, next);
        FOR(s, L) altered[s] = !step;
        FOR(s, L)
            if (next[s] != now[s]) altered[next[s] / regimes] = altered[now[s] / regimes] = 1;
        Ints inputs = {wanted, 0};
        FOR(i, N) {
            Index input = c.order.at[i], label = labels[input] = next[places.of_input.at[input]];
            if (altered[label / regimes]) wanted[inputs.rows++] = input;
        }
        copy(next_scores, scores, L);
        if (score_cells(&solver, data, rest, level_variance, inputs, labels, sums, next_scores))
            return NO_MEMORY;
        double proposed = log_prior(sites, K, regimes, sparsity);
        FOR(k, K) proposed += next_scores[centres[k]];
        if (step && !accept(rng, proposed - logp + log_ratio)) continue;
        memcpy(marks.at, trial, sizeof(Index) * L), memcpy(now, next, sizeof(Index) * L);
        copy(scores, next_scores, L), logp = proposed;
    }
    return 0;
}

/* An exact draw of the cuts and regimes on a line, among some candidates, with independent levels.
 *
 * `places` are the candidates as positions in `order`, from 0 to N. A cut at one has prior log odds
 * `odds`, which is infinite where a cut must stay, as at both ends. Between those, a forward pass
 * sums over every way to reach each candidate and keeps one last piece, drawn in proportion. */
KERNEL resample_cuts(Random rng, Covariance c, Reals(n, d) data, double rest, double level_variance,
                     Ints(last + 1) places SPLITS(n), Reals(last + 1) odds, Size last,
                     IntsOut(last) marks) {
    CHECK_COVARIANCE(c, data.columns);
    REQUIRE(isinf(odds.at[last]), "The last place must be held.");
    Index stride = 1 + 2 * n_shared(&c), regimes = c.kernels.rows, longest = 0;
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
                Piece piece = {c.order.at + places.at[s], stops[end - s - 1], regime};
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
