"""Plots of a density fit's answers: each factor's leading features, and outliers' entries."""

from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pymc_geode.plots.canvas import literal, panels, require
from pymc_geode.tables.inputs import whole_number

if TYPE_CHECKING:
    from arviz_plots import PlotCollection
    from matplotlib.axes import Axes

    from pymc_geode.density.answers import DensityAnswers
    from pymc_geode.geode.fit import GeodeFit

DEFAULT_FACTORS = 6
MAX_LINES = 60
LINE_INCHES = 0.22
LARGEST_Z_SHOWN = 6


def _lines(count: int, name: str) -> int:
    if whole_number(count, name) > MAX_LINES:
        raise ValueError(f"{name}={count} is past the limit of {MAX_LINES} labels in a plot.")
    return count


def plot_factors(
    fit: "GeodeFit",
    n: int | None = None,
    *,
    rotate: Literal["varimax"] | None = None,
    features: int = 10,
    ci_prob: float | None = None,
    figure_kwargs: dict[str, object] | None = None,
) -> "PlotCollection":
    """The features that correlate most with each factor, with intervals.

    Parameters
    ----------
    fit : GeodeFit
    n, rotate, ci_prob
        As for :meth:`GeodeFit.factors`. Without ``n``, the first six factors are shown.
    features : int
        How many to name for each factor.
    figure_kwargs : dict, optional
        For Matplotlib's ``subplots``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> Y = rng.normal(size=(80, 2)) @ rng.normal(size=(2, 30)) + rng.normal(size=(80, 30))
    >>> plots = pmg.plot_factors(pmg.fit_geode(Y, draws=100), rotate="varimax")
    """
    require(fit, "geode")
    features = min(_lines(features, "features"), fit.table.shape[1])
    found = fit.factors(n, rotate=rotate, ci_prob=ci_prob)
    if not (count := n or min(found.sizes["factor"], DEFAULT_FACTORS)):
        raise ValueError("The fit found no factors, so there is nothing to plot.")
    size = 3.6, 1.1 + LINE_INCHES * features
    collection, axes = panels(count, 3, size, figure_kwargs, sharex=True)
    for factor, panel in enumerate(axes):
        one = found.isel(factor=factor)
        leading = np.argsort(-np.abs(one["correlation"].values), kind="stable")[:features]
        leading = leading[one["loadings"].values[leading] != 0]
        correlation, lines = one["correlation"].values[leading], np.arange(len(leading))
        unit = correlation / one["loadings"].values[leading]
        ends = [unit * one[f"loadings_{end}"].values[leading] for end in ("lower", "upper")]
        colors = np.where(correlation > 0, "C0", "C1")
        panel.axvline(0, color="0.7", lw=1)
        panel.hlines(lines, *np.clip(ends, -1, 1), colors)
        panel.scatter(correlation, lines, 18, colors)
        panel.set_yticks(lines, [literal(label, 24) for label in fit.table.columns[leading]])
        panel.set(xlabel="correlation", ylim=(features - 0.5, -0.5))
        panel.tick_params(labelbottom=True)
        share, replication = one["variance_share"].item(), one["replication"].item()
        title = f"factor {factor}: {share:.1%} of variance\nreplication {replication:.2f}"
        panel.set_title(title, fontsize="medium")
    return collection


def _blamed_columns(z: np.ndarray, count: int) -> np.ndarray:
    """Every row's most extreme column, then every row's second, and so on."""
    ranked = np.argsort(-np.nan_to_num(np.abs(z), nan=-1), axis=1, kind="stable")
    return pd.unique(ranked[:, :count].T.ravel())[:count]


def _draw_p_values(panel: "Axes", p_values: np.ndarray, named: int) -> None:
    """Sorted p-values, against those of as many ordinary rows."""
    ranks = np.unique(
        np.r_[1 : min(named, len(p_values)) + 1, np.geomspace(1, len(p_values), 500).round()]
    ).astype(int)
    expected, found = ranks / (len(p_values) + 1), p_values[ranks - 1]
    panel.plot([expected[0], 1], [expected[0], 1], color="0.7", lw=1)
    panel.scatter(expected, found.clip(1e-30), 14, np.where(ranks <= named, "C3", "C0"))
    panel.set(xscale="log", yscale="log", xlabel="p-value if all were ordinary", ylabel="p-value")
    panel.invert_xaxis()
    panel.invert_yaxis()


def plot_outliers(
    fit: "DensityAnswers",
    Y_new: object = None,
    *,
    n: int = 10,
    features: int = 15,
    figure_kwargs: dict[str, object] | None = None,
) -> "PlotCollection":
    """Every row's p-value, beside the oddest rows and the entries to blame.

    Points above the line are odder than chance would make them. Grey cells are gaps.

    Parameters
    ----------
    fit : GeodeFit or MultiscaleFit
    Y_new : table, optional
        As for :meth:`GeodeFit.outliers`.
    n, features : int
        How many rows, and how many columns, to name.
    figure_kwargs : dict, optional
        For Matplotlib's ``subplots``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> Y = rng.normal(size=(80, 2)) @ rng.normal(size=(2, 30)) + rng.normal(size=(80, 30))
    >>> plots = pmg.plot_outliers(pmg.fit_geode(Y, draws=100), n=5)
    """
    require(fit, "geode", "multiscale")
    n, features = _lines(n, "n"), _lines(features, "features")
    found: xr.Dataset = fit.outliers(Y_new)
    row, column = found["z"].dims
    order = np.argsort(found["p_value"].values, kind="stable")
    oddest = found.isel({row: order[:n]})
    z = oddest["z"].values
    blamed = _blamed_columns(z, features)
    size = 2.6 + 0.17 * len(blamed), max(3.6, 1.6 + LINE_INCHES * len(z))
    collection, (left, right) = panels(2, 2, size, figure_kwargs, width_ratios=[1, 1.6])
    _draw_p_values(left, found["p_value"].values[order], n)
    limits = {"vmin": -LARGEST_Z_SHOWN, "vmax": LARGEST_Z_SHOWN}
    image = right.imshow(z[:, blamed], cmap="RdBu_r", aspect="auto", **limits)
    right.set_facecolor("0.75")
    labels = zip(oddest.indexes[row], oddest["p_value"].values)
    right.set_yticks(range(len(z)), [f"{literal(k, 24)}  (p = {p:.1g})" for k, p in labels])
    names = [literal(label, 18) for label in found.indexes[column][blamed]]
    right.set_xticks(range(len(blamed)), names, rotation=90)
    right.figure.colorbar(image, ax=right, extend="both", label="z, given the rest of its row")
    return collection
