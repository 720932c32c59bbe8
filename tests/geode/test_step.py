from dataclasses import replace

import cloudpickle
import numpy as np
import pymc as pm
import pytest
from reference import hide, low_rank, z_score
from scipy import special

import pymc_geode as pmg
from pymc_geode.tables.inputs import as_table

Y = low_rank(30, 12, [2, 0.5])
BASIS = pmg.fit_basis(Y, 6, noise="isotropic")
HEAVY = replace(BASIS, noise=replace(BASIS.noise, nu=4.0))
QUIET = {"progressbar": False, "compute_convergence_checks": False}


def build(rows=Y, basis=BASIS, **prior):
    with pm.Model() as model:
        pmg.Geode("y", basis, *pmg.geode_prior(basis, **prior), observed=rows)
    return model


def joint_distribution_scores(gaps, nu=np.inf, share=1.0, broken=None):
    """Geweke's test: alternating data and parameter draws must keep the prior."""
    model, rng = (
        build(Y[:4] + 1, noise_shape=6, noise_scale=5, tau_rate=2.0, dim_decay=1.0),
        np.random.default_rng(0),
    )
    block = pmg.GeodeGibbs(model=model).blocks[0].for_chain(rng)
    trace, missing = np.empty((8_000, len(block.state))), rng.random((4, 12)) < gaps
    template = BASIS.project(as_table(np.where(missing, np.nan, 0))).statistics()
    template = template._replace(nu=np.array([nu, nu, nu, np.inf]))  # Two kinds of row together.
    for row in trace:
        values = block.draws(block.state[None])["posterior"]
        rows = np.sqrt(values["alpha2"]) * rng.standard_normal((4, 6)) @ BASIS.axes.T
        rows = (rows + np.sqrt(values["sigma2"]) * rng.standard_normal((4, 12))) * ~missing
        if np.isfinite(nu) and broken != "weights":
            rows[:3] /= np.sqrt(rng.gamma(nu / 2, 2 / nu, (3, 1)))
        scores = rows @ BASIS.axes
        block.fixed = [
            template._replace(scores=scores, residual=(rows**2).sum(1) - (scores**2).sum(1))
        ]
        block._pool([])
        block.share = share
        if broken == "rows":  # Drops half of N / 2 from the shape of u.
            block.pooled = block.pooled._replace(rows=2.0)
        block.sweeps(rng, np.empty((2, len(row))))
        block.sweeps(rng, row[None])
    found = block.draws(trace)["posterior"]
    names = ["sigma2", "intrinsic_dim", "tau", "u"]
    prior = pm.draw([model[name] for name in names], 6000, random_seed=0)
    pairs = [
        (np.log1p(found[n]).reshape(len(trace), -1), np.log1p(p).reshape(6000, -1))
        for n, p in zip(names, prior)
    ]
    return [z_score(a[:, j], b[:, j]) for a, b in pairs for j in range(a.shape[1])]


@pytest.mark.parametrize(
    ("gaps", "nu", "share"), [(0, np.inf, 1), (0.45, np.inf, 1), (0, 3, 1), (0.45, 3, 0.5)]
)
def test_joint_distribution(gaps, nu, share):
    assert max(joint_distribution_scores(gaps, nu, share)) < 4


@pytest.mark.parametrize(("nu", "broken"), [(np.inf, "rows"), (3, "weights")])
def test_joint_distribution_notices_a_dropped_term(nu, broken):
    assert np.nanmax(joint_distribution_scores(0, nu, broken=broken)) > 8


def test_jumps_between_dimensions_keep_their_posterior():
    """With tau near 1 for certain, u integrates out, and the rest is a sum over a grid."""
    basis, n, width = (
        pmg.fit_basis(low_rank(60, 40, np.full(14, 0.22)), 20, noise="isotropic"),
        60,
        40,
    )
    with pm.Model():
        prior = pmg.geode_prior(basis, tau_rate=1e4, dim_decay=1.0, noise_scale=1.0)
        pmg.Geode("y", basis, *prior, observed=basis.table)
        dims = pmg.sample(10_000, random_seed=0)["posterior"]["intrinsic_dim"].values
    rows, sigma2 = basis.training_statistics, np.geomspace(0.7, 3, 400)[:, None]
    squares, shape = np.square(rows.scores).sum(axis=0), 2 + n / 2
    rate = 1 + squares / (2 * sigma2)
    used = special.gammaln(shape) + np.log(special.gammainc(shape, rate)) - shape * np.log(rate)
    used += rate - 1 - np.log(special.gammainc(2, 1))
    logp = np.pad(np.cumsum(used, axis=1), [(0, 0), (1, 0)]) - (2 + n * width / 2) * np.log(sigma2)
    logp -= (1 + (rows.residual.sum() + squares.sum()) / 2) / sigma2
    exact = special.softmax(special.logsumexp(logp, axis=0))
    assert (exact > 0.02).sum() >= 3
    np.testing.assert_allclose(
        np.bincount(dims.ravel(), minlength=21) / dims.size, exact, atol=0.015
    )


@pytest.mark.parametrize(("gaps", "basis"), [(0, BASIS), (0.3, HEAVY)], ids=["normal", "t, gaps"])
def test_posterior_matches_nuts_and_metropolis_on_the_same_logp(gaps, basis):
    with build(hide(Y[:10] + 0.01, gaps), basis, tau_rate=1.0, dim_decay=1.5) as model:
        ours = pmg.sample(3000, random_seed=0)["posterior"]
        steps = [pm.NUTS(model.continuous_value_vars), pm.Metropolis([model["intrinsic_dim"]])]
        theirs = pm.sample(2000, tune=500, chains=2, cores=1, step=steps, random_seed=0, **QUIET)[
            "posterior"
        ]
    for name, at in [("sigma2", ...), ("intrinsic_dim", ...), ("u", (..., 0)), ("tau", (..., 1))]:
        assert z_score(ours[name].values[at], theirs[name].values[at]) < 4, name


def test_a_potential_breaks_conjugacy_and_moves_the_posterior():
    plain = pmg.sample(5000, model=build(), random_seed=0)["posterior"]["sigma2"].values.ravel()
    with build() as model:
        pm.Potential("tilt", -25 * model["sigma2"])
        assert not isinstance(pmg.GeodeGibbs(), pmg.GeodeGibbs)
        tilted = pmg.sample(500, tune=400, chains=2, cores=1, random_seed=0, **QUIET)["posterior"][
            "sigma2"
        ]
    assert float(tilted.mean()) == pytest.approx(plain @ special.softmax(-25 * plain), rel=0.025)
    assert float(tilted.mean()) < 0.92 * plain.mean()


def test_two_blocks_give_the_same_draws_however_they_are_run():
    other = pmg.fit_basis(5 * Y[:, :7], 2)
    with build() as model, pm.Model("b"):
        pmg.Geode("y", other, *pmg.geode_prior(other), observed=5 * Y[:, :7])
    options = {"draws": 300, "chains": 2, "random_seed": 1, "model": model}
    runs = [
        pm.sample(cores=c, mp_ctx=ctx, **options, **QUIET)
        for c, ctx in [(1, None), (2, "fork"), (2, "spawn")]
    ]
    assert all(
        run["posterior"].to_dataset().equals(runs[0]["posterior"].to_dataset()) for run in runs
    )
    whole = [pmg.sample(cores=cores, **options)["posterior"].to_dataset() for cores in (1, 2)]
    assert whole[0].equals(whole[1])
    assert set(whole[0]) == set(runs[0]["posterior"].data_vars)
    alone = pmg.fit_geode(5 * Y[:, :7], 2, random_seed=0).idata["posterior"]["sigma2"]
    assert (
        max(
            z_score(run["b::sigma2"].values, alone.values)
            for run in (whole[0], runs[0]["posterior"])
        )
        < 4
    )


def test_the_step_is_small_and_leaves_other_models_alone():
    wide = low_rank(50, 5000, [1])
    assert (
        len(cloudpickle.dumps(pmg.GeodeGibbs(model=pmg.fit_geode(wide, 3, draws=10).model)))
        < 20_000
    )
    with pm.Model() as model:
        pm.InverseGamma("sigma2", 2, 1)
    assert list(pm.sampling.mcmc.assign_step_methods(model)[1]) == [pm.NUTS]
