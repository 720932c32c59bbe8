"""The spatial chains, on threads, and their draws as ArviZ's groups."""

from collections.abc import Callable

import numpy as np
import xarray as xr

from pymc_geode import kernels
from pymc_geode.gp.space.chain import Chain, Trace, joined, step_nanoseconds
from pymc_geode.gp.space.graph import MAX_NEIGHBOURS, NEIGHBOURS_PER_DIMENSION
from pymc_geode.gp.space.model import coordinates
from pymc_geode.gp.space.search import output_shapes
from pymc_geode.gp.space.survey import Survey, signal_share
from pymc_geode.results.fit import evenly
from pymc_geode.results.labels import labelled
from pymc_geode.runtime import chains_on_threads, n_threads, require_memory

KEPT_STATES = 1000  # Draws, over all chains, whose whole state is kept.
MAX_SITES = 200_000
MAX_DIMENSIONS = 16  # As in kernels/field.h.
MAX_HOURS = 2.0  # Of one core.


def check_size(n: int, width: int, dimensions: int, terms: int, sweeps: int, chains: int) -> None:
    """Refuse, before any work, a fit that could not finish."""
    if n > MAX_SITES or dimensions > MAX_DIMENSIONS:
        raise ValueError(
            f"{n:,} inputs in {dimensions} dimensions are past the limits of {MAX_SITES:,} and "
            f"{MAX_DIMENSIONS}. Thin them, or pass some dimensions as `regressors`."
        )
    neighbours = min(NEIGHBOURS_PER_DIMENSION * dimensions, MAX_NEIGHBOURS, n)
    hours = step_nanoseconds(n, width, neighbours, terms) * (sweeps * chains + 300) / 3.6e12
    if hours > MAX_HOURS:
        raise ValueError(
            f"Sampling {n:,} sites by {width:,} outputs would take one core about {hours:,.0f} "
            f"hours, past the limit of {MAX_HOURS:.0f}. Use fewer sites, outputs, `draws` or `chains`."
        )
    per_chain = 8.0 * width * (n * (neighbours + 4) + 3 * sweeps * (terms + dimensions + 7))
    require_memory(per_chain * (chains + 2), "Sampling", "Use fewer sites, outputs or `draws`.")


def run_chains(
    chains: list[Chain], tune: int, draws: int, cores: int | None
) -> tuple[Trace, np.ndarray]:
    """A trace by chain and draw, and the draws for which it holds the gaps."""
    kept = evenly(draws, -(-KEPT_STATES // len(chains)))

    def run(turn: int, count: Callable[[int], None]) -> Trace:
        chain, parts, first = chains[turn], [], 0
        chain.tune(tune, count)
        for size in chain.batches(draws):
            trace = chain.sweeps(size)
            filled = trace.filled[kept[(first <= kept) & (kept < first + size)] - first]
            cell = trace.cell[:, : len(chain.state.cell) * bool(chain.survey.cells)].astype(np.int8)
            parts.append(trace._replace(filled=filled, cell=cell))
            first += size
            count(size)
        return joined(parts)

    threads = cores or min(len(chains), n_threads())
    return joined(chains_on_threads(run, len(chains), tune + draws, threads), np.stack), kept


def _by_output(survey: Survey, trace: Trace) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """What the components imply for each output, in the caller's units and order.

    ``roughness`` is the deviation of the difference between two neighbouring sites.
    """
    axis, back, found = survey.panel.axis, np.argsort(survey.outputs), []
    width, first, graph = len(axis.regressor_scale), 1, survey.graph
    step = np.median(np.abs(graph.x - graph.x[graph.neighbours[:, 0]]), axis=0, keepdims=True)
    for shape, weights in zip(
        *(part.reshape(-1, *part.shape[2:]) for part in (trace.shape, trace.weights))
    ):
        mixing, signal = survey.mixing(weights), signal_share(shape)
        sd = np.sqrt(mixing.outputs(np.stack([signal, 1 - signal]), 2))
        slopes = -mixing.outputs(mixing.means[:, first : first + width].T)
        alike = [kernels.space.field_covariance(0 * step, step, own)[0, 0] for own in shape]
        sd = np.vstack([sd, np.sqrt(2 * mixing.outputs(1 - np.array(alike), 2))])
        found.append((np.exp(output_shapes(survey, shape, weights)[:-2]), sd, slopes))
    lengths, sd, slopes = (
        np.reshape(part, (*trace.shape.shape[:2], *part[0].shape))[..., back]
        for part in zip(*found)
    )
    variables = {
        "length_scale": (("dimension", "output"), lengths * axis.unit[:, None]),
        "amplitude": (("output",), sd[:, :, 0] * survey.scale),
        "sigma": (("output",), sd[:, :, 1] * survey.scale),
        "roughness": (("output",), sd[:, :, 2] * survey.scale),
    }
    if width:
        variables["coefficients"] = (
            ("regressor", "output"),
            slopes * survey.scale / axis.regressor_scale[:, None],
        )
    return variables


def as_datatree(survey: Survey, trace: Trace, kept: np.ndarray) -> xr.DataTree:
    """The posterior holds the outputs' own parameters. The model's variables, in which the
    components may come in any order and sign, are in ``states`` for the draws that were kept."""
    axis, lead = survey.panel.axis, ("chain", "draw")
    states = {
        "shape": (("component", "parameter"), trace.shape[:, kept]),
        "weights": (("component", "term"), trace.weights[:, kept]),
        "log_spread": (("component", "spread"), trace.log_spread[:, kept]),
        "z": (("site",), trace.cell[:, kept]),
        "y_unobserved": (("gap",), trace.filled),
    }
    posterior = _by_output(survey, trace)
    if survey.cells:
        shares = [(trace.cell == k).mean(axis=2) for k in range(survey.cells)]
        posterior["cell_share"] = ("cell",), np.stack(shares, axis=2)
    stats = {"evidence": trace.evidence}
    for i, move in enumerate(("walks", "leaps")):
        stats |= {
            f"{move}_tried": trace.tried[..., i].sum(axis=2),
            f"{move}_taken": trace.taken[..., i].sum(axis=2),
        }
    groups = {
        "posterior": xr.Dataset(
            {name: (lead + dims, values) for name, (dims, values) in posterior.items()}
        ),
        "states": xr.Dataset(
            {k: (("chain", "state", *dims), v) for k, (dims, v) in states.items() if v.size}
        ),
        "sample_stats": xr.Dataset({name: (lead, values) for name, values in stats.items()}),
        "observed_data": xr.Dataset({"y": (("input", "output"), survey.panel.values)}),
    }
    labels = coordinates(survey) | {
        "dimension": axis.columns,
        "regressor": axis.regressor_names,
        "state": kept,
    }
    return xr.DataTree.from_dict({name: labelled(group, labels) for name, group in groups.items()})  # type: ignore[arg-type]
