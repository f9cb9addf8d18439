"""The index is paid for once, and can be lost or damaged at any time without changing a value."""

import multiprocessing
import os
import re
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_sciload as sl
from torch_sciload.hdf5 import groups, index, probe

FILES, SAMPLES = 3, 8
FUZZ_SECONDS = float(os.environ.get("SCILOAD_FUZZ_SECONDS", 1.5))


def write(path, first):
    with h5py.File(path, "w") as file:
        for k in range(SAMPLES):
            group, value = file.create_group(f"s{k}"), first + k
            group.update(plain=np.full(100, value), small=value, text=str(value))
            group.create_dataset("chunked", data=group["plain"], chunks=(40,), compression="gzip")


@pytest.fixture
def folder(tmp_path):
    for number in range(FILES):
        write(tmp_path / f"{number}.h5", number * SAMPLES)
    return tmp_path


def open_dataset(folder):
    return sl.Hdf5Dataset(folder, ["plain", "small", "text", "chunked"], samples="groups")


def verify(dataset, expected=range(FILES * SAMPLES), **options):
    """Read a shuffled epoch, and check every value."""
    order = np.random.default_rng(0).permutation(len(expected)).tolist()
    batches = [order[start : start + 5] for start in range(0, len(order), 5)]
    for chosen, batch in zip(batches, DataLoader(dataset, batch_sampler=batches, **options)):
        values = [expected[k] for k in chosen]
        assert batch["small"].tolist() == values == list(map(int, batch["text"]))
        assert batch["plain"].tolist() == batch["chunked"].tolist() == [[v] * 100 for v in values]


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that this process has opened with h5py."""
    names, real = [], probe.open_hdf5
    for module in probe, groups:
        monkeypatch.setattr(
            module, "open_hdf5", lambda it: names.append(os.path.basename(it.name)) or real(it)
        )
    return names


def journals(cache_dir):
    return sorted(path for path in cache_dir.rglob("*") if path.is_file())


def in_processes(*functions):
    """Run each function in a process of its own, all at once. Returns their exit codes."""
    processes = [multiprocessing.get_context("fork").Process(target=it) for it in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@pytest.mark.parametrize("how", ["reading", "workers", "index", "index in workers", "ranks"])
def test_what_was_learnt_serves_the_next_run(folder, opened, how):
    before = sorted(folder.iterdir())
    dataset = open_dataset(folder)
    if how == "ranks":  # all of them at once, on the same files
        assert in_processes(*[lambda: verify(open_dataset(folder))] * 3, dataset.index) == [0] * 4
    elif how.startswith("index"):
        assert dataset.index(workers=2 * (how != "index")) == FILES * SAMPLES
    else:
        verify(dataset, num_workers=2 * (how == "workers"))
    opened.clear()
    verify(dataset)
    verify(open_dataset(folder))
    assert not opened and sorted(folder.iterdir()) == before


def test_threads_may_share_a_dataset_while_its_index_is_built_and_dropped(folder, monkeypatch):
    monkeypatch.setattr(index, "MOST_BYTES", 3000)
    dataset = open_dataset(folder)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(verify, [dataset] * 16))


def test_ranks_index_disjoint_shares(folder, opened):
    dataset, state = open_dataset(folder), torch.get_rng_state()
    for rank, names in enumerate([["0.h5", "2.h5"], ["1.h5"]]):
        opened.clear()
        assert dataset.index(rank, 2) == SAMPLES * len(names) and opened == names
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(sl.UsageError, match="rank is 2"):
        dataset.index(2, 2)


def test_an_error_in_an_indexing_worker_arrives_whole(folder):
    with h5py.File(folder / "1.h5", "r+") as file:
        del file["s3/small"]
    with pytest.raises(sl.DataError, match=r"^\S*1.h5, sample 's3': 'small': no such field"):
        open_dataset(folder).index(workers=2)


@pytest.mark.parametrize("change", ["rewritten", "replaced, keeping its date"])
def test_a_changed_file_is_indexed_again_and_its_old_entries_go(folder, cache_dir, opened, change):
    verify(dataset := open_dataset(folder))
    path, size = folder / "0.h5", sum(it.stat().st_size for it in journals(cache_dir))
    if change == "rewritten":
        write(path, 1)
    else:
        write(new := folder / "new", 1)
        os.utime(new, ns=(0, path.stat().st_mtime_ns))
        new.replace(path)
    opened.clear()
    for reader in dataset, open_dataset(folder):
        verify(reader, [*range(1, SAMPLES + 1), *range(SAMPLES, FILES * SAMPLES)])
    assert set(opened) == {"0.h5"}
    assert sum(it.stat().st_size for it in journals(cache_dir)) == size


@pytest.mark.parametrize("at_first", ["smaller", "absent"])
def test_samples_behind_an_external_link_are_listed_as_they_are_now(tmp_path, at_first):
    with h5py.File(master := tmp_path / "master.h5", "w") as file:
        file["part"] = h5py.ExternalLink("part.h5", "/")
    if at_first == "smaller":
        with h5py.File(tmp_path / "part.h5", "w") as file:
            file["s0/small"] = 0
    assert len(sl.Hdf5Dataset(master, "small", samples="groups")) == 1
    write(tmp_path / "part.h5", 0)
    dataset = sl.Hdf5Dataset(master, "small", samples="groups")
    assert [sample["small"].item() for sample in dataset] == list(range(SAMPLES))


def test_an_error_that_is_kept_does_not_keep_old_metadata(folder):
    with pytest.raises(sl.DataError) as kept:
        sl.Hdf5Dataset(folder, ["small", "absent"], samples="groups")[0]
    with h5py.File(new := folder / "new", "w", userblock_size=512) as file:
        file["other/small"] = 77
    (folder / "0.h5").write_bytes(new.read_bytes())
    assert sl.Hdf5Dataset(folder, "small", samples="groups")[0]["small"] == 77
    assert "absent" in str(kept.value)


def test_a_second_write_within_a_whole_second_date_is_seen(folder, monkeypatch):
    date = 1_700_000_000
    monkeypatch.setattr(time, "time_ns", lambda: date * 10**9 + 500_000_000)
    os.utime(folder / "0.h5", (date, date))
    dataset = open_dataset(folder)
    first = dataset[0]["small"]
    write(folder / "0.h5", 1)
    os.utime(folder / "0.h5", (date, date))
    assert (first, dataset[0]["small"]) == (0, 1)


def test_records_past_the_memory_limit_come_from_the_journal(folder, monkeypatch, opened):
    monkeypatch.setattr(index, "MOST_BYTES", 1)
    verify(dataset := open_dataset(folder))
    opened.clear()
    verify(dataset)
    assert not opened and len(dataset._reader.index.memory.files) <= 1


def test_with_nowhere_to_write_the_index_stays_in_memory(folder, monkeypatch, opened):
    monkeypatch.setenv("SCILOAD_CACHE_DIR", str(folder / "0.h5" / "cache"))  # even root cannot
    dataset = open_dataset(folder)
    dataset.index(workers=2)
    opened.clear()
    verify(dataset)
    assert not opened


@pytest.mark.parametrize("fault", ["killed", "full"])
def test_a_write_that_is_cut_short_costs_only_time(folder, cache_dir, opened, fault):
    def read():  # past the limit a write is cut, and the next one fails or kills the process
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "killed" else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (700, 700))
        verify(dataset)

    verify(open_dataset(folder))  # so that no kernel is left to compile and save
    for path in journals(cache_dir):
        path.unlink()
    dataset = open_dataset(folder)
    assert in_processes(read) == [-signal.SIGXFSZ if fault == "killed" else 0]
    assert 700 in [path.stat().st_size for path in journals(cache_dir)]
    for _ in range(2):
        verify(open_dataset(folder))
    opened.clear()
    verify(open_dataset(folder))
    assert not opened


def test_a_million_listed_samples_open_no_bundle(folder, opened):
    names = " ".join(f"s{k}" for k in range(1000))
    lines = [f"{number}.h5 1000 {names}" for number in range(1000)]
    text = "\n".join(["MULTI-SAMPLE_INCLUSION_V2", "1000000 1000", str(folder), *lines])
    (folder / "list.txt").write_text(text)
    dataset = sl.Hdf5Dataset(folder / "list.txt", "small")
    assert len(dataset) == 1_000_000 and not opened
    assert dataset[2003]["small"] == 2 * SAMPLES + 3 and opened == ["2.h5"]


def mutate(rng, data, spans):
    """Overwrite a few places, each within one of ``spans``."""
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        start, stop = spans[rng.integers(len(spans))]
        at, size = rng.integers(start, stop), rng.choice([1, 1, 2, 4, 8])
        new = [rng.bytes(size), bytes(size), b"\xff" * size, [data[at] ^ 1 << rng.integers(8)]]
        new = bytes(new[rng.integers(4)])[: len(data) - at]
        data[at : at + len(new)] = new
    return bytes(data)


def seeds():
    seed, end = int(os.environ.get("SCILOAD_FUZZ_SEED", 0)), time.monotonic() + FUZZ_SECONDS
    while time.monotonic() < end:
        print("seed", seed, flush=True)
        yield np.random.default_rng(seed)
        seed += 1


def test_a_journal_spliced_onto_another_at_any_byte_is_not_believed(folder, cache_dir):
    sl.Hdf5Dataset(folder, "small", samples="groups")
    sl.Hdf5Dataset(folder, "plain", samples="groups").index()
    paths = journals(cache_dir)
    contents = [path.read_bytes() for path in paths]
    for cut in range(26):
        for path, data, other in zip(paths, contents, contents[1:] + contents[:1]):
            path.write_bytes(data[:cut] + other[cut:])
        (batch,) = DataLoader(sl.Hdf5Dataset(folder, "plain", samples="groups"), FILES * SAMPLES)
        assert batch["plain"][:, 0].tolist() == list(range(FILES * SAMPLES))


def test_fuzzed_journals_never_change_a_value(folder, cache_dir):
    verify(open_dataset(folder))
    good = {path: path.read_bytes() for path in journals(cache_dir)}
    contents = list(good.values())
    for rng in seeds():
        for path, data in good.items():
            other, (low, high) = contents[rng.integers(len(good))], rng.integers(len(data), size=2)
            damaged = [data, data[:low], data[low:], data[:low] + data[high:], other + data]
            damaged += [data[:low] + other[high:], mutate(rng, data, [(0, len(data))])]
            path.write_bytes(damaged[min(rng.integers(10), 6)])
        verify(open_dataset(folder))


def test_fuzzed_chunk_tables_chunks_and_heaps_give_values_or_errors(tmp_path):
    values, path = np.arange(12 * 60).reshape(12, 6, 10) % 17, tmp_path / "fuzzed.h5"
    hdf5plugin, plugins = pytest.importorskip("hdf5plugin"), ["Zstd", "LZ4", "Blosc", "Bitshuffle"]
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, options in {
            "gzip": {"chunks": (1, 6, 10), "compression": "gzip", "shuffle": True},
            "lzf": {"chunks": (5, 4, 10), "compression": "lzf"},
            "summed": {"chunks": (2, 6, 3), "fletcher32": True},
            "bare": {"chunks": (4, 6, 10)},
            **{name: {"chunks": (6, 6, 10), **getattr(hdf5plugin, name)()} for name in plugins},
        }.items():
            file.create_dataset(name, data=values, dtype=">i2", **options)
        file["text"] = [str(k) * k for k in range(12)]
        found, names = [], list(file)
        for name in "gzip", "lzf", *plugins:
            file[name].id.chunk_iter(found.append)
        spans = [(it.byte_offset, it.byte_offset + it.size) for it in found[::3] + found[-8:]]
        spans += [(it.byte_offset, it.byte_offset + 24) for it in found[-8:]]
        spans.append((start := file["text"].id.get_offset(), start + 12 * 16))
    data = path.read_bytes()
    for match in re.finditer(b"TREE\1|GCOL", data):
        spans += [(match.start(), match.start() + 300)] * 3
    outcomes = set()
    for rng in seeds():
        path.unlink()
        path.write_bytes(mutate(rng, data, spans))
        os.utime(path, ns=(0, int(rng.integers(1, 1 << 50))))
        for name in names:
            try:
                samples = sl.Hdf5Dataset(path, name).__getitems__(rng.permutation(12))
                assert name == "text" or samples[0][name].shape == (6, 10)
                outcomes.add("value")
            except sl.SciloadError as error:
                assert "fuzzed.h5" in str(error)
                outcomes.add("error")
    assert "value" in outcomes
