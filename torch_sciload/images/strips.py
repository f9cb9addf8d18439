"""The stored samples of TIFF pages. The usual forms are read here; tifffile reads the rest."""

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
_TAG_BYTES = 1 << 15


class Layout:
    """Where a page's samples are: a grid of blocks, which are strips or tiles, for each plane.

    Attributes:
        offsets, sizes: Of the blocks, ``(pages, blocks)``. Several pages make one tall picture.
    """

    def __init__(self, tags: tag.Tags) -> None:
        self._tags, number = tags, tags.number
        channels, height, width = number(tag.SAMPLES, 1), number(tag.HEIGHT), number(tag.WIDTH)
        self.shape, self.compression = (channels, height, width), number(tag.COMPRESSION, 1)
        self.bits, kind = number(tag.BITS, 1), _KINDS.get(number(tag.FORMAT, 1))
        varied = channels > 1 and any(len(set(tags.numbers(t))) > 1 for t in (tag.BITS, tag.FORMAT))
        if kind is None or varied:
            raise Unsupported("its samples have no one dtype. Save it with plain samples.")
        self.dtype = np.dtype(f"{kind}{1 << max(0, (self.bits - 1).bit_length() - 3)}")
        self.planar = channels == 1 or number(tag.PLANAR, 1) == 2
        self.offsets = tags.array(tag.TILE_OFFSETS, tag.STRIP_OFFSETS)[None]
        self.sizes = tags.array(tag.TILE_SIZES, tag.STRIP_SIZES)[None]
        self._rows = number(tag.TILE_HEIGHT) or min(number(tag.STRIP_ROWS) or height, height)
        self._columns = number(tag.TILE_WIDTH, width)
        self._step = self.dtype.itemsize * (1 if self.planar else channels)
        self._nbytes = channels * height * width * self.dtype.itemsize
        self._cost = self._nbytes * (1 if self.compression == 1 else DECODE_COST)

    def at(self, offsets: Ints, sizes: Ints) -> "Layout":
        """The layout of pages like this one, whose blocks are elsewhere."""
        layout = copy.copy(self)
        layout.offsets, layout.sizes = offsets, sizes
        return layout

    def check(self) -> None:
        """Raise unless the file holds every block."""
        (channels, height, width), rows, columns = self.shape, self._rows, self._columns
        most = max(4 * self._nbytes, _MOST_TILE_BYTES)
        if min(rows, columns) < 1 or rows * columns * self._step > most:
            raise Damaged(f"its tiles are {rows} by {columns}")
        count = (channels if self.planar else 1) * -(-height // rows) * -(-width // columns)
        if not self.offsets.shape[1] == self.sizes.shape[1] == count:
            raise Damaged(f"it should give the place and size of {count} strips or tiles")
        self._tags.data.require(blocks.extent(self.offsets.ravel(), self.sizes.ravel()))

    def _page(self) -> list[int] | None:
        """The numbers that `blocks` takes, if it can read the page."""
        size, predictor = self.dtype.itemsize, self._tags.number(tag.PREDICTOR, 1)
        if (
            self.compression not in blocks.COMPRESSIONS
            or self.bits != 8 * size
            or self.dtype.kind == "c"
            or not 1 <= predictor <= (1 if self.compression == 1 else 2 + (self.dtype.kind == "f"))
            or self._tags.number(tag.FILL_ORDER, 1) != 1
        ):
            return None
        grid, swap = (self._rows, self._columns), size if self._tags.order == ">" else 1
        return [*self.shape[1:], *grid, self._step, size, swap, self.compression, predictor]

    def _room(self, stored: int) -> int:
        return (self._rows + 1) * self._columns * self._step + stored

    def _mark(self) -> tuple[Ints, int] | None:
        """What `blocks.describe` finds for this page, if the kernels can read it."""
        if self._page() is None:
            return None
        offsets, sizes, mark = -self.offsets[0], -self.sizes[0], _words(blocks.MARK_WORDS)
        file, room = self._tags.data.numbers(), scratch((_TAG_BYTES + 4 * len(sizes),))
        length, following = blocks.describe(file, self._tags.offset, room, offsets, sizes, mark)
        agreed = (offsets == self.offsets).all() and (sizes == self.sizes).all()
        return (mark[:length], following) if length and agreed else None

    def form(self) -> Form | None:
        """As `Picture.form`."""
        count, (_, height, width) = self.sizes.size, self.shape
        if not self._tags.first or count > MOST_ALIKE_BLOCKS or not (mark := self._mark()):
            return None
        apart = height * width * self._step if self.planar else self.dtype.itemsize
        strides = apart, width * self._step, self._step
        numbers = np.array([*(self._page() or ()), count, *mark[0]])
        room = self._room(self._room(0) * 3 // 2 + _TAG_BYTES)
        return None if mark[1] else Form(TIFF, numbers, self._nbytes, 0, strides, room, self._cost)

    def chain(self, most: int) -> "Layout | None":
        """Up to ``most`` pages from this one on, if they are all alike."""
        if (mark := self._mark()) is None:
            return None
        file, count, at = self._tags.data.numbers(), self.sizes.size, self._tags.offset
        room, spare = scratch((_TAG_BYTES + 4 * count,)), _words(blocks.MARK_WORDS)
        parts, allowed = [], self._tags.data.size // count  # no sound file has more
        while at and most:
            places = np.empty((2, min(most, 1 + 1024 // count), count), np.int64)
            found, at = blocks.follow(file, at, mark[0], room, places[0], places[1], spare)
            if at < 0 or (allowed := allowed - found) < 0:
                return None
            parts.append(places[:, :found])
            most -= found
        return self.at(*np.concatenate(parts, 1))

    def read(self, out: Array | None, threads: int) -> Array:
        """The native ``(C, H, W)`` samples, as `Picture.read` gives them."""
        self.check()
        if (numbers := self._page()) is None:
            return self._read_rare()
        (channels, height, width), pages, data = self.shape, len(self.sizes), self._tags.data
        shape = (channels, pages * height, width, 1)
        shape = shape if self.planar else (1, pages * height, width, channels)
        direct = out if self.planar else None
        pixels = scratch(shape, self.dtype) if direct is None else direct
        page, offsets, sizes = np.array(numbers), self.offsets.ravel(), self.sizes.ravel()
        file, flat, item = data.numbers(), pixels.reshape(-1).view(U8), pixels.itemsize
        results: list[int] = []
        if data.source is not None and len(data.head) < data.size:
            data.source.prefetch(offsets, sizes)

        def read_run(piece: slice) -> None:
            part, offset = flat[piece.start * item : piece.stop * item], piece.start * item
            results.append(-blocks.read_run(file, offsets[0] + offset, numbers[6], part))

        def read_blocks(piece: slice) -> None:
            room, table = scratch((self._room(int(sizes.max())),)), _words(lzw.TABLE_WORDS)
            span = piece.start, piece.stop
            results.append(blocks.read_blocks(file, page, offsets, sizes, *span, room, flat, table))

        if blocks.is_one_run(page, offsets, sizes, len(flat)):
            pool.run(read_run, pool.split(pixels.size, len(flat), threads), threads)
        else:
            pool.run(read_blocks, pool.split(len(sizes), pages * self._cost, threads), threads)
        if (bad := max(results)) >= 0:
            data.at(int(offsets[bad]), int(sizes[bad]))  # raises if reading is what failed
            raise Damaged(f"strip or tile {bad} does not give all of its pixels")
        if blocks.ODD in results:
            return self._read_rare()
        return _planes(pixels) if direct is None else direct

    def _read_rare(self) -> Array:
        import tifffile

        if ((self.offsets == 0) != (self.sizes == 0)).any():  # in a sparse file both are 0
            raise Damaged("a strip or tile has no place or no size")
        (channels, height, width), parts = self.shape, []
        shaped = (channels, 1, height, width, 1) if self.planar else (1, 1, height, width, channels)
        with tifffile.TiffFile(self._tags.data.file(), is_ome=False, is_lsm=False) as file:
            for offsets, sizes in zip(self.offsets.tolist(), self.sizes.tolist()):
                file.filehandle.seek(self._tags.offset)
                page = tifffile.TiffPage(file, 0)
                # Where tifffile expects more blocks than there are, it leaves pixels unwritten.
                if page.shaped != shaped or math.prod(page.chunked) != len(offsets):
                    raise Damaged("its tags disagree about its layout")
                page.dataoffsets, page.databytecounts = tuple(offsets), tuple(sizes)
                parts.append(page.asarray(squeeze=False, maxworkers=1)[:, 0])
        pixels = _planes(np.concatenate(parts, 1) if len(parts) > 1 else parts[0])
        return pixels.astype(U8) if pixels.dtype == bool else pixels


def _words(count: int) -> Ints:
    return np.empty(count, np.int64)


def _planes(pixels: Array) -> Array:
    """``(C, H, W)``, from ``(planes, H, W, samples)`` with one plane or one sample."""
    return pixels[..., 0] if pixels.shape[3] == 1 else pixels[0].transpose(2, 0, 1)
