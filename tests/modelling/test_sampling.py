import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from reference import curve, evaluate, low_rank, z_score

import pymc_geode as pmg

Y = low_rank(60, 12, [3, 1])
QUIET = {"progressbar": False, "compute_convergence_checks": False, "chains": 2, "random_seed": 0}


def test_data_containers_feed_the_step_and_predictive_sampling():
    basis = pmg.fit_basis(Y, 4)
    with pm.Model() as model:
        alpha2, sigma2 = pmg.geode_prior(basis)
        pm.Deterministic("total", alpha2.sum())
        pmg.Geode("y", basis, alpha2, sigma2, observed=pm.Data("rows", Y))
        idata = pmg.sample(100, random_seed=0)
        pm.set_data({"rows": 3 * Y[:7] + 1})
        louder = pmg.sample(100, random_seed=0)["posterior"]["sigma2"]
    posterior = idata["posterior"]
    direct = pmg.fit_geode(Y, 4, draws=100, random_seed=0).idata["posterior"]
    np.testing.assert_allclose(posterior["sigma2"], direct["sigma2"], rtol=1e-6)
    np.testing.assert_allclose(posterior["total"], posterior["alpha2"].sum("axis"))
    assert louder.mean() > 4 * posterior["sigma2"].mean()
    simulated = pm.sample_posterior_predictive(idata, model, random_seed=0, progressbar=False)
    rows = simulated["posterior_predictive"]["y"].values
    assert rows.shape == (4, 100, 7, 12)
    np.testing.assert_allclose(rows.std(axis=(0, 1, 2)), Y.std(axis=0), rtol=0.2)


def test_a_mixture_with_another_child_gets_the_right_posterior():
    rows = curve(60, 4, noise=0.3)
    tree = pmg.fit_tree(rows, max_depth=1, prune=False, cross_fit=False)
    with pm.Model():
        weights, alpha2, sigma2 = pmg.multiscale_prior(tree)
        pmg.MultiscaleGeode("y", tree, weights, alpha2, sigma2, observed=rows)
        plain = pmg.sample(2000, random_seed=0)["posterior"]["weight"].values[..., 1].ravel()
        pm.Potential("tilt", 15 * weights[1])
        tilted = pmg.sample(400, tune=300, cores=1, **QUIET)["posterior"]["weight"][..., 1]
    expected = np.average(plain, weights=np.exp(15 * plain))
    assert expected > plain.mean() + 0.03
    assert float(tilted.mean()) == pytest.approx(expected, abs=0.02)


def test_a_gp_fit_has_the_same_draws_on_any_number_of_cores():
    data = np.where(np.arange(12) == np.arange(25)[:, None], np.nan, Y[:25])
    options = {"draws": 20, "tune": 20, "chains": 2, "random_seed": 0}
    one, two = (pmg.fit_gp(np.arange(25), data, cores=cores, **options) for cores in (1, 2))
    assert one.idata["posterior"].to_dataset().equals(two.idata["posterior"].to_dataset())


def test_worker_processes_follow_a_moving_mean_and_keep_their_gaps():
    rows = np.where(np.arange(12) == np.arange(60)[:, None] % 12, np.nan, Y)
    basis = pmg.fit_basis(rows, 3)
    with pm.Model():
        mu = basis.mean + pm.Normal("shift")
        pmg.Geode("y", basis, *pmg.geode_prior(basis), mu=mu, observed=rows)
        one, two = (pm.sample(20, tune=20, cores=cores, **QUIET)["posterior"] for cores in (1, 2))
    assert one.to_dataset().equals(two.to_dataset())


def test_the_gp_runs_natively_under_the_c_backend(monkeypatch):
    sigma, x = pt.scalar(), np.arange(60.0)
    kernels = pm.gp.cov.WhiteNoise(1.0), pm.gp.cov.Matern32(1, 3.0)
    logp = pm.logp(pmg.MultiOutputGP.dist(x, x > 20, *kernels, sigma, shape=Y.shape), Y)
    outputs = [logp, pt.grad(logp, sigma)]
    expected = evaluate(outputs, [sigma], 0.7)
    monkeypatch.setattr("pymc_geode.gp.density.MarginalLikelihood.perform", None)
    np.testing.assert_allclose(pytensor.function([sigma], outputs, mode="CVM")(0.7), expected)


def test_pm_sample_shows_its_bar_and_agrees_with_whole_chains():
    fit = pmg.fit_geode(Y, random_seed=0)
    stepped = pm.sample(500, model=fit.model, chains=2, cores=1, random_seed=0)["posterior"]
    assert z_score(stepped["sigma2"].values, fit.idata["posterior"]["sigma2"].values) < 4
