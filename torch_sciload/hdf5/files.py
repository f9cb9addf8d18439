"""Opening an HDF5 file with h5py, for as long as one batch needs it."""

import contextlib
import functools
import os
import posixpath
import threading
import time
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5f, h5i, h5l, h5p

from ..core.errors import DataError, SciloadError
from ..core.files import FileKind
from ..core.source import LocalSource, Source

HDF5 = FileKind(
    "HDF5",
    (".h5", ".hdf5", ".hdf", ".he5", ".bundle", ".nc", ".nc4", ".nxs", ".cxi", ".mat"),
    rb"(?s:.{512}|.{1024}|.{2048})?\x89HDF",
)
# What h5py turns the HDF5 library's errors into.
H5PY_ERRORS = (OSError, LookupError, RuntimeError, ValueError, TypeError, OverflowError)
_SWMR_WRITER = 4
_MOST_FOREIGN = 16
MOST_LINKS = 16  # in a chain; HDF5 follows no more

_locks: dict[int, threading.RLock] = {}  # by process, as a fork may inherit one that is held


@functools.cache
def _access(swmr: bool) -> Any:
    access = h5p.create(h5p.FILE_ACCESS)
    # HDF5 shares one state, stale metadata included, among the handles that a driver has on a file.
    # A driver of our own keeps us apart from the handles that the user's code holds.
    if not swmr:  # which only the default driver can read
        access.set_fapl_stdio()
    access.set_file_locking(False, True)
    access.set_cache(0, 8191, 64 << 20, 0.75)
    return access


def _open(source: Source) -> Any:
    path = os.fsencode(source.name)
    try:
        return h5f.open(path, h5f.ACC_RDONLY, _access(False))
    except OSError:
        if not (flags := _writer_flags(source)):
            raise
    # Only then, since an SWMR reader takes what lies past the end of a truncated file for zeros.
    if flags & _SWMR_WRITER:
        with contextlib.suppress(OSError):
            return h5f.open(path, h5f.ACC_RDONLY | h5f.ACC_SWMR_READ, _access(True))
    raise DataError(
        f"{source.name}: the file is open for writing, or its writer died. Close it everywhere, "
        "or run `h5clear -s` on a copy."
    )


def _writer_flags(source: Source) -> int:
    """How the superblock, which may follow a user block, says that the file is being written."""
    offset = 0
    while len(start := os.pread(source.handle, 12, offset)) == 12:
        if start.startswith(b"\x89HDF\r\n\x1a\n"):
            return start[11] if start[8] >= 3 else 0
        offset = 2 * offset or 512
    return 0


class _File(h5py.File):  # type: ignore[misc]
    """Closing it also closes what was opened in other files through its links.

    Were anything left open, by a traceback for one, the next reader would get its stale metadata.
    """

    def __init__(self, handle: Any) -> None:
        super().__init__(handle)
        self._foreign: list[Any] = []

    def adopt(self, node: Any) -> None:
        """Take charge of something in another file. It is closed once several more have come."""
        self._foreign.append(node)
        self._release(_MOST_FOREIGN)

    def _release(self, keep: int) -> None:
        while len(self._foreign) > keep:
            handle = self._foreign.pop(0).id
            while handle.valid:
                h5i.dec_ref(handle)

    def close(self) -> None:
        self._release(0)
        super().close()


@contextlib.contextmanager
def open_hdf5(source: Source) -> Iterator[Any]:
    """The source as an ``h5py.File``. Within the block, h5py's errors become a `DataError`."""
    try:
        if isinstance(source, LocalSource):
            # Our threads take turns, so that none inherits what another has seen of the file.
            with _locks.setdefault(os.getpid(), threading.RLock()), _File(_open(source)) as file:
                if os.stat(source.name).st_ino != source.stamp[2] % 2**64:
                    raise changed(source.name)
                yield file
        else:
            from ..core.remote import collector_paused

            with collector_paused(source), h5py.File(source.file(), "r") as file:
                yield file
    except SciloadError:
        raise
    except (*H5PY_ERRORS, MemoryError) as error:
        raise DataError(f"{source.name}: {unreadable(error)}") from None


def changed(name: str) -> DataError:
    """The error for a file that did not stay as it was for a whole batch."""
    return DataError(
        f"{name}: the file changed while it was being read. Write new versions under another "
        "name, then rename them into place between epochs."
    )


def unreadable(error: Exception) -> str:
    """What to tell the user of an error of h5py's."""
    return f"HDF5 cannot read it: {error}. Check that the file is HDF5, whole, and closed."


def leaves_file(h5: Any, path: bytes, depth: int = 0) -> bool:
    """Whether the way to ``path`` has an external link."""
    links, walked = h5.id.links, b"/"
    for step in path.split(b"/"):
        parent, walked = walked, posixpath.join(walked, step)
        if step in (b"", b"."):
            continue
        try:
            kind = links.get_info(walked).type
        except H5PY_ERRORS:
            return False
        if kind == h5l.TYPE_SOFT and depth < MOST_LINKS:
            if leaves_file(h5, posixpath.join(parent, links.get_val(walked)), depth + 1):
                return True
        elif kind != h5l.TYPE_HARD:
            return True
    return False


def is_versioned(source: Source) -> bool:
    """Whether the stamp tells the file's versions apart, so that what is learnt may be kept."""
    mtime = source.stamp[1]
    if source.handle < 0:
        return mtime != 0
    # Where dates are in whole seconds, a second write soon after the first may go unseen.
    return mtime % 10**9 != 0 or abs(time.time_ns() - mtime) > 2 * 10**9


def encode(text: str) -> bytes:
    """A name or a text as HDF5 stores it."""
    return text.encode("utf-8", "surrogateescape")


def decode(data: bytes) -> str:
    """The reverse of `encode`."""
    return data.decode("utf-8", "surrogateescape")


def text_of(value: Any) -> str | None:
    """What h5py read, as text; None if it is not one text. A row of single characters is one."""
    if isinstance(value, np.ndarray):
        if value.dtype == "S1" and value.ndim == 1:
            value = value.tobytes()
        elif value.dtype.kind in "SOU" and value.size == 1:
            value = value.item()
    if isinstance(value, bytes):
        return decode(value.partition(b"\0")[0])
    return str(value) if isinstance(value, str) else None
