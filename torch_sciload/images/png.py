"""PNG. The usual forms are inflated by libdeflate and unfiltered here; libpng reads the rest."""

import ctypes
import logging
import struct
import zlib
from typing import Any

import imagecodecs
import numpy as np
from imagecodecs import _deflate
from numba import types

from ..core.inflate import NO_ROOM, inflate
from ..core.jit import address_of, array_at, copy_bytes, kernel
from ..core.syscalls import Bytes, Ints, external, swap_in_place
from .encoded import HEAD, SIZE, Damaged, Encoded, integer, locate
from .picture import (
    DECODE_COST,
    PNG,
    SPACES,
    U8,
    U16,
    Array,
    Form,
    Picture,
    channels_first,
    scratch,
)
from .planes import expand_palette
from .tags import exif_orientation

_INDEXED = 3
_SAMPLES = {0: 1, 2: 3, _INDEXED: 1, 4: 2, 6: 4}  # by colour type
_IDAT, _IEND, *_NAMES = map(int.from_bytes, b"IDAT IEND PLTE tRNS eXIf acTL".split())
_NOTED = np.array(_NAMES)
_PROFILE = np.frombuffer(b"Raw profile type exif\0", U8)  # ImageMagick keeps EXIF as text
_HEADER_BYTES = 33  # the signature and IHDR
_crc32 = external(
    "crc32",
    ctypes.CDLL(_deflate.__file__).libdeflate_crc32,
    types.uint32(types.uint32, types.int64, types.int64),
)

# libpng says this of every interlaced file, and then reads it rightly.
logging.getLogger("imagecodecs").addFilter(lambda note: "Interlace han" not in note.getMessage())


def pictures(encoded: Encoded) -> list[Picture]:
    """The file's one picture."""
    data, packed, places = encoded.whole(), scratch((encoded.size,)), np.zeros(5, np.int64)
    if (size := _gather(np.frombuffer(data, U8), packed, places)) < 0:
        raise Damaged(f"the chunk at byte {-size:,} is cut short or fails its checksum")
    palette, key, exif, animation, profile = (
        data[at + 8 : at + 8 + int.from_bytes(data[at : at + 4])] if at else None
        for at in places.tolist()
    )
    name, width, height, bits, kind, rest = struct.unpack_from(">4sIIBB3s", data, 12)
    if name != b"IHDR" or kind not in _SAMPLES:
        raise Damaged("it does not start with a valid header")
    samples, dtype = _SAMPLES[kind], U16 if bits == 16 else U8
    keyed = key is not None and kind <= _INDEXED
    channels, step = (3 if kind == _INDEXED else samples) + keyed, samples * dtype.itemsize
    usual = not (any(rest) or keyed) and bits in (8, 16 if kind != _INDEXED else 8)
    nbytes = height * width * step

    def read(out: Array | None, threads: int) -> Array:
        if usual:
            direct = out if channels == 1 else None
            pixels = scratch((height, width, samples), dtype) if direct is None else direct
            rows, filtered = pixels.reshape(-1).view(U8), scratch((nbytes + height,))
            numbers = np.array([height, step, dtype.itemsize])
            if (result := _unpack(packed[:size], numbers, filtered, rows, places)) == 0:
                if kind != _INDEXED:
                    return pixels if direct is not None else channels_first(pixels)
                colours = np.frombuffer(palette or b"", U8).reshape(-1, 3).T
                return expand_palette(pixels[..., 0], colours, out)
            if result != NO_ROOM:  # bytes after the last row do no harm
                raise Damaged("its pixels cannot be decompressed")
        return channels_first(imagecodecs.png_decode(data))

    def form() -> Form:
        numbers = np.array([height, step, dtype.itemsize, *data[:_HEADER_BYTES]])
        strides, room = (dtype.itemsize, width * step, step), 4 * (nbytes + height) + (1 << 15)
        return Form(PNG, numbers, nbytes, 0, strides, room, nbytes * DECODE_COST)

    exif = exif or (profile and _profile_exif(profile))
    orientation = exif_orientation(exif) if exif else 1
    frames = int.from_bytes(animation[:4]) if animation else 1
    plain = usual and kind != _INDEXED and not places[1:].any()
    shape, space = (channels, height, width), SPACES[channels]
    return [Picture(shape, dtype, space, read, orientation, None, frames, form if plain else None)]


def _profile_exif(chunk: memoryview) -> memoryview | None:
    """The EXIF in a text chunk: compressed or not, a name, a length and then hexadecimal."""
    text = bytes(chunk[len(_PROFILE) :])
    try:
        text = zlib.decompressobj().decompress(text[1:], 1 << 20) if text[:1] == b"\0" else text
        return memoryview(bytes.fromhex(b"".join(text.split()[2:]).decode()))
    except (ValueError, zlib.error):
        return None


@kernel
def read_alike(file: Ints, numbers: Ints, room: Bytes, out: Bytes, places: Ints) -> bool:
    """Read a file if it has the `Form` of ``numbers``."""
    size, filtered = file[SIZE], len(out) + numbers[0]
    if size < _HEADER_BYTES or 2 * size + filtered > len(room):
        return False
    for k, byte in enumerate(array_at(file[HEAD], _HEADER_BYTES, np.uint8)):
        if byte != numbers[3 + k]:
            return False
    places[:5] = 0
    start, held = locate(file, 0, size, room)
    length = _gather(array_at(start, held, np.uint8), room[size:], places)
    if length < 0 or places[1] or places[2] or places[3] or places[4]:
        return False
    packed, rest = room[size : size + length], room[2 * size :]
    return _unpack(packed, numbers, rest[:filtered], out, places) == 0


@kernel
def _gather(data: Bytes, packed: Bytes, places: Ints) -> int:
    """Join the compressed pixels, and note where the `_NOTED` chunks and the `_PROFILE` are.

    Returns how many bytes were joined, or minus the place of a bad chunk.
    """
    at, length = 8, 0
    while at + 12 <= len(data):
        size, name = integer(data, at, 4, True), integer(data, at + 4, 4, True)
        if at + 12 + size > len(data):
            break
        needed = not data[at + 4] & 32  # a capital letter
        for k in range(len(_NOTED)):
            if name == _NOTED[k]:
                places[k], needed = at, True
        same = 0
        while same < min(size, len(_PROFILE)) and data[at + 8 + same] == _PROFILE[same]:
            same += 1
        if same == len(_PROFILE):
            places[4] = at
        start = address_of(data) + at
        if needed and _crc32(0, start + 4, size + 4) != integer(data, at + 8 + size, 4, True):
            break
        if name == _IEND:
            return length
        if name == _IDAT:
            copy_bytes(address_of(packed) + length, start + 8, size)
            length += size
        at += 12 + size
    return -at


@kernel
def _paeth(left: Any, up: Any, corner: Any) -> int:
    """Whichever of the three is nearest to ``left + up - corner``, with no branch."""
    threshold = 3 * corner - left - up
    low, high = min(left, up), max(left, up)
    choice = corner ^ ((corner ^ low) & ((high - threshold - 1) >> 63))
    return choice ^ ((choice ^ high) & ((threshold - low - 1) >> 63))


@kernel
def _unpack(packed: Bytes, numbers: Ints, filtered: Bytes, out: Bytes, counts: Ints) -> int:
    """Inflate, undo each row's filter and make samples native. Returns 0 if all went well."""
    height, step, size = numbers[0], numbers[1], len(out) // numbers[0]
    target = address_of(filtered)
    result = inflate(False, address_of(packed), len(packed), target, len(filtered), counts)
    if result != len(filtered):
        return min(result, -1)
    for y in range(height):
        kind, given = filtered[y * (size + 1)], filtered[y * (size + 1) + 1 :]
        row, above = out[y * size :], out[max(y - 1, 0) * size :]
        if kind > 4:
            return -1
        if y == 0:  # the row above it counts as zeros, so it can be its own
            row[:size] = 0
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
    swap_in_place(address_of(out), len(out), numbers[2], 0)
    return 0
