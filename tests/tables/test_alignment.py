import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from reference import evaluate, low_rank

import pymc_geode as pmg
from pymc_geode.tables.alignment import Side
from pymc_geode.tables.inputs import as_new_rows, as_table, per_row_table

INDEXES = [
    pd.RangeIndex(6),
    pd.Index([10, 3, 7, 1, 99, 4]),
    pd.Index(list("uvwxyz")),
    pd.date_range("2020", periods=6, tz="Asia/Tokyo"),
    pd.MultiIndex.from_product([["a", "b"], range(3)], names=["site", "visit"]),
]
ORDERS = st.permutations(range(6))


@given(st.sampled_from(INDEXES), ORDERS, ORDERS)
def test_labels_keep_a_row_together_however_each_part_is_sorted(index, first, second):
    frame = pd.DataFrame({"a": np.arange(6.0), "b": -np.arange(6.0)}, index)
    rows = as_table(frame.iloc[first]).row_side
    assert rows.values(frame["a"].iloc[second], "z").tolist() == first
    assert per_row_table(frame.iloc[second], rows, "x").values[:, 0].tolist() == first


@given(ORDERS)
def test_without_labels_on_both_sides_positions_decide(order):
    values = np.arange(6.0)
    shuffled, dated = pd.Series(values, order), pd.Series(values, INDEXES[3])
    for rows, other in [
        (values, shuffled),
        (shuffled, values),
        (shuffled, pl.Series(values)),
        (pl.Series(values), shuffled),
        (dated, pd.Series(values)),
        (pd.Series(values), dated),
    ]:
        side = as_table(rows, vector=0).row_side
        np.testing.assert_array_equal(side.values(other, "z"), values)
        np.testing.assert_array_equal(per_row_table(other, side, "x").values[:, 0], values)


def test_a_longer_labelled_series_is_looked_up():
    side = Side(3, pd.Index(["z", "u", "z"]))
    assert side.values(pd.Series(range(6), INDEXES[2]), "groups").tolist() == [5, 0, 5]
    assert side.codes({"u": "left", "z": "right"}, "groups").tolist() == [0, 1, 0]


def test_levels_and_zones_are_matched_by_meaning():
    swapped = pd.Series(range(6), INDEXES[4]).swaplevel()[::-1]
    assert Side(6, INDEXES[4]).values(swapped, "z").tolist() == list(range(6))
    elsewhere = pd.Series(range(6), INDEXES[3].tz_convert("UTC"))[::-1]
    assert Side(6, INDEXES[3]).values(elsewhere, "z").tolist() == list(range(6))


@pytest.mark.parametrize(
    ("own", "other", "message"),
    [
        (INDEXES[2], pd.Series(1, list("uvwxyQ")), "missing: 'z'; unknown: 'Q'"),
        (INDEXES[2], pd.Series(1, list("uvwxzz")), "'z' repeats"),
        (INDEXES[3], pd.Series(1, INDEXES[3].tz_localize(None)), "no time zone"),
        (INDEXES[0], pd.Series(range(9)), "Expected 6 rows in z, got 9"),
        (INDEXES[2], np.ones((6, 2)), "one value per row"),
        (INDEXES[2], np.ma.masked_equal(np.arange(6), 2), "no label for row 'w'"),
    ],
)
def test_what_cannot_be_lined_up_is_named(own, other, message):
    with pytest.raises(ValueError, match=message):
        Side(6, own).codes(other, "z")


def test_numbers_per_column():
    side = Side(3, pd.Index(["a", "b", "c"]), noun="column")
    assert side.numbers(2, "limit").tolist() == [2, 2, 2]
    assert side.numbers({"c": 3, "a": 1}, "limit", default=0).tolist() == [1, 0, 3]
    assert side.numbers(pd.Series([1, 2, 3]), "limit", default=0).tolist() == [1, 2, 3]
    assert Side(3).numbers({0: 5}, "limit", default=0).tolist() == [5, 0, 0]
    with pytest.raises(ValueError, match="unknown column: 'd'"):
        side.numbers({"d": 1}, "limit", default=0)
    with pytest.raises(TypeError, match="must hold numbers"):
        side.numbers("low", "limit")


def test_a_data_array_is_turned_by_its_dimensions():
    data = xr.DataArray(np.arange(9.0).reshape(3, 3), dims=("day", "gene"))
    table = as_table(data)
    for other in (data.T, data.T.rename(gene="probe"), data.T.rename(day="when")):
        np.testing.assert_array_equal(as_new_rows(other, table)[1].values, data)
    np.testing.assert_array_equal(per_row_table(data.T, table.row_side, "x").values, data)


def test_a_sorted_frame_keeps_its_rows_and_columns_together_in_models_and_plots():
    frame = pd.DataFrame(low_rank(30, 4, [2]), columns=list("abcd"))
    turned, subject = frame.sort_values("a"), pd.Series(np.arange(30) // 3)
    fit = pmg.fit_geode(turned, groups=subject, draws=10)
    assert pd.Series(fit.basis.folds, turned.index).groupby(subject).nunique().eq(1).all()

    [panel] = np.ravel(pmg.plot_embedding(fit, color=frame["a"]).viz["plot"].values)
    np.testing.assert_array_equal(panel.collections[0].get_array(), turned["a"])

    with pm.Model() as model:
        pmg.Geode("y", fit.basis, 1.0, 1.0, shape=(30, 4))
    new, masked = frame.mask(frame > 2) + 1, np.ma.masked_greater(frame.values + 1, 3)
    forms = new.values, new.iloc[:, ::-1], masked, xr.DataArray(new, dims=("x", "feature")).T
    logp = [evaluate(pm.observe(model, {"y": form}).logp()) for form in forms]
    np.testing.assert_allclose(logp, logp[0])
