/* Events and outliers, each redrawn throughout in one backward pass.
 *
 * The processes stay integrated out, as in Gerlach, Carter and Kohn (2000). The sizes of the other
 * events, or outliers, are held fixed. A change then moves only the score, not the information, and
 * costs O(m) rather than O(m^3). */
#include "line_chain.h"

static void begin_scan(Chain *chain, Known known) {
    FOR_PACKS(first, chain->width)
        run_filter(&chain->p, first, known, records_of(chain, first), NULL);
    memset(chain->evidence, 0, sizeof(Evidence) * (chain->width / PACK));
}

INLINE Pack *record_at(const Chain *chain, Index first, Index t) {
    return records_of(chain, first) + t * (chain->p.m + 2);
}

INLINE double softplus(double x) { return fmax(x, 0) + log1p(exp(-fabs(x))); }

/* Metropolis on the logit of a rate, given its trials. */
static void move_rate(Chain *chain, Index which, double hits, double trials) {
    double *logit = chain->state.scalars.at + which;
    double current = hits * *logit - trials * softplus(*logit) + scalar_log_prior(chain, which);
    FOR(attempt, 4) {
        double before = *logit;
        *logit += 2 * random_standard_normal(chain->rng) / sqrt(hits + 1);
        double tried = hits * *logit - trials * softplus(*logit) + scalar_log_prior(chain, which);
        if (accept(chain->rng, tried - current))
            current = tried;
        else
            *logit = before;
    }
}

/* What the data says of one pack's values at one input: each rung's chance times its likelihood,
 * where rung 0 is no outlier. */
typedef struct {
    Pack usual, score, weight[N_RUNGS], outlying;
} Suspects;

static void scan_outliers(Chain *chain) {
    Arena rest = chain->rest, *arena = &rest;
    Processes *p = &chain->p;
    const double *rungs = p->layout.rungs.at;
    double rate = 1 / (1 + exp(-chain->state.scalars.at[LOGIT_OUTLIER_RATE]));
    double shares[2] = {rate, chain->prior.wild_share}, hits = 0, trials = 0;
    Suspects *suspects = TAKE(Suspects, chain->width / PACK);
    FOR_PACKS(first, chain->width) suspects[first / PACK].usual = variances_at(p, first).usual;
    begin_scan(chain, KNOWN_OUTLIERS);
    for (Index t = chain->n - 1; t >= 0; t--) {
        LogSum odds = EMPTY_LOG_SUM; /* That the whole row is wild, which has the same rate. */
        add_log(&odds, rate / (1 - rate));
        FOR_PACKS(first, chain->width) {
            Evidence *e = chain->evidence + first / PACK;
            Suspects *s = suspects + first / PACK;
            evidence_back(p, t, record_at(chain, first, t), e);
            s->score = e->u + e->D * AT(p->spike + t * chain->width + first);
            Pack half_square = e->D > 0 ? s->score * s->score / (2 * e->D) : NOTHING;
            Pack ratio = s->usual * at_least(e->D, 0);
            s->weight[0] = pack_exp(-half_square), s->outlying = NOTHING;
            EACH(j, N_RUNGS - 1) {
                Pack left = 1 / (1 + rungs[j + 1] * ratio);
                s->outlying += s->weight[j + 1] = chain->prior.rung_chance.at[j + 1] *
                                                  pack_sqrt(left) * pack_exp(-half_square * left);
            }
            Pack gain =
                AT(chain->may_stray + t * chain->width + first) * (s->outlying - s->weight[0]);
            add_log(&odds, pack_product((s->weight[0] + shares[1] * gain) /
                                        (s->weight[0] + shares[0] * gain)));
        }
        int wild = uniform(chain->rng) * (1 + exp(-log_total(odds))) < 1;
        hits += wild, trials += 1 + (wild ? 0 : sum(chain->may_stray + t * chain->width, chain->l));
        FOR_PACKS(first, chain->width) {
            Evidence *e = chain->evidence + first / PACK;
            Suspects *s = suspects + first / PACK;
            Index at = t * chain->width + first;
            Pack outlying = shares[wild] * s->outlying, spike = NOTHING;
            Pack bar =
                pack_uniform(&chain->streams) * (outlying + (1 - shares[wild]) * s->weight[0]);
            Pack hit = bar <= outlying ? AT(chain->may_stray + at) : NOTHING;
            if (pack_sum(hit + AT(p->excess + at)) == 0) continue;
            FOR(i, smaller(PACK, chain->l - first)) {
                Index rung = 0;
                if (hit[i]) {
                    double weights[N_RUNGS] = {0};
                    FOR(j, N_RUNGS - 1) weights[j + 1] = s->weight[j + 1][i];
                    rung = choose(chain->rng, weights, N_RUNGS);
                    double precision = e->D[i] + 1 / (rungs[rung] * s->usual[i]);
                    spike[i] = s->score[i] / precision +
                               random_standard_normal(chain->rng) / sqrt(precision);
                    hits += !wild;
                }
                chain->state.outliers.at[t * chain->l + first + i] = rung;
                p->excess[at + i] = rungs[rung];
            }
            FOR(i, p->m) e->r[i] -= e->link[i] * (spike - AT(p->spike + at));
        }
    }
    move_rate(chain, LOGIT_OUTLIER_RATE, hits, trials);
}

/* What the data says of an event in one pack at one input. Sizes are in prior deviations. Weights
 * are each kind's chance times its likelihood, where kind 0 is no event. */
typedef struct {
    Pack score[2], precision[3], weight[4], moving, link[2][X_ALL];
} Candidate;

/* Returns the log of what the weights have been divided by. */
static Pack weigh_candidate(const Chain *chain, Index first, const Evidence *e, Candidate *c) {
    const double *chance = chain->prior.kind_chance.at;
    Pack jump = AT(chain->p.jump_sd + first), bend = AT(chain->p.bend_sd + first);
    Pack s = c->score[0] = jump * e->r[X_LEVEL], b = c->score[1] = bend * e->r[X_SLOPE];
    Pack ss = c->precision[0] = 1 + jump * jump * at_least(e->N[X_LEVEL][X_LEVEL], 0);
    Pack sb = c->precision[1] = jump * bend * e->N[X_SLOPE][X_LEVEL];
    Pack bb = c->precision[2] = 1 + bend * bend * at_least(e->N[X_SLOPE][X_SLOPE], 0);
    Pack over_ss = 1 / ss, over_bb = 1 / bb, over_left = 1 / at_least(bb - sb * sb * over_ss, 1);
    Pack left = b - sb * s * over_ss, top = (s * s * over_ss + left * left * over_left) / 2;
    c->weight[0] = pack_exp(-top);
    c->weight[JUMP] = chance[JUMP] * pack_sqrt(over_ss) * pack_exp(s * s * over_ss / 2 - top);
    c->weight[BEND] = chance[BEND] * pack_sqrt(over_bb) * pack_exp(b * b * over_bb / 2 - top);
    c->weight[JUMP | BEND] = chance[JUMP | BEND] * pack_sqrt(over_ss * over_left);
    c->moving = c->weight[JUMP] + c->weight[BEND] + c->weight[JUMP | BEND];
    FOR(i, chain->p.m)
        FOR(j, 2) c->link[j][i] = information(e, i, X_LEVEL + j);
    return top;
}

/* Carry the evidence back over an input, and weigh an event there. An event has one of a few
 * shares, with which each process joins it, given that one does. `by_share` receives their
 * weights. Returns the event's log Bayes factor. */
static double weigh_event(Chain *chain, Index t, const double *nobody, Candidate *candidates,
                          double *by_share) {
    LogSum products[N_SHARES] = {EMPTY_LOG_SUM, EMPTY_LOG_SUM, EMPTY_LOG_SUM};
    Pack tops = NOTHING;
    FOR_PACKS(first, chain->width) {
        Evidence *e = chain->evidence + first / PACK;
        Candidate *c = candidates + first / PACK;
        evidence_back(&chain->p, t, record_at(chain, first, t), e);
        if (!chain->data.may_change.at[t]) continue;
        tops += weigh_candidate(chain, first, e, c);
        Pack gain = AT(chain->seen + first) > 0 ? c->moving - c->weight[0] : NOTHING;
        EACH(g, N_SHARES)
            add_log(products + g, pack_product(c->weight[0] + chain->prior.shares.at[g] * gain));
    }
    if (!chain->data.may_change.at[t]) return -INFINITY;
    double largest = 0;
    FOR(g, N_SHARES) largest = fmax(largest, by_share[g] = log_total(products[g]) + pack_sum(tops));
    double unit = exp(-largest);
    FOR(g, N_SHARES)
        by_share[g] = fmax(exp(by_share[g] - largest) - nobody[g] * unit, 1e-300) / (1 - nobody[g]);
    return largest + log(sum(by_share, N_SHARES) / N_SHARES);
}

/* Take away the event at t. The scan has reached `end`. */
static void remove_event(Chain *chain, Index t, Index end) {
    Processes *p = &chain->p;
    const int m = p->m;
    FOR_PACKS(first, chain->width) {
        Pack x[X_ALL] = {NOTHING}; /* What the event added to the filter's mean. */
        x[X_LEVEL] = AT(p->jump + t * chain->width + first);
        x[X_SLOPE] = AT(p->bend + t * chain->width + first);
        if (pack_sum(x[X_LEVEL] * x[X_LEVEL] + x[X_SLOPE] * x[X_SLOPE]) == 0) continue;
        for (Index later = t; later < end; later++) {
            Pack *record = record_at(chain, first, later);
            INNOVATION(record) -= SIZED(p, absorb, waves_at(p, m, later), record, x, NOTHING);
            if (later + 1 < chain->n) transit(p->steps + later + 1, x, 0);
        }
        Evidence *e = chain->evidence + first / PACK;
        FOR(i, m)
            FOR(j, m) e->r[i] += information(e, i, j) * x[j];
    }
    memset(chain->state.events.at + t * chain->l, 0, sizeof(Index) * chain->l);
    p->cut[t] = 0;
}

/* Draw one process's kind of event, and its sizes in prior deviations. */
static Index draw_kind(Random rng, const Candidate *c, Index i, double *jump, double *bend) {
    double weights[4] = {0, c->weight[1][i], c->weight[2][i], c->weight[3][i]};
    double ss = c->precision[0][i], sb = c->precision[1][i], s = c->score[0][i];
    Index kind = choose(rng, weights, 4);
    *jump = *bend = 0;
    if (kind & BEND) { /* With any jump integrated out. */
        double through = kind & JUMP ? sb / ss : 0,
               left = fmax(c->precision[2][i] - through * sb, 1);
        *bend = (c->score[1][i] - through * s) / left + random_standard_normal(rng) / sqrt(left);
    }
    if (kind & JUMP) *jump = (s - sb * *bend) / ss + random_standard_normal(rng) / sqrt(ss);
    return kind;
}

/* Put an event at t, and draw who joins it. The scan has reached `begin`. */
static void add_event(Chain *chain, Arena rest, Index t, Index begin, const Candidate *candidates,
                      double share) {
    Arena *arena = &rest;
    Processes *p = &chain->p;
    const int m = p->m;
    double *chance = TAKE(double, chain->width), *anyone = TAKE(double, chain->width + 1);
    anyone[chain->width] = 0; /* The chance that a process from this one on joins. */
    for (Index j = chain->width - 1; j >= 0; j--) {
        const Candidate *c = candidates + j / PACK;
        double moving = chain->seen[j] > 0 ? share * c->moving[j % PACK] : 0;
        chance[j] = moving / (moving + (1 - share) * c->weight[0][j % PACK]);
        anyone[j] = chance[j] + (1 - chance[j]) * anyone[j + 1];
    }
    FOR_PACKS(first, chain->width) {
        const Candidate *c = candidates + first / PACK;
        Pack jump = NOTHING, bend = NOTHING, r[X_ALL];
        int joined = 0;
        FOR(i, PACK) {
            Index j = first + i;
            if (uniform(chain->rng) * (p->cut[t] ? 1 : anyone[j]) >= chance[j]) continue;
            double sizes[2];
            chain->state.events.at[t * chain->l + j] =
                draw_kind(chain->rng, c, i, sizes, sizes + 1);
            jump[i] = sizes[0] * p->jump_sd[j], bend[i] = sizes[1] * p->bend_sd[j];
            p->cut[t] = joined = 1;
        }
        if (!joined) continue;
        FOR(i, m) r[i] = c->link[0][i] * jump + c->link[1][i] * bend;
        for (Index earlier = t - 1; earlier >= begin; earlier--)
            SIZED(p, score_back, p, earlier, record_at(chain, first, earlier), NOTHING, r);
        FOR(i, m) chain->evidence[first / PACK].r[i] -= r[i];
    }
}

/* The inputs are cut into windows of a random length. In each that holds at most one event, Gibbs
 * chooses among no event and one at any input, so that even a sharp event can move. */
static void scan_events(Chain *chain) {
    Arena rest = chain->rest, *arena = &rest;
    Candidate *tried = TAKE(Candidate, chain->width / PACK),
              *chosen = TAKE(Candidate, chain->width / PACK);
    double log_odds = chain->state.scalars.at[LOGIT_CHANGE_RATE], nobody[N_SHARES], joiners = 0;
    FOR(j, chain->l) joiners += chain->seen[j] > 0;
    FOR(g, N_SHARES) nobody[g] = pow(1 - chain->prior.shares.at[g], joiners);
    Index length = (Index)pow(chain->n, uniform(chain->rng)), end = chain->n;
    Index begin = end - 1 - (Index)(length * uniform(chain->rng));
    begin_scan(chain, KNOWN_EVENTS);
    for (; end > 0; end = begin, begin -= length) {
        Index count = 0, place = -1;
        begin = larger(begin, 0);
        for (Index t = begin; t < end; t++)
            if (chain->p.cut[t]) count++, place = t;
        if (count > 1) {
            for (Index t = end - 1; t >= begin; t--)
                FOR_PACKS(first, chain->width)
                    evidence_back(&chain->p, t, record_at(chain, first, t),
                                  chain->evidence + first / PACK);
            continue;
        }
        if (count) remove_event(chain, place, end);
        /* The choice is the first of exponential clocks to ring, each at its weight's rate. */
        double earliest = log(random_standard_exponential(chain->rng)), by_share[N_SHARES],
               share = 0;
        place = -1;
        for (Index t = end - 1; t >= begin; t--) {
            double log_weight = log_odds + weigh_event(chain, t, nobody, tried, by_share);
            double rings = log(random_standard_exponential(chain->rng)) - log_weight;
            if (!(rings < earliest)) continue;
            Candidate *spare = chosen;
            chosen = tried, tried = spare, earliest = rings, place = t;
            share = chain->prior.shares.at[choose(chain->rng, by_share, N_SHARES)];
        }
        if (place >= 0) add_event(chain, rest, place, begin, chosen, share);
    }
    double hits = 0, trials = 0;
    FOR(t, chain->n) hits += chain->p.cut[t], trials += chain->data.may_change.at[t];
    move_rate(chain, LOGIT_CHANGE_RATE, hits, trials);
}
