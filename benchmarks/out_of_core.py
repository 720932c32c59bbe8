"""Fit a Zarr store four times larger than a memory cap (Linux), and compare with a fit in memory.

python benchmarks/out_of_core.py
"""

import resource
import subprocess
import sys
import tempfile

import numpy as np
import psutil
import zarr
from common import QUIET, factors, row, timed

import pymc_geode as pmg

SHAPE, CAP = (500, 1_000_000), 1e9


def fit(Y):
    seconds, found = timed(lambda: pmg.fit_geode(Y, 10, **QUIET))
    row(
        type(Y).__name__,
        seconds,
        f"sigma2 {found.idata['posterior']['sigma2'].mean():.12f}",
        f"logpdf {found.logpdf(Y).mean():.6f}",
    )


if __name__ == "__main__" and len(sys.argv) > 1:
    pmg.fit_geode(factors(50, 20_000), **QUIET)  # The cap is on top of the loaded libraries.
    resource.setrlimit(resource.RLIMIT_DATA, (int(psutil.Process().memory_info().data + CAP),) * 2)
    fit(zarr.open_array(sys.argv[1]))
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Y = factors(*SHAPE)
        fit(Y)
        zarr.create_array(folder, data=Y, chunks=(500, 4000), compressors=None)
        row("store (GB)", np.prod(SHAPE) * 8e-9, "cap (GB)", CAP / 1e9)
        del Y
        subprocess.run([sys.executable, __file__, folder], check=True)
