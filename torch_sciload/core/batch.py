"""A batch while it is being read: the place where a format puts each output of each sample."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import buffers
from .errors import DataError
from .source import address
from .syscalls import Ints
from .threads import WAITING_THREADS, run

# One output of a batch: an (N, ...) array, or a list of text or of arrays that cannot be stacked.
Column = NDArray[Any] | list[Any]
Shape = tuple[int, ...]

_MOST_BLOCK_VALUES = 1 << 31


class Batch:
    """Room for ``size`` samples, addressed by output name and position. Threads may share it.

    The first request for an output allocates it for the whole batch. A sample of another shape or
    dtype gets an array of its own, and whether that is an error is for collation to say.
    Dtypes are native, and every byte of the room that is handed out must be written.
    """

    def __init__(self, size: int, threads: int, skip: bool = False, remote: bool = False) -> None:
        self.size, self.threads, self._remote = size, threads, remote
        self._at_once = max(threads, WAITING_THREADS) if remote else threads
        self.errors: dict[int, DataError] = {}
        self._skip = skip
        self._blocks: dict[str, Any] = {}
        self._loose: dict[str, dict[int, Any]] = {}

    def like(self, size: int) -> "Batch":
        """An empty batch that is read in the same way."""
        return Batch(size, self.threads, self._skip, self._remote)

    def good(self) -> Ints:
        """The positions of the samples that have not failed."""
        return np.delete(np.arange(self.size), list(self.errors))

    def block(self, name: str, shape: Shape, dtype: DTypeLike) -> NDArray[Any] | None:
        """The whole ``(size, *shape)`` output, or None if it has another shape or dtype."""
        if (block := self._blocks.get(name)) is None:
            if self.size * math.prod(shape) > _MOST_BLOCK_VALUES:
                return None  # likely one huge sample among small ones
            fresh = buffers.empty((self.size, *shape), dtype)
            if (block := self._blocks.setdefault(name, fresh)) is fresh:  # or a thread was first
                return fresh
        return block if block.shape[1:] == shape and block.dtype == dtype else None

    def _claim(self, name: str, positions: Iterable[int], shape: Shape, dtype: DTypeLike) -> Any:
        """The `block`, for positions at which an earlier attempt may have found another shape."""
        if (block := self.block(name, shape, dtype)) is not None:
            for position in positions if (loose := self._loose.get(name, {})) else ():
                loose.pop(position, None)
        return block

    def slot(self, name: str, position: int, shape: Shape, dtype: DTypeLike) -> Any:
        """A C-contiguous array to read one sample's output into."""
        if (block := self._claim(name, [position], shape, dtype)) is not None:
            return block[position, ...]
        array = self._loose.setdefault(name, {})[position] = buffers.empty(shape, dtype)
        return array

    def addresses(self, name: str, positions: Ints, shape: Shape, dtype: DTypeLike) -> Ints:
        """The address of the `slot` at each position, for kernels."""
        if (block := self._claim(name, positions, shape, dtype)) is not None:
            return positions * block.strides[0] + address(block)
        slots = (self.slot(name, position, shape, dtype) for position in positions.tolist())
        return np.fromiter(map(address, slots), np.int64)

    def put(self, name: str, position: int, value: Any) -> None:
        """Copy in one sample's output: text, or an array in either byte order."""
        if isinstance(value, str):
            self._loose.setdefault(name, {})[position] = value
        else:
            self.slot(name, position, value.shape, value.dtype.newbyteorder("="))[...] = value

    def assign(self, name: str, positions: Ints | None, values: Column) -> None:
        """`put` a value at each position; None means all of them."""
        every = range(self.size) if positions is None else positions
        if isinstance(values, np.ndarray):
            block = self._claim(name, every, values.shape[1:], values.dtype.newbyteorder("="))
            if block is not None:
                block[slice(None) if positions is None else positions] = values
                return
        for position, value in zip(every, values):
            self.put(name, int(position), value)

    def adopt(self, name: str, values: Column) -> None:
        """Take as a whole output text, or native C-contiguous arrays that nothing else holds."""
        self._blocks[name] = values

    def discard(self, name: str) -> None:
        """Forget all that an output holds, and its shape."""
        self._blocks.pop(name, None)
        self._loose.pop(name, None)

    def fail(self, positions: Iterable[int], error: DataError) -> None:
        """Give up on some samples. This raises ``error`` unless bad samples are being skipped."""
        if not self._skip:
            raise error
        for position in positions:
            self.errors.setdefault(int(position), DataError(str(error)))  # no frames: they hold us

    def each(self, read: Callable[[int], object], positions: Sequence[int] | None = None) -> None:
        """Call ``read(position)`` on the threads; a `DataError` fails that sample."""

        def attempt(position: int) -> None:
            try:
                read(position)
            except DataError as error:
                self.fail([position], error)

        run(attempt, range(self.size) if positions is None else positions, self._at_once)

    def each_group(
        self, keys: Ints, read: Callable[[int, Ints], object], only: Ints | None = None
    ) -> None:
        """Call ``read(key, positions)`` on the threads, for each distinct key, such as a file.

        When skipping, a group that raises a `DataError` is read again a sample at a time. With
        ``only``, other positions are left out.
        """
        only = np.arange(len(keys)) if only is None else only
        order = only[keys[only].argsort(kind="stable")]
        groups = [order] if len(order) else []
        if len(order) and keys[order[0]] != keys[order[-1]]:
            edges = [0, *(np.diff(keys[order]).nonzero()[0] + 1).tolist(), len(order)]
            groups = [order[start:stop] for start, stop in itertools.pairwise(edges)]
        run(lambda group: self._attempt(read, int(keys[group[0]]), group), groups, self._at_once)

    def _attempt(self, read: Callable[[int, Ints], object], key: int, positions: Ints) -> None:
        try:
            read(key, positions)
        except DataError as error:
            if not self._skip or len(positions) == 1:
                return self.fail(positions, error)
            for alone in positions[:, None]:
                self._attempt(read, key, alone)

    def column(self, name: str) -> Column:
        """An output as it stands. What it holds for a failed sample means nothing."""
        block, loose = self._blocks.get(name), self._loose.get(name)
        if block is not None and not loose:
            return block
        rows = list(map((loose or {}).get, range(self.size)))
        if block is None:
            return rows
        return [block[position, ...] if row is None else row for position, row in enumerate(rows)]


def take(column: Column, positions: Ints) -> Column:
    """Some rows of a column."""
    if isinstance(column, list):
        return [column[position] for position in positions.tolist()]
    out = buffers.empty((len(positions), *column.shape[1:]), column.dtype)
    return column.take(positions, 0, out, "clip")
