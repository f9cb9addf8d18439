"""Moving pixels without changing them. A crop, a flip and a turn are each a strided window."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import tensors
from ..core.jit import address_of, copy_bytes, kernel
from .layout import array, launch, on_host, to_device, with_axes_last, words

_TILE = 16


def steps_of(shape: Sequence[int]) -> list[int]:
    """The distance between neighbours along each axis of a contiguous block."""
    steps = [1]
    for length in shape[:0:-1]:
        steps.insert(0, steps[0] * length)
    return steps


def take(planes: Tensor, index: Tensor) -> Tensor:
    """From ``(N, planes, ...)``, the pixels at ``(1 or N, *shape)`` flat positions in a plane."""
    bits = tensors.signed(planes).flatten(2)
    picked = bits.gather(2, index.flatten(1)[:, None].expand(*bits.shape[:2], -1))
    picked = picked if picked.dtype == planes.dtype else picked.view(planes.dtype)
    return picked.view(*bits.shape[:2], *index.shape[1:])


def read_windows(batch: Tensor, axes: list[int], windows: Tensor, shape: Sequence[int]) -> Tensor:
    """Resample up to three ``axes`` of each sample to ``shape``.

    A row of ``windows`` ``(1 or N, 1 + axes)`` is a start, then a step for each axis, counted in
    the flattened ``axes``. The caller keeps every position within them.
    """

    def read(planes: Tensor) -> Tensor:
        if on_host(planes, windows):
            out = tensors.empty((*planes.shape[:2], *shape), planes.dtype)
            lead = planes.shape[:2]
            source = words(planes).reshape(*lead, -1)
            target = words(out).reshape(*lead, *(1, 1, *shape)[-3:])
            plan = source, target, array(windows)
            launch(lambda a, b: _read(a, b, *plan), lead.numel(), out.nbytes)
            return out
        rows = to_device(windows, planes.device)
        index = rows[:, 0]
        for i, length in enumerate(shape):
            step = rows[:, i + 1].view(-1, *[1] * (i + 1))
            index = index[..., None] + step * torch.arange(length, device=planes.device)
        return take(planes, index)

    return with_axes_last(batch, axes, read)


@kernel
def _read(first: int, last: int, data: Any, out: Any, windows: Any) -> None:
    depth, height, width = out.shape[2:]
    for item in range(first, last):
        n, plane = divmod(item, data.shape[1])
        source, window = data[n, plane], windows[n % len(windows)]
        across, down = window[-1], window[-2]  # a step that is absent is multiplied by 0
        for z in range(depth):
            start, target = window[0] + z * window[1], out[n, plane, z]
            if across == 1:
                rows = height if down == width else 1  # whole rows are one run
                for y in range(0, height, rows):
                    at = address_of(source) + (start + y * down) * data.itemsize
                    copy_bytes(address_of(target[y]), at, rows * width * data.itemsize)
            elif across == -1:
                for y in range(height):
                    row, at = target[y], start + y * down
                    for x in range(width):
                        row[x] = source[np.uint64(at - x)]
            else:  # a transpose, in tiles that the cache holds
                whole = width - width % 8
                for top in range(0, height, _TILE):
                    for left in range(0, whole, 8):
                        for y in range(top, min(top + _TILE, height)):
                            at = start + y * down + left * across
                            for x in range(8):
                                value = source[np.uint64(at + x * across)]
                                target[np.uint64(y), np.uint64(left + x)] = value
                for y in range(height):
                    for x in range(whole, width):
                        target[y, x] = source[start + y * down + x * across]
