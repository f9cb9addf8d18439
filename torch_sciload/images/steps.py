"""From a picture's stored samples to the channels, dtype and orientation that were asked for."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core import tensors
from ..core import threads as pool
from ..transforms import mixing
from .picture import Array, Unsupported, scratch
from .planes import copy_planes, upright


class Wanted(NamedTuple):
    """The options that decide the steps."""

    color: str
    dtype: torch.dtype | None
    channels: tuple[int, ...] | None
    rescale: bool
    defer: bool  # leave arithmetic to be done on a device


class Steps(NamedTuple):
    """What turns one kind of picture into a sample."""

    picks: tuple[int, ...]  # the channels to take
    orientation: int
    channels: int
    dtype: np.dtype[Any]
    as_stored: bool = False  # whether there is nothing to do
    mix: mixing.Mix | None = None  # what to do to the channels taken
    table: Array | None = None  # the same, for the kernel
    deferred: mixing.Mix | None = None

    def size(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The height and width that a ``(C, H, W)`` picture comes to."""
        return shape[:0:-1] if self.orientation > 4 else shape[1:]

    def apply(self, pixels: Array, out: Array, threads: int = 1) -> None:
        """From ``(N, C, H, W)`` with any strides, into a contiguous array."""
        picks, table = self.picks, self.table
        if self.orientation > 1:  # planes are quicker to turn than pixels
            flat = scratch((len(out), len(picks), *pixels.shape[2:]), pixels.dtype)
            copy_planes(pixels, picks, flat, slice(0, pixels.shape[2]))
            pixels, picks = upright(flat, self.orientation), _every(len(picks))
        (height, width), planes = out.shape[2:], out
        if self.mix is not None:
            ready = pixels.flags.carray and picks == _every(pixels.shape[1])
            planes = (
                pixels if ready else scratch((len(out), len(picks), height, width), pixels.dtype)
            )

        def convert(rows: slice) -> None:
            if planes is not pixels:
                copy_planes(pixels, picks, planes, rows)
            if table is not None:
                given, room = (
                    array.reshape(len(out), -1, height * width) for array in (planes, out)
                )
                mixing.mix_planes(given, room, table, rows.start * width, rows.stop * width)

        if threads == 1:
            convert(slice(0, height))
        else:
            pool.run(convert, pool.split(height, out.nbytes, threads), threads)
        if self.mix is not None and table is None:
            torch.from_numpy(out).copy_(mixing.apply(torch.from_numpy(planes), self.mix))


def _every(count: int) -> tuple[int, ...]:
    return tuple(range(count))


@functools.lru_cache(256)
def plan(
    space: str, count: int, stored: np.dtype[Any], white: int | None, turn: int, wanted: Wanted
) -> Steps:
    """The steps for ``count`` channels of ``stored`` samples, in the orientation ``turn``."""
    picks, (color, dtype, channels, rescale, defer) = _every(count), wanted
    if channels is not None:
        if not -count <= min(channels) <= max(channels) < count:
            raise Unsupported(f"it has channels 0 to {count - 1}, not {channels}. Check channels=.")
        picks = tuple(channel % count for channel in channels)
        space = {1: "gray", 3: "rgb"}.get(len(picks), "any")
    if space == "any" and color != "any":
        raise Unsupported(
            f"its {len(picks)} channels are bands with no known colour. Pass color='any' to keep "
            "them, or choose one (gray) or three (red, green, blue) with channels=."
        )
    if color != "any" and not space.startswith("cmyk"):
        space, picks = ("gray", picks[:1]) if space.startswith("gray") else ("rgb", picks[:3])
    kind = tensors.torch_dtype(stored)
    mix = mixing.plan(space, color, len(picks), kind, white, dtype, rescale)
    if mix.picks is not None and mix.dtype == kind:
        picks = tuple(picks[k] for k in mix.picks)
        return Steps(picks, turn, len(picks), stored, turn == 1 and picks == _every(count))
    if defer and not mix.risky:
        as_stored = turn == 1 and picks == _every(count)
        return Steps(picks, turn, len(picks), stored, as_stored, deferred=mix)
    table = mixing.kernel_table(kind, mix)
    return Steps(picks, turn, len(mix.rows), tensors.numpy_dtype(mix.dtype), False, mix, table)
