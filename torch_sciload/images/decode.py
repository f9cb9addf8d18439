"""Decoding a batch of images that are already in memory."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batching.ragged import RaggedBatch
from ..core import tensors
from ..core.batch import Batch
from ..core.errors import BatchError, UsageError
from ..core.syscalls import Bytes
from ..core.threads import default_threads
from ..transforms import mixing
from .decoder import MAX_PIXELS, Decoder
from .kind import U8, Job
from .opening import in_memory
from .pages import Pages


def decode_images(
    encoded: Iterable[Any] | bytes,
    *,
    color: str = "rgb",
    dtype: Any = None,
    orient: bool = True,
    pages: Pages = None,
    device: torch.device | str | int | None = None,
    channels: int | Sequence[int] | None = None,
    rescale: bool = True,
    max_pixels: int = MAX_PIXELS,
    threads: int | None = None,
) -> RaggedBatch:
    """Decode JPEG, PNG, TIFF, JPEG 2000, BMP, PNM and WebP files.

    Returns a `RaggedBatch` of ``(C, H, W)`` tensors. If they have one size, ``stack()`` joins them.

    Args:
        encoded: Each file's contents, as ``bytes`` or a 1-D uint8 array or tensor. The format is
            told from them.
        color: "rgb", "bgr" and "ycbcr" give 3 channels and "gray" 1, whatever a file holds.
            "any" gives its own channels, with palettes expanded. "index" gives a mask's one
            channel of palette indices or gray levels, which are never rescaled.
        dtype: None keeps the stored values, so all files must have one dtype. Otherwise unsigned
            samples are rescaled from their bit depth to the dtype's range, 0 to 1 for a float;
            integers of 32 bits or more need ``rescale=False``. Signed and float samples keep
            their values.
        orient: Whether to turn images as their orientation tags say.
        pages: For TIFF stacks: an index, or a list or "all", which give ``(C, pages, H, W)``.
        device: Where the result goes. Codecs run on the CPU, and conversions on this device.
        channels: The channels to take from a file: with a colour mode, one or three.
        rescale: False keeps unsigned values as they are in ``dtype``.
        max_pixels: The most pixels in a page; a volume may have 8 times as many. A pixel of over
            4 channels counts in proportion.
        threads: How many threads decode. By default, this process's share of the cores.

    Example:
        >>> decode_images([b"P5 2 1 255 \\x00\\xff"], color="gray", dtype=torch.float32)[0]
        tensor([[[0., 1.]]])
    """
    kind = None if dtype is None else tensors.torch_dtype(dtype)
    target = torch.device("cpu" if device is None else device)
    defer = target.type != "cpu"
    decoder = Decoder(color, kind, orient, pages, channels, rescale, max_pixels, defer)
    if threads is not None and threads < 1:
        raise UsageError(f"threads is {threads!r}. Give a whole number, 1 or more.")
    single = not isinstance(encoded, Iterable) or isinstance(encoded, str | bytes | bytearray)
    single = single or getattr(encoded, "ndim", 0) == 1 == getattr(encoded, "itemsize", 0)
    files = [_view(file, k) for k, file in enumerate([encoded] if single else encoded)]
    if not files:
        raise UsageError("encoded is empty. Give at least one image.")
    batch = Batch(len(files), threads or default_threads())
    decoder.decode(
        Job(in_memory(files), batch.threads, None), "Image {} of the batch".format, batch
    )
    left = list(map(decoder.deferred.get, range(len(files))))
    column = batch.column("image")
    if not isinstance(column, list) and left.count(left[0]) == len(left):
        return RaggedBatch(_finish(torch.from_numpy(column), left[0], kind, target))
    images = list(map(torch.from_numpy, column))
    for k, image in enumerate(images):
        if kind is None and image.dtype != images[0].dtype:
            raise BatchError(
                f"Image {k} of the batch is {image.dtype}, but image 0 is {images[0].dtype}. Pass "
                "dtype= to bring them to one range, such as dtype=torch.float32 for 0 to 1."
            )
    if not defer:
        return RaggedBatch(images if kind is None else (image.to(kind) for image in images))
    groups: dict[Any, list[int]] = {}
    for k, image in enumerate(images):
        groups.setdefault((image.shape, image.dtype, left[k]), []).append(k)
    for group in groups.values():
        alike = torch.stack([images[k] for k in group])
        for k, image in zip(group, _finish(alike, left[group[0]], kind, target)):
            images[k] = image
    return RaggedBatch(images)


def _finish(
    images: Tensor, mix: mixing.Mix | None, dtype: torch.dtype | None, device: torch.device
) -> Tensor:
    images = images.to(device)
    return images.to(dtype or images.dtype) if mix is None else mixing.apply(images, mix)


def _view(file: Any, position: int) -> Bytes:
    try:
        contents: Any = file.numpy(force=True) if isinstance(file, Tensor) else file
        view = memoryview(contents)
        if view.itemsize == view.ndim == 1:
            return np.frombuffer(view.toreadonly() if view.contiguous else view.tobytes(), U8)
    except TypeError:
        pass
    raise UsageError(
        f"Image {position} of the batch is a {type(file).__name__}. Give a file's contents, as "
        "bytes or 1-D uint8 values; to read paths, use ImageDataset."
    )
