"""Input past a stated limit is refused at once, by a process that has little memory to spare."""

import bz2
import gzip
import json
import struct
import sys
import zlib

import h5py
import numpy as np
import pytest
import tifffile
from astropy.io import fits
from fault_formats import output_of, python
from PIL import Image

PROGRAM = """
    import gc, json, resource, time
    import torch_sciload as sl
    from fault_formats import Archive, Path

    for kind in "fits", "gzip file", "rice", "hdf5 chunks", "jag", "png", "tiff":  # compiles
        Archive(kind, Path(sys.argv[1]), 1, side=16).open(threads=1)[0]
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + (512 << 20), resource.RLIM_INFINITY))
    results = {}
    for name, (path, call) in json.loads(sys.argv[2]).items():
        gc.collect()
        start = time.process_time()
        try:
            eval(call)[0]
        except Exception as error:
            seconds = time.process_time() - start
            results[name] = isinstance(error, sl.SciloadError), repr(error), seconds
    print(json.dumps(results))
"""
FITS, IMAGE = "sl.FitsDataset(path, threads=1)", "sl.ImageDataset(path, threads=1)"
HDF5, PROTOTEXT = "sl.Hdf5Dataset(path, {'x': 'x'})", "sl.JagDataset.from_prototext(path)"
SCHEMAS = "sl.Hdf5Dataset.from_schemas(sys.argv[1] + '/f0.h5', path, path)"


def header(*shape, end=True):
    cards = {"SIMPLE": True, "BITPIX": 8, "NAXIS": len(shape)}
    cards |= {f"NAXIS{n}": size for n, size in enumerate(shape, 1)}
    return fits.Header(cards).tostring(endcard=end, padding=end).encode()


def packed(start, piece, count, compress=gzip.compress):
    """A compressed file of a start and many pieces, as streams laid end to end."""
    return lambda path: path.write_bytes(compress(start) + compress(piece) * count)


def text(content):
    return lambda path: path.write_bytes(content() if callable(content) else content)


def tiled(path):
    fits.CompImageHDU(np.zeros((4, 4), "i2"), tile_shape=(4, 4)).writeto(path)
    with fits.open(path, "update", disable_image_compression=True) as file:
        file[1].header.update(dict.fromkeys(["ZNAXIS1", "ZNAXIS2", "ZTILE1", "ZTILE2"], 1 << 18))


def png(path):
    Image.new("L", (1, 1)).save(path)
    data = path.read_bytes()
    chunk = b"IHDR" + struct.pack(">II", 1 << 17, 1 << 17) + data[24:29]
    path.write_bytes(data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:])


def jpeg(path):
    Image.new("RGB", (8, 8)).save(path)
    data = path.read_bytes()
    at = data.index(b"\xff\xc0") + 5
    path.write_bytes(data[:at] + struct.pack(">HH", 65000, 65000) + data[at + 4 :])


def tiff(path):
    tifffile.imwrite(path, np.zeros((1, 1), "u1"), compression="zlib", metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in "ImageWidth", "ImageLength", "RowsPerStrip":
            file.pages[0].tags[tag].overwrite(1 << 17)


def hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (2, 1 << 18, 1 << 18), "u1", chunks=(1, 1024, 1024))


COMMENTS, ZEROS = b"COMMENT".ljust(80) * 3600, bytes(1 << 24)
EXTENSION = fits.ImageHDU().header.tostring().encode()
ALIASES = "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(40))
CASES = {  # by file name: how to write it, how to read it, and a word of the refusal
    "header.fits": (text(lambda: header(end=False) + COMMENTS * 60), FITS, "limit"),
    "header.fits.gz": (packed(header(end=False), COMMENTS, 20_000), FITS, "limit"),
    "hdus.fits": (text(lambda: header() + EXTENSION * 100_001), FITS, "limit"),
    "hdus.fits.gz": (packed(header(), EXTENSION * 1000, 2000), FITS, "limit"),
    "inflated.fits.gz": (packed(header(1 << 18, 1 << 17), ZEROS, 2049), FITS, "limit"),
    "inflated.fits.bz2": (packed(header(1 << 35), ZEROS, 2049, bz2.compress), FITS, "limit"),
    "trailing.fits.gz": (packed(header(8), ZEROS, 256), FITS, "follow"),
    "absent.fits": (text(header(1 << 16, 1 << 16)), FITS, "truncated"),
    "pixels.fits.fz": (tiled, FITS, "limit"),
    "pixels.png": (png, IMAGE, "max_pixels"),
    "pixels.jpg": (jpeg, IMAGE, "max_pixels"),
    "pixels.tif": (tiff, IMAGE, "max_pixels"),
    "pixels.pgm": (text(b"P5 131072 131072 255\n"), IMAGE, "max_pixels"),
    "pixels.h5": (hdf5, HDF5, "limit"),
    "nesting.prototext": (text(b"model {" * 100_000), PROTOTEXT, "nest"),
    "nesting.yaml": (text(b"{a: " * 100_000), SCHEMAS, "nest"),
    "aliases.yaml": (text(f"a0: &a0 {{x: }}\n{ALIASES}".encode()), SCHEMAS, "1,000,000"),
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on memory")
    folder, calls = tmp_path_factory.mktemp("limits"), {}
    for name, (write, call, _) in CASES.items():
        write(folder / name)
        calls[name] = str(folder / name), call
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCILOAD_CACHE_DIR", str(folder / "cache"))
        output = output_of(python(PROGRAM, folder, json.dumps(calls)))
    (folder / "hdus.fits").unlink()
    return json.loads(output)


@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused_quickly_under_a_memory_cap(refusals, name):
    ours, message, seconds = refusals[name]
    assert ours and name in message and CASES[name][2] in message.replace(name, ""), message
    assert seconds < 10  # of CPU time; reading any of them through would take far longer
