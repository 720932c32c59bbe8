import itertools

import numpy as np
import pymc as pm
import pytest
from reference import centres, conditional, gp_covariance, kernel, normal_logpdf, z_score
from scipy.special import betaln, softmax

import pymc_geode as pmg
from pymc_geode.gp import moves
from pymc_geode.gp.step import CollapsedBlock

QUIET = {
    "progressbar": False,
    "compute_convergence_checks": False,
    "chains": 2,
    "cores": 1,
    "random_seed": 0,
}
RNG = np.random.default_rng(0)
X = RNG.permutation(np.arange(8.0))
Y = 0.7 * RNG.standard_normal((8, 2)) + 1.5 * (X > 3)[:, None]
SIGMA = [0.5, 1.0]


def dense_covariance(x, z, level, regimes=1):
    middle = centres(x, z)
    between = kernel(level, 1.2, 2.0, middle) if level else 1.44 * np.eye(len(middle))
    local = kernel("Matern32", 0.5, 2.0, x) + np.diag(np.take(SIGMA, z % regimes) ** 2)
    return gp_covariance(z, between, local, 0, np.ones((2, 1)))


def build(x, level, regimes=1, data=Y, **options):
    dims = x.reshape(len(x), -1).shape[1]
    with pm.Model() as model:
        z = pmg.Partition("z", x, expected_changes=1.0, regimes=regimes)
        between = 1.44 * pm.gp.cov.ExpQuad(dims, 2.0) if level else pm.gp.cov.WhiteNoise(1.2)
        local = 0.25 * pm.gp.cov.Matern32(dims, 2.0)
        observed = data() if callable(data) else data[: len(x)]
        pmg.MultiOutputGP("y", x, z, between, local, SIGMA[:regimes], observed=observed, **options)
    return model


def enumerate_partitions(x, regimes):
    """Every partition, with its log prior, written out independently of the package."""
    n, sites = len(x), np.unique(x, axis=0)
    for marks in map(np.array, itertools.product(range(-1, regimes), repeat=n)):
        on = np.flatnonzero(marks >= 0)
        if not len(on) or (x.ndim == 1 and marks[0] < 0):
            continue
        logp = betaln(len(on), n - 2 + n - len(on)) - betaln(1, n - 2) - len(on) * np.log(regimes)
        if x.ndim == 1:
            piece = np.searchsorted(sites[on], x, side="right") - 1
            yield piece * regimes + marks[on][piece], logp
        else:
            centre = on[np.linalg.norm(x[:, None] - sites[on], axis=2).argmin(axis=1)]
            yield centre * regimes + marks[centre], logp + np.log(len(on) / n)


def features(z, regimes):
    return np.column_stack([z[:, :, None].__eq__(z[:, None]).reshape(len(z), -1), z % regimes])


@pytest.mark.parametrize(
    ("x", "level", "regimes", "variant"),
    [
        (X, None, 1, None),
        (X, "ExpQuad", 1, None),
        (X, None, 1, "dense"),
        (X[:6], None, 2, None),
        (X[:6], "ExpQuad", 1, "potential"),
        (RNG.random((6, 2)), None, 2, None),
        (3 * RNG.random((6, 2)), "ExpQuad", 1, None),
        (X[:6], "ExpQuad", 2, None),
    ],
)
def test_the_partitions_posterior_matches_enumeration(x, level, regimes, variant):
    labels, prior = map(np.array, zip(*enumerate_partitions(x, regimes)))
    assert np.exp(prior).sum() == pytest.approx(1)
    data, mean = Y[: len(x)].ravel(), np.zeros(2 * len(x))
    logp = prior + [
        normal_logpdf(data, mean, dense_covariance(x, z, level, regimes)) for z in labels
    ]
    with build(x, level, regimes, solver="dense" if variant == "dense" else None) as model:
        if variant == "potential":
            pm.Potential("more pieces", 1.0 * model["z"].max())
            logp += labels.max(axis=1)
        assert isinstance(pmg.PartitionGibbs().blocks[0], CollapsedBlock) == (
            variant != "potential"
        )
        z = pm.sample(3000, tune=50, **QUIET)["posterior"]["z"].values.reshape(-1, len(x))
    np.testing.assert_allclose(
        features(z, regimes).mean(axis=0), softmax(logp) @ features(labels, regimes), atol=0.06
    )


@pytest.mark.parametrize("broken", [False, True])
def test_joint_distribution_passes_and_notices_a_dropped_term(broken, monkeypatch):
    model, rng = build(X, None, data=lambda: pm.Data("data", Y)), np.random.default_rng(0)
    step, point, pieces = pmg.PartitionGibbs(model=model, rng=0), model.initial_point(), []
    if broken:  # Draws the cuts as if the levels had no variance.
        draw = moves.CutSampler.draw
        monkeypatch.setattr(
            moves.CutSampler, "draw", lambda self, r, m, fit, v: draw(self, r, m, fit, 0.0)
        )
    for _ in range(4000):
        data = rng.multivariate_normal(np.zeros(16), dense_covariance(X, point["z"], None))
        model.set_data("data", data.reshape(8, 2))
        point = step.step(point)[0]
        pieces.append(point["z"].max())
    prior = pm.draw(pmg.Partition.dist(X, 1.0, size=4000), random_seed=0, mode="FAST_COMPILE").max(
        axis=1
    )
    assert (z_score(np.array(pieces), prior) > 4) == broken


def test_sampled_and_integrated_gaps_give_one_posterior():
    gappy, found = Y.copy(), []
    gappy[[1, 4], [0, 1]] = np.nan
    for gaps, sampler in (
        ("sample", "pymc"),
        ("integrate", "pymc"),
        (None, "nutpie"),
        (None, "pymc"),
    ):
        with pm.Model():
            kernels = pm.gp.cov.ExpQuad(1, 2.0), pm.gp.cov.Matern32(1, 2.0)
            sigma = pm.LogNormal("sigma", 0, 0.5)
            pmg.MultiOutputGP(
                "y", X, X > 3, *kernels, sigma, observed=gappy if gaps else Y, gaps=gaps
            )
            found.append(
                pm.sample(800, tune=300, nuts_sampler=sampler, **QUIET)["posterior"]["sigma"].values
            )
            mode = pm.find_MAP(progressbar=False)["sigma"] if len(found) == 4 else None
    assert max(z_score(*found[:2]), z_score(*found[2:])) < 4
    assert np.quantile(found[3], 0.1) < mode < np.quantile(found[3], 0.7)


def test_latent_functions_get_conjugate_draws():
    z = (X > 3).astype(int)
    with pm.Model():
        kernels = pm.gp.cov.WhiteNoise(1.2), 0.25 * pm.gp.cov.Matern32(1, 2.0)
        pm.Normal("y", pmg.MultiOutputGP("f", X, z, *kernels, 0.5, shape=(8, 2)), 0.6, observed=Y)
        assert isinstance(pmg.LatentGibbs(), pmg.LatentGibbs)
        draws = pm.sample(1500, tune=0, **QUIET)["posterior"]["f"].values.reshape(-1, 16)
    prior = dense_covariance(X, z, None)
    joint = np.block([[prior, prior], [prior, prior + 0.36 * np.eye(16)]])
    mean, cov = conditional(np.r_[np.full(16, np.nan), Y.ravel()], np.zeros(32), joint)
    np.testing.assert_allclose(draws.mean(axis=0), mean, atol=0.04)
    np.testing.assert_allclose(np.cov(draws.T), cov, atol=0.03)
