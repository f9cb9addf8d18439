"""Replacing NaN, and saying where it was."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..batching.ragged import RaggedBatch
from ..core import tensors
from ..core.errors import UsageError
from ..core.jit import kernel
from .base import Keys, Part, Transform, for_part, named_keys
from .fills import choose, fill_for, spread
from .layout import B, Batch, array, each, launch, on_host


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
    table, axis = fill_for(fill_value, batch, layout)
    masks = []

    def dense(data: Tensor, fill: Tensor) -> Tensor:
        usual = fill.numel() == 1 and data.dtype in (torch.float32, torch.float64)
        if usual and on_host(data, fill):
            result = tensors.empty(data.shape, data.dtype)
            masks.append(tensors.empty(data.shape, torch.bool))
            x, out, mask = (array(t).reshape(-1) for t in (data, result, masks[-1]))
            plan = array(fill)[0, 0], infinite
            launch(lambda i, j: _fill(x[i:j], out[i:j], mask[i:j], *plan), len(x), x.nbytes)
            return result
        values = tensors.signed(data)
        masks.append(~values.isfinite() if infinite else values.isnan())
        return choose(masks[-1], spread(fill, axis, data), data)

    filled = each(batch, dense, table)
    ragged = isinstance(batch, RaggedBatch)
    return filled, cast(B, RaggedBatch([mask[0] for mask in masks]) if ragged else masks[0])


@kernel
def _fill(data: Any, out: Any, mask: Any, fill: Any, infinite: bool) -> None:
    for i in range(len(data)):
        value = data[i]
        blank = (value != value) | (infinite & (abs(value) == data.dtype.type(np.inf)))
        out[i], mask[i] = fill if blank else value, blank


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
        results, taken = {}, [part.key for part in parts]
        for part in parts:
            fill = for_part(self.fill_value, part, parts, 0)
            filled, mask = fill_nan(part.data, fill, infinite=self.infinite, layout=part.layout)
            results[part.key] = filled
            if (name := for_part(self.mask_key, part, parts, None)) is not None:
                if name in taken:
                    raise UsageError(
                        f"The name {name!r} is taken. Give each key's mask its own, as in "
                        "mask_key={'image': 'blank'}."
                    )
                taken.append(name)
                results[name] = mask
        return results
