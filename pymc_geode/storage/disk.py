"""HDF5 on a real disk, which may fill up, and whose files may change while a fit needs them."""

import io
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np

from pymc_geode.tables.blocks import long_axis, spans
from pymc_geode.tables.stored import Part


def checksum(values: np.ndarray, before: int = 0) -> int:
    """The CRC-32 of an array's little-endian bytes in row order, continuing an earlier one."""
    return zlib.crc32(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data, before)


def blocks(shape: tuple[int, ...], step: int) -> list[tuple[slice, slice]]:
    """A table's parts, ``step`` long along its longer side, in the order of its checksum."""
    wide = shape[1] > shape[0]
    return [(slice(None), s) if wide else (s, slice(None)) for s in spans(max(shape), step)]


class Draft(io.FileIO):
    """A file whose writes never fail, since HDF5 crashes the interpreter when one does.

    After a failure it keeps what is written in memory, so that HDF5 can finish and close. Call
    :meth:`check` to hear of it.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._failure: BaseException | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def check(self) -> None:
        """Raise the first failure, if there has been one."""
        if self._failure is not None:
            raise self._failure

    def write(self, data: Buffer, /) -> int:
        view, start = memoryview(data).cast("B"), self.tell()
        try:
            done = 0
            while self._failure is None and done < len(view):
                done += super().write(view[done:])
        except (OSError, KeyboardInterrupt) as error:
            self._failure = error
        if self._failure is not None:
            self._unwritten.append((start, bytes(view)))
            self.seek(start + len(view))
        return len(view)

    def readinto(self, buffer: Buffer, /) -> int:
        view, start = memoryview(buffer).cast("B"), self.tell()
        count = super().readinto(view) or 0
        view[count:] = bytes(len(view) - count)
        for at, data in self._unwritten:
            first, last = max(at, start), min(at + len(data), start + len(view))
            if first < last:
                view[first - start : last - start] = data[first - at : last - at]
        return len(view)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return size or 0


@contextmanager
def replacing(target: Path) -> Iterator[Draft]:
    """A new file beside the target, which takes its place once it is whole and on the disk."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as folder:
        path = Path(folder) / "fit.nc"
        with Draft(path) as draft:
            yield draft
            draft.check()
            os.fsync(draft.fileno())
        os.replace(path, target)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(eq=False)
class InFile:
    """A table left in its file.

    The file is held open, so that saving another fit to its path changes nothing. The checksum is
    verified before the first read, and again whenever the file has been written to.
    """

    path: Path
    name: str
    shape: tuple[int, int]
    step: int
    expected: int | None  # The checksum. Without one, the file must stay as it was found.
    trusted: tuple[int, ...] | None = None  # The file's stamp when it was last known to be right.
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    @cached_property
    def _handle(self) -> io.BufferedReader:
        handle = self.path.open("rb")
        weakref.finalize(self, handle.close)
        return handle

    def opened(self) -> "InFile":
        """Itself, having taken hold of the file that is now at its path."""
        stamp = _stamp(os.fstat(self._handle.fileno()))
        if self.expected is None and self.trusted is None:
            self.trusted = stamp
        return self

    @property
    def chunks(self) -> tuple[int, int]:
        """The shape of the blocks that it was written in."""
        return (self.shape[0], self.step) if long_axis(self) else (self.step, self.shape[1])

    def _is_intact(self, file: h5py.File) -> bool:
        if self.expected is None or getattr(file.get(self.name), "shape", None) != self.shape:
            return False
        found = 0
        for at in blocks(self.shape, self.step):
            found = checksum(file[self.name][at], found)
        return found == self.expected

    def __getitem__(self, key: tuple[Part, Part]) -> np.ndarray:
        with self._lock:
            stamp = _stamp(os.fstat(self._handle.fileno()))
            with h5py.File(self._handle) as file:
                if stamp != self.trusted and not self._is_intact(file):
                    raise ValueError(
                        f"The training data in {self.path} is damaged, or the file has been "
                        "overwritten since the fit was loaded."
                    )
                self.trusted = stamp
                return file[self.name][key]

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        held = os.fstat(self._handle.fileno())
        if not (self.path.exists() and os.path.samestat(held, self.path.stat())):
            return np.asarray, (self[:, :],)  # No path leads to the data any more.
        return _reopened, tuple(getattr(self, item.name) for item in fields(self) if item.init)


def _reopened(path: Path, *details: object) -> InFile:
    """A copy. If the file is gone, only the answers that need the training data fail."""
    table = InFile(path, *details)  # type: ignore[arg-type]
    return table.opened() if path.is_file() else table
