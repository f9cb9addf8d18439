"""Indexing ahead of training. h5py holds one lock for a whole process, so workers are processes."""

import contextlib
import functools
import multiprocessing
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info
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
    tasks: Any = [
        (file, start)
        for file in files
        for start in range(0, index.units.counts[file], _TASK_SAMPLES)
    ]
    loader = DataLoader(
        tasks,
        batch_size=None,
        num_workers=min(workers, len(tasks)) * (workers > 1),
        collate_fn=functools.partial(_journal, index, skip),
        generator=torch.Generator(),  # or the loader would draw from the user's random numbers
    )
    with tqdm(desc="Indexing", total=total, unit="sample", delay=0.5) as bar:
        for result in loader:
            if isinstance(result, DataError):
                raise result
            bar.update(result)


def _journal(index: Index, skip: bool, task: tuple[int, int]) -> int | DataError:
    """Index a stretch of a file. Returns its count of samples, or its error."""
    (file, start), firsts = task, index.units.firsts
    units = np.arange(start := firsts[file] + start, min(start + _TASK_SAMPLES, firsts[file + 1]))
    if get_worker_info() is not None and file not in index.memory.files:
        index.forget()
    try:
        index.journal(units)
    except DataError as error:
        if not skip:
            return error
        for alone in units[:, None]:
            with contextlib.suppress(DataError):
                index.journal(alone)
    return len(units)
