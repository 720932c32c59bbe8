"""Which piece a new input falls in."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from pymc_geode.gp.locations import Sites


class Sides(NamedTuple):
    """For each new input on a line."""

    left: np.ndarray  # A fitted input on each side.
    right: np.ndarray
    across: np.ndarray  # How far it lies from the first to the second, from 0 to 1.
    beyond: (
        np.ndarray
    )  # How many usual steps it lies past the last input, or, if negative, before the first.


@dataclass(frozen=True, eq=False)
class Placement:
    """Where new inputs lie among the fitted ones.

    Each has two possible pieces. On a line with a learned partition these are the pieces on either
    side of it, or, beyond the ends, the last piece and a new one.
    """

    fitted: np.ndarray  # (N, P)
    sites: Sites
    sparsity: float | None  # Of the partition's prior, if the partition is learned.
    regimes: int
    x: np.ndarray  # (n, P)

    @cached_property
    def _sides(self) -> Sides:
        sites, x = self.sites, self.x[:, 0]
        if self.sparsity is None or not sites.on_a_line or len(sites.at) < 2:
            nearest = sites.first_input[KDTree(sites.at).query(self.x)[1]]
            return Sides(nearest, nearest, np.zeros(len(x)), np.zeros(len(x)))
        at = sites.at[:, 0]
        left = np.clip(np.searchsorted(at, x, side="right") - 1, 0, len(at) - 1)
        right = np.clip(np.searchsorted(at, x, side="left"), 0, len(at) - 1)
        across = (x - at[left]) / np.where(right > left, at[right] - at[left], np.inf)
        beyond = (x - np.clip(x, at[0], at[-1])) * (len(at) - 1) / np.ptp(at)
        return Sides(sites.first_input[left], sites.first_input[right], across, beyond)

    @cached_property
    def between(self) -> np.ndarray:
        """The new inputs that a change could put in either of two fitted pieces."""
        return np.flatnonzero(self._sides.across > 0)

    @cached_property
    def either_side(self) -> np.ndarray:
        """The new inputs, and those of ``between`` again."""
        return np.vstack([self.x, self.x[self.between]])

    def labels(self, z: np.ndarray) -> np.ndarray:
        """For ``either_side``, given the fitted inputs' labels."""
        if self.sparsity is not None and not self.sites.on_a_line:
            cells = np.unique(z)
            return cells[KDTree(self.sites.at[cells // self.regimes]).query(self.x)[1]]
        return np.append(z[self._sides.left], z[self._sides.right[self.between]])

    def _rate(self, pieces: int) -> float:
        """The chance of a change at each further step."""
        return 0.0 if self.sparsity is None else pieces / (self.sparsity + len(self.sites.at))

    def second_chance(self, pieces: int) -> np.ndarray:
        """(n,) the probability of each new input's second piece."""
        sides = self._sides
        return sides.across - np.expm1(np.abs(sides.beyond) * np.log1p(-self._rate(pieces)))

    def draw_labels(self, rng: np.random.Generator, z: np.ndarray) -> np.ndarray:
        """(n,) with each cut somewhere between its two inputs, and new cuts beyond the ends."""
        sides, labels = self._sides, self.labels(z)[: len(self.x)]
        past = sides.across > rng.random(len(z))[sides.left]
        labels = np.where(past, z[sides.right], labels)
        staying, unused = np.log1p(-self._rate(len(np.unique(z)))), z.max() // self.regimes + 1
        for outwards in (sides.beyond, -sides.beyond):
            if (outside := outwards > 0).any():
                steps, at = np.unique(outwards[outside], return_inverse=True)
                cuts = np.cumsum(
                    rng.exponential(size=len(steps)) < -staying * np.diff(steps, prepend=0)
                )
                regime = rng.integers(self.regimes, size=cuts[-1] + 1)
                fresh = (unused + cuts) * self.regimes + regime[cuts]
                labels[outside] = np.where(cuts[at] > 0, fresh[at], labels[outside])
                unused += cuts[-1] + 1
        return labels
