import signal
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from reference import hide, low_rank

import pymc_geode as pmg
from pymc_geode.results import imputation
from pymc_geode.tables import blocks

QUICK = {"draws": 30, "random_seed": 0}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ENTRIES", 2000)
    monkeypatch.setattr(blocks, "SPAN_ENTRIES", 4000)


@pytest.mark.parametrize("shape", [(30, 900), (900, 30)])
def test_a_mapped_file_in_many_blocks_gives_the_same_answer(shape, tmp_path, request, monkeypatch):
    Y = low_rank(*shape, [3, 1], gaps=0.05)
    expected = pmg.fit_geode(Y, **QUICK).impute()
    request.getfixturevalue("small_blocks")
    monkeypatch.setattr(imputation, "COPY_BYTES", 0)
    np.save(tmp_path / "Y.npy", Y)
    found = pmg.fit_geode(np.load(tmp_path / "Y.npy", mmap_mode="r"), **QUICK).impute()
    np.testing.assert_allclose(found["upper"][3, 5:20], expected["upper"][3, 5:20], rtol=1e-6)
    np.testing.assert_allclose(found["sd"], expected["sd"], rtol=1e-6)


def test_a_cluster_does_the_passes_and_survives_a_killed_worker(small_blocks, tmp_path):
    Y, marker = hide(low_rank(30, 900, [3, 1]), 0.02), tmp_path / "killed"

    def read(block, block_id=None):
        import os

        from distributed import get_worker

        get_worker()  # Raises anywhere but on a worker.
        if block_id == (0, 4) and not marker.exists():
            marker.touch()
            os._exit(1)
        return block

    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster):
        found = pmg.fit_geode(
            da.from_array(Y, (30, 130)).map_blocks(read, meta=Y[:0, :0]), **QUICK
        ).logpdf()
    assert marker.exists()
    np.testing.assert_allclose(found, pmg.fit_geode(Y, **QUICK).logpdf(), rtol=1e-8)


def test_ctrl_c_stops_a_compiled_run():
    code = (
        "import numpy, os, signal, threading, pymc_geode as g\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "model = g.fit_geode(numpy.random.default_rng(0).random((30, 9)), draws=1).model\n"
        "threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()\n"
        "g.sample(tune=10**9, model=model)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert done.returncode == -signal.SIGINT
