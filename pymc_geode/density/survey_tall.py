"""The survey of a tall table: each row is regressed on the loadings that the pilot gave the columns."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from pymc_geode import kernels
from pymc_geode.density.cells import Cells, far_cells
from pymc_geode.density.eigen import leading_eigen
from pymc_geode.density.noise import Noise, geometric_mean, relative_scales
from pymc_geode.density.pilot import (
    MAX_GAPPY_RANK,
    MAX_ROUNDS,
    SETTLED,
    Pilot,
    RowScales,
    clear_of_noise,
    column_noise,
    most_factors,
    noise_shares,
)
from pymc_geode.density.regression import Ridge
from pymc_geode.density.routes import Prepared, Tall
from pymc_geode.density.statistics import ALL_ROWS
from pymc_geode.density.survey import Sample, Survey, blanked
from pymc_geode.density.wild import VOID, Bulk
from pymc_geode.tables.blocks import Result, over_blocks
from pymc_geode.tables.inputs import Table

MAX_FULL_WIDTH = 1000


def _wants_full_covariance(pilot: Pilot) -> bool:
    """Whether the rank is not small beside the width, so that the fills' own uncertainty matters."""
    (n, width), rank = pilot.values.shape, pilot.factors.rank
    high = rank >= min(width / 4 - 3, MAX_GAPPY_RANK)
    return bool(high and width <= min(n / 1.5, MAX_FULL_WIDTH) and pilot.gaps.any())


@dataclass(frozen=True, eq=False)
class Loadings:
    """What the pass needs of the pilot, with each column in units of its noise."""

    offset: np.ndarray  # (D,) in the data's units, as is `deviation`
    deviation: np.ndarray  # (D,)
    effects: np.ndarray  # (q, D)
    ridge: Ridge
    row_scales: RowScales
    precision: np.ndarray | None = None  # (D, D) if it fills the gaps in place of `ridge`
    spread: np.ndarray | None = None  # (D, D) then the mean covariance of the pilot's fills

    @classmethod
    def of(
        cls, pilot: Pilot, offset: np.ndarray, rounds: int, start: "Loadings | None" = None
    ) -> "Loadings":
        """With EM for a full covariance where that is wanted (Dempster, Laird and Rubin 1977)."""
        design = pilot.design * np.sqrt(pilot.weights)[:, None]
        inverse, filled = np.linalg.pinv(design), pilot.standard(pilot.filled)
        found = cls(
            offset, np.sqrt(pilot.noise), inverse @ filled, pilot.factors.of_rows, pilot.row_scales
        )
        if not (start.precision is not None if start else _wants_full_covariance(pilot)):
            return found
        (n, width), values = filled.shape, pilot.standard(pilot.values)
        spread, diagonal = np.diag(pilot.gaps.mean(axis=0)), np.diag_indices(width)
        for round in range(rounds + 1):
            if start and not round:
                found = start
            else:
                centred = filled - design @ (effects := inverse @ filled)
                covariance = centred.T @ centred / n + spread
                covariance[diagonal] += 1e-11 * covariance.trace() / width
                # A ridge makes up for how few rows understate each column's own variance.
                covariance[diagonal] += width / n / np.linalg.inv(covariance).diagonal()
                found = replace(
                    found, effects=effects, precision=np.linalg.inv(covariance), spread=spread
                )
            mean, previous, spread = design @ found.effects, filled, np.zeros((width, width))
            filled = values - mean
            kernels.density.fill_by_precision(filled, found.precision, spread)
            filled, spread = filled + mean, spread / n
            if round and np.square(filled - previous).sum() / n <= 0.01 * SETTLED * spread.trace():
                break
        return replace(found, spread=spread)


def _survey_block(
    model: Loadings,
    raw: np.ndarray,
    hidden: sparse.csr_array,
    design: np.ndarray,
    weights: np.ndarray,
) -> Result:
    """The fills, and the weights, of which those that come as NaN are yet to be found."""
    at = np.flatnonzero(np.diff(hidden.indptr).astype(bool) | np.isnan(weights))
    weights, mean = weights.copy(), design[at] @ model.effects
    rows = (blanked(raw[at], hidden[at], axis=0) - model.offset) / model.deviation - mean
    gaps, unknown = np.isnan(rows), np.isnan(weights[at])
    if model.precision is None or unknown.any():
        fit = model.ridge.fit(rows.T)
        fitted = fit.coefficients.T @ model.ridge.design.T
    if unknown.any():
        residual = np.where(gaps, 0, rows - fitted)
        distance = np.square(residual).sum(axis=1) + model.ridge.prior @ fit.coefficients**2
        weight = model.row_scales.weights(distance, fit.observed)
        # The pilot may have missed a wild row, and so have found the rows alike.
        most = VOID**2 * (fit.observed + 1) / np.maximum(distance, 1e-300)
        weights[at[unknown]] = np.minimum(weight, most)[unknown]
    if model.precision is not None:
        fitted = rows
        kernels.density.fill_by_precision(fitted, model.precision, np.zeros(model.precision.shape))
    return [], [((fitted + mean) * model.deviation)[gaps], weights]


def _filled(data: Prepared, model: Loadings, hidden: sparse.csr_array) -> Prepared:
    work, per_row = partial(_survey_block, model), (hidden, data.design, data.weights)
    _, (fills, weights) = over_blocks(data.table.values, work, *per_row, label="Filling gaps")
    spread = None
    if model.spread is not None:
        spread = model.spread * np.outer(model.deviation, model.deviation)
    elif hidden.nnz:
        spread = (
            (weights > 0) @ hidden.astype(float) / np.count_nonzero(weights) * model.deviation**2
        )
    fills = sparse.csr_array((fills, hidden.indices, hidden.indptr), shape=hidden.shape)
    return replace(data, fills=fills, weights=weights, spread=spread, sums=())


def _far_and_wild(table: Table, pilot: Pilot) -> tuple[Cells, np.ndarray]:
    """The cells beyond the first void past the pilot's ordinary cells, and each column's reach."""
    ordinary = pilot.values[~pilot.wild_rows] if pilot.wild_rows.any() else pilot.values
    count, _, least, greatest = kernels.density.summarise_columns(ordinary)
    edge = np.maximum(-least, greatest).clip(0)
    bulk = Bulk.from_moments(pilot.offset, edge, pilot.variance, pilot.kurtosis, count)
    reach = bulk.reach(pilot.tails)
    far = far_cells(table, pilot.offset, reach / VOID)
    distance = np.abs(far.values - pilot.offset[far.columns])
    order = np.lexsort((distance, far.columns))
    far, distance = far.take(order), distance[order]
    first = np.searchsorted(far.columns, far.columns)
    nearer = np.where(first == np.arange(len(far)), reach[far.columns] / VOID, np.roll(distance, 1))
    voids = np.append(0, np.cumsum(distance > VOID * nearer))
    wild = voids[1:] > voids[first]
    np.maximum.at(reach, far.columns[~wild], VOID * distance[~wild])
    return far.take(wild).in_row_order(), reach


def _leverage(counts: np.ndarray, fixed: int, precisions: np.ndarray) -> np.ndarray:
    """Of a new row in a ridge regression on so many rows, whose scores have unit variance.

    This is the fixed point that random matrix theory gives (Hachem, Loubaton and Najim 2007).
    """
    sizes, size_of = np.unique(np.maximum(counts, 1), return_inverse=True)
    free, leverage = np.maximum(sizes - fixed, 0)[:, None], np.zeros(len(sizes))
    for _ in range(30):
        leverage = (1 / (free / (1 + leverage[:, None]) + precisions)).sum(axis=1)
    return ((1 + fixed / sizes) * (1 + leverage) - 1)[size_of]


def _refined(
    scatter: np.ndarray, pilot: Pilot, counts: np.ndarray, n: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pilot's rounds, carried on with the scatter matrix of n independent rows.

    Returns the noise variances, their degrees of freedom, and the factors' squares.
    """
    fixed, variance = pilot.design.shape[1], np.maximum(scatter.diagonal(), 0) / n
    variance, width = variance * (counts > 1), int((counts > 1).sum())
    noise, rank = (
        np.where((pilot.variance > 0) | (variance == 0), pilot.noise, variance),
        pilot.factors.rank,
    )
    most = most_factors(n - fixed, width)
    # By the pilot's first weights, or a spike would lighten its row, and so lower its own floor.
    least = np.where(pilot.variance > 0, pilot.variance * pilot.sparseness / counts, variance)
    for _ in range(MAX_ROUNDS):
        standard = scatter / np.sqrt(noise) / np.sqrt(noise)[:, None]
        squares, axes = leading_eigen(standard, max(1, min(rank + rank // 2 + 8, most)))
        before, rank = rank, min(most, clear_of_noise(squares, n - fixed, width))
        kept = 1 / (1 + np.add(*noise_shares(squares[:rank], n, width)))
        shares = np.square(axes[:, :rank])
        residual = np.maximum(
            standard.diagonal() - shares @ (squares[:rank] * kept * (2 - kept)), 0
        )
        dof = np.maximum(counts - fixed - kept.sum() * counts / n, 0)
        residual *= noise * dof / max(n - fixed - kept.sum(), 1)
        previous, (noise, dof, _) = (
            noise,
            column_noise(residual, dof, shares @ kept, variance, equal=False),
        )
        noise = np.maximum(noise, least)
        if rank <= before and np.square(np.log(noise / previous)).mean() < 0.5 / n:
            break
    return noise, dof, squares[:rank]


@dataclass(frozen=True, eq=False)
class TallSurvey(Survey):
    """The columns' scales come from the pilot, refined on the whole table's scatter matrix."""

    sample: Sample
    model: Loadings

    @classmethod
    def of(
        cls, table: Table, design: np.ndarray, folds: np.ndarray, sample: Sample
    ) -> "TallSurvey":
        """Read the table at most three times."""
        scan, pilot, noise = table.scan, sample.pilot, Noise.isotropic(table.shape[1])
        unseen = (scan.spread == 0) | pilot.gaps.all(axis=0)
        model = Loadings.of(pilot, np.where(unseen, scan.mean, pilot.offset), MAX_ROUNDS)
        far, reach = _far_and_wild(table, pilot) if pilot.adaptive else (Cells.none(), noise.reach)
        wild, weights = far.in_ordinary_rows(table), (folds >= 0).astype(float)
        weights[(folds >= 0) if np.isfinite(pilot.row_scales.pool.dof) else far.rows] = np.nan
        weights[sample.chosen] = pilot.weights
        data = Prepared(table, design, model.offset, noise.scale, weights, scan.gaps)
        data = _filled(data, model, wild.added_to(scan.gaps))
        if not pilot.adaptive:
            return cls(data, noise, wild, 0.0, sample, model)

        route, n = Tall(data, folds), np.count_nonzero(weights) / pilot.copies
        counts = np.where(scan.spread > 0, np.maximum(scan.count / pilot.copies, 1.5), 1)
        if data.stored:
            variance, dof, squares = _refined(
                route.scatter(ALL_ROWS) / pilot.copies, pilot, counts, n
            )
        else:  # A column that is constant in the pilot gets the least variance that it can have.
            variance = np.where(pilot.variance > 0, pilot.noise, scan.spread**2 / scan.count)
            dof = pilot.dof
            squares = pilot.factors.squares * n / len(pilot.values)
        precisions = n * noise_shares(squares, n, len(counts))[1]
        leverage = _leverage(scan.count / pilot.copies, design.shape[1], precisions)
        scale, _ = relative_scales(variance, dof, leverage, scan.spread > 0, pilot.rounding)
        level = geometric_mean(variance[scan.spread > 0])
        data = replace(data, scale=scale, sums=route.sums)
        return cls(data, Noise(scale, np.inf, dof, reach), wild, level, sample, model)

    @property
    def rank(self) -> int:
        return self.model.ridge.design.shape[self.model.precision is None]

    @property
    def rounding(self) -> float:
        return self.sample.pilot.rounding

    def without(self, rows: np.ndarray) -> Prepared:
        pilot, model = self.sample.pilot.without(rows[self.sample.chosen]), self.model
        return _filled(self.data, Loadings.of(pilot, model.offset, 3, model), self.data.fills)
