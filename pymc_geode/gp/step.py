"""The GP's steps: ``PartitionGibbs`` for the partition, and ``LatentGibbs`` for the linear parts."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from pymc_geode.gp.distribution import MultiOutputGPRV, Parameters, fixed_columns, split
from pymc_geode.gp.locations import Sites
from pymc_geode.gp.moves import CutSampler, Likelihood, local_moves
from pymc_geode.gp.partition import PartitionRV
from pymc_geode.gp.solver import Solver, compact_rotation, rotate
from pymc_geode.gp.unknowns import CoefficientsRV, UnobservedRV
from pymc_geode.graphs import (
    PointFunction,
    constant_value,
    dependents,
    observed_table,
    parameters,
    parents,
    refuse_gaps,
    value_of,
)
from pymc_geode.steps import Block, Gibbs, Point, assigned_by_pymc

CELL_MOVES = 6
LINE_MOVES = 2
GENERAL_MOVES = 12
# On small tables a draw of the cuts costs far less than NUTS's step, so it is repeated.
REDRAWN_ENTRIES = 50_000
MAX_REDRAWS = 4


def is_gp(model: pm.Model, variable: Variable) -> bool:
    """Whether a variable is a single table drawn from ``MultiOutputGP``."""
    ours = variable in model.basic_RVs and isinstance(variable.owner.op, MultiOutputGPRV)
    return ours and variable.ndim == 2


class GPState:
    """A GP's arrays at a sampler's point."""

    def __init__(self, model: pm.Model, gp: Variable, data: Variable, **replaced: Any) -> None:
        covariance, p = split(parameters(gp))
        table = observed_table(data, vector=0)
        self.gaps = table.scan.gaps.toarray() if table and table.scan.gaps.nnz else None
        self.function = PointFunction(
            model, [*covariance, *p._replace(**replaced), refuse_gaps(data)]
        )

    def __call__(self, point: Point) -> tuple[Solver, Parameters, np.ndarray]:
        """The solver, the parameters, and the completed data less its mean, in standard units."""
        *values, data = self.function(point)
        covariance, p = split(values)
        if self.gaps is not None:
            data = np.array(data, dtype=float)
            data[self.gaps] = p.unobserved
        solver = Solver(covariance, p.labels.astype(np.int64), p.level, p.loadings)
        return solver, p, (data - p.mean()) / p.scale


class PartitionBlock(Block):
    """A partition under any model: local moves, judged by the model's own density."""

    def __init__(self, model: pm.Model, z: Variable, children: Sequence[Variable]) -> None:
        at, site_of, self.regimes, self.sparsity, _ = (param.data for param in parameters(z))
        self.sites, self.dtype = Sites(at, site_of), z.dtype
        self.names = [model.rvs_to_values[z].name]
        self._prepare(model, z, children)

    def _prepare(self, model: pm.Model, z: Variable, children: Sequence[Variable]) -> None:
        self.logp = model.compile_logp([z, *children])

    def _labels(self, marks: np.ndarray) -> np.ndarray:
        return self.sites.labels(marks, self.regimes)

    def _read(self, labels: np.ndarray) -> tuple[float, np.ndarray]:
        return self.sites.read(labels, self.regimes, self.sparsity)

    def _move(self, rng: np.random.Generator, point: Point, marks: np.ndarray) -> np.ndarray:
        def score(marks: np.ndarray) -> float:
            return self.logp(point | {self.names[0]: self._labels(marks).astype(self.dtype)})

        return local_moves(rng, marks, self.sites, self.regimes, score, GENERAL_MOVES)

    def update(self, rng: np.random.Generator, point: Point) -> Point:
        logp, marks = self._read(point[self.names[0]])
        if np.isinf(logp):
            raise ValueError(f"The starting value of {self.names[0]} is not a valid partition.")
        return {self.names[0]: self._labels(self._move(rng, point, marks)).astype(self.dtype)}


class CollapsedBlock(PartitionBlock):
    """A partition whose one child is a GP, scored piece by piece in the kernels."""

    def _prepare(self, model: pm.Model, z: Variable, children: Sequence[Variable]) -> None:
        [gp] = children
        p, data = split(parameters(gp))[1], value_of(model, gp)
        self.fixed, self.rotation = fixed_columns(p, data), compact_rotation(p.loadings.data)
        self.level, level = None, p.level
        if z in parents(model, [p.level]):
            proposed = z.type()
            self.level = PointFunction(model, [graph_replace(p.level, {z: proposed})], proposed)
            level = np.ones((1, 1))
        self.state = GPState(model, gp, data, level=level)

    def reset(self, tune: int) -> None:
        self.cuts = CutSampler(self.sites, self.sparsity, tune)

    def _move(self, rng: np.random.Generator, point: Point, marks: np.ndarray) -> np.ndarray:
        solver, p, residual = self.state(point)
        data = self.fixed
        if data is None:
            data = (
                rotate(residual, p.loadings) if self.rotation is None else residual @ self.rotation
            )
        likelihood = Likelihood(solver.covariance, data, -np.diff(p.loadings.shape)[0], {})

        def level(labels: np.ndarray) -> np.ndarray:
            return self.level(point, labels.astype(self.dtype))[0] if self.level else p.level

        def score(marks: np.ndarray) -> float:
            labels = self._labels(marks)
            return self._read(labels)[0] + likelihood.joined(likelihood.sums(labels), level(labels))

        if not self.sites.on_a_line:
            return local_moves(rng, marks, self.sites, self.regimes, score, CELL_MOVES)
        alone = level(0 * solver.labels).copy()
        if not self.level:
            for _ in range(int(np.clip(REDRAWN_ENTRIES // data.size, 1, MAX_REDRAWS))):
                marks = self.cuts.draw(rng, marks, likelihood, alone[0, 0])[0]
            return marks
        proposal, held = self.cuts.draw(rng, marks, likelihood, alone[0, 0])

        # The draw took the levels as independent: accept each stretch by what that left out.
        def correction(marks: np.ndarray) -> float:
            labels = self._labels(marks)
            sums = likelihood.sums(labels)
            return likelihood.joined(sums, level(labels)) - likelihood.joined(sums, alone)

        current = None
        for first, last in pairwise([*held, len(marks)]):
            if (proposal[first:last] != marks[first:last]).any():
                trial = np.concatenate([marks[:first], proposal[first:last], marks[last:]])
                current, proposed = (
                    correction(marks) if current is None else current,
                    correction(trial),
                )
                if -rng.exponential() < proposed - current:
                    marks, current = trial, proposed
        return local_moves(rng, marks, self.sites, self.regimes, score, LINE_MOVES)


def _collapsible(model: pm.Model, z: Variable, children: Sequence[Variable]) -> bool:
    """Whether z is one GP's partition of its own inputs, and enters nowhere else."""
    if len(children) != 1 or not is_gp(model, children[0]):
        return False
    covariance, p = split(parameters(children[0]))
    table = observed_table(value_of(model, children[0]), vector=0)
    sites, site_of = (param.data for param in parameters(z)[:2])
    return (
        p.labels is z
        and z not in parents(model, [*covariance, *p[2:]])
        and np.array_equal(np.argsort(site_of, kind="stable"), covariance.order.data)
        | (sites.shape[1] > 1)
        and (table is None or p.unobserved.type.shape == (table.scan.gaps.nnz,))
    )


@assigned_by_pymc
class PartitionGibbs(Gibbs):
    """Updates a :class:`Partition`, with the GP's levels and functions integrated out.

    ``pm.sample`` assigns it by itself. If the partition feeds anything but one ``MultiOutputGP``,
    its moves are judged by the whole model's density instead, which is slower and just as exact.
    Its arguments are those of :class:`GeodeGibbs`.
    """

    name = "partition_gibbs"
    claims = (PartitionRV,)

    @staticmethod
    def find_blocks(model: pm.Model, variables: Sequence[Variable]) -> list[Any]:
        """One block per partition."""
        blocks = []
        for z in variables:
            if isinstance(z.owner.op, PartitionRV):
                children = dependents(model, [z])
                kind = CollapsedBlock if _collapsible(model, z, children) else PartitionBlock
                blocks.append(kind(model, z, children))
        return blocks


class UnknownsBlock(Block):
    """One GP's sampled gaps and regression coefficients."""

    def __init__(self, model: pm.Model, gp: Variable, variables: Sequence[Variable]) -> None:
        self.state = GPState(model, gp, value_of(model, gp))
        self.names = [model.rvs_to_values[rv].name for rv in variables]
        self.priors = [parameters(rv)[-1].data if rv.ndim == 2 else None for rv in variables]

    def update(self, rng: np.random.Generator, point: Point) -> Point:
        solver, p, residual = self.state(point)
        drawn, gaps = {}, self.state.gaps
        for name, prior in zip(self.names, self.priors):
            if prior is None:
                assert gaps is not None
                values = solver.draw_gaps(rng, residual, gaps)
                drawn[name] = p.unobserved + (values - residual[gaps]) * p.scale[gaps.nonzero()[1]]
                residual[gaps] = values
            else:
                residual += p.regressors @ p.coefficients
                drawn[name] = solver.draw_coefficients(rng, residual, p.regressors, prior)
                residual -= p.regressors @ drawn[name]
        return drawn


class FunctionsBlock(Block):
    """A latent GP that is the mean of one observed normal."""

    def __init__(self, model: pm.Model, gp: Variable, child: Variable) -> None:
        self.names = [model.rvs_to_values[gp].name]
        self.state = GPState(model, gp, model.rvs_to_values[child])
        self.sigma = PointFunction(model, [child.owner.inputs[-1].ravel()[0]])

    def update(self, rng: np.random.Generator, point: Point) -> Point:
        solver, p, residual = self.state(point)
        variance = (self.sigma(point)[0] / p.scale[0]) ** 2
        return {
            self.names[0]: p.mean() + p.scale * solver.draw_given_noisy(rng, residual, variance)
        }


def _seen_through_noise(model: pm.Model, gp: Variable, children: Sequence[Variable]) -> bool:
    if len(children) != 1 or children[0] not in model.observed_RVs:
        return False
    child, scale = children[0], constant_value(split(parameters(gp))[1].scale)
    if not isinstance(child.owner.op, pm.Normal) or model.rvs_to_transforms[gp] or child.ndim != 2:
        return False
    mean, sigma = parameters(child)
    uniform = all(sigma.type.broadcastable) and scale is not None and np.ptp(scale) == 0
    return mean is gp and uniform and gp not in parents(model, [sigma])


@assigned_by_pymc
class LatentGibbs(Gibbs):
    """Conjugate draws of a GP's sampled gaps, its coefficients, or its latent functions.

    The last applies to an unobserved ``MultiOutputGP`` that is the mean of one observed
    ``pm.Normal`` with a scalar ``sigma``. ``pm.sample`` assigns the step by itself, and uses NUTS
    where conjugacy does not hold. Its arguments are those of :class:`GeodeGibbs`.
    """

    name = "latent_gibbs"
    claims = (UnobservedRV, CoefficientsRV, MultiOutputGPRV)

    @staticmethod
    def find_blocks(model: pm.Model, variables: Sequence[Variable]) -> list[Any]:
        """The exact updates that each GP in the model allows."""
        blocks: list[Block] = []
        for gp in model.basic_RVs:
            if not is_gp(model, gp):
                continue
            p, children = split(parameters(gp))[1], dependents(model, [gp])
            if gp in variables and _seen_through_noise(model, gp, children):
                blocks.append(FunctionsBlock(model, gp, children[0]))
            table = observed_table(value_of(model, gp), vector=0)
            unknowns = [rv for rv in (p.unobserved, p.coefficients) if rv in variables]
            unknowns = [rv for rv in unknowns if dependents(model, [rv]) == [gp]]
            if unknowns and (table is None or p.unobserved.type.shape == (table.scan.gaps.nnz,)):
                blocks.append(UnknownsBlock(model, gp, unknowns))
        return blocks
