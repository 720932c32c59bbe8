/* One chain of the line model: its data, prior, state and working memory.
 *
 * There are l = d + k processes: each series' own, then the shared ones. */
#include "line_paths.h"

RECORD {
    Size d, q, s, n_probes;
    Reals(n, d) values; /* NaN at gaps */
    Reals(n, q) regressors;
    Reals(n, s) harmonics; /* Scaled so that their coefficients have one variance. */
    Ints(n) may_change BELOW(2);
    Ints(n, l) may_stray BELOW(2); /* Which entries may be outliers. */
    Ints(n_probes, 2) probes;      /* The input and series of some gaps. */
} LineData;

/* The scalars, each normal on the scale named. */
enum {
    LOG_SHORT_TIME,
    LOG_SMOOTH_LENGTH,
    LOG_REGIME_STEP,
    LOGIT_CHANGE_RATE,
    LOGIT_OUTLIER_RATE,
    N_SCALARS
};
enum { OWN, SHARED };
enum { N_SHARES = 3 };

/* line/prior.py says what each of these means. */
RECORD {
    Size c;
    Reals(c, l) centre;
    Reals(2) part_sd, amplitude_sd;
    Reals(5) scalar_mean, scalar_sd;
    Reals(4) kind_chance;
    Reals(3) shares;
    Reals(6) rung_chance;
    double pooled_sd, common_loading_sd, coefficient_sd, wild_share, least_regime_step, switch_rate;
    Index regimes;
} LinePrior;

RECORD {
    Size k;
    RealsOut(5) scalars;
    RealsOut(2, c) pooled;
    RealsOut(c, l) log_variance;
    RealsOut(k, d) loadings;
    RealsOut(q, d) coefficients;
    RealsOut(s, l) season;
    RealsOut(n, k) shared;
    IntsOut(n, l) events BELOW(4), outliers BELOW(6);
    IntsOut(n) regime BELOW(regimes);
} LineState;

/* The Metropolis moves, whose acceptance rates are recorded. */
enum { MOVE_VARIANCES, MOVE_POOLED, MOVE_TIME_SCALES, MOVE_REGIMES, N_MOVES };
enum { BLOCK = 24 }; /* The most coefficients of a process that are drawn together. */

typedef struct {
    Random rng;
    Streams streams;
    LineData data;
    LinePrior prior;
    LineState state;
    Processes p;
    Index n, d, k, l, width, n_columns;
    /* Residuals are the values, or 0 for a shared process, less `columns` times `weights`. The
     * columns are the shared processes, the regressors and the harmonics. A shared process has
     * weight -1 on itself. */
    double *columns, *weights;
    double *seen, *seen_at;                    /* Counts of values, by process and by input. */
    double *log_likelihood, *tried_likelihood; /* (width) */
    Pack *records;                             /* A filter's for every pack. */
    Paths paths, unit_paths;
    Processes bridge; /* Four processes, each of one part alone: short, smooth, level, slope. */
    Paths bridge_paths;
    Evidence *evidence;
    double *probes, *may_stray;
    Arena rest; /* Each step takes its scratch from a copy. */
    double tried[N_MOVES], accepted[N_MOVES];
} Chain;

INLINE Pack *records_of(const Chain *chain, Index first) {
    return chain->records + first / PACK * chain->n * (chain->p.m + 2);
}

#define FOR_PACKS(first, width) for (Index first = 0; first < (width); first += PACK)

static void take_chain(Arena *arena, Chain *chain, Layout layout) {
    Index n = chain->n = layout.n, k = chain->k = chain->state.k, parts = chain->prior.c;
    Index width = chain->width = padded(layout.l), s = chain->data.s;
    chain->d = chain->data.d, chain->l = layout.l, chain->n_columns = k + chain->data.q + s;
    chain->p = take_processes(arena, layout, parts);
    chain->columns = TAKE(double, n * chain->n_columns);
    chain->weights = TAKE(double, chain->n_columns *width);
    chain->seen = TAKE(double, width), chain->seen_at = TAKE(double, n);
    chain->log_likelihood = TAKE(double, width), chain->tried_likelihood = TAKE(double, width);
    chain->records = TAKE(Pack, width / PACK * n * (chain->p.m + 2));
    chain->paths = take_paths(arena, n, width, parts);
    chain->unit_paths = take_paths(arena, n, padded(k), parts);
    Layout four = layout;
    four.l = 4, four.w = 0;
    chain->bridge = take_processes(arena, four, PART_DRIFT);
    chain->bridge.steps = chain->p.steps, chain->bridge.volatility = chain->p.volatility;
    chain->bridge_paths = take_paths(arena, n, four.l, PART_DRIFT);
    chain->evidence = TAKE(Evidence, width / PACK);
    chain->may_stray = TAKE(double, n *width);
    chain->probes = TAKE(double, chain->data.n_probes);
    /* More than any step takes. */
    Index rest = (n + s + 5 * (k + width) + 8) * (2 * k + 8) + n * (2 * chain->prior.regimes + 32) +
                 100 * width + 2 * chain->n_columns + 8 * chain->prior.regimes + 1000;
    chain->rest = (Arena){TAKE(double, rest), 0};
}

static void update_residuals(Chain *chain) {
    Index d = chain->d, width = chain->width;
    double *residual = chain->p.residual;
    if (chain->n_columns)
        multiply(residual, chain->columns, chain->weights, chain->n, chain->n_columns, width);
    else
        clear(residual, chain->n * width);
    FOR(t, chain->n) {
        double *row = residual + t * width;
        FOR(j, d) row[j] = chain->data.values.at[t * d + j] - row[j];
        for (Index j = d; j < width; j++) row[j] = j < chain->l ? -row[j] : NAN;
    }
}

/* Each regime's variances are exp(step) times those of the one before. The geometric mean over the
 * inputs is 1, so that a change of regime leaves the processes' variances about right. */
static double regime_step(const Chain *chain) {
    return chain->prior.least_regime_step + exp(chain->state.scalars.at[LOG_REGIME_STEP]);
}

static double mean_regime(const Index *regime, Index n) {
    Index total = 0;
    FOR(t, n) total += regime[t];
    return (double)total / n;
}

static void set_volatility(Chain *chain, const Index *regime) {
    double step = regime_step(chain), mean = mean_regime(regime, chain->n),
           *h = chain->p.volatility;
    FOR(t, chain->n)
        h[t] = t && regime[t] == regime[t - 1] ? h[t - 1] : exp(step * (regime[t] - mean));
}

static void load_chain(Chain *chain) {
    const LineState *state = &chain->state;
    const LineData *data = &chain->data;
    Index d = chain->d, k = chain->k, q = data->q, width = chain->width;
    load_processes(&chain->p, state->log_variance.at, state->events.at, state->outliers.at);
    set_transitions(chain->p.steps, &chain->p.layout, state->scalars.at);
    set_volatility(chain, state->regime.at);
    widen(chain->weights, width, state->loadings.at, k, d, 0);
    FOR(j, k) chain->weights[j * width + d + j] = -1;
    widen(chain->weights + k * width, width, state->coefficients.at, q, d, 0);
    widen(chain->weights + (k + q) * width, width, state->season.at, data->s, chain->l, 0);
    FOR(t, chain->n) {
        double *row = chain->columns + t * chain->n_columns;
        copy(row, state->shared.at + t * k, k);
        copy(row + k, data->regressors.at + t * q, q);
        copy(row + k + q, data->harmonics.at + t * data->s, data->s);
    }
    FOR(j, 4) {
        FOR(c, PART_DRIFT) chain->bridge.log_variance[c * 4 + j] = c == j + 1 ? 0 : -100;
        chain->bridge.floor[j] = 1e-9; /* For repeated inputs. */
    }
    update_residuals(chain);
    clear(chain->seen, width), clear(chain->seen_at, chain->n);
    FOR(t, chain->n)
        FOR(j, chain->l) {
            double seen = j >= d || !isnan(data->values.at[t * d + j]);
            chain->seen[j] += seen, chain->seen_at[t] += seen;
            chain->may_stray[t * width + j] = seen * data->may_stray.at[t * chain->l + j];
        }
}

static void store_chain(Chain *chain) {
    const LineState *state = &chain->state;
    Index d = chain->d, k = chain->k, q = chain->data.q, width = chain->width;
    narrow(state->log_variance.at, chain->prior.c, chain->l, chain->p.log_variance, width);
    narrow(state->loadings.at, k, d, chain->weights, width);
    narrow(state->coefficients.at, q, d, chain->weights + k * width, width);
    narrow(state->season.at, chain->data.s, chain->l, chain->weights + (k + q) * width, width);
    narrow(state->shared.at, chain->n, k, chain->columns, chain->n_columns);
}

/* Run every filter. Returns the total log likelihood. */
static double filter_all(Chain *chain, double *log_likelihood, Pack *surprise) {
    if (surprise) memset(surprise, 0, sizeof(Pack) * chain->n);
    FOR_PACKS(first, chain->width)
        AT(log_likelihood + first) = run_filter(&chain->p, first, KNOWN_NEITHER, NULL, surprise);
    return sum(log_likelihood, chain->l);
}

INLINE int decide(Chain *chain, int move, double log_ratio) {
    int accepted = accept(chain->rng, log_ratio);
    chain->tried[move]++, chain->accepted[move] += accepted;
    return accepted;
}

/* Metropolis on a change that every process feels, which has been made already. `log_ratio` is all
 * of the ratio but the likelihood. The caller undoes a refused change. */
static int keep_change(Chain *chain, int move, double log_ratio, Pack *surprise) {
    log_ratio += filter_all(chain, chain->tried_likelihood, surprise);
    if (!decide(chain, move, log_ratio - sum(chain->log_likelihood, chain->l))) return 0;
    copy(chain->log_likelihood, chain->tried_likelihood, chain->width);
    return 1;
}

INLINE double scalar_log_prior(const Chain *chain, Index which) {
    const LinePrior *prior = &chain->prior;
    double deviation = chain->state.scalars.at[which] - prior->scalar_mean.at[which];
    return -square(deviation / prior->scalar_sd.at[which]) / 2;
}

/* A step whose size is spread evenly, on a log scale, between two bounds. */
static double step_between(Random rng, double least, double most) {
    return least * pow(most / least, uniform(rng)) * random_standard_normal(rng);
}
