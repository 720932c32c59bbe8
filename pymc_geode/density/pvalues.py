"""p-values for rows, from where their surprisal falls among the training rows' out of fold.

A row's surprisal is minus its log density. Ranking it among held-out rows is a conformal test
(Bates, Candès, Lei, Romano and Sesia 2023), which holds whether or not the model is right. A row
with gaps is ranked as the complete row that lies as far out in its own distribution.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pymc_geode.density.predict import Variances
from pymc_geode.density.statistics import Statistics

TAIL_SHARE, LEAST_TAIL = 0.1, 10  # The highest surprisals, from which the tail's slope is found.
FALSE_ALARMS = 0.01  # The chance that any row from that tail is left out of the ranking.
SMALLEST_TAIL = 1e-100  # The distribution functions are not inverted beyond this.


def _tail(distance: np.ndarray, entries: np.ndarray, nu: float) -> np.ndarray:
    """The chance of a larger squared Mahalanobis distance: chi-squared, or F for Student's t."""
    if np.isinf(nu):
        return special.chdtrc(entries, distance)
    return special.betainc(nu / 2, entries / 2, nu / (nu + distance))


def _distance(tail: np.ndarray, entries: np.ndarray | float, nu: float) -> np.ndarray:
    """Undoes :func:`_tail`."""
    if np.isinf(nu):
        return special.chdtri(entries, tail)
    return nu / special.betaincinv(nu / 2, entries / 2, tail) - nu


def as_if_complete(distance: np.ndarray, entries: np.ndarray, width: int, nu: float) -> np.ndarray:
    """The distances over ``width`` entries that are as unlikely as these, over fewer."""
    found, gappy = distance.copy(), (entries > 0) & (entries < width)
    tail = np.maximum(_tail(distance[gappy], entries[gappy], nu), SMALLEST_TAIL)
    beyond = (distance[gappy] - _distance(tail, entries[gappy], nu)) * (tail == SMALLEST_TAIL)
    found[gappy] = _distance(tail, width, nu) + beyond
    return found


def surprisal(distance: np.ndarray, width: int, nu: float, node: Variances) -> np.ndarray:
    """Of complete rows at these distances from one Gaussian of a mixture, with its weight."""
    n, k = len(distance), node.u.shape[1]
    squares = distance * node.sigma2[0]
    rows = Statistics.complete(np.full(n, float(width)), squares, np.zeros((n, k)), nu=nu)
    return -rows.log_density(node.u, node.sigma2)[0] - np.log(node.weight[0] + 1e-300)


@dataclass(frozen=True, eq=False)
class Ranking:
    """The distribution of ordinary rows' surprisals, with an exponential tail past the last."""

    surprisals: np.ndarray  # rising
    log_p_values: np.ndarray
    tail_scale: float

    @classmethod
    def of(cls, held_out: np.ndarray) -> "Ranking":
        """Rows that the tail could hardly have produced are left out, or they would hide others."""
        rising = np.sort(held_out)
        count = max(int(TAIL_SHARE * len(rising)), min(LEAST_TAIL, len(rising) // 2), 1)
        start = rising[max(len(rising) - count - 1, 0)]
        # No density's tail falls faster than its own surprisal rises.
        scale = max(float(np.median(rising[-count:] - start)) / np.log(2), 1.0)
        rising = rising[rising <= start + scale * np.log(count / FALSE_ALARMS)]
        distinct, below = np.unique(rising, return_index=True)
        return cls(distinct, np.log((len(rising) - below) / (len(rising) + 1)), scale)

    def __call__(self, surprisals: np.ndarray) -> np.ndarray:
        """The logs of their p-values."""
        inside = np.interp(surprisals, self.surprisals, self.log_p_values, left=0)
        return inside - np.maximum(surprisals - self.surprisals[-1], 0) / self.tail_scale
