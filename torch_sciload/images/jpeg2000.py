"""JPEG 2000, as a JP2 file or a bare codestream, by OpenJPEG."""

import struct

import imagecodecs
import numpy as np

from ..core.syscalls import Ints
from .columns import BITS, CHANNELS, HEAD, HEIGHT, OWN_KEY, SIZE, WIDTH
from .kind import SPACES, Job, Kind, Row, store
from .table import Damaged, memory

NAME = "JPEG 2000"
_SIGNED, _INKS = OWN_KEY, OWN_KEY + 1
_CMYK = b"\x01\0\0\0\0\0\x0c"  # a colour box that names this space


def scan(rows: Ints) -> None:
    """Read each file's header. The codec is so slow that Python's share is nothing."""
    for row in rows:
        data = memory(int(row[HEAD]), int(row[SIZE]))
        boxes = {b"jp2c": data} if data[0] == 0xFF else _boxes(data)
        stream, header = boxes[b"jp2c"], _boxes(boxes.get(b"jp2h", data[:0]))
        if not bytes(stream[-64:]).rstrip(b"\0").endswith(b"\xff\xd9"):
            raise Damaged("it has no end marker")
        right, bottom, left, top, channels, depth = struct.unpack_from(">4I16xHB", stream, 8)
        if palette := header.get(b"pclr"):
            channels, depth = palette[2], palette[3]
        row[HEIGHT], row[WIDTH], row[CHANNELS] = bottom - top, right - left, channels
        row[BITS], row[_SIGNED] = (depth & 0x7F) + 1, depth >> 7
        row[_INKS] = bytes(header.get(b"colr", b"")) == _CMYK


def kind(key: Row) -> Kind:
    """What a key means."""
    channels, bits, signed = key[CHANNELS], key[BITS], key[_SIGNED]
    dtype = np.dtype(f"{'ui'[signed]}{1 if bits <= 8 else 2 if bits <= 16 else 4}")
    space = ({4: "cmyk", 5: "cmyk_alpha"} if key[_INKS] else SPACES).get(channels, "any")
    return Kind(channels, dtype, space, _read, 1, None if signed else (1 << bits) - 1)


def _read(kind: Kind, job: Job) -> None:
    for row in job.rows.tolist():
        data = memory(row[HEAD], row[SIZE])
        store(
            imagecodecs.jpeg2k_decode(data, planar=True, numthreads=job.threads), kind.samples(row)
        )


def _boxes(data: memoryview) -> dict[bytes, memoryview]:
    """The contents of the first box of each type, up to the codestream."""
    boxes: dict[bytes, memoryview] = {}
    while len(data) >= 8 and b"jp2c" not in boxes:
        (size, name), start = struct.unpack_from(">I4s", data), 8
        if size == 1:
            (size,), start = struct.unpack_from(">Q", data, 8), 16
        if not start <= (size := size or len(data)) <= len(data):
            raise Damaged(f"a box should have {size:,} bytes, but {len(data):,} are left")
        boxes.setdefault(name, data[start:size])
        data = data[size:]
    return boxes
