"""Wild cells: values so far beyond the rest of their column that they must be mistakes.

A column's furthest cells are wild if a void parts them from the others, if even the table's own
tails would hardly put one cell there, and if the rest of their rows doesn't account for them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from pymc_geode import kernels
from pymc_geode.density.regression import Ridge
from pymc_geode.tables.blocks import BLOCK_ENTRIES

VOID = 3.0  # A wild cell lies at least this many times as far out as any ordinary one.
MAX_SHARE = 1 / 6  # Of a column. More far cells than this are a part of its distribution.
USUAL_KURTOSIS = 4.0  # A column with that share of far cells, or fewer, has a higher one.
FALSE_ALARMS = 0.05  # The chance of any ordinary cell passing the bound, in a whole table.
NORMAL_DOF, HEAVY_DOF = 200, 4  # Of Student's t, for the lightest and the heaviest ordinary tails.


@dataclass(frozen=True)
class Tails:
    """How far ordinary cells reach, in standard deviations, in a table of so many entries."""

    entries: float
    least: float = 0.0  # If further than normal cells would.

    def _student(self, dof: np.ndarray | float) -> np.ndarray:
        return -stdtrit(dof, FALSE_ALARMS / 2 / self.entries)

    @cached_property
    def _bounds(self) -> np.ndarray:
        return np.maximum(self._student(np.arange(-1, NORMAL_DOF).clip(1)), self.least)

    def bound(self, others: np.ndarray) -> np.ndarray:
        """For a deviation that is estimated from so many other cells."""
        return self._bounds[np.minimum(others, NORMAL_DOF).astype(int)]

    def stretched(self, distances: np.ndarray) -> "Tails":
        """Out to the first void among the table's far cells, or to where heavy tails would end."""
        chain = np.sort(np.append(distances[distances > self._bounds[-1]], self._bounds[-1]))
        end = chain[np.argmax(np.append(chain[1:] > VOID * chain[:-1], True))]
        heavy = self._student(HEAVY_DOF) * np.sqrt(1 - 2 / HEAVY_DOF)
        return Tails(self.entries, float(min(VOID * end, heavy)))


def kurtosis(second: np.ndarray, fourth: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """From sums of squares and of fourth powers: 0 if nothing varies, and at most the count."""
    with np.errstate(all="ignore"):
        return np.where(second > 0, counts * np.fmin(fourth / second / second, 1), 0)


def sparseness(values: np.ndarray, kurtosis: np.ndarray) -> np.ndarray:
    """The excess kurtosis of columns that are mostly 0, or mostly at one end, and 0 for the others.

    Times the variance over the count, this is the noise that no regression can be trusted to
    explain. If the variance rests on m cells, they may all be fitted exactly and still the next
    could be a surprise. By the rule of succession, that leaves 1 / m of the variance.
    """
    excess, spiky = np.zeros(len(kurtosis)), np.flatnonzero(kurtosis > USUAL_KURTOSIS)
    if len(spiky):
        chosen = np.ascontiguousarray(values[:, spiky], float)
        count, _, least, greatest = kernels.density.summarise_columns(chosen)
        ties = np.max([(chosen == value).sum(axis=0) for value in (0, least, greatest)], axis=0)
        excess[spiky] = (2 * ties > count) * (kurtosis[spiky] - USUAL_KURTOSIS)
    return excess


def lopsided_columns(values: np.ndarray) -> np.ndarray:
    """Those whose kurtosis is high enough for them to hold wild cells."""
    count, total, least, greatest = kernels.density.summarise_columns(values)
    unit = np.where(greatest > least, greatest - least, 1)
    centred = (values - total / np.maximum(count, 1)) / unit
    powers = kernels.density.column_powers(centred, np.ones(len(values)))
    return np.flatnonzero(kurtosis(powers.second, powers.fourth, count) > USUAL_KURTOSIS)


@dataclass(frozen=True)
class Bulk:
    """Where some columns' ordinary cells lie."""

    centre: np.ndarray  # The median.
    edge: np.ndarray  # The furthest from it.
    deviation: np.ndarray  # The root mean square distance of those that aren't at the centre.
    count: np.ndarray  # Of those.

    @classmethod
    def from_moments(
        cls,
        centre: np.ndarray,
        edge: np.ndarray,
        variance: np.ndarray,
        kurtosis: np.ndarray,
        count: np.ndarray,
    ) -> "Bulk":
        """Roughly. If a share p of the cells is off centre, the kurtosis is about 3 / p."""
        share = 3 / np.maximum(kurtosis, 3)
        return cls(centre, edge, np.sqrt(variance / share), count * share)

    @classmethod
    def of(cls, values: np.ndarray, tails: Tails) -> "Bulk":
        """Of each column's cells before the first void."""
        if values.size > 2 * BLOCK_ENTRIES and values.shape[1] > 1:  # This takes several copies.
            halves = (vars(cls.of(half, tails)).values() for half in np.array_split(values, 2, 1))
            return cls(*map(np.concatenate, zip(*halves)))
        lines = np.sort(values.T, axis=1)  # Gaps go last.
        count, every = np.count_nonzero(lines == lines, axis=1), np.arange(len(lines))
        centre = lines[every, np.maximum(count - 1, 0) // 2]
        far = np.sort(np.abs(lines - centre[:, None]), axis=1)
        nearer = np.arange(1, far.shape[1] + 1)
        moved = np.cumsum(far > 0, axis=1)
        deviation = np.sqrt(np.cumsum(far**2, axis=1) / np.maximum(moved, 1))
        last = np.maximum(count - 1, 0)
        if far.shape[1] > 1:
            beyond = np.maximum(VOID * far, tails.bound(moved + 1) * deviation)[:, :-1]
            few = nearer[:-1] >= np.maximum(np.floor((1 - MAX_SHARE) * count), 4)[:, None]
            void = few & (beyond > 0) & (far[:, 1:] > beyond)
            last = np.where(void.any(axis=1), void.argmax(axis=1), last)
        return cls(centre, far[every, last], deviation[every, last], moved[every, last] + 1)

    def beyond(self, values: np.ndarray) -> np.ndarray:
        """Which cells lie outside."""
        return np.abs(values - self.centre) > self.edge

    def distances(self, values: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """From the centre, in deviations: of some cells, and of each column's edge."""
        column, varies = np.nonzero(cells)[1], self.deviation > 0
        own = np.abs(values[cells] - self.centre[column]) / self.deviation[column]
        return np.append(own, self.edge[varies] / self.deviation[varies])

    def reach(self, tails: Tails) -> np.ndarray:
        """The distance from the centre at which one more cell would be wild."""
        reach = np.maximum(VOID * self.edge, tails.bound(self.count) * self.deviation)
        return np.where(reach > 0, reach, np.inf)


def in_ordinary_rows(far: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Whether each row has few enough ``far`` cells for them, and not the row, to be wild."""
    return (2 * far <= observed) | (far == 1)


def unexplained(
    values: np.ndarray, far: np.ndarray, centre: np.ndarray, roots: np.ndarray, ridge: Ridge
) -> np.ndarray:
    """The far cells that a column's regression on the rows' scores leaves mostly as they are.

    A small cluster lies far out in many columns together, so its cells are explained.
    """
    weighted = (values - centre) * roots[:, None]
    residual = weighted - ridge.design @ ridge.fit(weighted).coefficients
    left_out = residual / np.maximum(1 - ridge.leverage, 1e-3)[:, None]
    return far & (2 * np.abs(left_out) > np.abs(weighted))
