"""Per-channel statistics of a whole dataset, in one pass and bounded memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..batching.collate import Collate
from ..core.errors import BatchError, DataError, UsageError
from ..transforms.layout import sample_layout
from .scanning import Piece, as_array, is_a, origin, outputs_of, scan

_BLOCK_VALUES = 1 << 17  # as float64 they stay in the processor's cache
_JAG_LAYOUTS = {"images": "VCHW", "scalars": "C", "inputs": "C"}


@dataclass(frozen=True, eq=False)
class Stats:
    """The statistics of one output's finite values. A channel that has none gives NaN.

    Attributes:
        mean: ``(C,)`` float64. An output with no channel axis has one channel.
        std: ``(C,)`` float64: the population's standard deviation, as in ``numpy.std``.
        min: ``(C,)`` float64.
        max: ``(C,)`` float64.
        count: ``(C,)`` int64: how many values were finite.
    """

    mean: Tensor
    std: Tensor
    min: Tensor
    max: Tensor
    count: Tensor


class _Moments:
    """Running moments. Each block is centred on its own mean, so large offsets cost no digits."""

    def __init__(self, channels: int) -> None:
        self.count = np.zeros(channels, np.int64)
        self.mean, self.squares = np.zeros((2, channels))
        self.low, self.high = np.full((2, channels), np.nan)

    def add(self, values: NDArray[Any]) -> None:
        """Take in ``(outer, C, inner)`` values."""
        outer, channels, inner = values.shape
        width = max(1, _BLOCK_VALUES // channels)
        rows = max(1, width // inner)
        for row in range(0, outer, rows):
            for start in range(0, inner, width):
                block = values[row : row + rows, :, start : start + width].swapaxes(0, 1)
                self._merge(block.astype(np.float64, order="C").reshape(channels, -1))

    @np.errstate(invalid="ignore")  # infinities of both signs sum to NaN
    def _merge(self, block: NDArray[np.float64]) -> None:
        count, sums, bad = np.full(len(block), block.shape[1]), block.sum(1), None
        if not np.isfinite(sums).all():
            bad = ~np.isfinite(block)
            block[bad] = 0
            count, sums = count - np.count_nonzero(bad, axis=1), block.sum(1)
            block[bad] = np.nan
        self.low = np.fmin(self.low, np.fmin.reduce(block, 1))
        self.high = np.fmax(self.high, np.fmax.reduce(block, 1))
        mean = sums / np.maximum(count, 1)
        block -= mean[:, None]
        if bad is not None:
            block[bad] = 0
        shift, share = mean - self.mean, count / np.maximum(self.count + count, 1)
        self.squares += np.einsum("cn,cn->c", block, block) + self.count * share * shift * shift
        self.mean += shift * share
        self.count += count

    def result(self) -> Stats:
        known = np.where(self.count > 0, self.count, np.nan)
        mean = np.where(self.count > 0, self.mean, np.nan)
        # Rounding leaves a constant channel a tiny deviation, which Normalize would divide by.
        flat = self.low == self.high
        std = np.where(flat, 0, np.sqrt(self.squares / known))
        parts = np.where(flat, self.low, mean), std, self.low, self.high, self.count
        return Stats(*map(torch.from_numpy, parts))


def stats(
    dataset: Any,
    outputs: Sequence[Any] | str | None = None,
    *,
    layout: str | Mapping[Any, str] | None = None,
    transform: Callable[[Any], Any] | None = None,
    samples: int | None = None,
    seed: int = 0,
) -> dict[Any, Stats]:
    """The `Stats` of each output, as the dataset yields it, for ``Normalize``.

    NaN and infinities are left out. Samples may differ in shape, but not in their channels.

    Args:
        dataset: Any map-style dataset, such as one of ours, a Subset or ``a + b``.
        outputs: The outputs to measure. By default, all that hold real numbers.
        layout: A letter for each axis of one sample, where C is the channel: W, HW or CHW by
            default, and needed above three axes. A string serves the outputs of its rank; a mapping
            names its outputs. JAG images are VCHW, and each JAG scalar and input is a channel.
        transform: Called on each batch first: what will come before ``Normalize`` in training.
        samples: Measure only this many samples, drawn at random with ``seed``.
    """
    wanted = [outputs] if isinstance(outputs, str) else outputs
    indices = None
    if samples is not None and samples < len(dataset):
        if samples < 1:
            raise UsageError(f"samples is {samples!r}. Give 1 or more, or None for all.")
        indices = np.sort(np.random.default_rng(seed).choice(len(dataset), samples, replace=False))
    found: dict[Any, _Moments] = {}
    for piece in scan(dataset, indices, "Statistics"):
        if not len(piece.indices):
            continue
        columns = piece.columns if transform is None else outputs_of(transform(_batch(piece)))
        for name in [*(wanted or ()), *(layout if isinstance(layout, Mapping) else ())]:
            if name not in columns:
                raise UsageError(f"There is no output {name!r}. Choose from {list(columns)}.")
        for name in columns if wanted is None else wanted:
            stacked = isinstance(columns[name], Tensor)
            for index, value in zip(piece.indices, [columns[name]] if stacked else columns[name]):
                values = as_array(value)
                if values is None or values.dtype.kind == "c":
                    if wanted is None:
                        break
                    raise UsageError(f"{name!r} does not hold real numbers. Leave it out.")
                values = values if stacked else values[None]
                values = _by_channel(values, name, _layout(layout, name, values.ndim - 1, piece))
                moments = found[name] = found.get(name) or _Moments(values.shape[1])
                if values.shape[1] != len(moments.count):
                    raise BatchError(
                        f"{origin(dataset, index)}: {name!r} has {values.shape[1]} channels, but "
                        f"earlier samples have {len(moments.count)}. Use dataset.check() to group "
                        "them, or give a layout with no C."
                    )
                if values.size:
                    moments.add(values)
    if not found:
        raise DataError("No sample gave any numbers to measure. Run dataset.check() to see why.")
    return {name: moments.result() for name, moments in found.items()}


def _batch(piece: Piece) -> Any:
    if all(isinstance(column, Tensor) for column in piece.columns.values()):
        return dict(piece.columns)
    lists = {name: column for name, column in piece.columns.items() if isinstance(column, list)}
    ragged = [name for name, column in lists.items() if len(set(map(np.shape, column))) > 1]
    return Collate(ragged=ragged)(piece.samples())


def _layout(layout: Any, name: Any, rank: int, piece: Piece) -> str | None:
    if isinstance(layout, Mapping):
        if name in layout:
            return layout[name]
    elif layout is not None:
        ranks = [np.ndim(column[0]) for column in piece.columns.values()]
        if len(layout) == rank or (rank == max(ranks) and len(layout) not in ranks):
            return layout  # one that fits no output is refused for the largest
    usual = _JAG_LAYOUTS.get(name, "") if is_a(piece.source, "JagDataset") else ""
    return usual if usual and len(usual) == rank else None


def _by_channel(values: NDArray[Any], name: Any, layout: str | None) -> NDArray[Any]:
    """A batch as ``(outer, C, inner)``."""
    shape = values.shape
    if layout is None and len(shape) > 4 and math.prod(shape[1:-2]) > 1:
        raise UsageError(
            f"{name!r} has shape {shape[1:]}, so its channel axis is unknown. Give a layout, such "
            "as layout='CDHW'."
        )
    letters = sample_layout(layout, len(shape) - 1) if layout else "CHW" * (len(shape) == 4)
    if not letters or "C" not in letters:
        return values.reshape(1, 1, -1)
    axis = letters.index("C") + 1
    return values.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
