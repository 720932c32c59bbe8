/* exp and log without branches or tables, so that loops over them vectorise. Their relative error
 * is below 1e-13. */

INLINE double from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint64_t bits_of(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* For x between -700 and 700: 2^k e^r, with e^r from its series. */
INLINE double vector_exp(double x) {
    const double rounder = 0x1.8p52; /* Adding it leaves the nearest integer in the low bits. */
    double shifted = x * M_LOG2E + rounder, r = x - (shifted - rounder) * M_LN2, series = 1;
#pragma GCC unroll 11
    for (int j = 11; j >= 1; j--) series = 1 + series * (r * (1.0 / j));
    return from_bits(bits_of(series) + (bits_of(shifted) << 52));
}

/* For finite x of at least 1: k log 2 + log m, with m near 1 and log m = 2 atanh((m-1) / (m+1)). */
INLINE double vector_log(double x) {
    uint64_t k = (bits_of(x) - bits_of(M_SQRT1_2)) >> 52;
    double m = from_bits(bits_of(x) - (k << 52)), z = (m - 1) / (m + 1), series = 0;
#pragma GCC unroll 8
    for (int j = 15; j >= 1; j -= 2) series = 2.0 / j + series * (z * z);
    return (from_bits(bits_of(0x1p52) | k) - 0x1p52) * M_LN2 + z * series;
}
