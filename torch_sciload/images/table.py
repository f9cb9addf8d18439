"""The table of images (see `columns`): reading the file of a row, and sorting rows."""

import ctypes
from typing import Any

import numpy as np

from ..core.jit import address_of, array_at, copy_bytes, kernel
from ..core.syscalls import Bytes, Ints, read_at
from .columns import AT, FORMAT, HANDLE, HEAD, HEIGHT, HELD, POSITION, SCANNED, SIZE, WIDTH

UNKNOWN, JPEG, PNG, TIFF, JPEG_2000, BMP, PNM, WEBP = range(8)

_PNG, _BMP, _P1, _RIFF, _WEBP = map(int.from_bytes, b"\x89PNG BM P1 RIFF WEBP".split())
_TIFF = tuple(map(int.from_bytes, b"II*\0 II+\0 MM\0* MM\0+".split()))
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ, _WRITE = 0x100, 0x200


class Damaged(Exception):
    """A codec's complaint about a file. The decoder adds the file's name and the remedy."""


class Unsupported(Exception):
    """A sound file that cannot be decoded as asked. The message has the remedy."""


class Unreadable(Exception):
    """A handle did not give bytes that its file should have."""


def memory(address: int, size: int, writable: bool = False) -> Any:
    """A memoryview of memory that the caller keeps alive."""
    return _view(address, size, _WRITE if writable else _READ)


def part(row: Ints, offset: int, size: int) -> Bytes:
    """A copy of some of a file's bytes."""
    require(row, offset, size)
    fetch(row, offset, size, where(out := np.empty(size, np.uint8)))
    return out


@kernel
def where(array: Bytes) -> int:
    """The address of an array, read-only or not."""
    return address_of(array)


@kernel
def require(row: Ints, offset: int, size: int) -> None:
    """Raise unless the file has ``size`` bytes from ``offset``."""
    if offset < 0 or size < 0 or size > row[SIZE] - offset:
        row[AT] = offset + size
        raise Damaged("it ends before its data do")


@kernel
def fetch(row: Ints, offset: int, size: int, target: int) -> None:
    """Put ``size`` bytes from ``offset`` at an address."""
    require(row, offset, size)
    held = max(0, min(size, row[HELD] - offset))
    copy_bytes(target, row[HEAD] + offset, held)
    if not read_at(row[HANDLE], target + held, size - held, offset + held):
        raise Unreadable


@kernel
def integer(address: int, width: int, big_endian: bool) -> int:
    """The unsigned number in ``width`` bytes of memory."""
    value, data = 0, array_at(address, width, np.uint8)
    for k in range(width):
        value = value << 8 | data[k if big_endian else width - 1 - k]
    return value


@kernel
def number(row: Ints, offset: int, width: int, big_endian: bool) -> int:
    """The unsigned number in ``width`` bytes of a file that is held whole."""
    require(row, offset, width)
    return integer(row[HEAD] + offset, width, big_endian)


@kernel
def identify(rows: Ints) -> None:
    """Tell each file's `FORMAT` from its first bytes."""
    for row in rows:
        row[:SCANNED] = 0
        held = min(row[HELD], 4)
        first = integer(row[HEAD], held, True) << 8 * (4 - held)
        third = integer(row[HEAD] + 8, 4, True) if row[HELD] >= 12 else 0
        after = first >> 8 & 255
        if first >> 8 == 0xFFD8FF:
            row[FORMAT] = JPEG
        elif first == _PNG:
            row[FORMAT] = PNG
        elif first in _TIFF:
            row[FORMAT] = TIFF
        elif first == 0xFF4FFF51 or (first == 12 and third == 0x0D0A870A):
            row[FORMAT] = JPEG_2000
        elif first >> 16 == _BMP:
            row[FORMAT] = BMP
        elif _P1 <= first >> 16 < _P1 + 6 and (9 <= after <= 13 or after in (32, 35)):
            row[FORMAT] = PNM
        elif first == _RIFF and third == _WEBP:
            row[FORMAT] = WEBP


@kernel
def measure(rows: Ints) -> tuple[int, int, int]:
    """The height and width of the largest image; and if the rows are a block, its `POSITION`.

    A block's images have one size, and follow each other in the batch. Otherwise this gives -1.
    """
    height, width, block = 0, 0, True
    for k, row in enumerate(rows):
        if row[HEIGHT] < 1 or row[WIDTH] < 1:
            raise Damaged("its width or its height is 0")
        if float(row[HEIGHT]) * row[WIDTH] > float(height) * width:
            height, width = row[HEIGHT], row[WIDTH]
        block &= row[HEIGHT] == rows[0, HEIGHT] and row[WIDTH] == rows[0, WIDTH]
        block &= row[POSITION] == rows[0, POSITION] + k
    return height, width, rows[0, POSITION] if block else -1


@kernel
def spread(rows: Ints, column: int, first: int, step: int) -> None:
    """Fill a column with evenly spaced numbers."""
    for k in range(len(rows)):
        rows[k, column] = first + k * step


def grouped(rows: Ints, columns: int) -> list[tuple[bytes, Ints]]:
    """The rows that agree on their first columns, each with the bytes of those."""
    keys, size = rows[:, :columns].tobytes(), 8 * columns
    if len(keys) == size or keys == keys[:size] * len(rows):
        return [(keys[:size], rows)]
    groups: dict[bytes, list[int]] = {}
    for k in range(len(rows)):
        groups.setdefault(keys[k * size : (k + 1) * size], []).append(k)
    return [(key, rows.take(members, 0)) for key, members in groups.items()]
