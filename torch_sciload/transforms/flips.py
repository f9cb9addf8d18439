"""Flips and quarter turns, which move every value exactly."""

from typing import Any

import torch
from torch import Tensor

from ..core.errors import UsageError
from .base import Keys, Part
from .draws import RandomTransform, as_number
from .fills import as_rows
from .layout import B, Batch, each, find_axes, remembered, sample_ndim, spatial_names, to_device
from .windows import Basis, read_windows, steps_of


def flip(batch: B, flipped: Any, *, axis_names: str | None = None, layout: str | None = None) -> B:
    """Reverse chosen axes of each sample. Shape, dtype and device are kept.

    Args:
        batch: ``(N, ...)`` or a RaggedBatch.
        flipped: ``(axes,)`` or ``(N, axes)`` bools: whether to reverse each of ``axis_names``.
        axis_names: Up to three letters of the layout: by default D, H and W, where they exist.
        layout: A letter for each axis of one sample: W, HW or CHW by default.

    Example:
        >>> flip(torch.tensor([[1, 2, 3], [4, 5, 6]]), [[True], [False]])
        tensor([[3, 2, 1],
                [4, 5, 6]])
    """
    axes = find_axes(axis_names, layout, sample_ndim(batch))
    if not 0 < len(axes) <= 3:
        raise UsageError(f"axis_names={axis_names!r} must name one to three axes.")

    def dense(data: Tensor, flags: Tensor) -> Tensor:
        read, shape, basis = _reversals(data.shape, *axes)
        return read_windows(data, read, shape, flags, basis)

    return each(batch, dense, as_rows("flipped", flipped, batch, len(axes)).bool())


@remembered
def _reversals(size: torch.Size, *axes: int) -> tuple[list[int], list[int], Basis]:
    """The axes to read, their lengths, and a basis with a row that reverses each of ``axes``."""
    # Later axes are read along, unflipped, so that the batch need not be rearranged first.
    trailing = list(range(min(axes), len(size) - 1))
    read = trailing if len(trailing) <= 3 else sorted(axes)
    shape = [size[axis + 1] for axis in read]
    steps = steps_of(shape)
    basis = [(0, *steps)]
    for axis in axes:
        step = steps[read.index(axis)]
        basis.append((step * (size[axis + 1] - 1), *[-2 * step * (axis == it) for it in read]))
    return read, shape, tuple(basis)


def rot90(batch: B, turns: Any, *, mirror: Any = None, layout: str | None = None) -> B:
    """Turn each sample by quarters from H towards W, as ``torch.rot90`` does.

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
    cases = as_rows("turns", turns, batch, whole=True) % 4
    if mirror is not None:
        cases = cases + 4 * to_device(as_rows("mirror", mirror, batch).bool(), cases.device)

    def dense(data: Tensor, cases: Tensor) -> Tensor:
        h, w = (data.shape[axis + 1] for axis in axes)
        if h != w and len(cases) > 1:
            raise _not_square(h, w)
        table = [(0, w, 1), (w - 1, -1, w), (h * w - 1, -w, -1), ((h - 1) * w, 1, -w)]
        table += [(at + (n - 1) * dx, dy, -dx) for (at, dy, dx), n in zip(table, (w, h, w, h))]
        odd = h != w and (turns if isinstance(turns, int) else int(cases)) % 2
        chosen = cases[:, None] == torch.arange(8, device=cases.device)
        return read_windows(data, axes, (w, h) if odd else (h, w), chosen, ((0, 0, 0), *table))

    return each(batch, dense, cases)


def _not_square(height: int, width: int) -> UsageError:
    return UsageError(
        f"Samples of {height}x{width} that turn differently would not fit in one batch. "
        "Crop them square first, or only flip them."
    )


class RandomFlip(RandomTransform):
    """Reverse each of ``axis_names`` with chance ``p``, for each sample apart. See `flip`.

    By default the axes are D, H and W, where they exist; ``"W"`` only mirrors left and right.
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

    def draw(self, parts: list[Part]) -> tuple[str, Tensor]:
        """The axes, and ``(N, axes)`` bools."""
        names = self.axis_names or spatial_names(parts[0].layout, sample_ndim(parts[0].data))
        for part in [] if self.axis_names else parts[1:]:
            names = max(names, spatial_names(part.layout, sample_ndim(part.data)), key=len)
        return names, torch.from_numpy(self.uniform(parts, len(names)) < self.p)

    def apply_draw(self, parts: list[Part], drawn: tuple[str, Tensor]) -> dict[Any, Batch]:
        return {p.key: flip(p.data, drawn[1], axis_names=drawn[0], layout=p.layout) for p in parts}


class RandomRot90(RandomTransform):
    """Turn each sample by 0 to 3 quarters. A dense batch must be square. See `rot90`.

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

    def draw(self, parts: list[Part]) -> tuple[Tensor, Tensor | None]:
        """``(N,)`` turns, and whether to mirror."""
        for part in parts:  # even a batch of one, lest the error depend on the batch's size
            if isinstance(part.data, Tensor):
                axes = find_axes("HW", part.layout, part.data.ndim - 1)
                height, width = (part.data.shape[axis + 1] for axis in axes)
                if height != width:
                    raise _not_square(height, width)
        u = self.uniform(parts, 2).T
        turns = torch.from_numpy((4 * u[0]).astype("i8"))
        return turns, torch.from_numpy(u[1] < 0.5) if self.mirror else None

    def apply_draw(self, parts: list[Part], drawn: Any) -> dict[Any, Batch]:
        return {p.key: rot90(p.data, drawn[0], mirror=drawn[1], layout=p.layout) for p in parts}
