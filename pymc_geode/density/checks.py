"""A density fit's checks of itself: some training cells, hidden and predicted out of fold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.special import ndtr, ndtri, stdtr

from pymc_geode.density.basis import Basis
from pymc_geode.density.cells import locate
from pymc_geode.density.crossfit import kept_columns
from pymc_geode.density.statistics import ALL_ROWS, Projection, starts
from pymc_geode.density.wild import FALSE_ALARMS, VOID
from pymc_geode.results.calibration import HeldOut
from pymc_geode.tables.alignment import listed
from pymc_geode.tables.blocks import long_axis

CHECKED_CELLS, CHECKED_ROWS = 3000, 300
HIDDEN_SHARE = 0.1  # Of a row at a time.

# For rows with gaps: their log densities, and each gap's mixture as weights, means and variances.
type Predictor = Callable[[Projection], tuple[np.ndarray, Sequence[np.ndarray]]]
type Joiner = Callable[[Sequence[Projection]], list[list[Projection]]]


def _concealed(
    rows: Projection, values: sparse.csr_array, scales: np.ndarray
) -> tuple[Projection, np.ndarray]:
    """With more gaps, at the cells of ``values``. Also each gap's scaled value, NaN for the old ones."""

    def matrix(data: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((data, values.indices, values.indptr), values.shape)

    scales = scales[rows.columns[values.indices]]
    deviations = values.data / scales - rows.mean[values.indices]
    order = matrix(np.arange(1, values.nnz + 1)) - rows.gaps.astype(int)
    hidden = replace(
        rows,
        entries=rows.entries - np.diff(values.indptr),
        length=np.maximum(rows.length - matrix(deviations**2).sum(axis=1), 0),
        scores=rows.scores - matrix(deviations) @ rows.axes,
        offset=rows.offset + matrix(np.log(scales)).sum(axis=1),
        gaps=order.astype(bool),
    )
    return hidden, np.append(values.data / scales, [np.nan, np.nan])[order.data - 1]


def _checked_rows(basis: Basis, rng: np.random.Generator) -> np.ndarray:
    """Fewer if they have many gaps already, since those are predicted too."""
    usable, d = np.flatnonzero(basis.folds >= 0), basis.max_dim
    cost = (basis.table.scan.gaps.nnz / len(usable) + 1) * (d + 16) ** 2
    return np.sort(rng.permutation(usable)[: int(np.clip(3e8 / cost, 32, CHECKED_ROWS))])


def _hidings(basis: Basis, joined: Joiner) -> Iterator[tuple[Projection, np.ndarray]]:
    """Training rows, perhaps several times each, with some more of their cells concealed."""
    rng, table, columns = np.random.default_rng(0), basis.table, kept_columns(basis.varying)
    columns, rows = columns[basis.varying[columns]], _checked_rows(basis, rng)
    parts = [part for part in basis.views(table, aside=True) if part.fold != ALL_ROWS]
    if not all(np.isin(columns, part.columns).all() for part in parts):
        return  # Format 1 did not keep the folds' axes there.
    wide = long_axis(table.values)
    values = table.values[:, columns][rows] if wide else table.values[rows, :][:, columns]
    values = np.asarray(values, float) - basis.covariates.values[rows] @ basis.effects[columns].T
    wanted = min(-(-CHECKED_CELLS // len(rows)), len(columns))
    each = int(np.clip(HIDDEN_SHARE * basis.varying.sum(), 1, wanted))
    turns = -(-wanted // each)
    turn = rng.permuted(np.tile(np.arange(len(columns)) // each, (len(rows), 1)), axis=1)
    for group in joined(parts):
        whole, first = Projection.join(group), starts([len(part.columns) for part in group])
        at = np.array(
            [start + np.searchsorted(p.columns, columns) for p, start in zip(group, first)]
        )
        member = np.repeat(np.arange(len(group)), [len(part.rows) for part in group])
        if not len(chosen := np.flatnonzero(np.isin(whole.rows, rows))):
            continue
        copy, chosen = np.repeat(np.arange(turns), len(chosen)), np.tile(chosen, turns)
        whole = whole.take(chosen, trim=False)
        own = np.searchsorted(rows, whole.rows)
        row, column = np.nonzero(turn[own] == copy[:, None])
        position = at[member[chosen][row], column]
        seen = ~locate(whole.gaps.nonzero(), (row, position), first[-1])[0]
        cells = (
            values[own[row], column][seen],
            position[seen],
            starts(np.bincount(row[seen], minlength=len(own))),
        )
        yield _concealed(whole, sparse.csr_array(cells, whole.gaps.shape), basis.noise.scale)


def _as_if_unseen(z: np.ndarray, dof: np.ndarray) -> np.ndarray:
    """A standardised error, had it no part in its own column's scale."""
    share = 1 / np.maximum(dof - 2, 2)
    return z * np.sqrt((1 - share) / np.maximum(1 - share * z**2, share + 0.1))


def held_out_cells(basis: Basis, predict: Predictor, joined: Joiner) -> HeldOut | None:
    """A few thousand cells, each with its place in its predictive distribution."""
    found, noise = [], basis.noise
    for part, values in _hidings(basis, joined):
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
    found, wild, table = [], basis.wild, basis.data
    if len(wild):
        shown = "; ".join(
            f"{float(np.asarray(table.values[row : row + 1, column : column + 1]).item()):.6g} "
            f"in row {listed(table.rows[[row]])}, column {listed(table.columns[[column]])}"
            for row, column in zip(wild.rows[:3], wild.columns)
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
