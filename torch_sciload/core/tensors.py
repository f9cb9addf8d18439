"""Moving between NumPy arrays and tensors, and between dtypes, without changing a value."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import buffers
from .errors import UsageError

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def signed(tensor: Tensor) -> Tensor:
    """The same bits in a dtype that every torch op accepts: uint16 as int16, and so on."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """Like ``torch.empty``; on the CPU, from warm memory that a worker can send uncopied."""
    size = torch.Size(shape).numel() * dtype.itemsize
    if size < buffers.SMALL_BYTES or (device is not None and device.type != "cpu"):
        return torch.empty(shape, dtype=dtype, device=device or "cpu")
    return torch.from_numpy(buffers.empty((size,), np.uint8)).view(dtype).view(shape)


def from_numpy(array: NDArray[Any] | np.generic) -> Tensor:
    """A tensor of an array in either byte order, with any strides. It copies only if it must."""
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ("C", "A", "W", "E")))


def torch_dtype(dtype: Any) -> torch.dtype:
    """A torch dtype, given one, a NumPy dtype or the name of either."""
    named = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if isinstance(named, torch.dtype):
        return named
    try:
        return torch.from_numpy(np.empty(0, np.dtype(dtype).newbyteorder("="))).dtype
    except TypeError:
        raise UsageError(f"{dtype!r} is not a tensor dtype. Use one like torch.float32.") from None


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """NumPy's name for a torch dtype; float32 for the floats that NumPy lacks."""
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return np.dtype(np.float32)


def convert(values: NDArray[Any], dtype: torch.dtype) -> Tensor:
    """``values`` as ``dtype``. Floats are rounded, and cut toward zero to make integers.

    Raises:
        OverflowError: A value would wrap, become infinite, or lose its NaN or imaginary part.
    """
    target = numpy_dtype(dtype)
    if values.dtype != target:
        if values.size and not np.can_cast(values.dtype, target):
            _check_range(values, target)
        out = buffers.empty(values.shape, target)
        try:
            with np.errstate(all="ignore", over="raise"):
                np.copyto(out, values, casting="unsafe")
        except FloatingPointError:
            largest = np.abs(values[np.isfinite(values)]).max()
            raise OverflowError(f"{largest} would become infinite") from None
        values = out
    tensor = torch.from_numpy(values)
    if tensor.dtype == dtype:
        return tensor
    narrow = empty(values.shape, dtype).copy_(tensor)
    if not narrow.isfinite().all() and (narrow.isfinite() != tensor.isfinite()).any():
        raise OverflowError("a value would become infinite")
    return narrow


def _check_range(values: NDArray[Any], target: np.dtype[Any]) -> None:
    if values.dtype.kind == "c" and target.kind != "c":
        raise OverflowError("complex values would lose their imaginary part")
    if target.kind in "iub":
        low, high = (0, 1) if target.kind == "b" else (np.iinfo(target).min, np.iinfo(target).max)
        for value in values.min().item(), values.max().item():
            if not low - 1 < value < high + 1:
                raise OverflowError(f"{value} is not within {low} to {high}")
