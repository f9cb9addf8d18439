"""Hdf5Dataset beside an h5py Dataset that keeps its files open, and in most rows its arrays."""

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import h5py
import numpy as np
import torch
from imagecodecs import deflate_decode
from torch.utils.data import DataLoader, Dataset

import torch_sciload as sl
from torch_sciload.hdf5 import chunks

from .harness import Contender, Race, epoch, evict, once, row

IMAGE = (3, 64, 64)
GZIP = {"compression": "gzip", "shuffle": True}


class H5pyRows(Dataset[Any]):
    """Files and datasets are opened once in each process, and kept."""

    def __init__(self, paths: list[Path], names: list[str], part: tuple[Any, ...] = ()) -> None:
        self.paths, self.names, self.part, self.owner = paths, names, part, 0
        with h5py.File(paths[0]) as file:
            self.rows = len(file[names[0]])

    def __len__(self) -> int:
        return self.rows * len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.owner != os.getpid():
            self.owner, files = os.getpid(), map(h5py.File, self.paths)
            self.arrays = [{name: file[name] for name in self.names} for file in files]
        file, place = divmod(index, self.rows)
        return {name: array[(place, *self.part)] for name, array in self.arrays[file].items()}


class H5pyRowsByName(H5pyRows):
    """As it is usually written: files are kept open, and a sample is ``file[name][row]``."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.owner != os.getpid():
            self.owner, self.files = os.getpid(), list(map(h5py.File, self.paths))
        file, place = divmod(index, self.rows)
        return {name: self.files[file][name][place] for name in self.names}


class H5pyGroups(Dataset[Any]):
    """A sample is a group of a file that is kept open."""

    def __init__(self, paths: list[Path], groups: list[str], names: list[str]) -> None:
        self.files, self.groups, self.names = list(map(h5py.File, paths)), groups, names

    def __len__(self) -> int:
        return len(self.files) * len(self.groups)

    def __getitem__(self, index: int) -> dict[str, Any]:
        file, place = divmod(index, len(self.groups))
        group = self.files[file][self.groups[place]]
        return {name: group[name][()] for name in self.names}


def noise(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).normal(100, 12, shape).astype(np.float32)


def files_of(folder: Path, count: int, write: Callable[[Any, int], object]) -> list[Path]:
    paths = [folder / f"{number:04d}.h5" for number in range(count)]

    def write_all(_: Path) -> None:
        for number, path in enumerate(paths):
            with h5py.File(path, "w") as file:
                write(file, number)

    once(folder, write_all)
    return paths


def stacked(folder: Path, name: str, files: int, shape: tuple[int, ...], **options: Any) -> Any:
    def write(file: Any, number: int) -> None:
        file.create_dataset("image", data=noise(number, shape), **options)
        file["label"] = np.arange(shape[0]) + number

    return files_of(folder.parent / name, files, write)


def contiguous(folder: Path) -> list[Path]:
    return stacked(folder, "contiguous", 2, (1024, *IMAGE))


def gzipped(folder: Path) -> list[Path]:
    return stacked(folder, "gzipped", 2, (1024, *IMAGE), chunks=(1, *IMAGE), **GZIP)


def race(paths: list[Path], names: list[str], batch_size: int, limit: Any = None) -> Race:
    ours = epoch(sl.Hdf5Dataset(paths, names, threads=1), batch_size)
    return Race(ours, {"h5py": epoch(H5pyRows(paths, names), batch_size)}, limit)


def bare(paths: list[Path]) -> Contender:
    """Only reading each image's bytes, and inflating them if they are compressed."""
    runs, out = [], np.empty((128, 4 * int(np.prod(IMAGE))), np.uint8)
    for path in paths:
        handle = os.open(path, os.O_RDONLY)
        with h5py.File(path) as file:
            array, size = file["image"], out.shape[1]
            if compressed := bool(array.chunks):
                listed = map(array.id.get_chunk_info, range(len(array)))
                runs += [(handle, chunk.size, chunk.byte_offset) for chunk in listed]
            else:
                start = array.id.get_offset()
                runs += [(handle, size, start + k * size) for k in range(len(array))]
    runs[:] = [runs[k] for k in np.random.default_rng(0).permutation(len(runs))]

    def read() -> Iterable[Any]:
        for k, (handle, size, offset) in enumerate(runs):
            if compressed:
                deflate_decode(os.pread(handle, size, offset), out=out[k % len(out)])
            else:
                os.preadv(handle, [out[k % len(out)]], offset)
        return ()

    return read


def by_name(paths: list[Path]) -> Race:
    ours = epoch(sl.Hdf5Dataset(paths, "image", threads=1), 128)
    return Race(ours, {"h5py": epoch(H5pyRowsByName(paths, ["image"]), 128)}, bare(paths))


@row("hdf5", "contiguous rows, beside file[name][row]", target=4, loading=False)
def contiguous_by_name(folder: Path) -> Race:
    return by_name(contiguous(folder))


@row("hdf5", "shuffle + gzip rows, beside file[name][row]", target=3, loading=False)
def gzipped_by_name(folder: Path) -> Race:
    return by_name(gzipped(folder))


@row("hdf5", "shuffled 3x64x64 rows, contiguous")
def contiguous_rows(folder: Path) -> Race:
    return race(paths := contiguous(folder), ["image"], 128, bare(paths))


@row("hdf5", "shuffled 3x64x64 rows, shuffle + gzip chunks")
def gzipped_rows(folder: Path) -> Race:
    return race(paths := gzipped(folder), ["image"], 128, bare(paths))


@row("hdf5", "LZF + fletcher32 chunks")
def lzf_rows(folder: Path) -> Race:
    options = {"compression": "lzf", "shuffle": True, "fletcher32": True}
    paths = stacked(folder, "lzf", 1, (1024, *IMAGE), chunks=(1, *IMAGE), **options)
    return race(paths, ["image"], 128)


@row("hdf5", "shuffled rows, gzip chunks of 32 rows")
def tall_chunks(folder: Path) -> Race:
    # Larger than our cache of decoded chunks, and than h5py's.
    paths = stacked(folder, "tall", 1, (4096, *IMAGE), chunks=(32, *IMAGE), **GZIP)
    some = np.random.default_rng(0).permutation(4096)[:256].tolist()
    datasets = sl.Hdf5Dataset(paths, "image", threads=1), H5pyRows(paths, ["image"])
    ours, peer = (DataLoader(dataset, 64, sampler=some) for dataset in datasets)
    return Race(lambda: ours, {"h5py": lambda: peer}, before=chunks.forget)


@row("hdf5", "rows in order, h5py's own choice of gzip chunks")
def automatic_chunks(folder: Path) -> Race:
    paths = stacked(folder, "automatic", 1, (2048, *IMAGE), **GZIP)
    datasets = sl.Hdf5Dataset(paths, "image", threads=1), H5pyRows(paths, ["image"])
    ours, peer = (DataLoader(dataset, 16, sampler=range(64)) for dataset in datasets)
    return Race(lambda: ours, {"h5py": lambda: peer}, before=chunks.forget)


@row("hdf5", "shuffled rows, unfiltered chunks of 16 rows")
def resizable(folder: Path) -> Race:
    paths = stacked(folder, "resizable", 1, (1024, *IMAGE), chunks=(16, *IMAGE))
    return race(paths, ["image"], 128)


@row("hdf5", "16x16 rows and labels, in 200 files")
def stamps(folder: Path) -> Race:
    return race(stacked(folder, "stamps", 200, (50, 16, 16)), ["image", "label"], 256)


@row("hdf5", "32x32 crops of rows")
def crops(folder: Path) -> Race:
    paths, part = contiguous(folder), np.s_[:, 16:48, 16:48]
    ours = sl.Hdf5Dataset(paths, {"image": ("image", part)}, threads=1)
    return Race(epoch(ours, 128), {"h5py": epoch(H5pyRows(paths, ["image"], part), 128)})


@row("hdf5", "batch size 1, contiguous")
def single_rows(folder: Path) -> Race:
    return race(contiguous(folder), ["image"], 1)


@row("hdf5", "batch size 1, gzip chunks")
def single_chunks(folder: Path) -> Race:
    return race(gzipped(folder), ["image"], 1)


@row("hdf5", "dataset[i], contiguous")
def indexing(folder: Path) -> Race:
    paths = contiguous(folder)
    ours, peer = sl.Hdf5Dataset(paths, "image", threads=1), H5pyRows(paths, ["image"])
    order = np.random.default_rng(0).permutation(len(ours)).tolist()
    return Race(
        lambda: (ours[k]["image"] for k in order),
        {"h5py": lambda: (torch.from_numpy(peer[k]["image"]) for k in order)},
        samples=len(order),
    )


@row("hdf5", "ragged rows of 500 to 4,000 values")
def ragged(folder: Path) -> Race:
    def write(file: Any, number: int) -> None:
        spectra = file.create_dataset("flux", (4096,), h5py.vlen_dtype(np.float32))
        for k, length in enumerate(np.random.default_rng(0).integers(500, 4000, len(spectra))):
            spectra[k] = noise(k, (length,))

    paths = files_of(folder, 1, write)
    return ragged_race(sl.Hdf5Dataset(paths, "flux", threads=1), H5pyRows(paths, ["flux"]))


def ragged_race(ours: Any, peer: Any) -> Race:
    def listed(samples: list[Any]) -> dict[str, Any]:
        return {"flux": [torch.from_numpy(sample["flux"]) for sample in samples]}

    return Race(
        epoch(ours, 128, collate_fn=sl.Collate(ragged=["flux"])),
        {"h5py": epoch(peer, 128, collate_fn=listed)},
        samples=len(ours),
    )


def grouped(paths: list[Path], groups: list[str], samples: Any) -> Race:
    ours = sl.Hdf5Dataset(paths, ["image", "label"], samples=samples, threads=1)
    peer = H5pyGroups(paths, groups, ["image", "label"])
    return Race(epoch(ours, 64), {"h5py": epoch(peer, 64)})


def gzipped_groups(folder: Path, names: list[str]) -> list[Path]:
    def write(file: Any, number: int) -> None:
        for k, name in enumerate(names):
            file.create_dataset(f"{name}/image", data=noise(256 * number + k, IMAGE), **GZIP)
            file[f"{name}/label"] = k

    return files_of(folder.parent / "groups", 2, write)


@row("hdf5", "a gzipped 3x64x64 image and a label in each group")
def groups(folder: Path) -> Race:
    names = [f"{k:03d}" for k in range(256)]
    return grouped(gzipped_groups(folder, names), names, "groups")


@row("hdf5", "the same groups, first epoch with no index")
def unindexed_groups(folder: Path) -> Race:
    names = [f"{k:03d}" for k in range(256)]
    paths = gzipped_groups(folder, names)
    race = grouped(paths, names, "groups")

    def first_epoch() -> Iterable[Any]:
        with (
            tempfile.TemporaryDirectory() as new,
            patch.dict(os.environ, SCILOAD_CACHE_DIR=new),
        ):
            dataset = sl.Hdf5Dataset(paths, ["image", "label"], samples="groups", threads=1)
            yield from epoch(dataset, 64)()

    return Race(first_epoch, race.peers)


@row("hdf5", "an array of 500 to 4,000 values in each group")
def ragged_groups(folder: Path) -> Race:
    names = [f"{k:04d}" for k in range(1024)]

    def write(file: Any, number: int) -> None:
        for k, length in enumerate(np.random.default_rng(0).integers(500, 4000, len(names))):
            file[f"{names[k]}/flux"] = noise(k, (length,))

    paths = files_of(folder, 1, write)
    ours = sl.Hdf5Dataset(paths, "flux", samples="groups", threads=1)
    return ragged_race(ours, H5pyGroups(paths, names, ["flux"]))


@row("hdf5", "a 3x64x64 image and a label in each file")
def whole_files(folder: Path) -> Race:
    paths = files_of(folder, 400, lambda file, k: file.update(image=noise(k, IMAGE), label=k))
    return grouped(paths, ["/"], "files")


@row("hdf5", "128 MB volumes, a file each")
def volumes(folder: Path) -> Race:
    paths = files_of(folder, 2, lambda file, k: file.update(image=noise(k, (128, 512, 512))))
    ours = sl.Hdf5Dataset(paths, "image", samples="files", threads=1)
    return Race(epoch(ours, 1), {"h5py": epoch(H5pyGroups(paths, ["/"], ["image"]), 1)})


def through_plugin(folder: Path, name: str) -> Race:
    import hdf5plugin

    options = {"chunks": (1, *IMAGE), **getattr(hdf5plugin, name)()}
    return race(stacked(folder, name.lower(), 1, (1024, *IMAGE), **options), ["image"], 128)


@row("hdf5", "Zstandard chunks")
def zstandard(folder: Path) -> Race:
    return through_plugin(folder, "Zstd")


@row("hdf5", "bitshuffle + LZ4 chunks")
def bitshuffle(folder: Path) -> Race:
    return through_plugin(folder, "Bitshuffle")


@row("hdf5", "Blosc2 chunks, through h5py")
def blosc2(folder: Path) -> Race:
    return through_plugin(folder, "Blosc2")


@row("hdf5", "16x16 gzip rows and labels, in 200 files")
def gzipped_stamps(folder: Path) -> Race:
    paths = stacked(folder, "gzipped stamps", 200, (50, 16, 16), chunks=(1, 16, 16), **GZIP)
    return race(paths, ["image", "label"], 256)


@row("hdf5", "a virtual dataset that joins two files")
def virtual(folder: Path) -> Race:
    def write(file: Any, _: int) -> None:
        layout = h5py.VirtualLayout((2048, *IMAGE), np.float32)
        for k, path in enumerate(contiguous(folder)):
            layout[1024 * k : 1024 * (k + 1)] = h5py.VirtualSource(path, "image", (1024, *IMAGE))
        file.create_virtual_dataset("image", layout)

    return race(files_of(folder, 1, write), ["image"], 128)


@row("hdf5", "three members of a compound table")
def members(folder: Path) -> Race:
    table = np.zeros(8192, [("id", "i8"), ("z", "f4"), ("unused", "S20"), ("flux", "f4", (6,))])
    table["id"], table["flux"] = range(len(table)), noise(0, (len(table), 6))
    paths, names = files_of(folder, 1, lambda file, _: file.update(t=table)), ["id", "z", "flux"]

    class Members(H5pyRows):
        def __getitem__(self, index: int) -> dict[str, Any]:
            stored = super().__getitem__(index)["t"]
            return {name: stored[name] for name in names}

    ours = sl.Hdf5Dataset(paths, {name: ("t", name) for name in names}, threads=1)
    return Race(epoch(ours, 256), {"h5py": epoch(Members(paths, ["t"]), 256)})


@row("hdf5", "cold page cache, gzip chunks", wall=True)
def cold(folder: Path) -> Race:
    paths = stacked(folder, "cold", 1, (512, *IMAGE), chunks=(1, *IMAGE), **GZIP)
    ours, peer = sl.Hdf5Dataset(paths, "image"), H5pyRows(paths, ["image"])
    return Race(epoch(ours, 64), {"h5py": epoch(peer, 64)}, before=lambda: evict(paths))


def on_all_cores(paths: list[Path], workers: int) -> Race:
    def loaded(dataset: Any, count: int) -> Contender:
        order = np.random.default_rng(0).permutation(len(dataset)).tolist()
        options = {"num_workers": count, "persistent_workers": count > 0}
        loader = DataLoader(dataset, 128, sampler=order, **options)
        return lambda: loader

    peers = {f"h5py, {n} workers": loaded(H5pyRows(paths, ["image"]), n) for n in (0, 2)}
    return Race(loaded(sl.Hdf5Dataset(paths, "image"), workers), peers)


@row("hdf5", "gzip chunks, our defaults", wall=True)
def default_threads(folder: Path) -> Race:
    return on_all_cores(gzipped(folder), 0)


@row("hdf5", "gzip chunks, 2 workers", wall=True)
def two_workers(folder: Path) -> Race:
    return on_all_cores(gzipped(folder), 2)
