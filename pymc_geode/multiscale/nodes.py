"""A node's own subspace, inside the frame of the root's axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_geode.density.eigen import leading_eigen
from pymc_geode.density.predict import Variances
from pymc_geode.density.statistics import Projection, squared_lengths
from pymc_geode.multiscale.bands import band_edges
from pymc_geode.tables.blocks import spans

COMPLETION_AXES = 96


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


def fit_subspace(
    points: np.ndarray, parent: Subspace | None, rank: int, borrowed: float
) -> Subspace:
    """Principal axes of some points, with the parent's covariance counted as more of them.

    It counts for as many as there are, up to ``borrowed``. That lets a node have more axes than
    rows.
    """
    if parent is None:  # The frame is already the root's principal axes.
        return Subspace(
            points.mean(axis=0), np.eye(points.shape[1], rank), points[:, :rank].std(axis=0)
        )
    centre = points.mean(axis=0) if len(points) else parent.centre
    borrowed = min(borrowed, len(points) + 1)
    stack = np.vstack([points - centre, np.sqrt(borrowed) * (parent.rotation * parent.spread).T])
    if len(stack) >= stack.shape[1]:
        squares, rotation = leading_eigen(stack.T @ stack, rank)
    else:
        squares, vectors = leading_eigen(stack @ stack.T, rank)
        # Axes recovered from tiny eigenvalues would not be orthogonal.
        squares = np.where(squares > 1e-9 * squares[0], squares, 0)
        rotation = stack.T @ (vectors / np.sqrt(np.where(squares > 0, squares, np.inf)))
    return Subspace(centre, rotation, np.sqrt(squares / (len(points) + borrowed)))


@dataclass(frozen=True, eq=False)
class Node:
    """A node of the tree, with estimates from its own rows, each scored out of fold."""

    parent: int
    scale: int
    rows: np.ndarray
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

    def variances(self, alpha2: np.ndarray, sigma2: np.ndarray, weight: np.ndarray) -> Variances:
        """Draws by band, spread over the axes."""
        return Variances(alpha2, sigma2, weight, np.diff(self.edges))

    def estimate(self, weight: float = 1.0) -> Variances:
        """The node's own estimates, as a single draw."""
        alpha2 = self.sigma2 * (1 / self.u - 1) * (np.arange(len(self.u)) < self.used)
        return self.variances(alpha2[None], np.array([self.sigma2]), np.array([weight]))


def roughly_complete(rows: Projection, root: Variances) -> Projection:
    """Stand-ins with no gaps, for quick comparisons between nodes.

    Gaps are filled from the root's leading axes, and what those leave unexplained is scaled up
    to a whole row's worth.
    """
    if not rows.gaps.nnz:
        return rows
    gaps = np.diff(rows.gaps.indptr)
    width, k = rows.entries + gaps, min(COMPLETION_AXES, root.u.shape[1])
    total = root.sigma2[0] / root.u[0]
    noise = root.sigma2[0] + (total[k:] - root.sigma2[0]).sum() / max(width.max() - k, 1)
    u = np.minimum(noise / total[:k], 1)
    latent = np.zeros(rows.scores.shape)
    completed = [part.statistics().moments(u, noise)[2] for part in rows.leading(k).chunks()]
    latent[:, :k] = (1 - u) * np.vstack(completed)
    fills = rows.gaps.astype(float)
    for span in spans(len(gaps), 2**22 // len(rows.axes) + 1):
        at = slice(fills.indptr[span.start], fills.indptr[span.stop])
        fills.data[at] = (latent[span, :k] @ rows.axes[:, :k].T)[rows.gaps[span].toarray()]
    scores = rows.scores + fills @ rows.axes
    residual = rows.length + fills.power(2).sum(axis=1) - squared_lengths(scores)
    scale = width / np.maximum(rows.entries, 1)
    scores = latent + np.sqrt(scale)[:, None] * (scores - latent)
    length = np.maximum(residual, 0) * scale + squared_lengths(scores)
    nothing = {name: getattr(rows, name)[:0] for name in ("mean", "axes", "columns")}
    return replace(
        rows, entries=width, length=length, scores=scores, gaps=rows.gaps[:, :0], **nothing
    )


def shortlist(
    rows: Projection, subspaces: Sequence[Subspace], nodes: Sequence[Variances], most: int
) -> np.ndarray:
    """(n, most): each row's likeliest nodes under one draw, best first, padded with -1.

    Nodes so far behind the best that they could not matter are left off.
    """
    margin = np.where(np.diff(rows.gaps.indptr) > 0, np.inf, 25 + 0.02 * rows.entries)
    rows = roughly_complete(rows, nodes[0])
    logp = np.column_stack(
        [
            subspace.view(rows).statistics().log_density(node.u, node.sigma2)[0]
            + np.log(node.weight[0] + 1e-300)
            for subspace, node in zip(subspaces, nodes)
        ]
    )
    order = np.argsort(-logp, axis=1, kind="stable")[:, :most]
    logp = np.take_along_axis(logp, order, axis=1)
    return np.where(logp >= logp[:, :1] - margin[:, None], order, -1)
