"""Variable-length values, which lie in global heaps: section III.E of the HDF5 file format."""

import numpy as np

from ..core.errors import DataError
from ..core.jit import address_of, kernel, load_word
from ..core.syscalls import Bytes, Ints, read_at
from .opened import Opened

# What a dataset stores for each value: its length in elements, and its collection and number there.
REFERENCE = np.dtype([("length", "<u4"), ("heap", "<i8"), ("number", "<u4")])
_SIGNATURE = int.from_bytes(b"GCOL\1", "little")
_WINDOW_BYTES = 4096  # no collection is smaller


def locate(samples: Opened, references: np.ndarray, base: int, itemsize: int) -> tuple[Ints, Ints]:
    """The offset and size of each sample's value. Heap addresses count from ``base``."""
    sizes = references["length"].astype(np.int64) * itemsize
    offsets, numbers = references["heap"] + base, references["number"].astype(np.int64)
    ends = samples.stamps[:, 0].copy()
    if samples.remote:
        samples.prefetch(offsets, np.minimum(sizes + (1 << 16), ends - offsets) * (sizes > 0))
    window = np.empty(_WINDOW_BYTES, np.uint8)
    failed, unread = _walk(samples.handles, ends, offsets, numbers, sizes, window)
    if unread:
        raise samples.source(failed).failure(unread)
    if failed >= 0:
        raise DataError(
            f"the heap of variable-length values at byte {offsets[failed]:,} is damaged. "
            "Get a whole copy of the file."
        )
    return offsets, sizes


@kernel
def _walk(
    handles: Ints, file_sizes: Ints, offsets: Ints, numbers: Ints, sizes: Ints, window: Bytes
) -> tuple[int, int]:
    """Turn each collection's offset into its object's. Returns what failed, and any unread end."""
    handle = start = stop = 0  # the bytes that the window holds
    for k in range(len(offsets)):
        at, end = offsets[k], file_sizes[k]
        if sizes[k] == 0:
            offsets[k] = 0
            continue
        while True:
            if not 0 <= at <= end - 16:
                return k, 0
            if handle != handles[k] or not start <= at <= stop - 16:
                handle, start, stop = handles[k], at, min(at + len(window), file_sizes[k])
                if not read_at(handle, address_of(window), stop - start, start):
                    return k, stop
            head = np.int64(load_word(window, at - start))
            size = np.int64(load_word(window, at - start + 8))
            if at == offsets[k]:
                if head & 0xFF_FFFF_FFFF != _SIGNATURE or not 0 <= size <= end - at:
                    return k, 0
                at, end = at + 16, at + size
            elif head & 0xFFFF == 0 or not 0 <= size <= end - at - 16:  # 0 is the free space
                return k, 0
            elif head & 0xFFFF != numbers[k]:
                at += 16 + (size + 7 & -8)
            elif size == sizes[k]:
                offsets[k] = at + 16
                break
            else:
                return k, 0
    return -1, 0
