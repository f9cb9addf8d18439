"""Bands stack as channels, in the order asked for, whatever the order of the files."""

import numpy as np
import pytest
import torch
from astropy.io import fits
from torch.utils.data import DataLoader

import torch_sciload as sl

BANDS = ["g", "r", "i"]


def pixels(number, band, dtype="f4"):
    return (np.arange(36).reshape(6, 6) + 1000 * number + 100 * "griz".index(band)).astype(dtype)


def header(number, band, shift=0):
    sky = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 10.0 + number, "CRVAL2": 5.0}
    grid = {"CRPIX1": 3.0 + shift, "CRPIX2": 3.0, "CDELT1": -1e-4, "CDELT2": 1e-4}
    return fits.Header({**sky, **grid, "FILTER": band, "OBJID": number})


def write(folder, name=lambda number, band: f"obj{number}_{band}.fits"):
    for number in range(3):
        for band in "griz":
            (path := folder / name(number, band)).parent.mkdir(exist_ok=True)
            fits.writeto(path, pixels(number, band), header(number, band))


@pytest.fixture(params=["whole", "cutouts"])
def make(request):
    """Makes a dataset of whole 6x6 images, of either class."""
    if request.param == "whole":
        return sl.FitsDataset
    return lambda files, hdus=None, **more: sl.FitsCutoutDataset(
        files, 6, hdus=hdus, stride=6, **more
    )


def images(dataset, name="image"):
    (batch,) = DataLoader(dataset, 10)
    values = batch[name].numpy()
    return values[values[:, 0, 0, 0].argsort()]


def expected(dtype="f4"):
    return np.array([[pixels(number, band, dtype) for band in BANDS] for number in range(3)])


@pytest.mark.parametrize(
    ("name", "bands"),
    [
        (lambda n, band: f"obj{n}_{band}.fits", BANDS),
        (lambda n, band: f"frame-{band.upper()}-{n}.fits.gz", BANDS),
        (lambda n, band: f"{band}/{n}.fits", BANDS),
        (lambda n, band: f"{n}/{band}.fits", BANDS),
        (lambda n, band: f"{band}/{n}_{band}.fits", BANDS),
        (lambda n, band: f"{n}{band}.fits", {band: f"*{band}.fits" for band in BANDS}),
        (lambda n, band: f"x{band}/{n}.fits", {band: f"x{band}/" for band in BANDS}),
        (
            lambda n, band: f"exposure{('griz'.index(band) * 3 + n) * 5 % 12}.fits",
            BANDS,
        ),  # by FILTER
        (lambda n, band: f"{band}_{(n + ord(band)) % 3}.fits", BANDS),  # names that mislead
    ],
)
def test_files_are_matched_by_name_or_sky_position(tmp_path, make, name, bands):
    write(tmp_path, name)
    dataset = make(tmp_path, bands=bands)
    np.testing.assert_array_equal(images(dataset), expected(), strict=True)
    assert dataset.bands == BANDS


def test_lists_of_files_are_not_paired_by_their_order(tmp_path, make):
    write(tmp_path)
    lists = {band: sorted(tmp_path.glob(f"*_{band}.fits"), reverse=band == "r") for band in BANDS}
    np.testing.assert_array_equal(images(make(tmp_path, bands=lists)), expected())
    np.testing.assert_array_equal(images(make(lists)), expected())


def test_hdus_are_matched_by_name_in_each_file(tmp_path, make):
    for number, order in enumerate(["gri", "irg", "rgi"]):
        hdus = [fits.ImageHDU(pixels(number, band), name=band) for band in order]
        hdus += [fits.CompImageHDU(pixels(number, band, "i2"), name=f"DQ_{band}") for band in order]
        fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(tmp_path / f"{number}.fits")
    np.testing.assert_array_equal(images(make(tmp_path, bands=BANDS)), expected())
    dataset = make(tmp_path, {"image": "{band}", "mask": "DQ_{band}"}, bands=BANDS)
    np.testing.assert_array_equal(images(dataset, "mask"), expected("i2"), strict=True)
    by_number = make(tmp_path / "1.fits", bands={"g": 3, "r": 2, "i": 1})
    np.testing.assert_array_equal(images(by_number), expected()[1:2])
    with pytest.raises(sl.DataError, match="band 'z' is missing"):
        make(tmp_path, bands=["g", "z"])[0]
    assert make(tmp_path, bands=["g", "z"], band_fill=-1)[0]["image"][1].eq(-1).all()


def test_a_missing_band_is_an_error_unless_filled(tmp_path, make):
    write(tmp_path)
    (tmp_path / "obj1_r.fits").unlink()
    with pytest.raises(sl.DataError, match="obj1_g.fits: its band 'r' is missing.*band_fill"):
        make(tmp_path, bands=BANDS)
    filled = expected()
    filled[1, 1] = np.nan
    np.testing.assert_array_equal(images(make(tmp_path, bands=BANDS, band_fill=np.nan)), filled)


def test_valid_is_false_in_a_filled_band(tmp_path):
    write(tmp_path)
    (tmp_path / "obj1_g.fits").unlink()
    dataset = sl.FitsCutoutDataset(
        tmp_path,
        3,
        bands=BANDS,
        catalog={"ra": [11, 12], "dec": [5, 5.0003]},
        band_fill=0,
        valid=True,
    )
    assert [sample["valid"].sum((1, 2)).tolist() for sample in dataset] == [[0, 9, 9], [6, 6, 6]]
    np.testing.assert_array_equal(dataset[0]["image"][1], pixels(1, "r")[1:4, 1:4])


@pytest.mark.parametrize(
    ("rows", "shift", "message"), [(5, 0, r"\(5, 6\)"), (6, 0.5, "0.5 pixels")]
)
def test_bands_on_unlike_grids_are_refused(tmp_path, make, rows, shift, message):
    write(tmp_path)
    path = tmp_path / "obj2_i.fits"
    fits.writeto(path, pixels(2, "i")[:rows], header(2, "i", shift), overwrite=True)
    with pytest.raises(sl.DataError, match=f"grids disagree.*obj2_i.fits.*{message}"):
        images(make(tmp_path, bands=BANDS))
    np.testing.assert_array_equal(
        images(make(tmp_path, bands=BANDS, on_error="skip")), expected()[:2]
    )
    if shift:
        np.testing.assert_array_equal(
            images(make(tmp_path, bands=BANDS, grid_tolerance=1)), expected()
        )


def test_a_band_that_moves_later_is_noticed(tmp_path, make):
    write(tmp_path)
    images(dataset := make(tmp_path, bands=BANDS))
    fits.writeto(tmp_path / "new", pixels(0, "r"), header(0, "r", 2))
    (tmp_path / "new").replace(tmp_path / "obj0_r.fits")
    with pytest.raises(sl.DataError, match="grids disagree"):
        images(dataset)


def test_bands_of_unlike_dtypes_share_one_that_holds_them(tmp_path, make):
    for band, dtype in zip(BANDS, ["u2", "i2", "i2"]):
        fits.writeto(tmp_path / f"a_{band}.fits", pixels(0, band, dtype))
    np.testing.assert_array_equal(
        images(make(tmp_path, bands=BANDS)), expected("i4")[:1], strict=True
    )


@pytest.mark.parametrize(
    ("bands", "message"),
    [
        ("gri", "List each once"),
        (["g", "g"], "List each once"),
        (["u", "y"], "No band of"),
        (["g", "y"], "band 'y' is missing"),
        ({"g": "*_g.fits", "y": "*_y.fits"}, "picks none"),
        ({"g": "*_g.fits", "r": "*.fits"}, "fits both band"),
    ],
)
def test_unclear_bands_are_refused(tmp_path, make, bands, message):
    write(tmp_path)
    with pytest.raises(sl.SciloadError, match=message):
        make(tmp_path, bands=bands)


def test_a_stack_of_stamps_has_a_label_for_each(tmp_path):
    stack = np.arange(3 * 2 * 4 * 5, dtype=np.float32).reshape(3, 2, 4, 5)
    fits.writeto(tmp_path / "a.fits", stack)
    dataset = sl.FitsDataset(tmp_path, planes=True, plane_axes=3, labels=["b", "a", "b"])
    (batch,) = DataLoader(dataset, 3)
    assert batch["image"].equal(torch.from_numpy(stack))
    assert (batch["label"].tolist(), dataset.classes) == ([1, 0, 1], ["a", "b"])


def test_an_object_has_one_label_header_and_row_for_its_bands(tmp_path):
    write(tmp_path)
    dataset = sl.FitsDataset(
        tmp_path, bands=BANDS, header={"objid": "OBJID"}, labels=lambda path: path[-8],
        catalog={"name": ["obj2", "obj0", "obj1"], "z": [0.2, 0.0, 0.1]}, columns=["z"],
    )  # fmt: skip
    (batch,) = DataLoader(dataset, 3, num_workers=2)
    assert batch["objid"].tolist() == batch["label"].tolist() == [0, 1, 2]
    assert batch["z"].tolist() == [0, 0.1, 0.2]


@pytest.mark.parametrize("kind", [fits.ImageHDU, fits.CompImageHDU])
def test_planes_of_cubes_are_samples(tmp_path, kind):
    cubes = [
        np.arange(np.prod(shape), dtype="i4").reshape(shape) for shape in [(3, 4, 5), (1, 2, 4, 5)]
    ]
    for k, cube in enumerate(cubes):
        primary = fits.PrimaryHDU(np.full((4, 5), k, np.uint8), fits.Header({"K": k}))
        fits.HDUList([primary, kind(cube)]).writeto(tmp_path / f"{k}.fits")
    dataset = sl.FitsDataset(
        tmp_path, {"image": 1, "mask": 0}, planes=True, channel_axis=True, header={"k": "K"},
        catalog={"file": ["1", "0"], "z": [1.5, 0.5]}, columns=["z"],
    )  # fmt: skip
    (batch,) = DataLoader(dataset, 5, sampler=[4, 0, 2, 3, 1])
    planes = torch.from_numpy(np.concatenate([cube.reshape(-1, 1, 4, 5) for cube in cubes]))
    assert batch["image"].equal(planes[[4, 0, 2, 3, 1]])
    assert batch["mask"][:, 0, 0, 0].tolist() == batch["k"].tolist() == [1, 0, 0, 1, 0]
    assert batch["z"].tolist() == [1.5, 0.5, 0.5, 1.5, 0.5]
    assert dataset.origin(4).endswith("1.fits, plane 1")
    fits.HDUList([primary, kind(cubes[0][:2])]).writeto(tmp_path / "0.fits", overwrite=True)
    with pytest.raises(sl.DataError, match="0.fits.*has changed"):
        dataset[2]


@pytest.mark.parametrize("sky", [False, True], ids=["no WCS", "all at one place"])
def test_a_fill_does_not_hide_that_no_bands_could_be_paired(tmp_path, make, sky):
    for k, band in enumerate("grgr"):
        cards = header(0, band) if sky else fits.Header({"FILTER": band})
        fits.writeto(tmp_path / f"exposure{k}.fits", pixels(0, band), cards)
    with pytest.raises(sl.DataError, match="the sky does not pair the files either"):
        make(tmp_path, bands=["g", "r"], band_fill=0)


def test_labels_stay_with_their_cubes_when_one_is_skipped(tmp_path):
    files = [tmp_path / "bad.fits", tmp_path / "good.fits"]
    files[0].write_bytes(b"not FITS")
    fits.writeto(files[1], np.zeros((2, 3, 3)))
    dataset = sl.FitsDataset(files, planes=True, labels=[5, 6], on_error="skip")
    assert [sample["label"] for sample in dataset] == [6, 6]


def test_a_missing_band_does_not_move_an_object_away_from_its_label(tmp_path):
    write(tmp_path)
    (tmp_path / "obj1_g.fits").unlink()
    options = {"labels": [0, 1, 2], "band_fill": 0}
    by_band = {band: sorted(tmp_path.glob(f"*_{band}.fits")) for band in BANDS}
    with pytest.raises(sl.UsageError, match="different orders"):
        sl.FitsDataset(by_band, **options)
    (batch,) = DataLoader(sl.FitsDataset(sorted(tmp_path.iterdir()), bands=BANDS, **options), 3)
    assert (batch["image"][:, 1, 0, 0] // 1000).tolist() == batch["label"].tolist()
