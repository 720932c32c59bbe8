"""Soft borders. A cut gives each row to one side, which truncates clusters that overlap.

EM on a mixture of normals, in a few leading coordinates, shares the rows out instead.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_geode import kernels

TRIAL_ROWS = 1500
TRIAL_ROUNDS = 12
MAX_ROUNDS = 300
MERGE_TRIALS = 3  # Merging ends after this many refusals.
LEAST_LIKENESS = 0.05
KEPT = 4  # Components per row.
LEAST_SHARE = 0.003


class Shares(NamedTuple):
    """Each of n rows' likeliest components, best first."""

    component: np.ndarray  # (n, kept)
    share: np.ndarray  # (n, kept)
    logp: float
    parameters: float  # Of one component.

    @property
    def price(self) -> float:
        """What a component must gain in sample: about twice what its parameters do by chance."""
        return self.parameters + np.log(len(self.share))

    def of(self, component: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the rows that have a share in a component, and those shares."""
        at = np.nonzero((self.component == component) & (self.share > LEAST_SHARE))
        return at[0], self.share[at]


def _continued(points: np.ndarray, weights: np.ndarray, start: Shares, rounds: int) -> Shares:
    """EM, which stops once a round gains far less than chance would."""
    component, share, logp = start.component.copy(), start.share.copy(), np.zeros(())
    count = max(int(component.max()) + 1, component.shape[1])
    tolerance = 1e-4 * count * np.sqrt(len(points))
    kernels.mixture.refine_normals(
        points, weights, count, rounds, tolerance, component, share, logp
    )
    return start._replace(component=component, share=share, logp=float(logp))


def _refined(points: np.ndarray, weights: np.ndarray, labels: np.ndarray, rounds: int) -> Shares:
    """EM from a label per point."""
    component = np.repeat(
        labels[:, None].astype(np.int64), min(KEPT, int(labels.max()) + 1), axis=1
    )
    share = np.tile(np.eye(1, component.shape[1]), (len(labels), 1))
    m = points.shape[1]
    return _continued(points, weights, Shares(component, share, -np.inf, m * (m + 3) / 2), rounds)


def many_normals(points: np.ndarray, weights: np.ndarray, labels: np.ndarray) -> Shares:
    """EM from a label per point, merging the components that turn out to share one cluster.

    The pairs tried are those whose shares correlate the most, as in Ueda, Nakano, Ghahramani and
    Hinton (2000), "SMEM algorithm for mixture models". A merged component keeps no points.
    """
    count = int(labels.max()) + 1
    rounds, points = max(MAX_ROUNDS // count, TRIAL_ROUNDS), np.ascontiguousarray(points)
    found, refused = _refined(points, weights, labels, rounds), np.tri(count, dtype=bool)
    while np.triu(refused, 1).sum() < MERGE_TRIALS:
        first = np.arange(len(points) + 1) * found.share.shape[1]
        matrix = sparse.csr_array((found.share.ravel(), found.component.ravel(), first))
        matrix.resize(len(points), count)
        products = (matrix.T @ matrix).toarray()
        sizes = np.sqrt(products.diagonal()) + np.finfo(float).eps
        likeness = np.where(refused, 0, products / np.outer(sizes, sizes))
        if likeness.max() < LEAST_LIKENESS:
            break
        pair = np.unravel_index(likeness.argmax(), likeness.shape)
        small, large = sorted(pair, key=sizes.__getitem__)
        merged = found._replace(
            component=np.where(found.component == small, large, found.component)
        )
        merged = _continued(points, weights, merged, rounds)
        if found.logp - merged.logp < found.price:
            found = merged
        else:
            refused[pair] = True
    return found


def two_normals(points: np.ndarray, weights: np.ndarray) -> Shares | None:
    """The best two for points on principal axes, if they gain enough over one.

    Short runs choose among starts (Biernacki, Celeux and Govaert 2003, "Choosing starting values
    for the EM algorithm"). They part the points along the first axis, along the direction of their
    skew, and along that of least kurtosis, or into two crosses.
    """
    z = points - weights @ points / weights.sum()
    z /= np.sqrt(weights @ z**2 / weights.sum()) + 1e-150
    pulled = z * (weights * np.square(z).sum(axis=1))[:, None]
    flat, peaked = (z @ np.linalg.eigh(pulled.T @ z)[1][:, [0, -1]]).T
    skewed = z @ pulled.sum(axis=0)
    starts = [z[:, 0] > 0, skewed > skewed.std() / 2, flat > 0]
    starts += [flat * peaked > 0, np.abs(flat) > np.abs(peaked)]
    trial = slice(None, None, len(z) // TRIAL_ROWS + 1)
    trials = [_refined(z[trial], weights[trial], start[trial], TRIAL_ROUNDS) for start in starts]
    best = starts[np.argmax([found.logp for found in trials])]
    found, one = _refined(z, weights, best, MAX_ROUNDS), _refined(z, weights, 0 * best, 1)
    return found if found.logp - one.logp > found.price else None
