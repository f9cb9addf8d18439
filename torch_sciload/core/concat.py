"""What our datasets share with sums of them: batched reads, ``+``, and ways to look inside."""

import bisect
import contextlib
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Dataset, Subset

from . import tensors
from .errors import EmptyBatchError, UsageError
from .samples import Samples
from .syscalls import Ints

if TYPE_CHECKING:
    from ..explore.check import Report
    from ..explore.stats import Stats


class BatchedDataset(Dataset[Any]):
    """A dataset that has ``__getitems__``."""

    def __add__(self, other: Dataset[Any]) -> "Concat":
        return Concat([*(self.datasets if type(self) is Concat else [self]), other])

    # Exploring is built on datasets, so these few imports run against the grain, and late.
    def check(self, **options: Any) -> "Report":
        """Read every sample, and report those that fail and the groups that differ."""
        from ..explore.check import check

        return check(self, **options)

    def stats(self, outputs: Sequence[str] | None = None, **options: Any) -> dict[str, "Stats"]:
        """Per-channel float64 statistics of some outputs, ignoring NaN, for ``Normalize``."""
        from ..explore.stats import stats

        return stats(self, outputs, **options)

    def _repr_html_(self) -> str:
        from ..explore.card import card

        return card(self)

    def __repr__(self) -> str:
        from ..explore.card import summary

        return summary(self)


class Concat(BatchedDataset, ConcatDataset[Any]):
    """What ``a + b`` gives: a ``ConcatDataset`` that still reads a batch at a time."""

    def __init__(self, datasets: Sequence[Dataset[Any]]) -> None:
        super().__init__(datasets)
        self._starts = np.array([0, *self.cumulative_sizes])
        self.column_classes: dict[str, list[str]] = {}
        for dataset in datasets:
            for name, classes in _classes_of(dataset).items():
                if self.column_classes.setdefault(name, classes) != classes:
                    raise UsageError(
                        f"Cannot add these datasets: {name!r} indexes {classes} in one, but "
                        f"{self.column_classes[name]} in another. Make one dataset of all the "
                        "files, give labels as numbers, or give catalogues the same classes=[...]."
                    )
        self.classes = self.column_classes.get("label")

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        chosen = checked_indices(indices, len(self))
        owners = self._starts.searchsorted(chosen, "right") - 1
        pieces: list[tuple[Ints, Sequence[Any]]] = []
        for owner in sorted(set(owners.tolist())):
            positions = (owners == owner).nonzero()[0]
            local = chosen[positions] - self._starts[owner]
            samples = _read(self.datasets[owner], local)
            if len(samples) == len(local):
                pieces.append((positions, samples))
            else:  # some were skipped, and reading each alone tells which
                alone = [_read(self.datasets[owner], index) for index in local[:, None]]
                pieces += [piece for piece in zip(positions[:, None], alone) if len(piece[1])]
        if len(pieces) == 1:
            return pieces[0][1]
        if not pieces and len(chosen):
            raise EmptyBatchError("No sample of this batch can be read. The log has each cause.")
        return _interleave(pieces) if pieces else []


def _classes_of(dataset: Any) -> dict[str, list[str]]:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    classes = dict(getattr(dataset, "column_classes", {}))
    own = getattr(dataset, "classes", None)
    if isinstance(dataset, BatchedDataset) and own and not any(own is c for c in classes.values()):
        classes["label"] = own
    return classes


def _read(dataset: Any, chosen: Ints) -> Sequence[Any]:
    indices = chosen.tolist()
    if not hasattr(dataset, "__getitems__"):
        return [dataset[index] for index in indices]
    with contextlib.suppress(EmptyBatchError):
        return dataset.__getitems__(indices)
    return []


def _interleave(pieces: list[tuple[Ints, Any]]) -> Sequence[Any]:
    """The pieces' samples in the order of their positions: as one batch, if they are alike."""
    parts = [samples for _, samples in pieces]
    order = np.concatenate([positions for positions, _ in pieces]).argsort()
    ends = list(itertools.accumulate(map(len, parts)))
    batches: list[Any] = [part.columns() if isinstance(part, Samples) else None for part in parts]
    forms = [batch and {name: _form(value) for name, value in batch.items()} for batch in batches]
    if not forms[0] or forms.count(forms[0]) < len(forms) or None in forms[0].values():
        samples = [sample for part in parts for sample in part]
        return [samples[k] for k in order.tolist()]
    places, columns = order.argsort(), {}  # with no gaps where samples were skipped
    for name, (shape, dtype) in forms[0].items():
        columns[name] = tensors.empty((len(order), *shape), dtype)
        rows = _values(columns[name])
        for batch, start, end in zip(batches, [0, *ends], ends):
            rows[places[start:end]] = _values(batch[name])

    def origin(position: int) -> str:
        owner = bisect.bisect_right(ends, order[position])
        return parts[owner].origin(order[position] - ends[owner] + len(parts[owner]))

    return Samples(columns, len(order), origin)


def _values(column: torch.Tensor) -> NDArray[Any]:
    """A column for NumPy, which moves whole rows faster than torch does."""
    try:
        return column.numpy()
    except TypeError:  # bfloat16 and the like
        return column[..., None].view(torch.uint8).numpy()


def _form(column: Any) -> Any:
    return (column.shape[1:], column.dtype) if isinstance(column, torch.Tensor) else None


def checked_indices(indices: Sequence[int], length: int) -> Ints:
    """Indices as an array, with negative ones counted from the end."""
    if len(indices) == 1 and type(indices[0]) is int and 0 <= indices[0] < length:
        return np.array(indices)
    chosen = np.array(indices)
    if chosen.ndim != 1 or (chosen.dtype.kind not in "iu" and len(chosen)):
        raise TypeError(f"A dataset's indices are integers, not {indices!r}.")
    chosen = chosen.astype(np.int64, copy=False)
    if max(chosen.view(np.uint64).tolist(), default=-1) >= length:  # negative ones too
        if len(outside := chosen[(chosen < -length) | (chosen >= length)]):
            raise IndexError(f"There is no sample {outside[0]}: the dataset has {length:,}.")
        chosen %= length
    return chosen
