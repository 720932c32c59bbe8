import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from reference import low_rank, uneven

import pymc_geode as pmg
from pymc_geode.density import routes, survey_wide
from pymc_geode.density.crossfit import cross_fit_table
from pymc_geode.tables.inputs import as_table


def assert_matches_svd(Y, found, d, tolerance=1e-7):
    """Each fold's rows, on the weighted regression and SVD of the other rows."""
    basis, roots = found.basis, np.sqrt(found.weights)[:, None]
    rows, design, Y = basis.training_statistics, basis.covariates.design, Y / basis.noise.scale
    for fold in range(basis.folds.max() + 1):
        held = basis.folds == fold
        train = ~held if basis.cross_fit else held
        deviation = Y - design @ np.linalg.lstsq((roots * design)[train], (roots * Y)[train])[0]
        axes = np.linalg.svd((roots * deviation)[train], full_matrices=False)[2][:d].T
        scores = deviation[held] @ axes
        np.testing.assert_allclose(
            np.abs(rows.scores[held, :d]), np.abs(scores), atol=tolerance * 100
        )
        if (
            Y.shape[0] >= Y.shape[1] or (basis.noise.scale == 1).all()
        ):  # Or it allows for the scales.
            total = rows.residual[held] + np.square(rows.scores[held]).sum(axis=1)
            np.testing.assert_allclose(
                total, np.square(deviation[held]).sum(axis=1), rtol=tolerance
            )


def fitted(Y, d, **options):
    return cross_fit_table(as_table(Y).for_fitting(3, 2), d, kinds="real", **options)


@given(
    st.integers(10, 40),
    st.integers(4, 60),
    st.booleans(),
    st.booleans(),
    st.integers(0, 2),
    st.integers(0, 99),
)
def test_statistics_are_those_of_each_folds_own_svd(n, width, cross_fit, adaptive, q, seed):
    Y, noise = (
        uneven(low_rank(n, width, [4, 2], seed), seed, nu=10),
        "adaptive" if adaptive else "isotropic",
    )
    covariates = low_rank(n, q, [], seed + 1) if q else None
    found = fitted(Y, 2, cross_fit=cross_fit, noise=noise, covariates=covariates)
    assume(not len(found.basis.wild))
    assert_matches_svd(Y, found, 2)
    np.testing.assert_allclose(found.basis.axes.T @ found.basis.axes, np.eye(2), atol=1e-10)


@pytest.mark.parametrize("shape", [(150, 200), (200, 150)])
def test_the_randomized_route_finds_the_same_axes(shape, monkeypatch):
    monkeypatch.setattr(routes, "MAX_STORED_SIDE", 10)
    Y = uneven(low_rank(*shape, [4, 2]))
    assert_matches_svd(Y, fitted(Y, 4, covariates=np.arange(shape[0]) % 2), 2, 1e-6)


@pytest.mark.parametrize("noise", [1, 1e-5])
def test_single_precision_loses_nothing_of_the_noise(noise, monkeypatch):
    Y = uneven(low_rank(40, 900, [3 / noise, 1 / noise]))
    exact = fitted(Y, 2).basis.training_statistics
    monkeypatch.setattr(survey_wide, "SINGLE_PRECISION_ENTRIES", 0)
    found = fitted(Y, 2).basis.training_statistics
    np.testing.assert_allclose(found.residual, exact.residual, rtol=1e-3)


def test_groups_and_duplicates_share_a_fold():
    Y, groups = low_rank(60, 30, [3]), np.repeat(list("abcdefghijkl"), 5)
    Y[59] = Y[0]
    folds = pmg.fit_basis(Y, 3, groups=groups).folds
    assert (np.ptp(folds.reshape(12, 5), axis=1) == 0).all()
    assert folds[59] == folds[0] != folds[20]


def test_rows_with_gaps_score_like_rows_never_seen():
    Y = low_rank(160, 600, 1 / np.arange(1, 25) ** 0.7, gaps=0.3)
    fit = pmg.fit_geode(Y[:60], draws=100, random_seed=0)
    own, new = fit.logpdf(), fit.logpdf(Y[60:])
    assert abs(own.mean() - new.mean()) < 3 * np.sqrt(own.var() / 60 + new.var() / 100) + 3
    np.testing.assert_allclose(fit.logpdf(Y[[61, 7, 3]]), [new[1], own[7], own[3]])


def test_scales_give_training_rows_no_advantage_at_great_width():
    """Each scale has seen each training row, which is worth D / N = 500 nats a row here."""
    Y = low_rank(140, 20_000, [1, 0.5]) * np.exp(np.random.default_rng(1).normal(size=20_000))
    fit = pmg.fit_geode(Y[:40], draws=100, random_seed=0)
    assert abs(fit.logpdf().mean() - fit.logpdf(Y[40:]).mean()) < 100
