"""Plots of GP fits: series with their pieces, and maps."""

from typing import Any

import numpy as np

from pymc_geode.gp.calendars import wall_clock
from pymc_geode.gp.locations import as_numbers, dates_in, rising
from pymc_geode.plots.canvas import literal, panels, require, scatter

SHOWN = 4


def horizontal(fit: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each input's place along a plot, as a date or a number, and their order."""
    panel = fit.panel
    if not panel.sites.on_a_line:
        return np.arange(len(panel.inputs)), np.arange(len(panel.inputs))
    dates = dates_in(panel.inputs.labels)
    at = as_numbers(panel.inputs.labels)[:, 0] if dates is None else wall_clock(dates)
    return at, rising(panel.inputs.x)


def _outputs(fit: Any, columns: Any, count: int) -> np.ndarray:
    """A mask of those asked for, or of those that follow the first shared process most closely."""
    loadings = np.abs(fit.loadings.values[:, 0])
    chosen = (
        np.argsort(-loadings, kind="stable")[:count]
        if columns is None
        else fit.table.locate(1, columns)
    )
    return np.isin(np.arange(len(loadings)), chosen)


def plot_gp(
    fit: Any, *, columns: Any = None, ci_prob: float | None = None, figure_kwargs: Any = None
) -> Any:
    """Some outputs with their fits and bands, above the change probabilities and any regimes."""
    require(fit, "gp")
    if not fit.panel.sites.on_a_line:
        raise ValueError("plot_gp needs one input dimension. Use plot_map.")
    mask, (at, order), regimes = (
        _outputs(fit, columns, SHOWN),
        horizontal(fit),
        fit.regime_probability().shape[1],
    )
    count = int(mask.sum())
    collection, axes = panels(count + 1 + (regimes > 1), 1, (9, 1.45), figure_kwargs, sharex=True)
    found, at = fit.predict(ci_prob=ci_prob, columns=mask, draws=60), at[order]
    mean, _, lower, upper = (variable.values[order].T for variable in found.values())
    data, big = fit.table.values[order][:, mask].T, {"rasterized": len(at) > 2000}
    for i, label in enumerate(fit.table.columns[mask]):
        axes[i].fill_between(at, lower[i], upper[i], alpha=0.25, lw=0, **big)
        axes[i].plot(at, data[i], ".", color="0.25", ms=2.5, **big)
        axes[i].plot(at, mean[i], lw=1)
        axes[i].set_title(literal(label), loc="left", fontsize="medium")
    chance = fit.change_probability().values[order]
    axes[count].vlines(at[chance > 0.005], 0, chance[chance > 0.005], color="C3")
    axes[count].set(ylim=(0, 1.05), ylabel="P(change)")
    if regimes > 1:
        names = [f"regime {regime}" for regime in range(regimes)]
        axes[-1].stackplot(
            at, fit.regime_probability().values[order].T, labels=names, step="post", alpha=0.7
        )
        axes[-1].set(ylim=(0, 1), ylabel="P(regime)")
        axes[-1].legend(
            frameon=False,
            ncols=regimes,
            loc="lower right",
            bbox_to_anchor=(1, 0.95),
            fontsize="small",
        )
    axes[-1].set_xlabel(literal(fit.table.dims[0]))
    return collection


def plot_map(fit: Any, *, columns: Any = None, figure_kwargs: Any = None) -> Any:
    """For two input dimensions: some outputs' fitted values, and the chance of a boundary."""
    require(fit, "gp")
    design = fit.panel.inputs
    if design.x.shape[1] != 2:
        raise ValueError(
            f"plot_map needs two input dimensions, and this fit has {design.x.shape[1]}."
        )
    mask, points = (
        _outputs(fit, columns, SHOWN - 1),
        design.x * fit.panel.axis.unit + fit.panel.axis.origin,
    )
    shown = [*zip(fit.table.columns[mask], fit.predict(columns=mask, draws=20)["mean"].values.T)]
    shown.append(("P(boundary nearby)", fit.change_probability().values))
    collection, axes = panels(len(shown), 2, (4.6, 3.8), figure_kwargs)
    for panel, (label, values) in zip(axes, shown):
        scatter(panel, points, values)
        panel.set_title(literal(label))
    axes[-1].collections[0].set(clim=(0, 1), cmap="coolwarm")
    return collection
