import subprocess
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, sparse, stats

from pymc_geode import kernels
from pymc_geode.density.graphs import RowHashes, RowLogp
from pymc_geode.density.statistics import Statistics


def test_kernels_are_compiled_code():
    assert type(kernels.density.exports["geode_sweeps"][0]).__name__ == "builtin_function_or_method"


@pytest.mark.parametrize("mode", ["C", "NUMBA"])
def test_an_op_runs_natively(mode, monkeypatch):
    rows, value = np.random.default_rng(0).random((6, 4))[::2], pt.matrix()
    expected = np.zeros(3, np.int64)
    kernels.density.hash_rows(rows, 0, expected)
    monkeypatch.setattr(RowHashes, "perform", None)
    np.testing.assert_array_equal(
        pytensor.function([value], RowHashes()(value, 0), mode=mode)(rows), expected
    )


ROWS = Statistics(
    np.full(2, 9.0),
    np.ones(2),
    np.ones((2, 3)),
    np.array([0, 1, 1]),
    np.eye(1, 3),
    np.zeros(2),
    np.full(2, np.inf),
)


@pytest.mark.parametrize("mode", ["call", "FAST_COMPILE", "C", "NUMBA"])
def test_every_backend_checks_shapes_and_contents(mode):
    inputs = [pt.tensor(dtype=part.dtype, shape=(None,) * part.ndim) for part in ROWS]
    u = pt.vector()
    if mode != "call":
        logp = RowLogp().named(Statistics(*inputs), u, 1.0).logp
        compiled = pytensor.function([*inputs, u], logp, mode=mode)

    def run(rows, u):
        return (
            kernels.density.row_moments(rows, u, 1).logp if mode == "call" else compiled(*rows, u)
        )

    u = np.full(3, 0.5)
    np.testing.assert_allclose(run(ROWS, u), ROWS.log_density(u[None], np.ones(1))[0])
    with pytest.raises(ValueError, match="`u` has length 2 on axis 0, but needs 3"):
        run(ROWS, u[:2])
    with pytest.raises(ValueError, match=r"`rows\.residual` has length 5"):
        run(ROWS._replace(residual=np.ones(5)), u)
    with pytest.raises(ValueError, match=r"`rows\.start` must rise from 0 to 1"):
        run(ROWS._replace(start=np.array([0, 7, 1])), u)
    with pytest.raises(ValueError, match="more hidden coordinates than axes"):
        run(ROWS._replace(start=np.array([0, 4, 4]), hidden=np.ones((4, 3))), u)


def test_a_graph_is_checked_as_it_is_built():
    with pytest.raises(ValueError, match="`u` has length 2"):
        RowLogp()(ROWS, np.ones(2), 1.0)
    with pytest.raises(ValueError, match="`sigma2` has 1 axes"):
        RowLogp()(ROWS, np.ones(3), np.ones(3))
    with pytest.raises(TypeError, match=r"`rows\.start` must be int64"):
        RowLogp()(ROWS._replace(start=ROWS.start + 0.5), np.ones(3), 1.0)


def test_indices_are_checked():
    gaps = sparse.csr_array(np.eye(4))
    with pytest.raises(ValueError, match=r"`gaps\.indices` holds 3, but must lie between 0 and 2"):
        kernels.density.hidden_factors(gaps, np.ones((3, 2)), np.arange(5), np.empty((4, 2)))


def test_second_derivatives_raise():
    sigma2 = pt.scalar()
    slope = pt.grad(RowLogp().named(ROWS, np.full(3, 0.5), sigma2).logp.sum(), sigma2)
    with pytest.raises(TypeError, match="first derivatives"):
        pt.grad(slope, sigma2)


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
