"""The answers of any model that holds a ``MultiOutputGP``, from that model's own posterior."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, reduce

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.tensor import TensorVariable

from pymc_geode.gp.answers import Events, GPFit, Latent, LeftOut
from pymc_geode.gp.events import gather
from pymc_geode.gp.inputs import DIMS, Inputs, Panel
from pymc_geode.gp.posterior import Draw, ModelGP, path_drawer
from pymc_geode.gp.predict import Rows, predict_rows
from pymc_geode.modelling.evaluation import Values
from pymc_geode.modelling.graphs import observed_table, value_of
from pymc_geode.results.fit import evenly
from pymc_geode.results.imputation import mixture_summary
from pymc_geode.runtime import parallel_map
from pymc_geode.tables.blocks import spans
from pymc_geode.tables.inputs import as_table

BOUNDARY_NEIGHBOURS = 3
LABEL_DRAWS = 1000
GAP_DRAWS = 400  # Of gaps that the model integrates out.


class ModelFit(GPFit):
    """A GP's answers, from the posterior of a model that was written by hand."""

    kind = "gp"
    _own_factor = 1.0  # As `predict_rows` takes it.

    def __init__(self, model: pm.Model, rv: TensorVariable, idata: xr.DataTree) -> None:
        self.model, self.idata, self._gp = model, idata, ModelGP(model, rv)
        gp, written, data = self._gp, rv.owner.op.source, value_of(model, rv)
        if absent := [name for name in gp.needs if name not in idata["posterior"]]:
            raise ValueError(f"The posterior has no draws of {absent}. Is it this model's?")
        table = observed_table(data, vector=0) or as_table(data.eval(mode="FAST_COMPILE"), DIMS)
        inputs = gp.axis.inputs(written.inputs, written.regressors, table.row_side)
        dims = model.named_vars_to_dims.get(rv.name) or (None, None)
        rows, columns = (model.coords.get(dim) for dim in dims)
        table = replace(
            table,
            values=np.array(table.values, float),
            rows=table.rows if table.indexed else inputs.labels if rows is None else pd.Index(rows),
            columns=table.columns if table.labelled or columns is None else pd.Index(columns),
            dims=tuple(  # type: ignore[arg-type]
                given or own for given, own in zip(dims, table.dims if table.labelled else DIMS)
            ),
            labelled=table.labelled or columns is not None,
        )
        self.panel = Panel(table, gp.axis, inputs, None)

    def _build_model(self) -> pm.Model:
        return self._gp.model

    def _state(self) -> object:
        raise TypeError(
            "A model written by hand is code, which a saved fit never holds. Save its draws with "
            "idata.to_netcdf, and call pmg.as_fit again."
        )

    def _updated(self, panel: Panel, rng: np.random.Generator) -> GPFit:
        raise TypeError("To update a model written by hand, sample it again with the new rows.")

    @cached_property
    def _posterior(self) -> dict[str, np.ndarray]:
        names = [rv.name for rv in self.model.free_RVs if rv.name in self.idata["posterior"]]
        return {name: self._flat(name) for name in names}

    @property
    def _count(self) -> int:
        return self.idata["posterior"].sizes["chain"] * self.idata["posterior"].sizes["draw"]

    def _values(self, position: int) -> Values:
        return {name: values[position] for name, values in self._posterior.items()}

    def _map[T](
        self,
        work: Callable[[Values, np.random.Generator], T],
        positions: np.ndarray,
        label: str,
        rng: np.random.Generator | None = None,
    ) -> Iterator[T]:
        """``work`` of some draws, each with a generator of its own."""
        seed = 0 if rng is None else int(rng.integers(2**62))
        self._gp.needs  # noqa: B018  (compiled once, before the threads start)

        def run(turn: int) -> T:
            return work(self._values(positions[turn]), np.random.default_rng([seed, turn]))

        return parallel_map(run, range(len(positions)), label)

    def _terms(self, new: Inputs) -> np.ndarray:
        """(n, Q) the distribution's regressors."""
        return new.regressors

    def _rows[T](
        self,
        new: Inputs,
        noise: bool,
        draws: int | None,
        work: Callable[[slice, Rows, np.ndarray, np.ndarray], T],
    ) -> Iterator[Iterator[T]]:
        """For each batch of inputs and each draw, ``work`` of the rows, their mean and their units."""
        gp, terms = self._gp, self._terms(new)
        count = draws or self._affordable(len(gp.x) + 2 * len(new), 20, 200)
        # The dense solver holds a matrix over each piece's fitted and new inputs together.
        whole = not gp.is_dense or np.array_equal(new.x, gp.x)
        for batch in spans(len(new), len(new) if whole else max(len(gp.x) // 2, 200)):
            place = gp.place(new.x[batch])
            extension = gp.extension(place.x, terms[batch], place.between)

            def one(values: Values, rng: np.random.Generator) -> T:
                draw = gp.draw(values, rng)
                whole = extension(values, draw, place.labels(draw.solver.labels))  # noqa: B023
                rows = predict_rows(place, draw, whole, noise, self._own_factor)  # noqa: B023
                return work(batch, rows, whole.mean, draw.scale)  # noqa: B023

            yield self._map(one, evenly(self._count, count), "Predicting")

    def _predict(
        self, new: Inputs, columns: np.ndarray, noise: bool, tail: float, draws: int | None
    ) -> np.ndarray:
        centre = np.nan_to_num(self.table.scan.mean)  # Keeps the moments' digits.

        def moments(batch: slice, rows: Rows, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
            first = (mean - centre + scale * rows.mean)[..., columns]
            second = (scale**2 * rows.variance)[..., columns] + first**2
            return rows.weight * np.stack([np.ones(first.shape), first, second])

        parts = []
        for found in self._rows(new, noise, draws, moments):
            # Draws are pooled within each of the two pieces, and the intervals are that mixture's.
            weight, first, second = reduce(np.add, found).reshape(3, 2, -1)
            mean, second = (moment / np.maximum(weight, 1e-300) for moment in (first, second))
            variance = np.maximum(second - mean**2, 1e-300)
            summary = mixture_summary(weight / weight.sum(axis=0), mean, variance, tail)
            parts.append(summary.reshape(4, -1, len(columns)))
        return (
            np.concatenate(parts, axis=1)
            + np.multiply.outer([1, 0, 1, 1], centre[columns])[:, None]
        )

    def _logpdf(self, new: Inputs, values: np.ndarray, draws: int | None) -> np.ndarray:
        def logp(batch: slice, rows: Rows, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
            given = values[batch]
            return rows.logpdf((given - mean) / scale) - ~np.isnan(given) @ np.log(scale)

        found = np.hstack([list(batch) for batch in self._rows(new, True, draws, logp)])
        return np.logaddexp.reduce(found, axis=0) - np.log(len(found))

    def _paths(
        self, n: int, new: Inputs, columns: np.ndarray, noise: bool, rng: np.random.Generator
    ) -> np.ndarray:
        gp = self._gp
        path = path_drawer(gp, gp.place(new.x), gp.extension(new.x, self._terms(new)), noise)
        positions = rng.integers(self._count, size=n)
        return np.stack([p[:, columns] for p in self._map(path, positions, "Drawing paths", rng)])

    def _gap_draws(self, positions: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        gaps = np.isnan(self.panel.values)

        def fills(values: Values, rng: np.random.Generator) -> np.ndarray:
            draw = self._gp.draw(values, rng)
            return (draw.mean + draw.scale * draw.residual)[gaps]

        if (sampled := self._posterior.get(f"{self._gp.rv.name}_unobserved")) is not None:
            return sampled[positions]
        return np.stack(list(self._map(fills, positions, "Filling gaps", rng)))

    def _fills(self, tail: float) -> np.ndarray:
        sampled = f"{self._gp.rv.name}_unobserved" in self._posterior
        count = self._count if sampled else GAP_DRAWS
        draws = self._gap_draws(np.arange(count) * self._count // count, None)
        bounds = np.quantile(draws, [tail, 1 - tail], axis=0)
        return np.vstack([draws.mean(axis=0), draws.std(axis=0), bounds])

    def _draw_fills(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self._gap_draws(rng.integers(self._count, size=n), rng)

    def _latent(self, draws: int, columns: np.ndarray, rng: np.random.Generator) -> Latent:
        def work(values: Values, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
            draw = self._gp.draw(values, rng)
            functions, levels = draw.solver.draw_functions(rng, draw.residual)
            steady = draw.mean - self._terms(self.panel.inputs) @ draw.coefficients * draw.scale
            return (
                (draw.mean + draw.scale * functions)[:, columns],
                (steady.mean(axis=0) + draw.scale * (levels @ draw.solver.loadings.T))[:, columns],
                draw.solver.piece,
            )

        found = self._map(work, rng.integers(self._count, size=draws), "Drawing functions", rng)
        return Latent(*map(np.stack, zip(*found)))

    def _leave_out(self, positions: np.ndarray, rng: np.random.Generator | None) -> LeftOut:
        def work(values: Values, own: np.random.Generator) -> np.ndarray:
            draw: Draw = self._gp.draw(values, own)
            found, _ = draw.solver.smooth(draw.residual, variance=True)
            sd, z = draw.scale / np.sqrt(found.variance), found.solved / np.sqrt(found.variance)
            parts = [-np.log(np.sqrt(2 * np.pi) * sd) - z**2 / 2]
            if rng is not None:
                parts.append(self.panel.values + sd * (own.standard_normal(z.shape) - z))
            return np.stack(parts)

        found = np.stack(list(self._map(work, positions, "Leaving entries out", rng)), axis=1)
        return LeftOut(found[0], None if rng is None else found[1])

    def _loadings(self) -> np.ndarray:
        return self._gp.loadings

    @cached_property
    def _partitions(self) -> np.ndarray:
        """(draws, N)."""
        name = self._gp.partition_name
        if name in self._posterior:
            return self._posterior[name]
        return np.stack(
            [self._gp.labels(self._values(i)) for i in evenly(self._count, LABEL_DRAWS)]
        )

    def _cuts(self, z: np.ndarray) -> np.ndarray:
        """(draws, sites): whether a site's piece is not that of the site before, or of one nearby."""
        sites = self.panel.sites
        z, others = z[:, sites.first_input], sites.neighbours[:, :BOUNDARY_NEIGHBOURS].T
        if sites.on_a_line:
            others = np.maximum(np.arange(len(sites.at)) - 1, 0)[None]
        return np.any([z != z[:, other] for other in others], axis=0)

    def _change_probability(self) -> np.ndarray:
        return self._cuts(self._partitions).mean(axis=0)[self.panel.sites.of_input]

    def _regime_probability(self) -> np.ndarray:
        count = self._gp.regimes
        return np.column_stack([(self._partitions % count == r).mean(axis=0) for r in range(count)])

    def _events(self, tail: float) -> Events:
        """A jump is the step in the functions across the cut. It counts if it exceeds the noise."""
        sites, width = self.panel.sites, self.table.shape[1]
        if not sites.on_a_line:
            return super()._events(tail)
        cuts = self._cuts(self._partitions)
        windows, rng = gather(cuts), np.random.default_rng(0)
        jump, affected = np.zeros((3, len(windows.at), width)), np.zeros((len(windows.at), width))

        def steps(values: Values, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
            draw, rows = self._gp.draw(values, rng), sites.first_input
            functions = draw.solver.draw_functions(rng, draw.residual)[0][rows]
            cut = self._cuts(draw.solver.labels[None])[0]
            total = np.cumsum(np.diff(functions, axis=0, prepend=0) * cut[:, None], axis=0)
            size, count = total[windows.last] - total[windows.first - 1], np.cumsum(cut)
            size[count[windows.last] == count[windows.first - 1]] = np.nan
            return draw.scale * size, size**2 > draw.solver.noise[rows[windows.at]]

        if len(windows.at):
            positions = np.arange(count := self._affordable(4 * len(self._gp.x), 50, 200))
            found = self._map(steps, positions * self._count // count, "Sizing changes", rng)
            sizes, large = map(np.stack, zip(*found))
            for event, (size, moved) in enumerate(zip(sizes.swapaxes(0, 1), large.swapaxes(0, 1))):
                if (happened := ~np.isnan(size[:, 0])).any():
                    jump[0, event], affected[event] = (
                        size[happened].mean(0),
                        moved[happened].mean(0),
                    )
                    jump[1:, event] = np.quantile(size[happened], [tail, 1 - tail], axis=0)
        at, first, last = (
            sites.first_input[site] for site in (windows.at, windows.first, windows.last)
        )
        return Events(at, first, last, windows.probability, affected, jump, np.zeros(jump.shape))

    def _watched(self) -> dict[str, np.ndarray]:
        watched = {}
        for name in self._posterior:
            values = self.idata["posterior"][name].values
            flat = values.reshape(*values.shape[:2], -1)
            if (
                values.dtype.kind == "f"
                and flat.shape[2] <= 40
                and not name.endswith("_unobserved")
            ):
                for i in range(flat.shape[2]):
                    watched[f"{name}[{i}]" if values.ndim > 2 else name] = flat[..., i]
        return watched

    def _model_concerns(self) -> list[str]:
        stats = self.idata.children.get("sample_stats", {})
        share = float(stats["diverging"].mean()) if "diverging" in stats else 0.0
        return [f"{share:.0%} of NUTS's steps diverged. Raise `tune`."] if share > 0.02 else []

    def _findings(self) -> dict[str, str]:
        z, found = (
            np.sort(self._partitions[evenly(len(self._partitions), 400)], axis=1),
            super()._findings(),
        )
        counts = 1 + (np.diff(z) > 0).sum(axis=1)
        low, middle, high = np.quantile(counts, [0.025, 0.5, 0.975], method="nearest")
        learned = self._gp.partition_name is not None
        found["Pieces"] = (
            f"{middle} (95% within {low} to {high})" if learned else f"{middle}, as given"
        )
        if (count := self._gp.regimes) > 1:
            shares = ", ".join(f"{share:.0%}" for share in self._regime_probability().mean(axis=0))
            found["Regimes"] = f"{count}, holding {shares} of the inputs"
        return found
