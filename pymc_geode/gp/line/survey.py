"""A quick look at the series, which sets their units and where the chains begin."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, ndimage

MAX_SHARED = 64
MAX_ROWS = 1000  # That the choice of shared processes looks at.
FOLDS = 4
COARSE = 0.025  # A series whose ties set a higher floor takes only a few values.
LEAST_FLOOR = 1e-8  # Without it, noiseless or identical series have no posterior.


class Units(NamedTuple):
    """For each series. Variances are in standard units."""

    offset: np.ndarray
    scale: np.ndarray  # 0 for a constant series
    local: np.ndarray  # Half the mean square between neighbouring values.
    floor: np.ndarray  # The least variance of the noise.


def _packed(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each series' values moved to the top, with its last one repeated; their rows; which are real."""
    gaps = np.isnan(values)
    counts, places = len(values) - gaps.sum(axis=0), np.arange(len(values))[:, None]
    rows = np.argsort(gaps, axis=0, kind="stable")
    source = np.take_along_axis(rows, np.minimum(places, counts - 1), axis=0)
    return np.take_along_axis(values, source, axis=0), rows, places < counts


def find_spikes(values: np.ndarray) -> np.ndarray:
    """Entries far from the median of the five values around them, in usual differences."""
    packed, rows, real = _packed(values)
    counts, spikes = real.sum(axis=0), np.zeros(values.shape, bool)
    steps = np.sort(np.where(real[1:], np.abs(np.diff(packed, axis=0)), np.inf), axis=0)
    usual = np.take_along_axis(steps, np.maximum(3 * (counts - 2) // 4, 0)[None], axis=0)
    moves = np.minimum((steps == 0).sum(axis=0) + counts - 1, 2 * len(steps) - 1) // 2
    usual = np.where(
        usual > 0, usual, np.take_along_axis(steps, moves[None], axis=0)
    )  # Mostly ties.
    # Mirrored about its last value, as the filter mirrors it about its first.
    places = np.abs(counts - 1 - np.abs(np.arange(len(values) + 2)[:, None] - (counts - 1)))
    mirrored = np.take_along_axis(packed, np.minimum(places, len(values) - 1), axis=0)
    median = ndimage.median_filter(mirrored, (5, 1), mode="mirror")[:-2]
    np.put_along_axis(spikes, rows, real & (usual > 0) & (np.abs(packed - median) > 4 * usual), 0)
    return spikes


def _tie_floor(values: np.ndarray) -> np.ndarray:
    """A value that a share p of a series takes stands for a range that holds that share, which is
    at least p sqrt(2 pi) deviations wide. This is the variance of rounding to such ranges."""
    floors = np.zeros(values.shape[1])
    for j, column in enumerate(values.T):
        counts = np.unique(column[~np.isnan(column)], return_counts=True)[1]
        floors[j] = np.pi / 6 * (counts * (counts - 1.0) ** 2).sum() / float(counts.sum()) ** 3
    return floors


def is_coarse(values: np.ndarray) -> np.ndarray:
    """Which series take only a few values."""
    return _tie_floor(values) > COARSE


def local_variance(values: np.ndarray) -> np.ndarray:
    """Half the mean square between each series' neighbouring values."""
    packed, _, real = _packed(values)
    return np.square(np.diff(packed, axis=0)).sum(axis=0) / (
        2 * np.maximum(real.sum(axis=0) - 1, 1)
    )


def measure(tame: np.ndarray) -> Units:
    """From the series without their spikes. One that is seen once or twice, and so can't show that
    it is constant, borrows the others' scale."""
    offset, varies = np.nanmedian(tame, axis=0), np.nanmax(tame, axis=0) > np.nanmin(tame, axis=0)
    if not varies.any():
        raise ValueError("Every series is constant, so there is nothing to model.")
    scale, rare = np.nanstd(tame - offset, axis=0) * varies, (~np.isnan(tame)).sum(axis=0) < 3
    scale[rare & ~varies] = np.median(scale[varies])
    local = local_variance((tame - offset) / np.where(varies, scale, 1))
    local = np.where(varies, local, np.median(local[varies]))
    return Units(offset, scale, local, _tie_floor(tame) * varies * local.clip(max=1) + LEAST_FLOOR)


def interpolated(values: np.ndarray) -> np.ndarray:
    """A copy with each gap filled from its own series, or with 0 if that has no values."""
    filled, places = np.nan_to_num(values), np.arange(len(values))
    for j in np.flatnonzero(np.isnan(values).any(axis=0) & ~np.isnan(values).all(axis=0)):
        gaps = np.isnan(values[:, j])
        filled[gaps, j] = np.interp(places[gaps], places[~gaps], values[~gaps, j])
    return filled


def loud_stretches(values: np.ndarray) -> tuple[np.ndarray, float]:
    """The rows whose steps are larger, by the split of their running median that best separates
    two groups (Otsu 1979), and the log ratio of variances. None, if that is under 2.5.

    A chain leaves a needless regime easily, but may never find one that outliers have explained.
    """
    squares = np.square(np.diff(values, axis=0, prepend=np.nan))
    seen = ~np.isnan(squares)
    squares = np.nan_to_num(squares)
    squares /= (squares.sum(axis=0) / seen.sum(axis=0).clip(1)).clip(1e-300)
    rows = np.where(seen.any(axis=1), squares.sum(axis=1) / seen.sum(axis=1).clip(1), np.nan)
    window = max(11, 40 // values.shape[1], len(values) // 40) | 1
    level = ndimage.median_filter(interpolated(np.log(rows + 0.01)[:, None])[:, 0], window)
    ranked, below = np.sort(level), np.arange(1, len(level))
    low = ranked.cumsum()[:-1] / below
    gap = (ranked.sum() - low * below) / below[::-1] - low
    best = np.argmax(gap**2 * below * below[::-1])
    return (level > ranked[best]) & (gap[best] > np.log(2.5)), float(gap[best])


def lone_steps(filled: np.ndarray) -> np.ndarray:
    """The sizes of clear steps that only a few series take, and otherwise 0. A step is the median of
    five values less that of the five before, and is clear if it is far outside its series' others.

    Left in the data, a step would start as a shared process, and blur into every series.
    """
    median = ndimage.median_filter(filled, (5, 1), mode="mirror")
    sizes = np.zeros(filled.shape)
    if len(filled) < 20:
        return sizes
    sizes[5:-4] = median[7:-2] - median[2:-7]
    sizes[5:-4] -= np.median(sizes[5:-4], axis=0)
    spread = 1.48 * np.median(np.abs(sizes[5:-4]), axis=0)
    clear = (np.abs(sizes) > 3.5 * spread) & (spread > 0)
    # Medians can't tell neighbouring inputs apart, so the largest difference places the step.
    sharp = clear * np.sign(sizes) * np.diff(filled, axis=0, prepend=filled[:1])
    clear = (sharp > np.abs(sizes) / 2) & (sharp == ndimage.maximum_filter(sharp, (11, 1)))
    return sizes * (clear & (clear.sum(axis=1, keepdims=True) <= max(3, filled.shape[1] // 3)))


def whitened(filled: np.ndarray) -> np.ndarray:
    """What the usual first-order autoregression leaves of each series."""
    centred = filled - filled.mean(axis=0)
    squares = np.square(centred).sum(axis=0)
    lagged = (centred[1:] * centred[:-1]).sum(axis=0)[squares > 0] / squares[squares > 0]
    return centred[1:] - (np.clip(np.median(lagged), 0, 1) if len(lagged) else 0) * centred[:-1]


def _principal(rows: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest variances of some rows, and their axes as columns."""
    wide = rows.shape[1] > len(rows)
    gram = rows @ rows.T if wide else rows.T @ rows
    squares, vectors = (part[..., ::-1][..., :most] for part in linalg.eigh(gram, driver="evd"))
    squares = squares.clip(1e-12 * len(rows))
    return squares / len(rows), rows.T @ vectors / np.sqrt(squares) if wide else vectors


def _standard_rows(white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = white[:: -(-len(white) // MAX_ROWS)]
    sd = np.sqrt(np.square(white).mean(axis=0))
    sd = np.where(sd > 1e-9, sd, 1)
    return rows / sd, sd


def count_shared(white: np.ndarray) -> int:
    """As many principal components as best predict held-out rows, by the likelihood of
    probabilistic PCA (Tipping and Bishop 1999). Several series always share at least one."""
    rows, _ = _standard_rows(white)
    width = int(rows.any(axis=0).sum())
    most = min(MAX_SHARED, width - 1, (width + 1) // 2, len(rows) // 3)
    if most <= 1:
        return max(most, 0)
    loss, others = np.zeros(most), width - np.arange(1, most + 1)
    for fold in range(FOLDS):
        test, train = rows[fold::FOLDS], np.delete(rows, np.s_[fold::FOLDS], axis=0)
        variances, axes = _principal(train, most)
        along = np.square(test @ axes).mean(axis=0)
        rest = ((np.square(train).sum() / len(train) - variances.cumsum()) / others).clip(1e-12)
        loss += (np.log(variances) + along / variances).cumsum() + others * np.log(rest)
        loss += (np.square(test).sum() / len(test) - along.cumsum()) / rest
    return int(loss.argmin()) + 1


def guess_shared(filled: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The shared processes (N, k) and loadings (k, D) of the whitened series' principal axes. The
    loadings have a mean square of 1."""
    rows, sd = _standard_rows(whitened(filled))
    variances, axes = _principal(rows, k)
    rest = (np.square(rows).sum() / len(rows) - variances.sum()) / max(len(axes) - k, 1)
    signal = (1 - rest / variances).clip(0.1, 1)
    loadings = axes.T * sd
    size = np.sqrt(np.square(loadings).mean(axis=1)).clip(1e-9)
    shared = (filled - filled.mean(axis=0)) / sd @ axes * signal * size
    return shared, loadings / size[:, None]
