"""Predictions at new inputs."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from pymc_geode.gp.design import Design
from pymc_geode.gp.partition import EXPECTED_CHANGES, sparsity_for
from pymc_geode.gp.posterior import Draw, Draws
from pymc_geode.gp.solver import LOCAL_VARIANCE, NOISE, SHARED_VARIANCE, SHARED_WHITE, Solver
from pymc_geode.results.imputation import mixture_summary


@dataclass(frozen=True, eq=False)
class Placement:
    """Where new inputs lie among the fitted ones.

    Each has two possible pieces. On a line with a learned partition these are the pieces on either
    side of it, or, beyond the ends, the last piece and a new one.
    """

    design: Design
    x: np.ndarray  # (n, P)

    @cached_property
    def learned_line(self) -> bool:
        """Whether a change could fall between the fitted inputs, or beyond them."""
        return self.design.labels is None and self.design.sites.on_a_line

    @cached_property
    def _sides(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """An input on each side, how far across the new one lies, and its steps beyond the ends."""
        sites, x = self.design.sites, self.x[:, 0]
        if not self.learned_line:
            nearest = sites.first_input[KDTree(sites.at).query(self.x)[1]]
            return nearest, nearest, np.zeros(len(x)), np.zeros(len(x))
        at = sites.at[:, 0]
        left = np.clip(np.searchsorted(at, x, side="right") - 1, 0, len(at) - 1)
        right = np.clip(np.searchsorted(at, x, side="left"), 0, len(at) - 1)
        across = (x - at[left]) / np.where(right > left, at[right] - at[left], np.inf)
        beyond = np.abs(x - np.clip(x, at[0], at[-1])) * (len(at) - 1) / np.ptp(at)
        return sites.first_input[left], sites.first_input[right], across, beyond

    @cached_property
    def between(self) -> np.ndarray:
        """The new inputs that a change could put in either of two fitted pieces."""
        return np.flatnonzero(self._sides[2] > 0)

    @cached_property
    def all_inputs(self) -> np.ndarray:
        """The fitted inputs, the new ones, and those of ``between`` again."""
        return np.vstack([self.design.x, self.x, self.x[self.between]])

    def labels(self, z: np.ndarray) -> np.ndarray:
        """For ``all_inputs``."""
        design, regimes = self.design, self.design.regimes
        if design.labels is None and not design.sites.on_a_line:
            cells = np.unique(z)
            return np.append(z, cells[KDTree(design.sites.at[cells // regimes]).query(self.x)[1]])
        return np.concatenate([z, z[self._sides[0]], z[self._sides[1][self.between]]])

    def second_chance(self, pieces: int) -> np.ndarray:
        """(n,) the probability of each new input's second piece."""
        _, _, across, beyond = self._sides
        gaps = len(self.design.sites.at) - 1
        rate = pieces / (1 + sparsity_for(gaps + 1, EXPECTED_CHANGES) + gaps)
        return across - np.expm1(beyond * np.log1p(-rate))


def _new_piece(
    solver: Solver, pull: np.ndarray, level: tuple[Any, Any], noise: bool
) -> tuple[Any, Any]:
    """The mean and variance by output in a piece that has no data, with its regime unknown."""
    kernels, weights, loadings = (
        solver.covariance.kernels.mean(axis=0),
        solver.covariance.weights,
        solver.loadings,
    )
    cross, own = level
    mean, spread = np.zeros((1, loadings.shape[1])), weights[0] * own
    if cross is not None:
        mean, spread = solver.predict_levels(pull, cross, own)
    spread = spread + weights[1] * kernels[SHARED_VARIANCE] + weights[2] * kernels[SHARED_WHITE]
    own_variance = kernels[LOCAL_VARIANCE] + noise * kernels[NOISE]
    return mean @ loadings.T, own_variance + spread @ loadings.T**2


def _predict_draw(
    place: Placement, solver: Solver, residual: np.ndarray, level: tuple[Any, Any], noise: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weight (2, n, 1), and the mean and variance (2, n, D) in each new input's two pieces.

    ``solver`` is over ``place.all_inputs``. ``level`` is a new piece's covariance with the fitted
    levels, or None if they are independent, and its own variance.
    """
    n_fitted, n = len(residual), len(place.x)
    padded = np.pad(residual, [(0, len(solver.labels) - n_fitted), (0, 0)])
    found, pull = solver.smooth(padded, variance=True)
    kernels = solver.covariance.kernels[solver.labels[n_fitted:] % len(solver.covariance.kernels)]
    white = solver.loadings**2 @ solver.covariance.weights[2]
    total = found.variance[n_fitted:].clip(0) + kernels[:, SHARED_WHITE, None] * white
    # Error in the loadings shows as more variance in each output's own process and noise.
    extra, own = place.design.optimism - 1, solver.smooth_local(padded[:, :1], variance=True)
    total += extra * own.variance[n_fitted:].clip(0) + (1 + extra) * noise * kernels[:, NOISE, None]
    mean, variance = np.empty((2, 2, n, residual.shape[1]))
    mean[0], variance[0] = found.mean[n_fitted : n_fitted + n], total[:n]
    mean[1], variance[1] = _new_piece(solver, pull, level, noise)
    mean[1, place.between], variance[1, place.between] = found.mean[n_fitted + n :], total[n:]
    chance = place.second_chance(len(pull))[:, None]
    return np.stack([1 - chance, chance]), mean, variance


def summarise(
    draws: Draws,
    positions: np.ndarray,
    x: np.ndarray,
    regressors: np.ndarray,
    columns: np.ndarray,
    noise: bool,
    tail: float,
) -> np.ndarray:
    """(4, n, columns): the mean, deviation and interval over some draws, in standard units."""
    place = Placement(draws.design, x)

    def work(draw: Draw) -> np.ndarray:
        weight, mean, variance = _predict_draw(
            place, draw.solver, draw.residual, draw.new_level, noise
        )
        mean, variance = (
            (mean + regressors @ draw.coefficients)[..., columns],
            variance[..., columns],
        )
        return weight * np.stack([np.ones(mean.shape), mean, variance + mean**2])

    # Draws are pooled within each of the two pieces, and the intervals are that mixture's.
    totals = reduce(np.add, draws.map(work, positions, "Predicting", place))
    weight, first, second = totals.reshape(3, 2, -1)
    mean, second = (moment / np.maximum(weight, 1e-300) for moment in (first, second))
    variance = np.maximum(second - mean**2, 1e-30)
    return mixture_summary(weight / len(positions), mean, variance, tail).reshape(4, len(x), -1)
