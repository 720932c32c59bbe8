"""The ``Geode`` distribution."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.tensor.variable import TensorVariable

from pymc_geode import kernels
from pymc_geode.density.basis import Basis
from pymc_geode.density.statistics import ROUNDING, Statistics
from pymc_geode.modelling.graphs import (
    FittedRV,
    constant_value,
    observation,
    observed_table,
    refuse_gaps,
    uncopied,
    with_length,
)
from pymc_geode.modelling.observing import observed_through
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
        by_u = 1 / u - mean**2 / sigma2 - outputs.variance
        return {
            "rows.residual": -0.5 * weight / sigma2,
            "rows.scores": weight[:, None] * ((1 - u) * mean - rows.scores) / sigma2,
            "u": 0.5 * (weight[:, None] * by_u).sum(axis=0),
            "sigma2": 0.5 * (weight * (outputs.quadratic / sigma2 - rows.entries)).sum() / sigma2,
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


def by_fold(rows: Any, folds: Any, matrices: np.ndarray) -> Any:
    """Each row times its own fold's matrix, as one batched product. Fold -1 gives zeros."""
    member = pt.eq(folds[:, None], np.arange(len(matrices))).astype("int64")
    place = (pt.cumsum(member, axis=0) * member).sum(axis=1)  # From 1; place 0 collects the rest.
    where = pt.zeros((len(matrices), place.max() + 1), "int64")[folds, place]
    where = where.set(pt.arange(rows.shape[0]))
    return pt.matmul(rows[where], matrices)[folds, place] * (folds >= 0)[:, None]


def as_rows(basis: Basis, value: TensorVariable) -> TensorVariable:
    """A value as a matrix, checked each time that the graph runs."""
    width = len(basis.mean)
    return with_length(refuse_gaps(value), width, "Each row", "column").reshape((-1, width))


def symbolic_statistics(basis: Basis, value: Any, mean: Any) -> Statistics:
    """Statistics as a graph of the rows and their mean."""
    table = observed_table(value, vector=1)
    rows = as_rows(basis, value)
    deviation = rows - pt.broadcast_to(mean, value.shape).reshape(rows.shape)
    folds = None
    if table is not None:
        fixed, source = basis.statistics(table), basis.training_rows(table)
        entries, start, hidden = fixed.entries, fixed.start, fixed.hidden
        if (source >= 0).any():
            folds = pt.as_tensor(np.where(source >= 0, basis.folds[source], -1))
    else:
        if is_data(value):
            folds = pt.as_tensor(np.append(basis.folds, -1))[training_source(basis, rows)]
        known = pt.zeros(rows.shape[:1], "bool") if folds is None else folds >= 0
        entries = pt.where(known, basis.varying.sum(), len(basis.mean)).astype(float)
        start, hidden = pt.zeros(rows.shape[0] + 1, "int64"), np.empty((0, basis.max_dim))
    if not basis.cross_fit:
        folds = None
    if folds is not None:
        means, axes = basis.fold_subspaces
        deviation -= pt.as_tensor(np.vstack([means - basis.mean, 0 * basis.mean]))[folds]
    if table is not None and table.scan.gaps.nnz:
        deviation = pt.where(table.scan.gaps.toarray(), 0.0, deviation)
    scores = deviation @ basis.axes
    if folds is not None:
        scores = pt.where((folds >= 0)[:, None], by_fold(deviation, folds, axes), scores)
    length = pt.square(deviation).sum(axis=1)
    residual = pt.maximum(length - pt.square(scores).sum(axis=1), 0) + ROUNDING * length
    return Statistics(entries, residual, scores, start, hidden)


def check_columns(basis: Basis, value: Any) -> None:
    """Refuse a value with another number of columns than the basis."""
    if not value.ndim:
        raise ValueError(f"Expected rows of {len(basis.mean)} columns, got a single number.")
    if value.type.shape[-1] not in (None, len(basis.mean)):
        raise ValueError(f"Expected {len(basis.mean)} columns, got {value.type.shape[-1]}.")


def statistics_of(basis: Basis, value: Any, mean: Any) -> Statistics:
    """Arrays if the rows and their mean are constant, and otherwise a graph."""
    check_columns(basis, value)
    table = observed_table(value, vector=1)
    if table is not None and np.array_equal(constant_value(mean), basis.mean):
        return basis.statistics(table)
    return symbolic_statistics(basis, value, mean)


def as_observed(observed: Any, basis: Basis) -> Any:
    """``observed=`` for a density: matched to the basis's columns, checked, and never imputed."""
    if observed is None or isinstance(observed, Variable):
        return observed
    table = as_new_rows(observed, basis.table)[1]
    if table is not basis.table:
        table = table.snapshot()
        table.scan  # noqa: B018  (bad data is refused here, not when sampling starts)
    return observation(table)


def shaped_like(logp: Any, value: Any) -> Any:
    """One log density per row, in the value's own batch shape."""
    return logp if value.ndim == 2 else logp.reshape(value.shape[:-1], ndim=value.ndim - 1)


class GeodeRV(FittedRV):
    source: Basis
    extended_signature = "[rng],[size],(p),(p,d),(d),()->[rng],(p)"

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: Any) -> tuple[Any, Any]:
        mean, axes, alpha2, sigma2 = params
        batch = batch or tuple(mean.shape)[:-1]
        options = {"return_next_rng": True}
        rng, latent = pt.random.normal(size=(*batch, axes.shape[1]), rng=rng, **options)
        rng, noise = pt.random.normal(size=(*batch, axes.shape[0]), rng=rng, **options)
        return rng, mean + pt.dot(latent * pt.sqrt(alpha2), axes.T) + pt.sqrt(sigma2) * noise

    def logp(self, value: TensorVariable, *params: TensorVariable) -> TensorVariable:
        """One log density per row."""
        mean, _, alpha2, sigma2 = params
        logp = row_logp(statistics_of(self.source, value, mean), alpha2, sigma2)
        conditions = alpha2 >= 0, sigma2 > 0
        return check_parameters(
            shaped_like(logp, value), *conditions, msg="alpha2 >= 0, sigma2 > 0"
        )


class Geode(pm.Continuous):
    r"""Rows near a linear subspace: :math:`N(\mu, W \mathrm{diag}(\alpha^2) W^T + \sigma^2 I)`.

    Gaps (NaN) in observed rows are integrated out. Rows that the basis was fitted on are scored
    out of fold, under the mean and axes of the other folds.

    Parameters
    ----------
    basis : Basis
        From :func:`fit_basis`. It gives :math:`W`.
    alpha2 : tensor_like of shape (d,)
        The extra variance along each axis.
    sigma2 : scalar tensor_like
        The noise variance.
    mu : tensor_like of shape (D,) or (N, D), optional
        The mean, in place of ``basis.mean``.
    """

    rv_type, rv_op = GeodeRV, GeodeRV.rv_op

    def __new__(
        cls, name: str, basis: Basis, *args: Any, observed: Any = None, **kwargs: Any
    ) -> Any:
        _check_basis(basis)
        observed = as_observed(observed, basis)
        rv = super().__new__(cls, name, basis, *args, observed=observed, **kwargs)
        return observed_through(rv, partial(as_observed, basis=basis))

    @classmethod
    def dist(cls, basis: Basis, alpha2: Any, sigma2: Any, mu: Any = None, **kwargs: Any) -> Any:
        """The unnamed distribution."""
        _check_basis(basis)
        alpha2, sigma2 = pt.as_tensor(alpha2).astype(float), pt.as_tensor(sigma2).astype(float)
        if alpha2.ndim == 0:
            alpha2 = pt.full(basis.max_dim, alpha2)
        if alpha2.type.shape not in ((basis.max_dim,), (None,)) or sigma2.ndim:
            raise ValueError(
                f"alpha2 needs one value per axis ({basis.max_dim}) and sigma2 must be a scalar, "
                f"got shapes {alpha2.type.shape} and {sigma2.type.shape}."
            )
        alpha2, mean = with_length(alpha2, basis.max_dim, "alpha2", "axis"), uncopied(basis.mean)
        if mu is not None:
            mu, width = pt.as_tensor(mu), len(basis.mean)
            if mu.type.shape[-1:] not in ((), (1,)):
                mu = with_length(mu, width, "mu", "column")
            mean = pt.zeros(width, "float64") + mu
        return super().dist([basis, mean, uncopied(basis.axes), alpha2, sigma2], **kwargs)

    def support_point(rv: Any, size: Any, mean: Any, *params: Any) -> Any:
        """The mean."""
        return pt.full_like(rv, mean)


def _check_basis(basis: Any) -> None:
    if not isinstance(basis, Basis):
        raise TypeError(f"basis must come from pmg.fit_basis, got {type(basis).__name__}.")
