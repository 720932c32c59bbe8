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
from pymc_geode.tables.stored import Stored

MAX_SIDE = 50_000_000
MAX_MAGNITUDE = 1e120
NUMERIC = {"integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty"}


def whole_number(value: object, name: str, least: int = 1) -> int:
    """Check a count."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def label_codes(labels: object, rows: pd.Index, name: str) -> np.ndarray:
    """Codes 0, 1, ... for one label per row, in order of first appearance."""
    return Side(len(rows), rows).codes(labels, name)


@dataclass(frozen=True)
class Scan:
    """What one pass finds in a table of N rows and D columns."""

    count: np.ndarray  # (D,) observed entries
    mean: np.ndarray  # (D,) of the observed entries
    spread: np.ndarray  # (D,) greatest less least
    hashes: np.ndarray  # (N,) equal for equal rows, whatever their type and layout
    gaps: sparse.csr_array  # (N, D)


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
    return ([hashes], [summary.T, gaps]) if axis else ([], [summary[None], gaps, hashes])


@dataclass(frozen=True, eq=False)
class Table:
    """Rows by columns of numbers with NaN for gaps, in memory or not, and the caller's labels."""

    values: Values
    rows: pd.Index
    columns: pd.Index
    dims: tuple[Hashable, Hashable]
    labelled: bool  # Whether the columns came with labels, and so can be matched by them.
    indexed: bool = False  # The same, of the rows.

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return len(self.rows), len(self.columns)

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
        sums, (summary, gaps, *rest) = over_blocks(self.values, work, positions, label="Checking")
        if axis:
            (count, total, least, greatest), hashes, gaps = summary.T, sums[0], gaps.T.tocsr()
        else:
            count, total = summary[:, :2].sum(axis=0)
            least, greatest, hashes = summary[:, 2].min(axis=0), summary[:, 3].max(axis=0), rest[0]
        for column in np.flatnonzero(np.maximum(-least, greatest) > MAX_MAGNITUDE)[:1]:
            entries = np.asarray(self.values[:, column], dtype=float)
            row = int(np.nanargmax(np.abs(entries)))
            cause = "an infinite value" if np.isinf(entries[row]) else "a value too large to square"
            raise ValueError(
                f"The data holds {cause} ({entries[row]}) in row {listed(self.rows[[row]])}, "
                f"column {listed(self.columns[[column]])}. Use NaN to mark a gap."
            )
        mean = np.where(least == greatest, least, total / np.maximum(count, 1))
        return Scan(count.copy(), mean, np.maximum(greatest - least, 0), hashes, gaps)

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
        return replace(self, values=values, columns=side.labels)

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


def _frame_values(frame: pd.DataFrame) -> np.ndarray:
    dtypes = frame.dtypes
    kinds = set(dtypes)
    if len(kinds) == 1 and isinstance(dtypes.iloc[0], np.dtype) and dtypes.iloc[0].kind in "biuf":
        return frame.to_numpy()
    suspects = [i for i, dtype in enumerate(dtypes) if dtype.kind not in "biuf"]
    bad = [i for i in suspects if pd.api.types.infer_dtype(frame.iloc[:, i]) not in NUMERIC]
    if bad:
        raise TypeError(
            f"Column {listed(frame.columns[bad])} is not numeric: it holds text, dates or other "
            f"objects, such as {listed(frame.iloc[:, bad[0]].dropna().to_numpy()[:1])}. "
            "Drop it, or make it the index."
        )
    return (frame.astype("Float64") if suspects else frame).to_numpy(dtype=float, na_value=np.nan)


def _read_frame(frame: pd.DataFrame, indexed: bool) -> Labelled:
    labels, names = (frame.index if indexed else None, frame.columns), frame.axes
    if len(frame.columns) and all(
        isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in set(frame.dtypes)
    ):
        values = read_array(frame.sparse.to_coo(), "the data").values
    else:
        values = _frame_values(frame)
    return Labelled(values, labels, tuple(index.name for index in names))


def _read(data: object, name: str) -> Labelled:
    data, unindexed = from_other_frames(data)
    if isinstance(data, pd.DataFrame):
        return _read_frame(data, not unindexed)
    if isinstance(data, pd.Series):
        labels = None if unindexed else data.index
        return Labelled(_frame_values(data.to_frame())[:, 0], (labels,), (data.index.name,))
    return read_array(data, name)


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
) -> Table:
    """Read any of the forms in ``forms.py`` without copying it.

    ``dims`` name the axes that the caller left unnamed. One-dimensional data is refused, unless
    ``vector`` says which axis it lies along.
    """
    if isinstance(data, Table):
        return data
    found = _read(data, name)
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
        values = _frame_values(pd.DataFrame(np.asarray(values), columns=columns))
    first, second = (dim if given is None else given for given, dim in zip(names, dims))
    named = dims if first == second else (first, second)
    return Table(values, rows, columns, named, labels[1] is not None, labels[0] is not None)


def oriented(data: object, rows: Hashable, columns: Hashable = None) -> object:
    """A DataArray, turned if its dimensions' names say that its rows are the columns."""
    flat = isinstance(data, xr.DataArray) and data.ndim == 2
    return data.T if flat and (data.dims[0] == columns or data.dims[1] == rows) else data  # type: ignore[attr-defined]


def per_row_table(data: object, rows: Side, name: str) -> Table:
    """Regressors, covariates or inputs: one or more numbers for each of some rows, in their order."""
    table = as_table(oriented(data, rows.dim), ("row", "column"), vector=0, name=name)
    return table.with_rows(rows, name)


def as_new_rows(data: object, training: Table) -> tuple[Table, Table]:
    """New rows as the caller gave them, and with columns in the training order."""
    given = as_table(oriented(data, *training.dims), vector=1)
    matched = given.matched_to(training)
    if not given.labelled:
        given = replace(given, columns=training.columns, dims=(given.dims[0], training.dims[1]))
    return given, matched
