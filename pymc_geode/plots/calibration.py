"""How well any fit's intervals hold on cells that they were made without."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import ndtri

from pymc_geode.plots.canvas import panels
from pymc_geode.results.calibration import CHECKED_PROB
from pymc_geode.results.fit import Fit

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

LEVELS = np.r_[np.linspace(0.05, 0.95, 19), 0.99]


def plot_calibration(
    fit: Fit, *, ci_prob: float = CHECKED_PROB, figure_kwargs: dict[str, object] | None = None
) -> "PlotCollection":
    """Coverage against the stated probability, and at ``ci_prob`` by groups of columns and of rows.

    Parameters
    ----------
    fit : any fit
    ci_prob : float
    figure_kwargs : dict, optional

    Returns
    -------
    PlotCollection
        The bars show how far chance alone would move a group's coverage, 19 times in 20.

    Examples
    --------
    >>> fit = pmg.fit_geode(np.random.default_rng(0).normal(size=(100, 30)), random_seed=0)
    >>> figure = pmg.plot_calibration(fit)
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"This plot needs a fit, got {type(fit).__name__}.")
    table = fit.calibration(ci_prob)
    collection, (overall, *by_group) = panels(3, 3, (3.4, 3.2), figure_kwargs)
    overall.plot([0, 1], [0, 1], color="0.6", lw=1)
    overall.plot(LEVELS, [fit.calibration(p)["coverage"].iloc[0] for p in LEVELS], ".-")
    overall.set(xlabel="stated probability", ylabel="share of held-out cells inside")
    ends = {"columns by spread": ("least", "most"), "rows by oddness": ("usual", "odd")}
    chance = ndtri(0.975) * np.sqrt(ci_prob * (1 - ci_prob) / table["cells"])
    reach = 1.2 * (np.abs(table["coverage"] - ci_prob) + chance).max()
    for panel, (name, labels) in zip(by_group, ends.items()):
        group = table.loc[name]
        panel.axhline(ci_prob, color="0.6", lw=1)
        panel.errorbar(group.index, group["coverage"], chance.loc[name], fmt="o")
        panel.set(xlabel=name, ylim=(ci_prob - reach, min(ci_prob + reach, 1.005)))
        panel.set_xticks([1, max(group.index[-1], 2)], labels)
        panel.margins(x=0.1)
    by_group[0].set_ylabel(f"coverage of {ci_prob:.0%} intervals")
    return collection
