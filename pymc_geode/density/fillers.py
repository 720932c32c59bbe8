"""Two models that fill gaps: low rank by alternating regressions, and full covariance by EM."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_geode import kernels
from pymc_geode.density.eigen import leading_eigen
from pymc_geode.runtime import parallel_map
from pymc_geode.tables.blocks import spans

SETTLED = 0.01  # Stop once a round moves the fills' squares by this share of the noise.


@dataclass(frozen=True)
class Regression:
    """Predicts the gaps of each row of a block from its other entries."""

    design: np.ndarray
    penalty: np.ndarray
    offset: np.ndarray | float

    def fill(self, block: np.ndarray) -> np.ndarray:
        """A copy of the block with no gaps."""
        filled = np.subtract(block, self.offset, order="C")
        whole = self.design.T @ self.design

        def work(span: slice) -> None:
            kernels.density.fill_by_ridge(filled[span], self.design, whole, self.penalty)

        step = int(3e8 // (len(self.design) * (len(whole) + 16) ** 2)) + 1
        list(parallel_map(work, spans(len(filled), step), "Filling gaps"))
        filled += self.offset
        return filled


@dataclass(frozen=True)
class LowRank:
    """A filled matrix, its singular value decomposition, and the noise that this leaves."""

    filled: np.ndarray
    mean: np.ndarray
    left: np.ndarray
    squares: np.ndarray
    right: np.ndarray
    noise: float
    max_rank: int
    spread = None

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.squares)

    @classmethod
    def of(cls, filled: np.ndarray, observed: float, rank: int, max_rank: int) -> "LowRank":
        """Of ``rank`` singular values, keep those clear of the largest that noise would give."""
        max_rank = max(1, min(max_rank, min(filled.shape) * 3 // 4))
        mean = filled.mean(axis=0)
        wide = filled.shape[1] > filled.shape[0]
        short = filled - mean if wide else (filled - mean).T
        gram = short @ short.T
        squares, vectors = leading_eigen(gram, max(1, min(rank, max_rank)))
        ranks = np.arange(len(squares) + 1)
        rows, columns = np.maximum(filled.shape[0] - 1 - ranks, 0), filled.shape[1] - ranks
        rest = np.maximum(gram.trace() - np.append(0, np.cumsum(squares)), 1e-13 * gram.trace())
        level = (rest + 1e-300) / np.maximum(rows * columns, 1)
        edge = level * (np.sqrt(rows) + np.sqrt(columns)) ** 2
        clear = np.flatnonzero(squares > edge[1:] * (1.03 / observed))
        rank = clear[-1] + 1 if len(clear) else 0
        vectors = vectors[:, :rank].copy()
        other = short.T @ (vectors / np.sqrt(squares[:rank]))
        left, right = (vectors, other) if wide else (other, vectors)
        return cls(filled, mean, left, squares[:rank], right, level[rank] / observed, max_rank)

    def _penalty(self, samples: int) -> np.ndarray:
        signal = np.maximum(self.squares / samples - self.noise, 0.05 * self.noise)
        return np.maximum(self.noise / signal, 1e-12)

    def fill(self, block: np.ndarray) -> np.ndarray:
        """A copy of some rows with no gaps."""
        return Regression(self.right, self._penalty(len(self.left)), self.mean).fill(block)

    def down_columns(self) -> Regression:
        """For the gaps in a column, whose own mean is one more unknown."""
        design = np.column_stack([np.full(len(self.left), len(self.left) ** -0.5), self.left])
        return Regression(design, np.append(1e-12, self._penalty(len(self.right))), 0.0)

    def refined(self, data: np.ndarray, rounds: int) -> "LowRank":
        """Alternate between rows and columns, doubling the rank while that finds more than noise."""
        model, gaps = self, np.isnan(data).mean()
        for _ in range(rounds):
            previous = model
            if model.rank:
                scores = (model.fill(data) - model.mean) @ model.right
                scores -= scores.mean(axis=0)
                left, roots, _ = np.linalg.svd(scores, full_matrices=False)
                model = replace(model, left=left, squares=roots**2)
            filled = model.down_columns().fill(data.T).T
            model = LowRank.of(filled, 1 - gaps, max(2 * model.rank, 8), self.max_rank)
            moved = np.square(filled - previous.filled).mean() / max(gaps, 0.02)
            if moved < SETTLED * model.noise and model.rank <= 1.05 * previous.rank:
                break
        return model

    def refitted(self, data: np.ndarray, keep: np.ndarray) -> "LowRank":
        """The model of some of the rows."""
        observed = 1 - np.isnan(data[keep]).mean()
        start = LowRank.of(self.filled[keep], observed, self.rank, self.max_rank)
        return start.refined(data[keep], 1)


@dataclass(frozen=True)
class FullCovariance:
    """A Gaussian over the columns, for tall data whose rank is not small beside its width.

    There the fills' own uncertainty matters: ``spread`` is what it adds to the covariance.
    """

    filled: np.ndarray
    mean: np.ndarray
    precision: np.ndarray
    spread: np.ndarray

    @property
    def rank(self) -> int:
        """The number of columns."""
        return len(self.mean)

    @classmethod
    def of(cls, filled: np.ndarray, spread: np.ndarray) -> "FullCovariance":
        """The M step. A ridge makes up for how few rows understate each column's own variance."""
        (n, width), mean = filled.shape, filled.mean(axis=0)
        covariance = (filled - mean).T @ (filled - mean) / n + spread
        diagonal = np.diag_indices(width)
        covariance[diagonal] += 1e-11 * covariance.trace() / width
        covariance[diagonal] += width / n / np.linalg.inv(covariance).diagonal()
        return cls(filled, mean, np.linalg.inv(covariance), spread)

    def _expectations(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        filled, spread = np.subtract(block, self.mean, order="C"), np.zeros(self.precision.shape)
        kernels.density.fill_by_precision(filled, self.precision, spread)
        return filled + self.mean, spread / max(len(block), 1)

    def fill(self, block: np.ndarray) -> np.ndarray:
        """A copy of some rows with no gaps."""
        return self._expectations(block)[0]

    def refined(self, data: np.ndarray, rounds: int) -> "FullCovariance":
        """Rounds of EM."""
        model = self
        for _ in range(rounds):
            previous, model = model, FullCovariance.of(*model._expectations(data))
            moved = np.square(model.filled - previous.filled).mean(axis=0).sum()
            if moved <= 0.03 * SETTLED * model.spread.trace():
                break
        return model

    def refitted(self, data: np.ndarray, keep: np.ndarray) -> "FullCovariance":
        """The model of some of the rows."""
        return FullCovariance.of(self.filled[keep], self.spread).refined(data[keep], 3)
