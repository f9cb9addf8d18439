"""``repr``, the HTML card, ``check`` and ``show``."""

import base64
import io
import os
import re
from html.parser import HTMLParser

import h5py
import matplotlib
import numpy as np
import pytest
import torch
from astropy.io import fits
from astropy.table import Table
from astropy.visualization import ZScaleInterval
from fault_formats import FORMATS, Archive
from PIL import Image
from torch.utils.data import DataLoader, StackDataset, Subset, TensorDataset
from toy import Toy

import torch_sciload as sl
from torch_sciload.explore.synthetic import write_stamps
from torch_sciload.explore.synthetic_jag import write_bundles

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


@pytest.fixture(scope="module")
def stamps(tmp_path_factory):
    folder = write_stamps(tmp_path_factory.mktemp("stamps"), 6, size=24)
    return sl.FitsDataset(folder, "SCI", labels=lambda path: fits.getval(path, "CLASS"))


def one_image(folder, image):
    fits.writeto(folder / "a.fits", image)
    return sl.FitsDataset(folder)


def pixels(figure):
    return [np.asarray(image.get_array()) for axes in figure.axes for image in axes.images]


def titles(figure):
    return [axes.get_title() for axes in figure.axes if axes.get_title()]


def tags(html):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found


def test_repr_gives_size_outputs_classes_and_files(stamps):
    lines = [" ".join(line.split()) for line in repr(stamps).splitlines()]
    assert lines == [
        "FitsDataset: 6 samples from 6 files",
        "image (24, 24) float32",
        "label () int64 2 classes: galaxy, star",
        f"files: {stamps.files[0]} ... stamp_00005.fits",
    ]
    assert "12 samples from 2 datasets" in repr(stamps + stamps)


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_has_a_repr_a_card_and_a_picture(tmp_path, kind):
    archive = Archive(kind, tmp_path, 2, side=32)
    dataset = archive.open()
    for text in repr(dataset), dataset._repr_html_():
        assert str(archive.expected(0).shape) in text and "uint16" in text and "f0." in text
    assert sum(tag in ("img", "svg") for tag, _ in tags(dataset._repr_html_())) == len(dataset)
    assert len(sl.show(dataset).axes) == len(dataset)


def test_repr_counts_what_was_left_out(tmp_path):
    write_bundles(tmp_path, 2, 4, image_shape=(4, 8, 8), fail_every=4)
    (tmp_path / "lost.hdf5").touch()
    text = repr(sl.JagDataset(tmp_path, image_shape=(4, 8, 8), on_error="skip"))
    assert "dropped: 2 samples" in text and "unreadable: 1 file" in text


def test_describing_a_bad_dataset_neither_raises_nor_counts_as_a_skip():
    dataset = Toy(4, bad=[0], on_error="skip")
    assert "sample 0 is bad" in repr(dataset) and "sample 0 is bad" in dataset._repr_html_()
    assert dataset.skipped == []
    assert repr(Toy.__new__(Toy)).startswith("Toy")


def test_a_card_keeps_the_users_text_as_text(tmp_path):
    evil = "\"'><script>alert(1)&amp;"
    folder = write_stamps(tmp_path / evil, 2, size=16)
    os.rename(folder / "stamp_00000.fits", os.fsencode(folder) + b"/\xff.fits")
    dataset = sl.FitsDataset(folder, {evil: "SCI"}, labels=lambda path: evil)
    (folder / "stamp_00001.fits").write_text(evil)
    html = dataset._repr_html_()
    assert {tag for tag, _ in tags(html)} <= {"div", "b", "br", "table", "tr", "th", "td", "img"}
    assert [more["alt"] for tag, more in tags(html) if tag == "img"] == [evil]
    assert "\\udcff" in html.encode().decode() and "\\udcff" in repr(dataset)


def test_the_first_fits_row_is_at_the_bottom_and_a_photographs_at_the_top(tmp_path):
    image = np.zeros((16, 16), np.uint8)
    image[0] = 255
    Image.fromarray(image).save(tmp_path / "a.png")
    for dataset, row in (one_image(tmp_path, image), -1), (sl.ImageDataset(tmp_path), 0):
        encoded = re.search('base64,([^"]*)', dataset._repr_html_())[1]
        assert np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))))[row].min() == 255
        for data in dataset, dataset[0], DataLoader(dataset):
            assert sl.show(data).axes[0].images[0].origin == ("lower" if row else "upper")


def test_fits_is_drawn_with_zscale_and_nan_stands_out(tmp_path):
    image = np.random.default_rng(0).normal(100, 5, (40, 40))
    image[3, 4], image[9, 9] = np.nan, 1e6
    (drawn,) = pixels(sl.show(one_image(tmp_path, image)))
    expected, good = 255 * ZScaleInterval()(image), np.isfinite(image)
    np.testing.assert_allclose(drawn[good], np.stack([expected[good]] * 3, 1), atol=0.51)
    assert len(set(drawn[3, 4])) == 3


def test_a_small_flag_shows_beside_a_large_one(tmp_path):
    flags = np.zeros((16, 16), np.uint16)
    flags[1, 1], flags[2, 2] = 4, 1024
    (drawn,) = pixels(sl.show(one_image(tmp_path, flags)))
    assert drawn[[0, 1, 2], [0, 1, 2], 0].tolist() == [0, 128, 255]


def test_a_flat_jag_sample_is_drawn_as_its_images(tmp_path):
    write_bundles(tmp_path, 1, 2, image_shape=(4, 8, 8))
    named = sl.JagDataset(tmp_path, image_shape=(4, 8, 8))
    flat = sl.JagDataset(tmp_path, image_shape=(4, 8, 8), independent=[["images", "scalars"]])
    np.testing.assert_array_equal(pixels(sl.show(flat)), pixels(sl.show(named)))
    assert "<img" in flat._repr_html_()


def test_stacked_datasets_are_checked_measured_and_drawn(stamps):
    both = StackDataset(left=stamps, right=stamps)
    assert sl.check(both).groups[0].outputs["right.image"] == ((24, 24), "float32")
    assert sl.stats(both)["left.image"].mean == pytest.approx(stamps.stats()["image"].mean)
    assert len(pixels(sl.show(both, count=1))) == 2


def test_the_good_samples_can_be_explored_like_their_dataset(stamps):
    good = stamps.check().good
    assert good.classes == ["galaxy", "star"] and "(24, 24)" in repr(good)
    assert good.stats()["image"].count == 6 * 24 * 24 and len(good + good) == 12


def test_bands_make_a_composite_with_the_first_as_blue(tmp_path):
    image = np.random.default_rng(0).normal(0, 1, (3, 32, 32))
    image[0, 5, 5] = image[2, 20, 20] = 500
    dataset = one_image(tmp_path, image)
    (drawn,) = pixels(sl.show(dataset))
    assert (drawn[5, 5].argmax(), drawn[20, 20].argmax()) == (2, 0)
    assert pixels(sl.show(dataset, channels=[0, 1, 2]))[0][5, 5].argmax() == 0
    assert len(pixels(sl.show(dataset, channels="all"))) == 3


def test_a_photograph_keeps_its_colours(tmp_path):
    image = np.random.default_rng(0).integers(40, 200, (16, 16, 3), np.uint8)
    Image.fromarray(image).save(tmp_path / "a.png")
    for color in "rgb", "bgr", "any", "ycbcr":
        (drawn,) = pixels(sl.show(sl.ImageDataset(tmp_path, color=color)))
        np.testing.assert_allclose(drawn, image, atol=2 * (color == "ycbcr"))


@pytest.mark.parametrize("value", [0, np.nan, np.inf, 1e308, -1e-320])
@pytest.mark.parametrize("shape", [(1, 1), (3, 5, 5), (2, 1, 9), (20, 4, 4), (2, 2, 2, 3, 3), (1,)])
def test_any_shape_and_value_can_be_drawn(tmp_path, shape, value):
    image = np.full(shape, value, np.float64)
    image.flat[::2] *= -1
    dataset = one_image(tmp_path, image)
    assert sl.show(dataset).axes
    assert "cannot" not in dataset._repr_html_()


def test_samples_batches_loaders_and_subsets_have_labels_as_titles(stamps):
    (batch,) = loader = DataLoader(stamps, 6)
    expected = ["galaxy", "star"] * 3
    assert titles(sl.show(stamps)) == titles(sl.show(loader)) == expected
    assert titles(sl.show(sl.DeviceLoader(loader, "cpu"))) == expected
    assert titles(sl.show(batch, classes=stamps.classes)) == expected
    assert titles(sl.show(Subset(stamps, [3, 0]) + stamps, count=3)) == ["star", "galaxy", "galaxy"]
    assert titles(sl.show(stamps[1])) == ["1"]
    np.testing.assert_array_equal(pixels(sl.show(batch, indices=[4])), pixels(sl.show(stamps[4])))


def test_tensors_and_ragged_batches(device):
    images = torch.rand(5, 1, 8, 8, device=device, requires_grad=True)
    assert len(pixels(sl.show(images))) == len(pixels(sl.show(images.bfloat16()))) == 5
    assert len(pixels(sl.show(images[0]))) == 1
    ragged = sl.RaggedBatch([torch.rand(4, 6, device=device), torch.rand(7, 5, device=device)])
    assert [drawn.shape for drawn in pixels(sl.show({"image": ragged}))] == [(4, 6, 3), (7, 5, 3)]


def test_spectra_are_curves_against_their_wavelengths(tmp_path):
    wave, flux = np.linspace(4000, 7000, 200), np.random.default_rng(0).normal(size=(2, 200))
    Table({"WAVE": [wave] * 2, "FLUX": flux, "Z": [0.5, 2]}).write(tmp_path / "a.fits")
    dataset = sl.FitsTableDataset(tmp_path)
    figure = sl.show(dataset)
    for axes, values in zip(figure.axes, flux, strict=True):
        np.testing.assert_array_equal(axes.lines[0].get_data(), [wave, values])
    assert titles(figure) == ["Z = 0.5", "Z = 2"]
    assert dataset._repr_html_().count("<polyline") == 2


def test_jag_is_drawn_as_views_by_channels(tmp_path):
    dataset = sl.JagDataset(write_bundles(tmp_path, image_shape=(4, 8, 8)), image_shape=(4, 8, 8))
    corners = np.array([axes.get_position().p0 for axes in sl.show(dataset[0]).axes])
    assert len(corners) == 12 and [len(set(along)) for along in corners.round(6).T] == [4, 3]


def test_hdf5_channels_may_come_last(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.random.default_rng(0).random((1, 20, 30, 3))
    assert pixels(sl.show(sl.Hdf5Dataset(tmp_path, {"x": "x"})))[0].shape == (20, 30, 3)


def test_a_path_gets_the_picture_and_labels_are_not_mathtext(tmp_path):
    sl.show({"image": np.eye(9), "label": r"$\nonsense{$"}, tmp_path / "a.png")
    assert np.ptp(np.asarray(Image.open(tmp_path / "a.png"))) == 255


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"outputs": "flux"}, "Cannot draw 'flux'"),
        ({"stretch": "gamma"}, "zscale"),
        ({"count": 0}, "nothing to draw"),
        ({"count": -1}, "nothing to draw"),
    ],
)
def test_show_refuses_clearly(stamps, options, match):
    with pytest.raises(sl.UsageError, match=match):
        sl.show(stamps, **options)


@pytest.fixture
def untidy(tmp_path):
    for k in range(9):
        shape, dtype = (5, 4) if k in (2, 6) else (4, 4), "i2" if k == 3 else "f4"
        fits.writeto(tmp_path / f"{k}.fits", np.full(shape, k, dtype))
    (tmp_path / "0.fits").write_text("<html>404</html>")
    os.truncate(tmp_path / "7.fits", 2890)
    return sl.FitsDataset(tmp_path)


def test_check_finds_bad_files_and_groups_and_gives_the_good_subset(untidy):
    report = untidy.check()
    assert not report.ok and list(report.errors) == [0, 7]
    assert [group.indices.tolist() for group in report.groups] == [[1, 4, 5, 8], [2, 6], [3]]
    assert report.groups[1].outputs == {"image": ((5, 4), "float32")}
    for words in "0.fits", "7.fits", "2 samples: image (5, 4) float32", "int16; first", "3.fits":
        assert words in str(report)
    (batch,) = DataLoader(report.good, 9)
    assert batch["image"][:, 0, 0].tolist() == [1, 4, 5, 8]
    assert report.readable.indices == [1, 2, 3, 4, 5, 6, 8]
    assert sl.check(report.good).ok


def test_check_lets_ragged_outputs_differ_in_shape(untidy):
    assert untidy.check(ragged="image").good.indices == [1, 2, 4, 5, 6, 8]
    with pytest.raises(sl.UsageError, match="'flux'"):
        untidy.check(ragged=["flux"])


def test_check_numbers_samples_as_the_subset_or_sum_does(untidy):
    report = sl.check(Subset(untidy, [8, 7, 1]) + untidy)
    assert list(report.errors) == [1, 3, 10] and "7.fits" in report.errors[1]


def test_check_runs_transforms_and_other_peoples_datasets():
    report = Toy(5, transform=lambda sample: {"x": 1 // (int(sample["id"]) - 3)}).check()
    assert list(report.errors) == [3] and "ZeroDivisionError" in report.errors[3]
    assert sl.check(TensorDataset(torch.zeros(4, 2))).groups[0].outputs == {0: ((2,), "float32")}


def test_check_shortens_a_long_report():
    report = Toy(3000, bad=range(1, 3000, 2)).check()
    assert len(report.errors) == len(report.good) == 1500
    assert "... and 1,490 more" in str(report) and report.text(None).count("is bad") == 1500
