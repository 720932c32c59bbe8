"""A PyTensor mode that compiles nothing, for small graphs whose time goes to a kernel or to BLAS.

Numba would take seconds to compile each of them, and PyTensor's own Python mode spends twenty times
as long on its checks as NumPy does on the arithmetic.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from pytensor.compile.mode import Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant
from pytensor.link.basic import JITLinker
from pytensor.scalar import Add, Cast, Clip, Mul
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape

type Function = Callable[..., Any]
PLAIN: dict[type, Function] = {Dot: np.dot, Reshape: np.ndarray.reshape}


def _elementwise(node: Apply) -> Function | None:
    op, dtype = node.op.scalar_op, node.outputs[0].dtype
    if isinstance(op, Cast):
        return partial(np.array, dtype=dtype)
    if dtype != "float64" or all(variable.dtype != dtype for variable in node.inputs):
        return None  # NumPy and PyTensor might then disagree about the result's type.
    if isinstance(op, Add | Mul):
        ufunc = partial(np.add if isinstance(op, Add) else np.multiply, dtype=dtype)
        return ufunc if len(node.inputs) == 2 else lambda *values: reduce(ufunc, values)
    if isinstance(op, Clip):
        return lambda value, low, high: np.minimum(np.maximum(value, low), high)
    return getattr(np, getattr(op, "nfunc_spec", [""])[0], None)


def _direct(node: Apply) -> Function | None:
    """NumPy's own function, for the commonest kinds of node."""
    op = node.op
    if type(op) is Elemwise:
        return _elementwise(node)
    if type(op) is DimShuffle:
        order = [*op.shuffle, *op.drop]
        index = (
            *(None if axis == "x" else slice(None) for axis in op.new_order),
            *[0] * len(op.drop),
        )
        return lambda value: value.transpose(order)[index]
    if type(op) is Sum and node.inputs[0].dtype == "float64":
        return partial(np.add.reduce, axis=op.axis)
    return PLAIN.get(type(op))


def _step(node: Apply, storage: dict[Any, list[Any]]) -> Callable[[], Any]:
    """Computes a node's outputs in ``storage`` from its inputs there."""
    inputs, outputs = ([storage[v] for v in group] for group in (node.inputs, node.outputs))
    if function := _direct(node):

        def direct() -> None:
            outputs[0][0] = np.asarray(function(*[cell[0] for cell in inputs]))

        return direct
    done = {variable: [True] for variable in (*node.inputs, *node.outputs)}
    return node.op.make_thunk(node, storage, done, [], impl="py")


def _held(fgraph: Any, order: list[Apply]) -> tuple[list[Any], list[Apply]]:
    """The shared variables of fixed shape, and the inner nodes that follow from them alone.

    That is how PyMC hands NUTS the other steps' values, which stay put along a trajectory.
    """
    roots = [v for v in fgraph.inputs if None not in getattr(v.type, "shape", [None])]
    roots = [v for v in roots if isinstance(v, SharedVariable)]
    known, nodes = set(roots), []
    for node in order:
        inner = set(node.outputs).isdisjoint(fgraph.outputs)
        if inner and all(v in known or isinstance(v, Constant) for v in node.inputs):
            known.update(node.outputs)
            nodes.append(node)
    return roots, nodes


class _NumpyLinker(JITLinker):
    incompatible_rewrites = ("fusion", "inplace", "BlasOpt", "cxx_only")

    def fgraph_convert(self, fgraph: Any, order: Any, storage_map: Any, **kwargs: Any) -> Function:
        def runner(nodes: list[Apply]) -> Callable[[], None]:
            steps = [_step(node, storage_map) for node in nodes]
            results = [storage_map[output] for node in nodes for output in node.outputs]

            def run() -> None:
                for cell in results:  # Or a node might write over what an earlier call returned.
                    cell[0] = None
                for step in steps:
                    step()

            return run

        roots, held = _held(fgraph, order)
        prepare, finish = runner(held), runner([node for node in order if node not in held])
        seen: list[bytes] | None = None

        def evaluate() -> list[Any]:
            nonlocal seen
            if (contents := [storage_map[root][0].tobytes() for root in roots]) != seen:
                seen = None  # In case it is interrupted.
                prepare()
                seen = contents
            finish()
            return [storage_map[output][0] for output in fgraph.outputs]

        return evaluate

    def create_thunk_inputs(self, storage_map: Any) -> list[Any]:
        return []

    def jit_compile(self, fn: Function) -> Function:
        return np.errstate(all="ignore")(fn)


INTERPRETED = Mode(_NumpyLinker(), "fast_run")
