"""Indexing ahead of training. h5py holds one lock for a whole process, so workers are processes."""

import contextlib
import multiprocessing
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info
from tqdm.auto import tqdm

from ..core.errors import DataError
from ..core.threads import default_threads
from .groups import Groups
from .index import Index
from .journal import is_writable

_TASK_SAMPLES = 250
_FEWEST_FOR_WORKERS = 20_000  # fields to find; fewer take less time than starting processes


def index_files(
    index: Index, groups: Groups, files: range, workers: int | None, skip: bool
) -> None:
    """Journal these files' samples. When skipping, bad ones are left for reading to report."""
    total = int(groups.counts[files.start :: files.step].sum())
    if workers is None:
        many = total * len(index.fields) >= _FEWEST_FOR_WORKERS
        workers = default_threads() if many and not multiprocessing.current_process().daemon else 0
    workers *= is_writable()  # or what they found would be lost
    tasks = _Tasks(index, groups, files, skip)
    loader = DataLoader(
        tasks,
        batch_size=None,
        num_workers=min(workers, len(tasks)) * (workers > 1),
        collate_fn=_unchanged,
        generator=torch.Generator(),  # or the loader would draw from the user's random numbers
    )
    with tqdm(desc="Indexing", total=total, unit="sample", delay=0.5) as bar:
        for result in loader:
            if isinstance(result, DataError):
                raise result
            bar.update(result)


class _Tasks(Dataset[Any]):
    """Stretches of files. Each gives its count of samples, or its error."""

    def __init__(self, index: Index, groups: Groups, files: range, skip: bool) -> None:
        self._index, self._groups, self._skip = index, groups, skip
        self._tasks = [
            (file, start)
            for file in files
            for start in range(0, groups.counts[file], _TASK_SAMPLES)
        ]

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, task: int) -> int | DataError:
        file, start = self._tasks[task]
        stop = min(start + _TASK_SAMPLES, int(self._groups.counts[file]))
        if get_worker_info() is not None:
            self._index.keep_only(file)
        try:
            self._journal(file, start, stop)
        except DataError as error:
            if not self._skip:
                return error
            for place in range(start, stop):
                with contextlib.suppress(DataError):
                    self._journal(file, place, place + 1)
        return stop - start

    def _journal(self, file: int, start: int, stop: int) -> None:
        names = self._groups.names_at(self._groups.firsts[file] + np.arange(start, stop))
        with self._groups.files.open(file) as source:
            self._index.records(file, source, names)


def _unchanged(result: Any) -> Any:
    return result
