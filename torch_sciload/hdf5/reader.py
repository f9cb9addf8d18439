"""From a batch's sample numbers to open files and index records."""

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
from .located import Located, stretches
from .opened import Opened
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

        def attempt(positions: Ints) -> None:
            try:
                self._read(indices[positions], positions, batch.threads, use)
            except DataError as error:
                if len(positions) == 1:
                    return batch.fail(positions, error)
                for alone in positions[:, None]:
                    attempt(alone)
                batch.fail([], error)  # if no sample is at fault, a file has changed

        order = indices.argsort() if only is None else only[indices[only].argsort()]
        files, most = self.groups.files, max(8, _MOST_OPEN // batch.threads)
        if len(order) <= most or len(files) <= most or files.remote:
            return attempt(order)
        edges = np.flatnonzero(np.diff(self.groups.file_of(indices[order])))[most - 1 :: most] + 1
        threads.run(attempt, np.split(order, edges), batch.threads)

    def _read(
        self, indices: Ints, positions: Ints, thread_count: int, use: Callable[[Found], object]
    ) -> None:
        groups, index = self.groups, self.index
        files = groups.file_of(indices)
        units = files if groups.rows else indices
        with Opened(groups.files, files) as opened:
            _memory, found = index.find(units, opened)  # kept while it is read
            records, digests, places = found[0], found[1], groups.places(indices, files)
            table = [indices, positions, files, places, units, opened.handles, opened.stamps]
            for some in _alike(digests):
                columns = table if isinstance(some, slice) else [column[some] for column in table]
                at, layout = (
                    Located(opened, columns, thread_count),
                    index.layouts[digests[some].item(0)],
                )
                use(Found(groups, index.prober.fields, layout, at, records[some]))


def _alike(digests: Ints) -> list[slice] | list[Ints]:
    """The places of each distinct digest."""
    if len(digests) == 1 or (digests == digests[0]).all():
        return [slice(None)]
    order = digests.argsort(kind="stable")
    return [order[some] for some in stretches(digests[order])]
