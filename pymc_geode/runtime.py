"""Threads, progress bars and the memory limit, for all long work."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from typing import Concatenate, Protocol

import psutil
from rich.console import Console
from rich.progress import Progress
from threadpoolctl import ThreadpoolController

CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def machine_memory(limits: Sequence[str | Path] = CONTAINER_LIMITS) -> int:
    """In bytes. Inside a container psutil reports the host's, and the control group has ours."""
    written = [path.read_text().strip() for path in map(Path, limits) if path.is_file()]
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, written))])


MEMORY = machine_memory()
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


def progress_allowed() -> bool:
    """Whether bars may be shown here."""
    return _progressbar.get()


class _Remembers(Protocol):
    _progressbar: bool


def with_own_progressbar[S: _Remembers, **P, R](
    method: Callable[Concatenate[S, P], R],
) -> Callable[Concatenate[S, P], R]:
    """Run a method under the ``progressbar`` setting that its object was made with."""

    @wraps(method)
    def wrapped(self: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with progress_bars(self._progressbar):
            return method(self, *args, **kwargs)

    return wrapped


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


class _Blas:
    """The BLAS libraries, by whether a limit on their threads binds the process or one thread."""

    def __init__(self) -> None:
        import scipy.linalg  # noqa: F401  (SciPy's own BLAS must be loaded to be found)

        self.libraries = ThreadpoolController().select(user_api="blas")
        layers = {getattr(lib, "threading_layer", "") for lib in self.libraries.lib_controllers}
        by_thread = ["openmp", "intel", "gnu"]
        self.per_thread = self.libraries.select(threading_layer=by_thread)
        self.per_process = self.libraries.select(threading_layer=list(layers - set(by_thread)))
        self.allowed: int | None = None  # The caller's own limit, while ours is in force.

    def threads(self) -> int:
        """As the caller set them, whatever limit of ours is in force."""
        found = (library.num_threads for library in self.libraries.lib_controllers)
        return self.allowed or max(found, default=4)


_blas = cache(_Blas)
_limiting = threading.Lock()


def n_threads() -> int:
    """As many threads as BLAS may use, so that the usual ways to limit it limit us too."""
    with _limiting:
        return _blas().threads()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS to one thread, for work that is small or already parallel.

    Of several threads that do so at once, only the one that set the process's limit lifts it.
    Another would put back the limit of one that it found.
    """
    with ExitStack() as limits:
        with _limiting:
            blas = _blas()
            if blas.allowed is None:
                blas.allowed = blas.threads()
                limits.callback(setattr, blas, "allowed", None)
                limits.enter_context(blas.per_process.limit(limits=1))
        limits.enter_context(blas.per_thread.limit(limits=1))
        yield


def _start_worker() -> None:
    _worker.busy = True
    _blas().per_thread.limit(limits=1)


@contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that each use one core. Leaving the block drops the tasks not yet started."""
    pool = ThreadPoolExecutor(threads, initializer=_start_worker)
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


def chains_on_threads[T](
    run: Callable[[int, Callable[[int], None]], T], chains: int, sweeps: int, threads: int
) -> list[T]:
    """The results of ``run(chain, count)`` for each chain, under one bar.

    A chain passes its finished sweeps to ``count``, which ends it if the caller was interrupted.
    """
    done, stop = [0] * chains, threading.Event()

    def counted(chain: int) -> T:
        def count(finished: int) -> None:
            done[chain] += finished
            if stop.is_set():
                raise CancelledError

        count(0)
        return run(chain, count)

    with thread_pool(threads) as pool, progress("Sampling", chains * sweeps) as report:
        futures = [pool.submit(counted, chain) for chain in range(chains)]
        try:
            while wait(futures, timeout=0.1).not_done:
                report(sum(done))
            report(sum(done))
        finally:
            stop.set()
    return [future.result() for future in futures]
