"""Some samples of a batch, with their files open. Local files cost no Python each."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from ..core import syscalls, threads
from ..core.errors import DataError
from ..core.files import FileList
from ..core.jit import address_of, kernel
from ..core.mapped import ADDRESS, KEPT, READ, SIZE, Maps
from ..core.source import LocalSource, Source
from ..core.syscalls import Bytes, Ints, read_runs
from .files import changed
from .groups import Groups

_ARRAYS = "indices", "positions", "files", "places", "units", "handles", "stamps"


class Opened:
    """Samples in ascending order, for a ``with`` block, which raises if a file has changed.

    Attributes:
        indices, positions: ``(n,)``: each sample's number in ``groups``, and in the batch.
        files, places: The number of its file, and with rows its row there.
        units: What the index has its record under: its file with rows, or else its number.
        handles, stamps: ``(n,)`` and ``(n, 3)``: those of its file.
        threads: How many may be used.
    """

    def __init__(self, groups: Groups, indices: Ints, positions: Ints, threads: int = 1) -> None:
        self.groups, self.remote, self.threads = groups, groups.files.remote, threads
        self.indices, self.positions, self.files = indices, positions, groups.file_of(indices)
        self.places = groups.places(indices, self.files)
        self.units = self.files if groups.rows else indices
        self.handles = np.empty(len(indices), np.int64)
        self.stamps = np.empty((len(indices), 3), np.int64)
        self._sources: dict[int, Source] = {}

    def __enter__(self) -> Self:
        files = self.groups.files
        if self.remote:
            with contextlib.ExitStack() as stack:
                threads.run(
                    lambda it: self._sources.setdefault(it, stack.enter_context(files.open(it))),
                    np.unique(self.files).tolist(),
                    threads.WAITING_THREADS,
                )
                self._stack = stack.pop_all()
            sources = [self._sources[file] for file in self.files.tolist()]
            self.handles[:] = [source.handle for source in sources]
            self.stamps[:] = [source.stamp for source in sources]
        elif (k := _open(files.names, files.starts, self.files, self.handles, self.stamps)) >= 0:
            try:
                raise _refusal(files, int(self.files[k]))
            finally:
                _close(self.handles[:k], self.stamps[:k])
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self.remote:
            self._stack.__exit__(kind, error, traceback)
        elif (k := _close(self.handles, self.stamps)) >= 0 and isinstance(error, Exception | None):
            raise changed(self.groups.files[int(self.files[k])])

    def take(self, samples: Ints) -> "Opened":
        """Some of the samples, within the same block."""
        some = Opened.__new__(Opened)
        some.__dict__ = vars(self) | {name: vars(self)[name][samples] for name in _ARRAYS}
        return some

    def source(self, sample: int) -> Source:
        """A sample's file."""
        if (file := int(self.files[sample])) not in self._sources:
            if not stat.S_ISREG(os.fstat(handle := int(self.handles[sample])).st_mode):
                raise _refusal(self.groups.files, file)
            stamp = tuple(self.stamps[sample].tolist())
            self._sources[file] = _Lent(self.groups.files, file, handle, stamp)
        return self._sources[file]

    def read_runs(self, offsets: Ints, sizes: Ints, addresses: Ints, width: int) -> None:
        """Read a run of bytes for each sample, and reverse its words of ``width`` bytes."""
        if self.remote:
            self.prefetch(offsets, sizes)

        def read(some: slice) -> None:
            k = _read_from_each(
                self.handles, offsets, sizes, addresses, width, some.start, some.stop
            )
            if k >= 0:
                raise self.source(k).failure(int(offsets[k]) + int(sizes[k]))

        if self.threads == 1:
            return read(slice(0, len(sizes)))
        threads.run(read, threads.split(len(sizes), int(sizes.sum()), self.threads), self.threads)

    def mappings(self, nbytes: int) -> tuple[Maps, Ints | None]:
        """Where each sample's file is mapped, if all are; else note that ``nbytes`` are read."""
        maps = self.groups.files.maps
        entries = maps.table[self.files]
        if entries[:, KEPT].all():
            maps.lost |= bool((entries[:, SIZE:READ] != self.stamps).any())
            return maps, None if maps.lost else entries[:, ADDRESS, None]
        np.add.at(maps.table[:, READ], self.files, nbytes)
        for k in np.flatnonzero(entries[:, READ] + nbytes >= self.stamps[:, 0]).tolist():
            maps.consider(int(self.files[k]), self.source(k), short_runs=False)
        return maps, None

    def prefetch(self, offsets: Ints, sizes: Ints, samples: Ints | None = None) -> None:
        """Announce reads to come: a run or a row of runs for each sample, or for ``samples``."""
        samples = np.arange(len(offsets)) if samples is None else samples

        def fetch(some: slice) -> None:
            source = self.source(int(samples[some.start]))
            source.prefetch(offsets[some].ravel(), sizes[some].ravel())

        threads.run(fetch, list(stretches(self.files[samples])), threads.WAITING_THREADS)


def stretches(values: Ints) -> Iterator[slice]:
    """Each stretch of equal values."""
    edges = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return map(slice, [0, *edges], [*edges, len(values)][: len(values)])


def _refusal(files: FileList, file: int) -> DataError:
    """Opening a file in the usual way raises what is wrong with it, unless it has changed."""
    files.open(file).close()
    return changed(files[file])


class _Lent(LocalSource):
    def __init__(self, files: FileList, file: int, handle: int, stamp: Any) -> None:
        self.name, self.listed = files.location(file), (files, file)
        self.handle, self.stamp, self.size = handle, stamp, stamp[0]


@kernel
def _open(names: Bytes, starts: Ints, numbers: Ints, handles: Ints, stamps: Ints) -> int:
    """Returns the place of the first file that cannot be opened, or -1."""
    handle, stamp = -1, (0, 0, 0)
    for k in range(len(numbers)):
        if k == 0 or numbers[k] != numbers[k - 1]:
            handle = syscalls.open_path(address_of(names) + starts[numbers[k]])
            if handle < 0:
                return k
            stamp = syscalls.stamp_of(handle)
        handles[k] = handle
        stamps[k, 0], stamps[k, 1], stamps[k, 2] = stamp
    return -1


@kernel
def _close(handles: Ints, stamps: Ints) -> int:
    """Returns the place of a file that has changed, or -1."""
    found = -1
    for k in range(len(handles)):
        if k == 0 or handles[k] != handles[k - 1]:
            size, mtime, _ = syscalls.stamp_of(handles[k])
            if size != stamps[k, 0] or mtime != stamps[k, 1]:
                found = k
            syscalls.close(handles[k])
    return found


@kernel
def _read_from_each(
    handles: Ints, offsets: Ints, sizes: Ints, addresses: Ints, width: int, first: int, end: int
) -> int:
    """`read_runs`, where each run has its own handle. Returns the run that failed, or -1."""
    while first < end:
        last = first + 1
        while last < end and handles[last] == handles[first]:
            last += 1
        some = slice(first, last)
        failed = read_runs(handles[first], offsets[some], sizes[some], addresses[some], width, 0)
        if failed >= 0:
            return first + failed
        first = last
    return -1
