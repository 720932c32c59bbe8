/* Passes over a block of a table, in which NaN marks a gap. */

INLINE uint64_t cell_hash(double value, Index column) {
    uint64_t bits;
    value += 0.0; /* -0 and 0 are one number. */
    memcpy(&bits, &value, sizeof bits);
    bits ^= (uint64_t)(column + 1) * 0x9E3779B97F4A7C15u;
    bits = (bits ^ bits >> 32) * 0xD6E8FEB86659FD93u;
    return value == value ? bits ^ bits >> 29 : 0;
}

/* Add each row's hash to `hashes`. Hashes of blocks of columns add up to that of the row. */
KERNEL hash_rows(Reals(n, p) block, Index first_column, IntsOut(n) hashes) {
    FOR(i, block.rows) {
        const double *row = block.at + i * block.columns;
        uint64_t total = 0;
        FOR(j, block.columns) total += cell_hash(row[j], first_column + j);
        hashes.at[i] = (Index)((uint64_t)hashes.at[i] + total);
    }
    return 0;
}

/* The count, sum, least and greatest of each column's observed entries. */
KERNEL summarise_columns(Reals(n, p) block, RealsOut(4, p) summary) {
    Index n = block.columns;
    double *count = summary.at, *total = count + n, *least = total + n, *greatest = least + n;
    FOR(j, n) count[j] = total[j] = 0, least[j] = INFINITY, greatest[j] = -INFINITY;
    FOR(i, block.rows) {
        const double *row = block.at + i * n;
#pragma omp simd
        for (Index j = 0; j < n; j++) {
            double value = row[j], low = least[j], high = greatest[j];
            count[j] += value == value ? 1.0 : 0.0;
            total[j] += value == value ? value : 0.0;
            least[j] = value < low ? value : low;
            greatest[j] = value > high ? value : high;
        }
    }
    return 0;
}

/* Ridge regression on an orthonormal design. A line with a share f of its entries observed has the
 * penalty prior + f blur. */
RECORD {
    Size p, k;
    Reals(p, k) design;
    Reals(k) prior, blur;
} Ridge;

/* Regress each line's observed entries. `variance` is the diagonal of the inverse system, and
 * `used` the effective number of parameters. */
KERNEL regress_lines(Reals(n, p) lines, Ridge ridge, RealsOut(n, k) coefficients,
                     RealsOut(n, k) variance, RealsOut(n) used) {
    Index p = ridge.p, k = ridge.k;
    SCRATCH;
    double *system = NEW(double, k *k), *picked = NEW(double, p *k), *column = NEW(double, k);
    double *penalty = NEW(double, k);
    if (scratch->failed) return NO_MEMORY;
    FOR(i, lines.rows) {
        const double *line = lines.at + i * p;
        double *weights = coefficients.at + i * k, *diagonal = variance.at + i * k;
        Index gaps = 0, taken = 0;
        FOR(j, p) gaps += isnan(line[j]);
        int subtract = 2 * gaps < p; /* Touch the gaps or the observed entries, if fewer. */
        FOR(j, p) {
            int gap = isnan(line[j]);
            if (!gap) add_scaled(weights, line[j], ridge.design.at + j * k, k);
            if (gap == subtract) copy(picked + k * taken++, ridge.design.at + j * k, k);
        }
        clear(system, k * k);
        add_column_products(system, subtract ? -1 : 1, picked, taken, k);
        FOR(j, k) {
            penalty[j] = ridge.prior.at[j] + ridge.blur.at[j] * (p - gaps) / p;
            system[j * k + j] += subtract + penalty[j];
        }
        if (cholesky(system, k)) {
            clear(weights, k);
            continue;
        }
        solve_lower(system, weights, k), solve_upper(system, weights, k);
        FOR(j, k) { /* Row j of the factor's inverse. */
            clear(column, j), column[j] = 1;
            for (Index h = j; h >= 0; h--) {
                column[h] /= system[h * k + h];
                add_scaled(column, -column[h], system + h * k, h);
            }
            FOR(h, j + 1) diagonal[h] += square(column[h]);
        }
        used.at[i] = k - dot(penalty, diagonal, k);
    }
    return 0;
}

/* Each column's sum of squares, and the sum of their squares, of entries times their row's `root`.
 * Gaps count for nothing. */
KERNEL column_powers(Reals(n, p) block, Reals(n) root, RealsOut(p) second, RealsOut(p) fourth) {
    Index p = block.columns;
    FOR(i, block.rows) {
        const double *row = block.at + i * p;
        double factor = root.at[i];
#pragma omp simd
        for (Index j = 0; j < p; j++) {
            double x = row[j] == row[j] ? square(row[j] * factor) : 0;
            second.at[j] += x, fourth.at[j] += x * x;
        }
    }
    return 0;
}

/* What each row gains from its own part in the columns' scales, which it would not have as a new
 * row. Without row i, column j's variance would be `gain` (1 - reach_i r_ij^2 / total_j) of what it
 * is, and at least `least` of it. Sums over the columns: of r^2 / variance as it is (`with_row`) and
 * as it would be, and of the logarithm of that share. */
KERNEL leave_rows_out(Reals(n, p) residual, Reals(n) reach, Reals(p) precision, Reals(p) per_total,
                      Reals(p) gain, Reals(p) least, RealsOut(n) with_row, RealsOut(n) without_row,
                      RealsOut(n) log_share) {
    Index p = residual.columns;
    FOR(i, residual.rows) {
        const double *row = residual.at + i * p;
        double now = 0, then = 0, pull = reach.at[i];
        LogSum logs = EMPTY_LOG_SUM;
        for (Index first = 0; first < p; first += 48) {
            Index last = smaller(first + 48, p);
            double product = 1;
#pragma omp simd reduction(+ : now, then) reduction(* : product)
            for (Index j = first; j < last; j++) {
                double x = row[j] * row[j], share = gain.at[j] * (1 - pull * x * per_total.at[j]);
                share = x == 0 ? 1 : share > least.at[j] ? share : least.at[j]; /* 0 at a gap */
                x *= precision.at[j];
                now += x, then += x / share, product *= share;
            }
            add_log(&logs, product);
        }
        with_row.at[i] = now, without_row.at[i] = then, log_share.at[i] = log_total(logs);
    }
    return 0;
}

/* Write into each row's gaps their conditional mean under N(0, precision^-1), and add their
 * conditional covariance to `spread` (columns, columns). */
KERNEL fill_by_precision(RealsOut(n, p) block, Reals(p, p) precision, RealsOut(p, p) spread) {
    Index n = block.columns;
    SCRATCH;
    double *system = NEW(double, n *n), *mean = NEW(double, n);
    Index *at = NEW(Index, n);
    if (scratch->failed) return NO_MEMORY;
    FOR(i, block.rows) {
        double *row = block.at + i * n;
        Index m = 0;
        FOR(j, n)
            if (isnan(row[j])) at[m++] = j, row[j] = 0;
        FOR(a, m) {
            const double *of_gap = precision.at + at[a] * n;
            mean[a] = -dot(of_gap, row, n);
            FOR(b, a + 1) system[a * m + b] = of_gap[at[b]];
        }
        if (!m || cholesky(system, m)) continue;
        solve_lower(system, mean, m), solve_upper(system, mean, m), invert(system, m);
        FOR(a, m) {
            row[at[a]] = mean[a];
            FOR(b, m) spread.at[at[a] * n + at[b]] += system[a * m + b];
        }
    }
    return 0;
}
