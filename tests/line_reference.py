"""The line model by dense algebra, written from docs/panel-model.md."""

import numpy as np

from pymc_geode.gp.inputs import read_panel
from pymc_geode.gp.line.design import choose_design
from pymc_geode.gp.long import Given


def design_of(x, Y, shared=None, regimes=None, period=None, regressors=None, partition=None):
    return choose_design(
        read_panel(Given(x, Y, partition, regressors, None), period), shared, regimes
    )


def _driven(times, volatility, covariance):
    """Of a Markov process whose shocks into each input are scaled by its volatility.

    ``covariance(u)`` is that of the values given the whole state at time u, or of all if u is None.
    """
    given = [covariance(None), *(covariance(u) for u in times)]
    return sum(h * (before - after) for h, before, after in zip(volatility, given, given[1:]))


def signal_covariance(layout, given, j):
    """Of process j without its noise."""
    t, h = layout.interval.cumsum(), given.volatility
    variance, (time, length) = np.exp(given.log_variance[:, j]), np.exp(given.log_time_scale)
    rate, apart, earlier = np.sqrt(3) / length, np.abs(t[:, None] - t), np.minimum.outer(t, t)

    def short(u):
        known = 0 if u is None else np.outer(*2 * [np.exp(-np.abs(t - u) / time)])
        return time / 2 * (np.exp(-apart / time) - known) * (u is None or earlier > u)

    def smooth(u):
        whole = (1 + rate * apart) * np.exp(-rate * apart)
        if u is not None:
            d = rate * np.abs(t - u)
            value, slope = (1 + d) * np.exp(-d), d * np.exp(-d)
            whole = (whole - np.outer(value, value) - np.outer(slope, slope)) * (earlier > u)
        return whole / rate**2

    def walk(u):
        return (earlier - (u or 0)).clip(0)

    def bending(u):
        return walk(u) ** 3 / 3 + apart * walk(u) ** 2 / 2

    parts = [_driven(t, h, part) for part in (short, smooth, walk, bending)] + [np.outer(t, t)]
    if layout.waves.size:
        parts.append(parts[2] * (layout.waves @ layout.waves.T))
    total = layout.start_sd[j] ** 2 + sum(v * part for v, part in zip(variance[1:], parts))
    for i, kind in enumerate(given.events[:, j]):
        after = np.arange(len(t)) >= i
        jump, bend = layout.jump_sd[j] * after, layout.bend_sd[j] * after * (t - t[i])
        total = total + (kind & 1) * np.outer(jump, jump) + (kind >> 1) * np.outer(bend, bend)
    return total


def noise_variance(layout, given, j):
    variance = np.exp(given.log_variance[:, j])
    excess = layout.rungs[given.outliers[:, j]] * (layout.floor[j] + variance[:4].sum())
    return layout.floor[j] + given.volatility * variance[0] + excess
