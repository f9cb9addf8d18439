"""The shortcut for boxes of plain arrays, beside NumPy's slices."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from torch_sciload.core import mapped
from torch_sciload.core.batch import Batch
from torch_sciload.core.files import FileList
from torch_sciload.core.gather import Gather, Part


def learnt(paths, arrays, box, axis, axes, bands=1):
    """Each unit is ``bands`` files in a row, which hold 3 spare bytes and a big-endian array."""
    files, dtype = FileList(map(str, paths)), arrays[0].dtype
    gather = Gather(files, len(paths) // bands, axes)
    for unit in range(len(paths) // bands):
        parts = []
        for k in range(unit * bands, (unit + 1) * bands):
            with files.open(k) as source:
                place = source, 3, arrays[k].shape, box, axis, dtype.itemsize
                parts.append(Part("x", (bands, *box), dtype, *place))
        gather.learn(unit, parts)
    return gather, files


def write(path, array):
    path.write_bytes(b"abc" + array.astype(array.dtype.newbyteorder(">")).tobytes())
    return path


def test_boxes_inside_equal_slices_and_the_rest_are_left(tmp_path):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        box = tuple(rng.integers(1, 10, rng.integers(1, 4)).tolist())
        axis, bands = int(rng.integers(len(box))), 1 + seed % 2
        axes, dtype = int(rng.integers(1, len(box) - axis + 1)), f"u{2 ** (seed // 2 % 4)}"
        spare = rng.integers(1, 700 if len(box) < 3 else 9, len(box)) * (rng.random(len(box)) < 0.7)
        shapes = [box + spare * k for k in (1, 2) for _ in range(bands)]
        arrays = [rng.integers(0, np.iinfo(dtype).max, shape, dtype) for shape in shapes]
        paths = [write(tmp_path / f"{seed}_{k}", array) for k, array in enumerate(arrays)]
        gather, _ = learnt(paths, arrays, box, axis, axes, bands)
        for size in 1, 40, 40:  # by system calls, and then from mappings
            units, corners = rng.integers(0, 2, size), np.zeros((size, len(box)), int)
            moving = slice(axis, axis + axes)
            corners[:, moving] = rng.integers(-1, spare[moving] * 2 + 2, (size, axes))
            batch = Batch(size, 1 + seed % 3)
            left = gather.read(batch, units, corners[:, moving].copy()).tolist()
            for position, (unit, corner) in enumerate(zip(units, corners)):
                inside = (corner >= 0).all() and (corner <= spare * (unit + 1)).all()
                assert inside == (position not in left)
                if inside:
                    cut = tuple(map(slice, corner, corner + box))
                    expected = [array[cut] for array in arrays[unit * bands :][:bands]]
                    np.testing.assert_array_equal(batch.column("x")[position], expected)


@pytest.mark.parametrize("epochs", [1, 4])
@pytest.mark.parametrize("change", ["replaced", "truncated", "deleted"])
def test_rows_of_a_changed_file_are_left(tmp_path, change, epochs):
    arrays = [np.arange(n * 5000, dtype="f4").reshape(n, 5000) + n for n in (7, 0, 9)]
    paths = [write(tmp_path / f"{k}", array) for k, array in enumerate(arrays)]
    gather, files = learnt(paths, arrays, (1, 5000), 0, 1)
    firsts, indices = np.array([0, 7, 7, 16]), np.random.default_rng(0).permutation(16)
    for _ in range(epochs):
        batch = Batch(16, 1)
        assert not len(gather.read_rows(batch, indices, firsts))
        np.testing.assert_array_equal(batch.column("x")[:, 0, 0], np.concatenate(arrays)[indices])
    assert bool(files.maps.mappings) == (epochs > 1)
    if change == "replaced":
        write(tmp_path / "new", arrays[2] + 1).replace(paths[2])
    else:
        os.truncate(paths[2], 10) if change == "truncated" else paths[2].unlink()
    assert len(gather.read_rows(Batch(16, 1), indices, firsts)) == 16
    assert not gather.knows(2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_pages_of_a_large_file_do_not_stay_resident(tmp_path, monkeypatch):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    monkeypatch.setattr(mapped, "_SMALL_FILE", 1 << 20)
    array, rng = np.arange(2**24, dtype="u4").reshape(4096, 4096), np.random.default_rng(0)
    gather, files = learnt([write(tmp_path / "a", array)], [array], (16, 16), 0, 2)
    sizes = []
    for _ in range(4):
        corners = rng.integers(0, 4080, (400, 2))
        gather.read(batch := Batch(400, 1), np.zeros(400, int), corners)
        np.testing.assert_array_equal(batch.column("x")[:, 0, 0, 0], array[*corners.T])
        sizes.append(resident())
    assert files.maps.passing == {0}
    assert sizes[-1] - sizes[0] < 16 << 20


def test_all_the_lists_of_a_process_share_one_limit_on_mappings(tmp_path, monkeypatch):
    gc.collect()
    monkeypatch.setattr(mapped, "_MOST_FILES", len(mapped._mappings) + 3)
    array = np.arange(1600, dtype="u4").reshape(40, 40)
    paths = [write(tmp_path / name, array) for name in "ab"]
    lists = [learnt(paths, [array] * 2, (16, 16), 0, 2) for _ in range(3)]
    assert [len(files.maps.mappings) for _, files in lists] == [2, 1, 0]
    for gather, _ in lists:
        gather.read(batch := Batch(2, 1), np.arange(2), np.full((2, 2), 5))
        np.testing.assert_array_equal(batch.column("x")[:, 0], [array[5:21, 5:21]] * 2)
