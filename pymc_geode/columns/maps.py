"""From the caller's values to latent ones, and from latent predictions back to possible values."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import ndtr

from pymc_geode.columns.curves import Curves
from pymc_geode.columns.intervals import Box
from pymc_geode.columns.kinds import Kind, Support, describe
from pymc_geode.columns.steps import Steps
from pymc_geode.tables.alignment import listed
from pymc_geode.tables.blocks import spans

# The trapezoid rule for a standard normal, which unlike Gauss's bears a kink at a bound.
NODES = np.linspace(-4.8, 4.8, 33)[:, None]
WEIGHTS = np.exp(-(NODES[:, 0] ** 2) / 2) / np.exp(-(NODES**2) / 2).sum()
FINE_SD = 2.0  # Whole values whose standard deviation is above this are as good as continuous.


@dataclass(frozen=True, eq=False)
class Maps:
    """A rising map for each column, from a latent value that is Gaussian to the caller's.

    With ``heaped`` given, a level or a value at a bound stands for an interval of latent values.
    Without, every value stands for itself: the model's mean is then the column's, and it is kept.

    Methods take the columns of their values as ``columns``, which is broadcast against them. By
    default the last axis runs over all columns.
    """

    support: Support
    curves: Curves | None = None
    steps: list[Steps] = field(default_factory=list)
    heaped: np.ndarray | None = None  # (2, D) whether the floor, and the ceiling, holds mass

    @property
    def plain(self) -> bool:
        """Whether every column is taken as it is."""
        return self.curves is None and not (self.support.kind.any() or self.support.whole.any())

    def _at(self, columns: np.ndarray | None) -> np.ndarray:
        return np.arange(len(self.support.kind)) if columns is None else np.asarray(columns)

    def to_latent(self, values: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        """Values through their columns' curves."""
        return values if self.curves is None else self.curves.bent(values, self._at(columns))

    def log_slope(self, values: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        """What the curves add to each value's log density. Zero at gaps."""
        if self.curves is None:
            return np.zeros(values.shape)
        return np.nan_to_num(self.curves.log_slope(values, self._at(columns)))

    def unbent(self, latent: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        """Undoes :meth:`to_latent`."""
        return latent if self.curves is None else self.curves.unbent(latent, self._at(columns))

    def box(self, values: np.ndarray) -> Box:
        """The latent values that rows (n, D) allow. An impossible value stands for itself."""
        lower, upper = Box.of(values)
        if self.heaped is not None:
            support, half = self.support, self.support.whole / 2
            low = self.heaped[0] & (values == support.floor)
            high = self.heaped[1] & (values == support.ceiling)
            lower = np.where(low, -np.inf, lower - half * high)
            upper = np.where(high, np.inf, upper + half * low)
        lower, upper = self.to_latent(lower), self.to_latent(upper)
        for steps in self.steps if self.heaped is not None else []:
            level = steps.locate(values[:, steps.column])
            rows, level = np.flatnonzero(level >= 0), level[level >= 0]
            lower[rows, steps.column] = steps.cuts[level]
            upper[rows, steps.column] = steps.cuts[level + 1]
        return Box(lower, upper)

    def _in_range(self, latent: np.ndarray, at: np.ndarray) -> np.ndarray:
        return self.support.clipped(self.unbent(latent, at), at)

    def from_latent(
        self,
        latent: np.ndarray,
        columns: np.ndarray | None = None,
        moments: np.ndarray | None = None,
    ) -> np.ndarray:
        """Possible values for latent draws.

        ``moments`` holds the mean and standard deviation with which they were drawn. Where values
        stand for themselves, it keeps rounding from moving the mean of small counts.
        """
        at = self._at(columns)
        if moments is not None:
            latent = latent + self.rounding_shift(moments, at)
        values = self.support.rounded(self._in_range(latent, at), at)
        for steps in self.steps:
            own = np.broadcast_to(at == steps.column, latent.shape)
            values[own] = steps.level_at(latent[own])
        return values

    def nearest(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The possible value closest to each of some that are in range."""
        found = self.support.rounded(values, columns)
        for steps in self.steps:
            own = columns == steps.column
            found[own] = steps.levels[np.abs(values[own, None] - steps.levels).argmin(axis=1)]
        return found

    def rounding_shift(self, moments: np.ndarray, at: np.ndarray) -> np.ndarray | float:
        """How far to move a normal so that, rounded into range, it has the mean that it had."""
        if self.heaped is not None or not self.support.whole.any():
            return 0.0
        mean, sd, at = np.broadcast_arrays(moments[0], moments[1], at)
        support, shift = self.support, np.zeros(mean.shape)
        near = np.minimum(mean - support.floor[at], support.ceiling[at] - mean) < 3 * sd
        near &= support.whole[at] & (sd < FINE_SD) & (sd > 0) & np.isfinite(support.floor[at])
        if self.curves is not None:
            near &= self.curves.rate[at] == 0
        places = np.flatnonzero(near)
        for span in spans(len(places), 2**15):
            m, s, j = (array.flat[places[span]] for array in (mean, sd, at))
            # The mean of a whole value is its least, plus its chances of passing each half.
            first = np.maximum(support.floor[j], np.floor(m - 5 * s))
            reach = np.minimum(support.ceiling[j], np.ceil(m + 5 * s)) - first
            halves = np.arange(max(reach.max(), 1))[:, None] + 0.5
            low, high = -4 * s - 1, 4 * s + 1
            for _ in range(12):
                middle = (low + high) / 2
                passed = ndtr((m + middle - first - halves) / s) * (halves < reach)
                short = first + passed.sum(axis=0) < m
                low, high = np.where(short, middle, low), np.where(short, high, middle)
            shift.flat[places[span]] = (low + high) / 2
        return shift

    def _moments(self, mean: np.ndarray, sd: np.ndarray, at: np.ndarray) -> np.ndarray:
        """(2, n) the mean and standard deviation of the values that latent normals stand for."""
        support = self.support
        floor, ceiling = (
            np.where(support.knee > 0, support.knee, support.floor)[at],
            support.ceiling[at],
        )
        found = np.stack([support.clipped(mean, at), sd])
        moved = np.zeros(len(at), bool) if self.curves is None else self.curves.rate[at] != 0
        if self.heaped is not None:
            moved |= np.minimum(mean - floor, ceiling - mean) < NODES.max() * sd
        elif np.isfinite(support.ceiling).any():
            two = support.kind[at] == Kind.BINARY
            room = (found[0] - support.floor[at])[two] * (ceiling - found[0])[two]
            found[1, two] = np.sqrt(np.abs(room))
        places = np.flatnonzero(moved)
        for span in spans(len(places), 2**14):
            own = places[span]
            values = self._in_range(mean[own] + NODES * sd[own], at[own])
            found[0, own] = WEIGHTS @ values
            found[1, own] = np.sqrt(WEIGHTS @ np.square(values - found[0, own]))
        return found

    def summary(
        self, latent: np.ndarray, columns: np.ndarray | None = None, noise: bool = True
    ) -> np.ndarray:
        """(4, ...) mean, sd, lower and upper of the caller's values, from those of latent ones.

        Without ``noise`` they describe an expected value, which need not be whole. A category's
        mean is its likeliest level, and its interval spans its codes.
        """
        if self.plain:
            return latent
        at = np.broadcast_to(self._at(columns), latent.shape[1:]).ravel()
        mean, sd, *ends = latent.reshape(4, -1)
        found = np.vstack([self._moments(mean, sd, at), self._in_range(np.stack(ends), at)])
        if noise:
            found[2:] = np.where(found[1] < FINE_SD, self.support.rounded(found[2:], at), found[2:])
        for steps in self.steps:
            own, levels = np.flatnonzero(at == steps.column), steps.levels
            chances = steps.chances(mean[own], np.maximum(sd[own], 1e-300))
            average = chances @ levels
            spread = np.sqrt((chances * np.square(levels - average[:, None])).sum(axis=1))
            found[:, own] = average, spread, *(steps.level_at(end[own]) for end in ends)
            if self.support.kind[steps.column] == Kind.CATEGORY:
                found[0, own] = levels[chances.argmax(axis=1)]
                found[2:, own] = [[levels.min()], [levels.max()]]
        # Where nearly all the mass is on one value, the mean lies just outside the quantiles.
        found[0] = np.clip(found[0], self.support.floor[at], self.support.ceiling[at])
        found[2], found[3] = np.minimum(found[2], found[0]), np.maximum(found[3], found[0])
        return found.reshape(latent.shape)

    def describe(self, labels: pd.Index) -> str:
        """What was found, for a summary."""
        text = describe(self.support, labels)
        if self.curves is not None:
            text += f"; skew taken out of {listed(labels[self.curves.rate != 0])}"
        return text
