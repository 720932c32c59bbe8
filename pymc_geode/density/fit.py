"""What GEODE and its mixture both offer: scores, imputations and new rows."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import xarray as xr
from pymc.util import RandomState
from scipy.special import logsumexp

from pymc_geode.columns.gaps import Gaps
from pymc_geode.columns.limits import signs_of_a_limit
from pymc_geode.columns.room import Widths
from pymc_geode.density.basis import Basis
from pymc_geode.density.cells import locate
from pymc_geode.density.checks import Predictor, held_out_cells, wild_concerns
from pymc_geode.density.predict import Variances
from pymc_geode.density.requests import Request, conditioned, read_request, versions
from pymc_geode.density.statistics import Projection, ragged_positions
from pymc_geode.density.uncertainty import ColumnRegressions, SharedErrors
from pymc_geode.density.widths import checked_with_widths
from pymc_geode.results.calibration import HeldOut
from pymc_geode.results.fit import Fit, evenly
from pymc_geode.results.imputation import Filler, mixture_summary
from pymc_geode.results.labels import labelled, tail_probability
from pymc_geode.runtime import parallel_map, require_memory
from pymc_geode.tables.alignment import Side
from pymc_geode.tables.inputs import whole_number

COMPLETE_DRAWS = 400
GAP_DRAWS = 24
POOLED_ABOVE = 24  # With more axes than this, a factorisation per row and draw is too dear.

type Nodes = Sequence[Variances]


class DensityFit(Fit):
    """A fitted density over rows."""

    dims = ("row", "feature")
    basis: Basis

    @property
    @abstractmethod
    def _nodes(self) -> Nodes:
        """Every posterior draw, for each Gaussian in the model."""

    @abstractmethod
    def _log_densities(self, rows: Projection, nodes: Nodes) -> np.ndarray:
        """(draws, n)."""

    @abstractmethod
    def _gap_mixtures(self, rows: Projection, nodes: Nodes) -> Sequence[np.ndarray]:
        """The weight, mean and variance (components, gaps) of each gap's predictive mixture."""

    @abstractmethod
    def _draw_gaps(self, rng: np.random.Generator, rows: Projection, nodes: Nodes) -> np.ndarray:
        """A joint draw of the gaps under a single draw of the parameters."""

    @abstractmethod
    def _draw_latent(
        self, rng: np.random.Generator, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each of some posterior draws, a point on the basis and its noise variance."""

    def _chosen(self, draws: int) -> Nodes:
        """Draws spread evenly over the first noise variance, which matters most."""
        order = np.argsort(self._nodes[0].sigma2)
        return [node.take(order[evenly(len(order), draws)]) for node in self._nodes]

    @cached_property
    def _pooled(self) -> Nodes:
        return [node.pooled() for node in self._nodes]

    @cached_property
    def _default_draws(self) -> tuple[Nodes, Nodes]:
        """For complete rows, and for rows with gaps."""
        if len(self._nodes) > 1:
            return self._chosen(COMPLETE_DRAWS // 4), self._pooled
        dear = self._pooled[0].u.shape[1] > POOLED_ABOVE
        return self._chosen(COMPLETE_DRAWS), self._pooled if dear else self._chosen(GAP_DRAWS)

    def _joined(self, parts: Sequence[Projection]) -> list[list[Projection]]:
        """The folds' rows, in groups that can be predicted together."""
        return [[part] for part in parts]

    def _chunks(self, rows: Projection, draws: int) -> list[Projection]:
        return rows.chunks(draws)

    def _rows(
        self, Y_new: object, rows: object, covariates: object = None, aside: bool = False
    ) -> Request:
        """Read some rows and project them, as :meth:`Basis.views` does."""
        return read_request(self.basis, Y_new, rows, covariates, aside)

    def _over_rows[T](
        self,
        parts: Sequence[Projection],
        work: Callable[[Projection, Nodes], T],
        nodes: Nodes | None,
        only_gaps: bool = False,
    ) -> Iterator[tuple[Projection, T]]:
        """Run ``work`` on chunks of rows, each with the draws that suit it."""
        tasks = []
        for part in map(Projection.join, self._joined(parts)):
            gappy = np.diff(part.gaps.indptr) > 0
            for kind in (True,) if only_gaps else (False, True):
                if (gappy == kind).any():
                    used = nodes or self._default_draws[kind]
                    rows = part.take(np.flatnonzero(gappy == kind))
                    tasks += [(chunk, used) for chunk in self._chunks(rows, len(used[0].sigma2))]
        return parallel_map(lambda task: (task[0], work(*task)), tasks, "Predicting")

    def _per_row(
        self,
        work: Callable[[Projection, Nodes], np.ndarray],
        request: Request,
        draws: int | None,
        *dims: str,
    ) -> xr.DataArray:
        given, chosen = request.given, request.chosen
        nodes = None if draws is None else self._chosen(draws)
        parts, found = zip(*self._over_rows(request.parts, work, nodes))
        positions = np.concatenate([part.rows for part in parts])
        order = np.argsort(positions)
        values = np.concatenate(found)[order[np.searchsorted(positions, chosen, sorter=order)]]
        result = xr.DataArray(values, dims=(given.dims[0], *dims))
        return labelled(result, {given.dims[0]: given.rows[chosen]})

    def logpdf(
        self,
        Y_new: object = None,
        *,
        covariates: object = None,
        rows: object = None,
        draws: int | None = None,
    ) -> xr.DataArray:
        """The posterior predictive log density of each row, with its gaps integrated out.

        Parameters
        ----------
        Y_new : array, frame or DataArray, optional
            By default, the training rows. Those are scored out of fold, however they come.
        covariates : array or frame, optional
            Those of the new rows, if the fit has any.
        rows : labels, optional
            Score just these rows.
        draws : int, optional
            How many posterior draws to average over.

        Returns
        -------
        DataArray
            One number per row, in nats.

        Examples
        --------
        >>> Y = np.random.default_rng(0).normal(size=(50, 20))
        >>> fit = pmg.fit_geode(Y, random_seed=0)
        >>> bool(fit.logpdf(3 * Y[:1]).item() < fit.logpdf().min())
        True
        """

        def work(part: Projection, nodes: Nodes) -> np.ndarray:
            logp = self._log_densities(part, nodes)
            return (logsumexp(logp, axis=0) - np.log(len(logp))) * (part.entries > 0) + 0.0

        request, layer = self._rows(Y_new, rows, covariates), self.basis.columns
        found = (
            self._per_row(work, request, draws).rename("logpdf") + request.offsets[request.chosen]
        )
        if layer is None or layer.tiles is None or layer.is_training(request.original):
            return found
        if layer.places_new_rows:
            for span, own, offsets in versions(self.basis, request):
                logp = self._per_row(work, own, draws).values.reshape(offsets.shape) + offsets
                found.values[span] = logsumexp(logp, axis=0) - np.log(len(logp))
        else:  # A wide table's new rows were scored with gaps for their values below a limit.
            gaps = Gaps(layer, request.original)
            below = gaps.undetected(
                self._gap_summaries(conditioned(self.basis, request, gaps), 0.25, draws)
            )
            extra = np.bincount(gaps.cells[0][gaps.limited], below.log_mass, len(request.offsets))
            found += (extra * (layer.training_rows(request.original) < 0))[request.chosen]
        return found

    def _filler(
        self, Y_new: object, rows: object, columns: object, covariates: object
    ) -> tuple[Filler, Request]:
        shared = Y_new is None and not self.table.is_small  # The caller may have changed it since.
        hashes = (self.basis.columns or self.basis).hashes
        if shared and not np.array_equal(replace(self.table).scan.hashes, hashes):
            raise ValueError("The training data has changed since it was fitted. Fit it again.")
        request = self._rows(Y_new, rows, covariates, aside=True)
        return Filler(request.original, request.given, request.chosen, columns), request

    def _at_gaps(
        self,
        request: Request,
        work: Callable[[Projection, Nodes], np.ndarray],
        nodes: Nodes | None,
        count: int,
    ) -> np.ndarray:
        """(count, gaps) from ``work``, in the data's units. The second line, if any, is a deviation."""
        (rows, columns), basis = request.gaps, self.basis
        found = np.zeros((count, len(rows)))
        for part, values in self._over_rows(request.parts, work, nodes, only_gaps=True):
            at = ragged_positions(request.table.scan.gaps.indptr, part.rows)
            if part.gaps.nnz == len(at):
                found[:, at] = values
            else:  # The others are wild cells, which keep their values.
                at.sort()
                real, within = locate((rows[at], columns[at]), part.gap_cells, len(basis.mean))
                found[:, at[within]] = values[:, real]
        found *= basis.noise.scale[columns]
        for covariate, effect in zip(request.covariates.T, basis.effects.T):
            found[np.arange(count) != 1] += covariate[rows] * effect[columns]
        return found

    def _gap_summaries(self, request: Request, tail: float, draws: int | None) -> np.ndarray:
        """(4, gaps): the mean, deviation and both quantiles of each gap, in row order."""

        def work(part: Projection, nodes: Nodes) -> np.ndarray:
            entries = np.repeat(part.entries, np.diff(part.gaps.indptr))
            dof = self.basis.noise.predictive_dof(entries, part.columns[part.gaps.indices])
            weight, mean, variance = self._gap_mixtures(part, nodes)
            return mixture_summary(weight, mean, variance, tail, dof)

        return self._at_gaps(request, work, None if draws is None else self._chosen(draws), 4)

    @cached_property
    def _regressions(self) -> ColumnRegressions:
        return ColumnRegressions.of(self.basis)

    def _gap_draws(
        self, request: Request, n: int, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """n joint draws of the gaps, in row order."""
        basis, errors = self.basis, None
        if basis.noise.adaptive and len(request.gaps[0]):
            mean, sd = self._gap_summaries(request, 0.25, None)[:2]
            rows = basis.project(request.table, request.covariates, aside=True)
            design = self._regressions.design(rows, request.covariates)
            errors = SharedErrors(self._regressions, design, *request.gaps)
        for draw in rng.integers(len(self._nodes[0].sigma2), size=(n, 1)):
            seed = int(rng.integers(2**62))

            def work(part: Projection, nodes: Nodes, seed: int = seed) -> np.ndarray:
                own = np.random.default_rng([seed, part.rows[0]])
                return self._draw_gaps(own, part, nodes)[None]

            [fills] = self._at_gaps(request, work, [node.take(draw) for node in self._nodes], 1)
            yield errors(rng, fills, mean, sd) if errors else fills

    def _summaries(self, request: Request, tail: float, draws: int | None) -> np.ndarray:
        """As :meth:`_gap_summaries`, of the caller's values and not the latent ones."""
        if self.basis.columns is None:
            return self._gap_summaries(request, tail, draws)
        gaps = Gaps(self.basis.columns, request.original, self._check[1])
        latent = conditioned(self.basis, request, gaps)
        return gaps.summaries(self._gap_summaries(latent, tail, draws), tail)

    def _draws(self, request: Request, n: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """As :meth:`_gap_draws`, of the caller's values."""
        if self.basis.columns is None:
            return self._gap_draws(request, n, rng)
        gaps = Gaps(self.basis.columns, request.original, self._check[1])
        latent = conditioned(self.basis, request, gaps)
        moments = self._gap_summaries(latent, 0.25, None)
        return gaps.draws(self._gap_draws(latent, n, rng), moments, n, rng)

    def impute(
        self,
        Y_new: object = None,
        *,
        covariates: object = None,
        ci_prob: float | None = None,
        rows: object = None,
        columns: object = None,
        draws: int | None = None,
    ) -> xr.Dataset:
        """Fill the gaps, with equal-tailed intervals.

        Parameters
        ----------
        Y_new : array, frame or DataArray, optional
            New rows. By default, the training data, each row filled out of fold.
        covariates : array or frame, optional
            Those of the new rows, if the fit has any.
        ci_prob : float, optional
            By default, ArviZ's ``stats.ci_prob``.
        rows, columns : labels, optional
            Return just these.
        draws : int, optional
            How many posterior draws to average over.

        Returns
        -------
        Dataset
            ``mean``, ``sd``, ``lower`` and ``upper``. Observed entries are kept, with ``sd`` 0. So
            are wild cells, but no fill depends on them. All four lie in each column's range. A
            binary column's mean is a probability, and a category's is its likeliest code.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> Y = np.outer(rng.normal(size=50), np.ones(20)) + 0.1 * rng.normal(size=(50, 20))
        >>> filled = pmg.fit_geode(Y, random_seed=0).impute([np.nan] + 19 * [2.0])
        >>> round(float(filled["mean"][0, 0]), 1)
        2.0
        """
        tail = tail_probability(ci_prob)
        filler, request = self._filler(Y_new, rows, columns, covariates)
        return filler.summaries(self._summaries(request, tail, draws), tail)

    def completed(
        self,
        Y_new: object = None,
        *,
        covariates: object = None,
        rows: object = None,
        columns: object = None,
    ) -> object:
        """A frame like the caller's, with each gap filled by the possible value nearest its mean.

        Parameters
        ----------
        Y_new, covariates, rows, columns
            As for :meth:`impute`.

        Returns
        -------
        frame
            Of the caller's library and column types, or of pandas if the data was an array.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> frame = pd.DataFrame(rng.normal(size=(100, 1)) + rng.normal(size=(100, 4)))
        >>> frame["high"] = pd.array(frame.sum(axis=1) > 0, "boolean")
        >>> frame.loc[0] = 3, 3, 3, 3, None
        >>> pmg.fit_geode(frame, random_seed=0).completed().loc[0, "high"]
        np.True_
        """
        filler, request = self._filler(Y_new, rows, columns, covariates)
        filler.reserve(1)
        fills = self._summaries(request, 0.25, None)[0]
        if self.basis.columns is not None:
            fills = self.basis.columns.maps.nearest(fills, request.original.scan.gaps.indices)
        return request.frame(filler.completed(fills), columns)

    def sample_imputations(
        self,
        n: int,
        Y_new: object = None,
        *,
        covariates: object = None,
        rows: object = None,
        columns: object = None,
        frames: bool = False,
        random_seed: RandomState = None,
    ) -> xr.DataArray | list[object]:
        """Completed tables for multiple imputation, each a joint posterior draw of the gaps.

        Each also draws the columns' means, loadings and scales, so that Rubin's rules hold.

        Parameters
        ----------
        n : int
        Y_new, covariates, rows, columns
            As for :meth:`impute`.
        frames : bool
            Return a list of frames like those of :meth:`completed`.
        random_seed : int or Generator, optional

        Returns
        -------
        DataArray or list of frames
            Imputations by rows by columns, all of them possible values.

        Examples
        --------
        >>> Y = np.random.default_rng(0).normal(size=(50, 20))
        >>> Y[3, 4] = np.nan
        >>> pmg.fit_geode(Y, random_seed=0).sample_imputations(5).shape
        (5, 50, 20)
        """
        filler, request = self._filler(Y_new, rows, columns, covariates)
        tables, rng = filler.reserve(whole_number(n, "n")), np.random.default_rng(random_seed)
        for table, fills in zip(tables, self._draws(request, n, rng)):
            table[:] = filler.completed(fills)
        return [request.frame(own, columns) for own in tables] if frames else filler.draws(tables)

    def sample(
        self,
        n: int = 1,
        *,
        covariates: object = None,
        columns: object = None,
        random_seed: RandomState = None,
    ) -> xr.DataArray:
        """New rows from the posterior predictive distribution.

        Parameters
        ----------
        n : int
        covariates : array or frame of n rows, optional
            If the fit has any. By default, each is at its training mean.
        columns : labels, optional
            Draw just these.
        random_seed : int or Generator, optional

        Returns
        -------
        DataArray
            Rows by columns.

        Examples
        --------
        >>> fit = pmg.fit_geode(np.random.default_rng(0).normal(size=(50, 20)), random_seed=0)
        >>> fit.sample(3, columns=[0, 7]).shape
        (3, 2)
        """
        chosen, table = self.table.locate(1, columns), self.table
        n_bytes = 16 * whole_number(n, "n") * (len(chosen) + self.basis.max_dim)
        require_memory(n_bytes, f"Drawing {n:,} rows", "Ask for fewer, or choose `columns=`.")
        rng = np.random.default_rng(random_seed)
        latent, sigma2 = self._draw_latent(rng, rng.integers(len(self._nodes[0].sigma2), size=n))
        at = slice(None) if columns is None else chosen
        values = rng.standard_normal((n, len(chosen)))
        values *= np.sqrt(sigma2)[:, None]
        values += latent @ self.basis.axes[at, : latent.shape[1]].T
        if np.isfinite(nu := self.basis.noise.nu):
            values /= np.sqrt(rng.gamma(nu / 2, 2 / nu, (n, 1)))
        values *= self.basis.noise.scale[at]
        values += self.basis.mean[at]
        if covariates is not None:
            values += (
                self.basis.covariates.of_new_rows(covariates, Side(n)) @ self.basis.effects[at].T
            )
        if (layer := self.basis.columns) is not None:
            basis, (_, noise, u) = self.basis, self.basis.estimates
            variance = noise * (1 + np.square(basis.axes[at]) @ (1 / u - 1)) / (1 - 2 / nu)
            moments = np.stack([basis.mean[at], basis.noise.scale[at] * np.sqrt(variance)])
            values = layer.maps.from_latent(values, chosen, moments)
        return labelled(xr.DataArray(values, dims=table.dims), {table.dims[1]: table.columns[at]})

    def _log_likelihood(self, draws: int | None) -> xr.DataArray:
        sizes, parts = self.idata["posterior"].sizes, self.basis.whole_rows
        if draws is None:
            d = max(node.u.shape[1] for node in self._pooled)
            hidden = np.concatenate([np.minimum(np.diff(part.gaps.indptr), d) for part in parts])
            cost = ((hidden**2 + 4.0) * d + 2000).sum() * min(len(self._nodes), 5)
            draws = int(max(5e10 / cost, 200))
        kept = self._thinned(draws)
        flat = (sizes["draw"] * np.arange(sizes["chain"])[:, None] + kept).ravel()
        require_memory(40 * len(flat) * self.table.shape[0], "The log likelihood", "Lower `draws`.")
        values: np.ndarray = np.empty((len(flat), self.table.shape[0]))
        nodes = [node.take(flat) for node in self._nodes]
        for part, logp in self._over_rows(parts, self._log_densities, nodes):
            values[:, part.rows] = logp
        if (layer := self.basis.columns) is not None and layer.offsets is not None:
            values += layer.offsets
        values = values.reshape(sizes["chain"], len(kept), -1)
        return self._label(xr.DataArray(values, {"draw": kept}, ("chain", "draw", "row")))

    def _describe_data(self) -> dict[str, str]:
        (n, width), layer = self.table.shape, self.basis.columns
        gaps = sum(part.gaps.nnz for part in self.basis.held_out) - len(self.basis.wild)
        text = f"{n:,} rows by {width:,} features"
        found = {
            "Data": text + (f", with {gaps:,} gaps ({gaps / (n * width):.1%})" if gaps else "")
        }
        return found if layer is None else found | {"Columns": layer.describe()}

    def _held_out(self) -> HeldOut | None:
        return self._check[0]

    def _predict_pooled(self, rows: Projection) -> tuple[np.ndarray, Sequence[np.ndarray]]:
        """Some rows' log densities and their gaps' mixtures, under the pooled variances."""
        return self._log_densities(rows, self._pooled)[0], self._gap_mixtures(rows, self._pooled)

    @cached_property
    def _check(self) -> tuple[HeldOut | None, Widths | None]:
        def check(predictor: Predictor) -> HeldOut | None:
            return (
                held_out_cells(self.basis, predictor, self._joined)
                if self.basis.cross_fit
                else None
            )

        return checked_with_widths(self.basis, self._predict_pooled, check)

    @cached_property
    def _signs_of_a_limit(self) -> list[str]:
        layer, gappy = self.basis.columns, any(part.gaps.nnz for part in self.basis.held_out)
        return (
            signs_of_a_limit(self.table)
            if gappy and (layer is None or layer.limits is None)
            else []
        )

    def _model_concerns(self) -> list[str]:
        found = wild_concerns(self.basis) + self._signs_of_a_limit
        if not self.basis.cross_fit and self.table.shape[0] <= 20 * self.table.shape[1]:
            found.append(
                "Without cross-fitting, intervals on new rows are too narrow for data this wide."
            )
        return found
