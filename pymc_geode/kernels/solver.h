/* The two solvers behind one interface, and the levels that join the pieces. */
#include "dense.h"
#include "state_space.h"

typedef struct {
    const Covariance *c;
    Run run;
    Blocks blocks;
} Solver;
enum { SUMS, GRADIENT, SMOOTH };

static Solver new_solver(Scratch *scratch, const Covariance *c, Index longest, Index columns,
                         int task) {
    Solver solver = {c};
    if (is_dense(c))
        solver.blocks = new_blocks(scratch, longest, columns, task == GRADIENT, task == SMOOTH);
    else
        solver.run = new_run(scratch, c, longest, task == SMOOTH ? 0 : columns, task != SUMS);
    return solver;
}

static int is_valid(const Covariance *c) {
    int valid = 1;
    FOR(i, c->kernels.rows * PARAMETERS)
        valid &= c->kernels.at[i] >= 0 && isfinite(c->kernels.at[i]);
    FOR(i, 3 * n_shared(c)) valid &= c->weights.at[i] >= 0 && isfinite(c->weights.at[i]);
    return valid;
}

/* For the piece's first `stop` inputs, for each stop, 1 + 2 R sums: the log density with all levels
 * at zero, then 1'P1 and 1'Py for each shared column y and its precision P. */
static void prefix_sums(Solver *solver, Reals data, double rest, Piece piece, const Index *stops,
                        Index n_stops, double *sums) {
    Index stride = 1 + 2 * n_shared(solver->c);
    clear(sums, n_stops * stride);
    if (!is_dense(solver->c)) {
        Run run = solver->run;
        run.tape = NULL;
        state_space_sums(&run, solver->c, data, rest, piece, stops, n_stops, sums);
    } else if (dense_sums(&solver->blocks, solver->c, data, rest, piece, stops, n_stops, sums))
        FOR(stop, n_stops) sums[stop * stride] = -INFINITY;
}

/* What one piece's independent levels add to its log density. */
static double independent_levels(const Covariance *c, const double *sums, double variance) {
    Index R = n_shared(c);
    LogSum log_det = EMPTY_LOG_SUM;
    double explained = 0;
    FOR(r, R) {
        double prior = variance * weight_of(c, LEVEL_WEIGHT, r), ratio = 1 + prior * sums[1 + r];
        add_log(&log_det, ratio);
        explained += square(sums[1 + R + r]) * prior / ratio;
    }
    return 0.5 * (explained - log_total(log_det));
}

/* The levels' posterior, (K, R) each, and the gradients that pass through their prior. */
typedef struct {
    double *mean, *sd, *by_level, *by_weight;
} Levels;

/* The log density of K pieces from their sums. `level` is the levels' (K, K) covariance, or one
 * variance if they are independent. With A = diag(1'P1), all goes through I + A^1/2 level A^1/2,
 * so `level` may be singular. `work` holds K (K + 2) numbers. */
static double join_pieces(const Covariance *c, const double *sums, Index K, Reals level,
                          double *work, const Levels *out) {
    Index R = n_shared(c), stride = 1 + 2 * R, joint = level.rows;
    double logp = 0, *root = work, *solved = work + joint, *system = work + 2 * joint;
    FOR(k, K) logp += sums[k * stride];
    if (!isfinite(logp) || !(joint == 1 || joint == K)) return -INFINITY;
    for (Index first = 0; first < K; first += joint)
        FOR(r, R) {
            const double *own = sums + first * stride + 1 + r;
            double weight = weight_of(c, LEVEL_WEIGHT, r);
            FOR(k, joint) {
                root[k] = sqrt(own[k * stride]), solved[k] = own[k * stride + R] / root[k];
                FOR(l, k + 1)
                    system[k * joint + l] =
                        (k == l) + weight * root[k] * level.at[k * joint + l] * root[l];
            }
            if (cholesky(system, joint)) return -INFINITY;
            logp += 0.5 * (dot(solved, solved, joint) - log_determinant(system, joint));
            solve_lower(system, solved, joint);
            logp -= 0.5 * dot(solved, solved, joint);
            if (!out) continue;
            solve_upper(system, solved, joint);
            if (joint > 1)
                invert(system, joint);
            else
                *system = 1 / square(*system);
            FOR(k, joint) {
                out->mean[(first + k) * R + r] =
                    (own[k * stride + R] / root[k] - solved[k]) / root[k];
                out->sd[(first + k) * R + r] = sqrt(fmax(1 - system[k * joint + k], 0)) / root[k];
                FOR(l, joint) {
                    double slope =
                        0.5 * root[k] * (solved[k] * solved[l] - system[k * joint + l]) * root[l];
                    out->by_level[k * joint + l] += weight * slope;
                    out->by_weight[r] += slope * level.at[k * joint + l];
                }
            }
        }
    return isfinite(logp) ? logp : -INFINITY;
}
