"""``fit_gp``: the design, the model and its posterior in one call."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.util import get_random_generator

from pymc_geode.gp.design import Design, choose_design, input_labels
from pymc_geode.gp.locations import as_numbers
from pymc_geode.gp.model import add_gp, kernel_name
from pymc_geode.gp.posterior import Draw, Draws
from pymc_geode.gp.predict import summarise
from pymc_geode.gp.sampler import find_modes, sample_from_modes
from pymc_geode.modelling.sampling import check_sampling
from pymc_geode.results.fit import Fit, evenly
from pymc_geode.results.imputation import Filler
from pymc_geode.results.labels import coordinates, labelled, summary_dataset, tail_probability
from pymc_geode.runtime import progress_bars, require_memory
from pymc_geode.tables.blocks import spans
from pymc_geode.tables.inputs import as_table, label_codes, listed, whole_number

PREDICTION_ENTRIES = 2e7  # Draws times table entries, for the default number of draws.
BOUNDARY_NEIGHBOURS = 3
GAP_WIDENING = 0.4  # Under a half, as part of a gap's variance lies along the loadings.


class GPFit(Fit):
    """The result of :func:`fit_gp`.

    Attributes
    ----------
    idata : xarray.DataTree
    """

    kind, title, dims = "gp", "Piecewise multi-output GP fit", ("input", "output")

    def __init__(self, design: Design) -> None:
        self.design, self.table = design, design.table

    def _state(self) -> Design:
        return self.design

    def _build_model(self) -> pm.Model:
        with self._empty_model() as model:
            add_gp(self.design, self.dims)
        return model

    @cached_property
    def _draws(self) -> Draws:
        return Draws(
            self.design, {str(name): self._flat(name) for name in self.idata["posterior"].data_vars}
        )

    def _affordable(self, rows: int, least: int, most: int) -> int:
        return int(np.clip(PREDICTION_ENTRIES / (rows * (self.table.shape[1] + 8)), least, most))

    def _by_input(self, values: np.ndarray, *dims: str) -> xr.DataArray:
        result = xr.DataArray(values, dims=(self.table.dims[0], *dims))
        return labelled(result, coordinates(self.table))

    @property
    def loadings(self) -> xr.DataArray:
        """Outputs by shared processes: orthonormal columns, in standardised units."""
        result = xr.DataArray(self.design.loadings, dims=(self.table.dims[1], "loading"))
        return labelled(result, coordinates(self.table))

    def predict(
        self,
        x_new: Any = None,
        *,
        ci_prob: float | None = None,
        noise: bool = True,
        regressors: Any = None,
        columns: Any = None,
        draws: int | None = None,
    ) -> xr.Dataset:
        """Predict every output between or beyond the inputs.

        Beyond them, a learned partition allows for a new piece.

        Parameters
        ----------
        x_new : array, optional
            Of the same kind as the fitted inputs, which are the default.
        ci_prob : float, optional
            By default, ArviZ's ``stats.ci_prob``.
        noise : bool
            Whether to describe new observations, or the noiseless functions.
        regressors : array or DataFrame, optional
            Their values at ``x_new``, if the fit has any.
        columns : labels, optional
            Return just these outputs.
        draws : int, optional
            How many posterior draws to average over.

        Returns
        -------
        Dataset
            ``mean``, ``sd``, ``lower`` and ``upper``, as inputs by outputs.
        """
        design, tail, chosen = self.design, tail_probability(ci_prob), self.table.locate(1, columns)
        x, rows, terms = design.x, self.table.rows, design.regressors
        if x_new is not None:
            x = design.axis.inputs(x_new)
            rows, terms = input_labels(x_new, x), design.axis.regressors(x, regressors)
        elif regressors is not None:
            terms = design.axis.regressors(x, regressors)
        inputs = len(design.x) + 2 * len(x)
        n_bytes = 300 * inputs * self.table.shape[1]
        require_memory(n_bytes, f"Predicting at {len(x):,} inputs", "Predict in batches.")
        positions = evenly(len(self._draws), draws or self._affordable(inputs, 20, 200))
        # The dense solver holds a matrix over each piece's fitted and new inputs together.
        batches = spans(len(x), max(len(design.x) // 2, 200) if design.is_dense else len(x))
        parts = [
            summarise(self._draws, positions, x[batch], terms[batch], chosen, noise, tail)
            for batch in batches
        ]
        summary = np.concatenate(parts, axis=1) * design.scale[chosen]
        summary[[0, 2, 3]] += design.offset[chosen]
        labels = replace(self.table, rows=rows, columns=self.table.columns[chosen])
        return summary_dataset(labels, tail, summary.__getitem__)

    def _gap_draws(self) -> np.ndarray:
        """Spread out to allow for the error in the loadings, which the model takes as known."""
        draws = self._draws.values.get("y_unobserved", np.empty((len(self._draws), 0)))
        return draws.mean(axis=0) + self.design.optimism**GAP_WIDENING * (
            draws - draws.mean(axis=0)
        )

    def impute(
        self, *, ci_prob: float | None = None, rows: Any = None, columns: Any = None
    ) -> xr.Dataset:
        """The training data with its gaps filled: ``mean``, ``sd``, ``lower`` and ``upper``.

        ``rows`` and ``columns`` choose labels. Observed entries are kept, with ``sd`` 0.
        """
        tail, draws = tail_probability(ci_prob), self._gap_draws()
        fills = np.vstack(
            [draws.mean(axis=0), draws.std(axis=0), np.quantile(draws, [tail, 1 - tail], axis=0)]
        )
        return Filler(self.table, self.table, self.table.locate(0, rows), columns).summaries(
            fills, tail
        )

    def sample_imputations(
        self, n: int, *, rows: Any = None, columns: Any = None, random_seed: Any = None
    ) -> xr.DataArray:
        """n completed tables for multiple imputation, each a joint posterior draw of the gaps."""
        filler = Filler(self.table, self.table, self.table.locate(0, rows), columns)
        tables = filler.reserve(whole_number(n, "n"))
        for table, fills in zip(
            tables, np.random.default_rng(random_seed).choice(self._gap_draws(), n)
        ):
            table[:] = filler.completed(fills)
        return filler.draws(tables)

    def sample_latent(
        self, draws: int = 100, *, columns: Any = None, random_seed: Any = None
    ) -> xr.Dataset:
        """Joint posterior draws of the levels and the noiseless functions, at the fitted inputs.

        Returns
        -------
        Dataset
            ``functions``, and ``levels``, the part of them that is constant within each piece. Both
            are draws by inputs by outputs, in the data's units. ``piece`` numbers each input's piece.
        """
        design, chosen = self.design, self.table.locate(1, columns)
        n_bytes = 32 * whole_number(draws, "draws") * len(design.x) * len(chosen)
        require_memory(
            n_bytes, f"Drawing {draws:,} sets of functions", "Lower `draws`, or choose `columns=`."
        )
        rng = np.random.default_rng(random_seed)
        positions, seed = rng.integers(len(self._draws), size=draws), int(rng.integers(2**62))

        def work(draw: Draw) -> tuple[np.ndarray, ...]:
            own = np.random.default_rng([seed, draw.turn])
            functions, levels = draw.solver.draw_functions(own, draw.residual)
            parts = functions + design.regressors @ draw.coefficients, levels @ design.loadings.T
            return *(
                (design.offset + design.scale * part)[:, chosen] for part in parts
            ), draw.solver.piece

        functions, levels, piece = map(
            np.stack, zip(*self._draws.map(work, positions, "Drawing functions"))
        )
        dims = ("draw", *self.table.dims)
        result = xr.Dataset(
            {"functions": (dims, functions), "levels": (dims, levels), "piece": (dims[:2], piece)}
        )
        return labelled(
            result, coordinates(replace(self.table, columns=self.table.columns[chosen]))
        )

    def change_probability(self) -> xr.DataArray:
        """For each input, the probability that a new piece starts there.

        With several input dimensions: that one of its three nearest inputs is in another cell.
        """
        sites, z = self.design.sites, np.atleast_2d(self._draws.labels(slice(None)))
        z = z[:, sites.first_input]
        others: Any = sites.neighbours[:, :BOUNDARY_NEIGHBOURS].T
        others = [np.maximum(np.arange(len(sites.at)) - 1, 0)] if sites.on_a_line else others
        changed = np.any([z != z[:, other] for other in others], axis=0).mean(axis=0)
        return self._by_input(changed[sites.of_input]).rename("change_probability")

    def regime_probability(self) -> xr.DataArray:
        """Inputs by regimes: the probability that each input's piece is in each regime."""
        count, z = self.design.regimes, np.atleast_2d(self._draws.labels(slice(None)))
        chances = np.column_stack([(z % count == regime).mean(axis=0) for regime in range(count)])
        return self._by_input(chances, "regime").rename("regime_probability")

    def _log_likelihood(self, draws: int | None) -> xr.DataArray:
        """Each entry's density given all the others, since the entries are not independent."""
        sizes, design = self.idata["posterior"].sizes, self.design
        kept = self._thinned(draws or self._affordable(4 * len(design.x), 100, 1000))
        flat = (sizes["draw"] * np.arange(sizes["chain"])[:, None] + kept).ravel()
        require_memory(40 * len(flat) * design.values.size, "The log likelihood", "Lower `draws`.")

        def work(draw: Draw) -> np.ndarray:
            found, _ = draw.solver.smooth(draw.residual, variance=True)
            logp = (
                np.log(found.variance / (2 * np.pi * design.scale**2))
                - found.solved**2 / found.variance
            )
            return np.where(np.isnan(design.values), 0, logp / 2)

        values = np.stack(list(self._draws.map(work, flat, "Leaving entries out")))
        values = values.reshape(sizes["chain"], len(kept), *self.table.shape)
        return self._label(xr.DataArray(values, {"draw": kept}, ("chain", "draw", *self.dims)))

    def _watched(self) -> dict[str, np.ndarray]:
        theta = self.idata["posterior"]["theta"]
        watched = dict(
            zip(theta["hyperparameter"].values.tolist(), theta.values.transpose(2, 0, 1))
        )
        return watched | {"the log density": self.idata["sample_stats"]["lp"].values}

    def _model_concerns(self) -> list[str]:
        share = float(self.idata["sample_stats"]["diverging"].mean())
        return [f"{share:.0%} of NUTS's steps diverged. Raise `tune`."] if share > 0.02 else []

    def _findings(self) -> dict[str, str]:
        design, (n, width) = self.design, self.table.shape
        z = np.sort(np.atleast_2d(self._draws.labels(evenly(len(self._draws), 400))), axis=1)
        low, middle, high = np.quantile(
            1 + (np.diff(z) > 0).sum(axis=1), [0.025, 0.5, 0.975], method="nearest"
        )
        gaps, chance = np.isnan(design.values).sum(), self.change_probability().values
        found = {
            "Data": f"{n:,} inputs by {width:,} outputs"
            + (f", with {gaps:,} gaps" if gaps else ""),
            "Pieces": f"{middle} (95% within {low} to {high})"
            if design.labels is None
            else f"{middle}, as given",
        }
        if design.sites.on_a_line and design.labels is None:
            likely = design.sites.first_input[chance[design.sites.first_input] > 0.5]
            where = listed(self.table.rows[likely].to_flat_index().astype(str))
            found["Changes"] = (
                f"more likely than not at {where}"
                if len(likely)
                else "none is more likely than not"
            )
        if design.regimes > 1:
            shares = ", ".join(
                f"{share:.0%}" for share in self.regime_probability().values.mean(axis=0)
            )
            found["Regimes"] = f"{design.regimes}, holding {shares} of the inputs"
        noise = ", ".join(f"{sigma:.2g}" for sigma in self._flat("sigma").mean(axis=0))
        return found | {
            "Shared": f"{design.loadings.shape[1]} process(es) common to the outputs",
            "Noise": f"{noise} of each output's standard deviation",
        }


def fit_gp(
    x: Any,
    Y: Any,
    partition: Any = None,
    *,
    loadings: int | str | None = None,
    regimes: int | None = None,
    period: Any = None,
    regressors: Any = None,
    local_kernel: Any = "matern32",
    shared_kernel: Any = "matern32",
    level_kernel: Any = None,
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> GPFit:
    """Fit many series that share change points and structure.

    Parameters
    ----------
    x : array of shape (N,) or (N, P)
        Numbers or dates, in any order, repeats allowed.
    Y : array, DataFrame or DataArray of shape (N, D) or (N,)
        Inputs by outputs, with NaN for gaps. Each output may have its own offset and units.
    partition : array of shape (N,), optional
        A label for each input's piece. By default the partition is learned.
    loadings : int or "equal", optional
        How many processes the outputs share. By default the data decides; ``"equal"`` is one that
        all follow alike.
    regimes : int, optional
        How many kinds of piece there are, each with its own amplitudes and length scales. By
        default two if some stretch is clearly rougher than the rest, and otherwise one.
    period : number, Timedelta or a list of them, optional
        Of a season, in the units of ``x``. With dates, a number counts steps between inputs.
    regressors : array or DataFrame of shape (N, Q), optional
        Covariates, with coefficients for each output.
    local_kernel, shared_kernel, level_kernel : str or pm.gp.cov class
        Matern12, Matern32, Matern52, Exponential or ExpQuad. Levels are independent by default.
    draws, tune, chains, cores, random_seed, progressbar
        As for ``pm.sample``.

    Returns
    -------
    GPFit
    """
    check_sampling(draws, tune, chains, cores)
    whole_number(1 if regimes is None else regimes, "regimes")
    level = None if level_kernel is None else kernel_name(level_kernel, "level_kernel")
    kernels = (
        kernel_name(local_kernel, "local_kernel"),
        kernel_name(shared_kernel, "shared_kernel"),
        level,
    )
    (n, width), labels = as_table(Y, GPFit.dims, vector=0).shape, None
    require_memory(400.0 * n * width, f"A GP over {n:,} inputs by {width:,} outputs", "Thin them.")
    if partition is not None:
        if regimes not in (None, 1):
            raise ValueError(
                "Regimes are learned with the partition. For fixed ones, use pmg.MultiOutputGP."
            )
        labels = label_codes(partition, pd.RangeIndex(len(as_numbers(x))), "partition")
    with progress_bars(progressbar):
        design = choose_design(x, Y, labels, kernels, loadings, period, regressors)
        per_draw = 8 * (design.table.scan.gaps.nnz + design.regressors.shape[1] * width) + 4 * n * (
            labels is None
        )
        require_memory(3.0 * per_draw * draws * chains, "The trace", "Ask for fewer draws.")
        rng = get_random_generator(random_seed)
        modes = find_modes(design, lambda design: GPFit(design).model, regimes, chains, rng)
        fit = GPFit(modes[0].design)
        fit.model = modes[0].model
        return fit._finish(sample_from_modes(modes, draws, tune, cores, rng, progressbar))
