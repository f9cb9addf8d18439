"""WebP, by libwebp."""

import struct

import imagecodecs

from .encoded import Encoded
from .picture import SPACES, U8, Array, Picture, channels_first, scratch
from .tags import exif_orientation


def pictures(encoded: Encoded) -> list[Picture]:
    """The file's one picture."""
    data = encoded.at(0, 8 + int.from_bytes(encoded.at(4, 4), "little"))
    chunks, at, frames = {}, 12, 0
    while at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, at)
        chunks[name] = data[at + 8 : at + 8 + size]
        at, frames = at + 8 + size + size % 2, frames + (name == b"ANMF")
    if header := chunks.get(b"VP8X"):
        width, height = (1 + int.from_bytes(header[k : k + 3], "little") for k in (4, 7))
        alpha = bool(header[0] & 0x10)
    elif header := chunks.get(b"VP8L"):
        (word,) = struct.unpack_from("<I", header, 1)
        width, height, alpha = 1 + (word & 0x3FFF), 1 + (word >> 14 & 0x3FFF), bool(word >> 28 & 1)
    else:
        width, height = (size & 0x3FFF for size in struct.unpack_from("<HH", chunks[b"VP8 "], 6))
        alpha = False

    def read(out: Array | None, threads: int) -> Array:
        room = scratch((height, width, 4))  # libwebp is quickest with four channels
        pixels = imagecodecs.webp_decode(data, index=0, hasalpha=True, out=room)
        return channels_first(pixels)[: 3 + alpha]

    orientation = exif_orientation(chunks[b"EXIF"]) if b"EXIF" in chunks else 1
    shape = 3 + alpha, height, width
    return [Picture(shape, U8, SPACES[3 + alpha], read, orientation, None, max(frames, 1))]
