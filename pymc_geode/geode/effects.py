"""The effects of covariates on every column, allowing for the hidden factors.

A covariate's least-squares effects are one contrast of the rows, and its error is like a new row
from the fitted density: some of each factor, and noise. Most columns are taken to be unaffected, so
they reveal how much of each factor the contrast holds, by chance or by confounding, and that is
taken out. The idea is that of LEAPP and CATE (Sun, Zhang and Owen 2012; Wang and others 2017).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from pymc_geode.density.statistics import squared_lengths

# How many times their usual variance the factors may have in a contrast: 1 without confounding,
# which has prior probability a half.
CONFOUNDING = np.geomspace(1, 1e5, 21)
LOG_PRIOR = np.log(np.append(0.5, np.full(20, 0.5 / 20)))
SWEEPS, FLOPS = (32, 400), 2e9  # The more columns, the fewer sweeps are needed, or affordable.


class Estimate(NamedTuple):
    """(D,) each."""

    mean: np.ndarray
    variance: np.ndarray


def _draw_factors(
    rng: np.random.Generator, contrast: np.ndarray, loadings: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, float, Estimate]:
    """Draw the confounding and the factors' part of each entry, given each entry's ``precision``.

    Also returns by how much the factors' sum of squares exceeds what it would be unconfounded, and
    each entry less what the others predict of it, with that prediction's variance.
    """
    strengths, turn = np.linalg.eigh(loadings.T * precision @ loadings)
    loadings, strengths = loadings @ turn, strengths.clip(0)
    pull = (contrast * precision) @ loadings
    variances = 1 / (strengths + 1 / CONFOUNDING[:, None])
    evidence = (variances * pull**2 + np.log(variances / CONFOUNDING[:, None])).sum(axis=1) / 2
    level = np.argmax(LOG_PRIOR + evidence + rng.gumbel(size=len(evidence)))
    variance = variances[level]
    fitted, unsure = loadings @ (variance * pull), np.square(loadings) @ variance
    rest = np.maximum(1 - precision * unsure, 1e-12)
    factors = rng.normal(variance * pull, np.sqrt(variance))
    excess = factors @ factors * (1 - 1 / CONFOUNDING[level])
    return loadings @ factors, excess, Estimate((contrast - fitted) / rest, unsure / rest)


def plain_effects(contrast: np.ndarray, loadings: np.ndarray, noise: np.ndarray) -> Estimate:
    """The contrast itself, with all the variance that the factors give it."""
    return Estimate(contrast, noise + squared_lengths(loadings))


def adjusted_effects(
    contrast: np.ndarray, loadings: np.ndarray, noise: np.ndarray, rows: float
) -> Estimate:
    """The effects in a contrast (D,) whose error has covariance ``loadings loadings' + diag(noise)``.

    A Gibbs sampler learns which columns are affected and the variance of their effects, which decide
    how far each is trusted about the factors. A column's own effect is not shrunk, so that its
    interval holds whether it is affected or not. The loadings were learned from so many ``rows``, and
    confounding magnifies their error.
    """
    (width, d), rng = loadings.shape, np.random.default_rng(0)
    sweeps = int(np.clip(FLOPS / (width * (d + 16) ** 2), *SWEEPS))
    rest, variance = plain_effects(contrast, loadings, noise)
    share, spread, moments = 0.5, np.square(contrast).mean(), np.zeros((2, width))
    for sweep in range(-sweeps // 2, sweeps):
        wide = variance + spread
        odds = (rest**2 * (1 / variance - 1 / wide) + np.log(variance / wide)) / 2
        affected = rng.random(width) < expit(odds + logit(share))
        count, kept = affected.sum(), spread / wide[affected]
        effects = rng.normal(kept * rest[affected], np.sqrt(kept * variance[affected]))
        share = rng.beta(1 + count, 1 + width - count)
        spread = (noise.min() + effects @ effects) / rng.chisquare(1 + count)
        precision = 1 / ((variance if sweep > -sweeps // 2 else noise) + affected * spread)
        drawn, excess, found = _draw_factors(rng, contrast, loadings, precision)
        rest, variance = contrast - drawn, noise * (1 + excess / rows)
        if sweep >= 0:
            moved = found.mean - contrast
            moments += np.array([moved, moved**2 + found.variance + variance]) / sweeps
    return Estimate(contrast + moments[0], moments[1] - moments[0] ** 2)
