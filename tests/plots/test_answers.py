import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from reference import low_rank

import pymc_geode as pmg

QUICK = {"draws": 50, "chains": 1, "random_seed": 0, "progressbar": False}


def texts(labels):
    return [label.get_text() for label in labels]


def test_the_plots_name_the_leading_feature_and_the_wild_entry():
    frame = pd.DataFrame(low_rank(100, 8, [1]), columns=["a$b$", *"cdefghi"])
    frame["a$b$"] = frame.iloc[:, 1:] @ np.linalg.svd(frame.iloc[:, 1:])[2][0] + frame["a$b$"] / 2
    fit = pmg.fit_geode(frame, **QUICK)
    [panel] = np.ravel(pmg.plot_factors(fit, 1, features=3).viz["plot"].values)
    assert texts(panel.get_yticklabels())[0] == r"a\$b\$"
    new = frame[:20] + 0.01
    new.loc[13, "g"] += 12
    _, panel = np.ravel(pmg.plot_outliers(fit, new, n=3).viz["plot"].values)
    assert texts(panel.get_yticklabels())[0].startswith("13 ")
    assert texts(panel.get_xticklabels())[0] == "g"
    plt.close("all")


def test_noise_has_no_factors_to_plot():
    with pytest.raises(ValueError, match="no factors"):
        pmg.plot_factors(pmg.fit_geode(low_rank(100, 8, []), **QUICK))
