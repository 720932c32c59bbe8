"""What GEODE and its mixture both offer: scores, imputations and new rows."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import logsumexp

from pymc_geode.density.basis import Basis
from pymc_geode.density.predict import Variances
from pymc_geode.density.statistics import Projection, project, ragged_positions
from pymc_geode.results.fit import Fit, evenly
from pymc_geode.results.imputation import Filler, mixture_summary
from pymc_geode.results.labels import labelled, tail_probability
from pymc_geode.runtime import parallel_map, require_memory
from pymc_geode.tables.inputs import Table, as_new_rows, whole_number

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

    def _chunks(self, rows: Projection, draws: int) -> list[Projection]:
        return rows.chunks(draws)

    def _rows(self, Y_new: Any, rows: Any) -> tuple[Table, Table, np.ndarray, list[Projection]]:
        """The data as given and in training order, the rows asked for, and their projections."""
        if Y_new is None:
            given = table = self.table
            parts = self.basis.held_out
        else:
            given, table = as_new_rows(Y_new, self.table)
            parts = [project(table, self.basis.mean, self.basis.axes)]
        chosen = given.locate(0, rows)
        if rows is not None:
            parts = [part.take(np.flatnonzero(np.isin(part.rows, chosen))) for part in parts]
        return given, table, chosen, parts

    def _over_rows(
        self,
        parts: Sequence[Projection],
        work: Callable[[Projection, Nodes], Any],
        nodes: Nodes | None,
        only_gaps: bool = False,
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Run ``work`` on chunks of rows, each with the draws that suit it."""
        tasks = []
        for part in parts:
            gappy = np.diff(part.gaps.indptr) > 0
            for kind in (True,) if only_gaps else (False, True):
                if (gappy == kind).any():
                    used = nodes or self._default_draws[kind]
                    rows = (
                        part if (gappy == kind).all() else part.take(np.flatnonzero(gappy == kind))
                    )
                    tasks += [(chunk, used) for chunk in self._chunks(rows, len(used[0].sigma2))]
        return parallel_map(lambda task: (task[0].rows, work(*task)), tasks, "Predicting")

    def _per_row(
        self,
        work: Callable[[Projection, Nodes], Any],
        Y_new: Any,
        rows: Any,
        draws: int | None,
        *dims: str,
    ) -> xr.DataArray:
        given, _, chosen, parts = self._rows(Y_new, rows)
        nodes = None if draws is None else self._chosen(draws)
        positions, values = map(np.concatenate, zip(*self._over_rows(parts, work, nodes)))
        order = np.argsort(positions)
        values = values[order[np.searchsorted(positions, chosen, sorter=order)]]
        result = xr.DataArray(values, dims=(given.dims[0], *dims))
        return labelled(result, {given.dims[0]: given.rows[chosen]})

    def logpdf(
        self, Y_new: Any = None, *, rows: Any = None, draws: int | None = None
    ) -> xr.DataArray:
        """The posterior predictive log density of each row, with its gaps integrated out.

        Parameters
        ----------
        Y_new : array, DataFrame or DataArray, optional
            New rows. By default, the training rows, scored out of fold.
        rows : labels, optional
            Score just these rows.
        draws : int, optional
            How many posterior draws to average over.
        """

        def work(part: Projection, nodes: Nodes) -> np.ndarray:
            logp = self._log_densities(part, nodes)
            return (logsumexp(logp, axis=0) - np.log(len(logp))) * (part.entries > 0) + 0.0

        return self._per_row(work, Y_new, rows, draws).rename("logpdf")

    def _filler(self, Y_new: Any, rows: Any, columns: Any) -> tuple[Filler, list[Projection]]:
        given, table, chosen, parts = self._rows(Y_new, rows)
        if Y_new is None:
            # Large data is shared with the caller, who may have changed it since.
            given = table = table if table.is_small else replace(table)
            if not np.array_equal(table.scan.hashes, self.basis.hashes):
                raise ValueError("The training data has changed since it was fitted. Fit it again.")
        return Filler(table, given, chosen, columns), parts

    def impute(
        self,
        Y_new: Any = None,
        *,
        ci_prob: float | None = None,
        rows: Any = None,
        columns: Any = None,
        draws: int | None = None,
    ) -> xr.Dataset:
        """Fill the gaps, with equal-tailed intervals.

        Parameters
        ----------
        Y_new : array, DataFrame or DataArray, optional
            New rows. By default, the training data, each row filled out of fold.
        ci_prob : float, optional
            By default, ArviZ's ``stats.ci_prob``.
        rows, columns : labels, optional
            Return just these.
        draws : int, optional
            How many posterior draws to average over.

        Returns
        -------
        Dataset
            ``mean``, ``sd``, ``lower`` and ``upper``. Observed entries are kept, with ``sd`` 0.
        """
        tail = tail_probability(ci_prob)
        filler, parts = self._filler(Y_new, rows, columns)
        fills = np.zeros((4, filler.gaps.nnz))

        def work(part: Projection, nodes: Nodes) -> np.ndarray:
            weight, mean, variance = self._gap_mixtures(part, nodes)
            return mixture_summary(weight, mean, variance, tail)

        nodes = None if draws is None else self._chosen(draws)
        for positions, summary in self._over_rows(parts, work, nodes, only_gaps=True):
            fills[:, ragged_positions(filler.gaps.indptr, positions)] = summary
        return filler.summaries(fills, tail)

    def sample_imputations(
        self,
        n: int,
        Y_new: Any = None,
        *,
        rows: Any = None,
        columns: Any = None,
        random_seed: Any = None,
    ) -> xr.DataArray:
        """n completed tables for multiple imputation, each a joint posterior draw of the gaps.

        The other arguments are those of :meth:`impute`.
        """
        filler, parts = self._filler(Y_new, rows, columns)
        tables, rng = filler.reserve(whole_number(n, "n")), np.random.default_rng(random_seed)
        draws = rng.integers(len(self._nodes[0].sigma2), size=(n, 1))
        fills = np.zeros(filler.gaps.nnz)
        for i, draw in enumerate(draws):
            seed = int(rng.integers(2**62))

            def work(part: Projection, nodes: Nodes, seed: int = seed) -> np.ndarray:
                return self._draw_gaps(np.random.default_rng([seed, part.rows[0]]), part, nodes)

            nodes = [node.take(draw) for node in self._nodes]
            for positions, values in self._over_rows(parts, work, nodes, only_gaps=True):
                fills[ragged_positions(filler.gaps.indptr, positions)] = values
            tables[i] = filler.completed(fills)
        return filler.draws(tables)

    def sample(self, n: int = 1, *, columns: Any = None, random_seed: Any = None) -> xr.DataArray:
        """n new rows from the posterior predictive distribution, or just some of their columns."""
        chosen, table = self.table.locate(1, columns), self.table
        n_bytes = 16 * whole_number(n, "n") * (len(chosen) + self.basis.max_dim)
        require_memory(n_bytes, f"Drawing {n:,} rows", "Ask for fewer, or choose `columns=`.")
        rng = np.random.default_rng(random_seed)
        latent, sigma2 = self._draw_latent(rng, rng.integers(len(self._nodes[0].sigma2), size=n))
        at = slice(None) if columns is None else chosen
        values = rng.standard_normal((n, len(chosen)))
        values *= np.sqrt(sigma2)[:, None]
        values += latent @ self.basis.axes[at, : latent.shape[1]].T
        values += self.basis.mean[at]
        return labelled(xr.DataArray(values, dims=table.dims), {table.dims[1]: table.columns[at]})

    def _log_likelihood(self, draws: int | None) -> xr.DataArray:
        sizes, parts = self.idata["posterior"].sizes, self.basis.held_out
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
        for positions, logp in self._over_rows(parts, self._log_densities, nodes):
            values[:, positions] = logp
        values = values.reshape(sizes["chain"], len(kept), -1)
        return self._label(xr.DataArray(values, {"draw": kept}, ("chain", "draw", "row")))

    def _describe_data(self) -> str:
        (n, width), parts = self.table.shape, self.basis.held_out
        gaps = sum(part.gaps.nnz for part in parts)
        text = f"{n:,} rows by {width:,} features"
        return text + (f", with {gaps:,} gaps ({gaps / (n * width):.1%})" if gaps else "")

    def _model_concerns(self) -> list[str]:
        if self.basis.cross_fit or self.table.shape[0] > 20 * self.table.shape[1]:
            return []
        return ["Without cross-fitting, intervals on new rows are too narrow for data this wide."]
