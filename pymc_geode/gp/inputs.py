"""What every GP fit starts from: the caller's inputs and data, read, checked and lined up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import KDTree

from pymc_geode.columns.kinds import Kinds
from pymc_geode.columns.maps import Maps
from pymc_geode.columns.series import series_maps, still_true
from pymc_geode.gp.calendars import DAY, ELAPSED, Calendar, Season, usual_step
from pymc_geode.gp.locations import Sites, as_numbers, dates_in, input_frame
from pymc_geode.gp.long import HINT, Given
from pymc_geode.tables.alignment import Side, check_zones, is_numbering, listed
from pymc_geode.tables.forms import as_array
from pymc_geode.tables.inputs import Table, as_table, oriented, per_row_table, whole_number

DIMS = ("input", "output")


@dataclass(frozen=True, eq=False)
class Inputs:
    """Some inputs as a model sees them, in the caller's order."""

    x: np.ndarray  # (n, P)
    phase: np.ndarray  # (n, S) in cycles, for each season
    regressors: np.ndarray  # (n, Q), standardised
    labels: pd.Index  # On a line, the inputs as they were given.

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Inputs":
        parts = self.x, self.phase, self.regressors
        return Inputs(*(part[chosen] for part in parts), self.labels[chosen])  # type: ignore[call-arg, arg-type]

    def joined(self, later: "Inputs") -> "Inputs":
        """These, and then some others."""
        pairs = (self.x, later.x), (self.phase, later.phase), (self.regressors, later.regressors)
        return Inputs(*map(np.vstack, pairs), _appended(self.labels, later.labels))  # type: ignore[call-arg, arg-type]


def _appended(first: pd.Index, later: pd.Index) -> pd.Index:
    return first.append(later).set_names(first.names if first.nlevels == later.nlevels else None)


@dataclass(frozen=True, eq=False)
class Axis:
    """How the caller's inputs and regressors become the model's."""

    origin: np.ndarray  # (P,)
    unit: np.ndarray  # (P,) 1 on a line, and otherwise each dimension's deviation
    columns: pd.Index  # The dimensions' names.
    dated: np.ndarray  # (P,) which dimensions are dates
    zone: pd.DatetimeIndex | None  # One of the dates, which carries their time zone.
    calendar: Calendar
    step: float  # The usual distance between neighbouring inputs.
    seasons: Sequence[Season]
    regressor_names: pd.Index | None
    regressor_centre: np.ndarray
    regressor_scale: np.ndarray

    @property
    def periods(self) -> np.ndarray:
        """(S,) the seasons' lengths, in the units of the model's inputs."""
        return np.array([season.period for season in self.seasons])

    @property
    def unit_name(self) -> str:
        """What the model's inputs count, on a line."""
        return self.calendar.unit if self.dated[0] else "units of x"

    def unscaled(self) -> "Axis":
        """One that leaves inputs and regressors in their own units."""
        return replace(
            self,
            origin=np.zeros_like(self.origin),
            unit=np.ones_like(self.unit),
            regressor_centre=np.zeros_like(self.regressor_centre),
            regressor_scale=np.ones_like(self.regressor_scale),
        )

    def frame(self, x: object, rows: Side | None = None) -> pd.DataFrame:
        """New inputs, with the fitted ones' order of dimensions, kind and time zone."""
        frame, width = input_frame(x, rows), len(self.columns)
        if width > 1 and frame.shape == (width, 1) and rows is None:  # One point.
            frame = input_frame(frame.T.reset_index(drop=True))
        if width > 1 and frame.shape[1] >= width:
            side = Side(width, self.columns, None, "column")
            order = side.order(frame.columns, frame.shape[1], "the inputs")
            frame = frame if order is None else frame.iloc[:, order]
        found = [dates_in(column) for _, column in frame.items()]
        if not np.array_equal([dates is not None for dates in found], self.dated):
            kinds = ", ".join("dates" if dated else "numbers" for dated in self.dated)
            raise ValueError(f"The inputs must be {kinds}, in {width} dimension(s), as in the fit.")
        if self.zone is not None:
            first = int(self.dated.argmax())
            dates, zone = found[first], self.zone.tz
            assert dates is not None
            if dates.tz is None and zone is not None and _is_text(x):
                dates = dates.tz_localize(zone)
            check_zones(dates, self.zone, "the new inputs")
            if zone is not None:
                frame = frame.copy()
                frame.isetitem(first, dates.tz_convert(zone))
        return frame

    def inputs(self, frame: pd.DataFrame, regressors: object, rows: Side) -> Inputs:
        """The model's view of a frame of inputs, and of the regressors there."""
        x = (as_numbers(frame) - self.origin) / self.unit
        dates = dates_in(frame.iloc[:, 0]) if frame.shape[1] == 1 else None
        if dates is not None:
            x = self.calendar.numbers(dates, self.origin[0])[:, None]
        phase = np.empty((len(x), len(self.seasons)))
        for i, season in enumerate(self.seasons):
            plain = season.clock == "inputs" or dates is None
            phase[:, i] = x[:, 0] / season.length if plain else self.calendar.cycles(season, dates)
        labels = frame.index
        if frame.shape[1] == 1:
            name = None if is_numbering(frame.columns) else frame.columns[0]
            labels = pd.Index(frame.iloc[:, 0]).rename(name)
        width = len(self.regressor_centre)
        if (regressors is None) != (width == 0):
            raise ValueError(f"The fit has {width} regressors. Pass as many, as `regressors=`.")
        own = np.empty((len(x), 0))
        if regressors is not None:
            side = Side(width, self.regressor_names, None, "column")
            table = _regressors(regressors, rows, labels).with_columns(side, "regressors", True)
            own = np.asarray(table.values, float)
        return Inputs(x, phase, (own - self.regressor_centre) / self.regressor_scale, labels)


def _is_text(x: object) -> bool:
    """Text names no zone, and so means local time, as it does in ``.loc``."""
    values = as_array(x, "x")
    return values.dtype.kind in "UO" and isinstance(values.flat[0], str)


def _regressors(given: object, rows: Side, inputs: pd.Index) -> Table:
    """They may be labelled like the data's rows, or, where those have no labels, by the inputs."""
    dated = isinstance(getattr(given, "index", None), pd.DatetimeIndex | pd.PeriodIndex)
    if rows.labels is None and dated and dates_in(inputs) is not None:
        rows = replace(rows, labels=inputs)
    table = per_row_table(given, rows, "regressors")
    if table.scan.gaps.nnz:
        where = listed(inputs[np.unique(table.scan.gaps.nonzero()[0])])
        raise ValueError(f"regressors needs a value at every input, and has none at {where}.")
    return table


def _seasons(period: object, calendar: Calendar | None, step: float) -> tuple[Season, ...]:
    """With dates, a plain number counts steps between inputs."""
    found = []
    for value in period if isinstance(period, list | tuple | np.ndarray) else [period]:
        counted = isinstance(value, Real) and not isinstance(value, np.timedelta64)
        length = float(value) if counted else pd.Timedelta(value) / DAY  # type: ignore[arg-type]
        season = Season(length, "inputs", length)
        if calendar is not None and 0 < length < np.inf:
            season = (
                calendar.season_of_steps(length, step)
                if counted
                else calendar.season_of_days(length)
            )
        if not 1.99 * step <= season.period < np.inf:
            raise ValueError(f"A period must span at least two inputs, got {value!r}.")
        found.append(season)
    return tuple(found)


def choose_axis(
    frame: pd.DataFrame, period: object, regressors: Table | None, calendar: Calendar | None = None
) -> Axis:
    """The axis for some inputs to be fitted. By default dates on a line choose their calendar."""
    values = as_numbers(frame)
    found = [dates_in(column) for _, column in frame.items()]
    dates = next((dates for dates in found if dates is not None), None)
    if not np.ptp(values, axis=0).any():
        raise ValueError("x must hold at least two distinct inputs.")
    if calendar is None:
        calendar = Calendar.of(dates) if dates is not None and len(found) == 1 else ELAPSED
    if len(found) == 1:
        if dates is not None:
            values = calendar.numbers(dates)[:, None]
        unit, step = np.ones(1), usual_step(np.unique(values))
    elif period is not None:
        raise ValueError("A period needs one input dimension.")
    else:
        unit = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)
        at = np.unique(values / unit, axis=0)
        step = float(np.median(KDTree(at).query(at, 2)[0][:, 1]))
    timed = dates is not None or frame.dtypes.iloc[0].kind == "m"
    if not (period is None or timed or np.asarray(period).dtype.kind in "iuf"):
        raise ValueError(f"x holds numbers, so period must be a number too, got {period!r}.")
    own = np.empty((len(values), 0)) if regressors is None else np.asarray(regressors.values, float)
    return Axis(
        origin=values.min(axis=0),
        unit=unit,
        columns=frame.columns,
        dated=np.array([dates is not None for dates in found]),
        zone=None if dates is None else dates[:1],
        calendar=calendar,
        step=step,
        seasons=()
        if period is None
        else _seasons(period, None if dates is None else calendar, step),
        regressor_names=regressors.columns if regressors and regressors.labelled else None,
        regressor_centre=own.mean(axis=0),
        regressor_scale=np.where(np.ptp(own, axis=0) > 0, own.std(axis=0), 1),
    )


@dataclass(frozen=True, eq=False)
class Panel:
    """A table of inputs by outputs, with its inputs. The values are a private array of floats."""

    table: Table
    axis: Axis
    inputs: Inputs
    partition: np.ndarray | None  # (N,) each input's piece, if the caller gave them
    maps: Maps | None = None  # The outputs' possible values. None allows any.

    @cached_property
    def sites(self) -> Sites:
        """The distinct inputs."""
        return Sites.of(self.inputs.x)

    @property
    def values(self) -> np.ndarray:
        """(N, D) in the data's units, with NaN for gaps."""
        return np.asarray(self.table.values)

    @cached_property
    def units(self) -> tuple[np.ndarray, np.ndarray]:
        """Each output's mean and deviation. One that never varies gets a tiny deviation."""
        scan = self.table.scan
        tiny = 1e-9 * np.where(scan.mean != 0, np.abs(scan.mean), 1)
        return scan.mean, np.where(scan.spread > 0, np.nanstd(self.values, axis=0), tiny)

    def following(self, steps: int) -> pd.Index:
        """The inputs that come next."""
        if not self.sites.on_a_line:
            raise ValueError("`steps` needs one input dimension. Pass the new inputs instead.")
        labels, steps = self.inputs.labels, whole_number(steps, "steps")
        if (dates := dates_in(labels)) is not None:
            ahead = Calendar.of(dates).following(dates, steps)
            ahead = ahead.to_period(labels.freq) if isinstance(labels, pd.PeriodIndex) else ahead
            return ahead.rename(labels.name)
        at = np.unique(labels.to_numpy())
        step = self.axis.step if at.dtype.kind == "f" else np.sort(np.diff(at))[len(at) // 2 - 1]
        return pd.Index(at[-1] + step * np.arange(1, steps + 1), name=labels.name)

    def new_inputs(self, x: object, steps: int | None, regressors: object) -> Inputs:
        """Where the caller wants results: by default, at the fitted inputs."""
        if steps is not None:
            if x is not None:
                raise ValueError("Give either the new inputs or `steps`, not both.")
            x = self.following(steps)
        if x is not None:
            frame = self.axis.frame(x)
            return self.axis.inputs(frame, regressors, Side.of_rows(len(frame), x))
        if regressors is None:
            return replace(self.inputs, labels=self.table.rows)
        side = Side(len(self.axis.regressor_centre), self.axis.regressor_names, None, "column")
        table = _regressors(regressors, self.table.row_side, self.inputs.labels)
        own = np.asarray(table.with_columns(side, "regressors", True).values, float)
        own = (own - self.axis.regressor_centre) / self.axis.regressor_scale
        return replace(self.inputs, regressors=own, labels=self.table.rows)

    def new_rows(self, given: Given) -> tuple[Inputs, Table]:
        """New inputs, and their data with the outputs in the fitted order."""
        if given.series is not None:
            given = given._replace(x=self.axis.frame(given.x)).widened()
            wide, outputs = given.Y, self.table.columns
            assert isinstance(wide, pd.DataFrame)
            if len(unknown := wide.columns.difference(outputs)):
                raise ValueError(f"The fit has no series {listed(unknown)}.")
            given = given._replace(Y=wide.reindex(columns=outputs))
        frame, Y = self.axis.frame(given.x), oriented(given.Y, *self.table.dims)
        # One dimension of data is one row, unless the fit has one output.
        table = as_table(Y, DIMS, vector=int(self.table.shape[1] > 1), name="Y_new")
        table = table.with_columns(self.table.column_side, "Y_new")
        if len(frame) > 1 or table.shape[0] > 1:
            frame = self.axis.frame(given.x, table.row_side)
        rows = table.row_side if table.indexed else Side.of_rows(len(frame), given.x)
        inputs = self.axis.inputs(frame, given.regressors, rows)
        table = replace(table, values=np.array(table.values, float, order="C"))
        table.scan  # noqa: B018  (refuses infinities)
        by_input = self.table.rows.equals(self.inputs.labels) or not table.indexed
        return inputs, replace(table, rows=inputs.labels) if by_input else table

    def extended(self, new: Inputs, table: Table) -> "Panel":
        """With further rows. Under a given partition, each joins its nearest input's piece."""
        inputs, rows = self.inputs.joined(new), _appended(self.table.rows, table.rows)
        if is_numbering(self.table.rows) and not self.table.rows.equals(self.inputs.labels):
            rows = pd.RangeIndex(len(inputs), name=self.table.rows.name)
        elif is_numbering(self.table.rows) and not self.sites.on_a_line and not rows.is_unique:
            rows = pd.RangeIndex(len(inputs))
            inputs = replace(inputs, labels=rows)
        partition = self.partition
        if partition is not None:
            partition = np.append(partition, partition[KDTree(self.inputs.x).query(new.x)[1]])
        whole = replace(self.table, values=np.vstack([self.values, table.values]), rows=rows)
        return Panel(
            whole, self.axis, inputs, partition, self.maps and still_true(self.maps, whole)
        )


def read_panel(given: Given, period: object = None, kinds: Kinds = None) -> Panel:
    """Check the arguments of ``fit_gp``, and line them up with the rows of the data."""
    if given.Y is None or isinstance(given.Y, str):
        raise TypeError(f"fit_gp needs the inputs x and the data Y. {HINT}")
    given = given.widened()
    try:
        table = as_table(oriented(given.Y, _dimension_of(given.x)), DIMS, vector=0, name="Y")
    except TypeError as error:
        if "is not numeric" not in str(error):
            raise
        cause = str(error).partition(". Drop it")[0]
        raise TypeError(f"{cause}. Each column of Y must be a series of numbers. {HINT}") from None
    frame = input_frame(given.x, table.row_side)
    table = table.for_fitting(min_rows=3, min_columns=1)
    table = replace(table, values=np.array(table.values, dtype=float, order="C"))
    rows = table.row_side if table.indexed else Side.of_rows(len(frame), given.x)
    own = None
    if given.regressors is not None:
        own = _regressors(given.regressors, rows, pd.Index(frame.iloc[:, 0]))
    axis = choose_axis(frame, period, own)
    inputs = axis.inputs(frame, given.regressors, rows)
    if not table.indexed:
        table = replace(table, rows=inputs.labels)
    partition = None if given.partition is None else rows.codes(given.partition, "partition")
    return Panel(table, axis, inputs, partition, series_maps(table, kinds))


def _dimension_of(x: object) -> object:
    """The name of the dimension along which a DataArray of inputs lies."""
    return x.dims[0] if isinstance(x, xr.DataArray) and x.ndim == 1 else None
