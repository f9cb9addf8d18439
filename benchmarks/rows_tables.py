"""Rows of FITS tables, beside peers that keep their files open; and whole tables, a file each."""

import gc
import gzip
import os
from pathlib import Path

import numpy as np
import torch
from astropy.io import fits
from astropy.table import Table
from torch.utils.data import Dataset, Subset

import torch_sciload as sl

from .harness import Race, epoch, evict, once, row
from .rows_cutouts import FORKABLE, indexing, shuffled, two_workers


def tensor(values):
    if isinstance(values, str):
        return values
    return torch.from_numpy(np.array(values, values.dtype.newbyteorder("=")))


def row_readers(names):
    """For each library: a function of a path, which gives a function of a row."""
    import fitsio
    import rustfits
    import torchfits

    def by_astropy(path):
        table = fits.getdata(path, 1, memmap=True)
        if table[names[0]].dtype == object:  # astropy reads the whole heap on first use
            return lambda i: [tensor(table[name][i]) for name in names]
        columns = [np.asarray(table[name]) for name in names]
        return lambda i: [tensor(column[i]) for column in columns]

    def by_fitsio(path):
        hdu = fitsio.FITS(path, vstorage="object")[1]
        return lambda i: list(map(tensor, hdu.read(columns=names, rows=[i])[names][0]))

    def by_rustfits(path):
        hdu = rustfits.FITS(path)[1]
        return lambda i: list(map(tensor, hdu.read(rows=[i], columns=names)[0]))

    def by_torchfits(path):
        reader = torchfits.open_table_reader(path)

        def read(i):
            found = reader.read_torch(names, i + 1, 1)
            return [found[name][0] for name in names]

        return read

    return {
        "astropy": by_astropy,
        "fitsio": by_fitsio,
        "rustfits": by_rustfits,
        "torchfits": by_torchfits,
    }


def table_readers(names):
    """For each library: a function of a path, which gives its columns."""
    import fitsio
    import rustfits
    import torchfits

    def columns(table):
        return [tensor(table[name]) for name in names]

    def by_rustfits(path):
        with rustfits.FITS(path) as file:
            return columns(file[1].read(columns=names))

    def by_torchfits(path):
        found = torchfits.table.read_torch(path, columns=names)
        return [found[name] for name in names]

    return {
        "astropy": lambda path: columns(fits.getdata(path)),
        "fitsio": lambda path: columns(fitsio.read(path, columns=names)),
        "rustfits": by_rustfits,
        "torchfits": by_torchfits,
    }


class Samples(Dataset):
    def __init__(self, read, length):
        self.read, self.length = read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


def across(open_rows, paths, rows):
    readers = [open_rows(path) for path in paths]
    return Samples(lambda i: readers[i // rows](i % rows), rows * len(paths))


def as_lists(samples):
    """The least that a collate_fn can do with ragged samples."""
    return list(zip(*samples))


def files(folder, make, count, rows):
    def write(folder):
        rng = np.random.default_rng(0)
        for k in range(count):
            make(rng, rows).writeto(folder / f"{k:04}.fits", overwrite=True)

    shared = once(folder.parent / f"{make.__name__}_{count}_{rows}", write)
    return sorted(map(str, shared.glob("*.fits")))


def spectra(rng, rows):
    flux, ivar = rng.random((2, rows, 4000), np.float32)
    columns = {"ID": np.arange(rows), "FLUX": flux, "IVAR": ivar, "Z": rng.random(rows)}
    return fits.BinTableHDU(Table(columns))


def ragged_spectra(rng, rows):
    flux = np.array([rng.random(n, np.float32) for n in rng.integers(2000, 6000, rows)], object)
    columns = fits.Column("FLUX", "PE()", array=flux), fits.Column("Z", "D", array=rng.random(rows))
    return fits.BinTableHDU.from_columns(columns)


def catalog(rng, rows):
    columns = {f"C{k}": rng.random(rows).astype("f8" if k % 4 == 0 else "f4") for k in range(20)}
    return fits.BinTableHDU(Table(columns))


def light_curve(rng, rows):
    return catalog(rng, rng.integers(rows // 2, rows * 3 // 2))


def bare_read(paths, rows, size):
    """As many bytes, from as many places, into one buffer."""
    rng, room = np.random.default_rng(0), bytearray(size)
    places = [(path, rng.integers(0, os.stat(path).st_size - size, rows)) for path in paths]

    def contender():
        for path, offsets in places:
            with open(path, "rb", 0) as file:
                for offset in offsets.tolist():
                    os.preadv(file.fileno(), [room], offset)
        return []

    return contender


def declare_rows(title, make, count, rows, names, size, batch=256, **options):
    @row("tables", title, **options)
    def _(folder):
        paths, ragged = files(folder, make, count, rows), make is ragged_spectra
        dataset = sl.FitsTableDataset(paths, names, threads=1)
        ours = epoch(dataset, batch, collate_fn=sl.Collate(ragged=["FLUX"]) if ragged else None)

        def collate(samples):
            flux, z = as_lists(samples)
            return flux, torch.stack(z)

        peers = {
            name: epoch(across(reader, paths, rows), batch, collate_fn=collate if ragged else None)
            for name, reader in row_readers(names).items()
        }
        return Race(ours, peers, bare_read(paths, rows, size), len(dataset))


def declare_tables(title, make, count, rows, names, fresh):
    @row("tables", title)
    def _(folder):
        paths = files(folder, make, count, rows)

        def ours():
            dataset = sl.FitsTableDataset(paths, names, samples="files", threads=1)
            return epoch(dataset, 32, collate_fn=sl.Collate(ragged=names))

        peers = {
            name: epoch(
                Samples(lambda i, read=read: read(paths[i]), count), 32, collate_fn=as_lists
            )
            for name, read in table_readers(names).items()
        }
        room = bytearray(max(map(os.path.getsize, paths)))

        def limit():
            for path in paths:
                with open(path, "rb", 0) as file:
                    yield file.readinto(room)

        return Race((lambda: ours()()) if fresh else ours(), peers, limit, count)


SPECTRUM, FEW = ["FLUX", "IVAR", "Z"], ["C0", "C3", "C7"]
declare_rows("shuffled 4,000-point spectra", spectra, 1, 4096, ["FLUX"], 16_000, target=3)
declare_rows("spectra with IVAR and Z, 8 files", spectra, 8, 512, SPECTRUM, 32_008, target=3)
declare_rows("spectra with IVAR and Z, 256 files", spectra, 256, 8, SPECTRUM, 32_008)
declare_rows("spectra, batch size 1", spectra, 1, 512, SPECTRUM, 32_008, batch=1)
declare_rows("ragged spectra", ragged_spectra, 1, 2048, ["FLUX", "Z"], 16_000)
declare_rows("3 numbers of a catalogue's rows", catalog, 1, 4096, FEW, 40)
declare_tables("ragged light curves, a file each", light_curve, 256, 4000, FEW, False)
declare_tables("ragged light curves, first epoch", light_curve, 256, 4000, FEW, True)


@row("tables", "shuffled 4,000-point spectra, first epoch")
def first_epoch(folder):
    paths = files(folder, spectra, 1, 4096)

    def fresh(make):
        return lambda: epoch(make(), 256)()

    peers = {
        name: fresh(lambda reader=reader: across(reader, paths, 4096))
        for name, reader in row_readers(["FLUX"]).items()
    }
    ours = fresh(lambda: sl.FitsTableDataset(paths, "FLUX", threads=1))
    return Race(ours, peers, bare_read(paths, 4096, 16_000))


@row("tables", "spectra, beside a peer that holds the table in memory")
def beside_memory(folder):
    from torchfits.data import FitsTableDataset

    (path,) = files(folder, spectra, 1, 4096)
    held = FitsTableDataset(path, columns=["FLUX"])
    peer = epoch(Samples(lambda i: held[i][0], len(held)), 256)
    return Race(epoch(sl.FitsTableDataset(path, "FLUX", threads=1), 256), {"torchfits": peer})


def targets(rng, rows):
    """Columns of the forms that need more than a copy."""
    counts = rng.integers(0, 30_000, (rows, 700))
    columns = [
        fits.Column("FLUX", "700E", array=counts),
        fits.Column("COUNTS", "700I", bzero=32768, array=counts.astype("u2")),
        fits.Column("SCALED", "700I", array=counts),
        fits.Column("NAME", "20A", array=[f"J{n}" for n in rng.integers(0, 10**15, rows)]),
        fits.Column("GOOD", "L", array=counts[:, 0] > 9000),
        fits.Column("Z", "D", array=rng.random(rows)),
    ]
    hdu = fits.BinTableHDU.from_columns(columns)
    hdu.header["TSCAL3"] = 0.25
    return hdu


def text_table(rng, rows):
    columns = [fits.Column(name, "D24.16", array=rng.random(rows)) for name in FEW]
    return fits.TableHDU.from_columns(columns)


def wide(rng, rows):
    return fits.BinTableHDU(Table(rng.random((rows, 120), np.float32)))


def declare_way(title, names, make=targets, through=shuffled, finish=None, zipped=False, **options):
    """``finish`` does for the peers what ``options`` do for ours."""

    @row("tables", title, wall=through is two_workers)
    def _(folder):
        (path,), peers = files(folder, make, 1, 1500), {}
        if zipped:
            content, path = Path(path).read_bytes(), f"{folder}/table.fits.gz"
            once(folder, lambda _: Path(path).write_bytes(gzip.compress(content, 1)))
        for name, reader in row_readers(names).items():
            if through is two_workers and name not in FORKABLE:
                continue
            read = reader(path)
            done = (lambda i, read=read: finish(*read(i))) if finish else read
            peers[name] = through(Samples(done, 1500))
        ours = sl.FitsTableDataset(path, names, threads=1, **options)
        return Race(through(ours), peers, samples=1500 * (1 + title.endswith("a + b")))


SHORT = ["FLUX", "Z"]
declare_way("700-point spectra, .fits.gz", SHORT, zipped=True)
declare_way("700-point spectra, dataset[i]", SHORT, through=indexing)
declare_way("700-point spectra, dtype=", ["FLUX"], finish=torch.Tensor.double, dtype="float64")
declare_way(
    "700-point spectra, transform=",
    SHORT,
    finish=lambda flux, z: (flux * 2, z),
    transform=lambda sample: (sample["FLUX"] * 2, sample["Z"]),
)
declare_way("700-point spectra, Subset", SHORT, through=lambda d: shuffled(Subset(d, range(1500))))
declare_way("700-point spectra, a + b", SHORT, through=lambda it: shuffled(it + it))
declare_way("700-point spectra, 2 workers", SHORT, through=two_workers)
declare_way("unsigned and scaled columns", ["COUNTS", "SCALED"])
declare_way("text and logical columns", ["Z", "NAME", "GOOD"])
declare_way("3 numbers of an ASCII table", FEW, text_table)
declare_way("120 columns", [f"col{k}" for k in range(120)], wide)


@row("tables", "4,000-point spectra, cold page cache, opening included", wall=True)
def cold(folder):
    paths = files(folder, spectra, 1, 2000)  # a file that no other row keeps mapped

    def before():
        gc.collect()  # pages stay while something maps them
        evict(paths)

    peers = {
        name: lambda reader=reader: shuffled(across(reader, paths, 2000))()
        for name, reader in row_readers(SPECTRUM).items()
    }
    return Race(lambda: shuffled(sl.FitsTableDataset(paths, SPECTRUM))(), peers, before=before)


if corpus := os.environ.get("SCILOAD_CORPUS"):

    @row("tables", "the plain columns of the corpus's real tables, in batches of 32")
    def real(_):
        ours, peers = [], {"astropy": [], "rustfits": []}
        for path in sorted(map(str, Path(corpus, "fits").glob("*__*.fits"))):
            with fits.open(path) as file:
                hdu = file[1] if len(file) > 1 else None
                if type(hdu) is not fits.BinTableHDU or hdu.header.get("ZTABLE"):
                    continue
                plain = (c for c in hdu.columns if c.null is c.bzero is c.bscale is None)
                names = [c.name for c in plain if c.format.format in "BIJKED" and c.format.repeat]
                rows = np.random.default_rng(0).permutation(len(hdu.data))[:256].tolist()
            if names and rows:
                dataset = sl.FitsTableDataset(path, names := names[:4], hdu=1, threads=1)
                ours.append(epoch(Subset(dataset, rows), 32))
                for name, loaders in peers.items():
                    read = row_readers(names)[name](path)
                    loaders.append(epoch(Subset(Samples(read, len(dataset)), rows), 32))

        def chained(loaders):
            return lambda: (batch for loader in loaders for batch in loader())

        return Race(chained(ours), {name: chained(loaders) for name, loaders in peers.items()})
