"""Cross-fitting: the axes of a whole table, and each row on the axes of the other folds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_geode.columns.kinds import Kinds
from pymc_geode.columns.layer import read_columns
from pymc_geode.density.basis import Basis
from pymc_geode.density.covariates import Covariates
from pymc_geode.density.eigen import Eigen
from pymc_geode.density.folds import assign_folds, axis_price, joined
from pymc_geode.density.noise import learn_nu
from pymc_geode.density.routes import Route, Scores, Subspace
from pymc_geode.density.statistics import (
    ALL_ROWS,
    Projection,
    best_dimension,
    in_row_order,
    squared_lengths,
)
from pymc_geode.density.survey import PlainSurvey, Survey, draw_sample
from pymc_geode.density.survey_tall import TallSurvey
from pymc_geode.density.survey_wide import WideSurvey
from pymc_geode.runtime import progress_bars, require_memory, serial_blas
from pymc_geode.tables.blocks import long_axis
from pymc_geode.tables.inputs import Table, as_table, whole_number

MAX_DIM = 2000
MAX_AUTOMATIC_DIM = 1000
NEGLIGIBLE_LEAK = 0.004
KEPT_COLUMNS = 300  # Each fold's subspace is kept at this many columns, for checking the fit.

type NoiseModel = Literal["adaptive", "isotropic"]


@dataclass(frozen=True, eq=False)
class CrossFit:
    """The result of :func:`cross_fit`."""

    basis: Basis
    supported: int  # How many axes improve the held-out density, if that was asked.
    weights: np.ndarray  # (N,) the rows' weights in finding the axes
    coordinates: dict[int, np.ndarray]  # By split, if asked for: every filled row (N, d).
    rounding: float  # The least noise variance that whole numbers can show, or 0 for others.


def kept_columns(varying: np.ndarray) -> np.ndarray:
    """All of a narrow table's columns, or some of the varying ones, evenly spaced."""
    if len(varying) <= KEPT_COLUMNS:
        return np.arange(len(varying))
    positions = np.flatnonzero(varying)
    return np.unique(positions[np.linspace(0, len(positions) - 1, KEPT_COLUMNS).astype(int)])


def _splits(folds: np.ndarray) -> list[int]:
    """Those that score the training rows."""
    return list(range(folds.max() + 1)) if folds.max() else [ALL_ROWS]


def _most_axes(table: Table, folds: np.ndarray, fixed: int) -> int:
    """What the smallest training set and the varying columns can hold."""
    sizes = np.bincount(folds[folds >= 0])
    rows = sizes.sum() - (sizes.max() if len(sizes) > 1 else 0)
    return max(1, int(min(rows - fixed, (table.scan.spread > 0).sum())))


def _affordable_axes(table: Table, folds: np.ndarray) -> int:
    """Axes near the number of observed entries need a factorisation per row and sweep."""
    gaps = np.diff(table.scan.gaps.indptr)[folds >= 0].astype(float)
    half = (table.shape[1] - gaps.mean()) / 2
    return MAX_AUTOMATIC_DIM if (gaps**2).sum() * half < 1e8 else max(1, int(min(half, 256)))


def _supported_axes(
    survey: Survey, route: Route, most: int, price: float
) -> tuple[int, int, dict[int, Eigen]]:
    """How many axes improve the held-out density, looking further while they all do.

    Also returns how many could, and the eigenvectors that were found.
    """
    rows = {split: route.held_out(split) for split in _splits(route.folds)}
    weights = survey.data.weights[np.concatenate(list(rows.values()))]
    n, width = int((weights > 0).sum()), int((survey.data.table.scan.spread > 0).sum())
    n_axes = min(max(12, 2 * survey.rank + 5), most)
    while True:
        eigen = route.solve([ALL_ROWS, *rows], n_axes)
        lengths, scores = map(np.concatenate, zip(*route.scores(eigen, rows).values()))
        above = int((eigen[ALL_ROWS][0] >= n * survey.level).sum())
        most = most if above == n_axes else min(most, above + 1)
        squares = weights @ np.square(scores[:, :most])
        best, _ = best_dimension(squares, weights @ lengths, n, n * width, price)
        if best < 0.75 * n_axes or n_axes >= most:
            return best, most, eigen
        n_axes = min(5 * n_axes, most)


def _leading(eigen: dict[int, Eigen], n_axes: int) -> dict[int, Eigen]:
    return {
        split: (values[:n_axes], vectors[:, :n_axes]) for split, (values, vectors) in eigen.items()
    }


def _solved(
    survey: Survey, shared: Route, eigen: dict[int, Eigen], n_axes: int
) -> Iterator[tuple[Route, dict[int, Eigen]]]:
    """Routes and their solutions, which between them cover every split. The first has them all,
    unless a held-out row could reach its own subspace through the others' fills."""
    folds = shared.folds
    refill = _splits(folds) if folds.max() and survey.leak > NEGLIGIBLE_LEAK else []
    splits = sorted({ALL_ROWS, *_splits(folds)} - set(refill))
    if not eigen or len(eigen[ALL_ROWS][0]) < n_axes:
        eigen = shared.solve(splits, n_axes)
    rank = max(1, int(np.count_nonzero(eigen[ALL_ROWS][0][:n_axes])))
    yield shared, _leading({split: eigen[split] for split in splits}, rank)
    for fold in refill:
        with serial_blas():
            data = survey.without(folds == fold)
        route = survey.route(folds, data)
        yield route, route.solve([fold], rank)


def _unfilled(
    survey: Survey,
    split: int,
    rows: np.ndarray,
    filled: Scores,
    fills: sparse.csr_array,
    columns: np.ndarray,
    subspace: Subspace,
) -> Projection:
    """Some rows, with their fills taken out again. The subspace is given at ``columns``."""
    data, (effects, axes) = survey.data, subspace
    scale, at = data.scale[columns], np.searchsorted(columns, fills.indices)
    design = np.repeat(data.design[rows], np.diff(fills.indptr), axis=0)
    deviations = fills.data / scale[at] - (design * effects[at]).sum(axis=1)

    def matrix(values: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((values, at, fills.indptr), shape=(len(rows), len(columns)))

    length = np.maximum(filled.length - matrix(deviations**2).sum(axis=1), 0)
    scores, gaps = filled.scores - matrix(deviations) @ axes, matrix(np.ones(fills.nnz, bool))
    offset = gaps @ np.log(scale) - np.log(data.scale).sum()
    if split != ALL_ROWS:
        inflation, jacobian = survey.as_if_new(rows)
        length += (inflation - 1) * np.maximum(length - squared_lengths(scores), 0)
        offset += jacobian
    return Projection(
        fold=split,
        rows=rows,
        entries=(len(data.scale) - np.diff(fills.indptr)).astype(float),
        length=length,
        scores=scores,
        gaps=gaps,
        mean=effects[:, 0] + data.offset[columns] / scale,
        axes=np.ascontiguousarray(axes),
        columns=columns,
        offset=offset,
        nu=np.inf,
    )


def _held_out(
    survey: Survey, route: Route, eigen: dict[int, Eigen]
) -> tuple[list[Projection], Subspace | None]:
    """The rows that a route's splits score, and its full subspace if it has that."""
    data = route.data
    rows = {split: route.held_out(split) for split in eigen if split in _splits(route.folds)}
    by_row = data.fills.T.tocsr() if long_axis(data.table.values) else data.fills
    fills, kept = (
        {s: by_row[chosen] for s, chosen in rows.items()},
        kept_columns(data.table.scan.spread > 0),
    )
    columns = {}
    for split, own in fills.items():
        used = np.zeros(len(data.scale), bool)
        used[kept] = used[own.indices] = True
        columns[split] = np.flatnonzero(used)
    every = {ALL_ROWS: np.arange(len(data.scale))} if ALL_ROWS in eigen else {}
    subspaces, parts = route.subspaces(eigen, columns | every), []
    for split, filled in (route.scores(eigen, rows) if rows else {}).items():
        subspace = subspaces[split]
        if split == ALL_ROWS:
            subspace = Subspace(*(part[columns[split]] for part in subspace))
        parts.append(
            _unfilled(survey, split, rows[split], filled, fills[split], columns[split], subspace)
        )
    return parts, subspaces.get(ALL_ROWS)


def _replication(route: Route, eigen: dict[int, Eigen]) -> np.ndarray:
    """The share of each axis that is not sampling error, by the jackknife over folds.

    Axes of similar variance turn into each other freely, so an axis may lie anywhere among those of
    a fold that have at least half its variance. What falls outside them is its error.
    """
    whole, folds = eigen[ALL_ROWS], [split for split in eigen if split != ALL_ROWS]
    if not folds:
        return np.full(len(whole[0]), np.nan)
    near = 2 * whole[0] >= whole[0][:, None]
    inside = [(np.square(route.cosines(whole, eigen[fold])) * near).sum(axis=1) for fold in folds]
    return np.clip(1 - (len(folds) - 1) * (1 - np.minimum(inside, 1).mean(axis=0)), 0, 1)


def _surveyed(
    table: Table, design: np.ndarray, groups: object, adaptive: bool, few_folds: bool
) -> tuple[Survey, np.ndarray, np.ndarray]:
    """The table's survey, and each row's fold and unit."""
    usable = np.diff(table.scan.gaps.indptr) < table.shape[1]
    codes = None if groups is None else table.row_side.codes(groups, "groups")[usable]
    with serial_blas():
        sample = (
            draw_sample(table, design, usable, adaptive)
            if adaptive or table.scan.gaps.nnz
            else None
        )
    units = np.full(len(usable), -1)
    units[usable] = pd.factorize(sample.units if sample else table.scan.hashes)[0]
    together = units[usable] if codes is None else joined(codes, units[usable])
    folds = assign_folds(table, usable, together, few_folds)
    if sample is None:
        return PlainSurvey.of(table, design), folds, units
    if long_axis(table.values):
        return WideSurvey.of(table, design, usable, sample), folds, units
    return TallSurvey.of(table, design, folds, sample), folds, units


def checked_table(
    Y: object, max_dim: int | None, cross_fit: bool, groups: object, noise: str
) -> Table:
    """Check the arguments that the density models share, and read the table."""
    table = as_table(Y, categorical=True)
    if max_dim is not None:
        if min(whole_number(max_dim, "max_dim"), min(table.shape) - 1) > MAX_DIM:
            raise ValueError(f"max_dim={max_dim:,} is past the limit of {MAX_DIM:,} axes.")
        n_bytes = 16 * min(max_dim, *table.shape) * sum(table.shape)
        require_memory(n_bytes, f"A basis with max_dim={max_dim}", "Lower `max_dim`.")
    if groups is not None and not cross_fit:
        raise ValueError("`groups` only shapes the folds, so it needs cross_fit=True.")
    if not (isinstance(noise, str) and noise in ("adaptive", "isotropic")):
        raise ValueError(f"noise must be 'adaptive' or 'isotropic', got {noise!r}.")
    return table.for_fitting(min_rows=3, min_columns=2)


def cross_fit_table(
    table: Table,
    max_dim: int | None = None,
    *,
    cross_fit: bool = True,
    groups: object = None,
    noise: NoiseModel = "adaptive",
    covariates: object = None,
    kinds: Kinds = None,
    detection_limit: object = None,
    frame: Callable[[int, int], int] | None = None,
    bend: bool = True,
) -> CrossFit:
    """Fit the basis of a checked table.

    With ``frame``, it is to hold a tree's nodes. That function turns the number of supported axes,
    and the most that the table can give, into the number to keep.
    """
    adaptive = noise == "adaptive"
    kinds = "real" if kinds is None and not adaptive else kinds
    with serial_blas():
        columns = read_columns(table, kinds, detection_limit, covariates is not None, bend)
    table = table if columns is None else columns.latent
    scan = table.scan
    known = Covariates.read(covariates, table, np.diff(scan.gaps.indptr) < table.shape[1])
    survey, folds, units = _surveyed(table, known.design, groups, adaptive, few_folds=bool(frame))
    shared, supported = survey.route(folds), 0
    eigen: dict[int, Eigen] = {}
    varying, used_folds = scan.spread > 0, folds if cross_fit else np.minimum(folds, 0)
    possible = _most_axes(table, used_folds, 1 + len(known))
    n_axes = limit = max(1, min(possible, int(varying.sum()) - 1))
    if max_dim is None or frame:  # In sample, every axis would seem to help.
        affordable, price = _affordable_axes(table, folds), axis_price(units[folds >= 0])
        most = min(limit, affordable, _most_axes(table, folds, 1 + len(known)))
        supported, n_axes, eigen = _supported_axes(survey, shared, most, price)
        limit = limit if n_axes == most else n_axes
        n_axes = min(n_axes, supported + max(5, supported // 10))
        n_axes = frame(supported, min(possible, affordable)) if frame else n_axes
    else:
        n_axes = min(n_axes, max_dim)
    if not cross_fit:
        shared = survey.route(used_folds, replace(survey.data, sums=shared.sums))

    held_out: list[Projection] = []
    coordinates: dict[int, np.ndarray] = {}
    solutions: dict[int, Eigen] = {}
    for route, solution in _solved(survey, shared, eigen, n_axes):
        parts, subspace = _held_out(survey, route, solution)
        held_out, solutions = held_out + parts, solutions | solution
        if subspace is not None:
            whole = subspace
        if frame:
            found = route.scores(solution, dict.fromkeys(solution, np.arange(len(folds))))
            coordinates |= {split: rows.scores for split, rows in found.items()}
    scale, axes = survey.noise.scale, np.ascontiguousarray(whole.axes)
    if cross_fit and len(empty := np.flatnonzero(folds < 0)):
        nothing = Scores(np.zeros(len(empty)), np.zeros((len(empty), axes.shape[1])))
        blank = scan.gaps[empty], np.arange(len(scale)), whole
        part = _unfilled(survey, ALL_ROWS, empty, nothing, *blank)
        held_out.append(replace(part, length=nothing.length, scores=nothing.scores))
    basis = Basis(
        mean=survey.data.offset + scale * whole.effects[:, 0],
        axes=axes,
        noise=survey.noise,
        folds=used_folds,
        replication=_replication(shared, solutions),
        wild=survey.wild,
        covariates=known,
        effects=scale[:, None] * whole.effects[:, 1:] / known.unit,
        held_out=held_out,
        hashes=scan.hashes,
        units=units,
        varying=varying,
        capped=bool(axes.shape[1] == n_axes < limit),
        table=table,
        columns=columns,
    )
    if adaptive:
        leading = [
            part.leading(max(supported, 1)) if frame else part for part in basis.projections(table)
        ]
        nu = learn_nu(in_row_order(leading))
        held_out = [replace(part, nu=nu) for part in held_out]
        basis = replace(basis, noise=replace(survey.noise, nu=nu), held_out=held_out)
    return CrossFit(basis, supported, survey.data.weights, coordinates, survey.rounding)


def fit_basis(
    Y: object,
    max_dim: int | None = None,
    *,
    cross_fit: bool = True,
    groups: object = None,
    noise: NoiseModel = "adaptive",
    covariates: object = None,
    kinds: Kinds = None,
    detection_limit: object = None,
    progressbar: bool = True,
) -> Basis:
    """Estimate a table's mean, its columns' scales and its leading principal axes.

    Parameters
    ----------
    Y : array, frame, DataArray, sparse matrix or AnnData of shape (N, D)
        Rows by features, with NaN for gaps. Memory-mapped, Zarr and Dask arrays are read in blocks.
    max_dim : int, optional
        The number of axes, lowered to what the data can hold. By default, a few more than
        improve the held-out density.
    cross_fit : bool
        Score each row under axes fitted without it. False gives the paper's statistics, whose
        intervals are too narrow on wide data.
    groups : array of shape (N,), optional
        A label per row. Rows that share one, such as repeats of a subject, share a fold.
    noise : {"adaptive", "isotropic"}
        By default each column has its own scale and each row its own weight, as far as the data
        calls for them, and wild cells are set aside. ``"isotropic"`` is the paper's model: normal
        noise with one variance, on columns that are all real.
    covariates : array or frame of shape (N, q), optional
        Known variables that shift each column's mean, such as a treatment or a batch. A category
        is compared with its first level.
    kinds : str or dict, optional
        By default each column's kind is read from its values and type. This overrides that, for
        all columns or by label: ``"real"`` (taken as it is), ``"positive"``, ``"count"``,
        ``"ordinal"``, ``"binary"``, ``"category"``, or a pair of bounds.
    detection_limit : float, array of shape (D,) or dict, optional
        A gap is a value below this. Columns that are left out, or have NaN, have ordinary gaps.
    progressbar : bool
        Show the progress of long passes.

    Returns
    -------
    Basis

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> Y = rng.normal(size=(50, 2)) @ rng.normal(size=(2, 300)) + rng.normal(size=(50, 300))
    >>> pmg.fit_basis(Y, max_dim=4)
    Basis(4 axes of 300 features, cross-fitted in 32 folds)
    """
    options = {"cross_fit": cross_fit, "groups": groups, "noise": noise, "covariates": covariates}
    options |= {"kinds": kinds, "detection_limit": detection_limit}
    with progress_bars(progressbar):
        table = checked_table(Y, max_dim, cross_fit, groups, noise)
        return cross_fit_table(table, max_dim, **options).basis  # type: ignore[arg-type]
