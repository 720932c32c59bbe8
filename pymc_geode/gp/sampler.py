"""Sampling a GP model from its mode, with NUTS's mass matrix started at the curvature there."""

import copy
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter

import numpy as np
import pymc as pm
import xarray as xr
from pymc.step_methods.hmc.quadpotential import QuadPotentialFullAdapt
from scipy.optimize import minimize

from pymc_geode.gp.design import Design, interpolated
from pymc_geode.gp.model import Hyperparameters
from pymc_geode.gp.moves import annealed_cells
from pymc_geode.gp.partition import EXPECTED_CHANGES, sparsity_for
from pymc_geode.gp.step import LatentGibbs, PartitionGibbs
from pymc_geode.modelling.interpreter import INTERPRETED
from pymc_geode.modelling.steps import Point
from pymc_geode.runtime import progress, serial_blas

TUNE = 300
ROUNDS = 12  # Of Gibbs sweeps and then an ascent.
SWEEPS = 12
REGIME_EVIDENCE = 10.0  # The log Bayes factor that a second regime must earn.
MIN_REGIME_INPUTS = 20
EVIDENCE = attrgetter("evidence")


class Mode:
    """A design's model, its samplers' parts, and a point that climbs to the posterior's mode."""

    def __init__(self, design: Design, model: pm.Model, start: Point) -> None:
        self.design, self.model, self.point = design, model, start
        self.steps = [
            kind(model=model)
            for kind in (LatentGibbs, PartitionGibbs)
            if any(isinstance(rv.owner.op, kind.claims) for rv in model.free_RVs)
        ]
        self.theta = [model.rvs_to_values[model["theta"]]]
        options = {"ravel_inputs": True, "initial_point": start, "mode": INTERPRETED}
        self.density = model.logp_dlogp_function(self.theta, **options)
        self.density.trust_input = True

    def _cost(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        logp, slope = self.density(theta)
        return (-float(logp), -slope) if np.isfinite(logp) else (1e300, np.zeros(len(theta)))

    def climbed(self, start: Point, rng: np.random.Generator) -> "Mode":
        """A copy that has alternated between the Gibbs steps and an ascent in the hyperparameters."""
        mode = copy.copy(self)
        mode.point = start
        mode._climb(rng)
        return mode

    def ascent(self, point: Point, iterations: int) -> tuple[Point, float]:
        """The point with its hyperparameters moved towards their mode, and its log density."""
        self.density.set_extra_values(point)
        start = point["theta"]
        box = np.column_stack([start - 4, start + 4])
        found = minimize(self._cost, start, jac=True, bounds=box, options={"maxiter": iterations})
        return point | {"theta": found.x}, -found.fun

    def _climb(self, rng: np.random.Generator) -> None:
        rounds = ROUNDS if self.steps else 1
        for step in self.steps:
            step.setup_chain(rng, ROUNDS * SWEEPS, 0)
        with progress("Finding the mode", rounds) as report:
            for done in range(1, rounds + 1):
                for step in self.steps * SWEEPS:
                    self.point = step.step(self.point)[0]
                self.point, self.logp = self.ascent(self.point, 12 if done < rounds else 100)
                report(done)
        at = self.point["theta"]
        # Laplace's approximation, no wider in any direction than the priors.
        rows = [self._cost(at + h)[1] - self._cost(at - h)[1] for h in 1e-3 * np.eye(len(at))]
        curvature, directions = np.linalg.eigh((np.array(rows) + np.transpose(rows)) / 4e-3)
        self.covariance = directions / np.maximum(np.abs(curvature), 0.6) @ directions.T

    @property
    def evidence(self) -> float:
        """The log density at the mode, with the hyperparameters integrated out by Laplace."""
        return self.logp + 0.5 * np.linalg.slogdet(2 * np.pi * self.covariance)[1]


def _first_point(design: Design) -> Point:
    point, gaps = {"theta": Hyperparameters(design).mean}, np.isnan(design.values)
    if gaps.any():
        point["y_unobserved"] = interpolated(design.x, design.panel.values)[gaps]
    if design.regressors.shape[1]:
        point["y_coefficients"] = np.zeros((design.regressors.shape[1], gaps.shape[1]))
    return point


def _split_regimes(one: Mode, design: Design) -> Point:
    """One regime's mode as a start for several, from quieter to louder."""
    old, new = Hyperparameters(one.design), Hyperparameters(design)
    theta = new.mean.copy()
    for name, slots in new.slots.items():
        theta[slots] = one.point["theta"][old.slots[name]]
        if name in ("sigma", "local_amplitude", "shared_amplitude", "shared_noise"):
            theta[slots] += np.linspace(-0.15, 0.15, design.regimes)
    return one.point | {"theta": theta, "z": one.point["z"] * design.regimes}


def _fragmented(design: Design, point: Point) -> Point:
    """A start at which only changes of level can follow what the outputs share."""
    slots, theta = Hyperparameters(design).slots, point["theta"].copy()
    theta[slots.get("shared_amplitude", slots["local_amplitude"])] -= 2
    theta[slots["level_amplitude"]] = 0
    if "loading_slope" in slots:
        theta[slots["loading_slope"][0]] = 0
    return point | {"theta": theta}


def _annealed(design: Design, point: Point, rng: np.random.Generator) -> Point:
    """A start at cells that follow the sharp edges in what the outputs share."""
    columns = interpolated(design.x, design.values) @ design.loadings / design.loading_sd[1]
    sites, sparsity = design.sites, sparsity_for(len(design.sites.at), EXPECTED_CHANGES)
    labels = sites.labels(annealed_cells(rng, sites, sparsity, columns), design.regimes)
    return point | {"z": labels.astype(point["z"].dtype)}


def _rivals(base: Mode, start: Point, rng: np.random.Generator) -> Mode:
    """The climb from a start. On a line, many pieces may explain what a smooth process did."""
    smooth = base.climbed(start, rng)
    if base.design.labels is not None or not base.design.sites.on_a_line:
        return smooth
    return max(smooth, base.climbed(_fragmented(base.design, smooth.point), rng), key=EVIDENCE)


def _one_regime(
    design: Design, model: pm.Model, chains: int, rng: np.random.Generator
) -> list[Mode]:
    """One mode, or one per chain for cells, which have many modes that chains seldom leave."""
    start = _first_point(design)
    if design.labels is None:
        start["z"] = np.zeros(len(design.x), model["z"].dtype)
    base = Mode(design, model, start)
    # Under poor hyperparameters, cutting everywhere would seem best.
    smooth = _rivals(base, base.ascent(start, 30)[0], rng)
    if design.labels is not None or design.sites.on_a_line:
        return [smooth]
    starts = [base.ascent(_annealed(design, start, rng), 30)[0] for _ in range(chains)]
    return [max(smooth, base.climbed(start, rng), key=EVIDENCE) for start in starts]


def find_modes(
    design: Design,
    build: Callable[[Design], pm.Model],
    regimes: int | None,
    chains: int,
    rng: np.random.Generator,
) -> list[Mode]:
    """A mode for each chain, with that many regimes; by default one or two, as the evidence says."""
    with serial_blas():
        modes = sorted(_one_regime(design, build(design), chains, rng), key=EVIDENCE, reverse=True)
        if (
            regimes != 1
            and design.labels is None
            and (regimes or len(design.x) >= MIN_REGIME_INPUTS)
        ):
            design = replace(design, regimes=regimes or 2)
            starts = [_split_regimes(mode, design) for mode in modes]
            base = Mode(design, build(design), starts[0])
            rival = _rivals(base, starts[0], rng)
            # By chance, the evidence moves with each draw of the gaps and with each search.
            chance = (
                np.sqrt(design.panel.table.scan.gaps.nnz) + modes[0].evidence - modes[-1].evidence
            )
            better = rival.evidence > modes[0].evidence + REGIME_EVIDENCE + chance
            if regimes or (better and len(np.unique(rival.point["z"] % 2)) == 2):
                modes = [rival, *(base.climbed(start, rng) for start in starts[1:])]
    return (modes * chains)[:chains]


class _Interrupt(BaseException):
    """Ctrl-C in a form that ``pm.sample`` does not catch. It would return the draws so far."""


@contextmanager
def _interrupts_raised() -> Iterator[Callable[..., None]]:
    """Yields a callback for each draw, in case the signal came where errors are swallowed."""
    asked = threading.Event()

    def check(**_: object) -> None:
        if asked.is_set():
            raise _Interrupt

    def interrupt(*_: object) -> None:
        asked.set()
        check()

    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if usual := usual and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield check
    except _Interrupt:
        raise KeyboardInterrupt from None
    finally:
        if usual:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def sample_from_modes(
    modes: list[Mode],
    draws: int,
    tune: int | None,
    rng: np.random.Generator,
    progressbar: bool,
) -> xr.DataTree:
    """``pm.sample`` with NUTS and our steps. Each chain starts at a random point near its mode.

    The chains run in turn: further processes would import the caller's script again.
    """
    mode, chains = modes[0], len(modes)
    centre = mode.point["theta"]
    starts = [
        m.point
        | {"theta": rng.multivariate_normal(m.point["theta"], m.covariance, method="cholesky")}
        for m in modes
    ]
    with serial_blas(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "QuadPotentialFullAdapt is an experimental feature")
        mass = QuadPotentialFullAdapt(
            len(centre), centre, mode.covariance, 100, adaptation_window=200
        )
        options = {
            "logp_dlogp_func": mode.density,
            "initial_point": mode.point,
            "model": mode.model,
        }
        nuts = pm.NUTS(mode.theta, potential=mass, step_scale=1.0, target_accept=0.85, **options)
        with _interrupts_raised() as check:
            return pm.sample(
                draws,
                tune=TUNE if tune is None else tune,
                chains=chains,
                cores=1,
                step=[*mode.steps, nuts],
                initvals=starts,
                random_seed=rng,
                progressbar=progressbar,
                quiet=not progressbar,
                compute_convergence_checks=False,
                model=mode.model,
                callback=check,
            )
