"""Mapping local files, where a system call for each read would be most of its cost.

Pages that we touch count as our memory, though they are the system's file cache. So a file stays
mapped in only if it is small and read in short runs; or, within a budget, once its own size has
been read from it, by when it is in that cache in any case.

Touching a page that a file has since lost raises SIGBUS, which would kill the process. So while we
copy, and only then, a handler stands by to put zeros in the mapping's place.
"""

import ctypes
import mmap
import os
import signal
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from .jit import array_at, byteswap, copy_bytes, kernel, prefetch
from .shared import Mapping
from .source import Source
from .syscalls import Ints, swap_in_place

T = TypeVar("T")

# A file's row in `Maps.table`: its mapping, that version's stamp, the bytes read from it so far
# (negative if it cannot be mapped), and whether the pages touched may stay.
ADDRESS, SIZE, MTIME, INODE, READ, KEPT = range(6)
LONGEST_RUN = 4096  # for longer ones, a system call is a small part of the cost
FEWEST_RUNS = 8
AHEAD = 4096  # bytes to prefetch
_MOST_FILES = 8192  # in a process, whose allocations all fail once it has about 65,000 mappings
_SMALL_FILE = 1 << 28
_MOST_KEPT_BYTES = 2 << 30
_SIGBUS, _ZEROS = int(signal.SIGBUS), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10  # MAP_FIXED

_libc = ctypes.PyDLL(None)  # its calls keep the GIL
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


class Maps:
    """What this process has mapped of a list of files. All is `lost` once one of them changes."""

    def __init__(self, count: int) -> None:
        self.table = np.zeros((count, KEPT + 1), np.int64)
        self.lost = False
        self.passing: set[int] = set()  # the files that are mapped but not kept
        self.resting = 0  # batches for which only the mappings that are kept should be used
        self.cold = False  # whether the last batch had to wait for storage
        self.mappings: dict[int, tuple[Mapping, int]] = {}
        self._kept_bytes = 0

    def consider(self, file: int, source: Source, short_runs: bool) -> None:
        """Map a local file, or let its pages stay, if what has been read of it warrants that."""
        with _lock:
            entry, size = self.table[file], source.size
            keep = short_runs and size <= _SMALL_FILE
            if entry[READ] >= size and not keep:
                keep = self._kept_bytes + size <= _MOST_KEPT_BYTES
                entry[READ], self._kept_bytes = 0, self._kept_bytes + size * keep
            if (keep or short_runs) and not entry[ADDRESS] and entry[READ] >= 0:
                try:
                    if len(_mappings) >= _MOST_FILES:
                        raise OSError
                    mapping = Mapping(source.handle, size, writable=False, read_ahead=keep)
                except OSError:  # not every file system can
                    entry[READ] = -(1 << 62)
                    return
                _mappings.add(mapping)
                self.mappings[file] = mapping, size
                entry[SIZE:READ] = source.stamp
                entry[ADDRESS] = mapping.address  # last, as kernels may be looking
            entry[KEPT] |= keep
            if entry[ADDRESS]:
                (self.passing.discard if entry[KEPT] else self.passing.add)(file)

    def guard(self, copy: Callable[..., T], *arguments: object) -> T:
        """Call ``copy``, which may touch the files. If they are then `lost`, it read nonsense."""
        thread = threading.get_ident()
        try:
            with _lock:
                if not _copying:
                    _libc.sigaction(_SIGBUS, _ours, _theirs)
                _copying[thread] = self
            return copy(*arguments)
        finally:
            with _lock:
                if _copying.pop(thread, 0) != 0 and not _copying:
                    _libc.sigaction(_SIGBUS, _theirs, None)

    def _blank(self) -> bool:
        self.lost = True
        places = ((mapping.address, size) for mapping, size in list(self.mappings.values()))
        return all(_libc.mmap(*place, mmap.PROT_READ, _ZEROS, -1, 0) != -1 for place in places)


_copying: dict[int, Maps | None] = {}  # by thread; None once faulted
_lock, _mappings = threading.Lock(), weakref.WeakSet[Mapping]()


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_bus_error(_: int) -> None:
    """Runs on the thread that faulted, which then tries again. Ours hold no lock, nor the GIL."""
    if (maps := _copying.get(threading.get_ident())) is not None:
        _copying[threading.get_ident()] = None
        if maps._blank():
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


def read_runs(source: Source, runs: Ints, longest: int, width: int, flip: int) -> bool:
    """Like `Source.read_runs`, given its three arrays as rows. False if it must do the reading."""
    if source.listed is None or source.handle < 0:
        return False
    if longest > LONGEST_RUN or runs.shape[1] < FEWEST_RUNS:
        return False
    maps, file = source.listed[0].maps, source.listed[1]
    if not maps.table[file, KEPT]:
        maps.table[file, READ] += runs.shape[1] * longest
        maps.consider(file, source, short_runs=source.size <= _SMALL_FILE)
    base, *stamp, _, kept = maps.table[file].tolist()
    if base and tuple(stamp) != source.stamp:
        maps.lost = True
    if not (base and kept) or maps.lost:
        return False
    maps.guard(_copy, base, runs[0], runs[1], runs[2], min(AHEAD // longest, 32), width, flip)
    return not maps.lost


@kernel
def _copy(
    base: int, offsets: Ints, sizes: Ints, addresses: Ints, ahead: int, width: int, flip: int
) -> None:
    for k in range(-ahead, len(offsets)):
        if k + ahead < len(offsets):
            prefetch_run(base + offsets[k + ahead], sizes[k + ahead])
        if k >= 0:
            copy_swapped(addresses[k], base + offsets[k], sizes[k], width, flip)


@kernel
def prefetch_run(address: int, size: int) -> None:
    """Start loading some bytes into the cache."""
    for line in range(address & -64, address + size, 64):
        prefetch(line)


@kernel
def copy_swapped(target: int, source: int, size: int, width: int, flip: int) -> None:
    """`copy_bytes`, then `swap_in_place`."""
    if width == 4:  # the usual widths, in one pass
        stored = array_at(source, size >> 2, np.uint32)
        words = array_at(target, size >> 2, np.uint32)
        for i in range(len(words)):
            words[i] = byteswap(stored[i]) ^ np.uint32(flip)
    elif width == 2:
        shorts = array_at(source, size >> 1, np.uint16)
        halves = array_at(target, size >> 1, np.uint16)
        for i in range(len(halves)):
            halves[i] = byteswap(shorts[i]) ^ np.uint16(flip)
    else:
        copy_bytes(target, source, size)
        swap_in_place(target, size, width, flip)
