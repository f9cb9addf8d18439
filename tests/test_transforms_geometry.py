import math

import kornia
import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate
from transform_paths import path  # noqa: F401

import torch_sciload as sl
from torch_sciload import transforms as T

MOVERS = {
    "flip": lambda: T.RandomFlip(seed=0),
    "rot90": lambda: T.RandomRot90(mirror=True, seed=0),
    "crop": lambda: T.RandomCrop((9, 11), seed=0),
    "rotation": lambda: T.RandomRotation(seed=0),
    "affine": lambda: T.RandomAffine(30, translate=0.1, scale=(0.7, 1.4), shear=10, seed=0),
    "resized crop": lambda: T.RandomResizedCrop((13, 27), seed=0),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ramp(*shape, dtype=torch.int32):
    return torch.arange(math.prod(shape)).view(shape).to(dtype)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32, torch.uint64])
@pytest.mark.parametrize(
    ("layout", "names"),
    [("W", "W"), ("CHW", "H"), ("CHW", "WH"), ("HWC", "HW"), ("CDHW", "DHW"), ("DHWC", "DW")],
)
def test_flips_match_numpy(device, dtype, layout, names):
    data = ramp(16, *(2, 3, 5, 19)[-len(layout) :], dtype=dtype)
    flags = torch.rand(16, len(names)) < 0.5
    out = T.flip(data.to(device), flags.to(device), axis_names=names, layout=layout).cpu()
    for got, sample, row in zip(out, data.numpy(), flags):
        want = np.flip(sample, [layout.index(name) for name, on in zip(names, row) if on])
        np.testing.assert_array_equal(got.numpy(), want, strict=True)


@pytest.mark.parametrize("shape", [(1, 1), (37, 37), (5, 21), (1, 4), (4, 1)])
def test_turns_match_torch(device, shape):
    data, turns = ramp(16, 2, *shape).to(device), torch.arange(-4, 12)
    mirror = torch.arange(16) >= 8
    batch = data if shape[0] == shape[1] else sl.RaggedBatch(data)
    for got, sample, k, m in zip(
        T.rot90(batch, turns, mirror=mirror), data, turns.tolist(), mirror
    ):
        assert torch.equal(got, sample.rot90(k, (1, 2)).flip([2] if m else []))
    assert torch.equal(T.rot90(data, 3), data.rot90(3, (2, 3)))


def test_windows_of_any_strides_match_numpy(device):
    rng = np.random.default_rng(0)
    for _ in range(120):
        layout, side = "".join(rng.permutation(list("CHW"))), int(rng.choice([1, 5, 8, 21, 70]))
        shape = [3, *(rng.choice([1, 3, 9]) if name == "C" else side for name in layout)]
        order, step = rng.permutation(4).tolist(), int(rng.choice([1, 1, 2]))
        dtype = [torch.uint8, torch.uint16, torch.float32, torch.int64][rng.integers(4)]
        stored = ramp(*[shape[axis] + 1 for axis in order], step, dtype=dtype).to(device)
        data = stored[1:, 1:, 1:, 1:, 0].movedim((0, 1, 2, 3), order)
        turns, flags = rng.integers(0, 4, 3), rng.random((3, 2)) < 0.5
        size, axes = (side + 1) // 2, [layout.index(name) for name in "HW"]
        corners = rng.integers(0, side - size + 1, (3, 2))
        results = (
            T.rot90(data, turns, layout=layout),
            T.flip(data, flags, layout=layout),
            T.crop(data, corners, size, layout=layout),
        )
        for n, sample in enumerate(data.cpu().numpy()):
            window = sample
            for axis, at in zip(axes, corners[n]):
                window = window.take(range(at, at + size), axis)
            flipped = np.flip(sample, np.compress(flags[n], axes))
            for got, want in zip(results, [np.rot90(sample, turns[n], axes), flipped, window]):
                np.testing.assert_array_equal(got[n].cpu().numpy(), want, strict=True)


def test_one_large_sample_is_shared_among_threads(device):
    data = ramp(1, 3, 1030, 1030).to(device)
    assert torch.equal(T.rot90(data, 1), data.rot90(1, (2, 3)))


def test_all_eight_symmetries_are_equally_likely():
    out = T.RandomRot90(mirror=True, seed=0)(ramp(1, 2, 2).expand(1600, 2, 2))
    assert out.unique(dim=0, return_counts=True)[1].tolist() == pytest.approx([200] * 8, abs=50)


@pytest.mark.parametrize("layout", ["W", "HW", "HWC", "VCHW", "CDHW"])
def test_crops_match_slicing(device, layout):
    data, names = ramp(6, *(5, 6, 7, 8)[: len(layout)]), [a for a in "DHW" if a in layout]
    corners, size = torch.randint(0, 3, (6, len(names))), [3, 1, 2][: len(names)]
    out = T.crop(data.to(device), corners.to(device), size, layout=layout).cpu()
    for got, want, corner in zip(out, data, corners.tolist()):
        for name, at, length in zip(names, corner, size):
            want = want.narrow(layout.index(name), at, length)
        assert torch.equal(got, want)


def test_crops_reach_every_place_and_make_a_ragged_batch_dense(device):
    ragged = sl.RaggedBatch([ramp(5), ramp(3)] * 100).to(device)
    out = T.RandomCrop(3, seed=0)(ragged)
    assert set(out[::2, 0].tolist()) == {0, 1, 2} and set(out[1::2, 0].tolist()) == {0}
    assert T.CenterCrop(2)(ragged)[:2].tolist() == [[1, 2], [0, 1]]


def test_corners_outside_raise_where_they_can_be_seen(path):  # noqa: F811
    if path != "device parameters":
        with pytest.raises(sl.UsageError, match=r"corners must be 0 to \[2\]"):
            T.crop(ramp(1, 4), [3], 2)
        with pytest.raises(sl.UsageError, match="Keep it inside"):
            T.resize(ramp(1, 4, 4), 2, box=[3, 0, 2, 2])
        with pytest.raises(sl.UsageError, match="invertible"):
            T.warp_affine(ramp(1, 4, 4), torch.zeros(2, 3))
    else:
        assert T.crop(ramp(1, 4), [3], 2).tolist() == [[2, 3]]
        assert T.resize(ramp(1, 4, 4), 2, box=[3, 0, 2, 2]).tolist() == [[[8, 9], [12, 13]]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_warps_match_kornia_inside_the_image(device, dtype):
    data = torch.rand(6, 2, 41, 150, dtype=dtype)
    matrix = torch.eye(2, 3, dtype=dtype) + torch.randn(6, 2, 3) * torch.tensor([0.2, 0.2, 3])
    out = T.warp_affine(data.to(device), matrix.to(device), (37, 160), fill_value=[-1, -2]).cpu()
    warp = kornia.geometry.transform.warp_affine
    inside = warp(torch.ones_like(data), matrix, (37, 160))
    want = warp(data, matrix, (37, 160), padding_mode="border")
    assert (inside > 0.51).float().mean() > 0.2
    torch.testing.assert_close(out[inside > 0.51], want[inside > 0.51], atol=2e-4, rtol=0)
    for channel, fill in enumerate([-1, -2]):
        assert out[:, channel][inside[:, channel] < 0.24].eq(fill).all()


def test_whole_pixel_warps_are_exact_beside_bright_and_blank_pixels(device):
    data = 10 ** (8 * torch.rand(2, 3, 15, 15, device=device))
    data[..., 3, 4], data[..., 9, 2] = math.nan, math.inf
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(T.RandomRotation(p=0)(data), data, **exact)
    torch.testing.assert_close(T.RandomRotation((90, 90))(data), data.rot90(1, (2, 3)), **exact)
    torch.testing.assert_close(T.Resize(15)(data), data, **exact)


def test_affine_ranges_move_a_point_as_stated():
    data = torch.zeros(300, 41, 81)
    data[:, 20, 40] = 1
    _, y, x = T.RandomAffine(translate=(0.25, 0), mode="nearest", seed=0)(data).nonzero().T
    assert (y.min(), y.max(), set(x.tolist())) == (10, 30, {40})
    assert T.RandomAffine(scale=3, mode="nearest")(data[:1]).sum() == 9
    data[:, 30, 40] = 1
    assert T.RandomAffine(shear=(45, 45))(data[:1])[0, 30, 50] == pytest.approx(1)


def test_resizing_matches_torch(device):
    rng = np.random.default_rng(0)
    for _ in range(60):
        h, w, *size = (int(n) for n in rng.choice([1, 2, 3, 7, 16, 25, 40], 4))
        data = torch.rand(3, 2, h, w, dtype=torch.float64)
        extents = rng.integers(1, [h + 1, w + 1], (3, 2))
        boxes = np.hstack([rng.integers(0, [h, w] - extents + 1), extents])
        whole = T.Resize(size)(data.to(device)).cpu()
        parts = T.resize(data.to(device), size, box=boxes).cpu()
        pairs = [
            (parts[i], data[i, :, y : y + a, x : x + b]) for i, (y, x, a, b) in enumerate(boxes)
        ]
        for got, source in [*zip(whole, data), *pairs]:
            # One axis at a time, as the last: torch miscomputes an image that is one pixel wide.
            want = source[None]
            for length in size[::-1]:
                shape = want.shape[2], length
                want = interpolate(want, shape, mode="bilinear", antialias=True).mT.contiguous()
            torch.testing.assert_close(got, want[0], atol=1e-12, rtol=0)
    labels = ramp(2, 1, 16, 8, dtype=torch.uint8)
    want = interpolate(labels, (4, 32), mode="nearest-exact")
    assert torch.equal(T.Resize((4, 32))(labels.to(device)).cpu(), want)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("name", MOVERS)
def test_image_variance_and_mask_move_together(device, name, ragged):
    blank = torch.rand(20, 20) < 0.3
    image = torch.full((24, 2, 20, 20), 5.0).masked_fill(blank, math.nan)
    bits = torch.where(blank, 2**62 + 1, 2**61 + 1).expand(24, 20, 20).to(torch.uint64)
    batch = {"image": image, "variance": image.double() * 2, "dq": bits}
    batch = {k: sl.RaggedBatch(v.to(device)) if ragged else v.to(device) for k, v in batch.items()}
    out = MOVERS[name]()({**batch, "z": torch.ones(24), "name": ["x"] * 24})
    image, variance, dq = (torch.stack(list(out[key])).cpu() for key in batch)
    assert dq.dtype == torch.uint64 and set(dq.long().unique().tolist()) <= {
        0,
        2**62 + 1,
        2**61 + 1,
    }
    want = torch.where(dq.long() == 0, 0, 5.0).masked_fill(dq.long() == 2**62 + 1, math.nan)
    torch.testing.assert_close(image, want[:, None].expand_as(image), equal_nan=True)
    torch.testing.assert_close(variance.float(), 2 * image, equal_nan=True)
    assert len(dq.long().unique(dim=0)) > 3


@pytest.mark.parametrize("name", MOVERS)
def test_gradients_flow_and_values_equal_those_without(device, name):
    data = torch.rand(3, 2, 16, 16, dtype=torch.float64, device=device)
    data[data < 0.1] = math.nan
    leaf = data.clone().requires_grad_()
    out = MOVERS[name]()(leaf)
    torch.testing.assert_close(out, MOVERS[name]()(data), equal_nan=True, atol=1e-6, rtol=0)
    out.nansum().backward()
    torch.testing.assert_close((leaf.grad * data).nansum(), out.nansum())  # the map is linear


@pytest.mark.parametrize("name", MOVERS)
def test_other_layouts_threads_and_empty_batches_agree(device, name):
    data = torch.rand(9, 3, 160, 160, device=device)
    want, module = MOVERS[name]()(data), MOVERS[name]()
    module.layout = "HWC"
    torch.testing.assert_close(module(data.movedim(1, 3)).movedim(3, 1), want)
    assert torch.equal(MOVERS[name]()(data[:, 0]), want[:, 0])
    assert MOVERS[name]()(data[:0]).shape == want[:0].shape
    assert MOVERS[name]()(data.half()).dtype == torch.float16


@pytest.mark.parametrize("key", ["mask", "Galaxy_mask"])
def test_a_float_mask_is_not_interpolated(key):
    image = torch.rand(4, 12, 12)
    batch = {"image": image, key: image.round()}
    for module in T.RandomRotation(), T.Resize(17), T.RandomResizedCrop(17):
        assert module(batch)[key].unique().tolist() == [0, 1]
    assert type(T.ToTVTensors()(batch)[key]).__name__ == "Mask"


@pytest.mark.parametrize("module", [T.RandomFlip(), T.CenterCrop(2), T.Resize(2)], ids=repr)
@pytest.mark.parametrize(
    ("image", "other", "message"),
    [
        ((2, 8, 8), torch.ones(2, 5, 5), "one pixel grid"),  # a PSF, or a list of boxes
        ((2, 8, 8, 3), torch.ones(2, 8, 8), "layout="),
        ((3, 8, 8), torch.ones(8, 8), "per_sample"),
        ((2, 8, 8), np.ones((2, 8, 8)), "leave behind"),
        ((2, 8, 8), [torch.ones(8, 8)] * 2, "leave behind"),
        ((2, 8, 8), {"mask": torch.ones(2, 8, 8)}, "leave behind"),
    ],
)
def test_what_cannot_be_kept_aligned_is_refused(module, image, other, message):
    with pytest.raises(sl.UsageError, match=message):
        module({"image": torch.ones(image), "other": other})


def test_the_masks_of_spectra_move_with_them():
    flux = ramp(8, 2, 30)
    for batch, layout in (flux, "CW"), (flux[:, 0], None):
        out = T.RandomCrop(5, layout=layout)({"flux": batch, "dq": flux[:, 0], "z": ramp(8)})
        assert torch.equal(out["flux"].view(8, -1, 5)[:, 0], out["dq"])


@pytest.mark.parametrize(
    "module",
    [T.RandomFlip("image"), T.RandomRotation(keys="image", fill_value=math.nan, mode="bilinear")],
    ids=repr,
)
def test_the_mask_of_padding_follows_its_output(module):
    samples = [{"image": torch.ones(n, 9)} for n in range(1, 10)]
    out = module(sl.Collate(pad={"image": math.nan})(samples))
    assert torch.equal(out["image_valid"], out["image"].isfinite())


def test_two_numbers_crop_the_height_and_width_of_a_volume():
    data = ramp(2, 1, 5, 6, 8)
    assert torch.equal(T.CenterCrop((2, 4), layout="CDHW")(data), data[..., 2:4, 2:6])
    assert T.RandomCrop((2, 4), layout="CDHW")(data).shape == (2, 1, 5, 2, 4)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int32])
@pytest.mark.parametrize("size", [(70, 33), (200, 131)])
def test_resized_integers_are_the_exact_values_rounded(device, dtype, size):
    data = torch.randint(256, (2, 2, 150, 90), dtype=torch.float64)
    want = interpolate(data, size, mode="bilinear", antialias=True)
    out = T.resize(data.to(device, dtype), size, mode="bilinear")
    assert out.dtype == dtype and (out.cpu().double() - want).abs().max() < 0.5001


def test_interpolated_integers_do_not_wrap():
    top = torch.tensor([[[2**63 - 1] * 2]])
    assert T.Resize((1, 3), mode="bilinear")(top).min() > 2**63 - 2048


def test_integers_are_interpolated_only_when_singled_out():
    step = torch.tensor([[[0, 100]]], dtype=torch.uint8)
    smooth, sharp, batch = [[[0, 25, 75, 100]]], [[[0, 0, 100, 100]]], {"image": step, "dq": step}
    assert T.Resize((1, 4), mode="bilinear")(step).tolist() == smooth
    assert T.Resize((1, 4), mode="bilinear")(batch)["dq"].tolist() == sharp
    out = T.Resize((1, 4), mode={"image": "bilinear"})(batch)
    assert (out["image"].tolist(), out["dq"].tolist()) == (smooth, sharp)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.RandomRot90()(torch.ones(1, 4, 5)), "Crop them square"),
        (lambda: T.RandomCrop(9)(torch.ones(1, 4, 5)), r"Cannot crop \[9, 9\] out of \[4, 5\]"),
        (lambda: T.RandomCrop(2)({"a": ramp(1, 4, 4), "b": ramp(1, 5, 5)}), "one pixel grid"),
        (lambda: T.RandomFlip()(torch.ones(1, 2, 3, 4, 4)), "layout="),
        (lambda: T.RandomFlip("a")({"a": {"image": ramp(1, 4, 4)}}), "one flat dict"),
        (lambda: T.RandomFlip(p=2), "within 0 to 1"),
        (lambda: T.RandomAffine(scale=(2, 1)), "increasing"),
        (lambda: T.RandomRotation()(torch.ones(3, 8)), "no axis 'H'"),
        (lambda: T.RandomRotation(fill_value={"dq": 1})(torch.ones(1, 4, 4)), "names 'dq'"),
        (lambda: T.Resize(0), "positive"),
        (lambda: T.Resize(2, mode="cubic")(torch.ones(1, 4, 4)), "bilinear"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises(sl.SciloadError, match=message):
        make()
