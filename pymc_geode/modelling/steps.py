"""What our step methods share: a place in ``pm.sample``, and the fall-back from conjugacy."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pymc as pm
from pymc.step_methods.compound import BlockedStep, Competence, CompoundStep, StepMethodState
from pymc.util import get_random_generator, get_value_vars_from_user_vars
from pytensor.graph.basic import Variable

from pymc_geode.modelling.graphs import PointFunction, forget_model

type Point = dict[str, np.ndarray]
NUTS_OPTIONS = {
    option
    for step in pm.NUTS.__mro__
    for option, parameter in inspect.signature(step.__init__).parameters.items()  # type: ignore[misc]
    if parameter.default is not parameter.empty
}


class Block(ABC):
    """An exact update of some variables. It holds statistics, never the model."""

    names: list[str]  # Of its value variables.

    def reset(self, tune: int) -> None:  # noqa: B027
        """Forget the last chain."""

    @abstractmethod
    def update(self, rng: np.random.Generator, point: Point) -> Point:
        """New values for the block's variables."""


class ChainBlock(Block):
    """A block whose kernel can also run a whole chain, on a flat vector of transformed values."""

    parts: list[slice | int]  # Where each variable sits in the vector.
    cost: float  # Of a sweep, in nanoseconds, roughly.
    state: np.ndarray
    latest: list[bytes]
    moving: PointFunction | None  # Statistics that depend on pm.Data or on other variables.
    seen: Any = None

    def reset(self, tune: int) -> None:
        """Forget the last chain."""
        self.latest = []

    def _pool(self, values: Sequence[np.ndarray]) -> None:
        """Gather the fixed statistics with these values of the moving ones."""

    def refresh(self, point: Point) -> None:
        """Follow changes in the data, or in other variables."""
        if self.moving and (values := self.moving(point)) is not self.seen:
            self.seen = values
            self._pool(values)

    def start(self, rng: np.random.Generator) -> np.ndarray:
        """A starting state, dispersed around the data's own estimates."""
        raise NotImplementedError

    @abstractmethod
    def sweeps(self, rng: np.random.Generator, trace: np.ndarray) -> None:
        """Advance ``state`` once for each row of ``trace``, and record it there."""

    @abstractmethod
    def draws(self, trace: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
        """By group and name, the values that a (chain, draw, state) trace stands for.

        Variables too large to record for every draw go in the group ``states``, for some draws.
        """

    def for_chain(self, rng: np.random.Generator) -> Self:
        """A copy that shares the statistics, ready to run on its own thread."""
        block = copy.copy(self)
        block.reset(0)
        block.state = self.start(rng)
        return block

    def for_chains(self, rngs: Sequence[np.random.Generator], tune: int, draws: int) -> list[Self]:
        """One such copy for each chain of a run."""
        return [self.for_chain(rng) for rng in rngs]

    def update(self, rng: np.random.Generator, point: Point) -> Point:
        """One sweep."""
        if [point[name].tobytes() for name in self.names] != self.latest:  # Moved from outside.
            self.reset(0)
            for name, part in zip(self.names, self.parts):
                self.state[part] = point[name]
        self.refresh(point)
        trace = np.empty((1, len(self.state)))
        self.sweeps(rng, trace)
        values = [
            trace[0, part, ...].astype(point[name].dtype, copy=False)
            for name, part in zip(self.names, self.parts)
        ]
        self.latest = [value.tobytes() for value in values]
        return dict(zip(self.names, values))


class Gibbs(BlockedStep):
    """Updates blocks of our own variables exactly.

    Variables that it is given but cannot update exactly, because something else in the model
    depends on them, go to NUTS or Metropolis instead.
    """

    # pm.sample hands a step the options under its name, and files `target_accept` under this one.
    name = "nuts"
    claims: ClassVar[tuple[type, ...]]
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {}
    _state_class = StepMethodState

    @staticmethod
    @abstractmethod
    def find_blocks(model: pm.Model, variables: Sequence[Variable]) -> list[Any]:
        """The exact updates that the model allows among some free variables."""

    def __new__(cls, vars: Any = None, model: Any = None, rng: Any = None, **kwargs: Any) -> Any:
        model = pm.modelcontext(model)
        if vars is None:
            vars = [rv for rv in model.free_RVs if isinstance(rv.owner.op, cls.claims)]
        values = get_value_vars_from_user_vars(vars, model)
        blocks = cls.find_blocks(model, [model.values_to_rvs[value] for value in values])
        exact = {name for block in blocks for name in block.names}
        step = super().__new__(cls, values, model=model)
        step.vars = [value for value in values if value.name in exact]
        step.var_names = [value.name for value in step.vars]
        step.blocks, step.rng = blocks, get_random_generator(rng)
        for block in blocks:
            block.reset(0)
        if len(step.vars) == len(values):
            return step
        options = {key: kwargs.get(key) for key in ("initial_point", "compile_kwargs")}
        rest = [value for value in values if value.name not in exact]
        steps = [step] if blocks else []
        if continuous := [value for value in rest if value.dtype.startswith("float")]:
            steps.append(pm.NUTS(continuous, model=model, **{"target_accept": 0.9} | kwargs))
        for value in rest:
            if not value.dtype.startswith("float"):
                steps.append(pm.Metropolis([value], model=model, **options))
        return CompoundStep(steps)

    def __init__(self, vars: Any = None, model: Any = None, rng: Any = None, **kwargs: Any) -> None:
        if unknown := set(kwargs) - NUTS_OPTIONS:
            raise TypeError(f"{type(self).__name__} takes no option {sorted(unknown)}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), forget_model(self.__dict__)

    @classmethod
    def competence(cls, var: Variable, has_grad: bool) -> Competence:
        """Claim our own variables, and no others."""
        ours = var.owner and isinstance(var.owner.op, cls.claims)
        return Competence.IDEAL if ours else Competence.INCOMPATIBLE

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Start a chain afresh."""
        super().setup_chain(rng, tune, draws)
        for block in self.blocks:
            block.reset(tune)

    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        """Update each block in turn."""
        for block in self.blocks:
            point = point | block.update(self.rng, point)
        return point, [{}]


def assigned_by_pymc[T: type[Gibbs]](step: T) -> T:
    """Let ``pm.sample`` choose a step for the variables that it claims."""
    pm.step_methods.STEP_METHODS.append(step)
    return step
