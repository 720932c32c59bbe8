"""The arguments of ``MultiOutputGP``, checked and lined up with its inputs and outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorLike, TensorVariable

from pymc_geode.density.basis import Basis
from pymc_geode.gp.covariance import Kernel, Kernels, by_regime
from pymc_geode.gp.partition import PartitionRV
from pymc_geode.modelling.graphs import parameters, unwrapped
from pymc_geode.tables.alignment import Side
from pymc_geode.tables.forms import as_array
from pymc_geode.tables.inputs import Table, as_table, per_row_table

type Mean = TensorLike | pd.Series | pd.DataFrame | Callable[[np.ndarray], TensorLike]


@dataclass(frozen=True, eq=False)
class Definition:
    """A GP as it was written, from which it can be extended to new inputs."""

    inputs: pd.DataFrame
    cov_level: Kernel
    cov_local: Kernels
    cov_shared: Kernels | None
    sigma: TensorLike | None
    solver: str | None
    mean_function: Callable[[np.ndarray], TensorLike] | None
    regressors: Table | None


def _broadcasting(value: object, shape: tuple[int, ...], name: str) -> TensorVariable:
    """A tensor with as many axes as ``shape``, each of that length or of length 1."""
    if not isinstance(value, Variable | list | tuple):
        value = as_array(value, name).astype(float)
    tensor = pt.as_tensor(value)
    message = f"{name} must broadcast to {shape}"
    lengths = list(zip(tensor.type.shape[::-1], shape[::-1]))
    if tensor.ndim > len(shape) or any(got not in (None, 1, wanted) for got, wanted in lengths):
        raise ValueError(f"{message}, got shape {tensor.type.shape}.")
    if isinstance(value, np.ndarray) and not np.isfinite(value).all():
        raise ValueError(f"{name} must be finite.")
    tensor = pt.atleast_Nd(tensor, n=len(shape))
    # A length that pm.set_data could change never broadcasts, so it must be the whole.
    open_axes = [axis for axis, n in enumerate(tensor.type.shape) if n is None]
    if not open_axes:
        return tensor
    fits = [pt.eq(tensor.shape[axis], shape[axis]) for axis in open_axes]
    tensor = CheckAndRaise(ValueError, f"{message}.")(tensor, *fits)
    return pt.specify_shape(tensor, [n or whole for n, whole in zip(tensor.type.shape, shape)])


def _whole(tensor: TensorVariable, zeros: np.ndarray) -> TensorVariable:
    """Broadcast, keeping a constant constant."""
    return pt.constant(tensor.data + zeros) if hasattr(tensor, "data") else tensor + zeros


def _is_labelled(value: object) -> bool:
    return isinstance(value, pd.Series | pd.DataFrame | xr.DataArray) and value.ndim > 0


def read_mean(mu: Mean, x: np.ndarray, rows: Side, columns: Side) -> TensorVariable:
    """(N, D) or (1, D). A vector is by output, unless it comes from a function or D is 1."""
    if callable(mu):
        mu = pt.as_tensor(mu(x))
        mu = mu[:, None] if mu.ndim == 1 else mu
    elif _is_labelled(mu) and np.ndim(mu) == 2:
        table = per_row_table(mu, rows, "mu")
        mu = (table if table.shape[1] == 1 else table.with_columns(columns, "mu")).values
    elif _is_labelled(mu):
        by_row = columns.size == 1 or getattr(mu, "dims", None) == (rows.dim,)
        mu = rows.numbers(mu, "mu")[:, None] if by_row else columns.numbers(mu, "mu")
    elif columns.size == 1 and not isinstance(mu, list) and np.ndim(mu) == 1:
        mu = mu[:, None]  # type: ignore[index]
    mean = _broadcasting(_plain(mu, 2), (rows.size, columns.size), "mu")
    return _whole(mean, np.zeros((1, columns.size)))


def _plain(value: object, ndim: int) -> object:
    """Numbers with their leading axes already added, so that they stay one constant."""
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Variable) for item in items):
        return value
    return np.array(as_array(value, "a parameter"), float, ndmin=ndim)


def read_scale(scale: TensorLike | pd.Series, columns: Side) -> TensorVariable:
    """(D,)."""
    scale = _plain(columns.numbers(scale, "scale") if _is_labelled(scale) else scale, 1)
    if isinstance(scale, np.ndarray) and not (scale > 0).all():
        raise ValueError("scale must be positive.")
    return _whole(_broadcasting(scale, (columns.size,), "scale"), np.zeros(columns.size))


def read_weights(amplitudes: TensorLike, lengths: np.ndarray) -> TensorVariable:
    """(3, R): the variances along unit loadings."""
    amplitudes = _broadcasting(_plain(amplitudes, 2), (3, len(lengths)), "amplitudes")
    return pt.square(amplitudes) * np.tile(lengths, (3, 1))


def read_loadings(loadings: object, columns: Side | None) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal columns, and their squared lengths."""
    if loadings is None:
        if columns is None:
            raise ValueError(
                "Give the number of outputs through observed, shape, dims or loadings."
            )
        loadings = np.ones(columns.size)
    given = loadings.axes if isinstance(loadings, Basis) else loadings
    table = as_table(given, ("output", "loading"), vector=0, name="loadings")
    values = np.asarray((table.with_rows(columns, "loadings") if columns else table).values, float)
    lengths = np.square(values).sum(axis=0)
    unit = values / np.sqrt(np.where(lengths > 0, lengths, np.nan))
    if not np.allclose(unit.T @ unit, np.eye(len(lengths)), atol=1e-6):
        raise ValueError(f"loadings needs orthogonal columns, and these {unit.shape} are not.")
    q, r = np.linalg.qr(unit)
    return q * np.sign(r.diagonal()), lengths


def read_partition(
    z: object, regimes: object, rows: Side, n_regimes: int, n_outputs: int
) -> TensorVariable:
    """(N,) labels: each input's piece times the number of regimes, plus its regime."""
    n, unused = rows.size, n_regimes > 1 and regimes is None
    if isinstance(z, Variable):
        source = unwrapped(z)
        if learned := bool(source.owner and isinstance(source.owner.op, PartitionRV)):
            by_regime([None] * n_regimes, int(parameters(source)[2].data), "The list of kernels")
        if regimes is not None or z.ndim != 1 or z.type.shape[0] not in (None, n):
            raise ValueError(f"A symbolic z needs {n} labels, which carry their own regimes.")
        if z.dtype.startswith("float"):
            raise TypeError(f"A symbolic z must hold integers, got {z.dtype}.")
        unused = unused and not learned and n_regimes == n_outputs
    if unused:
        raise ValueError(
            f"sigma or the kernels have {n_regimes} entries, which stand for regimes, but no input "
            "has a regime. Pass `regimes=`; or, for a unit per output, `scale=`."
        )
    if isinstance(z, Variable):
        if z.type.shape[0] == n:
            return z
        check = CheckAndRaise(ValueError, f"z needs a label for each of the {n} inputs.")
        return pt.specify_shape(check(z, pt.eq(z.shape[0], n)), n)
    regime = np.zeros(n, int) if regimes is None else rows.values(regimes, "regimes")
    if not np.isin(regime, np.arange(n_regimes)).all():
        raise ValueError(f"regimes needs a number from 0 to {n_regimes - 1} for each input.")
    codes = rows.codes(z, "the partition")
    labels = codes * n_regimes + regime.astype(int)
    if len(np.unique(labels)) > codes.max() + 1:
        raise ValueError("Every input in a piece must have the same regime.")
    return pt.constant(labels)
