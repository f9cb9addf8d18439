"""`FitsDataset` finds each file's row by its name or id, and never by order."""

import numpy as np
import pytest
from astropy.io import fits
from torch.utils.data import DataLoader

import torch_sciload as sl

IDS = [1237648720693755919, 7, 1237648720693755918, 10]


def write(folder, pattern):
    """A file for each id, whose pixels and OBJID say which it is."""
    for number, key in enumerate(IDS):
        path = folder / pattern.format(key)
        path.parent.mkdir(exist_ok=True)
        fits.writeto(path, np.full((2, 2), number, np.int16), fits.Header({"OBJID": key}))


def assert_joined(dataset, count=4):
    (batch,) = DataLoader(dataset, 8)
    assert batch["image"][:, 0, 0].tolist() == batch["number"].tolist()
    assert len(dataset) == count


@pytest.mark.parametrize(
    ("pattern", "column", "cell"),
    [
        ("s{}.fits", "file", "s{}.fits"),
        ("s{}.fits.gz", "filename", "s{}.fits"),
        ("s{}.fits", "name", "s{}"),
        ("{}/image.fits", "path", "./{}/image.fits"),
        ("{}/image.fits", "path", "{}\\image.fits"),
        ("a/s{}.fits", "path", "/elsewhere/a/s{}.fits"),
        ("{}.fits", "id", "{}"),
        ("dr9_{:05}_v2.fits", "objid", "{}"),
        ("cutout_NGC{}_v2.fits", "name", "NGC{}"),
    ],
)
def test_rows_are_found_by_file_name_or_an_id_in_it(tmp_path, pattern, column, cell):
    write(tmp_path, pattern)
    rows = [f"{cell.format(key)},{number}\n" for number, key in enumerate([*IDS, 99])]
    (tmp_path / "catalog.csv").write_text(f"{column},number\n" + "".join(reversed(rows)))
    assert_joined(sl.FitsDataset(tmp_path, catalog=tmp_path / "catalog.csv", columns=["number"]))


@pytest.mark.parametrize("key", ["OBJID", lambda path: fits.getval(path, "OBJID")])
def test_rows_are_found_by_a_keyword_or_a_function(tmp_path, key):
    write(tmp_path, "{:x}.fits")
    catalog = {"key": IDS, "number": [0, 1, 2, 3]}
    assert_joined(sl.FitsDataset(tmp_path, catalog=catalog, columns="number", join=("key", key)))


def test_a_file_with_no_row_is_an_error_unless_dropped(tmp_path):
    write(tmp_path, "{}.fits")
    options = {"catalog": {"id": IDS[:3], "number": [0, 1, 2]}, "columns": ["number"]}
    with pytest.raises(sl.DataError, match=r"1 of the 4 .*/10\.fits.*drop_unmatched"):
        sl.FitsDataset(tmp_path, **options)
    dataset = sl.FitsDataset(tmp_path, drop_unmatched=True, **options)
    assert_joined(dataset, 3)
    assert dataset.rows.tolist() == [2, 0, 1]
    assert dataset.origin(0).endswith(f"{IDS[2]}.fits")


@pytest.mark.parametrize(
    ("catalog", "message"),
    [
        ({"id": [*IDS, 7]}, "rows 1 and 4 .* both match"),
        ({"id": np.array(IDS, float)}, "rounded to a float"),
        ({"id": IDS, "other_id": IDS[::-1]}, "cannot tell which of"),
        ({"flux": [1, 2, 3, 4]}, "Give join=column"),
    ],
)
def test_an_ambiguous_join_is_refused(tmp_path, catalog, message):
    write(tmp_path, "{}.fits")
    with pytest.raises(sl.SciloadError, match=message):
        sl.FitsDataset(tmp_path, catalog=catalog, columns=list(catalog))


def test_a_running_number_in_the_names_does_not_outvote_an_id(tmp_path):
    for name in "1_2", "2_1":
        fits.writeto(tmp_path / f"{name}.fits", np.zeros((2, 2)))
    with pytest.raises(sl.UsageError, match="several parts of a name"):
        sl.FitsDataset(tmp_path, catalog={"id": [1, 2]}, columns=["id"])


def test_one_row_does_not_label_namesakes_in_two_folders(tmp_path):
    write(tmp_path, "a/{}.fits")
    write(tmp_path, "b/{}.fits")
    with pytest.raises(sl.DataError, match="matches both"):
        sl.FitsDataset(tmp_path, catalog={"id": IDS}, columns=["id"])


def test_class_indices_do_not_depend_on_the_files_chosen(tmp_path):
    write(tmp_path, "{}.fits")
    catalog = {"id": IDS, "kind": ["galaxy", "star", "quasar", "galaxy"]}
    dataset = sl.FitsDataset(tmp_path / "7.fits", catalog=catalog, labels="kind")
    assert (dataset.classes, dataset[0]["label"]) == (["galaxy", "quasar", "star"], 2)


def test_file_names_outrank_an_id_that_happens_to_match(tmp_path):
    for number in range(3):
        fits.writeto(tmp_path / f"s{number}.fits", np.full((2, 2), number, np.int16))
    catalog = {"id": [0, 1, 2], "file": ["s2.fits", "s0.fits", "gone.fits"], "number": [2, 0, 9]}
    assert_joined(
        sl.FitsDataset(tmp_path, catalog=catalog, columns="number", drop_unmatched=True), 2
    )


def test_rows_for_another_folder_do_not_label_these_files(tmp_path):
    write(tmp_path, "test/s{}.fits")
    catalog = {"file": [f"/data/train/s{key}.fits" for key in IDS], "number": [0, 1, 2, 3]}
    with pytest.raises(sl.UsageError, match="cannot tell which"):
        sl.FitsDataset(tmp_path, catalog=catalog, columns="number")


@pytest.mark.parametrize(("ours", "theirs"), [("test_{}", "train_{}"), ("test/{}", "train/{}")])
def test_a_catalogue_of_other_files_is_not_joined_by_its_ids(tmp_path, ours, theirs):
    write(tmp_path, f"{ours}.fits")
    names = [f"{theirs.format(key)}.fits" for key in IDS]
    catalog = {"file": names, "id": IDS, "number": [0, 1, 2, 3]}
    with pytest.raises(sl.UsageError, match="cannot tell which"):
        sl.FitsDataset(tmp_path, catalog=catalog, columns="number")
    assert_joined(sl.FitsDataset(tmp_path, catalog=catalog, columns="number", join="id"))


def test_a_column_of_parent_mosaics_does_not_stop_a_join_by_id(tmp_path):
    write(tmp_path, "s{}.fits")
    catalog = {"image": ["field.fits"] * 4, "id": IDS, "number": [0, 1, 2, 3]}
    assert_joined(sl.FitsDataset(tmp_path, catalog=catalog, columns="number"))
