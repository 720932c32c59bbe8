"""GEODE's axes as factor loadings: their rotation, and how well the data pins them down.

Everything here is in the basis's scaled units, in which each column has the noise ``sigma2``. A
loading is uncertain for two reasons. Its column's noise moves it out of the axes' span, and the
chance covariance of the rows' scores turns and stretches the factors inside it (Anderson 1963).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import stats

N_REPLICATES = 100  # Simulated studies, from which the turning of the factors is estimated.
REPLICATE_COLUMNS = 1000  # Their rotations use this many columns, those best explained.
MAX_ROUNDS = 500


def varimax(loadings: np.ndarray, tolerance: float = 1e-9) -> np.ndarray:
    """The rotation that maximises the variance of each factor's squared loadings (Kaiser 1958).

    Each round takes the rotation nearest to the criterion's gradient (Jennrich 2001). Leading
    dimensions of ``loadings`` (..., D, n) are rotated apart.
    """
    rotation, before = np.eye(loadings.shape[-1]), np.zeros(loadings.shape[:-2])
    for _ in range(MAX_ROUNDS):
        turned = loadings @ rotation
        squares = np.square(turned)
        gradient = loadings.mT @ (turned * (squares - squares.mean(axis=-2, keepdims=True)))
        left, values, right = np.linalg.svd(gradient)
        rotation, now = left @ right, values.sum(axis=-1)
        if (np.abs(now - before) <= tolerance * now).all():
            break
        before = now
    return rotation


@dataclass(frozen=True, eq=False)
class Loadings:
    """The first n factors of a Gaussian with k axes, each factor with unit variance."""

    axes: np.ndarray  # (D, k)
    alpha2: np.ndarray  # (k,) positive
    sigma2: float
    counts: np.ndarray  # (D,) independent observations of each column; 0 for a constant one
    n: int
    rotate: bool

    @cached_property
    def deviation(self) -> np.ndarray:
        """(D,) each column's, from all the axes and the noise."""
        return np.sqrt(np.einsum("jk,jk,k->j", self.axes, self.axes, self.alpha2) + self.sigma2)

    @cached_property
    def _unrotated(self) -> np.ndarray:
        return self.axes[:, : self.n] * np.sqrt(self.alpha2[: self.n])

    @cached_property
    def rotation(self) -> np.ndarray:
        """(n, n). Rotated factors are put in order of size, and all point to their large loadings."""
        correlations = self._unrotated / self.deviation[:, None]
        rotation = np.eye(self.n)
        if self.rotate and self.n > 1:
            rotation = varimax(correlations)
            rotation = rotation[:, np.argsort(-np.square(correlations @ rotation).sum(axis=0))]
        turned = correlations @ rotation
        return rotation * np.where((np.square(turned) * turned).sum(axis=0) < 0, -1, 1)

    @cached_property
    def mean(self) -> np.ndarray:
        """(D, n)."""
        return self._unrotated @ self.rotation

    @cached_property
    def _own_variance(self) -> np.ndarray:
        """(D, n), before rotation: what is left unknown by each column's regression on the scores.

        Its error is v = sigma2 (1 + sigma2 / alpha2) / count. If a factor's true loadings have the
        variance p, their posterior means have p^2 / (p + v). That is alpha2 / D, since alpha2 is
        measured on held-out rows, and so gives p.
        """
        alpha2, varying = self.alpha2[: self.n], self.counts > 0
        error = self.sigma2 * (1 + self.sigma2 / alpha2)
        shown, usual = alpha2 / varying.sum(), error / self.counts[varying].mean()
        prior = (shown + np.sqrt(shown**2 + 4 * shown * usual)) / 2
        return varying[:, None] / (1 / prior + self.counts[:, None] / error)

    @property
    def _target(self) -> np.ndarray:
        """(k, n) the factors in the axes' coordinates."""
        return np.eye(len(self.alpha2), self.n) * np.sqrt(self.alpha2[: self.n]) @ self.rotation

    def _replicates(self) -> np.ndarray:
        """(N_REPLICATES, k, n): the factors that other studies would find, in the axes' coordinates."""
        rng, k = np.random.default_rng(0), len(self.alpha2)
        rows = max(self.counts.max() - 1, k)
        wishart = stats.wishart(rows, np.diag(self.alpha2 / self.sigma2 + 1) / rows)
        values, vectors = np.linalg.eigh(wishart.rvs(N_REPLICATES, rng).reshape(-1, k, k))
        extra = self.sigma2 * np.maximum(values[:, None, ::-1] - 1, 0)
        found = (vectors[..., ::-1] * np.sqrt(extra))[..., : self.n]
        if not (self.rotate and self.n > 1):
            signs = np.where(np.diagonal(found, axis1=1, axis2=2) < 0, -1, 1)
            return found * signs[:, None] @ self.rotation
        # Turn each to face our factors, then let its own noisy loadings settle the rotation.
        left, _, right = np.linalg.svd(found.mT @ self._target)
        found = found @ left @ right
        explained = np.square(self.mean).sum(axis=1) / self.deviation**2
        chosen = np.argsort(-explained)[:REPLICATE_COLUMNS]
        unit = self.deviation[chosen, None]
        noise = rng.standard_normal((N_REPLICATES, len(chosen), self.n))
        noise = noise * np.sqrt(self._own_variance[chosen]) @ self.rotation
        turns = varimax((self.axes[chosen] @ found + noise) / unit, 1e-4)
        return found @ turns @ varimax(self.mean[chosen] / unit).T

    @cached_property
    def _moves(self) -> np.ndarray:
        """(n, r, k): for each factor, a root of its covariance in the axes' coordinates."""
        if not self.n:
            return np.empty((0, 0, len(self.alpha2)))
        moves = (self._replicates() - self._target) / np.sqrt(N_REPLICATES)
        return np.linalg.qr(moves.transpose(2, 0, 1), mode="r")

    @cached_property
    def variance(self) -> np.ndarray:
        """(D, n)."""
        variance = self._own_variance @ np.square(self.rotation)
        for factor, root in enumerate(self._moves):
            spread = self.axes @ root.T
            variance[:, factor] += np.einsum("jr,jr->j", spread, spread)
        return variance

    @property
    def replication(self) -> np.ndarray:
        """(n,) the cosine to expect between a factor's standardised loadings and another study's.

        This is Tucker's congruence. Error that only stretches a factor leaves it as it is.
        """
        weights = self.deviation**-2
        signal, along = weights @ np.square(self.mean), (self.mean.T * weights) @ self.axes
        stretch = np.square(np.einsum("nrk,nk->nr", self._moves, along)).sum(axis=1) / signal
        return signal / (signal + weights @ self.variance - stretch)
