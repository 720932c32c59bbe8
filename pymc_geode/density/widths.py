"""The check of a fit whose values stand for themselves, and what it teaches about their bounds."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from pymc_geode.columns.room import Widths, room
from pymc_geode.density.basis import Basis
from pymc_geode.density.checks import Predictor
from pymc_geode.density.statistics import Projection
from pymc_geode.results.calibration import HeldOut


def checked_with_widths(
    basis: Basis, predict: Predictor, check: Callable[[Predictor], HeldOut | None]
) -> tuple[HeldOut | None, Widths | None]:
    """Run ``check``, learn from its cells how errors depend on room, and allow for that in them."""
    layer, width = basis.columns, len(basis.mean)
    if (
        layer is None
        or layer.maps.heaped is not None
        or layer.moves_values
        or len(basis.covariates)
    ):
        return check(predict), None
    keys, rooms, support = [], [], layer.maps.support

    def noting(part: Projection) -> tuple[np.ndarray, Sequence[np.ndarray]]:
        found = predict(part)
        (weight, means, variances), (rows, columns) = found[1], part.gap_cells
        mean, scale = (weight * means).sum(axis=0), basis.noise.scale[columns]
        sd = np.sqrt((weight * (variances + np.square(means - mean))).sum(axis=0))
        keys.append(rows.astype(np.int64) * width + columns)
        rooms.append(room(support, columns, mean * scale, sd * scale))
        return found

    if (cells := check(noting)) is None:
        return None, None
    known, first = np.unique(np.concatenate(keys), return_index=True)
    wanted = cells.rows.astype(np.int64) * width + cells.columns
    own = np.concatenate(rooms)[first[np.searchsorted(known, wanted)]]
    if (widths := Widths.learn(own, cells.pit)) is None:
        return cells, None
    return cells._replace(pit=ndtr(ndtri(cells.pit) / widths(own))), widths
