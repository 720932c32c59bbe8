"""Where a chain carries on from, once its panel has more rows."""

import numpy as np

from pymc_geode.gp.line.chain import State
from pymc_geode.gp.line.design import Design
from pymc_geode.gp.line.predict import Given, Grid, condition_shared
from pymc_geode.gp.line.prior import RUNGS

WILD = 6.0  # A new value this many deviations from its prediction starts as an outlier.


def carried_on(given: Given, design: Design, rng: np.random.Generator) -> State:
    """The state, on a design whose rows are those of its own and then some more."""
    old, state = given.design, given.state
    count = len(old.order)
    grid = Grid(old, design.panel.inputs[count:])
    values, moments = (
        design.standardised(design.panel.values[count:]),
        given.moments(grid, True, rng),
    )
    variance = moments.own + moments.shared @ state.loadings**2
    wild = np.square(values - moments.mean) > WILD**2 * variance
    shared = np.empty((len(design.order), len(state.loadings)))
    events, outliers = np.zeros((2, len(design.order), len(given.noise)), np.int64)
    shared[grid.old], events[grid.old], outliers[grid.old] = (
        state.shared,
        state.events,
        state.outliers,
    )
    shared[grid.new] = condition_shared(moments, state.loadings, np.where(wild, np.nan, values))[1]
    outliers[grid.new, design.own] = wild * (len(RUNGS) - 1)
    outliers *= design.data.may_stray
    # A given cut moves to the first input of its piece, which may be a new one.
    if design.panel.partition is not None:
        moved = events[events.any(axis=1)]
        events[:], events[np.flatnonzero(design.data.may_change)[: len(moved)]] = 0, moved
    regime = state.regime[grid.following]
    return state._replace(shared=shared, events=events, outliers=outliers, regime=regime)
