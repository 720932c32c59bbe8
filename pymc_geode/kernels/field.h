/* One field over many sites, each conditioned on a few earlier neighbours alone (Vecchia 1988).
 *
 * A field has unit variance, of which a part is noise. Its P + 2 parameters, `shape`, are a log
 * length for each input dimension, the log of the noise's variance over the signal's, and a
 * smoothness t. Between 0, 1 and 2, t mixes the Materns of order 1/2, 3/2 and 5/2.
 *
 * The approximation is a lower triangular matrix that whitens the field. Row i of it, one of the
 * `filters`, has m + 1 entries: for each neighbour of site i, and last for the site itself. */
#include "lanes.h"

RECORD {
    Reals(n, p) x;
    Ints(n, m) neighbours WITHIN(-1, n); /* earlier sites, nearest first, then -1 */
} Graph;

enum { MAX_NEIGHBOURS = 32, MAX_DIMENSIONS = 16 };
#define LEAST_NOISE 1e-8 /* Of the signal's variance. */

#define CHECK_GRAPH(graph)                                                                         \
    REQUIRE(graph.neighbours.columns <= MAX_NEIGHBOURS && graph.x.columns <= MAX_DIMENSIONS,       \
            "There are too many neighbours or input dimensions.")

typedef struct {
    double rate[MAX_DIMENSIONS], signal, linear, quadratic;
} Field;

static Field field_of(const double *shape, Index P) {
    double t = fmin(fmax(shape[P + 1], 0), 2);
    Field field = {{0}, 1 / (1 + LEAST_NOISE + exp(shape[P])), fmin(t, 1), fmax(t - 1, 0) / 3};
    FOR(p, P) field.rate[p] = sqrt(1 + 2 * t) * exp(-shape[p]);
    return field;
}

/* The signal's covariance at a squared distance, taken after multiplying by the rates. */
INLINE Lanes covariance_at(const Field *field, Lanes squared) {
    Lanes r = root(squared < 3600 ? squared : ZERO + 3600);
    return field->signal * exp_minus(r) * (1 + r * (field->linear + r * field->quadratic));
}

/* Fill `filters` (n, m + 1), and return the log of their determinant: NaN if there is none. */
static double find_filters(const Graph *graph, const double *shape, double *filters) {
    const Index n = graph->x.rows, P = graph->x.columns, m = graph->neighbours.columns;
    const Field field = field_of(shape, P);
    Lanes at[MAX_NEIGHBOURS + 1][MAX_DIMENSIONS], factor[MAX_NEIGHBOURS + 1][MAX_NEIGHBOURS + 1];
    Lanes inverse[MAX_NEIGHBOURS + 1], filter[MAX_NEIGHBOURS + 1];
    LogSum log_det = EMPTY_LOG_SUM;
    for (Index first = 0; first < n; first += LANES) { /* A site in each lane. */
        FOR(lane, LANES) {
            Index site = smaller(first + lane, n - 1);
            FOR(a, m + 1) { /* An absent neighbour stands far from everything. */
                Index other = a < m ? graph->neighbours.at[site * m + a] : site;
                FOR(p, P)
                    at[a][p][lane] = other < 0 ? 1e30 * (a + 1) : field.rate[p] * graph->x.at[other * P + p];
            }
        }
        FOR(a, m + 1)
            FOR(b, a) {
                Lanes squared = ZERO;
                FOR(p, P) squared += (at[a][p] - at[b][p]) * (at[a][p] - at[b][p]);
                factor[a][b] = covariance_at(&field, squared);
            }
        FOR(b, m + 1) { /* Cholesky's factor, by columns, two rows at a time. */
            Lanes pivot = ZERO + 1;
            FOR(k, b) pivot -= factor[b][k] * factor[b][k];
            inverse[b] = 1 / root(pivot);
            for (Index a = b + 1; a <= m; a += 2) {
                Lanes *one = factor[a], *two = factor[smaller(a + 1, m)], u = one[b], v = two[b];
                FOR(k, b) u -= one[k] * factor[b][k], v -= two[k] * factor[b][k];
                one[b] = u * inverse[b], two[b] = v * inverse[b];
            }
        }
        FOR(a, m + 1) filter[a] = ZERO + (a == m ? 1.0 : 0.0); /* The last row of its inverse. */
        for (Index a = m; a >= 0; a--) {
            filter[a] *= inverse[a];
            FOR(b, a) filter[b] -= filter[a] * factor[a][b];
        }
        FOR(lane, smaller(LANES, n - first)) {
            FOR(a, m + 1) filters[(first + lane) * (m + 1) + a] = filter[a][lane];
            add_log(&log_det, filter[m][lane]);
        }
    }
    return log_total(log_det);
}

/* The site that entry a of a site's filter multiplies. An absent one's entry is as good as zero. */
INLINE Index tap(const Graph *graph, Index site, Index a) {
    Index m = graph->neighbours.columns;
    return a < m ? larger(graph->neighbours.at[site * m + a], 0) : site;
}

/* white (n, groups) = filters times values (n, groups) */
static void whiten(const Graph *graph, const double *filters, const Lanes *values, Index groups,
                   Lanes *white) {
    Index m = graph->neighbours.columns;
    FOR(site, graph->x.rows)
        FOR(g, groups) {
            Lanes total = ZERO;
            FOR(a, m + 1) total += filters[site * (m + 1) + a] * values[tap(graph, site, a) * groups + g];
            white[site * groups + g] = total;
        }
}

KERNEL field_filters(Graph graph, Reals(p + 2) shape, RealsOut(n, m + 1) filters) {
    CHECK_GRAPH(graph);
    REQUIRE(isfinite(find_filters(&graph, shape.at, filters.at)), "The field has no density.");
    return 0;
}

/* The signal's covariance between two sets of points. */
KERNEL field_covariance(Reals(n, p) x, Reals(k, p) others, Reals(p + 2) shape, RealsOut(n, k) out) {
    Index P = x.columns, k = others.rows, groups = (k + LANES - 1) / LANES;
    REQUIRE(P <= MAX_DIMENSIONS, "There are too many input dimensions.");
    Field field = field_of(shape.at, P);
    SCRATCH;
    Lanes *at = NEW(Lanes, groups * P), *row = NEW(Lanes, groups);
    if (scratch->failed) return NO_MEMORY;
    FOR(j, k)
        FOR(p, P) at[j / LANES * P + p][j % LANES] = others.at[j * P + p];
    FOR(i, x.rows) {
        FOR(g, groups) {
            Lanes squared = ZERO;
            FOR(p, P) {
                Lanes gap = field.rate[p] * (at[g * P + p] - x.at[i * P + p]);
                squared += gap * gap;
            }
            row[g] = covariance_at(&field, squared);
        }
        copy(out.at + i * k, (const double *)row, k);
    }
    return 0;
}
