"""The caller's labels on results, and what every result with an interval has in common."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base import rcParams

from pymc_geode.tables.blocks import is_dask, lazy_variable
from pymc_geode.tables.inputs import Table
from pymc_geode.tables.stored import Stored

SUMMARIES = ("mean", "sd", "lower", "upper")


def labelled[T: (xr.Dataset, xr.DataArray)](result: T, coords: Mapping[Hashable, Any]) -> T:
    """Put labels on the result's dimensions. Those with none given are numbered."""
    for dim, size in result.sizes.items():
        labels = coords.get(dim)
        if isinstance(labels, pd.MultiIndex):
            taken = {*result.dims, *result.coords, *SUMMARIES, None}
            names = [f"{dim}_{i}" if n in taken else n for i, n in enumerate(labels.names)]
            levels = xr.Coordinates.from_pandas_multiindex(labels.set_names(names), dim)
            result = result.assign_coords(levels)
        else:
            labels = np.arange(size) if labels is None else labels
            result = result.assign_coords({dim: (dim, labels)})
    return result


def coordinates(table: Table) -> dict[Hashable, pd.Index]:
    """A table's labels, by the names of its dimensions."""
    return dict(zip(table.dims, (table.rows, table.columns)))


def _part(values: Stored, rows: slice, columns: slice) -> np.ndarray:
    return values[rows, columns]


def data_variable(table: Table) -> Any:
    """A table's values in a form that xarray neither copies nor reads."""
    values = table.values
    if isinstance(values, np.ndarray) or is_dask(values):
        return values
    variable = lazy_variable(("row", "feature"), table.shape, partial(_part, values))
    return xr.DataArray(variable)


def tail_probability(ci_prob: float | None) -> float:
    """The mass outside an equal-tailed interval on each side. ArviZ's setting is the default."""
    ci_prob = rcParams["stats.ci_prob"] if ci_prob is None else ci_prob
    if not 0 < ci_prob < 1:
        raise ValueError(f"ci_prob must lie between 0 and 1, got {ci_prob!r}.")
    return (1 - ci_prob) / 2


def summary_dataset(
    table: Table, tail: float, summary: Callable[[int], np.ndarray | xr.Variable]
) -> xr.Dataset:
    """``mean``, ``sd``, ``lower`` and ``upper``, given by position, labelled like a table."""
    dims = [f"{dim}_" if dim in SUMMARIES else dim for dim in table.dims]
    variables = {}
    for i, name in enumerate(SUMMARIES):
        values = summary(i)
        variables[name] = values if isinstance(values, xr.Variable) else xr.Variable(dims, values)
    dataset = xr.Dataset(variables, attrs={"ci_prob": round(1 - 2 * tail, 12)})
    return labelled(dataset, dict(zip(dims, (table.rows, table.columns))))
