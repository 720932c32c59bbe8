/* Vectors of numbers that are computed on together, one per lane. */

/* One register's worth: compilers pass any wider vector through memory, several times slower. */
#if defined(__AVX512F__)
enum { LANES = 8 };
#elif defined(__AVX__)
enum { LANES = 4 };
#else
enum { LANES = 2 };
#endif
typedef double Lanes __attribute__((vector_size(8 * LANES)));

#define ZERO ((Lanes){0})

/* exp(-x) for x from 0 to 700, as a power of two times a Taylor series. */
INLINE Lanes exp_minus(Lanes x) {
    typedef int64_t Bits __attribute__((vector_size(8 * LANES)));
    const double rounder = 6755399441055744.0; /* Adding 1.5 * 2^52 leaves a whole number. */
    Lanes shifted = rounder - x * 1.4426950408889634, twos = shifted - rounder;
    Lanes r = -x - twos * 0.6931471805599453, r2 = r * r, r4 = r2 * r2;
    Lanes low = 1 + r + r2 * (1. / 2 + r * (1. / 6));
    Lanes middle = 1. / 24 + r * (1. / 120) + r2 * (1. / 720 + r * (1. / 5040));
    Lanes high = 1. / 40320 + r * (1. / 362880) + r2 * (1. / 3628800 + r * (1. / 39916800));
    return (low + r4 * (middle + r4 * high)) * (Lanes)(((Bits)shifted + 1023) << 52);
}

INLINE Lanes root(Lanes x) {
    double each[LANES];
    memcpy(each, &x, sizeof x);
#pragma omp simd
    for (int lane = 0; lane < LANES; lane++) each[lane] = __builtin_sqrt(each[lane]);
    memcpy(&x, each, sizeof x);
    return x;
}
