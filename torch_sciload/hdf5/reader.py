"""From sample numbers to open files and index records, for a batch or for a whole dataset."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Sequence

import numpy as np

from ..core import threads
from ..core.batch import Batch
from ..core.errors import DataError, UsageError
from ..core.files import FileList
from ..core.source import Source
from ..core.syscalls import Ints
from .fields import Field
from .found import Found, Unit
from .groups import Groups
from .index import Index
from .indexing import index_files

_MOST_OPEN = 64  # files, among all the threads of one batch


class Reader:
    """Some fields of the samples in ``groups``, or if ``stacked`` of their files' rows."""

    def __init__(self, groups: Groups, fields: Sequence[Field], stacked: bool = False) -> None:
        self.groups, self.fields, self.stacked = groups, tuple(fields), stacked
        self._index = Index(groups.files, self.fields, stacked)
        self._rows_are_plain = stacked and not groups.files.remote
        self._chunk_rows = np.ones(len(groups.files) * stacked, np.int64)

    @classmethod
    def of_rows(cls, files: FileList, fields: Sequence[Field], skip: bool) -> "Reader":
        """The reader of every row of these files."""
        reader = cls(Groups(files, []), fields, stacked=True)

        def count(file: int) -> int:
            with files.open(file) as source:
                (record,) = reader._index.records(file, source, [""])
                kinds = reader._index.layouts[record[:8]].kinds
                largest = max(kinds, key=lambda kind: math.prod(kind.shape) * bool(kind.filters))
                reader._chunk_rows[file] = largest.chunks[0] if largest.filters else 1
                return reader._rows(source, record)

        counts, skipped = Groups.survey(files, count, skip)
        reader.groups = Groups(files, [count or 0 for count in counts], skipped=skipped, rows=True)
        return reader

    def _record_of_rows(self, file: int, source: Source) -> bytes:
        (record,) = self._index.records(file, source, [""])
        if (rows := self._rows(source, record)) != self.groups.counts[file]:
            raise DataError(
                f"{source.name}: the file now has {rows:,} rows, but had "
                f"{self.groups.counts[file]:,} when the dataset was made. Make the dataset again."
            )
        return record

    def _rows(self, source: Source, record: bytes) -> int:
        layout = self._index.layouts[record[:8]]
        words = memoryview(record).cast("q")
        rows = [words[layout.starts[k] + 1] for k in layout.stacked]
        if len(set(rows)) == 1:
            return rows[0]
        if not rows:
            raise DataError(
                f"{source.name}: no field is an array with rows. Pass samples='files' to make each "
                "file a sample."
            )
        found = ", ".join(
            f"{self.fields[k].path!r} has {n:,}" for k, n in zip(layout.stacked, rows)
        )
        raise DataError(
            f"{source.name}: the fields differ in their number of rows: {found}. Choose arrays "
            "that have a row for each sample, or pass samples='files'."
        )

    def each(self, indices: Ints, batch: Batch, use: Callable[[Found], object]) -> None:
        """Call ``use``, on any thread, for each set of samples that are stored alike.

        Their files are open meanwhile. After a `DataError`, samples are tried one at a time, to
        find those at fault.
        """
        files, most = self.groups.file_of(indices), max(8, _MOST_OPEN // batch.threads)
        waves = np.zeros(len(indices), np.int64)
        if len(indices) > most < len(self.groups.files):
            waves = np.unique(files, return_inverse=True)[1] // most

        def read(positions: Ints) -> None:
            with contextlib.ExitStack() as stack:
                for found in self._find(indices[positions], files[positions], positions, stack):
                    found.threads = batch.threads
                    use(found)

        def read_wave(_: int, positions: Ints) -> None:
            try:
                read(positions[indices[positions].argsort()])
            except DataError:
                for alone in positions[:, None] if len(positions) > 1 else ():
                    read(alone)
                raise

        batch.each_group(waves, read_wave)

    def read_row(self, index: int, batch: Batch, names: Sequence[str]) -> bool:
        """Fill a batch of one row without the cost of `each`, if its fields are plain and native.

        False means that `each` must do it, or say what is wrong.
        """
        if not self._rows_are_plain:
            return False
        file = int(self.groups.file_of(index))
        row = index - int(self.groups.firsts[file])
        try:
            with self.groups.files.open(file) as source:
                record = self._record_of_rows(file, source)
                layout, words = self._index.layouts[record[:8]], memoryview(record).cast("q")
                for k, name in enumerate(names):
                    plan = layout.plan(k, self.fields[k])
                    if not (plan.kind.stacked and plan.exact and plan.run >= 0 and plan.width == 1):
                        self._rows_are_plain = False
                        return False
                    offset = words[layout.starts[k]] + plan.run + row * plan.stride
                    if plan.nbytes > threads.PIECE_BYTES:
                        return False
                    out = batch.slot(name, 0, plan.shape, plan.dtype)
                    if os.preadv(source.handle, [out], offset) != plan.nbytes:
                        return False
        except (DataError, OSError):
            return False
        return True

    def _find(
        self, indices: Ints, files: Ints, positions: Ints, stack: contextlib.ExitStack
    ) -> list[Found]:
        groups, numbers, edges = self.groups, files.tolist(), [0]
        if numbers[0] != numbers[-1]:
            edges += ((files[1:] != files[:-1]).nonzero()[0] + 1).tolist()
        sources = self._open([numbers[start] for start in edges], stack)
        names = [] if self.stacked else groups.names_at(indices)
        units: list[Unit] = []
        for source, start, stop in zip(sources, edges, [*edges[1:], len(numbers)]):
            file = numbers[start]
            if self.stacked:
                units.append((source, self._record_of_rows(file, source), stop - start))
            else:
                records = self._index.records(file, source, names[start:stop])
                units += zip(itertools.repeat(source), records, itertools.repeat(1))
        places = indices - groups.firsts[files]
        layouts, digests = self._index.layouts, [unit[1][:8] for unit in units]
        if digests.count(digests[0]) == len(digests):
            return [
                Found(groups, self.fields, layouts[digests[0]], units, indices, places, positions)
            ]
        alike: dict[bytes, tuple[list[Unit], list[int]]] = {}
        start = 0
        for digest, unit in zip(digests, units):
            some, members = alike.setdefault(digest, ([], []))
            some.append(unit)
            members += range(start, start := start + unit[2])
        columns = np.stack([indices, places, positions])
        return [
            Found(groups, self.fields, layouts[digest], some, *columns.take(members, 1))
            for digest, (some, members) in alike.items()
        ]

    def _open(self, numbers: list[int], stack: contextlib.ExitStack) -> list[Source]:
        files = self.groups.files
        if len(numbers) == 1 or not files.remote:
            return [stack.enter_context(files.open(file)) for file in numbers]
        opened: dict[int, Source] = {}
        threads.run(
            lambda file: opened.setdefault(file, stack.enter_context(files.open(file))),
            numbers,
            threads.WAITING_THREADS,
        )
        return [opened[file] for file in numbers]

    def locality(self) -> tuple[Ints, Ints]:
        """Each sample's file, and its place there or, for rows in chunks, its chunk's."""
        files, places = self.groups.locality()
        if self.stacked:
            places //= self._chunk_rows[files]
        return files, places

    def index(
        self, rank: int = 0, world_size: int = 1, workers: int | None = None, skip: bool = False
    ) -> int:
        """Index the samples of ``files[rank::world_size]``. Returns how many there are."""
        if not 0 <= rank < world_size or (workers or 0) < 0:
            raise UsageError(
                f"rank is {rank}, world_size {world_size} and workers {workers}. Give a rank from "
                "0 to world_size - 1, and 0 or more workers."
            )
        if not self.stacked:  # counting the rows has indexed them
            files = range(rank, len(self.groups.files), world_size)
            index_files(self._index, self.groups, files, workers, skip)
        return int(self.groups.counts[rank::world_size].sum())
