import itertools
import math
from fractions import Fraction as F

import numpy as np
import pytest
import torch
from transform_paths import path  # noqa: F401

import torch_sciload as sl
from torch_sciload.transforms import ConvertColor, convert_color, mixing

CHANNELS = {"gray": 1, "gray_alpha": 2, "rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "cmyk": 4}
TARGETS = ["rgb", "bgr", "gray", "ycbcr"]


def pixels(channels, bits=8, shape=(2, 3, 5)):
    values = np.random.default_rng(bits).integers(0, 2**bits, (shape[0], channels, *shape[1:]))
    values[0, :, 0, :2] = 0, 2**bits - 1
    return torch.from_numpy(values.astype(np.min_scalar_type(2**bits - 1)))


def exact(pixel, source, target, old, new):
    """One pixel, in fractions, straight from the definitions."""
    if source == "cmyk":
        pixel = [round(F((old - ink) * (old - pixel[3]), old)) for ink in pixel[:3]]
    pixel = pixel[:1] * 3 if "gray" in source else pixel[2::-1] if "bgr" in source else pixel[:3]
    r, g, b = (F(value * new, old) for value in pixel)
    y, span = (299 * r + 587 * g + 114 * b) / 1000, F(1 if new == 1 else new + 1)
    cb, cr = (b - y) / F("1.772"), (r - y) / F("1.402")
    ycbcr = [y * 219 / 255 + span / 16, *(c * 224 / 255 + span / 2 for c in (cb, cr))]
    return {"rgb": [r, g, b], "bgr": [b, g, r], "gray": [y], "ycbcr": ycbcr}[target]


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("dtype", [None, torch.uint8, torch.uint16, torch.int16, torch.float32])
def test_every_conversion_is_the_exact_value_rounded_once(device, bits, dtype):
    old = 2**bits - 1
    new = old if dtype is None else 1 if dtype.is_floating_point else torch.iinfo(dtype).max
    for (source, channels), target in itertools.product(CHANNELS.items(), TARGETS):
        batch = pixels(channels, bits)
        found = convert_color(batch.to(device), source, target, dtype=dtype, bits=bits)
        assert (found.dtype, found.device.type) == (dtype or batch.dtype, device.type)
        rows = batch.movedim(1, -1).flatten(0, 2).tolist()
        values = [value for row in rows for value in exact(row, source, target, old, new)]
        expected = [np.float32(v) if new == 1 else math.floor(v + F(1, 2)) for v in values]
        assert found.movedim(1, -1).flatten().tolist() == expected, (source, target)


@pytest.mark.parametrize("bits", [8, 9, 12, 16])
@pytest.mark.parametrize("dtype", [None, torch.uint8, torch.uint16, torch.float32])
def test_the_kernel_and_the_torch_ops_agree(bits, dtype):
    batch = pixels(3, bits, (2, 200, 200))
    for target in TARGETS:
        mix = mixing.plan("rgb", target, 3, batch.dtype, 2**bits - 1, dtype, True)
        found = convert_color(batch, "rgb", target, dtype=dtype, bits=bits)
        np.testing.assert_array_equal(found, mixing.apply(batch, mix), strict=True)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [(torch.uint8, 16, 235), (torch.uint16, 4096, 60379), (torch.float32, 0.0625, 0.9213)],
)
def test_ycbcr_has_dalis_range(device, dtype, black, white):
    batch = torch.tensor([0, 255], dtype=torch.uint8, device=device).view(1, 1, 1, 2)
    luma = convert_color(batch, "gray", "ycbcr", dtype=dtype)[0, 0, 0]
    assert luma.tolist() == pytest.approx([black, white], abs=1e-4)


@pytest.mark.parametrize(("bits", "error"), [(8, 2), (16, 2), (32, 2)])
def test_ycbcr_converts_back(device, bits, error):
    batch = pixels(3, bits).to(device)
    back = convert_color(convert_color(batch, "rgb", "ycbcr"), "ycbcr", "rgb")
    assert (back.long() - batch.long()).abs().max() <= error


@pytest.mark.parametrize("scale", [1, 3e38])
@pytest.mark.parametrize("target", TARGETS)
def test_floats_are_mixed_to_rounding_without_overflow(device, target, scale):
    batch = pixels(3) / 255 * scale
    rows = batch.movedim(1, -1).flatten(0, 2).tolist()
    expected = [float(v) for row in rows for v in exact(list(map(F, row)), "rgb", target, 1, 1)]
    found = convert_color(batch.to(device), "rgb", target).movedim(1, -1).flatten()
    assert found.tolist() == pytest.approx(expected, abs=3e-7 * scale)


def test_signed_and_float_values_are_kept(device):
    batch = torch.tensor([-300, 7000], dtype=torch.int16, device=device).view(1, 1, 1, 2)
    for values in batch, batch.double():
        rgb = convert_color(values, "gray", "rgb", dtype="float32")
        assert rgb.flatten().tolist() == [-300, 7000] * 3
    assert convert_color(batch.expand(1, 3, 1, 2), "rgb", "gray").flatten().tolist() == [-300, 7000]
    kept = convert_color(pixels(1).to(device), "gray", "any", dtype=torch.int64, rescale=False)
    assert kept.tolist() == pixels(1).tolist()


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(-1, "uint8"), (256, "uint8"), (0.5, "uint8"), (math.nan, "int32"), (1e6, "float16")],
)
def test_a_value_that_the_dtype_cannot_hold_raises(value, dtype):
    with pytest.raises(sl.SciloadError, match="cannot hold"):
        convert_color(torch.full((1, 1, 2, 2), value), "gray", "rgb", dtype=dtype)


@pytest.mark.parametrize("value", [4096, 65535])
def test_a_value_beyond_the_stated_bits_raises(value):
    batch = torch.tensor([0, value], dtype=torch.uint16).view(1, 1, 1, 2)
    with pytest.raises(sl.SciloadError, match="more than 12 bits"):
        convert_color(batch, "gray", "rgb", dtype="uint8", bits=12)


def test_layouts_ragged_batches_and_the_module(device):
    batch = pixels(4).to(device)
    gray = convert_color(batch, "rgba", "gray")
    last = convert_color(batch.movedim(1, -1), "rgba", "gray", layout="HWC")
    assert torch.equal(last, gray.movedim(1, -1))
    volume = convert_color(batch[:, :, None], "rgba", "gray", layout="CDHW")
    assert torch.equal(volume[:, :, 0], gray)
    assert torch.equal(convert_color(gray[:, 0], "gray", "rgb"), gray.expand(-1, 3, -1, -1))
    ragged = convert_color(sl.RaggedBatch([batch[0], batch[1, :, :2]]), "rgba", "gray")
    assert torch.equal(ragged[1], gray[1, :, :2])
    out = torch.nn.Sequential(ConvertColor("rgba", "gray"))({"image": batch, "mask": batch[:, 0]})
    assert torch.equal(out["image"], gray) and torch.equal(out["mask"], batch[:, 0])


def test_gradients_flow(device):
    batch = torch.rand(1, 3, 2, 2, device=device, requires_grad=True)
    convert_color(batch, "rgb", "gray").sum().backward()
    assert batch.grad[0, :, 0, 0].tolist() == pytest.approx([0.299, 0.587, 0.114])


@pytest.mark.parametrize(
    ("source", "target", "stored", "dtype"),
    [
        ("rgba", "gray", torch.uint8, None),
        ("cmyk", "ycbcr", torch.uint16, torch.float32),
        ("bgra", "rgb", torch.uint16, None),
        ("rgba", "bgr", torch.int32, torch.uint8),
    ],
)
def test_the_device_path_reads_nothing_back_and_compiles_whole(
    device, source, target, stored, dtype
):
    batch = pixels(4).to(device, stored)
    module = ConvertColor(source, target, dtype=dtype, bits=9 if stored == torch.uint16 else None)
    expected, meta = module(batch), module(batch.to("meta"))
    assert (meta.shape, meta.dtype, meta.is_meta) == (expected.shape, expected.dtype, True)
    torch.compiler.reset()
    found = torch.compile(module, fullgraph=True, backend="aot_eager")(batch)
    np.testing.assert_array_equal(found.cpu(), expected.cpu(), strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": "rgba"}, "4 channel"),
        ({"source": "any"}, "say what the channels are"),
        ({"target": "hsv"}, "Choose from"),
        ({"bits": 12}, "bits is 12"),
        ({"dtype": torch.int64}, "rescale=False"),
        ({"dtype": torch.bool}, "cannot be"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(sl.UsageError, match=message):
        convert_color(pixels(3), **{"source": "rgb", "target": "gray", **arguments})
