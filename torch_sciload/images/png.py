"""PNG. The usual forms are inflated by libdeflate and unfiltered here; libpng reads the rest."""

import struct

import imagecodecs
import numpy as np

from ..core.jit import address_of, kernel
from ..core.syscalls import Bytes, swap_in_place
from .picture import SPACES, U8, U16, Array, Damaged, Encoded, Picture, channels_first, scratch
from .planes import expand_palette
from .tags import exif_orientation

_PALETTE = 3
_SAMPLES = {0: 1, 2: 3, _PALETTE: 1, 4: 2, 6: 4}  # by colour type
_CHUNK, _WORD = struct.Struct(">I4s").unpack_from, struct.Struct(">I").unpack_from


def pictures(encoded: Encoded) -> list[Picture]:
    """The file's one picture."""
    data, at, name = encoded.whole(), 8, b""
    chunks: dict[bytes, memoryview] = {}
    stream = []
    while name != b"IEND":
        encoded.require(at + 12)
        size, name = _CHUNK(data, at)
        encoded.require(end := at + size + 12)
        if imagecodecs.deflate_crc32(data[at + 4 : end - 4]) != _WORD(data, end - 4)[0] and (
            name[:1].isupper() or name in (b"tRNS", b"eXIf")  # other chunks change no pixel
        ):
            raise Damaged(f"the chunk at byte {at:,} fails its checksum")
        chunks[name] = data[at + 8 : end - 4]
        if name == b"IDAT":
            stream.append(chunks[name])
        at = end
    width, height, bits, kind, _, _, interlaced = struct.unpack(">IIBBBBB", chunks[b"IHDR"])
    samples, dtype = _SAMPLES[kind], U16 if bits == 16 else U8
    keyed = b"tRNS" in chunks and kind <= _PALETTE
    channels = (3 if kind == _PALETTE else samples) + keyed

    def read(out: Array | None, threads: int) -> Array:
        if interlaced or keyed or bits not in (8, 16):
            return channels_first(imagecodecs.png_decode(data))
        filtered = scratch((height * (1 + width * samples * dtype.itemsize),), U8)
        packed = stream[0] if len(stream) == 1 else b"".join(stream)
        if len(imagecodecs.deflate_decode(packed, out=filtered)) < len(filtered):
            raise Damaged("it has too few pixels")
        direct = out if channels == 1 else None
        pixels = scratch((height, width, samples), dtype) if direct is None else direct
        rows = pixels.reshape(height, -1).view(U8)
        if not _unfilter(filtered, rows, samples * dtype.itemsize, dtype.itemsize):
            raise Damaged("a row has an unknown filter")
        if kind == _PALETTE:
            return expand_palette(rows, np.frombuffer(chunks[b"PLTE"], U8).reshape(-1, 3).T, out)
        return pixels if direct is not None else channels_first(pixels)

    orientation = exif_orientation(chunks[b"eXIf"]) if b"eXIf" in chunks else 1
    frames = _WORD(chunks[b"acTL"])[0] if b"acTL" in chunks else 1
    shape = channels, height, width
    return [Picture(shape, dtype, SPACES[channels], read, orientation, None, frames)]


@kernel
def _paeth(left: int, up: int, corner: int) -> int:
    """Whichever of the three is nearest to ``left + up - corner``, with no branch."""
    threshold = 3 * corner - left - up
    low, high = min(left, up), max(left, up)
    choice = corner ^ ((corner ^ low) & ((high - threshold - 1) >> 63))
    return choice ^ ((choice ^ high) & ((threshold - low - 1) >> 63))


@kernel
def _unfilter(filtered: Bytes, rows: Bytes, step: int, width: int) -> bool:
    """Undo each row's filter, for pixels of ``step`` bytes, then make samples native."""
    size = rows.shape[1]
    for y in range(len(rows)):
        kind, given = filtered[y * (size + 1)], filtered[y * (size + 1) + 1 :]
        row, above = rows[y], rows[max(y - 1, 0)]
        if kind > 4:
            return False
        if y == 0:  # the row above it counts as zeros, so it can be its own
            row[:] = 0
            kind = 1 if kind == 4 else kind
        if kind == 0:
            for i in range(size):
                row[i] = given[i]
        elif kind == 2:
            for i in range(size):
                row[i] = given[i] + above[i]
        else:
            for i in range(step):
                row[i] = given[i] + (0 if kind == 1 else above[i] >> (kind == 3))
            rest, to, up = given[step:], row[step:], above[step:]
            if kind == 1:
                for i in range(size - step):
                    to[i] = rest[i] + row[i]
            elif kind == 3:
                for i in range(size - step):
                    to[i] = rest[i] + ((row[i] + up[i]) >> 1)
            else:
                for i in range(size - step):
                    to[i] = rest[i] + _paeth(np.int64(row[i]), np.int64(up[i]), np.int64(above[i]))
    swap_in_place(address_of(rows), rows.size, width, 0)
    return True
