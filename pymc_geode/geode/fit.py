"""``fit_geode``: the basis, the model and its posterior in one call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import RandomState

from pymc_geode.columns.kinds import Kinds
from pymc_geode.density.basis import Basis
from pymc_geode.density.crossfit import NoiseModel, fit_basis
from pymc_geode.density.fit import Nodes
from pymc_geode.density.folds import usual_copies
from pymc_geode.density.noise import LEAST_NU
from pymc_geode.density.predict import Variances, draw_gaps, gap_moments, log_densities
from pymc_geode.density.statistics import ALL_ROWS, Projection
from pymc_geode.geode.distribution import Geode
from pymc_geode.geode.effects import estimate_effects
from pymc_geode.geode.factors import FactorAnswers
from pymc_geode.geode.prior import geode_prior
from pymc_geode.modelling.sampling import check_sampling, sample
from pymc_geode.results.imputation import student_quantile
from pymc_geode.results.labels import summary_dataset, tail_probability
from pymc_geode.runtime import progress_bars
from pymc_geode.tables.inputs import Table

CLEAR_EDGE = (
    3.0  # How many times the next axis's variance the last must add, to be called the last.
)
JOINED_ENTRIES = 2**19  # Up to this size, the folds' rows are predicted together, which is quicker.


class GeodeFit(FactorAnswers):
    """The result of :func:`fit_geode`.

    Attributes
    ----------
    basis : Basis
    idata : xarray.DataTree
    """

    kind, title = "geode", "GEODE fit"

    def __init__(self, basis: Basis) -> None:
        self.basis, self.table = basis, basis.data

    def _state(self) -> Basis:
        return self.basis

    def _build_model(self) -> pm.Model:
        with self._empty_model() as model:
            alpha2, sigma2 = geode_prior(self.basis)
            Geode("y", self.basis, alpha2, sigma2, observed=self.table, dims=self.dims)
        return model

    @cached_property
    def _nodes(self) -> Nodes:
        sigma2 = self._flat("sigma2")
        return [Variances(self._flat("alpha2"), sigma2, np.ones(len(sigma2))).trimmed()]

    def _used(self, rows: Projection) -> Projection:
        return rows.leading(self._nodes[0].alpha2.shape[1])

    def _log_densities(self, rows: Projection, nodes: Nodes) -> np.ndarray:
        return log_densities(self._used(rows), nodes[0])

    def _gap_mixtures(self, rows: Projection, nodes: Nodes) -> Sequence[np.ndarray]:
        mean, variance = gap_moments(self._used(rows), nodes[0])
        return np.ones((1, 1)), mean[None], variance[None]

    def _draw_gaps(self, rng: np.random.Generator, rows: Projection, nodes: Nodes) -> np.ndarray:
        return draw_gaps(rng, self._used(rows), nodes[0])

    def _draw_latent(
        self, rng: np.random.Generator, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        node = self._nodes[0].take(draws)
        return node.draw_latent(rng), node.sigma2

    def _joined(self, parts: Sequence[Projection]) -> list[list[Projection]]:
        size = sum(part.axes.size + part.scores.size for part in parts)
        return [list(parts)] if size <= JOINED_ENTRIES else super()._joined(parts)

    def effects(self, *, ci_prob: float | None = None, confounded: bool = False) -> xr.Dataset:
        """What a unit more of each covariate adds to each column.

        Parameters
        ----------
        ci_prob : float, optional
            By default, ArviZ's ``stats.ci_prob``.
        confounded : bool
            What the hidden factors add to an effect by chance is always taken out. By default any
            more counts as an effect through the factors, which is right for a randomised treatment.
            With True it counts as confounding, such as an unrecorded batch, and is taken out too.

        Returns
        -------
        Dataset
            ``mean``, ``sd``, ``lower`` and ``upper``: covariates by features, in the data's units.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> Y = rng.normal(size=(80, 2)) @ rng.normal(size=(2, 50)) + 0.3 * rng.normal(size=(80, 50))
        >>> treated = pd.DataFrame({"treated": np.arange(80) % 2})
        >>> Y[:, 0] += 3 * treated["treated"]
        >>> effects = pmg.fit_geode(Y, covariates=treated, random_seed=0).effects()
        >>> abs(effects["mean"].sel(covariate="treated").values[:3].round())
        array([3., 0., 0.])
        """
        basis, node, tail = self.basis, self._pooled[0], tail_probability(ci_prob)
        if not len(basis.covariates):
            raise ValueError("This fit has no covariates. Pass `covariates=` to fit_geode.")
        scale, varying = basis.noise.scale, basis.varying
        dim = self.intrinsic_dim
        loadings = basis.axes[varying, :dim] * np.sqrt(node.alpha2[0, :dim])
        units = basis.units[basis.folds >= 0]  # Copies of a row tell no more than one does.
        variances, raised = self._regressions.effect_variances()
        mean, sd = np.zeros((2, *raised.shape))
        for i, error in enumerate(np.sqrt(variances * usual_copies(units))):
            contrast = (basis.effects[:, i] / scale)[varying] / error
            noise = node.sigma2 * raised[i, varying]
            found = estimate_effects(contrast, loadings, noise, len(np.unique(units)), confounded)
            mean[i, varying], sd[i, varying] = error * found.mean, error * np.sqrt(found.variance)
        mean, sd = mean * scale, sd * scale
        reach = sd * student_quantile(basis.noise.dof.clip(LEAST_NU), tail)
        dims = (
            "covariate_" if self.table.dims[1] == "covariate" else "covariate",
            self.table.dims[1],
        )
        labels = Table(mean, basis.covariates.names, self.table.columns, dims, labelled=True)
        return summary_dataset(labels, tail, (mean, sd, mean + reach, mean - reach).__getitem__)

    def transform(
        self, Y_new: object = None, *, covariates: object = None, rows: object = None
    ) -> xr.DataArray:
        """Each row's posterior mean coordinates on the axes. :meth:`factors` has more.

        Parameters
        ----------
        Y_new : array, frame or DataArray, optional
            By default, the training rows. All are placed on the full basis, so that they compare.
        covariates, rows
            As for :meth:`impute`.

        Returns
        -------
        DataArray
            Rows by the ``basis.max_dim`` axes, and zero on those that no draw uses.

        Examples
        --------
        >>> Y = np.random.default_rng(0).normal(size=(50, 20))
        >>> pmg.fit_geode(Y, max_dim=3, random_seed=0).transform().shape
        (50, 3)
        """

        def work(part: Projection, nodes: Nodes) -> np.ndarray:
            u, latent = nodes[0].u.mean(axis=0), np.zeros(part.scores.shape)
            scores = self._used(part).statistics().moments(u, 1.0)[2]
            latent[:, : len(u)] = (1 - u) * scores
            return latent

        request = self._rows(Y_new, rows, covariates, aside=True)
        if any(part.fold != ALL_ROWS for part in request.parts):
            part = self.basis.project(request.table, request.covariates, aside=True)
            request = replace(request, parts=[part.take(np.unique(request.chosen))])
        return self._per_row(work, request, None, "axis").rename("latent")

    def _watched(self) -> dict[str, np.ndarray]:
        posterior = self.idata["posterior"]
        watched = {name: posterior[name].values for name in ("sigma2", "intrinsic_dim")}
        return watched | {"alpha2": posterior["alpha2"].values[..., 0]}

    @property
    def replicating_dim(self) -> int:
        """How many of the axes in use are more signal than sampling error, judged across folds."""
        return int(np.count_nonzero(self.basis.replication[: self.intrinsic_dim] >= 0.5))

    @property
    def _has_clear_edge(self) -> bool:
        """Whether the last axis in use stands well above the next, or with none left, replicates."""
        dim, (_, sigma2, u), rows = (
            self.intrinsic_dim,
            self.basis.estimates,
            self.basis.training_statistics,
        )
        if dim == self.basis.max_dim:
            return self.replicating_dim == dim and self._pooled[0].u[0, -1] < 1 / CLEAR_EDGE
        _, quadratic, mean, variance = rows.moments(u, sigma2)
        squares = rows.weights(quadratic / sigma2) @ mean**2 / sigma2 + variance.sum(axis=0)
        excess = squares / np.count_nonzero(rows.entries) - 1
        return bool(excess[dim - 1] > CLEAR_EDGE * excess[dim:].max())

    def _describe_dimension(self) -> str:
        dims, dim, basis = self._flat("intrinsic_dim"), self.intrinsic_dim, self.basis
        low, high = np.quantile(dims, [0.025, 0.975], method="nearest")
        if dim == basis.max_dim and basis.capped:
            text = f"at least {low}, which is as far as max_dim goes"
        elif dim == 0 or self._has_clear_edge:
            certainty = f"probability {np.mean(dims == dim):.2f}"
            text = f"{dim} ({f'95% within {low} to {high}' if high > low else certainty})"
        elif dim == basis.max_dim:
            text = f"none stands out: the variance decays smoothly over all {dim} axes that fit"
        else:
            text = f"about {dim}, but the variance decays smoothly there"
        if dim and np.isfinite(basis.replication).all():
            text += f"; {self.replicating_dim} replicate across folds"
        return text

    def _findings(self) -> dict[str, str]:
        node, basis = self._pooled[0], self.basis
        signal, noise = node.alpha2.sum(), node.sigma2[0] * basis.varying.sum()
        return {
            **self._describe_data(),
            "Dimension": self._describe_dimension(),
            "Structure": f"the axes carry {signal / (signal + noise):.1%} of the scaled variance",
            "Noise": f"typically {np.sqrt(node.sigma2[0]):.4g}; {basis.noise.describe()}",
        }

    def _model_concerns(self) -> list[str]:
        found, d = super()._model_concerns(), self.basis.max_dim
        if self.basis.capped and np.mean(self._flat("intrinsic_dim") == d) > 0.5:
            found.append(f"All {d} axes are in use, so the dimension may be higher. Raise max_dim.")
        return found


def fit_geode(
    Y: object,
    max_dim: int | None = None,
    *,
    cross_fit: bool = True,
    groups: object = None,
    noise: NoiseModel = "adaptive",
    covariates: object = None,
    kinds: Kinds = None,
    detection_limit: object = None,
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    random_seed: RandomState = None,
    progressbar: bool = True,
) -> GeodeFit:
    """Fit a density near a linear subspace of unknown dimension.

    Parameters
    ----------
    Y : array, DataFrame or DataArray of shape (N, D)
        Rows by features, with NaN for gaps.
    max_dim, cross_fit, groups, noise, covariates, kinds, detection_limit
        As for :func:`fit_basis`.
    draws, tune, chains, cores, random_seed, progressbar
        As for :func:`sample`.

    Returns
    -------
    GeodeFit

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> Y = rng.normal(size=(60, 3)) @ rng.normal(size=(3, 500)) + rng.normal(size=(60, 500))
    >>> pmg.fit_geode(Y, random_seed=0).intrinsic_dim
    3
    """
    check_sampling(draws, tune, chains, cores)
    settings = {"tune": tune, "chains": chains, "cores": cores, "random_seed": random_seed}
    with progress_bars(progressbar):
        fit = GeodeFit(
            fit_basis(
                Y,
                max_dim,
                cross_fit=cross_fit,
                groups=groups,
                noise=noise,
                covariates=covariates,
                kinds=kinds,
                detection_limit=detection_limit,
            )
        )
        return fit._finish(sample(draws, model=fit.model, **settings))
