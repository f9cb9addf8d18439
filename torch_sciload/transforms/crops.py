"""Cutting a window of one size out of each sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UsageError
from .base import Keys, Part, Transform, shared_grid
from .draws import RandomTransform
from .fills import as_rows
from .layout import Batch, each, find_axes, on_host, sample_ndim, sizes, stacked, to_device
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
    axes = find_axes(None, layout, sample_ndim(batch))
    shape = as_size(size, len(axes))

    def dense(data: Tensor, corners: Tensor) -> Tensor:
        (grid,) = sizes(data, axes)
        room = [have - want for have, want in zip(grid, shape)]
        if min(room) < 0:
            raise UsageError(f"Cannot crop {shape} out of {grid}. Crop less, or pad first.")
        if not on_host(corners):
            most = to_device(torch.tensor(room, device="cpu"), corners.device)
            corners = corners.clamp(min=0).minimum(most)
        elif ((places := corners.numpy()) < 0).any() or (places > room).any():
            raise UsageError(f"To crop {shape} out of {grid}, corners must be 0 to {room}.")
        steps = steps_of(grid)
        basis = (0, *steps), *[(step, *[0] * len(axes)) for step in steps]
        return read_windows(data, axes, shape, corners, basis)

    return stacked(each(batch, dense, as_rows("corner", corner, batch, len(axes), whole=True)))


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
        room = np.array(grid) - as_size(self.size, len(names)) + 1
        u = self.uniform(parts, len(names))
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
        axes = find_axes(None, part.layout, sample_ndim(part.data))
        shape, grid = as_size(self.size, len(axes)), sizes(part.data, axes)
        if isinstance(part.data, Tensor) and grid == [shape]:
            return part.data
        corners = [[(have - want) // 2 for have, want in zip(row, shape)] for row in grid]
        return crop(part.data, corners, shape, layout=part.layout)
