"""Opening and reading files from inside kernels, where no Python runs and no GIL is held.

A *handle* is a file descriptor; or, if negative, the key of a Python function in `readers`; or
`IN_MEMORY` minus the address of an int64 length that the bytes follow. So one kernel serves local
files, remote ones and inflated ones.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding
from numba import types
from numpy.typing import NDArray

from .jit import array_at, byteswap, copy_bytes, kernel, stack_space

Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]

CACHE_BYTES = 1 << 18  # a piece this large is still in the cache when it is next touched
IN_MEMORY = -(1 << 62)
# Where struct stat keeps these, in 8-byte words. Linux agrees on x86-64 and Arm.
_INODE, _SIZE, _MTIME = (1, 12, 6) if sys.platform == "darwin" else (1, 6, 11)
_READ_ONLY = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK  # so that a stray FIFO cannot hang us

readers: dict[int, Callable[[int, int, int], int]] = {}


@ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)
def _call_reader(handle: int, address: int, size: int, offset: int) -> int:
    return readers[handle](address, size, offset)


def external(name: str, function: Any, signature: Any) -> Any:
    """Let kernels, cached ones too, call a ctypes function."""
    binding.add_symbol(f"sciload_{name}", ctypes.cast(function, ctypes.c_void_p).value)
    return types.ExternalFunction(f"sciload_{name}", signature)


def bundled(module: Any, name: str, signature: Any) -> Any:
    """`external`, for a function of the C library that an extension module is linked with."""
    return external(name, getattr(ctypes.CDLL(module.__file__), name), signature)


libc = ctypes.CDLL(None)
_int, _long = types.int32, types.int64
_open = external("open", libc.open, _int(_long, _int))
_pread = external("pread", libc.pread, _long(_int, _long, _long, _long))
_python_read = external("python_read", _call_reader, _long(_long, _long, _long, _long))
malloc = external("malloc", libc.malloc, _long(_long))
free = external("free", libc.free, types.void(_long))
close = external("close", libc.close, _int(_int))
# Before 2.33, glibc had fstat only as an inline function, which Python wraps.
_fstat = external(
    "fstat", getattr(libc, "fstat", None) or ctypes.pythonapi._Py_fstat_noraise, _int(_int, _long)
)


@kernel
def open_path(address: int) -> int:
    """Open the NUL-terminated path at ``address``. Negative on failure."""
    return _open(address, _READ_ONLY) + 0  # widened to int64, like every other handle


@kernel
def stamp_of(fd: int) -> tuple[int, int, int]:
    """A file's size, ``mtime_ns`` and inode; the size is negative on failure."""
    space = stack_space(256)
    if _fstat(fd, space) != 0:
        return -1, 0, 0
    words = array_at(space, 32, np.int64)
    return words[_SIZE], words[_MTIME] * 1_000_000_000 + words[_MTIME + 1], words[_INODE]


@kernel
def read_at(handle: int, address: int, size: int, offset: int) -> bool:
    """Read ``size`` bytes to ``address``. False if the file gave fewer."""
    if handle < IN_MEMORY:
        if offset < 0 or offset + size > array_at(IN_MEMORY - handle, 1, np.int64)[0]:
            return False
        copy_bytes(address, IN_MEMORY - handle + 8 + offset, size)
        return True
    while size > 0:
        if handle >= 0:
            got = _pread(handle, address, min(size, 1 << 30), offset)
        else:
            got = _python_read(handle, address, size, offset)
        if got <= 0:
            return False
        address, size, offset = address + got, size - got, offset + got
    return True


@kernel
def swap_in_place(address: int, size: int, width: int, flip: int) -> None:
    """Reverse the bytes of each ``width``-byte word, then xor it with ``flip``."""
    if width == 2:
        halves = array_at(address, size >> 1, np.uint16)
        for i in range(len(halves)):
            halves[i] = byteswap(halves[i]) ^ np.uint16(flip)
    elif width == 4:
        words = array_at(address, size >> 2, np.uint32)
        for i in range(len(words)):
            words[i] = byteswap(words[i]) ^ np.uint32(flip)
    elif width == 8:
        longs = array_at(address, size >> 3, np.int64)
        for i in range(len(longs)):
            longs[i] = byteswap(longs[i]) ^ flip
    elif flip:
        singles = array_at(address, size, np.uint8)
        for i in range(len(singles)):
            singles[i] ^= np.uint8(flip)


@kernel
def read_swapped(handle: int, address: int, size: int, offset: int, width: int, flip: int) -> bool:
    """`read_at`, then `swap_in_place`, a cache-sized piece at a time."""
    step = CACHE_BYTES if not IN_MEMORY < handle < 0 and (width > 1 or flip) else max(size, 1)
    for done in range(0, size, step):
        piece = min(step, size - done)
        if not read_at(handle, address + done, piece, offset + done):
            return False
        swap_in_place(address + done, piece, width, flip)
    return True


@kernel
def read_runs(
    handle: int, offsets: Ints, sizes: Ints, addresses: Ints, width: int, flip: int
) -> int:
    """`read_swapped` for each run, joining neighbours. Returns the run that failed, or -1."""
    k = 0
    while k < len(offsets):
        first, size = k, sizes[k]
        k += 1
        while (
            k < len(offsets)
            and offsets[k] == offsets[first] + size
            and addresses[k] == addresses[first] + size
        ):
            size += sizes[k]
            k += 1
        if not read_swapped(handle, addresses[first], size, offsets[first], width, flip):
            return k - 1
    return -1
