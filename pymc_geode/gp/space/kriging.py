"""One field at new points, given its values at the sites."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.spatial import KDTree

from pymc_geode import kernels
from pymc_geode.gp.space.graph import apart
from pymc_geode.gp.space.survey import Survey, signal_share
from pymc_geode.tables.blocks import spans

EXACT_SITES = 600  # Up to here, every site informs every prediction.
TILE_SITES = 128
MARGIN = 32  # Each site of a tile brings this many neighbours, and the tile as many distant sites.
JOINT_POINTS = 500  # New points are drawn this many at a time, given as many earlier ones.


class Points(NamedTuple):
    """Places, each in one of the given pieces, which are independent."""

    x: np.ndarray
    piece: np.ndarray

    def take(self, chosen: np.ndarray) -> "Points":
        """Some of them."""
        return Points(self.x[chosen], self.piece[chosen])

    def covariance(self, others: "Points", shape: np.ndarray) -> np.ndarray:
        """Of a field's signal."""
        found = kernels.space.field_covariance(self.x, others.x, shape)
        split = self.piece.any() or others.piece.any()
        return found * np.equal.outer(self.piece, others.piece) if split else found


def _factor(matrix: np.ndarray, diagonal: float | np.ndarray) -> np.ndarray:
    matrix[np.diag_indices(len(matrix))] += diagonal
    return cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)


def _solve(factor: np.ndarray, values: np.ndarray) -> np.ndarray:
    return solve_triangular(factor, values, lower=True, check_finite=False)


@dataclass(frozen=True, eq=False)
class Kriging:
    """Each new point is conditioned on the tile of its nearest site, with a margin."""

    survey: Survey
    x: np.ndarray  # (n, P) the new points

    @cached_property
    def sites(self) -> Points:
        """Those with data."""
        x, piece = self.survey.graph.x, self.survey.piece
        return Points(x, np.zeros(len(x), int) if piece is None else piece)

    @cached_property
    def new(self) -> Points:
        """Each in the given piece of its nearest input."""
        panel = self.survey.panel
        if panel.partition is None or np.array_equal(self.x, panel.inputs.x):
            return Points(
                self.x, np.zeros(len(self.x), int) if panel.partition is None else panel.partition
            )
        return Points(self.x, panel.partition[KDTree(panel.inputs.x).query(self.x)[1]])

    def _placed(self, points: Points) -> np.ndarray:
        return apart(points.x / self.survey.lengths, points.piece)

    @cached_property
    def tiles(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Pairs of some sites, and the new points that they inform."""
        at = self._placed(self.sites)
        if len(at) <= EXACT_SITES:
            return [(np.arange(len(at)), KDTree(self._placed(self.new)).indices)]
        tree, found = KDTree(at), []
        nearest = tree.query(self._placed(self.new))[1]
        for members in np.array_split(
            tree.indices, 2 ** int(np.ceil(np.log2(len(at) / TILE_SITES)))
        ):
            if len(inside := np.flatnonzero(np.isin(nearest, members))):
                near = np.union1d(members, tree.query(at[members], MARGIN)[1])
                found.append((np.union1d(near, np.arange(MARGIN)), inside))
        return found

    @property
    def cost(self) -> float:
        """Of ``moments``, in nanoseconds, roughly."""
        return sum(
            1e5 + len(near) * (len(near) + len(inside)) * (4 + len(near) / 20)
            for near, inside in self.tiles
        )

    def moments(self, shape: np.ndarray, values: np.ndarray) -> np.ndarray:
        """(2, n): the signal's mean and variance."""
        found, signal = np.empty((2, len(self.x))), signal_share(shape)
        for near, inside in self.tiles:
            sites = self.sites.take(near)
            factor = _factor(sites.covariance(sites, shape), 1 - signal)
            white = _solve(factor, values[near])
            for span in spans(len(inside), 4096):
                cross = _solve(factor, self.new.take(inside[span]).covariance(sites, shape).T)
                found[:, inside[span]] = white @ cross, signal - np.einsum("sn,sn->n", cross, cross)
        return np.stack([found[0], found[1].clip(0)])

    @cached_property
    def _blocks(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Sites, earlier new points, and the new points that are drawn given both."""
        at, done, found = self._placed(self.new), np.empty(0, int), []
        for near, inside in self.tiles:
            for span in spans(len(inside), JOINT_POINTS):
                distance = KDTree(at[inside[span]]).query(at[done])[0]
                count = JOINT_POINTS if len(self.tiles) == 1 else TILE_SITES
                found.append((near, done[np.argsort(distance)[:count]], inside[span]))
                done = np.append(done, inside[span])
        return found

    def draw(
        self, rng: np.random.Generator, shape: np.ndarray, values: np.ndarray, count: int
    ) -> np.ndarray:
        """(n, count) joint draws of the signal."""
        drawn, signal = np.empty((len(self.x), count)), signal_share(shape)
        for near, earlier, inside in self._blocks:
            parts = self.sites.take(near), self.new.take(np.append(earlier, inside))
            points, known = Points(*map(np.concatenate, zip(*parts))), len(near) + len(earlier)
            noise = np.where(np.arange(len(points.x)) < len(near), 1 - signal, 1e-9 * signal)
            factor = _factor(points.covariance(points, shape), noise)
            given = np.vstack([np.tile(values[near, None], count), drawn[earlier]])
            white = np.vstack(
                [_solve(factor[:known, :known], given), rng.standard_normal((len(inside), count))]
            )
            drawn[inside] = factor[known:] @ white
        return drawn
