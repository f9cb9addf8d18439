"""WebP, by libwebp."""

from typing import Any

import imagecodecs

from ..core.jit import kernel
from ..core.syscalls import Ints
from .columns import CHANNELS, FRAMES, HEIGHT, ORIENTATION, OWN, WIDTH
from .kind import SPACES, U8, Array, Kind, Row, one_by_one
from .table import Damaged, number, require
from .tags import exif_orientation

NAME = "WebP"
_END = OWN
_EXTENDED, _LOSSLESS, _LOSSY = map(int.from_bytes, (b"VP8X", b"VP8L", b"VP8 "))
_FRAME, _EXIF = map(int.from_bytes, (b"ANMF", b"EXIF"))


@kernel
def scan(rows: Ints) -> None:
    """Read each file's chunks."""
    for row in rows:
        at, end, name = 12, 8 + number(row, 4, 4, False), number(row, 12, 4, True)
        require(row, 0, end)
        if name == _EXTENDED:
            width, height = 1 + number(row, 24, 3, False), 1 + number(row, 27, 3, False)
            alpha = number(row, 20, 1, False) >> 4 & 1
        elif name == _LOSSLESS:
            word = number(row, 21, 4, False)
            width, height, alpha = 1 + (word & 0x3FFF), 1 + (word >> 14 & 0x3FFF), word >> 28 & 1
        elif name == _LOSSY:
            word = number(row, 26, 4, False)
            width, height, alpha = word & 0x3FFF, word >> 16 & 0x3FFF, 0
        else:
            raise Damaged("it does not start with a valid header")
        row[HEIGHT], row[WIDTH], row[CHANNELS], row[_END] = height, width, 3 + alpha, end
        while at + 8 <= end:
            name, size = number(row, at, 4, True), number(row, at + 4, 4, False)
            if name == _EXIF:
                row[ORIENTATION] = exif_orientation(row, at + 8, at + 8 + size)
            row[FRAMES] += name == _FRAME
            at += 8 + size + size % 2


def kind(key: Row) -> Kind:
    """What a key means. libwebp is quickest with four samples a pixel."""
    return Kind(key[CHANNELS], U8, SPACES[key[CHANNELS]], one_by_one(_decode), 4)


def _decode(data: Any, out: Array, row: Row) -> Array:
    imagecodecs.webp_decode(data[: row[_END]], index=0, hasalpha=True, out=out)
    return out
