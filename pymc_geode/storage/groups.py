"""ArviZ's groups: netCDF for any reader, with their labels and checksums in the manifest."""

from numbers import Real

import h5netcdf
import h5py
import numpy as np
import pandas as pd
import xarray as xr

from pymc_geode.results.labels import labelled
from pymc_geode.storage.disk import checksum
from pymc_geode.storage.labels import storable
from pymc_geode.storage.layout import Plain, check_shape


def verified(file: h5py.File, name: str, shape: list[int], expected: int) -> np.ndarray:
    """An array from the file, if it is as it was written."""
    check_shape(file[name].shape, shape, {}, name)
    values = np.asarray(file[name][()])
    if checksum(values) != expected:
        raise ValueError(f"{name} fails its checksum.")
    return values


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and name != "" and "/" not in name


def _netcdf_attrs(attrs: dict[Plain, Plain]) -> dict[str, Plain]:
    def fits(value: Plain) -> bool:
        items = value if isinstance(value, list) and value else [value]
        return all(map(_is_name, items)) or (
            isinstance(value, Real) and np.array(value).dtype.kind in "if"
        )

    return {k: v for k, v in attrs.items() if _is_name(k) and k[0] != "_" and fits(v)}


def write_group(
    file: h5netcdf.File, path: str, group: xr.Dataset, table: dict[str, pd.Index]
) -> Plain:
    """Write what netCDF can hold, and return the rest as plain data.

    ``table`` has the labels that are stored already, which every group with their dimension shares.
    """
    indexes = {dim: group.indexes[dim] for dim in group.dims if dim in group.indexes}
    view = xr.Dataset(attrs=_netcdf_attrs(group.attrs))
    for dim, index in indexes.items():
        if _is_name(dim) and storable(index):
            view.coords[dim] = dim, np.array(index, object if index.dtype.kind in "OU" else None)
    variables = []
    for name, variable in group.variables.items():
        if name in group.indexes:
            continue
        values, entry = (
            variable.values,
            {"name": name, "dims": variable.dims, "attrs": variable.attrs},
        )
        netcdf = values.dtype.kind in "biuf" and values.dtype != np.float16
        if netcdf and all(map(_is_name, (name, *variable.dims))) and name not in group.dims:
            view[name] = variable.dims, values
            entry |= {
                "shape": list(values.shape),
                "dtype": values.dtype,
                "checksum": checksum(values),
            }
        else:
            entry["values"] = values
        variables.append(entry | {"coordinate": name in group.coords})
    view.dump_to_store(xr.backends.H5NetCDFStore(file, path, mode="w"))
    shared = {dim for dim, index in indexes.items() if dim in table and index.equals(table[dim])}
    labels = [[dim, None if dim in shared else index] for dim, index in indexes.items()]
    return {"labels": labels, "variables": variables, "attrs": group.attrs}


def read_group(file: h5py.File, path: str, plain: Plain, table: dict[str, pd.Index]) -> xr.Dataset:
    """Undoes :func:`write_group`."""
    group = xr.Dataset(attrs=plain["attrs"])
    for entry in plain["variables"]:
        values = entry.get("values")
        if values is None:
            values = verified(file, f"{path}/{entry['name']}", entry["shape"], entry["checksum"])
            values = values.astype(entry["dtype"], copy=False)
        variable = xr.Variable(entry["dims"], values, entry["attrs"])
        (group.coords if entry["coordinate"] else group)[entry["name"]] = variable
    for dim, index in plain["labels"]:
        index = table[dim] if index is None else index
        group = group.assign_coords(
            labelled(xr.DataArray(np.empty(len(index), bool), dims=[dim]), {dim: index}).coords
        )
    return group
