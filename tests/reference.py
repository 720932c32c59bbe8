"""Dense, slow and plain: the answers that the package is checked against."""

import numpy as np
import pytensor
from scipy import stats

MATERN = {
    "Matern12": lambda r: np.exp(-r),
    "Matern32": lambda r: (1 + np.sqrt(3) * r) * np.exp(-np.sqrt(3) * r),
    "Matern52": lambda r: (1 + np.sqrt(5) * r + 5 * r**2 / 3) * np.exp(-np.sqrt(5) * r),
    "Cosine": lambda r: np.cos(2 * np.pi * r),
    "ExpQuad": lambda r: np.exp(-(r**2) / 2),
}


def evaluate(outputs, inputs=(), *values):
    """Evaluate a graph without compiling it."""
    return pytensor.function(list(inputs), outputs, mode="FAST_COMPILE")(*values)


def low_rank(n, width, scales, seed=0, gaps=0.0):
    """Unit noise plus one factor for each scale of the loadings."""
    rng = np.random.default_rng(seed)
    loadings = np.asarray(scales, float)[:, None] * rng.standard_normal((len(scales), width))
    Y = rng.standard_normal((n, len(scales))) @ loadings + rng.standard_normal((n, width))
    return np.where(rng.random(Y.shape) < gaps, np.nan, Y)


def curve(n, width=8, seed=0, noise=0.05):
    """Noisy points on three quarters of a circle."""
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, 1.5 * np.pi, n)
    plane = np.linalg.qr(np.random.default_rng(99).standard_normal((width, 2)))[0].T
    return 3 * np.c_[np.cos(angle), np.sin(angle)] @ plane + noise * rng.standard_normal((n, width))


def hide(Y, share, seed=0):
    return np.where(np.random.default_rng(seed).random(Y.shape) < share, np.nan, Y)


def coverage(result, truth, where):
    return ((result["lower"].values <= truth) & (truth <= result["upper"].values))[where].mean()


def subspace_covariance(axes, alpha2, sigma2):
    return axes * alpha2 @ axes.T + sigma2 * np.eye(len(axes))


def normal_logpdf(y, mean, cov):
    """Of the entries that are not NaN."""
    seen = ~np.isnan(y)
    if not seen.any():
        return 0.0
    return stats.multivariate_normal(mean[seen], cov[np.ix_(seen, seen)]).logpdf(y[seen])


def uneven(Y, seed=0, nu=4):
    """With a scale for each column, and a weight for each row."""
    rng = np.random.default_rng(seed)
    return Y * np.exp(rng.normal(size=Y.shape[1])) / np.sqrt(rng.gamma(nu / 2, 2 / nu, (len(Y), 1)))


def basis_scatter(basis, alpha2, sigma2):
    """The covariance of a row of weight 1."""
    scale = basis.noise.scale
    return subspace_covariance(basis.axes, alpha2, sigma2) * np.outer(scale, scale)


def student_logpdf(y, mean, scatter, nu):
    """Of the entries that are not NaN."""
    seen = ~np.isnan(y)
    if np.isinf(nu) or not seen.any():
        return normal_logpdf(y, mean, scatter)
    return stats.multivariate_t(mean[seen], scatter[np.ix_(seen, seen)], nu).logpdf(y[seen])


def student_conditional(y, mean, scatter, nu):
    """The mean and covariance of the entries that are NaN."""
    seen, (centre, spread) = ~np.isnan(y), conditional(y, mean, scatter)
    distance = (y - mean)[seen] @ np.linalg.solve(scatter[np.ix_(seen, seen)], (y - mean)[seen])
    return centre, spread * (1 + distance / nu) / (1 + (seen.sum() - 2) / nu)


def conditional(y, mean, cov):
    """The mean and covariance of the entries that are NaN."""
    gap = np.isnan(y)
    gain = np.linalg.solve(cov[np.ix_(~gap, ~gap)], cov[np.ix_(~gap, gap)]).T
    return mean[gap] + gain @ (y - mean)[~gap], cov[np.ix_(gap, gap)] - gain @ cov[
        np.ix_(~gap, gap)
    ]


def kernel(name, amplitude, length, a, b=None):
    a = a.reshape(len(a), -1)
    b = a if b is None else b.reshape(len(b), -1)
    return amplitude**2 * MATERN[name](np.linalg.norm(a[:, None] - b, axis=2) / length)


def gp_covariance(z, level, local, shared, loadings):
    """Over the table's entries in row order. `local` and `shared` include their white noise."""
    piece = np.unique(z, return_inverse=True)[1]
    same = piece[:, None] == piece
    common = level[np.ix_(piece, piece)] + same * shared
    return np.kron(same * local, np.eye(len(loadings))) + np.kron(common, loadings @ loadings.T)


def centres(x, z):
    return np.array([x[z == label].mean(axis=0) for label in np.unique(z)])


def z_score(a, b):
    """How many standard errors apart two (chain, draw) samples' means are."""
    from arviz_stats.base import array_stats

    a, b = np.atleast_2d(a).astype(float), np.atleast_2d(b).astype(float)
    errors = [s.var() / array_stats.ess(s, method="mean") for s in (a, b)]
    return abs(a.mean() - b.mean()) / np.sqrt(sum(errors))
