"""Sampling a GP model from its mode, with NUTS's mass matrix started at the curvature there."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.step_methods.hmc.quadpotential import QuadPotentialFullAdapt
from scipy.optimize import minimize

from pymc_geode.gp.design import Design, interpolated
from pymc_geode.gp.model import Hyperparameters
from pymc_geode.gp.step import LatentGibbs, PartitionGibbs
from pymc_geode.interpreter import INTERPRETED
from pymc_geode.runtime import n_threads, progress, serial_blas
from pymc_geode.steps import Point

TUNE = 300
ROUNDS = 12  # Of Gibbs sweeps and then an ascent.
SWEEPS = 12
REGIME_EVIDENCE = 10.0  # The log Bayes factor that a second regime must earn.
MIN_REGIME_INPUTS = 20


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

    def ascend(self, iterations: int) -> None:
        """Move the hyperparameters towards their mode, given the rest of the point."""
        self.density.set_extra_values(self.point)
        start = self.point["theta"]
        box = np.column_stack([start - 4, start + 4])
        found = minimize(self._cost, start, jac=True, bounds=box, options={"maxiter": iterations})
        self.point, self.logp = self.point | {"theta": found.x}, -found.fun

    def _climb(self, rng: np.random.Generator) -> None:
        rounds = ROUNDS if self.steps else 1
        for step in self.steps:
            step.setup_chain(rng, ROUNDS * SWEEPS, 0)
        with progress("Finding the mode", rounds) as report:
            for done in range(1, rounds + 1):
                for step in self.steps * SWEEPS:
                    self.point = step.step(self.point)[0]
                self.ascend(12 if done < rounds else 100)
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
        point["y_unobserved"] = interpolated(design.x, design.table.values)[gaps]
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


def find_mode(
    design: Design,
    build: Callable[[Design], pm.Model],
    regimes: int | None,
    rng: np.random.Generator,
) -> Mode:
    """The mode with that many regimes; by default with one or two, as the evidence says.

    A smooth shared process and many pieces are rival explanations, so the climb starts from each.
    """

    def best(design: Design, start: Point) -> Mode:
        model = build(design)
        if design.labels is not None:
            return Mode(design, model, start).climbed(start, rng)
        start["z"] = start.get("z", np.zeros(len(design.x))).astype(model["z"].dtype)
        base = Mode(design, model, start)
        if design.regimes == 1:  # Under poor hyperparameters, cutting everywhere would seem best.
            base.ascend(30)
        first = base.climbed(base.point, rng)
        second = base.climbed(_fragmented(design, first.point), rng)
        return max(first, second, key=lambda mode: mode.evidence)

    with serial_blas():
        one = best(design, _first_point(design))
        worth_trying = design.sites.on_a_line and len(design.x) >= MIN_REGIME_INPUTS
        if regimes == 1 or design.labels is not None or not (regimes or worth_trying):
            return one
        design = replace(design, regimes=regimes or 2)
        several = best(design, _split_regimes(one, design))
    used = len(np.unique(several.point["z"] % 2)) == 2
    # Each density holds its own random draw of the gaps, which moves it by about this much.
    chance = np.sqrt(design.table.scan.gaps.nnz)
    better = used and several.evidence > one.evidence + REGIME_EVIDENCE + chance
    return several if regimes or better else one


def sample_from_mode(
    mode: Mode,
    draws: int,
    tune: int | None,
    chains: int,
    cores: int | None,
    rng: np.random.Generator,
    progressbar: bool,
) -> xr.DataTree:
    """``pm.sample`` with NUTS and our steps. Each chain starts at its own point near the mode."""
    centre, cores = mode.point["theta"], cores or min(chains, n_threads())
    starts: Any = rng.multivariate_normal(centre, mode.covariance, chains, method="cholesky")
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
        return pm.sample(
            draws,
            tune=TUNE if tune is None else tune,
            chains=chains,
            cores=cores,
            step=[*mode.steps, nuts],
            initvals=[mode.point | {"theta": theta} for theta in starts],
            random_seed=rng,
            progressbar=progressbar,
            quiet=not progressbar,
            compute_convergence_checks=False,
            model=mode.model,
        )
