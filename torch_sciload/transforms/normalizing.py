"""Centring and scaling, by given statistics or by each sample's own."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UsageError
from ..core.jit import kernel
from .base import Keys, Part, Transform, images, named_keys, role_of, valid_mask
from .host import array, floats_like, launch, on_host
from .layout import B, Batch, each, float_dtype, sample_ndim, working_dtype
from .parameters import Numbers, as_numbers, as_tensor, per_channel, spread
from .statistics import check_method, sample_statistics


def normalize(batch: B, mean: Any, std: Any, *, layout: str | None = None) -> B:
    """``(batch - mean) / std``. Floats keep their dtype, and integers become float32.

    Args:
        batch: ``(N, ...)`` or a RaggedBatch. NaN stays NaN.
        mean: A number, ``(C,)``, ``(N, 1)`` or ``(N, C)``. Each value of a 1-D sample is a channel.
        std: The same. Where it is 0 the values are only centred.
        layout: A letter for each axis of one sample: W, HW or CHW by default.

    Example:
        >>> normalize(torch.tensor([[1, 3, 5]]), mean=3, std=2)
        tensor([[-1.,  0.,  1.]])
    """
    dtype = working_dtype(batch.dtype)
    layout = "C" if sample_ndim(batch) == 1 else layout
    means, first = per_channel("mean", as_numbers("mean", mean, dtype), batch, layout)
    stds, second = per_channel("std", as_numbers("std", std, dtype), batch, layout)
    axis = second if first is None else first
    return each(batch, lambda data, m, s: _normalize(data, m, s, axis), means, stds)


def _normalize(data: Tensor, means: Numbers, stds: Numbers, axis: int | None) -> Tensor:
    dtype, size, cut = float_dtype(data.dtype), tuple(data.shape), 1 if axis is None else axis + 2
    run = math.prod(size[cut:])  # of values that share a mean
    if run >= 8 and on_host(data, means, stds):
        out, shape = floats_like(data), (size[0], -1, 1 if axis is None else size[axis + 1], run)
        plan = array(data).reshape(shape), out.numpy().reshape(shape), means, stds
        launch(_shift_and_divide, size[0], out.nbytes, *plan)
        return out if out.dtype == dtype else out.to(dtype)
    mean, std = (spread(t, axis if t.shape[1] > 1 else None, data) for t in (means, stds))
    values, std = data.to(mean.dtype), std.masked_fill(std == 0, 1)
    if std.requires_grad:  # a NaN pixel would spoil the gradient of its whole sample
        result = (values.nan_to_num(0, 0, 0) - mean) / std
        return result.where(values.isfinite(), values).to(dtype)
    return (values - mean).div_(std).to(dtype)


@kernel
def _shift_and_divide(first: int, last: int, data: Any, out: Any, means: Any, stds: Any) -> None:
    for n in range(first, last):
        for outer in range(data.shape[1]):
            for c in range(data.shape[2]):
                mean = means[n % means.shape[0], c % means.shape[1]]
                std = stds[n % stds.shape[0], c % stds.shape[1]]
                std = std if std != 0 else np.float32(1)
                source, target = data[n, outer, c], out[n, outer, c]
                for i in range(len(source)):
                    target[i] = (means.dtype.type(source[i]) - mean) / std


class Normalize(Transform):
    """Centre and scale. Floats keep their dtype, integers become float32, and NaN stays NaN.

    Args:
        mean: A number or ``(C,)``, a mapping of keys to those, or what ``dataset.stats()`` gives.
            With none, each sample is normalized by the statistics of its own finite values,
            less the padding that ``"<key>_valid"`` marks.
        std: A number or ``(C,)``, or a mapping. Where it is 0 the values are only centred.
        method: A sample's statistics: ``"mean_std"``, ``"median_mad"`` or ``"percentile"``.
            See `sample_statistics`.
        percentiles: The two that ``"percentile"`` takes to 0 and 1. Nothing is clipped.
        per_channel: Take a sample's statistics for each channel apart, which loses its colours.

    Example:
        >>> to_unit_range = Normalize(method="percentile", percentiles=(0, 100))
        >>> to_unit_range(torch.tensor([[2, 4, torch.nan, 6]]))
        tensor([[0.0000, 0.5000,    nan, 1.0000]])
    """

    def __init__(
        self,
        mean: Any = None,
        std: Any = None,
        *,
        keys: Keys = None,
        method: str | None = None,
        percentiles: tuple[float, float] = (1, 99),
        per_channel: bool = False,
        layout: str | None = None,
    ) -> None:
        if std is not None:
            keys = named_keys(named_keys(keys, mean), std)
        elif isinstance(mean, Mapping) and all(hasattr(v, "count") for v in mean.values()):
            # Statistics cover masks and labels too, so they do not choose the keys.
            mean, std = ({k: getattr(v, n, None) for k, v in mean.items()} for n in ("mean", "std"))
            keys = list(mean) if keys is None and len(mean) == 1 else keys
        elif hasattr(mean, "count") and hasattr(mean, "std"):
            mean, std = mean.mean, mean.std
        super().__init__(keys, layout)
        if (mean is None) != (std is None):
            raise UsageError(
                "Give both mean= and std=, or the result of dataset.stats(), or method=."
            )
        if mean is not None and (method or per_channel):
            raise UsageError("method= and per_channel= measure each sample. Drop mean= and std=.")
        check_method(method or "mean_std", percentiles)
        if method != "percentile" and tuple(percentiles) != (1, 99):
            raise UsageError("percentiles= needs method='percentile'.")
        # Not buffers: model.half() would round them.
        self.mean, self.std = self._constants("mean", mean), self._constants("std", std)
        self.method, self.percentiles, self.per_channel = method, percentiles, per_channel

    def _constants(self, name: str, values: Any) -> Any:
        if isinstance(values, Mapping):
            kept = [key for key in values if self.keys is None or key in self.keys]
            return {key: self._constants(f"{name} of {key!r}", values[key]) for key in kept}
        if values is None:
            return None
        constants = as_tensor(values).detach().to("cpu", torch.float64, copy=True)
        negative = name.startswith("std") and bool((constants < 0).any())
        if negative or not constants.isfinite().all():
            raise UsageError(f"The {name} is {constants.tolist()}, by which nothing can be scaled.")
        return constants

    def inverse(self) -> "Normalize":
        """The module that undoes this one, to rounding. It needs ``mean`` and ``std``."""
        if self.mean is None:
            raise UsageError("Each sample's own statistics are not kept. Use sample_statistics.")
        keyed = [list(it) for it in (self.mean, self.std) if isinstance(it, dict)]
        means, stds, undo = {}, {}, copy.deepcopy(self)
        for key in keyed[0] if keyed else [None]:
            mean, std = self._statistics(key)
            stds[key] = 1 / std.masked_fill(std == 0, 1)
            means[key] = -mean * stds[key]
        undo.mean, undo.std = (means, stds) if keyed else (means[None], stds[None])
        return undo

    def _statistics(self, key: Any) -> tuple[Tensor, Tensor]:
        mean, std = (v.get(key) if isinstance(v, dict) else v for v in (self.mean, self.std))
        if mean is None or std is None:
            raise UsageError(f"Normalize has no statistics for {key!r}. Check keys=.")
        return mean, std

    def transform(self, part: Part) -> Batch:
        data: Any = part.data
        if self.mean is None:
            if (valid := valid_mask(part.outputs, part.key)) is not None:
                data = data.to(working_dtype(data.dtype)).where(valid, torch.nan)
            options: Any = {"percentiles": self.percentiles, "per_channel": self.per_channel}
            found = sample_statistics(
                data, self.method or "mean_std", layout=part.layout, **options
            )
            return normalize(part.data, *found, layout=part.layout)
        if self.keys is None and part.key != "image" and isinstance(self.mean, dict):
            known = {key: value for key, value in part.outputs.items() if key in self.mean}
            arrays = [k for k in images(known, part.lone, 1) if role_of(k, known[k]) != "Mask"]
            if len(arrays) > 1:
                raise UsageError(f"Normalize has statistics for {arrays}. List some in keys=.")
        return normalize(data, *self._statistics(part.key), layout=part.layout)
