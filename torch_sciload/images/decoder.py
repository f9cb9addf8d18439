"""From encoded files to their places in a batch: choose pages, decode, turn, convert."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core.errors import NumbaError

from ..core import threads
from ..core.batch import Batch
from ..core.dataset import check_choice
from ..core.errors import DataError, SciloadError, UsageError
from ..transforms import mixing
from . import alike, bitmaps, jpeg, jpeg2000, png, tiff, webp
from .encoded import Damaged, Encoded
from .pages import PageChoice, Pages, indices
from .picture import U8, Array, Form, Picture, Unsupported, scratch
from .steps import Steps, Wanted, plan

MAX_PIXELS = 1 << 29
_FREE_PAGES = 8  # a volume may have this many times the pixels of a page
_GROUP_BYTES = 1 << 19  # pictures are decoded this much at a time, to be converted in the cache
_MOST_ALIKE_BYTES = 4 << 20  # beyond this, Python's share of the time is nothing
_FORMATS: list[tuple[str, bytes, Callable[[Encoded], Iterable[Picture]]]] = [
    ("JPEG", rb"\xff\xd8\xff", jpeg.pictures),
    ("PNG", rb"\x89PNG\r\n\x1a\n", png.pictures),
    ("TIFF", rb"II[*+]\0|MM\0[*+]", tiff.pictures),
    ("JPEG 2000", rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", jpeg2000.pictures),
    ("BMP", rb"BM", bitmaps.bmp),
    ("PNM", rb"P[1-6][\s#]", bitmaps.pnm),
    ("WebP", rb"RIFF....WEBP", webp.pictures),
]
_MAGIC = re.compile(b"|".join(b"(%b)" % magic for _, magic, _ in _FORMATS), re.DOTALL)


class Known(NamedTuple):
    """A form that files have had, and what was done with them."""

    form: Form
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    steps: Steps


class Decoder:
    """The options of `decode_images`, checked once. Threads may share it."""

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
    ) -> None:
        check_choice("color", color, mixing.TARGETS)
        if not isinstance(max_pixels, int | float | np.integer) or not max_pixels >= 1:
            raise UsageError(f"max_pixels is {max_pixels!r}. Give a number, 1 or more.")
        self._pages = PageChoice(pages)
        self._wanted = Wanted(color, dtype, indices("channels", channels), rescale, defer)
        self._orient, self._max_pixels = orient, max_pixels
        self._last_shape: tuple[int, ...] = ()
        self.known: Known | None = None

    def decode(self, encoded: Encoded, name: str, batch: Batch, position: int) -> Steps:
        """Put a file in a batch as ``"image"``."""
        if (magic := _MAGIC.match(encoded.head)) is None:
            found = (
                f"it starts with {bytes(encoded.head[:12])!r}" if encoded.size else "it is empty"
            )
            raise DataError(
                f"{name}: this is not an image: {found}. Give one of "
                f"{', '.join(kind for kind, _, _ in _FORMATS)}."
            )
        kind, _, pictures = _FORMATS[(magic.lastindex or 0) - 1]
        try:
            return self._decode(self._pages.choose(pictures(encoded)), batch, position)
        except (Unsupported, UsageError) as error:
            raise DataError(f"{name}: {error}") from None
        except (SciloadError, MemoryError, NumbaError):
            raise
        except Exception as error:  # codecs raise errors of many kinds
            cause = str(error) if isinstance(error, Damaged) else f"{type(error).__name__}: {error}"
            raise DataError(
                f"{name}: this {kind} file is damaged or truncated, or of a form that no codec "
                f"here reads: {cause.rstrip('.')}. Get a whole copy of it, or save it again."
            ) from error

    def decode_alike(self, files: alike.Packed, batch: Batch, first: int = 0) -> Sequence[int]:
        """Decode the files from ``first`` that have the `known` form. Returns the others."""
        known, positions = self.known, range(first, batch.size)
        if known is None or not positions:
            return positions
        form, shape, dtype, steps = known
        pieces = len(threads.split(batch.threads, len(positions) * form.cost, batch.threads))
        if len(positions) < pieces:  # each picture is worth sharing among threads
            return positions
        block = batch.block("image", (steps.channels, *steps.size(shape)), steps.dtype)
        if block is None:
            return positions
        direct = steps.as_stored and form.strides[1:] == block.strides[2:]
        direct = direct and (shape[0] == 1 or form.strides[0] == block.strides[1])
        count = -(-len(positions) // (1 if pieces == 1 else 2 * pieces))
        if form.decode or not direct:
            count = min(count, -(-_GROUP_BYTES // form.nbytes))
        others: list[int] = []

        def read(start: int) -> None:
            out = block[start : start + count]
            raw = out.reshape(len(out), -1).view(U8) if direct else scratch((len(out), form.nbytes))
            done = alike.read(files, slice(start, start + count), form, raw)
            if not direct and any(done):  # the rest are overwritten later
                strides = form.nbytes, *form.strides
                steps.apply(np.ndarray((len(out), *shape), dtype, raw, form.start, strides), out)
            others.extend(start + k for k in range(len(done)) if not done[k])

        threads.run(read, positions[::count], pieces)
        if len(others) == len(positions):
            self.known = None
        return sorted(others)

    def _decode(self, pages: list[Picture], batch: Batch, position: int) -> Steps:
        first = pages[0]
        self._check_size(first, len(pages) * first.depth)
        steps = self._steps(first)
        if len(pages) > 1:
            self._decode_pages(pages, steps, batch, position)
            return steps
        height, width = steps.size(first.shape)
        size = (first.depth, height // first.depth) if self._pages.volume else (height,)
        out = batch.slot("image", position, (steps.channels, *size, width), steps.dtype)
        out = out.reshape(-1, height, width) if self._pages.volume else out
        _fill(first, steps, out, batch.threads if batch.size < 2 * batch.threads else 1)
        if position < 2 and self.known is None and not self._pages.volume:
            self._learn(first, steps)
        return steps

    def _check_size(self, picture: Picture, pages: int) -> None:
        channels, height, width = picture.shape
        height, most = height // picture.depth, self._max_pixels
        if min(picture.shape) < 1:
            raise Damaged(f"its size is {width} by {height} by {channels}")
        if height * width * max(4, channels) * max(_FREE_PAGES, pages) > 4 * _FREE_PAGES * most:
            raise Unsupported(
                f"{pages:,} page(s) of {width:,} by {height:,} pixels and {channels} channel(s) "
                f"pass the limit of {most:,} pixels for a page, and {_FREE_PAGES} times that for a "
                "volume. If the file is sound, raise max_pixels=."
            )

    def _steps(self, page: Picture) -> Steps:
        turn = page.orientation if self._orient else 1
        return plan(page.space, page.shape[0], page.dtype, page.white, turn, self._wanted)

    def _learn(self, picture: Picture, steps: Steps) -> None:
        """Keep a picture's form, if the last that was seen had its shape."""
        repeated, self._last_shape = picture.shape == self._last_shape, picture.shape
        safe = steps.mix is None or steps.table is not None  # for a row that was left unread
        form = picture.form() if repeated and safe and picture.form else None
        if form is not None and max(form.nbytes, form.room // 8) <= _MOST_ALIKE_BYTES:
            self.known = Known(form, picture.shape, picture.dtype, steps)

    def _decode_pages(self, pages: list[Picture], steps: Steps, batch: Batch, at: int) -> None:
        def describe(page: Picture) -> tuple[Any, ...]:
            shape = page.shape[0], *self._steps(page).size(page.shape)
            return page.space, shape, page.dtype, page.white

        expected = describe(pages[0])
        for k, page in enumerate(pages):
            if (found := describe(page)) != expected:
                words = "{} {} of {} (white at {})".format
                raise Unsupported(
                    f"its pages differ: of those chosen, number {k} is {words(*found)} and the "
                    f"first is {words(*expected)}. Choose pages that are alike with pages=."
                )
        size = expected[1][1:]
        volume = batch.slot("image", at, (steps.channels, len(pages), *size), steps.dtype)

        def fill(k: int) -> None:
            out = volume[:, k] if len(volume) == 1 else scratch((len(volume), *size), steps.dtype)
            _fill(pages[k], self._steps(pages[k]), out, 1)
            if len(volume) > 1:
                volume[:, k] = out

        threads.run(fill, range(len(pages)), batch.threads)


def _fill(picture: Picture, steps: Steps, out: Array, threads: int) -> None:
    pixels = picture.read(out if steps.as_stored else None, threads)
    if pixels is not out:
        if pixels.shape != picture.shape or pixels.dtype != picture.dtype:
            raise Damaged(
                f"its header gives {picture.shape} of {picture.dtype}, but its pixels are "
                f"{pixels.shape} of {pixels.dtype}"
            )
        steps.apply(pixels[None], out[None], threads)
