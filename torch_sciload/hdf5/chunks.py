"""Chunked datasets: the table of where their chunks lie, and reading boxes by it."""

import math
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import h5py
import numpy as np
from h5py import h5d

from ..core import buffers, threads
from ..core.batch import Shape
from ..core.boxes import Boxes, read_blocks
from ..core.errors import DataError
from ..core.jit import array_at, kernel
from ..core.source import address
from ..core.syscalls import Bytes, Ints
from . import filters
from .fields import MOST_BYTES, Kind, Plan
from .files import is_versioned
from .opened import Opened

KEPT_BYTES = 64 << 20
_ENTRY_BYTES = 400  # what keeping a chunk costs beside its values
_OFFSET, _SIZE, _SAMPLE = 1, 2, 5  # columns of an entry


def describe(dataset: Any, creation: Any, kind: Kind, base: int) -> Kind | None:
    """A dataset's kind with its chunks, filters and fill value; None if only h5py can read it."""
    pipeline = [creation.get_filter(k) for k in range(creation.get_nfilters())]
    steps: Any = tuple(filters.step_of(number, values) for number, _, values, _ in pipeline)
    shape, chunks = dataset.shape, dataset.chunks
    if math.prod(chunks) * kind.itemsize > MOST_BYTES or math.prod(_grid(shape, chunks)) >> 40:
        raise DataError(
            f"its shape {shape} in chunks of {chunks} is past the limits of "
            f"{MOST_BYTES >> 30} GiB a chunk and 2**40 chunks. Check the file."
        )
    own_fill = creation.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    own_fill &= creation.get_fill_time() != h5d.FILL_TIME_NEVER
    if (
        None in steps
        or not hasattr(dataset.id, "chunk_iter")
        or (base and h5py.version.hdf5_version_tuple < (1, 14, 6))  # offsets may lack ``base``
        or (own_fill and (kind.heap or dataset.dtype.shape))
    ):
        return None
    fill = np.array(dataset.fillvalue, dataset.dtype).tobytes() if own_fill else b""
    return kind._replace(storage="chunked", chunks=chunks, filters=steps, fill=fill.hex())


def table(identifier: Any, shape: Shape, chunks: Shape) -> bytes:
    """The written chunks in ascending order, as int64: number, offset, size and filter mask."""
    flat: list[int] = []
    identifier.chunk_iter(lambda it: flat.extend((it[2], it[3], it[1], *it[0])))
    listed = np.array(flat, np.int64).reshape(-1, 3 + len(shape))
    rows = np.empty((len(listed), 4), np.int64)
    if not _number(listed, np.array([shape, chunks], np.int64), rows):
        rows = rows[rows[:, 0].argsort()]
        if rows[0, 0] < 0 or not np.diff(rows[:, 0]).all():
            raise DataError(
                "its table has a chunk twice, or outside the array. Get a whole copy of the file."
            )
    return rows.tobytes()


def _grid(shape: Shape, chunks: Shape) -> list[int]:
    return [-(-size // chunk) for size, chunk in zip(shape, chunks)]


class Chunked:
    """A chunked field of some samples, as one array whose first axis stands for their tables.

    Args:
        tables: The address of each sample's `table`, after its length.
        shared: Whether a chunk may serve other samples or fields, and so is worth keeping.
    """

    def __init__(self, samples: Opened, plan: Plan, tables: Ints, shared: bool) -> None:
        self._samples, self._plan, self._tables, self._shared = samples, plan, tables, shared
        self._held: dict[int, dict[Any, Bytes]] = {}

    def read(self, addresses: Ints) -> None:
        """Read each sample's box to its address. Each chunk is decoded once."""
        samples, plan, kind = self._samples, self._plan, self._plan.kind
        everyone = np.arange(count := len(addresses))
        if plan.box == kind.shape == kind.chunks[kind.stacked :]:  # one chunk holds a sample
            height = kind.chunks[0] if kind.stacked else 1
            numbers = samples.places // height if kind.stacked else np.zeros(count, np.int64)
            entries = self._find(everyone, numbers)
            if not kind.filters and (entries[:, _SIZE] == height * plan.nbytes).all():
                offsets = entries[:, _OFFSET] + samples.places % height * plan.nbytes
                return samples.read_runs(
                    offsets, np.full(count, plan.nbytes), addresses, plan.width
                )
            if not self._shared and len(set(samples.indices.tolist())) == count:
                self._announce(entries)
                cost, pieces = count * plan.nbytes * threads.DECODE_COST, 4 * samples.threads
                return threads.run(
                    lambda some: self._decode(entries[some], addresses[some], plan.nbytes),
                    threads.split(count, cost, pieces if samples.threads > 1 else 1),
                    samples.threads,
                )
        shape = (int(samples.places.max()) + 1,) * kind.stacked + kind.shape
        starts = np.empty((count, 1 + len(shape)), np.int64)
        starts[:, 0], starts[:, 1] = samples.units.searchsorted(samples.units), samples.places
        starts[:, 1 + kind.stacked :] = plan.starts
        boxes = Boxes(starts, (1,) * (1 + kind.stacked) + plan.box, addresses)
        each = math.prod(_grid(shape, kind.chunks))

        def decode(numbers: Ints, needed: Ints, out: Bytes) -> Ints:
            entries, size = self._find(*np.divmod(numbers, each)), out.shape[1]
            if self._shared:
                return self._decode_kept(entries, size)
            self._decode(entries, targets := np.arange(len(out)) * size + address(out), size)
            return targets

        def announce(numbers: Ints) -> None:
            self._announce(self._find(*np.divmod(numbers, each)))

        read_blocks(
            (count, *shape), (1, *kind.chunks), kind.itemsize, boxes, decode, padded=True,
            thread_count=samples.threads, announce=announce if samples.remote else None,
        )  # fmt: skip

    def _find(self, members: Ints, numbers: Ints) -> Ints:
        """The `filters.decode_chunks` entry of a chunk of each of these samples."""
        entries = np.empty((len(numbers), 6), np.int64)
        _search(self._tables, self._samples.handles, members, numbers, entries)
        return entries

    def _announce(self, entries: Ints) -> None:
        if self._samples.remote:
            written = entries[entries[:, _SIZE] >= 0]
            self._samples.prefetch(written[:, _OFFSET], written[:, _SIZE], written[:, _SAMPLE])

    def _decode_kept(self, entries: Ints, size: int) -> Ints:
        """The address of each chunk's values, decoding only those that the process lacks."""
        kind, listed = self._plan.kind, entries.tolist()
        alike = kind.filters, kind.fill, size, self._plan.width
        sources = [self._samples.source(entry[_SAMPLE]) for entry in listed]
        keys = [(it.name, it.stamp, entry[_OFFSET], alike) for it, entry in zip(sources, listed)]
        arrays = _kept.find(keys)
        if missing := {key: k for k, key in enumerate(keys) if key not in arrays}:
            fresh = {key: buffers.empty((size,), np.uint8, scratch=True) for key in missing}
            targets = np.array(list(map(address, fresh.values())))
            self._decode(entries[list(missing.values())], targets, size)
            _kept.store({key: fresh[key] for key, k in missing.items() if is_versioned(sources[k])})
            arrays |= fresh
        self._held[threading.get_ident()] = arrays  # until this thread has copied from them
        return np.array([address(arrays[key]) for key in keys])

    def _decode(self, entries: Ints, targets: Ints, size: int) -> None:
        plan = self._plan
        # A filter may enlarge what it cannot shrink, though not by this much.
        spare = buffers.empty((2, size + size // 4 + 1024), np.uint8, scratch=True)
        failed, how = filters.decode_chunks(
            entries, plan.filters, plan.fill, targets, size, plan.width, spare
        )
        if how:
            number, offset, length, _, _, sample = entries[failed].tolist()
            if how == filters.UNREAD:
                raise self._samples.source(sample).failure(offset + length)
            cause = "fails its checksum" if how == filters.MISMATCH else "cannot be decompressed"
            raise DataError(
                f"chunk {number:,}, at byte {offset:,}, {cause}. Get a whole copy of the file."
            )


@kernel
def _number(listed: Ints, sizes: Ints, rows: Ints) -> bool:
    """Number chunks by their corners, or -1 if outside. True if all are inside, and ascend."""
    ascending, last = True, -1
    for k in range(len(listed)):
        number, inside = 0, True
        for axis in range(sizes.shape[1]):
            size, chunk, corner = sizes[0, axis], sizes[1, axis], listed[k, 3 + axis]
            number = number * ((size + chunk - 1) // chunk) + corner // chunk
            inside &= 0 <= corner < size
        rows[k, 0] = number if inside else -1
        rows[k, 1], rows[k, 2], rows[k, 3] = listed[k, 0], listed[k, 1], listed[k, 2]
        ascending, last = ascending and rows[k, 0] > last, rows[k, 0]
    return ascending


@kernel
def _search(tables: Ints, handles: Ints, members: Ints, numbers: Ints, entries: Ints) -> None:
    for k in range(len(numbers)):
        at, number = tables[members[k]], numbers[k]
        rows = array_at(at + 8, array_at(at, 1, np.int64)[0] >> 3, np.int64)
        count = len(rows) >> 2
        low, high = 0, min(count, number + 1)
        if high > number and rows[4 * number] == number:  # as when every chunk is written
            low = high = number
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if rows[4 * middle] < number else (low, middle)
        written = low < count and rows[4 * low] == number
        for column in range(1, 4):
            entries[k, column] = rows[4 * low + column] if written else -1
        entries[k, 0], entries[k, 4], entries[k, 5] = number, handles[members[k]], members[k]


class _Kept:
    """The decoded chunks used last, up to `KEPT_BYTES`."""

    def __init__(self) -> None:
        self._chunks: OrderedDict[Hashable, Bytes] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def find(self, keys: Sequence[Hashable]) -> dict[Any, Bytes]:
        with self._lock:
            found = {key: self._chunks[key] for key in keys if key in self._chunks}
            for key in found:
                self._chunks.move_to_end(key)
        return found

    def store(self, arrays: dict[Any, Bytes]) -> None:
        with self._lock:
            for key, array in arrays.items():
                if self._chunks.setdefault(key, array) is array:
                    self._bytes += len(array) + _ENTRY_BYTES
            while self._bytes > KEPT_BYTES:
                self._bytes -= len(self._chunks.popitem(last=False)[1]) + _ENTRY_BYTES


_kept = _Kept()


def forget() -> None:
    """Drop the decoded chunks that this process keeps."""
    global _kept
    _kept = _Kept()


os.register_at_fork(after_in_child=forget)
