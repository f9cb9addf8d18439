"""The common plugin filters, undone from inside kernels by the libraries that imagecodecs ships."""

import numpy as np
from imagecodecs import _blosc, _blosc2, _lz4, _zstd
from numba import types

from ..core.jit import array_at, byteswap, copy_bytes, kernel, stack_space
from ..core.syscalls import bundled, free, malloc

BLOSC, LZ4, BITSHUFFLE, ZSTANDARD = 32001, 32004, 32008, 32015
_int, _long = types.int32, types.int64


_unzstd = bundled(_zstd, "ZSTD_decompress", _long(_long, _long, _long, _long))
_unlz4 = bundled(_lz4, "LZ4_decompress_safe", _int(_long, _long, _int, _int))
_check_blosc = bundled(_blosc, "blosc_cbuffer_validate", _int(_long, _long, _long))
_unblosc = bundled(_blosc, "blosc_decompress_ctx", _int(_long, _long, _long, _int))
_unshuffle_bits = bundled(_blosc2, "blosc2_bitunshuffle", _int(_int, _int, _long, _long))


@kernel
def expand(number: int, itemsize: int, source: int, size: int, target: int, room: int) -> int:
    """Undo a filter between two addresses. Returns the bytes written; negative if it is damaged."""
    if number == ZSTANDARD:
        return _unzstd(target, room, source, size)
    if number == BLOSC:
        bad = _check_blosc(source, size, stack_space(8))
        return -1 if bad else _unblosc(source, target, room, 1)
    if size < 12 or (size | room) >> 31:
        return -1
    # Both of the others give the whole size and a block's, then each block's size and its LZ4.
    total, block = _word(source) << 32 | _word(source + 4), _word(source + 8)
    unit = 8 * itemsize if number == BITSHUFFLE else 1  # bytes past the last whole one are raw
    if not 0 <= total <= room or not 0 < itemsize <= 256 or not block or block % unit:
        return -1
    at, end, done, packed = source + 12, source + size, 0, total - total % unit
    spare = malloc(min(block, total) + 1) if number == BITSHUFFLE else 0
    if number == BITSHUFFLE and not spare:
        return -1
    while done < packed and at + 4 <= end and _word(at) <= end - at - 4:
        at, length, wanted = at + 4, _word(at), min(block, packed - done)
        if number == LZ4 and length == wanted:  # it did not shrink
            copy_bytes(target + done, at, length)
        elif _unlz4(at, spare or target + done, length, wanted) != wanted:
            break
        elif spare:
            _unshuffle_bits(itemsize, wanted, spare, target + done)
        at, done = at + length, done + wanted
    free(spare)
    if done < packed or total - done > end - at:
        return -1
    copy_bytes(target + done, at, total - done)
    return total


@kernel
def _word(at: int) -> int:
    return np.int64(byteswap(array_at(at, 1, np.uint32)[0])) + 0  # type: ignore[return-value]
