"""``pmg.load``, and the only classes that a file can ask for."""

from os import PathLike
from typing import Any

from pymc_geode.density.basis import Basis
from pymc_geode.density.statistics import Projection
from pymc_geode.geode.fit import GeodeFit
from pymc_geode.gp.design import Axis, Design
from pymc_geode.gp.fit import GPFit
from pymc_geode.multiscale.fit import MultiscaleFit
from pymc_geode.multiscale.nodes import Node, Subspace
from pymc_geode.multiscale.tree import Tree
from pymc_geode.storage import file as storage

FITS = {fit.kind: fit for fit in (GeodeFit, MultiscaleFit, GPFit)}
RECORDS = (Basis, Projection, Tree, Node, Subspace, Design, Axis)


def load(path: str | PathLike[str]) -> Any:
    """Open a fit written by ``fit.save``. Nothing in the file is run as code.

    Returns
    -------
    GeodeFit, MultiscaleFit or GPFit
    """
    kind, idata, state = storage.read(path, RECORDS)
    if kind not in FITS:
        raise ValueError(f"{path} holds an unknown kind of fit, {kind!r}. Upgrade pymc-geode.")
    fit = FITS[kind](state)
    fit.idata = idata
    return fit
