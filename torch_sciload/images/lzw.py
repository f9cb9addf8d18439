"""TIFF's LZW. Every string is a copy of earlier output, so the table holds only where that is."""

from typing import Any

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
    sizes[_CLEAR] = sizes[_END] = _LEAP + 1
    start, bit, done, width, free = address_of(out), 0, 0, 9, _END + 1
    while done < len(out) and bit + width <= 8 * len(data):
        # Short, finished strings, while the width stays and neither array's end is near.
        inputs, outputs = (8 * len(data) - bit - 80) // 16, (len(out) - done - 1) // _LEAP
        stop = min((1 << width) - 1, free + inputs, free + outputs)
        while free < stop:
            code = _code(byteswap(load_word(data, bit >> 3)), bit, width)
            source, size = places[np.uint64(code)], sizes[np.uint64(code)]
            if code >= free - 1 or size > _LEAP:
                break
            words, room = array_at(source, 2, np.uint64), array_at(start + done, 2, np.uint64)
            room[0], room[1] = words[0], words[1]
            places[np.uint64(free)], sizes[np.uint64(free)] = start + done, size + 1
            done, free, bit = done + size, free + 1, bit + width
        word = np.uint64(0)
        for k in range(min(3, len(data) - (bit >> 3))):
            word |= np.uint64(data[(bit >> 3) + k]) << np.uint64(56 - 8 * k)
        code, bit = _code(word, bit, width), bit + width
        if code == _CLEAR:
            width, free = 9, _END + 1
            continue
        if code == _END or code >= free:
            break
        # The newest string ends in the byte that is about to be written.
        source, size = places[code], min(sizes[code], len(out) - done)
        copy_bytes(start + done, source, size - 1)
        out[done + size - 1] = array_at(source, size, np.uint8)[size - 1]
        places[free], sizes[free] = start + done, size + 1
        done += size
        if free < _CODES:
            free += 1
            if free == 1 << width and width < 12:
                width += 1
    return done


@kernel
def _code(word: np.uint64, bit: int, width: int) -> Any:
    return np.int64(word << np.uint64(bit & 7) >> np.uint64(64 - width))
