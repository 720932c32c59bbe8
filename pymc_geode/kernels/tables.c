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

/* Regress each row's observed entries on `design` (columns, k) with a ridge `penalty` (k), and
 * write the fitted values into its gaps. `whole` (k, k) is design'design. */
KERNEL fill_by_ridge(RealsOut(n, p) block, Reals(p, k) design, Reals(k, k) whole, Reals(k) penalty) {
    Index n = block.columns, k = design.columns;
    SCRATCH;
    double *system = NEW(double, k *k), *weights = NEW(double, k), *picked = NEW(double, n *k);
    if (scratch->failed) return NO_MEMORY;
    FOR(i, block.rows) {
        double *row = block.at + i * n;
        Index gaps = 0, used = 0;
        FOR(j, n) gaps += isnan(row[j]);
        if (!gaps) continue;
        int subtract =
            2 * gaps < n; /* Touch the gaps or the observed entries, whichever are fewer. */
        clear(weights, k);
        FOR(j, n) {
            int gap = isnan(row[j]);
            if (!gap) add_scaled(weights, row[j], design.at + j * k, k);
            if (gap == subtract) copy(picked + k * used++, design.at + j * k, k);
        }
        if (subtract)
            copy(system, whole.at, k * k);
        else
            clear(system, k * k);
        add_column_products(system, subtract ? -1 : 1, picked, used, k);
        FOR(j, k) system[j * k + j] += penalty.at[j];
        if (cholesky(system, k))
            clear(weights, k);
        else
            solve_lower(system, weights, k), solve_upper(system, weights, k);
        FOR(j, n)
            if (isnan(row[j])) row[j] = dot(weights, design.at + j * k, k);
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
