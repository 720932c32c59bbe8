"""Timers, simulated data and the real data's protocols."""

import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil

warnings.simplefilter("ignore")
QUIET = {"random_seed": 0, "progressbar": False}
SERIES = "dc_crime_monthly", "eeg_seizure_bandpower", "canadian_weather", "us_state_unemployment"


def timed(work):
    """The seconds that a call takes, and its result."""
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def best(work, seconds=1.0):
    """The least time over repeated calls: at least one, and as many as fit in `seconds`."""
    times = [timed(work)[0]]
    while sum(times) < seconds and len(times) < 2000:
        times.append(timed(work)[0])
    return min(times)


def with_memory(work):
    """As `timed`, with the peak growth in resident memory, in MB."""
    process, stop = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not stop.wait(0.01):
            seen.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        seconds, result = timed(work)
    finally:
        stop.set()
        watcher.join()
    return seconds, result, (max(seen) - seen[0]) / 1e6


def factors(n, width, rank=5, dtype=float, seed=0):
    """Unit noise plus factors with N(0, 25) loadings, made without a second copy."""
    rng = np.random.default_rng(seed)
    Y, loadings = rng.standard_normal((n, width), dtype), 5 * rng.standard_normal((rank, width))
    for rows in np.array_split(Y, 50):
        rows += rng.standard_normal((len(rows), rank)) @ loadings
    return Y


def curved(n, width, seed=0):
    """A swiss roll in `width` dimensions, with unit noise."""
    rng = np.random.default_rng(seed)
    t = 1.5 * np.pi * (1 + 2 * rng.random(n))
    points = np.c_[t * np.cos(t), 21 * rng.random(n), t * np.sin(t)]
    return points @ rng.standard_normal((3, width)) + rng.standard_normal((n, width))


def panel(n, width, pieces=3, seed=0):
    """Series that share steps and a slow wave."""
    rng, x = np.random.default_rng(seed), np.arange(float(n))
    shared = 2 * rng.standard_normal(pieces)[(x * pieces // n).astype(int)] + np.sin(x * 20 / n)
    return x, np.outer(shared, rng.uniform(0.5, 1.5, width)) + rng.standard_normal((n, width))


def hide(Y, share, seed=0):
    return np.where(np.random.default_rng(seed).random(Y.shape) < share, np.nan, Y)


def load(folder, name, key):
    values = np.load(Path(folder) / f"{name}.npz")[key].astype(float)
    return np.sqrt(values + 0.375) if "crime" in name else values


def split_rows(X, n):
    """Training rows, test rows, and the test rows with half their entries hidden."""
    rng = np.random.default_rng(0)
    X = X[rng.permutation(len(X))]
    return X[:n], X[n:], np.where(rng.random(X[n:].shape) < 0.5, np.nan, X[n:])


def hide_runs(Y):
    """Every third series loses a tenth of its inputs, in one run."""
    rng, Y, n = np.random.default_rng(0), Y.copy(), len(Y)
    for column in range(0, Y.shape[1], 3):
        first = rng.integers(0, n - n // 10 + 1)
        Y[first : first + n // 10, column] = np.nan
    return Y


def rmse(found, truth, where=..., unit=1.0):
    return float(np.sqrt(np.mean(((np.asarray(found) - truth) / unit)[where] ** 2)))


def coverage(result, truth, where):
    return ((result["lower"].values <= truth) & (truth <= result["upper"].values))[where].mean()


def row(*cells):
    """Print one row of a Markdown table."""
    texts = (
        f"{c:,.0f}"
        if isinstance(c, float) and abs(c) >= 999.5
        else f"{c:.3g}"
        if isinstance(c, float)
        else str(c)
        for c in cells
    )
    print("|", " | ".join(texts), "|", flush=True)
