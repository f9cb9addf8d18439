"""The centre and spread of each sample's finite values."""

from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from ..batching.ragged import RaggedBatch
from ..core import tensors
from ..core.errors import UsageError
from ..core.jit import kernel
from .layout import (
    Batch,
    array,
    find_axes,
    launch,
    on_host,
    sample_layout,
    sample_ndim,
    widest_dtype,
    working_dtype,
)

_METHODS = ("mean_std", "median_mad", "percentile")
_MAD_TO_STD = 1.482602218505602  # one over the upper quartile of the normal distribution


def sample_statistics(
    batch: Batch,
    method: str = "mean_std",
    *,
    percentiles: tuple[float, float] = (1, 99),
    per_channel: bool = False,
    layout: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The centre and scale of each sample's finite values: float64 ``(N, 1)`` or ``(N, C)``.

    Both are 0 where there is no finite value. They suit `normalize`, and undo it.

    Args:
        batch: ``(N, ...)`` or a RaggedBatch.
        method: ``"mean_std"`` gives the mean and the standard deviation (divided by n);
            ``"median_mad"`` the median and 1.4826 times the median absolute deviation;
            ``"percentile"`` the lower of ``percentiles`` and the distance to the upper.
        percentiles: From 0 to 100, interpolated linearly as in NumPy.
        per_channel: Measure each channel apart, if the samples have any.
        layout: A letter for each axis of one sample: W, HW or CHW by default.

    Example:
        >>> [t.item() for t in sample_statistics(torch.tensor([[1, 5, torch.nan]]))]
        [3.0, 2.0]
    """
    check_method(method, percentiles)
    ndim = sample_ndim(batch)
    apart = per_channel and "C" in sample_layout(layout, ndim)

    def measure(data: Tensor) -> Tensor:
        data = data.movedim(find_axes("C", layout, ndim)[0] + 1, 1) if apart else data[:, None]
        rows = data.flatten(2).flatten(0, 1).to(working_dtype(data.dtype))
        if not rows.numel():
            rows = rows.new_zeros(len(rows), 1)
        if method == "mean_std":
            found = _moments(rows)
        elif method == "percentile":
            low, high = _quantiles(rows, [percentiles[0] / 100, percentiles[1] / 100])
            found = torch.stack([low, high - low])
        else:
            (median,) = _quantiles(rows, [0.5])
            (mad,) = _quantiles(rows, [0.5], median.to(rows.dtype))
            found = torch.stack([median, mad * _MAD_TO_STD])
        return found.view(2, *data.shape[:2])

    if not isinstance(batch, RaggedBatch):
        found = measure(batch)
    else:
        pairs = [measure(sample[None]) for sample in batch]
        if len({pair.shape for pair in pairs}) > 1:
            raise UsageError("per_channel=True needs the same number of channels in every sample.")
        found = torch.cat(pairs, 1)
    return found[0], found[1]


def check_method(method: str, percentiles: tuple[float, float]) -> None:
    """Raise unless `sample_statistics` takes these."""
    if method not in _METHODS:
        raise UsageError(f"method={method!r} is not one of {_METHODS}.")
    if len(percentiles) != 2 or not 0 <= percentiles[0] < percentiles[1] <= 100:
        raise UsageError(f"percentiles={percentiles} must be two rising numbers within 0 to 100.")


def _moments(rows: Tensor) -> Tensor:
    if on_host(rows):
        source, out = array(rows), np.empty((2, len(rows)))
        launch(lambda a, b: _moments_on_host(a, b, source, out), len(rows), rows.nbytes)
        return torch.from_numpy(out)
    finite = rows.isfinite()
    values, count = rows.where(finite, 0).to(widest_dtype(rows.device)), finite.sum(1).clamp(min=1)
    mean = values.sum(1) / count
    deviations = (values - mean[:, None]).where(finite, 0)
    return torch.stack([mean, torch.linalg.vector_norm(deviations, dim=1) / count.to(mean).sqrt()])


@register_jitable(fastmath={"reassoc"})
def _add(total: float, value: float) -> float:
    """A sum that may be taken in any order, and so in vectors."""
    return total + value


@kernel
def _moments_on_host(first: int, last: int, rows: Any, out: Any) -> None:
    for n in range(first, last):
        row, origin = rows[n], 0.0
        for value in row:  # sums about one of the values do not cancel, however large the mean
            if abs(value) < np.inf:
                origin = np.float64(value)
                break
        count, total, squares = 0, 0.0, 0.0
        for i in range(len(row)):
            step = np.float64(row[i]) - origin
            finite = abs(step) < np.inf
            step = step if finite else np.float64(0)
            count += 1 if finite else 0
            total, squares = _add(total, step), _add(squares, step * step)
        mean = total / max(count, 1)
        out[0, n], out[1, n] = origin + mean, np.sqrt(max(squares / max(count, 1) - mean**2, 0))


def _quantiles(rows: Tensor, fractions: list[float], center: Tensor | None = None) -> Tensor:
    """``(fractions, rows)`` quantiles of the finite values, or of their distance to ``center``."""
    if on_host(rows):
        ordered, count = tensors.empty(rows.shape, rows.dtype), np.empty(len(rows), np.int64)
        source, target = array(rows), ordered.numpy()
        middle = target[0, :0] if center is None else array(center)

        def work(first: int, last: int) -> None:
            _finite_first(first, last, source, middle, target, count)
            target[first:last].sort()  # NumPy's sort is in vectors, and many times torch's speed

        launch(work, len(rows), 8 * rows.nbytes)
        top = torch.from_numpy(count - 1)
    else:
        rows = rows if center is None else (rows - center[:, None]).abs()
        finite = rows.isfinite()
        ordered, top = rows.where(finite, torch.inf).sort().values, finite.sum(1) - 1
    wide, last = widest_dtype(rows.device), top.clamp(min=0)
    place = torch.stack([last.to(wide) * fraction for fraction in fractions], 1)
    below, above = (
        ordered.gather(1, index.long()).to(wide).nan_to_num(0, 0, 0)
        for index in (place.floor(), place.ceil())
    )
    return below.lerp(above, place.frac()).T


@kernel
def _finite_first(first: int, last: int, rows: Any, center: Any, out: Any, counts: Any) -> None:
    """Copy the rows, with all that is not finite made to sort last, and count the rest."""
    infinity = rows.dtype.type(np.inf)
    for n in range(first, last):
        row, target, count = rows[n], out[n], 0
        middle = center[n] if len(center) else infinity
        for i in range(len(row)):
            value = abs(row[i] - middle) if len(center) else row[i]
            finite = abs(value) < infinity
            target[i] = value if finite else infinity
            count += finite
        counts[n] = count
