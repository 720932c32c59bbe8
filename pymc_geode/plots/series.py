"""Plots of GP fits on a line: series with their events and forecasts, and what moved when."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from pymc_geode.gp.answers import GPFit
from pymc_geode.gp.calendars import wall_clock
from pymc_geode.gp.locations import as_numbers, dates_in, rising
from pymc_geode.plots.canvas import literal, panels, require

if TYPE_CHECKING:
    from arviz_plots import PlotCollection
    from matplotlib.axes import Axes

SHOWN = 4
MAX_ROWS, MAX_EVENTS = 60, 30  # In plot_changes.


def along(labels: pd.Index) -> np.ndarray:
    """Inputs as places on a plot. Dates are in local time."""
    dates = dates_in(labels)
    return as_numbers(labels)[:, 0] if dates is None else wall_clock(dates)


def horizontal(fit: GPFit) -> tuple[np.ndarray, np.ndarray]:
    """Each input's place along a plot, and their order. Several dimensions go by row number."""
    inputs = fit.panel.inputs
    if not fit.panel.sites.on_a_line:
        return np.arange(len(inputs)), np.arange(len(inputs))
    return along(inputs.labels), rising(inputs.x)


def name_inputs(panel: "Axes", fit: GPFit) -> None:
    """Label the horizontal axis, with the time zone or the unit if it has one."""
    from matplotlib.dates import ConciseDateFormatter

    labels, line = fit.panel.inputs.labels, fit.panel.sites.on_a_line
    note = getattr(labels, "tz", None) or ("days" if labels.dtype.kind == "m" else None)
    name = literal(labels.name if line and labels.name is not None else fit.table.dims[0])
    panel.set_xlabel(
        name + (f" ({literal(note)})" if note and line else "" if line else " (position)")
    )
    if line and dates_in(labels) is not None:
        panel.xaxis.set_major_formatter(ConciseDateFormatter(panel.xaxis.get_major_locator()))


def choose_outputs(fit: GPFit, columns: object, interest: np.ndarray, count: int) -> np.ndarray:
    """A mask of the outputs asked for, or of the most interesting."""
    chosen = np.argsort(-interest, kind="stable")[:count]
    return np.isin(
        np.arange(len(interest)), chosen if columns is None else fit.table.locate(1, columns)
    )


def say_what_is_left_out(
    panel: "Axes", mask: np.ndarray, which: str, option: str = "columns"
) -> None:
    """A footnote, unless every output is shown."""
    if not mask.all():
        text = f"{mask.sum()} of {len(mask):,} outputs{which}. Choose others with {option}=."
        panel.figure.supxlabel(text, fontsize="small", color="0.35", x=0.99, ha="right")


def _on_a_line(fit: GPFit, name: str) -> None:
    require(fit, "gp")
    if not fit.panel.sites.on_a_line:
        raise ValueError(f"{name} needs one input dimension. Use plot_map.")


def _band(panel: "Axes", at: np.ndarray, found: xr.Dataset, colour: str, name: str) -> None:
    big = len(at) > 2000
    label = f"{found.attrs['ci_prob']:.0%} interval" if name == "fit" else None
    panel.fill_between(
        at,
        found["lower"],
        found["upper"],
        alpha=0.25,
        lw=0,
        label=label,
        color=colour,
        rasterized=big,
    )
    panel.plot(at, found["mean"], lw=1.1, label=name, color=colour, rasterized=big)


def _observations(panel: "Axes", at: np.ndarray, values: np.ndarray, wild: np.ndarray) -> None:
    """Outliers don't set the scale. One that falls far outside it is drawn at the edge."""
    panel.plot(
        at[~wild],
        values[~wild],
        ".",
        color="0.25",
        ms=2.5,
        label="observed",
        rasterized=len(at) > 2000,
    )
    if wild.any():
        low, high = panel.get_ylim()
        shown = values[wild].clip(low - (high - low) / 2, high + (high - low) / 2)
        for marker, at_edge in (
            ("x", shown == values[wild]),
            ("^", shown < values[wild]),
            ("v", shown > values[wild]),
        ):
            if at_edge.any():
                label = "outlier" if marker == "x" else "outlier, off the scale"
                panel.plot(at[wild][at_edge], shown[at_edge], marker, color="C4", ms=5, label=label)


def plot_gp(
    fit: GPFit,
    *,
    columns: object = None,
    steps: int | None = None,
    regressors: object = None,
    ci_prob: float | None = None,
    figure_kwargs: dict[str, object] | None = None,
) -> "PlotCollection":
    """Some series with their fits, events, outliers and forecasts, above the change probabilities.

    Parameters
    ----------
    fit : GPFit
        On one input dimension.
    columns : labels, optional
        By default the four series that changed most.
    steps : int, optional
        How far to forecast, or 0. By default a tenth of the data, unless that needs regressors.
    regressors : array or DataFrame, optional
        Their values at those steps.
    ci_prob : float, optional
    figure_kwargs : dict, optional

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> figure = pmg.plot_gp(gp_fit, columns=["north"], steps=6)
    """
    _on_a_line(fit, "plot_gp")
    events, (at, order), deviation = fit.changes(), horizontal(fit), fit.panel.units[1]
    moved = (events["probability"] * events["affected"]).values
    interest = (moved * (1 + np.abs(np.nan_to_num(events["jump"].values)) / deviation)).sum(axis=0)
    mask, regimes = (
        choose_outputs(fit, columns, interest, SHOWN),
        fit.regime_probability().values[order],
    )
    if steps is None:
        steps = len(regressors) if regressors is not None else 0  # type: ignore[arg-type]
        steps = (
            steps if len(fit.panel.axis.regressor_centre) else max(len(fit.panel.sites.at) // 10, 2)
        )
    options = {"ci_prob": ci_prob, "columns": mask, "draws": 60}
    found, at = fit.predict(**options).isel({fit.table.dims[0]: order}), at[order]  # type: ignore[arg-type]
    ahead = fit.predict(steps=steps, regressors=regressors, **options) if steps else None  # type: ignore[arg-type]
    count, varied = int(mask.sum()), regimes.shape[1] > 1 and np.ptp(regimes.argmax(axis=1)) > 0
    ratios = {"height_ratios": [1] * count + [0.5] * (1 + varied)}
    size = 9, (1.6 * (count + (1 + varied) / 2) + 0.8) / (count + 1 + varied)
    collection, axes = panels(
        count + 1 + varied, 1, size, figure_kwargs, sharex=True, gridspec_kw=ratios
    )
    wild, places = (
        fit.outlier_probability().values[order] > 0.5,
        along(events["at"].to_index()) if len(moved) else at[:0],
    )
    for i, (panel, output) in enumerate(zip(axes, np.flatnonzero(mask))):
        one = {fit.table.dims[1]: i}
        _band(panel, at, found.isel(one), "C0", "fit")
        if ahead is not None:
            _band(panel, along(fit.panel.following(steps)), ahead.isel(one), "C1", "forecast")
        _observations(panel, at, fit.panel.values[order, output], wild[:, output])
        for place in places[
            (events["probability"].values > 0.5) & (events["affected"].values[:, output] > 0.5)
        ]:
            panel.axvline(place, color="C3", lw=0.9, ls="--", label="change", zorder=1)
        panel.set_title(literal(fit.table.columns[output]), loc="left", fontsize="medium")
    entries = {
        label: handle for panel in axes for handle, label in zip(*panel.get_legend_handles_labels())
    }
    axes[0].figure.legend(
        entries.values(),
        entries,
        loc="outside upper right",
        ncols=7,
        frameon=False,
        fontsize="small",
    )
    chance = fit.change_probability().values[order]
    axes[count].vlines(at[chance > 0.005], 0, chance[chance > 0.005], color="C3")
    axes[count].set(ylim=(0, 1.05), ylabel="P(change)")
    if varied:
        names = [f"regime {regime}" for regime in range(regimes.shape[1])]
        greys = [str(grey) for grey in np.linspace(0.88, 0.35, len(names))]
        axes[-1].stackplot(at, regimes.T, labels=names, step="post", colors=greys)
        axes[-1].set(ylim=(0, 1), ylabel="P(regime)")
        axes[-1].legend(
            frameon=False,
            ncols=len(names),
            loc="lower right",
            bbox_to_anchor=(1, 0.9),
            fontsize="small",
        )
    name_inputs(axes[-1], fit)
    say_what_is_left_out(
        axes[0], mask, ": those that changed most" * (columns is None and bool(interest.any()))
    )
    return collection


def plot_changes(
    fit: GPFit, *, columns: object = None, figure_kwargs: dict[str, object] | None = None
) -> "PlotCollection":
    """Which series jumped or bent at which event, among the events that are more likely than not.

    A dot's area is the probability that the series moved. Its colour is the size of the move, in
    the series' standard deviations: for a slope, over a tenth of the inputs' span.

    Parameters
    ----------
    fit : GPFit
        On one input dimension.
    columns : labels, optional
        By default all, or the 60 that moved most.
    figure_kwargs : dict, optional

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> figure = pmg.plot_changes(gp_fit)
    """
    _on_a_line(fit, "plot_changes")
    events = fit.changes()
    likely = np.argsort(-events["probability"].values, kind="stable")[
        : int((events["probability"] > 0.5).sum())
    ]
    events = events.isel(change=np.sort(likely[:MAX_EVENTS]))
    affected, deviation = events["affected"].values, fit.panel.units[1]
    sizes = {
        "jump": events["jump"].values,
        "change of slope": events["slope"].values * np.ptp(fit.panel.inputs.x) / 10,
    }
    sizes = {
        name: np.nan_to_num(size) / deviation
        for name, size in sizes.items()
        if name == "jump" or size.any()
    }
    interest = (affected * np.abs(list(sizes.values()))).sum(axis=(0, 1))
    mask = choose_outputs(fit, columns, interest, MAX_ROWS)
    size = 1.8 + max(0.4 * len(affected), 1.8), 2 + 0.17 * mask.sum()
    collection, axes = panels(len(sizes), 2, size, figure_kwargs, sharey=True)
    limit = max(
        max(np.abs(affected * size)[:, mask].max(initial=0) for size in sizes.values()), 1e-9
    )
    event, row = np.indices(affected[:, mask].shape).reshape(2, -1)
    places = [
        f"{literal(at)} ({p:.0%})"
        for at, p in zip(events["at"].to_index().astype(str), events["probability"].values)
    ]
    if "variance_ratio" in events:
        ratios = events["variance_ratio"].values
        places = [
            at + f"\nvariance x {r:.2g}" * bool(abs(np.log(r)) > 0.3)
            for at, r in zip(places, ratios)
        ]
    for panel, (name, moves) in zip(axes, sizes.items()):
        style = {
            "cmap": "RdBu_r",
            "vmin": -limit,
            "vmax": limit,
            "edgecolors": "0.4",
            "linewidths": 0.4,
        }
        dots = panel.scatter(
            event, row, 110 * affected[:, mask].ravel(), moves[:, mask].ravel(), zorder=2, **style
        )
        panel.set_xticks(
            range(len(places)),
            places,
            rotation=60,
            ha="right",
            rotation_mode="anchor",
            fontsize="small",
        )
        panel.set_yticks(range(mask.sum()), map(literal, fit.table.columns[mask]), fontsize="small")
        panel.set(xlim=(-0.7, len(places) - 0.3), ylim=(mask.sum() - 0.3, -0.7))
        panel.set_title(
            name if len(likely) else "No change is more likely than not", fontsize="medium"
        )
        panel.grid(color="0.92", zorder=0)
    axes[0].figure.colorbar(
        dots, ax=axes, label="standard deviations", shrink=min(1, 25 / mask.sum())
    )
    if len(likely) > MAX_EVENTS:
        axes[0].figure.suptitle(
            f"The likeliest {MAX_EVENTS} of {len(likely)} events", fontsize="small"
        )
    say_what_is_left_out(axes[0], mask, "")
    return collection
