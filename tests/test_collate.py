import collections

import numpy as np
import pytest
import torch
from astropy.io import fits
from torch.utils.data import DataLoader, default_collate

import torch_sciload as sl


def dataset_of(folder, *arrays):
    for k, array in enumerate(arrays):
        fits.writeto(folder / f"{k}.fits", array)
    return sl.FitsDataset(folder)


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (np.ones((2, 3), "f8"), r"dtype torch.float64.*0\.fits.*dtype torch.float32.*dtype="),
        (np.ones((1, 2, 3), "f4"), r"ndim 3.*0\.fits.*ndim 2"),
        (np.ones((3, 2), "f4"), r"shape \(3, 2\).*0\.fits.*shape \(2, 3\).*ragged=\['image'\]"),
    ],
)
def test_a_stock_loader_names_both_sides_of_a_mismatch(tmp_path, other, message, num_workers):
    loader = DataLoader(
        dataset_of(tmp_path, np.ones((2, 3), "f4"), other), 2, num_workers=num_workers
    )
    with pytest.raises(sl.BatchError, match=rf"'image': sample 1 \(.*1\.fits\) has {message}"):
        list(loader)


def test_a_stock_loader_gets_the_batch_uncopied(tmp_path):
    samples = dataset_of(tmp_path, np.ones((2, 3)), np.ones((2, 3))).__getitems__([0, 1])
    assert default_collate(samples)["image"].data_ptr() == samples[0]["image"].data_ptr()


EDITS = {
    "reverse": (lambda samples: samples.reverse(), [2, 1, 0]),
    "sort": (lambda samples: samples.sort(key=lambda s: -s["image"].sum()), [2, 1, 0]),
    "pop": (lambda samples: samples.pop(1), [0, 2]),
    "append": (lambda samples: samples.append(samples[1]), [0, 1, 2, 1]),
    "assign": (lambda samples: samples[1].update(image=samples[1]["image"] + 6), [0, 7, 2]),
    "in place": (lambda samples: samples[2]["image"].add_(6), [0, 1, 8]),
    "swap data": (lambda samples: samples[0]["image"].set_(samples[2]["image"]), [2, 1, 2]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_before_collation_reach_the_batch(tmp_path, edit):
    samples = dataset_of(tmp_path, *(np.full((2, 2), k) for k in range(3))).__getitems__([0, 1, 2])
    EDITS[edit][0](samples)
    assert default_collate(samples)["image"][:, 0, 0].tolist() == EDITS[edit][1]


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("scale", [1, 150])
def test_ragged_and_padded_outputs(tmp_path, num_workers, scale):
    arrays = [np.full((2 * scale, scale), 60_000, "u2"), np.full((scale, 3 * scale), 5, "u2")]
    dataset, options = dataset_of(tmp_path, *arrays), {"batch_size": 2, "num_workers": num_workers}
    (batch,) = DataLoader(dataset, collate_fn=sl.Collate(ragged=["image"]), **options)
    for tensor, array in zip(batch["image"], arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    (batch,) = DataLoader(dataset, collate_fn=sl.Collate(pad={"image": 65535}), **options)
    expected = np.full((2, 2 * scale, 3 * scale), 65535, "u2")
    expected[0, :, :scale], expected[1, :scale] = arrays
    np.testing.assert_array_equal(batch["image"].numpy(), expected, strict=True)
    np.testing.assert_array_equal(batch["image_valid"].numpy(), expected != 65535, strict=True)


def test_declarations_are_enforced_and_never_cast(tmp_path):
    samples = dataset_of(tmp_path, np.ones((2, 3), "i2")).__getitems__([0])
    assert sl.Collate(dtypes={"image": "int16"}, ndims={"image": 2})(samples)["image"].ndim == 3
    for options, message in [
        (
            {"dtypes": {"image": torch.float32}},
            r"0\.fits.*dtype torch.int16.*declares torch.float32",
        ),
        ({"ndims": {"image": 3}}, "ndim 2, but Collate declares 3"),
        ({"ragged": ["imgae"]}, r"names 'imgae'.*\['image'\]"),
        ({"pad": {"image": float("nan")}}, "Cannot pad torch.int16 with nan"),
    ]:
        with pytest.raises(sl.SciloadError, match=message):
            sl.Collate(**options)(samples)


def test_other_peoples_samples():
    Pair = collections.namedtuple("Pair", "x y")
    samples = [
        (np.arange(4, dtype=">u2")[::-2] + k, {"n": k, "z": 0.1, "name": "a", "p": Pair(True, [k])})
        for k in range(2)
    ]
    arrays, rest = sl.collate(samples)
    assert (arrays.tolist(), arrays.dtype) == ([[3, 1], [4, 2]], torch.uint16)
    assert (rest["n"].dtype, rest["z"].tolist(), rest["name"]) == (
        torch.int64,
        [0.1] * 2,
        ["a"] * 2,
    )
    assert (rest["p"].x.dtype, rest["p"].y[0].tolist()) == (torch.bool, [0, 1])
    swapped = sl.Collate(ragged=[0])([np.arange(2, dtype=">f4"), np.arange(3, dtype="<f4")])
    assert [sample.tolist() for sample in swapped] == [[0, 1], [0, 1, 2]]


@pytest.mark.parametrize(
    "samples",
    [[1, 2.5], [{"a": 1}, {"b": 1}], [(1,), (1, 2)], [1, None], [2**70], [np.ma.masked_all(2)], []],
)
def test_samples_that_disagree_are_never_coerced(samples):
    with pytest.raises(sl.BatchError):
        sl.collate(samples)
