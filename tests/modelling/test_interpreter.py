import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pymc_geode.modelling.interpreter import INTERPRETED


@pytest.fixture(scope="module")
def functions():
    a, k, shift = pt.matrix(), pt.vector(dtype="int16"), pytensor.shared(0.5)
    total = (pt.clip(a, -1, 1) * a.T.T * k + shift).sum(axis=0) + pt.sigmoid(a[:1]).squeeze(0)
    outputs = [
        total,
        pt.grad(pt.exp(a @ a.T / 50).sum() + total.sum(), a),
        pt.where(a > 0, a, 2).reshape((-1, 1)).dimshuffle("x", 1, 0),
        pytensor.ifelse(a.sum() > 0, pt.zeros_like(a), a + 1),
        (k * 3).astype("int64"),
        pt.log(-pt.abs(a) - 1),
        a,
    ]
    ours = pickle.loads(pickle.dumps(pytensor.function([a, k], outputs, mode=INTERPRETED)))
    return ours, pytensor.function([a, k], outputs, mode="FAST_COMPILE")


@given(st.integers(0, 1000), st.integers(2, 4), st.integers(2, 4))
def test_results_are_pytensors_own_and_outlive_the_next_call(functions, seed, n, d):
    (ours, theirs), rng = functions, np.random.default_rng(seed)
    a, k = rng.standard_normal((n, d)), rng.integers(5, size=d, dtype="int16")
    found = ours(a, k)
    ours(-a, k)
    for value, expected in zip(found, theirs(a, k), strict=True):
        np.testing.assert_allclose(value, expected, strict=True)


def test_work_on_a_shared_variable_follows_its_contents():
    held, x = pytensor.shared(np.ones(3), shape=(3,)), pt.scalar()
    function = pytensor.function([x], (pt.exp(held).sum() * x, held * 2), mode=INTERPRETED)
    assert function(2.0)[0] == pytest.approx(6 * np.e)
    function(1.0)[1][:] = 7  # A result is the caller's to change.
    np.testing.assert_array_equal(function(1.0)[1], 2)
    held.get_value(borrow=True)[:] = 0
    assert function(2.0)[0] == 6
