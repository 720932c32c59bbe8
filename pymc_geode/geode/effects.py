"""The effects of covariates on every column, allowing for the hidden factors.

A covariate's least-squares effects are one contrast of the rows, and its error is like a new row
from the fitted density: some of each factor, and noise. Most columns have no effect of their own, so
they reveal how much of each factor the contrast holds. The idea is that of LEAPP and CATE (Sun,
Zhang and Owen 2012; Wang and others 2017).

Chance accounts for a known share of that. Any more is either an effect through the factors or
confounding, and no data can tell which.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from pymc_geode.density.statistics import squared_lengths

# The factors' variance in a contrast, over that from chance. It is 1 with prior probability a half.
IMBALANCES = np.geomspace(1, 1e5, 21)
LOG_PRIOR = np.log(np.append(0.5, np.full(20, 0.5 / 20)))
SWEEPS, FLOPS = (32, 400), 2e9  # The more columns, the fewer sweeps are needed, or affordable.


class Estimate(NamedTuple):
    """(D,) each."""

    mean: np.ndarray
    variance: np.ndarray


class FactorDraw(NamedTuple):
    """The factors' part of a contrast."""

    imbalance: float
    squares: float  # The sum of the drawn factors' squares.
    drawn: np.ndarray  # (D,)
    predicted: Estimate  # Each entry's, from the other entries.


def _draw_factors(
    rng: np.random.Generator, contrast: np.ndarray, loadings: np.ndarray, precision: np.ndarray
) -> FactorDraw:
    """The imbalance with the factors integrated out, and then the factors."""
    strengths, turn = np.linalg.eigh(loadings.T * precision @ loadings)
    loadings, strengths = loadings @ turn, strengths.clip(0)
    pull = (contrast * precision) @ loadings
    variances = 1 / (strengths + 1 / IMBALANCES[:, None])
    evidence = (variances * pull**2 + np.log(variances / IMBALANCES[:, None])).sum(axis=1) / 2
    level = np.argmax(LOG_PRIOR + evidence + rng.gumbel(size=len(evidence)))
    variance = variances[level]
    fitted, unsure = loadings @ (variance * pull), np.square(loadings) @ variance
    rest = np.maximum(1 - precision * unsure, 1e-12)
    factors = rng.normal(variance * pull, np.sqrt(variance))
    predicted = Estimate(contrast - (contrast - fitted) / rest, unsure / rest)
    return FactorDraw(IMBALANCES[level], factors @ factors, loadings @ factors, predicted)


def estimate_effects(
    contrast: np.ndarray, loadings: np.ndarray, noise: np.ndarray, rows: float, confounded: bool
) -> Estimate:
    """The effects in a contrast (D,) whose error has covariance ``loadings loadings' + diag(noise)``.

    A Gibbs sampler learns which columns have effects of their own and the variance of those, which
    decide how far each is trusted about the factors. No effect is shrunk, so that an interval holds
    whether its column is affected or not. The loadings were learned from so many ``rows``.
    """
    (width, d), rng = loadings.shape, np.random.default_rng(0)
    sweeps = int(np.clip(FLOPS / (width * (d + 16) ** 2), *SWEEPS))
    signal, moments = squared_lengths(loadings), np.zeros((2, width))
    rest, variance, blurred = contrast, noise + signal, noise
    share, spread = 0.5, np.square(contrast).mean()
    for sweep in range(-sweeps // 2, sweeps):
        wide = variance + spread
        odds = (rest**2 * (1 / variance - 1 / wide) + np.log(variance / wide)) / 2
        affected = rng.random(width) < expit(odds + logit(share))
        count, kept = affected.sum(), spread / wide[affected]
        effects = rng.normal(kept * rest[affected], np.sqrt(kept * variance[affected]))
        share = rng.beta(1 + count, 1 + width - count)
        spread = (noise.min() + effects @ effects) / rng.chisquare(1 + count)

        found = _draw_factors(rng, contrast, loadings, 1 / (blurred + affected * spread))
        chance = 1 / found.imbalance
        # Imbalance beyond chance magnifies the error in the loadings.
        rest, blurred = contrast - found.drawn, noise * (1 + found.squares * (1 - chance) / rows)
        variance, (mean, unsure) = blurred, found.predicted
        if confounded:
            error = Estimate(mean, unsure + blurred)
        else:
            error = Estimate(chance * mean, chance**2 * unsure + (1 - chance) * signal + noise)
        if sweep >= 0:
            moments += np.array([error.mean, error.mean**2 + error.variance]) / sweeps
    return Estimate(contrast - moments[0], moments[1] - moments[0] ** 2)
