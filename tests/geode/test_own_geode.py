import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import coverage, hide, low_rank

import pymc_geode as pmg

TRUTH = low_rank(90, 12, [2, 1])
Y, NEW = hide(TRUTH[:60], 0.05), hide(TRUTH[60:], 0.3)


def test_own_priors_give_the_answers_of_the_fit_with_those_variances(tmp_path):
    fit = pmg.fit_geode(Y, 3, draws=30, chains=2, random_seed=0, progressbar=False)
    with pm.Model():
        signal, sd = pm.HalfFlat("signal", shape=3), pm.HalfFlat("sd")
        pmg.Geode("rows", fit.basis, signal, sd**2, observed=Y)
        drawn = fit.idata["posterior"]
        idata = az.from_dict(
            {"posterior": {"signal": drawn["alpha2"].values, "sd": drawn["sigma2"].values ** 0.5}}
        )
        own = pmg.as_fit(idata)
    xr.testing.assert_allclose(own.impute(NEW), fit.impute(NEW))
    xr.testing.assert_allclose(own.logpdf(), fit.logpdf())
    np.testing.assert_allclose(own._log_likelihood(None), fit._log_likelihood(None))
    assert "Dimension" in repr(own)
    with pytest.raises(TypeError, match="by hand"):
        own.save(tmp_path / "fit.nc")


def test_an_own_mean_follows_set_data_and_its_uncertainty_widens_the_intervals():
    basis, dose = pmg.fit_basis(Y, 3, progressbar=False), np.linspace(-1, 1, 90)[:, None]
    effect = np.random.default_rng(0).normal(0, 5, 12)
    with pm.Model():
        mu = basis.mean + pm.Data("dose", dose[:60], shape=(None, 1)) * pm.Normal(
            "effect", shape=12
        )
        pmg.Geode("y", basis, np.array([48.0, 12, 0]), 1.0, mu=mu, observed=Y + dose[:60] * effect)
        sure, unsure = (
            pmg.as_fit(
                az.from_dict(
                    {
                        "posterior": {
                            "effect": np.random.default_rng(1).normal(effect, sd, (2, 15, 12))
                        }
                    }
                )
            )
            for sd in (0.01, 2)
        )
        assert coverage(sure.impute(ci_prob=0.95), (TRUTH + dose * effect)[:60], np.isnan(Y)) > 0.85
        with pytest.raises(ValueError, match="set_data"):
            sure.impute(NEW)
        pm.set_data({"dose": dose[60:]})
    found, plain = sure.impute(NEW + dose[60:] * effect), sure.centred.impute(NEW)
    np.testing.assert_allclose(found["mean"], plain["mean"] + dose[60:] * effect, atol=0.02)
    np.testing.assert_allclose(
        sure.logpdf(NEW + dose[60:] * effect), sure.centred.logpdf(NEW), atol=0.05
    )
    assert unsure.impute(NEW + dose[60:] * effect)["sd"].sum() > 1.3 * found["sd"].sum()
    assert np.corrcoef(sure.sample(30, random_seed=0).mean("row"), effect)[0, 1] > 0.9
    sure.model.set_data("dose", dose[:60])
    assert sure.with_log_likelihood()["log_likelihood"]["y"].shape == (2, 15, 60)
