"""An order for the sites, and each one's nearest earlier neighbours."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from pymc_geode import kernels

NEIGHBOURS_PER_DIMENSION = 8
MAX_NEIGHBOURS = 32  # As in kernels/field.h.
SPREAD_OUT = 1000  # How many sites are ordered by distance. The others fill in at random.
PARENTS = 4


def apart(x: np.ndarray, piece: np.ndarray | None) -> np.ndarray:
    """Points with a further coordinate that puts given pieces far from each other."""
    return x if piece is None else np.column_stack([x, 1e7 * piece])


def spread_order(x: np.ndarray) -> np.ndarray:
    """Each site as far as can be from those before it (Guinness 2018), whatever order they came in."""
    shuffled = np.lexsort(x.T)[np.random.default_rng(0).permutation(len(x))]
    at, chosen = x[shuffled].T.copy(), np.zeros(min(len(x), SPREAD_OUT), int)
    distance = np.full(len(x), np.inf)
    for k in range(1, len(chosen)):
        np.minimum(distance, np.square(at - at[:, chosen[k - 1], None]).sum(axis=0), out=distance)
        distance[chosen[k - 1]] = -1
        chosen[k] = distance.argmax()
    return np.append(shuffled[chosen], np.delete(shuffled, chosen))


def earlier_neighbours(x: np.ndarray, count: int) -> np.ndarray:
    """(n, count) nearest first, and then -1. They are sought among 4 * count neighbours of any age."""
    found, first = np.full((len(x), count), -1), 0
    while first < len(x):
        end = min(max(2 * first, 4 * count), len(x))
        near = KDTree(x[:end]).query(x[first:end], list(range(1, min(4 * count, end) + 1)))[1]
        later = near >= np.arange(first, end)[:, None]
        best = np.argsort(later, axis=1, kind="stable")[:, :count]
        found[first:end, : best.shape[1]] = np.take_along_axis(np.where(later, -1, near), best, 1)
        first = end
    return found


@dataclass(frozen=True, eq=False)
class Graph:
    """The record of that name in ``kernels/field.h``."""

    x: np.ndarray  # (n, P)
    neighbours: np.ndarray  # (n, m)

    @classmethod
    def of(cls, x: np.ndarray, lengths: np.ndarray, piece: np.ndarray | None) -> "Graph":
        """Nearness is measured in ``lengths`` (Katzfuss, Guinness and Lawrence 2022)."""
        count = min(NEIGHBOURS_PER_DIMENSION * x.shape[1], MAX_NEIGHBOURS, max(len(x) - 1, 1))
        found = earlier_neighbours(apart(x / lengths, piece), count)
        return cls(
            x, found if piece is None else np.where(piece[found] == piece[:, None], found, -1)
        )

    @cached_property
    def taps(self) -> np.ndarray:
        """(n, m + 1) the sites that each filter multiplies: the neighbours, and the site itself."""
        return np.column_stack([self.neighbours, np.arange(len(self.x))])

    def whitening(self, shape: np.ndarray) -> sparse.csr_array:
        """The lower triangular matrix that turns a field into standard normals."""
        filters, real = kernels.space.field_filters(self, shape), self.taps >= 0
        starts = np.append(0, np.cumsum(real.sum(axis=1)))
        return sparse.csr_array((filters[real], self.taps[real], starts), (len(real), len(real)))

    def parent_share(self, lengths: np.ndarray) -> np.ndarray:
        """(n, PARENTS): the chance that a site takes each of its nearest neighbours' cell."""
        parents = self.neighbours[:, :PARENTS]
        distance = np.linalg.norm((self.x[parents] - self.x[:, None]) / lengths, axis=2)
        weight = (parents >= 0) * np.maximum(distance, 1e-9) ** -3.0
        return weight / np.maximum(weight.sum(axis=1, keepdims=True), 1e-300)
