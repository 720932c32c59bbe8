import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from pymc_geode.tables.inputs import as_new_rows, as_table

FRAME = pd.DataFrame(
    {
        "dose": np.array([0.5, np.nan, 2], "float32"),
        "count": [1, 2, 3],
        "visits": pd.array([4, None, 6], "Int16"),
        "smokes": pd.array([True, None, False], "boolean"),
        "stage": pd.Categorical(["late", None, "early"], ["late", "early"], ordered=True),
    }
)
POLARS = pl.from_pandas(FRAME).cast({"stage": pl.Enum(["late", "early"])})
NUMBERS = np.array([[0.5, 1, 4, 1, 0], [np.nan, 2, np.nan, np.nan, np.nan], [2, 3, 6, 0, 1]])


@pytest.mark.parametrize("frame", [FRAME, POLARS, pa.Table.from_pandas(FRAME)], ids=type)
def test_a_frame_becomes_numbers_and_comes_back(frame):
    table = as_table(frame, categorical=True)
    np.testing.assert_array_equal(table.values, NUMBERS)
    back = table.frame(NUMBERS)
    assert type(back) is type(frame)
    if isinstance(frame, pa.Table):
        assert back.to_pydict() == frame.to_pydict()
    else:
        assert back.equals(frame)
        assert list(back.dtypes) == list(frame.dtypes)


def test_values_that_a_type_cannot_hold_stay_floats():
    found = as_table(FRAME, categorical=True).frame(np.array([[1.5, 7e4]]), [2], [1, 2])
    assert found.loc[2].to_dict() == {"count": 1.5, "visits": 7e4}


def test_new_rows_take_the_fitted_codes():
    training = as_table(FRAME, categorical=True)
    text = FRAME.assign(stage=["late", None, "early"])
    for new in (text.iloc[:, ::-1], text.astype({"stage": "category"}), POLARS, NUMBERS):
        np.testing.assert_array_equal(as_new_rows(new, training)[1].values, NUMBERS)
    np.testing.assert_array_equal(as_new_rows(text.iloc[2], training)[1].values, NUMBERS[2:])
    with pytest.raises(ValueError, match="'stage' holds 'middle'"):
        as_new_rows(text.assign(stage="middle"), training)


def test_codes_are_never_taken_for_measurements():
    with pytest.raises(TypeError, match="'stage' is not numeric"):
        as_table(FRAME)
