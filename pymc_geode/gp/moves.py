"""Moves on a partition's marks: a blocked draw of many cuts on a line, and local steps."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_geode import kernels
from pymc_geode.gp.locations import Sites
from pymc_geode.gp.solver import NOISE, Covariance

KEPT = 0.3  # The chance that a cut is held still, which bounds the stretches to be summed over.
SPARE_CANDIDATES = 8
MOVES_PER_CELL = 4
ANNEALING_STAGES = 20
ANNEALING_STEPS = 4000


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The GP's likelihood as a function of the partition."""

    covariance: Covariance
    data: np.ndarray
    rest: float

    def sums(self, labels: np.ndarray, pieces: int) -> np.ndarray:
        """(pieces, 1 + 2 R), by rising label."""
        return kernels.gp.piece_sums(self.covariance, labels, self.data, self.rest, pieces)

    def joined(self, sums: np.ndarray, level: np.ndarray) -> float:
        """The log likelihood, with this covariance for the levels."""
        return float(kernels.gp.joined_pieces(self.covariance.weights, sums, level))


class CutSampler:
    """Redraws all the cuts on a line among a random set of candidates, exactly.

    Every current cut is a candidate, and any other site is one with a chance that does not depend
    on the state; dividing a cut's prior odds by that chance makes this a Gibbs step. While tuning,
    the chances rise near the sites where cuts have been.
    """

    def __init__(self, sites: Sites, sparsity: float, tune: int) -> None:
        self.sparsity, self.tuning, self.rounds = sparsity, tune, 0
        self.places = np.append(0, np.cumsum(np.bincount(sites.of_input)))
        self.visits = np.zeros(len(sites.at))
        self._set_chances()

    def _set_chances(self) -> None:
        near = np.convolve(self.visits, [0.1, 0.2, 0.5, 4, 0.5, 0.2, 0.1])[3:-3]
        anywhere = (SPARE_CANDIDATES + self.visits.sum()) / len(self.visits)
        self.chance = np.minimum(anywhere + near, 0.8)

    def draw(
        self,
        rng: np.random.Generator,
        marks: np.ndarray,
        likelihood: Likelihood,
        level_variance: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """New marks under independent levels, and the sites whose cuts were held still."""
        on = marks >= 0
        if self.rounds < self.tuning:
            self.rounds += 1
            self.visits += (on - self.visits) / (1 + self.rounds / 4)
            self._set_chances()
        cuts, roll = on.sum() - 1, rng.random(len(marks))
        rate = np.clip(rng.beta(1 + cuts, self.sparsity + len(marks) - 1 - cuts), 1e-300, 1 - 1e-16)
        held = on & (roll < KEPT)
        held[0] = True
        listed = np.flatnonzero(on | (roll < self.chance))
        odds = np.log(rate / (1 - rate) * (1 - KEPT) / self.chance[listed])
        odds = np.append(np.where(held[listed], np.inf, odds), np.inf)
        places, chosen = self.places[np.append(listed, len(marks))], marks[listed]
        given = likelihood.covariance, likelihood.data, likelihood.rest, level_variance
        kernels.gp.resample_cuts(rng, *given, places, odds, chosen)
        marks = marks.copy()
        marks[listed] = chosen
        return marks, np.flatnonzero(held)


class CellSampler:
    """Metropolis steps on cells. Their number follows that of the cells, while tuning."""

    def __init__(self, sites: Sites, sparsity: float, tune: int) -> None:
        self.sites, self.sparsity, self.tuning, self.cells = sites, sparsity, tune, 1.0

    def draw(
        self,
        rng: np.random.Generator,
        marks: np.ndarray,
        likelihood: Likelihood,
        level_variance: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """New marks under independent levels. They form one stretch, from the first site."""
        if self.tuning:
            self.tuning -= 1
            self.cells += 0.2 * ((marks >= 0).sum() - self.cells)
        count = int(MOVES_PER_CELL * self.cells)
        return self.steps(rng, marks, likelihood, level_variance, count), np.zeros(1, int)

    def steps(
        self,
        rng: np.random.Generator,
        marks: np.ndarray,
        likelihood: Likelihood,
        level_variance: float,
        count: int,
    ) -> np.ndarray:
        """The marks after that many."""
        sites, marks = self.sites, marks.copy()
        given = likelihood.covariance, likelihood.data, likelihood.rest, level_variance
        places = sites, sites.neighbours, self.sparsity
        kernels.gp.move_cells(rng, *given, *places, count, marks)
        return marks


def annealed_cells(
    rng: np.random.Generator, sites: Sites, sparsity: float, columns: np.ndarray
) -> np.ndarray:
    """Marks of cells in which columns (N, R) with unit noise are nearly constant.

    Without the GPs a step is cheap, so there can be many, under a noise that falls slowly.
    """
    (n, width), marks = columns.shape, np.where(np.arange(len(sites.at)), -1, 0)
    sampler, spread = CellSampler(sites, sparsity, 0), columns.var(axis=0).max()
    none = np.empty((0, 0, 0))
    white = Covariance(
        x=np.zeros((n, 1)),
        order=np.arange(n),
        orders=np.zeros((1, 2), int),
        kernels=np.eye(6)[None, NOISE],
        weights=np.ones((3, width)),
        local=none,
        shared=none,
    )
    for noise in np.geomspace(max(n * spread / 60, 2), 2, ANNEALING_STAGES):
        likelihood = Likelihood(white._replace(kernels=noise * white.kernels), columns, 0)
        marks = sampler.steps(rng, marks, likelihood, spread, ANNEALING_STEPS)
    return marks


def local_moves(
    rng: np.random.Generator,
    marks: np.ndarray,
    sites: Sites,
    regimes: int,
    score: Callable[[np.ndarray], float],
    count: int,
    current: float | None = None,
) -> np.ndarray:
    """Metropolis steps under a log posterior of the marks, whose ``current`` value may be known."""
    log_ratio = np.empty(())
    for _ in range(count):
        trial = marks.copy()
        kernels.gp.propose_marks(rng, sites.at, sites.neighbours, regimes, trial, log_ratio)
        if log_ratio > -np.inf:
            current, proposed = score(marks) if current is None else current, score(trial)
            if -rng.exponential() < proposed - current + log_ratio:
                marks, current = trial, proposed
    return marks
