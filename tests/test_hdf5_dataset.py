"""What a sample is, how fields are named, and what bad input is told."""

import copy
import gc
import os
import pickle

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_sciload as sl
from torch_sciload.core.batch import Batch

IMAGES = np.arange(6 * 200, dtype="f4").reshape(6, 2, 10, 10)


@pytest.fixture
def rows(tmp_path):
    """Two files of 2 and 4 rows, with an empty one between."""
    for number, part in enumerate([slice(0, 2), slice(0, 0), slice(2, 6)]):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            options = {"chunks": (2, 2, 10, 10), "maxshape": (None, 2, 10, 10), "fletcher32": True}
            file.create_dataset("data/image", data=IMAGES[part], **options)
            file["data/image"].attrs["unit"] = "Jy"
            file["label"] = np.arange(6)[part]
            file["gain"] = 1.5 * number
            file.attrs["origin"] = np.int16([number, 7])
    return tmp_path


@pytest.fixture
def groups(tmp_path):
    """Six samples, two levels down, written against the order of their names."""
    with h5py.File(tmp_path / "runs.h5", "w", track_order=True) as file:
        file["wavelengths"] = [4.0, 5.0]
        for k, image in enumerate(IMAGES):
            name = f"run{1 - k // 3}"
            run = file[name] if name in file else file.create_group(name, track_order=True)
            run[f"{9 - k}/image"], run[f"{9 - k}/note"] = image, "é" * k
            run[f"{9 - k}"].attrs["time"] = k / 2
    return tmp_path / "runs.h5"


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_rows_run_across_files_and_attributes_go_with_each(rows, start):
    fields = {"x": "data/image", "y": "label", "gain": "gain", "at": "@origin"}
    dataset = sl.Hdf5Dataset(rows, fields | {"unit": "data/image@unit"})
    dataset[0]  # workers must not inherit a handle from this
    options = {"num_workers": 1, "multiprocessing_context": start} if start else {}
    (batch,) = DataLoader(dataset, 6, sampler=[5, 0, 3, 1, 0, 2], **options)

    np.testing.assert_array_equal(batch["x"].numpy(), IMAGES[[5, 0, 3, 1, 0, 2]], strict=True)
    assert batch["y"].tolist() == [5, 0, 3, 1, 0, 2]
    assert batch["gain"].tolist() == [3, 0, 3, 0, 0, 3]
    assert batch["at"][:2].tolist() == [[2, 7], [0, 7]] and batch["at"].dtype == torch.int16
    assert list(batch["unit"]) == ["Jy"] * 6
    assert dataset.origin(-1) == f"{rows}/2.h5, row 3"


def test_nested_groups_come_in_creation_order(groups):
    fields = {"x": ("image", 1), "note": "note", "t": "@time", "axis": "/wavelengths"}
    dataset = sl.Hdf5Dataset(groups, fields, samples="groups")
    (batch,) = DataLoader(dataset, 6)

    np.testing.assert_array_equal(batch["x"].numpy(), IMAGES[:, 1], strict=True)
    assert list(batch["note"]) == ["é" * k for k in range(6)]
    assert batch["t"].tolist() == [0, 0.5, 1, 1.5, 2, 2.5]
    assert batch["axis"].tolist() == [[4, 5]] * 6
    assert dataset.origin(3) == f"{groups}, sample 'run0/6'"


def test_whole_files_may_differ_in_shape(rows):
    dataset = sl.Hdf5Dataset(rows, ["label"], samples="files")
    (batch,) = DataLoader(dataset, 3, collate_fn=sl.Collate(ragged=["label"]))
    assert [labels.tolist() for labels in batch["label"]] == [[0, 1], [], [2, 3, 4, 5]]
    with pytest.raises(sl.BatchError, match="label"):
        next(iter(DataLoader(dataset, 3)))


def test_a_written_sample_list_selects_the_same_samples(groups, tmp_path):
    sl.Hdf5Dataset(groups, "image", samples="groups").write_sample_list(tmp_path / "l.txt", [1, 4])
    (tmp_path / "moved").mkdir()
    groups.rename(tmp_path / "moved" / groups.name)
    listed = sl.Hdf5Dataset(tmp_path / "l.txt", "image", base_dir=tmp_path / "moved")
    np.testing.assert_array_equal([sample["image"] for sample in listed], IMAGES[[1, 4]])


def test_a_sample_that_lost_its_field_fails_rather_than_vanishes(groups):
    with h5py.File(groups, "r+") as file:
        del file["run1/8/image"]
    with pytest.raises(sl.DataError, match=r"runs.h5, sample 'run1/8': 'image': no such.*'note'"):
        next(iter(DataLoader(sl.Hdf5Dataset(groups, "image", samples="groups"), 6)))
    dataset = sl.Hdf5Dataset(groups, "image", samples="groups", on_error="skip")
    assert dataset.index() == 6
    (batch,) = DataLoader(dataset, 6)
    np.testing.assert_array_equal(batch["image"].numpy(), IMAGES[[0, 2, 3, 4, 5]])
    assert dataset.skipped == [1]


def test_a_failed_checksum_names_file_row_and_key(rows):
    with h5py.File(rows / "2.h5") as file:
        offset = file["data/image"].id.get_chunk_info(1).byte_offset
    with open(rows / "2.h5", "r+b") as file:
        os.pwrite(file.fileno(), b"\x55", offset + 9)
    with pytest.raises(sl.DataError, match=r"2.h5, row 2: 'data/image': .*fails its checksum"):
        next(iter(DataLoader(sl.Hdf5Dataset(rows, "data/image"), 6)))
    dataset = sl.Hdf5Dataset(rows, "data/image", on_error="skip")
    (batch,) = DataLoader(dataset, 6)
    np.testing.assert_array_equal(batch["data/image"].numpy(), IMAGES[:4])
    assert dataset.skipped == [4, 5]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("data/imgae", r"0.h5: 'data/imgae': no such field; '/data' holds \['image'\]"),
        ("data", r"not a dataset, but holds \['image'\]"),
        ("data/image@units", r"no such attribute; there are \['unit'\]"),
        ("label/deeper", "no such field"),
        ("gain", "samples='files'"),
        ({"x": ("label", "a")}, "no member 'a'"),
        ({"x": ("data/image", 2)}, r"row 0: 'data/image': .*does not fit.*\(2, 10, 10\)"),
        ({"x": ("data/image", 0, 0, 0, 0)}, "does not fit"),
        ({"x": ("label", 0.5)}, "is not a field"),
        ({"x": ("label", [True])}, "is not a field"),
        ({"x": 3}, "is not a field"),
        ({}, "Map each output"),
        (None, "Map each output"),
    ],
)
def test_bad_fields_are_explained(rows, fields, message):
    with pytest.raises(sl.SciloadError, match=message):
        sl.Hdf5Dataset(rows, fields)[0]


def test_arrays_of_unequal_length_are_refused(rows):
    with h5py.File(rows / "2.h5", "r+") as file:
        file["data/image"].resize(5, 0)
    with pytest.raises(sl.DataError, match="2.h5: .*'data/image' has 5, 'label' has 4"):
        sl.Hdf5Dataset(rows, ["data/image", "label"])


def test_a_file_that_gains_rows_is_refused_rather_than_renumbered(rows):
    dataset = sl.Hdf5Dataset(rows, "data/image")
    with h5py.File(rows / "0.h5", "r+") as file:
        file["data/image"].resize(3, 0)
    with pytest.raises(sl.DataError, match="now has 3 rows, but had 2"):
        dataset[0]


def test_a_file_that_is_not_hdf5_raises_or_is_listed_as_skipped(rows):
    (rows / "1.h5").write_text("<html>404</html>")
    with pytest.raises(sl.DataError, match="1.h5: HDF5 cannot read it"):
        sl.Hdf5Dataset(rows, "label")
    dataset = sl.Hdf5Dataset(rows, "label", on_error="skip")
    assert len(dataset) == 6 and list(dataset.skipped_files) == [f"{rows}/1.h5"]
    with pytest.raises(sl.DataError, match="1.h5"):
        sl.Hdf5Dataset(rows / "1.h5", "label", on_error="skip")


def test_a_sample_past_the_limit_is_refused_but_a_part_of_it_is_read(tmp_path):
    with h5py.File(tmp_path / "vast.h5", "w") as file:
        file.create_dataset("x", (2, 1 << 20, 1 << 20), "u1", chunks=(1, 64, 64), fillvalue=3)
    with pytest.raises(sl.DataError, match="over the limit of 8 GiB"):
        sl.Hdf5Dataset(tmp_path, "x")[0]
    crop = sl.Hdf5Dataset(tmp_path, {"x": ("x", np.s_[-2:, 63:65])})[1]["x"]
    assert crop.tolist() == [[3, 3], [3, 3]]


def test_no_handle_outlasts_a_read_or_disturbs_the_users(groups):
    with h5py.File(groups, "r+") as mine:  # this holds a lock on the file
        mine.flush()
        before = os.listdir("/dev/fd")
        dataset = sl.Hdf5Dataset(groups, "image", samples="groups")
        for reader in dataset, pickle.loads(pickle.dumps(dataset)), copy.deepcopy(dataset):
            np.testing.assert_array_equal(reader[2]["image"], IMAGES[2])
        assert len(os.listdir("/dev/fd")) <= len(before)
        assert mine["wavelengths"][1] == 5


def test_a_batch_is_freed_without_the_garbage_collector(rows):
    dataset = sl.Hdf5Dataset(rows, "data/image")
    dataset.__getitems__(range(6))
    gc.disable()
    try:
        before = sum(type(it) is Batch for it in gc.get_objects())
        dataset.__getitems__(range(6))
        assert sum(type(it) is Batch for it in gc.get_objects()) == before
    finally:
        gc.enable()


def test_neighbours_are_the_rows_of_one_chunk(rows):
    batches = sl.NeighborBatchSampler(dataset := sl.Hdf5Dataset(rows, "data/image"), 2)
    assert sorted(index for batch in batches for index in batch) == list(range(6))
    assert [it.tolist() for it in dataset._locality()] == [[0, 0, 2, 2, 2, 2], [0, 0, 0, 0, 1, 1]]


def test_urls_give_what_local_files_give(rows, groups):
    pytest.importorskip("fsspec")
    from servers import serving

    with h5py.File(rows / "2.h5", "r+") as file:
        file["name"], file["away"] = list("abcd"), h5py.ExternalLink("0.h5", "label")
    cases = [
        (["0.h5", "2.h5"], {"x": ("data/image", 1), "y": "label", "at": "@origin"}, "rows"),
        (["2.h5"], ["name"], "rows"),
        (["runs.h5"], ["image", "note"], "groups"),
    ]
    with serving(rows) as server:
        for names, fields, samples in cases:
            local, remote = (
                sl.Hdf5Dataset([f"{base}/{name}" for name in names], fields, samples=samples)
                for base in (rows, server.url)
            )
            (expected,), (found,) = DataLoader(local, 6), DataLoader(remote, 6)
            for name, values in expected.items():
                np.testing.assert_array_equal(found[name], values)
        with pytest.raises(sl.DataError, match="another file, which a URL cannot"):
            sl.Hdf5Dataset(f"{server.url}/2.h5", "away")
