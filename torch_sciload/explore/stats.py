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
from ..core import threads
from ..core.errors import BatchError, DataError, UsageError
from ..transforms.layout import sample_layout
from ..transforms.statistics import moments
from .scanning import Piece, as_array, is_a, origin, outputs_of, scan

_NO_VALUES = 0, 0, 0, np.inf, -np.inf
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
    """For each channel: count, mean, sum of squared deviations, minimum and maximum."""

    def __init__(self, channels: int) -> None:
        self.table = np.tile(_NO_VALUES, (channels, 1))

    def add(self, values: NDArray[Any], workers: int) -> None:
        """Take in ``(outer, C, inner)`` values."""
        values = values.T if values.shape[2] < min(16, len(values)) else values
        exact = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
        rows, found = np.require(values, exact, ["C", "A", "W"]), np.empty((5, *values.shape[:2]))
        lines, limits = rows.reshape(-1, rows.shape[2]), found[3:].reshape(2, -1)

        def measure(part: slice) -> None:
            moments(part.start, part.stop, rows, found)
            for out, pick, start in zip(limits, (np.fmin, np.fmax), (np.inf, -np.inf)):
                out[part] = pick.reduce(lines[part], 1, initial=start)  # which passes over NaN
                if (out[part] == -start).any():
                    finite = np.isfinite(lines[part])
                    out[part] = pick.reduce(lines[part], 1, initial=start, where=finite)

        threads.run(measure, threads.split(len(lines), rows.nbytes, workers), workers)
        found[2] = found[0] * found[2] ** 2
        counts, means, squares, lows, highs = np.concatenate([self.table.T[:, None], found], 1)
        count = counts.sum(0)
        mean = (counts / np.maximum(count, 1) * means).sum(0)
        squares = (squares + counts * (means - mean) ** 2).sum(0)
        self.table = np.stack([count, mean, squares, lows.min(0), highs.max(0)], 1)

    def result(self) -> Stats:
        count = self.table[:, 0]
        known, mean, squares, low, high = np.where(count[:, None], self.table, np.nan).T.copy()
        # Rounding leaves a constant channel a tiny deviation, which Normalize would divide by.
        mean, std = np.where(low == high, [low, 0 * low], [mean, np.sqrt(squares / known)])
        return Stats(*map(torch.from_numpy, (mean, std, low, high, count.astype(np.int64))))


def stats(
    dataset: Any,
    outputs: Sequence[Any] | str | None = None,
    *,
    layout: str | Mapping[Any, str] | None = None,
    transform: Callable[[Any], Any] | None = None,
    samples: int | None = None,
    seed: int = 0,
) -> dict[Any, Stats]:
    """A dict of each output's `Stats`: ``(C,)`` float64 ``mean``, ``std``, ``min`` and ``max``.

    They are of the values as the dataset yields them, and suit ``Normalize``. NaN and infinities
    are left out. Samples may differ in shape, but not in their channels.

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
        workers = getattr(piece.source, "_threads", None) or threads.default_threads()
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
                if values.shape[1] != len(moments.table):
                    raise BatchError(
                        f"{origin(dataset, index)}: {name!r} has {values.shape[1]} channels, but "
                        f"earlier samples have {len(moments.table)}. Use dataset.check() to group "
                        "them, or give a layout with no C."
                    )
                if values.size:
                    moments.add(values, workers)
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
        return values.reshape(len(values), 1, math.prod(shape[1:]))
    axis = letters.index("C") + 1
    return values.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
