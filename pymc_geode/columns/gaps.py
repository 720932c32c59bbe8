"""From predictions at the gaps of a latent table to the gaps of the caller's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_geode.columns.layer import Columns, Placed, latent_table
from pymc_geode.columns.limits import Undetected
from pymc_geode.columns.room import Widths, room
from pymc_geode.tables.blocks import spans
from pymc_geode.tables.inputs import Table

DRAWN_ENTRIES = 2**22  # How many latent values are drawn at a time.


@dataclass(frozen=True, eq=False)
class Gaps:
    """The gaps of some of the caller's rows, in row order.

    The model is asked about ``latent``, in which each interval holds its expected value. As the
    model's predictions are linear in those values, its means are right, and its variances lack
    only what the intervals' widths add. Values below a detection limit are such intervals.
    """

    layer: Columns
    table: Table
    widths: Widths | None = None

    @cached_property
    def _values(self) -> np.ndarray:
        return np.asarray(self.table.values, float)

    @cached_property
    def placed(self) -> Placed | None:
        """Where the rows' intervals lie, if the layer can say."""
        layer = self.layer
        if layer.tiles is None or not (layer.places_new_rows or layer.is_training(self.table)):
            return None
        return layer.place(self._values, np.zeros((1, 1, self.table.shape[1])))

    @cached_property
    def latent(self) -> Table:
        """The rows for the model to condition on."""
        if self.placed is not None:
            return latent_table(self.table, self.placed.filled(self.placed.placement.means))
        return self.layer.latent if self.table is self.layer.table else self.layer.bent(self.table)

    @cached_property
    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Each gap's row and column."""
        return self.table.scan.gaps.nonzero()

    @cached_property
    def limited(self) -> np.ndarray:
        """Whether each gap lies below a detection limit."""
        if self.layer.limits is None:
            return np.zeros(len(self.cells[1]), bool)
        return ~np.isnan(self.layer.limits)[self.cells[1]]

    def _spread_out(self, latent: np.ndarray) -> np.ndarray:
        """Values (..., gaps) at the latent table's gaps, which lack those that were placed."""
        if self.placed is None or not self.limited.any():
            return latent.copy()
        found = np.zeros((*latent.shape[:-1], len(self.limited)))
        found[..., ~self.limited] = latent
        return found

    def undetected(self, moments: np.ndarray) -> Undetected:
        """The gaps below limits, given the model's mean and deviation at the latent gaps."""
        at = tuple(positions[self.limited] for positions in self.cells)
        if self.placed is None:
            mean, sd = moments[:2, self.limited]
        else:
            placement = self.placed.placement
            mean, sd = placement.cavity_mean[at], np.sqrt(placement.cavity_variance[at])
        return self.layer.undetected(at[1], mean, np.where(sd > 0, sd, 1))

    def _factors(self, moments: np.ndarray) -> np.ndarray:
        """What each latent gap's spread is to be multiplied by."""
        assert self.widths is not None
        return self.widths(room(self.layer.maps.support, self.cells[1], *moments[:2]))

    def summaries(self, latent: np.ndarray, tail: float) -> np.ndarray:
        """(4, gaps) mean, deviation and quantiles, from the model's at the latent gaps."""
        found = self._spread_out(latent)
        if self.placed is not None:
            sd = np.sqrt(np.square(found[1]) + self.placed.placement.cavity_variance[self.cells])
            found[2:] = found[0] + (found[2:] - found[0]) * sd / np.where(found[1], found[1], 1)
            found[1] = sd
        elif self.widths is not None:
            factors = self._factors(found)
            found[1], found[2:] = found[1] * factors, found[0] + (found[2:] - found[0]) * factors
        found = self.layer.maps.summary(found, self.cells[1])
        if self.limited.any():
            found[:, self.limited] = self.undetected(latent).summary(tail)
        return found

    def _moves(self, n: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """n draws of how far each gap's mean moves once the intervals' values are drawn."""
        assert self.placed is not None
        inside, means = self.placed.box.intervals, self.placed.placement.means
        for span in spans(n, DRAWN_ENTRIES // inside.size + 1):
            normals = rng.standard_normal((span.stop - span.start, *inside.shape)) * inside
            for draw in self.layer.place(self._values, normals).placement.draws:
                yield (draw - means)[self.cells]

    def draws(
        self, latent: Iterator[np.ndarray], moments: np.ndarray, n: int, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """Possible values, from n of the model's joint draws and their mean and deviation."""
        maps, limited, columns = self.layer.maps, self.limited, self.cells[1]
        below = self.undetected(moments) if limited.any() else None
        moves = None if self.placed is None else self._moves(n, rng)
        if self.placed is not None:
            sd = np.sqrt(self.placed.placement.variances[self.cells][limited])
            centre = np.zeros(len(sd))
        elif below is not None:
            centre, sd = below.mean, below.sd
        if self.widths is not None:
            mean, factors = moments[0], self._factors(moments)
            latent = (mean + (draw - mean) * factors for draw in latent)
            moments = np.stack([mean, moments[1] * factors])
        shift = maps.rounding_shift(self._spread_out(moments[:2]), columns)
        for draw in map(self._spread_out, latent):
            if moves is not None:
                draw += next(moves)
            found = maps.from_latent(draw + shift, columns)
            if below is not None:
                found[limited] = below.values((draw[limited] - centre) / sd)
            yield found
