"""The fit of the line model: its answers, from the states that the chains kept."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pymc as pm
import xarray as xr
from scipy.special import logsumexp, ndtr

from pymc_geode.gp.answers import Events, GPFit, Latent, LeftOut
from pymc_geode.gp.inputs import Inputs, Panel
from pymc_geode.gp.line.chain import State, empty_state
from pymc_geode.gp.line.changes import Changes, cuts_of, draw_changes, summarise_changes
from pymc_geode.gp.line.design import Design, choose_design
from pymc_geode.gp.line.model import VARIABLES, add_line
from pymc_geode.gp.line.predict import Given, Grid, condition_shared
from pymc_geode.gp.line.step import LineGibbs
from pymc_geode.gp.line.update import carried_on
from pymc_geode.modelling.sampling import sample
from pymc_geode.results.calibration import HeldOut
from pymc_geode.results.fit import evenly
from pymc_geode.results.imputation import mixture_summary
from pymc_geode.runtime import parallel_map, progress_allowed, require_memory
from pymc_geode.tables.blocks import spans

MIXTURE_ENTRIES = 1e7  # States times results, for the default number of states.
CHECKED_CELLS, CHECKED_STATES = 4000, 8
UPDATE_SHARE = 8  # An update runs this many times fewer sweeps than a fit.


def _stacked(arrays: Iterator[np.ndarray], count: int) -> np.ndarray:
    """As ``np.stack``, without holding them twice."""
    first = next(arrays)
    stack = np.empty((count, *first.shape))
    for i, array in enumerate(itertools.chain([first], arrays)):
        stack[i] = array
    return stack


def _summary(moments: np.ndarray, tail: float) -> np.ndarray:
    """(4, ...) from each state's means and variances, as (states, 2, ...)."""
    flat = moments.reshape(len(moments), 2, -1)

    def work(part: slice) -> np.ndarray:
        mean, variance = flat[:, 0, part], flat[:, 1, part].clip(1e-300)
        return mixture_summary(np.full(mean.shape, 1 / len(flat)), mean, variance, tail)

    parts = parallel_map(work, spans(flat.shape[2], 500), "Finding intervals")
    return np.hstack([np.empty((4, 0)), *parts]).reshape(4, *moments.shape[2:])


class LineFit(GPFit):
    """The result of :func:`fit_gp` on one input dimension. Its methods are those of ``GPFit``."""

    kind, title = "line", "Multi-output GP fit"

    def __init__(self, design: Design) -> None:
        self.design, self.panel = design, design.panel

    def _state(self) -> Design:
        return self.design

    def _build_model(self, starts: tuple[State, ...] = ()) -> pm.Model:
        with self._empty_model() as model:
            add_line(self.design, starts)
        return model

    def _sampled(self, model: pm.Model, **settings: object) -> "LineFit":
        return self._finish(sample(model=model, progressbar=progress_allowed(), **settings))  # type: ignore[arg-type]

    @cached_property
    def _kept(self) -> State:
        """The kept states, with the chains end to end."""
        states, found = self.idata["states"], {}
        count = states["kept_draw"].size
        for field, blank in empty_state(self.design)._asdict().items():
            name, shape = VARIABLES[field][0], (count, *blank.shape)
            found[field] = (
                states[name].values.reshape(shape)
                if name in states
                else np.broadcast_to(blank, shape)
            )
        return State(**found)

    def _each[R](
        self,
        work: Callable[[Given, np.random.Generator], R],
        states: np.ndarray,
        label: str,
        seed: int = 0,
    ) -> Iterator[R]:
        """Some work for each of some kept states, with a generator of its own."""
        design, kept = self.design, self._kept

        def one(turn: int) -> R:
            state = State(*(part[states[turn]] for part in kept))
            return work(Given(design, state), np.random.default_rng([seed, turn]))

        return parallel_map(one, range(len(states)), label)

    def _some(self, results: int, draws: int | None = None) -> np.ndarray:
        """Kept states to average over, for so many results."""
        wanted = draws or max(int(MIXTURE_ENTRIES / max(results, 1)), 40)
        states = evenly(len(self._kept.scalars), wanted)
        require_memory(32.0 * len(states) * results, "The prediction", "Predict in batches.")
        return states

    def _random[R](
        self, work: Callable[[Given, np.random.Generator], R], n: int, rng: np.random.Generator
    ) -> Iterator[R]:
        """n draws, which use the kept states as evenly as they can."""
        count = len(self._kept.scalars)
        states = rng.permutation(np.resize(rng.permutation(count), n))
        return self._each(work, states, "Drawing", int(rng.integers(2**62)))

    def _in_units(self, summary: np.ndarray, columns: np.ndarray) -> np.ndarray:
        summary = summary * self.design.scale[columns]
        summary[[0, 2, 3]] += self.design.offset[columns]
        return summary

    def _predict(
        self, new: Inputs, columns: np.ndarray, noise: bool, tail: float, draws: int | None
    ) -> np.ndarray:
        grid = Grid(self.design, new)

        def work(given: Given, rng: np.random.Generator) -> np.ndarray:
            found = given.moments(grid, noise, rng)
            variance = found.own + found.shared @ given.state.loadings**2
            return np.stack([found.mean, variance])[..., columns]

        states = self._some(len(new) * len(columns), draws)
        moments = _stacked(self._each(work, states, "Predicting"), len(states))
        return self._in_units(_summary(moments, tail), columns)

    def _paths(
        self, n: int, new: Inputs, columns: np.ndarray, noise: bool, rng: np.random.Generator
    ) -> np.ndarray:
        grid, design = Grid(self.design, new), self.design
        paths = self._random(lambda given, own: given.path(grid, noise, own)[:, columns], n, rng)
        return design.offset[columns] + design.scale[columns] * np.stack(list(paths))

    @cached_property
    def _gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """Their places by rising input, and their series, row by row of the data."""
        rows, columns = np.nonzero(np.isnan(self.panel.values))
        return self.design.rank[rows], columns

    def _fills(self, tail: float) -> np.ndarray:
        at, columns = self._gaps
        series, among = np.unique(columns, return_inverse=True)

        def work(given: Given, rng: np.random.Generator) -> np.ndarray:
            found, noise = (
                given.smoothed(series),
                given.noise_variance(None, given.volatility[at], columns),
            )
            mean = given.explained[at, columns] + found.mean[at, among]
            return np.stack([mean, found.variance[at, among] + noise])

        states = self._some(len(at))
        moments = _stacked(self._each(work, states, "Filling gaps"), len(states))
        return self._in_units(_summary(moments, tail), columns)

    def _draw_fills(self, n: int, rng: np.random.Generator) -> np.ndarray:
        (at, columns), design = self._gaps, self.design

        def work(given: Given, own: np.random.Generator) -> np.ndarray:
            signal = given.explained[at, columns] + given.drawn(own).signal[at, columns]
            return own.normal(
                signal, np.sqrt(given.noise_variance(own, given.volatility[at], columns))
            )

        fills = np.stack(list(self._random(work, n, rng)))
        return design.offset[columns] + design.scale[columns] * fills

    def _logpdf(self, new: Inputs, values: np.ndarray, draws: int | None) -> np.ndarray:
        design, grid = self.design, Grid(self.design, new)
        standard = design.standardised(values)
        require_memory(
            32.0 * values.size * len(design.shared_size),
            "Scoring the rows",
            "Score them in batches.",
        )

        def work(given: Given, rng: np.random.Generator) -> np.ndarray:
            return condition_shared(
                given.moments(grid, True, rng, tails=True), given.state.loadings, standard
            )[0]

        states = self._some(values.size, draws)
        logp = logsumexp(list(self._each(work, states, "Scoring")), axis=0) - np.log(len(states))
        logp -= ~np.isnan(standard) @ np.log(np.where(design.scale, design.scale, 1))
        return np.where(design.departs(values).any(axis=1), -np.inf, logp)

    def _updated(self, panel: Panel, rng: np.random.Generator) -> GPFit:
        posterior, old = self.idata["posterior"], self.design
        chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
        if old.departs(panel.values).any():  # A constant series has moved, and needs units.
            shared = len(old.shared_size) or None
            return fit_line(panel, shared, old.regimes, draws, None, chains, None, rng)
        fit, count = LineFit(replace(old, panel=panel)), self.idata["states"].sizes["state"]
        last = count * np.arange(1, chains + 1) - 1
        starts = self._each(lambda given, own: carried_on(given, fit.design, own), last, "Updating")
        draws = min(draws, 1000 // UPDATE_SHARE)
        tune = LineGibbs.default_tune_steps // UPDATE_SHARE
        model = fit._build_model(tuple(starts))
        return fit._sampled(model, draws=draws, tune=tune, chains=chains, random_seed=rng)

    def _by_row(self, values: np.ndarray) -> np.ndarray:
        return values[self.design.rank]

    def _change_probability(self) -> np.ndarray:
        sizes, sites = self.idata["posterior"].sizes, self.panel.sites
        counts = self.idata["states"]["changed"].values.sum(axis=(0, 1), dtype=float)
        by_site = np.bincount(sites.of_input, self._by_row(counts))
        return by_site[sites.of_input] / (sizes["chain"] * sizes["draw"])

    @cached_property
    def _changes(self) -> list[Changes]:
        return list(self._each(draw_changes, self._some(self.panel.values.size), "Sizing changes"))

    def _events(self, tail: float) -> Events:
        return summarise_changes(self.design, self._changes, tail)

    def _outlier_probability(self) -> np.ndarray:
        """A shared process's outlier counts for the series that it moves by more than the noise
        of both would."""
        design, kept, counts = self.design, self._kept, np.zeros(self.table.shape)
        for outliers, loadings, log_variance in zip(
            kept.outliers, kept.loadings, kept.log_variance
        ):
            noise, rungs = np.exp(log_variance[0]), design.layout.rungs
            rows = np.flatnonzero(outliers[:, design.shared].any(axis=1))
            excess = (rungs[outliers[rows, design.shared]] * noise[design.shared]) @ loadings**2
            usual = noise[design.own] + design.floor + noise[design.shared] @ loadings**2
            found = outliers[:, design.own] > 0
            found[rows] |= (excess > rungs[1] / 2 * usual) & (design.scale > 0)
            counts += found
        return self._by_row(counts) / len(kept.outliers)

    def _regime_probability(self) -> np.ndarray:
        """Only the differences between regimes matter, so the quietest in use comes first."""
        regime = self._kept.regime - self._kept.regime.min(axis=1, keepdims=True)
        chances = [(regime == r).mean(axis=0) for r in range(self.design.regimes)]
        return self._by_row(np.column_stack(chances))

    def _loadings(self) -> np.ndarray:
        """The shared processes can turn into one another, so this is the likeliest kept state."""
        stats = self.idata["sample_stats"]["log_likelihood"].values
        best = np.take_along_axis(stats, self.idata["states"]["kept_draw"].values, 1).argmax()
        loadings = self._kept.loadings[best].T * self._kept.shared[best].std(axis=0)
        return loadings * (self.design.scale > 0)[:, None]

    def _latent(self, draws: int, columns: np.ndarray, rng: np.random.Generator) -> Latent:
        design = self.design

        def work(given: Given, own: np.random.Generator) -> tuple[np.ndarray, ...]:
            functions = given.explained + given.drawn(own).signal[:, design.own]
            known = given.combined(given.regression(design.data.regressors, design.data.harmonics))
            piece = cuts_of(given.state.events, given.state.regime).cumsum()
            _, begins, counts = np.unique(piece, return_index=True, return_counts=True)
            levels = (np.add.reduceat(functions - known, begins) / counts[:, None])[piece]
            parts = ((design.offset + design.scale * p)[:, columns] for p in (functions, levels))
            return tuple(map(self._by_row, (*parts, piece)))

        return Latent(*map(np.stack, zip(*self._random(work, draws, rng))))

    def _thinned(self, draws: int) -> np.ndarray:
        kept = self.idata["states"]["kept_draw"].values
        return kept[0, evenly(kept.shape[1], -(-draws // len(kept)) if draws > 0 else draws)]

    def _with_draws(self, positions: np.ndarray | slice, **groups: xr.Dataset) -> xr.DataTree:
        """For kept draws, the posterior holds every variable of the model."""
        if not isinstance(positions, slice):
            states = self.idata["states"].to_dataset()
            slots = np.searchsorted(states["kept_draw"].values[0], positions)
            large = (
                states.drop_vars(["kept_draw", "changed"]).isel(state=slots).rename(state="draw")
            )
            small = self.idata["posterior"].to_dataset().isel(draw=positions)
            wide = {
                name: v.astype(float if v.dtype.kind == "f" else int) for name, v in large.items()
            }
            groups["posterior"] = small.assign({name: v.variable for name, v in wide.items()})
        return super()._with_draws(positions, **groups)

    def _leave_out(self, positions: np.ndarray, rng: np.random.Generator | None) -> LeftOut:
        design, kept = self.design, self.idata["states"]["kept_draw"].values
        chain, draw = np.divmod(positions, self.idata["posterior"].sizes["draw"])
        states, series = (
            chain * kept.shape[1] + np.searchsorted(kept[0], draw),
            np.arange(len(design.scale)),
        )

        def work(given: Given, own: np.random.Generator) -> np.ndarray:
            error, variances, chances = given.left_out(series)
            terms = (
                np.log(chances.clip(1e-300))
                - (error**2 / variances + np.log(2 * np.pi * variances)) / 2
            )
            top = terms.max(axis=0)
            logp = top + np.log(
                np.exp(terms - top).sum(axis=0) / np.where(design.scale, design.scale, 1)
            )
            found = [np.nan_to_num(logp)]
            if rng is not None:
                rung = (own.random(error.shape) > chances[:-1].cumsum(axis=0)).sum(axis=0)[None]
                sd = np.sqrt(np.take_along_axis(variances, rung, axis=0)[0])
                again = design.data.values - error + sd * own.normal(size=error.shape)
                found.append(design.offset + design.scale * np.nan_to_num(again))
            return np.stack(found)[:, design.rank]

        seed = 0 if rng is None else int(rng.integers(2**62))
        found = np.stack(list(self._each(work, states, "Leaving entries out", seed)), axis=1)
        return LeftOut(found[0], None if rng is None else found[1])

    def _held_out(self) -> HeldOut:
        """Each cell is judged under one state, which makes its PIT uniform if the model holds."""
        design, rng = self.design, np.random.default_rng(0)
        cells = np.argwhere(design.seen[:, design.own])
        at, columns = cells[rng.permutation(len(cells))[:CHECKED_CELLS]].T
        series = np.arange(len(design.scale))

        def work(given: Given, _: np.random.Generator) -> np.ndarray:
            error, variances, chances = given.left_out(series)
            z = np.abs(np.nan_to_num(error / np.sqrt(variances[0])))
            others = (z.sum(axis=1)[at] - z[at, columns]) / (
                design.seen[at, design.own].sum(axis=1) - 1
            ).clip(1)
            pit = chances[:, at, columns] * ndtr(
                error[at, columns] / np.sqrt(variances[:, at, columns])
            )
            return np.stack([pit.sum(axis=0), others])

        found = np.stack(list(self._each(work, self._some(1, CHECKED_STATES), "Checking")))
        cell = np.arange(len(at))
        pit, oddness = found[cell % len(found), :, cell].T
        return HeldOut(pit, design.order[at], columns, design.scale[columns], oddness)

    def _watched(self) -> dict[str, np.ndarray]:
        """What the answers rest on. How a series divides into parts need not be settled."""
        stats, design = self.idata["sample_stats"], self.design
        watched = {"the number of changes": stats["n_changes"].values}
        for column, draws in zip(design.watched, np.moveaxis(stats["roughness"].values, 2, 0)):
            watched[f"how rough {self.table.columns[column]} is"] = draws
        for (at, column), draws in zip(
            design.data.probes, np.moveaxis(stats["probes"].values, 2, 0)
        ):
            row = self.table.rows[design.order[at]]
            watched[f"the gap in {self.table.columns[column]} at {row}"] = draws
        return watched

    def _findings(self) -> dict[str, str]:
        found, design = super()._findings(), self.design
        if len(design.scale) > 1:
            found["Shared"] = f"{len(design.shared_size)} process(es) common to the series"
        return found


def fit_line(
    panel: Panel,
    loadings: int | None,
    regimes: int | None,
    draws: int,
    tune: int | None,
    chains: int,
    cores: int | None,
    rng: np.random.Generator,
) -> LineFit:
    """Choose the design, build the model and sample it."""
    fit = LineFit(choose_design(panel, loadings, regimes))
    settings = {"draws": draws, "tune": tune, "chains": chains, "cores": cores}
    return fit._sampled(fit.model, random_seed=rng, **settings)
