/* The piecewise multi-output GP: its marginal likelihood, draws and conditionals. `data` is
 * rotated as covariance.h describes. */
#include "solver.h"

#define LEVELS_NEEDED "The levels' covariance needs a row for each piece."

static void sum_pieces(Solver *solver, Pieces pieces, Reals data, double rest, double *sums) {
    Index stride = 1 + 2 * n_shared(solver->c);
    FOR(k, pieces.count)
        prefix_sums(solver, data, rest, pieces.at[k], &pieces.at[k].n, 1, sums + k * stride);
}

/* The log marginal likelihood and its gradient; -inf and zeros where it cannot be computed.
 * `solved` is minus the gradient in the data.
 *
 * Through the blocks, the gradient is that of the density given the levels, averaged over their
 * posterior: so each piece runs once more, on y - mean and on sd times ones. */
KERNEL marginal_likelihood(Covariance c, Ints(n) labels, Reals(k, k) level, Reals(n, d) data,
                           double rest, RealsOut() logp, RealsOut(regimes, 6) by_kernel,
                           RealsOut(3, r) by_weight, RealsOut(locals, local_n, local_n) by_local,
                           RealsOut(shareds, shared_n, shared_n) by_shared, RealsOut(k, k) by_level,
                           RealsOut(n, d) solved) {
    CHECK_COVARIANCE(c, data.columns);
    *logp.at = -INFINITY;
    if (!is_valid(&c)) return 0;
    SCRATCH;
    Pieces pieces = find_pieces(scratch, c.order, labels.at, c.kernels.rows);
    if (scratch->failed) return NO_MEMORY;
    REQUIRE(level.rows == 1 || level.rows == pieces.count, LEVELS_NEEDED);
    Index K = pieces.count, R = n_shared(&c);
    Solver solver = new_solver(scratch, &c, pieces.longest, data.columns, GRADIENT);
    double *sums = NEW(double, K * (1 + 2 * R)), *work = NEW(double, level.rows *(level.rows + 2));
    Levels levels = {NEW(double, K *R), NEW(double, K *R), by_level.at, by_weight.at};
    if (scratch->failed) return NO_MEMORY;
    sum_pieces(&solver, pieces, data, rest, sums);
    if (isinf(*logp.at = join_pieces(&c, sums, K, level, work, &levels))) return 0;
    Gradient g = {by_kernel.at, by_weight.at, by_local.at, by_shared.at, solved.at};
    FOR(k, K) {
        const double *mean = levels.mean + k * R, *sd = levels.sd + k * R;
        if (is_dense(&c))
            dense_gradient(&solver.blocks, &c, data, rest, pieces.at[k], mean, sd, &g);
        else
            state_space_gradient(&solver.run, &c, data, rest, pieces.at[k], mean, sd, &g);
    }
    return 0;
}

/* sums (pieces, 1 + 2 R), as prefix_sums gives them. */
KERNEL piece_sums(Covariance c, Ints(n) labels, Reals(n, d) data, double rest, Index count,
                  RealsOut(count, 2 * r + 1) sums) {
    CHECK_COVARIANCE(c, data.columns);
    SCRATCH;
    Pieces pieces = find_pieces(scratch, c.order, labels.at, c.kernels.rows);
    if (scratch->failed) return NO_MEMORY;
    REQUIRE(pieces.count == count, "The labels name another number of pieces.");
    Solver solver = new_solver(scratch, &c, pieces.longest, data.columns, SUMS);
    if (scratch->failed) return NO_MEMORY;
    sum_pieces(&solver, pieces, data, rest, sums.at);
    return 0;
}

/* The log marginal likelihood from the pieces' sums. */
KERNEL joined_pieces(Reals(3, r) weights, Reals(count, 2 * r + 1) sums, Reals(k, k) level,
                     RealsOut() logp) {
    Covariance c = {0};
    c.weights = weights;
    SCRATCH;
    double *work = NEW(double, level.rows *(level.rows + 2));
    if (scratch->failed) return NO_MEMORY;
    *logp.at = join_pieces(&c, sums.at, sums.rows, level, work, NULL);
    return 0;
}

/* From standard normals, a draw of every column without its levels, and of the levels at each
 * input (N, R). NaN where a covariance is not positive definite. */
KERNEL simulate(Covariance c, Ints(n) labels, Reals(k, k) level, Reals(n, d) noise,
                Reals(most, r) level_noise, RealsOut(n, d) draws, RealsOut(n, r) levels) {
    CHECK_COVARIANCE(c, noise.columns);
    Index R = n_shared(&c), joint = level.rows;
    SCRATCH;
    Pieces pieces = find_pieces(scratch, c.order, labels.at, c.kernels.rows);
    if (scratch->failed) return NO_MEMORY;
    REQUIRE(level.rows == 1 || level.rows == pieces.count, LEVELS_NEEDED);
    REQUIRE(level_noise.rows >= pieces.count, "`level_noise` needs a row for each piece.");
    Solver solver = new_solver(scratch, &c, pieces.longest, 0, SUMS);
    double *factor = NEW(double, joint *joint);
    if (scratch->failed) return NO_MEMORY;
    copy(factor, level.at, joint * joint);
    FOR(k, joint) factor[k * joint + k] += 1e-10 * factor[k * joint + k] + 1e-300;
    int failed = cholesky(factor, joint) || !is_valid(&c);
    FOR(k, pieces.count) {
        Piece piece = pieces.at[k];
        if (is_dense(&c))
            failed |= dense_simulate(&solver.blocks, &c, noise, piece, draws.at);
        else
            state_space_simulate(&solver.run, &c, noise, piece, draws.at);
        FOR(r, R) {
            double value = joint > 1 ? 0 : *factor * level_noise.at[k * R + r];
            if (joint > 1)
                FOR(l, k + 1) value += factor[k * joint + l] * level_noise.at[l * R + r];
            FOR(n, piece.n)
                levels.at[piece.members[n] * R + r] = value * sqrt(weight_of(&c, LEVEL_WEIGHT, r));
        }
    }
    if (failed)
        FOR(i, draws.rows * draws.columns) draws.at[i] = NAN;
    return 0;
}

/* Condition each column, with its levels at zero, on its entries that are not NaN. See Smoothed;
 * `variance` may be empty. Returns 1 if a covariance is not positive definite. */
KERNEL smooth(Covariance c, Ints(n) labels, Reals(n, d) data, RealsOut(n, d) solved,
              RealsOut(n, d) mean, RealsOut(n, d) local_mean, RealsOut(wanted, d) variance) {
    CHECK_COVARIANCE(c, data.columns);
    REQUIRE(!variance.rows || variance.rows == data.rows, "`variance` needs a row per input.");
    Smoothed out = {solved.at, mean.at, local_mean.at, variance.rows ? variance.at : NULL};
    SCRATCH;
    Pieces pieces = find_pieces(scratch, c.order, labels.at, c.kernels.rows);
    Solver solver = new_solver(scratch, &c, pieces.longest, 0, SMOOTH);
    if (scratch->failed) return NO_MEMORY;
    FOR(k, pieces.count) {
        if (!is_dense(&c))
            state_space_smooth(&solver.run, &c, data, pieces.at[k], &out);
        else if (dense_smooth(&solver.blocks, &c, data, pieces.at[k], &out))
            return 1;
    }
    return 0;
}
