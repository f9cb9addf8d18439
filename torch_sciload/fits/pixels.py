"""Reading boxes of one image, plain or tile-compressed, as physical values."""

import functools

import numpy as np

from ..core.boxes import Boxes, read_blocks, read_plain
from ..core.errors import DataError
from ..core.source import Source, address
from ..core.syscalls import Bytes, Ints
from . import layout, tiles
from .hcompress import decode_hcompress
from .hdus import Hdu
from .scaling import scale_runs
from .scan import TILED

_FAULTS = {
    tiles.MISPLACED: "its row of the table points outside the heap, or at nothing",
    tiles.DAMAGED: "its compressed stream is damaged",
    tiles.UNUSUAL: "its values are not stored as the header says",
    tiles.NO_MEMORY: "there is not enough memory to decode it",
}


class Image:
    """How to read an image HDU. It holds no handle, and is good while the file is unchanged.

    Attributes:
        dtype: That of the physical values, as astropy gives them.
        tile_shape: None unless the image is tile-compressed.
        stored: Its offset, and the width and flip to read it with; None if tiled or scaled.
    """

    def __init__(self, hdu: Hdu) -> None:
        self.where = hdu.where
        self._layout = record = np.zeros(1, layout.LAYOUT)[0]
        culprit = layout.describe_image(hdu.cards, hdu.record, record)
        if culprit := culprit or (hdu.kind == TILED and layout.describe_tiles(hdu.cards, record)):
            raise hdu.bad_card(culprit)
        ndim, self._algorithm = record["ndim"], int(record["algorithm"])
        self.shape: tuple[int, ...] = tuple(record["shape"][:ndim].tolist())
        self.dtype = layout.numpy_dtype(record["dtype"])
        self.tile_shape = tuple(record["tile"][:ndim].tolist()) if self._algorithm else None
        self._start, self._flip = int(record["start"]), int(record["flip"])
        self._width, self._scaled = abs(int(record["bitpix"])) // 8, bool(record["scaled"])
        plain = self.tile_shape is None and not self._scaled
        self.stored = (self._start, self._width, self._flip) if plain else None

    def read(self, source: Source, boxes: Boxes, threads: int = 1) -> None:
        """Fill the part of each box that lies within the image."""
        if self.tile_shape is not None:
            return self._read_tiles(source, self.tile_shape, boxes, threads)
        read_plain(
            source, self._start, self.shape, self._width, boxes,
            width=self._width, flip=self._flip, thread_count=threads,
            growth=self.dtype.itemsize // self._width,
            finish=functools.partial(scale_runs, self._layout) if self._scaled else None,
        )  # fmt: skip

    def _read_tiles(
        self, source: Source, tile: tuple[int, ...], boxes: Boxes, threads: int
    ) -> None:
        def located(numbers: Ints, needed: Ints | int) -> tiles.Tiles:
            found = np.empty(len(numbers), tiles.TILE)
            found["number"], found["needed"] = numbers, needed
            self._check(source, found, tiles.locate_tiles(source.handle, self._layout, found))
            return found

        def decode(numbers: Ints, needed: Ints, out: Bytes) -> None:
            found, stride = located(numbers, needed), out.strides[0]
            failed = tiles.decode_tiles(source.handle, self._layout, found, address(out), stride)
            self._check(source, found, failed)

        def announce(numbers: Ints) -> None:
            rows = numbers[:1], numbers[-1:] + 1 - numbers[0]
            row_bytes = self._layout["row_bytes"]
            source.prefetch(self._start + rows[0] * row_bytes, rows[1] * row_bytes)
            found = located(numbers, 0)
            source.prefetch(found["offset"].copy(), found["size"].copy())

        if self._algorithm == layout.HCOMPRESS:
            decode_hcompress.prepare()
        read_blocks(
            self.shape, tile, self.dtype.itemsize, boxes, decode, padded=False,
            thread_count=threads, announce=announce if source.handle < 0 else None,
        )  # fmt: skip

    def _check(self, source: Source, found: tiles.Tiles, failed: int) -> None:
        if failed < 0:
            return
        if (fault := found["fault"][failed]) == tiles.UNREADABLE:
            raise source.failure(int(self._layout["end"]))
        raise DataError(
            f"{self.where}: cannot read tile {found['number'][failed]}: {_FAULTS[fault]}. "
            "Get a good copy of the file."
        )
