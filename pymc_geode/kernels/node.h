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

/* Running sums over the axes of their squares, and of the logarithms of those: d + 1 of each. */
typedef struct {
    double *squares, *logs;
} Spectrum;

/* The noise variance of greatest likelihood when `dim` axes each take their own variance. */
INLINE double likeliest_noise(const Node *node, const Totals *totals, Spectrum below, Index dim) {
    double rest = totals->residual + below.squares[node->d] - below.squares[dim];
    return (2 * node->noise_scale + rest) / (totals->entries - totals->rows * dim);
}

/* One side of a jump: a dimension, with its noise variance, taus and shapes. */
typedef struct {
    Index dim;
    double sigma2, *tau, *shape;
    double rough; /* Laplace's approximation to `collapsed`, up to a constant. */
    double pull;  /* How fast the log posterior falls as the first tau rises. */
} Side;

static void weigh_side(Side *side, const Node *node, const Totals *totals, Spectrum below) {
    Index dim = side->dim;
    double n = totals->rows, log_noise = log(n * side->sigma2), prior = 0, pull = 0, delta = 1;
    LogSum normalisers = EMPTY_LOG_SUM;
    FOR(j, dim) {
        delta = fmin(delta * side->tau[j], MAX_DELTA), side->shape[j] = 1 + delta;
        double log_u = fmin(log_noise - (below.logs[j + 1] - below.logs[j]), 0);
        prior += side->shape[j] * log_u, pull -= delta * log_u + delta / (delta + 0.4);
        add_log(&normalisers, delta + 0.4 + 0.6 / side->shape[j]);
    }
    double free = totals->entries - n * dim;
    double profile = -0.5 * (n * (below.logs[dim] - dim * log(n)) +
                             free * log(likeliest_noise(node, totals, below, dim)));
    side->rough = profile + prior + log_total(normalisers) - 0.5 * dim * log(n / (4 * M_PI)) +
                  node->log_dim_prior[dim];
    side->pull = node->tau_rate + fmax(pull, 1);
}

/* Jumps over one axis or several. Real spectra are ragged, so single steps get stuck between their
 * peaks, and with few columns no axis can come or go unless sigma2 follows.
 *
 * sigma2 moves with its estimate. A tau is the larger the nearer it is to the last axis, so the taus
 * keep their distance from that end: going up adds some before the first, from close to their
 * conditional, and going down drops the first ones.
 *
 * Most proposals are hopeless, so each must first pass on its rough odds, and the exact test then
 * makes up for that (delayed acceptance, Christen and Fox 2005). `work` holds 4 d + 2 numbers. */
static void jump_dimension(Random rng, Node *node, const Totals *totals, double *work) {
    Index d = node->d;
    Spectrum below = {work, work + d + 1};
    below.squares[0] = below.logs[0] = 0;
    FOR(j, d) {
        below.squares[j + 1] = below.squares[j] + totals->squares[j];
        below.logs[j + 1] = below.logs[j] + log(totals->squares[j] + 1e-300);
    }
    Side now = {node->dim, node->sigma2, node->tau, node->shape, NAN};
    Side next = {.tau = work + 2 * d + 2, .shape = work + 3 * d + 2};
    double exact = NAN; /* Of `now`. */
    FOR(attempt, 2 + d / 14) {
        Index size = (Index)pow(4 + d / 4.0, uniform(rng)), up = uniform(rng) < 0.5;
        next.dim = now.dim + (up ? size : -size);
        Index low = smaller(now.dim, next.dim), high = low + size;
        if (low < 1 || high > d || totals->entries <= totals->rows * high || totals->rows <= 2)
            continue;
        if (isnan(now.rough)) weigh_side(&now, node, totals, below);
        next.sigma2 = now.sigma2 * likeliest_noise(node, totals, below, next.dim) /
                      likeliest_noise(node, totals, below, now.dim);
        copy(next.tau + (up ? size : 0), now.tau + (up ? 0 : size), low);
        if (up) FOR(j, size) next.tau[j] = 1 + random_standard_exponential(rng) / now.pull;
        weigh_side(&next, node, totals, below);

        /* The extra taus' prior, over their proposal from the smaller side. */
        double pull = up ? now.pull : next.pull, excess = sum(up ? next.tau : now.tau, size) - size;
        double extra = size * log(node->tau_rate / pull) + (pull - node->tau_rate) * excess;
        if (!up) extra = -extra;

        /* The rough odds are drawn towards even, so that their error refuses no good jump. */
        double rough = next.rough - now.rough + extra;
        rough = copysign(fmax(fabs(rough) - 2 - 0.1 * size, 0), rough);
        if (!accept(rng, rough)) continue;
        if (isnan(exact)) exact = collapsed(node, totals, now.dim, now.shape, now.sigma2);
        double proposed = collapsed(node, totals, next.dim, next.shape, next.sigma2);
        if (!accept(rng, proposed - exact + extra - rough)) continue;
        copy(now.tau, next.tau, next.dim), copy(now.shape, next.shape, next.dim);
        now = (Side){next.dim, next.sigma2, now.tau, now.shape, next.rough, next.pull};
        node->dim = now.dim, node->sigma2 = now.sigma2, exact = proposed;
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
