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
from .index import Index
from .journal import is_writable

_TASK_SAMPLES = 250
_FEWEST_FOR_WORKERS = 20_000  # fields to find; fewer take less time than starting processes


def index_files(index: Index, files: range, workers: int | None, skip: bool) -> None:
    """Journal these files' samples. When skipping, bad ones are left for reading to report."""
    total = int(index.units.counts[files.start :: files.step].sum())
    if workers is None:
        many = total * len(index.prober.fields) >= _FEWEST_FOR_WORKERS
        workers = default_threads() if many and not multiprocessing.current_process().daemon else 0
    workers *= is_writable()  # or what they found would be lost
    tasks = _Tasks(index, files, skip)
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

    def __init__(self, index: Index, files: range, skip: bool) -> None:
        self._index, self._skip = index, skip
        counts = index.units.counts
        self._tasks = [(f, start) for f in files for start in range(0, counts[f], _TASK_SAMPLES)]

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, task: int) -> int | DataError:
        file, start = self._tasks[task]
        index, groups = self._index, self._index.units
        units = groups.firsts[file] + np.arange(
            start, min(start + _TASK_SAMPLES, groups.counts[file])
        )
        if get_worker_info() is not None and file not in index.memory.files:
            index.forget()
        try:
            index.journal(units)
        except DataError as error:
            if not self._skip:
                return error
            for alone in units[:, None]:
                with contextlib.suppress(DataError):
                    index.journal(alone)
        return len(units)


def _unchanged(result: Any) -> Any:
    return result
