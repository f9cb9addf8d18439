"""Padding tensors of different shapes to one, and marking where their own values are."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..core import tensors as memory
from ..core.errors import BatchError
from ..core.jit import copy_bytes, kernel
from ..core.syscalls import Ints


def pad(tensors: Sequence[Tensor], fill: complex) -> Tensor:
    """An ``(N, *largest shape)`` tensor with each of ``tensors`` at its start."""
    first, shapes = tensors[0], [tensor.shape for tensor in tensors]
    out = memory.empty(_padded(shapes), first.dtype, first.device)
    blank = memory.signed(_exact_fill(fill, first.dtype))
    if _is_plain(out) and out.ndim > 1 and all(map(_is_plain, tensors)):
        row, sources = blank.repeat(out.shape[-1]), np.array(list(map(Tensor.data_ptr, tensors)))
        _pad(sources, True, _sizes(out, shapes), out.itemsize, row.data_ptr(), out.data_ptr())
        return out
    memory.signed(out).copy_(blank)
    for i, tensor in enumerate(tensors):
        out[i][tuple(map(slice, tensor.shape))] = tensor
    return out


def mask(shapes: Sequence[torch.Size], device: torch.device) -> Tensor:
    """A bool tensor of the shape that `pad` gives, true where it holds a sample's value."""
    out = memory.empty(_padded(shapes), torch.bool, device)
    if _is_plain(out) and out.ndim > 1:
        rows = np.array([[0], [1]], np.uint8).repeat(out.shape[-1], 1)
        sources = np.full(len(shapes), rows[1].ctypes.data)
        _pad(sources, False, _sizes(out, shapes), 1, rows.ctypes.data, out.data_ptr())
        return out
    lengths, ndim = torch.tensor(shapes).to(device, non_blocking=True), out.ndim - 1
    out.fill_(True)
    for axis, longest in enumerate(out.shape[1:]):
        inside = torch.arange(longest, device=device) < lengths[:, axis, None]
        out &= inside.view(len(shapes), *[1] * axis, longest, *[1] * (ndim - axis - 1))
    return out


def _padded(shapes: Sequence[torch.Size]) -> tuple[int, ...]:
    return (len(shapes), *map(max, zip(*shapes)))


def _sizes(out: Tensor, shapes: Sequence[torch.Size]) -> Ints:
    return np.array([*map(tuple, shapes), out.shape[1:]], np.int64)


def _is_plain(tensor: Tensor) -> bool:
    """Whether the bytes at its ``data_ptr`` are all that there is to a tensor."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or not tensor.is_cpu:
        return False
    lazy = tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    return not lazy and tensor.is_contiguous()


def _exact_fill(fill: complex, dtype: torch.dtype) -> Tensor:
    try:
        value = torch.tensor(fill, dtype=dtype, device="cpu")
        if dtype.is_floating_point or dtype.is_complex:
            fits = bool(value.isinf()) == (abs(fill) == float("inf"))
        else:
            fits = value.item() == fill
    except (RuntimeError, OverflowError, ValueError, TypeError):
        fits = False
    if not fits:
        raise BatchError(f"Cannot pad {dtype} with {fill!r}. Choose a fill that the dtype holds.")
    return value


@kernel
def _pad(sources: Ints, advance: bool, sizes: Ints, itemsize: int, blank: int, target: int) -> None:
    """Write each row from its source and then from ``blank``. The last of ``sizes`` is padded."""
    padded, rows = sizes[-1], 1
    for axis in range(len(padded) - 1):
        rows *= padded[axis]
    width = padded[-1] * itemsize
    for k in range(len(sources)):
        source = sources[k]
        for row in range(rows):
            rest, own = row, sizes[k, -1] * itemsize
            for axis in range(len(padded) - 2, -1, -1):
                rest, index = divmod(rest, padded[axis])
                own *= index < sizes[k, axis]
            copy_bytes(target, source, own)
            copy_bytes(target + own, blank, width - own)
            source, target = source + own * advance, target + width
