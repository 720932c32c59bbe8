"""The saved file: ArviZ's groups in netCDF, and one more group for the fitted state."""

import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np
import pandas as pd
import xarray as xr

from pymc_geode.results.labels import data_variable, labelled
from pymc_geode.storage.encoding import Decoder, Encoder
from pymc_geode.tables.blocks import SPAN_ENTRIES, long_axis, spans
from pymc_geode.tables.inputs import Table

FORMAT = 1
STATE = "fitted_state"
EAGER_BYTES = 2**28  # Larger training data stays in the file until it is needed.


def storable(index: pd.Index) -> bool:
    """Whether netCDF has a type for these labels. All labels are in the manifest too."""
    numeric = isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufM"
    return numeric or (index.inferred_type == "string" and not index.hasnans)


def _portable(dataset: xr.Dataset) -> xr.Dataset:
    awkward = [name for name, index in dataset.indexes.items() if not storable(index)]
    dataset = dataset.drop_vars(awkward).drop_encoding()
    texts = {name: index for name, index in dataset.indexes.items() if index.dtype.kind == "O"}
    return dataset.assign_coords({name: np.array(index, object) for name, index in texts.items()})


def _write_data(path: Path, dims: tuple[Any, ...], table: Table) -> None:
    """Block by block, since the data may be larger than memory."""
    axis = long_axis(table.values)
    dtype = np.result_type(table.values.dtype, np.float32)
    with h5netcdf.File(path, "a") as file:
        group = file["observed_data"]
        for dim, size in zip(dims, table.shape):
            if dim not in group.dimensions:
                group.dimensions[dim] = size
        variable = group.create_variable("y", dims, dtype)
        for span in spans(table.shape[axis], 2 * SPAN_ENTRIES // table.shape[1 - axis] + 1):
            at = (slice(None), span) if axis else span
            variable[at] = np.asarray(table.values[at], dtype)


def write(path: Any, kind: str, idata: xr.DataTree, table: Table, state: Any) -> None:
    """Write beside the target, and move the file into place once it is whole."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {target}: its folder does not exist.")
    encoder = Encoder()
    labels = [table.rows, table.columns, table.dims, table.labelled]
    manifest = {"labels": encoder.encode(labels, "labels"), "state": encoder.encode(state, "state")}
    variables: dict[str, Any] = {k: (f"{k}.item", v) for k, v in encoder.arrays.items()}
    variables["manifest"] = ((), json.dumps(manifest))
    groups = {name: _portable(node.to_dataset()) for name, node in idata.children.items()}
    dims = groups["observed_data"]["y"].dims
    groups["observed_data"] = groups["observed_data"].drop_vars("y")
    groups[STATE] = xr.Dataset(variables)
    groups["/"] = xr.Dataset(attrs={"pymc_geode_format": FORMAT, "pymc_geode_kind": kind})
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as folder:
        draft = Path(folder) / "fit.nc"
        xr.DataTree.from_dict(groups).to_netcdf(draft, engine="h5netcdf")
        _write_data(draft, dims, table)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(draft, target)


def read(path: Any, records: Iterable[type]) -> tuple[str, xr.DataTree, Any]:
    """The kind of fit, its draws and its state, built from no classes but ``records``."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    try:
        tree = xr.open_datatree(path, engine="h5netcdf", cache=False, decode_timedelta=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a saved fit: {error}") from error
    with tree:
        found = tree.attrs.get("pymc_geode_format")
        if found is None:
            raise ValueError(f"{path} is netCDF, but not a fit saved by pymc-geode.")
        if found != FORMAT:
            raise ValueError(
                f"{path} has format version {found}, newer than the {FORMAT} that this release "
                "reads. Upgrade pymc-geode."
            )
        try:
            return tree.attrs["pymc_geode_kind"], *_contents(tree, records)
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error


def _contents(tree: xr.DataTree, records: Iterable[type]) -> tuple[xr.DataTree, Any]:
    groups = {name: node.to_dataset() for name, node in tree.children.items()}
    stored, data = groups.pop(STATE), groups["observed_data"]["y"].variable
    manifest = json.loads(stored["manifest"].item())
    arrays = {str(name): variable.values for name, variable in stored.variables.items()}
    decoder = Decoder(arrays, {record.__name__: record for record in records})
    values = data.values if data.nbytes <= EAGER_BYTES else data
    table = decoder.table = Table(values, *decoder.decode(manifest["labels"]))
    observed = xr.DataArray(data_variable(table))
    groups["observed_data"] = groups["observed_data"].drop_vars("y")
    groups = {name: group.load() for name, group in groups.items()}
    groups["observed_data"]["y"] = observed.rename(dict(zip(observed.dims, data.dims))).variable
    labels = dict(zip(data.dims, (table.rows, table.columns)))
    for name, group in groups.items():
        groups[name] = labelled(group, {**group.indexes, **labels})
    return xr.DataTree.from_dict(groups), decoder.decode(manifest["state"])
