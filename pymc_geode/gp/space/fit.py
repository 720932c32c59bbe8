"""The result of ``fit_gp`` on several input dimensions."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.util import RandomGenerator, get_random_generator
from scipy.spatial import KDTree
from scipy.special import ndtr, ndtri

from pymc_geode.gp.answers import GPFit, LeftOut
from pymc_geode.gp.inputs import Panel
from pymc_geode.gp.space.chain import Chain
from pymc_geode.gp.space.kriging import EXACT_SITES
from pymc_geode.gp.space.model import add_space, draw_table
from pymc_geode.gp.space.predict import Draw, SpacePredictions
from pymc_geode.gp.space.sampler import as_datatree, check_size, run_chains
from pymc_geode.gp.space.search import MAX_ANCHORS, first_survey, ordered, pilot
from pymc_geode.gp.space.survey import Survey, signal_share
from pymc_geode.results.calibration import HeldOut
from pymc_geode.results.fit import evenly
from pymc_geode.runtime import serial_blas
from pymc_geode.tables.alignment import listed

TUNE = 200
SWEEPS_PER_ANCHOR = 100
MAX_PIECES = 64  # Of a given partition: each is a further weight in every component.
BOUNDARY_NEIGHBOURS = 3
WILD = 20.0  # Times an output's median error.


class SpaceFit(SpacePredictions):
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
    if settled.repeats > 1:  # Where components trade parts slowly, few draws are spaced further.
        wanted = -(-SWEEPS_PER_ANCHOR * settled.survey.anchors // max(draws, TUNE))
        settled.repeats = max(settled.repeats, wanted)
    return _sampled([settled.scattered(own) for own in rng.spawn(chains)], tune, draws, cores)
