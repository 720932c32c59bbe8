"""The result of ``fit_gp`` on several input dimensions."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.util import RandomGenerator, get_random_generator
from scipy.spatial import KDTree
from scipy.special import logsumexp, ndtr, ndtri

from pymc_geode.gp.answers import GPFit, Latent, LeftOut
from pymc_geode.gp.inputs import Inputs, Panel
from pymc_geode.gp.space.boundary import cell_chances
from pymc_geode.gp.space.chain import Chain
from pymc_geode.gp.space.kriging import EXACT_SITES, Kriging
from pymc_geode.gp.space.model import add_space, draw_table
from pymc_geode.gp.space.sampler import as_datatree, check_size, run_chains
from pymc_geode.gp.space.search import MAX_ANCHORS, first_survey, ordered, pilot
from pymc_geode.gp.space.survey import Mixing, Survey, signal_share
from pymc_geode.results.calibration import HeldOut
from pymc_geode.results.fit import evenly
from pymc_geode.results.imputation import mixture_summary
from pymc_geode.runtime import parallel_map, serial_blas
from pymc_geode.tables.alignment import listed
from pymc_geode.tables.blocks import spans

TUNE = 200
MAX_PIECES = 64  # Of a given partition: each is a further weight in every component.
PREDICTION_NANOSECONDS = 1e9  # Sets the default number of draws behind a prediction.
BOUNDARY_NEIGHBOURS = 3
BOUNDARY_DRAWS = 6
WILD = 20.0  # Times an output's median error.


class Draw(NamedTuple):
    """One draw, with the outputs in the survey's order."""

    shape: np.ndarray  # (D, P + 2)
    weights: np.ndarray  # (D, terms)
    cell: np.ndarray  # (n,)
    values: np.ndarray  # (n, D) with the gaps filled
    components: np.ndarray  # (n, D)
    mixing: Mixing


class SpaceFit(GPFit):
    """Fields over several input dimensions."""

    kind, title = "space", "Spatial multi-output GP fit"

    def __init__(self, survey: Survey) -> None:
        self.survey, self.panel = survey, survey.panel

    def _state(self) -> Survey:
        return self.survey

    def _build_model(self) -> pm.Model:
        with self._empty_model() as model:
            add_space(self.survey, self.dims)
        return model

    @cached_property
    def _kept(self) -> np.ndarray:
        """The positions within a chain of the draws that are whole."""
        return self.idata["states"]["state"].values

    def _thinned(self, draws: int) -> np.ndarray:
        return self._kept[
            evenly(len(self._kept), -(-draws // self.idata["posterior"].sizes["chain"]))
        ]

    def _positions(self, draws: int) -> np.ndarray:
        """Of about that many whole draws, with the chains end to end."""
        sizes = self.idata["posterior"].sizes
        return (sizes["draw"] * np.arange(sizes["chain"])[:, None] + self._thinned(draws)).ravel()

    @cached_property
    def _states(self) -> dict[str, np.ndarray]:
        return {str(name): values.values for name, values in self.idata["states"].data_vars.items()}

    def with_posterior_predictive(
        self, draws: int = 40, random_seed: RandomGenerator = None
    ) -> xr.DataTree:
        """``idata``, thinned, with ``posterior_predictive``, each draw a whole simulated table."""
        self._check_simulation(draws)
        rng, kept = get_random_generator(random_seed, copy=False), self._thinned(draws)
        tables = [
            draw_table(self.survey, draw.shape, draw.weights, draw.cell, rng=rng, size=None)
            for draw in map(self._draw, self._positions(draws))
        ]
        values = np.reshape(tables, (-1, len(kept), *self.table.shape))
        simulated = self._label(xr.DataArray(values, {"draw": kept}, ("chain", "draw", *self.dims)))
        return self._with_draws(kept, posterior_predictive=simulated.to_dataset(name="y"))

    def _draw(self, position: int) -> Draw:
        survey, states = self.survey, self._states
        chain, draw = divmod(position, self.idata["posterior"].sizes["draw"])
        at = chain, np.searchsorted(self._kept, draw)
        values, weights = survey.values.copy(), states["weights"][at]
        cell = states["z"][at].astype(np.int64) if survey.cells else np.zeros(len(values), np.int64)
        if len(survey.gap_site):
            values[survey.gap_site, survey.gap_output] = states["y_unobserved"][at]
        return Draw(
            states["shape"][at],
            weights,
            cell,
            values,
            survey.components(weights, values, cell),
            survey.mixing(weights),
        )

    def _cell_chances(self, new: Inputs) -> np.ndarray:
        """(cells, n)."""
        survey = self.survey
        if not survey.cells:
            return np.ones((1, len(new)))
        cells = np.concatenate(self._states["z"])
        return cell_chances(
            survey.graph.x, cells[evenly(len(cells), BOUNDARY_DRAWS)], survey.cells, new.x
        )

    def _map[T](self, work: Callable[[Draw], T], positions: np.ndarray, label: str) -> Iterator[T]:
        return parallel_map(lambda position: work(self._draw(position)), list(positions), label)

    def _kriging(self, new: Inputs, draws: int | None) -> tuple[Kriging, np.ndarray]:
        kriging = Kriging(self.survey, new.x)
        affordable = PREDICTION_NANOSECONDS / kriging.cost / self.table.shape[1]
        return kriging, self._positions(draws or int(np.clip(affordable, 20, 200)))

    def _component_means(self, draw: Draw, kriging: Kriging, new: Inputs) -> np.ndarray:
        """(cells, n, D): what the regressors and each possible cell add to the components."""
        terms, means = (
            self.survey.mean_terms(new.regressors, kriging.new.piece),
            draw.mixing.means.T,
        )
        levels = means[terms.shape[1] :] if self.survey.cells else np.zeros((1, means.shape[1]))
        return terms @ means[: terms.shape[1]] + levels[:, None]

    def _moments(
        self, draw: Draw, kriging: Kriging, new: Inputs, noise: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The outputs' mean in each cell (cells, n, D), and the components' variance (n, D)."""
        mean, variance = np.stack(
            list(map(kriging.moments, draw.shape, draw.components.T)), axis=-1
        )
        mean = draw.mixing.outputs(mean - self._component_means(draw, kriging, new))
        return mean, variance + noise * (1 - signal_share(draw.shape))

    def _in_units(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        survey = self.survey
        return (
            survey.offset[columns]
            + survey.scale[columns] * values[..., np.argsort(survey.outputs)[columns]]
        )

    def _predict(
        self, new: Inputs, columns: np.ndarray, noise: bool, tail: float, draws: int | None
    ) -> np.ndarray:
        (kriging, positions), chosen = (
            self._kriging(new, draws),
            np.argsort(self.survey.outputs)[columns],
        )

        def work(draw: Draw) -> np.ndarray:
            mean, variance = self._moments(draw, kriging, new, noise)
            return np.stack([mean, draw.mixing.outputs(variance, 2) + mean**2])[..., chosen]

        # Draws are pooled within each cell, and the intervals are that mixture's.
        totals = reduce(np.add, self._map(work, positions, "Predicting"))
        mean, second = totals.reshape(2, totals.shape[1], -1) / len(positions)
        weight = np.repeat(self._cell_chances(new), len(columns), axis=1)
        summary = mixture_summary(weight, mean, np.maximum(second - mean**2, 1e-30), tail)
        summary = summary.reshape(4, len(new), -1) * self.survey.scale[columns]
        summary[[0, 2, 3]] += self.survey.offset[columns]
        return summary

    def _logpdf(self, new: Inputs, values: np.ndarray, draws: int | None) -> np.ndarray:
        survey, (kriging, positions) = self.survey, self._kriging(new, draws)
        standard, eye = (
            ((values - survey.offset) / survey.scale)[:, survey.outputs],
            np.eye(values.shape[1]),
        )
        seen = ~np.isnan(standard)

        def work(draw: Draw) -> np.ndarray:
            (mean, variance), parts = (
                self._moments(draw, kriging, new, True),
                draw.mixing.outputs(eye),
            )
            error, logp = np.where(seen, standard - mean, 0), np.empty(mean.shape[:2])
            for span in spans(len(seen), 2**20 // eye.size + 1):
                covariance = parts.T * variance[span, None] @ parts
                factor = np.linalg.cholesky(
                    np.where(seen[span, None] & seen[span, :, None], covariance, eye)
                )
                white = np.linalg.solve(factor, error[:, span].transpose(1, 2, 0))
                logp[:, span] = -np.square(white).sum(axis=1).T / 2 - np.log(
                    factor.diagonal(0, 1, 2)
                ).sum(axis=1)
            return logp

        by_cell = reduce(np.logaddexp, self._map(work, positions, "Scoring"))
        total = logsumexp(by_cell, axis=0, b=self._cell_chances(new))
        return (
            total
            - np.log(len(positions))
            - ~np.isnan(values) @ np.log(np.sqrt(2 * np.pi) * survey.scale)
        )

    def _joint(
        self, n: int, new: Inputs, columns: np.ndarray, noise: bool, rng: np.random.Generator
    ) -> Latent:
        """Several paths share each posterior draw, and so its factorisations."""
        kriging, positions = self._kriging(new, None)
        below = self._cell_chances(new).cumsum(axis=0)[:-1, None]
        distance, site = KDTree(self.survey.graph.x).query(new.x)
        shares = np.array_split(rng.permutation(n), min(n, len(positions)))
        tasks = list(zip(rng.permutation(positions), shares, rng.spawn(len(shares))))
        functions, steady = np.empty((2, n, len(new), len(columns)))
        found = Latent(functions, steady, np.empty((n, len(new)), int))

        def work(task: tuple[int, np.ndarray, np.random.Generator]) -> None:
            position, share, own = task
            draw, count = self._draw(position), len(share)
            fields = np.transpose(
                [kriging.draw(own, *field, count) for field in zip(draw.shape, draw.components.T)]
            )
            fields += (
                noise * np.sqrt(1 - signal_share(draw.shape)) * own.standard_normal(fields.shape)
            )
            # One number per path moves its whole boundary, and so keeps it smooth.
            cell = np.where(
                distance > 0, (below < own.random((count, 1))).sum(axis=0), draw.cell[site]
            )
            plain = replace(new, regressors=np.zeros(new.regressors.shape))
            means, levels = (
                self._component_means(draw, kriging, at)[cell, np.arange(len(new))]
                for at in (new, plain)
            )
            found.functions[share] = self._in_units(draw.mixing.outputs(fields - means), columns)
            found.levels[share] = self._in_units(draw.mixing.outputs(-levels), columns)
            found.piece[share] = cell + kriging.new.piece

        list(parallel_map(work, tasks, "Drawing fields"))
        return found

    def _paths(
        self, n: int, new: Inputs, columns: np.ndarray, noise: bool, rng: np.random.Generator
    ) -> np.ndarray:
        return self._joint(n, new, columns, noise, rng).functions

    def _latent(self, draws: int, columns: np.ndarray, rng: np.random.Generator) -> Latent:
        return self._joint(draws, self.panel.inputs, columns, False, rng)

    @cached_property
    def _gap_places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Among the table's gaps, the places of the survey's and of those in empty rows; and those rows."""
        survey, gaps = self.survey, np.isnan(self.panel.values)
        place, empty = np.cumsum(gaps).reshape(gaps.shape) - 1, np.flatnonzero(gaps.all(axis=1))
        return (
            place[survey.rows[survey.gap_site], survey.outputs[survey.gap_output]],
            place[empty].ravel(),
            empty,
        )

    @property
    def _sampled_gaps(self) -> np.ndarray:
        """(draws, the survey's gaps) in the data's units."""
        survey, draws = self.survey, self._states.get("y_unobserved", np.empty((1, 1, 0)))
        output = survey.outputs[survey.gap_output]
        return survey.offset[output] + survey.scale[output] * np.concatenate(draws)

    def _fills(self, tail: float) -> np.ndarray:
        (sampled, predicted, empty), draws = self._gap_places, self._sampled_gaps
        fills, columns = np.empty((4, self.table.scan.gaps.nnz)), np.arange(self.table.shape[1])
        fills[:, sampled] = [
            draws.mean(axis=0),
            draws.std(axis=0),
            *np.quantile(draws, [tail, 1 - tail], axis=0),
        ]
        if len(empty):
            fills[:, predicted] = self._predict(
                self.panel.inputs[empty], columns, True, tail, None
            ).reshape(4, -1)
        return fills

    def _draw_fills(self, n: int, rng: np.random.Generator) -> np.ndarray:
        (sampled, predicted, empty), draws = self._gap_places, self._sampled_gaps
        fills, columns = np.empty((n, self.table.scan.gaps.nnz)), np.arange(self.table.shape[1])
        fills[:, sampled] = draws[rng.integers(len(draws), size=n)]
        if len(empty):
            fills[:, predicted] = self._paths(
                n, self.panel.inputs[empty], columns, True, rng
            ).reshape(n, -1)
        return fills

    def _surprises(self, positions: np.ndarray) -> np.ndarray:
        """(2, draws, N, D): each entry's z-score given all the others, and that deviation."""
        survey, count = self.survey, self.survey.anchors

        def work(draw: Draw) -> np.ndarray:
            filters = [survey.graph.whitening(shape) for shape in draw.shape]
            pull = np.transpose([f.T @ (f @ own) for f, own in zip(filters, draw.components.T)])
            diagonal = np.transpose([np.bincount(f.indices, f.data**2) for f in filters])
            on_anchors, own = draw.weights[:, survey.means : -1], draw.weights[count:, -1]
            pull, precision = (
                np.hstack([part @ on_anchors**power, part[:, count:] * own**power])
                for power, part in ((1, pull), (2, diagonal))
            )
            found = np.ones((2, *self.table.shape))
            found[:, survey.rows[:, None], survey.outputs] = (
                pull / np.sqrt(precision),
                precision**-0.5,
            )
            return found

        return np.stack(list(self._map(work, positions, "Leaving entries out")), axis=1)

    def _held_out(self) -> HeldOut:
        """A site counts as odd by its distance from the others."""
        (z, sd), x = self._surprises(self._positions(12)), self.panel.inputs.x / self.survey.lengths
        rows, columns = np.nonzero(~np.isnan(self.panel.values))
        pit, alone = ndtr(z).mean(axis=0), KDTree(x).query(x, 2)[0][:, 1]
        spread = (np.median(sd, axis=(0, 1)) * self.survey.scale)[columns]
        return HeldOut(pit[rows, columns], rows, columns, spread, alone[rows])

    def _leave_out(self, positions: np.ndarray, rng: np.random.Generator | None) -> LeftOut:
        z, sd = self._surprises(positions)
        sd *= self.survey.scale
        replicate = (
            None if rng is None else self.panel.values + sd * (rng.standard_normal(z.shape) - z)
        )
        return LeftOut(-np.log(np.sqrt(2 * np.pi) * sd) - z**2 / 2, replicate)

    def _loadings(self) -> np.ndarray:
        """The principal axes of the outputs' signal, which, unlike the components, all chains share."""
        count, eye = self.survey.anchors, np.eye(self.table.shape[1])
        parts = [
            draw.mixing.outputs(eye[:count]) * np.sqrt(signal_share(draw.shape[:count, None]))
            for draw in map(self._draw, self._positions(20))
        ]
        axes = np.linalg.svd(np.vstack(parts), full_matrices=False)[2][:count].T
        return (axes * np.where(axes.sum(axis=0) < 0, -1, 1))[np.argsort(self.survey.outputs)]

    def _change_probability(self) -> np.ndarray:
        survey, sites = self.survey, self.panel.sites
        if survey.cells:
            nearest = KDTree(survey.graph.x).query(sites.at)[1]
            z = np.concatenate(self._states["z"])[:, nearest]
        elif self.panel.partition is not None:
            z = self.panel.partition[None, sites.first_input]
        else:
            return np.zeros(self.table.shape[0])
        others = sites.neighbours[:, :BOUNDARY_NEIGHBOURS].T
        return np.any([z != z[:, other] for other in others], axis=0).mean(axis=0)[sites.of_input]

    def _updated(self, panel: Panel, rng: np.random.Generator) -> GPFit:
        """Each chain carries on from its last whole draw, for an eighth as long, with the same cells."""
        survey, chains = ordered(replace(self.survey, panel=panel)), []
        sizes = self.idata["posterior"].sizes
        nearest = KDTree(self.survey.graph.x).query(survey.graph.x)[1]
        for turn, (shapes, own) in enumerate(zip(self._states["shape"], rng.spawn(sizes["chain"]))):
            chain, last = Chain(survey, own), self._draw(turn * sizes["draw"] + self._kept[-1])
            state, centred = chain.state, shapes - shapes.mean(axis=0)
            state.shape[:], state.weights[:], state.cell[:] = (
                last.shape,
                last.weights,
                last.cell[nearest],
            )
            state.log_spread[:] = self._states["log_spread"][turn, -1]
            state.values[:] = np.where(np.isnan(survey.values), last.values[nearest], survey.values)
            spread = np.einsum("sda,sdb->dab", centred, centred) / len(shapes) + 1e-6 * np.eye(
                shapes.shape[2]
            )
            chain.proposal = chain.proposal._replace(
                centre=shapes.mean(axis=0), root=np.linalg.cholesky(spread)
            )
            chains.append(chain)
        return _sampled(chains, 20, min(sizes["draw"], max(sizes["draw"] // 8, 125)), None)

    def _watched(self) -> dict[str, np.ndarray]:
        """What predictions rest on. A field's length and amplitude are known only in combination."""
        posterior, columns = self.idata["posterior"], self.table.columns
        watched = {
            f"the roughness of output {columns[d]}": posterior["roughness"].values[..., d]
            for d in evenly(len(columns), MAX_ANCHORS)
        }
        for k in range(self.survey.cells):
            watched[f"the size of cell {k}"] = posterior["cell_share"].values[..., k]
        return watched

    def _model_concerns(self) -> list[str]:
        """A wild value inflates its output's noise, which makes all the others' errors look small."""
        cells, table = self._checked_cells, self.table
        assert cells is not None
        size = pd.Series(np.abs(ndtri(cells.pit.clip(1e-16, 1 - 1e-16))))
        wild = np.flatnonzero(
            (size > 4) & (size > WILD * size.groupby(cells.columns).transform("median"))
        )
        if not len(wild):
            return []
        worst = wild[size.iloc[wild].argmax()]
        place = f"{listed(table.columns[[cells.columns[worst]]])} at {listed(table.rows[[cells.rows[worst]]])}"
        return [
            f"Some values are far outside their output's noise, such as that of {place}. The spatial "
            "model's noise is normal: make them gaps, or transform the output."
        ]

    def _findings(self) -> dict[str, str]:
        survey, found = self.survey, super()._findings()
        lengths = np.median(self._flat("length_scale"), axis=0)
        spans_ = [(f"{own.min():.3g}", f"{own.max():.3g}") for own in lengths]
        found["Lengths"] = "; ".join(
            f"{name}: {' to '.join(dict.fromkeys(span))}"
            for name, span in zip(self.panel.axis.columns, spans_)
        )
        found["Cells"] = "none earns its place: the fields have no boundary"
        if self.panel.partition is not None:
            found["Cells"] = f"{self.panel.partition.max() + 1}, as given"
        elif survey.cells:
            shares = self._flat("cell_share").mean(axis=0)
            found["Cells"] = (
                f"{survey.cells}, holding {', '.join(f'{share:.0%}' for share in shares)} of the sites"
            )
        if (count := survey.graph.neighbours.shape[1]) < len(survey.rows) - 1:
            tiled = ", and each prediction on a few hundred" * (len(survey.rows) > EXACT_SITES)
            found["Likelihood"] = (
                f"approximate: each site is conditioned on {count} neighbours{tiled}"
            )
        return found


def _sampled(chains: list[Chain], tune: int, draws: int, cores: int | None) -> SpaceFit:
    survey = chains[0].survey
    return SpaceFit(survey)._finish(as_datatree(survey, *run_chains(chains, tune, draws, cores)))


def fit_space(
    panel: Panel,
    anchors: int | None,
    draws: int,
    tune: int | None,
    chains: int,
    cores: int | None,
    rng: np.random.Generator,
) -> SpaceFit:
    """``anchors`` is how many components all outputs share."""
    (n, width), inputs, tune = panel.table.shape, panel.inputs, TUNE if tune is None else tune
    pieces = 0 if panel.partition is None else panel.partition.max() + 1
    terms = (anchors or min(width, MAX_ANCHORS)) + inputs.regressors.shape[1] + pieces + 2
    check_size(n, width, inputs.x.shape[1], terms, tune + draws, chains)
    with serial_blas():
        settled = pilot(first_survey(panel, anchors), rng)
    return _sampled([settled.scattered(own) for own in rng.spawn(chains)], tune, draws, cores)
