"""Threads, progress bars and the memory limit, for all long work."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import psutil
from rich.console import Console
from rich.progress import Progress
from threadpoolctl import ThreadpoolController

MEMORY = psutil.virtual_memory().total
QUIET_SECONDS = 1.5
_progressbar = ContextVar("progressbar", default=True)
_worker = threading.local()


def require_memory(n_bytes: float, what: str, way_out: str) -> None:
    """Refuse a request that cannot fit in this machine's memory."""
    if n_bytes > MEMORY:
        raise MemoryError(
            f"{what} needs {n_bytes / 1e9:,.1f} GB, and this machine has {MEMORY / 1e9:,.1f} GB. "
            f"{way_out}"
        )


@contextmanager
def progress_bars(show: bool) -> Iterator[None]:
    """Allow or forbid progress bars inside the block."""
    token = _progressbar.set(bool(show) and _progressbar.get())
    try:
        yield
    finally:
        _progressbar.reset(token)


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that reports the work done. A bar appears only once the work is slow."""
    due = time.monotonic() + QUIET_SECONDS
    show = _progressbar.get() and not hasattr(_worker, "busy")
    bars: list[Progress] = []

    def report(done: float) -> None:
        if show and not bars and time.monotonic() > due and done < total:
            bars.append(Progress(console=Console(stderr=True)))
            bars[0].add_task(label, total=total)
            bars[0].start()
        for bar in bars:
            bar.update(bar.task_ids[0], completed=done)

    try:
        yield report
    finally:
        for bar in bars:
            bar.stop()


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (SciPy's own BLAS must be loaded to be found)

    return ThreadpoolController().select(user_api="blas")


def n_threads() -> int:
    """As many threads as BLAS may use, so that the usual ways to limit it limit us too."""
    return max((library.num_threads for library in _blas().lib_controllers), default=4)


def serial_blas() -> AbstractContextManager[Any]:
    """Keep BLAS to one thread, for work that is small or already parallel."""
    return _blas().limit(limits=1)


@contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that each use one core. Leaving the block drops the tasks not yet started."""
    pool = ThreadPoolExecutor(threads, initializer=lambda: setattr(_worker, "busy", True))
    with serial_blas():
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def parallel_map[T, R](work: Callable[[T], R], items: Sequence[T], label: str) -> Iterator[R]:
    """Yield ``work(item)`` in order, computing a few items ahead on threads."""
    if hasattr(_worker, "busy"):
        yield from map(work, items)
        return
    if len(items) < 2:
        with serial_blas():
            results = [work(item) for item in items]
        yield from results
        return
    threads = min(n_threads(), len(items))
    pending: deque[Future[R]] = deque()
    with thread_pool(threads) as pool, progress(label, len(items)) as report:
        for done in range(len(items)):
            ahead = items[done + len(pending) : done + 2 * threads]
            pending.extend(pool.submit(work, item) for item in ahead)
            yield pending.popleft().result()
            report(done + 1)
