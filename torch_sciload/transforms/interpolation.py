"""What warping and resizing share: which data is interpolated, and in which dtype.

Both follow one rule for NaN. An output pixel is NaN or infinite exactly where its nearest input
pixel is, which keeps it in step with a mask. Elsewhere it is a weighted mean of the finite inputs.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.errors import UsageError
from .base import Part, for_part
from .layout import working_dtype

Mode = str | Mapping[Any, str] | None


def interpolates(mode: str | None, dtype: torch.dtype) -> bool:
    """Whether to interpolate. By default floats are, and integers and bools are not."""
    if mode not in (None, "bilinear", "nearest"):
        raise UsageError(f"mode={mode!r} is not 'bilinear', 'nearest' or None.")
    return mode == "bilinear" or (mode is None and (dtype.is_floating_point or dtype.is_complex))


def mode_for(mode: Mode, part: Part, parts: list[Part]) -> str | None:
    """One output's mode. Among several, an integer one must be singled out to be interpolated."""
    chosen = for_part(mode, part, parts, None)
    if chosen == "bilinear" and isinstance(mode, str) and len(parts) > 1:
        chosen = None
    return chosen or {"Mask": "nearest", "Image": "bilinear", "Video": "bilinear"}.get(
        part.mark or ""
    )


def in_floats(planes: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Call ``function`` on float32 or float64, and round its result to the dtype of ``planes``."""
    result = function(planes.to(working_dtype(planes.dtype)))
    return (result if planes.is_floating_point() else result.round()).to(planes.dtype)


def around_blanks(planes: Tensor, nearest: Tensor, smooth: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply the linear filter ``smooth`` by the rule for NaN."""
    finite = planes.isfinite()
    total, weight = smooth(planes.where(finite, 0)), smooth(finite.to(planes.dtype))
    return (total / weight.clamp(min=1e-20)).where(nearest.isfinite(), nearest)
