/* Densities and conditionals of many rows. See row.h for the notation. */
#include "row.h"

/* Each row's L. A gap's column is a row of `axes`. */
KERNEL hidden_factors(Gaps gaps, Reals(c, d) axes, Ints(n + 1) start SPLITS(h),
                      RealsOut(h, d) hidden) {
    int d = axes.columns, rank, info;
    Index batch = 256;
    double tolerance = 1e-15;
    SCRATCH;
    double *gram = NEW(double, d *d), *picked = NEW(double, batch *d), *work = NEW(double, 2 * d);
    int *pivot = NEW(int, d);
    if (scratch->failed) return NO_MEMORY;
    FOR(i, gaps.indptr.rows - 1) {
        const Index *columns = gaps.indices.at + gaps.indptr.at[i];
        Index count = gaps.indptr.at[i + 1] - gaps.indptr.at[i];
        REQUIRE(start.at[i + 1] - start.at[i] == smaller(count, d), "`start` does not fit `gaps`.");
        double *factor = hidden.at + start.at[i] * d;
        if (count <= d) {
            FOR(h, count) copy(factor + h * d, axes.at + columns[h] * d, d);
            continue;
        }
        clear(gram, d * d);
        for (Index first = 0; first < count; first += batch) {
            Index n = smaller(batch, count - first);
            FOR(h, n) copy(picked + h * d, axes.at + columns[first + h] * d, d);
            add_column_products(gram, 1, picked, n, d);
        }
        scipy_dpstrf("U", &d, gram, &d, pivot, &rank, &tolerance, work, &info);
        clear(factor, d * d);
        FOR(j, d)
            FOR(h, smaller(j + 1, rank)) factor[h * d + pivot[j] - 1] = gram[j * d + h];
    }
    return 0;
}

/* Each row's log density, and what its gradient needs: the quadratic form, and the mean and the
 * variance over sigma2 / weight of the complete row's scores. */
KERNEL row_moments(Statistics rows, Reals(d) u, double sigma2, RealsOut(n) logp,
                   RealsOut(n) quadratic, RealsOut(n, d) mean, RealsOut(n, d) variance) {
    REQUIRE_REDUCED(rows);
    Index d = rows.d;
    int valid = sigma2 > 0;
    FOR(j, u.rows) valid &= u.at[j] > 0 && u.at[j] <= 1;
    if (!valid) {
        FOR(i, rows.n) logp.at[i] = -INFINITY;
        return 0;
    }
    SCRATCH;
    Conditional c = new_conditional(scratch, d, rows.h > 0);
    if (scratch->failed) return NO_MEMORY;
    Normaliser z = normaliser(u.at, d, sigma2);
    FOR(i, rows.n) {
        Row row = row_at(&rows, i);
        condition(&c, &row, u.at);
        logp.at[i] = log_density(&c, &row, z);
        quadratic.at[i] = c.quadratic;
        complete(&c, &row, NULL, sigma2, mean.at + i * d);
        spread(&c, &row);
        FOR(h, row.r)
            FOR(j, d) variance.at[i * d + j] += square(c.wide[h * d + j]);
    }
    return 0;
}

/* Each row's log density under each draw. */
KERNEL row_densities(Statistics rows, Reals(draws, d) u, Reals(draws) sigma2,
                     RealsOut(draws, n) logp) {
    REQUIRE_REDUCED(rows);
    Index d = rows.d;
    SCRATCH;
    Conditional c = new_conditional(scratch, d, rows.h > 0);
    if (scratch->failed) return NO_MEMORY;
    FOR(s, sigma2.rows) {
        Normaliser z = normaliser(u.at + s * d, d, sigma2.at[s]);
        FOR(i, rows.n) {
            Row row = row_at(&rows, i);
            condition(&c, &row, u.at + s * d);
            logp.at[s * rows.n + i] = log_density(&c, &row, z);
        }
    }
    return 0;
}

/* After `condition`: the noise variance that the row's observed entries lead one to expect. */
INLINE double row_noise(const Conditional *c, const Row *row, double sigma2) {
    return sigma2 * mean_inverse_weight(row->tail, row->count, c->quadratic / sigma2);
}

/* With no more gaps than axes, the hidden coordinates are the gaps themselves. */
static void few_gap_moments(Conditional *c, const Row *row, Reals u, Reals sigma2, double *mean,
                            double *variance) {
    Index r = row->r;
    clear(mean, r), clear(variance, r);
    FOR(s, sigma2.rows) {
        condition(c, row, u.at + s * row->d);
        double noise = row_noise(c, row, sigma2.at[s]);
        solve_upper(c->factor, c->v, r);
        invert(c->factor, r);
        FOR(h, r) {
            double step = c->v[h] - mean[h];
            mean[h] += step / (s + 1);
            variance[h] +=
                (noise * c->factor[h * r + h] + step * (c->v[h] - mean[h])) / sigma2.rows;
        }
    }
}

/* The mean (less the subspace's) and variance of each gap, pooled over the draws. */
KERNEL gap_moments(Statistics rows, Reals(draws, d) u, Reals(draws) sigma2, Gaps gaps,
                   Reals(c, d) axes, RealsOut(g) mean, RealsOut(g) variance) {
    REQUIRE_REDUCED(rows);
    Index d = rows.d, draws = sigma2.rows, batch = 128;
    double share = 1.0 / draws;
    SCRATCH;
    Conditional c = new_conditional(scratch, d, 1);
    double *latent = NEW(double, draws *d), *centre = NEW(double, d), *cov = NEW(double, d *d);
    double *picked = NEW(double, batch *d), *product = NEW(double, batch *d);
    if (scratch->failed) return NO_MEMORY;
    FOR(i, rows.n) {
        Row row = row_at(&rows, i);
        if (!row.r) continue;
        if (row.r == gaps.indptr.at[i + 1] - gaps.indptr.at[i]) {
            few_gap_moments(&c, &row, u, sigma2, mean.at + gaps.indptr.at[i],
                            variance.at + gaps.indptr.at[i]);
            continue;
        }
        clear(cov, d * d), clear(centre, d);
        double noise = 0;
        FOR(s, draws) {
            const double *us = u.at + s * d;
            condition(&c, &row, us);
            double part = share * row_noise(&c, &row, sigma2.at[s]);
            noise += part;
            complete(&c, &row, NULL, 0, latent + s * d);
            spread(&c, &row);
            FOR(j, d) latent[s * d + j] *= 1 - us[j];
            FOR(h, row.r)
                FOR(j, d) c.wide[h * d + j] *= 1 - us[j];
            add_column_products(cov, part, c.wide, row.r, d);
            FOR(j, d) cov[j * d + j] += part * (1 - us[j]);
            add_scaled(centre, share, latent + s * d, d);
        }
        FOR(s, draws) add_scaled(latent + s * d, -1, centre, d);
        add_column_products(cov, share, latent, draws, d);
        mirror(cov, d);
        for (Index first = gaps.indptr.at[i]; first < gaps.indptr.at[i + 1]; first += batch) {
            Index n = smaller(batch, gaps.indptr.at[i + 1] - first);
            FOR(h, n) copy(picked + h * d, axes.at + gaps.indices.at[first + h] * d, d);
            multiply(product, picked, cov, n, d, d);
            FOR(h, n) {
                mean.at[first + h] = dot(picked + h * d, centre, d);
                variance.at[first + h] = dot(picked + h * d, product + h * d, d) + noise;
            }
        }
    }
    return 0;
}

/* Many rows under one draw can share `precision`, I - W K W' over all their gaps' columns, of which
 * each row's M is a block. `rows` have their gaps at the mean, and `mean` comes in as L K b.
 * `variance` may be empty. Returns 1 if an M is singular. */
KERNEL condition_on_blocks(Statistics rows, Reals(d) u, double sigma2, Gaps gaps,
                           Reals(c, c) precision, RealsOut(g) mean, RealsOut(n) logp,
                           RealsOut(wanted) variance) {
    REQUIRE(!variance.rows || variance.rows == mean.rows, "`variance` needs one entry per gap.");
    REQUIRE(!rows.h, "The rows' gaps come through `precision` alone.");
    SCRATCH;
    double *factor = NEW(double, precision.rows *precision.rows);
    if (scratch->failed) return NO_MEMORY;
    Conditional c = {0};
    Normaliser z = normaliser(u.at, rows.d, sigma2);
    FOR(i, rows.n) {
        Index first = gaps.indptr.at[i], r = gaps.indptr.at[i + 1] - first;
        REQUIRE(r <= precision.rows, "A row has more gaps than there are columns.");
        const Index *columns = gaps.indices.at + first;
        double *v = mean.at + first;
        FOR(h, r)
            FOR(k, h + 1)
                factor[h * r + k] = precision.at[columns[h] * precision.rows + columns[k]];
        if (cholesky(factor, r)) return 1;
        solve_lower(factor, v, r);
        Row row = row_at(&rows, i);
        condition(&c, &row, u.at);
        c.quadratic = fmax(c.quadratic - dot(v, v, r), 0), c.log_det = log_determinant(factor, r);
        logp.at[i] = log_density(&c, &row, z);
        if (!variance.rows) continue;
        solve_upper(factor, v, r);
        invert(factor, r);
        FOR(h, r) variance.at[first + h] = row_noise(&c, &row, sigma2) * factor[h * r + h];
    }
    return 0;
}

/* One joint draw of each row's gaps, less the subspace's mean. */
KERNEL draw_gaps(Random rng, Statistics rows, Reals(d) u, double sigma2, Gaps gaps,
                 Reals(c, d) axes, RealsOut(g) values) {
    REQUIRE_REDUCED(rows);
    Index d = rows.d;
    SCRATCH;
    Conditional c = new_conditional(scratch, d, 1);
    double *latent = NEW(double, d);
    if (scratch->failed) return NO_MEMORY;
    FOR(i, rows.n) {
        Row row = row_at(&rows, i);
        condition(&c, &row, u.at);
        double noise = sigma2 / draw_weight(rng, row.tail, row.count, c.quadratic / sigma2);
        double sigma = sqrt(noise);
        complete(&c, &row, rng, noise, latent);
        draw_latent(rng, latent, u.at, d, noise, latent);
        for (Index g = gaps.indptr.at[i]; g < gaps.indptr.at[i + 1]; g++)
            values.at[g] = dot(axes.at + gaps.indices.at[g] * d, latent, d) +
                           sigma * random_standard_normal(rng);
    }
    return 0;
}
