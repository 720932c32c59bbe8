"""The tree: nested sets of rows, each with a cross-fitted subspace."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pymc_geode.columns.kinds import Kinds
from pymc_geode.density.basis import Basis
from pymc_geode.density.crossfit import checked_table, cross_fit_table
from pymc_geode.density.statistics import ALL_ROWS, Projection, starts
from pymc_geode.multiscale.bisection import bisect, neighbour_graph
from pymc_geode.multiscale.growth import Grower, Splitter
from pymc_geode.multiscale.nodes import Node, Subspace, fit_subspace
from pymc_geode.runtime import parallel_map, progress_bars
from pymc_geode.tables.inputs import whole_number

MAX_FRAME = 800
MAX_LEAVES = 128  # Roughly: the smallest leaf is this fraction of the rows, or `min_leaf`.
MAX_NODES = 2047
GRAPH_AXES = 100
BORROWED_PER_AXIS = 0.5


@dataclass(frozen=True, eq=False)
class Tree:
    """A binary tree over the rows, from :func:`fit_tree`.

    Nodes are numbered by scale, from the root. Each node's subspace lies inside the *frame*, the
    span of ``basis.axes``.

    Attributes
    ----------
    basis : Basis
    nodes : list
        Each has ``parent`` (-1 for the root), ``scale``, ``rows`` and ``rank``.
    """

    basis: Basis
    nodes: list[Node] = field(repr=False)
    coordinates: list[np.ndarray] = field(repr=False)  # All rows, in each fold's frame.
    borrowed: float
    max_dim: int | None  # The caller's limit on ranks, if the data could have given more.

    def __repr__(self) -> str:
        return f"Tree({self.n_nodes} nodes on {self.scale[-1] + 1} scales, {self.n_bands} bands)"

    @property
    def n_nodes(self) -> int:
        """The length of ``weights`` and ``sigma2``."""
        return len(self.nodes)

    @property
    def n_bands(self) -> int:
        """The length of ``alpha2``."""
        return int(self.first_band[-1])

    @cached_property
    def parent(self) -> np.ndarray:
        """Each node's parent, -1 for the root."""
        return np.array([node.parent for node in self.nodes])

    @cached_property
    def scale(self) -> np.ndarray:
        """Each node's depth."""
        return np.array([node.scale for node in self.nodes])

    @cached_property
    def is_leaf(self) -> np.ndarray:
        """Whether each node has no children."""
        return ~np.isin(np.arange(self.n_nodes), self.parent)

    @cached_property
    def first_band(self) -> np.ndarray:
        """Node t owns ``alpha2[first_band[t]:first_band[t + 1]]``."""
        return starts([len(node.u) for node in self.nodes])

    @cached_property
    def band_node(self) -> np.ndarray:
        """Each band's node."""
        return np.repeat(np.arange(self.n_nodes), np.diff(self.first_band))

    @cached_property
    def band_size(self) -> np.ndarray:
        """How many axes each band holds."""
        return np.concatenate([np.diff(node.edges) for node in self.nodes])

    def labels(self, scale: int | None = None) -> np.ndarray:
        """Each training row's node at a scale, or its leaf if that comes sooner or none is given."""
        labels = np.zeros(len(self.basis.folds), int)
        for t, node in enumerate(self.nodes):
            if scale is None or node.scale <= scale:
                if t % 2:  # Rows with no data follow the left branch.
                    labels[labels == node.parent] = t
                labels[node.rows] = t
        return labels

    def subspace(self, node: int) -> tuple[np.ndarray, np.ndarray]:
        """A node's mean (D,) and orthonormal axes (D, rank)."""
        found = self.nodes[node].subspace
        return self.basis.mean + self.basis.axes @ found.centre, self.basis.axes @ found.rotation

    @cached_property
    def _by_fold(self) -> dict[int, list[Subspace]]:
        """Too large to save, and quick enough to fit again."""

        def refit(fold: int) -> list[Subspace]:
            found: list[Subspace] = []
            for node in self.nodes:
                points = self.coordinates[fold][node.rows[self.basis.folds[node.rows] != fold]]
                parent = found[node.parent] if node.scale else None
                found.append(fit_subspace(points, parent, node.rank, self.borrowed))
            return found

        return dict(enumerate(parallel_map(refit, range(len(self.coordinates)), "Refitting folds")))

    def subspaces(self, rows: Projection) -> list[Subspace]:
        """Every node's subspace, in the frame that some rows were projected on."""
        if rows.fold == ALL_ROWS:
            return [node.subspace for node in self.nodes]
        return self._by_fold[rows.fold]


def _follow_paths(paths: Any, n_rows: int) -> Splitter:
    """Split by the caller's own paths."""
    paths = np.asarray(paths)
    if paths.ndim == 2:
        paths = np.array(["".join(map(str, row)) for row in paths.astype(int)])
    texts = pd.Series(paths.astype(str)) if paths.shape == (n_rows,) else None
    if texts is None or not texts.str.fullmatch("[01]*").all():
        raise ValueError(
            f"A tree needs a path for each of the {n_rows} rows: a string such as '010', "
            "or a row of zeros and ones."
        )
    if 2 * texts.nunique() - 1 > MAX_NODES:
        raise ValueError(f"The tree is past the limit of {MAX_NODES} nodes. Shorten its paths.")
    paths = texts.to_numpy()

    def split(rows: np.ndarray, scale: int) -> np.ndarray | None:
        first, last = min(paths[rows]), max(paths[rows])
        if first == last:
            return None
        if last.startswith(first):
            raise ValueError(f"Every path must end at a leaf, but {last!r} continues {first!r}.")
        step = next(i for i, (a, b) in enumerate(zip(first, last)) if a != b)
        return paths[rows] >= last[: step + 1]

    return split


def _cut_graph(
    points: np.ndarray, usable: np.ndarray, min_leaf: int, depth: Any, seed: Any
) -> Splitter:
    """Split with METIS."""
    graph, position = neighbour_graph(points[usable]), np.cumsum(usable) - 1
    metis_seed = int(np.random.default_rng(seed).integers(2**30))

    def split(rows: np.ndarray, scale: int) -> np.ndarray | None:
        if len(rows) < 2 * min_leaf or scale == depth:
            return None
        right = bisect(graph, position[rows], metis_seed)
        return right if min(right.sum(), (~right).sum()) >= max(min_leaf // 2, 1) else None

    return split


def fit_tree(
    Y: Any,
    max_dim: int | None = None,
    *,
    cross_fit: bool = True,
    groups: Any = None,
    kinds: Kinds = None,
    detection_limit: object = None,
    max_depth: int | None = None,
    min_leaf: int | None = None,
    prune: bool = True,
    paths: Any = None,
    random_seed: Any = 0,
    progressbar: bool = True,
) -> Tree:
    """Bisect the rows' neighbour graph recursively, and fit a subspace at every node.

    Parameters
    ----------
    Y : array, DataFrame or DataArray of shape (N, D)
    max_dim : int, optional
        The most axes that a node may have. By default each node's rows decide.
    cross_fit, groups, kinds, detection_limit, progressbar
        As for :func:`fit_basis`.
    max_depth : int, optional
        The deepest scale; the root's is 0.
    min_leaf : int, optional
        Nodes with fewer than twice this many rows are not split. By default 12, or N / 128.
    prune : bool
        Drop the branches that don't improve the held-out density.
    paths : array of shape (N,) or (N, depth), optional
        Your own tree, used as it is: for each row, the turns from the root to its leaf, as a
        string such as ``"010"`` or a row of zeros and ones.
    random_seed : int or Generator
        For METIS.

    Returns
    -------
    Tree
    """
    if max_depth is not None:
        whole_number(max_depth, "max_depth", least=0)
    if paths is not None and not (max_depth is None and min_leaf is None):
        raise ValueError("`paths` fixes the tree, so max_depth and min_leaf don't apply.")
    with progress_bars(progressbar):
        table = checked_table(Y, max_dim, cross_fit, groups, "isotropic")
        n_rows = table.shape[0]
        leaf = (
            max(12, n_rows // MAX_LEAVES)
            if min_leaf is None
            else whole_number(min_leaf, "min_leaf")
        )
        if (
            min(2 * n_rows // leaf, 2 ** min(12, (12 if max_depth is None else max_depth) + 1) - 1)
            > MAX_NODES
        ):
            raise ValueError(f"min_leaf={leaf} is past the limit of {MAX_NODES} nodes. Raise it.")
        split = None if paths is None else _follow_paths(paths, n_rows)

        def frame_size(supported: int, most: int) -> int:
            return min(most, MAX_FRAME, supported * 5 // 4 + 8)

        found = cross_fit_table(
            table,
            cross_fit=cross_fit,
            groups=groups,
            noise="isotropic",
            kinds={} if kinds is None else kinds,
            detection_limit=detection_limit,
            frame=frame_size,
        )
        basis, supported, coordinates = found.basis, found.supported, found.coordinates
        folds, frame = basis.folds, basis.max_dim
        if split is None:
            points = coordinates[ALL_ROWS][:, : min(max(supported, 2) + 1, GRAPH_AXES)]
            split = _cut_graph(points, folds >= 0, leaf, max_depth, random_seed)
        rank = max(1, min(max_dim or frame, basis.varying.sum() - 1))
        borrowed = BORROWED_PER_AXIS * max(supported, 1)
        grower = Grower(basis, coordinates, rank, borrowed)
        branches = grower.grow(split, prune and paths is None)
    scored = sorted(set(coordinates) - {ALL_ROWS})
    limit = rank if rank < min(basis.max_dim, basis.varying.sum() - 1) else None
    nodes = [branch.node for branch in branches]
    tree = Tree(basis, nodes, [coordinates[k] for k in scored], borrowed, limit)
    tree.__dict__["_by_fold"] = {k: [b.subspaces[k] for b in branches] for k in scored}
    return tree
