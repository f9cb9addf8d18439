"""The other FITS readers, each in the fastest form that it documents."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from astropy.io import fits
from torch.utils.data import Dataset

from .harness import Contender

# A reader takes a path, HDU indices and keywords of the first, and gives their values in a list.
Reader = Callable[[str, Sequence[int], Sequence[str]], list[Any]]


def tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def readers() -> dict[str, Reader]:
    import fitsio
    import rustfits
    import torchfits

    def with_astropy(path: str, hdus: Sequence[int], keywords: Sequence[str]) -> list[Any]:
        with fits.open(path, memmap=False) as file:
            values = [file[hdus[0]].header[keyword] for keyword in keywords]
            return [tensor(file[hdu].data) for hdu in hdus] + values

    def with_fitsio(path: str, hdus: Sequence[int], keywords: Sequence[str]) -> list[Any]:
        with fitsio.FITS(path) as file:
            header = file[hdus[0]].read_header() if keywords else {}
            return [tensor(file[hdu].read()) for hdu in hdus] + [header[key] for key in keywords]

    def with_rustfits(path: str, hdus: Sequence[int], keywords: Sequence[str]) -> list[Any]:
        with rustfits.FITS(path) as file:
            header = file[hdus[0]].header if keywords else {}
            return [tensor(file[hdu].read()) for hdu in hdus] + [header[key] for key in keywords]

    def with_torchfits(mmap: bool) -> Reader:
        def read(path: str, hdus: Sequence[int], keywords: Sequence[str]) -> list[Any]:
            values = list(torchfits.read_keys(path, keywords, hdus[0]).values()) if keywords else []
            if len(hdus) == 1:
                return [torchfits.read_tensor(path, hdus[0], mmap=mmap), *values]
            return [*torchfits.read_hdus(path, hdus, mmap=mmap), *values]

        return read

    return {
        "astropy": with_astropy,
        "fitsio": with_fitsio,
        "rustfits": with_rustfits,
        "torchfits": with_torchfits(False),
        "torchfits mmap": with_torchfits(True),
    }


class Peer(Dataset):
    def __init__(
        self,
        read: Reader,
        paths: Sequence[str],
        hdus: Sequence[int],
        keywords: Sequence[str] = (),
        finish: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        self.read, self.paths, self.hdus, self.keywords = read, paths, hdus, keywords
        self.finish = finish

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> list[Any]:
        sample = self.read(self.paths[index], self.hdus, self.keywords)
        return sample if self.finish is None else [self.finish(sample[0]), *sample[1:]]


def busy(seconds: float) -> bool:
    """Whether this process's other threads work while this one sleeps."""
    start = time.process_time() - time.thread_time()
    time.sleep(seconds)
    return time.process_time() - time.thread_time() - start > seconds / 20


def dali(
    paths: Sequence[str],
    hdus: Sequence[int],
    batch_size: int,
    threads: int = 1,
    fresh: bool = False,
) -> Contender:
    """An epoch over ``paths`` in their order. Unless ``fresh``, the pipeline is built only once.

    Its round ends with a sleep of 10 ms or so, which a wall-clock row must be long enough to hide.
    """
    from nvidia.dali import Pipeline, fn

    pipelines = []

    def contender() -> Iterator[Any]:
        if fresh or not pipelines:
            pipelines[:] = [Pipeline(batch_size, threads, None)]
            with pipelines[0]:
                out = fn.experimental.readers.fits(files=paths, hdu_indices=[k + 1 for k in hdus])
                pipelines[0].set_outputs(*(out if isinstance(out, list) else [out]))
        for _ in range(len(paths) // batch_size):
            yield [torch.from_dlpack(part.as_tensor()) for part in pipelines[0].run()]
        # DALI reads ahead into its next epoch, as it read ahead into this one. Left running, that
        # work would be counted against the next contender.
        while not fresh and busy(0.01):
            pass
        if fresh:
            pipelines.clear()

    return contender


def bare_read(paths: Sequence[str]) -> Contender:
    """Every byte of the files into one warm buffer, from Python."""
    buffer = np.zeros(max(map(os.path.getsize, paths)), np.uint8)

    def contender() -> Iterator[None]:
        for path in paths:
            fd = os.open(path, os.O_RDONLY)
            os.readv(fd, [buffer])
            os.close(fd)
        yield

    return contender
