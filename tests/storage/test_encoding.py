import datetime
import decimal
import json
import uuid

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from pymc_geode.storage.encoding import Decoder, Encoder
from pymc_geode.storage.labels import named_zone
from pymc_geode.storage.layout import Array, Many, Maybe, Record, Sparse, Value

ZONES = ["Europe/Paris", "dateutil/Europe/Berlin", "UTC", "+05:30", "Etc/GMT+3"]
INDEXES = [
    pd.RangeIndex(9, 0, -3, name=("a", 1)),
    pd.MultiIndex.from_product([["x", None], pd.date_range("2020", periods=2)], names=["s", None]),
    *(pd.date_range("2020-10-25", periods=5, freq="h", tz=zone) for zone in ZONES),
    pd.DatetimeIndex(np.array(["1500", "NaT", "3000"], "M8[s]")),
    pd.period_range("2020-01", periods=3, freq="Q-NOV").insert(1, pd.NaT),
    pd.to_timedelta(["1h", "1ns"]),
    pd.interval_range(0, 3),
    pd.CategoricalIndex(["u", "v", None], ["v", "u"], ordered=True),
    pd.Index([1, None], dtype="Int64"),
    pd.Index(["a", None], dtype="string"),
    pd.Index(["nul\0", "\ud800", "é/"], dtype=object),
    pd.Index([True, False]),
    pd.Index([1j, 2]),
    pd.Index([2**70, np.inf, np.nan, (1, "b"), b"\xff", pd.NA], tupleize_cols=False),
    pd.Index([decimal.Decimal("1.10"), uuid.UUID(int=7), datetime.date(1, 1, 1), datetime.time(3)]),
    pd.Index([pd.Timestamp("1500-01-01"), pd.Timestamp("2020", tz="Asia/Tokyo"), "total"]),
]


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: str(index.dtype)[:20])
def test_any_labels_come_back(index):
    encoder = Encoder(None)
    text = json.dumps(encoder.encode(index, "labels"))
    found = Decoder(encoder.arrays).decode(json.loads(text))
    pd.testing.assert_index_equal(found, index, exact=True)
    assert getattr(found, "freq", None) == getattr(index, "freq", None)


@pytest.mark.parametrize("name", ["Mars/Olympus", "dateutil/../../zone", "tzlocal()"])
def test_an_unknown_zone_keeps_the_instants(name):
    assert named_zone(name) is datetime.UTC


PART = Record(dict, rows=Array("held", within="row"), scores=Array("held", "axis"))
STATE = Record(
    dict, axes=Array("row", "axis"), parts=Many(PART), gaps=Maybe(Sparse("row", 2)), n=Value(int)
)
PARTS = [{"rows": np.arange(n), "scores": np.ones((n, 2))} for n in (1, 3)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"axes": np.ones((4, 2))}, r"state.axes should be 3 long along 'row', not 4"),
        ({"axes": np.ones((3, 5))}, r"state.parts\[0\].scores should be 5 long along 'axis'"),
        ({"axes": np.ones((3, 2), int)}, "an array of float"),
        ({"parts": [PARTS[0] | {"rows": np.array([3])}]}, "positions along 'row'"),
        ({"gaps": sparse.csr_array((3, 3))}, "2 long"),
        ({"n": "1"}, "state.n should be"),
        ({"other": 1}, r"differs in \['other'\]"),
    ],
)
def test_a_layout_names_what_differs_from_it(change, message):
    plain = {"axes": np.ones((3, 2)), "parts": PARTS, "gaps": None, "n": 1}
    STATE.check(plain, {"row": 3}, "state")
    with pytest.raises(ValueError, match=message):
        STATE.check(plain | change, {"row": 3}, "state")


def test_the_file_and_the_code_may_name_an_item_differently():
    layout = Record(complex, {"x": "real", "y": "imag"}, x=Value(float), y=Value(float))
    assert layout.take(1 + 2j) == {"x": 1, "y": 2}
    assert layout.build({"x": 1.0, "y": 2.0}) == 1 + 2j
