"""Reading the cells of a batch's rows, across all its files, straight into their outputs."""

import contextlib
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core import buffers, syscalls, threads
from ..core.batch import Column
from ..core.errors import DataError
from ..core.files import FileList
from ..core.jit import address_of, copy_bytes, kernel, prefetch, stack_space, subkernel
from ..core.mapped import MOST_MAPPED_BYTES, Mapped, copy_swapped
from ..core.source import Source, address
from ..core.syscalls import Bytes, Ints, read_at, read_swapped, swap_in_place
from .fields import BadCell, Field, bits_of, physical, text_of

# A *span* is one sample's rows: their file and its stamp, where they are, and where its heap is.
FILE, SIZE, MTIME, INODE, START, ROWS, HEAP, END = range(8)
_OFFSET, _BYTES, _WIDTH, _FLIP, _TARGET = range(5)  # of a column, in a plan

_BY_NAME = -1  # in place of a handle: the kernel opens each file
_SCRATCH_BYTES = 1 << 16
_CALL_BYTES = 2048  # as many could be copied in the time of one more system call
_MOST_SHARED_BYTES = 1 << 30  # by which cells that overlap may exceed their heap
_MOST_MAPPED_FILES = 4096
_PIECE_BYTES = 256  # copied between requests for the same piece of the next row
_NOWHERE, _FIRST = np.empty((0, INODE + 1), np.int64), np.zeros(1, np.int64)


class Unread(Exception):
    """A file could not be opened or read by its name, or has changed."""


class Resident:
    """A dataset's files, mapped once this process has read an epoch's worth of them.

    Copying from a mapping takes a third of the time of a read. But the first touch of a page costs
    as much as one, and off a cold disk far more, so only data that is read again is worth mapping.
    """

    def __init__(self) -> None:
        self._served = 0
        self._maps: tuple[Mapped, Ints] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Resident, ()

    def maps(self, count: int, epoch: int, files: FileList, index: Ints) -> Any:
        """Count samples. Gives None, or the files and for each its address and stamp."""
        self._served += count
        if epoch < self._served <= epoch + count and not files.remote:
            if len(files) > _MOST_MAPPED_FILES or index[:, SIZE].sum() > MOST_MAPPED_BYTES:
                return None
            mapped, places = Mapped(), np.zeros((len(files), INODE + 1), np.int64)
            for number in range(len(files)):
                with contextlib.suppress(DataError, OSError), files.open(number) as source:
                    places[number] = mapped.add(source), *stamp_of(source)
            self._maps = mapped, places
        return self._maps


def stamp_of(source: Source) -> list[int]:
    """A source's stamp in int64, as kernels see it: an inode is unsigned."""
    return [(value + 2**63) % 2**64 - 2**63 for value in source.stamp]


class Reading(NamedTuple):
    """Some spans, of tables that are alike. With no ``source``, they are read by file name."""

    files: FileList
    source: Source | None
    spans: Ints
    threads: int
    maps: tuple[Mapped, Ints] | None = None


class Layout:
    """The chosen columns of any table that has this row.

    Args:
        fields: The column of each output.
        stride: The bytes in a row.
        fills: By output, what a null becomes.
        whole: Whether a sample has an axis of rows.
    """

    def __init__(
        self, fields: Mapping[str, Field], stride: int, fills: Mapping[str, Any], whole: bool
    ) -> None:
        self._fields = dict(sorted(fields.items(), key=lambda item: item[1].offset))
        self._stride, self._fills, self._whole = stride, fills, whole
        self._forms = [_stored_form(field) for field in self._fields.values()]
        self._bytes = sum(field.size for field in fields.values())
        self._as_stored = {name for name, it in fields.items() if it.plain and name not in fills}
        self._plan = np.array(
            [
                (field.offset, field.size, _word(dtype), 0 if field.in_heap else field.flip, 0)
                for field, (_, dtype) in zip(self._fields.values(), self._forms)
            ]
        )

    def read(self, reading: Reading) -> dict[str, Column]:
        """Each output, with an item for each span. A `BadCell` counts the spans' rows."""
        spans, whole = reading.spans, self._whole
        total = int(spans[:, ROWS].sum()) if whole else len(spans)
        stored = [buffers.empty((total, *shape), dtype) for shape, dtype in self._forms]
        plan = self._plan.copy()
        for k, cells in enumerate(stored):
            plan[k, _TARGET] = address(cells)
        _gather(reading, self._stride, plan, total * self._bytes)
        outputs: dict[str, Any] = dict(zip(self._fields, stored))
        for name, field in self._fields.items():
            try:
                if whole or name not in self._as_stored:
                    fill = self._fills.get(name)
                    outputs[name] = self._output(field, outputs[name], fill, reading)
            except BadCell as error:
                raise BadCell(error.args[0], f"column {field.name!r}: {error.args[1]}") from None
        return outputs

    def _output(self, field: Field, cells: NDArray[Any], fill: Any, reading: Reading) -> Column:
        counts = reading.spans[:, ROWS]
        values: Column
        if field.letter == "A" and fill is not None:
            raise BadCell(0, "it is text, which has no nulls. Leave it out of nulls=.")
        if field.in_heap:
            values = _from_heap(field, cells, fill, reading)
        elif field.letter == "A":
            values, lines = text_of(cells), math.prod(field.shape[:-1])
            if lines > 1:
                values = ["\n".join(values[k : k + lines]) for k in range(0, len(values), lines)]
        elif field.letter == "X":
            values = bits_of(cells, field.shape)
        else:
            values = physical(field, cells, fill)
        if not self._whole:
            return values
        tables = _split(values, counts)
        if field.letter == "A":
            return ["\n".join(table) for table in tables]
        if isinstance(values, list):
            firsts = counts.cumsum() - counts
            return [_stacked(table, first, values[0]) for table, first in zip(tables, firsts)]
        return tables


def _stored_form(field: Field) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of what a row holds."""
    if field.in_heap:
        return (2,), np.dtype("u4" if field.size == 8 else "i8")
    if field.ascii or field.letter == "X":
        return (field.size,), np.dtype("u1")
    return field.shape, field.dtype


def _word(dtype: np.dtype[Any]) -> int:
    return dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize


def _split(values: Column, counts: Ints) -> Column:
    """Consecutive pieces of these lengths: one array if they are equal, or else a list."""
    lengths = counts.tolist()
    if isinstance(values, np.ndarray) and len(set(lengths)) < 2:
        return values.reshape(len(lengths), max(lengths, default=0), *values.shape[1:])
    return [values[a:b] for a, b in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def _stacked(cells: list[Any], first: int, like: NDArray[Any]) -> NDArray[Any]:
    for k, cell in enumerate(cells):
        if len(cell) != len(cells[0]):
            raise BadCell(
                first + k,
                f"it has {len(cell)} values and row 0 has {len(cells[0])}, which one tensor cannot "
                "hold. Use samples='rows', or leave it out of columns=.",
            )
    return np.stack(cells) if cells else np.empty((0, 0, *like.shape[1:]), like.dtype)


def _from_heap(field: Field, descriptors: NDArray[Any], fill: Any, reading: Reading) -> Column:
    """The cells of a variable-length column: each is read as a table of its elements."""
    spans, itemsize = reading.spans, field.dtype.itemsize
    cells = spans.repeat(spans[:, ROWS], 0)
    lengths, offsets = descriptors.astype(np.int64).T
    counts = -(-lengths // 8) if field.letter == "X" else lengths
    room, inner = cells[:, END] - cells[:, HEAP], math.prod(field.shape[1:])
    inside = (lengths > 0) & (offsets >= 0) & (counts <= (room - offsets) // itemsize)
    if len(bad := np.flatnonzero(~inside & (lengths != 0))):
        raise BadCell(int(bad[0]), "its values lie outside the heap. Get a good copy of the file.")
    if inner != 1 and len(bad := np.flatnonzero(lengths % inner if inner < 1 << 62 else lengths)):
        raise BadCell(int(bad[0]), f"{lengths[bad[0]]} values do not fit TDIM. Correct the header.")
    heaps = (spans[:, END] - spans[:, HEAP]).sum()
    if counts.sum(dtype=float) * itemsize > heaps + _MOST_SHARED_BYTES:
        raise BadCell(0, "its cells overlap, past the limit of 1 GiB. Use samples='rows'.")
    cells[:, START], cells[:, ROWS] = cells[:, HEAP] + offsets, counts
    values = buffers.empty((int(counts.sum()),), field.dtype)
    plan = np.array([(0, itemsize, _word(field.dtype), field.flip, address(values))])
    _gather(reading._replace(spans=cells), itemsize, plan, values.nbytes)
    if field.letter == "A":
        return [text_of(cell)[0] for cell in _split(values, counts)]
    if field.letter == "X":
        bits = [bits_of(cell[None], (n,))[0] for cell, n in zip(_split(values, counts), lengths)]
        return _split(np.concatenate([np.empty(0, bool), *bits]), lengths)
    try:
        values = physical(field, values, fill)
    except BadCell as error:
        cell = counts.cumsum().searchsorted(error.args[0], "right")
        raise BadCell(int(cell), error.args[1]) from None
    return _split(values.reshape(-1, *field.shape[1:]), counts // inner)


def _gather(reading: Reading, stride: int, plan: Ints, nbytes: int) -> None:
    """Copy columns of the spans' rows to their targets, end to end and in native byte order."""
    files, source, spans, workers, maps = reading
    if source is not None and source.handle < 0:
        low, high = plan[0, _OFFSET], (plan[:, _OFFSET] + plan[:, _BYTES]).max()
        source.prefetch(spans[:, START] + low, (spans[:, ROWS] - 1) * stride + high - low)
    handle = _BY_NAME if source is None else source.handle
    order = firsts = _FIRST
    if len(spans) != 1:
        order, firsts = spans[:, FILE].argsort(kind="stable"), spans[:, ROWS].cumsum()
        firsts -= spans[:, ROWS]
    where = handle, files.names, files.starts, _NOWHERE if maps is None else maps[1]

    def read(part: Ints) -> None:
        if (k := _read_spans(*where, spans, part, firsts, stride, plan)) >= 0:
            raise source.failure(spans[k, START] + spans[k, ROWS] * stride) if source else Unread

    def guarded(part: Ints) -> None:
        if maps is None:
            read(part)
        elif not maps[0].guard(read, part):
            raise Unread

    if workers == 1 or nbytes < threads.PIECE_BYTES:
        return guarded(order)
    threads.run(guarded, [order[it] for it in threads.split(len(spans), nbytes, workers)], workers)


@kernel
def _read_spans(
    handle: int, names: Bytes, starts: Ints, maps: Ints, spans: Ints, order: Ints, firsts: Ints,
    stride: int, plan: Ints,
) -> int:  # fmt: skip
    """Returns a span that could not be read, or -1. A file's spans are together in ``order``."""
    scratch, fd = stack_space(_SCRATCH_BYTES), handle
    for i in range(len(order)):
        k, good = order[i], True
        span, following = spans[k], spans[order[min(i + 1, len(order) - 1)]]
        if fd == _BY_NAME:
            fd = syscalls.open_path(address_of(names) + starts[span[FILE]])
            if fd < 0:
                return k
        at = _address(maps, span)
        if at:
            ahead = _address(maps, following) - at
            _copy_rows(at, span[ROWS], stride, plan, firsts[k], ahead)
        else:
            good = _read_rows(fd, span[START], span[ROWS], stride, plan, firsts[k], scratch)
        if handle == _BY_NAME and (
            i + 1 == len(order) or following[FILE] != span[FILE] or not good
        ):
            good = good and syscalls.stamp_of(fd) == (span[SIZE], span[MTIME], span[INODE])
            syscalls.close(fd)
            fd = _BY_NAME
        if not good:
            return k
    return -1


@subkernel
def _address(maps: Ints, span: Ints) -> int:
    """Where a span's rows are mapped, or 0 if that version of its file is not."""
    if not len(maps):
        return 0
    found = maps[span[FILE]]
    same = (found[SIZE], found[MTIME], found[INODE]) == (span[SIZE], span[MTIME], span[INODE])
    return found[0] + span[START] if same else 0


@subkernel
def _copy_rows(at: int, rows: int, stride: int, plan: Ints, first: int, ahead: int) -> None:
    """Cells of the rows ``at`` an address, while those ``ahead`` of them load into the cache."""
    step = max(syscalls.CACHE_BYTES // max(stride, 1), 1)
    for row in range(0, rows, step):
        count = min(step, rows - row)
        for column in plan:
            size, width, flip = column[_BYTES], column[_WIDTH], column[_FLIP]
            target = column[_TARGET] + (first + row) * size
            source = at + row * stride + column[_OFFSET]
            if count == 1 or size == stride:
                done = 0
                while done + _PIECE_BYTES < count * size:
                    for line in range(0, _PIECE_BYTES, 64):
                        prefetch(source + ahead + done + line)
                    copy_swapped(target + done, source + done, _PIECE_BYTES, width, flip)
                    done += _PIECE_BYTES
                prefetch(source + ahead + done)
                copy_swapped(target + done, source + done, count * size - done, width, flip)
            else:
                _spread(target, source, size, stride, count)
                swap_in_place(target, count * size, width, flip)


@subkernel
def _read_rows(
    handle: int, start: int, rows: int, stride: int, plan: Ints, first: int, scratch: int
) -> bool:
    """Neighbouring cells are read together and then spread. A lone one goes to its target."""
    if len(plan) == 1 and plan[0, _BYTES] == stride:
        target, width, flip = plan[0, _TARGET] + first * stride, plan[0, _WIDTH], plan[0, _FLIP]
        return read_swapped(handle, target, rows * stride, start, width, flip)
    step = _SCRATCH_BYTES // max(stride, 1) if stride <= 2 * _CALL_BYTES else 1
    for row in range(0, rows, step):
        count, at, left = min(step, rows - row), start + row * stride, 0
        while left < len(plan):
            low, right = plan[left, _OFFSET], left + 1
            high = low + plan[left, _BYTES]
            while right < len(plan):
                stop = max(high, plan[right, _OFFSET] + plan[right, _BYTES])
                far = step == 1 and plan[right, _OFFSET] - high >= _CALL_BYTES
                if far or stop - low > _SCRATCH_BYTES:
                    break
                high, right = stop, right + 1
            if count == 1 and right == left + 1:
                column = plan[left]
                size, width, flip = column[_BYTES], column[_WIDTH], column[_FLIP]
                target = column[_TARGET] + (first + row) * size
                if not read_swapped(handle, target, size, at + low, width, flip):
                    return False
            elif read_at(handle, scratch, (count - 1) * stride + high - low, at + low):
                _copy_rows(scratch - low, count, stride, plan[left:right], first + row, 0)
            else:
                return False
            left = right
    return True


@subkernel
def _spread(target: int, source: int, size: int, stride: int, count: int) -> None:
    """The usual sizes are spelled out, so that their copies need no call."""
    if size == 4:
        for row in range(count):
            copy_bytes(target + row * 4, source + row * stride, 4)
    elif size == 8:
        for row in range(count):
            copy_bytes(target + row * 8, source + row * stride, 8)
    else:
        for row in range(count):
            copy_bytes(target + row * size, source + row * stride, size)
