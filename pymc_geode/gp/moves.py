"""Moves on a partition's marks: a blocked draw of many cuts on a line, and local proposals."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_geode import kernels
from pymc_geode.gp.locations import Sites
from pymc_geode.gp.solver import Covariance

KEPT = 0.3  # The chance that a cut is held still, which bounds the stretches to be summed over.
SPARE_CANDIDATES = 8


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The GP's likelihood as a function of the partition. Pieces are computed once each."""

    covariance: Covariance
    data: np.ndarray
    rest: float
    known: dict[bytes, np.ndarray]

    def sums(self, labels: np.ndarray) -> np.ndarray:
        """(K, 1 + 2 R), by rising label."""
        order = np.argsort(labels, kind="stable")
        members = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
        regimes = len(self.covariance.kernels)
        keys = [piece.tobytes() + bytes([labels[piece[0]] % regimes]) for piece in members]
        wanted, new = np.full(len(labels), -1), []
        for key, piece in zip(keys, members):
            if key not in self.known:
                wanted[piece] = labels[piece]
                new.append(key)
        if new:
            sums = np.empty((len(new), 1 + 2 * self.covariance.weights.shape[1]))
            kernels.gp.piece_sums(*self.covariance, wanted, self.data, self.rest, sums)
            self.known.update(zip(new, sums))
        return np.array([self.known[key] for key in keys])

    def joined(self, sums: np.ndarray, level: np.ndarray) -> float:
        """The log likelihood, with this covariance for the levels."""
        logp = np.empty(1)
        kernels.gp.joined_pieces(self.covariance.weights, sums, level, logp)
        return float(logp[0])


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
        given = *likelihood.covariance, likelihood.data, likelihood.rest, level_variance
        kernels.gp.resample_cuts(rng, *given, places, odds, chosen)
        marks = marks.copy()
        marks[listed] = chosen
        return marks, np.flatnonzero(held)


def _propose(
    rng: np.random.Generator, marks: np.ndarray, sites: Sites, regimes: int
) -> tuple[np.ndarray, float] | None:
    """A birth, a death, a shift or a change of regime, with the log ratio of proposal chances."""
    fixed = int(sites.on_a_line)  # The first site always starts a piece.
    on, off = np.flatnonzero(marks[fixed:] >= 0) + fixed, np.flatnonzero(marks < 0)
    kind, marks = rng.integers(4 + (regimes > 1)), marks.copy()
    if kind == 4:
        marks[rng.choice(np.flatnonzero(marks >= 0))] = rng.integers(regimes)
        return marks, 0.0
    if kind == 0 and len(off):
        marks[off[rng.integers(len(off))]] = rng.integers(regimes)
        return marks, np.log(len(off) * regimes / (len(on) + 1))
    if kind == 0 or not len(on):
        return None
    site = on[rng.integers(len(on))]
    if kind == 1:
        marks[site] = -1
        return (marks, -np.log((len(off) + 1) * regimes / len(on))) if len(on) + fixed > 1 else None
    if not len(off):
        return None
    if rng.random() < 0.2:
        target = off[rng.integers(len(off))]
    else:
        target = rng.choice(sites.neighbours[site])
        if marks[target] >= 0 or site not in sites.neighbours[target]:
            return None
    marks[[site, target]] = marks[[target, site]]
    return marks, 0.0


def local_moves(
    rng: np.random.Generator,
    marks: np.ndarray,
    sites: Sites,
    regimes: int,
    score: Callable[[np.ndarray], float],
    count: int,
) -> np.ndarray:
    """Metropolis steps under a log posterior of the marks."""
    current = None
    for _ in range(count):
        if (proposal := _propose(rng, marks, sites, regimes)) is not None:
            current, proposed = score(marks) if current is None else current, score(proposal[0])
            if -rng.exponential() < proposed - current + proposal[1]:
                marks, current = proposal[0], proposed
    return marks
