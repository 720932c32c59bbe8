"""``pmg.load`` and ``fit.save``: between a fit and its file, by way of its layout."""

from os import PathLike
from pathlib import Path
from typing import Any

import xarray as xr

from pymc_geode.results.fit import Fit
from pymc_geode.storage import file
from pymc_geode.storage.layouts import geode, gp, line, multiscale, space

# A file can ask for no class but those that these name.
LAYOUTS = {module.LAYOUT.fit.kind: module.LAYOUT for module in (geode, multiscale, gp, line, space)}


def save(fit: Fit, path: str | PathLike[str]) -> None:
    """Write a fit, having checked it as :func:`load` will."""
    layout = LAYOUTS[fit.kind]
    nodes = [node for node in fit.idata.subtree if not node.is_root]
    groups = {node.path.lstrip("/"): node.to_dataset() for node in nodes}
    state = layout.state.take(fit._state())
    layout.check(state, fit.table, groups)
    file.write(path, file.Contents(file.FORMAT, fit.kind, fit.table, fit.dims, state, groups))


def load(path: str | PathLike[str]) -> Any:
    """Open a fit written by ``fit.save``, in this release or an earlier one.

    Nothing in the file is run as code. A damaged file raises ``ValueError``.

    Parameters
    ----------
    path : str or Path
        Training data over 256 MB stays in this file, and is read when it is needed.

    Returns
    -------
    GeodeFit, MultiscaleFit or GPFit

    Examples
    --------
    >>> import tempfile
    >>> fit = pmg.fit_geode(np.random.default_rng(0).normal(size=(30, 8)), draws=50)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fit.save(f"{folder}/fit.nc")
    ...     pmg.load(f"{folder}/fit.nc").logpdf().equals(fit.logpdf())
    True
    """
    path = Path(path).expanduser().resolve()
    found = file.read(path)
    if (layout := LAYOUTS.get(found.kind)) is None:
        raise ValueError(
            f"{path} holds an unknown kind of fit, {found.kind!r}. Upgrade pymc-geode."
        )
    with file.reporting_damage(path):
        state = found.state
        if found.version == 1 and layout.from_format_1:
            state = layout.from_format_1(state, found.groups)
        layout.check(state, found.table, found.groups)
        fit = layout.fit(layout.state.build(state))
        fit.idata = xr.DataTree.from_dict(found.groups)
    return fit
