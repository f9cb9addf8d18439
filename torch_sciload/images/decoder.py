"""From the rows of files to their places in a batch: scan, choose pages, read, convert."""

import functools
import struct
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numba.core.errors import NumbaError

from ..core import threads as pool
from ..core.batch import Batch
from ..core.dataset import check_choice
from ..core.errors import DataError, UsageError
from ..core.files import FileList
from ..core.source import address
from ..core.syscalls import Ints
from ..transforms import mixing
from . import bmp, jpeg, jpeg2000, opening, png, pnm, table, tiff, webp
from .columns import AT, FORMAT, FRAMES, HEIGHT, KEY, ORIENTATION, POSITION, SIZE, TARGET, WIDTH
from .kind import DECODE_COST, Array, Job, shares
from .pages import PageChoice, Pages, indices
from .steps import COLORS, Steps, Wanted
from .table import Damaged, Unreadable, Unsupported, grouped

MAX_PIXELS = 1 << 29
_FREE_PAGES = 8  # a volume may have this many times the pixels of a page
_CHUNK_BYTES = 1 << 19  # images are decoded this much at a time, to be converted in the cache
_FRAMES_AND_SEVERAL = struct.Struct(f"{8 * FRAMES}x2q").unpack_from  # of a key
# Each has a NAME, `scan(rows)` to fill rows from headers, and `kind(key)` to say what they mean.
_FORMATS = {
    table.JPEG: jpeg,
    table.PNG: png,
    table.TIFF: tiff,
    table.JPEG_2000: jpeg2000,
    table.BMP: bmp,
    table.PNM: pnm,
    table.WEBP: webp,
}


class Decoder:
    """The options of `decode_images`, checked once. Threads may share it.

    Attributes:
        deferred: With ``defer``, what is left to do to the image at each position.
    """

    def __init__(
        self,
        color: str,
        dtype: torch.dtype | None,
        orient: bool,
        pages: Pages,
        channels: int | Sequence[int] | None,
        rescale: bool,
        max_pixels: int,
        defer: bool = False,
        output: str = "image",
    ) -> None:
        check_choice("color", color, COLORS)
        if not isinstance(max_pixels, int | float | np.integer) or not max_pixels >= 1:
            raise UsageError(f"max_pixels is {max_pixels!r}. Give a number, 1 or more.")
        self._pages, self._max_pixels = PageChoice(pages), max_pixels
        picks = indices("channels", channels)
        self._wanted = Wanted(color, dtype, picks, bool(orient), bool(rescale), defer)
        self._output, self._cost = output, pool.PIECE_BYTES  # of the last image, in bytes copied
        self.deferred: dict[int, mixing.Mix] = {}

    def read(self, files: FileList, indices: Ints, batch: Batch) -> None:
        """Decode the file at each index."""

        def decode(job: Job) -> None:
            self.decode(job, lambda position: files[indices[position]], batch)

        opening.from_files(files, indices, batch, self._cost, decode)

    def decode(self, job: Job, name: Callable[[int], str], batch: Batch) -> None:
        """Put files in a batch, or fail them by the ``name`` of their position."""
        rows, threads, source = job
        try:
            table.identify(rows)
            for _, files in grouped(rows, 1):
                if (form := _FORMATS.get(files.item(0, FORMAT))) is None:
                    raise _not_an_image(files[0])
                form.scan(files)
                for key, alike in grouped(files, KEY):
                    self._decode(key, Job(alike, threads, source), batch)
            return
        except (Unreadable, MemoryError, NumbaError):
            raise
        except Exception as error:  # codecs raise errors of many kinds
            if len(rows) == 1:
                position = int(rows[0, POSITION])
                return batch.fail([position], _explained(error, rows[0], name(position)))
        for k in range(len(rows)):  # to find which of them are bad
            self.decode(Job(rows[k : k + 1], threads, source), name, batch)

    def _decode(self, key: bytes, job: Job, batch: Batch) -> None:
        """Decode files that share a key."""
        rows, threads, source = job
        choice, (frames, several) = self._pages, _FRAMES_AND_SEVERAL(key)
        if frames > 1:
            choice.check_frames(frames)
        if several or not choice.takes_single:
            for row in rows:
                pages = tiff.pages(row, choice) if several else choice.take(row[None])
                self._decode_pages(Job(pages, threads, source), batch)
            return
        steps = _steps(key, self._wanted)
        height, width, first = self._measure(rows, steps, 1)
        shape, area = steps.shape(height, width), height * width
        if len(rows) == 1:
            out = batch.slot(self._output, first, shape, steps.dtype)
            return steps.decode(job, area, out[None])
        block = None if first < 0 else batch.block(self._output, shape, steps.dtype)
        outs = self._room(rows, steps, batch) if block is None else block[first:][: len(rows)]
        chunks, at_once = _chunks(job, area * steps.pixel_bytes, steps.direct and not steps.mix)
        pool.run(lambda chunk: steps.decode(chunk[0], area, outs[chunk[1]]), chunks, at_once)

    def _room(self, rows: Ints, steps: Steps, batch: Batch) -> list[Array]:
        """An array in the batch for each image."""
        shapes = list(map(steps.shape, rows[:, HEIGHT].tolist(), rows[:, WIDTH].tolist()))
        positions, dtype = rows[:, POSITION].tolist(), steps.dtype
        return [batch.slot(self._output, k, shape, dtype) for k, shape in zip(positions, shapes)]

    def _decode_pages(self, job: Job, batch: Batch) -> None:
        """Decode the chosen pages of one file."""
        pages, threads, source = job
        table.spread(pages, TARGET, 0, 1)  # for now, each page's number
        alike = grouped(pages, WIDTH + 1)  # in key and size
        groups = [(_steps(key[: 8 * KEY], self._wanted), rows) for key, rows in alike]
        first = groups[0][0]
        for steps, rows in groups[1:]:
            if (found := steps.describe(rows[0])) != (expected := first.describe(pages[0])):
                raise Unsupported(
                    f"its pages differ: of those chosen, number {rows[0, TARGET]} is {found} and "
                    f"the first is {expected}. Choose pages that are alike with pages=."
                )
        for steps, rows in groups:
            height, width, _ = self._measure(rows, steps, len(pages))
        channels, *size = steps.shape(height, width)
        shape, area = (channels, *[len(pages)] * self._pages.volume, *size), height * width
        out = batch.slot(self._output, int(pages[0, POSITION]), shape, first.dtype)[None]
        planes = first.planes_for(out)
        for steps, rows in groups:
            rows[:, TARGET] = rows[:, TARGET] * (area * planes.itemsize) + address(planes)
            apart = len(pages) * area * (len(steps.picks) > 1)
            direct = steps.direct and not apart
            chunks, at_once = _chunks(Job(rows, threads, source), area * steps.pixel_bytes, direct)
            read = functools.partial(steps.read, area=area, apart=apart)
            pool.run(read, [chunk for chunk, _ in chunks], at_once)
        first.convert(planes, out, threads)

    def _measure(self, rows: Ints, steps: Steps, pages: int) -> tuple[int, int, int]:
        """`table.measure`, for images that are within the limits."""
        height, width, first = table.measure(rows)
        channels, most = steps.kind.channels, self._max_pixels
        if height * width * max(4, channels) * max(_FREE_PAGES, pages) > 4 * _FREE_PAGES * most:
            raise Unsupported(
                f"{pages:,} page(s) of {width:,} by {height:,} pixels and {channels} channel(s) "
                f"pass the limit of {most:,} pixels for a page, and {_FREE_PAGES} times that for a "
                "volume. If the file is sound, raise max_pixels=."
            )
        self._cost = height * width * steps.pixel_bytes * pages * DECODE_COST
        if steps.deferred:
            self.deferred.update(dict.fromkeys(rows[:, POSITION].tolist(), steps.deferred))
        return height, width, first


@functools.lru_cache(256)
def _steps(key: bytes, wanted: Wanted) -> Steps:
    numbers = np.frombuffer(key, np.int64).tolist()
    return Steps(_FORMATS[numbers[FORMAT]].kind(numbers), numbers[ORIENTATION], wanted)


def _chunks(job: Job, nbytes: int, direct: bool) -> tuple[list[tuple[Job, slice]], int]:
    """Cut up a job on images of ``nbytes``. Also returns how many chunks to do at once."""
    rows, threads, source = job
    at_once = shares(len(rows) * nbytes * DECODE_COST, threads)
    count = -(-len(rows) // (1 if at_once == 1 else 2 * at_once))
    count = count if direct else min(count, -(-_CHUNK_BYTES // nbytes))
    each = threads if len(rows) < 2 * threads else 1
    pieces = (slice(k, k + count) for k in range(0, len(rows), count))
    return [(Job(rows[piece], each, source), piece) for piece in pieces], at_once


def _not_an_image(row: Ints) -> Unsupported:
    head = table.part(row, 0, min(12, row[SIZE])).tobytes()
    return Unsupported(
        f"this is not an image: {f'it starts with {head!r}' if head else 'it is empty'}. Give one "
        f"of {', '.join(form.NAME for form in _FORMATS.values())}."
    )


def _explained(error: Exception, row: Ints, name: str) -> DataError:
    """An error as the user should see it."""
    if isinstance(error, Unsupported | UsageError):
        return DataError(f"{name}: {error}")
    if isinstance(error, DataError):
        return error
    cause = str(error) if isinstance(error, Damaged) else f"{type(error).__name__}: {error}"
    place = f" (at byte {row[AT]:,}, in a file of {row[SIZE]:,})" if row[AT] else ""
    explained = DataError(
        f"{name}: this {_FORMATS[row[FORMAT]].NAME} file is damaged or truncated, or of a form "
        f"that no codec here reads: {cause.rstrip('.')}{place}. Get a whole copy of it, or save it "
        "again."
    )
    explained.__cause__ = error
    return explained
