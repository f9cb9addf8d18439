import hashlib
import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import torch_sciload as sl
from torch_sciload.transforms import convert_color


@pytest.fixture(scope="module")
def entries(corpus):
    files = json.loads((corpus / "images" / "manifest.json").read_text())["files"]
    assert len(files) == 117
    return [(corpus / "images" / entry["file"], entry) for entry in files]


def stored(path, **options):
    return sl.ImageDataset(path, **{"color": "any", "orient": False, "pages": 0, **options})[0][
        "image"
    ]


def test_every_file_decodes_to_its_manifest(entries):
    for path, entry in entries:
        expected = entry.get("expected") or entry["unconfirmed"]
        pixels = stored(path).numpy().transpose(1, 2, 0)
        assert [list(pixels.shape), pixels.dtype] == [expected["shape"], expected["dtype"]], path
        if expected["exact"]:
            assert hashlib.sha256(pixels.tobytes()).hexdigest() == expected["sha256"], path
        else:
            means = pixels.mean((0, 1))
            np.testing.assert_allclose(means, expected["mean"], atol=1.5, err_msg=str(path))
        (again,) = sl.decode_images([path.read_bytes()], color="any", orient=False, pages=0)
        np.testing.assert_array_equal(again.numpy().transpose(1, 2, 0), pixels, strict=True)


@pytest.mark.parametrize("color", ["rgb", "bgr", "gray", "ycbcr"])
@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_converting_after_batching_gives_the_same_pixels(entries, color, dtype):
    for path, entry in entries:
        if entry["kind"] == "multichannel":
            with pytest.raises(sl.DataError, match="color='any'"):
                stored(path, color=color)
            continue
        if color == "ycbcr" and path.name == "int8_rgb.tif" and dtype is None:
            with pytest.raises(sl.DataError, match="int8 cannot hold"):
                stored(path, color=color)
            continue
        own, bits = stored(path), (entry.get("expected") or entry["unconfirmed"])["bits"]
        source = {"palette": "rgb"}.get(entry["kind"], entry["kind"])
        if "tRNS" in entry["features"]:
            source = {2: "gray_alpha", 4: "rgba"}[len(own)]
        bits = bits if own.dtype == torch.uint16 else None
        expected = convert_color(own[None], source, color, dtype=dtype, bits=bits)[0]
        found = stored(path, color=color, dtype=dtype)
        assert len(found) == (1 if color == "gray" else 3)
        np.testing.assert_array_equal(found, expected, str(path), strict=True)


def test_turned_files_match_pillow(entries):
    turned = [path for path, entry in entries if entry["orientation"] > 1]
    assert len(turned) >= 9
    for path in turned:
        with Image.open(path) as image:
            expected = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
        found = sl.ImageDataset(path)[0]["image"].permute(1, 2, 0)
        np.testing.assert_array_equal(found, expected, str(path))


def test_no_page_is_silently_dropped(entries):
    for path, entry in entries:
        if entry["pages"] > 1:
            with pytest.raises(sl.DataError, match=f"{entry['pages']} pages"):
                stored(path, pages=None)
            assert len(stored(path, pages=entry["pages"] - 1))


def test_every_truncated_file_is_named_or_whole(entries, tmp_path):
    for path, _ in entries:
        data, whole, cut = path.read_bytes(), stored(path), tmp_path / path.name
        for size in np.linspace(0, len(data) - 1, 12, dtype=int):
            cut.write_bytes(data[:size])
            try:
                np.testing.assert_array_equal(stored(cut), whole, f"{path} cut to {size}")
            except sl.DataError as error:
                assert str(cut) in str(error)
