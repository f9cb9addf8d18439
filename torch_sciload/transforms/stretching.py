"""Compressing a large dynamic range."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UsageError
from ..core.jit import kernel
from ..core.tensors import numpy_dtype
from .base import Keys, Part, Transform
from .host import array, floats_like, launch, on_host
from .layout import B, Batch, each, float_dtype, working_dtype

_DEFAULT_A = {"asinh": 0.1, "log": 1000.0, "sqrt": 1.0}
_ASINH, _LOG, _SQRT = range(3)
_HUGE, _SHRINK, _LOST = 2.0**100, 2.0**-40, 40 * math.log(2)  # there, both curves are logarithms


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
    dtype, result = working_dtype(batch.dtype), float_dtype(batch.dtype)

    def dense(data: Tensor) -> Tensor:
        data = data.to(dtype).clamp(0, 1) if clip else data
        if on_host(data):
            out, real = floats_like(data), numpy_dtype(dtype).type
            plan = list(_DEFAULT_A).index(kind), real(gain), real(1 / unit)
            launch(
                _stretch,
                out.numel(),
                4 * out.nbytes,
                array(data).ravel(),
                out.numpy().ravel(),
                *plan,
            )
            return out if out.dtype == result else out.to(result)
        values = data.to(dtype)
        blank = values.isnan() | (values == 0) if kind == "sqrt" else values.isnan()
        safe = values.masked_fill(blank, 1)  # keeps every gradient finite
        sign = torch.ones_like(safe).copysign(safe.detach())
        size = safe * sign
        if kind == "sqrt":
            curve = size.sqrt()
        else:
            huge = size * gain > _HUGE
            size = torch.where(huge, size * _SHRINK, size) * gain
            curve = (size.asinh() if kind == "asinh" else size.log1p()) + huge.to(size) * _LOST
        return torch.where(blank, values, curve * sign / unit).to(result)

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
    """log(1 + u) of a float that is not negative, without the call that would stop vectors."""
    real, narrow = type(u), isinstance(u, np.float32)
    if narrow:  # split 1 + u into a power of 2 and a factor near 1; the constants are sqrt(1 / 2)
        bits = np.float32(real(1) + u).view(np.int32)
        power = np.int32(np.int32(bits - np.int32(0x3F3504F3)) >> np.int32(23))
        factor = real(np.int32(bits - np.int32(power << np.int32(23))).view(np.float32))
    else:
        wide = np.float64(1 + u).view(np.int64)
        power = np.int32(wide - 0x3FE6A09E667F3BCD >> 52)
        factor = real(np.int64(wide - (np.int64(power) << 52)).view(np.float64))
    rest, terms = u if power == 0 else factor - real(1), 4 if narrow else 9
    s, series = rest / (real(2) + rest), real(2 / (2 * terms + 1))
    for k in range(terms - 1, -1, -1):  # the logarithm is 2 atanh(s), and |s| < 0.172
        series = series * (s * s) + real(2 / (2 * k + 1))
    return s * series + real(power) * real(math.log(2)) if u < real(np.inf) else u


@kernel
def _stretch(first: int, last: int, data: Any, out: Any, kind: int, gain: Any, scale: Any) -> None:
    data, out, real = data[first:last], out[first:last], type(gain)
    if kind == _SQRT:
        for i in range(len(data)):
            out[i] = np.copysign(np.sqrt(abs(real(data[i]))), real(data[i]))
        return
    for i in range(len(data)):
        value = real(data[i])
        huge = abs(value) * gain > real(_HUGE)  # then it is shrunk first, lest it overflow
        t = abs(value) * (gain * real(_SHRINK) if huge else gain)
        if kind == _ASINH:
            t += t * t / (real(1) + np.sqrt(real(1) + t * t)) if t < real(1e18) else t
        curve = _log1p(t) + (real(_LOST) if huge else real(0))
        out[i] = np.copysign(curve * scale, value)


class Stretch(Transform):
    """Compress the dynamic range with ``"asinh"``, ``"log"`` or ``"sqrt"``. See `stretch`.

    ``(N, ...)`` keeps its shape. Floats keep their dtype, and integers become float32.
    """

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
