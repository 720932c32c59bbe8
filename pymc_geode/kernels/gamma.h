/* The truncated gamma distribution, safe far into either tail. */

enum { BELOW_ONE = -1, ABOVE_ONE = 1 };

/* log x, for x ~ Gamma(shape, rate) restricted to one side of 1. Needs shape >= 1.
 *
 * y = log x has the log-concave density exp(shape y - rate e^y). Where that falls steeply from
 * y = 0, its tangent there is a tight exponential envelope. Otherwise a quarter or more of the
 * gamma's mass is on the allowed side, and plain rejection is quick. */
static double log_truncated_gamma(Random rng, double shape, double rate, int side) {
    double slope = side * (rate - shape);
    if (slope > 0.4 * sqrt(shape))
        for (;;) {
            double y = side * random_standard_exponential(rng) / slope;
            if (random_standard_exponential(rng) >= rate * (expm1(y) - y)) return y;
        }
    if (!(isfinite(slope) && rate > 0)) return NAN;
    for (;;) {
        double x = random_standard_gamma(rng, shape) / rate;
        if (side * (x - 1) > 0) return log(x);
    }
}

/* log of the integral of x^(shape - 1) exp(-rate x) over (0, 1). */
static double log_gamma_integral(double shape, double rate) {
    if (!(rate > shape + 6 * sqrt(shape) + 40)) {
        double term = 1, total = 1;
        for (double k = shape + 1; term > 1e-16 * total; k++) total += term *= rate / k;
        return log(total / shape) - rate;
    }
    /* The mass above 1 is under 1e-8 here: its leading term leaves no error of note. */
    double whole = lgamma(shape) - shape * log(rate);
    return whole + log1p(-exp(-whole - rate) / (rate - shape + 1));
}

/* exp(-1 - log_gamma_integral(shape, 1)), with no branch, so that loops over it vectorise. */
INLINE double unit_rate_normaliser(double shape) {
    double x = 1 / shape, top = 1, bottom = 1;
#pragma GCC unroll 16
    for (int k = 16; k >= 1; k--) {
        bottom *= 1 + k * x;
        top = bottom + x * top;
    }
    return shape * bottom / top;
}
