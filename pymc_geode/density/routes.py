"""Principal axes of several sets of rows at once, by a route that suits the table's shape.

Wide tables go through their Gram matrix and tall ones through their covariance. When even the
short side is long, that matrix is never formed, and randomized passes find its leading vectors.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_geode.density.eigen import OVERSAMPLING, Eigen, krylov_eigen, leading_eigen
from pymc_geode.density.regression import subtract_product
from pymc_geode.density.statistics import ALL_ROWS, squared_lengths
from pymc_geode.runtime import parallel_map
from pymc_geode.tables.blocks import Result, long_axis, over_blocks, spans
from pymc_geode.tables.inputs import Table

MAX_STORED_SIDE = 3000
KRYLOV_ENTRIES = 3_000_000  # Splits share their passes until one step's vectors hold this many.

type Work = Callable[..., Result]


def _centred(axis: int, raw: np.ndarray, offset: np.ndarray, fills: sparse.csr_array) -> np.ndarray:
    """A float64 block less the offsets, its gaps filled, with the long axis first."""
    block = np.subtract(raw, offset, dtype=float)
    block = block.T if axis else block
    if fills.nnz:
        block[np.repeat(np.arange(len(block)), np.diff(fills.indptr)), fills.indices] = fills.data
    return block


def _wide_block(
    work: Work, raw: np.ndarray, fills: sparse.csr_array, offset: np.ndarray, *along: np.ndarray
) -> Result:
    return work(_centred(1, raw, offset, fills), *along)


def _tall_block(
    work: Work, offset: np.ndarray, raw: np.ndarray, fills: sparse.csr_array, *along: np.ndarray
) -> Result:
    return work(_centred(0, raw, offset, fills), *along)


@dataclass(frozen=True, eq=False)
class Prepared:
    """A table made ready for its axes to be found: filled, scaled and weighted, without a copy."""

    table: Table
    design: np.ndarray  # (N, q) ones, then any covariates
    offset: np.ndarray  # (D,) close to each column's mean
    scale: np.ndarray  # (D,)
    weights: np.ndarray  # (N,) 0 for a row with no data
    fills: sparse.csr_array  # Less the offsets, at gaps and wild cells, with the long axis first.
    spread: np.ndarray | None = None  # (D,) or (D, D) the fills' covariance, averaged over rows
    sums: Sequence[np.ndarray] = ()  # What its route would make of a first pass, if already made.

    @property
    def stored(self) -> bool:
        """Whether the short side is short enough to hold a square matrix of it."""
        return min(self.table.shape) <= MAX_STORED_SIDE

    def run(self, work: Work, *along: np.ndarray, least: int = 16) -> Result:
        """A pass over blocks that are filled, centred and have the long axis first."""
        values = self.table.values
        if long_axis(values):
            run, along = partial(_wide_block, work), (self.offset, *along)
        else:
            run = partial(_tall_block, work, self.offset)
        return over_blocks(values, run, self.fills, *along, label="Finding axes", least=least)


class Subspace(NamedTuple):
    """At c columns, each divided by its scale."""

    effects: np.ndarray  # (c, q) of the design. The first is the mean, less the offset.
    axes: np.ndarray  # (c, d)


class Scores(NamedTuple):
    """Of some filled rows."""

    length: np.ndarray  # (n,) squared distance from the mean
    scores: np.ndarray  # (n, d)


class Route(ABC):
    """Fits one subspace per split, each to the rows outside the fold that the split names."""

    def __init__(self, data: Prepared, folds: np.ndarray) -> None:
        self.data, self.folds = data, folds
        self.sums = data.sums or self._first_pass()

    def weights(self, split: int) -> np.ndarray:
        """(N,) those of the rows that a split is fitted to, and 0 for the others."""
        return self.data.weights * ((self.folds != split) | (split == ALL_ROWS))

    def held_out(self, split: int) -> np.ndarray:
        """The rows that a split scores: its fold, or every row if it leaves none out."""
        return np.flatnonzero((self.folds == split) | (split == ALL_ROWS))

    def solve(self, splits: Sequence[int], n_axes: int) -> dict[int, Eigen]:
        """Each split's leading eigenvalues and vectors."""
        if self.data.stored:
            solve = partial(self._solve_stored, n_axes)
            return dict(zip(splits, parallel_map(solve, splits, "Cross-fitting")))
        side, found = min(self.data.table.shape), []
        for span in spans(len(splits), KRYLOV_ENTRIES // (side * (n_axes + OVERSAMPLING)) + 1):
            together = splits[span]
            found += krylov_eigen(partial(self._products, together), side, len(together), n_axes)
        return dict(zip(splits, found))

    @abstractmethod
    def _first_pass(self) -> Sequence[np.ndarray]:
        """The sums that serve every split."""

    @abstractmethod
    def _solve_stored(self, n_axes: int, split: int) -> Eigen:
        """One split's eigenpairs, from the stored sums."""

    @abstractmethod
    def _products(self, splits: Sequence[int], blocks: list[np.ndarray]) -> Sequence[np.ndarray]:
        """Each split's matrix times its block, in one pass."""

    @abstractmethod
    def cosines(self, first: Eigen, second: Eigen) -> np.ndarray:
        """(d, d) between the full table's axes, and those of a split."""

    @abstractmethod
    def scores(self, eigen: dict[int, Eigen], rows: dict[int, np.ndarray]) -> dict[int, Scores]:
        """Some rows for each of some splits, on its subspace."""

    @abstractmethod
    def subspaces(
        self, eigen: dict[int, Eigen], columns: dict[int, np.ndarray]
    ) -> dict[int, Subspace]:
        """Each of some splits' subspace, at some columns."""


def _marks(size: int, chosen: dict[int, np.ndarray]) -> np.ndarray:
    marks = np.zeros((size, len(chosen)), bool)
    for i, positions in enumerate(chosen.values()):
        marks[positions, i] = True
    return marks


def _gram(block: np.ndarray, scale: np.ndarray) -> Result:
    if (scale != 1).any():
        block /= scale[:, None]
    return [block.T @ block], []


def _gram_times(right: np.ndarray, block: np.ndarray, scale: np.ndarray) -> Result:
    block /= scale[:, None]
    return [block.T @ (block @ right), np.einsum("ji,ji->i", block, block)], []


def _combine_rows(
    combinations: list[np.ndarray],
    raw: np.ndarray,
    fills: sparse.csr_array,
    *per_column: np.ndarray,
) -> Result:
    offset, spread, scale, wanted = per_column
    # Centring costs as much as the product, and can come after it where that loses few digits.
    late = not fills.nnz and raw.dtype == float and (np.abs(offset) <= 1e3 * spread).all()
    block, parts = raw.T if late else _centred(1, raw, offset, fills), []
    for want, rows in zip(wanted.T, combinations):
        at = slice(None) if want.all() else want
        parts.append(
            (block[at] @ rows - late * offset[at, None] * rows.sum(axis=0)) / scale[at, None]
        )
    return [], parts


class Wide(Route):
    """Eigenvectors over the rows. Axes are combinations of rows, formed only where needed."""

    def _first_pass(self) -> Sequence[np.ndarray]:
        data = self.data
        return data.run(_gram, data.scale, least=len(self.folds))[0] if data.stored else ()

    def _regression(self, split: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The weights' roots (N, 1), the design times them (N, q), and its pseudo-inverse."""
        roots = np.sqrt(self.weights(split))[:, None]
        return roots, roots * self.data.design, np.linalg.pinv(roots * self.data.design)

    def _solve_stored(self, n_axes: int, split: int) -> Eigen:
        roots, design, inverse = self._regression(split)
        fitted = np.flatnonzero(roots)
        design, inverse = design[fitted], inverse[:, fitted]
        gram = (self.sums[0][fitted] * roots[fitted])[:, fitted] * roots[fitted, 0]
        gram -= design @ (inverse @ gram)
        gram -= (gram @ inverse.T) @ design.T
        values, vectors = leading_eigen(gram, n_axes)
        padded = np.zeros((len(roots), n_axes))
        padded[fitted] = vectors
        return values, padded

    def _gram_times(self, blocks: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
        right, data = np.hstack(blocks), self.data
        if data.stored:
            product, diagonal = self.sums[0] @ right, self.sums[0].diagonal()
        else:
            (product, diagonal), _ = data.run(partial(_gram_times, right), data.scale, least=512)
        return np.hsplit(product, len(blocks)), diagonal

    def _products(self, splits: Sequence[int], blocks: list[np.ndarray]) -> list[np.ndarray]:
        fits = list(map(self._regression, splits))
        inner = [r * (b - x @ (inverse @ b)) for (r, x, inverse), b in zip(fits, blocks)]
        outer = [r * product for (r, _, _), product in zip(fits, self._gram_times(inner)[0])]
        return [b - x @ (inverse @ b) for (_, x, inverse), b in zip(fits, outer)]

    def cosines(self, first: Eigen, second: Eigen) -> np.ndarray:
        lengths = np.sqrt(np.where(second[0] > 0, second[0], np.inf))
        return np.sqrt(first[0])[:, None] * (first[1].T @ second[1]) / lengths

    def _combinations(self, split: int, eigen: Eigen) -> np.ndarray:
        """(N, q + d): the combinations of rows that give each effect, then each axis."""
        (values, vectors), (roots, design, inverse) = eigen, self._regression(split)
        axes = vectors - design @ (inverse @ vectors)
        return roots * np.hstack([inverse.T, axes / np.sqrt(np.where(values > 0, values, np.inf))])

    def scores(self, eigen: dict[int, Eigen], rows: dict[int, np.ndarray]) -> dict[int, Scores]:
        combinations = [self._combinations(split, eigen[split]) for split in rows]
        products, diagonal = self._gram_times(combinations)
        q, found = self.data.design.shape[1], {}
        for (split, chosen), combination, product in zip(rows.items(), combinations, products):
            design, own = self.data.design[chosen], product[chosen]
            of_mean = design @ (combination[:, :q].T @ product)
            length = diagonal[chosen] + (design * (of_mean[:, :q] - 2 * own[:, :q])).sum(axis=1)
            found[split] = Scores(np.maximum(length, 0), own[:, q:] - of_mean[:, q:])
        return found

    def subspaces(
        self, eigen: dict[int, Eigen], columns: dict[int, np.ndarray]
    ) -> dict[int, Subspace]:
        data, q = self.data, self.data.design.shape[1]
        work = partial(_combine_rows, [self._combinations(s, eigen[s]) for s in columns])
        along = data.offset, data.table.scan.spread, data.scale, _marks(len(data.scale), columns)
        _, parts = over_blocks(data.table.values, work, data.fills, *along, label="Finding axes")
        return {split: Subspace(part[:, :q], part[:, q:]) for split, part in zip(columns, parts)}


def _fold_sums(
    n_folds: int, scatter: bool, block: np.ndarray, folds: np.ndarray, *per_row: np.ndarray
) -> Result:
    design, roots = per_row
    if (roots != 1).any():
        block *= roots[:, None]
    parts = [block[folds == fold] for fold in range(n_folds)]
    crossed = [(roots[:, None] * design)[folds == fold].T @ part for fold, part in enumerate(parts)]
    return [np.array(crossed), *(part.T @ part for part in parts if scatter)], []


def _scatter_times(right: np.ndarray, block: np.ndarray, weights: np.ndarray) -> Result:
    spread_out = np.repeat(weights, right.shape[1] // weights.shape[1], axis=1)
    return [block.T @ ((block @ right) * spread_out)], []


def _score_rows(
    subspaces: list[Subspace], scale: np.ndarray, block: np.ndarray, *per_row: np.ndarray
) -> Result:
    (wanted, design), parts = per_row, []
    if (scale != 1).any():
        block /= scale
    for (effects, axes), want in zip(subspaces, wanted.T):
        rows = np.ascontiguousarray(block[want])
        subtract_product(rows, design[want], effects.T)
        parts += [squared_lengths(rows), rows @ axes]
    return [], parts


class Tall(Route):
    """Eigenvectors over the columns, which are the axes themselves.

    Its sums are in the data's units: each fold's product with the design, then, if they are
    stored, each fold's scatter matrix.
    """

    def _first_pass(self) -> Sequence[np.ndarray]:
        data = self.data
        work = partial(_fold_sums, self.folds.max() + 1, data.stored)
        least = min(8 * len(data.scale), 4096) if data.stored else 16
        return data.run(work, self.folds, data.design, np.sqrt(data.weights), least=least)[0]

    def _regression(self, split: int) -> tuple[np.ndarray, np.ndarray]:
        """The scaled rows' weighted product with the design, and its effects. Both are (D, q)."""
        design, crossed = self.data.design, self.sums[0]
        crossed = (crossed[np.arange(len(crossed)) != split].sum(axis=0) / self.data.scale).T
        square = design.T * self.weights(split) @ design
        return crossed, crossed @ np.linalg.pinv(square, rcond=1e-12, hermitian=True)

    def scatter(self, split: int) -> np.ndarray:
        """(D, D): of the scaled and weighted rows about their means, as expected given the gaps."""
        (crossed, effects), data = self._regression(split), self.data
        scatter = self._total - (0 if split == ALL_ROWS else self.sums[1 + split])
        if data.spread is not None:
            spread = np.diag(data.spread) if data.spread.ndim == 1 else data.spread
            scatter += np.count_nonzero(self.weights(split)) * spread
        if (data.scale != 1).any():
            scatter /= data.scale
            scatter /= data.scale[:, None]
        subtract_product(scatter, effects, crossed.T)
        return scatter

    @cached_property
    def _total(self) -> np.ndarray:
        return np.ascontiguousarray(reduce(np.add, self.sums[1:]))

    def _solve_stored(self, n_axes: int, split: int) -> Eigen:
        return leading_eigen(self.scatter(split), n_axes)

    def cosines(self, first: Eigen, second: Eigen) -> np.ndarray:
        return first[1].T @ second[1]

    def _products(self, splits: Sequence[int], blocks: list[np.ndarray]) -> list[np.ndarray]:
        scale = self.data.scale[:, None]
        work = partial(_scatter_times, np.hstack(blocks) / scale)
        weights = np.column_stack(list(map(self.weights, splits)))
        (product,), _ = self.data.run(work, weights, least=512)
        parts = zip(np.hsplit(product / scale, len(blocks)), map(self._regression, splits), blocks)
        return [part - effects @ (crossed.T @ block) for part, (crossed, effects), block in parts]

    def scores(self, eigen: dict[int, Eigen], rows: dict[int, np.ndarray]) -> dict[int, Scores]:
        data = self.data
        subspaces = [Subspace(self._regression(split)[1], eigen[split][1]) for split in rows]
        work = partial(_score_rows, subspaces, data.scale)
        _, parts = data.run(work, _marks(len(self.folds), rows), data.design)
        return dict(zip(rows, map(Scores, parts[::2], parts[1::2])))

    def subspaces(
        self, eigen: dict[int, Eigen], columns: dict[int, np.ndarray]
    ) -> dict[int, Subspace]:
        return {s: Subspace(self._regression(s)[1][c], eigen[s][1][c]) for s, c in columns.items()}
