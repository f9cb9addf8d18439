"""JPEG, by libjpeg-turbo."""

import re
from typing import Any

import imagecodecs
import numpy as np

from ..core.jit import array_at, kernel
from ..core.syscalls import Bytes, Ints
from . import libjpeg
from .columns import BITS, CHANNELS, HEAD, HEIGHT, ORIENTATION, OWN_KEY, SAMPLES, SIZE, START, WIDTH
from .kind import U8, U16, Array, Job, Kind, Row, one_by_one
from .table import Damaged, memory, number
from .tags import EXIF, exif_orientation

NAME = "JPEG"
_LOSSLESS = OWN_KEY
_APP1, _SCAN = 0xE1, 0xDA
_SPACES = {1: "gray", 3: "rgb", 4: "cmyk"}
_END = re.compile(rb"\xff\xd9")
_STRAY = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")


@kernel
def scan(rows: Ints) -> None:
    """Read each file's markers, up to its frame header."""
    for row in rows:
        at, start, marker = 2, 0, 0
        while marker >> 4 != 0xC or marker in (0xC4, 0xC8, 0xCC):
            if marker == _SCAN or at + 4 > row[SIZE]:
                raise Damaged("it has no frame header")
            marker = number(row, at, 2, True) - 0xFF00
            if not (0xC0 <= marker < 0xD0 or _SCAN <= marker < 0xFF):  # stray bytes
                at, marker = at + 1, 0
                continue
            start, at = at + 4, at + 2 + number(row, at + 2, 2, True)
            if marker == _APP1 and row[ORIENTATION] < 2 and number(row, start, 4, True) == EXIF:
                row[ORIENTATION] = exif_orientation(row, start, at)
        row[BITS], row[CHANNELS] = number(row, start, 1, True), number(row, start + 5, 1, True)
        row[HEIGHT], row[WIDTH] = number(row, start + 1, 2, True), number(row, start + 3, 2, True)
        row[_LOSSLESS], row[START] = marker & 3 == 3, at


def kind(key: Row) -> Kind:
    """What a key means."""
    bits, channels, lossless = key[BITS], key[CHANNELS], key[_LOSSLESS]
    if channels not in _SPACES or not 1 < bits <= 16:
        raise Damaged(f"it has {channels} channels of {bits} bits")
    read = _read if bits == 8 and not lossless else _read_rare
    return Kind(channels, U8 if bits <= 8 else U16, _SPACES[channels], read, 1, (1 << bits) - 1)


def _read(kind: Kind, job: Job) -> None:
    rows, spare = job.rows, libjpeg.room_for(max(job.rows[:, WIDTH].tolist()))
    while (failed := _decode(rows, spare)) >= 0:
        row = rows[failed].tolist()
        check(libjpeg.complaint(spare), memory(row[HEAD], row[SIZE]), row[START])
        _read_rare(kind, job._replace(rows=rows[failed : failed + 1]))
        rows = rows[failed + 1 :]


@kernel
def _decode(rows: Ints, room: Bytes) -> int:
    """Returns the first row that fails, or -1."""
    for k, row in enumerate(rows):
        shape = row[CHANNELS], row[HEIGHT], row[WIDTH]
        if not libjpeg.decode(row[HEAD], row[SIZE], shape, row[SAMPLES], room):
            return k
        inks = array_at(row[SAMPLES], (shape[0] == 4) * 4 * shape[1] * shape[2], np.uint8)
        for i in range(len(inks)):  # as Adobe's programs began, CMYK is stored inverted
            inks[i] = ~inks[i]
    return -1


@one_by_one
def _read_rare(data: Any, out: Array, row: Row) -> Array:
    """This decoder takes more forms, but passes over damage."""
    if not _END.search(data, row[START]):
        raise Damaged("it has no end marker")
    wanted = None if row[CHANNELS] == 1 or row[_LOSSLESS] else _SPACES[row[CHANNELS]].upper()
    pixels = imagecodecs.jpeg8_decode(data, outcolorspace=wanted)
    pixels = (1 << row[BITS]) - 1 - pixels if row[CHANNELS] == 4 else pixels
    return pixels if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def check(complaint: str, data: Any, scan: int) -> None:
    """Raise if libjpeg's complaint is about the pixels, not an oddity that cameras write."""
    if (stray := _STRAY.search(complaint)) is None:
        damage = re.search("corrupt|premature|inconsistent", complaint, re.IGNORECASE) is not None
    elif stray[2] != "d9":
        damage = "d0" <= stray[2] <= "d7"
    else:
        end = _END.search(data, scan)  # zeros before the end are padding; other bytes were pixels
        damage = end is None or any(data[end.start() - int(stray[1]) : end.start()])
    if damage:
        raise Damaged(complaint)
