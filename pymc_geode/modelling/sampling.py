"""``pmg.sample``: whole chains inside the compiled kernels."""

import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants
from pymc.pytensorf import extract_obs_data
from pymc.util import get_random_generator

from pymc_geode.modelling.steps import ChainBlock, Gibbs
from pymc_geode.results.labels import labelled
from pymc_geode.runtime import chains_on_threads, n_threads, progress_bars, require_memory
from pymc_geode.tables.inputs import whole_number

CALL_NANOSECONDS = 1e8  # Kernels return this often, so that Ctrl-C and the bar are served.
VERSION = version("pymc-geode")


def check_sampling(draws: int, tune: int | None, chains: int, cores: int | None) -> None:
    """Refuse bad sampler settings before any long work."""
    whole_number(draws, "draws")
    whole_number(chains, "chains")
    whole_number(0 if tune is None else tune, "tune", least=0)
    whole_number(1 if cores is None else cores, "cores")
    require_memory(100 * draws * chains, f"{chains} chains of {draws:,} draws", "Ask for fewer.")


def _whole_chain_blocks(model: pm.Model) -> list[tuple[ChainBlock, int]]:
    """Blocks that cover the model, each with its tuning length; none if it needs other steps."""
    steps = [step for step in pm.step_methods.STEP_METHODS if issubclass(step, Gibbs)]
    steps = [step for step in steps if step.default_tune_steps]
    claims = tuple(claim for step in steps for claim in step.claims)
    if not all(isinstance(rv.owner.op, claims) for rv in model.free_RVs):
        return []
    if any(value is not None for value in model.rvs_to_initial_values.values()):
        return []
    found = [
        (block, step.default_tune_steps)
        for step in steps
        for block in step.find_blocks(model, model.free_RVs)
    ]
    return found if sum(len(block.names) for block, _ in found) == len(model.free_RVs) else []


def _run_chains(
    block: ChainBlock, rngs: list[np.random.Generator], tune: int, draws: int, cores: int
) -> np.ndarray:
    """(chain, draw, state), with the chains on threads."""
    block.refresh({})
    shape = len(rngs), draws, len(block.state)
    require_memory(24 * np.prod(shape, dtype=float), "The trace", "Ask for fewer draws.")
    trace = np.empty(shape)
    batch = int(np.clip(CALL_NANOSECONDS // block.cost, 1, 2000))

    runners = block.for_chains(rngs, tune, draws)

    def run(chain: int, count: Callable[[int], None]) -> None:
        warm_up = np.empty((min(batch, tune), shape[2]))
        parts = [warm_up[: tune - first] for first in range(0, tune, batch)]
        parts += [trace[chain, first : first + batch] for first in range(0, draws, batch)]
        for part in parts:
            runners[chain].sweeps(rngs[chain], part)
            count(len(part))

    chains_on_threads(run, len(rngs), tune + draws, cores)
    return trace


def _as_datatree(model: pm.Model, groups: dict[str, dict[str, Any]], **attrs: Any) -> xr.DataTree:
    coords, dims = coords_and_dims_for_inferencedata(model)
    coords |= dict(zip(("chain", "draw"), map(np.arange, attrs.pop("shape"))))
    groups["observed_data"], groups["constant_data"] = {}, find_constants(model)
    for rv in model.observed_RVs:
        groups["observed_data"][rv.name] = extract_obs_data(model.rvs_to_values[rv])
    datasets = {}
    for group, arrays in groups.items():
        leading = (
            [] if group.endswith("_data") else ["chain", "state" if group == "states" else "draw"]
        )
        variables = {}
        for name, array in arrays.items():
            own = [f"{name}_dim_{i}" for i in range(np.ndim(array) - len(leading))]
            own = [given or dim for given, dim in zip(dims.get(name, own), own)]
            variables[name] = array.rename(dict(zip(array.dims, own))).variable if isinstance(
                array, xr.DataArray) else (leading + own, array)  # fmt: skip
        if variables:
            datasets[group] = labelled(xr.Dataset(variables, attrs=attrs), coords)
    return xr.DataTree.from_dict(datasets)


def sample(
    draws: int = 1000,
    *,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    model: pm.Model | None = None,
    **kwargs: Any,
) -> xr.DataTree:
    """Draw from the posterior that ``pm.sample`` would, without Python between the sweeps.

    A model with variables that our whole-chain kernels don't cover, or a call with any other
    option, is passed on to ``pm.sample``.

    Parameters
    ----------
    draws, tune, chains : int
        As for ``pm.sample``. By default the step methods choose ``tune``.
    cores : int, optional
        How many chains run at once, on threads. The draws don't depend on it.
    random_seed : int or Generator, optional
    progressbar : bool
        Show a bar once the run has lasted a moment.
    model : Model, optional
        By default, the model in context.
    **kwargs
        Options of ``pm.sample``.

    Returns
    -------
    xarray.DataTree
    """
    check_sampling(draws, tune, chains, cores)
    model = pm.modelcontext(model)
    blocks = [] if kwargs else _whole_chain_blocks(model)
    if not blocks:
        settings = {"tune": tune, "chains": chains, "cores": cores, "random_seed": random_seed}
        return pm.sample(draws, progressbar=progressbar, model=model, **settings, **kwargs)

    began, rngs = time.perf_counter(), get_random_generator(random_seed).spawn(chains)
    tune = max(default for _, default in blocks) if tune is None else tune
    groups: dict[str, dict[str, Any]] = {}
    with progress_bars(progressbar):
        for block, _ in blocks:
            trace = _run_chains(block, rngs, tune, draws, cores or min(chains, n_threads()))
            for group, arrays in block.draws(trace).items():
                groups.setdefault(group, {}).update(arrays)
    idata = _as_datatree(
        model,
        groups,
        shape=(chains, draws),
        inference_library="pymc_geode",
        inference_library_version=VERSION,
        sampling_time=time.perf_counter() - began,
        tuning_steps=tune,
    )
    if others := [v.name for v in model.deterministics if v.name not in groups["posterior"]]:
        drawn = idata["posterior"].to_dataset()
        derived = pm.compute_deterministics(drawn, var_names=others, model=model, progressbar=False)
        idata["posterior"] = drawn.assign(derived.data_vars)
    return idata
