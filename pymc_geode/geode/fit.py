"""``fit_geode``: the basis, the model and its posterior in one call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_geode.columns.kinds import Kinds
from pymc_geode.density.basis import Basis
from pymc_geode.density.crossfit import NoiseModel, fit_basis
from pymc_geode.density.fit import Nodes
from pymc_geode.density.predict import Variances, draw_gaps, gap_moments, log_densities
from pymc_geode.density.statistics import ALL_ROWS, Projection
from pymc_geode.geode.distribution import Geode
from pymc_geode.geode.factors import FactorAnswers
from pymc_geode.geode.prior import geode_prior
from pymc_geode.modelling.sampling import check_sampling, sample
from pymc_geode.runtime import progress_bars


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

    def transform(
        self, Y_new: object = None, *, covariates: object = None, rows: object = None
    ) -> xr.DataArray:
        """Each row's posterior mean latent coordinates: rows by axes, zero on unused axes.

        By default, of the training rows. All rows are placed on the full basis, so that they can
        be compared.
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

    def _describe_dimension(self) -> str:
        dims, dim, basis = self._flat("intrinsic_dim"), self.intrinsic_dim, self.basis
        low, high = np.quantile(dims, [0.025, 0.975], method="nearest")
        if high == basis.max_dim and not (basis.capped or self._has_clear_edge):
            text = f"none stands out, as the variance decays smoothly over all {high} axes that fit"
        elif high == basis.max_dim and basis.capped:
            text = f"at least {low}, which is as far as max_dim goes"
        elif dim and not self._has_clear_edge:
            text = f"about {dim}, though the variance decays smoothly there"
        else:
            certainty = f"probability {np.mean(dims == dim):.2f}"
            text = f"{dim} ({f'95% within {low} to {high}' if high > low else certainty})"
        if not (dim and basis.cross_fit and np.isfinite(basis.replication).all()):
            return text
        return f"{text}; {self.replicating_dim} replicate across folds"

    @property
    def _has_clear_edge(self) -> bool:
        """Whether the last axis adds more to the noise than the noise itself, and replicates."""
        last = self.intrinsic_dim - 1
        return bool(
            self._flat("u")[:, last].mean() < 0.5 and not self.basis.replication[last] < 0.25
        )

    @property
    def replicating_dim(self) -> int:
        """How many axes keep at least half of their variance on rows that they weren't fitted to."""
        return int(np.count_nonzero(self.basis.replication[: self.intrinsic_dim] >= 0.5))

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
    Y: Any,
    max_dim: int | None = None,
    *,
    cross_fit: bool = True,
    groups: Any = None,
    noise: NoiseModel = "adaptive",
    covariates: object = None,
    kinds: Kinds = None,
    detection_limit: object = None,
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> GeodeFit:
    """Fit a Gaussian near a linear subspace of unknown dimension.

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
