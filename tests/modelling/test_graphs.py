import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pymc_geode as pmg
from pymc_geode.modelling.graphs import ReadTable
from pymc_geode.modelling.interpreter import INTERPRETED


def rows(seed, n=30, width=8):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, 2)) @ rng.normal(size=(2, width)) + 0.3 * rng.normal(size=(n, width))


@pytest.fixture(scope="module")
def basis():
    return pmg.fit_basis(pd.DataFrame(rows(0), columns=list("abcdefgh")), 3)


@pytest.fixture(scope="module")
def tree():
    return pmg.fit_tree(np.vstack([rows(0, 60), 9 + rows(1, 60)]), max_depth=1, random_seed=0)


def logp(model):
    return float(model.compile_logp(mode=INTERPRETED)(model.initial_point()))


def scored(*pairs, **options):
    with pm.Model() as model:
        for i, (basis, Y) in enumerate(pairs):
            pmg.Geode(f"y{i}", basis, 3.0, 1.0, observed=Y, **options)
    return model


def test_two_stored_tables_stay_two(basis, monkeypatch):
    apart = logp(scored((basis, rows(1)))) + logp(scored((basis, rows(2))))
    stored = [(basis, da.from_array(rows(seed))) for seed in (1, 2)]
    assert logp(scored(*stored, mu=basis.mean + 1e-12)) == pytest.approx(apart)
    monkeypatch.setattr(ReadTable, "perform", None)  # Nothing needs the entries now.
    assert logp(scored(*stored)) == pytest.approx(apart)


def test_two_bases_with_equal_axes_stay_two():
    Y = rows(0)
    bases = pmg.fit_basis(Y, 3), pmg.fit_basis(Y, 3, cross_fit=False)
    apart = [logp(scored((basis, Y))) for basis in bases]
    assert apart[1] > apart[0] + 1
    both = scored(*((basis, Y) for basis in bases))
    assert logp(both) == pytest.approx(sum(apart))
    assert logp(pm.model.fgraph.clone_model(both)) == pytest.approx(sum(apart))
    op = pickle.loads(pickle.dumps(both["y1"].owner.op))
    assert not op.source.cross_fit


@pytest.mark.parametrize("sample", [pm.sample, pmg.sample])
def test_observed_data_holds_a_stored_table(basis, sample):
    with pm.Model():
        pmg.Geode("y", basis, *pmg.geode_prior(basis), observed=da.from_array(rows(1)))
        idata = sample(5, tune=5, chains=1, progressbar=False)
    np.testing.assert_array_equal(idata["observed_data"]["y"], rows(1))


def test_observe_reads_labels_and_gaps(basis):
    Y = pd.DataFrame(rows(1), columns=list("abcdefgh")).mask(np.eye(30, 8, dtype=bool))
    with pm.Model() as model:
        pmg.Geode("y", basis, 3.0, 1.0, shape=Y.shape)
    expected = logp(scored((basis, Y)))
    for form in (Y.iloc[:, ::-1], da.from_array(Y.to_numpy())):
        assert logp(pm.observe(model, {"y": form})) == pytest.approx(expected)


SIZES = st.sampled_from([0, 1, 2, 3, 4, 8, 16])
REFUSALS = (ValueError, TypeError)


@pytest.fixture(scope="module")
def resizable(basis):
    with pm.Model() as model:
        alpha2, mu = pm.Data("alpha2", np.ones(3)), pm.Data("mu", np.zeros(8))
        pmg.Geode("y", basis, alpha2, 1.0, mu=mu, observed=pm.Data("rows", rows(1)))
    return model, model.compile_logp(mode=INTERPRETED)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(*[st.just(right) | SIZES for right in (3, 8, 8)], st.integers(1, 5), st.booleans())
def test_geode_is_right_or_refuses_any_shapes(basis, resizable, axes, means, width, n, later):
    Y, alpha2, mu = rows(n, n, width), 1.0 + np.arange(axes), np.linspace(0, 1, means)

    def density():
        if later:
            pm.set_data({"alpha2": alpha2, "mu": mu, "rows": Y}, model=resizable[0])
            return resizable[1]({})
        return pm.logp(pmg.Geode.dist(basis, alpha2, 1.0, mu=mu), Y).sum().eval(mode=INTERPRETED)

    try:
        found = density()
    except REFUSALS:
        assert (axes, means, width) != (3, 8, 8)
        return
    assert (axes, width) == (3, 8)
    covariance = basis.axes * alpha2 @ basis.axes.T + np.eye(8)
    covariance *= np.outer(*[getattr(basis, "scale", np.ones(8))] * 2)
    assert found == pytest.approx(
        stats.multivariate_normal(mu + np.zeros(8), covariance).logpdf(Y).sum()
    )


@pytest.mark.parametrize("name", ["weights", "alpha2", "sigma2", "rows"])
def test_a_mixture_refuses_resized_data(tree, name):
    right = {"weights": np.full(tree.n_nodes, 1 / tree.n_nodes), "alpha2": np.ones(tree.n_bands)}
    right |= {"sigma2": np.ones(tree.n_nodes), "rows": rows(3, 4)}
    with pm.Model() as model:
        *parameters, Y = (pm.Data(*pair) for pair in right.items())
        pmg.MultiscaleGeode("y", tree, *parameters, observed=Y)
        density = model.compile_logp(mode=INTERPRETED)
        assert np.isfinite(density({}))
        for n in (1, right[name].shape[-1] - 1, 2 * right[name].shape[-1]):
            pm.set_data({name: np.full((*right[name].shape[:-1], n), 1 / n)})
            with pytest.raises(ValueError, match="needs"):
                density({})


@pytest.mark.parametrize("setting", [np.nan, np.inf, 0.0])
def test_prior_settings_must_be_finite(tree, setting):
    with pm.Model(), pytest.raises(ValueError, match="positive"):
        pmg.multiscale_prior(tree, branch_concentration=setting)
