"""Plots of a mixture's tree."""

from typing import Any

import numpy as np

from pymc_geode.plots.canvas import panels, require, scatter
from pymc_geode.plots.density import frame_coordinates


def plot_tree(fit: Any, *, figure_kwargs: Any = None) -> Any:
    """The tree, each node sized by its weight and coloured by its dimension, and weight by scale."""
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
    dims = fit._mean("intrinsic_dim").values
    dots = panel.scatter(
        x, tree.scale, s=4 + 350 * weights / weights.max(), c=dims, vmin=0, alpha=0.85
    )
    panel.figure.colorbar(dots, ax=panel, label="dimension")
    panel.set(
        xticks=[], ylabel="scale", yticks=np.unique(tree.scale), ylim=(tree.scale[-1] + 0.6, -0.6)
    )
    side.barh(np.unique(tree.scale), fit.scale_weights().values)
    side.set_xlabel("weight")
    return collection


def plot_partitions(
    fit: Any, *, scales: Any = None, points: Any = None, figure_kwargs: Any = None
) -> Any:
    """The training rows, coloured by their node at each of some scales.

    ``points`` (N, 2) places the rows; by default they lie on the first two principal axes.
    """
    require(fit, "multiscale")
    deepest = fit.tree.scale[-1]
    scales = range(min(deepest, 1), min(deepest, 6) + 1) if scales is None else list(scales)
    points = frame_coordinates(fit, None, (0, 1)) if points is None else np.asarray(points)
    if points.shape != (fit.table.shape[0], 2):
        raise ValueError(f"points needs shape {(fit.table.shape[0], 2)}, got {points.shape}.")
    collection, axes = panels(len(scales), 3, (3.1, 3), figure_kwargs)
    for panel, scale in zip(axes, scales):
        scatter(panel, points, fit.tree.labels(scale), legend=False)
        panel.set(title=f"scale {scale}", xticks=[], yticks=[], frame_on=False)
    return collection
