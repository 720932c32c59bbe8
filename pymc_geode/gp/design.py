"""What ``fit_gp`` reads off the data before sampling: units, loadings and priors' scales."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from pymc_geode.gp.loadings import choose_loadings
from pymc_geode.gp.locations import DAY, Sites, as_dates, as_numbers, rising
from pymc_geode.tables.inputs import Table, as_table

MAX_HARMONICS = 3


@dataclass(frozen=True, eq=False)
class Axis:
    """How the caller's inputs become the model's, and the regressors that follow from them."""

    origin: np.ndarray  # (P,)
    unit: np.ndarray  # (P,)
    dated: bool
    frequencies: np.ndarray  # Of the seasonal terms.
    regressor_names: pd.Index | None
    regressor_centre: np.ndarray
    regressor_scale: np.ndarray

    def inputs(self, x: Any) -> np.ndarray:
        """(n, P)."""
        values = as_numbers(x)
        if (as_dates(x) is not None) != self.dated or values.shape[1] != len(self.origin):
            kind = "dates" if self.dated else f"numbers in {len(self.origin)} dimension(s)"
            raise ValueError(f"The inputs must be {kind}, as in the fit.")
        return (values - self.origin) / self.unit

    def regressors(self, x: np.ndarray, given: Any) -> np.ndarray:
        """(n, Q): the caller's regressors, standardised, then the seasonal terms."""
        phase, width = 2 * np.pi * x[:, :1] * self.frequencies, len(self.regressor_centre)
        own = np.empty((len(x), 0))
        if (given is None) != (width == 0):
            raise ValueError(f"The fit has {width} regressors. Pass as many, as `regressors=`.")
        if given is not None:
            names = self.regressor_names
            columns = pd.RangeIndex(width) if names is None else names
            template = Table(None, columns, columns, ("", ""), names is not None)
            own = _regressor_values(as_table(given, vector=0).matched_to(template), len(x))
        standard = (own - self.regressor_centre) / self.regressor_scale
        return np.hstack([standard, np.cos(phase), np.sin(phase)])


def _regressor_values(table: Table, n: int) -> np.ndarray:
    if table.shape[0] != n or table.scan.gaps.nnz:
        raise ValueError(f"regressors needs a row with no gaps for each of the {n} inputs.")
    return np.asarray(table.values, dtype=float)


def _frequencies(period: Any, x: np.ndarray, dated: bool) -> np.ndarray:
    """With dates, a plain number counts steps between inputs."""
    if period is None:
        return np.empty(0)
    if x.shape[1] > 1:
        raise ValueError("A period needs one input dimension.")
    steps = np.diff(np.unique(x))
    step = steps[steps < 1.5 * np.median(steps)].mean()
    found = []
    for value in period if isinstance(period, list | tuple) else [period]:
        counted = isinstance(value, int | float | np.integer | np.floating)
        length = float(value) * (step if dated else 1) if counted else pd.Timedelta(value) / DAY
        if dated and abs(length / 365.25 - 1) < 0.003:
            length = 365.25
        if not 1.99 * step <= length < np.inf:
            raise ValueError(f"A period must span at least two inputs, got {value!r}.")
        found += [k / length for k in range(1, min(MAX_HARMONICS, int(length / step / 1.99)) + 1)]
    return np.array(found)


def _axis(x: Any, period: Any, regressors: Any) -> Axis:
    values, dated = as_numbers(x), as_dates(x) is not None
    spread = values.std(axis=0)
    if not spread.any():
        raise ValueError("x must hold at least two distinct inputs.")
    # Several dimensions may be in different units, and share their length scales.
    unit = np.ones(1) if len(spread) == 1 else np.where(spread > 0, spread, 1)
    names, own = None, np.empty((len(values), 0))
    if regressors is not None:
        table = as_table(regressors, vector=0)
        names, own = (
            table.columns if table.labelled else None,
            _regressor_values(table, len(values)),
        )
    scale = np.where(np.ptp(own, axis=0) > 0, own.std(axis=0), 1)
    frequencies = _frequencies(period, values, dated)
    return Axis(values.min(axis=0), unit, dated, frequencies, names, own.mean(axis=0), scale)


def interpolated(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A copy with each gap filled from its own output's neighbours."""
    filled, order = values.copy(), rising(x)
    for column in np.flatnonzero(np.isnan(values).any(axis=0)):
        gaps = np.isnan(values[:, column])
        seen = order[~gaps[order]]
        if x.shape[1] == 1:
            filled[gaps, column] = np.interp(x[gaps, 0], x[seen, 0], values[seen, column])
        else:
            filled[gaps, column] = values[seen[KDTree(x[seen]).query(x[gaps])[1]], column]
    return filled


def _differences(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Between neighbouring inputs, scaled so that white noise keeps its variance."""
    if x.shape[1] == 1:
        return np.diff(values[rising(x)], axis=0) / np.sqrt(2)
    return (values - values[KDTree(x).query(x, 2)[1][:, 1]]) / np.sqrt(2)


def _coefficient_sd(
    regressors: np.ndarray, values: np.ndarray, loadings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The size of the least-squares coefficients beyond their own error, and the residuals."""
    inverse = np.linalg.inv(regressors.T @ regressors + 0.1 * np.eye(regressors.shape[1]))
    coefficients = inverse @ regressors.T @ values
    residual = values - regressors @ coefficients

    def by_direction(matrix: np.ndarray) -> np.ndarray:
        along = np.square(matrix @ loadings)
        rest = np.square(matrix).sum(axis=1) - along.sum(axis=1)
        return np.column_stack([along, rest.clip(0) / max(len(loadings) - loadings.shape[1], 1)])

    error = inverse.diagonal()[:, None] * by_direction(residual).mean(axis=0) + 1e-12
    few = np.append(np.ones(loadings.shape[1]), len(loadings) - loadings.shape[1]).clip(1)
    return np.sqrt(
        np.maximum(by_direction(coefficients) - error, 0) + error / np.sqrt(few)
    ), residual


@dataclass(frozen=True, eq=False)
class Design:
    """Everything that defines a fitted GP's model, besides its priors' fixed shapes."""

    table: Table
    axis: Axis
    x: np.ndarray  # (N, P)
    labels: np.ndarray | None  # (N,) of a fixed partition
    kernels: tuple[str, str, str | None]  # local, shared, level
    offset: np.ndarray  # (D,)
    scale: np.ndarray  # (D,)
    loadings: np.ndarray  # (D, R)
    optimism: float  # As in Loadings.
    loading_sd: np.ndarray  # (2, R): each shared column's deviation, and that of its differences
    local_sd: np.ndarray  # (2,): the same, in the other directions
    regressors: np.ndarray  # (N, Q)
    coefficient_sd: np.ndarray  # (Q, R + 1)
    regimes: int = 1

    @cached_property
    def sites(self) -> Sites:
        """The distinct inputs."""
        return Sites.of(self.x)

    @property
    def is_dense(self) -> bool:
        """Whether the model needs the dense solver."""
        return self.x.shape[1] > 1 or "expquad" in self.kernels[:2]

    @cached_property
    def spacing(self) -> float:
        """The usual distance between neighbouring inputs."""
        at = self.sites.at
        return float(np.median(np.linalg.norm(at - at[self.sites.neighbours[:, 0]], axis=1)))

    @cached_property
    def values(self) -> np.ndarray:
        """The data in standard units."""
        return (np.asarray(self.table.values, dtype=float) - self.offset) / self.scale


def choose_design(
    x: Any,
    Y: Any,
    labels: np.ndarray | None,
    kernels: tuple[str, str, str | None],
    loadings: Any,
    period: Any,
    regressors: Any,
) -> Design:
    """Check the data, and make every choice that was left to it."""
    table = as_table(Y, ("input", "output"), vector=0).for_fitting(min_rows=3, min_columns=1)
    table = replace(table, values=np.array(table.values, dtype=float, order="C"))
    axis = _axis(x, period, regressors)
    inputs = axis.inputs(x)
    if len(inputs) != table.shape[0]:
        raise ValueError(f"x has {len(inputs)} inputs, but Y has {table.shape[0]} rows.")
    if not isinstance(Y, pd.DataFrame | pd.Series) and table.rows.equals(
        pd.RangeIndex(len(inputs))
    ):
        table = replace(table, rows=input_labels(x, inputs))
    offset, deviation = table.scan.mean, np.nanstd(table.values, axis=0)
    scale = np.where(
        table.scan.spread > 0, deviation, 1e-9 * np.where(offset != 0, np.abs(offset), 1)
    )
    values = (table.values - offset) / scale
    filled = interpolated(inputs, values)
    chosen = choose_loadings(inputs, values, filled, loadings)
    found, scale, filled = (
        chosen.axes,
        scale * chosen.relative_scale,
        filled / chosen.relative_scale,
    )
    offset, filled = offset + scale * chosen.centre, filled - chosen.centre
    design = axis.regressors(inputs, regressors)
    coefficient_sd, residual = _coefficient_sd(design, filled, found)

    differences, others = _differences(inputs, residual), max(len(found) - found.shape[1], 1)
    along = np.stack([np.square(part @ found).mean(axis=0) for part in (residual, differences)])
    whole = np.array([np.square(part).sum(axis=1).mean() for part in (residual, differences)])
    rest = (
        (whole - along.sum(axis=1)) / others if len(found) > found.shape[1] else whole / len(found)
    )
    sizes = np.sqrt(along + 1e-8), np.sqrt(rest.clip(0) + 1e-8)
    return Design(
        table,
        axis,
        inputs,
        labels,
        kernels,
        offset,
        scale,
        found,
        chosen.optimism,
        *sizes,
        design,
        coefficient_sd,
    )


def input_labels(x: Any, inputs: np.ndarray) -> pd.Index:
    """One-dimensional inputs label themselves. Others are numbered."""
    if inputs.shape[1] > 1:
        return x.index if isinstance(x, pd.DataFrame) else pd.RangeIndex(len(inputs))
    return pd.Index(x if isinstance(x, pd.Index | pd.Series) else np.ravel(x))
