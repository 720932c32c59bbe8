"""Plots of fits. Each returns an ``arviz_plots.PlotCollection`` drawn with Matplotlib."""

from pymc_geode.plots.answers import plot_factors, plot_outliers
from pymc_geode.plots.calibration import plot_calibration
from pymc_geode.plots.density import plot_dimension, plot_embedding, plot_unusual_rows
from pymc_geode.plots.gaps import plot_imputation
from pymc_geode.plots.maps import plot_map
from pymc_geode.plots.series import plot_changes, plot_gp
from pymc_geode.plots.tree import plot_partitions, plot_tree

__all__ = [
    "plot_calibration",
    "plot_changes",
    "plot_dimension",
    "plot_embedding",
    "plot_factors",
    "plot_gp",
    "plot_imputation",
    "plot_map",
    "plot_outliers",
    "plot_partitions",
    "plot_tree",
    "plot_unusual_rows",
]
