/* The shared processes.
 *
 * Drawing them given the series' own processes would hardly move when the series are smooth. So
 * each part is redrawn given every series' total of that part, own plus loadings times shared, and
 * the own processes make up the difference. A part has the same covariance over the inputs in every
 * process, up to its variance. Its rows are therefore static factor models with one precision. */
#include "line_chain.h"

/* One part's factor model. With precision L L', `root` (k, k) is L^-1, and `gain` (width, k) takes
 * the processes' values to the mean of L' times the shared processes' change. */
typedef struct {
    double *precision, *root, *gain; /* The first is each process's. */
} FactorModel;

static FactorModel factor_model(const Chain *chain, Arena *arena, Index c) {
    Index k = chain->k, width = chain->width;
    FactorModel model = {TAKE(double, width), TAKE(double, k *k), TAKE(double, width *k)};
    Arena rest = *arena;
    arena = &rest;
    double *scaled = TAKE(double, width *k), *factor = TAKE(double, k *k),
           *roots = TAKE(double, width);
    double floor_share = c == PART_NOISE ? 1 / largest_volatility(&chain->p) : 0;
    FOR_PACKS(first, width) {
        Pack variance = pack_exp(AT(chain->p.log_variance + c * width + first));
        variance += floor_share * AT(chain->p.floor + first);
        /* A series with no values says nothing, and is left out. */
        AT(model.precision + first) = AT(chain->seen + first) > 0 ? 1 / variance : NOTHING;
        AT(roots + first) = pack_sqrt(AT(model.precision + first));
    }
    FOR(j, width)
        FOR(i, k) scaled[j * k + i] = chain->weights[i * width + j] * roots[j];
    clear(factor, k * k), clear(model.root, k * k), clear(model.gain, width * k);
    add_column_products(factor, 1, scaled, width, k);
    if (cholesky(factor, k)) return model; /* Spoilt by rounding: the part stays as it is. */
    FOR(i, k) model.root[i * k + i] = 1;
    solve_columns(factor, model.root, k, k, 0);
    FOR(i, k)
        FOR(j, k) factor[i * k + j] = model.root[j * k + i];
    multiply(model.gain, scaled, factor, width, k, k);
    FOR(j, width)
        FOR(i, k) model.gain[j * k + i] *= roots[j];
    return model;
}

/* The change (rows, k) in a part of the shared processes. `part` (rows, width) is the part now, and
 * `unit` a draw of it from its prior at unit variance. */
static void redraw_part(const Chain *chain, Arena rest, const FactorModel *model,
                        const double *part, Index rows, const double *unit, double *change) {
    Arena *arena = &rest;
    Index k = chain->k;
    double *whitened = TAKE(double, rows *k);
    multiply(whitened, part, model->gain, rows, chain->width, k);
    FOR(t, rows) add_scaled(whitened + t * k, 1, unit + t * padded(k), k);
    multiply(change, whitened, model->root, rows, k, k);
}

/* In a gap, a series' totals are only the sampler's own draws, and they hold back the shared
 * processes that depend on it most. This lets them go: in the gaps of series j, each part of the
 * shared processes moves along the direction in which j pulls it, and only the other series resist.
 *
 * Weighted by that resistance, the parts' values add up to one process at unit variance, which is
 * redrawn in the gaps given its other values. Each lane of `bridge` does that for one part. */
static void free_gaps(Chain *chain, Arena rest, const FactorModel *models, Index j) {
    Arena *arena = &rest;
    Index n = chain->n, k = chain->k, width = chain->width, wide = chain->bridge.width;
    double *direction = TAKE(double, PART_TREND *k), *shift = TAKE(double, PART_TREND *width);
    double *pull = TAKE(double, width), *before = TAKE(double, PART_TREND *n);
#define IN_GAP(t) isnan(chain->data.values.at[(t) * chain->d + j])
    FOR(c, PART_TREND) {
        double *along = direction + c * k, *moved = shift + c * width;
        clear(along, k), clear(moved, width);
        FOR(i, k) add_scaled(along, models[c].gain[j * k + i], models[c].root + i * k, k);
        FOR(i, k) add_scaled(moved, along[i], chain->weights + i * width, width);
        moved[j] = 0;
        FOR(i, width) pull[i] = moved[i] * models[c].precision[i];
        double resistance = dot(pull, moved, width),
               unit = resistance > 0 ? 1 / sqrt(resistance) : 0;
        FOR(i, k) along[i] *= unit;
        FOR(i, width) moved[i] *= unit;
        FOR(t, n) {
            if (c == PART_NOISE && !IN_GAP(t)) continue;
            before[c * n + t] = unit * dot(pull, chain->paths.of[c] + t * width, width);
            if (c != PART_NOISE)
                chain->bridge.residual[t * wide + c - 1] = IN_GAP(t) ? NAN : before[c * n + t];
        }
    }
    FOR_PACKS(first, wide) {
        run_filter(&chain->bridge, first, KNOWN_NEITHER, chain->records, NULL);
        draw_paths(&chain->bridge, &chain->streams, chain->records, &chain->bridge_paths, first,
                   largest_volatility(&chain->p));
    }
    FOR(t, n) {
        if (!IN_GAP(t)) continue;
        FOR(c, PART_TREND) {
            double after = c == PART_NOISE
                               ? sqrt(chain->p.volatility[t]) * random_standard_normal(chain->rng)
                               : chain->bridge_paths.of[c][t * wide + c - 1];
            double size = before[c * n + t] - after;
            add_scaled(chain->columns + t * chain->n_columns, size, direction + c * k, k);
            add_scaled(chain->paths.of[c] + t * width, -size, shift + c * width, width);
        }
    }
#undef IN_GAP
}

/* Needs the paths that draw_weights_and_paths has left. */
static void draw_shared(Chain *chain) {
    Arena rest = chain->rest, *arena = &rest;
    const Paths *unit = &chain->unit_paths;
    Index n = chain->n, k = chain->k, s = chain->data.s, width = chain->width, wide = unit->width;
    double *change = TAKE(double, larger(n, s) * k), *normals = TAKE(double, (s + 1) * wide);
    FactorModel models[MAX_PARTS];
    FOR(c, chain->prior.c) models[c] = factor_model(chain, arena, c);

    double gappy = 0; /* The more is shared, the more series are freed in a sweep. */
    FOR(j, chain->d) gappy += chain->seen[j] > 0 && chain->seen[j] < n;
    FOR(j, chain->d)
        if (chain->seen[j] > 0 && chain->seen[j] < n &&
            uniform(chain->rng) * gappy < fmin(k / 4.0, 4))
            free_gaps(chain, rest, models, j);

    Pack ones[MAX_PARTS];
    EACH(c, MAX_PARTS) ones[c] = all(1);
    FOR_PACKS(first, wide) prior_paths(&chain->p, &chain->streams, ones, unit, first);
    FOR(c, chain->prior.c)
        if (wanders(c)) {
            redraw_part(chain, rest, models + c, chain->paths.of[c], n, unit->of[c], change);
            FOR(t, n) add_scaled(chain->columns + t * chain->n_columns, 1, change + t * k, k);
        }

    random_standard_normal_fill(chain->rng, (s + 1) * wide, normals);
    redraw_part(chain, rest, models + PART_TREND, chain->paths.trend, 1, normals, change);
    double elapsed = 0;
    FOR(t, n) {
        elapsed += chain->p.steps[t].interval;
        add_scaled(chain->columns + t * chain->n_columns, elapsed, change, k);
    }
    if (s) {
        double *season = chain->weights + (chain->n_columns - s) * width;
        redraw_part(chain, rest, models + PART_SEASON, season, s, normals + wide, change);
        FOR(i, s) {
            FOR(j, k)
                add_scaled(season + i * width, -change[i * k + j], chain->weights + j * width,
                           width);
            FOR(t, n)
                add_scaled(chain->columns + t * chain->n_columns,
                           chain->data.harmonics.at[t * s + i], change + i * k, k);
        }
    }
    update_residuals(chain);
}

/* Where no series has a value, the shared processes have gaps of their own. */
static void draw_empty_rows(Chain *chain) {
    Processes *p = &chain->p;
    Index empty = 0, d = chain->d;
    FOR(t, chain->n) empty += chain->seen_at[t] == chain->k;
    if (!empty) return;
#define FOR_EMPTY(t, j, begin, end)                                                                \
    FOR(t, chain->n)                                                                               \
        if (chain->seen_at[t] == chain->k)                                                         \
            for (Index j = larger(begin, d); j < smaller(end, chain->l); j++)
    FOR_EMPTY(t, j, d, chain->l) {
        chain->columns[t * chain->n_columns + j - d] -= p->residual[t * p->width + j];
        p->residual[t * p->width + j] = NAN;
    }
    for (Index first = d - d % PACK; first < p->width; first += PACK) {
        Variances v = variances_at(p, first);
        run_filter(p, first, KNOWN_NEITHER, chain->records, NULL);
        draw_paths(p, &chain->streams, chain->records, &chain->paths, first, largest_volatility(p));
        add_up(p, &chain->paths, first, chain->records);
        FOR_EMPTY(t, j, first, first + PACK) {
            Index at = t * p->width + j, i = j - first;
            double noise =
                v.floor[i] + p->volatility[t] * v.of[PART_NOISE][i] + p->excess[at] * v.usual[i];
            p->residual[at] =
                chain->records[t][i] + sqrt(noise) * random_standard_normal(chain->rng);
            chain->columns[t * chain->n_columns + j - d] += p->residual[at];
        }
    }
#undef FOR_EMPTY
}
