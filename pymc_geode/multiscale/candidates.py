"""Which nodes are worth scoring for each row, and those nodes' views of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_geode.density.predict import Variances
from pymc_geode.density.statistics import Projection, squared_lengths
from pymc_geode.multiscale.nodes import Subspace
from pymc_geode.tables.blocks import spans

COMPLETION_AXES = 96
MAX_CANDIDATES = 12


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


def _shortlist(
    rows: Projection, subspaces: Sequence[Subspace], nodes: Sequence[Variances], most: int
) -> np.ndarray:
    """(n, most): each row's likeliest nodes under one draw, best first, padded with -1.

    Nodes so far behind the best that they could not matter are left off.
    """
    margin = np.where(np.diff(rows.gaps.indptr) > 0, np.inf, 25 + 0.02 * rows.entries)
    rows, logp = roughly_complete(rows, nodes[0]), np.empty((len(margin), len(nodes)))
    for t, (subspace, node) in enumerate(zip(subspaces, nodes)):
        logp[:, t] = subspace.view(rows).at_mean().log_density(node.u, node.sigma2)[0]
    logp += np.log([node.weight[0] + 1e-300 for node in nodes])
    order = np.argsort(-logp, axis=1)[:, :most]
    logp = np.take_along_axis(logp, order, axis=1)
    return np.where(logp >= logp[:, :1] - margin[:, None], order, -1)


def every_node(rows: Projection, n_nodes: int) -> np.ndarray:
    """(n, T): candidates that leave nothing out."""
    return np.tile(np.arange(n_nodes), (len(rows.rows), 1))


def candidates(
    rows: Projection, subspaces: Sequence[Subspace], nodes: Sequence[Variances]
) -> np.ndarray:
    """(n, C): the nodes worth scoring for each row. Gaps make each one dear, so they get fewer."""
    gaps = np.diff(rows.gaps.indptr)
    d = np.median([subspace.rotation.shape[1] for subspace in subspaces])
    most = np.maximum(2e7 // ((gaps + d) * np.minimum(gaps, d) * d + 1e5), 4)
    most = np.minimum(np.where(gaps > 0, most, MAX_CANDIDATES), len(nodes))
    if (most == len(nodes)).all() and (gaps > 0).all():
        return every_node(rows, len(nodes))
    found = _shortlist(rows, subspaces, nodes, int(most.max()))
    found = np.where(np.arange(found.shape[1]) < most[:, None], found, -1)
    return found[:, : (found >= 0).sum(axis=1).max()]


class View(NamedTuple):
    """The rows that list a node, as its subspace sees them."""

    node: int
    at: tuple[np.ndarray, np.ndarray]  # Where it is among the (n, C) candidates.
    rows: Projection


def views(rows: Projection, subspaces: Sequence[Subspace], listed: np.ndarray) -> list[View]:
    """One for each node that is listed."""
    order = np.argsort(listed, axis=None, kind="stable")
    ends = np.searchsorted(listed.ravel()[order], np.arange(len(subspaces) + 1))
    found = []
    for t in np.flatnonzero(np.diff(ends)).tolist():
        at = np.divmod(order[ends[t] : ends[t + 1]], listed.shape[1])
        chosen = rows if len(at[0]) == len(listed) else rows.take(at[0])
        found.append(View(t, at, subspaces[t].view(chosen)))
    return found
