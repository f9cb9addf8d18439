"""BMP. Bare rows are read here; Pillow reads the packed and compressed forms."""

import io
from typing import Any

import numpy as np

from ..core.jit import kernel
from ..core.syscalls import Bytes, Ints
from .columns import BITS, CHANNELS, HEIGHT, OWN, OWN_KEY, SAMPLES, START, WIDTH
from .kind import SPACES, U8, Array, Job, Kind, Row, one_by_one
from .table import fetch, number, part, require

NAME = "BMP"
_BARE, _GRAY = OWN_KEY, OWN_KEY + 1
_HEADER, _COLOURS, _TOP_DOWN = range(OWN, OWN + 3)
_OS2, _RUN_LENGTHS, _BIT_FIELDS = 12, (1, 2), (3, 6)  # a header's size, and two kinds of method


@kernel
def scan(rows: Ints) -> None:
    """Read each file's header."""
    for row in rows:
        start, header = number(row, 10, 4, False), number(row, 14, 4, False)
        side = 2 if header == _OS2 else 4
        width, height = number(row, 18, side, False), np.int32(number(row, 18 + side, side, False))
        bits, method, colours = number(row, 20 + 2 * side, 2, False), 0, 0
        if header != _OS2:
            method, colours = number(row, 30, 4, False), number(row, 46, 4, False)
        if method in _RUN_LENGTHS:
            require(row, start, number(row, 34, 4, False))
        alpha = bits == 32 and method in _BIT_FIELDS and header >= 56
        row[CHANNELS] = 3 + (alpha and number(row, 66, 4, False) != 0)
        row[HEIGHT], row[WIDTH], row[_TOP_DOWN] = abs(np.int64(height)), width, height < 0
        row[BITS], row[START], row[_HEADER] = bits, start, header
        row[_COLOURS] = colours or 1 << min(bits, 8)
        row[_BARE] = method == 0 and header != _OS2 and bits in (8, 24, 32)
        row[_GRAY] = row[_BARE] and bits == 8 and row[_COLOURS] == 256
        for level in range(256 * row[_GRAY]):
            row[_GRAY] &= number(row, 14 + header + 4 * level, 3, False) == level * 0x010101


def kind(key: Row) -> Kind:
    """What a key means."""
    read, channels = _read if key[_BARE] else one_by_one(_decode), key[CHANNELS]
    if key[_GRAY]:
        return Kind(3, U8, "rgb", read, 1, order=(0, 0, 0))
    if key[BITS] <= 8:
        return Kind(1, U8, "rgb", read, 1, palette=_palette)
    if key[_BARE]:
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
    _copy_rows(job.rows)


@kernel
def _copy_rows(rows: Ints) -> None:
    for row in rows:
        size = row[WIDTH] * (row[BITS] // 8)
        for y in range(row[HEIGHT]):
            line = y if row[_TOP_DOWN] else row[HEIGHT] - 1 - y
            fetch(row, row[START] + y * (size + -size % 4), size, row[SAMPLES] + line * size)
