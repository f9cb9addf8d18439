"""JPEG, by libjpeg-turbo."""

import functools
import re
import struct

import imagecodecs
import numpy as np
import simplejpeg

from .encoded import Damaged, Encoded
from .picture import (
    COPY,
    DECODE_COST,
    MOST_HEADER_BYTES,
    U8,
    U16,
    Array,
    Form,
    Picture,
    channels_first,
    scratch,
    stretched,
)
from .tags import exif_orientation

_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_APP1, _SCAN = 0xE1, 0xDA
_SPACES = {1: "gray", 3: "rgb", 4: "cmyk"}
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_END = re.compile(rb"\xff\xd9")
_STRAY = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")


def pictures(encoded: Encoded) -> list[Picture]:
    """The file's one picture."""
    data, at, marker, orientation = encoded.whole(), 2, 0, 1
    while marker not in _FRAMES:
        if marker == _SCAN or (found := _MARKER.search(data, at)) is None:
            raise Damaged("it has no frame header")
        marker, start = found[1][0], found.end()
        at = start + int.from_bytes(found[2]) - 2
        if marker == _APP1 and data[start : start + 4] == b"Exif" and orientation == 1:
            orientation = exif_orientation(data[start:at])
    lossless = marker & 3 == 3
    bits, height, width, channels = struct.unpack_from(">BHHB", data, start)
    space, white = _SPACES[channels], (1 << bits) - 1

    def read(out: Array | None, threads: int) -> Array:
        pixels = None
        if bits == 8 and not lossless:
            room = scratch((height, width, channels))
            try:
                pixels = _decode(space, data, room)
            except ValueError as error:
                if _is_damage(str(error), data, at):
                    raise
        if pixels is None:  # this decoder takes more forms, but passes over damage
            if not _END.search(data, at):
                raise Damaged("it has no end marker")
            wanted = None if channels == 1 or lossless else space.upper()
            pixels = stretched(imagecodecs.jpeg8_decode(data, outcolorspace=wanted), white)
        # As Adobe's programs began, CMYK is stored inverted.
        return channels_first(np.subtract(white, pixels) if space == "cmyk" else pixels)

    def form() -> Form | None:
        if bits != 8 or lossless or space == "cmyk" or at > MOST_HEADER_BYTES:
            return None
        numbers, size = np.array([0, 0, *data[:at]]), height * width * channels
        strides, decode = (1, width * channels, channels), functools.partial(_decode, space)
        room, cost = size + 2 * MOST_HEADER_BYTES, size * DECODE_COST
        return Form(COPY, numbers, size, 0, strides, room, cost, decode)

    shape, dtype = (channels, height, width), U8 if bits <= 8 else U16
    return [Picture(shape, dtype, space, read, orientation, max(white, 255), 1, form)]


def _decode(space: str, data: Array | memoryview, out: Array) -> Array:
    """Unlike imagecodecs, simplejpeg raises when libjpeg finds damage."""
    return simplejpeg.decode_jpeg(data, space, buffer=out, strict=True)


def _is_damage(complaint: str, data: memoryview, scan: int) -> bool:
    """Whether libjpeg's complaint is about the pixels, not an oddity that cameras write."""
    if (stray := _STRAY.search(complaint)) is None:
        return re.search("corrupt|premature|inconsistent", complaint, re.IGNORECASE) is not None
    if stray[2] != "d9":
        return "d0" <= stray[2] <= "d7"
    end = _END.search(data, scan)  # zeros before the end are padding; other bytes were pixels
    return end is None or any(data[end.start() - int(stray[1]) : end.start()])
