"""The GP's inputs: numbers or dates, and the distinct sites among them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import KDTree

from pymc_geode import kernels
from pymc_geode.gp.calendars import DAY, elapsed_days
from pymc_geode.tables.alignment import Side, listed
from pymc_geode.tables.forms import as_array, from_other_frames
from pymc_geode.tables.inputs import as_table, oriented

MAX_INPUTS = 2_000_000
NEIGHBOURS = 8
# Text in which the day cannot be taken for the month: the year is first, or the month is named.
PLAIN_DATE = r"\s*\d{4}(?:$|[-/ Q]|\d{4}(?:$|T))|.*[A-Za-z]{3}.*\d{4}"
ZONED_DATE = r".*\d:\d\d.*(?:Z|[-+]\d\d:?\d\d)$"


def _parsed(column: pd.Series) -> pd.Series:
    """Text, and Python's dates and durations, as pandas's own types."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = pd.Series(np.asarray(column), column.index)
    kind = pd.api.types.infer_dtype(column)
    if kind == "string":
        if not (plain := column.dropna().str.match(PLAIN_DATE)).all():
            raise TypeError(
                "x must hold numbers or dates, and text must be dates such as '2024-01-31'; got "
                f"{listed(column.dropna()[~plain].to_numpy()[:1])}. Parse it with pd.to_datetime."
            )
        offsets = column.str[-6:].nunique() > 1 and column.str.match(ZONED_DATE).all()
        return pd.to_datetime(column, format="mixed", utc=bool(offsets))
    if kind in ("datetime", "date"):
        return pd.to_datetime(column)
    return column.infer_objects()


def input_frame(x: object, rows: Side | None = None) -> pd.DataFrame:
    """A column for each dimension of the inputs, in the order of ``rows``."""
    x = from_other_frames(oriented(x, rows.dim) if rows else x)[0]
    if isinstance(x, xr.DataArray) and x.ndim == 1 and x.name in x.indexes:
        x = x.indexes[x.name]
    labelled = isinstance(x, pd.DataFrame | pd.Series | xr.DataArray) and x.ndim > 0
    if isinstance(x, pd.DataFrame):
        frame = x
    elif isinstance(x, pd.Series | pd.Index):
        frame = x.to_frame() if labelled else x.to_frame(index=False)
    elif isinstance(x, xr.DataArray) and x.ndim in (1, 2):
        frame = x.to_pandas() if x.ndim == 2 else x.to_series().to_frame()
    elif isinstance(x, pd.api.extensions.ExtensionArray):
        frame = pd.Series(x).to_frame()
    elif (values := np.atleast_1d(as_array(x, "x"))).ndim <= 2:
        frame = pd.DataFrame(values)
    else:
        raise ValueError(f"x needs one or two dimensions, got shape {values.shape}.")
    if not 0 < len(frame) <= MAX_INPUTS:
        raise ValueError(
            f"x holds {len(frame):,} inputs, and must hold from 1 to the limit of {MAX_INPUTS:,}."
        )
    if rows is not None:
        if len(frame) < rows.size or (len(frame) > rows.size and not labelled):
            raise ValueError(f"x has {len(frame)} inputs, but the data has {rows.size} rows.")
        order = rows.order(frame.index if labelled else None, len(frame), "x")
        frame = frame if order is None else frame.iloc[order]
    if any(dtype.kind == "O" for dtype in frame.dtypes):
        columns = [_parsed(column) for _, column in frame.items()]
        frame = pd.concat(columns, axis=1).set_axis(frame.columns, axis=1)
    return frame


def dates_in(column: pd.Series | pd.Index) -> pd.DatetimeIndex | None:
    """The dates, if that is what it holds. A period is dated by its start."""
    if isinstance(column.dtype, pd.PeriodDtype):
        return pd.PeriodIndex(column).to_timestamp()
    return pd.DatetimeIndex(column) if column.dtype.kind == "M" else None


def as_numbers(x: object) -> np.ndarray:
    """(N, P) floats. Dates count days from 1970, and durations count days."""
    frame = input_frame(x)
    values = np.empty(frame.shape)
    for i, (_, column) in enumerate(frame.items()):
        if (dates := dates_in(column)) is not None:
            values[:, i] = elapsed_days(dates)
        elif column.dtype.kind == "m":
            values[:, i] = column / DAY
        else:
            values[:, i] = np.asarray(as_table(column, vector=0, name="x").values)[:, 0]
    if (bad := ~np.isfinite(values).all(axis=1)).any():
        raise ValueError(f"x is missing or infinite at position {listed(np.flatnonzero(bad))}.")
    return values


def rising(x: np.ndarray) -> np.ndarray:
    """The inputs' positions, by rising first coordinate."""
    return np.argsort(x[:, 0], kind="stable")


@dataclass(frozen=True, eq=False)
class Sites:
    """The distinct inputs, on which partitions are defined. See ``kernels/partition.c``."""

    at: np.ndarray  # (L, P), sorted
    of_input: np.ndarray  # (N,)

    @classmethod
    def of(cls, x: np.ndarray) -> "Sites":
        """The sites among some inputs."""
        at, of_input = np.unique(x, axis=0, return_inverse=True)
        return cls(at, of_input.ravel())

    @property
    def on_a_line(self) -> bool:
        """Whether pieces are intervals rather than cells."""
        return self.at.shape[1] == 1

    @cached_property
    def first_input(self) -> np.ndarray:
        """(L,) an input at each site."""
        return np.unique(self.of_input, return_index=True)[1]

    @cached_property
    def neighbours(self) -> np.ndarray:
        """(L, k) each site's nearest others, nearest first."""
        k = min(NEIGHBOURS, len(self.at) - 1)
        return KDTree(self.at).query(self.at, list(range(1, k + 2)))[1][:, 1:]

    def labels(self, marks: np.ndarray, regimes: int) -> np.ndarray:
        """Each input's label."""
        return kernels.gp.labels_from_marks(self, regimes, marks)

    def read(self, labels: np.ndarray, regimes: int, sparsity: float) -> tuple[float, np.ndarray]:
        """The labels' log prior, and the sites' marks."""
        logp, marks = kernels.gp.read_labels(self, regimes, sparsity, labels)
        return float(logp), marks


def piece_centres(x: np.ndarray, order: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(K, P): the mean input of each piece, by rising label."""
    centres, count = kernels.gp.piece_centres(x, order, labels)
    return centres[:count]
