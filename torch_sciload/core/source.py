"""An open file, as bytes at offsets. Sources live for one batch, so no handle outlasts a read."""

import ctypes
import io
import itertools
import os
import stat
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from . import buffers, syscalls
from .errors import DataError
from .syscalls import Bytes, Ints

if TYPE_CHECKING:
    from .files import FileList

Stamp = tuple[int, int, int]  # size, mtime_ns and inode: what tells that a file has changed

_NO_BYTES: Any = ctypes.c_char * 0


def address(array: NDArray[Any]) -> int:
    """Where an array's first element is, for kernels. The caller keeps the array alive."""
    try:  # three times as quick as the usual way, below, which takes any array
        return ctypes.addressof(_NO_BYTES.from_buffer(array))
    except (TypeError, ValueError):
        return array.ctypes.data


class Source:
    """Use it in a ``with`` block, which raises if the file changed while it was being read.

    Attributes:
        name: The file, as errors show it.
        handle: What the kernels of `syscalls` read from. After one fails, raise `failure`.
        listed: For a local file opened from a list, that list and its number there.
    """

    name: str
    handle: int
    stamp: Stamp
    size: int
    listed: "tuple[FileList, int] | None" = None

    def read(self, offset: int, size: int) -> Bytes:
        """``size`` bytes from ``offset``."""
        self.require(offset, size)
        out = buffers.empty((size,), np.uint8, scratch=True)
        if not syscalls.read_at(self.handle, address(out), size, offset):
            raise self.failure(offset + size)
        return out

    def read_runs(
        self, offsets: Ints, sizes: Ints, addresses: Ints, width: int = 1, flip: int = 0
    ) -> None:
        """Read runs of bytes into memory, then swap words of ``width`` and xor with ``flip``."""
        self.prefetch(offsets, sizes)
        failed = syscalls.read_runs(self.handle, offsets, sizes, addresses, width, flip)
        if failed >= 0:
            raise self.failure(int(offsets[failed] + sizes[failed]))

    def prefetch(self, offsets: Ints, sizes: Ints) -> None:
        """Announce reads to come, so that a slow source can make them all at once."""

    def require(self, offset: int, size: int, where: str = "") -> None:
        """Raise unless the file has ``size`` bytes from ``offset``. Call it before allocating."""
        if offset < 0 or size < 0 or offset + size > self.size:
            raise self._truncated(offset + size, where or self.name)

    def failure(self, end: int) -> BaseException:
        """Why a read that was to stop at byte ``end`` failed."""
        if 0 <= end <= self.size:
            return DataError(
                f"{self.name}: reading up to byte {end:,} failed. The file is being changed, or "
                "its storage is failing. Check it, then try again."
            )
        return self._truncated(end, self.name)

    def _truncated(self, end: int, where: str) -> DataError:
        return DataError(
            f"{where}: the file is truncated or damaged: its data should end at byte {end:,}, "
            f"but it has {self.size:,} bytes. Get a whole copy of it."
        )

    def file(self) -> io.BufferedReader:
        """A file object on these bytes, for other libraries. It is good while this is open."""
        return io.BufferedReader(_Stream(self))

    def changed(self) -> bool:
        """Whether the file is no longer as it was when opened."""
        return False

    def close(self) -> None:
        """Free the handle."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            if isinstance(error, Exception | None) and self.changed():
                raise DataError(
                    f"{self.name}: the file changed while it was being read. Write new versions "
                    "under another name, then rename them into place."
                )
        finally:
            self.close()


class LocalSource(Source):
    """A file on a mounted file system."""

    def __init__(self, path: str, listed: "tuple[FileList, int] | None" = None) -> None:
        self.name, self.listed = path, listed
        try:
            self.handle = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise DataError(
                f"{path}: cannot open the file: {error.strerror}. Check its path and permissions."
            ) from None
        status = os.fstat(self.handle)
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise DataError(f"{path}: this is not a regular file. List files only.")
        self.size = status.st_size
        inode = (status.st_ino + 2**63) % 2**64 - 2**63  # signed, as kernels see it
        self.stamp = (status.st_size, status.st_mtime_ns, inode)

    def changed(self) -> bool:
        status = os.fstat(self.handle)
        return (status.st_size, status.st_mtime_ns) != self.stamp[:2]

    def close(self) -> None:
        os.close(self.handle)


class VirtualSource(Source):
    """A source whose bytes come from Python: subclasses write `fetch`."""

    _handles = itertools.count(-2, -1)

    def __init__(self, name: str, size: int, stamp: Stamp) -> None:
        self.name, self.size, self.stamp = name, size, stamp
        self.handle = next(self._handles)
        self._error: BaseException | None = None
        syscalls.readers[self.handle] = self._serve

    def fetch(self, target: int, size: int, offset: int) -> None:
        """Put exactly ``size`` bytes, all within the file, at the address ``target``, or raise."""
        raise NotImplementedError

    def _serve(self, target: int, size: int, offset: int) -> int:
        try:
            if offset < 0 or offset + size > self.size:
                return 0
            self.fetch(target, size, offset)
        except BaseException as error:  # it cannot pass through a kernel, so `failure` returns it
            self._error = error
            return -1
        return size

    def failure(self, end: int) -> BaseException:
        return self._error or super().failure(end)

    def close(self) -> None:
        del syscalls.readers[self.handle]


class MemorySource(Source):
    """Bytes in memory, such as an inflated file. ``room`` is 8 spare bytes, then those."""

    def __init__(self, name: str, room: Bytes, stamp: Stamp) -> None:
        self.name, self.size, self.stamp, self._room = name, len(room) - 8, stamp, room
        room[:8].view(np.int64)[0] = self.size
        self.handle = syscalls.IN_MEMORY - address(room)

    def close(self) -> None:
        self.handle, self._room = -1, self._room[:0].copy()


class _Stream(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)
        size = max(0, min(len(out), self._source.size - self._position))
        if not syscalls.read_at(self._source.handle, address(out), size, self._position):
            raise self._source.failure(self._position + size)
        self._position += size
        return size
