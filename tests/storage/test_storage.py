import subprocess
import sys
from pathlib import Path

import arviz as az
import h5netcdf
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from reference import curve, hide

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
SAVED = Path(__file__).parents[1] / "saved"


def answers(fit):
    return (fit.predict() if fit.kind == "gp" else fit.impute()).to_dataarray().values


@pytest.mark.parametrize("kind", FITS)
def test_a_fit_survives_a_new_interpreter_and_works_with_arviz(kind, tmp_path):
    fit, path = FITS[kind](), tmp_path / "fit.nc"
    fit.save(path)
    call = "predict" if kind == "gp" else "impute"
    code = f"import numpy, pymc_geode; numpy.save('out', pymc_geode.load('fit.nc').{call}().to_dataarray())"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), answers(fit), rtol=1e-12)
    loaded = pmg.load(path)
    assert repr(loaded) == repr(fit)
    assert loaded.impute().identical(fit.impute())
    assert loaded.idata["posterior"].to_dataset().equals(fit.idata["posterior"].to_dataset())
    assert "<b>" in az.from_netcdf(path)["observed_data"][fit.dims[1]]
    assert len(az.summary(loaded.idata)) > 3
    for idata, group in (
        (loaded.with_prior_predictive(4), "prior"),
        (loaded.with_posterior_predictive(4), "posterior"),
    ):
        simulated = idata[f"{group}_predictive"]["y"]
        assert list(simulated[fit.dims[1]].values) == list(FRAME.columns)
        assert np.isfinite(simulated).all()


@pytest.mark.parametrize("kind", FITS)
def test_files_of_format_1_still_open(kind):
    np.testing.assert_allclose(
        answers(pmg.load(SAVED / f"{kind}-1.nc")), np.load(SAVED / "answers-1.npz")[kind], rtol=1e-6
    )


@pytest.mark.parametrize(
    "index",
    [
        pd.MultiIndex.from_product([["x", "y"], range(30)], names=["site", None]),
        pd.date_range("2020", periods=60, tz="Europe/Paris", name="when"),
        pd.period_range("2020-01", periods=60, freq="M"),
        pd.CategoricalIndex(["u", "v"] * 30),
        pd.Index([1, "two", None, 2.5] * 15),
    ],
)
def test_any_labels_come_back(index, tmp_path):
    pmg.fit_geode(FRAME.set_axis(index), **QUICK).save(tmp_path / "fit.nc")
    loaded = pmg.load(tmp_path / "fit.nc")
    assert loaded.table.rows.equals(index)
    assert loaded.impute()["mean"].shape == (60, 4)


def test_bad_files_and_failed_saves(tmp_path, monkeypatch):
    fit, path = FITS["geode"](), tmp_path / "fit.nc"
    fit.save(path)
    whole = path.read_bytes()

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(storage, "_write_data", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit.save(path)
    assert path.read_bytes() == whole
    assert list(tmp_path.iterdir()) == [path]

    with h5netcdf.File(path, "a") as file:
        file.attrs["pymc_geode_format"] = 99
    (tmp_path / "cut.nc").write_bytes(whole[: len(whole) // 2])
    xr.Dataset().to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
    for name, message in (("fit.nc", "newer"), ("cut.nc", "truncated"), ("other.nc", "not a fit")):
        with pytest.raises(ValueError, match=message):
            pmg.load(tmp_path / name)


def test_large_data_stays_in_the_file(tmp_path, monkeypatch):
    fit = FITS["geode"]()
    fit.save(tmp_path / "fit.nc")
    monkeypatch.setattr(storage, "EAGER_BYTES", 0)
    loaded = pmg.load(tmp_path / "fit.nc")
    assert not isinstance(loaded.table.values, np.ndarray)
    loaded.save(tmp_path / "fit.nc")
    assert loaded.impute().identical(fit.impute())
