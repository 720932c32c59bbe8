"""From ``pm.gp.cov`` kernels to the solvers' arrays, choosing the solver on the way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.spatial.distance import cdist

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


class KernelTable(NamedTuple):
    """Every regime's kernels and noise in one tensor, in place of ``cov_local`` and its fellows."""

    local: Any  # A stationary kernel's class.
    shared: Any  # The same, or None.
    table: Any  # (regimes, 6): for each of the two, a variance, an inverse length and white noise.

    def kernels(self, which: int, dims: int) -> list[Any]:
        """Each regime's kernel, without its variance or white noise."""
        kind, rates = self[which], self.table[:, 3 * which + 1]
        return [kind and kind(dims, ls_inv=rates[g]) for g in range(self.table.type.shape[0])]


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


def _matrices(x: np.ndarray, kernels: Sequence[Any]) -> Any:
    """(regimes, N, N), or empty if there are no kernels."""
    if all(kernel is None for kernel in kernels):
        return pt.constant(np.empty((0, 0, 0)))
    if len(x) > MAX_DENSE_INPUTS:
        raise MemoryError(
            f"The dense solver would need {8 * len(x) ** 2 / 1e9:,.1f} GB per kernel matrix for "
            f"{len(x):,} inputs, and its limit is {MAX_DENSE_INPUTS:,}. Matérn kernels on one "
            "input dimension use the state-space solver, which is linear in the inputs."
        )
    return pt.stack(
        [pt.zeros((len(x), len(x))) if k is None else kernel_matrix(k, x) for k in kernels]
    )


def kernel_matrix(kernel: Any, x: np.ndarray) -> Any:
    """``kernel(x)``. Under one length scale, distances are found once rather than per gradient."""
    if type(kernel) in (pm.gp.cov.Add, pm.gp.cov.Prod):
        parts = [
            kernel_matrix(f, x) if isinstance(f, pm.gp.cov.BaseCovariance) else f
            for f in kernel_factors(kernel)
        ]
        return (pt.add if type(kernel) is pm.gp.cov.Add else pt.mul)(*parts)
    if type(kernel) in (*MATERNS, pm.gp.cov.ExpQuad) and kernel.ls.ndim == 0:
        at = x[:, kernel.active_dims]
        return kernel.full_from_distance(cdist(at, at) / kernel.ls)
    return kernel(x)


def covariance_graph(
    x: np.ndarray,
    cov_local: Any,
    cov_shared: Any,
    sigma: Any,
    weights: Any,
    solver: str | None = None,
) -> Covariance:
    """State space where every regime's kernels allow it, and dense blocks otherwise."""
    if solver not in (None, "dense", "state_space"):
        raise ValueError(f"solver must be None, 'dense' or 'state_space', got {solver!r}.")
    if isinstance(cov_local, KernelTable):
        local, shared = (cov_local.kernels(which, x.shape[1]) for which in (0, 1))
    else:
        if np.ndim(sigma) and not isinstance(sigma, list | tuple):
            sigma = [sigma[g] for g in range(pt.get_vector_length(sigma))]
        given = {"cov_local": cov_local, "cov_shared": cov_shared, "sigma": sigma}
        regimes = max(
            len(value) if isinstance(value, list | tuple) else 1 for value in given.values()
        )
        local, shared, sigma = (by_regime(value, regimes, name) for name, value in given.items())
    forms: list[Any] = [as_matern(kernel) for pair in zip(local, shared) for kernel in pair]
    dense = solver == "dense" or x.shape[1] > 1 or any(form is None for form in forms)
    if dense and solver == "state_space":
        raise ValueError(
            "The state-space solver needs one input dimension, and kernels that are each a scaled "
            "Matern12, Matern32 or Matern52 plus white noise."
        )
    if dense:
        forms = [Matern(variance=float(k is not None)) for pair in zip(local, shared) for k in pair]
    if isinstance(cov_local, KernelTable):
        rates = [MATERNS.get(kind, (0, 1.0))[1] for kind in cov_local[:2]]
        table = cov_local.table * np.array([1, rates[0], 1, 1, rates[1], 1])
    else:
        forms[::2] = [
            form._replace(white=form.white + sd**2) for form, sd in zip(forms[::2], sigma)
        ]
        numbers = [pt.as_tensor(number, dtype="float64") for form in forms for number in form[1:]]
        table = pt.stack(numbers).reshape((len(local), 6))
    orders = np.reshape([form.order for form in forms], (-1, 2))
    matrices = [_matrices(x, kernels if dense else []) for kernels in (local, shared)]
    return Covariance(x, rising(x), orders, table, weights, *matrices)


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
    found: list[Any] = []
    rows = pt.arange(regime.shape[0])
    for block, matrices in enumerate((c.local, c.shared)):
        variance, rate = c.kernels[regime, 3 * block, None], c.kernels[regime, 3 * block + 1, None]
        if c.local.type.shape[0] != 0:
            found.append(
                variance * matrices[regime, rows]
                if matrices.type.shape[0] != 0
                else pt.zeros_like(found[0])
            )
            continue
        r, order = rate * pt.abs(c.x - c.x.T), c.orders[regime, block, None]
        found.append(variance * (1 + (order > 1) * r + (order > 2) * r**2 / 3) * pt.exp(-r))
    return found[0], found[1]
