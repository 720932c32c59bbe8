"""Fitted state as JSON and plain arrays, and back. Only the types named here can be built."""

import dataclasses
import datetime
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_geode.tables.inputs import Table

# How single labels are written and read, most specific type first.
SCALARS: dict[str, tuple[Any, Any, Any]] = {
    "timestamp": (datetime.datetime, lambda v: v.isoformat(), pd.Timestamp),
    "date": (datetime.date, lambda v: v.isoformat(), datetime.date.fromisoformat),
    "time": (datetime.time, lambda v: v.isoformat(), datetime.time.fromisoformat),
    "duration": (datetime.timedelta, lambda v: pd.Timedelta(v).isoformat(), pd.Timedelta),
    "period": (
        pd.Period,
        lambda v: [v.ordinal, v.freqstr],
        lambda v: pd.Period(ordinal=v[0], freq=v[1]),
    ),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}


class Encoder:
    """Turns objects into JSON values. Arrays of one field go end to end in ``arrays``."""

    def __init__(self) -> None:
        self.parts: dict[str, list[np.ndarray]] = {}

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """By field."""
        return {k: np.concatenate(v) if len(v) > 1 else v[0] for k, v in self.parts.items()}

    def _array(self, value: np.ndarray, field: str) -> dict[str, Any]:
        stored = value.view(np.int64) if value.dtype.kind in "mM" else value
        stored = stored.astype(np.int8) if stored.dtype == bool else stored
        name = f"{field}.{stored.dtype.name}"
        parts = self.parts.setdefault(name, [])
        first = sum(map(len, parts))
        parts.append(stored.ravel())
        return {"array": [name, first, value.shape, value.dtype.str]}

    def _index(self, index: pd.Index, field: str) -> list[Any]:
        if isinstance(index, pd.RangeIndex):
            return ["range", [index.start, index.stop, index.step]]
        if isinstance(index, pd.MultiIndex):
            levels = [index.get_level_values(i) for i in range(index.nlevels)]
            return ["levels", self.encode(levels, field)]
        if isinstance(index, pd.CategoricalIndex):
            return [
                "categories",
                self.encode([index.codes, index.categories, index.ordered], field),
            ]
        if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
            return ["zoned", self.encode([index.tz_convert(None).to_numpy(), str(index.tz)], field)]
        plain = isinstance(index.dtype, np.dtype) and index.dtype != object
        return ["values", self.encode(index.to_numpy() if plain else index.tolist(), field)]

    def encode(self, value: Any, field: str) -> Any:
        """A JSON value."""
        if isinstance(value, np.generic):
            value = pd.Index([value]).tolist()[0]
        if value is None or isinstance(value, str | bool | int | float):
            return value
        if value is pd.NA or value is pd.NaT:
            return None
        if isinstance(value, list):
            return [self.encode(item, field) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.encode(list(value), field)}
        if isinstance(value, dict):
            return {"mapping": {k: self.encode(v, f"{field}.{k}") for k, v in value.items()}}
        if isinstance(value, np.ndarray):
            return self._array(value, field)
        if isinstance(value, sparse.csr_array):
            return {"gaps": self.encode([value.indices, value.indptr, list(value.shape)], field)}
        if isinstance(value, pd.Index):
            return {"index": [*self._index(value, field), self.encode(value.name, field)]}
        if isinstance(value, pd.Interval):
            return {"interval": self.encode([value.left, value.right, value.closed], field)}
        if isinstance(value, Table):
            return {"table": None}
        if dataclasses.is_dataclass(value):
            names = [item.name for item in dataclasses.fields(value)]
            items = {name: self.encode(getattr(value, name), f"{field}.{name}") for name in names}
            return {"record": [type(value).__name__, items]}
        for tag, (kind, write, _) in SCALARS.items():
            if isinstance(value, kind):
                return {tag: write(value)}
        return str(value)  # A label of any other type is kept as it prints.


@dataclasses.dataclass
class Decoder:
    """Undoes :class:`Encoder`."""

    arrays: Mapping[str, np.ndarray]
    records: Mapping[str, type]
    table: Table | None = None

    def _index(self, form: str, parts: Any, name: Any) -> pd.Index:
        parts, name = self.decode(parts), self.decode(name)
        if form == "levels":
            return pd.MultiIndex.from_arrays(parts)
        if form == "range":
            parts = pd.RangeIndex(*parts)
        elif form == "categories":
            parts = pd.Categorical.from_codes(*parts)
        elif form == "zoned":
            parts = pd.DatetimeIndex(parts[0], tz="UTC").tz_convert(parts[1])
        return pd.Index(parts, name=name, tupleize_cols=False)

    def decode(self, value: Any) -> Any:
        """The object that a JSON value stands for."""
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
            case "tuple":
                return tuple(self.decode(content))
            case "mapping":
                return {key: self.decode(item) for key, item in content.items()}
            case "gaps":
                indices, indptr, shape = self.decode(content)
                gaps = sparse.csr_array(
                    (np.ones(len(indices), bool), indices, indptr), tuple(shape)
                )
                gaps.check_format()
                return gaps
            case "index":
                return self._index(*content)
            case "interval":
                return pd.Interval(*self.decode(content))
            case "table":
                return self.table
            case "record":
                return self.records[content[0]](**self.decode({"mapping": content[1]}))
        return SCALARS[tag][2](content)
