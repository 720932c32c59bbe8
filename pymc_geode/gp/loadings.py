"""Loadings for the shared processes: GEODE's axes over the outputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_geode.density.basis import cross_fit_table
from pymc_geode.density.statistics import ALL_ROWS, ROUNDING, project
from pymc_geode.gp.locations import rising
from pymc_geode.tables.inputs import whole_number

MAX_LOADINGS = 64
BLOCKS = 10  # Neighbouring inputs resemble each other, so folds are runs of them.
MAX_OPTIMISM = 2.0
MIN_RELIABILITY = 0.5
WORTH_ESTIMATING = 1.15  # Equal loadings stay unless they leave this much more held-out variance.
REWEIGHTING = 0.7  # How far outputs are moved towards equal errors; all the way overfits.
MAX_REWEIGHTING = 3.0


@dataclass(frozen=True)
class Loadings:
    """Axes for outputs that have been divided by ``relative_scale``."""

    axes: np.ndarray  # (D, R), orthonormal
    relative_scale: np.ndarray  # (D,)
    centre: np.ndarray  # (D,) their mean with the gaps filled, which long gaps would bias
    optimism: float  # The variance that they leave in held-out inputs, over that in fitted ones.


def _leading_axes(
    values: np.ndarray, groups: Any, wanted: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """The mean, any axes, the share of their variance that is shared, and their optimism."""
    fitter = cross_fit_table(values, None, True, groups)
    most = wanted or fitter.supported_dimension(min(MAX_LOADINGS, max(1, values.shape[1] // 2)))
    squares, length = fitter.held_out_squares(max(most, 1))
    route, floor = fitter.shared, 1e3 * ROUNDING * length
    fitted = route.eigen[ALL_ROWS][0]
    total = route.scores({ALL_ROWS: np.flatnonzero(fitter.folds >= 0)})[ALL_ROWS][0].sum()
    left = np.maximum(length - np.cumsum(squares), 0) + floor
    optimism = np.maximum(left / (np.maximum(total - np.cumsum(fitted), 0) + floor), 1)
    sound = optimism <= MAX_OPTIMISM
    if values.shape[1] > len(values):  # Here an axis can be mostly the noise that it was fitted to.
        sound &= squares >= MIN_RELIABILITY * fitted
    count = wanted or min(most, max(1, int(sound.sum())))
    ones = np.full((values.shape[1], 1), values.shape[1] ** -0.5)
    rows = project(fitter.table, fitter.table.scan.mean, ones)
    along_ones = np.square(rows.scores[:, 0] * len(ones) / np.maximum(rows.entries, 1)).sum()
    if not wanted and count and length - along_ones < WORTH_ESTIMATING * left[count - 1]:
        count = 0
    shift, axes = route.subspaces({ALL_ROWS: np.arange(values.shape[1])}, count)[ALL_ROWS]
    noise = left[count - 1] / max(values.shape[1] - count, 1)
    shared = 1 - noise / np.maximum(squares[:count], 1.001 * noise)
    return shift + fitter.table.scan.mean, axes, shared, float(optimism[count - 1])


def choose_loadings(x: np.ndarray, values: np.ndarray, filled: np.ndarray, wanted: Any) -> Loadings:
    """As many axes as improve the density of held-out runs of inputs, unless they overfit.

    The model gives all outputs one local variance, so outputs are first rescaled towards equal
    errors in predicting each from the others.
    """
    n, width = values.shape
    equal = Loadings(np.full((width, 1), width**-0.5), np.ones(width), np.zeros(width), 1.0)
    if isinstance(wanted, str) and wanted != "equal":
        raise ValueError(f"loadings must be None, 'equal' or a number, got {wanted!r}.")
    if wanted not in (None, "equal") and whole_number(wanted, "loadings") > max(
        1, min(n - 1, width)
    ):
        raise ValueError(f"{n} inputs by {width} outputs cannot hold {wanted} loadings.")
    if wanted == "equal" or width == 1 or n < 4:
        return equal
    # Outputs that are seldom seen together can only be compared through their neighbours.
    source = filled if np.isnan(values).mean() > 0.3 else values
    distinct = n >= 2 * BLOCKS and len(np.unique(filled, axis=0)) == n
    groups = np.argsort(rising(x)) * BLOCKS // n if distinct else None
    centre, axes, shared, optimism = _leading_axes(source, groups, wanted)
    if not len(shared):
        return equal
    scale = np.ones(width)
    if width > 3:
        errors = (filled - centre - (filled - centre) @ axes * shared @ axes.T) / (
            1 - axes**2 @ shared
        )
        errors = np.nanmedian(np.abs(np.where(np.isnan(values), np.nan, errors)), axis=0) + 1e-6
        spread = np.log(errors / np.median(errors))
        signal = max(0, 1 - 1.4 / n / (spread.var() + 1e-12))  # Beyond the medians' own error.
        scale = np.exp(REWEIGHTING * signal * spread).clip(1 / MAX_REWEIGHTING, MAX_REWEIGHTING)
        centre, axes, _, optimism = _leading_axes(source / scale, groups, wanted or len(shared))
    axes = np.linalg.qr(axes)[0]
    return Loadings(axes * np.where(axes.sum(axis=0) < 0, -1, 1), scale, centre, optimism)
