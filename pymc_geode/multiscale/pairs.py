"""Rows paired with the nodes that could hold them: all that the mixture's likelihood needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pymc_geode import kernels
from pymc_geode.density.predict import Variances
from pymc_geode.density.statistics import Projection, Statistics, ragged_positions, starts
from pymc_geode.multiscale.bands import by_band
from pymc_geode.multiscale.candidates import MAX_CANDIDATES, candidates, every_node, views
from pymc_geode.multiscale.tree import Tree
from pymc_geode.runtime import parallel_map, require_memory
from pymc_geode.tables.inputs import Table

ALL_PAIRS = 3000  # Up to this many pairs, every training row meets every node.
LEAST_SHARE = 1e-3  # Past that, a row skips the nodes that would take less of it than this.
EXACT_FLOPS = 2e6  # Per sweep, for integrating training rows' gaps out at every candidate.
BY_PAIR = "node", "exact", "entries", "residual", "offset", "squares"


class Pairs(NamedTuple):
    """P pairs of n rows, as ``kernels/pairs.h`` declares them: arrays, or a graph of them."""

    start: Any  # (n + 1,) row i owns the pairs start[i]:start[i + 1], and none if it has no data
    node: Any  # (P,)
    exact: Any  # (P,) the pair's row in `detail` if it has gaps to integrate out, or -1
    entries: Any  # (P,)
    residual: Any  # (P,)
    offset: Any  # (P,) added to the log density
    squares: Any  # (P, bands) squared scores, summed by band
    detail: Statistics  # on axes padded to the greatest rank
    nu: float

    @property
    def row(self) -> np.ndarray:
        """(P,) each pair's row."""
        return np.repeat(np.arange(len(self.start) - 1), np.diff(self.start))

    def _chosen(self, pairs: np.ndarray, per_row: np.ndarray) -> "Pairs":
        return self._replace(start=starts(per_row), **{n: getattr(self, n)[pairs] for n in BY_PAIR})

    def take(self, rows: np.ndarray) -> "Pairs":
        """Some of the rows."""
        return self._chosen(ragged_positions(self.start, rows), np.diff(self.start)[rows])

    def where(self, kept: np.ndarray) -> "Pairs":
        """The pairs in a mask."""
        return self._chosen(kept, np.bincount(self.row[kept], minlength=len(self.start) - 1))

    @staticmethod
    def join(parts: Sequence["Pairs"]) -> "Pairs":
        """Several sets of rows, end to end."""
        firsts = starts([len(part.detail.entries) for part in parts])
        parts = [
            part._replace(exact=np.where(part.exact < 0, -1, part.exact + first))
            for part, first in zip(parts, firsts)
        ]
        return Pairs(
            start=starts(np.concatenate([np.diff(part.start) for part in parts])),
            detail=Statistics.join([part.detail for part in parts]),
            nu=parts[0].nu,
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in BY_PAIR},
        )


def row_chunks(tree: Tree, rows: Projection, draws: int) -> list[Projection]:
    """Parts large enough to spread the cost of visiting every node."""
    tree.subspaces(rows)  # Any refitting happens here, where all threads are free.
    held = 8 * rows.gaps.nnz / len(rows.rows) + MAX_CANDIDATES * draws + tree.n_nodes
    return rows.split(min(4e6 / (held + rows.scores.shape[1]), max(len(rows.rows) / 2 + 1, 1000)))


def _expected(rows: Statistics, node: Variances) -> Statistics:
    """Complete rows that have these rows' log density and its gradient, at a node's variances.

    As in EM, their squared scores are E[w z^2] / E[w], for the row's weight w.
    """
    u, sigma2, hidden = node.u[0], node.sigma2[0], np.diff(rows.start)
    logp, quadratic, mean, variance = rows.moments(u, sigma2)[:4]
    noise = sigma2 / rows.weights(quadratic / sigma2)
    squares = mean**2 + noise[:, None] * variance
    residual = np.maximum(quadratic + noise * hidden - squares @ u, 0)
    filled = Statistics.complete(rows.entries + hidden, residual, np.sqrt(squares), 0, rows.nu[0])
    return filled._replace(offset=logp - filled.log_density(node.u, node.sigma2)[0])


def _pair(tree: Tree, rows: Projection, listed: np.ndarray, exact: bool) -> Pairs:
    """Rows at the nodes in (n, C) ``listed``."""
    listed = np.where(rows.entries[:, None] > 0, listed, -1)
    start, node = starts((listed >= 0).sum(axis=1)), listed[listed >= 0]
    require_memory(16.0 * len(node) * tree.most_bands, "Scoring rows at nodes", "Use fewer rows.")
    index, (entries, residual, offset) = np.full(len(node), -1), np.zeros((3, len(node)))
    squares, details = np.zeros((len(node), tree.most_bands)), [Statistics.empty(tree.most_axes)]
    for t, (row, column), view in views(rows, tree.subspaces(rows), listed):
        at, found = start[row] + column, view.statistics() if view.gaps.nnz else view.at_mean()
        if view.gaps.nnz and not exact:
            found = _expected(found, tree.nodes[t].estimate())
        entries[at], residual[at], offset[at] = found.entries, found.residual, found.offset
        squares[at, : len(tree.nodes[t].u)] = by_band(found.scores**2)
        if len(gappy := np.flatnonzero(np.diff(found.start))):
            index[at[gappy]] = sum(len(part.entries) for part in details) + np.arange(len(gappy))
            found, pad = found.take(gappy), [(0, 0), (0, tree.most_axes - tree.nodes[t].rank)]
            padded = {name: np.pad(getattr(found, name), pad) for name in ("scores", "hidden")}
            details.append(found._replace(**padded))
    detail = Statistics.join(details)
    return Pairs(start, node, index, entries, residual, offset, squares, detail, rows.nu)


class Training(NamedTuple):
    """The training rows, out of fold."""

    pairs: Pairs
    counts: np.ndarray  # (T,) how many of them each node takes, under the nodes' estimates
    approximations: str  # In words, and empty if their likelihood is exact.


_training: WeakKeyDictionary[Tree, Training] = WeakKeyDictionary()


def _shares(tree: Tree, pairs: Pairs) -> np.ndarray:
    """(P,) each pair's share of its row, after EM on the weights under the nodes' estimates."""
    counts, row = np.ones(tree.n_nodes), pairs.row
    u = np.concatenate([node.effective_u for node in tree.nodes])
    sigma2 = np.array([node.sigma2 for node in tree.nodes])
    odds = kernels.mixture.mixture_moments(tree, pairs, counts, u, sigma2).ratio
    for _ in range(20):
        shares = odds * counts[pairs.node]
        shares /= np.bincount(row, shares)[row]
        counts = np.bincount(pairs.node, shares, tree.n_nodes) + 1
    return shares


def _train(tree: Tree) -> Training:
    parts, n_rows = tree.basis.projections(tree.basis.table), len(tree.basis.folds)
    estimates = [node.estimate(len(node.rows)) for node in tree.nodes]
    hidden = np.minimum(np.concatenate([np.diff(p.gaps.indptr) for p in parts]), tree.most_axes)
    flops = (hidden**2 * tree.most_axes + 300.0 * (hidden > 0)).sum()
    shortlisted = tree.n_nodes > 1 and n_rows * tree.n_nodes > ALL_PAIRS
    exact = flops * min(tree.n_nodes, MAX_CANDIDATES) <= EXACT_FLOPS

    def pair(rows: Projection) -> Pairs:
        if shortlisted:
            return _pair(tree, rows, candidates(rows, tree.subspaces(rows), estimates), exact)
        return _pair(tree, rows, every_node(rows, tree.n_nodes), exact)

    chunks = [chunk for part in parts for chunk in row_chunks(tree, part, 1)]
    order = np.argsort(np.concatenate([chunk.rows for chunk in chunks]))
    pairs = Pairs.join(list(parallel_map(pair, chunks, "Scoring nodes"))).take(order)
    shares = _shares(tree, pairs)
    counts = np.bincount(pairs.node, shares, tree.n_nodes)
    if shortlisted:
        # Between draws, a log density at a node of n rows moves by well under sqrt(entries / n).
        sizes = np.array([len(node.rows) for node in tree.nodes])
        wander = np.sqrt(pairs.entries / sizes[pairs.node])
        pairs = pairs.where(shares > LEAST_SHARE * np.exp(-wander))
    taken = {
        "each training row meets only its likeliest nodes": shortlisted,
        "training gaps enter through their expected statistics": not exact,
    }
    return Training(pairs, counts, "; ".join(text for text, used in taken.items() if used))


def training(tree: Tree) -> Training:
    """What the likelihood needs of the rows that a tree was fitted to."""
    if tree not in _training:
        _training[tree] = _train(tree)
    return _training[tree]


def pairs_of(tree: Tree, table: Table) -> Pairs:
    """A table's pairs. Rows other than training rows meet every node, with gaps integrated out."""
    source = tree.basis.training_rows(table)
    known, parts = np.flatnonzero(source >= 0), []
    if np.array_equal(source, np.arange(len(tree.basis.folds))):
        return training(tree).pairs
    if len(known):
        parts.append(training(tree).pairs.take(source[known]))
    if len(known) < len(source):
        rows = tree.basis.projections(table)[-1]
        parts.append(_pair(tree, rows, every_node(rows, tree.n_nodes), exact=True))
    return Pairs.join(parts).take(np.argsort(np.argsort(source < 0, kind="stable")))
