/* The loadings and other coefficients. */
#include "line_variances.h"

/* Some of the columns, whose weights are drawn together. */
typedef struct {
    Index size, column[BLOCK];
    double common[BLOCK]; /* The mean of a shared process's loadings. */
    double *values;       /* (n, size) */
} Block;

static Block choose_block(Chain *chain, Arena *arena, Index most) {
    Block block = {0};
    Index wanted = smaller(smaller(most, BLOCK), chain->n_columns);
    FOR(j, chain->n_columns)
        if (uniform(chain->rng) * (chain->n_columns - j) < wanted - block.size)
            block.column[block.size++] = j;
    block.values = TAKE(double, chain->n *block.size);
    FOR(t, chain->n)
        FOR(b, block.size)
            block.values[t * block.size + b] =
                chain->columns[t * chain->n_columns + block.column[b]];
    double precision = chain->d + 1 / square(chain->prior.common_loading_sd);
    FOR(b, block.size)
        block.common[b] =
            sum(chain->weights + block.column[b] * chain->width, chain->d) / precision +
            random_standard_normal(chain->rng) / sqrt(precision);
    return block;
}

/* Whiten the block's columns by one pack's filters, and take their products with each other and,
 * in the last row, with the residuals (de Jong 1991). */
INLINE void block_products_sized(const int m, const Processes *p, const Block *block,
                                 const Pack *records, Pack products[][BLOCK + 1]) {
    enum { RUN = 8 };
    Index size = block->size;
    Pack a[BLOCK][X_ALL], white[BLOCK + 1][RUN];
    memset(a, 0, sizeof a[0] * size);
    FOR(i, size + 1) memset(products[i], 0, sizeof(Pack) * (i + 1));
    for (Index begin = 0; begin < p->n; begin += RUN) {
        if (begin + RUN > p->n) memset(white, 0, sizeof white);
        FOR(i, smaller(RUN, p->n - begin)) {
            const Index t = begin + i;
            const Transition step = p->steps[t];
            Pack record[X_ALL + 2];
            EACH(j, m + 2) record[j] = records[t * (m + 2) + j];
            Pack root = pack_sqrt(PRECISION(record));
            FOR(b, size) {
                Pack x[X_ALL], value = all(block->values[t * size + b]);
                EACH(j, m) x[j] = a[b][j];
                transit(&step, x, 0);
                white[b][i] = root * absorb(m, waves_at(p, m, t), record, x, value);
                EACH(j, m) a[b][j] = x[j];
            }
            white[size][i] = root * INNOVATION(record);
        }
        FOR(i, size + 1) {
            Pack row[RUN];
            EACH(r, RUN) row[r] = white[i][r];
            FOR(j, i + 1) {
                Pack total = products[i][j];
                EACH(r, RUN) total += row[r] * white[j][r];
                products[i][j] = total;
            }
        }
    }
}

static void block_products(const Processes *p, const Block *block, const Pack *records,
                           Pack products[][BLOCK + 1]) {
    SIZED(p, block_products_sized, p, block, records, products);
}

/* Draw one pack's weights on a block, with its processes integrated out. */
static void draw_weights(Chain *chain, const Block *block, Index first, const Pack *records) {
    Index size = block->size, width = chain->width, harmonics = chain->n_columns - chain->data.s;
    Pack products[BLOCK + 1][BLOCK + 1], sd[BLOCK], change[BLOCK], z[BLOCK], own, any;
    block_products(&chain->p, block, records, products);
    FOR(i, PACK) own[i] = first + i < chain->d, any[i] = first + i < chain->l;
    Pack season_sd = any * pack_sqrt(variances_at(&chain->p, first).of[PART_SEASON]);
    /* A weight is its prior mean plus sd times a unit normal. One that is fixed has sd 0. */
    FOR(b, size) {
        Index j = block->column[b];
        sd[b] = j < chain->k ? own : j < harmonics ? own * chain->prior.coefficient_sd : season_sd;
        Pack to_mean =
            (j < chain->k ? block->common[b] : 0) - AT(chain->weights + j * width + first);
        change[b] = sd[b] > 0 ? to_mean : NOTHING;
    }
    Pack *score = products[size];
    FOR(i, size) {
        FOR(j, size) score[i] -= (j <= i ? products[i][j] : products[j][i]) * change[j];
        score[i] *= sd[i];
    }
    FOR(i, size)
        FOR(j, i + 1) products[i][j] = products[i][j] * sd[i] * sd[j] + (double)(i == j);
    pack_cholesky(products[0], size, BLOCK + 1);
    pack_solve_lower(products[0], size, BLOCK + 1, score);
    pack_normals(&chain->streams, z, size);
    FOR(b, size) score[b] += z[b];
    pack_solve_upper(products[0], size, BLOCK + 1, score);
    FOR(b, size) {
        change[b] += sd[b] * score[b];
        /* Rounding can spoil the factor when noiseless series meet collinear columns. */
        change[b] = score[0] == score[0] ? change[b] : NOTHING;
        AT(chain->weights + block->column[b] * width + first) += change[b];
    }
    FOR(t, chain->n) {
        Pack moved = NOTHING;
        FOR(b, size) moved += block->values[t * size + b] * change[b];
        AT(chain->p.residual + t * width + first) -= moved;
    }
}

/* Draw a block of weights, and then every part of every process. */
static void draw_weights_and_paths(Chain *chain, Index most) {
    Arena rest = chain->rest;
    Block block = choose_block(chain, &rest, most);
    double largest = largest_volatility(&chain->p);
    FOR_PACKS(first, chain->width) {
        run_filter(&chain->p, first, KNOWN_NEITHER, chain->records, NULL);
        if (block.size && (first < chain->d || chain->data.s))
            draw_weights(chain, &block, first, chain->records);
        draw_paths(&chain->p, &chain->streams, chain->records, &chain->paths, first, largest);
    }
}

static double loadings_log_prior(const Chain *chain, Index j) {
    const double *loadings = chain->weights + j * chain->width;
    Exchangeable prior = exchangeable(1, chain->prior.common_loading_sd, chain->d);
    return (prior.common * square(sum(loadings, chain->d)) - dot(loadings, loadings, chain->d)) / 2;
}

/* Multiply a shared process by exp(step), and divide its loadings. The season's coefficients grow
 * with their deviation, so their prior and their Jacobian cancel. Returns the change in the log
 * prior of the rest, with its Jacobian. */
static double rescale(Chain *chain, Index j, double step) {
    Index lane = chain->d + j, width = chain->width, s = chain->data.s;
    double factor = exp(step),
           before = loadings_log_prior(chain, j) + variance_log_prior(chain, lane);
    FOR(t, chain->n) {
        chain->columns[t * chain->n_columns + j] *= factor;
        chain->p.residual[t * width + lane] *= factor;
    }
    FOR(i, chain->d) chain->weights[j * width + i] /= factor;
    FOR(i, s) chain->weights[(chain->n_columns - s + i) * width + lane] *= factor;
    FOR(c, chain->prior.c) chain->p.log_variance[c * width + lane] += 2 * step;
    return loadings_log_prior(chain, j) + variance_log_prior(chain, lane) - before +
           (chain->n - chain->d) * step;
}

/* The data doesn't see how a product divides between a shared process and its loadings, and the
 * other moves change that slowly (Liu and Sabatti 2000). */
static void move_scales(Chain *chain) {
    for (Index first = chain->d / PACK * PACK; first < chain->width; first += PACK) {
        Index begin = larger(chain->d - first, 0), end = smaller(PACK, chain->l - first);
        Pack step, log_ratio = -AT(chain->log_likelihood + first);
        for (Index i = begin; i < end; i++) {
            step[i] = random_standard_normal(chain->rng) * 1.6 / sqrt(chain->d + 1.0);
            log_ratio[i] += rescale(chain, first + i - chain->d, step[i]);
        }
        Pack log_likelihood = run_filter(&chain->p, first, KNOWN_NEITHER, NULL, NULL);
        for (Index i = begin; i < end; i++)
            if (accept(chain->rng, log_ratio[i] + log_likelihood[i]))
                chain->log_likelihood[first + i] = log_likelihood[i];
            else
                rescale(chain, first + i - chain->d, -step[i]);
    }
}

/* Draw how much of each of a block's shared processes to add to process j. `products` are those of
 * its pack. Taking as much of j's loadings from theirs leaves the series as they were. */
static void shear(Chain *chain, const Block *block, Pack products[][BLOCK + 1], Index j) {
    Index size = block->size, d = chain->d, width = chain->width, lane = d + j, i = lane % PACK;
    double *loadings = chain->weights + j * width, precision[BLOCK * BLOCK], step[BLOCK];
    double *season = chain->weights + (chain->n_columns - chain->data.s) * width;
    double seasonal = chain->data.s ? exp(-chain->p.log_variance[PART_SEASON * width + lane]) : 0;
    double common = exchangeable(1, chain->prior.common_loading_sd, d).common * sum(loadings, d);
    FOR(a, size) {
        const double *other = chain->weights + block->column[a] * width;
        step[a] = dot(other, loadings, d) - common * sum(other, d) - products[size][a][i];
        FOR(b, a + 1) precision[a * size + b] = products[a][b][i];
        precision[a * size + a] -= 2 * loadings_log_prior(chain, j);
        FOR(h, chain->data.s) {
            const double *row = season + h * width + d;
            step[a] -= seasonal * row[block->column[a]] * row[j];
            FOR(b, a + 1)
                precision[a * size + b] += seasonal * row[block->column[a]] * row[block->column[b]];
        }
    }
    if (cholesky(precision, size)) return;
    solve_lower(precision, step, size);
    FOR(a, size) step[a] += random_standard_normal(chain->rng);
    solve_upper(precision, step, size);
    FOR(a, size) {
        Index other = block->column[a];
        add_scaled(chain->weights + other * width, -step[a], loadings, d);
        FOR(h, chain->data.s) season[h * width + lane] += step[a] * season[h * width + d + other];
    }
    FOR(t, chain->n) {
        double *row = chain->columns + t * chain->n_columns;
        FOR(a, size) row[j] += step[a] * row[block->column[a]];
        chain->p.residual[t * width + lane] += dot(step, block->values + t * size, size);
    }
}

/* Nor does the data see how the shared processes are mixed. This adds some of them to the others,
 * so that each can come to hold one time scale. */
static void move_shears(Chain *chain) {
    Arena rest = chain->rest, *arena = &rest;
    Index d = chain->d, k = chain->k;
    Block block = {0};
    char *chosen = TAKE(char, k);
    FOR(j, k)
        if ((chosen[j] = uniform(chain->rng) * (k - j) < smaller(k / 2, BLOCK / 3) - block.size))
            block.column[block.size++] = j;
    block.values = TAKE(double, chain->n *block.size);
    FOR(t, chain->n)
        FOR(b, block.size)
            block.values[t * block.size + b] =
                chain->p.residual[t * chain->width + d + block.column[b]];
    for (Index first = d - d % PACK; first < chain->width; first += PACK) {
        Pack products[BLOCK + 1][BLOCK + 1];
        run_filter(&chain->p, first, KNOWN_NEITHER, chain->records, NULL);
        block_products(&chain->p, &block, chain->records, products);
        for (Index j = larger(first - d, 0); j < smaller(first + PACK - d, k); j++)
            if (!chosen[j]) shear(chain, &block, products, j);
    }
}
