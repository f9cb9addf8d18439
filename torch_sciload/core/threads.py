"""The threads that read a batch."""

import functools
import math
import os
import queue
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from torch.utils.data import get_worker_info

T = TypeVar("T")

MOST_DEFAULT_THREADS = 16
WAITING_THREADS = 32  # for remote files, where a thread mostly waits
DECODE_COST = 8  # how many times slower than copying
PIECE_BYTES = 1 << 20  # less work than this is not worth waking a thread for


def local_ranks() -> int:
    """How many ranks share this node, by torchrun, Open MPI or Slurm."""
    for name in "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE":
        if count := re.match(r"[1-9]\d*", os.environ.get(name, "")):
            return int(count[0])
    return 1


@functools.cache
def _cores() -> float:
    """The cores that this process may use, within a container's quota and its rank's share."""
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        allowed = min(allowed, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no such file, or no quota
        pass
    # A launcher that pins each rank to cores of its own has divided them already.
    pinned = "LOCAL_WORLD_SIZE" not in os.environ and allowed < (os.cpu_count() or 1)
    return allowed if pinned else allowed / local_ranks()


def default_threads() -> int:
    """This process's share of the cores, among a node's ranks and a loader's workers."""
    worker = get_worker_info()
    share = _cores() / (worker.num_workers if worker else 1)
    return max(1, min(int(share), MOST_DEFAULT_THREADS))


@functools.cache
def _pool(threads: int) -> queue.SimpleQueue[Callable[[], None]]:
    """Not an executor, whose locks are written in Python: Ctrl-C can leave one held for ever."""
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    for _ in range(threads - 1):
        threading.Thread(target=serve, name="sciload", daemon=True).start()
    return jobs


os.register_at_fork(after_in_child=_pool.cache_clear)


def run(function: Callable[[T], object], items: Sequence[T], threads: int) -> None:
    """Call ``function`` on every item, on this thread and up to ``threads - 1`` others.

    Calls may nest: inner work goes to whichever threads are idle. An error stops the run.
    """
    if threads == 1 or len(items) < 2:
        for item in items:
            function(item)
        return
    waiting, errors = list(reversed(items)), list[BaseException]()
    locks = [threading.Lock() for _ in range(min(threads, len(items)) - 1)]

    def work() -> None:
        while True:
            try:
                item = waiting.pop()
            except IndexError:
                return
            function(item)

    def assist(busy: threading.Lock) -> None:
        with busy:
            try:
                work()
            except BaseException as error:
                waiting.clear()
                errors.append(error)

    try:
        for lock in locks:
            _pool(threads).put(functools.partial(assist, lock))
        work()
    finally:  # nobody may still write to the caller's buffers, or use its files
        waiting.clear()
        for lock in locks:
            with lock:
                pass
    if errors:
        del errors[1:]
        raise errors.pop()


def split(count: int, nbytes: int, threads: int) -> list[slice]:
    """Cut ``count`` items, costing as much as copying ``nbytes``, into a slice for each thread."""
    pieces = max(1, min(count, threads, nbytes // PIECE_BYTES))
    return [slice(count * k // pieces, count * (k + 1) // pieces) for k in range(pieces)]
