"""JAG bundles, beside an h5py Dataset that keeps its files open."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import yaml
from torch.utils.data import Dataset

import torch_sciload as sl
from torch_sciload.explore.synthetic_jag import INPUTS, SCALARS, VIEWS, write_bundles

from .harness import Race, epoch, evict, once, row

SHAPE = (4, 64, 64)
SCALES = np.float32([29.3, 858.3, 1e5, 4.8e6])
STANDARD = {
    "scalars": list(SCALARS),
    "inputs": INPUTS,
    "normalize": {
        "images": [(scale, 0) for scale in SCALES],
        "scalars": {key: (1 / size, -1) for key, size in SCALARS.items()},
    },
}


class ByH5py(Dataset[Any]):
    """The same normalized samples, read the usual way."""

    def __init__(
        self,
        paths: Sequence[Path],
        shape: tuple[int, ...] = SHAPE,
        views: Sequence[str] = VIEWS,
        flat: bool = False,
    ) -> None:
        self.shape, self.views, self.flat = shape, views, flat
        self.scales = 1 / np.array(list(SCALARS.values()))
        self.files: dict[tuple[int, Path], Any] = {}
        self.samples = []
        for path in paths:
            with h5py.File(path) as file:
                self.samples += [(path, name) for name in file]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path, name = self.samples[index]
        if (key := (os.getpid(), path)) not in self.files:
            self.files[key] = h5py.File(path)
        group, sample = self.files[key][name], {}
        if self.views:
            images = np.stack([group[f"outputs/images/{v}/0.0/emi"][()] for v in self.views])
            images = images.reshape(-1, *self.shape[1:], self.shape[0]).transpose(0, 3, 1, 2)
            sample["images"] = np.multiply(images, SCALES[:, None, None], order="C")
        scalars = np.concatenate([group[f"outputs/scalars/{key}"][()] for key in SCALARS])
        sample["scalars"] = (scalars * self.scales - 1).astype("f4")
        sample["inputs"] = np.concatenate([group[f"inputs/{k}"][()] for k in INPUTS], dtype="f4")
        if self.flat:
            return {"data": np.concatenate([piece.ravel() for piece in sample.values()])}
        return sample


def bundles(folder: Path, count: int = 8, each: int = 128, shape: Any = SHAPE) -> list[Path]:
    shared = folder.parent / f"bundles_{count}_{each}_{shape[1]}"
    once(shared, lambda path: write_bundles(path, count, each, image_shape=shape))
    return sorted(shared.glob("*.hdf5"))


def race(paths: list[Path], batch_size: int = 64, peer: Any = None, **options: Any) -> Race:
    dataset = sl.JagDataset(paths, threads=1, **STANDARD | options)
    return Race(epoch(dataset, batch_size), {"h5py": epoch(peer or ByH5py(paths), batch_size)})


def new_run(paths: list[Path], indexed: bool, shape: tuple[int, ...] = SHAPE) -> Race:
    def ours() -> Any:
        return epoch(sl.JagDataset(paths, image_shape=shape, threads=1, **STANDARD), 64)()

    def before() -> None:
        if not indexed:
            shutil.rmtree(Path(os.environ["SCILOAD_CACHE_DIR"], "hdf5"), ignore_errors=True)

    return Race(ours, {"h5py": epoch(ByH5py(paths, shape), 64)}, before=before)


@row("jag", "3 views, 15 scalars, 5 inputs: first epoch, opening and indexing included", target=3)
def first_epoch(folder: Path) -> Race:
    return new_run(bundles(folder), indexed=False)


@row("jag", "3 views, 15 scalars, 5 inputs: later epochs", target=35)
def later_epochs(folder: Path) -> Race:
    paths = bundles(folder)
    result, out = race(paths), np.empty((64, len(VIEWS), 4 * np.prod(SHAPE)), np.uint8)
    images = []
    for path in paths:
        with h5py.File(path) as file:
            views = (sample["outputs/images"].values() for sample in file.values())
            images += [(path, [view["0.0/emi"].id.get_offset() for view in some]) for some in views]

    def bare() -> Iterator[None]:
        handles = {path: os.open(path, os.O_RDONLY) for path in paths}
        for position, (path, offsets) in enumerate(images):
            for target, offset in zip(out[position % len(out)], offsets):
                os.preadv(handles[path], [target], offset)
        yield from map(os.close, handles.values())

    result.limit = bare
    return result


@row("jag", "3 views, 15 scalars, 5 inputs: later epochs, with no file mapped", target=35)
def unmapped(folder: Path) -> Race:
    paths = bundles(folder)
    ours = sl.JagDataset(paths, threads=1, **STANDARD)
    return Race(epoch(ours, 64), {"h5py": epoch(ByH5py(paths), 64)}, before=lambda: unmap(ours))


def unmap(dataset: Any) -> None:
    """Drop a dataset's mappings, and its count of the bytes that would earn new ones."""
    dataset.files.maps.lost = True
    assert not dataset.files.maps.mappings


@row("jag", "3 views, 15 scalars, 5 inputs: a later run, opening included", target=35)
def later_run(folder: Path) -> Race:
    return new_run(bundles(folder), indexed=True)


@row("jag", "one flat vector, as LBANN's metadata gives")
def flat(folder: Path) -> Race:
    paths = bundles(folder)[:2]
    groups = [["images", "scalars"], ["inputs"]]
    return race(paths, peer=ByH5py(paths, flat=True), independent=groups)


@row("jag", "one flat vector, from YAML schemas")
def schemas(folder: Path) -> Race:
    paths, scale = bundles(folder)[:2], SCALES.tolist()
    image = {"metadata": {"channels": 4, "dims": SHAPE[1:], "scale": scale, "hwc": "chw"}}
    terms = {k: {"metadata": {"scale": 1 / size, "bias": -1}} for k, size in SCALARS.items()}
    tree = {
        "metadata": {"pack": "datum", "coerce": "float"},
        "outputs": {
            "images": image | {f"{view}/0.0/emi": None for view in VIEWS},
            "scalars": terms,
        },
        "inputs": dict.fromkeys(INPUTS),
    }
    (folder / "schema.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
    dataset = sl.Hdf5Dataset.from_schemas(paths, *[folder / "schema.yaml"] * 2, threads=1)
    return Race(epoch(dataset, 64), {"h5py": epoch(ByH5py(paths, flat=True), 64)}, tolerance=1e-6)


@row("jag", "scalars and inputs only")
def no_images(folder: Path) -> Race:
    paths = bundles(folder)[:2]
    return race(paths, peer=ByH5py(paths, views=[]), images=[])


@row("jag", "16x16 images in 100 bundles, batch size 1")
def small(folder: Path) -> Race:
    paths = bundles(folder, 100, 2, shape := (4, 16, 16))
    return race(paths, 1, ByH5py(paths, shape), image_shape=shape)


@row("jag", "dataset[i]")
def indexing(folder: Path) -> Race:
    paths = bundles(folder)[:2]
    ours, peer = sl.JagDataset(paths, threads=1, **STANDARD), ByH5py(paths)
    order = np.random.default_rng(0).permutation(len(ours)).tolist()
    peers = {"h5py": lambda: map(peer.__getitem__, order)}
    return Race(lambda: map(ours.__getitem__, order), peers, samples=len(order))


@row("jag", "512x512 images")
def large(folder: Path) -> Race:
    paths = bundles(folder, 2, 6, shape := (4, 512, 512))
    return race(paths, 4, ByH5py(paths, shape), image_shape=shape)


@row("jag", "16x16 images in 100 bundles: first epoch")
def scattered(folder: Path) -> Race:
    paths = bundles(folder, 100, 2, shape := (4, 16, 16))
    return new_run(paths, indexed=False, shape=shape)


@row("jag", "cache=True, later epochs")
def cached(folder: Path) -> Race:
    return race(bundles(folder)[:2], cache=True)


@row("jag", "cold page cache, later epochs", wall=True)
def cold(folder: Path) -> Race:
    paths = bundles(folder, 2)  # files of its own, so that no other row finds them evicted
    ours = sl.JagDataset(paths, **STANDARD)

    def before() -> None:
        unmap(ours)  # or its pages would stay in the cache
        evict(paths)

    return Race(epoch(ours, 64), {"h5py": epoch(ByH5py(paths), 64)}, before=before)


@row("jag", "two workers each", wall=True)
def workers(folder: Path) -> Race:
    paths, options = bundles(folder)[:4], {"num_workers": 2}
    ours, peer = sl.JagDataset(paths, **STANDARD), ByH5py(paths)
    return Race(epoch(ours, 64, **options), {"h5py": epoch(peer, 64, **options)})


class ByNumpy(Dataset[Any]):
    def __init__(self, paths: Sequence[Path]) -> None:
        self.arrays = [np.asarray(np.load(path, "r")) for path in paths]

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: int) -> dict[str, Any]:
        image, scalars, inputs = (array[index] for array in self.arrays)
        images = image.reshape(1, 64, 64, 4).transpose(0, 3, 1, 2).copy()
        return {"images": images, "scalars": scalars.copy(), "inputs": inputs.astype("f4")}


@row("jag", "the .npy triple")
def triple(folder: Path) -> Race:
    paths = [folder / f"jag10K_{name}.npy" for name in ("images", "0_scalars", "params")]

    def write(_: Path) -> None:
        for path, width, dtype in zip(paths, (16384, 15, 5), ("f4", "f4", "f8")):
            np.save(path, np.random.default_rng(0).random((1024, width)).astype(dtype))

    ours = sl.JagDataset(once(folder, write), threads=1)
    return Race(epoch(ours, 64), {"NumPy memmap": epoch(ByNumpy(paths), 64)})
