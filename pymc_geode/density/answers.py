"""What both density fits say of rows: which are odd and why, and what they are without noise."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import sparse

from pymc_geode.columns.gaps import Gaps
from pymc_geode.density.covariance import mapped_covariance
from pymc_geode.density.crossfit import KEPT_COLUMNS
from pymc_geode.density.entries import Fitted, z_scores
from pymc_geode.density.fit import DensityFit
from pymc_geode.density.pvalues import Rankings, as_if_complete, surprisal, with_more_gaps
from pymc_geode.density.requests import Request, conditioned
from pymc_geode.density.statistics import ALL_ROWS, Projection
from pymc_geode.results.labels import labelled
from pymc_geode.runtime import parallel_map, require_memory
from pymc_geode.tables.blocks import BLOCK_ENTRIES, in_memory, lazy_variable, rectangle, spans
from pymc_geode.tables.inputs import COPY_BYTES

MAX_COVARIANCE_COLUMNS = 10_000

# Computes a result at some rows and columns of a table, given by position in the training order.
type Reader = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Members(NamedTuple):
    """The rows that one of the model's Gaussians may hold."""

    node: int
    rows: Projection  # As that Gaussian sees them.
    chance: np.ndarray
    likeliest: np.ndarray  # Whether no other Gaussian is likelier.


def _gaps_at(rows: Projection, columns: np.ndarray, width: int) -> sparse.csc_array:
    """The rows' gaps, wild cells included, in some of the table's ``width`` columns."""
    parts = rows.gaps.data, rows.columns[rows.gaps.indices], rows.gaps.indptr
    return sparse.csr_array(parts, (len(rows.rows), width))[:, columns].tocsc()


def _read_part(read: Reader, rows: np.ndarray, columns: np.ndarray, *at: slice) -> np.ndarray:
    return read(rows[at[0]], columns[at[1]])


def _by_entry(request: Request, columns: object, read: Reader) -> xr.DataArray:
    """A result per entry, labelled as the caller's rows were. For large stored data, it is lazy."""
    given, rows = request.given, request.chosen
    shown = chosen = given.locate(1, columns)
    if given.values is not request.original.values:
        chosen = request.original.columns.get_indexer(given.columns)[shown]
    n_bytes, shape = 8 * len(rows) * len(chosen), (len(rows), len(chosen))
    if not in_memory(given.values) and n_bytes > COPY_BYTES:
        variable = lazy_variable(given.dims, shape, partial(_read_part, read, rows, chosen))
    else:
        require_memory(2 * n_bytes, "A result for every entry", "Choose `rows=` or `columns=`.")
        variable = xr.Variable(given.dims, read(rows, chosen))
    labels = dict(zip(given.dims, (given.rows[rows], given.columns[shown])))
    return labelled(xr.DataArray(variable), labels)


class DensityAnswers(DensityFit):
    """A density fit's outliers, denoised rows and covariance."""

    @property
    @abstractmethod
    def _subspaces(self) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        """Each Gaussian's mean (d,) and axes (d, k), in the coordinates of the basis."""

    @abstractmethod
    def _members(self, rows: Projection) -> Sequence[Members]:
        """The Gaussians that may hold some rows."""

    def _latent_rows(
        self, Y_new: object, rows: object, covariates: object, aside: bool = True
    ) -> Request:
        """As :meth:`_rows`, with each level or bound at its expected latent value."""
        request, layer = self._rows(Y_new, rows, covariates, aside), self.basis.columns
        if layer is not None and layer.places_new_rows:
            request = conditioned(self.basis, request, Gaps(layer, request.original), aside)
        return replace(request, parts=list(map(self._counted, request.parts)))

    def _counted(self, rows: Projection) -> Projection:
        """With only the varying columns among their entries, as the others have no noise."""
        varying = self.basis.varying
        return replace(
            rows, entries=varying.sum() - rows.gaps @ varying[rows.columns].astype(float)
        )

    def _on_full_basis(self, request: Request) -> list[Projection]:
        """The wanted rows on the axes that all the training rows gave, where they are comparable."""
        if all(part.fold == ALL_ROWS for part in request.parts):
            return request.parts
        rows = self.basis.project(request.table, request.covariates, aside=True)
        return [self._counted(rows.take(np.unique(request.chosen)))]

    def _over_members[T](
        self,
        parts: Sequence[Projection],
        work: Callable[[Members, Fitted], T],
        only_likeliest: bool = False,
    ) -> Iterator[tuple[np.ndarray, T]]:
        """Run ``work`` on chunks of each Gaussian's members, and give their rows in the table."""

        def each(chunk: Projection) -> list[tuple[np.ndarray, T]]:
            found = []
            for node, rows, chance, likeliest in self._members(chunk):
                at = np.flatnonzero(likeliest | (not only_likeliest))
                for part in rows.take(at).chunks() if len(at) else []:
                    own, at = np.split(at, [len(part.rows)])
                    members = Members(node, part, chance[own], likeliest[own])
                    found.append((part.rows, work(members, Fitted(part, self._pooled[node]))))
            return found

        chunks = [chunk for part in parts if len(part.rows) for chunk in self._chunks(part, 1)]
        for found in parallel_map(each, chunks, "Explaining rows"):
            yield from found

    def _surprisals(self, parts: Sequence[Projection], n_rows: int) -> np.ndarray:
        """Of every row of a table, or NaN for one that is empty or not in the parts."""
        width = int(self.basis.varying.sum())

        def work(members: Members, fitted: Fitted) -> np.ndarray:
            rows = members.rows
            distance = as_if_complete(fitted.distance, rows.entries, width, rows.nu)
            return members.chance * surprisal(distance, width, rows.nu, fitted.node)

        found = np.full(n_rows, np.nan)
        for part in parts:
            found[part.rows[(part.entries > 0) | (part.length > 0)]] = 0
        for rows, values in self._over_members(parts, work):
            found[rows] += values
        return found

    @cached_property
    def _rankings(self) -> Rankings:
        basis, request = self.basis, self._latent_rows(None, None, None, aside=False)
        n_rows, width = basis.table.shape
        entries = np.concatenate([part.entries for part in request.parts])

        def surprisals(share: float) -> np.ndarray:
            if share == 1:
                return self._surprisals(request.parts, n_rows)
            parts = with_more_gaps(basis, request.table, share)
            return self._surprisals(list(map(self._counted, parts)), n_rows)

        can_hide = basis.cross_fit and all(
            len(part.columns) == width for part in basis.held_out if part.fold != ALL_ROWS
        )
        return Rankings(surprisals, entries[entries > 0].mean(), can_hide and width <= KEPT_COLUMNS)

    def _log_p_values(self, request: Request) -> np.ndarray:
        """Of the wanted rows, which must keep their wild cells."""
        entries = np.zeros(request.table.shape[0])
        for part in request.parts:
            entries[part.rows] = part.entries
        found = self._surprisals(request.parts, len(entries))
        return self._rankings.log_p_values(found[request.chosen], entries[request.chosen])

    def _z_reader(self, request: Request) -> Reader:
        basis, table = self.basis, request.table
        held_out = np.full((2, table.shape[0]), np.nan)
        trained = [part for part in request.parts if part.fold != ALL_ROWS]
        for rows, found in self._over_members(
            trained, lambda _, fitted: (fitted.distance, fitted.misfit), only_likeliest=True
        ):
            held_out[:, rows] = found
        parts = self._on_full_basis(request)

        def read(wanted: np.ndarray, columns: np.ndarray) -> np.ndarray:
            rows, order = np.unique(wanted, return_inverse=True)
            values = rectangle(table.values, rows, columns)

            def work(members: Members, fitted: Fitted) -> None:
                own, (centre, rotation) = members.rows.rows, self._subspaces[members.node]
                at, n_gaps = np.searchsorted(rows, own), fitted.gap_spread.shape[1]
                hidden = _gaps_at(members.rows, columns, table.shape[1])
                for span in spans(
                    len(columns), BLOCK_ENTRIES // (len(own) * (n_gaps // 4 + 1)) + 1
                ):
                    j = columns[span]
                    block = values[at, span] - basis.mean[j]
                    block -= request.covariates[own] @ basis.effects[j].T
                    block /= basis.noise.scale[j]
                    block -= basis.axes[j] @ centre
                    axes, mask = basis.axes[j] @ rotation, hidden[:, span].toarray()
                    values[at, span] = z_scores(fitted, block, axes, mask, held_out[:, own])

            taken = [part.take(np.flatnonzero(np.isin(part.rows, rows))) for part in parts]
            list(self._over_members(taken, work, only_likeliest=True))
            if table is not request.original:  # A value below a detection limit is still a gap.
                values[request.original.scan.gaps[rows][:, columns].nonzero()] = np.nan
            return values if np.array_equal(rows, wanted) else values[order]

        return read

    def outliers(
        self,
        Y_new: object = None,
        *,
        covariates: object = None,
        rows: object = None,
        columns: object = None,
    ) -> xr.Dataset:
        """Which rows are odd, and which of their entries are to blame.

        Parameters
        ----------
        Y_new : array, frame or DataArray, optional
            New rows, with any gaps. By default, the training rows, out of fold.
        covariates : array or frame, optional
            Those of the new rows, if the fit has any.
        rows, columns : labels, optional
            Return just these. The whole of each row is still used.

        Returns
        -------
        Dataset
            ``p_value``, by row: the chance that an ordinary row would be as surprising. Below one
            over the number of training rows, it is extrapolated. ``z``, by entry: how many standard
            deviations it lies from its prediction from the rest of its row, or NaN at a gap.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> Y = rng.normal(size=(100, 1)) + 0.1 * rng.normal(size=(100, 5))
        >>> odd = pmg.fit_geode(Y, random_seed=0).outliers([1, 1, -1, np.nan, 1])
        >>> odd["p_value"].item() < 0.001, int(abs(odd["z"][0]).idxmax())
        (True, 2)
        """
        request = self._latent_rows(Y_new, rows, covariates)
        z = _by_entry(request, columns, self._z_reader(request))
        z = z.rename({dim: f"{dim}_" for dim in z.dims if dim in ("z", "p_value")})
        p_values = np.exp(
            self._log_p_values(self._latent_rows(Y_new, rows, covariates, aside=False))
        )
        return xr.Dataset({"p_value": (z.dims[0], p_values), "z": z})

    def denoise(
        self,
        Y_new: object = None,
        *,
        covariates: object = None,
        rows: object = None,
        columns: object = None,
    ) -> xr.DataArray:
        """The rows without their noise: what a repeat of each would be, on average.

        Parameters
        ----------
        Y_new : array, frame or DataArray, optional
            By default, the training rows.
        covariates, rows, columns
            As for :meth:`outliers`.

        Returns
        -------
        DataArray
            Rows by columns, in the data's units, with gaps and wild cells filled.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> signal = rng.normal(size=(100, 2)) @ rng.normal(size=(2, 100))
        >>> fit = pmg.fit_geode(signal + rng.normal(size=(100, 100)), random_seed=0)
        >>> round(float((fit.denoise() - signal).std()), 1)
        0.2
        """
        request, basis = self._latent_rows(Y_new, rows, covariates), self.basis

        def work(members: Members, fitted: Fitted) -> np.ndarray:
            centre, rotation = self._subspaces[members.node]
            noise = np.full(len(members.chance), fitted.node.sigma2[0])
            point = centre + fitted.latent @ rotation.T
            return members.chance[:, None] * np.column_stack([point, noise])

        found = np.zeros((request.table.shape[0], basis.max_dim + 1))
        for own, values in self._over_members(self._on_full_basis(request), work):
            found[own] += values

        def read(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
            values, points = np.empty((len(rows), len(columns))), found[rows, :-1]
            for span in spans(len(columns), BLOCK_ENTRIES // max(len(rows), 1) + 1):
                j = columns[span]
                mean = basis.mean[j] + points @ (basis.axes[j].T * basis.noise.scale[j])
                mean += request.covariates[rows] @ basis.effects[j].T
                if basis.columns is not None:
                    sd = np.sqrt(found[rows, -1:]) * basis.noise.scale[j]
                    mean = basis.columns.maps.summary(np.stack([mean, sd, mean, mean]), j, False)[0]
                values[:, span] = mean
            return values

        return _by_entry(request, columns, read).rename("denoised")

    def covariance(self, columns: object = None) -> xr.DataArray:
        """The covariance of some columns in new rows, at fixed values of any covariates.

        Parameters
        ----------
        columns : labels, optional
            At most 10,000. By default, all.

        Returns
        -------
        DataArray
            Columns by columns, in the data's units. The second dimension's name ends in ``_bis``.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> Y = rng.normal(size=(2000, 1)) + rng.normal(size=(2000, 5))
        >>> pmg.fit_geode(Y, random_seed=0).covariance([0, 3]).values.round()
        array([[2., 1.],
               [1., 2.]])
        """
        basis, chosen = self.basis, self.table.locate(1, columns)
        if len(chosen) > MAX_COVARIANCE_COLUMNS:
            raise ValueError(
                f"A covariance of {len(chosen):,} columns is past the limit of "
                f"{MAX_COVARIANCE_COLUMNS:,}. Choose `columns`."
            )
        require_memory(40 * len(chosen) ** 2, "The covariance", "Choose fewer `columns`.")
        weights = np.array([node.weight[0] for node in self._pooled])
        centres, tails = np.stack([centre for centre, _ in self._subspaces]), 1 - 2 / basis.noise.nu
        apart = centres - weights @ centres
        inner, noise = apart.T * weights @ apart, 0.0
        for weight, node, (_, rotation) in zip(weights, self._pooled, self._subspaces):
            inner += weight / tails * (rotation * node.sigma2[0] * (1 / node.u[0] - 1)) @ rotation.T
            noise += weight / tails * node.sigma2[0]
        scale = basis.noise.scale[chosen] * basis.varying[chosen]
        axes = basis.axes[chosen] * scale[:, None]
        found = axes @ inner @ axes.T
        found += noise * np.outer(scale, scale) * (chosen[:, None] == chosen)
        if basis.columns is not None and basis.columns.moves_values:
            mean = basis.mean[chosen] + axes @ (weights @ centres)
            found = mapped_covariance(basis.columns.maps, chosen, mean, found)
        dims = self.table.dims[1], f"{self.table.dims[1]}_bis"
        return labelled(
            xr.DataArray(found, dims=dims), dict.fromkeys(dims, self.table.columns[chosen])
        )
