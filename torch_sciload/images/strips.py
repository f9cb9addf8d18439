"""The stored samples of TIFF pages. The usual forms are read here; tifffile reads the rest."""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.source import address
from ..core.syscalls import Ints
from . import blocks, jpeg, libjpeg
from . import tags as tag
from .columns import BITS, CHANNELS, HEIGHT, HELD, ODD, SIZE, START, WIDTH
from .kind import DECODE_COST, U8, Array, Job, Kind, Row, room, share, store
from .table import Damaged, fetch, part, where

JPEG = 7
_JPEG_COLOURS = (1, 1), (2, 3), (6, 3)  # interpretation and channels: gray, RGB and YCbCr
_NOT_YCBCR = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\0"  # the marker that says so


def reader(key: Row, dtype: np.dtype[Any]) -> Callable[[Kind, Job], None]:
    """The `Kind.read` for the pages that have a key."""
    channels, compression, size = key[CHANNELS], key[tag.COMPRESSION], dtype.itemsize
    planes = channels if key[tag.PLANAR] == 2 else 1
    layout, cost = (planes, channels // planes * size, size), 1 if compression == 1 else DECODE_COST
    predictors = 1 if compression in (1, JPEG) else 2 + (dtype.kind == "f")
    usual = key[BITS] == 8 * size and dtype.kind != "c" and key[tag.FILL_ORDER] == 1
    usual &= 1 <= key[tag.PREDICTOR] <= predictors
    untouched = usual and key[tag.PHOTOMETRIC] not in (0, 3)  # a negative, a palette
    jpegs = compression == JPEG and (key[tag.PHOTOMETRIC], channels) in _JPEG_COLOURS

    def read_blocks(rows: Ints, places: Ints, needed: int, part: int, parts: int) -> None:
        blocks.read(rows, places, layout, part, parts, room("codec", needed))

    def read(kind: Kind, job: Job) -> None:
        rows, threads, source = job
        places = np.empty((2, blocks.count(rows, layout)), np.int64)
        needed, nbytes = blocks.survey(rows, places, layout, untouched)
        if source is not None and rows[0, HELD] < source.size:
            source.prefetch(*places)
        if usual and compression in blocks.COMPRESSIONS:
            share(read_blocks, (rows, places, needed), nbytes * cost, threads)
        elif usual and jpegs and dtype == U8 and planes == 1:
            for row in rows:
                share(_read_jpegs, (kind.planes(row), row, places), nbytes * cost, threads)
        else:
            rows[:, ODD] = 1
        if any(rows[:, ODD].tolist()):
            for row in rows[rows[:, ODD] > 0]:
                _read_rare(kind.planes(row), row, _own(row, places))

    return read


def _own(row: Ints, places: Ints) -> list[list[int]]:
    """The offsets and the sizes of a page's blocks."""
    found: list[list[int]] = places[:, row[tag.FIRST] :][:, : row[tag.SIZES + 1]].tolist()
    return found


def _read_jpegs(page: Array, row: Ints, places: Ints, share: int, shares: int) -> None:
    """Each block is a JPEG file, but for its tables and its colour space."""
    height, width = row[tag.BLOCK_HEIGHT : tag.BLOCK_WIDTH + 1].tolist()
    tables = part(row, *row[tag.JPEG_TABLES :][:2])[2:-2].tobytes()
    start = b"\xff\xd8" + _NOT_YCBCR * int(row[tag.PHOTOMETRIC] == 2) + tables
    across, spare = -(-page.shape[2] // width), libjpeg.room_for(min(width, 1 << 16))
    for k, (offset, size) in list(enumerate(zip(*_own(row, places))))[share::shares]:
        to = page[:, k // across * height :, k % across * width :][:, :height, :width]
        data = np.frombuffer(start + part(row, offset, size)[2:].data, U8)
        for lines in {height, to.shape[1]} if size else ():  # a last strip may be short
            out = np.empty((len(page), lines, width), U8)
            if libjpeg.decode(where(data), len(data), out.shape, address(out), spare):
                to[...] = out[:, : to.shape[1], : to.shape[2]]
                break
            jpeg.check(libjpeg.complaint(spare), data.data, 0)
        else:
            row[ODD] = 1


def _read_rare(out: Array, row: Ints, places: list[list[int]]) -> None:
    import tifffile

    (offsets, sizes), planes = places, len(out) if row[tag.PLANAR] == 2 else 1
    if [not offset for offset in offsets] != [not size for size in sizes]:  # sparse: both are 0
        raise Damaged("a strip or tile has no place or no size")
    stream: Any = _File(row)
    with tifffile.TiffFile(stream, is_ome=False, is_lsm=False) as file:
        file.filehandle.seek(int(row[START]))
        page = tifffile.TiffPage(file, 0)
        # Where tifffile expects more blocks than there are, it leaves pixels unwritten.
        shaped = planes, 1, row[HEIGHT], row[WIDTH], len(out) // planes
        if page.shaped != shaped or math.prod(page.chunked) != len(offsets):
            raise Damaged("its tags disagree about its layout")
        page.dataoffsets, page.databytecounts = tuple(offsets), tuple(sizes)
        pixels = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    store(pixels[..., 0] if planes > 1 else pixels[0].transpose(2, 0, 1), out)


class _File(io.RawIOBase):
    """A row's file, for tifffile."""

    def __init__(self, row: Ints) -> None:
        self._row, self._at = row, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, int(self._row[SIZE]))[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, U8)
        if size := max(0, min(len(out), int(self._row[SIZE]) - self._at)):
            fetch(self._row, self._at, size, where(out))
        self._at += size
        return size
