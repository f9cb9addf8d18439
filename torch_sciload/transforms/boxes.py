"""Writing a fill into integer boxes: with a mask on any device, or row by row on the CPU."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..batching.ragged import RaggedBatch
from ..core import tensors
from ..core.jit import address_of, array_at, copy_bytes, kernel, prefetch
from .host import launch, on_host, words
from .layout import B, each
from .parameters import Numbers, choose, spread, to_device


def _box_mask(batch: Tensor, boxes: Numbers, axes: list[int]) -> Tensor:
    """Where ``boxes`` ``(1 or N, regions, 2, axes)`` lie. Axes that they span have length 1.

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


def fill_boxes(
    batch: B, boxes: Numbers, axes: list[int], fill: Tensor, channel: int | None, inplace: bool
) -> B:
    """Set ``boxes``, which hold starts then stops within bounds, to a table from `per_channel`."""
    if _kernel_fits(batch, inplace, boxes, fill):
        return _fill_on_host(batch, boxes, axes, fill, channel, inplace, False)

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
    if _kernel_fits(batch, inplace, boxes):  # draw only as much as the boxes hold
        samples = list(batch) if isinstance(batch, RaggedBatch) else [batch[0]]
        depth = [np.prod([n for i, n in enumerate(s.shape) if i not in axes]) for s in samples]
        volume = np.diff(boxes, axis=2).prod(-1).sum((1, 2)) * np.array(depth, np.int64)
        if 0 < volume.sum() <= sum(map(Tensor.numel, samples)) * (len(batch) // len(samples)):
            pool = tensors.empty((1, int(volume.sum())), batch.dtype)
            pool.normal_(*noise, generator=generator)
            return _fill_on_host(batch, boxes, axes, pool, None, inplace, True)

    def dense(data: Tensor, boxes: Numbers) -> Tensor:
        values = torch.empty_like(data).normal_(*noise, generator=generator)
        return _blend(data, _box_mask(data, boxes, axes), values, inplace)

    result = each(batch, dense, boxes)
    return batch if inplace else result


def _blend(data: Tensor, mask: Tensor, fill: Tensor, inplace: bool) -> Tensor:
    if not inplace:
        return choose(mask, fill, data)
    if data.requires_grad or fill.requires_grad or torch.compiler.is_compiling():
        return data.copy_(choose(mask, fill, data))
    bits = tensors.signed(data)
    torch.where(mask, tensors.signed(fill), bits, out=bits)
    return data


def _kernel_fits(batch: Tensor | RaggedBatch, inplace: bool, *others: Numbers) -> bool:
    parts = [batch] if isinstance(batch, Tensor) else list(batch)
    return on_host(*parts, *others) and (not inplace or all(it.is_contiguous() for it in parts))


def _fill_on_host(
    batch: B,
    boxes: Numbers,
    axes: list[int],
    fill: Tensor,
    channel: int | None,
    inplace: bool,
    noise: bool,
) -> B:
    result: Any
    # One row for a dense batch, or for each ragged sample: its two addresses, then its shape.
    if isinstance(batch, Tensor):
        source, shape = batch.contiguous(), tuple(batch.shape)
        result = batch if inplace else tensors.empty(shape, batch.dtype)
        targets, nbytes = [result], source.nbytes
        rows = [(source.data_ptr(), result.data_ptr(), *shape[1:])]
    else:
        targets = sources = [sample.contiguous() for sample in batch]
        if not inplace:
            counts = [sample.numel() for sample in sources]
            flat = tensors.empty((sum(counts),), batch.dtype).split(counts)
            targets = [piece.view(sample.shape) for piece, sample in zip(flat, sources)]
        result, nbytes = batch if inplace else RaggedBatch(targets), sum(s.nbytes for s in sources)
        rows = [(s.data_ptr(), t.data_ptr(), *s.shape) for s, t in zip(sources, targets)]
    # Noise is taken in order, and a few boxes written in place are not worth waking a thread.
    work, ndim = 0 if noise else nbytes // (8 if inplace else 1), len(rows[0]) - 2
    columns = np.array([axes.index(i) if i in axes else -1 for i in range(ndim)])
    along = _NOISE if noise else _CONSTANT if channel is None else channel
    plan = np.array(rows), np.asarray(boxes), columns, words(fill), along
    launch(lambda a, b: _fill(a, b, *plan, np.empty((4, ndim), np.int64)), len(batch), work)
    if inplace:
        torch.autograd.graph.increment_version(targets)  # so that autograd notices the write
    return cast(B, result)


_CONSTANT, _NOISE = -1, -2


@kernel
def _fill(
    first: int, last: int, rows: Any, boxes: Any, column: Any, fill: Any, along: int, scratch: Any
) -> None:
    """Cut each box into blocks of evenly spaced runs, and write them."""
    ndim, taken, width = len(column), 0, fill.itemsize
    low, high, at, step = scratch[0], scratch[1], scratch[2], scratch[3]
    waiting, value = (0, 0, 0, 0), fill[0, 0]  # a block waits until the next can be prefetched
    for n in range(first, last):
        row, size = rows[n if len(rows) > 1 else 0], width
        for axis in range(ndim - 1, -1, -1):
            step[axis] = size
            size *= row[2 + axis]
        skip = 0 if len(rows) > 1 else n * size
        if row[0] != row[1]:  # copied a sample at a time, so that it is filled while in the cache
            copy_bytes(row[1] + skip, row[0] + skip, size)
        values, regions = fill[n if len(fill) > 1 else 0], boxes[n if len(boxes) > 1 else 0]
        for region in range(len(regions)):
            empty = False
            for axis in range(ndim):
                i = column[axis]
                low[axis] = at[axis] = regions[region, 0, i] if i >= 0 else 0
                high[axis] = regions[region, 1, i] if i >= 0 else row[2 + axis]
                empty |= low[axis] >= high[axis]
            # Trailing axes that are covered in full join the one before them, into longer runs.
            inner = ndim - 1
            while inner > max(along, 0) and high[inner] - low[inner] == row[2 + inner]:
                inner -= 1
            outer = inner if along == inner else inner - 1  # each of its steps is one run
            run = step[inner] * (1 if along == inner else high[inner] - low[inner])
            count, stride = (high[outer] - low[outer], step[outer]) if outer >= 0 else (1, 0)
            while not empty:
                start = row[1] + skip
                for axis in range(inner + 1):
                    start += at[axis] * step[axis]
                if along == _NOISE:
                    for k in range(count):
                        copy_bytes(start + k * stride, address_of(values) + taken, run)
                        taken += run
                elif along == outer and along >= 0:
                    for k in range(count):
                        channel = array_at(start + k * stride, run // width, fill.dtype)
                        _set(channel, values[low[along] + k])
                else:
                    _write(waiting, value, fill, start if row[0] == row[1] else 0)
                    waiting = start, count, stride, run
                    value = values[at[along] if along >= 0 else 0]
                axis = outer - 1
                while axis >= 0 and at[axis] + 1 == high[axis]:
                    at[axis] = low[axis]
                    axis -= 1
                at[axis] += 1
                empty = axis < 0
        if row[0] != row[1] or n == last - 1:
            _write(waiting, value, fill, 0)
            waiting = 0, 0, 0, 0


@kernel
def _write(block: Any, value: Any, like: Any, following: int) -> None:
    """Fill a block's runs, while loading those at the address ``following`` into the cache."""
    ahead = following - block[0] if following else 0
    if block[3] >= 64:
        _write_in_vectors(block, value, like, ahead, 64)
    elif block[3] >= 32:
        _write_in_vectors(block, value, like, ahead, 32)
    else:
        _write_in_vectors(block, value, like, ahead, block[3])


@kernel
def _write_in_vectors(block: Any, value: Any, like: Any, ahead: int, size: int) -> None:
    """Runs are short, so they are written ``size`` bytes at a time, and the last may overlap."""
    start, count, stride, run = block
    for k in range(count):
        at = start + k * stride
        end = at + run - size
        while at < end:
            prefetch(at + ahead)
            _set(array_at(at, size // like.itemsize, like.dtype), value)
            at += size
        prefetch(end + size - 1 + ahead)
        _set(array_at(end, size // like.itemsize, like.dtype), value)


@kernel
def _set(out: Any, value: Any) -> None:
    for i in range(len(out)):
        out[i] = value
