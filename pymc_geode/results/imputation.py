"""From predictions at a table's gaps to a labelled table with the gaps filled."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse
from scipy.special import ndtr, ndtri, stdtrit

from pymc_geode.results.labels import coordinates, labelled, summary_dataset
from pymc_geode.runtime import require_memory
from pymc_geode.tables.blocks import in_memory, lazy_variable
from pymc_geode.tables.inputs import COPY_BYTES, Table


def _quantile(weight: np.ndarray, mean: np.ndarray, sd: np.ndarray, level: float) -> np.ndarray:
    """Newton's method, kept inside a bracket that the components' own quantiles start."""
    own = mean + sd * ndtri(level)
    low = np.where(weight > 1e-9, own, np.inf).min(axis=0)
    high = np.where(weight > 1e-9, own, -np.inf).max(axis=0)
    x = np.clip((weight * own).sum(axis=0), low, high)
    at = np.flatnonzero(low < high)
    for _ in range(100):
        w, s = weight[:, at], sd[:, at]
        z = (x[at] - mean[:, at]) / s
        excess = (w * ndtr(z)).sum(axis=0) - level
        slope = (w * np.exp(-0.5 * z**2) / s).sum(axis=0) / np.sqrt(2 * np.pi)
        low[at], high[at] = (
            np.where(excess < 0, x[at], low[at]),
            np.where(excess > 0, x[at], high[at]),
        )
        unsettled = np.abs(excess) > 1e-9
        at, excess, slope = at[unsettled], excess[unsettled], slope[unsettled]
        if not len(at):
            break
        with np.errstate(all="ignore"):
            step = x[at] - excess / slope
        x[at] = np.where((step > low[at]) & (step < high[at]), step, (low[at] + high[at]) / 2)
    return x


def student_quantile(dof: np.ndarray | float, level: float) -> np.ndarray:
    """Of Student's t scaled to unit variance, for 3 or more degrees of freedom.

    SciPy takes a microsecond for each, and the quantile is smooth in the inverse of those.
    """
    tails = np.linspace(0, 1 / 3, 129)
    exact = np.append(ndtri(level), stdtrit(1 / tails[1:], level) * np.sqrt(1 - 2 * tails[1:]))
    return np.interp(1 / np.asarray(dof), tails, exact)


def mixture_summary(
    weight: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    tail: float,
    dof: np.ndarray | float = np.inf,
) -> np.ndarray:
    """(4, n): mean, sd and both quantiles of n mixtures, each given down a column.

    With ``dof``, a component is the normal that has the same two quantiles as its Student's t.
    """
    centre = (weight * mean).sum(axis=0)
    shift, quantile = mean - centre, student_quantile(dof, tail)
    spread = np.sqrt((weight * (variance + shift**2)).sum(axis=0))
    if len(weight) == 1:
        bounds = [spread * quantile, -spread * quantile]
    else:
        widths = np.sqrt(variance) * (quantile / ndtri(tail))
        bounds = [_quantile(weight, shift, widths, level) for level in (tail, 1 - tail)]
    return np.stack([centre, spread, centre + bounds[0], centre + bounds[1]])


class Filler:
    """Writes values, one per gap in row order, into some rows and columns of a table.

    ``table`` holds the data, and ``labels`` the same data with its columns in the caller's order.
    """

    def __init__(self, table: Table, labels: Table, rows: np.ndarray, columns: Any) -> None:
        chosen = labels.locate(1, columns)
        self.rows, self.columns = rows, chosen
        if labels.values is not table.values:
            self.columns = table.columns.get_indexer(labels.columns)[chosen]
        self.values, self.gaps = table.values, table.scan.gaps
        self.result = replace(labels, rows=labels.rows[rows], columns=labels.columns[chosen])
        self.n_bytes = 8 * len(rows) * len(chosen)

    def _read(self, fills: np.ndarray, observed: bool, *key: slice) -> np.ndarray:
        rows, columns = self.rows[key[0]], self.columns[key[1]]
        parts = np.arange(1, self.gaps.nnz + 1), self.gaps.indices, self.gaps.indptr
        order = sparse.csr_array(parts, shape=self.gaps.shape)
        block = np.zeros((len(rows), len(columns)))
        cuts = [_as_slice(rows), _as_slice(columns)]
        if observed and block.size:
            first = tuple(cut if isinstance(cut, slice) else slice(None) for cut in cuts)
            values = self.values[first]
            values = values if isinstance(cuts[0], slice) else values[rows, :]
            block[:] = values if isinstance(cuts[1], slice) else values[:, columns]
        if order.nnz:
            at = order[cuts[0]][:, cuts[1]].tocoo()
            block[at.row, at.col] = fills[at.data - 1]
        return block

    def summaries(self, fills: np.ndarray, tail: float) -> xr.Dataset:
        """The Dataset that ``impute`` returns. For large stored data, it is read on demand."""
        lazy = not in_memory(self.values) and self.n_bytes > COPY_BYTES
        if not lazy:
            require_memory(4 * self.n_bytes, "The filled table", "Choose `rows=` or `columns=`.")

        def summary(i: int) -> Any:
            read = partial(self._read, fills[i], i != 1)
            if lazy:
                return lazy_variable(self.result.dims, self.result.shape, read)
            return read(slice(None), slice(None))

        return summary_dataset(self.result, tail, summary)

    def reserve(self, n: int) -> np.ndarray:
        """Room for n completed tables."""
        way_out = "Ask for fewer, or choose `rows=` or `columns=`."
        require_memory(n * self.n_bytes, f"Drawing {n:,} completed tables", way_out)
        return np.empty((n, *self.result.shape))

    def completed(self, fills: np.ndarray) -> np.ndarray:
        """One completed table."""
        return self._read(fills, True, slice(None), slice(None))

    def draws(self, tables: np.ndarray) -> xr.DataArray:
        """Completed tables, labelled."""
        result = xr.DataArray(tables, dims=("imputation", *self.result.dims))
        return labelled(result, coordinates(self.result))


def _as_slice(positions: np.ndarray) -> slice | np.ndarray:
    if len(positions) and (np.diff(positions) == 1).all():
        return slice(int(positions[0]), int(positions[-1]) + 1)
    return positions
