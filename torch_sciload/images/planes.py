"""From pixels as codecs give them to one contiguous plane for each channel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.jit import address_of, array_at, kernel
from .encoded import Damaged
from .picture import U8, U16, Array, scratch

# EXIF and TIFF orientations: the steps along rows and columns, after a transposition for 5 to 8.
_STEPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}
_FORWARD, _BACKWARD = (0, 1, 2), (2, 1, 0)


def upright(pixels: Array, orientation: int) -> Array:
    """A view of ``(N, C, H, W)`` pixels, turned as an orientation tag from 2 to 8 says."""
    down, across = _STEPS[orientation]
    return (pixels.swapaxes(2, 3) if orientation > 4 else pixels)[..., ::down, ::across]


def copy_planes(pixels: Array, picks: tuple[int, ...], out: Array, rows: slice) -> None:
    """Some rows of ``out[:] = pixels[:, picks]``, for a contiguous ``out`` of the same dtype."""
    size, (image, apart, row, step) = pixels.itemsize, pixels.strides
    if picks in (_FORWARD, _BACKWARD) and abs(apart) == size <= 2 and step in (3 * size, 4 * size):
        start, flipped = pixels[0, 2 * (apart < 0), 0, :1].view(U8), picks == _BACKWARD
        start.flags.writeable = False  # so that one kernel serves
        layout, words = (
            (image, row, step // size, rows.start, rows.stop),
            out.view((U8, U16)[size - 1]),
        )
        _split(start, layout, flipped != (apart < 0), words)
    else:
        for k, channel in enumerate(picks):
            out[:, k, rows] = pixels[:, channel, rows]


@kernel
def _split(start: Any, layout: tuple[int, ...], flipped: bool, out: Any) -> None:
    """Deal out the first three samples of each pixel. A constant step lets loops use vectors."""
    image, stride, step, top, bottom = layout
    width, area = out.shape[3], out.shape[2] * out.shape[3]
    joined = max(1, bottom - top) if stride == step * width * out.itemsize else 1  # with no gaps
    count = joined * width
    for n in range(len(out)):
        planes = array_at(address_of(out[n]), 3 * area, out.dtype)
        for y in range(top, bottom, joined):
            row = array_at(address_of(start) + n * image + y * stride, step * count, out.dtype)
            first, second = planes[2 * area * flipped + y * width :], planes[area + y * width :]
            third = planes[2 * area * (1 - flipped) + y * width :]
            if step == 3:
                for x in range(count):
                    first[x], second[x], third[x] = row[3 * x], row[3 * x + 1], row[3 * x + 2]
            else:
                for x in range(count):
                    first[x], second[x], third[x] = row[4 * x], row[4 * x + 1], row[4 * x + 2]


def expand_palette(indices: Array, palette: Array, out: Array | None) -> Array:
    """The ``(C, H, W)`` colours of ``(H, W)`` indices into a ``(C, colours)`` uint8 palette."""
    if indices.dtype.kind != "u" or indices.max() >= palette.shape[1]:
        raise Damaged(f"a pixel has colour {indices.max()}, but the palette has {palette.shape[1]}")
    out = scratch((len(palette), *indices.shape)) if out is None else out
    _look_up(
        np.require(indices, None, ["C", "W"]).ravel(), palette.copy(), out.reshape(len(out), -1)
    )
    return out


@kernel
def _look_up(indices: NDArray[Any], palette: NDArray[np.uint8], out: NDArray[np.uint8]) -> None:
    for channel in range(len(out)):
        colours, plane = palette[channel], out[channel]
        for i in range(len(indices)):
            plane[i] = colours[indices[i]]
