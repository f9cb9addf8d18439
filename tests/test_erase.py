import json
import math

import numpy as np
import pytest
import torch
from transform_paths import path  # noqa: F401

import torch_sciload as sl
from torch_sciload.transforms import Erase, RandomErase, erase

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32),
    *(torch.uint64, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def erased(length, anchor, shape, device, **options):
    out = erase(torch.ones(1, length, device=device), [anchor], [shape], **options)
    return (out[0] == 0).nonzero().flatten().tolist()


@pytest.mark.parametrize("inplace", [False, True])
def test_every_dali_case_matches(corpus, device, inplace):
    cases = json.loads((corpus / "erase/cases.json").read_text())["cases"]
    expected = np.load(corpus / "erase/outputs.npz")
    assert len(cases) == 150
    for case in cases:
        options = {"anchor": None, "layout": case["layout"] or None, **case["args"]}
        if "axis_names" in options:
            options.pop("axes", None)
        default = case["layout"].replace("C", "")
        axes = len(options.get("axis_names") or options.get("axes") or default)
        for name, rows in case["per_sample"].items():
            regions = (
                [torch.tensor(row, device=device).view(-1, axes) for row in rows]
                if name != "fill_value"
                else []
            )
            options[name] = regions or torch.tensor(rows)
        samples = [
            torch.from_numpy(
                ((np.arange(math.prod(shape)) * 7 + 13 * b) % 97 + 1).astype(case["dtype"])
            ).view(shape)
            for b, shape in enumerate(case["shapes"])
        ]
        batches = [sl.RaggedBatch(sample.clone() for sample in samples)]
        batches += [torch.stack(samples)] if len({s.shape for s in samples}) == 1 else []
        for batch in batches:
            for b, got in enumerate(erase(batch.to(device), inplace=inplace, **options)):
                want = expected[f"{case['id']}_{b}"]
                np.testing.assert_array_equal(got.cpu().numpy(), want, case["id"], strict=True)


@pytest.mark.parametrize(
    ("length", "anchor", "shape", "options", "span"),
    [
        (10, 1.9, 2, {}, (1, 3)),
        (10, 1.4, 0.5, {}, (0, 0)),
        (10, 1.6, 0.5, {}, (1, 2)),
        (10, -2, 5, {}, (0, 3)),
        (10, -0.5, 2, {}, (0, 1)),
        (10, 8, 5, {}, (8, 10)),
        (10, 12, 3, {}, (0, 0)),
        (10, 5, -2, {}, (0, 0)),
        (10, 5, 1, {"centered_anchor": True}, (4, 5)),
        (100, 0.29, 0.1, {"normalized": True}, (29, 39)),
        (100, 0.53, 0.06, {"normalized": True}, (52, 58)),
        (10, 2, math.nan, {}, (0, 0)),
        (10, math.nan, 2, {}, (0, 0)),
        (10, 2, math.inf, {}, (2, 10)),
        (10, 2, 1e19, {}, (2, 10)),
        (10, -math.inf, math.inf, {}, (0, 10)),
        (10, 5, math.inf, {"centered_anchor": True}, (0, 10)),
        (2**24 + 8, 2**24 + 1, 2, {}, (2**24 + 1, 2**24 + 3)),
    ],
)
def test_edges(device, length, anchor, shape, options, span):
    assert erased(length, anchor, shape, device, **options) == list(range(*span))


def test_random_boxes_of_any_rank_match_slicing(device):
    rng = np.random.default_rng(0)
    for _ in range(150):
        ndim, count, regions = rng.integers(1, 7), rng.integers(1, 4), rng.integers(0, 11)
        size = rng.integers(1, 5, ndim)
        size[-1] = rng.choice([1, 3, 7, 20, 150])
        layout = "".join(rng.permutation(list("CDFHVW"))[:ndim])
        axes = rng.permutation(ndim)[: rng.integers(1, ndim + 1)]
        anchor = rng.integers(-2, size[axes], (count, regions, len(axes)))
        shape = rng.integers(0, size[axes] + 3, anchor.shape)
        fill = rng.integers(1, 99, (count, size[layout.index("C")] if "C" in layout else 1))
        want = np.zeros((count, *size), np.int16)
        for n, r in np.ndindex(count, regions):
            where = [slice(None)] * ndim
            for axis, at, extent in zip(axes, anchor[n, r], shape[n, r]):
                where[axis] = slice(max(at, 0), max(at + extent, 0))
            full = np.broadcast_to(fill[n].reshape([-1 if a == "C" else 1 for a in layout]), size)
            want[n][*where] = full[*where]
        data = torch.zeros(want.shape, dtype=torch.int16, device=device)
        got = erase(data, anchor, shape, layout=layout, axes=list(axes - ndim), fill_value=fill)
        np.testing.assert_array_equal(got.cpu().numpy(), want, strict=True)
        assert not data.any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inplace", [False, True])
def test_every_dtype(device, dtype, inplace):
    data = torch.zeros(1, 4, dtype=dtype, device=device)
    out = erase(data, [1], [2], fill_value=1, inplace=inplace)
    assert (out.dtype, out.tolist(), out is data) == (dtype, [[0, 1, 1, 0]], inplace)


@pytest.mark.parametrize(
    ("dtype", "fill", "value"),
    [
        (torch.uint64, 2**64 - 1, 2**64 - 1),
        (torch.uint64, np.uint64(2**64 - 1), 2**64 - 1),
        (torch.int64, [2**62 + 1], 2**62 + 1),
        (torch.int32, torch.tensor(2**24 + 1), 2**24 + 1),
        (torch.int8, -2.7, -2),
        (torch.uint8, torch.tensor([255.9]), 255),
        (torch.float64, 0.1, 0.1),
        (torch.float16, math.inf, math.inf),
        (torch.float32, [], 0),
    ],
)
def test_fills_are_exact(device, dtype, fill, value):
    data = torch.ones(1, 1, dtype=dtype, device=device)
    assert erase(data, [0], [1], fill_value=fill).item() == value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axes": (1, 2), "axis_names": "HW"}, "only one"),
        ({"axes": (1, 3)}, "which has 3"),
        ({"axes": (2, -1)}, "different axes"),
        ({"axis_names": "HD"}, "no axis 'D'"),
        ({"axis_names": "HH"}, "twice"),
        ({"layout": "NCHW"}, "names 4 axes, but the samples have 3"),
        ({"anchor": [0, 0, 1, 1]}, "2 regions but shape gives 1"),
        ({"anchor": [[[0, 0]], []], "shape": [[], [[1, 1]]]}, "regions but shape gives"),
        ({"anchor": [0, 0, 0]}, "multiple of 2"),
        ({"anchor": torch.zeros(5, 1, 2)}, "2 samples"),
        ({"anchor": "top"}, "must be numbers"),
        ({"normalized": True, "normalized_shape": True}, "alone"),
        ({"fill_value": 300}, "300 is not within 0 to 255"),
        ({"fill_value": math.nan}, "not within"),
        ({"fill_value": [1, 2], "shape": [0, 0]}, "2 values, but a sample has 3 channels"),
        ({"fill_value": [1, 2, 3], "layout": "DHW", "axis_names": "HW"}, "no channel axis"),
        ({"fill_value": "red"}, "Give numbers"),
        ({"fill_value": torch.zeros(3, 1)}, "For 2 samples"),
    ],
)
def test_bad_arguments_are_named(options, message):
    data = torch.ones(2, 3, 4, 4, dtype=torch.uint8)
    with pytest.raises(sl.UsageError, match=message):
        erase(data, **{"anchor": [0, 0], "shape": [1, 1], **options})


def test_a_fill_that_does_not_fit_raises_or_if_unseen_saturates(path):  # noqa: F811
    data, fill = torch.ones(2, 1, dtype=torch.uint8), torch.tensor([[-1.5], [300]])
    if path == "device parameters":
        assert erase(data, [0], [1], fill_value=fill).tolist() == [[0], [255]]
    else:
        with pytest.raises(sl.UsageError, match="not within"):
            erase(data, [0], [1], fill_value=fill)


def test_a_fill_for_each_sample_is_not_mistaken_for_one_along_w():
    with pytest.raises(sl.UsageError, match=r"with shape \(3, 1\)"):
        erase(torch.ones(3, 3), [0], [2], fill_value=[5, 6, 7])


def test_high_rank_needs_a_layout_only_if_the_result_depends_on_it():
    data = torch.ones(1, 2, 2, 2, 2)
    with pytest.raises(sl.UsageError, match="4 axes have no default layout"):
        erase(data, [0, 0], [1, 1])
    assert erase(data, [0, 0], [1, 1], axes=(-2, -1)).sum() == 12


def test_nested_lists_may_hold_different_numbers_of_regions(device):
    out = erase(torch.ones(3, 4, device=device), [[[0], [3]], [], [[1]]], [[[1], [1]], [], [[2.0]]])
    assert out.tolist() == [[0, 1, 1, 0], [1, 1, 1, 1], [1, 0, 0, 1]]
    assert erase(torch.ones(2, 2), None, [[[1]], [[2]]]).tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 3, 0, 4)])
def test_empty_batches_pass(device, shape):
    data = torch.ones(shape, device=device)
    assert erase(data, [0, 0], [1, 1]).shape == RandomErase(p=1)(data).shape == shape


def test_in_place_writes_through_a_strided_view(device):
    base = torch.ones(1, 4, 4, device=device)
    erase(base[:, ::2].mT, [0, 1], [1, 1], inplace=True)
    assert (base == 0).nonzero().tolist() == [[0, 2, 0]]


@pytest.mark.parametrize("inplace", [False, True])
def test_gradients_reach_what_is_kept_and_the_fill(device, inplace):
    data = torch.ones(1, 4, device=device, requires_grad=True)
    fill = torch.tensor(5.0, device=device, requires_grad=True)
    erase(data * 1, [1], [2], fill_value=fill, inplace=inplace).sum().backward()
    assert (data.grad.tolist(), fill.grad.item()) == ([[1, 0, 0, 1]], 2)


def test_autograd_notices_an_erase_in_place(device):
    data, weight = torch.ones(1, 4, device=device), torch.ones(4, device=device, requires_grad=True)
    loss = (data * weight).sum()
    erase(data, [0], [1], inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_batch_large_enough_for_threads(device):
    data = torch.rand(33, 3, 100, 100, device=device)
    want = data.clone()
    want[..., 10:40, 90:] = 0
    assert torch.equal(Erase([10, 90], [30, 30])(data), want)


def test_random_boxes_are_per_sample_and_shared_by_keys(device):
    batch = {
        "image": torch.ones(64, 3, 32, 48, device=device),
        "dq": torch.zeros(64, 32, 48, dtype=torch.uint16, device=device),
        "z": torch.ones(64),
    }
    fills = {"image": [2, 3, 4], "dq": 65535}
    out = RandomErase(p=1, count=(1, 3), fill_value=fills, mask_key="gone", seed=0)(batch)
    gone = out["gone"]
    assert torch.equal(gone[:, 0].cpu(), torch.from_numpy(out["dq"].cpu().numpy() == 65535))
    colors = torch.tensor([2.0, 3, 4], device=device).view(3, 1, 1)
    assert torch.equal(out["image"], torch.where(gone, colors, 1))
    assert len(gone.flatten(1).cpu().unique(dim=0)) == 64
    assert out["z"] is batch["z"] and batch["image"].eq(1).all() and "gone" not in batch


def test_random_boxes_follow_their_ranges():
    augment = RandomErase(p=0.3, area=(0.1, 0.2), aspect=2, mask_key="m", seed=1)
    gone = augment(torch.ones(2000, 60, 80))[1]
    hit = gone[gone.flatten(1).any(1)]
    area, aspect = hit.float().mean((1, 2)), hit.any(1).sum(1) / hit.any(2).sum(1)
    assert len(hit) == pytest.approx(600, abs=70)
    assert 0.09 < area.min() < 0.11 and 0.19 < area.max() < 0.21
    assert (aspect - 2).abs().max() < 0.12
    assert hit.any(0).all(1).any() and hit.any(0).all(0).any()  # boxes reach every edge
    counts = RandomErase(p=1, count=(0, 2), area=1e-9, seed=0)(torch.ones(900, 2000)).eq(0).sum(1)
    assert counts.bincount().tolist() == pytest.approx([300] * 3, abs=50)


@pytest.mark.parametrize("ragged", [False, True])
def test_noise_fills_only_the_boxes(device, ragged):
    data = torch.zeros(32, 3, 40, 40, device=device)
    augment = RandomErase(p=1, count=2, fill_value="noise", noise=(50, 2), mask_key="m", seed=0)
    out, gone = augment(sl.RaggedBatch(data) if ragged else data)
    out, gone = (out.stack(), gone.stack()) if ragged else (out, gone)
    assert torch.equal(out != 0, gone.expand_as(out))
    noise = out[out != 0]
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((50, 2), abs=0.05)
    assert len(noise.unique()) > 0.9 * len(noise)
    with pytest.raises(sl.UsageError, match="Float data"):
        augment(data.int())


def test_views_share_a_box_and_volumes_get_a_solid_one():
    data = torch.ones(8, 8, 8, 8, 8)
    views = RandomErase(p=1, area=0.25, aspect=1, layout="VCHW")(data)
    volumes = RandomErase(p=1, area=0.125, aspect=1, layout="CDHW")(data)
    assert views.eq(0).sum((3, 4)).eq(16).all() and volumes.eq(0).sum((2, 3, 4)).eq(64).all()


def test_eval_erases_nothing_but_keeps_the_mask_output(device):
    batch = {"image": torch.ones(2, 3, 4, 4, device=device)}
    out = RandomErase(p=1, mask_key="m").eval()(batch)
    assert out["image"] is batch["image"] and out["m"].shape == (2, 1, 4, 4) and not out["m"].any()
