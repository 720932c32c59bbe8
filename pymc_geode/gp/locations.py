"""The GP's inputs: numbers or dates, and the distinct sites among them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from pymc_geode import kernels
from pymc_geode.tables.inputs import as_table, listed

DAY = pd.Timedelta(days=1)
MAX_INPUTS = 2_000_000
NEIGHBOURS = 8


def as_dates(x: Any) -> pd.DatetimeIndex | None:
    """The inputs as dates, or None if they are not dates."""
    if isinstance(x, pd.DataFrame) and x.shape[1] == 1:
        x = x.iloc[:, 0]
    if np.ndim(x) > 1:
        return None
    index = pd.Index(x if isinstance(x, pd.Index | pd.Series) else np.atleast_1d(x))
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    dated = index.inferred_type in ("datetime64", "datetime", "date")
    return pd.DatetimeIndex(index) if dated else None


def as_numbers(x: Any) -> np.ndarray:
    """(N, P) floats. Dates count days from 1970, and durations count days."""
    if (dates := as_dates(x)) is not None:
        x = (dates - pd.Timestamp(0, tz="UTC" if dates.tz else None)) / DAY
    elif getattr(getattr(x, "dtype", None), "kind", None) == "m":
        x = pd.TimedeltaIndex(np.asarray(x)) / DAY
    try:
        table = as_table(np.atleast_1d(x) if np.ndim(x) == 0 else x, ("input", "dimension"), 0)
    except TypeError as error:
        raise TypeError(
            f"x must hold numbers or dates; parse text with pd.to_datetime. {error}"
        ) from None
    if table.shape[0] > MAX_INPUTS:
        raise ValueError(
            f"{table.shape[0]:,} inputs are past the limit of {MAX_INPUTS:,}. Thin them."
        )
    values = np.array(table.values, dtype=float, order="C")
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
        labels = np.empty(len(self.of_input), np.int64)
        kernels.gp.labels_from_marks(self.at, self.of_input, regimes, marks, labels)
        return labels

    def read(self, labels: np.ndarray, regimes: int, sparsity: float) -> tuple[float, np.ndarray]:
        """The labels' log prior, and the sites' marks."""
        logp, marks = np.empty(1), np.empty(len(self.at), np.int64)
        kernels.gp.read_labels(self.at, self.of_input, regimes, sparsity, labels, logp, marks)
        return logp[0], marks


def piece_centres(x: np.ndarray, order: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(K, P): the mean input of each piece, by rising label."""
    centres, count = np.zeros(x.shape), np.zeros(1, np.int64)
    kernels.gp.piece_centres(x, order, labels, centres, count)
    return centres[: count[0]]
