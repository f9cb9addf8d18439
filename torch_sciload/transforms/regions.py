"""From the anchors and extents that users give to integer boxes, by the rules of DALI's erase."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batching.ragged import RaggedBatch
from ..core.errors import UsageError
from ..core.jit import kernel
from .host import array, on_host
from .parameters import Numbers, as_tensor, to_device

_FAR = 2.0**59  # stands for infinity; an extent may be four times as large


def boxes_of(
    anchor: Any,
    shape: Any,
    count: int,
    grid: list[list[int]],
    fractions: tuple[bool, bool],
    centered: bool,
) -> Numbers:
    """``(1 or N, regions, 2, axes)`` int64 starts and stops, computed where the numbers are.

    Args:
        count: The number of samples.
        grid: The lengths of the chosen axes, for all samples or for each.
        fractions: Whether anchors, and whether extents, are fractions of those lengths.
    """
    extents = _regions("shape", shape, count, len(grid[0]))
    if anchor is None:
        anchors = torch.zeros_like(extents)
    else:
        anchors = _regions("anchor", anchor, count, len(grid[0]))
        found = _region_counts(anchor, anchors), _region_counts(shape, extents)
        if found[0] != found[1]:
            raise UsageError(
                f"anchor gives {found[0]} regions but shape gives {found[1]}. "
                "Each region needs its own anchor and its own extent."
            )
    whole = not (anchors.is_floating_point() or extents.is_floating_point() or any(fractions))
    # float32 would move whole-numbered edges on a very long axis.
    dtype = torch.float64 if whole and max(map(max, grid)) > 2**22 else torch.float32
    start, extent = anchors.to(dtype), extents.to(dtype)
    if on_host(start, extent):
        numbers = array(start), array(extent), np.array(grid)
        out = np.empty((max(map(len, numbers)), start.shape[1], 2, start.shape[2]), np.int64)
        _edges(*numbers, bool(fractions[0]), bool(fractions[1]), bool(centered), out)
        return out
    device = extent.device if start.is_cpu else start.device
    lengths = to_device(torch.tensor(grid, device="cpu"), device)[:, None]
    start, extent = to_device(start.detach(), device), to_device(extent.detach(), device)
    # The clamps also keep a compiler from fusing two roundings into one.
    start = (start * lengths if fractions[0] else start).clamp(-_FAR, _FAR)
    extent = (extent * lengths if fractions[1] else extent).clamp(-4 * _FAR, 4 * _FAR)
    if centered:
        start = start - extent / 2
    stop = start + extent
    edges = torch.stack([start.expand_as(stop), stop], 2).nan_to_num(0).long()
    return edges.clamp(min=0).minimum(lengths[:, None])


@kernel
def _edges(
    anchors: Any, extents: Any, grid: Any, a_part: bool, e_part: bool, centered: bool, out: Any
) -> None:
    """The same as the torch ops, whose dozen calls would cost as much as erasing in place."""
    real = anchors.dtype.type
    for n in range(len(out)):
        a, e = anchors[n if len(anchors) > 1 else 0], extents[n if len(extents) > 1 else 0]
        for region, i in np.ndindex(a.shape):
            length = grid[n if len(grid) > 1 else 0, i]
            start = a[region, i] * real(length if a_part else 1)
            extent = e[region, i] * real(length if e_part else 1)
            valid = start == start and extent == extent
            start = min(max(start, real(-_FAR)), real(_FAR))
            extent = min(max(extent, real(-4 * _FAR)), real(4 * _FAR))
            start -= extent * real(0.5 if centered else 0)
            out[n, region, 0, i] = min(max(int(start), 0), length) if valid else 0
            out[n, region, 1, i] = min(max(int(start + extent), 0), length) if valid else 0


def _is_nested(values: Any) -> bool:
    """Whether ``values`` lists the regions of each sample, whose numbers may differ."""
    if not isinstance(values, (list, tuple)):
        return isinstance(values, RaggedBatch)
    for item in values:
        if isinstance(item, (list, tuple)):
            return not item or isinstance(item[0], (list, tuple)) or getattr(item[0], "ndim", 0) > 0
        return getattr(item, "ndim", 0) > 1
    return False


def _region_counts(values: Any, regions: Tensor) -> int | list[int]:
    counts = [len(item) for item in values] if _is_nested(values) else []
    return counts if len(set(counts)) > 1 else regions.shape[1]


def _regions(name: str, values: Any, count: int, axes: int) -> Tensor:
    """``(1 or N, regions, axes)``. Samples with fewer regions get empty ones."""
    if _is_nested(values):
        rows = [_regions(name, item, 1, axes)[0] for item in values]
        wide = any(row.is_floating_point() and len(row) for row in rows)
        rows = [row.to(torch.float32 if wide else torch.int64) for row in rows]
        values = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    elif not isinstance(values, Tensor):
        try:
            values = as_tensor(values)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"{name} must be numbers, equally many a region: {error}") from None
    if values.ndim < 3 and values.numel() % axes == 0:
        if values.ndim < 2 or values.shape[1] == axes:
            return values.reshape(1, values.numel() // axes, axes)
    elif values.ndim == 3 and len(values) in (1, count) and values.shape[2] == axes:
        return values
    raise UsageError(
        f"{name} has shape {tuple(values.shape)}. With {axes} axes chosen and {count} samples it "
        f"must be flat with a multiple of {axes} numbers, (regions, {axes}) or "
        f"({count}, regions, {axes})."
    )
