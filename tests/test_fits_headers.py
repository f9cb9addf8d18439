"""Choosing HDUs, and keywords as outputs."""

import json
import warnings

import numpy as np
import pytest
import torch
from astropy.io import fits
from fits_files import raw_hdu
from torch.utils.data import DataLoader

import torch_sciload as sl


@pytest.fixture(params=["", "file://"], ids=["bulk", "general"])
def named(request):
    return lambda path: f"{request.param}{path}"


@pytest.fixture
def camera(tmp_path, named):
    def chip(value, name, version):
        return fits.ImageHDU(
            np.full((2, 2), value), fits.Header({"GAIN": value}), name, ver=version
        )

    primary = fits.PrimaryHDU(header=fits.Header({"GAIN": 0.5, "EXPTIME": 30}))
    table = fits.BinTableHDU.from_columns([fits.Column("a", "J", array=[1])], name="CAT")
    mask = fits.CompImageHDU(np.full((2, 2), 4, "i2"), name="DQ")
    hdus = [primary, table, chip(2, "SCI", 1), chip(3, "SCI", 2), mask]
    fits.HDUList(hdus).writeto(tmp_path / "camera.fits")
    return named(tmp_path / "camera.fits")


@pytest.mark.parametrize(
    ("hdus", "expected"),
    [
        (None, {"image": 2}),
        (np.int64(3), {"image": 3}),
        ("dq", {"image": 4}),
        (("SCI", 2), {"image": 3}),
        ([4, ("SCI", 1), "DQ"], {"4": 4, "('SCI', 1)": 2, "DQ": 4}),
        ({"a": 3, "b": None, "c": 3}, {"a": 3, "b": 2, "c": 3}),
    ],
)
def test_selectors_name_their_outputs(camera, hdus, expected):
    sample = sl.FitsDataset(camera, hdus)[0]
    assert [(name, int(value[0, 0])) for name, value in sample.items()] == list(expected.items())


@pytest.mark.parametrize(
    ("hdus", "message"),
    [
        ("SCI", r"'SCI' matches the HDUs 2 \('SCI', 1\).*3 \('SCI', 2\)"),
        ("VAR", r"no HDU 'VAR'. The HDUs are 0 \(no data\), 1 'CAT' \(a table\), .*4 'DQ'"),
        (9, "no HDU 9"),
        ("CAT", "HDU 1: it holds a table, not an image.*FitsTableDataset"),
        (0, "HDU 0: it holds no data"),
    ],
)
def test_a_wrong_selector_lists_what_there_is(camera, hdus, message):
    with pytest.raises(sl.SciloadError, match=rf"camera\.fits.*{message}"):
        sl.FitsDataset(camera, hdus)[0]


@pytest.mark.parametrize("hdus", [-1, 1.0, True, [], [2, 2], {"a": [2]}])
def test_what_selects_nothing_is_refused_at_once(camera, hdus):
    with pytest.raises(sl.UsageError):
        sl.FitsDataset(camera, hdus)


def test_keywords_come_from_the_first_hdu_and_then_the_primary(camera):
    header = {"gain": "gain", "time": "EXPTIME", "other": (("SCI", 1), "GAIN"), "top": (0, "GAIN")}
    for batch in DataLoader(sl.FitsDataset([camera] * 4, [3, 2], header=header), batch_size=2):
        assert [batch[name].tolist() for name in header] == [[3, 3], [30, 30], [2, 2], [0.5, 0.5]]
        assert {batch[name].dtype for name in header} == {torch.float64}
    with pytest.raises(sl.SciloadError, match="HDU 2: there is no keyword 'EXPTIME'"):
        sl.FitsDataset(camera, 3, header={"time": (2, "EXPTIME")})[0]


@pytest.fixture
def value_of(tmp_path, named):
    def read(cards, keyword="KEY", dtype=None):
        (tmp_path / "a.fits").write_bytes(raw_hdu(np.zeros(1, "u1"), *cards.split("\n")))
        files = [named(tmp_path / "a.fits")] * 2
        dataset = sl.FitsDataset(files, header={"out": keyword}, dtype={"out": dtype})
        value = next(iter(DataLoader(dataset, batch_size=2)))["out"][1]
        return value if isinstance(value, str) else value.item()

    return read


@pytest.mark.parametrize(
    ("cards", "keyword", "expected"),
    [
        ("KEY     = T", "KEY", True),
        ("KEY     = 1.5D2 / note", "key", 150.0),
        ("KEY     = 1e300", "KEY", 1e300),
        (f"KEY     = {2**70}\0\0 / padded with NULs", "KEY", 2.0**70),
        ("KEY     = 1\nKEY     = 2", "KEY", 1.0),
        ("KEY     = ' it''s / here  ' / it's a note", "KEY", " it's / here"),
        ("KEY     = ''", "KEY", ""),
        ("KEY     = 'one &'\nCONTINUE  'two&'\nCONTINUE  '!'", "KEY", "one two!"),
        ("HIERARCH ESO DET  GAIN=2.5", "ESO DET GAIN", 2.5),
        ("HIERARCH eso tel name = 'UT1'", "HIERARCH ESO TEL NAME", "UT1"),
        ("HIERARCH Short = 4", "SHORT", 4.0),
    ],
)
def test_cards_give_their_values(value_of, cards, keyword, expected):
    found = value_of(cards, keyword)
    assert (found, type(found)) == (expected, type(expected))


def test_floats_are_parsed_to_the_last_bit(value_of):
    for value in np.frombuffer(np.random.default_rng(0).bytes(8 * 60)):
        assert value_of(f"KEY     = {value:.25E}") == value


def test_large_ids_are_exact_or_refused(value_of):
    big = 2**53 + 1
    assert value_of(f"KEY     = {big}", dtype=torch.int64) == big
    assert value_of(f"KEY     = {2**64 - 1}", dtype=torch.uint64) == 2**64 - 1
    assert value_of("KEY     = 12.0", dtype=torch.int64) == 12
    with pytest.raises(sl.SciloadError, match=f"KEY is {big}, which float64 cannot hold"):
        value_of(f"KEY     = {big}")
    for text in "0.7", "9007199254740993.0":
        with pytest.raises(sl.SciloadError, match="KEY is .*integer"):
            value_of(f"KEY     = {text}", dtype=torch.int64)


@pytest.mark.parametrize("text", ["", "/ none", "INDEF", "1 2", "1e", "(1, 2)", "'open", "1e999"])
def test_a_card_without_a_value_is_an_error(value_of, text):
    with pytest.raises(sl.SciloadError, match=r"a\.fits, HDU 0.*KEY"):
        value_of(f"KEY     = {text}")


def test_real_headers_equal_astropy(corpus, named):
    compared = 0
    for entry in json.loads((corpus / "fits/manifest.json").read_text())["files"]:
        image, path = next(iter(entry["images"]), {}), corpus / "fits" / entry["file"]
        if not image.get("sha256") or image["compression"]:
            continue
        expected = {}
        with warnings.catch_warnings(action="ignore"):
            for card in fits.getheader(path, image["index"]).cards:
                try:
                    expected.setdefault(card.rawkeyword.upper(), card.rawvalue)
                except fits.VerifyError:
                    continue
                if "=" not in card.image[:80] or card.keyword in ("", "COMMENT", "HISTORY"):
                    del expected[card.rawkeyword.upper()]
        expected = {k: v for k, v in expected.items() if isinstance(v, int | float | str)}
        sample = sl.FitsDataset(named(path), image["index"], header=list(expected))[0]
        found = {k: sample[k] if isinstance(sample[k], str) else sample[k].item() for k in expected}
        assert found == expected, path
        compared += len(expected)
    assert compared > 3000


def test_axes_and_bitpix_are_those_of_the_image_when_it_is_compressed(tmp_path, named):
    data, keywords = np.zeros((3, 50), "i2"), ["NAXIS", "naxis1", "NAXIS2", "BITPIX"]
    fits.PrimaryHDU(data).writeto(tmp_path / "a.fits")
    fits.CompImageHDU(data, tile_shape=(2, 9)).writeto(tmp_path / "b.fits")
    files = [named(tmp_path / name) for name in ("a.fits", "b.fits")]
    for batch in DataLoader(sl.FitsDataset(files * 2, header=keywords), 2):
        assert [batch[name].tolist() for name in keywords] == [[n, n] for n in (2, 50, 3, 16)]
