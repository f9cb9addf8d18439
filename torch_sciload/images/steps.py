"""From a picture's stored samples to the channels, dtype and orientation that were asked for."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core import tensors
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

    def apply(self, pixels: Array, out: Array) -> None:
        """From ``(N, C, H, W)`` with any strides, into a contiguous array."""
        picks = self.picks
        if self.orientation > 1:  # planes are quicker to turn than pixels
            pixels, picks = upright(_planes(pixels, picks), self.orientation), _every(len(picks))
        if self.mix is None:
            return copy_planes(pixels, picks, out)
        planes = _planes(pixels, picks)
        if self.table is None:
            torch.from_numpy(out).copy_(mixing.apply(torch.from_numpy(planes), self.mix))
        else:
            flat = planes.reshape(len(out), len(picks), -1)
            mixing.mix_planes(flat, out.reshape(*out.shape[:2], -1), self.table)


def _every(count: int) -> tuple[int, ...]:
    return tuple(range(count))


def _planes(pixels: Array, picks: tuple[int, ...]) -> Array:
    if pixels.flags.carray and picks == _every(pixels.shape[1]):
        return pixels
    planes = scratch((len(pixels), len(picks), *pixels.shape[2:]), pixels.dtype)
    copy_planes(pixels, picks, planes)
    return planes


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
