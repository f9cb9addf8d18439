"""Finding the tiles of a compressed image in their table, and decoding them."""

import numpy as np
from numpy.typing import NDArray

from ..core.inflate import inflate
from ..core.jit import array_at, char, copy_bytes, kernel, stack_space
from ..core.shuffle import unshuffle
from ..core.syscalls import CACHE_BYTES, free, malloc, read_at, swap_in_place
from . import layout
from .cards import BAD
from .codecs import PADDING, big_endian, decode_plio, decode_rice
from .hcompress import decode_hcompress
from .layout import DATA, GZIP_DATA, RAW_DATA, ZBLANK, ZSCALE, ZZERO
from .scaling import dequantize, resize_integers, scale_in_place
from .scan import Record

# The caller sets a tile's number and how many values it needs. Faults are put in its last field.
TILE = np.dtype(
    [(field, "i8") for field in ("number", "needed", "count", "column", "offset", "size", "blank")]
    + [("scale", "f8"), ("zero", "f8"), ("fault", "i8")]
)
UNREADABLE, MISPLACED, DAMAGED, UNUSUAL, NO_MEMORY = range(1, 6)

Tiles = NDArray[np.void]

_TABLE_BYTES = 16384
_TILE_BYTES, _TILES_AT_ONCE = TILE.itemsize, 1024


@kernel
def _cell(image: Record, row: int, column: int, default: float) -> float:
    if image.offsets[column] < 0:
        return default
    bits = stack_space(8)
    value = big_endian(row + image.offsets[column], image.widths[column])
    array_at(bits, 1, np.int64)[0] = value
    if image.letters[column] == char("D"):
        return array_at(bits, 1, np.float64)[0]
    return array_at(bits, 1, np.float32)[0] if image.letters[column] == char("E") else value


@kernel
def locate_tiles(handle: int, image: Record, tiles: Tiles) -> int:
    """Fill in some `TILE`s, whose numbers ascend. Returns the one that failed, or -1."""
    table, first, stop = stack_space(16384), 0, 0
    for k in range(len(tiles)):
        tile = tiles[k]
        if tile.number >= stop:
            first = tile.number
            stop = min(first + _TABLE_BYTES // image.row_bytes, tiles[-1].number + 1)
            size, offset = (stop - first) * image.row_bytes, image.start + first * image.row_bytes
            if not read_at(handle, table, size, offset):
                tile.fault = UNREADABLE
                return k
        row, length, offset = table + (tile.number - first) * image.row_bytes, 0, 0
        for column in range(RAW_DATA + 1):
            if length == 0 and image.offsets[column] >= 0:
                at = row + image.offsets[column]
                half = 4 if image.letters[column] == char("P") else 8
                length, offset = big_endian(at, half), big_endian(at + half, half)
                offset, tile.column = offset & 0xFFFFFFFF if half == 4 else offset, column
        room = image.end - image.heap
        if not (0 <= offset <= room and 0 < length <= (room - offset) // image.widths[tile.column]):
            tile.fault = MISPLACED
            return k
        tile.offset, tile.size = image.heap + offset, length * image.widths[tile.column]
        tile.scale = _cell(image, row, ZSCALE, image.zscale)
        tile.zero = _cell(image, row, ZZERO, image.zzero)
        tile.blank = np.int64(_cell(image, row, ZBLANK, np.float64(image.zblank)))
        rest, tile.count = tile.number, 1
        for axis in range(image.ndim - 1, -1, -1):
            length, side = image.shape[axis], image.tile[axis]
            if side < length:
                across = (length + side - 1) // side
                side, rest = min(side, length - rest % across * side), rest // across
            tile.count *= side
        tile.needed = min(tile.needed, tile.count)
    return -1


@kernel
def decode_tiles(handle: int, image: Record, tiles: Tiles, target: int, stride: int) -> int:
    """Put the physical values of each tile at ``target + k * stride``. Returns as above."""
    reach = CACHE_BYTES // 2
    for k in range(len(tiles)):
        reach = max(reach, tiles[k].size)
    work = malloc(16 * image.tile_count + reach + PADDING)
    packed, low, high, failed = work + 16 * image.tile_count, 0, 0, -1
    for k in range(len(tiles)):
        tile = tiles[k]
        tile.fault = 0 if work else NO_MEMORY
        if work and not low <= tile.offset <= high - tile.size:
            low, high = tile.offset, tile.offset + tile.size
            for later in range(k + 1, len(tiles)):
                if tiles[later].offset != high or high + tiles[later].size > low + reach:
                    break
                high += tiles[later].size
            tile.fault = 0 if read_at(handle, packed, high - low, low) else UNREADABLE
        if not tile.fault:
            tile.fault = _decode(image, tile, packed + tile.offset - low, work, target + k * stride)
        if tile.fault:
            failed = k
            break
    free(work)
    return failed


@kernel
def decode_image(handle: int, image: Record, target: int) -> bool:
    """Put the physical values of a whole image at ``target``. False for any fault."""
    direct, inner = True, 1  # whether tiles follow one another in the image, and so need no moving
    for axis in range(image.ndim - 1, -1, -1):
        side, tile = image.shape[axis], image.tile[axis]
        if tile < side and inner < image.tile_count:
            uneven = side % tile and inner * side < image.count
            direct &= not uneven and inner * tile == image.tile_count
        inner *= side
    stride = image.tile_count * (image.dtype & 15)
    step = _TILES_AT_ONCE if direct else max(1, min(CACHE_BYTES // stride, _TILES_AT_ONCE))
    work = malloc(step * (_TILE_BYTES + (0 if direct else stride)))
    good, first = work != 0, 0
    while good and first < image.tiles:
        tiles = array_at(work, min(step, image.tiles - first), TILE)
        for k in range(len(tiles)):
            tiles[k].number, tiles[k].needed = first + k, image.tile_count
        out = target + first * stride if direct else work + step * _TILE_BYTES
        good = locate_tiles(handle, image, tiles) < 0
        good = good and decode_tiles(handle, image, tiles, out, stride) < 0
        for k in range(len(tiles) if good and not direct else 0):
            _place(image, tiles[k], out + k * stride, target)
        first += step
    free(work)
    return good


@kernel
def _place(image: Record, tile: Record, source: int, target: int) -> None:
    """Copy a decoded tile to its place in the image, a row at a time."""
    itemsize, done = image.dtype & 15, 0
    while done < tile.count:
        number, rest, at, inner, run = tile.number, done, 0, 1, 0
        for axis in range(image.ndim - 1, -1, -1):
            length, side = image.shape[axis], image.tile[axis]
            across = (length + side - 1) // side
            corner, number = number % across * side, number // across
            side = min(side, length - corner)
            at, rest = at + (corner + rest % side) * inner, rest // side
            inner, run = inner * length, run or side
        copy_bytes(target + at * itemsize, source + done * itemsize, run * itemsize)
        done += run


@kernel
def _decode(image: Record, tile: Record, source: int, work: int, target: int) -> int:
    """Decode one tile, with twice 8 bytes of ``work`` for each of its values. Returns any fault."""
    count, width, spare = tile.needed, abs(image.bitpix) // 8, work + 8 * image.tile_count
    words, coded = array_at(work, count, np.int32), tile.column == DATA
    algorithm = image.algorithm if coded else layout.GZIP_1 if tile.column == GZIP_DATA else -1
    if algorithm == layout.RICE:
        data = array_at(source, tile.size + PADDING, np.uint8)
        used = decode_rice(data, image.bytepix, image.blocksize, words)
        if used < 0 or (count == tile.count and tile.size - used >= image.widths[DATA]):
            return DAMAGED
        if image.bytepix < 4 and (image.bytepix != width or image.offsets[ZBLANK] >= 0):
            resize_integers(work, 4, spare, image.bytepix, count, 0)
            resize_integers(spare, image.bytepix, work, 4, count, 0)
    elif algorithm == layout.PLIO:
        if not decode_plio(array_at(source, tile.size, np.uint8), words):
            return DAMAGED
    elif algorithm == layout.HCOMPRESS:
        outcome = decode_hcompress((source, tile.size, image.smooth, work, tile.count))
        if outcome <= 0:
            return NO_MEMORY if outcome else DAMAGED
    else:
        size = tile.size
        if algorithm == layout.GZIP_1 or algorithm == layout.GZIP_2:
            counts = array_at(stack_space(16), 2, np.int64)
            size, source = inflate(True, source, size, spare, 8 * tile.count, counts), spare
        found = size // tile.count
        if size != found * tile.count or not (1 <= found <= 2 or found == 4 or found == 8):
            return DAMAGED
        floats = image.bitpix < 0 and not (coded and image.quantized)
        final = floats or (image.bitpix > 0 and found == width and image.offsets[ZBLANK] < 0)
        if (floats and found != width) or (found == 8 and not final):
            return UNUSUAL
        to = target if final else work
        if algorithm == layout.GZIP_2:
            unshuffle(array_at(source, size, np.uint8), array_at(to, size, np.uint8), found)
        else:
            copy_bytes(to, source, size)
        swap_in_place(to, count * found, found, image.flip if final else 0)
        if final:
            if floats and coded and tile.blank != BAD:
                _mark_nulls(target, count, width, tile.blank)
            if image.scaled:
                scale_in_place(image, target, count)
            return UNUSUAL if image.bitpix > 0 and (tile.scale != 1 or tile.zero != 0) else 0
        if found < 4:
            resize_integers(work, found, spare, 4, count, 0)
            work = spare
    return _finish(image, tile, work, target)


@kernel
def _mark_nulls(address: int, count: int, width: int, blank: int) -> None:
    """astropy takes ZBLANK or BLANK as the null of floats that were not quantized, too."""
    if width == 4:
        singles = array_at(address, count, np.float32)
        for i in range(count):
            singles[i] = np.float32(np.nan) if singles[i] == np.float32(blank) else singles[i]
    else:
        doubles = array_at(address, count, np.float64)
        for i in range(count):
            doubles[i] = np.nan if doubles[i] == blank else doubles[i]


@kernel
def _finish(image: Record, tile: Record, source: int, target: int) -> int:
    """Make a tile's int32 values into physical ones. Returns any fault."""
    count = tile.needed
    if image.bitpix < 0:
        dequantize(image, tile, source, target, count)
    elif tile.scale != 1 or tile.zero != 0:
        return UNUSUAL
    else:
        resize_integers(source, 4, target, image.bitpix // 8, count, image.flip)
    if image.scaled:
        scale_in_place(image, target, count)
    for i in range(count if image.bitpix > 0 and image.offsets[ZBLANK] >= 0 else 0):
        if array_at(source, count, np.int32)[i] == tile.blank:
            if image.dtype & 15 == 4:
                array_at(target, count, np.float32)[i] = np.nan
            else:
                array_at(target, count, np.float64)[i] = np.nan
    return 0
