"""The filters against dense algebra."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from line_reference import noise_variance, signal_covariance
from scipy import stats

from pymc_geode import kernels
from pymc_geode.gp.line.design import Layout
from pymc_geode.gp.line.predict import Conditions


def problem(seed, n, width, seasonal):
    """Irregular and repeated inputs, gaps, events, outliers and two volatilities."""
    rng = np.random.default_rng(seed)
    interval = np.append(0, rng.choice([0, 0.3, 1, 1, 4], n - 1))
    layout = Layout(interval, rng.normal(size=(n, 4 * seasonal)), *rng.uniform(0.1, 2, (4, width)))
    marks = rng.integers(0, [[[4]], [[3]]], (2, n, width)) * (rng.random((2, n, width)) < 0.15)
    log_variance = rng.normal(-2, 1, (6 + 2 * seasonal, width))
    conditions = Conditions(log_variance, rng.normal(1, 0.5, 2), rng.choice([0.5, 3], n), *marks)
    values = np.where(rng.random((n, width)) < 0.25, np.nan, 3 * rng.normal(size=(n, width)))
    values[0] = 1
    return layout, conditions, values


def posterior(layout, conditions, y, j):
    seen, signal = ~np.isnan(y), signal_covariance(layout, conditions, j)
    whole = (signal + np.diag(noise_variance(layout, conditions, j)))[np.ix_(seen, seen)]
    gain = np.linalg.solve(whole, signal[seen]).T
    return whole, gain @ y[seen], signal - gain @ signal[seen]


@given(st.integers(0, 999), st.integers(1, 20), st.integers(1, 9), st.booleans())
def test_density_and_smoother_match_dense_algebra(seed, n, width, seasonal):
    layout, conditions, values = problem(seed, n, width, seasonal)
    logp = kernels.line.line_logp(layout, conditions, values)
    found = kernels.line.line_smooth(layout, conditions, values)
    for j, y in enumerate(values.T):
        seen, (whole, mean, covariance) = ~np.isnan(y), posterior(layout, conditions, y, j)
        assert logp[j] == pytest.approx(stats.multivariate_normal(cov=whole).logpdf(y[seen]))
        np.testing.assert_allclose(found.mean[:, j], mean, atol=1e-7)
        np.testing.assert_allclose(found.variance[:, j], covariance.diagonal(), atol=1e-7)
        precision = np.linalg.inv(whole)
        np.testing.assert_allclose(found.error_variance[seen, j], 1 / precision.diagonal(), 1e-6)
        left_out = precision @ y[seen] / precision.diagonal()
        np.testing.assert_allclose(found.error[seen, j], left_out, atol=1e-6)


def assert_normal(draws, mean, covariance):
    """Along each of the covariance's axes."""
    variances, axes = np.linalg.eigh(covariance)
    z = (draws - mean) @ axes[:, variances > 1e-7] / np.sqrt(variances[variances > 1e-7])
    np.testing.assert_allclose(z.T @ z / len(z), np.eye(z.shape[1]), atol=6 / np.sqrt(len(z)))
    np.testing.assert_allclose(z.mean(axis=0), 0, atol=4.5 / np.sqrt(len(z)))
    assert stats.kstest(z.ravel(), "norm").pvalue > 1e-3


@pytest.mark.parametrize("seasonal", [False, True])
def test_draws_have_the_posteriors_and_the_priors_covariance(seasonal):
    (layout, conditions, values), rng = problem(1, 18, 5, seasonal), np.random.default_rng(0)
    signal = [kernels.line.line_draw(rng, layout, conditions, values).signal for _ in range(6000)]
    seeds = rng.integers(1, 2**63, (6000, 16))
    simulated = np.array([kernels.line.line_simulate(row, layout, conditions) for row in seeds])
    for j in (0, 4):
        assert_normal(np.array(signal)[..., j], *posterior(layout, conditions, values[:, j], j)[1:])
        noise = np.diag(noise_variance(layout, conditions, j))
        assert_normal(simulated[..., j], 0, signal_covariance(layout, conditions, j) + noise)


def test_bad_arguments_are_refused_and_overflow_is_impossible_data():
    layout, conditions, values = problem(0, 6, 2, False)
    with pytest.raises(ValueError, match="6 parts"):
        kernels.line.line_logp(layout, conditions._replace(log_variance=np.zeros((8, 2))), values)
    with pytest.raises(ValueError, match="events"):
        kernels.line.line_logp(layout, conditions._replace(events=conditions.events + 4), values)
    huge = conditions._replace(log_variance=np.full((6, 2), 1e4))
    assert (kernels.line.line_logp(layout, huge, values) == -np.inf).all()
