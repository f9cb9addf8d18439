"""Undoing the byte shuffle that FITS and HDF5 both apply before they deflate."""

from typing import Any

import numpy as np

from .jit import address_of, array_at, copy_bytes, kernel
from .syscalls import Bytes


@kernel
def unshuffle(data: Bytes, out: Bytes, width: int) -> None:
    """Gather elements whose first bytes all come first, then their second bytes, and so on."""
    count = len(data) // width if width > 1 else 0
    # Unsigned indices spare numba its test for negative ones, so that these loops vectorize.
    n = np.uint64(count)
    if width == 2:
        halves = array_at(address_of(out), count, np.uint16)
        for i in range(n):
            halves[i] = np.uint16(data[i]) | np.uint16(data[n + i]) << 8
    elif width == 4:
        words = array_at(address_of(out), count, np.uint32)
        for i in range(n):
            words[i] = _word(data, i, n)
    elif width == 8:
        longs = array_at(address_of(out), count, np.int64)
        for i in range(n):
            longs[i] = _word(data, i, n) | _word(data, i + n + n + n + n, n) << 32
    else:
        for byte in range(width if count else 0):
            for j in range(count):
                out[j * width + byte] = data[byte * count + j]
    done = count * width
    copy_bytes(address_of(out) + done, address_of(data) + done, len(data) - done)


@kernel
def _word(data: Bytes, i: Any, n: np.uint64) -> np.int64:
    low = np.int64(data[i]) | np.int64(data[i + n]) << 8
    return low | np.int64(data[i + n + n]) << 16 | np.int64(data[i + n + n + n]) << 24
