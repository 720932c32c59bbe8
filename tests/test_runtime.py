import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import pymc_geode as pmg
from pymc_geode import runtime

Y = np.random.default_rng(0).normal(size=(40, 6))
SHORT = {"draws": 20, "tune": 20, "chains": 2, "random_seed": 0, "progressbar": False}


def limits():
    return [lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"]


def test_overlapping_threads_leave_blas_as_it_was():
    entered, left = threading.Event(), threading.Event()

    def late():
        with runtime.serial_blas():
            found = limits(), runtime.n_threads()
            entered.set()
            left.wait()
            return found

    with threadpool_limits(3, "blas"), ThreadPoolExecutor(1) as pool:
        before = limits()
        with runtime.serial_blas():
            inside = pool.submit(late)
            entered.wait()
        left.set()
        assert inside.result() == ([1] * len(before), max(before))
        assert limits() == before


@pytest.mark.parametrize("fit", [pmg.fit_geode, pmg.fit_multiscale])
def test_fits_on_several_threads_agree(fit):
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: fit(Y, **SHORT).logpdf().values, range(3))
    for other in others:
        np.testing.assert_allclose(other, first)


@pytest.mark.parametrize("show", [False, True])
def test_progressbar_carries_over_to_methods(show, monkeypatch):
    fit, seen = pmg.fit_multiscale(Y, **SHORT | {"progressbar": show}), set()
    threads = runtime.serial_blas
    monkeypatch.setattr(
        runtime, "serial_blas", lambda: seen.add(runtime.progress_allowed()) or threads()
    )
    fit.logpdf(Y + 1)
    assert seen == {show}


def test_a_container_limits_memory(tmp_path):
    files = [tmp_path / name for name in ("unlimited", "absent", "limited")]
    files[0].write_text("max\n")
    files[2].write_text("1000000\n")
    assert runtime.machine_memory(files[:2]) == psutil.virtual_memory().total
    assert runtime.machine_memory(files) == 1_000_000


SCRIPT = """
import multiprocessing, sys
import numpy as np, pymc as pm, pymc_geode as pmg
from pymc_geode.modelling.interpreter import INTERPRETED

assert "pymetis" not in sys.modules
Y = np.random.default_rng(0).normal(size=(60, 6)) * 3
short = dict(draws=40, tune=40, chains=2, progressbar=False)

def work(_):
    return [float(f(Y, cores=2, **short).logpdf().mean()) for f in (pmg.fit_geode, pmg.fit_multiscale)]

with multiprocessing.get_context("fork").Pool(1) as pool:  # Its workers may have no children.
    scores = pool.map(work, [0])[0]
multiprocessing.set_start_method("spawn", force=True)  # With no guard, a new process would loop.
assert np.allclose(scores + work(0), -6 * np.log(3 * np.sqrt(2 * np.pi * np.e)), atol=0.7), scores
fit = pmg.fit_geode(Y, **short)
drawn = pm.sample(model=fit.model, cores=1, compile_kwargs={"mode": INTERPRETED}, target_accept=0.95, **short)
assert np.isclose(drawn["posterior"]["sigma2"].mean(), fit.idata["posterior"]["sigma2"].mean(), rtol=0.2)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="The pool is forked.")
def test_an_unguarded_script_in_single_precision(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    flags = os.environ.get("PYTENSOR_FLAGS", "") + ",floatX=float32"
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"PYTENSOR_FLAGS": flags},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
