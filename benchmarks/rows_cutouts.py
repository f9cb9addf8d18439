"""Cutouts of mosaics and cubes. Every peer keeps its file open, and is given the same batches."""

import gc
import gzip
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.wcs import WCS
from torch.utils.data import DataLoader, Dataset, Subset

import torch_sciload as sl

from .harness import Contender, Race, epoch, evict, once, row

Cutter = Callable[[tuple[slice, ...]], Any]

MOSAIC, CUBE = (4096, 4096), (64, 512, 512)
LARGE = 10_000, 10_000
FORKABLE = "astropy", "torchfits"  # the others would share one file position among workers
ROWS, SQUARES = (1, 4096), (256, 256)


def image(folder: Path, shape: tuple[int, ...], tiles: tuple[int, ...] | None) -> Path:
    """Sky noise with stars, as float32: plain, or in Rice tiles."""

    def write(home: Path) -> None:
        rng = np.random.default_rng(0)
        data = 1000 + 12 * rng.standard_normal(shape, np.float32)
        stars = rng.integers(0, data.size, data.size // 2000)
        data.ravel()[stars] += rng.lognormal(6, 1, len(stars))
        hdu = fits.CompImageHDU(data, tile_shape=tiles) if tiles else fits.ImageHDU(data)
        hdu.writeto(home / "image.fits", overwrite=True)

    return once(folder.parent / "_".join(map(str, shape + (tiles or ()))), write) / "image.fits"


def cutter(name: str, path: Path, compressed: bool = False) -> Cutter:
    import fitsio
    import rustfits
    import torchfits

    if name == "astropy":
        hdu = fits.open(path)[1]
        array = hdu.section if compressed else hdu.data
        return lambda box: torch.from_numpy(array[box].astype(np.float32))
    if name == "torchfits":
        reader = torchfits.open_subset_reader(str(path), 1)
        return lambda box: reader(box[-1].start, box[-2].start, box[-1].stop, box[-2].stop)
    hdu = (fitsio if name == "fitsio" else rustfits).FITS(str(path))[1]
    return lambda box: torch.from_numpy(hdu[box])


def cutters(path: Path, compressed: bool) -> dict[str, Cutter]:
    names = "astropy", "fitsio", "rustfits", "torchfits"
    return {name: cutter(name, path, compressed) for name in names}


class Peer(Dataset):
    def __init__(self, cut: Cutter, boxes: list[tuple[slice, ...]]) -> None:
        self.cut, self.boxes = cut, boxes

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.cut(self.boxes[index])


def declare(
    name: str,
    tiles: tuple[int, ...] | None = None,
    *,
    shape: tuple[int, ...] = MOSAIC,
    size: int = 64,
    batch_size: int = 256,
    batches: int = 1,
    neighbours: bool = False,
    fresh: bool = False,
    target: float = 1,
) -> None:
    """A row that reads the first ``batches`` of an epoch over 20,480 random positions.

    With ``neighbours`` a round is the whole epoch, so that no cache of tiles holds it all. Only
    rustfits keeps tiles; the order makes no difference to the other peers.
    """

    @row("cutouts", name, target=target)
    def race(folder: Path) -> Race:
        path, count = image(folder, shape, tiles), 20_480
        corners = np.random.default_rng(1).integers(0, shape[-1] - size, (count, 2))
        centers = corners + (size - 1) / 2
        dataset = sl.FitsCutoutDataset(path, size, centers_yx=centers, threads=1)
        order = [list(range(k * batch_size, (k + 1) * batch_size)) for k in range(batches)]
        whole = tuple(slice(0, length) for length in shape[:-2])
        boxes = [(*whole, slice(y, y + size), slice(x, x + size)) for y, x in corners.tolist()]

        def loading(source: Dataset, sampler: Any) -> Contender:
            return lambda: DataLoader(source, batch_sampler=sampler)

        peers = {name: Peer(cut, boxes) for name, cut in cutters(path, bool(tiles)).items()}
        if neighbours:
            order = list(sl.NeighborBatchSampler(dataset, batch_size))
            peers = {"rustfits": peers["rustfits"]}
        if not fresh:
            return Race(loading(dataset, order), {n: loading(p, order) for n, p in peers.items()})
        evict([path])
        path.read_bytes()  # in order, so that the size of its cached pages owes nothing to old runs

        def reopen() -> None:
            nonlocal dataset
            dataset = sl.FitsCutoutDataset(path, size, centers_yx=centers, threads=1)
            for name, peer in peers.items():
                peer.cut = cutter(name, path)

        contenders = {name: loading(peer, order) for name, peer in peers.items()}
        return Race(lambda: loading(dataset, order)(), contenders, before=reopen)


declare("64x64 of 4096x4096, plain", batches=32, target=2.5)
declare("64x64 of 4096x4096, Rice rows", ROWS, target=2.5)
declare("64x64, Rice rows, neighbour sampler for all", ROWS, neighbours=True)
declare("64x64, Rice 256x256 tiles", SQUARES)
declare("64x64, Rice 256x256 tiles, neighbour sampler for all", SQUARES, neighbours=True)
declare("64x64 of 1024x1024, Rice rows", (1, 1024), shape=(1024, 1024), batch_size=32, batches=16)
declare("64x64 of a 400 MB mosaic, plain, first 2,048", shape=LARGE, batches=8, fresh=True)
declare("64x64 of a 400 MB mosaic, plain, later epochs", shape=LARGE, batches=80)
declare("16x16, plain", size=16, batches=32)
declare("512x512, plain", size=512, batch_size=16, batches=16)
declare("64x64, plain, batch size 1", batch_size=1, batches=1000)
declare("64x64, Rice rows, batch size 1", ROWS, batch_size=1, batches=64)
declare("64x32x32 of a cube, plain", shape=CUBE, size=32, batch_size=32, batches=8)
declare("64x32x32 of a cube, Rice rows", (1, 1, 512), shape=CUBE, size=32, batch_size=16)


@row("cutouts", "64x64, Rice rows, neighbour sampler against a plain shuffle", target=20)
def neighbours(folder: Path) -> Race:
    path = image(folder, MOSAIC, ROWS)
    corners = np.random.default_rng(1).integers(0, 4096 - 64, (4096, 2))
    dataset = sl.FitsCutoutDataset(path, 64, centers_yx=corners + 31.5, threads=1)
    loader = DataLoader(dataset, batch_sampler=sl.NeighborBatchSampler(dataset, 256))
    boxes = [(slice(y, y + 64), slice(x, x + 64)) for y, x in corners.tolist()]
    fastest = epoch(Peer(cutter("rustfits", path, True), boxes), 256)
    return Race(lambda: loader, {"rustfits": fastest}, tolerance=None)


FRAME, SIDE, COUNT = (1500, 2100), 48, 2000


def frames(folder: Path) -> Path:
    """One frame, stored in several ways."""

    def write(home: Path) -> None:
        counts = np.random.default_rng(0).normal(1000, 12, FRAME)
        scaled, floats = fits.ImageHDU(counts.copy()), fits.ImageHDU(counts.astype("f4"))
        scaled.scale("int16", bscale=0.5, bzero=1000)
        scaled.writeto(home / "scaled.fits", overwrite=True)
        floats.writeto(home / "float.fits", overwrite=True)
        fits.ImageHDU(counts.astype("u2")).writeto(home / "unsigned.fits", overwrite=True)
        (home / "float.fits.gz").write_bytes(gzip.compress((home / "float.fits").read_bytes(), 1))

    return once(folder.parent / "frames", write)


def shuffled(dataset: Any) -> Contender:
    return epoch(dataset, 50)


def indexing(dataset: Any) -> Contender:
    return lambda: (dataset[index] for index in range(len(dataset)))


def two_workers(dataset: Any) -> Contender:
    return epoch(dataset, 50, num_workers=2, persistent_workers=True)


def scattered(shape: tuple[int, ...], count: int, beyond: int = 0) -> tuple[Any, list[Any]]:
    """Centres, and the boxes about them."""
    limits = np.subtract(shape, SIDE - beyond)
    corners = np.random.default_rng(2).integers(-beyond, limits, (count, 2))
    boxes = [(slice(y, y + SIDE), slice(x, x + SIDE)) for y, x in corners.tolist()]
    return corners + (SIDE - 1) / 2, boxes


def declare_way(
    detail: str,
    name: str = "float.fits",
    through: Callable[[Any], Contender] = shuffled,
    finish: Callable[[Cutter, tuple[slice, ...]], Any] = lambda cut, box: cut(box),
    beyond: int = 0,
    **options: Any,
) -> None:
    """``finish`` does for the peers what ``options`` do for ours."""

    @row("cutouts", f"48x48 of 1500x2100, {detail}", wall=through is two_workers)
    def race(folder: Path) -> Race:
        path, (centers, boxes) = frames(folder) / name, scattered(FRAME, COUNT, beyond)
        ours = sl.FitsCutoutDataset(path, SIDE, centers_yx=centers, threads=1, **options)
        peers = {
            name: through(Peer(lambda box, cut=cut: finish(cut, box), boxes))
            for name, cut in cutters(path, False).items()
            if through is not two_workers or name in FORKABLE
        }
        return Race(through(ours), peers, samples=len(boxes) * (1 + (detail == "a + b")))


def padded(cut: Cutter, box: tuple[slice, ...], shape: tuple[int, int] = FRAME) -> Any:
    inside = tuple(slice(max(s.start, 0), min(s.stop, n)) for s, n in zip(box, shape))
    if inside == box:
        return cut(box), torch.ones(SIDE, SIDE, dtype=torch.bool)
    image, valid = torch.full((SIDE, SIDE), np.nan), torch.zeros(SIDE, SIDE, dtype=torch.bool)
    part = tuple(slice(i.start - s.start, i.stop - s.start) for i, s in zip(inside, box))
    image[part], valid[part] = cut(inside), True
    return image, valid


declare_way(".fits.gz", "float.fits.gz")
declare_way("int16 with BSCALE", "scaled.fits")
declare_way("uint16, dtype=", "unsigned.fits", finish=lambda c, b: c(b).float(), dtype="float32")
declare_way("some past an edge, valid=", finish=padded, beyond=SIDE - 1, valid=True)
declare_way("transform=", finish=lambda c, b: c(b) * 2, transform=lambda it: it["image"] * 2)
declare_way(
    "catalogue columns",
    finish=lambda cut, box: (cut(box), 0, 0.5),
    catalog={"kind": ["star"] * COUNT, "z": [0.5] * COUNT},
    columns=["kind", "z"],
)
declare_way("dataset[i]", through=indexing)
declare_way("Subset", through=lambda it: shuffled(Subset(it, range(COUNT)[::-1])))
declare_way("a + b", through=lambda it: shuffled(it + it))
declare_way("2 workers", through=two_workers)


@row("cutouts", "48x48 of 4096x4096, cold page cache, opening included", wall=True)
def cold(folder: Path) -> Race:
    path = image(folder, (4096, 4100), None)  # a file that no other row keeps mapped
    centers, boxes = scattered(MOSAIC, COUNT)

    def ours() -> Any:
        return shuffled(sl.FitsCutoutDataset(path, SIDE, centers_yx=centers))()

    def peer(name: str) -> Contender:
        return lambda: shuffled(Peer(cutter(name, path), boxes))()

    def before() -> None:
        gc.collect()  # pages stay while something maps them
        evict([path])

    return Race(ours, {name: peer(name) for name in ("astropy", "torchfits")}, before=before)


def write_fields(folder: Path, count: int, side: int) -> None:
    rng = np.random.default_rng(0)
    for k in range(count):
        header = tangent(150 + k / 5, 0, side).to_header()
        for band in "gri":
            data = rng.standard_normal((side, side), np.float32)
            fits.ImageHDU(data, header).writeto(folder / f"{k:04}_{band}.fits", overwrite=True)


class Stacked(Dataset):
    def __init__(self, read: Callable[[int, str], torch.Tensor], length: int) -> None:
        self.read, self.length = read, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.stack([self.read(index, band) for band in "gri"])


@row("cutouts", "3x64x64 from 32 fields, a plain file a band")
def fields(folder: Path) -> Race:
    once(folder, lambda home: write_fields(home, 32, 512))
    corners = np.random.default_rng(0).integers(0, 448, (32, 64, 2))
    files = sorted(folder.glob("*.fits"))
    dataset = sl.FitsCutoutDataset(files, 64, bands=[*"gri"], centers_yx=corners + 31.5, threads=1)
    boxes = [(slice(y, y + 64), slice(x, x + 64)) for y, x in corners.reshape(-1, 2).tolist()]
    opened = {(int(path.stem[:4]), path.stem[-1]): cutters(path, False) for path in files}

    def peer(name: str) -> Contender:
        return epoch(Stacked(lambda k, band: opened[k // 64, band][name](boxes[k]), 2048), 256)

    return Race(epoch(dataset, 256), {name: peer(name) for name in ("astropy", "torchfits")})


@row("cutouts", "48x48 from 96 fields, a third past an edge, valid=")
def small_fields(folder: Path) -> Race:
    home = once(folder.parent / "small_fields", lambda home: write_fields(home, 96, 256))
    files, (centers, boxes) = sorted(home.glob("*_g.fits")), scattered((256, 256), 1920, SIDE // 2)
    dataset = sl.FitsCutoutDataset(
        files, SIDE, centers_yx=centers.reshape(96, -1, 2), valid=True, threads=1
    )

    def peer(name: str) -> Contender:
        cuts = [cutter(name, path) for path in files]
        return shuffled(Peer(lambda k: padded(cuts[k // 20], boxes[k], (256, 256)), range(1920)))

    return Race(shuffled(dataset), {name: peer(name) for name in FORKABLE})


@row("cutouts", "3x64x64 stamps, a file a band")
def stamps(folder: Path) -> Race:
    import rustfits
    import torchfits

    once(folder, lambda home: write_fields(home, 512, 64))
    readers = {
        "astropy": lambda path: torch.from_numpy(fits.getdata(path).astype(np.float32)),
        "rustfits": lambda path: torch.from_numpy(rustfits.FITS(path)[1].read()),
        "torchfits": lambda path: torchfits.read_tensor(path, 1),
    }

    def peer(read: Callable[[str], torch.Tensor]) -> Contender:
        return epoch(Stacked(lambda k, band: read(f"{folder}/{k:04}_{band}.fits"), 512), 256)

    dataset = sl.FitsDataset(folder, bands=[*"gri"], threads=1)
    return Race(epoch(dataset, 256), {name: peer(read) for name, read in readers.items()})


@row("cutouts", "512x512 planes of a cube")
def planes(folder: Path) -> Race:
    path = image(folder, CUBE, None)
    data, boxes = fits.getdata(path), [(slice(k, k + 1),) for k in range(CUBE[0])]
    peer = Peer(lambda box: torch.from_numpy(data[box][0].astype(np.float32)), boxes)
    return Race(
        epoch(sl.FitsDataset(path, planes=True, threads=1), 16), {"astropy": epoch(peer, 16)}
    )


def tangent(ra: float, dec: float, side: int) -> WCS:
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crpix = ["RA---TAN", "DEC--TAN"], [(side + 1) / 2] * 2
    wcs.wcs.crval, wcs.wcs.cdelt = [ra, dec], [-5e-5, 5e-5]
    return wcs


def survey(folder: Path) -> None:
    """Ten by ten overlapping 4096x4096 mosaics. Only headers matter, so the files are sparse."""
    for k in range(100):
        wcs = tangent(150.1 + k % 10 / 5, k // 10 / 5 - 0.9, 4096)
        header = fits.PrimaryHDU(np.zeros((1, 1), np.uint8), wcs.to_header()).header
        header.update(NAXIS1=4096, NAXIS2=4096)
        with open(folder / f"{k:02}.fits", "wb") as file:
            file.write(header.tostring().encode())
            file.truncate(2880 * 5828)


def catalog(count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {"ra": rng.uniform(150, 152, count), "dec": rng.uniform(-1, 1, count)}


@row("cutouts", "matching 50,000 sky positions to 100 mosaics", loading=False)
def matching(folder: Path) -> Race:
    paths, rows = sorted(once(folder.parent / "survey", survey).glob("*.fits")), catalog(50_000)

    def ours() -> Any:
        dataset = sl.FitsCutoutDataset(paths, 1, catalog=rows)
        yield dataset._locality()[0]

    def by_astropy() -> Any:
        positions, margins = SkyCoord(**rows, unit="deg"), []
        for path in paths:
            xy = np.array(WCS(fits.getheader(path)).world_to_pixel(positions))
            margins.append(-abs(xy - 2047.5).max(0))
        yield np.argmax(margins, 0)

    return Race(ours, {"astropy": by_astropy})


if __name__ == "__main__":  # python -m benchmarks.rows_cutouts: a million rows, from CSV
    import tempfile

    with tempfile.TemporaryDirectory() as name:
        survey(home := Path(name))
        positions = np.stack(list(catalog(10**6).values()), 1)
        np.savetxt(home / "catalog.csv", positions, "%.8f", ",", header="ra,dec", comments="")
        start = time.perf_counter()
        matched = sl.FitsCutoutDataset(home, 64, catalog=home / "catalog.csv")
        print(
            f"{len(matched):,} rows matched to 100 mosaics in {time.perf_counter() - start:.1f} s"
        )
