"""Which values each column can take, read from its entries and type, or as the caller says."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import numpy as np
import pandas as pd

from pymc_geode.tables.alignment import listed
from pymc_geode.tables.blocks import Result, long_axis, over_blocks
from pymc_geode.tables.inputs import Table

# A column that can be negative shows as much within this many entries, or does so rarely.
ENOUGH_FOR_A_SIGN, ENOUGH_FOR_CERTAINTY = 30, 1000
MAX_LEVELS = 12  # With more distinct values than this, only a category is a list of levels.
WHITE = 255.0  # The greatest value of a byte.
STRAY = 10.0  # A value this many ranges away from all the others says nothing of their kind.

type Declared = str | tuple[float, float]
type Kinds = Declared | Mapping[object, Declared] | None


class Kind(IntEnum):
    """The sets of values that a column can have."""

    REAL, POSITIVE, BOUNDED, COUNT, ORDINAL, BINARY, CATEGORY = range(7)


@dataclass(frozen=True, eq=False)
class Support:
    """The possible values of D columns. It is filled in place while a table is being read."""

    kind: np.ndarray  # (D,) a Kind
    floor: np.ndarray  # (D,) the least possible value
    ceiling: np.ndarray  # (D,) the greatest
    knee: np.ndarray  # (D,) if above zero, values below it bend towards zero without reaching it
    whole: np.ndarray  # (D,) bool

    @classmethod
    def real(cls, width: int) -> "Support":
        """Of columns that can take any value."""
        infinite = np.full(width, np.inf)
        nothing = np.zeros(width), np.zeros(width, bool)
        return cls(np.zeros(width, np.int8), -infinite, infinite, *nothing)

    def put(
        self,
        at: np.ndarray | int,
        kind: Kind,
        floor: np.ndarray | float = -np.inf,
        ceiling: np.ndarray | float = np.inf,
        knee: np.ndarray | float = 0.0,
    ) -> None:
        """Give some columns a kind."""
        self.kind[at], self.floor[at], self.ceiling[at], self.knee[at] = kind, floor, ceiling, knee
        if kind == Kind.REAL:
            self.whole[at] = False

    def clipped(self, values: np.ndarray, at: np.ndarray) -> np.ndarray:
        """Values of the columns ``at``, brought into range."""
        knee = self.knee[at]
        if (low := (values < knee) & (knee > 0)).any():
            with np.errstate(all="ignore"):
                values = np.where(low, knee * knee / (2 * knee - values), values)
        return np.clip(values, self.floor[at], self.ceiling[at])

    def rounded(self, values: np.ndarray, at: np.ndarray) -> np.ndarray:
        """Values that are in range, made whole where their columns are."""
        whole = np.round(values) + 0.0
        return np.where(self.whole[at], whole + ((whole == 0) & (self.knee[at] >= 1)), values)


def without_strays(values: np.ndarray) -> np.ndarray:
    """A column's sorted values, less any few that lie far from the rest, such as a code -9999."""
    quarter = len(values) // 4
    steps = np.diff(values)
    for cut in np.flatnonzero(
        steps[:quarter] > STRAY * (values[-1 - quarter] - values[1:][:quarter])
    ):
        if steps[cut] > STRAY * (values[-1 - quarter // 8] - values[cut + 1]) > 0:
            return without_strays(values[cut + 1 :])
    above = steps[::-1][: quarter // 4]
    rest = values[-2::-1][: len(above)] - values[0]
    for cut in np.flatnonzero((above > STRAY * rest) & (rest > 0)):
        return without_strays(values[: -1 - cut])
    return values


def _is_pile(levels: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the first of a column's distinct values is a bound: heaped, and near the others."""
    heaped = counts[0] >= max(5, 0.01 * counts.sum(), 4 * counts[1:6].mean())
    return bool(heaped and (levels[0] == 0 or abs(levels[1] - levels[0]) < np.ptp(levels[1:])))


def read_column(support: Support, column: int, values: np.ndarray, signed: bool) -> None:
    """Find one column's kind from its sorted values.

    ``signed`` says that the table holds negative values, so that a short column may lack them by
    chance. A least or greatest value is a bound only if many entries share it.
    """
    levels, counts = np.unique(values, return_counts=True)
    least, greatest, n = levels[0], levels[-1], len(values)
    if len(levels) == 1:
        return
    whole = support.whole[column] = bool((levels == np.round(levels)).all()) and greatest < 2**52
    positive = least >= 0 and (n >= ENOUGH_FOR_A_SIGN or not signed or whole)
    few = len(levels) <= MAX_LEVELS and n >= 5 * len(levels) and (counts == 1).sum() <= 2
    tapers = whole and least == 0 and counts[-1] <= max(2, 0.005 * n)
    if len(levels) == 2 and (few or (least, greatest) == (0, 1)):
        return support.put(column, Kind.BINARY, least, greatest)
    if few and not tapers:
        return support.put(column, Kind.ORDINAL, least, greatest)
    low = len(levels) > 2 and _is_pile(levels, counts)
    high = len(levels) > 2 and _is_pile(levels[::-1], counts[::-1])
    floor, knee = (least, 0) if low else (0, least / 2) if positive else (-np.inf, 0)
    if high or (low and not (whole and least == 0)):
        support.put(column, Kind.BOUNDED, floor, greatest if high else np.inf, knee)
    elif positive:
        support.put(column, Kind.COUNT if whole else Kind.POSITIVE, floor, knee=knee)


def _count_block(axis: int, raw: np.ndarray, ends: tuple[float, float]) -> Result:
    found = [(raw == end).sum(axis=0) for end in ends]
    fractions = (raw > np.floor(raw)).sum(axis=0) if raw.dtype.kind == "f" else 0 * found[0]
    counts = np.column_stack([*found, fractions])
    return ([], [counts]) if axis else ([counts], [])


def read_table(table: Table) -> Support:
    """Every column's kind, from what the scan found and at most one more pass.

    Zero is a bound of a column that is never negative. Another value is a bound only if it is the
    whole table's least or greatest, and heaped in several columns, as white is in images.
    """
    scan, support = table.scan, Support.real(table.shape[1])
    least, greatest, varies = scan.least, scan.greatest, scan.spread > 0
    ends = float(least.min()), float(greatest.max())
    whole = np.flatnonzero(least == np.round(least))
    total = scan.mean[whole] * scan.count[whole]
    whole = whole[varies[whole] & (np.abs(total - np.round(total)) <= 1e-9 * np.abs(total))]
    several = min(table.shape[1], max(3, table.shape[1] // 50))
    shared = [np.count_nonzero(end == own) for end, own in zip(ends, (least, greatest))]
    heaped = [False, False]
    if len(whole) or max(shared) >= several:
        work = partial(_count_block, long_axis(table.values), ends=ends)
        sums, joined = over_blocks(table.values, work, label="Reading kinds")
        counts = [*sums, *joined][0]
        support.whole[whole] = (counts[whole, 2] == 0) & (greatest[whole] < 2**52)
        heaped = [bool(k >= several and counts[:, i].sum() > 2 * k) for i, k in enumerate(shared)]

    # Among many columns that are negative at times, those that were not may just have been lucky.
    enough = ENOUGH_FOR_A_SIGN if np.mean(least < 0) < 0.25 else ENOUGH_FOR_CERTAINTY
    positive = (least >= 0) & ((scan.count >= enough) | (ends[0] >= 0) | support.whole)
    at = np.flatnonzero(positive & (varies | (ends[0] >= 0)))
    support.put(at, Kind.POSITIVE, 0.0, knee=least[at] / 2 * (not heaped[0]))
    support.kind[positive & support.whole] = Kind.COUNT
    if heaped[0] and ends[0] != 0:
        support.put(np.flatnonzero(varies), Kind.BOUNDED, ends[0])
    if heaped[1]:
        few = support.whole & (ends[1] - ends[0] < MAX_LEVELS)
        support.kind[:], support.ceiling[:] = np.where(few, Kind.ORDINAL, Kind.BOUNDED), ends[1]
    elif (
        ends[0] >= 0
        and ends[1] <= WHITE
        and support.whole[varies].all()
        and np.mean(greatest > 0.8 * WHITE) > 0.1
    ):
        support.kind[:], support.ceiling[:] = Kind.BOUNDED, WHITE  # Many near it, and none past it.
    # Among counts, a column of zeros and ones is most likely one more count.
    binary = support.whole & (least == 0) & (greatest == 1)
    if ends[1] == 1 or not support.whole[varies].all() or scan.count.min() >= ENOUGH_FOR_CERTAINTY:
        support.put(np.flatnonzero(binary), Kind.BINARY, 0.0, 1.0)
    return support


def declared_kinds(table: Table, kinds: Kinds) -> list[tuple[np.ndarray, Declared]]:
    """``kinds=`` as positions of columns, each with a kind's name or a pair of bounds."""
    if kinds is None:
        return []
    if not isinstance(kinds, Mapping):
        return [(np.arange(table.shape[1]), kinds)]
    if unknown := [label for label in kinds if label not in table.columns]:
        raise ValueError(f"kinds names an unknown column: {listed(unknown)}.")
    return [(table.locate(1, [label]), kind) for label, kind in kinds.items()]


def declare(support: Support, table: Table, at: np.ndarray, declared: Declared) -> None:
    """Give columns the kind that the caller names, if their values allow it."""
    least = table.scan.least[at]
    greatest, whole = table.scan.greatest[at], support.whole[at]
    names: dict[str, Kind] = {kind.name.lower(): kind for kind in Kind if kind != Kind.BOUNDED}
    if isinstance(declared, str) and declared in names:
        kind: Kind = names[declared]
        floor, ceiling = {Kind.REAL: (-np.inf, np.inf)}.get(kind, (least, greatest))
        if kind in (Kind.POSITIVE, Kind.COUNT):
            floor, ceiling = 0.0, np.inf
    elif isinstance(declared, tuple | list) and len(declared) == 2 and declared[0] < declared[1]:
        kind, (floor, ceiling) = Kind.BOUNDED, declared
    else:
        raise ValueError(
            f"A kind is one of {listed(list(names)[:5])}, 'category' or a pair of bounds "
            f"(lower, upper), got {declared!r}."
        )
    whole = whole | ((least == greatest) & (least == np.round(least)))
    faults = (least < floor) | (greatest > ceiling)
    if kind == Kind.BINARY:
        faults |= whole & (greatest - least > 1) & (support.kind[at] != Kind.BINARY)
    if (faults := faults | (~whole & (kind == Kind.COUNT))).any():
        first = np.argmax(faults)
        raise ValueError(
            f"Column {listed(table.columns[at[faults]])} cannot be {declared!r}: its values run "
            f"from {least[first]:g} to {greatest[first]:g}"
            + ("." if whole[first] else ", not all whole.")
        )
    support.put(at, kind, floor, ceiling, least / 2 * (kind == Kind.POSITIVE))
    fractional = kind == Kind.BOUNDED and any(np.isfinite(end) and end % 1 for end in declared)
    support.whole[at] = whole & (kind > Kind.POSITIVE) & (not fractional)


def describe(support: Support, labels: pd.Index) -> str:
    """How many columns there are of each kind, by name where they are few."""
    parts = []
    for kind, count in zip(Kind, np.bincount(support.kind, minlength=len(Kind))):
        named = f" ({listed(labels[support.kind == kind])})" if 0 < count <= 5 < len(labels) else ""
        parts += [f"{count:,} {kind.name.lower()}{named}"] if count else []
    return ", ".join(parts)
