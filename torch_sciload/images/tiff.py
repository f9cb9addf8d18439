"""TIFF: which pages a file has, and what their samples mean."""

import json
import math
import re

import imagecodecs
import numpy as np

from ..core.syscalls import Bytes, Ints
from . import strips
from . import tags as tag
from .columns import BITS, CHANNELS, HEIGHT, ORIENTATION, SEVERAL, SIZE, START, WIDTH
from .kind import U8, Job, Kind, Row, store
from .pages import PageChoice
from .table import Damaged, Unsupported, part, require

NAME, scan = "TIFF", tag.scan
MAX_PAGES = 1 << 20
_WHITE_IS_ZERO, _GRAY, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_JPEG = (6, 7, 33007, 34892)
_KINDS = {1: "u", 2: "i", 3: "f", 4: "u", 6: "c"}
# By photometric interpretation and number of samples.
_SPACES = {
    **{(kind, 1): "gray" for kind in (_WHITE_IS_ZERO, _GRAY, 4, 32803)},  # mask, sensor mosaic
    **{(kind, 2): "gray_alpha" for kind in (_WHITE_IS_ZERO, _GRAY)},
    (_RGB, 3): "rgb",
    (_RGB, 4): "rgba",
    (_YCBCR, 3): "rgb",
    (_PALETTE, 1): "rgb",
    (_PALETTE, 2): "rgba",
    (_CMYK, 4): "cmyk",
    (_CMYK, 5): "cmyk_alpha",
}


def pages(first: Ints, choice: PageChoice) -> Ints:
    """A row for each chosen page. Thumbnails and masks are none; later pages are not looked at."""
    first[SEVERAL] = 0
    parts, seen, count = [first[None]], {first[START]}, int(not first[tag.SUBFILE])
    while parts[-1][-1, tag.FOLLOWING] and count < (choice.stop or math.inf):
        rows = np.empty((min(256, (choice.stop or 1 << 62) - count), len(first)), np.int64)
        parts.append(rows := rows[: tag.follow(parts[-1][-1], rows)])
        seen.update(rows[:, START].tolist())
        if len(seen) <= rows[-1, tag.NUMBER]:
            raise Damaged("its chain of pages is a loop")
        _check_count(len(seen))
        count += len(rows) - int(np.count_nonzero(rows[:, tag.SUBFILE]))
    rows = np.concatenate(parts)
    if count < len(rows):  # with no page at all, the file is one level of a pyramid
        rows = rows[rows[:, tag.SUBFILE] == 0] if count else rows[:1]
    if len(rows) > 1 or (described := _described(rows[0])) < 2:
        return choice.take(rows)
    _check_count(described)
    offsets, sizes = _list(rows[0], tag.OFFSETS), _list(rows[0], tag.SIZES)
    if rows[0, tag.COMPRESSION] != 1 or not 0 < sizes.min() <= sizes.max() <= first[SIZE]:
        raise Damaged(f"it should have {described} pages, but has one")
    require(first, offsets.min(), min(described * int(sizes.sum()), 1 << 62))
    chosen = choice.take(np.arange(described))
    rows = rows.repeat(len(chosen), 0)
    rows[:, tag.SHIFT] = chosen * sizes.sum()
    return rows


def _check_count(pages: int) -> None:
    if pages > MAX_PAGES:
        raise Unsupported(f"it passes the limit of {MAX_PAGES:,} pages. Split it into files.")


def _described(row: Ints) -> int:
    """ImageJ and tifffile may write one directory for a stack, and its size in the description."""
    text = part(row, *row[tag.DESCRIPTION :][:2]).tobytes() if row[tag.DESCRIPTION + 1] else b""
    if text.startswith(b"ImageJ=") and (found := re.search(rb"\nimages=(\d+)", text)):
        return int(found[1])
    if text.startswith(b'{"shape"') and b'"truncated": true' in text:
        size = math.prod(row[[CHANNELS, HEIGHT, WIDTH]].tolist())
        return int(math.prod(json.loads(text.rstrip(b"\0"))["shape"]) // size)
    return 1


def _list(row: Ints, column: int) -> Ints:
    require(row, 0, row[column + 1])
    tag.values(row, column, found := np.empty(row[column + 1], np.int64))
    return found


def kind(key: Row) -> Kind:
    """What a key means."""
    channels, bits, meaning = key[CHANNELS], key[BITS], key[tag.PHOTOMETRIC]
    if key[tag.DEPTH] > 1:
        raise Unsupported("this TIFF has a volume in each page. Save it with a page for a slice.")
    if key[tag.SAMPLE_FORMAT] not in _KINDS or (channels > 1 and key[tag.VARIED]):
        raise Unsupported("its samples have no one dtype. Save it with plain samples.")
    if not (0 < channels < 1 << 16 and bits):
        raise Damaged(f"it has {channels} channels of {bits} bits")
    size = 1 << max(0, (bits - 1).bit_length() - 3)
    dtype = np.dtype(f"{_KINDS[key[tag.SAMPLE_FORMAT]]}{size}")
    white = (1 << bits) - 1 if dtype.kind == "u" else None
    space, planar = _SPACES.get((meaning, channels), "any"), key[tag.PLANAR] == 2 or channels == 1
    step = 1 if planar or key[tag.COMPRESSION] == strips.JPEG else channels
    read = strips.reader(key, dtype)
    if meaning == _PALETTE:
        if space == "any" or not white or bits > (16 if channels == 1 else 8):
            raise Damaged(f"its palette cannot go with {channels} channels of {dtype}")
        return Kind(channels, dtype, space, read, step, white, _palette)
    if (space.endswith("a") and key[tag.EXTRA_SAMPLES] == 0) or key[tag.INK_SET] != 1:
        space = "any"  # the extra sample is a band, not alpha
    if meaning == _YCBCR:
        coded = key[tag.COMPRESSION] in _JPEG
        if planar if coded else (bits != 8 or key[ORIENTATION] > 1):
            raise Unsupported("this form of YCbCr TIFF cannot be read. Save it as RGB.")
        read, step = (read, step) if coded else (_read_ycbcr, channels)
    return Kind(channels, dtype, space, read, step, white, negative=meaning == _WHITE_IS_ZERO)


def _palette(row: Ints) -> Bytes:
    palette = _list(row, tag.PALETTE).reshape(3, -1).T
    return (palette >> 8 * (palette.max() > 255)).astype(U8)  # some writers store 8 bits


def _read_ycbcr(kind: Kind, job: Job) -> None:
    for row in job.rows:
        for offset, size in zip(_list(row, tag.OFFSETS), _list(row, tag.SIZES), strict=True):
            require(row, offset, size)
        data = part(row, 0, row[SIZE]).tobytes()
        pixels = imagecodecs.tiff_decode(data, int(row[tag.NUMBER]), asrgb=True)
        store(pixels[..., :3], kind.samples(row))
