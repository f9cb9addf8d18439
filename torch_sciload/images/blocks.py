"""Kernels for the blocks of TIFF pages, which are strips or tiles.

``places`` has the offsets, then the sizes, of every page's blocks. A ``layout`` is the number of
planes, the bytes of a pixel in one, and the bytes of a sample.
"""

from typing import Any

import numpy as np
from imagecodecs import _zstd
from numba import types

from ..core.inflate import NO_ROOM, inflate
from ..core.jit import address_of, array_at, copy_bytes, kernel
from ..core.syscalls import CACHE_BYTES, Bytes, Ints, bundled, swap_in_place
from . import lzw
from . import tags as tag
from .columns import AT, HEAD, HEIGHT, HELD, ODD, SAMPLES, TARGET, WIDTH
from .table import Damaged, fetch, require

COMPRESSIONS = _NONE, _LZW, _PACKBITS, _ZSTD, *_ = 1, 5, 32773, 50000, 8, 32946  # then deflate
_MOST_TILE_BYTES = 1 << 28  # of a tile far larger than its image
_TABLE_BYTES = 8 * lzw.TABLE_WORDS
_DONE = -1  # a `RUN` that need not be read
_unzstd = bundled(_zstd, "ZSTD_decompress", types.int64(*[types.int64] * 4))

Layout = tuple[int, int, int]


@kernel
def count(rows: Ints, layout: Layout) -> int:
    """Check each page's grid, and number its `FIRST` block. Returns how many blocks there are."""
    total, (planes, step, _) = 0, layout
    for row in rows:
        height, width = row[tag.BLOCK_HEIGHT], row[tag.BLOCK_WIDTH]
        most = max(4 * planes * row[HEIGHT] * row[WIDTH] * step, _MOST_TILE_BYTES)
        if float(height) * width * step > most:
            raise Damaged("its tiles are far larger than its image")
        blocks = planes * -(-row[HEIGHT] // height) * -(-row[WIDTH] // width)
        if not row[tag.OFFSETS + 1] == row[tag.SIZES + 1] == blocks:
            raise Damaged("it does not give a place and a size for each strip or tile")
        row[tag.FIRST], total = total, total + blocks
        require(row, 0, blocks)  # so that absurd lists take no memory
    return total


@kernel
def survey(rows: Ints, places: Ints, layout: Layout, untouched: bool) -> tuple[int, int]:
    """Fill ``places``, if the files hold them. Returns the room for `read`, and a page's bytes.

    A page whose samples lie in the file as they do in memory gets their offset as its `RUN`. If
    they will be ``untouched``, and are in memory already, they are used where they are.
    """
    most, (planes, step, item) = 0, layout
    for row in rows:
        first, last, line = row[tag.FIRST], row[tag.FIRST] + row[tag.SIZES + 1], row[WIDTH] * step
        offsets, sizes, done, largest = places[0][first:last], places[1][first:last], 0, 0
        tag.values(row, tag.OFFSETS, offsets)
        tag.values(row, tag.SIZES, sizes)
        run = row[tag.COMPRESSION] == _NONE and row[tag.BLOCK_WIDTH] == row[WIDTH]
        spare = _TABLE_BYTES + (row[tag.BLOCK_HEIGHT] + 1) * row[tag.BLOCK_WIDTH] * step
        for k in range(len(sizes)):
            offsets[k] += row[tag.SHIFT]
            require(row, offsets[k], sizes[k])
            size = min(row[tag.BLOCK_HEIGHT], row[HEIGHT] - done // line % row[HEIGHT]) * line
            run &= offsets[k] == offsets[0] + done and sizes[k] >= size
            done, largest = done + size, max(largest, sizes[k])
        row[tag.RUN] = offsets[0] * run
        most = max(most, 0 if row[tag.RUN] else spare + largest)
        held = row[tag.RUN] + done <= row[HELD] and (item == 1 or not row[tag.BIG_ENDIAN])
        if untouched and row[tag.RUN] and held and row[SAMPLES] != row[TARGET]:
            row[SAMPLES], row[tag.RUN] = row[HEAD] + row[tag.RUN], _DONE
    return most, planes * rows[0, HEIGHT] * rows[0, WIDTH] * step


@kernel
def read(rows: Ints, places: Ints, layout: Layout, part: int, parts: int, room: Bytes) -> None:
    """Read one of ``parts`` of each page. One that is for a more tolerant reader becomes `ODD`."""
    planes, step, item = layout
    for row in rows:
        count, swap = planes * row[HEIGHT] * row[WIDTH] * step // item, item * row[tag.BIG_ENDIAN]
        if row[tag.RUN] > 0:  # swap samples while they are still in the cache
            first, last = count * part // parts * item, count * (part + 1) // parts * item
            piece = CACHE_BYTES if swap > 1 else max(1, last - first)
            for at in range(first, last, piece):
                fetch(row, row[tag.RUN] + at, min(piece, last - at), row[SAMPLES] + at)
                swap_in_place(row[SAMPLES] + at, min(piece, last - at), swap, 0)
        blocks = row[tag.SIZES + 1] * (row[tag.RUN] == 0)
        for k in range(blocks * part // parts, blocks * (part + 1) // parts):
            offset, size = places[0, row[tag.FIRST] + k], places[1, row[tag.FIRST] + k]
            if offset == 0 or size == 0 or not _read_block(row, k, offset, size, layout, room):
                row[ODD] = 1


@kernel
def _read_block(row: Ints, k: int, offset: int, stored: int, layout: Layout, room: Bytes) -> bool:
    """``room`` is for a table, a block, a row of that, and a stored block."""
    (planes, step, item), compression = layout, row[tag.COMPRESSION]
    height, line = row[HEIGHT], row[WIDTH] * step
    rows, wide = row[tag.BLOCK_HEIGHT], row[tag.BLOCK_WIDTH] * step
    down, across = (height + rows - 1) // rows, (line + wide - 1) // wide
    top, left = k // across % down * rows, k % across * wide
    out = array_at(row[SAMPLES], planes * height * line, np.uint8)
    place, kept = out[(k // across // down * height + top) * line + left :], min(rows, height - top)
    table, room = array_at(address_of(room), lzw.TABLE_WORDS, np.int64), room[_TABLE_BYTES:]
    # A tile, or a last strip, may reach past the image's edge.
    direct = wide == line and (kept == rows or compression in (_NONE, _LZW))
    block, size = place[: kept * wide] if direct else room[: rows * wide], kept * wide
    if compression == _NONE:
        found = min(stored, size)
        fetch(row, offset, found, address_of(block))
    else:
        start = row[HEAD] + offset
        if offset + stored > row[HELD]:
            start = address_of(room) + (rows + 1) * wide
            fetch(row, offset, stored, start)
        found = _expand(compression, array_at(start, stored, np.uint8), block, table)
    if found == NO_ROOM:
        return False
    if found < size:
        row[AT] = offset
        raise Damaged("a strip or tile does not give all of its pixels")
    spare = room[rows * wide :][:wide]
    _restore(
        block[:size], row[tag.PREDICTOR], step // item, item, item * row[tag.BIG_ENDIAN], spare
    )
    for y in range(0 if direct else kept):
        copy_bytes(
            address_of(place) + y * line, address_of(block) + y * wide, min(wide, line - left)
        )
    return True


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
        code = int(np.int64(data[at]))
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
def _restore(
    block: Bytes, predictor: int, samples: int, item: int, swap: int, spare: Bytes
) -> None:
    """Undo the byte order and the predictor of rows as long as ``spare``."""
    start, count = address_of(block), len(spare) // item
    if predictor < 3:
        swap_in_place(start, len(block), swap, 0)
    for at in range(start, start + len(block) * (predictor > 1), len(spare)):
        if predictor == 3 or item == 1:
            row = array_at(at, len(spare), np.uint8)
            _accumulate(row, samples)
            if predictor == 3:  # every sample's highest byte comes first, and so on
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
