"""BMP and PNM, which are mostly bare pixels after a header."""

import re
import struct

import numpy as np

from .encoded import Damaged, Encoded
from .picture import (
    COPY,
    MOST_HEADER_BYTES,
    SPACES,
    U8,
    U16,
    Array,
    Form,
    Picture,
    channels_first,
    stretched,
)
from .planes import expand_palette

_GAP = rb"(?:\s|#[^\r\n]*+)++"
_PBM = re.compile(rb"P([14])" + (_GAP + rb"(\d+)") * 2 + rb"()(?:#[^\r\n]*+)?\s")
_PGM = re.compile(rb"P([2356])" + (_GAP + rb"(\d+)") * 3 + rb"(?:#[^\r\n]*+)?\s")
_BIT_FIELDS = (3, 6)
_GRAYS = np.arange(256, dtype=U8).repeat(3).tobytes()


def bmp(encoded: Encoded) -> list[Picture]:
    """A BMP file's one picture. Pillow reads the packed and compressed forms."""
    data = encoded.whole()
    start, header = struct.unpack_from("<II", data, 10)
    if header == 12:
        width, height, _, bits, method, colours = *struct.unpack_from("<4H", data, 18), 0, 0
    else:
        width, height, _, bits, method, colours = struct.unpack_from("<iiHHI12xI", data, 18)
    alpha = bits == 32 and method in _BIT_FIELDS and header >= 56 and any(encoded.at(66, 4))
    down, height, stride = -1 if height > 0 else 1, abs(height), (width * bits + 31) // 32 * 4

    def read(out: Array | None, threads: int) -> Array:
        if method or header == 12 or bits not in (8, 24, 32):
            from PIL.BmpImagePlugin import BmpImageFile

            if method in (1, 2):  # run lengths, whose size the header gives
                encoded.require(start + struct.unpack_from("<I", data, 34)[0])
            with BmpImageFile(encoded.file()) as image:
                return channels_first(np.asarray(image.convert("RGBA" if alpha else "RGB")))
        step = bits // 8
        body = encoded.at(start, stride * (height - 1) + width * step)
        pixels: Array = np.ndarray((step, height, width), U8, body, 0, (1, stride, step))[:, ::down]
        if bits > 8:
            return pixels[2::-1]
        palette = np.frombuffer(encoded.at(14 + header, 4 * (colours or 256)), U8).reshape(-1, 4)
        if palette[:, :3].tobytes() == _GRAYS:
            return np.broadcast_to(pixels, (3, height, width))
        return expand_palette(pixels[0], palette.T[2::-1], out)

    def form() -> Form | None:
        if method or header == 12 or bits < 24:
            return None
        first, strides = 2 + stride * (height - 1) * (down < 0), (-1, down * stride, bits // 8)
        return _bare(data, start, stride * height, 1, first, strides)

    return [Picture((3 + alpha, height, width), U8, SPACES[3 + alpha], read, form=form)]


def pnm(encoded: Encoded) -> list[Picture]:
    """A PBM, PGM or PPM file's first picture, plain or raw."""
    data = encoded.whole()
    if (header := _PGM.match(data) or _PBM.match(data)) is None:
        raise Damaged("its header is not a width, a height and a largest value")
    kind, width, height, white = (int(field or 1) for field in header.groups())
    if not 0 < white < 1 << 16:
        raise Damaged(f"its largest value is {white}")
    channels, dtype, start = 1 if kind % 3 else 3, U16 if white > 255 else U8, header.end()
    count = height * width * channels
    size = height * -(-width // 8) if kind == 4 else count * dtype.itemsize

    def read(out: Array | None, threads: int) -> Array:
        if kind <= 3:
            text = re.sub(rb"#[^\r\n]*" + rb"|\s" * (kind == 1), b"", data[start:])
            values = (
                np.frombuffer(text, U8) - 48 if kind == 1 else np.fromstring(text, int, sep=" ")
            )
            if len(values) != count or values.min() < 0 or (not text[-1:].isspace() and kind > 1):
                raise Damaged(f"it should have {count:,} values, each ending in white space")
        elif kind == 4:
            rows = np.frombuffer(encoded.at(start, size), U8).reshape(height, -1)
            values = np.unpackbits(rows, 1, width)
        else:
            values = np.frombuffer(encoded.at(start, size), dtype.newbyteorder(">"))
        values = values if kind <= 3 else values.astype(dtype, copy=False)
        if (kind <= 3 or white not in (255, 65535)) and values.max() > white:
            raise Damaged(f"it holds {values.max()}, but its largest value should be {white}")
        values = (1 - values if kind % 3 == 1 else values).astype(dtype, copy=False)
        return channels_first(stretched(values, white).reshape(height, width, channels))

    def form() -> Form | None:
        if kind < 5 or white not in (255, 65535) or len(data) != start + size:
            return None
        item = dtype.itemsize
        return _bare(data, start, size, item, 0, (item, width * channels * item, channels * item))

    frames = 1
    if kind > 3 and len(data) > start + size:  # raw pictures may follow each other
        frames += bytes(data[start + size :]).count(header[0])
    shape = channels, height, width
    return [Picture(shape, dtype, SPACES[channels], read, 1, max(white, 255), frames, form)]


def _bare(
    data: memoryview, start: int, size: int, swap: int, first: int, strides: tuple[int, int, int]
) -> Form | None:
    if start > MOST_HEADER_BYTES:
        return None
    numbers = np.array([len(data), swap, *data[:start]])
    return Form(COPY, numbers, size, first, strides, 0, size)
