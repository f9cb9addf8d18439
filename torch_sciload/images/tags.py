"""TIFF's directories of tags, which are also the form of EXIF."""

import numpy as np

from ..core.jit import address_of, array_at, char, kernel, stack_space
from ..core.syscalls import Ints
from .columns import (
    AT,
    BITS,
    CHANNELS,
    HEAD,
    HEIGHT,
    HELD,
    KEY,
    ORIENTATION,
    OWN,
    OWN_KEY,
    SCANNED,
    SEVERAL,
    SIZE,
    START,
    WIDTH,
)
from .table import Damaged, fetch, integer, number, require

# A page's columns. Those of the key are 1 by default, up to BIG_ENDIAN.
COMPRESSION, PHOTOMETRIC, FILL_ORDER, PLANAR, PREDICTOR, INK_SET = range(OWN_KEY, OWN_KEY + 6)
EXTRA_SAMPLES, SAMPLE_FORMAT, DEPTH, BIG_ENDIAN, VARIED = range(INK_SET + 1, KEY)
SUBFILE, OLD_SUBFILE, STRIP_ROWS, BLOCK_HEIGHT, BLOCK_WIDTH, FOLLOWING = range(OWN, OWN + 6)
# The directory's number; what to add to its offsets; and what `blocks` works out.
NUMBER, SHIFT, FIRST, RUN = range(FOLLOWING + 1, FOLLOWING + 5)
# A list has three columns: where it is (or its only value), its length, and a value's width.
OFFSETS, SIZES, PALETTE, JPEG_TABLES, DESCRIPTION = range(RUN + 1, SCANNED, 3)

EXIF = int.from_bytes(b"Exif")
_TAGS = {
    254: SUBFILE,
    255: OLD_SUBFILE,
    256: WIDTH,
    257: HEIGHT,
    258: BITS,
    259: COMPRESSION,
    262: PHOTOMETRIC,
    266: FILL_ORDER,
    270: DESCRIPTION,
    273: OFFSETS,
    274: ORIENTATION,
    277: CHANNELS,
    278: STRIP_ROWS,
    279: SIZES,
    284: PLANAR,
    317: PREDICTOR,
    320: PALETTE,
    322: BLOCK_WIDTH,
    323: BLOCK_HEIGHT,
    324: OFFSETS,
    325: SIZES,
    332: INK_SET,
    338: EXTRA_SAMPLES,
    339: SAMPLE_FORMAT,
    347: JPEG_TABLES,
}
_COLUMNS, _DEPTH_TAG = np.array([_TAGS.get(tag, 0) for tag in range(max(_TAGS) + 1)]), 32997
_WIDTHS = np.array([0, 1, 1, 2, 4, 0, 1, 1, 2, 4, 0, 0, 0, 4, 0, 0, 8, 0, 8])  # of integer types
_STACK_WORDS = tuple(map(int.from_bytes, (b"\nimages=", b"truncate")))  # in a stack's description
_WINDOW_BYTES = 1024
_STACK_BYTES = _WINDOW_BYTES + 16
_THUMBNAIL_OR_MASK = 0b101


@kernel
def scan(rows: Ints) -> None:
    """Read each file's first directory. `SEVERAL` says that it may not be the only page."""
    window = array_at(stack_space(_STACK_BYTES), 2, np.int64)
    for row in rows:
        window[1], row[BIG_ENDIAN] = 0, number(row, 0, 1, True) == char("M")
        wide = 8 if _word(row, window, 2, 2) == 43 else 4
        _directory(row, window, _word(row, window, wide, wide))
        row[SEVERAL] = row[FOLLOWING] | row[DESCRIPTION + 1] != 0


@kernel
def follow(last: Ints, rows: Ints) -> int:
    """Read the directories that come after one, a row for each. Returns how many."""
    window = array_at(stack_space(_STACK_BYTES), 2, np.int64)
    window[1] = 0
    for k, row in enumerate(rows):
        if not last[FOLLOWING]:
            return k
        for column in range(len(row)):
            row[column] = last[column]
        row[NUMBER] += 1
        _directory(row, window, last[FOLLOWING])
        last = row
    return len(rows)


@kernel
def _word(row: Ints, window: Ints, at: int, width: int) -> int:
    """A number in the file. ``window`` is where some nearby bytes start, how many, and those."""
    require(row, at, width)
    address = row[HEAD] + at
    if at + width > row[HELD]:
        if not window[0] <= at <= window[0] + window[1] - width:
            window[0], window[1] = at, min(_WINDOW_BYTES, row[SIZE] - at)
            fetch(row, at, window[1], address_of(window) + 16)
        address = address_of(window) + 16 + at - window[0]
    return integer(address, width, row[BIG_ENDIAN] != 0)


@kernel
def _directory(row: Ints, window: Ints, at: int) -> None:
    if at == 0:
        raise Damaged("it has no pages")
    wide = 8 if _word(row, window, 2, 2) == 43 else 4  # BigTIFF
    first, size = at + (8 if wide == 8 else 2), 4 + 2 * wide
    end = first + size * (_word(row, window, at, first - at) & 0xFFFFFFFF)
    big, page = row[BIG_ENDIAN], row[NUMBER]
    row[ORIENTATION:SCANNED] = 0
    row[CHANNELS:BIG_ENDIAN] = 1
    row[BIG_ENDIAN], row[NUMBER], row[START] = big, page, at
    for entry in range(first, end, size):
        tag, kind = _word(row, window, entry, 2), _word(row, window, entry + 2, 2)
        column = _COLUMNS[tag] if tag < len(_COLUMNS) else DEPTH * (tag == _DEPTH_TAG)
        count, at = _word(row, window, entry + 4, wide), entry + 4 + wide
        width = _WIDTHS[kind] if kind < len(_WIDTHS) else 0
        if column == 0 or count == 0:
            continue
        if width == 0 or not 0 < count < 1 << 32:
            row[AT] = entry
            raise Damaged("a tag should hold integers, but does not")
        if count * width > wide:
            at = _word(row, window, at, wide)
        if column >= OFFSETS:
            row[column] = _word(row, window, at, width) if count == 1 else at
            row[column + 1], row[column + 2] = count, width
            continue
        require(row, at, count * width)
        row[column] = _word(row, window, at, width)
        for k in range(1, min(count, 1 << 16) * (column in (BITS, SAMPLE_FORMAT, EXTRA_SAMPLES))):
            value = _word(row, window, at + k * width, width)
            row[VARIED] |= value != row[column] and column != EXTRA_SAMPLES
            row[column] = min(value, row[column]) if column == EXTRA_SAMPLES else row[column]
        if not 0 <= row[column] < 1 << 32:
            raise Damaged("a tag's value is too large")
    row[FOLLOWING] = _word(row, window, end, wide)
    row[ORIENTATION] *= row[ORIENTATION] <= 8
    row[SUBFILE] = row[SUBFILE] & _THUMBNAIL_OR_MASK or row[OLD_SUBFILE] == 2
    row[BLOCK_HEIGHT] = row[BLOCK_HEIGHT] or min(row[STRIP_ROWS] or row[HEIGHT], row[HEIGHT])
    row[BLOCK_WIDTH] = row[BLOCK_WIDTH] or row[WIDTH]
    text, stack = 0, False  # keep a description only if it may be of a stack
    for k in range(0 if row[FOLLOWING] or row[DESCRIPTION + 1] < 8 else row[DESCRIPTION + 1]):
        text = text << 8 | _word(row, window, row[DESCRIPTION] + k, 1)
        if k == 0 and text not in (char("I"), char("{")):
            break
        stack |= text in _STACK_WORDS
    row[DESCRIPTION + 1] *= stack


@kernel
def values(row: Ints, column: int, out: Ints) -> None:
    """Fill ``out`` with a list, which is as long."""
    width, start = row[column + 2], address_of(out)
    if len(out) == 1:
        out[0] = row[column]
        return
    fetch(row, row[column], len(out) * width, start)
    for k in range(len(out) - 1, -1, -1):
        out[k] = integer(start + k * width, width, row[BIG_ENDIAN] != 0)


@kernel
def exif_orientation(row: Ints, start: int, end: int) -> int:
    """The orientation in an EXIF block, or 0. As in viewers, a block that is damaged has none."""
    end = min(end, row[SIZE])
    start += 6 * (start + 4 <= end and number(row, start, 4, True) == EXIF)
    if start + 8 > end:
        return 0
    big = number(row, start, 2, True) != 0x4949
    at = start + number(row, start + 4, 4, big) + 2
    stop = at + 12 * number(row, at - 2, 2, big) if start + 2 < at <= end else 0
    for entry in range(at, stop if stop + 4 <= end else 0, 12):
        if number(row, entry, 2, big) == 274 and number(row, entry + 4, 4, big) == 1:
            kind = number(row, entry + 2, 2, big)
            value = number(row, entry + 8, min(4, _WIDTHS[kind]) if kind < len(_WIDTHS) else 0, big)
            return value * (value <= 8)
    return 0
