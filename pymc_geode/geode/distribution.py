"""The ``Geode`` distribution."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.tensor import TensorLike
from pytensor.tensor.variable import TensorVariable

from pymc_geode.density.basis import Basis
from pymc_geode.density.graphs import (
    as_observed,
    as_rows,
    check_columns,
    is_data,
    row_logp,
    shaped_like,
    training_source,
)
from pymc_geode.density.statistics import ROUNDING, Statistics
from pymc_geode.geode.means import row_design, without_design
from pymc_geode.modelling.graphs import (
    FittedRV,
    constant_value,
    observed_table,
    uncopied,
    unwrapped,
    with_length,
)
from pymc_geode.modelling.latent import latent_value, possible_values
from pymc_geode.modelling.observing import observed_through
from pymc_geode.tables.inputs import as_table


class Corrections(NamedTuple):
    """What turns each training row on the full subspace into that row out of fold.

    A free mean must meet one covariance in all rows. Under a covariance per fold, a direction that
    belongs to one row is cheap in every fold but that row's own, and the mean is fitted to that row.
    So moving the mean changes a row's distance as it would on the full subspace, and its distance
    at the basis's own mean is the cross-fitted one. This is exact at the basis's estimate of u.
    The last entry of each array is for rows that are not training rows.
    """

    residual: np.ndarray  # (N + 1,)
    pull: np.ndarray  # (N + 1, d) what each score on the full subspace takes from the residual
    shift: np.ndarray  # (N + 1, d) the scores out of fold are sign * (scores + shift)
    sign: np.ndarray

    @classmethod
    def of(cls, basis: Basis) -> "Corrections":
        """Reads the training table once."""
        full, own = basis.project(basis.table, aside=True), basis.training_statistics
        sign = np.where(own.scores * full.scores < 0, -1.0, 1.0)
        shift = sign * own.scores - full.scores
        pull = 2 * basis.estimates[2] * shift
        residual = own.residual - full.residual + (pull * full.scores).sum(axis=1)
        last = [(0, 1), (0, 0)]
        return cls(
            np.append(residual, 0),
            np.pad(pull, last),
            np.pad(shift, last),
            np.pad(sign, last, constant_values=1),
        )


def _looked_up(basis: Basis, source: TensorVariable) -> Statistics:
    """What complete rows have apart from their distances: as in training, or as new rows."""
    own, noise = basis.training_statistics, basis.noise
    new = {"entries": len(basis.mean), "offset": -np.log(noise.scale).sum(), "nu": noise.nu}
    found = {name: pt.as_tensor(np.append(getattr(own, name), new[name]))[source] for name in new}
    start, hidden = pt.zeros(source.shape[0] + 1, "int64"), own.hidden[:0]
    if len(basis.wild):
        sizes = pt.as_tensor(np.append(np.diff(own.start), 0))[source]
        start = pt.concatenate([start[:1], pt.cumsum(sizes)])
        first = pt.repeat(pt.as_tensor(own.start)[source] - start[:-1], sizes)
        hidden = pt.as_tensor(own.hidden)[first + pt.arange(start[-1])]
    return Statistics(residual=None, scores=None, start=start, hidden=hidden, **found)


def symbolic_statistics(basis: Basis, value: TensorVariable, mean: TensorVariable) -> Statistics:
    """Statistics as a graph of the rows and their mean."""
    table, rows = observed_table(value, vector=1), as_rows(basis, value)
    deviation = (rows - pt.broadcast_to(mean, value.shape).reshape(rows.shape)) / basis.noise.scale
    if table is not None:
        source = basis.training_rows(table)
        found, trained = basis.statistics(table, any_covariates=True), bool((source >= 0).any())
        if table.scan.gaps.nnz:
            deviation = pt.where(table.scan.gaps.toarray(), 0.0, deviation)
    else:
        trained = is_data(value)
        source = training_source(basis, rows) if trained else pt.full(rows.shape[:1], -1, "int64")
        found = _looked_up(basis, source)
    if trained and len(wild := basis.wild):
        wild_rows, slot = np.unique(wild.rows, return_inverse=True)
        slots, marks = (
            np.full(len(basis.folds) + 1, -1),
            np.zeros((len(wild_rows) + 1, len(basis.mean)), bool),
        )
        slots[wild_rows], marks[slot, wild.columns] = np.arange(len(wild_rows)), True
        deviation = pt.where(pt.as_tensor(marks)[pt.as_tensor(slots)[source]], 0.0, deviation)
    scores, length = deviation @ basis.axes, pt.square(deviation).sum(axis=1)
    residual = pt.maximum(length - pt.square(scores).sum(axis=1), 0) + ROUNDING * length
    if trained and basis.cross_fit:
        own = Corrections._make(pt.as_tensor(part)[source] for part in Corrections.of(basis))
        residual += own.residual - (own.pull * scores).sum(axis=1)
        scores = own.sign * (scores + own.shift)
    return found._replace(residual=residual, scores=scores)


def statistics_of(basis: Basis, value: TensorVariable, mean: TensorVariable) -> Statistics:
    """Arrays if the rows are constant and their mean is the basis's, and otherwise a graph."""
    check_columns(basis, value)
    latent, offsets = latent_value(basis.columns, value)
    found = _latent_statistics(basis, latent, mean)
    return found if latent is value else found._replace(offset=found.offset + offsets)


def _latent_statistics(basis: Basis, value: TensorVariable, mean: TensorVariable) -> Statistics:
    table, mean_value = observed_table(value, vector=1), constant_value(mean)
    if table is not None and mean_value is not None:
        if not len(basis.covariates):
            own = np.array_equal(mean_value, basis.mean)
        else:
            in_order = np.array_equal(basis.training_rows(table), np.arange(len(basis.folds)))
            own = in_order and np.array_equal(mean_value, basis.training_means)
        if own:
            return basis.statistics(table)
    return symbolic_statistics(basis, value, mean)


class GeodeRV(FittedRV):
    source: Basis
    extended_signature = "[rng],[size],(p),(p),(),(p,d),(d),()->[rng],(p)"

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: Any) -> tuple[Any, Any]:
        mean, scale, nu, axes, alpha2, sigma2 = params
        batch = batch or tuple(mean.shape)[:-1]
        options = {"return_next_rng": True}
        rng, latent = pt.random.normal(size=(*batch, axes.shape[1]), rng=rng, **options)
        rng, noise = pt.random.normal(size=(*batch, axes.shape[0]), rng=rng, **options)
        half = pt.minimum(nu, 1e30) / 2
        rng, weight = pt.random.gamma(half, scale=1 / half, size=(*batch, 1), rng=rng, **options)
        deviation = pt.dot(latent * pt.sqrt(alpha2), axes.T) + pt.sqrt(sigma2) * noise
        return rng, mean + scale * deviation / pt.sqrt(weight)

    @classmethod
    def finished(cls, draws: TensorVariable, **props: Basis) -> TensorVariable:
        return possible_values(props["source"].columns, draws)

    def logp(self, value: TensorVariable, *params: TensorVariable) -> TensorVariable:
        """One log density per row."""
        mean, *_, alpha2, sigma2 = params
        logp = row_logp(statistics_of(self.source, value, mean), alpha2, sigma2)
        conditions = alpha2 >= 0, sigma2 > 0
        return check_parameters(
            shaped_like(logp, value), *conditions, msg="alpha2 >= 0, sigma2 > 0"
        )


class Geode(pm.Continuous):
    r"""Rows near a linear subspace, with covariance :math:`S (W \mathrm{diag}(\alpha^2) W^T + \sigma^2 I) S`.

    The basis gives the axes :math:`W`, the columns' scales :math:`S`, and the rows' tails, which are
    normal or Student's t. Gaps (NaN) in observed rows are integrated out. Rows that the basis was
    fitted on are scored out of fold, and without their wild cells.

    Parameters
    ----------
    basis : Basis
        From :func:`fit_basis`.
    alpha2 : tensor_like of shape (d,)
        The extra variance along each axis.
    sigma2 : scalar tensor_like
        The noise variance.
    mu : tensor_like of shape (D,) or (N, D), optional
        The mean, in place of ``basis.mean``, and like it that of the latent columns. If it varies
        among the observed training rows, and the basis has no covariates, the axes are found again
        without that variation, which they would otherwise absorb.

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> Y = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 100)) + rng.normal(size=(60, 100))
    >>> basis = pmg.fit_basis(Y)
    >>> with pm.Model():
    ...     y = pmg.Geode("y", basis, *pmg.geode_prior(basis), observed=Y)
    ...     idata = pmg.sample(random_seed=0)
    >>> int(idata["posterior"]["intrinsic_dim"].median())
    2
    """

    rv_type, rv_op = GeodeRV, GeodeRV.rv_op

    def __new__(
        cls,
        name: str,
        basis: Basis,
        alpha2: TensorLike,
        sigma2: TensorLike,
        mu: TensorLike | None = None,
        *,
        observed: object = None,
        **kwargs: object,
    ) -> TensorVariable:
        _check_basis(basis)
        observed = as_observed(observed, basis)
        if mu is not None and observed is not None:
            basis = _basis_for(basis, pt.as_tensor(mu), observed)
        rv = super().__new__(cls, name, basis, alpha2, sigma2, mu, observed=observed, **kwargs)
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
        elif len(basis.covariates):
            mean = uncopied(basis.training_means)
        fixed = uncopied(basis.noise.scale), np.float64(basis.noise.nu), uncopied(basis.axes)
        return super().dist([basis, mean, *fixed, alpha2, sigma2], **kwargs)

    def support_point(rv: Any, size: Any, mean: Any, *params: Any) -> Any:
        """The mean."""
        return pt.full_like(rv, mean)


def _basis_for(basis: Basis, mean: TensorVariable, observed: TensorVariable) -> Basis:
    """The basis to use with a mean, which must not have absorbed it."""
    if mean.ndim != 2 or observed.ndim != 2 or len(basis.covariates):
        return basis
    table = observed_table(observed, vector=1)
    if isinstance(shared := unwrapped(observed), SharedVariable):
        table = as_table(shared.get_value(borrow=True))
    if table is None or table.shape[1] != len(basis.mean):
        return basis
    # Where each training row is among the observed ones.
    hashes, own = table.scan.hashes, (basis.columns or basis).hashes
    order = np.argsort(hashes)
    at = order[np.searchsorted(hashes, own, sorter=order).clip(max=len(order) - 1)]
    at = np.arange(len(own)) if np.array_equal(hashes, own) else at
    if not np.array_equal(hashes[at], own):
        return basis
    design = row_design(pm.modelcontext(None), mean, len(hashes), at)
    return basis if design is None else without_design(basis, design)


def _check_basis(basis: Any) -> None:
    if not isinstance(basis, Basis):
        raise TypeError(f"basis must come from pmg.fit_basis, got {type(basis).__name__}.")
