"""Reading boxes out of an array on disk: whole images, rows, planes, crops and cutouts.

The array is plain (`read_plain`), or a grid of separately compressed blocks (`read_blocks`), as
FITS tiles and HDF5 chunks are.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from . import buffers, mapped, threads
from .jit import copy_bytes, kernel
from .source import Source, address
from .syscalls import CACHE_BYTES, Bytes, Ints

_GROUP_BYTES = 2 * CACHE_BYTES
_MOST_RUNS = 1 << 16


class Boxes(NamedTuple):
    """Boxes of one shape, each to be read into a C-contiguous array of that shape.

    A box may reach beyond the array. That part of its destination is left as it is.
    """

    starts: Ints  # (boxes, ndim), C-contiguous
    shape: tuple[int, ...]
    addresses: Ints

    @classmethod
    def whole(cls, shape: tuple[int, ...], address: int) -> "Boxes":
        """The one box that is a whole array."""
        return cls(np.zeros((1, len(shape)), np.int64), shape, np.array([address]))

    def part(self, chosen: slice) -> "Boxes":
        """Some of the boxes."""
        return Boxes(self.starts[chosen], self.shape, self.addresses[chosen])


def read_plain(
    source: Source,
    offset: int,
    shape: Sequence[int],
    itemsize: int,
    boxes: Boxes,
    *,
    width: int = 1,
    flip: int = 0,
    thread_count: int = 1,
    growth: int = 1,
    finish: Callable[[Ints, Ints], object] | None = None,
) -> None:
    """Read boxes of the C-ordered array at ``offset``, swapping as `Source.read_runs` does.

    ``finish(addresses, sizes)`` converts runs of bytes where they were read. It has room to make
    each ``growth`` times as long.
    """
    source.require(offset, math.prod(shape) * itemsize)
    box_bytes, count = math.prod(boxes.shape) * itemsize, len(boxes.starts)
    if not box_bytes:
        return
    run_axis = len(shape) - 1  # the axes from here on are contiguous in the file and in a box
    while run_axis > 0 and boxes.shape[run_axis] == shape[run_axis]:
        if boxes.starts[:, run_axis].any():
            break
        run_axis -= 1
    runs_a_box = math.prod(boxes.shape[:run_axis])
    run_bytes = box_bytes // runs_a_box
    # Large runs are cut up, so that even one box keeps every thread busy.
    longest = 1 << 62 if thread_count == 1 or source.handle < 0 else threads.PIECE_BYTES
    runs_a_box *= -(-run_bytes // longest)
    sizes = _sizes(tuple(shape), boxes.shape)

    def read(runs: Ints) -> None:
        if runs_a_box == 1 or not mapped.read_runs(source, runs, run_bytes, width, flip):
            source.read_runs(runs[0], runs[1], runs[2], width, flip)
        if finish is not None:
            finish(runs[2], runs[1])

    step = max(1, _MOST_RUNS // runs_a_box)
    for first in range(0, count, step):
        some = boxes if count <= step else boxes.part(slice(first, first + step))
        runs = buffers.empty((3, len(some.starts) * runs_a_box), np.int64, scratch=True)
        found = _list_runs(
            some.starts, some.addresses, sizes, itemsize, growth, offset, run_axis, longest, runs
        )
        nbytes = len(some.starts) * box_bytes
        if thread_count == 1 or source.handle < 0 or nbytes < threads.PIECE_BYTES:
            read(runs[:, :found])
        else:
            pieces = threads.split(found, nbytes, thread_count)
            threads.run(read, [runs[:, piece] for piece in pieces], thread_count)


@functools.lru_cache(256)
def _sizes(shape: tuple[int, ...], box: tuple[int, ...]) -> Ints:
    return np.array([shape, box], np.int64).reshape(2, -1)


@kernel
def _list_runs(
    starts: Ints,
    addresses: Ints,
    sizes: Ints,
    itemsize: int,
    growth: int,
    offset: int,
    run_axis: int,
    longest: int,
    runs: Ints,
) -> int:
    """Write each run's offset, size and address into ``runs``. Returns their number."""
    ndim, unit = sizes.shape[1], itemsize
    for axis in range(run_axis + 1, ndim):
        unit *= sizes[0, axis]
    length, extent = (sizes[0, run_axis], sizes[1, run_axis]) if ndim else (1, 1)
    # The axis before the runs is walked in the inner loop, and those before it are decoded.
    height, rows = (sizes[0, run_axis - 1], sizes[1, run_axis - 1]) if run_axis > 0 else (1, 1)
    planes, found = 1, 0
    for axis in range(run_axis - 1):
        planes *= sizes[1, axis]
    for box in range(len(starts)):
        left = starts[box, run_axis] if ndim else 0
        top = starts[box, run_axis - 1] if run_axis > 0 else 0
        low, high = max(left, 0), min(left + extent, length)
        for plane in range(planes):
            rest, place, stride, inside = plane, 0, 1, low < high
            for axis in range(run_axis - 2, -1, -1):
                index = starts[box, axis] + rest % sizes[1, axis]
                inside &= 0 <= index < sizes[0, axis]
                rest, place = rest // sizes[1, axis], place + index * stride
                stride *= sizes[0, axis]
            for row in range(max(0, -top), min(rows, height - top) if inside else 0):
                at = offset + ((place * height + top + row) * length + low) * unit
                to = addresses[box] + ((plane * rows + row) * extent + low - left) * unit * growth
                done, size = 0, (high - low) * unit
                while done < size:
                    runs[0, found], runs[2, found] = at + done, to + done * growth
                    runs[1, found] = min(longest, size - done)
                    found, done = found + 1, done + longest
    return found


def read_blocks(
    shape: Sequence[int],
    block_shape: Sequence[int],
    itemsize: int,
    boxes: Boxes,
    decode: Callable[[Ints, Ints, Bytes], Ints | None],
    *,
    padded: bool,
    thread_count: int = 1,
    announce: Callable[[Ints], object] | None = None,
) -> None:
    """Read boxes of an array that is stored in blocks, decoding each block that they touch once.

    Args:
        decode: ``decode(numbers, needed, out)`` puts the final values of block ``numbers[k]`` in
            ``out[k]``, which has a whole block's bytes. It may stop after the first ``needed[k]``
            values. Blocks are numbered in C order. It is called on the threads, with ascending
            numbers, for a cache-sized group at a time. It may instead return the address of each
            block's values, which it keeps alive.
        padded: Whether blocks at an edge are stored at full size, rather than cut to the array.
        announce: Called first with the numbers of all blocks needed.
    """
    grid = np.array([shape, block_shape, boxes.shape, shape, shape], np.int64)
    touched = math.prod(
        min((extent + block - 2) // block + 1, -(-size // block))
        for size, block, extent in zip(shape, block_shape, boxes.shape)
    )
    if not touched or 0 in boxes.shape:
        return
    pairs = np.empty((3, len(boxes.starts) * touched), np.int64)
    pairs = pairs[:, : _list_pairs(boxes.starts, grid, padded, pairs)]
    order = pairs[0].argsort(kind="stable")
    blocks = np.empty((3, len(order) + 1), np.int64)
    count = _list_blocks(pairs[0], pairs[2], order, blocks)
    numbers, needed, firsts = blocks[0, :count], blocks[1, :count], blocks[2]
    if announce is not None:
        announce(numbers)
    block_bytes = math.prod(block_shape) * itemsize
    sharing = len(threads.split(count, count * block_bytes * threads.DECODE_COST, thread_count))
    step = max(1, min(_GROUP_BYTES // block_bytes, -(-count // sharing)))

    def read(first: int) -> None:
        last = min(first + step, count)
        out = buffers.empty((step, block_bytes), np.uint8, scratch=True)[: last - first]
        decoded = decode(numbers[first:last], needed[first:last], out)
        if decoded is None:
            decoded = np.arange(start := address(out), start + out.nbytes, block_bytes)
        _scatter(
            decoded, numbers[first:last], firsts[first : last + 1], order, pairs[1], boxes.starts,
            boxes.addresses, grid.copy(), itemsize, padded,
        )  # fmt: skip

    threads.run(read, range(0, count, step), thread_count if sharing > 1 else 1)


_ARRAY, _BLOCK, _BOX, _LOW, _SPAN = range(5)  # rows of a grid; the last two are working space


@kernel
def _list_pairs(starts: Ints, grid: Ints, padded: bool, pairs: Ints) -> int:
    """List each block that a box touches: its number, the box, and the values needed of it."""
    ndim, found = grid.shape[1], 0
    for box in range(len(starts)):
        touched = 1
        for axis in range(ndim):
            low = max(starts[box, axis], 0)
            high = min(starts[box, axis] + grid[_BOX, axis], grid[_ARRAY, axis])
            grid[_LOW, axis] = low // grid[_BLOCK, axis]
            grid[_SPAN, axis] = (high - 1) // grid[_BLOCK, axis] + 1 - grid[_LOW, axis]
            touched *= grid[_SPAN, axis] if low < high else 0
        for k in range(touched):
            rest, number, stride, last, inner = k, 0, 1, 0, 1
            for axis in range(ndim - 1, -1, -1):
                size, block = grid[_ARRAY, axis], grid[_BLOCK, axis]
                index = grid[_LOW, axis] + rest % grid[_SPAN, axis]
                rest //= grid[_SPAN, axis]
                number, stride = number + index * stride, stride * ((size + block - 1) // block)
                stored = block if padded else min(block, size - index * block)
                reach = min(starts[box, axis] + grid[_BOX, axis] - index * block, stored)
                last, inner = last + (reach - 1) * inner, inner * stored
            pairs[0, found], pairs[1, found], pairs[2, found] = number, box, last + 1
            found += 1
    return found


@kernel
def _list_blocks(numbers: Ints, needed: Ints, order: Ints, blocks: Ints) -> int:
    """List each distinct block: its number, the values needed, and its first place in ``order``."""
    count = 0
    for k in range(len(order)):
        if count == 0 or numbers[order[k]] != blocks[0, count - 1]:
            blocks[0, count], blocks[1, count], blocks[2, count] = numbers[order[k]], 0, k
            count += 1
        blocks[1, count - 1] = max(blocks[1, count - 1], needed[order[k]])
    blocks[2, count] = len(order)
    return count


@kernel
def _scatter(
    decoded: Ints,
    numbers: Ints,
    firsts: Ints,
    order: Ints,
    box_of: Ints,
    starts: Ints,
    addresses: Ints,
    grid: Ints,
    itemsize: int,
    padded: bool,
) -> None:
    """Copy what each decoded block shares with each of its boxes."""
    ndim = grid.shape[1]
    for k in range(len(numbers)):
        for place in range(firsts[k], firsts[k + 1]):
            box, rest = box_of[order[place]], numbers[k]
            source, target = decoded[k], addresses[box]
            source_step = target_step = run = itemsize
            outer, runs = ndim, 1  # axes before `outer` are walked; the rest make one run
            for axis in range(ndim - 1, -1, -1):
                size, block, start = grid[_ARRAY, axis], grid[_BLOCK, axis], starts[box, axis]
                across = (size + block - 1) // block
                corner, rest = rest % across * block, rest // across
                low = max(corner, start)
                span = min(corner + block, start + grid[_BOX, axis], size) - low
                source += (low - corner) * source_step
                target += (low - start) * target_step
                if outer == axis + 1 and run == source_step == target_step:
                    outer, run = axis, run * span
                else:
                    runs *= span
                grid[_SPAN, axis], grid[_LOW, axis] = span, source_step
                source_step *= block if padded else min(block, size - corner)
                target_step *= grid[_BOX, axis]
            for r in range(runs):
                rest, at, to, target_step = r, source, target, itemsize
                for axis in range(ndim - 1, -1, -1):
                    if axis < outer:
                        index, rest = rest % grid[_SPAN, axis], rest // grid[_SPAN, axis]
                        at, to = at + index * grid[_LOW, axis], to + index * target_step
                    target_step *= grid[_BOX, axis]
                copy_bytes(to, at, run)
