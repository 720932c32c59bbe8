"""What a table needs before its axes are found, and what both ways of finding that share.

A pilot sample along the table's long side is fitted, and one pass then gives every column its scale,
every row its weight, and every gap a provisional value. Those values serve the axes alone:
likelihoods integrate the gaps out.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from pymc_geode.density.cells import Cells
from pymc_geode.density.folds import find_replicates, joined, usual_copies
from pymc_geode.density.noise import Noise
from pymc_geode.density.pilot import Pilot, learn_pilot
from pymc_geode.density.routes import Prepared, Route, Tall, Wide
from pymc_geode.tables.blocks import Result, long_axis, over_blocks
from pymc_geode.tables.inputs import Table

# The pilot's length: for a wide table without gaps, and for any other.
SHORT_PILOT, LONG_PILOT = 1000, 3000
LEAST_PILOT, WHOLE_ENTRIES, MAX_PILOT_ENTRIES = 600, 2**19, 2**22
STRONG_AXES = 5  # Taken out before rows are compared, since rows can be close on them by chance.


@dataclass(frozen=True, eq=False)
class Sample:
    """A pilot, where it lies in the table, and which rows repeat each other."""

    pilot: Pilot
    chosen: np.ndarray  # A mask along the table's long side.
    units: np.ndarray  # A code for each row that has data.


def _take(axis: int, raw: np.ndarray, chosen: np.ndarray) -> Result:
    return [], [(raw[:, chosen].T if axis else raw[chosen]).astype(float)]


def _pilot_length(table: Table) -> int:
    short, missing = min(table.shape), table.scan.gaps.nnz / np.prod(table.shape, dtype=float)
    # Scattered gaps can hardly move the axes, so they don't call for a longer pilot.
    plain = long_axis(table.values) and missing < 1e-3
    length = max(SHORT_PILOT if plain else LONG_PILOT / (1 - missing), WHOLE_ENTRIES / short)
    most = MAX_PILOT_ENTRIES / (1 + (missing < 1e-3)) / short
    return int(max(min(length, most), LEAST_PILOT))


def _replicates(pilot: Pilot) -> np.ndarray:
    varying = pilot.variance > 0
    points, axes = pilot.filled / np.sqrt(pilot.noise), pilot.factors.right
    axes = axes[:, : min(STRONG_AXES, varying.sum() // 4)]
    points -= (points @ axes) @ axes.T
    observed = np.median((~pilot.gaps[:, varying]).sum(axis=1))
    return find_replicates(points.clip(-1e6, 1e6), int(observed) - axes.shape[1])


def draw_sample(table: Table, design: np.ndarray, usable: np.ndarray, adaptive: bool) -> Sample:
    """Draw the pilot and fit it. If it holds replicates, fit it again counting each set once."""
    axis, scan = long_axis(table.values), table.scan
    eligible = np.flatnonzero(scan.spread > 0 if axis else usable)
    chosen = np.zeros(table.shape[axis], bool)
    chosen[np.random.default_rng(0).permutation(eligible)[: _pilot_length(table)]] = True
    _, [values] = over_blocks(table.values, partial(_take, axis), chosen, label="Sampling")
    values = np.ascontiguousarray(values.T[usable] if axis else values)
    rows, units = usable if axis else chosen, scan.hashes[usable]
    learn = partial(learn_pilot, values, design[rows], adaptive, entries=scan.count.sum())
    pilot = learn(usual_copies(scan.hashes[rows]))
    if adaptive and rows.sum() == usable.sum():
        units = joined(units, _replicates(pilot))
        pilot = pilot if usual_copies(units) == pilot.copies else learn(usual_copies(units))
    return Sample(pilot, chosen, units)


@dataclass(frozen=True, eq=False)
class Survey(ABC):
    """A table, ready for its axes."""

    data: Prepared
    noise: Noise  # With normal rows: their tails are learned out of fold.
    wild: Cells
    level: float  # The scaled columns' noise variance. An axis must have more. 0 if unknown.

    def route(self, folds: np.ndarray, data: Prepared | None = None) -> Route:
        """The route that suits the table's shape."""
        return (Wide if long_axis(self.data.table.values) else Tall)(data or self.data, folds)

    @property
    def rank(self) -> int:
        """Of the model that filled the gaps."""
        return 0

    @property
    def rounding(self) -> float:
        """The least noise variance that the table's whole numbers can show, or 0."""
        return 0.0

    @property
    def leak(self) -> float:
        """Roughly the share of a row's own noise that returns to it through others' fills."""
        data = self.data
        share = data.fills.nnz / np.prod(data.fills.shape, dtype=float)
        return float(share * (self.rank + 1) / np.count_nonzero(data.weights))

    def as_if_new(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Had some rows no part in the scales: a factor on their residuals, and more Jacobian."""
        return np.ones(len(rows)), np.zeros(len(rows))

    @abstractmethod
    def without(self, rows: np.ndarray) -> Prepared:
        """With fills that the rows in a mask had no part in."""


class PlainSurvey(Survey):
    """Of a table with no gaps, under the paper's noise."""

    @classmethod
    def of(cls, table: Table, design: np.ndarray) -> "PlainSurvey":
        """There is nothing to learn."""
        noise, fills = Noise.isotropic(table.shape[1]), no_fills(table)
        data = Prepared(table, design, table.scan.mean, noise.scale, np.ones(len(design)), fills)
        return cls(data, noise, Cells.none(), 0.0)

    def without(self, rows: np.ndarray) -> Prepared:
        return self.data


def no_fills(table: Table) -> sparse.csr_array:
    """An empty matrix, with the table's long axis first."""
    return sparse.csr_array((max(table.shape), min(table.shape)))


def blanked(raw: np.ndarray, hidden: sparse.csr_array, axis: int) -> np.ndarray:
    """A float64 copy of a block, with NaN at the cells of a pattern that has the long axis first."""
    block = np.array(raw, dtype=float, order="C")
    lines = np.repeat(np.arange(hidden.shape[0]), np.diff(hidden.indptr))
    (block.T if axis else block)[lines, hidden.indices] = np.nan
    return block
