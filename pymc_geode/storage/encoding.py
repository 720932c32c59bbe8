"""Plain data as JSON and flat arrays, and back. Only the types named here can be built."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_geode.storage.labels import SCALARS, named_dtype, named_zone, zone_name
from pymc_geode.storage.layout import Plain
from pymc_geode.tables.inputs import Table

type Json = Plain


class Encoder:
    """Turns plain data into JSON values. Arrays with one path go end to end in ``arrays``."""

    def __init__(self, table: Table) -> None:
        self.tables = [table]
        self._parts: dict[str, list[np.ndarray]] = {}
        self._lengths: dict[str, int] = {}

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """By path and type."""
        return {k: np.concatenate(v) if len(v) > 1 else v[0] for k, v in self._parts.items()}

    def _array(self, value: np.ndarray, path: str) -> Json:
        if value.dtype.kind not in "biufmM" or value.dtype == np.float16:
            return {"objects": [self.encode(value.ravel().tolist(), path), value.shape]}
        value = value.astype(value.dtype.newbyteorder("="), copy=False)
        stored = value.view(np.int64) if value.dtype.kind in "mM" else value
        stored = stored.astype(np.int8) if stored.dtype == bool else stored
        name = f"{path}.{stored.dtype.name}"
        first = self._lengths.get(name, 0)
        self._parts.setdefault(name, []).append(stored.ravel())
        self._lengths[name] = first + stored.size
        return {"array": [name, first, value.shape, value.dtype.str]}

    def _sparse(self, matrix: sparse.sparray, path: str) -> Json:
        pattern = [self._array(getattr(matrix, k), f"{path}.{k}") for k in ("indices", "indptr")]
        if matrix.format == "csr" and matrix.dtype == bool and matrix.data.all():
            return {"gaps": [*pattern, matrix.shape]}
        data = self._array(matrix.data, f"{path}.data")
        return {matrix.format: [data, *pattern, matrix.shape]}

    def _index(self, index: pd.Index, path: str) -> list[Json]:
        parts: Plain
        if isinstance(index, pd.RangeIndex):
            form, parts = "range", [index.start, index.stop, index.step]
        elif isinstance(index, pd.MultiIndex):
            form, parts = "levels", [index.get_level_values(i) for i in range(index.nlevels)]
        elif isinstance(index, pd.CategoricalIndex):
            form, parts = "categories", [index.codes, index.categories, index.ordered]
        elif isinstance(index, pd.DatetimeIndex):
            universal = index if index.tz is None else index.tz_convert(None)
            zone = index.tz and zone_name(index.tz)
            form, parts = "dates", [universal.to_numpy(), zone, index.freqstr]
        elif isinstance(index.dtype, np.dtype) and index.dtype.kind in "biufm":
            form, parts = "values", index.to_numpy()
        else:
            form, parts = "typed", [index.tolist(), str(index.dtype)]
        return [form, self.encode(parts, path), self.encode(index.name, path)]

    def encode(self, value: Plain, path: str) -> Json:
        """A JSON value."""
        if isinstance(value, np.generic):
            value = pd.Series([value]).iloc[0] if value.dtype.kind in "mM" else value.item()
        if value is None or isinstance(value, str | bool | int | float):
            return value
        if isinstance(value, list):
            return [self.encode(item, path) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.encode(list(value), path)}
        if isinstance(value, dict):
            return {"mapping": {str(k): self.encode(v, f"{path}.{k}") for k, v in value.items()}}
        if isinstance(value, np.ndarray):
            return self._array(value, path)
        if sparse.issparse(value):
            return self._sparse(value, path)
        if isinstance(value, pd.Index):
            return {"index": self._index(value, path)}
        if isinstance(value, pd.Interval):
            return {"interval": self.encode([value.left, value.right, value.closed], path)}
        if isinstance(value, pd.CategoricalDtype):
            return {"categorical": self.encode([value.categories, value.ordered], path)}
        if isinstance(value, np.dtype | pd.api.extensions.ExtensionDtype):
            return {"dtype": str(value)}
        if isinstance(value, Table):
            self.tables += [] if value in self.tables else [value]
            return {"table": self.tables.index(value)}
        for tag, scalar in SCALARS.items():
            if isinstance(value, scalar.kind):
                return {tag: scalar.write(value)}
        return str(value)  # A label of any other type is kept as it prints.


def _dates(universal: np.ndarray, zone: str | None, step: str | None = None) -> pd.DatetimeIndex:
    dates = pd.DatetimeIndex(universal)
    dates = dates if zone is None else dates.tz_localize("UTC").tz_convert(named_zone(zone))
    with contextlib.suppress(ValueError):  # A calendar with holidays is more than its name.
        dates = pd.DatetimeIndex(dates, freq=step)
    return dates


def _typed(labels: list[Plain], dtype: str) -> pd.Index:
    index = pd.Index(labels, dtype=object, tupleize_cols=False)
    with contextlib.suppress(TypeError, ValueError):  # Labels kept as they print have lost theirs.
        index = index.astype(named_dtype(dtype))
    return index


@dataclass
class Decoder:
    """Undoes :class:`Encoder`, and reads the values of format 1."""

    arrays: Mapping[str, np.ndarray]
    tables: Sequence[Table] = ()

    def _index(self, form: str, parts: Json, name: Json) -> pd.Index:
        parts, name = self.decode(parts), self.decode(name)
        match form:
            case "levels":
                return pd.MultiIndex.from_arrays(parts)
            case "range":
                parts = pd.RangeIndex(*parts)
            case "categories":
                parts = pd.Categorical.from_codes(*parts)
            case "dates" | "zoned":
                parts = _dates(*parts)
            case "typed":
                return _typed(*parts).set_names([name])
        return pd.Index(parts, tupleize_cols=False).set_names([name])

    def _sparse(self, tag: str, content: Json) -> sparse.sparray:
        *parts, shape = self.decode(content)
        parts = [np.ones(len(parts[0]), bool), *parts] if tag == "gaps" else parts
        matrix = (sparse.csc_array if tag == "csc" else sparse.csr_array)(
            tuple(parts), tuple(shape)
        )
        matrix.check_format()
        return matrix

    def decode(self, value: Json) -> Plain:
        """The plain data that a JSON value stands for."""
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        [(tag, content)] = value.items()
        match tag:
            case "array":
                name, first, shape, dtype = content
                flat = self.arrays[name][first : first + math.prod(shape)]
                return flat.astype(dtype, copy=False).reshape(shape)
            case "objects":
                return np.fromiter(self.decode(content[0]), object).reshape(content[1])
            case "tuple":
                return tuple(self.decode(content))
            case "mapping":
                return {key: self.decode(item) for key, item in content.items()}
            case "record":  # Format 1 also names a class, which is not needed.
                return self.decode({"mapping": content[1]})
            case "gaps" | "csr" | "csc":
                return self._sparse(tag, content)
            case "index":
                return self._index(*content)
            case "interval":
                return pd.Interval(*self.decode(content))
            case "categorical":
                return pd.CategoricalDtype(*self.decode(content))
            case "dtype":
                return named_dtype(content)
            case "table":
                return self.tables[content or 0]
        return SCALARS[tag].read(content)
