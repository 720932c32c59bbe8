import itertools

import dask.array as da
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import logsumexp

import pymc_geode as pmg
from pymc_geode.modelling.interpreter import INTERPRETED

SHORT = {"draws": 100, "chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def correlated(n, width, seed=0, strength=0.6):
    rng = np.random.default_rng(seed)
    shared, own = rng.normal(size=(n, 1)), rng.normal(size=(n, width))
    return np.sqrt(strength) * shared + np.sqrt(1 - strength) * own


def clinic(n, seed=0):
    z = correlated(n, 8, seed).T
    return pd.DataFrame(
        {
            "change": z[0],
            "enzyme": np.exp(z[1]),
            "share": np.clip(0.5 + 0.4 * z[2], 0, 1),
            "visits": np.round(np.exp(0.7 * z[3])).astype(int),
            "stage": 1 + np.digitize(z[4], [-1, 0, 0.7]),
            "sick": z[5] > 0.6,
            "site": pd.Categorical.from_codes(np.digitize(z[6], [-0.5, 0.5]), ["b", "a", "c"]),
            "age": np.round(50 + 9 * z[7]).astype(int),
        }
    ).astype({"visits": "Int64", "stage": "Int64", "sick": "boolean", "age": "Int32"})


def holed(frame, seed=1):
    return frame.mask(np.random.default_rng(seed).random(frame.shape) < 0.2)


def numbers(frame):
    return frame.assign(site=frame["site"].cat.codes).to_numpy(float)


@pytest.fixture(scope="module", params=["fit_geode", "fit_multiscale"])
def fit(request):
    return getattr(pmg, request.param)(holed(clinic(1000)), **SHORT)


def assert_possible(values):
    _, enzyme, share, visits, stage, sick, site, age = np.moveaxis(np.asarray(values), -1, 0)
    assert enzyme.min() > 0 and share.min() == 0 and share.max() == 1 and visits.min() == 0
    assert (visits % 1 == 0).all() and (age % 1 == 0).all()
    assert [set(np.unique(v)) for v in (stage, sick, site)] == [{1, 2, 3, 4}, {0, 1}, {0, 1, 2}]


def test_draws_are_possible_and_have_the_columns_shares(fit):
    assert_possible(fit.sample_imputations(3, random_seed=0))
    new, truth = fit.sample(4000, random_seed=0).values, numbers(clinic(4000, seed=9))
    assert_possible(new)
    assert np.abs((new.mean(axis=0) - truth.mean(axis=0)) / truth.std(axis=0)).max() < 0.15


def test_probabilities_are_calibrated_and_intervals_hold(fit):
    truth = clinic(6000, seed=4)
    hidden, result = holed(truth).isna().to_numpy(), fit.impute(holed(truth), ci_prob=0.9)
    truth = numbers(truth)
    chance, sick = result["mean"].values[hidden[:, 5], 5], truth[hidden[:, 5], 5]
    for third in np.array_split(np.argsort(chance), 3):
        assert chance[third].mean() == pytest.approx(sick[third].mean(), abs=0.07)
    covered = (result["lower"].values <= truth) & (truth <= result["upper"].values)
    shares = (covered * hidden).sum(axis=0) / hidden.sum(axis=0)
    assert shares.min() > 0.86 and shares[[0, 1, 7]].max() < 0.94


def test_draws_agree_with_summaries(fit):
    rows = holed(clinic(30, seed=3))
    result, draws = fit.impute(rows), fit.sample_imputations(100, rows, random_seed=0)
    hidden = rows.isna().to_numpy() & (rows.columns != "site")
    z = ((draws.mean("imputation") - result["mean"]) / result["sd"]).values[hidden]
    assert np.sqrt(np.mean(z**2)) < 0.14
    ratio = (draws.std("imputation") / result["sd"]).values[hidden]
    assert np.median(ratio) == pytest.approx(1, abs=0.06)


def test_frames_come_back_with_their_types(fit):
    given = holed(clinic(1000))
    for frame in (fit.completed(), *fit.sample_imputations(2, frames=True, random_seed=0)):
        assert not frame.isna().any(axis=None)
        pd.testing.assert_series_equal(frame.dtypes, given.dtypes)
        pd.testing.assert_frame_equal(frame.mask(given.isna()), given)
    turned = given.iloc[:9, ::-1]
    pd.testing.assert_frame_equal(fit.completed(turned), fit.completed().iloc[:9, ::-1])


def test_the_model_has_the_fits_likelihood(fit):
    idata = pm.compute_log_likelihood(
        fit.idata.copy(), model=fit.model, progressbar=False, compile_kwargs={"mode": INTERPRETED}
    )
    logp = idata["log_likelihood"]["y"].values
    np.testing.assert_allclose(logp, fit.with_log_likelihood()["log_likelihood"]["y"], atol=0.02)
    mean = logsumexp(logp, axis=(0, 1)) - np.log(200)
    assert np.abs(mean - fit.logpdf().values).mean() < 0.03
    assert abs(fit.logpdf().mean() - fit.logpdf(holed(clinic(1000, 4))).mean()) < 0.4


def test_values_outside_the_training_range_have_finite_scores(fit):
    rows = clinic(6, seed=5).astype({"stage": float, "visits": float})
    usual = fit.logpdf(rows).values
    for row, (name, value) in enumerate(
        [
            ("enzyme", 0),
            ("enzyme", -0.1),
            ("share", 1.01),
            ("stage", 5),
            ("visits", 40),
            ("visits", 0.5),
        ]
    ):
        rows.loc[row, name] = value
    assert np.isfinite(fit.logpdf(rows)).all() and fit.logpdf(rows)[4] < usual[4] - 3


def test_a_saved_fit_answers_alike(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded, rows = pmg.load(tmp_path / "fit.nc"), holed(clinic(20, seed=6))
    assert loaded.impute().identical(fit.impute()) and repr(loaded) == repr(fit)
    assert loaded.logpdf(rows).identical(fit.logpdf(rows))
    assert "1 binary ('sick')" in repr(fit)


@pytest.mark.parametrize("fitter", [pmg.fit_geode, pmg.fit_multiscale])
def test_scores_sum_to_one_and_match_the_truth(fitter):
    z = correlated(1500, 4)
    fit = fitter(
        np.column_stack([z[:, :2] > 0.4, np.digitize(z[:, 2], [-1, 0]), np.exp(z[:, 3])]), **SHORT
    )
    logs = np.linspace(-5, 5, 101)
    rows = np.array(list(itertools.product([0, 1], [0, 1], [0, 1, 2], np.exp(logs))))
    mass = (np.exp(fit.logpdf(rows).values).reshape(12, -1) * np.exp(logs) * 0.1).sum(axis=1)
    assert mass.sum() == pytest.approx(1, abs=0.025)
    normal = stats.multivariate_normal(cov=0.6 + 0.4 * np.eye(3))
    assert mass[0] == pytest.approx(normal.cdf([0.4, 0.4, -1]), abs=0.02)


def test_data_that_can_change_is_scored_as_constant_data_is():
    Y, new = numbers(clinic(200)), numbers(clinic(7, seed=1))
    basis = pmg.fit_basis(Y, progressbar=False)
    rows = pmg.Geode.dist(basis, 1.0, 0.3)
    assert_possible(pm.draw(pmg.Geode.dist(basis, 1.0, 3.0, size=500), random_seed=0))
    with pm.Model() as model:
        logp = pm.logp(rows, pm.Data("rows", Y))
    np.testing.assert_allclose(
        logp.eval(mode=INTERPRETED), pm.logp(rows, Y).eval(mode=INTERPRETED), atol=1e-6
    )
    pm.set_data({"rows": new}, model)
    np.testing.assert_allclose(
        logp.eval(mode=INTERPRETED), pm.logp(rows, new).eval(mode=INTERPRETED), atol=1e-6
    )


@pytest.mark.parametrize("shape", [(400, 6), (24, 600)])
def test_values_below_a_limit_are_filled_below_it(shape):
    Y = correlated(*shape) + np.random.default_rng(1).normal(0, 0.3 + (shape[1] > 9), shape[1])
    Y = Y[:, (Y > -0.3).sum(axis=0) > 4]
    low = Y < -0.3
    gappy = np.where(low, np.nan, Y)
    ignored = pmg.fit_geode(gappy, **SHORT)
    fit = pmg.fit_geode(gappy, detection_limit=-0.3, **SHORT)
    assert "detection_limit" in " ".join(ignored.concerns)
    assert "detection_limit" not in " ".join(fit.concerns)
    result, draws = fit.impute(ci_prob=0.9), fit.sample_imputations(3, random_seed=0).values
    assert draws[:, low].max() <= -0.3 and result["upper"].values[low].max() <= -0.3
    assert 0.85 < ((result["lower"] <= Y) & (result["upper"] >= Y)).values[low].mean() < 0.95
    errors = [
        np.std((own["mean"].values - Y)[low]) + abs((own["mean"].values - Y)[low].mean())
        for own in (result, ignored.impute())
    ]
    assert errors[0] < errors[1] / 2
    new = np.where(low[:3], np.nan, Y[:3] + 0.01)
    assert fit.impute(new)["upper"].values[low[:3]].max() <= -0.3
    assert fit.sample_imputations(2, new).values[:, low[:3]].max() <= -0.3
    assert np.isfinite(fit.logpdf(new)).all()
    with pytest.raises(ValueError, match="below its detection_limit"):
        pmg.fit_geode(gappy, detection_limit=0, **SHORT)


def test_a_limit_may_be_given_for_some_columns():
    Y = pd.DataFrame(np.exp(correlated(400, 4)), columns=list("abcd"))
    gappy = Y.assign(a=Y["a"].mask(Y["a"] < 0.7), b=Y["b"].mask(Y.index % 3 == 0))
    draws = pmg.fit_geode(gappy, detection_limit={"a": 0.7}, **SHORT).sample_imputations(
        5, random_seed=0
    )
    a, b = (draws.sel(feature=name).values[:, gappy[name].isna()] for name in "ab")
    assert a.min() > 0 and a.max() <= 0.7 < np.median(b)
    assert np.median(a) == pytest.approx(Y["a"][Y["a"] < 0.7].median(), abs=0.06)


def test_units_and_storage_do_not_matter():
    Y = np.exp(correlated(30, 400) + np.linspace(0, 5, 400))
    Y[::7, ::9] = np.nan
    fit = pmg.fit_geode(Y, **SHORT)
    assert "skew taken out" in repr(fit)
    stored = pmg.fit_geode(da.from_array(Y, chunks=(30, 150)), **SHORT)
    np.testing.assert_allclose(stored.logpdf(), fit.logpdf(), rtol=1e-4)
    larger = pmg.fit_geode(1000 * Y, **SHORT)
    np.testing.assert_allclose(larger.impute()["mean"], 1000 * fit.impute()["mean"], rtol=1e-2)
    assert fit.logpdf().mean() > pmg.fit_geode(Y, kinds="real", **SHORT).logpdf().mean() + 50


def test_the_papers_model_takes_columns_as_they_are():
    Y = numbers(clinic(100))
    assert pmg.fit_basis(Y, noise="isotropic", progressbar=False).columns is None
    assert pmg.fit_basis(Y, kinds="real", progressbar=False).columns is None


def test_pixels_near_a_bound_get_narrow_intervals_and_grey_ones_wide():
    rng = np.random.default_rng(0)
    shapes = 3 * rng.normal(size=(500, 4)) @ rng.normal(size=(4, 150)) + rng.normal(size=(500, 150))
    images = np.clip(np.round(60 + 40 * shapes), 0, 255)
    hidden = rng.random((200, 150)) < 0.3
    fit = pmg.fit_geode(images[:300], **SHORT)
    result = fit.impute(np.where(hidden, np.nan, images[300:]), ci_prob=0.95)
    mean, _, lower, upper = result.to_dataarray().values[:, hidden]
    covered, grey = (
        (lower <= images[300:][hidden]) & (images[300:][hidden] <= upper),
        abs(mean - 128) < 50,
    )
    assert lower.min() == 0 and upper.max() == 255
    assert 0.92 < covered[grey].mean() < 0.98 and covered[~grey].mean() > 0.93


def test_a_panel_of_counts_is_predicted_in_range(tmp_path):
    counts = np.random.default_rng(0).poisson(1.5, (72, 5)).astype(float)
    counts[10:20, 0] = np.nan
    pmg.fit_gp(np.arange(60), counts[:60], **SHORT).save(tmp_path / "fit.nc")
    fit = pmg.load(tmp_path / "fit.nc")
    forecast = fit.predict(steps=12, ci_prob=0.95)
    assert forecast["lower"].min() == 0 == fit.impute(ci_prob=0.95)["lower"].min()
    assert (counts[60:] <= forecast["upper"]).mean() > 0.92
    for draws in (fit.sample(40, steps=3, random_seed=0), fit.sample_imputations(3, random_seed=0)):
        assert draws.min() == 0 and (draws % 1 == 0).all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_constants_unused_levels_and_empty_rows_are_borne():
    frame = holed(clinic(150)).assign(one=pd.Categorical(["a"] * 150), zero=0.0)
    frame["site"] = frame["site"].cat.add_categories("unused")
    frame["enzyme"] *= 1e-60
    frame.iloc[:2] = None
    fit = pmg.fit_geode(frame, **SHORT)
    assert np.isfinite(fit.impute().to_dataarray()).all() and (fit.logpdf()[:2] == 0).all()
    assert fit.completed()["one"].eq("a").all() and fit.completed()["site"].ne("unused").all()
