"""Bad files give a SciloadError that names them: never a crash, a wrong value or a leak."""

import bz2
import contextlib
import gzip
import io
import os
import sys
import time

import numpy as np
import pytest
from astropy.io import fits
from fits_files import raw_hdu, set_card

import torch_sciload as sl

SECONDS = float(os.environ.get("SCILOAD_FUZZ_SECONDS", 1))
NOISE = np.random.default_rng(0).normal(500, 20, (24, 70))


def contents(*hdus):
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(file := io.BytesIO())
    return file.getvalue()


def tiled(dtype="i2", algorithm="RICE_1", **options):
    return contents(fits.CompImageHDU(NOISE.astype(dtype), compression_type=algorithm, **options))


def refused(path, message):
    handles = len(os.listdir("/dev/fd"))
    with pytest.raises(sl.DataError, match=rf"{path.name}.*{message}"):
        sl.FitsDataset(path)[0]
    assert len(os.listdir("/dev/fd")) == handles


PLAIN = raw_hdu(NOISE)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a FITS file"),
        (b"<html>Not found</html>" * 500, "not a FITS file"),
        (gzip.compress(b"hello" * 999), "not a FITS file"),
        (PLAIN[:200], "HDU 0.*no END"),
        (PLAIN[:5000], "HDU 0.*truncated"),
        (tiled()[:6500], "HDU 1.*truncated"),
        (contents(), "no image"),
        (gzip.compress(PLAIN)[:-20], "cannot decompress"),
        (gzip.compress(PLAIN)[:-8] + bytes(4) + gzip.compress(PLAIN)[-4:], "CRC"),
        (bz2.compress(PLAIN)[:-20], "cannot decompress"),
        (raw_hdu(NOISE, "BSCALE  = 'two'"), "HDU 0.*BSCALE = 'two'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, data, message):
    (tmp_path / "bad.fits").write_bytes(data)
    refused(tmp_path / "bad.fits", message)


@pytest.mark.parametrize("value", [-1, 10**12, 10**30, "'x'", 2.5])
@pytest.mark.parametrize(
    "keyword",
    ["BITPIX", "NAXIS", "NAXIS1", "NAXIS2", "PCOUNT", "ZBITPIX", "ZNAXIS", "ZNAXIS2", "ZVAL2"],
)
def test_absurd_sizes_are_refused_before_allocating(tmp_path, keyword, value):
    (path := tmp_path / "bad.fits").write_bytes(tiled())
    set_card(path, keyword, value)
    refused(path, "HDU 1")


@pytest.mark.parametrize("algorithm", ["RICE_1", "GZIP_1", "GZIP_2", "HCOMPRESS_1"])
@pytest.mark.parametrize("fill", [b"\0", b"\xff"])
def test_a_damaged_stream_names_its_tile(tmp_path, algorithm, fill):
    data = tiled("i2", algorithm)
    (tmp_path / "bad.fits").write_bytes(data[:6200] + fill * 300 + data[6500:])
    refused(tmp_path / "bad.fits", r"HDU 1: cannot read tile \d+: its compressed stream is damaged")


def test_a_missing_decoder_is_named_with_its_file(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "uncompresspy", None)
    (tmp_path / "a.fits.Z").write_bytes(b"\x1f\x9d\x90" + bytes(99))
    refused(tmp_path / "a.fits.Z", r"pip install 'torch-sciload\[lzw\]'")


def test_a_tile_cannot_point_outside_the_heap(tmp_path):
    data = tiled()
    (tmp_path / "bad.fits").write_bytes(data[:5772] + b"\x7f" + data[5773:])
    refused(tmp_path / "bad.fits", "HDU 1: cannot read tile 1: .* outside the heap")


def test_files_past_a_limit_are_refused(tmp_path):
    path = tmp_path / "big.fits"
    path.write_bytes(raw_hdu(NOISE, *["HISTORY"] * 200_020))
    refused(path, "limit of 200,000 cards")
    path.write_bytes(contents() + contents(fits.ImageHDU())[2880:] * 100_001)
    refused(path, "limit of 100,000 HDUs")
    path.write_bytes(tiled())
    for keyword in "ZNAXIS1", "ZTILE1":
        set_card(path, keyword, 10**9)
    refused(path, "limit of 16 GiB")
    path.write_bytes(PLAIN)
    set_card(path, "NAXIS1", 10**9)
    path.write_bytes(bz2.compress(path.read_bytes()))
    refused(path, "limit of 16 GiB")
    path.write_bytes(gzip.compress(PLAIN) + gzip.compress(bytes(1 << 24), 1) * 1000)
    refused(path, "follow its last good HDU")


def mutate(rng, data, start, stop):
    data = bytearray(data)
    for at in rng.integers(start, stop, rng.integers(1, 6)).tolist():
        size = min(int(rng.choice([1, 1, 1, 4, 60])), stop - at)
        data[at : at + size] = [rng.bytes(size), bytes(size), b"\xff" * size][rng.integers(3)]
    return data


def mutate_cards(rng, data, stop):
    words = "0 1 -1 2 3 4 8 16 -64 64 31 999 70000 4000000000 1E99 T F '' 'x '1PB' '1QI' '9D' 'P'"
    words = [*words.split(), "'GZIP_2'", "'PLIO_1'", "'NOCOMPRESS'", "'ZBLANK'", "9" * 70]
    keys = "BLANK ZBLANK THEAP ZSCALE BZERO GROUPS HIERARCH CONTINUE END EXTNAME ZTILE3"
    keys = keys.split()
    cards = [at for at in range(0, stop, 80) if data[at + 8] == ord("=")]
    data = bytearray(data)
    for at in rng.choice(cards, rng.integers(1, 4)).tolist():
        if rng.random() < 0.3:
            data[at : at + 8] = rng.choice(keys).ljust(8).encode()
        data[at + 10 : at + 80] = rng.choice(words).ljust(70).encode()
    return mutate(rng, data, 0, stop) if rng.random() < 0.3 else data


@pytest.mark.parametrize("part", ["header", "table", "streams"])
def test_fuzzed_files_give_a_value_or_an_error(tmp_path, part):
    seeds = [tiled(dtype) for dtype in ("u1", "u2", "i4", "f4")]
    seeds += [tiled("i2", name) for name in ("GZIP_1", "GZIP_2", "PLIO_1", "HCOMPRESS_1")]
    seeds += [tiled("f8", quantize_method=2, tile_shape=(9, 9)), contents(fits.ImageHDU(NOISE))]
    seeds += [tiled("f4", "HCOMPRESS_1", hcomp_scale=3, hcomp_smooth=1, tile_shape=(5, 9))]
    rng, path = np.random.default_rng(0), tmp_path / "fuzz.fits"
    path.write_bytes(seeds[0])
    datasets = [sl.FitsDataset(name, header=["NAXIS1"]) for name in (path, f"file://{path}")]
    cutouts = sl.FitsCutoutDataset(path, 9, centers_yx=[[3, 3], [20, 66]])
    assert all(len(dataset[0]) for dataset in [*datasets, cutouts])
    end, outcomes, turn = time.process_time() + SECONDS, set(), 0
    while time.process_time() < end or turn < 100:
        seed, turn = seeds[turn % len(seeds)], turn + 1
        table = seed.rindex(b"END" + b" " * 77) // 2880 * 2880 + 2880
        start, stop = (table, table + 190) if part == "table" else (table + 190, table + 1500)
        data = (
            mutate_cards(rng, seed, table) if part == "header" else mutate(rng, seed, start, stop)
        )
        path.write_bytes(data if rng.random() < 0.95 else data[: rng.integers(len(data))])
        results = []
        for dataset in datasets:
            try:
                image = dataset[0]["image"]
                results.append(image.numpy().tobytes() if image.nbytes < 1e6 else b"")
            except sl.SciloadError:
                results.append(None)
        assert results[0] == results[1], turn
        outcomes.add(results[0] is None)
        with contextlib.suppress(sl.SciloadError):
            cutouts.__getitems__([0, 1])
    assert outcomes == {True, False}
