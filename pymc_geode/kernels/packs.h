/* Packs of doubles as wide as the processor's registers, with the functions and random numbers
 * that the line model needs of them. */
#ifdef __AVX__
enum { PACK = 4 };
#else
enum { PACK = 2 };
#endif
typedef double Pack __attribute__((vector_size(8 * PACK), aligned(8)));
typedef uint64_t Bits __attribute__((vector_size(8 * PACK), aligned(8)));

#define EACH(i, n) _Pragma("GCC unroll 9") for (int i = 0; i < (n); i++)
#define NOTHING ((Pack){0})
#define AHEAD(address, stride) __builtin_prefetch((address) + 8 * (stride))
#define AT(address) (*(Pack *)(address))

INLINE Index padded(Index n) { return (n + PACK - 1) / PACK * PACK; }
INLINE Pack all(double x) { return NOTHING + x; }
INLINE Pack at_least(Pack x, double least) { return x < least ? all(least) : x; }

INLINE double pack_sum(Pack x) {
    double total = 0;
    EACH(i, PACK) total += x[i];
    return total;
}

INLINE double pack_product(Pack x) {
    double total = 1;
    EACH(i, PACK) total *= x[i];
    return total;
}

INLINE Pack pack_sqrt(Pack x) {
    EACH(i, PACK) x[i] = __builtin_sqrt(x[i]);
    return x;
}

/* Arguments beyond +-700 count as that. With x = k log 2 + r, a Taylor series gives exp r. */
INLINE Pack pack_exp(Pack x) {
    const double rounder = 0x1.8p52; /* Adding it leaves the nearest integer in the low bits. */
    x = -at_least(-at_least(x, -700), -700);
    Pack shifted = x * M_LOG2E + rounder, r = x - (shifted - rounder) * M_LN2, series = all(1);
    _Pragma("GCC unroll 11") for (int j = 11; j > 0; j--) series = 1 + series * (r * (1.0 / j));
    return series * (Pack)(((Bits)shifted + 1023) << 52);
}

/* NaN unless x is positive and finite. With x = 2^k m, log m = 2 artanh((m - 1) / (m + 1)). */
INLINE Pack pack_log(Pack x) {
    Bits exponent = ((Bits)x + ((Bits)all(1) - (Bits)all(M_SQRT1_2))) >> 52;
    Pack m = (Pack)((Bits)x - ((exponent - 1023) << 52));
    Pack k = (Pack)(exponent | (Bits)all(0x1p52)) - (0x1p52 + 1023);
    Pack s = (m - 1) / (m + 1), series = NOTHING;
    EACH(j, 9) series = series * (s * s) + 2.0 / (17 - 2 * j);
    return ((x > 0) & (x < INFINITY)) ? k * M_LN2 + s * series : all(NAN);
}

/* A xoshiro256++ generator (Blackman and Vigna 2021) in each lane, seeded from NumPy's. A sweep
 * takes about ten normals per entry of the data, which one at a time would be most of its cost. */
typedef struct {
    Bits s[4];
} Streams;

static Streams seed_streams(Random rng) {
    Streams streams;
    FOR(word, 4)
        FOR(i, PACK) streams.s[word][i] = rng->next_uint64(rng->state);
    return streams;
}

INLINE Bits next_bits(Streams *streams) {
    Bits *s = streams->s, total = s[0] + s[3], bits = (total << 23 | total >> 41) + s[0];
    Bits shifted = s[1] << 17;
    s[2] ^= s[0], s[3] ^= s[1], s[1] ^= s[2], s[0] ^= s[3], s[2] ^= shifted;
    s[3] = s[3] << 45 | s[3] >> 19;
    return bits;
}

/* In (0, 1]. */
INLINE Pack pack_uniform(Streams *streams) {
    return 2 - (Pack)(next_bits(streams) >> 12 | (Bits)all(1));
}

/* Box and Muller (1958) in single precision, which reaches 6.6 deviations. A quarter of the angle
 * is small enough for a short series. `z` needs room for a multiple of 4. */
static void pack_normals(Streams *streams, Pack *z, Index count) {
    typedef float Floats __attribute__((vector_size(8 * PACK)));
    typedef int32_t Words __attribute__((vector_size(8 * PACK)));
    const int32_t root_half = 0x3f3504f3; /* The bits of sqrt(1 / 2). */
    Streams own = *streams;
    for (Index i = 0; i < count; i += 4) {
        Floats u = __builtin_convertvector((Words)next_bits(&own) & 0x7fffffff, Floats) + 0.5f;
        Words k = ((Words)u - root_half) >> 23;
        Floats m = (Floats)((Words)u - (k << 23)), s = (m - 1) / (m + 1), s2 = s * s;
        Floats radius = __builtin_convertvector(31 - k, Floats) * (float)(2 * M_LN2) -
                        s * (4 + s2 * (4.0f / 3 + s2 * (4.0f / 5 + s2 * (4.0f / 7))));
        EACH(j, 2 * PACK) radius[j] = __builtin_sqrtf(radius[j]);
        Floats a =
            __builtin_convertvector((Words)next_bits(&own), Floats) * (float)(M_PI_4 * 0x1p-31);
        Floats a2 = a * a,
               sine = a * (1 - a2 * (1.0f / 6 - a2 * (1.0f / 120 - a2 * (1.0f / 5040))));
        Floats cosine =
            1 - a2 * (0.5f - a2 * (1.0f / 24 - a2 * (1.0f / 720 - a2 * (1.0f / 40320))));
        EACH(doubling, 2) {
            Floats product = 2 * sine * cosine;
            cosine = cosine * cosine - sine * sine, sine = product;
        }
        Floats pair[2] = {radius * cosine, radius * sine};
#pragma omp simd
        for (int j = 0; j < 4 * PACK; j++) ((double *)(z + i))[j] = ((float *)pair)[j];
    }
    *streams = own;
}

/* A matrix in each lane, with rows `stride` apart, becomes its lower Cholesky factor. The diagonal
 * holds reciprocals. */
static void pack_cholesky(Pack *a, Index n, Index stride) {
    FOR(i, n)
        FOR(j, i + 1) {
            Pack left = a[i * stride + j];
            FOR(k, j) left -= a[i * stride + k] * a[j * stride + k];
            a[i * stride + j] = j < i ? left * a[j * stride + j] : 1 / pack_sqrt(left);
        }
}

INLINE void pack_solve_lower(const Pack *factor, Index n, Index stride, Pack *b) {
    FOR(i, n) {
        FOR(j, i) b[i] -= factor[i * stride + j] * b[j];
        b[i] *= factor[i * stride + i];
    }
}

INLINE void pack_solve_upper(const Pack *factor, Index n, Index stride, Pack *b) {
    for (Index i = n - 1; i >= 0; i--) {
        b[i] *= factor[i * stride + i];
        FOR(j, i) b[j] -= factor[i * stride + j] * b[i];
    }
}

/* Hands out parts of one buffer. Without a buffer it only counts. */
typedef struct {
    double *at;
    Index used;
} Arena;

static void *take(Arena *arena, size_t bytes) {
    double *part = arena->at ? arena->at + arena->used : NULL;
    arena->used += (bytes + 63) / 64 * 8;
    return part;
}
#define TAKE(type, n) ((type *)take(arena, sizeof(type) * (size_t)(n)))
