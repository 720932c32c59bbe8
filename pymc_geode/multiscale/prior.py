"""The mixture's prior: stick-breaking weights, noise by scale, and a dimension per node."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms
from pytensor.compile.builders import OpFromGraph
from scipy.special import logsumexp

from pymc_geode.density import priors
from pymc_geode.modelling.graphs import DrawnRV, add_dimension, register, set_default_transform
from pymc_geode.multiscale.pairs import training
from pymc_geode.multiscale.tree import Tree

PRIOR_ROWS = 5.0


class StickRV(DrawnRV):
    extended_signature = "[rng],[size],(),(),()->[rng],()"

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: Any) -> tuple[Any, Any]:
        return pt.random.beta(*params[:2], size=batch, rng=rng, return_next_rng=True)


class Stick(pm.Continuous):
    """A beta that our step recognises. Its third parameter is a starting value."""

    rv_type, rv_op = StickRV, StickRV.rv_op

    def support_point(rv: Any, size: Any, a: Any, b: Any, start: Any) -> Any:
        return pt.full_like(rv, start)

    def logp(value: Any, a: Any, b: Any, start: Any) -> Any:
        return pm.Beta.logp(value, a, b)


class BoundedGammaRV(DrawnRV):
    extended_signature = "[rng],[size],(),(),()->[rng],()"

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: Any) -> tuple[Any, Any]:
        shape, rate, bound = params
        rng, level = pt.random.uniform(size=batch, rng=rng, return_next_rng=True)
        return rng, pt.gammaincinv(shape, level * _mass_below(shape, rate, bound)) / rate


def _mass_below(shape: Any, rate: Any, bound: Any) -> Any:
    return pt.where(pt.isinf(bound), 1.0, pt.gammainc(shape, rate))


class BoundedGamma(pm.Continuous):
    """Gamma(shape, rate) below a bound, which is 1 or infinity."""

    rv_type, rv_op = BoundedGammaRV, BoundedGammaRV.rv_op

    def support_point(rv: Any, size: Any, shape: Any, rate: Any, bound: Any) -> Any:
        return pt.full_like(rv, shape / rate)

    def logp(value: Any, shape: Any, rate: Any, bound: Any) -> Any:
        logp = pm.Gamma.logp(value, shape, 1 / rate) - pt.log(_mass_below(shape, rate, bound))
        return pt.where(value <= bound, logp, -np.inf)


class NodeNoiseRV(DrawnRV):
    extended_signature = "[rng],[size],(),(),()->[rng],()"
    draw = priors.NoiseVarianceRV.draw


class NodeNoise(pm.Continuous):
    """As ``NoiseVariance``, for the mixture's step."""

    rv_type, rv_op = NodeNoiseRV, NodeNoiseRV.rv_op
    support_point, logp = priors.NoiseVariance.support_point, priors.NoiseVariance.logp


class BandsRV(DrawnRV):
    extended_signature = "[rng],[size],(k),()->[rng],()"
    draw = priors.DimensionRV.draw


class Bands(pm.Discrete):
    """As ``Dimension``, for the mixture's step."""

    rv_type, rv_op = BandsRV, BandsRV.rv_op
    support_point, logp = priors.Dimension.support_point, priors.Dimension.logp


set_default_transform(StickRV, transforms.logodds)
set_default_transform(NodeNoiseRV, transforms.log)
set_default_transform(
    BoundedGammaRV,
    lambda rv: transforms.log if np.isinf(rv.owner.inputs[-1].data) else transforms.logodds,
)


class MixtureParameters(OpFromGraph):
    """(weights, alpha2) from the prior's six variables, as one node that the step recognises."""


def stick_weights(tree: Tree, stop: Any, right: Any, xp: Any = pt) -> Any:
    """Each node's weight, along the last axis."""
    turns = np.zeros((3, tree.n_nodes, tree.n_nodes))  # Left at, right at, and stop at an ancestor.
    for t, parent in enumerate(tree.parent[1:], 1):
        turns[:2, :, t] = turns[:2, :, parent]
        turns[1 - t % 2, parent, t] = turns[2, parent, parent] = 1
    tiny = np.finfo(float).tiny
    going = xp.log(1 - stop + tiny) @ (turns[0] + turns[1]) + xp.log(stop + tiny) @ turns[2]
    return xp.exp(going + xp.log(1 - right + tiny) @ turns[0] + xp.log(right + tiny) @ turns[1])


def band_variances(tree: Tree, sigma2: Any, u: Any, used: Any) -> Any:
    """alpha2 by band, and 0 past each node's dimension."""
    position = np.arange(tree.n_bands) - tree.first_band[tree.band_node]
    used, sigma2 = (by_node.take(tree.band_node, axis=-1) for by_node in (used, sigma2))
    return (used > position) * sigma2 * (1 / u - 1)


def summaries(tree: Tree, weights: Any, used: Any, xp: Any = pt) -> dict[str, Any]:
    """The weight of each scale, and each node's dimension in axes."""
    edges = max((node.edges for node in tree.nodes), key=lambda edges: edges[-1])
    edges = pt.as_tensor(edges) if xp is pt else edges
    return {
        "scale_weight": weights @ np.eye(tree.scale[-1] + 1)[tree.scale],
        "intrinsic_dim": xp.minimum(edges[used], np.array([node.rank for node in tree.nodes])),
    }


def noise_centres(tree: Tree) -> tuple[np.ndarray, np.ndarray]:
    """Each node's estimated noise relative to its scale's, and each scale's geometric mean."""
    log_noise = np.log([node.sigma2 for node in tree.nodes])
    by_scale = np.bincount(tree.scale, log_noise) / np.bincount(tree.scale)
    return np.exp(log_noise - by_scale[tree.scale]), np.exp(by_scale)


def _starting_sticks(tree: Tree) -> tuple[np.ndarray, np.ndarray]:
    here = training(tree).counts + 0.5
    reach, right = here.copy(), np.full(tree.n_nodes, 0.5)
    for t in range(tree.n_nodes - 2, 0, -2):
        reach[tree.parent[t]] += reach[t] + reach[t + 1]
        right[tree.parent[t]] = reach[t + 1] / (reach[t] + reach[t + 1])
    return np.where(tree.is_leaf, 0.5, here / reach), right


def _log_dimension_prior(tree: Tree, rows: float) -> np.ndarray:
    """Each band more or less than a node's estimate costs what the prior's rows would lose by it."""
    log_prior = np.full((tree.n_nodes, tree.most_bands + 1), -np.inf)
    for row, node in zip(log_prior, tree.nodes):
        used = np.arange(len(node.u)) < node.used
        ratio = np.where(used, 1 / node.u, node.u)
        loss = np.minimum(rows * np.diff(node.edges) * (ratio - 1 - np.log(ratio)) / 2, 1e6)
        steps = np.where(used, 1, -1) * (loss + np.log(len(node.rows) + 2))
        row[: len(steps) + 1] = np.append(0, np.cumsum(steps))
    return log_prior - logsumexp(log_prior, axis=1, keepdims=True)


def multiscale_prior(
    tree: Tree,
    *,
    stop_concentration: float = 1.0,
    branch_concentration: float = 1.0,
    prior_rows: float | None = None,
) -> tuple[Any, Any, Any]:
    """Add the mixture's conjugate prior to the model in context.

    Adds ``weight``, ``sigma2`` and ``intrinsic_dim`` by node, ``scale_weight`` and
    ``scale_sigma2`` by scale, ``alpha2`` and ``u`` by band, and the underlying ``stop``,
    ``go_right`` and ``bands_used``.

    Parameters
    ----------
    tree : Tree
    stop_concentration : float
        A row stops at a node with probability Beta(1, this). Larger values favour fine scales.
    branch_concentration : float
        It goes right with probability Beta(this, this).
    prior_rows : float, optional
        Each node's variances are centred on its held-out estimates, with the weight of this many
        rows. The default, 5, only keeps a node that loses its rows from wandering off.

    Returns
    -------
    weights : tensor of shape (tree.n_nodes,)
    alpha2 : tensor of shape (tree.n_bands,)
    sigma2 : tensor of shape (tree.n_nodes,)

    Examples
    --------
    >>> Y = np.random.default_rng(0).normal(size=(60, 3))
    >>> tree = pmg.fit_tree(Y)
    >>> with pm.Model():
    ...     y = pmg.MultiscaleGeode("y", tree, *pmg.multiscale_prior(tree), observed=Y)
    ...     idata = pmg.sample(100, random_seed=0)
    >>> idata["posterior"]["weight"].dims
    ('chain', 'draw', 'node')
    """
    rows = PRIOR_ROWS if prior_rows is None else prior_rows
    if not all(
        0 < setting < np.inf for setting in (stop_concentration, branch_concentration, rows)
    ):
        raise ValueError("The settings of multiscale_prior must be positive and finite.")
    sizes = {"node": tree.n_nodes, "scale": tree.scale[-1] + 1, "band": tree.n_bands}
    node, scale, band = (
        {"dims": add_dimension(name, np.arange(n)), "shape": int(n)} for name, n in sizes.items()
    )
    first_stop, first_right = _starting_sticks(tree)
    stop = register(Stick, "stop", 1.0, float(stop_concentration), first_stop, **node)
    both = float(branch_concentration)
    right = register(Stick, "go_right", both, both, first_right, **node)

    relative, centres = noise_centres(tree)
    on_axes = np.array([member.edges[member.used] for member in tree.nodes])
    off_axes = np.maximum(tree.basis.varying.sum() - on_axes, 1)
    # However many entries a row has, its own weight leaves it worth at most nu about the noise.
    shape = 1 + rows / (1 / off_axes + 1 / tree.basis.noise.nu) / 2
    usual = np.bincount(tree.scale, shape) / np.bincount(tree.scale)
    level = register(BoundedGamma, "scale_sigma2", usual, usual / centres, np.inf, **scale)
    noise = shape, shape * relative * level[tree.scale]
    sigma2 = register(NodeNoise, "sigma2", *noise, relative * centres[tree.scale], **node)
    shape = 1 + rows * tree.band_size / 2
    rate = shape / np.concatenate([member.u for member in tree.nodes])
    u = register(BoundedGamma, "u", shape, rate, 1.0, **band)

    best = np.array([member.used for member in tree.nodes])
    used = register(Bands, "bands_used", _log_dimension_prior(tree, rows), best, **node)

    inputs = [stop, right, level, sigma2, u, used]
    inner = [variable.type() for variable in inputs]
    outputs = [stick_weights(tree, *inner[:2]), band_variances(tree, *inner[3:])]
    outputs = MixtureParameters(inner, outputs, inline=True, on_unused_input="ignore")(*inputs)
    weights = pm.Deterministic("weight", outputs[0], dims=node["dims"])
    alpha2 = pm.Deterministic("alpha2", outputs[1], dims=band["dims"])
    for (name, value), where in zip(summaries(tree, weights, used).items(), (scale, node)):
        pm.Deterministic(name, value, dims=where["dims"])
    return weights, alpha2, sigma2
