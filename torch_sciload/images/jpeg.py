"""JPEG, by libjpeg-turbo."""

import re
import struct

import imagecodecs
import numpy as np
import simplejpeg

from .encoded import Damaged, Encoded
from .picture import U8, U16, Array, Picture, channels_first, scratch, stretched
from .tags import exif_orientation

_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_APP1, _SCAN = 0xE1, 0xDA
_SPACES = {1: "gray", 3: "rgb", 4: "cmyk"}
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_END = re.compile(rb"\xff\xd9")
_STRAY = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")


def pictures(encoded: Encoded) -> list[Picture]:
    """The file's one picture."""
    data, at, marker, frame, orientation = encoded.whole(), 2, 0, None, 1
    while marker != _SCAN:
        if (found := _MARKER.search(data, at)) is None:
            raise Damaged("it ends before its pixels start")
        marker, start = found[1][0], found.end()
        at = start + int.from_bytes(found[2]) - 2
        if marker in _FRAMES:
            frame, lossless = struct.unpack_from(">BHHB", data, start), marker & 3 == 3
        elif marker == _APP1 and data[start : start + 4] == b"Exif" and orientation == 1:
            orientation = exif_orientation(data[start:at])
    if frame is None:
        raise Damaged("it has no frame header")
    bits, height, width, channels = frame
    space, white = _SPACES[channels], (1 << bits) - 1

    def read(out: Array | None, threads: int) -> Array:
        pixels = None
        if bits == 8 and not lossless:
            room = scratch((height, width, channels), U8)
            try:
                pixels = simplejpeg.decode_jpeg(data, space, buffer=room, strict=True)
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

    dtype = U8 if bits <= 8 else U16
    return [Picture((channels, height, width), dtype, space, read, orientation, max(white, 255))]


def _is_damage(complaint: str, data: memoryview, scan: int) -> bool:
    """Whether libjpeg's complaint is about the pixels, not an oddity that cameras write."""
    if (stray := _STRAY.search(complaint)) is None:
        return re.search("corrupt|premature|inconsistent", complaint, re.IGNORECASE) is not None
    if stray[2] != "d9":
        return "d0" <= stray[2] <= "d7"
    end = _END.search(data, scan)  # zeros before the end are padding; other bytes were pixels
    return end is None or any(data[end.start() - int(stray[1]) : end.start()])
