"""Kernels for plain ``pm.gp`` models."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorLike, TensorVariable

from pymc_geode.gp.covariance import Kernel
from pymc_geode.gp.locations import as_numbers
from pymc_geode.modelling.graphs import with_length
from pymc_geode.tables.alignment import Side

__all__ = ["Piecewise"]


class Piecewise(pm.gp.cov.Covariance):
    """A level per piece, plus a local process that is independent between pieces.

    This is one output's covariance under :class:`~pymc_geode.MultiOutputGP`. A point belongs to
    the piece of the nearest of the inputs ``x``.

    Parameters
    ----------
    x : array of shape (N,) or (N, P)
    z : Partition variable, or array of shape (N,)
    cov_level, cov_local : pm.gp.cov kernels

    Examples
    --------
    >>> x, level = np.arange(3.0)[:, None], pm.gp.cov.WhiteNoise(2.0)
    >>> kernel = pmg.cov.Piecewise(x, [0, 0, 1], level, pm.gp.cov.Matern12(1, 0.01))
    >>> kernel(x).eval(mode="FAST_COMPILE")[0].round()
    array([5., 4., 0.])
    """

    def __init__(self, x: object, z: object, cov_level: Kernel, cov_local: Kernel) -> None:
        self.x = as_numbers(x)
        super().__init__(self.x.shape[1])
        if not isinstance(z, Variable):
            z = Side.of_rows(len(self.x), x).codes(z, "The partition")
        labels = with_length(pt.as_tensor(z), len(self.x), "z", "input")
        member = pt.eq(labels[:, None], labels)
        first = pt.eq(member.argmax(axis=1), np.arange(len(self.x)))
        self.piece = (pt.cumsum(first.astype("int64")) - 1)[member.argmax(axis=1)]
        member = member[first.nonzero()[0]].astype(float)
        self.levels = cov_level(member @ self.x / member.sum(axis=1, keepdims=True))
        self.cov_local = cov_local

    def _pieces(self, X: TensorLike) -> TensorVariable:
        X = pt.as_tensor(X)[:, self.active_dims]
        return self.piece[pt.square(X[:, None] - self.x).sum(axis=2).argmin(axis=1)]

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        """The covariance between two sets of points."""
        rows, columns = self._pieces(X), self._pieces(X if Xs is None else Xs)
        return self.levels[rows][:, columns] + pt.eq(rows[:, None], columns) * self.cov_local(X, Xs)

    def diag(self, X: TensorLike) -> TensorVariable:
        """The variance at each point."""
        return pt.diag(self.levels)[self._pieces(X)] + self.cov_local(X, diag=True)
