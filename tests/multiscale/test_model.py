import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import curve, evaluate, hide, normal_logpdf, subspace_covariance, z_score
from scipy.special import logsumexp

import pymc_geode as pmg
from pymc_geode.multiscale.bands import band_edges
from pymc_geode.multiscale.pairs import pairs_of
from pymc_geode.tables.inputs import as_table

Y, NEW = curve(90, 5, noise=0.4), curve(12, 5, seed=1, noise=0.4)
TREE = pmg.fit_tree(Y, max_depth=2, prune=False)


def dense(tree, rows, weights, alpha2, sigma2):
    logp = []
    for t, node in enumerate(tree.nodes):
        mean, axes = tree.subspace(t)
        cov = subspace_covariance(
            axes, np.repeat(alpha2[tree.band_node == t], np.diff(node.edges)), sigma2[t]
        )
        logp.append([np.log(weights[t]) + normal_logpdf(y, mean, cov) for y in rows])
    return logsumexp(logp, axis=0)


@pytest.mark.parametrize("gaps", [0, 0.4])
def test_logp_and_gradient_match_the_dense_mixture(gaps):
    rng = np.random.default_rng(0)
    data = rng.standard_normal((126, 22)) * np.geomspace(20, 1, 22)
    tree, rows = pmg.fit_tree(data[:120], max_depth=1, prune=False), hide(data[120:], gaps)
    assert tree.band_size.max() > 1
    weights, at, theta = (
        rng.dirichlet(np.ones(3)),
        rng.uniform(5, 30, tree.n_bands + 3),
        pt.vector(),
    )
    dist = pmg.MultiscaleGeode.dist(tree, weights, theta[3:], theta[:3])
    logp = pm.logp(dist, rows)
    found, slope = evaluate([logp, pt.grad(logp.sum(), theta)], [theta], at)
    np.testing.assert_allclose(found, dense(tree, rows, weights, at[3:], at[:3]), rtol=1e-8)
    h = 1e-4 * rng.standard_normal(len(at))
    up, down = (dense(tree, rows, weights, t[3:], t[:3]).sum() for t in (at + h, at - h))
    assert slope @ h == pytest.approx((up - down) / 2, rel=1e-4)


def test_data_containers_give_the_same_logp():
    rows, found = np.vstack([NEW[:2], Y[[5, 3]]]), []
    for wrap in (np.asarray, lambda v: pm.Data("v", v)):
        with pm.Model() as model:
            pmg.MultiscaleGeode("y", TREE, np.full(7, 1 / 7), 2.0, 0.3, observed=wrap(rows))
        found.append(evaluate(model.logp(sum=False)[0]))
    np.testing.assert_allclose(*found)


def test_bands_cover_every_axis_once():
    assert [(band_edges(rank)[-1], np.diff(band_edges(rank)).min()) for rank in (1, 13)] == [
        (1, 1),
        (13, 1),
    ]


def build(rows):
    with pm.Model() as model:
        pmg.MultiscaleGeode("y", TREE, *pmg.multiscale_prior(TREE, prior_rows=4), observed=rows)
    return model


@pytest.mark.parametrize(("gaps", "broken"), [(0, False), (0.3, False), (0, True)])
def test_joint_distribution_passes_and_notices_a_dropped_term(gaps, broken):
    model, rng = build(NEW), np.random.default_rng(0)
    block = pmg.MultiscaleGibbs(model=model).blocks[0].for_chain(rng)
    trace, subspaces = np.empty((1500, len(block.state))), [TREE.subspace(t) for t in range(7)]
    for row in trace:
        values, rows = block.draws(block.state[None])["posterior"], []
        for t in rng.choice(7, 4, p=values["weight"][0]):
            latent = np.sqrt(values["alpha2"][0, TREE.band_node == t]) * rng.standard_normal(
                TREE.nodes[t].rank
            )
            rows.append(
                subspaces[t][0]
                + subspaces[t][1] @ latent
                + np.sqrt(values["sigma2"][0, t]) * rng.standard_normal(5)
            )
        pairs = pairs_of(TREE, as_table(hide(np.array(rows), gaps)))
        block.fixed = [pairs._replace(residual=pairs.residual * (not broken))]
        block._pool([])
        block.sweeps(rng, row[None])
    found, names = block.draws(trace)["posterior"], ["weight", "sigma2", "scale_sigma2", "u"]
    prior = pm.draw([model[name] for name in names], 3000, random_seed=0)
    worst = max(
        z_score(np.log(found[n][:, j]), np.log(p[:, j]))
        for n, p in zip(names, prior)
        for j in range(3)
    )
    assert worst > 6 if broken else worst < 4


def test_posterior_matches_nuts_on_the_same_logp():
    quiet = {
        "progressbar": False,
        "compute_convergence_checks": False,
        "chains": 2,
        "cores": 1,
        "random_seed": 0,
    }
    with build(NEW) as model:
        ours = pm.sample(1000, **quiet)["posterior"]
        steps = [pm.NUTS(model.continuous_value_vars), pm.Metropolis([model["bands_used"]])]
        theirs = pm.sample(700, tune=300, step=steps, **quiet)["posterior"]
    for name in ("scale_weight", "scale_sigma2"):
        assert (
            max(z_score(ours[name].values[..., s], theirs[name].values[..., s]) for s in range(3))
            < 4
        )
