import io

import numpy as np
import pytest
import tifffile
from image_files import noise, pillow, planes, tiff
from torch.utils.data import DataLoader

import torch_sciload as sl


def decode(data, **options):
    return sl.decode_images([data], **{"color": "any", **options})[0].numpy()


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "zstd", "packbits", "lzma"])
def test_any_layout_gives_the_samples_that_were_written(tmp_path, compression):
    random = np.random.default_rng(0)
    for case in range(60):
        dtype = np.dtype(random.choice(["u1", "u2", "i2", "u4", "i8", "f2", "f4", "f8"]))
        pixels = noise((*random.integers(1, 70, 2), random.choice([1, 2, 3, 5])), dtype, case)
        planar, tile = random.random() < 0.4, tuple(16 * random.integers(1, 4, 2))
        many = {"planarconfig": "separate" if planar else "contig"}
        options = {
            "photometric": "minisblack",
            "byteorder": random.choice(["<", ">"]),
            "compression": compression,
            "predictor": bool(compression and dtype != "i8" and random.random() < 0.5),
            "bigtiff": random.random() < 0.2,
            **({"tile": tile} if case % 2 else {"rowsperstrip": random.integers(1, 40)}),
            **(many if pixels.shape[2] > 1 else {}),
        }
        stored = pixels[..., 0] if pixels.shape[2] == 1 else planes(pixels) if planar else pixels
        (path := tmp_path / f"{case}.tif").write_bytes(data := tiff(stored, **options))
        dataset = sl.ImageDataset([path] * 3, color="any")
        for image in *(s["image"] for s in dataset), *sl.decode_images([data] * 5, color="any"):
            np.testing.assert_array_equal(image, planes(pixels), str(options), strict=True)


@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"tile": (128, 128)}])
def test_threads_share_one_large_image(tmp_path, options):
    pixels = noise((1100, 1301), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", pixels, byteorder=">", **options)
    dataset = sl.ImageDataset(tmp_path, color="gray", threads=3)
    for _ in range(3):
        np.testing.assert_array_equal(dataset[0]["image"][0], pixels, strict=True)


@pytest.mark.parametrize("options", [{"color": "bgr"}, {"color": "gray", "dtype": "float32"}])
def test_threads_share_the_conversion_of_one_large_image(options):
    data = tiff(noise((901, 1003, 3), np.uint16))
    alone, shared = (decode(data, threads=threads, **options) for threads in (1, 3))
    np.testing.assert_array_equal(shared, alone, strict=True)


def test_libtiffs_lzw_is_read_through_full_tables_and_long_runs():
    for pixels in noise((300, 400)), noise((300, 400)) // 128, np.zeros((900, 900), np.uint8):
        data = pillow(pixels, "TIFF", compression="tiff_lzw", strip_size=1 << 20)
        np.testing.assert_array_equal(decode(data)[0], pixels)


@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "minisblack"},
        {"photometric": "minisblack", "compression": "zlib"},
        {"photometric": "minisblack", "truncate": True},
        {"imagej": True},
        {"imagej": True, "truncate": True, "byteorder": ">"},
    ],
)
def test_pages_are_chosen_and_never_dropped(tmp_path, options):
    stack = noise((5, 9, 7), np.uint16)
    data = tiff(stack, **options)
    np.testing.assert_array_equal(decode(data, pages="all"), stack[None], strict=True)
    np.testing.assert_array_equal(decode(data, pages=[3, 0], color="rgb"), [stack[[3, 0]]] * 3)
    np.testing.assert_array_equal(decode(data, pages=-1), stack[-1:])
    with pytest.raises(sl.DataError, match="no page 5"):
        decode(data, pages=5)
    with pytest.raises(sl.DataError, match="Image 6.*5 pages"):  # even among files of one page
        sl.decode_images([tiff(stack[0], **options)] * 6 + [data])
    (tmp_path / "a.tif").write_bytes(data)
    (batch,) = DataLoader(sl.ImageDataset(tmp_path, color="gray", pages="all", dtype="float32"))
    np.testing.assert_array_equal(batch["image"][0, 0], stack / np.float32(65535), strict=True)


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"tile": (16, 16)}])
def test_long_colour_stacks_become_volumes(planar, options):
    stack = noise((1100, 5, 17, 3), np.uint16)
    stored = stack.transpose(0, 3, 1, 2) if planar else stack
    layout = {"planarconfig": "separate" if planar else "contig", "rowsperstrip": 2}
    data = tiff(stored, photometric="rgb", **layout, **options)
    found = decode(data, pages="all", color="bgr", threads=2)
    np.testing.assert_array_equal(found, stack.transpose(3, 0, 1, 2)[::-1], strict=True)
    np.testing.assert_array_equal(decode(data, pages=700), planes(stack[700]), strict=True)


def test_thumbnails_are_not_pages_and_pages_must_agree():
    pixels, files = noise((20, 30), np.uint16), [io.BytesIO(), io.BytesIO()]
    for file, kind in zip(files, [1, 0]):
        with tifffile.TiffWriter(file) as writer:
            writer.write(pixels[::4, ::4], subfiletype=kind)
            writer.write(pixels)
    np.testing.assert_array_equal(decode(files[0].getvalue())[0], pixels)
    with pytest.raises(sl.DataError, match="pages differ"):
        decode(files[1].getvalue(), pages="all")


def test_bands_need_any_or_a_choice():
    bands = noise((8, 9, 5), np.uint16)
    data = tiff(bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(sl.DataError, match="color='any'.*channels="):
        decode(data, color="rgb")
    chosen = decode(data, color="bgr", channels=[3, 2, 0])
    np.testing.assert_array_equal(chosen, planes(bands)[[0, 2, 3]])
    np.testing.assert_array_equal(decode(data, channels=[4, 1]), planes(bands)[[4, 1]])
    with pytest.raises(sl.DataError, match="channels 0 to 4"):
        decode(data, channels=5)


@pytest.mark.parametrize("shape", [(70, 93), (70, 93, 3)])
@pytest.mark.parametrize("blocks", [{}, {"rowsperstrip": 16}, {"tile": (32, 48)}])
def test_jpeg_blocks_are_as_tifffile_reads_them_and_damage_is_noticed(shape, blocks):
    pixels = noise(shape)
    files = [tiff(pixels, compression="jpeg", **blocks)]
    files.append(pillow(pixels, "TIFF", compression="jpeg", strip_size=4000))
    for data in files:
        expected, half = planes(tifffile.imread(io.BytesIO(data))), len(data) // 2
        np.testing.assert_array_equal(decode(data, threads=2), expected, strict=True)
        with pytest.raises(sl.DataError, match="damaged"):
            decode(data[:half] + b"\xff\xd9" * 200 + data[half + 400 :])
