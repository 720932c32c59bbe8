import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import coverage, hide, low_rank, uneven

import pymc_geode as pmg
from pymc_geode.density import survey
from pymc_geode.density.pooling import learn_pool

pytestmark = pytest.mark.filterwarnings("ignore:Wild cells|Row .* far from")
SHAPES = pytest.mark.parametrize("shape", [(300, 30), (60, 600)], ids=["tall", "wide"])


def fit(Y, **options):
    return pmg.fit_geode(Y, draws=150, chains=2, random_seed=0, **options)


def fill_error(fitted, Y, where):
    return np.sqrt(np.mean((fitted.impute()["mean"].values - Y)[where] ** 2))


@given(st.sampled_from([1.0, 5.0, 20.0]), st.integers(0, 99))
def test_the_pool_recovers_its_prior(dof, seed):
    rng, counts = np.random.default_rng(seed), np.full(5000, 20.0)
    pool = learn_pool(3 * dof / rng.chisquare(dof, 5000) * rng.chisquare(counts), counts)
    assert pool.dof == pytest.approx(dof, rel=0.2)
    assert pool.centre == pytest.approx(3, rel=0.1)


@SHAPES
def test_even_noise_gives_the_papers_model(shape):
    Y = low_rank(*shape, [3, 1])
    ours, papers = pmg.fit_basis(Y, 4), pmg.fit_basis(Y, 4, noise="isotropic")
    assert (ours.noise.scale == 1).all()
    assert ours.noise.nu == np.inf
    np.testing.assert_allclose(
        ours.training_statistics.residual, papers.training_statistics.residual
    )


@pytest.mark.parametrize("shape", [(2000, 25), (20_000, 40), (150, 4000)])
def test_uneven_noise_is_found_and_adds_no_axes(shape):
    rng = np.random.default_rng(0)
    sd, weights = rng.uniform(0.7, 3, shape[1]), rng.gamma(3, 1 / 3, (shape[0], 1))
    signal = rng.normal(size=(shape[0], 5)) @ rng.normal(size=(5, shape[1]))
    fitted = fit((signal + sd * rng.normal(size=shape)) / np.sqrt(weights))
    noise = fitted.basis.noise
    assert fitted.intrinsic_dim == 5
    assert noise.nu == pytest.approx(6, rel=0.25)
    assert np.log(noise.scale).mean() == pytest.approx(0, abs=1e-9)
    assert np.log(noise.scale / sd).std() < 0.08
    assert "decays" not in repr(fitted)


@SHAPES
def test_a_unit_for_each_column_changes_little(shape):
    Y = low_rank(*shape, [2, 1])
    units, gaps = 10 ** np.random.default_rng(0).uniform(-6, 6, shape[1]), np.isnan(hide(Y, 0.1))
    filled = fit(hide(Y, 0.1) * units).impute()["mean"].values / units
    assert np.sqrt(np.mean((filled - Y)[gaps] ** 2)) < 1.02 * fill_error(fit(hide(Y, 0.1)), Y, gaps)


def test_independent_columns_of_any_spread_have_no_axes():
    rng = np.random.default_rng(0)
    assert fit(rng.standard_t(5, (60, 3000)) * np.exp(rng.normal(size=3000))).intrinsic_dim == 0


@SHAPES
@pytest.mark.parametrize("code", [-9999, 9.97e36])
def test_wild_cells_are_named_and_reach_no_fill(shape, code):
    Y = low_rank(*shape, [1, 1, 1])
    gappy = hide(Y, 0.05)
    clean, gaps = fit(gappy), np.isnan(gappy)
    rows = [row for row in range(3, shape[0], 12) if not gaps[row, 4]]
    gappy[rows, 4] = code
    fitted = fit(pd.DataFrame(gappy).add_prefix("c"))
    assert list(zip(fitted.basis.wild.rows, fitted.basis.wild.columns)) == [(r, 4) for r in rows]
    assert f"row {rows[0]}, column 'c4'" in fitted.concerns[0]
    assert fill_error(fitted, Y, gaps) < 1.01 * fill_error(clean, Y, gaps)
    assert (fitted.impute()["mean"].values[rows, 4] == code).all()
    assert set(np.argsort(fitted.logpdf().values)[: len(rows)]) == set(rows)

    new = hide(Y[:2] + 0.1, 0.3)
    with_code, with_gap = new.copy(), new.copy()
    with_code[:, 7], with_gap[:, 7] = code, np.nan
    found, expected = (fitted.impute(v)["upper"].values for v in (with_code, with_gap))
    np.testing.assert_allclose(np.delete(found, 7, 1), np.delete(expected, 7, 1))


@SHAPES
@pytest.mark.parametrize("pilot", ["whole", "sample"])
def test_a_wild_row_captures_no_axis(shape, pilot, monkeypatch):
    if pilot == "sample":
        monkeypatch.setattr(survey, "_pilot_length", lambda table: 150)
    Y = low_rank(*shape, [2, 1])
    gappy = hide(Y, 0.05)
    gaps = np.isnan(gappy) & (np.arange(shape[0]) > 3)[:, None]
    gappy[:4] *= 1e6
    fitted = fit(gappy, kinds="real")
    assert fitted.intrinsic_dim == 2
    assert fill_error(fitted, Y, gaps) < 1.1
    assert "far from all the others" in fitted.concerns[0]


@SHAPES
def test_a_small_distant_cluster_is_not_wild(shape):
    Y = low_rank(*shape, [1])
    Y[: shape[0] // 10, : shape[1] // 4] += 100
    basis = pmg.fit_basis(Y, kinds="real")
    assert not len(basis.wild)
    assert basis.estimates[0] >= 2


def test_a_duplicated_column_leaves_the_noise_alone():
    Y = low_rank(2000, 30, [2, 1, 1])
    fitted = fit(np.c_[Y, Y[:, 0]])
    sd = np.sqrt(fitted._flat("sigma2").mean()) * fitted.basis.noise.scale
    assert fitted.intrinsic_dim <= 4
    np.testing.assert_allclose(sd[1:30], 1, atol=0.1)


def test_sparse_columns_keep_some_noise():
    rng = np.random.default_rng(0)
    Y = np.repeat(rng.random((500, 120)) < 0.02, 4, axis=1) ^ (rng.random((500, 480)) < 0.0005)
    fitted = fit(Y[:250].astype(float))
    own, new = fitted.logpdf(), fitted.logpdf(Y[250:].astype(float))
    assert abs(own.median() - new.median()) < 0.5 * own.std()
    assert not len(fitted.basis.wild)


@pytest.mark.parametrize(("n", "width"), [(40, 200), (200, 30)])
def test_replicates_share_a_fold(n, width):
    Y = np.repeat(low_rank(n, width, [1, 1, 1]), 3, axis=0) + 0.15 * low_rank(3 * n, width, [], 1)
    fitted = fit(Y)
    assert (np.ptp(fitted.basis.folds.reshape(n, 3), axis=1) == 0).all()
    assert fitted.intrinsic_dim == 3
    assert len(np.unique(pmg.fit_basis(low_rank(n, width, [9]), 2).units)) == n


@pytest.mark.parametrize(("n", "width"), [(600, 40), (100, 600)])
def test_two_batches_are_joined_through_the_columns_that_they_share(n, width):
    Y = low_rank(n, width, [1, 1, 1])
    gappy = Y.copy()
    gappy[: n // 2, width * 3 // 5 :] = gappy[n // 2 :, : width * 2 // 5] = np.nan
    fitted = fit(gappy)
    assert fill_error(fitted, Y, np.isnan(gappy)) < 1.15
    assert coverage(fitted.impute(ci_prob=0.95), Y, np.isnan(gappy)) > 0.93


@pytest.mark.parametrize("shape", [(400, 200), (40, 1000)])
@pytest.mark.parametrize("seen", [1, 3])
def test_intervals_hold_in_columns_that_were_rarely_seen(shape, seen):
    Y, rare = low_rank(*shape, [1, 1]), shape[1] // 3
    gaps = np.zeros(shape, bool)
    gaps[:, :rare] = (
        np.random.default_rng(0).permuted(np.arange(shape[0])[:, None] + gaps[:, :rare], axis=0)
        >= seen
    )
    assert 0.86 < coverage(fit(np.where(gaps, np.nan, Y)).impute(ci_prob=0.9), Y, gaps) < 0.97


def test_imputations_vary_together_as_far_as_a_mean_is_unknown():
    Y = low_rank(200, 6, [])
    Y[20:, 0] = np.nan
    fitted = fit(Y, kinds="real")
    means = fitted.sample_imputations(300, random_seed=0).values[:, 20:, 0].mean(axis=1)
    assert means.std() == pytest.approx(np.sqrt(1 / 20 + 1 / 180), rel=0.25)


@SHAPES
def test_the_checks_are_quiet_on_data_from_the_model(shape):
    fits = [fit(uneven(low_rank(*shape, [2, 1], seed, 0.05), seed, 8)) for seed in range(10)]
    assert sum(bool(fitted.concerns) for fitted in fits) <= 1
    table = pd.concat([fitted.calibration() for fitted in fits]).groupby(["group", "part"]).mean()
    assert table["coverage"].between(0.935, 0.965).all()


@pytest.mark.filterwarnings("ignore:The 95%|Intervals are")
def test_the_checks_name_what_one_variance_misses():
    Y = pd.DataFrame(low_rank(300, 30, [1])).add_prefix("c")
    Y.iloc[:, :6] *= 4
    concerns = " ".join(fit(Y, max_dim=1, noise="isotropic").concerns)
    assert "of the columns by spread" in concerns
    assert "too narrow in column 'c" in concerns
