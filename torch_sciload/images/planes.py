"""From samples as codecs give them to one upright plane for each channel."""

from typing import Any

import numpy as np

from ..core.jit import address_of, array_at, kernel
from ..core.syscalls import Bytes, Ints
from .columns import HEIGHT, ORIENTATION, SAMPLES, TARGET, WIDTH

_RGB_AND_BGR = (0, 1, 2), (2, 1, 0)
_RUN, _TILE = 4096, 64  # how many pixels stay in the cache: in a row, and along a square's side


@kernel
def allot(rows: Ints, room: Bytes, size: int) -> None:
    """Give each row ``size`` bytes of ``room`` for its `SAMPLES`; with 0, its `TARGET`."""
    for k, row in enumerate(rows):
        row[SAMPLES] = address_of(room) + k * size if size else row[TARGET]


@kernel
def arrange(
    rows: Ints, picks: Ints, step: int, turn: bool, apart: int, like: Any, part: int, parts: int
) -> None:
    """Copy one of ``parts`` of each row's picked samples to its `TARGET`.

    Samples are as wide as those of ``like``. Planes are ``apart`` samples apart; with 0, adjacent.
    """
    for row in rows:
        area = row[HEIGHT] * row[WIDTH]
        planes = array_at(row[TARGET], (len(picks) - 1) * apart + len(picks) * area, like.dtype)
        plane, gap = like.itemsize * (area if step == 1 else 1), apart or area
        if turn and row[ORIENTATION] > 1:
            for k, pick in enumerate(picks):
                given = array_at(row[SAMPLES] + pick * plane, area * step, like.dtype)
                _turn(given, step, row, planes[k * gap :], part, parts)
            continue
        first, last = area * part // parts, area * (part + 1) // parts
        if 3 <= step <= 4 and len(picks) == 3 and (picks[0], picks[1], picks[2]) in _RGB_AND_BGR:
            given = array_at(row[SAMPLES], area * step, like.dtype)[first * step :]
            red, blue = planes[picks[0] * gap + first :], planes[picks[2] * gap + first :]
            _split(given, step, red, planes[gap + first : gap + last], blue)
            continue
        for start in range(first, last, _RUN):
            for k, pick in enumerate(picks):
                given = array_at(row[SAMPLES] + pick * plane, area * step, like.dtype)
                deal(
                    given[start * step :],
                    step,
                    planes[k * gap + start :][: min(_RUN, last - start)],
                )


@kernel
def _split(given: Any, step: int, first: Any, second: Any, third: Any) -> None:
    """`deal` three samples of each pixel at once, which is twice as quick."""
    if step == 3:
        for i in range(len(second)):
            first[i], second[i], third[i] = given[3 * i], given[3 * i + 1], given[3 * i + 2]
    else:
        for i in range(len(second)):
            first[i], second[i], third[i] = given[4 * i], given[4 * i + 1], given[4 * i + 2]


@kernel
def deal(given: Any, step: int, to: Any) -> None:
    """Take every ``step``-th sample. A constant step lets a loop use vectors."""
    if step == 1:
        for i in range(len(to)):
            to[i] = given[i]
    elif step == 3:
        for i in range(len(to)):
            to[i] = given[3 * i]
    elif step == 4:
        for i in range(len(to)):
            to[i] = given[4 * i]
    else:
        for i in range(len(to)):
            to[i] = given[np.uint64(step * i)]


@kernel
def _turn(given: Any, step: int, row: Ints, plane: Any, part: int, parts: int) -> None:
    """Write a plane as EXIF's and TIFF's orientations, 2 to 8, say to show it."""
    height, width, down, across, origin = row[HEIGHT], row[WIDTH], step * row[WIDTH], step, 0
    if row[ORIENTATION] in (3, 4, 6, 7):
        origin, down = (height - 1) * down, -down
    if row[ORIENTATION] in (2, 3, 7, 8):
        origin, across = origin + (width - 1) * across, -across
    if row[ORIENTATION] > 4:
        height, width, down, across = width, height, across, down
    bottom = height * (part + 1) // parts
    for top in range(height * part // parts, bottom, _TILE):
        for left in range(0, width, _TILE):
            for y in range(top, min(top + _TILE, bottom)):
                to, at = plane[y * width + left :], origin + y * down + left * across
                for x in range(min(_TILE, width - left)):
                    to[x] = given[np.uint64(at + x * across)]


@kernel
def remove_ink(images: Bytes) -> None:
    """Make the first three of each image's flat planes of CMYK into red, green and blue."""
    for planes in images:
        black = planes[3]
        for plane in planes[:3]:
            for i in range(len(plane)):
                plane[i] = np.uint16((255 - plane[i]) * (255 - black[i]) + 127) // 255


@kernel
def widen(given: Bytes, bits: int, to: Bytes) -> None:
    """Give each sample of 1, 2 or 4 bits a byte."""
    for x in range(len(to)):
        at = np.uint64(x * bits)
        to[x] = given[at >> np.uint64(3)] >> 8 - bits - (x * bits & 7) & (1 << bits) - 1
