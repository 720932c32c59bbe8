"""Bands: runs of a node's axes that share one variance.

A node has too few rows to pin down hundreds of variances one by one. Its first axes are bands of
their own, and later bands grow geometrically, so 500 axes make about 35.
"""

import numpy as np

from pymc_geode.density.statistics import ROUNDING, Statistics

GROWTH = 6  # A band holds one axis for every this many before it.


def band_edges(rank: int) -> np.ndarray:
    """Where each band begins, then the rank."""
    edges = [0]
    while edges[-1] < rank:
        edges.append(min(rank, edges[-1] + max(1, edges[-1] // GROWTH)))
    return np.array(edges)


def by_band(by_axis: np.ndarray) -> np.ndarray:
    """Sum the last axis over each band."""
    return np.add.reduceat(by_axis, band_edges(by_axis.shape[-1])[:-1], axis=-1)


def band_estimates(
    rows: Statistics, max_dim: int, price: float, least_noise: float
) -> tuple[int, float, np.ndarray]:
    """From complete rows: how many bands are worth ``price`` nats each, sigma2, and each band's u."""
    n, entries = len(rows.entries), rows.entries.sum()
    squares, edges = by_band(np.square(rows.scores).sum(axis=0)), band_edges(rows.scores.shape[1])
    floor = ROUNDING * squares.sum() + np.finfo(float).tiny
    variances = (squares + floor) / (n * np.diff(edges))
    free = np.maximum(entries - n * edges, n / 2)
    left = rows.residual.sum() + floor + np.append(np.cumsum(squares[::-1])[::-1], 0)
    noise = np.maximum(left / free, least_noise)
    fitted = np.append(0, np.cumsum(n * np.diff(edges) * np.log(variances / noise[0])))
    fitted += free * (np.log(noise / noise[0]) - 1) + left / noise
    score = -0.5 * fitted - price * np.arange(len(edges))
    score[1:][(variances <= noise[1:]) | (edges[1:] > max_dim)] = -np.inf
    used = int(np.argmax(score))
    return used, float(noise[used]), np.minimum(noise[used] / variances, 0.9)
