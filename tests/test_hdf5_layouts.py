"""Whatever way an array is stored, we give what h5py gives."""

import itertools
import os
import time
import zlib

import h5py
import numpy as np
import pytest
import torch

import torch_sciload as sl
from torch_sciload.hdf5 import filters, probe

NUMBERS = ["?", "i1", "u1"] + [
    order + kind
    for order in "<>"
    for kind in ["i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
]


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
    options["dcpl"] = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if rng.random() < 0.3:  # this gives unfiltered chunks another kind of table
        options["dcpl"].set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    array = group.create_dataset(name, shape, values.dtype, **options)
    written = tuple(slice(rng.integers(size) * (rng.random() < 0.15), None) for size in shape)
    array[written] = values[written]
    if rng.random() < 0.2 and maxshape[0] != shape[0]:
        array.resize(shape[0] + 7, 0)
        array[shape[0] :] = 1
        array.resize(shape[0], 0)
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


def test_generated_layouts_give_the_same_through_h5py(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "_is_direct", lambda *_: False)
    for seed in range(25):
        check_generated_layout(tmp_path, seed)


def read_all(path, field, **options):
    """Every sample, read as one batch and again one at a time."""
    dataset = sl.Hdf5Dataset(path, {"x": field}, **options)
    batch = [sample["x"] for sample in dataset.__getitems__(range(len(dataset)))]
    for index, value in enumerate(batch):
        alone = dataset[index]["x"]
        if isinstance(value, str):
            assert alone == value
        else:
            assert_same(alone, value.numpy())
    return batch


def assert_rows(path, field, expected, **options):
    for found, wanted in zip(read_all(path, field, **options), expected, strict=True):
        if isinstance(wanted, str):
            assert found == wanted
        else:
            assert_same(found, wanted)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


@pytest.fixture(params=["plain", "chunked", "h5py"])
def storage(request):
    """Options of create_dataset for each way that we read."""
    if request.param == "h5py":
        request.getfixturevalue("monkeypatch").setattr(probe.chunks, "describe", lambda *_: None)
    else:
        request.getfixturevalue("direct")
    return {} if request.param == "plain" else {"chunks": True, "compression": "gzip"}


def test_members_of_compound_types(path, storage):
    inner = np.dtype([("a", ">i2"), ("b", "<f4", (2, 3))])
    table = np.zeros((5, 2), np.dtype([("id", "u1"), ("at", inner), ("tag", "S4")], align=True))
    table["id"], table["at"]["a"], table["tag"] = [7, 9], np.arange(10).reshape(5, 2), [b"x", b"yz"]
    table["at"]["b"] = np.arange(60).reshape(5, 2, 2, 3)
    with h5py.File(path, "w") as file:
        file.create_dataset("t", data=table, **storage)
    assert_rows(path, ("t", "id"), table["id"])
    assert_rows(path, ("t", "at", "a"), table["at"]["a"])
    assert_rows(path, ("t", "at", "b", np.s_[1, :, [2, 0]]), table["at"]["b"][:, 1][..., [2, 0]])
    assert_rows(path, ("t", "tag", 1), ["yz"] * 5)


def test_a_member_is_read_directly_whatever_its_neighbours(path, storage):
    row = h5py.h5t.create(h5py.h5t.COMPOUND, 13)
    row.insert(b"z", 5, h5py.h5t.IEEE_F64BE)
    row.insert(b"good", 0, h5py.h5t.STD_B8LE)  # a bool, as PyTables has it
    with h5py.File(path, "w") as file:
        row.commit(file.id, b"row")
        table = file.create_dataset("t", (3,), file["row"], **storage)
        table[...] = np.array([(0.5, 1), (1.5, 0), (2.5, 1)], [("z", "f8"), ("good", "u1")])
    assert_rows(path, ("t", "z"), np.float64([0.5, 1.5, 2.5]))


def test_a_member_of_each_item_of_an_array(path):
    table = np.zeros(3, [("id", "u1"), ("hits", [("t", "<i2"), ("e", ">f8")], (2,))])
    table["hits"]["e"] = np.arange(6).reshape(3, 2)
    with h5py.File(path, "w") as file:
        file["t"] = file.attrs["t"] = table
    assert_rows(path, ("t", "hits", "e"), table["hits"]["e"])
    for name in "t", "@t":
        assert_rows(path, (name, "hits", "e"), [table["hits"]["e"]], samples="files")


def test_enumerations_and_array_types(path, storage):
    values = np.arange(24, dtype=">f4").reshape(4, 2, 3)
    with h5py.File(path, "w") as file:
        colour = h5py.enum_dtype({"red": 0, "blue": 42}, "i2")
        file.create_dataset("enum", data=[42, 0], dtype=colour, **storage)
        file.create_dataset("array", (4,), np.dtype((">f4", (2, 3))), **storage)[...] = values
    assert_rows(path, "enum", np.int16([42, 0]))
    assert_rows(path, "array", values)
    assert_rows(path, ("array", np.s_[1, ::-1]), values[:, 1, ::-1])


@pytest.mark.parametrize("userblock", [0, 1024])
def test_variable_length_rows_and_text(path, storage, userblock):
    spectra = [np.arange(n, dtype="f4") + n for n in (3, 0, 5000, 1, 70_000, *range(300))]
    names = ["M31", "", "Ωmega Cen", "x" * 9000]
    with h5py.File(path, "w", userblock_size=userblock) as file:
        flux = file.create_dataset("flux", (len(spectra) + 1,), h5py.vlen_dtype("f4"), **storage)
        for k, spectrum in enumerate(spectra):
            flux[k] = spectrum
        file.create_dataset("name", data=names, **storage)
        file.create_dataset("pairs", data=[["a", "b"], ["c", "d"]], **storage)
        file.create_dataset("fixed", data=np.array([b"ab", b"cdef", b""]), **storage)
    assert_rows(path, "flux", [*spectra, np.float32([])])  # the last was never written
    assert_rows(path, "name", names)
    assert_rows(path, ("pairs", 1), ["b", "d"])
    assert_rows(path, "fixed", ["ab", "cdef", ""])
    with pytest.raises(sl.DataError, match="row 0: 'pairs'.*Choose one"):
        read_all(path, "pairs")


def test_variable_length_rows_in_files_with_different_user_blocks(tmp_path, direct):
    for userblock in 0, 512:
        with h5py.File(tmp_path / f"{userblock}.h5", "w", userblock_size=userblock) as file:
            file["name"] = [str(userblock)]
    assert_rows(tmp_path, "name", ["0", "512"])


def test_a_chunks_own_filter_mask_is_honoured(path, direct):
    values = np.arange(4 * 50, dtype=">i4").reshape(4, 50)
    with h5py.File(path, "w") as file:
        options = {"chunks": (1, 50), "compression": "gzip", "shuffle": True}
        array = file.create_dataset("x", values.shape, values.dtype, **options)
        for mask, row in enumerate(values):
            data = row.view("u1").reshape(-1, 4)
            data = data.tobytes() if mask & 1 else data.T.tobytes()
            array.id.write_direct_chunk((mask, 0), data if mask & 2 else zlib.compress(data), mask)
        np.testing.assert_array_equal(array[...], values)
    assert_rows(path, "x", values)


@pytest.mark.parametrize("order", [*itertools.permutations(["deflate", "shuffle", "fletcher32"])])
def test_filters_in_any_order(path, direct, order):
    values = np.random.default_rng(0).integers(0, 1 << 40, (3, 70_001))
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((1, values.shape[1]))
    for name in order:
        getattr(creation, f"set_{name}")()
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, dcpl=creation)
    assert_rows(path, "x", values)


def test_each_chunk_is_decoded_once_a_batch(path, monkeypatch):
    values = np.arange(8 * 2 * 100.0).reshape(8, 2, 100)
    with h5py.File(path, "w") as file:
        file.create_dataset("tall", data=values, chunks=(4, 1, 100), compression="gzip")
        file.create_dataset("flat", data=values, chunks=(1, 2, 100), compression="gzip")
        file["a/own"] = file["b/own"] = 1
    decode, counts = filters.decode_chunks, []
    monkeypatch.setattr(filters, "decode_chunks", lambda *a: counts.append(len(a[0])) or decode(*a))
    for fields, chunks in [
        ({"x": "tall"}, 4),
        ({"x": "flat"}, 4),
        ({"x": ("flat", 0), "y": ("flat", 1)}, 4),
    ]:
        counts.clear()
        sl.Hdf5Dataset(path, fields).__getitems__([7, 0, 1, 7, 5])
        assert sum(counts) == chunks
    counts.clear()
    probe.chunks.forget()
    sl.Hdf5Dataset(path, ["own", "/flat"], samples="groups").__getitems__([0, 1])
    assert sum(counts) == 8


@pytest.mark.parametrize("options", [{}, {"chunks": (1, 400)}, {"scaleoffset": 0}])
def test_unwritten_values_with_no_fill_are_zeros_not_old_memory(path, options):
    with h5py.File(path, "w") as file:
        file["before"] = np.full((6, 400), 9, "i4")
        file.create_dataset("x", (6, 400), "i4", fill_time="never", **options)
    read_all(path, "before")
    assert_rows(path, "x", np.zeros((6, 400), "i4"))


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_soft_links_and_committed_types(path, storage, libver):
    values = np.arange(6 * 400, dtype=">f4").reshape(6, 400)
    with h5py.File(path, "w", libver=libver, userblock_size=512) as file:
        file["type"], file["x"] = values.dtype, values + 1
        file.create_dataset("a/x", data=values, dtype=file["type"], **storage)
        file["a/near"], file["b"] = h5py.SoftLink("x"), h5py.SoftLink("a")
        file["far"], file["loop"] = h5py.SoftLink("/b/near"), h5py.SoftLink("loop")
    for name in "a/x", "a/near", "b/near", "far":
        assert_rows(path, name, values)
    with pytest.raises(sl.DataError, match="'loop'"):
        read_all(path, "loop")


def test_a_file_that_its_swmr_writer_never_closed(path, direct):
    values = np.arange(6 * 400, dtype="f4").reshape(6, 400)
    with h5py.File(live := path.with_name("live.h5"), "w", libver="latest") as file:
        options = {"chunks": (4, 400), "maxshape": (None, 400), "compression": "gzip"}
        array = file.create_dataset("x", (0, 400), "f4", **options)
        file.swmr_mode = True
        for rows in 3, 6:
            array.resize(rows, 0)
            array[...] = values[:rows]
            array.flush()
            path.write_bytes(live.read_bytes())
            assert_rows(path, "x", values[:rows])


def test_a_file_that_is_cut_short_or_half_written_is_refused(path):
    with h5py.File(path, "w", libver="latest", userblock_size=1024) as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_B8LE, h5py.h5s.create_simple((6, 400)))
        file["x"][...] = 1
        file.flush()
        with pytest.raises(sl.DataError, match="data.h5: the file is open for writing"):
            read_all(path, "x")
    os.truncate(path, path.stat().st_size - 500)
    with pytest.raises(sl.DataError, match="data.h5: HDF5 cannot read it"):
        read_all(path, "x")


def test_an_attribute_of_text_with_no_shape_is_the_empty_text(path):
    with h5py.File(path, "w") as file:
        file.attrs.update(title=h5py.Empty("S1"), number=h5py.Empty("f4"))
    assert_rows(path, "@title", [""], samples="files")
    with pytest.raises(sl.DataError, match="empty, with no shape"):
        read_all(path, "@number", samples="files")


def test_types_that_need_conversion(path):
    twelve_bits = h5py.h5t.STD_I16BE.copy()
    twelve_bits.set_precision(12)
    cases = {"narrow": (twelve_bits, "i2", -5), "bits": (h5py.h5t.STD_B8LE, "u1", 5)}
    cases["flags"] = h5py.h5t.STD_B16BE, "u2", 258
    if hasattr(h5py.h5t, "COMPLEX_IEEE_F32LE"):
        cases["complex"] = h5py.h5t.COMPLEX_IEEE_F32LE, "c8", 1 + 2j
    with h5py.File(path, "w", libver="latest") as file:
        for name, (stored, _, value) in cases.items():
            h5py.h5d.create(file.id, name.encode(), stored, h5py.h5s.create_simple((2, 300)))
            file[name][...] = np.full((2, 300), value, file[name].dtype)
    for name, (_, dtype, value) in cases.items():
        assert_rows(path, name, np.full((2, 300), value, dtype))


def test_groups_that_differ_only_in_chunks_filters_or_fill_are_told_apart(path, direct):
    ways = [{}, {"chunks": (30,)}, {"fillvalue": 4}, {"compression": "lzf"}, {"shuffle": True}]
    for libver in "earliest", "latest":
        with h5py.File(path, "w", libver=libver) as file:
            for k, way in enumerate(ways * 2):
                array = file.create_dataset(f"{k}/x", (100,), "i4", **{"chunks": (50,)} | way)
                array[:45] = np.arange(45) + k
            expected = [group["x"][...] for group in file.values()]
        assert_rows(path, "x", expected, samples="groups")


def test_long_doubles_are_rounded_only_on_request(path):
    if np.dtype(np.longdouble).itemsize == 8:
        pytest.skip("long doubles are doubles here")
    with h5py.File(path, "w") as file:
        file["x"] = np.longdouble([[1, 2], [3, 4]]) / 3
    with pytest.raises(sl.DataError, match="long doubles.*float64"):
        read_all(path, "x")
    assert_rows(path, "x", np.float64([[1, 2], [3, 4]]) / 3, dtype=torch.float64)


@pytest.mark.parametrize("options", [{}, {"chunks": (1, 300, 300), "compression": "lzf"}])
def test_large_samples_on_several_threads(path, direct, options):
    values = np.arange(3 * 900 * 900, dtype=">i4").reshape(3, 900, 900)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)
    assert_rows(path, "x", values, threads=3)
    assert_rows(path, ("x", np.s_[5:800, 7:70]), values[:, 5:800, 7:70], threads=3)
    assert_rows(path, "x", [values], samples="files", threads=3)


def test_conduits_own_types_agree_with_h5py(corpus):
    path, arrays = corpus / "jag/conduit_types.hdf5", {}
    with h5py.File(path) as file:
        file.visititems(lambda name, node: arrays.update({name: node}))
        arrays = {n: a[...] for n, a in arrays.items() if getattr(a, "shape", None) is not None}
    assert len(arrays) > 10
    for name, values in arrays.items():
        wanted = values.tobytes().partition(b"\0")[0].decode() if values.dtype == "S1" else values
        assert_rows(path, name, [wanted], samples="files")
