"""The answers of a model that was written by hand with ``Geode``, from its own posterior."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import RandomState
from pytensor.tensor import TensorVariable
from scipy.special import logsumexp

from pymc_geode.geode.fit import GeodeFit
from pymc_geode.modelling.evaluation import DrawFunction
from pymc_geode.modelling.graphs import constant_value, observed_table, parameters, value_of
from pymc_geode.modelling.interpreter import INTERPRETED
from pymc_geode.results.fit import Fit, evenly
from pymc_geode.tables.inputs import Table, as_new_rows

MEAN_DRAWS = 24
NOT_SAVED = (
    "A model written by hand is code, which a saved fit never holds. Save its draws with "
    "idata.to_netcdf, and call pmg.as_fit again."
)


def _evaluated(
    function: DrawFunction, idata: xr.DataTree, positions: np.ndarray
) -> Iterator[dict[str, np.ndarray]]:
    """At some draws, with the chains end to end."""
    posterior = idata["posterior"].to_dataset()
    if absent := [name for name in function.names if name not in posterior]:
        raise ValueError(f"The posterior has no draws of {absent}. Is it this model's?")
    flat = {name: np.concatenate(posterior[name].values) for name in function.names}
    return (function({name: values[at] for name, values in flat.items()}) for at in positions)


class OwnPriorsFit(GeodeFit):
    """``Geode`` on its basis's data and mean, with variances from any prior."""

    def __init__(self, model: pm.Model, rv: TensorVariable, idata: xr.DataTree) -> None:
        super().__init__(rv.owner.op.source)
        *_, alpha2, sigma2 = parameters(rv)
        posterior, lead = idata["posterior"].to_dataset(), ("chain", "draw")
        shape = posterior.sizes["chain"], posterior.sizes["draw"]
        function = DrawFunction(model, {"alpha2": alpha2, "sigma2": sigma2})
        found = list(_evaluated(function, idata, np.arange(np.prod(shape))))
        signal = np.reshape([draw["alpha2"] for draw in found], (*shape, -1))
        self.own_model, self.idata = model, idata.copy()
        self.idata["posterior"] = posterior.assign(
            alpha2=((*lead, "axis"), signal),
            sigma2=(lead, np.reshape([draw["sigma2"] for draw in found], shape)),
            intrinsic_dim=(lead, np.count_nonzero(signal, axis=2)),
        )

    def _build_model(self) -> pm.Model:
        return self.own_model

    def save(self, path: object) -> None:
        """Refused: the model is code."""
        raise TypeError(NOT_SAVED)


class OwnMeanFit(Fit):
    """``Geode`` with a mean or data of its own. Rows are moved to the basis's mean, and back.

    The mean is evaluated at each call, so ``pm.set_data`` can give it the new rows' covariates.
    """

    kind, title, dims = "own geode", "GEODE fit with a mean of its own", GeodeFit.dims

    def __init__(self, centred: OwnPriorsFit, rv: TensorVariable, table: Table) -> None:
        self.centred, self.rv, self.table, self.idata = centred, rv, table, centred.idata

    def _build_model(self) -> pm.Model:
        return self.centred.model

    def _state(self) -> object:
        raise TypeError(NOT_SAVED)

    def save(self, path: object) -> None:
        """Refused: the model is code."""
        raise TypeError(NOT_SAVED)

    @cached_property
    def _mean(self) -> DrawFunction:
        return DrawFunction(self.model, {"mean": parameters(self.rv)[0]})

    def _shifts(self, n: int) -> list[np.ndarray]:
        """Draws of n rows' mean, less the basis's."""
        basis, sizes = self.centred.basis, self.idata["posterior"].sizes
        positions = evenly(sizes["chain"] * sizes["draw"], MEAN_DRAWS if self._mean.names else 1)
        shifts = [
            draw["mean"] - basis.mean for draw in _evaluated(self._mean, self.idata, positions)
        ]
        if shifts[0].ndim > 1 and len(shifts[0]) not in (1, n):
            raise ValueError(
                f"mu has {len(shifts[0])} rows, and {n} are needed. Give the new rows' covariates "
                "with pm.set_data."
            )
        if len(basis.covariates) or (basis.columns is not None and np.any(shifts)):
            raise ValueError(
                "Rows can be moved by mu= only on a basis with no covariates, and with "
                "kinds='real'. Or use fit_geode(Y, covariates=...)."
            )
        return shifts

    def _moved(self, Y_new: object) -> Iterator[tuple[Table, np.ndarray]]:
        """For each draw of the mean, the rows without its shift, and that shift."""
        table = as_new_rows(self.table if Y_new is None else Y_new, self.table)[1]
        table = replace(
            table, columns=self.table.columns, labelled=self.table.labelled, dtypes=None
        )
        for shift in self._shifts(table.shape[0]):
            yield replace(table, values=np.asarray(table.values, float) - shift), shift

    def impute(self, Y_new: object = None, *, ci_prob: float | None = None) -> xr.Dataset:
        """As :meth:`GeodeFit.impute`, with the mean's uncertainty. Columns are in the basis's order."""
        parts = []
        for table, shift in self._moved(Y_new):
            part = self.centred.impute(table, ci_prob=ci_prob)
            parts.append(
                part.assign({name: part[name] + shift for name in ("mean", "lower", "upper")})
            )
        each = xr.concat(parts, "mean draw")
        found = each.mean("mean draw", keep_attrs=True)
        gaps = found["sd"] > 0
        variance = (each["sd"] ** 2).mean("mean draw") + each["mean"].var("mean draw")
        sd = (variance**0.5).where(gaps, 0)
        wider = sd / found["sd"].where(gaps, 1)
        bounds = {
            name: found["mean"] + wider * (found[name] - found["mean"])
            for name in ("lower", "upper")
        }
        return found.assign({"sd": sd} | bounds)

    def logpdf(self, Y_new: object) -> xr.DataArray:
        """As :meth:`GeodeFit.logpdf`, for new rows. :meth:`loo` scores the model's own."""
        parts = [self.centred.logpdf(table) for table, _ in self._moved(Y_new)]
        return parts[0].copy(data=logsumexp(parts, axis=0) - np.log(len(parts)))

    def sample(self, n: int, *, random_seed: RandomState = None) -> xr.DataArray:
        """As :meth:`GeodeFit.sample`. If the mean has rows, n must be their number."""
        rng, shifts = np.random.default_rng(random_seed), self._shifts(n)
        rows = self.centred.sample(n, random_seed=rng)
        for which, shift in zip(np.array_split(rng.permutation(n), len(shifts)), shifts):
            rows.values[which] += np.broadcast_to(shift, rows.shape)[which]
        return rows

    def _log_likelihood(self, draws: int | None) -> xr.DataArray:
        kept = self._thinned(draws or 1000)
        found = pm.compute_log_likelihood(
            self._with_draws(kept), var_names=[self.rv.name], model=self.model,
            extend_inferencedata=False, progressbar=False, compile_kwargs={"mode": INTERPRETED},
        )  # fmt: skip
        values = found[self.rv.name].values
        return self._label(xr.DataArray(values, {"draw": kept}, ("chain", "draw", "row")))

    def _watched(self) -> dict[str, np.ndarray]:
        return self.centred._watched()

    def _findings(self) -> dict[str, str]:
        return {"Data": "{:,} rows by {:,} features".format(*self.table.shape)}


def geode_fit_of(model: pm.Model, rv: TensorVariable, idata: xr.DataTree) -> Fit:
    """The fit that suits an observed ``Geode``."""
    fit, data = OwnPriorsFit(model, rv, idata), value_of(model, rv)
    basis, table = fit.basis, observed_table(data, vector=1)
    table = table or as_new_rows(data.eval(mode="FAST_COMPILE"), basis.data)[1]
    mean = constant_value(parameters(rv)[0])
    usual = basis.training_means if len(basis.covariates) else basis.mean
    same = table is basis.data or np.array_equal(table.scan.hashes, basis.data.scan.hashes)
    if same and mean is not None and np.array_equal(mean, usual):
        return fit
    labels = {"columns": basis.data.columns, "labelled": basis.data.labelled}
    return OwnMeanFit(fit, rv, replace(table, **labels))  # type: ignore[arg-type]
