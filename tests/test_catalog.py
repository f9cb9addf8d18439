"""Catalogues in every form give the same columns."""

import gzip
import os
import time

import numpy as np
import pandas as pd
import pytest
import torch
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from torch.utils.data import DataLoader

import torch_sciload as sl

IDS = [1237648720693755918, 1237648720693755919, 2**63 - 1]
COLUMNS = {"id": IDS, "kind": ["star", "spiral galaxy", "star"], "z": [0.0, -0.512, 2.125]}
CSV = "id,kind,z\n" + "".join(f"{a},{b},{c}\n" for a, b, c in zip(*COLUMNS.values()))


@pytest.fixture
def read(tmp_path):
    """The outputs that a catalogue of three rows gives, as lists, and the dataset."""
    fits.writeto(tmp_path / "mosaic.fits", np.zeros((4, 4), np.float32))

    def read(catalog, columns=tuple(COLUMNS), **options):
        if isinstance(catalog, str):
            (tmp_path / "catalog.csv").write_bytes(catalog.encode())
            catalog = tmp_path / "catalog.csv"
        dataset = sl.FitsCutoutDataset(
            tmp_path / "mosaic.fits", 1, centers_yx=np.ones((3, 2)), catalog=catalog,
            columns=columns, **options,
        )  # fmt: skip
        (batch,) = DataLoader(dataset, 3)
        return {name: batch[name].tolist() for name in columns}, dataset

    return read


def assert_clean(values, dataset):
    assert values == {**COLUMNS, "kind": [1, 0, 1]}
    assert dataset.classes == ["spiral galaxy", "star"]
    assert dataset[0]["id"].dtype == dataset[0]["kind"].dtype == torch.int64


@pytest.mark.parametrize(
    "make",
    [
        dict,
        Table,
        pd.DataFrame,
        lambda columns: pd.DataFrame(columns).set_index("id"),
        lambda columns: pd.DataFrame(columns).convert_dtypes(),
        lambda columns: pd.DataFrame(columns, index=[7, 5, 3]).astype({"kind": "category"}),
        lambda columns: Table(columns).as_array(),
    ],
)
def test_a_table_in_memory_gives_exact_columns(read, make):
    assert_clean(*read(make(COLUMNS)))


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("form", ["fits", "ecsv", "csv", "parquet", "pandas", "votable", "ipac"])
def test_a_saved_table_is_known_by_its_content(read, tmp_path, form, zipped):
    path = tmp_path / "saved"
    if form == "pandas":
        pd.DataFrame(COLUMNS).to_parquet(path)
    else:
        prefix = "ascii." if form in ("ecsv", "csv", "ipac") else ""
        Table(COLUMNS).write(path, format=prefix + form)
    if zipped:
        path.write_bytes(gzip.compress(path.read_bytes()))
    assert_clean(*read(path))


SAVED = {
    "excel": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old mac": CSV.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CSV.replace(",", ";"),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "tabs": CSV.replace(",", "\t"),
    "spaces": "# " + CSV.replace("spiral galaxy", '"spiral galaxy"').replace(",", "   "),
    "padding": CSV.replace(",", " , "),
    "capitals": CSV.replace("id,kind,z", "ID,Kind,Z"),
    "title": "My objects,,\n,,\n" + CSV + ",,\n\n",
    "group names": "Identity,,Measured\n" + CSV,
    "comments": "#Table1\n# a, b, c\n" + CSV + "# the end\n",
    "trailing separator": CSV.replace("\n", ",\n"),
    "pandas index": "".join(f"{k or ''},{line}\n" for k, line in enumerate(CSV.splitlines())),
    "minus sign": CSV.replace("-", "\N{MINUS SIGN}"),
    "vizier": CSV.replace(",", "\t").replace("z\n", "z\n \t \tmag\n--\t----\t--\n"),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_as_people_save_it_reads_as_the_clean_file(read, name):
    assert_clean(*read(SAVED[name]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("id,kind,z\n", "rows"),
        (CSV.partition("\n")[2], "no line names the columns"),
        (CSV.replace("star,2.125", "star"), "line 4: 2 values"),
        (CSV.replace("2.125", "#DIV/0!"), "column 'z'.*row 2 has '#DIV/0!'"),
        (CSV.replace("918,", "918.0,"), "a float would round 1237648720693755918.0"),
        (CSV.replace(str(IDS[1]), ""), "column 'id': 1 rows have no value.*row 1"),
        (CSV.replace("spiral galaxy", ""), "column 'kind': 1 rows have no value"),
        (CSV.replace("star,2", "STAR,2"), "'STAR' and 'star' one class or two"),
        (CSV.replace(",z", ",redshift"), "no columns named 'z'.*'redshift'"),
        (CSV.replace("id,", "z,"), "no columns named 'id'"),
        ('id;kind;z\n1;a;1,234\n2;a;2,345\n3;a;"3,456"\n', "no thousands mark"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(read, text, message):
    with pytest.raises(sl.SciloadError, match=f"(?s)catalog.csv.*{message}"):
        read(text)


def test_unsigned_ids_stay_exact(read):
    ids = [1, 2**63 + 1, 2**64 - 1]
    for catalog in {"id": ids}, "id\n" + "\n".join(map(str, ids)):
        assert read(catalog, ["id"])[0] == {"id": ids}


def test_missing_floats_are_nan_and_missing_integers_are_refused(read, tmp_path):
    gap = [False, True, False]
    table = Table({"z": MaskedColumn([1.0, 2, 3], mask=gap), "id": MaskedColumn(IDS, mask=gap)})
    table["kind"] = COLUMNS["kind"]
    table.write(tmp_path / "a.fits")
    table.write(tmp_path / "a.csv")
    table.to_pandas().to_parquet(tmp_path / "a.parquet")
    for catalog in table, table.to_pandas(), *tmp_path.glob("a.*"):
        np.testing.assert_equal(read(catalog, ["z"])[0]["z"], [1, np.nan, 3])
        with pytest.raises(sl.DataError, match="1 rows have no value"):
            read(catalog, ["id"])


def test_vector_and_boolean_columns_keep_their_form(read, tmp_path):
    flux = np.arange(6, dtype=np.float32).reshape(3, 2)
    Table({"flux": flux, "good": [True, False, True]}).write(tmp_path / "a.fits")
    values, dataset = read(tmp_path / "a.fits", ["flux", "good"])
    assert values == {"flux": flux.tolist(), "good": [True, False, True]}
    assert (dataset[0]["flux"].dtype, dataset[0]["good"].dtype) == (torch.float32, torch.bool)


def test_given_classes_fix_the_indices_and_settle_spellings(read):
    text = CSV.replace("star,2", "STAR,2")
    values, dataset = read(text, {"label": "kind"}, classes=["star", "quasar", "spiral galaxy"])
    assert (values["label"], dataset.classes[1]) == ([0, 2, 0], "quasar")
    assert read(text, ["kind"], classes=["star", "STAR", "spiral galaxy"])[0]["kind"] == [0, 2, 1]
    with pytest.raises(sl.DataError, match=r"classes lacks \['spiral galaxy'\]"):
        read(CSV, classes=["star"])
    with pytest.raises(sl.UsageError, match="classes names no text output"):
        read(CSV, ["z"], classes=["star"])


def test_an_accent_is_one_class_however_it_is_stored(read):
    values, dataset = read({"kind": ["\xe9toile", "e\u0301toile", "amas"]}, ["kind"])
    assert (values["kind"], dataset.classes) == ([1, 1, 0], ["amas", "\xe9toile"])


def test_damaged_text_gives_values_or_our_error(read):
    rng, outcomes = np.random.default_rng(0), set()
    pieces = [*'",;\t|# \n\r\0-.e9', "nan", "1e999", "9" * 5000, "\N{MINUS SIGN}", "\u0663", ""]
    deadline = time.monotonic() + float(os.environ.get("SCILOAD_FUZZ_SECONDS", 1))
    while time.monotonic() < deadline or len(outcomes) < 2:
        text = list(rng.choice(list(SAVED.values())))
        for at in rng.integers(0, len(text), rng.integers(1, 5)):
            text[at] = pieces[rng.integers(len(pieces))]
        try:
            outcomes.add(len(read("".join(text))[0]["z"]))
        except sl.SciloadError:
            outcomes.add("refused")
    assert outcomes == {3, "refused"}
