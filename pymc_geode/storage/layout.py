"""The words in which each model says what it saves, and the checks that follow from them.

A layout names every item in the file, whatever the classes call it, with its type and dimensions.
It turns a fitted state into plain data (dicts, lists, arrays and labels), and back. A dimension
takes its size from the first item that uses it, and every later item must agree. The fit's table
gives ``row`` and ``column``. What one element of a list or mapping sizes stays with that element.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from pymc_geode.tables.inputs import Table

type Plain = Any  # Whatever a file held. Only a layout can tell what it is.
type Sizes = dict[str, int]
type Dim = str | int | None  # A name, a fixed size, or any size.
type Groups = dict[str, xr.Dataset]

KINDS = {float: "f", int: "iu", bool: "b"}


def _require(holds: bool | np.bool_, path: str, what: str) -> None:
    if not holds:
        raise ValueError(f"{path} should be {what}.")


def check_shape(shape: Sequence[int], dims: Sequence[Dim], sizes: Sizes, path: str) -> None:
    """Compare a shape with its dimensions, and record the sizes of those that are new."""
    _require(len(shape) == len(dims), path, f"of shape {tuple(dims)}, not {tuple(shape)}")
    for size, dim in zip(shape, dims):
        wanted = sizes.setdefault(dim, size) if isinstance(dim, str) else dim
        _require(wanted in (size, None), path, f"{wanted} long along {dim!r}, not {size}")


def _shape_text(dims: Sequence[Dim]) -> str:
    return "(" + ", ".join("any" if dim is None else str(dim) for dim in dims) + ")"


class Item(ABC):
    """Something in a saved state."""

    def take(self, value: Plain) -> Plain:
        """As plain data."""
        return value

    @abstractmethod
    def check(self, plain: Plain, sizes: Sizes, path: str) -> None:
        """Raise ValueError unless the plain data is as declared."""

    def build(self, plain: Plain) -> Plain:
        """From plain data that has been checked."""
        return plain

    @abstractmethod
    def describe(self, path: str) -> Iterator[tuple[str, str]]:
        """The path and type of each thing that it holds, for the manual."""


class Array(Item):
    """Floats, ints or bools. Ints ``within`` a dimension are positions along it, from ``least``."""

    def __init__(
        self, *dims: Dim, of: type = float, within: str | None = None, least: int = 0
    ) -> None:
        self.dims, self.of, self.within, self.least = dims, int if within else of, within, least

    def take(self, value: Plain) -> np.ndarray:
        return np.asarray(value)

    def check(self, plain: Plain, sizes: Sizes, path: str) -> None:
        typed = isinstance(plain, np.ndarray) and plain.dtype.kind in KINDS[self.of]
        _require(typed, path, f"an array of {self.of.__name__}")
        check_shape(plain.shape, self.dims, sizes, path)
        if self.within and plain.size:
            inside = self.least <= plain.min() and plain.max() < sizes[self.within]
            _require(inside, path, f"positions along {self.within!r}")

    def describe(self, path: str) -> Iterator[tuple[str, str]]:
        yield path, f"{self.of.__name__} {_shape_text(self.dims)}"


class Sparse(Item):
    """A CSR array."""

    def __init__(self, rows: Dim, columns: Dim) -> None:
        self.dims = rows, columns

    def check(self, plain: Plain, sizes: Sizes, path: str) -> None:
        _require(isinstance(plain, sparse.csr_array), path, "a CSR array")
        check_shape(plain.shape, self.dims, sizes, path)

    def describe(self, path: str) -> Iterator[tuple[str, str]]:
        yield path, f"sparse {_shape_text(self.dims)}"


class Labels(Item):
    """A pandas Index of any type."""

    def __init__(self, dim: Dim = None) -> None:
        self.dim = dim

    def check(self, plain: Plain, sizes: Sizes, path: str) -> None:
        _require(isinstance(plain, pd.Index), path, "an index")
        check_shape(plain.shape, [self.dim], sizes, path)

    def describe(self, path: str) -> Iterator[tuple[str, str]]:
        yield path, f"labels {_shape_text([self.dim])}"


class Value(Item):
    """One bool, int, float or str. With no type, anything that can be a label, or a tuple of such."""

    def __init__(self, of: type | None = None) -> None:
        self.of = of

    def take(self, value: Plain) -> Plain:
        return value if self.of is None else self.of(value)

    def check(self, plain: Plain, sizes: Sizes, path: str) -> None:
        if self.of is not None:
            allowed = (int, float) if self.of is float else self.of
            _require(isinstance(plain, allowed), path, f"a {self.of.__name__}")

    def describe(self, path: str) -> Iterator[tuple[str, str]]:
        yield path, "label" if self.of is None else self.of.__name__


class Data(Item):
    """A Table. One that appears several times, as the fit's own does, is stored once."""

    def __init__(self, rows: Dim = "row", columns: Dim = "column") -> None:
        self.dims = rows, columns

    def check(self, plain: Plain, sizes: Sizes, path: str) -> None:
        _require(isinstance(plain, Table), path, "a table")
        check_shape(plain.shape, self.dims, sizes, path)

    def describe(self, path: str) -> Iterator[tuple[str, str]]:
        yield path, f"table {_shape_text(self.dims)}"


@dataclass(frozen=True)
class Maybe(Item):
    """An item, or None."""

    item: Item

    def take(self, value: Plain) -> Plain:
        return None if value is None else self.item.take(value)

    def check(self, plain: Plain, sizes: Sizes, path: str) -> None:
        if plain is not None:
            self.item.check(plain, sizes, path)

    def build(self, plain: Plain) -> Plain:
        return None if plain is None else self.item.build(plain)

    def describe(self, path: str) -> Iterator[tuple[str, str]]:
        return ((at, f"{text}, optional") for at, text in self.item.describe(path))


@dataclass(frozen=True)
class Many(Item):
    """A list of items, as long as ``dim``."""

    item: Item
    dim: Dim = None

    def take(self, value: Plain) -> list[Plain]:
        return [self.item.take(element) for element in value]

    def check(self, plain: Plain, sizes: Sizes, path: str) -> None:
        _require(isinstance(plain, list), path, "a list")
        check_shape([len(plain)], [self.dim], sizes, path)
        for i, element in enumerate(plain):
            self.item.check(element, dict(sizes), f"{path}[{i}]")

    def build(self, plain: Plain) -> list[Plain]:
        return [self.item.build(element) for element in plain]

    def describe(self, path: str) -> Iterator[tuple[str, str]]:
        return self.item.describe(f"{path}[{self.dim or ''}]")


class Record(Item):
    """Named items, which ``make`` takes as keywords, and which are read back as attributes.

    ``attributes`` maps a name in the file to the one in the code, where they differ. With
    ``make=dict`` the value is a dict.
    """

    def __init__(
        self,
        make: Callable[..., object],
        attributes: Mapping[str, str] | None = None,
        /,
        **items: Item,
    ) -> None:
        self.make, self.items = make, items
        self.attributes = {name: name for name in items} | dict(attributes or {})

    def take(self, value: Plain) -> dict[str, Plain]:
        get = value.get if self.make is dict else lambda name: getattr(value, name)
        return {name: item.take(get(self.attributes[name])) for name, item in self.items.items()}

    def check(self, plain: Plain, sizes: Sizes, path: str) -> None:
        _require(isinstance(plain, dict), path, "a record")
        odd = sorted(plain.keys() ^ self.items.keys())
        _require(not odd, path, f"a record of {list(self.items)}, but differs in {odd}")
        for name, item in self.items.items():
            item.check(plain[name], sizes, f"{path}.{name}")

    def build(self, plain: Plain) -> object:
        return self.make(**{self.attributes[k]: v.build(plain[k]) for k, v in self.items.items()})

    def describe(self, path: str) -> Iterator[tuple[str, str]]:
        for name, item in self.items.items():
            yield from item.describe(f"{path}.{name}".lstrip("."))


@dataclass(frozen=True)
class Layout:
    """What one kind of fit saves, besides its table."""

    fit: Plain  # The class. Its `kind` names it in files, and it is built from the state.
    state: Item
    # The variables that its answers need, with their dimensions after chain and draw.
    posterior: Mapping[str, Sequence[Dim]] = field(default_factory=dict)
    # From a format-1 state to today's plain one. It may change the ArviZ groups too.
    from_format_1: Callable[[Plain, Groups], Plain] | None = None

    def check(self, plain: Plain, table: Table, groups: Groups) -> None:
        """Raise ValueError unless the state and the draws agree with the table and each other."""
        sizes = dict(zip(("row", "column"), table.shape))
        self.state.check(plain, sizes, "state")
        for name, dims in self.posterior.items():
            path = f"posterior/{name}"
            _require(name in groups["posterior"], path, "present")
            check_shape(groups["posterior"][name].shape, (None, None, *dims), sizes, path)
