/* A Gaussian vector of which each entry is known exactly, within an interval, or not at all.
 *
 * Expectation propagation (Minka 2001; for boxes, Cunningham, Hennig and Lacoste-Julien 2011)
 * stands a Gaussian factor, its `site`, in for each interval. An entry's `cavity` is its
 * distribution given every site but its own. Each site in turn is set so that the entry has the
 * mean and variance of its cavity cut to its interval. */

typedef struct {
    double log_mass, mean, variance;
} Truncated;

INLINE double standard_density(double z) { return exp(-0.5 * (z * z + LOG_2PI)); }

/* The standard normal between a and b, either of which may be infinite. */
static Truncated truncated(double a, double b) {
    double sign = a + b > 0 ? -1 : 1; /* Work in the lower tail, where erfc keeps its digits. */
    double low = sign > 0 ? a : -b, high = sign > 0 ? b : -a, width = high - low;
    if (width * (1 - low) < 1e-2) { /* Nearly flat. */
        double middle = (a + b) / 2;
        return (Truncated){log(width) - 0.5 * (middle * middle + LOG_2PI), middle,
                           width * width / 12};
    }
    if (high < -30) /* Nearly exponential. */
        return (Truncated){log(-expm1(high * width) / -high) - 0.5 * (high * high + LOG_2PI),
                           sign * (high - fmin(-1 / high, width / 2)),
                           fmin(1 / (high * high), width * width / 12)};
    int open = low < -40;
    double mass = 0.5 * (erfc(-high * M_SQRT1_2) - (open ? 0 : erfc(-low * M_SQRT1_2)));
    double at_low = open ? 0 : standard_density(low) / mass;
    double at_high = standard_density(high) / mass, mean = at_low - at_high;
    double variance = 1 + (open ? 0 : low * at_low) - high * at_high - mean * mean;
    return (Truncated){log(mass), sign * mean, fmin(fmax(variance, 1e-12), 1)};
}

/* The unknown entries of one vector: first the `boxed` ones that have intervals, then the gaps. */
typedef struct {
    Index boxed, size, *at;
    double *mean, *covariance, *column;
    double *site_precision, *site_shift, *cavity_mean, *cavity_variance, *log_mass;
} Unknowns;

/* Condition on the exact entries. Returns their squared Mahalanobis distance, and leaves in
 * `log_det` the log determinant of the unknowns' precision. */
static double given_exact(Unknowns *x, const double *exact, Reals precision, double *log_det) {
    Index n = precision.columns, size = x->size;
    FOR(j, n) x->column[j] = dot(precision.at + j * n, exact, n);
    double distance = dot(x->column, exact, n);
    FOR(a, size) {
        x->mean[a] = -x->column[x->at[a]];
        FOR(b, a + 1) x->covariance[a * size + b] = precision.at[x->at[a] * n + x->at[b]];
    }
    *log_det = 0;
    if (!size) return distance;
    cholesky(x->covariance, size);
    *log_det = log_determinant(x->covariance, size);
    solve_lower(x->covariance, x->mean, size);
    distance -= dot(x->mean, x->mean, size);
    solve_upper(x->covariance, x->mean, size), invert(x->covariance, size);
    return fmax(distance, 0);
}

/* Update every site once. Returns the greatest move of a mean, in standard deviations. */
static double propagate(Unknowns *x, const double *lower, const double *upper) {
    Index size = x->size;
    double moved = 0;
    FOR(a, x->boxed) {
        double variance = x->covariance[a * size + a], mean = x->mean[a];
        double wide = 1 / fmax(1 / variance - x->site_precision[a], 1e-12 / variance);
        double centre = wide * (mean / variance - x->site_shift[a]), sd = sqrt(wide);
        Truncated cut = truncated((lower[x->at[a]] - centre) / sd, (upper[x->at[a]] - centre) / sd);
        /* A sharper site could not be taken out again without losing the cavity to rounding. */
        double new_mean = centre + sd * cut.mean, new_variance = wide * fmax(cut.variance, 1e-5);
        x->cavity_mean[a] = centre, x->cavity_variance[a] = wide, x->log_mass[a] = cut.log_mass;
        x->site_precision[a] = 1 / new_variance - 1 / wide;
        x->site_shift[a] = new_mean / new_variance - centre / wide;
        moved = fmax(moved, fabs(new_mean - mean) / sd);
        /* The others follow this entry by their regression on it. */
        copy(x->column, x->covariance + a * size, size);
        add_scaled(x->mean, (new_mean - mean) / variance, x->column, size);
        double change = (new_variance / variance - 1) / variance;
        FOR(b, size) add_scaled(x->covariance + b * size, change * x->column[b], x->column, size);
    }
    return moved;
}

/* With the Cholesky factor of the unknowns' covariance in its place: write mean + factor normals
 * into `values`, and return log P(intervals) - log density(those values), both given the exact
 * entries. That is the log of the sites' product over their normalised product with the prior. */
static double place(const Unknowns *x, const double *normals, double *values) {
    double total = 0;
    FOR(a, x->size) x->column[a] = normals[x->at[a]];
    FOR(a, x->size) {
        const double *factor = x->covariance + a * x->size;
        double z = values[x->at[a]] = x->mean[a] + dot(factor, x->column, a + 1);
        if (a >= x->boxed) continue;
        double variance = dot(factor, factor, a + 1), wide = x->cavity_variance[a];
        total += x->log_mass[a] + 0.5 * (log(wide / variance * square(factor[a])) + LOG_2PI) +
                 0.5 * (square(z - x->cavity_mean[a]) / wide - square(z - x->mean[a]) / variance +
                        square(x->column[a]));
    }
    return total;
}

/* Rows of N(0, precision^-1 / w) that lie between `lower` and `upper` (n, D), where a row's weight
 * w is its posterior mean, given its exact entries, under Student's t with `dof`.
 *
 *   means, variances    (n, D) of each entry
 *   spread (D, D)       gains each row's covariance times its weight
 *   fits (n, 4)         weight, distance and log_det as in given_exact, and the sum over intervals
 *                       of the log probability that the cavity gives each
 *
 * With `normals` (S, n or 1, D), for S > 0:
 *   values (S, n, D)    draws made from them, and `offsets` (S, n) as `place` returns them
 *   cavities (2, n, D)  mean and variance of an interval's cavity. For a gap: 0, and the variance
 *                       that it would lose if the intervals' entries were known */
KERNEL condition_on_intervals(Reals(n, width) lower, Reals(n, width) upper,
                              Reals(width, width) precision, double dof, double tolerance,
                              Reals(draws, sets, width) normals, Size n, Size width,
                              RealsOut(n, width) means, RealsOut(n, width) variances,
                              RealsOut(width, width) spread,
                              RealsOut(n, 4) fits, RealsOut(draws, n, width) values,
                              RealsOut(draws, n) offsets, RealsOut(2, n, width) cavities) {
    REQUIRE(normals.columns == 1 || normals.columns == n, "normals needs 1 row or n");
    SCRATCH;
    Unknowns x = {0, 0, NEW(Index, width), NEW(double, width), NEW(double, width *width)};
    double **vectors[] = {&x.column,      &x.site_precision,  &x.site_shift,
                          &x.cavity_mean, &x.cavity_variance, &x.log_mass};
    FOR(k, 6) *vectors[k] = NEW(double, width);
    if (scratch->failed) return NO_MEMORY;
    FOR(i, n) {
        const double *low = lower.at + i * width, *high = upper.at + i * width;
        double *mean = means.at + i * width, *fit = fits.at + 4 * i;
        x.size = 0;
        FOR(j, width) mean[j] = low[j] == high[j] ? low[j] : 0;
        FOR(j, width)
            if (low[j] < high[j] && (low[j] > -INFINITY || high[j] < INFINITY)) x.at[x.size++] = j;
        x.boxed = x.size;
        FOR(j, width)
            if (low[j] == -INFINITY && high[j] == INFINITY) x.at[x.size++] = j;
        Index size = x.size;

        fit[1] = given_exact(&x, mean, precision, fit + 2);
        double weight = fit[0] = (dof + width - size) / (dof + fit[1]);
        FOR(a, size * size) x.covariance[a] /= weight;
        clear(x.site_precision, size), clear(x.site_shift, size);
        FOR(sweep, 30)
            if (propagate(&x, low, high) < tolerance) break;
        fit[3] = sum(x.log_mass, x.boxed);
        FOR(a, size) {
            mean[x.at[a]] = x.mean[a];
            variances.at[i * width + x.at[a]] = x.covariance[a * size + a];
            double *target = spread.at + x.at[a] * width;
            FOR(b, size) target[x.at[b]] += weight * x.covariance[a * size + b];
        }
        if (!normals.rows) continue;

        if (size) cholesky(x.covariance, size);
        FOR(s, normals.rows) {
            double *drawn = values.at + (s * n + i) * width;
            const double *own = normals.at + (s * normals.columns + i % normals.columns) * width;
            copy(drawn, mean, width);
            offsets.at[s * n + i] = place(&x, own, drawn);
        }
        FOR(a, size) {
            const double *factor = x.covariance + a * size;
            int boxed = a < x.boxed;
            cavities.at[i * width + x.at[a]] = boxed ? x.cavity_mean[a] : 0;
            cavities.at[(n + i) * width + x.at[a]] =
                boxed ? x.cavity_variance[a] : dot(factor, factor, x.boxed);
        }
    }
    return 0;
}
