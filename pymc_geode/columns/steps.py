"""Columns with few values, each of which stands for an interval of the latent scale."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from pymc_geode.columns.intervals import centres, spreads

UNSEEN = 0.5  # How many entries a possible value is credited with if it never occurs.
MAX_COUNT_LEVELS = 60
COARSE = 0.15  # A count is a list of levels if its commonest value above zero has this share.


@dataclass(frozen=True, eq=False)
class Steps:
    """``levels[k]`` stands for latent values between ``cuts[k]`` and ``cuts[k + 1]``."""

    column: int
    levels: np.ndarray  # (K,) rising, unless they are a category's codes
    cuts: np.ndarray  # (K + 1,) from -inf to inf

    @classmethod
    def of(cls, column: int, levels: np.ndarray, counts: np.ndarray) -> "Steps":
        """Cuts that give each level its share of a normal with the column's mean and spread."""
        share = counts / counts.sum()
        mean = share @ levels
        sd = np.sqrt(share @ np.square(levels - mean))
        inner = mean + sd * ndtri(np.cumsum(share)[:-1])
        return cls(column, levels, np.hstack([-np.inf, inner, np.inf]))

    @classmethod
    def of_levels(cls, column: int, values: np.ndarray, levels: np.ndarray) -> "Steps":
        """For levels in a given order, of which some may not occur."""
        counts = (values == levels[:, None]).sum(axis=1)
        return cls.of(column, levels, np.maximum(counts, UNSEEN))

    @classmethod
    def of_count(cls, column: int, values: np.ndarray) -> "Steps | None":
        """For a count with few values. Those beyond the ones seen get less and less likely."""
        least, greatest = values.min(), values.max()
        if greatest - least > MAX_COUNT_LEVELS:
            return None
        levels = np.arange(max(least - 8, 0), greatest + 9)
        counts = np.bincount((values - levels[0]).astype(int), minlength=len(levels))
        if counts[levels > 0].max() < COARSE * counts[levels > 0].sum():
            return None
        beyond = np.maximum(least - levels, 0) + np.maximum(levels - greatest, 0)
        return cls.of(column, levels, np.maximum(counts, UNSEEN / 2**beyond))

    def locate(self, values: np.ndarray) -> np.ndarray:
        """Each value's place among the levels, or -1."""
        order = np.argsort(self.levels)
        at = order[np.searchsorted(self.levels[order], values).clip(max=len(order) - 1)]
        return np.where(self.levels[at] == values, at, -1)

    def centres(self) -> np.ndarray:
        """(K,) a typical latent value for each level."""
        inner = self.cuts[1:-1]
        reach = np.ptp(self.levels) / len(self.levels) / 2
        return np.hstack([inner[0] - reach, (inner[1:] + inner[:-1]) / 2, inner[-1] + reach])

    def level_at(self, latent: np.ndarray) -> np.ndarray:
        """The value that each latent one stands for."""
        return self.levels[np.searchsorted(self.cuts[1:-1], latent)]

    def chances(self, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """(n, K) under normal distributions of the latent value."""
        return np.diff(ndtr((self.cuts - mean[:, None]) / sd[:, None]), axis=1)


def likeness_order(codes: np.ndarray, others: np.ndarray, n_levels: int) -> np.ndarray:
    """A category's codes in the order that the other columns tell apart best.

    That is their order along the first discriminant (Fisher 1936). ``others`` has NaN for gaps.
    """
    known = ~np.isnan(codes)
    member = codes[known, None] == np.arange(n_levels)
    scaled = (others - centres(others)) / spreads(others)
    scaled = np.nan_to_num(scaled[known]).clip(-6, 6)
    scaled -= scaled.mean(axis=0)
    # The few entries added to each level draw rare ones to the middle.
    root = np.sqrt(member.sum(axis=0) + 5.0)
    between = member.T @ scaled / root[:, None]
    total = scaled.T @ scaled + scaled.shape[1] * np.eye(scaled.shape[1])
    place = np.linalg.eigh(between @ np.linalg.solve(total, between.T))[1][:, -1] / root
    return np.argsort(place * np.copysign(1, place @ np.arange(n_levels))).astype(float)
