"""How time and memory grow with the number of samples, and with the number of epochs.

    python -m benchmarks.scale [WORD ...] [--samples N ...] [--epochs N] [--check]

Samples are 16x16 float32, so that what grows with their number stands out. The FITS files are hard
links to 1,000 real ones. Each line is measured in a new process, by the wall clock, with a warm
page cache. Memory is the proportional set size of that process and its workers, less what it held
before the dataset was made; mapped files, which other programs share, are not counted.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil
from astropy.io import fits
from torch.utils.data import DataLoader

import torch_sciload as sl

from .harness import once

SIDE, MOSAIC, PER_FOLDER, BATCH = 16, 4096, 1000, 256
Opener = Callable[[], Any]


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def fits_files(root: Path, count: int) -> Opener:
    def write_real(folder: Path) -> None:
        for k, image in enumerate(noise(PER_FOLDER, SIDE, SIDE)):
            fits.writeto(folder / f"{k}.fits", image, overwrite=True)

    def link(folder: Path) -> None:
        for k in range(count):
            part = folder / f"{k // PER_FOLDER:04}"
            if k % PER_FOLDER == 0:
                part.mkdir()
            (part / f"stamp_{k:07}.fits").hardlink_to(real / f"{k % PER_FOLDER}.fits")

    real = once(root / "stamps", write_real)
    folder = once(root / f"stamps{count}", link)
    return lambda: sl.FitsDataset(folder)


def cutouts(root: Path, count: int) -> Opener:
    def write(folder: Path) -> None:
        fits.writeto(folder / "mosaic.fits", noise(MOSAIC, MOSAIC), overwrite=True)

    folder = once(root / "mosaic", write)
    centers = np.random.default_rng(0).uniform(0, MOSAIC - 1, (count, 2))
    return lambda: sl.FitsCutoutDataset(folder, SIDE, centers_yx=centers)


def hdf5_rows(root: Path, count: int, per_file: int = 10_000) -> Opener:
    def write(folder: Path) -> None:
        for start in range(0, count, per_file):
            with h5py.File(folder / f"{start:07}.h5", "w") as file:
                file["image"] = noise(min(per_file, count - start), SIDE, SIDE)

    folder = once(root / f"rows{count}_{per_file}", write)
    return lambda: sl.Hdf5Dataset(folder, {"image": "image"})


KINDS = {
    "FITS files": fits_files,
    "cutouts": cutouts,
    "HDF5 rows, one file": lambda root, count: hdf5_rows(root, count, count),
    "HDF5 rows, 10,000 a file": hdf5_rows,
}


def usage() -> np.ndarray:
    """Megabytes and open handles, of this process and its children."""
    family = [psutil.Process(), *psutil.Process().children()]
    maps = [part for process in family for part in process.memory_maps()]
    nbytes = sum(part.pss for part in maps if not Path(part.path).is_file())
    return np.array([nbytes / 1e6, sum(process.num_fds() for process in family)])


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def measure(kind: str, root: Path, count: int, workers: int, epochs: int, start: str) -> str:
    """A line of the table."""
    next(iter(DataLoader(KINDS[kind](root, PER_FOLDER)(), BATCH)))  # imports, and loads kernels
    opener, before = KINDS[kind](root, count), usage()
    dataset, opening = timed(opener)
    options = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": start}
    loader = DataLoader(dataset, BATCH, shuffle=True, **options if workers else {})
    seconds, held = [], []
    for epoch in range(1, epochs + 1):
        seen, taken = timed(lambda: sum(len(batch["image"]) for batch in loader))
        assert seen == count
        seconds.append(taken)
        if epoch in (max(1, epochs // 10), epochs):
            held.append(usage() - before)
    cells = [kind, f"{count:,}", workers, epochs, f"{opening:.3f}", f"{seconds[0]:.2f}"]
    cells.append(f"{np.median(seconds[1:]):.2f}" if seconds[1:] else "")
    cells += [" to ".join(f"{value:.0f}" for value in column) for column in zip(*held)]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("words", nargs="*", help="measure the kinds whose name holds a word")
    parser.add_argument("--samples", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--start-method", default=multiprocessing.get_start_method())
    parser.add_argument("--check", action="store_true", help="make the data; time nothing")
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "sciload-bench"))
    options = parser.parse_args()
    print(
        "| Samples | Count | Workers | Epochs | Construction, s | First epoch, s | Later epochs, s "
        "| MB, after a tenth of the epochs and all | Handles, likewise |\n" + "|---" * 9 + "|"
    )
    root, spawn = options.data / "scale", multiprocessing.get_context("spawn")
    for kind, make in KINDS.items():
        for count in options.samples * any(word in kind for word in options.words or [""]):
            make(root, count)
            for workers in [] if options.check else options.workers:
                with ProcessPoolExecutor(1, spawn) as fresh:
                    job = kind, root, count, workers, options.epochs, options.start_method
                    print(fresh.submit(measure, *job).result(), flush=True)


if __name__ == "__main__":
    main()
