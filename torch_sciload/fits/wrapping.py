"""Undoing the compression of a whole file, in memory."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from ..core import buffers
from ..core.errors import DataError
from ..core.inflate import inflate
from ..core.jit import array_at, kernel, stack_space
from ..core.source import MemorySource, Source, address
from ..core.syscalls import IN_MEMORY, Bytes, free, malloc, read_at
from . import scan

MOST_INFLATED_BYTES = 16 << 30
_MOST_STRAY_BYTES = 16 << 20
_TRUSTED_BYTES = 1 << 28


@kernel
def gzip_length(handle: int, size: int) -> int:
    """The length that a gzip file's trailer claims, or 0 if it is too large to take on trust."""
    claim = stack_space(8)
    if size < 18 or not read_at(handle, claim, 4, size - 4):
        return 0
    length = np.int64(array_at(claim, 1, np.uint32)[0])
    return int(length) if length <= min(max(_TRUSTED_BYTES, 8 * size), 1032 * size) else 0


@kernel
def gunzip(handle: int, size: int, target: int, length: int) -> bool:
    """Inflate a file that is exactly one gzip stream of ``length`` bytes. False if it is not."""
    counts, packed = array_at(stack_space(16), 2, np.int64), malloc(size)
    good = packed != 0 and read_at(handle, packed, size, 0)
    good = good and inflate(True, packed, size, target, length, counts) == length
    free(packed)
    return good and counts[0] == size


class _Gzip(gzip.GzipFile):
    """Like the gzip program, it ends at stray bytes after a stream that it has verified."""

    def read(self, size: int | None = -1) -> bytes:
        try:
            return self.read1(min(size or 0, 1 << 16))  # so that no bytes are lost to the error
        except gzip.BadGzipFile as error:
            if str(error).startswith("Not a gzipped file"):
                return b""
            raise


def _open_zip(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    members = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    if len(members) != 1:
        raise ValueError(f"it holds {len(members)} files, not one")
    return archive.open(members[0])


def _open_lzw(file: IO[bytes]) -> IO[bytes]:
    import uncompresspy

    return uncompresspy.open(file)


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": lambda file: _Gzip(fileobj=file, mode="rb"),
    b"BZ": bz2.open,
    b"\xfd7": lzma.open,
    b"PK": _open_zip,
    b"\x1f\x9d": _open_lzw,
}
_DAMAGE = OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.error


def unwrapped(source: Source) -> Source:
    """``source`` itself, or what it inflates to, having closed it."""
    try:
        magic = source.read(0, min(2, source.size)).tobytes()
    except BaseException:
        source.close()
        raise
    if magic not in _OPENERS:
        return source
    with source:
        if magic == b"\x1f\x8b" and (length := gzip_length(source.handle, source.size)):
            room = buffers.empty((8 + length,), np.uint8, scratch=True)
            if gunzip(source.handle, source.size, address(room) + 8, length):
                return MemorySource(source.name, room, source.stamp)
        try:
            with _OPENERS[magic](source.file()) as stream:
                return MemorySource(source.name, _inflate(stream, source.name), source.stamp)
        except ImportError:
            raise DataError(
                f"{source.name}: a .Z file needs a decoder. Run: pip install 'torch-sciload[lzw]'"
            ) from None
        except _DAMAGE as error:
            raise DataError(
                f"{source.name}: cannot decompress the file: {error}. Get a good copy of it."
            ) from None


def _inflate(stream: IO[bytes], name: str) -> Bytes:
    """Inflate as much as the headers account for, so that a file past the limit stops early."""
    room = bytearray(8)

    def extend_to(end: int) -> tuple[int, int]:
        while len(room) - 8 < end and (piece := stream.read(min(end + 8 - len(room), 1 << 24))):
            room.extend(piece)
        room[:8] = np.int64(len(room) - 8).tobytes()
        return IN_MEMORY - address(np.frombuffer(room, np.uint8)), len(room) - 8

    offset, hdu = 0, np.zeros(1, scan.HDU)[0]
    for index in range(scan.MOST_HDUS):
        length, buffer = scan.header_at(extend_to, offset)
        if length < 0 or scan.describe(buffer[:length], offset, index, hdu):
            break
        offset = scan.next_offset(hdu)
        if offset > MOST_INFLATED_BYTES:
            raise DataError(
                f"{name}, HDU {index}: it inflates to {offset:,} bytes, past the limit of "
                f"{MOST_INFLATED_BYTES >> 30} GiB. Decompress the file, or compress it in tiles."
            )
    extend_to(offset + _MOST_STRAY_BYTES)  # only at its end is a stream's checksum verified
    if offset and stream.read(1):
        raise ValueError(f"over {_MOST_STRAY_BYTES >> 20} MiB follow its last good HDU")
    return np.frombuffer(room, np.uint8)
