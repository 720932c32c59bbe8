"""Rows paired with the nodes that could hold them: all that the mixture's likelihood needs."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import logsumexp

from pymc_geode.density.predict import Variances
from pymc_geode.density.statistics import Projection, Statistics
from pymc_geode.multiscale.bands import by_band
from pymc_geode.multiscale.nodes import shortlist
from pymc_geode.multiscale.tree import Tree
from pymc_geode.runtime import parallel_map, require_memory
from pymc_geode.tables.inputs import Table

ALL_PAIRS = 10_000  # Up to this many pairs, every training row meets every node.
MAX_CANDIDATES = 12
EXACT_FLOPS = 2e6  # Per sweep, for integrating training rows' gaps out at every candidate.
_training: WeakKeyDictionary[Tree, "Pairs"] = WeakKeyDictionary()


class Pairs(NamedTuple):
    """n rows by C candidates, in the order of ``kernels/multiscale.c``."""

    node: Any  # (n, C), padded with -1
    exact: Any  # (n, C) the pair's row in `detail` if it has gaps to integrate out, or -1
    entries: Any  # (n, C)
    residual: Any  # (n, C)
    offset: Any  # (n, C) added to the log density
    squares: Any  # (n, C, bands) squared scores, summed by band
    detail: Statistics  # on axes padded to the greatest rank

    @classmethod
    def of(cls, arrays: Iterable[Any], detail: Statistics) -> "Pairs":
        """From the six arrays in order."""
        return cls._make([*arrays, detail])

    def take(self, rows: np.ndarray) -> "Pairs":
        """Some of the rows."""
        return Pairs.of((part[rows] for part in self[:6]), self.detail)

    @staticmethod
    def join(parts: Sequence["Pairs"]) -> "Pairs":
        """Several sets of rows, end to end."""
        width = max(part.node.shape[1] for part in parts)
        padded, first = [], 0
        for part in parts:
            part = part._replace(exact=np.where(part.exact < 0, -1, part.exact + first))
            first += len(part.detail.entries)
            pad = [(0, 0), (0, width - part.node.shape[1]), (0, 0)]
            fills = (-1, -1, 0, 0, 0, 0)
            padded.append(
                [np.pad(a, pad[: a.ndim], constant_values=v) for a, v in zip(part[:6], fills)]
            )
        detail = Statistics.join([part.detail for part in parts])
        return Pairs.of(map(np.concatenate, zip(*padded)), detail)


def row_chunks(tree: Tree, rows: Projection, draws: int) -> list[Projection]:
    """Parts large enough to spread the cost of visiting every node."""
    tree.subspaces(rows)  # Any refitting happens here, where all threads are free.
    held = 8 * rows.gaps.nnz / len(rows.rows) + MAX_CANDIDATES * draws + tree.n_nodes
    return rows.split(min(4e6 / (held + rows.scores.shape[1]), max(len(rows.rows) / 2 + 1, 100)))


def candidates(tree: Tree, rows: Projection, nodes: Sequence[Variances]) -> np.ndarray:
    """(n, C): the nodes worth scoring for each row. Gaps make each one dear, so they get fewer."""
    gaps = np.diff(rows.gaps.indptr)
    d = np.median([node.rank for node in tree.nodes])
    most = np.maximum(2e7 // ((gaps + d) * np.minimum(gaps, d) * d + 1e5), 4)
    most = np.minimum(np.where(gaps > 0, most, MAX_CANDIDATES), tree.n_nodes)
    if (most == tree.n_nodes).all() and (gaps > 0).all():
        return np.tile(np.arange(tree.n_nodes), (len(gaps), 1))
    found = shortlist(rows, tree.subspaces(rows), nodes, int(most.max()))
    found = np.where(np.arange(found.shape[1]) < most[:, None], found, -1)
    return found[:, : (found >= 0).sum(axis=1).max()]


def views(tree: Tree, rows: Projection, node: np.ndarray) -> list[tuple[int, Any, Projection]]:
    """For each node that is listed: its number, where it is listed, and its view of those rows."""
    subspaces, found = tree.subspaces(rows), []
    for t in np.unique(node[node >= 0]):
        at = np.nonzero(node == t)
        chosen = rows if len(at[0]) == len(node) else rows.take(at[0])
        found.append((t, at, subspaces[t].view(chosen)))
    return found


def _expected(statistics: Statistics, node: Variances) -> tuple[np.ndarray, ...]:
    """The expected statistics of completed rows, and the offset that gives the true density.

    Under ``node``'s variances this has the marginal density's value and gradient, as in EM.
    """
    u, sigma2, hidden = node.u[0], node.sigma2[0], np.diff(statistics.start)
    logp, quadratic, mean, variance = statistics.moments(u, sigma2)
    squares, entries = mean**2 + sigma2 * variance, statistics.entries + hidden
    residual = np.maximum(quadratic + sigma2 * hidden - squares @ u, 0)
    filled = Statistics.complete(entries, residual, np.sqrt(squares))
    return entries, residual, logp - filled.log_density(node.u, node.sigma2)[0], by_band(squares)


def _pair(tree: Tree, rows: Projection, node: np.ndarray, exact: bool) -> Pairs:
    width, rank = np.diff(tree.first_band).max(), max(member.rank for member in tree.nodes)
    require_memory(16.0 * node.size * width, "Scoring every row at every node", "Use fewer rows.")
    index, (entries, residual, offset) = np.full(node.shape, -1), np.zeros((3, *node.shape))
    squares, details = np.zeros((*node.shape, width)), [Statistics.empty(rank)]
    for t, at, view in views(tree, rows, node):
        found, bands = view.statistics(), len(tree.nodes[t].u)
        if view.gaps.nnz and not exact:
            summary = _expected(found, tree.nodes[t].estimate())
        else:
            summary = found.entries, found.residual, np.zeros(len(at[0])), by_band(found.scores**2)
        entries[at], residual[at], offset[at], squares[*at, :bands] = summary
        gappy = np.flatnonzero(np.diff(found.start) * exact)
        first = sum(len(detail.entries) for detail in details)
        index[at[0][gappy], at[1][gappy]] = first + np.arange(len(gappy))
        detail, pad = found.take(gappy), [(0, 0), (0, rank - tree.nodes[t].rank)]
        details.append(
            detail._replace(scores=np.pad(detail.scores, pad), hidden=np.pad(detail.hidden, pad))
        )
    return Pairs(node, index, entries, residual, offset, squares, Statistics.join(details))


def _every_node(tree: Tree, rows: Projection) -> np.ndarray:
    return np.tile(np.arange(tree.n_nodes), (len(rows.rows), 1))


def training_pairs(tree: Tree) -> Pairs:
    """The training rows, out of fold. In a large tree each meets only its plausible nodes."""
    if tree not in _training:
        parts, n_rows = tree.basis.projections(tree.basis.table), len(tree.basis.folds)
        estimates = [node.estimate(len(node.rows)) for node in tree.nodes]
        rank = max(node.rank for node in tree.nodes)
        hidden = np.concatenate([np.minimum(np.diff(part.gaps.indptr), rank) for part in parts])
        exact = (hidden**2 * rank + 300.0 * (hidden > 0)).sum() * tree.n_nodes <= EXACT_FLOPS
        everywhere = n_rows * tree.n_nodes <= ALL_PAIRS

        def pair(rows: Projection) -> Pairs:
            node = _every_node(tree, rows) if everywhere else candidates(tree, rows, estimates)
            return _pair(tree, rows, node, exact)

        chunks = [chunk for part in parts for chunk in row_chunks(tree, part, 1)]
        order = np.argsort(np.concatenate([chunk.rows for chunk in chunks]))
        _training[tree] = Pairs.join(list(parallel_map(pair, chunks, "Scoring nodes"))).take(order)
    return _training[tree]


def pairs_of(tree: Tree, table: Table) -> Pairs:
    """A table's pairs. Rows other than training rows meet every node, with gaps integrated out."""
    source = tree.basis.training_rows(table)
    known, parts = np.flatnonzero(source >= 0), []
    if np.array_equal(source, np.arange(len(tree.basis.folds))):
        return training_pairs(tree)
    if len(known):
        parts.append(training_pairs(tree).take(source[known]))
    if len(known) < len(source):
        rows = tree.basis.projections(table)[-1]
        parts.append(_pair(tree, rows, _every_node(tree, rows), exact=True))
    return Pairs.join(parts).take(np.argsort(np.argsort(source < 0, kind="stable")))


def starting_counts(tree: Tree) -> np.ndarray:
    """How many training rows each node takes, by EM on the weights under the nodes' estimates."""
    pairs = training_pairs(tree).take(np.flatnonzero(tree.basis.folds >= 0))
    logp = np.full(pairs.node.shape, -np.inf)
    for t, node in enumerate(tree.nodes):
        at, estimate = np.nonzero(pairs.node == t), node.estimate()
        roots = np.sqrt(pairs.squares[*at, : len(node.u)])
        banded = Statistics.complete(pairs.entries[at], pairs.residual[at], roots)
        u = estimate.u[:, node.edges[:-1]]
        logp[at] = banded.log_density(u, estimate.sigma2)[0] + pairs.offset[at]
        logp[at] += 0.5 * np.log(u[0]) @ (np.diff(node.edges) - 1)
        at = np.nonzero((pairs.node == t) & (pairs.exact >= 0))
        padded = np.pad(
            estimate.u, [(0, 0), (0, pairs.detail.scores.shape[1] - node.rank)], constant_values=1
        )
        logp[at] = pairs.detail.take(pairs.exact[at]).log_density(padded, estimate.sigma2)[0]
    odds, counts = np.exp(logp - logsumexp(logp, axis=1, keepdims=True)), np.ones(tree.n_nodes)
    for _ in range(30):
        shares = odds * (counts + 0.5)[pairs.node]
        shares /= shares.sum(axis=1, keepdims=True)
        counts = np.bincount(pairs.node.ravel() % tree.n_nodes, shares.ravel(), tree.n_nodes)
    return counts
