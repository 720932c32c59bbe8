"""Kernels as nodes of a PyTensor graph, native under the C and Numba backends."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply, Variable
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor.variable import TensorVariable

from pymc_geode.kernels.bridge import LibraryOp, dtype_of, library_of
from pymc_geode.kernels.declarations import Declaration, Parameter

SLOT_WORDS = 7  # The size of python.h's Slot: an address, a number of axes, and their lengths.
NO_MEMORY = -1  # As in common.h.


def _by_name(slots: Sequence[Parameter], values: Iterable[object]) -> SimpleNamespace:
    """Values as attributes, with a record's fields under the record."""
    named = SimpleNamespace()
    for slot, value in zip(slots, values, strict=True):
        holder = named
        for record in slot.path.split(".")[:-1]:
            holder = vars(holder).setdefault(record, SimpleNamespace())
        setattr(holder, slot.name, value)
    return named


class KernelOp(LibraryOp):
    """A kernel that takes its inputs, then its outputs, which start as zeros.

    A subclass names its ``library`` and ``kernel``. It is called with the kernel's inputs, records
    included. If it defines ``gradients``, its first output can be differentiated once. Any other
    derivative raises.
    """

    __props__ = ()
    kernel: ClassVar[str]

    @property
    def declaration(self) -> Declaration:
        """Of the kernel."""
        return self.library.declarations[self.kernel]

    @property
    def input_slots(self) -> list[Parameter]:
        """One for each input of a node."""
        return [slot for slot in self.declaration.slots if not slot.is_output]

    @property
    def output_slots(self) -> list[Parameter]:
        """One for each output of a node."""
        return [slot for slot in self.declaration.slots if slot.is_output]

    def output_shapes(self, length: str, value: str) -> list[list[str]]:
        """As code. The templates are those of :meth:`Declaration.spell`."""
        return [
            [self.declaration.spell(formula, length, value) for formula in slot.shape or ()]
            for slot in self.output_slots
        ]

    def named(self, *arguments: object) -> SimpleNamespace:
        """Apply the kernel, and return its outputs by name."""
        return _by_name(self.output_slots, self.make_node(*arguments).outputs)

    def gradients(
        self, inputs: SimpleNamespace, outputs: SimpleNamespace, cotangent: TensorVariable
    ) -> dict[str, TensorVariable]:
        """The first output's cotangent, pulled back to inputs named like ``"rows.scores"``."""
        return {}

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[dtype_of(slot) == "float64"] * len(node.outputs) for slot in self.input_slots]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Sequence[Any]
    ) -> list[Variable]:
        found = {}
        if all(isinstance(other.type, DisconnectedType) for other in cotangents[1:]):
            named = _by_name(self.input_slots, inputs), _by_name(self.output_slots, outputs)
            found = self.gradients(*named, cotangents[0])
        why = "pymc-geode's kernels give first derivatives of a log density, and no others."
        return [
            found.get(slot.path, grad_not_implemented(self, i, inputs[i], why))
            if dtype_of(slot) == "float64"
            else DisconnectedType()()
            for i, slot in enumerate(self.input_slots)
        ]

    def _converted(self, slot: Parameter, value: Any) -> TensorVariable:
        tensor = pt.as_tensor(value)
        if slot.shape is not None:
            if tensor.ndim != len(slot.shape):
                raise ValueError(
                    f"`{slot.path}` has {tensor.ndim} axes, but must have shape "
                    f"({', '.join(slot.shape)})."
                )
            if not np.can_cast(tensor.dtype, dtype_of(slot), "same_kind"):
                raise TypeError(f"`{slot.path}` must be {dtype_of(slot)}, got {tensor.dtype}.")
        return tensor.astype(dtype_of(slot))

    def make_node(self, *values: Any) -> Apply:
        if len(values) != len(self.input_slots):  # Some are records.
            names = [p.name for p in self.declaration.passed if not p.is_output]
            given = SimpleNamespace(**dict(zip(names, values, strict=True)))
            values = tuple(attrgetter(slot.path)(given) for slot in self.input_slots)
        inputs = list(map(self._converted, self.input_slots, values))
        # NaN stands for a size that is unknown until the graph runs.
        known = {
            "shapes": [[np.nan if n is None else n for n in x.type.shape] for x in inputs],
            "values": [getattr(x, "data", np.nan) for x in inputs],
        }
        templates = "shapes[{slot}][{axis}]", "values[{slot}]"

        def static(code: str) -> int | None:
            return int(size) if (size := eval(code, known)) >= 0 else None

        for slot, tensor in zip(self.input_slots, inputs):
            for axis, (formula, n) in enumerate(zip(slot.shape or (), tensor.type.shape)):
                wanted = static(self.declaration.spell(formula, *templates))
                if None not in (n, wanted) and n != wanted:
                    raise ValueError(
                        f"`{slot.path}` has length {n} on axis {axis}, but needs {wanted}: its "
                        f"shape must be {self.declaration.explain(slot)}."
                    )
        outputs = [
            pt.tensor(dtype=dtype_of(slot), shape=tuple(map(static, shape)))
            for slot, shape in zip(self.output_slots, self.output_shapes(*templates), strict=True)
        ]
        return Apply(self, inputs, outputs)

    def _sizes(self, shapes: Sequence[Sequence[Any]], values: Sequence[Any]) -> list[list[Any]]:
        """The outputs' shapes, from those of the inputs and their values, symbolic or not."""
        formulas = self.output_shapes("shapes[{slot}][{axis}]", "values[{slot}]")
        scope = {"shapes": shapes, "values": values}
        return [[eval(code, scope) for code in shape] for shape in formulas]

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple[Any, ...]]:
        return [tuple(shape) for shape in self._sizes(shapes, node.inputs)]

    def perform(self, node: Apply, inputs: Any, storage: Any) -> None:
        shapes = self._sizes([np.shape(value) for value in inputs], inputs)
        for cell, shape, output in zip(storage, shapes, node.outputs):
            cell[0] = np.zeros([max(n, 0) for n in shape], output.type.dtype)
        self.library.exports[self.kernel][0](*inputs, *[cell[0] for cell in storage])

    def c_code(self, node: Apply, name: str, inputs: Any, outputs: Any, sub: Any) -> str:
        templates = "PyArray_DIM(given[{slot}], {axis})", "*(Index *)PyArray_DATA(given[{slot}])"
        lines = [f"{{ PyArrayObject *given[] = {{{', '.join(inputs)}}};"]
        for out, shape, variable in zip(outputs, self.output_shapes(*templates), node.outputs):
            sizes = "".join(f"larger({size}, 0), " for size in shape)
            lines.append(
                f"{{ npy_intp sizes[] = {{{sizes}0}}; Py_XDECREF({out}); {out} = (PyArrayObject *)"
                f"PyArray_ZEROS({len(shape)}, sizes, NPY_{variable.dtype.upper()}, 0); }}"
                f"if (!{out}) {sub['fail']}"
            )
        values = ", ".join(f"(PyObject *){value}" for value in [*inputs, *outputs])
        lines.append(
            f"{{ PyObject *values[] = {{{values}}}; if (run_entry(&{self.kernel}_entry, values, "
            f"{len(inputs) + len(outputs)}, 0) < 0) {sub['fail']} }} }}"
        )
        return "\n".join(lines)


class _Refusal(ValueError):
    """Numba can raise only a class with constant arguments. This one fetches the C's message."""

    def __new__(cls, *files: str) -> Any:
        try:
            library_of(*files).exports["refusal"][0]()
        except ValueError as error:
            return error.with_traceback(None)


@register_funcify_and_cache_key(KernelOp)
def _for_numba(op: KernelOp, node: Apply, **kwargs: object) -> tuple[Callable[..., Any], str]:
    """Call the compiled kernel by symbol name, which Numba can cache and nutpie can link."""
    import llvmlite.binding
    from numba import types

    symbol = f"pymc_geode_{op.kernel}_{op.library.digest}"
    llvmlite.binding.add_symbol(symbol, op.library.exports[op.kernel][1])
    inputs = [f"x{i}" for i in range(len(node.inputs))]
    arrays = [f"a{i}" for i in range(len(op.declaration.slots))]
    lines = [f"{array} = np.ascontiguousarray({x})" for array, x in zip(arrays, inputs)]
    shapes = op.output_shapes("x{slot}.shape[{axis}]", "a{slot}[0]")
    for array, shape, output in zip(arrays[len(inputs) :], shapes, node.outputs):
        sizes = "".join(f"max({size}, 0), " for size in shape)
        lines.append(f"{array} = np.zeros(({sizes}), np.{output.dtype})")
    lines.append(f"slots = np.ones(({len(arrays)}, {SLOT_WORDS}), np.int64)")
    for i, variable in enumerate([*node.inputs, *node.outputs]):
        lines += [f"slots[{i}, 0] = a{i}.ctypes.data", f"slots[{i}, 1] = {variable.ndim}"]
        lines += [f"slots[{i}, {k + 2}] = a{i}.shape[{k}]" for k in range(variable.ndim)]
    lines += [
        "status = kernel(slots.ctypes.data)",
        # Numba frees an array after its last mention, so all are mentioned after the call.
        f"if status < 0 <= slots.size + {' + '.join(f'{array}.size' for array in arrays)}:",
        f"    if status == {NO_MEMORY}:",
        "        raise MemoryError",
        f"    raise Refusal{op.library.files}",
        f"return {', '.join(arrays[len(inputs) :])}",
    ]
    source = "\n    ".join([f"def {op.kernel}({', '.join(inputs)}):", *lines])
    scope: dict[str, Any] = {"np": np, "Refusal": _Refusal}
    scope["kernel"] = types.ExternalFunction(symbol, types.intc(types.uintp))
    exec(source, scope)
    return numba_njit(scope[op.kernel]), hashlib.sha256((symbol + source).encode()).hexdigest()
