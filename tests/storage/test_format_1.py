"""Files written by release 0.1.0 give the answers that they gave then."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pymc_geode as pmg

SAVED = Path(__file__).parents[1] / "saved"
NAMES = sorted(path.name.removesuffix("-1.nc") for path in SAVED.glob("*-1.nc"))


def answers(fit, then):
    found = {"impute": fit.impute(ci_prob=0.9).to_dataarray()}
    if "x_new" in then:
        new = fit.predict(then["x_new"], regressors=then.get("regressors"), ci_prob=0.9)
        return found | {
            "predict": fit.predict(ci_prob=0.9).to_dataarray(),
            "predict_new": new.to_dataarray(),
            "change_probability": fit.change_probability(),
        }
    return found | {
        "logpdf": fit.logpdf(),
        "logpdf_new": fit.logpdf(then["Y_new"]),
        "impute_new": fit.impute(then["Y_new"], ci_prob=0.9).to_dataarray(),
    }


@pytest.mark.parametrize("name", NAMES)
def test_the_answers_survive_migration_and_saving_again(name, tmp_path):
    with np.load(SAVED / "answers-1.npz") as stored:
        then = {key.split(".")[1]: stored[key] for key in stored if key.startswith(f"{name}.")}
    fit = pmg.load(SAVED / f"{name}-1.nc")
    fit.save(tmp_path / "fit.nc")
    again = pmg.load(tmp_path / "fit.nc")
    for key, found in answers(again, then).items():
        np.testing.assert_allclose(found, then[key], rtol=1e-6, atol=1e-9, err_msg=key)
    assert repr(again) == repr(fit)
    assert again.idata.identical(fit.idata)


def test_labels_survive():
    grouped = pmg.load(SAVED / "geode-wide-groups-1.nc").logpdf().to_series()
    assert grouped.index.names == ["subject", "visit"]
    dated = pmg.load(SAVED / "gp-season-regressors-1.nc").impute()["mean"].to_pandas()
    assert dated.index.equals(pd.date_range("2019", periods=36, freq="MS"))
    assert list(dated.columns) == ["a", "b", "c"]
