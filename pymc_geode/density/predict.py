"""Predictions from one Gaussian subspace under posterior draws of its variances."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_geode import kernels
from pymc_geode.density.statistics import Projection

COPY_FLOPS = 50.0  # What moving a number through memory costs, roughly.
MAX_SHARED_COLUMNS = 2000
LEAST_SHARED_U = 1e-8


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


def _blocks_pay(rows: Projection, variances: Variances, moments: bool) -> bool:
    """Whether one matrix over the gaps' columns is cheaper than one per row, and as accurate."""
    width, d = rows.axes.shape
    if len(variances.u) > 1 or width > MAX_SHARED_COLUMNS:
        return False
    sizes = np.diff(rows.gaps.indptr).astype(float)
    least, cubes = np.minimum(sizes, d), (1 + 2 * moments) / 3
    apart = (sizes * (least + COPY_FLOPS) * d + cubes * least**3 + (sizes > d) * d**3.0).sum()
    together = width**2 * (d + COPY_FLOPS) + cubes * (sizes**3).sum() + 1e6
    return bool(together <= apart and variances.u.min(initial=1) >= LEAST_SHARED_U)


def _on_blocks(
    rows: Projection, variances: Variances, moments: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The outputs of ``condition_on_blocks``, or None if each row must be conditioned by itself."""
    if not _blocks_pay(rows, variances, moments):
        return None
    gaps, keep = rows.gaps, np.sqrt(1 - variances.u[0])
    scaled = rows.axes * keep
    mean = (rows.scores * keep @ scaled.T)[gaps.nonzero()]
    found = mean, np.empty(len(rows.rows)), np.empty(gaps.nnz * moments)
    precision = np.eye(len(scaled)) - scaled @ scaled.T
    draw = variances.u[0], variances.sigma2[0]
    singular = kernels.density.condition_on_blocks(rows.at_mean(), *draw, gaps, precision, *found)
    return None if singular else found


def log_densities(rows: Projection, variances: Variances) -> np.ndarray:
    """(draws, n), with the gaps integrated out."""
    if found := _on_blocks(rows, variances, moments=False):
        return found[1][None]
    u, sigma2 = variances.u, variances.sigma2
    return np.hstack([part.statistics().log_density(u, sigma2) for part in rows.chunks()])


def gap_moments(rows: Projection, variances: Variances) -> tuple[np.ndarray, np.ndarray]:
    """The predictive mean and variance of each gap, in row order."""
    if found := _on_blocks(rows, variances, moments=True):
        mean, _, variance = found
        return mean + rows.mean[rows.gaps.indices], variance
    mean, variance = np.hstack([_moments_by_row(part, variances) for part in rows.chunks()])
    return mean, variance


def _moments_by_row(rows: Projection, variances: Variances) -> tuple[np.ndarray, np.ndarray]:
    gaps = rows.gaps
    mean, variance = kernels.density.gap_moments(
        rows.statistics(), variances.u, variances.sigma2, gaps, rows.axes
    )
    return mean + rows.mean[gaps.indices], variance


def draw_gaps(rng: np.random.Generator, rows: Projection, variances: Variances) -> np.ndarray:
    """A joint draw of the gaps, in row order, under a single draw of the variances."""
    u, sigma2 = variances.u[0], variances.sigma2[0]
    values = kernels.density.draw_gaps(rng, rows.statistics(), u, sigma2, rows.gaps, rows.axes)
    return values + rows.mean[rows.gaps.indices]
