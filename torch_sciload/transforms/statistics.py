"""The centre and spread of each sample's finite values."""

from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from numpy.typing import NDArray
from torch import Tensor

from ..batching.ragged import RaggedBatch
from ..core.errors import UsageError
from ..core.jit import kernel
from .host import array, launch, on_host
from .layout import Batch, find_axes, sample_layout, sample_ndim, widest_dtype, working_dtype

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
    dtype = working_dtype(batch.dtype)

    def measure(data: Tensor) -> tuple[Tensor, Tensor]:
        data = data.movedim(find_axes("C", layout, ndim)[0] + 1, 1) if apart else data.unsqueeze(1)
        rows = data.flatten(2) if data.numel() else data.new_zeros(*data.shape[:2], 1)
        if method == "mean_std":
            return _mean_std(rows)
        rows = rows.to(dtype)
        if method == "percentile":
            low, high = _quantiles(rows, percentiles[0] / 100, percentiles[1] / 100)
            return low, high - low
        (median,) = _quantiles(rows, 0.5)
        (mad,) = _quantiles((rows - median.to(dtype)[..., None]).abs(), 0.5)
        return median, mad * _MAD_TO_STD

    if not isinstance(batch, RaggedBatch):
        return measure(batch)
    centers, scales = zip(*[measure(sample.unsqueeze(0)) for sample in batch])
    if len({center.shape for center in centers}) > 1:
        raise UsageError("per_channel=True needs the same number of channels in every sample.")
    return torch.cat(centers), torch.cat(scales)


def check_method(method: str, percentiles: tuple[float, float]) -> None:
    """Raise unless `sample_statistics` takes these."""
    if method not in _METHODS:
        raise UsageError(f"method={method!r} is not one of {_METHODS}.")
    if len(percentiles) != 2 or not 0 <= percentiles[0] < percentiles[1] <= 100:
        raise UsageError(f"percentiles={percentiles} must be two rising numbers within 0 to 100.")


def _mean_std(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of the finite values of each of ``(N, C, length)`` rows."""
    if on_host(rows):
        source = array(rows)
        out = np.empty((3, *source.shape[:2]))
        launch(moments, out[0].size, source.nbytes, source, out)
        return torch.from_numpy(out[1]), torch.from_numpy(out[2])
    values = rows.to(widest_dtype(rows.device))
    finite = values.isfinite()
    values, count = values.where(finite, 0), finite.sum(2).clamp(min=1).to(values.dtype)
    mean = values.sum(2) / count
    deviations = (values - mean[..., None]).where(finite, 0)
    return mean, torch.linalg.vector_norm(deviations, dim=2) / count.sqrt()


@register_jitable(fastmath={"reassoc"})
def _add(total: float, value: float) -> float:
    """A sum that may be taken in any order, and so in vectors."""
    return total + value


@kernel
def moments(first: int, last: int, rows: NDArray[Any], out: NDArray[np.float64]) -> None:
    """Into ``(3, N, C)``: the count, mean and deviation of the finite values of some rows."""
    for item in range(first, last):
        n, c = divmod(item, rows.shape[1])
        row, origin = rows[n, c], 0.0
        for value in row:  # sums about one of the values do not cancel, however large the mean
            if abs(np.float64(value)) < np.inf:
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
        out[0, n, c], out[1, n, c] = count, origin + mean
        out[2, n, c] = np.sqrt(max(squares / max(count, 1) - mean**2, 0))


def _quantiles(rows: Tensor, *fractions: float) -> tuple[Tensor, ...]:
    """``(N, C)`` for each fraction: that quantile of the finite values of each row."""
    ordered = rows.nan_to_num(torch.inf, torch.inf, torch.inf).contiguous()
    if on_host(ordered):  # NumPy's sort is in vectors, and many times torch's speed
        lines = ordered.numpy().reshape(-1, rows.shape[2])
        launch(lambda first, last: lines[first:last].sort(), len(lines), 8 * lines.nbytes)
    else:
        ordered = ordered.sort().values
    count = torch.searchsorted(ordered, ordered.new_full((*rows.shape[:2], 1), torch.inf))
    last = (count - 1).clamp(min=0).to(widest_dtype(rows.device))
    place = torch.cat([last * fraction for fraction in fractions], 2)
    picked = ordered.gather(2, torch.cat([place, place.ceil()], 2).long())
    below, above = picked.nan_to_num(0, 0, 0).to(place.dtype).chunk(2, 2)
    return below.lerp(above, place.frac()).unbind(2)
