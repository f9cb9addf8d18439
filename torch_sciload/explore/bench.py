"""How fast a loader runs on the user's own files."""

import itertools
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ..core.errors import BatchError
from .scanning import plural


class Rate(NamedTuple):
    """Samples and decoded bytes, each a second, by the wall clock."""

    samples: float
    nbytes: float

    def __str__(self) -> str:
        digits = 0 if self.samples >= 100 else 1
        return f"{self.samples:,.{digits}f} samples/s ({self.nbytes / 1e6:,.1f} MB/s)"


def throughput(loader: Iterable[Any], seconds: float, title: str = "Timing") -> Rate:
    """Run epochs for about that long. The first batch, which may start workers, is not timed."""
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    next(batches)
    samples = nbytes = 0
    with tqdm(desc=title, unit="sample", delay=0.5, leave=False, disable=None) as bar:
        start = time.perf_counter()
        while not samples or time.perf_counter() - start < seconds:
            batch = next(batches)
            stacked = isinstance(batch, dict)
            count = len(next(iter(batch.values())) if stacked else batch)
            for part in [batch] if stacked else batch:
                nbytes += sum(getattr(value, "nbytes", 0) for value in part.values())
            samples += count
            bar.update(count)
        taken = time.perf_counter() - start
    return Rate(samples / taken, nbytes / taken)


class AstropyDataset:
    """The usual way to read FITS images, for comparison. None is the first HDU with an image."""

    def __init__(self, files: Sequence[str], hdus: Any) -> None:
        from ..fits.selectors import outputs_of

        self.files, self.hdus = files, outputs_of(hdus)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        from astropy.io import fits

        sample = {}
        with fits.open(self.files[index], memmap=False) as file:
            for name, selector in self.hdus.items():
                images = (hdu for hdu in file if hdu.is_image and hdu.shape and all(hdu.shape))
                data = (next(images) if selector is None else file[selector]).data
                sample[name] = np.asarray(data, data.dtype.newbyteorder("="))
        return sample


def compare(
    datasets: dict[str, Any], batch_size: int | None, workers: Sequence[int], seconds: float
) -> None:
    """Print the rate of a shuffled DataLoader on each dataset. The first is ours."""
    ours = next(iter(datasets.values()))
    if batch_size is None:
        nbytes = sum(getattr(value, "nbytes", 0) for value in ours[0].values())
        batch_size = max(1, min(256, len(ours), (64 << 20) // max(nbytes, 1)))
    print(
        f"Shuffled batches of {batch_size:,}, by the wall clock, with a warm page cache if it fits:"
    )
    try:
        _race(datasets, batch_size, workers, seconds, None)
    except BatchError:
        print("The samples differ in shape or dtype, so they are timed as lists, not stacked:")
        _race(datasets, batch_size, workers, seconds, list)


def _race(
    datasets: dict[str, Any], size: int, workers: Sequence[int], seconds: float, collate: Any
) -> None:
    for count in workers:
        rates: list[Rate] = []
        for name, dataset in datasets.items():
            options: dict[str, Any] = {"num_workers": count, "persistent_workers": count > 0}
            loader = DataLoader(dataset, size, shuffle=True, collate_fn=collate, **options)
            rates.append(throughput(loader, seconds, name))
            ratio = f"; sciload is {rates[0].samples / rates[-1].samples:.1f}x" * (len(rates) > 1)
            print(f"  {name:8} {plural(count, 'worker'):11} {rates[-1]}{ratio}", flush=True)
