"""Two ranks on loopback, under torchrun. They run ranks.py once, and the tests read the results."""

import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import ranks
from servers import examples

import torch_sciload as sl
from torch_sciload.explore.synthetic import write_stamps
from torch_sciload.explore.synthetic_jag import write_bundles

EVERY = list(range(40))


def torchrun(folder, *command):
    """Ranks meet through a file, so that nothing listens beyond loopback."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    variables = {
        "GLOO_SOCKET_IFNAME": loopback,
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "SCILOAD_CACHE_DIR": str(folder / "cache"),
    }
    with tempfile.TemporaryDirectory() as meeting:
        options = "--nproc-per-node=2 --local-addr=127.0.0.1 --rdzv-backend=c10d"
        store = ["--rdzv-conf=store_type=file", f"--rdzv-endpoint={meeting}/store"]
        done = subprocess.run(
            [sys.executable, "-m", "torch.distributed.run", *options.split(), *store, *command],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write_stamps(folder / "stamps", 32)
    (folder / "rows").mkdir()
    for numbers in np.arange(40).reshape(4, 10):
        with h5py.File(folder / f"rows/{numbers[0]:02}.h5", "w") as file:
            image = np.ones((10, 1, 16, 16), np.float32) * numbers[:, None, None, None]
            file.create_dataset("image", data=image, chunks=(2, 1, 16, 16), compression="gzip")
            file["id"] = numbers
            flux = file.create_dataset("flux", (10,), h5py.vlen_dtype(np.float32))
            for row, i in enumerate(numbers):
                flux[row] = np.full(1 + i % 3, i)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    torchrun(folder, ranks.__file__)
    both = [pickle.loads(Path(folder, f"rank{rank}.pickle").read_bytes()) for rank in range(2)]

    def of(job, name):
        if job not in both[0]:
            pytest.skip(f"{job} is not installed")
        return [result[job][name] for result in both]

    return of


def flat(batches):
    return [i for batch in batches for i in batch]


def test_distributed_sampler_gives_every_sample_once_an_epoch(results):
    first, second = results("plain", "ids")
    assert [sorted(a + b) for a, b in zip(first, second)] == [EVERY] * 4
    assert first[0] != first[1]


def test_ranks_augment_differently_from_one_seed_in_workers_and_out(results):
    assert [a != b for a, b in zip(*results("plain", "erased"))] == [True] * 4


def test_ranks_share_the_cores(results):
    assert sum(results("plain", "threads")) <= max(2, os.cpu_count())


def test_the_neighbour_sampler_keeps_a_rank_to_its_files(results):
    epochs = results("sampler", "epochs")
    assert [sorted(flat(a + b)) for a, b in zip(*epochs)] == [EVERY] * 2
    assert [len({i // 10 for i in flat(flat(rank))}) for rank in epochs] == [2, 2]
    assert epochs[0][0] != epochs[0][1]


def test_every_rank_resumes_from_the_first_ranks_state(results):
    assert results("sampler", "resumed") == [rank[0] for rank in results("sampler", "epochs")]


@pytest.mark.parametrize("loader", ["stock", "neighbours"])
@pytest.mark.parametrize("engine", ["lightning", "accelerate"])
def test_engines_give_every_dense_and_ragged_sample_once_an_epoch(results, engine, loader):
    first, second = results(engine, loader)
    epochs = [flat(first[k : k + 5] + second[k : k + 5]) for k in (0, 5)]
    assert [sorted(epoch) for epoch in epochs] == [EVERY] * 2
    assert epochs[0] != epochs[1]


def test_a_lightning_checkpoint_resumes_mid_epoch(results):
    whole = results("lightning", "neighbours")
    assert results("lightning", "resumed") == [batches[7:] for batches in whole]


def test_accelerate_gathers_each_sample_once_through_a_device_loader(results):
    assert [flat(rank) for rank in results("accelerate", "gathered")] == [EVERY] * 2


@pytest.mark.parametrize(
    ("engine", "remedy"),
    [("lightning", "use_distributed_sampler=False"), ("accelerate", "num_replicas=1")],
)
def test_sharding_twice_is_refused(results, engine, remedy):
    assert all(remedy in message for message in results(engine, "twice"))


@pytest.mark.parametrize("engine", ["plain", "lightning", "accelerate"])
def test_the_examples_train_one_model(results, engine):
    first, second = results(engine, "weights")
    assert first == second
    assert np.isfinite(first).all()


def test_no_engine_leaves_a_reading_thread_running(results):
    assert "sciload-prefetch" not in flat(results("plain", "left"))


def test_the_stateful_example_runs(folder, monkeypatch):
    pytest.importorskip("torchdata")
    monkeypatch.chdir(folder)
    exec(examples("distributed.md")["stateful.py"], {})


@pytest.mark.parametrize("workers", [0, 2])
def test_stateful_loader_resumes_dense_and_ragged_batches(folder, monkeypatch, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    monkeypatch.chdir(folder)
    options = {"shuffle": True, "collate_fn": ranks.COLLATE, "num_workers": workers}
    first, second = (stateful(ranks.rows(), 4, **options) for _ in range(2))
    batches = iter(first)
    before = [ranks.ids(next(batches)) for _ in range(3)]
    second.load_state_dict(first.state_dict())
    after = list(map(ranks.ids, second))
    assert after == list(map(ranks.ids, batches))
    assert sorted(flat(before + after)) == EVERY


def test_indexing_is_shared_among_ranks(tmp_path, monkeypatch):
    write_bundles(tmp_path / "bundles", 4, 3, image_shape=(4, 64, 64))
    said = torchrun(tmp_path, "-m", "torch_sciload", "index", "bundles")
    assert sorted(re.findall(r"Rank (\d) of 2: Indexed (\d+)", said)) == [("0", "6"), ("1", "6")]
    monkeypatch.setenv("SCILOAD_CACHE_DIR", str(tmp_path / "cache"))

    def sizes():
        return {path: path.stat().st_size for path in (tmp_path / "cache").rglob("*")}

    indexed, dataset = sizes(), sl.JagDataset(tmp_path / "bundles")
    assert len(dataset.__getitems__(range(12))) == 12
    assert sizes() == indexed
