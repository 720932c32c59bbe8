"""What a piecewise GP fit saves."""

import numpy as np
import pandas as pd

from pymc_geode.gp.calendars import ELAPSED, usual_step
from pymc_geode.gp.design import Design
from pymc_geode.gp.locations import as_numbers, dates_in
from pymc_geode.gp.piecewise import PiecewiseFit
from pymc_geode.storage.layout import Array, Groups, Layout, Plain, Record, Value
from pymc_geode.storage.layouts.panel import PANEL

DESIGN = Record(
    Design,
    panel=PANEL,
    kernels=Value(),
    harmonics=Array("season", of=int),
    offset=Array("column"),
    scale=Array("column"),
    loadings=Array("column", "loading"),
    loading_sd=Array(2, "loading"),
    local_sd=Array(2),
    coefficient_sd=Array(None, None),
    regimes=Value(int),
    own_factor=Value(float),
    gap_factor=Value(float),
)


def _panel_from_format_1(design: Plain) -> Plain:
    """Format 1 counts dates in elapsed days, and has a frequency for each harmonic of a season."""
    axis, x, rows = design["axis"], design["x"], design["table"].rows
    labels, zone = rows, None
    if x.shape[1] == 1:
        at, dates = x[:, 0] + axis["origin"][0], dates_in(rows)
        if (
            axis["dated"]
            and dates is not None
            and np.allclose(as_numbers(dates)[:, 0], at, 0, 1e-6)
        ):
            zone = dates[:1]
        elif axis["dated"]:  # The rows have other labels, and the inputs' time zone was not kept.
            labels = pd.to_datetime(at, unit="D").round("ms")
        elif rows.dtype.kind not in "iuf" or not np.allclose(rows, at, 1e-12):
            labels = pd.Index(at)
    periods = 1 / axis["frequencies"]
    return {
        "table": design["table"],
        "axis": {name: axis[name] for name in axis if name != "frequencies"}
        | {
            "columns": pd.RangeIndex(x.shape[1]),
            "dated": np.full(x.shape[1], axis["dated"]),
            "zone": zone,
            "calendar": {"month_day": None, "slots": ELAPSED.slots},
            "step": usual_step(np.unique(x)),
            "seasons": [{"period": p, "clock": "inputs", "length": p} for p in periods.tolist()],
        },
        "inputs": {
            "x": x,
            "phase": x[:, :1] / periods,
            "regressors": design["regressors"][:, : len(axis["regressor_centre"])],
            "labels": labels,
        },
        "partition": design["labels"],
        "maps": None,
    }


def _from_format_1(design: Plain, groups: Groups) -> Plain:
    return {name: design[name] for name in DESIGN.items if name in design} | {
        "panel": _panel_from_format_1(design),
        "harmonics": np.ones(len(design["axis"]["frequencies"]), int),
        "own_factor": design["optimism"],
        "gap_factor": design["optimism"] ** 0.4,
    }


LAYOUT = Layout(PiecewiseFit, DESIGN, posterior={"theta": [None]}, from_format_1=_from_format_1)
