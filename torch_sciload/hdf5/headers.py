"""Where a dataset's values lie, read from its object header.

Opening a dataset through h5py and asking for its type, shape and value takes several times as long
as this, and a sample may have dozens. Whatever is unusual or damaged is left for h5py to judge.
The layouts are those of section IV.A of the HDF5 file format specification.
"""

import struct
from collections.abc import Callable

from imagecodecs import h5checksum_metadata

Read = Callable[[int, int], bytes]  # at most so many bytes, from an offset

_EXTERNAL, _LAYOUT, _CONTINUATION = 7, 8, 16
_SIGNED = frozenset([1, 3, 4, 5, 11])  # dataspace, datatype, the two of fill values, and filters
_CHUNKED = 2
_SHARED = 2  # the flag of a message that only points to the real one
_FIRST_BYTES = 512
_MOST_BYTES = 1 << 17
_MOST_BLOCKS = 16
_OLD_MESSAGE = struct.Struct("<HHB").unpack_from
_NEW_MESSAGE = struct.Struct("<BHB").unpack_from
TWO_WORDS = struct.Struct("<QQ").unpack_from


def parse(read: Read, base: int, address: int) -> tuple[bytes, bytes, int] | None:
    """A dataset's signature, its layout message, and that message's offset in the file.

    Datasets with equal signatures have equal shapes, types, fill values, chunks and filters; an
    empty one says nothing. The file's addresses must be 8 bytes wide, and count from ``base``.
    """
    offset = base + address
    data = read(_FIRST_BYTES, offset)
    if len(data) < 32:
        return None
    if new := data.startswith(b"OHDR\2"):
        flags = data[5]
        field = 6 + (16 if flags & 32 else 0) + (4 if flags & 16 else 0)
        at = field + (1 << (flags & 3))
        size = at + int.from_bytes(data[field:at], "little") + 4
        unpack, prefix = _NEW_MESSAGE, 6 if flags & 4 else 4
    elif data[0] == 1:
        at, size = 16, 16 + int.from_bytes(data[8:12], "little")
        unpack, prefix = _OLD_MESSAGE, 8
    else:
        return None
    signature = layout = b""
    place, shared, blocks = 0, 0, [(offset, size)]
    for offset, size in blocks:
        if size > _MOST_BYTES or offset >> 62 or len(blocks) > _MOST_BLOCKS:
            return None
        if len(data) < size and len(data := read(size, offset)) < size:
            return None
        if new:
            size -= 4
            stated = int.from_bytes(data[size : size + 4], "little")
            if size <= 0 or h5checksum_metadata(data[:size]) != stated:
                return None
        while at + prefix <= size:
            message, length, flags = unpack(data, at)
            start = at + prefix
            at = start + length
            if at > size or message == _EXTERNAL:
                return None
            if message in _SIGNED:
                signature, shared = signature + data[start - prefix : at], shared | flags & _SHARED
            elif message == _LAYOUT:
                layout, place = data[start:at], offset + start
            elif message == _CONTINUATION and length >= 16:
                address, length = TWO_WORDS(data, start)
                blocks.append((base + address, length))
        data, at = b"", 4 if new else 0
    if len(layout) < 2:
        return None
    if layout[1] == _CHUNKED and len(layout) > 4:  # all that comes before or after their address
        signature += layout[:3] + (
            layout[11:] if layout[0] == 3 else layout[3 : 5 + layout[3] * layout[4]]
        )
    return b"" if shared else signature, layout, place


def extent(layout: bytes, place: int, base: int) -> tuple[int, int] | None:
    """The offset and size of compact or contiguous values, given their layout message."""
    if len(layout) >= 4 and layout[0] in (3, 4, 5):
        if layout[1] == 0 and (size := layout[2] | layout[3] << 8) <= len(layout) - 4:
            return place + 4, size
        if layout[1] == 1 and len(layout) >= 18:
            address, size = TWO_WORDS(layout, 2)
            return None if address >> 62 else (base + address, size)
    return None


def has_plain_chunks(layout: bytes, maxshape: tuple[int | None, ...]) -> bool:
    """Whether a layout has chunks that are all filtered alike, and that HDF5 lists rightly.

    From version 4, chunks at the edges may be left unfiltered, and if a later axis is the only
    unlimited one, HDF5 gives the chunks the wrong coordinates.
    """
    if len(layout) < 3 or layout[0] < 3 or layout[1] != _CHUNKED:
        return False
    sideways = maxshape.count(None) == 1 and maxshape[0] is not None
    return layout[0] == 3 or not (layout[2] & 1 or sideways)
