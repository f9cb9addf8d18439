import gzip
import io
import os
import pickle
import time
import warnings

import numpy as np
import pytest
import torch
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from torch.utils.data import DataLoader

import torch_sciload as sl

same = np.testing.assert_array_equal
Column = fits.Column


def write(path, *columns, kind=fits.BinTableHDU, **cards):
    """``cards`` are set afterwards, so that astropy neither applies nor corrects them."""
    out = io.BytesIO()
    fits.HDUList([fits.PrimaryHDU(), kind.from_columns(columns)]).writeto(out)
    rest = io.BytesIO(out.getvalue()[2880:])
    header = fits.Header.fromfile(rest)
    header.update(cards)
    path.write_bytes(out.getvalue()[:2880] + header.tostring().encode() + rest.read())
    return path


def everything(dataset, order=None):
    return list(dataset.__getitems__(list(range(len(dataset)) if order is None else order)))


def column(dataset, name="a"):
    return sl.collate(everything(dataset))[name].numpy()


def assert_cell(got, want):
    want = np.asarray(want)
    if want.dtype.kind in "SU":
        assert got.split("\n") == [text.rstrip() for text in want.astype(str).ravel()]
    else:
        same(got.numpy(), want.astype(want.dtype.newbyteorder("=")), strict=True)


def varied(rng, rows):
    """Columns of every form, some too wide to be read together."""

    def numbers(dtype, *shape):
        if dtype == "?":
            return rng.random(shape) < 0.5
        if dtype[0] in "fc":
            return (rng.normal(size=shape) * (1 + 2j if dtype[0] == "c" else 1)).astype(dtype)
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)

    columns = []
    dtypes = "? u1 i2 i4 i8 f4 f8 c8 c16 u2 u4 u8"
    for letter, dtype in zip("LBIJKEDCMIJK", dtypes.split()):
        zero = 1 << 8 * int(dtype[1:]) - 1 if dtype[0] == "u" and letter != "B" else None
        shape = [(), (3,), (2, 1, 3), (2, 600)][rng.integers(4)]
        dim = str(shape[::-1]) if len(shape) > 1 else None
        form, values = f"{int(np.prod(shape))}{letter}", numbers(dtype, rows, *shape)
        columns.append(Column(dtype.replace("?", "on"), form, bzero=zero, dim=dim, array=values))
        if zero is None and letter != "L":
            cells = np.empty(rows, object)
            cells[:] = [numbers(dtype, n) for n in rng.integers(0, 9, rows)]
            columns.append(Column(f"v{dtype}", f"{rng.choice(['P', 'Q'])}{letter}()", array=cells))
    columns.append(Column("bits", "11X", array=numbers("?", rows, 11)))
    columns.append(Column("text", "7A", array=rng.choice(["", " a b", "1234567"], rows)))
    words = rng.choice(["x", "abc"], (rows, 2))
    columns.append(Column("words", "6A", dim="(3,2)", array=words))
    return [columns[k] for k in rng.permutation(len(columns))]


@pytest.mark.parametrize("seed", range(8))
def test_shuffled_rows_of_varied_tables_match_astropy(tmp_path, seed):
    rng = np.random.default_rng(seed)
    paths = [write(tmp_path / f"{k}.fits", *varied(rng, 3 + 2 * k)) for k in range(1 + seed % 3)]
    if seed % 4 == 1:
        paths[0].write_bytes(gzip.compress(paths[0].read_bytes()))
    tables = [fits.getdata(path) for path in paths]
    rows = [(table, row) for table in tables for row in range(len(table))]
    names = None if seed < 4 else rng.choice(tables[0].names, 5, replace=False)
    dataset = sl.FitsTableDataset(paths, names, threads=2)
    order = rng.integers(0, len(rows), 30).tolist()
    assert len(dataset) == len(rows)
    assert list(dataset[0]) == list(tables[0].names if names is None else names)
    for index, sample in [*zip(order, everything(dataset, order)), (-1, dataset[-1])]:
        table, row = rows[index]
        for name, got in sample.items():
            assert_cell(got, table[name][row])


@pytest.mark.parametrize("chosen", [slice(None), slice(3)])
def test_whole_tables_match_astropy(tmp_path, chosen):
    for k, rows in enumerate([40, 1, 40, 9]):
        columns = [c for c in varied(np.random.default_rng(k), rows) if c.name[0] != "v"]
        write(tmp_path / f"{k}.fits", *sorted(columns, key=lambda c: c.name)[chosen])
    dataset = sl.FitsTableDataset(tmp_path, samples="files")
    for _ in "first", "indexed":
        for sample, path in zip(everything(dataset), dataset.files, strict=True):
            for name, got in sample.items():
                assert_cell(got, fits.getdata(path)[name])


def test_the_corpus_matches_astropy(corpus):
    checked = 0
    for path in sorted((corpus / "fits").glob("*__*")):
        with warnings.catch_warnings(action="ignore"), fits.open(path) as hdus:
            for index, hdu in enumerate(hdus):
                if type(hdu) not in (fits.BinTableHDU, fits.TableHDU):
                    continue
                if hdu.header.get("ZTABLE"):
                    with pytest.raises(sl.DataError, match="funpack"):
                        sl.FitsTableDataset(path, hdu=index)
                    continue
                text = isinstance(hdu, fits.TableHDU)  # astropy leaves a binary table's markers
                nulls = {c.name: 0 if text else c.null for c in hdu.columns if c.null is not None}
                nulls = {n: v for n, v in nulls.items() if hdu.data[n].dtype.kind == "i"}
                dataset = sl.FitsTableDataset(path, hdu=index, nulls=nulls)
                assert (len(dataset), list(dataset.outputs)) == (len(hdu.data), hdu.columns.names)
                order = np.random.default_rng(0).permutation(len(dataset))[:100]
                for row, sample in zip(order, everything(dataset, order)):
                    for name, got in sample.items():
                        assert_cell(got, hdu.data[name][row])
                fixed = [c.name for c in hdu.columns if "P" not in c.format]
                whole = sl.FitsTableDataset(path, fixed, hdu=index, nulls=nulls, samples="files")
                for name, got in whole[0].items():
                    assert_cell(got, hdu.data[name])
                checked += 1
    assert checked >= 25


@pytest.mark.parametrize("workers", [0, 2])
def test_spectra_reach_the_batch(tmp_path, workers):
    flux = np.random.default_rng(0).normal(size=(300, 4000)).astype("f4")
    for k, part in enumerate(np.split(np.arange(300), [0, 100, 130])):
        table = Table({"ID": 2**62 + part, "FLUX": flux[part], "NAME": part.astype("U3")})
        table.write(tmp_path / f"{k}.fits")
    dataset = sl.FitsTableDataset(tmp_path, {"flux": "flux", "id": "Id", "name": "NAME"})
    dataset = pickle.loads(pickle.dumps(dataset))
    batches = list(DataLoader(dataset, 200, shuffle=True, num_workers=workers))
    rows = torch.cat([batch["id"] for batch in batches]).numpy() - 2**62
    same(torch.cat([batch["flux"] for batch in batches]).numpy(), flux[rows], strict=True)
    assert batches[0]["name"] == list(map(str, rows[:200])) and sorted(rows) == list(range(300))
    assert dataset.origin(101).endswith("2.fits, row 1")


@pytest.mark.parametrize("options", [{}, {"cache": True}, {"dtype": "float32"}])
@pytest.mark.parametrize("samples", ["rows", "files"])
def test_ragged_samples_are_padded_on_request(tmp_path, samples, options):
    curves = [np.arange(n, dtype="f4") for n in (3, 0, 50_000, 2)]
    if samples == "rows":
        write(tmp_path / "a.fits", Column("a", "PE()", array=np.array(curves, object)))
    for k, curve in enumerate(curves * (samples == "files")):
        write(tmp_path / f"{k}.fits", Column("b", "D", array=curve), Column("a", "E", array=curve))
    dataset = sl.FitsTableDataset(tmp_path, "a", samples=samples, **options)
    with pytest.raises(sl.BatchError, match="ragged"):
        next(iter(DataLoader(dataset, 4)))
    (batch,) = DataLoader(dataset, 4, collate_fn=sl.Collate(pad={"a": -1}))
    for row, valid, curve in zip(batch["a"], batch["a_valid"], curves, strict=True):
        assert_cell(row[valid], curve)


@pytest.mark.parametrize(
    ("form", "stored", "cards", "want", "dtype"),
    [
        ("I", [1, 2], {"TSCAL1": 0.1, "TZERO1": 5}, [0.1 + 5, 0.2 + 5], "f8"),
        ("E", [0.25], {"TZERO1": 2450868.5}, [2450868.75], "f8"),
        ("C", [1j], {"TSCAL1": 2, "TZERO1": 1}, [1 + 2j], "c16"),
        ("B", [0, 255], {"TZERO1": -128}, [-128, 127], "i1"),
        ("I", [-(2**15)], {"TZERO1": 32768.0, "TSCAL1": 1.0}, [0], "u2"),
        ("K", [2**63 - 1], {"TZERO1": 2**63}, [2**64 - 1], "u8"),
        ("I", [7, -9], {"TNULL1": -9}, [7, np.nan], "f4"),
        ("J", [2**31 - 1, 0], {"TNULL1": 0}, [2**31 - 1, np.nan], "f8"),
        ("K", [2**62 + 1], {"TNULL1": 0}, [2**62 + 1], "i8"),
        ("B", [255], {"TNULL1": -1}, [255], "f4"),
        ("I", [4, 2], {"TNULL1": 4, "TSCAL1": 2}, [np.nan, 4], "f8"),
        ("I", [-32768, 0], {"TNULL1": -32768, "TZERO1": 32768}, [np.nan, 32768], "f4"),
        ("I", [32767, -1], {"TNULL1": 32767, "TZERO1": 32768}, [np.nan, 32767], "f4"),
        ("B", [0, 128], {"TNULL1": 0, "TZERO1": -128}, [np.nan, 0], "f4"),
        ("E", [0], {"TNULL1": 0}, [0], "f4"),
        ("5B", [[1, 2, 3, 4, 5]], {"TDIM1": "( 2, 2)"}, [[[1, 2], [3, 4]]], "u1"),
        ("PI()", [[1, 2, 3, 4]], {"TDIM1": "(2,2)", "TSCAL1": 2}, [[[2, 4], [6, 8]]], "f8"),
        ("PI()", [[-32768, 5]], {"TZERO1": 32768}, [[0, 32773]], "u2"),
        ("PJ()", [[1, 5]], {"TNULL1": 5}, [[1, np.nan]], "f8"),
        ("PB()", [[84, 70]], {"TFORM1": "PL"}, [[True, False]], "?"),
        ("PB()", [[160, 0, 0]], {"TFORM1": "1PX(3)"}, [[True, False, True]], "?"),
    ],
)
def test_physical_values(tmp_path, form, stored, cards, want, dtype):
    path = write(tmp_path / "a.fits", Column("a", form, array=stored), **cards)
    same(column(sl.FitsTableDataset(path)), np.array(want, dtype), strict=True)
    same(column(sl.FitsTableDataset(path, samples="files"))[0], np.array(want, dtype), strict=True)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4"])
def test_what_astropy_masks_is_null(tmp_path, dtype):
    values = np.array([1, 2, 3], dtype)
    Table({"a": MaskedColumn(values, mask=[0, 0, 1])}).write(tmp_path / "a.fits")
    filled = column(sl.FitsTableDataset(tmp_path, nulls={"a": 9}))
    same(filled, np.array([1, 2, 9], dtype), strict=True)
    same(column(sl.FitsTableDataset(tmp_path, nulls={"a": np.nan})), [1, 2, np.nan])
    if dtype[1] == "8":
        with pytest.raises(sl.DataError, match="a.fits, HDU 1, row 2, column 'a': it is null"):
            everything(sl.FitsTableDataset(tmp_path), [2, 0])
        dataset = sl.FitsTableDataset(tmp_path, on_error="skip")
        assert (column(dataset).tolist(), dataset.skipped) == ([1, 2], [2])
    else:
        same(column(sl.FitsTableDataset(tmp_path)), [1, 2, np.nan])


def test_a_null_logical_is_not_false_unless_asked(tmp_path):
    path = write(tmp_path / "a.fits", Column("a", "B", array=[84, 0]), TFORM1="L")
    with pytest.raises(sl.DataError, match="row 1, column 'a': it is null.*nulls="):
        sl.FitsTableDataset(path, samples="files")[0]
    assert column(sl.FitsTableDataset(path, nulls={"a": False})).tolist() == [True, False]
    with pytest.raises(sl.DataError, match="cannot hold -1"):
        sl.FitsTableDataset(path, nulls={"a": -1})[0]


def test_text_ends_at_nul_and_may_be_in_the_heap(tmp_path):
    fixed = np.frombuffer(b"ab\0xy" + "é   ".encode(), "u1").reshape(2, 5)
    columns = Column("a", "5B", array=fixed), Column("b", "PA()", array=["long text", "x"])
    path = write(tmp_path / "a.fits", *columns, TFORM1="5A")
    assert sl.collate(everything(sl.FitsTableDataset(path))) == {
        "a": ["ab", "é"],
        "b": ["long text", "x"],
    }
    assert sl.FitsTableDataset(path, samples="files")[0]["b"] == "long text\nx"


def test_ascii_tables(tmp_path):
    cells = [b" 1.5D2", b"      ", b"  -2e1"], [b"  7", b"  *", b" -1"], [b"ab ", b" c", b""]
    columns = [Column(n, f"A{len(c[0])}", array=c) for n, c in zip("abc", cells)]
    cards = {"TFORM1": "D6.1", "TFORM2": "I3", "TZERO1": 1}
    path = write(tmp_path / "a.fits", *columns, kind=fits.TableHDU, TNULL2="*", **cards)
    dataset = sl.FitsTableDataset(path)
    same(column(dataset), [151, np.nan, -19], strict=True)
    same(column(dataset, "b"), np.array([7, np.nan, -1], "f4"), strict=True)
    assert dataset[1]["c"] == " c"
    write(path, *columns, kind=fits.TableHDU, **cards)
    with pytest.raises(sl.DataError, match=r"row 1, column 'b': b'\*' is no int16"):
        column(dataset)


@pytest.mark.parametrize("samples", ["rows", "files"])
def test_keywords_and_labels_follow_their_files(tmp_path, samples):
    for k in range(3):
        table = fits.BinTableHDU(Table({"a": [k, k]}), fits.Header({"Z": k / 2}), name="SPEC")
        others = [fits.BinTableHDU(Table({"a": [-1]}))] * k
        primary = fits.PrimaryHDU(header=fits.Header({"Z": 9, "OBJECT": f"star {k}"}))
        fits.HDUList([primary, *others, table]).writeto(tmp_path / f"{k}.fits")
    header = {"z": "Z", "first": (0, "Z"), "name": "OBJECT"}
    options = {"header": header, "labels": lambda path: path[-6], "samples": samples}
    dataset = sl.FitsTableDataset(tmp_path, hdu="spec", **options)
    (batch,) = DataLoader(dataset, 6, shuffle=True)
    numbers = batch["label"].tolist()
    assert batch["a"].view(len(numbers), -1)[:, 0].tolist() == numbers == (2 * batch["z"]).tolist()
    assert batch["name"] == [f"star {k}" for k in numbers] and batch["first"].eq(9).all()
    assert dataset.classes == ["0", "1", "2"]


@pytest.mark.parametrize("samples", ["rows", "files"])
def test_a_rewritten_file_gives_new_values_unless_its_samples_have_moved(tmp_path, samples):
    path = write(tmp_path / "a.fits", Column("a", "J", array=[1, 2]), Z=1)
    dataset = sl.FitsTableDataset(path, "a", samples=samples, header=["Z"])
    same(column(dataset).ravel(), [1, 2])
    write(path, Column("b", "3E", array=np.ones((2, 3))), Column("a", "D", array=[3, 4]), Z=2)
    os.utime(path, ns=(1, 1))
    for _ in "changed", "indexed":
        assert (column(dataset).ravel().tolist(), dataset[0]["Z"]) == ([3, 4], 2)
    write(path, Column("a", "J", array=[5]), Z=3)
    if samples == "files":
        assert dataset[0]["a"].tolist() == [5]
    else:
        with pytest.raises(sl.DataError, match="had 2 rows.*now has 1"):
            dataset[0]


def test_a_float_for_nulls_does_not_round_ids(tmp_path):
    path = write(tmp_path / "a.fits", Column("a", "K", null=-1, array=[3, -1, 2**60 + 1]))
    dataset = sl.FitsTableDataset(path, nulls={"a": np.nan})
    assert dataset[0]["a"] == 3 and dataset[1]["a"].isnan()
    with pytest.raises(sl.DataError, match=f"row 2.*would round {2**60 + 1}"):
        dataset[2]


def test_files_that_cannot_be_counted_are_skipped_on_request(tmp_path):
    (tmp_path / "0.fits").write_bytes(b"not FITS")
    write(tmp_path / "1.fits", Column("a", "J", array=[1, 2]))
    write(tmp_path / "2.fits", Column("b", "J", array=[3]))
    dataset = sl.FitsTableDataset(tmp_path, on_error="skip")
    assert column(dataset).tolist() == [1, 2]
    assert list(dataset.skipped_files) == [dataset.files[0], dataset.files[2]]
    with pytest.raises(sl.DataError, match="no column 'c'"):
        sl.FitsTableDataset(tmp_path, "c", on_error="skip")


@pytest.mark.parametrize(
    ("cards", "options", "message"),
    [
        ({}, {"columns": "flux"}, r"no column 'flux'.*\['a', 'v'\]"),
        ({}, {"columns": []}, "Give a name"),
        ({}, {"columns": ["a", 1]}, "Give a name"),
        ({}, {"columns": ["a", "a"]}, "dict of two names"),
        ({}, {"hdu": 0}, "not a table"),
        ({}, {"samples": "groups"}, "Choose from 'rows'"),
        ({}, {"samples": "files"}, "row 1, column 'v': it has 1 values and row 0 has 2"),
        ({}, {"nulls": 0}, "by output"),
        ({}, {"nulls": {"b": 0}}, "nulls names"),
        ({}, {"dtype": "uint8"}, "row 1: cannot convert 'a'"),
        ({"TNULL1": 1}, {"nulls": {"a": 2**40}}, "cannot hold"),
        ({"TTYPE2": "a"}, {}, "2 columns are called 'a'"),
        ({"TFORM1": "K"}, {}, "take 16 bytes, but NAXIS1 is 12"),
        ({"TFORM1": "Z"}, {}, "TFORM1 = 'Z"),
        ({"TFIELDS": 3}, {}, "TFORM3 is missing"),
        ({"TDIM1": "(2,2)"}, {}, "TDIM1"),
        ({"TDIM2": "(2,1)"}, {}, "row 1, column 'v': 1 values do not fit TDIM"),
        ({"TSCAL1": "big"}, {}, "TSCAL1"),
        ({"TNULL1": 0.5}, {}, "TNULL1"),
        ({"THEAP": 4}, {}, "THEAP"),
        ({"PCOUNT": 8}, {}, "row 1, column 'v': its values lie outside the heap"),
        ({"NAXIS2": 10**12}, {}, "truncated"),
        ({"NAXIS1": 0, "NAXIS2": 10**12}, {}, "NAXIS2"),
    ],
)
def test_bad_input_is_named(tmp_path, cards, options, message):
    columns = Column("a", "J", array=[1, 300]), Column("v", "PE()", array=[[1, 2], [3]])
    path = write(tmp_path / "a.fits", *columns, **cards)
    with pytest.raises(sl.SciloadError, match=message):
        everything(sl.FitsTableDataset(path, **options))


def test_cells_that_share_a_heap_cannot_exhaust_memory(tmp_path):
    descriptors = Column("a", "2J", array=np.tile([10**6, 0], (10**5, 1)))
    path = write(tmp_path / "a.fits", descriptors, TFORM1="PB", PCOUNT=10**6)
    path.write_bytes(path.read_bytes() + bytes(10**6))
    assert sl.FitsTableDataset(path)[5]["a"].shape == (10**6,)
    with pytest.raises(sl.DataError, match="past the limit"):
        sl.FitsTableDataset(path, samples="files")[0]


def test_fuzzed_tables_give_values_or_our_errors(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "a.fits"
    words = "0 1 -1 2 8 999 4294967296 1E300 0.5 T '' 'x' '0A' '3A' '0PE' 'PA' 'PX' 'QD' 'PP' '9X'"
    words += " 'L' 'I0' 'F9' 'A0' '(0)' '(2,0)' '(1,2)' '(99999999999,99999999999,1)' 'TABLE'"
    words += f" {2**63} {10**40} 'BINTABLE' 'I' 'J' 'D' '2E' 'PI' 'PL'"
    stems = ["TFORM", "TDIM", "TSCAL", "TZERO", "TNULL", "TBCOL", "TTYPE", "NAXIS"]
    keywords = [f"{stem}{n}" for stem in stems for n in (1, 2, 3)]
    keywords += ["XTENSION", "BITPIX", "NAXIS", "PCOUNT", "GCOUNT", "THEAP", "TFIELDS"]
    text = [Column(n, f, array=[1, 2]) for n, f in zip("abc", ["I4", "E12.4", "F5.1"])]
    originals = [write(path, *text, kind=fits.TableHDU).read_bytes()]
    for _ in range(12):
        originals.append(write(path, *varied(rng, 3)[:3]).read_bytes())
    stop, turns = time.monotonic() + float(os.environ.get("SCILOAD_FUZZ_SECONDS", 1)), 0
    outcomes = set()
    while (turns := turns + 1) < 200 or time.monotonic() < stop:
        data = bytearray(originals[rng.integers(len(originals))])
        for _ in range(rng.integers(1, 4)):
            if rng.random() < 0.3:
                at = rng.integers(*[(2880, 4400), (5760, 5860)][rng.integers(2)])
                data[at] = rng.choice([0, 127, 255, rng.integers(256)])
                continue
            start = f"{rng.choice(keywords):8}= ".encode()
            card = (start + rng.choice(words.split()).encode()).ljust(80)
            if (at := data.find(start, 2880, 5760)) < 0:
                at, card = data.find(b"END     ", 2880), card + b"END".ljust(80)
            data[at : at + len(card)] = card
        path.write_bytes(data)
        try:
            dataset = sl.FitsTableDataset(path, samples=["rows", "files"][turns % 2])
            outcomes.add(type(everything(dataset, range(min(len(dataset), 5)))))
        except sl.SciloadError as error:
            outcomes.add(type(error))
    assert outcomes == {list, sl.DataError}
