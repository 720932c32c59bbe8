import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from reference import coverage, curve, hide, low_rank
from scipy import stats
from scipy.special import logsumexp, ndtr
from sklearn.datasets import load_digits, make_blobs
from sklearn.metrics import adjusted_rand_score

import pymc_geode as pmg
from pymc_geode.multiscale import bisection, pairs
from pymc_geode.results.imputation import mixture_summary

NOISE = np.random.default_rng(0).standard_normal((120, 6))
AWKWARD = {
    "far blobs": NOISE + 1e6 * (np.arange(120) < 50)[:, None],
    "outlier": np.vstack([NOISE, np.full(6, 1e7)]),
    "identical rows": np.vstack([NOISE, np.tile(NOISE[0], (40, 1))]),
    "three rows": NOISE[:3],
    "empty row": np.vstack([NOISE, np.full(6, np.nan)]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_every_row_is_in_exactly_one_leaf(name):
    Y = AWKWARD[name]
    tree = pmg.fit_tree(Y, prune=False)
    rows = np.concatenate([node.rows for node, leaf in zip(tree.nodes, tree.is_leaf) if leaf])
    np.testing.assert_array_equal(np.sort(rows), np.flatnonzero(~np.isnan(Y[:, 0])))
    assert tree.is_leaf[tree.labels()].all()
    assert np.isfinite(pmg.fit_multiscale(Y, tree=tree, draws=20).logpdf()).all()


@given(st.integers(2, 80), st.integers(0, 20), st.sampled_from([5, 10_000]))
def test_metis_only_sees_valid_graphs(n, seed, exact_up_to):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bisection, "MAX_EXACT_ROWS", exact_up_to)
        graph = bisection.neighbour_graph(
            *bisection.nearest(np.random.default_rng(seed).integers(0, 3, (n, 2)) * 1e9)
        )
    assert (graph != graph.T).nnz == 0
    assert not graph.diagonal().any()
    assert graph.data.min() > 0
    assert graph.sum() < 2**31


def test_a_users_own_tree_is_kept():
    paths = np.repeat(["0", "10", "11"], 40)
    tree = pmg.fit_multiscale(NOISE, tree=paths, draws=20).tree
    np.testing.assert_array_equal(tree.labels(), np.repeat([1, 3, 4], 40))


@given(st.integers(0, 99), st.floats(0.005, 0.4))
def test_intervals_are_the_mixtures_own_quantiles(seed, tail):
    rng = np.random.default_rng(seed)
    weight, mean, sd = (
        rng.dirichlet([0.5] * 3, 20).T,
        10 * rng.standard_normal((3, 20)),
        rng.lognormal(size=(3, 20)),
    )
    _, _, lower, upper = mixture_summary(weight, mean, sd**2, tail)
    for bound, level in ((lower, tail), (upper, 1 - tail)):
        np.testing.assert_allclose(
            (weight * ndtr((bound - mean) / sd)).sum(axis=0), level, atol=1e-7
        )


def test_a_curve_beats_the_linear_model():
    Y = curve(1400)
    fit, linear = (
        pmg.fit_multiscale(Y[:400], draws=300, random_seed=0),
        pmg.fit_geode(Y[:400], draws=300),
    )
    loo = fit.loo()
    assert fit.logpdf(Y[400:]).mean() > linear.logpdf(Y[400:]).mean() + 2
    assert az.compare({"mixture": loo, "linear": linear.loo()}).index[0] == "mixture"
    assert abs(loo.elpd - 400 * fit.logpdf(Y[400:]).mean()) < 3 * loo.se
    assert 1 <= fit.local_dimension().mean() < 2
    np.testing.assert_allclose(fit.transform(Y[:5]).sum("node"), 1)
    assert np.median(np.abs(np.linalg.norm(fit.sample(300, random_seed=0), axis=1) - 3)) < 0.08


def test_linear_data_stays_at_the_root():
    Y = low_rank(600, 100, [2, 1, 1])
    fit = pmg.fit_multiscale(Y[:400], draws=200, random_seed=0)
    assert fit.scale_weights()[0] > 0.95
    assert abs(fit.logpdf(Y[400:]).mean() - pmg.fit_geode(Y[:400]).logpdf(Y[400:]).mean()) < 1


@pytest.mark.parametrize("budget", [0, 1e12])
def test_gaps_in_training_rows(budget, monkeypatch):
    monkeypatch.setattr(pairs, "EXACT_FLOPS", budget)
    Y = curve(300, 12)
    gappy = hide(Y, 0.2)
    fit = pmg.fit_multiscale(gappy, draws=60, tune=30, chains=2, random_seed=0)
    assert fit.tree.n_nodes > 1
    assert 0.92 < coverage(fit.impute(ci_prob=0.95), Y, np.isnan(gappy)) < 0.98
    assert np.abs(fit.sample_imputations(5, random_seed=0) - Y).max() < 0.8


def test_intervals_hold_on_real_digits():
    images = load_digits().data[np.random.default_rng(0).permutation(1797)]
    fit, rows = (
        pmg.fit_multiscale(images[:1000], draws=200, random_seed=0),
        hide(images[1000:1400], 0.5),
    )
    filled = fit.impute(rows, ci_prob=0.95)
    assert 0.93 < coverage(filled, images[1000:1400], np.isnan(rows)) < 0.97
    assert np.abs(filled["mean"].values - images[1000:1400])[np.isnan(rows)].mean() < 1.55


@pytest.mark.parametrize("shape", ["side by side", "crossing"])
def test_two_overlapping_clusters_in_the_plane_are_found(shape):
    rng = np.random.default_rng(0)
    means, sds = np.array([[0.0, 0], [3, 0]]), np.ones((2, 2))
    if shape == "crossing":
        means, sds = 0 * means, np.array([[3, 0.7], [0.7, 3]])
    side = rng.integers(2, size=3000)
    Y = means[side] + sds[side] * rng.standard_normal((3000, 2))
    truth = stats.norm.logpdf(Y[1000:, None], means, sds).sum(axis=2) + np.log(0.5)
    fit = pmg.fit_multiscale(Y[:1000], draws=300, random_seed=0)
    assert fit.tree.n_nodes == 3
    assert fit.logpdf(Y[1000:]).mean() > logsumexp(truth, axis=1).mean() - 0.02


def test_unequal_clusters_are_not_bent_and_skew_is():
    rng = np.random.default_rng(0)
    small = rng.random(800) < 0.15
    Y = rng.standard_normal((800, 2)) + np.outer(small, [4, 0])
    fit = pmg.fit_multiscale(Y, draws=100, random_seed=0)
    found = fit.clusters(scale=1)
    assert ((found == found[small].median()) == small).mean() > 0.97
    assert fit.basis.columns is None
    assert pmg.fit_tree(np.exp(rng.standard_normal((400, 4)))).basis.columns.maps.curves is not None


def test_five_clusters_that_touch_get_five_leaves():
    Y, truth = make_blobs(1500, centers=5, cluster_std=1.5, random_state=3)
    fit = pmg.fit_multiscale(pd.DataFrame(Y, 10 * np.arange(1500)), draws=100, random_seed=0)
    found, chance = fit.clusters(), fit.transform()
    assert fit.tree.is_leaf.sum() == 5
    assert adjusted_rand_score(truth, found) > 0.8
    xr.testing.assert_equal(found.drop_vars("probability"), chance.idxmax("node").astype(int))
    np.testing.assert_allclose(found["probability"], chance.max("node"))
    assert set(fit.clusters(scale=1).values) == {1, 2}
    named = [
        {text.get_text() for text in plot.viz["plot"].values.flat[0].texts}
        for plot in (pmg.plot_partitions(fit, scales=[9]), pmg.plot_tree(fit))
    ]
    assert named[0] == set(map(str, found.values)) <= named[1]


def test_a_nodes_noise_has_the_posterior_that_its_rows_earn():
    rng, held, widths = np.random.default_rng(0), [], []
    for _ in range(10):
        sd = np.repeat([1.0, 2.0], 150)[:, None]
        Y = sd * rng.standard_normal((300, 10)) + 20 * sd
        fit = pmg.fit_multiscale(Y, noise="isotropic", draws=200, chains=1, random_seed=0)
        logs = np.log(fit.idata["posterior"]["sigma2"].values[0, :, 1:3] / [1, 4])
        held += list(np.abs(logs.mean(axis=0)) < 2 * logs.std(axis=0))
        widths += list(logs.std(axis=0))
    assert np.mean(held) >= 0.85
    assert np.mean(widths) == pytest.approx(np.sqrt(2 / 1500), rel=0.15)


def test_rows_of_unequal_scale_give_heavy_tails_and_chains_that_agree():
    rng = np.random.default_rng(0)
    Y = low_rank(240, 150, [3, 2]) / np.sqrt(rng.chisquare(4, (240, 1)) / 4)
    Y[120:] += 30
    fit = pmg.fit_multiscale(Y, draws=200, random_seed=0)
    assert 3 <= fit.basis.noise.nu < 6
    assert az.rhat(fit.idata, var_names=["sigma2"])["sigma2"].max() < 1.03


def test_a_shortened_likelihood_is_recorded():
    assert "likeliest nodes" in repr(pmg.fit_multiscale(curve(400), draws=10, chains=1))
    assert "Likelihood" not in repr(pmg.fit_multiscale(NOISE, draws=10, chains=1))


def test_saving_keeps_soft_borders_and_neighbours(tmp_path):
    for Y in (curve(300, 3), load_digits().data[:150]):
        fit = pmg.fit_multiscale(Y, draws=10, chains=1)
        fit.save(tmp_path / "fit.nc")
        np.testing.assert_allclose(pmg.load(tmp_path / "fit.nc").logpdf(), fit.logpdf(), rtol=1e-6)


def test_one_normal_is_not_split():
    for seed in range(5):
        assert pmg.fit_tree(np.random.default_rng(seed).standard_normal((600, 2))).n_nodes == 1
