"""Chooses the maps for a table's columns, at a cost that follows what the table needs."""

from dataclasses import replace
from functools import partial

import numpy as np

from pymc_geode.columns.curves import Curves, clearly, earned_curves, held_out
from pymc_geode.columns.intervals import Box, centres, spreads
from pymc_geode.columns.kinds import (
    MAX_LEVELS,
    Kind,
    Kinds,
    Support,
    declare,
    declared_kinds,
    read_column,
    read_table,
    without_strays,
)
from pymc_geode.columns.maps import Maps
from pymc_geode.columns.steps import Steps, likeness_order
from pymc_geode.tables.alignment import listed
from pymc_geode.tables.blocks import Result, long_axis, over_blocks
from pymc_geode.tables.inputs import Table

# Within these limits columns are read one by one, and levels and bounds are intervals. A row then
# costs the cube of its number of intervals. Past them every value stands for itself.
MAX_WIDTH, MAX_INTERVAL_COLUMNS, MAX_ENTRIES = 128, 48, 4_000_000
MAX_CATEGORIES = 200
PILOT_ROWS = 1000
OFFSETS = (1.0, 0.1, 0.003)  # The c in log(y + c * mean) that a wide table tries.
DEPTH = 0.05  # A curve goes on below a detection limit, down to this share of it.


def spaced(total: int, most: int) -> np.ndarray:
    """At most so many rising positions, the same each time."""
    if total <= most:
        return np.arange(total)
    return np.sort(np.random.default_rng(0).choice(total, most, replace=False))


def _take(axis: int, others: np.ndarray, raw: np.ndarray, wanted: np.ndarray) -> Result:
    return [], [(raw.T if axis else raw)[np.ix_(wanted, others)].astype(float)]


def pilot(table: Table, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The values at some rising positions."""
    if isinstance(table.values, np.ndarray):
        return table.values[np.ix_(rows, columns)].astype(float)
    axis = long_axis(table.values)
    wanted = np.zeros(table.shape[axis], bool)
    wanted[(rows, columns)[axis]] = True
    work = partial(_take, axis, (columns, rows)[axis])
    _, [found] = over_blocks(table.values, work, wanted, label="Sampling")
    return found.T if axis else found


def censored(box: Box, limits: np.ndarray | None) -> Box:
    """A box whose gaps lie below their columns' limits, which are NaN where there are none."""
    if limits is None:
        return box
    return Box(box.lower, np.where(box.gaps & ~np.isnan(limits), limits, box.upper))


def _apply_declared(support: Support, table: Table, kinds: Kinds) -> np.ndarray:
    """Let types, and then the caller, overrule the values. Returns who may still have a curve."""
    for column, categories in table.categories.items():
        n_levels = len(categories.categories)
        kind = (
            Kind.BINARY if n_levels == 2 else Kind.ORDINAL if categories.ordered else Kind.CATEGORY
        )
        support.put(column, kind, 0, n_levels - 1)
        support.whole[column] = True
    free = np.ones(table.shape[1], bool)
    for at, declared in declared_kinds(table, kinds):
        if declared == "real":
            free[at] = False
        at = at[~np.isin(at, list(table.categories))] if declared == "real" else at
        declare(support, table, at, declared)
    return free & (support.kind < Kind.ORDINAL) & (table.scan.spread > 0)


def _margins(support: Support, limits: np.ndarray | None) -> np.ndarray:
    return support.whole / 2 if limits is None else np.fmax(support.whole / 2, (1 - DEPTH) * limits)


def _skewed(values: np.ndarray) -> np.ndarray:
    """Which columns' skewness is twice its standard error."""
    centred, count = (
        np.nan_to_num((values - centres(values)) / spreads(values)),
        (~np.isnan(values)).sum(axis=0),
    )
    return np.square((centred * centred * centred).sum(axis=0)) > 4 * 6 * count


def _steps(table: Table, support: Support, values: np.ndarray, column: int) -> Steps | None:
    own = values[~np.isnan(values[:, column]), column]
    kind, levels = support.kind[column], np.unique(own)
    if column in table.categories:
        levels = np.arange(len(table.categories[column].categories), dtype=float)
    if len(levels) < 2:
        return None
    if kind == Kind.COUNT:
        return Steps.of_count(column, own)
    if len(levels) > (2 if kind == Kind.BINARY else MAX_CATEGORIES):
        raise ValueError(
            f"Column {listed(table.columns[[column]])} has {len(levels):,} levels, too many for "
            f"the kind {Kind(kind).name.lower()!r}. Merge some, or drop it."
        )
    if kind == Kind.CATEGORY and table.shape[1] > 1:
        levels = likeness_order(values[:, column], np.delete(values, column, axis=1), len(levels))
    return Steps.of_levels(column, own, levels)


def _nearest(steps: Steps) -> Steps:
    """The same levels, each standing for the values that are nearest to it."""
    levels = np.sort(steps.levels)
    return Steps(steps.column, levels, np.hstack([-np.inf, (levels[1:] + levels[:-1]) / 2, np.inf]))


def _narrow_maps(
    table: Table, kinds: Kinds, limits: np.ndarray | None, own_units: bool, bend: bool
) -> tuple[Maps, np.ndarray]:
    (n, width), scan = table.shape, table.scan
    values, rows = np.asarray(table.values, float), spaced(n, PILOT_ROWS)
    ordered = np.sort(values[rows], axis=0)
    # Only a column with ties, or with whole values, needs more than a sample and its ends.
    tied = (ordered[1:] == ordered[:-1]).any(axis=0) | (scan.least == np.round(scan.least))
    support, ends = Support.real(width), np.empty((2, width))
    for j in range(width):
        own = np.sort(values[:, j]) if tied[j] and n > len(rows) else ordered[:, j]
        own = own[~np.isnan(own)]
        if len(own) < scan.count[j]:
            own = np.hstack([scan.least[j], own, scan.greatest[j]])
        own = without_strays(own)
        read_column(support, j, own, signed=scan.least.min() < 0)
        ends[:, j] = own[0], own[-1]
    limited = np.zeros(width, bool) if limits is None else ~np.isnan(limits)
    for j in np.flatnonzero(limited).tolist():  # Its least value seen is not its least.
        support.put(j, Kind.POSITIVE if ends[0, j] > 0 else Kind.REAL, knee=ends[0, j] / 2)
    support.floor[limited & (support.kind > 0)] = 0
    eligible = _apply_declared(support, table, kinds)
    usual = ends + 3 * np.ptp(ends, axis=0) * [[-1], [1]]
    if ((scan.least < usual[0]) | (scan.greatest > usual[1])).any():
        values = np.where((values < usual[0]) | (values > usual[1]), np.nan, values)

    listable = np.flatnonzero((support.kind >= Kind.COUNT) & ~limited)
    steps = [found for j in listable if (found := _steps(table, support, values, int(j)))]
    heaped = np.stack([ends[0] == support.floor, ends[1] == support.ceiling])
    heaped &= ((support.kind == Kind.BOUNDED) | support.whole) & (support.floor < support.ceiling)
    eligible[[own.column for own in steps]] = False
    heaped[:, [own.column for own in steps]] = False
    maps = Maps(support, heaped=heaped)
    if own_units or len(steps) + heaped.any(axis=0).sum() > MAX_INTERVAL_COLUMNS:
        uneven = [own for own in steps if (np.abs(np.diff(np.sort(own.levels))) != 1).any()]
        uneven += [own for own in steps if support.kind[own.column] == Kind.CATEGORY]
        maps, steps = Maps(support), list(map(_nearest, dict.fromkeys(uneven)))
        eligible &= ~heaped.any(axis=0) & (not own_units)
    sample, curves = values[rows], None
    if bend and (eligible := eligible & (_skewed(sample) | limited)).any():
        curves = earned_curves(
            censored(maps.box(sample), limits), _margins(support, limits), eligible
        )
    return replace(maps, curves=curves, steps=steps), usual


def _shared_logarithm(
    table: Table, eligible: np.ndarray, whole: np.ndarray, limits: np.ndarray | None
) -> Curves | None:
    """One kind of logarithm for all the positive columns of a wide table, if a sample earns it."""
    scan, at = table.scan, np.flatnonzero(eligible)
    probed = at[spaced(len(at), 256)]
    if len(at) < table.shape[1] / 2 or table.shape[0] < 12:
        return None
    if np.median((scan.mean - scan.least)[probed] / scan.spread[probed]) > 0.38:
        return None  # Means near the middle of their ranges: there is no skew to speak of.
    rows = spaced(table.shape[0], PILOT_ROWS // 4)
    values = pilot(table, rows, probed)
    if (values == 0).mean() > 0.1 or _skewed(values).mean() < 0.25:
        return None
    values += whole[probed] * np.random.default_rng(0).uniform(-0.5, 0.5, values.shape)
    least = scan.least if limits is None else np.fmin(scan.least, 2 * DEPTH * limits).clip(0)

    def curves_of(columns: np.ndarray | slice, share: float) -> Curves:
        offset = np.where(
            eligible[columns], share * np.abs(scan.mean[columns]) + whole[columns], np.inf
        )
        return Curves.logarithms(least[columns], scan.greatest[columns], offset)

    # Each group of columns is few enough for half of the rows to learn its covariance.
    size, gains = int(np.clip(len(rows) // 6, 2, 32)), []
    for group in np.arange(min(len(probed) // size, 12) * size).reshape(-1, size):
        tried = [curves_of(probed[group], share) for share in (np.inf, *OFFSETS)]
        box = censored(Box.of(values[:, group]), None if limits is None else limits[probed[group]])
        density = held_out(box, lambda _, tried=tried: tried)[0]  # type: ignore[misc]
        gains.append((density[1:] - density[0]) / size)
    gain = np.mean(gains, axis=0)
    best = gain.sum(axis=1).argmax()
    return curves_of(slice(None), OFFSETS[best]) if clearly(gain[best] - 0.05, 2) else None


def read_maps(
    table: Table, kinds: Kinds, limits: np.ndarray | None, own_units: bool, bend: bool = True
) -> tuple[Maps, np.ndarray | None]:
    """The maps, and for a narrow table the range (2, D) outside of which a value is a stray.

    ``own_units`` keeps the latent table in the caller's units: no curves, and no intervals but
    those below ``limits``. Without ``bend`` there are intervals, but no curves.
    """
    n, width = table.shape
    if width <= MAX_WIDTH and n * width <= MAX_ENTRIES:
        return _narrow_maps(table, kinds, limits, own_units, bend)
    support = read_table(table)
    if limits is not None:
        at = np.flatnonzero(~np.isnan(limits) & (support.kind > Kind.POSITIVE))
        support.put(at, Kind.REAL)
    eligible = _apply_declared(support, table, kinds) & (bend and not own_units)
    if width > MAX_WIDTH:
        eligible &= (support.floor == 0) & np.isinf(support.ceiling)
        return Maps(support, _shared_logarithm(table, eligible, support.whole, limits)), None
    sample = pilot(table, spaced(n, PILOT_ROWS), np.arange(width))
    for j in np.flatnonzero(eligible):
        own = np.sort(sample[~np.isnan(sample[:, j]), j])
        if not len(own):
            eligible[j] = False
            continue
        kept = without_strays(own)
        sample[(sample[:, j] < kept[0]) | (sample[:, j] > kept[-1]), j] = np.nan
        eligible[j] = np.unique(kept, return_counts=True)[1].max() < len(kept) / MAX_LEVELS
    box = censored(Box.of(sample), limits)
    return Maps(
        support, earned_curves(box, _margins(support, limits), eligible & _skewed(sample))
    ), None
