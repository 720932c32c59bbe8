"""Long data, with a row for each value, as inputs by outputs."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from pymc_geode.gp.locations import as_numbers, input_frame
from pymc_geode.runtime import require_memory
from pymc_geode.tables.alignment import Side, listed
from pymc_geode.tables.forms import from_other_frames
from pymc_geode.tables.inputs import as_table, per_row_table

HINT = (
    "If the data is long, with a row for each value, name its columns: "
    "fit_gp('time', 'value', series='name', data=frame)."
)


class Given(NamedTuple):
    """The caller's arguments that have an entry per row."""

    x: object
    Y: object
    partition: object = None
    regressors: object = None
    series: object = None

    def looked_up(self, data: object) -> "Given":
        """With the names of columns, and lists of them, replaced by those columns of a frame."""
        if data is None:
            return self
        frame = from_other_frames(data)[0]
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"data must be a data frame, got a {type(data).__name__}.")
        if levels := [name for name in frame.index.names if name not in (None, *frame.columns)]:
            frame = frame.assign(**{name: frame.index.get_level_values(name) for name in levels})

        def column(role: str, given: object) -> object:
            names = given if isinstance(given, list) else [given]
            if given is None or not all(isinstance(name, str | int | tuple) for name in names):
                return given
            if unknown := [name for name in names if name not in frame.columns]:
                raise ValueError(
                    f"{role} names {listed(unknown)}, but data has {listed(frame.columns)}."
                )
            return frame[given]

        return Given(*map(column, self._fields, self))

    def widened(self) -> "Given":
        """Inputs by outputs. Series may have inputs of their own, and may repeat an input."""
        if self.series is None:
            return self
        table = as_table(self.Y, ("input", "output"), vector=0, name="Y")
        if table.shape[1] > 1:
            raise ValueError(f"With `series`, Y must be one column of values, got {table.shape}.")
        side = Side.of_rows(table.shape[0], self.Y, self.x)
        x = input_frame(self.x, side)
        names = pd.Index(side.values(self.series, "series"), tupleize_cols=False)
        if names.hasnans:
            raise ValueError(f"series has no label for row {listed(table.rows[names.isna()])}.")
        output, outputs = names.factorize(sort=names.inferred_type[:5] != "mixed")
        site = np.unique(as_numbers(x), axis=0, return_inverse=True)[1].ravel()
        repeat = pd.Series(site).groupby([site, output]).cumcount().to_numpy()
        _, first, row = np.unique(
            site * (repeat.max() + 1) + repeat, return_index=True, return_inverse=True
        )
        what = f"A table of {len(first):,} inputs by {len(outputs):,} series"
        require_memory(8.0 * len(first) * len(outputs), what, "Round the times, or drop series.")
        values = np.full((len(first), len(outputs)), np.nan)
        values[row, output] = np.asarray(table.values, float)[:, 0]

        def per_input(values: np.ndarray, role: str) -> np.ndarray:
            if (differs := (values != values[first][row]).reshape(len(row), -1).any(axis=1)).any():
                raise ValueError(
                    f"{role} must be the same for every series at an input, but differs at "
                    f"{listed(x.iloc[differs, 0].to_numpy())}."
                )
            return values[first]

        partition, regressors = self.partition, self.regressors
        if partition is not None:
            partition = per_input(side.codes(partition, "partition"), "partition")
        if regressors is not None:
            own = per_row_table(regressors, side, "regressors")
            regressors = per_input(np.asarray(own.values, float), "regressors")
            regressors = pd.DataFrame(regressors, None, own.columns) if own.labelled else regressors
        inputs = x.iloc[first].reset_index(drop=True)
        rows = pd.MultiIndex.from_frame(inputs) if x.shape[1] > 1 else pd.Index(inputs.iloc[:, 0])
        title: Hashable = getattr(self.series, "name", None)
        rows = rows.rename(None) if rows.name == 0 else rows
        return Given(
            inputs, pd.DataFrame(values, rows, outputs.rename(title)), partition, regressors
        )
