"""Makes ``pm.observe`` read data as ``observed=`` does, with its labels and its mask."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass

from pytensor.graph.basic import Variable
from pytensor.tensor.type import TensorType


@dataclass(frozen=True)
class _Filter:
    plain: TensorType
    read: Callable[[object], Variable]

    def __call__(self, other: object, allow_convert: bool = True) -> Variable:
        value = other if isinstance(other, Variable) else self.read(other).astype(self.plain.dtype)
        return self.plain.filter_variable(value, allow_convert)


def observed_through(rv: Variable, read: Callable[[object], Variable]) -> Variable:
    """Have ``pm.observe`` pass the data for a random variable through ``read``.

    ``pm.observe`` asks the variable's type to convert the data, which would keep only the bare
    numbers. So the variable gets its own copy of the type, equal to the first, that reads them.
    """
    plain = rv.type
    rv.type = copy(plain)
    rv.type.filter_variable = _Filter(plain, read)
    return rv
