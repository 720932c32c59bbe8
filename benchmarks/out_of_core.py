"""Under a memory cap (Linux): fit a Zarr store four times larger, and time refusals.

python benchmarks/out_of_core.py
"""

import resource
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil
import zarr
from common import QUIET, factors, row, timed

import pymc_geode as pmg

SHAPE, CAP = (500, 1_000_000), 1e9


def fit(Y):
    for make in (pmg.fit_geode, pmg.fit_multiscale):
        seconds, found = timed(lambda make=make: make(Y, max_dim=10, **QUIET))
        sigma2, logpdf = found.idata["posterior"]["sigma2"].mean(), found.logpdf(Y).mean()
        row(found.title, type(Y).__name__, seconds, f"{sigma2:.12f}", f"{logpdf:.6f}")


def refusals():
    Y, x = factors(50, 100), np.arange(100_000.0)
    fitted = pmg.fit_geode(Y, **QUIET)
    for request in (
        lambda: pmg.fit_geode(np.broadcast_to(1.0, (10, 10**9))),
        lambda: pmg.fit_geode(np.broadcast_to(1.0, (10**5, 10**5)), max_dim=5000),
        lambda: pmg.fit_geode(Y, draws=10**10),
        lambda: pmg.fit_multiscale(np.broadcast_to(1.0, (10**9, 10))),
        lambda: pmg.fit_gp(x, np.sin(x), local_kernel="expquad"),
        lambda: pmg.fit_gp(np.arange(3e6), np.arange(3e6)),
        lambda: fitted.sample(10**10),
    ):
        began = time.perf_counter()
        try:
            request()
        except (ValueError, MemoryError) as error:
            row("refused", time.perf_counter() - began, error)
        else:
            row("accepted", time.perf_counter() - began)


if __name__ == "__main__" and len(sys.argv) > 1:
    pmg.fit_geode(factors(50, 20_000), **QUIET)  # The cap is on top of the loaded libraries.
    resource.setrlimit(resource.RLIMIT_DATA, (int(psutil.Process().memory_info().data + CAP),) * 2)
    fit(zarr.open_array(sys.argv[1]))
    refusals()
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Y = factors(*SHAPE)
        fit(Y)
        zarr.create_array(folder, data=Y, chunks=(500, 4000), compressors=None)
        row("store (GB)", np.prod(SHAPE) * 8e-9, "cap (GB)", CAP / 1e9)
        del Y
        subprocess.run([sys.executable, __file__, folder], check=True)
