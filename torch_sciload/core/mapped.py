"""Reading many short runs of a local file, where a system call for each would be most of the cost.

The file is mapped, but we never touch the mapping: if the file shrank, that would kill the process.
The kernel gathers the runs from it into a small scratch file, and reports a lost page as an error.
"""

import os
import threading

import numpy as np

from .jit import address_of, copy_bytes, kernel, prefetch
from .shared import Mapping, SharedMemory
from .source import Source, Stamp, address
from .syscalls import Ints, pwritev, swap_in_place

_LONGEST_RUN = 2048
_FEWEST_RUNS = 8
_SCRATCH_BYTES = 1 << 16
_MOST_VECTORS = 256
_MOST_MAPPINGS = 256

_mappings: dict[tuple[str, Stamp], Mapping] = {}
_local = threading.local()


def read_runs(source: Source, runs: Ints, longest: int, width: int, flip: int) -> bool:
    """Like `Source.read_runs`, given its three arrays as rows. False if it must do the reading."""
    if source.handle < 0 or longest > _LONGEST_RUN or runs.shape[1] < _FEWEST_RUNS:
        return False
    key = source.name, source.stamp
    if (mapping := _mappings.get(key)) is None:
        try:
            mapping = Mapping(source.handle, source.size, writable=False)
        except OSError:  # not every file system can map, nor every address space hold it
            return False
        if len(_mappings) >= _MOST_MAPPINGS:
            _mappings.clear()
        _mappings[key] = mapping
    if getattr(_local, "owner", None) != os.getpid():
        _local.owner, _local.scratch = os.getpid(), SharedMemory(_SCRATCH_BYTES)
        _local.address = address(_local.scratch.bytes)
        _local.vectors = np.empty((_MOST_VECTORS, 2), np.int64)
    return _gather(
        mapping.address, runs[0], runs[1], runs[2], width, flip,
        _local.scratch.fd, _local.address, _local.vectors,
    )  # fmt: skip


@kernel
def _gather(
    base: int,
    offsets: Ints,
    sizes: Ints,
    addresses: Ints,
    width: int,
    flip: int,
    fd: int,
    scratch: int,
    vectors: Ints,
) -> bool:
    first = 0
    while first < len(offsets):
        count = total = 0
        while count < min(len(vectors), len(offsets) - first):
            at, size = base + offsets[first + count], sizes[first + count]
            if total + size > _SCRATCH_BYTES:
                break
            vectors[count, 0], vectors[count, 1] = at, size
            for line in range(at & -64, at + size, 64):
                prefetch(line)
            count, total = count + 1, total + size
        if pwritev(fd, address_of(vectors), count, 0) != total:
            return False
        swap_in_place(scratch, total, width, flip)
        at = scratch
        for k in range(first, first + count):
            copy_bytes(addresses[k], at, sizes[k])
            at += sizes[k]
        first += count
    return True
