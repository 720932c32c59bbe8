"""Building and reading PyMC graphs. Every use of PyMC's private names is here."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.distributions.transforms import _default_transform
from pymc.pytensorf import normalize_rng_param
from pytensor.compile.ops import TypeCastingOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import Cast
from pytensor.tensor.random.utils import normalize_size_param
from pytensor.tensor.variable import TensorConstant

from pymc_geode.modelling.interpreter import INTERPRETED
from pymc_geode.tables.inputs import Table, as_table


class DrawnRV(SymbolicRandomVariable):
    """A random variable defined by ``draw``, a graph from its generator and parameters."""

    @classmethod
    def rv_op(cls, *params: Any, size: Any = None, rng: Any = None) -> Any:
        """Build the variable."""
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        params = tuple(pt.as_tensor(param) for param in params)
        inner = [param.type() for param in params]
        batch = () if rv_size_is_none(size) else tuple(size)
        op = cls(inputs=[rng, size, *inner], outputs=list(cls.draw(rng, batch, *inner)))
        return op(rng, size, *params)

    @classmethod
    def draw(cls, rng: Any, batch: tuple[Any, ...], *params: Any) -> tuple[Any, Any]:
        """The next generator, and draws whose leading shape is ``batch``."""
        raise NotImplementedError

    def __init_subclass__(cls) -> None:
        name = cls.__name__.removesuffix("RV")
        cls.name, cls._print_name = name.lower(), (name, f"\\operatorname{{{name}}}")


def register(distribution: Any, name: str, *params: Any, **kwargs: Any) -> Any:
    """Add a variable of one of our prior types to the model in context."""
    params = tuple(p if hasattr(p, "type") else pt.constant(np.asarray(p)) for p in params)
    return distribution(name, list(params), **kwargs)


def add_dimension(name: str, labels: Any) -> str:
    """Add a dimension to the model in context, under its prefix if the model is nested."""
    model = pm.modelcontext(None)
    model.add_coord(model.name_for(name), labels)
    return model.name_for(name)


def set_default_transform(rv_type: type, transform: Any) -> None:
    """Sample variables of a type on a transformed scale, which may be a function of the variable."""
    choose = transform if callable(transform) else lambda rv: transform
    _default_transform.register(rv_type, lambda op, rv: choose(rv))


def has_default_transform(model: pm.Model, rv: Variable) -> bool:
    """Whether a free variable is sampled on the scale that our kernels write."""
    transform, default = model.rvs_to_transforms[rv], _default_transform(rv.owner.op, rv)
    return type(transform) is type(default)


def forget_model(step_state: dict[str, Any]) -> dict[str, Any]:
    """A step's ``__dict__`` without the constructor's arguments, which hold the whole model."""
    return {key: value for key, value in step_state.items() if key != "_BlockedStep__newargs"}


def kernel_factors(kernel: Any) -> list[Any]:
    """The terms of a sum, or the factors of a product, of ``pm.gp.cov`` kernels."""
    return list(kernel._factor_list)


def carrying(values: Any, payload: Any) -> TensorConstant:
    """A constant that shares the memory of ``values``, and takes an object through PyMC."""
    constant = TensorConstant(pt.TensorType(str(values.dtype), values.shape), values)
    constant.tag.pymc_geode = payload
    return constant


def unwrapped(variable: Variable) -> Variable:
    """A variable without the views and casts that PyMC wraps around it."""
    while variable.owner and (
        isinstance(variable.owner.op, TypeCastingOp)
        or isinstance(getattr(variable.owner.op, "scalar_op", None), Cast)
    ):
        variable = variable.owner.inputs[0]
    return variable


def carried(variable: Variable) -> Any:
    """The object given to :func:`carrying`, or None."""
    return getattr(unwrapped(variable).tag, "pymc_geode", None)


def constant_value(variable: Variable) -> Any:
    """A variable's value if it is a constant, or None."""
    variable = unwrapped(variable)
    return variable.data if isinstance(variable, Constant) else None


def observation(table: Table) -> TensorConstant:
    """A table as ``observed=``: not copied, and with its gaps hidden from PyMC's imputation."""
    values = table.values
    if not (isinstance(values, np.ndarray) and values.dtype.isnative and values.flags.aligned):
        values = np.broadcast_to(np.nan, table.shape)  # Stands for data that stays in storage.
    return carrying(np.asarray(values), table)


def observed_table(value: Variable, vector: int) -> Table | None:
    """The table behind a value, if the value is a constant."""
    data = constant_value(value)
    if data is None or data.ndim > 2:
        return None
    return carried(value) or as_table(data, vector=vector)


def refuse_gaps(value: Variable) -> Variable:
    """Check a value that can change, whose gaps a compiled graph could not follow."""
    message = (
        "Gaps cannot come through pm.Data. Pass the array itself as `observed=`, or to pm.observe."
    )
    source = unwrapped(value)
    if not isinstance(source, SharedVariable):
        return value
    current = source.get_value(borrow=True)
    if np.ma.is_masked(current) or np.isnan(current).any():
        raise ValueError(message)
    return CheckAndRaise(ValueError, message)(value, ~pt.isnan(value).any())


def parameters(rv: Variable) -> list[Variable]:
    """A random variable's parameters, in order."""
    return [unwrapped(param) for param in rv.owner.op.dist_params(rv.owner)]


def constant_parameters(rv: Variable) -> list[Any]:
    """Their values, with None for those that are not constants."""
    return [constant_value(param) for param in parameters(rv)]


def parents(model: pm.Model, expressions: Iterable[Variable]) -> set[Variable]:
    """The model's random variables that the expressions use directly."""
    variables = set(model.basic_RVs)
    return variables.intersection(ancestors(list(expressions), blockers=variables))


def dependents(model: pm.Model, variables: Sequence[Variable]) -> list[Variable]:
    """The other random variables, and the potentials, whose density uses any of ``variables``."""
    uses = {rv: rv.owner.inputs for rv in model.basic_RVs if rv not in variables}
    uses |= {potential: [potential] for potential in model.potentials}
    return [user for user, inputs in uses.items() if parents(model, inputs) & set(variables)]


def value_of(model: pm.Model, rv: Variable) -> Variable:
    """What stands for a random variable in the density: its data, or itself if it is free."""
    return model.rvs_to_values[rv] if rv in model.observed_RVs else rv


class PointFunction:
    """Evaluates expressions at a sampler's point, again only when their inputs have changed."""

    def __init__(self, model: pm.Model, outputs: Sequence[Any], *extra: Variable) -> None:
        outputs = model.replace_rvs_by_values([pt.as_tensor(output) for output in outputs])
        self.constants = [constant_value(output) for output in outputs]  # These need no copying.
        outputs = [output for output, known in zip(outputs, self.constants) if known is None]
        roots = [v for v in ancestors(outputs) if v.owner is None]
        inputs = [value for value in model.value_vars if value in roots]
        self.names = [value.name for value in inputs]
        self.shared = [root for root in roots if isinstance(root, SharedVariable)]
        self.function: Callable[..., Any] = pm.compile(
            [*inputs, *extra], outputs, mode=INTERPRETED, on_unused_input="ignore", trust_input=True
        )
        self.contents: list[bytes] | None = None
        self.data: list[np.ndarray] = []
        self.values: list[np.ndarray] = []

    def __call__(self, point: dict[str, np.ndarray], *extra: np.ndarray) -> list[np.ndarray]:
        """The same list object for as long as nothing has changed."""
        arguments = [*(point[name] for name in self.names), *extra]
        # A worker process reuses its point's arrays, so only their contents tell of a change.
        contents = [np.asarray(argument).tobytes() for argument in arguments]
        data = [variable.container.storage[0] for variable in self.shared]
        if contents != self.contents or any(now is not then for now, then in zip(data, self.data)):
            found = iter(self.function(*arguments))
            self.values = [next(found) if known is None else known for known in self.constants]
            self.contents, self.data = contents, data
        return self.values
