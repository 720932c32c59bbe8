/* What every kernel shares: argument types, scratch memory, random numbers and LAPACK.
 *
 * A kernel is a function declared with KERNEL. Its parameter list is the only statement of its
 * signature: the bridge reads it, and checks every call against it, under every backend.
 *
 *     RECORD {                           Python passes any object with these attributes.
 *         Size n;                        A Size is not passed: it receives a length.
 *         Reals(n) x, y;                 Arrays are row-major. RealsOut and IntsOut are written.
 *         Ints(n) group BELOW(k);        Each entry lies in [0, k). WITHIN(a, b) is [a, b).
 *         Ints(k + 1) start SPLITS(n);   Rises, or stays level, from 0 to n.
 *     } Points;
 *     KERNEL f(Points old, Points fresh SIZES(n = m), Index draws, RealsOut(draws, m) out)
 *
 * A size has one value throughout a call, unless SIZES renames it inside a record. It comes from
 * the Index of that name, or else from the first axis declared as `n` or as `n + 1`, say. Other
 * axes may be sums and products of sizes. Records nest. In C an array has `at`, `rows`, `columns`
 * and `depth`: lengths past its last axis are 1, and `depth` spans all axes after the second.
 *
 * A kernel returns a status: zero or more, NO_MEMORY, or REFUSED by way of REQUIRE. */
#include <math.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "numpy/random/distributions.h"

typedef int64_t Index, Size;
typedef bitgen_t *Random;
typedef struct {
    const double *at;
    Index rows, columns, depth;
} Reals;
typedef struct {
    double *at;
    Index rows, columns, depth;
} RealsOut;
typedef struct {
    const Index *at;
    Index rows, columns, depth;
} Ints;
typedef struct {
    Index *at;
    Index rows, columns, depth;
} IntsOut;

#define KERNEL static int
#define RECORD typedef struct
#define Reals(...) Reals
#define RealsOut(...) RealsOut
#define Ints(...) Ints
#define IntsOut(...) IntsOut
#define BELOW(end)
#define WITHIN(first, end)
#define SPLITS(total)
#define SIZES(...)

#define INLINE static inline __attribute__((always_inline))
#define FOR(i, n) for (Index i = 0; i < (n); i++)
#define NO_MEMORY (-1)
#define REFUSED (-2)
#define LOG_2PI 1.8378770664093453

/* Why this thread's last kernel refused its arguments. Python raises it as a ValueError. */
static thread_local char refusal[400];

__attribute__((cold, format(printf, 1, 2))) static int refuse(const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(refusal, sizeof refusal, format, values);
    va_end(values);
    return REFUSED;
}

/* Leave the kernel unless a condition holds, with a message as for printf. */
#define REQUIRE(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition)) return refuse(__VA_ARGS__);                                              \
    } while (0)

INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }
INLINE Index larger(Index a, Index b) { return a > b ? a : b; }
INLINE double square(double x) { return x * x; }

/* Zeroed, 64-byte aligned buffers that are freed together when the Scratch leaves scope. */
enum { MAX_BUFFERS = 96 };
typedef struct {
    void *blocks[MAX_BUFFERS];
    int used, failed;
} Scratch;

static void release(Scratch *scratch) {
    FOR(i, scratch->used) free(scratch->blocks[i]);
}

static void *reserve(Scratch *scratch, size_t bytes) {
    char *block = scratch->used < MAX_BUFFERS ? (char *)calloc(bytes + 64, 1) : NULL;
    if (!block) {
        scratch->failed = 1;
        return NULL;
    }
    scratch->blocks[scratch->used++] = block;
    return block + (64 - (uintptr_t)block % 64) % 64;
}

#define SCRATCH                                                                                    \
    Scratch scratch_ __attribute__((cleanup(release))) = {{0}, 0, 0}, *scratch = &scratch_
#define NEW(type, n) ((type *)reserve(scratch, sizeof(type) * (size_t)(n)))

INLINE double dot(const double *a, const double *b, Index n) {
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (Index i = 0; i < n; i++) total += a[i] * b[i];
    return total;
}

INLINE void add_scaled(double *target, double scale, const double *source, Index n) {
#pragma omp simd
    for (Index i = 0; i < n; i++) target[i] += scale * source[i];
}

INLINE void copy(double *target, const double *source, Index n) {
    memcpy(target, source, sizeof(double) * n);
}

INLINE void clear(double *target, Index n) { memset(target, 0, sizeof(double) * n); }

/* A sum of logarithms that takes few of them. */
typedef struct {
    double sum, product;
} LogSum;
#define EMPTY_LOG_SUM {0.0, 1.0}

INLINE void add_log(LogSum *total, double factor) {
    double next = total->product * factor;
    if (next > 1e-250 && next < 1e250) {
        total->product = next;
        return;
    }
    total->sum += log(total->product) + log(factor);
    total->product = 1;
}

INLINE double log_total(LogSum total) { return total.sum + log(total.product); }

INLINE double uniform(Random rng) { return rng->next_double(rng->state); }
INLINE int accept(Random rng, double log_ratio) {
    return log_ratio >= 0 || -random_standard_exponential(rng) < log_ratio;
}

/* Turn log weights into weights whose largest is 1; return the log of that largest. */
static double exponentiate(double *weights, Index n) {
    double top = -INFINITY;
    FOR(i, n)
        if (weights[i] > top) top = weights[i];
    FOR(i, n) weights[i] = weights[i] > top - 40 ? exp(weights[i] - top) : 0;
    return top;
}

INLINE double sum(const double *values, Index n) {
    double total = 0;
    FOR(i, n) total += values[i];
    return total;
}

/* An index drawn in proportion to weights. */
INLINE Index choose(Random rng, const double *weights, Index n) {
    double left = uniform(rng) * sum(weights, n);
    Index last = 0;
    FOR(i, n)
        if (weights[i] > 0) {
            last = i;
            if ((left -= weights[i]) < 0) break;
        }
    return last;
}

/* SciPy's BLAS and LAPACK, set by the bridge. They are column-major: their upper triangle is
 * our lower one, which is the only one that the wrappers below read or write. */
typedef const char *Flag;
static void (*scipy_dgemm)(Flag, Flag, int *, int *, int *, double *, const double *, int *,
                           const double *, int *, double *, double *, int *);
static void (*scipy_dsyrk)(Flag, Flag, int *, int *, double *, const double *, int *, double *,
                           double *, int *);
static void (*scipy_dtrsm)(Flag, Flag, Flag, Flag, int *, int *, double *, const double *, int *,
                           double *, int *);
static void (*scipy_dpotrf)(Flag, int *, double *, int *, int *);
static void (*scipy_dpotri)(Flag, int *, double *, int *, int *);
static void (*scipy_dpstrf)(Flag, int *, double *, int *, int *, int *, double *, double *, int *);

/* c (m, n) = a (m, k) b (k, n) */
static void multiply(double *c, const double *a, const double *b, int m, int k, int n) {
    double one = 1, zero = 0;
    if (m && n) scipy_dgemm("N", "N", &n, &m, &k, &one, b, &n, a, &k, &zero, c, &n);
}

/* c (n, n) += scale a'a, for a (k, n) */
static void add_column_products(double *c, double scale, const double *a, int k, int n) {
    double one = 1;
    if (k && n) scipy_dsyrk("U", "N", &n, &k, &scale, a, &n, &one, c, &n);
}

/* c (n, n) += scale aa', for a (n, k) */
static void add_row_products(double *c, double scale, const double *a, int n, int k) {
    double one = 1;
    if (k && n) scipy_dsyrk("U", "T", &n, &k, &scale, a, &k, &one, c, &n);
}

/* Up to this size, LAPACK spends longer setting up, and waking its threads, than computing. */
enum { SMALL = 32 };

/* a (n, n) becomes its lower Cholesky factor. Nonzero if it is not positive definite. */
static int cholesky(double *a, int n) {
    int info = 0;
    if (n > SMALL) {
        scipy_dpotrf("U", &n, a, &n, &info);
        return info;
    }
    FOR(j, n) {
        double *row = a + j * n, pivot = row[j] - dot(row, row, j);
        if (!(pivot > 0)) return j + 1;
        row[j] = sqrt(pivot);
        double scale = 1 / row[j];
        for (Index i = j + 1; i < n; i++)
            a[i * n + j] = (a[i * n + j] - dot(a + i * n, row, j)) * scale;
    }
    return 0;
}

/* The log determinant of the matrix whose Cholesky factor is given. */
static double log_determinant(const double *factor, Index n) {
    LogSum total = EMPTY_LOG_SUM;
    FOR(i, n) add_log(&total, factor[i * n + i]);
    return 2 * log_total(total);
}

INLINE void solve_lower(const double *factor, double *b, Index n) {
    FOR(i, n) b[i] = (b[i] - dot(factor + i * n, b, i)) / factor[i * n + i];
}

INLINE void solve_upper(const double *factor, double *b, Index n) {
    for (Index i = n - 1; i >= 0; i--) {
        b[i] /= factor[i * n + i];
        add_scaled(b, -b[i], factor + i * n, i);
    }
}

/* b (n, k) becomes factor^-1 b, or factor^-T b. */
static void solve_columns(const double *factor, double *b, int n, int k, int transposed) {
    double one = 1;
    if (k && n) scipy_dtrsm("R", "U", transposed ? "T" : "N", "N", &k, &n, &one, factor, &n, b, &k);
}

static void mirror(double *a, Index n) {
    FOR(i, n)
        FOR(j, i) a[j * n + i] = a[i * n + j];
}

/* A Cholesky factor becomes the inverse of its matrix, both triangles. */
static void invert(double *factor, int n) {
    int info;
    if (n > SMALL)
        scipy_dpotri("U", &n, factor, &n, &info);
    else {
        double inverse[SMALL * SMALL]; /* Of the factor, transposed. */
        FOR(j, n) {
            double *column = inverse + j * n;
            for (Index i = j; i < n; i++)
                column[i] =
                    ((i == j) - dot(factor + i * n + j, column + j, i - j)) / factor[i * n + i];
        }
        FOR(i, n)
            FOR(j, i + 1) factor[i * n + j] = dot(inverse + i * n + i, inverse + j * n + i, n - i);
    }
    mirror(factor, n);
}
