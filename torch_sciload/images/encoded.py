"""An image file's bytes, for Python and for kernels."""

import io
import os
from typing import Any, BinaryIO

import numpy as np

from ..core.jit import address_of, copy_bytes, kernel
from ..core.source import Source
from ..core.syscalls import CACHE_BYTES, Bytes, Ints, read_at

# To a kernel a file is four numbers: its handle, its size, where its first bytes are, and how many.
HANDLE, SIZE, HEAD, HELD = range(4)

View = Any  # a read-only memoryview, which compares with bytes and which codecs take


class Damaged(Exception):
    """A codec's complaint about a file. The decoder adds the file's name and the remedy."""


class Encoded:
    """All of a file's bytes, or the first few and the source of the rest."""

    def __init__(self, head: memoryview, source: Source | None = None) -> None:
        self.head, self.source = head, source  # the head is read-only
        self.size = len(head) if source is None else source.size

    def require(self, end: int) -> None:
        """Raise unless the file reaches byte ``end``."""
        if end > self.size:
            raise Damaged(f"its data should end at byte {end:,}, but it has {self.size:,} bytes")

    def at(self, offset: int, size: int) -> View:
        """``size`` bytes from ``offset``."""
        if offset >= 0 and offset + size <= len(self.head):
            return self.head[offset : offset + size]
        self.require(offset + size)
        if self.source is None or offset < 0:
            raise Damaged(f"it points to byte {offset:,}")
        return read(self.source, offset, size)

    def whole(self) -> View:
        """Every byte. They are then kept."""
        if len(self.head) < self.size:
            self.head = self.at(0, self.size)
        return self.head

    def numbers(self) -> Ints:
        """The file as kernels take it, good until `whole` is called."""
        handle = -1 if self.source is None else self.source.handle
        return np.array(
            [handle, self.size, _address(np.frombuffer(self.head, "B")), len(self.head)]
        )

    def file(self) -> BinaryIO:
        """A file object, for another library."""
        return io.BytesIO(self.head) if self.source is None else self.source.file()


def read(source: Source, offset: int, size: int) -> memoryview:
    """`Source.read`, with less overhead for small files."""
    if source.handle >= 0 and size <= CACHE_BYTES:
        try:
            if len(data := os.pread(source.handle, size, offset)) == size:
                return memoryview(data)
        except OSError:
            pass  # the source tries again, and words the error
    return source.read(offset, size).data.toreadonly()


@kernel
def _address(data: Bytes) -> int:
    return address_of(data)


@kernel
def fetch(file: Ints, offset: int, size: int, target: int) -> bool:
    """Put ``size`` bytes from ``offset`` at an address, if the file has them."""
    if offset < 0 or size < 0 or size > file[SIZE] - offset:
        return False
    held = max(0, min(size, file[HELD] - offset))
    copy_bytes(target, file[HEAD] + offset, held)
    return read_at(file[HANDLE], target + held, size - held, offset + held)


@kernel
def locate(file: Ints, offset: int, size: int, room: Bytes) -> tuple[int, int]:
    """The address of some bytes, where they lie or in ``room``, and their count: 0 on failure."""
    if offset >= 0 and 0 <= size <= file[HELD] - offset:
        return file[HEAD] + offset, size
    found = size <= len(room) and fetch(file, offset, size, address_of(room))
    return address_of(room), size * found


@kernel
def integer(data: Bytes, at: int, width: int, big_endian: bool) -> int:
    """The unsigned number in ``width`` bytes, which is 4 at most."""
    value = 0
    for k in range(width):
        value = value << 8 | data[at + (k if big_endian else width - 1 - k)]
    return value
