import itertools
import logging
import os
import struct
import time
import zlib

import numpy as np
import pytest
from image_files import chunk, lossless, noise, pillow, png, pnm, run_length_bmp, tiff
from PIL import Image
from torch.utils.data import DataLoader

import torch_sciload as sl

RGB = noise((19, 21, 3))


def test_a_truncated_file_is_named(tmp_path):
    for name, data in (lossless(RGB) | {"a.jpg": pillow(RGB, "JPEG")}).items():
        dataset = sl.ImageDataset([path := tmp_path / name])
        for size in 1, 9, len(data) // 2, len(data) - 9:
            path.write_bytes(data)
            assert [dataset[0]["image"].shape for _ in range(3)] == [(3, 19, 21)] * 3
            path.write_bytes(data[:size])
            with pytest.raises(sl.DataError, match=name):
                dataset[0]


def test_damage_inside_the_pixels_is_noticed():
    pixels = noise((64, 64, 3))
    for data in pillow(pixels, "PNG"), pillow(pixels, "JPEG"), tiff(pixels, compression="zlib"):
        half = len(data) // 2
        with pytest.raises(sl.DataError, match="Image 5.*damaged"):
            sl.decode_images([data] * 5 + [data[:half] + bytes(300) + data[half + 300 :]])


def test_a_tiff_that_tifffile_would_fill_in_part_is_refused():
    data = tiff(RGB, compression="lzma")
    planar = struct.pack("<HHI", 284, 3, 1)
    with pytest.raises(sl.DataError, match="disagree about its layout"):
        sl.decode_images([data.replace(planar + b"\1", planar + b"\7")])


def test_bad_files_are_skipped_and_the_rest_kept_in_order(tmp_path):
    for k in range(8):
        (tmp_path / f"{k}.png").write_bytes(pillow(RGB + np.uint8(k), "PNG"))
    dataset = sl.ImageDataset(tmp_path, on_error="skip")
    assert len(next(iter(DataLoader(dataset, 8)))["image"]) == 8
    (tmp_path / "0.png").write_bytes(b"<html>")
    (tmp_path / "3.png").unlink()
    (tmp_path / "4.png").unlink()
    os.mkfifo(tmp_path / "4.png")
    (batch,) = DataLoader(dataset, 8)
    assert (batch["image"][:, 0, 0, 0].numpy() - RGB[0, 0, 0]).tolist() == [1, 2, 5, 6, 7]
    assert dataset.skipped == [0, 3, 4]


def test_a_huge_picture_is_refused_from_its_header():
    jpeg, bmp = pillow(RGB, "JPEG"), pillow(RGB, "BMP")
    j2k = pillow(RGB, "JPEG2000", no_jp2=True)
    files = [
        png(np.zeros((1, 2), np.uint8), 60_000, height=60_000),
        jpeg.replace(struct.pack(">HH", 19, 21), struct.pack(">HH", 60_000, 60_000), 1),
        bmp[:18] + struct.pack("<ii", 60_000, 60_000) + bmp[26:],
        j2k[:8] + struct.pack(">II", 60_000, 60_000) + j2k[16:],
        tiff(RGB).replace(struct.pack("<HII", 4, 1, 21), struct.pack("<HII", 4, 1, 1 << 31)),
        b"P5 60000 60000 255 ",
    ]
    for data in files:
        with pytest.raises(sl.DataError, match="limit of 536,870,912 pixels.*max_pixels="):
            sl.decode_images([data])
    for data in lossless(RGB).values():
        with pytest.raises(sl.DataError, match="limit of 398 pixels"):
            sl.decode_images([data], max_pixels=19 * 21 - 1)


def test_a_stack_past_the_limits_is_refused():
    stack = tiff(noise((9, 2, 8)), imagej=True, truncate=True, metadata={"note": "1234567"})
    assert sl.decode_images([stack], pages="all", max_pixels=18)[0].shape == (3, 9, 2, 8)
    with pytest.raises(sl.DataError, match="8 times that for a volume"):
        sl.decode_images([stack], pages="all", max_pixels=17)
    endless = stack.replace(b"images=9", b"images=99999999").replace(b"=1234567", b"=")
    with pytest.raises(sl.DataError, match="limit of 1,048,576 pages"):
        sl.decode_images([endless], pages="all")


def seeds():
    (exif := Image.Exif())[274] = 6
    deep, stack = noise((19, 21), np.uint16), noise((3, 5, 6), np.uint16)
    return [
        *lossless(RGB).values(),
        *lossless(deep).values(),
        *lossless(noise((90, 140, 3))).values(),  # too long to be read in one piece
        *(pillow(RGB, kind, exif=exif) for kind in ("JPEG", "PNG", "WEBP", "TIFF")),
        *(pillow(RGB, kind, mode) for kind in ("PNG", "TIFF", "BMP") for mode in "P1"),
        tiff(deep.astype(np.float32), compression="zlib", predictor=True, rowsperstrip=4),
        *(pillow(noise((40, 70, 3)), "JPEG", subsampling=k, progressive=k == 1) for k in range(3)),
        pillow(RGB, "JPEG", "CMYK"),
        pillow(RGB, "TIFF", compression="jpeg", strip_size=500),
        tiff(RGB, compression="jpeg", tile=(16, 16)),
        tiff(stack, imagej=True, truncate=True),
        tiff(stack, photometric="minisblack"),
        *(
            run_length_bmp(k, 9, 2, [2, 7, 0, 4, 1, 2, 3, 4, 0, 2, 1, 1, 3, 9, 0, 1])
            for k in (4, 8)
        ),
        pnm(deep >> 4, 4095),
        b"P2 2 2 9 1 2 3 4 ",
    ]


def mutated(data, random):
    data = bytearray(data)
    for _ in range(random.integers(1, 4)):
        at = random.integers(2, min(len(data), random.choice([40, 300, 1 << 20])))
        data[at] = random.choice(
            [0, 1, 255, random.integers(256), data[at] ^ 1 << random.integers(8)]
        )
    if data.startswith(b"\x89PNG") and random.random() < 0.8:  # get past the checksums
        at = 8
        while at + 12 + (size := int.from_bytes(data[at : at + 4])) <= len(data):
            data[at : at + 12 + size] = chunk(data[at + 4 : at + 8], data[at + 8 : at + 8 + size])
            at += 12 + size
    return bytes(data[: random.integers(len(data))] if random.random() < 0.05 else data)


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_files_give_a_value_or_our_error_whichever_way_they_are_read(caplog, tmp_path):
    caplog.set_level(logging.CRITICAL)
    paths = [tmp_path / "sound.tif", tmp_path / "fuzzed.tif"]

    def in_memory(files, **options):
        return sl.decode_images(files, **options)[-1]

    def on_disk(files, **options):
        for path, data in zip(paths, files[-2:]):
            path.write_bytes(data)
        dataset = sl.ImageDataset(paths, **options)
        return [dataset[k] for k in (0, 0, 1)][-1]["image"]

    def outcome(read, files, **options):
        try:
            image = read(files, max_pixels=1 << 18, threads=1, dtype="float32", **options).numpy()
            return image.shape, zlib.crc32(image)
        except sl.DataError as error:
            assert "IndexError: index is out of bounds" not in str(error)  # a kernel's check
            return None

    files, end = seeds(), time.monotonic() + float(os.environ.get("SCILOAD_FUZZ_SECONDS", 0))
    for case in itertools.count():
        if case >= 1000 and time.monotonic() > end:
            break
        random, sound = np.random.default_rng(case), files[case % len(files)]
        data, color = mutated(sound, random), random.choice(["any", "gray"])
        outcome(in_memory, [data], pages="all", color=color)
        if outcome(in_memory, [sound], color=color):
            alone, read = (
                outcome(in_memory, [data], color=color),
                random.choice([in_memory, on_disk]),
            )
            assert outcome(read, [sound] * 4 + [data], color=color) == alone, case
