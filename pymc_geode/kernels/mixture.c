/* The mixture's log density, and the EM that separates overlapping clusters. */
#include "pairs.h"

/* Each row's log density, and by pair what its gradient needs: the pair's density over the row's,
 * the row's expected weight w there, its quadratic form, and the expectation of w times each
 * band's squared scores. A row that meets no node has no data, and a log density of 0. */
KERNEL mixture_moments(Bands bands, Pairs pairs, Reals(T) weights, Reals(B) u, Reals(T) sigma2,
                       RealsOut(rows) logp, RealsOut(P) ratio, RealsOut(P) row_weight,
                       RealsOut(P) quadratic, RealsOut(P, most) squares) {
    if (check_pairs(&bands, &pairs)) return REFUSED;
    int valid = 1;
    FOR(b, bands.B) valid &= u.at[b] > 0 && u.at[b] <= 1;
    FOR(t, bands.T) valid &= sigma2.at[t] > 0 && weights.at[t] >= 0;
    if (!valid) {
        FOR(i, pairs.rows) logp.at[i] = -INFINITY;
        return 0;
    }
    SCRATCH;
    Scorer s = new_scorer(scratch, &bands, &pairs);
    double *log_weight = NEW(double, bands.T);
    if (scratch->failed) return NO_MEMORY;
    Conditional *c = &s.conditional;
    FOR(t, bands.T) {
        copy(node_u(&s, t), u.at + first_band(&s, t), count_bands(&s, t));
        s.normalisers[t] = normaliser(u.at, 0, sigma2.at[t]);
        FOR(b, count_bands(&s, t))
            s.normalisers[t].log_u += band_size(&s, t, b) * log(u.at[first_band(&s, t) + b]);
        log_weight[t] = log(weights.at[t]);
    }
    FOR(i, pairs.rows) {
        Index first = pairs.start.at[i], last = pairs.start.at[i + 1];
        double top = -INFINITY, total = 0;
        for (Index p = first; p < last; p++) {
            Index t = pairs.node.at[p];
            Row row = condition_pair(&s, p);
            double *by_band = squares.at + p * pairs.most;
            ratio.at[p] = log_density(c, &row, s.normalisers[t]);
            top = fmax(top, ratio.at[p] + log_weight[t]);
            quadratic.at[p] = c->quadratic;
            row_weight.at[p] = mean_weight(row.tail, row.count, c->quadratic / sigma2.at[t]);
            if (pairs.exact.at[p] < 0) {
                add_scaled(by_band, row_weight.at[p], pairs.squares.at + p * pairs.most, pairs.most);
                continue;
            }
            complete(c, &row, NULL, 0, s.scores);
            add_by_band(&s, t, s.scores, row_weight.at[p], by_band);
            spread(c, &row);
            FOR(h, row.r) add_by_band(&s, t, c->wide + h * row.d, sigma2.at[t], by_band);
        }
        for (Index p = first; p < last; p++)
            total += exp(ratio.at[p] + log_weight[pairs.node.at[p]] - top);
        logp.at[i] = first == last ? 0 : top > -INFINITY ? top + log(total) : top;
        for (Index p = first; p < last; p++) ratio.at[p] = exp(fmin(ratio.at[p] - logp.at[i], 700));
    }
    return 0;
}

/* EM for a mixture of K normals with full covariances (Dempster, Laird and Rubin 1977).
 *
 * Each point's likeliest components and its shares in them come in as a start, and are replaced.
 * A component counts its first covariance as one more point, so that it cannot collapse. It stops
 * after so many `rounds`, or when one gains under `tolerance`. `logp` receives the last total. */
KERNEL refine_normals(Reals(n, m) points, Reals(n) weight, Index K, Index rounds, double tolerance,
                      IntsOut(n, kept) component BELOW(K), RealsOut(n, kept) share,
                      RealsOut() logp) {
    Index n = points.rows, m = points.columns, kept = share.columns;
    REQUIRE(kept > 0 && kept <= K, "Each point must keep between 1 and K components.");
    SCRATCH;
    double *mass = NEW(double, K), *mean = NEW(double, K *m), *factor = NEW(double, K *m *m);
    double *first = NEW(double, K *m *m), *constant = NEW(double, K), *odds = NEW(double, K);
    double *step = NEW(double, m), *whiten = NEW(double, K *m *m), spread = 0;
    Index *tried = NEW(Index, K);
    if (scratch->failed) return NO_MEMORY;
    FOR(i, n * m) spread += square(points.at[i] - points.at[i % m]) / (n * m);
    *logp.at = -INFINITY;
    FOR(round, rounds) {
        clear(mass, K), clear(mean, K * m), clear(factor, K * m * m);
        FOR(i, n)
            FOR(h, kept) {
                double w = weight.at[i] * share.at[i * kept + h];
                mass[component.at[i * kept + h]] += w;
                add_scaled(mean + component.at[i * kept + h] * m, w, points.at + i * m, m);
            }
        FOR(k, K)
            FOR(j, m) mean[k * m + j] /= mass[k] + 1e-300;
        FOR(i, n)
            FOR(h, kept) {
                Index k = component.at[i * kept + h];
                double w = weight.at[i] * share.at[i * kept + h];
                if (!w) continue;
                FOR(j, m) step[j] = points.at[i * m + j] - mean[k * m + j];
                FOR(j, m)
                    FOR(l, j + 1) factor[(k * m + j) * m + l] += w * step[j] * step[l];
            }
        FOR(k, K) {
            double *own = factor + k * m * m, *start = first + k * m * m;
            if (!round)
                FOR(j, m * m) start[j] = own[j] / (mass[k] + 1) + (j % (m + 1) ? 0 : 1e-12 * spread);
            FOR(j, m * m) own[j] = (own[j] + start[j]) / (mass[k] + 1);
            constant[k] = -INFINITY;
            if (cholesky(own, m)) continue;
            constant[k] = log(mass[k] / sum(mass, K)) - 0.5 * log_determinant(own, m);
            FOR(j, m) { /* Multiplying by the factor's inverse is quicker than solving. */
                FOR(l, m) step[l] = l == j;
                solve_lower(own, step, m);
                FOR(l, m) whiten[(k * m + l) * m + j] = step[l];
            }
        }
        /* Points seldom change their few likeliest components, so most rounds try only those. */
        int search = K > kept && round % 8 == 0;
        Index count = search || K == kept ? K : kept;
        double total = 0;
        FOR(i, n) {
            FOR(h, count) {
                Index k = tried[h] = count == K ? h : component.at[i * kept + h];
                double distance = 0;
                FOR(j, m) {
                    double z = 0;
                    step[j] = points.at[i * m + j] - mean[k * m + j];
                    FOR(l, j + 1) z += whiten[(k * m + j) * m + l] * step[l];
                    distance += z * z;
                }
                odds[h] = constant[k] - 0.5 * distance;
            }
            double top = exponentiate(odds, count), whole = sum(odds, count);
            if (!(whole > 0)) return 0;
            total += weight.at[i] * (top + log(whole));
            FOR(h, kept) {
                Index best = 0;
                FOR(k, count) best = odds[k] > odds[best] ? k : best;
                component.at[i * kept + h] = tried[best], share.at[i * kept + h] = odds[best] / whole;
                odds[best] = -1;
            }
        }
        double gain = total - *logp.at;
        *logp.at = total;
        if (gain < tolerance && (K == kept || round % 8 > 1)) break;
    }
    return 0;
}
