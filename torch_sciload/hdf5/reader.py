"""From a batch's sample numbers to open files and index records."""

import functools
from collections.abc import Callable

import numpy as np

from ..core import threads
from ..core.batch import Batch
from ..core.errors import DataError
from ..core.files import FileList
from ..core.syscalls import Ints
from .found import Found
from .groups import Groups
from .index import Index
from .opened import Opened, stretches
from .probe import Prober

_MOST_OPEN = 64  # local files, among all the threads of one batch


class Reader:
    """The fields that ``prober`` finds, of the samples in ``groups``."""

    def __init__(self, groups: Groups, prober: Prober) -> None:
        self.groups, self.index = groups, Index(groups, prober)

    @classmethod
    def of_rows(cls, files: FileList, prober: Prober, skip: bool) -> "Reader":
        """The reader of every row of these files."""
        reader = cls(Groups(files, np.ones(len(files))), prober)
        _, skipped = Groups.survey(files, lambda file: reader.index.journal(np.array([file])), skip)
        reader.groups = Groups(files, reader.index.rows.clip(0), skipped=skipped, rows=True)
        return reader

    def each(
        self, indices: Ints, batch: Batch, use: Callable[[Found], object], only: Ints | None = None
    ) -> None:
        """Call ``use``, on any thread, for each set of samples that are stored alike.

        Their files are open meanwhile. After a `DataError`, samples are tried one at a time, to
        find those at fault. With ``only``, other positions of the batch are left out.
        """
        attempt = functools.partial(self._attempt, indices, batch, use)
        order = indices.argsort() if only is None else only[indices[only].argsort()]
        files, most = self.groups.files, max(8, _MOST_OPEN // batch.threads)
        if len(order) <= most or len(files) <= most or files.remote:
            return attempt(order)
        edges = np.flatnonzero(np.diff(self.groups.file_of(indices[order])))[most - 1 :: most] + 1
        threads.run(attempt, np.split(order, edges), batch.threads)

    def _attempt(
        self, indices: Ints, batch: Batch, use: Callable[[Found], object], positions: Ints
    ) -> None:
        try:
            with Opened(self.groups, indices[positions], positions, batch.threads) as at:
                self._read(at, use)
        except DataError as error:
            if len(positions) == 1:
                return batch.fail(positions, error)
            for alone in positions[:, None]:
                self._attempt(indices, batch, use, alone)
            batch.fail([], error)  # if no sample is at fault, a file has changed

    def _read(self, at: Opened, use: Callable[[Found], object]) -> None:
        _memory, found = self.index.find(at)  # which holds the records while they are read
        records, digests = found[0], found[1]
        fields, layouts = self.index.prober.fields, self.index.layouts
        if len(digests) == 1 or (digests == digests[0]).all():
            use(Found(at, fields, layouts[digests.item(0)], records))
            return
        order = digests.argsort(kind="stable")
        for some in map(order.__getitem__, stretches(digests[order])):
            use(Found(at.take(some), fields, layouts[digests.item(some[0])], records[some]))
