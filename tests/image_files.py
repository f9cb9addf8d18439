"""Small image files in every format, written by other libraries."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import tifffile
from PIL import Image


def noise(shape, dtype=np.uint8, seed=0):
    """Random values with flat stretches, which give compressors something to repeat."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        values = random.normal(0, 100, shape).astype(dtype)
    else:
        values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    values[len(values) // 2 :: 2] = values.flat[0]
    return values


def planes(pixels):
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def pillow(pixels, kind, mode=None, **options):
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def pnm(pixels, white=None):
    header = b"P%d\n# a note\n%d %d\n" % (3 + pixels.ndim, *pixels.shape[1::-1])
    white = white or np.iinfo(pixels.dtype).max
    return header + b"%d\n" % white + pixels.astype(pixels.dtype.newbyteorder(">")).tobytes()


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png(rows, width, bits=8, kind=0, extra=b"", height=None):
    """A PNG of ``rows`` as they are stored: each a filter's number, then bytes."""
    header = struct.pack(">IIBB3x", width, height or len(rows), bits, kind)
    packed = zlib.compress(rows.tobytes())
    body = extra + chunk(b"IDAT", packed[:5]) + chunk(b"IDAT", packed[5:]) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + body


def lossless(pixels):
    """``(H, W)`` or ``(H, W, 3)`` of uint8 or uint16, in every format that holds it."""
    files = {
        "a.png": imagecodecs.png_encode(pixels),
        "plain.tif": tiff(pixels, rowsperstrip=5),
        "big-endian.tif": tiff(pixels, byteorder=">"),
        "lzw.tif": tiff(pixels, compression="lzw", predictor=True, rowsperstrip=7),
        "tiled.tif": tiff(pixels, compression="zlib", tile=(16, 16)),
        "zstd.tif": tiff(pixels, compression="zstd", rowsperstrip=7),
        "packbits.tif": tiff(pixels, compression="packbits"),
        "lzma.tif": tiff(pixels, compression="lzma"),
        "bigtiff.tif": tiff(pixels, bigtiff=True),
        "a.jp2": imagecodecs.jpeg2k_encode(pixels, reversible=True),
        "a.pnm": pnm(pixels),
    }
    if pixels.ndim == 3:
        files["planar.tif"] = tiff(planes(pixels), photometric="rgb", planarconfig="separate")
    if pixels.dtype == np.uint8:
        files["a.bmp"] = pillow(pixels, "BMP")
        files["a.webp"] = pillow(pixels, "WEBP", lossless=True)
    return files


def run_length_bmp(bits, width, height, codes):
    """A BMP with 16 colours, whose pixels are those codes."""
    header = struct.pack("<IiiHHII8xI4x", 40, width, height, 1, bits, 3 - bits // 4, len(codes), 16)
    return (
        b"BM" + struct.pack("<I4xI", 118 + len(codes), 118) + header + bytes([*range(64), *codes])
    )
