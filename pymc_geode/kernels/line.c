/* The line model's kernels: its likelihood, its smoothers and its sampler. */
#include "line_events.h"
#include "line_regimes.h"
#include "line_shared.h"
#include "line_weights.h"

/* All that makes the processes Gaussian and independent. */
RECORD {
    Size c;
    Reals(c, l) log_variance;
    Reals(2) log_time_scale;
    Reals(n) volatility;
    Ints(n, l) events BELOW(4), outliers BELOW(6);
} Conditions;

#define REQUIRE_PARTS(layout, parts)                                                               \
    REQUIRE((layout.w == 0 && parts == PART_DRIFT) || (layout.w == N_WAVES && parts == MAX_PARTS), \
            "A process has 6 parts and no waves, or 8 parts and 4 waves.")

/* Processes with memory of their own, for one pass. */
typedef struct {
    Processes p;
    Pack *records;
    Paths paths;
} Pass;

static Pass take_pass(Arena *arena, Layout layout, Index parts, int drawing) {
    Pass pass = {take_processes(arena, layout, parts)};
    pass.records = TAKE(Pack, layout.n * (pass.p.m + 2));
    if (drawing) pass.paths = take_paths(arena, layout.n, pass.p.width, parts);
    return pass;
}

static Pass new_pass(Scratch *scratch, Layout layout, Conditions given, Reals residual,
                     int drawing) {
    Arena arena = {0};
    Pass pass = take_pass(&arena, layout, given.c, drawing);
    arena = (Arena){NEW(double, arena.used), 0};
    if (scratch->failed) return pass;
    pass = take_pass(&arena, layout, given.c, drawing);
    load_processes(&pass.p, given.log_variance.at, given.events.at, given.outliers.at);
    set_transitions(pass.p.steps, &layout, given.log_time_scale.at);
    copy(pass.p.volatility, given.volatility.at, layout.n);
    widen(pass.p.residual, pass.p.width, residual.at, layout.n, layout.l, NAN);
    return pass;
}

#define BEGIN_PASS(drawing)                                                                        \
    REQUIRE_PARTS(layout, given.c);                                                                \
    SCRATCH;                                                                                       \
    Pass pass = new_pass(scratch, layout, given, residual, drawing);                               \
    if (scratch->failed) return NO_MEMORY;                                                         \
    Processes *p = &pass.p

INLINE void put(RealsOut table, Index row, Index first, Pack values) {
    FOR(i, smaller(PACK, table.columns - first))
        table.at[row * table.columns + first + i] = values[i];
}

/* Each process's log density, with its gaps integrated out. */
KERNEL line_logp(Layout layout, Conditions given, Reals(n, l) residual, RealsOut(l) logp) {
    BEGIN_PASS(0);
    FOR_PACKS(first, p->width) {
        Pack found = run_filter(p, first, KNOWN_NEITHER, NULL, NULL);
        FOR(i, smaller(PACK, layout.l - first))
            logp.at[first + i] = isnan(found[i]) ? -INFINITY : found[i];
    }
    return 0;
}

/* The noiseless processes' means and variances given all values. For each value, `error` and
 * `error_variance` describe its prediction from the others, and `innovation` is the standardised
 * error of that from the earlier ones; at a gap these three are NaN. */
KERNEL line_smooth(Layout layout, Conditions given, Reals(n, l) residual, RealsOut(n, l) mean,
                   RealsOut(n, l) variance, RealsOut(n, l) error, RealsOut(n, l) error_variance,
                   RealsOut(n, l) innovation) {
    BEGIN_PASS(0);
    const int m = p->m;
    FOR_PACKS(first, p->width) {
        Evidence e = {{NOTHING}};
        run_filter(p, first, KNOWN_NEITHER, pass.records, NULL);
        for (Index t = p->n - 1; t >= 0; t--) {
            const Pack *record = pass.records + t * (m + 2),
                       y = AT(p->residual + t * p->width + first);
            evidence_back(p, t, record, &e);
            Pack centre = (y == y ? y : NOTHING) - INNOVATION(record), gap = y - y;
            Pack spread = SIZED(p, observe, waves_at(p, m, t), record);
            FOR(i, m) {
                centre += record[i] * e.r[i];
                FOR(j, i + 1) spread -= (j < i ? 2.0 : 1.0) * record[i] * record[j] * e.N[i][j];
            }
            put(mean, t, first, centre), put(variance, t, first, at_least(spread, 0));
            put(error, t, first, e.u / e.D + gap), put(error_variance, t, first, 1 / e.D + gap);
            put(innovation, t, first, INNOVATION(record) * pack_sqrt(PRECISION(record)) + gap);
        }
    }
    return 0;
}

/* A joint draw given all values: of the noiseless processes, and of the sizes of their events. */
KERNEL line_draw(Random rng, Layout layout, Conditions given, Reals(n, l) residual,
                 RealsOut(n, l) signal, RealsOut(n, l) jump, RealsOut(n, l) bend) {
    BEGIN_PASS(1);
    Streams streams = seed_streams(rng);
    double largest = largest_volatility(p);
    FOR_PACKS(first, p->width) {
        run_filter(p, first, KNOWN_NEITHER, pass.records, NULL);
        draw_paths(p, &streams, pass.records, &pass.paths, first, largest);
        add_up(p, &pass.paths, first, pass.records);
        FOR(t, p->n) {
            Index at = t * p->width + first;
            put(signal, t, first, pass.records[t]);
            put(jump, t, first, AT(p->jump + at)), put(bend, t, first, AT(p->bend + at));
        }
    }
    return 0;
}

/* A draw from the prior, with its noise. `seeds` are the random streams' first states. */
KERNEL line_simulate(Ints(16) seeds, Layout layout, Conditions given, RealsOut(n, l) values) {
    Reals residual = {values.at};
    BEGIN_PASS(1);
    Streams streams;
    memcpy(&streams, seeds.at, sizeof streams);
    FOR_PACKS(first, p->width) {
        Variances v = variances_at(p, first);
        Pack z[4];
        prior_paths(p, &streams, v.of, &pass.paths, first);
        pack_normals(&streams, z, 2);
        Pack level = AT(p->start_sd + first) * z[0], slope = pack_sqrt(v.of[PART_TREND]) * z[1];
        FOR(t, p->n) {
            Index at = t * p->width + first;
            pack_normals(&streams, z, 3);
            level += p->steps[t].interval * slope + event_sd(p, t, first, JUMP) * z[0];
            slope += event_sd(p, t, first, BEND) * z[1];
            Pack value = level + pack_sqrt(v.floor + AT(p->excess + at) * v.usual) * z[2];
            FOR(c, p->parts)
                if (wanders(c)) value += AT(pass.paths.of[c] + at);
            put(values, t, first, value);
        }
    }
    return 0;
}

/* The probes' values, from the paths that have just been drawn. */
static void read_probes(Chain *chain) {
    const Processes *p = &chain->p;
    FOR(i, chain->data.n_probes) {
        Index end = chain->data.probes.at[2 * i], j = chain->data.probes.at[2 * i + 1];
        add_up(p, &chain->paths, j - j % PACK, chain->records);
        double value =
            chain->records[end][j % PACK] + chain->paths.of[PART_NOISE][end * p->width + j];
        FOR(b, chain->n_columns)
            value += chain->columns[end * chain->n_columns + b] * chain->weights[b * p->width + j];
        chain->probes[i] = value;
    }
}

/* Each series' variance in one usual step, own and shared parts together. */
static void read_roughness(const Chain *chain, double *roughness) {
    Arena rest = chain->rest, *arena = &rest;
    const double *scalars = chain->state.scalars.at;
    double time = exp(scalars[LOG_SHORT_TIME]), rate = sqrt(3.0) * exp(-scalars[LOG_SMOOTH_LENGTH]);
    double *step = TAKE(double, chain->width);
    FOR_PACKS(first, chain->width) {
        Variances v = variances_at(&chain->p, first);
        AT(step + first) = 2 * (v.floor + v.of[PART_NOISE]) -
                           time * expm1(-1 / time) * v.of[PART_SHORT] +
                           2 * (1 - (1 + rate) * exp(-rate)) / square(rate) * v.of[PART_SMOOTH] +
                           v.of[PART_LEVEL] + v.of[PART_SLOPE];
    }
    FOR(j, chain->d) {
        FOR(i, chain->k)
            step[j] += square(chain->weights[i * chain->width + j]) * step[chain->d + i];
        roughness[j] = step[j];
    }
}

/* The first half of a sweep, with every process integrated out. A chain that is `settling` keeps
 * its events, outliers and regimes, until its variances fit the data. */
static void move_hyperparameters(Chain *chain, int settling) {
    if (settling)
        filter_all(chain, chain->log_likelihood, NULL);
    else
        move_regimes(chain);
    Spectra spectra = spectra_of(chain);
    FOR_PACKS(first, chain->width)
        FOR(attempt, 2) move_variances(chain, &spectra, first);
    FOR(group, 2) draw_pooled(chain, group);
    move_pooled(chain, &spectra);
    Index scalar = (Index)(3 * uniform(chain->rng));
    if (scalar == LOG_REGIME_STEP)
        move_regime_step(chain);
    else
        move_time_scale(chain, scalar);
    if (chain->k) move_scales(chain);
}

/* The second half. Events and outliers take turns at random. */
static void draw_processes(Chain *chain, Index block, int settling) {
    if (chain->k) draw_empty_rows(chain);
    if (chain->k > 1) move_shears(chain);
    draw_weights_and_paths(chain, block);
    read_probes(chain);
    if (chain->k) draw_shared(chain);
    if (settling) return;
    if (uniform(chain->rng) < 0.65)
        scan_events(chain);
    else
        scan_outliers(chain);
}

/* What is recorded of each draw. `changed` counts the draws with a change at each input. */
RECORD {
    Size draws;
    RealsOut(draws, 5) scalars;
    RealsOut(draws, 2, c) pooled;
    RealsOut(draws, c, l) log_variance;
    RealsOut(draws, q, d) coefficients;
    RealsOut(draws, 4) acceptance;
    RealsOut(draws) log_likelihood, changes;
    RealsOut(draws, d) roughness;
    RealsOut(draws, n_probes) probes;
    RealsOut(n) changed;
} LineTrace;

static void record_draw(Chain *chain, const LineTrace *trace, Index draw) {
    const LineState *state = &chain->state;
    Index c = chain->prior.c, q = chain->data.q, d = chain->d, l = chain->l, width = chain->width;
    copy(trace->scalars.at + draw * N_SCALARS, state->scalars.at, N_SCALARS);
    copy(trace->pooled.at + draw * 2 * c, state->pooled.at, 2 * c);
    narrow(trace->log_variance.at + draw * c * l, c, l, chain->p.log_variance, width);
    narrow(trace->coefficients.at + draw * q * d, q, d, chain->weights + chain->k * width, width);
    FOR(move, N_MOVES) {
        trace->acceptance.at[draw * N_MOVES + move] = chain->accepted[move] / chain->tried[move];
        chain->accepted[move] = chain->tried[move] = 0;
    }
    trace->log_likelihood.at[draw] = sum(chain->log_likelihood, d);
    read_roughness(chain, trace->roughness.at + draw * d);
    copy(trace->probes.at + draw * chain->data.n_probes, chain->probes, chain->data.n_probes);
    trace->changes.at[draw] = 0;
    FOR(t, chain->n) {
        int changed = chain->p.cut[t] || (t && state->regime.at[t] != state->regime.at[t - 1]);
        trace->changes.at[draw] += changed, trace->changed.at[t] += changed;
    }
}

/* How many doubles line_sweeps needs as `work`. */
KERNEL line_work(Layout layout, LineData data, LinePrior prior, LineState state, IntsOut(1) size) {
    Chain chain = {NULL, {}, data, prior, state};
    Arena arena = {0};
    take_chain(&arena, &chain, layout);
    size.at[0] = arena.used + 8;
    return 0;
}

/* Advance the state by some half sweeps for each draw, after `done` of them. `block` bounds how many
 * weights a sweep redraws for each process. `work` starts as zeros, and is kept between calls. */
KERNEL line_sweeps(Random rng, Layout layout, LineData data, LinePrior prior, LineState state,
                   Index done, Index halves, Index block, Index settling, RealsOut(size) work,
                   LineTrace trace) {
    REQUIRE_PARTS(layout, prior.c);
    REQUIRE(layout.l == data.d + state.k, "There is a process for each series and each loading.");
    REQUIRE(layout.n > 0 && (layout.w || !data.s),
            "There must be inputs, and waves with harmonics.");
    FOR(i, 2 * data.n_probes)
        REQUIRE(data.probes.at[i] >= 0 && data.probes.at[i] < (i % 2 ? data.d : layout.n),
                "A probe lies outside the data.");
    Chain chain = {rng, seed_streams(rng), data, prior, state};
    Arena arena = {work.at + (64 - (uintptr_t)work.at % 64) % 64 / 8, 0};
    take_chain(&arena, &chain, layout);
    REQUIRE(arena.used + 8 <= work.rows, "`work` is too short.");
    load_chain(&chain);
    FOR(draw, trace.draws) {
        FOR(i, halves)
            if (done++ % 2)
                draw_processes(&chain, block, settling);
            else
                move_hyperparameters(&chain, settling);
        record_draw(&chain, &trace, draw);
    }
    store_chain(&chain);
    return 0;
}
