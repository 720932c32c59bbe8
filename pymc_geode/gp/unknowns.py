"""Unknowns that enter the GP linearly, as free variables: sampled gaps and coefficients."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_geode.modelling.graphs import DrawnRV


class UnobservedRV(DrawnRV):
    extended_signature = "[rng],[size],(m)->[rng],(m)"

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: Any) -> tuple[Any, Any]:
        rng, _ = pt.random.uniform(rng=rng, return_next_rng=True)
        return rng, pt.broadcast_to(params[0], (*batch, params[0].shape[0]))


class Unobserved(pm.Continuous):
    """The values at the gaps. Their whole density is in the GP that they complete."""

    rv_type, rv_op = UnobservedRV, UnobservedRV.rv_op

    def support_point(rv: Any, size: Any, start: Any) -> Any:
        return pt.full_like(rv, start)

    def logp(value: Any, start: Any) -> Any:
        return pt.zeros(value.shape[:-1])


class CoefficientsRV(DrawnRV):
    extended_signature = "[rng],[size],(d,r),(p,c)->[rng],(p,d)"

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: Any) -> tuple[Any, Any]:
        loadings, sd = params[0], pt.sqrt(params[1])
        shape = (*batch, sd.shape[0], loadings.shape[0])
        rng, noise = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
        return rng, sd[:, -1:] * noise + (noise @ loadings * (sd[:, :-1] - sd[:, -1:])) @ loadings.T


class Coefficients(pm.Continuous):
    """Regressors by outputs: normal, with a variance along each loading and one for the rest."""

    rv_type, rv_op = CoefficientsRV, CoefficientsRV.rv_op

    def support_point(rv: Any, size: Any, *params: Any) -> Any:
        return pt.zeros_like(rv)

    def logp(value: Any, loadings: Any, variance: Any) -> Any:
        along, others = value @ loadings, loadings.shape[0] - loadings.shape[1]
        rest = pt.square(value - along @ loadings.T).sum(axis=-1) / variance[:, -1]
        shared = (along**2 / variance[:, :-1] + pt.log(2 * np.pi * variance[:, :-1])).sum(axis=-1)
        return -0.5 * (rest + others * pt.log(2 * np.pi * variance[:, -1]) + shared).sum(axis=-1)
