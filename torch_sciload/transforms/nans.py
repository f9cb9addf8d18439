"""Replacing NaN, and saying where it was."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batching.ragged import RaggedBatch
from ..core.errors import UsageError
from ..core.jit import kernel
from ..core.tensors import signed
from .base import Keys, Part, Transform, named_keys
from .host import empty, launch, on_host, words
from .layout import B, Batch, each
from .parameters import choose, fill_for, spread

# Without its sign, a float's bits are above those of infinity if it is NaN.
_INFINITY = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80 << 16,
    torch.float64: 0x7FF0 << 48,
}


def fill_nan(
    batch: B, fill_value: Any = 0, *, infinite: bool = False, layout: str | None = None
) -> tuple[B, B]:
    """The batch with NaN replaced, and a bool mask of its shape, true where that was done.

    Args:
        batch: ``(N, ...)`` or a RaggedBatch. Its dtype is kept.
        fill_value: A number, ``(C,)``, ``(N, 1)`` or ``(N, C)``.
        infinite: Replace infinities too.
        layout: A letter for each axis of one sample: W, HW or CHW by default.

    Example:
        >>> fill_nan(torch.tensor([[1, torch.nan]]), -1)
        (tensor([[ 1., -1.]]), tensor([[False,  True]]))
    """
    return _fill_nan(batch, fill_value, infinite, layout, masked=True)


def _fill_nan(batch: B, value: Any, infinite: bool, layout: str | None, masked: bool) -> Any:
    table, axis = fill_for(value, batch, layout)
    masks: list[Any] = []

    def dense(data: Tensor, fill: Tensor) -> Tensor:
        if fill.numel() == 1 and data.dtype in _INFINITY and on_host(data, fill):
            out, limit = empty(data.shape, data.dtype), _INFINITY[data.dtype] - bool(infinite)
            masks.append(empty(data.shape if masked else (0,), torch.bool))
            plan = words(data).ravel(), words(out).ravel(), masks[-1].numpy().ravel()
            launch(_fill, out.numel(), out.nbytes, *plan, words(fill).item(), limit)
            return out
        values = signed(data)
        masks.append(~values.isfinite() if infinite else values.isnan())
        return choose(masks[-1], spread(fill, axis, data), data)

    filled = each(batch, dense, table)
    if masked and isinstance(batch, RaggedBatch):
        return filled, RaggedBatch([mask[0] for mask in masks])
    return filled, masks[0]


@kernel
def _fill(first: int, last: int, bits: Any, out: Any, mask: Any, fill: int, limit: int) -> None:
    bits, out, mask, word = bits[first:last], out[first:last], mask[first:last], bits.dtype.type
    for i in range(len(bits)):
        blank = word(bits[i] & np.iinfo(bits.dtype).max) > word(limit)
        out[i] = word(fill) if blank else bits[i]
        if len(mask):
            mask[i] = blank


class FillNaN(Transform):
    """Replace NaN. See `fill_nan`.

    Args:
        fill_value: A number or ``(C,)``, or a mapping of keys to those.
        mask_key: Also output the mask under this name; for several keys, a mapping to names.
            For a lone tensor the result is then ``(filled, mask)``.
        infinite: Replace infinities too.
    """

    def __init__(
        self,
        fill_value: Any = 0,
        *,
        keys: Keys = None,
        mask_key: str | Mapping[Any, str] | None = None,
        infinite: bool = False,
        layout: str | None = None,
    ) -> None:
        super().__init__(named_keys(named_keys(keys, fill_value), mask_key), layout)
        self.fill_value, self.mask_key, self.infinite = fill_value, mask_key, infinite

    def transform_all(self, parts: list[Part]) -> dict[Any, Batch]:
        results, taken = {}, list(parts[0].keys)
        for part in parts:
            fill, name = part.option(self.fill_value, 0), part.option(self.mask_key)
            options = self.infinite, part.layout, name is not None
            results[part.key], mask = _fill_nan(part.data, fill, *options)
            if name is not None:
                if name in taken:
                    raise UsageError(
                        f"The name {name!r} is taken. Give each key's mask its own, as in "
                        "mask_key={'image': 'blank'}."
                    )
                taken.append(name)
                results[name] = mask
        return results
