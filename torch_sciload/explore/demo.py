"""Training a small denoiser on a folder of FITS images, whatever their shapes and values."""

import itertools
import math
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..core.errors import DataError
from ..core.files import FileList
from ..fits.dataset import FitsDataset
from .bench import throughput
from .scanning import plural

_STAMPS = 512
_MOST_FILES, _MOST_BYTES = 4096, 128 << 20  # of the user's files, so that the demo stays short
_BATCH_VALUES = 16 << 20
_PATCHES, _SIDE = 32, 32
_ROUNDS, _STEPS = 6, 25
_LOADING_SECONDS = 8


def demo(data: str | None = None) -> None:
    """Train on the FITS images in ``data``, or on a synthetic survey, and print how it goes."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if data is None:
            from .synthetic import write_stamps

            print(f"Writing a synthetic survey of {_STAMPS} stars and galaxies...", flush=True)
            write_stamps(folder, _STAMPS)
        print("Reading. The first run ever also compiles for some seconds...", flush=True)
        found = FitsDataset(folder if data is None else data).files
        dataset = FitsDataset(_affordable(found))
        report = dataset.check()
        if len(dataset) < len(found):
            print(f"Using {len(dataset):,} of the {len(found):,} files, to be quick.")
        print(report.text(3))
        if not report.groups:
            raise DataError(
                f"{data}: no file holds a readable image. Give a folder of FITS images."
            )
        if report.errors:
            print(f"Leaving out the {plural(len(report.errors), 'unreadable file')}.")

        shapes = (group.outputs["image"][0] for group in report.groups)
        largest = max(math.prod(filter(None, shape)) for shape in shapes)
        size = max(1, min(256, _BATCH_VALUES // largest))
        rate = throughput(DataLoader(report.good, size, shuffle=True), seconds=1)
        print(f"\nLoader throughput: {rate}")

        size, threads = min(size, _PATCHES, len(report.readable)), torch.get_num_threads()
        dataset.transform = _Patches(-(-_PATCHES // size))
        torch.set_num_threads(1)  # on a busy machine, more would only wait for each other
        try:
            _train(DataLoader(report.readable, size, shuffle=True))
        finally:
            torch.set_num_threads(threads)


def _affordable(files: FileList) -> FileList:
    """A random choice of files that is quick to read."""
    chosen, total = list[int](), 0
    for index in np.random.default_rng(0).permutation(len(files))[:_MOST_FILES].tolist():
        size = os.path.getsize(files[index]) if os.path.isfile(files[index]) else 1 << 20
        if total + size <= _MOST_BYTES or not chosen:
            chosen.append(index)
            total += min(size, _MOST_BYTES // 2)
    return files.take(sorted(chosen))


class _Patches:
    """From an image of any shape and dtype to ``(count, 1, 32, 32)`` standardized patches."""

    def __init__(self, count: int) -> None:
        self.count, self.rng = count, np.random.default_rng(0)

    def __call__(self, sample: Any) -> dict[str, Tensor]:
        image = np.atleast_2d(sample["image"].numpy().squeeze())
        patches = np.zeros((self.count, 1, _SIDE, _SIDE), np.float32)
        for patch in patches if image.size else ():
            plane = image[tuple(self.rng.integers(n) for n in image.shape[:-2])]
            y, x = (self.rng.integers(max(1, n - _SIDE + 1)) for n in plane.shape)
            values = plane[y : y + _SIDE, x : x + _SIDE].astype(np.float64)
            if (finite := np.isfinite(values)).any():
                values = np.where(finite, values / (abs(values[finite]).max() or 1), 0)
                values = np.where(finite, values - values[finite].mean(), 0)
                values = np.arcsinh(values / (values[finite].std() or 1))
                patch[0] = np.pad(values, [(0, _SIDE - n) for n in values.shape], "wrap")
        return {"patches": torch.from_numpy(patches)}


def _batches(loader: DataLoader[Any]) -> Iterator[Tensor]:
    """Patches without end. A batch that was slow to read serves for several steps."""
    while True:
        start = time.perf_counter()
        for batch in loader:
            share = (time.perf_counter() - start) / _LOADING_SECONDS
            repeats = math.ceil(share * _ROUNDS * _STEPS)
            yield from itertools.repeat(batch["patches"].flatten(0, 1), repeats)
            start = time.perf_counter()


def _train(loader: DataLoader[Any]) -> None:
    model = nn.Sequential(
        *(nn.Conv2d(1, 12, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(12, 12, 3, padding=1), nn.ReLU()),
        nn.Conv2d(12, 1, 3, padding=1),
    )
    optimizer = torch.optim.Adam(model.parameters(), 4e-4)
    print("\nTraining a small network to remove added noise:")
    batches, losses = _batches(loader), []
    for turn in range(1, _ROUNDS + 1):
        total = 0.0
        for clean in itertools.islice(batches, _STEPS):
            noisy = clean + 0.2 * torch.randn_like(clean)
            loss = nn.functional.mse_loss(model(noisy), clean)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        losses.append(total / _STEPS)
        print(f"  step {turn * _STEPS:3}  loss {losses[-1]:.4f}", flush=True)
    print(f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")
