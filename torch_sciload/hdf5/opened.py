"""The files of some samples, open together. Local ones cost no Python each."""

import contextlib
import os
import stat
from typing import Any, Self

import numpy as np

from ..core import syscalls, threads
from ..core.errors import DataError
from ..core.files import FileList
from ..core.jit import address_of, kernel
from ..core.source import LocalSource, Source
from ..core.syscalls import Bytes, Ints


class Opened:
    """The files ``numbers``, which ascend and may repeat, for the length of a ``with`` block.

    Leaving the block raises if one of them has changed meanwhile.

    Attributes:
        handles, stamps: ``(n,)`` and ``(n, 3)``: those of file ``numbers[k]``.
    """

    def __init__(self, files: FileList, numbers: Ints) -> None:
        self.files, self._numbers, self.remote = files, numbers, files.remote
        self._sources: dict[int, Source] = {}
        self.handles = np.empty(len(numbers), np.int64)
        self.stamps = np.empty((len(numbers), 3), np.int64)

    def __enter__(self) -> Self:
        files, numbers = self.files, self._numbers
        if self.remote:
            with contextlib.ExitStack() as stack:
                threads.run(
                    lambda it: self._sources.setdefault(it, stack.enter_context(files.open(it))),
                    np.unique(numbers).tolist(),
                    threads.WAITING_THREADS,
                )
                self._stack = stack.pop_all()
            sources = [self._sources[file] for file in numbers.tolist()]
            self.handles[:] = [source.handle for source in sources]
            self.stamps[:] = [source.stamp for source in sources]
        elif (k := _open(files.names, files.starts, numbers, self.handles, self.stamps)) >= 0:
            try:
                raise self._refusal(int(numbers[k]))
            finally:
                _close(self.handles[:k], self.stamps[:k])
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self.remote:
            self._stack.__exit__(kind, error, traceback)
        elif (k := _close(self.handles, self.stamps)) >= 0 and isinstance(error, Exception | None):
            raise changed(self.files[int(self._numbers[k])])

    def source(self, file: int) -> Source:
        """One of the files."""
        if (source := self._sources.get(file)) is None:
            k = self._numbers.searchsorted(file)
            source = _Lent(self.files, file, int(self.handles[k]), tuple(self.stamps[k].tolist()))
            if not stat.S_ISREG(os.fstat(source.handle).st_mode):
                raise self._refusal(file)
            self._sources[file] = source
        return source

    def _refusal(self, file: int) -> DataError:
        """Opening a file in the usual way raises what is wrong with it, unless it has changed."""
        self.files.open(file).close()
        return changed(self.files[file])


def changed(name: str) -> DataError:
    """The error for a file that did not stay as it was for a whole batch."""
    return DataError(
        f"{name}: the file changed while it was being read. Write new versions under another "
        "name, then rename them into place between epochs."
    )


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
