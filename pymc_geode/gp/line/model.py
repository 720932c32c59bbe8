"""The PyMC model behind ``fit_gp`` on one input dimension."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_geode.gp.inputs import DIMS
from pymc_geode.gp.line.chain import State, first_state
from pymc_geode.gp.line.design import Design
from pymc_geode.gp.line.distribution import (
    Events,
    LineRV,
    Normals,
    Outliers,
    Processes,
    Regimes,
    Series,
    Term,
)
from pymc_geode.gp.line.prior import PARTS, SCALARS
from pymc_geode.modelling.graphs import observation

# For each field of a State, its variable's name and dimensions. A position is an input's rank.
VARIABLES = {
    "scalars": ("theta", ("hyperparameter",)),
    "pooled": ("pooled", ("group", "part")),
    "log_variance": ("log_variance", ("part", "process")),
    "loadings": ("loadings", ("loading", DIMS[1])),
    "coefficients": ("standard_coefficients", ("regressor", DIMS[1])),
    "season": ("season", ("harmonic", "process")),
    "shared": ("shared", ("position", "loading")),
    "events": ("events", ("position", "process")),
    "outliers": ("outliers", ("position", "process")),
    "regime": ("regime", ("position",)),
}


@dataclass(frozen=True, eq=False)
class Observed(Series):
    """The data's term, which also says where chains start."""

    starts: tuple[State, ...] = ()  # By default, around the design's guess.


def reported[T: (np.ndarray, TensorVariable)](
    design: Design, scalars: T, log_variance: T, coefficients: T, xp: ModuleType = np
) -> dict[str, T]:
    """Hyperparameters in the caller's units. Any leading axes are kept."""
    axis = design.panel.axis
    time, length, step = (xp.exp(scalars[..., i]) for i in range(3))
    parts = PARTS[: len(design.centre)]
    sd = {
        part: design.scale * xp.exp(log_variance[..., i, design.own] / 2)
        for i, part in enumerate(parts)
    }
    found = {
        "sigma": xp.sqrt(sd["noise"] ** 2 + design.floor * design.scale**2),
        "short_amplitude": sd["short"] * xp.sqrt(time / 2)[..., None],
        "short_length": time * axis.step,
        "smooth_amplitude": sd["smooth"] * length[..., None] / np.sqrt(3),
        "smooth_length": length * axis.step,
        "level_step": sd["level"],
        "slope_step": sd["slope"] / axis.step,
        "outlier_rate": 1 / (1 + xp.exp(-scalars[..., SCALARS.index("outlier_rate")])),
    }
    if design.panel.partition is None:
        found["change_rate"] = 1 / (1 + xp.exp(-scalars[..., SCALARS.index("change_rate")]))
    if design.regimes > 1:
        found["variance_ratio"] = xp.exp(design.prior.least_regime_step + step)
    if "season" in parts:
        found |= {"season_amplitude": sd["season"], "season_step": sd["drift"]}
    if len(axis.regressor_scale):
        found["coefficients"] = coefficients * design.scale / axis.regressor_scale[:, None]
    return found


def is_free(design: Design, field: str, value: np.ndarray) -> bool:
    """Whether a field of the state is a variable of the model."""
    return bool(value.size) and (field != "regime" or design.regimes > 1)


def add_line(design: Design, starts: tuple[State, ...] = ()) -> None:
    """Add the priors and the data to the model in context, which has the data's dimensions."""
    model, prior, data, start = (
        pm.modelcontext(None),
        design.prior,
        design.data,
        first_state(design),
    )
    (n, d), (parts, width), axis = data.values.shape, design.centre.shape, design.panel.axis
    model.add_coords({"hyperparameter": SCALARS, "group": ["own", "shared"], "part": PARTS[:parts]})
    lengths = {"process": width, "position": n, "loading": width - d, "harmonic": len(start.season)}
    for dim, length in lengths.items():
        model.add_coord(dim, length=length)
    names = axis.regressor_names
    model.add_coord(
        "regressor", None if names is None else list(names), length=len(start.coefficients)
    )

    def add(field: str, kind: type[Term], *parents: object, **settings: object) -> TensorVariable:
        value, (name, dims) = getattr(start, field), VARIABLES[field]
        if not is_free(design, field, value):
            return pt.constant(value)
        rv = LineRV.rv_op(kind(design, value, **settings), *parents)  # type: ignore[arg-type]
        return model.register_rv(rv, name, dims=dims)

    group = (np.arange(width) >= d).astype(int)
    scalars = add("scalars", Normals, prior.scalar_mean, prior.scalar_sd)
    pooled = add("pooled", Normals, 0.0, np.float64(prior.pooled_sd))
    around, spread = prior.centre + pooled[group].T, prior.part_sd[group]
    log_variance = add("log_variance", Normals, around, spread, common_sd=prior.amplitude_sd[group])
    loadings = add(
        "loadings", Normals, 0.0, np.float64(1), axis=1, common_sd=prior.common_loading_sd
    )
    coefficients = add("coefficients", Normals, 0.0, np.float64(prior.coefficient_sd))
    season = add("season", Normals, 0.0, pt.exp(log_variance[-1] / 2))
    marks = (
        add("events", Events, scalars),
        add("outliers", Outliers, scalars),
        add("regime", Regimes),
    )

    conditions, seasonal = (scalars, log_variance, *marks), pt.dot(data.harmonics, season)
    shared = add("shared", Processes, seasonal[:, design.shared], *conditions)
    mean = shared @ loadings + pt.dot(data.regressors, coefficients) + seasonal[:, design.own]
    term = Observed(design, np.broadcast_to(design.offset, (n, d)), starts)
    y = LineRV.rv_op(term, mean, *conditions)
    model.register_rv(y, "y", observed=observation(design.panel.table), dims=DIMS)
    for name, value in reported(design, scalars, log_variance, coefficients, pt).items():
        pm.Deterministic(name, value, dims=("regressor", DIMS[1])[2 - value.ndim :])
