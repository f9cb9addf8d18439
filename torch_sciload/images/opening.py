"""The first stage: a row of the table for each file, on disk or in memory."""

from collections.abc import Callable, Sequence

import numpy as np

from ..core import threads as pool
from ..core.batch import Batch
from ..core.files import FileList
from ..core.jit import address_of, char, kernel
from ..core.syscalls import Bytes, Ints, close, open_path, read_at, stamp_of
from .columns import COLUMNS, FORMAT, HANDLE, HEAD, HELD, MTIME, POSITION, SIZE
from .kind import ROOM_BYTES, Job, room
from .table import TIFF, Unreadable, identify, spread, where

_WHOLE_BYTES = 1 << 16  # of a larger TIFF only some pages may be needed, and go into the batch
_HEAD_BYTES, _REMOTE_HEAD_BYTES = 1 << 12, 1 << 22
_GROUP_BYTES = 1 << 19  # files are still in the cache when they are decoded
_MOST_FILES, _MOST_OPEN = 512, 4  # in a group
_OPEN_COST, _LONG_WORK = 1 << 15, 1 << 25  # in bytes copied

Use = Callable[[Job], None]


def in_memory(files: Sequence[Bytes]) -> Ints:
    """The rows of files that the caller keeps alive."""
    rows = np.empty((len(files), COLUMNS), np.int64)
    rows[:, HEAD] = list(map(where, files))
    rows[:, SIZE] = rows[:, HELD] = list(map(len, files))
    spread(rows, POSITION, 0, 1)
    spread(rows, HANDLE, -1, 0)
    return rows


def from_files(files: FileList, indices: Ints, batch: Batch, cost: int, use: Use) -> None:
    """Open a batch's files on its threads, and ``use`` each group, at about ``cost`` a file."""
    threads, left = batch.threads, list[int]()
    each = threads if batch.size < 2 * threads else 1

    def by_kernel(piece: slice) -> None:
        first, arena = piece.start, room("files", ROOM_BYTES)
        while first < piece.stop:
            rows = np.empty((min(piece.stop - first, _MOST_FILES), COLUMNS), np.int64)
            count = _load(files.names, files.starts, indices, first, rows, arena)
            sound, stop = count > 0, first + max(count, 1)
            try:
                if sound:
                    use(Job(rows[:count], each, None))
            except Unreadable:
                sound = False
            finally:
                sound &= _release(rows, count)
            if not sound:
                left.extend(range(first, stop))
            first = stop

    def by_python(position: int) -> None:  # for a file that is remote or large, or has a fault
        with files.open(int(indices[position])) as source:
            size = _HEAD_BYTES if source.handle >= 0 else _REMOTE_HEAD_BYTES
            identify(rows := in_memory([head := source.read(0, min(size, source.size))]))
            if len(head) < source.size and rows[0, FORMAT] != TIFF:
                rows = in_memory([head := source.read(0, source.size)])
            rows[0, POSITION], rows[0, SIZE], rows[0, HANDLE] = position, source.size, source.handle
            try:
                use(Job(rows, each, source))
            except Unreadable:
                raise source.failure(source.size) from None

    if threads == 1 or batch.size == 1:
        by_kernel(slice(0, batch.size))
    else:  # long work is cut finer, so that threads finish together
        work = batch.size * (_OPEN_COST + cost)
        pieces = threads * min(4, 1 + work // (threads * _LONG_WORK))
        pool.run(by_kernel, pool.split(batch.size, work, pieces), threads)
    if left:
        batch.each(by_python, sorted(left))


@kernel
def _load(names: Bytes, starts: Ints, indices: Ints, first: int, rows: Ints, arena: Bytes) -> int:
    """Read files into ``arena`` until it has enough or one fails. Returns how many were read."""
    used, still_open = 0, 0
    for k, row in enumerate(rows):
        path = names[starts[indices[first + k]] :]
        if used >= _GROUP_BYTES or still_open == _MOST_OPEN or path[0] != char("/"):
            return k
        handle = open_path(address_of(path))
        if handle < 0:
            return k
        size, mtime, _ = stamp_of(handle)
        held, head = size if size <= _WHOLE_BYTES else _HEAD_BYTES, address_of(arena) + used
        row[POSITION], row[SIZE], row[MTIME] = first + k, size, mtime
        row[HEAD], row[HELD], row[HANDLE] = head, held, handle
        sound = size > 0 and read_at(handle, head, held, 0)
        if sound and held < size:
            identify(rows[k : k + 1])
            if row[FORMAT] == TIFF:
                used, still_open = used + held, still_open + 1
                continue
            sound = size <= len(arena) - used and read_at(handle, head + held, size - held, held)
        if not (_release(rows[k:], 1) and sound):
            return k
        row[HELD], used = size, used + size + -size % 64
    return len(rows)


@kernel
def _release(rows: Ints, count: int) -> bool:
    """Close the files that are open. Returns whether all are as they were."""
    same = True
    for row in rows[:count]:
        if row[HANDLE] >= 0:
            same &= stamp_of(row[HANDLE])[:2] == (row[SIZE], row[MTIME])
            close(row[HANDLE])
            row[HANDLE] = -1
    return same
