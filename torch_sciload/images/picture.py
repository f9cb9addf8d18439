"""What a codec tells of an image before decoding it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core import buffers
from ..core.syscalls import Ints

Array = NDArray[Any]
U8, U16 = np.dtype(np.uint8), np.dtype(np.uint16)
SPACES = {1: "gray", 2: "gray_alpha", 3: "rgb", 4: "rgba"}  # by the number of channels
COPY, PNG, TIFF = range(3)  # the kinds of `Form`
MOST_HEADER_BYTES = 4096  # that `COPY` compares
DECODE_COST = 16  # decompressing a byte takes about as long as copying this many


class Unsupported(Exception):
    """A sound file that cannot be decoded as asked. The message has the remedy."""


class Form(NamedTuple):
    """All that a kernel needs to read a file, and any other whose header says the same."""

    kind: int
    numbers: Ints  # for the kernel of that kind
    nbytes: int  # of the samples that it writes
    start: int  # where the first of them is
    strides: tuple[int, int, int]
    room: int  # how many bytes it needs to work in
    cost: int  # in bytes copied
    decode: Callable[[Array, Array], object] | None = None  # from a whole file to its samples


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
    form: Callable[[], Form | None] | None = None
    stack: "Callable[[int | None], Stack | None] | None" = None  # given the most pages to look at
    depth: int = 1  # how many pages it is made of, one above another


class Stack(NamedTuple):
    """Pages that are alike, and so can be read as one picture."""

    pages: int
    take: Callable[[Sequence[int]], Picture]


def scratch(shape: tuple[int, ...], dtype: np.dtype[Any] = U8) -> Array:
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
