"""From an encoded file to its place in a batch: choose pages, decode, turn, convert."""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from ..core import tensors, threads
from ..core.batch import Batch
from ..core.dataset import check_choice
from ..core.errors import DataError, SciloadError, UsageError
from ..transforms import mixing
from . import bitmaps, jpeg, jpeg2000, png, tiff, webp
from .picture import Array, Damaged, Encoded, Picture, Unsupported, scratch
from .planes import copy_planes, upright

Pages = int | Sequence[int] | Literal["all"] | None

MAX_PIXELS = 1 << 29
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


class Steps(NamedTuple):
    """What turns one kind of picture into a sample."""

    picks: tuple[int, ...]  # the channels to take
    mix: mixing.Mix | None  # what to do to them then
    table: Array | None  # the same, for the kernel
    channels: int
    dtype: np.dtype[Any]
    as_stored: bool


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
    ) -> None:
        check_choice("color", color, mixing.TARGETS)
        self._all = isinstance(pages, str) and pages == "all"
        self._pages = None if self._all else _indices("pages", pages)
        self._volume = self._all or np.ndim(pages) > 0  # type: ignore[arg-type]
        self._options = color, dtype, _indices("channels", channels), rescale
        self._orient, self._max_pixels = orient, max_pixels

    def decode(
        self, encoded: Encoded, name: str, batch: Batch, position: int, defer: bool = False
    ) -> mixing.Mix | None:
        """Put a file in a batch as ``"image"``. With ``defer``, return what is left to do."""
        if (magic := _MAGIC.match(encoded.head)) is None:
            found = f"it starts with {bytes(encoded.head[:12])!r}" if encoded.size else "it is empty"
            raise DataError(
                f"{name}: this is not an image: {found}. Give one of "
                f"{', '.join(kind for kind, _, _ in _FORMATS)}."
            )
        kind, _, pictures = _FORMATS[(magic.lastindex or 0) - 1]
        try:
            return self._decode(self._choose(pictures(encoded)), batch, position, defer)
        except (Unsupported, UsageError) as error:
            raise DataError(f"{name}: {error}") from None
        except (SciloadError, MemoryError):
            raise
        except Exception as error:  # codecs raise errors of many kinds
            cause = str(error) if isinstance(error, Damaged) else f"{type(error).__name__}: {error}"
            raise DataError(
                f"{name}: this {kind} file is damaged or truncated, or of a form that no codec "
                f"here reads: {cause.rstrip('.')}. Get a whole copy of it, or save it again."
            ) from error

    def _choose(self, pictures: Iterable[Picture]) -> list[Picture]:
        wanted = self._pages
        found = list(itertools.islice(pictures, max(wanted) + 1 if wanted and min(wanted) >= 0 else None))
        if found[0].frames > 1 and wanted != (0,):
            raise Unsupported(
                f"it has {found[0].frames} frames, of which only the first can be read. Pass "
                "pages=0, or save the frames as a TIFF stack."
            )
        if wanted is None:
            if len(found) > 1 and not self._all:
                raise Unsupported(
                    f"it has {len(found)} pages. Pass pages= an index, a list of them, or 'all'."
                )
            return found
        for page in wanted:
            if not -len(found) <= page < len(found):
                raise Unsupported(f"it has no page {page}, only 0 to {len(found) - 1}. Check pages=.")
        return [found[page] for page in wanted]

    def _decode(
        self, pages: list[Picture], batch: Batch, position: int, defer: bool
    ) -> mixing.Mix | None:
        first = pages[0]
        channels, height, width = first.shape
        if min(first.shape) < 1:
            raise Damaged(f"its size is {width} by {height} by {channels}")
        if len(pages) * height * width * max(4, channels) > 4 * self._max_pixels:
            raise Unsupported(
                f"{len(pages)} page(s) of {width:,} by {height:,} pixels and {channels} channel(s) "
                f"pass the limit of {self._max_pixels:,} pixels. If the file is sound, raise "
                "max_pixels=."
            )
        steps = _steps(first.space, channels, first.dtype, first.white, *self._options)
        later = steps.mix if defer and steps.mix and not steps.mix.risky else None
        if later:
            steps = Steps(steps.picks, None, None, len(steps.picks), first.dtype, False)
        size = self._size(first)
        if not self._volume:
            out = batch.slot("image", position, (steps.channels, *size), steps.dtype)
            self._fill(first, steps, out, batch.threads if batch.size < batch.threads else 1)
            return later
        for k, page in enumerate(pages):
            if (found := self._describe(page)) != (expected := self._describe(first)):
                raise Unsupported(
                    f"its pages differ: of those chosen, number {k} is {found} and the first is "
                    f"{expected}. Choose pages that are alike with pages=."
                )
        volume = batch.slot("image", position, (steps.channels, len(pages), *size), steps.dtype)

        def fill(k: int) -> None:
            out = volume[:, k] if len(volume) == 1 else scratch((len(volume), *size), steps.dtype)
            self._fill(pages[k], steps, out, 1)
            if len(volume) > 1:
                volume[:, k] = out

        threads.run(fill, range(len(pages)), batch.threads)
        return later

    def _size(self, picture: Picture) -> tuple[int, ...]:
        return picture.shape[:0:-1] if self._orient and picture.orientation > 4 else picture.shape[1:]

    def _describe(self, page: Picture) -> str:
        depth = f" up to {page.white}" if page.white else ""
        return f"{page.space} {(page.shape[0], *self._size(page))} of {page.dtype}{depth}"

    def _fill(self, picture: Picture, steps: Steps, out: Array, threads: int) -> None:
        turn = self._orient and picture.orientation > 1
        pixels = picture.read(out if steps.as_stored and not turn else None, threads)
        if pixels is out:
            return
        if pixels.shape != picture.shape or pixels.dtype != picture.dtype:
            raise Damaged(
                f"its header gives {picture.shape} of {picture.dtype}, but its pixels are "
                f"{pixels.shape} of {pixels.dtype}"
            )
        if turn:  # planes are quicker to turn than pixels
            planes = scratch((len(steps.picks), *pixels.shape[1:]), pixels.dtype)
            copy_planes(pixels, steps.picks, planes)
            pixels, picks = upright(planes, picture.orientation), tuple(range(len(planes)))
        else:
            picks = steps.picks
        if steps.mix is None:
            return copy_planes(pixels, picks, out)
        planes = scratch((len(picks), *pixels.shape[1:]), pixels.dtype)
        copy_planes(pixels, picks, planes)
        if steps.table is None:
            result = mixing.apply(torch.from_numpy(planes)[None], steps.mix)[0]
            torch.from_numpy(out).copy_(result)
        else:
            flat = planes.reshape(1, len(planes), -1)
            mixing.mix_planes(flat, out.reshape(1, len(out), -1), steps.table)


@functools.lru_cache(256)
def _steps(
    space: str,
    count: int,
    stored: np.dtype[Any],
    white: int | None,
    color: str,
    dtype: torch.dtype | None,
    channels: tuple[int, ...] | None,
    rescale: bool,
) -> Steps:
    picks = every = tuple(range(count))
    if channels is not None:
        if not -count <= min(channels) <= max(channels) < count:
            raise Unsupported(f"it has channels 0 to {count - 1}, not {channels}. Check channels=.")
        picks = tuple(channel % count for channel in channels)
        space = {1: "gray", 3: "rgb"}.get(len(picks), "any")
    if space == "any" and color != "any":
        raise Unsupported(
            f"its {len(picks)} channels are bands with no known colour. Pass color='any' to keep "
            "them, or choose one (gray) or three (red, green, blue) with channels=."
        )
    if color != "any" and not space.startswith("cmyk"):
        space, picks = ("gray", picks[:1]) if space.startswith("gray") else ("rgb", picks[:3])
    kind = tensors.torch_dtype(stored)
    mix = mixing.plan(space, color, len(picks), kind, white, dtype, rescale)
    if mix.picks is not None and mix.dtype == kind:
        picks = tuple(picks[k] for k in mix.picks)
        return Steps(picks, None, None, len(picks), stored, picks == every)
    table = mixing.kernel_table(kind, mix)
    return Steps(picks, mix, table, len(mix.rows), tensors.numpy_dtype(mix.dtype), False)


def _indices(name: str, value: Any) -> tuple[int, ...] | None:
    try:
        chosen = None if value is None else tuple(map(operator.index, np.atleast_1d(value)))
    except (TypeError, ValueError):
        chosen = ()
    if chosen == ():
        also = ", or 'all'" * (name == "pages")
        raise UsageError(f"{name} is {value!r}. Give an index, or a list of them{also}.")
    return chosen
