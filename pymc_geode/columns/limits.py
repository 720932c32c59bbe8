"""Values below a detection limit: the argument, the values' distribution, and signs of one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import stats
from scipy.special import log_ndtr

from pymc_geode.columns.intervals import Box, Gaussian
from pymc_geode.columns.maps import NODES, WEIGHTS, Maps
from pymc_geode.columns.reading import MAX_WIDTH, PILOT_ROWS, pilot, spaced
from pymc_geode.tables.alignment import listed
from pymc_geode.tables.blocks import spans
from pymc_geode.tables.inputs import Table


def read_limits(table: Table, detection_limit: object) -> np.ndarray | None:
    """(D,) each column's limit, or NaN. None if no column has one."""
    if detection_limit is None:
        return None
    limits = table.column_side.numbers(detection_limit, "detection_limit", default=np.nan)
    if (limits == np.inf).any():
        raise ValueError("detection_limit must be finite, or NaN for a column that has none.")
    limits[np.isinf(limits)] = np.nan
    if len(coded := [j for j in table.categories if not np.isnan(limits[j])]):
        raise ValueError(
            f"Column {listed(table.columns[coded])} is a category, so it cannot have a "
            "detection_limit. Give limits by column, as in {'lead': 0.5}."
        )
    # Single precision and rounding may put a value that is at its limit just below it.
    if (under := table.scan.least < limits - 1e-6 * np.abs(limits)).any():
        first = np.argmax(under)
        raise ValueError(
            f"Column {listed(table.columns[under])} has values below its detection_limit "
            f"({table.scan.least[first]:g} is below {limits[first]:g}). Set those to NaN, or "
            "give limits by column."
        )
    return None if np.isnan(limits).all() else limits


@dataclass(frozen=True)
class Undetected:
    """n entries whose latent values are Student's t, cut off at their columns' limits.

    The tail matters: an entry that should have been seen, and wasn't, may lie far below the limit.
    """

    maps: Maps
    columns: np.ndarray
    limit: np.ndarray  # In the caller's units.
    mean: np.ndarray  # Latent, before the cut.
    sd: np.ndarray
    dof: float

    @cached_property
    def _log_cdf(self) -> tuple[np.ndarray, np.ndarray]:
        """A table for unit variance, which is far quicker to read backwards than to invert."""
        z = np.sinh(np.linspace(-5, 3, 2000))
        found = stats.t.logcdf(z, self.dof, scale=np.sqrt(1 - 2 / self.dof))
        return z[np.isfinite(found)], found[np.isfinite(found)]

    @cached_property
    def log_mass(self) -> np.ndarray:
        """The log probability of lying below the limit."""
        cut = (self.maps.to_latent(self.limit, self.columns) - self.mean) / self.sd
        return np.interp(cut, *self._log_cdf)

    def values(self, normals: np.ndarray, at: slice = slice(None)) -> np.ndarray:
        """The caller's values at the quantiles that standard normal values have."""
        z = np.interp(log_ndtr(normals) + self.log_mass[at], *self._log_cdf[::-1])
        latent = self.mean[at] + self.sd[at] * z
        columns = self.columns[at]
        found = self.maps.support.clipped(self.maps.unbent(latent, columns), columns)
        return np.minimum(found, self.limit[at])

    def summary(self, tail: float) -> np.ndarray:
        """(4, n): mean, sd, lower and upper."""
        found, ends = np.empty((4, len(self.mean))), stats.norm.ppf([[tail], [1 - tail]])
        for span in spans(len(self.mean), 2**14):
            values = self.values(NODES, span)
            mean = WEIGHTS @ values
            sd = np.sqrt(WEIGHTS @ np.square(values - mean))
            found[:, span] = mean, sd, *self.values(ends, span)
        return found


def _cut_off(values: np.ndarray) -> bool:
    """Whether values stop short at their low end, where a bell would thin out, on either scale."""
    ends = np.quantile(values, [0, 0.1, 0.5])
    scales = [ends, np.log(ends)] if ends[0] > 0 else [ends]
    distinct = len(np.unique(values)) > 20
    return distinct and all(tenth - least < (half - tenth) / 2 for least, tenth, half in scales)


def signs_of_a_limit(table: Table) -> list[str]:
    """Whether gaps gather at low values, across columns or within some."""
    scan, (n, width) = table.scan, table.shape
    advice = "If a gap means a value too low to measure, say so with `detection_limit=`."
    share = 1 - scan.count / n
    if width >= 20 and (share > 0).sum() >= 10:
        some = spaced(width, 20_000)
        if np.ptp(share[some]) > 0 and np.ptp(scan.mean[some]) > 0:
            rank = stats.spearmanr(share[some], scan.mean[some]).statistic
            # Were the gappy columns the lowest ones, the correlation would be about this.
            most = np.sqrt(1 - np.mean(share[some] == 0) ** 3)
            if rank < -max(0.3 * most, 4 / np.sqrt(len(some))):
                return [f"Gaps gather in the columns with the lowest values. {advice}"]
    suspects = np.flatnonzero((share > 0.05) & (scan.count >= 30)).tolist()
    if width > MAX_WIDTH or not len(suspects):
        return []
    values = pilot(table, spaced(n, PILOT_ROWS), np.arange(width))
    gaps = np.isnan(values)
    suspects = [j for j in suspects if 30 <= (~gaps[:, j]).sum() < len(values) - 5]
    if not (suspects := [j for j in suspects if _cut_off(values[~gaps[:, j], j])]):
        return []
    scores = stats.norm.ppf(
        stats.rankdata(values, axis=0, nan_policy="omit") / (1 + (~gaps).sum(0))
    )
    box = Box.of(scores)
    filled = Gaussian.learn(box, scores).given(box).means
    low = []
    for j in suspects:
        gap, seen = filled[gaps[:, j], j], filled[~gaps[:, j], j]
        error = np.sqrt(gap.var() / len(gap) + seen.var() / len(seen))
        low += [j] if gap.mean() < seen.mean() - max(4 * error, 0.3) else []
    if not low:
        return []
    named = listed(table.columns[low])
    return [f"Column {named} stops short at its low end, and its gaps are in low rows. {advice}"]
