"""Walking a file's headers: what each HDU is, where its data lie, and which selector it answers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.jit import address_of, char, kernel
from ..core.syscalls import Bytes, read_at
from .cards import (
    BAD,
    CARD,
    LOGICAL,
    digest,
    find,
    integer,
    name,
    number,
    numbered,
    straighten,
    word,
    word_at,
)

BLOCK = 2880
MOST_HEADER_BYTES = 200_016 * CARD
MOST_HDUS = 100_000

OTHER, EMPTY, IMAGE, TILED, BINARY_TABLE, ASCII_TABLE = range(6)
NO_HEADER, NO_END, NO_ROOM, UNREADABLE = range(-1, -5, -1)

Record = Any  # one element of a structured array, whose fields a kernel has as attributes

HDU = np.dtype([(field, "i8") for field in ("index", "kind", "name", "version", "start", "length")])


@kernel
def read_header(handle: int, size: int, offset: int, buffer: Bytes) -> int:
    """Read the header at ``offset``. Returns its length up to END, or why there is none."""
    have = 0
    while True:
        goal = min(3 * max(have, BLOCK), len(buffer), size - offset)
        if goal < have + 8:
            return NO_HEADER if not have else NO_ROOM if goal < size - offset else NO_END
        if not read_at(handle, address_of(buffer) + have, goal - have, offset + have):
            return UNREADABLE
        first = word_at(buffer, 0)
        if first != word("XTENSION") and first != word("SIMPLE") and first != word("SIMPLE ="):
            return NO_HEADER
        for at in range(have, goal - 7, CARD):
            if at + CARD > goal or buffer[at + 8] != char("=") or buffer[at] == char(" "):
                keyword = word_at(buffer, at)
                if keyword == word("END") or (
                    keyword & 0xFFFFFF == word("END") & 0xFFFFFF and buffer[at + 3] < char("-")
                ):
                    return at
                plain = keyword == word("HISTORY") or keyword == word("COMMENT")
                if at + CARD <= goal and not plain and keyword != word("HIERARCH"):
                    straighten(buffer, at)
        have = goal


def header_at(reach: Callable[[int], tuple[int, int]], offset: int) -> tuple[int, Bytes]:
    """What `read_header` returns, and its buffer, which grows with the header.

    ``reach(end)`` gives the handle and size of a file, made to extend past ``end`` if it can be.
    """
    length, room = NO_ROOM, 9 * BLOCK
    while length == NO_ROOM and room < 9 * MOST_HEADER_BYTES:
        buffer = np.empty(min(room, MOST_HEADER_BYTES), np.uint8)
        length, room = read_header(*reach(offset + len(buffer) + 8), offset, buffer), 9 * room
    return length, buffer


@kernel
def is_bitpix(value: int) -> bool:
    """Whether the standard allows this BITPIX."""
    return abs(value) == 32 or abs(value) == 64 or value == 8 or value == 16


@kernel
def _is_true(cards: Bytes, keyword: int) -> bool:
    kind, value, _ = number(cards, find(cards, keyword, -1))
    return kind == LOGICAL and value == 1


@kernel
def describe(cards: Bytes, offset: int, index: int, hdu: Record) -> int:
    """Fill in an `HDU` from the header at ``offset``. Returns 0, or the word of a bad keyword."""
    bitpix, naxis = integer(cards, word("BITPIX"), 0), integer(cards, word("NAXIS"), 0)
    if not 0 <= naxis <= 999:
        return word("NAXIS")
    if naxis and not is_bitpix(bitpix):
        return word("BITPIX")
    primary = word_at(cards, 0) != word("XTENSION")
    values, groups = min(naxis, 1), False
    for axis in range(1, naxis + 1):
        length = integer(cards, numbered(word("NAXIS"), axis), BAD)
        if length < 0 or length > (1 << 56) // max(values, 1):
            return numbered(word("NAXIS"), axis)
        if axis == 1 and length == 0 and primary and _is_true(cards, word("GROUPS")):
            groups = True
        else:
            values *= length
    extension = name("IMAGE") if primary else digest(cards, 8)
    hdu.kind = OTHER
    if extension == name("IMAGE") and not groups:
        if not primary or _is_true(cards, word("SIMPLE")):
            hdu.kind = IMAGE if values else EMPTY
    elif extension == name("BINTABLE") or extension == name("A3DTABLE"):
        hdu.kind = BINARY_TABLE
        if _is_true(cards, word("ZIMAGE")):
            hdu.kind = TILED if values and integer(cards, word("ZNAXIS"), 1) else EMPTY
    elif extension == name("TABLE"):
        hdu.kind = ASCII_TABLE
    if naxis and (groups or not primary):
        heap, count = integer(cards, word("PCOUNT"), 0), integer(cards, word("GCOUNT"), 1)
        if not 0 <= heap < 1 << 56:
            return word("PCOUNT")
        if not 0 <= count <= (1 << 57) // max(values + heap, 1):
            return word("GCOUNT")
        values = (values + heap) * max(count, 1)
    place = find(cards, word("EXTNAME"), -1)
    hdu.name = digest(cards, place)
    if hdu.name == name("COMPRESSED_IMAGE") and find(cards, word("EXTNAME"), place) >= 0:
        hdu.name = digest(cards, find(cards, word("EXTNAME"), place))
    hdu.index, hdu.version = index, integer(cards, word("EXTVER"), 1) if place >= 0 else 1
    hdu.start, hdu.length = offset + (len(cards) // BLOCK + 1) * BLOCK, values * (abs(bitpix) // 8)
    return 0


@kernel
def next_offset(hdu: Record) -> int:
    """Where the header after an HDU starts."""
    return hdu.start + (hdu.length + BLOCK - 1) // BLOCK * BLOCK


@kernel
def answers(hdu: Record, index: int, title: int, version: int) -> bool:
    """Whether an HDU is one that a selector means, as `selectors.encoded` gives it."""
    if index >= 0:
        return hdu.index == index
    if title == 0:
        return hdu.kind == IMAGE or hdu.kind == TILED
    named = hdu.name == title or (hdu.index == 0 and title == name("PRIMARY"))
    return named and (version == -1 or version == hdu.version)
