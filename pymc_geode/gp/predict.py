"""A ``MultiOutputGP``'s predictive distribution at new inputs, for one draw of its model."""

from typing import NamedTuple

import numpy as np

from pymc_geode.gp.placement import Placement
from pymc_geode.gp.posterior import Draw, Extended
from pymc_geode.gp.solver import (
    LEVEL_WEIGHT,
    LOCAL_VARIANCE,
    NOISE,
    SHARED_VARIANCE,
    SHARED_WHITE,
    SMOOTH_WEIGHT,
    WHITE_WEIGHT,
)


class Rows(NamedTuple):
    """Each new input's row, in standard units, as a mixture over its two possible pieces.

    In each, its covariance is ``own`` times the identity plus ``shared`` along the loadings.
    """

    weight: np.ndarray  # (2, n, 1)
    mean: np.ndarray  # (2, n, D)
    own: np.ndarray  # (2, n, 1)
    shared: np.ndarray  # (2, n, R)
    loadings: np.ndarray  # (D, R)

    @property
    def variance(self) -> np.ndarray:
        """(2, n, D)."""
        return self.own + self.shared @ self.loadings.T**2

    def logpdf(self, values: np.ndarray) -> np.ndarray:
        """(n,) of the entries that are not NaN, by Woodbury's identity."""
        seen, root = ~np.isnan(values), np.sqrt(self.shared.clip(0) / self.own)
        error = np.where(seen, values - self.mean, 0) / np.sqrt(self.own)
        gram = np.einsum("nd,dr,ds->nrs", seen, self.loadings, self.loadings)
        system = np.eye(root.shape[-1]) + root[..., None] * gram * root[..., None, :]
        along = root * (error @ self.loadings)
        explained = (along * np.linalg.solve(system, along[..., None])[..., 0]).sum(axis=-1)
        size = (
            seen.sum(axis=1) * np.log(2 * np.pi * self.own[..., 0]) + np.linalg.slogdet(system)[1]
        )
        logp = -0.5 * (size + np.square(error).sum(axis=-1) - explained)
        with np.errstate(divide="ignore"):
            return np.logaddexp.reduce(np.log(self.weight[..., 0]) + logp, axis=0)


def predict_rows(
    place: Placement, draw: Draw, whole: Extended, noise: bool, own_factor: float = 1.0
) -> Rows:
    """``whole`` covers ``place.either_side``. ``own_factor`` multiplies the outputs' own variance."""
    solver, n_fitted, n = whole.solver, len(draw.residual), len(place.x)
    kernels, weights = solver.covariance.kernels, solver.covariance.weights
    padded = np.pad(draw.residual, [(0, len(solver.labels) - n_fitted), (0, 0)])
    found, pull = solver.smooth(padded)
    alone = solver.smooth_local(padded[:, :1], variance=True).variance[n_fitted:].clip(0)
    along = solver.smooth_shared(padded @ solver.loadings, variance=True)[0].variance[n_fitted:]
    regime = kernels[solver.labels[n_fitted:] % len(kernels)]
    fitted = (
        found.mean[n_fitted:],
        own_factor * (alone + noise * regime[:, NOISE, None]),
        along.clip(0) - alone + regime[:, SHARED_WHITE, None] * weights[WHITE_WEIGHT],
    )

    # A piece that has no data, with its regime unknown.
    usual = kernels.mean(axis=0)
    level, spread = np.zeros((1, weights.shape[1])), weights[LEVEL_WEIGHT] * whole.level_variance
    if whole.level_cross is not None:
        level, spread = solver.predict_levels(pull, whole.level_cross, whole.level_variance)
    spread = spread + weights[SMOOTH_WEIGHT] * usual[SHARED_VARIANCE]
    fresh = (
        level @ solver.loadings.T,
        usual[LOCAL_VARIANCE] + noise * usual[NOISE],
        spread + weights[WHITE_WEIGHT] * usual[SHARED_WHITE],
    )

    def both(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        pair = np.stack(np.broadcast_arrays(old[:n], new))
        pair[1, place.between] = old[n:]
        return pair

    chance = place.second_chance(len(pull))[:, None]
    mean, own, shared = map(both, fitted, fresh)
    return Rows(np.stack([1 - chance, chance]), mean, own, shared, solver.loadings)
