/* The Gibbs sampler of the mixture over a tree. */
#include "elementary.h"
#include "node.h"
#include "pairs.h"

/* Children come in pairs after their parent, the left one at an odd position.
 *
 * A row stops at a node with probability Beta(1, stop), and goes right with Beta(branch, branch).
 * Each scale has a level ~ Gamma(level_shape, level_rate), and each of its nodes a sigma2 ~
 * InvGamma(noise_shape, noise_scale level). A band's u ~ Gamma(u_shape, u_rate) on (0, 1). */
RECORD {
    Size L;
    Ints(T) parent WITHIN(-1, T), scale BELOW(L);
    double stop, branch;
    Reals(L) level_shape, level_rate;
    Reals(T) noise_shape, noise_scale;
    Reals(B) u_shape, u_rate;
    Reals(T, most + 1) log_dim_prior;
} MixturePrior;

enum { BLOCK = 64 }; /* Rows, whose pairs stay in the nearest cache from pass to pass. */

/* The parts of the state, in order. */
typedef struct {
    double *logit_stop, *logit_right, *log_level, *log_sigma2, *logit_u, *used, *log_likelihood;
} State;

typedef struct {
    Index T;
    const MixturePrior *prior;
    const Pairs *pairs;
    State state;
    Scorer scorer;
    Node *nodes;
    Totals *totals;
    double *weight, *log_weight, *reach; /* by node */
    double *row_weights;                 /* by node, summed over its rows */
    double *odds;                        /* by pair: its share of the row, up to a factor */
    double *constant;                    /* by pair: its log density at unit variances and no distance */
    double *distance;                    /* for the pairs of one block of rows */
    char *inner;                         /* by node: whether it has children */
} Mixture;

INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

INLINE double beta_logit(Random rng, double a, double b) {
    double part = random_standard_gamma(rng, a), rest = random_standard_gamma(rng, b);
    return log((part + 1e-150) / (rest + 1e-150));
}

static void break_sticks(Mixture *m) {
    m->weight[0] = 1;
    for (Index t = 1; t < m->T; t += 2) {
        Index p = m->prior->parent.at[t];
        double going = m->weight[p] * sigmoid(-m->state.logit_stop[p]);
        m->weight[t] = going * sigmoid(-m->state.logit_right[p]);
        m->weight[t + 1] = going * sigmoid(m->state.logit_right[p]);
        m->weight[p] *= sigmoid(m->state.logit_stop[p]);
    }
    FOR(t, m->T) m->weight[t] += 1e-200;
}

/* Redraw the inner nodes' sticks. `reach` holds each node's rows on entry. */
static void update_sticks(Random rng, Mixture *m) {
    double *reach = m->reach, branch = m->prior->branch;
    for (Index t = m->T - 2; t > 0; t -= 2) {
        Index p = m->prior->parent.at[t];
        double below = reach[t] + reach[t + 1];
        m->state.logit_stop[p] = beta_logit(rng, 1 + reach[p], m->prior->stop + below);
        m->state.logit_right[p] = beta_logit(rng, branch + reach[t + 1], branch + reach[t]);
        reach[p] += below;
    }
    break_sticks(m);
}

/* The log odds of the pairs from `first` up to `last`: row.h's density, in loops that vectorise. */
static void log_odds(Mixture *m, Index first, Index last) {
    Scorer *s = &m->scorer;
    const Index *node = m->pairs->node.at + first;
    const double *entries = m->pairs->entries.at + first, tail = s->tail;
    double *__restrict odds = m->odds + first, *__restrict distance = m->distance;
    FOR(p, last - first) {
        const Normaliser *z = s->normalisers + node[p];
        odds[p] = m->constant[first + p] + m->log_weight[node[p]] - 0.5 * entries[p] * z->log_noise;
        distance[p] = banded_quadratic(s, first + p) * z->precision;
    }
    if (m->pairs->detail.n)
        FOR(p, last - first) {
            if (m->pairs->exact.at[first + p] < 0) continue;
            condition_pair(s, first + p);
            odds[p] -= 0.5 * s->conditional.log_det;
            distance[p] = s->conditional.quadratic * s->normalisers[node[p]].precision;
        }
    if (!tail) return add_scaled(odds, -0.5, distance, last - first);
#pragma omp simd
    for (Index p = 0; p < last - first; p++)
        odds[p] -= 0.5 * (1 / tail + entries[p]) * vector_log(1 + tail * distance[p]);
}

/* Fill `odds`, and record the log likelihood. */
static void weigh_pairs(Mixture *m) {
    const Index *start = m->pairs->start.at;
    double *odds = m->odds;
    FOR(t, m->T) {
        const Node *node = m->nodes + t;
        m->scorer.normalisers[t] = (Normaliser){0, log(node->sigma2), 1 / node->sigma2};
        m->log_weight[t] = log(m->weight[t]) + 0.5 * dot(node->size, node->log_u, node->dim);
    }
    LogSum likelihood = EMPTY_LOG_SUM;
    for (Index first = 0; first < m->pairs->rows; first += BLOCK) {
        Index last = smaller(first + BLOCK, m->pairs->rows);
        log_odds(m, start[first], start[last]);
        for (Index i = first; i < last; i++) {
            double top = odds[start[i]];
            for (Index p = start[i]; p < start[i + 1]; p++) top = odds[p] > top ? odds[p] : top;
            for (Index p = start[i]; p < start[i + 1]; p++) odds[p] -= top;
            likelihood.sum += top;
        }
        Index begin = start[first], end = start[last];
        for (Index p = begin; p < end; p++) odds[p] = odds[p] > -300 ? odds[p] : -300;
#pragma omp simd
        for (Index p = begin; p < end; p++) odds[p] = vector_exp(odds[p]);
        for (Index i = first; i < last; i++)
            add_log(&likelihood, sum(odds + start[i], start[i + 1] - start[i]));
    }
    *m->state.log_likelihood = log_total(likelihood);
}

/* One of row i's pairs, drawn by their odds. It has no branch that depends on the draw. */
INLINE Index allocate(Random rng, const Mixture *m, Index i) {
    Index first = m->pairs->start.at[i], last = m->pairs->start.at[i + 1] - 1, chosen = first;
    if (first == last) return first;
    double left = uniform(rng) * sum(m->odds + first, last + 1 - first);
    for (Index p = first; p < last; p++) chosen += (left -= m->odds[p]) >= 0;
    return chosen;
}

/* What `move_stops` keeps for a node. */
typedef struct {
    Index head; /* Its ancestor at the scale that is moving, itself included, or -1. */
    double rows, proposal, here, below, current;
    LogSum likelihood;
} Subtree;

/* A row's subtree, and the share of it that the subtree's head takes. */
typedef struct {
    Index head;
    double share;
} Claim;

/* Move the stopping probabilities of one scale, knowing only which subtree holds each row.
 *
 * A parent is nearly the mixture of its children. Given whole allocations, weight would pass between
 * them a few rows at a time. Here those are summed out, and Metropolis steps of several sizes follow. */
static void move_stops(Random rng, Mixture *m, Index scale, Subtree *subtrees, Claim *claims) {
    const MixturePrior *prior = m->prior;
    const Index *node = m->pairs->node.at, *start = m->pairs->start.at;
    double *logit = m->state.logit_stop;
    Index claimed = 0;
    FOR(t, m->T) {
        Index own = prior->scale.at[t], head = own > scale ? subtrees[prior->parent.at[t]].head : -1;
        subtrees[t] = (Subtree){own == scale && m->inner[t] ? t : head};
        m->reach[t] = logit[t];
    }
    FOR(i, m->pairs->rows) {
        Index head = subtrees[node[allocate(rng, m, i)]].head;
        if (head < 0) continue;
        double own = 0, whole = 0;
        for (Index p = start[i]; p < start[i + 1]; p++) {
            own += (node[p] == head) * m->odds[p];
            whole += (subtrees[node[p]].head == head) * m->odds[p];
        }
        claims[claimed] = (Claim){head, own / whole};
        claimed += own > 0, subtrees[head].rows += !(own > 0);
    }
    const double *before = m->reach;
    for (double step = 2; step > 0.1; step /= 2.5) {
        FOR(t, m->T) {
            Subtree *s = subtrees + t;
            if (s->head != t) continue;
            s->proposal = logit[t] + step * random_standard_normal(rng);
            s->here = sigmoid(s->proposal) / sigmoid(before[t]);
            s->below = sigmoid(-s->proposal) / sigmoid(-before[t]);
            s->likelihood = (LogSum){(s->rows + prior->stop) * log(s->below), s->here};
        }
        FOR(k, claimed) {
            Subtree *s = subtrees + claims[k].head;
            add_log(&s->likelihood, s->below + claims[k].share * (s->here - s->below));
        }
        FOR(t, m->T) {
            Subtree *s = subtrees + t;
            if (s->head == t && accept(rng, log_total(s->likelihood) - s->current))
                logit[t] = s->proposal, s->current = log_total(s->likelihood);
        }
    }
    double *change = m->log_weight;
    copy(change, m->weight, m->T);
    break_sticks(m);
    FOR(t, m->T) change[t] = m->weight[t] / change[t];
    FOR(p, m->pairs->P) m->odds[p] *= change[node[p]];
}

/* Draw the weight and the gaps of a pair's row, and add the row to its node's totals. */
INLINE void add_pair(Random rng, Mixture *m, Index p) {
    Scorer *s = &m->scorer;
    const Pairs *pairs = m->pairs;
    Index t = pairs->node.at[p], exact = pairs->exact.at[p] >= 0;
    Totals *totals = m->totals + t;
    double sigma2 = m->nodes[t].sigma2, weight = 1, residual = pairs->residual.at[p];
    Row row = {.count = pairs->entries.at[p]};
    if (exact || s->tail) {
        row = condition_pair(s, p);
        weight = draw_weight(rng, s->tail, row.count, s->conditional.quadratic / sigma2);
    }
    if (exact) {
        complete(&s->conditional, &row, rng, sigma2 / weight, s->scores);
        add_by_band(s, t, s->scores, weight, totals->squares);
        double hidden = dot(s->conditional.v, s->conditional.v, row.r);
        residual = completed_residual(&row, s->scores, hidden);
    } else
        add_scaled(totals->squares, weight, pairs->squares.at + p * pairs->most, m->nodes[t].d);
    totals->rows += 1, totals->entries += row.count + row.r, totals->residual += weight * residual;
    m->row_weights[t] += weight;
}

/* A Metropolis step from x = 0 on the density exp(power x - above e^x - below e^-x). It proposes
 * from the logistic that has the same mode and about the same width. */
static double log_factor(Random rng, double power, double above, double below) {
    double root = sqrt(power * power + 4 * above * below), width = 0.6 / sqrt(root);
    double mode = log(power > 0 ? (power + root) / (2 * above) : 2 * below / (root - power));
    double level = uniform(rng), x = mode + width * log(level / (1 - level));
    double now = fabs(mode / width), gain = power * x - above * expm1(x) - below * expm1(-x);
    gain += -now - 2 * log1p(exp(-now)) - log(level * (1 - level));
    return accept(rng, gain) ? x : 0;
}

/* Multiply a node's sigma2 and its rows' weights by one factor, which changes no row's covariance.
 * With many columns each weight is nearly fixed given sigma2, and the two would otherwise crawl. */
static void rescale_node(Random rng, Mixture *m, Index t) {
    Node *node = m->nodes + t;
    double half_nu = 0.5 / m->scorer.tail, power = half_nu * m->totals[t].rows - node->noise_shape;
    double pull = node->noise_scale / node->sigma2;
    node->sigma2 *= exp(log_factor(rng, power, half_nu * m->row_weights[t], pull));
}

/* Everything given the odds. `sums` is room for 2 L numbers, and `squares` for B. */
static void sweep(Random rng, Mixture *m, double *sums, double *squares) {
    const MixturePrior *prior = m->prior;
    Scorer *s = &m->scorer;
    double *shape = sums, *rate = sums + prior->L;
    clear(squares, s->bands->B), clear(m->row_weights, m->T);
    copy(shape, prior->level_shape.at, prior->L), copy(rate, prior->level_rate.at, prior->L);
    FOR(t, m->T) m->totals[t] = (Totals){0, 0, 0, squares + first_band(s, t)};
    FOR(i, m->pairs->rows) add_pair(rng, m, allocate(rng, m, i));
    FOR(t, m->T) {
        Node *node = m->nodes + t;
        Index scale = prior->scale.at[t];
        node->noise_scale = prior->noise_scale.at[t] * exp(m->state.log_level[scale]);
        update_node(rng, node, m->totals + t, node_u(s, t), NULL);
        if (s->tail) rescale_node(rng, m, t);
        shape[scale] += node->noise_shape, rate[scale] += prior->noise_scale.at[t] / node->sigma2;
        m->reach[t] = m->totals[t].rows;
    }
    FOR(l, prior->L) m->state.log_level[l] = log(random_standard_gamma(rng, shape[l]) / rate[l]);
    update_sticks(rng, m);
}

/* Run `thin` sweeps, each after so many `moves` of the stops, per row of `trace`. That receives
 * the state after them. */
KERNEL multiscale_sweeps(Random rng, Bands bands, MixturePrior prior, Pairs pairs, Index thin,
                         Index moves, RealsOut(4 * T + L + B + 1) state,
                         RealsOut(draws, 4 * T + L + B + 1) trace) {
    Index T = bands.T, B = bands.B, L = prior.L;
    State x = {state.at, state.at + T, state.at + 2 * T};
    x.log_sigma2 = x.log_level + L, x.logit_u = x.log_sigma2 + T;
    x.used = x.logit_u + B, x.log_likelihood = x.used + T;
    if (check_pairs(&bands, &pairs)) return REFUSED;
    REQUIRE(T % 2, "A binary tree has an odd number of nodes.");
    FOR(i, pairs.rows) {
        Index count = pairs.start.at[i + 1] - pairs.start.at[i];
        REQUIRE(count > 0 && count <= T, "Each row must meet between one and all of the nodes.");
    }
    FOR(t, T) {
        REQUIRE(t ? prior.parent.at[t] >= 0 : !prior.scale.at[t], "The first node must be the root.");
        REQUIRE(x.used[t] >= 0 && x.used[t] <= bands.first_band.at[t + 1] - bands.first_band.at[t],
                "bands_used must lie between 0 and the number of each node's bands.");
    }
    FOR(j, state.rows - 1)
        REQUIRE(isfinite(state.at[j]), "The starting point lies outside the prior's support.");
    SCRATCH;
    Mixture m = {T,
                 &prior,
                 &pairs,
                 x,
                 new_scorer(scratch, &bands, &pairs),
                 NEW(Node, T),
                 NEW(Totals, T),
                 NEW(double, T),
                 NEW(double, T),
                 NEW(double, T),
                 NEW(double, T),
                 NEW(double, pairs.P),
                 NEW(double, pairs.P),
                 NEW(double, BLOCK *T),
                 NEW(char, T)};
    double *log_u = NEW(double, B), *shape = NEW(double, B), *size = NEW(double, B);
    double *squares = NEW(double, B), *sums = NEW(double, 2 * L);
    Subtree *subtrees = NEW(Subtree, T);
    Claim *claims = NEW(Claim, pairs.rows + 1);
    if (scratch->failed) return NO_MEMORY;
    FOR(b, B) {
        log_u[b] = fmin(x.logit_u[b], 0) - log1p(exp(-fabs(x.logit_u[b])));
        shape[b] = prior.u_shape.at[b], size[b] = bands.band_size.at[b];
    }
    FOR(t, T) {
        Index first = first_band(&m.scorer, t);
        m.nodes[t] = (Node){.d = count_bands(&m.scorer, t),
                            .dim = (Index)x.used[t],
                            .sigma2 = exp(x.log_sigma2[t]),
                            .log_u = log_u + first,
                            .shape = shape + first,
                            .size = size + first,
                            .rate = prior.u_rate.at + first,
                            .log_dim_prior = prior.log_dim_prior.at + t * (pairs.most + 1),
                            .noise_shape = prior.noise_shape.at[t]};
        effective_u(m.nodes + t, node_u(&m.scorer, t));
        if (t) m.inner[prior.parent.at[t]] = 1;
    }
    FOR(p, pairs.P) {
        Row row = {.count = pairs.entries.at[p], .tail = m.scorer.tail, .offset = pairs.offset.at[p]};
        m.constant[p] = log_density(&m.scorer.conditional, &row, normaliser(NULL, 0, 1));
    }
    break_sticks(&m);
    weigh_pairs(&m);
    FOR(draw, trace.rows) {
        FOR(repeat, thin) {
            FOR(move, T > 1 ? moves : 0) { /* At the scale of a random inner node. */
                Index child = 1 + (Index)(uniform(rng) * (T - 1));
                move_stops(rng, &m, prior.scale.at[prior.parent.at[child]], subtrees, claims);
            }
            sweep(rng, &m, sums, squares);
            weigh_pairs(&m);
        }
        FOR(t, T) {
            x.log_sigma2[t] = log(m.nodes[t].sigma2), x.used[t] = m.nodes[t].dim;
            if (m.inner[t]) continue; /* A leaf doesn't use its sticks, which keep their prior. */
            x.logit_stop[t] = beta_logit(rng, 1, prior.stop);
            x.logit_right[t] = beta_logit(rng, prior.branch, prior.branch);
        }
        FOR(b, B) x.logit_u[b] = -log(expm1(-log_u[b]));
        copy(trace.at + draw * state.rows, state.at, state.rows);
    }
    return 0;
}
