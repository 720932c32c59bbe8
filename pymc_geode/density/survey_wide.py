"""The survey of a wide table: each column is regressed on the scores that the pilot gave the rows."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_geode import kernels
from pymc_geode.density import routes
from pymc_geode.density.cells import Cells
from pymc_geode.density.noise import (
    LEAST_NU,
    Noise,
    geometric_mean,
    predictive_variance,
    relative_scales,
)
from pymc_geode.density.pilot import LEAST_NOISE, Pilot, residual_dof, weighted_mean
from pymc_geode.density.pooling import Pool
from pymc_geode.density.regression import Regressed, Ridge, subtract_product
from pymc_geode.density.routes import Prepared
from pymc_geode.density.statistics import squared_lengths
from pymc_geode.density.survey import Sample, Survey, blanked
from pymc_geode.density.wild import USUAL_KURTOSIS, Bulk, Tails, kurtosis, sparseness, unexplained
from pymc_geode.tables.blocks import Result, over_blocks
from pymc_geode.tables.inputs import Table

# Past this many entries, the Gram matrix of what the pilot's axes leave is formed in float32. That
# is all noise of one size, so its rounding is a ten-millionth of the noise.
SINGLE_PRECISION_ENTRIES = 2**22


class Columns(NamedTuple):
    """A block of c columns, regressed on the scores of n rows."""

    offset: np.ndarray  # (c,)
    variance: np.ndarray  # (c,) this and all below are of the rows times their weights' roots
    kurtosis: np.ndarray
    sparseness: np.ndarray
    fit: Regressed
    residual: np.ndarray  # (n, c) 0 at gaps
    squares: np.ndarray  # (c,) the residuals' sums of squares


@dataclass(frozen=True, eq=False)
class Scores:
    """What the pass needs of the pilot. It is small, since it goes to every worker."""

    fitted: np.ndarray  # (N,) whether each row is one of the pilot's n
    weights: np.ndarray  # (n,)
    ridge: Ridge
    wild_rows: np.ndarray  # (n,)
    pool: Pool
    tails: Tails
    copies: float
    rounding: float

    @classmethod
    def of(cls, pilot: Pilot, fitted: np.ndarray, width: int) -> "Scores":
        """For a table of so many columns."""
        pool = replace(pilot.column_pool, apart=pilot.column_pool.apart and 1 / (width + 1))
        ridge = pilot.factors.of_columns
        return cls(
            fitted,
            pilot.weights,
            ridge,
            pilot.wild_rows,
            pool,
            pilot.tails,
            pilot.copies,
            pilot.rounding,
        )

    def rows(self, block: np.ndarray) -> np.ndarray:
        """The pilot's rows of a block."""
        return block if self.fitted.all() else block[self.fitted]

    def regress(self, values: np.ndarray, offset: np.ndarray) -> Columns:
        """Of the pilot's rows."""
        residual = np.subtract(values, offset, dtype=float, order="C")
        if (self.weights != 1).any():
            residual *= np.sqrt(self.weights)[:, None]
        # In units of the usual noise, so that fourth powers stay in range.
        unit = np.full(len(values), self.pool.centre**-0.5)
        second, fourth = kernels.density.column_powers(residual, unit)
        fit, total = self.ridge.fit(residual), second * self.pool.centre
        subtract_product(residual, self.ridge.design, fit.coefficients)
        squares = total - (2 / self.ridge.kept - 1) @ np.square(fit.coefficients)
        if gappy := fit.observed.min() < len(values):
            residual[np.isnan(residual)] = 0
        if gappy or (squares < 1e-6 * total).any():
            squares = squared_lengths(residual.T)
        spikes = kurtosis(second, fourth, fit.observed)
        return Columns(
            offset,
            total / np.maximum(fit.observed, 1),
            spikes,
            sparseness(values, spikes),
            fit,
            residual,
            squares,
        )

    def fills(self, block: np.ndarray, found: Columns) -> sparse.csr_array:
        """(c, N). Rows outside the pilot get the offsets."""
        if self.fitted.all() and found.fit.observed.min() == len(block):
            return sparse.csr_array(block.shape[::-1])
        design = np.zeros((len(block), self.ridge.design.shape[1]))
        design[self.fitted] = self.ridge.design / np.sqrt(self.weights)[:, None]
        gaps = np.isnan(block.T)
        fills = sparse.csr_array(gaps, dtype=float)
        if fills.nnz * 20 < gaps.size:
            coefficients = np.repeat(found.fit.coefficients.T, np.diff(fills.indptr), axis=0)
            fills.data = np.einsum("gk,gk->g", coefficients, design[fills.indices])
        else:
            fills.data = (found.fit.coefficients.T @ design.T)[gaps]
        return fills

    def wild(self, values: np.ndarray, found: Columns) -> tuple[np.ndarray, np.ndarray]:
        """The wild cells' rows, and their columns in the block."""
        suspects = np.flatnonzero(found.kurtosis > USUAL_KURTOSIS)
        chosen = np.where(self.wild_rows[:, None], np.nan, values[:, suspects])
        bulk = Bulk.of(chosen, self.tails)
        far = bulk.beyond(chosen)
        kept = np.flatnonzero(far.any(axis=0))
        arguments = chosen[:, kept], far[:, kept], bulk.centre[kept], np.sqrt(self.weights)
        rows, columns = np.nonzero(unexplained(*arguments, self.ridge))
        return np.flatnonzero(self.fitted)[rows], suspects[kept[columns]]

    def noise(self, found: Columns, own: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each column's noise variance, its degrees of freedom, and the least that it could be."""
        shown, dof = np.maximum(1 - own, 1e-3), residual_dof(found.fit, self.copies)
        squares = np.maximum(found.squares / self.copies, LEAST_NOISE * found.variance * dof)
        variance, dof = self.pool.posterior(squares * shown, dof * shown**2 * (found.variance > 0))
        least = found.variance * found.sparseness / np.maximum(found.fit.observed / self.copies, 1)
        least = np.maximum(least, self.rounding)
        return np.maximum(variance, least), dof, least

    def leave_rows_out(
        self, residual: np.ndarray, variance: np.ndarray, dof: np.ndarray, least: np.ndarray
    ) -> np.ndarray:
        """(3, n): see the kernel."""
        pull = 1 / np.maximum(1 - self.copies * self.ridge.leverage, 1e-3)
        gain = np.where(variance > least, 1 + 1 / (np.maximum(dof, LEAST_NU + 1) - 3), 1)
        least = np.maximum(least / variance, 1 / len(residual))
        arguments = 1 / variance, 1 / (variance * dof), gain, least
        return np.array(kernels.density.leave_rows_out(residual, pull, *arguments))

    def gram(self, found: Columns, scale: np.ndarray, dtype: type) -> list[np.ndarray]:
        """The products of the scaled residuals and coefficients, with themselves and each other."""
        coefficients = found.fit.coefficients / scale
        residual: np.ndarray = np.empty(found.residual.shape, dtype)
        np.multiply(found.residual, 1 / scale, out=residual, casting="same_kind")
        mixed = coefficients.astype(dtype) @ residual.T
        return [
            (residual @ residual.T).astype(float),
            mixed.astype(float),
            coefficients @ coefficients.T,
        ]

    def whole_gram(
        self, residuals: np.ndarray, mixed: np.ndarray, fitted: np.ndarray
    ) -> np.ndarray:
        """(N, N) of the unweighted rows, from the sums of :meth:`gram`."""
        design, roots = self.ridge.design, np.sqrt(self.weights)
        half = design @ (mixed + fitted @ design.T / 2)
        gram = np.zeros((len(self.fitted),) * 2)
        gram[np.ix_(self.fitted, self.fitted)] = (residuals + half + half.T) / np.outer(
            roots, roots
        )
        return gram


def _survey_block(
    scores: Scores, dtype: type | None, raw: np.ndarray, positions: range, *per_column: np.ndarray
) -> Result:
    (own, offset, least, greatest), values = per_column, scores.rows(raw)
    if (scores.weights != 1).any():
        offset = np.where(greatest > least, weighted_mean(values, scores.weights), least)
    found = scores.regress(values, offset)
    rows, columns = scores.wild(values, found)
    wild = [rows, columns + positions.start, raw[rows, columns].astype(float)]
    if len(rows):
        raw = np.array(raw, dtype=float)
        raw[rows, columns] = np.nan
        _, _, least, greatest = kernels.density.summarise_columns(values := scores.rows(raw))
        offset = np.where(greatest > least, weighted_mean(values, scores.weights), least)
        found = scores.regress(values, offset)
    variance, dof, least_variance = scores.noise(found, own)
    leverage, edge = (
        scores.copies * found.fit.leverage,
        np.maximum(offset - least, greatest - offset),
    )
    bulk = Bulk.from_moments(offset, edge, found.variance, found.kurtosis, found.fit.observed)
    sums = [np.zeros((3, len(values)))]
    if np.isfinite(scores.pool.dof):
        sums = [scores.leave_rows_out(found.residual, variance, dof, least_variance)]
    if dtype:
        sums += scores.gram(found, np.sqrt(predictive_variance(variance, dof, leverage)), dtype)
    by_column = offset, variance, dof, leverage, bulk.reach(scores.tails)
    return sums, [scores.fills(raw, found), *by_column, *wild]


def _fill_block(
    scores: Scores, raw: np.ndarray, hidden: sparse.csr_array, offset: np.ndarray
) -> Result:
    gappy = np.flatnonzero(np.diff(hidden.indptr))
    if not len(gappy):
        return [], [np.empty(0)]
    block = blanked(raw[:, gappy], hidden[gappy], axis=1)
    return [], [scores.fills(block, scores.regress(scores.rows(block), offset[gappy])).data]


def _filled(
    table: Table, scores: Scores, hidden: sparse.csr_array, offset: np.ndarray
) -> sparse.csr_array:
    work = partial(_fill_block, scores)
    _, [fills] = over_blocks(table.values, work, hidden, offset, label="Filling gaps")
    return sparse.csr_array((fills, hidden.indices, hidden.indptr), shape=hidden.shape)


@dataclass(frozen=True, eq=False)
class WideSurvey(Survey):
    """The rows' weights come from the pilot, and all else from the pass."""

    pilot: Pilot
    inflation: np.ndarray  # (N,) these two are what `as_if_new` returns
    jacobian: np.ndarray

    @classmethod
    def of(
        cls, table: Table, design: np.ndarray, usable: np.ndarray, sample: Sample
    ) -> "WideSurvey":
        """Read the table once."""
        (n, width), scan, pilot = table.shape, table.scan, sample.pilot
        scores, weights = Scores.of(pilot, usable, width), np.zeros(n)
        inflation, jacobian, weights[usable] = np.ones(n), np.zeros(n), pilot.weights
        if not pilot.adaptive:
            noise, fills = (
                Noise.isotropic(width),
                _filled(table, scores, scan.gaps.T.tocsr(), scan.mean),
            )
            data = Prepared(table, design, scan.mean, noise.scale, weights, fills)
            return cls(data, noise, Cells.none(), 0.0, pilot, inflation, jacobian)

        own, stored = np.zeros(width), n <= routes.MAX_STORED_SIDE
        own[sample.chosen] = pilot.factors.of_rows.leverage
        dtype = np.float32 if n * width > SINGLE_PRECISION_ENTRIES else np.float64
        work = partial(_survey_block, scores, dtype if stored else None)
        per_column = range(width), own, scan.mean, scan.least, scan.greatest
        sums, parts = over_blocks(
            table.values, work, *per_column, label="Finding scales", least=n if stored else 16
        )
        (with_row, without_row, log_share), *products = sums
        fills, offset, variance, dof, leverage, reach, *wild = parts
        scale, unit = relative_scales(variance, dof, leverage, scan.spread > 0, pilot.rounding)
        inflation[usable] = np.divide(
            without_row, with_row, where=with_row > 0, out=inflation[usable]
        )
        jacobian[usable] = -log_share / 2
        gram = [scores.whole_gram(*products) * unit] if stored else []
        data = Prepared(table, design, offset, scale, weights, fills.tocsr(), sums=gram)
        noise = Noise(scale, np.inf, dof, reach)
        level = geometric_mean(variance[scan.spread > 0])
        return cls(data, noise, Cells(*wild).in_row_order(), level, pilot, inflation, jacobian)

    @property
    def rank(self) -> int:
        return self.pilot.factors.rank

    @property
    def rounding(self) -> float:
        return self.pilot.rounding

    def as_if_new(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.inflation[rows], self.jacobian[rows]

    def without(self, rows: np.ndarray) -> Prepared:
        data, usable = self.data, self.data.weights > 0
        scores = Scores.of(self.pilot.without(rows[usable]), usable & ~rows, len(data.scale))
        fills = _filled(data.table, scores, data.fills, data.offset)
        held_out = rows[fills.indices]  # Of which that model has nothing to say.
        fills.data[held_out] = data.fills.data[held_out]
        return replace(data, fills=fills, sums=())
