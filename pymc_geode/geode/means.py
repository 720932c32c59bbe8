"""A mean that varies from row to row, and a basis that has not absorbed it.

Principal axes take in whatever varies between rows, a treatment's effect included. The effect then
looks like ordinary variation, and its estimate shrinks to far outside its interval. So the axes are
found again, without the directions among the rows in which the mean can vary.
"""

from dataclasses import replace

import numpy as np
import pymc as pm
from pytensor.tensor.variable import TensorVariable

from pymc_geode.density.basis import Basis
from pymc_geode.density.crossfit import cross_fit_table
from pymc_geode.modelling.graphs import PointFunction

MAX_SHARE = 1 / 4  # Of the rows. A mean with more directions is a random effect of each row.


def row_design(
    model: pm.Model, mean: TensorVariable, n_rows: int, rows: np.ndarray
) -> np.ndarray | None:
    """The directions in which a mean varies among some of its rows, at random values of its parameters."""
    rng, most = np.random.default_rng(0), int(MAX_SHARE * len(rows))
    evaluate, start = PointFunction(model, [mean]), model.initial_point(random_seed=0)
    sketch, rank = np.empty((len(rows), 0)), 0
    while rank <= most:
        point = {
            name: value + rng.normal(size=value.shape) if value.dtype.kind == "f" else value
            for name, value in start.items()
        }
        [means] = evaluate({name: np.asarray(v, start[name].dtype) for name, v in point.items()})
        if len(means) != n_rows or not np.isfinite(means).all():
            return None
        means = means[rows]
        centred = (means - means.mean(axis=0)) / np.maximum(np.abs(means).max(axis=0), 1e-300)
        sketch = np.hstack([sketch, centred @ rng.normal(size=(means.shape[1], rank + 4))])
        directions, sizes, _ = np.linalg.svd(sketch, full_matrices=False)
        previous, rank = (
            rank,
            int((sizes > max(1e-6 * sizes[0], 1e-12 * means.size**0.5)).sum()),
        )
        if rank == previous:
            return directions[:, :rank] if rank else None
    return None


def _padded(basis: Basis, n_axes: int) -> Basis:
    """With empty axes at the end, since the design may have left room for fewer."""

    def pad(values: np.ndarray) -> np.ndarray:
        return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, n_axes - basis.max_dim)])

    parts = [replace(p, scores=pad(p.scores), axes=pad(p.axes)) for p in basis.held_out]
    return replace(basis, axes=pad(basis.axes), replication=pad(basis.replication), held_out=parts)


def without_design(basis: Basis, design: np.ndarray) -> Basis:
    """The basis as it would be with a design as its covariates: the same folds, and as many axes."""
    refitted = cross_fit_table(
        basis.table,
        basis.max_dim,
        cross_fit=basis.cross_fit,
        groups=basis.folds if basis.cross_fit else None,
        noise="adaptive" if basis.noise.adaptive else "isotropic",
        covariates=design,
        kinds="real",
    )
    return _padded(replace(refitted.basis, columns=basis.columns), basis.max_dim)
