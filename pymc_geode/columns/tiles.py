"""The model that places intervals: Gaussians over runs of a table's short side."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import stats

from pymc_geode.columns.intervals import DOF_GRID, Box, Gaussian, centres, spreads
from pymc_geode.columns.reading import MAX_WIDTH, spaced
from pymc_geode.tables.blocks import spans

TILE = 48
PILOT_VECTORS = 2000


class Placement(NamedTuple):
    """Where the entries of n rows probably lie. Fields are those of ``intervals.Posterior``."""

    means: np.ndarray  # (n, D)
    variances: np.ndarray  # (n, D)
    draws: np.ndarray  # (S, n, D)
    offsets: np.ndarray  # (S, n)
    cavity_mean: np.ndarray  # (n, D)
    cavity_variance: np.ndarray  # (n, D)


def _runs(length: int, count: int) -> list[slice]:
    return spans(length, -(-length // count))


def _tails(errors: np.ndarray) -> float:
    """The likeliest degrees of freedom for standardised errors. Too few of them say normal."""
    if len(errors) < 100:
        return DOF_GRID[-1]
    dof, errors = DOF_GRID[:, None], errors[:20_000] / (errors.std() + 1e-300)
    return DOF_GRID[stats.t.logpdf(errors, dof, scale=np.sqrt(1 - 2 / dof)).sum(axis=1).argmax()]


@dataclass(frozen=True, eq=False)
class Tiles:
    """One Gaussian over the columns of a narrow table, or several over parts of a large one.

    In a wide table it is the columns that are many, so they are the vectors: a column is then
    judged by what columns like it do in the same rows, which says nothing of new rows.
    """

    models: list[Gaussian]
    wide: bool
    centre: np.ndarray  # (D,)
    scale: np.ndarray  # (D,)
    dof: float = DOF_GRID[-1]  # Of an entry given the rest of its vector.

    @classmethod
    def learn(cls, box: Box, start: np.ndarray, settled: float) -> "Tiles":
        """From the rows' limits (N, D), and a guess at their entries with NaN for gaps."""
        n, width = start.shape
        wide, centre, scale = width > max(n, MAX_WIDTH), centres(start), spreads(start)
        varied = scale[np.isfinite(scale)] if np.isfinite(scale).any() else np.ones(1)
        if wide and np.log(np.divide(*np.quantile(varied, [0.9, 0.5]))) < 1.5:
            # Columns in one unit: their levels, too, tell how far below a limit they reach.
            centre, scale = np.full(width, centre.mean()), np.full(width, np.median(varied))
        tiles = cls([], wide, centre, np.where(np.isfinite(scale), scale, np.median(varied)))
        vectors, start = Box(*map(tiles._turned, box)), tiles._turned(start)
        chosen, length = spaced(len(start), PILOT_VECTORS), start.shape[1]
        errors = []
        for run in _runs(length, 1 if width <= MAX_WIDTH else -(-length // TILE)):
            part = Box(vectors.lower[chosen, run], vectors.upper[chosen, run])
            tiles.models.append(Gaussian.learn(part, start[chosen, run], settled=settled))
            errors.append(tiles.models[-1].errors(part))
        return replace(tiles, dof=_tails(np.concatenate(errors)))

    def _turned(self, values: np.ndarray) -> np.ndarray:
        values = (values - self.centre) / self.scale
        return values.T if self.wide else values

    def given(self, box: Box, normals: np.ndarray) -> Placement:
        """Condition on rows' limits. ``normals`` (S, n, D), or (S, 1, D), make S draws."""
        vectors = Box(*map(self._turned, box))
        if self.wide:
            normals = np.broadcast_to(normals, (len(normals), *box.lower.shape)).swapaxes(1, 2)
        runs = _runs(vectors.lower.shape[1], len(self.models))
        found = [
            model.given(Box(vectors.lower[:, run], vectors.upper[:, run]), normals[..., run])
            for model, run in zip(self.models, runs, strict=True)
        ]

        def joined(field: str) -> np.ndarray:
            values = np.concatenate([getattr(part, field) for part in found], axis=-1)
            return values.swapaxes(-1, -2) if self.wide else values

        means, draws, cavity = (
            joined(field) * self.scale + self.centre for field in ("means", "draws", "cavity_mean")
        )
        variance = joined("cavity_variance") * np.square(self.scale)
        if self.wide:
            offsets = _offsets_by_entry(box, draws, cavity, variance)
        else:
            offsets = sum(part.offsets for part in found) + box.intervals @ np.log(self.scale)
        return Placement(
            means, joined("variances") * np.square(self.scale), draws, offsets, cavity, variance
        )


def _offsets_by_entry(
    box: Box, draws: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """(S, n) for rows whose intervals, all open below, were each placed by another vector."""
    rows, columns = at = np.nonzero(box.intervals)
    cavity = stats.norm(mean[at], np.sqrt(variance[at]))
    terms = cavity.logcdf(box.upper[at]) - cavity.logpdf(draws[:, rows, columns])
    return np.stack([np.bincount(rows, own, len(mean)) for own in terms])
