"""From stored values to physical ones, rounding at each step as astropy does."""

import numpy as np

from ..core.jit import array_at, kernel, stack_space
from ..core.syscalls import Ints
from .scan import Record

_STEP = 512


@kernel
def scale_in_place(image: Record, address: int, count: int) -> None:
    """Apply BSCALE, BZERO and BLANK to native stored values, which have room to widen."""
    values = array_at(stack_space(4096), _STEP, np.float64)
    bitpix, scale = image.bitpix, image.bscale
    zero = image.bzero if image.bzero != 0 else -0.0  # adding -0.0 keeps the sign of a zero
    blank = np.float64(image.blank) if image.has_blank else np.nan
    for first in range((count - 1) // _STEP * _STEP, -1, -_STEP):
        n, at = min(_STEP, count - first), address + first * (abs(bitpix) // 8)
        if bitpix == 8:
            for i in range(n):
                values[i] = array_at(at, n, np.uint8)[i]
        elif bitpix == 16:
            for i in range(n):
                values[i] = array_at(at, n, np.int16)[i]
        elif bitpix == 32:
            for i in range(n):
                values[i] = array_at(at, n, np.int32)[i]
        elif bitpix == -32:
            for i in range(n):
                values[i] = array_at(at, n, np.float32)[i]
        elif bitpix == -64:
            for i in range(n):
                values[i] = array_at(at, n, np.float64)[i]
        else:  # float64 cannot hold these, so they are compared, and made unsigned, as integers
            unsigned = image.shifted != 0
            zero, blank = -0.0 if unsigned else zero, np.nan
            for i in range(n):
                stored = array_at(at, n, np.int64)[i]
                values[i] = np.float64(np.uint64(stored ^ -1 << 63)) if unsigned else stored
                if image.has_blank and stored == image.blank:
                    values[i] = np.nan
        if image.dtype & 15 == 4:
            singles = array_at(address + 4 * first, n, np.float32)
            for i in range(n):
                single = np.float32(values[i]) * np.float32(scale) + np.float32(zero)
                singles[i] = np.float32(np.nan) if values[i] == blank else single
        else:
            doubles = array_at(address + 8 * first, n, np.float64)
            for i in range(n):
                doubles[i] = np.nan if values[i] == blank else values[i] * scale + zero


@kernel
def scale_runs(image: Record, addresses: Ints, sizes: Ints) -> None:
    """`scale_in_place` for runs of so many stored bytes."""
    for k in range(len(addresses)):
        scale_in_place(image, addresses[k], sizes[k] // (abs(image.bitpix) // 8))


@kernel
def resize_integers(source: int, width: int, target: int, wanted: int, n: int, flip: int) -> None:
    """Copy integers to or from int32, and xor with ``flip``. Those of one byte are unsigned."""
    words = array_at(source if width == 4 else target, n, np.int32)
    if width == 1:
        for i in range(n):
            words[i] = array_at(source, n, np.uint8)[i]
    elif width == 2:
        for i in range(n):
            words[i] = array_at(source, n, np.int16)[i]
    elif wanted == 1:
        for i in range(n):
            array_at(target, n, np.uint8)[i] = words[i] ^ flip
    elif wanted == 2:
        for i in range(n):
            array_at(target, n, np.int16)[i] = words[i] ^ flip
    elif wanted == 4:
        for i in range(n):
            array_at(target, n, np.int32)[i] = words[i] ^ flip
    else:
        for i in range(n):
            array_at(target, n, np.int64)[i] = words[i] ^ flip


def _dither_table() -> np.ndarray:
    seeds = [1]
    for _ in range(10_000):
        seeds.append(seeds[-1] * 16807 % 2147483647)
    return (np.array(seeds[1:]) / 2147483647).astype(np.float32)


_RANDOM = _dither_table()
_EXACT_ZERO = -2147483646


@kernel
def dequantize(image: Record, tile: Record, source: int, target: int, count: int) -> None:
    """Make a tile's int32 values into the floats that they stand for."""
    scale, zero, dithered = tile.scale, tile.zero, image.dither != 0
    blank = np.float64(tile.blank)
    exact = np.float64(_EXACT_ZERO) if image.dither == 2 else np.nan
    values = array_at(stack_space(4096), _STEP, np.float64)
    turn = (tile.number + image.seed - 1) % len(_RANDOM)
    first, place = 0, int(_RANDOM[turn] * np.float32(500))
    while first < count:
        n = min(count - first, _STEP, len(_RANDOM) - place)
        stored, noise = array_at(source + 4 * first, n, np.int32), _RANDOM[place:]
        for i in range(n):
            level = np.float64(stored[i])
            value = (level - noise[i] + 0.5 if dithered else level) * scale + zero
            values[i] = np.nan if level == blank else 0.0 if level == exact else value
        if image.bitpix == -32:
            for i in range(n):
                array_at(target + 4 * first, n, np.float32)[i] = values[i]
        else:
            for i in range(n):
                array_at(target + 8 * first, n, np.float64)[i] = values[i]
        first, place = first + n, place + n
        if place == len(_RANDOM):
            turn = (turn + 1) % len(_RANDOM)
            place = int(_RANDOM[turn] * np.float32(500))
