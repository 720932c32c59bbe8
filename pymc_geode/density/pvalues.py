"""p-values for rows, from where their surprisal falls among the training rows' out of fold.

A row's surprisal is minus its log density. Ranking it among held-out rows is a conformal test
(Bates, Candès, Lei, Romano and Sesia 2023), which holds whether or not the model is right. A row
with gaps is ranked as the complete row that lies as far out in its own distribution. Where the
basis allows, the training rows are also given as many gaps, which corrects that for real data.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import special

from pymc_geode.density.basis import Basis
from pymc_geode.density.predict import Variances
from pymc_geode.density.statistics import Projection, Statistics
from pymc_geode.tables.blocks import rectangle
from pymc_geode.tables.inputs import Table, as_table

TAIL_SHARE, LEAST_TAIL = 0.1, 10  # The highest surprisals, from which the tail's slope is found.
FALSE_ALARMS = 0.01  # The chance that any row from that tail is left out of the ranking.
HIDDEN_ROWS = 2000  # How many training rows are scored again with more gaps.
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


def _exponential_tail(surprisals: np.ndarray) -> tuple[float, float]:
    """Its scale, from the median of the highest, and a bound that it would hardly pass."""
    rising = np.sort(surprisals)
    count = max(int(TAIL_SHARE * len(rising)), min(LEAST_TAIL, len(rising) // 2), 1)
    start = rising[max(len(rising) - count - 1, 0)]
    # Rows thin out no faster than their own density falls, so the scale is at least one nat.
    scale = max(float(np.median(rising[-count:] - start)) / np.log(2), 1.0)
    return scale, start + scale * np.log(count / FALSE_ALARMS)


@dataclass(frozen=True, eq=False)
class Ranking:
    """The distribution of ordinary rows' surprisals, with an exponential tail past the last."""

    surprisals: np.ndarray  # rising
    log_p_values: np.ndarray
    tail_scale: float

    @classmethod
    def of(cls, held_out: np.ndarray) -> "Ranking":
        """From the surprisals of some held-out rows."""
        distinct, below = np.unique(np.sort(held_out), return_index=True)
        p_values = (len(held_out) - below) / (len(held_out) + 1)
        return cls(distinct, np.log(p_values), _exponential_tail(held_out)[0])

    def __call__(self, surprisals: np.ndarray) -> np.ndarray:
        """The logs of their p-values."""
        inside = np.interp(surprisals, self.surprisals, self.log_p_values, left=0)
        return inside - np.maximum(surprisals - self.surprisals[-1], 0) / self.tail_scale


def with_more_gaps(basis: Basis, table: Table, share: float) -> list[Projection]:
    """Some training rows out of fold, keeping a random share of their entries."""
    rng, parts = np.random.default_rng(0), []
    rows = np.sort(rng.permutation(np.flatnonzero(basis.folds >= 0))[:HIDDEN_ROWS])
    values = rectangle(table.values, rows, np.arange(table.shape[1]))
    values[rng.random(values.shape) >= share] = np.nan
    for fold in np.unique(basis.folds[rows]):
        own = basis.folds[rows] == fold
        part = basis.project(as_table(values[own]), basis.covariates.values[rows[own]], fold=fold)
        parts.append(replace(part, rows=rows[own]))
    return parts


@dataclass(frozen=True, eq=False)
class Rankings:
    """Rankings of the training rows with all, a half, a quarter ... of their entries."""

    surprisals: Callable[[float], np.ndarray]  # Given that share. NaN for rows that aren't scored.
    entries: float  # The training rows' mean number.
    can_hide: bool
    _by_halvings: dict[int, Ranking] = field(default_factory=dict)

    @cached_property
    def _ordinary(self) -> np.ndarray:
        """The surprisals with all entries, and NaN for far rows, which would hide one another."""
        found = self.surprisals(1)
        return np.where(found <= _exponential_tail(found[~np.isnan(found)])[1], found, np.nan)

    def _ranking(self, halvings: int) -> Ranking:
        if halvings not in self._by_halvings:
            found = self.surprisals(0.5**halvings) if halvings else self._ordinary
            found = found[~np.isnan(found + self._ordinary)]
            self._by_halvings[halvings] = Ranking.of(found) if len(found) else self._ranking(0)
        return self._by_halvings[halvings]

    def log_p_values(self, surprisals: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Each between those of the two rankings with the nearest numbers of entries."""
        halvings = np.log2(self.entries / np.maximum(entries, 1)).clip(0) * self.can_hide
        found = np.zeros(len(entries))
        for level in range(int(np.ceil(halvings.max(initial=0))) + 1):
            weight = np.where(np.isnan(surprisals), 0, 1 - np.abs(halvings - level))
            if len(at := np.flatnonzero(weight > 0)):
                found[at] += weight[at] * self._ranking(level)(surprisals[at])
        return found
