"""Plots of density fits: the dimension, the embedding and unusual rows."""

from typing import Any

import numpy as np

from pymc_geode.plots.canvas import literal, panels, require, scatter
from pymc_geode.results.labels import tail_probability
from pymc_geode.tables.inputs import as_new_rows, whole_number


def plot_dimension(fit: Any, *, ci_prob: float | None = None, figure_kwargs: Any = None) -> Any:
    """The intrinsic dimension's posterior, beside the variance along each axis.

    For a mixture: the dimension of a row's node, beside the root's variances.
    """
    require(fit, "geode", "multiscale")
    tail, root, dims = tail_probability(ci_prob), fit._nodes[0], fit._flat("intrinsic_dim")
    collection, (left, right) = panels(2, 2, (4.6, 3.3), figure_kwargs)
    weights = fit._flat("weight").ravel() if dims.ndim > 1 else None
    chance = np.bincount(dims.ravel(), weights) / len(dims)
    left.bar(np.flatnonzero(chance), chance[chance > 0], width=max(0.8, np.ptp(dims) / 100))
    left.set(
        xlabel="intrinsic dimension",
        ylabel="probability",
        xlim=(dims.min() - 2.5, dims.max() + 2.5),
    )
    left.locator_params(axis="x", integer=True)

    low, high = np.quantile(root.sigma2[:, None] / root.u, [tail, 1 - tail], axis=0)
    pooled, rows = root.pooled(), fit.basis.training_statistics
    u = np.append(pooled.u, np.ones(fit.basis.max_dim - pooled.u.size))
    _, _, scores, spread = rows.moments(u, pooled.sigma2[0])  # Their expectation, given any gaps.
    held_out = (scores**2 + pooled.sigma2 * spread).mean(axis=0)
    right.plot(
        1 + np.arange(len(held_out)), held_out, ".", color="0.3", ms=4, label="held-out rows"
    )
    right.vlines(
        1 + np.arange(len(low)), low, high, lw=3, alpha=0.6, label=f"{1 - 2 * tail:.0%} interval"
    )
    right.axhline(root.sigma2.mean(), color="C1", label="noise")
    right.set(xlabel="axis", ylabel="variance", yscale="log")
    right.locator_params(axis="x", integer=True)
    right.legend(frameon=False)
    return collection


def frame_coordinates(fit: Any, Y_new: Any, axes: tuple[int, int]) -> np.ndarray:
    """(n, 2): rows on two of the root's axes. A basis of one axis gives zeros for the next."""
    if max(axes) >= max(fit.basis.max_dim, 2) or min(axes) < 0:
        raise ValueError(f"axes must be two numbers below {fit.basis.max_dim}, got {axes}.")
    request = fit._latent_rows(Y_new, None, None)
    rows = fit.basis.project(request.table, request.covariates, aside=True).leading(max(axes) + 1)
    scores = rows.statistics().moments(np.full(rows.scores.shape[1], 1e-3), 1.0)[2]
    return np.pad(scores, [(0, 0), (0, 1)])[:, list(axes)]


def plot_embedding(
    fit: Any,
    Y_new: Any = None,
    *,
    axes: tuple[int, int] = (0, 1),
    color: Any = None,
    figure_kwargs: Any = None,
) -> Any:
    """Rows on two of the principal axes. ``color`` holds a number or a category for each row."""
    require(fit, "geode", "multiscale")
    if color is not None:
        table = fit.table if Y_new is None else as_new_rows(Y_new, fit.table)[0]
        color = table.row_side.values(color, "color")
    collection, [panel] = panels(1, 1, (6.2, 4.4), figure_kwargs)
    scatter(panel, frame_coordinates(fit, Y_new, axes), color)
    panel.set(xlabel=f"axis {axes[0]}", ylabel=f"axis {axes[1]}")
    return collection


def plot_unusual_rows(
    fit: Any, Y_new: Any = None, *, n: int = 10, figure_kwargs: Any = None
) -> Any:
    """The log density per observed entry of every row, and the n lowest by name."""
    require(fit, "geode", "multiscale")
    table = fit.table if Y_new is None else as_new_rows(Y_new, fit.table)[1]
    entries = table.shape[1] - np.diff(table.scan.gaps.indptr)
    scores = fit.logpdf(None if Y_new is None else table).values[entries > 0] / entries[entries > 0]
    lowest, name = np.argsort(scores)[: whole_number(n, "n")], "log density per entry"
    collection, (left, right) = panels(2, 2, (4.6, max(3.3, 0.22 * len(lowest))), figure_kwargs)
    left.hist(scores, bins=min(60, max(10, len(scores) // 4)))
    left.set(xlabel=name, ylabel="rows")
    right.plot(scores[lowest], np.arange(len(lowest)), "o", color="C1")
    right.axvline(np.median(scores), color="0.5", ls="--")
    right.set_yticks(np.arange(len(lowest)), map(literal, table.rows[entries > 0][lowest]))
    right.set(xlabel=f"{name} (dashed: median)", ylim=(len(lowest) - 0.5, -0.5))
    return collection
