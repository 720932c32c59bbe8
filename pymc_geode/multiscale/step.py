"""``MultiscaleGibbs``: finds the mixture's conjugate structure, and runs the kernel on it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from scipy.special import expit, logit

from pymc_geode import kernels
from pymc_geode.density.statistics import Statistics, starts
from pymc_geode.geode.step import intact_priors
from pymc_geode.modelling.graphs import (
    PointFunction,
    constant_parameters,
    dependents,
    parameters,
    value_of,
)
from pymc_geode.modelling.steps import ChainBlock, Gibbs, assigned_by_pymc
from pymc_geode.multiscale import prior
from pymc_geode.multiscale.distribution import MultiscaleGeodeRV, pairs_for
from pymc_geode.multiscale.pairs import Pairs
from pymc_geode.multiscale.tree import Tree

PRIOR_TYPES = (
    prior.StickRV,
    prior.StickRV,
    prior.BoundedGammaRV,
    prior.NodeNoiseRV,
    prior.BoundedGammaRV,
    prior.BandsRV,
)
# Allocations mix slowly where nodes overlap, so cheap sweeps are repeated between draws.
DRAW_NANOSECONDS = 8e5
FEW_BANDS = 10  # Nodes overlap most when they have few axes.
MAX_THIN = 12


class MultiscaleBlock(ChainBlock):
    """One ``multiscale_prior``, with the rows of every ``MultiscaleGeode`` that uses it."""

    def __init__(
        self, model: pm.Model, variables: list[Variable], children: list[Variable]
    ) -> None:
        self.tree: Tree = children[0].owner.op.source
        tree = self.tree
        stop, right, level, noise, u, used = map(constant_parameters, variables)
        relative, centres = prior.noise_centres(tree)
        self.structure = (
            np.stack([np.append(tree.parent, 0), np.append(tree.scale, 0), tree.first_band]),
            np.stack([tree.band_size, *u[:2]]),
            np.stack([np.append(noise[0], level[0]), np.append(relative, centres)]),
            used[0],
            np.array([stop[1], right[0]]),
        )
        first = [logit(stop[2]), logit(right[2]), np.log(centres), np.log(noise[2])]
        first += [logit(u[0] / u[1]), used[1]]
        self.parts = [slice(*ends) for ends in pairwise(starts(list(map(len, first))))]
        self.first = np.hstack([*first, 0.0])
        self.state = self.first.copy()
        self.names = [model.rvs_to_values[rv].name for rv in variables]
        self.recorded = [rv.name for rv in variables]

        found = [pairs_for(tree, value_of(model, child)) for child in children]
        self.fixed = [pairs for pairs in found if isinstance(pairs.squares, np.ndarray)]
        graphs = [
            part for pairs in found if isinstance(pairs.squares, Variable) for part in pairs[:6]
        ]
        self.moving = PointFunction(model, graphs) if graphs else None
        self.no_detail = Statistics.empty(found[0].detail.scores.shape[1])
        if not graphs:
            self._pool([])

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"tree": None}  # Workers only sweep, and the tree holds the data.

    def __copy__(self) -> "MultiscaleBlock":
        block = object.__new__(MultiscaleBlock)
        block.__dict__.update(self.__dict__)
        return block

    def _pool(self, values: Sequence[np.ndarray]) -> None:
        moving = [Pairs.of(values[i : i + 6], self.no_detail) for i in range(0, len(values), 6)]
        pairs = Pairs.join(self.fixed + moving)
        self.pairs = pairs = pairs.take(np.flatnonzero(pairs.entries[:, 0] > 0))
        sweep = (pairs.node >= 0).sum() * (30 + pairs.squares.shape[2] / 3) + 90 * len(self.state)
        sweep += 300 * len(pairs.detail.entries) + 2 * pairs.detail.hidden.size
        budget = DRAW_NANOSECONDS * (4 if pairs.squares.shape[2] <= FEW_BANDS else 1)
        self.thin = int(np.clip(budget // sweep, 1, MAX_THIN))
        self.cost = self.thin * sweep

    def start(self, rng: np.random.Generator) -> np.ndarray:
        state = self.first.copy()
        sticks = 2 * self.tree.n_nodes
        state[:sticks] += rng.uniform(-1, 1, sticks)
        return state

    def sweeps(self, rng: np.random.Generator, trace: np.ndarray) -> None:
        kernels.density.multiscale_sweeps(
            rng, *self.structure, self.pairs, self.thin, self.state, trace
        )

    def draws(self, trace: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
        backwards: Any = expit, expit, np.exp, np.exp, expit, lambda used: used.astype(int)
        values = [back(trace[..., part]) for back, part in zip(backwards, self.parts)]
        weights = prior.stick_weights(self.tree, values[0], values[1], np)
        derived = {"weight": weights, "alpha2": prior.band_variances(self.tree, *values[3:])}
        derived |= prior.summaries(self.tree, weights, values[5], np)
        prefix = self.recorded[0].removesuffix("stop")
        posterior = dict(zip(self.recorded, values)) | {prefix + k: v for k, v in derived.items()}
        return {"posterior": posterior, "sample_stats": {f"{prefix}loglik": trace[..., -1].copy()}}


@assigned_by_pymc
class MultiscaleGibbs(Gibbs):
    """The compiled Gibbs sweep for the variables of :func:`multiscale_prior`.

    ``pm.sample`` assigns it by itself. Its arguments, and its fall-back where conjugacy is
    broken, are those of :class:`GeodeGibbs`.
    """

    claims = PRIOR_TYPES
    default_tune_steps = 300

    @staticmethod
    def find_blocks(model: pm.Model, variables: Sequence[Variable]) -> list[Any]:
        """One block for each prior whose only children are mixtures over one tree."""
        blocks = []
        for output, ours in intact_priors(model, variables, prior.MixtureParameters, PRIOR_TYPES):
            children = dependents(model, ours)
            if children and all(
                child in model.basic_RVs
                and isinstance(child.owner.op, MultiscaleGeodeRV)
                and parameters(child)[-3:] == [*output.owner.outputs, ours[3]]
                and child.owner.op.source is children[0].owner.op.source
                for child in children
            ):
                blocks.append(MultiscaleBlock(model, ours, children))
        return blocks
