import warnings

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from reference import centres, conditional, gp_covariance, kernel, normal_logpdf
from scipy import stats

import pymc_geode as pmg

X, NEW = np.array([3.0, 0, 1, 1, 7, 5.5, 9, 8]), np.array([11.0, 2.0, 6.0])
Y = np.random.default_rng(0).normal(size=(8, 3))
GAPPY = np.where(np.isin(np.arange(24), [4, 7, 12]).reshape(8, 3), np.nan, Y)
LOADINGS, SCALE = np.array([[1.0], [-2], [0.5]]), np.array([1.0, 2, 3])


def build(data, own="Matern32", z=lambda: X > 4):
    with pm.Model(coords={"t": X, "shop": list("abc")}) as model:
        sd, slope = pm.HalfNormal("sd"), pm.Normal("slope")
        local, shared = getattr(pm.gp.cov, own)(1, 4 * sd), pm.gp.cov.Matern52(1, 3.0)
        pmg.MultiOutputGP(
            "f", X, z(), pm.gp.cov.ExpQuad(1, 5.0), local, sd, mu=lambda x: slope * x[:, 0],
            cov_shared=shared, loadings=LOADINGS, scale=SCALE, observed=data, dims=("t", "shop"),
        )  # fmt: skip
    return model


def at_one_point(draws=1, **more):
    values = {"sd": 0.5, "slope": 0.2} | more
    return az.from_dict({"posterior": {k: np.array([[v] * draws]) for k, v in values.items()}})


def dense(own="Matern32"):
    """The mean and covariance of the fitted and new entries together."""
    x = np.r_[X, NEW]
    level = kernel("ExpQuad", 1, 5.0, centres(X, X > 4))
    local, units = kernel(own, 1, 2.0, x) + 0.25 * np.eye(11), np.tile(SCALE, 11)
    cov = gp_covariance(x > 4, level, local, kernel("Matern52", 1, 3.0, x), LOADINGS)
    return np.repeat(0.2 * x, 3), cov * np.outer(units, units)


def assert_normal(draws, mean, cov):
    white = np.linalg.solve(np.linalg.cholesky(cov), (draws.reshape(len(draws), -1) - mean).T)
    np.testing.assert_allclose(
        white @ white.T / len(draws), np.eye(len(mean)), atol=5.5 / len(draws) ** 0.5
    )


@pytest.mark.parametrize("own", ["Matern32", "Cosine"])
def test_predictions_densities_and_paths_are_the_dense_gaussians(own):
    fit = pmg.as_fit(at_one_point(), build(Y, own))
    mean, cov = conditional(np.r_[Y.ravel(), np.full(9, np.nan)], *dense(own))
    found = fit.predict(NEW)
    np.testing.assert_allclose(found["mean"].values.ravel(), mean, rtol=1e-5)
    np.testing.assert_allclose(found["sd"].values.ravel() ** 2, cov.diagonal(), rtol=1e-5)
    rows = pd.DataFrame(GAPPY[:3], columns=list("abc"))
    expected = [
        normal_logpdf(row, mean[at], cov[at, at])
        for row, at in zip(rows.values, (slice(0, 3), slice(3, 6), slice(6, 9)))
    ]
    np.testing.assert_allclose(fit.logpdf(NEW, rows[list("cab")]), expected, rtol=1e-5)
    assert_normal(fit.sample(600, NEW, random_seed=0).values, mean, cov)


def test_integrated_gaps_are_filled_and_reach_the_conditional():
    with build(GAPPY) as model:
        fit = pmg.as_fit(at_one_point())
        pmg.MultiOutputGP.conditional("ahead", model["f"], NEW, pred_noise=True)
        found = pm.sample_posterior_predictive(
            at_one_point(300), var_names=["ahead"], random_seed=0, progressbar=False,
            compile_kwargs={"mode": "FAST_COMPILE"},
        )  # fmt: skip
    mean, cov = conditional(np.r_[GAPPY.ravel(), np.full(9, np.nan)], *dense())
    assert_normal(found["posterior_predictive"]["ahead"].values[0], mean[3:], cov[3:, 3:])
    fills = fit.sample_imputations(300, random_seed=0).values[:, np.isnan(GAPPY)]
    assert_normal(fills, mean[:3], cov[:3, :3])


def test_leave_one_out_is_exact_and_is_what_arviz_computes():
    mean, cov = dense()
    deleted = [
        conditional(np.where(np.arange(24) == i, np.nan, Y.ravel()), mean[:24], cov[:24, :24])
        for i in range(24)
    ]
    expected = [stats.norm.logpdf(y, m[0], v[0, 0] ** 0.5) for y, (m, v) in zip(Y.ravel(), deleted)]
    found = pmg.as_fit(at_one_point(), build(Y)).with_log_likelihood()
    np.testing.assert_allclose(found["log_likelihood"]["y"].values.ravel(), expected, rtol=1e-5)

    idata = at_one_point(80)
    idata["posterior"]["sd"] += xr.DataArray(np.random.default_rng(0).random(80) / 5, dims="draw")
    fit = pmg.as_fit(idata, build(GAPPY))
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = fit.loo(), az.loo(fit.with_log_likelihood(), pointwise=True)
        assert ours.elpd == pytest.approx(theirs.elpd, rel=0.05)
        pit = az.loo_pit(fit.with_log_likelihood())["y"]
    assert ours.n_data_points == pit.size == 21
    assert ((pit >= 0) & (pit <= 1)).all()


def test_paths_allow_for_new_pieces_as_predictions_do():
    z = np.searchsorted([2, 6], X)
    fit = pmg.as_fit(at_one_point(z=z), build(Y, z=lambda: pmg.Partition("z", X)))
    new = [-3.0, 2.5, 10]
    paths, found = fit.sample(800, new, random_seed=0), fit.predict(new)
    np.testing.assert_allclose(paths.std("draw"), found["sd"], rtol=0.15)
    np.testing.assert_allclose((paths.mean("draw") - found["mean"]) / found["sd"], 0, atol=0.2)
    assert list(fit.changes()["at"].values) == [3, 7]


def test_a_copied_model_uses_its_own_values_and_a_fit_of_code_is_not_saved(tmp_path):
    fixed = pmg.as_fit(at_one_point(sd=9.0), pm.do(build(Y), {"sd": 0.5}))
    xr.testing.assert_allclose(
        fixed.predict(NEW), pmg.as_fit(at_one_point(), build(Y)).predict(NEW)
    )
    with pytest.raises(TypeError, match="by hand"):
        fixed.save(tmp_path / "fit.nc")
