"""Building and reading PyMC graphs. Every use of PyMC's private names is here."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import finalize

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pymc.pytensorf import normalize_rng_param
from pytensor.compile.ops import TypeCastingOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import Cast
from pytensor.tensor.random.utils import normalize_size_param
from pytensor.tensor.sharedvar import TensorSharedVariable
from pytensor.tensor.variable import TensorConstant, TensorVariable

from pymc_geode.modelling.interpreter import INTERPRETED
from pymc_geode.results.labels import data_variable
from pymc_geode.runtime import require_memory
from pymc_geode.tables.inputs import Table, as_table

# Tables by the id of their array, only so that a constant's table need not be scanned again.
_scanned: dict[int, Table] = {}


class DrawnRV(SymbolicRandomVariable):
    """A random variable defined by ``draw``, a graph from its generator and parameters."""

    @classmethod
    def rv_op(cls, *params: Any, size: Any = None, rng: Any = None, **props: object) -> Any:
        """Build the variable."""
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        params = tuple(pt.as_tensor(param) for param in params)
        inner = [param.type() for param in params]
        batch = () if rv_size_is_none(size) else tuple(size)
        next_rng, draws = cls.draw(rng, batch, *inner)
        outputs = [next_rng, cls.finished(draws, **props)]
        op = cls(inputs=[rng, size, *inner], outputs=outputs, **props)
        return op(rng, size, *params)

    @classmethod
    def draw(cls, rng: Any, batch: tuple[Any, ...], *params: Any) -> tuple[Any, Any]:
        """The next generator, and draws whose leading shape is ``batch``."""
        raise NotImplementedError

    @classmethod
    def finished(cls, draws: TensorVariable, **props: Any) -> TensorVariable:
        """A last step for the draws, which may need the variable's source."""
        return draws

    def __init_subclass__(cls) -> None:
        name = cls.__name__.removesuffix("RV")
        cls.name, cls._print_name = name.lower(), (name, f"\\operatorname{{{name}}}")


class FittedRV(DrawnRV):
    """A random variable whose density needs a fitted object, its ``source``, such as a basis.

    The source is part of the Op's identity. It could not travel with a constant, as PyTensor
    merges constants of equal value. ``dist`` passes it ahead of the parameters.
    """

    source: object

    @classmethod
    def rv_op(cls, *params: Any, size: Any = None, rng: Any = None, **props: object) -> Any:
        """Build the variable from its source, then its parameters."""
        return super().rv_op(*params[1:], size=size, rng=rng, source=params[0])

    def __init__(self, *args: Any, source: object, **kwargs: Any) -> None:
        self.source = source
        super().__init__(*args, **kwargs)

    def rebuild_rv(self, *params: Any, **kwargs: Any) -> Any:
        """The same variable with other parameters or another size."""
        return self.rv_op(self.source, *params, **kwargs)

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) and self.source is other.source

    __hash__ = DrawnRV.__hash__

    def logp(self, value: TensorVariable, *params: TensorVariable) -> TensorVariable:
        """The log density."""
        raise NotImplementedError


@_logprob.register(FittedRV)
def _fitted_logp(op: FittedRV, values: Sequence[Any], *inputs: Any, **kwargs: Any) -> Any:
    _, size, *params = inputs
    logp = op.logp(values[0], *params)
    return logp if rv_size_is_none(size) or logp.ndim >= size.type.shape[0] else pt.full(size, logp)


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


def uncopied(values: np.ndarray) -> TensorConstant:
    """A constant that shares the memory of ``values``."""
    return TensorConstant(pt.TensorType(str(values.dtype), values.shape), values)


def with_length(value: TensorVariable, n: int, name: str, per: str = "") -> TensorVariable:
    """A tensor whose last axis has length n. If ``pm.set_data`` could change that, it is checked."""
    message = f"{name} needs {n} values{per and ', one per '}{per}"
    if not value.ndim or value.type.shape[-1] not in (n, None):
        raise ValueError(f"{message}, got shape {value.type.shape}.")
    if value.type.shape[-1] == n:
        return value
    return CheckAndRaise(ValueError, f"{message}.")(value, pt.eq(value.shape[-1], n))


def unwrapped(variable: Variable) -> Variable:
    """A variable without the views and casts that PyMC wraps around it."""
    while variable.owner and (
        isinstance(variable.owner.op, TypeCastingOp)
        or isinstance(getattr(variable.owner.op, "scalar_op", None), Cast)
    ):
        variable = variable.owner.inputs[0]
    return variable


def constant_value(variable: Variable) -> Any:
    """A variable's value if it is a constant, or None."""
    variable = unwrapped(variable)
    return variable.data if isinstance(variable, Constant) else None


class _StoredVariable(TensorVariable):
    """Gives PyMC its shape, and its values for ``observed_data``, without reading them."""

    @property
    def shape(self) -> TensorConstant:
        return pt.constant(np.array(self.type.shape, np.int64))

    def eval(self, *args: Any, **kwargs: Any) -> Any:
        return data_variable(self.owner.op.table)


class ReadTable(Op):
    """A table that stays in storage. Only a graph that needs its entries reads them."""

    __props__ = ("table",)

    def __init__(self, table: Table) -> None:
        self.table = table

    def __str__(self) -> str:
        return f"ReadTable{self.table.shape}"

    def make_node(self) -> Apply:
        return Apply(self, [], [_StoredVariable(pt.TensorType("float64", self.table.shape), None)])

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Any) -> None:
        n_bytes = 8.0 * self.table.shape[0] * self.table.shape[1]
        require_memory(n_bytes, "Reading the stored table into this model", "Use fewer rows.")
        storage[0][0] = np.array(self.table.values[:, :], dtype=float)


def observation(table: Table) -> TensorVariable:
    """A table as ``observed=``: not copied, and with its gaps hidden from PyMC's imputation."""
    values = table.values
    if not (isinstance(values, np.ndarray) and values.dtype.isnative and values.flags.aligned):
        return ReadTable(table)()
    constant = uncopied(np.asarray(values).view())  # A view of its own, to die with the graph.
    _scanned[id(constant.data)] = table
    finalize(constant.data, _scanned.pop, id(constant.data))
    return constant


def observed_table(value: Variable, vector: int) -> Table | None:
    """The table behind a value, if the value is constant."""
    source = unwrapped(value)
    if source.owner and isinstance(source.owner.op, ReadTable):
        return source.owner.op.table
    data = constant_value(source)
    if data is None or data.ndim > 2:
        return None
    return _scanned.get(id(data)) or as_table(data, vector=vector)


def refuse_gaps(value: Variable) -> Variable:
    """Check a value that can change, whose gaps a compiled graph could not follow."""
    message = (
        "Gaps cannot come through pm.Data. Pass the array itself as `observed=`, or to pm.observe."
    )
    source = unwrapped(value)
    shared = [v for v in ancestors([value]) if isinstance(v, TensorSharedVariable)]
    if not shared:
        return value
    if isinstance(source, SharedVariable):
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
