"""``MultiscaleGibbs``: finds the mixture's conjugate structure, and runs the kernel on it."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from scipy.special import expit, logit

from pymc_geode import kernels
from pymc_geode.density.conjugacy import intact_priors
from pymc_geode.density.graphs import check_columns
from pymc_geode.density.statistics import starts
from pymc_geode.modelling.graphs import (
    PointFunction,
    constant_parameters,
    dependents,
    observed_table,
    parameters,
    refuse_gaps,
    value_of,
)
from pymc_geode.modelling.latent import latent_value
from pymc_geode.modelling.steps import ChainBlock, Gibbs, assigned_by_pymc
from pymc_geode.multiscale import prior
from pymc_geode.multiscale.distribution import MultiscaleGeodeRV
from pymc_geode.multiscale.pairs import Pairs, pairs_of
from pymc_geode.multiscale.tree import Tree
from pymc_geode.tables.inputs import as_table

PRIOR_TYPES = (
    prior.StickRV,
    prior.StickRV,
    prior.BoundedGammaRV,
    prior.NodeNoiseRV,
    prior.BoundedGammaRV,
    prior.BandsRV,
)
# Allocations mix slowly where nodes overlap, so sweeps are repeated within about this time.
DRAW_NANOSECONDS = 1.5e5
MAX_THIN = 8
CONTESTED = 0.02  # Nodes overlap if more of the rows than this meet several.


class Bands(NamedTuple):
    """As ``kernels/pairs.h`` declares them."""

    first_band: np.ndarray
    band_size: np.ndarray


class MixturePrior(NamedTuple):
    """As ``kernels/multiscale.c`` declares it."""

    parent: np.ndarray
    scale: np.ndarray
    stop: float
    branch: float
    level_shape: np.ndarray
    level_rate: np.ndarray
    noise_shape: np.ndarray
    noise_scale: np.ndarray
    u_shape: np.ndarray
    u_rate: np.ndarray
    log_dim_prior: np.ndarray


class MultiscaleBlock(ChainBlock):
    """One ``multiscale_prior``, with the rows of every ``MultiscaleGeode`` that uses it."""

    def __init__(
        self, model: pm.Model, variables: list[Variable], children: list[Variable]
    ) -> None:
        self.tree: Tree = children[0].owner.op.source
        tree = self.tree
        stop, right, level, noise, u, used = map(constant_parameters, variables)
        (level_shape, level_rate, _), (noise_shape, _, sigma2), (u_shape, u_rate, _) = (
            level,
            noise,
            u,
        )
        centres = level_shape / level_rate
        self.bands = Bands(tree.first_band, tree.band_size)
        self.prior = MixturePrior(
            parent=tree.parent,
            scale=tree.scale,
            stop=stop[1],
            branch=right[0],
            level_shape=level_shape,
            level_rate=level_rate,
            noise_shape=noise_shape,
            noise_scale=noise_shape * sigma2 / centres[tree.scale],
            u_shape=u_shape,
            u_rate=u_rate,
            log_dim_prior=used[0],
        )
        first = [logit(stop[2]), logit(right[2]), np.log(centres), np.log(sigma2)]
        first += [logit(u_shape / u_rate), used[1]]
        self.parts = [slice(*ends) for ends in pairwise(starts(list(map(len, first))))]
        self.first = np.hstack([*first, 0.0])
        self.state = self.first.copy()
        self.names = [model.rvs_to_values[rv].name for rv in variables]
        self.recorded = [rv.name for rv in variables]

        self.fixed, changing = [], []
        for value in (value_of(model, child) for child in children):
            check_columns(tree.basis, value)
            latent = latent_value(tree.basis.columns, value)[0]
            if (table := observed_table(latent, vector=1)) is None:
                changing.append(refuse_gaps(latent))
            else:
                self.fixed.append(pairs_of(tree, table))
        self.moving = PointFunction(model, changing) if changing else None
        if not changing:
            self._pool([])

    def __getstate__(self) -> dict[str, object]:
        """The tree holds the data, and a worker needs it only to score rows that change."""
        return self.__dict__ | ({} if self.moving else {"tree": None})

    def __copy__(self) -> Self:
        block = object.__new__(type(self))
        block.__dict__.update(self.__dict__)
        return block

    def _pool(self, values: Sequence[np.ndarray]) -> None:
        tables = [as_table(rows.reshape(-1, rows.shape[-1])) for rows in values]
        moving = [pairs_of(self.tree, t.matched_to(self.tree.basis.table)) for t in tables]
        pairs = Pairs.join(self.fixed + moving)
        counts = np.diff(pairs.start)
        order = np.argsort(counts, kind="stable")  # The processor then predicts each loop's length.
        self.pairs = pairs = pairs.take(order[counts[order] > 0])
        by_pair = 12 + pairs.squares.shape[1] / 3 + 10 * np.isfinite(pairs.nu)
        sweep = len(pairs.node) * by_pair + 90 * len(self.state)
        sweep += 300 * len(pairs.detail.entries) + 2 * pairs.detail.hidden.size
        contested = bool((counts > 1).mean() > CONTESTED)
        self.thin = int(np.clip(DRAW_NANOSECONDS // sweep, 1, MAX_THIN)) if contested else 1
        self.moves, self.cost = int(contested), self.thin * sweep

    def start(self, rng: np.random.Generator) -> np.ndarray:
        state = self.first.copy()
        sticks = 2 * self.tree.n_nodes
        state[:sticks] += rng.uniform(-1, 1, sticks)
        return state

    def sweeps(self, rng: np.random.Generator, trace: np.ndarray) -> None:
        model = self.bands, self.prior, self.pairs
        kernels.mixture.multiscale_sweeps(rng, *model, self.thin, self.moves, self.state, trace)

    def draws(self, trace: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
        backwards: list[Callable[[np.ndarray], np.ndarray]] = [expit, expit, np.exp, np.exp, expit]
        values = [back(trace[..., part]) for back, part in zip(backwards, self.parts)]
        values.append(trace[..., self.parts[-1]].astype(int))
        stop, right, _, sigma2, u, used = values
        weights = prior.stick_weights(self.tree, stop, right, np)
        derived = {"weight": weights, "alpha2": prior.band_variances(self.tree, sigma2, u, used)}
        derived |= prior.summaries(self.tree, weights, used, np)
        prefix = self.recorded[0].removesuffix("stop")
        posterior = dict(zip(self.recorded, values)) | {prefix + k: v for k, v in derived.items()}
        return {"posterior": posterior, "sample_stats": {f"{prefix}loglik": trace[..., -1].copy()}}


@assigned_by_pymc
class MultiscaleGibbs(Gibbs):
    """The compiled Gibbs sweep for the variables of :func:`multiscale_prior`.

    ``pm.sample`` assigns it by itself. If anything but ``MultiscaleGeode`` depends on those
    variables, they go to NUTS and Metropolis instead.

    Parameters
    ----------
    vars, model, rng, **options
        As for :class:`GeodeGibbs`.

    Examples
    --------
    >>> Y = np.random.default_rng(0).normal(size=(60, 3))
    >>> tree = pmg.fit_tree(Y)
    >>> with pm.Model():
    ...     y = pmg.MultiscaleGeode("y", tree, *pmg.multiscale_prior(tree), observed=Y)
    ...     len(pmg.MultiscaleGibbs().vars)
    6
    """

    claims = PRIOR_TYPES
    default_tune_steps = 200

    @staticmethod
    def find_blocks(model: pm.Model, variables: Sequence[Variable]) -> list[MultiscaleBlock]:
        """One block for each prior whose only children are mixtures over its own tree."""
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
