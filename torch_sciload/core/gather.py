"""A shortcut for samples that are boxes of plain arrays: rows, planes, crops and cutouts.

Once a format has read from a *unit* (a file of rows, or the bands of a mosaic) in its general way,
it tells `Gather` where the arrays are. Later batches are read with no Python for each file.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import threads
from .batch import Batch, Shape
from .files import FileList
from .jit import array_at, kernel
from .source import Source, address
from .spans import FIRST, SPAN_WORDS, START, map_files, owner_of, read_spans
from .syscalls import Ints

# What is known of a part is its first span; how many rows of its target a sample fills; and for
# each coordinate of a sample, the bytes that a step moves and the most steps that stay inside.
_EACH, _MOVES = SPAN_WORDS, SPAN_WORDS + 1
_MOST_NOTES = 1 << 16
_UNFIT = -1
_NONE, _NO_STARTS = np.empty(0, np.int64), np.empty((0, 1), np.int64)


class Part(NamedTuple):
    """A box of the C-ordered array at ``offset``. An output's parts fill a sample end to end.

    Attributes:
        name, shape, dtype: The output, and the shape and native dtype of one sample of it.
        source: The open file, from `FileList.open`.
        array, box: Their shapes, with as many axes as each other.
        axis: The first of the axes along which a sample's coordinates move the box. With None,
            every sample of the unit has the same box.
        width, flip: As for `Source.read_runs`.
        corner: Where the box is at coordinates of 0. By default, at the array's start.
    """

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    source: Source
    offset: int
    array: Shape
    box: Shape
    axis: int | None
    width: int = 1
    flip: int = 0
    corner: Shape = ()


class _Form(NamedTuple):
    """What the parts of all units must share."""

    outputs: list[tuple[str, Shape, np.dtype[Any]]]  # of each part
    columns: list[tuple[int, int, int, int]]


class Gather:
    """Reads the samples of the ``units`` that it has learnt, each placed by ``axes`` coordinates.

    What it knows belongs to one process. Threads may share it.
    """

    def __init__(self, files: FileList, units: int, axes: int = 1) -> None:
        self._files, self._units, self._axes = files, units, axes
        self._notes: tuple[Ints, list[Ints]] = np.zeros(units, np.int64), []  # by address
        self._forms: list[tuple[_Form, Ints, int]] = []  # the first one counts

    def __reduce__(self) -> tuple[Any, ...]:
        return Gather, (self._files, self._units, self._axes)

    def knows(self, unit: int) -> bool:
        """Whether `learn` has been called for this unit, since one of its files last changed."""
        return bool(self._notes[0][unit])

    def learn(self, unit: int, parts: Sequence[Part]) -> None:
        """Note a unit's parts. With none, or any that this cannot read, it is always left over."""
        if len(self._notes[1]) >= _MOST_NOTES:
            self._notes = np.zeros(self._units, np.int64), []
        addresses, notes = self._notes
        addresses[unit] = _UNFIT
        rows, form, filled = [], _Form([], []), dict[str, int]()
        for column, part in enumerate(parts):
            if (note := _note(part, self._axes, column, filled.get(part.name, 0))) is None:
                return
            rows.append(note[0])
            form.outputs.append(part[:3])
            form.columns.append((0, note[1], part.width, part.flip))
            filled[part.name] = filled.get(part.name, 0) + _nbytes(part.box, part.dtype)
        if not parts or any(filled[part.name] != _nbytes(part.shape, part.dtype) for part in parts):
            return
        if not self._forms:
            self._forms.append((form, np.array(form.columns), sum(filled.values())))
        if form == self._forms[0][0]:
            notes.append(noted := np.array(rows))
            addresses[unit] = address(noted)
            map_files(self._files, noted)

    def read(self, batch: Batch, units: Ints, starts: Ints) -> Ints:
        """Read the sample at each position, given its unit and its ``(size, axes)`` coordinates.

        Returns:
            The positions left for the general way: those of units that are not learnt, boxes that
            reach beyond an array, and all of them if a file has changed or cannot be read.
        """
        return self._read(batch, units, starts, _NONE)

    def read_rows(self, batch: Batch, indices: Ints, firsts: Ints) -> Ints:
        """`read`, where unit ``k`` has the samples from ``firsts[k]`` up to ``firsts[k + 1]``."""
        return self._read(batch, indices, _NO_STARTS, firsts)

    def _read(self, batch: Batch, keys: Ints, starts: Ints, firsts: Ints) -> Ints:
        notes, size = self._notes, batch.size
        if not notes[1]:
            return np.arange(size)
        form, plan, nbytes = self._forms[0]
        spans, left = np.empty((size * len(plan), SPAN_WORDS), np.int64), np.empty(size, np.int64)
        if count := _list_spans(notes[0], keys, starts, firsts, spans, left):
            if count == size:
                return left
            spans = spans[: -count * len(plan)]
        blocks = [batch.block(*output) for output in form.outputs]
        targets = [address(block) for block in blocks if block is not None]
        if len(targets) == len(blocks) and read_spans(
            self._files, spans, plan, np.array(targets),
            columns=1, nbytes=nbytes * size, thread_count=batch.threads,
        ):  # fmt: skip
            return left[:count] if count else _NONE
        notes[0][firsts.searchsorted(keys, "right") - 1 if len(firsts) else keys] = 0
        for name, _, _ in form.outputs:  # the files may now have other shapes
            batch.discard(name)
        return np.arange(size)


def _nbytes(shape: Shape, dtype: np.dtype[Any]) -> int:
    return math.prod(shape) * dtype.itemsize


def _note(part: Part, axes: int, column: int, filled: int) -> tuple[list[int], int] | None:
    """What is known of a part, and the length of its rows. None if it is not for `Gather`."""
    source, ndim = part.source, len(part.array)
    corner, nbytes = part.corner or (0,) * ndim, _nbytes(part.box, part.dtype)
    spare = [length - box - at for length, box, at in zip(part.array, part.box, corner)]
    inside = 0 <= part.offset <= source.size - _nbytes(part.array, part.dtype)
    # A large box goes the general way, which cuts it up among the threads.
    if source.listed is None or not inside or not 0 < nbytes <= 4 * threads.PIECE_BYTES:
        return None
    strides = [_nbytes(part.array[axis + 1 :], part.dtype) for axis in range(ndim)]
    walk = [(part.dtype.itemsize, 1)]  # counts and strides, from the innermost
    for count, stride in zip(part.box[::-1], strides[::-1]):
        if stride == math.prod(walk[-1]):
            walk[-1] = walk[-1][0] * count, walk[-1][1]
        elif count > 1:
            walk.append((count, stride))
    (length, _), rows, planes, *more = *walk, *[(1, walk[0][0])] * (3 - len(walk))
    each, ragged = divmod(_nbytes(part.shape, part.dtype), length)
    if more or ragged or filled % length or min([*spare, *corner], default=0) < 0:
        return None
    start = part.offset + sum(at * stride for at, stride in zip(corner, strides))
    span = [source.listed[1], *source.stamp, start, *planes, *rows, length, column]
    moves = [(0, 1 << 62)] * axes if part.axis is None else list(zip(strides, spare))[part.axis :]
    return [*span, filled // length, each, *itertools.chain(*moves[:axes])], length


@kernel
def _list_spans(
    notes: Ints, keys: Ints, starts: Ints, firsts: Ints, spans: Ints, left: Ints
) -> int:
    """Write the spans of the samples that can be read. Returns how many are ``left``."""
    parts, axes, found, count = len(spans) // len(keys), starts.shape[1], 0, 0
    words = _MOVES + 2 * axes
    for position in range(len(keys)):
        unit = owner_of(firsts, keys[position]) if len(firsts) else keys[position]
        noted = notes[unit]
        inside = noted != 0 and noted != _UNFIT
        for part in range(parts * inside):
            note, span = array_at(noted + 8 * words * part, words, np.int64), spans[found + part]
            for word in range(SPAN_WORDS):
                span[word] = note[word]
            span[FIRST] += position * note[_EACH]
            for axis in range(axes):
                steps = keys[position] - firsts[unit] if len(firsts) else starts[position, axis]
                inside &= 0 <= steps <= note[_MOVES + 2 * axis + 1]
                span[START] += steps * note[_MOVES + 2 * axis]
        if inside:
            found += parts
        else:
            left[count], count = position, count + 1
    return count
