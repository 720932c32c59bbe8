/* The O(n) Cholesky factorisation of a sum of Materns plus noise, and its reverse pass.
 *
 * A Matern of order m is k(t) = h' F(rate t) p, where F(x) = exp(x (J - I)), J shifts a vector up
 * by one, h picks the first entry, and p is the variance times (1), (1, 1) or (1, 1, 2/3). The
 * local and shared kernels are two such blocks. With f the state predicted from earlier inputs
 * and S its covariance, an input has g = p - S h, variance d = h'g + white and innovation
 * e = y - h'f, and then f += g e / d and S += g g' / d.
 *
 * This is the semiseparable recursion of celerite (Foreman-Mackey et al. 2017), whose reverse pass
 * is in Foreman-Mackey (2018).
 *
 * Several columns advance together, one per lane. Each lane may carry q right-hand sides. */
#include "lanes.h"

enum { MAX_STATE = 6 };

#define UNROLLED(i, n) _Pragma("GCC unroll 6") for (int i = 0; i < (n); i++)

typedef struct {
    int m, blocks;
    Index q;
    double rate[2];
    Lanes p[MAX_STATE], white;
    Lanes count; /* how many columns each lane's determinant stands for */
    const double *x;
    Piece piece;
    Lanes *values;         /* (n, q): data in, innovations out */
    const Lanes *observed; /* (n) ones and zeros, or NULL for all ones */
    Lanes *inverse;        /* (n): 1 / d, and 0 where unobserved */
    Lanes *tape;           /* (n, s s + q s): S and f before each input, or NULL */
    Lanes *state;          /* (q, s) */
    double *steps;         /* (n, 4): each block's x and exp(-x) */
    int generate;          /* turn standard normal values into a draw instead */
} Run;

typedef struct {
    Lanes p[MAX_STATE], white, log_rate[2];
} RunGradient;

/* Optional outputs of the reverse pass, (n) each, for a run with q <= 1. */
typedef struct {
    Lanes *mean, *local_mean, *variance;
} RunMoments;

/* v = F v, or F' v, on entries `stride` apart. */
INLINE void advance(Lanes *v, int stride, const double *step, int m, int blocks, int transposed) {
    UNROLLED(b, blocks) {
        double x = step[2 * b], decay = step[2 * b + 1];
        Lanes *first = v + (b * m + (transposed ? m - 1 : 0)) * stride;
        int next = transposed ? -stride : stride;
        UNROLLED(i, m) {
            Lanes total = first[i * next];
            if (i + 1 < m) total += x * first[(i + 1) * next];
            if (i + 2 < m) total += 0.5 * x * x * first[(i + 2) * next];
            first[i * next] = decay * total;
        }
    }
}

INLINE void advance_matrix(Lanes *S, const double *step, int m, int blocks, int transposed) {
    int s = m * blocks;
    UNROLLED(i, s) advance(S + i * s, 1, step, m, blocks, transposed);
    UNROLLED(i, s) advance(S + i, s, step, m, blocks, transposed);
}

INLINE Lanes pick(const Lanes *v, int m, int blocks) { return blocks > 1 ? v[0] + v[m] : v[0]; }

INLINE Lanes inner(const Lanes *a, const Lanes *b, int s) {
    Lanes total = a[0] * b[0];
    UNROLLED(i, s - 1) total += a[i + 1] * b[i + 1];
    return total;
}

/* Add a' (J - I) v for each block. */
INLINE void add_rate_slope(Lanes *slope, const Lanes *a, const Lanes *v, int m, int blocks) {
    UNROLLED(b, blocks)
        UNROLLED(i, m)
            slope[b] +=
                a[b * m + i] * (i + 1 < m ? v[b * m + i + 1] - v[b * m + i] : -v[b * m + i]);
}

INLINE void forward_as(const Run *run, const int m, const int blocks) {
    const int s = m * blocks;
    const Index q = run->q;
    Lanes S[MAX_STATE * MAX_STATE], g[MAX_STATE], w[MAX_STATE];
    Lanes floor = 1e-14 * pick(run->p, m, blocks) + 1e-300;
    double last = -1, step[4] = {0};
    UNROLLED(i, s * s) S[i] = ZERO;
    memset(run->state, 0, sizeof(Lanes) * q * s);
    FOR(n, run->piece.n) {
        double gap = n ? run->x[run->piece.members[n]] - run->x[run->piece.members[n - 1]] : 0;
        if (fabs(gap - last) > 1e-14 * gap)
            UNROLLED(b, blocks) {
                step[2 * b] = fmin(run->rate[b] * gap, 300), step[2 * b + 1] = exp(-step[2 * b]);
                last = gap;
            }
        advance_matrix(S, step, m, blocks, 0);
        Lanes *tape = run->tape ? run->tape + n * (s * s + q * s) : NULL;
        if (tape)
            memcpy(tape, S, sizeof(Lanes) * s * s), memcpy(run->steps + 4 * n, step, sizeof step);
        UNROLLED(i, s) g[i] = run->p[i] - pick(S + i * s, m, blocks);
        Lanes d = pick(g, m, blocks) + run->white;
        d = d < floor ? floor : d;
        Lanes inverse = run->inverse[n] = run->observed ? run->observed[n] / d : 1 / d;
        UNROLLED(i, s) w[i] = g[i] * inverse;
        UNROLLED(i, s)
            UNROLLED(j, s) S[i * s + j] += g[i] * w[j];
        if (run->generate)
            FOR(lane, LANES) d[lane] = sqrt(d[lane]);
        FOR(k, q) {
            Lanes f[MAX_STATE], *value = run->values + n * q + k;
            UNROLLED(i, s) f[i] = run->state[k * s + i];
            advance(f, 1, step, m, blocks, 0);
            if (tape)
                UNROLLED(i, s) tape[s * s + k * s + i] = f[i];
            Lanes e = run->generate ? *value * d : *value - pick(f, m, blocks);
            *value = run->generate ? e + pick(f, m, blocks) : e;
            UNROLLED(i, s) run->state[k * s + i] = f[i] + w[i] * e;
        }
    }
}

/* The reverse pass differentiates L = -1/2 sum(count log d + e^2 / d) by undoing the forward steps,
 * from the last input to the first. A name ending in _bar is L's derivative in that quantity: its
 * adjoint. Two adjoints are carried from one input to the one before, those of f and of S.
 *
 * They are also the smoother's r and -N / 2 (de Jong 1989; Durbin and Koopman 2012, section 4.4),
 * so the same pass gives posterior means, and, if run without data, posterior variances. */

/* One input's forward quantities, and the adjoints that its updates add to. */
typedef struct {
    const Lanes *S;
    const double *step;
    Lanes inverse, g[MAX_STATE], gain[MAX_STATE]; /* 1 / d, g and g / d */
    Lanes d_bar, g_bar[MAX_STATE], rate_bar[2];
} Undoing;

/* Undo S += g g' / d, and the term -1/2 count log d. */
INLINE void undo_covariance_update(Undoing *at, const Lanes *S_bar, Lanes count, const int s) {
    UNROLLED(i, s) at->g_bar[i] = 2 * inner(S_bar + i * s, at->gain, s);
    at->d_bar = -0.5 * (count * at->inverse + inner(at->g_bar, at->gain, s));
}

/* Undo f += g e / d, the term -1/2 e^2 / d, and e = y - h'f. Returns minus the adjoint of y. */
INLINE Lanes undo_state_update(Undoing *at, Lanes *f_bar, Lanes e, const int m, const int blocks) {
    Lanes scaled = e * at->inverse, carried = inner(at->gain, f_bar, m * blocks);
    at->d_bar += scaled * (0.5 * scaled - carried);
    UNROLLED(i, m * blocks) at->g_bar[i] += f_bar[i] * scaled;
    UNROLLED(b, blocks) f_bar[b * m] += scaled - carried;
    return scaled - carried;
}

/* Undo d = h'g + white and g = p - S h. S_bar is kept symmetric. */
INLINE void undo_variance(Undoing *at, Lanes *S_bar, RunGradient *slope, const int m,
                          const int blocks) {
    const int s = m * blocks;
    slope->white += at->d_bar;
    UNROLLED(b, blocks) at->g_bar[b * m] += at->d_bar;
    UNROLLED(i, s) {
        slope->p[i] += at->g_bar[i];
        UNROLLED(b, blocks) {
            S_bar[i * s + b * m] -= 0.5 * at->g_bar[i];
            S_bar[b * m * s + i] -= 0.5 * at->g_bar[i];
        }
    }
}

/* Undo S = F S F'. F's derivative in its log rate is x (J - I) F, and it acts on both sides. */
INLINE void undo_transition(const Undoing *at, Lanes *S_bar, RunGradient *slope, const int m,
                            const int blocks) {
    const int s = m * blocks;
    Lanes one_side[2] = {ZERO, ZERO};
    UNROLLED(i, s) add_rate_slope(one_side, S_bar + i * s, at->S + i * s, m, blocks);
    UNROLLED(b, blocks) slope->log_rate[b] += at->step[2 * b] * (at->rate_bar[b] + 2 * one_side[b]);
    advance_matrix(S_bar, at->step, m, blocks, 1);
}

/* Adds to `slope`, and turns the innovations in `values` into the precision times the data. */
INLINE void backward_as(const Run *run, RunGradient *slope, const RunMoments *out, const int m,
                        const int blocks) {
    const int s = m * blocks;
    const Index q = run->q;
    Lanes S_bar[MAX_STATE * MAX_STATE];
    UNROLLED(i, s * s) S_bar[i] = ZERO;
    memset(run->state, 0, sizeof(Lanes) * q * s); /* It now holds each f_bar. */
    for (Index n = run->piece.n - 1; n >= 0; n--) {
        Undoing at;
        at.S = run->tape + n * (s * s + q * s), at.step = run->steps + 4 * n;
        at.inverse = run->inverse[n], at.rate_bar[0] = at.rate_bar[1] = ZERO;
        UNROLLED(i, s) {
            at.g[i] = run->p[i] - pick(at.S + i * s, m, blocks);
            at.gain[i] = at.g[i] * at.inverse;
        }
        undo_covariance_update(&at, S_bar, run->count, s);
        if (out && !q) { /* As Smoothed has it: the precision if observed, else the variance. */
            Lanes variance = pick(at.g, m, blocks);
            FOR(i, s) variance -= 2 * at.g[i] * inner(S_bar + i * s, at.g, s);
            out->variance[n] = at.inverse > ZERO ? -2 * at.d_bar : variance;
        }
        FOR(k, q) {
            const Lanes *f = at.S + s * s + k * s;
            Lanes f_bar[MAX_STATE], *value = run->values + n * q + k;
            UNROLLED(i, s) f_bar[i] = run->state[k * s + i];
            *value = undo_state_update(&at, f_bar, *value, m, blocks);
            if (out) {
                out->mean[n] = pick(f, m, blocks) + inner(at.g, f_bar, s);
                out->local_mean[n] = f[0] + inner(run->p, f_bar, m) - inner(at.S, f_bar, s);
            }
            add_rate_slope(at.rate_bar, f_bar, f, m, blocks); /* Undo f = F f. */
            advance(f_bar, 1, at.step, m, blocks, 1);
            UNROLLED(i, s) run->state[k * s + i] = f_bar[i];
        }
        undo_variance(&at, S_bar, slope, m, blocks);
        undo_transition(&at, S_bar, slope, m, blocks);
    }
}

/* Each size is compiled apart, so that its small loops unroll. */
#define BY_SIZE(function, ...)                                                                     \
    switch (2 * run->m + run->blocks) {                                                            \
    case 3: function(__VA_ARGS__, 1, 1); break;                                                    \
    case 4: function(__VA_ARGS__, 1, 2); break;                                                    \
    case 5: function(__VA_ARGS__, 2, 1); break;                                                    \
    case 6: function(__VA_ARGS__, 2, 2); break;                                                    \
    case 7: function(__VA_ARGS__, 3, 1); break;                                                    \
    default: function(__VA_ARGS__, 3, 2);                                                          \
    }

__attribute__((noinline)) static void forward(const Run *run) { BY_SIZE(forward_as, run) }

__attribute__((noinline)) static void backward(const Run *run, RunGradient *slope,
                                               const RunMoments *out) {
    BY_SIZE(backward_as, run, slope, out)
}
