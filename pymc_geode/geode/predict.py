"""Predictions from one Gaussian subspace under posterior draws of its variances."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_geode import kernels
from pymc_geode.geode.statistics import Projection


@dataclass(frozen=True)
class Variances:
    """Draws of one subspace's variances, and of its weight if it is part of a mixture."""

    alpha2: np.ndarray  # (draws, bands)
    sigma2: np.ndarray  # (draws,)
    weight: np.ndarray  # (draws,)
    band_size: np.ndarray | int = 1  # How many axes share each alpha2.

    @cached_property
    def u(self) -> np.ndarray:
        """(draws, d)."""
        return np.repeat(1 / (1 + self.alpha2 / self.sigma2[:, None]), self.band_size, axis=1)

    def take(self, draws: np.ndarray) -> "Variances":
        """Some of the draws."""
        return Variances(self.alpha2[draws], self.sigma2[draws], self.weight[draws], self.band_size)

    def pooled(self) -> "Variances":
        """One draw with the same predictive covariance and weight as all of them."""
        share = (self.weight + 1e-300) / (self.weight + 1e-300).sum()
        alpha2, sigma2 = share[None] @ self.alpha2, share[None] @ self.sigma2
        return Variances(alpha2, sigma2, self.weight.mean()[None], self.band_size)

    def draw_latent(self, rng: np.random.Generator) -> np.ndarray:
        """(draws, d): a point on the axes for each draw."""
        spread = np.repeat(np.sqrt(self.alpha2), self.band_size, axis=1)
        return spread * rng.standard_normal(spread.shape)

    def trimmed(self) -> "Variances":
        """Without the last axes, where no draw uses them."""
        n_axes = np.flatnonzero(np.append(True, self.alpha2.any(axis=0)[1:]))[-1] + 1
        return Variances(self.alpha2[:, :n_axes], self.sigma2, self.weight)


def gap_moments(rows: Projection, variances: Variances) -> tuple[np.ndarray, np.ndarray]:
    """The predictive mean and variance of each gap, in row order."""
    gaps = rows.gaps
    mean, variance = np.empty(gaps.nnz), np.empty(gaps.nnz)
    kernels.density.gap_moments(
        *rows.statistics(),
        variances.u,
        variances.sigma2,
        gaps.indptr,
        gaps.indices,
        rows.axes,
        mean,
        variance,
    )
    return mean + rows.mean[gaps.indices], variance


def draw_gaps(rng: np.random.Generator, rows: Projection, variances: Variances) -> np.ndarray:
    """A joint draw of the gaps, in row order, under a single draw of the variances."""
    gaps, values = rows.gaps, np.empty(rows.gaps.nnz)
    parameters = variances.u[0], variances.sigma2[0]
    kernels.density.draw_gaps(
        rng, *rows.statistics(), *parameters, gaps.indptr, gaps.indices, rows.axes, values
    )
    return values + rows.mean[gaps.indices]
