"""Filled gaps, as series or as images."""

from typing import TYPE_CHECKING

import numpy as np

from pymc_geode.density.fit import DensityFit
from pymc_geode.gp.answers import GPFit
from pymc_geode.plots.canvas import literal, panels, require
from pymc_geode.plots.series import horizontal, name_inputs, say_what_is_left_out
from pymc_geode.results.labels import tail_probability
from pymc_geode.tables.inputs import as_new_rows

if TYPE_CHECKING:
    from arviz_plots import PlotCollection
    from matplotlib.axes import Axes

SHOWN = 4
WINDOW = 300  # Of a very wide row, only this many features around its gaps are legible.


def _series(panel: "Axes", band: str, at: np.ndarray, *summary: np.ndarray) -> None:
    mean, sd, lower, upper = summary
    gap = sd > 0
    panel.plot(
        at, np.where(gap, np.nan, mean), ".-", color="0.35", lw=0.6, ms=2.5, label="observed"
    )
    panel.vlines(at[gap], lower[gap], upper[gap], color="C0", alpha=0.45, label=band)
    panel.plot(at[gap], mean[gap], ".", color="C0", ms=4, label="filled")


def _images(axes: list["Axes"], shape: tuple[int, int], mean: np.ndarray, sd: np.ndarray) -> None:
    from matplotlib import colormaps

    grey = {
        "cmap": colormaps["gray"].with_extremes(bad="C1"),
        "vmin": mean.min(),
        "vmax": mean.max(),
    }
    rows = {"given": np.where(sd > 0, np.nan, mean), "filled": mean, "deviation": sd}
    for (name, images), row in zip(rows.items(), np.array(axes, object).reshape(3, -1)):
        row[0].set_ylabel(name)
        for panel, image in zip(row, images):
            panel.imshow(
                image.reshape(shape), **({"vmin": 0, "vmax": sd.max()} if images is sd else grey)
            )
            panel.set(xticks=[], yticks=[], frame_on=False)


def plot_imputation(
    fit: DensityFit | GPFit,
    Y_new: object = None,
    *,
    labels: object = None,
    image_shape: tuple[int, int] | None = None,
    ci_prob: float | None = None,
    figure_kwargs: dict[str, object] | None = None,
) -> "PlotCollection":
    """Filled gaps with their intervals.

    Parameters
    ----------
    fit : any fit
    Y_new : array, DataFrame or DataArray, optional
        For a density fit, new rows in place of the training data.
    labels : list, optional
        The rows to show, or a GP's outputs. By default, those with the most gaps.
    image_shape : (int, int), optional
        Show each row as an image: given, filled, and its standard deviation.
    ci_prob : float, optional
    figure_kwargs : dict, optional

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> figure = pmg.plot_imputation(gp_fit)
    """
    require(fit, "geode", "multiscale", "gp")
    axis = int(isinstance(fit, GPFit))
    if axis and not (Y_new is None and image_shape is None):
        raise ValueError("Y_new and image_shape apply to density fits alone.")
    table = fit.table if Y_new is None else as_new_rows(Y_new, fit.table)[0]
    counts, index = table.scan.gaps.sum(axis=1 - axis), (table.rows, table.columns)[axis]
    if not counts.any():
        raise ValueError("The data has no gaps to show.")
    chosen = np.argsort(-counts, kind="stable")[
        : min(int(np.count_nonzero(counts)), SHOWN * (1 + bool(image_shape)))
    ]
    chosen = chosen if labels is None else table.locate(axis, labels)
    mask = np.isin(np.arange(len(index)), chosen)
    count = int(mask.sum())
    subset: dict = {("rows", "columns")[axis]: mask} | ({} if Y_new is None else {"Y_new": Y_new})
    filled = [
        v.values.T if axis else v.values for v in fit.impute(ci_prob=ci_prob, **subset).values()
    ]
    if image_shape:
        collection, axes = panels(
            3 * count, count, (1.3, 1.3 * image_shape[0] / image_shape[1]), figure_kwargs
        )
        _images(axes, image_shape, *filled[:2])
        return collection
    collection, axes = panels(count, 1, (9, 1.9), figure_kwargs)
    at, order = (
        horizontal(fit) if isinstance(fit, GPFit) else (np.arange(table.shape[1]), slice(None))
    )
    for panel, label, *parts in zip(axes, index[mask], *filled):
        first = max(0, int(np.argmax(parts[1] > 0)) - 10)
        shown = order if axis or len(at) <= 2 * WINDOW else slice(first, first + WINDOW)
        _series(
            panel,
            f"{1 - 2 * tail_probability(ci_prob):.0%} interval",
            at[shown],
            *(part[shown] for part in parts),
        )
        panel.set_title(literal(label), loc="left", fontsize="medium")
    axes[0].legend(
        frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 1), fontsize="small"
    )
    if isinstance(fit, GPFit):
        name_inputs(axes[-1], fit)
        say_what_is_left_out(axes[0], mask[counts > 0], " with gaps", "labels")
    else:
        axes[-1].set_xlabel(f"{literal(table.dims[1])} (position)")
    return collection
