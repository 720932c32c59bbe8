"""Bands: runs of a node's axes that share one variance.

A node has too few rows to pin down hundreds of variances one by one. Its first axes are bands of
their own, and later bands grow geometrically, so 500 axes make about 35.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from pymc_geode.density.statistics import ROUNDING, Statistics

GROWTH = 6  # A band holds one axis for every this many before it.
REWEIGHINGS = 3


@cache
def band_edges(rank: int) -> np.ndarray:
    """Where each band begins, then the rank."""
    edges = [0]
    while edges[-1] < rank:
        edges.append(min(rank, edges[-1] + max(1, edges[-1] // GROWTH)))
    found = np.array(edges)
    found.flags.writeable = False
    return found


def by_band(by_axis: np.ndarray) -> np.ndarray:
    """Sum the last axis over each band."""
    return np.add.reduceat(by_axis, band_edges(by_axis.shape[-1])[:-1], axis=-1)


class Estimate(NamedTuple):
    """A node's variances."""

    used: int  # How many bands stand above the noise.
    sigma2: float
    u: np.ndarray  # By band.


def estimate_bands(
    rows: Statistics, shares: np.ndarray, max_dim: int, price: float, least_noise: float
) -> Estimate:
    """From complete rows, each counted by its share, at ``price`` nats for each band used."""
    squares, edges = by_band(np.square(rows.scores)), band_edges(rows.scores.shape[1])
    n, sizes, bands = shares.sum(), np.diff(edges), np.arange(len(edges))
    free = np.maximum(shares @ rows.entries - n * edges, n / 2)

    def given(weights: np.ndarray) -> Estimate:
        totals = weights @ squares
        floor = ROUNDING * totals.sum() + np.finfo(float).tiny
        variances = (totals + floor) / (n * sizes)
        left = weights @ rows.residual + floor + np.append(np.cumsum(totals[::-1])[::-1], 0)
        noise = np.maximum(left / free, least_noise)
        # Twice the negative log likelihood with each number of bands, up to a constant.
        loss = np.append(0, np.cumsum(n * sizes * np.log(variances / noise[0])))
        loss += free * (np.log(noise / noise[0]) - 1) + left / noise + 2 * price * bands
        loss[1:][(variances <= noise[1:]) | (edges[1:] > max_dim)] = np.inf
        used = int(np.argmin(loss))
        return Estimate(
            used, float(noise[used]), noise[used] / np.maximum(variances, noise[used] / 0.9)
        )

    found = given(shares)
    for _ in range(REWEIGHINGS if np.isfinite(rows.nu).any() else 0):  # EM for Student's t.
        u = np.where(bands[:-1] < found.used, found.u, 1)
        weights = shares * rows.weights((rows.residual + squares @ u) / found.sigma2)
        found = given(weights * n / weights.sum())
    return found
