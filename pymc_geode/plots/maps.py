"""A GP fit over two input dimensions, as surfaces."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pymc_geode.gp.answers import GPFit
from pymc_geode.plots.canvas import literal, panels, require
from pymc_geode.plots.series import choose_outputs, say_what_is_left_out
from pymc_geode.tables.alignment import is_numbering, listed
from pymc_geode.tables.inputs import whole_number

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

SHOWN = 3


def plot_map(
    fit: GPFit,
    *,
    columns: object = None,
    at: Mapping[Hashable, object] | None = None,
    resolution: int = 50,
    figure_kwargs: dict[str, object] | None = None,
) -> "PlotCollection":
    """Some outputs' noiseless surfaces beside their uncertainty, and any boundary between cells.

    Regressors are held at their means.

    Parameters
    ----------
    fit : GPFit
        On two or more input dimensions.
    columns : labels, optional
        By default the first three outputs.
    at : dict, optional
        A value for every input dimension but the two that are drawn, by its name or number.
    resolution : int
        Grid points along each side.
    figure_kwargs : dict, optional

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> x = np.random.default_rng(0).random((30, 2))
    >>> fit = pmg.fit_gp(x, np.sin(4 * x[:, 0]), draws=50, chains=2, random_seed=0)
    >>> figure = pmg.plot_map(fit, resolution=20)
    """
    require(fit, "gp")
    axis, at = fit.panel.axis, dict(at or {})
    drawn = np.flatnonzero(~axis.columns.isin(list(at)))
    if len(drawn) != 2 or len(at) != len(axis.columns) - 2 or axis.dated[drawn].any():
        raise ValueError(
            "plot_map draws two input dimensions that hold numbers, and `at` fixes any others. "
            f"This fit has {listed(axis.columns)}."
        )
    sites = (fit.panel.inputs.x * axis.unit + axis.origin)[:, drawn]
    low, high, count = (
        sites.min(axis=0),
        sites.max(axis=0),
        whole_number(resolution, "resolution", 2),
    )
    margin = np.where(high > low, 0.03 * (high - low), 0.5)
    east, north = np.meshgrid(*np.linspace(low - margin, high + margin, count).T)
    names = axis.columns[drawn]
    grid = pd.DataFrame({names[0]: east.ravel(), names[1]: north.ravel()} | at)[axis.columns]
    regressors = (
        np.tile(axis.regressor_centre, (len(grid), 1)) if len(axis.regressor_centre) else None
    )
    mask = choose_outputs(fit, columns, np.zeros(fit.table.shape[1]), SHOWN)
    found = fit.predict(grid, noise=False, regressors=regressors, columns=mask, draws=20)
    chance = fit.change_probability().values
    collection, axes = panels(2 * mask.sum() + chance.any(), 2, (4.6, 3.6), figure_kwargs)
    dots = {"s": np.clip(2500 / len(sites), 1, 22), "rasterized": len(sites) > 2000}
    for i, output in enumerate(np.flatnonzero(mask)):
        values, label = fit.panel.values[:, output], literal(fit.table.columns[output])
        seen = ~np.isnan(values)
        for panel, name, colours in zip(axes[2 * i :], ("mean", "sd"), ("viridis", "Oranges")):
            surface = found[name].values[:, i].reshape(east.shape)
            mesh = panel.pcolormesh(
                east, north, surface, cmap=colours, shading="gouraud", rasterized=True
            )
            panel.figure.colorbar(mesh, ax=panel)
            if name == "mean" and not at and regressors is None:  # The data, in the same colours.
                panel.scatter(
                    *sites[seen].T,
                    c=values[seen],
                    norm=mesh.norm,
                    edgecolors="w",
                    linewidths=0.4,
                    **dots,
                )
            else:
                panel.scatter(*sites[seen].T, color="0.2", marker=".", linewidths=0, **dots)
            panel.set_title(
                label if name == "mean" else f"{label}: standard deviation", fontsize="medium"
            )
    if chance.any():
        points = axes[-1].scatter(*sites.T, c=chance, vmin=0, vmax=1, cmap="coolwarm", **dots)
        axes[-1].figure.colorbar(points, ax=axes[-1])
        axes[-1].set_title("P(boundary nearby)", fontsize="medium")
    titles = [f"x[{name}]" if is_numbering(axis.columns) else literal(name) for name in names]
    for panel in axes:
        panel.set(xlabel=titles[0], ylabel=titles[1])
    if at:
        axes[0].figure.suptitle(
            ", ".join(f"{literal(k)} = {literal(v)}" for k, v in at.items()), fontsize="medium"
        )
    say_what_is_left_out(axes[0], mask, "")
    return collection
