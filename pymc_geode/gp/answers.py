"""What every GP fit answers. Each model supplies plain arrays, and this class reads and labels."""

from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from pymc.util import RandomGenerator, get_random_generator

from pymc_geode.gp.inputs import DIMS, Inputs, Panel
from pymc_geode.gp.long import Given
from pymc_geode.results.fit import Fit
from pymc_geode.results.imputation import Filler
from pymc_geode.results.labels import coordinates, labelled, summary_dataset, tail_probability
from pymc_geode.runtime import require_memory
from pymc_geode.tables.inputs import Table, whole_number

MOMENT_DRAWS = 30  # With so many draws, rounding them to counts is made to keep their mean.
MAX_LISTED = 6


class Events(NamedTuple):
    """Changes, each gathered over neighbouring inputs, by rising input. Sizes are in data units."""

    at: np.ndarray  # (E,) the row of the likeliest input
    first: np.ndarray  # (E,) the rows that bound it
    last: np.ndarray
    probability: np.ndarray  # (E,)
    affected: np.ndarray  # (E, D)
    jump: np.ndarray  # (3, E, D): the mean and the interval
    slope: np.ndarray  # (3, E, D), per unit of the model's inputs
    variance: np.ndarray | None = None  # (E,) the noise's variance after, over that before


class Latent(NamedTuple):
    """Joint draws at the fitted inputs."""

    functions: np.ndarray  # (draws, N, columns)
    levels: np.ndarray  # (draws, N, columns)
    piece: np.ndarray  # (draws, N)


class LeftOut(NamedTuple):
    """Each entry given all the others, as (draws, N, D). What stands at the gaps is not read."""

    logp: np.ndarray
    replicate: np.ndarray | None  # A draw from that distribution, if one was asked for.


def _text(labels: pd.Index) -> list[str]:
    return [str(label) for label in labels.to_flat_index().astype(str)]


def _few(items: list[str]) -> str:
    more = f" and {len(items) - MAX_LISTED:,} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more


class GPFit(Fit):
    """The result of :func:`fit_gp`.

    Attributes
    ----------
    idata : xarray.DataTree
        The posterior, for any ArviZ function.

    Examples
    --------
    The methods' examples use this fit, in which two shops of three step up in February 2022.

    >>> months = pd.date_range("2020-01", periods=40, freq="MS", name="month")
    >>> sales = np.outer(months >= "2022-02", [4, 4, 0]) + np.random.default_rng(0).normal(0, 0.5, (40, 3))
    >>> sales[[5, 6], 0] = np.nan
    >>> sales = pd.DataFrame(sales, months, pd.Index(["north", "south", "west"], name="shop"))
    >>> gp_fit = pmg.fit_gp(months, sales, draws=200, chains=2, random_seed=0, progressbar=False)
    """

    title, dims = "Piecewise multi-output GP fit", DIMS
    panel: Panel

    @property
    def table(self) -> Table:  # type: ignore[override]
        """The training data."""
        return self.panel.table

    # What each model supplies, in the data's units and the caller's order.

    @abstractmethod
    def _predict(
        self, new: Inputs, columns: np.ndarray, noise: bool, tail: float, draws: int | None
    ) -> np.ndarray:
        """(4, inputs, columns): the mean, the deviation and the interval."""

    @abstractmethod
    def _paths(
        self, n: int, new: Inputs, columns: np.ndarray, noise: bool, rng: np.random.Generator
    ) -> np.ndarray:
        """(n, inputs, columns)."""

    @abstractmethod
    def _fills(self, tail: float) -> np.ndarray:
        """(4, gaps) as ``_predict``, with the gaps row by row."""

    @abstractmethod
    def _draw_fills(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """(n, gaps)."""

    @abstractmethod
    def _logpdf(self, new: Inputs, values: np.ndarray, draws: int | None) -> np.ndarray:
        """(inputs,) each row's predictive log density."""

    @abstractmethod
    def _updated(self, panel: Panel, rng: np.random.Generator) -> "GPFit":
        """A fit of a panel that holds this one's rows and then some more."""

    @abstractmethod
    def _change_probability(self) -> np.ndarray:
        """(N,)."""

    @abstractmethod
    def _latent(self, draws: int, columns: np.ndarray, rng: np.random.Generator) -> Latent:
        """Joint draws at the fitted inputs."""

    @abstractmethod
    def _leave_out(self, positions: np.ndarray, rng: np.random.Generator | None) -> LeftOut:
        """For some draws, with the chains end to end. Given a generator, it draws replicates."""

    @abstractmethod
    def _loadings(self) -> np.ndarray:
        """(D, R) in standardised units."""

    def _events(self, tail: float) -> Events:
        raise ValueError("Events need one input dimension. Use change_probability().")

    def _outlier_probability(self) -> np.ndarray:
        """(N, D). Normal noise has no outliers."""
        return np.zeros(self.table.shape)

    def _regime_probability(self) -> np.ndarray:
        """(N, regimes)."""
        return np.ones((self.table.shape[0], 1))

    def _labelled[T: (xr.Dataset, xr.DataArray)](
        self, result: T, rows: pd.Index | None = None, columns: np.ndarray | slice = slice(None)
    ) -> T:
        rows = self.table.rows if rows is None else rows
        table = replace(self.table, rows=rows, columns=self.table.columns[columns])
        return labelled(result, coordinates(table))

    def _in_range(self, summary: np.ndarray, columns: np.ndarray, noise: bool = True) -> np.ndarray:
        """Means and intervals (4, ...) brought within what their outputs can be."""
        maps = self.panel.maps
        return summary if maps is None else maps.summary(np.asarray(summary), columns, noise)

    def _possible(self, draws: np.ndarray, columns: np.ndarray, noise: bool = True) -> np.ndarray:
        """Draws (n, ...) as values that their outputs can take. Without noise, they stay smooth."""
        maps = self.panel.maps
        if maps is None or maps.plain:
            return draws
        if not noise:
            return maps.support.clipped(draws, columns)
        enough = len(draws) >= MOMENT_DRAWS
        moments = np.stack([draws.mean(axis=0), draws.std(axis=0)]) if enough else None
        return maps.from_latent(draws, columns, moments)

    def predict(
        self,
        x_new: object = None,
        *,
        steps: int | None = None,
        ci_prob: float | None = None,
        noise: bool = True,
        regressors: object = None,
        columns: object = None,
        draws: int | None = None,
    ) -> xr.Dataset:
        """Predict every output between or beyond the inputs, allowing for further changes.

        Parameters
        ----------
        x_new : array, optional
            Of the same kind as the fitted inputs, which are the default. Dates may be text.
        steps : int, optional
            In place of ``x_new``, this many further inputs, which continue the calendar.
        ci_prob : float, optional
            By default, ArviZ's ``stats.ci_prob``.
        noise : bool
            Whether to describe new observations, or the noiseless functions.
        regressors : array or DataFrame, optional
            Their values at the new inputs, if the fit has any.
        columns : labels, optional
            Return just these outputs.
        draws : int, optional
            How many posterior draws to average over.

        Returns
        -------
        Dataset
            ``mean``, ``sd``, ``lower`` and ``upper``, as inputs by outputs.

        Examples
        --------
        >>> gp_fit.predict(steps=2)["mean"].to_pandas().index.strftime("%Y-%m").tolist()
        ['2023-05', '2023-06']
        """
        new, tail = self.panel.new_inputs(x_new, steps, regressors), tail_probability(ci_prob)
        chosen = self.table.locate(1, columns)
        n_bytes = 300.0 * (self.table.shape[0] + 2 * len(new)) * self.table.shape[1]
        require_memory(n_bytes, f"Predicting at {len(new):,} inputs", "Predict in batches.")
        draws = None if draws is None else whole_number(draws, "draws")
        summary = self._in_range(self._predict(new, chosen, noise, tail, draws), chosen, noise)
        labels = replace(self.table, rows=new.labels, columns=self.table.columns[chosen])
        return summary_dataset(labels, tail, summary.__getitem__)

    def sample(
        self,
        n: int,
        x_new: object = None,
        *,
        steps: int | None = None,
        noise: bool = True,
        regressors: object = None,
        columns: object = None,
        random_seed: RandomGenerator = None,
    ) -> xr.DataArray:
        """Joint paths of all outputs, so that any total or other function of them has an interval.

        Parameters
        ----------
        n : int
            How many paths.
        x_new, steps, noise, regressors, columns
            As for :meth:`predict`.
        random_seed : int or Generator, optional

        Returns
        -------
        DataArray
            Draws by inputs by outputs.

        Examples
        --------
        >>> paths = gp_fit.sample(200, steps=6, random_seed=0)
        >>> paths.sum(["month", "shop"]).quantile([0.05, 0.95]).shape
        (2,)
        """
        new, chosen = self.panel.new_inputs(x_new, steps, regressors), self.table.locate(1, columns)
        n_bytes = 24.0 * whole_number(n, "n") * len(new) * len(chosen)
        require_memory(n_bytes, f"Drawing {n:,} paths", "Ask for fewer, or choose `columns=`.")
        paths = self._paths(n, new, chosen, noise, get_random_generator(random_seed, copy=False))
        paths = self._possible(paths, chosen, noise)
        return self._labelled(
            xr.DataArray(paths, dims=("draw", *self.table.dims)), new.labels, chosen
        )

    def logpdf(
        self,
        x_new: object,
        Y_new: object,
        *,
        regressors: object = None,
        series: object = None,
        data: object = None,
        draws: int | None = None,
    ) -> xr.DataArray:
        """How surprising new rows are: the log density of each, given the training data.

        Parameters
        ----------
        x_new, Y_new, regressors, series, data
            As for :func:`fit_gp`. Gaps are integrated out.
        draws : int, optional
            How many posterior draws to average over.

        Returns
        -------
        DataArray
            One value per input.

        Examples
        --------
        >>> usual, odd = gp_fit.logpdf(["2023-05", "2023-05"], [[4, 4, 0], [4, -4, 0]]).values
        >>> bool(usual > odd)
        True
        """
        given = Given(x_new, Y_new, None, regressors, series).looked_up(data)
        new, table = self.panel.new_rows(given)
        draws = None if draws is None else whole_number(draws, "draws")
        values = self._logpdf(new, np.asarray(table.values), draws)
        result = xr.DataArray(values, dims=self.table.dims[:1], name="logpdf")
        return self._labelled(result, new.labels)

    def update(
        self,
        x_new: object,
        Y_new: object,
        *,
        regressors: object = None,
        series: object = None,
        data: object = None,
        random_seed: RandomGenerator = None,
    ) -> "GPFit":
        """Take in new rows. The chains carry on from this fit, which is left as it was.

        Parameters
        ----------
        x_new, Y_new, regressors, series, data
            As for :func:`fit_gp`.
        random_seed : int or Generator, optional

        Returns
        -------
        GPFit

        Examples
        --------
        >>> gp_fit.update("2023-05", [4.2, 3.9, 0.1], random_seed=0).table.shape
        (41, 3)
        """
        given = Given(x_new, Y_new, None, regressors, series).looked_up(data)
        panel = self.panel.extended(*self.panel.new_rows(given))
        return self._updated(panel, get_random_generator(random_seed, copy=False))

    def impute(
        self, *, ci_prob: float | None = None, rows: object = None, columns: object = None
    ) -> xr.Dataset:
        """The training data with its gaps filled. Observed entries are kept, with ``sd`` 0.

        Parameters
        ----------
        ci_prob : float, optional
        rows, columns : labels, optional
            Return just these inputs and outputs.

        Returns
        -------
        Dataset
            ``mean``, ``sd``, ``lower`` and ``upper``, labelled like the data.

        Examples
        --------
        >>> int((gp_fit.impute()["sd"] > 0).sum())
        2
        """
        tail = tail_probability(ci_prob)
        filler = Filler(self.table, self.table, self.table.locate(0, rows), columns)
        fills = self._fills(tail) if self.table.scan.gaps.nnz else np.empty((4, 0))
        return filler.summaries(self._in_range(fills, self.table.scan.gaps.indices), tail)

    def sample_imputations(
        self,
        n: int,
        *,
        rows: object = None,
        columns: object = None,
        random_seed: RandomGenerator = None,
    ) -> xr.DataArray:
        """Completed tables for multiple imputation, each a joint posterior draw of the gaps.

        Parameters
        ----------
        n : int
        rows, columns : labels, optional
        random_seed : int or Generator, optional

        Returns
        -------
        DataArray
            Imputations by inputs by outputs.

        Examples
        --------
        >>> gp_fit.sample_imputations(5, random_seed=0).shape
        (5, 40, 3)
        """
        filler = Filler(self.table, self.table, self.table.locate(0, rows), columns)
        tables = filler.reserve(whole_number(n, "n"))
        rng = get_random_generator(random_seed, copy=False)
        drawn = self._draw_fills(n, rng) if self.table.scan.gaps.nnz else np.empty((n, 0))
        for table, fills in zip(tables, self._possible(drawn, self.table.scan.gaps.indices)):
            table[:] = filler.completed(fills)
        return filler.draws(tables)

    def sample_latent(
        self, draws: int = 100, *, columns: object = None, random_seed: RandomGenerator = None
    ) -> xr.Dataset:
        """Joint posterior draws of the levels and the noiseless functions, at the fitted inputs.

        Parameters
        ----------
        draws : int
        columns : labels, optional
        random_seed : int or Generator, optional

        Returns
        -------
        Dataset
            ``functions``, and ``levels``, the part of them that is constant within each piece. Both
            are draws by inputs by outputs, in the data's units. ``piece`` numbers each input's piece.

        Examples
        --------
        >>> gp_fit.sample_latent(10, random_seed=0)["functions"].shape
        (10, 40, 3)
        """
        chosen = self.table.locate(1, columns)
        n_bytes = 32 * whole_number(draws, "draws") * self.table.shape[0] * len(chosen)
        way_out = "Lower `draws`, or choose `columns=`."
        require_memory(n_bytes, f"Drawing {draws:,} sets of functions", way_out)
        found = self._latent(draws, chosen, get_random_generator(random_seed, copy=False))
        dims = ("draw", *self.table.dims)
        parts = {name: (dims[: v.ndim], v) for name, v in zip(Latent._fields, found)}
        return self._labelled(xr.Dataset(parts), None, chosen)

    def changes(self, *, ci_prob: float | None = None) -> xr.Dataset:
        """What changed, when, by how much and in which series: one entry per event.

        An event gathers the probability that is spread over neighbouring inputs.

        Parameters
        ----------
        ci_prob : float, optional

        Returns
        -------
        Dataset
            Along ``change``: ``at``, the likeliest first input after the change; ``first`` and
            ``last``, which bound it; and its ``probability``. By change and output: ``affected``,
            the probability that the output moved; ``jump``, in the output's units; and ``slope``,
            the change in its slope per unit of x, or per ``slope.attrs["per"]`` for dates. Both
            have ``_lower`` and ``_upper`` bounds. ``variance_ratio`` compares the variance after
            with that before, if the model has regimes.

        Examples
        --------
        >>> event = gp_fit.changes().sortby("probability").isel(change=-1)
        >>> str(event["at"].values)[:7], (event["jump"].values > 2).tolist()
        ('2022-02', [True, True, False])
        """
        tail = tail_probability(ci_prob)
        events, dims = self._events(tail), ("change", self.table.dims[1])
        labels = self.panel.inputs.labels
        parts: dict[str, tuple[object, object]] = {
            name: (dims[:1], labels[getattr(events, name)]) for name in ("at", "first", "last")
        }
        parts |= {
            "probability": (dims[:1], events.probability),
            "affected": (dims, events.affected),
        }
        for name, values in (("jump", events.jump), ("slope", events.slope)):
            parts |= {name + end: (dims, v) for end, v in zip(("", "_lower", "_upper"), values)}
        if events.variance is not None:
            parts["variance_ratio"] = dims[:1], events.variance
        result = xr.Dataset(parts, attrs={"ci_prob": round(1 - 2 * tail, 12)})
        if self.panel.axis.dated[0]:
            result["slope"].attrs["per"] = self.panel.axis.unit_name.removesuffix("s")
        return labelled(result, {dims[1]: self.table.columns})

    def change_probability(self) -> xr.DataArray:
        """For each input, the probability that a new piece starts there.

        With several input dimensions: that one of its three nearest inputs is in another cell.

        Returns
        -------
        DataArray

        Examples
        --------
        >>> bool(gp_fit.change_probability().loc["2022-02-01"] > 0.5)
        True
        """
        values = self._change_probability()
        return self._labelled(
            xr.DataArray(values, dims=self.table.dims[:1], name="change_probability")
        )

    def outlier_probability(self) -> xr.DataArray:
        """For each entry, the probability that it is a spike, far outside its series' usual noise.

        Returns
        -------
        DataArray
            Inputs by outputs. It is 0 at gaps, and under a model whose noise is normal.

        Examples
        --------
        >>> gp_fit.outlier_probability().shape
        (40, 3)
        """
        values = np.where(np.isnan(self.panel.values), 0, self._outlier_probability())
        return self._labelled(
            xr.DataArray(values, dims=self.table.dims, name="outlier_probability")
        )

    def regime_probability(self) -> xr.DataArray:
        """The probability that each input is in each regime, from the quietest to the loudest.

        Returns
        -------
        DataArray
            Inputs by regimes.

        Examples
        --------
        >>> bool(np.allclose(gp_fit.regime_probability().sum("regime"), 1))
        True
        """
        dims = self.table.dims[0], "regime"
        return self._labelled(
            xr.DataArray(self._regime_probability(), dims=dims, name="regime_probability")
        )

    @property
    def loadings(self) -> xr.DataArray:
        """Outputs by shared processes, in standardised units."""
        return self._labelled(xr.DataArray(self._loadings(), dims=(self.table.dims[1], "loading")))

    def _findings(self) -> dict[str, str]:
        (n, width), gaps = self.table.shape, self.table.scan.gaps.nnz
        found = {
            "Data": f"{n:,} inputs by {width:,} outputs" + (f", with {gaps:,} gaps" * (gaps > 0))
        }
        labels, outputs = self.panel.inputs.labels, self.table.columns
        if self.panel.maps is not None and not self.panel.maps.plain:
            found["Outputs"] = self.panel.maps.describe(outputs)
        if self.panel.sites.on_a_line:
            events = self._events(0.05)
            likely = np.flatnonzero(events.probability > 0.5)
            moved = (events.affected[likely] > 0.5).sum(axis=1)
            texts = [
                f"{at} ({chance:.0%}" + (f", {count} of {width} series)" if width > 1 else ")")
                for at, chance, count in zip(
                    _text(labels[events.at[likely]]), events.probability[likely], moved
                )
            ]
            found["Changes"] = _few(texts) or "none is more likely than not"
        rows, columns = np.nonzero(self.outlier_probability().values > 0.5)
        if len(rows):
            places = zip(_text(outputs[columns]), _text(labels[rows]))
            found["Outliers"] = _few(
                [f"{name} at {at}" if width > 1 else at for name, at in places]
            )
        return found

    def _affordable(self, rows: int, least: int, most: int) -> int:
        """How many draws a few seconds allow, if each takes a pass over so many rows."""
        return int(np.clip(2e7 / (rows * (self.table.shape[1] + 8)), least, most))

    def _left_out(self, draws: int | None, replicate: bool) -> dict[str, xr.DataArray]:
        """Each entry given all the others, since the entries are not independent."""
        sizes, gaps = self.idata["posterior"].sizes, np.isnan(self.panel.values)
        kept = self._thinned(draws or self._affordable(4 * len(gaps), 100, 1000))
        flat = (sizes["draw"] * np.arange(sizes["chain"])[:, None] + kept).ravel()
        require_memory(48 * len(flat) * gaps.size, "The log likelihood", "Lower `draws`.")
        found = self._leave_out(flat, np.random.default_rng(0) if replicate else None)
        found.logp[:, gaps] = 0
        shape, dims = (sizes["chain"], len(kept), *gaps.shape), ("chain", "draw", *self.dims)
        return {
            group: self._label(xr.DataArray(values.reshape(shape), {"draw": kept}, dims))
            for group, values in zip(("log_likelihood", "posterior_predictive"), found)
            if values is not None
        }

    def _log_likelihood(self, draws: int | None) -> xr.DataArray:
        return self._left_out(draws, replicate=False)["log_likelihood"]

    def with_log_likelihood(self, draws: int | None = None) -> xr.DataTree:
        """``idata`` with what ``az.loo``, ``az.loo_pit`` and their plots need.

        ``log_likelihood`` and ``posterior_predictive`` describe each entry given all the others.
        If the data has gaps, the observed entries lie along one dimension, ``observation``.

        Parameters
        ----------
        draws : int, optional
            How many draws to keep. By default, as many as a few seconds allow.

        Returns
        -------
        xarray.DataTree

        Examples
        --------
        >>> gp_fit.with_log_likelihood()["log_likelihood"]["y"].sizes["observation"]
        118
        """
        groups = self._left_out(draws, replicate=True)
        positions, seen = groups["log_likelihood"]["draw"].values, ~np.isnan(self.panel.values)
        groups["observed_data"] = self._label(xr.DataArray(self.panel.values, dims=self.dims))
        if not seen.all():
            places = {
                d: xr.DataArray(at, dims="observation") for d, at in zip(self.dims, seen.nonzero())
            }
            groups = {
                name: values.drop_vars(set(values.coords) - {"chain", "draw"})
                .isel(places)
                .assign_coords(observation=np.flatnonzero(seen))
                for name, values in groups.items()
            }
        return self._with_draws(positions, **{k: v.to_dataset(name="y") for k, v in groups.items()})
