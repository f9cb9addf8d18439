"""Random numbers that differ by rank, worker and epoch, and repeat from a seed.

No generator is stored, because every worker of every epoch would start from the same copy of it.
Each call's numbers are a hash of the seed, of who is drawing and of how often it has drawn.
"""

import hashlib
import math
import os
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import get_worker_info

from ..batching.ragged import RaggedBatch
from ..core.errors import BatchError, UsageError
from .base import Keys, Part, Transform
from .layout import Batch, find_axes, sample_ndim, sizes, spatial_names

Floats = NDArray[np.float64]
Range = float | tuple[float, float]

_SLOTS, _SLOTS_PER_RANK = 1024, 64


class Stream:
    """A random module's position in its sequence of draws."""

    def __init__(self, name: str, seed: int | None) -> None:
        self.name, self.seed, self.calls, self.rank, self.worker = name, seed, 0, 0, (0, 0)
        # How often each worker has been started. Workers count it themselves, in shared memory.
        self.starts = torch.zeros(0 if seed is None else _SLOTS, dtype=torch.int64, device="cpu")
        self.starts.share_memory_()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "rank": self._rank()}  # a spawned worker is in no process group

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.starts = self.starts.cpu().share_memory_()

    def _rank(self) -> int:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank()
        return int(os.environ.get("RANK", self.rank if get_worker_info() else 0))

    def uniform(self, *shape: int) -> Floats:
        """The next draw: numbers in [0, 1)."""
        rank = self._rank()
        key: tuple[object, ...]
        if self.seed is None:  # torch seeds its own generator anew for each worker and epoch
            key = (torch.empty((), dtype=torch.int64, device="cpu").random_().item(),)
        else:
            self.calls += 1
            key = (self.name, self.seed, self.calls)
            if worker := get_worker_info():
                if self.worker[0] != os.getpid():
                    count = self.starts[(rank * _SLOTS_PER_RANK + worker.id) % _SLOTS]
                    self.worker = os.getpid(), int(count.add_(1))
                key += worker.id, self.worker[1]
        data = hashlib.shake_128(repr((rank, key)).encode()).digest(4 * math.prod(shape))
        return np.frombuffer(data, "<u4").reshape(shape) * 2.0**-32


class RandomTransform(Transform):
    """Base of the random modules: `draw` makes each sample's parameters, `apply_draw` uses them.

    Args:
        seed: Makes the module repeat by itself. Without one it follows ``torch.manual_seed``.
    """

    def __init__(self, keys: Keys, layout: str | None, seed: int | None) -> None:
        super().__init__(keys, layout)
        self.seed = seed if seed is None else int(seed)
        self.stream = Stream(type(self).__name__, self.seed)

    def draw(self, parts: list[Part]) -> Any:
        """The parameters for a batch, made on the host from its shape alone."""
        raise NotImplementedError

    def apply_draw(self, parts: list[Part], drawn: Any) -> dict[Any, Batch]:
        """The new value of each output."""
        raise NotImplementedError

    def transform_all(self, parts: list[Part]) -> dict[Any, Batch]:
        if not self.training:
            return {part.key: part.data for part in parts}
        draw = torch.compiler.disable(self.draw) if torch.compiler.is_compiling() else self.draw
        return self.apply_draw(parts, draw(parts))

    def get_extra_state(self) -> Tensor:
        """The position for a checkpoint, so that a resumed run does not repeat its draws."""
        return torch.tensor([self.stream.calls, max(self.stream.starts.tolist(), default=0)])

    def set_extra_state(self, state: Tensor) -> None:
        """Go on from the position in a checkpoint."""
        self.stream.calls, starts = map(int, state.tolist())
        self.stream.starts.fill_(starts)


def shared_grid(parts: list[Part], names: str | None) -> tuple[str, NDArray[np.int64]]:
    """The axes to work on, by default D, H and W, and their lengths, which all outputs share.

    The lengths have one row for dense batches, and a row for each ragged sample.
    """
    first = parts[0]
    names = names or spatial_names(first.layout, sample_ndim(first.data))
    grids = [sizes(p.data, find_axes(names, p.layout, sample_ndim(p.data))) for p in parts]
    for part, grid in zip(parts[1:], grids[1:]):
        repeats = [1 if isinstance(p.data, RaggedBatch) else len(p.data) for p in (first, part)]
        if grids[0] * repeats[0] != grid * repeats[1]:
            ours, theirs = next(
                ((a, b) for a, b in zip(grids[0] * repeats[0], grid * repeats[1]) if a != b),
                (f"{len(first.data)} samples", len(part.data)),
            )
            raise BatchError(
                f"One draw cannot serve {first.key!r} and {part.key!r}: their axes {names} measure "
                f"{ours} and {theirs}. List outputs on one pixel grid in keys=."
            )
    return names, np.array(grids[0], np.int64)


def as_range(name: str, value: Any, low: float, high: float) -> tuple[Any, Any]:
    """A number or a ``(least, most)`` pair as a pair, within bounds."""
    pair = tuple(value) if np.ndim(value) else (value, value)
    finite = all(isinstance(number, Real) and math.isfinite(number) for number in pair)
    if len(pair) != 2 or not (finite and low <= pair[0] <= pair[1] <= high):
        order = ", in increasing order" * (np.ndim(value) > 0)
        raise UsageError(f"{name}={value!r} must be within {low} to {high}{order}.")
    return pair


def as_number(name: str, value: Any, low: float, high: float) -> Any:
    """One number, within bounds."""
    if np.ndim(value):
        raise UsageError(f"{name}={value!r} must be one number.")
    return as_range(name, value, low, high)[0]


def between(bounds: tuple[float, float], uniform: Floats) -> Floats:
    """Numbers in [0, 1) spread evenly over ``bounds``."""
    return bounds[0] + (bounds[1] - bounds[0]) * uniform


def box_extents(
    grid: NDArray[np.int64], area: tuple[float, float], aspect: tuple[float, float], u: Floats
) -> Floats:
    """The sides of boxes that fit ``grid`` ``(..., axes)``, from ``u`` ``(..., 2)``.

    ``area`` is a fraction of the whole. ``aspect``, the last side over the one before it, gives
    way where the box would not fit, so that the area is always as drawn.
    """
    side = between(area, u[..., 0]) ** (1 / grid.shape[-1])
    extents: Floats = side[..., None] * grid
    if grid.shape[-1] > 1:
        ratio = aspect[0] * (aspect[1] / aspect[0]) ** u[..., 1]
        skew = np.sqrt(ratio * grid[..., -2] / np.maximum(grid[..., -1], 1))
        side += 1e-12
        skew = np.minimum(np.maximum(skew, side), 1 / side)
        extents[..., -1] *= skew
        extents[..., -2] /= skew
    return extents
