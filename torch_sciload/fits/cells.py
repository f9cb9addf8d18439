"""Reading the cells of a batch's rows, across all its files, straight into their outputs."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core import buffers
from ..core.batch import Column
from ..core.files import FileList
from ..core.source import Source, address
from ..core.spans import FIRST, LENGTH, ROWS, SPAN_WORDS, START, STRIDE, read_spans
from ..core.syscalls import Ints
from .fields import BadCell, Field, bits_of, physical, text_of

HEAP, END = SPAN_WORDS, SPAN_WORDS + 1  # a sample's span is followed by where its heap is
_MOST_SHARED_BYTES = 1 << 30  # by which cells that overlap may exceed their heap


class Unread(Exception):
    """A file could not be opened or read by its name, or has changed."""


class Reading(NamedTuple):
    """Some spans, of tables that are alike. With no ``source``, they are read by file name."""

    files: FileList
    source: Source | None
    spans: Ints
    threads: int

    def into(self, plan: Ints, targets: list[NDArray[Any]], nbytes: int) -> None:
        """Copy each of the plan's columns to its target."""
        if not read_spans(
            self.files, self.spans, plan, np.array(list(map(address, targets))),
            columns=len(plan), nbytes=nbytes, thread_count=self.threads, source=self.source,
        ):  # fmt: skip
            raise Unread


class Layout:
    """The chosen columns of any table that has this row.

    Args:
        fields: The column of each output.
        fills: By output, what a null becomes.
        whole: Whether a sample has an axis of rows.
    """

    def __init__(self, fields: Mapping[str, Field], fills: Mapping[str, Any], whole: bool) -> None:
        self._fields = dict(sorted(fields.items(), key=lambda item: item[1].offset))
        self._fills, self._whole = fills, whole
        self._forms = [_stored_form(field) for field in self._fields.values()]
        self._bytes = sum(field.size for field in fields.values())
        self._unfinished = [n for n, it in fields.items() if whole or n in fills or not it.plain]
        self._plan = np.array(
            [
                (field.offset, field.size, _word(dtype), 0 if field.in_heap else field.flip)
                for field, (_, dtype) in zip(self._fields.values(), self._forms)
            ]
        )

    def read(self, reading: Reading) -> dict[str, Column]:
        """Each output, with an item for each span. A `BadCell` counts the spans' rows."""
        spans, whole = reading.spans, self._whole
        total = int(spans[:, ROWS].sum()) if whole else len(spans)
        stored = [buffers.empty((total, *shape), dtype) for shape, dtype in self._forms]
        reading.into(self._plan, stored, total * self._bytes)
        outputs: dict[str, Any] = dict(zip(self._fields, stored))
        for name in self._unfinished:
            field = self._fields[name]
            try:
                outputs[name] = self._output(field, outputs[name], self._fills.get(name), reading)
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
    cells[:, STRIDE], cells[:, LENGTH] = itemsize, itemsize
    cells[:, FIRST] = counts.cumsum() - counts
    values = buffers.empty((int(counts.sum()),), field.dtype)
    plan = np.array([(0, itemsize, _word(field.dtype), field.flip)])
    reading._replace(spans=cells).into(plan, [values], values.nbytes)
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
