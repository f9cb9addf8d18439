import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from astropy import visualization
from astropy.stats import mad_std
from transform_paths import path  # noqa: F401

import torch_sciload as sl
from torch_sciload import transforms as T


def sky(*shape, dtype=np.float32):
    rng = np.random.default_rng(0)
    values = rng.normal(1000, 12, shape).astype(dtype)
    values[rng.random(shape) < 0.1] = np.nan
    values.flat[3], values.flat[5] = np.inf, -np.inf
    return values


def check(got, want, tolerance=1e-5):
    np.testing.assert_allclose(got.cpu().numpy(), want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("layout", ["CHW", "HWC", "VCHW"])
def test_given_statistics_apply_by_channel(device, layout):
    data = sky(2, *[3 if axis == "C" else 5 for axis in layout])
    form = [3 if axis == "C" else 1 for axis in layout]
    mean, std = np.array([990.0, 1000, 1010]), np.array([2.0, 3, 4])
    out = T.Normalize(mean, list(std), layout=layout)(torch.from_numpy(data).to(device))
    assert out.dtype == torch.float32
    check(out, (data - mean.reshape(form)) / std.reshape(form))


@pytest.mark.parametrize(
    ("dtype", "base", "result"),
    [
        (torch.bool, 0, torch.float32),
        (torch.uint16, 65000, torch.float32),
        (torch.int32, 2**30, torch.float32),
        (torch.uint64, 2**50, torch.float32),
        (torch.float16, 2000, torch.float16),
        (torch.bfloat16, 200, torch.bfloat16),
        (torch.float64, 1e15, torch.float64),
    ],
)
def test_a_large_mean_costs_no_precision(device, dtype, base, result):
    data = torch.tensor([[base, base + 1] * 8], dtype=dtype, device=device)
    for module in T.Normalize(base + 0.5, 0.5), T.Normalize():
        out = module(data)
        assert (out.dtype, out.tolist()) == (result, [[-1, 1] * 8])


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("method", ["mean_std", "median_mad", "percentile"])
def test_each_samples_statistics_match_numpy(device, method, dtype, per_channel):
    data = sky(5, 3, 9, 11, dtype=dtype)
    finite = np.where(np.isfinite(data), data, np.nan).astype(np.float64)
    over = {"axis": (2, 3) if per_channel else (1, 2, 3), "keepdims": True}
    if method == "mean_std":
        center, scale = np.nanmean(finite, **over), np.nanstd(finite, **over)
    elif method == "median_mad":
        center = np.nanmedian(finite, **over)
        scale = mad_std(finite, over["axis"], ignore_nan=True).reshape(center.shape)
    else:
        center, top = np.nanpercentile(finite, [1, 99], **over)
        scale = top - center
    module, batch = T.Normalize(method=method, per_channel=per_channel), torch.from_numpy(data)
    tolerance = 1e-5 if dtype == np.float32 else 1e-12
    check(module(batch.to(device)), (data - center) / scale, tolerance)
    check(module(sl.RaggedBatch(batch.to(device))).stack(), (data - center) / scale, tolerance)


@pytest.mark.parametrize("method", ["mean_std", "median_mad", "percentile"])
def test_flat_and_blank_samples_make_no_new_nan(device, method):
    data = torch.tensor([[7.0] * 9, [math.nan] * 9], device=device)
    check(T.Normalize(method=method)(data), [[0] * 9, [math.nan] * 9])
    assert T.Normalize(method=method)(data[:0]).shape == (0, 9)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_physical_units_neither_overflow_nor_vanish(device, scale):
    check(T.Normalize()(torch.tensor([[scale, 3 * scale] * 8], device=device)), [[-1, 1] * 8])


def test_dataset_statistics_are_taken_directly():
    def stats(mean, std):
        return SimpleNamespace(mean=torch.tensor(mean), std=torch.tensor(std), count=None)

    found = {"image": stats([1.0, 2], [2.0, 0]), "mask": stats([0.5], [0.5])}
    batch = {"image": torch.full((1, 2, 1, 1), 5.0), "mask": torch.zeros(1, 1, 1)}
    out = T.Normalize(found).half()(batch)
    assert out["image"].flatten().tolist() == [2, 3] and out["mask"] is batch["mask"]
    assert T.Normalize(found, keys=["image", "mask"])(batch)["mask"].item() == -1
    assert torch.equal(T.Normalize(found["image"])(batch["image"]), out["image"])
    with pytest.raises(sl.UsageError, match="no statistics for 'other'"):
        T.Normalize(found)({"other": batch["image"]})


def test_statistics_for_several_arrays_need_keys_and_can_be_undone():
    batch = {"images": torch.rand(5, 2, 3, 4, 4), "scalars": torch.rand(5, 3) * 1e17}
    batch["scalars"][:, 0] = 7
    found = sl.stats(
        [{k: v[i] for k, v in batch.items()} for i in range(5)],
        layout={"images": "VCHW", "scalars": "C"},
    )
    with pytest.raises(sl.UsageError, match=r"\['images', 'scalars'\]. List some in keys="):
        T.Normalize(found, layout="VCHW")(batch)
    module = T.Normalize(found, keys=list(batch), layout="VCHW")
    assert module(batch)["scalars"].abs().max() < 3
    torch.testing.assert_close(module.inverse()(module(batch)), batch, rtol=1e-4, atol=1e-6)
    assert T.Normalize(3, 2).inverse()(torch.ones(1, 1)).item() == 5


@pytest.mark.parametrize("method", ["mean_std", "median_mad", "percentile"])
def test_padding_is_no_part_of_a_samples_statistics(device, method):
    samples = [{"image": torch.arange(n * 4).view(n, 4).to(torch.uint16)} for n in (2, 9)]
    batch = {k: v.to(device) for k, v in sl.Collate(pad={"image": 0})(samples).items()}
    module = T.Normalize(method=method)
    check(module(batch)["image"][0, :2], module.per_sample(samples[0])["image"].numpy())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.Normalize(1), "both"),
        (lambda: T.Normalize(0, -1), "nothing can be scaled"),
        (lambda: T.Normalize(math.nan, 1), "nothing can be scaled"),
        (lambda: T.Normalize(0, 1, method="percentile"), "Drop mean"),
        (lambda: T.Normalize(method="zscale"), "not one of"),
        (lambda: T.Normalize(percentiles=(5, 95)), "needs method"),
        (lambda: T.Normalize([0, 0], [1, 1])(torch.ones(2, 3, 4, 4)), "3 channels"),
        (lambda: T.Stretch("tanh"), "not one of"),
        (lambda: T.Stretch("log", a=0), "positive"),
        (lambda: T.Stretch()(torch.ones(1, 2, dtype=torch.complex64)), "real numbers"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises(sl.UsageError, match=message):
        make()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("kind", "a", "oracle"),
    [
        ("asinh", None, visualization.AsinhStretch()),
        ("asinh", 3, visualization.AsinhStretch(3)),
        ("log", None, visualization.LogStretch()),
        ("log", 0.5, visualization.LogStretch(0.5)),
        ("sqrt", None, visualization.SqrtStretch()),
    ],
)
def test_stretches_match_astropy(device, dtype, kind, a, oracle):
    values = np.concatenate([np.geomspace(1e-7, 1e30, 5000), [0, 1, np.nan, np.inf]]).astype(dtype)
    data, exact = torch.from_numpy(values)[None].to(device), values.astype(np.float64)
    out = T.Stretch(kind, a=a)(torch.cat([data, -data])).cpu().numpy()
    assert out.dtype == dtype
    want = oracle(exact, clip=False)
    np.testing.assert_allclose(out, [want, -want], rtol=6e-7 if dtype == np.float32 else 1e-8)
    check(T.Stretch(kind, a=a, clip=True)(data - 0.5)[0], oracle(exact - 0.5))


def test_float64_is_stretched_to_its_last_bits(device):
    values = np.geomspace(1e-300, 1e300, 20001)
    data = torch.from_numpy(values)[None].to(device)
    asinh, log = np.arcsinh(values) / np.arcsinh(1), np.log1p(values) / np.log1p(1)
    for kind, want in ("asinh", asinh), ("log", log):
        np.testing.assert_allclose(T.stretch(data, kind, a=1)[0].cpu(), want, rtol=2e-15)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.int64, torch.bfloat16])
def test_every_dtype_is_stretched_as_its_values(device, dtype):
    data = torch.tensor([[0, 1, 100, 40960]]).to(device, dtype)
    out = T.stretch(data, "log")
    assert out.dtype == (dtype if dtype.is_floating_point else torch.float32)
    torch.testing.assert_close(out, ((1000 * data.double()).log1p() / math.log(1001)).to(out))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_only_nan_is_filled_whatever_its_sign(device, dtype):
    top = torch.finfo(dtype).max
    data = torch.tensor([[math.nan, math.inf, top, 0]], dtype=dtype, device=device)
    assert T.FillNaN(2)(torch.cat([data, -data])).tolist() == [
        [2, math.inf, top, 0],
        [2, -math.inf, -top, 0],
    ]


@pytest.mark.parametrize(
    "module",
    [T.Normalize(method=method) for method in ("mean_std", "median_mad", "percentile")]
    + [T.Stretch(kind) for kind in ("asinh", "log", "sqrt")],
    ids=repr,
)
def test_gradients_are_right_beside_nan(device, module):
    torch.manual_seed(0)
    data = torch.randn(2, 9, dtype=torch.float64, device=device, requires_grad=True)
    blank = torch.tensor([[math.nan], [math.nan]], device=device)
    assert torch.autograd.gradcheck(lambda x: module(torch.cat([x, blank], 1))[:, :-1], data)


@pytest.mark.parametrize("infinite", [False, True])
@pytest.mark.parametrize("fill", [-1, [1, 2, 3]])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nan_is_filled_and_reported(device, dtype, fill, infinite):
    data = sky(2, 3, 7, 9, dtype=dtype)
    blank = ~np.isfinite(data) if infinite else np.isnan(data)
    module = T.FillNaN(fill, mask_key="blank", infinite=infinite)
    out = module({"image": torch.from_numpy(data).to(device)})
    want = np.where(blank, np.reshape(fill, (-1, 1, 1)).astype(dtype), data)
    np.testing.assert_array_equal(out["image"].cpu().numpy(), want, strict=True)
    np.testing.assert_array_equal(out["blank"].cpu().numpy(), blank, strict=True)


def test_each_key_gets_its_own_fill_and_mask():
    ragged = sl.RaggedBatch([torch.tensor([math.nan]), torch.tensor([1, math.nan])])
    batch = {"flux": ragged, "ivar": ragged, "dq": torch.ones(2, 2, dtype=torch.uint16)}
    out = T.FillNaN({"flux": 0, "ivar": -1, "dq": 0}, mask_key={"flux": "blank"})(batch)
    assert [t.tolist() for t in out["ivar"]] == [[-1], [1, -1]]
    assert [t.tolist() for t in out["blank"]] == [[True], [False, True]]
    with pytest.raises(sl.UsageError, match="is taken"):
        T.FillNaN(keys=["flux", "ivar"], mask_key="blank")(batch)
    with pytest.raises(sl.UsageError, match="already has an output 'dq'"):
        T.FillNaN(keys="flux", mask_key="dq")(batch)


@pytest.mark.parametrize("traced", [False, True])
def test_the_largest_floats_are_stretched_without_overflow(device, traced):
    values = np.float32([1e23, 2e24, 1e36, 3.4e38]).astype(float)
    data = torch.tensor(values[None], dtype=torch.float32, device=device, requires_grad=traced)
    asinh, log = np.arcsinh(10 * values) / np.arcsinh(10), np.log1p(1e3 * values) / np.log1p(1e3)
    for kind, want in ("asinh", asinh), ("log", log):
        np.testing.assert_allclose(T.stretch(-data, kind)[0].tolist(), -want, rtol=1e-6)
