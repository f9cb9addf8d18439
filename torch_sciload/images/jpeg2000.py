"""JPEG 2000, as a JP2 file or a bare codestream, by OpenJPEG."""

import struct

import imagecodecs
import numpy as np

from .encoded import Damaged, Encoded, View
from .picture import SPACES, Array, Picture, channels_first, stretched

_CMYK = b"\x01\0\0\0\0\0\x0c"  # a colour box that names this space


def pictures(encoded: Encoded) -> list[Picture]:
    """The file's one picture."""
    data = encoded.whole()
    boxes = {b"jp2c": data} if data[0] == 0xFF else _boxes(data)
    stream, header = boxes[b"jp2c"], _boxes(boxes.get(b"jp2h", data[:0]))
    if not bytes(stream[-64:]).rstrip(b"\0").endswith(b"\xff\xd9"):
        raise Damaged("it has no end marker")
    right, bottom, left, top, channels, depth = struct.unpack_from(">4I16xHB", stream, 8)
    if palette := header.get(b"pclr"):
        channels, depth = palette[2], palette[3]
    bits, signed = (depth & 0x7F) + 1, depth >> 7
    dtype = np.dtype(f"{'ui'[signed]}{1 if bits <= 8 else 2 if bits <= 16 else 4}")
    white = None if signed else (1 << bits) - 1
    space = SPACES.get(channels, "any")
    if header.get(b"colr") == _CMYK:
        space = {4: "cmyk", 5: "cmyk_alpha"}.get(channels, "any")

    def read(out: Array | None, threads: int) -> Array:
        pixels = imagecodecs.jpeg2k_decode(data, planar=True, numthreads=threads)
        return stretched(channels_first(pixels) if pixels.ndim == 2 else pixels, white or 255)

    shape = channels, bottom - top, right - left
    return [Picture(shape, dtype, space, read, 1, white and max(white, 255))]


def _boxes(data: memoryview) -> dict[bytes, View]:
    """The contents of the first box of each type, up to the codestream."""
    boxes: dict[bytes, View] = {}
    while len(data) >= 8 and b"jp2c" not in boxes:
        (size, name), start = struct.unpack_from(">I4s", data), 8
        if size == 1:
            (size,), start = struct.unpack_from(">Q", data, 8), 16
        if not start <= (size := size or len(data)) <= len(data):
            raise Damaged(f"a box should have {size:,} bytes, but {len(data):,} are left")
        boxes.setdefault(name, data[start:size])
        data = data[size:]
    return boxes
