import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from pymc_geode.gp.inputs import read_panel
from pymc_geode.gp.long import Given

FREQUENCIES = [
    "MS",
    "ME",
    "QS",
    "QE",
    "YS",
    "YE",
    "BME",
    "BMS",
    "B",
    "D",
    "W",
    "2W",
    "h",
    "15min",
    "bh",
]


def panel_at(x, period=None, **more):
    return read_panel(Given(x, np.random.default_rng(0).normal(size=(len(x), 2)), **more), period)


@given(
    st.sampled_from(FREQUENCIES),
    st.sampled_from([None, "Europe/Berlin", "America/New_York"]), st.integers(0, 400), st.integers(0, 9),
)  # fmt: skip
def test_steps_continue_the_calendar(freq, zone, start, seed):
    whole = pd.date_range(pd.Timestamp("1950") + pd.Timedelta(days=start), periods=125, freq=freq)
    whole = whole + pd.Timedelta(hours=12 * ("h" not in freq and "min" not in freq))
    short = freq in ("h", "15min")
    whole = whole.tz_localize("UTC").tz_convert(zone) if short else whole.tz_localize(zone)
    kept = np.random.default_rng(seed).permutation(np.delete(np.arange(100), [7, 30, 31]))
    panel = panel_at(whole[kept])
    assert list(panel.following(25)) == list(whole[100:])
    if freq != "bh":
        x = np.append(panel.inputs.x, panel.new_inputs(None, 25, None).x)
        np.testing.assert_allclose(x, panel.axis.step * np.append(kept, range(100, 125)), atol=1e-9)


@pytest.mark.parametrize(
    ("x", "following"),
    [
        (np.arange(1990, 2010, 2), [2010, 2012]),
        (np.arange(5) / 4, [1.25, 1.5]),
        (
            pd.period_range("2020Q1", periods=5, freq="Q"),
            pd.period_range("2021Q2", periods=2, freq="Q"),
        ),
        (pd.to_timedelta(np.arange(4), "s"), pd.to_timedelta([4, 5], "s")),
        (["2020-01-15", "2020-02-15", "2020-03-15"], pd.to_datetime(["2020-04-15", "2020-05-15"])),
    ],
)
def test_steps_keep_the_kind_of_input(x, following):
    assert list(panel_at(x).new_inputs(None, 2, None).labels) == list(following)


def test_seasons_follow_the_wall_clock_and_business_days_but_tides_do_not():
    hours = pd.date_range("2023-03-20", "2023-04-01", freq="h", tz="Europe/Berlin")
    phase = panel_at(hours, ["1D", 24, "12.42h"]).inputs.phase
    for daily in phase.T[:2]:
        np.testing.assert_allclose(np.exp(2j * np.pi * (daily - hours.hour / 24)), 1, atol=1e-6)
    np.testing.assert_allclose(np.diff(phase[:, 2]), 1 / 12.42)
    days = pd.bdate_range("2022-01-05", periods=40).delete(11)
    panel = panel_at(days, [5, "7D"])
    np.testing.assert_allclose(panel.axis.periods, 5)
    for weekly in panel.inputs.phase.T:
        assert (
            pd.Series(np.cos(2 * np.pi * weekly + 1)).groupby(days.day_of_week).std().max() < 1e-9
        )
    assert panel_at(pd.date_range("2020", periods=30, freq="ME"), "365D").axis.periods == [12]


def test_dates_as_text_are_local_and_naive_dates_are_refused():
    hours = pd.date_range("2021-01-01", periods=9, freq="h", tz="Asia/Tokyo")
    panel = panel_at(hours)
    for same in ("2021-01-01 03:00", ["2020-12-31T18:00Z"], hours[3:4].tz_convert("UTC")):
        new = panel.new_inputs(same, None, None)
        assert (new.x.item(), str(new.labels.tz)) == (pytest.approx(3 / 24), "Asia/Tokyo")
    with pytest.raises(ValueError, match="time zone"):
        panel.new_inputs(hours.tz_localize(None), None, None)
    with pytest.raises(ValueError, match="time zone"):
        panel_at(hours.tz_localize(None)).new_inputs(hours, None, None)
    with pytest.raises(TypeError, match="03/04/2021"):
        panel.new_inputs("03/04/2021", None, None)
    with pytest.raises(ValueError, match="must be dates"):
        panel.new_inputs([1.0], None, None)


def test_everything_given_per_row_is_lined_up_by_label():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(12, 5)), columns=["east", "north", "y", "u", "v"])
    frame = frame.assign(era=frame["east"] > 0).sort_values("east")
    other = frame.sample(frac=1, random_state=0)
    panel = read_panel(Given(other[["east", "north"]], frame["y"], other["era"], other[["u", "v"]]))
    np.testing.assert_array_equal(panel.partition, frame["era"])
    np.testing.assert_allclose(
        panel.inputs.x * panel.axis.unit + panel.axis.origin, frame.iloc[:, :2]
    )
    again = panel.new_inputs(frame[["north", "east"]], None, other[["v", "u"]])
    np.testing.assert_allclose(again.x, panel.inputs.x)
    np.testing.assert_allclose(again.regressors, panel.inputs.regressors)
    with pytest.raises(ValueError, match="missing: 'east'"):
        panel.new_inputs(frame[["north", "u"]], None, frame[["u", "v"]])
    turned = xr.DataArray(rng.normal(size=(4, 4)), {"site": list("abcd"), "t": [3, 5, 7, 9]})
    np.testing.assert_array_equal(read_panel(Given(turned["t"], turned)).values, turned.T)


LONG = pd.DataFrame(
    {
        "time": [
            "2020-01-02",
            "2020-01-01",
            "2020-01-01",
            "2020-01-04",
            "2020-01-04",
            "2020-01-03",
        ],
        "airport": ["JFK", "JFK", "EWR", "EWR", "EWR", "JFK"],
        "delay": [2.0, 1, 10, 40, 41, 3],
        "rain": [0, 1, 1, 2, 2, 0],
    }
)


def test_long_data_with_times_of_its_own():
    panel = read_panel(Given("time", "delay", None, ["rain"], "airport").looked_up(LONG))
    expected = [[10, 1], [np.nan, 2], [np.nan, 3], [40, np.nan], [41, np.nan]]
    np.testing.assert_array_equal(panel.values, expected)
    assert (panel.table.dims, list(panel.table.rows.day)) == (("time", "airport"), [1, 2, 3, 4, 4])
    more = panel.extended(*panel.new_rows(Given(["2020-01-05"], [7.0], None, [1.0], ["JFK"])))
    np.testing.assert_array_equal(more.values[-1], [np.nan, 7])
    assert more.table.rows[-1] == pd.Timestamp("2020-01-05")
    with pytest.raises(ValueError, match="same for every series"):
        read_panel(Given("time", "delay", None, "delay", "airport").looked_up(LONG))
    for mistaken in (Given(LONG["time"], LONG[["airport", "delay"]]), Given(LONG, None)):
        with pytest.raises(TypeError, match="series='name'"):
            read_panel(mistaken)
