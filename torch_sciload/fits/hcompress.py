"""HCOMPRESS tiles, by astropy's C decoder, which trusts its input and keeps state in globals."""

import os
import struct
import threading

import numpy as np
from astropy.io.fits.hdu.compressed._codecs import HCompress1
from numpy.typing import NDArray

_START = struct.Struct(">2s3iq3B")
_locks: dict[int, threading.Lock] = {}  # by process, as a fork may inherit one that is held


def decode_hcompress(stream: bytes, count: int, smooth: bool) -> NDArray[np.int32] | None:
    """A tile's ``count`` integers, or None if its stream is damaged."""
    magic, rows, columns, _, _, *planes = _START.unpack_from(stream.ljust(_START.size))
    if (
        magic != b"\xdd\x99"
        or min(rows, columns) < 1
        or rows * columns != count
        or max(planes) > 63
    ):
        return None
    # No plane takes 3 bits a value, so with this after it the decoder cannot run off the end.
    # It is all ones, which never spell the closing code: a stream that needs them is refused.
    slack = b"\xff" * ((max(planes) + 1) * ((rows + 4) * (columns + 4) * 3 // 8 + 128))
    codec = HCompress1(scale=0, smooth=smooth, bytepix=8, nx=rows, ny=columns)
    try:
        with _locks.setdefault(os.getpid(), threading.Lock()):
            return codec.decode(np.frombuffer(stream + slack, np.uint8))[:count]
    except Exception:  # it has its own bare subclass, in a private module
        return None
