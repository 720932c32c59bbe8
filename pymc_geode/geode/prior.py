"""GEODE's prior: multiplicative shrinkage on the axes, and a posterior over how many are used."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms
from pymc.distributions.dist_math import check_parameters
from pytensor.compile.builders import OpFromGraph
from scipy.special import logsumexp

from pymc_geode.density.basis import Basis
from pymc_geode.density.folds import axis_price
from pymc_geode.density.priors import Dimension, NoiseVariance, NoiseVarianceRV
from pymc_geode.modelling.graphs import DrawnRV, add_dimension, register, set_default_transform

MAX_LOG_DELTA = np.log(1e250)  # As in kernels/node.h.
SERIES = np.arange(17)
TAU_START = 1.01


def inverse_shape(tau: Any, xp: Any = pt) -> Any:
    """1 / (delta + 1), along the last axis. It stays finite where delta would overflow."""
    return 1 / (1 + xp.exp(xp.minimum(xp.cumsum(xp.log(tau), axis=-1), MAX_LOG_DELTA)))


def signal_ratio(tau: Any, depth: Any, dim: Any, xp: Any = pt) -> Any:
    """alpha2 / sigma2 = 1 / u - 1, and 0 past the intrinsic dimension."""
    used = dim[..., None] > np.arange(getattr(tau, "type", tau).shape[-1])
    return xp.where(used, xp.expm1(depth * inverse_shape(tau, xp)), 0.0)


def _series(x: Any) -> Any:
    """Terms whose sum is (delta + 1) e times the lower incomplete gamma of (delta + 1, 1)."""
    factors = pt.log(x[..., None]) - pt.log1p(SERIES * x[..., None])
    return pt.exp(pt.cumsum(factors, axis=-1) - pt.log(x[..., None]))


class ShrinkageRV(DrawnRV):
    extended_signature = "[rng],[size],()->[rng],()"

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: Any) -> tuple[Any, Any]:
        rng, excess = pt.random.exponential(
            1 / params[0], size=batch, rng=rng, return_next_rng=True
        )
        return rng, 1 + excess


class Shrinkage(pm.Continuous):
    """tau: one plus an exponential."""

    rv_type, rv_op = ShrinkageRV, ShrinkageRV.rv_op

    def support_point(rv: Any, size: Any, rate: Any) -> Any:
        return pt.full_like(rv, TAU_START)

    def logp(value: Any, rate: Any) -> Any:
        logp = pt.where(value >= 1, pt.log(rate) - rate * (value - 1), -np.inf)
        return check_parameters(logp, rate > 0, msg="rate > 0")


class DepthRV(DrawnRV):
    extended_signature = "[rng],[size],(),()->[rng],()"

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: Any) -> tuple[Any, Any]:
        # Expanding exp(1 - u) makes u a mixture of betas, each a product of powers of uniforms.
        x, shape = params[0], batch or tuple(params[0].shape)
        terms = _series(x)
        rng, pick = pt.random.uniform(size=shape, rng=rng, return_next_rng=True)
        rng, steps = pt.random.exponential(
            size=(*shape, len(SERIES)), rng=rng, return_next_rng=True
        )
        reached = pt.cumsum(terms, axis=-1) - terms <= (pick * terms.sum(axis=-1))[..., None]
        return rng, (reached * steps / (1 + SERIES * x[..., None])).sum(axis=-1)


class Depth(pm.Continuous):
    """-(delta + 1) log u, for u ~ Gamma(delta + 1, 1) on (0, 1), given x = 1 / (delta + 1).

    Far along the axes u itself rounds to 1, while this stays close to a unit exponential.
    """

    rv_type, rv_op = DepthRV, DepthRV.rv_op

    def support_point(rv: Any, size: Any, x: Any, start: Any) -> Any:
        return pt.full_like(rv, start)

    def logp(value: Any, x: Any, start: Any) -> Any:
        logp = -value - pt.expm1(-value * x) - pt.log(_series(x).sum(axis=-1))
        return pt.where(value >= 0, logp, -np.inf)


set_default_transform(NoiseVarianceRV, transforms.log)
set_default_transform(DepthRV, transforms.log)
set_default_transform(ShrinkageRV, transforms.Interval(lower=1.0))


class SignalVariances(OpFromGraph):
    """alpha2 from (sigma2, intrinsic_dim, tau, depth), as one node that the step recognises."""


def geode_prior(
    basis: Basis,
    *,
    noise_shape: float = 2.0,
    noise_scale: float | None = None,
    tau_rate: float = 0.05,
    dim_decay: float | None = None,
) -> tuple[Any, Any]:
    """Add GEODE's conjugate prior to the model in context.

    Adds ``sigma2``, ``intrinsic_dim``, ``tau``, ``depth``, ``u`` and ``alpha2``. For a second
    block in one model, call it inside a nested ``pm.Model("name")``.

    Parameters
    ----------
    basis : Basis
    noise_shape, noise_scale : float
        Of the inverse gamma on ``sigma2``. The default scale is the basis's held-out noise
        variance, so that results don't depend on the data's units.
    tau_rate : float
        The rate of the exponential on each ``tau - 1``.
    dim_decay : float, optional
        The prior odds against each further axis. By default, about the number of rows, and more
        if most rows are duplicates.

    Returns
    -------
    alpha2 : tensor of shape (d,)
    sigma2 : scalar tensor
    """
    d = basis.max_dim
    dim, sigma2_start, u = basis.estimates
    noise_scale = sigma2_start if noise_scale is None else noise_scale
    dim_decay = (
        np.exp(axis_price(basis.units[basis.folds >= 0])) if dim_decay is None else dim_decay
    )
    if not all(0 < value < np.inf for value in (noise_shape, noise_scale, tau_rate, dim_decay)):
        raise ValueError("The settings of geode_prior must be positive and finite.")
    log_prior = -np.log(dim_decay) * np.arange(d + 1)
    depth_start = np.where(u < 1, -np.log(u) / inverse_shape(np.full(d, TAU_START), np), 1.0)

    axis = add_dimension("axis", np.arange(d))
    sigma2 = register(NoiseVariance, "sigma2", float(noise_shape), float(noise_scale), sigma2_start)
    intrinsic_dim = register(Dimension, "intrinsic_dim", log_prior - logsumexp(log_prior), dim)
    tau = register(Shrinkage, "tau", float(tau_rate), dims=axis, shape=d)
    depth = register(Depth, "depth", inverse_shape(tau), depth_start, dims=axis, shape=d)

    inputs = [sigma2, intrinsic_dim, tau, depth]
    s, p, t, e = inner = [variable.type() for variable in inputs]
    variances = SignalVariances(inner, [s * signal_ratio(t, e, p)], inline=True)
    alpha2 = pm.Deterministic("alpha2", variances(*inputs), dims=axis)
    pm.Deterministic("u", sigma2 / (sigma2 + alpha2), dims=axis)
    return alpha2, sigma2
