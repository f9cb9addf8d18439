"""Which axis of a sample is which, and the few things that every transform asks of a batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..batching.ragged import RaggedBatch
from ..core.errors import UsageError

Batch = Tensor | RaggedBatch
B = TypeVar("B", bound=Batch)
F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_LAYOUTS = {1: "W", 2: "HW", 3: "CHW"}


def remembered(function: F) -> F:
    """Cache a function of a few small values, out of a compiler's sight. Never edit its results."""
    cached = functools.lru_cache(256)(function)

    @functools.wraps(function)
    def look_up(*arguments: Any) -> Any:
        return (function if torch.compiler.is_compiling() else cached)(*arguments)

    return cast(F, look_up)


def sample_ndim(batch: Batch) -> int:
    """The number of axes of one sample."""
    if isinstance(batch, Tensor) and (ndim := batch.ndim):
        return ndim - 1
    if isinstance(batch, RaggedBatch):
        return batch.ndim
    found = "a 0-D tensor" if isinstance(batch, Tensor) else f"a {type(batch).__name__}"
    raise UsageError(f"Expected an (N, ...) tensor or a RaggedBatch, but got {found}.")


@remembered
def sample_layout(layout: str | None, ndim: int) -> str:
    """``layout``, checked against samples of ``ndim`` axes, or the default for that rank."""
    if layout is None:
        if ndim not in DEFAULT_LAYOUTS:
            raise UsageError(
                f"Samples with {ndim} axes have no default layout. Name their axes with layout=, "
                "such as 'VCHW' for views or 'CDHW' for volumes."
            )
        return DEFAULT_LAYOUTS[ndim]
    if len(layout) != ndim:
        raise UsageError(
            f"layout={layout!r} names {len(layout)} axes, but the samples have {ndim}. A layout "
            "describes one sample, and a batch has one more axis, in front."
        )
    if len(set(layout)) != ndim or layout != layout.upper():
        raise UsageError(f"layout={layout!r} must give each axis its own capital letter.")
    return layout


@remembered
def find_axes(names: str | None, layout: str | None, ndim: int) -> list[int]:
    """The axes of one sample that the letters of ``names`` stand for, or `spatial_names`."""
    names = spatial_names(layout, ndim) if names is None else names
    layout = sample_layout(layout, ndim)
    for name in names:
        if name not in layout:
            raise UsageError(f"The layout {layout!r} has no axis {name!r}. Check layout=.")
        if names.count(name) > 1:
            raise UsageError(f"{names!r} names the axis {name!r} twice. Name each once.")
    return [layout.index(name) for name in names]


@remembered
def spatial_names(layout: str | None, ndim: int) -> str:
    """Those of D, H and W that the samples have."""
    names = sample_layout(layout, ndim)
    return "".join([name for name in "DHW" if name in names]) or "W"


def sizes(batch: Batch, axes: Sequence[int]) -> list[list[int]]:
    """The lengths of ``axes``: one row for a dense batch, or a row for each ragged sample."""
    if isinstance(batch, Tensor):
        shape = batch.shape
        return [[shape[axis + 1] for axis in axes]]
    return [[shape[axis] for axis in axes] for shape in batch.shapes]


def count_of(batch: Batch) -> int:
    """The number of samples; ``len`` of a tensor is slow."""
    return batch.shape[0] if isinstance(batch, Tensor) else len(batch)


def each(batch: B, function: Callable[..., Tensor], *rows: Any) -> B:
    """``function(dense batch, *rows)``. A ragged sample goes alone, with its row of each."""
    if isinstance(batch, Tensor) and batch.ndim:
        return function(batch, *rows)  # type: ignore[return-value]
    sample_ndim(batch)
    parts = [
        function(sample.unsqueeze(0), *[row if len(row) == 1 else row[i : i + 1] for row in rows])
        for i, sample in enumerate(batch)
    ]
    return cast(B, RaggedBatch([part.squeeze(0) for part in parts]))


def stacked(batch: Batch) -> Tensor:
    """A batch whose samples have come to one shape, as a tensor."""
    return batch.stack() if isinstance(batch, RaggedBatch) else batch


def with_axes_last(batch: Tensor, axes: list[int], function: Callable[[Tensor], Tensor]) -> Tensor:
    """Call ``function`` on ``(N, planes, *axes)``, and give its result the layout of ``batch``."""
    if batch.ndim == 4 and axes == [1, 2]:
        return function(batch)
    first = batch.ndim - len(axes)
    source, last = [axis + 1 for axis in axes], list(range(first, batch.ndim))
    moved = batch if source == last else batch.movedim(source, last)
    result = function(moved.flatten(1, first - 1) if first > 1 else moved[:, None])
    result = result.view(*moved.shape[:first], *result.shape[2:])
    return result if source == last else result.movedim(last, source).contiguous()


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The float type to compute in: float32 if that holds every value of ``dtype``."""
    if dtype.is_complex:
        raise UsageError("This transform needs real numbers. Use torch.view_as_real first.")
    return torch.float32 if dtype.itemsize <= 2 or dtype == torch.float32 else torch.float64


def float_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a result of arithmetic: floats keep theirs, and integers become float32."""
    return dtype if dtype.is_floating_point else torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    """float64, where the device has it."""
    return torch.float32 if device.type == "mps" else torch.float64
