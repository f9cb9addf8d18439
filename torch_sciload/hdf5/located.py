"""Some samples of a batch, in files that are open: reading runs of their bytes."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..core import threads
from ..core.jit import kernel
from ..core.mapped import ADDRESS, KEPT, READ, SIZE, Maps
from ..core.source import Source
from ..core.syscalls import Ints, read_runs
from .opened import Opened


class Located:
    """Samples in ascending order. ``table`` holds the attributes that are arrays, in order.

    Attributes:
        indices, positions: ``(n,)``: each sample's number in the dataset, and in the batch.
        files, places: The number of its file, and with rows its row there.
        units: What the index has its record under: its file with rows, or else its number.
        handles, stamps: Of its file.
        threads: How many may be used.
    """

    def __init__(self, opened: Opened, table: Sequence[Ints], thread_count: int) -> None:
        self.indices, self.positions, self.files, self.places = table[:4]
        self.units, self.handles, self.stamps = table[4:]
        self._opened, self.threads, self.remote = opened, thread_count, opened.remote

    def source(self, sample: int) -> Source:
        """A sample's file."""
        return self._opened.source(int(self.files[sample]))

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
        maps = self._opened.files.maps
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
        files = self.files if samples is None else self.files[samples]

        def fetch(some: slice) -> None:
            source = self._opened.source(int(files[some.start]))
            source.prefetch(offsets[some].ravel(), sizes[some].ravel())

        threads.run(fetch, list(stretches(files)), threads.WAITING_THREADS)


def stretches(values: Ints) -> Iterator[slice]:
    """Each stretch of equal values."""
    edges = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return map(slice, [0, *edges], [*edges, len(values)][: len(values)])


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
