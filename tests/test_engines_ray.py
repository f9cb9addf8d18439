"""`to_ray` on a local cluster."""

import os

import numpy as np
import pytest
from astropy.io import fits
from servers import examples, ray_cluster
from torch.utils.data import Subset
from toy import Toy

import torch_sciload as sl
from torch_sciload.explore.synthetic import write_stamps


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ray_cluster(PYTHONPATH=os.path.dirname(__file__)):
        yield


def rows(data):
    return sorted(data.take_all(), key=lambda row: row["id"])


def test_tasks_read_whole_batches_in_other_processes():
    def describe(samples):
        count = len(samples)
        batched = samples.columns() is not None
        return sl.collate(samples) | {
            "count": [count * batched] * count,
            "pid": [os.getpid()] * count,
        }

    data = sl.to_ray(Toy(50), 8, collate_fn=describe).materialize()
    found = rows(data)
    assert [row["id"] for row in found] == list(range(50))
    assert [row["count"] for row in found] == [8] * 48 + [2] * 2
    assert os.getpid() not in {row["pid"] for row in found}
    assert data.num_blocks() > 1


@pytest.mark.parametrize("size", [1, 4])
def test_ragged_outputs_keep_their_shapes(size):
    found = rows(sl.to_ray(Toy(9, ragged=True), size, collate_fn=sl.Collate(ragged=["flux"])))
    for i, row in enumerate(found):
        np.testing.assert_array_equal(row["flux"], np.full(1 + i % 3, i, np.float32), strict=True)
        np.testing.assert_array_equal(row["image"], np.full((1, 4, 4), i, np.float32), strict=True)
    assert len(found) == 9


def test_subsets_sums_caches_and_skipping_work():
    dataset = Subset(Toy(9, bad=[3], on_error="skip") + Toy(2, cache=True), [1, 3, 5, 10])
    assert [row["id"] for row in rows(sl.to_ray(dataset, 2))] == [1, 1, 5]
    assert sl.to_ray(Subset(dataset, [])).count() == 0


def test_a_bad_sample_stops_the_job():
    with pytest.raises(sl.DataError, match="sample 3 is bad"):
        sl.to_ray(Toy(9, bad=[3])).take_all()


def test_samples_need_names():
    with pytest.raises(sl.UsageError, match="return a dict"):
        sl.to_ray(Toy(2, transform=lambda sample: sample["id"])).take_all()
    with pytest.raises(sl.UsageError, match="batch_size is 0"):
        sl.to_ray(Toy(2), 0)


def test_the_example_gives_the_files_values_and_dtypes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stamps("stamps", 32)
    exec(examples("distributed.md")["ray_example.py"], {})
    dataset = sl.FitsDataset("stamps", {"image": "SCI", "mask": "DQ"}, header={"id": "OBJID"})
    for row, path in zip(rows(sl.to_ray(dataset, 5)), dataset.files, strict=True):
        for name, hdu, dtype in ("image", "SCI", np.float32), ("mask", "DQ", np.uint16):
            np.testing.assert_array_equal(row[name], fits.getdata(path, hdu))
            assert row[name].dtype == dtype
