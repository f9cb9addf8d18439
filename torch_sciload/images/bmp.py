"""BMP. Pillow reads the forms that pack colours into bit fields."""

import io
from typing import Any

import numpy as np

from ..core.jit import address_of, array_at, kernel
from ..core.syscalls import Bytes, Ints
from .columns import BITS, CHANNELS, HEAD, HEIGHT, OWN, OWN_KEY, SAMPLES, START, WIDTH
from .kind import SPACES, U8, Array, Job, Kind, Row, one_by_one
from .planes import widen
from .table import Damaged, fetch, number, part, require

NAME = "BMP"
_METHOD, _GRAY = OWN_KEY, OWN_KEY + 1
_HEADER, _COLOURS, _TOP_DOWN = range(OWN, OWN + 3)
_OS2, _BIT_FIELDS = 12, (3, 6)  # a header's size, and two methods
_BARE = (0, 1), (0, 4), (0, 8), (0, 24), (0, 32)  # a method, and its bits
_RUN_LENGTHS = (1, 8), (2, 4)


@kernel
def scan(rows: Ints) -> None:
    """Read each file's header."""
    for row in rows:
        start, header = number(row, 10, 4, False), number(row, 14, 4, False)
        if not (header == _OS2 or header >= 40) or start < 14 + header:
            raise Damaged("it does not start with a valid header")
        side = 2 if header == _OS2 else 4
        width, height = number(row, 18, side, False), np.int32(number(row, 18 + side, side, False))
        bits, method, colours = number(row, 20 + 2 * side, 2, False), 0, 0
        if header != _OS2:
            method, colours = number(row, 30, 4, False), number(row, 46, 4, False)
        alpha = bits == 32 and method in _BIT_FIELDS and header >= 56
        row[CHANNELS] = 3 + (alpha and number(row, 66, 4, False) != 0)
        row[HEIGHT], row[WIDTH], row[_TOP_DOWN] = abs(np.int64(height)), width, height < 0
        row[BITS], row[START], row[_HEADER] = bits, start, header
        row[_COLOURS] = colours or 1 << min(bits, 8)
        row[_METHOD], row[_GRAY] = method, bits == 8 and row[_COLOURS] == 256 and header != _OS2
        for level in range(256 * row[_GRAY]):
            row[_GRAY] &= number(row, 14 + header + 4 * level, 3, False) == level * 0x010101


def kind(key: Row) -> Kind:
    """What a key means."""
    known, channels = (key[_METHOD], key[BITS]) in _BARE + _RUN_LENGTHS, key[CHANNELS]
    read = _read if known else one_by_one(_decode)
    if key[_GRAY]:
        return Kind(3, U8, "rgb", read, 1, order=(0, 0, 0))
    if key[BITS] <= 8:
        return Kind(1, U8, "rgb", read, 1, palette=_palette)
    if known:
        return Kind(3, U8, "rgb", read, key[BITS] // 8, order=(2, 1, 0))
    return Kind(channels, U8, SPACES[channels], read, channels)


def _palette(row: Ints) -> Bytes:
    entry = 3 if row[_HEADER] == _OS2 else 4
    return part(row, 14 + row[_HEADER], entry * row[_COLOURS]).reshape(-1, entry)[:, 2::-1]


def _decode(data: Any, out: Array, row: Row) -> Array:
    from PIL.BmpImagePlugin import BmpImageFile

    with BmpImageFile(io.BytesIO(data)) as image:
        return np.asarray(image if row[BITS] <= 8 else image.convert(SPACES[row[CHANNELS]].upper()))


def _read(kind: Kind, job: Job) -> None:
    _unpack(job.rows)


@kernel
def _unpack(rows: Ints) -> None:
    for row in rows:
        if row[_METHOD]:
            _run_lengths(row)
            continue
        size = (row[WIDTH] * row[BITS] + 7) // 8
        for y in range(row[HEIGHT]):
            address, length = _line(row, y)
            _copy(row, row[START] + y * (size + -size % 4), array_at(address, length, np.uint8))


@kernel
def _line(row: Ints, y: int) -> tuple[int, int]:
    """The address and size of a line's room. Usually the lowest line is stored first."""
    size, y = row[WIDTH] * max(1, row[BITS] // 8), y if row[_TOP_DOWN] else row[HEIGHT] - 1 - y
    return row[SAMPLES] + y * size, size


@kernel
def _copy(row: Ints, at: int, to: Bytes) -> None:
    if row[BITS] >= 8:
        fetch(row, at, len(to), address_of(to))
    else:
        size = (len(to) * row[BITS] + 7) // 8
        require(row, at, size)
        widen(array_at(row[HEAD] + at, size, np.uint8), row[BITS], to)


@kernel
def _run_lengths(row: Ints) -> None:
    """A count and what to repeat; or 0 and then a new line, the end, a move, or bare pixels."""
    array_at(row[SAMPLES], row[HEIGHT] * row[WIDTH], np.uint8)[:] = 0
    at, x, y, bits = row[START], 0, 0, row[BITS]
    while y + (x >= row[WIDTH]) < row[HEIGHT]:
        count, value, at = number(row, at, 1, True), number(row, at + 1, 1, True), at + 2
        to = array_at(_line(row, y)[0], row[WIDTH], np.uint8)[x:][: count or value]
        if count:
            for k in range(len(to)):
                to[k] = value if bits == 8 else value >> 4 * (1 - k % 2) & 15
            x += count
        elif value < 2:
            x, y = 0, row[HEIGHT] if value else y + 1
        elif value == 2:
            x, y, at = x + number(row, at, 1, True), y + number(row, at + 1, 1, True), at + 2
        else:
            _copy(row, at, to)
            x, at = x + value, at + (value * bits + 15) // 16 * 2
