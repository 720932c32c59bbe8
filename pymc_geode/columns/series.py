"""Maps for a panel's series: counts and positive series stay in range, and may earn a curve."""

import numpy as np

from pymc_geode.columns.curves import Curves
from pymc_geode.columns.kinds import Kinds, declare, declared_kinds, read_table
from pymc_geode.columns.maps import Maps
from pymc_geode.tables.inputs import Table, as_table

OFFSETS = (1.0, 0.1, 0.003)  # The c in log(y + c * mean) that are tried.
# Nats an entry that a curve must gain, for all series together and for one by itself. Less is not
# worth bending the straight relations between series.
TOGETHER, ALONE = 0.05, 0.25
LEAST_COUNT = 3.0  # Smaller counts are too coarse to bend.


def logarithms(least: np.ndarray, greatest: np.ndarray, offset: np.ndarray) -> Curves:
    """log(y + offset), from half the least value to twice the greatest. Offset inf is no curve."""
    bent = np.isfinite(offset)
    low, high, rate = least / 2 * bent, 2 * greatest * bent, 1 / (least / 2 + offset)
    start = -np.log(np.where(bent, rate, 1))
    return Curves(low, high, rate, start, np.where(bent, rate, 1))


def _neighbour_scores(values: np.ndarray, curves: Curves) -> np.ndarray:
    """(D,) mean log density of each entry given its two neighbours, under a Laplace error."""
    latent = curves.bent(values)
    error = np.abs(latent[1:-1] - (latent[2:] + latent[:-2]) / 2)
    known = ~np.isnan(error)
    count = np.maximum(known.sum(axis=0), 1)
    slopes = np.where(known, curves.log_slope(values[1:-1]), 0).sum(axis=0)
    return slopes / count - np.log(np.nansum(error, axis=0) / count + 1e-300)


def series_maps(data: Table | np.ndarray, kinds: Kinds = None, bend: bool = True) -> Maps:
    """Read the kinds of series (N, D), given in the order of their inputs.

    With ``bend``, positive series whose noise grows with their level get a logarithm, stretched
    back to their own mean and spread. Every value stands for itself.
    """
    table = as_table(data)
    support, scan = read_table(table), table.scan
    values = np.asarray(table.values, float)
    eligible = (support.floor == 0) & np.isinf(support.ceiling) & (scan.spread > 0)
    for at, declared in declared_kinds(table, kinds):
        declare(support, table, at, declared)
        eligible[at] = (declared in ("positive", "count")) & (scan.spread[at] > 0)
    triples = (~np.isnan(values[2:] + values[1:-1] + values[:-2])).sum(axis=0)
    eligible &= triples >= 20
    eligible &= np.where(support.whole, scan.mean >= LEAST_COUNT, (values == 0).mean(axis=0) < 0.05)
    if not (bend and eligible.any()):
        return Maps(support)

    least, greatest = scan.least.clip(0), scan.greatest
    offsets = np.where(eligible, np.outer(OFFSETS, scan.mean) + support.whole, np.inf)
    blurred = values + support.whole * np.random.default_rng(0).uniform(-0.5, 0.5, values.shape)
    tried = [
        logarithms(least, greatest, offset) for offset in (np.full(len(least), np.inf), *offsets)
    ]
    scores = np.array([_neighbour_scores(blurred, curves) for curves in tried])
    gain = scores[1:] - scores[0]
    shared = gain[:, eligible].mean(axis=1).argmax()
    if np.median(gain[shared, eligible]) > TOGETHER + 2 / triples[eligible].sum():
        offset = offsets[shared]
    else:
        own = np.take_along_axis(offsets, gain.argmax(axis=0)[None], 0)[0]
        offset = np.where(gain.max(axis=0) > ALONE + 8 / np.maximum(triples, 1), own, np.inf)
    if np.isinf(offset).all():
        return Maps(support)
    return Maps(support, logarithms(least, greatest, offset).in_units_of(values))
