"""The rows that a caller asks about, as given, as latent rows, and as projections."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_geode.columns.gaps import Gaps
from pymc_geode.density.basis import Basis
from pymc_geode.density.crossfit import KEPT_COLUMNS
from pymc_geode.density.statistics import ALL_ROWS, Projection
from pymc_geode.tables.blocks import BLOCK_ENTRIES, spans
from pymc_geode.tables.inputs import Table, as_new_rows, as_table


@dataclass(frozen=True, eq=False)
class Request:
    """The rows that a caller asks about."""

    given: Table
    original: Table  # The same, with its columns in the training order.
    table: Table  # The same again, as latent rows.
    offsets: np.ndarray  # (n,) a row's log density less its latent row's
    covariates: np.ndarray  # (n, q) less their training means
    chosen: np.ndarray  # The positions of the rows that are wanted.
    parts: list[Projection]  # Those rows.

    @cached_property
    def gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and column of each of the latent table's gaps, in row order."""
        return self.table.scan.gaps.nonzero()

    def frame(self, values: np.ndarray, columns: object) -> object:
        """Values for the wanted rows and some columns, as the kind of frame that was given."""
        return self.given.frame(values, self.chosen, self.given.locate(1, columns))


def _only(parts: list[Projection], chosen: np.ndarray) -> list[Projection]:
    wanted = [np.isin(part.rows, chosen) for part in parts]
    return [p if w.all() else p.take(np.flatnonzero(w)) for p, w in zip(parts, wanted)]


def read_request(
    basis: Basis, Y_new: object, rows: object, covariates: object, aside: bool
) -> Request:
    """Read some rows, by default the training rows, and project them as :meth:`Basis.views` does."""
    given = original = basis.data
    if Y_new is not None:
        given, original = as_new_rows(Y_new, basis.data)
    table, offsets = original, np.zeros(original.shape[0])
    if basis.columns is not None:
        table, offsets = basis.columns.one_version(original)
    known = basis.covariates_of(given if covariates is not None else table, covariates)
    parts, chosen = basis.views(table, known, aside=aside), given.locate(0, rows)
    parts = parts if rows is None else _only(parts, chosen)
    return Request(given, original, table, offsets, known, chosen, parts)


def conditioned(basis: Basis, request: Request, gaps: Gaps, aside: bool = True) -> Request:
    """The request with the latent rows from which gaps are predicted. Training rows keep their folds."""
    if gaps.layer.tiles is None:
        return request
    table, known = gaps.latent, request.covariates
    if gaps.placed is None or table.shape[1] > KEPT_COLUMNS or not basis.cross_fit:
        parts = basis.views(table, known, aside=aside)
    else:
        source, parts = gaps.layer.training_rows(request.original), []
        folds = np.where(source >= 0, basis.folds[source], ALL_ROWS)
        for fold in np.unique(folds[request.chosen]):
            rows = np.flatnonzero(folds == fold)
            own = basis.project(as_table(table.values[rows]), known[rows], aside=aside, fold=fold)
            parts.append(basis.without_constants(replace(own, rows=rows)))
    return replace(request, table=table, parts=_only(parts, request.chosen))


def versions(basis: Basis, request: Request) -> Iterator[tuple[slice, Request, np.ndarray]]:
    """Several latent versions of each wanted row, to average its density over.

    Yields a run of the wanted rows, their S versions end to end, and those versions' offsets (S, n).
    """
    layer, values = basis.columns, np.asarray(request.original.values, float)
    assert layer is not None
    for span in spans(len(request.chosen), 4 * BLOCK_ENTRIES // layer.design.size + 1):
        rows = request.chosen[span]
        latent, offsets = layer.versions(as_table(values[rows]), layer.design)
        table = as_table(latent.reshape(offsets.size, -1))
        known = np.tile(request.covariates[rows], (len(latent), 1))
        every, parts = np.arange(offsets.size), basis.views(table, known)
        yield span, Request(table, table, table, offsets.ravel(), known, every, parts), offsets
