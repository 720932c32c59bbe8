/* Metropolis moves on the variances and time scales, with every process integrated out. */
#include "line_chain.h"

/* The log variances of a process are normal around its group's pooled ones, with covariance
 * part_sd^2 I + amplitude_sd^2 11'. Their precision is `diagonal` I - `common` 11'. */
typedef struct {
    double diagonal, common;
} Exchangeable;

static Exchangeable exchangeable(double sd, double common_sd, Index size) {
    return {1 / square(sd), square(common_sd / sd) / (square(sd) + size * square(common_sd))};
}

static Exchangeable variance_prior(const Chain *chain, Index group) {
    const LinePrior *prior = &chain->prior;
    return exchangeable(prior->part_sd.at[group], prior->amplitude_sd.at[group], prior->c);
}

INLINE double offset_of(const Chain *chain, Index part, Index j) {
    return chain->p.log_variance[part * chain->width + j] -
           chain->prior.centre.at[part * chain->l + j];
}

static double variance_log_prior(const Chain *chain, Index j) {
    Index group = j >= chain->d, parts = chain->prior.c;
    Exchangeable prior = variance_prior(chain, group);
    double total = 0, squares = 0;
    FOR(c, parts) {
        double deviation = offset_of(chain, c, j) - chain->state.pooled.at[group * parts + c];
        total += deviation, squares += square(deviation);
    }
    return (prior.common * square(total) - prior.diagonal * squares) / 2;
}

static double season_log_prior(const Chain *chain, Index j) {
    Index s = chain->data.s, width = chain->width;
    if (!s) return 0;
    double squares = 0, log_variance = chain->p.log_variance[PART_SEASON * width + j];
    FOR(i, s) squares += square(chain->weights[(chain->n_columns - s + i) * width + j]);
    return -(s * log_variance + squares * exp(-log_variance)) / 2;
}

/* Each wandering part's spectrum at unit variance, in octaves of frequency. */
enum { MAX_OCTAVES = 24 };
typedef struct {
    Index octaves;
    double span, share[MAX_OCTAVES], power[MAX_OCTAVES][PART_DRIFT];
} Spectra;

static Spectra spectra_of(const Chain *chain) {
    Spectra spectra = {0, 1};
    FOR(t, chain->n) spectra.span += chain->p.steps[t].interval;
    const double *scalars = chain->state.scalars.at, n = chain->n;
    double time = exp(scalars[LOG_SHORT_TIME]), rate = sqrt(3.0) * exp(-scalars[LOG_SMOOTH_LENGTH]);
    for (double low = 1; low < n && spectra.octaves < MAX_OCTAVES; low *= 2) {
        double high = fmin(2 * low, n), *power = spectra.power[spectra.octaves];
        double w2 = square(2 * sin(M_PI_4 * (low + high - 1) / fmax(spectra.span, n)));
        spectra.share[spectra.octaves++] = (high - low) / n;
        power[PART_NOISE] = 1, power[PART_SHORT] = 1 / (w2 + 1 / square(time));
        power[PART_SMOOTH] = 4 * rate / square(w2 + square(rate));
        power[PART_LEVEL] = 1 / w2, power[PART_SLOPE] = 1 / square(w2);
        power[PART_TREND] = low == 1 ? pow(spectra.span, 3) / 12 : 0;
    }
    return spectra;
}

typedef Pack Metric[MAX_PARTS][MAX_PARTS];

/* Roughly, the Fisher information about a pack's log variances: by Whittle's (1953) likelihood,
 * half the sum over frequencies of the outer product of the parts' shares of the spectrum. It only
 * shapes proposals, so that they follow the ridges where one part can stand in for another. */
static void fisher_information(const Chain *chain, const Spectra *spectra, Index first, Metric G) {
    Variances v = variances_at(&chain->p, first);
    Pack seen = AT(chain->seen + first);
    memset(G, 0, sizeof(Metric));
    FOR(octave, spectra->octaves) {
        Pack part[PART_DRIFT], total = v.floor;
        EACH(c, PART_DRIFT) total += part[c] = v.of[c] * spectra->power[octave][c];
        Pack weight = seen * (spectra->share[octave] / 2) / (total * total);
        EACH(i, PART_DRIFT)
            EACH(j, PART_DRIFT)
                if (j <= i) G[i][j] += weight * part[i] * part[j];
    }
    Pack ratio = pack_sqrt(v.of[PART_DRIFT] / v.usual);
    G[PART_DRIFT][PART_DRIFT] = seen * ratio / (3 + 2 * ratio);
    G[PART_SEASON][PART_SEASON] = all(chain->data.s / 2.0);
}

/* The Cholesky factor of a proposal's precision. Returns half its log determinant. */
static Pack proposal_factor(const Chain *chain, const Spectra *spectra, Index first, Metric G) {
    Index parts = chain->prior.c;
    Pack diagonal, common, product = all(1);
    FOR(i, PACK) {
        Exchangeable prior = variance_prior(chain, first + i >= chain->d);
        diagonal[i] = prior.diagonal, common[i] = prior.common;
    }
    fisher_information(chain, spectra, first, G);
    FOR(i, parts) {
        FOR(j, i + 1) G[i][j] -= common;
        G[i][i] += diagonal;
    }
    pack_cholesky(G[0], parts, MAX_PARTS);
    FOR(i, parts) product *= G[i][i];
    return -pack_log(product);
}

/* A random walk for each process, all of its log variances at once. */
static void move_variances(Chain *chain, const Spectra *spectra, Index first) {
    Index parts = chain->prior.c, width = chain->width, count = smaller(PACK, chain->l - first);
    double *log_variance = chain->p.log_variance + first;
    double size = (1 + 1.6 * uniform(chain->rng)) / sqrt(parts);
    Metric G;
    Pack step[MAX_PARTS], before[MAX_PARTS];
    Pack log_ratio = -proposal_factor(chain, spectra, first, G) - AT(chain->log_likelihood + first);
    FOR(i, count)
        log_ratio[i] -= variance_log_prior(chain, first + i) + season_log_prior(chain, first + i);
    pack_normals(&chain->streams, step, parts);
    FOR(c, parts) log_ratio += step[c] * step[c] / 2;
    pack_solve_upper(G[0], parts, MAX_PARTS, step);
    FOR(c, parts) {
        before[c] = AT(log_variance + c * width);
        AT(log_variance + c * width) += size * step[c];
    }

    Pack log_likelihood = run_filter(&chain->p, first, KNOWN_NEITHER, NULL, NULL);
    log_ratio += log_likelihood + proposal_factor(chain, spectra, first, G);
    FOR(c, parts) { /* The normals that would step back. */
        Pack back = step[c] / G[c][c];
        for (Index i = c + 1; i < parts; i++) back += G[i][c] * step[i];
        log_ratio -= back * back / 2;
    }
    FOR(i, PACK) {
        Index j = first + i;
        if (i < count &&
            decide(chain, MOVE_VARIANCES,
                   log_ratio[i] + variance_log_prior(chain, j) + season_log_prior(chain, j)))
            chain->log_likelihood[j] = log_likelihood[i];
        else
            FOR(c, parts) log_variance[c * width + i] = before[c][i];
    }
}

INLINE Index group_begin(const Chain *chain, Index group) { return group == OWN ? 0 : chain->d; }
INLINE Index group_end(const Chain *chain, Index group) {
    return group == OWN ? chain->d : chain->l;
}

/* The pooled log variances given the processes', which is normal. Its precision has one eigenvalue
 * along the mean over the parts, and another across it. */
static void draw_pooled(Chain *chain, Index group) {
    Index parts = chain->prior.c, begin = group_begin(chain, group), end = group_end(chain, group);
    Exchangeable prior = variance_prior(chain, group);
    double weights[2] = {prior.diagonal - parts * prior.common, prior.diagonal};
    double total[MAX_PARTS] = {0}, z[MAX_PARTS], *pooled = chain->state.pooled.at + group * parts;
    FOR(c, parts) {
        for (Index j = begin; j < end; j++) total[c] += offset_of(chain, c, j);
        z[c] = random_standard_normal(chain->rng), pooled[c] = 0;
    }
    double mean_total = sum(total, parts) / parts, mean_z = sum(z, parts) / parts;
    FOR(across, 2) {
        double precision = (end - begin) * weights[across] + 1 / square(chain->prior.pooled_sd);
        FOR(c, parts)
            pooled[c] +=
                weights[across] * (across ? total[c] - mean_total : mean_total) / precision +
                (across ? z[c] - mean_z : mean_z) / sqrt(precision);
    }
}

/* Each group's proposal precision for a shift of all its processes, factorised. */
static void shift_factors(const Chain *chain, const Spectra *spectra, double factors[2][64]) {
    Index parts = chain->prior.c;
    clear(factors[0], 2 * 64);
    FOR_PACKS(first, chain->width) {
        Metric G;
        fisher_information(chain, spectra, first, G);
        FOR(lane, smaller(PACK, chain->l - first))
            FOR(i, parts)
                FOR(j, i + 1) factors[first + lane >= chain->d][i * parts + j] += G[i][j][lane];
    }
    FOR(group, 2) {
        FOR(i, parts) factors[group][i * parts + i] += 1 / square(chain->prior.pooled_sd);
        cholesky(factors[group], parts);
    }
}

/* Add a step to a group's pooled log variances and to each of its processes'. Returns the change in
 * the log prior. */
static double shift_group(Chain *chain, Index group, const double *step, double size) {
    double change = 0, *pooled = chain->state.pooled.at + group * chain->prior.c;
    for (Index j = group_begin(chain, group); j < group_end(chain, group); j++) {
        change -= season_log_prior(chain, j);
        FOR(c, chain->prior.c) chain->p.log_variance[c * chain->width + j] += size * step[c];
        change += season_log_prior(chain, j);
    }
    FOR(c, chain->prior.c) {
        change -=
            size * step[c] * (pooled[c] + size * step[c] / 2) / square(chain->prior.pooled_sd);
        pooled[c] += size * step[c];
    }
    return change;
}

/* A part that the data hardly shows ties every process to the pooled value, and so draw_pooled
 * crawls. This moves them together (compare Yu and Meng 2011). */
static void move_pooled(Chain *chain, const Spectra *spectra) {
    Index parts = chain->prior.c;
    double factors[2][64], step[2][MAX_PARTS], log_ratio[2];
    double size = (0.6 + 2 * uniform(chain->rng)) / sqrt(parts);
    shift_factors(chain, spectra, factors);
    FOR(group, 2) {
        FOR(c, parts) step[group][c] = random_standard_normal(chain->rng);
        log_ratio[group] =
            (dot(step[group], step[group], parts) - log_determinant(factors[group], parts)) / 2;
        solve_upper(factors[group], step[group], parts);
        log_ratio[group] += shift_group(chain, group, step[group], size);
    }
    filter_all(chain, chain->tried_likelihood, NULL);
    shift_factors(chain, spectra, factors);
    FOR(group, 2) {
        Index begin = group_begin(chain, group), count = group_end(chain, group) - begin;
        double back[MAX_PARTS] = {0};
        FOR(i, parts) add_scaled(back, step[group][i], factors[group] + i * parts, i + 1);
        log_ratio[group] += (log_determinant(factors[group], parts) - dot(back, back, parts)) / 2 +
                            sum(chain->tried_likelihood + begin, count) -
                            sum(chain->log_likelihood + begin, count);
        if (decide(chain, MOVE_POOLED, log_ratio[group]))
            copy(chain->log_likelihood + begin, chain->tried_likelihood + begin, count);
        else
            shift_group(chain, group, step[group], -size);
    }
}

/* One of the two time scales. The part's variance may go along, by a random power of the scale: the
 * data fixes the spectrum at some frequency, and which one is not known. */
static void move_time_scale(Chain *chain, Index which) {
    double *scalars = chain->state.scalars.at, before = scalars[which], along[MAX_PARTS] = {0};
    double step = step_between(chain->rng, fmin(8 / sqrt(chain->n * chain->l), 0.5), 1);
    if (which == LOG_SHORT_TIME)
        along[PART_SHORT] = -uniform(chain->rng);
    else
        along[PART_SMOOTH] = 1 - 2 * uniform(chain->rng);
    double log_ratio = -scalar_log_prior(chain, which);
    scalars[which] += step;
    FOR(group, 2) log_ratio += shift_group(chain, group, along, step);
    set_transitions(chain->p.steps, &chain->p.layout, scalars);
    if (keep_change(chain, MOVE_TIME_SCALES, log_ratio + scalar_log_prior(chain, which), NULL))
        return;
    scalars[which] = before;
    FOR(group, 2) shift_group(chain, group, along, -step);
    set_transitions(chain->p.steps, &chain->p.layout, scalars);
}
