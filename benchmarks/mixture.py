"""The mixture's speed through each interface, beside scikit-learn's GaussianMixture chosen by BIC.

    python benchmarks/mixture.py [small] [usual] [large]

The peer fits every count of components from 1 to 32. At the large size it stops once it has run
for half a minute, and the table says how far it got.
"""

import sys
import time

import numpy as np
import pymc as pm
from common import QUIET, curved, hide, row, timed
from sklearn.mixture import GaussianMixture

import pymc_geode as pmg

SIZES = {"small": (300, 10), "usual": (3000, 80), "large": (30_000, 150)}
NEW_ROWS, PEER_SECONDS = 1000, 30


def by_bic(Y):
    """The best mixture, and the most components that there was time to try."""
    began, fits = time.perf_counter(), []
    while len(fits) < 32 and time.perf_counter() - began < PEER_SECONDS:
        fits.append(GaussianMixture(len(fits) + 1, random_state=0).fit(Y))
    return min(fits, key=lambda fit: fit.bic(Y)), len(fits)


def measure(n, width):
    Y, new = np.split(curved(n + NEW_ROWS, width), [n])
    name, gappy = f"{n:,} x {width}", hide(new, 0.2)
    seconds, fit = timed(lambda: pmg.fit_multiscale(Y, **QUIET))
    density = f"log density {float(fit.logpdf(new).mean()):.2f}"
    row(f"{name} fit_multiscale", seconds, f"{density}; {fit.tree}; {fit._facts()['Sampling']}")
    seconds, (peer, tried) = timed(lambda: by_bic(Y))
    found = f"log density {peer.score(new):.2f}; {peer.n_components} of 1 to {tried} components"
    row(f"{name} GaussianMixture by BIC", seconds, found)
    short = {"draws": 100, "tune": 0, "chains": 1, "model": fit.model, **QUIET}
    for label, work in {
        "logpdf of 1,000 rows": lambda: fit.logpdf(new),
        "GaussianMixture.score_samples of them": lambda: peer.score_samples(new),
        "clusters of them": lambda: fit.clusters(new),
        "impute of them, a fifth hidden": lambda: fit.impute(gappy),
        "pmg.sample, 100 draws": lambda: pmg.sample(**short),
        "pm.sample, 100 draws": lambda: pm.sample(compute_convergence_checks=False, **short),
    }.items():
        row(f"{name} {label}", timed(work)[0], "")


if __name__ == "__main__":
    pmg.fit_multiscale(curved(100, 5), draws=10, **QUIET)  # Compiles the kernels.
    row("work", "seconds", "result")
    for size in sys.argv[1:] or SIZES:
        measure(*SIZES[size])
