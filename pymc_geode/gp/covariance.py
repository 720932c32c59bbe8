"""From ``pm.gp.cov`` kernels to the solvers' arrays, choosing the solver on the way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_geode.gp.locations import rising
from pymc_geode.gp.solver import Covariance
from pymc_geode.graphs import kernel_factors

MAX_DENSE_INPUTS = 8000
# Each Matérn's order, and its rate at a length scale of 1.
MATERNS = {
    pm.gp.cov.Matern12: (1, 1.0),
    pm.gp.cov.Exponential: (1, 0.5),
    pm.gp.cov.Matern32: (2, np.sqrt(3.0)),
    pm.gp.cov.Matern52: (3, np.sqrt(5.0)),
}


class Matern(NamedTuple):
    """At most one Matérn, plus white noise."""

    order: int = 0
    variance: Any = 0.0
    rate: Any = 1.0
    white: Any = 0.0


def as_matern(kernel: Any) -> Matern | None:
    """The kernel in that form, or None if it has none."""
    if kernel is None:
        return Matern()
    if type(kernel) is pm.gp.cov.WhiteNoise:
        return Matern(white=pt.square(kernel.sigma)) if np.ndim(kernel.sigma) == 0 else None
    if type(kernel) in MATERNS:
        order, rate = MATERNS[type(kernel)]
        return Matern(order, 1.0, rate / (kernel.ls.ravel()[0] if kernel.ls.ndim else kernel.ls))
    if type(kernel) not in (pm.gp.cov.Add, pm.gp.cov.Prod):
        return None
    factors = kernel_factors(kernel)
    scalars = [f for f in factors if not isinstance(f, pm.gp.cov.BaseCovariance)]
    found = [as_matern(f) for f in factors if isinstance(f, pm.gp.cov.BaseCovariance)]
    terms = [term for term in found if term is not None]
    if len(terms) < len(found) or any(map(np.ndim, scalars)):
        return None
    if type(kernel) is pm.gp.cov.Prod:
        if len(terms) > 1:
            return None
        scale = pt.mul(1.0, *scalars)
        return terms[0]._replace(variance=scale * terms[0].variance, white=scale * terms[0].white)
    smooth = [term for term in terms if term.order] or [Matern()]
    if scalars or len(smooth) > 1:
        return None
    return smooth[0]._replace(white=sum(term.white for term in terms))


def by_regime(value: Any, regimes: int, name: str) -> list[Any]:
    """One value per regime, from one for all or a list."""
    values = list(value) if isinstance(value, list | tuple) else [value] * regimes
    if len(values) != regimes:
        raise ValueError(f"{name} has {len(values)} entries, but there are {regimes} regimes.")
    return values


def covariance_graph(
    x: np.ndarray,
    local: Sequence[Any],
    shared: Sequence[Any],
    sigma: Sequence[Any],
    weights: Any,
    solver: str | None = None,
) -> Covariance:
    """State space where every regime's kernels allow it, and dense blocks otherwise."""
    if solver not in (None, "dense", "state_space"):
        raise ValueError(f"solver must be None, 'dense' or 'state_space', got {solver!r}.")
    forms = [[as_matern(kernel) for kernel in pair] for pair in zip(local, shared)]
    possible = x.shape[1] == 1 and all(form is not None for pair in forms for form in pair)
    if solver == "state_space" and not possible:
        raise ValueError(
            "The state-space solver needs one input dimension, and kernels that are each a scaled "
            "Matern12, Matern32 or Matern52 plus white noise."
        )
    matrices = [pt.constant(np.empty((0, 0, 0)))] * 2
    if solver == "dense" or not possible:
        if len(x) > MAX_DENSE_INPUTS:
            raise MemoryError(
                f"The dense solver would need {8 * len(x) ** 2 / 1e9:,.1f} GB per kernel matrix for "
                f"{len(x):,} inputs, and its limit is {MAX_DENSE_INPUTS:,}. Matérn kernels on one "
                "input dimension use the state-space solver, which is linear in the inputs."
            )
        forms = [[Matern(variance=1.0), Matern(variance=float(k is not None))] for k in shared]
        for i, group in enumerate((local, shared)):
            if any(kernel is not None for kernel in group):
                zeros = pt.zeros((len(x), len(x)))
                matrices[i] = pt.stack([zeros if k is None else k(x) for k in group])
    numbers = []
    for (own, common), noise in zip(forms, sigma):
        assert own is not None and common is not None
        numbers += [own.variance, own.rate, own.white + noise**2, *common[1:]]
    orders = np.array([[form.order for form in pair if form] for pair in forms])
    kernels = pt.stack([pt.as_tensor(n, dtype="float64") for n in numbers]).reshape((-1, 6))
    return Covariance(x, rising(x), orders, kernels, weights, *matrices)


def is_independent(cov_level: Any) -> bool:
    """Whether a kernel gives the levels no correlation."""
    form = as_matern(cov_level)
    return form is not None and not form.order


def level_graph(cov_level: Any, centres: Any) -> Any:
    """The levels' covariance, or their one variance as (1, 1) if they are independent."""
    form = as_matern(cov_level)
    if form is not None and not form.order:
        return pt.as_tensor(form.white, dtype="float64")[None, None]
    return cov_level(centres)


def kernel_matrices(c: Covariance, regime: Any) -> tuple[Any, Any]:
    """The local and shared kernels (N, N) without white noise, with each row in its own regime."""
    found, rows = [], pt.arange(regime.shape[0])
    for block, matrices in enumerate((c.local, c.shared)):
        variance, rate = c.kernels[regime, 3 * block, None], c.kernels[regime, 3 * block + 1, None]
        if c.local.type.shape[0] != 0:
            found.append(variance * matrices[regime, rows] if matrices.type.shape[0] != 0 else pt.zeros_like(found[0]))
            continue
        r, order = rate * pt.abs(c.x - c.x.T), c.orders[regime, block, None]
        found.append(variance * (1 + (order > 1) * r + (order > 2) * r**2 / 3) * pt.exp(-r))
    return found[0], found[1]
