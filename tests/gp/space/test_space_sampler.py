from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import conditional, kernel, normal_logpdf, z_score
from scipy import stats

from pymc_geode.gp.inputs import read_panel
from pymc_geode.gp.long import Given
from pymc_geode.gp.space.chain import Chain
from pymc_geode.gp.space.fit import SpaceFit
from pymc_geode.gp.space.graph import Graph
from pymc_geode.gp.space.model import draw_table
from pymc_geode.gp.space.sampler import as_datatree, run_chains
from pymc_geode.gp.space.search import first_survey

RNG = np.random.default_rng(0)
X, Y = RNG.random((12, 2)), RNG.normal(size=(12, 3)) * [1, 50, 1] + 7
GAPPY = np.where(np.isin(np.arange(36), [0, 4, 5, 20, 22, 27]).reshape(12, 3), np.nan, Y)


def field_covariance(x, shape):
    t, noise = np.clip(shape[-1], 0, 2), np.exp(shape[-2]) + 1e-8
    shares, scaled = (
        np.maximum(1 - abs(t - np.arange(3)), 0),
        x * np.exp(-shape[:-2]) * (1 + 2 * t) ** 0.5,
    )
    parts = [
        kernel(name, 1, root**0.5, scaled)
        for name, root in (("Matern12", 1), ("Matern32", 3), ("Matern52", 5))
    ]
    return (np.tensordot(shares, parts, 1) + noise * np.eye(len(x))) / (1 + noise)


def dense(survey, x, shape, weights, cell):
    """The mean and covariance of a table's entries, row by row."""
    count, width, back = survey.anchors, len(weights), np.argsort(survey.outputs)
    W = np.diag(weights[:, -1])
    W[:, :count] = weights[:, survey.means : -1]
    A = np.linalg.inv(W)[back] * survey.scale[:, None]
    terms = np.column_stack([np.ones(len(x)), np.equal.outer(cell, range(survey.cells))])
    cov = sum(
        np.kron(field_covariance(x, shape[r]), np.outer(A[:, r], A[:, r])) for r in range(width)
    )
    return (survey.offset - terms @ weights[:, : survey.means].T @ A.T).ravel(), cov


def one_draw(data, x=X):
    """A fit with two anchors and a third output, and its only draw."""
    chain = Chain(first_survey(read_panel(Given(x, data)), 2), np.random.default_rng(0))
    fit = SpaceFit(chain.survey)
    fit.idata = as_datatree(chain.survey, *run_chains([chain], 20, 1, 1))
    return fit, fit._draw(0)


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(2, 17), st.integers(2, 5))
def test_the_filters_are_exact_when_all_sites_are_neighbours(seed, n, dimensions):
    rng = np.random.default_rng(seed)
    x, shape = rng.random((n, dimensions)), rng.normal(0, 1.5, dimensions + 2)
    x[-1] = x[0]
    whiten = Graph.of(x, np.ones(dimensions), None).whitening(shape).toarray()
    np.testing.assert_allclose(whiten @ field_covariance(x, shape) @ whiten.T, np.eye(n), atol=1e-8)


def test_the_models_density_and_every_answer_are_the_dense_gaussians():
    fit, draw = one_draw(Y)
    new, model = np.array([[0.3, 0.4], [0.35, 0.4], [2.0, -1.0]]), fit.model
    x = np.vstack([fit.panel.inputs.x, fit.panel.new_inputs(new, None, None).x])
    mean, cov = dense(fit.survey, x, draw.shape, draw.weights, np.zeros(15))
    logp = pytensor.function(
        model.value_vars, model.logp(model["y"]), mode="FAST_COMPILE", on_unused_input="ignore"
    )
    assert logp(draw.shape, np.zeros((3, 3)), draw.weights) == pytest.approx(
        normal_logpdf(Y.ravel(), mean[:36], cov[:36, :36])
    )

    centre, spread = conditional(np.r_[Y.ravel(), np.full(9, np.nan)], mean, cov)
    found, paths = fit.predict(new), fit.sample(4000, new, random_seed=0).values.reshape(-1, 9)
    np.testing.assert_allclose(found["mean"].values.ravel(), centre, rtol=1e-6)
    np.testing.assert_allclose(found["sd"].values.ravel() ** 2, spread.diagonal(), rtol=1e-6)
    white = np.linalg.solve(np.linalg.cholesky(spread), (paths - centre).T)
    np.testing.assert_allclose(white @ white.T / 4000, np.eye(9), atol=0.08)
    assert fit.logpdf(new, GAPPY[:3]).values[0] == pytest.approx(
        normal_logpdf(GAPPY[0], centre[:3], spread[:3, :3])
    )

    deleted = [
        conditional(np.where(np.arange(36) == i, np.nan, Y.ravel()), mean[:36], cov[:36, :36])
        for i in range(36)
    ]
    expected = [stats.norm.logpdf(y, m[0], v[0, 0] ** 0.5) for y, (m, v) in zip(Y.ravel(), deleted)]
    np.testing.assert_allclose(
        fit.with_log_likelihood()["log_likelihood"]["y"].values.ravel(), expected, rtol=1e-6
    )


def summaries(shape, weights, log_spread, cell):
    sizes = np.log(np.abs(weights[..., [0, 0, 1, 2, 2], [0, 3, 3, 4, 5]]))
    parts = (
        shape[..., 0, :],
        shape[..., 2, :],
        log_spread[..., 0, :],
        sizes,
        (cell[..., :1] == cell[..., 5:8]),
    )
    return np.concatenate(parts, axis=-1)


@pytest.mark.parametrize("broken", [False, True])
def test_joint_distribution_passes_and_notices_a_wrong_prior(broken):
    survey = replace(first_survey(read_panel(Given(X[:8], GAPPY[:8])), 2), cells=2)
    rng, names = np.random.default_rng(0), ["shape", "weights", "log_spread", "z"]
    model = SpaceFit(survey).model
    prior = summaries(
        *pm.draw([model[name] for name in names], 1500, random_seed=0, mode="FAST_COMPILE")
    )
    chain = Chain(replace(survey, shape_root=0.6 * survey.shape_root) if broken else survey, rng)
    chain.proposal, state, found = (
        chain.proposal._replace(root=3 * chain.proposal.root),
        chain.state,
        [],
    )
    for _ in range(800 if broken else 4000):
        filters = [survey.graph.whitening(shape).toarray() for shape in state.shape]
        fields = np.linalg.solve(filters, rng.standard_normal((3, 8, 1)))[..., 0].T
        means = survey.components(state.weights, np.zeros((8, 3)), state.cell)
        state.values[:] = survey.mixing(state.weights).outputs(fields - means)
        trace = chain.sweeps(2)
        found.append(summaries(trace.shape, trace.weights, trace.log_spread, trace.cell)[-1])
    found, centre = np.array(found), prior.mean(axis=0)
    scores = [
        z_score((a - c) ** k, (b - c) ** k)
        for a, b, c in zip(found.T, prior.T, centre)
        for k in (1, 2)
    ]
    assert (max(scores) > 4) == broken


def test_gaps_are_drawn_from_their_conditional_and_simulated_tables_from_the_prior():
    fit, draw = one_draw(GAPPY)
    survey, chain, white = fit.survey, Chain(fit.survey, np.random.default_rng(1)), []
    rows, columns = survey.rows[survey.gap_site], survey.outputs[survey.gap_output]
    order, anchored = np.lexsort([columns, rows]), survey.gap_output < survey.anchors
    trace = chain.sweeps(800)
    for shape, weights, filled in zip(trace.shape, trace.weights, trace.filled):
        mean, cov = dense(survey, fit.panel.inputs.x, shape, weights, np.zeros(12))
        table, values = GAPPY.copy(), survey.offset[columns] + survey.scale[columns] * filled
        table[rows[anchored], columns[anchored]] = values[
            anchored
        ]  # The last block drawn is the other output's.
        centre, spread = conditional(table.ravel(), mean, cov)
        white.append(
            np.linalg.solve(np.linalg.cholesky(spread), values[order][~anchored[order]] - centre)
        )
    assert stats.kstest(np.ravel(white), "norm").pvalue > 0.01
    mean, cov = dense(survey, fit.panel.inputs.x, draw.shape, draw.weights, np.zeros(12))
    tables = draw_table(survey, draw.shape, draw.weights, draw.cell, rng=chain.rng, size=(4000,))
    white = np.linalg.solve(np.linalg.cholesky(cov), (tables.reshape(4000, -1) - mean).T)
    np.testing.assert_allclose(white @ white.T / 4000, np.eye(36), atol=0.09)
