"""LBANN's sample lists: every form, read and written, and whatever else may be in the file."""

import gzip
import os
import random
import time

import h5py
import pytest

import torch_sciload as sl
from torch_sciload.explore.synthetic_jag import write_conduit
from torch_sciload.hdf5.lbann.sample_list import FORMS, read_sample_list

LISTS = {
    "CONDUIT_HDF5_INCLUSION": "4 1 2\n.\na.h5 2 1 s2 s0\n/b.h5 2 0 t0 t1\n",
    "CONDUIT_HDF5_EXCLUSION": "4 1 2\n.\na.h5 2 1 s1\n/b.h5 2 0\n",
    "MULTI-SAMPLE_INCLUSION": "4 1 2\n.\nlabels.txt\na.h5 2 1 s2 s0\nb.h5 2 0 t0 t1\n",
    "MULTI-SAMPLE_EXCLUSION": "4 1 2\n.\nlabels.txt\na.h5 2 1 s1\nb.h5 2 0\n",
    "MULTI-SAMPLE_INCLUSION_V2": "4 2\n.\na.h5 2 s2 s0\nb.h5 2 t0 t1\n",
}


@pytest.fixture
def folder(tmp_path):
    for file, samples in ("a.h5", {"s2": 2, "s1": 1, "s0": 0}), ("b.h5", {"t0": 10, "t1": 11}):
        write_conduit(tmp_path / file, {name: {"inputs": {"x": x}} for name, x in samples.items()})
    return tmp_path


def opened(path, **options):
    return sl.JagDataset(path, images=[], scalars=[], **options)


def values(path, **options):
    dataset = opened(path, **options)
    return [dataset[k]["inputs"].item() for k in range(len(dataset))]


@pytest.mark.parametrize("form", LISTS)
def test_every_form_selects_the_same_samples_however_it_was_saved(folder, form):
    text = f"{form}\n{LISTS[form]}"
    for data in (
        text.encode(),
        gzip.compress(text.encode()),
        text.replace(form, form.lower()).replace("\n", " \r\n").encode("utf-8-sig"),
        text.replace(" ", "\t ").replace("\n", "\n\n").encode(),
    ):
        (folder / "list.txt").write_bytes(data)
        assert values(folder / "list.txt") == [2, 0, 10, 11]


def test_whole_files_nested_names_and_ranges(tmp_path):
    write_conduit(tmp_path / "x.h5", {"inputs": {"x": 5}})
    numbered = {f"{k:02}": {"inputs": {"x": k}} for k in range(12)}
    write_conduit(tmp_path / "c.h5", numbered | {"RUN": numbered})
    path = tmp_path / "list"
    path.write_text("SINGLE-SAMPLE\n1\n.\nlabels.txt\nx.h5\n")
    assert values(path) == [5]
    path.write_text("MULTI-SAMPLE_INCLUSION_V2\n6 1\n.\nc.h5 6 08 ... 11 01 RUN/03\n")
    assert values(path) == [8, 9, 10, 11, 1, 3]
    opened(path).write_sample_list(tmp_path / "again")
    assert values(tmp_path / "again") == [8, 9, 10, 11, 1, 3]
    with pytest.raises(sl.UsageError, match="cannot name"):
        opened(path).write_sample_list(tmp_path / "again", form="CONDUIT_HDF5_EXCLUSION")


def test_several_lists_are_joined_as_datasets(folder):
    opened(folder).write_sample_list(path := folder / "list")
    assert len(opened(path) + opened(path)) == 10
    with pytest.raises(sl.UsageError, match="Give it alone"):
        opened([path, path])


def test_base_dir_relocates_a_list(folder):
    (path := folder / "list").write_text("MULTI-SAMPLE_INCLUSION_V2\n1 1\n/gone\n/b.h5 1 t1\n")
    assert values(path, base_dir=folder) == [11]
    with pytest.raises(sl.DataError, match="list, line 3.*/gone.*base_dir"):
        opened(path)
    path.write_text(path.read_text().replace("/gone", "memory://data"))
    with pytest.raises(sl.DataError, match="URL.*base_dir"):
        opened(path)


@pytest.mark.parametrize(
    ("name", "count", "last"),
    [
        ("exagan_inclusive.sample_list", 30, "/here/test_data_sigma_1.1.h5"),
        ("exagan_exclusive.sample_list", 30, "/here/test_data_sigma_1.1.h5"),
        ("hrrl_test.sample_list", 18, "/here/h5out_51.h5"),
        ("ras_lipid_exclusive.txt", 520 + 586 + 535, "/here/8/3/pfpatch_000001304417_sig1.hdf5"),
    ],
)
def test_lbanns_own_lists_open_without_their_files(corpus, name, count, last):
    dataset = sl.Hdf5Dataset(corpus / "jag/sample_lists" / name, "x", base_dir="/here")
    assert (len(dataset), dataset.files[-1]) == (count, last)


@pytest.mark.parametrize("name", ["list.txt", "list.gz"])
@pytest.mark.parametrize("form", LISTS)
def test_a_written_list_is_in_lbanns_layout(folder, form, name):
    opened(folder).write_sample_list(folder / name, [4, 0, 2, 3], form=form)
    data = (folder / name).read_bytes()
    text = (gzip.decompress(data) if name.endswith(".gz") else data).decode()
    assert text == f"{form}\n{LISTS[form]}".replace("/b", "b").replace("\n.\n", f"\n{folder}\n")


def test_writing_a_list_never_destroys_another_file_or_garbles_a_name(folder):
    with pytest.raises(sl.UsageError, match="not a sample list"):
        opened(folder).write_sample_list(folder / "a.h5")
    write_conduit(folder / "c.h5", {"two words": {"inputs": {"x": 1}}})
    with pytest.raises(sl.UsageError, match="two words"):
        opened(folder).write_sample_list(folder / "list")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("CONDUIT_HDF5_INCLUSIVE\n1 0 1\n.\n", "line 1: .*not a type"),
        ("My samples\nCONDUIT_HDF5_INCLUSION\n", "line 1: 'My samples'"),
        ("CONDUIT_HDF5_INCLUSION\n1,0,1\n.\n", "line 2: expected 3 whole"),
        ("CONDUIT_HDF5_INCLUSION\n1 0 1\n", "line 3: the list ends"),
        ("CONDUIT_HDF5_INCLUSION\n1 0 2\n.\na.h5 1 0 s0\n", "line 2: this counts 2 files"),
        ("CONDUIT_HDF5_INCLUSION\n2 0 1\n.\n\na.h5 2 0 s0\n", "line 5: .*counts 2.*names 1"),
        ("CONDUIT_HDF5_INCLUSION\n2 0 1\n.\na.h5 2 0 s0 ... s1\n", "line 4: .*not a range"),
        ("CONDUIT_HDF5_INCLUSION\n2 0 1\n.\na.h5 2 0 0 ... 99999999999\n", "line 4: ranges may"),
        ("CONDUIT_HDF5_EXCLUSION\n1 2 1\n.\na.h5 1 2 s0 s0\n", "line 4: .*1 distinct"),
        ("CONDUIT_HDF5_EXCLUSION\n1 0 1\n.\na.h5 99999999999 0\n", "line 4: .*at most"),
        ("CONDUIT_HDF5_EXCLUSION\n2 1 1\n.\na.h5 2 1 s9\n", "a.h5.*excludes 's9'"),
        ("CONDUIT_HDF5_EXCLUSION\n1 1 1\n.\na.h5 1 1 s0\n", "a.h5.*includes 1 samples"),
        ("CONDUIT_HDF5_EXCLUSION\n4 0 2\n.\na.h5 3 0\nc.h5 1 0\n", "c.h5: cannot open"),
        ("CONDUIT_HDF5_INCLUSION\n1 0 1\n.\na.h5 1 0 s9\n", "a.h5, sample 's9'.*no such sample"),
        ("CONDUIT_HDF5_INCLUSION\n2 0 1\n.\na.h5 2 0 s0 s9\n", "a.h5, sample 's9'.*no such sample"),
    ],
)
def test_a_malformed_list_is_explained(folder, text, message):
    (folder / "list").write_text(text)
    with pytest.raises(sl.DataError, match=message):
        values(folder / "list")


@pytest.mark.parametrize("form", ["INCLUSION", "EXCLUSION"])
def test_a_million_listed_samples_need_only_the_first_bundle(tmp_path, form):
    names = [f"s{k}" for k in range(1000)]
    with h5py.File(tmp_path / "0.h5", "w", track_order=True) as file:
        file["s0/inputs/x"] = 7
        for name in names[1:]:
            file[name] = file["s0"]
    tail = " ".join(names) * (form == "INCLUSION")
    lines = [f"CONDUIT_HDF5_{form}", "1000000 0 1000", "."]
    (tmp_path / "list").write_text(
        "\n".join(lines + [f"{k}.h5 1000 0 {tail}" for k in range(1000)])
    )
    dataset = opened(tmp_path / "list", subset=lambda total: range(1, total, 2))
    assert (len(dataset), dataset[499]["inputs"].item()) == (500_000, 7)
    assert dataset.origin(499).endswith("'s999'")


def test_fuzzed_lists_give_samples_or_our_error(folder):
    rng, path = random.Random(0), folder / "list"
    seeds = [f"{form}\n{text}".encode() for form, text in LISTS.items()]
    seeds += [
        b"SINGLE-SAMPLE\n1\n.\nl\na.h5\n",
        b"MULTI-SAMPLE_INCLUSION_V2\n4 1\n.\na.h5 4 0 ... 3",
    ]
    words = [b"...", b"\n", b" ", b"\0", b"\xff", b"\r", b"/", b"..", b"0", b"-1", b"9" * 30, b"~x"]
    words += [
        b"999999",
        b"\xc2\x85",
        b"\x1f\x8b",
        b"x" * 5000,
        b"@",
        b"s1",
        *map(str.encode, FORMS),
    ]
    end, rounds, read = time.process_time() + float(os.environ.get("SCILOAD_FUZZ_SECONDS", 1)), 0, 0
    while rounds < 300 or time.process_time() < end:
        data, rounds = bytearray(rng.choice(seeds)), rounds + 1
        for _ in range(rng.randint(1, 3)):
            if rng.random() < 0.1:
                data = bytearray(gzip.compress(data, mtime=0))
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 1, 2, 9])] = rng.choice(
                [*words, b"", rng.randbytes(1)]
            )
        path.write_bytes(data)
        try:
            groups = read_sample_list(path)
            assert groups.counts.min() >= 0
            assert opened(path)[rng.randrange(len(groups))]["inputs"].item() in (0, 1, 2, 10, 11)
            read += 1
        except sl.SciloadError:
            pass
    assert read
