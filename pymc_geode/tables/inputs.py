"""The one place where users' tables are read and checked."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from pymc_geode import kernels
from pymc_geode.tables.blocks import Result, in_memory, long_axis, over_blocks

MAX_SIDE = 50_000_000
COPY_BYTES = 2**26
MAX_MAGNITUDE = 1e120
NUMERIC = {"integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty"}


def listed(labels: Sequence[Any] | pd.Index) -> str:
    """The first few labels, for a message."""
    shown = ", ".join(repr(label) for label in pd.Index(labels[:5]).tolist())
    return shown + (f" and {len(labels) - 5:,} more" if len(labels) > 5 else "")


def whole_number(value: Any, name: str, least: int = 1) -> int:
    """Check a count."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def label_codes(labels: Any, rows: pd.Index, name: str) -> np.ndarray:
    """Codes 0, 1, ... for one label per row, in order of first appearance."""
    if isinstance(labels, pd.Series) and rows.is_unique and set(labels.index) == set(rows):
        labels = labels.reindex(rows)
    values = np.asarray(labels)
    if values.shape != (len(rows),):
        raise ValueError(f"{name} needs one label per row ({len(rows)}), got shape {values.shape}.")
    codes = pd.factorize(values)[0]
    if (codes < 0).any():
        raise ValueError(f"{name} has no label for row {listed(rows[codes < 0])}.")
    return codes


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

    values: Any
    rows: pd.Index
    columns: pd.Index
    dims: tuple[Hashable, Hashable]
    labelled: bool  # Whether the columns came with labels, and so can be matched by them.

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return len(self.rows), len(self.columns)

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
        return in_memory(self.values) and self.values.nbytes <= COPY_BYTES

    def snapshot(self) -> "Table":
        """A copy that the caller's later changes cannot reach, or this table if it is large."""
        return replace(self, values=np.array(self.values, order="C")) if self.is_small else self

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

    def matched_to(self, training: "Table") -> "Table":
        """This table with its columns in the training table's order."""
        if not (self.labelled and training.labelled) or self.columns.equals(training.columns):
            if self.shape[1] != training.shape[1]:
                raise ValueError(f"Expected {training.shape[1]} columns, got {self.shape[1]}.")
            return self
        missing = training.columns.difference(self.columns, sort=False)
        unknown = self.columns.difference(training.columns, sort=False)
        if len(missing) or len(unknown):
            faults = {"missing": missing, "unknown": unknown}
            named = "; ".join(f"{k}: {listed(v)}" for k, v in faults.items() if len(v))
            raise ValueError(f"The columns differ from those fitted ({named}).")
        for columns in (self.columns, training.columns):
            if not columns.is_unique:
                repeated = listed(columns[columns.duplicated()])
                raise ValueError(f"Columns cannot be matched by label, as {repeated} repeats.")
        order = self.columns.get_indexer(training.columns)
        return replace(self, values=self.values[:, order], columns=training.columns)

    def locate(self, axis: int, labels: Any) -> np.ndarray:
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


def _array_values(data: Any) -> Any:
    if sparse.issparse(data):
        raise TypeError("Sparse matrices are not supported: pass `data.toarray()`.")
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.filled(data.astype(np.result_type(data.dtype, np.float32)), np.nan)
    if isinstance(data, np.matrix) or not isinstance(getattr(data, "dtype", None), np.dtype):
        return np.asarray(data)
    return data


def as_table(
    data: Any, dims: tuple[str, str] = ("row", "feature"), vector: int | None = None
) -> Table:
    """Read an array, a DataFrame or a DataArray without copying it.

    ``dims`` name the axes that the caller left unnamed. One-dimensional data is refused, unless
    ``vector`` says which axis it lies along.
    """
    if isinstance(data, Table):
        return data
    if isinstance(data, pd.Series) and vector is not None:
        data = data.to_frame().T if vector else data.to_frame()
    if isinstance(data, xr.DataArray) and data.ndim == 1 and vector is not None:
        data = data.expand_dims(dims[1 - vector], axis=1 - vector)
    if hasattr(data, "columns") and not isinstance(data, pd.DataFrame | xr.DataArray):
        data = pd.DataFrame({name: np.asarray(data[name]) for name in data.columns})

    values: Any
    labels: list[Any] = [None, None]
    names: Sequence[Hashable] = dims
    if isinstance(data, pd.DataFrame):
        values, labels = _frame_values(data), [data.index, data.columns]
        names = [dim if index.name is None else index.name for index, dim in zip(labels, dims)]
    elif isinstance(data, xr.DataArray):
        unread = data.chunks is None and "source" in data.encoding and data.nbytes > COPY_BYTES
        values, names = data.variable if unread else data.data, data.dims
        labels = [data.indexes.get(dim) for dim in data.dims]
    else:
        values = _array_values(data)
        if values.ndim == 1 and vector is not None:
            values = np.expand_dims(np.asarray(values), 1 - vector)

    if values.ndim != 2:
        raise ValueError(
            f"Expected two dimensions ({dims[0]}s by {dims[1]}s), got shape {values.shape}."
        )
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
    named = dims if names[0] == names[1] else (names[0], names[1])
    return Table(values, rows, columns, named, labels[1] is not None)


def as_new_rows(data: Any, training: Table) -> tuple[Table, Table]:
    """New rows as the caller gave them, and with columns in the training order."""
    if isinstance(data, xr.DataArray) and data.ndim == 2 and data.dims[0] == training.dims[1]:
        data = data.T
    given = as_table(data, vector=1)
    matched = given.matched_to(training)
    if not given.labelled:
        given = replace(given, columns=training.columns, dims=(given.dims[0], training.dims[1]))
    return given, matched
