import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import low_rank

import pymc_geode as pmg
from pymc_geode.density import routes


def assert_matches_svd(Y, basis, d, tolerance=1e-7):
    rows = basis.training_statistics
    for fold in range(basis.folds.max() + 1):
        held = basis.folds == fold
        train = Y[~held] if basis.cross_fit else Y
        deviation = Y[held] - train.mean(axis=0)
        scores = deviation @ np.linalg.svd(train - train.mean(axis=0), full_matrices=False)[2][:d].T
        np.testing.assert_allclose(
            np.abs(rows.scores[held, :d]), np.abs(scores), atol=tolerance * 100
        )
        total = rows.residual[held] + np.square(rows.scores[held]).sum(axis=1)
        np.testing.assert_allclose(total, np.square(deviation).sum(axis=1), rtol=tolerance)


@given(st.integers(8, 40), st.integers(4, 60), st.booleans(), st.integers(0, 99))
def test_statistics_are_those_of_each_folds_own_svd(n, width, cross_fit, seed):
    Y = low_rank(n, width, [4, 2], seed)
    basis = pmg.fit_basis(Y, 2, cross_fit=cross_fit)
    assert_matches_svd(Y, basis, 2)
    np.testing.assert_allclose(basis.axes.T @ basis.axes, np.eye(2), atol=1e-10)


@pytest.mark.parametrize("shape", [(150, 200), (200, 150)])
def test_the_randomized_route_finds_the_same_axes(shape, monkeypatch):
    monkeypatch.setattr(routes, "MAX_STORED_SIDE", 10)
    Y = low_rank(*shape, [4, 2])
    assert_matches_svd(Y, pmg.fit_basis(Y, 4), 2, 1e-6)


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
    assert fit.logpdf(Y[:60]).mean() > own.mean() + 30
