import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import centres, conditional, evaluate, gp_covariance, hide, kernel, normal_logpdf

import pymc_geode as pmg
from pymc_geode.gp.density import split
from pymc_geode.gp.solver import Solver
from pymc_geode.modelling.graphs import parameters

THETA = np.array([0.8, 1.5, 0.4, 0.7, 2.5, 0.3, 1.1, 4.0, 1.6, 0.6])


class Case:
    """A model with every option, on unsorted and repeated inputs, and its dense covariance."""

    def __init__(
        self, seed=0, n=11, d=4, r=2, local="Matern32", shared="Matern52", dims=1, level="ExpQuad"
    ):
        rng = np.random.default_rng(seed)
        self.x = rng.uniform(0, 6, (n, dims))
        self.x[-1] = self.x[0]
        self.z = np.digitize(self.x[:, 0], [2, 4])
        self.regime = self.z % 2
        self.loadings = np.linalg.qr(rng.standard_normal((d, r)))[0] * rng.uniform(0.5, 2, r)
        self.amplitudes, self.scale = rng.uniform(0.5, 2, r), rng.uniform(0.5, 2, d)
        self.mu, self.Y = rng.standard_normal((2, n, d))
        self.names = local, shared, level

    def dist(self, t=THETA, **options):
        local, shared, level = self.names
        dims, cov = self.x.shape[1], pm.gp.cov
        own = [
            t[0] ** 2 * getattr(cov, local)(dims, t[1]),
            getattr(cov, local)(dims, t[9]) * t[8] ** 2,
        ]
        common = t[3] ** 2 * getattr(cov, shared)(dims, t[4]) + cov.WhiteNoise(t[5])
        between = t[6] ** 2 * getattr(cov, level)(dims, t[7]) if level else cov.WhiteNoise(t[6])
        options = {"mu": self.mu, "amplitudes": self.amplitudes * t[8], **options}
        return pmg.MultiOutputGP.dist(
            self.x, self.z, between, own, [t[2], 2 * t[2]], cov_shared=common,
            loadings=self.loadings, regimes=self.regime, scale=self.scale, **options,
        )  # fmt: skip

    def covariance(self, t=THETA, noise=1.0):
        (local, shared, level), x, eye = self.names, self.x, np.eye(len(self.x))
        own = [kernel(local, t[0], t[1], x), kernel(local, t[8], t[9], x)]
        own = np.where(self.regime, own[1], own[0]) + noise * eye * (t[2] * (1 + self.regime)) ** 2
        middle = centres(x, self.z)
        between = kernel(level, t[6], t[7], middle) if level else t[6] ** 2 * np.eye(len(middle))
        common = kernel(shared, t[3], t[4], x) + t[5] ** 2 * eye
        total = gp_covariance(self.z, between, own, common, self.loadings * self.amplitudes * t[8])
        units = np.tile(self.scale, len(x))
        return total * np.outer(units, units)

    def logp(self, Y, t=THETA):
        return normal_logpdf(Y.ravel(), self.mu.ravel(), self.covariance(t))

    def solver(self, solver):
        covariance, p = split(evaluate(parameters(self.dist(solver=solver))))
        return Solver(covariance, p.labels, p.level, p.loadings)


MATERNS = st.sampled_from(["Matern12", "Matern32", "Matern52"])
SOLVERS = pytest.mark.parametrize("solver", ["state_space", "dense"])


@given(
    st.integers(0, 1000), st.integers(2, 14), st.integers(1, 12), st.integers(1, 10), MATERNS, MATERNS,
    st.sampled_from(["state_space", "dense"]), st.sampled_from(["ExpQuad", None]), st.sampled_from([0, 0.3]),
)  # fmt: skip
def test_logp_is_the_dense_gaussian(seed, n, d, r, local, shared, solver, level, gaps):
    case = Case(seed, n, d, min(r, d), local, shared, level=level)
    Y = hide(case.Y, gaps, seed)
    Y[0, 0] = 1.0
    found = evaluate(pm.logp(case.dist(solver=solver), Y))
    assert found == pytest.approx(case.logp(Y), rel=2e-5 if "Matern12" in case.names else 1e-8)


@pytest.mark.parametrize("gaps", [0, 0.3])
@pytest.mark.parametrize(("local", "dims"), [("ExpQuad", 2), ("Matern32", 3), ("Cosine", 1)])
def test_any_kernel_in_any_dimension(local, dims, gaps):
    case = Case(local=local, dims=dims)
    Y = hide(case.Y, gaps)
    assert evaluate(pm.logp(case.dist(), Y)) == pytest.approx(case.logp(Y))


@pytest.mark.parametrize(("lengths", "options"), [([1, 3], {}), ([2], {"active_dims": [1]})])
def test_length_scales_by_dimension(lengths, options):
    x, y = np.split(np.random.default_rng(0).standard_normal((6, 3)), [2], axis=1)
    level, local = pm.gp.cov.WhiteNoise(1.0), pm.gp.cov.Matern32(2, lengths, **options)
    dist = pmg.MultiOutputGP.dist(x, np.zeros(6), level, local, 0.5, shape=(6, 1))
    cov = 1 + kernel("Matern32", 1, 1, x[:, -len(lengths) :] / lengths) + 0.25 * np.eye(6)
    assert evaluate(pm.logp(dist, y)) == pytest.approx(normal_logpdf(y[:, 0], np.zeros(6), cov))


@pytest.mark.parametrize("d", [1, 3, 20, 300])
def test_the_papers_model(d):
    rng = np.random.default_rng(d)
    x, z, Y = np.arange(5.0), np.array(["b", "b", "a", "a", "b"]), rng.standard_normal((5, d))
    kernels = pm.gp.cov.ExpQuad(1, 2.0), pm.gp.cov.Matern32(1, 1.5)
    local = kernel("Matern32", 1, 1.5, x) + 0.25 * np.eye(5)
    cov = gp_covariance(z, kernel("ExpQuad", 1, 2.0, centres(x, z)), local, 0, np.ones((d, 1)))
    expected, value = normal_logpdf(Y.ravel(), np.zeros(5 * d), cov), pt.matrix()
    for inputs in (x, pd.date_range("2020-01-01", periods=5)):
        dist = pmg.MultiOutputGP.dist(inputs, z, *kernels, 0.5, shape=Y.shape)
        assert evaluate(pm.logp(dist, Y)) == pytest.approx(expected, rel=1e-6)
        assert evaluate(pm.logp(dist, value), [value], Y) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("solver", "mode", "names", "gaps"),
    [
        ("state_space", "NUMBA", ("Matern32", "Matern52", "ExpQuad"), 0),
        ("state_space", "FAST_COMPILE", ("Matern12", "Matern32", None), 0),
        ("state_space", "FAST_COMPILE", ("Matern52", "Matern12", None), 0.3),
        ("dense", "FAST_COMPILE", ("ExpQuad", "Matern52", "ExpQuad"), 0),
        ("dense", "FAST_COMPILE", ("Matern12", "Matern32", None), 0),
        ("dense", "FAST_COMPILE", ("Matern32", "Cosine", None), 0),
    ],
)
def test_gradient_matches_finite_differences(solver, mode, names, gaps):
    case = Case(3, d=12, r=9, local=names[0], shared=names[1], level=names[2])
    Y, t, mu = hide(case.Y, gaps), pt.vector(), pt.matrix()
    logp = pm.logp(case.dist(t, solver=solver, mu=mu), Y)
    by_theta, by_mu = pytensor.function([t, mu], pt.grad(logp, [t, mu]), mode=mode)(THETA, case.mu)
    steps = 1e-6 * np.eye(len(THETA))
    expected = [(case.logp(Y, THETA + h) - case.logp(Y, THETA - h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(by_theta, expected, rtol=1e-4, atol=1e-5)
    h = 1e-6 * np.random.default_rng(0).standard_normal(Y.shape)
    assert (by_mu * h).sum() == pytest.approx((case.logp(Y - h) - case.logp(Y + h)) / 2, rel=1e-4)


@SOLVERS
def test_prior_draws_have_the_dense_covariance(solver):
    case = Case(n=6, d=3)
    draws = pm.draw(case.dist(solver=solver, size=20_000), random_seed=0, mode="FAST_COMPILE")
    cov = case.covariance()
    whitened = np.linalg.solve(np.linalg.cholesky(cov), (draws - case.mu).reshape(-1, 18).T)
    np.testing.assert_allclose(whitened @ whitened.T / 20_000, np.eye(18), atol=0.04)


@SOLVERS
@pytest.mark.parametrize("level", ["ExpQuad", None])
def test_precision_and_its_diagonal(solver, level):
    case = Case(level=level)
    found, _ = case.solver(solver).smooth((case.Y - case.mu) / case.scale, variance=True)
    precision = np.linalg.inv(case.covariance())
    np.testing.assert_allclose(
        (found.solved / case.scale).ravel(), precision @ (case.Y - case.mu).ravel(), atol=1e-7
    )
    np.testing.assert_allclose(
        (found.variance / case.scale**2).ravel(), precision.diagonal(), rtol=1e-7
    )


def assert_normal(draws, mean, cov, tolerance=0.09):
    sd = np.sqrt(cov.diagonal())
    np.testing.assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=tolerance)
    np.testing.assert_allclose((np.cov(draws.T) - cov) / np.outer(sd, sd), 0, atol=tolerance * 1.2)


@SOLVERS
def test_conjugate_draws_follow_the_dense_posterior(solver):
    case, rng = Case(n=7, d=3), np.random.default_rng(0)
    found, residual = case.solver(solver), (case.Y - case.mu) / case.scale
    units = np.outer(*[np.tile(case.scale, 7)] * 2)
    total, signal = case.covariance() / units, case.covariance(noise=0) / units
    gain = signal @ np.linalg.inv(total)
    draws = np.array([found.draw_functions(rng, residual)[0].ravel() for _ in range(3000)])
    assert_normal(draws, gain @ residual.ravel(), signal - gain @ signal)

    gaps, draws = np.isnan(hide(residual, 0.25)), []
    expected = conditional(np.where(gaps, np.nan, residual).ravel(), np.zeros(21), total)
    for _ in range(8000):
        residual[gaps] = found.draw_gaps(rng, residual, gaps)
        draws.append(residual[gaps])
    assert_normal(np.array(draws), *expected, tolerance=0.15)

    X, prior = rng.standard_normal((7, 2)), np.array([[2.0, 0.5, 0.2], [0.3, 1.0, 0.7]])
    U, design = found.loadings, np.kron(X, np.eye(3))
    precision = design.T @ np.linalg.solve(total, design)
    for q, v in enumerate(prior):
        precision[3 * q : 3 * q + 3, 3 * q : 3 * q + 3] += np.linalg.inv(
            v[2] * np.eye(3) + U * (v[:2] - v[2]) @ U.T
        )
    cov = np.linalg.inv(precision)
    draws = np.array(
        [found.draw_coefficients(rng, residual, X, prior).ravel() for _ in range(3000)]
    )
    assert_normal(draws, cov @ design.T @ np.linalg.solve(total, residual.ravel()), cov)


@SOLVERS
def test_a_bad_proposal_has_no_density(solver):
    case, t = Case(), pt.vector()
    logp = pytensor.function([t], pm.logp(case.dist(t, solver=solver), case.Y), mode="FAST_COMPILE")
    for bad in (np.nan, np.inf):
        assert logp(np.where(np.arange(10) == 0, bad, THETA)) == -np.inf


def test_a_huge_dense_piece_is_refused_with_the_way_out():
    x, quadratic = np.arange(100_000.0), pm.gp.cov.ExpQuad(1, 1.0)
    with pytest.raises(MemoryError, match=r"80\.0 GB.*100,000.*state-space"):
        pmg.MultiOutputGP.dist(x, np.zeros(len(x)), quadratic, quadratic, 1.0, shape=(len(x), 2))


def test_piecewise_kernel_is_one_outputs_covariance():
    x, z = np.arange(6.0)[:, None], np.array([3, 3, 1, 1, 1, 7])
    piecewise = pmg.cov.Piecewise(x, z, pm.gp.cov.ExpQuad(1, 2.0), pm.gp.cov.Matern32(1, 1.5))
    level, local = kernel("ExpQuad", 1, 2.0, centres(x, z)), kernel("Matern32", 1, 1.5, x)
    expected = gp_covariance(z, level, local, 0, np.ones((1, 1)))
    np.testing.assert_allclose(evaluate(piecewise(x, x + 1e-9)), expected, atol=1e-6)
    np.testing.assert_allclose(evaluate(piecewise(x, diag=True)), expected.diagonal())
    with pm.Model() as model:
        pm.gp.Marginal(cov_func=piecewise).marginal_likelihood("y", x, np.sin(x[:, 0]), sigma=0.5)
    wanted = normal_logpdf(np.sin(x[:, 0]), np.zeros(6), expected + 0.25 * np.eye(6))
    assert evaluate(model.logp()) == pytest.approx(wanted, rel=1e-5)
