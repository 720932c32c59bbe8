"""GEODE as a factor analysis: loadings, scores, and how far to trust each factor."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr
from scipy.special import stdtrit

from pymc_geode.density.answers import DensityAnswers, Members
from pymc_geode.density.entries import Fitted, scale_given
from pymc_geode.density.requests import Request
from pymc_geode.density.statistics import Projection
from pymc_geode.geode.loadings import Loadings
from pymc_geode.results.labels import labelled, tail_probability
from pymc_geode.tables.inputs import whole_number


class Scores(NamedTuple):
    """(rows, factors)."""

    mean: np.ndarray
    sd: np.ndarray


class FactorAnswers(DensityAnswers):
    """The answers of a fit with a single Gaussian."""

    @property
    def intrinsic_dim(self) -> int:
        """The most probable number of axes."""
        return int(np.bincount(self._flat("intrinsic_dim")).argmax())

    @cached_property
    def _subspaces(self) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        d = self.basis.max_dim
        return [(np.zeros(d), np.eye(d, self._pooled[0].u.shape[1]))]

    def _members(self, rows: Projection) -> Sequence[Members]:
        every = np.ones(len(rows.rows))
        return [Members(0, rows.leading(self._pooled[0].u.shape[1]), every, every > 0)]

    def _loadings(self, n: int, rotate: str | None) -> Loadings:
        if rotate not in (None, "varimax"):
            raise ValueError(f"rotate must be None or 'varimax', got {rotate!r}.")
        basis, node, k = self.basis, self._pooled[0], self.intrinsic_dim
        if n > k:
            raise ValueError(f"n={n} asks for more factors than the {k} that the data supports.")
        units = basis.units[basis.folds >= 0]  # Copies of a row tell no more than one does.
        counts = basis.table.scan.count * basis.varying * len(np.unique(units)) / len(units)
        alpha2, sigma2 = node.alpha2[0, :k], node.sigma2[0]
        return Loadings(basis.axes[:, :k], alpha2, sigma2, counts, n, rotate is not None)

    @property
    def _tails(self) -> float:
        """A Student's t row's standard deviation over its scale."""
        return float(1 - 2 / self.basis.noise.nu) ** -0.5

    def _in_data_units(self, loadings: np.ndarray) -> np.ndarray:
        return loadings * (self._tails * self.basis.noise.scale[:, None])

    @cached_property
    def _overfit(self) -> np.ndarray:
        """(k,) how much wider training rows lie along each axis than they do when held out.

        Dividing by it puts them on the scale of new rows (Lee, Zou and Wright 2010).
        """
        request = self._latent_rows(None, None, None)
        weights = np.zeros(self.table.shape[0])

        def weigh(members: Members, fitted: Fitted) -> np.ndarray:
            return 1 / scale_given(fitted.distance, members.rows.entries, members.rows.nu)

        def squares(parts: Sequence[Projection]) -> np.ndarray:
            found = self._over_members(parts, lambda _, fitted: np.square(fitted.latent))
            return sum((weights[rows] @ values for rows, values in found), np.array(1e-300))

        for rows, values in self._over_members(request.parts, weigh):
            weights[rows] = values
        return np.sqrt(squares(self._on_full_basis(request)) / squares(request.parts))

    def _scores(self, loadings: Loadings, request: Request) -> Scores:
        """Of the wanted rows."""
        n, k = loadings.n, self._pooled[0].u.shape[1]
        directions = np.zeros((n, k))
        directions[:, :n] = loadings.rotation.T / (self._tails * np.sqrt(loadings.alpha2[:n]))
        trained = np.zeros(request.table.shape[0], bool)
        for part in request.parts:
            trained[part.rows] = part.fold >= 0
        overfit = self._overfit if trained.any() else np.ones(k)

        def work(members: Members, fitted: Fitted) -> np.ndarray:
            rows = members.rows
            latent = fitted.latent / np.where(trained[rows.rows, None], overfit, 1)
            noise = loadings.sigma2 * scale_given(fitted.distance, rows.entries, rows.nu)
            sd = np.sqrt(noise[:, None] * fitted.variance(directions))
            return np.stack([latent @ directions.T, sd])

        found = np.zeros((2, len(trained), n))
        for rows, values in self._over_members(self._on_full_basis(request), work):
            found[:, rows] = values
        return Scores(*found[:, request.chosen])

    def factors(
        self,
        n: int | None = None,
        Y_new: object = None,
        *,
        rotate: Literal["varimax"] | None = None,
        ci_prob: float | None = None,
        covariates: object = None,
        rows: object = None,
    ) -> xr.Dataset:
        """The factors behind the columns, each with variance 1.

        Parameters
        ----------
        n : int, optional
            How many of the leading factors. By default, the intrinsic dimension.
        Y_new : array, frame or DataArray, optional
            The rows to score. By default, the training rows.
        rotate : "varimax", optional
            Turn the n factors so that each has a few large loadings and many small ones.
        ci_prob : float, optional
            By default, ArviZ's ``stats.ci_prob``.
        covariates, rows
            As for :meth:`outliers`.

        Returns
        -------
        Dataset
            By feature and factor: ``loadings``, in the data's units, with ``loadings_sd``,
            ``loadings_lower`` and ``loadings_upper``, and ``correlation``, which has no units.
            By row and factor: ``scores`` and ``scores_sd``. By factor: ``variance_share``, the mean
            share of a column's held-out variance that it explains, and ``replication``, the cosine
            to expect between its standardised loadings and those from another sample as large.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> Y = np.repeat(rng.normal(size=(500, 2)) * [2, 1], 3, axis=1) + rng.normal(size=(500, 6))
        >>> found = pmg.fit_geode(Y, random_seed=0).factors(2, rotate="varimax")
        >>> found["loadings"].values.T.round().astype(int)
        array([[2, 2, 2, 0, 0, 0],
               [0, 0, 0, 1, 1, 1]])
        """
        tail = tail_probability(ci_prob)
        loadings = self._loadings(self.intrinsic_dim if n is None else whole_number(n, "n"), rotate)
        request = self._latent_rows(Y_new, rows, covariates)
        scores = self._scores(loadings, request)
        mean, sd = map(self._in_data_units, (loadings.mean, np.sqrt(loadings.variance)))
        dof, which = np.unique(self.basis.noise.dof.clip(3, 1e6).round(), return_inverse=True)
        reach = sd * (-stdtrit(dof, tail) * np.sqrt(1 - 2 / dof))[which, None]
        correlation = loadings.mean / loadings.deviation[:, None]
        by_feature = {
            "loadings": mean,
            "loadings_sd": sd,
            "loadings_lower": mean - reach,
            "loadings_upper": mean + reach,
            "correlation": correlation,
        }
        by_row = {"scores": scores.mean, "scores_sd": scores.sd}
        by_factor = {
            "variance_share": np.square(correlation).sum(axis=0) / self.basis.varying.sum(),
            "replication": loadings.replication,
        }
        taken = {"factor", *by_feature, *by_row, *by_factor}
        feature = f"{self.table.dims[1]}_" if self.table.dims[1] in taken else self.table.dims[1]
        row = request.given.dims[0]
        row = f"{row}_" if row in taken | {feature} else row
        result = xr.Dataset(
            {name: ((feature, "factor"), values) for name, values in by_feature.items()}
            | {name: ((row, "factor"), values) for name, values in by_row.items()}
            | {name: (("factor",), values) for name, values in by_factor.items()},
            attrs={"ci_prob": round(1 - 2 * tail, 12)},
        )
        labels = {feature: self.table.columns, row: request.given.rows[request.chosen]}
        return labelled(result, labels)
