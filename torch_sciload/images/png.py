"""PNG. The usual forms are inflated by libdeflate and unfiltered here; libraries read the rest."""

import io
import logging
import zlib
from typing import Any

import imagecodecs
import numpy as np
from imagecodecs import _deflate
from numba import types

from ..core.inflate import NO_ROOM, inflate
from ..core.jit import address_of, array_at, kernel
from ..core.syscalls import Bytes, Ints, bundled, swap_in_place
from .columns import (
    AT,
    BITS,
    CHANNELS,
    FRAMES,
    HEAD,
    HEIGHT,
    ODD,
    ORIENTATION,
    OWN,
    OWN_KEY,
    SAMPLES,
    SIZE,
    START,
    WIDTH,
)
from .kind import SPACES, U8, U16, Array, Job, Kind, Row, one_by_one, room
from .opening import in_memory
from .planes import widen
from .table import Damaged, fetch, number, part
from .tags import exif_orientation

NAME = "PNG"
_TYPE, _INTERLACED, _KEYED = range(OWN_KEY, OWN_KEY + 3)
_PALETTE, _ALPHAS, _PROFILE = range(OWN, OWN + 3)  # where those chunks are
_INDEXED, _SAMPLES = 3, (1, 0, 3, 1, 2, 0, 4)  # a colour type, and the samples of each
_IHDR, _IDAT, _IEND, _PLTE, _TRNS, _EXIF, _ACTL = map(
    int.from_bytes, b"IHDR IDAT IEND PLTE tRNS eXIf acTL".split()
)
_PROFILE_NAME = np.frombuffer(b"Raw profile type exif\0", U8)  # ImageMagick keeps EXIF as text
_crc32 = bundled(_deflate, "libdeflate_crc32", types.uint32(types.uint32, types.int64, types.int64))

# libpng says this of every interlaced file, and then reads it rightly.
logging.getLogger("imagecodecs").addFilter(lambda note: "Interlace han" not in note.getMessage())


def scan(rows: Ints) -> None:
    """Read and verify each file's chunks."""
    if _scan(rows):
        for row in rows:
            if row[_PROFILE] and not row[ORIENTATION]:
                row[ORIENTATION] = _profile_orientation(_chunk(row, _PROFILE))


@kernel
def _scan(rows: Ints) -> bool:
    """Returns whether any file has a `_PROFILE`."""
    profiles = False
    for row in rows:
        form = number(row, 25, 1, True)
        sound = number(row, 4, 4, True) == 0x0D0A1A0A and number(row, 12, 4, True) == _IHDR
        if not sound or form >= len(_SAMPLES) or not _SAMPLES[form]:
            raise Damaged("it does not start with a valid header")
        row[WIDTH], row[HEIGHT] = number(row, 16, 4, True), number(row, 20, 4, True)
        row[BITS], row[_INTERLACED] = number(row, 24, 1, True), number(row, 26, 3, True)
        row[_TYPE], row[CHANNELS], at, name = form, _SAMPLES[form], 8, 0
        while name != _IEND:
            size, name = number(row, at, 4, True), number(row, at + 4, 4, True)
            checksum = number(row, at + 8 + size, 4, True)
            needed = not name >> 24 & 32 or name in (_TRNS, _EXIF, _ACTL)  # a capital letter
            if needed and _crc32(0, row[HEAD] + at + 4, size + 4) != checksum:
                row[AT] = at
                raise Damaged("a chunk fails its checksum")
            if name == _IDAT:
                row[START] = row[START] or at
            elif name == _PLTE:
                row[_PALETTE] = at
            elif name == _TRNS:
                row[_ALPHAS], row[_KEYED] = at, form <= _INDEXED
            elif name == _EXIF:
                row[ORIENTATION] = exif_orientation(row, at + 8, at + 8 + size)
            elif name == _ACTL:
                row[FRAMES] = number(row, at + 8, 4, True)
            elif size >= len(_PROFILE_NAME):
                same = True
                for k, byte in enumerate(_PROFILE_NAME):
                    same = same and number(row, at + 8 + k, 1, True) == byte
                row[_PROFILE], profiles = at if same else row[_PROFILE], profiles or same
            at += 12 + size
    return profiles


def _chunk(row: Ints, column: int) -> Bytes:
    at = row[column]
    return part(row, at + 8, number(row, at, 4, True) if at else 0)


def _profile_orientation(chunk: Bytes) -> int:
    """From EXIF in a text chunk: compressed or not, a name, a length and then hexadecimal."""
    text = chunk[len(_PROFILE_NAME) :].tobytes()
    try:
        text = zlib.decompressobj().decompress(text[1:], 1 << 20) if text[:1] == b"\0" else text
        exif = np.frombuffer(bytes.fromhex(b"".join(text.split()[2:]).decode()), U8)
    except (ValueError, zlib.error):
        return 0
    return exif_orientation(in_memory([exif])[0], 0, len(exif))


def kind(key: Row) -> Kind:
    """What a key means."""
    form, bits, keyed = key[_TYPE], key[BITS], key[_KEYED]
    if bits not in {0: (1, 2, 4, 8, 16), _INDEXED: (1, 2, 4, 8)}.get(form, (8, 16)):
        raise Damaged(f"colour type {form} cannot have {bits} bits")
    if key[_INTERLACED] > 1:
        raise Damaged("it has an unknown method of compression, filtering or interlacing")
    if form == _INDEXED:
        read = _read_rare if key[_INTERLACED] else _read
        return Kind(1, U8, SPACES[3 + keyed], read, 1, palette=_palette)
    channels, read = key[CHANNELS] + keyed, _read_rare if key[_INTERLACED] or keyed else _read
    dtype = U16 if bits == 16 else U8
    return Kind(channels, dtype, SPACES[channels], read, channels, (1 << bits) - 1)


def _palette(row: Ints) -> Bytes:
    colours = _chunk(row, _PALETTE).reshape(-1, 3)
    if not row[_KEYED]:
        return colours
    alphas = np.append(_chunk(row, _ALPHAS), np.full(len(colours), 255, U8))
    return np.column_stack([colours, alphas[: len(colours)]])


@one_by_one
def _read_rare(data: Any, out: Array, row: Row) -> Array:
    if row[_TYPE] == _INDEXED:  # libpng would give colours
        from PIL.PngImagePlugin import PngImageFile

        with PngImageFile(io.BytesIO(data)) as image:
            return np.asarray(image)
    pixels = imagecodecs.png_decode(data)
    return pixels >> 8 - row[BITS] if row[BITS] < 8 else pixels


def _read(kind: Kind, job: Job) -> None:
    if _unpack(job.rows, room("codec", _room_needed(job.rows))):
        _read_rare(kind, job._replace(rows=job.rows[job.rows[:, ODD] > 0]))


@kernel
def _line_bytes(row: Ints) -> int:
    return (row[WIDTH] * row[CHANNELS] * row[BITS] + 7) // 8


@kernel
def _room_needed(rows: Ints) -> int:
    most = 0
    for row in rows:
        most = max(
            most, 16 + row[SIZE] + (1 + (row[BITS] < 8)) * row[HEIGHT] * (_line_bytes(row) + 1)
        )
    return most


@kernel
def _unpack(rows: Ints, room: Bytes) -> bool:
    """Returns whether any file is `ODD`: it has bytes after its last row, which do no harm."""
    counts, odd = array_at(address_of(room), 2, np.int64), False
    for row in rows:
        at, length, line, bits = row[START] or 8, 0, _line_bytes(row), row[BITS]
        filtered = room[16 : 16 + row[HEIGHT] * (line + 1)]
        packed = address_of(filtered) + len(filtered)
        name = 0
        while name != _IEND:
            size, name = number(row, at, 4, True), number(row, at + 4, 4, True)
            if name == _IDAT:
                fetch(row, at + 8, size, packed + length)
                length += size
            at += 12 + size
        found = inflate(False, packed, length, address_of(filtered), len(filtered), counts)
        if found == NO_ROOM:
            row[ODD] = odd = True
            continue
        if found != len(filtered):
            raise Damaged("its pixels cannot be decompressed")
        target = packed if bits < 8 else row[SAMPLES]
        out = array_at(target, row[HEIGHT] * line, np.uint8)
        _unfilter(filtered, row[HEIGHT], max(1, row[CHANNELS] * bits // 8), out)
        swap_in_place(target, len(out), bits // 8, 0)
        for y in range(row[HEIGHT] * (bits < 8)):
            to = array_at(row[SAMPLES] + y * row[WIDTH], row[WIDTH], np.uint8)
            widen(out[y * line :], bits, to)
    return odd


@kernel
def _paeth(left: Any, up: Any, corner: Any) -> int:
    """Whichever of the three is nearest to ``left + up - corner``, with no branch."""
    threshold = 3 * corner - left - up
    low, high = min(left, up), max(left, up)
    choice = corner ^ ((corner ^ low) & ((high - threshold - 1) >> 63))
    return choice ^ ((choice ^ high) & ((threshold - low - 1) >> 63))


@kernel
def _unfilter(filtered: Bytes, height: int, step: int, out: Bytes) -> None:
    size = len(out) // height
    for y in range(height):
        kind, given = filtered[y * (size + 1)], filtered[y * (size + 1) + 1 :]
        row, above = out[y * size :], out[max(y - 1, 0) * size :]
        if kind > 4:
            raise Damaged("a row has an unknown filter")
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
