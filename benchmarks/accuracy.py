"""Errors, coverage and convergence, with defaults.

python benchmarks/accuracy.py DATA_FOLDER [simulated] [rows] [images] [gaps] [changes]
"""

import json
import sys

import arviz as az
import numpy as np
import pandas as pd
import ruptures
from common import (
    QUIET,
    coverage,
    factors,
    hide,
    load,
    rmse,
    row,
    split_rows,
    timed,
)
from sklearn.covariance import ledoit_wolf_shrinkage
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

import pymc_geode as pmg

FOLDER = sys.argv[1]


def rhat(fit):
    return f"{max(r for r, _ in fit._convergence.values()):.3f}"


def ledoit_wolf(train, test, gappy):
    """Its error, with fills clipped to the training range, and its log density."""
    mean, shrinkage = train.mean(axis=0), ledoit_wolf_shrinkage(train)
    _, roots, axes = np.linalg.svd(train - mean, full_matrices=False)
    W, noise = (
        axes.T * roots * np.sqrt((1 - shrinkage) / len(train)),
        shrinkage * train.var(axis=0).mean(),
    )
    gram, errors, rows = W.T @ W + noise * np.eye(len(roots)), [], test - mean
    for y, gap in zip(rows, np.isnan(gappy)):
        fill = W[gap] @ np.linalg.solve(gram - W[gap].T @ W[gap], W[~gap].T @ y[~gap])
        errors.extend((mean[gap] + fill).clip(train.min(), train.max()) - (mean + y)[gap])
    quadratic = (
        ((rows**2).sum() - (rows @ W * np.linalg.solve(gram, (rows @ W).T).T).sum())
        / noise
        / len(rows)
    )
    logp = -0.5 * (
        quadratic + len(mean) * np.log(2 * np.pi * noise) + np.linalg.slogdet(gram / noise)[1]
    )
    return float(np.abs(errors).mean()), float(logp)


def score(fit, test, gappy):
    seconds, filled = timed(lambda: fit.impute(gappy, ci_prob=0.95))
    error = float(np.abs(filled["mean"].values - test)[np.isnan(gappy)].mean())
    return seconds, (error, float(fit.logpdf(test).mean()), coverage(filled, test, np.isnan(gappy)))


def simulated():
    row("columns", "true dimension", "found", "greatest R-hat", "least ESS, as a share of draws")
    for width, rank in ((10_000, 5), (100_000, 10)):
        fit = pmg.fit_geode(factors(500, width, rank), 2 * rank, **QUIET)
        posterior = fit.idata["posterior"]
        draws = [posterior["sigma2"].values, *np.moveaxis(posterior["u"].values, 2, 0)[:rank]]
        worst = f"{max(map(az.rhat, draws)):.3f}", float(min(map(az.ess, draws)) / draws[0].size)
        row(width, rank, fit.intrinsic_dim, *worst)
    truth = factors(500, 10_000)
    Y = hide(truth, 0.2)
    filled, gaps = pmg.fit_geode(Y, 10, **QUIET).impute(ci_prob=0.95), np.isnan(Y)
    error = f"{rmse(filled['mean'], truth, gaps):.4f}"
    row("20% gaps, unit noise", "RMSE", error, "coverage", coverage(filled, truth, gaps))
    row("axes' deviations", "rows", "columns", "right dimension, of 10 runs")
    for sd, n, width in (
        ([], 200, 2000),
        ([4, 4, 4], 200, 2000),
        ([250, 50, 10], 200, 2000),
        ([30, 20, 15], 50, 2000),
        ([5, 3, 1], 20_000, 30),
    ):
        right = 0
        for rng in map(np.random.default_rng, range(10)):
            Y = rng.standard_normal((n, width))
            Y[:, : len(sd)] += sd * rng.standard_normal((n, len(sd)))
            right += pmg.fit_geode(Y, **QUIET).intrinsic_dim == len(sd)
        row(sd, n, width, right)


def rows():
    """Coverage by fifths of the columns' spread, and by quarters of the rows' log density."""
    row("data", "noise", "least coverage", "greatest", "log density", "interval score")
    for name, n in {"nci60": 48, "golub": 28, "gasoline": 45, "frey_faces": 1000}.items():
        train, *test = split_rows(load(FOLDER, name, "X"), n)
        test, gappy = (part[:300] for part in test)
        for noise in ("adaptive", "isotropic"):
            fit, gaps = pmg.fit_geode(train, noise=noise, **QUIET), np.isnan(gappy)
            filled = fit.impute(gappy, ci_prob=0.95)
            fifth = pd.qcut(train.std(axis=0), 5, labels=False)
            quarter = pd.qcut(fit.logpdf(gappy).values / (~gaps).sum(axis=1), 4, labels=False)
            groups = [fifth == k for k in range(5)] + [quarter[:, None] == k for k in range(4)]
            covered = [coverage(filled, test, gaps & group) for group in groups]
            lower, upper = filled["lower"].values, filled["upper"].values
            missed = np.maximum(lower - test, 0) + np.maximum(test - upper, 0)
            width = (upper - lower + 40 * missed)[gaps].mean()
            row(name, noise, min(covered), max(covered), float(fit.logpdf(test).mean()), width)


def images():
    row(
        "data",
        "error",
        "log density",
        "coverage",
        "R-hat",
        "fit (s)",
        "impute (s)",
        "Ledoit-Wolf error",
        "density",
    )
    for name, n in {"frey_faces": 1000, "coil20": 1000, "usps": 2000}.items():
        train, *test = split_rows(load(FOLDER, name, "X"), n)
        test, gappy = (part[:300] for part in test)
        seconds, fit = timed(lambda train=train: pmg.fit_multiscale(train, **QUIET))
        imputing, scores = score(fit, test, gappy)
        row(name, *scores, rhat(fit), seconds, imputing, *ledoit_wolf(train, test, gappy))


def peers(Y):
    imputers = [KNNImputer(), *([IterativeImputer(random_state=0)] if Y.shape[1] < 200 else [])]
    return [imputer.fit_transform(Y) for imputer in imputers]


def gaps():
    row(
        "data, 20% hidden", "RMSE", "coverage", "R-hat", "seconds", "KNNImputer", "IterativeImputer"
    )
    for name in ("mice_protein", "nci60", "olivetti_faces"):
        X = load(FOLDER, name, "X")
        Y = hide(X, 0.2)
        hidden, (seconds, fit) = (
            np.isnan(Y) & ~np.isnan(X),
            timed(lambda Y=Y: pmg.fit_geode(Y, **QUIET)),
        )
        filled, others = fit.impute(ci_prob=0.95), [rmse(found, X, hidden) for found in peers(Y)]
        row(
            name,
            rmse(filled["mean"], X, hidden),
            coverage(filled, X, hidden),
            rhat(fit),
            seconds,
            *others,
        )


def f1(found, annotations, margin=5):
    """Precision against all annotators together, and mean recall. The start counts as a change."""

    def hits(truth):
        left = {0, *found}
        for point in sorted({0, *truth}):
            left -= set(
                sorted((f for f in left if abs(f - point) <= margin), key=lambda f: abs(f - point))[
                    :1
                ]
            )
        return len({0, *found}) - len(left)

    precision = hits(set().union(*annotations)) / len({0, *found})
    recall = np.mean([hits(truth) / len({0, *truth}) for truth in annotations])
    return float(2 * precision * recall / (precision + recall))


def changes():
    for name in ("dc_crime_monthly", "eeg_seizure_bandpower", "tcpd_run_log"):
        Y = load(FOLDER, name, "Y")
        seconds, fit = timed(lambda Y=Y: pmg.fit_gp(np.arange(len(Y)), Y, **QUIET))
        chance = fit.change_probability().values
        likely = {int(i): round(float(chance[i]), 2) for i in np.flatnonzero(chance > 0.5)}
        louder = np.flatnonzero(np.diff(fit.regime_probability().values.argmax(axis=1))) + 1
        row(name, seconds, f"R-hat {rhat(fit)}", f"changes {likely}", f"regime switches {louder}")
    annotations = json.loads(
        str(np.load(f"{FOLDER}/tcpd_run_log.npz")["annotations_json"])
    ).values()
    pelt = ruptures.Pelt("l2", jump=1).fit(Y / Y.std(axis=0)).predict(pen=2 * np.log(len(Y)))[:-1]
    row("run log F1", f1(list(likely), annotations), "PELT", f1(pelt, annotations))


if __name__ == "__main__":
    SUITES = {suite.__name__: suite for suite in (simulated, rows, images, gaps, changes)}
    for suite in sys.argv[2:] or SUITES:
        SUITES[suite]()
