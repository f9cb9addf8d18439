"""Compressing a large dynamic range."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import tensors
from ..core.errors import UsageError
from ..core.jit import kernel
from .base import Keys, Part, Transform
from .layout import B, Batch, array, each, launch, on_host, working_dtype

_DEFAULT_A = {"asinh": 0.1, "log": 1000.0, "sqrt": 1.0}
_ASINH, _LOG, _SQRT = range(3)
_HUGE, _SHRINK, _LOST = 2.0**80, 2.0**-40, 40 * math.log(2)  # there, both curves are logarithms
f32 = np.float32


def stretch(batch: B, kind: str = "asinh", *, a: float | None = None, clip: bool = False) -> B:
    """Apply one of astropy's stretches, each of which keeps 0 and 1 where they are.

    Floats keep their dtype, and integers become float32. NaN stays NaN, and nothing else becomes
    it: a negative value gives minus the result of its magnitude, so sky noise survives.

    Args:
        batch: ``(N, ...)`` or a RaggedBatch.
        kind: ``"asinh"`` is ``asinh(x / a) / asinh(1 / a)``, ``"log"`` is
            ``log(a * x + 1) / log(a + 1)``, and ``"sqrt"`` is the square root.
        a: By default 0.1 for ``"asinh"`` and 1000 for ``"log"``.
        clip: Clip to [0, 1] first, as astropy does by default.

    Example:
        >>> stretch(torch.tensor([[-4.0, 0.0, 9.0]]), "sqrt")
        tensor([[-2.,  0.,  3.]])
    """
    gain, unit = _constants(kind, a)

    def dense(data: Tensor) -> Tensor:
        values = data.to(working_dtype(data.dtype))
        values = values.clamp(0, 1) if clip else values
        if values.dtype == torch.float32 and on_host(values):
            result = tensors.empty(data.shape, torch.float32)
            source, out = array(values).reshape(-1), result.numpy().reshape(-1)
            plan = list(_DEFAULT_A).index(kind), f32(gain), f32(1 / unit)
            launch(lambda i, j: _stretch(source[i:j], out[i:j], *plan), len(out), 4 * out.nbytes)
        else:
            blank = values.isnan() | (values == 0) if kind == "sqrt" else values.isnan()
            safe = values.masked_fill(blank, 1)  # keeps every gradient finite
            sign = torch.ones_like(safe).copysign(safe.detach())
            size = safe * sign
            if kind == "sqrt":
                curve = size.sqrt()
            else:
                huge = size > _HUGE
                size = torch.where(huge, size * _SHRINK, size) * gain
                curve = (size.asinh() if kind == "asinh" else size.log1p()) + huge.to(size) * _LOST
            result = torch.where(blank, values, curve * sign / unit)
        return result.to(data.dtype if data.is_floating_point() else torch.float32)

    return each(batch, dense)


def _constants(kind: str, a: float | None) -> tuple[float, float]:
    """What the values are multiplied by before the curve, and divided by after it."""
    if kind not in _DEFAULT_A:
        raise UsageError(f"kind={kind!r} is not one of {tuple(_DEFAULT_A)}.")
    if a is not None and (kind == "sqrt" or not 0 < a < math.inf):
        raise UsageError(f"Cannot use a={a}: 'asinh' and 'log' take a positive one, 'sqrt' none.")
    a = _DEFAULT_A[kind] if a is None else a
    if kind == "asinh":
        return 1 / a, math.asinh(1 / a)
    return (a, math.log1p(a)) if kind == "log" else (1.0, 1.0)


@kernel
def _log1p(u: Any) -> Any:
    """log(1 + u) of a float32 that is not negative, without the call that would stop vectors."""
    bits = f32(f32(1) + u).view(np.int32)
    exponent = np.int32(np.int32(bits - np.int32(0x3F3504F3)) >> np.int32(23))  # of sqrt(1 / 2)
    mantissa = np.int32(bits - np.int32(exponent << np.int32(23))).view(np.float32)
    rest = u if exponent == 0 else mantissa - f32(1)
    s = rest / (f32(2) + rest)  # the logarithm is 2 atanh(s), and |s| < 0.172
    z = s * s
    series = f32(2) + z * (f32(2 / 3) + z * (f32(2 / 5) + z * (f32(2 / 7) + z * f32(2 / 9))))
    return s * series + f32(exponent) * f32(math.log(2)) if u < f32(np.inf) else u


@kernel
def _amplified(value: Any, gain: Any) -> Any:
    """A magnitude times the gain, and the logarithm of any factor taken out lest it overflow."""
    huge = abs(value) > f32(_HUGE)
    return abs(value) * (gain * f32(_SHRINK) if huge else gain), f32(_LOST) if huge else f32(0)


@kernel
def _stretch(data: Any, out: Any, kind: int, gain: Any, scale: Any) -> None:
    if kind == _SQRT:
        for i in range(len(data)):
            out[i] = np.copysign(np.sqrt(abs(data[i])), data[i])
    elif kind == _LOG:
        for i in range(len(data)):
            t, rest = _amplified(data[i], gain)
            out[i] = np.copysign((_log1p(t) + rest) * scale, data[i])
    else:
        for i in range(len(data)):
            t, rest = _amplified(data[i], gain)
            excess = t * t / (f32(1) + np.sqrt(f32(1) + t * t)) if t < f32(1e18) else t
            out[i] = np.copysign((_log1p(t + excess) + rest) * scale, data[i])


class Stretch(Transform):
    """Compress the dynamic range with ``"asinh"``, ``"log"`` or ``"sqrt"``. See `stretch`."""

    def __init__(
        self,
        kind: str = "asinh",
        *,
        a: float | None = None,
        clip: bool = False,
        keys: Keys = None,
    ) -> None:
        super().__init__(keys)
        _constants(kind, a)
        self.kind, self.a, self.clip = kind, a, clip

    def transform(self, part: Part) -> Batch:
        return stretch(part.data, self.kind, a=self.a, clip=self.clip)
