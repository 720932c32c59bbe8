/* The Gibbs sampler of the mixture over a tree. Its nodes' axes come in bands that share one u. */
#include "node.h"

/* Each row's candidate nodes, as Python's Pairs holds them. A row's candidates end at the first
 * negative node. A pair is summarised by band, unless `exact` names its row in `detail`. */
RECORD {
    Ints(rows, C) node WITHIN(-1, T), exact WITHIN(-1, n);
    Reals(rows, C) entries, residual, offset;
    Reals(rows, C, most) squares;
    Statistics detail;
} Pairs;

typedef struct {
    Index count;
    const Index *parent, *scale, *first_band;
    Node *nodes;
    Totals *totals;
    Normaliser *normalisers;
    double *u, *log_weight;  /* u by band, 1 where unused */
    double *axis_u, *scores; /* for one exact pair */
    Conditional conditional;
} Mixture;

/* Condition an exact pair on its node, whose u is spread from bands to axes. */
static Row condition_pair(Mixture *m, const Pairs *pairs, Index pair) {
    Index t = pairs->node.at[pair], axis = 0;
    Row row = row_at(&pairs->detail, pairs->exact.at[pair]);
    FOR(b, m->nodes[t].d)
        FOR(k, (Index)m->nodes[t].size[b]) m->axis_u[axis++] = m->u[m->first_band[t] + b];
    while (axis < row.d) m->axis_u[axis++] = 1;
    condition(&m->conditional, &row, m->axis_u);
    return row;
}

INLINE double pair_density(Mixture *m, const Pairs *pairs, Index pair) {
    Index t = pairs->node.at[pair];
    Row row = {pairs->entries.at[pair]};
    if (pairs->exact.at[pair] >= 0)
        row = condition_pair(m, pairs, pair);
    else {
        const double *squares = pairs->squares.at + pair * pairs->squares.depth;
        m->conditional.quadratic =
            pairs->residual.at[pair] + dot(squares, m->u + m->first_band[t], m->nodes[t].d);
        m->conditional.log_det = 0;
    }
    return log_density(&m->conditional, &row, m->normalisers[t]) + pairs->offset.at[pair];
}

INLINE void add_pair(Random rng, Mixture *m, const Pairs *pairs, Index pair) {
    Index t = pairs->node.at[pair];
    Totals *totals = m->totals + t;
    if (pairs->exact.at[pair] < 0) {
        add_scaled(totals->squares, 1, pairs->squares.at + pair * pairs->squares.depth,
                   m->nodes[t].d);
        totals->rows += 1;
        totals->entries += pairs->entries.at[pair];
        totals->residual += pairs->residual.at[pair];
        return;
    }
    Row row = condition_pair(m, pairs, pair);
    complete(&m->conditional, &row, rng, m->nodes[t].sigma2, m->scores);
    double *by_band = totals->squares, *by_axis = totals->squares = m->axis_u;
    clear(by_axis, row.d);
    add_row(totals, &row, m->scores, dot(m->conditional.v, m->conditional.v, row.r));
    FOR(b, m->nodes[t].d)
        FOR(k, (Index)m->nodes[t].size[b]) by_band[b] += *by_axis++;
    totals->squares = by_band;
}

/* Leave each pair's relative probability in `odds`, and return the log likelihood. */
static double weigh_pairs(Mixture *m, const Pairs *pairs, const Index *listed, double *odds) {
    FOR(t, m->count) {
        const Node *node = m->nodes + t;
        double log_u = dot(node->size, node->log_u, node->dim);
        m->normalisers[t] = (Normaliser){log_u, LOG_2PI + log(node->sigma2), 1 / node->sigma2};
    }
    LogSum likelihood = EMPTY_LOG_SUM;
    FOR(i, pairs->node.rows) {
        Index first = i * pairs->node.columns;
        FOR(k, listed[i])
            odds[first + k] =
                m->log_weight[pairs->node.at[first + k]] + pair_density(m, pairs, first + k);
        likelihood.sum += exponentiate(odds + first, listed[i]);
        add_log(&likelihood, sum(odds + first, listed[i]));
    }
    return log_total(likelihood);
}

INLINE double log_sigmoid(double x) { return fmin(x, 0) - log1p(exp(-fabs(x))); }

INLINE double beta_logit(Random rng, double a, double b) {
    return log(fmax(random_standard_gamma(rng, a), 1e-300)) -
           log(fmax(random_standard_gamma(rng, b), 1e-300));
}

/* Children come in pairs after their parent, the left one at an odd position. */
static void break_sticks(Mixture *m, const double *stop, const double *right) {
    m->log_weight[0] = 0;
    for (Index t = 1; t < m->count; t++) {
        Index p = m->parent[t];
        m->log_weight[t] =
            m->log_weight[p] + log_sigmoid(-stop[p]) + log_sigmoid(t % 2 ? -right[p] : right[p]);
    }
    for (Index t = 1; t < m->count; t += 2)
        m->log_weight[m->parent[t]] += log_sigmoid(stop[m->parent[t]]);
}

/* `reach` holds each node's rows on entry. Leaves don't use their sticks, which keep the prior. */
static void update_sticks(Random rng, Mixture *m, double *reach, double stop_prior,
                          double right_prior, double *stop, double *right) {
    Index child = m->count - 2;
    for (Index t = m->count - 1; t >= 0; t--) {
        double here = 0, left_rows = 0, right_rows = 0;
        if (child > 0 && m->parent[child] == t) {
            here = reach[t], left_rows = reach[child], right_rows = reach[child + 1];
            reach[t] += left_rows + right_rows;
            child -= 2;
        }
        stop[t] = beta_logit(rng, 1 + here, stop_prior + left_rows + right_rows);
        right[t] = beta_logit(rng, right_prior + right_rows, right_prior + left_rows);
    }
    break_sticks(m, stop, right);
}

/* Alternate allocations and weights under fixed densities. Where nodes overlap these mix the
 * slowest, and they cost little beside the densities. `before` is room for T numbers. */
static void reweigh(Random rng, Mixture *m, Ints node, const Index *listed, double *odds,
                    Reals prior, double *stop, double *right, double *reach, double *before) {
    FOR(round, 3) {
        clear(reach, m->count), copy(before, m->log_weight, m->count);
        FOR(i, node.rows) {
            Index first = i * node.columns;
            reach[node.at[first + (listed[i] > 1 ? choose(rng, odds + first, listed[i]) : 0)]] += 1;
        }
        update_sticks(rng, m, reach, prior.at[0], prior.at[1], stop, right);
        FOR(t, m->count) before[t] = exp(fmin(m->log_weight[t] - before[t], 200));
        FOR(i, node.rows)
            FOR(k, listed[i]) odds[i * node.columns + k] *= before[node.at[i * node.columns + k]];
    }
}

/* Run `thin` sweeps per row of `trace`, which receives the state after them.
 *
 * tree (3, T + 1): each node's parent, scale and first band.
 * bands (3, B): each band's size, and the shape and rate of its u.
 * noise (2, T + L): shapes a, then centres c. sigma2_t ~ InvGamma(a_t, a_t c_t s) for its scale's
 * s ~ Gamma(a_(T+l), a_(T+l) / c_(T+l)).
 * prior: the sticks' two concentrations.
 * state: logit stop (T), logit right (T), log s (L), log sigma2 (T), logit u (B), bands used (T),
 * and the log likelihood. */
KERNEL multiscale_sweeps(Random rng, Ints(3, T + 1) tree, Reals(3, B) bands, Reals(2, levels) noise,
                         Reals(T, most + 1) log_dim_prior, Reals(2) prior, Pairs pairs, Index thin,
                         RealsOut(3 * T + levels + B + 1) state,
                         RealsOut(draws, 3 * T + levels + B + 1) trace) {
    Ints node = pairs.node;
    Index T = tree.columns - 1, B = bands.columns, L = noise.columns - T, d = pairs.detail.d;
    const double *a = noise.at, *centre = a + T + L;
    double *stop = state.at, *right = stop + T, *log_scale = right + T, *log_sigma2 = log_scale + L;
    double *logit_u = log_sigma2 + T, *used = logit_u + B, *log_likelihood = used + T;
    SCRATCH;
    Mixture m = {T,
                 tree.at,
                 tree.at + T + 1,
                 tree.at + 2 * (T + 1),
                 NEW(Node, T),
                 NEW(Totals, T),
                 NEW(Normaliser, T),
                 NEW(double, B),
                 NEW(double, T),
                 NEW(double, d),
                 NEW(double, d),
                 new_conditional(scratch, d, pairs.detail.n > 0)};
    double *log_u = NEW(double, B), *shape = NEW(double, B), *band_squares = NEW(double, B);
    double *odds = NEW(double, node.rows *node.columns), *reach = NEW(double, T),
           *by_scale = NEW(double, 2 * L);
    double *before = NEW(double, T);
    Index *listed = NEW(Index, node.rows);
    if (scratch->failed) return NO_MEMORY;
    FOR(i, node.rows)
        FOR(k, node.columns) listed[i] += node.at[i * node.columns + k] >= 0;
    FOR(j, B) log_u[j] = log_sigmoid(logit_u[j]), shape[j] = bands.at[B + j];
    FOR(t, T) {
        Index first = m.first_band[t];
        m.nodes[t] = (Node){m.first_band[t + 1] - first,
                            (Index)used[t],
                            exp(log_sigma2[t]),
                            log_u + first,
                            shape + first,
                            NULL,
                            bands.at + first,
                            bands.at + 2 * B + first,
                            log_dim_prior.at + t * log_dim_prior.columns,
                            a[t],
                            0,
                            0};
        effective_u(m.nodes + t, m.u + first);
    }
    break_sticks(&m, stop, right);
    weigh_pairs(&m, &pairs, listed, odds);
    FOR(draw, trace.rows) {
        FOR(sweep, thin) {
            reweigh(rng, &m, node, listed, odds, prior, stop, right, reach, before);
            clear(band_squares, B), clear(by_scale, 2 * L);
            FOR(t, T) m.totals[t] = (Totals){0, 0, 0, band_squares + m.first_band[t]};
            FOR(i, node.rows) {
                Index first = i * node.columns;
                add_pair(rng, &m, &pairs,
                         first + (listed[i] > 1 ? choose(rng, odds + first, listed[i]) : 0));
            }
            FOR(t, T) {
                m.nodes[t].noise_scale = a[t] * centre[t] * exp(log_scale[m.scale[t]]);
                update_node(rng, m.nodes + t, m.totals + t, m.u + m.first_band[t], NULL);
                by_scale[m.scale[t]] += a[t];
                by_scale[L + m.scale[t]] += a[t] * centre[t] / m.nodes[t].sigma2;
                reach[t] = m.totals[t].rows;
            }
            FOR(l, L)
                log_scale[l] = log(random_standard_gamma(rng, a[T + l] + by_scale[l]) /
                                   (a[T + l] / centre[T + l] + by_scale[L + l]));
            update_sticks(rng, &m, reach, prior.at[0], prior.at[1], stop, right);
            *log_likelihood = weigh_pairs(&m, &pairs, listed, odds);
        }
        FOR(t, T) log_sigma2[t] = log(m.nodes[t].sigma2), used[t] = m.nodes[t].dim;
        FOR(j, B) logit_u[j] = log_u[j] - log(-expm1(log_u[j]));
        copy(trace.at + draw * state.rows, state.at, state.rows);
    }
    return 0;
}
