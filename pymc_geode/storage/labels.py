"""Single labels, time zones and column types as JSON values, and back."""

import datetime
import decimal
import re
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


def zone_name(zone: datetime.tzinfo) -> str:
    """Its name in the IANA database or its fixed offset, whichever library made it."""
    if str(zone).startswith("tzfile("):  # pandas tells dateutil's zones from the others.
        return str(zone)
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    offset = zone.utcoffset(None)
    return str(zone if offset is None else datetime.timezone(offset))


def named_zone(name: str) -> datetime.tzinfo:
    """The zone, or UTC if this machine doesn't know it. The instants are the same in either."""
    if found := re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?([\w+-][\w/+-]*)'\)", name):
        name = f"dateutil/{found[1]}"
    elif not re.fullmatch(r"(?!dateutil/)[\w/:+-]+", name):  # pandas would open any path.
        return datetime.UTC
    try:
        return pd.DatetimeTZDtype(tz=name).tz
    except (KeyError, TypeError, ValueError):
        return datetime.UTC


def _write_instant(value: datetime.datetime) -> list[int | str | None]:
    stamp = pd.Timestamp(value)
    return [int(stamp.asm8.view("i8")), stamp.unit, stamp.tz and zone_name(stamp.tz)]


def _read_instant(parts: list[Any]) -> pd.Timestamp:
    count, unit, zone = parts
    stamp = pd.Timestamp(np.datetime64(count, unit))
    return stamp if zone is None else stamp.tz_localize("UTC").tz_convert(named_zone(zone))


class Scalar(NamedTuple):
    """How labels of one type are written and read."""

    kind: type
    write: Callable[[Any], object]
    read: Callable[[Any], object]


# Most specific type first.
SCALARS = {
    "NA": Scalar(type(pd.NA), lambda _: None, lambda _: pd.NA),
    "NaT": Scalar(type(pd.NaT), lambda _: None, lambda _: pd.NaT),
    "instant": Scalar(datetime.datetime, _write_instant, _read_instant),
    "timestamp": Scalar(datetime.datetime, str, pd.Timestamp),  # Only format 1 has these.
    "date": Scalar(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": Scalar(datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "duration": Scalar(datetime.timedelta, lambda v: pd.Timedelta(v).isoformat(), pd.Timedelta),
    "period": Scalar(
        pd.Period, lambda v: [v.ordinal, v.freqstr], lambda v: pd.Period(ordinal=v[0], freq=v[1])
    ),
    "zone": Scalar(datetime.tzinfo, zone_name, named_zone),
    "bytes": Scalar(bytes, bytes.hex, bytes.fromhex),
    "decimal": Scalar(decimal.Decimal, str, decimal.Decimal),
    "complex": Scalar(complex, str, complex),
    "uuid": Scalar(uuid.UUID, str, uuid.UUID),
}


def named_dtype(name: str) -> np.dtype | pd.api.extensions.ExtensionDtype:
    """A NumPy or pandas type by its name, or ``object`` if it needs a library that is absent."""
    try:
        return pd.api.types.pandas_dtype(name)
    except (ImportError, NotImplementedError, TypeError):
        return np.dtype(object)


def storable(index: pd.Index) -> bool:
    """Whether netCDF has a type for these labels. All labels are in the manifest too."""
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufM":
        return True
    text = index.inferred_type == "string" and not index.hasnans
    return text and not re.search("[\0\ud800-\udfff]", "".join(index.tolist()))
