"""Pruning a grown tree by held-out density, and softening the borders between its leaves."""

from typing import NamedTuple

import numpy as np

from pymc_geode.density.statistics import ALL_ROWS
from pymc_geode.multiscale import overlap
from pymc_geode.multiscale.growth import PATIENCE, Branch, Grower

EM_AXES = 8
PAIR_AXES = 4  # A node's leading axes, in which to look for two clusters.
EM_ROWS_PER_AXIS = 10  # With fewer, EM would only confirm each row where it already is.
FEW_LEAVES = 12  # Up to this many may be clusters. More are the tiles of a curved surface.
SPLITTING_ROUNDS = 3


class Limits(NamedTuple):
    """The caller's, on the size of the tree."""

    min_leaf: int
    max_depth: int | None

    def can_split(self, n_rows: int, scale: int) -> bool:
        """Whether a node may have children."""
        return n_rows >= 2 * self.min_leaf and scale != self.max_depth

    def can_keep(self, right: np.ndarray) -> bool:
        """Whether both sides of a split have rows enough."""
        return bool(min(right.sum(), (~right).sum()) >= max(self.min_leaf // 2, 1))


def _two_clusters(grower: Grower, branch: Branch, limits: Limits) -> overlap.Shares | None:
    """The node's support as two normals on its leading axes, if EM finds them."""
    node, support = branch.node, branch.node.support
    wanted = node.edges[node.used] + 2
    if (
        not limits.can_split(len(node.rows), node.scale)
        or len(node.rows) < EM_ROWS_PER_AXIS * wanted
    ):
        return None
    points = grower.coordinates[ALL_ROWS][support.rows]
    weights = support.shares * grower.cloud.row_weight[support.rows]
    axes = np.linalg.eigh(np.atleast_2d(np.cov(points.T, aweights=weights, ddof=0)))[1]
    return overlap.two_normals(points @ axes[:, -min(wanted, PAIR_AXES) :][:, ::-1], weights)


def _soft_pair(
    grower: Grower, parent: Branch, limits: Limits
) -> tuple[list[Branch], np.ndarray] | None:
    """Two children that share a node's rows by EM, and the log densities that they give them."""
    found, rows = _two_clusters(grower, parent, limits), parent.node.rows
    if not found or not limits.can_keep(right := found.component[:, 0] == 1):
        return None
    if parent.children:  # EM may only have found the cut again.
        cut = np.isin(rows, parent.children[1].node.rows) != right[0]
        if np.where(cut == right, 1 - found.share[:, 0], found.share[:, 0]).sum() < 1:
            return None
    children, theirs = [], []
    for side in (int(right[0]), int(not right[0])):  # The first row goes left.
        at, shares = found.of(side)
        children.append(child := grower.branch(rows[right == side], parent, (rows[at], shares)))
        logp = child.log_density(grower.seen(rows, child.subspaces))
        theirs.append(logp + np.log(shares.sum() / len(rows)))
    # EM saw the held-out rows, so its parameters are paid for in full.
    return children, parent.mixed(children, np.logaddexp(*theirs), found.parameters)


def _prune(grower: Grower, branch: Branch, limits: Limits, most_leaves: int) -> np.ndarray:
    """Give each node no children, its own, or two soft ones, whichever predicts its rows best.

    Soft children are tried in place of up to ``most_leaves``. Returns the rows' log densities.
    """
    options: list[tuple[list[Branch], np.ndarray]] = [([], branch.log_density(branch.own))]
    if children := branch.children:
        below = [_prune(grower, child, limits, most_leaves) for child in children]
        options.append((children, branch.mixed(children, branch.joined(below))))
    branch.children, logp = max(options, key=lambda option: option[1].sum())
    if len(branch.leaves()) <= most_leaves and branch.failures < PATIENCE:
        soft = _soft_pair(grower, branch, limits)
        if soft and soft[1].sum() > logp.sum():
            branch.children, logp = soft
    return logp


def prune_tree(grower: Grower, root: Branch, n_axes: int, limits: Limits) -> np.ndarray:
    """Drop the splits that don't pay, and return the rows' held-out log densities.

    Where more than ``EM_AXES`` tell the rows apart, a soft pair only mends a cut through a cluster.
    """
    logp = _prune(grower, root, limits, 0)
    if len(root.leaves()) > 2 * FEW_LEAVES:
        return logp
    return _prune(grower, root, limits, FEW_LEAVES // 2 if n_axes <= EM_AXES else 3)


def _softened(grower: Grower, root: Branch, n_axes: int) -> Branch:
    """The tree again, after its leaves have shared out the rows by EM.

    A leaf that is left with no rows goes, and its sibling takes their parent's place.
    """
    leaves, rows = root.leaves(), root.node.rows
    labels = np.full(len(grower.folds), -1)
    for k, leaf in enumerate(leaves):
        labels[leaf.node.rows] = k
    points = grower.coordinates[ALL_ROWS][rows, :n_axes]
    found = overlap.many_normals(points, grower.cloud.row_weight[rows], labels[rows])
    labels[rows] = found.component[:, 0]
    holds = np.bincount(labels[rows], minlength=len(leaves)) > 0
    position = {leaf: k for k, leaf in enumerate(leaves) if holds[k]}

    def rebuilt(old: Branch, parent: Branch | None) -> Branch:
        below = [position[leaf] for leaf in old.leaves() if leaf in position]
        alive = [child for child in old.children if position.keys() & child.leaves()]
        if len(alive) == 1:
            return rebuilt(alive[0], parent)
        soft = None
        if parent and not alive:
            at, shares = found.of(below[0])
            soft = rows[at], shares
        new = grower.branch(np.flatnonzero(np.isin(labels, below)), parent, soft)
        new.children = [rebuilt(child, new) for child in alive]
        return new

    return rebuilt(root, None)


def _split_again(grower: Grower, leaf: Branch, limits: Limits) -> bool:
    """Give a leaf children if it turns out to hold two clusters."""
    found, rows = _two_clusters(grower, leaf, limits), leaf.node.rows
    if found:
        right = np.isin(rows, leaf.node.support.rows[found.component[:, 0] == 1])
        if limits.can_keep(right):
            leaf.children = [grower.branch(rows[side], leaf) for side in (~right, right)]
    return bool(leaf.children)


def settled(grower: Grower, root: Branch, n_axes: int, limits: Limits) -> Branch:
    """The tree after EM over all its leaves, with merges and splits, if they have rows enough.

    EM sees the first ``n_axes`` of the frame.
    """

    def affordable() -> bool:
        return len(root.node.rows) >= EM_ROWS_PER_AXIS * n_axes * len(root.leaves())

    if not root.children or n_axes > EM_AXES or not affordable():
        return root
    if len(root.leaves()) > 2:
        root = _softened(grower, root, n_axes)
    for _ in range(SPLITTING_ROUNDS):
        leaves = root.leaves()
        if len(leaves) > FEW_LEAVES or not affordable():
            break
        if not sum(_split_again(grower, leaf, limits) for leaf in leaves):
            break
        root = _softened(grower, root, n_axes)
        if len(root.leaves()) <= len(leaves):
            break
    return root
