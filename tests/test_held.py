"""A file that is compressed as a whole is inflated once, in bounded memory."""

import gc
import gzip
import io
import os
import pickle

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from torch.utils.data import DataLoader

import torch_sciload as sl
from torch_sciload.core import held

MAKERS = {
    "cutouts": lambda files: sl.FitsCutoutDataset(files, (1, 1, 500), stride=(1, 1, 500)),
    "planes": lambda files: sl.FitsDataset(files, planes=True),
    "rows": lambda files: sl.FitsTableDataset(files, {"image": "a"}),
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def write(path, seed, zipped=True):
    """20 samples of 500 values, as a cube and as a table: 88 KB."""
    data, out = np.random.default_rng(seed).random((20, 1, 500), np.float32), io.BytesIO()
    fits.HDUList([fits.PrimaryHDU(data), fits.BinTableHDU(Table({"a": data}))]).writeto(out)
    path.write_bytes(gzip.compress(out.getvalue(), 1) if zipped else out.getvalue())
    os.utime(path, ns=(seed, seed))
    return data[:, 0]


def assert_reads(dataset, expected, **options):
    order = np.random.default_rng(0).permutation(len(expected)).tolist()
    batches = [it["image"].flatten(1) for it in DataLoader(dataset, 8, sampler=order, **options)]
    np.testing.assert_array_equal(np.concatenate(batches), expected[order])


def held_bytes(folder):
    rooms = [room for name, room in held._rooms.full.items() if name.startswith(str(folder))]
    return sum(room.source.size for room in rooms)


def test_each_file_is_inflated_once_and_let_go_with_its_datasets(tmp_path, make, monkeypatch):
    expected = np.concatenate([write(tmp_path / f"{k}.fits.gz", k, k != 1) for k in range(3)])
    added, add = [], held._rooms.add
    monkeypatch.setattr(held._rooms, "add", lambda *it: (added.append(it[0]), add(*it)))
    datasets = [make(tmp_path), make(tmp_path)]
    for dataset in *datasets, *datasets, pickle.loads(pickle.dumps(datasets[0])):
        assert_reads(dataset, expected)
    assert len(added) == 2 and held_bytes(tmp_path)
    assert_reads(dataset, expected, num_workers=2)
    del dataset, datasets
    gc.collect()
    assert not held_bytes(tmp_path)


@pytest.mark.parametrize("budget", [1, 300_000])
def test_files_past_the_budget_are_inflated_again(tmp_path, make, monkeypatch, budget):
    monkeypatch.setattr(held, "MOST_HELD_BYTES", budget)
    expected = np.concatenate([write(tmp_path / f"{k}.fits.gz", k) for k in range(6)])
    dataset = make(tmp_path)
    for _ in range(2):
        assert_reads(dataset, expected)
        assert 0 < held_bytes(tmp_path) <= max(budget, 90_000)


def test_a_held_file_may_change(tmp_path, make):
    write(path := tmp_path / "a.fits.gz", 0)
    dataset = make(path)
    for seed, zipped in (1, True), (2, False), (1, True), (3, True):
        expected = write(path, seed, zipped)
        assert_reads(dataset, expected)
    path.unlink()
    with pytest.raises(sl.DataError, match="a.fits.gz: cannot open"):
        dataset[0]
