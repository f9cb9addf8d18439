"""Reading through any dataset, a Subset or a concatenation too, a bounded piece at a time."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from ..core import tensors
from ..core.concat import checked_indices
from ..core.dataset import SampleDataset
from ..core.errors import DataError
from ..core.syscalls import Ints


class Piece(NamedTuple):
    """Some samples, and by index the errors of those that could not be read."""

    indices: Ints
    columns: Mapping[Any, Any]  # for each output, a stacked tensor or a list
    errors: dict[int, Exception]
    source: Any  # the innermost dataset

    def samples(self) -> list[dict[Any, Any]]:
        """A dict for each index."""
        rows = range(len(self.indices))
        return [{name: column[k] for name, column in self.columns.items()} for k in rows]


def sources(dataset: Any, indices: Any = None) -> Iterator[tuple[Any, Ints, Ints]]:
    """Each innermost dataset, the indices there, and the indices that they have in ``dataset``."""
    size = len(dataset)
    outer = np.arange(size) if indices is None else checked_indices(indices, size)
    yield from _descend(dataset, outer, outer)


def _descend(dataset: Any, inner: Ints, outer: Ints) -> Iterator[tuple[Any, Ints, Ints]]:
    if type(dataset).__getitem__ is Subset.__getitem__:
        picked = dataset.indices
        chosen = [int(picked[k]) for k in inner.tolist()]
        yield from _descend(dataset.dataset, checked_indices(chosen, len(dataset.dataset)), outer)
    elif type(dataset).__getitem__ is ConcatDataset.__getitem__:
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes):
            within = (inner >= end - len(part)) & (inner < end)
            yield from _descend(part, inner[within] - (end - len(part)), outer[within])
    elif len(inner):
        yield dataset, inner, outer


def origin(dataset: Any, index: int) -> str:
    """Where a sample comes from, in words."""
    ((source, (inner,), _),) = sources(dataset, [index])
    known = isinstance(source, SampleDataset) and inner < SampleDataset.__len__(source)
    return source.origin(int(inner)) if known else f"sample {index}"


def scan(
    dataset: Any, indices: Any = None, title: str = "", *, survey: bool = False, raw: bool = False
) -> Iterator[Piece]:
    """The samples as a DataLoader would meet them, under a progress bar if there is a title.

    Args:
        survey: Report every failure. Otherwise one raises, or is skipped if its dataset says so.
        raw: Leave out ``transform=`` and a subclass's ``__getitem__``.
    """
    for source, inner, outer in sources(dataset, indices):
        ours = isinstance(source, SampleDataset)
        skip = ours and source._skipped is not None and not survey
        caught = Exception if survey else DataError if skip else ()
        if ours and (raw or type(source).__getitem__ is SampleDataset.__getitem__):
            reads = _batched(source, inner, title, survey or skip, raw, caught)
        else:
            reads = _singly(source, inner, title, caught)
        for positions, columns, errors in reads:
            for position, error in errors.items() if skip else ():
                with contextlib.suppress(DataError):  # which tells a loader that nothing is left
                    source._note_skipped(inner[position, None], {0: error})
            failed = {int(outer[position]): error for position, error in errors.items()}
            yield Piece(outer[positions], columns, failed, source)


_Read = tuple[Any, Mapping[Any, Any], dict[int, Any]]  # positions, their columns, others' errors


def _batched(
    source: SampleDataset, indices: Ints, title: str, skip: bool, raw: bool, caught: Any
) -> Iterator[_Read]:
    start = 0
    loads = ((one, *source._load(one, skip)) for one in indices[:, None])
    for chosen, samples, errors in source._scan(title, indices, skip) if title else loads:
        positions = start + np.delete(np.arange(len(chosen)), list(errors))
        failed = {start + position: error for position, error in errors.items()}
        start += len(chosen)
        if raw or source.transform is None:
            yield positions, samples.columns() or {}, failed
            continue
        yield [], {}, failed
        for position, sample in zip(positions.tolist(), samples):
            yield _attempt(position, lambda it: source._transformed([it])[0], sample, caught)


def _singly(source: Any, indices: Ints, title: str, caught: Any) -> Iterator[_Read]:
    from tqdm.auto import tqdm

    bar = tqdm(indices.tolist(), title, unit="sample", delay=0.5, disable=not title)
    for position, index in enumerate(bar):
        yield _attempt(position, source.__getitem__, index, caught)


def _attempt(position: int, make: Any, argument: Any, caught: Any) -> _Read:
    try:
        return [position], {name: [v] for name, v in outputs_of(make(argument)).items()}, {}
    except caught as error:
        return [], {}, {position: error}


def outputs_of(sample: Any) -> dict[Any, Any]:
    """A sample's or a batch's parts by name: a dict's keys, a tuple's positions, or 0.

    Those of an inner dict, as a StackDataset makes, are named like "left.image".
    """
    if not isinstance(sample, Mapping):
        sample = dict(enumerate(sample if isinstance(sample, tuple | list) else [sample]))
    outputs: dict[Any, Any] = {}
    for name, value in sample.items():
        if isinstance(value, Mapping):
            outputs |= {f"{name}.{key}": part for key, part in outputs_of(value).items()}
        else:
            outputs[name] = value
    return outputs


def as_array(value: Any) -> NDArray[Any] | None:
    """An output's numbers, or None if it is text or some other object."""
    if isinstance(value, Tensor):
        return value.to(tensors.torch_dtype(tensors.numpy_dtype(value.dtype))).numpy(force=True)
    numeric = isinstance(value, np.ndarray | np.generic | int | float | complex)
    return array if numeric and (array := np.asarray(value)).dtype.kind in "biufc" else None


def form(value: Any) -> tuple[tuple[int, ...], str]:
    """An output's shape, and the name of its dtype."""
    if isinstance(value, Tensor):
        return tuple(value.shape), str(value.dtype).removeprefix("torch.")
    if (array := as_array(value)) is not None:
        return array.shape, array.dtype.name
    return (), "text" if isinstance(value, str) else type(value).__name__


def is_a(source: Any, name: str | tuple[str, ...]) -> bool:
    """Whether a dataset's class, or a base of it, has a name that starts so. Imports no format."""
    return any(kind.__name__.startswith(name) for kind in type(source).__mro__)


def class_names(source: Any) -> dict[Any, list[str]]:
    """By output, the names that its values index."""
    classes = getattr(source, "column_classes", None) or getattr(source, "classes", None)
    return dict(classes) if isinstance(classes, Mapping) else {"label": classes} if classes else {}


def plural(count: int, noun: str) -> str:
    """Such as "1 file" or "1,200 files"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
