"""Dates as numbers: the calendar that some inputs keep, its seasons, and the dates that follow."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

DAY = pd.Timedelta(days=1)
YEAR = 365.25  # In days.
ONE_DAY, ONE_WEEK = np.timedelta64(86_400_000_000, "us"), np.timedelta64(604_800_000_000, "us")
MONDAY = np.datetime64("1970-01-05", "us")
# For each way to name a day of the month: months ahead, then days ahead, and how to leave a weekend.
MONTH_DAYS = {
    "first day": (0, 0, None),
    "last day": (1, -1, None),
    "first business day": (0, 0, "forward"),
    "last business day": (1, -1, "backward"),
}


def wall_clock(dates: pd.DatetimeIndex) -> np.ndarray:
    """What a clock on the wall showed, as ``datetime64[us]``."""
    return dates.tz_localize(None).to_numpy().astype("datetime64[us]")


def elapsed_days(dates: pd.DatetimeIndex, since: float = 0.0) -> np.ndarray:
    """Days from 1970, less ``since``, which is taken off before any rounding."""
    start = pd.Timestamp(int(since // 1) * 86_400, unit="s", tz="UTC" if dates.tz else None)
    return np.asarray((dates - start) / DAY) - since % 1


def usual_step(at: np.ndarray) -> float:
    """The usual gap in sorted distinct numbers. Long gaps are taken for missed inputs."""
    gaps = np.diff(at)
    return float(gaps[gaps < 1.5 * np.quantile(gaps, 0.5, method="lower")].mean())


class Season(NamedTuple):
    """A period, and what its phase is counted on."""

    period: float  # In the units of the model's inputs.
    clock: str  # "inputs"; "wall" for days on the wall clock; or "ticks" of the calendar.
    length: float  # In that clock's units.


@dataclass(frozen=True, eq=False)
class Calendar:
    """The times, or ticks, at which inputs are due: the same in every month, or in every week.

    Ticks are numbered, and a date between two of them counts as a fraction. Dates that keep no such
    pattern have no ``slots``, and are measured in elapsed time.
    """

    month_day: str | None  # A key of MONTH_DAYS, or None for a weekly pattern.
    slots: np.ndarray  # Microseconds from that day, or from Monday's midnight, to each tick.

    @classmethod
    def of(cls, dates: pd.DatetimeIndex) -> "Calendar":
        """The pattern that some dates keep. Any number of ticks may be missed."""
        wall = np.unique(wall_clock(dates))
        months = wall.astype("datetime64[M]").astype(np.int64)
        for name in MONTH_DAYS:
            shift = np.unique(wall - cls(name, np.zeros(1, np.int64))._ticks(months))
            latest = (28 if name == "first day" else 1) * ONE_DAY
            if len(shift) == 1 and 0 * ONE_DAY <= shift[0] < latest:
                return cls(name, shift.astype(np.int64))
        slots = np.unique((wall - MONDAY) % ONE_WEEK)
        if len(times := np.unique(slots % ONE_DAY)) == 1:
            weekend = (wall[-1] - MONDAY) // ONE_WEEK > (wall[0] - MONDAY) // ONE_WEEK
            business = weekend and slots[-1] < 5 * ONE_DAY and np.median(np.diff(wall)) == ONE_DAY
            if business:
                return cls(None, (times + np.arange(5) * ONE_DAY).astype(np.int64))
        # Opening hours, or some days of the week: slots that recur, and that leave holes.
        weekly = cls(None, slots.astype(np.int64))
        holes = np.diff(slots, append=slots[0] + ONE_WEEK)
        recurs = len(wall) >= 1.8 * len(slots) and len(wall) > 0.8 * np.ptp(weekly.count(wall))
        if recurs and holes.max() > 1.5 * holes.min():
            return weekly
        if len(times) == 1:
            return cls(None, (times + np.arange(7) * ONE_DAY).astype(np.int64))
        return ELAPSED

    @property
    def unit(self) -> str:
        """What the model's inputs count."""
        if self.month_day:
            return "months"
        return "business days" if self._whole_days and len(self.slots) == 5 else "days"

    @property
    def _whole_days(self) -> bool:
        """Whether the ticks are every day, or every day from Monday to Friday."""
        days = self.slots // ONE_DAY.astype(np.int64)
        return len(days) in (5, 7) and np.array_equal(days, np.arange(len(days)))

    @property
    def _counts_ticks(self) -> bool:
        return bool(self.month_day) or self._whole_days

    @property
    def _tick_days(self) -> float:
        """The mean time between ticks."""
        return YEAR / 12 if self.month_day else 7 / len(self.slots)

    def _ticks(self, numbers: np.ndarray) -> np.ndarray:
        """The wall-clock times of some ticks."""
        slots = self.slots.astype("timedelta64[us]")
        if not self.month_day:
            return MONDAY + numbers // len(slots) * ONE_WEEK + slots[numbers % len(slots)]
        months, days, roll = MONTH_DAYS[self.month_day]
        day = (numbers + months).astype("datetime64[M]").astype("datetime64[D]") + np.timedelta64(
            days, "D"
        )
        return (np.busday_offset(day, 0, roll) if roll else day) + slots[0]  # type: ignore[call-overload]

    def count(self, wall: np.ndarray) -> np.ndarray:
        """Wall-clock times as numbers of ticks."""
        if self.month_day:
            last = wall.astype("datetime64[M]").astype(np.int64)
            last = last - (self._ticks(last) > wall)
        else:
            weeks, into = np.divmod(wall - MONDAY, ONE_WEEK)
            passed = np.searchsorted(self.slots, into.astype(np.int64), side="right")
            last = weeks * len(self.slots) + passed - 1
        before, after = self._ticks(last), self._ticks(last + 1)
        return last + (wall - before) / (after - before)

    def numbers(self, dates: pd.DatetimeIndex, since: float = 0.0) -> np.ndarray:
        """Dates in ``unit``, less ``since``."""
        if self._counts_ticks:
            return self.count(wall_clock(dates)) - since
        return elapsed_days(dates, since)

    def season_of_steps(self, steps: float, step: float) -> Season:
        """A season of so many inputs, which are usually ``step`` apart."""
        if self.unit != "days":
            return Season(steps * step, "inputs", steps * step)
        if len(self.slots) and not self._whole_days:
            return Season(steps * self._tick_days, "ticks", steps)
        return self.season_of_days(steps * step)

    def season_of_days(self, days: float) -> Season:
        """Whole days, and even parts of one, follow the wall clock. Others, like tides, don't."""
        if self.month_day:
            months = days / self._tick_days
            months = round(months) if abs(months - round(months)) < 0.02 * months else months
            return Season(months, "inputs", months)
        days = YEAR if abs(days / YEAR - 1) < 0.003 else days
        period = days / self._tick_days if self._counts_ticks else days
        ratio = max(days, 1 / days)
        if days == YEAR or abs(ratio - round(ratio)) < 1e-6 * ratio or self.unit != "days":
            return Season(period, "wall", days)
        return Season(period, "inputs", period)

    def cycles(self, season: Season, dates: pd.DatetimeIndex) -> np.ndarray:
        """The phase of a season that follows the wall clock or the ticks."""
        wall = wall_clock(dates)
        passed = self.count(wall) if season.clock == "ticks" else (wall - MONDAY) / ONE_DAY
        return passed / season.length

    def following(self, dates: pd.DatetimeIndex, steps: int) -> pd.DatetimeIndex:
        """The dates that come after some that keep this calendar."""
        dates, ahead = dates.unique().sort_values(), np.arange(1, steps + 1)
        if not len(self.slots):
            gaps = (dates[1:] - dates[:-1]).sort_values()
            return dates[-1] + pd.TimedeltaIndex(ahead * gaps.to_numpy()[(len(gaps) - 1) // 2])
        numbers = np.unique(self.count(wall_clock(dates)))
        stride = max(round(usual_step(numbers)), 1)
        wall = pd.DatetimeIndex(self._ticks(int(numbers[-1]) + stride * ahead))
        once = np.ones(steps, bool)
        return wall.tz_localize(dates.tz, once, "shift_forward").as_unit(dates.unit)


ELAPSED = Calendar(None, np.empty(0, np.int64))
