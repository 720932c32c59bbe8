"""Known variables that shift each row's mean."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pymc_geode.tables.alignment import Side, listed
from pymc_geode.tables.inputs import Table, per_row_table


@dataclass(frozen=True, eq=False)
class Covariates:
    """The q covariates of the training rows. Without any, q is 0.

    Attributes
    ----------
    names : Index of length q
    centre : ndarray of shape (q,)
        Their means, at which the rows' mean is ``basis.mean``.
    values : ndarray of shape (N, q)
        Less ``centre``.
    """

    names: pd.Index
    labelled: bool  # Whether the caller named them, so that new rows' can be matched by name.
    centre: np.ndarray
    values: np.ndarray
    baselines: pd.Index  # Each category's first level, named as its other levels are.

    @classmethod
    def none(cls, n_rows: int) -> "Covariates":
        """No covariates."""
        return cls(pd.RangeIndex(0), False, np.empty(0), np.empty((n_rows, 0)), pd.RangeIndex(0))

    @classmethod
    def read(cls, given: object, table: Table, usable: np.ndarray) -> "Covariates":
        """Line them up with a table's rows, and check that their effects can be told apart."""
        if given is None:
            return cls.none(table.shape[0])
        read = per_row_table(given, table.row_side, "covariates", categorical=True)
        names, values = _numbers(read)
        centre = values[usable].mean(axis=0)
        if len(names) + 3 > usable.sum():
            raise ValueError(f"{len(names)} covariates need more rows than {usable.sum()}.")
        found = cls(
            names,
            read.labelled,
            centre,
            values - centre,
            _numbers(read, every_level=True)[0].difference(names),
        )
        if (constant := np.ptp(values[usable], axis=0) == 0).any():
            raise ValueError(
                f"Covariate {listed(names[constant])} is constant. Drop it: every column has a "
                "mean of its own already."
            )
        pivots = np.abs(np.linalg.qr(found.design[usable], mode="r").diagonal()[1:])
        if (dependent := pivots < 1e-7 * np.sqrt(usable.sum())).any():
            raise ValueError(
                f"Covariate {listed(names[dependent])} follows from those before it, so their "
                "effects cannot be told apart. Drop it."
            )
        return found

    def __len__(self) -> int:
        return len(self.names)

    @property
    def unit(self) -> np.ndarray:
        """(q,) their standard deviations."""
        return self.values.std(axis=0)

    @property
    def design(self) -> np.ndarray:
        """(N, 1 + q): ones, then the covariates in their own units of deviation."""
        return np.column_stack([np.ones(len(self.values)), self.values / self.unit])

    def of_new_rows(self, given: object, rows: Side) -> np.ndarray:
        """(n, q) less ``centre``."""
        if not len(self):
            raise ValueError("This fit has no covariates.")
        read = per_row_table(given, rows, "covariates", categorical=True)
        if (
            not read.categories
            and len(self) == read.shape[1]
            and not (self.labelled and read.labelled)
        ):
            return _numbers(read)[1] - self.centre
        names, values = _numbers(read, every_level=True)
        # A level that no new row has is missing from a frame's own categories.
        absent = self.names.difference(names, sort=False)
        stems = tuple(f"{read.columns[column]}[" for column in read.categories)
        if len(absent := absent[[not str(name).startswith(stems) for name in absent]]):
            raise ValueError(f"covariates lacks {listed(absent)}.")
        levels = [name for name in names if stems and str(name).startswith(stems)]
        if unknown := [name for name in levels if name not in {*self.names, *self.baselines}]:
            raise ValueError(f"No training row had the level {unknown[0].split('[', 1)[1][:-1]!r}.")
        frame = pd.DataFrame(values, columns=names).reindex(columns=self.names, fill_value=0.0)
        return frame.to_numpy() - self.centre


def _numbers(table: Table, every_level: bool = False) -> tuple[pd.Index, np.ndarray]:
    """A category becomes an indicator for each level that occurs, after the first."""
    values = np.asarray(table.values[:, :], dtype=float)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(
            f"Covariate {listed(table.columns[[column]])} is {values[row, column]} in row "
            f"{listed(table.rows[[row]])}. Covariates must be known for every row."
        )
    if not table.categories:
        return table.columns, values
    found = {}
    for column, name in enumerate(table.columns):
        if column not in table.categories:
            found[name] = values[:, column]
            continue
        for code in np.unique(values[:, column])[0 if every_level else 1 :]:
            level = table.categories[column].categories[int(code)]
            found[f"{name}[{level}]"] = values[:, column] == code
    if not found:
        raise ValueError(f"Covariate {listed(table.columns)} is constant. Drop it.")
    return pd.Index(list(found)), np.column_stack(list(found.values())).astype(float)
