"""The line model's prior. Sizes are in each series' standard units, and time is in usual steps.

docs/panel-model.md gives the reasons. The fields are those of ``LinePrior`` in the kernels.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

# The parts of a process, in the kernels' order. The last two exist only with a season.
PARTS = ("noise", "short", "smooth", "level", "slope", "trend", "drift", "season")
SCALARS = ("short_time", "smooth_length", "regime_step", "change_rate", "outlier_rate")
JUMP, BEND = 1, 2  # The bits of an event.
# An outlier's extra variance, over its process's variance in one step. 0 is no outlier.
RUNGS = np.array([0, 1e1, 1e2, 1e4, 1e7, 1e11])
START_SD = 5.0  # Of a series' first level.
JUMP_SD = 1.5  # A lone step in the middle of a series is at most 2 of its deviations.
EXPECTED_CHANGES = 1.5
EXPECTED_IF_COARSE = 0.5  # Low counts are skewed, so a few high ones can pass for a step.
CERTAIN = 30.0  # The logit of the rate of changes that were given.


@dataclass(frozen=True, eq=False)
class Prior:
    """Processes are each series' own, then the shared ones. Pairs are for those two groups."""

    centre: np.ndarray  # (parts, processes): the prior mean of each log variance
    scalar_mean: np.ndarray  # (5,) of the SCALARS: three logarithms and two logits
    scalar_sd: np.ndarray
    shares: np.ndarray  # (3,) an event's chance of moving each process is one of these
    switch_rate: float  # Between regimes, at each input.
    regimes: int

    pooled_sd: ClassVar[float] = 3.0  # Of a group's log variances around their centres.
    amplitude_sd: ClassVar[np.ndarray] = np.array([1.5, 2.0])  # Of a process, around its group.
    part_sd: ClassVar[np.ndarray] = np.array([1.5, 2.0])  # Of a part, around its process.
    common_loading_sd: ClassVar[float] = 3.0  # Of a shared process's mean loading.
    coefficient_sd: ClassVar[float] = 2.0
    kind_chance: ClassVar[np.ndarray] = np.array([0, 0.5, 0.25, 0.25])  # A jump, a bend, or both.
    rung_chance: ClassVar[np.ndarray] = np.array([0, 0.7, 0.22, 0.06, 0.015, 0.005])
    wild_share: ClassVar[float] = 0.7  # Of a wild row's entries are outliers.
    least_regime_step: ClassVar[float] = float(np.log(2))


def variance_centres(local: np.ndarray, whole: np.ndarray, span: float, parts: int) -> np.ndarray:
    """(parts, processes), from each process's variance between neighbours and over all inputs."""
    centres = {
        "noise": local / 3,
        "short": local / 100,
        "smooth": local / 3000,
        "level": local / 3000,
        "slope": local / (100 * span**2),
        "trend": whole / span**2,
        "drift": local / 1000,
        "season": whole / 10,
    }
    return np.log([centres[part] for part in PARTS[:parts]])


def choose_prior(
    centre: np.ndarray, span: float, places: int, regimes: int, expected: float | None
) -> Prior:
    """For ``places`` inputs where a change may be, and so many expected. With None, each has one."""
    places, processes = max(places, 2), centre.shape[1]
    scalars = {
        "short_time": (np.log(3), 0.7),
        "smooth_length": (np.log(span) / 2, 1.0),
        "regime_step": (0.0, 0.7),
        "change_rate": (np.log(expected / places), 0.5) if expected else (CERTAIN, 0.01),
        "outlier_rate": (-5.0, 1.0),
    }
    mean, sd = np.transpose([scalars[name] for name in SCALARS]).copy()
    shares = np.array([1 / (processes + 1), 0.25, 0.8])
    # Series' variances waver together, so a wide panel would otherwise switch at every gust.
    switch_rate = 0.25 / places * np.exp(-min(processes - 1, 800) / 4)
    return Prior(centre, mean, sd, shares, switch_rate, regimes)
