"""``stats()``, ``check()`` and the command, beside the loops that people write for them."""

import subprocess
import sys

import numpy as np
from astropy.io import fits

import torch_sciload as sl

from .harness import Race, once, row


def survey(folder, count, shape):
    def write(folder):
        rng = np.random.default_rng(0)
        for k in range(count):
            image = rng.normal(100, 12, shape).astype(np.float32)
            image[..., 3, 5:9] = np.nan
            fits.writeto(folder / f"{k:05}.fits", image, overwrite=True)

    return sl.FitsDataset(once(folder, write), threads=1)


def readers():
    import fitsio
    import torchfits

    return {"fitsio": fitsio.read, "torchfits": lambda path: np.asarray(torchfits.read(path))}


def stats_race(dataset):
    def ours():
        found = dataset.stats()["image"]
        yield found.mean, found.std

    def sums(read):
        def peer():
            count = total = squares = 0
            for path in dataset.files:
                values = (image := read(path)).reshape(len(image), -1).astype(np.float64)
                bad = np.isnan(values)
                values[bad] = 0
                count += values.shape[1] - np.count_nonzero(bad, axis=1)
                total += values.sum(1)
                squares += np.einsum("cn,cn->c", values, values)
            yield total / count, np.sqrt(squares / count - (total / count) ** 2)

        return peer

    peers = {f"{name} + NumPy": sums(read) for name, read in readers().items()}
    return Race(ours, peers, samples=len(dataset), tolerance=1e-8)


@row("explore", "stats of 3x64x64 stamps with NaN", loading=False)
def stats_small(folder):
    return stats_race(survey(folder, 1000, (3, 64, 64)))


@row("explore", "stats of 3x1024x1024 images with NaN", loading=False)
def stats_large(folder):
    return stats_race(survey(folder, 6, (3, 1024, 1024)))


@row("explore", "check of 64x64 stamps", loading=False)
def check(folder):
    dataset = survey(folder, 2000, (64, 64))

    def kinds(read):
        return lambda: [len({(a.shape, a.dtype) for a in map(read, dataset.files)})]

    peers = {name: kinds(read) for name, read in readers().items()}
    return Race(lambda: [len(dataset.check().groups)], peers, samples=len(dataset))


SCRIPT = """
import pathlib, sys
from astropy.io import fits
paths = sorted(pathlib.Path(sys.argv[1]).glob("*.fits"))
arrays = (fits.getdata(path, memmap=False) for path in paths)
print(len({(array.shape, array.dtype) for array in arrays}))
"""


@row("explore", "sciload check of 4,000 stamps, wall clock with start-up", loading=False, wall=True)
def command(folder):
    count = len(survey(folder, 4000, (64, 64)))

    def process(*words):
        command = [sys.executable, *words, folder]
        return lambda: [subprocess.run(command, capture_output=True, check=True).returncode]

    ours, peer = process("-m", "torch_sciload", "check"), process("-c", SCRIPT)
    return Race(ours, {"astropy script": peer}, samples=count)
