"""Reads a file of format 1 into plain data. Each layout then migrates its own part."""

import json
from pathlib import Path

import xarray as xr

from pymc_geode.results.labels import labelled
from pymc_geode.storage.disk import InFile
from pymc_geode.storage.encoding import Decoder
from pymc_geode.storage.layout import Groups, Plain, check_shape
from pymc_geode.tables.alignment import is_numbering
from pymc_geode.tables.inputs import Table
from pymc_geode.tables.stored import Stored


def read(path: Path, eager_bytes: int) -> tuple[str, Table, tuple[str, str], Plain, Groups]:
    """The kind of fit, its table, the table's dimensions in the groups, its state and its groups."""
    options = {"cache": False, "decode_times": False, "decode_timedelta": False}
    with xr.open_datatree(path, engine="h5netcdf", **options) as tree:  # type: ignore[arg-type]
        groups = {name: node.to_dataset() for name, node in tree.children.items()}
        stored, data = groups.pop("fitted_state"), groups["observed_data"]["y"].variable
        manifest = json.loads(stored["manifest"].item())
        decoder = Decoder({str(name): v.values for name, v in stored.variables.items()})
        rows, columns, names, has_labels = decoder.decode(manifest["labels"])
        shape = len(rows), len(columns)
        check_shape(data.shape, shape, {}, "observed_data/y")
        large = data.nbytes > eager_bytes
        values = (
            Stored(InFile(path, "observed_data/y", shape, 1, None).opened())
            if large
            else data.values
        )
        table = Table(values, rows, columns, names, has_labels, not is_numbering(rows))
        decoder.tables = [table]
        dims = str(data.dims[0]), str(data.dims[1])
        groups["observed_data"] = groups["observed_data"].drop_vars("y")
        for name, group in groups.items():
            # The manifest has the table's labels, some of which netCDF cannot give back.
            group = xr.decode_cf(group.drop_vars(dims, errors="ignore"), decode_timedelta=False)
            groups[name] = labelled(
                group.load(), {**group.indexes, dims[0]: rows, dims[1]: columns}
            )
        return tree.attrs["pymc_geode_kind"], table, dims, decoder.decode(manifest["state"]), groups
