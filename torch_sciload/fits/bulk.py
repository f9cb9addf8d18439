"""Reading whole images from many local files in one call, with no Python run for a file.

A file's headers are walked on its first read, and a `NOTE` of what they said serves after that.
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
from .tiles import decode_image
from .wrapping import gunzip, gzip_length

MOST_AXES = 8
IMAGE, FLOAT, INTEGER = range(3)  # what a request is for: pixels, or a keyword as either number
# How a slot ends: read; with a card that is not the kind of number asked for; with the form of an
# image that does not fit; or with nothing.
DONE, CARD, MISFIT, UNREAD = range(4)

# One output. It starts with a selector. A keyword with `in_primary` is looked up there too.
_FIELDS = (
    "index", "name", "version", "what", "channel_axis",
    "word", "tiled_word", "long_name", "in_primary",
)  # fmt: skip
REQUEST = np.dtype([(field, "i8") for field in _FIELDS])
# What spares later reads a file's headers: where an unscaled image starts, with zeros after its
# last axis; or a keyword's bits. With a dtype of 0 there is no note.
NOTE = np.dtype([("seal", "i8"), ("start", "i8"), ("shape", "u2", 3), ("dtype", "i2")])
# One output of one file. A form is a dtype as in `LAYOUT`, the number of axes, and their lengths.
# With a dtype of 0, it takes any image of up to `room` bytes.
SLOT = np.dtype(
    [("address", "i8"), ("stride", "i8"), ("form", "i8", 2 + MOST_AXES)]
    + [(field, "i8") for field in ("room", "channel_axis", "state", "hits", "place")]
    + [("card", "u1", values.CARD), ("note", NOTE)]
)
Records = NDArray[np.void]

_MIX = 0x2545F4914F6CDD1D
_HEADER_BYTES = 288 * scan.BLOCK
_SMALL_BYTES = 1 << 16  # a file this small is read whole: system calls are its main cost
# Where things lie in a call's working memory, after an `HDU`.
_LAYOUT_AT = HDU.itemsize
_HEADER_AT = _LAYOUT_AT + LAYOUT.itemsize
_SMALL_AT = _HEADER_AT + _HEADER_BYTES


@kernel
def read_files(
    names: Bytes,
    starts: Ints,
    notes: Records,
    settled: int,
    requests: Records,
    indices: Ints,
    rooms: Ints,
    slots: Records,
    first: int,
) -> int:
    """Fill ``slots[n]`` from file ``indices[n]``. Returns the worst state of any slot.

    Unless ``rooms`` is empty, it has each output's address, stride and form, to start slots with.
    These files then get a stride each, after the ``first`` strides, and lie one after another.
    ``notes`` has a row for each of the first files, kept for those last changed before ``settled``.
    """
    work, worst = malloc(_SMALL_AT + 64 + _SMALL_BYTES), DONE
    for n in range(len(indices)):
        for r in range(len(rooms)):
            slot, start, stride = slots[n, r], rooms[r, 0], rooms[r, 1]
            slot.address = start + first * stride
            if n:
                slot.address = slots[n - 1, r].address + slots[n - 1, r].stride
            slot.stride, slot.room = stride, start + (first + len(indices)) * stride - slot.address
            copy_bytes(address_of(slot.form), address_of(rooms[r]) + 16, 8 * len(slot.form))
        for r in range(len(requests)):
            slot = slots[n, r]
            slot.state, slot.hits, slot.channel_axis = UNREAD, 0, requests[r].channel_axis
        good, index = False, indices[n]
        fd = syscalls.open_path(address_of(names) + starts[index]) if work else -1
        if fd >= 0:
            stamp = size, mtime, inode = syscalls.stamp_of(fd)
            version = (size * _MIX + mtime) * _MIX + inode
            if index < len(notes) and _recall(notes[index], version, slots[n]):
                good = _read_noted(fd, requests, slots[n], work)
            else:
                good = _read_file(fd, size, requests, slots[n], work)
            good &= stamp == syscalls.stamp_of(fd)
            syscalls.close(fd)
            for r in range(len(requests) if good and index < len(notes) and mtime < settled else 0):
                note = slots[n, r].note
                note.seal = _seal(note, version)
                if note.dtype and note.seal != notes[index, r].seal:
                    notes[index, r] = note
        for r in range(len(requests)):
            slots[n, r].state = slots[n, r].state if good else UNREAD
            worst = max(worst, slots[n, r].state)
    free(work)
    return worst


@kernel
def _take_note(image: Record, note: Record) -> None:
    note.start, note.dtype = image.start, 0 if image.scaled or image.ndim > 3 else image.dtype
    for axis in range(3):
        note.shape[axis] = length = image.shape[axis] if axis < image.ndim else 0
        note.dtype *= length < 1 << 16


@kernel
def _seal(note: Record, version: int) -> int:
    """Ties a note to one version of its file. One that is being written does not match, either."""
    total = (version * _MIX + note.start) * _MIX + note.dtype
    for axis in range(3):
        total = total * _MIX + note.shape[axis]
    return 2 * total + 1


@kernel
def _recall(notes: Records, version: int, slots: Records) -> bool:
    """Copy notes to slots, where no other thread can change them. Returns whether all hold."""
    hold = True
    for r in range(len(notes)):
        slots[r].note = notes[r]
        hold &= slots[r].note.seal == _seal(slots[r].note, version)
    return hold


@kernel
def _read_noted(fd: int, requests: Records, slots: Records, work: int) -> bool:
    image, good = array_at(work + _LAYOUT_AT, 1, LAYOUT)[0], True
    for r in range(len(requests)):
        note, slot = slots[r].note, slots[r]
        if requests[r].what != IMAGE:
            array_at(slot.address, 1, np.int64)[0], slot.state = note.start, DONE
            continue
        image.start, image.dtype, image.ndim, image.count = note.start, note.dtype, 0, 1
        for axis in range(3):
            if note.shape[axis]:
                image.ndim, image.shape[axis] = axis + 1, note.shape[axis]
                image.count *= image.shape[axis]
        image.bitpix, image.scaled = 8 * (note.dtype & 15), 0
        unusual = note.dtype >> 4 == (char("i") if image.bitpix == 8 else char("u"))
        image.flip = 1 << image.bitpix - 1 if unusual else 0
        good &= not _fits(image, slot) or _read_plain(fd, image, slot.address)
    return good


@kernel
def _read_file(handle: int, size: int, requests: Records, slots: Records, work: int) -> bool:
    hdu, buffer = array_at(work, 1, HDU)[0], array_at(work + _HEADER_AT, _HEADER_BYTES, np.uint8)
    image = array_at(work + _LAYOUT_AT, 1, LAYOUT)[0]
    small = (work + _SMALL_AT & -64) + 56  # so that the bytes start a cache line
    if 0 < size <= _SMALL_BYTES and syscalls.read_at(handle, small + 8, size, 0):
        handle, array_at(small, 1, np.int64)[0] = IN_MEMORY - small, size
    index = offset = inflated = buffer[0] = 0
    good = waiting = True
    for r in range(len(slots)):
        slots[r].note.dtype = 0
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
            request, slot = requests[r], slots[r]
            chosen = scan.answers(hdu, request.index, request.name, request.version)
            chosen &= request.name != 0 or slot.hits == 0
            slot.hits += chosen
            good &= slot.hits < 2
            waiting |= request.name != 0 or slot.hits == 0
            if request.what != IMAGE:
                if chosen or (index == 0 and request.in_primary):
                    _read_keyword(cards, hdu, request, slot)
                    slot.note.start = array_at(slot.address, 1, np.int64)[0]
                    slot.note.dtype = slot.state == DONE and not inflated
            elif chosen and good:
                good = hdu.kind == scan.IMAGE or hdu.kind == scan.TILED
                if not good or hdu.start + hdu.length > size or describe_image(cards, hdu, image):
                    good = False
                elif hdu.kind == scan.IMAGE:
                    good = not _fits(image, slot) or _read_plain(handle, image, slot.address)
                    if not inflated:
                        _take_note(image, slot.note)
                else:
                    good = _read_tiled((handle, work, length, address_of(slots[r:]))) != 0
        offset, index = scan.next_offset(hdu), index + 1
    free(inflated)
    return good


@kernel
def _read_keyword(cards: Bytes, hdu: Record, request: Record, slot: Record) -> None:
    if request.word == values.word(WCS_KEYWORD):
        array_at(slot.address, 1, np.int64)[0], slot.state = wcs_checksum(cards), DONE
        return
    word = request.tiled_word if hdu.kind == scan.TILED else request.word
    place = values.look_up(cards, word, request.long_name)
    kind, whole, real = values.number(cards, place)
    if kind == values.INTEGER and request.what == INTEGER:
        array_at(slot.address, 1, np.int64)[0], slot.state = whole, DONE
    elif (
        request.what == FLOAT
        and (kind == values.REAL or kind == values.INTEGER)
        and abs(real) < 2.0**53
    ):
        array_at(slot.address, 1, np.float64)[0], slot.state = real, DONE
    elif place >= 0:
        start = place - place % values.CARD
        continued = start + values.CARD < len(cards) and (
            values.word_at(cards, start + values.CARD) == values.word("CONTINUE")
        )
        copy_bytes(address_of(slot.card), address_of(cards) + start, values.CARD)
        slot.state, slot.place = UNREAD if continued else CARD, place - start


@kernel
def _fits(image: Record, slot: Record) -> bool:
    """Whether a slot can take an image. Sets its state, and makes its form that of the image."""
    form, nbytes = slot.form, image.count * (image.dtype & 15)
    if image.ndim > MOST_AXES or nbytes > MOST_IMAGE_BYTES:
        return False
    added = slot.channel_axis if image.ndim == 2 else 0
    fits = form[0] == image.dtype and form[1] == image.ndim + added
    for axis in range(image.ndim + added):
        length = image.shape[axis - added] if axis >= added else 1
        fits &= form[2 + axis] == length
        form[2 + axis] = length
    if form[0] == 0:
        fits = nbytes <= slot.room
        slot.stride = (nbytes + 63) & -64 if fits else 0
    form[0], form[1], slot.state = image.dtype, image.ndim + added, DONE if fits else MISFIT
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
def _read_tiled(handle: int, work: int, length: int, slot_at: int) -> int:
    """Fill a slot from a compressed image. 0 on failure."""
    image, slot = array_at(work + _LAYOUT_AT, 1, LAYOUT)[0], array_at(slot_at, 1, SLOT)[0]
    if describe_tiles(array_at(work + _HEADER_AT, length, np.uint8), image):
        return 0
    return int(not _fits(image, slot) or decode_image(handle, image, slot.address))
