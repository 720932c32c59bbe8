"""The saved file: ArviZ's groups in netCDF, and one more group for the fitted state."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import h5netcdf
import h5py
import numpy as np
import xarray as xr

from pymc_geode.results.labels import data_variable, labelled
from pymc_geode.storage import format_1
from pymc_geode.storage.disk import Draft, InFile, blocks, checksum, replacing
from pymc_geode.storage.encoding import Decoder, Encoder
from pymc_geode.storage.groups import read_group, verified, write_group
from pymc_geode.storage.layout import Groups, Plain, check_shape
from pymc_geode.tables.blocks import SPAN_ENTRIES, Values, long_axis
from pymc_geode.tables.frames import LIBRARIES
from pymc_geode.tables.inputs import Table
from pymc_geode.tables.stored import Stored, compressed

FORMAT = 2
STATE = "fitted_state"
OBSERVED = "observed_data"
EAGER_BYTES = 2**28  # Larger training data stays in the file until it is needed.


class Contents(NamedTuple):
    """All that a file holds, as plain data."""

    version: int
    kind: str
    table: Table
    dims: tuple[str, str]  # The table's dimensions in the groups.
    state: Plain
    groups: Groups


def _write_values(
    group: h5netcdf.Group, name: str, dims: tuple[str, str], values: Values, draft: Draft
) -> Plain:
    """Block by block, since the data may be larger than memory. Sparse data stays sparse."""
    if isinstance(values, Stored) and (matrix := values.matrix()) is not None:
        return {"sparse": matrix}
    for dim, size in zip(dims, values.shape):
        if dim not in group.dimensions:
            group.dimensions[dim] = size
    length, dtype = max(values.shape), np.result_type(values.dtype, np.float32)
    dtype = dtype if dtype.itemsize <= 8 else np.dtype(float)
    n_blocks = -(-length * min(values.shape) // SPAN_ENTRIES)
    step, found = -(-length // n_blocks), 0
    chunks = (values.shape[0], step) if long_axis(values) and n_blocks > 1 else None
    variable = group.create_variable(name, dims, dtype, chunks=chunks)
    for at in blocks(values.shape, step):
        variable[at] = block = np.asarray(values[at], dtype)
        found = checksum(block, found)
        draft.check()
    return {"variable": variable.name, "step": step, "checksum": found}


def _read_values(file: h5py.File, path: Path, plain: Plain, shape: tuple[int, int]) -> Values:
    if "sparse" in plain:
        check_shape(plain["sparse"].shape, shape, {}, "The table")
        return compressed(plain["sparse"])
    name = plain["variable"]
    check_shape(file[name].shape, shape, {}, name)
    if file[name].nbytes > EAGER_BYTES:
        return Stored(InFile(path, name, shape, plain["step"], plain["checksum"]).opened())
    values, found = file[name][()], 0
    for at in blocks(shape, plain["step"]):
        found = checksum(values[at], found)
    if found != plain["checksum"]:
        raise ValueError(f"{name} fails its checksum.")
    return values


def _table_labels(table: Table) -> dict[str, Plain]:
    types = None
    if table.dtypes is not None:
        # Unordered categories compare equal whatever their order, so each is kept apart.
        keys = [i if i in table.categories else (dtype,) for i, dtype in enumerate(table.dtypes)]
        seen: dict[object, int] = {}
        codes = np.array([seen.setdefault(key, len(seen)) for key in keys], np.int32)
        types = {
            "codes": codes,
            "types": list(table.dtypes[np.unique(codes, return_index=True)[1]]),
        }
    return {
        "rows": table.rows,
        "columns": table.columns,
        "dims": table.dims,
        "rows_labelled": table.indexed,
        "columns_labelled": table.labelled,
        "column_types": types,
        "library": table.library,
    }


def _read_table(file: h5py.File, path: Path, plain: Plain) -> Table:
    rows, columns, types = plain["rows"], plain["columns"], plain["column_types"]
    return Table(
        values=_read_values(file, path, plain["values"], (len(rows), len(columns))),
        rows=rows,
        columns=columns,
        dims=plain["dims"],
        labelled=plain["columns_labelled"],
        indexed=plain["rows_labelled"],
        dtypes=types and np.fromiter(types["types"], object)[types["codes"]],
        library=LIBRARIES[LIBRARIES.index(plain["library"])],
    )


def _write_array(group: h5netcdf.Group, name: str, values: np.ndarray) -> None:
    if len(values):  # netCDF takes a length of zero to mean unlimited.
        group.dimensions[f"{name}.item"] = len(values)
        group.create_variable(name, (f"{name}.item",), data=values)


def _write(file: h5netcdf.File, draft: Draft, contents: Contents) -> None:
    table, dims, encoder = contents.table, contents.dims, Encoder(contents.table)
    labels, groups = dict(zip(dims, (table.rows, table.columns))), dict(contents.groups)
    groups[OBSERVED] = _with_data(groups.get(OBSERVED, xr.Dataset()), table, dims).drop_vars("y")
    described = [[name, write_group(file, name, group, labels)] for name, group in groups.items()]
    manifest: Plain = {
        "kind": contents.kind,
        "dims": dims,
        "groups": encoder.encode(described, "groups"),
        "state": encoder.encode(contents.state, "state"),
        "tables": [],
    }
    state = file.create_group(STATE)
    for i, each in enumerate(encoder.tables):
        place = (
            (state, f"table_{i}", (f"table_{i}.row", f"table_{i}.column"))
            if i
            else (file[OBSERVED], "y", dims)
        )
        plain = _table_labels(each) | {"values": _write_values(*place, each.values, draft)}
        manifest["tables"].append(encoder.encode(plain, "tables"))
    manifest["arrays"] = {}
    for name, values in encoder.arrays.items():
        _write_array(state, name, values)
        manifest["arrays"][name] = [len(values), checksum(values)]
        draft.check()
    text = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    _write_array(state, "manifest", text)
    file.attrs.update(
        pymc_geode_format=FORMAT, pymc_geode_kind=contents.kind, pymc_geode_checksum=checksum(text)
    )


def write(path: str | PathLike[str], contents: Contents) -> None:
    """Write a whole file, or raise and leave any older one as it was."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {target}: its folder does not exist.")
    with replacing(target) as draft, h5netcdf.File(draft, "w") as file:
        _write(file, draft, contents)


def _read(file: h5py.File, path: Path) -> Contents:
    name = f"{STATE}/manifest"
    text = verified(file, name, file[name].shape, file.attrs["pymc_geode_checksum"])
    manifest = json.loads(text.tobytes())
    arrays = {
        name: verified(file, f"{STATE}/{name}", [length], expected) if length else np.empty(0, int)
        for name, (length, expected) in manifest["arrays"].items()
    }
    decoder = Decoder(arrays)
    decoder.tables = [
        _read_table(file, path, plain) for plain in decoder.decode(manifest["tables"])
    ]
    table, dims = decoder.tables[0], tuple(manifest["dims"])
    labels = dict(zip(dims, (table.rows, table.columns)))
    groups = {
        k: read_group(file, k, plain, labels) for k, plain in decoder.decode(manifest["groups"])
    }
    state = decoder.decode(manifest["state"])
    return Contents(FORMAT, manifest["kind"], table, dims, state, groups)


def _with_data(observed: xr.Dataset, table: Table, dims: tuple[str, str]) -> xr.Dataset:
    """The group of observations, with the table as its variable ``y``."""
    data = xr.DataArray(data_variable(table))
    data = labelled(
        data.rename(dict(zip(data.dims, dims))), dict(zip(dims, (table.rows, table.columns)))
    )
    others = observed.drop_vars("y", errors="ignore").drop_dims(dims, errors="ignore")
    return others.assign(y=data)


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn whatever a damaged file makes go wrong into one plain error."""
    try:
        yield
    except PermissionError:
        raise
    except (AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a saved fit: {error}") from error


def read(path: Path) -> Contents:
    """The contents of a file of any format up to ours, their checksums verified."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    with reporting_damage(path), h5py.File(path) as file:
        version = int(np.asarray(file.attrs.get("pymc_geode_format", 0)).item())
        found = _read(file, path) if version == FORMAT else None
    if version == 1:
        with reporting_damage(path):
            found = Contents(1, *format_1.read(path, EAGER_BYTES))
    if version > FORMAT:
        raise ValueError(
            f"{path} has format version {version}, newer than the {FORMAT} that this release "
            "reads. Upgrade pymc-geode."
        )
    if found is None:
        raise ValueError(f"{path} is netCDF, but not a fit saved by pymc-geode.")
    found.groups[OBSERVED] = _with_data(found.groups[OBSERVED], found.table, found.dims)
    return found
