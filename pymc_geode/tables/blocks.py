"""Passes over a table in blocks: the same code for arrays in memory, stored or on Dask."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from scipy import sparse
from xarray.backends import BackendArray
from xarray.core import indexing

from pymc_geode.runtime import n_threads, parallel_map, progress
from pymc_geode.tables.stored import Sliceable, Stored

if TYPE_CHECKING:
    from dask.array import Array as DaskArray

BLOCK_ENTRIES = 2**19  # What one thread converts and multiplies at a time.
SPAN_ENTRIES = 2**22  # What one task reads from storage at a time.

# A table's numbers. `np.asarray` of any part is a plain array, with NaN for gaps.
type Values = np.ndarray | Stored | DaskArray

type Along = np.ndarray | sparse.csr_array | range  # One item for each line of the long axis.
type Task = tuple[Values, list[Along]]

# What a pass makes of a block: arrays to add up, and arrays to join end to end.
type Result = tuple[Sequence[Any], Sequence[Any]]


def is_dask(values: object) -> bool:
    """Whether ``values`` is a Dask array."""
    return type(values).__module__.startswith("dask.array")


def in_memory(values: object) -> bool:
    """Whether ``values`` is a NumPy array that no file backs."""
    while isinstance(values, np.ndarray) and not isinstance(values, np.memmap):
        if not isinstance(values.base, np.ndarray):
            return True
        values = values.base
    return False


def long_axis(values: Sliceable) -> int:
    """The axis along which passes move, so that each block holds the short one whole."""
    return int(values.shape[1] > values.shape[0])


def spans(length: int, step: int) -> list[slice]:
    """Consecutive slices of at most ``step`` that cover ``length``."""
    return [slice(first, min(first + step, length)) for first in range(0, length, max(step, 1))]


def rectangle(values: Values, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A float copy of some rows and columns, given by position."""
    if isinstance(values, np.ndarray):
        return np.asarray(values[np.ix_(rows, columns)], float)
    return np.array(
        values[rows, columns] if isinstance(values, Stored) else values[rows][:, columns], float
    )


def _cut(values: Values, axis: int, span: slice) -> Values:
    return values[:, span] if axis else values[span]


def _combine(results: Iterator[Result]) -> Result:
    totals, first = next(results)
    sums, parts = list(totals), [[part] for part in first]
    for totals, more in results:
        for i, total in enumerate(totals):
            sums[i] += total
        for collected, part in zip(parts, more):
            collected.append(part)
    joined = []
    while parts:
        pieces = parts.pop(0)
        join = sparse.vstack if sparse.issparse(pieces[0]) else np.concatenate
        joined.append(join(pieces) if len(pieces) > 1 else pieces[0])
    return sums, joined


def _run_span(
    work: Callable[..., Result], axis: int, step: int, stored: Values, along: Sequence[Along]
) -> Result:
    values = np.asarray(stored)
    blocks = spans(values.shape[axis], step)
    return _combine(work(_cut(values, axis, s), *(item[s] for item in along)) for s in blocks)


def _span_length(values: Values, axis: int, step: int) -> int:
    """A whole number of stored chunks, unless they are too long to hold."""
    if isinstance(values, np.ndarray):
        return step
    wanted = max(step, SPAN_ENTRIES // values.shape[1 - axis])
    chunks = values.chunks if isinstance(values, Stored) else values.chunksize
    chunk = chunks[axis] if chunks else 1
    return chunk * max(1, wanted // chunk) if chunk <= 4 * wanted else 4 * wanted


def _on_dask(
    run: Callable[..., Result], tasks: Sequence[slice], inputs: Callable[[slice], Task], label: str
) -> Iterator[Result]:
    """Compute a few spans at a time, so that memory stays bounded however chunks are laid out."""
    import dask

    client = getattr(dask.base.get_scheduler(), "__self__", None)
    threads = sum(client.nthreads().values()) if client else n_threads()
    with progress(label, len(tasks)) as report:
        for wave in spans(len(tasks), 2 * max(threads, 1)):
            yield from dask.compute(*(dask.delayed(run)(*inputs(span)) for span in tasks[wave]))
            report(wave.stop)


def over_blocks(
    values: Values, work: Callable[..., Result], *along: Along, label: str, least: int = 16
) -> Result:
    """Run ``work(block, *slices)`` over blocks along the long axis, and combine the results.

    Each of ``along`` is sliced to match the block, which ``work`` must not change. Blocks are at
    least ``least`` long, memory allowing. Dask arrays are worked on by their scheduler, and others
    by threads.
    """
    axis = long_axis(values)
    if isinstance(values, Stored):  # Each block is a new array, which the data doesn't dwarf.
        least = min(least, SPAN_ENTRIES // values.shape[1 - axis] + 1)
    step = max(least, BLOCK_ENTRIES // values.shape[1 - axis])
    tasks = spans(values.shape[axis], _span_length(values, axis, step))
    run = partial(_run_span, work, axis, step)

    def inputs(span: slice) -> Task:
        return _cut(values, axis, span), [item[span] for item in along]

    if is_dask(values):
        return _combine(_on_dask(run, tasks, inputs, label))
    return _combine(parallel_map(lambda span: run(*inputs(span)), tasks, label))


class _Computed(BackendArray):
    def __init__(self, shape: tuple[int, int], read: Callable[[slice, slice], np.ndarray]) -> None:
        self.shape, self.dtype, self.read = shape, np.dtype(float), read

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._basic)

    def _basic(self, key: tuple[int | slice, ...]) -> np.ndarray:
        block = self.read(*(k if isinstance(k, slice) else slice(k, k + 1) for k in key))
        return block[tuple(slice(None) if isinstance(k, slice) else 0 for k in key)]


def lazy_variable(
    dims: Sequence[Hashable], shape: tuple[int, int], read: Callable[[slice, slice], np.ndarray]
) -> xr.Variable:
    """A variable that calls ``read(rows, columns)`` for just the parts that are looked at."""
    return xr.Variable(dims, indexing.LazilyIndexedArray(_Computed(shape, read)))
