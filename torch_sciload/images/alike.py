"""Reading many files that have one `Form`, with no Python between them.

The first such file is decoded in the general way, which decides what it means. A kernel then reads
each file whose header says the same, and leaves any other, or any failure, to the general way.
"""

from typing import Any, NamedTuple

import numpy as np

from ..core.jit import address_of, array_at, kernel
from ..core.syscalls import Bytes, Ints, close, open_path, read_at, stamp_of
from . import blocks, lzw, png
from .encoded import HANDLE, HEAD, HELD, SIZE, fetch
from .picture import MOST_HEADER_BYTES, U8, Form, scratch
from .strips import MOST_ALIKE_BLOCKS

_HEAD_BYTES = 1 << 14  # a file this small is read whole
_WORDS = 4 + lzw.TABLE_WORDS + blocks.MARK_WORDS + 2 * MOST_ALIKE_BLOCKS


class Packed(NamedTuple):
    """Byte strings in one array: paths that end in NUL, or the contents of files."""

    data: Bytes
    starts: Ints
    chosen: Ints  # the string for each position of the batch
    paths: bool


def read(files: Packed, positions: slice, form: Form, out: Bytes) -> list[int]:
    """Fill the rows of ``out`` with stored samples. Returns 0 for a row that was not filled."""
    sizes, room = np.zeros(len(out), np.int64), np.empty(8 * _WORDS + _HEAD_BYTES + form.room, U8)
    rows = out if form.decode is None else scratch((len(out), form.room))
    numbers: list[Any] = [None] * 3  # numba compiles only the code for the one that is given
    chosen, numbers[form.kind] = files.chosen[positions], form.numbers
    copied, pngs, tiffs = numbers
    _read(files.data, files.starts, chosen, files.paths, copied, pngs, tiffs, room, rows, sizes)
    done: list[int] = sizes.tolist()
    if form.decode is not None:
        for k, size in enumerate(done):
            try:
                if size:
                    form.decode(rows[k, :size], out[k])
            except ValueError:
                done[k] = 0
    return done


@kernel
def _read(
    data: Bytes,
    starts: Ints,
    chosen: Ints,
    paths: bool,
    for_copy: Ints | None,
    for_png: Ints | None,
    for_tiff: Ints | None,
    room: Bytes,
    out: Bytes,
    sizes: Ints,
) -> None:
    words, rest = array_at(address_of(room), _WORDS, np.int64), room[8 * _WORDS :]
    file, words = words[:4], words[4:]
    for k, index in enumerate(chosen):
        handle, start, stamp, sound = -1, address_of(data) + starts[index], (0, 0, 0), True
        size = held = starts[index + 1] - starts[index]
        if paths:
            handle = open_path(start) if data[starts[index]] == ord("/") else -1
            if handle < 0:
                continue
            stamp, start = stamp_of(handle), address_of(rest)
            size = stamp[0]
            held = size if size <= _HEAD_BYTES else MOST_HEADER_BYTES
            sound = size > 0 and read_at(handle, start, held, 0)
        file[HANDLE], file[SIZE], file[HEAD], file[HELD] = handle, size, start, held
        if for_png is not None:
            sound = sound and png.read_alike(file, for_png, rest[_HEAD_BYTES:], out[k], words)
        if for_tiff is not None:
            sound = sound and blocks.read_alike(file, for_tiff, rest[_HEAD_BYTES:], out[k], words)
        if for_copy is not None:
            sound = sound and _copy(file, for_copy, out[k])
        if paths:
            sound &= stamp_of(handle) == stamp
            close(handle)
        sizes[k] = size * sound


@kernel
def _copy(file: Ints, numbers: Ints, out: Bytes) -> bool:
    """Copy what follows the header, or with a size of 0, the whole file, whatever its size.

    The numbers are the file's size, the width of words to swap, and every byte of the header.
    """
    header, head = numbers[2:], array_at(file[HEAD], file[HELD], np.uint8)
    if len(head) < len(header):
        return False
    for k in range(len(header)):
        if head[k] != header[k]:
            return False
    if numbers[0] == 0:
        return file[SIZE] <= len(out) and fetch(file, 0, file[SIZE], address_of(out))
    return file[SIZE] == numbers[0] and blocks.read_run(file, len(header), numbers[1], out)
