"""``LineGibbs``: runs the line model's kernel for ``pm.sample`` and ``pmg.sample``."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pymc_geode.gp.line.chain import (
    ENTRY_NANOSECONDS,
    INTEGERS,
    MOVES,
    Chain,
    Trace,
    entries,
    first_state,
    halves_per_draw,
)
from pymc_geode.gp.line.distribution import LineRV
from pymc_geode.gp.line.model import VARIABLES, Observed, is_free, reported
from pymc_geode.modelling.graphs import constant_value, dependents
from pymc_geode.modelling.steps import ChainBlock, Gibbs, Point, assigned_by_pymc

SETTLING = 0.15  # The share of tuning in which events, outliers and regimes wait for the variances.
# The large variables are kept for some draws only: as many as fit in these bytes, within limits.
KEPT_BYTES, FEWEST_KEPT, MOST_KEPT = 1e8, 48, 400
RECORDED = tuple(field for field in Trace._fields if field != "changed")


def _kept_type(field: str) -> type:
    return np.int8 if field in INTEGERS else np.float32 if field == "shared" else np.float64


class LineBlock(ChainBlock):
    """Every variable of a line model. Its trace holds the small ones."""

    moving = None
    index: int  # Of the chain that a copy runs.

    def __init__(self, term: Observed) -> None:
        self.design, self.starts = term.design, term.starts
        self.first = first_state(self.design)
        parts = self.first._asdict().items()
        self.fields = [field for field, value in parts if is_free(self.design, field, value)]
        self.names = [VARIABLES[field][0] for field in self.fields]
        self.shapes = Chain(self.design, self.first).trace_shapes()
        self.ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes])
        self.state = np.empty(self.ends[-1])
        self.cost = ENTRY_NANOSECONDS * entries(self.design) * halves_per_draw(self.design)
        self.reset(0)

    def reset(self, tune: int) -> None:
        self.done, self.settling = 0, 0 if self.starts else round(SETTLING * tune)
        self.chain = Chain(self.design, self.first.writable())

    def update(self, rng: np.random.Generator, point: Point) -> Point:
        state = self.chain.state
        for field, name in zip(self.fields, self.names):
            getattr(state, field)[:] = point[name]
        self.chain.advance(rng, 1, self.done < self.settling)
        self.done += 1
        pairs = zip(self.fields, self.names)
        return {name: getattr(state, field).astype(point[name].dtype) for field, name in pairs}

    def for_chains(self, rngs: Sequence[np.random.Generator], tune: int, draws: int) -> list[Self]:
        """The last draw of each chain is among those that are kept."""
        size = sum(part.size * _kept_type(f)().itemsize for f, part in self.first._asdict().items())
        wanted = np.clip(KEPT_BYTES // size, FEWEST_KEPT, MOST_KEPT)
        count = min(-(-int(wanted) // len(rngs)), draws)
        self.reset(tune)
        self.tune, self.stops = tune, tune + np.arange(1, count + 1) * draws // count
        lead = len(rngs), count
        self.kept = {
            VARIABLES[field][0]: np.zeros((*lead, *part.shape), _kept_type(field))
            for field, part in self.first._asdict().items()
            if field in self.fields
        }
        self.changed = np.zeros((*lead, len(self.first.regime)), np.float32)
        runners = [copy.copy(self) for _ in rngs]
        for i, (runner, rng) in enumerate(zip(runners, rngs)):
            start = (
                self.starts[i % len(self.starts)] if self.starts else first_state(self.design, rng)
            )
            runner.index, runner.chain = i, Chain(self.design, start.writable())
        return runners

    def sweeps(self, rng: np.random.Generator, trace: np.ndarray) -> None:
        while len(trace):
            slot = int(np.searchsorted(self.stops, self.done, side="right"))
            stop = min(
                end for end in (self.settling, self.tune, self.stops[slot]) if end > self.done
            )
            count = min(stop - self.done, len(trace))
            found = self.chain.advance(rng, count, self.done < self.settling)
            trace[:count] = np.hstack(
                [getattr(found, field).reshape(count, -1) for field in RECORDED]
            )
            if self.done >= self.tune:
                self.changed[self.index, slot] += found.changed
            trace, self.done = trace[count:], self.done + count
            if self.done == self.stops[slot]:
                for field, name in zip(self.fields, self.names):
                    self.kept[name][self.index, slot] = getattr(self.chain.state, field)
        if self.done == self.stops[-1]:
            del self.chain  # Its memory serves the next chain.

    def draws(self, trace: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
        found = {
            field: part.reshape(*trace.shape[:2], *shape)
            for field, shape, part in zip(RECORDED, self.shapes, np.split(trace, self.ends, axis=2))
        }
        named = reported(
            self.design, found["scalars"], found["log_variance"], found["coefficients"]
        )
        stats = {
            f"accept_{move}": found["acceptance"][..., i].copy() for i, move in enumerate(MOVES)
        }
        stats |= {name: found[name].copy() for name in ("log_likelihood", "probes")}
        stats["roughness"] = found["roughness"][..., self.design.watched]
        small = {VARIABLES[field][0]: found[field].copy() for field in ("scalars", "pooled")}
        ends = np.broadcast_to(self.stops - self.tune - 1, self.changed.shape[:2]).copy()
        return {
            "posterior": named | small,
            "sample_stats": stats | {"n_changes": found["changes"].astype(int)},
            "states": self.kept | {"kept_draw": ends, "changed": self.changed},
        }


@assigned_by_pymc
class LineGibbs(Gibbs):
    """The compiled sweep for the model that :func:`fit_gp` builds on one input dimension."""

    claims = (LineRV,)
    default_tune_steps = 400

    @staticmethod
    def find_blocks(model: pm.Model, variables: Sequence[Variable]) -> list[LineBlock]:
        """One block, if the model is still as it was built."""
        ours = [rv for rv in model.free_RVs if isinstance(rv.owner.op, LineRV)]
        for y in model.observed_RVs:
            if isinstance(term := getattr(y.owner.op, "source", None), Observed):
                block, data = LineBlock(term), constant_value(model.rvs_to_values[y])
                whole = sorted(block.names) == sorted(rv.name for rv in ours if rv in variables)
                same = data is not None and np.array_equal(data, term.design.panel.values, True)
                if whole and same and dependents(model, ours) == [y]:
                    return [block]
        if ours:
            raise NotImplementedError(
                "The model of fit_gp can be sampled only as it was built. For other priors, data "
                "or terms, call fit_gp again or write a model with pmg.MultiOutputGP."
            )
        return []
