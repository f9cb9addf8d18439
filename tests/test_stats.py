"""``dataset.stats()`` against NumPy on the whole data."""

import numpy as np
import pytest
import torch
from astropy.io import fits
from torch.utils.data import DataLoader, Subset, TensorDataset

import torch_sciload as sl
from torch_sciload.explore.synthetic_jag import write_bundles
from torch_sciload.transforms import Normalize, Stretch


def write(folder, images, **options):
    for k, image in enumerate(images):
        fits.writeto(folder / f"{k:03}.fits", image)
    return sl.FitsDataset(folder, **options)


def assert_stats(found, channels):
    """``channels`` holds every value of each channel."""
    finite = [values[np.isfinite(values)].astype(np.longdouble) for values in channels]
    for name in "mean", "std", "min", "max":
        expected = np.array([getattr(values, name)() for values in finite], np.float64)
        np.testing.assert_allclose(getattr(found, name).numpy(), expected, 1e-9, 1e-12, strict=True)
    assert found.count.tolist() == [values.size for values in finite]


@pytest.mark.parametrize("seed", range(12))
def test_any_dtype_and_ragged_shapes_agree_with_numpy(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dtype, channels = ["f4", "f8", "u1", "i2", "u2", "u4"][seed % 6], rng.integers(1, 6)
    sides = rng.integers(1, 300, (9, 2)) if seed % 4 else np.full((40, 2), 17)
    images = [rng.uniform(0, 250, (channels, *side)).astype(dtype) for side in sides]
    for image in images if dtype[0] == "f" else ():
        bad = rng.random(image.shape) < 0.1
        image[bad] = rng.choice([np.nan, np.inf, -np.inf], bad.sum())
    whole = np.concatenate([image.reshape(channels, -1) for image in images], 1)
    assert_stats(write(tmp_path, images).stats()["image"], whole)


def test_a_large_offset_costs_no_digits(tmp_path):
    images = 1e9 + np.random.default_rng(0).normal(0, 1e-2, (20, 64, 64))
    found = write(tmp_path, images).stats()["image"]
    assert found.std.item() == pytest.approx((images - 1e9).std(), rel=1e-6)


def test_constant_and_empty_channels(tmp_path):
    image = np.stack([np.full((50, 50), 0.1), np.full((50, 50), np.nan)])
    found = write(tmp_path, [image] * 7).stats()["image"]
    np.testing.assert_array_equal(found.mean, [0.1, np.nan])
    np.testing.assert_array_equal(found.std, [0, np.nan])
    assert found.count.tolist() == [17_500, 0]


def test_normalize_takes_the_result_as_it_is(tmp_path):
    images = np.random.default_rng(0).normal([[[5]], [[-90]]], [[[2]], [[30]]], (16, 2, 8, 8))
    dataset = write(tmp_path, images.astype("f4"), labels=lambda path: int(path[-6]))
    (batch,) = DataLoader(dataset, 16)
    for stats in dataset.stats(), dataset.stats("image"), dataset.stats()["image"]:
        result = Normalize(stats)(batch)
        np.testing.assert_allclose(result["image"].mean((0, 2, 3)), 0, atol=1e-5)
        np.testing.assert_allclose(result["image"].std((0, 2, 3), correction=0), 1, atol=1e-5)
        assert torch.equal(result["label"], batch["label"])


def test_transforms_are_measured_too(tmp_path):
    images = np.random.default_rng(0).uniform(0, 9, (6, 2, 8, 8))
    dataset = write(tmp_path, images, transform=lambda sample: {"image": 2 * sample["image"]})
    assert_stats(dataset.stats()["image"], 2 * images.swapaxes(0, 1))
    stretch = Stretch("asinh")
    expected = stretch(torch.from_numpy(2 * images)).numpy().swapaxes(0, 1)
    assert_stats(dataset.stats(transform=stretch)["image"], expected)


def test_subsets_sums_and_other_datasets(tmp_path):
    images = np.random.default_rng(0).normal(size=(6, 2, 4, 4))
    dataset = write(tmp_path, images)
    assert_stats(sl.stats(Subset(dataset, [4, 1]))["image"], images[[1, 4]].swapaxes(0, 1))
    both = dataset + Subset(dataset, [0])
    assert_stats(both.stats()["image"], images[[*range(6), 0]].swapaxes(0, 1))
    assert_stats(sl.stats(TensorDataset(torch.from_numpy(images)))[0], images.swapaxes(0, 1))


def test_a_seeded_draw_of_samples(tmp_path):
    dataset = write(tmp_path, np.arange(30.0).repeat(4).reshape(30, 2, 2))
    first, again, other = (dataset.stats(samples=5, seed=seed)["image"] for seed in (0, 0, 1))
    assert first.count.item() == 20
    assert first.mean == again.mean != other.mean


def test_layouts_name_the_channel_axis(tmp_path):
    images = np.random.default_rng(0).normal(size=(3, 2, 3, 4, 5))
    dataset = write(tmp_path, images)
    with pytest.raises(sl.UsageError, match="layout"):
        dataset.stats()
    assert_stats(dataset.stats(layout="CDHW")["image"], images.swapaxes(0, 1))
    assert_stats(dataset.stats(layout={"image": "DHWC"})["image"], images.swapaxes(0, 4))


def test_each_jag_channel_scalar_and_input_has_its_own(tmp_path):
    dataset = sl.JagDataset(write_bundles(tmp_path, image_shape=(4, 8, 8)), image_shape=(4, 8, 8))
    (batch,), found = DataLoader(dataset, 16), dataset.stats()
    for name, axis in ("images", 2), ("scalars", 1), ("inputs", 1):
        assert_stats(found[name], batch[name].numpy().swapaxes(0, axis))


def test_bad_samples_raise_unless_the_dataset_skips_them(tmp_path):
    images = np.random.default_rng(0).normal(size=(4, 3, 3))
    dataset, skipping = write(tmp_path, images), sl.FitsDataset(tmp_path, on_error="skip")
    (tmp_path / "000.fits").unlink()
    with pytest.raises(sl.DataError, match="000.fits"):
        dataset.stats()
    assert_stats(skipping.stats()["image"], [images[1:]])
    assert skipping.skipped == [0]


def test_refusals_name_the_cause(tmp_path):
    dataset = write(tmp_path, [np.zeros((2, 4, 4)), np.zeros((3, 4, 4))])
    with pytest.raises(sl.BatchError, match="001.fits.*3 channels"):
        dataset.stats()
    with pytest.raises(sl.UsageError, match="no output 'flux'"):
        dataset.stats("flux")
    with pytest.raises(sl.UsageError, match="samples is 0"):
        dataset.stats(samples=0)
