"""fit_gp on one input dimension.

python benchmarks/panels.py [speed | targets DATA | real DATA | beijing DATA]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import (
    QUIET,
    SERIES,
    coverage,
    hide,
    hide_runs,
    load,
    panel,
    rmse,
    row,
    timed,
    with_memory,
)
from sklearn.impute import IterativeImputer, KNNImputer

import pymc_geode as pmg


def dynamic_factors(Y):
    from statsmodels.tsa.statespace.dynamic_factor_mq import DynamicFactorMQ

    fitted = DynamicFactorMQ(pd.DataFrame(Y), factors=4).fit(maxiter=50, disp=False)
    return fitted.predict(information_set="smoothed")


PEERS = {
    "interpolation": lambda Y: pd.DataFrame(Y).interpolate(limit_direction="both"),
    "KNNImputer": KNNImputer().fit_transform,
    "IterativeImputer": IterativeImputer(max_iter=3).fit_transform,
}


def speed():
    """Default draws on simulated panels with 5% gaps: small, usual, and ten times each way."""
    row("inputs × series", "fit, s", "MB", "impute", "12 ahead", "100 paths", "changes", "update")
    for n, width in (40, 5), (200, 20), (2000, 20), (200, 200):
        x, Y = panel(n + 1, width)
        x, Y, x_new, Y_new = x[:n], hide(Y[:n], 0.05), x[n:], Y[n:]
        seconds, fit, memory = with_memory(lambda x=x, Y=Y: pmg.fit_gp(x, Y, **QUIET))
        calls = (
            fit.impute,
            lambda fit=fit: fit.predict(steps=12),
            lambda fit=fit: fit.sample(100, steps=12),
            fit.changes,
            lambda fit=fit, x=x_new, Y=Y_new: fit.update(x, Y),
        )
        row(f"{n:,} × {width}", seconds, memory, *(timed(call)[0] for call in calls))


def targets(folder):
    """One default fit of a small panel, and of each real one with its hidden runs."""
    row("40 × 5", timed(lambda: pmg.fit_gp(*panel(40, 5), **QUIET))[0])
    for name in SERIES:
        Y = hide_runs(load(folder, name, "Y"))
        row(name, timed(lambda Y=Y: pmg.fit_gp(np.arange(len(Y)), Y, **QUIET))[0])


def real(folder):
    """Runs of a tenth are hidden in every third series. Errors are in standard deviations."""
    row("panel", "method", "seconds", "gap RMSE", "95% coverage", "concerns")
    for name in SERIES:
        Y = load(folder, name, "Y")
        Y = (Y - np.nanmean(Y, axis=0)) / np.nanstd(Y, axis=0)
        gappy = hide_runs(Y)
        hidden = np.isnan(gappy) & ~np.isnan(Y)
        seconds, fit = timed(lambda gappy=gappy: pmg.fit_gp(np.arange(len(gappy)), gappy, **QUIET))
        filled = fit.impute(ci_prob=0.95)
        scores = rmse(filled["mean"], Y, hidden), coverage(filled, Y, hidden), len(fit.concerns)
        row(name, "fit_gp", seconds, *scores)
        more = {"DynamicFactorMQ": dynamic_factors} if "unemployment" in name else {}
        for method, fill in (PEERS | more).items():
            seconds, filled = timed(lambda fill=fill, gappy=gappy: fill(gappy))
            row(name, method, seconds, rmse(filled, Y, hidden), "", "")


def beijing(folder):
    """A year of hourly PM2.5 at 36 stations, with its published mask."""
    stored = np.load(Path(folder) / "beijing_pm25.npz")
    Y, gappy, hidden = stored["Y"].astype(float), stored["Y_masked"].astype(float), stored["test"]
    row("method", "seconds", "MB", "mean absolute error", "95% coverage")
    seconds, fit, memory = with_memory(lambda: pmg.fit_gp(np.arange(len(Y)), gappy, **QUIET))
    filled = fit.impute(ci_prob=0.95)
    error = np.abs(filled["mean"].values - Y)[hidden].mean()
    row("fit_gp", seconds, memory, error, coverage(filled, Y, hidden))
    for method, fill in PEERS.items():
        seconds, filled, memory = with_memory(lambda fill=fill: fill(gappy))
        row(method, seconds, memory, np.abs(np.asarray(filled) - Y)[hidden].mean(), "")


if __name__ == "__main__":
    pmg.fit_gp(*panel(20, 2), draws=10, tune=10, **QUIET)  # Loads the kernels.
    part, *arguments = sys.argv[1:] or ["speed"]
    {"speed": speed, "targets": targets, "real": real, "beijing": beijing}[part](*arguments)
