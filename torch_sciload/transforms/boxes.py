"""Writing a fill into integer boxes: with a mask on any device, or row by row on the CPU."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..batching.ragged import RaggedBatch
from ..core import tensors
from ..core.jit import array_at, copy_bytes, kernel, prefetch
from .host import empty, launch, on_host, words
from .layout import B, count_of, each
from .parameters import Numbers, choose, spread, to_device


def fill_boxes(
    batch: B, boxes: Numbers, axes: list[int], fill: Tensor, channel: int | None, inplace: bool
) -> B:
    """Set ``boxes`` to a table from `per_channel`.

    They are ``(1 or N, regions, 2, axes)`` int64: starts, then stops, within bounds.
    """
    pieces: list[Any] = [batch] if isinstance(batch, Tensor) else list(batch)
    writable = not inplace or all(piece.is_contiguous() for piece in pieces)
    if writable and isinstance(boxes, np.ndarray) and on_host(*pieces, fill):
        sources, whole = [piece.contiguous() for piece in pieces], isinstance(batch, Tensor)
        targets = sources if inplace else _room_like(sources)
        places = np.array([(s.data_ptr(), t.data_ptr()) for s, t in zip(sources, targets)])
        grids = [_grid(tuple(s.shape)[whole:], s.itemsize, channel, *axes) for s in sources]
        work = sum([piece.nbytes for piece in pieces]) // (8 if inplace else 1)
        launch(_fill, count_of(batch), work, places, np.array(grids), boxes, words(fill))
        if inplace:
            torch.autograd.graph.increment_version(targets)  # so that autograd notices the write
        return batch if inplace else cast(B, targets[0] if whole else RaggedBatch(targets))

    def dense(data: Tensor, boxes: Numbers, fill: Tensor) -> Tensor:
        return _blend(data, _box_mask(data, boxes, axes), spread(fill, channel, data), inplace)

    result = each(batch, dense, boxes, fill)
    return batch if inplace else result


def fill_boxes_with_noise(
    batch: B, boxes: Numbers, axes: list[int], noise: tuple[float, float], seed: int, inplace: bool
) -> B:
    """Set ``boxes`` to normal noise of a mean and deviation. Each device has its own generator."""
    device = batch.device
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def dense(data: Tensor, boxes: Numbers) -> Tensor:
        if not on_host(data, boxes):
            values = torch.empty_like(data).normal_(*noise, generator=generator)
            return _blend(data, _box_mask(data, boxes, axes), values, inplace)
        out = data if inplace else empty(data.shape, data.dtype).copy_(data)
        for sample, regions in zip(out, boxes.tolist()):  # draw only as much as the boxes hold
            for starts, stops in regions:
                box = sample
                for axis, start, stop in zip(axes, starts, stops):
                    box = box.narrow(axis, start, stop - start)
                box.copy_(box.new_empty(box.shape).normal_(*noise, generator=generator))
        return out

    result = each(batch, dense, boxes)
    return batch if inplace else result


def _box_mask(batch: Tensor, boxes: Numbers, axes: list[int]) -> Tensor:
    """Where the boxes lie. Axes that they span have length 1.

    Along each axis a byte says which of eight regions cover that position, so eight regions cost
    one AND a pixel.
    """
    lengths = [batch.shape[axis + 1] for axis in axes]
    index, masks = torch.arange(max(lengths), device=batch.device), []
    for group in to_device(boxes, batch.device)[..., None].split(8, 1):
        bits = (index >= group[:, :, 0]) & (index < group[:, :, 1])  # (N, regions, axes, longest)
        if bits.shape[1] != 1:
            shifts = torch.arange(bits.shape[1], dtype=torch.uint8, device=batch.device)
            bits = (bits.byte() << shifts[:, None, None]).sum(1, True, dtype=torch.uint8)
        lines = [spread(bits[:, 0, i, : lengths[i]], axis, batch) for i, axis in enumerate(axes)]
        masks.append(functools.reduce(torch.bitwise_and, lines))
    return functools.reduce(torch.bitwise_or, masks).bool()


def _blend(data: Tensor, mask: Tensor, fill: Tensor, inplace: bool) -> Tensor:
    if not inplace:
        return choose(mask, fill, data)
    if data.requires_grad or fill.requires_grad or torch.compiler.is_compiling():
        return data.copy_(choose(mask, fill, data))
    bits = tensors.signed(data)
    torch.where(mask, tensors.signed(fill), bits, out=bits)
    return data


def _room_like(pieces: list[Tensor]) -> list[Tensor]:
    """A new tensor for each, from one allocation."""
    if len(pieces) == 1:
        return [empty(pieces[0].shape, pieces[0].dtype)]
    counts = [piece.numel() for piece in pieces]
    room = empty((sum(counts),), pieces[0].dtype).split(counts)
    return [flat.view_as(piece) for flat, piece in zip(room, pieces)]


@functools.lru_cache(1024)
def _grid(shape: Sequence[int], width: int, channel: int | None, *axes: int) -> NDArray[np.int64]:
    """For each axis of a sample: its length, its step in bytes, and its place in a box or -1.

    First come the step from one fill to the next, and two axes of length 1, so that there are
    planes of rows. Axes after the last chosen one are covered in full, and are left out.
    """
    steps = [math.prod(shape[axis:]) * width for axis in range(len(shape) + 1)]
    grid = [(1, steps[0 if channel is None else channel + 1], -1), *[(1, steps[0], -1)] * 2]
    for axis in range(max(axes) + 1):
        grid.append((shape[axis], steps[axis + 1], axes.index(axis) if axis in axes else -1))
    return np.array(grid)


@kernel
def _fill(first: int, last: int, places: Any, grids: Any, boxes: Any, fill: Any) -> None:
    """Copy some samples between ``places``, those of a dense batch or one each, and fill boxes."""
    for n in range(first, last):
        (data, out), grid = places[n % len(places)], grids[n % len(grids)]
        regions, values = boxes[n % len(boxes)], fill[n % len(fill)]
        channel, size, plane, down = grid[0, 1], grid[1, 1], grid[-3, 1], grid[-2, 1]
        for offset in range(0, size, plane):
            at = offset + (n * size if len(places) == 1 else 0)
            if data != out:  # copied a plane at a time, so that it is filled while in the cache
                copy_bytes(out + at, data + at, plane)
            value = values[offset // channel % len(values)]
            for box in regions:
                (top, bottom), (left, right) = _span(box, grid[-2]), _span(box, grid[-1])
                inside = top < bottom and left < right
                for axis in range(3, len(grid) - 2):
                    if grid[axis, 2] >= 0:
                        low, high = _span(box, grid[axis])
                        inside &= low <= offset // grid[axis, 1] % grid[axis, 0] < high
                corner = top * down + left * grid[-1, 1]
                block = out + at + corner, bottom - top, down, (right - left) * grid[-1, 1]
                if inside and channel >= plane:
                    _write(block, value, fill, plane * (data == out))
                elif inside:
                    _write_channels(block, values, corner, channel)


@kernel
def _write_channels(block: Any, values: Any, corner: int, channel: int) -> None:
    """Fill a block ``corner`` bytes into a plane whose fill changes each ``channel`` bytes."""
    (start, count, stride, run), width = block, values.itemsize
    for k in range(count):
        at = start + k * stride
        if channel >= stride:
            _set(at, run, values[(corner // channel + k) % len(values)], values, 0)
        elif k:
            copy_bytes(at, start, run)
        else:
            for i in range(0, run, width):
                _set(at + i, width, values[(corner + i) // channel % len(values)], values, 0)


@kernel
def _span(box: Any, axis: Any) -> tuple[int, int]:
    return (box[0, axis[2]], box[1, axis[2]]) if axis[2] >= 0 else (0, axis[0])


@kernel
def _write(block: Any, value: Any, like: Any, ahead: int) -> None:
    """Fill a block's runs, while loading those that lie ``ahead`` of them into the cache."""
    start, count, stride, run = block
    if run > 128:
        for k in range(count):
            at, end = start + k * stride, start + k * stride + run - 64
            while at < end:
                _set(at, 64, value, like, ahead)
                at += 64
            _set(end, 64, value, like, ahead)
    elif run >= 64:
        _write_ends(block, 64, value, like, ahead)
    elif run >= 32:
        _write_ends(block, 32, value, like, ahead)
    else:
        for k in range(count):
            _set(start + k * stride, run, value, like, ahead)


@kernel
def _write_ends(block: Any, size: int, value: Any, like: Any, ahead: int) -> None:
    """A short run is two vectors of a constant ``size``, which may overlap: no loop, no branch."""
    start, count, stride, run = block
    for k in range(count):
        _set(start + k * stride, size, value, like, ahead)
        _set(start + k * stride + run - size, size, value, like, ahead)


@kernel
def _set(at: int, size: int, value: Any, like: Any, ahead: int) -> None:
    prefetch(at + ahead)
    out = array_at(at, size // like.itemsize, like.dtype)
    for i in range(len(out)):
        out[i] = value
