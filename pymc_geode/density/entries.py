"""Each entry against its prediction from the rest of its row, under one Gaussian.

Let r be what the row's posterior mean leaves of an entry, and h the posterior variance of that
mean over the noise variance. Without the entry, the error would be r / (1 - h), with the variance
sigma2 / (1 - h), as for any linear regression. So one fit of the row serves all its entries.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_geode.density.predict import Variances
from pymc_geode.density.statistics import ROUNDING, Projection, Statistics


@dataclass(frozen=True, eq=False)
class Fitted:
    """The posterior of some rows' latent coordinates, under one draw of the variances."""

    rows: Projection
    node: Variances

    @cached_property
    def _statistics(self) -> Statistics:
        return self.rows.statistics()

    @cached_property
    def _moments(self) -> tuple[np.ndarray, ...]:
        return self._statistics.moments(self.node.u[0], self.node.sigma2[0])

    @property
    def latent(self) -> np.ndarray:
        """(n, k) the posterior mean."""
        return (1 - self.node.u[0]) * self._moments[2]

    @property
    def distance(self) -> np.ndarray:
        """(n,) the squared Mahalanobis distance of the observed entries."""
        return np.maximum(self._moments[1], 0) / self.node.sigma2[0]

    @property
    def misfit(self) -> np.ndarray:
        """(n,) the part of the distance that the posterior mean leaves, the sum of r^2 / sigma2."""
        u = self.node.u[0]
        prior = np.square(self._moments[2]) @ (u * (1 - u)) / self.node.sigma2[0]
        return np.maximum(self.distance - prior, ROUNDING)

    @cached_property
    def gap_spread(self) -> np.ndarray:
        """(n, g, k) factors of what gaps add to the posterior covariance, over sigma2."""
        rows, keep = self._statistics, np.sqrt(1 - self.node.u[0])
        sizes = np.diff(rows.start)
        hidden = np.zeros((len(sizes), sizes.max(), len(keep)))
        hidden[np.arange(sizes.max()) < sizes[:, None]] = rows.hidden * keep
        # By Woodbury, (I - G'G)^-1 = I + G'(I - GG')^-1 G.
        root = np.linalg.cholesky((1 + 100 * ROUNDING) * np.eye(sizes.max()) - hidden @ hidden.mT)
        return (np.linalg.inv(root) @ hidden) * keep

    def variance(self, directions: np.ndarray) -> np.ndarray:
        """(n, c) the posterior variance along each of c directions (c, k), over sigma2."""
        (n, g, k), whole = self.gap_spread.shape, np.square(directions) @ (1 - self.node.u[0])
        spread = (self.gap_spread.reshape(n * g, k) @ directions.T).reshape(n, g, len(directions))
        return whole + np.einsum("ngc,ngc->nc", spread, spread)


def scale_given(distance: np.ndarray, entries: np.ndarray, nu: float) -> np.ndarray:
    """How much more variable than usual a Student's t row is, given entries at some distance."""
    return (1 + distance / nu) / (1 + (entries - 2) / nu)


def z_scores(
    fitted: Fitted,
    deviations: np.ndarray,
    axes: np.ndarray,
    aside: np.ndarray,
    held_out: np.ndarray,
) -> np.ndarray:
    """(n, c) errors in standard deviations, of ``deviations`` from the Gaussian's mean.

    Entries in the mask ``aside`` had no part in the fit. The axes have seen a training row, so its
    residuals are stretched to the size that they have out of fold. ``held_out`` (2, n) has its
    distance and misfit there, and NaN for a new row.
    """
    distance, misfit = np.where(np.isnan(held_out), [fitted.distance, fitted.misfit], held_out)
    rows, leverage = fitted.rows, fitted.variance(axes)
    z = deviations - fitted.latent @ axes.T
    z *= np.where(aside, 1, np.sqrt(misfit / fitted.misfit)[:, None])
    left = np.maximum(1 + np.where(aside, leverage, -leverage), ROUNDING)
    z /= np.sqrt(fitted.node.sigma2[0] * left)
    if np.isfinite(rows.nu):
        others = np.maximum(distance[:, None] - np.where(aside, 0, z**2), 0)
        z /= np.sqrt(scale_given(others, np.maximum(rows.entries[:, None] - ~aside, 0), rows.nu))
    return z
