/* One row under one GEODE, with its gaps integrated out.
 *
 * With gaps set to the mean, a row has `scores` b on the d axes and a squared `residual` off
 * them. Its gaps can move the scores only through r <= d coordinates v: Z = b + L'v, where
 * L (r, d) is `hidden` and L'L is the Gram matrix of the axes over the gaps. With
 * K = diag(1 - u) and M = I - L K L',
 *     v | row ~ N(M^-1 L K b, sigma2 M^-1).
 * A complete row has r = 0.
 *
 * The row's whole covariance is divided by its weight w ~ Gamma(nu / 2, nu / 2), which makes its
 * density Student's t. An infinite nu gives the normal. */

typedef struct {
    double count, residual;
    const double *scores, *hidden;
    Index d, r;
    double tail;   /* 1 / nu */
    double offset; /* Added to the log density. */
} Row;

/* All that the likelihood needs of n rows. Row i's L is hidden[start[i]:start[i + 1]]. */
RECORD {
    Size n, d, h;
    Reals(n) entries, residual;
    Reals(n, d) scores;
    Ints(n + 1) start SPLITS(h);
    Reals(h, d) hidden;
    Reals(n) offset, nu;
} Statistics;

/* Where n rows have their g gaps among c columns: the pattern of a SciPy CSR matrix. */
RECORD {
    Ints(n + 1) indptr SPLITS(g);
    Ints(g) indices BELOW(c);
} Gaps;

INLINE Row row_at(const Statistics *rows, Index i) {
    Index d = rows->d, first = rows->start.at[i];
    return (Row){rows->entries.at[i],
                 rows->residual.at[i],
                 rows->scores.at + i * d,
                 rows->hidden.at + first * d,
                 d,
                 rows->start.at[i + 1] - first,
                 1 / rows->nu.at[i],
                 rows->offset.at[i]};
}

/* Leave the kernel unless each row's L has at most d rows, which is all a Conditional holds. */
#define REQUIRE_REDUCED(rows)                                                                      \
    FOR(i_, (rows).n)                                                                              \
    REQUIRE(row_at(&(rows), i_).r <= (rows).d, "A row has more hidden coordinates than axes.")

typedef struct {
    double *factor;   /* (r, r): the Cholesky factor of M */
    double *v;        /* (r) */
    double *wide;     /* (r, d) */
    double *vector;   /* (d) */
    double quadratic; /* sigma2 times the row's squared Mahalanobis distance */
    double log_det;   /* of M */
    double count, tail, constant; /* The last t density's constant, which most rows share. */
} Conditional;

static Conditional new_conditional(Scratch *scratch, Index d, int gaps) {
    Index r = gaps ? d : 0;
    return (Conditional){
        NEW(double, r *r), NEW(double, r), NEW(double, r *d), NEW(double, d), 0, 0};
}

/* Factorise M, and leave factor^-1 L K b in v. */
static void condition_on_gaps(Conditional *c, const Row *row, const double *u) {
    Index d = row->d, r = row->r;
    FOR(j, d) c->vector[j] = sqrt(1 - u[j]);
    FOR(h, r)
        FOR(j, d) c->wide[h * d + j] = row->hidden[h * d + j] * c->vector[j];
    FOR(j, d) c->vector[j] *= row->scores[j];
    /* M is singular to rounding only if the row has fewer entries than noiseless axes. */
    for (double jitter = 0; jitter < 1; jitter = fmax(1e-14, jitter * 100)) {
        clear(c->factor, r * r);
        FOR(h, r) c->factor[h * r + h] = 1 + jitter;
        add_row_products(c->factor, -1, c->wide, r, d);
        if (!cholesky(c->factor, r)) break;
    }
    FOR(h, r) c->v[h] = dot(c->wide + h * d, c->vector, d);
    solve_lower(c->factor, c->v, r);
    c->quadratic = fmax(c->quadratic - dot(c->v, c->v, r), 0);
    c->log_det = log_determinant(c->factor, r);
}

INLINE void condition(Conditional *c, const Row *row, const double *u) {
    double total = row->residual;
    const double *scores = row->scores;
#pragma omp simd reduction(+ : total)
    for (Index j = 0; j < row->d; j++) total += u[j] * scores[j] * scores[j];
    c->quadratic = total > 0 ? total : 0;
    c->log_det = 0;
    if (row->r) condition_on_gaps(c, row, u);
}

/* The terms of the log density that all rows share. */
typedef struct {
    double log_u, log_noise, precision;
} Normaliser;

static Normaliser normaliser(const double *u, Index d, double sigma2) {
    LogSum log_u = EMPTY_LOG_SUM;
    FOR(j, d) add_log(&log_u, u[j]);
    return (Normaliser){log_total(log_u), LOG_2PI + log(sigma2), 1 / sigma2};
}

/* How many times larger a t density is at its centre than the normal, as a logarithm. */
static double student_constant(double count, double tail) {
    double half = 0.5 / tail;
    int sign;
    return lgamma_r(half + count / 2, &sign) - lgamma_r(half, &sign) - count / 2 * log(half);
}

/* After `condition`: the one statement of a row's log density. */
INLINE double log_density(Conditional *c, const Row *row, Normaliser z) {
    if (row->count == 0) return 0;
    double distance = c->quadratic * z.precision;
    double logp = row->offset + 0.5 * (z.log_u - c->log_det - row->count * z.log_noise);
    if (!row->tail) return logp - 0.5 * distance;
    if (c->count != row->count || c->tail != row->tail)
        c->constant = student_constant(c->count = row->count, c->tail = row->tail);
    return logp + c->constant - 0.5 * (1 / row->tail + row->count) * log1p(distance * row->tail);
}

/* A row's weight given `count` entries at the squared Mahalanobis `distance`: its mean, the mean of
 * its inverse, and a draw. */
INLINE double mean_weight(double tail, double count, double distance) {
    return (1 + tail * count) / (1 + tail * distance);
}

INLINE double mean_inverse_weight(double tail, double count, double distance) {
    return (1 + tail * distance) / (1 + tail * (count - 2));
}

INLINE double draw_weight(Random rng, double tail, double count, double distance) {
    return tail ? 2 * random_standard_gamma(rng, (1 / tail + count) / 2) / (1 / tail + distance) : 1;
}

/* After `condition`: the complete row's scores. Their mean if rng is NULL, else a draw. */
static void complete(Conditional *c, const Row *row, Random rng, double sigma2, double *scores) {
    if (rng)
        FOR(h, row->r) c->v[h] += sqrt(sigma2) * random_standard_normal(rng);
    solve_upper(c->factor, c->v, row->r);
    copy(scores, row->scores, row->d);
    FOR(h, row->r) add_scaled(scores, c->v[h], row->hidden + h * row->d, row->d);
}

/* After `condition`: leave in `wide` the B for which the scores' covariance is sigma2 B'B. */
static void spread(Conditional *c, const Row *row) {
    copy(c->wide, row->hidden, row->r * row->d);
    solve_columns(c->factor, c->wide, row->r, row->d, 0);
}

/* Latent coordinates given a complete row's scores. */
INLINE void draw_latent(Random rng, const double *scores, const double *u, Index d, double sigma2,
                        double *latent) {
    FOR(j, d) {
        double keep = 1 - u[j];
        latent[j] =
            keep > 0 ? keep * scores[j] + sqrt(keep * sigma2) * random_standard_normal(rng) : 0;
    }
}
