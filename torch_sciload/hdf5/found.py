"""Samples that are stored alike, in files that are open: reading their fields."""

import itertools
import math
import operator
import posixpath
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core import buffers, threads
from ..core.batch import Batch, Column
from ..core.boxes import Boxes, read_plain
from ..core.errors import DataError
from ..core.jit import kernel
from ..core.source import Source, address
from ..core.syscalls import Ints, read_runs
from . import fallback, heaps
from .chunks import Chunked
from .fields import Field, Plan, swap_width
from .files import decode, open_hdf5
from .groups import Groups
from .index import Layout
from .values import put_values, several_values

# An open file, a record of it, and how many samples in a row have that record.
Unit = tuple[Source, bytes, int]


class Found:
    """Some samples of a batch, in ascending order. Fields are numbered as in ``fields``.

    Attributes:
        indices, positions: ``(n,)``: each sample's number in the dataset, and in the batch.
        kinds: How each field is stored.
        threads: How many may be used.
    """

    threads = 1

    def __init__(
        self,
        groups: Groups,
        fields: Sequence[Field],
        layout: Layout,
        units: list[Unit],
        indices: Ints,
        places: Ints,
        positions: Ints,
    ) -> None:
        self.indices, self.positions, self.kinds = indices, positions, layout.kinds
        self._groups, self._fields, self._layout = groups, fields, layout
        self._units, self._places = units, places
        size = layout.size
        words = np.frombuffer(b"".join([unit[1][:size] for unit in units]), np.int64)
        self._words = words.reshape(len(units), -1)
        self.handles = np.array([unit[0].handle for unit in units])
        if len(units) < len(indices):
            counts = [unit[2] for unit in units]
            self._words, self.handles = self._words.repeat(counts, 0), self.handles.repeat(counts)

    def numbers(self, fields: range) -> NDArray[np.float64] | None:
        """``(n, values)``: these fields' values end to end, if all are real and in the index."""
        if (gathers := self._layout.gather(fields, self._fields)) is None:
            return None
        stored = self._words.view(np.uint8)
        out = np.empty((len(stored), sum(len(columns) for _, _, columns in gathers)))
        for dtype, places, columns in gathers:
            out[:, columns] = stored.take(places, 1).view(dtype)
        return out

    def offsets(self, fields: range) -> Ints:
        """``(n, fields)``: where these "plain" fields start, to be read whole from `handles`."""
        offsets = self._words.take(self._layout.starts[fields.start : fields.stop], 1)
        if self._groups.files.remote:
            kinds = self.kinds[fields.start : fields.stop]
            sizes = [math.prod(kind.shape) * kind.itemsize for kind in kinds]
            self._prefetch(offsets, np.broadcast_to(sizes, offsets.shape))
        return offsets

    def failure(self, row: int, end: int) -> BaseException:
        """Why a read for this sample, that was to stop at byte ``end``, failed."""
        return next(source for source, _, rows in self._spans() if row < rows.stop).failure(end)

    def column(self, field: int) -> Column:
        """A field of every sample."""
        batch = Batch(len(self.indices), self.threads)
        self.read(field, batch, "", np.arange(batch.size))
        return batch.column("")

    def read(self, field: int, batch: Batch, name: str, positions: Ints) -> None:
        """Put a field of every sample at these positions of the output ``name``."""
        try:
            self._read(field, batch, name, positions)
        except DataError as error:
            cause = str(error)
        except MemoryError:
            cause = "it does not fit in memory. Read a part of it, or use smaller batches."
        else:
            return
        where = self._groups.origin(int(self.indices[0]))
        cause = cause.removeprefix(f"{self._units[0][0].name}: ")
        others = " or another in its batch" * (len(self.indices) > 1)
        raise DataError(f"{where}{others}: {self._fields[field].path!r}: {cause}")

    def _read(self, field: int, batch: Batch, name: str, positions: Ints) -> None:
        kind, start = self.kinds[field], self._layout.starts[field]
        if kind.storage == "text":
            for _, record, rows in self._spans():
                text = decode(self._layout.extra(record, field).tobytes())
                batch.assign(name, positions[rows], [text] * (rows.stop - rows.start))
            return
        if kind.storage == "h5py":
            return self._read_with_h5py(field, batch, name, positions)
        plan = self._layout.plan(field, self._fields[field])
        if plan.exact and kind.storage != "inline":
            return self._read_boxes(
                field, plan, batch.addresses(name, positions, plan.shape, plan.dtype)
            )
        if kind.storage == "inline":
            first = 8 * start + max(plan.run, 0)
            stored = self._words.view(np.uint8)[:, first : first + plan.nbytes].copy()
        else:
            stored = buffers.empty((len(positions), plan.nbytes), np.uint8, scratch=True)
            self._read_boxes(field, plan, address(stored) + plan.nbytes * np.arange(len(stored)))
        values = np.ndarray((len(stored), *plan.box), plan.element, stored)["value"]
        values = plan.trim(values)
        if kind.heap:
            self._read_heaps(plan, values, batch, name, positions)
        else:
            put_values(values, batch, name, positions)

    def _spans(self) -> Iterator[tuple[Source, bytes, slice]]:
        """Each unit, with its rows among the samples."""
        start = 0
        for source, record, count in self._units:
            yield source, record, slice(start, start := start + count)

    def _files(self) -> Iterator[tuple[Source, slice]]:
        """Each file, with its rows among the samples."""
        start = 0
        for source, units in itertools.groupby(self._units, operator.itemgetter(0)):
            yield source, slice(start, start := start + sum(unit[2] for unit in units))

    def _read_boxes(self, field: int, plan: Plan, addresses: Ints) -> None:
        """Read each sample's box to its address."""
        kind, start = plan.kind, self._layout.starts[field]
        if not plan.nbytes:
            return
        if plan.run >= 0 and (self.threads == 1 or plan.nbytes <= threads.PIECE_BYTES):
            offsets = self._words[:, start] + plan.run
            if kind.stacked:
                offsets += self._places * plan.stride
            sizes = np.empty(len(offsets), np.int64)
            sizes.fill(plan.nbytes)
            return self._read_runs(offsets, sizes, addresses, plan.width)
        lead = (1,) * kind.stacked
        starts = np.empty((len(addresses), len(lead) + len(plan.starts)), np.int64)
        starts[:, len(lead) :] = plan.starts
        if lead:
            starts[:, 0] = self._places

        def read(span: tuple[Source, bytes, slice]) -> None:
            source, record, rows = span
            offset, *count = self._words[rows.start, start : start + 1 + kind.stacked].tolist()
            boxes = Boxes(starts[rows], lead + plan.box, addresses[rows])
            shape = (*count, *kind.shape)
            if kind.storage == "plain":
                options: dict[str, Any] = {"width": plan.width, "thread_count": self.threads}
                return read_plain(source, offset, shape, kind.itemsize, boxes, **options)
            table = self._layout.extra(record, field).view(np.int64)
            key = self._chunk_key(field, plan, int(self.indices[rows.start]))
            Chunked(source, plan, shape, table, key).read(boxes, self.threads)

        busy = len(addresses) * plan.nbytes * threads.DECODE_COST > threads.PIECE_BYTES
        at_once = threads.WAITING_THREADS if self._groups.files.remote else self.threads * busy
        threads.run(read, list(self._spans()), at_once or 1)

    def _chunk_key(self, field: int, plan: Plan, index: int) -> Hashable:
        """What tells a field's chunks from others in its file; None if each is wanted once only."""
        path = self._fields[field].path
        if plan.kind.stacked:
            shared = plan.kind.chunks[0] > 1
        else:
            shared = path.startswith("/") and len(self._groups) > len(self._groups.files)
        if not shared and sum(other.path == path for other in self._fields) == 1:
            return None
        return posixpath.join("/", self._groups.name(index), path), plan.width

    def _read_runs(self, offsets: Ints, sizes: Ints, addresses: Ints, width: int) -> None:
        if self._groups.files.remote:
            self._prefetch(offsets, sizes)

        def read(rows: slice) -> None:
            failed = _read_from_each(
                self.handles, offsets, sizes, addresses, width, rows.start, rows.stop
            )
            if failed >= 0:
                raise self.failure(failed, int(offsets[failed]) + int(sizes[failed]))

        if self.threads == 1:
            return read(slice(0, len(sizes)))
        threads.run(read, threads.split(len(sizes), int(sizes.sum()), self.threads), self.threads)

    def _prefetch(self, offsets: Ints, sizes: Ints) -> None:
        def fetch(file: tuple[Source, slice]) -> None:
            file[0].prefetch(offsets[file[1]].ravel(), sizes[file[1]].ravel())

        threads.run(fetch, list(self._files()), threads.WAITING_THREADS)

    def _read_heaps(
        self, plan: Plan, references: NDArray[Any], batch: Batch, name: str, positions: Ints
    ) -> None:
        if references.size != len(references):
            raise several_values(references.shape[1:])
        is_text, references = plan.kind.heap == "text", references.ravel()
        stored = np.dtype(np.uint8 if is_text else plan.kind.heap)
        offsets, sizes = np.empty((2, len(references)), np.int64)
        for source, rows in self._files():
            offsets[rows], sizes[rows] = heaps.locate(
                source, references[rows], plan.kind.base, stored.itemsize
            )
        native, ends = stored.newbyteorder("="), sizes.cumsum()
        data = buffers.empty((int(ends[-1]),), np.uint8, scratch=True)
        self._read_runs(offsets, sizes, address(data) + ends - sizes, swap_width(stored))
        values = data.view(native)
        ends = (ends // stored.itemsize).tolist()
        for position, start, stop in zip(positions.tolist(), [0, *ends], ends):
            value = values[start:stop]
            batch.put(name, position, decode(value.tobytes()) if is_text else value)

    def _read_with_h5py(self, field: int, batch: Batch, name: str, positions: Ints) -> None:
        for source, some in itertools.groupby(self._spans(), operator.itemgetter(0)):
            with open_hdf5(source) as h5:
                for _, _, rows in some:
                    sample = self._groups.name(int(self.indices[rows.start]))
                    places = self._places[rows] if self.kinds[field].stacked else None
                    asked = self._fields[field]
                    fallback.read(h5, source, sample, asked, places, batch, name, positions[rows])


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
