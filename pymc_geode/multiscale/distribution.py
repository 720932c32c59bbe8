"""The ``MultiscaleGeode`` distribution."""

from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters

from pymc_geode.density.statistics import ROUNDING, Statistics, starts
from pymc_geode.geode.distribution import (
    as_observed,
    as_rows,
    check_columns,
    is_data,
    row_logp,
    shaped_like,
    training_source,
)
from pymc_geode.modelling.graphs import FittedRV, observed_table, uncopied, with_length
from pymc_geode.modelling.latent import latent_value, possible_values
from pymc_geode.modelling.observing import observed_through
from pymc_geode.multiscale.pairs import Pairs, pairs_of, training_pairs
from pymc_geode.multiscale.tree import Tree


def _stacked(tree: Tree) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes' centres (T, R), all their axes side by side (R, A), and each axis's band (A,)."""
    subspaces = [node.subspace for node in tree.nodes]
    centres, rotations = np.stack([s.centre for s in subspaces]), [s.rotation for s in subspaces]
    return centres, np.hstack(rotations), np.repeat(np.arange(tree.n_bands), tree.band_size)


def _padded_bands(tree: Tree) -> np.ndarray:
    """(T, most bands): each node's bands, then ``n_bands`` as padding."""
    bands = tree.first_band[:-1, None] + np.arange(np.diff(tree.first_band).max())
    return np.where(bands < tree.first_band[1:, None], bands, tree.n_bands)


def _symbolic_pairs(tree: Tree, value: Any) -> Pairs:
    """Every row at every node, as a graph. Training rows in pm.Data are looked up instead."""
    basis, (centres, rotations, band) = tree.basis, _stacked(tree)
    rows = as_rows(basis, value)
    frame = (rows - basis.mean) @ basis.axes
    scores = frame @ rotations - np.einsum("ar,ra->a", centres[tree.band_node[band]], rotations)
    squares = pt.zeros((tree.n_bands + 1, rows.shape[0]))[band].inc(pt.square(scores).T)
    squares = squares[_padded_bands(tree)].transpose(2, 0, 1)
    length = pt.square(rows - basis.mean).sum(axis=1)[:, None] - 2 * frame @ centres.T
    length += np.square(centres).sum(axis=1)
    residual = pt.maximum(length - squares.sum(axis=2), 0) + ROUNDING * length
    ones = pt.ones((rows.shape[0], tree.n_nodes), "int64")
    parts = [
        ones * np.arange(tree.n_nodes),
        -ones,
        1.0 * ones * len(basis.mean),
        residual,
        0.0 * ones,
        squares,
    ]
    fixed = training_pairs(tree)
    if is_data(value):
        source, extra = training_source(basis, rows), tree.n_nodes - fixed.node.shape[1]
        for i, stored in enumerate(fixed[:6]):
            pad = [(0, 0), (0, extra), (0, 0)][: stored.ndim]
            stored = pt.as_tensor(np.pad(stored, pad, constant_values=-(i < 2)))[source]
            parts[i] = pt.where(pt.shape_padright(source >= 0, stored.ndim - 1), stored, parts[i])
    return Pairs.of(parts, Statistics.empty(fixed.detail.scores.shape[1]))


def pairs_for(tree: Tree, value: Any) -> Pairs:
    """Arrays if the rows are constant, and otherwise a graph."""
    check_columns(tree.basis, value)
    value = latent_value(tree.basis.columns, value)[0]
    table = observed_table(value, vector=1)
    return _symbolic_pairs(tree, value) if table is None else pairs_of(tree, table)


def _pair_logp(tree: Tree, pairs: Pairs, alpha2: Any, sigma2: Any) -> Any:
    """(n, C) log densities."""
    u = sigma2[tree.band_node] / (sigma2[tree.band_node] + alpha2)
    log_u = pt.zeros(tree.n_nodes)[tree.band_node].inc(tree.band_size * pt.log(u))
    padded = pt.concatenate([u, [1.0]])[_padded_bands(tree)]
    node = pairs.node % tree.n_nodes
    quadratic = pairs.residual + (padded[node] * pairs.squares).sum(axis=2)
    logp = log_u[node] - pairs.entries * pt.log(2 * np.pi * sigma2)[node] - quadratic / sigma2[node]
    logp = (0.5 * logp + pairs.offset) * (pairs.entries > 0)
    if not len(pairs.detail.entries):
        return logp
    first_axis, band = starts([member.rank for member in tree.nodes]), _stacked(tree)[2]
    for t in np.unique(pairs.node[pairs.exact >= 0]):
        at, rank = np.nonzero((pairs.node == t) & (pairs.exact >= 0)), tree.nodes[t].rank
        rows = pairs.detail.take(pairs.exact[at])
        rows = rows._replace(
            scores=rows.scores[:, :rank].copy(), hidden=rows.hidden[:, :rank].copy()
        )
        logp = logp[at].set(
            row_logp(rows, alpha2[band[first_axis[t] : first_axis[t + 1]]], sigma2[t])
        )
    return logp


class MultiscaleGeodeRV(FittedRV):
    source: Tree
    extended_signature = "[rng],[size],(p),(p,r),(t,r),(r,a),(a),(a),(t),(b),(t)->[rng],(p)"

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: Any) -> tuple[Any, Any]:
        mean, axes, centres, rotations, axis_node, axis_band, weights, alpha2, sigma2 = params
        options = {"return_next_rng": True}
        rng, node = pt.random.categorical(weights, size=batch or None, rng=rng, **options)
        rng, latent = pt.random.normal(size=(*batch, rotations.shape[1]), rng=rng, **options)
        rng, noise = pt.random.normal(size=(*batch, axes.shape[0]), rng=rng, **options)
        latent *= pt.eq(node[..., None], axis_node) * pt.sqrt(alpha2)[axis_band]
        frame = centres[node] + pt.dot(latent, rotations.T)
        return rng, mean + pt.dot(frame, axes.T) + pt.sqrt(sigma2)[node][..., None] * noise

    @classmethod
    def finished(cls, draws: Any, **props: Tree) -> Any:
        return possible_values(props["source"].basis.columns, draws)

    def logp(self, value: Any, *params: Any) -> Any:
        """One log density per row."""
        tree, (weights, alpha2, sigma2) = self.source, params[-3:]
        pairs = pairs_for(tree, value)
        logp = pt.log(weights)[pairs.node % tree.n_nodes] + _pair_logp(tree, pairs, alpha2, sigma2)
        logp = pt.logsumexp(pt.where(pairs.node >= 0, logp, -np.inf), axis=1)
        logp += latent_value(tree.basis.columns, value)[1]
        return check_parameters(
            shaped_like(pt.where(pairs.entries[:, 0] > 0, logp, 0.0), value),
            alpha2 >= 0,
            sigma2 > 0,
            weights >= 0,
            pt.isclose(weights.sum(), 1),
            msg="alpha2 >= 0, sigma2 > 0, and weights >= 0 that sum to 1",
        )


class MultiscaleGeode(pm.Continuous):
    """A mixture with one GEODE at each node of a tree. Allocations and gaps are summed out.

    Rows that the tree was fitted on are scored out of fold.

    Parameters
    ----------
    tree : Tree
        From :func:`fit_tree`.
    weights : tensor_like of shape (tree.n_nodes,)
        They sum to 1.
    alpha2 : tensor_like of shape (tree.n_bands,)
        The extra variance along the axes of each band.
    sigma2 : tensor_like of shape (tree.n_nodes,)
        Each node's noise variance. For one per scale, pass ``by_scale[tree.scale]``.
    """

    rv_type, rv_op = MultiscaleGeodeRV, MultiscaleGeodeRV.rv_op

    def __new__(cls, name: str, tree: Tree, *args: Any, observed: Any = None, **kwargs: Any) -> Any:
        _check_tree(tree)
        observed = as_observed(observed, tree.basis)
        rv = super().__new__(cls, name, tree, *args, observed=observed, **kwargs)
        return observed_through(rv, partial(as_observed, basis=tree.basis))

    @classmethod
    def dist(cls, tree: Tree, weights: Any, alpha2: Any, sigma2: Any, **kwargs: Any) -> Any:
        """The unnamed distribution."""
        _check_tree(tree)
        params = []
        given = {"weights": weights, "alpha2": alpha2, "sigma2": sigma2}
        for (name, value), n in zip(given.items(), (tree.n_nodes, tree.n_bands, tree.n_nodes)):
            value = pt.as_tensor(value).astype(float)
            if value.type.shape not in ((), (n,), (None,)):
                raise ValueError(f"{name} needs {n} values for this tree, got {value.type.shape}.")
            params.append(with_length(value, n, name) if value.ndim else pt.full(n, value))
        centres, rotations, band = _stacked(tree)
        fixed = tree.basis.mean, tree.basis.axes, centres, rotations, tree.band_node[band], band
        return super().dist([tree, *map(uncopied, fixed), *params], **kwargs)

    def support_point(rv: Any, size: Any, mean: Any, *params: Any) -> Any:
        """The mean of the training rows."""
        return pt.full_like(rv, mean)


def _check_tree(tree: Any) -> None:
    if not isinstance(tree, Tree):
        raise TypeError(f"tree must come from pmg.fit_tree, got {type(tree).__name__}.")
