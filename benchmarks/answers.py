"""Factors, outliers, denoising and saved files; `quick` stops at the usual size.

`sparse` fits a 20,000 x 20,000 sparse matrix instead, which takes minutes.
"""

import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import QUIET, best, factors, hide, row, timed
from scipy import sparse
from sklearn.decomposition import FactorAnalysis
from sklearn.ensemble import IsolationForest

import pymc_geode as pmg
from pymc_geode.sklearn import GeodeFactors

SHAPES = (100, 500), (5000, 50), (500, 10_000), (50_000, 50), (500, 100_000)


def answers(Y, path):
    """Seconds for each call, on its first use."""
    seconds, fit = timed(lambda: pmg.fit_geode(Y, **QUIET))
    gappy = hide(Y[:100] + 0.1, 0.5)
    calls = (
        lambda: fit.factors(rotate="varimax"),
        fit.outliers,
        lambda: fit.outliers(gappy),
        fit.denoise,
        lambda: fit.covariance(range(min(Y.shape[1], 1000))),
        lambda: fit.save(path),
        lambda: pmg.load(path),
        lambda: GeodeFactors(random_state=0).fit_transform(Y),
        lambda: FactorAnalysis(5, rotation="varimax").fit_transform(Y),
        lambda: IsolationForest(random_state=0).fit(Y).score_samples(Y),
    )
    return seconds, *(timed(call)[0] for call in calls), best(Y.copy, 0.1)


def methods(shapes):
    names = "fit_geode", "factors", "outliers", "outliers, 100 rows half hidden", "denoise"
    names += "covariance", "save", "load", "GeodeFactors", "FactorAnalysis", "IsolationForest"
    row("seconds", *names, "a copy")
    row(*["---"] * (len(names) + 2))
    with tempfile.TemporaryDirectory() as folder:
        answers(factors(50, 20), Path(folder) / "fit.nc")
        for n, width in shapes:
            row(f"{n:,} x {width:,}", *answers(factors(n, width), Path(folder) / "fit.nc"))


def sparse_counts(n=20_000, density=0.05):
    """Ones whose chances follow five factors."""
    rng = np.random.default_rng(0)
    loadings, blocks = rng.standard_normal((5, n), "f4"), []
    for _ in range(n // 200):
        chance = density * (1 + 0.2 * rng.standard_normal((200, 5), "f4") @ loadings)
        blocks.append(sparse.csr_array(rng.random((200, n), "f4") < chance))
    return sparse.vstack(blocks).astype(float)


def large_sparse():
    Y = sparse_counts()
    row("20,000 x 20,000, 5% stored", "seconds", "the process's peak so far, MB")
    row(*["---"] * 3)

    def step(name, work):
        seconds, result = timed(work)
        row(name, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
        return result

    fit = step("fit_geode", lambda: pmg.fit_geode(Y, **QUIET))
    step("outliers", fit.outliers)
    with tempfile.TemporaryDirectory() as folder:
        step("save", lambda: fit.save(f"{folder}/fit.nc"))
        step("load", lambda: pmg.load(f"{folder}/fit.nc"))


if __name__ == "__main__":
    if "sparse" in sys.argv:
        large_sparse()
    else:
        methods(SHAPES[:3] if "quick" in sys.argv else SHAPES)
