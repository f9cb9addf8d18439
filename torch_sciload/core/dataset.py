"""The base of every dataset: all that is the same whatever the format."""

import inspect
import logging
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
import torch

from . import tensors
from .batch import Batch, take
from .cache import SampleCache
from .concat import BatchedDataset, checked_indices
from .errors import DataError, EmptyBatchError, UsageError
from .files import FileList
from .samples import IN_SAMPLE_TRANSFORM, Sample, Samples, mark
from .shared import SharedMemory
from .syscalls import Ints
from .threads import default_threads

logger = logging.getLogger("torch_sciload")


class Options(TypedDict, total=False):
    """The options that every dataset takes. `SampleDataset` describes them."""

    dtype: Any
    transform: Callable[[Any], Any] | None
    threads: int | None
    cache: bool | Literal["preload"]
    cache_bytes: int | None
    on_error: Literal["raise", "skip"]


class SampleDataset(BatchedDataset):
    """A map-style dataset whose samples are dicts of tensors, read a batch at a time.

    A format subclasses this, writes `_read`, and calls ``__init__`` last, once it is able to read.

    Args:
        files: The files that samples come from.
        outputs: The names of a sample's outputs, in order.
        length: The number of samples.
        dtype: None keeps the stored values exactly. A dtype converts the first output; a mapping
            converts those that it names. A value that the dtype cannot hold raises.
        transform: Called on each sample, after it is read.
        threads: How many threads read a batch. By default, this process's share of the cores.
        cache: True keeps samples in memory as they are read; "preload" reads them all now.
        cache_bytes: The cache's budget. By default, a quarter of this rank's share of memory.
        on_error: "skip" leaves a bad sample out of its batch, logs it and lists it in `skipped`.
    """

    classes: list[str] | None = None  # with text labels, the names that "label" indexes
    skipped_files: Mapping[str, str] = {}  # why each file was left out as samples were counted

    def __init__(
        self,
        files: FileList,
        outputs: Sequence[str],
        length: int,
        *,
        dtype: Any = None,
        transform: Callable[[Any], Any] | None = None,
        threads: int | None = None,
        cache: bool | Literal["preload"] = False,
        cache_bytes: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        **unknown: object,
    ) -> None:
        if unknown:
            known = [*inspect.signature(type(self)).parameters, *Options.__annotations__]
            raise UsageError(
                f"{type(self).__name__} has no option {next(iter(unknown))!r}. It takes "
                f"{', '.join(name for name in known if name != 'options')}."
            )
        if transform is not None and not callable(transform):
            raise UsageError(
                f"transform is a {type(transform).__name__}. Give one function of a sample, such "
                "as torch.nn.Sequential(first, second)."
            )
        check_choice("cache", cache, [False, True, "preload"])
        check_choice("on_error", on_error, ["raise", "skip"])
        for name, count, least in ("threads", threads, 1), ("cache_bytes", cache_bytes, 0):
            if count is not None and not (count >= least and count == int(count)):
                raise UsageError(f"{name} is {count!r}. Give a whole number, {least} or more.")
        if not outputs or len(set(outputs)) < len(outputs):
            raise UsageError(f"The outputs are {list(outputs)}. Ask for some, each named once.")
        self.files, self.outputs, self.transform = files, tuple(outputs), transform
        self._length, self._threads = int(length), threads and int(threads)
        self._dtypes = output_dtypes(dtype, outputs)
        self._skipped = SharedMemory(length + 1) if on_error == "skip" else None
        self._cache = SampleCache(length, cache_bytes and int(cache_bytes)) if cache else None
        if cache == "preload":
            self._preload()

    def _read(self, indices: Ints, batch: Batch) -> None:
        """Put every output of sample ``indices[k]`` at position ``k`` of the batch, or fail it."""
        raise NotImplementedError

    def origin(self, index: int) -> str:
        """Where a sample comes from, in words: its file, and its place there."""
        return self.files[index]

    def _locality(self) -> tuple[Ints, Ints]:
        """Each sample's file number, and a number within the file that its neighbours share.

        Samples that share compressed blocks should have equal or close numbers.
        """
        return np.arange(len(self)), np.zeros(len(self), np.int64)

    @property
    def skipped(self) -> list[int]:
        """The indices that ``on_error="skip"`` has left out so far, in any worker."""
        return np.flatnonzero(self._skipped.bytes).tolist() if self._skipped else []

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        if isinstance(index, slice):
            raise TypeError(f"A dataset takes one index, not {index}. Use torch's Subset.")
        indices = checked_indices([operator.index(index)], self._length)
        batch = self._filled(indices, skip=False)
        try:
            sample = Sample()
            for name in self.outputs:
                value = batch.column(name)
                value = value[0] if isinstance(value, list) else value[0, ...]
                sample[name] = _to_torch(value, self._dtypes.get(name))
        except OverflowError:
            self._fail_overflows(indices, batch)
            raise
        sample.place = self.origin, indices.item()
        return self._transformed([sample])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        if type(self).__getitem__ is not SampleDataset.__getitem__:
            return self._one_at_a_time(indices)
        chosen = checked_indices(indices, self._length)
        samples, errors = self._load(chosen, skip=self._skipped is not None)
        if errors:
            self._note_skipped(chosen, errors)
        return self._transformed(samples)

    def _transformed(self, samples: Sequence[Sample]) -> Sequence[Any]:
        if (transform := self.transform) is None:
            return samples
        token = IN_SAMPLE_TRANSFORM.set(True)
        try:
            return [mark(transform(sample), sample.place) for sample in samples]
        finally:
            IN_SAMPLE_TRANSFORM.reset(token)

    def _one_at_a_time(self, indices: Sequence[int]) -> list[Any]:
        """Honour a subclass's ``__getitem__``, which may number the samples in its own way."""
        samples, errors = [], {}
        for position, index in enumerate(indices):
            try:
                known = 0 <= index < self._length
                samples.append(mark(self[index], (self.origin, index) if known else (str, "")))
            except DataError as error:
                if self._skipped is None:
                    raise
                errors[position] = error
        if errors:
            self._note_skipped(np.minimum(indices, self._length), errors)
        return samples

    def _filled(self, indices: Ints, skip: bool) -> Batch:
        batch = Batch(len(indices), self._threads or default_threads(), skip, self.files.remote)
        if self._cache is not None:
            self._read_through_cache(self._cache, indices, batch)
        elif len(indices):
            self._read(indices, batch)
        return batch

    def _load(self, indices: Ints, skip: bool) -> tuple[Samples, dict[int, DataError]]:
        """The samples that could be read, and by position the errors of the rest."""
        batch = self._filled(indices, skip)
        try:
            columns = self._tensors(batch)
        except OverflowError:
            self._fail_overflows(indices, batch)
            columns = self._tensors(batch)
        kept = indices[batch.good()] if batch.errors else indices
        return Samples(columns, len(kept), lambda k: self.origin(int(kept[k]))), batch.errors

    def _tensors(self, batch: Batch) -> dict[str, Any]:
        columns = {}
        for name in self.outputs:
            column = take(batch.column(name), batch.good()) if batch.errors else batch.column(name)
            columns[name] = _to_torch(column, self._dtypes.get(name))
        return columns

    def _fail_overflows(self, indices: Ints, batch: Batch) -> None:
        for name, dtype in self._dtypes.items():
            column = batch.column(name)
            for position in batch.good().tolist():
                try:
                    _to_torch(column[position : position + 1], dtype)
                except OverflowError as cause:
                    error = DataError(
                        f"{self.origin(int(indices[position]))}: cannot convert {name!r} to {dtype}"
                        f": {cause}. Choose a dtype that holds the values, or leave dtype out."
                    )
                    batch.fail([position], error)

    def _read_through_cache(self, cache: SampleCache, indices: Ints, batch: Batch) -> None:
        entries = cache.find(indices)
        hits, misses = entries[:, 0].nonzero()[0], (entries[:, 0] == 0).nonzero()[0]
        cache.read(entries[hits], hits, batch)
        if len(misses):
            fresh = batch.like(len(misses)) if len(hits) else batch
            self._read(indices[misses], fresh)
            good = fresh.good()
            columns = {name: fresh.column(name) for name in self.outputs}
            cache.store(indices[misses], good.tolist(), columns)
            if fresh is not batch:
                batch.errors = {int(misses[k]): error for k, error in fresh.errors.items()}
                for name, column in columns.items():
                    batch.assign(name, misses[good], take(column, good) if fresh.errors else column)

    def _note_skipped(self, indices: Ints, errors: dict[int, DataError]) -> None:
        assert self._skipped is not None
        with self._skipped.locked():
            for position, error in errors.items():
                if not self._skipped.bytes[indices[position]]:
                    self._skipped.bytes[indices[position]] = 1
                    logger.warning("Skipping sample %d: %s", indices[position], error)
        if len(errors) == len(indices):
            raise EmptyBatchError(f"No sample of this batch can be read. The first: {errors[0]}")

    def _scan(self, title: str, indices: Ints | None = None, skip: bool = False) -> Iterable[Any]:
        """Read samples in batches of a bounded size, under a progress bar, with no transform.

        Yields each batch's indices, and what `_load` gives for them.
        """
        from tqdm.auto import tqdm

        indices = np.arange(self._length) if indices is None else indices
        with tqdm(desc=title, total=len(indices), unit="sample", delay=0.5) as bar:
            start, size = 0, 1
            while start < len(indices):
                chosen = indices[start : start + size]
                samples, errors = self._load(chosen, skip)
                values = samples[0].values() if len(samples) else []
                nbytes = sum(getattr(value, "nbytes", 0) for value in values)
                yield chosen, samples, errors
                bar.update(len(chosen))
                start += size
                size = max(1, min(4 * size, 1024, (32 << 20) // max(nbytes, 1)))

    def _preload(self) -> None:
        for _ in self._scan("Preloading", skip=self._skipped is not None):
            if self._cache is not None and self._cache.full:
                break


def _to_torch(column: Any, dtype: torch.dtype | None) -> Any:
    if isinstance(column, np.ndarray):
        return torch.from_numpy(column) if dtype is None else tensors.convert(column, dtype)
    if isinstance(column, list):
        return [_to_torch(value, dtype) for value in column]
    if dtype is not None:
        raise OverflowError(f"{column!r} is text")
    return column


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    """Raise unless an argument is one of its choices."""
    if value not in choices:
        raise UsageError(f"{name} is {value!r}. Choose from {', '.join(map(repr, choices))}.")


def output_dtypes(dtype: Any, outputs: Sequence[str]) -> dict[str, torch.dtype]:
    """What a ``dtype`` argument asks for, by output."""
    wanted = dtype if isinstance(dtype, Mapping) else {outputs[0]: dtype}
    for name in wanted:
        check_choice("An output that dtype names", name, outputs)
    return {name: tensors.torch_dtype(kind) for name, kind in wanted.items() if kind is not None}
