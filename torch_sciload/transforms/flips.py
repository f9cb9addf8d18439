"""Flips and quarter turns, which move every value exactly."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UsageError
from .base import Keys, Part
from .draws import RandomTransform
from .host import on_host
from .layout import B, Batch, each, find_axes, sample_ndim, sizes, spatial_names
from .parameters import Numbers, as_number, as_rows, to_device
from .windows import read_windows

# For 0 to 3 turns, then for the same mirrored: reverse H, reverse W, and exchange them first.
_SYMMETRIES = np.array([[k in (1, 2), (k > 1) != m, k % 2] for m in (0, 1) for k in range(4)], bool)


def flip(batch: B, flipped: Any, *, axis_names: str | None = None, layout: str | None = None) -> B:
    """Reverse chosen axes of each sample. Shape, dtype and device are kept.

    Args:
        batch: ``(N, ...)`` or a RaggedBatch.
        flipped: ``(axes,)`` or ``(N, axes)`` bools: whether to reverse each of ``axis_names``.
        axis_names: Letters of the layout: by default D, H and W, where they exist.
        layout: A letter for each axis of one sample: W, HW or CHW by default.

    Example:
        >>> flip(torch.tensor([[1, 2, 3], [4, 5, 6]]), [[True], [False]])
        tensor([[3, 2, 1],
                [4, 5, 6]])
    """
    axes = find_axes(axis_names, layout, sample_ndim(batch))
    if not axes:
        raise UsageError(f"axis_names={axis_names!r} must name at least one axis.")

    def dense(data: Tensor, flags: Numbers) -> Tensor:
        return read_windows(data, axes, sizes(data, axes)[0], flips=flags)

    return each(batch, dense, as_rows("flipped", flipped, batch, torch.bool, len(axes)))


def rot90(batch: B, turns: Any, *, mirror: Any = None, layout: str | None = None) -> B:
    """Turn each sample by quarters from H towards W, as ``torch.rot90`` does.

    The dtype is kept, and an odd turn makes ``(N, ..., H, W)`` into ``(N, ..., W, H)``.

    Args:
        batch: ``(N, ...)`` or a RaggedBatch. A dense batch of samples that are not square takes
            one number of turns for all.
        turns: An integer, or ``(N,)`` of them.
        mirror: A bool or ``(N,)`` of them: whether to reverse W afterwards.
        layout: A letter for each axis of one sample: HW or CHW by default.

    Example:
        >>> rot90(torch.tensor([[[1, 2], [3, 4]]]), 1)
        tensor([[[2, 4],
                 [1, 3]]])
    """
    axes = find_axes("HW", layout, sample_ndim(batch))
    cases: Any = as_rows("turns", turns, batch, torch.int64) % 4
    if mirror is not None:
        mirrored: Any = as_rows("mirror", mirror, batch, torch.bool)
        if not on_host(cases, mirrored):
            cases, mirrored = to_device(cases, batch.device), to_device(mirrored, batch.device)
        cases = cases + 4 * mirrored
    table: Any = to_device(_SYMMETRIES, cases.device) if isinstance(cases, Tensor) else _SYMMETRIES

    def dense(data: Tensor, flips: Numbers) -> Tensor:
        ((h, w),) = sizes(data, axes)
        if h != w and len(flips) > 1:
            raise _not_square(h, w)
        odd = h != w and (turns % 2 if isinstance(turns, int) else bool(flips[0, 2]))
        return read_windows(data, axes, (w, h) if odd else (h, w), flips=flips)

    return each(batch, dense, table[cases])


def _not_square(height: int, width: int) -> UsageError:
    return UsageError(
        f"Samples of {height}x{width} that turn differently would not fit in one batch. "
        "Crop them square first, or only flip them."
    )


class RandomFlip(RandomTransform):
    """Reverse each of ``axis_names`` with chance ``p``, for each sample apart. See `flip`.

    By default the axes are D, H and W, where they exist; ``"W"`` only mirrors left and right.
    ``(N, ...)`` keeps its shape and dtype.
    """

    moves_pixels = True

    def __init__(
        self,
        keys: Keys = None,
        *,
        p: float = 0.5,
        axis_names: str | None = None,
        layout: str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(keys, layout, seed, axis_names)
        self.p = as_number("p", p, 0, 1)

    def draw(self, parts: list[Part]) -> tuple[str, Numbers]:
        """The axes, and ``(N, axes)`` bools."""
        names = self.axis_names or spatial_names(parts[0].layout, sample_ndim(parts[0].data))
        for part in [] if self.axis_names else parts[1:]:
            names = max(names, spatial_names(part.layout, sample_ndim(part.data)), key=len)
        return names, self.uniform(parts, len(names)) < self.p

    def apply_draw(self, part: Part, drawn: tuple[str, Numbers]) -> Batch:
        return flip(part.data, drawn[1], axis_names=drawn[0], layout=part.layout)


class RandomRot90(RandomTransform):
    """Turn each sample by 0 to 3 quarters. A dense batch must be square. See `rot90`.

    ``(N, ..., H, W)`` keeps its shape and dtype; an odd turn exchanges a ragged sample's H and W.

    Args:
        mirror: Also mirror half of the samples, for all eight symmetries of a square in one pass.
    """

    moves_pixels = True

    def __init__(
        self,
        keys: Keys = None,
        *,
        mirror: bool = False,
        layout: str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(keys, layout, seed)
        self.mirror = mirror

    def draw(self, parts: list[Part]) -> tuple[Numbers, Numbers | None]:
        """``(N,)`` turns, and whether to mirror."""
        for part in parts:  # even a batch of one, lest the error depend on the batch's size
            if isinstance(part.data, Tensor):
                ((height, width),) = sizes(
                    part.data, find_axes("HW", part.layout, part.data.ndim - 1)
                )
                if height != width:
                    raise _not_square(height, width)
        u = self.uniform(parts, 2)
        return (4 * u[:, 0]).astype(np.int64), u[:, 1] < 0.5 if self.mirror else None

    def apply_draw(self, part: Part, drawn: Any) -> Batch:
        return rot90(part.data, drawn[0], mirror=drawn[1], layout=part.layout)
