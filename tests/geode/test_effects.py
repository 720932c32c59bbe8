import numpy as np
import pandas as pd
import pytest
from reference import coverage, hide, low_rank

import pymc_geode as pmg

QUICK = {"draws": 100, "chains": 2, "random_seed": 0}


def study(n, width, confounding=0.0, seed=0):
    rng = np.random.default_rng(seed)
    x, truth = rng.normal(size=n), 2.0 * (np.arange(width) % 10 == 0)
    scores = rng.normal(size=(n, 3)) + confounding * x[:, None]
    Y = scores @ rng.normal(size=(3, width)) + rng.normal(size=(n, width)) + np.outer(x, truth)
    return x, truth, Y


@pytest.mark.parametrize(
    ("n", "width", "confounding", "gaps"),
    [(80, 1000, 0, 0), (80, 1000, 1, 0), (80, 1000, 0, 0.3), (400, 300, 1, 0)],
)
def test_intervals_hold_and_beat_least_squares(n, width, confounding, gaps):
    x, truth, Y = study(n, width, confounding)
    found = pmg.fit_geode(hide(Y, gaps), covariates=x, **QUICK).effects(
        ci_prob=0.9, confounded=bool(confounding)
    )
    assert 0.8 < coverage(found, truth, (0, truth > 0)) < 0.99
    assert 0.87 < coverage(found, truth, (0, truth == 0)) < 0.95
    if not gaps:
        assert np.std(found["mean"].values - truth) < np.std(np.polyfit(x, Y, 1)[0] - truth)


def test_an_effect_through_the_factors_is_kept():
    rng, x = np.random.default_rng(0), np.arange(400) % 2
    loadings = rng.normal(size=(3, 200))
    Y = (rng.normal(size=(400, 3)) + np.outer(x, [3, 0, 0])) @ loadings + rng.normal(
        size=(400, 200)
    )
    found = pmg.fit_geode(Y, covariates=5 * x + 100, **QUICK).effects(ci_prob=0.95)
    slopes, covariance = np.polyfit(5 * x, Y, 1, cov=True)
    np.testing.assert_allclose(found["mean"][0], slopes[0], atol=0.02)
    assert np.mean(found["sd"][0] / np.sqrt(covariance[0, 0])) == pytest.approx(1, abs=0.1)
    assert coverage(found, 3 * loadings[0] / 5, 0) > 0.9


def test_categories_labels_new_rows_and_files(tmp_path):
    Y = pd.DataFrame(low_rank(90, 30, [1])).add_prefix("g")
    known = pd.DataFrame({"dose": np.arange(90.0) % 7, "site": pd.Categorical(list("abc") * 30)})
    Y["g0"] += 10 * (known["site"] == "c")
    pmg.fit_geode(Y, covariates=known[::-1], **QUICK).save(tmp_path / "fit.nc")
    fit = pmg.load(tmp_path / "fit.nc")
    effects = fit.effects()["mean"]
    assert list(effects["covariate"]) == ["dose", "site[b]", "site[c]"]
    np.testing.assert_allclose(effects.sel(feature="g0"), [0, 0, 10], atol=0.8)

    blank = pd.DataFrame(np.nan, range(2), Y.columns)
    asked = pd.DataFrame({"site": pd.Categorical(["c", "a"]), "dose": 3.0})
    np.testing.assert_allclose(fit.impute(blank, covariates=asked)["mean"][:, 0], [10, 0], atol=0.8)
    assert fit.logpdf(Y[:5]).equals(fit.logpdf()[:5])
    with pytest.raises(ValueError, match="need `covariates=`"):
        fit.logpdf(Y + 1)
    with pytest.raises(ValueError, match="'d'"):
        fit.impute(blank, covariates=asked.assign(site=pd.Categorical(["d", "a"])))


def test_a_column_never_seen_under_a_treatment_has_no_known_effect():
    x, Y = np.arange(60) % 2, low_rank(60, 200, [1])
    Y[x == 1, 0] = np.nan
    sd = pmg.fit_geode(Y, covariates=x, **QUICK).effects()["sd"].values[0]
    assert sd[0] > 100 * np.median(sd)


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        ({"a": np.ones(20)}, "'a' is constant"),
        ({"a": np.arange(20), "b": 2 * np.arange(20) + 1}, "'b' follows from"),
        ({"a": [np.nan, *range(19)]}, "'a' is nan in row 0"),
    ],
)
def test_bad_covariates_are_named(covariates, message):
    with pytest.raises(ValueError, match=message):
        pmg.fit_basis(low_rank(20, 5, []), covariates=pd.DataFrame(covariates))
