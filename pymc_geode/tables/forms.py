"""The forms that users' data comes in, each reduced to a frame, or to an array with its labels.

Only the forms named here are read. Anything else is refused untouched, since NumPy would treat it
as a sequence, and might never reach its end.
"""

import sys
from collections.abc import Hashable
from typing import NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import xarray as xr
from narwhals import Series
from scipy import sparse

from pymc_geode.tables.blocks import Values, is_dask
from pymc_geode.tables.stored import Stored, compressed, dense

COPY_BYTES = 2**26  # Data up to this size is cheap to hold in memory, or to copy.


class Labelled(NamedTuple):
    """An array, and for each dimension the caller's labels and name, or None."""

    values: Values
    labels: tuple[pd.Index | None, ...]
    names: tuple[Hashable, ...]


def _series(column: Series) -> pd.Series:
    """Keeps categories, time zones, and which columns are whole numbers or truth values."""
    dtype, values = column.dtype, column.to_numpy()
    if isinstance(dtype, nw.Enum):
        values = pd.Categorical(values, dtype.categories, ordered=True)
    elif isinstance(dtype, nw.Categorical):
        ordered = nw.is_ordered_categorical(column)
        levels = column.cat.get_categories().to_list() if ordered else None
        values = pd.Categorical(column.to_list(), levels, ordered)
    elif isinstance(dtype, nw.Datetime) and dtype.time_zone:
        universal = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        values = pd.DatetimeIndex(universal, tz="UTC").tz_convert(dtype.time_zone)
    elif isinstance(dtype, nw.Boolean) and column.null_count():
        values = pd.array(values, "boolean")
    elif dtype.is_integer() and column.null_count():
        values = pd.array(values, str(dtype))
    return pd.Series(values, name=column.name or None)


def from_other_frames(data: object) -> tuple[object, str]:
    """polars, Arrow and their kin as pandas objects, and the name of the library they came from."""
    if isinstance(data, pd.DataFrame | pd.Series | pd.Index | np.ndarray):
        return data, "pandas"
    frame: object = nw.from_native(data, pass_through=True, allow_series=True)  # type: ignore[call-overload]
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, nw.Series):
        return _series(frame), frame.implementation.value
    if not isinstance(frame, nw.DataFrame):
        return data, "pandas"
    if frame.implementation.is_pandas_like():
        return frame.to_pandas(), "pandas"
    columns = {column.name: _series(column) for column in frame.iter_columns()}
    return pd.DataFrame(columns), frame.implementation.value


def _is_plain(data: object) -> bool:
    """Whether NumPy can convert it in bounded time."""
    while isinstance(data, list | tuple | range):
        if not data:
            return True
        data = data[0]
    if type(data).__module__.startswith(("pytensor", "anndata")) or isinstance(data, xr.Dataset):
        return False
    protocols = ("__array__", "__array_interface__", "__buffer__")
    return pd.api.types.is_scalar(data) or any(hasattr(type(data), name) for name in protocols)


def as_array(data: object, name: str) -> np.ndarray:
    """Something small, of any type and shape, in memory and with NaN where it was masked."""
    data = from_other_frames(data)[0]
    if is_dask(data):
        data = data.compute()  # type: ignore[attr-defined]
    if isinstance(data, list | tuple) and any(isinstance(i, np.ma.MaskedArray) for i in data):
        data = [dense(item) for item in data]
    if not (_is_plain(data) or sparse.issparse(data)):
        hint = " Choose a variable, or call to_dataarray()." if isinstance(data, xr.Dataset) else ""
        raise TypeError(
            f"Cannot read {name} from a {type(data).__name__}. Pass an array, a data frame, a "
            f"DataArray, a sparse matrix or an AnnData.{hint}"
        )
    return dense(data[...] if type(data).__module__.startswith("netCDF4") else data)  # type: ignore[index]


def _values(data: object, name: str) -> Values:
    if isinstance(data, Stored):
        return data
    if len(getattr(data, "shape", ()) if hasattr(data, "dtype") else ()) == 2:
        if sparse.issparse(data):
            return compressed(data)
        if is_dask(data):  # Its dtype doesn't say whether its blocks will be masked.
            numeric = data.dtype.kind in "biuf"  # type: ignore[attr-defined]
            meta = np.empty((0, 0), np.result_type(data.dtype, np.float32) if numeric else object)  # type: ignore[attr-defined]
            return data.map_blocks(dense, meta=meta)  # type: ignore[attr-defined]
        if isinstance(data.dtype, np.dtype) and not isinstance(data, np.ndarray):  # type: ignore[attr-defined]
            return Stored(data)  # type: ignore[arg-type]
    return data if isinstance(data, np.memmap) else as_array(data, name)


def read_array(data: object, name: str) -> Labelled:
    """Any form but a frame. Stored and sparse data stays as it is, to be read in blocks."""
    if isinstance(data, xr.DataArray):
        unread = data.chunks is None and "source" in data.encoding and data.nbytes > COPY_BYTES
        labels = tuple(data.indexes.get(dim) for dim in data.dims)
        return Labelled(_values(data.variable if unread else data.data, name), labels, data.dims)
    if "anndata" in sys.modules and isinstance(data, sys.modules["anndata"].AnnData):
        if (matrix := data.X) is None:
            raise ValueError("The AnnData has no X. Make one of its layers X.")
        labels = data.obs_names, data.var_names
        return Labelled(_values(matrix, name), labels, tuple(index.name for index in labels))
    values = _values(data, name)
    return Labelled(values, (None,) * values.ndim, (None,) * values.ndim)
