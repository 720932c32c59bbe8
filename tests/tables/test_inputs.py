import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from reference import hide, low_rank

import pymc_geode as pmg

WHOLE = np.round(4 * low_rank(40, 7, [3, 1]))
Y = hide(WHOLE, 0.05)
NAMES = ["a$b$", "<b>", "c/d", "e", "f", "g", "h"]
FITS = pytest.mark.parametrize("fit", [pmg.fit_geode, pmg.fit_multiscale])
QUICK = {"draws": 30, "tune": 20, "random_seed": 0}


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


FORMS = {
    "frame": pd.DataFrame,
    "nullable": lambda v: pd.DataFrame(v).astype("Int64"),
    "objects": lambda v: pd.DataFrame(v).astype(object),
    "xarray": xr.DataArray,
    "float32": lambda v: v.astype("float32"),
    "big-endian": lambda v: v.astype(">f8"),
    "masked integers": lambda v: np.ma.array(np.nan_to_num(v).astype(int), mask=np.isnan(v)),
    "read-only": read_only,
    "fortran": np.asfortranarray,
    "strided": lambda v: np.repeat(v, 2, axis=1)[:, ::2],
    "lists": np.ndarray.tolist,
    "dask": lambda v: da.from_array(v, (7, 3)),
    "xarray over dask": lambda v: xr.DataArray(da.from_array(v, (7, 3))),
    "zarr": lambda v: zarr.create_array({}, data=v, chunks=(7, 3)),
}


@FITS
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_answer(fit, form):
    data = FORMS[form](Y)
    expected, found = fit(Y, **QUICK), fit(data, **QUICK)
    np.testing.assert_allclose(found.impute()["upper"], expected.impute()["upper"], rtol=1e-6)
    np.testing.assert_allclose(found.logpdf(data), expected.logpdf(Y), rtol=1e-6)


@FITS
@given(st.sampled_from([1e-9, 0.3, 1e12]), st.sampled_from([0, 1e7]))
def test_units_and_offsets_carry_through(fit, unit, shift):
    moved = fit((Y + shift) * unit, **QUICK).impute()
    np.testing.assert_allclose(
        moved["upper"] / unit - shift, fit(Y, **QUICK).impute()["upper"], atol=1e-3
    )


@FITS
def test_columns_are_matched_by_label(fit):
    frame = pd.DataFrame(Y, columns=pd.Index(NAMES, name="gene"))
    fitted, shuffled = fit(frame, **QUICK), frame.iloc[:9, ::-1]
    assert fitted.impute(shuffled).equals(fitted.impute(frame[:9]).isel(gene=slice(None, None, -1)))
    assert fitted.logpdf(frame.iloc[3]).item() == pytest.approx(fitted.logpdf(frame)[3])
    with pytest.raises(ValueError, match="missing: 'e'; unknown: 'E'"):
        fitted.logpdf(frame.rename(columns={"e": "E"}))


@pytest.mark.parametrize(
    "fit", [pmg.fit_geode, pmg.fit_multiscale, lambda v: pmg.fit_gp(np.arange(len(v)), v)]
)
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            pd.DataFrame(np.where(np.arange(280).reshape(40, 7) == 24, np.inf, Y), columns=NAMES),
            "infinite.*row 3, column 'e'",
        ),
        (pd.DataFrame(Y).assign(tissue="lung"), "'tissue' is not numeric"),
        (pd.DataFrame(Y).assign(empty=np.nan), "'empty' is all NaN"),
        (np.ones((5, 4)), "Nothing varies"),
        (WHOLE[:2], "Too few rows"),
        (np.ones((4, 4, 4)), "two dimensions"),
    ],
)
def test_bad_data_is_named(fit, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(data)


@FITS
def test_an_empty_row_has_the_prior_predictive(fit):
    data = np.vstack([WHOLE, np.full(7, np.nan)])
    fitted = fit(data, **QUICK)
    assert fitted.logpdf()[-1] == fitted.logpdf(data)[-1] == 0
    np.testing.assert_allclose(fitted.impute()["mean"][-1], WHOLE.mean(axis=0), atol=1)
    np.testing.assert_allclose(fitted.impute()["sd"][-1], WHOLE.std(axis=0), rtol=0.4)
    assert np.isfinite(fitted.loo().elpd)


@FITS
@pytest.mark.parametrize(
    ("data", "max_dim", "dimension"),
    [
        (np.c_[low_rank(300, 12, [3, 2]), np.full((300, 5), 7.0)], None, 2),
        (np.repeat(low_rank(30, 200, [3]), 3, axis=0), None, 1),
        (low_rank(50, 2, []) @ low_rank(2, 40, [], 1), None, 2),
        (low_rank(5, 100, []), 50, 0),
    ],
)
def test_degenerate_data_is_sensible(fit, data, max_dim, dimension):
    fitted = fit(data, max_dim, draws=200, random_seed=0)
    assert np.isfinite(fitted.impute(hide(data, 0.2)).to_dataarray()).all()
    assert np.isfinite(fitted.logpdf()).all()
    root = np.median(fitted._flat("intrinsic_dim").reshape(800, -1)[:, 0])
    assert dimension <= root <= dimension + 2 * (fit is pmg.fit_multiscale)


def test_changing_the_callers_array_changes_nothing():
    data = Y.copy()
    fit = pmg.fit_geode(data, **QUICK)
    np.testing.assert_array_equal(data, Y)
    before = fit.impute()
    data[:] = 0
    assert fit.impute().equals(before)


def test_requests_past_the_limits_are_refused():
    with pytest.raises(MemoryError, match="GB"):
        pmg.fit_geode(Y, **QUICK).sample(10**12)
    with pytest.raises(ValueError, match="limit"):
        pmg.fit_geode(np.broadcast_to(1.0, (9000, 9000)), 5000)
    with pytest.raises(ValueError, match="limit"):
        pmg.fit_geode(np.broadcast_to(1.0, (9, 10**9)))
