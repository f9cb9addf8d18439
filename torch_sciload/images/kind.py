"""What a format tells of the images that share a key, and how it is asked for their samples."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core import buffers
from ..core.jit import kernel
from ..core.source import Source
from ..core.syscalls import Bytes, Ints
from ..core.threads import PIECE_BYTES, run
from .columns import HEAD, HEIGHT, HELD, SAMPLES, WIDTH
from .table import Damaged, memory

Array = NDArray[Any]
Row = Sequence[int]
U8, U16 = np.dtype(np.uint8), np.dtype(np.uint16)
SPACES = {1: "gray", 2: "gray_alpha", 3: "rgb", 4: "rgba"}  # by the number of channels
DECODE_COST = 16  # decompressing a byte takes about as long as copying this many
ROOM_BYTES = 1 << 21

_rooms = threading.local()


class Job(NamedTuple):
    """Rows to read, the threads that may share each, and their file if Python opened it."""

    rows: Ints
    threads: int
    source: Source | None


class Kind(NamedTuple):
    """Images of any size whose samples are stored in one way.

    ``read(kind, job)`` writes each row's native samples at its `SAMPLES`, as `samples` lays them
    out. If they need not be `developed`, it may point `SAMPLES` at the file instead.
    """

    channels: int
    dtype: np.dtype[Any]
    space: str  # a source of `convert_color`; with a palette, that of its colours
    read: Callable[["Kind", Job], None]
    step: int  # the samples in a stored pixel; 1 for planes
    white: int | None = None  # the largest value, if it is not the dtype's
    palette: Callable[[Ints], Bytes] | None = None  # a row's colours, (count, 3 or 4)
    order: tuple[int, ...] | None = None  # the sample that holds each channel
    negative: bool = False  # whether 0 is white

    def samples(self, row: Row | Ints) -> Array:
        """A row's room: ``(H, W, step)``, or for several planes, ``(C, H, W)``."""
        height, width = row[HEIGHT], row[WIDTH]
        planes = self.channels > self.step and self.order is None
        shape = (self.channels, height, width) if planes else (height, width, self.step)
        size = shape[0] * shape[1] * shape[2] * self.dtype.itemsize
        return np.ndarray(shape, self.dtype, memory(int(row[SAMPLES]), int(size), True))

    def planes(self, row: Row | Ints) -> Array:
        """`samples`, viewed with channels first."""
        samples = self.samples(row)
        return samples if self.channels > self.step else samples.transpose(2, 0, 1)


def one_by_one(decode: Callable[[Any, Array, Row], Array]) -> Callable[[Kind, Job], None]:
    """A `Kind.read` of a library's ``decode(data, out, row)``, which fills ``out`` or another."""

    def read(kind: Kind, job: Job) -> None:
        for row in job.rows.tolist():
            out = kind.samples(row)
            if (pixels := decode(memory(row[HEAD], row[HELD]), out, row)) is not out:
                store(pixels, out)

    return read


def store(pixels: Array, out: Array) -> None:
    """Copy what a library gave, if it is what the header promised."""
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.shape != out.shape or pixels.dtype not in (out.dtype, bool):
        raise Damaged(
            f"its header gives {out.shape} of {out.dtype}, but its pixels are {pixels.shape} of "
            f"{pixels.dtype}"
        )
    out[...] = pixels


def shares(cost: int, threads: int) -> int:
    """How many threads some work is worth, given its cost in bytes copied."""
    return 1 if threads == 1 else max(1, min(threads, cost // PIECE_BYTES))


def share(work: Callable[..., object], arguments: tuple[Any, ...], cost: int, threads: int) -> None:
    """Call ``work(*arguments, part, parts)`` for each part, on the threads that it is worth."""
    if threads == 1 or (parts := shares(cost, threads)) == 1:
        work(*arguments, 0, 1)
    else:
        run(lambda part: work(*arguments, part, parts), range(parts), parts)


def room(use: str, size: int) -> Bytes:
    """At least ``size`` warm bytes, good until this thread next asks for the same ``use``."""
    if size > ROOM_BYTES:
        return buffers.empty((size,), U8, scratch=True)
    if (kept := getattr(_rooms, use, None)) is None:
        setattr(_rooms, use, kept := np.empty(ROOM_BYTES, U8))
    return kept


def developed(stored: Kind) -> Kind:
    """The same images with palettes expanded, 0 as black, and at least 8 bits to a sample."""
    white, palette = stored.white or 255, stored.palette
    negative = stored.negative and stored.white is not None
    top = min(white, 255)
    levels = ((np.arange(top + 1) * 255 + top // 2) // top).astype(U8)

    def adjust(kind: Kind, job: Job) -> None:
        stored.read(stored, job)
        for row in job.rows:
            if negative:
                gray = kind.planes(row)[: 1 if kind.space == "gray_alpha" else None]
                np.subtract(white, gray, out=gray)
            if white < 255:
                samples = kind.samples(row).ravel()
                look_up(samples.copy(), levels, samples)

    def expand(kind: Kind, job: Job) -> None:
        stored.read(stored, job)
        assert palette is not None
        for row in job.rows:
            given, out, entries = stored.planes(row).copy(), kind.samples(row), palette(row)
            colours = np.empty((len(entries), 4), U8)
            colours[:, : entries.shape[1]] = entries
            look_up(given[0].ravel(), colours.view(np.uint32).ravel(), out.view(np.uint32).ravel())
            if len(given) > 1:
                out[..., 3] = levels[given[1]]

    if palette is not None:
        return Kind(3 + (stored.space == "rgba"), U8, stored.space, expand, 4)
    if negative or white < 255:
        return stored._replace(read=adjust, white=max(white, 255))
    return stored


@kernel
def look_up(indices: Array, colours: Array, out: Array) -> None:
    """``out[:] = colours[indices]``, in one dimension."""
    largest = indices[0]
    for i in range(len(indices)):
        largest = max(largest, indices[i])
    if largest >= len(colours):
        raise Damaged("a pixel has a colour that its palette lacks")
    for i in range(len(indices)):
        out[i] = colours[indices[i]]
