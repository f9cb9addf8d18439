"""Moving pixels without changing them. A crop, a flip and a turn are each a strided window."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import tensors
from ..core.jit import array_at, copy_bytes, kernel, stack_space
from .layout import WORD_LIKE, array, launch, on_host, to_device, with_axes_last

Basis = tuple[tuple[int, ...], ...]

_TILE = 16
_as_array = functools.lru_cache(256)(np.array)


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


def read_windows(
    batch: Tensor, axes: list[int], shape: Sequence[int], weights: Tensor, basis: Basis
) -> Tensor:
    """Resample up to three ``axes`` of each sample to ``shape``.

    A window is a start, then a step for each axis, counted in the flattened ``axes``. A sample's is
    ``basis[0]`` plus the other rows times its ``weights``, which are ``(1 or N, rows - 1)``
    integers or bools. The caller keeps every position within the axes.
    """

    def read(planes: Tensor) -> Tensor:
        if on_host(planes, weights):
            planes, (count, depth, *grid) = planes.contiguous(), planes.shape
            out = tensors.empty((count, depth, *shape), planes.dtype)
            places = planes.data_ptr(), out.data_ptr(), depth, math.prod(grid), *(1, 1, *shape)[-3:]
            plan = places, WORD_LIKE[planes.itemsize], array(weights), _as_array(basis)
            launch(lambda a, b: _read(a, b, *plan), count * depth, out.nbytes)
            return out
        table = to_device(torch.tensor(basis, device="cpu"), weights.device)
        rows = to_device(table[0] + (weights[..., None] * table[1:]).sum(1), planes.device)
        index = rows[:, 0]
        for i, length in enumerate(shape):
            step = rows[:, i + 1].view(-1, *[1] * (i + 1))
            index = index[..., None] + step * torch.arange(length, device=planes.device)
        return take(planes, index)

    return with_axes_last(batch, axes, read)


@kernel
def _read(first: int, last: int, places: Any, like: Any, weights: Any, basis: Any) -> None:
    data, out, planes, size, depth, height, width = places
    window, word = array_at(stack_space(32), basis.shape[1], np.int64), like.itemsize
    for item in range(first, last):
        for i in range(len(window)):
            window[i] = basis[0, i]
            for k, weight in enumerate(weights[item // planes % len(weights)]):
                window[i] += weight * basis[k + 1, i]
        source = array_at(data + item * size * word, size, like.dtype)
        across, down = window[-1], window[-2]  # a step that is absent is multiplied by 0
        for z in range(depth):
            start, to = window[0] + z * window[1], out + (item * depth + z) * height * width * word
            target = array_at(to, height * width, like.dtype)
            if across == 1:
                rows = height if down == width else 1  # whole rows are one run
                for y in range(0, height, rows):
                    at = data + (item * size + start + y * down) * word
                    copy_bytes(to + y * width * word, at, rows * width * word)
            elif across == -1:
                for y in range(height):
                    row, at = target[y * width :], start + y * down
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
                                target[np.uint64(y * width + left + x)] = value
                for y in range(height):
                    for x in range(whole, width):
                        target[y * width + x] = source[start + y * down + x * across]
