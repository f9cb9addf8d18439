"""What every dataset does, shown on FITS files."""

import copy
import gc
import os
import pickle
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from fits_files import raw_hdu, set_card
from torch.utils.data import DataLoader, StackDataset, Subset, random_split

import torch_sciload as sl


def write(path, value=0, shape=(2, 3), dtype="f4"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(raw_hdu(np.full(shape, value, dtype), f"ID      = {value}", "OBJECT  = 'M1'"))
    return path


def numbered(folder, count=12, **options):
    return [write(folder / f"{k:02}.fits", k, **options) for k in range(count)]


def values(dataset, batch_size=4, **options):
    batches = DataLoader(dataset, batch_size, **options)
    return [int(image.flatten()[-1]) for batch in batches for image in batch["image"]]


def test_a_search_is_recursive_sorted_and_blind_to_case_and_hidden_files(tmp_path):
    names = ["A.FITS", "a/b/x[1].fit", "a/c.fts.GZ", "b.fits.fz", "c.Fits.bz2", "é.fits"]
    for name in [*names, "._A.fits", ".git/x.fits", "notes.txt"]:
        write(tmp_path / name)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    dataset = sl.FitsDataset(tmp_path)
    assert dataset.files == [tmp_path / name for name in names]
    assert values(dataset) == [0] * 6


def test_every_form_of_files(tmp_path, monkeypatch):
    paths = numbered(tmp_path / "data", 3)
    monkeypatch.chdir(tmp_path)
    forms = {"data/01.fits": [1], "data": [0, 1, 2], "**/0[02].fits": [0, 2], "data/*": [0, 1, 2]}
    datasets = [(sl.FitsDataset(files), expected) for files, expected in forms.items()]
    datasets += [(sl.FitsDataset([paths[2], "data/00.fits", paths[2]]), [2, 0, 2])]
    datasets += [(sl.FitsDataset(np.array(["data/02.fits", "data"])), [2, 0, 1, 2])]
    datasets += [(sl.FitsDataset(reversed(paths)), [2, 1, 0])]
    monkeypatch.chdir("/")
    for dataset, expected in datasets:
        assert values(dataset) == expected


@pytest.mark.parametrize(
    "text",
    [
        "data/02.fits\ndata/00.fits",
        "\ufeffdata/02.fits\r\n\r\n  ./data/00.fits  \r\n",
        '# tonight\r"data/02.fits"\r{home}/data/00.fits\r',
    ],
)
def test_a_list_file_keeps_its_order_however_it_was_saved(tmp_path, text):
    numbered(tmp_path / "data", 3)
    (tmp_path / "list.txt").write_bytes(text.format(home=tmp_path).encode())
    assert values(sl.FitsDataset(tmp_path / "list.txt", labels=[5, 6])) == [2, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file\n00.fits", r"list\.txt, line 1: .*file: no such file"),
        (b"00.fits,3", r"list\.txt, line 1: .*one path on each line"),
        (b"\n# none\n", "names no files"),
        ("00.fits".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_list_file_names_its_cause(tmp_path, content, message):
    numbered(tmp_path, 1)
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(sl.SciloadError, match=message):
        sl.FitsDataset(tmp_path / "list.txt")


def test_finding_no_files_is_an_error(tmp_path):
    for files in tmp_path, tmp_path / "*.fits", tmp_path / "absent", []:
        with pytest.raises(sl.SciloadError, match="(?i)no (FITS files|such file)"):
            sl.FitsDataset(files)
    with pytest.raises(sl.SciloadError, match=r"absent\.fits: cannot open"):
        sl.FitsDataset([tmp_path / "absent.fits"])[0]


def test_labels_follow_their_files(tmp_path):
    paths = numbered(tmp_path, 4)
    for labels in [7, 8, 9, 6], torch.tensor([7, 8, 9, 6]), lambda p: (7, 8, 9, 6)[int(p[-6])]:
        (batch,) = DataLoader(sl.FitsDataset(paths, labels=labels), batch_sampler=[[3, 0]])
        assert (batch["label"].tolist(), batch["label"].dtype) == ([6, 7], torch.int64)
    dataset = sl.FitsDataset(paths, labels=["star", "galaxy", "star", "qso"])
    assert [dataset.classes[sample["label"]] for sample in dataset][2:] == ["star", "qso"]
    with pytest.raises(sl.UsageError, match="a search chose the order"):
        sl.FitsDataset(tmp_path, labels=[1, 2, 3, 4])
    with pytest.raises(sl.UsageError, match="3 labels for 4 files"):
        sl.FitsDataset(paths, labels=[1, 2, 3])


def test_labels_whose_meaning_would_be_lost_are_refused(tmp_path):
    paths = numbered(tmp_path, 3)
    for labels in dict(zip(paths, [7, 7, 9])), {7, 8, 9}:
        with pytest.raises(sl.UsageError, match="labels is a (dict|set)"):
            sl.FitsDataset(paths, labels=labels)
    both = sl.FitsDataset(paths[:2], labels=["star", "galaxy"])
    assert (both + Subset(both, [0])).classes == ["galaxy", "star"]
    with pytest.raises(sl.UsageError, match=r"indexes \['star'\] in one"):
        both + sl.FitsDataset(paths[2:], labels=["star"])


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_no_file_stays_mapped_after_its_dataset(tmp_path):
    dataset = sl.FitsCutoutDataset(write(tmp_path / "mosaic.fits", shape=(64, 64)), 16, stride=16)
    assert values(dataset) == [0] * 16
    del dataset
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def resident(path):
    """The kB of a file's mappings that count as this process's memory."""
    pattern = rf"{re.escape(str(path))}\n(?s:.*?)Rss: +(\d+)"
    return sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
@pytest.mark.parametrize(("side", "expected"), [(8200, True), (30_000, False)])
def test_a_large_mosaic_stays_resident_only_once_read_often_and_within_a_budget(
    tmp_path, side, expected
):
    path = write(tmp_path / "mosaic.fits", 7, (1, 64))
    for keyword in "NAXIS1", "NAXIS2":
        set_card(path, keyword, side)
    os.truncate(path, 2880 + 4 * side**2)
    dataset = sl.FitsCutoutDataset(path, 1000, centers_yx=[[499.5, 499.5]], threads=1)
    for turn in range(side**2 // 1000**2 + 2):
        assert dataset[0]["image"][:2, 60:68].sum() == 4 * 7
        assert turn > 0 or resident(path) == 0
    assert (resident(path) > 0) == expected


def test_a_bare_dtype_converts_the_first_output_only(tmp_path):
    paths = [write(tmp_path / "a.fits", 3, dtype="i2"), write(tmp_path / "b.fits", 4, dtype="f8")]
    dataset = sl.FitsDataset(paths, header={"id": "ID"}, dtype=torch.bfloat16, channel_axis=True)
    (batch,) = DataLoader(dataset, 2)
    assert (batch["image"].dtype, batch["id"].dtype) == (torch.bfloat16, torch.float64)
    assert batch["image"].tolist() == [[[[k] * 3] * 2] for k in (3, 4)]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (-1, torch.uint8),
        (2.0**63, torch.int64),
        (np.nan, torch.int32),
        (1e5, "float16"),
        (1e39, "f4"),
    ],
)
def test_a_value_that_a_dtype_cannot_hold_names_its_file(tmp_path, value, dtype):
    paths = [write(tmp_path / f"{k}.fits", v, dtype="f8") for k, v in enumerate([1, value, 2])]
    with pytest.raises(sl.DataError, match=r"1\.fits: cannot convert 'image'"):
        values(sl.FitsDataset(paths, dtype=dtype))
    assert values(sl.FitsDataset(paths, dtype=dtype, on_error="skip")) == [1, 2]


def test_indices_behave_as_a_lists_do(tmp_path):
    dataset = sl.FitsDataset(numbered(tmp_path, 3), header=["ID"])
    assert [dataset[i]["ID"] for i in (-1, np.int32(1), torch.tensor(0))] == [2, 1, 0]
    assert len(list(dataset)) == 3 and len(dataset.__getitems__([])) == 0
    for index, error in (3, IndexError), (-4, IndexError), (1.0, TypeError):
        with pytest.raises(error):
            dataset[index]
        with pytest.raises(error):
            dataset.__getitems__([0, index])


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_workers_start_by_any_method(tmp_path, method):
    paths = numbered(tmp_path, 24, shape=(200, 200))
    dataset = sl.FitsDataset(paths, header=["OBJECT"], cache=True, on_error="skip")
    workers = {"num_workers": 2, "multiprocessing_context": method}
    batches = list(DataLoader(dataset, 2, **workers))
    assert torch.cat([batch["image"].amax((1, 2)) for batch in batches]).tolist() == [*range(24)]
    assert type(batches[0]) is dict and batches[0]["OBJECT"] == ["M1", "M1"]
    for path in paths:
        path.unlink()
    assert values(dataset) == list(range(24))  # from the cache that the workers filled


def test_torchs_wrappers_work(tmp_path):
    dataset = sl.FitsDataset(numbered(tmp_path))
    assert values(Subset(dataset, [5, 1, 5])) == [5, 1, 5]
    for part in random_split(dataset, [0.5, 0.5]):
        assert values(part) == part.indices
    (pair,) = DataLoader(StackDataset(dataset, range(12)), 12)
    assert pair[0]["image"][:, 0, 0].tolist() == pair[1].tolist()
    for other in copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset)):
        assert values(other) == list(range(12))


def test_a_sum_interleaves_a_dtype_that_numpy_lacks(tmp_path):
    a, b = (
        sl.FitsDataset(write(tmp_path / f"{value}.fits", value), dtype=torch.bfloat16)
        for value in (3, 5)
    )
    (batch,) = DataLoader(a + b, batch_sampler=[[1, 0, 1]])
    assert batch["image"].dtype == torch.bfloat16
    assert batch["image"][:, 0, 0].tolist() == [5, 3, 5]


def test_a_sum_keeps_the_order_asked_for_and_the_checks(tmp_path):
    paths, order = numbered(tmp_path), np.random.default_rng(0).permutation(13).tolist()
    a, b = sl.FitsDataset(paths[:5]), sl.FitsDataset(paths[5:])
    total = a + Subset(b, range(7)) + [{"image": torch.full((2, 3), 12.0)}]
    assert values(total, sampler=order) == order
    wide = sl.FitsDataset(write(tmp_path / "wide.fits", dtype="f8"))
    with pytest.raises(sl.BatchError, match=r"wide\.fits.*float64.*00\.fits"):
        values(a + wide, 6)


class Doubled(sl.FitsDataset):
    def __getitem__(self, index):
        return {"image": super().__getitem__(index)["image"] * 2}


def test_a_subclass_and_a_transform_are_honoured_and_still_checked(tmp_path):
    paths = [*numbered(tmp_path, 4), write(tmp_path / "wide.fits", dtype="f8")]
    transformed = sl.FitsDataset(paths, transform=lambda sample: {"image": sample["image"] * 2})
    for dataset in Doubled(paths), transformed:
        assert values(dataset) == [0, 2, 4, 6, 0]
        with pytest.raises(sl.BatchError, match=r"wide\.fits"):
            values(dataset, 5)


@pytest.mark.parametrize("cache", [True, "preload"])
def test_the_cache_keeps_what_fits_and_the_rest_comes_from_files(tmp_path, cache):
    paths = numbered(tmp_path, shape=(16, 16))
    dataset = sl.FitsDataset(paths, header=["OBJECT"], cache=cache, cache_bytes=5 * 1024 + 500)
    if cache is True:
        assert values(dataset) == list(range(12))
    dataset[0]["image"].add_(50)
    for path in paths:
        write(path, 99, (16, 16))
    assert values(dataset, sampler=[7, 0, 4, 5]) == [99, 0, 4, 99]
    assert dataset[1]["OBJECT"] == "M1"


def test_a_file_costs_few_bytes_beyond_its_path():
    paths = [f"/survey/{k:07}.fits" for k in range(50_000)]
    sl.FitsDataset(paths[:1])
    tracemalloc.start()
    dataset = sl.FitsDataset(paths)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert size / len(dataset) < len(paths[0]) + 50


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 0},
        {"cache": "yes"},
        {"on_error": "ignore"},
        {"dtype": {"x": "f4"}},
        {"dtype": "x"},
    ],
)
def test_a_bad_option_is_refused_at_once(tmp_path, options):
    with pytest.raises(sl.UsageError):
        sl.FitsDataset(numbered(tmp_path, 1), **options)


def test_mistaken_arguments_are_explained(tmp_path):
    path = write(tmp_path / "a.fits", 3)
    with pytest.raises(sl.UsageError, match="FitsDataset has no option 'hdu'.* hdus, .*on_error"):
        sl.FitsDataset(path, hdu="SCI")
    with pytest.raises(sl.UsageError, match="transform is a list"):
        sl.FitsDataset(path, transform=[abs, abs])
    with pytest.raises(TypeError, match="Subset"):
        sl.FitsDataset(path)[0:1]
