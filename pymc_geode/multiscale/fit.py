"""``fit_multiscale``: the tree, the mixture and its posterior in one call."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import RandomState
from scipy import sparse
from scipy.special import logsumexp, softmax

from pymc_geode.columns.kinds import Kinds
from pymc_geode.density.answers import DensityAnswers, Members
from pymc_geode.density.crossfit import NoiseModel
from pymc_geode.density.fit import Nodes
from pymc_geode.density.predict import draw_gaps, gap_moments, log_densities
from pymc_geode.density.statistics import Projection, ragged_positions
from pymc_geode.modelling.sampling import check_sampling, sample
from pymc_geode.multiscale.candidates import View, candidates, views
from pymc_geode.multiscale.distribution import MultiscaleGeode
from pymc_geode.multiscale.pairs import row_chunks, training
from pymc_geode.multiscale.prior import multiscale_prior
from pymc_geode.multiscale.tree import Tree, fit_tree
from pymc_geode.runtime import progress_bars
from pymc_geode.tables.inputs import as_new_rows, whole_number

NEGLIGIBLE = 1e-4  # A node less likely than this is left out of a row's imputation.


class MultiscaleFit(DensityAnswers):
    """The result of :func:`fit_multiscale`.

    Attributes
    ----------
    tree : Tree
    idata : xarray.DataTree
    """

    kind, title = "multiscale", "Multiscale GEODE fit"

    def __init__(self, tree: Tree) -> None:
        self.tree, self.basis, self.table = tree, tree.basis, tree.basis.data

    def _state(self) -> Tree:
        return self.tree

    def _build_model(self) -> pm.Model:
        with self._empty_model() as model:
            parameters = multiscale_prior(self.tree)
            MultiscaleGeode("y", self.tree, *parameters, observed=self.table, dims=self.dims)
        return model

    @cached_property
    def _nodes(self) -> Nodes:
        alpha2, sigma2, weight = map(self._flat, ("alpha2", "sigma2", "weight"))
        by_node = np.split(alpha2, self.tree.first_band[1:-1], axis=1)
        return [n.variances(*p) for n, *p in zip(self.tree.nodes, by_node, sigma2.T, weight.T)]

    def _chunks(self, rows: Projection, draws: int) -> list[Projection]:
        return row_chunks(self.tree, rows, draws)

    def _joint(self, rows: Projection, nodes: Nodes) -> tuple[np.ndarray, np.ndarray, list[View]]:
        """Each row's candidates (n, C), its joint density with each (draws, n, C), and the views."""
        subspaces = self.tree.subspaces(rows)
        listed = candidates(rows, subspaces, self._pooled)
        logp = np.full((len(nodes[0].sigma2), *listed.shape), -np.inf)
        seen = views(rows, subspaces, listed)
        for t, at, view in seen:
            logp[:, *at] = np.log(nodes[t].weight + 1e-300)[:, None] + log_densities(view, nodes[t])
        return listed, logp, seen

    @cached_property
    def _subspaces(self) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        return [(node.subspace.centre, node.subspace.rotation) for node in self.tree.nodes]

    def _members(self, rows: Projection) -> Sequence[Members]:
        _, logp, seen = self._joint(rows, self._pooled)
        chance, best, found = softmax(logp[0], axis=1), logp[0].argmax(axis=1), []
        chance *= chance > NEGLIGIBLE
        chance /= chance.sum(axis=1, keepdims=True)
        for t, at, view in seen:
            if len(keep := np.flatnonzero(chance[at])):
                likeliest = best[at[0]] == at[1]
                found.append(Members(t, view.take(keep), chance[at][keep], likeliest[keep]))
        return found

    def _log_densities(self, rows: Projection, nodes: Nodes) -> np.ndarray:
        return logsumexp(self._joint(rows, nodes)[1], axis=2) * (rows.entries > 0)

    def _gap_mixtures(self, rows: Projection, nodes: Nodes) -> Sequence[np.ndarray]:
        return self._mixtures(rows, nodes, *self._joint(rows, nodes)[1:])

    def _predict_pooled(self, rows: Projection) -> tuple[np.ndarray, Sequence[np.ndarray]]:
        _, logp, seen = self._joint(rows, self._pooled)
        density = logsumexp(logp[0], axis=1) * (rows.entries > 0)
        return density, self._mixtures(rows, self._pooled, logp, seen)

    def _mixtures(
        self, rows: Projection, nodes: Nodes, logp: np.ndarray, seen: Sequence[View]
    ) -> Sequence[np.ndarray]:
        chance = softmax(logsumexp(logp, axis=0), axis=1)
        slot, likely = np.argsort(np.argsort(-chance, axis=1), axis=1), chance > NEGLIGIBLE
        weight, mean, variance = np.zeros((3, likely.sum(axis=1).max(), rows.gaps.nnz))
        sizes = np.diff(rows.gaps.indptr)
        for t, at, view in seen:
            if not len(keep := np.flatnonzero(likely[at])):
                continue
            row, column = at[0][keep], at[1][keep]
            where = (
                np.repeat(slot[row, column], sizes[row]),
                ragged_positions(rows.gaps.indptr, row),
            )
            weight[where] = np.repeat(chance[row, column], sizes[row])
            mean[where], variance[where] = gap_moments(view.take(keep), nodes[t])
        return weight / weight.sum(axis=0), mean, np.where(weight > 0, variance, 1)

    def _draw_gaps(self, rng: np.random.Generator, rows: Projection, nodes: Nodes) -> np.ndarray:
        _, logp, seen = self._joint(rows, nodes)
        chosen, values = (
            np.argmax(logp[0] + rng.gumbel(size=logp[0].shape), axis=1),
            np.empty(rows.gaps.nnz),
        )
        for t, at, view in seen:
            if not len(keep := np.flatnonzero(chosen[at[0]] == at[1])):
                continue
            values[ragged_positions(rows.gaps.indptr, at[0][keep])] = draw_gaps(
                rng, view.take(keep), nodes[t]
            )
        return values

    def _draw_latent(
        self, rng: np.random.Generator, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        reached = np.cumsum(self._flat("weight")[draws], axis=1)
        chosen = (reached[:, :-1] < rng.random((len(draws), 1))).sum(axis=1)
        latent = np.empty((len(draws), self.basis.max_dim))
        for t in np.unique(chosen):
            subspace, node = self.tree.nodes[t].subspace, self._nodes[t].take(draws[chosen == t])
            latent[chosen == t] = subspace.centre + node.draw_latent(rng) @ subspace.rotation.T
        return latent, self._flat("sigma2")[draws, chosen]

    def _chances(self, rows: Projection, nodes: Nodes) -> np.ndarray:
        """(n, T): each row's probability of belonging to each node."""
        listed, logp, _ = self._joint(rows, nodes)
        chance = np.zeros((len(listed), self.tree.n_nodes + 1))  # Padding lands at the end.
        np.put_along_axis(chance, listed, softmax(logsumexp(logp, axis=0), axis=1), axis=1)
        return chance[:, :-1]

    def transform(self, Y_new: object = None, *, rows: object = None) -> xr.DataArray:
        """Each row's probability of belonging to each node.

        Parameters
        ----------
        Y_new : array, frame or DataArray, optional
            By default, the training rows, out of fold.
        rows : labels, optional
            Return just these.

        Returns
        -------
        DataArray
            Rows by ``node``.

        Examples
        --------
        >>> Y = np.random.default_rng(0).normal(size=(200, 3)) + 8 * (np.arange(200) >= 120)[:, None]
        >>> pmg.fit_multiscale(Y, draws=100).transform([8, 8, 8]).round(1).values
        array([[0., 0., 1.]])
        """
        request = self._rows(Y_new, rows, aside=True)
        return self._per_row(self._chances, request, None, "node").rename("probability")

    def clusters(
        self, Y_new: object = None, *, scale: int | None = None, rows: object = None
    ) -> xr.DataArray:
        """Each row's likeliest node, by the number that it has in the posterior and in the plots.

        Parameters
        ----------
        Y_new, rows
            As for :meth:`transform`.
        scale : int, optional
            For at most ``2 ** scale`` clusters: each node of this scale then takes in all below it,
            and coarser nodes other than leaves are passed over.

        Returns
        -------
        DataArray
            A node per row, with its ``probability`` as a coordinate.

        Examples
        --------
        >>> Y = np.random.default_rng(0).normal(size=(200, 3)) + 8 * (np.arange(200) >= 120)[:, None]
        >>> pmg.fit_multiscale(Y, draws=100).clusters([[0, 0, 0], [8, 8, 8]]).values
        array([1, 2])
        """
        tree, merge = self.tree, sparse.eye_array(self.tree.n_nodes, format="csr")
        if scale is not None:
            heads = tree.ancestors(whole_number(scale, "scale", least=0))
            counted = (tree.scale >= scale) | tree.is_leaf
            merge = sparse.csr_array((counted, heads, merge.indptr), shape=merge.shape, dtype=float)

        def work(part: Projection, nodes: Nodes) -> np.ndarray:
            chance = self._chances(part, nodes) @ merge
            if (lost := ~chance.any(axis=1)).any():  # Only coarser nodes were worth scoring.
                chance[lost] = self._chances(part.take(np.flatnonzero(lost)), nodes)
            return np.column_stack([chance.argmax(axis=1), chance.max(axis=1) / chance.sum(axis=1)])

        found = self._per_row(work, self._rows(Y_new, rows, aside=True), None, "part")
        node, chance = (found.isel(part=i, drop=True) for i in range(2))
        return node.astype(int).assign_coords(probability=chance.variable).rename("cluster")

    def local_dimension(self, Y_new: object = None, *, rows: object = None) -> xr.DataArray:
        """The expected dimension of the node that holds each row.

        Parameters
        ----------
        Y_new, rows
            As for :meth:`transform`.

        Returns
        -------
        DataArray
            One number per row.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> angle = rng.uniform(0, 6, 300)
        >>> circle = np.c_[np.cos(angle), np.sin(angle)] + 0.02 * rng.normal(size=(300, 2))
        >>> round(float(pmg.fit_multiscale(circle, draws=100).local_dimension().median()))
        1
        """
        chance = self.transform(Y_new, rows=rows)
        return (chance * self._mean("intrinsic_dim")).sum("node").rename("local_dimension")

    def _mean(self, name: str) -> xr.DataArray:
        return self.idata["posterior"][name].mean(["chain", "draw"])

    def node_weights(self) -> xr.DataArray:
        """Each node's posterior mean weight.

        Returns
        -------
        DataArray
            Along ``node``, with each one's ``scale`` and ``parent`` as coordinates.

        Examples
        --------
        >>> Y = np.random.default_rng(0).normal(size=(200, 3)) + 8 * (np.arange(200) >= 120)[:, None]
        >>> pmg.fit_multiscale(Y, draws=100).node_weights().round(1).values
        array([0. , 0.6, 0.4])
        """
        tree = self.tree
        return self._mean("weight").assign_coords(
            scale=("node", tree.scale), parent=("node", tree.parent)
        )

    def scale_weights(self) -> xr.DataArray:
        """Each scale's posterior mean weight.

        Returns
        -------
        DataArray
            Along ``scale``, from the root's.

        Examples
        --------
        >>> Y = np.random.default_rng(0).normal(size=(200, 3)) + 8 * (np.arange(200) >= 120)[:, None]
        >>> pmg.fit_multiscale(Y, draws=100).scale_weights().round(1).values
        array([0., 1.])
        """
        return self._mean("scale_weight")

    def _watched(self) -> dict[str, np.ndarray]:
        weights = np.moveaxis(self.idata["posterior"]["scale_weight"].values, 2, 0)
        watched = {f"the weight of scale {scale}": w for scale, w in enumerate(weights)}
        return watched | {"the log likelihood": self.idata["sample_stats"]["loglik"].values}

    def _findings(self) -> dict[str, str]:
        weights, dims = self.node_weights().values, self._mean("intrinsic_dim").values
        low, middle, high = np.quantile(
            dims, [0.1, 0.5, 0.9], weights=weights, method="inverted_cdf"
        )
        shares = ", ".join(f"{weight:.0%}" for weight in self.scale_weights().values)
        tree = (
            f"{self.tree.n_nodes} nodes, of which {(weights > 0.01).sum()} hold over 1% of the rows"
        )
        found = {
            **self._describe_data(),
            "Tree": tree if self.tree.n_nodes > 1 else "the root alone: no split helps",
            "Scales": f"weight from coarse to fine: {shares}",
            "Dimension": f"typically {middle:.0f}, and {low:.0f} to {high:.0f} for most rows",
            "Noise": self.basis.noise.describe(),
            "Likelihood": self.idata["posterior"].attrs.get("approximations"),
        }
        return {name: text for name, text in found.items() if text}

    def _model_concerns(self) -> list[str]:
        found, limit = super()._model_concerns(), self.tree.max_dim
        full = self._mean("intrinsic_dim").values > (limit or np.inf) - 0.5
        if self.node_weights().values[full].sum() > 0.5:
            found.append(f"Most nodes use all {limit} axes, so they may need more. Raise max_dim.")
        return found


def fit_multiscale(
    Y: object,
    max_dim: int | None = None,
    *,
    cross_fit: bool = True,
    groups: object = None,
    noise: NoiseModel = "adaptive",
    kinds: Kinds = None,
    detection_limit: object = None,
    tree: object = None,
    max_depth: int | None = None,
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    random_seed: RandomState = None,
    progressbar: bool = True,
) -> MultiscaleFit:
    """Fit a mixture of GEODEs over a tree, for curved or clustered data.

    Parameters
    ----------
    Y : array, DataFrame or DataArray of shape (N, D)
        Rows by features, with NaN for gaps.
    max_dim, cross_fit, groups, noise, kinds, detection_limit, max_depth
        As for :func:`fit_tree`.
    tree : Tree or array, optional
        A tree that :func:`fit_tree` made from ``Y``, or your own, as that function's ``paths``.
    draws, tune, chains, cores, random_seed, progressbar
        As for :func:`sample`.

    Returns
    -------
    MultiscaleFit

    Examples
    --------
    >>> Y = np.random.default_rng(0).normal(size=(200, 3)) + 8 * (np.arange(200) >= 120)[:, None]
    >>> fit = pmg.fit_multiscale(Y, draws=100, random_seed=0)
    >>> bool(fit.logpdf().mean() > pmg.fit_geode(Y, draws=100).logpdf().mean() + 0.5)
    True
    """
    check_sampling(draws, tune, chains, cores)
    if not isinstance(tree, Tree):
        tree = fit_tree(
            Y,
            max_dim,
            noise=noise,
            kinds=kinds,
            detection_limit=detection_limit,
            progressbar=progressbar,
            cross_fit=cross_fit,
            groups=groups,
            max_depth=max_depth,
            paths=tree,
        )
    elif (
        not cross_fit
        or noise != "adaptive"
        or any(given is not None for given in (max_dim, groups, kinds, detection_limit, max_depth))
    ):
        raise ValueError(
            "A fitted tree fixes max_dim, cross_fit, groups, noise, kinds, detection_limit and max_depth."
        )
    elif not np.array_equal(
        as_new_rows(Y, tree.basis.data)[1].scan.hashes, tree.basis.data.scan.hashes
    ):
        raise ValueError("The tree was fitted to other data. Pass the same rows to fit_tree.")
    settings = {"tune": tune, "chains": chains, "cores": cores, "random_seed": random_seed}
    with progress_bars(progressbar):
        fit = MultiscaleFit(tree)
        idata = sample(draws, model=fit.model, **settings)
        idata["posterior"].attrs["approximations"] = training(tree).approximations
        return fit._finish(idata)
