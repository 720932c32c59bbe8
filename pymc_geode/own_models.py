"""``as_fit``: the answers of a fit, from a model that the user wrote and sampled."""

from collections.abc import Callable

import pymc as pm
import xarray as xr
from pytensor.tensor import TensorVariable

from pymc_geode.geode.distribution import GeodeRV
from pymc_geode.geode.own_model import geode_fit_of
from pymc_geode.gp.density import MultiOutputGPRV
from pymc_geode.gp.model_fit import ModelFit
from pymc_geode.results.fit import Fit

FITS: dict[type, Callable[[pm.Model, TensorVariable, xr.DataTree], Fit]] = {
    MultiOutputGPRV: ModelFit,
    GeodeRV: geode_fit_of,
}


def as_fit(idata: xr.DataTree, model: pm.Model | None = None, var_name: str | None = None) -> Fit:
    """Predict, fill gaps and cross-validate with your own model's posterior.

    Parameters
    ----------
    idata : xarray.DataTree
        From ``pm.sample``. It must hold every free variable that the distribution depends on.
    model : Model, optional
        By default, the model in context.
    var_name : str, optional
        Which observed :class:`MultiOutputGP` or :class:`Geode`, if the model has several.

    Returns
    -------
    GPFit or GeodeFit
        With every method but ``save`` and ``update``. A ``Geode`` with ``mu=``, or with other data
        than its basis's, has ``impute``, ``logpdf``, ``sample`` and ``loo``.

    Examples
    --------
    >>> x, Y = np.arange(20.0), np.random.default_rng(0).normal(size=(20, 3))
    >>> level, local = pm.gp.cov.WhiteNoise(2.0), 0.1 * pm.gp.cov.Matern32(1, 5.0)
    >>> with pm.Model():
    ...     y = pmg.MultiOutputGP("y", x, pmg.Partition("z", x), level, local, 1.0, observed=Y)
    ...     fit = pmg.as_fit(pm.sample(50, tune=20, chains=1, random_seed=0, quiet=True))
    >>> fit.predict(steps=2)["mean"].shape
    (2, 3)
    """
    model = pm.modelcontext(model)
    ours = {rv.name: rv for rv in model.observed_RVs if type(rv.owner.op) in FITS}
    if var_name is None and len(ours) == 1:
        [var_name] = ours
    if var_name not in ours:
        raise ValueError(
            f"var_name must name one of the model's observed MultiOutputGP or Geode variables: {list(ours)}."
        )
    if "posterior" not in idata.children:
        raise ValueError("idata has no posterior group. Pass the result of pm.sample.")
    rv = ours[var_name]
    return FITS[type(rv.owner.op)](model, rv, idata)
