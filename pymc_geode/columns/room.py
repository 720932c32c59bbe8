"""Errors that depend on the room between a prediction and its column's bounds.

Where values stand for themselves, as pixels do, the model gives a column one noise variance. But a
pixel that is predicted to be black hardly errs, and a grey one errs a good deal. How much is
learned from held-out cells.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from pymc_geode.columns.kinds import Support

CELLS_PER_BIN = 300
MATCHED = 0.95  # The share of errors that intervals are made to hold, at each amount of room.
AMPLE = 6.0  # Standard deviations. A bound further off than this is as good as none.


def room(support: Support, columns: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """How many standard deviations each mean lies inside its nearer bound."""
    inside = np.minimum(mean - support.floor[columns], support.ceiling[columns] - mean)
    return np.minimum(inside / np.where(sd > 0, sd, np.inf).clip(max=1e300), AMPLE)


@dataclass(frozen=True)
class Widths:
    """What to multiply a prediction's spread by, at some amounts of room."""

    room: np.ndarray
    factor: np.ndarray

    @classmethod
    def learn(cls, room: np.ndarray, pit: np.ndarray) -> "Widths | None":
        """From held-out cells and their places in their predictive distributions.

        None unless the factors differ by clearly more than chance would make them.
        """
        count = min(len(room) // CELLS_PER_BIN, 10)
        if count < 3 or np.mean(room < 2) < 1 / count:
            return None
        errors, bins = (
            np.abs(ndtri(pit.clip(1e-12, 1 - 1e-12))),
            np.array_split(np.argsort(room), count),
        )
        factor = np.array([np.quantile(errors[own], MATCHED) for own in bins])
        factor = np.maximum(factor / ndtri((1 + MATCHED) / 2), 0.1)
        # The log of such a quantile of n normal errors has a variance of about 0.9 / n.
        if np.log(factor).var() < 4 * 0.9 * count / len(room):
            return None
        return cls(np.array([room[own].mean() for own in bins]), factor)

    def __call__(self, room: np.ndarray) -> np.ndarray:
        """The factor for each of some cells."""
        return np.interp(room, self.room, self.factor)
