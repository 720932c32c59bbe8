"""The noise: a scale for each column, and how heavy the tails of the rows' scales are."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pymc_geode.density.pooling import learn_pool
from pymc_geode.density.statistics import Statistics, estimate

LEAST_NU = 3.0  # So that predictions have a variance.


@dataclass(frozen=True, eq=False)
class Noise:
    r"""In :math:`y_i = \mu + s \odot (W \eta_i + \sigma \epsilon_i) / \sqrt{w_i}`, s and w's law.

    Attributes
    ----------
    scale : ndarray of shape (D,)
        Each column's scale s, with geometric mean 1. It includes the uncertainty in the column's
        mean and loadings, so a column that was rarely seen has a large one.
    nu : float
        Rows have weights w ~ Gamma(nu / 2, nu / 2), and so are Student's t. Infinite if normal.
    dof : ndarray of shape (D,)
        The degrees of freedom with which each scale is known.
    reach : ndarray of shape (D,)
        How far from its column's mean a cell must lie to be wild.
    """

    scale: np.ndarray
    nu: float
    dof: np.ndarray
    reach: np.ndarray

    @classmethod
    def isotropic(cls, width: int) -> "Noise":
        """The paper's: normal, and the same in every column."""
        return cls(np.ones(width), np.inf, np.full(width, np.inf), np.full(width, np.inf))

    @property
    def adaptive(self) -> bool:
        """Whether it was learned, and is not the paper's."""
        return bool(np.isfinite(self.reach).any())

    def __repr__(self) -> str:
        return f"Noise({self.describe()})"

    def describe(self) -> str:
        """In words."""
        low, high = np.quantile(self.scale, [0.05, 0.95])
        columns = f"most columns have {low:.2g} to {high:.2g} times the typical scale"
        rows = "normal" if np.isinf(self.nu) else f"Student's t (nu {self.nu:.3g})"
        return f"{columns if high > 1.1 * low else 'columns are alike'}; rows are {rows}"

    def log_jacobian(self, gaps: sparse.csr_array) -> np.ndarray:
        """What dividing by the scales adds to the log density of each row with these gaps."""
        logs = np.log(self.scale)
        return gaps @ logs - logs.sum()

    def predictive_dof(self, entries: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Of gaps in some columns, whose rows have so many observed entries.

        The uncertainties in the row's scale and in the column's add, as in Satterthwaite's rule.
        """
        with np.errstate(divide="ignore"):
            return np.maximum(1 / (1 / (self.nu + entries) + 1 / self.dof[columns]), LEAST_NU)


def predictive_variance(variance: np.ndarray, dof: np.ndarray, leverage: np.ndarray) -> np.ndarray:
    """Of a new entry about its column's regression, whose noise variance has ``dof``."""
    return variance * (1 + leverage) / (1 - 2 / np.maximum(dof, LEAST_NU))


def geometric_mean(values: np.ndarray) -> float:
    """Of positive values."""
    return float(np.exp(np.log(values).mean()))


def relative_scales(
    variance: np.ndarray,
    dof: np.ndarray,
    leverage: np.ndarray,
    varying: np.ndarray,
    rounding: float,
) -> tuple[np.ndarray, float]:
    """Scales of geometric mean 1 over the varying columns, and the variance that 1 stands for.

    No noise is below that of ``rounding``. A column that never varied has just that, or if it is 0,
    the others' typical noise.
    """
    constant = rounding or geometric_mean(variance[varying])
    variance = np.where(varying, np.maximum(variance, rounding), constant)
    variance = predictive_variance(variance, dof, leverage)
    unit = geometric_mean(variance[varying])
    scale = np.sqrt(variance / unit)
    return scale if np.ptp(scale) > 1e-9 else np.ones(len(scale)), unit


def learn_nu(rows: Statistics) -> float:
    """The rows' degrees of freedom, from their out-of-fold distances."""
    _, sigma2, u = estimate(rows._replace(nu=np.full(len(rows.nu), LEAST_NU)))
    distances = rows.moments(u, sigma2)[1] / sigma2
    return learn_pool(distances, rows.entries, least_dof=LEAST_NU, robust=False).dof
