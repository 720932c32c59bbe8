"""Many variances under one inverse-gamma prior that is learned from them all.

This is the empirical Bayes of limma (Smyth 2004). Across columns it moderates their scales, and
across rows the prior's degrees of freedom are those of the rows' Student's t.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import betaln, expit, gammaln

LEAST_DOF, MAX_DOF_RATIO = 0.05, 20
LOG_SPAN = 60.0  # A variance that stands apart is uniform over this range of its logarithm.
MAX_FITTED = 1000  # More variances than this are fitted through their quantiles.


@dataclass(frozen=True)
class Pool:
    """A scaled inverse chi-squared prior, from which a few variances may stand apart."""

    dof: float  # Infinite if the variances are equal.
    centre: float
    apart: float = 0.0  # The prior probability that a variance has nothing to do with the rest.

    def log_density(self, squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Of the logarithm of each sum of ``counts`` squares."""
        half, x = counts / 2, squares / self.centre
        if np.isinf(self.dof):
            return half * np.log(x / 2) - x / 2 - gammaln(half)
        x /= self.dof
        return half * np.log(x) - (half + self.dof / 2) * np.log1p(x) - betaln(half, self.dof / 2)

    def _odds(self, squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The log odds that each variance belongs to the pool."""
        return self.log_density(squares, counts) - np.log(self.apart / LOG_SPAN)

    def posterior(self, squares: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each variance's moderated estimate, and its degrees of freedom."""
        dof = self.dof + counts
        variance = np.full(len(squares), self.centre)
        if np.isfinite(self.dof):
            variance = (self.dof * self.centre + squares) / dof
        if self.apart:
            known = np.flatnonzero((squares > 0) & (counts >= 1))
            own = known[self._odds(squares[known], counts[known]) < 0]
            variance[own], dof[own] = squares[own] / counts[own], counts[own]
        return variance, dof


def _representatives(squares: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some positions, and how many variances each stands for. The largest stand for themselves."""
    n = len(squares)
    if n <= MAX_FITTED:
        return np.arange(n), np.ones(n)
    ends = np.r_[np.geomspace(1, n, MAX_FITTED // 8), np.linspace(0, n, MAX_FITTED // 2)]
    ends = np.unique(ends.round().astype(int))
    return np.argsort(-squares / counts)[(ends[:-1] + ends[1:]) // 2], np.diff(ends).astype(float)


def _centred(
    pool: Pool, squares: np.ndarray, counts: np.ndarray, repeats: np.ndarray
) -> tuple[float, Pool]:
    """The likeliest centre for the pool's degrees of freedom, and its log likelihood."""
    dof, member = pool.dof, repeats
    for round in range(30):
        if pool.apart and round % 4 == 0:
            member = repeats * (expit(pool._odds(squares, counts)) + 1e-12)
        x = squares / pool.centre
        pull = x if np.isinf(dof) else (dof + counts) * (x / (dof + x))
        slope = pull if np.isinf(dof) else pull * (dof / (dof + x))
        step = min(max(member @ (pull - counts) / (member @ slope), -2), 2)  # Newton's, on the log.
        pool = Pool(dof, float(pool.centre * np.exp(step)), pool.apart)
        if abs(step) < 1e-2:
            break
    logp = pool.log_density(squares, counts)
    if pool.apart:
        logp = np.logaddexp(logp, np.log(pool.apart / LOG_SPAN))
    return float(repeats @ logp), pool


def learn_pool(
    squares: np.ndarray, counts: np.ndarray, *, least_dof: float = LEAST_DOF, robust: bool = True
) -> Pool:
    """The prior of greatest marginal likelihood, for sums of ``counts`` squares.

    The variances are taken as equal unless their differing gains more than the logarithm of their
    number. With ``robust``, about one is expected to stand apart, and doesn't widen the prior.
    """
    known = np.flatnonzero((squares > 0) & (counts > 0.5))
    if not len(known):
        return Pool(np.inf, float(squares.max()) or 1.0)
    chosen, repeats = _representatives(squares[known], counts[known])
    squares, counts = squares[known[chosen]], counts[known[chosen]]
    centre = float(np.sort(squares / counts)[(len(counts) - 1) // 2])
    apart = 1 / (len(known) + 1) if robust else 0.0
    equal_score, equal = _centred(Pool(np.inf, centre, apart), squares, counts, repeats)
    found = []

    def loss(log_dof: float) -> float:
        pool = Pool(float(np.exp(log_dof)), centre, apart)
        found.append(_centred(pool, squares, counts, repeats))
        return -found[-1][0]

    # Past this, the variances would differ by far less than their estimates do by chance.
    bounds = np.log([least_dof, MAX_DOF_RATIO * (counts.mean() + least_dof)])
    minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 0.1})
    score, unequal = max(found, key=lambda pair: pair[0])
    differ = score > equal_score + np.log(len(known) + 1) and unequal.dof < np.exp(bounds[1] - 0.2)
    return unequal if differ else equal
