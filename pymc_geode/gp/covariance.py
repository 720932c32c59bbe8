"""From ``pm.gp.cov`` kernels to the solvers' arrays, choosing the solver on the way."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from pymc_geode.gp.locations import rising
from pymc_geode.gp.solver import (
    LOCAL_RATE,
    LOCAL_VARIANCE,
    SHARED_RATE,
    SHARED_VARIANCE,
    Covariance,
)
from pymc_geode.modelling.graphs import kernel_factors

MAX_DENSE_INPUTS = 8000
EXP_QUAD = 4
# The kernels that the solvers compute themselves: each one's order, and its rate at unit length.
BUILT_IN = {
    pm.gp.cov.Matern12: (1, 1.0),
    pm.gp.cov.Exponential: (1, 0.5),
    pm.gp.cov.Matern32: (2, np.sqrt(3.0)),
    pm.gp.cov.Matern52: (3, np.sqrt(5.0)),
    pm.gp.cov.ExpQuad: (EXP_QUAD, 1.0),
}

type Kernel = pm.gp.cov.BaseCovariance


class Form(NamedTuple):
    """At most one built-in kernel, plus white noise."""

    order: int = 0
    variance: TensorLike = 0.0
    rate: TensorLike = 1.0
    white: TensorLike = 0.0


class KernelTable(NamedTuple):
    """Every regime's kernels and noise in one tensor, in place of ``cov_local`` and its fellows."""

    local: type  # A built-in kernel's class.
    shared: type | None  # The same, or None.
    table: TensorVariable  # (regimes, 6): for each of the two, a variance, an inverse length and white noise.


type Kernels = Kernel | Sequence[Kernel] | KernelTable


def as_form(kernel: Kernel | None, dims: int = 1) -> Form | None:
    """The kernel in that form, or None if it has none."""
    if kernel is None:
        return Form()
    if type(kernel) is pm.gp.cov.WhiteNoise:
        return Form(white=pt.square(kernel.sigma)) if np.ndim(kernel.sigma) == 0 else None
    if type(kernel) in BUILT_IN:
        order, rate = BUILT_IN[type(kernel)]
        if sorted(kernel.active_dims) != list(range(dims)) or not (
            dims == 1 or all(kernel.ls.type.broadcastable)
        ):
            return None
        return Form(order, 1.0, rate / (kernel.ls.ravel()[0] if kernel.ls.ndim else kernel.ls))
    if type(kernel) not in (pm.gp.cov.Add, pm.gp.cov.Prod):
        return None
    factors = kernel_factors(kernel)
    scalars = [f for f in factors if not isinstance(f, pm.gp.cov.BaseCovariance)]
    found = [as_form(f, dims) for f in factors if isinstance(f, pm.gp.cov.BaseCovariance)]
    terms = [term for term in found if term is not None]
    if len(terms) < len(found) or any(map(np.ndim, scalars)):
        return None
    if type(kernel) is pm.gp.cov.Prod:
        if len(terms) > 1:
            return None
        scale = pt.mul(1.0, *scalars)
        return terms[0]._replace(variance=scale * terms[0].variance, white=scale * terms[0].white)
    smooth = [term for term in terms if term.order] or [Form()]
    if scalars or len(smooth) > 1:
        return None
    return smooth[0]._replace(white=sum(term.white for term in terms))


def by_regime(value: object, regimes: int, name: str) -> list:
    """One value per regime, from one for all or a list."""
    values = list(value) if isinstance(value, list | tuple) else [value] * regimes
    if len(values) != regimes:
        raise ValueError(f"{name} has {len(values)} entries, but there are {regimes} regimes.")
    return values


def check_dense_size(n: int, what: str) -> None:
    """Refuse a matrix over too many inputs."""
    if n > MAX_DENSE_INPUTS:
        raise MemoryError(
            f"The dense solver would need {8 * n**2 / 1e9:,.1f} GB per matrix for {what} of "
            f"{n:,} inputs, and its limit is {MAX_DENSE_INPUTS:,}. Matérn kernels on one "
            "input dimension use the state-space solver, which is linear in the inputs."
        )


def _matrices(x: np.ndarray, kernels: Sequence[Kernel | None]) -> TensorVariable:
    """(regimes, N, N), or empty if there are no kernels."""
    if all(kernel is None for kernel in kernels):
        return pt.constant(np.empty((0, 0, 0)))
    check_dense_size(len(x), "a kernel")
    return pt.stack([pt.zeros((len(x), len(x))) if k is None else k(x) for k in kernels])


def _read_kernels(
    x: np.ndarray, cov_local: Kernels, cov_shared: Kernels | None, sigma: TensorLike | None
) -> tuple[np.ndarray, TensorVariable, list[Kernel], list[Kernel]]:
    """The orders, the table, and the local and shared kernels if any of them is not built in."""
    if isinstance(cov_local, KernelTable):
        pair, rates = zip(*(BUILT_IN.get(kind, (0, 1.0)) for kind in cov_local[:2]))
        table = cov_local.table * np.array([1, rates[0], 1, 1, rates[1], 1])
        return np.tile(pair, (table.type.shape[0], 1)), table, [], []
    if getattr(sigma, "ndim", 0):
        sigma = pt.as_tensor(sigma if isinstance(sigma, TensorVariable) else np.asarray(sigma))
        if sigma.ndim > 1:
            raise ValueError("sigma must be one number, or one for each regime.")
        sigma = [sigma[g] for g in range(pt.get_vector_length(sigma))]
    given = {"cov_local": cov_local, "cov_shared": cov_shared, "sigma": sigma}
    regimes = max(len(value) if isinstance(value, list | tuple) else 1 for value in given.values())
    local, shared, sigma = (by_regime(value, regimes, name) for name, value in given.items())
    kernels = [kernel for pair in zip(local, shared) for kernel in pair]
    forms = [form for kernel in kernels if (form := as_form(kernel, x.shape[1])) is not None]
    if len(forms) < len(kernels):
        forms = [Form(variance=float(kernel is not None)) for kernel in kernels]
    else:
        local, shared = [], []
    noises = [pt.where(pt.lt(sd, 0), np.nan, pt.square(sd)) for sd in sigma]  # NaN has no density.
    forms[::2] = [form._replace(white=form.white + v) for form, v in zip(forms[::2], noises)]
    numbers = [pt.as_tensor(number, dtype="float64") for form in forms for number in form[1:]]
    orders = np.reshape([form.order for form in forms], (regimes, 2))
    return orders, pt.stack(numbers).reshape((regimes, 6)), local, shared


def covariance_graph(
    x: np.ndarray,
    cov_local: Kernels,
    cov_shared: Kernels | None,
    sigma: TensorLike | None,
    weights: TensorVariable,
    solver: str | None = None,
) -> Covariance:
    """State space where every regime's kernels allow it, and dense blocks otherwise."""
    if solver not in (None, "dense", "state_space"):
        raise ValueError(f"solver must be None, 'dense' or 'state_space', got {solver!r}.")
    orders, table, local, shared = _read_kernels(x, cov_local, cov_shared, sigma)
    dense = solver == "dense" or x.shape[1] > 1 or bool(local) or EXP_QUAD in orders
    if dense and solver == "state_space":
        raise ValueError(
            "The state-space solver needs one input dimension, and kernels that are each a scaled "
            "Matern12, Matern32 or Matern52 plus white noise."
        )
    matrices = _matrices(x, local), _matrices(x, shared)
    return Covariance(x, rising(x), -orders if dense else orders, table, weights, *matrices)


def is_independent(cov_level: Kernel) -> bool:
    """Whether a kernel gives the levels no correlation."""
    form = as_form(cov_level)
    return form is not None and not form.order


def level_graph(cov_level: Kernel, centres: TensorLike | None) -> TensorVariable:
    """The levels' covariance, or their one variance as (1, 1) if they are independent."""
    form = as_form(cov_level)
    if form is not None and not form.order:
        return pt.as_tensor(form.white, dtype="float64")[None, None]
    return cov_level(centres)


def kernel_matrices(
    c: Covariance[TensorVariable], regime: TensorVariable
) -> tuple[TensorVariable, TensorVariable]:
    """The local and shared kernels (N, N) without white noise, with each row in its own regime."""
    found: list[TensorVariable] = []
    rows, distance = pt.arange(regime.shape[0]), pt.sqrt(pt.square(c.x[:, None] - c.x).sum(axis=2))
    blocks = (c.local, LOCAL_VARIANCE, LOCAL_RATE), (c.shared, SHARED_VARIANCE, SHARED_RATE)
    for block, (matrices, *columns) in enumerate(blocks):
        variance, rate = (c.kernels[regime, column, None] for column in columns)
        if c.local.type.shape[0] != 0:
            found.append(
                variance * matrices[regime, rows]
                if matrices.type.shape[0] != 0
                else pt.zeros_like(found[0])
            )
            continue
        r, order = rate * distance, abs(c.orders[regime, block, None])
        matern = (1 + (order > 1) * r + (order > 2) * r**2 / 3) * pt.exp(-r)
        found.append(variance * pt.where(pt.eq(order, EXP_QUAD), pt.exp(-(r**2) / 2), matern))
    return found[0], found[1]
