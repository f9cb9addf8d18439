"""Reading whole images from many local files in one call, with no Python run for a file.

These kernels explain nothing. A sample that is bad or unusual is left unread, for the general path
of `FitsDataset`, which decides by the same scanner and reads with the same decoders.
"""

import numpy as np
from numpy.typing import NDArray

from ..core import syscalls
from ..core.jit import address_of, array_at, char, copy_bytes, kernel, on_demand
from ..core.syscalls import CACHE_BYTES, IN_MEMORY, Bytes, Ints, free, malloc
from . import cards as values
from . import scan
from .grids import WCS_KEYWORD, wcs_checksum
from .layout import LAYOUT, MOST_IMAGE_BYTES, describe_image, describe_tiles
from .scaling import scale_in_place
from .scan import HDU, Record
from .tiles import TILE, decode_tiles, locate_tiles
from .wrapping import gunzip, gzip_length

MOST_AXES = 8
IMAGE, FLOAT, INTEGER = range(3)  # what a request is for: pixels, or a keyword as either number
DONE, MISFIT, CARD, UNREAD = range(4)

# One output. It starts with a selector. A keyword with `in_primary` is looked up there too.
_FIELDS = (
    "index", "name", "version", "what", "word", "tiled_word", "long_name", "in_primary",
    "address", "stride", "state", "hits", "dtype", "ndim",
)  # fmt: skip
REQUEST = np.dtype(
    [(field, "i8") for field in _FIELDS] + [("shape", "i8", MOST_AXES), ("card", "u1", 80)]
)
Requests = NDArray[np.void]

_REQUEST_BYTES = REQUEST.itemsize
_HEADER_BYTES = 288 * scan.BLOCK
_SMALL_BYTES = 1 << 16  # a file this small is read whole, since system calls are its main cost
_TILES_AT_ONCE = 1024
_RECORD_BYTES = HDU.itemsize + LAYOUT.itemsize + _TILES_AT_ONCE * TILE.itemsize
_LAYOUT_AT, _TILES_AT = HDU.itemsize, HDU.itemsize + LAYOUT.itemsize


@kernel
def read_files(
    names: Bytes,
    starts: Ints,
    indices: Ints,
    plan: Requests,
    slots: Requests,
    first: int,
) -> int:
    """Serve ``slots[n]`` from file ``indices[n]``. Returns how many files have a slot not `DONE`.

    A slot is copied from ``plan`` unless that is empty, its address moved on ``first + n`` strides.
    It ends as `DONE`; as `MISFIT`, with the dtype and shape that were found instead of those asked
    for; as `CARD`, with a card that is not the kind of number asked for; or as `UNREAD`.
    """
    work, unfinished = malloc(_RECORD_BYTES + _HEADER_BYTES + 8 + _SMALL_BYTES), 0
    small = work + _RECORD_BYTES + _HEADER_BYTES
    for n in range(len(indices)):
        requests = slots[n]
        for r in range(len(requests)):
            if len(plan):
                requests[r] = plan[r]
                requests[r].address += (first + n) * plan[r].stride
            requests[r].state, requests[r].hits = UNREAD, 0
        good, path = False, starts[indices[n]]
        if work and names[path] == char("/"):
            fd = syscalls.open_path(address_of(names) + path)
            if fd >= 0:
                stamp = syscalls.stamp_of(fd)
                handle, size = fd, stamp[0]
                if 0 < size <= _SMALL_BYTES and syscalls.read_at(fd, small + 8, size, 0):
                    handle, array_at(small, 1, np.int64)[0] = IN_MEMORY - small, size
                good = _read_file(handle, size, requests, work)
                good &= stamp == syscalls.stamp_of(fd)
                syscalls.close(fd)
        worst = DONE
        for r in range(len(requests)):
            requests[r].state = requests[r].state if good else UNREAD
            worst = max(worst, requests[r].state)
        unfinished += worst != DONE
    free(work)
    return unfinished


@kernel
def _read_file(handle: int, size: int, requests: Requests, work: int) -> bool:
    hdu, image = array_at(work, 1, HDU)[0], array_at(work + _LAYOUT_AT, 1, LAYOUT)[0]
    buffer = array_at(work + _RECORD_BYTES, _HEADER_BYTES, np.uint8)
    index = offset = inflated = buffer[0] = 0
    good = waiting = True
    while good and waiting:
        length = scan.read_header(handle, size, offset, buffer)
        if length < 0 and not (index or inflated) and buffer[0] == 0x1F and buffer[1] == 0x8B:
            length = gzip_length(handle, size)
            inflated = malloc(8 + length) if length else 0
            good = inflated != 0 and gunzip(handle, size, inflated + 8, length)
            if good:
                array_at(inflated, 1, np.int64)[0] = length
                handle, size = IN_MEMORY - inflated, length
            continue
        cards = buffer[: max(length, 0)]
        if length < 0 or index == scan.MOST_HDUS or scan.describe(cards, offset, index, hdu):
            good = length == scan.NO_HEADER
            break
        waiting = False
        for r in range(len(requests)):
            request = requests[r]
            chosen = scan.answers(hdu, request.index, request.name, request.version)
            chosen &= request.name != 0 or request.hits == 0
            request.hits += chosen
            good &= request.hits < 2
            waiting |= request.name != 0 or request.hits == 0
            if request.what != IMAGE:
                if chosen or (index == 0 and request.in_primary):
                    _read_keyword(cards, hdu, request)
            elif chosen and good:
                good = hdu.kind == scan.IMAGE or hdu.kind == scan.TILED
                if not good or hdu.start + hdu.length > size or describe_image(cards, hdu, image):
                    good = False
                elif hdu.kind == scan.IMAGE:
                    good = not _fits(image, request) or _read_plain(handle, image, request.address)
                else:
                    at = address_of(requests) + r * _REQUEST_BYTES
                    good = tile_reader((handle, work, length, at)) != 0
        offset, index = scan.next_offset(hdu), index + 1
    free(inflated)
    return good


@kernel
def _read_keyword(cards: Bytes, hdu: Record, request: Record) -> None:
    if request.word == values.word(WCS_KEYWORD):
        array_at(request.address, 1, np.int64)[0], request.state = wcs_checksum(cards), DONE
        return
    word = request.tiled_word if hdu.kind == scan.TILED else request.word
    place = values.look_up(cards, word, request.long_name)
    kind, whole, real = values.number(cards, place)
    if kind == values.INTEGER and request.what == INTEGER:
        array_at(request.address, 1, np.int64)[0], request.state = whole, DONE
    elif (
        request.what == FLOAT
        and (kind == values.REAL or kind == values.INTEGER)
        and abs(real) < 2.0**53
    ):
        array_at(request.address, 1, np.float64)[0], request.state = real, DONE
    elif place >= 0:
        start = place - place % values.CARD
        continued = start + values.CARD < len(cards) and (
            values.word_at(cards, start + values.CARD) == values.word("CONTINUE")
        )
        copy_bytes(address_of(request.card), address_of(cards) + start, values.CARD)
        request.state, request.ndim = UNREAD if continued else CARD, place - start


@kernel
def _fits(image: Record, request: Record) -> bool:
    """Whether an image has the form asked for. Sets the request's form and state."""
    if image.ndim > MOST_AXES or image.count * (image.dtype & 15) > MOST_IMAGE_BYTES:
        return False
    fits = request.dtype == image.dtype and request.ndim == image.ndim
    for axis in range(image.ndim):
        fits &= request.shape[axis] == image.shape[axis]
        request.shape[axis] = image.shape[axis]
    request.dtype, request.ndim, request.state = image.dtype, image.ndim, DONE if fits else MISFIT
    return fits


@kernel
def _read_plain(handle: int, image: Record, address: int) -> bool:
    width, itemsize = abs(image.bitpix) // 8, image.dtype & 15
    for first in range(0, image.count, CACHE_BYTES // itemsize):
        count = min(CACHE_BYTES // itemsize, image.count - first)
        target, offset = address + first * itemsize, image.start + first * width
        if not syscalls.read_swapped(handle, target, count * width, offset, width, image.flip):
            return False
        if image.scaled:
            scale_in_place(image, target, count)
    return True


@on_demand
def tile_reader(handle: int, work: int, length: int, request_at: int) -> int:
    """Serve a request from a compressed image, if its tiles are runs of pixels. 0 on failure."""
    image, request = array_at(work + _LAYOUT_AT, 1, LAYOUT)[0], array_at(request_at, 1, REQUEST)[0]
    if describe_tiles(array_at(work + _RECORD_BYTES, length, np.uint8), image):
        return 0
    inner = 1
    for axis in range(image.ndim - 1, -1, -1):
        side, tile = image.shape[axis], image.tile[axis]
        if tile < side and inner < image.tile_count:
            uneven = side % tile and inner * side < image.count
            if uneven or inner * tile < image.tile_count:
                return 0
        inner *= side
    stride = image.tile_count * (image.dtype & 15)
    for first in range(0, image.tiles if _fits(image, request) else 0, _TILES_AT_ONCE):
        tiles = array_at(work + _TILES_AT, min(_TILES_AT_ONCE, image.tiles - first), TILE)
        for k in range(len(tiles)):
            tiles[k].number, tiles[k].needed = first + k, image.tile_count
        if locate_tiles(handle, image, tiles) >= 0:
            return 0
        if decode_tiles(handle, image, tiles, request.address + first * stride, stride) >= 0:
            return 0
    return 1
