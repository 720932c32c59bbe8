/* GEODE's Gibbs sampler. */
#include "node.h"

/* Draw an incomplete row's hidden coordinates given its latent ones, in O(r d). Returns their
 * squared length, and the completed `scores`. */
INLINE double complete_given_latent(Random rng, const Row *row, const double *latent, double sigma,
                                    double *scores) {
    double length = 0;
    copy(scores, row->scores, row->d);
    FOR(h, row->r) {
        const double *direction = row->hidden + h * row->d;
        double v = dot(direction, latent, row->d) + sigma * random_standard_normal(rng);
        add_scaled(scores, v, direction, row->d);
        length += v * v;
    }
    return length;
}

/* Whether to draw a row's gaps with its latent coordinates integrated out. That costs O(r^2 d),
 * but the cheap draw hardly moves when the axes are nearly as many as the observed entries. */
INLINE int needs_collapsing(const Row *row) { return row->r <= 4 || row->count < 1.9 * row->d; }

/* The rough cost in nanoseconds of drawing every row's gaps once. */
KERNEL completion_cost(Statistics rows, RealsOut() cost) {
    FOR(i, rows.n) {
        Row row = row_at(&rows, i);
        cost.at[0] +=
            8 * (row.r + row.d) + row.r * row.d * (needs_collapsing(&row) ? 1 + row.r / 25.0 : 0.3);
    }
    return 0;
}

/* sigma2 ~ InvGamma(noise_shape, noise_scale), and tau - 1 ~ Exponential(tau_rate). */
RECORD {
    double noise_shape, noise_scale, tau_rate;
    Reals(d + 1) log_dim_prior;
} GeodePrior;

/* The Totals of the rows that have no gaps. */
RECORD {
    double rows, entries, residual;
    Reals(d) squares;
} Pooled;

/* Run a sweep per row of `trace`, which receives the state after each.
 *
 * state: log sigma2, the dimension, log(tau - 1) (d), and log(-(delta + 1) log u) (d).
 * rows: those that are not pooled.
 * completed: their completed scores and hidden length, kept between calls.
 * Each sweep redraws a random `share` of them; `fresh` draws them all anew first. */
KERNEL geode_sweeps(Random rng, GeodePrior prior, Pooled pooled, Statistics rows, double share,
                    Index fresh, RealsOut(n, d + 1) completed, RealsOut(2 + 2 * d) state,
                    RealsOut(sweeps, 2 + 2 * d) trace) {
    Index d = rows.d;
    REQUIRE_REDUCED(rows);
    REQUIRE(state.at[1] >= 0 && state.at[1] <= d, "intrinsic_dim must lie between 0 and %d.", (int)d);
    FOR(j, state.rows)
        REQUIRE(state.at[j] < INFINITY, "The starting point lies outside the prior's support.");
    SCRATCH;
    double *memory = NEW(double, 10 * d);
    Conditional c = {0};
    if (rows.n) c = new_conditional(scratch, d, 1);
    if (scratch->failed) return NO_MEMORY;
    double *ones = memory + 3 * d, *u = memory + 4 * d, *latent = memory + 5 * d,
           *work = memory + 7 * d;
    double *log_excess_tau = state.at + 2, *log_depth = state.at + 2 + d;
    Node node = {.d = d,
                 .dim = (Index)state.at[1],
                 .sigma2 = exp(state.at[0]),
                 .log_u = memory,
                 .shape = memory + d,
                 .tau = memory + 2 * d,
                 .size = ones,
                 .rate = ones,
                 .log_dim_prior = prior.log_dim_prior.at,
                 .noise_shape = prior.noise_shape,
                 .noise_scale = prior.noise_scale,
                 .tau_rate = prior.tau_rate};
    FOR(j, d) {
        ones[j] = 1;
        node.tau[j] = 1 + exp(log_excess_tau[j]);
        node.shape[j] = shape_after(&node, j, node.tau[j]);
        if (j < node.dim && rows.n) node.log_u[j] = -exp(log_depth[j]) / node.shape[j];
    }
    if (rows.n) effective_u(&node, u);
    FOR(sweep, trace.rows) {
        Totals totals = {pooled.rows, pooled.entries, pooled.residual, memory + 6 * d};
        copy(totals.squares, pooled.squares.at, d);
        FOR(i, rows.n) {
            Row row = row_at(&rows, i);
            double *whole = completed.at + i * (d + 1);
            int first = fresh && !sweep, redraw = first || share >= 1 || uniform(rng) < share;
            if (first || (redraw && needs_collapsing(&row))) {
                condition(&c, &row, u);
                complete(&c, &row, rng, node.sigma2, whole);
                whole[d] = dot(c.v, c.v, row.r);
            } else if (redraw) {
                draw_latent(rng, whole, u, d, node.sigma2, latent);
                whole[d] = complete_given_latent(rng, &row, latent, sqrt(node.sigma2), whole);
            }
            add_row(&totals, &row, whole, whole[d]);
        }
        update_node(rng, &node, &totals, u, work);
        state.at[0] = log(node.sigma2);
        state.at[1] = node.dim;
        FOR(j, d) {
            log_excess_tau[j] = log(fmax(node.tau[j] - 1, 1e-15));
            log_depth[j] = log(-node.shape[j] * node.log_u[j]);
        }
        copy(trace.at + sweep * state.rows, state.at, state.rows);
    }
    return 0;
}

/* The two gamma routines on their own, so that they can be checked against SciPy. */
KERNEL truncated_gammas(Random rng, double shape, double rate, Index side, RealsOut(n) log_draws,
                        RealsOut(1) log_integral) {
    FOR(i, log_draws.rows) log_draws.at[i] = log_truncated_gamma(rng, shape, rate, side);
    log_integral.at[0] = log_gamma_integral(shape, rate);
    return 0;
}
