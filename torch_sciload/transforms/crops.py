"""Cutting a window of one size out of each sample."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UsageError
from .base import Keys, Part, Transform, shared_grid
from .draws import RandomTransform
from .layout import Batch, each, find_axes, sample_ndim, sizes, spatial_names, stacked
from .parameters import Numbers, Size, as_rows, as_size, to_device
from .windows import read_windows


def crop(batch: Batch, corner: Any, size: Size, *, layout: str | None = None) -> Tensor:
    """A window of each sample, on D, H and W where they exist. A RaggedBatch becomes a tensor.

    Args:
        batch: ``(N, ...)`` or a RaggedBatch, of any dtype.
        corner: ``(axes,)`` or ``(N, axes)`` integers: the window's first pixel, such as (y, x).
            A window that leaves its sample is an error, or, if the corners are on a device or
            being compiled and so cannot be looked at, is moved back inside.
        size: One length for all the axes, or one for each. Two cut only the H and W of a volume.
        layout: A letter for each axis of one sample: W, HW or CHW by default.

    Example:
        >>> crop(torch.arange(8).view(2, 4), [[0], [2]], 2)
        tensor([[0, 1],
                [6, 7]])
    """
    axes = find_axes(_cut(size, layout, batch), layout, sample_ndim(batch))
    shape = as_size(size, len(axes))

    def dense(data: Tensor, corners: Numbers) -> Tensor:
        (grid,) = sizes(data, axes)
        room = [have - want for have, want in zip(grid, shape)]
        if min(room) < 0:
            raise UsageError(f"Cannot crop {shape} out of {grid}. Crop less, or pad first.")
        if isinstance(corners, Tensor):
            most = to_device(torch.tensor(room, device="cpu"), corners.device)
            corners = corners.clamp(min=0).minimum(most)
        elif any(min(at) < 0 or max(at) > n for at, n in zip(zip(*corners.tolist()), room)):
            raise UsageError(f"To crop {shape} out of {grid}, corners must be 0 to {room}.")
        return read_windows(data, axes, shape, corners)

    return stacked(each(batch, dense, as_rows("corner", corner, batch, torch.int64, len(axes))))


def _cut(size: Size, layout: str | None, batch: Batch) -> str:
    """The names of the axes that ``size`` is for."""
    names = spatial_names(layout, sample_ndim(batch))
    return (
        "HW"
        if names == "DHW" and isinstance(size, (list, tuple, np.ndarray)) and len(size) == 2
        else names
    )


class RandomCrop(RandomTransform):
    """Cut a window of ``size`` at a random place in each sample. See `crop`.

    ``size`` is one number, or one for each of D, H and W. The result is dense, of the same dtype.
    Like every random module it does nothing in ``eval()``. Follow it with a `CenterCrop` of the
    same size, which then costs nothing in training, for that size in both modes.
    """

    moves_pixels = True

    def __init__(
        self, size: Size, *, keys: Keys = None, layout: str | None = None, seed: int | None = None
    ) -> None:
        super().__init__(keys, layout, seed)
        self.size = size

    def draw(self, parts: list[Part]) -> Numbers:
        """``(N, axes)`` corners."""
        names, grid = shared_grid(parts, _cut(self.size, parts[0].layout, parts[0].data))
        room = np.subtract(grid, [n - 1 for n in as_size(self.size, len(names))])
        return (self.uniform(parts, len(names)) * room).astype(np.int64)

    def apply_draw(self, part: Part, drawn: Numbers) -> Batch:
        return crop(part.data, drawn, self.size, layout=part.layout)


class CenterCrop(Transform):
    """Cut a window of ``size`` from the middle, rounding its corner down. See `crop`.

    ``size`` is one number, or one for each of D, H and W. The result is dense, of the same dtype.
    """

    moves_pixels = True

    def __init__(self, size: Size, *, keys: Keys = None, layout: str | None = None) -> None:
        super().__init__(keys, layout)
        self.size = size

    def transform(self, part: Part) -> Batch:
        axes = find_axes(
            _cut(self.size, part.layout, part.data), part.layout, sample_ndim(part.data)
        )
        shape, grid = as_size(self.size, len(axes)), sizes(part.data, axes)
        if isinstance(part.data, Tensor) and grid == [shape]:
            return part.data
        corners = [[(have - want) // 2 for have, want in zip(row, shape)] for row in grid]
        return crop(part.data, corners, shape, layout=part.layout)
