"""Deflate streams, undone from inside kernels by the libdeflate that imagecodecs ships."""

from imagecodecs import _deflate
from numba import types

from .jit import address_of, kernel
from .syscalls import Ints, bundled

DAMAGED, NO_ROOM = -1, -3  # libdeflate's results, negated

_long = types.int64
_decompress = types.int32(*[_long] * 7)
_new = bundled(_deflate, "libdeflate_alloc_decompressor", _long())
_free = bundled(_deflate, "libdeflate_free_decompressor", types.void(_long))
_gzip = bundled(_deflate, "libdeflate_gzip_decompress_ex", _decompress)
_zlib = bundled(_deflate, "libdeflate_zlib_decompress_ex", _decompress)


@kernel
def inflate(gzip: bool, source: int, size: int, target: int, room: int, counts: Ints) -> int:
    """Inflate one gzip or zlib stream between two addresses, and verify its checksum.

    Returns the bytes written, `DAMAGED` or `NO_ROOM`. ``counts`` has two elements; the first
    becomes the bytes read.
    """
    inflater, read = _new(), address_of(counts)
    if not inflater:
        return DAMAGED
    if gzip:
        result = _gzip(inflater, source, size, target, room, read, read + 8)
    else:
        result = _zlib(inflater, source, size, target, room, read, read + 8)
    _free(inflater)
    return -result if result else counts[1]
