"""The one bridge from C kernels to Python, PyTensor's C backend and Numba."""

import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.link.c.op import COp
from pytensor.link.c.type import generic
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

FOLDER = Path(__file__).parent
NO_COMPILER = (
    "pymc-geode compiles its kernels with a C++ compiler, and PyTensor found none. Install one:\n"
    "  Debian, Ubuntu: sudo apt install g++\n"
    "  Fedora:         sudo dnf install gcc-c++\n"
    "  macOS:          xcode-select --install\n"
    "  Windows, conda: conda install -c conda-forge gxx"
)
# A C parameter's type: its letter in python.h, and how it is read from a slot.
ARRAY = "({type}){{({item} *){slot}.at, {slot}.rows, {slot}.columns, {slot}.depth}}"
PARAMETERS = {
    "Random": ("g", "", "(Random){slot}.at"),
    "double": ("f", "", "*(double *){slot}.at"),
    "Index": ("i", "", "*(Index *){slot}.at"),
    "Reals": ("f", "double", ARRAY),
    "Ints": ("i", "Index", ARRAY),
    "RealsOut": ("F", "double", ARRAY),
    "IntsOut": ("I", "Index", ARRAY),
}
DTYPES = {"f": "float64", "i": "int64"}
_compiling = threading.Lock()


def _with_includes(name: str) -> list[str]:
    """A file's text, after that of the package headers that it includes."""
    pattern = re.compile(r'^#include "(\w+\.h)"$', re.MULTILINE)
    text = (FOLDER / name).read_text(encoding="utf-8")
    headers = [part for header in pattern.findall(text) for part in _with_includes(header)]
    return [*headers, pattern.sub("", text)]


class Library:
    """C files compiled together. Each ``KERNEL`` function in them is an attribute.

    Calling one converts its inputs, checks its outputs and releases the GIL.
    """

    def __init__(self, *files: str) -> None:
        self.files = files

    @cached_property
    def _sources(self) -> list[str]:
        files = ("common.h", "python.h", *self.files)
        return list(dict.fromkeys(part for name in files for part in _with_includes(name)))

    @cached_property
    def signatures(self) -> dict[str, list[str]]:
        """Each kernel's parameter types."""
        found = re.findall(r"^KERNEL (\w+)\(([^)]*)\)", "".join(self._sources), re.MULTILINE)
        return {name: [part.split()[0] for part in listed.split(",")] for name, listed in found}

    def kinds(self, kernel: str) -> str:
        """A letter per parameter, as in ``python.h``."""
        return "".join(PARAMETERS[kind][0] for kind in self.signatures[kernel])

    @cached_property
    def code(self) -> list[str]:
        """The sources, then an entry point for each kernel."""
        entries = []
        for name, types in self.signatures.items():
            arguments = ", ".join(
                PARAMETERS[kind][2].format(type=kind, item=PARAMETERS[kind][1], slot=f"slots[{i}]")
                for i, kind in enumerate(types)
            )
            entries.append(
                f"static int {name}_run(const Slot *slots) {{ return {name}({arguments}); }}\n"
                f'static Entry {name}_entry = {{{name}_run, "{self.kinds(name)}", '
                f'{{"{name}", (PyCFunction)(void *)call_entry, METH_FASTCALL, NULL}}}};\n'
            )
        return [*self._sources, "".join(entries)]

    @cached_property
    def digest(self) -> str:
        """Changes with the C, with this file, and with the NumPy whose generators are linked."""
        text = "".join([*self.code, Path(__file__).read_text(encoding="utf-8"), np.__version__])
        return hashlib.sha256(text.encode()).hexdigest()[:15]

    @cached_property
    def exports(self) -> dict[str, tuple[Callable[..., int], int]]:
        """Each kernel's callable and address, compiled or taken from PyTensor's cache."""
        if not pytensor.config.cxx:
            raise RuntimeError(NO_COMPILER)
        with _compiling:
            mode = pytensor.compile.Mode(linker="c", optimizer=None)
            return pytensor.function([], _Exports(self.files)(), mode=mode)()

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name.startswith("_") or name not in self.signatures:
            raise AttributeError(name)
        setattr(self, name, self.exports[name][0])
        return self.exports[name][0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _library, (self.files,)


@cache
def _library(files: tuple[str, ...]) -> Library:
    return Library(*files)


class _LibraryOp(COp):
    """An Op whose C module holds a library."""

    library: Library

    def c_support_code(self, **kwargs: Any) -> list[str]:
        return self.library.code

    def c_init_code(self, **kwargs: Any) -> list[str]:
        return ["if (_import_array() < 0 || !borrow_lapack()) return NULL;"]

    def c_lib_dirs(self, **kwargs: Any) -> list[str]:
        root = Path(np.__file__).parent
        return [str(root / "random" / "lib"), str(root / "_core" / "lib")]

    def c_libraries(self, **kwargs: Any) -> list[str]:
        return ["npyrandom", "npymath"]

    def c_compile_args(self, **kwargs: Any) -> list[str]:
        return ["-fopenmp-simd", "-ffp-contract=fast", "-Wno-psabi"]

    def c_code_cache_version(self) -> tuple[int]:
        return (int(self.library.digest, 16),)


class _Exports(_LibraryOp):
    """Returns a library's kernels as Python callables, with their addresses."""

    __props__ = ("files",)

    def __init__(self, files: tuple[str, ...]) -> None:
        self.files = files
        self.library = _library(files)

    def make_node(self) -> Apply:
        return Apply(self, [], [generic()])

    def perform(self, *args: Any) -> None:
        raise RuntimeError(NO_COMPILER)

    def c_code(self, node: Apply, name: str, inputs: Any, outputs: Any, sub: Any) -> str:
        [out] = outputs
        done = " && ".join(f"export_entry({out}, &{k}_entry)" for k in self.library.signatures)
        return f"Py_XDECREF({out}); {out} = PyDict_New(); if (!({out} && {done})) {sub['fail']}"


class KernelOp(_LibraryOp):
    """A kernel as a node of a graph, native under the C and Numba backends.

    The kernel takes its inputs, then its zeroed outputs. ``shapes`` gives each output's axes as
    (input, axis) pairs.
    """

    __props__ = ()
    kernel: ClassVar[str]
    shapes: ClassVar[Sequence[Sequence[tuple[int, int]]]]

    @property
    def dtypes(self) -> list[str]:
        """Of the inputs, then of the outputs."""
        return [DTYPES[kind.lower()] for kind in self.library.kinds(self.kernel)]

    def make_node(self, *values: Any) -> Apply:
        inputs = [pt.as_tensor(value).astype(kind) for value, kind in zip(values, self.dtypes)]
        outputs = [
            pt.tensor(dtype=kind, shape=[inputs[i].type.shape[axis] for i, axis in shape])
            for kind, shape in zip(self.dtypes[len(inputs) :], self.shapes, strict=True)
        ]
        return Apply(self, inputs, outputs)

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple[Any, ...]]:
        return [tuple(shapes[i][axis] for i, axis in shape) for shape in self.shapes]

    def perform(self, node: Apply, inputs: Any, storage: Any) -> None:
        for cell, shape, output in zip(storage, self.shapes, node.outputs):
            cell[0] = np.zeros([inputs[i].shape[axis] for i, axis in shape], output.type.dtype)
        getattr(self.library, self.kernel)(*inputs, *[cell[0] for cell in storage])

    def c_code(self, node: Apply, name: str, inputs: Any, outputs: Any, sub: Any) -> str:
        lines = []
        for out, shape, variable in zip(outputs, self.shapes, node.outputs):
            sizes = "".join(f"PyArray_DIM({inputs[i]}, {axis}), " for i, axis in shape)
            lines.append(
                f"{{ npy_intp sizes[] = {{{sizes}0}}; Py_XDECREF({out}); {out} = (PyArrayObject *)"
                f"PyArray_ZEROS({len(shape)}, sizes, NPY_{variable.dtype.upper()}, 0); }}"
                f"if (!{out}) {sub['fail']}"
            )
        values = ", ".join(f"(PyObject *){value}" for value in [*inputs, *outputs])
        lines.append(
            f"{{ PyObject *values[] = {{{values}}}; if (run_entry(&{self.kernel}_entry, values, "
            f"{len(inputs) + len(outputs)}, 0) < 0) {sub['fail']} }}"
        )
        return "\n".join(lines)


@register_funcify_and_cache_key(KernelOp)
def _for_numba(op: KernelOp, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    """Call the compiled kernel by symbol name, which Numba can cache and nutpie can link."""
    import llvmlite.binding
    from numba import types

    symbol = f"pymc_geode_{op.kernel}_{op.library.digest}"
    llvmlite.binding.add_symbol(symbol, op.library.exports[op.kernel][1])
    inputs = [f"x{i}" for i in range(len(node.inputs))]
    arrays = [f"a{i}" for i in range(len(op.dtypes))]
    lines = [f"{array} = np.ascontiguousarray({x})" for array, x in zip(arrays, inputs)]
    for array, shape, output in zip(arrays[len(inputs) :], op.shapes, node.outputs):
        sizes = "".join(f"x{i}.shape[{axis}], " for i, axis in shape)
        lines.append(f"{array} = np.zeros(({sizes}), np.{output.dtype})")
    lines.append(f"slots = np.ones(({len(arrays)}, 4), np.int64)")
    for i, variable in enumerate([*node.inputs, *node.outputs]):
        lines.append(f"slots[{i}, 0] = a{i}.ctypes.data")
        lines += [f"slots[{i}, {k + 1}] = a{i}.shape[{k}]" for k in range(variable.ndim)]
    lines += [
        "status = kernel(slots.ctypes.data)",
        # Numba frees an array after its last mention, so all are mentioned after the call.
        f"if status < 0 <= slots.size + {' + '.join(f'{array}.size' for array in arrays)}:",
        "    raise MemoryError",
        f"return {', '.join(arrays[len(inputs) :])}",
    ]
    source = "\n    ".join([f"def {op.kernel}({', '.join(inputs)}):", *lines])
    scope = {"np": np, "kernel": types.ExternalFunction(symbol, types.intc(types.uintp))}
    exec(source, scope)
    return numba_njit(scope[op.kernel]), hashlib.sha256((symbol + source).encode()).hexdigest()
