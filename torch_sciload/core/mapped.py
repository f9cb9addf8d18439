"""Reading many short runs of a local file, where a system call for each would be most of the cost.

The file is mapped. Touching a page that it has since lost raises SIGBUS, which would kill the
process. So while we copy, and only then, a handler stands by to put zeros in the mapping's place.
"""

import ctypes
import mmap
import os
import signal
import threading
from collections.abc import Callable

import numpy as np

from .jit import array_at, byteswap, copy_bytes, kernel, prefetch, subkernel
from .shared import Mapping
from .source import Source, Stamp
from .syscalls import Ints, swap_in_place

_LONGEST_RUN = 4096  # off a cold disk, a mapping reads a page at a time
_FEWEST_RUNS = 8
_MOST_FILES = 512
# The pages that we touch count as our memory. So a larger file is mapped only once its own size has
# been read from it, by when they are in the page cache in any case, and only within a budget.
_SMALL_FILE = 1 << 28
MOST_MAPPED_BYTES = 2 << 30
_AHEAD = 4096  # bytes to prefetch
_SIGBUS, _ZEROS = int(signal.SIGBUS), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10  # MAP_FIXED

_libc = ctypes.PyDLL(None)  # its calls keep the GIL
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


class Mapped:
    """Files that are mapped together, and are all `lost` if one of them shrinks under a copy."""

    def __init__(self) -> None:
        self.lost = False
        self._mappings: list[tuple[Mapping, int]] = []

    def add(self, source: Source) -> int:
        """Map a local file, and return its address. Not every file system can: OSError."""
        mapping = Mapping(source.handle, source.size, writable=False)
        self._mappings.append((mapping, source.size))
        return mapping.address

    def guard(self, copy: Callable[..., object], *arguments: object) -> bool:
        """Call ``copy``, which may touch the files. False if what it read there is not theirs."""
        thread = threading.get_ident()
        try:
            with _lock:
                if not _copying:
                    _libc.sigaction(_SIGBUS, _ours, _theirs)
                _copying[thread] = self
            copy(*arguments)
        finally:
            with _lock:
                if _copying.pop(thread, 0) != 0 and not _copying:
                    _libc.sigaction(_SIGBUS, _theirs, None)
        return not self.lost

    def _blank(self) -> bool:
        self.lost = True
        places = ((mapping.address, size) for mapping, size in self._mappings)
        return all(_libc.mmap(*place, mmap.PROT_READ, _ZEROS, -1, 0) != -1 for place in places)


_files: dict[str, tuple[Mapped, int, Stamp]] = {}
_unmapped: dict[str, int] = {}  # the bytes read so far of each large file
_copying: dict[int, Mapped | None] = {}  # by thread; None once faulted
_lock = threading.Lock()


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_bus_error(_: int) -> None:
    """Runs on the thread that faulted, which then tries again. Ours hold no lock, nor the GIL."""
    if (files := _copying.get(threading.get_ident())) is not None:
        _copying[threading.get_ident()] = None
        if files._blank():
            return
    _libc.sigaction(_SIGBUS, _theirs, None)  # the fault is not ours to mend


# A struct sigaction starts with its handler; zeros after that ask for no mask and no flags.
_ours = (ctypes.c_void_p * 32)(ctypes.cast(_on_bus_error, ctypes.c_void_p))
_theirs = (ctypes.c_void_p * 32)()


def _after_fork() -> None:
    if _copying:
        _libc.sigaction(_SIGBUS, _theirs, None)
    _copying.clear()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)


def forget() -> None:
    """Drop the mappings, which would keep deleted files on the disk."""
    _files.clear()
    _unmapped.clear()


def _has_earned_a_mapping(source: Source, nbytes: int) -> bool:
    _unmapped[source.name] = total = _unmapped.get(source.name, 0) + nbytes
    if total < source.size:
        return False
    _unmapped[source.name] = 0
    sizes = [stamp[0] for name, (_, _, stamp) in _files.copy().items() if name != source.name]
    return source.size + sum(size for size in sizes if size > _SMALL_FILE) <= MOST_MAPPED_BYTES


def read_runs(source: Source, runs: Ints, longest: int, width: int, flip: int) -> bool:
    """Like `Source.read_runs`, given its three arrays as rows. False if it must do the reading."""
    if source.handle < 0 or longest > _LONGEST_RUN or runs.shape[1] < _FEWEST_RUNS:
        return False
    if (found := _files.get(source.name)) is None or found[0].lost or found[2] != source.stamp:
        if source.size > _SMALL_FILE and not _has_earned_a_mapping(source, runs.shape[1] * longest):
            return False
        try:
            found = (file := Mapped()), file.add(source), source.stamp
        except OSError:
            return False
        if len(_files) >= _MOST_FILES:
            _files.clear()
        _files[source.name] = found
    ahead = min(_AHEAD // longest, 32)
    return found[0].guard(_copy, found[1], runs[0], runs[1], runs[2], ahead, width, flip)


@kernel
def _copy(
    base: int, offsets: Ints, sizes: Ints, addresses: Ints, ahead: int, width: int, flip: int
) -> None:
    for k in range(-ahead, len(offsets)):
        if k + ahead < len(offsets):
            at = base + offsets[k + ahead]
            for line in range(at & -64, at + sizes[k + ahead], 64):
                prefetch(line)
        if k >= 0:
            copy_swapped(addresses[k], base + offsets[k], sizes[k], width, flip)


@subkernel
def copy_swapped(target: int, source: int, size: int, width: int, flip: int) -> None:
    """`copy_bytes`, then `swap_in_place`."""
    if width == 4:  # the usual width, in one pass
        stored = array_at(source, size >> 2, np.uint32)
        words = array_at(target, size >> 2, np.uint32)
        for i in range(len(words)):
            words[i] = byteswap(stored[i]) ^ np.uint32(flip)
    else:
        copy_bytes(target, source, size)
        swap_in_place(target, size, width, flip)
