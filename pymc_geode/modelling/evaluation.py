"""Parts of a user's model, evaluated at posterior draws."""

import threading
from collections.abc import Mapping

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pymc_geode.modelling.graphs import parents, value_of
from pymc_geode.modelling.interpreter import INTERPRETED

type Values = Mapping[str, np.ndarray]  # Of a model's free variables, by name.


class DrawFunction:
    """Expressions as a function of named values, and of further arrays. Threads may share it."""

    def __init__(
        self, model: pm.Model, outputs: Mapping[str, object], *extra: TensorVariable
    ) -> None:
        graph = [pt.as_tensor(output) for output in outputs.values()]
        # Kernels keep the variables that they were written with, and pm.observe and pm.do copy those.
        stale = [
            v for v in ancestors(graph, model.named_vars.values()) if v.name in model.named_vars
        ]
        if copied := {v: model[v.name] for v in stale if v is not model[v.name]}:
            graph = graph_replace(graph, copied, strict=False)
        used = [rv for rv in model.basic_RVs if rv in parents(model, graph)]
        data = {rv: value_of(model, rv) for rv in used if rv in model.observed_RVs}
        inputs = [rv for rv in used if rv not in data]
        self.names, self.lock = [rv.name for rv in inputs], threading.Lock()
        self.function = pytensor.function(
            [*inputs, *extra], graph, givens=data, mode=INTERPRETED, on_unused_input="ignore",
            allow_input_downcast=True,
        )  # fmt: skip
        self.keys = list(outputs)

    def __call__(self, values: Values, *extra: np.ndarray) -> dict[str, np.ndarray]:
        with self.lock:  # A compiled function keeps its inputs in shared storage.
            found = self.function(*(values[name] for name in self.names), *extra)
        return dict(zip(self.keys, found))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, lock=threading.Lock())
