"""Chunks that pass through plugin filters."""

import h5py
import numpy as np
import pytest
from test_hdf5_layouts import NUMBERS, assert_rows, values_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


PLUGINS = [
    ("Zstd", {}),
    ("LZ4", {}),
    ("LZ4", {"nbytes": 1000}),
    ("Blosc", {}),
    ("Blosc", {"cname": "zstd", "shuffle": 2}),
    ("Blosc", {"cname": "snappy", "clevel": 9}),
    ("Bitshuffle", {}),
    ("Bitshuffle", {"nelems": 24}),
]


@pytest.mark.parametrize(("name", "options"), PLUGINS)
def test_common_plugin_filters_are_undone_directly(path, direct, name, options):
    plugin = getattr(pytest.importorskip("hdf5plugin"), name)(**options)
    rng, arrays = np.random.default_rng(0), {}
    with h5py.File(path, "w") as file:
        for k in range(30):
            width = int(rng.choice([5, 8, 24, 1003, 9001]))
            values = arrays[str(k)] = values_of(rng, (5, width), rng.choice(NUMBERS))
            others = {"chunks": (k % 3 + 1, width), "shuffle": k % 4 == 0, "fletcher32": k % 5 == 0}
            file.create_dataset(str(k), data=values, **others, **plugin)
    for key, values in arrays.items():
        assert_rows(path, key, values)


@pytest.mark.parametrize(("name", "options"), [("Blosc2", {}), ("Bitshuffle", {"cname": "zstd"})])
def test_other_plugin_filters(path, name, options):
    plugin = getattr(pytest.importorskip("hdf5plugin"), name)(**options)
    values = np.arange(600.0).reshape(6, 100)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, chunks=(2, 50), **plugin)
    assert_rows(path, "x", values)
