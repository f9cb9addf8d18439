"""PBM, PGM and PPM, plain or raw."""

import re
from typing import Any

import numpy as np

from ..core.jit import char, kernel
from ..core.syscalls import Ints, swap_in_place
from .columns import (
    CHANNELS,
    FRAMES,
    HEAD,
    HEIGHT,
    OWN,
    OWN_KEY,
    SAMPLES,
    SIZE,
    START,
    TARGET,
    WIDTH,
)
from .kind import SPACES, U8, U16, Array, Job, Kind, Row, one_by_one
from .table import Damaged, fetch, number, require

NAME = "PNM"
_TYPE, _WHITE, _NBYTES = OWN_KEY, OWN_KEY + 1, OWN


@kernel
def scan(rows: Ints) -> None:
    """Read each file's header, and count the raw pictures that follow each other."""
    for row in rows:
        form, width, height, white, start, size = _header(row, 0)
        row[_TYPE], row[_WHITE], row[CHANNELS] = form, white, 1 if form % 3 else 3
        row[HEIGHT], row[WIDTH], row[START], row[_NBYTES] = height, width, start, size
        row[FRAMES], at = 1, start + size
        while form > 3 and at + 3 < row[SIZE]:
            if _is_space(number(row, at, 1, True)):
                at += 1
            elif number(row, at, 2, True) == number(row, 0, 2, True):
                start, size = _header(row, at)[4:]
                row[FRAMES], at = row[FRAMES] + 1, start + size
            else:
                break


@kernel
def _is_space(byte: int) -> bool:
    return byte == 32 or 9 <= byte <= 13


@kernel
def _header(row: Ints, at: int) -> tuple[int, int, int, int, int, int]:
    """A picture's type, width, height and largest value; and the place and size of raw pixels."""
    form, at = number(row, at + 1, 1, True) - char("0"), at + 2
    fields, count, value, comment = (0, 0, 0), 0, -1, False
    while count < (2 if form % 3 == 1 else 3):
        byte, at = number(row, at, 1, True), at + 1
        comment = byte == char("#") or (comment and byte not in (10, 13))
        if comment:
            continue
        if char("0") <= byte <= char("9") and value < 1 << 26:
            value = max(value, 0) * 10 + byte - char("0")
        elif not _is_space(byte):
            raise Damaged("its header is not a width, a height and a largest value")
        elif value >= 0:
            fields, count, value = (fields[1], fields[2], value), count + 1, -1
    width, height, white = fields if count == 3 else (fields[1], fields[2], 1)
    line = (width + 7) // 8 if form == 4 else width * (1 if form % 3 else 3) * (1 + (white > 255))
    return form, width, height, white, at, height * line


def kind(key: Row) -> Kind:
    """What a key means."""
    channels, white = key[CHANNELS], key[_WHITE]
    if not 0 < white < 1 << 16:
        raise Damaged(f"its largest value is {white}")
    read = _read if key[_TYPE] > 4 else one_by_one(_decode)
    return Kind(channels, U16 if white > 255 else U8, SPACES[channels], read, channels, white)


def _decode(data: Any, out: Array, row: Row) -> Array:
    form, body = row[_TYPE], data[row[START] :]
    if form == 4:
        if len(body) < row[_NBYTES]:
            raise Damaged(f"its pixels should have {row[_NBYTES]:,} bytes, but have {len(body):,}")
        lines = np.frombuffer(body, U8, row[_NBYTES]).reshape(len(out), -1)
        return np.unpackbits(~lines, 1, row[WIDTH])
    text = re.sub(rb"#[^\r\n]*" + rb"|\s" * (form == 1), b"", body)
    values = np.frombuffer(text, U8) - 48 if form == 1 else np.fromstring(text, int, sep=" ")
    if len(values) != out.size or values.min() < 0 or (not text[-1:].isspace() and form > 1):
        raise Damaged(f"it should have {out.size:,} values, each ending in white space")
    _check(values, row[_WHITE])
    return (1 - values if form == 1 else values).astype(out.dtype).reshape(out.shape)


def _check(values: Array, white: int) -> None:
    if values.max() > white:
        raise Damaged(f"it holds {values.max()}, but its largest value should be {white}")


def _read(kind: Kind, job: Job) -> None:
    _place(job.rows)
    if kind.white and kind.white not in (255, 65535):
        for row in job.rows:
            _check(kind.samples(row), kind.white)


@kernel
def _place(rows: Ints) -> None:
    for row in rows:
        require(row, row[START], row[_NBYTES])
        if row[_WHITE] == 255 and row[SAMPLES] != row[TARGET]:
            row[SAMPLES] = row[HEAD] + row[START]
        else:
            fetch(row, row[START], row[_NBYTES], row[SAMPLES])
            swap_in_place(row[SAMPLES], row[_NBYTES], 1 + (row[_WHITE] > 255), 0)
