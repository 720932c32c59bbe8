"""The basis: a mean and principal axes, with each training row's out-of-fold projection."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_geode.density.completion import Completion
from pymc_geode.density.routes import Route, route_for
from pymc_geode.density.statistics import (
    ALL_ROWS,
    Projection,
    Statistics,
    best_dimension,
    gap_columns,
    in_row_order,
    project,
)
from pymc_geode.runtime import progress_bars, require_memory
from pymc_geode.tables.blocks import long_axis
from pymc_geode.tables.inputs import Table, as_table, label_codes, whole_number

MAX_DIM = 2000
MAX_AUTOMATIC_DIM = 1000
NEGLIGIBLE_LEAK = 0.004


def assign_folds(table: Table, groups: Any, few_folds: bool = False) -> np.ndarray:
    """A fold per row, or -1 for a row with no data. Groups and duplicate rows stay together."""
    n, scan = table.shape[0], table.scan
    usable = np.diff(scan.gaps.indptr) < table.shape[1]
    units = pd.factorize(scan.hashes)[0]
    if groups is not None:
        codes = label_codes(groups, table.rows, "groups")
        links = sparse.coo_array((usable, (codes, n + units)), shape=(2 * n, 2 * n))
        links.eliminate_zeros()
        units = connected_components(links, directed=False)[1][codes]
    units = pd.factorize(units[usable])[0]
    n_units = units.max() + 1
    if n_units < 2:
        raise ValueError("Cross-fitting needs at least two groups of distinct rows, got one.")
    # Each fold costs an eigendecomposition, and more of them matter most when rows are few.
    n_folds = int(np.clip(2000 // n, 10, 16 if scan.gaps.nnz or few_folds else 32))
    if min(table.shape) > 1000 or n > (600 if few_folds else 5000):
        n_folds = 5
    folds = np.full(n, -1)
    folds[usable] = (np.random.default_rng(0).permutation(n_units) % min(n_folds, n_units))[units]
    return folds


def axis_price(hashes: np.ndarray) -> float:
    """The log prior odds against an axis: log N, times how often a row's evidence is repeated."""
    copies = np.unique(hashes, return_counts=True)[1]
    return float(np.log(len(hashes) + 1) * np.median(np.repeat(copies, copies)).clip(max=10))


@dataclass(frozen=True, eq=False)
class Basis:
    """A mean and orthonormal axes, from :func:`fit_basis`.

    Attributes
    ----------
    mean : ndarray of shape (D,)
    axes : ndarray of shape (D, d)
        The leading principal axes.
    folds : ndarray of shape (N,)
        Each training row's fold: all 0 without cross-fitting, and -1 for a row with no data.
    """

    mean: np.ndarray
    axes: np.ndarray
    folds: np.ndarray
    held_out: list[Projection] = field(repr=False)
    hashes: np.ndarray = field(repr=False)
    varying: np.ndarray = field(repr=False)  # (D,) whether each column varies
    capped: bool  # Whether the data could have given more axes.
    table: Table = field(repr=False)

    @property
    def max_dim(self) -> int:
        """The number of axes, d."""
        return self.axes.shape[1]

    @property
    def cross_fit(self) -> bool:
        """Whether training rows are scored out of fold."""
        return bool(self.folds.max() > 0)

    def __repr__(self) -> str:
        how = f"cross-fitted in {self.folds.max() + 1} folds" if self.cross_fit else "in sample"
        return f"Basis({self.max_dim} axes of {len(self.mean):,} features, {how})"

    def training_rows(self, table: Table) -> np.ndarray:
        """For each row of a table, the training row that it equals, or -1."""
        if table is self.table:
            return np.arange(len(self.hashes))
        known, first = np.unique(self.hashes, return_index=True)
        at = np.minimum(np.searchsorted(known, table.scan.hashes), len(known) - 1)
        return np.where(known[at] == table.scan.hashes, first[at], -1)

    def projections(self, table: Table) -> list[Projection]:
        """A table's rows as the likelihood sees them: out of fold if they are training rows."""
        if table is self.table:
            return [self._without_constants(part) for part in self.held_out]
        source, parts = self.training_rows(table), []
        for part in self.held_out:
            rows = np.flatnonzero(np.isin(source, part.rows))
            if len(rows):
                taken = part.take(np.searchsorted(part.rows, source[rows]))
                parts.append(self._without_constants(taken, rows))
        if (source < 0).any():
            parts.append(project(table, self.mean, self.axes).take(np.flatnonzero(source < 0)))
        return parts

    def _without_constants(self, part: Projection, rows: np.ndarray | None = None) -> Projection:
        """Constant columns say nothing about the noise in the others, so they are not counted."""
        entries = part.entries
        if not self.varying.all():
            constant = self.table.scan.gaps[part.rows][:, ~self.varying]
            entries = entries - constant.shape[1] + np.diff(constant.indptr)
        rows = part.rows if rows is None else rows
        return replace(part, rows=rows, entries=entries)

    def statistics(self, table: Table) -> Statistics:
        """What the likelihood needs of a table's rows."""
        if np.array_equal(self.training_rows(table), np.arange(len(self.hashes))):
            return self.training_statistics
        return in_row_order(self.projections(table))

    @cached_property
    def training_statistics(self) -> Statistics:
        """What the likelihood needs of the training rows."""
        return in_row_order(self.projections(self.table))

    @cached_property
    def fold_subspaces(self) -> tuple[np.ndarray, np.ndarray]:
        """Each fold's mean (K, D) and axes (K, D, d), found again from the training table."""
        fitter = CrossFit(self.table, self.folds, self.max_dim)
        found, columns = {}, np.arange(len(self.mean))
        for route in fitter.routes(self.max_dim):
            wanted = {split: columns for split in route.splits if split != ALL_ROWS}
            found.update(route.subspaces(wanted, self.max_dim))
        means, axes = zip(*(found[fold] for fold in sorted(found)))
        return np.stack(means) + self.table.scan.mean, np.stack(axes)


class CrossFit:
    """Finds the axes of a whole table, and of the table without each fold."""

    def __init__(self, table: Table, folds: np.ndarray, max_rank: int | None) -> None:
        self.table, self.folds = table, folds
        self.scored = list(range(folds.max() + 1)) if folds.max() else [ALL_ROWS]
        gappy = table.scan.gaps.nnz > 0
        self.completion = Completion.learn(table, folds >= 0, max_rank) if gappy else None
        self.shared = route_for(table, self.completion, folds, sorted({ALL_ROWS, *self.scored}))
        self.n_varying = int((table.scan.spread > 0).sum())
        self.max_axes = max(1, min(rows.sum() for rows in self.shared.training.values()) - 1)
        self.max_axes = min(self.max_axes, self.n_varying)

    @property
    def affordable_axes(self) -> int:
        """Axes near the number of observed entries need a factorisation per row and sweep."""
        gaps = np.diff(self.table.scan.gaps.indptr)[self.folds >= 0].astype(float)
        half = (self.table.shape[1] - gaps.mean()) / 2
        return MAX_AUTOMATIC_DIM if (gaps**2).sum() * half < 1e8 else int(min(half, 256))

    def held_out_squares(self, n_axes: int) -> tuple[np.ndarray, float]:
        """Summed over held-out rows: each axis's squared score, and the squared length."""
        route = self.shared
        route.solve(n_axes)
        rows = {split: route.held_out(split) for split in self.scored}
        lengths, scores = map(np.concatenate, zip(*route.scores(rows).values()))
        return np.square(scores).sum(axis=0), lengths.sum()

    def supported_dimension(self, most: int) -> int:
        """How many axes improve the held-out density, looking further while they all do."""
        if not self.folds.max():  # In sample, every axis would seem to help.
            honest = CrossFit(self.table, assign_folds(self.table, None), None)
            return honest.supported_dimension(most)
        most, n = max(1, min(most, self.max_axes, self.n_varying - 1)), int((self.folds >= 0).sum())
        n_axes, price = min(24, most), axis_price(self.table.scan.hashes[self.folds >= 0])
        while True:
            best, _ = best_dimension(*self.held_out_squares(n_axes), n, n * self.n_varying, price)
            if best < 0.75 * n_axes or n_axes == most:
                return best
            n_axes = min(5 * n_axes, most)

    def routes(self, n_axes: int) -> Iterator[Route]:
        """Solved routes that between them cover every split; the first has ``ALL_ROWS``."""
        shared, completion = self.shared, self.completion
        if not (self.folds.max() and completion and completion.leak > NEGLIGIBLE_LEAK):
            completion = None  # One set of fills serves every fold.
        if completion:
            shared.splits = [ALL_ROWS]
            shared.training = {ALL_ROWS: shared.training[ALL_ROWS]}
        if not shared.eigen or len(shared.eigen[ALL_ROWS][0]) < n_axes:
            shared.solve(n_axes)
        yield shared
        if not completion:
            return
        for fold in self.scored:
            route = route_for(
                self.table, completion.without(self.folds == fold), self.folds, [fold]
            )
            if long_axis(self.table.values):  # That model has nothing to say of the held-out rows.
                held_out = (self.folds == fold)[route.fills.indices]
                route.fills.data[held_out] = shared.fills.data[held_out]
            route.solve(n_axes)
            yield route

    def _held_out(
        self, route: Route, n_axes: int
    ) -> tuple[list[Projection], tuple[np.ndarray, np.ndarray] | None]:
        """The route's held-out rows with their fills taken out again, and its full subspace."""
        scan, n_columns = self.table.scan, self.table.shape[1]
        rows = {split: route.held_out(split) for split in route.splits if split in self.scored}
        fills = route.fills.T.tocsr() if long_axis(self.table.values) else route.fills
        gaps = {split: gap_columns(fills[chosen]) for split, chosen in rows.items()}
        columns = {split: found[0] for split, found in gaps.items()}
        if ALL_ROWS in route.splits:
            columns[ALL_ROWS] = np.arange(n_columns)
        subspaces, parts = route.subspaces(columns, n_axes), []
        for split, (length, scores) in (route.scores(rows) if rows else {}).items():
            (used, filled), (mean, axes) = gaps[split], subspaces[split]
            if split == ALL_ROWS:
                mean, axes = mean[used], axes[used]
            filled.data -= mean[filled.indices]
            length = np.maximum(length - filled.power(2).sum(axis=1), 0)
            scores = scores[:, :n_axes] - filled @ axes
            entries = (n_columns - np.diff(filled.indptr)).astype(float)
            pattern = np.ones(filled.nnz, bool), filled.indices, filled.indptr
            subspace = mean + scan.mean[used], np.ascontiguousarray(axes)
            gaps_here = sparse.csr_array(pattern, shape=filled.shape)
            parts.append(
                Projection(split, rows[split], entries, length, scores, gaps_here, *subspace)
            )
        return parts, subspaces.get(ALL_ROWS)

    def basis(self, n_axes: int, routes: Sequence[Route] | Iterator[Route]) -> Basis:
        """Assemble the basis, with fewer axes than ``n_axes`` if the data has no more."""
        held_out, scan = [], self.table.scan
        for route in routes:
            if ALL_ROWS in route.splits:
                rank = max(1, int(np.count_nonzero(route.eigen[ALL_ROWS][0][:n_axes])))
                capped = rank == n_axes < min(self.max_axes, self.n_varying - 1)
            parts, whole = self._held_out(route, rank)
            held_out += parts
            if whole is not None:
                mean, axes = whole[0] + scan.mean, np.ascontiguousarray(whole[1])
        if self.folds.max() and (self.folds < 0).any():
            empty = np.flatnonzero(self.folds < 0)
            zeros = np.zeros((len(empty), rank))
            nothing = zeros[:, 0], zeros[:, 0], zeros, scan.gaps[empty]
            held_out.append(Projection(ALL_ROWS, empty, *nothing, mean, axes))
        varying = scan.spread > 0
        return Basis(mean, axes, self.folds, held_out, scan.hashes, varying, capped, self.table)


def cross_fit_table(
    Y: Any, max_dim: int | None, cross_fit: bool, groups: Any, few_folds: bool = False
) -> CrossFit:
    """Check the arguments that the density models share, and read the table."""
    table = as_table(Y)
    if max_dim is not None:
        if min(whole_number(max_dim, "max_dim"), min(table.shape) - 1) > MAX_DIM:
            raise ValueError(f"max_dim={max_dim:,} is past the limit of {MAX_DIM:,} axes.")
        n_bytes = 16 * min(max_dim, *table.shape) * sum(table.shape)
        require_memory(n_bytes, f"A basis with max_dim={max_dim}", "Lower `max_dim`.")
    if groups is not None and not cross_fit:
        raise ValueError("`groups` only shapes the folds, so it needs cross_fit=True.")
    table = table.for_fitting(min_rows=3, min_columns=2)
    folds = assign_folds(table, groups, few_folds)
    return CrossFit(table, folds if cross_fit else np.minimum(folds, 0), max_dim)


def fit_basis(
    Y: Any,
    max_dim: int | None = None,
    *,
    cross_fit: bool = True,
    groups: Any = None,
    progressbar: bool = True,
) -> Basis:
    """Estimate the mean and the leading principal axes of a table.

    Parameters
    ----------
    Y : array, DataFrame or DataArray of shape (N, D)
        Rows by features, with NaN for gaps. Memory-mapped, Zarr and Dask arrays are read in blocks.
    max_dim : int, optional
        The number of axes, lowered to what the data can hold. By default, a few more than
        improve the held-out density.
    cross_fit : bool
        Score each row under axes fitted without it. False gives the paper's statistics, whose
        intervals are too narrow on wide data.
    groups : array of shape (N,), optional
        A label per row. Rows that share one, such as repeats of a subject, share a fold.
    progressbar : bool
        Show the progress of long passes.

    Returns
    -------
    Basis
    """
    with progress_bars(progressbar):
        fitter = cross_fit_table(Y, max_dim, cross_fit, groups)
        most = max(1, min(fitter.max_axes, fitter.n_varying - 1, max_dim or MAX_AUTOMATIC_DIM))
        if max_dim is None:
            most = min(most, fitter.affordable_axes)
            best = fitter.supported_dimension(most)
            most = min(most, best + max(5, best // 10))
        return fitter.basis(most, fitter.routes(most))
