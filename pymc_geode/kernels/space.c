/* The spatial model's sampler: its cells, its gaps, and whole sweeps. */
#include "space_chain.h"

enum { GAP_BLOCK = 96 };

static void find_residuals(Chain *chain, Index r, double *component) {
    const double *filters = filters_of(chain, r), *weights = chain->state.weights.at + r * chain->terms;
    FOR(i, chain->n) component[i] = dot((double *)(chain->table + i * chain->groups), weights, chain->terms);
    FOR(i, chain->n) {
        double total = 0;
        FOR(a, chain->m + 1) total += filters[i * (chain->m + 1) + a] * component[tap(&chain->survey.graph, i, a)];
        chain->residuals[r * chain->n + i] = total;
    }
}

#define EACH_TAP(place, chain, site)                                                               \
    for (const Index *place = (chain)->survey.children.at + (chain)->survey.first_child.at[site],  \
                     *end_ = (chain)->survey.children.at + (chain)->survey.first_child.at[site + 1]; \
         place < end_; place++)

/* Follow a change in component r at one site. */
INLINE void shift_component(Chain *chain, Index r, Index site, double change) {
    const double *filters = filters_of(chain, r);
    EACH_TAP(place, chain, site) chain->residuals[r * chain->n + *place / (chain->m + 1)] += change * filters[*place];
}

/* The prior chance of a site's cell: it takes a parent's, or, once in n sites, any. */
static double cell_chance(const Chain *chain, Index site) {
    Reals share = chain->survey.parent_share;
    const Index *cell = chain->state.cell.at;
    double same = 0, all = 0, stray = 1.0 / chain->n;
    FOR(a, share.columns) {
        all += share.at[site * share.columns + a];
        if (cell[tap(&chain->survey.graph, site, a)] == cell[site]) same += share.at[site * share.columns + a];
    }
    return all ? (1 - stray) * same + stray / chain->survey.cells : 1.0 / chain->survey.cells;
}

/* A Gibbs draw of each site's cell in turn. `odds` is room for a number per cell. */
static void draw_cells(Chain *chain, Random rng, double *odds) {
    Index K = chain->survey.cells, width = chain->m + 1, *cell = chain->state.cell.at;
    const double *levels = chain->state.weights.at + chain->survey.regressors.columns;
    FOR(site, chain->n) {
        Index old = cell[site];
        FOR(k, K) {
            double chance = 1;
            cell[site] = k;
            EACH_TAP(place, chain, site)
                if (*place % width < chain->survey.parent_share.columns || *place % width == chain->m)
                    chance *= cell_chance(chain, *place / width);
            odds[k] = log(chance);
        }
        FOR(r, chain->d) {
            const double *filters = filters_of(chain, r), *own = levels + r * chain->terms;
            double pull = 0, precision = 0;
            EACH_TAP(place, chain, site)
                pull += filters[*place] * chain->residuals[r * chain->n + *place / width],
                    precision += square(filters[*place]);
            FOR(k, K) odds[k] -= (own[k] - own[old]) * (pull + 0.5 * precision * (own[k] - own[old]));
        }
        exponentiate(odds, K);
        if ((cell[site] = choose(rng, odds, K)) != old)
            FOR(r, chain->d)
                shift_component(chain, r, site, levels[r * chain->terms + cell[site]] - levels[r * chain->terms + old]);
    }
}

/* Room for a block of gaps. Each whitened row that they enter has a list of its entries. */
typedef struct {
    Index *head, *rows; /* (n): the first entry of a row's list, plus one; and the rows that have one */
    Index *next, *gap, *place;
    double *precision, *shift, *slopes;
} GapBlock;

/* An exact draw of some gaps together, given all else. They are all in anchors, which enter every
 * component, or all in one other output, which enters its own alone. */
static void draw_gap_block(Chain *chain, Random rng, GapBlock *block, Index first, Index count) {
    const Index *sites = chain->survey.gap_site.at + first, *outputs = chain->survey.gap_output.at + first;
    int anchored = *outputs < chain->survey.anchors;
    Index from = anchored ? 0 : *outputs, components = anchored ? chain->d : 1, entries = 0, rows = 0;
    FOR(g, count)
        EACH_TAP(place, chain, sites[g]) {
            Index row = *place / (chain->m + 1);
            if (!block->head[row]) block->rows[rows++] = row;
            block->next[entries] = block->head[row], block->gap[entries] = g, block->place[entries] = *place;
            block->head[row] = ++entries;
        }
    clear(block->precision, count * count), clear(block->shift, count);
    FOR(k, rows) {
        Index row = block->rows[k], listed[GAP_BLOCK], size = 0; /* By falling gap. */
        for (Index e = block->head[row]; e && size < GAP_BLOCK; e = block->next[e - 1], size++) {
            Index g = listed[size] = block->gap[e - 1];
            double *slopes = block->slopes + size * components;
            FOR(c, components) {
                slopes[c] = weight_on(chain, from + c, outputs[g]) * filters_of(chain, from + c)[block->place[e - 1]];
                block->shift[g] -= slopes[c] * chain->residuals[(from + c) * chain->n + row];
            }
            FOR(other, size + 1)
                block->precision[listed[other] * count + g] += dot(slopes, block->slopes + other * components, components);
        }
        block->head[row] = 0;
    }
    if (cholesky(block->precision, count)) return;
    solve_lower(block->precision, block->shift, count);
    FOR(g, count) block->shift[g] += random_standard_normal(rng);
    solve_upper(block->precision, block->shift, count);
    FOR(g, count) {
        chain->state.values.at[sites[g] * chain->d + outputs[g]] += block->shift[g];
        FOR(c, components)
            shift_component(chain, from + c, sites[g], weight_on(chain, from + c, outputs[g]) * block->shift[g]);
    }
}

/* Gaps that lie together are listed together. The blocks' ends move from sweep to sweep. */
static void draw_gaps(Chain *chain, Random rng, GapBlock *block) {
    const Index *outputs = chain->survey.gap_output.at, G = chain->survey.gap_site.rows, R = chain->survey.anchors;
    for (Index first = 0, end = 0; first < G; first = end) {
        while (end < G && larger(outputs[end], R - 1) == larger(outputs[first], R - 1)) end++;
        Index count = end - first <= GAP_BLOCK ? GAP_BLOCK : 1 + (Index)(uniform(rng) * GAP_BLOCK);
        for (; first < end; first += count, count = GAP_BLOCK)
            draw_gap_block(chain, rng, block, first, smaller(count, end - first));
    }
}

/* What component r adds to the log density of the data, with its mean's weights integrated out.
 * `system` must hold its factor, whose last rows are then that of the outputs' terms alone. */
static double component_evidence(const Chain *chain, Index r) {
    Index T = chain->terms;
    const double *weights = chain->state.weights.at + r * T;
    double logp = chain->state.log_det.at[r];
    FOR(a, T) {
        double white = 0;
        for (Index b = a; b < T; b++) white += chain->system[b * T + a] * weights[b];
        logp -= a < chain->means ? log(chain->system[a * T + a]) : 0.5 * square(white);
        logp += 0.5 * log(prior_precision(chain, r, a));
    }
    return logp + (r < chain->survey.anchors ? 0 : chain->n * log(fabs(weights[T - 1])));
}

/* Each sweep's state, and what its steps did. */
RECORD {
    RealsOut(sweeps, d, p + 2) shape;
    RealsOut(sweeps, d, q + cells + anchors + 1) weights;
    RealsOut(sweeps, d, 3) log_spread;
    IntsOut(sweeps, n) cell;
    RealsOut(sweeps, gaps) filled;
    RealsOut(sweeps, d, 2) tried, taken; /* walks and leaps are added to these counts */
    RealsOut(sweeps) evidence;    /* the log density of the data and the cells, as above */
} Trace;

/* In each sweep, each shape takes `steps` steps, and
 * one sweep in `repeats` is recorded. The state's filters are found first unless `current`. */
KERNEL space_sweeps(Random rng, State state, Survey survey, Proposal proposal, Index current,
                    Index steps, Index repeats, Index sweeps, Trace trace) {
    CHECK_GRAPH(survey.graph);
    Index n = state.values.rows, d = state.values.columns, m = survey.graph.neighbours.columns;
    Index T = state.weights.columns, S = state.shape.columns, G = survey.gap_site.rows;
    Index groups = (T + LANES - 1) / LANES, links = G ? GAP_BLOCK : 0, most = 0;
    REQUIRE(survey.taps == n * (m + 1) && survey.parent_share.columns <= m && survey.cells >= 0 &&
                0 < survey.anchors && survey.anchors <= d, "The survey is inconsistent.");
    FOR(i, n) most = larger(most, survey.first_child.at[i + 1] - survey.first_child.at[i]);
    FOR(i, n) REQUIRE(0 <= state.cell.at[i] && state.cell.at[i] < larger(survey.cells, 1), "A cell is unknown.");
    SCRATCH;
    Chain chain = {survey, state, n, d, m, T, T - survey.anchors - 1, groups};
    chain.table = NEW(Lanes, n * groups), chain.white = NEW(Lanes, n * groups);
    chain.grams = NEW(double, d * T * T), chain.trial_gram = NEW(double, T * T);
    chain.system = NEW(double, T * T), chain.square = NEW(double, groups * groups * LANES * LANES);
    chain.trial_filters = NEW(double, n * (m + 1)), chain.cofactors = NEW(double, T);
    chain.systems = NEW(double, survey.anchors * T * T), chain.residuals = NEW(double, d * n);
    double *work = NEW(double, larger(n, T));
    GapBlock block = {NEW(Index, n), NEW(Index, n), NEW(Index, links * most), NEW(Index, links * most),
                      NEW(Index, links * most), NEW(double, links * links), NEW(double, links), NEW(double, links * d)};
    if (scratch->failed) return NO_MEMORY;
    if (!current)
        FOR(r, d) state.log_det.at[r] = find_filters(&survey.graph, state.shape.at + r * S, filters_of(&chain, r));
    int moving = G > 0 || survey.cells > 1; /* Whether the terms change. */
    FOR(pass, sweeps * repeats) {
        Index sweep = pass / repeats;
        double evidence = 0;
        FOR(r, d) {
            if (r == 0 || r >= survey.anchors) load_terms(&chain, r);
            if (moving || !pass) find_gram(&chain, filters_of(&chain, r), chain.grams + r * T * T);
            find_cofactors(&chain, r);
            FOR(step, steps) {
                Index leap = uniform(rng) < proposal.leaping.at[r], at = (sweep * d + r) * 2 + leap;
                trace.tried.at[at]++, trace.taken.at[at] += move_shape(&chain, rng, &proposal, r, leap, work);
            }
            move_spreads(&chain, rng, r, work);
            draw_weights(&chain, rng, r, work);
            evidence += component_evidence(&chain, r);
        }
        if (survey.cells > 1)
            FOR(i, n) evidence += log(cell_chance(&chain, i));
        trace.evidence.at[sweep] = evidence + n * find_cofactors(&chain, 0);
        FOR(round, 2) turn_pairs(&chain, rng, work);
        FOR(r, d * moving) {
            if (r == 0 || r >= survey.anchors) load_terms(&chain, r);
            find_residuals(&chain, r, work);
        }
        if (survey.cells > 1) draw_cells(&chain, rng, work);
        draw_gaps(&chain, rng, &block);
        copy(trace.shape.at + sweep * d * S, state.shape.at, d * S);
        copy(trace.weights.at + sweep * d * T, state.weights.at, d * T);
        copy(trace.log_spread.at + sweep * d * SPREADS, state.log_spread.at, d * SPREADS);
        memcpy(trace.cell.at + sweep * n, state.cell.at, sizeof(Index) * n);
        FOR(g, G) trace.filled.at[sweep * G + g] = state.values.at[survey.gap_site.at[g] * d + survey.gap_output.at[g]];
    }
    return 0;
}
