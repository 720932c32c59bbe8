"""The tree: nested sets of rows, each with a cross-fitted subspace."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
from pymc.util import RandomState
from scipy import sparse

from pymc_geode.columns.kinds import Kinds
from pymc_geode.columns.reading import pilot, spaced
from pymc_geode.density.basis import Basis
from pymc_geode.density.crossfit import (
    CrossFit,
    NoiseModel,
    checked_table,
    cross_fit_table,
    kept_columns,
)
from pymc_geode.density.statistics import ALL_ROWS, Projection, starts
from pymc_geode.multiscale.bisection import NEIGHBOURS, bisect, nearest, neighbour_graph
from pymc_geode.multiscale.growth import Grower, Splitter
from pymc_geode.multiscale.nodes import Cloud, Node, Subspace
from pymc_geode.multiscale.pruning import EM_AXES, Limits, prune_tree, settled
from pymc_geode.runtime import parallel_map, progress_bars, serial_blas
from pymc_geode.tables.inputs import Table, per_row_table, whole_number

MAX_FRAME = 800
MAX_LEAVES = 128  # Roughly: the smallest leaf is this fraction of the rows, or `min_leaf`.
MAX_NODES = 2047
GRAPH_AXES = 100
BORROWED_PER_AXIS = 0.5
SKEW_ROWS, LEAST_SKEW = 2000, 0.4
LEAST_WEIGHT = 1e-6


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
    cloud: Cloud = field(repr=False)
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

    @cached_property
    def most_bands(self) -> int:
        """Of any one node."""
        return int(np.diff(self.first_band).max())

    @cached_property
    def most_axes(self) -> int:
        """Of any one node."""
        return max(node.rank for node in self.nodes)

    def ancestors(self, scale: int) -> np.ndarray:
        """Each node's ancestor at a scale, or the node itself if it is no finer."""
        found = np.arange(self.n_nodes)
        for t in np.flatnonzero(self.scale > scale):
            found[t] = found[self.parent[t]]
        return found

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
        """A node's mean (D,), and its orthonormal axes (D, rank) for columns over their scales."""
        found, basis = self.nodes[node].subspace, self.basis
        mean = basis.mean + basis.noise.scale * (basis.axes @ found.centre)
        return mean, basis.axes @ found.rotation

    @cached_property
    def _by_fold(self) -> dict[int, list[Subspace]]:
        """Too large to save, and quick enough to fit again."""

        def refit(fold: int) -> list[Subspace]:
            found: list[Subspace] = []
            points, allowed = self.coordinates[fold], ~np.isin(self.basis.folds, (fold, -1))
            for node in self.nodes:
                parent = found[node.parent] if node.scale else None
                found.append(self.cloud.subspace(points, allowed, node.support, parent, node.rank))
            return found

        return dict(enumerate(parallel_map(refit, range(len(self.coordinates)), "Refitting folds")))

    def subspaces(self, rows: Projection) -> list[Subspace]:
        """Every node's subspace, in the frame that some rows were projected on."""
        if rows.fold == ALL_ROWS:
            return [node.subspace for node in self.nodes]
        return self._by_fold[rows.fold]


def _follow_paths(given: object, table: Table) -> Splitter:
    """Split by the caller's own paths."""
    n_rows = table.shape[0]
    if np.ndim(given) == 2:  # type: ignore[arg-type]
        turns = np.asarray(per_row_table(given, table.row_side, "paths").values)
        paths = np.array(["".join(f"{turn:g}" for turn in row) for row in turns.astype(float)])
    else:
        paths = table.row_side.values(given, "paths")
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
    graph: sparse.csr_array, usable: np.ndarray, limits: Limits, seed: RandomState
) -> Splitter:
    """Split with METIS. The graph is over the usable rows."""
    position = np.cumsum(usable) - 1
    metis_seed = int(np.random.default_rng(seed).integers(2**30))

    def split(rows: np.ndarray, scale: int) -> np.ndarray | None:
        if not limits.can_split(len(rows), scale):
            return None
        right = bisect(graph, position[rows], metis_seed)
        return right if limits.can_keep(right) else None

    return split


def _frame_size(supported: int, most: int) -> int:
    return min(most, MAX_FRAME, supported * 5 // 4 + 8)


def _least_leaf(n_rows: int, min_leaf: int | None, max_depth: int | None) -> int:
    """Check the tree's size before any long work."""
    depth = 12 if max_depth is None else min(whole_number(max_depth, "max_depth", least=0), 12)
    leaf = max(12, n_rows // MAX_LEAVES) if min_leaf is None else whole_number(min_leaf, "min_leaf")
    if min(2 * n_rows // leaf, 2 ** (depth + 1) - 1) > MAX_NODES:
        raise ValueError(f"min_leaf={leaf} is past the limit of {MAX_NODES} nodes. Raise it.")
    return leaf


def _telling_axes(found: CrossFit) -> int:
    """How many of the frame's axes tell rows apart. In a few columns, clusters can hide from one normal."""
    frame = found.basis.max_dim
    return frame if frame <= EM_AXES else min(max(found.supported, 2) + 1, GRAPH_AXES)


def _cloud(found: CrossFit) -> tuple[Cloud, sparse.csr_array]:
    """What the nodes borrow from, and the neighbour graph of the rows that hold data."""
    usable = np.flatnonzero(found.basis.folds >= 0)
    near, squares = nearest(found.coordinates[ALL_ROWS][usable, : _telling_axes(found)])
    closest = usable[near[:, 1 : 1 + NEIGHBOURS // 2]]
    neighbours = np.zeros((len(found.weights), closest.shape[1]), np.int32)
    neighbours[usable] = closest
    borrowed = BORROWED_PER_AXIS * max(found.supported, 1)
    cloud = Cloud(np.maximum(found.weights, LEAST_WEIGHT), neighbours, borrowed)
    return cloud, neighbour_graph(near, squares)


def _with_nu(basis: Basis, nu: float) -> Basis:
    held_out = [replace(part, nu=nu) for part in basis.held_out]
    return replace(basis, noise=replace(basis.noise, nu=nu), held_out=held_out)


def _grow(
    found: CrossFit,
    cloud: Cloud,
    split: Splitter,
    max_dim: int | None,
    pruning: Limits | None,
    adaptive: bool,
) -> tuple[float, Tree]:
    """A tree, after the log density that its leaves give the training rows out of fold."""
    basis, coordinates = found.basis, found.coordinates
    possible = min(basis.max_dim, int(basis.varying.sum()) - 1)
    rank = max(1, min(max_dim or possible, possible))
    grower = Grower(basis, coordinates, cloud, rank, found.rounding)
    root = grower.grow(split, patient=pruning is None)
    if pruning:
        with serial_blas():
            logp = prune_tree(grower, root, _telling_axes(found), pruning)
            root = settled(grower, root, _telling_axes(found), pruning)
    else:
        logp = root.by_leaves()
    basis = _with_nu(basis, grower.learn_nu(root) if adaptive else np.inf)
    branches, scored = grower.finish(root, basis.noise.nu), sorted(set(coordinates) - {ALL_ROWS})
    nodes, limit = [branch.node for branch in branches], rank if rank < possible else None
    tree = Tree(basis, nodes, [coordinates[k] for k in scored], cloud, limit)
    tree.__dict__["_by_fold"] = {k: [b.subspaces[k] for b in branches] for k in scored}
    offsets = None if basis.columns is None else basis.columns.offsets
    return float(logp.sum() + (0 if offsets is None else offsets.sum())), tree


def _skewed_within_leaves(tree: Tree) -> bool:
    """Whether some column is still clearly skewed about its leaves' means, in a sample of cells."""
    basis = tree.basis
    rows, columns = spaced(basis.table.shape[0], SKEW_ROWS), kept_columns(basis.varying)
    cells = pd.DataFrame(pilot(basis.data, rows, columns))
    residuals = cells - cells.groupby(tree.labels()[rows]).transform("mean")
    chance = np.sqrt(6 / np.maximum(residuals.count(), 1))
    return bool((residuals.skew().abs() > np.maximum(4 * chance, LEAST_SKEW)).any())


def fit_tree(
    Y: object,
    max_dim: int | None = None,
    *,
    cross_fit: bool = True,
    groups: object = None,
    noise: NoiseModel = "adaptive",
    kinds: Kinds = None,
    detection_limit: object = None,
    max_depth: int | None = None,
    min_leaf: int | None = None,
    prune: bool = True,
    paths: object = None,
    random_seed: RandomState = 0,
    progressbar: bool = True,
) -> Tree:
    """Bisect the rows' neighbour graph recursively, and fit a subspace at every node.

    Parameters
    ----------
    Y : array, DataFrame or DataArray of shape (N, D)
    max_dim : int, optional
        The most axes that a node may have. By default each node's rows decide.
    cross_fit, groups, noise, kinds, detection_limit, progressbar
        As for :func:`fit_basis`.
    max_depth : int, optional
        The deepest scale; the root's is 0.
    min_leaf : int, optional
        Nodes with fewer than twice this many rows are not split. By default 12, or N / 128.
    prune : bool
        Drop the branches that don't improve the held-out density, and let clusters overlap.
    paths : array of shape (N,) or (N, depth), optional
        Your own tree, used as it is: for each row, the turns from the root to its leaf, as a
        string such as ``"010"`` or a row of zeros and ones.
    random_seed : int or Generator
        For METIS.

    Returns
    -------
    Tree

    Examples
    --------
    >>> Y = np.random.default_rng(0).normal(size=(200, 3))
    >>> Y[120:] += 8
    >>> np.bincount(pmg.fit_tree(Y).labels(scale=1))
    array([  0, 120,  80])
    """
    if paths is not None and not (max_depth is None and min_leaf is None):
        raise ValueError("`paths` fixes the tree, so max_depth and min_leaf don't apply.")
    with progress_bars(progressbar):
        table = checked_table(Y, max_dim, cross_fit, groups, noise)
        leaf = _least_leaf(table.shape[0], min_leaf, max_depth)
        split = None if paths is None else _follow_paths(paths, table)

        def grown(bend: bool) -> tuple[float, Tree]:
            found = cross_fit_table(
                table,
                cross_fit=cross_fit,
                groups=groups,
                noise=noise,
                kinds=kinds,
                detection_limit=detection_limit,
                frame=_frame_size,
                bend=bend,
            )
            cloud, graph = _cloud(found)
            usable, limits = found.basis.folds >= 0, Limits(leaf, max_depth)
            splitter = split or _cut_graph(graph, usable, limits, random_seed)
            pruning = limits if prune and paths is None else None
            return _grow(found, cloud, splitter, max_dim, pruning, noise == "adaptive")

        # To one normal, unequal clusters look like skew, and a curve would only bend them.
        if kinds is not None or detection_limit is not None or noise != "adaptive":
            return grown(bend=True)[1]
        trees = [grown(bend=False)]
        if _skewed_within_leaves(trees[0][1]):
            trees.append(grown(bend=True))
    return max(trees, key=lambda found: found[0])[1]
