"""The GP's steps: ``PartitionGibbs`` for the partition, and ``LatentGibbs`` for the linear parts."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from pymc_geode.gp.density import MultiOutputGPRV, Parameters, fixed_columns, split
from pymc_geode.gp.locations import Sites
from pymc_geode.gp.moves import CellSampler, CutSampler, Likelihood, local_moves
from pymc_geode.gp.partition import PartitionRV
from pymc_geode.gp.solver import Solver, compact_rotation, rotate
from pymc_geode.gp.unknowns import CoefficientsRV, UnobservedRV
from pymc_geode.modelling.graphs import (
    PointFunction,
    constant_value,
    dependents,
    observed_table,
    parameters,
    parents,
    refuse_gaps,
    value_of,
)
from pymc_geode.modelling.steps import Block, Gibbs, Point, assigned_by_pymc

EXACT_MOVES = 1
GENERAL_MOVES = 12
# On small tables a draw of the cuts costs far less than NUTS's step, so it is repeated.
REDRAWN_ENTRIES = 60_000  # Counted once for each regime.
MAX_REDRAWS = 4


def is_gp(model: pm.Model, variable: Variable) -> bool:
    """Whether a variable is a single table drawn from ``MultiOutputGP``."""
    ours = variable in model.basic_RVs and isinstance(variable.owner.op, MultiOutputGPRV)
    return ours and variable.ndim == 2


class GPState:
    """A GP's arrays at a sampler's point."""

    def __init__(
        self, model: pm.Model, gp: Variable, data: Variable, **replaced: np.ndarray
    ) -> None:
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
        kind = CutSampler if self.sites.on_a_line else CellSampler
        self.sampler = kind(self.sites, self.sparsity, tune)

    def _move(self, rng: np.random.Generator, point: Point, marks: np.ndarray) -> np.ndarray:
        solver, p, residual = self.state(point)
        data = self.fixed
        if data is None:
            data = (
                rotate(residual, p.loadings) if self.rotation is None else residual @ self.rotation
            )
        likelihood = Likelihood(solver.covariance, data, len(p.loadings) - p.loadings.shape[1])
        if self.level:
            return self._corrected_move(rng, marks, likelihood, partial(self.level, point))
        redraws = REDRAWN_ENTRIES // (data.size * self.regimes) if self.sites.on_a_line else 1
        for _ in range(min(max(redraws, 1), MAX_REDRAWS)):
            marks = self.sampler.draw(rng, marks, likelihood, p.level[0, 0])[0]
        return marks

    def _corrected_move(
        self,
        rng: np.random.Generator,
        marks: np.ndarray,
        likelihood: Likelihood,
        level: Callable[[np.ndarray], list[np.ndarray]],
    ) -> np.ndarray:
        """Propose as if the levels were independent, and accept each stretch by what that left out."""

        def sums_of(marks: np.ndarray) -> np.ndarray:
            return likelihood.sums(self._labels(marks), int((marks >= 0).sum()))

        def joined(marks: np.ndarray, sums: np.ndarray) -> float:
            return likelihood.joined(sums, level(self._labels(marks).astype(self.dtype))[0])

        def prior(marks: np.ndarray) -> float:
            return self._read(self._labels(marks))[0]

        alone = level(np.zeros(len(self.sites.of_input), self.dtype))[0]
        proposal, held = self.sampler.draw(rng, marks, likelihood, alone[0, 0])
        sums, proposed_sums = sums_of(marks), sums_of(proposal)
        logp = joined(marks, sums)
        for first, last in pairwise([*held, len(marks)]):
            if (proposal[first:last] == marks[first:last]).all():
                continue
            old, new = (
                slice(np.count_nonzero(m[:first] >= 0), np.count_nonzero(m[:last] >= 0))
                for m in (marks, proposal)
            )
            trial = np.concatenate([marks[:first], proposal[first:last], marks[last:]])
            trial_sums = np.concatenate([sums[: old.start], proposed_sums[new], sums[old.stop :]])
            proposed = joined(trial, trial_sums)
            counted = likelihood.joined(proposed_sums[new], alone) - likelihood.joined(
                sums[old], alone
            )
            if -rng.exponential() < proposed - logp - counted:
                marks, sums, logp = trial, trial_sums, proposed

        def score(marks: np.ndarray) -> float:
            return prior(marks) + joined(marks, sums_of(marks))

        current = logp + prior(marks)
        return local_moves(rng, marks, self.sites, self.regimes, score, EXACT_MOVES, current)


def _collapsible(model: pm.Model, z: Variable, children: Sequence[Variable]) -> bool:
    """Whether z is one GP's partition of its own inputs, and enters nowhere else."""
    if len(children) != 1 or not is_gp(model, children[0]):
        return False
    covariance, p = split(parameters(children[0]))
    table = observed_table(value_of(model, children[0]), vector=0)
    sites, site_of = (param.data for param in parameters(z)[:2])
    return (
        p.labels is z
        and z not in parents(model, [*covariance, *p._replace(labels=p.scale, level=p.scale)])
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

    claims = (PartitionRV,)

    @staticmethod
    def find_blocks(model: pm.Model, variables: Sequence[Variable]) -> list[Block]:
        """One block per partition."""
        blocks: list[Block] = []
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

    claims = (UnobservedRV, CoefficientsRV, MultiOutputGPRV)

    @staticmethod
    def find_blocks(model: pm.Model, variables: Sequence[Variable]) -> list[Block]:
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
