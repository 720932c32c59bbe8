"""The line model as PyMC variables, each with its log density and its draws.

Every variable is one ``Term`` of a design. The kernels that give the densities are the sampler's.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import normalize_rng_param
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pymc_geode import kernels
from pymc_geode.gp.line.design import Design
from pymc_geode.gp.line.prior import SCALARS
from pymc_geode.modelling.graphs import FittedRV

type Drawn = tuple[Variable, TensorVariable]  # The next generator, and a draw.


class LineLogp(kernels.KernelOp):
    library, kernel = kernels.line, "line_logp"


class LineSimulate(kernels.KernelOp):
    library, kernel = kernels.line, "line_simulate"


@dataclass(frozen=True, eq=False)
class Term(ABC):
    """One variable's distribution, given its parents."""

    design: Design
    start: np.ndarray  # A value in its support.

    @abstractmethod
    def draw(self, rng: Variable, *parents: TensorVariable) -> Drawn:
        """As a graph."""

    @abstractmethod
    def logp(self, value: TensorVariable, *parents: TensorVariable) -> TensorVariable:
        """As a graph. Its sum is the log density."""

    def _uniform(self, rng: Variable, *shape: int) -> Drawn:
        return pt.random.uniform(size=shape, rng=rng, return_next_rng=True)

    def _categorical(self, rng: Variable, chances: np.ndarray) -> Drawn:
        rng, chance = self._uniform(rng, *self.start.shape)
        return rng, (chance[..., None] > chances.cumsum()[:-1]).astype("int64").sum(axis=-1)


class LineRV(FittedRV):
    source: Term

    @classmethod
    def rv_op(  # type: ignore[override]
        cls, *params: Term | TensorVariable, size: None = None, rng: Variable | None = None
    ) -> TensorVariable:
        """Build the variable from its term, then its parents."""
        term, parents = params[0], [pt.as_tensor(parent) for parent in params[1:]]  # type: ignore[arg-type]
        assert isinstance(term, Term)
        generator, batch = normalize_rng_param(rng), normalize_size_param(None)
        inner = [parent.type() for parent in parents]
        following, drawn = term.draw(generator, *inner)
        *given, own = (
            "(" + ",".join(f"a{i}_{axis}" for axis in range(part.ndim)) + ")"
            for i, part in enumerate([*parents, drawn])
        )
        op = cls(
            inputs=[generator, batch, *inner],
            outputs=[following, pt.specify_shape(drawn, term.start.shape)],
            extended_signature=f"{','.join(['[rng]', '[size]', *given])}->[rng],{own}",
            source=term,
        )
        return op(generator, batch, *parents)

    def logp(self, value: TensorVariable, *params: TensorVariable) -> TensorVariable:
        return self.source.logp(value, *params).sum()


class Line(pm.Distribution):
    """Gives PyMC each term's starting value."""

    rv_type, rv_op = LineRV, LineRV.rv_op

    def support_point(rv: TensorVariable, *params: TensorVariable) -> TensorVariable:
        return pt.constant(rv.owner.op.source.start).astype(rv.dtype)


def _log_chance(chances: np.ndarray, value: TensorVariable) -> TensorVariable:
    """Of categories other than 0, which counts for nothing. -inf for one that doesn't exist."""
    logs = pt.constant(np.hstack([-np.inf, 0, np.log(chances[1:]), -np.inf]))
    return logs[pt.clip(value, -1, len(chances)) + 1]


def _rate(scalars: TensorVariable, name: str) -> TensorVariable:
    return pt.sigmoid(scalars[SCALARS.index(name)])


@dataclass(frozen=True, eq=False)
class Normals(Term):
    """Normals with a mean and a deviation, plus one more that is common along an axis."""

    axis: int = 0
    common_sd: np.ndarray | float = 0.0

    def draw(self, rng: Variable, *parents: TensorVariable) -> Drawn:
        mean, sd = parents
        shape = list(self.start.shape)
        rng, own = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
        shape[self.axis] = 1
        rng, common = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
        return rng, mean + sd * own + self.common_sd * common

    def logp(self, value: TensorVariable, *parents: TensorVariable) -> TensorVariable:
        mean, sd = parents
        count, z = self.start.shape[self.axis], (value - mean) / sd
        ratio = pt.square(self.common_sd / sd)
        total = z.sum(axis=self.axis, keepdims=True)
        common = (ratio * total**2 / (1 + count * ratio) - pt.log1p(count * ratio)) / count
        return (common - z**2 - pt.log(2 * np.pi * sd**2)) / 2


class Events(Term):
    """An input has an event at some rate. It moves each process with a chance that is one of the
    prior's shares, given that it moves one, and a process that moves jumps, bends or does both."""

    @property
    def _joiners(self) -> np.ndarray:
        return self.design.seen.any(axis=0)

    def draw(self, rng: Variable, *parents: TensorVariable) -> Drawn:
        prior, (n, width), joiners = self.design.prior, self.start.shape, self._joiners
        rng, row = self._uniform(rng, 3, n, 1)
        rng, chance = self._uniform(rng, n, width)
        rng, kind = self._categorical(rng, prior.kind_chance)
        share = pt.constant(prior.shares)[(row[0] * len(prior.shares)).astype("int64")]
        # The first to move is geometric, cut off at the last.
        first = pt.floor(pt.log1p(-row[1] * (1 - (1 - share) ** joiners.sum())) / pt.log1p(-share))
        place = joiners.cumsum() - 1
        moves = joiners & (pt.eq(place, first) | ((place > first) & (chance < share)))
        happens = row[2] < _rate(parents[0], "change_rate") * self.design.data.may_change[:, None]
        return rng, kind * (happens & moves)

    def logp(self, value: TensorVariable, *parents: TensorVariable) -> TensorVariable:
        prior, count = self.design.prior, self._joiners.sum()
        logit, allowed = parents[0][SCALARS.index("change_rate")], self.design.data.may_change > 0
        moved = pt.neq(value, 0).sum(axis=1)[:, None]
        shares = moved * np.log(prior.shares) + (count - moved) * np.log1p(-prior.shares)
        shares -= np.log(len(prior.shares) * (1 - (1 - prior.shares) ** count))
        rows = pt.where(moved[:, 0] > 0, logit + pt.logsumexp(shares, axis=1), 0)
        possible = pt.eq(value, 0) | (allowed[:, None] & self._joiners)
        kinds = pt.where(possible, _log_chance(prior.kind_chance, value), -np.inf)
        return rows - allowed * pt.softplus(logit) + kinds.sum(axis=1)


class Outliers(Term):
    """An observed entry is an outlier at some rate, or at the prior's share if its row is wild,
    which it is at that same rate. Its value is a rung of the ladder of variances."""

    def draw(self, rng: Variable, *parents: TensorVariable) -> Drawn:
        prior, rate = self.design.prior, _rate(parents[0], "outlier_rate")
        rng, row = self._uniform(rng, len(self.start), 1)
        rng, chance = self._uniform(rng, *self.start.shape)
        rng, rung = self._categorical(rng, prior.rung_chance)
        return rng, rung * (
            self.design.data.may_stray * (chance < pt.where(row < rate, prior.wild_share, rate))
        )

    def logp(self, value: TensorVariable, *parents: TensorVariable) -> TensorVariable:
        prior, rate = self.design.prior, _rate(parents[0], "outlier_rate")
        seen = self.design.data.may_stray > 0
        hits = pt.neq(value, 0).sum(axis=1)
        tame, wild = (
            hits * pt.log(share) + (seen.sum(axis=1) - hits) * pt.log1p(-share)
            for share in (rate, pt.constant(np.float64(prior.wild_share)))
        )
        rungs = pt.where(pt.eq(value, 0) | seen, _log_chance(prior.rung_chance, value), -np.inf)
        return pt.logaddexp(pt.log1p(-rate) + tame, pt.log(rate) + wild) + rungs.sum(axis=1)


class Regimes(Term):
    """A Markov chain that starts anywhere, and switches to any other regime alike."""

    def draw(self, rng: Variable, *parents: TensorVariable) -> Drawn:
        prior, (rng, chance) = self.design.prior, self._uniform(rng, 3, len(self.start))
        switches = chance[0] < prior.switch_rate * self.design.data.may_change
        shifts = switches * (1 + (chance[1] * (prior.regimes - 1)).astype("int64"))
        return rng, (
            (chance[2, 0] * prior.regimes).astype("int64") + shifts.cumsum()
        ) % prior.regimes

    def logp(self, value: TensorVariable, *parents: TensorVariable) -> TensorVariable:
        prior = self.design.prior
        rate = pt.constant(prior.switch_rate * self.design.data.may_change[1:])
        steps = pt.where(pt.eq(value[1:], value[:-1]), 1 - rate, rate / (prior.regimes - 1))
        exists = ((value >= 0) & (value < prior.regimes)).all()
        return pt.where(exists, pt.log(steps).sum() - np.log(prior.regimes), -np.inf)


class Processes(Term):
    """The shared processes, by rising input. Their parents are their mean, then the conditions."""

    @property
    def _chosen(self) -> slice:
        return self.design.shared

    def _arguments(self, *parents: TensorVariable) -> tuple[object, object]:
        scalars, log_variance, events, outliers, regime = parents
        design, chosen = self.design, self._chosen
        step = design.prior.least_regime_step + pt.exp(scalars[SCALARS.index("regime_step")])
        given = SimpleNamespace(
            log_variance=log_variance[:, chosen],
            log_time_scale=scalars[:2],
            volatility=pt.exp(step * (regime - regime.mean())),
            events=events[:, chosen],
            outliers=outliers[:, chosen],
        )
        return design.layout.only(chosen), given

    def draw(self, rng: Variable, *parents: TensorVariable) -> Drawn:
        rng, seeds = pt.random.integers(1, 2**63 - 1, size=16, rng=rng, return_next_rng=True)
        return rng, parents[0] + LineSimulate()(seeds, *self._arguments(*parents[1:]))

    def logp(self, value: TensorVariable, *parents: TensorVariable) -> TensorVariable:
        return LineLogp()(*self._arguments(*parents[1:]), value - parents[0])


class Series(Processes):
    """The data, in the caller's order and units. Gaps and constant series are left out."""

    @property
    def _chosen(self) -> slice:
        return self.design.own

    def draw(self, rng: Variable, *parents: TensorVariable) -> Drawn:
        rng, standard = super().draw(rng, *parents)
        return rng, self.design.offset + self.design.scale * standard[self.design.rank]

    def logp(self, value: TensorVariable, *parents: TensorVariable) -> TensorVariable:
        design = self.design
        jacobian = (~pt.isnan(value)).sum(axis=0) * np.log(np.where(design.scale, design.scale, 1))
        return super().logp(design.standardised(value[design.order]), *parents) - jacobian
