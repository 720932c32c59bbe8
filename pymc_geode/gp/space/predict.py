"""A spatial fit's draws, and what they say at new points."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import logsumexp

from pymc_geode.gp.answers import GPFit, Latent
from pymc_geode.gp.inputs import Inputs
from pymc_geode.gp.space.boundary import cell_chances
from pymc_geode.gp.space.kriging import Kriging
from pymc_geode.gp.space.survey import Mixing, Survey, signal_share
from pymc_geode.results.fit import evenly
from pymc_geode.results.imputation import mixture_summary
from pymc_geode.runtime import parallel_map
from pymc_geode.tables.blocks import spans

PREDICTION_NANOSECONDS = 1e9  # Sets the default number of draws behind a prediction.
BOUNDARY_DRAWS = 6


class Draw(NamedTuple):
    """One draw, with the outputs in the survey's order."""

    shape: np.ndarray  # (D, P + 2)
    weights: np.ndarray  # (D, terms)
    cell: np.ndarray  # (n,)
    values: np.ndarray  # (n, D) with the gaps filled
    components: np.ndarray  # (n, D)
    mixing: Mixing


class SpacePredictions(GPFit):
    """The answers that need kriging."""

    survey: Survey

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
