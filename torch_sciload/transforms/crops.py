"""Cutting a window of one size out of each sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UsageError
from .base import Keys, Part, Transform
from .draws import RandomTransform, shared_grid
from .fills import as_rows
from .layout import (
    Batch,
    each,
    find_axes,
    on_host,
    sample_ndim,
    sizes,
    spatial_names,
    stacked,
    to_device,
)
from .windows import read_windows, steps_of

Size = int | Sequence[int]


def as_size(size: Size, axes: int) -> list[int]:
    """A length for each axis, given one for all or one for each."""
    lengths = list(size) if isinstance(size, (list, tuple, np.ndarray)) else [size] * axes
    if len(lengths) != axes or not all(isinstance(n, (int, np.integer)) and n > 0 for n in lengths):
        raise UsageError(f"size={size!r} must be a positive integer, or {axes} of them.")
    return [int(n) for n in lengths]  # type: ignore[arg-type]


def crop(batch: Batch, corner: Any, size: Size, *, layout: str | None = None) -> Tensor:
    """A window of each sample, on D, H and W where they exist. A RaggedBatch becomes a tensor.

    Args:
        batch: ``(N, ...)`` or a RaggedBatch, of any dtype.
        corner: ``(axes,)`` or ``(N, axes)`` integers: the window's first pixel, such as (y, x).
            A window that leaves its sample is an error, or, if the corners are on a device or
            being compiled and so cannot be looked at, is moved back inside.
        size: One length for all the axes, or one for each.
        layout: A letter for each axis of one sample: W, HW or CHW by default.

    Example:
        >>> crop(torch.arange(8).view(2, 4), [[0], [2]], 2)
        tensor([[0, 1],
                [6, 7]])
    """
    ndim = sample_ndim(batch)
    axes = find_axes(spatial_names(layout, ndim), layout, ndim)
    shape, corners = as_size(size, len(axes)), as_rows("corner", corner, batch, len(axes))
    if corners.is_floating_point():
        raise UsageError("corner counts pixels, so it must be integers.")

    def dense(data: Tensor, corners: Tensor) -> Tensor:
        (grid,) = sizes(data, axes)
        room = [have - want for have, want in zip(grid, shape)]
        if min(room) < 0:
            raise UsageError(f"Cannot crop {shape} out of {grid}. Crop less, or pad first.")
        steps = steps_of(grid)
        if on_host(corners):
            places = corners.numpy()
            if ((places < 0) | (places > room)).any():
                raise UsageError(f"To crop {shape} out of {grid}, corners must be 0 to {room}.")
            rows = np.empty((len(places), 1 + len(axes)), np.int64)
            rows[:, 0], rows[:, 1:] = places @ steps, steps
            return read_windows(data, axes, torch.from_numpy(rows), shape)
        most, step = to_device(torch.tensor([room, steps], device="cpu"), corners.device)
        start = (corners.clamp(min=0).minimum(most) * step).sum(1, keepdim=True)
        return read_windows(data, axes, torch.cat([start, step.expand(len(start), -1)], 1), shape)

    return stacked(each(batch, dense, corners.long()))


class RandomCrop(RandomTransform):
    """Cut a window of ``size`` at a random place in each sample. See `crop`.

    Like every random module it does nothing in ``eval()``. Follow it with a `CenterCrop` of the
    same size, which then costs nothing in training, for that size in both modes.
    """

    moves_pixels = True

    def __init__(
        self, size: Size, *, keys: Keys = None, layout: str | None = None, seed: int | None = None
    ) -> None:
        super().__init__(keys, layout, seed)
        self.size = size

    def draw(self, parts: list[Part]) -> Tensor:
        """``(N, axes)`` corners."""
        names, grid = shared_grid(parts, None)
        room = grid - as_size(self.size, len(names)) + 1
        u = self.stream.uniform(len(parts[0].data), len(names))
        return torch.from_numpy((u * room).astype(np.int64))

    def apply_draw(self, parts: list[Part], drawn: Tensor) -> dict[Any, Batch]:
        return {part.key: crop(part.data, drawn, self.size, layout=part.layout) for part in parts}


class CenterCrop(Transform):
    """Cut a window of ``size`` from the middle, rounding its corner down. See `crop`."""

    moves_pixels = True

    def __init__(self, size: Size, *, keys: Keys = None, layout: str | None = None) -> None:
        super().__init__(keys, layout)
        self.size = size

    def transform(self, part: Part) -> Batch:
        ndim = sample_ndim(part.data)
        axes = find_axes(spatial_names(part.layout, ndim), part.layout, ndim)
        shape, grid = as_size(self.size, len(axes)), sizes(part.data, axes)
        if isinstance(part.data, Tensor) and grid == [shape]:
            return part.data
        corners = [[(have - want) // 2 for have, want in zip(row, shape)] for row in grid]
        return crop(part.data, corners, shape, layout=part.layout)
