"""A node's own subspace, inside the frame of the root's axes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_geode.density.eigen import leading_eigen
from pymc_geode.density.predict import Variances
from pymc_geode.density.statistics import Projection
from pymc_geode.multiscale.bands import band_edges

MAX_WEIGHT = 4.0  # Of a row, against the node's usual: a node of wild rows has ordinary neighbours.


@dataclass(frozen=True, eq=False)
class Subspace:
    """A mean (R,) and orthonormal axes (R, d) in the frame, and the fitted rows' spread (d,)."""

    centre: np.ndarray
    rotation: np.ndarray
    spread: np.ndarray

    def leading(self, rank: int) -> "Subspace":
        """The first axes alone."""
        return Subspace(self.centre, self.rotation[:, :rank].copy(), self.spread[:rank])

    def view(self, rows: Projection) -> Projection:
        """Rows in the frame, as this subspace sees them."""
        return rows.within(self.centre, self.rotation)


@dataclass(frozen=True, eq=False)
class Support:
    """What a node's subspace is fitted to."""

    rows: np.ndarray
    shares: np.ndarray  # How much of each row: below 1 where clusters overlap.
    shrink: float  # Brings the parent's covariance down to the size of these rows' own.


@dataclass(frozen=True, eq=False)
class Cloud:
    """How the training rows lend their strength to a node that has too few of its own.

    A node's axes are the principal axes of its rows, of their nearest neighbours, and of its
    parent's covariance counted as further rows. It can so have more axes than rows.
    """

    row_weight: np.ndarray  # (N,) small for a wild row
    neighbours: np.ndarray  # (N, k) each row's nearest
    borrowed: float  # The parent counts for as many rows as the node has, up to this.

    def _with_neighbours(
        self, rows: np.ndarray, shares: np.ndarray, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row hands twice its share to its neighbours, and none holds more than 1."""
        k = self.neighbours.shape[1]
        reached = np.concatenate([rows, self.neighbours[rows].ravel()])
        held = np.bincount(reached, np.append(shares, np.repeat(2 * shares, k) / max(k, 1)))
        rows = np.flatnonzero((held > 0) & allowed[: len(held)])
        return rows, np.minimum(held[rows], 1)

    def subspace(
        self,
        points: np.ndarray,
        allowed: np.ndarray,
        support: Support,
        parent: Subspace | None,
        rank: int,
    ) -> Subspace:
        """A node's subspace, from those of the N ``points`` that a mask allows."""
        kept = allowed[support.rows]
        rows, shares = support.rows[kept], support.shares[kept]
        usual = self.row_weight[support.rows].mean()
        weights, own = shares * self.row_weight[rows], points[rows]
        centre = parent.centre if parent and not len(rows) else weights @ own / weights.sum()
        if parent is None:  # The frame is already the root's principal axes.
            spread = np.sqrt(weights @ np.square(own - centre)[:, :rank] / weights.sum())
            return Subspace(centre, np.eye(points.shape[1], rank), spread)
        if (shares == 1).all():  # A soft support already reaches across its border.
            rows, shares = self._with_neighbours(rows, shares, allowed)
        borrowed = min(self.borrowed, shares.sum() + 1)
        weights = shares * np.minimum(self.row_weight[rows] / usual, MAX_WEIGHT)
        deviations = (points[rows] - centre) * np.sqrt(weights)[:, None]
        inherited = np.sqrt(borrowed * support.shrink) * (parent.rotation * parent.spread).T
        stack = np.vstack([deviations, inherited])
        if len(stack) >= stack.shape[1]:
            squares, rotation = leading_eigen(stack.T @ stack, rank)
        else:
            squares, vectors = leading_eigen(stack @ stack.T, rank)
            # Axes recovered from tiny eigenvalues would not be orthogonal.
            squares = np.where(squares > 1e-9 * squares[0], squares, 0)
            rotation = stack.T @ (vectors / np.sqrt(np.where(squares > 0, squares, np.inf)))
        return Subspace(centre, rotation, np.sqrt(squares / (shares.sum() + borrowed)))


@dataclass(frozen=True, eq=False)
class Node:
    """A node of the tree, with estimates from its own rows, each scored out of fold."""

    parent: int
    scale: int
    rows: np.ndarray  # Siblings divide their parent's between them.
    support: Support
    subspace: Subspace
    used: int  # How many bands stand above the noise.
    sigma2: float
    u: np.ndarray  # By band.

    @property
    def rank(self) -> int:
        """The number of axes."""
        return self.subspace.rotation.shape[1]

    @cached_property
    def edges(self) -> np.ndarray:
        """Where each band begins, then the rank."""
        return band_edges(self.rank)

    @property
    def effective_u(self) -> np.ndarray:
        """By band, and 1 past those used."""
        return np.where(np.arange(len(self.u)) < self.used, self.u, 1)

    def variances(self, alpha2: np.ndarray, sigma2: np.ndarray, weight: np.ndarray) -> Variances:
        """Draws by band, spread over the axes."""
        return Variances(alpha2, sigma2, weight, np.diff(self.edges))

    def estimate(self, weight: float = 1.0) -> Variances:
        """The node's own estimates, as a single draw."""
        alpha2 = self.sigma2 * (1 / self.effective_u - 1)
        return self.variances(alpha2[None], np.array([self.sigma2]), np.array([weight]))
