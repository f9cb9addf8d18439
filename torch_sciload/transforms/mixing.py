"""A colour conversion as exact arithmetic: worked out once, then run by torch ops or a kernel."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.errors import UsageError
from ..core.jit import kernel
from ..core.tensors import signed
from .layout import remembered, widest_dtype
from .parameters import limits

TARGETS = ("rgb", "bgr", "gray", "ycbcr", "any")
# Each source's number of channels, and those that hold red, green and blue (or Y, Cb and Cr).
SOURCES = {
    "gray": (1, (0, 0, 0)),
    "gray_alpha": (2, (0, 0, 0)),
    "rgb": (3, (0, 1, 2)),
    "rgba": (4, (0, 1, 2)),
    "bgr": (3, (2, 1, 0)),
    "bgra": (4, (2, 1, 0)),
    "ycbcr": (3, (0, 1, 2)),
    "cmyk": (4, (0, 1, 2)),
    "cmyk_alpha": (5, (0, 1, 2)),
}
# A target's channel: the weights of R, G and B, their divisor, and sixteenths of the range to add.
_RGB = [((1, 0, 0), 1, 0), ((0, 1, 0), 1, 0), ((0, 0, 1), 1, 0)]
_FROM_RGB = {
    "rgb": _RGB,
    "bgr": _RGB[::-1],
    "gray": [((299, 587, 114), 1000, 0)],
    "ycbcr": [  # BT.601, limited range
        ((219 * 299, 219 * 587, 219 * 114), 255 * 1000, 1),
        ((224 * -299, 224 * -587, 224 * 886), 255 * 1772, 8),
        ((224 * 701, 224 * -587, 224 * -114), 255 * 1402, 8),
    ],
}
_Y, _C = 255 * 224 * 587_000, 255 * 219
_FROM_YCBCR = [
    (_Y, 0, _C * 1402 * 587),
    (_Y, -_C * 1772 * 114, -_C * 1402 * 299),
    (_Y, _C * 1772 * 587, 0),
]
_YCBCR_DIVISOR = 219 * 224 * 587_000
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)


class Row(NamedTuple):
    """One output channel: ``(sum of weight * channel + bias) / divisor``, floored if integer."""

    channels: tuple[int, ...]
    weights: tuple[int, ...]
    bias: int
    divisor: int


class Mix(NamedTuple):
    """All that there is to do to a batch's values."""

    rows: tuple[Row, ...]
    dtype: torch.dtype
    ink: int  # for CMYK, the value of full ink; otherwise 0
    clamp: int  # from YCbCr, which has more colours than RGB, the largest integer; otherwise 0
    picks: tuple[int, ...] | None  # the channels to copy, if no value changes
    risky: bool  # whether the dtype may fail to hold a result


@remembered
def plan(
    source: str,
    target: str,
    channels: int,
    stored: torch.dtype,
    white: int | None,
    dtype: torch.dtype | None,
    rescale: bool,
) -> Mix:
    """How to convert ``stored`` values. Unsigned ones run from 0 to ``white``, by default all."""
    out = dtype or stored
    for kind in stored, out:
        if kind.is_complex or kind == torch.bool:
            if target != "any" or out != stored:
                raise UsageError(f"Colours cannot be {kind}. Use an integer or a float dtype.")
            return Mix((), out, 0, 0, tuple(range(channels)), False)
    old = white or _largest(stored)
    rescale = rescale and dtype is not None and stored in _UNSIGNED
    new = _largest(out) if rescale else old
    if rescale and new >= 1 << 32 and new != old:
        raise UsageError(
            f"Images are not rescaled to the range of {out}. To keep the values, as for a mask, "
            "pass rescale=False."
        )
    spans = [white + (white > 1) for white in (old, new)]  # 256 for bytes, 1 for floats
    ycbcr = source == "ycbcr" and target != "any"
    rows = []
    for k, (weights, divisor, offset) in enumerate(_FROM_RGB.get(target, _RGB[:1] * channels)):
        shift = 0
        if ycbcr:
            y, cb, cr = [sum([w * v for w, v in zip(weights, part)]) for part in zip(*_FROM_YCBCR)]
            weights, divisor, shift = (y, cb, cr), divisor * _YCBCR_DIVISOR, -y - 8 * (cb + cr)
        terms: dict[int, int] = {}
        for channel, weight in zip((k, k, k) if target == "any" else SOURCES[source][1], weights):
            if weight:
                terms[channel] = terms.get(channel, 0) + 16 * new * weight
        bias = shift * spans[0] * new + offset * spans[1] * divisor * old
        common = math.gcd(bias, 16 * divisor * old, *terms.values())
        divisor = 16 * divisor * old // common
        rounds = not (out.is_floating_point or stored.is_floating_point)
        reduced = tuple([weight // common for weight in terms.values()])
        rows.append(Row(tuple(terms), reduced, bias // common + rounds * (divisor // 2), divisor))
    ink = old if source.startswith("cmyk") and target != "any" else 0
    copies = not ink and all([row[1:] == ((1,), 0, 1) for row in rows])  # noqa: C419
    picks = tuple([row.channels[0] for row in rows]) if copies else None
    if stored in _UNSIGNED:
        risky = new > limits(out)[1]
    else:
        inexact = stored.is_floating_point or target == "ycbcr" or ycbcr
        risky = not _holds(out, stored) or (inexact and not out.is_floating_point)
    return Mix(tuple(rows), out, ink, new * (ycbcr and stored in _UNSIGNED), picks, risky)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return bool(limits(wide)[0] <= limits(narrow)[0] and limits(wide)[1] >= limits(narrow)[1])


def _largest(dtype: torch.dtype) -> int:
    return 1 if dtype.is_floating_point else torch.iinfo(dtype).max


def apply(batch: Tensor, mix: Mix) -> Tensor:
    """Convert ``(N, C, ...)`` with torch ops. Integers are worked out in integers."""
    if mix.picks is not None:
        planes = [signed(batch)[:, channel] for channel in mix.picks]
        result = torch.stack(planes, 1)
        return _cast(result.view(batch.dtype) if result.dtype != batch.dtype else result, mix)
    whole = not (batch.is_floating_point() or mix.dtype.is_floating_point)
    if mix.ink:
        cmyk = batch.to(torch.int64 if 1 < mix.ink < 1 << 31 else widest_dtype(batch.device))
        light = (mix.ink - cmyk[:, :3]) * (mix.ink - cmyk[:, 3:4])
        values = light if batch.is_floating_point() else (light + mix.ink // 2) // mix.ink
    else:
        values = batch
    reach = max([sum([abs(w) for w in row.weights]) for row in mix.rows]) * _largest(batch.dtype)
    reach = 2 * reach + max([abs(row.bias) + row.divisor for row in mix.rows])
    work = widest_dtype(batch.device)
    if whole and reach < 1 << 63:
        work = torch.int32 if reach < 1 << 31 else torch.int64
    elif mix.dtype.itemsize <= 4 and not whole and (reach < 1 << 24 or batch.is_floating_point()):
        work = torch.float64 if batch.dtype == torch.float64 else torch.float32
    planes = []
    for row in mix.rows:
        # Floats are weighed by fractions, so that large values do not overflow.
        unit = row.divisor if batch.is_floating_point() else 1
        weights = [n / unit if work.is_floating_point else n for n in (*row.weights, row.bias)]
        total = values[:, row.channels[0]].to(work) * weights[0]
        for channel, weight in zip(row.channels[1:], weights[1:]):
            total.add_(values[:, channel].to(work), alpha=weight)
        total = total + weights[-1] if row.bias else total
        if not work.is_floating_point:
            total = total // row.divisor
        elif unit != row.divisor:  # given a number, CUDA would multiply by its inverse
            total = total / total.new_full((), float(row.divisor))
        planes.append(total.floor() if whole and work.is_floating_point else total)
    result = torch.stack(planes, 1)
    return _cast(result.clamp(0, float(mix.clamp)) if mix.clamp else result, mix)


def _cast(values: Tensor, mix: Mix) -> Tensor:
    result = values.to(mix.dtype)
    if mix.risky:
        if mix.dtype.is_floating_point:
            fits = (result.isinf() == values.isinf()).all()
        else:
            wide = widest_dtype(values.device)
            fits = (result.to(wide) == values.to(wide)).all()
        require(
            fits,
            f"{mix.dtype} cannot hold these values, which are kept, not rescaled. Choose a dtype "
            "that holds them, or leave dtype out.",
        )
    return result


def require(truth: Tensor, complaint: str) -> None:
    """Raise unless a 0-D tensor is true; off the CPU, by an assertion that reads nothing back."""
    if not truth.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(truth, complaint)
    elif not truth:
        raise UsageError(complaint)


def kernel_table(stored: torch.dtype, mix: Mix) -> NDArray[np.float64] | None:
    """The rows as `mix_planes` takes them, or None if it could differ from `apply`."""
    usual = (torch.uint8, torch.uint16, torch.float32)
    whole = stored in usual[:2] and mix.dtype in usual
    real = stored == mix.dtype == torch.float32 and all(len(r.channels) == 3 for r in mix.rows)
    if mix.ink or mix.clamp or mix.risky or not (whole or real):
        return None
    table = np.zeros((len(mix.rows), 8))
    for line, row in zip(table, mix.rows):
        line[:3] = (row.channels * 3)[:3]
        line[3 : 3 + len(row.weights)], line[6:] = row.weights, row[2:]
        line[3:] /= row.divisor if real else 1  # so that large floats do not overflow
    return table  # with 16 bits in and out, every sum is below 2**53 and so is exact


@kernel
def mix_planes(
    source: NDArray[Any], out: NDArray[Any], table: NDArray[np.float64], first: int, last: int
) -> None:
    """`apply` to a range of pixels, from ``(N, C, pixels)`` into ``(N, len(table), pixels)``."""
    for n in range(len(source)):
        for k in range(len(table)):
            row, to = table[k], out[n, k, first:last]
            a, b = source[n, int(row[0]), first:last], source[n, int(row[1]), first:last]
            c = source[n, int(row[2]), first:last]
            x, y, z, bias, divisor = row[3], row[4], row[5], row[6], row[7]
            large = max(x, y, z) * 3 * (1 << 8 * source.itemsize) + bias >= 1 << 24 or y < 0
            if large and source.itemsize < 4:
                for i in range(len(to)):
                    to[i] = (x * a[i] + y * b[i] + z * c[i] + bias) / divisor
                continue
            p, q, r = np.float32(x), np.float32(y), np.float32(z)  # as exact, and twice as fast
            add, under = np.float32(bias), np.float32(divisor)
            if y == 0:
                for i in range(len(to)):
                    to[i] = (p * np.float32(a[i]) + add) / under
            else:
                for i in range(len(to)):
                    total = p * np.float32(a[i]) + q * np.float32(b[i]) + r * np.float32(c[i])
                    to[i] = (total + add) / under
