"""Cutouts by sky position are where astropy's WCS puts them, on the mosaic that covers best."""

import warnings

import numpy as np
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.nddata import Cutout2D
from astropy.table import QTable, Table
from astropy.wcs import WCS
from servers import serving
from torch.utils.data import DataLoader

import torch_sciload as sl

SCALE = 1e-3  # degrees a pixel


def write(path, lon=150.0, lat=2.0, ctype=("RA---TAN", "DEC--TAN"), scale=SCALE, shape=(60, 80)):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval, wcs.wcs.cdelt = ctype, [lon, lat], [-scale, scale]
    wcs.wcs.crpix = np.add(shape[::-1], 1) / 2
    data = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    fits.writeto(path, data, wcs.to_header(), overwrite=True)
    return wcs


def everything(dataset):
    (batch,) = DataLoader(dataset, len(dataset))
    return {name: values.numpy() for name, values in batch.items()}


def ra_dec(positions):
    return {"ra": positions.icrs.ra.degree, "dec": positions.icrs.dec.degree}


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")
def test_every_celestial_image_in_the_corpus_matches_cutout2d(corpus):
    checked = []
    for path in sorted((corpus / "fits").glob("*__*")):
        try:
            with warnings.catch_warnings(action="ignore"), fits.open(path, memmap=False) as file:
                index, hdu = next((k, h) for k, h in enumerate(file) if h.is_image and h.size)
                data, wcs = hdu.data, WCS(hdu.header, file, naxis=2)
                y, x = (
                    np.random.default_rng(0).uniform(0, np.subtract(data.shape[-2:], 1), (25, 2)).T
                )
                positions = wcs.pixel_to_world(x, y)
                catalog = ra_dec(positions := positions[np.isfinite(positions.icrs.ra)])
        except Exception:  # to astropy, this is no image of the sky
            continue
        plane, fill = data.reshape(-1, *data.shape[-2:])[0], np.nan if data.dtype.kind == "f" else 0
        expected = [
            Cutout2D(plane, position, (9, 12), wcs, "partial", fill).data for position in positions
        ]
        image = everything(sl.FitsCutoutDataset(path, (9, 12), hdus=index, catalog=catalog))[
            "image"
        ]
        first = image.reshape(len(image), -1, 9, 12)[:, 0]
        np.testing.assert_array_equal(first, expected, err_msg=path.name)
        checked.append(path.name)
    hard = ["j94f05bgq", "dist_lookup", "dss.14", "1904-66_AZP", "gc_2mass", "l1448", "c4d_", "HSC"]
    assert [word for word in hard if word not in str(checked)] == []


@pytest.mark.parametrize(
    "mosaic",
    [
        {"lon": 0.01},
        {"lat": 89.99},
        {"lat": -90},
        {"ctype": ("GLON-TAN", "GLAT-TAN")},
        {"ctype": ("DEC--SIN", "RA---SIN"), "lon": 40},
        {"ctype": ("GLON-CAR", "GLAT-CAR"), "lon": 0, "lat": 0, "scale": 3, "shape": (60, 120)},
    ],
)
def test_positions_are_found_across_the_meridian_at_poles_and_in_other_frames(tmp_path, mosaic):
    wcs, data = write(tmp_path / "a.fits", **mosaic), fits.getdata(tmp_path / "a.fits")
    y, x = np.indices(data.shape).reshape(2, -1)
    dataset = sl.FitsCutoutDataset(tmp_path, 1, catalog=ra_dec(wcs.pixel_to_world(x + 0.3, y)))
    np.testing.assert_array_equal(everything(dataset)["image"].ravel(), data.ravel())


def test_every_way_of_writing_a_position_finds_the_same_pixel(tmp_path):
    place = write(tmp_path / "a.fits", lat=-0.5).pixel_to_world([3, 70], [50, 8])
    ra, dec, galactic = place.ra, place.dec, place.galactic
    hours = ra.to_string("hourangle", sep=":", precision=3)
    forms = [
        ({"RAJ2000": ra.degree, "DEJ2000": dec.degree}, None),
        ({"ALPHA_J2000": ra.degree, "DELTA_J2000": dec.degree}, None),
        ({"target_ra": ra.degree, "target_dec": dec.degree}, ("target_ra", "target_dec")),
        ({"R.A.": hours, "Decl.": dec.to_string(sep=":", precision=2)}, None),
        ({"R.A. (J2000)": ra.degree, "Dec. (J2000)": dec.degree}, None),
        ({"R.A.(deg)": ra.degree, "Decl.(deg)": dec.degree}, ("R.A.(deg)", "Decl.(deg)")),
        ({"Right Ascension": ra.degree, "Declination": dec.degree}, None),
        ({"a": ra.degree, "b": dec.degree}, {"dec": "b", "ra": "a"}),
        (QTable({"ra": ra.to("rad"), "dec": dec.to("arcsec")}), ("ra", "dec")),
        (Table({"ra": ra.hour, "dec": dec.degree}, units={"ra": units.hourangle}), None),
        ({"ra": hours, "dec": dec.to_string(sep=":", precision=2)}, None),
        ({"ra": ra.to_string("hourangle"), "dec": dec.to_string()}, None),
        ({"l": galactic.l.degree, "b": galactic.b.degree}, {"l": "l", "b": "b"}),
        ({"l": galactic.l.degree, "b": galactic.b.degree}, ("l", "b")),
        ({"RA (hours)": ra.hour, "dec_rad": dec.radian}, ("RA (hours)", "dec_rad")),
        (Table({"place": place.fk4}), "place"),
        (place.galactic, None),
    ]
    for catalog, coords in forms:
        dataset = sl.FitsCutoutDataset(tmp_path, 1, catalog=catalog, coords=coords)
        assert everything(dataset)["image"].ravel().tolist() == [50 * 80 + 3, 8 * 80 + 70], catalog


@pytest.mark.parametrize(
    ("catalog", "coords", "message"),
    [
        ({"ra": [150], "dec": [2]}, ("dec", "ra"), "right ascension, then declination"),
        ({"ra": [2], "dec": [150]}, None, "not on the sky"),
        ({"ra": ["10:00:00"], "dec": ["north"]}, None, "row 0 has 'north'"),
        ({"ra": ["10:61:00"], "dec": ["2:0:0"]}, None, "row 0 has '10:61:00'"),
        ({"RA_B1950": [150], "DE_B1950": [2]}, ("RA_B1950", "DE_B1950"), "not ICRS"),
        ({"a": [150], "b": [2]}, None, "which of .* are positions"),
        (QTable({"ra": [1] * units.pix, "dec": [1] * units.pix}), None, "is not an angle"),
    ],
)
def test_unclear_positions_are_refused(tmp_path, catalog, coords, message):
    write(tmp_path / "a.fits")
    with pytest.raises(sl.SciloadError, match=message):
        sl.FitsCutoutDataset(tmp_path, 4, catalog=catalog, coords=coords)


@pytest.mark.parametrize("order", [1, -1])
def test_an_object_goes_to_the_mosaic_that_has_it_farthest_from_an_edge(tmp_path, order):
    files = [tmp_path / "a.fits", tmp_path / "b.fits"]
    wcs = write(files[0], lat=0)
    write(files[1], 150 - 60 * SCALE, lat=0)  # they share 20 columns
    catalog = ra_dec(wcs.pixel_to_world([5, 62, 69, 71, 78, 130], [30] * 6))
    dataset = sl.FitsCutoutDataset(files[::order], 9, catalog=catalog, provenance=True)
    batch = everything(dataset)
    assert [dataset.files[k][-6] for k in batch["file"]] == list("aaabbb")
    assert batch["corner_yx"][:, 1].tolist() == [1, 58, 65, 7, 14, 66]


def test_uncovered_objects_are_counted_or_dropped_with_their_rows(tmp_path):
    write(tmp_path / "a.fits")
    catalog = {  # beside the mosaic, on it, opposite it, unknown, and on it
        "ra": [150.1, 150, 330, np.nan, 150.01],
        "dec": [2, 2, -2, 2, 2],
        "kind": ["agn", "star", "star", "", "galaxy"],
    }
    with pytest.raises(sl.DataError, match="covers 3 of the 5 .*drop_uncovered"):
        sl.FitsCutoutDataset(tmp_path, 4, catalog=catalog)
    dataset = sl.FitsCutoutDataset(
        tmp_path, 4, catalog=catalog, columns="kind", drop_uncovered=True
    )
    assert (dataset.rows.tolist(), dataset.dropped.tolist()) == ([1, 4], [0, 2, 3])
    assert (dataset.classes, everything(dataset)["kind"].tolist()) == (
        ["agn", "galaxy", "star"],
        [2, 1],
    )


def test_a_mosaic_whose_wcs_changes_is_not_cut_at_the_old_places(tmp_path):
    write(tmp_path / "a.fits")
    dataset = sl.FitsCutoutDataset(tmp_path, 3, catalog={"ra": [150], "dec": [2]})
    before = dataset[0]["image"]
    fits.setval(tmp_path / "a.fits", "OBSERVER", value="someone")
    assert dataset[0]["image"].equal(before)
    write(tmp_path / "new", lat=2.01)
    (tmp_path / "new").replace(tmp_path / "a.fits")
    with pytest.raises(sl.DataError, match="a.fits: its shape or WCS has changed"):
        dataset[0]


def test_a_large_catalogue_agrees_with_trying_every_mosaic(tmp_path):
    rng, margins = np.random.default_rng(0), []
    positions = SkyCoord(rng.uniform(-0.1, 0.1, 20_000), rng.uniform(60, 60.1, 20_000), unit="deg")
    for k in range(9):
        wcs = write(tmp_path / f"{k}.fits", rng.uniform(-0.1, 0.1) % 360, rng.uniform(60, 60.1))
        x, y = wcs.world_to_pixel(positions)
        margins.append(np.min([x + 0.5, y + 0.5, 79.5 - x, 59.5 - y], 0))
    dataset = sl.FitsCutoutDataset(
        tmp_path, 1, catalog=ra_dec(positions), provenance=True, drop_uncovered=True
    )
    np.testing.assert_array_equal(dataset.rows, np.flatnonzero(np.max(margins, 0) >= 0))
    np.testing.assert_array_equal(everything(dataset)["file"], np.argmax(margins, 0)[dataset.rows])


def test_order_does_not_choose_between_files_on_one_grid(tmp_path):
    write(tmp_path / "chi2.fits")
    write(tmp_path / "image.fits")
    with pytest.raises(sl.UsageError, match="chi2.fits.*image.fits.*cover the same sky"):
        sl.FitsCutoutDataset(tmp_path, 4, catalog={"ra": [150], "dec": [2]})


def test_a_fits_catalogue_among_the_mosaics_is_not_one_of_them(tmp_path):
    write(tmp_path / "a.fits")
    Table({"ra": [150.0], "dec": [2.0]}).write(tmp_path / "objects.fits")
    dataset = sl.FitsCutoutDataset(tmp_path, 4, catalog=tmp_path / "objects.fits")
    assert (len(dataset), dataset.files) == (1, [tmp_path / "a.fits"])


def test_remote_mosaics_are_matched_as_local_ones_are(tmp_path):
    for k in range(40):  # more than are opened at once
        write(tmp_path / f"{k:02}.fits", 150 + k / 10)
    catalog = {"ra": 150 + np.arange(40)[::-1] / 10, "dec": np.full(40, 2.0)}
    with serving(tmp_path) as server:
        urls = [f"{server.url}/{k:02}.fits" for k in range(40)]
        batch = everything(sl.FitsCutoutDataset(urls, 2, catalog=catalog, provenance=True))
    assert batch["file"].tolist() == list(range(40))[::-1]
    local = everything(sl.FitsCutoutDataset(tmp_path, 2, catalog=catalog))
    np.testing.assert_array_equal(batch["image"], local["image"])


@pytest.mark.parametrize(
    ("keyword", "card"),
    [
        (b"MJDREF  =", b"OBSERVER= 'M\xfcller'"),
        (b"MJDREF  =", b"COMMENT cooled to -90\xb0C"),
        (b"MJDREF  =", b"HISTORY two\nlines\0"),
        (b"CUNIT1  =", b"CUNIT1  = 'DEGREE'"),
    ],
)
def test_a_wcs_is_used_whatever_quirks_its_header_has(tmp_path, keyword, card):
    place = write(path := tmp_path / "a.fits").pixel_to_world(3, 50)
    data = path.read_bytes()
    at = data.index(keyword)
    path.write_bytes(data[:at] + card.ljust(80) + data[at + 80 :])
    assert sl.FitsCutoutDataset(path, 1, catalog=place)[0]["image"].item() == 50 * 80 + 3


def test_declination_may_be_the_first_axis(tmp_path):
    wcs = write(tmp_path / "a.fits", 2.0, 150.0, ("DEC--TAN", "RA---TAN"))
    dec, ra = wcs.all_pix2world([3], [50], 0)
    dataset = sl.FitsCutoutDataset(tmp_path, 1, catalog={"ra": ra, "dec": dec})
    assert dataset[0]["image"].item() == 50 * 80 + 3
