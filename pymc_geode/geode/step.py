"""``GeodeGibbs``: finds GEODE's conjugate structure in a model, and runs the kernel on it."""

from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pymc_geode import kernels
from pymc_geode.density.conjugacy import intact_priors
from pymc_geode.density.priors import DimensionRV, NoiseVarianceRV
from pymc_geode.density.statistics import Statistics
from pymc_geode.geode import prior
from pymc_geode.geode.distribution import GeodeRV, statistics_of
from pymc_geode.modelling.graphs import (
    PointFunction,
    constant_parameters,
    dependents,
    parameters,
    parents,
    unwrapped,
    value_of,
)
from pymc_geode.modelling.steps import ChainBlock, Gibbs, assigned_by_pymc

PRIOR_TYPES = (NoiseVarianceRV, DimensionRV, prior.ShrinkageRV, prior.DepthRV)
# When redrawing every row's gaps and weight would take longer than this, a sweep redraws a share.
REDRAW_NANOSECONDS = 1e5
MIN_SHARE = 0.15


class GeodePrior(NamedTuple):
    """The prior's settings, as ``kernels/geode.c`` declares them."""

    noise_shape: float
    noise_scale: float
    tau_rate: float
    log_dim_prior: np.ndarray


class Pooled(NamedTuple):
    """Sums over the normal rows that have no gaps."""

    rows: float
    entries: float
    residual: float
    squares: np.ndarray


class Completed(NamedTuple):
    """What the sweeps draw for each of the other rows."""

    scores: np.ndarray
    residual: np.ndarray
    weight: np.ndarray


class GeodeBlock(ChainBlock):
    """One ``geode_prior``, with the rows of every ``Geode`` that uses it."""

    discrete = 1

    def __init__(self, model: pm.Model, alpha2: Variable, children: Sequence[Variable]) -> None:
        variables = [unwrapped(variable) for variable in alpha2.owner.inputs]
        noise, dimension, shrinkage, depth = map(constant_parameters, variables)
        self.d = d = np.size(depth[1])
        self.prior = GeodePrior(noise[0], noise[1], shrinkage[0], dimension[0])
        self.first = np.hstack(
            [
                np.log(noise[2]),
                dimension[1],
                np.full(d, np.log(prior.TAU_START - 1)),
                np.log(depth[1]),
            ]
        )
        self.state = self.first.copy()
        self.parts = [0, 1, slice(2, 2 + d), slice(2 + d, None)]
        self.names = [model.rvs_to_values[rv].name for rv in variables]
        prefix = variables[0].name.removesuffix("sigma2")
        self.recorded = [rv.name for rv in variables] + [f"{prefix}alpha2", f"{prefix}u"]

        self.fixed: list[Statistics] = []
        graphs: list[Any] = []
        for child in children:
            basis, mean = child.owner.op.source, parameters(child)[0]
            found = statistics_of(basis, value_of(model, child), mean)
            if isinstance(found.scores, np.ndarray):
                self.fixed.append(found)
            else:
                graphs += found
        self.moving = PointFunction(model, graphs) if graphs else None
        self._pool([])

    def _pool(self, values: Sequence[np.ndarray]) -> None:
        """Complete normal rows collapse to a few sums. The sweeps visit the others."""
        parts = self.fixed + list(map(Statistics._make, batched(values, len(Statistics._fields))))
        sums, squares, incomplete = np.zeros(3), np.zeros(self.d), []
        for part in parts:
            visited = (np.diff(part.start) > 0) | np.isfinite(part.nu)
            whole = (~visited).astype(float)
            sums += whole.sum(), whole @ part.entries, whole @ part.residual
            squares += whole @ np.square(part.scores)
            rows = np.flatnonzero(visited & (part.entries > 0))
            incomplete.append(part if len(rows) == len(visited) else part.take(rows))
        self.pooled = Pooled._make([*map(np.asarray, sums), squares])
        self.incomplete = Statistics.join(
            [p for p in incomplete if len(p.entries)] or [Statistics.empty(self.d)]
        )
        gaps = 1 + kernels.density.completion_cost(self.incomplete)
        self.share = float(np.clip(REDRAW_NANOSECONDS / gaps, MIN_SHARE, 1))
        self.cost = 2000 + self.d * (200 + self.d) + self.share * gaps
        self.reset(0)

    def reset(self, tune: int) -> None:
        super().reset(tune)
        n = len(self.incomplete.entries)
        self.fresh, self.completed = 1, Completed(np.empty((n, self.d)), np.empty(n), np.ones(n))

    def start(self, rng: np.random.Generator) -> np.ndarray:
        state = self.first.copy()
        state[0] += rng.uniform(-0.5, 0.5)
        state[1] = np.clip(
            np.round(state[1] * rng.uniform(0.9, 1.1) + rng.uniform(-1, 1)), 0, self.d
        )
        return state

    def sweeps(self, rng: np.random.Generator, trace: np.ndarray) -> None:
        rows = self.pooled, self.incomplete, self.share, self.fresh, self.completed
        kernels.density.geode_sweeps(rng, self.prior, *rows, self.state, trace)
        self.fresh = 0

    def draws(self, trace: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
        sigma2, dim, tau, depth = (trace[..., part] for part in self.parts)
        sigma2, dim, tau, depth = np.exp(sigma2), dim.astype(int), 1 + np.exp(tau), np.exp(depth)
        ratio = prior.signal_ratio(tau, depth, dim, np)
        values = sigma2, dim, tau, depth, sigma2[..., None] * ratio, 1 / (1 + ratio)
        return {"posterior": dict(zip(self.recorded, values))}


@assigned_by_pymc
class GeodeGibbs(Gibbs):
    """The compiled Gibbs sweep for the variables of :func:`geode_prior`.

    ``pm.sample`` assigns it by itself. If anything but ``Geode`` depends on those variables, the
    conjugate update would be wrong, and they go to NUTS and Metropolis instead.

    Parameters
    ----------
    vars : list of variables, optional
        By default, all that it can claim.
    model : Model, optional
    rng : int or Generator, optional
    **options
        Of ``pm.NUTS``, such as ``target_accept``, for the variables that go to it.
    """

    claims = PRIOR_TYPES
    default_tune_steps = 200

    @staticmethod
    def find_blocks(model: pm.Model, variables: Sequence[Variable]) -> list[Any]:
        """One block for each prior whose only children are ``Geode`` variables."""

        def conjugate(child: Variable) -> bool:
            if child not in model.basic_RVs or not isinstance(child.owner.op, GeodeRV):
                return False
            mean, *_ = given = parameters(child)
            return given[-2:] == [alpha2, ours[0]] and not parents(model, [mean]) & set(ours)

        blocks = []
        for alpha2, ours in intact_priors(model, variables, prior.SignalVariances, PRIOR_TYPES):
            children = dependents(model, ours)
            if all(map(conjugate, children)):
                blocks.append(GeodeBlock(model, alpha2, children))
        return blocks
