"""Latent values for entries that are known only to lie in an interval.

A small model with a full covariance is learned by EM, with expectation propagation as its E step
(the Gaussian copula of Zhao and Udell 2020, with another approximation). It says where in its interval each
entry probably lies, given the rest of its vector. ``kernels/intervals.c`` has the algebra.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from pymc_geode import kernels
from pymc_geode.runtime import parallel_map
from pymc_geode.tables.blocks import spans

MAX_ROUNDS = 60
DOF_GRID = np.array([3.0, 4.0, 6.0, 9.0, 14.0, 25.0, 50.0, 1000.0])
ROUGH, FINE = 0.3, 0.01  # Propagation stops when no mean moves by this many standard deviations.


class Box(NamedTuple):
    """Limits (n, D) on n vectors: equal for an exact entry, and both infinite for a gap."""

    lower: np.ndarray
    upper: np.ndarray

    @property
    def exact(self) -> np.ndarray:
        """Where the entry itself is known."""
        return self.lower == self.upper

    @property
    def gaps(self) -> np.ndarray:
        """Where nothing is known."""
        return np.isinf(self.lower) & np.isinf(self.upper)

    @property
    def intervals(self) -> np.ndarray:
        """Where something is known, but not the entry."""
        return ~(self.exact | self.gaps)

    @classmethod
    def of(cls, values: np.ndarray) -> "Box":
        """Exact entries, with NaN for gaps."""
        gaps = np.isnan(values)
        return cls(np.where(gaps, -np.inf, values), np.where(gaps, np.inf, values))

    def guess(self) -> np.ndarray:
        """The middle of each interval, or its finite end. NaN for gaps."""
        lower = np.where(np.isinf(self.lower), self.upper, self.lower)
        upper = np.where(np.isinf(self.upper), self.lower, self.upper)
        return (np.where(self.gaps, np.nan, lower) + upper) / 2

    def take(self, rows: np.ndarray | slice) -> "Box":
        """Some of the vectors."""
        return Box(self.lower[rows], self.upper[rows])


class Posterior(NamedTuple):
    """What a :class:`Gaussian` says of n vectors in a :class:`Box`."""

    means: np.ndarray  # (n, D)
    variances: np.ndarray  # (n, D)
    spread: np.ndarray  # (D, D) the vectors' covariances, weighted and summed
    weight: np.ndarray  # (n,) less than 1 for a vector far from the mean
    distance: np.ndarray  # (n,) squared Mahalanobis, of the exact entries
    log_det: np.ndarray  # (n,) of the precision of the other entries
    log_mass: np.ndarray  # (n,) summed over intervals, each given the rest of its vector
    draws: np.ndarray  # (S, n, D)
    offsets: np.ndarray  # (S, n) log P(intervals) - log density(draws), given the exact entries
    cavity_mean: np.ndarray  # (n, D) of an entry in an interval, given all but that interval
    cavity_variance: np.ndarray  # (n, D) the same. At a gap: what the intervals' widths add


def centres(values: np.ndarray) -> np.ndarray:
    """Each column's mean, with NaN for gaps. Zero if it has no entry."""
    return np.nansum(values, axis=0) / np.maximum((~np.isnan(values)).sum(axis=0), 1)


def spreads(values: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, to divide by: infinite if it doesn't vary."""
    mean = centres(values)
    sd = np.sqrt(centres(np.square(values - mean)))
    return np.where(sd > 1e-14 * np.abs(mean), sd, np.inf)


def student_log_density(
    distance: np.ndarray, entries: np.ndarray, dof: np.ndarray | float
) -> np.ndarray:
    """Of vectors with so many entries and such squared distances, less half the log determinant."""
    power = (dof + entries) / 2
    constant = gammaln(power) - gammaln(dof / 2) - entries / 2 * np.log(np.pi * dof)
    return constant - power * np.log1p(distance / dof)


@dataclass(frozen=True, eq=False)
class Gaussian:
    """A normal whose covariance each vector divides by its own weight, as in Student's t."""

    mean: np.ndarray
    precision: np.ndarray
    dof: float

    def given(
        self, box: Box, normals: np.ndarray | None = None, tolerance: float = FINE
    ) -> Posterior:
        """Condition on a box. ``normals`` (S, n, D), or (S, 1, D) for all alike, make S draws."""
        n, width = box.lower.shape
        noise = np.empty((0, 1, width)) if normals is None else normals

        def work(span: slice) -> tuple[np.ndarray, ...]:
            lower, upper = box.lower[span] - self.mean, box.upper[span] - self.mean
            own = noise[:, span] if noise.shape[1] > 1 else noise
            return kernels.columns.condition_on_intervals(
                lower, upper, self.precision, self.dof, tolerance, own
            )

        tasks = spans(n, int(1e8 // (width + 20) ** 3) + 1)
        means, variances, spread, fits, draws, offsets, cavities = zip(
            *parallel_map(work, tasks, "Placing")
        )
        cavity_mean, cavity_variance = np.concatenate(cavities, axis=1)
        weight, distance, log_det, log_mass = np.concatenate(fits).T
        return Posterior(
            means=np.concatenate(means) + self.mean,
            variances=np.concatenate(variances),
            spread=np.sum(spread, axis=0),
            weight=weight,
            distance=distance,
            log_det=log_det,
            log_mass=log_mass,
            draws=np.concatenate(draws, axis=1) + self.mean,
            offsets=np.concatenate(offsets, axis=1),
            cavity_mean=cavity_mean + self.mean,
            cavity_variance=cavity_variance,
        )

    def score(self, box: Box) -> np.ndarray:
        """(n,) log density of the exact entries, plus each interval's given the rest."""
        found = self.given(box, tolerance=ROUGH)
        log_det = found.log_det - np.linalg.slogdet(self.precision)[1]
        exact = student_log_density(found.distance, box.exact.sum(axis=1), self.dof)
        return exact - log_det / 2 + found.log_mass

    def errors(self, box: Box) -> np.ndarray:
        """Of the entries of complete vectors, each given the others, over its standard deviation."""
        whole = box.take(box.exact.all(axis=1))
        if not len(whole.lower):
            return np.empty(0)
        pull = (whole.lower - self.mean) @ self.precision / np.sqrt(self.precision.diagonal())
        # The vector's weight, too, is found without the entry.
        others = np.maximum(self.given(whole).distance[:, None] - np.square(pull), 0)
        return (pull * np.sqrt((self.dof + len(self.mean) - 1) / (self.dof + others))).ravel()

    @classmethod
    def of(
        cls, values: np.ndarray, spread: np.ndarray, weight: np.ndarray, dof: float
    ) -> "Gaussian":
        """The M step. A ridge makes up for how few vectors understate each entry's own variance."""
        (n, width), mean = values.shape, weight @ values / weight.sum()
        centred = (values - mean) * np.sqrt(weight)[:, None]
        covariance = (centred.T @ centred + spread) / weight.sum()
        sd = np.sqrt(covariance.diagonal())
        sd = np.where(sd > 1e-14 * np.abs(mean), sd, np.abs(mean) + (mean == 0))  # If constant.
        scale, identity = np.outer(sd, sd), np.eye(width)
        # With about as many entries as vectors, the rest of a vector would explain any entry.
        least = max(1e-8, min(width / n, 1) ** 3)
        own = 1 / np.linalg.inv(covariance / scale + least * identity).diagonal()
        ridge = np.diag(width / n * own + 1e-8)
        return cls(mean, np.linalg.inv(covariance / scale + ridge) / scale, dof)

    @classmethod
    def learn(
        cls, box: Box, start: np.ndarray, rounds: int = MAX_ROUNDS, settled: float = 0.05
    ) -> "Gaussian":
        """EM from a guess (n, D) at the entries, with NaN for gaps.

        It stops once the score has ``settled`` to so many nats for each entry of the mean.
        """
        n, gaps, entries = len(start), np.isnan(start), box.exact.sum(axis=1)
        mean = centres(start)
        spread = np.diag(centres(np.square(start - mean)) * gaps.sum(axis=0))
        model = cls.of(np.where(gaps, mean, start), spread, np.ones(n), DOF_GRID[-1])
        scores_so_far = [-np.inf, -np.inf]
        for _ in range(rounds):
            found = model.given(box, tolerance=ROUGH)
            scores = student_log_density(found.distance, entries, DOF_GRID[:, None]).sum(axis=1)
            log_det = found.log_det.sum() - n * np.linalg.slogdet(model.precision)[1]
            score = scores.max() - log_det / 2 + found.log_mass.sum()
            model = cls.of(found.means, found.spread, found.weight, DOF_GRID[scores.argmax()])
            scores_so_far.append(score)
            if np.ptp(scores_so_far[-3:]) < settled * len(mean):
                break
        return model
