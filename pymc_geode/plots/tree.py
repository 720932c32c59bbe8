"""Plots of a mixture's tree. A node has one number in both, in ``clusters`` and in the posterior."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from pymc_geode.multiscale.fit import MultiscaleFit
from pymc_geode.plots.canvas import MAX_POINTS, panels, require
from pymc_geode.plots.density import frame_coordinates
from pymc_geode.tables.inputs import per_row_table

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

MAX_NAMES = 31  # In the tree, and half as many in a partition. The largest nodes get them.


def _named(sizes: np.ndarray, most: int) -> np.ndarray:
    largest = np.argsort(-sizes, kind="stable")[:most]
    return np.sort(largest[sizes[largest] > 0])


def plot_tree(
    fit: MultiscaleFit, *, figure_kwargs: dict[str, object] | None = None
) -> "PlotCollection":
    """The tree, each node sized by its weight and coloured by its dimension, and weight by scale.

    Parameters
    ----------
    fit : MultiscaleFit
    figure_kwargs : dict, optional
        For Matplotlib's figure.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> Y = np.random.default_rng(0).normal(size=(200, 3)) + 8 * (np.arange(200) >= 120)[:, None]
    >>> plot = pmg.plot_tree(pmg.fit_multiscale(Y, draws=100))
    """
    require(fit, "multiscale")
    tree, weights = fit.tree, fit.node_weights().values
    left, rows = np.zeros(tree.n_nodes), np.array([len(node.rows) for node in tree.nodes])
    for t in range(1, tree.n_nodes):
        left[t] = left[tree.parent[t]] + (0 if t % 2 else rows[t - 1])
    x, below = left + rows / 2, np.arange(1, tree.n_nodes)
    collection, (panel, side) = panels(
        2, 2, (4.8, 4), figure_kwargs, sharey=True, width_ratios=[4, 1]
    )
    ends = np.stack([below, tree.parent[below]])
    panel.plot(x[ends], tree.scale[ends], color="0.8", lw=0.7, zorder=0)
    dims, areas = fit._mean("intrinsic_dim").values, 4 + 350 * weights / weights.max()
    dots = panel.scatter(x, tree.scale, s=areas, c=dims, vmin=0, alpha=0.85)
    for t in _named(rows, MAX_NAMES):
        above = {"xytext": (0, 2 + np.sqrt(areas[t]) / 2), "textcoords": "offset points"}
        panel.annotate(str(t), (x[t], tree.scale[t]), ha="center", fontsize="small", **above)
    panel.figure.colorbar(dots, ax=panel, label="dimension")
    panel.set(
        xticks=[], ylabel="scale", yticks=np.unique(tree.scale), ylim=(tree.scale[-1] + 0.6, -0.6)
    )
    side.barh(np.unique(tree.scale), fit.scale_weights().values)
    side.set_xlabel("weight")
    return collection


def plot_partitions(
    fit: MultiscaleFit,
    *,
    scales: Iterable[int] | None = None,
    points: object = None,
    figure_kwargs: dict[str, object] | None = None,
) -> "PlotCollection":
    """The training rows, coloured and numbered by their node at each of some scales.

    Parameters
    ----------
    fit : MultiscaleFit
    scales : sequence of int, optional
        By default, up to six.
    points : array or frame of shape (N, 2), optional
        Where to draw the rows. By default, on the first two principal axes.
    figure_kwargs : dict, optional
        For Matplotlib's figure.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> Y = np.random.default_rng(0).normal(size=(200, 3)) + 8 * (np.arange(200) >= 120)[:, None]
    >>> plot = pmg.plot_partitions(pmg.fit_multiscale(Y, draws=100), points=Y[:, :2])
    """
    require(fit, "multiscale")
    deepest = fit.tree.scale[-1]
    scales = list(range(min(deepest, 1), min(deepest, 6) + 1) if scales is None else scales)
    if points is None:
        places = frame_coordinates(fit, None, (0, 1))
    else:
        places = np.asarray(per_row_table(points, fit.table.row_side, "points").values, dtype=float)
    if places.shape != (fit.table.shape[0], 2):
        raise ValueError(f"points needs shape {(fit.table.shape[0], 2)}, got {places.shape}.")
    shown = np.flatnonzero(np.isfinite(places).all(axis=1))[:: len(places) // MAX_POINTS + 1]
    places, size = places[shown], np.clip(6000 / max(len(shown), 1), 3, 36)
    collection, axes = panels(len(scales), 3, (3.1, 3), figure_kwargs)
    for panel, scale in zip(axes, scales):
        labels = fit.tree.labels(scale)[shown]
        # Siblings are numbered in turn, so they get the two shades of one colour.
        colours = {"c": (labels - 1) % 20, "cmap": "tab20", "vmin": 0, "vmax": 19}
        panel.scatter(*places.T, s=size, linewidths=0, rasterized=len(shown) > 2000, **colours)
        for t in _named(np.bincount(labels), (MAX_NAMES + 1) // 2):
            own = places[labels == t]
            middle = own[np.square(own - np.median(own, axis=0)).sum(axis=1).argmin()]
            panel.annotate(str(t), middle, ha="center", va="center", fontsize="small")
        panel.set(title=f"scale {scale}", xticks=[], yticks=[], frame_on=False)
    return collection
