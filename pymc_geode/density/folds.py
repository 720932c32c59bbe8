"""Which rows are held out together: copies, technical replicates and the caller's groups."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_geode.density.statistics import squared_lengths
from pymc_geode.tables.blocks import spans
from pymc_geode.tables.inputs import Table

MAX_COPIES = 10  # More equal rows than this are a common value, and not one row repeated.
MAX_REPLICATES = 16
PROBES = 64  # Rows that are searched first, to see whether any have replicates.


def joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Codes for the sets of rows that either of two labellings links."""
    first, second, n = pd.factorize(first)[0], pd.factorize(second)[0], len(first)
    links = sparse.coo_array((np.ones(n, bool), (first, n + second)), shape=(2 * n, 2 * n))
    return pd.factorize(connected_components(links, directed=False)[1][first])[0]


def usual_copies(units: np.ndarray) -> float:
    """How many rows share a typical row's unit."""
    sizes = np.bincount(pd.factorize(units)[0])
    return float(min(np.median(np.repeat(sizes, sizes)), MAX_COPIES))


def axis_price(units: np.ndarray) -> float:
    """The log prior odds against an axis: log N, times how often a row's evidence is repeated."""
    return float(np.log(len(units) + 1) * usual_copies(units))


def _close_sets(points: np.ndarray, rows: np.ndarray, void: float) -> np.ndarray:
    """For some rows, the nearest rows before the widest void if it is wide enough, then -1."""
    k, lengths = min(MAX_REPLICATES + 1, len(points) // 3 + 1), squared_lengths(points)
    squares = lengths - 2 * points[rows] @ points.T
    squares[np.arange(len(rows)), rows] = -np.inf
    nearest = np.argpartition(squares, k - 1, axis=1)[:, :k]
    squares = np.take_along_axis(squares, nearest, axis=1) + lengths[rows, None]
    order = np.argsort(squares, axis=1)
    squares = np.take_along_axis(squares, order, axis=1)[:, 1:]
    squares = np.maximum(squares, 1e-4 * squares[:, -1:] + 1e-30)
    ratios = squares[:, 1:] / squares[:, :-1]
    size = np.where(ratios.max(axis=1) > void, ratios.argmax(axis=1) + 2, 1)
    return np.where(np.arange(k) < size[:, None], np.take_along_axis(nearest, order, axis=1), -1)


def find_replicates(residuals: np.ndarray, dimension: int) -> np.ndarray:
    """A code per row, shared by rows that repeat each other's noise.

    Replicates are a few rows, each of which finds just the others before a void. By chance, in so
    many dimensions, one row in a thousand sees as wide a void.
    """
    n, void = len(residuals), max(2.0, 1000 ** (2 / max(dimension, 1)))
    points, every = residuals.astype(np.float32), np.arange(n)
    probes = np.random.default_rng(0).permutation(n)[:PROBES]
    if n < 6 or (_close_sets(points, probes, void)[:, 1] >= 0).sum() < 2:
        return every
    close = np.vstack([_close_sets(points, every[s], void) for s in spans(n, 2**22 // n + 1)])
    sets = np.unique(np.sort(close, axis=1), axis=0, return_inverse=True)[1]
    mutual = np.bincount(sets)[sets] == (close >= 0).sum(axis=1)
    return np.where(mutual, sets, n + every)


def assign_folds(table: Table, usable: np.ndarray, units: np.ndarray, few: bool) -> np.ndarray:
    """A fold per row, or -1 for a row with no data. ``units`` has a code for each usable row."""
    n, units = table.shape[0], pd.factorize(units)[0]
    n_units = units.max() + 1
    if n_units < 2:
        raise ValueError("Cross-fitting needs at least two groups of distinct rows, got one.")
    # Each fold costs an eigendecomposition, and more of them matter most when rows are few.
    n_folds = int(np.clip(2000 // n, 10, 16 if table.scan.gaps.nnz or few else 32))
    if min(table.shape) > 1000 or n > (600 if few else 5000):
        n_folds = 5
    folds = np.full(n, -1)
    folds[usable] = (np.random.default_rng(0).permutation(n_units) % min(n_folds, n_units))[units]
    return folds
