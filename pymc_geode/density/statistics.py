"""Rows as a subspace sees them. Nothing after this step depends on the number of columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymc_geode import kernels
from pymc_geode.runtime import require_memory
from pymc_geode.tables.blocks import spans

# The share of a row's squared length that rounding can move in or out of its residual.
ROUNDING = 1e-12
ALL_ROWS = -1  # In place of a fold's number: the subspace that leaves out no fold.
BY_ROW = "entries", "residual", "scores", "offset", "nu"


def squared_lengths(rows: np.ndarray) -> np.ndarray:
    """Of each row of a matrix."""
    return np.einsum("ij,ij->i", rows, rows)


def ragged_positions(start: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The positions ``start[i]:start[i + 1]`` for each i in ``rows``, end to end."""
    sizes = start[rows + 1] - start[rows]
    return np.repeat(start[rows] - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())


def starts(sizes: Any) -> np.ndarray:
    """Where each of several runs begins, then where the last ends."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


class Statistics(NamedTuple):
    """All that GEODE's likelihood needs of n rows, as ``kernels/row.h`` declares it."""

    entries: Any  # (n,) observed
    residual: Any  # (n,) squared distance from the subspace, with gaps at its mean
    scores: Any  # (n, d)
    start: Any  # (n + 1,) row i owns hidden[start[i]:start[i + 1]]
    hidden: Any  # (H, d) for each row, a factor of the axes' Gram matrix over its gaps
    offset: Any  # (n,) added to the log density, such as the Jacobian of the columns' scales
    nu: Any  # (n,) the degrees of freedom of each row's Student's t, or infinity

    @staticmethod
    def complete(
        entries: np.ndarray,
        residual: np.ndarray,
        scores: np.ndarray,
        offset: np.ndarray | float = 0.0,
        nu: float = np.inf,
    ) -> "Statistics":
        """Of rows with no gaps."""
        n, d = scores.shape
        gaps = np.zeros(n + 1, np.int64), np.empty((0, d))
        return Statistics(entries, residual, scores, *gaps, np.full(n, offset), np.full(n, nu))

    @staticmethod
    def empty(d: int) -> "Statistics":
        """Of no rows."""
        return Statistics.complete(np.empty(0), np.empty(0), np.empty((0, d)))

    def take(self, rows: np.ndarray) -> "Statistics":
        """The statistics of some rows."""
        by_row = {name: getattr(self, name)[rows] for name in BY_ROW}
        hidden = self.hidden[ragged_positions(self.start, rows)]
        return Statistics(start=starts(np.diff(self.start)[rows]), hidden=hidden, **by_row)

    @staticmethod
    def join(parts: Sequence["Statistics"]) -> "Statistics":
        """Several sets of rows, end to end."""
        if len(parts) == 1:
            return parts[0]
        joined = {n: np.concatenate([getattr(p, n) for p in parts]) for n in (*BY_ROW, "hidden")}
        return Statistics(start=starts(np.concatenate([np.diff(p.start) for p in parts])), **joined)

    def weights(self, distance: np.ndarray) -> np.ndarray:
        """Each row's expected weight, given its squared Mahalanobis distance."""
        return (1 + self.entries / self.nu) / (1 + distance / self.nu)

    def log_density(self, u: np.ndarray, sigma2: np.ndarray) -> np.ndarray:
        """(draws, n), for ``u`` of shape (draws, d) and ``sigma2`` of shape (draws,)."""
        return kernels.density.row_densities(self, u, sigma2)

    def moments(self, u: np.ndarray, sigma2: float) -> tuple[np.ndarray, ...]:
        """Log density, quadratic form, and the mean and variance / sigma2 of complete scores."""
        return kernels.density.row_moments(self, u, sigma2)


@dataclass(frozen=True, eq=False)
class Projection:
    """Some rows of a table on one subspace, and that subspace's values at the rows' gaps.

    Every column is divided by its scale.
    """

    fold: int  # The fold that the subspace was fitted without.
    rows: np.ndarray  # (n,) positions in the table
    entries: np.ndarray  # (n,) observed
    length: np.ndarray  # (n,) squared distance of the observed entries from the mean
    scores: np.ndarray  # (n, d)
    gaps: sparse.csr_array  # (n, c) over the columns in which these rows have gaps
    mean: np.ndarray  # (c,)
    axes: np.ndarray  # (c, d)
    columns: np.ndarray  # (c,) positions in the table
    offset: np.ndarray  # (n,) added to the log density
    nu: float

    @property
    def residual(self) -> np.ndarray:
        """(n,) squared distance from the subspace, with gaps at its mean."""
        return np.maximum(self.length - squared_lengths(self.scores), 0) + ROUNDING * self.length

    def take(self, chosen: np.ndarray | slice, trim: bool = True) -> "Projection":
        """Some of the rows, by position among them. ``trim`` drops columns that they don't need."""
        fields = ("rows", "entries", "length", "scores", "gaps", "offset")
        taken = {name: getattr(self, name)[chosen] for name in fields}
        if trim and taken["gaps"].nnz < 4 * len(self.mean):
            columns, taken["gaps"] = gap_columns(taken["gaps"])
            taken |= {name: getattr(self, name)[columns] for name in ("mean", "axes", "columns")}
        return replace(self, **taken)

    @staticmethod
    def join(parts: Sequence["Projection"]) -> "Projection":
        """Rows on several subspaces, end to end, each with its own copy of the columns.

        That serves a model whose parameters mean the same on all of them.
        """
        if len(parts) == 1:
            return parts[0]
        names = "rows", "entries", "length", "scores", "mean", "axes", "columns", "offset"
        joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        first = starts([len(part.columns) for part in parts])
        indices = np.concatenate([part.gaps.indices + at for part, at in zip(parts, first)])
        indptr = starts(np.concatenate([np.diff(part.gaps.indptr) for part in parts]))
        gaps = sparse.csr_array(
            (np.ones(len(indices), bool), indices, indptr), (len(indptr) - 1, first[-1])
        )
        return Projection(fold=parts[0].fold, nu=parts[0].nu, gaps=gaps, **joined)

    def leading(self, n_axes: int) -> "Projection":
        """On the first axes alone."""
        axes = np.ascontiguousarray(self.axes[:, :n_axes])
        return replace(self, scores=self.scores[:, :n_axes], axes=axes)

    def within(self, centre: np.ndarray, rotation: np.ndarray) -> "Projection":
        """On a subspace of this one, whose mean (d,) and axes (d, k) are in its coordinates."""
        shift, axes = self.axes @ centre, self.axes @ rotation
        length = self.length - 2 * self.scores @ centre + centre @ centre
        scores = self.scores @ rotation - centre @ rotation
        if self.gaps.nnz:
            length -= self.gaps @ shift**2
            scores += self.gaps @ (axes * shift[:, None])
        return replace(self, length=length, scores=scores, mean=self.mean + shift, axes=axes)

    @property
    def gap_cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Each gap's row and column in the table."""
        return np.repeat(self.rows, np.diff(self.gaps.indptr)), self.columns[self.gaps.indices]

    def revealed(self, known: np.ndarray, values: np.ndarray, scales: np.ndarray) -> "Projection":
        """With the gaps in a mask observed after all: as ``values``, of columns with ``scales``."""
        gaps = self.gaps

        def matrix(data: np.ndarray, where: np.ndarray) -> sparse.csr_array:
            first = np.append(0, np.cumsum(where))[gaps.indptr]
            return sparse.csr_array((data, gaps.indices[where], first), shape=gaps.shape)

        deviations = matrix(values / scales - self.mean[gaps.indices[known]], known)
        return replace(
            self,
            entries=self.entries + np.diff(deviations.indptr),
            length=self.length + deviations.power(2).sum(axis=1),
            scores=self.scores + deviations @ self.axes,
            offset=self.offset - matrix(np.log(scales), known).sum(axis=1),
            gaps=matrix(gaps.data[~known], ~known),
        )

    def split(self, size: float) -> list["Projection"]:
        """Equal parts of at most ``size`` rows."""
        n, count = len(self.rows), -int(-len(self.rows) // max(size, 1))
        return [self] if count < 2 else [self.take(span) for span in spans(n, -(-n // count))]

    def chunks(self, draws: int = 1) -> list["Projection"]:
        """Parts whose statistics take bounded memory, and bounded time over ``draws``."""
        n, d = self.scores.shape
        gaps = self.gaps.nnz / max(n, 1)
        cost = (draws * (min(gaps, d) ** 2 + 8) + gaps * d) * (d + 16)
        return self.split(min(1e9 / cost, 2e6 / (min(gaps, d) * d + d + draws + gaps)))

    def statistics(self) -> Statistics:
        """Reduce the gaps to at most d numbers by d per row."""
        d = self.scores.shape[1]
        start = starts(np.minimum(np.diff(self.gaps.indptr), d))
        require_memory(8 * start[-1] * d, "Integrating out the gaps", "Lower `max_dim`.")
        hidden = np.empty((start[-1], d))
        kernels.density.hidden_factors(self.gaps, self.axes, start, hidden)
        return self.at_mean()._replace(start=start, hidden=hidden)

    def at_mean(self) -> Statistics:
        """With the gaps at the subspace's mean, and not integrated out."""
        scores = np.ascontiguousarray(self.scores)
        return Statistics.complete(self.entries, self.residual, scores, self.offset, self.nu)


def gap_columns(gaps: sparse.csr_array) -> tuple[np.ndarray, sparse.csr_array]:
    """The columns that have gaps, and the matrix over those columns alone."""
    used = np.zeros(gaps.shape[1], bool)
    used[gaps.indices] = True
    parts = gaps.data, (np.cumsum(used) - 1)[gaps.indices].astype(gaps.indices.dtype), gaps.indptr
    return np.flatnonzero(used), sparse.csr_array(parts, shape=(gaps.shape[0], used.sum()))


def in_row_order(parts: Sequence[Projection]) -> Statistics:
    """The statistics of a table whose rows are spread over several projections."""
    order = np.argsort(np.concatenate([part.rows for part in parts]))
    return Statistics.join([part.statistics() for part in parts]).take(order)


def best_dimension(
    squares: np.ndarray, length: float, rows: float, entries: float, price: float
) -> tuple[int, float]:
    """The number of axes with the greatest likelihood at ``price`` nats each, and its noise.

    ``squares`` sums each axis's squared scores over the rows, and ``length`` their squared lengths.
    """
    dims = np.arange(len(squares) + 1)
    floor = ROUNDING * length + np.finfo(float).tiny
    free = np.maximum(entries - rows * dims, rows / 2)
    noise = (np.maximum(length - np.append(0, np.cumsum(squares)), 0) + floor) / free
    log_variances = np.append(0, np.cumsum(np.log((squares + floor) / rows / noise[0])))
    score = -0.5 * (rows * log_variances + free * np.log(noise / noise[0])) - price * dims
    # An axis can only add variance, so the last one used must stand above the noise.
    score[1:][squares / rows <= noise[1:]] = -np.inf
    best = int(np.argmax(score))
    return best, float(noise[best])


def estimate(statistics: Statistics) -> tuple[int, float, np.ndarray]:
    """Quick estimates of the dimension, sigma2 and u, for starting values and priors' scales."""
    d, used = statistics.scores.shape[1], statistics.entries > 0
    total, hidden = int(used.sum()), np.diff(statistics.start)[used].sum()
    heavy, price = np.isfinite(statistics.nu).any(), np.log(total)
    if hidden or heavy:  # A few rounds of EM will follow, on as many rows as take a moment.
        cost = (hidden / total) ** 2 * d + 10_000
        statistics = statistics.take(np.flatnonzero(used)[:: int(total * cost // 2e8) + 1])
        used = statistics.entries > 0
    n, entries, squares = used.sum(), statistics.entries.sum(), np.square(statistics.scores)
    lengths = statistics.residual + squares.sum(axis=1)
    usual = np.median(lengths[used] / statistics.entries[used])
    weights = statistics.weights(lengths / usual) if usual > 0 else np.ones(len(used))
    squares = weights @ squares
    dim, sigma2 = best_dimension(squares, weights @ lengths, n, entries, price)
    for _ in range(4 if hidden or heavy else 0):
        u, hidden = np.minimum(sigma2 * n / np.maximum(squares, sigma2), 1), statistics.start[-1]
        _, quadratic, mean, variance = statistics.moments(u, sigma2)
        weights = statistics.weights(quadratic / sigma2)
        weights /= weights.mean()  # Parameter expansion (Liu, Rubin and Wu 1998).
        squares = weights @ mean**2 + sigma2 * variance.sum(axis=0)
        length = weights @ quadratic + sigma2 * hidden + (1 - u) @ squares
        dim, sigma2 = best_dimension(squares, length, n, entries + hidden, price)
    u = np.minimum(sigma2 * n / np.maximum(squares, sigma2), 0.95)
    return dim, sigma2, np.where(np.arange(d) < dim, u, 1.0)
