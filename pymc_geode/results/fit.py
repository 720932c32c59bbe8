"""What every fit has: a model, its draws, checks, a summary and a file."""

import html
import inspect
import warnings
from abc import ABC, abstractmethod
from functools import cached_property
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_stats import ELPDData
from arviz_stats.base import array_stats

from pymc_geode.results.calibration import (
    CHECKED_PROB,
    HeldOut,
    calibration_concerns,
    calibration_table,
    describe_calibration,
)
from pymc_geode.results.labels import labelled, tail_probability
from pymc_geode.results.psis import leave_one_out
from pymc_geode.runtime import progress_allowed, require_memory, with_own_progressbar
from pymc_geode.storage.labels import storable
from pymc_geode.tables.inputs import Table, whole_number

MAX_RHAT = 1.05
MIN_ESS = 100


def evenly(total: int, n: int) -> np.ndarray:
    """At most n evenly spaced positions out of ``total``."""
    n = min(whole_number(n, "draws"), total)
    return ((np.arange(n) + 0.5) * total / n).astype(int)


class Fit(ABC):
    """A fitted model.

    Attributes
    ----------
    idata : xarray.DataTree
        The posterior, for any ArviZ function.
    """

    kind: ClassVar[str]  # Names the class in saved files.
    title: ClassVar[str]
    dims: ClassVar[tuple[str, str]]  # The data's dimensions in `model` and `idata`.
    table: Table
    idata: Any  # A DataTree, whose items xarray cannot type.
    _progressbar = True

    def __init_subclass__(cls) -> None:
        """Let ``progressbar=False`` carry over from the fitting to every public method."""
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            plain = inspect.isfunction(inspect.getattr_static(cls, name))
            if plain and not name.startswith("_") and not hasattr(method, "__wrapped__"):
                setattr(cls, name, with_own_progressbar(method))

    @abstractmethod
    def _build_model(self) -> pm.Model:
        """The model, from the fitted state."""

    @abstractmethod
    def _state(self) -> Any:
        """All that is fitted, besides the table and the draws."""

    @abstractmethod
    def _findings(self) -> dict[str, str]:
        """What was found, in words."""

    @abstractmethod
    def _watched(self) -> dict[str, np.ndarray]:
        """(chain, draw) arrays on which the chains must agree."""

    @abstractmethod
    def _log_likelihood(self, draws: int | None) -> xr.DataArray:
        """Pointwise log densities for some draws of each chain."""

    def _model_concerns(self) -> list[str]:
        return []

    def _held_out(self) -> HeldOut | None:
        """Observed cells, each predicted without its own value, if the fit can do that."""
        return None

    @cached_property
    def _checked_cells(self) -> HeldOut | None:
        return self._held_out()

    def calibration(self, ci_prob: float = CHECKED_PROB) -> pd.DataFrame:
        """How often intervals hold for observed cells that they were made without.

        Parameters
        ----------
        ci_prob : float

        Returns
        -------
        DataFrame
            ``coverage`` and the number of ``cells``: in all, by fifths of the columns from the
            least variable to the most, and by quarters of the rows from the most usual to the oddest.

        Examples
        --------
        >>> fit = pmg.fit_geode(np.random.default_rng(0).normal(size=(200, 30)), random_seed=0)
        >>> round(float(fit.calibration(0.9).loc["all", "coverage"].item()), 1)
        0.9
        """
        tail_probability(ci_prob)
        if self._checked_cells is None:
            raise ValueError("This fit holds no cells out, so it cannot check its intervals.")
        return calibration_table(self._checked_cells, ci_prob)

    @cached_property
    def model(self) -> pm.Model:
        """The ordinary PyMC model that was sampled."""
        return self._build_model()

    def _empty_model(self) -> pm.Model:
        """A model with the data's dimensions, apart from any that the caller has open."""
        model = pm.Model(model=None)
        for dim, index in zip(self.dims, (self.table.rows, self.table.columns)):
            # PyMC would hold a million numbered columns as a tuple, and cannot hold every label.
            if storable(index) and not index.equals(pd.RangeIndex(len(index))):
                model.add_coord(dim, index.to_numpy())
            else:
                model.add_coord(dim, length=len(index))
        return model

    def _label(self, result: Any) -> Any:
        """Put the caller's labels on a result that has the model's dimensions."""
        own = {dim: index for dim, index in result.indexes.items() if dim in result.dims}
        return labelled(result, own | dict(zip(self.dims, (self.table.rows, self.table.columns))))

    def _finish(self, idata: xr.DataTree) -> Self:
        self._progressbar = progress_allowed()
        self.idata = idata
        for name, group in idata.children.items():
            if set(self.dims) & set(group.dims):
                idata[name] = self._relabelled(group)
        for concern in self.concerns:
            warnings.warn(concern, stacklevel=3)
        return self

    def _flat(self, name: str) -> np.ndarray:
        """A variable's draws, with the chains end to end."""
        values = self.idata["posterior"][name].values
        return values.reshape(-1, *values.shape[2:])

    def _thinned(self, draws: int) -> np.ndarray:
        """Positions within each chain that give about ``draws`` draws in all."""
        sizes = self.idata["posterior"].sizes
        return evenly(sizes["draw"], -(-whole_number(draws, "draws") // sizes["chain"]))

    @cached_property
    def _convergence(self) -> dict[str, tuple[float, float]]:
        """R-hat and effective sample size. What is constant by design has neither."""
        found = {}
        for name, values in self._watched().items():
            if values.shape[1] >= 8 and values.std() > 1e-9 * np.abs(values).max():
                halves = values if len(values) > 1 else values[:, values.size % 2 :].reshape(2, -1)
                with np.errstate(all="ignore"):
                    rhat = np.nan_to_num(array_stats.rhat(halves), nan=1.0)
                found[name] = float(rhat), float(array_stats.ess(values))
        return found

    @property
    def concerns(self) -> list[str]:
        """Reasons not to trust the fit, in words. Empty if none was found."""
        found, posterior = self._model_concerns(), self.idata["posterior"]
        if self._checked_cells is not None:
            found += calibration_concerns(self._checked_cells, self.table)
        total = posterior.sizes["chain"] * posterior.sizes["draw"]
        # Short chains put R-hat above 1 by chance alone.
        limit = max(MAX_RHAT, 1 + 15 / posterior.sizes["draw"])
        if apart := {name: r for name, (r, _) in self._convergence.items() if r > limit}:
            worst = max(apart, key=apart.__getitem__)
            found.append(
                f"The chains disagree about {worst} (R-hat {min(apart[worst], 99):.2f}). "
                "Run them longer, with more `tune` and `draws`."
            )
        elif slow := [n for n, (_, e) in self._convergence.items() if e < min(MIN_ESS, total / 20)]:
            found.append(f"The chains explore {slow[0]} slowly. Ask for more `draws`.")
        return found

    def _facts(self) -> dict[str, str]:
        sizes = self.idata["posterior"].sizes
        sampling = f"{sizes['chain']} chains of {sizes['draw']:,} draws"
        if self._convergence:
            rhat, ess = np.array(list(self._convergence.values())).T
            sampling += f"; R-hat at most {min(rhat.max(), 99):.3f}, ESS at least {ess.min():,.0f}"
        verdict = " ".join(self.concerns) or "No problems found."
        cells = self._checked_cells
        intervals = {} if cells is None else {"Intervals": describe_calibration(cells)}
        return self._findings() | intervals | {"Sampling": sampling, "Checks": verdict}

    def __repr__(self) -> str:
        facts = self._facts()
        width = max(map(len, facts))
        return "\n".join([self.title, *(f"  {k:<{width}}  {text}" for k, text in facts.items())])

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align:left">{1}</{0}>'
        rows = "".join(
            f"<tr>{cell.format('th', html.escape(k))}{cell.format('td', html.escape(text))}</tr>"
            for k, text in self._facts().items()
        )
        ignored = "tex2jax_ignore mathjax_ignore"  # Labels with a $ are not mathematics.
        return f'<table class="{ignored}"><caption>{self.title}</caption>{rows}</table>'

    def _with_draws(self, positions: Any, **groups: xr.Dataset) -> xr.DataTree:
        tree = {name: node.to_dataset() for name, node in self.idata.children.items()}
        tree = {k: v.isel(draw=positions, missing_dims="ignore") for k, v in tree.items()}
        return xr.DataTree.from_dict(tree | groups)

    def with_log_likelihood(self, draws: int | None = None) -> xr.DataTree:
        """``idata`` with a ``log_likelihood`` group, for ArviZ's LOO functions and plots.

        Parameters
        ----------
        draws : int, optional
            How many draws to keep. By default all, or as many as a few seconds allow.
        """
        values = self._log_likelihood(draws)
        return self._with_draws(values["draw"].values, log_likelihood=values.to_dataset(name="y"))

    def loo(self, draws: int | None = None) -> ELPDData:
        """Leave-one-out cross-validation, as ArviZ's pointwise result. ``az.compare`` takes these.

        Parameters
        ----------
        draws : int, optional
            As for :meth:`with_log_likelihood`.
        """
        values = self._log_likelihood(draws)
        # What was never observed has the same density under every draw, and no tail to smooth.
        varies = (values != 0).any(["chain", "draw"]).values
        if not varies.all():
            values = xr.DataArray(
                values.values[:, :, varies], dims=("chain", "draw", "observation")
            )
        ess = min((ess for _, ess in self._convergence.values()), default=np.inf)
        share = ess / (values.sizes["chain"] * values.sizes["draw"])
        return leave_one_out(values, float(np.clip(share, 0.1, 1)))

    def _check_simulation(self, draws: int) -> None:
        n_bytes = 16 * whole_number(draws, "draws") * np.prod(self.table.shape, dtype=float)
        require_memory(n_bytes, f"Simulating the data {draws:,} times", "Ask for fewer `draws`.")

    def _relabelled(self, node: xr.DataTree) -> xr.Dataset:
        return self._label(node.to_dataset().drop_vars(self.dims, errors="ignore"))

    def with_prior_predictive(self, draws: int = 40, random_seed: Any = None) -> xr.DataTree:
        """``idata`` with ``prior`` and ``prior_predictive``, each draw a whole simulated table."""
        self._check_simulation(draws)
        prior = pm.sample_prior_predictive(draws, model=self.model, random_seed=random_seed)
        groups = {name: self._relabelled(prior[name]) for name in ("prior", "prior_predictive")}
        return self._with_draws(slice(None), **groups)

    def with_posterior_predictive(self, draws: int = 40, random_seed: Any = None) -> xr.DataTree:
        """``idata``, thinned, with ``posterior_predictive``, each draw a whole simulated table."""
        self._check_simulation(draws)
        positions = self._thinned(draws)
        simulated = pm.sample_posterior_predictive(
            self._with_draws(positions), self.model, random_seed=random_seed, progressbar=False
        )
        group = self._relabelled(simulated["posterior_predictive"])
        return self._with_draws(positions, posterior_predictive=group)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the whole fit, data included, to one netCDF file, for :func:`load`.

        Parameters
        ----------
        path : str or Path
            A failure, such as the ``OSError`` of a full disk, leaves any older file there whole.
        """
        from pymc_geode.storage.loading import save  # The layouts import every kind of fit.

        save(self, path)

    def __getstate__(self) -> dict[str, object]:
        """Pickles and copies leave out the model, and all else that is rebuilt on demand."""
        cached = {
            k for k in vars(self) if isinstance(getattr(type(self), k, None), cached_property)
        }
        return {name: value for name, value in vars(self).items() if name not in cached}
