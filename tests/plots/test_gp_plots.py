import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.dates import num2date

import pymc_geode as pmg

QUICK = {"draws": 60, "tune": 80, "chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
NOISE = np.random.default_rng(0).normal(size=(60, 6))


def drawn(collection):
    axes, text = list(np.ravel(collection.viz["plot"].values)), io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        axes[0].figure.savefig(text, format="svg")
    plt.close(axes[0].figure)
    return axes, text.getvalue()


def test_events_outliers_and_forecasts_are_drawn_in_local_time():
    hours = pd.date_range("2021-01-01", periods=60, freq="h", tz="Asia/Tokyo")
    frame = pd.DataFrame(
        NOISE + np.outer(np.arange(60) >= 35, [0, 0, 0, 0, 9, -9]), hours, [*"abcde", r"$\bad$"]
    )
    frame.iloc[10, 5], frame.iloc[3:6, 0] = -9999, np.nan
    fit = pmg.fit_gp(hours, frame, **QUICK)
    axes, svg = drawn(pmg.plot_gp(fit, steps=5, ci_prob=0.9))
    for text in (r"$\bad$", "90% interval", "off the scale", "Asia/Tokyo", "4 of 6 outputs"):
        assert text in svg
    lines = {line.get_label(): line for line in axes[3].lines}
    assert lines["change"].get_xdata()[0] == hours[35].tz_localize(None)
    assert num2date(lines["forecast"].get_xydata()[-1, 0]).hour == 16
    assert axes[3].get_ylim()[0] > -50
    assert "change" not in {line.get_label() for line in axes[0].lines}
    dots = drawn(pmg.plot_changes(fit))[0][0].collections[0]
    assert list(np.sign(dots.get_array()) * (dots.get_sizes() > 55)) == [0, 0, 0, 0, 1, -1]
    assert "89% interval" in drawn(pmg.plot_imputation(fit))[1]
    with pytest.raises(ValueError, match="two input dimensions"):
        pmg.plot_map(fit)


def test_a_map_is_a_surface_with_its_uncertainty():
    sites = pd.DataFrame(
        np.random.default_rng(1).random((60, 3)), columns=["east", "depth", "north"]
    )
    fit = pmg.fit_gp(sites, 3 * sites[["east"]].to_numpy() + 0.05 * NOISE[:, :1], **QUICK)
    axes, svg = drawn(pmg.plot_map(fit, at={"depth": 0.5}, resolution=9))
    mean, sd = (panel.collections[0].get_array() for panel in axes)
    np.testing.assert_allclose(mean, 3 * axes[0].collections[0].get_coordinates()[..., 0], atol=0.2)
    assert sd[0, 0] > sd[4, 4]
    assert (axes[0].get_ylabel(), "depth = 0.5" in svg) == ("north", True)
