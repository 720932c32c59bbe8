"""Growing the tree one scale at a time, and pruning it by held-out density."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import expit

from pymc_geode.density.basis import Basis
from pymc_geode.density.folds import axis_price
from pymc_geode.density.predict import Variances
from pymc_geode.density.statistics import ALL_ROWS, estimate, in_row_order
from pymc_geode.multiscale.bands import band_edges, band_estimates
from pymc_geode.multiscale.nodes import Node, Subspace, fit_subspace, roughly_complete
from pymc_geode.runtime import parallel_map
from pymc_geode.tables.inputs import Table

SPARE_AXES = 128  # In a large frame, a node has at most this many more axes than rows.
SPARE_BANDS = 2
BLOCK = 500  # Rows and columns.
PATIENCE = 2  # A branch stops after this many splits in a row that gain nothing.

# Given a node's rows and scale: which of them go right, or None for a leaf.
type Splitter = Callable[[np.ndarray, int], np.ndarray | None]


def rounding_variance(table: Table) -> float:
    """The variance of rounding to the finest step in a block of the data; tiny if it is continuous.

    Counts and pixels are often exactly equal within a node, where less noise than this would earn
    any density at all. Sparse indicators vary less than this overall, so it is capped.
    """
    first = max(int(table.scan.spread.argmax()) - BLOCK // 2, 0)
    block = np.sort(np.asarray(table.values[:BLOCK, first : first + BLOCK], dtype=float), axis=0)
    steps = np.diff(block, axis=0)
    if not (steps > 0).any():
        return 0.0
    variance = np.nanvar(block[:, (steps > 0).any(axis=0)], axis=0).mean()
    return float(min(steps[steps > 0].min() ** 2 / 12, 0.05 * variance))


@dataclass(eq=False)
class Branch:
    """A node while the tree grows."""

    node: Node
    subspaces: dict[int, Subspace]  # By split.
    logp: np.ndarray  # Of its own rows, out of fold.
    failures: int = 0
    children: list["Branch"] = field(default_factory=list)

    def gain(self, below: Sequence[np.ndarray]) -> tuple[float, np.ndarray]:
        """What mixing in the children gains, less a price for their parameters, and its densities."""
        theirs, price = np.empty(len(self.logp)), np.log(len(self.logp))
        for child, logp in zip(self.children, below):
            rows = np.searchsorted(self.node.rows, child.node.rows)
            theirs[rows] = logp + np.log(len(rows) / len(theirs))
            price += child.node.used + 2
        share = 0.5
        for _ in range(20):
            odds = theirs - self.logp + np.log(share / (1 - share))
            share = (expit(odds).sum() + 0.5) / (len(odds) + 1)
        mixed = np.logaddexp(theirs + np.log(share), self.logp + np.log1p(-share))
        mixed -= price / len(mixed)
        return float((mixed - self.logp).sum()), mixed

    def prune(self) -> np.ndarray:
        """Drop the subtrees that don't pay, and return the best densities of this node's rows."""
        if self.children:
            gain, mixed = self.gain([child.prune() for child in self.children])
            if gain > 0:
                return mixed
            self.children = []
        return self.logp


class Grower:
    """Fits nodes in every fold's frame."""

    def __init__(
        self,
        basis: Basis,
        coordinates: dict[int, np.ndarray],
        max_dim: int,
        borrowed: float,
    ) -> None:
        self.coordinates, self.folds, self.hashes = coordinates, basis.folds, basis.hashes
        self.max_dim, self.borrowed = max_dim, borrowed
        self.rounding = rounding_variance(basis.table)
        self.held_out = [part for part in basis.projections(basis.table) if part.entries.any()]
        if any(part.gaps.nnz for part in self.held_out):
            _, sigma2, u = estimate(in_row_order(self.held_out))
            root = Variances(sigma2 * (1 / u[None] - 1), np.array([sigma2]), np.ones(1))
            self.held_out = [roughly_complete(part, root) for part in self.held_out]

    def branch(self, rows: np.ndarray, parent: Branch | None) -> Branch:
        """Fit a node to some rows, keeping a little more than the axes that they support."""
        frame = self.coordinates[ALL_ROWS].shape[1]
        rank = min(frame, self.max_dim)
        if parent:
            affordable = len(rows) + SPARE_AXES
            rank = min(
                rank, len(rows) + parent.node.rank, frame if frame < 2 * affordable else affordable
            )
        subspaces = {
            split: fit_subspace(
                points[rows[self.folds[rows] != split]],
                parent.subspaces[split] if parent else None,
                rank,
                self.borrowed,
            )
            for split, points in self.coordinates.items()
        }
        member = np.zeros(len(self.folds), bool)
        member[rows] = True
        views = []
        for part in self.held_out:
            views.append(subspaces[part.fold].view(part.take(np.flatnonzero(member[part.rows]))))
        own = in_row_order(views)
        present = int(np.count_nonzero(subspaces[ALL_ROWS].spread))
        # Rows that coincide would otherwise make a spike of unbounded density.
        least = max(self.rounding, 0.05 * parent.node.sigma2 if parent else 0)
        used, sigma2, u = band_estimates(own, present, axis_price(self.hashes[rows]), least)
        edges = band_edges(rank)
        bands = max(1, min(used + SPARE_BANDS, int(np.searchsorted(edges, present, "right")) - 1))
        subspaces = {split: found.leading(edges[bands]) for split, found in subspaces.items()}
        scale = parent.node.scale + 1 if parent else 0
        node = Node(-1, scale, rows, subspaces[ALL_ROWS], used, sigma2, u[:bands])
        own, estimates = in_row_order([view.leading(node.rank) for view in views]), node.estimate()
        return Branch(node, subspaces, own.log_density(estimates.u, estimates.sigma2)[0])

    def grow(self, split: Splitter, prune: bool) -> list[Branch]:
        """The nodes by scale, with each pair of children together."""
        root = self.branch(np.flatnonzero(self.folds >= 0), None)
        level = [root]
        while level:
            tasks = []
            for branch in level:
                right = split(branch.node.rows, branch.node.scale)
                if right is not None:
                    tasks += [(branch.node.rows[side], branch) for side in (~right, right)]
            grown = list(parallel_map(lambda task: self.branch(*task), tasks, "Growing the tree"))
            level = []
            for (_, parent), left, right_child in zip(tasks[::2], grown[::2], grown[1::2]):
                parent.children = [left, right_child]
                gain, _ = parent.gain([left.logp, right_child.logp])
                left.failures = right_child.failures = 0 if gain > 0 else parent.failures + 1
                if left.failures < PATIENCE or not prune:
                    level += parent.children
        if prune:
            root.prune()
        branches = [root]
        for position, branch in enumerate(branches):
            for child in branch.children:
                child.node = replace(child.node, parent=position)
            branches += branch.children
        return branches
