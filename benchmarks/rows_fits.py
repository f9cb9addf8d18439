"""Whole FITS images, a file for each sample. Pixels are sky noise with stars."""

import gzip
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import torch
from astropy.io import fits
from torch.utils.data import Subset

import torch_sciload as sl

from .fits_peers import Peer, bare_read, dali, readers
from .harness import Contender, Race, epoch, evict, once, row

Maker = Callable[[np.random.Generator], list[Any]]


def sky(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    data = 1000 + 12 * rng.standard_normal(shape, np.float32)
    stars = rng.integers(0, data.size, data.size // 2000)
    data.ravel()[stars] += rng.lognormal(6, 1, len(stars)).clip(0, 30_000)
    return data.astype(dtype)


def header(cards: int = 64) -> fits.Header:
    filler = [(f"KEY{k}", k * 1.5, "a comment") for k in range(cards - 3)]
    return fits.Header([*filler, ("OBJECT", "NGC 1300"), ("REDSHIFT", 0.0053), ("EXPTIME", 90.5)])


def plain(shape: tuple[int, ...], dtype: str = "f4", cards: int = 64) -> Maker:
    return lambda rng: [fits.PrimaryHDU(sky(rng, shape, dtype), header(cards))]


def tiled(side: int, dtype: str, algorithm: str = "RICE_1", **options: Any) -> Maker:
    options = {"compression_type": algorithm, "quantize_method": 1, "dither_seed": 1, **options}
    return lambda rng: [
        fits.PrimaryHDU(),
        fits.CompImageHDU(sky(rng, (side, side), dtype), header(), **options),
    ]


def mask(rng: np.random.Generator) -> list[Any]:
    """Flags as a survey has them: bad columns, a box around each star, and cosmic rays."""
    flags = (rng.random((1024, 1024)) < 0.002).astype("i4")
    flags[:, rng.integers(0, 1024, 6)] |= 2
    for y, x, side in rng.integers((0, 0, 3), (1024, 1024, 40), (200, 3)):
        flags[y : y + side, x : x + side] |= 4
    return [fits.PrimaryHDU(), fits.CompImageHDU(flags, header(), compression_type="PLIO_1")]


def extensions(side: int, dtypes: list[str]) -> Maker:
    return lambda rng: [
        fits.PrimaryHDU(header=header()),
        *(fits.ImageHDU(sky(rng, (side, side), kind), header()) for kind in dtypes),
    ]


def scaled(rng: np.random.Generator) -> list[Any]:
    hdu = fits.PrimaryHDU(sky(rng, (512, 512), "i2"), header())
    hdu.header.update(BSCALE=0.25, BZERO=100.5)
    return [hdu]


# By name: how to make a file, how many there are, the HDUs to read, and the batch size.
SETS: dict[str, tuple[Maker, int, list[int], int]] = {
    "64x64 float32": (plain((64, 64)), 4096, [0], 256),
    "three 256x256 HDUs": (extensions(256, ["f4", "f4", "i4"]), 256, [1, 2, 3], 32),
    "2048x2048 uint16": (plain((2048, 2048), "u2"), 24, [0], 4),
    "1024x1024 int16, Rice": (tiled(1024, "i2"), 24, [1], 8),
    "1024x1024 float32, Rice": (tiled(1024, "f4"), 24, [1], 8),
    "256x256 float32, .fits.gz": (plain((256, 256)), 96, [0], 32),
    "1024x1024 int16, GZIP_2": (tiled(1024, "i2", "GZIP_2"), 16, [1], 8),
    "16x16 float32": (plain((16, 16)), 4096, [0], 256),
    "64x64 float32, Rice": (tiled(64, "f4"), 512, [1], 128),
    "64x64 float32, 2,000 cards": (plain((64, 64), cards=2000), 256, [0], 64),
    "HDU 60 of 62, 256x256 int16": (extensions(256, ["i2"] * 61), 16, [60], 8),
    "512x512 int16 with BSCALE": (scaled, 128, [0], 32),
    "1024x1024 float32, square Rice tiles": (tiled(1024, "f4", tile_shape=(128, 128)), 16, [1], 8),
    "64x64 int16, square Rice tiles": (tiled(64, "i2", tile_shape=(16, 16)), 256, [1], 64),
    "512x512 int16, HCOMPRESS": (tiled(512, "i2", "HCOMPRESS_1"), 16, [1], 8),
    "512x512 float32, lossy smoothed HCOMPRESS": (
        tiled(512, "f4", "HCOMPRESS_1", hcomp_scale=2.5, hcomp_smooth=1), 16, [1], 8,
    ),
    "1024x1024 int32 mask, PLIO": (mask, 16, [1], 8),
    "one 500 MB cube": (plain((125, 1000, 1000)), 1, [0], 1),
    "ragged spectra": (lambda rng: plain((rng.integers(2000, 6000),))(rng), 2048, [0], 256),
    "ragged images, 200 to 600 pixels a side": (
        lambda rng: plain(tuple(rng.integers(200, 600, 2)))(rng), 128, [0], 32,
    ),
}  # fmt: skip
STAMPS = "64x64 float32"


def paths_of(folder: Path, name: str) -> list[str]:
    make, count, _, _ = SETS[name]

    def write(home: Path) -> None:
        rng, contents = np.random.default_rng(0), []
        for _ in range(min(count, 32)):  # later files repeat these
            fits.HDUList(make(rng)).writeto(file := io.BytesIO())
            contents.append(gzip.compress(file.getvalue(), 6) if ".gz" in name else file.getvalue())
        for k in range(count):
            path = home / f"{k:05}.fits{'.gz' * ('.gz' in name)}"
            path.write_bytes(contents[k % len(contents)])

    home = once(folder.parent / ("files_" + "".join(filter(str.isalnum, name))), write)
    return sorted(map(str, home.glob("*.fits*")))


def shuffled(paths: list[str], batch_size: int) -> list[str]:
    return [path for batch in epoch(paths, batch_size)() for path in batch]


def bare_inflate(paths: list[str]) -> Contender:
    streams, out = [Path(path).read_bytes() for path in paths], np.empty(1 << 20, np.uint8)
    return lambda: (imagecodecs.gzip_decode(stream, out=out) for stream in streams)


def declare(
    data: str,
    detail: str = "",
    *,
    target: float = 1,
    through: Callable[..., Contender] = epoch,
    batch_size: int | None = None,
    keywords: tuple[str, ...] = (),
    finish: Callable[[torch.Tensor], torch.Tensor] | None = None,
    tolerance: float = 0,
    **options: Any,
) -> None:
    """A row on one thread. ``finish`` does for the peers what ``options`` do for ours."""

    @row("fits", ", ".join(filter(None, [data, detail])), target=target)
    def race(folder: Path) -> Race:
        paths, hdus, size = paths_of(folder, data), SETS[data][2], batch_size or SETS[data][3]
        ours = sl.FitsDataset(paths, hdus, header=list(keywords), threads=1, **options)
        peers = {
            name: through(Peer(read, paths, hdus, keywords, finish), size)
            for name, read in readers().items()
        }
        if through is epoch and not (keywords or finish):
            peers["DALI"] = dali(shuffled(paths, size), hdus, size)
        limit = bare_inflate(paths) if ".gz" in data else bare_read(paths)
        whole = not any(word in data for word in ("Rice", "GZIP", "HCOMPRESS", "PLIO", "HDU 60"))
        return Race(through(ours, size), peers, limit if whole else None, len(paths), tolerance)


def indexing(dataset: Any, _: int) -> Contender:
    return lambda: (dataset[index] for index in range(len(dataset)))


def ragged(dataset: Any, size: int) -> Contender:
    if isinstance(dataset, Peer):
        return epoch(dataset, size, collate_fn=lambda samples: samples)
    return epoch(dataset, size, collate_fn=sl.Collate(ragged=["0"]))


def padded(dataset: Any, size: int) -> Contender:
    def pad(samples: list[Any]) -> Any:
        values = torch.nn.utils.rnn.pad_sequence([sample[0] for sample in samples], True)
        lengths = torch.tensor([len(sample[0]) for sample in samples])
        return values, torch.arange(values.shape[1]) < lengths[:, None]

    collate = pad if isinstance(dataset, Peer) else sl.Collate(pad={"0": 0})
    return epoch(dataset, size, collate_fn=collate)


def subset(dataset: Any, size: int) -> Contender:
    return epoch(Subset(dataset, range(len(dataset))[::-1]), size)


def summed(dataset: Any, size: int) -> Contender:
    loader, half = epoch(dataset + dataset, size), len(dataset) // size
    return lambda: (batch for _, batch in zip(range(half), loader()))


def device_loader(dataset: Any, size: int) -> Contender:
    loader = epoch(dataset, size)
    return loader if isinstance(dataset, Peer) else lambda: sl.DeviceLoader(loader(), "cpu")


declare(STAMPS, target=4)
declare("three 256x256 HDUs", target=2)
declare("2048x2048 uint16", target=2.5)
declare("1024x1024 int16, Rice", target=2.5)
declare("1024x1024 float32, Rice", target=2.5)
declare("256x256 float32, .fits.gz", target=1.7)
declare("1024x1024 int16, GZIP_2", target=1.2)
for data in list(SETS)[7:-2]:
    declare(data, tolerance=1e-3 * ("BSCALE" in data))
declare("ragged images, 200 to 600 pixels a side", through=ragged)
declare("ragged spectra", through=ragged)
declare("ragged spectra", "padded", through=padded)
declare("ragged spectra", "dataset[i]", through=indexing)
declare(STAMPS, "batch size 1", batch_size=1)
declare(STAMPS, "dataset[i]", through=indexing)
declare(STAMPS, "Subset", through=subset)
declare(STAMPS, "a + b", through=summed)
declare(STAMPS, "DeviceLoader", through=device_loader)
declare(STAMPS, "header=", keywords=("REDSHIFT", "EXPTIME", "OBJECT"))
declare(STAMPS, "header=, dataset[i]", through=indexing, keywords=("REDSHIFT", "OBJECT"))
declare(
    STAMPS, "transform=", transform=lambda sample: {"0": sample["0"] * 2}, finish=lambda x: x * 2
)
declare(STAMPS, "cache=", cache=True)
declare("2048x2048 uint16", "dtype=", dtype=torch.float32, finish=torch.Tensor.float)


@row("fits", f"{STAMPS}, first epoch with construction", target=2.5)
def first_epoch(folder: Path) -> Race:
    home = os.path.dirname(paths_of(folder, STAMPS)[0])
    order = shuffled(paths_of(folder, STAMPS), 256)

    def peer(read: Any) -> Contender:
        def listed() -> list[str]:
            return sorted(entry.path for entry in os.scandir(home) if entry.name.endswith(".fits"))

        return lambda: epoch(Peer(read, listed(), [0]), 256)()

    peers = {name: peer(read) for name, read in readers().items()}
    peers["DALI"] = dali(order, [0], 256, fresh=True)
    return Race(lambda: epoch(sl.FitsDataset(home, threads=1), 256)(), peers)


def declare_wall(
    data: str, detail: str, target: float, workers: int = 0, cold: bool = False
) -> None:
    """Ours with its default threads, against each peer with no workers and with one a core."""

    @row("fits", f"{data}, wall clock{detail}", target=target, wall=True)
    def race(folder: Path) -> Race:
        paths, (hdus, size) = paths_of(folder, data), SETS[data][2:]
        cores, peers = os.cpu_count() or 1, {}
        paths *= 1 if cold else 4
        for count in 0, cores:
            kept = {"num_workers": count, "persistent_workers": count > 0}
            for name, read in list(readers().items())[2:]:
                peers[f"{name}, {count} workers"] = epoch(Peer(read, paths, hdus), size, **kept)
        peers["DALI"] = dali(shuffled(paths, size), hdus, size, cores, fresh=cold)
        kept = {"num_workers": workers, "persistent_workers": workers > 0}
        ours = epoch(sl.FitsDataset(paths, hdus), size, **kept)
        return Race(ours, peers, before=lambda: evict(paths) if cold else None)


for data in STAMPS, "three 256x256 HDUs", "1024x1024 float32, Rice":
    declare_wall(data, "", 2.5)
    declare_wall(data, ", 2 workers", 1, workers=2)
if hasattr(os, "posix_fadvise"):
    declare_wall("three 256x256 HDUs", ", cold page cache", 1, cold=True)


def declare_threads(data: str) -> None:
    @row("fits", f"{data}, two threads over one", target=1.7, wall=True, loading=False)
    def race(folder: Path) -> Race:
        paths, (hdus, size) = paths_of(folder, data), SETS[data][2:]
        one, two = (epoch(sl.FitsDataset(paths, hdus, threads=n), size) for n in (1, 2))
        return Race(two, {"ours on one thread": one})


declare_threads("1024x1024 float32, Rice")
declare_threads("one 500 MB cube")

if "SCILOAD_CORPUS" in os.environ:

    @row("fits", "the corpus's real images that every peer reads right")
    def real_files(_: Path) -> Race:
        import json

        home = Path(os.environ["SCILOAD_CORPUS"], "fits")
        chosen = []
        for entry in json.loads((home / "manifest.json").read_text())["files"]:
            if entry["kind"] == "instrument" and entry["images"]:
                path, index = str(home / entry["file"]), entry["images"][0]["index"]
                try:
                    ours = sl.FitsDataset(path, index, threads=1)
                    pixels = ours[0]["image"].numpy()
                    theirs = [read(path, [index], ())[0].numpy() for read in readers().values()]
                except Exception:  # a peer may fail in any way
                    continue
                if all(np.array_equal(pixels, other, equal_nan=True) for other in theirs):
                    chosen.append((ours, path, index))

        def peer(read: Any) -> Contender:
            return lambda: (read(path, [index], ()) for _, path, index in chosen)

        def reading() -> Iterator[Any]:
            return (dataset[0] for dataset, _, _ in chosen)

        return Race(reading, {n: peer(read) for n, read in readers().items()}, None, len(chosen))
