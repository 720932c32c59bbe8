"""Arrays that are read a part at a time: sparse matrices, Zarr, HDF5 and netCDF."""

import threading
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

type Part = int | slice | np.ndarray

_NETCDF_LOCK = threading.Lock()  # The netCDF C library cannot be called from two threads.


class Sliceable(Protocol):
    """Two dimensions, of which any rectangle can be read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, key: tuple[Part, Part], /) -> object: ...


def dense(part: object) -> np.ndarray:
    """Part of any array as a plain one, with NaN where it was masked."""
    if sparse.issparse(part):
        return part.toarray()  # type: ignore[attr-defined]
    if isinstance(part, np.ma.MaskedArray):
        kind = np.result_type(part.dtype, np.float32) if part.dtype.kind in "biuf" else object
        return np.ma.filled(part.astype(kind), np.nan)
    return np.asarray(part)


def _request(positions: np.ndarray | range) -> tuple[Part, Part]:
    """Rising positions to ask a store for, and how to pick the wanted ones from its answer."""
    if isinstance(positions, range) and positions.step == 1:
        return slice(positions.start, positions.stop), slice(None)
    rising, picks = np.unique(positions, return_inverse=True)
    if rising[-1] - rising[0] < 2 * len(rising):
        return slice(int(rising[0]), int(rising[-1]) + 1), (rising - rising[0])[picks]
    return rising, picks


@dataclass(frozen=True, eq=False)
class Stored:
    """A store whose parts come back as plain arrays. Two arrays of positions give a rectangle."""

    source: Sliceable
    columns: np.ndarray | None = None  # The source's columns in the order shown, if not its own.

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        n, width = self.source.shape
        return n, width if self.columns is None else len(self.columns)

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The shape of the parts that the store reads whole, if it has any."""
        chunks = getattr(self.source, "chunks", None)
        return chunks if isinstance(chunks, tuple) else None

    @cached_property
    def dtype(self) -> np.dtype:
        """Of the parts. Masks and packing make it differ from the source's own."""
        return self[:1, :1].dtype

    def with_columns(self, order: np.ndarray) -> "Stored":
        """The columns in another order, with nothing read."""
        return replace(self, columns=order if self.columns is None else self.columns[order])

    @property
    def _library(self) -> str:
        return type(self.source).__module__.partition(".")[0]

    def matrix(self) -> sparse.sparray | None:
        """The whole of a sparse store, still sparse, or None if it is dense."""
        source = self.source[:, :] if self._library == "anndata" else self.source
        if not isinstance(source, sparse.sparray | sparse.spmatrix):
            return None
        return source if self.columns is None else source[:, self.columns]

    def __getitem__(self, key: Part | tuple[Part, ...]) -> np.ndarray:
        parts = key if isinstance(key, tuple) else (key, slice(None))
        wanted: list[np.ndarray | range] = [
            range(n)[part] if isinstance(part, slice) else np.atleast_1d(np.arange(n)[part])
            for part, n in zip(parts, self.shape)
        ]
        if self.columns is not None:
            wanted[1] = self.columns[np.asarray(wanted[1], int)]
        if not all(map(len, wanted)):
            return np.empty([len(positions) for positions in wanted])
        (rows, row_picks), (columns, column_picks) = map(_request, wanted)
        if isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray):
            # Stores disagree about what two arrays of positions mean.
            column_picks = columns[column_picks]
            columns = slice(None)
        with _NETCDF_LOCK if self._library == "netCDF4" else nullcontext():
            block = dense(self.source[rows, columns])[row_picks][:, column_picks]
        return block[tuple(0 if isinstance(p, int | np.integer) else slice(None) for p in parts)]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:, :], dtype)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        held = self._library in ("netCDF4", "h5py", "anndata")
        # An open file cannot travel, so its data does.
        return Stored, (self.source[:, :] if held else self.source, self.columns)


def compressed(matrix: sparse.sparray | sparse.spmatrix) -> Stored:
    """A sparse matrix, laid out so that blocks along its long side are quick to cut."""
    layout = sparse.csc_array if matrix.shape[1] > matrix.shape[0] else sparse.csr_array
    return Stored(layout(matrix))
