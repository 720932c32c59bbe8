"""The ``MultiOutputGP`` distribution."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_grad
from pytensor.graph.basic import Variable

from pymc_geode import kernels
from pymc_geode.density.basis import Basis
from pymc_geode.gp.covariance import (
    by_regime,
    check_dense_size,
    covariance_graph,
    is_independent,
    kernel_matrices,
    level_graph,
)
from pymc_geode.gp.locations import as_numbers, piece_centres
from pymc_geode.gp.partition import PartitionRV, PieceCentres
from pymc_geode.gp.solver import NOISE, SHARED_WHITE, Covariance, compact_rotation, compress, rotate
from pymc_geode.gp.unknowns import Coefficients, Unobserved
from pymc_geode.modelling.graphs import (
    DrawnRV,
    constant_value,
    observation,
    observed_table,
    parameters,
    refuse_gaps,
    register,
    unwrapped,
)
from pymc_geode.tables.inputs import as_table, label_codes

INTEGRATED_BY_DEFAULT = 1000  # Observed entries: up to here gaps are integrated out, then sampled.
MAX_INTEGRATED = 8000


class Parameters(NamedTuple):
    """The distribution's inputs after the seven of its Covariance."""

    labels: Any  # (N,)
    level: Any  # (K, K) or (1, 1)
    loadings: Any  # (D, R), orthonormal
    mu: Any  # (N, D), or (1, D)
    scale: Any  # (D,)
    regressors: Any  # (N, P)
    coefficients: Any  # (P, D), in standardised units
    unobserved: Any  # (M,) the sampled gaps, or empty

    def mean(self) -> Any:
        """(N, D) or (1, D)."""
        if getattr(self.regressors, "type", self.regressors).shape[1] == 0:
            return self.mu
        return self.mu + self.regressors @ self.coefficients * self.scale


def split(params: Any) -> tuple[Covariance, Parameters]:
    """Name the distribution's inputs."""
    return Covariance(*params[:7]), Parameters(*params[7:])


class MarginalLikelihood(kernels.KernelOp):
    """The log density of rotated data, with its gradient as further outputs."""

    library, kernel = kernels.gp, "marginal_likelihood"
    by_input = {3: 2, 4: 2, 5: 3, 6: 3, 8: 2, 9: 2}  # Inputs with a gradient, and their ranks.
    shapes = ([], *([(i, axis) for axis in range(rank)] for i, rank in by_input.items()))

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[i in self.by_input] + [False] * 6 for i in range(11)]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        slopes = dict(zip(self.by_input, map(disconnected_grad, outputs[1:])))
        slopes[9] = -slopes[9]
        return [
            cotangents[0] * slopes[i] if i in slopes else DisconnectedType()() for i in range(11)
        ]


class Simulate(kernels.KernelOp):
    library, kernel = kernels.gp, "simulate"
    shapes = ([(9, 0), (9, 1)], [(10, 0), (10, 1)])


class MultiOutputGPRV(DrawnRV):
    extended_signature = (
        "[rng],[size],(n,p),(n),(g,b),(g,k),(w,r),(a,e,e),(f,h,h),"
        "(n),(l,l),(d,r),(o,d),(d),(n,q),(q,d),(m)->[rng],(n,d)"
    )

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: Any) -> tuple[Any, Any]:
        covariance, p = split(params)
        n, (d, r) = p.labels.shape[0], tuple(p.loadings.shape)
        rng, noise = pt.random.normal(size=(*batch, n, 2 * r + d), rng=rng, return_next_rng=True)

        def one(noise: Any) -> Any:
            columns, levels = Simulate()(*covariance, p.labels, p.level, noise[:, r:], noise[:, :r])
            rest = columns[:, r:]
            return rest + (columns[:, :r] + levels - rest @ p.loadings) @ p.loadings.T

        return rng, p.mean() + p.scale * pt.vectorize(one, "(n,c)->(n,d)")(noise)


def _integrated(covariance: Covariance, p: Parameters, values: np.ndarray) -> Any:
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


def fixed_columns(p: Parameters, value: Any) -> np.ndarray | None:
    """The rotated data, if nothing in it can change."""
    parts = [constant_value(part) for part in (value, p.mu, p.scale, p.loadings)]
    values, mu, scale, loadings = parts
    if any(part is None for part in parts) or p.regressors.type.shape[1] or np.isnan(values).any():
        return None
    return compress((values - mu) / scale, loadings)


def _as_partition(z: Any, regimes: Any, n: int, n_regimes: int) -> Any:
    if isinstance(z, Variable):
        source = unwrapped(z)
        if source.owner and isinstance(source.owner.op, PartitionRV):
            by_regime([None] * n_regimes, int(parameters(source)[2].data), "The list of kernels")
        if regimes is not None or z.ndim != 1 or z.type.shape[0] not in (None, n):
            raise ValueError(f"A symbolic z needs {n} labels, which carry their own regimes.")
        return z
    regimes = np.zeros(n, int) if regimes is None else np.asarray(regimes)
    if regimes.shape != (n,) or not np.isin(regimes, np.arange(n_regimes)).all():
        raise ValueError(
            f"regimes needs a number from 0 to {n_regimes - 1} for each of {n} inputs."
        )
    codes = label_codes(z, pd.RangeIndex(n), "The partition")
    labels = codes * n_regimes + regimes.astype(int)
    if len(np.unique(labels)) > codes.max() + 1:
        raise ValueError("Every input in a piece must have the same regime.")
    return pt.constant(labels)


def _as_loadings(loadings: Any, n_outputs: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal columns, and their squared lengths."""
    if loadings is None:
        if n_outputs is None:
            raise ValueError(
                "Give the number of outputs through observed, shape, dims or loadings."
            )
        loadings = np.ones(n_outputs)
    loadings = np.asarray(loadings.axes if isinstance(loadings, Basis) else loadings, float)
    loadings = loadings.reshape(len(loadings), -1)
    lengths = np.square(loadings).sum(axis=0)
    unit = loadings / np.sqrt(np.where(lengths > 0, lengths, np.nan))
    if n_outputs not in (None, len(unit)) or not np.allclose(
        unit.T @ unit, np.eye(len(lengths)), atol=1e-6
    ):
        raise ValueError(
            f"loadings needs a row per output and orthogonal columns, got {unit.shape}."
        )
    q, r = np.linalg.qr(unit)
    return q * np.sign(r.diagonal()), lengths


class MultiOutputGP(pm.Continuous):
    """Many outputs over shared inputs, independent between pieces except through their levels.

    The latent functions are integrated out. With only the required arguments, every output is a
    shared level per piece, plus its own local GP, plus noise.

    Parameters
    ----------
    x : array of shape (N,) or (N, P)
        Numbers, or dates, which count in days.
    z : Partition variable, or array of shape (N,)
        Each input's piece.
    cov_level : pm.gp.cov kernel
        Between the pieces' levels, at their mean inputs. ``WhiteNoise`` makes them independent.
    cov_local : pm.gp.cov kernel, or a list with one per regime
        Of each output's own process within a piece.
    sigma : scalar, or one per regime
        The noise's standard deviation.
    mu : tensor_like that broadcasts to (N, D), optional
    scale : tensor_like of shape (D,), optional
        Each output's unit: the model is for ``(Y - mu) / scale``.
    cov_shared : pm.gp.cov kernel, or a list with one per regime, optional
        Of a process within each piece that the outputs share.
    loadings : array of shape (D, R), or Basis, optional
        Orthogonal columns, each with its own levels and shared process. By default a column of ones.
    amplitudes : tensor_like of shape (R,) or (3, R), optional
        Multiplies each loading. Three rows apply apart to the levels, to the shared process, and
        to the ``WhiteNoise`` terms of ``cov_shared``.
    regimes : array of shape (N,), optional
        Each input's regime, for a fixed ``z``. A ``Partition`` carries its own.
    regressors : array of shape (N, Q), optional
        Adds the variable ``{name}_coefficients`` (Q, D), in units of ``scale``.
    coefficient_sd : array that broadcasts to (Q, R + 1)
        Their prior, along each loading and then in all other directions.
    gaps : {"integrate", "sample"}, optional
        Both are exact. The first factorises a dense matrix over the observed entries, and is the
        default up to 1,000 of them. The second adds the variable ``{name}_unobserved``.
    solver : {"state_space", "dense"}, optional
        By default state space, wherever the kernels allow it.
    """

    rv_type, rv_op = MultiOutputGPRV, MultiOutputGPRV.rv_op

    def __new__(
        cls,
        name: str,
        *args: Any,
        observed: Any = None,
        gaps: str | None = None,
        regressors: Any = None,
        coefficient_sd: Any = 1.0,
        **kwargs: Any,
    ) -> Any:
        if gaps not in (None, "integrate", "sample"):
            raise ValueError(f"gaps must be None, 'integrate' or 'sample', got {gaps!r}.")
        model, dims = pm.modelcontext(None), kwargs.get("dims") or (None, None)
        if observed is not None and not isinstance(observed, Variable):
            table = as_table(observed, ("input", "output"), vector=0).snapshot()
            table = (
                table
                if isinstance(table.values, np.ndarray)
                else as_table(np.asarray(table.values))
            )
            scan, observed = table.scan, observation(table)
            kwargs["shape"] = table.shape
            if scan.gaps.nnz and (
                gaps == "sample" or (not gaps and scan.count.sum() > INTEGRATED_BY_DEFAULT)
            ):
                start = scan.mean[scan.gaps.indices]
                kwargs["unobserved"] = register(Unobserved, f"{name}_unobserved", start)
        elif observed is not None:
            kwargs["shape"] = tuple(observed.shape.eval(mode="FAST_COMPILE"))
        elif "shape" not in kwargs and dims[-1] is not None:
            kwargs["shape"] = tuple(
                int(model.dim_lengths[d].eval(mode="FAST_COMPILE")) for d in dims
            )
        if regressors is not None:
            design = np.asarray(as_table(regressors, ("input", "regressor"), 0).values, float)
            unit, _ = _as_loadings(kwargs.get("loadings"), kwargs.get("shape", [None])[-1])
            variance = np.square(coefficient_sd) * np.ones((design.shape[1], unit.shape[1] + 1))
            named = (model.name_for("regressor"), dims[-1]) if dims[-1] else None
            if named and named[0] not in model.dim_lengths:
                model.add_coord(named[0], length=design.shape[1])
            kwargs["trend"] = (
                design,
                register(Coefficients, f"{name}_coefficients", unit, variance, dims=named),
            )
        return super().__new__(cls, name, *args, observed=observed, **kwargs)

    @classmethod
    def dist(
        cls,
        x: Any,
        z: Any,
        cov_level: Any,
        cov_local: Any,
        sigma: Any,
        *,
        mu: Any = 0.0,
        scale: Any = 1.0,
        cov_shared: Any = None,
        loadings: Any = None,
        amplitudes: Any = 1.0,
        regimes: Any = None,
        solver: str | None = None,
        trend: tuple[Any, Any] | None = None,
        unobserved: Any = None,
        **kwargs: Any,
    ) -> Any:
        """The unnamed distribution. Give ``shape=(N, D)`` unless there are ``loadings``."""
        x, shape = as_numbers(x), kwargs.get("shape")
        unit, lengths = _as_loadings(loadings, None if shape is None else int(shape[-1]))
        n, d = len(x), len(unit)
        if shape is not None and (len(shape) < 2 or shape[-2] != n):
            raise ValueError(f"x has {n} inputs, but the data has shape {tuple(map(int, shape))}.")
        weights = pt.square(amplitudes) * np.tile(lengths, (3, 1))
        covariance = covariance_graph(x, cov_local, cov_shared, sigma, weights, solver)

        labels, centres = _as_partition(z, regimes, n, len(covariance.orders)), None
        fixed = constant_value(labels)
        if covariance.is_dense:
            longest = n if fixed is None else np.unique(fixed, return_counts=True)[1].max()
            check_dense_size(int(longest), "a piece")
        if fixed is not None:
            centres = piece_centres(x, covariance.order, fixed)
        elif not is_independent(cov_level):
            padded, count = PieceCentres()(x, covariance.order, labels)
            centres = padded[:count]
        design, coefficients = trend or (np.empty((n, 0)), np.empty((0, d)))
        if design.shape[0] != n or not np.isfinite(design).all():
            raise ValueError(f"regressors needs finite values in a row for each of the {n} inputs.")
        mu, scale = (v if isinstance(v, Variable) else np.asarray(v, float) for v in (mu, scale))
        rest = Parameters(
            labels,
            level_graph(cov_level, centres),
            unit,
            mu + np.zeros((1, d)),
            scale * np.ones(d),
            design,
            coefficients,
            np.empty(0) if unobserved is None else unobserved,
        )
        return super().dist([*covariance, *rest], **kwargs)

    def support_point(rv: Any, size: Any, *params: Any) -> Any:
        """The mean."""
        return pt.full_like(rv, split(params)[1].mu)

    def logp(value: Any, *params: Any) -> Any:
        """The marginal log density of the whole table; -inf for an invalid covariance."""
        covariance, p = split(params)
        if value.ndim > 2:
            return pt.vectorize(lambda v: MultiOutputGP.logp(v, *params), "(n,d)->()")(value)
        (d, r), n = p.loadings.type.shape, covariance.x.type.shape[0]
        if any(
            got not in (None, wanted) for got, wanted in zip(value.type.shape, (n, d), strict=True)
        ):
            raise ValueError(f"Expected data of shape {(n, d)}, got {value.type.shape}.")
        table, data = observed_table(value, vector=0), fixed_columns(p, value)
        if table is not None and table.scan.gaps.nnz:
            if p.unobserved.type.shape != (table.scan.gaps.nnz,):
                return _integrated(covariance, p, np.asarray(table.values, float))
            value = pt.as_tensor(np.nan_to_num(table.values), dtype="float64")
            value = value[table.scan.gaps.nonzero()].set(p.unobserved)
        if data is None:
            residual = (refuse_gaps(value) - p.mean()) / p.scale
            rotation = compact_rotation(constant_value(p.loadings))
            data = rotate(residual, p.loadings, pt) if rotation is None else residual @ rotation
        logp = MarginalLikelihood()(*covariance, p.labels, p.level, data, float(d - r))[0]
        return logp - n * pt.log(p.scale).sum()
