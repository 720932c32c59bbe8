"""The ``MultiscaleGeode`` distribution."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.tensor import TensorLike
from pytensor.tensor.variable import TensorVariable

from pymc_geode import kernels
from pymc_geode.density.graphs import (
    as_observed,
    as_rows,
    check_columns,
    is_data,
    shaped_like,
    training_source,
)
from pymc_geode.density.statistics import ROUNDING, Statistics
from pymc_geode.modelling.graphs import FittedRV, observed_table, uncopied, with_length
from pymc_geode.modelling.latent import latent_value, possible_values
from pymc_geode.modelling.observing import observed_through
from pymc_geode.multiscale.pairs import Pairs, pairs_of, training
from pymc_geode.multiscale.tree import Tree


class MixtureLogp(kernels.KernelOp):
    """Each row's log density, from its Pairs and the nodes' weights, u and sigma2."""

    library, kernel = kernels.mixture, "mixture_moments"

    def gradients(
        self, inputs: SimpleNamespace, outputs: SimpleNamespace, cotangent: TensorVariable
    ) -> dict[str, TensorVariable]:
        """The gradient of a marginal is the expected gradient of the complete row's density."""
        pairs, first, u = inputs.pairs, inputs.bands.first_band, inputs.u
        node, sigma2 = pairs.node, inputs.sigma2[pairs.node]
        ratio = pt.repeat(cotangent, pairs.start[1:] - pairs.start[:-1]) * outputs.ratio
        share = ratio * inputs.weights[node]
        pull = -0.5 * share * outputs.row_weight / sigma2
        # Each pair's bands. Past its node's last they are padding, and have no squares.
        band = first[node][:, None] + pt.arange(pairs.squares.shape[1])
        size = pt.where(band < first[node + 1][:, None], inputs.bands.band_size[band % u.size], 0)
        band %= u.size
        by_u = 0.5 * share[:, None] * (size / u[band] - outputs.squares / sigma2[:, None])
        by_sigma2 = -(pull * outputs.quadratic + 0.5 * share * pairs.entries) / sigma2
        return {
            "pairs.residual": pull,
            "pairs.squares": pull[:, None] * u[band] * (size > 0),
            "weights": pt.zeros_like(inputs.weights)[node].inc(ratio),
            "u": pt.zeros_like(u)[band.ravel()].inc(by_u.ravel()),
            "sigma2": pt.zeros_like(inputs.sigma2)[node].inc(by_sigma2),
        }


def _stacked(tree: Tree) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes' centres (T, R), all their axes side by side (R, A), and each axis's band (A,)."""
    subspaces = [node.subspace for node in tree.nodes]
    centres, rotations = np.stack([s.centre for s in subspaces]), [s.rotation for s in subspaces]
    return centres, np.hstack(rotations), np.repeat(np.arange(tree.n_bands), tree.band_size)


def _symbolic_pairs(tree: Tree, rows: TensorVariable) -> Pairs:
    """Complete new rows at every node, as a graph."""
    basis, (centres, rotations, band) = tree.basis, _stacked(tree)
    scaled = (rows - basis.mean) / basis.noise.scale
    frame, n = scaled @ basis.axes, rows.shape[0]
    scores = frame @ rotations - np.einsum("ar,ra->a", centres[tree.band_node[band]], rotations)
    owner = tree.band_node[band]
    slot = tree.most_bands * owner + band - tree.first_band[owner]
    squares = pt.zeros((tree.n_nodes * tree.most_bands, n), "float64")[slot].inc(
        pt.square(scores).T
    )
    squares = squares.T.reshape((n * tree.n_nodes, tree.most_bands))
    length = pt.square(scaled).sum(axis=1)[:, None] - 2 * frame @ centres.T
    length = (length + np.square(centres).sum(axis=1)).ravel()
    pair = pt.arange(n * tree.n_nodes)
    return Pairs(
        start=tree.n_nodes * pt.arange(n + 1),
        node=pair % tree.n_nodes,
        exact=pt.full(pair.shape, -1, "int64"),
        entries=pt.full(pair.shape, len(basis.mean), "float64"),
        residual=pt.maximum(length - squares.sum(axis=1), 0) + ROUNDING * length,
        offset=pt.full(pair.shape, -np.log(basis.noise.scale).sum()),
        squares=squares,
        detail=Statistics.empty(tree.most_axes),
        nu=np.float64(basis.noise.nu),
    )


class MultiscaleGeodeRV(FittedRV):
    source: Tree
    extended_signature = "[rng],[size],(p),(p),(),(p,r),(t,r),(r,a),(a),(a),(t),(b),(t)->[rng],(p)"

    @classmethod
    def draw(cls, rng: Any, batch: Any, *params: TensorVariable) -> tuple[Any, TensorVariable]:
        mean, scale, nu, axes, centres, rotations, axis_node, axis_band = params[:-3]
        (weights, alpha2, sigma2), options = params[-3:], {"return_next_rng": True}
        rng, node = pt.random.categorical(weights, size=batch or None, rng=rng, **options)
        rng, latent = pt.random.normal(size=(*batch, rotations.shape[1]), rng=rng, **options)
        rng, noise = pt.random.normal(size=(*batch, axes.shape[0]), rng=rng, **options)
        half = pt.minimum(nu, 1e30) / 2
        rng, weight = pt.random.gamma(half, scale=1 / half, size=(*batch, 1), rng=rng, **options)
        latent *= pt.eq(node[..., None], axis_node) * pt.sqrt(alpha2[axis_band] / weight)
        frame = centres[node] + pt.dot(latent, rotations.T)
        noise *= pt.sqrt(sigma2[node][..., None] / weight)
        return rng, mean + scale * (pt.dot(frame, axes.T) + noise)

    @classmethod
    def finished(cls, draws: Any, **props: Tree) -> Any:
        return possible_values(props["source"].basis.columns, draws)

    def logp(self, value: TensorVariable, *params: TensorVariable) -> TensorVariable:
        """One log density per row."""
        tree, (weights, alpha2, sigma2) = self.source, params[-3:]
        u = sigma2[tree.band_node] / (sigma2[tree.band_node] + alpha2)

        def density(pairs: Pairs) -> TensorVariable:
            return MixtureLogp().named(tree, pairs, weights, u, sigma2).logp

        check_columns(tree.basis, value)
        latent, offsets = latent_value(tree.basis.columns, value)
        if (table := observed_table(latent, vector=1)) is not None:
            logp = density(pairs_of(tree, table))
        else:
            rows = as_rows(tree.basis, latent)
            logp = density(_symbolic_pairs(tree, rows))
            if is_data(value):  # Training rows in pm.Data are looked up.
                source = training_source(tree.basis, rows)
                logp = pt.where(source >= 0, density(training(tree).pairs)[source], logp)
        return check_parameters(
            shaped_like(logp + offsets, value),
            alpha2 >= 0,
            sigma2 > 0,
            weights >= 0,
            pt.isclose(weights.sum(), 1),
            msg="alpha2 >= 0, sigma2 > 0, and weights >= 0 that sum to 1",
        )


class MultiscaleGeode(pm.Continuous):
    """A mixture with one GEODE at each node of a tree. Allocations and gaps are summed out.

    Rows that the tree was fitted on are scored out of fold. The columns' scales and the rows' tails
    are those of ``tree.basis.noise``.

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

    Examples
    --------
    >>> Y = np.random.default_rng(0).normal(size=(60, 3))
    >>> tree = pmg.fit_tree(Y)
    >>> with pm.Model() as model:
    ...     weights = np.full(tree.n_nodes, 1 / tree.n_nodes)
    ...     y = pmg.MultiscaleGeode("y", tree, weights, 0.5, pm.HalfNormal("s"), observed=Y)
    >>> model.logp(y, sum=False)[0].ndim
    1
    """

    rv_type, rv_op = MultiscaleGeodeRV, MultiscaleGeodeRV.rv_op

    def __new__(  # type: ignore[misc]
        cls, name: str, tree: Tree, *args: TensorLike, observed: object = None, **kwargs: Any
    ) -> TensorVariable:
        _check_tree(tree)
        observed = as_observed(observed, tree.basis)
        rv = super().__new__(cls, name, tree, *args, observed=observed, **kwargs)
        return observed_through(rv, partial(as_observed, basis=tree.basis))

    @classmethod
    def dist(
        cls, tree: Tree, weights: TensorLike, alpha2: TensorLike, sigma2: TensorLike, **kwargs: Any
    ) -> TensorVariable:
        """The unnamed distribution."""
        _check_tree(tree)
        params, basis = [], tree.basis
        given = {"weights": weights, "alpha2": alpha2, "sigma2": sigma2}
        for (name, values), n in zip(given.items(), (tree.n_nodes, tree.n_bands, tree.n_nodes)):
            value = pt.as_tensor(values).astype(float)
            if value.ndim > 1:
                raise ValueError(f"{name} needs {n} values for this tree, got {value.type.shape}.")
            params.append(with_length(value, n, name) if value.ndim else pt.full(n, value))
        centres, rotations, band = _stacked(tree)
        fixed = basis.mean, basis.noise.scale, np.array(basis.noise.nu), basis.axes
        nodes = centres, rotations, tree.band_node[band], band
        return super().dist([tree, *map(uncopied, fixed + nodes), *params], **kwargs)

    def support_point(
        rv: TensorVariable, size: TensorVariable, mean: TensorVariable, *params: TensorVariable
    ) -> TensorVariable:
        """The mean of the training rows."""
        return pt.full_like(rv, mean)


def _check_tree(tree: object) -> None:
    if not isinstance(tree, Tree):
        raise TypeError(f"tree must come from pmg.fit_tree, got {type(tree).__name__}.")
