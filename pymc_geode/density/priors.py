"""The priors that both density models put on a noise variance and on a dimension."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_geode.modelling.graphs import DrawnRV


class NoiseVarianceRV(DrawnRV):
    extended_signature = "[rng],[size],(),(),()->[rng],()"

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: Any) -> tuple[Any, Any]:
        shape, scale, _ = pt.broadcast_arrays(*params)
        return pt.random.invgamma(shape, scale, size=batch or None, rng=rng, return_next_rng=True)


class NoiseVariance(pm.Continuous):
    """An inverse gamma that our steps recognise. Its third parameter is a starting value."""

    rv_type, rv_op = NoiseVarianceRV, NoiseVarianceRV.rv_op

    def support_point(rv: Any, size: Any, shape: Any, scale: Any, start: Any) -> Any:
        return pt.full_like(rv, start)

    def logp(value: Any, shape: Any, scale: Any, start: Any) -> Any:
        return pm.InverseGamma.logp(value, shape, scale)


class DimensionRV(DrawnRV):
    extended_signature = "[rng],[size],(k),()->[rng],()"

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: Any) -> tuple[Any, Any]:
        p = pt.special.softmax(params[0], axis=-1)
        return pt.random.categorical(p, size=batch or None, rng=rng, return_next_rng=True)


class Dimension(pm.Discrete):
    """A number of axes, from log probabilities and a starting value."""

    rv_type, rv_op = DimensionRV, DimensionRV.rv_op

    def support_point(rv: Any, size: Any, log_prior: Any, start: Any) -> Any:
        return pt.full_like(rv, start)

    def logp(value: Any, log_prior: Any, start: Any) -> Any:
        chosen = pt.eq(value[..., None], pt.arange(log_prior.shape[-1]))
        return pt.where(chosen, log_prior, -np.inf).max(axis=-1)
