"""A robust factor analysis of a sample of the table, small enough to iterate on.

It learns what a single pass over the whole table then needs: the rows' scores and weights if the
table is wide, and the columns' loadings and scales if it is tall. Each round takes the singular
vectors that stand clear of the noise, and regresses rows and columns on them.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_geode import kernels
from pymc_geode.density.eigen import leading_singular
from pymc_geode.density.noise import LEAST_NU
from pymc_geode.density.pooling import Pool, learn_pool
from pymc_geode.density.regression import Regressed, Ridge, subtract_product
from pymc_geode.density.wild import (
    VOID,
    Bulk,
    Tails,
    in_ordinary_rows,
    kurtosis,
    lopsided_columns,
    sparseness,
    unexplained,
)

MAX_ROUNDS = 60
MAX_GAPPY_RANK = 64  # Each row and column with gaps costs the cube of the rank.
SETTLED = 0.01  # Stop once a round moves the fills' squares by this share of the noise.
LEAST_NOISE = 1e-12  # Of a column's variance: below this there is only rounding.
LEAST_OWN_NOISE = 0.05  # Of the usual share of noise, in a column that mostly predicts itself.
EFFECT_VARIANCE = 10.0  # The prior's, for a standardised covariate, in units of the noise.
VAGUE = 1e-10  # The least penalty.
EQUAL = Pool(np.inf, 1.0)


class RowScales(NamedTuple):
    """The prior of the rows' variances, and the median of their estimates."""

    pool: Pool
    usual: float

    def weights(self, distance: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Of rows at these squared distances. The usual row's is 1.

        Rows at the very centre, such as a sparse table's empty ones, must not outweigh all others.
        """
        return np.minimum(self.usual / self.pool.posterior(distance, entries)[0], VOID**2)


ALIKE = RowScales(EQUAL, 1.0)


def noise_shares(squares: np.ndarray, rows: float, columns: float) -> tuple[np.ndarray, np.ndarray]:
    """The noise in some factors' scores, and in their loadings, as shares of their signal."""
    signal = np.maximum(squares - rows - columns, np.sqrt(rows * columns))
    return np.maximum(rows / signal, VAGUE), np.maximum(columns / signal, VAGUE)


def fixed_penalties(rows: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A Ridge's prior and blur for the mean and the covariates.

    A column with gaps may not show a covariate's effect, so that has a prior, which fades as the
    gaps grow few.
    """
    weak = (np.arange(count) > 0) / (rows * EFFECT_VARIANCE)
    return weak + VAGUE, -weak


def most_factors(rows: float, columns: int) -> int:
    """As many as leave the noise a quarter of the directions."""
    return int(max(0, min(np.ceil(0.75 * min(rows, columns)), rows - 1, columns - 1)))


@dataclass(frozen=True, eq=False)
class Factors:
    """The singular vectors of a matrix with unit noise, after its fixed effects."""

    fixed: np.ndarray  # (n, q) orthonormal
    left: np.ndarray  # (n, k)
    squares: np.ndarray  # (k,)
    right: np.ndarray  # (c, k)
    copies: float  # How often each row's noise is repeated.

    @property
    def rank(self) -> int:
        """k."""
        return len(self.squares)

    @property
    def _noise(self) -> tuple[np.ndarray, np.ndarray]:
        return noise_shares(self.squares, len(self.left), len(self.right) * self.copies)

    @cached_property
    def of_rows(self) -> Ridge:
        """Regresses a row on the loadings."""
        return Ridge(self.right, *self._noise)

    @cached_property
    def of_columns(self) -> Ridge:
        """Regresses a column on the fixed effects and the scores."""
        blur, prior = self._noise
        fixed_prior, fixed_blur = fixed_penalties(*self.fixed.shape)
        design = np.hstack([self.fixed, self.left])
        return Ridge(design, np.append(fixed_prior, prior), np.append(fixed_blur, blur))

    def rescored(self, gappy: np.ndarray) -> "Factors":
        """With scores from each row's observed entries. ``gappy`` has no fixed effects."""
        fitted = self.of_rows.fit(gappy.T).coefficients.T @ self.right.T
        scores = np.where(np.isnan(gappy), fitted, gappy) @ self.right
        scores -= self.fixed @ (self.fixed.T @ scores)
        left, roots, turn = np.linalg.svd(scores, full_matrices=False)
        return replace(self, left=left, squares=roots**2, right=self.right @ turn.T)


def clear_of_noise(squares: np.ndarray, rows: float, columns: float) -> int:
    """How many squared singular values exceed the largest that unit noise would give."""
    removed = np.arange(len(squares))
    roots = np.sqrt(np.maximum([rows - removed, columns - removed], 1))
    edge = roots.sum(axis=0) ** 2
    # Two units of the Tracy-Widom law's scale.
    clear = squares > edge + 2 * np.sqrt(edge) * (1 / roots).sum(axis=0) ** (1 / 3)
    return int(np.argmin(np.append(clear, False)))


def column_noise(
    squares: np.ndarray, dof: np.ndarray, own: np.ndarray, variance: np.ndarray, equal: bool
) -> tuple[np.ndarray, np.ndarray, Pool]:
    """Each column's noise variance and its degrees of freedom, from its residual sum of squares.

    A column with the pull ``own`` on its own fitted values shows only the rest of its noise.
    """
    shown = np.maximum(1 - own, 1e-3)
    squares = np.maximum(squares, LEAST_NOISE * variance * dof)
    known = (variance > 0) & (dof > 0.5)
    if equal or not known.any():
        level = squares.sum() / max((dof * shown)[variance > 0].sum(), 1e-3)
        pool = Pool(np.inf, level or float(variance.max()) or 1.0)
    else:  # A copy of another column would otherwise have no noise, and be a factor by itself.
        usual = np.median((squares / np.maximum(dof * shown * variance, 1e-300))[known])
        least = LEAST_OWN_NOISE * min(usual, 1) * variance * dof * shown
        squares = np.where(own > 0.25, np.maximum(squares, least), squares)
        pool = learn_pool(squares * shown, dof * shown**2)
    return *pool.posterior(squares * shown, dof * shown**2), pool


def residual_dof(fit: Regressed, copies: float) -> np.ndarray:
    """The independent entries that each column's regression leaves over."""
    return np.maximum(fit.observed / copies - fit.used, 0)


@dataclass(frozen=True, eq=False)
class Pilot:
    """A sample of n rows and c columns, and the model learned on it."""

    values: np.ndarray  # (n, c) less `offset`, with NaN for gaps and wild cells
    design: np.ndarray  # (n, q) ones, then any covariates
    offset: np.ndarray  # (c,)
    variance: np.ndarray  # (c,) of the whole column
    adaptive: bool
    kurtosis: np.ndarray  # (c,)
    sparseness: np.ndarray  # (c,)
    rounding: float  # The least noise variance that whole numbers can show, or 0 for others.
    copies: float
    max_rank: int
    filled: np.ndarray
    noise: np.ndarray  # (c,) variances
    weights: np.ndarray  # (n,)
    tails: Tails
    wild_rows: np.ndarray  # (n,) whether most of a row's cells lie far out
    column_pool: Pool = EQUAL
    row_scales: RowScales = ALIKE
    factors: Factors = None  # type: ignore[assignment]  # After the first round.
    columns: Regressed = None  # type: ignore[assignment]
    dof: np.ndarray = None  # type: ignore[assignment]  # (c,) of each noise variance

    @cached_property
    def gaps(self) -> np.ndarray:
        """(n, c)."""
        return np.isnan(self.values)

    def standard(self, values: np.ndarray) -> np.ndarray:
        """Values with unit noise."""
        scaled = np.multiply(values, self.noise**-0.5, order="C")
        scaled *= np.sqrt(self.weights)[:, None]
        return scaled

    def _decomposed(self, wanted: int, most: int) -> Factors:
        """At most ``most`` factors, looking first among ``wanted``."""
        n, matrix = len(self.values), self.standard(self.filled)
        fixed = np.linalg.qr(self.design * np.sqrt(self.weights)[:, None])[0]
        effects = fixed.T @ matrix
        subtract_product(matrix, fixed, effects)
        rows, columns = n / self.copies - fixed.shape[1], int(np.count_nonzero(self.variance))
        most = min(most, self.max_rank, most_factors(rows, columns))
        left, squares, right = leading_singular(matrix, max(1, min(wanted, most)))
        rank = min(most, clear_of_noise(squares / self.copies, rows, columns))
        left, right = left[:, :rank].copy(), right[:, :rank].copy()
        factors = Factors(fixed, left, squares[:rank], right, self.copies)
        if rank and self.gaps.any():
            factors = factors.rescored(np.where(self.gaps, np.nan, matrix))
        return factors

    def round(self, most: int, rescale: bool = True) -> "Pilot":
        """New factors and fills, and with ``rescale``, new noise variances and weights."""
        factors = self._decomposed(2 * self.factors.rank + 8 if self.factors else 12, most)
        residual = self.standard(self.values)
        ridge, filled = factors.of_columns, self.filled
        fit = ridge.fit(residual)
        subtract_product(residual, ridge.design, fit.coefficients)
        if self.gaps.any():
            unweighted = ridge.design / np.sqrt(self.weights)[:, None]
            fitted = unweighted @ (fit.coefficients * np.sqrt(self.noise))
            filled, residual[self.gaps] = np.where(self.gaps, fitted, self.values), 0
        found = replace(self, factors=factors, columns=fit, filled=filled)
        found.__dict__["gaps"] = self.gaps
        return found._rescaled(residual) if rescale else found

    def _rescaled(self, residual: np.ndarray) -> "Pilot":
        factors, fit, n = self.factors, self.columns, len(residual)
        second = kernels.density.column_powers(residual, np.ones(n)).second
        noise, dof, column_pool = column_noise(
            second * self.noise / self.copies,
            residual_dof(fit, self.copies),
            factors.of_rows.leverage,
            self.variance,
            equal=not self.adaptive,
        )
        if self.adaptive:
            counts = np.maximum(fit.observed / self.copies, 1)
            noise = np.maximum(noise, self.variance * self.sparseness / counts)
        found = replace(self, noise=noise, dof=dof, column_pool=column_pool)
        if self.adaptive:
            # Each row's distance from what the others predict, under the new noise variances.
            pull = np.minimum(self.copies * factors.of_columns.leverage, 0.999)
            distance = np.square(residual, out=residual) @ (self.noise / noise) / (1 - pull) ** 2
            distance += n * np.square(factors.left) @ factors.of_rows.kept
            entries = np.count_nonzero(~self.gaps & (self.variance > 0), axis=1).astype(float)
            distance /= self.weights
            pool = learn_pool(distance, entries, least_dof=LEAST_NU, robust=False)
            rows = RowScales(pool, float(np.median(pool.posterior(distance, entries)[0])))
            found = replace(found, weights=rows.weights(distance, entries), row_scales=rows)
        found.__dict__["gaps"] = self.gaps
        return found

    def _near(self, previous: "Pilot") -> bool:
        """Whether the last round moved each thing by less than its own uncertainty."""
        rank, gaps = self.factors.rank, self.gaps
        if not previous.factors or rank > 1.05 * previous.factors.rank:
            return False
        if np.isinf(self.row_scales.pool.dof) != np.isinf(previous.row_scales.pool.dof):
            return False
        n, c = gaps.shape
        for now, then, size in (
            (self.noise, previous.noise, n),
            (self.weights, previous.weights, c),
        ):
            if np.square(np.log(now / then)).mean() > max(1 / size, SETTLED / 5):
                return False
        if not gaps.any():
            return True
        moved = np.square(self.standard(self.filled - previous.filled)).mean()
        return bool(moved < SETTLED * max(gaps.mean(), 0.02))

    def settled(self) -> "Pilot":
        """After as many rounds as change anything."""
        pilot = self
        for _ in range(MAX_ROUNDS if self.gaps.any() else MAX_ROUNDS // 5):
            previous, pilot = pilot, pilot.round(pilot.max_rank)
            if pilot._near(previous):
                break
        # The factors are those of the table as it was scaled and weighted before the last round.
        return replace(pilot, noise=previous.noise, weights=previous.weights)

    def without(self, rows: np.ndarray) -> "Pilot":
        """Refitted without the rows in a mask, so that they reach no other row's fills."""
        names = "values", "design", "filled", "weights", "wild_rows"
        kept = {name: getattr(self, name)[~rows] for name in names}
        return replace(self, **kept).round(self.factors.rank, rescale=False)


def _weighted_moments(
    values: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's mean, and its variance and kurtosis with entries times their weights' roots."""
    count, _, least, greatest = kernels.density.summarise_columns(values)
    mean = np.where(least == greatest, least, weighted_mean(values, weights))
    unit = np.where(greatest > least, greatest - least, 1)
    second, fourth = kernels.density.column_powers((values - mean) / unit, np.sqrt(weights))
    return mean, second * unit**2 / np.maximum(count - 1, 1), kurtosis(second, fourth, count)


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of each column's observed entries, or 0 if it has none."""
    mean = weights @ values / weights.sum()
    if len(gappy := np.flatnonzero(np.isnan(mean))):
        chosen = values if len(gappy) == len(mean) else values[:, gappy]
        seen = chosen == chosen
        mean[gappy] = weights @ np.where(seen, chosen, 0) / np.maximum(weights @ seen, 1e-300)
    return mean


def _rounding_variance(values: np.ndarray, variance: np.ndarray) -> float:
    """Sheppard's 1 / 12 for whole numbers, unless that is much of a usual column's variance."""
    if not variance.any() or (values[:64] % 1 > 0).any() or (values % 1 > 0).any():
        return 0.0
    return float(min(1 / 12, LEAST_OWN_NOISE * np.median(variance[variance > 0])))


def _start(
    values: np.ndarray, tame: np.ndarray, design: np.ndarray, adaptive: bool, **settings: object
) -> Pilot:
    """Before any round: all variance is noise, and only rows far larger than most are lighter.

    ``tame`` is ``values`` with every far cell drawn in, even those of wild rows.
    """
    weights = np.ones(len(values))
    mean, variance, spikes = _weighted_moments(tame, weights)
    counts = np.count_nonzero(values == values, axis=0) - 1.0
    if adaptive and variance.any():
        squares = np.square((values - mean) / np.sqrt(np.where(variance > 0, variance, np.inf)))
        size = np.nansum(squares, axis=1) / np.maximum((squares == squares).sum(axis=1), 1)
        weights /= np.maximum(size / max(VOID * np.median(size), 1), 1)
        mean, variance, spikes = _weighted_moments(values, weights)
    noise = column_noise(variance * counts, counts, 0 * counts, variance, equal=not adaptive)[0]
    centred = values - mean
    filled = np.nan_to_num(centred) if counts.min() < len(values) - 1 else centred
    known = {
        "kurtosis": spikes,
        "rounding": _rounding_variance(values, variance),
        "sparseness": sparseness(values, spikes),
        "filled": filled,
        "noise": noise,
        "weights": weights,
    } | settings
    return Pilot(centred, design, mean, variance, adaptive, **known)  # type: ignore[arg-type]


def learn_pilot(
    values: np.ndarray, design: np.ndarray, adaptive: bool, copies: float, entries: float
) -> Pilot:
    """Fit a sample of a table that has ``entries`` in all. Unless ``adaptive``, noise is equal."""
    gaps, tails = np.isnan(values), Tails(entries)
    max_rank = MAX_GAPPY_RANK if gaps.mean() > 1e-3 else min(values.shape)
    suspects = lopsided_columns(values) if adaptive else np.empty(0, int)
    chosen = values[:, suspects]
    bulk = Bulk.of(chosen, tails)
    far = bulk.beyond(chosen)
    ordinary = in_ordinary_rows(far.sum(axis=1), (~gaps).sum(axis=1))
    tails = tails.stretched(bulk.distances(chosen, far & ordinary[:, None]))
    if far.any():
        bulk = Bulk.of(chosen, tails)
        far = bulk.beyond(chosen)
    settings = {"copies": copies, "max_rank": max_rank, "tails": tails, "wild_rows": ~ordinary}
    tame = drawn_in = values
    if far.any():
        tame, drawn_in, far = values.copy(), values.copy(), far & ordinary[:, None]
        tame[:, suspects] = np.clip(chosen, bulk.centre - bulk.edge, bulk.centre + bulk.edge)
        drawn_in[ordinary] = tame[ordinary]
    if far.any():  # Drawn in, far cells leave a cluster's pattern there to be found.
        first = _start(drawn_in, tame, design, adaptive, **settings).round(max_rank)
        roots = np.sqrt(first.weights)
        wild = unexplained(chosen, far, bulk.centre, roots, first.factors.of_columns)
        drawn_in[:, suspects] = np.where(wild, np.nan, chosen)
        tame[ordinary] = drawn_in[ordinary]
    return _start(drawn_in, tame, design, adaptive, **settings).settled()
