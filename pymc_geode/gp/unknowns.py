"""Unknowns that enter the GP linearly, as free variables: sampled gaps and coefficients."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pymc_geode.modelling.graphs import DrawnRV
from pymc_geode.tables.inputs import Table


def gap_reference(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation of a wide normal at each gap, in row order."""
    scan = table.scan
    width = np.where(scan.spread > 0, scan.spread, np.maximum(np.abs(scan.mean), 1))
    return np.nan_to_num(scan.mean)[scan.gaps.indices], width[scan.gaps.indices]


class UnobservedRV(DrawnRV):
    extended_signature = "[rng],[size],(m),(m)->[rng],(m)"

    @classmethod
    def draw(
        cls, rng: Variable, batch: tuple[TensorVariable, ...], *params: TensorVariable
    ) -> tuple[Variable, TensorVariable]:
        mean, sd = params
        return pt.random.normal(mean, sd, (*batch, mean.shape[0]), rng=rng, return_next_rng=True)


class Unobserved(pm.Continuous):
    """The values at the gaps, under :func:`gap_reference`. The GP divides that density out again,
    so it leaves the posterior alone. It gives the variable prior draws that follow its own
    density, which ``pm.sample_smc`` needs."""

    rv_type, rv_op = UnobservedRV, UnobservedRV.rv_op

    def support_point(
        rv: TensorVariable, size: TensorVariable, mean: TensorVariable, sd: TensorVariable
    ) -> TensorVariable:
        return pt.full_like(rv, mean)

    def logp(value: TensorVariable, mean: TensorVariable, sd: TensorVariable) -> TensorVariable:
        return pm.Normal.logp(value, mean, sd).sum(axis=-1)


class CoefficientsRV(DrawnRV):
    extended_signature = "[rng],[size],(d,r),(p,c)->[rng],(p,d)"

    @classmethod
    def draw(
        cls, rng: Variable, batch: tuple[TensorVariable, ...], *params: TensorVariable
    ) -> tuple[Variable, TensorVariable]:
        loadings, sd = params[0], pt.sqrt(params[1])
        shape = (*batch, sd.shape[0], loadings.shape[0])
        rng, noise = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
        return rng, sd[:, -1:] * noise + (noise @ loadings * (sd[:, :-1] - sd[:, -1:])) @ loadings.T


class Coefficients(pm.Continuous):
    """Regressors by outputs: normal, with a variance along each loading and one for the rest."""

    rv_type, rv_op = CoefficientsRV, CoefficientsRV.rv_op

    def support_point(
        rv: TensorVariable, size: TensorVariable, *params: TensorVariable
    ) -> TensorVariable:
        return pt.zeros_like(rv)

    def logp(
        value: TensorVariable, loadings: TensorVariable, variance: TensorVariable
    ) -> TensorVariable:
        along, others = value @ loadings, loadings.shape[0] - loadings.shape[1]
        rest = pt.square(value - along @ loadings.T).sum(axis=-1) / variance[:, -1]
        shared = (along**2 / variance[:, :-1] + pt.log(2 * np.pi * variance[:, :-1])).sum(axis=-1)
        return -0.5 * (rest + others * pt.log(2 * np.pi * variance[:, -1]) + shared).sum(axis=-1)
