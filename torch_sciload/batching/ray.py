"""Our datasets as Ray Data datasets."""

import functools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from ..core.dataset import SampleDataset
from ..core.errors import UsageError
from .collate import collate
from .ragged import RaggedBatch


def to_ray(
    dataset: Any,
    batch_size: int = 64,
    *,
    collate_fn: Callable[[Sequence[Any]], Any] = collate,
    **options: Any,
) -> Any:
    """A lazy ``ray.data.Dataset`` with a row for each sample and a column for each output.

    Values are NumPy arrays of the outputs' shapes and dtypes. Ray's tasks read in parallel, each
    on one thread unless the dataset sets ``threads``. Every node must see the files at one path.

    Args:
        dataset: One of our datasets, or a ``Subset`` or sum of them. Its samples are dicts.
        batch_size: How many consecutive samples a task reads at a time.
        collate_fn: Pass ``Collate(ragged=[...])`` for outputs whose shapes differ.
        options: For Ray's ``map_batches``, such as ``num_cpus``.
    """
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise UsageError(f"batch_size is {batch_size!r}. Give a whole number, 1 or more.")
    try:
        import ray.data
    except ImportError as error:
        raise UsageError("to_ray needs Ray Data. Install torch-sciload[ray].") from error
    # As bytes, because Ray would give the dataset's arrays back read-only.
    stored = ray.put(ray.cloudpickle.dumps((dataset, collate_fn)))
    arguments = {"stored": stored, "size": int(batch_size)}
    numbers: Any = ray.data.range(-(-len(dataset) // batch_size))
    return numbers.map_batches(
        _read, batch_size=None, batch_format="numpy", fn_kwargs=arguments, **options
    )


def _read(numbers: Mapping[str, Any], stored: Any, size: int) -> Iterator[dict[str, Any]]:
    dataset, collate_fn = _loaded(stored)
    for number in numbers["id"].tolist():
        indices = list(range(len(dataset))[number * size : (number + 1) * size])
        batched = getattr(dataset, "__getitems__", None)
        batch = collate_fn(batched(indices) if batched else [dataset[i] for i in indices])
        if not isinstance(batch, Mapping):
            raise UsageError(
                f"A batch is a {type(batch).__name__}, but Ray's columns need names. "
                "Make the dataset's transform return a dict."
            )
        yield {name: _column(values) for name, values in batch.items()}


@functools.lru_cache(maxsize=2)  # a worker runs many tasks
def _loaded(stored: Any) -> tuple[Any, Any]:
    import ray

    dataset, collate_fn = pickle.loads(ray.get(stored))
    parts = [dataset]
    for part in parts:
        if isinstance(part, SampleDataset):
            part._threads = part._threads or 1  # Ray runs a task on each core
        elif isinstance(part, Subset | ConcatDataset):
            parts += [part.dataset] if isinstance(part, Subset) else part.datasets
    return dataset, collate_fn


def _column(values: Any) -> Any:
    if isinstance(values, RaggedBatch):
        return np.fromiter(map(_column, values), object, len(values))
    return values.numpy(force=True) if isinstance(values, Tensor) else values
