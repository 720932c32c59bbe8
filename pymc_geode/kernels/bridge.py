"""The bridge from C kernels to Python. ``ops.py`` carries it on to PyTensor's backends."""

import hashlib
import re
import threading
from collections import namedtuple
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pytensor
from numpy.typing import ArrayLike
from pytensor.graph.basic import Apply
from pytensor.link.c.op import COp
from pytensor.link.c.type import generic

from pymc_geode.kernels.declarations import KINDS, Declaration, Parameter, read_declarations

FOLDER = Path(__file__).parent
NO_COMPILER = (
    "pymc-geode compiles its kernels with a C++ compiler, and PyTensor found none. Install one:\n"
    "  Debian, Ubuntu: sudo apt install g++\n"
    "  Fedora:         sudo dnf install gcc-c++\n"
    "  macOS:          xcode-select --install\n"
    "  Windows, conda: conda install -c conda-forge gxx"
)
DTYPES = {"f": "float64", "i": "int64"}
_compiling = threading.Lock()


def dtype_of(slot: Parameter) -> str:
    """Of an array or a number."""
    return DTYPES[KINDS[slot.type].lower()]


def _with_includes(name: str) -> list[str]:
    """A file's text, after that of the package headers that it includes."""
    pattern = re.compile(r'^#include "(\w+\.h)"$', re.MULTILINE)
    text = (FOLDER / name).read_text(encoding="utf-8")
    headers = [part for header in pattern.findall(text) for part in _with_includes(header)]
    return [*headers, pattern.sub("", text)]


def _length(array: ArrayLike, axis: int) -> int:
    """0 for an axis that is missing, which the kernel's own check then reports."""
    shape = np.shape(array)
    return shape[axis] if axis < len(shape) else 0


def _python_function(kernel: Declaration, compiled: Callable[..., int]) -> Callable[..., Any]:
    """A function with the kernel's parameter names, which reads records' fields by name.

    It is written out as source, which makes a call cost well under a microsecond.
    """
    passed = kernel.passed
    first = len(passed)
    while first and kernel.can_allocate(passed[first - 1]):
        first -= 1
    optional = [slot for parameter in passed[first:] for slot in parameter.slots()]
    n_given = len(kernel.slots) - len(optional)
    given = ", ".join(slot.path for slot in kernel.slots[:n_given])
    names = [parameter.name + "=None" * (i >= first) for i, parameter in enumerate(passed)]
    lines = [f"def {kernel.name}({', '.join(names)}):"]
    if optional:
        lines += [f"    if {' and '.join(f'{p.name} is None' for p in passed[first:])}:"]
        lines += [f"        _in, _out = ({given},), []"]
        for slot in optional:
            sizes = (
                kernel.spell(f, "_length(_in[{slot}], {axis})", "_in[{slot}]")
                for f in slot.shape or ()
            )
            shape = "".join(f"_max({size}, 0), " for size in sizes)
            lines += [f"        _out.append(_zeros(({shape}), '{dtype_of(slot)}'))"]
        lines += ["        _compiled(*_in, *_out)"]
        lines += [f"        return {'_Outputs(*_out)' if len(optional) > 1 else '_out[0]'}"]
    lines += [f"    return _compiled({', '.join(slot.path for slot in kernel.slots)})"]
    outputs = namedtuple("outputs", [slot.name for slot in optional], rename=True)  # type: ignore[misc]
    scope: dict[str, Any] = {"_compiled": compiled, "_Outputs": outputs, "_length": _length}
    scope |= {"_zeros": np.zeros, "_max": max}
    exec("\n".join(lines), scope)
    return scope[kernel.name]


class Library:
    """C files compiled together. Each ``KERNEL`` function in them is an attribute.

    Calling one converts its inputs, checks every argument against the declaration, and releases
    the GIL. A record is any object that has the record's fields as attributes. A call returns the
    kernel's status. The outputs that end the parameter list may all be left out, if their shapes
    follow from the inputs: they then start as zeros, and are returned, several as a named tuple.
    """

    def __init__(self, *files: str) -> None:
        self.files = files

    @cached_property
    def _sources(self) -> list[str]:
        files = ("common.h", "python.h", *self.files)
        return list(dict.fromkeys(part for name in files for part in _with_includes(name)))

    @cached_property
    def declarations(self) -> dict[str, Declaration]:
        """By kernel."""
        return read_declarations("\n".join(self._sources))

    @cached_property
    def code(self) -> list[str]:
        """The sources, then an entry point for each kernel."""
        return [*self._sources, "".join(kernel.entry() for kernel in self.declarations.values())]

    @cached_property
    def digest(self) -> str:
        """Changes with the C, with the bridge, and with the NumPy whose generators are linked."""
        bridge = [(FOLDER / name).read_text(encoding="utf-8") for name in ("bridge.py", "ops.py")]
        text = "".join([*self.code, *bridge, np.__version__])
        return hashlib.sha256(text.encode()).hexdigest()[:15]

    @cached_property
    def exports(self) -> dict[str, tuple[Callable[..., int], int]]:
        """Each kernel's callable and address, compiled or taken from PyTensor's cache."""
        if not pytensor.config.cxx:
            raise RuntimeError(NO_COMPILER)
        with _compiling:
            mode = pytensor.compile.Mode(linker="c", optimizer=None)
            return pytensor.function([], _Exports(self.files)(), mode=mode)()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or name not in self.declarations:
            raise AttributeError(name)
        function = _python_function(self.declarations[name], self.exports[name][0])
        setattr(self, name, function)
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        return library_of, self.files


@cache
def library_of(*files: str) -> Library:
    """The one library of some files."""
    return Library(*files)


class LibraryOp(COp):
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


class _Exports(LibraryOp):
    """Returns a library's kernels as Python callables, with their addresses."""

    __props__ = ("files",)

    def __init__(self, files: tuple[str, ...]) -> None:
        self.files = files
        self.library = library_of(*files)

    def make_node(self) -> Apply:
        return Apply(self, [], [generic()])

    def perform(self, *args: Any) -> None:
        raise RuntimeError(NO_COMPILER)

    def c_code(self, node: Apply, name: str, inputs: Any, outputs: Any, sub: Any) -> str:
        [out] = outputs
        done = " && ".join(f"export_entry({out}, &{k}_entry)" for k in self.library.declarations)
        done += f" && export_entry({out}, &refusal_entry)"
        return f"Py_XDECREF({out}); {out} = PyDict_New(); if (!({out} && {done})) {sub['fail']}"
