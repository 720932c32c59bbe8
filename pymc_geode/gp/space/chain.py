"""One chain of the spatial sampler: its start, its tuning and its sweeps."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import linear_sum_assignment

from pymc_geode import kernels
from pymc_geode.gp.space.survey import Survey

CALL_NANOSECONDS = 1e8  # The kernel returns this often, so that Ctrl-C and the bar are served.
WINDOW = 10  # Sweeps between changes to the proposals, while tuning.


@dataclass
class State:
    """The record of that name in ``kernels/space_chain.h``."""

    values: np.ndarray
    cell: np.ndarray
    shape: np.ndarray
    weights: np.ndarray
    log_spread: np.ndarray
    filters: np.ndarray
    log_det: np.ndarray


class Proposal(NamedTuple):
    """The record of that name in ``kernels/space_chain.h``."""

    centre: np.ndarray
    root: np.ndarray
    stride: np.ndarray
    leaping: np.ndarray


class Trace(NamedTuple):
    """The record of that name in ``kernels/space.c``."""

    shape: np.ndarray
    weights: np.ndarray
    log_spread: np.ndarray
    cell: np.ndarray
    filled: np.ndarray
    tried: np.ndarray
    taken: np.ndarray
    evidence: np.ndarray


def joined(traces: list[Trace], join: Callable[..., np.ndarray] = np.concatenate) -> Trace:
    """End to end, or stacked."""
    return Trace(*map(join, zip(*traces)))


def step_nanoseconds(n: int, width: int, neighbours: int, terms: int) -> float:
    """Roughly, for one Metropolis step on every component."""
    return width * n * (2.0 * neighbours**2 + 0.2 * terms * (2 * neighbours + terms))


def first_weights(survey: Survey) -> np.ndarray:
    """The anchors' components from smoothest to roughest (Switzer and Green 1984), each then put
    with the output that it weighs most. Other outputs start as their errors given the anchors."""
    values, count = survey.filled, survey.anchors
    anchors, ridge = values[:, :count], 1e-3 * np.eye(count)
    steps = (anchors - anchors[survey.graph.neighbours[:, 0]])[len(anchors) // 2 :]
    covariance = anchors.T @ anchors / len(values) + ridge
    axes = eigh(steps.T @ steps, covariance)[1].T
    axes = axes[np.argsort(linear_sum_assignment(np.abs(axes), maximize=True)[1])]
    slopes = np.linalg.solve(covariance, anchors.T @ values[:, count:] / len(values)).T
    errors = (values[:, count:] - anchors @ slopes.T).std(axis=0) + 1e-3
    weights = np.zeros((values.shape[1], survey.terms))
    weights[:count, survey.means : -1] = axes * np.where(axes.diagonal() < 0, -1, 1)[:, None]
    weights[count:, survey.means :] = (
        np.column_stack([-slopes, np.ones(len(errors))]) / errors[:, None]
    )
    return weights


class Chain:
    """A state with its proposals. ``steps`` is how many steps a shape takes in a sweep."""

    def __init__(
        self, survey: Survey, rng: np.random.Generator, start: "Chain | None" = None
    ) -> None:
        """From scratch, or with the components of a chain on another survey of the same outputs."""
        n, width = survey.values.shape
        self.survey, self.rng, self.current = survey, rng, False
        self.cost = step_nanoseconds(n, width, survey.graph.neighbours.shape[1], survey.terms)
        # Many sites make the posterior nearly normal, and then nearly every leap is taken.
        self.steps = 3 if n * width < 4000 else 2 if n * width < 12_000 else 1
        # Few sites tell many components apart only weakly, and those then trade parts slowly.
        self.repeats = -(-survey.anchors // 6) if n * width < 4000 else 1
        self.state = State(
            values=survey.filled.copy(),
            cell=np.zeros(n, np.int64),
            shape=np.tile(survey.shape_mean, (width, 1)),
            weights=first_weights(survey),
            log_spread=np.ones((width, 3)),
            filters=np.empty((width, *survey.graph.taps.shape)),
            log_det=np.empty(width),
        )
        self.proposal = Proposal(
            self.state.shape.copy(),
            np.tile(survey.shape_root / 3, (width, 1, 1)),
            np.ones(width),
            np.full(width, 0.2),
        )
        if start is not None:
            known, old = len(start.state.shape), start.state
            self.state.shape[:known], self.state.log_spread[:known] = old.shape, old.log_spread
            self.state.weights[:known, survey.means :] = old.weights[:, start.survey.means :]
            for ours, theirs in zip(self.proposal, start.proposal):
                ours[:known] = theirs

    def scattered(self, rng: np.random.Generator) -> "Chain":
        """A copy whose shapes are twice as far from this one's as the posterior is wide."""
        chain = copy.copy(self)
        chain.rng, chain.state, chain.current = rng, copy.deepcopy(self.state), False
        noise = rng.standard_normal(self.state.shape.shape)
        chain.state.shape += 2 * np.einsum("dab,db->da", self.proposal.root, noise)
        return chain

    def sweeps(self, count: int) -> Trace:
        """Advance the state, in one call of the kernel."""
        state, survey = self.state, self.survey
        trace = Trace(
            shape=np.empty((count, *state.shape.shape)),
            weights=np.empty((count, *state.weights.shape)),
            log_spread=np.empty((count, *state.log_spread.shape)),
            cell=np.empty((count, len(state.cell)), np.int64),
            filled=np.empty((count, len(survey.gap_site))),
            tried=np.zeros((count, len(state.shape), 2)),
            taken=np.zeros((count, len(state.shape), 2)),
            evidence=np.empty(count),
        )
        kernels.space.space_sweeps(
            self.rng,
            state,
            survey,
            self.proposal,
            int(self.current),
            self.steps,
            self.repeats,
            count,
            trace,
        )
        self.current = True
        return trace

    def batches(self, count: int) -> list[int]:
        """A number of sweeps, divided into calls that are short enough."""
        most = int(np.clip(CALL_NANOSECONDS // (self.cost * self.steps * self.repeats), 1, 200))
        return [min(most, count - first) for first in range(0, count, most)]

    def run(self, count: int, done: Callable[[int], None] = lambda sweeps: None) -> Trace:
        """A few sweeps. ``done`` hears of each call."""
        parts = []
        for size in self.batches(count):
            parts.append(self.sweeps(size))
            done(size)
        return joined(parts)

    def tune(self, count: int, done: Callable[[int], None] = lambda sweeps: None) -> None:
        """Sweeps that fit the proposals to the later half of the shapes seen."""
        history = []
        for first in range(0, count, WINDOW):
            trace = self.run(min(WINDOW, count - first), done)
            history.append(trace.shape)
            recent, (_, root, stride, leaping) = (
                np.concatenate(history[len(history) // 2 :]),
                self.proposal,
            )
            centred = recent - recent.mean(axis=0)
            # The walk that has been working counts as a few draws, so that few moves do no harm.
            walk = root * (stride * np.sqrt(root.shape[1]) / 2.38)[:, None, None]
            total = np.einsum("sda,sdb->dab", centred, centred) + 3 * WINDOW * walk @ walk.swapaxes(
                1, 2
            )
            fitted = np.linalg.cholesky(
                total / (len(recent) + 3 * WINDOW) + 1e-12 * np.eye(root.shape[1])
            )
            grown = np.log(fitted.diagonal(0, 1, 2) / root.diagonal(0, 1, 2)).mean(axis=1)
            # Acceptance rates, drawn towards 1 in 4 where few steps were tried.
            walks, leaps = ((trace.taken.sum(axis=0) + 1) / (trace.tried.sum(axis=0) + 4)).T
            stride = np.clip(stride * np.exp(2 * (walks - 0.25) - grown), 0.05, 2)
            self.proposal = Proposal(
                recent.mean(axis=0), fitted, stride, np.clip(0.7 * leaping + 0.5 * leaps, 0.1, 0.7)
            )
