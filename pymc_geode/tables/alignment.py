"""The one rule that lines up anything given per row or per column with a table.

- Where both have labels, the labels decide, in any order. Labels that are missing are named.
- Where either has none, positions decide, and the lengths must agree.
- The numbering 0, 1, 2, ... that pandas gives by default counts as labels only against the same
  numbers in another order. So a sorted frame keeps its rows together, and a fresh ``Series``
  lines up with a dated table by position.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from pymc_geode.tables.forms import as_array


def listed(labels: Sequence[Hashable] | pd.Index | np.ndarray) -> str:
    """The first few labels, for a message."""
    shown = ", ".join(repr(label) for label in pd.Index(labels[:5]).tolist())
    return shown + (f" and {len(labels) - 5:,} more" if len(labels) > 5 else "")


def is_numbering(labels: pd.Index) -> bool:
    """Whether the labels are 0, 1, 2, ..., and so say no more than the positions do."""
    return labels.dtype.kind in "iu" and labels.equals(pd.RangeIndex(len(labels)))


def check_zones(given: pd.Index, own: pd.Index, name: str) -> None:
    """Refuse dates with a time zone against dates without: no offset between them is known."""
    dated = isinstance(given, pd.DatetimeIndex) and isinstance(own, pd.DatetimeIndex)
    if dated and (given.tz is None) != (own.tz is None):
        zones = ["no time zone" if i.tz is None else f"the time zone {i.tz}" for i in (given, own)]
        raise ValueError(
            f"The dates of {name} have {zones[0]}, and the data's have {zones[1]}. "
            "Use tz_localize to make them agree."
        )


def _first_labels(data: object) -> pd.Index | None:
    if isinstance(data, pd.Series | pd.DataFrame):
        return data.index
    if isinstance(data, xr.DataArray) and data.ndim:
        return data.indexes.get(data.dims[0])
    return None


@dataclass(frozen=True, eq=False)
class Side:
    """A table's rows, or its columns, as something to line up with."""

    size: int
    labels: pd.Index | None = None  # None if the caller gave none.
    dim: Hashable = None  # Picks the dimension of a DataArray that lies along this side.
    noun: str = "row"

    @classmethod
    def of_rows(cls, size: int, *candidates: object) -> "Side":
        """``size`` rows, labelled by the first Series, DataFrame or DataArray that has as many."""
        for candidate in candidates:
            labels = _first_labels(candidate)
            if labels is not None and len(labels) == size:
                return cls(size, labels, labels.name)
        return cls(size)

    def _named(self, chosen: np.ndarray) -> str:
        return listed(np.flatnonzero(chosen) if self.labels is None else self.labels[chosen])

    def _find(self, labels: pd.Index, own: pd.Index, name: str) -> np.ndarray:
        """Where each of this side's labels stands among ``labels``, or -1."""
        check_zones(labels, own, name)
        if not labels.is_unique:
            repeated = listed(labels[labels.duplicated()])
            raise ValueError(f"{name} cannot be matched by label, as {repeated} repeats.")
        if labels.nlevels != own.nlevels:
            return np.full(len(own), -1)
        if own.nlevels > 1 and None not in own.names and set(labels.names) == set(own.names):
            labels = labels.reorder_levels(own.names)
        return labels.get_indexer(own)

    def order(
        self, labels: pd.Index | None, size: int, name: str, spare: bool = True
    ) -> np.ndarray | None:
        """The positions to take from ``size`` items with these labels, or None for all as they are.

        ``spare`` allows items whose labels this side doesn't have, and leaves them out.
        """
        own = self.labels
        if own is not None and labels is not None:
            if is_numbering(own) or is_numbering(labels):
                other = labels if is_numbering(own) else own
                by_label = size == self.size and other.dtype.kind in "iu" and not other.hasnans
                by_label = by_label and is_numbering(other.sort_values())
            else:
                by_label = True
            if by_label and not labels.equals(own):
                return self._order_by_label(labels, own, name, spare)
        if size != self.size:
            raise ValueError(f"Expected {self.size} {self.noun}s in {name}, got {size}.")
        return None

    def _order_by_label(
        self, labels: pd.Index, own: pd.Index, name: str, spare: bool
    ) -> np.ndarray:
        order = self._find(labels, own, name)
        unknown = np.ones(len(labels), bool)
        unknown[order[order >= 0]] = False
        if (order < 0).any() or (unknown.any() and not spare):
            faults = {"missing": own[order < 0], "unknown": labels[unknown]}
            named = "; ".join(f"{k}: {listed(v)}" for k, v in faults.items() if len(v))
            raise ValueError(
                f"The {self.noun} labels of {name} differ from the data's ({named}). "
                "To match by position, pass a plain array."
            )
        if not (spare or own.is_unique):
            repeated = listed(own[own.duplicated()])
            raise ValueError(f"{name} cannot be matched by label, as {repeated} repeats.")
        return order

    def values(self, given: object, name: str) -> np.ndarray:
        """One value of any type for each row or column, in this side's order."""
        if isinstance(given, Mapping):
            given = pd.Series(given)
        values = as_array(given, name)
        if values.ndim == 2 and values.shape[1] == 1:
            values = values[:, 0]
        if values.ndim != 1:
            raise ValueError(
                f"{name} needs one value per {self.noun} ({self.size}), got shape {values.shape}."
            )
        order = self.order(_first_labels(given), len(values), name)
        return values if order is None else values[order]

    def numbers(self, given: object, name: str, default: float | None = None) -> np.ndarray:
        """A float for each row or column. A single number stands for all.

        With a ``default``, a dict or a labelled Series may name just some of them.
        """
        partial = isinstance(given, Mapping)
        given = pd.Series(given, dtype=object) if partial else given
        labels = _first_labels(given)
        if labels is not None and default is not None and self.labels is not None:
            partial = partial or not is_numbering(labels)
        values = as_array(given, name)
        if values.ndim == 0:
            values = np.full(self.size, values)
        elif partial and labels is not None and default is not None and values.ndim == 1:
            own = pd.RangeIndex(self.size) if self.labels is None else self.labels
            order = self._find(labels, own, name)
            if len(unknown := np.setdiff1d(np.arange(len(labels)), order)):
                raise ValueError(f"{name} names an unknown {self.noun}: {listed(labels[unknown])}.")
            values = np.append(values, default)[order]
        else:
            values = self.values(given, name)
        try:
            return np.where(pd.isna(values), np.nan, values).astype(float)
        except (TypeError, ValueError):
            raise TypeError(f"{name} must hold numbers, got {listed(values)}.") from None

    def codes(self, given: object, name: str) -> np.ndarray:
        """Codes 0, 1, ... for one label per row or column, in order of first appearance."""
        codes = pd.factorize(self.values(given, name))[0]
        if (codes < 0).any():
            raise ValueError(f"{name} has no label for {self.noun} {self._named(codes < 0)}.")
        return codes
