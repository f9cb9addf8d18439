"""Object stores, the neighbour sampler on HDF5, and batches onto a GPU."""

import functools
import itertools
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import torch
from astropy.io import fits
from torch.utils.data import DataLoader

import torch_sciload as sl
from torch_sciload.explore.synthetic import write_stamps

from .harness import Race, once, row

BATCH = 64
_servers = []  # each runs until this process closes its pipe


def served(folder):
    """The URL of a folder on loopback, in another process, with 20 ms added to each request."""
    program = [sys.executable, Path(__file__).parents[1] / "tests/servers.py", folder, "0.02"]
    _servers.append(subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    return _servers[-1].stdout.readline().decode().strip()


def cutouts(folder, tile):
    def write(folder):
        sky = np.random.default_rng(0).normal(1000, 12, (4096, 4096))
        hdu = fits.ImageHDU(sky.astype(np.float32))
        if tile:
            hdu = fits.CompImageHDU(sky.astype(np.int16), tile_shape=tile)
        hdu.writeto(folder / "mosaic.fits", overwrite=True)

    url = f"{served(once(folder, write))}/mosaic.fits"
    centers = np.random.default_rng(1).integers(32, 4064, (BATCH, 2))

    # astropy is fastest on tiles with fsspec's defaults, and on plain rows with a cutout a request.
    options = {} if tile else {"block_size": 1 << 20, "cache_type": "readahead"}
    hdus = fits.open(url, use_fsspec=True, fsspec_kwargs=options)  # kept open

    def astropy():
        yield np.stack([hdus[1].section[y - 32 : y + 32, x - 32 : x + 32] for y, x in centers])

    loader = DataLoader(sl.FitsCutoutDataset(url, 64, centers_yx=centers), BATCH)
    # Each round gets a new version of the file, so that we gain nothing from tiles that were kept.
    return Race(lambda: loader, {"astropy": astropy}, before=(folder / "mosaic.fits").touch)


for name, tile in ("plain", None), ("Rice rows", (1, 4096)), ("Rice squares", (64, 64)):
    declare = row("remote", f"64x64 cutouts at 20 ms, {name}", target=10, wall=True)
    declare(functools.partial(cutouts, tile=tile))


@row("remote", "64x64 stamps at 20 ms, a file each", wall=True)
def stamps(folder):
    root = served(once(folder, lambda folder: write_stamps(folder, 32)))
    urls = [f"{root}/stamp_{k:05}.fits" for k in range(32)]
    loader = DataLoader(sl.FitsDataset(urls, "SCI"), BATCH)

    def astropy():
        yield np.stack([fits.getdata(url, "SCI", use_fsspec=True) for url in urls])

    return Race(lambda: loader, {"astropy": astropy})


def chunked(folder, count, rows):
    def write(folder):
        values = np.random.default_rng(0).integers(980, 1020, (count, 64, 64), np.int16)
        with h5py.File(folder / "rows.h5", "w") as file:
            file.create_dataset("x", data=values, chunks=(rows, 64, 64), compression=1)

    return once(folder, write)


def race_h5py(dataset, file, batches, a_round):
    """Each round takes the next batches of the epoch, so that neither side has them cached."""
    upcoming, values = itertools.cycle(batches), h5py.File(file)["x"]
    chosen = list(itertools.islice(upcoming, a_round))
    loader = DataLoader(dataset, batch_sampler=chosen)

    def advance():
        chosen[:] = itertools.islice(upcoming, a_round)

    def peer():
        return (np.stack([values[i] for i in batch]) for batch in chosen)

    return Race(lambda: loader, {"h5py": peer}, before=advance)


@row("remote", "shuffled gzip HDF5 rows at 20 ms, open file", wall=True)
def remote_rows(folder):
    import fsspec

    url = f"{served(chunked(folder, 2048, 1))}/rows.h5"
    file = fsspec.open(url, block_size=64 << 10, cache_type="readahead").open()
    batches = np.random.default_rng(1).permutation(2048).reshape(-1, BATCH).tolist()
    return race_h5py(sl.Hdf5Dataset(url, {"x": "x"}), file, batches, 1)


@row("hdf5", "gzip chunks of 32 rows, neighbour batches")
def neighbours(folder):
    path = chunked(folder, 16384, 32) / "rows.h5"
    dataset = sl.Hdf5Dataset(path, {"x": "x"}, threads=1)
    return race_h5py(dataset, path, sl.NeighborBatchSampler(dataset, BATCH), 32)


def onto_gpu(folder, step):
    """The limit is ``step`` alone, so one minus ours over the limit is the share spent waiting."""
    folder = once(folder.parent / "device", lambda folder: write_stamps(folder, 1024, size=224))
    dataset = sl.FitsDataset(folder, "SCI", channel_axis=True)
    ours = sl.DeviceLoader(DataLoader(dataset, BATCH), "cuda")
    pinned, resident = DataLoader(dataset, BATCH, pin_memory=True), list(ours)
    return Race(
        lambda: (step(batch["image"]) for batch in ours),
        {"pin_memory": lambda: (step(it["image"].to("cuda", non_blocking=True)) for it in pinned)},
        limit=lambda: (step(batch["image"]) for batch in resident),
    )


@row("device", "224x224 stamps onto the GPU", cuda=True, wall=True, loading=False)
def upload(folder):
    return onto_gpu(folder, torch.clone)


@row("device", "ResNet-18 steps on 224x224 stamps", cuda=True, wall=True, loading=False)
def resnet(folder):
    from torchvision.models import resnet18

    model = resnet18().to("cuda")

    def step(images):
        model(images.expand(-1, 3, -1, -1)).sum().backward()
        return images

    return onto_gpu(folder, step)
