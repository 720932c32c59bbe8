import pickle

import anndata
import dask.array as da
import h5py
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from pymc_geode.tables.inputs import as_new_rows, as_table

WHOLE = np.random.default_rng(0).poisson(1.0, (12, 9))
GAPS = np.random.default_rng(1).random(WHOLE.shape) < 0.1
Y = np.where(GAPS, np.nan, WHOLE)
MASKED = np.ma.array(np.where(GAPS, -999, WHOLE), mask=GAPS)
FRAME = pd.DataFrame(Y, list("ABCDEFGHIJKL"), list("abcdefghi"))


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    cells = anndata.AnnData(sparse.csr_matrix(Y), FRAME[[]], FRAME.T[[]])
    cells.write_h5ad(folder / "cells.h5ad")
    with netCDF4.Dataset(folder / "a.nc", "w") as nc, h5py.File(folder / "a.h5", "w") as h5:
        dims = [nc.createDimension(name, n) for name, n in zip("rc", Y.shape)]
        nc.createVariable("y", "i2", dims, fill_value=-999)[:] = MASKED
        yield {
            "netCDF4": nc["y"],
            "h5py": h5.create_dataset("y", data=Y),
            "zarr": zarr.create_array({}, data=Y, chunks=(5, 4)),
            "masked dask": da.from_array(MASKED, 5),
            "masked dask in xarray": xr.DataArray(da.from_array(MASKED, 5)),
            "masked rows": list(MASKED),
            "csr": sparse.csr_matrix(Y),
            "coo": sparse.coo_array(Y),
            "sparse frame": FRAME.astype(pd.SparseDtype(float, 0)),
            "AnnData": cells,
            "AnnData view": cells[:, :],
            "backed AnnData": anndata.read_h5ad(folder / "cells.h5ad", backed="r"),
            "polars": pl.from_pandas(FRAME.astype("Int64")),
            "lazy polars": pl.from_pandas(FRAME).lazy(),
            "arrow": pa.Table.from_pandas(FRAME.astype("Int64"), preserve_index=False),
        }


def test_every_form_holds_the_same_numbers_and_gaps(forms):
    expected = as_table(Y).scan
    for name, data in forms.items():
        table = as_table(data)
        for found in (table, pickle.loads(pickle.dumps(table))):
            np.testing.assert_array_equal(np.asarray(found.values), Y, name)
        np.testing.assert_array_equal(table.scan.hashes, expected.hashes, name)
        np.testing.assert_array_equal(table.scan.gaps.toarray(), GAPS, name)


@given(st.lists(st.integers(0, 11), min_size=1), st.permutations(range(9)), st.slices(9))
def test_any_part_of_a_store_can_be_read(forms, rows, order, span):
    for name in ("netCDF4", "h5py", "zarr", "csr"):
        values, expected = as_table(forms[name]).values.with_columns(np.array(order)), Y[:, order]
        np.testing.assert_array_equal(values[np.array(rows), span], expected[rows][:, span])
        np.testing.assert_array_equal(values[:, 3], expected[:, 3])


def test_labels_are_kept_and_matched(forms):
    assert as_table(forms["AnnData"]).rows.equals(FRAME.index)
    for name in ("AnnData", "polars", "arrow"):
        matched = as_new_rows(forms[name], as_table(FRAME.iloc[:, ::-1]))[1]
        np.testing.assert_array_equal(np.asarray(matched.values), Y[:, ::-1])


class Endless:
    shape = (5, 5)

    def __len__(self):
        return 5

    def __getitem__(self, key):
        raise AssertionError("It was iterated.")


@pytest.mark.parametrize(
    "data", [Endless(), [Endless()], iter(Y), {"a": [1.0]}, xr.Dataset({"a": ("x", [1.0])})]
)
def test_an_unknown_object_is_refused_untouched(data):
    with pytest.raises(TypeError, match="Cannot read the data"):
        as_table(data)
