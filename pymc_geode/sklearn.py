"""The density models as scikit-learn estimators. This module alone needs scikit-learn.

Each estimator keeps the whole fit as ``posterior_``, for intervals, plots and checks.
"""

from collections.abc import Callable
from typing import Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    OneToOneFeatureMixin,
    OutlierMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pymc_geode.density.answers import DensityAnswers
from pymc_geode.geode.fit import GeodeFit, fit_geode
from pymc_geode.multiscale.fit import fit_multiscale
from pymc_geode.runtime import progress_bars
from pymc_geode.tables.inputs import whole_number

__all__ = ["GeodeFactors", "GeodeImputer", "GeodeOutlierDetector"]

MODELS: dict[str, Callable[..., DensityAnswers]] = {
    "geode": fit_geode,
    "multiscale": fit_multiscale,
}

type Model = Literal["geode", "multiscale"]
type Seed = int | np.random.RandomState | None


class _DensityEstimator(BaseEstimator):
    max_dim: int | None
    draws: int
    random_state: Seed
    posterior_: DensityAnswers

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _checked(self, X: ArrayLike, fitting: bool = False) -> object:
        """The numbers, under the column names that the estimator was fitted with."""
        least = {"ensure_min_samples": 3, "ensure_min_features": 2} if fitting else {}
        options = {"accept_sparse": ("csr", "csc"), "ensure_all_finite": "allow-nan", **least}
        values = validate_data(self, X, reset=fitting, dtype=[np.float64, np.float32], **options)
        if sparse.issparse(values) or not hasattr(self, "feature_names_in_"):
            return values
        index = X.index if isinstance(X, pd.DataFrame) else None
        return pd.DataFrame(values, index, self.feature_names_in_, copy=False)

    def _fit(self, X: ArrayLike, groups: ArrayLike | None, model: str) -> Self:
        if model not in MODELS:
            raise ValueError(f"model must be 'geode' or 'multiscale', got {model!r}.")
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        options = {"groups": groups, "draws": self.draws, "random_seed": seed, "progressbar": False}
        self.posterior_ = MODELS[model](self._checked(X, fitting=True), self.max_dim, **options)
        return self

    def _new_rows(self, X: ArrayLike) -> object:
        check_is_fitted(self)
        return self._checked(X)

    def score(self, X: ArrayLike, y: ArrayLike | None = None) -> float:
        """The rows' mean log predictive density. Higher is better; ``y`` is ignored."""
        rows = self._new_rows(X)
        return float(self.posterior_.logpdf(rows).mean())


class GeodeFactors(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _DensityEstimator):
    """Factor scores from GEODE, with the number of factors learned and gaps allowed.

    Parameters
    ----------
    n_components : int, optional
        How many scores to return. By default the intrinsic dimension, and at least 1. A factor
        that the data doesn't support scores 0.
    rotate : "varimax", optional
        As for :meth:`~pymc_geode.GeodeFit.factors`.
    max_dim, draws
        As for :func:`~pymc_geode.fit_geode`.
    random_state : int or RandomState, optional

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The loadings, in the data's units.
    n_components_ : int
    posterior_ : GeodeFit

    Examples
    --------
    >>> from pymc_geode.sklearn import GeodeFactors
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(80, 2)) @ rng.normal(size=(2, 30)) + rng.normal(size=(80, 30))
    >>> GeodeFactors(random_state=0).fit_transform(X).shape
    (80, 2)
    """

    posterior_: GeodeFit

    def __init__(
        self,
        n_components: int | None = None,
        *,
        rotate: Literal["varimax"] | None = None,
        max_dim: int | None = None,
        draws: int = 250,
        random_state: Seed = None,
    ) -> None:
        self.n_components, self.rotate = n_components, rotate
        self.max_dim, self.draws, self.random_state = max_dim, draws, random_state

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Fit the rows of ``X``. Those that share one of the ``groups`` are held out together."""
        asked = self.n_components
        asked = None if asked is None else whole_number(asked, "n_components")
        found = self._fit(X, groups, "geode").posterior_.intrinsic_dim
        self.n_components_ = self._n_features_out = asked or max(found, 1)
        self._loadings = self.posterior_._loadings(min(self.n_components_, found), self.rotate)
        self.components_ = self._padded(self.posterior_._in_data_units(self._loadings.mean)).T
        return self

    def _padded(self, values: np.ndarray) -> np.ndarray:
        return np.pad(values, [(0, 0), (0, self.n_components_ - values.shape[1])])

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Each row's posterior mean scores, on factors of unit variance."""
        rows = self._new_rows(X)
        with progress_bars(False):
            request = self.posterior_._latent_rows(rows, None, None)
            return self._padded(self.posterior_._scores(self._loadings, request).mean)


class GeodeImputer(OneToOneFeatureMixin, TransformerMixin, _DensityEstimator):
    """Fills each NaN with its posterior predictive mean, given the rest of its row.

    Parameters
    ----------
    model : {"geode", "multiscale"}
    max_dim, draws
        As for :func:`~pymc_geode.fit_geode`.
    random_state : int or RandomState, optional

    Attributes
    ----------
    posterior_ : GeodeFit or MultiscaleFit

    Examples
    --------
    >>> from pymc_geode.sklearn import GeodeImputer
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(80, 1)) + 0.1 * rng.normal(size=(80, 4))
    >>> GeodeImputer(random_state=0).fit(X).transform([[1, 1, np.nan, 1]]).round()
    array([[1., 1., 1., 1.]])
    """

    def __init__(
        self,
        model: Model = "geode",
        *,
        max_dim: int | None = None,
        draws: int = 250,
        random_state: Seed = None,
    ) -> None:
        self.model = model
        self.max_dim, self.draws, self.random_state = max_dim, draws, random_state

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Fit the rows of ``X``. Those that share one of the ``groups`` are held out together."""
        return self._fit(X, groups, self.model)

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The rows as a dense array, with their gaps filled. Training rows are filled out of fold."""
        rows = self._new_rows(X)
        return self.posterior_.impute(rows)["mean"].to_numpy()


class GeodeOutlierDetector(OutlierMixin, _DensityEstimator):
    """Flags the rows whose p-value, from :meth:`~pymc_geode.GeodeFit.outliers`, is below a level.

    Parameters
    ----------
    model : {"geode", "multiscale"}
    level : float
        The share of ordinary rows that may be flagged. No share of outliers is assumed.
    max_dim, draws
        As for :func:`~pymc_geode.fit_geode`.
    random_state : int or RandomState, optional

    Attributes
    ----------
    offset_ : float
        The log of ``level``.
    posterior_ : GeodeFit or MultiscaleFit

    Examples
    --------
    >>> from pymc_geode.sklearn import GeodeOutlierDetector
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(80, 1)) + 0.1 * rng.normal(size=(80, 4))
    >>> GeodeOutlierDetector(random_state=0).fit(X).predict([[1, 1, 1, 1], [1, -1, np.nan, 1]])
    array([ 1, -1])
    """

    def __init__(
        self,
        model: Model = "geode",
        *,
        level: float = 0.05,
        max_dim: int | None = None,
        draws: int = 250,
        random_state: Seed = None,
    ) -> None:
        self.model, self.level = model, level
        self.max_dim, self.draws, self.random_state = max_dim, draws, random_state

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Fit the rows of ``X``. Those that share one of the ``groups`` are held out together."""
        if not 0 < self.level < 1:
            raise ValueError(f"level must lie between 0 and 1, got {self.level!r}.")
        self._fit(X, groups, self.model)
        self.offset_ = float(np.log(self.level))
        return self

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """The log of each row's p-value: the lower, the odder. Training rows are scored out of fold."""
        rows = self._new_rows(X)
        with progress_bars(False):
            fit = self.posterior_
            return fit._log_p_values(fit._latent_rows(rows, None, None, aside=False))

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """``score_samples`` less ``offset_``, which is negative for outliers."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> np.ndarray:
        """-1 for each outlier, and 1 for each other row."""
        return np.where(self.decision_function(X) < 0, -1, 1)
