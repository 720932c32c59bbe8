"""Outliers, denoising and covariances, against dense algebra and against fresh rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from reference import conditional, curve, hide, low_rank
from scipy import sparse, stats

import pymc_geode as pmg
from pymc_geode.density import answers
from pymc_geode.density.pvalues import as_if_complete

QUICK = {"draws": 100, "chains": 2, "random_seed": 0, "progressbar": False}
RNG = np.random.default_rng(0)
NAMES = pd.Index(list("abcdefghijkl"), name="gene")
HEAVY = low_rank(2500, 12, [2, 1]) * RNG.lognormal(size=12) / RNG.gamma(3, 1 / 3, (2500, 1)) ** 0.5
HEAVY = pd.DataFrame(HEAVY, columns=NAMES)


@pytest.fixture(scope="module")
def fit():
    return pmg.fit_geode(HEAVY[:500], **QUICK)


@pytest.fixture(scope="module")
def mixture():
    return pmg.fit_multiscale(curve(500), **QUICK)


@given(seed=st.integers(0, 99), share=st.sampled_from([0, 0.3, 0.7]))
def test_z_is_the_error_of_a_dense_students_t(fit, seed, share):
    row, nu = hide(HEAVY.values[600 + seed], share, seed), fit.basis.noise.nu
    mean, shape = fit.basis.mean, fit.covariance().values * (1 - 2 / nu)
    expected = np.full(12, np.nan)
    for j in np.flatnonzero(~np.isnan(row)):
        rest = np.where(np.arange(12) == j, np.nan, row)
        seen, at = ~np.isnan(rest), np.isnan(rest)[:j].sum()
        centre, spread = conditional(rest, mean, shape)
        distance = (rest - mean)[seen] @ np.linalg.solve(shape[seen][:, seen], (rest - mean)[seen])
        variance = spread[at, at] * (nu + distance) / (nu + seen.sum() - 2)
        expected[j] = (row[j] - centre[at]) / np.sqrt(variance)
    assert np.isfinite(nu)
    np.testing.assert_allclose(fit.outliers(row)["z"][0], expected, atol=1e-6)


@given(st.integers(1, 30), st.sampled_from([3.0, 20.0, np.inf]), st.floats(1e-6, 0.99))
def test_a_row_with_gaps_keeps_its_tail_probability(entries, nu, tail):
    law = lambda k: stats.chi2(k) if np.isinf(nu) else stats.f(k, nu, scale=k)  # noqa: E731
    found = as_if_complete(law(entries).isf([tail]), np.array([entries]), 30, nu)
    assert law(30).sf(found) == pytest.approx(tail, rel=1e-5)


@pytest.mark.parametrize("pattern", ["none", "half", "most", "left"])
@pytest.mark.parametrize("model", ["fit", "mixture"])
def test_ordinary_rows_have_uniform_p_values(model, pattern, request):
    new = HEAVY.values[500:].copy() if model == "fit" else curve(2000, seed=1)
    new = hide(new, {"half": 0.5, "most": 0.7}.get(pattern, 0))
    new[:, : new.shape[1] // 2 * (pattern == "left")] = np.nan
    p_values = request.getfixturevalue(model).outliers(new)["p_value"].values
    empty = np.isnan(new).all(axis=1)
    assert (p_values[empty] == 1).all()
    assert 0.025 < (p_values[~empty] < 0.05).mean() < 0.085
    assert 0.14 < (p_values[~empty] < 0.2).mean() < 0.26


def test_the_mixture_sees_a_point_off_its_curve(mixture):
    centre, plain = np.zeros(8), pmg.fit_geode(curve(500), **QUICK)
    assert mixture.outliers(centre)["p_value"] < 0.01
    assert plain.outliers(centre)["p_value"] > 0.5
    new = curve(200, seed=1)
    assert mixture.outliers(new)["z"].std() == pytest.approx(1, abs=0.15)
    new[:, 3] += 0.4
    assert (abs(mixture.outliers(new)["z"]).argmax("feature") == 3).mean() > 0.95


@pytest.mark.parametrize("shape", [(300, 20), (40, 2000)])
def test_odd_training_rows_do_not_hide_each_other(shape):
    Y = low_rank(*shape, [2, 1], gaps=0.02)
    Y[:3] = 5 * RNG.normal(size=(3, shape[1]))
    Y[7, 5] = -9999
    fitted = pmg.fit_geode(Y, **QUICK)
    found = fitted.outliers()
    assert (found["p_value"][[0, 1, 2, 7]] < 1e-3).all()
    assert (found["p_value"][8:] > 1e-3).all()
    assert found["z"][7, 5] < -1000
    assert np.nanmax(np.delete(abs(found["z"][7]), 5)) < 5
    assert found["z"][8:].std() == pytest.approx(1, abs=0.05)
    assert fitted.outliers(Y.copy()).equals(found)


def test_labels_and_subsets(fit):
    new = HEAVY[500:520].mask(HEAVY > 4)
    rows, genes = [510, 503, 510], ["k", "b"]
    for method in (fit.outliers, fit.denoise):
        part = method(new.iloc[:, ::-1], rows=rows, columns=genes)
        xr.testing.assert_allclose(part, method(new).sel(row=rows, gene=genes))
    assert pickle.loads(pickle.dumps(fit)).outliers(new).identical(fit.outliers(new))


def test_large_sparse_results_are_computed_on_demand(monkeypatch):
    Y = np.maximum(low_rank(60, 200, [1]), 0)
    expected = pmg.fit_geode(Y, kinds="real", **QUICK)
    found = pmg.fit_geode(sparse.csr_array(Y), kinds="real", **QUICK)
    monkeypatch.setattr(answers, "COPY_BYTES", 0)
    z = found.outliers()["z"]
    assert not z.variable._in_memory
    np.testing.assert_allclose(z[5:9, 7], expected.outliers()["z"][5:9, 7], rtol=1e-5)
    np.testing.assert_allclose(found.denoise()[3], expected.denoise()[3], rtol=1e-5)


def test_denoising_fills_gaps_as_imputation_does_and_removes_noise(fit, mixture):
    new = hide(HEAVY.values[500:550], 0.3)
    gaps, filled = np.isnan(new), fit.impute(new)
    apart = abs(fit.denoise(new) - filled["mean"]).values[gaps] / filled["sd"].values[gaps]
    assert apart.max() < 0.05  # It pools the posterior draws, over which `impute` averages.
    error = mixture.denoise(curve(300, seed=1)) - curve(300, seed=1, noise=0)
    assert error.std() < 0.6 * 0.05


def test_covariates_are_allowed_for():
    x = RNG.normal(size=(300, 1))
    Y = low_rank(300, 10, [2]) + 20 * x
    fitted = pmg.fit_geode(Y[:200], covariates=x[:200], **QUICK)
    assert fitted.outliers(Y[200:], covariates=x[200:])["z"].std() == pytest.approx(1, abs=0.1)
    assert fitted.outliers(Y[200:], covariates=x[200:] + 1)["p_value"].max() < 0.01
    assert (fitted.denoise() - Y[:200]).std() == pytest.approx(0.95, abs=0.07)


def test_covariances_are_those_of_drawn_rows(mixture):
    latent = low_rank(600, 4, [1.5])
    mixed = np.c_[latent[:, 0] > 0, latent[:, 1] > 1, np.exp(latent[:, 2] / 4), latent[:, 3]]
    for fitted in (mixture, pmg.fit_geode(mixed, **QUICK)):
        drawn = np.cov(fitted.sample(40_000, random_seed=0).values.T)
        unit = np.sqrt(np.outer(drawn.diagonal(), drawn.diagonal()))
        np.testing.assert_allclose(fitted.covariance() / unit, drawn / unit, atol=0.04)


def test_a_covariance_is_labelled_and_bounded_in_size(fit, monkeypatch):
    found = fit.covariance(["c", "a"])
    assert found.sel(gene="a", gene_bis="c") == pytest.approx(fit.covariance()[0, 2])
    monkeypatch.setattr(answers, "MAX_COVARIANCE_COLUMNS", 5)
    with pytest.raises(ValueError, match="past the limit"):
        fit.covariance()
