"""HCOMPRESS: a Haar pyramid of a 2-D tile, whose bit planes are coded as quadtrees.

Each level of the pyramid makes every 2x2 block into its sum and three differences: *across* its
columns, *down* its rows, and the *twist* between its diagonals. Of a level's rectangle in the array
of coefficients, those take the top left, top right, bottom left and bottom right quarters, and the
sums are then the next level. A stream holds a header, the magnitudes, and then the signs.
"""

import numpy as np

from ..core.jit import array_at, kernel, leading_zeros, on_demand
from ..core.syscalls import Bytes, Ints, free, malloc
from .codecs import PADDING, big_endian, i64, u64, window

_MAGIC, _HEADER_BYTES = 0xDD99, 25
_BITMAP, _QUADTREE = 0, 15  # the four bits before each plane
# The code of each 2x2 block of bits, numbered with its top left bit highest, in reading order.
_CODES = "111110 000 001 1000 010 1001 11010 11011 011 11100 1010 11101 1011 11110 111111 1100"
# By the next six bits of a stream: 16 times the length of the code there, plus its block.
_BLOCKS = np.array(
    [
        len(code) << 4 | block
        for bits in range(64)
        for block, code in enumerate(_CODES.split())
        if f"{bits:06b}".startswith(code)
    ],
    np.uint8,
)


@on_demand
def decode_hcompress(source: int, size: int, smooth: int, target: int, count: int) -> int:
    """Put ``count`` int32 at ``target``. Returns 1, or 0 for damage, or -1 for lack of memory."""
    if size < _HEADER_BYTES or big_endian(source, 2) & 0xFFFF != _MAGIC:
        return 0
    rows, columns = big_endian(source + 2, 4), big_endian(source + 6, 4)
    if rows < 1 or rows * columns != count:
        return 0
    room = (rows + 3) * (columns + 3)
    work = malloc(3 * 8 * room)
    if not work:
        return -1
    data, pyramid = array_at(source, size + PADDING, np.uint8), array_at(work, count, np.int64)
    coarse = array_at(work + 8 * room, room, np.int64)
    fine = array_at(work + 16 * room, room, np.int64)
    scale = max(big_endian(source + 10, 4), 1)
    good = _read_pyramid(
        data, pyramid, columns, scale, coarse, array_at(work + 16 * room, room, np.uint8)
    )
    if good:
        levels = _levels(rows, columns)
        coarse[0] = _rounded(big_endian(source + 14, 8) * scale, 2 << levels)
        for level in range(levels - 1, -1, -1):
            _refine(pyramid, rows, columns, level, scale >> 1 if smooth else 0, coarse, fine)
            coarse, fine = fine, coarse
        for y in range(rows):
            out, pixels = array_at(target + 4 * y * columns, columns, np.int32), y * (columns + 1)
            for x in range(columns):
                out[x] = coarse[u64(pixels + x)]
    free(work)
    return int(good)


@kernel
def _levels(rows: int, columns: int) -> int:
    """How many halvings make a rectangle one cell."""
    return 64 - i64(leading_zeros(max(max(rows, columns), 1) - 1))


@kernel
def _halved(length: int, times: int) -> int:
    return -(-length >> times)


@kernel
def _bits(data: Bytes, bit: int, count: int) -> int:
    """Some bits of a stream. Past its end they mean nothing, but are safe to read."""
    return i64(window(data, min(bit, 8 * (len(data) - PADDING))) >> u64(64 - count))


@kernel
def _read_pyramid(
    data: Bytes, pyramid: Ints, columns: int, scale: int, lanes: Ints, tree: Bytes
) -> bool:
    """Read all coefficients but the last sum. ``lanes`` and ``tree`` are working space."""
    rows, bit, end = len(pyramid) // columns, 8 * _HEADER_BYTES, 8 * (len(data) - PADDING)
    pyramid[:] = 0
    for quarter in range(4):
        lower, right = quarter >> 1, quarter & 1
        height, width = rows + 1 - lower >> 1, columns + 1 - right >> 1
        corner = lower * (rows - height) * columns + right * (columns - width)
        across, planes = _halved(width, 1), i64(data[_HEADER_BYTES - 3 + lower + right])
        blocks = _halved(height, 1) * across
        if planes > 63:
            return False
        for plane in range(planes - 1, -1, -1):
            bit = _read_plane(data, bit, height, width, tree)
            if not 0 <= bit <= end:
                return False
            # Up to 16 planes of a block gather in one word, with 16 bits for each of its cells.
            kept = -1 if plane < planes - 1 and plane & 15 < 15 else 0
            for k in range(blocks):
                lanes[k] = (lanes[k] & kept) << 1 | tree[k] * 0x200040008001 & 0x1000100010001
            for y in range(height if plane & 15 == 0 else 0):
                for x in range(width):
                    lane = lanes[u64((y >> 1) * across + (x >> 1))] >> 16 * (~(2 * y + (x & 1)) & 3)
                    pyramid[u64(corner + y * columns + x)] |= (lane & 0xFFFF) << plane
    if _bits(data, bit, 4):
        return False
    bit = bit + 4 + 7 & -8
    for k in range(len(pyramid)):  # only what is not zero has a sign
        magnitude = pyramid[k]
        pyramid[k] = magnitude * scale * (1 - 2 * _bits(data, bit, 1))
        bit += magnitude != 0
    return bit <= end


@kernel
def _read_plane(data: Bytes, bit: int, height: int, width: int, tree: Bytes) -> int:
    """Put a plane's 2x2 blocks at the start of ``tree``. Returns the bit after it, or -1."""
    form, blocks = _bits(data, bit, 4), _halved(height, 1) * _halved(width, 1)
    if form == _BITMAP:
        for k in range(blocks):
            tree[k] = _bits(data, bit + 4 + 4 * k, 4)
        return bit + 4 + 4 * blocks
    if form != _QUADTREE:
        return -1
    # A block of one level says which blocks under it have a code. Those come last first. Levels
    # take turns in the two halves of ``tree``.
    top = max(_levels(height, width), 1)
    bit, root = bit + 4, _BLOCKS[_bits(data, bit + 4, 6)]
    bit, tree[(top + 1 & 1) * blocks] = bit + (root >> 4), root & 15
    for level in range(top - 1, 0, -1):
        rows, across = _halved(height, level), _halved(width, level)
        above, here, pairs = (level & 1) * blocks, (level + 1 & 1) * blocks, _halved(across, 1)
        tree[here : here + rows * across] = 0
        for y in range(rows - 1, -1, -1):
            for pair in range(pairs - 1, -1, -1):
                coded = tree[u64(above + (y >> 1) * pairs + pair)] >> 2 - 2 * (y & 1) & 3
                if not coded:
                    continue
                for x in range(min(2 * pair + 1, across - 1), 2 * pair - 1, -1):
                    entry = _BLOCKS[u64(_bits(data, bit, 6))] * (coded >> 1 - (x & 1) & 1)
                    tree[u64(here + y * across + x)], bit = entry & 15, bit + (entry >> 4)
    return bit


@kernel
def _rounded(value: int, unit: int) -> int:
    """The nearest multiple of a power of two. Ties go away from zero."""
    return value + (unit - (value < 0) >> 1) & -unit


@kernel
def _refine(
    pyramid: Ints, rows: int, columns: int, level: int, leeway: int, sums: Ints, out: Ints
) -> None:
    """Undo one level. The rows of ``sums`` and ``out`` lie one more than their length apart.

    A lossy stream may be smoothed, which moves each difference by at most ``leeway``.
    """
    height, width, unit = _halved(rows, level), _halved(columns, level), 1 << level
    tall, wide, shift = _halved(height, 1), _halved(width, 1), 1 if level else 2
    for y in range(tall):
        lower, inner = 2 * y + 1 < height, 0 < y < tall - 1
        for x in range(wide):
            right, at, place = 2 * x + 1 < width, y * (wide + 1) + x, y * columns + x
            across = pyramid[u64(place + wide)] if right else 0
            down = pyramid[u64(place + tall * columns)] if lower else 0
            twist = pyramid[u64(place + tall * columns + wide)] if lower and right else 0
            if leeway and inner:
                down = _smooth_slope(sums, at, wide + 1, down, leeway)
            if leeway and 0 < x < wide - 1:
                across = _smooth_slope(sums, at, 1, across, leeway)
                if inner:
                    twist = _smooth_twist(sums, at, wide + 1, across, down, twist, leeway)
            # The encoder dropped low bits that follow from the twist's and the slopes' own.
            twist, total = _rounded(twist, unit), sums[u64(at)]
            across, down, odd = _rounded(across, 2 * unit), _rounded(down, 2 * unit), twist & unit
            across, down = (
                across + (odd if across < 0 else -odd),
                down + (odd if down < 0 else -odd),
            )
            carry = (across ^ down ^ twist) & 2 * unit
            total += carry if total < 0 and not odd else odd - carry
            to = 2 * (y * (width + 1) + x)
            out[u64(to)] = total - down - (across - twist) >> shift
            out[u64(to + 1)] = total - down + (across - twist) >> shift
            out[u64(to + width + 1)] = total + down - (across + twist) >> shift
            out[u64(to + width + 2)] = total + down + (across + twist) >> shift


@kernel
def _moved(value: int, wanted: int, low: int, high: int, bits: int, leeway: int) -> int:
    """Move towards ``wanted``, kept from ``low`` to ``high``. Those have ``bits`` of fraction."""
    if low >= high:
        return value
    gap = max(low, min(wanted, high)) - (value << bits)
    step = min(abs(gap) >> bits, leeway)
    return value - step if gap < 0 else value + step


@kernel
def _smooth_slope(sums: Ints, at: int, step: int, slope: int, leeway: int) -> int:
    """Follow the sums on either side, but make no new peak or dip."""
    before, after = sums[at] - sums[at - step], sums[at + step] - sums[at]
    low, high = min(max(before, after), 0), max(min(before, after), 0)
    return _moved(slope, before + after, 4 * low, 4 * high, 3, leeway)


@kernel
def _smooth_twist(
    sums: Ints, at: int, row: int, across: int, down: int, twist: int, leeway: int
) -> int:
    """Follow the sums at the four corners, each of which also bounds the twist."""
    wanted, low, high = 0, -(1 << 63), (1 << 63) - 1
    for corner in range(4):
        dy, dx = (corner & 2) - 1, 2 * (corner & 1) - 1
        rise = dy * dx * (sums[at + dy * row + dx] - sums[at])
        tilt = 2 * (dx * down + dy * across)
        wanted, low, high = (
            wanted + rise,
            max(low, min(rise, 0) - tilt),
            min(high, max(rise, 0) - tilt),
        )
    return _moved(twist, wanted, 16 * low, 16 * high, 6, leeway)
