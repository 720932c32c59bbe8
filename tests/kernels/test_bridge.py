import subprocess
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from pymc_geode import kernels
from pymc_geode.geode.distribution import RowHashes


def test_kernels_are_compiled_code():
    assert type(kernels.density.geode_sweeps).__name__ == "builtin_function_or_method"


@pytest.mark.parametrize("mode", ["C", "NUMBA"])
def test_an_op_runs_natively(mode, monkeypatch):
    rows, value = np.random.default_rng(0).random((6, 4))[::2], pt.matrix()
    expected = np.zeros(3, np.int64)
    kernels.density.hash_rows(rows, 0, expected)
    monkeypatch.setattr(RowHashes, "perform", None)
    np.testing.assert_array_equal(
        pytensor.function([value], RowHashes()(value, 0), mode=mode)(rows), expected
    )


def test_outputs_are_checked():
    with pytest.raises(TypeError, match="int64"):
        kernels.density.hash_rows(np.ones((2, 2)), 0, np.zeros(2))


def test_a_missing_compiler_is_explained():
    code = "import pytensor; pytensor.config.cxx = ''; import numpy, pymc_geode as g; g.fit_basis(numpy.eye(5))"
    assert (
        "apt install g++"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@given(st.floats(0, 12), st.floats(-3, 3), st.sampled_from([-1, 1]))
def test_truncated_gamma_in_the_bulk_and_far_into_the_tails(log_shape, log_ratio, side):
    shape, rate = np.exp(log_shape), np.exp(log_shape + log_ratio)
    draws, integral = np.empty(4000), np.empty(1)
    kernels.density.truncated_gammas(np.random.default_rng(0), shape, rate, side, draws, integral)
    assert (side * draws > 0).all()
    grid = np.linspace(
        *np.sort(
            np.clip(draws.mean() + draws.std() * np.array([-25, 25]), *np.sort([0, side * 700]))
        ),
        100_001,
    )
    logp = shape * grid - rate * np.exp(grid)
    cdf = integrate.cumulative_trapezoid(np.exp(logp - logp.max()), grid, initial=0)
    assert stats.kstest(np.interp(draws, grid, cdf / cdf[-1]), "uniform").pvalue > 1e-4
    if side < 0:
        assert integral[0] == pytest.approx(np.log(cdf[-1]) + logp.max(), abs=1e-5)
