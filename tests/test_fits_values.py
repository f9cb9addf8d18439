"""Generated images of every form, against astropy."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import time
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from astropy.io import fits
from fits_files import assert_reads_as, assert_same_bits, by_astropy, raw_hdu, set_card
from servers import serving

import torch_sciload as sl

INTEGERS = ["u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8"]


def any_values(rng, shape, dtype):
    """Random bits, so that extremes, NaN, infinities and subnormals all occur."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(rng.bytes(size), dtype).reshape(shape).copy()


def any_shape(rng, most=40):
    ndim = rng.integers(1, 5)
    return tuple(rng.integers(1, most // ndim + 1, ndim).tolist())


def textured(rng, shape, dtype):
    """Noise of any width, with flat stretches and spikes: every kind of Rice block."""
    data = rng.normal(100, 2.0 ** rng.integers(-1, 15), shape).ravel()
    data[rng.integers(len(data)) :][:100] = 7
    data = data.astype(dtype if dtype[0] == "f" else "i8").astype(dtype)
    if dtype[0] != "f":
        spikes = rng.integers(len(data), size=rng.choice([0, 3, len(data)]))
        data[spikes] = any_values(rng, spikes.shape, dtype)
    return data.reshape(shape)


@pytest.mark.parametrize("dtype", [*INTEGERS, "f4", "f8"])
def test_every_dtype_keeps_its_bits(tmp_path, dtype):
    rng = np.random.default_rng(0)
    for shape in (5,), (301, 467), (2, 3, 4), (1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 3):
        data = any_values(rng, shape, dtype)
        fits.writeto(tmp_path / "a.fits", data, overwrite=True)
        assert_reads_as(tmp_path / "a.fits", data)


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "i8", "f4", "f8"])
def test_scaling_and_blank_round_as_in_astropy(tmp_path, dtype):
    rng, path = np.random.default_rng(1), tmp_path / "a.fits"
    for turn in range(24):
        data = any_values(rng, any_shape(rng) if turn else (400, 401), dtype)
        data.flat[-1] = -0.0
        unsigned = 2 ** (8 * data.itemsize - 1) if dtype != "u1" else 128
        values = {
            "BSCALE": [None, 1, 1.0, 3, rng.normal(), "1.25D-3"],
            "BZERO": [None, 0, 100, rng.normal() * 1e4, unsigned, f"{unsigned}.0", unsigned - 1],
            "BLANK": [None, None, 0, 2**40, "3.0", 5 if dtype[0] == "f" else int(data.flat[0])],
        }
        chosen = {key: options[rng.integers(len(options))] for key, options in values.items()}
        cards = [f"{key:8}= {value}" for key, value in chosen.items() if value is not None]
        path.write_bytes(raw_hdu(data, *cards))
        assert_reads_as(path, by_astropy(path))


def test_signed_bytes_with_blank_become_floats(tmp_path):
    data = np.array([0, 7, 255], "u1")
    (tmp_path / "a.fits").write_bytes(raw_hdu(data, "BZERO   = -128", "BLANK   = 7"))
    assert_reads_as(tmp_path / "a.fits", np.array([-128, np.nan, 127], "f4"))


def write_tiled(path, data, rng, algorithm, header=None, **options):
    tile = tuple(int(rng.choice([1, n, rng.integers(1, n + 1)])) for n in data.shape)
    tile = None if algorithm == "HCOMPRESS_1" or rng.random() < 0.3 else tile
    with warnings.catch_warnings(action="ignore"):
        hdu = fits.CompImageHDU(data, compression_type=algorithm, tile_shape=tile, **options)
        hdu.header.update(header or {})
        hdu.writeto(path, overwrite=True)


@pytest.mark.parametrize("algorithm", ["RICE_1", "GZIP_1", "GZIP_2", "NOCOMPRESS"])
def test_tiled_integers_come_back_unchanged(tmp_path, algorithm):
    rng, path = np.random.default_rng(2), tmp_path / "a.fits"
    for dtype in (INTEGERS[:6] if algorithm == "RICE_1" else INTEGERS) * 4:
        data = textured(rng, any_shape(rng, 36) if rng.random() < 0.5 else (9, 333), dtype)
        write_tiled(path, data, rng, algorithm)
        assert_reads_as(path, data)


@pytest.mark.parametrize("algorithm", ["RICE_1", "GZIP_2", "HCOMPRESS_1"])
def test_tiled_integers_are_scaled_and_blanked(tmp_path, algorithm):
    rng, path = np.random.default_rng(3), tmp_path / "a.fits"
    for dtype in "u1", "i2", "i4":
        data = rng.integers(0, 200, (40, 50)).astype(dtype)
        write_tiled(path, data, rng, algorithm, {"BLANK": 7, "XSCALE": 0.3, "XZERO": -2.5})
        path.write_bytes(
            path.read_bytes().replace(b"XSCALE", b"BSCALE").replace(b"XZERO", b"BZERO")
        )
        assert np.isnan(by_astropy(path, 1)).any()
        assert_reads_as(path, by_astropy(path, 1))


@pytest.mark.parametrize("method", [-1, 1, 2])
@pytest.mark.parametrize("algorithm", ["RICE_1", "GZIP_1", "GZIP_2", "HCOMPRESS_1"])
def test_quantized_floats_equal_astropy(tmp_path, algorithm, method):
    rng, path = np.random.default_rng(4), tmp_path / "a.fits"
    for dtype, shape in ("f4", (33, 47)), ("f8", (20, 21)), ("f4", (4, 12_345)):
        data = rng.normal(50, 3, shape).astype(dtype)
        data[0] = 4.25  # a constant tile is stored as gzip
        if algorithm != "HCOMPRESS_1":
            data.ravel()[rng.integers(data.size, size=40)] = [np.nan, 0] * 20
        seed = int(rng.choice([1, 9999, 10_000, 4321]))
        write_tiled(path, data, rng, algorithm, quantize_method=method, dither_seed=seed)
        assert_reads_as(path, by_astropy(path, 1))


@pytest.mark.parametrize("algorithm", ["GZIP_1", "GZIP_2"])
def test_lossless_floats_keep_their_bits(tmp_path, algorithm):
    rng = np.random.default_rng(5)
    for dtype in "f4", "f8":
        data = any_values(rng, (30, 31), dtype)
        write_tiled(tmp_path / "a.fits", data, rng, algorithm, quantize_level=0)
        assert_reads_as(tmp_path / "a.fits", data)


def test_plio_masks_come_back_unchanged(tmp_path):
    rng = np.random.default_rng(6)
    for top in 2, 50, 5000, 2**24:
        levels = rng.integers(0, top, 300) * rng.integers(0, 2, 300)
        data = np.resize(levels.repeat(rng.choice([1, 1, 5, 5000], 300)), (20, 9000)).astype("i4")
        fits.CompImageHDU(data, compression_type="PLIO_1").writeto(tmp_path / f"{top}.fits")
        assert_reads_as(tmp_path / f"{top}.fits", data)


@pytest.mark.parametrize("smooth", [0, 1])
@pytest.mark.parametrize("scale", [0, 2.5, -3, -1000])
def test_hcompress_equals_astropy(tmp_path, scale, smooth):
    rng, path = np.random.default_rng(7), tmp_path / "a.fits"
    for dtype, height in [("u1", 99), ("i2", 9e3), ("u2", 50), ("i4", 5e8), ("f4", 1e6)] * 2:
        tile = rng.integers(6, rng.choice([9, 70]), 2)
        y, x = np.indices(tile * rng.integers(1, 3, 2) + rng.choice([0, 4, 5], 2))
        waves = np.sin(y / 3) * np.cos(x / 7) + rng.choice([0, 0.01, 0.5]) * rng.normal(
            size=y.shape
        )
        data = (height * waves * (rng.random(y.shape) < rng.choice([0.02, 1, 1]))).astype("i8")
        options = {"hcomp_scale": scale, "hcomp_smooth": smooth, "tile_shape": tile.tolist()}
        with warnings.catch_warnings(action="ignore"):
            hdu = fits.CompImageHDU(data.astype(dtype), compression_type="HCOMPRESS_1", **options)
            hdu.writeto(path, overwrite=True)
        assert_reads_as(path, by_astropy(path, 1))


def test_a_missing_dither_seed_is_one(tmp_path):
    data, path = np.random.default_rng(8).normal(size=(9, 50)).astype("f4"), tmp_path / "a.fits"
    fits.CompImageHDU(data, quantize_method=1, dither_seed=1).writeto(path)
    expected = by_astropy(path, 1)
    path.write_bytes(path.read_bytes().replace(b"ZDITHER0", b"SOMEWORD"))
    assert_reads_as(path, expected)


def zipped(data):

    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.fits", data)
    return file.getvalue()


WRAPPERS = {
    "gzip": gzip.compress,
    "gzip in two members": lambda data: gzip.compress(data[:4000]) + gzip.compress(data[4000:]),
    "gzip padded to a tape block": lambda data: gzip.compress(data) + bytes(512),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zip": zipped,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_whole_file_compression_is_found_by_content(tmp_path, wrapper):
    data, path = np.arange(60_000, dtype="u2").reshape(200, 300), tmp_path / "a.fits"
    long = fits.Header([("HISTORY", "step")] * 900)
    hdus = [fits.PrimaryHDU(header=long), fits.ImageHDU(data), fits.CompImageHDU(data + 1)]
    fits.HDUList(hdus).writeto(path)
    path.write_bytes(WRAPPERS[wrapper](path.read_bytes()))
    assert_reads_as(path, data)
    assert_reads_as(path, data + 1, 2)


PIXELS = np.arange(6, dtype="i2").reshape(2, 3)
DEVIATIONS = {
    "lower-case keyword": raw_hdu(PIXELS, "bzero   = 5"),
    "early equals sign": raw_hdu(PIXELS, "BZERO= 5"),
    "indented keyword": raw_hdu(PIXELS, " BZERO  = 5"),
    "repeated scaling": raw_hdu(PIXELS, "BZERO   = 5", "BZERO   = 9"),
    "spaces in a number": raw_hdu(PIXELS, "BSCALE  = + 1.5 d -1 / odd"),
    "bytes beyond ASCII": raw_hdu(PIXELS, "OBSERVER= 'Andr\xe9'", "BZERO   = .5"),
    "junk cards": raw_hdu(PIXELS, "no value here", "X       = INDEF", "ENDTIME = 3", "END-DATE= 1"),
    "END in a comment": raw_hdu(PIXELS, "COMMENT END", "BZERO   = 5"),
    "NULs after END": raw_hdu(PIXELS).replace(b"END" + b" " * 77, b"END" + bytes(77)),
    "END closes a block": raw_hdu(PIXELS, *["COMMENT"] * 30),
    "END opens a block": raw_hdu(PIXELS, *["COMMENT"] * 31),
    "10,000 cards": raw_hdu(PIXELS, *["HISTORY x"] * 10_000, "BZERO   = 5"),
    "no final padding": raw_hdu(PIXELS)[: 2880 + 12],
    "zeros at the end": raw_hdu(PIXELS) + bytes(5000),
    "a cut header at the end": raw_hdu(PIXELS) + b"XTENSION= 'IMAGE'".ljust(500),
    "free-format SIMPLE": raw_hdu(PIXELS, first="SIMPLE  = T"),
}


@pytest.mark.parametrize("deviation", DEVIATIONS)
def test_what_astropy_reads_we_read(tmp_path, deviation):
    (path := tmp_path / "a.fits").write_bytes(DEVIATIONS[deviation])
    for selector in None, 0, "primary":
        assert_reads_as(path, by_astropy(path), selector)


def test_a_batch_may_mix_every_kind_of_file(tmp_path):
    rng, expected = np.random.default_rng(9), []
    for k in range(40):
        data = rng.integers(0, 99, [(8, 8), (8, 8), (5, 9)][k % 3]).astype("i2")
        square = fits.CompImageHDU(data, tile_shape=(4, 4))
        hdu = [fits.PrimaryHDU(data), fits.CompImageHDU(data), square, fits.ImageHDU(data)][k % 4]
        hdu.writeto(tmp_path / f"{k:02}.fits{['', '', '', '.gz', '.bz2'][k % 5]}")
        expected.append(data)
    dataset = sl.FitsDataset(tmp_path, threads=2)
    for _ in range(60):
        indices = rng.integers(40, size=rng.integers(1, 7)).tolist()
        for index, sample in zip(indices, dataset.__getitems__(indices), strict=True):
            assert_same_bits(sample["image"], expected[index])


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("header", [[], ["NUMBER"], ["NUMBER", "NAME"]])
def test_samples_are_right_whatever_was_read_before(tmp_path, header, threads):
    rng, expected = np.random.default_rng(10), []
    for k in range(60):  # a third are alike, a third a little different, and a third anything
        shape = [(6, 7), (6, rng.integers(5, 9)), any_shape(rng, 300)][k // 20]
        flux = rng.integers(0, 99, shape).astype("f4" if k < 50 else "i2")
        flags = np.full((1, 2, 3) if k % 2 else (2, 3), k, "u1")
        cards = fits.Header({"NUMBER": k, "NAME": f"n{k}"})
        hdus = fits.HDUList([fits.PrimaryHDU(flux, cards), fits.ImageHDU(flags)])
        hdus.writeto(tmp_path / f"{k:02}.fits{'.bz2' * (k == 59)}")
        os.utime(next(tmp_path.glob(f"{k:02}.*")), (10**9, 10**9))
        expected.append((flux[None] if flux.ndim == 2 else flux, flags.reshape(1, 2, 3)))
    dataset = sl.FitsDataset(tmp_path, [0, 1], header=header, channel_axis=True, threads=threads)
    samples = []
    for stop in rng.choice([20, 40, 60], 40).repeat(3):
        indices = rng.integers(stop, size=rng.choice([1, 1, 5, 70])).tolist()
        samples += zip(indices, dataset.__getitems__(indices), strict=True)
    for k, sample in samples:
        assert_same_bits(sample["0"], expected[k][0])
        assert_same_bits(sample["1"], expected[k][1])
        assert [sample[name] for name in header] == [k, f"n{k}"][: len(header)]


@pytest.mark.parametrize("dtype", [*INTEGERS, "f4", "f8"])
def test_later_epochs_give_what_the_first_gave_until_a_file_is_replaced(tmp_path, dtype):
    rng, expected = np.random.default_rng(11), {}

    def write(k, shape, extra):
        cards = fits.Header([("HISTORY", "x")] * extra + [("KEY", rng.normal())])
        hdus = [fits.PrimaryHDU(header=cards), fits.ImageHDU(any_values(rng, shape, dtype))]
        fits.HDUList(hdus).writeto(new := tmp_path / "new")
        if k == 1:
            new.write_bytes(gzip.compress(new.read_bytes()))
        os.utime(new, (10**9, 10**9))  # only what has long been left alone is remembered
        path = new.replace(tmp_path / f"{k}.fits")
        expected[k] = by_astropy(path, 1), fits.getval(path, "KEY")

    shapes = [(4, 6), (4, 6), (4, 6), (70_000,), (2, 3, 4), (2, 3, 2, 2)]
    for k, shape in enumerate(shapes):
        write(k, shape, 40 * k)
    dataset = sl.FitsDataset(tmp_path, header=["KEY"])
    for turn in range(4):
        for indices in [0, 2], [0, 1, 2, 3, 4, 5], [5], [4]:
            for k, sample in zip(indices, dataset.__getitems__(indices), strict=True):
                assert_same_bits(sample["image"], expected[k][0])
                assert sample["KEY"] == expected[k][1]
        write(turn, shapes[turn][::-1], 40 * turn)


def test_a_fresh_file_that_changes_and_keeps_its_date_is_read_anew(tmp_path):
    fits.writeto(path := tmp_path / "a.fits", PIXELS, fits.Header({"KEY": 1}))
    dataset, date = sl.FitsDataset(path, header=["KEY"]), time.time_ns() + 10**12
    for value in 2, 3, 4:
        set_card(path, "KEY", value)
        os.utime(path, ns=(date, date))
        assert dataset[0]["KEY"] == value


def test_threads_that_see_two_versions_of_a_file_keep_them_apart(tmp_path):
    versions = [np.full((512, 512), k, "f4") for k in range(2)]
    for k, pixels in enumerate(versions):
        cards = fits.Header({"KEY": k})
        fits.writeto(tmp_path / str(k), pixels, cards)
        os.utime(tmp_path / str(k), (10**9, 10**9 + k))
    (path := tmp_path / "a.fits").symlink_to("0")
    dataset = sl.FitsDataset(path, header=["KEY"], threads=1)

    def read(k):
        for _ in range(500):
            (link := tmp_path / f"link{k}").symlink_to(str(k % 2))
            link.replace(path)
            for sample in dataset.__getitems__([0, 0]):
                assert sample["KEY"].item() == sample["image"][0, 0].item()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read, range(4)))


def test_a_dataset_whose_arrays_arrive_read_only_still_reads(tmp_path):
    fits.writeto(path := tmp_path / "a.fits", PIXELS)
    os.utime(path, (10**9, 10**9))
    arrays = []
    pickled = pickle.dumps(sl.FitsDataset(path), 5, buffer_callback=arrays.append)
    dataset = pickle.loads(pickled, buffers=map(bytes, arrays))  # as Ray hands it to a task
    for _ in range(2):
        assert_same_bits(dataset[0]["image"], PIXELS)


def test_remote_headers_are_walked_once_for_each_version(tmp_path):
    def write(value):
        earlier = [fits.ImageHDU(np.zeros((300 + value, 300), "i4")) for _ in range(11)]
        last = fits.ImageHDU(PIXELS + value, fits.Header({"KEY": value}))
        fits.HDUList([fits.PrimaryHDU(), *earlier, last]).writeto(
            tmp_path / "a.fits", overwrite=True
        )

    write(0)
    with serving(tmp_path) as server:
        dataset = sl.FitsDataset(f"{server.url}/a.fits", 12, header=["KEY"])
        for value in 1, 12:
            write(value)
            counts = []
            for _ in range(2):
                server.reset()
                sample = dataset[0]
                assert_same_bits(sample["image"], PIXELS + value)
                assert sample["KEY"] == value
                counts.append(len(server.requests))
            assert counts[1] <= 2 and counts[0] > 10


def test_a_file_whose_shape_changes_is_read_anew(tmp_path):
    fits.writeto(path := tmp_path / "a.fits", PIXELS)
    dataset = sl.FitsDataset(path)
    assert_same_bits(dataset[0]["image"], PIXELS)
    set_card(path, "NAXIS1", 2)
    set_card(path, "NAXIS2", 3)
    assert_same_bits(dataset[0]["image"], PIXELS.reshape(3, 2))


@pytest.mark.parametrize("filler", [b"\0", b" "])
@pytest.mark.parametrize("wrap", [bytes, bz2.compress])
def test_blank_blocks_do_not_hide_the_next_hdu(tmp_path, filler, wrap):
    extension = raw_hdu(PIXELS + 1, "EXTNAME = 'SCI'", first="XTENSION= 'IMAGE'")
    (path := tmp_path / "a.fits").write_bytes(wrap(raw_hdu(PIXELS) + filler * 2880 + extension))
    for selector in 1, "SCI":
        assert_reads_as(path, by_astropy(path, 1), selector)


def test_stray_bytes_after_a_gzip_stream_are_passed_over_but_its_checksum_is_not(tmp_path):
    packed = bytearray(gzip.compress(raw_hdu(PIXELS)))
    (path := tmp_path / "a.fits.gz").write_bytes(packed + b"stray")
    assert_reads_as(path, by_astropy(path))
    packed[-8] ^= 1
    path.write_bytes(packed + b"stray")
    with pytest.raises(sl.DataError, match="CRC"):
        sl.FitsDataset(path)[0]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("keyword", [b"BLANK ", b"ZBLANK"])
def test_lossless_floats_have_the_nulls_that_astropy_gives(tmp_path, dtype, keyword):
    data, path = PIXELS.astype(dtype), tmp_path / "a.fits"
    options = {"compression_type": "GZIP_2", "quantize_level": 0}
    fits.CompImageHDU(data, fits.Header({"MARKER": 4}), **options).writeto(path)
    path.write_bytes(path.read_bytes().replace(b"MARKER", keyword))
    expected = by_astropy(path, 1)
    assert np.isnan(expected).sum() == 1
    assert_reads_as(path, expected)
