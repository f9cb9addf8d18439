"""Made-up JAG bundles, stored the way that Conduit stores them, for examples and benchmarks."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

VIEWS = ("(0.0, 0.0)", "(90.0, 0.0)", "(90.0, 78.0)")
INPUTS = (
    "shape_model_initial_modes:(4,3)",
    "betti_prl15_trans_u",
    "betti_prl15_trans_v",
    "shape_model_initial_modes:(2,1)",
    "shape_model_initial_modes:(1,0)",
)
# Each scalar's rough size. Real bundles span as many orders of magnitude.
SCALARS = {
    "BWx": 0.1, "BT": 2.7, "tMAXt": 2.7, "BWn": 0.05, "MAXpressure": 6e5, "tMAXpressure": 2.7,
    "BAt": 5.6, "Yn": 7e16, "Ye": 160.0, "Yx": 38.0, "BTx": 2.7, "MAXt": 6.1, "BApressure": 5e5,
    "tMINradius": 2.7, "MINradius": 30.0,
}  # fmt: skip
_OTHER_SCALARS = ("BAte", "MAXtion", "tMAXte", "BAtion", "MAXte", "tMAXtion", "BTn")
_CHANNEL_PEAKS = (0.3, 1e-2, 1e-4, 2e-6)
_COMPACT_BYTES = 1024
_LINKS_IN_HEADER = 32


def write_bundles(
    folder: str | os.PathLike[str],
    bundles: int = 2,
    samples: int = 8,
    *,
    image_shape: tuple[int, int, int] = (4, 64, 64),
    fail_every: int | None = None,
    seed: int = 0,
) -> list[Path]:
    """Write ``bundle_000.hdf5`` and so on, each of ``samples`` samples, and return their paths.

    A sample has the 5 `INPUTS` and a text input, the 15 `SCALARS` and 8 more, and an image
    ``<view>/0.0/emi`` for each of the 3 `VIEWS`. Its outputs are smooth functions of its inputs,
    so a model can learn them, but they are not physics. A sample of the usual shape takes 208 kB.

    Args:
        image_shape: Channels, height and width. An image is stored flat, channel fastest.
        fail_every: Mark the last of every so many samples as failed.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [Path(folder, f"bundle_{number:03d}.hdf5") for number in range(bundles)]
    for number, path in enumerate(paths):
        rng, tree = np.random.default_rng([seed, number]), {}
        for k in range(samples):
            failed = fail_every is not None and (number * samples + k + 1) % fail_every == 0
            name = f"0.0.{number}.49.{9 + k // 10}:{k % 10}"
            tree[name] = _sample(rng.random(len(INPUTS)), image_shape, failed)
        write_conduit(path, tree)
    return paths


def write_conduit(path: str | os.PathLike[str], tree: Mapping[str, Any]) -> None:
    """Write nested dicts of numbers, arrays and text with Conduit's conventions.

    Groups keep their creation order, every value is 1-D, small values lie in their object header,
    and text is an array of single bytes that ends in NUL. Unlike Conduit, this never compresses.
    """
    groups = h5py.h5p.create(h5py.h5p.GROUP_CREATE)
    groups.set_link_creation_order(h5py.h5p.CRT_ORDER_TRACKED | h5py.h5p.CRT_ORDER_INDEXED)
    # h5py does not wrap this call, but its extension modules link to the library that has it.
    ctypes.CDLL(h5py.h5p.__file__).H5Pset_link_phase_change(
        ctypes.c_int64(groups.id), _LINKS_IN_HEADER, _LINKS_IN_HEADER
    )
    compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    compact.set_layout(h5py.h5d.COMPACT)

    def write(parent: Any, children: Mapping[str, Any]) -> None:
        for name, value in children.items():
            if isinstance(value, Mapping):
                write(h5py.h5g.create(parent, name.encode(), gcpl=groups), value)
                continue
            if isinstance(value, str):
                value = np.frombuffer(value.encode() + b"\0", "S1")
            value = np.ravel(value)
            dataset = h5py.h5d.create(
                parent,
                name.encode(),
                h5py.h5t.py_create(value.dtype),
                h5py.h5s.create_simple(value.shape),
                compact if 0 < value.nbytes <= _COMPACT_BYTES else None,
            )
            dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, value)

    with h5py.File(path, "w", libver=("v108", "v108"), track_order=True) as file:
        write(file.id, tree)


def _sample(unit: NDArray[Any], image_shape: tuple[int, int, int], failed: bool) -> dict[str, Any]:
    """One sample, from five numbers in 0..1."""
    inputs = np.where([True, False, False, True, True], 0.6 * unit - 0.3, unit)
    sizes = SCALARS | dict.fromkeys(_OTHER_SCALARS, 4.0)
    weights = np.cos(np.outer(np.arange(1, len(sizes) + 1), np.arange(1, 6) ** 1.5))
    scalars = np.array(list(sizes.values())) * (1 + 0.4 * np.tanh(weights @ (unit - 0.5)))
    images = {v: {"0.0": {"emi": _image(unit, k, image_shape)}} for k, v in enumerate(VIEWS)}
    return {
        "inputs": dict(zip(INPUTS, inputs)) | {"solver": "synthetic"},
        "outputs": {
            "scalars": dict(zip(sizes, scalars)) | {"iBT": np.int64(100 * unit[1])},
            "images": images,
        },
        "performance": {"success": np.int64(not failed)},
    }


def _image(unit: NDArray[Any], view: int, shape: tuple[int, int, int]) -> NDArray[np.float32]:
    """An ``(H, W, C)`` lobed hot spot, which is smaller in each later channel."""
    channels, height, width = shape
    lobes, size, glow, squeeze, shift = unit - 0.5
    y = np.linspace(-1, 1, height)[:, None] - 0.5 * shift * np.cos(view)
    x = np.linspace(-1, 1, width) - 0.5 * shift * np.sin(view)
    angle = np.arctan2(y, x) + view
    edge = (0.42 + 0.25 * size) * (
        1 + 0.6 * squeeze * np.cos(2 * angle) + 0.4 * lobes * np.cos(4 * angle)
    )
    falloff = ((x * x + y * y) / edge**2)[..., None] * (1 + 0.5 * np.arange(channels))
    return (np.exp(-falloff) * (1 + glow) * np.resize(_CHANNEL_PEAKS, channels)).astype(np.float32)
