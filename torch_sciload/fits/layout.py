"""How an image is stored, by its header: axes, scaling and, if it is compressed, tiles."""

import functools
from typing import Any

import numpy as np

from ..core.jit import char, kernel
from ..core.syscalls import Bytes
from . import cards as kinds
from .cards import BAD, NO_TEXT, digest, find, integer, name, number, numbered, word
from .columns import form_of
from .scan import TILED, Record, is_bitpix

MOST_AXES = 60
MOST_IMAGE_BYTES = 16 << 30  # to read whole
MOST_TILE_VALUES = 1 << 30
MOST_ROW_BYTES = 1024

PLAIN, RICE, GZIP_1, GZIP_2, PLIO, NOCOMPRESS, HCOMPRESS = range(7)
DATA, GZIP_DATA, RAW_DATA, ZSCALE, ZZERO, ZBLANK = range(6)  # the columns of a table of tiles

_INTEGERS = (
    "start",  # of the pixels, or of the table of tiles
    "bitpix", "ndim", "count",
    "dtype",  # of the physical values, as 16 times the `ord` of its kind, plus its size
    "flip",  # the top bit, if BZERO only changes signedness
    "exact_zero",  # whether BZERO is an int64
    "shifted",  # whether BZERO would only change signedness, were it not for BLANK
    "scaled",  # whether stored values have to be made into floats
    "has_blank", "blank",
    "algorithm", "tiles", "tile_count", "row_bytes", "heap", "end", "blocksize", "bytepix",
    "smooth", "quantized", "dither", "seed", "zblank",
)  # fmt: skip
LAYOUT = np.dtype(
    [(field, "i8") for field in _INTEGERS]
    + [(field, "f8") for field in ("bscale", "bzero", "zscale", "zzero")]
    + [(field, "i8", MOST_AXES) for field in ("shape", "tile")]
    + [(field, "i8", 6) for field in ("offsets", "letters", "widths")]  # by column
)


@functools.cache
def numpy_dtype(code: int) -> np.dtype[Any]:
    """The dtype that a `LAYOUT` holds as one integer."""
    return np.dtype(f"{chr(code >> 4)}{code & 15}")


@kernel
def describe_image(cards: Bytes, hdu: Record, image: Record) -> int:
    """Fill in the `LAYOUT` of an image `HDU`. Returns 0, or the word of a bad keyword."""
    tiled = hdu.kind == TILED
    depth, axes = (word("ZBITPIX"), word("ZNAXIS")) if tiled else (word("BITPIX"), word("NAXIS"))
    bitpix, ndim, count = integer(cards, depth, 0), integer(cards, axes, 0), 1
    if not is_bitpix(bitpix):
        return depth
    if not 0 < ndim <= MOST_AXES:
        return axes
    for axis in range(ndim):
        length = integer(cards, numbered(axes, ndim - axis), BAD)
        if not 0 < length <= (1 << 56) // count:
            return numbered(axes, ndim - axis)
        image.shape[axis], count = length, count * length
    image.start, image.end, image.algorithm = hdu.start, hdu.start + hdu.length, PLAIN
    image.bitpix, image.ndim, image.count = bitpix, ndim, count

    scale_kind, _, scale = _scaling_value(cards, word("BSCALE"), tiled)
    zero_kind, _, zero = _scaling_value(cards, word("BZERO"), tiled)
    blank_kind, image.blank, _ = _scaling_value(cards, word("BLANK"), tiled)
    if scale_kind >= kinds.LOGICAL or zero_kind >= kinds.LOGICAL:
        return word("BSCALE") if scale_kind >= kinds.LOGICAL else word("BZERO")
    image.bscale, image.bzero = scale if scale_kind != kinds.MISSING else 1.0, zero
    image.has_blank = bitpix > 0 and blank_kind == kinds.INTEGER
    image.exact_zero = zero_kind == kinds.INTEGER
    _choose_dtype(image)
    return 0


@kernel
def _choose_dtype(image: Record) -> None:
    bitpix, zero = image.bitpix, image.bzero
    width, unit = abs(bitpix) // 8, image.bscale == 1
    shift = -128.0 if bitpix == 8 else -np.float64(-1 << (bitpix - 1 & 63))
    # 2**63 - 1 also rounds to 2**63, but is the only such value that is an INTEGER.
    flipped = bitpix > 0 and unit and zero == shift and (bitpix < 64 or not image.exact_zero)
    image.scaled = image.has_blank != 0 or not (flipped or (unit and zero == 0))
    image.shifted = flipped
    image.flip = 1 << (bitpix - 1) if flipped and not image.scaled else 0
    if image.scaled or bitpix < 0:
        image.dtype = char("f") << 4 | (width if bitpix < 0 else 4 if bitpix <= 16 else 8)
    else:
        image.dtype = (char("u") if flipped != (bitpix == 8) else char("i")) << 4 | width


@kernel
def _scaling_value(cards: Bytes, keyword: int, tiled: bool) -> tuple[int, int, float]:
    """Of repeated cards, astropy scales a plain image by the last, and a tiled one by the first."""
    place = later = find(cards, keyword, -1)
    while later >= 0 and not tiled:
        place, later = later, find(cards, keyword, later)
    return number(cards, place)


@kernel
def describe_tiles(cards: Bytes, image: Record) -> int:
    """Go on from `describe_image` for a compressed image. Returns as that does."""
    image.tiles = image.tile_count = 1
    for axis in range(image.ndim):
        keyword, length = numbered(word("ZTILE"), image.ndim - axis), image.shape[axis]
        tile = min(integer(cards, keyword, length if axis == image.ndim - 1 else 1), length)
        if not 0 < tile <= MOST_TILE_VALUES // image.tile_count:
            return keyword
        image.tile[axis], image.tile_count = tile, image.tile_count * tile
        image.tiles *= (length + tile - 1) // tile
    image.row_bytes, rows = integer(cards, word("NAXIS1"), 0), integer(cards, word("NAXIS2"), 0)
    if not 0 < image.row_bytes <= MOST_ROW_BYTES or integer(cards, word("BITPIX"), 0) != 8:
        return word("NAXIS1")
    if rows < image.tiles or integer(cards, word("NAXIS"), 0) != 2:
        return word("NAXIS2")
    gap = integer(cards, word("THEAP"), rows * image.row_bytes)
    if not rows * image.row_bytes <= gap <= image.end - image.start:
        return word("THEAP")
    image.heap = image.start + gap
    return _describe_columns(cards, image) or _describe_coding(cards, image)


@kernel
def _describe_columns(cards: Bytes, image: Record) -> int:
    for column in range(6):
        image.offsets[column] = -1
    titles = (
        name("COMPRESSED_DATA"), name("GZIP_COMPRESSED_DATA"), name("UNCOMPRESSED_DATA"),
        name("ZSCALE"), name("ZZERO"), name("ZBLANK"),
    )  # fmt: skip
    offset = 0
    for field in range(1, min(integer(cards, word("TFIELDS"), 0), 999) + 1):
        repeat, letter, element, width, size = form_of(cards, field)
        if not 0 <= size <= image.row_bytes - offset:
            return numbered(word("TFORM"), field)
        title = digest(cards, find(cards, numbered(word("TTYPE"), field), -1))
        for column in range(6):
            if title == titles[column]:
                if repeat != 1 or (element != 0) != (column <= RAW_DATA) or not 0 < width <= 8:
                    return numbered(word("TFORM"), field)
                image.offsets[column], image.letters[column] = offset, letter
                image.widths[column] = width
        offset += size
    return word("TTYPE1") if image.offsets[DATA] < 0 else 0


@kernel
def _describe_coding(cards: Bytes, image: Record) -> int:
    algorithms = (
        name("RICE_ONE"), name("RICE_1"), name("GZIP_1"), name("GZIP_2"), name("PLIO_1"),
        name("NOCOMPRESS"), name("HCOMPRESS_1"),
    )  # fmt: skip
    chosen = digest(cards, find(cards, word("ZCMPTYPE"), -1))
    for algorithm in range(7):
        if chosen == algorithms[algorithm]:
            image.algorithm = max(algorithm, RICE)
    if image.algorithm == PLAIN:
        return word("ZCMPTYPE")

    image.blocksize, image.bytepix, image.smooth = 32, 4, 0
    for n in range(1, 1000):
        place = find(cards, numbered(word("ZNAME"), n), -1)
        if place < 0:
            break
        value = integer(cards, numbered(word("ZVAL"), n), BAD)
        if digest(cards, place) == name("BLOCKSIZE"):
            image.blocksize = value
        elif digest(cards, place) == name("BYTEPIX") and image.algorithm == RICE:
            image.bytepix = value
        elif digest(cards, place) == name("SMOOTH"):
            image.smooth = number(cards, find(cards, numbered(word("ZVAL"), n), -1))[1]
        if not 0 < image.blocksize < 1 << 31 or not (1 <= image.bytepix <= 2 or image.bytepix == 4):
            return numbered(word("ZVAL"), n)

    method = digest(cards, find(cards, word("ZQUANTIZ"), -1))
    image.dither = 1 if method == name("SUBTRACTIVE_DITHER_1") else 0
    if method == name("SUBTRACTIVE_DITHER_2"):
        image.dither = 2
    plain = method == NO_TEXT or method == name("NONE") or method == name("NO_DITHER")
    if not (plain or image.dither):
        return word("ZQUANTIZ")
    image.seed = integer(cards, word("ZDITHER0"), 1)
    scale_kind, _, scale = number(cards, find(cards, word("ZSCALE"), -1))
    zero_kind, _, image.zzero = number(cards, find(cards, word("ZZERO"), -1))
    if image.seed == BAD or scale_kind >= kinds.LOGICAL or zero_kind >= kinds.LOGICAL:
        return word("ZDITHER0") if image.seed == BAD else word("ZSCALE")
    image.zscale = scale if scale_kind != kinds.MISSING else 1.0
    image.quantized = scale_kind != kinds.MISSING or image.offsets[ZSCALE] >= 0
    image.dither *= image.quantized

    blank = integer(cards, word("BLANK"), BAD)
    image.zblank = integer(cards, word("ZBLANK"), blank)
    if image.bitpix > 0 and blank == BAD and (image.zblank != BAD or image.offsets[ZBLANK] >= 0):
        image.has_blank = 1
        image.blank = image.zblank if image.zblank != BAD else -1 << (image.bitpix - 1)
        _choose_dtype(image)
    return 0
