"""Bayesian density estimation and piecewise multi-output GPs for data with very many columns."""

from pymc_geode import cov
from pymc_geode.density.basis import Basis
from pymc_geode.density.crossfit import fit_basis
from pymc_geode.geode.distribution import Geode
from pymc_geode.geode.fit import GeodeFit, fit_geode
from pymc_geode.geode.prior import geode_prior
from pymc_geode.geode.step import GeodeGibbs
from pymc_geode.gp.answers import GPFit
from pymc_geode.gp.distribution import MultiOutputGP
from pymc_geode.gp.fit import fit_gp
from pymc_geode.gp.partition import Partition
from pymc_geode.gp.step import LatentGibbs, PartitionGibbs
from pymc_geode.modelling.sampling import VERSION as __version__
from pymc_geode.modelling.sampling import sample
from pymc_geode.multiscale.distribution import MultiscaleGeode
from pymc_geode.multiscale.fit import MultiscaleFit, fit_multiscale
from pymc_geode.multiscale.prior import multiscale_prior
from pymc_geode.multiscale.step import MultiscaleGibbs
from pymc_geode.multiscale.tree import Tree, fit_tree
from pymc_geode.own_models import as_fit
from pymc_geode.plots import (
    plot_calibration,
    plot_changes,
    plot_dimension,
    plot_embedding,
    plot_factors,
    plot_gp,
    plot_imputation,
    plot_map,
    plot_outliers,
    plot_partitions,
    plot_tree,
    plot_unusual_rows,
)
from pymc_geode.storage.loading import load

__all__ = [
    "Basis",
    "GPFit",
    "Geode",
    "GeodeFit",
    "GeodeGibbs",
    "LatentGibbs",
    "MultiOutputGP",
    "MultiscaleFit",
    "MultiscaleGeode",
    "MultiscaleGibbs",
    "Partition",
    "PartitionGibbs",
    "Tree",
    "__version__",
    "as_fit",
    "cov",
    "fit_basis",
    "fit_geode",
    "fit_gp",
    "fit_multiscale",
    "fit_tree",
    "geode_prior",
    "load",
    "multiscale_prior",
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
    "sample",
]
