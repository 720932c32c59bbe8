import numpy as np
import pandas as pd
import pytest
from reference import centres, conditional, coverage, gp_covariance, kernel
from scipy import stats

import pymc_geode as pmg

QUICK = {"draws": 150, "tune": 100, "chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
QUICK |= {"draws": 100, "tune": 60, "local_kernel": "matern32"}
X, NOISE = np.arange(80.0), np.random.default_rng(0).standard_normal((80, 6))


def dense_covariance(fit, x, z):
    """Under the fit's only draw, from its named hyperparameters."""
    h, design = {k: v.values[0, 0] for k, v in fit.idata["posterior"].data_vars.items()}, fit.design
    local, shared, level = (
        name and name.replace("matern", "Matern").replace("expquad", "ExpQuad")
        for name in design.kernels
    )
    eye, middle = np.eye(len(x)), centres(x[: len(design.x)], z[: len(design.x)])
    between = kernel(level, 1, h["level_length"], middle) if level else np.eye(len(middle))
    own = (
        kernel(local, h["local_amplitude"][0], h["local_length"][0], x)
        + (h["sigma"][0] ** 2 + 1e-8) * eye
    )
    smooth, white = design.loading_sd[:, 0] ** 2
    common = (
        smooth * kernel(shared, h["shared_amplitude"][0], h["shared_length"][0], x)
        + white * h["shared_noise"][0] ** 2 * eye
    )
    units = np.tile(design.scale, len(x))
    return gp_covariance(
        z, smooth * h["level_amplitude"] ** 2 * between, own, common, design.loadings
    ) * np.outer(units, units)


@pytest.mark.parametrize(
    "kernels",
    [{"shared_kernel": "matern52"}, {"local_kernel": "expquad", "level_kernel": "matern52"}],
)
def test_predictions_and_leave_one_out_are_the_dense_gaussians(kernels):
    x, Y = np.array([3.0, 0, 1, 1, 7, 5.5, 9, 8]), NOISE[:8, :3] * [1, 1e6, 1] + 50
    fit = pmg.fit_gp(
        x, Y, x > 4, loadings=1, **QUICK | kernels | {"draws": 1, "chains": 1, "tune": 20}
    )
    new = np.array([11.0, 2.0, -1.0])
    both, offsets = np.r_[x, new], np.tile(fit.design.offset, 11)
    cov = dense_covariance(fit, both, both > 4)
    mean, spread = conditional(np.r_[Y.ravel(), np.full(9, np.nan)], offsets, cov)
    found = fit.predict(new)
    np.testing.assert_allclose(found["mean"].values.ravel(), mean, rtol=1e-4)
    np.testing.assert_allclose(found["sd"].values.ravel() ** 2, spread.diagonal(), rtol=1e-4)
    deleted = [
        conditional(np.where(np.arange(24) == i, np.nan, Y.ravel()), offsets[:24], cov[:24, :24])
        for i in range(24)
    ]
    expected = [
        stats.norm.logpdf(y, m[0], np.sqrt(v[0, 0])) for y, (m, v) in zip(Y.ravel(), deleted)
    ]
    np.testing.assert_allclose(
        fit.with_log_likelihood()["log_likelihood"]["y"].values.ravel(), expected, rtol=1e-4
    )


def test_a_shared_step_is_found_among_shuffled_dates():
    order, dates = (
        np.random.default_rng(1).permutation(80),
        pd.date_range("2020-01-01", periods=80, freq="MS"),
    )
    frame = pd.DataFrame(NOISE + 2 * (X >= 50)[:, None], dates, list("abcdef")).iloc[order]
    fit = pmg.fit_gp(frame.index, frame, **QUICK)
    assert fit.change_probability().loc[dates[50]] > 0.8
    ahead = fit.predict(pd.to_datetime(["2026-09-01", "2036-01-01"]), columns=["b"])
    assert abs(ahead["mean"][0, 0] - 2) < 0.7
    assert ahead["sd"][1, 0] > ahead["sd"][0, 0]
    latent, smooth = fit.sample_latent(300, random_seed=0), fit.predict(noise=False)
    assert np.abs(latent["functions"].mean("draw") - smooth["mean"]).mean() < 0.06
    event = fit.changes().sortby("probability").isel(change=-1)
    assert event["at"] == dates[50]
    assert (event["jump_lower"] > 0.5).all()


def test_many_outputs_do_not_shatter_the_partition():
    rng = np.random.default_rng(0)
    Y = np.outer(3.0 * (X[:40] >= 25), rng.uniform(0.5, 1.5, 600)) + rng.standard_normal((40, 600))
    chance = pmg.fit_gp(X[:40], Y, **QUICK).change_probability()
    assert list(np.flatnonzero(chance > 0.5)) == [25]


def test_a_change_in_variance_alone_is_a_regime():
    fit = pmg.fit_gp(X, NOISE * np.where(X >= 40, 3, 1)[:, None], **QUICK)
    assert fit.change_probability()[38:43].sum() > 0.8
    assert (
        fit.regime_probability()[45:, 1].mean()
        > 0.9
        > 0.1
        > fit.regime_probability()[:35, 1].mean()
    )


def test_seasons_and_regressors_carry_into_forecasts():
    rng = np.random.default_rng(2)
    driver = pd.DataFrame({"price": rng.standard_normal(80)})
    signal = np.outer(np.sin(X * np.pi / 6), rng.normal(0, 3, 6)) + np.outer(
        driver, rng.normal(0, 3, 6)
    )
    Y = signal + 0.5 * NOISE
    fit = pmg.fit_gp(X[:66], Y[:66], period=12, regressors=driver[:66], **QUICK)
    found = fit.predict(X[66:], regressors=driver[66:], ci_prob=0.95)
    assert np.sqrt(np.mean((found["mean"].values - signal[66:]) ** 2)) < 0.4
    assert coverage(found, Y[66:], ...) > 0.85
    with pytest.raises(ValueError, match="regressors"):
        fit.predict(X[66:])


def test_a_boundary_in_two_dimensions_is_recovered():
    points = np.random.default_rng(3).random((80, 2))
    fit = pmg.fit_gp(points, 0.3 * NOISE + 3 * (points[:, :1] > 0.5), **QUICK)
    chance, distance = fit.change_probability().values, np.abs(points[:, 0] - 0.5)
    piece, right = fit.sample_latent(20, random_seed=0)["piece"].values, points[:, 0] > 0.5
    assert chance[distance < 0.04].mean() > chance[distance > 0.25].mean()
    assert (piece[:, right, None] == piece[:, None, ~right]).mean() < 0.02
    pair = fit.predict([[0.3, 0.5], [0.7, 0.5]], draws=20)["mean"]
    np.testing.assert_allclose(pair.mean("output"), [0, 3], atol=0.4)
    grid = fit.predict([[0.3, 0.5], [0.7, 0.5]] * 250, draws=20)["mean"]  # In several batches.
    np.testing.assert_allclose(grid[-2:], pair)
