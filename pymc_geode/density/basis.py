"""The basis: a mean, scales and principal axes, with each training row's out-of-fold projection."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from pymc_geode.columns.layer import Columns
from pymc_geode.density.cells import Cells, far_cells, locate
from pymc_geode.density.covariates import Covariates
from pymc_geode.density.noise import Noise
from pymc_geode.density.statistics import (
    ALL_ROWS,
    Projection,
    Statistics,
    estimate,
    gap_columns,
    in_row_order,
    squared_lengths,
)
from pymc_geode.tables.blocks import Result, long_axis, over_blocks
from pymc_geode.tables.inputs import Table


def _project_block(
    axis: int,
    raw: np.ndarray,
    aside: sparse.csr_array,
    *,
    mean: np.ndarray,
    scale: np.ndarray,
    axes: np.ndarray,
    effects: np.ndarray,
    covariates: np.ndarray,
) -> Result:
    block = np.subtract(raw, mean, dtype=float)
    if covariates.size:
        block -= covariates @ effects.T
    block /= scale
    if aside.nnz:
        (block.T if axis else block)[aside.nonzero()] = 0
    length = squared_lengths(block)
    if np.isnan(length).any():
        block[np.isnan(block)] = 0
        length = squared_lengths(block)
    found = [length, block @ axes]
    return (found, []) if axis else ([], found)


def _by_name(work: partial[Result], names: list[str], *arguments: np.ndarray) -> Result:
    first = len(arguments) - len(names)
    return work(*arguments[:first], **dict(zip(names, arguments[first:])))


@dataclass(frozen=True, eq=False)
class Basis:
    """A mean, a scale for each column, and orthonormal axes, from :func:`fit_basis`.

    Attributes
    ----------
    mean : ndarray of shape (D,)
    axes : ndarray of shape (D, d)
        The leading principal axes of ``(Y - mean) / noise.scale``.
    noise : Noise
        ``noise.scale`` (D,) holds the columns' scales, and ``noise.nu`` the rows' tails.
    folds : ndarray of shape (N,)
        Each training row's fold: all 0 without cross-fitting, and -1 for a row with no data.
    replication : ndarray of shape (d,)
        The share of each axis that is not sampling error, by the jackknife over the folds.
    wild : Cells
        The ``rows``, ``columns`` and ``values`` of the training cells that were set aside.
    effects : ndarray of shape (D, q)
        Each column's regression on any covariates.
    columns : Columns or None
        What was found of the columns' kinds, as in ``columns.kinds``, unless all are real. The
        mean and axes are those of its latent table.
    """

    mean: np.ndarray
    axes: np.ndarray
    noise: Noise
    folds: np.ndarray
    replication: np.ndarray
    wild: Cells
    covariates: Covariates
    effects: np.ndarray
    held_out: list[Projection] = field(repr=False)  # With the wild cells as gaps.
    hashes: np.ndarray = field(repr=False)
    units: np.ndarray = field(repr=False)  # (N,) equal for copies and replicates
    varying: np.ndarray = field(repr=False)  # (D,) whether each column varies
    capped: bool  # Whether the data could have given more axes.
    table: Table = field(repr=False)  # Latent.
    columns: Columns | None = None

    @property
    def data(self) -> Table:
        """The training table as the caller gave it."""
        return self.table if self.columns is None else self.columns.table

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

    def training_rows(self, table: Table, covariates: np.ndarray | None = None) -> np.ndarray:
        """For each row of a table, the training row that it equals, or -1."""
        if table is self.table or np.array_equal(table.scan.hashes, self.hashes):
            source = np.arange(len(self.hashes))
        else:
            known, first = np.unique(self.hashes, return_index=True)
            at = np.minimum(np.searchsorted(known, table.scan.hashes), len(known) - 1)
            source = np.where(known[at] == table.scan.hashes, first[at], -1)
        if covariates is not None:
            apart = (
                np.abs(covariates - self.covariates.values[source]) > 1e-9 * self.covariates.unit
            )
            source = np.where(apart.any(axis=1), -1, source)
        return source

    def covariates_of(self, table: Table, given: object = None) -> np.ndarray:
        """(n, q), less their training means. Training rows have their own, unless given others."""
        if given is not None:
            return self.covariates.of_new_rows(given, table.row_side)
        if not len(self.covariates):
            return np.empty((table.shape[0], 0))
        if (source := self.training_rows(table)).min() < 0:
            raise ValueError("This fit has covariates, so new rows need `covariates=` too.")
        return self.covariates.values[source]

    def wild_cells(self, table: Table) -> Cells:
        """Those of a table that the fit would have set aside."""
        if table is self.table:
            return self.wild
        return far_cells(table, self.mean, self.noise.reach).in_ordinary_rows(table)

    def project(
        self,
        table: Table,
        covariates: np.ndarray | None = None,
        *,
        aside: bool = False,
        fold: int = ALL_ROWS,
    ) -> Projection:
        """Every row of a table on the full subspace, with its wild cells as gaps if ``aside``.

        A narrow table's basis keeps each ``fold``'s subspace too.
        """
        mean, axes, scale = self.mean, self.axes, self.noise.scale
        if fold != ALL_ROWS:
            mean, axes = self.held_out[fold].mean * scale, self.held_out[fold].axes
        wild, axis = self.wild_cells(table) if aside else Cells.none(), long_axis(table.values)
        cells = wild.added_to(sparse.csr_array(table.shape, dtype=bool))
        by_row = {"covariates": self.covariates_of(table) if covariates is None else covariates}
        by_column = {"mean": mean, "scale": scale, "axes": axes, "effects": self.effects}
        whole, along = (by_row, by_column) if axis else (by_column, by_row)
        work = partial(_by_name, partial(_project_block, axis, **whole), list(along))
        cells = cells.T.tocsr() if axis else cells
        found = over_blocks(table.values, work, cells, *along.values(), label="Projecting")
        (length, scores), gaps = found[1 - axis], wild.added_to(table.scan.gaps)
        columns, own_gaps = gap_columns(gaps)
        return Projection(
            fold=fold,
            rows=np.arange(len(length)),
            entries=(table.shape[1] - np.diff(gaps.indptr)).astype(float),
            length=length,
            scores=scores,
            gaps=own_gaps,
            mean=mean[columns] / scale[columns],
            axes=axes[columns],
            columns=columns,
            offset=self.noise.log_jacobian(gaps),
            nu=self.noise.nu,
        )

    def _training_parts(self, table: Table, source: np.ndarray, whole: bool) -> list[Projection]:
        """The training rows in a table, out of fold. If ``whole``, with their wild cells."""
        parts = self.whole_rows if whole else self.held_out
        if np.array_equal(source, np.arange(len(self.folds))):
            return list(parts)
        found = []
        for part in parts:
            if len(rows := np.flatnonzero(np.isin(source, part.rows))):
                taken = part.take(np.searchsorted(part.rows, source[rows]))
                found.append(replace(taken, rows=rows))
        return found

    def views(
        self, table: Table, covariates: np.ndarray | None = None, *, aside: bool = False
    ) -> list[Projection]:
        """A table's rows, out of fold if they are training rows.

        To be scored, a row keeps all its cells. To be conditioned on, it is seen ``aside`` from its
        wild cells, and from the constant columns, which say nothing about its noise.
        """
        source = self.training_rows(table, covariates)
        parts = self._training_parts(table, source, whole=not aside)
        if (source < 0).any():
            new = self.project(table, covariates, aside=aside)
            parts.append(new.take(np.flatnonzero(source < 0)) if (source >= 0).any() else new)
        own_noise = aside and np.isfinite(self.noise.nu)
        return list(map(self.without_constants, parts)) if own_noise else parts

    def projections(self, table: Table, any_covariates: bool = False) -> list[Projection]:
        """A table's rows as the likelihood sees them. Any that aren't training rows come last.

        With ``any_covariates``, those are at the covariates' means.
        """
        source = self.training_rows(table)
        parts = list(map(self.without_constants, self._training_parts(table, source, whole=False)))
        if (source < 0).any():
            centred = np.zeros((table.shape[0], len(self.covariates))) if any_covariates else None
            parts.append(self.project(table, centred).take(np.flatnonzero(source < 0)))
        return parts

    @cached_property
    def whole_rows(self) -> list[Projection]:
        """The training rows out of fold, with their wild cells put back."""
        wild, parts = self.wild, []
        for part in self.held_out:
            if np.isin(wild.rows, part.rows).any():
                known, at = locate((wild.rows, wild.columns), part.gap_cells, len(self.mean))
                cells = wild.take(at)
                shift = (self.covariates.values[cells.rows] * self.effects[cells.columns]).sum(
                    axis=1
                )
                part = part.revealed(known, cells.values - shift, self.noise.scale[cells.columns])
            parts.append(part)
        return parts

    def without_constants(self, part: Projection) -> Projection:
        """Rows that don't count the constant columns among their entries."""
        if self.varying.all():
            return part
        constant = ~self.varying
        hidden = part.gaps @ constant[part.columns].astype(float)
        return replace(part, entries=part.entries - constant.sum() + hidden)

    def statistics(self, table: Table, any_covariates: bool = False) -> Statistics:
        """What the likelihood needs of a table's rows."""
        if np.array_equal(self.training_rows(table), np.arange(len(self.hashes))):
            return self.training_statistics
        return in_row_order(self.projections(table, any_covariates))

    @cached_property
    def training_means(self) -> np.ndarray:
        """(N, D): each training row's mean, given its covariates."""
        return self.mean + self.covariates.values @ self.effects.T

    @cached_property
    def training_statistics(self) -> Statistics:
        """What the likelihood needs of the training rows."""
        return in_row_order(self.projections(self.table))

    @cached_property
    def estimates(self) -> tuple[int, float, np.ndarray]:
        """Quick ones, out of fold: of the dimension, sigma2 and u."""
        return estimate(self.training_statistics)
