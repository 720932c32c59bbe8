"""Data frames to numbers and back, keeping what each column was."""

from collections.abc import Mapping

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from pymc_geode.tables.alignment import listed

NUMERIC = {"integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty"}
LIBRARIES = ("pandas", "polars", "pyarrow")


def categories_among(dtypes: np.ndarray | None) -> dict[int, pd.CategoricalDtype]:
    """By position."""
    found = () if dtypes is None else enumerate(dtypes)
    return {i: dtype for i, dtype in found if isinstance(dtype, pd.CategoricalDtype)}


def frame_values(frame: pd.DataFrame, categorical: bool = False) -> np.ndarray:
    """A frame's numbers. With ``categorical``, a column of categories gives their codes."""
    dtypes = frame.dtypes
    kinds = set(dtypes)
    if len(kinds) == 1 and isinstance(dtypes.iloc[0], np.dtype) and dtypes.iloc[0].kind in "biuf":
        return frame.to_numpy()
    if categorical and (coded := categories_among(dtypes.to_numpy())):
        frame = frame.copy(deep=False)
        for i in coded:
            codes = frame.iloc[:, i].cat.codes.to_numpy()
            frame.isetitem(i, np.where(codes < 0, np.nan, codes))
    suspects = [i for i, dtype in enumerate(frame.dtypes) if dtype.kind not in "biuf"]
    bad = [i for i in suspects if pd.api.types.infer_dtype(frame.iloc[:, i]) not in NUMERIC]
    if bad:
        way_out = "Drop it, make it a category," if categorical else "Drop it,"
        raise TypeError(
            f"Column {listed(frame.columns[bad])} is not numeric: it holds text, dates or other "
            f"objects, such as {listed(frame.iloc[:, bad[0]].dropna().to_numpy()[:1])}. "
            f"{way_out} or make it the index."
        )
    return (frame.astype("Float64") if suspects else frame).to_numpy(dtype=float, na_value=np.nan)


def recoded(frame: pd.DataFrame, categories: Mapping[int, pd.CategoricalDtype]) -> pd.DataFrame:
    """The frame with some columns, given by position, as the categories that were fitted."""
    frame = frame.copy(deep=False)
    for i in categories_among(frame.dtypes.to_numpy()).keys() - categories.keys():
        frame.isetitem(i, frame.iloc[:, i].astype(object))
    for i, dtype in categories.items():
        values = frame.iloc[:, i].astype(object)
        codes = dtype.categories.get_indexer(values)
        if len(unknown := values[(codes < 0) & values.notna()].unique()):
            raise ValueError(
                f"Column {listed(frame.columns[[i]])} holds {listed(unknown)}, which the fit has "
                f"not seen. Its categories are {listed(dtype.categories)}."
            )
        frame.isetitem(i, pd.Categorical.from_codes(codes, dtype=dtype))
    return frame


def _restored(values: pd.Series, dtype: np.dtype | pd.api.extensions.ExtensionDtype) -> pd.Series:
    """A column in its first type, if that can hold the values."""
    if isinstance(dtype, pd.CategoricalDtype):
        codes = values.fillna(-1).round().to_numpy(int)
        return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype), values.index)
    if dtype.kind not in "biu":
        return values.astype(dtype) if dtype.kind == "f" else values
    plain = np.dtype(getattr(dtype, "numpy_dtype", dtype.type))
    seen = values.to_numpy() if isinstance(dtype, np.dtype) else values.dropna().to_numpy()
    with np.errstate(invalid="ignore"):
        exact = np.array_equal(seen.astype(plain), seen)
    return values.astype(dtype) if exact else values


def _native_column(name: str, column: pd.Series, library: str) -> nw.Series:
    dtype = column.dtype
    values = column.astype(object).where(column.notna(), None).tolist()
    series = nw.new_series(name, values, backend=nw.Implementation.from_backend(library))  # type: ignore[arg-type]
    if not isinstance(dtype, pd.CategoricalDtype):
        return series.cast(nw.from_native(column, series_only=True).dtype)
    if series.dtype != nw.String:
        return series
    listed_in_type = dtype.ordered and library == "polars"
    return series.cast(nw.Enum(dtype.categories) if listed_in_type else nw.Categorical)


def restored_frame(frame: pd.DataFrame, dtypes: np.ndarray | None, library: str) -> object:
    """A frame of floats with the caller's column types, as a frame of the caller's library."""
    if dtypes is not None and any(dtype != np.float64 for dtype in set(dtypes)):
        columns = {i: _restored(frame.iloc[:, i], dtype) for i, dtype in enumerate(dtypes)}
        frame = pd.DataFrame(columns).set_axis(frame.columns, axis=1)
    if library == "pandas":
        return frame
    series = {name: _native_column(name, frame[name], library) for name in frame.columns}
    return nw.from_dict(series).to_native()
