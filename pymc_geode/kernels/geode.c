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

/* The rough cost in nanoseconds of drawing every row's gaps and weight once. */
KERNEL completion_cost(Statistics rows, RealsOut() cost) {
    FOR(i, rows.n) {
        Row row = row_at(&rows, i);
        cost.at[0] += row.tail ? 40 + row.d : 0;
        if (row.r)
            cost.at[0] += 8 * (row.r + row.d) +
                          row.r * row.d * (needs_collapsing(&row) ? 1 + row.r / 25.0 : 0.3);
    }
    return 0;
}

/* What is drawn for each row that is not pooled, and kept between calls. */
RECORD {
    RealsOut(n, d) scores;
    RealsOut(n) residual, weight;
} Completed;

/* Draw a row's gaps and return its weight, which was `weight`. With `afresh`, from their joint
 * conditional. `latent` is room for d numbers. */
INLINE double redraw_row(Random rng, Conditional *c, const Row *row, const double *u, double sigma2,
                         int afresh, double weight, double *scores, double *residual,
                         double *latent) {
    if (afresh || needs_collapsing(row)) {
        condition(c, row, u);
        weight = draw_weight(rng, row->tail, row->count, c->quadratic / sigma2);
        if (!afresh && !row->r) return weight;
        complete(c, row, rng, sigma2 / weight, scores);
        *residual = completed_residual(row, scores, dot(c->v, c->v, row->r));
        return weight;
    }
    draw_latent(rng, scores, u, row->d, sigma2 / weight, latent);
    double extra = complete_given_latent(rng, row, latent, sqrt(sigma2 / weight), scores);
    double quadratic = *residual = completed_residual(row, scores, extra);
    if (!row->tail) return 1;
    FOR(j, row->d) quadratic += u[j] * square(scores[j]);
    return draw_weight(rng, row->tail, row->count + row->r, fmax(quadratic, 0) / sigma2);
}

/* The rows that have weights, apart from those that are normal. */
typedef struct {
    Totals totals;
    double half_nu, pull; /* The sums of nu / 2, and of nu w / 2. */
    double factor;        /* Each stored weight is still to be multiplied by this. */
} Weighted;

/* Multiply sigma2 and every weight by one factor, which changes no weighted row's covariance. With
 * many columns each weight is nearly fixed given sigma2, and the two would otherwise crawl. */
static void rescale_weights(Random rng, Node *node, Weighted *heavy, const Totals *normal,
                            const double *u) {
    double factor = random_standard_gamma(rng, heavy->half_nu) / heavy->pull;
    double shape = node->noise_shape + normal->entries / 2;
    double scale = node->noise_scale + (normal->residual + dot(u, normal->squares, node->d)) / 2;
    if (!accept(rng, scale / node->sigma2 * (1 - 1 / factor) - shape * log(factor))) return;
    node->sigma2 *= factor, heavy->pull *= factor, heavy->factor *= factor;
    heavy->totals.residual *= factor;
    FOR(j, node->d) heavy->totals.squares[j] *= factor;
}

/* Add row i's squares to the totals of its kind, or with `sign` -1 take them out. */
INLINE void tally(Totals *normal, Weighted *heavy, const Row *row, const Completed *completed,
                  Index i, double sign) {
    double weight = sign * (row->tail ? completed->weight.at[i] * heavy->factor : 1);
    Totals *totals = row->tail ? &heavy->totals : normal;
    totals->rows += sign, totals->entries += sign * (row->count + row->r);
    add_squares(totals, completed->scores.at + i * row->d, row->d, completed->residual.at[i], weight);
    if (row->tail) heavy->half_nu += sign * 0.5 / row->tail, heavy->pull += weight * 0.5 / row->tail;
}

/* sigma2 ~ InvGamma(noise_shape, noise_scale), and tau - 1 ~ Exponential(tau_rate). */
RECORD {
    double noise_shape, noise_scale, tau_rate;
    Reals(d + 1) log_dim_prior;
} GeodePrior;

/* The Totals of the normal rows that have no gaps. */
RECORD {
    double rows, entries, residual;
    Reals(d) squares;
} Pooled;

/* Run a sweep per row of `trace`, which receives the state after each.
 *
 * state: log sigma2, the dimension, log(tau - 1) (d), and log(-(delta + 1) log u) (d).
 * rows: those that are not pooled. Each sweep redraws the gaps and weights of a `share` of them, in
 * turn from a random start; `fresh` draws them all anew first. */
KERNEL geode_sweeps(Random rng, GeodePrior prior, Pooled pooled, Statistics rows, double share,
                    Index fresh, Completed completed, RealsOut(2 + 2 * d) state,
                    RealsOut(sweeps, 2 + 2 * d) trace) {
    Index d = rows.d;
    REQUIRE_REDUCED(rows);
    REQUIRE(state.at[1] >= 0 && state.at[1] <= d, "intrinsic_dim must lie between 0 and %d.", (int)d);
    FOR(j, state.rows)
        REQUIRE(state.at[j] < INFINITY, "The starting point lies outside the prior's support.");
    SCRATCH;
    double *memory = NEW(double, 13 * d + 2);
    Conditional c = {0};
    if (rows.n) c = new_conditional(scratch, d, rows.h > 0);
    if (scratch->failed) return NO_MEMORY;
    double *ones = memory + 3 * d, *u = memory + 4 * d, *latent = memory + 5 * d,
           *work = memory + 9 * d;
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
    Totals normal = {0, 0, 0, memory + 7 * d};
    Weighted heavy = {{0, 0, 0, memory + 8 * d}, 0, 0, 1};
    Index each = smaller(rows.n, (Index)ceil(share * rows.n)), next = 0;
    if (each < rows.n) next = (Index)(uniform(rng) * rows.n);
    FOR(sweep, trace.rows) {
        /* The totals are summed anew when every row is visited, and otherwise amended. */
        int afresh = fresh && !sweep, anew = !sweep || each == rows.n;
        if (anew) {
            normal = (Totals){pooled.rows, pooled.entries, pooled.residual, normal.squares};
            heavy = (Weighted){{0, 0, 0, heavy.totals.squares}, 0, 0, heavy.factor};
            copy(normal.squares, pooled.squares.at, d), clear(heavy.totals.squares, d);
        }
        FOR(visit, anew ? rows.n : each) {
            Index i = next + visit - (next + visit < rows.n ? 0 : rows.n);
            Row row = row_at(&rows, i);
            if (!anew) tally(&normal, &heavy, &row, &completed, i, -1);
            if (afresh || visit < each) {
                double *weight = completed.weight.at + i, factor = row.tail ? heavy.factor : 1;
                *weight = redraw_row(rng, &c, &row, u, node.sigma2, afresh, *weight * factor,
                                     completed.scores.at + i * d, completed.residual.at + i, latent) /
                          factor;
            }
            tally(&normal, &heavy, &row, &completed, i, 1);
        }
        if (rows.n) next = (next + each) % rows.n;
        if (heavy.totals.rows) rescale_weights(rng, &node, &heavy, &normal, u);
        Totals totals = {normal.rows + heavy.totals.rows, normal.entries + heavy.totals.entries,
                         normal.residual + heavy.totals.residual, memory + 6 * d};
        FOR(j, d) totals.squares[j] = fmax(normal.squares[j] + heavy.totals.squares[j], 0);
        update_node(rng, &node, &totals, u, work);
        state.at[0] = log(node.sigma2);
        state.at[1] = node.dim;
        FOR(j, d) {
            log_excess_tau[j] = log(fmax(node.tau[j] - 1, 1e-15));
            log_depth[j] = log(-node.shape[j] * node.log_u[j]);
        }
        copy(trace.at + sweep * state.rows, state.at, state.rows);
    }
    FOR(i, rows.n)
        if (rows.nu.at[i] < INFINITY) completed.weight.at[i] *= heavy.factor;
    return 0;
}

/* The two gamma routines on their own, so that they can be checked against SciPy. */
KERNEL truncated_gammas(Random rng, double shape, double rate, Index side, RealsOut(n) log_draws,
                        RealsOut(1) log_integral) {
    FOR(i, log_draws.rows) log_draws.at[i] = log_truncated_gamma(rng, shape, rate, side);
    log_integral.at[0] = log_gamma_integral(shape, rate);
    return 0;
}
