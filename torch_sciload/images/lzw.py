"""TIFF's LZW. Every string is a copy of earlier output, so the table holds only where that is."""

import numpy as np

from ..core.jit import address_of, array_at, byteswap, copy_bytes, kernel, load_word
from ..core.syscalls import Bytes, Ints

_CLEAR, _END, _CODES = 256, 257, 4096
_LEAP = 16  # short strings are copied as this many bytes
TABLE_WORDS = 2 * _CODES + 2 + (256 + _LEAP) // 8


@kernel
def decode(data: Bytes, out: Bytes, table: Ints) -> int:
    """Fill ``out``, and return how many bytes were written: fewer if the data are damaged."""
    places, sizes = table[: _CODES + 1], table[_CODES + 1 :]
    literals = array_at(address_of(sizes[_CODES + 1 :]), 256, np.uint8)
    for code in range(256):
        literals[code], places[code], sizes[code] = code, address_of(literals) + code, 1
    start, bit, done, width, free = address_of(out), 0, 0, 9, _END + 1
    while done < len(out) and bit + width <= 8 * len(data):
        if (bit >> 3) + 8 <= len(data):
            word = byteswap(load_word(data, bit >> 3))
        else:
            word = np.uint64(0)
            for k in range(len(data) - (bit >> 3)):
                word |= np.uint64(data[(bit >> 3) + k]) << np.uint64(56 - 8 * k)
        code = np.int64(word << np.uint64(bit & 7) >> np.uint64(64 - width))
        bit += width
        if code >> 1 == _CLEAR >> 1 or code >= free:
            if code != _CLEAR:
                break
            width, free = 9, _END + 1
            continue
        source, size = places[np.uint64(code)], sizes[np.uint64(code)]
        # The newest string ends in the byte that is about to be written.
        if size <= _LEAP and done + _LEAP <= len(out) and code != free - 1:
            words, room = array_at(source, 2, np.uint64), array_at(start + done, 2, np.uint64)
            room[0], room[1] = words[0], words[1]
        else:
            size = min(size, len(out) - done)
            copy_bytes(start + done, source, size - 1)
            out[done + size - 1] = array_at(source, size, np.uint8)[size - 1]
        places[np.uint64(free)], sizes[np.uint64(free)] = start + done, size + 1
        done += size
        if free < _CODES:
            free += 1
            if free == 1 << width and width < 12:
                width += 1
    return done
