"""Random numbers that differ by rank, worker and epoch, and repeat from a seed.

No generator is stored, because every worker of every epoch would start from the same copy of it.
Each call's numbers are a hash of the seed, of who is drawing and of how often it has drawn.
"""

import hashlib
import math
import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import get_worker_info

from ..core.jit import kernel
from .base import Keys, Part, Transform
from .layout import Batch, count_of

Floats = NDArray[np.float64]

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
        if self.seed is None:  # torch seeds its own generator anew for each worker and epoch
            state = torch.randint(1 << 62, (), device="cpu").item()
        else:
            self.calls += 1
            key: tuple[object, ...] = (self.name, self.seed, self.calls)
            if worker := get_worker_info():
                if self.worker[0] != os.getpid():
                    count = self.starts[(rank * _SLOTS_PER_RANK + worker.id) % _SLOTS]
                    self.worker = os.getpid(), int(count.add_(1))
                key += worker.id, self.worker[1]
            state = int.from_bytes(hashlib.shake_128(repr(key).encode()).digest(8)) >> 2
        out = np.empty(shape)
        _split_mix(state, rank << 40, out.ravel())
        return out


@kernel
def _split_mix(state: Any, first: int, out: Floats) -> None:
    """SplitMix64's numbers from place ``first`` on. Each rank has a stretch of its own."""
    for i in range(len(out)):
        z = np.uint64(state) + np.uint64(first + i) * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        out[i] = (z >> np.uint64(32)) * 2.0**-32  # so coarse that n * out[i] never rounds up to n


class RandomTransform(Transform):
    """Base of the random modules: `draw` makes each sample's parameters, `apply_draw` uses them.

    Args:
        seed: Makes the module repeat by itself. Without one it follows ``torch.manual_seed``.
        axis_names: The axes that it acts on. Modules that differ in them draw independently.
    """

    def __init__(
        self, keys: Keys, layout: str | None, seed: int | None, axis_names: str | None = None
    ) -> None:
        super().__init__(keys, layout)
        self.seed, self.axis_names = seed if seed is None else int(seed), axis_names
        self.stream = Stream(type(self).__name__ + (axis_names or ""), self.seed)

    def uniform(self, parts: list[Part], *shape: int) -> Floats:
        """The next draw: ``(N, *shape)`` numbers in [0, 1)."""
        return self.stream.uniform(count_of(parts[0].data), *shape)

    def draw(self, parts: list[Part]) -> Any:
        """The parameters for a batch, made on the host from its shape alone."""
        raise NotImplementedError

    def apply_draw(self, part: Part, drawn: Any) -> Batch:
        """The new value of one output."""
        raise NotImplementedError

    def add_outputs(self, parts: list[Part], drawn: Any) -> dict[Any, Batch]:
        """Any new outputs. In ``eval()`` nothing is drawn, but the batch keeps its outputs."""
        return {}

    def transform_all(self, parts: list[Part]) -> dict[Any, Batch]:
        if not self.training:
            return {part.key: part.data for part in parts} | self.add_outputs(parts, None)
        draw = torch.compiler.disable(self.draw) if torch.compiler.is_compiling() else self.draw
        drawn = draw(parts)
        results = {part.key: self.apply_draw(part, drawn) for part in parts}
        return results | self.add_outputs(parts, drawn)

    def get_extra_state(self) -> Tensor:
        """The position for a checkpoint, so that a resumed run does not repeat its draws."""
        return torch.tensor([self.stream.calls, max(self.stream.starts.tolist(), default=0)])

    def set_extra_state(self, state: Tensor) -> None:
        """Go on from the position in a checkpoint."""
        self.stream.calls, starts = map(int, state.tolist())
        self.stream.starts.fill_(starts)


def draw_boxes(
    u: Floats, grid: list[list[int]], area: tuple[float, float], aspect: tuple[float, float],
    count: tuple[float, float] = (1, 1), p: float = 1,
) -> NDArray[np.int64]:  # fmt: skip
    """``(N, regions, 2, axes)`` starts and stops within ``grid``, from ``(N, regions, 4 + axes)``.

    ``area`` is a fraction of the whole. ``aspect``, the last side over the one before it, gives
    way where the box would not fit, so that the area is always as drawn. A sample has boxes with
    chance ``p``, and those beyond its ``count`` are empty.
    """
    boxes = np.empty((*u.shape[:2], 2, len(grid[0])), np.int64)
    _boxes(u, np.array(grid), np.array((*area, *aspect, *count, p), float), boxes)
    return boxes


@kernel
def _boxes(uniform: Any, grid: Any, options: Any, boxes: Any) -> None:
    smallest, largest, narrowest, widest, least, most, p = options
    axes = grid.shape[1]
    for n, region in np.ndindex(uniform.shape[:2]):
        u, first, lengths = uniform[n, region], uniform[n, 0], grid[n % len(grid)]
        used = first[0] < p and region < least + int(first[1] * (most - least + 1))
        side, skew = (smallest + (largest - smallest) * u[2]) ** (1 / axes), 1.0
        if axes > 1:
            ratio = narrowest * (widest / narrowest) ** u[3] * lengths[-2] / max(lengths[-1], 1)
            skew = min(max(math.sqrt(ratio), side + 1e-12), 1 / (side + 1e-12))
        for i, length in enumerate(lengths):
            fraction = side * skew if i == axes - 1 else side / skew if i == axes - 2 else side
            extent = min(max(round(fraction * length), int(largest > 0)), length) if used else 0
            start = int(u[4 + i] * (length - extent + 1))
            boxes[n, region, 0, i], boxes[n, region, 1, i] = start, start + extent
