import copy
import errno
import os
import pickle
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import arviz as az
import h5py
import joblib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from reference import curve, hide, low_rank
from scipy import sparse

import pymc_geode as pmg
from pymc_geode.storage import file as storage

FRAME = pd.DataFrame(
    hide(curve(60, 4), 0.05), columns=pd.Index(["a$b$", "<b>", "c/d", "é"], name="in/out")
)
QUICK = {"draws": 20, "tune": 20, "chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
FITS = {
    "geode": lambda: pmg.fit_geode(FRAME, **QUICK),
    "multiscale": lambda: pmg.fit_multiscale(FRAME, **QUICK),
    "gp": lambda: pmg.fit_gp(pd.date_range("2020", periods=60), FRAME, period=7, **QUICK),
}


@pytest.fixture(scope="module")
def fits():
    return {kind: make() for kind, make in FITS.items()}


@pytest.fixture
def saved(fits, tmp_path):
    fits["geode"].save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def test_fits_survive_a_new_interpreter(fits, tmp_path):
    for kind, fit in fits.items():
        fit.save(tmp_path / f"{kind}.nc")
        joblib.dump(fit, tmp_path / f"{kind}.joblib")
    code = f"""import sys
sys.modules.update(sklearn=None, anndata=None, polars=None)  # These are optional.
import joblib, numpy, pymc_geode
for kind in {list(fits)}:
    both = pymc_geode.load(kind + ".nc"), joblib.load(kind + ".joblib", mmap_mode="r")
    numpy.save(kind, [fit.impute().to_dataarray() for fit in both])"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    for kind, fit in fits.items():
        for found in np.load(tmp_path / f"{kind}.npy"):
            np.testing.assert_allclose(found, fit.impute().to_dataarray(), rtol=1e-12)


@pytest.mark.parametrize("kind", FITS)
def test_loaded_copied_and_pickled_fits_are_the_same_fit(kind, fits, tmp_path):
    fit, path = fits[kind], tmp_path / "fit.nc"
    fit.save(path)
    loaded = pmg.load(path)
    for other in (loaded, copy.copy(fit), copy.deepcopy(fit), pickle.loads(pickle.dumps(loaded))):
        assert repr(other) == repr(fit)
        assert other.impute().identical(fit.impute())
        assert other.idata["posterior"].identical(fit.idata["posterior"])
    assert set(loaded.model.named_vars) == set(fit.model.named_vars)
    with az.from_netcdf(path) as plain:
        assert "<b>" in plain["observed_data"][fit.dims[1]]
        assert len(az.summary(plain, kind="stats")) > 3


def test_a_loaded_fit_simulates(saved):
    simulated = pmg.load(saved).with_posterior_predictive(2)["posterior_predictive"]["y"]
    assert list(simulated["feature"].values) == list(FRAME.columns)
    assert np.isfinite(simulated).all()


@pytest.mark.parametrize(
    "index",
    [
        pd.MultiIndex.from_product([["x", "y"], range(30)], names=["site", None]),
        pd.date_range("2020", periods=60, tz="dateutil/Europe/Berlin", name="when"),
        pd.DatetimeIndex(np.arange("1500", "1560", dtype="M8[Y]").astype("M8[s]")),
        pd.Index([f"nul\0{i}" for i in range(60)]),
        pd.Index([1, "two", None, 2.5] * 15),
    ],
)
def test_awkward_labels_are_saved(index, tmp_path):
    pmg.fit_geode(FRAME.set_axis(index), **QUICK).save(tmp_path / "fit.nc")
    loaded = pmg.load(tmp_path / "fit.nc")
    assert loaded.table.rows.equals(index)
    assert loaded.idata["observed_data"]["y"].shape == loaded.impute()["mean"].shape == (60, 4)


def test_what_the_caller_adds_to_idata_is_saved(fits, tmp_path):
    fit = copy.deepcopy(fits["geode"])
    notes = {"seen": ("k", [True, False]), "who": ("k", ["x", "y"]), "n": 3}
    coords = {"k": pd.period_range("2020", periods=2, freq="M"), "size": ("k", [1.5, 2])}
    fit.idata["notes"] = xr.Dataset(notes, coords, {"checked": True, "by": None})
    fit.save(tmp_path / "fit.nc")
    assert pmg.load(tmp_path / "fit.nc").idata["notes"].identical(fit.idata["notes"])


def test_sparse_data_stays_sparse(tmp_path):
    Y = sparse.random_array((40, 5000), density=0.01, rng=0)
    fit = pmg.fit_geode(Y, 1, **QUICK)
    fit.save(tmp_path / "fit.nc")
    loaded = pmg.load(tmp_path / "fit.nc")
    assert (tmp_path / "fit.nc").stat().st_size < 8 * 40 * 5000 / 2
    np.testing.assert_array_equal(loaded.idata["observed_data"]["y"], Y.toarray())
    assert loaded.logpdf().equals(fit.logpdf())


def test_an_interrupted_save_leaves_the_older_file(fits, saved, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    whole = saved.read_bytes()
    monkeypatch.setattr(storage, "_write_values", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fits["geode"].save(saved)
    assert saved.read_bytes() == whole
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.99])
def test_a_full_disk_raises(fits, saved, share):
    whole, limits = saved.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * len(whole)), limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            fits["geode"].save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved.read_bytes() == whole
    assert list(saved.parent.iterdir()) == [saved]


def test_other_files_are_told_apart(saved):
    (saved.parent / "cut.nc").write_bytes(saved.read_bytes()[:9000])
    xr.Dataset().to_netcdf(saved.parent / "other.nc", engine="h5netcdf")
    with h5py.File(saved, "a") as file:
        file.attrs["pymc_geode_format"] = 99
    for name, message in (("fit.nc", "newer"), ("cut.nc", "truncated"), ("other.nc", "not a fit")):
        with pytest.raises(ValueError, match=message):
            pmg.load(saved.parent / name)


def test_damage_anywhere_is_refused_or_harmless(fits, saved):
    whole, refused = saved.read_bytes(), 0
    for at in np.linspace(0, len(whole) - 256, 40).astype(int):
        saved.write_bytes(whole[:at] + b"\x01" * 256 + whole[at + 256 :])
        try:
            loaded = pmg.load(saved)
        except ValueError:
            refused += 1
        else:
            assert loaded.idata["posterior"].identical(fits["geode"].idata["posterior"])
            assert loaded.impute().identical(fits["geode"].impute())
    assert refused > 10


@pytest.fixture
def lazily(monkeypatch):
    monkeypatch.setattr(storage, "EAGER_BYTES", 0)
    monkeypatch.setattr(storage, "SPAN_ENTRIES", 70)


@pytest.mark.parametrize("shape", [(40, 6), (10, 47)])
def test_data_left_in_the_file_is_never_another_fits(shape, lazily, tmp_path):
    first, second = (pmg.fit_geode(low_rank(*shape, [3], s, 0.05), **QUICK) for s in (0, 1))
    path, other = tmp_path / "fit.nc", tmp_path / "other.nc"
    first.save(path)
    loaded = pmg.load(path)
    assert not isinstance(loaded.table.values, np.ndarray)
    by_path = pickle.dumps(loaded)
    assert pickle.loads(by_path).impute().identical(first.impute())
    second.save(path)
    for kept in (loaded, copy.deepcopy(loaded)):
        assert kept.impute().identical(first.impute())
    with pytest.raises(ValueError, match="overwritten"):
        pickle.loads(by_path).impute()

    loaded.save(other)
    loaded = pmg.load(other)
    assert loaded.impute().identical(first.impute())
    shutil.copyfile(path, other)
    with pytest.raises(ValueError, match="overwritten"):
        loaded.idata["observed_data"]["y"].load()


def test_format_1_data_can_stay_in_the_file(request):
    path = Path(__file__).parents[1] / "saved" / "geode-1.nc"
    expected = pmg.load(path).impute()
    request.getfixturevalue("lazily")
    assert pickle.loads(pickle.dumps(pmg.load(path))).impute().identical(expected)
