"""Whether a fit's intervals hold on cells that they were made without, in each part of the table."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import bdtr

from pymc_geode.tables.alignment import listed
from pymc_geode.tables.inputs import Table

CHECKED_PROB = 0.95
FALSE_ALARMS = 0.01  # For each of the three checks below.
# A check speaks when coverage is surely below these: of a group, and of a single row or column.
LEAST_IN_GROUP, LEAST_ALONE = 0.92, 0.8


class HeldOut(NamedTuple):
    """m observed cells, each predicted without its own value."""

    pit: np.ndarray  # (m,) the predicted probability of a smaller value
    rows: np.ndarray  # (m,) positions in the table
    columns: np.ndarray
    column_spread: np.ndarray  # (m,) anything that orders the cells by their column's spread
    row_oddness: np.ndarray  # (m,) and by how odd the rest of their row is

    def covered(self, ci_prob: float) -> np.ndarray:
        """Whether each lies inside its equal-tailed interval."""
        return np.abs(self.pit - 0.5) <= ci_prob / 2


def _ranked(values: np.ndarray, parts: int) -> np.ndarray:
    """Which of some nearly equal parts each value is in. Equal values stay together."""
    return np.searchsorted(np.sort(values), values) * parts // len(values)


def calibration_table(cells: HeldOut, ci_prob: float) -> pd.DataFrame:
    """The coverage of all cells, of fifths of the columns, and of quarters of the rows."""
    covered, groups = pd.Series(cells.covered(ci_prob)), {}
    for name, part in (
        ("all", np.zeros(len(covered), int)),
        ("columns by spread", _ranked(cells.column_spread, 5)),
        ("rows by oddness", _ranked(cells.row_oddness, 4)),
    ):
        groups[name] = covered.groupby(part + 1).agg(coverage="mean", cells="size")
    table = pd.concat(groups, names=["group", "part"])
    table.attrs["ci_prob"] = ci_prob
    return table


def _surely_below(hits: np.ndarray, counts: np.ndarray, least: float) -> np.ndarray:
    return bdtr(hits, counts.astype(int), least) < FALSE_ALARMS / max(
        int(np.count_nonzero(counts)), 1
    )


def describe_calibration(cells: HeldOut) -> str:
    """For a fit's summary."""
    table = calibration_table(cells, CHECKED_PROB)
    coverage = table["coverage"]
    return (
        f"{CHECKED_PROB:.0%} intervals hold {coverage.iloc[0]:.1%} of {table['cells'].iloc[0]:,} "
        f"held-out cells; {coverage.min():.0%} to {coverage.max():.0%} by group of columns or rows"
    )


def calibration_concerns(cells: HeldOut, table: Table) -> list[str]:
    """The groups, columns and rows whose intervals are too narrow, by label."""
    found, groups = [], calibration_table(cells, CHECKED_PROB)
    counts = groups["cells"].to_numpy()
    narrow = _surely_below((groups["coverage"].to_numpy() * counts).round(), counts, LEAST_IN_GROUP)
    if narrow.any():
        (name, part), coverage = min(groups["coverage"][narrow].items(), key=lambda item: item[1])
        where = "" if name == "all" else f" in part {part} of the {name}"
        found.append(
            f"The {CHECKED_PROB:.0%} intervals hold only {coverage:.0%} of held-out cells{where}. "
            "See calibration()."
        )
    covered = cells.covered(CHECKED_PROB)
    for noun, at, labels in (
        ("column", cells.columns, table.columns),
        ("row", cells.rows, table.rows),
    ):
        narrow = _surely_below(np.bincount(at, covered), np.bincount(at), LEAST_ALONE)
        if narrow.any():
            found.append(
                f"Intervals are too narrow in {noun} {listed(labels[np.flatnonzero(narrow)])}."
            )
    return found
