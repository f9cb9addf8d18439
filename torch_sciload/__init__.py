"""Fast, exact PyTorch datasets for FITS, HDF5 and scientific images."""

import importlib
from typing import TYPE_CHECKING, Any

from .core.errors import BatchError, DataError, SciloadError, UsageError

if TYPE_CHECKING:
    from . import transforms
    from .batching.collate import Collate, collate
    from .batching.device import DeviceLoader
    from .batching.neighbors import NeighborBatchSampler
    from .batching.ragged import RaggedBatch
    from .batching.ray import to_ray
    from .explore.check import check
    from .explore.show import show
    from .explore.stats import stats
    from .fits.cutouts import FitsCutoutDataset
    from .fits.dataset import FitsDataset
    from .fits.tables import FitsTableDataset
    from .hdf5.dataset import Hdf5Dataset
    from .hdf5.jag import JagDataset
    from .images.dataset import ImageDataset
    from .images.decode import decode_images

# Imported on first use, so that a FITS user does not wait for h5py, nor `--help` for torch.
_HOMES = {
    "Collate": "batching.collate",
    "DeviceLoader": "batching.device",
    "FitsCutoutDataset": "fits.cutouts",
    "FitsDataset": "fits.dataset",
    "FitsTableDataset": "fits.tables",
    "Hdf5Dataset": "hdf5.dataset",
    "ImageDataset": "images.dataset",
    "JagDataset": "hdf5.jag",
    "NeighborBatchSampler": "batching.neighbors",
    "RaggedBatch": "batching.ragged",
    "check": "explore.check",
    "collate": "batching.collate",
    "decode_images": "images.decode",
    "show": "explore.show",
    "stats": "explore.stats",
    "to_ray": "batching.ray",
}

__all__ = [
    "BatchError",
    "Collate",
    "DataError",
    "DeviceLoader",
    "FitsCutoutDataset",
    "FitsDataset",
    "FitsTableDataset",
    "Hdf5Dataset",
    "ImageDataset",
    "JagDataset",
    "NeighborBatchSampler",
    "RaggedBatch",
    "SciloadError",
    "UsageError",
    "check",
    "collate",
    "decode_images",
    "show",
    "stats",
    "to_ray",
    "transforms",
]


def __getattr__(name: str) -> Any:
    if name == "transforms":
        return importlib.import_module(".transforms", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
