"""Panels, labels and colours that the plots share."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_geode.gp.answers import GPFit

MAX_PANELS = 48
MAX_POINTS = 20_000
MAX_LEGEND = 20


def require(fit: Any, *kinds: str) -> None:
    """Refuse a fit that a plot doesn't apply to."""
    if ("gp" if isinstance(fit, GPFit) else getattr(fit, "kind", None)) not in kinds:
        makers = " or ".join(f"fit_{kind}" for kind in kinds)
        raise TypeError(f"This plot needs the result of {makers}, got {type(fit).__name__}.")


def panels(
    count: int,
    columns: int,
    size: tuple[float, float],
    figure_kwargs: dict[str, Any] | None,
    **shared: Any,
) -> tuple[Any, list[Any]]:
    """A PlotCollection and its axes. ``size`` is that of one panel, in inches."""
    from arviz_plots import PlotCollection  # Slow to import, and most programs never plot.

    if count > MAX_PANELS:
        raise ValueError(f"{count} panels are past the limit of {MAX_PANELS}. Choose fewer labels.")
    columns = min(columns, count)
    figsize = size[0] * columns, size[1] * -(-count // columns)
    options = {"figsize": figsize, "layout": "constrained", **shared, **(figure_kwargs or {})}
    grid = xr.Dataset({"plot": ("panel", np.zeros(count))}, {"panel": np.arange(count)})
    collection = PlotCollection.wrap(grid, ["panel"], columns, "matplotlib", options)
    axes = list(np.ravel(collection.viz["plot"].values))
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return collection, axes


def literal(label: Any, width: int = 40) -> str:
    """A label that Matplotlib shows as typed, rather than reading as mathematics."""
    text = ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return (text if len(text) <= width else text[: width - 1] + "…").replace("$", r"\$")


def scatter(panel: Any, points: np.ndarray, color: Any, legend: bool = True) -> None:
    """Points coloured by numbers or by categories, thinned if there are very many."""
    shown = np.arange(len(points))[:: len(points) // MAX_POINTS + 1]
    style = {
        "s": np.clip(6000 / len(shown), 3, 36),
        "linewidths": 0,
        "rasterized": len(shown) > 2000,
    }
    x, y = points[shown].T
    if color is None:
        panel.scatter(x, y, **style)
        return
    if np.shape(color) != (len(points),):
        raise ValueError(f"color needs one value per row ({len(points)}), got {np.shape(color)}.")
    values = np.asarray(color)[shown]
    if values.dtype.kind == "f":
        panel.figure.colorbar(panel.scatter(x, y, c=values, **style), ax=panel)
        return
    codes, names = pd.factorize(values, sort=True, use_na_sentinel=False)
    palette = {"cmap": "tab10", "vmax": 9} if len(names) <= 10 else {"cmap": "tab20", "vmax": 19}
    dots = panel.scatter(x, y, c=codes % 20, vmin=0, **palette, **style)
    if legend and len(names) <= MAX_LEGEND:
        handles = dots.legend_elements(num=None)[0]
        place = {
            "loc": "center left",
            "bbox_to_anchor": (1, 0.5),
            "frameon": False,
            "fontsize": "small",
        }
        panel.legend(handles, [literal(name) for name in names], **place)
