"""Files that change or break under a running job give new values or an error, never a mix."""

import contextlib
import io
import logging
import os
import threading
import time

import h5py
import numpy as np
import pytest
from astropy.io import fits
from fault_formats import FORMATS, MAIN, Archive, epoch, image
from torch.utils.data import DataLoader, Subset

import torch_sciload as sl
from torch_sciload.core.batch import Batch

VICTIM = 2


def truncate(archive, path):
    os.truncate(path, 3000 if ".h" not in path.name else 1000)


def empty(archive, path):
    os.truncate(path, 0)


def delete(archive, path):
    path.unlink()


def scribble(archive, path):
    path.write_bytes(np.random.default_rng(0).bytes(path.stat().st_size))


def rewrite(archive, path):
    with open(path, "r+b") as file:
        file.write(archive.encode(VICTIM, 1))
        file.truncate()


def move_pixels(archive, path):
    path.write_bytes(archive.encode(VICTIM, 1, moved=True))


def replace(archive, path):
    """As ``rsync -t`` does: only the inode tells."""
    new, old = path.with_name("new"), path.stat()
    new.write_bytes(archive.encode(VICTIM, 1))
    os.utime(new, ns=(old.st_atime_ns, old.st_mtime_ns))
    new.replace(path)


RUINS, UPDATES = [truncate, empty, delete, scribble], [rewrite, move_pixels, replace]


def assert_new_or_refused(archive, read, change):
    try:
        images = read()
    except sl.SciloadError as error:
        assert archive.paths[VICTIM].name in str(error)
    else:
        assert change in UPDATES, "a ruined file was read"
        archive.verify(images, archive.samples_of(VICTIM), version=1)


@pytest.mark.parametrize("change", RUINS + UPDATES)
@pytest.mark.parametrize("kind", FORMATS)
def test_a_change_between_epochs_gives_new_values_or_an_error(tmp_path, kind, change):
    archive = Archive(kind, tmp_path, 4)
    dataset, hit = archive.open(), archive.samples_of(VICTIM)
    for _ in range(2):  # the second epoch may use what the first learned
        archive.verify(epoch(DataLoader(dataset, 4)))
    change(archive, archive.paths[VICTIM])

    assert_new_or_refused(archive, lambda: epoch(DataLoader(Subset(dataset, hit), 2)), change)
    assert_new_or_refused(archive, lambda: np.stack([image(dataset[i]) for i in hit]), change)
    others = [index for index in range(len(dataset)) if index not in hit]
    archive.verify(epoch(DataLoader(Subset(dataset, others), 4)), others)


@pytest.mark.parametrize("change", [truncate, delete, move_pixels, replace])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_change_during_an_epoch_is_seen_by_the_next_batch(tmp_path, kind, change):
    archive = Archive(kind, tmp_path, 3)
    hit = archive.samples_of(VICTIM)
    batches = iter(DataLoader(archive.open(), batch_sampler=[hit, hit]))
    before = image(next(batches))
    change(archive, archive.paths[VICTIM])

    assert_new_or_refused(archive, lambda: image(next(batches)), change)
    archive.verify(before, hit)  # a batch is no view of its file


@pytest.mark.parametrize("kind", MAIN)
def test_persistent_workers_see_changes(tmp_path, kind):
    archive = Archive(kind, tmp_path, 3)
    hit = archive.samples_of(VICTIM)
    loader = DataLoader(archive.open(), batch_sampler=[hit], num_workers=1, persistent_workers=True)
    archive.verify(epoch(loader), hit)
    for change in replace, move_pixels, truncate, delete:
        change(archive, archive.paths[VICTIM])
        assert_new_or_refused(archive, lambda: epoch(loader), change)


@pytest.mark.parametrize("suffix", ["fits", "h5"])
def test_a_second_attempt_leaves_nothing_of_the_first(tmp_path, monkeypatch, suffix):
    def write(path, value):
        content = io.BytesIO()
        if suffix == "fits":
            fits.writeto(content, np.full((30, 30), value))
        else:
            with h5py.File(content, "w") as file:
                file["image"] = np.full((30, 30), value)
        path.write_bytes(content.getvalue())

    def rewriting(batch, name, positions, shape, dtype):
        if name not in batch._blocks:
            batch.block(name, shape, "f4")  # as another file would
        if dtype == "i2":
            write(path, np.float32(7))
        return addresses(batch, name, positions, shape, dtype)

    write(path := tmp_path / f"a.{suffix}", np.int16(1))
    if suffix == "fits":
        dataset = sl.FitsCutoutDataset(path, (31, 4), stride=4, on_error="skip")
    else:
        dataset = sl.Hdf5Dataset(path, "image", on_error="skip")
    addresses = Batch.addresses
    monkeypatch.setattr(Batch, "addresses", rewriting)
    images = next(iter(DataLoader(dataset, 2)))["image"]
    assert images.is_floating_point() and images.flatten(1)[:, 0].tolist() == [7, 7]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_rewritten_while_it_is_read_never_gives_a_mix(tmp_path, kind):
    archive = Archive(kind, tmp_path, 1)
    dataset, hit = archive.open(threads=2), archive.samples_of(0)
    versions = [archive.encode(0, version, moved=version == 2) for version in range(3)]
    whole = [np.stack([archive.expected(i, version) for i in hit * 8]) for version in range(3)]
    loader = DataLoader(dataset, batch_sampler=[hit * 8])
    np.testing.assert_array_equal(epoch(loader), whole[0])

    def write():
        for turn in range(1, 16):
            archive.paths[0].write_bytes(versions[turn % 3])
            time.sleep(0.012)  # longer than a tick of the clock that stamps files

    writer = threading.Thread(target=write)
    writer.start()
    try:
        while writer.is_alive():
            with contextlib.suppress(sl.SciloadError):
                for k, found in enumerate(epoch(loader)):
                    assert any(np.array_equal(found, version[k]) for version in whole)
    finally:
        writer.join()


@pytest.mark.parametrize("kind", FORMATS)
def test_a_cache_is_a_snapshot(tmp_path, kind):
    archive = Archive(kind, tmp_path, 3)
    loader = DataLoader(archive.open(cache=True), 4)
    epoch(loader)
    replace(archive, archive.paths[VICTIM])
    archive.paths[0].unlink()
    archive.verify(epoch(loader))


@pytest.mark.parametrize("change", RUINS)
@pytest.mark.parametrize("kind", FORMATS)
def test_skipping_drops_logs_once_and_counts(tmp_path, caplog, kind, change):
    archive = Archive(kind, tmp_path, 4)
    dataset, strict, bad = archive.open(on_error="skip"), archive.open(), archive.samples_of(VICTIM)
    change(archive, archive.paths[VICTIM])
    good = [index for index in range(len(dataset)) if index not in bad]

    with caplog.at_level(logging.WARNING, "torch_sciload"):
        for _ in range(2):
            archive.verify(epoch(DataLoader(dataset, 4)), good)
    assert dataset.skipped == bad
    assert [archive.paths[VICTIM].name in line for line in caplog.messages] == [True] * len(bad)

    with pytest.raises(sl.SciloadError, match=archive.paths[VICTIM].name):
        dataset[bad[0]]
    with pytest.raises(sl.SciloadError, match=archive.paths[VICTIM].name):
        epoch(DataLoader(dataset, batch_sampler=[bad]))
    with pytest.raises(sl.SciloadError, match=archive.paths[VICTIM].name):
        epoch(DataLoader(strict, 4))
    assert list(strict.check().errors) == bad


@pytest.mark.parametrize(("kind", "start"), [*((kind, "fork") for kind in MAIN), ("fits", "spawn")])
def test_skipping_is_counted_and_logged_once_across_workers(tmp_path, capfd, kind, start):
    archive = Archive(kind, tmp_path, 4)
    dataset, bad = archive.open(on_error="skip"), archive.samples_of(VICTIM)
    truncate(archive, archive.paths[VICTIM])
    batches = [[0, *bad], [*bad, 1]] * 2  # both workers meet every bad sample, twice
    loader = DataLoader(
        dataset, batch_sampler=batches, num_workers=2, multiprocessing_context=start
    )

    logger, handler = logging.getLogger("torch_sciload"), logging.StreamHandler()
    logger.addHandler(handler)
    try:
        archive.verify(epoch(loader), [0, 1, 0, 1])
    finally:
        logger.removeHandler(handler)
    assert dataset.skipped == bad
    assert capfd.readouterr().err.count("Skipping") == len(bad)


@pytest.mark.parametrize("kind", MAIN)
def test_skipping_works_through_subsets_sums_transforms_and_caches(tmp_path, kind):
    archive = Archive(kind, tmp_path, 4)
    options = [{}, {"cache": True}, {"transform": dict}]
    plain, cached, transformed = (archive.open(on_error="skip", **more) for more in options)
    archive.paths[VICTIM].unlink()
    good = [index for index in range(len(plain)) if index not in archive.samples_of(VICTIM)]

    for dataset in cached, cached, transformed, Subset(plain, range(len(plain))):
        archive.verify(epoch(DataLoader(dataset, 64)), good)
    archive.verify(epoch(DataLoader(plain + cached, 64)), good * 2)
    # The sum's batch is not all bad, though all that it takes from one part is.
    batch = [archive.samples_of(VICTIM)[0], len(plain)]
    archive.verify(epoch(DataLoader(plain + cached, batch_sampler=[batch])), [0])


def test_skipping_keeps_labels_with_their_images(tmp_path):
    archive = Archive("fits", tmp_path, 5)
    archive.paths[VICTIM].unlink()
    (batch,) = DataLoader(archive.open(on_error="skip", labels=np.arange(5)), 5)
    assert batch["label"].tolist() == [0, 1, 3, 4]
    archive.verify(image(batch), [0, 1, 3, 4])


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_that_is_bad_from_the_start_is_skipped_too(tmp_path, caplog, kind, victim):
    archive = Archive(kind, tmp_path, 4)
    scribble(archive, archive.paths[victim])
    with pytest.raises(sl.SciloadError, match=archive.paths[victim].name):
        epoch(DataLoader(archive.open(), 4))

    dataset = archive.open(on_error="skip")
    images = epoch(DataLoader(dataset, 4))
    archive.verify(images, [i for n in range(4) if n != victim for i in archive.samples_of(n)])
    assert archive.paths[victim].name in caplog.text
    assert dataset.skipped == archive.samples_of(victim) or len(dataset.skipped_files) == 1
    assert archive.paths[victim].name in str(dataset.check())
