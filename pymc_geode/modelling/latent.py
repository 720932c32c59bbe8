"""A table's layer of columns inside a PyMC graph: to latent rows for densities, and back for draws."""

import warnings

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import generate_fallback_impl, numba_funcify
from pytensor.tensor.variable import TensorVariable

from pymc_geode.columns.layer import Columns
from pymc_geode.modelling.graphs import observation, observed_table, refuse_gaps, with_length
from pymc_geode.tables.inputs import as_table


class _LayerOp(Op):
    __props__ = ("layer",)

    def __init__(self, layer: Columns) -> None:
        self.layer = layer

    def __str__(self) -> str:
        return type(self).__name__


@numba_funcify.register(_LayerOp)
def _for_numba(op: _LayerOp, node: Apply, **kwargs: object) -> object:
    """These work on whole tables, so calling back into Python costs too little to warn of."""
    with warnings.catch_warnings(action="ignore"):
        return generate_fallback_impl(op, node, **kwargs)


class ToLatent(_LayerOp):
    """Rows (..., D) as latent rows, and what each row's log density gains by the change."""

    def make_node(self, value: TensorVariable) -> Apply:
        shape = value.type.shape
        outputs = [pt.tensor(dtype="float64", shape=own) for own in (shape, shape[:-1])]
        return Apply(self, [value], outputs)

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[object]]) -> None:  # type: ignore[override]
        shape = inputs[0].shape
        latent, offsets = self.layer.one_version(as_table(inputs[0].reshape(-1, shape[-1])))
        outputs[0][0] = np.array(latent.values, float).reshape(shape)
        outputs[1][0] = offsets.reshape(shape[:-1]).copy()


class FromLatent(_LayerOp):
    """Latent rows (..., D) as possible values."""

    def make_node(self, value: TensorVariable) -> Apply:
        return Apply(self, [value], [value.type()])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[object]]) -> None:  # type: ignore[override]
        outputs[0][0] = self.layer.maps.from_latent(inputs[0])


def latent_value(
    layer: Columns | None, value: TensorVariable
) -> tuple[TensorVariable, np.ndarray | TensorVariable | float]:
    """The rows that the Gaussian model scores, and what to add to each one's log density.

    Constant rows give constants.
    """
    if layer is None or not layer.moves_values:
        return value, 0.0
    if (table := observed_table(value, vector=1)) is None:
        checked = with_length(refuse_gaps(value), layer.table.shape[1], "Each row", "column")
        latent, offsets = ToLatent(layer)(checked)
        return latent, offsets.ravel()
    rows, offsets = layer.one_version(table)
    if (
        layer.limits is not None
        and (rows.scan.count < rows.shape[0])[~np.isnan(layer.limits)].any()
    ):
        raise ValueError(
            "In a wide table, only the training rows can be observed with values below "
            "detection_limit. Score new rows with fit.logpdf, or fit the basis on all rows."
        )
    return observation(rows), offsets


def possible_values(layer: Columns | None, latent: TensorVariable) -> TensorVariable:
    """Draws of latent rows, as the caller's values."""
    return latent if layer is None else FromLatent(layer)(latent)
