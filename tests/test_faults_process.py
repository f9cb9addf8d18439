"""Tight limits, threads, forks and interrupts, and memory that the user keeps."""

import gc
import os
import pickle
import resource
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from fault_formats import FORMATS, MAIN, SUFFIXES, Archive, epoch, image, output_of, python
from torch.utils.data import DataLoader

import torch_sciload as sl


def handles():
    gc.collect()
    return len(os.listdir("/dev/fd"))


@pytest.fixture
def few_handles():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    gc.collect()
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("kind", FORMATS)
def test_many_files_need_few_handles(tmp_path, few_handles, kind):
    archive, count = Archive(kind, tmp_path, 2, side=16), 20_000 if kind == "fits" else 600
    originals = archive.paths
    archive.paths = [tmp_path / f"link{k}{SUFFIXES[kind]}" for k in range(count)]
    for k, path in enumerate(archive.paths):
        path.hardlink_to(originals[k % 2])
    dataset = archive.open(threads=4)
    expected = np.stack([archive.expected(index) for index in range(2 * archive.per_file)])
    for workers in (0, 2) if kind in MAIN else (0,):
        images = epoch(DataLoader(dataset, 512, num_workers=workers))
        assert (images.reshape(count // 2, *expected.shape) == expected).all()


@pytest.mark.parametrize("kind", FORMATS)
def test_a_dataset_works_when_unpickled_from_read_only_memory(tmp_path, kind):
    """As Ray hands one to a task."""
    archive, buffers = Archive(kind, tmp_path, 4, side=32), []
    data = pickle.dumps(archive.open(), 5, buffer_callback=buffers.append)
    dataset = pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])
    archive.paths[0].write_bytes(archive.encode(0))  # so that it must be learnt again
    for _ in range(3):
        archive.verify(epoch(DataLoader(dataset, 8)))


def test_a_user_may_keep_more_batches_than_there_are_handles(tmp_path, few_handles):
    archive = Archive("fits", tmp_path, 2)
    dataset = archive.open(labels=[0, 1])
    kept = list(DataLoader(dataset, batch_sampler=[[0, 1], [1, 0]] * 150, num_workers=2))
    for k, batch in enumerate(kept):
        archive.verify(image(batch), [k % 2, 1 - k % 2])


@pytest.mark.parametrize("kind", FORMATS)
def test_no_handle_leaks_from_good_or_bad_files(tmp_path, kind):
    archive = Archive(kind, tmp_path, 4, side=32)
    loader = DataLoader(archive.open(on_error="skip", threads=1), 8)
    os.truncate(archive.paths[1], 500)
    archive.paths[2].unlink()
    epoch(loader)
    before = handles()
    for _ in range(20):
        epoch(loader)
    assert handles() <= before


@pytest.mark.parametrize("kind", FORMATS)
def test_memory_and_handles_stay_flat_over_200_epochs(tmp_path, kind):
    loader = DataLoader(Archive(kind, tmp_path, 1, side=32).open(), 2, shuffle=True)
    held = []
    for _ in range(2):
        for _ in range(100):
            epoch(loader)
        sys._clear_type_cache()  # which keeps up to 4,096 attribute names alive
        held.append((handles(), sys.getallocatedblocks()))
    assert held[1][0] <= held[0][0] and held[1][1] - held[0][1] < 100  # not one object an epoch


@pytest.mark.parametrize("kind", FORMATS)
def test_workers_fork_while_threads_are_reading(tmp_path, kind):
    archive = Archive(kind, tmp_path)
    dataset, running = archive.open(threads=3), [True]
    archive.verify(epoch(DataLoader(dataset, 6)))

    def keep_reading():
        while running:
            epoch(DataLoader(dataset, 6))

    with ThreadPoolExecutor() as pool:
        reader = pool.submit(keep_reading)
        try:
            options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
            archive.verify(epoch(DataLoader(dataset, 3, **options)))
        finally:
            running.clear()
        reader.result()


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_several_threads_read_one_dataset(tmp_path, kind, cache):
    archive = Archive(kind, tmp_path)
    dataset = archive.open(threads=2, cache=cache)
    batches = np.random.default_rng(0).integers(len(dataset), size=(24, 8)).tolist()
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda batch: sl.collate(dataset.__getitems__(batch)), batches))
    for indices, batch in zip(batches, results):
        archive.verify(image(batch), indices)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", FORMATS)
def test_ctrl_c_stops_a_read_and_leaves_the_dataset_sound(tmp_path, kind):
    archive = Archive(kind, tmp_path)
    dataset = archive.open(threads=2, on_error="skip")
    loader = DataLoader(dataset, len(dataset))
    epoch(loader)
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(0.001, 0.01, 8):
            with pytest.raises(KeyboardInterrupt):
                # Python drops an interrupt that lands in a finalizer, so the key is held down.
                signal.setitimer(signal.ITIMER_REAL, delay, 1)
                for _ in range(100_000):
                    epoch(loader)
            signal.setitimer(signal.ITIMER_REAL, 0)
            archive.verify(epoch(loader))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    assert dataset.skipped == []


def test_ctrl_c_leaves_no_lock_held_wherever_it_lands():
    code = """
        import faulthandler, random, signal
        from torch_sciload.core import threads

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for _ in range(1000):
            faulthandler.dump_traceback_later(120, exit=True)
            done = []
            threads.run(done.append, range(3), 3)
            assert sorted(done) == [0, 1, 2]
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
                while True:
                    threads.run(abs, range(3), 3)
            except KeyboardInterrupt:
                pass
        print("sound")
    """
    assert output_of(python(code)) == "sound\n"


def test_ctrl_c_at_a_terminal_ends_the_job_and_its_workers(tmp_path):
    Archive("rice", tmp_path)
    code = """
        import signal, sys, torch, torch_sciload as sl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dataset = sl.FitsDataset(sys.argv[1], threads=2)
        batches = [[0, 1, 2, 3]] * 10**6
        loader = torch.utils.data.DataLoader(dataset, batch_sampler=batches, num_workers=2)
        for step, batch in enumerate(loader):
            if step == 10:
                print("running", flush=True)
    """
    with python(code, tmp_path, start_new_session=True) as job:
        try:
            assert job.stdout.readline() == "running\n"
            os.killpg(job.pid, signal.SIGINT)
            errors = job.communicate(timeout=60)[1]  # which waits for the workers' pipes too
        finally:
            job.kill()
    assert "KeyboardInterrupt" in errors
    assert job.returncode == -signal.SIGINT


@pytest.mark.parametrize("kind", MAIN)
def test_workers_need_no_room_in_dev_shm(tmp_path, monkeypatch, kind):
    def full(*args, **kwargs):
        raise RuntimeError("unable to allocate shared memory: No space left on device")

    for name in "_new_shared", "_share_fd_cpu_", "_share_filename_cpu_":  # torch's ways into it
        monkeypatch.setattr(torch.UntypedStorage, name, full)
    archive = Archive(kind, tmp_path)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    for more in {}, {"transform": dict}, {"cache": True}:
        for size in 1, 12:
            archive.verify(epoch(DataLoader(archive.open(**more), size, **options)))


@pytest.mark.parametrize("fault", ["read-only", "full"])
def test_kernels_run_where_they_cannot_be_cached(tmp_path, fault):
    archive, site = Archive("fits", tmp_path, 1, side=16), tmp_path / "site"
    package = site / "torch_sciload"
    shutil.copytree(Path(sl.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    if fault == "read-only":  # a file where each folder should be stops even root
        for module in package.rglob("__init__.py"):
            module.with_name("__pycache__").touch()
        environment |= dict.fromkeys(["HOME", "XDG_CACHE_HOME", "SCILOAD_CACHE_DIR"], os.devnull)
    code = """
        import resource, sys, torch_sciload as sl
        if sys.argv[2] == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))
        print(sl.__file__, sl.FitsDataset(sys.argv[1])[0]["image"].numpy().sum())
    """
    job = python(code, archive.paths[0], fault, cwd=site, env=environment)
    assert output_of(job).split() == [str(package / "__init__.py"), str(archive.expected(0).sum())]


@pytest.mark.parametrize(
    ("kind", "workers"), [*((kind, 0) for kind in FORMATS), *((kind, 2) for kind in MAIN)]
)
def test_what_the_user_keeps_is_never_overwritten(tmp_path, kind, workers):
    archive = Archive(kind, tmp_path)
    dataset = archive.open()
    batches = np.random.default_rng(0).integers(len(dataset), size=(24, 8)).tolist()
    ways = [
        lambda images: images,
        lambda images: images[5:],
        lambda images: images.numpy()[5:],
        lambda images: np.from_dlpack(images[5:]),
        lambda images: np.asarray(memoryview(images.numpy()))[5:],
        lambda images: images[:0].clone(),  # nothing, so that this buffer is used again
    ]
    loader = DataLoader(dataset, batch_sampler=batches, num_workers=workers)
    kept = [ways[k % len(ways)](image(batch)) for k, batch in enumerate(loader)]
    gc.collect()
    epoch(loader)
    for indices, images in zip(batches, kept):
        if len(images):
            archive.verify(images, indices[-len(images) :])


def blank(sample):
    before = image(sample).clone()
    image(sample).zero_()
    return {"image": before}


@pytest.mark.parametrize("cache", [False, True, "preload"])
@pytest.mark.parametrize("kind", FORMATS)
def test_an_in_place_edit_never_reaches_a_later_read(tmp_path, kind, cache):
    archive = Archive(kind, tmp_path, 2)
    dataset = archive.open(cache=cache, transform=blank)
    twice = [*range(len(dataset))] * 2
    for _ in range(2):
        archive.verify(epoch(DataLoader(dataset, batch_sampler=[twice])), twice)
    dataset.transform = None
    image(dataset[0]).zero_()
    for batch in DataLoader(dataset, 2):
        image(batch).zero_()
    archive.verify(epoch(DataLoader(dataset, 2)))
