"""One chain of the line model: its state, its start, and the calls that advance it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_geode import kernels
from pymc_geode.gp.line.design import Design
from pymc_geode.gp.line.prior import JUMP, PARTS, RUNGS, SCALARS

MOVES = ("variances", "pooled", "time_scales", "regimes")
ENTRY_NANOSECONDS = 80  # A half sweep's cost for each process and input, roughly.
# A draw takes from one to six half sweeps: more for a small panel, where they cost little.
ENTRIES_PER_DRAW, MOST_HALVES = 16_000, 6
HEAD_START = {
    "noise": 1.0,
    "short": 3.0,
    "smooth": 5.0,
    "level": 4.0,
    "slope": 2.0,
}  # Of the log variances.
BLOCK = 16  # How many of a process's loadings and coefficients a sweep redraws.


class State(NamedTuple):
    """Every unknown, by rising input: ``LineState`` in the kernels."""

    scalars: np.ndarray  # (5,) as in SCALARS, on the prior's scale
    pooled: np.ndarray  # (2, parts)
    log_variance: np.ndarray  # (parts, D + K)
    loadings: np.ndarray  # (K, D)
    coefficients: np.ndarray  # (Q, D)
    season: np.ndarray  # (harmonics, D + K)
    shared: np.ndarray  # (N, K)
    events: np.ndarray  # (N, D + K) JUMP and BEND bits
    outliers: np.ndarray  # (N, D + K) rungs
    regime: np.ndarray  # (N,)

    def writable(self) -> "State":
        """A copy in the kernels' types."""
        kinds = (np.int64 if name in INTEGERS else float for name in self._fields)
        return State(*(np.array(part, kind, order="C") for part, kind in zip(self, kinds)))


INTEGERS = ("events", "outliers", "regime")


class Trace(NamedTuple):
    """What the kernel records of each draw: ``LineTrace``."""

    scalars: np.ndarray
    pooled: np.ndarray
    log_variance: np.ndarray
    coefficients: np.ndarray
    acceptance: np.ndarray  # (draws, MOVES)
    log_likelihood: np.ndarray
    changes: np.ndarray
    roughness: np.ndarray
    probes: np.ndarray
    changed: np.ndarray  # (N,) how many of the draws have a change at each input


def volatility(
    design: Design, scalars: np.ndarray, regime: np.ndarray, of: np.ndarray | None = None
) -> np.ndarray:
    """What multiplies the variances in the fitted regimes, or in some others."""
    step = design.prior.least_regime_step + np.exp(scalars[SCALARS.index("regime_step")])
    return np.exp(step * ((regime if of is None else of) - regime.mean()))


def empty_state(design: Design) -> State:
    """Zeros of the right shapes."""
    data, (parts, processes) = design.data, design.centre.shape
    (n, d), k = data.values.shape, len(design.shared_size)
    weights = (k, d), (data.regressors.shape[1], d), (data.harmonics.shape[1], processes)
    variances, marks = ((2, parts), (parts, processes)), ((n, processes), (n, processes), (n,))
    shapes = (len(SCALARS),), *variances, *weights, (n, k), *marks
    return State(*(np.zeros(shape) for shape in shapes)).writable()


def first_state(design: Design, rng: np.random.Generator | None = None) -> State:
    """The design's guess. A generator scatters the variances."""
    guess, prior, data = design.guess, design.prior, design.data
    (n, d), (parts, processes), q = data.values.shape, prior.centre.shape, data.regressors.shape[1]
    # The centres were set by the whole series, of which the own processes are what is left.
    left = np.log(guess.local / 3) - prior.centre[PARTS.index("noise")]
    offsets = np.where(np.isin(PARTS[:parts], ["trend", "season"])[:, None], 0, left.clip(-12, 0))
    # A part that is too large shrinks fast, but one that is too small to matter only wanders.
    offsets = offsets + np.array([[HEAD_START.get(part, 0.0)] for part in PARTS[:parts]])
    scalars = prior.scalar_mean.copy()
    if rng is not None:
        offsets = offsets + rng.uniform(-1, 1, (parts, 1))
        scalars += prior.scalar_sd * rng.uniform(-0.5, 0.5, len(scalars))
    groups = offsets[:, design.own], offsets[:, design.shared]
    pooled = np.array([group.sum(axis=1) / max(group.shape[1], 1) for group in groups])
    season = np.zeros((data.harmonics.shape[1], processes))
    events, outliers = np.zeros((2, n, processes), np.int64)
    season[:, :d], outliers[:, :d] = guess.weights[q:], guess.spikes * (len(RUNGS) - 1)
    events[:, :d] = JUMP * guess.jumps
    if design.panel.partition is not None:
        events[:, :d] = JUMP * data.may_change[:, None] * (design.scale > 0)
    weights = guess.loadings, guess.weights[:q], season
    regime = np.zeros(n)
    if design.regimes > 1 and guess.loud.any():
        first_of_input = np.maximum.accumulate(np.arange(n) * data.may_change)
        regime = guess.loud[first_of_input]
        scalars[SCALARS.index("regime_step")] = np.log(guess.log_ratio - prior.least_regime_step)
    marks = events, outliers, regime
    return State(scalars, pooled, prior.centre + offsets, *weights, guess.shared, *marks).writable()


class Chain:
    """A state, with the kernel's working memory."""

    def __init__(self, design: Design, state: State) -> None:
        self.fixed, self.state = (design.layout, design.data, design.prior), state
        self.done, self.halves = 0, halves_per_draw(design)

    @cached_property
    def _work(self) -> np.ndarray:
        size = np.zeros(1, np.int64)
        kernels.line.line_work(*self.fixed, self.state, size)
        return np.zeros(size[0])

    def trace_shapes(self) -> list[tuple[int, ...]]:
        """Of one draw of each part of a trace but the last."""
        state, data = self.state, self.fixed[1]
        series, probes = data.values.shape[1], len(data.probes)
        recorded = state.scalars, state.pooled, state.log_variance, state.coefficients
        return [*(part.shape for part in recorded), (len(MOVES),), (), (), (series,), (probes,)]

    def advance(self, rng: np.random.Generator, draws: int, settling: bool = False) -> Trace:
        """Some draws. While ``settling``, events, outliers and regimes stay as they are."""
        state, shapes = self.state, self.trace_shapes()
        parts = [np.empty((draws, *shape)) for shape in shapes] + [np.zeros(len(state.regime))]
        trace = Trace(*parts)
        settings = self.done, self.halves, BLOCK, int(settling)
        kernels.line.line_sweeps(rng, *self.fixed, state, *settings, self._work, trace)
        self.done += draws * self.halves
        return trace


def entries(design: Design) -> int:
    """Inputs times processes, which is what a sweep's time and memory follow."""
    return len(design.order) * design.centre.shape[1]


def halves_per_draw(design: Design) -> int:
    """How many half sweeps lie between draws."""
    return min(-(-ENTRIES_PER_DRAW // entries(design)), MOST_HALVES)
