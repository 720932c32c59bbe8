"""What defines a line model, and the arrays that the kernels take for it.

The kernels see the inputs in rising order, in usual steps, and the series in standard units.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_geode.gp.inputs import Inputs, Panel
from pymc_geode.gp.line import survey
from pymc_geode.gp.line.prior import (
    EXPECTED_CHANGES,
    EXPECTED_IF_COARSE,
    JUMP_SD,
    PARTS,
    RUNGS,
    START_SD,
    Prior,
    choose_prior,
    variance_centres,
)

MAX_HARMONICS = 26  # Of each season. With these, a period of up to 52 steps has any shape.
MAX_REGIMES = 100
PROBES = 4  # How many gaps, and how many series, the chains are compared on.
DRIFTING = 2  # How many harmonics drift: the first season's first two, or each season's first.


class Layout(NamedTuple):
    """What is fixed about some processes at some inputs, as in the kernels."""

    interval: np.ndarray
    waves: np.ndarray
    floor: np.ndarray
    start_sd: np.ndarray
    jump_sd: np.ndarray
    bend_sd: np.ndarray
    rungs: np.ndarray = RUNGS

    def only(self, processes: slice | np.ndarray) -> "Layout":
        """For some of the processes."""
        names = "floor", "start_sd", "jump_sd", "bend_sd"
        return self._replace(**{name: getattr(self, name)[processes] for name in names})


class Data(NamedTuple):
    """``LineData`` in the kernels."""

    values: np.ndarray
    regressors: np.ndarray
    harmonics: np.ndarray
    may_change: np.ndarray
    may_stray: np.ndarray  # (N, D + K) which entries may be outliers
    probes: np.ndarray  # (P, 2) the input and series of some gaps, whose draws are recorded


class Tame(NamedTuple):
    """The series, taken apart roughly."""

    weights: np.ndarray  # (regressors and harmonics, D)
    jumps: np.ndarray  # (N, D) where a series steps on its own
    rest: np.ndarray  # (N, D) with spikes and gaps filled


class Guess(NamedTuple):
    """Rough values, from which the chains start."""

    spikes: np.ndarray  # (N, D)
    jumps: np.ndarray  # (N, D)
    weights: np.ndarray  # (regressors and harmonics, D)
    shared: np.ndarray  # (N, K)
    loadings: np.ndarray  # (K, D)
    local: np.ndarray  # (D + K,) each process's variance between neighbours
    loud: np.ndarray  # (N,) where the variances seem to be larger
    log_ratio: float  # By how much.


def _mostly(truths: np.ndarray, scale: np.ndarray) -> bool:
    """Of the series that vary."""
    return bool(truths[scale > 0].mean() > 0.5)


@dataclass(frozen=True, eq=False)
class Design:
    """A panel, with all that was read off it before sampling."""

    panel: Panel
    offset: np.ndarray  # (D,)
    scale: np.ndarray  # (D,) 0 for a constant series, which the likelihood leaves out
    floor: np.ndarray  # (D,) the least variance of each series' noise
    shared_size: np.ndarray  # (K,) the deviation of each shared process, roughly
    centre: np.ndarray  # (parts, D + K) the prior means of the log variances
    span: float  # Of the inputs that the prior was chosen for.
    regimes: int

    @cached_property
    def order(self) -> np.ndarray:
        """The rows, by rising input."""
        return np.argsort(self.panel.inputs.x[:, 0], kind="stable")

    @cached_property
    def rank(self) -> np.ndarray:
        """Each row's place in that order."""
        return np.argsort(self.order)

    @cached_property
    def inputs(self) -> Inputs:
        """In rising order."""
        return self.panel.inputs[self.order]

    @property
    def own(self) -> slice:
        """The series' own processes."""
        return slice(len(self.scale))

    @property
    def shared(self) -> slice:
        """The shared processes."""
        return slice(len(self.scale), None)

    def times(self, inputs: Inputs) -> np.ndarray:
        """In usual steps."""
        return inputs.x[:, 0] / self.panel.axis.step

    def departs(self, values: np.ndarray) -> np.ndarray:
        """Where rows of data leave the value of a constant series."""
        return (self.scale == 0) & (np.abs(values - self.offset) > 0)

    def standardised[T: (np.ndarray, TensorVariable)](self, values: T) -> T:
        """Rows of data. A constant series becomes gaps."""
        return (values - self.offset) / np.where(self.scale > 0, self.scale, np.nan)

    def harmonics(self, inputs: Inputs) -> np.ndarray:
        """The seasons' cosines and sines. The j-th harmonic's are divided by j."""
        axis, columns = self.panel.axis, [np.empty((len(inputs), 0))]
        for phase, period in zip(inputs.phase.T, axis.periods / axis.step):
            j = np.arange(1, min(MAX_HARMONICS, int(period / 1.99)) + 1)
            angle = 2 * np.pi * phase[:, None] * j
            columns += [np.cos(angle) / j, np.sin(angle) / j]
        return np.hstack(columns)

    def waves(self, inputs: Inputs) -> np.ndarray:
        """The harmonics whose coefficients drift."""
        phase = inputs.phase
        angle = 2 * np.pi * np.hstack([phase, 2 * phase])[:, :DRIFTING]
        return np.hstack([np.cos(angle), np.sin(angle)])

    def layout_at(self, times: np.ndarray, waves: np.ndarray) -> Layout:
        """At some rising times. A bend builds up a jump's size in a time midway, on a log scale,
        between a step and the span."""
        size = np.append(np.ones(len(self.scale)), self.shared_size)
        floor = np.append(self.floor, survey.LEAST_FLOOR * self.shared_size**2)
        interval, jump = np.diff(times, prepend=times[0]), JUMP_SD * size
        return Layout(interval, waves, floor, START_SD * size, jump, jump / np.sqrt(self.span))

    @cached_property
    def layout(self) -> Layout:
        """At the fitted inputs."""
        return self.layout_at(self.times(self.inputs), self.waves(self.inputs))

    @cached_property
    def coarse(self) -> np.ndarray:
        """(D + K,) the series of a few values, such as low counts, and what they mostly share. Their
        rarer values are ordinary data, so only clear spikes among them may be outliers."""
        own = survey.is_coarse(self.panel.values)
        return np.append(own, np.full(len(self.shared_size), _mostly(own, self.scale)))

    @cached_property
    def _spikes(self) -> np.ndarray:
        return survey.find_spikes(self.panel.values[self.order]) & (self.scale > 0)

    @cached_property
    def data(self) -> Data:
        """At the fitted inputs."""
        inputs, given = self.inputs, self.panel.partition
        steps = inputs.x[:, 0] if given is None else given[self.order]
        may_change = (np.diff(steps, prepend=steps[0]) != 0).astype(np.int64)
        values = self.standardised(self.panel.values[self.order])
        gaps = np.argwhere((np.isnan(values) & (self.scale > 0)).T)[:, ::-1]
        probes = gaps[np.random.default_rng(0).permutation(len(gaps))[:PROBES]]
        columns = np.ascontiguousarray(inputs.regressors), self.harmonics(inputs)
        may_stray = np.repeat(~self.coarse[None], len(values), axis=0).astype(np.int64)
        may_stray[:, self.own] = (may_stray[:, self.own] | self._spikes) & ~np.isnan(values)
        return Data(values, *columns, may_change, may_stray, np.ascontiguousarray(probes))

    @property
    def watched(self) -> np.ndarray:
        """A few series, on whose roughness the chains must agree."""
        varying = np.flatnonzero(self.scale)
        return varying[:: -(-len(varying) // PROBES)]

    @cached_property
    def seen(self) -> np.ndarray:
        """(N, D + K): where each process has a value."""
        seen = ~np.isnan(self.data.values)
        return np.hstack([seen, np.ones((len(seen), len(self.shared_size)), bool)])

    @cached_property
    def prior(self) -> Prior:
        """Of the unknowns."""
        places, given = int(self.data.may_change.sum()), self.panel.partition is not None
        expected = (
            EXPECTED_IF_COARSE if _mostly(self.coarse[self.own], self.scale) else EXPECTED_CHANGES
        )
        return choose_prior(
            self.centre, self.span, places, self.regimes, None if given else expected
        )

    @cached_property
    def _tame(self) -> Tame:
        """The series without what is plain to see."""
        values, columns = self.data.values, np.hstack([self.data.regressors, self.data.harmonics])
        filled = survey.interpolated(np.where(self._spikes, np.nan, values))
        rises = np.diff(columns, axis=0)  # Differences, so that trends don't matter.
        ridge = 1e-2 * np.eye(columns.shape[1])
        weights = np.linalg.solve(rises.T @ rises + ridge, rises.T @ np.diff(filled, axis=0))
        rest = filled - columns @ weights
        steps = survey.lone_steps(rest) * self.data.may_change[:, None]
        return Tame(weights, steps != 0, rest - steps.cumsum(axis=0))

    @cached_property
    def guess(self) -> Guess:
        """By least squares and principal components."""
        weights, jumps, rest = self._tame
        shared, loadings = survey.guess_shared(rest, len(self.shared_size))
        processes = np.hstack([rest - shared @ loadings, shared])
        local = np.square(np.diff(processes, axis=0)).mean(axis=0) / 2
        # The principal axes have taken their share of the own processes too.
        local[self.own] *= len(self.scale) / max(len(self.scale) - len(loadings), 1)
        loud = survey.loud_stretches(np.where(self.seen[:, self.own], rest, np.nan))
        return Guess(self._spikes, jumps, weights, shared, loadings, local + 1e-8, *loud)


def has_intervals(panel: Panel) -> bool:
    """Whether the pieces, if they are given, are intervals of the inputs."""
    if panel.partition is None:
        return True
    order = np.lexsort((panel.partition, panel.inputs.x[:, 0]))
    cuts = np.diff(panel.partition[order]) != 0
    distinct = np.diff(panel.inputs.x[order, 0]) > 0
    return cuts.sum() + 1 == len(np.unique(panel.partition)) and bool(distinct[cuts].all())


def choose_design(panel: Panel, shared: int | None, regimes: int | None) -> Design:
    """Make every choice that was left to the data."""
    if regimes and regimes > MAX_REGIMES:
        raise ValueError(f"regimes can be at most {MAX_REGIMES}, got {regimes}.")
    x = panel.inputs.x[:, 0]
    values = panel.values[np.argsort(x, kind="stable")]
    units = survey.measure(np.where(survey.find_spikes(values), np.nan, values))
    span = max(float(np.ptp(x)) / panel.axis.step, 2.0)
    # A run of equal values in coarse series is chance, not a quiet regime.
    regimes = regimes or (
        2 if panel.partition is None and not _mostly(survey.is_coarse(values), units.scale) else 1
    )
    empty = np.empty(0)
    draft = Design(panel, units.offset, units.scale, units.floor, empty, empty, span, regimes)
    rest = draft._tame.rest
    k = survey.count_shared(survey.whitened(rest)) if shared is None else shared
    processes, _ = survey.guess_shared(rest, k)
    whole = processes.var(axis=0).clip(1e-8)
    local = np.square(np.diff(processes, axis=0)).mean(axis=0).clip(1e-8) / 2
    parts = len(PARTS) if panel.axis.seasons else PARTS.index("drift")
    wholes = np.append(np.ones(len(units.local)), whole)
    centre = variance_centres(np.append(units.local, local), wholes, span, parts)
    return replace(draft, shared_size=np.sqrt(whole), centre=centre)
