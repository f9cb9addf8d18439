"""The stored samples of one TIFF page. The usual forms are read here; tifffile reads the rest."""

import copy
import math

import numpy as np

from ..core import threads as pool
from ..core.syscalls import Ints
from . import blocks, lzw
from . import tags as tag
from .encoded import Damaged
from .picture import DECODE_COST, TIFF, U8, Array, Form, Unsupported, scratch

MOST_ALIKE_BLOCKS = 4096
_KINDS = {1: "u", 2: "i", 3: "f", 4: "u", 6: "c"}
_MOST_TILE_BYTES = 1 << 28  # of a tile far larger than its image


class Layout:
    """Where a page's samples are: a grid of blocks, which are strips or tiles, for each plane."""

    def __init__(self, tags: tag.Tags) -> None:
        self._tags, number = tags, tags.number
        channels, height, width = number(tag.SAMPLES, 1), number(tag.HEIGHT), number(tag.WIDTH)
        self.shape, self.compression = (channels, height, width), number(tag.COMPRESSION, 1)
        self.bits, kind = number(tag.BITS, 1), _KINDS.get(number(tag.FORMAT, 1))
        if kind is None or (
            channels > 1 and any(len(set(tags.numbers(t))) > 1 for t in (tag.BITS, tag.FORMAT))
        ):
            raise Unsupported("its samples have no one dtype. Save it with plain samples.")
        self.dtype = np.dtype(f"{kind}{1 << max(0, (self.bits - 1).bit_length() - 3)}")
        self.planar = channels == 1 or number(tag.PLANAR, 1) == 2
        self.offsets = tags.numbers(tag.TILE_OFFSETS) or tags.numbers(tag.STRIP_OFFSETS)
        self.sizes = tags.numbers(tag.TILE_SIZES) or tags.numbers(tag.STRIP_SIZES)
        self._rows = number(tag.TILE_HEIGHT) or min(number(tag.STRIP_ROWS) or height, height)
        self._columns = number(tag.TILE_WIDTH, width)
        self._step = self.dtype.itemsize * (1 if self.planar else channels)
        self._nbytes = channels * height * width * self.dtype.itemsize
        self._cost = self._nbytes * (1 if self.compression == 1 else DECODE_COST)

    def moved(self, pages: int) -> "Layout":
        """The layout of a later page, where pages lie end to end."""
        layout, shift = copy.copy(self), pages * sum(self.sizes)
        layout.offsets = tuple(offset + shift for offset in self.offsets)
        return layout

    def check(self) -> int:
        """Raise unless the file holds every block. Returns where the last of them ends."""
        (channels, height, width), rows, columns = self.shape, self._rows, self._columns
        if min(rows, columns) < 1 or rows * columns * self._step > max(
            4 * self._nbytes, _MOST_TILE_BYTES
        ):
            raise Damaged(f"its tiles are {rows} by {columns}")
        count = (channels if self.planar else 1) * -(-height // rows) * -(-width // columns)
        if not len(self.offsets) == len(self.sizes) == count or min(self.offsets + self.sizes) < 0:
            raise Damaged(f"it should give the place and size of {count} strips or tiles")
        self._tags.data.require(end := max(map(int.__add__, self.offsets, self.sizes)))
        return end

    def _page(self) -> list[int] | None:
        """The numbers that `blocks` takes, if it can read the page."""
        size, predictor = self.dtype.itemsize, self._tags.number(tag.PREDICTOR, 1)
        if (
            self.compression not in blocks.COMPRESSIONS
            or self.bits != 8 * size
            or self.dtype.kind == "c"
            or not 1 <= predictor <= (1 if self.compression == 1 else 2 + (self.dtype.kind == "f"))
            or self._tags.number(tag.FILL_ORDER, 1) != 1
            or 0 in self.sizes  # a sparse file
        ):
            return None
        grid, swap = (self._rows, self._columns), size if self._tags.order == ">" else 1
        return [*self.shape[1:], *grid, self._step, size, swap, self.compression, predictor]

    def _room(self, stored: int) -> int:
        return (self._rows + 1) * self._columns * self._step + stored

    def form(self) -> Form | None:
        """As `Picture.form`."""
        if (page := self._page()) is None or len(self.sizes) > MOST_ALIKE_BLOCKS:
            return None
        room, mark = self._room(self._room(0) * 3 // 2 + (1 << 15)), _words(blocks.MARK_WORDS)
        offsets, sizes = _words(len(self.sizes)), _words(len(self.sizes))
        length = blocks.describe(self._tags.data.numbers(), scratch((room,)), offsets, sizes, mark)
        if not length or (*offsets, *sizes) != self.offsets + self.sizes:
            return None
        numbers, (_, height, width) = np.array([*page, len(sizes), *mark[:length]]), self.shape
        apart = height * width * self._step if self.planar else self.dtype.itemsize
        strides = apart, width * self._step, self._step
        return Form(TIFF, numbers, self._nbytes, 0, strides, room, self._cost)

    def read(self, out: Array | None, threads: int) -> Array:
        """The native ``(C, H, W)`` samples, as `Picture.read` gives them."""
        data, end = self._tags.data, self.check()
        if (numbers := self._page()) is None:
            return self._read_rare()
        channels, height, width = self.shape
        shape = (channels, height, width, 1) if self.planar else (1, height, width, channels)
        direct = out if self.planar else None
        pixels = scratch(shape, self.dtype) if direct is None else direct
        page, offsets, sizes = np.array(numbers), np.array(self.offsets), np.array(self.sizes)
        file, flat, item = data.numbers(), pixels.reshape(-1).view(U8), pixels.itemsize
        results: list[int] = []
        if data.source is not None and end > len(data.head):
            data.source.prefetch(offsets, sizes)

        def read_run(piece: slice) -> None:
            part, offset = flat[piece.start * item : piece.stop * item], piece.start * item
            results.append(-blocks.read_run(file, self.offsets[0] + offset, numbers[6], part))

        def read_blocks(piece: slice) -> None:
            room, table = scratch((self._room(max(self.sizes)),)), _words(lzw.TABLE_WORDS)
            span = piece.start, piece.stop
            results.append(blocks.read_blocks(file, page, offsets, sizes, *span, room, flat, table))

        if blocks.is_one_run(page, offsets, sizes, self._nbytes):
            pool.run(read_run, pool.split(pixels.size, self._cost, threads), threads)
        else:
            pool.run(read_blocks, pool.split(len(sizes), self._cost, threads), threads)
        if (bad := max(results)) >= 0:
            data.at(self.offsets[bad], self.sizes[bad])  # raises if reading is what failed
            raise Damaged(f"strip or tile {bad} does not give all of its pixels")
        if blocks.ODD in results:
            return self._read_rare()
        return _planes(pixels) if direct is None else direct

    def _read_rare(self) -> Array:
        import tifffile

        tags = self._tags
        if any(bool(offset) != bool(size) for offset, size in zip(self.offsets, self.sizes)):
            raise Damaged("a strip or tile has no place or no size")
        with tifffile.TiffFile(tags.data.file(), is_ome=False, is_lsm=False) as file:
            file.filehandle.seek(tags.offset)
            page = tifffile.TiffPage(file, 0)
            if math.prod(page.shaped) != math.prod(self.shape):
                raise Damaged("its tags disagree about its size")
            page.dataoffsets = self.offsets
            pixels = _planes(page.asarray(squeeze=False, maxworkers=1)[:, 0])
        return pixels.astype(U8) if pixels.dtype == bool else pixels


def _words(count: int) -> Ints:
    return np.empty(count, np.int64)


def _planes(pixels: Array) -> Array:
    """``(C, H, W)``, from ``(planes, H, W, samples)`` with one plane or one sample."""
    return pixels[..., 0] if pixels.shape[3] == 1 else pixels[0].transpose(2, 0, 1)
