"""Principal axes of several sets of rows at once, by a route that suits the table's shape.

Wide tables go through their Gram matrix and tall ones through their covariance. When even the
short side is long, that matrix is never formed, and randomized passes find its leading vectors.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from pymc_geode.density.completion import Completion
from pymc_geode.density.eigen import Eigen, krylov_eigen, leading_eigen
from pymc_geode.density.statistics import ALL_ROWS, squared_lengths
from pymc_geode.runtime import parallel_map
from pymc_geode.tables.blocks import Result, long_axis, over_blocks
from pymc_geode.tables.inputs import Table

MAX_STORED_SIDE = 3000


def _centred(axis: int, raw: np.ndarray, offset: np.ndarray, fills: Any) -> np.ndarray:
    """A float64 block less the column means, its gaps filled, with the long axis first."""
    block = np.subtract(raw, offset, dtype=float)
    block = block.T if axis else block
    if fills.nnz:
        block[np.repeat(np.arange(len(block)), np.diff(fills.indptr)), fills.indices] = fills.data
    return block


def _wide_block(work: Any, raw: np.ndarray, fills: Any, offset: np.ndarray, *along: Any) -> Result:
    return work(_centred(1, raw, offset, fills), *along)


def _tall_block(work: Any, offset: np.ndarray, raw: np.ndarray, fills: Any, *along: Any) -> Result:
    return work(_centred(0, raw, offset, fills), *along)


class Route(ABC):
    """Fits one subspace per split, each to the rows outside the fold that the split names.

    ``completion`` fills the gaps, if there are any. Rows whose fold is negative have no data, and
    are never fitted.
    """

    def __init__(
        self, table: Table, completion: Completion | None, folds: np.ndarray, splits: Sequence[int]
    ) -> None:
        self.table, self.folds, self.splits = table, folds, list(splits)
        empty = sparse.csr_array((max(table.shape), min(table.shape)))
        self.fills = completion.fills() if completion else empty
        self.spread = completion.model.spread if completion else None
        self.stored = min(table.shape) <= MAX_STORED_SIDE
        self.training = {split: (folds != split) & (folds >= 0) for split in splits}
        self.eigen: dict[int, Eigen] = {}

    def held_out(self, split: int) -> np.ndarray:
        """The rows that a split scores: its fold, or every row if it leaves none out."""
        return np.flatnonzero((self.folds == split) | (split == ALL_ROWS))

    def _pass(self, work: Any, *along: Any, least: int = 16) -> Result:
        values, offset = self.table.values, self.table.scan.mean
        if long_axis(values):
            run, along = partial(_wide_block, work), (offset, *along)
        else:
            run = partial(_tall_block, work, offset)
        return over_blocks(values, run, self.fills, *along, label="Finding axes", least=least)

    def solve(self, n_axes: int) -> None:
        """Find each split's leading axes."""
        if self.stored:
            self._matrices  # noqa: B018  (read the data before the threads start)
            solve = partial(self._solve_stored, n_axes)
            found = list(parallel_map(solve, self.splits, "Cross-fitting"))
        else:
            found = krylov_eigen(self._products, min(self.table.shape), len(self.splits), n_axes)
        self.eigen = dict(zip(self.splits, found))

    @property
    @abstractmethod
    def _matrices(self) -> Any:
        """What the stored route keeps from its pass over the data."""

    @abstractmethod
    def _solve_stored(self, n_axes: int, split: int) -> Eigen:
        """One split's eigenpairs, from the stored matrices."""

    @abstractmethod
    def _products(self, blocks: list[np.ndarray]) -> Sequence[np.ndarray]:
        """Each split's matrix times its block, in one pass."""

    @abstractmethod
    def scores(self, rows: dict[int, np.ndarray]) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """By split: some filled rows' squared distances from its mean, and their scores."""

    @abstractmethod
    def subspaces(
        self, columns: dict[int, np.ndarray], n_axes: int
    ) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """By split: its mean less the column means, and its axes, at some columns."""


def _gram(block: np.ndarray) -> Result:
    return [block.T @ block], []


def _gram_times(right: np.ndarray, block: np.ndarray) -> Result:
    return [block.T @ (block @ right), np.einsum("ji,ji->i", block, block)], []


def _combine_rows(weights: list[np.ndarray], block: np.ndarray, wanted: np.ndarray) -> Result:
    picked = [block if want.all() else block[want] for want in wanted.T]
    return [], [columns @ weight for columns, weight in zip(picked, weights)]


class Wide(Route):
    """Eigenvectors over the rows. Axes are combinations of rows, formed only where needed."""

    @cached_property
    def _matrices(self) -> np.ndarray:
        return self._pass(_gram, least=self.table.shape[0])[0][0]

    def _solve_stored(self, n_axes: int, split: int) -> Eigen:
        training = self.training[split]
        gram = self._matrices[training][:, training]
        means = gram.mean(axis=0)
        gram -= means
        gram -= (means - means.mean())[:, None]
        values, vectors = leading_eigen(gram, n_axes)
        padded = np.zeros((len(training), n_axes))
        padded[training] = vectors
        return values, padded

    def _gram_times(self, blocks: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
        right = np.hstack(blocks)
        if self.stored:
            product, diagonal = self._matrices @ right, self._matrices.diagonal()
        else:
            (product, diagonal), _ = self._pass(partial(_gram_times, right), least=512)
        return np.hsplit(product, len(blocks)), diagonal

    def _centre(self, split: int, block: np.ndarray) -> np.ndarray:
        training = self.training[split]
        return (block - block[training].mean(axis=0)) * training[:, None]

    def _products(self, blocks: list[np.ndarray]) -> list[np.ndarray]:
        products, _ = self._gram_times(list(map(self._centre, self.splits, blocks)))
        return list(map(self._centre, self.splits, products))

    def _weights(self, split: int) -> np.ndarray:
        """(N, 1 + d): the combinations of rows that give the mean, then each axis."""
        (values, vectors), training = self.eigen[split], self.training[split]
        axes = self._centre(split, vectors) / np.sqrt(np.where(values > 0, values, np.inf))
        return np.column_stack([training / training.sum(), axes])

    def scores(self, rows: dict[int, np.ndarray]) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        weights = [self._weights(split) for split in rows]
        products, diagonal = self._gram_times(weights)
        found = {}
        for (split, chosen), weight, product in zip(rows.items(), weights, products):
            of_mean = weight[:, 0] @ product
            length = diagonal[chosen] - 2 * product[chosen, 0] + of_mean[0]
            found[split] = np.maximum(length, 0), product[chosen, 1:] - of_mean[1:]
        return found

    def subspaces(
        self, columns: dict[int, np.ndarray], n_axes: int
    ) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        wanted = np.zeros((self.table.shape[1], len(columns)), bool)
        for i, chosen in enumerate(columns.values()):
            wanted[chosen, i] = True
        weights = [self._weights(split)[:, : 1 + n_axes].copy() for split in columns]
        _, parts = self._pass(partial(_combine_rows, weights), wanted)
        return {split: (part[:, 0], part[:, 1:]) for split, part in zip(columns, parts)}


def _fold_sums(n_folds: int, scatter: bool, block: np.ndarray, folds: np.ndarray) -> Result:
    parts = [block[folds == fold] for fold in range(n_folds)]
    sums = np.array([part.sum(axis=0) for part in parts])
    return [sums, *(part.T @ part for part in parts if scatter)], []


def _scatter_times(right: np.ndarray, block: np.ndarray, training: np.ndarray) -> Result:
    mask = np.repeat(training, right.shape[1] // training.shape[1], axis=1)
    return [block.T @ ((block @ right) * mask)], []


def _score_rows(subspaces: list[Any], block: np.ndarray, wanted: np.ndarray) -> Result:
    parts = []
    for (mean, axes), want in zip(subspaces, wanted.T):
        rows = block[want] - mean
        parts += [squared_lengths(rows), rows @ axes]
    return [], parts


class Tall(Route):
    """Eigenvectors over the columns, which are the axes themselves."""

    @cached_property
    def _matrices(self) -> Sequence[np.ndarray]:
        """Each fold's column sums, then, if they are stored, each fold's scatter matrix."""
        work = partial(_fold_sums, self.folds.max() + 1, self.stored)
        least = 8 * self.table.shape[1] if self.stored else 16
        return self._pass(work, self.folds, least=min(least, 4096))[0]

    def _mean(self, split: int) -> np.ndarray:
        sums = self._matrices[0]
        return sums[np.arange(len(sums)) != split].sum(axis=0) / self.training[split].sum()

    def _solve_stored(self, n_axes: int, split: int) -> Eigen:
        mean = self._mean(split)
        scatter = np.outer(mean, -self.training[split].sum() * mean)
        if self.spread is not None:
            scatter += self.training[split].sum() * self.spread
        for fold, part in enumerate(self._matrices[1:]):
            if fold != split:
                scatter += part
        return leading_eigen(scatter, n_axes)

    def _products(self, blocks: list[np.ndarray]) -> list[np.ndarray]:
        training = np.column_stack(list(self.training.values()))
        (product,), _ = self._pass(partial(_scatter_times, np.hstack(blocks)), training, least=512)
        parts = zip(np.hsplit(product, len(blocks)), map(self._mean, self.splits), blocks)
        return [p - n * np.outer(m, m @ b) for (p, m, b), n in zip(parts, training.sum(axis=0))]

    def scores(self, rows: dict[int, np.ndarray]) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        wanted = np.zeros((self.table.shape[0], len(rows)), bool)
        for i, chosen in enumerate(rows.values()):
            wanted[chosen, i] = True
        subspaces = [(self._mean(split), self.eigen[split][1]) for split in rows]
        _, parts = self._pass(partial(_score_rows, subspaces), wanted)
        return dict(zip(rows, zip(parts[::2], parts[1::2])))

    def subspaces(
        self, columns: dict[int, np.ndarray], n_axes: int
    ) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        return {s: (self._mean(s)[c], self.eigen[s][1][c, :n_axes]) for s, c in columns.items()}


def route_for(
    table: Table, completion: Completion | None, folds: np.ndarray, splits: Sequence[int]
) -> Route:
    """The route that suits the table's shape."""
    return (Wide if long_axis(table.values) else Tall)(table, completion, folds, splits)
