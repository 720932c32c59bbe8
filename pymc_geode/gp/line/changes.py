"""From the kept states to events: where each was, which series moved, and by how much."""

from typing import NamedTuple

import numpy as np

from pymc_geode.gp.answers import Events
from pymc_geode.gp.events import gather
from pymc_geode.gp.line.design import Design
from pymc_geode.gp.line.predict import Given
from pymc_geode.gp.line.prior import PARTS

SURE = 0.95  # The chance of one sign, less that of the other.


class Changes(NamedTuple):
    """One state's changes, in standard units."""

    at: np.ndarray  # (E,) by rising input
    jump: np.ndarray  # (E, D)
    bend: np.ndarray  # (E, D)
    moved: np.ndarray  # (E, D)
    log_ratio: np.ndarray  # (E,) of the variances after and before


def cuts_of(events: np.ndarray, regime: np.ndarray) -> np.ndarray:
    """Whether a new piece starts at each input."""
    return events.any(axis=-1) | (np.diff(regime, prepend=regime[..., :1]) != 0)


def draw_changes(given: Given, rng: np.random.Generator) -> Changes:
    """A series moves if the variances change, or by more than its usual error of one step. Smaller
    moves don't count: every series has some loading on a shared process that jumps."""
    design, state = given.design, given.state
    at = np.flatnonzero(cuts_of(state.events, state.regime))
    jump = bend = np.zeros((len(at), len(design.scale)))
    if state.events[at].any():
        drawn = given.drawn(rng)
        jump, bend = given.combined(drawn.jump[at]), given.combined(drawn.bend[at])
    log_ratio = np.log(given.volatility[at] / given.volatility[at - 1])
    usual = np.sqrt(3 * np.exp(design.centre[PARTS.index("noise"), design.own]))
    felt = np.maximum(np.abs(jump), np.abs(bend) * np.sqrt(design.span)) > usual
    moved = felt | (log_ratio != 0)[:, None]
    return Changes(at, jump, bend, moved & (design.scale > 0), log_ratio)


def summarise_changes(design: Design, drawn: list[Changes], tail: float) -> Events:
    """Sizes are totals over an event's window, in the states that have a change there."""
    starts = np.flatnonzero(np.append(True, design.layout.interval[1:] > 0))
    state = np.repeat(np.arange(len(drawn)), [len(changes.at) for changes in drawn])
    every = Changes(*map(np.concatenate, zip(*drawn)))
    site, cuts = np.searchsorted(starts, every.at), np.zeros((len(drawn), len(starts)), bool)
    cuts[state, site] = True
    windows, width = gather(cuts), len(design.scale)
    sizes = np.empty((2, 3, len(windows.at), width))
    affected, ratio = np.empty((len(windows.at), width)), np.empty(len(windows.at))
    for e, (first, last) in enumerate(zip(windows.first, windows.last)):
        inside = np.flatnonzero((first <= site) & (site <= last))
        begins = np.unique(state[inside], return_index=True)[1]
        totals = Changes(*(np.add.reduceat(part[inside], begins) for part in every))
        for size, total in zip(sizes, (totals.jump, totals.bend / design.panel.axis.step)):
            size[0, e], size[1:, e] = (
                total.mean(axis=0),
                np.quantile(total, [tail, 1 - tail], axis=0),
            )
        affected[e], ratio[e] = (totals.moved > 0).mean(axis=0), np.exp(np.median(totals.log_ratio))
        # A small move counts too, if its direction is beyond doubt.
        sure = np.abs(np.sign([totals.jump, totals.bend]).mean(axis=1)).max(axis=0)
        affected[e] = np.maximum(affected[e], sure * (sure > SURE) * (design.scale > 0))
    at, first, last = (design.order[starts[part]] for part in windows[:3])
    jump, slope = sizes * design.scale
    return Events(at, first, last, windows.probability, affected, jump, slope, ratio)
