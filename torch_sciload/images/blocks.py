"""Kernels for the blocks of a TIFF page, which are strips or tiles."""

import ctypes
from typing import Any

import numpy as np
from imagecodecs import _zstd
from numba import types

from ..core.inflate import NO_ROOM, inflate
from ..core.jit import address_of, array_at, copy_bytes, kernel, load_word
from ..core.syscalls import CACHE_BYTES, Bytes, Ints, external, swap_in_place
from . import lzw
from . import tags as tag
from .encoded import HEAD, HELD, SIZE, fetch, integer, locate

COMPRESSIONS = _NONE, _LZW, _PACKBITS, _ZSTD, *_ = 1, 5, 32773, 50000, 8, 32946  # then deflate
ODD = -2  # a block that is perhaps sound, but for a more tolerant reader
# A page's numbers: these, and then for `read_alike` the count of blocks and what `describe` finds.
_HEIGHT, _WIDTH, _ROWS, _COLUMNS, _STEP, _ITEM, _SWAP, _COMPRESSION, _PREDICTOR, _COUNT = range(10)
MARK_WORDS, _TABLE_BYTES = 256, 1024
_MEANINGS = np.array(tag.MEANINGS)
_STACKS = np.frombuffer(b"\nimages=truncate", np.uint64)  # words that a stack's description has
_unzstd = external(
    "unzstd", ctypes.CDLL(_zstd.__file__).ZSTD_decompress, types.int64(*[types.int64] * 4)
)


@kernel
def read_blocks(
    file: Ints,
    page: Ints,
    offsets: Ints,
    sizes: Ints,
    first: int,
    last: int,
    room: Bytes,
    out: Bytes,
    table: Ints,
) -> int:
    """Decode some blocks into their places. Returns -1, `ODD`, or the block that failed.

    ``out`` is ``(planes, height, width, step)``. ``room`` holds a block, a row and a stored block.
    """
    height, rows, line = page[_HEIGHT], page[_ROWS], page[_WIDTH] * page[_STEP]
    wide = page[_COLUMNS] * page[_STEP]
    down, across = (height + rows - 1) // rows, (line + wide - 1) // wide
    spare, rest = room[: rows * wide], room[(rows + 1) * wide :]
    for k in range(first, last):
        top, left = k // across % down * rows, k % across * wide
        place = out[(k // across // down * height + top) * line + left :]
        kept = min(rows, height - top)
        # A tile, or a last strip, may reach past the image's edge.
        direct = wide == line and (kept == rows or page[_COMPRESSION] in (_NONE, _LZW))
        block, size = place[: kept * wide] if direct else spare, kept * wide
        if offsets[k] == 0 or sizes[k] == 0:
            found = NO_ROOM
        elif page[_COMPRESSION] == _NONE:
            found = size * (sizes[k] >= size and fetch(file, offsets[k], size, address_of(block)))
        else:
            start, held = locate(file, offsets[k], sizes[k], rest)
            found = _expand(page[_COMPRESSION], array_at(start, held, np.uint8), block, table)
        if found < size:
            return ODD if found == NO_ROOM else k
        _restore(block[:size], page, room[rows * wide :][:wide])
        for y in range(0 if direct else kept):
            target = address_of(place) + y * line
            copy_bytes(target, address_of(block) + y * wide, min(wide, line - left))
    return -1


@kernel
def read_run(file: Ints, offset: int, swap: int, out: Bytes) -> bool:
    """Read bare samples, and make them native while they are still in the cache."""
    step = CACHE_BYTES if swap > 1 else len(out)
    for done in range(0, len(out), step):
        size = min(step, len(out) - done)
        if not fetch(file, offset + done, size, address_of(out) + done):
            return False
        swap_in_place(address_of(out) + done, size, swap, 0)
    return True


@kernel
def is_one_run(page: Ints, offsets: Ints, sizes: Ints, nbytes: int) -> bool:
    """Whether a page's samples lie in the file as they do in memory."""
    if page[_COMPRESSION] != _NONE or page[_COLUMNS] != page[_WIDTH]:
        return False
    total, line = 0, page[_WIDTH] * page[_STEP]
    for k in range(len(sizes)):
        top = total // line % page[_HEIGHT]
        size = min(page[_ROWS], page[_HEIGHT] - top) * line
        if offsets[k] != offsets[0] + total or sizes[k] < size:
            return False
        total += size
    return total == nbytes and offsets[0] > 0


@kernel
def _expand(compression: int, data: Bytes, out: Bytes, table: Ints) -> int:
    if compression == _LZW:
        old = len(data) > 1 and data[0] == 0 and data[1] & 1  # the bit order of before TIFF 6
        return NO_ROOM if old else lzw.decode(data, out, table)
    if compression == _PACKBITS:
        return _unpack_runs(data, out)
    if compression == _ZSTD:
        return max(-1, _unzstd(address_of(out), len(out), address_of(data), len(data)))
    return inflate(False, address_of(data), len(data), address_of(out), len(out), table)


@kernel
def _unpack_runs(data: Bytes, out: Bytes) -> int:
    """PackBits: a count, then that many bytes or one to repeat."""
    at, done = 0, 0
    while at + 1 < len(data) and done < len(out):
        code = integer(data, at, 1, True)
        size = min(code + 1 if code < 128 else 257 - code, len(out) - done)
        if code < 128:
            size = min(size, len(data) - at - 1)
            copy_bytes(address_of(out) + done, address_of(data) + at + 1, size)
            at, done = at + 1 + size, done + size
        elif code > 128:
            out[done : done + size] = data[at + 1]
            at, done = at + 2, done + size
        else:
            at += 1
    return done


@kernel
def _restore(block: Bytes, page: Ints, spare: Bytes) -> None:
    """Undo the byte order and the predictor of rows as long as ``spare``."""
    item, start, samples = page[_ITEM], address_of(block), page[_STEP] // page[_ITEM]
    count = len(spare) // item
    if page[_PREDICTOR] < 3:
        swap_in_place(start, len(block), page[_SWAP], 0)
    for at in range(start, start + len(block) * (page[_PREDICTOR] > 1), len(spare)):
        if page[_PREDICTOR] == 3 or item == 1:
            row = array_at(at, len(spare), np.uint8)
            _accumulate(row, samples)
            if page[_PREDICTOR] == 3:  # every sample's highest byte comes first, and so on
                copy_bytes(address_of(spare), at, len(spare))
                for byte in range(item):
                    given, to = spare[(item - 1 - byte) * count :], row[byte:]
                    for i in range(count):
                        to[np.uint64(i * item)] = given[i]
        elif item == 2:
            _accumulate(array_at(at, count, np.uint16), samples)
        elif item == 4:
            _accumulate(array_at(at, count, np.uint32), samples)
        else:
            _accumulate(array_at(at, count, np.uint64), samples)


@kernel
def _accumulate(row: Any, step: int) -> None:
    """From each sample's difference from the pixel on its left, to its value."""
    for first in range(step):
        total, at = row[first], np.uint64(first)
        for _ in range(len(row) // step - 1):
            at += np.uint64(step)
            total += row[at]
            row[at] = total


@kernel
def describe(
    file: Ints, at: int, room: Bytes, offsets: Ints, sizes: Ints, mark: Ints
) -> tuple[int, int]:
    """Put a directory's blocks in ``offsets`` and ``sizes``, and its `tags.MEANINGS` in ``mark``.

    ``at`` is its place in a classic TIFF, or 0 for the first. Returns the mark's length, 0 on
    failure, and the next directory's place: 0 for none, but -1 if its description has more pages.
    """
    head = array_at(file[HEAD], file[HELD], np.uint8)
    if len(head) < 8 or integer(head, 0, 4, True) not in (0x49492A00, 0x4D4D002A):
        return 0, 0
    big, mark[0], length = head[0] == ord("M"), head[0], 1
    at = at or integer(head, 4, 4, big)
    start, held = locate(file, at, min(file[SIZE] - at, _TABLE_BYTES), room)
    table = array_at(start, held, np.uint8)
    end = 2 + 12 * integer(table, 0, 2, big) if len(table) > 1 else 2
    if end + 4 > len(table):
        return 0, 0
    following = integer(table, end, 4, big)
    for entry in range(2, end, 12):
        name, kind = integer(table, entry, 2, big), integer(table, entry + 2, 2, big)
        count, width = integer(table, entry + 4, 4, big), 1 << max(0, min(kind, 4) - 2)
        into, meant = mark[length + 2 :], False
        for known in _MEANINGS:
            meant |= name == known
        if name in (tag.STRIP_OFFSETS, tag.TILE_OFFSETS, tag.STRIP_SIZES, tag.TILE_SIZES):
            into = offsets if name in (tag.STRIP_OFFSETS, tag.TILE_OFFSETS) else sizes
        elif not meant and (name != tag.DESCRIPTION or following):
            continue
        values = table[entry + 8 : entry + 12]
        if count * width > 4:
            at = integer(values, 0, 4, big)
            start, held = locate(file, at, count * width, room[_TABLE_BYTES:])
            values = array_at(start, held, np.uint8)
        if not 1 <= kind <= 4 or len(values) < count * width or length + 2 > MARK_WORDS:
            return 0, 0
        if name == tag.DESCRIPTION:
            for k in range(count - 7):
                if load_word(values, k) == _STACKS[0] or load_word(values, k) == _STACKS[1]:
                    following = -1
            continue
        if count > len(into):
            return 0, 0
        for k in range(count):
            into[k] = integer(values, k * width, width, big)
        mark[length], mark[length + 1] = name, count
        length += 2 + count * meant
    return length, following


@kernel
def _match(
    file: Ints, at: int, mark: Ints, room: Bytes, offsets: Ints, sizes: Ints, spare: Ints
) -> int:
    """`describe`'s place of the next directory, or -1 unless this one has the same mark."""
    length, following = describe(file, at, room, offsets, sizes, spare)
    same = length == len(mark)
    for k in range(length if same else 0):
        same &= spare[k] == mark[k]
    return following if same else -1


@kernel
def follow(
    file: Ints, at: int, mark: Ints, room: Bytes, offsets: Ints, sizes: Ints, spare: Ints
) -> tuple[int, int]:
    """`_match` a chain of directories, a row for each. Returns how many, and where it goes on."""
    for page in range(len(offsets)):
        following = _match(file, at, mark, room, offsets[page], sizes[page], spare)
        if following <= at:  # a chain that turns back may be a loop
            return page + 1, -1 if following else 0
        at = following
    return len(offsets), at


@kernel
def extent(offsets: Ints, sizes: Ints) -> int:
    """Where the last block ends; beyond any file, if a number is absurd."""
    end = 0
    for k in range(len(offsets)):
        end = 1 << 62 if (offsets[k] | sizes[k]) >> 60 else max(end, offsets[k] + sizes[k])
    return end


@kernel
def read_alike(file: Ints, page: Ints, room: Bytes, out: Bytes, words: Ints) -> bool:
    """Read a file if it has the `Form` of ``page``."""
    count, expected = page[_COUNT], page[_COUNT + 1 :]
    table, mark = words[: lzw.TABLE_WORDS], words[lzw.TABLE_WORDS :][:MARK_WORDS]
    places = words[lzw.TABLE_WORDS + MARK_WORDS :]
    offsets, sizes = places[:count], places[count : 2 * count]
    if _match(file, 0, expected, room, offsets, sizes, mark) or extent(offsets, sizes) > file[SIZE]:
        return False
    if is_one_run(page, offsets, sizes, len(out)):
        return read_run(file, offsets[0], page[_SWAP], out)
    return read_blocks(file, page, offsets, sizes, 0, count, room, out, table) == -1
