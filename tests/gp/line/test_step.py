"""The sampler against its own model: by joint distribution, and by enumeration."""

import itertools
from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from line_reference import design_of, noise_variance, signal_covariance
from scipy import stats
from scipy.special import softmax

import pymc_geode as pmg
from pymc_geode import kernels
from pymc_geode.gp.line.chain import Chain, empty_state, first_state
from pymc_geode.gp.line.fit import LineFit
from pymc_geode.gp.line.model import VARIABLES
from pymc_geode.gp.line.predict import Given
from pymc_geode.gp.line.prior import Prior

PLAIN = "FAST_COMPILE"


def small_design(seasonal):
    """A repeated input, a long gap, an empty row, and frequent changes and outliers."""
    rng, x = np.random.default_rng(0), np.array([0, 1, 2, 2, 3, 4, 6, 7, 8, 9.0])
    Y = rng.normal(size=(10, 3))
    Y[4:8, 0], Y[8] = np.nan, np.nan
    more = {"period": 4, "regressors": rng.normal(size=10)} if seasonal else {}
    design = design_of(x, Y, 2, 2 + seasonal, **more)
    design = replace(design, centre=np.full_like(design.centre, -2), floor=np.full(3, 0.02))
    mean = np.append(design.prior.scalar_mean[:4], -3)
    vars(design)["prior"] = replace(design.prior, scalar_mean=mean, switch_rate=0.1)
    return design


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "seasonal"])
def joint(request):
    """Draws of the state and the data from the PyMC model, under a narrower prior."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Prior, "pooled_sd", 0.7)
        patch.setattr(Prior, "part_sd", np.array([0.6, 0.8]))
        patch.setattr(Prior, "amplitude_sd", np.array([0.5, 0.7]))
        patch.setattr(Prior, "common_loading_sd", 1.0)
        patch.setattr(Prior, "rung_chance", np.array([0, 0.7, 0.3, 1e-9, 1e-9, 1e-9]))
        design = small_design(request.param)
        model, blank = LineFit(design).model, empty_state(design)
        fields = [field for field, (name, _) in VARIABLES.items() if name in model.named_vars]
        wanted = [model["y"], *(model[VARIABLES[field][0]] for field in fields)]
        y, *parts = pm.draw(wanted, 800, random_seed=1, mode=PLAIN)
        states = [blank._replace(**dict(zip(fields, values))).writable() for values in zip(*parts)]
        yield design, model, states, np.where(np.isnan(design.panel.values), np.nan, y)


def features(design, state, values):
    given = Given(design, state)
    residual = given.residual.copy()
    residual[:, design.own] = values - given.explained
    found = kernels.line.line_smooth(design.layout, given.conditions, residual)
    z = np.nan_to_num(found.innovation)
    weights = state.loadings, state.coefficients, state.season
    return np.hstack([
        state.scalars, state.scalars**2, state.pooled.ravel(), state.pooled.ravel() ** 2,
        state.log_variance.mean(axis=0), state.log_variance.var(axis=1),
        [np.log1p(part**2).sum() for part in weights], state.loadings.sum(axis=1) ** 2,
        np.bincount(state.events.ravel(), minlength=4), state.events.any(axis=1),
        np.bincount(state.outliers.ravel(), minlength=6)[:3], np.count_nonzero(np.diff(state.regime)),
        (z**2).sum(axis=0), (z**2).sum(axis=1), (z[4:9, 3:] ** 2).sum(), (z[1:] * z[:-1]).sum(axis=0),
    ])  # fmt: skip


def drift(joint, prior, count=None):
    """How far, in standard errors, sweeps move each feature of draws that are already exact."""
    design, _, states, data = joint
    rng, chain, moves = np.random.default_rng(2), Chain(design, states[0]), []
    for state, y in zip(states[:count], data):
        values = design.standardised(y)
        chain.fixed = design.layout, design.data._replace(values=values), prior
        chain.state = state.writable()
        chain.advance(rng, 6)
        moves.append(features(design, chain.state, values) - features(design, state, values))
    return np.mean(moves, axis=0) / (stats.sem(moves) + 1e-12)


def test_sweeps_keep_the_joint_distribution(joint):
    assert np.abs(drift(joint, joint[0].prior)).max() < 4


@pytest.mark.parametrize("term", ["shares", "switch_rate", "centre"])
def test_the_joint_test_notices_a_wrong_term(joint, term):
    prior = joint[0].prior
    wrong = {"shares": np.full(3, 0.95), "switch_rate": 0.02, "centre": prior.centre + 0.3}
    assert np.abs(drift(joint, replace(prior, **{term: wrong[term]}), 200)).max() > 4


def test_the_models_logp_is_the_dense_density(joint):
    design, model, states, _ = joint
    state, prior = states[3], design.prior
    point = {
        name: getattr(state, f) for f, (name, _) in VARIABLES.items() if name in model.named_vars
    }
    names = "y", "shared", "log_variance", "loadings"
    logp = model.compile_logp([model[name] for name in names], sum=False, mode=PLAIN)(point)
    given, dense, spread = Given(design, state), [], []
    for j, y in enumerate(given.residual.T):
        seen, arguments = ~np.isnan(y), (design.layout, given.conditions, j)
        whole = signal_covariance(*arguments) + np.diag(noise_variance(*arguments))
        units = seen.sum() * np.log(design.scale[j]) if j < 3 else 0
        dense.append(
            stats.multivariate_normal(cov=whole[np.ix_(seen, seen)]).logpdf(y[seen]) - units
        )
        g = int(j >= 3)
        covariance = prior.part_sd[g] ** 2 * np.eye(len(prior.centre)) + prior.amplitude_sd[g] ** 2
        normal = stats.multivariate_normal(prior.centre[:, j] + state.pooled[g], covariance)
        spread.append(normal.logpdf(state.log_variance[:, j]))
    loadings = stats.multivariate_normal(cov=np.eye(3) + 1).logpdf(state.loadings)
    np.testing.assert_allclose(
        logp, [sum(dense[:3]), sum(dense[3:]), sum(spread), sum(loadings)], 1e-6
    )


def test_changes_and_outliers_match_enumeration(monkeypatch):
    """The prior pins all else, so that the model's logp can be summed over what is discrete."""
    for name in ("part_sd", "amplitude_sd"):
        monkeypatch.setattr(Prior, name, np.full(2, 1e-4))
    monkeypatch.setattr(Prior, "pooled_sd", 1e-4)
    monkeypatch.setattr(Prior, "rung_chance", np.array([0, 1, 1e-12, 1e-12, 1e-12, 1e-12]))
    design = design_of(np.arange(3.0), np.array([0.1, 1.7, 2.3]), 0, 2)
    design = replace(design, centre=np.full_like(design.centre, -3))
    mean = np.array([1, 1, 0.5, -1, -2])
    pinned = {"scalar_mean": mean, "scalar_sd": np.full(5, 1e-4), "switch_rate": 0.2}
    vars(design)["prior"] = replace(design.prior, **pinned)
    logp = LineFit(design).model.compile_logp(mode=PLAIN)
    fixed = {"theta": mean, "pooled": np.zeros((2, 6)), "log_variance": design.centre}
    cases = np.array(list(itertools.product([0], range(4), range(4), *[range(2)] * 6)))
    chances = softmax(
        [
            logp(fixed | {"events": c[:3, None], "outliers": c[3:6, None], "regime": c[6:]})
            for c in cases
        ]
    )

    def summary(events, outliers, regime):
        return np.hstack([events & 1, events >> 1, outliers, np.diff(regime) != 0])

    start = first_state(design)._replace(
        pooled=fixed["pooled"], log_variance=design.centre, scalars=mean
    )
    chain, rng, drawn = Chain(design, start.writable()), np.random.default_rng(0), []
    for _ in range(8000):
        chain.advance(rng, 1)
        drawn.append(
            summary(chain.state.events[:, 0], chain.state.outliers[:, 0], chain.state.regime)
        )
    exact = chances @ summary(*np.split(cases, 3, axis=1))
    np.testing.assert_allclose(np.mean(drawn, axis=0), exact, atol=0.025)


@pytest.mark.filterwarnings("ignore:The chains")
def test_pm_sample_agrees_with_whole_chains():
    Y = 4.0 * (np.arange(30) >= 18)[:, None] + np.random.default_rng(0).normal(size=(30, 2))
    fit = pmg.fit_gp(np.arange(30), Y, draws=300, chains=2, random_seed=0, progressbar=False)
    settings = {"chains": 1, "progressbar": False, "compile_kwargs": {"mode": PLAIN}}
    idata = pm.sample(
        500, model=fit.model, random_seed=0, compute_convergence_checks=False, **settings
    )
    theirs, ours = idata["posterior"], fit.idata["posterior"]
    np.testing.assert_allclose(
        *(p["sigma"].median(["chain", "draw"]) for p in (theirs, ours)), 0.15
    )
    cuts = theirs["events"].any("process").mean(["chain", "draw"])
    np.testing.assert_allclose(cuts, fit.change_probability(), atol=0.15)
    with pytest.raises(NotImplementedError, match="only as it was built"):
        pmg.sample(model=pm.do(fit.model, {"pooled": np.zeros((2, 6))}))
