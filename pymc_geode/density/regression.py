"""Ridge regressions of many rows or columns at once, each on the entries that it has."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from pymc_geode import kernels
from pymc_geode.runtime import parallel_map
from pymc_geode.tables.blocks import spans


class Regressed(NamedTuple):
    """The regressions of m lines."""

    coefficients: np.ndarray  # (k, m)
    observed: np.ndarray  # (m,) entries
    used: np.ndarray  # (m,) effective number of parameters
    leverage: np.ndarray  # (m,) the mean variance of a fitted value, over that of the noise


@dataclass(frozen=True, eq=False)
class Ridge:
    """An orthonormal design (p, k), and the penalty ``prior + observed share * blur``.

    ``prior`` is the coefficients' prior precision. ``blur`` is the design's own uncertainty, which
    grows with the entries used, as in variational PCA (Ilin and Raiko 2010).
    """

    design: np.ndarray
    prior: np.ndarray
    blur: np.ndarray

    @property
    def kept(self) -> np.ndarray:
        """(k,) the share of each least-squares coefficient that a complete line keeps."""
        return 1 / (1 + self.prior + self.blur)

    @property
    def leverage(self) -> np.ndarray:
        """(p,) each entry's pull on its own fitted value, in a complete line."""
        return np.square(self.design) @ self.kept

    def fit(self, lines: np.ndarray) -> Regressed:
        """Regress each column of ``lines`` (p, m), in which NaN is a gap."""
        (p, m), kept = lines.shape, self.kept
        coefficients = (self.design * kept).T @ lines
        observed, used = np.full(m, float(p)), np.full(m, kept.sum())
        leverage = used / p
        gappy = np.flatnonzero(np.isnan(coefficients[0] if len(kept) else lines.sum(axis=0)))

        def work(span: slice) -> None:
            at = gappy[span]
            chosen = np.ascontiguousarray(lines.T[at])
            found = kernels.density.regress_lines(chosen, self)
            coefficients[:, at], used[at] = found.coefficients.T, found.used
            leverage[at] = found.variance.sum(axis=1) / p
            observed[at] -= np.count_nonzero(np.isnan(chosen), axis=1)

        step = int(3e8 // (p * (len(kept) + 16) ** 2)) + 1
        list(parallel_map(work, spans(len(gappy), step), "Filling gaps"))
        return Regressed(coefficients, observed, used, leverage)


def subtract_product(target: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """``target -= left @ right`` for a C-ordered target, with no copy of its size."""
    assert target.flags.c_contiguous
    if right.size:
        blas.dgemm(-1.0, right.T, left.T, 1.0, target.T, overwrite_c=True)
