"""Changing the number of pixels, of a whole sample or of a box in it."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UsageError
from ..core.jit import address_of, array_at, kernel
from .base import Keys, Part, Transform, shared_grid
from .draws import RandomTransform, draw_boxes
from .host import array, empty, launch, on_host, words
from .interpolation import Mode, around_blanks, interpolates, mean_of_finite, mode_for, rounded
from .layout import (
    Batch,
    each,
    find_axes,
    sample_ndim,
    sizes,
    stacked,
    with_axes_last,
    working_dtype,
)
from .parameters import Numbers, Range, Size, as_range, as_rows, as_size, as_tensor, to_device
from .windows import copy_plane, take

# For one axis: each output's nearest input and first input, (N, out), and (N, taps, out) weights.
Taps = tuple[Any, ...]

_BAND = 64  # rows of the result that are made together, within the cache


def resize(
    batch: Batch, size: Size, *, box: Any = None, mode: str | None = None, layout: str | None = None
) -> Tensor:
    """Resample H and W to ``size``. The dtype is kept, and a RaggedBatch becomes a tensor.

    Shrinking averages, as with torch's ``antialias=True``, so values are kept and sums are not.
    An output pixel is NaN exactly where its nearest input pixel is; NaN does not spread.

    Args:
        batch: ``(N, ...)`` or a RaggedBatch.
        size: The height and width, or one number for both.
        box: ``(4,)`` or ``(N, 4)`` integers: the top, left, height and width of the part to use.
            As in `crop`, it must be inside, and is moved there if it cannot be looked at.
        mode: ``"bilinear"`` or ``"nearest"``. By default only floats are interpolated.
        layout: A letter for each axis of one sample: HW or CHW by default.

    Example:
        >>> resize(torch.tensor([[[0.0, 4.0]]]), (1, 4))
        tensor([[[0., 1., 3., 4.]]])
    """
    axes, shape = find_axes("HW", layout, sample_ndim(batch)), as_size(size, 2)
    dtype = working_dtype(batch.dtype) if interpolates(mode, batch.dtype) else None
    boxes = [] if box is None else [as_rows("box", box, batch, torch.int64, 4)]

    def dense(data: Tensor, boxes: Numbers | None = None) -> Tensor:
        (grid,), taps = sizes(data, axes), []
        whole = _remembered_axis if on_host(data) else _whole_axis
        if 0 in grid:
            raise UsageError(f"Cannot resize a sample of shape {tuple(data.shape[1:])}.")
        for top, left, height, width in boxes.tolist() if isinstance(boxes, np.ndarray) else ():
            if not (0 <= top < top + height <= grid[0] and 0 <= left < left + width <= grid[1]):
                raise UsageError(f"A box is empty, or leaves a sample of {grid}. Keep it inside.")
        for i, axis in enumerate(axes):
            if boxes is None:
                taps.append(whole(grid[i], shape[i], dtype))
            elif isinstance(boxes, np.ndarray) and len(boxes) == 1:
                start, extent = boxes[0, i::2].tolist()
                data = data.narrow(axis + 1, start, extent)
                taps.append(whole(extent, shape[i], dtype))
            else:
                taps.append(_taps(as_tensor(boxes[:, i::2]), grid[i], shape[i], dtype))
        return with_axes_last(data, axes, lambda it: _resample(it, taps[0], taps[1], dtype))

    return stacked(each(batch, dense, *boxes))


def _whole_axis(length: int, size: int, dtype: torch.dtype | None) -> Taps:
    return _taps(torch.tensor([[0, length]], device="cpu"), length, size, dtype)


_remembered_axis = functools.lru_cache(1024)(_whole_axis)


def _taps(span: Tensor, length: int, size: int, dtype: torch.dtype | None) -> Taps:
    """The triangle filter from each start and extent in ``span``, on an axis of ``length``."""
    extent, seen = span[:, 1:].clamp(1, length), on_host(span)
    start = span[:, :1].clamp(min=0).minimum(length - extent)
    longest = int(extent.max()) if seen else length
    # Positions are integers, in units of 1 / (2 * size) of an input pixel, and so are exact.
    center = start * (2 * size) + torch.arange(1, 2 * size, 2, device=span.device) * extent
    nearest = center // (2 * size)
    if dtype is None:
        return (array(nearest) if seen else nearest,)
    reach, count = 2 * extent.clamp(min=size), min(math.ceil(2 * max(longest / size, 1)), length)
    first = ((center - reach + size) // (2 * size)).maximum(start).clamp(max=length - count)
    tap = torch.arange(count, dtype=dtype, device=span.device)[:, None]
    offset = (first * (2 * size) + size - center).to(dtype)[:, None] + tap * (2 * size)
    place = (first - start).to(dtype)[:, None] + tap
    inside = (place + 1).minimum(extent.to(dtype)[:, None] - place).clamp(0, 1)
    weights = (reach.to(dtype)[:, None] - offset.abs()).clamp(min=0) * inside
    taps = nearest, first, weights / weights.sum(1, keepdim=True)
    return tuple(map(array, taps)) if seen else taps


def _resample(planes: Tensor, down: Taps, across: Taps, dtype: torch.dtype | None) -> Tensor:
    """``(N, planes, H, W)`` filtered in ``dtype``, or with None, its nearest pixels."""
    shape = *planes.shape[:2], down[0].shape[1], across[0].shape[1]
    if on_host(planes) and isinstance(down[0], np.ndarray) and isinstance(across[0], np.ndarray):
        out = empty(shape, dtype or planes.dtype)
        work = shape[0] * shape[1], planes.nbytes + out.nbytes
        if dtype is None:
            launch(_pick, *work, words(planes), words(out), down[0], across[0])
        else:
            launch(_filter_planes, *work, array(planes), out.numpy(), down, across)
        return rounded(out, planes.dtype)
    ty, tx = ([to_device(t, planes.device) for t in taps] for taps in (down, across))
    nearest = take(planes, ty[0][:, :, None] * planes.shape[3] + tx[0][:, None])

    def along(values: Tensor, axis: int, first: Tensor, weights: Tensor) -> Tensor:
        size = [*values.shape[:axis], first.shape[1], *values.shape[axis + 1 :]]
        form = (-1, 1, size[2], 1) if axis == 2 else (-1, 1, 1, size[3])
        total = values.new_zeros(size)
        for tap in range(weights.shape[1]):
            picked = values.gather(axis, (first + tap).view(form).expand(size))
            total = total.addcmul(picked, weights[:, tap].reshape(form))
        return total

    if dtype is None:
        return nearest
    mixed = around_blanks(
        planes.to(dtype), nearest.to(dtype), lambda x: along(along(x, 2, *ty[1:]), 3, *tx[1:])
    )
    return rounded(mixed, planes.dtype)


@kernel
def _pick(first: int, last: int, data: Any, out: Any, ys: Any, xs: Any) -> None:
    for item in range(first, last):
        n, plane = divmod(item, data.shape[1])
        rows, columns = ys[n % len(ys)], xs[n % len(xs)]
        for y in range(len(rows)):
            source, target = data[n, plane, rows[y]], out[n, plane, y]
            for x in range(len(columns)):
                target[x] = source[np.uint64(columns[x])]


def _filter_planes(first: int, last: int, data: Any, out: Any, ys: Taps, xs: Taps) -> None:
    room = np.empty((2, _BAND * max(data.shape[3], out.shape[3])), out.dtype)
    _filter(first, last, data, out, ys, xs, room)


@kernel
def _filter(first: int, last: int, data: Any, out: Any, ys: Any, xs: Any, room: Any) -> None:
    """Whole rows are mixed in vectors, so columns are exchanged with rows to be mixed too."""
    height, width, a, b = out.shape[2], out.shape[3], room[0], room[1]
    for item in range(first, last):
        n, plane = divmod(item, data.shape[1])
        source, target, m = data[n, plane], out[n, plane], n % len(ys[0])
        y0, wy, x0, wx = ys[1][m], ys[2][m], xs[1][m], xs[2][m]
        left, span = x0[0], x0[-1] + len(wx) - x0[0]
        pixels = array_at(address_of(source), source.size, data.dtype)
        for top in range(0, height, _BAND):
            rows = min(_BAND, height - top)
            _mix_rows(a, span, pixels, left, source.shape[1], y0[top : top + rows], wy[:, top:])
            copy_plane(address_of(b), address_of(a), span, rows, 1, span, a)
            _mix_rows(a, rows, b, -left * rows, rows, x0, wx)
            copy_plane(address_of(target[top]), address_of(a), rows, width, 1, rows, a)
        spoiled, values = False, array_at(address_of(target), target.size, out.dtype)
        for i in range(len(values)):
            spoiled |= values[i] - values[i] != 0
        for y in range(height if spoiled else 0):
            for x in range(width):
                if target[y, x] - target[y, x] != 0:
                    corner, nearest = source[y0[y] :, x0[x] :], source[ys[0][m, y], xs[0][m, x]]
                    target[y, x] = mean_of_finite(corner, nearest, wy[:, y], wx[:, x])


@kernel
def _mix_rows(
    out: Any, length: int, data: Any, origin: int, stride: int, firsts: Any, weights: Any
) -> None:
    """Each row of ``out`` is a weighted sum of rows of ``data``, taken two at a time."""
    real, taps = out.dtype.type, len(weights)
    for y in range(len(firsts)):
        row = array_at(address_of(out) + y * length * out.itemsize, length, out.dtype)
        for tap in range(0, taps, 2):
            other = min(tap + 1, taps - 1)
            i, j = origin + (firsts[y] + tap) * stride, origin + (firsts[y] + other) * stride
            u, v = weights[tap, y], weights[other, y] if other > tap else real(0)
            for x in range(length):
                pair = u * real(data[np.uint64(i + x)]) + v * real(data[np.uint64(j + x)])
                row[x] = row[x] + pair if tap else pair


class Resize(Transform):
    """Resample every image to ``size``: ``(height, width)``, or one number for both.

    The result is ``(N, ..., *size)``, of the same dtype. See `resize`; `RandomAffine` for ``mode``.
    """

    moves_pixels = True

    def __init__(
        self, size: Size, *, keys: Keys = None, mode: Mode = None, layout: str | None = None
    ) -> None:
        super().__init__(keys, layout)
        self.size, self.mode = as_size(size, 2), mode

    def transform(self, part: Part) -> Batch:
        return resize(part.data, self.size, mode=mode_for(self.mode, part), layout=part.layout)


class RandomResizedCrop(RandomTransform):
    """Resample a random box of each sample to ``size``. See `resize`.

    It does nothing in ``eval()``. Follow it with `Resize` for the same size in both modes.

    Args:
        size: ``(height, width)``, or one number for both. The dtype is kept.
        area: The fraction of the sample that the box covers, or its range.
        aspect: The box's width over its height, or its range.
        mode: As in `RandomAffine`.
    """

    moves_pixels = True

    def __init__(
        self,
        size: Size,
        *,
        area: Range = (0.08, 1.0),
        aspect: Range = (3 / 4, 4 / 3),
        keys: Keys = None,
        mode: Mode = None,
        layout: str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(keys, layout, seed)
        self.size, self.mode = as_size(size, 2), mode
        self.area = as_range("area", area, 1e-12, 1)
        self.aspect = as_range("aspect", aspect, 1e-6, 1e6)

    def draw(self, parts: list[Part]) -> Numbers:
        """``(N, 4)`` boxes."""
        grid = shared_grid(parts, "HW")[1]
        u = self.uniform(parts, 1, 6)
        boxes = draw_boxes(u, grid, self.area, self.aspect).reshape(-1, 4)
        boxes[:, 2:] -= boxes[:, :2]
        return boxes

    def apply_draw(self, part: Part, drawn: Numbers) -> Batch:
        mode = mode_for(self.mode, part)
        return resize(part.data, self.size, box=drawn, mode=mode, layout=part.layout)
