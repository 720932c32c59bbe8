import warnings

import arviz as az
import numpy as np
import pytest

from pymc_geode.results.psis import leave_one_out


@pytest.mark.parametrize("draws", [30, 400])
def test_the_results_are_arvizs(draws):
    logp = -np.square(np.random.default_rng(0).normal(size=(2, draws, 3, 4)) * [0.1, 0.4, 1, 2])
    idata = az.from_dict({"posterior": {"a": logp}, "log_likelihood": {"y": logp}})
    with warnings.catch_warnings(action="ignore"):
        theirs = az.loo(idata, pointwise=True, reff=0.5)
    with pytest.warns(UserWarning, match="Pareto"):
        ours = leave_one_out(idata["log_likelihood"]["y"], 0.5)
    for name in ("elpd", "se", "p", "good_k", "elpd_i", "pareto_k"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-7)
    assert len(az.compare({"ours": ours, "theirs": theirs})) == 2
