"""Moving pixels without changing them. A crop, a flip and a turn are each a strided window."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import tensors
from ..core.jit import address_of, array_at, copy_bytes, kernel, prefetch, stack_space
from .host import empty, launch, on_host
from .parameters import to_device

_NO_CORNERS, _NO_FLIPS = np.zeros((1, 0), np.int64), np.zeros((1, 0), bool)
_MOST_AXES = 64  # whose steps fit on a kernel's stack


def read_windows(
    batch: Tensor, axes: list[int], lengths: Sequence[int], corners: Any = None, flips: Any = None
) -> Tensor:
    """A window of each sample, with these ``lengths`` on ``axes``. The caller keeps it inside.

    Args:
        corners: ``(1 or N, axes)`` int64: where the window starts.
        flips: Or else such bools: which of the result's axes are reversed. For two axes, a
            third column says whether they are exchanged first.
    """
    if on_host(batch, flips if corners is None else corners) and batch.ndim < _MOST_AXES:
        shape, planes, plan = _plan(batch.shape, batch.stride(), batch.itemsize, *axes, *lengths)
        out = empty(shape, batch.dtype)
        moves = (_NO_CORNERS, flips) if corners is None else (corners, _NO_FLIPS)
        launch(_read, planes, out.nbytes, batch.data_ptr(), out.data_ptr(), plan, *moves)
        return out
    device, lead = batch.device, min(axes) + 1
    given = to_device(flips if corners is None else corners, device)[..., None]
    steps: list[Any] = [math.prod(batch.shape[axis + 2 :]) for axis in range(batch.ndim - 1)]
    index = torch.zeros(1, dtype=torch.int64, device=device)
    for axis in range(lead - 1, batch.ndim - 1):
        length = lengths[axes.index(axis)] if axis in axes else batch.shape[axis + 1]
        line, step = torch.arange(length, device=device)[None], steps[axis]
        if axis in axes and corners is not None:
            line = line + given[:, axes.index(axis)]
        elif axis in axes:
            line = torch.where(given[:, axes.index(axis)], length - 1 - line, line)
            if given.shape[1] > len(axes):
                step = torch.where(given[:, 2], steps[sum(axes) - axis], step)
        line = line * step
        index = index[..., None] + line.view(len(line), *[1] * (index.ndim - 1), length)
    planes = batch.reshape(len(batch), math.prod(batch.shape[1:lead]), *batch.shape[lead:])
    return take(planes, index).view(*batch.shape[:lead], *index.shape[1:])


def take(planes: Tensor, index: Tensor) -> Tensor:
    """From ``(N, planes, ...)``, the pixels at ``(1 or N, *shape)`` flat positions in a plane."""
    bits = tensors.signed(planes).flatten(2)
    picked = bits.gather(2, index.flatten(1)[:, None].expand(*bits.shape[:2], -1))
    picked = picked if picked.dtype == planes.dtype else picked.view(planes.dtype)
    return picked.view(*bits.shape[:2], *index.shape[1:])


@functools.lru_cache(256)
def _plan(size: Sequence[int], strides: Sequence[int], width: int, *window: int) -> Any:
    """The result's shape, its number of planes, and `_read`'s plan for a shape of batch."""
    axes, lengths = np.reshape(window, (2, -1))
    shape = np.array(size)
    shape[axes + 1] = lengths
    grid = np.insert([shape, strides], 1, 1, axis=1).copy()  # so that a line is a plane too
    plan = grid, axes + 2, np.empty(0, f"i{width}")
    return tuple(shape.tolist()), math.prod(grid[0, :-2].tolist()), plan


@kernel
def _read(first: int, last: int, data: int, out: int, plan: Any, corners: Any, flips: Any) -> None:
    """Copy some planes, the last two axes. ``grid`` has the result's shape and the data's steps."""
    grid, axes, like = plan
    shape, word, planes = grid[0], like.itemsize, 1
    step = array_at(stack_space(512), len(shape), np.int64)
    for length in shape[1:-2]:
        planes *= length
    for n in range(first // planes, (last - 1) // planes + 1):
        corner, flip, start = corners[n % len(corners)], flips[n % len(flips)], n * grid[1, 0]
        for axis in range(len(shape)):
            step[axis] = grid[1, axis]
        if len(flip) > len(axes) and flip[2]:
            step[axes[0]], step[axes[1]] = step[axes[1]], step[axes[0]]
        for i, axis in enumerate(axes):
            start += corner[i] * step[axis] if len(corner) else 0
            if len(flip) and flip[i]:
                start, step[axis] = start + (shape[axis] - 1) * step[axis], -step[axis]
        for item in range(max(first, n * planes), min(last, (n + 1) * planes)):
            at, rest = start, item - n * planes
            for axis in range(len(shape) - 3, 2, -1):
                at, rest = at + rest % shape[axis] * step[axis], rest // shape[axis]
            target = out + item * shape[-2] * shape[-1] * word
            source = data + (at + rest * step[2]) * word
            copy_plane(target, source, shape[-2], shape[-1], step[-2], step[-1], like)


@kernel
def copy_plane(
    target: int, source: int, height: int, width: int, down: int, across: int, like: Any
) -> None:
    """Write a plane in order, given the address of its first pixel and its steps in words."""
    word, line = like.itemsize, width * like.itemsize
    out = array_at(target, height * width, like.dtype)
    if across == 1 and down == width:
        copy_bytes(target, source, height * line)
    elif across == 1 and line >= 32:
        for y in range(height):
            to, at = target + y * line, source + y * down * word
            for x in range(0, line - 32, 32):  # rows are too short to be worth a call
                prefetch(at + x + 16 * down * word)
                copy_bytes(to + x, at + x, 32)
            copy_bytes(to + line - 32, at + line - 32, 32)
    elif across == -1:
        for y in range(height):
            row = array_at(source + (y * down - width + 1) * word, width, like.dtype)
            for x in range(width):
                out[np.uint64(y * width + x)] = row[np.uint64(width - 1 - x)]
    elif abs(down) == 1 and min(height, width) >= 8:
        _transpose(out, source, height, width, down, across)
    else:
        ahead = max(-across, 0) * (width - 1) + max(-down, 0) * (height - 1)
        size = abs(across) * (width - 1) + abs(down) * (height - 1) + 1
        data = array_at(source - ahead * word, size, like.dtype)
        for top in range(0, height, 32):  # down the columns, as a row may be one pixel's channels
            for x in range(width):
                for y in range(top, min(top + 32, height)):
                    out[np.uint64(y * width + x)] = data[np.uint64(ahead + y * down + x * across)]


@kernel
def _transpose(out: Any, source: int, height: int, width: int, down: int, across: int) -> None:
    """Eight columns at a time, through a tile that is filled in vectors. The last may overlap."""
    tile, most = array_at(stack_space(4096), 512, out.dtype), 64 if width < 1024 else 16
    word, back = out.itemsize, 7 * max(-across, 0)
    for top in range(0, height, most):
        rows = min(most, height - top)
        for i in range(0, rows * width * word, 64):  # the hardware cannot follow columns
            prefetch(address_of(out) + top * width * word + i)
        for column in range(0, width, 8):
            left = min(column, width - 8)
            start = source + (left * across + (top if down > 0 else 1 - top - rows)) * word
            data = array_at(start - back * word, 7 * abs(across) + rows, out.dtype)
            for x in range(16, 24):
                for i in range(0, rows * word, 64):
                    prefetch(start + x * across * word + i)
            for y in range(rows):
                for x in range(8):
                    tile[np.uint64(8 * y + x)] = data[np.uint64(back + x * across + y)]
            for y in range(rows):
                at = (top + (y if down > 0 else rows - 1 - y)) * width + left
                for x in range(8):
                    out[np.uint64(at + x)] = tile[np.uint64(8 * y + x)]
