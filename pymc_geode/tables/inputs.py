"""The one place where users' tables are read and checked."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from pymc_geode import kernels
from pymc_geode.tables.alignment import Side, listed
from pymc_geode.tables.blocks import Result, Values, in_memory, long_axis, over_blocks
from pymc_geode.tables.forms import COPY_BYTES, Labelled, from_other_frames, read_array
from pymc_geode.tables.frames import (
    LIBRARIES,
    categories_among,
    frame_values,
    recoded,
    restored_frame,
)
from pymc_geode.tables.stored import Stored, compressed

MAX_SIDE = 50_000_000
MAX_MAGNITUDE = 1e120


def whole_number(value: object, name: str, least: int = 1) -> int:
    """Check a count."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


@dataclass(frozen=True)
class Scan:
    """What one pass finds in a table of N rows and D columns."""

    count: np.ndarray  # (D,) observed entries
    mean: np.ndarray  # (D,) of the observed entries
    spread: np.ndarray  # (D,) greatest less least
    hashes: np.ndarray  # (N,) equal for equal rows, whatever their type and layout
    gaps: sparse.csr_array  # (N, D)
    least: np.ndarray  # (D,)
    greatest: np.ndarray  # (D,)


@dataclass(frozen=True)
class _Summary:
    """(4, D): each column's count, total, least and greatest. Those of two sets of rows add."""

    lines: np.ndarray

    def __add__(self, other: "_Summary") -> "_Summary":
        ours, theirs = self.lines, other.lines
        ends = np.minimum(ours[2], theirs[2]), np.maximum(ours[3], theirs[3])
        return _Summary(np.vstack([ours[:2] + theirs[:2], *ends]))


def _scan_block(axis: int, raw: np.ndarray, positions: range) -> Result:
    block = np.asarray(raw, dtype=float)
    if block.strides[0] != block.strides[1] * block.shape[1]:
        block = np.ascontiguousarray(block)
    summary, hashes = np.empty((4, block.shape[1])), np.zeros(len(block), np.int64)
    kernels.density.summarise_columns(block, summary)
    kernels.density.hash_rows(block, positions.start * axis, hashes)
    oriented = block.T if axis else block
    gaps = sparse.csr_array(oriented.shape, dtype=bool)
    if summary[0].min() < len(block):
        gaps = sparse.csr_array(np.isnan(oriented))
    return ([hashes], [summary.T, gaps]) if axis else ([_Summary(summary)], [hashes, gaps])


@dataclass(frozen=True, eq=False)
class Table:
    """Rows by columns of numbers with NaN for gaps, in memory or not, and the caller's labels."""

    values: Values
    rows: pd.Index
    columns: pd.Index
    dims: tuple[Hashable, Hashable]
    labelled: bool  # Whether the columns came with labels, and so can be matched by them.
    indexed: bool = False  # The same, of the rows.
    dtypes: np.ndarray | None = None  # (D,) each column's pandas type, if they came in a frame.
    library: str = "pandas"  # Whose frames the caller uses.

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return len(self.rows), len(self.columns)

    @cached_property
    def categories(self) -> dict[int, pd.CategoricalDtype]:
        """By position, the columns that came as categories. Their values are the codes."""
        return categories_among(self.dtypes)

    def frame(
        self,
        values: np.ndarray,
        rows: np.ndarray | slice = slice(None),
        columns: np.ndarray | slice = slice(None),
    ) -> object:
        """Values for some rows and columns, by position, as the kind of frame the caller gave."""
        frame = pd.DataFrame(values, self.rows[rows], self.columns[columns], dtype=float)
        dtypes = None if self.dtypes is None else self.dtypes[columns]
        return restored_frame(frame, dtypes, self.library)

    @property
    def row_side(self) -> Side:
        """For lining up what is given per row."""
        return Side(len(self.rows), self.rows if self.indexed else None, self.dims[0], "row")

    @property
    def column_side(self) -> Side:
        """For lining up what is given per column."""
        labels = self.columns if self.labelled else None
        return Side(len(self.columns), labels, self.dims[1], "column")

    @cached_property
    def scan(self) -> Scan:
        """Read the table once, refusing infinities."""
        axis = long_axis(self.values)
        work, positions = partial(_scan_block, axis), range(self.shape[axis])
        [added], [joined, gaps] = over_blocks(self.values, work, positions, label="Checking")
        if axis:
            (count, total, least, greatest), hashes, gaps = joined.T, added, gaps.T.tocsr()
        else:
            (count, total, least, greatest), hashes = added.lines, joined
        for column in np.flatnonzero(np.maximum(-least, greatest) > MAX_MAGNITUDE)[:1]:
            entries = np.asarray(self.values[:, column], dtype=float)
            row = int(np.nanargmax(np.abs(entries)))
            cause = "an infinite value" if np.isinf(entries[row]) else "a value too large to square"
            raise ValueError(
                f"The data holds {cause} ({entries[row]}) in row {listed(self.rows[[row]])}, "
                f"column {listed(self.columns[[column]])}. Use NaN to mark a gap."
            )
        mean = np.where(least == greatest, least, total / np.maximum(count, 1))
        return Scan(
            count.copy(),
            mean,
            np.maximum(greatest - least, 0),
            hashes,
            gaps,
            least.copy(),
            greatest.copy(),
        )

    @property
    def is_small(self) -> bool:
        """Whether the values are in memory, and cheap to copy."""
        values = self.values
        return isinstance(values, np.ndarray) and in_memory(values) and values.nbytes <= COPY_BYTES

    def snapshot(self) -> "Table":
        """A copy that the caller's later changes cannot reach, or this table if it is large."""
        values = self.values
        if isinstance(values, Stored) and isinstance(values.source, sparse.sparray):
            small = 16 * values.source.nnz <= COPY_BYTES
            return (
                replace(self, values=replace(values, source=values.source.copy()))
                if small
                else self
            )
        return replace(self, values=np.array(values, order="C")) if self.is_small else self

    def for_fitting(self, min_rows: int, min_columns: int) -> "Table":
        """Check that a model can be learned from this table, and copy it if it is small."""
        for size, least, what in zip(self.shape, (min_rows, min_columns), ("rows", "columns")):
            if size < least:
                raise ValueError(f"Too few {what}: fitting needs at least {least}, got {size}.")
        table = self.snapshot()
        scan = table.scan
        if (empty := scan.count == 0).any():
            raise ValueError(f"Column {listed(self.columns[empty])} is all NaN. Drop it.")
        if scan.spread.max() < 1 / MAX_MAGNITUDE:
            raise ValueError("Nothing varies: every column is constant.")
        if (usable := (np.diff(scan.gaps.indptr) < self.shape[1]).sum()) < min_rows:
            raise ValueError(
                f"Too few rows: fitting needs at least {min_rows}, {usable} hold data."
            )
        return table

    def with_columns(self, side: Side, name: str, spare: bool = False) -> "Table":
        """This table with its columns in another's order. ``spare`` allows further columns."""
        order = side.order(self.column_side.labels, self.shape[1], name, spare)
        if order is None:
            return self
        values = self.values
        values = values.with_columns(order) if isinstance(values, Stored) else values[:, order]
        dtypes = None if self.dtypes is None else self.dtypes[order]
        return replace(self, values=values, columns=side.labels, dtypes=dtypes)

    def with_rows(self, side: Side, name: str) -> "Table":
        """This table with its rows in another's order."""
        order = side.order(self.row_side.labels, self.shape[0], name)
        return self if order is None else replace(self, values=self.values[order], rows=side.labels)

    def matched_to(self, training: "Table") -> "Table":
        """This table with its columns in the training table's order."""
        return self.with_columns(training.column_side, "the new data")

    def locate(self, axis: int, labels: object) -> np.ndarray:
        """The positions of some row or column labels, given as for ``.loc``. None means all."""
        positions = np.arange(self.shape[axis])
        if labels is None:
            return positions
        return np.atleast_1d(pd.Series(positions, (self.rows, self.columns)[axis]).loc[labels])


def _read(data: object, name: str, categorical: bool) -> Labelled:
    if isinstance(data, pd.Series):
        values: Values = frame_values(data.to_frame(), categorical)[:, 0]
        return Labelled(values, (data.index,), (data.index.name,))
    if not isinstance(data, pd.DataFrame):
        return read_array(data, name)
    zeros = [isinstance(d, pd.SparseDtype) and d.fill_value == 0 for d in set(data.dtypes)]
    is_sparse = bool(zeros) and all(zeros)
    values = compressed(data.sparse.to_coo()) if is_sparse else frame_values(data, categorical)
    return Labelled(values, tuple(data.axes), tuple(index.name for index in data.axes))


def _stood_up(found: Labelled, data: object, vector: int) -> Labelled:
    """One dimension as a table's only column, or its only row. A Series's name labels that."""
    title = None if isinstance(data, xr.DataArray) else getattr(data, "name", None)
    labels = found.labels[0], None if title in (None, "") else pd.Index([title])
    names, step = (found.names[0], None), -1 if vector else 1
    return Labelled(np.expand_dims(found.values, 1 - vector), labels[::step], names[::step])


def as_table(
    data: object,
    dims: tuple[str, str] = ("row", "feature"),
    vector: int | None = None,
    name: str = "the data",
    categorical: bool = False,
) -> Table:
    """Read any of the forms in ``forms.py`` without copying it.

    ``dims`` name the axes that the caller left unnamed. One-dimensional data is refused, unless
    ``vector`` says which axis it lies along. So are columns of categories, unless ``categorical``.
    """
    if isinstance(data, Table):
        return data
    data, library = from_other_frames(data)
    found = _read(data, name, categorical)
    if library != "pandas":  # Only pandas labels its rows.
        found = found._replace(labels=(None, *found.labels[1:]))
    if found.values.ndim == 1 and vector is not None:
        found = _stood_up(found, data, vector)
    values, labels, names = found
    if values.ndim != 2:
        raise ValueError(
            f"Expected two dimensions ({dims[0]}s by {dims[1]}s), got shape {values.shape}."
        )
    if np.isnan(values.shape).any():
        raise ValueError("The Dask array's shape is unknown. Call compute_chunk_sizes() on it.")
    if min(values.shape) == 0:
        raise ValueError(f"The data is empty, with too few rows or columns: {values.shape}.")
    if max(values.shape) > MAX_SIDE:
        raise ValueError(
            f"The data has shape {values.shape}, past the limit of {MAX_SIDE:,} rows or columns. "
            "Use a subset."
        )
    rows, columns = (pd.RangeIndex(n) if i is None else i for i, n in zip(labels, values.shape))
    if values.dtype.kind not in "biuf":
        values = frame_values(pd.DataFrame(np.asarray(values), columns=columns))
    first, second = (dim if given is None else given for given, dim in zip(names, dims))
    named = dims if first == second else (first, second)
    dtypes = None
    if isinstance(data, pd.DataFrame) or (isinstance(data, pd.Series) and vector == 0):
        dtypes = pd.DataFrame(data).dtypes.to_numpy()
    labelled, indexed = labels[1] is not None, labels[0] is not None
    library = library if library in LIBRARIES else "pandas"
    return Table(values, rows, columns, named, labelled, indexed, dtypes, library)


def oriented(data: object, rows: Hashable, columns: Hashable = None) -> object:
    """A DataArray, turned if its dimensions' names say that its rows are the columns."""
    flat = isinstance(data, xr.DataArray) and data.ndim == 2
    return data.T if flat and (data.dims[0] == columns or data.dims[1] == rows) else data  # type: ignore[attr-defined]


def per_row_table(data: object, rows: Side, name: str, categorical: bool = False) -> Table:
    """Regressors, covariates or inputs: one or more numbers for each of some rows, in their order."""
    table = as_table(oriented(data, rows.dim), ("row", "column"), 0, name, categorical)
    return table.with_rows(rows, name)


def _with_categories(data: object, training: Table) -> Table:
    """New rows, their categories coded as the training table's are. Arrays hold the codes."""
    frame, library = from_other_frames(data)
    frame = frame.to_frame().T if isinstance(frame, pd.Series) else frame
    if not isinstance(frame, pd.DataFrame):
        return as_table(data, vector=1)
    order = training.column_side.order(frame.columns, frame.shape[1], "the new data", spare=False)
    categories = {i if order is None else order[i]: c for i, c in training.categories.items()}
    table = as_table(recoded(frame, categories), categorical=True)
    return replace(table, library=library, indexed=False) if library in LIBRARIES[1:] else table


def as_new_rows(data: object, training: Table) -> tuple[Table, Table]:
    """New rows as the caller gave them, and with columns in the training order."""
    data = oriented(data, *training.dims)
    given = _with_categories(data, training) if training.categories else as_table(data, vector=1)
    matched = given.matched_to(training)
    if not given.labelled:
        given = replace(given, columns=training.columns, dims=(given.dims[0], training.dims[1]))
    return given, matched
