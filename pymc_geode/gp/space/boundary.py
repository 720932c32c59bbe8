"""Which cell a new point lies in, when the sites around it are in several."""

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from pymc_geode.tables.blocks import spans

NEIGHBOURS = 16
SHARPNESS = 30.0  # The prior deviation of the log odds: a boundary is crossed within one spacing.
NEWTON_STEPS = 15


def _kernel(distance: np.ndarray) -> np.ndarray:
    return SHARPNESS**2 * (0.1 + (1 + distance + distance**2 / 3) * np.exp(-distance))


def _classify(around: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """(n,) the chance of being inside at the origin, given (n, k) points around it: the mode of a
    GP classifier (Rasmussen and Williams 2006, section 3.4), whose boundary bends no more than it must."""
    between = _kernel(np.linalg.norm(around[:, :, None] - around[:, None], axis=3))
    odds = np.zeros(inside.shape)
    for _ in range(NEWTON_STEPS):
        curvature = expit(odds) * expit(-odds)
        system = np.eye(inside.shape[1]) + curvature[..., None] * between
        pull = np.linalg.solve(system, (curvature * odds + inside - expit(odds))[..., None])
        odds = (between @ pull)[..., 0]
    return expit((_kernel(np.linalg.norm(around, axis=2)) * pull[..., 0]).sum(axis=1))


def cell_chances(sites: np.ndarray, cells: np.ndarray, count: int, x: np.ndarray) -> np.ndarray:
    """(count, n) at some points, over (draws, sites) of the cells. A point at a site has its cell."""
    distance, near = KDTree(sites).query(x, list(range(1, min(NEIGHBOURS, len(sites)) + 1)))
    total = np.zeros((count, len(x)))
    for cell in cells[:, near]:
        chances = np.equal.outer(np.arange(count), cell[:, 0]).astype(float)
        for k in range(count):
            unsure = np.flatnonzero((np.ptp(1 * (cell == k), axis=1) > 0) & (distance[:, 0] > 0))
            for at in (unsure[span] for span in spans(len(unsure), 2000)):
                around = (sites[near[at]] - x[at, None]) / distance[at, -1, None, None]
                chances[k, at] = _classify(around, cell[at] == k)
        total += chances / chances.sum(axis=0)
    return total / len(cells)
