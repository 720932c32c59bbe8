"""The ``MultiOutputGP`` distribution."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorLike, TensorVariable

from pymc_geode.gp.arguments import (
    Definition,
    Mean,
    read_loadings,
    read_mean,
    read_partition,
    read_scale,
    read_weights,
)
from pymc_geode.gp.covariance import (
    Kernel,
    Kernels,
    check_dense_size,
    covariance_graph,
    is_independent,
    level_graph,
)
from pymc_geode.gp.density import MultiOutputGPRV, Parameters, split
from pymc_geode.gp.locations import as_numbers, input_frame, piece_centres
from pymc_geode.gp.partition import PieceCentres
from pymc_geode.gp.posterior import add_conditional
from pymc_geode.gp.unknowns import Coefficients, Unobserved, gap_reference
from pymc_geode.modelling.graphs import constant_value, observation, register
from pymc_geode.modelling.observing import observed_through
from pymc_geode.tables.alignment import Side
from pymc_geode.tables.inputs import Table, as_table, oriented, per_row_table

INTEGRATED_BY_DEFAULT = 1000  # Observed entries: up to here gaps are integrated out, then sampled.


def _in_memory(table: Table) -> Table:
    """The solvers need every entry at once."""
    return replace(table, values=np.array(table.values, float, order="C"))


def _read_observed(data: object, rows: Side, columns: Side) -> TensorVariable:
    """Data from ``pm.observe``, in the order of the GP's inputs and outputs."""
    table = as_table(oriented(data, rows.dim, columns.dim), ("input", "output"), vector=0)
    return observation(
        _in_memory(table.with_rows(rows, "the data").with_columns(columns, "the data"))
    )


def _sides(x: object, table: Table | None, shape: Sequence[int] | None) -> tuple[Side, Side | None]:
    """The inputs and the outputs, labelled as the data is, or else as x is."""
    rows = Side.of_rows(len(input_frame(x)), x)
    if table is not None:
        return table.row_side if table.indexed else rows, table.column_side
    if shape is not None and (len(shape) < 2 or shape[-2] != rows.size):
        raise ValueError(
            f"x has {rows.size} inputs, but the data has shape {tuple(map(int, shape))}."
        )
    return rows, None if shape is None else Side(int(shape[-1]), noun="output")


class MultiOutputGP(pm.Continuous):
    """Many outputs over shared inputs, independent between pieces except through their levels.

    The latent functions are integrated out. With only the required arguments, every output is a
    shared level per piece, plus its own local GP, plus noise.

    Parameters
    ----------
    x : array of shape (N,) or (N, P)
        Numbers, or dates, which count in days.
    z : Partition variable, or array of shape (N,)
        Each input's piece.
    cov_level : pm.gp.cov kernel
        Between the pieces' levels, at their mean inputs. ``WhiteNoise`` makes them independent.
    cov_local : pm.gp.cov kernel, or a list with one per regime
        Of each output's own process within a piece.
    sigma : scalar, or one per regime
        The noise's standard deviation.
    mu : tensor_like that broadcasts to (N, D), or a function, optional
        A function, such as a ``pm.gp.mean``, takes (n, P) inputs and returns (n,) or (n, D).
    scale : tensor_like of shape (D,), optional
        Each output's unit: the model is for ``(Y - mu) / scale``.
    cov_shared : pm.gp.cov kernel, or a list with one per regime, optional
        Of a process within each piece that the outputs share.
    loadings : array of shape (D, R), or Basis, optional
        Orthogonal columns, each with its own levels and shared process. By default a column of ones.
    amplitudes : tensor_like of shape (R,) or (3, R), optional
        Multiplies each loading. Three rows apply apart to the levels, to the shared process, and
        to the ``WhiteNoise`` terms of ``cov_shared``.
    regimes : array of shape (N,), optional
        Each input's regime, for a fixed ``z``. A ``Partition`` carries its own.
    regressors : array of shape (N, Q), optional
        Adds the variable ``{name}_coefficients`` (Q, D), in units of ``scale``.
    coefficient_sd : array that broadcasts to (Q, R + 1)
        Their prior, along each loading and then in all other directions.
    gaps : {"integrate", "sample"}, optional
        Both are exact. The first factorises a dense matrix over the observed entries, and is the
        default up to 1,000 of them. The second adds the variable ``{name}_unobserved``.
    solver : {"state_space", "dense"}, optional
        By default state space, wherever the kernels allow it.

    See Also
    --------
    as_fit : Predictions, filled gaps and LOO from the model's posterior.

    Examples
    --------
    >>> x, Y = np.arange(20.0), np.random.default_rng(0).normal(size=(20, 3))
    >>> level, local = pm.gp.cov.WhiteNoise(2.0), 0.1 * pm.gp.cov.Matern32(1, 5.0)
    >>> with pm.Model():
    ...     y = pmg.MultiOutputGP("y", x, x >= 12, level, local, pm.HalfNormal("sd"), observed=Y)
    ...     ahead = pmg.MultiOutputGP.conditional("ahead", y, [20, 21])
    >>> ahead.type.shape
    (2, 3)
    """

    rv_type, rv_op = MultiOutputGPRV, MultiOutputGPRV.rv_op

    def __new__(
        cls,
        name: str,
        x: object,
        *args: object,
        observed: object = None,
        gaps: str | None = None,
        regressors: object = None,
        coefficient_sd: TensorLike = 1.0,
        **kwargs: Any,
    ) -> TensorVariable:
        if gaps not in (None, "integrate", "sample"):
            raise ValueError(f"gaps must be None, 'integrate' or 'sample', got {gaps!r}.")
        model, dims = pm.modelcontext(None), kwargs.get("dims") or (None, None)
        table = None
        if observed is not None and not isinstance(observed, Variable):
            given = oriented(observed, *dims[-2:])
            table = _in_memory(as_table(given, ("input", "output"), vector=0, name="observed"))
            scan, observed = table.scan, observation(table)
            kwargs["shape"] = table.shape
            if scan.gaps.nnz and (
                gaps == "sample" or (not gaps and scan.count.sum() > INTEGRATED_BY_DEFAULT)
            ):
                reference = gap_reference(table)
                kwargs["unobserved"] = register(Unobserved, f"{name}_unobserved", *reference)
        elif observed is not None:
            kwargs["shape"] = tuple(observed.shape.eval(mode="FAST_COMPILE"))
        elif "shape" not in kwargs and dims[-1] is not None:
            kwargs["shape"] = tuple(
                int(model.dim_lengths[d].eval(mode="FAST_COMPILE")) for d in dims
            )
        rows, columns = _sides(x, table, kwargs.get("shape"))
        if table is None and columns and model.coords.get(dims[-1]) is not None:
            columns = Side(columns.size, pd.Index(model.coords[dims[-1]]), dims[-1], "output")
        unit, _ = read_loadings(kwargs.get("loadings"), columns)
        columns = columns or Side(len(unit), noun="output")
        if regressors is not None:
            design = per_row_table(regressors, rows, "regressors")
            variance = np.square(coefficient_sd) * np.ones((design.shape[1], unit.shape[1] + 1))
            if design.scan.gaps.nnz or not ((variance > 0) & (variance < np.inf)).all():
                raise ValueError("regressors must have no gaps, and coefficient_sd be positive.")
            named = (model.name_for("regressor"), dims[-1]) if dims[-1] else None
            if named and named[0] not in model.dim_lengths:
                model.add_coord(named[0], length=design.shape[1])
            prior = register(Coefficients, f"{name}_coefficients", unit, variance, dims=named)
            kwargs["trend"] = design, prior
        rv = super().__new__(
            cls, name, x, *args, observed=observed, sides=(rows, columns), **kwargs
        )
        return observed_through(rv, partial(_read_observed, rows=rows, columns=columns))

    @classmethod
    def dist(
        cls,
        x: object,
        z: object,
        cov_level: Kernel,
        cov_local: Kernels,
        sigma: TensorLike | None,
        *,
        mu: Mean = 0.0,
        scale: TensorLike = 1.0,
        cov_shared: Kernels | None = None,
        loadings: object = None,
        amplitudes: TensorLike = 1.0,
        regimes: object = None,
        solver: str | None = None,
        trend: tuple[Table, TensorVariable] | None = None,
        unobserved: TensorVariable | None = None,
        sides: tuple[Side, Side] | None = None,
        **kwargs: Any,
    ) -> TensorVariable:
        """The unnamed distribution. Give ``shape=(N, D)`` unless there are ``loadings``."""
        rows, columns = sides or _sides(x, None, kwargs.get("shape"))
        unit, lengths = read_loadings(loadings, columns)
        columns, frame = columns or Side(len(unit), noun="output"), input_frame(x, rows)
        if isinstance(z, Variable) and not frame.index.equals(input_frame(x).index):
            raise ValueError("With a symbolic z, x and the data need their rows in the same order.")
        at, weights = as_numbers(frame), read_weights(amplitudes, lengths)
        shape = kwargs.get("shape")
        if shape is not None and shape[-2] != len(at):
            raise ValueError(f"x has {len(at)} inputs, but the data has {shape[-2]} rows.")
        covariance = covariance_graph(at, cov_local, cov_shared, sigma, weights, solver)

        labels = read_partition(z, regimes, rows, len(covariance.orders), columns.size)
        fixed, centres = constant_value(labels), None
        if covariance.is_dense:
            longest = len(at) if fixed is None else np.unique(fixed, return_counts=True)[1].max()
            check_dense_size(int(longest), "a piece")
        if fixed is not None:
            centres = piece_centres(at, covariance.order, fixed.astype(np.int64))
        elif not is_independent(cov_level):
            padded, count = PieceCentres()(at, covariance.order, labels)
            centres = padded[:count]
        design, coefficients = trend or (None, np.empty((0, columns.size)))
        rest = Parameters(
            labels=labels,
            level=level_graph(cov_level, centres),
            loadings=unit,
            mu=read_mean(mu, at, rows, columns),
            scale=read_scale(scale, columns),
            regressors=np.array(design.values, float) if design else np.empty((len(at), 0)),
            coefficients=coefficients,
            unobserved=np.empty(0) if unobserved is None else unobserved,
        )
        function = mu if callable(mu) else None
        written = Definition(
            frame, cov_level, cov_local, cov_shared, sigma, solver, function, design
        )
        return super().dist([written, *covariance, *rest], **kwargs)

    def support_point(
        rv: TensorVariable, size: TensorVariable, *params: TensorVariable
    ) -> TensorVariable:
        """The mean."""
        return pt.full_like(rv, split(params)[1].mu)

    conditional = staticmethod(add_conditional)
