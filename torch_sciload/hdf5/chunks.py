"""Chunked datasets: the table of where their chunks lie, and reading boxes by it."""

import dataclasses
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import h5py
import numpy as np
from h5py import h5d

from ..core import buffers, threads
from ..core.boxes import Boxes, read_blocks
from ..core.errors import DataError
from ..core.source import Source, address
from ..core.syscalls import Bytes, Ints
from . import filters
from .fields import MOST_BYTES, Kind, Plan
from .files import is_versioned

KEPT_BYTES = 64 << 20
_ENTRY_BYTES = 400  # what keeping a chunk costs beside its values


def describe(dataset: Any, creation: Any, kind: Kind, base: int) -> tuple[Kind, bytes] | None:
    """A dataset's kind and chunk table, or None if only h5py can read it.

    The table is the ascending numbers of the written chunks, then each one's offset, stored size
    and filter mask, all as int64.
    """
    pipeline = [creation.get_filter(k) for k in range(creation.get_nfilters())]
    grid = [-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks)]
    if math.prod(dataset.chunks) * kind.itemsize > MOST_BYTES or math.prod(grid) >> 62:
        raise DataError(
            f"its shape {dataset.shape} in chunks of {dataset.chunks} is past the limits of "
            f"{MOST_BYTES >> 30} GiB a chunk and 2**62 chunks. Check the file."
        )
    own_fill = creation.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    own_fill &= creation.get_fill_time() != h5d.FILL_TIME_NEVER
    if (
        any(number not in filters.KNOWN for number, *_ in pipeline)
        or not hasattr(dataset.id, "chunk_iter")
        or (base and h5py.version.hdf5_version_tuple < (1, 14, 6))  # offsets may lack ``base``
        or (own_fill and (kind.heap or dataset.dtype.shape))
    ):
        return None
    found: list[Any] = []
    dataset.id.chunk_iter(found.append)
    corners = np.array([chunk[0] for chunk in found], np.int64).reshape(len(found), len(grid))
    entries = np.array([(c.byte_offset, c.size, c.filter_mask) for c in found], np.int64)
    if not ((corners >= 0) & (corners < dataset.shape)).all():
        raise DataError("its table has a chunk outside the array. Get a whole copy of the file.")
    numbers = corners // dataset.chunks @ [math.prod(grid[k + 1 :]) for k in range(len(grid))]
    order = numbers.argsort()
    if not np.diff(numbers[order]).all():
        raise DataError("its table of chunks lists one twice. Get a whole copy of the file.")
    fill = np.array(dataset.fillvalue, dataset.dtype).tobytes() if own_fill else b""
    steps = tuple((number, values[0] if values else 0) for number, _, values, _ in pipeline)
    kind = kind._replace(storage="chunked", chunks=dataset.chunks, filters=steps, fill=fill.hex())
    return kind, numbers[order].tobytes() + entries[order].tobytes()


@dataclasses.dataclass(slots=True)
class Chunked:
    """One chunked dataset of an open file.

    Attributes:
        shape: With any axis of rows.
        key: If a chunk serves several samples or fields, what it is kept under within its file.
    """

    source: Source
    plan: Plan
    shape: tuple[int, ...]
    table: Ints
    key: Hashable
    _held: dict[int, list[Bytes]] = dataclasses.field(default_factory=dict)

    def read(self, boxes: Boxes, thread_count: int) -> None:
        """Fill the boxes, which lie within the dataset. Each chunk is decoded once."""
        kind = self.plan.kind
        if boxes.shape[1:] == kind.chunks[1:] == self.shape[1:]:
            height = 1 if kind.stacked else self.shape[0]
            if boxes.shape[0] == kind.chunks[0] == height and self.key is None:
                if self._read_whole_chunks(boxes, thread_count):
                    return
            elif kind.stacked and not kind.filters and self._read_unfiltered(boxes, thread_count):
                return
        keep = self.key is not None and is_versioned(self.source)
        read_blocks(
            self.shape, kind.chunks, kind.itemsize, boxes,
            self._decode_kept if keep else self._decode_group,
            padded=True, thread_count=thread_count,
            announce=self._announce if self.source.handle < 0 else None,
        )  # fmt: skip

    def _find(self, numbers: Ints) -> tuple[Ints, Any]:
        """The entries of the chunks that were written, and which those are; None for all."""
        count = len(self.table) // 4
        listed, entries = self.table[:count], self.table[count : 4 * count].reshape(count, 3)
        if count == math.prod(-(-a // b) for a, b in zip(self.shape, self.plan.kind.chunks)):
            return entries.take(numbers, 0), None
        places = listed.searchsorted(numbers)
        written = places < listed.searchsorted(numbers, "right")
        return entries[places[written]], None if written.all() else written

    def _announce(self, numbers: Ints) -> None:
        entries, _ = self._find(numbers)
        self.source.prefetch(entries[:, 0], entries[:, 1])

    def _read_whole_chunks(self, boxes: Boxes, thread_count: int) -> bool:
        """Decode each box, which is one chunk, in place. False if a chunk is wanted twice."""
        numbers, size = boxes.starts[:, 0], self.plan.nbytes
        if len(set(numbers.tolist())) < len(numbers):
            return False
        if self.source.handle < 0:
            self._announce(numbers)

        def read(some: slice) -> None:
            self._decode(numbers[some], boxes.addresses[some], size)

        cost = len(numbers) * size * (threads.DECODE_COST if self.plan.kind.filters else 1)
        pieces = 4 * thread_count if thread_count > 1 else 1  # chunks differ in cost
        threads.run(read, threads.split(len(numbers), cost, pieces), thread_count)
        return True

    def _read_unfiltered(self, boxes: Boxes, thread_count: int) -> bool:
        """Read rows out of larger chunks. False if some chunk is absent or of the wrong size."""
        plan, height = self.plan, self.plan.kind.chunks[0]
        numbers, within = np.divmod(boxes.starts[:, 0], height)
        entries, written = self._find(numbers)
        if written is not None or (entries[:, 1] != height * plan.nbytes).any():
            return False
        offsets, sizes = entries[:, 0] + within * plan.nbytes, np.full(len(numbers), plan.nbytes)

        def read(piece: slice) -> None:
            self.source.read_runs(offsets[piece], sizes[piece], boxes.addresses[piece], plan.width)

        pieces = threads.split(len(sizes), len(sizes) * plan.nbytes, thread_count)
        threads.run(read, pieces, thread_count)
        return True

    def _decode_group(self, numbers: Ints, needed: Ints, out: Bytes) -> None:
        start, size = address(out), out.shape[1]
        self._decode(numbers, np.arange(start, start + size * len(numbers), size), size)

    def _decode_kept(self, numbers: Ints, needed: Ints, out: Bytes) -> Ints:
        subject = self.source.name, self.source.stamp, self.key
        size = out.shape[1]
        arrays = _kept.find(subject, numbers.tolist())
        if missing := [k for k, array in enumerate(arrays) if array is None]:
            fresh = [buffers.empty((size,), np.uint8, scratch=True) for _ in missing]
            self._decode(numbers[missing], np.array(list(map(address, fresh))), size)
            _kept.store(subject, numbers[missing].tolist(), fresh)
            for k, array in zip(missing, fresh):
                arrays[k] = array
        self._held[threading.get_ident()] = arrays  # until this thread has copied from them
        return np.array([address(array) for array in arrays])

    def _decode(self, numbers: Ints, targets: Ints, size: int) -> None:
        kind, source = self.plan.kind, self.source
        entries, written = self._find(numbers)
        if written is not None:
            blank = np.frombuffer(bytes.fromhex(kind.fill) or bytes(kind.itemsize), np.uint8)
            blank = blank.reshape(-1, self.plan.width)[:, ::-1].ravel()
            filters.fill_chunks(targets[~written], size, blank)
            numbers, targets = numbers[written], targets[written]
        # A filter may enlarge what it cannot shrink, though not by this much.
        spare = buffers.empty((2, size + size // 4 + 1024), np.uint8, scratch=True)
        failed, how = filters.decode_chunks(
            source.handle, entries, self.plan.filters, targets, size, self.plan.width, spare,
            np.empty(2, np.int64),
        )  # fmt: skip
        if how == filters.UNREAD:
            raise source.failure(int(entries[failed, 0]) + int(entries[failed, 1]))
        if how:
            cause = "fails its checksum" if how == filters.MISMATCH else "cannot be decompressed"
            raise DataError(
                f"chunk {numbers[failed]:,}, at byte {entries[failed, 0]:,}, {cause}. "
                "Get a whole copy of the file."
            )


class _Kept:
    """The decoded chunks used last, up to `KEPT_BYTES`."""

    def __init__(self) -> None:
        self._chunks: OrderedDict[Hashable, Bytes] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def find(self, subject: Hashable, numbers: list[int]) -> list[Any]:
        with self._lock:
            found = [self._chunks.get((subject, number)) for number in numbers]
            for number, array in zip(numbers, found):
                if array is not None:
                    self._chunks.move_to_end((subject, number))
        return found

    def store(self, subject: Hashable, numbers: list[int], arrays: list[Bytes]) -> None:
        with self._lock:
            for number, array in zip(numbers, arrays):
                if self._chunks.setdefault((subject, number), array) is array:
                    self._bytes += len(array) + _ENTRY_BYTES
            while self._bytes > KEPT_BYTES:
                self._bytes -= len(self._chunks.popitem(last=False)[1]) + _ENTRY_BYTES


_kept = _Kept()


def forget() -> None:
    """Drop the decoded chunks that this process keeps."""
    global _kept
    _kept = _Kept()


os.register_at_fork(after_in_child=forget)
