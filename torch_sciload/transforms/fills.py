"""Constants that are given for the whole batch, for each channel, or for each sample."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import tensors
from ..core.errors import UsageError
from .layout import (
    Batch,
    find_axes,
    on_host,
    remembered,
    sample_layout,
    sample_ndim,
    sizes,
    to_device,
)


def as_tensor(values: Any) -> Tensor:
    """Parameters as a tensor. Python's floats stay float64."""
    if isinstance(values, Tensor):
        return values
    if isinstance(values, (np.ndarray, np.generic)):
        return tensors.from_numpy(values)
    made = torch.tensor(values, device="cpu")
    wide = made.is_floating_point()
    return torch.tensor(values, dtype=torch.float64, device="cpu") if wide else made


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


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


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
    low, high = _limits(dtype)
    if not low - 1 < value < high + 1:
        raise OverflowError(f"{value} is not within {low} to {high}")
    return int(value)


def saturate(value: Tensor, dtype: torch.dtype) -> Tensor:
    """``value`` as ``dtype``, with fractions cut, and stopping at the limits of an integer."""
    if value.dtype == dtype or dtype.is_floating_point or dtype.is_complex:
        return value.to(dtype)
    low, high = _limits(dtype)
    if value.is_floating_point():
        top = math.nextafter(high + 1, 0)
        return value.double().nan_to_num(0).clamp(low, top).trunc().to(dtype)
    wide, top = value.long(), min(high, 2**63 - 1)
    wide = wide.masked_fill(wide < 0, top) if value.dtype == torch.uint64 else wide
    return wide.clamp(low, top).to(dtype)


def per_channel(
    name: str, values: Tensor, batch: Batch, layout: str | None
) -> tuple[Tensor, int | None]:
    """A number, ``(C,)``, ``(N, 1)`` or ``(N, C)`` as a 2-D table, and its axis of a sample.

    The axis is None for a single column.
    """
    table = values if values.ndim > 1 else values.reshape(1, -1)
    if table.ndim != 2 or len(table) not in (1, len(batch)):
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


def spread(table: Tensor, axis: int | None, batch: Tensor) -> Tensor:
    """A table from `per_channel`, on the batch's device and shaped to broadcast against it."""
    shape = [table.shape[1] if i == axis else 1 for i in range(batch.ndim - 1)]
    return to_device(table, batch.device).reshape(len(table), *shape)


def choose(where: Tensor, fill: Tensor, batch: Tensor) -> Tensor:
    """``torch.where``, for the unsigned dtypes too."""
    result = torch.where(where, tensors.signed(fill), tensors.signed(batch))
    return result if result.dtype == batch.dtype else result.view(batch.dtype)


def as_rows(name: str, values: Any, batch: Batch, *row: int, whole: bool = False) -> Tensor:
    """Parameters with the shape ``row``, shared or one for each sample, as ``(1 or N, *row)``."""
    rows = as_tensor(values)
    rows = rows[None] if rows.ndim == len(row) else rows
    shape = tuple(rows.shape)
    if shape != (1, *row) and shape != (len(batch), *row):
        raise UsageError(
            f"{name} must have shape {row}, or {(len(batch), *row)} to give each sample its own, "
            f"but has {shape}."
        )
    if whole and rows.is_floating_point():
        raise UsageError(f"{name} is {rows.dtype}. Give integers.")
    return rows.long() if whole else rows
