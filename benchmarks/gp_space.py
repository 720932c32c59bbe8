"""The GP on several input dimensions, beside one scikit-learn GP per output.

Usage: python benchmarks/gp_space.py [FOLDER], where the folder holds jura.npz. With --large, 5,000
sites alone.
"""

import sys

import numpy as np
from common import QUIET, coverage, load, rmse, row, timed
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import pymc_geode as pmg

PEER_SITES = 500  # The peer is cubic in them.


def fields(n, width=5):
    """Two waves mixed into the outputs, with noise, and 400 further sites to test on."""
    rng = np.random.default_rng(0)
    x = rng.random((n + 400, 2))
    waves = np.c_[np.sin(9 * x[:, 0]) * np.cos(7 * x[:, 1]), np.sin(x @ [20, 5])]
    return (
        x,
        waves @ rng.normal(size=(2, width)) + rng.normal(0, 0.3, (n + 400, width)),
        np.arange(n + 400) < n,
    )


def peer(x, Y, train):
    unit = x / x.std(axis=0)
    kernel = kernels.ConstantKernel() * kernels.Matern(
        np.ones(x.shape[1]), nu=1.5
    ) + kernels.WhiteKernel(0.1)
    each = [
        GaussianProcessRegressor(kernel, normalize_y=True).fit(unit[train], y[train]) for y in Y.T
    ]
    return np.transpose([gp.predict(unit[~train]) for gp in each])


def compare(name, x, Y, train):
    seconds, fit = timed(lambda: pmg.fit_gp(x[train], Y[train], **QUIET))
    predicting, found = timed(lambda: fit.predict(x[~train], ci_prob=0.95))
    theirs = ["", ""]
    if train.sum() <= PEER_SITES:
        theirs = timed(lambda: rmse(peer(x, Y, train), Y[~train], unit=Y.std(axis=0)))
    error, size = (
        rmse(found["mean"], Y[~train], unit=Y.std(axis=0)),
        f"{train.sum():,} x {Y.shape[1]}",
    )
    row(
        name,
        size,
        seconds,
        predicting,
        error,
        coverage(found, Y[~train], ...),
        len(fit.concerns),
        *theirs,
    )
    return fit


if __name__ == "__main__":
    row(
        "data",
        "size",
        "fit, s",
        "predict, s",
        "RMSE",
        "coverage",
        "concerns",
        "peer, s",
        "its RMSE",
    )
    pmg.fit_gp(*fields(10)[:2], draws=10, tune=10, **QUIET)  # Compiles.
    if "--large" in sys.argv:
        compare("waves", *fields(5000))
        sys.exit()
    compare("waves", *fields(50))
    x, Y, train = fields(500)
    fit = compare("waves", x, Y, train)
    for folder in sys.argv[1:]:
        *jura, is_train = (load(folder, "jura", key) for key in ("coords_km", "Y", "is_train"))
        compare("Jura", *jura, is_train > 0)
    print()
    row("500 x 5, seconds", "1,000 paths", "logpdf", "update", "loo")
    new, values = x[~train][:50], Y[~train][:50]
    calls = (
        lambda: fit.sample(1000, new),
        lambda: fit.logpdf(new, values),
        lambda: fit.update(new, values),
        fit.loo,
    )
    row("", *(timed(call)[0] for call in calls))
