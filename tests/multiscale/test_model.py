from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import curve, evaluate, hide, z_score
from scipy import stats
from scipy.special import logsumexp

import pymc_geode as pmg
from pymc_geode.modelling.interpreter import INTERPRETED
from pymc_geode.multiscale import pairs as pairing
from pymc_geode.multiscale.bands import band_edges
from pymc_geode.multiscale.pairs import pairs_of
from pymc_geode.multiscale.tree import _with_nu
from pymc_geode.tables.inputs import as_table

Y, NEW = curve(90, 5, noise=0.4), curve(12, 5, seed=1, noise=0.4)


def with_nu(tree, nu):
    return replace(tree, basis=_with_nu(tree.basis, nu))


@pytest.fixture(scope="module", params=[np.inf, 5.0])
def tree(request):
    return with_nu(pmg.fit_tree(Y, max_depth=2, prune=False), request.param)


def covariance(tree, t, alpha2, sigma2):
    axes, scale = tree.subspace(t)[1], tree.basis.noise.scale
    by_axis = np.repeat(alpha2[tree.band_node == t], np.diff(tree.nodes[t].edges))
    return (axes * by_axis @ axes.T + sigma2[t] * np.eye(len(axes))) * np.outer(scale, scale)


def dense(tree, rows, weights, alpha2, sigma2):
    logp = np.empty((len(rows), tree.n_nodes))
    for t in range(tree.n_nodes):
        mean, cov = tree.subspace(t)[0], covariance(tree, t, alpha2, sigma2)
        for i, seen in enumerate(~np.isnan(rows)):
            law = stats.multivariate_t(mean[seen], cov[np.ix_(seen, seen)], tree.basis.noise.nu)
            logp[i, t] = np.log(weights[t]) + law.logpdf(rows[i, seen])
    return logsumexp(logp, axis=1)


@pytest.mark.parametrize("nu", [np.inf, 4.0])
@pytest.mark.parametrize("gaps", [0, 0.4, "a free value"])
def test_logp_and_gradient_match_the_dense_mixture(gaps, nu):
    rng = np.random.default_rng(0)
    data = rng.standard_normal((126, 22)) * np.geomspace(20, 1, 22) @ rng.standard_normal((22, 22))
    tree = with_nu(pmg.fit_tree(data[:120], max_depth=1, prune=False), nu)
    assert tree.band_size.max() > 1
    free = gaps == "a free value"
    rows = data[120:] if free else hide(data[120:], gaps)
    sizes = np.array([node.sigma2 for node in tree.nodes])

    def parts(theta):
        value = rows + theta[3] * np.cos(np.arange(22)) if free else rows
        return value, theta[:3] / theta[:3].sum(), 50 * theta[7:], sizes * theta[4:7]

    at, theta = rng.uniform(1, 3, tree.n_bands + 7), pt.vector(shape=(tree.n_bands + 7,))
    value, *parameters = parts(theta)
    logp = pm.logp(pmg.MultiscaleGeode.dist(tree, *parameters), value)
    found, slope = evaluate([logp, pt.grad(logp @ np.arange(1.0, 7), theta)], [theta], at)
    np.testing.assert_allclose(found, dense(tree, *parts(at)), rtol=1e-7)
    for h in 1e-5 * rng.standard_normal((3, len(at))):
        up, down = (dense(tree, *parts(point)) @ np.arange(1.0, 7) for point in (at + h, at - h))
        assert slope @ h == pytest.approx((up - down) / 2, rel=1e-4)


def test_draws_follow_the_density(tree):
    weights, alpha2, sigma2 = np.eye(7)[4], np.linspace(1, 2, tree.n_bands), np.full(7, 0.3)
    dist = pmg.MultiscaleGeode.dist(tree, weights, alpha2, sigma2, shape=(4000, 5))
    apart = pm.draw(dist, random_seed=0, mode=INTERPRETED) - tree.subspace(4)[0]
    distances = (apart * np.linalg.solve(covariance(tree, 4, alpha2, sigma2), apart.T).T).sum(
        axis=1
    )
    assert stats.kstest(distances / 5, stats.f(5, min(tree.basis.noise.nu, 1e6)).cdf).pvalue > 1e-3


def test_data_containers_give_the_same_logp(tree):
    rows, found = np.vstack([NEW[:2], Y[[5, 3]]]), []
    for wrap in (np.asarray, lambda v: pm.Data("v", v)):
        with pm.Model() as model:
            pmg.MultiscaleGeode("y", tree, np.full(7, 1 / 7), 2.0, 0.3, observed=wrap(rows))
        found.append(evaluate(model.logp(sum=False)[0]))
    np.testing.assert_allclose(*found)


def test_bands_cover_every_axis_once():
    for rank in (1, 13, 500):
        edges = band_edges(rank)
        assert (edges[0], edges[-1], np.diff(edges).min()) == (0, rank, 1)


def build(tree, rows):
    with pm.Model() as model:
        observed = rows() if callable(rows) else rows
        pmg.MultiscaleGeode("y", tree, *pmg.multiscale_prior(tree, prior_rows=4), observed=observed)
    return model


def test_the_sampler_scores_rows_as_the_density_does(tree):
    rows = hide(NEW, 0.1)
    idata = pmg.sample(1, chains=1, model=build(tree, rows), random_seed=0)
    drawn = (idata["posterior"][name].values[0, 0] for name in ("weight", "alpha2", "sigma2"))
    expected = dense(tree, rows, *drawn).sum()
    assert idata["sample_stats"]["loglik"].item() == pytest.approx(expected, rel=1e-9)


def test_the_sampler_follows_set_data(tree):
    model, options = build(tree, lambda: pm.Data("rows", Y[:7])), {"chains": 1, "random_seed": 0}
    pm.set_data({"rows": NEW}, model=model)
    found, expected = (pmg.sample(3, model=m, **options) for m in (model, build(tree, NEW)))
    np.testing.assert_allclose(found["posterior"]["weight"], expected["posterior"]["weight"])


def test_expected_statistics_have_the_exact_density_and_gradient(tree):
    rows = tree.nodes[1].subspace.view(tree.basis.project(as_table(hide(NEW, 0.4)))).statistics()
    node = tree.nodes[1].estimate()
    stand_in = pairing._expected(rows, node)
    u, sigma2 = node.u * (1 - 1e-5 * np.arange(node.u.size)), node.sigma2 * (1 + 1e-5)
    found, exact = (part.log_density(u, sigma2) for part in (stand_in, rows))
    assert (
        np.abs(found - exact).max()
        < 1e-3 * np.abs(exact - rows.log_density(node.u, node.sigma2)).max()
    )


@pytest.mark.parametrize(("nu", "gaps", "broken"), [(5.0, 0.2, False), (np.inf, 0, True)])
def test_joint_distribution_passes_and_notices_a_dropped_term(nu, gaps, broken):
    tree = with_nu(pmg.fit_tree(Y, max_depth=2, prune=False), nu)
    model, rng, nu = build(tree, NEW), np.random.default_rng(0), min(tree.basis.noise.nu, 1e9)
    block = pmg.MultiscaleGibbs(model=model).blocks[0].for_chain(rng)
    trace, means = (
        np.empty((400 if broken else 600, len(block.state))),
        [tree.subspace(t)[0] for t in range(7)],
    )
    for row in trace:
        values, rows = block.draws(block.state[None])["posterior"], []
        for t in rng.choice(7, 4, p=values["weight"][0]):
            root = np.linalg.cholesky(covariance(tree, t, values["alpha2"][0], values["sigma2"][0]))
            rows.append(means[t] + root @ rng.standard_normal(5) / np.sqrt(rng.chisquare(nu) / nu))
        pairs = pairs_of(tree, as_table(hide(np.array(rows), gaps)))
        block.fixed = [pairs._replace(squares=pairs.squares * (not broken))]
        block._pool([])
        block.sweeps(rng, row[None])
    found, names = block.draws(trace)["posterior"], ["weight", "sigma2", "scale_sigma2", "u"]
    prior = pm.draw([model[name] for name in names], 1000, random_seed=0, mode=INTERPRETED)
    worst = max(
        z_score(np.log(found[n][:, j]), np.log(p[:, j]))
        for n, p in zip(names, prior)
        for j in range(3)
    )
    assert worst > 5 if broken else worst < 4


def test_posterior_matches_nuts_on_the_same_logp():
    tree = with_nu(pmg.fit_tree(Y, 2, max_depth=1, prune=False), 5.0)
    quiet = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 0}
    quiet |= {"chains": 1, "compile_kwargs": {"mode": INTERPRETED}}
    with build(tree, curve(30, 5, seed=1, noise=0.4)) as model:
        ours = pm.sample(1000, **quiet)["posterior"]
        options = {"compile_kwargs": quiet["compile_kwargs"]}
        steps = [
            pm.NUTS(model.continuous_value_vars, max_treedepth=3, early_max_treedepth=3, **options),
            pm.Metropolis([model["bands_used"]], **options),
        ]
        theirs = pm.sample(400, tune=150, step=steps, **quiet)["posterior"]
    for name in ("weight", "sigma2"):
        for t in range(3):
            assert z_score(ours[name].values[..., t], theirs[name].values[..., t]) < 4
