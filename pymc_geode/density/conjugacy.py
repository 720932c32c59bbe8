"""Finding a density model's own prior, untouched, inside a user's model."""

from collections.abc import Sequence

import pymc as pm
from pytensor.graph.basic import Variable

from pymc_geode.modelling.graphs import (
    has_default_transform,
    parents,
    unwrapped,
)


def intact_priors(
    model: pm.Model, free: Sequence[Variable], marker: type, types: Sequence[type]
) -> list[tuple[Variable, list[Variable]]]:
    """Each ``marker`` node's output and inputs, if those are still our untouched free variables."""
    found = {}
    for output in map(unwrapped, model.deterministics):
        if output.owner and isinstance(output.owner.op, marker):
            variables = [unwrapped(variable) for variable in output.owner.inputs]
            if all(
                rv in free
                and isinstance(rv.owner.op, kind)
                and has_default_transform(model, rv)
                and parents(model, rv.owner.inputs) <= set(variables)
                for rv, kind in zip(variables, types, strict=True)
            ):
                found[output.owner] = output, variables
    return list(found.values())
