"""The PyMC model of the piecewise fit, with priors scaled to the data."""

from collections.abc import Hashable
from types import EllipsisType

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_geode.gp.covariance import BUILT_IN, KernelTable
from pymc_geode.gp.design import Design
from pymc_geode.gp.distribution import MultiOutputGP
from pymc_geode.gp.partition import Partition
from pymc_geode.gp.solver import NOISE

KERNELS = {kernel.__name__.lower(): kernel for kernel in BUILT_IN}
NOISE_FLOOR = 1e-4  # In deviations of each output. Without it, identical outputs have no posterior.


def kernel_name(kernel: str | type, role: str) -> str:
    """A kernel's name, from that or from its ``pm.gp.cov`` class."""
    name = kernel.lower() if isinstance(kernel, str) else getattr(kernel, "__name__", "").lower()
    if name not in KERNELS or not (isinstance(kernel, str) or kernel is KERNELS[name]):
        raise ValueError(
            f"{role} must be one of {sorted(KERNELS)}, or its pm.gp.cov class; got {kernel!r}. "
            "For any other kernel, write the model with pmg.MultiOutputGP."
        )
    return name


class Hyperparameters:
    """The hyperparameters as one normal vector, and the solver's arrays as a function of it.

    Each is the logarithm of an amplitude or a length, or a slope. Every number that the solver
    needs is then the exponential of a linear map, which keeps NUTS's graph to a few nodes.
    """

    def __init__(self, design: Design) -> None:
        self.design, self.slots = design, dict[str, np.ndarray]()
        self.mean, self.sd, self.labels = np.empty(0), np.empty(0), list[str]()
        # A local process any shorter could pass for noise, and the two would trade places.
        self.shortest = 2 * design.spacing
        span, regimes = np.linalg.norm(np.ptp(design.x, axis=0)), np.ones(design.regimes)
        length = (
            np.log(design.spacing * span) / 2 * regimes,
            max(np.log(span / design.spacing) / 4, 0.5),
        )
        self._add("sigma", np.log(0.7 * design.local_sd[1]) * regimes, 1.25)
        self._add("local_amplitude", np.log(0.5 * design.local_sd[0]) * regimes, 1.25)
        self._add("local_length", *length)
        self._add("level_amplitude", np.log(0.8), 0.4)
        if design.kernels[2]:
            self._add("level_length", np.log(span / 8), 1.0)
        if len(design.loadings) > 1:
            self._add("shared_amplitude", np.log(0.4) * regimes, 0.8)
            self._add("shared_noise", np.log(0.4) * regimes, 1.0)
            self._add("shared_length", *length)
        if design.loadings.shape[1] > 1:
            self._add("loading_slope", np.array([1.0, 0, 0]), 1.0)

    def _add(self, name: str, mean: float | np.ndarray, sd: float) -> None:
        self.slots[name] = len(self.mean) + np.arange(np.size(mean)).reshape(np.shape(mean))
        self.labels += [f"{name}[{i}]" for i in range(np.size(mean))] if np.ndim(mean) else [name]
        self.mean, self.sd = (
            np.append(self.mean, mean),
            np.append(self.sd, np.full(np.size(mean), sd)),
        )

    def _exp_linear(
        self,
        theta: TensorVariable,
        factor: np.ndarray,
        *terms: tuple[str, EllipsisType | tuple[slice, int], int | np.ndarray],
    ) -> TensorVariable:
        """``factor`` times exp(power * hyperparameter) for each (name, where, power) that exists."""
        powers = np.zeros((*factor.shape, len(self.mean)))
        for name, where, power in terms:
            if name in self.slots:
                unit = np.eye(len(self.mean))[self.slots[name]]
                powers[where] += np.asarray(power)[..., None] * (
                    unit[:, None] if np.ndim(power) else unit
                )
        return factor * pt.exp(powers.reshape(-1, len(self.mean)) @ theta).reshape(factor.shape)

    def arguments(self, theta: TensorVariable) -> dict[str, object]:
        """The distribution's kernels and amplitudes."""
        design, slots = self.design, self.slots
        shared, level = (KERNELS.get(name or "") for name in design.kernels[1:])
        sharing, dims = "shared_noise" in slots, design.x.shape[1]
        # Each loading's amplitudes follow its own deviations, tilted by learned slopes.
        size = np.log(design.loading_sd[0])
        tilt = np.stack([size - size.max(), size - size.mean(), size - size.mean()]) / max(
            np.ptp(size), 1
        )
        amplitudes = self._exp_linear(
            theta, design.loading_sd[[0, 0, 1]], ("loading_slope", ..., tilt * [[2], [1], [1]])
        )
        level_sd = pt.exp(theta[slots["level_amplitude"]])
        cov_level = pm.gp.cov.WhiteNoise(level_sd)
        if level:
            cov_level = level_sd**2 * level(dims, pt.exp(theta[slots["level_length"]]))

        names = (
            "local_amplitude",
            "local_length",
            "sigma",
            "shared_amplitude",
            "shared_length",
            "shared_noise",
        )
        terms = [(name, np.s_[:, i], -1 if i % 3 == 1 else 2) for i, name in enumerate(names)]
        factor = np.tile([1.0, 1, 1, sharing, 1, sharing], (design.regimes, 1))
        table = self._exp_linear(theta, factor, *terms)
        table = (
            table / (1 + self.shortest * np.eye(6)[1] * table) + NOISE_FLOOR**2 * np.eye(6)[NOISE]
        )
        kernels = KernelTable(KERNELS[design.kernels[0]], shared if sharing else None, table)
        return {
            "cov_level": cov_level,
            "cov_local": kernels,
            "sigma": None,
            "amplitudes": amplitudes,
        }


def add_gp(design: Design, dims: tuple[Hashable, Hashable]) -> None:
    """Add the priors, the partition and the data to the model in context."""
    hyper, regimes = Hyperparameters(design), np.arange(design.regimes)
    labels = {
        "hyperparameter": hyper.labels,
        "regime": regimes,
        "part": ["level", "smooth", "white"],
    }
    pm.modelcontext(None).add_coords(labels)
    theta = pm.Normal("theta", hyper.mean, hyper.sd, dims="hyperparameter", shape=len(hyper.mean))
    for name, slots in hyper.slots.items():
        if name == "loading_slope":
            pm.Deterministic(name, theta[slots], dims="part")
        else:
            value = pt.exp(theta[slots]) + hyper.shortest * (name == "local_length")
            pm.Deterministic(name, value, dims="regime" if slots.ndim else None)
    arguments, z = hyper.arguments(theta), design.labels
    if z is None:
        z = Partition("z", design.x, regimes=design.regimes, dims=dims[0])
    if design.regressors.shape[1]:
        arguments |= {"regressors": design.regressors, "coefficient_sd": design.coefficient_sd}
    units = {"mu": design.offset, "scale": design.scale, "loadings": design.loadings}
    data = {"observed": design.panel.table, "gaps": "sample", "dims": dims}
    MultiOutputGP("y", design.x, z, **arguments, **units, **data)  # type: ignore[arg-type]
