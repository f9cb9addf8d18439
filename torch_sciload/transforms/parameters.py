"""Checking parameters, which are given for the whole batch, for each channel or for each sample."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core import tensors
from ..core.errors import UsageError
from .host import array, on_host
from .layout import (
    Batch,
    count_of,
    find_axes,
    remembered,
    sample_layout,
    sample_ndim,
    sizes,
    widest_dtype,
)

# An array if the values can be looked at. A tensor if they are on a device or are being traced.
Numbers = NDArray[Any] | Tensor
Range = float | tuple[float, float]
Size = int | Sequence[int]


def as_size(size: Size, axes: int) -> list[int]:
    """A length for each axis, given one for all or one for each."""
    if type(size) is int and size > 0:
        return [size] * axes
    lengths = list(size) if isinstance(size, (list, tuple, np.ndarray)) else [size] * axes
    if len(lengths) != axes or not all(isinstance(n, (int, np.integer)) and n > 0 for n in lengths):
        raise UsageError(f"size={size!r} must be a positive integer, or {axes} of them.")
    return [int(n) for n in lengths]  # type: ignore[arg-type]


def as_range(name: str, value: Any, low: float, high: float) -> tuple[float, float]:
    """A number or a ``(least, most)`` pair as a pair, within bounds."""
    pair = tuple(value) if np.ndim(value) else (value, value)
    finite = all(isinstance(number, Real) and math.isfinite(number) for number in pair)
    if len(pair) != 2 or not (finite and low <= pair[0] <= pair[1] <= high):
        order = ", in increasing order" * (np.ndim(value) > 0)
        raise UsageError(f"{name}={value!r} must be within {low} to {high}{order}.")
    return pair


def as_number(name: str, value: Any, low: float, high: float) -> Any:
    """One number, within bounds."""
    if np.ndim(value):
        raise UsageError(f"{name}={value!r} must be one number.")
    return as_range(name, value, low, high)[0]


def as_tensor(values: Any) -> Tensor:
    """Parameters as a tensor. Python's floats stay float64."""
    if isinstance(values, Tensor):
        return values
    if isinstance(values, (np.ndarray, np.generic)):
        return (torch.as_tensor if torch.compiler.is_compiling() else tensors.from_numpy)(values)
    made = torch.tensor(values, device="cpu")
    wide = made.is_floating_point()
    return torch.tensor(values, dtype=torch.float64, device="cpu") if wide else made


def as_numbers(name: str, values: Any, dtype: torch.dtype) -> Numbers:
    """Parameters as `Numbers` of ``dtype``."""
    if isinstance(values, np.ndarray) and on_host(values):
        inexact = values.dtype.kind == "f"
    else:
        values = as_tensor(values)
        inexact = values.is_floating_point()
    if inexact and dtype == torch.int64:
        raise UsageError(f"{name} is {values.dtype}. Give integers.")
    if isinstance(values, Tensor):
        if not on_host(values):
            return values.to(widest_dtype(values.device) if dtype == torch.float64 else dtype)
        values = array(values)
    return np.asarray(values, tensors.numpy_dtype(dtype), "C")


def as_rows(name: str, values: Any, batch: Batch, dtype: torch.dtype, *row: int) -> Numbers:
    """Parameters with the shape ``row``, shared or one for each sample, as ``(1 or N, *row)``."""
    rows = as_numbers(name, values, dtype)
    rows = rows[None] if rows.ndim == len(row) else rows
    shape = tuple(rows.shape)
    if shape != (1, *row) and shape != (count_of(batch), *row):
        raise UsageError(
            f"{name} must have shape {row}, or {(len(batch), *row)} to give each sample its own, "
            f"but has {shape}."
        )
    return rows


def to_device(values: Numbers, device: torch.device) -> Tensor:
    """Send parameters to a batch's device. Only a copy towards the host has to be waited for."""
    values = as_tensor(values)
    if values.device == device:
        return values
    return values.to(device, non_blocking=values.is_cpu)


def fill_for(value: Any, batch: Batch, layout: str | None) -> tuple[Tensor, int | None]:
    """A ``fill_value`` in the batch's dtype, as `per_channel` gives it."""
    if type(value) is int:
        return _constant(value, batch.dtype), None
    value = 0 if isinstance(value, (list, tuple)) and not value else value
    return per_channel("fill_value", _fill_values(value, batch.dtype), batch, layout or None)


@remembered
def _constant(value: int, dtype: torch.dtype) -> Tensor:
    return _fill_values([[value]], dtype)


def _fill_values(value: Any, dtype: torch.dtype) -> Tensor:
    """A fill as a tensor of ``dtype``, with fractions cut for integers.

    A value that does not fit raises. One that is on a device cannot be looked at, and saturates.
    """
    if isinstance(value, Tensor) and (value.dtype == dtype or not on_host(value)):
        return saturate(value, dtype)
    try:
        if isinstance(value, Tensor):
            value = value.detach()
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
        if isinstance(value, (np.ndarray, np.generic)):
            return tensors.convert(np.array(value, value.dtype.newbyteorder("=")), dtype)
        return torch.tensor(_fitting(value, dtype), dtype=dtype, device="cpu")
    except (OverflowError, TypeError, ValueError) as error:
        raise UsageError(
            f"Cannot use that fill_value on {dtype} data: {error}. Give numbers that it holds."
        ) from None


def limits(dtype: torch.dtype) -> tuple[Any, Any]:
    """The least and the greatest finite value of a dtype."""
    if dtype == torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def _fitting(value: Any, dtype: torch.dtype) -> Any:
    """Python numbers, checked one by one: no array type holds both 2**64 - 1 and 0.5."""
    if isinstance(value, (list, tuple)):
        return [_fitting(item, dtype) for item in value]
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        return _fitting(value.tolist(), dtype)
    if dtype.is_floating_point or dtype.is_complex:
        if torch.finfo(dtype).max < abs(value) < math.inf:
            raise OverflowError(f"{value} would become infinite")
        return value if isinstance(value, complex) else float(value)
    low, high = limits(dtype)
    if not low - 1 < value < high + 1:
        raise OverflowError(f"{value} is not within {low} to {high}")
    return int(value)


def saturate(value: Tensor, dtype: torch.dtype) -> Tensor:
    """``value`` as ``dtype``, with fractions cut, and stopping at the limits of an integer."""
    if value.dtype == dtype or dtype.is_floating_point or dtype.is_complex:
        return value.to(dtype)
    low, high = limits(dtype)
    if value.is_floating_point():
        top = math.nextafter(high + 1, 0)
        return value.double().nan_to_num(0).clamp(low, top).trunc().to(dtype)
    wide, top = value.long(), min(high, 2**63 - 1)
    wide = wide.masked_fill(wide < 0, top) if value.dtype == torch.uint64 else wide
    return wide.clamp(low, top).to(dtype)


def per_channel(name: str, values: Any, batch: Batch, layout: str | None) -> tuple[Any, int | None]:
    """`Numbers` of shape ``()``, ``(C,)``, ``(N, 1)`` or ``(N, C)`` as a table, and C's axis.

    The axis is None for a single column.
    """
    table = values if values.ndim > 1 else values.reshape(1, -1)
    if table.ndim != 2 or table.shape[0] not in (1, count_of(batch)):
        raise UsageError(
            f"{name} has shape {tuple(values.shape)}. For {len(batch)} samples give a number, "
            f"or the shape (C,), ({len(batch)}, 1) or ({len(batch)}, C)."
        )
    count, ndim = table.shape[1], sample_ndim(batch)
    if count == 1:
        return table, None
    if "C" not in sample_layout(layout, ndim):
        raise UsageError(
            f"{name} has {count} values, but the layout {sample_layout(layout, ndim)!r} has no "
            f"channel axis 'C'. Give one value, or one a sample with shape ({len(batch)}, 1)."
        )
    (axis,) = find_axes("C", layout, ndim)
    for (channels,) in sizes(batch, [axis]):
        if channels != count:
            raise UsageError(f"{name} has {count} values, but a sample has {channels} channels.")
    return table, axis


def spread(table: Numbers, axis: int | None, batch: Tensor) -> Tensor:
    """A table from `per_channel`, on the batch's device and shaped to broadcast against it."""
    shape = [table.shape[1] if i == axis else 1 for i in range(batch.ndim - 1)]
    return to_device(table, batch.device).reshape(len(table), *shape)


def choose(where: Tensor, fill: Tensor, batch: Tensor) -> Tensor:
    """``torch.where``, for the unsigned dtypes too."""
    result = torch.where(where, tensors.signed(fill), tensors.signed(batch))
    return result if result.dtype == batch.dtype else result.view(batch.dtype)
