import numpy as np
import pytest
from scipy import stats

from pymc_geode.columns.intervals import Box, Gaussian


def random_case(seed, width=5):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(width, width + 3))
    covariance, mean = root @ root.T / width, rng.normal(size=width)
    row = rng.multivariate_normal(mean, covariance)
    lower = np.array([row[0], row[1] - 0.8, -np.inf, row[3] - 1, -np.inf])
    upper = np.array([row[0], row[1] + 0.6, row[2] + 0.2, np.inf, np.inf])
    return (
        Gaussian(mean, np.linalg.inv(covariance), 1e12),
        covariance,
        Box(lower[None], upper[None]),
    )


def given_first(mean, covariance, value):
    slope = covariance[1:, 0] / covariance[0, 0]
    return mean[1:] + slope * (value - mean[0]), covariance[1:, 1:] - np.outer(
        slope, covariance[0, 1:]
    )


@pytest.mark.parametrize("seed", range(3))
def test_moments_and_probability_match_rejection_sampling(seed):
    model, covariance, box = random_case(seed)
    mean, covariance = given_first(model.mean, covariance, box.lower[0, 0])
    draws = np.random.default_rng(0).multivariate_normal(mean, covariance, 2_000_000)
    kept = draws[((draws > box.lower[0, 1:]) & (draws < box.upper[0, 1:])).all(axis=1)]
    found = model.given(box, np.random.default_rng(1).normal(size=(3, 1, 5)))
    np.testing.assert_allclose(found.means[0, 1:], kept.mean(axis=0), atol=0.03)
    np.testing.assert_allclose(found.spread[1:, 1:], np.cov(kept.T), atol=0.04)
    # Whatever the draw, its density and its offset make up the intervals' probability.
    density = stats.multivariate_normal(mean[:3], covariance[:3, :3]).logpdf(found.draws[:, 0, 1:4])
    np.testing.assert_allclose(density + found.offsets[:, 0], np.log(len(kept) / 2e6), atol=0.04)
    known = 1 / np.linalg.inv(covariance)[3, 3]
    assert found.cavity_variance[0, 4] + known == pytest.approx(found.spread[4, 4])


@pytest.mark.parametrize("ends", [(-np.inf, -45), (38, np.inf), (9, 9.5), (0.3, 0.3001), (-1, 2)])
def test_one_interval_is_exact_far_into_the_tails(ends):
    box = Box(*np.reshape(ends, (2, 1, 1)).astype(float))
    found = Gaussian(np.zeros(1), np.eye(1), 1e12).given(box)
    exact = stats.truncnorm(*ends)
    assert found.means[0, 0] == pytest.approx(exact.mean(), abs=1e-3)
    log_mass = stats.norm.logpdf(exact.mean()) - exact.logpdf(exact.mean())
    assert found.log_mass[0] == pytest.approx(log_mass, abs=2e-3)


def test_em_finds_the_correlation_behind_signs_and_a_limit():
    covariance = np.array([[1, 0.7, 0.5], [0.7, 1, 0.6], [0.5, 0.6, 1]])
    latent = np.random.default_rng(0).multivariate_normal(np.zeros(3), covariance, 4000)
    lower, upper = latent.copy(), latent.copy()
    lower[:, 0], upper[:, 0] = np.where(latent[:, 0] > 0, [[0], [np.inf]], [[-np.inf], [0]])
    lower[latent[:, 1] < 0.3, 1], upper[latent[:, 1] < 0.3, 1] = -np.inf, 0.3
    start = np.column_stack([np.sign(latent[:, 0]), latent[:, 1].clip(0.3), latent[:, 2]])
    model = Gaussian.learn(Box(lower, upper), start)
    found = np.linalg.inv(model.precision)
    sd = np.sqrt(found.diagonal())
    np.testing.assert_allclose(found / np.outer(sd, sd), covariance, atol=0.04)
    np.testing.assert_allclose([model.mean[1], sd[1]], [0, 1], atol=0.06)
