"""The GP's conditionals for given hyperparameters: levels, gaps, functions and predictions."""

from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import NamedTuple

import numpy as np
from pytensor.tensor import TensorVariable
from scipy.sparse.linalg import LinearOperator, cg

from pymc_geode import kernels

# Columns of `kernels`, which holds a variance, a rate and a white variance for each of two kernels.
LOCAL_VARIANCE, LOCAL_RATE, NOISE, SHARED_VARIANCE, SHARED_RATE, SHARED_WHITE = range(6)
LEVEL_WEIGHT, SMOOTH_WEIGHT, WHITE_WEIGHT = range(3)  # Rows of `weights`.
MAX_ROTATED = 256


class Covariance[T: (np.ndarray, TensorVariable)](NamedTuple):
    """The covariance within pieces: the record of that name in ``kernels/covariance.h``."""

    x: T
    order: T
    orders: T
    kernels: T
    weights: T
    local: T
    shared: T

    @property
    def is_dense(self) -> bool:
        """Whether built-in kernels go to the dense solver."""
        return self.x.shape[1] > 1 or self.orders.min() < 0

    def without(self, parameters: int | list[int]) -> "Covariance[T]":
        """With some of each regime's parameters at zero."""
        kernels = self.kernels.copy()
        kernels[:, parameters] = 0
        return self._replace(kernels=kernels)


def rotate[T: (np.ndarray, TensorVariable)](residual: T, loadings: T, xp: ModuleType = np) -> T:
    """The shared columns, then the residual with those directions taken out."""
    shared = residual @ loadings
    return xp.concatenate([shared, residual - shared @ loadings.T], axis=1)


def compact_rotation(loadings: np.ndarray) -> np.ndarray | None:
    """The loadings completed to an orthogonal matrix, if there are few enough outputs."""
    if len(loadings) > MAX_ROTATED:
        return None
    rest = np.linalg.qr(loadings, mode="complete")[0][:, loadings.shape[1] :]
    return np.hstack([loadings, rest])


def compress(residual: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """As :func:`rotate`, with at most as many unshared columns as inputs: only their Gram matters."""
    rotation, n_shared = compact_rotation(loadings), loadings.shape[1]
    data = rotate(residual, loadings) if rotation is None else residual @ rotation
    if data.shape[1] - n_shared <= len(data):
        return data
    return np.hstack([data[:, :n_shared], np.linalg.qr(data[:, n_shared:].T, mode="r").T])


class Smoothed(NamedTuple):
    """As in ``kernels/covariance.h``."""

    solved: np.ndarray
    mean: np.ndarray
    local_mean: np.ndarray
    variance: np.ndarray


@dataclass(frozen=True, eq=False)
class Solver:
    """One setting of the hyperparameters and the partition. Data is in standardised units.

    Inputs outside ``observed`` take part only to be predicted.
    """

    covariance: Covariance[np.ndarray]
    labels: np.ndarray  # (N,)
    level: np.ndarray  # (K, K), or (1, 1) for independent levels
    loadings: np.ndarray  # (D, R), orthonormal
    observed: np.ndarray | None = None

    @cached_property
    def piece(self) -> np.ndarray:
        """(N,) each input's piece, by rising label."""
        return np.unique(self.labels, return_inverse=True)[1]

    @property
    def noise(self) -> np.ndarray:
        """(N, 1) each input's noise variance."""
        kernels = self.covariance.kernels
        return kernels[self.labels % len(kernels), NOISE, None]

    def _smooth(self, data: np.ndarray, weights: np.ndarray, variance: bool = False) -> Smoothed:
        if self.observed is not None:
            data = np.where(self.observed[:, None], data, np.nan)
        variances = np.zeros((len(data) * variance, data.shape[1]))
        out = Smoothed._make([*np.zeros((3, *data.shape)), variances])
        if kernels.gp.smooth(self.covariance._replace(weights=weights), self.labels, data, *out):
            raise np.linalg.LinAlgError("The GP's covariance is not positive definite.")
        return out

    def smooth_local(self, data: np.ndarray, variance: bool = False) -> Smoothed:
        """Condition columns that have the local covariance alone. They may have gaps."""
        return self._smooth(data, np.empty((3, 0)), variance)

    def _by_piece(self, values: np.ndarray) -> np.ndarray:
        order = np.argsort(self.piece, kind="stable")
        first = np.searchsorted(self.piece[order], np.arange(self.piece.max() + 1))
        return np.add.reduceat(values[order], first, axis=0)

    @cached_property
    def _ones(self) -> Smoothed:
        return self._smooth(
            np.ones((len(self.labels), self.loadings.shape[1])), self.covariance.weights
        )

    @cached_property
    def level_gain(self) -> np.ndarray:
        """(R, K, K): (level + A^-1)^-1 with A = diag(1'P1); (R, K) if the levels are independent."""
        precision = self._by_piece(self._ones.solved).T
        prior = self.covariance.weights[LEVEL_WEIGHT, :, None, None] * self.level
        if len(self.level) == 1:
            return precision / (1 + precision * prior[:, 0])
        both = np.sqrt(precision[:, :, None] * precision[:, None, :])
        return both * np.linalg.inv(np.eye(len(self.level)) + both * prior)

    def predict_levels(
        self, pull: np.ndarray, cross: np.ndarray, own: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Mean and variance (n, R) of levels with prior variance ``own``, and ``cross`` (n, K)."""
        weight = self.covariance.weights[LEVEL_WEIGHT]
        explained = np.einsum(
            "nk,rkl,nl->nr", cross, self.level_gain, cross, optimize=len(cross) > 16
        )
        return weight * (cross @ pull), np.maximum(weight * (own - weight * explained), 0)

    def smooth_shared(
        self, data: np.ndarray, variance: bool = False
    ) -> tuple[Smoothed, np.ndarray, np.ndarray]:
        """Condition the shared columns (N, R), levels and all.

        Also returns the levels' posterior mean (K, R), and ``pull``, which their prior maps to it.
        """
        found, ones, weight = (
            self._smooth(data, self.covariance.weights, variance),
            self._ones,
            self.covariance.weights[LEVEL_WEIGHT],
        )
        # Each piece's own estimate of its level. One without data has none, and no gain either.
        alone = self._by_piece(found.solved) / np.maximum(self._by_piece(ones.solved), 1e-300)
        if len(self.level) == 1:
            prior, pull = weight * self.level[0], self.level_gain.T * alone
            levels, spread = prior * pull, prior * (1 - prior * self.level_gain.T)
        else:
            pull = np.einsum("rkl,lr->kr", self.level_gain, alone)
            levels, spread = weight * (self.level @ pull), np.empty(0)
            if variance:
                spread = self.predict_levels(pull, self.level, self.level.diagonal()[:, None])[1]
        at, total = levels[self.piece], found.variance
        if variance:
            seen = True if self.observed is None else self.observed[:, None]
            total = total + spread[self.piece] * np.where(
                seen, -(ones.solved**2), (1 - ones.mean) ** 2
            )
        solved, mean = found.solved - at * ones.solved, found.mean + at * (1 - ones.mean)
        return Smoothed(solved, mean, found.local_mean - at * ones.local_mean, total), levels, pull

    def smooth(self, residual: np.ndarray, variance: bool = False) -> tuple[Smoothed, np.ndarray]:
        """Condition complete data (N, D), with results by output, and the levels' ``pull``."""
        loadings, columns = self.loadings, residual @ self.loadings
        shared, _, pull = self.smooth_shared(columns, variance)
        rest = self.smooth_local(residual - columns @ loadings.T)
        parts = [own + common @ loadings.T for own, common in zip(rest[:3], shared)]
        total = rest.variance
        if variance:
            alone = self.smooth_local(np.zeros((len(residual), 1)), variance).variance
            total = alone + (shared.variance - alone) @ loadings.T**2
        return Smoothed(parts[0], parts[1], parts[2], total), pull

    def _simulate(
        self, rng: np.random.Generator, covariance: Covariance, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        n, n_shared = len(self.labels), covariance.weights.shape[1]
        noise = (
            rng.standard_normal((n, width)),
            rng.standard_normal((self.piece.max() + 1, n_shared)),
        )
        return kernels.gp.simulate(covariance, self.labels, self.level, *noise)

    def draw_local(self, rng: np.random.Generator, width: int, noisy: bool = True) -> np.ndarray:
        """Prior draws of the local process, with its noise or without."""
        covariance = self.covariance if noisy else self.covariance.without(NOISE)
        return self._simulate(rng, covariance._replace(weights=np.empty((3, 0))), width)[0]

    def draw_shared_prior(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Prior draws (N, R) of the shared processes with their levels, and of the levels alone."""
        draws, levels = self._simulate(
            rng, self.covariance.without([LOCAL_VARIANCE, NOISE]), self.loadings.shape[1]
        )
        return draws + levels, levels

    def draw_shared(
        self, rng: np.random.Generator, residual: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same, given complete data. A prior draw is corrected by the posterior mean of its misfit."""
        shared, levels = self.draw_shared_prior(rng)
        left = residual @ self.loadings - self.draw_local(rng, shared.shape[1])
        misfit, shift, _ = self.smooth_shared(left - shared)
        return left - misfit.local_mean - self.noise * misfit.solved, levels + shift[self.piece]

    def draw_gaps(
        self, rng: np.random.Generator, residual: np.ndarray, gaps: np.ndarray
    ) -> np.ndarray:
        """Redraw the gaps, in row order: the shared processes given them, then them given those."""
        columns = np.flatnonzero(gaps.any(axis=0))
        prior = self.draw_shared(rng, residual)[0] @ self.loadings[columns].T
        prior += self.draw_local(rng, len(columns))
        gaps = gaps[:, columns]
        return (
            prior + self.smooth_local(np.where(gaps, np.nan, residual[:, columns] - prior)).mean
        )[gaps]

    def draw_prior(self, rng: np.random.Generator, noisy: bool = True) -> np.ndarray:
        """(N, D) a prior draw of the whole GP."""
        shared = self.draw_shared_prior(rng)[0] @ self.loadings.T
        return shared + self.draw_local(rng, len(self.loadings), noisy)

    def draw_gaps_afresh(self, rng: np.random.Generator, residual: np.ndarray) -> np.ndarray:
        """An exact draw of the entries that are NaN, in row order, that needs no earlier one.

        The gaps of a prior draw are moved to their conditional mean given its misfit to the data,
        which is where the precision times the completed misfit is zero.
        """
        prior, gaps = self.draw_prior(rng), np.isnan(residual)

        def precision(values: np.ndarray) -> np.ndarray:
            table = np.zeros(gaps.shape)
            table[gaps] = values
            return self.smooth(table)[0].solved[gaps]

        pull, count = self.smooth(np.nan_to_num(residual - prior))[0].solved[gaps], gaps.sum()
        operator = LinearOperator((count, count), precision, dtype=float)
        return prior[gaps] - cg(operator, pull, rtol=1e-8)[0]

    def draw_unobserved(
        self, rng: np.random.Generator, residual: np.ndarray, noisy: bool
    ) -> np.ndarray:
        """A joint draw at the inputs that are not observed, given complete data at the others."""
        assert self.observed is not None
        prior = self.draw_prior(rng, noisy=False)
        seen = prior + np.sqrt(self.noise) * rng.standard_normal(prior.shape)
        misfit = np.zeros(prior.shape)
        misfit[self.observed] = residual - seen[self.observed]
        return ((seen if noisy else prior) + self.smooth(misfit)[0].mean)[~self.observed]

    def draw_functions(
        self, rng: np.random.Generator, residual: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A joint draw of each output's noiseless function (N, D) and the levels (N, R)."""
        shared, levels = self.draw_shared(rng, residual)
        prior = shared @ self.loadings.T + self.draw_local(rng, residual.shape[1], noisy=False)
        noise = np.sqrt(self.noise) * rng.standard_normal(residual.shape)
        return prior + self.smooth_local(residual - prior - noise).mean, levels

    def draw_given_noisy(
        self, rng: np.random.Generator, residual: np.ndarray, variance: float
    ) -> np.ndarray:
        """A draw of the whole GP, seen through more noise of this variance."""
        prior = self.draw_prior(rng)
        left = residual - np.sqrt(variance) * rng.standard_normal(residual.shape)
        noisier = self.covariance._replace(
            kernels=self.covariance.kernels + variance * np.eye(6)[NOISE]
        )
        return left - variance * replace(self, covariance=noisier).smooth(left - prior)[0].solved

    def draw_coefficients(
        self,
        rng: np.random.Generator,
        residual: np.ndarray,
        regressors: np.ndarray,
        prior: np.ndarray,
    ) -> np.ndarray:
        """(P, D), given variances (P, R + 1) along each loading and then in the other directions."""
        loadings, n_shared = self.loadings, self.loadings.shape[1]
        shared = [self.smooth_shared(np.tile(x[:, None], n_shared))[0].solved for x in regressors.T]
        solved = np.dstack([np.stack(shared, axis=1), self.smooth_local(regressors).solved]).T
        factor = np.linalg.cholesky(solved @ regressors + np.eye(len(prior)) / prior.T[:, None])

        def draw(factor: np.ndarray, evidence: np.ndarray) -> np.ndarray:
            shifted = np.linalg.solve(factor, evidence) + rng.standard_normal(evidence.shape)
            return np.linalg.solve(np.swapaxes(factor, -1, -2), shifted)

        along = draw(factor[:-1], solved[:-1] @ (residual @ loadings).T[:, :, None])[..., 0].T
        rest = draw(factor[-1], solved[-1] @ residual)
        return rest + (along - rest @ loadings) @ loadings.T
