/* The spatial model's data and state, and the updates of one component. gp/space/model.py has the
 * model: there are as many components as outputs, and each, a weighted sum of a site's terms, is
 * an independent field.
 *
 * A site's terms are, in order: the regressors, with a constant first; an indicator of each cell;
 * the anchors, which are the first outputs; and the component's own output, or 0 for an anchor's. */
#include "field.h"

RECORD {
    Graph graph;
    Reals(n, q) regressors;
    Ints(n + 1) first_child SPLITS(links);
    Ints(links) children BELOW(taps); /* for each site, the places in `filters` that multiply it */
    Index taps, cells, anchors;
    Reals(n, parents) parent_share; /* the chance of taking each of the nearest neighbours' cell */
    Ints(gaps) gap_site BELOW(n);
    Ints(gaps) gap_output BELOW(d);
    Reals(p + 2) shape_mean;
    Reals(p + 2, p + 2) shape_root; /* of its normal prior's covariance */
    Reals(2, 3) spread_prior; /* means, then deviations */
} Survey;

/* The kinds of weight whose prior deviation, or spread, is learned. Others have a spread of 1. */
enum { OF_OTHER_OUTPUT, OF_OWN_OUTPUT, OF_MEAN, SPREADS };
#define LEAST_PRECISION 1e-6 /* Without it, identical outputs would have no posterior. */

RECORD {
    RealsOut(n, d) values; /* with the gaps filled */
    IntsOut(n) cell;
    RealsOut(d, p + 2) shape;
    RealsOut(d, q + cells + anchors + 1) weights;
    RealsOut(d, 3) log_spread;
    /* What follows from those, and is kept between calls. */
    RealsOut(d, n, m + 1) filters;
    RealsOut(d) log_det;
} State;

/* Where Metropolis steps on each component's shape are proposed. */
RECORD {
    Reals(d, p + 2) centre;
    Reals(d, p + 2, p + 2) root; /* lower triangular */
    Reals(d) stride, leaping; /* a walk's size, and the chance of a leap instead */
} Proposal;

typedef struct {
    Survey survey;
    State state;
    Index n, d, m, terms, means, groups; /* `means` terms precede the anchors */
    Lanes *table, *white;                /* (n, groups): one component's terms, and whitened */
    double *grams, *trial_gram, *system; /* (terms, terms) of `white`: each component's, and room */
    double *trial_filters, *cofactors, *square;
    double *systems;   /* (anchors, terms, terms): each one's H */
    double *residuals; /* (d, n): each component, whitened */
} Chain;

INLINE double *filters_of(const Chain *chain, Index r) {
    return chain->state.filters.at + r * chain->n * (chain->m + 1);
}

INLINE Index own_term(const Chain *chain, Index r) {
    return chain->means + smaller(r, chain->survey.anchors);
}

/* Component r's weight on an output. */
INLINE double weight_on(const Chain *chain, Index r, Index output) {
    if (output >= chain->survey.anchors && output != r) return 0;
    return chain->state.weights.at[r * chain->terms + own_term(chain, output)];
}

/* Which spread a term of component r has, or -1. */
INLINE int spread_of(const Chain *chain, Index r, Index term) {
    if (term == own_term(chain, r)) return OF_OWN_OUTPUT;
    if (term == 0 || term == chain->terms - 1) return -1;
    return term < chain->means ? OF_MEAN : OF_OTHER_OUTPUT;
}

static void load_terms(Chain *chain, Index r) {
    Index Q = chain->survey.regressors.columns, R = chain->survey.anchors;
    FOR(i, chain->n) {
        double *row = (double *)(chain->table + i * chain->groups);
        const double *values = chain->state.values.at + i * chain->d;
        copy(row, chain->survey.regressors.at + i * Q, Q);
        FOR(k, chain->survey.cells) row[Q + k] = chain->state.cell.at[i] == k;
        copy(row + chain->means, values, R);
        row[chain->terms - 1] = r < R ? 0 : values[r];
    }
}

/* The Gram matrix of the loaded terms, once whitened. */
static void find_gram(Chain *chain, const double *filters, double *gram) {
    Index width = chain->groups * LANES, T = chain->terms;
    whiten(&chain->survey.graph, filters, chain->table, chain->groups, chain->white);
    clear(chain->square, width * width);
    add_column_products(chain->square, 1, (double *)chain->white, chain->n, width);
    FOR(a, T) copy(gram + a * T, chain->square + a * width, T);
}

/* Solve for the anchors' weights W. Returns log |det W|, and sets `cofactors`, by term, so that
 * the determinant of all outputs' weights is proportional to their product with component r's. */
static double find_cofactors(Chain *chain, Index r) {
    Index R = chain->survey.anchors;
    double *w = chain->square, *column = chain->cofactors + chain->means, log_det = 0;
    clear(chain->cofactors, chain->terms);
    if (r >= R) return chain->cofactors[chain->terms - 1] = 1, 0;
    FOR(a, R) copy(w + a * R, chain->state.weights.at + a * chain->terms + chain->means, R);
    column[r] = 1;
    FOR(a, R) { /* Gauss-Jordan elimination, with row exchanges. */
        Index best = a;
        for (Index b = a + 1; b < R; b++)
            if (fabs(w[b * R + a]) > fabs(w[best * R + a])) best = b;
        FOR(k, R + 1) {
            double *one = k < R ? w + a * R + k : column + a, *two = k < R ? w + best * R + k : column + best;
            double held = *one;
            *one = *two, *two = held;
        }
        log_det += log(fabs(w[a * R + a]));
        FOR(b, R)
            if (b != a) {
                double times = w[b * R + a] / w[a * R + a];
                add_scaled(w + b * R, -times, w + a * R, R), column[b] -= times * column[a];
            }
    }
    FOR(a, R) column[a] /= w[a * R + a];
    return log_det;
}

INLINE double prior_precision(const Chain *chain, Index r, Index term) {
    int spread = spread_of(chain, r, term);
    if (spread < 0) return 1;
    return exp(-2 * chain->state.log_spread.at[r * SPREADS + spread]) + LEAST_PRECISION;
}

/* H: the Gram matrix plus the prior precision of component r's weights. */
static void find_system(const Chain *chain, Index r, const double *gram, double *system) {
    copy(system, gram, chain->terms * chain->terms);
    FOR(a, chain->terms) system[a * chain->terms + a] += prior_precision(chain, r, a);
}

/* Squared, and in units of a covariance's lower triangular root. */
static double distance_from(const double *shape, const double *centre, const double *root, Index S) {
    double offset[MAX_DIMENSIONS + 2];
    FOR(s, S) offset[s] = shape[s] - centre[s];
    solve_lower(root, offset, S);
    return dot(offset, offset, S);
}

/* The log posterior of a shape, with the component's weights v integrated out. Their density is
 * |c'v|^n exp(-v'Hv / 2), for the cofactors c, and its integral |H|^-1/2 (c'H^-1 c)^(n / 2).
 * Leaves the factor of H in `system`, and the cofactors, solved by it, in `solved`. */
static double shape_logp(Chain *chain, Index r, const double *shape, const double *gram,
                         double log_det, double *solved) {
    Index T = chain->terms, S = chain->state.shape.columns;
    find_system(chain, r, gram, chain->system);
    if (!isfinite(log_det) || cholesky(chain->system, T)) return -INFINITY;
    copy(solved, chain->cofactors, T);
    solve_lower(chain->system, solved, T);
    double logp = log_det + 0.5 * (chain->n * log(dot(solved, solved, T)) - log_determinant(chain->system, T));
    logp -= 0.5 * distance_from(shape, chain->survey.shape_mean.at, chain->survey.shape_root.at, S);
    return isnan(logp) ? -INFINITY : logp;
}

enum { PROPOSAL_DOF = 4 };

/* The log density, up to a constant, of the Student's t around a proposal's centre. */
static double leap_logp(const double *shape, const double *centre, const double *root, Index S) {
    return -0.5 * (PROPOSAL_DOF + S) * log1p(distance_from(shape, centre, root, S) / PROPOSAL_DOF);
}

/* One Metropolis step on a shape: a walk from where it is, or a leap that ignores that. Returns
 * whether it was taken. The component's terms and cofactors must be loaded. */
static int move_shape(Chain *chain, Random rng, const Proposal *proposal, Index r, int leap, double *solved) {
    Index S = chain->state.shape.columns, T = chain->terms;
    double *shape = chain->state.shape.at + r * S, *gram = chain->grams + r * T * T;
    const double *centre = proposal->centre.at + r * S, *root = proposal->root.at + r * S * S;
    double trial[MAX_DIMENSIONS + 2], noise[MAX_DIMENSIONS + 2];
    double size = leap ? sqrt(PROPOSAL_DOF / random_chisquare(rng, PROPOSAL_DOF)) : proposal->stride.at[r];
    FOR(s, S) {
        noise[s] = random_standard_normal(rng);
        trial[s] = (leap ? centre : shape)[s] + size * dot(root + s * S, noise, s + 1);
    }
    double log_det = find_filters(&chain->survey.graph, trial, chain->trial_filters);
    find_gram(chain, chain->trial_filters, chain->trial_gram);
    double log_ratio = shape_logp(chain, r, trial, chain->trial_gram, log_det, solved) -
                       shape_logp(chain, r, shape, gram, chain->state.log_det.at[r], solved);
    if (leap) log_ratio += leap_logp(shape, centre, root, S) - leap_logp(trial, centre, root, S);
    if (!accept(rng, log_ratio)) return 0;
    copy(shape, trial, S), copy(gram, chain->trial_gram, T * T);
    copy(filters_of(chain, r), chain->trial_filters, chain->n * (chain->m + 1));
    chain->state.log_det.at[r] = log_det;
    return 1;
}

/* An exact draw of a component's weights (Waggoner and Zha 2003). Where H is the identity, they
 * are standard normal, except along the cofactors, where their square is chi-squared. */
static void draw_weights(Chain *chain, Random rng, Index r, double *solved) {
    Index T = chain->terms;
    const double *shape = chain->state.shape.at + r * chain->state.shape.columns;
    if (isinf(shape_logp(chain, r, shape, chain->grams + r * T * T, chain->state.log_det.at[r], solved)))
        return;
    double *weights = chain->state.weights.at + r * T, length = sqrt(dot(solved, solved, T));
    FOR(a, T) weights[a] = random_standard_normal(rng);
    double along = sqrt(random_chisquare(rng, chain->n + 1)) - dot(weights, solved, T) / length;
    add_scaled(weights, along / length, solved, T);
    solve_upper(chain->system, weights, T);
}

/* Turn each pair of the anchors' components into each other, by an exact draw of the angle. Fields
 * that are alike can turn freely, which draws of one component's weights do only by small steps.
 * Each is first scaled by its filters' usual size, so that what turns has equal variance. */
static void turn_pairs(Chain *chain, Random rng, double *room) {
    Index R = chain->survey.anchors, T = chain->terms;
    FOR(r, R) {
        find_system(chain, r, chain->grams + r * T * T, chain->systems + r * T * T);
        mirror(chain->systems + r * T * T, T);
    }
    FOR(r, R)
        FOR(s, r) {
            double *u = chain->state.weights.at + r * T, *v = chain->state.weights.at + s * T;
            double ratio = exp((chain->state.log_det.at[s] - chain->state.log_det.at[r]) / chain->n);
            double uu = 0, uv = 0, vv = 0; /* Under r's H, less s's in the same scale. */
            FOR(a, T) {
                const double *ours = chain->systems + (r * T + a) * T, *theirs = chain->systems + (s * T + a) * T;
                FOR(b, T) room[b] = ours[b] - theirs[b] / square(ratio);
                double on_u = dot(room, u, T), on_v = ratio * dot(room, v, T);
                uu += u[a] * on_u, uv += u[a] * on_v, vv += ratio * v[a] * on_v;
            }
            /* The log density is cosine cos 2t + sine sin 2t. */
            double cosine = (vv - uu) / 4, sine = -uv / 2;
            double angle = random_vonmises(rng, atan2(sine, cosine), hypot(sine, cosine)) / 2;
            if (!isfinite(angle)) continue;
            double along = cos(angle), across = sin(angle);
            FOR(a, T) {
                double old = u[a];
                u[a] = along * old + across * ratio * v[a], v[a] = along * v[a] - across * old / ratio;
            }
        }
}

/* Metropolis steps on each of a component's spreads, with its weights integrated out likewise. */
static void move_spreads(Chain *chain, Random rng, Index r, double *solved) {
    Index T = chain->terms;
    const double *prior = chain->survey.spread_prior.at, *gram = chain->grams + r * T * T;
    const double *shape = chain->state.shape.at + r * chain->state.shape.columns;
    double *spreads = chain->state.log_spread.at + r * SPREADS, logp = -INFINITY;
    FOR(step, SPREADS + 2) { /* The first scores them as they stand. */
        Index kind = (step + SPREADS - 1) % SPREADS;
        double old = spreads[kind];
        if (step) spreads[kind] += (kind == OF_OTHER_OUTPUT ? 0.8 : 1.6) * random_standard_normal(rng);
        double proposed = shape_logp(chain, r, shape, gram, 0, solved);
        FOR(a, T) proposed += 0.5 * log(prior_precision(chain, r, a));
        FOR(k, SPREADS) proposed -= 0.5 * square((spreads[k] - prior[k]) / prior[SPREADS + k]);
        if (!step || accept(rng, proposed - logp))
            logp = proposed;
        else
            spreads[kind] = old;
    }
}
