"""Writing a fill into integer boxes: with a mask on any device, or row by row on the CPU."""

import functools
import math
from collections.abc import Sequence
from typing import Any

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
    pieces = [batch] if isinstance(batch, Tensor) else list(batch)
    by_plane = channel is None or channel < max(axes) - 1  # whether a plane has one fill
    writable = not inplace or all(piece.is_contiguous() for piece in pieces)
    if by_plane and writable and on_host(*pieces, boxes, fill):
        return _fill_on_host(batch, pieces, np.asarray(boxes), axes, fill, channel, inplace)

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
    boxes = to_device(boxes, batch.device)
    masks: list[Tensor] = []
    lengths = [batch.shape[axis + 1] for axis in axes]
    index = torch.arange(max(lengths), device=batch.device)
    for first in range(0, max(boxes.shape[1], 1), 8):
        start, stop = boxes[:, first : first + 8, :, :, None].unbind(2)
        spans = (index >= start) & (index < stop)  # (N, regions, axes, longest)
        if spans.shape[1] == 1:
            bits = spans[:, 0]
        else:
            shifts = torch.arange(spans.shape[1], dtype=torch.uint8, device=batch.device)
            bits = (spans.byte() << shifts[:, None, None]).sum(1, dtype=torch.uint8)
        inside = None
        for i, (axis, length) in enumerate(zip(axes, lengths)):
            shape = [length if other == axis else 1 for other in range(batch.ndim - 1)]
            line = bits[:, i, :length].view(len(bits), *shape)
            inside = line if inside is None else inside & line
        assert inside is not None
        masks = [inside | masks[0] if masks else inside]
    return masks[0].bool()


def _blend(data: Tensor, mask: Tensor, fill: Tensor, inplace: bool) -> Tensor:
    if not inplace:
        return choose(mask, fill, data)
    if data.requires_grad or fill.requires_grad or torch.compiler.is_compiling():
        return data.copy_(choose(mask, fill, data))
    bits = tensors.signed(data)
    torch.where(mask, tensors.signed(fill), bits, out=bits)
    return data


def _fill_on_host(
    batch: Any,
    pieces: list[Tensor],
    boxes: Any,
    axes: list[int],
    fill: Tensor,
    channel: int | None,
    inplace: bool,
) -> Any:
    """``pieces`` are a dense batch, or the samples of a ragged one."""
    dense = isinstance(batch, Tensor)
    targets = sources = [piece.contiguous() for piece in pieces]
    if dense and not inplace:
        targets = [empty(batch.shape, batch.dtype)]
    elif not inplace:
        counts = [piece.numel() for piece in pieces]
        room = empty((sum(counts),), batch.dtype).split(counts)
        targets = [flat.view_as(piece) for flat, piece in zip(room, pieces)]
    places = np.array([(s.data_ptr(), t.data_ptr()) for s, t in zip(sources, targets)])
    grids = np.array([_grid(tuple(s.shape)[dense:], s.itemsize, *axes) for s in sources])
    work = sum([piece.nbytes for piece in pieces]) // (8 if inplace else 1)
    along = 0 if channel is None else channel + 2
    launch(_fill, count_of(batch), work, places, grids, along, boxes, words(fill))
    if inplace:
        torch.autograd.graph.increment_version(targets)  # so that autograd notices the write
        return batch
    return targets[0] if dense else RaggedBatch(targets)


@functools.lru_cache(1024)
def _grid(shape: Sequence[int], width: int, *axes: int) -> NDArray[np.int64]:
    """For each axis of a sample: its length, its step in bytes, and its place in a box or -1.

    Two of length 1 come first, so that there are planes of rows. Those after the last chosen axis
    are covered in full, so they are left out, and make its steps longer.
    """
    grid = [(1, math.prod(shape) * width, -1)] * 2
    for axis in range(max(axes) + 1):
        place = axes.index(axis) if axis in axes else -1
        grid.append((shape[axis], math.prod(shape[axis + 1 :]) * width, place))
    return np.array(grid)


@kernel
def _fill(
    first: int, last: int, places: Any, grids: Any, along: int, boxes: Any, fill: Any
) -> None:
    """Copy some samples between ``places``, and fill their boxes with the values ``along`` C."""
    for n in range(first, last):
        (data, out), grid = places[n % len(places)], grids[n % len(grids)]
        regions, values = boxes[n % len(boxes)], fill[n % len(fill)]
        size, whole, down, across = grid[0, 1], grid[-3, 1], grid[-2, 1], grid[-1, 1]
        for offset in range(0, size, whole):
            at = offset + (n * size if len(places) == 1 else 0)
            if data != out:  # copied a plane at a time, so that it is filled while in the cache
                copy_bytes(out + at, data + at, whole)
            value = values[offset // grid[along, 1] % len(values)]
            for box in regions:
                inside = True
                for axis in range(2, len(grid) - 2):
                    if grid[axis, 2] >= 0:
                        place = offset // grid[axis, 1] % grid[axis, 0]
                        inside &= box[0, grid[axis, 2]] <= place < box[1, grid[axis, 2]]
                top, bottom = _span(box, grid[-2])
                left, right = _span(box, grid[-1])
                if inside and left < right:
                    start, run = out + at + top * down + left * across, (right - left) * across
                    _write((start, bottom - top, down, run), value, fill, whole * (data == out))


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
