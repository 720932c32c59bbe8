/* Changes of variance: a Markov chain of regimes, each of which scales every process. */
#include "line_chain.h"

/* A hidden Markov model for the regimes in [begin, end), which takes the filters' innovations to
 * scale with the volatility at once. They take a few steps to, so it serves as a proposal. */
typedef struct {
    Index begin, end;
    double shift;            /* Of every regime's variance, as a first switch would shift them. */
    double trust;            /* Below 1, for processes that follow the volatility only in part. */
    double *score, *forward; /* (end - begin, regimes): log likelihoods and filtered chances. */
    double log_total;
} Surrogate;

INLINE double switch_chance(const Chain *chain, Index t, Index from, Index to) {
    double rate = chain->data.may_change.at[t] ? chain->prior.switch_rate : 0;
    return from == to ? 1 - rate : rate / (chain->prior.regimes - 1);
}

/* For the innovations under the chain's volatility, which `regime` has set. */
static void filter_regimes(const Chain *chain, Arena rest, const Index *regime,
                           const Pack *surprise, Surrogate *s) {
    Arena *arena = &rest;
    Index count = chain->prior.regimes;
    double step = regime_step(chain), mean = mean_regime(regime, chain->n);
    double *precision = TAKE(double, count);
    LogSum total = EMPTY_LOG_SUM;
    FOR(r, count) precision[r] = exp(step * (mean + s->shift - r));
    for (Index t = s->begin; t < s->end; t++) {
        double *score = s->score + (t - s->begin) * count,
               *chance = s->forward + (t - s->begin) * count;
        double squares = pack_sum(surprise[t]) * chain->p.volatility[t], top = -INFINITY;
        FOR(r, count) {
            score[r] = -s->trust * (chain->seen_at[t] * step * r + squares * precision[r]) / 2;
            top = fmax(top, score[r]);
        }
        FOR(r, count) {
            double prior = t ? 0 : 1;
            if (t > s->begin)
                FOR(from, count) prior += chance[from - count] * switch_chance(chain, t, from, r);
            else if (t)
                prior = switch_chance(chain, t, regime[t - 1], r);
            if (t + 1 == s->end && s->end < chain->n)
                prior *= switch_chance(chain, t + 1, r, regime[t + 1]);
            score[r] = fmax(score[r] - top, -50); /* So that no path is impossible. */
            chance[r] = prior * exp(score[r]);
        }
        double whole = sum(chance, count);
        FOR(r, count) chance[r] /= whole;
        add_log(&total, whole);
    }
    s->log_total = log_total(total);
}

/* The log of a path's chance under the surrogate, over its prior chance. */
static double log_lift(const Chain *chain, const Surrogate *s, const Index *regime) {
    double total = -s->log_total;
    for (Index t = s->begin; t < s->end; t++)
        total += s->score[(t - s->begin) * chain->prior.regimes + regime[t]];
    return total;
}

static Index count_switches(const Chain *chain) {
    Index switches = 0;
    FOR(t, chain->n - 1) switches += chain->state.regime.at[t + 1] != chain->state.regime.at[t];
    return switches;
}

/* Propose the regimes in a random window by forward filtering and backward sampling (Chib 1996).
 * This also brings the chain's log likelihood up to date. */
static void move_regimes(Chain *chain) {
    Arena rest = chain->rest, *arena = &rest;
    Index n = chain->n, count = chain->prior.regimes, *regime = chain->state.regime.at;
    Pack *surprise = TAKE(Pack, n);
    double before = filter_all(chain, chain->log_likelihood, surprise);
    if (count == 1) return;
    if (!count_switches(chain)) { /* One regime throughout is the same as any other. */
        regime[0] = (Index)(count * uniform(chain->rng));
        FOR(t, n) regime[t] = regime[0];
    }
    double shift = uniform(chain->rng) < 0.5 ? 0 : uniform(chain->rng) - 0.5;
    double trust = uniform(chain->rng) < 0.5 ? 1 : pow(chain->l + 1, -uniform(chain->rng));
    double reach = n * pow(n, -0.7 * square(uniform(chain->rng))) / 2,
           middle = n * uniform(chain->rng);
    Surrogate s = {larger(middle - reach, 0), smaller(middle + reach + 1, n), shift, trust,
                   TAKE(double, n *count),    TAKE(double, n *count)};
    Index *tried = TAKE(Index, n);
    filter_regimes(chain, rest, regime, surprise, &s);
    memcpy(tried, regime, sizeof(Index) * n);
    for (Index t = s.end - 1; t >= s.begin; t--) {
        double *chance = s.forward + (t - s.begin) * count;
        if (t + 1 < s.end)
            FOR(r, count) chance[r] *= switch_chance(chain, t + 1, r, tried[t + 1]);
        tried[t] = choose(chain->rng, chance, count);
    }
    if (!memcmp(tried, regime, sizeof(Index) * n)) return;

    double log_ratio = -before - log_lift(chain, &s, tried);
    set_volatility(chain, tried);
    log_ratio += filter_all(chain, chain->tried_likelihood, surprise);
    filter_regimes(chain, rest, tried, surprise, &s);
    if (decide(chain, MOVE_REGIMES, log_ratio + log_lift(chain, &s, regime))) {
        memcpy(regime, tried, sizeof(Index) * n);
        copy(chain->log_likelihood, chain->tried_likelihood, chain->width);
    } else
        set_volatility(chain, regime);
}

/* The ratio between regimes. With only one in use, the data says nothing of it. */
static void move_regime_step(Chain *chain) {
    const Index *regime = chain->state.regime.at;
    double *value = chain->state.scalars.at + LOG_REGIME_STEP, before = *value;
    if (!count_switches(chain)) {
        *value = chain->prior.scalar_mean.at[LOG_REGIME_STEP] +
                 chain->prior.scalar_sd.at[LOG_REGIME_STEP] * random_standard_normal(chain->rng);
        return;
    }
    double log_ratio = -scalar_log_prior(chain, LOG_REGIME_STEP);
    *value += step_between(chain->rng, fmin(6 / sqrt(chain->n * chain->l), 0.5), 1);
    set_volatility(chain, regime);
    if (keep_change(chain, MOVE_REGIMES, log_ratio + scalar_log_prior(chain, LOG_REGIME_STEP),
                    NULL))
        return;
    *value = before;
    set_volatility(chain, regime);
}
