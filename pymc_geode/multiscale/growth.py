"""Growing the tree one scale at a time, with every node fitted in every fold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_geode.density.basis import Basis
from pymc_geode.density.folds import axis_price
from pymc_geode.density.noise import LEAST_NU
from pymc_geode.density.pooling import learn_pool
from pymc_geode.density.predict import Variances
from pymc_geode.density.statistics import (
    ALL_ROWS,
    ROUNDING,
    Statistics,
    estimate,
    in_row_order,
    squared_lengths,
)
from pymc_geode.multiscale.bands import band_edges, estimate_bands
from pymc_geode.multiscale.candidates import roughly_complete
from pymc_geode.multiscale.nodes import Cloud, Node, Subspace, Support
from pymc_geode.runtime import parallel_map

SPARE_AXES = 128  # In a large frame, a node has at most this many more axes than rows.
SPARE_BANDS = 2
PATIENCE = 2  # A branch stops after this many splits in a row that gain nothing.

# Given a node's rows and scale: which of them go right, or None for a leaf.
type Splitter = Callable[[np.ndarray, int], np.ndarray | None]


@dataclass(eq=False)
class Branch:
    """A node while the tree grows."""

    node: Node
    subspaces: dict[int, Subspace]  # By the fold that each was fitted without.
    own: Statistics  # Its support, out of fold.
    failures: int = 0
    children: list["Branch"] = field(default_factory=list)

    def log_density(self, rows: Statistics) -> np.ndarray:
        """Under the node's estimates."""
        found = self.node.estimate()
        return rows.log_density(found.u, found.sigma2)[0]

    def leaves(self) -> list["Branch"]:
        """From left to right."""
        return [leaf for child in self.children for leaf in child.leaves()] or [self]

    def joined(self, below: Sequence[np.ndarray]) -> np.ndarray:
        """Its rows' log densities, from those that each child gives its own."""
        logp = np.empty(len(self.node.rows))
        for child, theirs in zip(self.children, below):
            rows = np.searchsorted(self.node.rows, child.node.rows)
            logp[rows] = theirs + np.log(len(rows) / len(logp))
        return logp

    def by_leaves(self) -> np.ndarray:
        """Its rows' log densities, each at its own leaf."""
        if not self.children:
            return self.log_density(self.own)
        return self.joined([child.by_leaves() for child in self.children])

    def mixed(
        self, children: Sequence["Branch"], theirs: np.ndarray, least: float = 0
    ) -> np.ndarray:
        """Its rows' log densities with children mixed in, less the price of their parameters."""
        ours, share = self.log_density(self.own), 0.5
        price = np.log(len(ours)) + max(sum(child.node.used + 2 for child in children), least)
        ratio = np.exp(np.clip(ours - theirs, -300, 300))
        for _ in range(10):  # EM for the children's share.
            share = min(
                max((share / (share + (1 - share) * ratio)).sum() / len(ours), 1e-6), 1 - 1e-6
            )
        return np.logaddexp(theirs + np.log(share), ours + np.log1p(-share)) - price / len(ours)


class Grower:
    """Fits nodes in every fold's frame."""

    def __init__(
        self,
        basis: Basis,
        coordinates: dict[int, np.ndarray],
        cloud: Cloud,
        max_dim: int,
        rounding: float,
    ) -> None:
        self.coordinates, self.cloud, self.max_dim = coordinates, cloud, max_dim
        self.folds, self.units = basis.folds, basis.units
        self.allowed = {split: (self.folds != split) & (self.folds >= 0) for split in coordinates}
        parts = basis.projections(basis.table)
        _, sigma2, u = estimate(in_row_order(parts))
        root = Variances(sigma2 * (1 / u[None] - 1), np.array([sigma2]), np.ones(1))
        self.rows = in_row_order([roughly_complete(part, root) for part in parts])
        self.frame_of = self.folds if basis.cross_fit else np.full(len(self.folds), ALL_ROWS)
        self.least_noise = max(ROUNDING * sigma2, rounding)

    def seen(self, rows: np.ndarray, subspaces: dict[int, Subspace]) -> Statistics:
        """Some rows, each on the subspace that was fitted without it."""
        found, frames = self.rows.take(rows), self.frame_of[rows]
        scores = np.empty((len(rows), subspaces[ALL_ROWS].rotation.shape[1]))
        length = np.empty(len(rows))
        for split, subspace in subspaces.items():
            deviations = found.scores[at := np.flatnonzero(frames == split)] - subspace.centre
            scores[at], length[at] = deviations @ subspace.rotation, squared_lengths(deviations)
        residual = found.residual + np.maximum(length - squared_lengths(scores), 0)
        return found._replace(residual=residual, scores=scores, hidden=scores[:0])

    def _support(self, rows: np.ndarray, shares: np.ndarray, parent: Branch | None) -> Support:
        if parent is None:
            return Support(rows, shares, 1.0)
        points, weights = self.coordinates[ALL_ROWS][rows], shares * self.cloud.row_weight[rows]
        size = weights @ squared_lengths(points - weights @ points / weights.sum()) / weights.sum()
        whole = np.square(parent.node.subspace.spread).sum()
        return Support(rows, shares, float(max(size / whole, 1e-6)) if size < whole else 1.0)

    def branch(
        self,
        rows: np.ndarray,
        parent: Branch | None,
        soft: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Branch:
        """Fit a node to some rows, or to shares of others. It keeps a few axes to spare."""
        members, shares = soft or (rows, np.ones(len(rows)))
        support = self._support(members, shares, parent)
        frame = self.coordinates[ALL_ROWS].shape[1]
        rank = min(frame, self.max_dim)
        if parent:
            affordable = len(rows) + SPARE_AXES
            rank = min(
                rank, len(rows) + parent.node.rank, frame if frame < 2 * affordable else affordable
            )
        subspaces = {
            split: self.cloud.subspace(
                points,
                self.allowed[split],
                support,
                parent.subspaces[split] if parent else None,
                rank,
            )
            for split, points in self.coordinates.items()
        }
        present = int(np.count_nonzero(subspaces[ALL_ROWS].spread))
        own, price = self.seen(support.rows, subspaces), axis_price(self.units[rows])
        used, sigma2, u = estimate_bands(own, support.shares, present, price, self.least_noise)
        edges = band_edges(rank)
        bands = max(1, min(used + SPARE_BANDS, int(np.searchsorted(edges, present, "right")) - 1))
        kept = edges[bands]
        subspaces = {split: found.leading(kept) for split, found in subspaces.items()}
        residual, scores = (
            own.residual + squared_lengths(own.scores[:, kept:]),
            own.scores[:, :kept],
        )
        own = own._replace(residual=residual, scores=scores.copy(), hidden=scores[:0].copy())
        scale = parent.node.scale + 1 if parent else 0
        node = Node(-1, scale, rows, support, subspaces[ALL_ROWS], used, sigma2, u[:bands])
        return Branch(node, subspaces, own)

    def grow(self, split: Splitter, patient: bool) -> Branch:
        """The root, with its descendants. Unless ``patient``, fruitless branches stop early."""
        root = self.branch(np.flatnonzero(self.folds >= 0), None)

        def divide(parent: Branch) -> list[Branch]:
            right = split(parent.node.rows, parent.node.scale)
            if right is None:
                return []
            parent.children = [self.branch(parent.node.rows[s], parent) for s in (~right, right)]
            theirs = parent.joined([child.log_density(child.own) for child in parent.children])
            gains = (
                parent.mixed(parent.children, theirs).sum() > parent.log_density(parent.own).sum()
            )
            for child in parent.children:
                child.failures = 0 if gains else parent.failures + 1
            return [child for child in parent.children if patient or child.failures < PATIENCE]

        level = [root]
        while level:
            level = [c for found in parallel_map(divide, level, "Growing the tree") for c in found]
        return root

    def learn_nu(self, root: Branch) -> float:
        """The rows' degrees of freedom, from their out-of-fold distances at their leaves.

        Those at the root would also count the differences between nodes as heavy tails.
        """
        rng, distances, entries = np.random.default_rng(0), [], []
        for leaf in root.leaves():
            found, shares = leaf.node.estimate(), leaf.node.support.shares
            drawn = rng.random(len(shares)) < shares
            distances.append(
                (leaf.own.moments(found.u[0], found.sigma2[0])[1] / found.sigma2)[drawn]
            )
            entries.append(leaf.own.entries[drawn])
        pooled = np.concatenate(distances), np.concatenate(entries)
        return learn_pool(*pooled, least_dof=LEAST_NU, robust=False).dof

    def finish(self, root: Branch, nu: float) -> list[Branch]:
        """The nodes by scale, with each pair of children together, and estimated for ``nu``."""
        branches = [root]
        for position, branch in enumerate(branches):
            node, own = branch.node, branch.own._replace(nu=np.full(len(branch.own.nu), nu))
            present, price = (
                np.count_nonzero(node.subspace.spread),
                axis_price(self.units[node.rows]),
            )
            found = estimate_bands(own, node.support.shares, int(present), price, self.least_noise)
            branch.node = replace(node, **found._asdict())
            for child in branch.children:
                child.node = replace(child.node, parent=position)
            branches += branch.children
        return branches
