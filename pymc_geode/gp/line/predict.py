"""What one state of the line model says about gaps, new inputs and left-out entries.

Given a state, the processes are Gaussian and independent, so each answer is one smoothing pass.
Everything here is in standard units.
"""

from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import expit

from pymc_geode import kernels
from pymc_geode.gp.inputs import Inputs
from pymc_geode.gp.line.chain import State, volatility
from pymc_geode.gp.line.design import Design, Layout
from pymc_geode.gp.line.prior import PARTS, RUNGS, SCALARS

MOST_RECURRENCES = 100  # Between two inputs, however far apart.
ONE_STEP = [PARTS.index(part) for part in ("noise", "short", "smooth", "level")]


class Conditions(NamedTuple):
    """What makes the processes Gaussian, as in the kernels."""

    log_variance: np.ndarray
    log_time_scale: np.ndarray
    volatility: np.ndarray
    events: np.ndarray
    outliers: np.ndarray


class Smoothed(Protocol):
    """What ``line_smooth`` returns, as inputs by processes."""

    mean: np.ndarray
    variance: np.ndarray
    error: np.ndarray
    error_variance: np.ndarray


class Sampled(Protocol):
    """What ``line_draw`` returns, as inputs by processes."""

    signal: np.ndarray
    jump: np.ndarray
    bend: np.ndarray


class Moments(NamedTuple):
    """Series at new inputs: a mean, plus the loadings times shared errors, plus their own."""

    mean: np.ndarray  # (m, D)
    own: np.ndarray  # (m, D) variances
    shared: np.ndarray  # (m, K) variances
    shared_mean: np.ndarray  # (m, K)


class Grid:
    """The fitted inputs and some new ones, merged in rising order."""

    def __init__(self, design: Design, new: Inputs) -> None:
        fitted, times = design.times(design.inputs), design.times(new)
        merged = np.append(fitted, times)
        order = np.argsort(merged, kind="stable")
        self.old, self.new = np.split(np.argsort(order), [len(fitted)])
        waves = np.vstack([design.layout.waves, design.waves(new)])
        self.layout: Layout = design.layout_at(merged[order], waves[order])
        # The fitted input that ends each one's stretch, whose regime it has.
        self.following = np.searchsorted(fitted, merged[order]).clip(max=len(fitted) - 1)
        self.ahead = np.flatnonzero(merged[order] > fitted[-1])
        self.times, self.span = merged[order], np.ptp(fitted)
        self.learned = design.panel.partition is None
        self.regressors, self.harmonics = new.regressors, design.harmonics(new)

    def recurrences(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The rows ahead at which something happens that did so often among the fitted inputs."""
        rates = self.learned * count * self.layout.interval[self.ahead] / self.span
        return np.repeat(self.ahead, rng.poisson(rates.clip(max=MOST_RECURRENCES)))


class Given:
    """The model given one state."""

    def __init__(self, design: Design, state: State) -> None:
        self.design, self.state = design, state
        self.volatility = volatility(design, state.scalars, state.regime)
        variances = np.exp(state.log_variance)
        self.noise = variances[PARTS.index("noise")]
        self.usual = design.layout.floor + variances[ONE_STEP].sum(axis=0)
        marks = state.events, state.outliers
        self.conditions = Conditions(state.log_variance, state.scalars[:2], self.volatility, *marks)

    @property
    def outlier_chance(self) -> float:
        """Of any one entry, whether its row is wild or not."""
        rate = float(expit(self.state.scalars[SCALARS.index("outlier_rate")]))
        return rate * (1 - rate + self.design.prior.wild_share)

    def regression(self, regressors: np.ndarray, harmonics: np.ndarray) -> np.ndarray:
        """Every process's mean."""
        mean = harmonics @ self.state.season
        mean[:, self.design.own] += regressors @ self.state.coefficients
        return mean

    @cached_property
    def explained(self) -> np.ndarray:
        """(N, D): all of the series but their own processes."""
        data, state = self.design.data, self.state
        regression = self.regression(data.regressors, data.harmonics)
        return regression[:, self.design.own] + state.shared @ state.loadings

    @cached_property
    def residual(self) -> np.ndarray:
        """(N, D + K): the processes with their noise."""
        design, state = self.design, self.state
        shared = state.shared - design.data.harmonics @ state.season[:, design.shared]
        return np.hstack([design.data.values - self.explained, shared])

    def smoothed(self, series: np.ndarray) -> Smoothed:
        """``line_smooth`` of some series' own processes."""
        given = self.conditions
        parts = {
            name: getattr(given, name)[:, series] for name in ("log_variance", "events", "outliers")
        }
        layout = self.design.layout.only(series)
        return kernels.line.line_smooth(layout, given._replace(**parts), self.residual[:, series])

    def drawn(self, rng: np.random.Generator) -> Sampled:
        """``line_draw`` of all processes."""
        return kernels.line.line_draw(rng, self.design.layout, self.conditions, self.residual)

    def combined(self, processes: np.ndarray) -> np.ndarray:
        """The series that some values of all processes add up to."""
        return (
            processes[:, self.design.own] + processes[:, self.design.shared] @ self.state.loadings
        )

    def noise_variance(
        self, rng: np.random.Generator | None, scale: np.ndarray, processes: np.ndarray
    ) -> np.ndarray:
        """Of unseen values, at some volatilities. They are outliers as often as the data's were,
        but only of the first rung: gross errors are not forecast. Without a generator, this is the
        variance on average.
        """
        chance = self.outlier_chance * ~self.design.coarse[processes]
        outlying = chance if rng is None else rng.random(np.broadcast(scale, chance).shape) < chance
        excess = outlying * RUNGS[1] * self.usual[processes]
        return self.design.layout.floor[processes] + scale * self.noise[processes] + excess

    def _extended(self, grid: Grid, rng: np.random.Generator) -> tuple[Conditions, np.ndarray]:
        """The conditions and residuals on a grid. Ahead, regimes switch as often as they have."""
        state, shape = self.state, (len(grid.following), len(self.noise))
        events, outliers = np.zeros((2, *shape), np.int64)
        residual, regime = np.full(shape, np.nan), state.regime[grid.following]
        events[grid.old], outliers[grid.old] = state.events, state.outliers
        residual[grid.old] = self.residual
        used = np.unique(state.regime)
        for row in grid.recurrences(int(np.count_nonzero(np.diff(state.regime))), rng):
            regime[row:] = rng.choice(used[used != regime[row]])
        scale = volatility(self.design, state.scalars, state.regime, regime)
        given = self.conditions._replace(volatility=scale, events=events, outliers=outliers)
        return given, residual

    def _new_mean(self, grid: Grid, rng: np.random.Generator) -> np.ndarray:
        """Of every process at the new inputs. Events ahead are past ones again, with either sign,
        since the prior's sizes are only meant to be wide enough."""
        mean = self.regression(grid.regressors, grid.harmonics)
        past = np.flatnonzero(self.state.events.any(axis=1))
        if len(rows := grid.recurrences(len(past), rng)):
            sizes = self.drawn(rng)
            for row, like in zip(rows, rng.choice(past, len(rows))):
                since = grid.times[grid.new, None] - grid.times[row]
                effect = (since >= 0) * (sizes.jump[like] + since * sizes.bend[like])
                mean += rng.choice([-1, 1]) * effect
        return mean

    def _new_noise(
        self, grid: Grid, given: Conditions, rng: np.random.Generator | None
    ) -> np.ndarray:
        return self.noise_variance(
            rng, given.volatility[grid.new, None], np.arange(len(self.noise))
        )

    def moments(
        self, grid: Grid, noise: bool, rng: np.random.Generator, tails: bool = False
    ) -> Moments:
        """At the grid's new inputs. With ``tails``, outliers are drawn rather than averaged."""
        given, residual = self._extended(grid, rng)
        found = kernels.line.line_smooth(grid.layout, given, residual)
        mean = found.mean[grid.new] + self._new_mean(grid, rng)
        variance = found.variance[grid.new] + noise * self._new_noise(
            grid, given, rng if tails else None
        )
        own, shared = self.design.own, self.design.shared
        return Moments(self.combined(mean), variance[:, own], variance[:, shared], mean[:, shared])

    def path(self, grid: Grid, noise: bool, rng: np.random.Generator) -> np.ndarray:
        """(m, D): a joint draw at the grid's new inputs."""
        given, residual = self._extended(grid, rng)
        path = kernels.line.line_draw(rng, grid.layout, given, residual).signal[grid.new]
        if noise:
            path += rng.normal(0, np.sqrt(self._new_noise(grid, given, rng)))
        return self.combined(path + self._new_mean(grid, rng))

    def left_out(self, series: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each entry given the others and the shared processes, as a mixture over the rungs: its
        error (N, series), its variances (rungs, N, series), and their chances."""
        found = self.smoothed(series)
        step = np.broadcast_to(self.usual[series], found.error.shape)
        whole = found.error_variance - RUNGS[self.state.outliers[:, series]] * step
        variances = whole.clip(self.design.floor[series]) + RUNGS[:, None, None] * step
        chance = self.outlier_chance * self.design.data.may_stray[:, series]
        chances = chance * self.design.prior.rung_chance[:, None, None]
        chances[0] = 1 - chance
        return found.error, variances, chances


def condition_shared(
    moments: Moments, loadings: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """New rows' log densities, and the means of the shared processes given each row."""
    seen = ~np.isnan(values)
    error, weight = np.where(seen, values - moments.mean, 0), seen / moments.own
    sd = np.sqrt(moments.shared)
    scaled = sd[:, :, None] * loadings
    precision = np.eye(len(loadings)) + (scaled * weight[:, None]) @ scaled.mT
    shift = np.linalg.solve(precision, scaled @ (weight * error)[..., None])[..., 0]
    squares = (weight * (error - (sd * shift) @ loadings) ** 2).sum(axis=1) + (shift**2).sum(axis=1)
    logs = (seen * np.log(2 * np.pi * moments.own)).sum(axis=1) + np.linalg.slogdet(precision)[1]
    return -(squares + logs) / 2, moments.shared_mean + sd * shift
