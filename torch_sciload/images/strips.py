"""The stored samples of one TIFF page. The usual forms are read here; tifffile reads the rest."""

import copy
import math
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np

from ..core import threads as pool
from ..core.jit import address_of, kernel
from ..core.syscalls import Bytes, swap_in_place
from . import lzw
from .picture import U8, Array, Damaged, Unsupported, scratch
from .tags import Tags

_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _FILL_ORDER, _SAMPLES = 256, 257, 258, 259, 266, 277
_STRIP_OFFSETS, _STRIP_ROWS, _STRIP_SIZES, _PLANAR, _PREDICTOR = 273, 278, 279, 284, 317
_TILE_WIDTH, _TILE_HEIGHT, _TILE_OFFSETS, _TILE_SIZES, _FORMAT = 322, 323, 324, 325, 339
_KINDS = {1: "u", 2: "i", 3: "f", 4: "u", 6: "c"}
_DECODE_COST = 16  # times that of copying


def _copy(data: memoryview, out: Bytes) -> int:
    size = min(len(data), len(out))
    out.data[:size] = data[:size]
    return size


def _library(name: str) -> Callable[[memoryview, Bytes], int]:
    return lambda data, out: len(getattr(imagecodecs, name)(data, out=out))


# By compression. Each decodes into an array, and returns how many bytes it wrote.
_CODECS = {1: _copy, 5: lzw.decode, 8: _library("deflate_decode"), 50000: _library("zstd_decode")}
_CODECS |= {32946: _CODECS[8], 32773: _library("packbits_decode")}


class Layout:
    """Where a page's samples are: a grid of blocks, which are strips or tiles, for each plane."""

    def __init__(self, tags: Tags) -> None:
        self._tags, number = tags, tags.number
        self.shape = channels, height, width = (
            number(_SAMPLES, 1),
            number(_HEIGHT, 0),
            number(_WIDTH, 0),
        )
        self.bits, self.compression = number(_BITS, 1), number(_COMPRESSION, 1)
        kind = _KINDS.get(number(_FORMAT, 1))
        if kind is None or (channels > 1 and len(set(tags.numbers(_BITS))) > 1):
            raise Unsupported("its samples have no one dtype. Save it with plain samples.")
        self.dtype = np.dtype(f"{kind}{1 << max(0, (self.bits - 1).bit_length() - 3)}")
        self.planar = channels == 1 or number(_PLANAR, 1) == 2
        self._tiled = _TILE_WIDTH in tags
        self.offsets = tags.numbers(_TILE_OFFSETS) or tags.numbers(_STRIP_OFFSETS)
        self.sizes = tags.numbers(_TILE_SIZES) or tags.numbers(_STRIP_SIZES)
        self._rows = number(_TILE_HEIGHT, 0) or min(number(_STRIP_ROWS, 0) or height, height)
        self._columns = number(_TILE_WIDTH, width)

    def moved(self, pages: int) -> "Layout":
        """The layout of a later page, where pages lie end to end."""
        layout, shift = copy.copy(self), pages * sum(self.sizes)
        layout.offsets = tuple(offset + shift for offset in self.offsets)
        return layout

    def check(self) -> tuple[int, int, int]:
        """Raise unless the file holds every block. Returns how many planes, rows and columns."""
        channels, height, width = self.shape
        grid = channels if self.planar else 1, -(-height // self._rows), -(-width // self._columns)
        if not len(self.offsets) == len(self.sizes) == math.prod(grid):
            raise Damaged(f"it lists {len(self.sizes)} strips or tiles, not {math.prod(grid)}")
        if self._rows * self._columns > max(4 * height * width, 1 << 26):
            raise Damaged(f"its tiles are {self._rows} by {self._columns}")
        self._tags.data.require(max(map(int.__add__, self.offsets, self.sizes)))
        return grid

    def read(self, out: Array | None, threads: int) -> Array:
        """The native ``(C, H, W)`` samples, as `Picture.read` gives them."""
        tags, (channels, height, width), grid = self._tags, self.shape, self.check()
        predictor, size = tags.number(_PREDICTOR, 1), self.dtype.itemsize
        if (
            self.compression not in _CODECS
            or self.bits != 8 * size
            or self.dtype.kind == "c"
            or predictor > (1 if self.compression == 1 else 2)
            or tags.number(_FILL_ORDER, 1) != 1
            or 0 in self.sizes  # a sparse file
        ):
            return self._read_rare()
        shape = grid[0], height, width, channels // grid[0]
        direct = out if self.planar else None
        pixels = scratch(shape, self.dtype) if direct is None else direct.reshape(shape)
        swap = size if tags.order == ">" else 1
        if self._is_one_run(pixels.nbytes):
            flat = pixels.reshape(-1).view(U8)

            def fill(piece: slice) -> None:
                part = flat[piece.start * size : piece.stop * size]
                tags.data.read_into(self.offsets[0] + piece.start * size, part)
                if swap > 1:
                    _swap(part, swap)

            pool.run(fill, pool.split(pixels.size, pixels.nbytes, threads), threads)
        else:
            if not tags.following and 2 * sum(self.sizes) > tags.data.size:
                tags.data.whole()
            pool.run(
                lambda piece: self._read_blocks(piece, grid, pixels, swap, predictor == 2),
                pool.split(len(self.sizes), pixels.nbytes * _DECODE_COST, threads),
                threads,
            )
        return _planes(pixels) if direct is None else direct

    def _is_one_run(self, nbytes: int) -> bool:
        if self.compression != 1 or self._tiled or sum(self.sizes) != nbytes:
            return False
        return tuple(map(int.__add__, self.offsets, self.sizes))[:-1] == self.offsets[1:]

    def _read_blocks(
        self, piece: slice, grid: tuple[int, ...], pixels: Array, swap: int, differences: bool
    ) -> None:
        decode, rows, columns = _CODECS[self.compression], self._rows, self._columns
        words, samples = pixels.view(f"u{pixels.itemsize}"), pixels.shape[3]
        spare = scratch((rows, columns, samples), words.dtype)
        for k in range(piece.start, piece.stop):
            plane, top, left = k // grid[2] // grid[1], k // grid[2] % grid[1], k % grid[2]
            place = words[plane, top * rows : (top + 1) * rows, left * columns :][:, :columns]
            # A tile, or a last strip, may reach past the image's edge.
            block = place if not self._tiled and len(place) == rows else spare
            raw = block.reshape(-1).view(U8)
            found = decode(self._tags.data.at(self.offsets[k], self.sizes[k]), raw)
            if found < len(place) * block.strides[0]:
                raise Damaged(f"strip or tile {k} has too few pixels")
            if swap > 1:
                _swap(raw, swap)
            if differences:
                _accumulate(block.reshape(rows, -1), samples)
            if block is spare:
                place[...] = spare[: len(place), : place.shape[1]]

    def _read_rare(self) -> Array:
        import tifffile

        tags = self._tags
        if any(bool(offset) != bool(size) for offset, size in zip(self.offsets, self.sizes)):
            raise Damaged("a strip or tile has no place or no size")
        with tifffile.TiffFile(tags.data.file(), is_ome=False, is_lsm=False) as file:
            file.filehandle.seek(tags.offset)
            page = tifffile.TiffPage(file, 0)
            page.dataoffsets = self.offsets
            pixels = _planes(page.asarray(squeeze=False, maxworkers=1)[:, 0])
        return pixels.astype(U8) if pixels.dtype == bool else pixels


def _planes(pixels: Array) -> Array:
    """``(C, H, W)``, from ``(planes, H, W, samples)`` with one plane or one sample."""
    return pixels[..., 0] if pixels.shape[3] == 1 else pixels[0].transpose(2, 0, 1)


@kernel
def _swap(data: Bytes, width: int) -> None:
    swap_in_place(address_of(data), len(data), width, 0)


@kernel
def _accumulate(rows: Any, step: int) -> None:
    """Undo the predictor that stores each sample's difference from the pixel on its left."""
    for y in range(len(rows)):
        row = rows[y]
        for first in range(step):
            total, at = row[first], np.uint64(first)
            for _ in range(len(row) // step - 1):
                at += np.uint64(step)
                total += row[at]
                row[at] = total
