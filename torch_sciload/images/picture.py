"""What a codec is given, and what it tells of an image before decoding it."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core import buffers
from ..core.source import Source, address

Array = NDArray[Any]
U8, U16 = np.dtype(np.uint8), np.dtype(np.uint16)
SPACES = {1: "gray", 2: "gray_alpha", 3: "rgb", 4: "rgba"}  # by the number of channels


class Damaged(Exception):
    """A codec's complaint about a file. The decoder adds the file's name and the remedy."""


class Unsupported(Exception):
    """A sound file that cannot be decoded as asked. The message has the remedy."""


class Encoded:
    """A file's bytes: all of them, or the first few and the source of the rest."""

    def __init__(self, head: memoryview, source: Source | None = None) -> None:
        self.head, self._source = head.toreadonly(), source
        self.size = len(head) if source is None else source.size

    def require(self, end: int) -> None:
        """Raise unless the file reaches byte ``end``."""
        if end > self.size:
            raise Damaged(f"its data should end at byte {end:,}, but it has {self.size:,} bytes")

    def at(self, offset: int, size: int) -> memoryview:
        """``size`` bytes from ``offset``."""
        if offset + size <= len(self.head):
            return self.head[offset : offset + size]
        self.require(offset + size)
        assert self._source is not None
        return self._source.read(offset, size).data.toreadonly()

    def whole(self) -> memoryview:
        """Every byte. They are then kept."""
        if len(self.head) < self.size:
            self.head = self.at(0, self.size)
        return self.head

    def read_into(self, offset: int, out: Array) -> None:
        """Fill a contiguous uint8 array from ``offset``."""
        if self._source is None or offset + len(out) <= len(self.head):
            out.data[:] = self.at(offset, len(out))
        else:
            run = np.array([[offset], [len(out)], [address(out)]])
            self._source.read_runs(run[0], run[1], run[2])

    def file(self) -> BinaryIO:
        """A file object, for another library."""
        return io.BytesIO(self.head) if self._source is None else self._source.file()


class Picture(NamedTuple):
    """One image or page, as its header describes it.

    ``read(out, threads)`` gives the pixels in ``shape`` and ``dtype``, with any strides. If
    ``out`` is not None, it is a contiguous array of that kind, which ``read`` may fill and return.
    """

    shape: tuple[int, int, int]  # channels, height, width
    dtype: np.dtype[Any]
    space: str  # a source of `convert_color`
    read: Callable[[Array | None, int], Array]
    orientation: int = 1
    white: int | None = None  # the largest value, if it is not the dtype's
    frames: int = 1  # of an animation, of which ``read`` gives the first


def scratch(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Room that never leaves this process."""
    return buffers.empty(shape, dtype, scratch=True)


def channels_first(pixels: Array) -> Array:
    """A ``(C, H, W)`` view of what a library gives: ``(H, W)`` or ``(H, W, C)``."""
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def stretched(pixels: Array, white: int) -> Array:
    """Samples of less than 8 bits as 0 to 255; others as they are."""
    if white >= 255:
        return pixels
    return ((pixels.astype(np.uint16) * 255 + white // 2) // white).astype(np.uint8)
