"""Whatever way an array is stored, we give what h5py gives."""

import os
import time

import h5py
import numpy as np
import pytest

import torch_sciload as sl
from torch_sciload.hdf5 import fallback

NUMBERS = ["?", "i1", "u1"] + [
    order + kind
    for order in "<>"
    for kind in ["i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
]


@pytest.fixture
def direct(monkeypatch):
    """Fails a test that falls back on h5py."""
    monkeypatch.setattr(fallback, "read", lambda *_: pytest.fail("read through h5py"))


def values_of(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b" or rng.random() < 0.5:
        return rng.integers(0, 3, shape).astype(dtype)  # these compress
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)


def write_array(rng, group, name, shape):
    """An array of a random type, layout and filters, perhaps only partly written."""
    values = values_of(rng, shape, rng.choice(NUMBERS))
    if rng.random() < 0.3 or not shape:
        return group.create_dataset(name, data=values)
    maxshape = [[size, size, size + 7, None][rng.integers(4)] for size in shape]
    if None in maxshape[1:] and group.file.libver[0] not in ("earliest", "v108"):
        maxshape[0] = None  # or h5py would read it; that has a test of its own
    options = {
        "chunks": tuple(int(rng.choice([1, size, rng.integers(1, size + 1)])) for size in shape),
        "compression": rng.choice([None, "gzip", "lzf"]),
        "shuffle": rng.random() < 0.5,
        "fletcher32": rng.random() < 0.3,
        "maxshape": tuple(maxshape),
        "fillvalue": values.dtype.type(1) if rng.random() < 0.3 else None,
    }
    array = group.create_dataset(name, shape, values.dtype, **options)
    written = tuple(slice(rng.integers(size) * (rng.random() < 0.15), None) for size in shape)
    array[written] = values[written]
    return array


def part_of(rng, shape):
    part = []
    for size in shape[: rng.integers(len(shape) + 1)]:
        low, high = sorted(rng.integers(-size, size + 1, 2).tolist())
        step = int(rng.choice([1, 2, -1]))
        part.append(
            [slice(None), int(rng.integers(-size, size)), slice(low, high, step)][rng.integers(3)]
        )
    return tuple(part)


def assert_same(found, expected):
    expected = np.asarray(expected)
    expected = expected.astype(expected.dtype.newbyteorder("="))
    assert (found.shape, found.numpy().dtype) == (expected.shape, expected.dtype)
    assert found.numpy().tobytes() == expected.tobytes()


def check_generated_layout(folder, seed):
    rng = np.random.default_rng(seed)
    samples = rng.choice(["rows", "groups", "files"])
    shapes = [tuple(rng.integers(1, 14, rng.integers(4)).tolist()) for _ in range(3)]
    parts = [part_of(rng, shape) for shape in shapes]
    paths, expected = [folder / f"{k}.h5" for k in range(rng.integers(1, 4))], []
    for path in paths:
        options = {
            "libver": rng.choice(["earliest", "v108", "latest"]),
            "userblock_size": int(rng.choice([0, 512, 4096])),
        }
        with h5py.File(path, "w", track_order=True, **options) as file:
            count = 1 if samples == "files" else int(rng.integers(1, 9))
            lead = (count,) * (samples == "rows")
            names = [f"run/{9 - k}" for k in range(count)] if samples == "groups" else ["."]
            if samples == "groups":
                file.create_group("run", track_order=True)
            for name in names:
                group = file.require_group(name)
                arrays = [
                    write_array(rng, group, f"d/{k}", lead + s)[...] for k, s in enumerate(shapes)
                ]
                expected += zip(*arrays) if lead else [arrays]
    fields = {str(k): (f"d/{k}", part) for k, part in enumerate(parts)}
    for threads in 1, 2:  # the second dataset reads the first one's index
        dataset = sl.Hdf5Dataset(paths, fields, samples=samples, threads=threads)
        assert len(dataset) == len(expected)
        indices = rng.integers(len(dataset), size=12).tolist()
        for index, sample in zip(indices, dataset.__getitems__(indices)):
            for found, whole, part in zip(sample.values(), expected[index], parts, strict=True):
                assert_same(found, np.asarray(whole)[(*part, ...)])


def test_generated_layouts_agree_with_h5py(tmp_path, direct):
    seed, end = 0, time.monotonic() + float(os.environ.get("SCILOAD_FUZZ_SECONDS", 0))
    while seed < 80 or time.monotonic() < end:
        print("seed", seed)
        check_generated_layout(tmp_path, seed)
        seed += 1
