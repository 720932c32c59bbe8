"""A few cells of a table, and finding those that lie far from their columns' centres."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from pymc_geode.density.wild import in_ordinary_rows
from pymc_geode.tables.blocks import Result, long_axis, over_blocks
from pymc_geode.tables.inputs import Table


@dataclass(frozen=True, eq=False)
class Cells:
    """Positions in a table, and the values there."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def none(cls) -> "Cells":
        """No cells."""
        return cls(np.empty(0, int), np.empty(0, int), np.empty(0))

    def __len__(self) -> int:
        return len(self.values)

    def take(self, chosen: np.ndarray) -> "Cells":
        """Some of them."""
        return Cells(self.rows[chosen], self.columns[chosen], self.values[chosen])

    def in_row_order(self) -> "Cells":
        """Sorted by row, then column."""
        return self.take(np.lexsort((self.columns, self.rows)))

    def added_to(self, gaps: sparse.csr_array) -> sparse.csr_array:
        """A table's gaps, with these cells as more of them."""
        if not len(self):
            return gaps
        own = sparse.coo_array((np.ones(len(self), bool), (self.rows, self.columns)), gaps.shape)
        return gaps + own.tocsr()

    def in_ordinary_rows(self, table: Table) -> "Cells":
        """Without the rows in which most cells are among them. Such a row is wild as a whole."""
        observed = table.shape[1] - np.diff(table.scan.gaps.indptr)
        far = np.bincount(self.rows, minlength=len(observed))
        return self.take(in_ordinary_rows(far, observed)[self.rows])


def locate(
    known: tuple[np.ndarray, np.ndarray], wanted: tuple[np.ndarray, np.ndarray], width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the wanted (rows, columns) are among the known, in row order, and where they are."""
    keys, sought = (rows.astype(np.int64) * width + columns for rows, columns in (known, wanted))
    at = np.searchsorted(keys, sought)
    found = np.append(keys, -1)[at] == sought
    return found, at[found]


def _far_in_block(
    axis: int, raw: np.ndarray, positions: range, low: np.ndarray, high: np.ndarray
) -> Result:
    rows, columns = np.nonzero((raw < low) | (raw > high))
    values = raw[rows, columns].astype(float)
    return [], [rows + positions.start * (1 - axis), columns + positions.start * axis, values]


def far_cells(table: Table, centre: np.ndarray, reach: np.ndarray) -> Cells:
    """The cells further than ``reach`` from their columns' ``centre``, in row order."""
    scan, low, high = table.scan, centre - reach, centre + reach
    seen = scan.count > 0
    if not ((scan.least < low)[seen] | (scan.least[seen] + scan.spread[seen] > high[seen])).any():
        return Cells.none()
    axis = long_axis(table.values)
    work = partial(_far_in_block, 1) if axis else partial(_far_in_block, 0, low=low, high=high)
    along = (range(table.shape[axis]), *((low, high) if axis else ()))
    found = over_blocks(table.values, work, *along, label="Finding wild cells")[1]
    return Cells(*found).in_row_order()
