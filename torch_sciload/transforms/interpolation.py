"""What warping and resizing share: which data is interpolated, and in which dtype.

Both follow one rule for NaN. An output pixel is NaN or infinite exactly where its nearest input
pixel is, which keeps it in step with a mask. Elsewhere it is a weighted mean of the finite inputs.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UsageError
from ..core.jit import kernel
from ..core.tensors import numpy_dtype
from .base import Part, marks_padding
from .host import on_host
from .parameters import saturate

Mode = str | Mapping[Any, str] | None

_MODES: dict[Any, str] = {"Mask": "nearest", "Image": "bilinear", "Video": "bilinear"}


def interpolates(mode: str | None, dtype: torch.dtype) -> bool:
    """Whether to interpolate. By default floats are, and integers and bools are not."""
    if mode not in (None, "bilinear", "nearest"):
        raise UsageError(f"mode={mode!r} is not 'bilinear', 'nearest' or None.")
    return mode == "bilinear" or (mode is None and (dtype.is_floating_point or dtype.is_complex))


def mode_for(mode: Mode, part: Part) -> str | None:
    """One output's mode. Among several, an integer one must be singled out to be interpolated."""
    chosen = part.option(mode)
    if chosen == "bilinear" and isinstance(mode, str):
        alone = [key for key in part.keys if not marks_padding(key)] == [part.key]
        chosen = chosen if alone else None
    return chosen or _MODES.get(part.role)


def rounded(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Interpolated values, back in the ``dtype`` that they came from."""
    if result.dtype == dtype or dtype.is_floating_point:
        return result.to(dtype)
    if dtype.itemsize == 8:  # only these can be rounded past their limits
        return saturate(result.round_(), dtype)
    if on_host(result):  # NumPy casts in vectors
        return torch.from_numpy(result.round_().numpy().astype(numpy_dtype(dtype)))
    return result.round_().to(dtype)


def around_blanks(planes: Tensor, nearest: Tensor, smooth: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply the linear filter ``smooth`` by the rule for NaN."""
    finite = planes.isfinite()
    total, weight = smooth(planes.where(finite, 0)), smooth(finite.to(planes.dtype))
    return (total / weight.clamp(min=1e-20)).where(nearest.isfinite(), nearest)


@kernel
def mean_of_finite(source: Any, nearest: Any, wy: Any, wx: Any) -> float:
    """One pixel by the rule for NaN, from the corner of ``source`` and a weight for each offset."""
    if nearest - nearest != 0:
        return np.float64(nearest)
    total = weights = 0.0
    for y in range(len(wy)):
        for x in range(len(wx)):
            if source[y, x] - source[y, x] == 0:
                weight = np.float64(wy[y]) * wx[x]
                total, weights = total + weight * source[y, x], weights + weight
    return total / weights
