"""TIFF: which pages a file has, and what their samples mean."""

import json
import math
import re
from collections.abc import Iterator, Sequence

import imagecodecs
import numpy as np

from . import strips
from . import tags as tag
from .encoded import Damaged, Encoded
from .picture import U8, Array, Picture, Stack, Unsupported, channels_first, stretched
from .planes import expand_palette
from .tags import Tags, directories

_WHITE_IS_ZERO, _GRAY, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
MAX_PAGES = 1 << 20
_THUMBNAIL_OR_MASK = 0b101
_JPEG = (6, 7, 33007, 34892)
# By photometric interpretation and number of samples.
_SPACES = {
    **{(kind, 1): "gray" for kind in (_WHITE_IS_ZERO, _GRAY, 4, 32803)},  # mask, sensor mosaic
    **{(kind, 2): "gray_alpha" for kind in (_WHITE_IS_ZERO, _GRAY)},
    **{(kind, 3): "rgb" for kind in (_RGB, _PALETTE, _YCBCR)},
    **{(kind, 4): "rgba" for kind in (_RGB, _PALETTE)},
    (_CMYK, 4): "cmyk",
    (_CMYK, 5): "cmyk_alpha",
}


def pictures(encoded: Encoded) -> Iterator[Picture]:
    """The pages, without thumbnails and masks. Each is parsed when it is reached."""
    left_out, count, blocks = None, 0, 0
    for number, tags in enumerate(directories(encoded), 1):
        _check_count(number)
        if tags.number(tag.SUBFILE) & _THUMBNAIL_OR_MASK or tags.number(tag.OLD_SUBFILE) == 2:
            left_out = left_out or tags
            continue
        layout = strips.Layout(tags)
        if (blocks := blocks + layout.offsets.size + layout.sizes.size) > encoded.size:
            raise Damaged("it lists more strips or tiles than it has bytes")
        described = None if count or tags.following else _described(tags, layout)
        yield _picture(tags, layout, None if count else described or layout)
        count += 1
        for page in range(1, len(described.sizes) if described else 0):
            yield _picture(tags, _take(described or layout, [page]))
    if not count:
        if left_out is None:
            raise Damaged("it has no pages")
        yield _picture(left_out, strips.Layout(left_out))  # the file is one level of a pyramid


def _check_count(pages: int) -> None:
    if pages > MAX_PAGES:
        raise Unsupported(f"it passes the limit of {MAX_PAGES:,} pages. Split it into files.")


def _described(tags: Tags, layout: strips.Layout) -> strips.Layout | None:
    """ImageJ and tifffile may write one directory for a stack, and its size in the description."""
    text, pages = bytes(tags.raw(tag.DESCRIPTION)), 1
    if text.startswith(b"ImageJ=") and (found := re.search(rb"\nimages=(\d+)", text)):
        pages = int(found[1])
    elif text.startswith(b'{"shape"') and b'"truncated": true' in text:
        pages = math.prod(json.loads(text.rstrip(b"\0"))["shape"]) // math.prod(layout.shape)
    if pages < 2:
        return None
    if layout.compression != 1 or layout.sizes.min() < 1:
        raise Damaged(f"it should have {pages} pages, but has one")
    _check_count(pages)
    layout.check()
    size = int(layout.sizes.sum())
    tags.data.require(int(layout.offsets.min()) + pages * size)
    return layout.at(
        layout.offsets + size * np.arange(pages)[:, None], layout.sizes.repeat(pages, 0)
    )


def _take(layout: strips.Layout, pages: Sequence[int]) -> strips.Layout:
    return layout.at(layout.offsets.take(pages, 0), layout.sizes.take(pages, 0))


def _picture(tags: Tags, layout: strips.Layout, known: strips.Layout | None = None) -> Picture:
    """``known`` is given with a file's first page: all the pages that its directory describes."""
    if tags.number(tag.DEPTH, 1) > 1:
        raise Unsupported("this TIFF has a volume in each page. Save it with a page for a slice.")
    kind, (channels, height, width) = tags.number(tag.PHOTOMETRIC, _GRAY), layout.shape
    white = (1 << layout.bits) - 1 if layout.dtype.kind == "u" else None
    channels += 2 * (kind == _PALETTE)
    space = _SPACES.get((kind, channels), "any")
    unnamed = space.endswith("a") and 0 in tags.numbers(tag.EXTRA_SAMPLES)
    if unnamed or tags.number(tag.INK_SET, 1) != 1:
        space = "any"  # the extra sample is a band, not alpha

    def read(out: Array | None, threads: int) -> Array:
        if kind == _YCBCR and layout.compression not in _JPEG:
            if layout.bits != 8 or tags.orientation() != 1 or tags.following:
                raise Unsupported("this form of YCbCr TIFF cannot be read. Save it as RGB.")
            layout.check()
            return channels_first(imagecodecs.tiff_decode(tags.data.whole(), asrgb=True))[:3]
        pixels = layout.read(None if kind == _PALETTE else out, threads)
        if kind == _YCBCR and layout.planar:
            raise Unsupported("this form of YCbCr TIFF cannot be read. Save it as RGB.")
        if kind == _PALETTE:
            palette = np.array(tags.numbers(tag.PALETTE)).reshape(3, -1)
            palette >>= 8 * (palette.max() > 255)  # some writers store 8 bits
            colours = expand_palette(pixels[0], palette.astype(U8), out if channels == 3 else None)
            alpha = stretched(pixels[1:], white or 255)
            return np.concatenate([colours, alpha]) if channels > 3 else colours
        if kind == _WHITE_IS_ZERO and white:
            gray = pixels[:1] if space == "gray_alpha" else pixels
            np.subtract(white, gray, out=gray)
        return stretched(pixels, white or 255)

    def stack(most: int | None) -> Stack | None:
        whole = layout.chain(most or MAX_PAGES + 1) if tags.following else known
        if whole is None:
            return None
        _check_count(len(whole.sizes))
        return Stack(len(whole.sizes), lambda pages: _picture(tags, _take(whole, pages)))

    dtype, largest = (U8, None) if kind == _PALETTE else (layout.dtype, white and max(white, 255))
    plain, turn = known and kind not in (_WHITE_IS_ZERO, _PALETTE, _YCBCR), tags.orientation()
    several = tags.following or known is not layout
    stacks = plain and several and turn == 1 and (channels == 1 or not layout.planar)
    shape = channels, height * len(layout.sizes), width
    quick = layout.form if plain else None, stack if stacks else None
    return Picture(shape, dtype, space, read, turn, largest, 1, *quick, len(layout.sizes))
