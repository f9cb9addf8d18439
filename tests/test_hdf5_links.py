"""Values that lie in other files, behind external links and virtual datasets."""

import os
import resource

import h5py
import numpy as np
import pytest
from test_hdf5_layouts import assert_rows

import torch_sciload as sl
from torch_sciload.hdf5 import fallback


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


@pytest.mark.parametrize("samples", ["rows", "files"])
@pytest.mark.parametrize("name", ["linked", "virtual"])
def test_data_in_another_file_are_never_stale_or_made_up(path, name, samples):
    def write(value):
        with h5py.File(path.with_name("other.h5"), "w") as other:
            other["before"], other["x"] = np.zeros(value), [value]

    write(1)
    with h5py.File(path, "w") as file:
        file["linked"] = h5py.ExternalLink("other.h5", "x")
        layout = h5py.VirtualLayout((1,), "i8")
        layout[...] = h5py.VirtualSource("other.h5", "x", (1,))
        file.create_virtual_dataset("virtual", layout)
    dataset = sl.Hdf5Dataset(path, name, samples=samples)
    assert dataset[0][name].item() == 1
    with pytest.raises(sl.DataError) as kept:  # its traceback must not hold the files open
        sl.Hdf5Dataset(path, {"x": (name, 5)}, samples=samples)[0]
    write(2)
    assert "does not fit" in str(kept.value)
    assert dataset[0][name].item() == 2
    path.with_name("other.h5").unlink()
    with pytest.raises(sl.DataError, match=f"data.h5.*'{name}'.*Restore"):
        dataset[0]


def write_virtual(path, files, name="x"):
    """A virtual dataset "v" with a row from each file."""
    layout = h5py.VirtualLayout((len(files),), "i8")
    for row, file in enumerate(files):
        layout[row : row + 1] = h5py.VirtualSource(file, name, (1,))
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("v", layout)


@pytest.mark.parametrize("samples", ["rows", "files"])
@pytest.mark.parametrize("name", ["virtual", "link", "nested", "through_link"])
@pytest.mark.parametrize("loss", ["file", "dataset"])
def test_a_lost_virtual_source_raises_rather_than_fills(tmp_path, samples, name, loss):
    with h5py.File(tmp_path / "source.h5", "w") as file:
        file["x"] = [7]
    write_virtual(tmp_path / "virtual.h5", ["source.h5"])
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["v"] = h5py.ExternalLink("virtual.h5", "v")
    write_virtual(tmp_path / "nested.h5", ["virtual.h5"], "v")
    write_virtual(tmp_path / "through_link.h5", ["link.h5"], "v")
    dataset = sl.Hdf5Dataset(tmp_path / f"{name}.h5", "v", samples=samples)
    assert dataset[0]["v"].item() == 7
    if loss == "file":
        (tmp_path / "source.h5").unlink()
    else:
        with h5py.File(tmp_path / "source.h5", "r+") as file:
            file.move("x", "y")
    with pytest.raises(sl.DataError, match="'x' in 'source.h5' is missing"):
        dataset[0]


@pytest.mark.parametrize("own", [".", "data.h5"])
def test_a_virtual_dataset_may_draw_on_its_own_file(path, own):
    with h5py.File(path, "w") as file:
        file["x"] = [7]
    write_virtual(path, [own])
    assert_rows(path, "v", np.int64([7]))


ROWS = np.arange(4 * 6 * 50, dtype=">i4").reshape(4, 6, 50)
# Each way gives a shape, and for file k where its array goes and what of it is taken.
JOINS = {
    "joined": ((24, 50), lambda k: (np.s_[18 - 6 * k : 24 - 6 * k], None)),
    "cut": ((8, 50), lambda k: (np.s_[2 * k : 2 * k + 2], np.s_[k : k + 2])),
    "stacked": ((4, 6, 50), lambda k: (k, None)),
}
OTHERS = {
    "gaps": ((28, 50), lambda k: (np.s_[7 * k : 7 * k + 6], None)),
    "dealt": ((24, 50), lambda k: (np.s_[k::4], None)),
    "narrowed": ((24, 40), lambda k: (np.s_[6 * k : 6 * k + 6], np.s_[:, :40])),
    "reshaped": ((12, 100), lambda k: (np.s_[3 * k : 3 * k + 3], None)),
    "converted": JOINS["joined"],
}


@pytest.mark.parametrize("way", JOINS | OTHERS)
def test_virtual_rows_agree_with_h5py_and_follow_their_sources(path, way, monkeypatch):
    shape, mapping = (JOINS | OTHERS)[way]
    layout = h5py.VirtualLayout(shape, "f8" if way == "converted" else ROWS.dtype)
    for k, values in enumerate(ROWS):
        with h5py.File(path.with_name(f"{k}.h5"), "w") as file:
            file.create_dataset("x", data=values, compression="gzip" if k % 2 else None)
        source, (where, taken) = h5py.VirtualSource(f"{k}.h5", "x", values.shape), mapping(k)
        layout[where] = source if taken is None else source[taken]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("v", layout, fillvalue=-1)
    if way in JOINS:
        monkeypatch.setattr(fallback, "read", lambda *_: pytest.fail("read through h5py"))
    dataset = sl.Hdf5Dataset(path, "v")
    for _ in range(2):
        with h5py.File(path) as file:
            expected = file["v"][...]
        samples = dataset.__getitems__(range(len(expected))[::-1])
        np.testing.assert_array_equal([sample["v"] for sample in samples], expected[::-1])
        assert_rows(path, ("v", np.s_[..., 3:9]), expected[..., 3:9])
        with h5py.File(path.with_name("2.h5"), "r+") as file:
            file["x"][...] += 1000


def test_more_virtual_sources_and_links_than_may_be_open(path):
    for k in range(120):
        with h5py.File(path.with_name(f"{k}.h5"), "w") as file:
            file["x"] = [k + 1]
    write_virtual(path, [f"{k}.h5" for k in range(120)])
    with h5py.File(link := path.with_name("link.h5"), "w") as file:
        file["v"] = h5py.ExternalLink(path.name, "v")
        for k in range(120):
            file[f"s{k:03}"] = h5py.ExternalLink(f"{k}.h5", "/")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 90, limits[1]))
    try:
        for file in path, link:
            samples = sl.Hdf5Dataset(file, "v").__getitems__(range(120))
            assert [sample["v"].item() for sample in samples] == list(range(1, 121))
        samples = sl.Hdf5Dataset(link, "x", samples="groups").__getitems__(range(120))
        assert [sample["x"].item() for sample in samples] == list(range(1, 121))
        with pytest.raises(sl.DataError, match="ulimit"):
            sl.Hdf5Dataset(path, "v", samples="files")[0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_layouts_that_only_h5py_reads(path):
    values = np.arange(6 * 400, dtype=">i4").reshape(6, 20, 20)
    with h5py.File(path.with_name("other.h5"), "w") as other:
        other["x"] = values
    with h5py.File(path, "w", libver="latest") as file:
        file["linked"] = h5py.ExternalLink("other.h5", "x")
        file["soft"] = h5py.SoftLink("/linked")
        layout = h5py.VirtualLayout(values.shape, values.dtype)
        layout[...] = h5py.VirtualSource("other.h5", "x", values.shape)
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", data=values, external=str(path.with_name("raw.bin")))
        file.create_dataset("sideways", data=values, chunks=(2, 7, 7), maxshape=(6, None, 20))
        file.create_dataset("scaled", data=values.astype("i4"), scaleoffset=0)
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=values, dcpl=compact)
        names = list(file)
        file.create_dataset("unwritten", (2, 99), "f4", fillvalue=2.5)
    for name in names:
        assert_rows(path, name, values)
        assert_rows(path, (name, np.s_[3, 9:2:-2]), values[:, 3, 9:2:-2])
        assert_rows(path, name, [values], samples="files")
    assert_rows(path, "unwritten", np.full((2, 99), 2.5, "f4"))
