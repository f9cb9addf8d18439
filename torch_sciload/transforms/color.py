"""Changing a batch's colour channels and bit depth."""

from typing import Any

import torch
from torch import Tensor

from ..core import tensors
from ..core.errors import UsageError
from . import mixing
from .base import Keys, Part, Transform
from .host import array, empty, launch, on_host
from .layout import B, Batch, each, sample_layout, sample_ndim


def convert_color(
    batch: B,
    source: str,
    target: str,
    *,
    dtype: Any = None,
    bits: int | None = None,
    rescale: bool = True,
    layout: str | None = None,
) -> B:
    """A new batch with the channels of ``target``, on the same device.

    Gray is repeated, alpha is dropped and CMYK is converted with no profile. Luma is
    0.299 R + 0.587 G + 0.114 B, and YCbCr is BT.601 with limited range. Integer results are
    rounded once, half up, and are the same on every device.

    Args:
        batch: ``(N, C, H, W)``, or a RaggedBatch. Gray ``(N, H, W)`` gains a channel axis.
        source: What the channels are: "gray", "gray_alpha", "rgb", "rgba", "bgr", "bgra", "ycbcr",
            "cmyk", "cmyk_alpha", or "any" for bands with no colour meaning.
        target: "rgb", "bgr" or "ycbcr" (3 channels), "gray" (1), or "any" (as they are).
        dtype: The result's dtype; by default the batch's. Unsigned values are rescaled to its full
            range, which for a float is 0 to 1. Signed and float values are kept, and it is an
            error if ``dtype`` cannot hold them.
        bits: How many bits of unsigned values are in use, such as 12. By default, all. A larger
            value is an error.
        rescale: False keeps unsigned values too.
        layout: A letter for each axis of one sample, such as "HWC" or "CDHW".

    Example:
        >>> red = torch.tensor([255, 0, 0], dtype=torch.uint8).view(1, 3, 1, 1)
        >>> convert_color(red, "rgb", "ycbcr").flatten().tolist()
        [81, 90, 240]
    """
    _check_modes(source, target)
    axis = sample_layout(layout, sample_ndim(batch)).find("C") + 1
    stored = batch.dtype
    if bits is not None and (stored.is_signed or not 1 < bits <= 8 * stored.itemsize):
        raise UsageError(
            f"bits is {bits} for {stored}. Give 2 or more of an unsigned dtype's bits."
        )
    white = None if bits is None else (1 << bits) - 1
    if not isinstance(dtype, torch.dtype | None):
        dtype = tensors.torch_dtype(dtype)

    def convert(dense: Tensor) -> Tensor:
        planes = dense.movedim(axis, 1) if axis else dense[:, None]
        channels = int(planes.shape[1])
        if source != "any" and channels != mixing.SOURCES[source][0]:
            raise UsageError(
                f"{source!r} has {mixing.SOURCES[source][0]} channel(s), but samples of shape "
                f"{tuple(dense.shape[1:])} have {channels}. Check source, layout= and that the "
                "batch has its batch axis."
            )
        if bits is not None and bits < 8 * stored.itemsize:
            unused = tensors.signed(dense) >> bits
            mixing.require(
                ~unused.any().bool(), f"A value needs more than {bits} bits. Check bits=."
            )
        mix = mixing.plan(source, target, channels, stored, white, dtype, rescale)
        result = _run(planes, mix)
        return result.movedim(1, axis).contiguous() if axis > 1 else result

    return each(batch, convert)


def _check_modes(source: str, target: str) -> None:
    sources = [*mixing.SOURCES, "any"]
    for name, value, choices in ("source", source, sources), ("target", target, mixing.TARGETS):
        if value not in choices:
            raise UsageError(f"{name} is {value!r}. Choose from {', '.join(map(repr, choices))}.")
    if source == "any" and target != "any":
        raise UsageError(f"To make {target!r}, say what the channels are: source='rgba', say.")


def _run(planes: Tensor, mix: mixing.Mix) -> Tensor:
    copies = mix.picks is not None and mix.dtype == planes.dtype
    if copies or not on_host(planes) or (table := mixing.kernel_table(planes.dtype, mix)) is None:
        return mixing.apply(planes, mix)
    out = empty((len(planes), len(table), *planes.shape[2:]), mix.dtype)
    values, room = (it.reshape(*it.shape[:2], -1) for it in (array(planes), array(out)))
    launch(lambda a, b: mixing.mix_planes(values, room, table, a, b), room.shape[2], out.nbytes)
    return out


class ConvertColor(Transform):
    """`convert_color` as a module. It takes that function's arguments, and ``keys``.

    ``(N, C, H, W)`` gets the target's 1 or 3 channels, and keeps its dtype unless one is given.
    """

    def __init__(
        self,
        source: str,
        target: str,
        *,
        dtype: Any = None,
        bits: int | None = None,
        rescale: bool = True,
        keys: Keys = None,
        layout: str | None = None,
    ) -> None:
        super().__init__(keys, layout)
        _check_modes(source, target)
        self.source, self.target, self.bits, self.rescale = source, target, bits, rescale
        self.dtype = None if dtype is None else tensors.torch_dtype(dtype)

    def transform(self, part: Part) -> Batch:
        return convert_color(
            part.data,
            self.source,
            self.target,
            dtype=self.dtype,
            bits=self.bits,
            rescale=self.rescale,
            layout=part.layout,
        )
