"""Provisional values for a table's gaps, good enough to find its principal axes.

A model of the table's short side is learned on a pilot sample along the long side, and one pass
then fills every gap. The values serve the axes alone: likelihoods integrate the gaps out.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from pymc_geode.density.fillers import FullCovariance, LowRank
from pymc_geode.runtime import serial_blas
from pymc_geode.tables.blocks import Result, long_axis, over_blocks
from pymc_geode.tables.inputs import Table

MAX_RANK = 64
MAX_FULL_WIDTH = 1000
MAX_ROUNDS = 40
PILOT_LENGTH = 3000
PILOT_ENTRIES = 2**23


def _take_sample(axis: int, raw: np.ndarray, wanted: np.ndarray) -> Result:
    return [], [(raw[:, wanted].T if axis else raw[wanted]).astype(float)]


def _fill_rows(fill: Callable[..., Any], mean: np.ndarray, raw: np.ndarray, gappy: Any) -> Result:
    block = raw[gappy] - mean
    return [], [fill(block)[np.isnan(block)]]


def _fill_columns(
    fill: Callable[..., Any], unused: np.ndarray, raw: np.ndarray, gappy: Any, mean: np.ndarray
) -> Result:
    block = (raw[:, gappy] - mean[gappy]).T
    gaps = np.isnan(block)
    block[:, unused] = np.nan
    return [], [fill(block)[gaps]]


@dataclass(frozen=True, eq=False)
class Completion:
    """A model of the rows in ``training``, and the pilot that it was learned on."""

    table: Table
    training: np.ndarray  # (N,) bool
    pilot_rows: np.ndarray  # (n,) positions in the table
    pilot: np.ndarray  # (n, c) less the column means, with NaN for gaps
    model: LowRank | FullCovariance

    @classmethod
    def learn(cls, table: Table, training: np.ndarray, max_rank: int | None) -> "Completion":
        """Draw the pilot, and fit the model that suits it."""
        axis, scan = long_axis(table.values), table.scan
        eligible = np.flatnonzero(scan.spread > 0 if axis else training)
        missing = scan.gaps.nnz / np.prod(table.shape)
        # Scattered gaps can hardly move the axes, so a small pilot serves them.
        size = PILOT_LENGTH / (1 - missing) if missing > 1e-3 else 0
        size = int(max(min(size, PILOT_ENTRIES / min(table.shape)), 600))
        wanted = np.zeros(table.shape[axis], bool)
        wanted[np.random.default_rng(0).permutation(eligible)[:size]] = True
        take = partial(_take_sample, axis)
        _, [sample] = over_blocks(table.values, take, wanted, label="Sampling")
        pilot = sample.T[training] - scan.mean[wanted] if axis else sample - scan.mean
        gaps, most = np.isnan(pilot), min(max_rank or MAX_RANK, MAX_RANK)
        model: LowRank | FullCovariance
        with serial_blas():
            model = LowRank.of(np.where(gaps, 0, pilot), 1 - gaps.mean(), 12, most)
            model = model.refined(pilot, MAX_ROUNDS)
            n, width = pilot.shape
            tall = not axis and width <= min(n / 1.5, MAX_FULL_WIDTH)
            if tall and model.rank >= min(width / 4, MAX_RANK):
                spread = np.diag(model.noise * gaps.mean(axis=0))
                model = FullCovariance.of(model.filled, spread).refined(pilot, MAX_ROUNDS)
        return cls(table, training, np.flatnonzero(training if axis else wanted), pilot, model)

    def without(self, rows: np.ndarray) -> "Completion":
        """The model refitted without the rows in a mask, so that they reach no other's fills."""
        keep = ~rows[self.pilot_rows]
        with serial_blas():
            model = self.model.refitted(self.pilot, keep)
        kept = self.pilot_rows[keep], self.pilot[keep]
        return Completion(self.table, self.training & ~rows, *kept, model)

    @property
    def leak(self) -> float:
        """Roughly the share of a row's own noise that returns to it through others' fills."""
        gaps = self.table.scan.gaps
        return gaps.nnz / np.prod(gaps.shape) * (self.model.rank + 1) / self.training.sum()

    def fills(self) -> sparse.csr_array:
        """Every gap's value less its column's mean, with the table's long axis first."""
        values, scan = self.table.values, self.table.scan
        gaps = scan.gaps.T.tocsr() if long_axis(values) else scan.gaps
        along: list[np.ndarray] = [np.diff(gaps.indptr) > 0]
        work = partial(_fill_rows, self.model.fill, scan.mean)
        if long_axis(values):
            assert isinstance(self.model, LowRank)
            regression = self.model.down_columns()
            design = np.zeros((len(self.training), regression.design.shape[1]))
            design[self.training] = regression.design
            work = partial(_fill_columns, replace(regression, design=design).fill, ~self.training)
            along.append(scan.mean)
        _, [data] = over_blocks(values, work, *along, label="Filling gaps")
        return sparse.csr_array((data, gaps.indices, gaps.indptr), shape=gaps.shape)
