"""A density fit's checks of itself: some training cells, hidden and predicted out of fold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.special import ndtr, ndtri, stdtr

from pymc_geode.density.basis import Basis
from pymc_geode.density.crossfit import kept_columns
from pymc_geode.density.statistics import Projection
from pymc_geode.density.wild import FALSE_ALARMS, VOID
from pymc_geode.results.calibration import HeldOut
from pymc_geode.tables.alignment import listed

CHECKED_CELLS, CHECKED_ROWS = 3000, 300
HIDDEN_SHARE = 0.1  # Of a row at a time.

# For rows with gaps: their log densities, and each gap's mixture as weights, means and variances.
type Predictor = Callable[[Projection], tuple[np.ndarray, Sequence[np.ndarray]]]


def _concealed(
    rows: Projection, at: np.ndarray, values: np.ndarray, logs: np.ndarray
) -> Projection:
    """With more gaps: the cells of ``values`` that aren't NaN, in the columns ``rows.columns[at]``.

    The values are scaled, and ``logs`` has the logarithms of those columns' scales.
    """
    hidden = ~np.isnan(values)
    deviations = np.where(hidden, values - rows.mean[at], 0)
    row, column = np.nonzero(hidden)
    more = sparse.csr_array((hidden[hidden], (row, at[column])), shape=rows.gaps.shape)
    return replace(
        rows,
        entries=rows.entries - hidden.sum(axis=1),
        length=np.maximum(rows.length - np.square(deviations).sum(axis=1), 0),
        scores=rows.scores - deviations @ rows.axes[at],
        offset=rows.offset + hidden @ logs,
        gaps=rows.gaps + more,
    )


def _hidings(basis: Basis) -> Iterator[tuple[Projection, np.ndarray]]:
    """Training rows with some more cells hidden, and each gap's scaled value, or NaN."""
    rng, table, columns = np.random.default_rng(0), basis.table, kept_columns(basis.varying)
    columns = columns[basis.varying[columns]]
    rows = np.sort(rng.permutation(np.flatnonzero(basis.folds >= 0))[:CHECKED_ROWS])
    values = np.asarray(
        table.values[:, columns][rows]
        if len(table.columns) > len(table.rows)
        else table.values[rows, :][:, columns],
        dtype=float,
    )
    values = values - basis.covariates.values[rows] @ basis.effects[columns].T
    values /= (scale := basis.noise.scale[columns])
    wanted = min(-(-CHECKED_CELLS // len(rows)), len(columns))
    each = int(np.clip(HIDDEN_SHARE * basis.varying.sum(), 1, wanted))
    turn = rng.permuted(np.tile(np.arange(len(columns)), (len(rows), 1)), axis=1)
    turns = np.arange(-(-wanted // each))
    for part in basis.views(table, aside=True):
        chosen = np.flatnonzero(np.isin(part.rows, rows))
        # A fit that was saved without these columns is checked where it can be.
        kept = np.flatnonzero(np.isin(columns, part.columns))
        if not len(chosen) or not len(kept):
            continue
        at, own = (
            np.searchsorted(part.columns, columns[kept]),
            np.searchsorted(rows, part.rows[chosen]),
        )
        part = part.take(np.tile(chosen, len(turns)), trim=False)
        hide = (turn[own][:, kept] // each == turns[:, None, None]).reshape(-1, len(kept))
        hide &= ~part.gaps[:, at].toarray()
        hidden = np.where(hide, np.tile(values[own][:, kept], (len(turns), 1)), np.nan)
        part = _concealed(part, at, hidden, np.log(scale[kept]))
        slot = np.full(len(part.columns), len(at))
        slot[at] = np.arange(len(at))
        row = np.repeat(np.arange(len(hidden)), np.diff(part.gaps.indptr))
        yield (
            part,
            np.pad(hidden, [(0, 0), (0, 1)], constant_values=np.nan)[row, slot[part.gaps.indices]],
        )


def _as_if_unseen(z: np.ndarray, dof: np.ndarray) -> np.ndarray:
    """A standardised error, had it no part in its own column's scale."""
    share = 1 / np.maximum(dof - 2, 2)
    return z * np.sqrt((1 - share) / np.maximum(1 - share * z**2, share + 0.1))


def held_out_cells(basis: Basis, predict: Predictor) -> HeldOut | None:
    """A few thousand cells, each with its place in its predictive distribution."""
    found, noise = [], basis.noise
    for part, values in _hidings(basis):
        logp, (weight, mean, variance) = predict(part)
        known, sizes = ~np.isnan(values), np.diff(part.gaps.indptr)
        rows, columns = (positions[known] for positions in part.gap_cells)
        z = _as_if_unseen(((values - mean) / np.sqrt(variance))[:, known], noise.dof[columns])
        dof = noise.predictive_dof(np.repeat(part.entries, sizes)[known], columns)
        below = ndtr(z) if np.isinf(dof).all() else stdtr(dof, z / np.sqrt(1 - 2 / dof))
        pit = (np.broadcast_to(weight, mean.shape)[:, known] * below).sum(axis=0)
        oddness = np.repeat((part.offset - logp) / np.maximum(part.entries, 1), sizes)[known]
        found.append((pit, rows, columns, oddness))
    if not found or not sum(len(cells[0]) for cells in found):
        return None
    pit, rows, columns, oddness = map(np.concatenate, zip(*found))
    u = basis.estimates[2]
    spread = noise.scale[columns] ** 2 * (1 + np.square(basis.axes[columns]) @ (1 / u - 1))
    return HeldOut(pit, rows, columns, spread, oddness)


def wild_concerns(basis: Basis) -> list[str]:
    """The wild cells that were set aside, and the rows that are wild as a whole."""
    found, wild, table = [], basis.wild, basis.table
    if len(wild):
        shown = "; ".join(
            f"{value:.6g} in row {listed(table.rows[[row]])}, column {listed(table.columns[[column]])}"
            for row, column, value in zip(wild.rows[:3], wild.columns, wild.values)
        )
        more = f"; and {len(wild) - 3:,} more in basis.wild" if len(wild) > 3 else ""
        found.append(
            f"Wild cells were set aside ({shown}{more}). If they stand for gaps, make them NaN."
        )
    rows, (_, sigma2, u) = basis.training_statistics, basis.estimates
    seen = np.flatnonzero(rows.entries > 0)
    size = (rows.residual + np.square(rows.scores) @ u)[seen] / rows.entries[seen]
    if len(odd := seen[beyond_a_void(size / sigma2, rows.entries[seen])]):
        found.append(f"Row {listed(table.rows[odd])} is far from all the others.")
    return found


def beyond_a_void(squares: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """The few rows whose mean squares a void parts from the rest, and chance could not explain."""
    order = np.argsort(squares)
    rising, first = squares[order], len(squares) - len(squares) // 6
    chance = (1 - ndtri(FALSE_ALARMS / len(squares)) / np.sqrt(entries[order])) ** 2
    void = (rising[first:] > VOID**2 * np.maximum(rising[first - 1 : -1], 1)) & (rising > chance)[
        first:
    ]
    return order[first + void.argmax() :] if void.any() else order[:0]
