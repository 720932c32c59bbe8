"""Leave-one-out cross-validation by Pareto-smoothed importance sampling, for many observations.

The method and its results are ArviZ's (Vehtari, Simpson, Gelman, Yao and Gabry 2024). ArviZ takes
the observations one at a time, and this takes thousands at once.
"""

import warnings

import numpy as np
import xarray as xr
from arviz_stats import ELPDDataLOO
from scipy.special import logsumexp, softmax

from pymc_geode.runtime import parallel_map
from pymc_geode.tables.blocks import spans

MIN_DRAWS = 25  # The tail is a fifth of them, and needs five.


def _fit_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The generalised Pareto's shape and scale for each sorted row (Zhang and Stephens 2009)."""
    n = excess.shape[1]
    size, quartile = 30 + int(n**0.5), excess[:, int(n / 4 + 0.5) - 1, None]
    grid = 1 / excess[:, -1:] + (1 - np.sqrt(size / (np.arange(size) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-grid[..., None] * excess[:, None]).mean(axis=2)
    rate = (grid * softmax(n * (np.log(-grid / shapes) - shapes - 1), axis=1)).sum(axis=1)
    shape = np.log1p(-rate[:, None] * excess).mean(axis=1)
    return (n * shape + 5) / (n + 10), -shape / rate  # A prior of ten draws at a shape of 1/2.


def _smooth(logp: np.ndarray, tail: int) -> tuple[np.ndarray, np.ndarray]:
    """Normalised log weights (observations, draws), and each row's Pareto shape."""
    ratios = logp.min(axis=1, keepdims=True) - logp
    top = np.argsort(ratios, axis=1)[:, -tail - 1 :]
    largest = np.exp(np.take_along_axis(ratios, top, axis=1))
    cutoff, levels = largest[:, :1], np.log1p(-(np.arange(tail) + 0.5) / tail)
    with np.errstate(all="ignore"):
        shape, scale = _fit_pareto(largest[:, 1:] - cutoff)
        fitted = cutoff + (scale / shape)[:, None] * np.expm1(-shape[:, None] * levels)
        smoothed = np.log(np.where(np.isfinite(fitted), fitted.clip(max=1), largest[:, 1:]))
    np.put_along_axis(ratios, top[:, 1:], smoothed, axis=1)
    return ratios - logsumexp(ratios, axis=1, keepdims=True), shape


def leave_one_out(logp: xr.DataArray, efficiency: float) -> ELPDDataLOO:
    """From log densities by chain, draw and observation. ``efficiency`` is ESS over draws."""
    count = logp.sizes["chain"] * logp.sizes["draw"]
    if count < MIN_DRAWS:
        raise ValueError(f"LOO needs at least {MIN_DRAWS} draws in all, got {count}.")
    tail = int(3 * np.sqrt(count / efficiency) if count * efficiency > 225 else count / 5)
    flat = logp.values.reshape(count, -1)
    weights, (shape, elpd, fitted) = np.empty(flat.shape), np.empty((3, flat.shape[1]))

    def work(span: slice) -> None:
        own = np.ascontiguousarray(flat[:, span].T)
        found, shape[span] = _smooth(own, tail)
        weights[:, span], elpd[span] = found.T, logsumexp(found + own, axis=1)
        fitted[span] = logsumexp(own, axis=1) - np.log(count)

    list(parallel_map(work, spans(flat.shape[1], 20_000 // tail + 1), "Smoothing weights"))
    good = min(1 - 1 / np.log10(count), 0.7)
    if doubtful := int((shape > good).sum()):
        warnings.warn(
            f"Estimated shape parameter of Pareto distribution is greater than {good:.2f} for "
            f"{doubtful:,} of {len(shape):,} observations, so LOO is unreliable for those.",
            stacklevel=4,
        )
    each = logp.isel(chain=0, draw=0, drop=True)
    return ELPDDataLOO(
        elpd=float(elpd.sum()),
        se=float(np.sqrt(len(elpd) * elpd.var(ddof=1))),
        p=float((fitted - elpd).sum()),
        n_samples=count,
        n_data_points=len(elpd),
        scale="log",
        warning=bool(doubtful),
        good_k=good,
        elpd_i=each.copy(data=elpd.reshape(each.shape)),
        pareto_k=each.copy(data=shape.reshape(each.shape)),
        approx_posterior=False,
        log_weights=logp.copy(data=weights.reshape(logp.shape)),
    )
