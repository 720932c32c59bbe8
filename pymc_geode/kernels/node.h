/* The Gibbs update of one GEODE, given its rows. A mixture runs it at every node. */
#include "gamma.h"
#include "row.h"

#define MAX_DELTA 1e250

/* All that complete rows say about a node. `squares` (d) sums each axis's squared scores. */
typedef struct {
    double rows, entries, residual, *squares;
} Totals;

/* u_j ~ Gamma(shape_j, rate_j) on (0, 1), and sigma2 ~ InvGamma(noise_shape, noise_scale).
 * With `tau`, shape_j is 1 + tau_1 ... tau_j, rate_j is 1, and both tau and shape are updated.
 * size_j axes share u_j; with `tau` that is always 1. */
typedef struct {
    Index d, dim;
    double sigma2, *log_u;
    double *shape, *tau;
    const double *size, *rate, *log_dim_prior;
    double noise_shape, noise_scale, tau_rate;
} Node;

/* The squared distance from the axes of a row completed with hidden coordinates of squared length
 * `extra`, which give it these `scores`. */
INLINE double completed_residual(const Row *row, const double *scores, double extra) {
    if (!row->r) return row->residual;
    double moved = dot(row->scores, row->scores, row->d) - dot(scores, scores, row->d);
    return fmax(row->residual + extra + moved, fmin(row->residual, 0));
}

/* Add a completed row's squares, times a weight. */
INLINE void add_squares(Totals *totals, const double *scores, Index d, double residual,
                        double weight) {
    double *squares = totals->squares;
#pragma omp simd
    for (Index j = 0; j < d; j++) squares[j] += weight * scores[j] * scores[j];
    totals->residual += weight * residual;
}

/* Add a completed row of weight 1. */
INLINE void add_row(Totals *totals, const Row *row, const double *scores, double extra) {
    if (row->count == 0) return;
    totals->rows += 1, totals->entries += row->count + row->r;
    add_squares(totals, scores, row->d, completed_residual(row, scores, extra), 1);
}

/* u as the likelihood sees it: 1 past the node's dimension. */
static void effective_u(const Node *node, double *u) {
    FOR(j, node->d) u[j] = j < node->dim ? exp(node->log_u[j]) : 1;
}

INLINE double shape_after(const Node *node, Index j, double tau) {
    return 1 + fmin(tau * (j ? node->shape[j - 1] - 1 : 1), MAX_DELTA);
}

/* What a used axis adds to the log likelihood, with u_j integrated out. */
static double used_axis(const Node *node, const Totals *totals, Index j, double shape,
                        double sigma2) {
    double rate = node->rate[j];
    return log_gamma_integral(shape + node->size[j] * totals->rows / 2,
                              rate + totals->squares[j] / (2 * sigma2)) -
           log_gamma_integral(shape, rate);
}

/* Metropolis steps of one axis up or down, with every u and the unused taus integrated out.
 * A new axis's tau comes from its prior or, as real axes need, from close to 1. */
static void move_dimension(Random rng, Node *node, const Totals *totals) {
    const double close = 3;
    FOR(attempt, 2 + node->d / 32) {
        int up = uniform(rng) < 0.5;
        Index j = up ? node->dim : node->dim - 1;
        if (j < 0 || j >= node->d) continue;
        double gain = node->log_dim_prior[j + 1] - node->log_dim_prior[j];
        if (node->tau) {
            if (up) {
                node->tau[j] = 1 + random_standard_exponential(rng) /
                                       (uniform(rng) < 0.5 ? close : node->tau_rate);
                node->shape[j] = shape_after(node, j, node->tau[j]);
            }
            gain -= log(0.5 + 0.5 * close / node->tau_rate *
                                  exp((node->tau_rate - close) * (node->tau[j] - 1)));
        }
        gain += used_axis(node, totals, j, node->shape[j], node->sigma2) +
                totals->squares[j] / (2 * node->sigma2);
        if (accept(rng, up ? gain : -gain)) node->dim += up ? 1 : -1;
    }
}

/* The log posterior of a dimension and log sigma2, given the shapes, with u integrated out. */
static double collapsed(const Node *node, const Totals *totals, Index dim, const double *shape,
                        double sigma2) {
    double rest = totals->residual + sum(totals->squares + dim, node->d - dim);
    double logp = node->log_dim_prior[dim] -
                  (node->noise_shape + totals->entries / 2) * log(sigma2) -
                  (node->noise_scale + rest / 2) / sigma2;
    FOR(j, dim) logp += used_axis(node, totals, j, shape[j], sigma2);
    return logp;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The log prior of the deltas in shape[first:last], on the log scale. */
static double delta_prior(const Node *node, const double *shape, Index first, Index last) {
    double below = first ? shape[first - 1] - 1 : 1, logp = log((shape[last - 1] - 1) / below);
    for (Index j = first; j < last; below = shape[j++] - 1)
        logp -= node->tau_rate * ((shape[j] - 1) / below - 1);
    return logp + (last - first) * log(node->tau_rate);
}

/* Shapes for dimension `to`: the deltas just below the last one gain or lose members at random,
 * which keeps their profile. Returns the log ratio of priors and proposals. */
static double respace(Random rng, const Node *node, Index first, Index to, double *shape) {
    Index from = node->dim, filled = first;
    double bottom = first ? node->shape[first - 1] - 1 : 1;
    double range = log((node->shape[from - 1] - 1) / bottom);
    copy(shape, node->shape, from);
    if (to > from) {
        for (Index j = from; j < to; j++) shape[j] = 1 + bottom * exp(range * uniform(rng));
        qsort(shape + first, to - first, sizeof(double), ascending);
    } else
        for (Index j = first; j < from; j++)
            if (j == from - 1 || uniform(rng) * (from - 1 - j) < to - 1 - filled)
                shape[filled++] = shape[j];
    return (to - from) * log(range) + lgamma(from - first) - lgamma(to - first) +
           delta_prior(node, shape, first, to) - delta_prior(node, node->shape, first, from);
}

/* Jumps over several axes, taking sigma2 along. Real spectra are ragged, and single steps get
 * stuck between their peaks. A jump must pass a cheap approximation first (delayed acceptance). */
static void jump_dimension(Random rng, Node *node, const Totals *totals, double *shape) {
    double n = totals->rows, price = 0.5 * log(n) + 0.5;
    FOR(attempt, 1 + node->d / 48) {
        Index size = 2 + (Index)(uniform(rng) * (2 + node->d / 6.0)), from = node->dim;
        Index to = from + (uniform(rng) < 0.5 ? size : -size), low = smaller(from, to);
        if (low < 1 || to > node->d || !(totals->entries > n * (low + size) && n > 2)) continue;
        double free_low = totals->entries - n * low, free_high = free_low - n * size;
        double rest = 2 * node->noise_scale + totals->residual +
                      sum(totals->squares + low + size, node->d - low - size);
        double noise_high = rest / free_high,
               noise_low = (rest + sum(totals->squares + low, size)) / free_low;
        LogSum variances = EMPTY_LOG_SUM;
        FOR(j, size) add_log(&variances, totals->squares[low + j] / (n * noise_low) + 1e-3);
        double rough = -0.5 * (n * log_total(variances) + free_high * log(noise_high / noise_low)) -
                       price * size + node->log_dim_prior[low + size] - node->log_dim_prior[low];
        double sigma2 =
            node->sigma2 * (to > from ? noise_high / noise_low : noise_low / noise_high);
        Index first = larger(0, low - size - 8);
        if (first) /* Less noise lowers every u, which their prior resists. */
            rough +=
                (sum(node->shape, first) + (low - first) * node->shape[first - 1] - 0.3 * low) *
                log(noise_high / noise_low);
        if (to < from) rough = -rough;
        double spacing = respace(rng, node, first, to, shape);
        rough = copysign(fmax(fabs(rough + spacing) - 4 - 0.5 * size, 0), rough + spacing);
        if (!accept(rng, rough)) continue;
        double exact = collapsed(node, totals, to, shape, sigma2) -
                       collapsed(node, totals, from, node->shape, node->sigma2);
        if (!accept(rng, exact + spacing - rough)) continue;
        node->dim = to, node->sigma2 = sigma2;
        for (Index j = first; j < to; j++) {
            node->shape[j] = shape[j];
            node->tau[j] = (shape[j] - 1) / (j ? shape[j - 1] - 1 : 1);
        }
    }
}

/* Each used tau_j in turn. Its conditional is a gamma on (1, inf) times a slowly varying ratio
 * of normalisers, so that gamma makes an independence proposal that is nearly always accepted.
 * `work` holds 3 d numbers. */
static void update_tau(Random rng, Node *node, double *work) {
    Index p = node->dim;
    double *delta = work, *norm = work + p, *next = work + 2 * p;
    const double *log_u = node->log_u;
    FOR(k, p) delta[k] = node->shape[k] - 1, norm[k] = unit_rate_normaliser(node->shape[k]);
    FOR(j, p) {
        double old = node->tau[j], shrink = 1 / old, power = 0, rate = node->tau_rate;
#pragma omp simd reduction(+ : power, rate)
        for (Index k = j; k < p; k++) {
            double others = delta[k] * shrink;
            power += others / (others + 0.4);
            rate -= others * log_u[k];
        }
        double proposed = exp(log_truncated_gamma(rng, power + 1, rate, ABOVE_ONE));
        double step = proposed * shrink, discount = pow(step, -power / (p - j)), ratio = 1;
#pragma omp simd reduction(* : ratio)
        for (Index k = j; k < p; k++) {
            next[k] = unit_rate_normaliser(1 + delta[k] * step);
            ratio *= discount * next[k] / norm[k];
        }
        if (!(proposed > 1 && uniform(rng) < ratio)) continue;
        node->tau[j] = proposed;
        for (Index k = j; k < p; k++) delta[k] *= step, norm[k] = next[k];
    }
    FOR(j, node->d) {
        if (j >= p) node->tau[j] = 1 + random_standard_exponential(rng) / node->tau_rate;
        node->shape[j] = shape_after(node, j, node->tau[j]);
    }
}

/* Redraw sigma2 with the total variance sigma2 / u_j of each used axis held still. When those axes
 * are most of the columns, sigma2 can hardly move given u. */
static void update_noise_alone(Random rng, Node *node, const Totals *totals, double *u) {
    Index p = node->dim;
    double on_axes = totals->rows * sum(node->size, p);
    double shape = node->noise_shape + (totals->entries - on_axes) / 2 - sum(node->shape, p);
    if (shape < 1 || 8 * on_axes < totals->entries) return;
    double rest = totals->residual + sum(totals->squares + p, node->d - p);
    double step = (node->noise_scale + rest / 2) / random_standard_gamma(rng, shape) / node->sigma2;
    double log_step = log(step);
    FOR(j, p)
        if (node->log_u[j] + log_step >= 0) return;
    if (!accept(rng, (1 - step) * dot(node->rate, u, p))) return;
    node->sigma2 *= step;
    FOR(j, p) node->log_u[j] += log_step, u[j] *= step;
}

/* One sweep. Leaves the new effective u in `u`. */
static void update_node(Random rng, Node *node, const Totals *totals, double *u, double *work) {
    if (node->tau) jump_dimension(rng, node, totals, work);
    move_dimension(rng, node, totals);
    FOR(j, node->dim)
        node->log_u[j] =
            log_truncated_gamma(rng, node->shape[j] + node->size[j] * totals->rows / 2,
                                node->rate[j] + totals->squares[j] / (2 * node->sigma2), BELOW_ONE);
    effective_u(node, u);
    double quadratic = totals->residual + dot(u, totals->squares, node->d);
    node->sigma2 = (node->noise_scale + quadratic / 2) /
                   random_standard_gamma(rng, node->noise_shape + totals->entries / 2);
    update_noise_alone(rng, node, totals, u);
    if (node->tau) update_tau(rng, node, work);
    for (Index j = node->dim; j < node->d; j++)
        node->log_u[j] = log_truncated_gamma(rng, node->shape[j], node->rate[j], BELOW_ONE);
}
