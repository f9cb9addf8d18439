"""Rotation and other affine maps."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UsageError
from ..core.jit import address_of, array_at, kernel
from .base import Keys, Part, marks_padding, shared_grid
from .draws import RandomTransform
from .host import array, empty, launch, on_host, words
from .interpolation import Mode, around_blanks, interpolates, mean_of_finite, mode_for, rounded
from .layout import B, Batch, each, find_axes, sample_ndim, sizes, with_axes_last, working_dtype
from .parameters import (
    Numbers,
    Range,
    Size,
    as_number,
    as_range,
    as_rows,
    as_size,
    choose,
    fill_for,
    spread,
    to_device,
)
from .windows import take

f32 = np.float32


def warp_affine(
    batch: B,
    matrix: Any,
    size: Size | None = None,
    *,
    mode: str | None = None,
    fill_value: Any = 0,
    layout: str | None = None,
) -> B:
    """Move each sample by an affine map of H and W. The dtype is kept.

    An output pixel is NaN exactly where its nearest input pixel is; NaN does not spread.

    Args:
        batch: ``(N, ...)`` or a RaggedBatch.
        matrix: ``(2, 3)`` or ``(N, 2, 3)``, taking an input pixel's (x, y, 1) to the output, as in
            kornia and OpenCV. Pixel centres are whole numbers.
        size: The output's height and width, if not the input's.
        mode: ``"bilinear"`` or ``"nearest"``. By default only floats are interpolated.
        fill_value: For pixels from outside the input: a number, ``(C,)``, ``(N, 1)`` or ``(N, C)``.
        layout: A letter for each axis of one sample: HW or CHW by default.

    Example:
        >>> warp_affine(torch.tensor([[[1, 2, 3]]]), [[1, 0, 1], [0, 1, 0]], fill_value=-1)
        tensor([[[-1,  1,  2]]])
    """
    axes = find_axes("HW", layout, sample_ndim(batch))
    smooth = interpolates(mode, batch.dtype)
    table, channel = fill_for(fill_value, batch, layout)
    matrices = as_rows("matrix", matrix, batch, torch.float64, 2, 3)

    def dense(data: Tensor, matrices: Numbers, fill: Tensor) -> Tensor:
        shape = sizes(data, axes)[0] if size is None else as_size(size, 2)
        others = [1 if i - 1 in axes else n for i, n in enumerate(data.shape)]
        fill = spread(fill, channel, data).expand(others).flatten(1)  # (N, planes)
        across, down = _sources(matrices, *shape)

        def move(planes: Tensor) -> Tensor:
            planes = planes.to(working_dtype(data.dtype)) if smooth else planes
            return rounded(_warp(planes, across, down, fill.to(planes.dtype), smooth), data.dtype)

        return with_axes_last(data, axes, move)

    return each(batch, dense, matrices, table)


def _sources(matrices: Any, height: int, width: int) -> tuple[Numbers, Numbers]:
    """``(N, 2, width)`` and ``(N, 2, height)`` float32 terms whose sum is a source's x and y.

    One addition is rounded alike everywhere, so each device and dtype picks the same pixels.
    """
    steps: Any
    if host := isinstance(matrices, np.ndarray):
        steps = np.arange(max(height, width), dtype=float)
    else:
        steps = torch.arange(max(height, width), dtype=matrices.dtype, device=matrices.device)
    a, b, x, c, d, y = matrices.reshape(-1, 6).T
    scale = a * d - b * c
    if host and not (scale.all() and np.isfinite(matrices).all()):
        raise UsageError("A matrix is not finite, or flattens the image. Give invertible ones.")
    entries = [d, -b, b * y - d * x, -c, a, c * x - a * y]
    inverse = ((np.array if host else torch.stack)(entries) / scale).T.reshape(-1, 2, 3)
    terms = inverse[..., :1] * steps[:width], inverse[..., 1:2] * steps[:height] + inverse[..., 2:]
    across, down = (it.astype(f32, "C") if host else it.float() for it in terms)
    return across, down


def _warp(planes: Tensor, across: Numbers, down: Numbers, fill: Tensor, smooth: bool) -> Tensor:
    count, depth, height, width = planes.shape
    if min(height, width) > 1 and height * width < 2**31 and on_host(planes, across, fill):
        out = empty((count, depth, down.shape[2], across.shape[2]), planes.dtype)
        view, move = (array, _bilinear) if smooth else (words, _nearest)
        plan, length = (view(planes), view(out), view(fill), across, down), across.shape[2]

        def work(first: int, last: int) -> None:
            move(first, last, *plan, np.empty(length, np.int32), np.empty((2, length), f32))

        launch(work, count * down.shape[2], 4 * out.nbytes)
        return out
    points = (
        to_device(across, planes.device)[:, :, None] + to_device(down, planes.device)[..., None]
    )
    x, y = points.nan_to_num(-1).unbind(1)
    outside = ((x < -0.5) | (x >= width - 0.5) | (y < -0.5) | (y >= height - 0.5))[:, None]
    x, y = x.clamp(0, width - 1), y.clamp(0, height - 1)
    left, top = x.detach().long(), y.detach().long()
    column, row = left + (x - left >= 0.5), top + (y - top >= 0.5)
    result = take(planes, row * width + column)
    if smooth and planes.numel():
        from kornia.geometry.transform import remap

        maps = x.to(planes.dtype), y.to(planes.dtype)
        mixed = around_blanks(planes, result, lambda v: remap(v, *maps, align_corners=True))
        # kornia rounds positions once more, which would leak bright pixels into unmoved ones.
        unmoved = (x - column).abs() + (y - row).abs() < 1e-9
        result = mixed if x.requires_grad else result.where(unmoved[:, None], mixed)
    return choose(outside, fill[..., None, None], result)


@kernel
def _locate(across: Any, down: Any, height: int, width: int, places: Any, fractions: Any) -> None:
    """For a row's pixels: the upper left of their four sources, or -1, and the way to the rest."""
    x0, y0 = down[0], down[1]
    for i in range(len(places)):
        x, y = across[0, i] + x0, across[1, i] + y0
        inside = (x >= f32(-0.5)) & (x < f32(width - 0.5))
        inside &= (y >= f32(-0.5)) & (y < f32(height - 0.5))
        x, y = _clip(x, f32(width - 1)), _clip(y, f32(height - 1))
        column, line = np.int32(_clip(x, f32(width - 2))), np.int32(_clip(y, f32(height - 2)))
        places[i] = np.int32(line * np.int32(width) + column) if inside else np.int32(-1)
        fractions[0, i], fractions[1, i] = x - f32(column), y - f32(line)


@kernel
def _clip(value: Any, top: Any) -> Any:
    value = value if value > f32(0) else f32(0)
    return value if value < top else top


@kernel
def _nearest(
    first: int, last: int, data: Any, out: Any, fill: Any, xs: Any, ys: Any, places: Any, part: Any
) -> None:
    height, width = data.shape[2:]
    for item in range(first, last):
        n, row = divmod(item, out.shape[2])
        _locate(xs[n % len(xs)], ys[n % len(xs), :, row], height, width, places, part)
        for i in range(len(places)):
            places[i] += (part[0, i] >= 0.5) + (part[1, i] >= 0.5) * width if places[i] >= 0 else 0
        for plane in range(data.shape[1]):
            source = array_at(address_of(data[n, plane]), height * width, data.dtype)
            target, blank = out[n, plane, row], fill[n, plane]
            for i in range(len(places)):
                target[i] = source[np.uint32(places[i])] if places[i] >= 0 else blank


@kernel
def _bilinear(
    first: int, last: int, data: Any, out: Any, fill: Any, xs: Any, ys: Any, places: Any, part: Any
) -> None:
    height, width = data.shape[2:]
    one, right, below = data.dtype.type(1), np.uint64(1), np.uint64(width)
    for item in range(first, last):
        n, row = divmod(item, out.shape[2])
        _locate(xs[n % len(xs)], ys[n % len(xs), :, row], height, width, places, part)
        for plane in range(data.shape[1]):
            source = array_at(address_of(data[n, plane]), height * width, data.dtype)
            target, blank = out[n, plane, row], fill[n, plane]
            for i in range(len(places)):
                if places[i] < 0:
                    target[i] = blank
                    continue
                at, fx, fy = np.uint64(places[i]), part[0, i], part[1, i]
                high = source[at] * (one - fx) + source[at + right] * fx
                low = source[at + below] * (one - fx) + source[at + below + right] * fx
                value = high * (one - fy) + low * fy
                if not abs(value) < np.inf:
                    corner = data[n, plane, places[i] // width :, places[i] % width :]
                    nearest = corner[int(fy >= 0.5), int(fx >= 0.5)]
                    target[i] = mean_of_finite(
                        corner, nearest, (1.0 - fy, 0.0 + fy), (1.0 - fx, 0.0 + fx)
                    )
                else:
                    target[i] = value


class RandomAffine(RandomTransform):
    """Shear, scale and turn each sample about its centre, then shift it. See `warp_affine`.

    ``(N, ..., H, W)`` keeps its shape and dtype. A single number ``x`` for ``degrees`` or
    ``shear`` stands for the range ``(-x, x)``.

    Args:
        degrees: The range of the turn, from H towards W: anticlockwise with row 0 on top.
        translate: The largest shift, as a fraction of the size, or one for H and one for W.
        scale: The range of the magnification.
        shear: The range of the slant along W, in degrees.
        p: The chance that a sample is moved at all.
        mode: ``"bilinear"`` or ``"nearest"``, or a mapping of keys to those. Integer outputs and
            masks are not interpolated unless singled out.
        fill_value: For pixels from outside: a number or ``(C,)``, or a mapping of keys to those.
    """

    moves_pixels = True

    def __init__(
        self,
        degrees: Range = 0,
        *,
        translate: Range = 0,
        scale: Range = 1,
        shear: Range = 0,
        p: float = 1,
        keys: Keys = None,
        mode: Mode = None,
        fill_value: Any = 0,
        layout: str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(keys, layout, seed)
        self.degrees = as_range("degrees", _both_ways(degrees), -math.inf, math.inf)
        self.shear = as_range("shear", _both_ways(shear), -89, 89)
        self.translate = [
            as_number("translate", t, 0, 1) for t in np.broadcast_to(translate, 2).tolist()
        ]
        self.scale = as_range("scale", scale, 1e-6, 1e6)
        self.p, self.mode, self.fill_value = as_number("p", p, 0, 1), mode, fill_value

    def draw(self, parts: list[Part]) -> Numbers:
        """``(N, 2, 3)`` matrices."""
        u = self.uniform(parts, 6)
        options = np.array(
            (*self.degrees, *self.shear, *self.scale, *self.translate, self.p), float
        )
        _matrices(u, np.array(shared_grid(parts, "HW")[1]), options)
        return u.reshape(-1, 2, 3)

    def apply_draw(self, part: Part, drawn: Numbers) -> Batch:
        mode, fill = mode_for(self.mode, part), part.option(self.fill_value, 0)
        fill = 0 if marks_padding(part.key) else fill
        return warp_affine(part.data, drawn, mode=mode, fill_value=fill, layout=part.layout)


@kernel
def _matrices(uniform: Any, grid: Any, options: Any) -> None:
    """Turn each row of six random numbers into the entries of a matrix."""
    turn0, turn1, slant0, slant1, scale0, scale1, shift_y, shift_x, p = options
    for n, u in enumerate(uniform):
        height, width = grid[n % len(grid)]
        angle = math.radians(turn0 + (turn1 - turn0) * u[0])
        slant = math.tan(math.radians(slant0 + (slant1 - slant0) * u[1]))
        scale = scale0 + (scale1 - scale0) * u[2]
        a, c = scale * math.cos(angle), -scale * math.sin(angle)
        b, d, x, y = a * slant - c, a + c * slant, (width - 1) / 2, (height - 1) / 2
        to_x, to_y = x + (2 * u[3] - 1) * shift_x * width, y + (2 * u[4] - 1) * shift_y * height
        moved = a, b, to_x - a * x - b * y, c, d, to_y - c * x - d * y
        for i, entry in enumerate(moved if u[5] < p else (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)):
            u[i] = entry


def _both_ways(limit: Any) -> Any:
    return limit if np.ndim(limit) else (-limit, limit)


class RandomRotation(RandomAffine):
    """Turn each sample about its centre, by default by any angle.

    ``(N, ..., H, W)`` keeps its shape and dtype. See `RandomAffine` for the arguments.
    """

    def __init__(
        self,
        degrees: Range = 180,
        *,
        p: float = 1,
        keys: Keys = None,
        mode: Mode = None,
        fill_value: Any = 0,
        layout: str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            degrees, p=p, keys=keys, mode=mode, fill_value=fill_value, layout=layout, seed=seed
        )
