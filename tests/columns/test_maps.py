import numpy as np
import pandas as pd
import pytest

from pymc_geode.columns.curves import Curves
from pymc_geode.columns.layer import read_columns
from pymc_geode.columns.limits import signs_of_a_limit
from pymc_geode.columns.series import series_maps, still_true
from pymc_geode.tables.inputs import as_table


def factors(n, width, noise=1.0, seed=0):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(n, 2)) @ rng.normal(size=(2, width))
    values = signal + noise * rng.normal(size=(n, width))
    return values / values.std(axis=0)


def mixed(n=400, seed=0):
    z = factors(n, 9, seed=seed).T
    return pd.DataFrame(
        {
            "real": z[0],
            "skewed": np.exp(z[1]),
            "height": 170 + 8 * z[2],
            "share": np.clip(0.5 + 0.4 * z[3], 0, 1),
            "visits": np.round(np.exp(0.7 * z[4])),
            "stage": 1 + np.digitize(z[5], [-1, 0, 0.7]),
            "sick": z[6] > 0.6,
            "site": pd.Categorical(np.array(["b", "c", "a"])[np.digitize(z[7], [-0.5, 0.5])]),
            "grade": pd.cut(z[8], [-9, -1, 0.5, 9], labels=["low", "mid", "high"]),
        }
    )


def read(data, **options):
    return read_columns(as_table(data, categorical=True), **options)


@pytest.mark.parametrize("seed", range(3))
def test_kinds_are_read_from_values_and_types(seed):
    columns = read(mixed(seed=seed))
    kinds = [
        "real",
        "positive",
        "positive",
        "bounded",
        "count",
        "ordinal",
        "binary",
        "category",
        "ordinal",
    ]
    assert columns.kinds.tolist() == kinds
    assert columns.table.columns[columns.maps.curves.rate != 0].tolist() == ["skewed"]
    assert "skew taken out of 'skewed'" in columns.describe()


def test_a_category_is_ordered_by_likeness():
    frame = mixed(2000).assign(real=factors(2000, 9)[:, 7] + factors(2000, 1, seed=1)[:, 0])
    [steps] = [steps for steps in read(frame).maps.steps if steps.column == 7]
    assert steps.levels[1] == 2  # "c" lies between the others.


@pytest.mark.parametrize("shape", [(30, 5), (500, 20), (40, 3000), (3000, 200)])
def test_gaussian_tables_need_no_layer(shape):
    for seed in range(5):
        assert read(factors(*shape, seed=seed)) is None


def test_a_least_value_is_no_bound_and_a_code_is_no_level():
    frame = mixed()
    frame["real"] = (frame["real"] - frame["real"].min()) / np.ptp(frame["real"]) - 3
    frame.loc[:9, "height"] = frame.loc[:0, "stage"] = -9999
    columns = read(frame)
    assert columns.kinds[["real", "height", "stage"]].tolist() == ["real", "positive", "ordinal"]
    assert columns.maps.curves.rate[2] == 0
    assert columns.latent.values[0, 2] == columns.latent.values[0, 5] == -9999


def test_skew_from_a_shared_factor_is_left_alone():
    rng = np.random.default_rng(0)
    values = rng.lognormal(size=(400, 1)) * rng.uniform(1, 2, 8) + 0.1 * rng.normal(size=(400, 8))
    assert read(values - 3) is None


def test_wide_tables_share_a_logarithm_or_a_bound():
    latent = factors(40, 600)
    columns = read(np.exp(latent + np.linspace(0, 8, 600)))
    difference = columns.latent.values - latent
    assert difference.std(axis=0).max() < 0.1
    pixels = read(np.clip(np.round(100 + 150 * latent), 0, 255))
    assert (pixels.kinds == "bounded").all() and (pixels.maps.support.ceiling == 255).all()
    assert not pixels.moves_values


@pytest.mark.parametrize("seed", range(3))
def test_curves_invert_and_have_the_slopes_that_they_state(seed):
    rng = np.random.default_rng(seed)
    least, bend = rng.normal(size=6), np.append(0, rng.uniform(-8, 8, 5))
    values = least + rng.uniform(-3, 5, (200, 6))
    curves = Curves.bending(least, least + 1, bend).in_units_of(values)
    np.testing.assert_allclose(curves.unbent(curves.bent(values)), values, atol=1e-8)
    slope = (curves.bent(values + 1e-6) - curves.bent(values - 1e-6)) / 2e-6
    np.testing.assert_allclose(np.log(slope), curves.log_slope(values), atol=1e-3)


def test_summaries_are_those_of_the_draws():
    columns = read(mixed())
    maps, latent = columns.maps, columns.latent.values
    mean, sd = latent[3], 0.7 * latent.std(axis=0)
    found = maps.summary(np.stack([mean, sd, mean - 1.645 * sd, mean + 1.645 * sd]))
    draws = maps.from_latent(mean + sd * np.random.default_rng(0).normal(size=(100_000, 9)))
    expected = [draws.mean(axis=0), draws.std(axis=0), *np.quantile(draws, [0.05, 0.95], axis=0)]
    expected[2:] = np.minimum(expected[2], expected[0]), np.maximum(expected[3], expected[0])
    assert np.abs(np.delete((found - expected) / expected[1], 7, axis=1)).max() < 0.04


def test_declared_kinds_are_used_or_refused():
    frame = mixed()
    columns = read(frame, kinds={"skewed": "real", "height": (100, 250), "stage": "category"})
    assert columns.kinds[["skewed", "height", "stage"]].tolist() == ["real", "bounded", "category"]
    assert columns.maps.curves is None
    assert read(frame.iloc[:, :7], kinds="real") is None
    for kinds, message in [
        ({"real": "positive"}, "'real' cannot be 'positive'"),
        ({"height": "count"}, "not all whole"),
        ({"height": "binary"}, "'height' has 400 levels"),
        ({"stage": "binary"}, "'stage' cannot be 'binary'"),
        ({"weight": "count"}, "unknown column: 'weight'"),
        ({"real": "poisson"}, "A kind is one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(frame, kinds=kinds)


def test_gaps_at_low_values_are_told_from_gaps_at_random():
    rng = np.random.default_rng(0)
    narrow, wide = np.exp(factors(300, 8, noise=0.7)), factors(20, 500) + rng.normal(0, 2, 500)
    for values, limit in ((narrow, 0.5), (wide[:, wide.max(axis=0) > -1], -1)):
        [concern] = signs_of_a_limit(as_table(np.where(values < limit, np.nan, values)))
        assert "detection_limit" in concern
        at_random = np.where(rng.random(values.shape) < 0.25, np.nan, values)
        assert not signs_of_a_limit(as_table(at_random))


@pytest.mark.parametrize("rate", [0.03, 0.3, 2.0])
def test_small_counts_keep_their_mean_and_stay_possible(rate):
    rng = np.random.default_rng(0)
    maps = series_maps(as_table(rng.poisson(rate, (300, 4))), kinds="count")
    mean, sd = np.full(4, rate), np.full(4, np.sqrt(rate))
    draws = maps.from_latent(rng.normal(mean, sd, (5000, 4)), moments=np.stack([mean, sd]))
    assert draws.min() == 0 and (draws == np.round(draws)).all()
    assert draws.mean() == pytest.approx(rate, rel=0.08)
    found, new = (
        maps.summary(np.stack([mean, sd, mean - 1.96 * sd, mean + 1.96 * sd])),
        rng.poisson(rate, (5000, 4)),
    )
    assert (found[2] == 0).all() and (new <= found[3]).mean() > 0.94


def test_a_series_that_leaves_its_range_is_read_anew():
    values = np.random.default_rng(0).poisson(3, (50, 3)).astype(float)
    maps = series_maps(as_table(values), kinds={2: "real"})
    longer = still_true(maps, as_table(np.vstack([values, [-0.5, 1, 1]])))
    assert maps.support.floor.tolist() == [0, 0, -np.inf]
    assert longer.support.floor.tolist() == [-np.inf, 0, -np.inf]
    assert longer.support.whole.tolist() == [False, True, False]
