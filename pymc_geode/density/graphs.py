"""Rows inside a PyMC graph: reading them, knowing training rows, and their log density."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.tensor.variable import TensorVariable

from pymc_geode import kernels
from pymc_geode.density.basis import Basis
from pymc_geode.density.statistics import Statistics
from pymc_geode.modelling.graphs import (
    observation,
    refuse_gaps,
    with_length,
)
from pymc_geode.tables.inputs import as_new_rows


class RowLogp(kernels.KernelOp):
    """Each row's log density, from its Statistics, u and sigma2."""

    library, kernel = kernels.density, "row_moments"

    def gradients(
        self, inputs: SimpleNamespace, outputs: SimpleNamespace, cotangent: TensorVariable
    ) -> dict[str, TensorVariable]:
        """The gradient of a marginal is the expected gradient of the complete row's density."""
        rows, u, sigma2, mean = inputs.rows, inputs.u, inputs.sigma2, outputs.mean
        weight = cotangent * (rows.entries > 0)
        precision = Statistics.weights(rows, outputs.quadratic / sigma2) / sigma2
        by_u = 1 / u - precision[:, None] * mean**2 - outputs.variance
        return {
            "rows.residual": -0.5 * weight * precision,
            "rows.scores": (weight * precision)[:, None] * ((1 - u) * mean - rows.scores),
            "rows.offset": weight,
            "u": 0.5 * (weight[:, None] * by_u).sum(axis=0),
            "sigma2": 0.5
            * (weight * (outputs.quadratic * precision - rows.entries)).sum()
            / sigma2,
        }


class RowHashes(kernels.KernelOp):
    """The hashes by which training rows are known."""

    library, kernel = kernels.density, "hash_rows"


def row_logp(statistics: Statistics, alpha2: Any, sigma2: Any) -> Any:
    """(n,) log densities."""
    return RowLogp().named(statistics, sigma2 / (sigma2 + alpha2), sigma2).logp


def is_data(value: Any) -> bool:
    """Whether a value is data, constant or not, and so could hold training rows."""
    return not list(explicit_graph_inputs([value]))


def training_source(basis: Basis, rows: Any) -> Any:
    """The training row that each row equals, or -1, as a graph."""
    known, first = map(pt.as_tensor, np.unique(basis.hashes, return_index=True))
    hashes = RowHashes()(rows, 0)
    at = pt.minimum(pt.searchsorted(known, hashes), known.shape[0] - 1)
    return pt.where(pt.eq(known[at], hashes), first[at], -1)


def as_rows(basis: Basis, value: TensorVariable) -> TensorVariable:
    """A value as a matrix, checked each time that the graph runs."""
    width = len(basis.mean)
    return with_length(refuse_gaps(value), width, "Each row", "column").reshape((-1, width))


def check_columns(basis: Basis, value: Any) -> None:
    """Refuse a value with another number of columns than the basis."""
    if not value.ndim:
        raise ValueError(f"Expected rows of {len(basis.mean)} columns, got a single number.")
    if value.type.shape[-1] not in (None, len(basis.mean)):
        raise ValueError(f"Expected {len(basis.mean)} columns, got {value.type.shape[-1]}.")


def as_observed(observed: Any, basis: Basis) -> Any:
    """``observed=`` for a density: matched to the basis's columns, checked, and never imputed."""
    if observed is None or isinstance(observed, Variable):
        return observed
    table = as_new_rows(observed, basis.data)[1]
    if table is not basis.data:
        table = table.snapshot()
        table.scan  # noqa: B018  (bad data is refused here, not when sampling starts)
    return observation(table)


def shaped_like(logp: Any, value: Any) -> Any:
    """One log density per row, in the value's own batch shape."""
    return logp if value.ndim == 2 else logp.reshape(value.shape[:-1], ndim=value.ndim - 1)
