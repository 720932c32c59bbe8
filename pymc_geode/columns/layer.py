"""The layer itself: the caller's table, its latent table, and the way from one to the other."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import hadamard

from pymc_geode.columns.intervals import Box, spreads
from pymc_geode.columns.kinds import Kind, Kinds
from pymc_geode.columns.limits import Undetected, read_limits
from pymc_geode.columns.maps import Maps
from pymc_geode.columns.reading import DEPTH, censored, read_maps
from pymc_geode.columns.tiles import Placement, Tiles
from pymc_geode.runtime import require_memory
from pymc_geode.tables.blocks import Result, Values, in_memory, is_dask, long_axis, over_blocks
from pymc_geode.tables.inputs import Table
from pymc_geode.tables.stored import Part, Stored

MAX_DRAWS = 16  # Latent versions of a new row over which its density is averaged.


@dataclass(frozen=True)
class _Bent:
    """A stored table's values through their curves, a part at a time."""

    values: Values
    maps: Maps

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def chunks(self) -> object:
        return getattr(self.values, "chunks", None)

    def __getitem__(self, key: tuple[Part, Part]) -> np.ndarray:
        columns = key[1]
        at = np.arange(*columns.indices(self.shape[1])) if isinstance(columns, slice) else columns
        return self.maps.to_latent(np.asarray(self.values[key], float), np.asarray(at))


def _bend_block(maps: Maps, block: np.ndarray, block_info: dict) -> np.ndarray:
    return maps.to_latent(block.astype(float), np.arange(*block_info[0]["array-location"][1]))


def _slopes_of_rows(maps: Maps, raw: np.ndarray) -> Result:
    return [], [maps.log_slope(raw).sum(axis=1)]


def _slopes_of_columns(maps: Maps, raw: np.ndarray, at: np.ndarray) -> Result:
    return [maps.log_slope(raw, at).sum(axis=1)], []


class Placed(NamedTuple):
    """Latent versions of n rows."""

    box: Box
    placement: Placement
    strays: np.ndarray  # (n, D) the latent value of each exact entry, as the box may hide some
    jacobian: np.ndarray  # (n,)

    def filled(self, inside: np.ndarray) -> np.ndarray:
        """The latent rows with the given values (..., n, D) in their intervals, and NaN for gaps."""
        return np.where(self.box.intervals, inside, self.strays)


@dataclass(frozen=True, eq=False)
class Columns:
    """How a table's columns become the latent ones that a density model is fitted to.

    An entry that is known only to lie in an interval gets a latent value drawn inside it, given
    the rest of its row. The row's log density is that of its latent row plus an offset, which
    swaps those values' density for their intervals' probability, and adds the curves' slopes.

    Attributes
    ----------
    table : Table
        The caller's.
    maps : Maps
    limits : ndarray of shape (D,), optional
        Detection limits, with NaN for none.
    """

    table: Table = field(repr=False)
    maps: Maps
    hashes: np.ndarray = field(repr=False)  # (N,) of the caller's rows
    limits: np.ndarray | None = None
    usual: np.ndarray | None = None  # (2, D) a value outside this range places no interval
    tiles: Tiles | None = None
    drawn: np.ndarray | None = None  # The training intervals' latent values, in row order.
    offsets: np.ndarray | None = None  # (N,) of the training rows

    @property
    def kinds(self) -> pd.Series:
        """Each column's kind, by name."""
        names = [kind.name.lower() for kind in Kind]
        values = pd.Categorical.from_codes(self.maps.support.kind, names)
        return pd.Series(values, self.table.columns, name="kind")

    @property
    def moves_values(self) -> bool:
        """Whether the latent table differs from the caller's."""
        return self.maps.curves is not None or self.tiles is not None

    @property
    def places_new_rows(self) -> bool:
        """Whether intervals in new rows can be given latent values."""
        return self.tiles is not None and not self.tiles.wide

    def bent(self, table: Table) -> Table:
        """A table through the curves alone. What is stored stays stored."""
        values, maps = table.values, self.maps
        if maps.curves is None:
            return table
        if is_dask(values):
            work = partial(_bend_block, maps)
            return latent_table(table, values.map_blocks(work, dtype=float, meta=np.empty((0, 0))))  # type: ignore[union-attr]
        lazy = Stored(_Bent(values, maps))
        if not (isinstance(values, np.ndarray) and in_memory(values)):
            return latent_table(table, lazy)
        require_memory(
            16 * values.size, "Taking the skew out", "Pass a memory map, or kinds='real'."
        )
        latent, step = np.empty(table.shape), 2**19 // len(values) + 1
        for first in range(0, table.shape[1], step):
            latent[:, first : first + step] = lazy[:, first : first + step]
        return latent_table(table, latent)

    def jacobian(self, table: Table) -> np.ndarray:
        """(n,) what the curves add to each row's log density."""
        if self.maps.curves is None:
            return np.zeros(table.shape[0])
        if long_axis(table.values):
            work, at = partial(_slopes_of_columns, self.maps), np.arange(table.shape[1])
            return over_blocks(table.values, work, at, label="Scoring")[0][0]
        return over_blocks(table.values, partial(_slopes_of_rows, self.maps), label="Scoring")[1][0]

    def _box(self, values: np.ndarray) -> tuple[Box, np.ndarray]:
        """The latent limits of rows, with strays as gaps, and the exact entries' latent values."""
        limits = None if self.limits is None else self.maps.to_latent(self.limits)
        box = censored(self.maps.box(values), limits)
        exact = np.where(box.exact, box.lower, np.nan)
        if self.usual is not None:
            stray = box.exact & ((values < self.usual[0]) | (values > self.usual[1]))
            box = Box(np.where(stray, -np.inf, box.lower), np.where(stray, np.inf, box.upper))
        return box, exact

    def place(self, values: np.ndarray, normals: np.ndarray) -> Placed:
        """Latent versions of rows (n, D), one for each of ``normals`` (S, n or 1, D)."""
        assert self.tiles is not None
        box, exact = self._box(values)
        jacobian = np.where(np.isnan(exact), 0, self.maps.log_slope(values)).sum(axis=1)
        return Placed(box, self.tiles.given(box, normals), exact, jacobian)

    @cached_property
    def design(self) -> np.ndarray:
        """(S, 1, D) signs to draw with, whose means are 0 and, as far as S allows, uncorrelated."""
        boxed = (
            np.zeros(self.table.shape[1], bool) if self.limits is None else ~np.isnan(self.limits)
        )
        if self.maps.heaped is not None:
            boxed |= self.maps.heaped.any(axis=0)
            boxed[[steps.column for steps in self.maps.steps]] = True
        size = int(np.clip(2 ** int(boxed.sum()).bit_length(), 2, MAX_DRAWS))
        return hadamard(size, float)[:, None, 1 + np.cumsum(boxed) % (size - 1)]

    def undetected(self, columns: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> Undetected:
        """Entries of some columns that lie below their limits."""
        assert self.limits is not None and self.tiles is not None
        return Undetected(self.maps, columns, self.limits[columns], mean, sd, self.tiles.dof)

    @cached_property
    def latent(self) -> Table:
        """The training rows as the model sees them."""
        if self.drawn is None:
            return self.bent(self.table)
        box, values = self._box(np.asarray(self.table.values, float))
        values[box.intervals] = self.drawn
        return latent_table(self.table, values)

    def is_training(self, table: Table) -> bool:
        """Whether a table is the training table, or an exact copy."""
        return table is self.table or np.array_equal(table.scan.hashes, self.hashes)

    def training_rows(self, table: Table) -> np.ndarray:
        """For each row of a table, the training row that it is, or -1.

        Rows of levels alone are often equal by chance, so they count only as part of the whole.
        """
        if self.is_training(table):
            return np.arange(len(self.hashes))
        known, first = np.unique(self.hashes, return_index=True)
        at = np.searchsorted(known, table.scan.hashes).clip(max=len(known) - 1)
        source = np.where(known[at] == table.scan.hashes, first[at], -1)
        same = np.flatnonzero(source >= 0)
        rows = np.asarray(self.table.values, float)[source[same]]
        source[same[~self._box(rows)[0].exact.any(axis=1)]] = -1
        return source

    def versions(self, table: Table, normals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Latent rows (S, n, D) and their offsets (S, n). A training row keeps its own.

        Values below a limit in the new rows of a wide table are left as gaps.
        """
        assert self.offsets is not None
        values, source = np.asarray(table.values, float), self.training_rows(table)
        if self.places_new_rows:
            placed = self.place(values, normals)
            latent = placed.filled(placed.placement.draws)
            offsets = placed.placement.offsets + placed.jacobian
        else:
            latent, offsets = self._box(values)[1][None], self.jacobian(table)[None]
        old = source >= 0
        latent[:, old], offsets[:, old] = self.latent.values[source[old]], self.offsets[source[old]]
        return latent, offsets

    def one_version(self, table: Table) -> tuple[Table, np.ndarray]:
        """One latent row for each of a table's, and its offset."""
        if not self.moves_values:
            return table, np.zeros(table.shape[0])
        if self.is_training(table):
            assert self.offsets is not None
            return self.latent, self.offsets
        if self.tiles is None:
            return self.bent(table), self.jacobian(table)
        normals = np.random.default_rng(1).standard_normal((1, *table.shape))
        [latent], [offsets] = self.versions(table, normals)
        return latent_table(table, latent), offsets

    def describe(self) -> str:
        """What was found, for a summary."""
        text = self.maps.describe(self.table.columns)
        if self.limits is not None:
            below = (self.table.shape[0] - self.table.scan.count)[~np.isnan(self.limits)].sum()
            text += f"; {below:,.0f} values below a detection limit"
        if self.maps.heaped is None and (self.maps.support.kind > Kind.POSITIVE).any():
            text += "; levels and bounds are scored as densities"
        return text


def latent_table(table: Table, values: Values) -> Table:
    """Latent values under a table's labels."""
    return replace(table, values=values, dtypes=None)


def _balanced_normals(placed: Placed, hashes: np.ndarray) -> np.ndarray:
    """(N, D) normals that, over each column's intervals, are uncorrelated with all else.

    The one latent table then has nearly the covariance that an average over many would have.
    Copies of a row share their normals, so that they stay copies.
    """
    inside, means = placed.box.intervals, placed.placement.means
    n, width = inside.shape
    normals = np.random.default_rng(0).standard_normal((n, width))
    design = np.hstack([np.ones((n, 1)), (means - means.mean(axis=0)) / spreads(means)])
    spread = np.sqrt(placed.placement.variances)
    for j in np.flatnonzero(inside.sum(axis=0) > 4 * width):
        rows = inside[:, j]
        earlier = (normals[:, :j] * inside[:, :j])[rows][:, inside[:, :j].any(axis=0)]
        others = np.hstack([design[rows], earlier]) * spread[rows, j, None]
        gram = others.T @ others
        gram += 1e-9 * (gram.trace() + 1e-300) * np.eye(len(gram))
        own = normals[rows, j] - others @ np.linalg.solve(gram, others.T @ normals[rows, j])
        normals[rows, j] = own / np.sqrt(np.mean(np.square(own)))
    _, first, copy = np.unique(hashes, return_index=True, return_inverse=True)
    return np.where(placed.box.exact.any(axis=1)[:, None], normals[first[copy]], normals)


def _with_intervals(columns: Columns) -> Columns:
    """Learn where intervals' entries lie, and draw the training rows'."""
    table, maps = columns.table, columns.maps
    n_bytes = 200.0 * table.shape[0] * table.shape[1]
    require_memory(n_bytes, "Placing the values below detection_limit", "Fit fewer columns.")
    values = np.asarray(table.values, float)
    box = columns._box(values)[0]
    start = box.guess()
    for steps in maps.steps if maps.heaped is not None else []:
        level = steps.locate(values[:, steps.column])
        start[level >= 0, steps.column] = steps.centres()[level[level >= 0]]
    # How far values reach below a limit hardly shows in the likelihood, so EM creeps towards it.
    settled = 0.1 if columns.limits is None else 0.002
    columns = replace(columns, tiles=Tiles.learn(box, start, settled))
    placed = columns.place(values, np.zeros((1, 1, table.shape[1])))
    placed = columns.place(values, _balanced_normals(placed, columns.hashes)[None])
    if columns.limits is not None:
        _drop_doubtful_floors(maps, columns.limits, placed.filled(placed.placement.draws[0]))
    offsets = placed.placement.offsets[0] + placed.jacobian
    return replace(columns, drawn=placed.placement.draws[0][box.intervals], offsets=offsets)


def _drop_doubtful_floors(maps: Maps, limits: np.ndarray, latent: np.ndarray) -> None:
    """Values seen above a limit are positive by force. Those below are, if the rest lead there."""
    support = maps.support
    straight = np.ones(len(limits), bool) if maps.curves is None else maps.curves.rate <= 0
    crossing = straight & (np.nanmean(latent, axis=0) < 2 * np.nanstd(latent, axis=0))
    doubtful = (limits <= 0) | crossing & ~np.isnan(limits)
    support.put(np.flatnonzero(doubtful & (support.kind == Kind.POSITIVE)), Kind.REAL)
    support.knee[:] = np.fmin(support.knee, limits * DEPTH).clip(0)
    support.whole[~np.isnan(limits)] = False


def read_columns(
    table: Table,
    kinds: Kinds = None,
    detection_limit: object = None,
    own_units: bool = False,
    bend: bool = True,
) -> Columns | None:
    """The layer that a table needs, or None if every column can be taken as it is.

    Parameters
    ----------
    table : Table
    kinds, detection_limit
        As for :func:`fit_basis`.
    own_units : bool
        Keep the latent table in the caller's units, as effects of covariates need.
    bend : bool
        Let skewed columns earn a curve.
    """
    limits = read_limits(table, detection_limit)
    if isinstance(kinds, str) and kinds == "real" and limits is None and not table.categories:
        return None
    maps, usual = read_maps(table, kinds, limits, own_units, bend)
    if maps.plain and limits is None:
        return None
    columns = Columns(table, maps, table.scan.hashes, limits, usual)
    if limits is not None or (maps.heaped is not None and (maps.steps or maps.heaped.any())):
        return _with_intervals(columns)
    return columns if maps.curves is None else replace(columns, offsets=columns.jacobian(table))
