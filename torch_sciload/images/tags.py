"""TIFF's directories of tags, which are also the form of EXIF."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.syscalls import Ints
from .encoded import Damaged, Encoded, View

_CODES = {1: "B", 2: "B", 3: "H", 4: "I", 6: "b", 7: "B", 8: "h", 9: "i", 13: "I", 16: "Q", 18: "Q"}

STRIP_OFFSETS, STRIP_SIZES, TILE_OFFSETS, TILE_SIZES, DESCRIPTION = 273, 279, 324, 325, 270
# Every other tag that is read must be here: files that agree on these are read alike.
MEANINGS = (
    *(SUBFILE := 254, OLD_SUBFILE := 255, WIDTH := 256, HEIGHT := 257, BITS := 258),
    *(COMPRESSION := 259, PHOTOMETRIC := 262, FILL_ORDER := 266, ORIENTATION := 274),
    *(SAMPLES := 277, STRIP_ROWS := 278, PLANAR := 284, PREDICTOR := 317, PALETTE := 320),
    *(TILE_WIDTH := 322, TILE_HEIGHT := 323, INK_SET := 332, EXTRA_SAMPLES := 338),
    *(FORMAT := 339, DEPTH := 32997),
)


class Tags:
    """One directory. A value is parsed only when it is asked for."""

    def __init__(self, data: Encoded, order: str, big: bool, offset: int, first: bool) -> None:
        self.data, self.order, self.offset, self.first = data, order, offset, first
        count, entry, link = ("Q", "HHQ8s", "Q") if big else ("H", "HHI4s", "I")
        start, size, word = (8, 20, 8) if big else (2, 12, 4)
        (entries,) = struct.unpack(order + count, data.at(offset, start))
        table = data.at(offset + start, entries * size + word)
        self._entries = {e[0]: e for e in struct.iter_unpack(order + entry, table[:-word])}
        self._link = order + link
        self.following: int = struct.unpack(self._link, table[-word:])[0]

    def __contains__(self, tag: int) -> bool:
        return tag in self._entries

    def raw(self, tag: int) -> bytes | memoryview:
        """The bytes of a tag of integers or text; none if it is absent."""
        _, kind, count, value = self._entries.get(tag, (tag, 1, 0, b""))
        if kind not in _CODES:
            raise Damaged(f"tag {tag} should hold integers, but has type {kind}")
        size = count * struct.calcsize(_CODES[kind])
        if size <= len(value):
            return bytes(value[:size])
        return self.data.at(struct.unpack(self._link, value)[0], size)

    def numbers(self, tag: int) -> tuple[int, ...]:
        """A tag's integers; none if it is absent."""
        if (entry := self._entries.get(tag)) is None:
            return ()
        raw = self.raw(tag)
        return struct.unpack(f"{self.order}{entry[2]}{_CODES[entry[1]]}", raw)

    def array(self, tag: int, otherwise: int) -> Ints:
        """The `numbers` of one tag or else of another, as int64."""
        tag = tag if tag in self._entries else otherwise
        raw, kind = self.raw(tag), self._entries.get(tag, (tag, 1))[1]
        return np.frombuffer(raw, self.order + _CODES[kind]).astype(np.int64)

    def number(self, tag: int, default: int = 0) -> int:
        """A tag's first integer."""
        entry: Any = self._entries.get(tag)
        if entry is None:
            return default
        if entry[2] == 1 and entry[1] in (3, 4):  # by far the most usual
            value = entry[3][: 2 * entry[1] - 4]
            return int.from_bytes(value, "little" if self.order == "<" else "big")
        return (*self.numbers(tag), default)[0]

    def orientation(self) -> int:
        """From 1 to 8. Cameras write 0 for "unknown"."""
        value = self.number(ORIENTATION, 1)
        return value if 1 <= value <= 8 else 1


def directories(data: Encoded) -> Iterator[Tags]:
    """The chain of directories of a TIFF or BigTIFF file."""
    head = data.at(0, 8)
    order = "<" if head[:2] == b"II" else ">"
    version, offset = struct.unpack(order + "HI", head[2:])
    if big := version == 43:
        (offset,) = struct.unpack(order + "Q", data.at(8, 8))
    seen = set()
    while offset:
        if offset in seen:
            raise Damaged("its chain of pages is a loop")
        seen.add(offset)
        yield (tags := Tags(data, order, big, offset, len(seen) == 1))
        offset = tags.following


def exif_orientation(exif: View) -> int:
    """The orientation in an EXIF block. As in viewers, a block that cannot be read has none."""
    try:
        return next(directories(Encoded(exif[6:] if exif[:4] == b"Exif" else exif))).orientation()
    except (Damaged, StopIteration):
        return 1
