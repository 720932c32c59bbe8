import numpy as np
import pandas as pd
import polars as pl
import pytest
from joblib import parallel_config
from reference import hide, low_rank
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from pymc_geode.sklearn import GeodeFactors, GeodeImputer, GeodeOutlierDetector

WHOLE = low_rank(150, 21, [2, 1])
X = pd.DataFrame(hide(WHOLE[:, 1:], 0.1), range(500, 650), [f"x{j}" for j in range(20)])
y = WHOLE[:, 0]


@pytest.mark.parametrize("estimator", [GeodeFactors, GeodeImputer, GeodeOutlierDetector])
def test_scikit_learns_own_checks(estimator):
    results = check_estimator(estimator(draws=10), on_fail=None, on_skip=None)
    assert len(results) > 35
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]


def test_a_pipeline_cross_validates_in_parallel():
    pipeline = make_pipeline(GeodeFactors(3, rotate="varimax", random_state=0), LinearRegression())
    scores = cross_val_score(pipeline, X, y, cv=2)
    assert scores.mean() > 0.5
    for backend in ("threading", "loky"):
        with parallel_config(backend):
            np.testing.assert_allclose(cross_val_score(pipeline, X, y, cv=2, n_jobs=2), scores)


@pytest.mark.parametrize("model", ["geode", "multiscale"])
def test_the_imputer_keeps_labels_and_observed_values(model):
    filled = GeodeImputer(model, random_state=0).set_output(transform="pandas").fit_transform(X)
    pd.testing.assert_frame_equal(filled.where(X.notna()), X)
    assert (filled - WHOLE[:, 1:]).where(X.isna()).stack().std() < 1.2


def test_factors_agree_with_the_fit_and_name_their_columns():
    estimator = GeodeFactors(random_state=0).set_output(transform="polars")
    scores, expected = estimator.fit_transform(pl.from_pandas(X)), estimator.posterior_.factors()
    assert scores.columns == ["geodefactors0", "geodefactors1"]
    np.testing.assert_allclose(scores, expected["scores"])
    np.testing.assert_allclose(estimator.components_.T, expected["loadings"])


def test_the_detector_flags_at_its_level():
    rows = low_rank(1500, 10, [2])
    detector = GeodeOutlierDetector(level=0.1, random_state=0).fit(rows[:500])
    assert (detector.predict(rows[500:]) == -1).mean() == pytest.approx(0.1, abs=0.035)
    assert (detector.predict(4 * rows[500:]) == -1).mean() > 0.98
