"""The GP as a random variable in a graph: its parameters, its draws and its density."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable

from pymc_geode import kernels
from pymc_geode.gp.arguments import Definition
from pymc_geode.gp.covariance import kernel_matrices
from pymc_geode.gp.solver import NOISE, SHARED_WHITE, Covariance, compact_rotation, compress, rotate
from pymc_geode.gp.unknowns import Unobserved, gap_reference
from pymc_geode.modelling.graphs import FittedRV, constant_value, observed_table, refuse_gaps

MAX_INTEGRATED = 8000


class Parameters[T: (np.ndarray, TensorVariable)](NamedTuple):
    """The distribution's inputs after those of its Covariance."""

    labels: T  # (N,)
    level: T  # (K, K) or (1, 1)
    loadings: T  # (D, R), orthonormal
    mu: T  # (N, D), or (1, D)
    scale: T  # (D,)
    regressors: T  # (N, P)
    coefficients: T  # (P, D), in standardised units
    unobserved: T  # (M,) the sampled gaps, or empty

    def mean(self) -> T:
        """(N, D) or (1, D)."""
        if getattr(self.regressors, "type", self.regressors).shape[1] == 0:
            return self.mu
        return self.mu + self.regressors @ self.coefficients * self.scale


def split[T: (np.ndarray, TensorVariable)](
    params: Sequence[T],
) -> tuple[Covariance[T], Parameters[T]]:
    """Name the distribution's inputs."""
    count = len(Covariance._fields)
    return Covariance(*params[:count]), Parameters(*params[count:])


class MarginalLikelihood(kernels.KernelOp):
    """The log density of rotated data, with its gradient as further outputs."""

    library, kernel = kernels.gp, "marginal_likelihood"

    def gradients(
        self, inputs: SimpleNamespace, outputs: SimpleNamespace, cotangent: TensorVariable
    ) -> dict[str, TensorVariable]:
        slopes = {
            "c.kernels": outputs.by_kernel,
            "c.weights": outputs.by_weight,
            "c.local": outputs.by_local,
            "c.shared": outputs.by_shared,
            "level": outputs.by_level,
            "data": -outputs.solved,
        }
        return {name: cotangent * slope for name, slope in slopes.items()}


class Simulate(kernels.KernelOp):
    library, kernel = kernels.gp, "simulate"


class MultiOutputGPRV(FittedRV):
    source: Definition
    extended_signature = (
        "[rng],[size],(n,p),(n),(g,b),(g,k),(w,r),(a,e,e),(f,h,h),"
        "(n),(l,l),(d,r),(o,d),(d),(n,q),(q,d),(m)->[rng],(n,d)"
    )

    @classmethod
    def draw(
        cls, rng: Variable, batch: tuple[TensorVariable, ...], *params: TensorVariable
    ) -> tuple[Variable, TensorVariable]:
        covariance, p = split(params)
        n, (d, r) = covariance.x.type.shape[0], p.loadings.type.shape
        rng, noise = pt.random.normal(size=(*batch, n, 2 * r + d), rng=rng, return_next_rng=True)

        def one(noise: TensorVariable) -> TensorVariable:
            columns, levels = Simulate()(covariance, p.labels, p.level, noise[:, r:], noise[:, :r])
            rest = columns[:, r:]
            return rest + (columns[:, :r] + levels - rest @ p.loadings) @ p.loadings.T

        return rng, p.mean() + p.scale * pt.vectorize(one, "(n,c)->(n,d)")(noise)

    def logp(self, value: TensorVariable, *params: TensorVariable) -> TensorVariable:
        """The marginal log density of the whole table; -inf for an invalid covariance."""
        covariance, p = split(params)
        if value.ndim > 2:
            return pt.vectorize(lambda v: self.logp(v, *params), "(n,d)->()")(value)
        (d, r), n = p.loadings.type.shape, covariance.x.type.shape[0]
        shape = value.type.shape
        if len(shape) != 2 or shape[0] not in (None, n) or shape[1] not in (None, d):
            raise ValueError(f"Expected data of shape {(n, d)}, got {shape}.")
        table, data = observed_table(value, vector=0), fixed_columns(p, value)
        logp = -n * pt.log(p.scale).sum()
        if table is not None and table.scan.gaps.nnz:
            if p.unobserved.type.shape != (table.scan.gaps.nnz,):
                return _integrated(covariance, p, np.asarray(table.values, float))
            value = pt.as_tensor(np.nan_to_num(table.values), dtype="float64")
            value = value[table.scan.gaps.nonzero()].set(p.unobserved)
            logp -= Unobserved.logp(p.unobserved, *map(pt.constant, gap_reference(table)))
        elif table is None:
            check = CheckAndRaise(ValueError, f"Expected data of shape {(n, d)}.")
            value = refuse_gaps(value)
            value = check(value, pt.eq(value.shape, (n, d)).all()) if None in shape else value
        if data is None:
            residual = (value - p.mean()) / p.scale
            rotation = compact_rotation(constant_value(p.loadings))
            data = rotate(residual, p.loadings, pt) if rotation is None else residual @ rotation
        logp += MarginalLikelihood().named(covariance, p.labels, p.level, data, float(d - r)).logp
        return (
            logp
            if constant_value(p.scale) is not None
            else pt.where((p.scale > 0).all(), logp, -np.inf)
        )


def _integrated(covariance: Covariance, p: Parameters, values: np.ndarray) -> TensorVariable:
    """The dense Gaussian density of the observed entries."""
    i, d = np.nonzero(~np.isnan(values))
    if len(i) > MAX_INTEGRATED:
        raise MemoryError(
            f"Integrating out gaps needs a dense matrix over the {len(i):,} observed entries, past "
            f"the limit of {MAX_INTEGRATED:,}. Pass the data as `observed=`, which samples them."
        )
    regime = p.labels % covariance.kernels.shape[0]
    local, shared = kernel_matrices(covariance, regime)
    together, eye = pt.eq(p.labels[:, None], p.labels), pt.eye(len(values))
    piece = pt.searchsorted(pt.unique(p.labels), p.labels) if p.level.type.shape != (1, 1) else None
    by_kind = [
        together * p.level if piece is None else p.level[piece][:, piece],
        together * shared,
        eye * covariance.kernels[regime, SHARED_WHITE],
    ]
    total = (d[:, None] == d) * (together * local + eye * covariance.kernels[regime, NOISE])[i][
        :, i
    ]
    for kind, matrix in enumerate(by_kind):
        total += matrix[i][:, i] * (p.loadings[d] * covariance.weights[kind] @ p.loadings[d].T)
    residual = ((np.nan_to_num(values) - p.mean()) / p.scale)[i, d]
    return pm.MvNormal.logp(residual, pt.zeros(len(i)), total) - pt.log(p.scale)[d].sum()


def fixed_columns(p: Parameters, value: TensorVariable) -> np.ndarray | None:
    """The rotated data, if nothing in it can change."""
    parts = [constant_value(part) for part in (value, p.mu, p.scale, p.loadings)]
    values, mu, scale, loadings = parts
    if any(part is None for part in parts) or p.regressors.type.shape[1] or np.isnan(values).any():
        return None
    return compress((values - mu) / scale, loadings)
