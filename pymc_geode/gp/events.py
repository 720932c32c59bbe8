"""From draws of where the cuts are to events: one for each change, however unsure its place."""

from typing import NamedTuple

import numpy as np

FAINTEST = 0.05  # An event less likely than this is not listed.
REACH = 3  # How many sites a window may pass over to take in more probability.


class Windows(NamedTuple):
    """Runs of sites that do not overlap, by rising site."""

    at: np.ndarray  # The likeliest site of each.
    first: np.ndarray
    last: np.ndarray
    probability: np.ndarray  # That it holds a cut.


def gather(cuts: np.ndarray) -> Windows:
    """Events from (draws, sites) truth values.

    A window starts at the likeliest free site. It takes in a neighbour whose cuts are mostly
    alternatives to its own, so that two changes that happen together stay two.
    """
    chance, found = cuts.mean(axis=0), []
    free = np.ones(len(chance), bool)
    for peak in np.argsort(-chance, kind="stable")[: np.count_nonzero(chance > FAINTEST / 10)]:
        if not free[peak]:
            continue
        ends, held = [peak, peak], cuts[:, peak].copy()
        while True:
            gains = {}
            for side, sign in enumerate((-1, 1)):
                for site in range(ends[side] + sign, ends[side] + sign * (REACH + 1), sign):
                    if not (0 <= site < len(free) and free[site]):
                        break
                    gain = np.mean(cuts[:, site] & ~held)
                    if gain > max(chance[site] / 2, chance[peak] / 50):
                        gains[side, site] = gain
                    elif chance[site] > chance[peak] / 2:
                        break
            if not gains:
                break
            side, ends[side] = max(gains, key=gains.__getitem__)
            held = cuts[:, ends[0] : ends[1] + 1].any(axis=1)
        free[ends[0] : ends[1] + 1] = False
        if held.mean() >= FAINTEST:
            found.append((peak, *ends, held.mean()))
    at, first, last, probability = np.reshape(sorted(found), (-1, 4)).T
    return Windows(at.astype(int), first.astype(int), last.astype(int), probability)
