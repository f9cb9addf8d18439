"""Reading evenly spaced rows, from any number of files, in one kernel call.

A *span* says where some rows are: those of a table, or of a box in an array. A *plan* says which
bytes of each row go where. The kernel opens each file itself, copies from its mapping or its
inflated bytes if it has those, and checks that it is still the version that the span is for.
"""

import contextlib
import itertools
import mmap
import os
import resource

import numpy as np
from numba import types

from . import mapped, syscalls, threads
from .errors import DataError
from .files import FileList
from .held import HeldFiles
from .jit import address_of, copy_bytes, kernel, prefetch_once, stack_space
from .mapped import ADDRESS, INODE, KEPT, MTIME, READ, SIZE, copy_swapped, prefetch_run
from .source import LocalSource, Source
from .syscalls import Bytes, Ints, read_at, read_swapped, swap_in_place

# A span starts with its file's number and stamp (SIZE, MTIME, INODE). From byte START it has PLANES
# planes, PITCH apart, of ROWS rows, STRIDE apart and LENGTH long. Their columns are those of the
# plan from COLUMN on, and they fill the rows of each target from FIRST on.
FILE = 0
START, PLANES, PITCH, ROWS, STRIDE, LENGTH, COLUMN, FIRST, SPAN_WORDS = range(INODE + 1, INODE + 10)
# A column is BYTES at OFFSET in a row, in words of WIDTH to swap and xor with FLIP. A plan's
# columns are in the order of their offsets.
OFFSET, BYTES, WIDTH, FLIP = range(4)

_BY_NAME = -1  # in place of a handle
_FAILED, _WOULD_MAP = -1, -2
_SCRATCH_BYTES = 1 << 16
_CALL_BYTES = 2048  # as many could be copied in the time of one more system call
_PIECE_BYTES = 256  # copied between requests for the same piece of the next row
_HUGE_PAGE, _WINDOW_BYTES = 2 << 20, 32 << 20
_NO_MAPS, _NONE_HELD = np.empty((0, KEPT + 1), np.int64), np.empty(0, np.int64)
_madvise = syscalls.external(
    "madvise", syscalls.libc.madvise, types.int32(types.int64, types.int64, types.int32)
)


def read_spans(
    files: FileList,
    spans: Ints,
    plan: Ints,
    targets: Ints,
    *,
    columns: int,
    nbytes: int,
    thread_count: int,
    source: Source | None = None,
) -> bool:
    """Copy cells to each column's address in ``targets``, end to end and in native byte order.

    Args:
        columns: How many of the plan's columns a span has.
        nbytes: About how many bytes that makes in all.
        source: The spans' one file, if it is open already. Then a failure raises.

    Returns:
        False if a file could not be read by its name, or has changed.
    """
    maps, handle = files.maps, _BY_NAME if source is None else source.handle
    settled = len(maps.mappings) == len(maps.table) and not maps.passing
    if len(spans) == 1 or (settled and len(maps.table) == 1):
        order = np.arange(len(spans))
    else:
        order = (spans[:, FILE] << 36 | spans[:, START] >> 12).argsort()
    table, held = _NO_MAPS, _NONE_HELD
    if source is None:
        table = maps.table
        if isinstance(files, HeldFiles) and files.rooms:
            held, _alive = files.addresses(spans[:, : INODE + 1])
            if None in _alive:
                return False
    elif handle < 0:
        low, high = plan[0, OFFSET], (plan[:, OFFSET] + plan[:, BYTES]).max()
        source.prefetch(spans[:, START] + low, (spans[:, ROWS] - 1) * spans[:, STRIDE] + high - low)
    # A guard costs more than it saves on a few rows.
    many = len(spans) >= mapped.FEWEST_RUNS
    guarded = source is None and bool(maps.mappings) and (many or _many_rows(spans))
    least_kept = 2 if not guarded else 1 if maps.resting else 0
    outcomes = []

    def read(part: Ints) -> None:
        job = files.names, files.starts, table, held, spans, part, plan, targets, handle, columns
        outcomes.append(maps.guard(_read, *job, least_kept) if guarded else _read(*job, least_kept))

    before = _usage() if source is None and not settled and (many or maps.passing) else None
    if before and maps.cold:
        _announce(files, spans, plan)
    if thread_count == 1 or nbytes < threads.PIECE_BYTES:
        read(order)
    else:
        pieces = threads.split(len(spans), nbytes, thread_count)
        threads.run(read, [order[piece] for piece in pieces], thread_count)
    if _FAILED in outcomes or (guarded and maps.lost):
        if source is not None:
            raise source.failure(int((spans[:, START] + spans[:, ROWS] * spans[:, STRIDE]).max()))
        maps.lost = True
        return False
    if _WOULD_MAP in outcomes:
        map_files(files, spans)
    elif before:
        faults, blocks = (now - then for now, then in zip(_usage(), before))
        maps.cold = blocks > 0 and hasattr(os, "posix_fadvise")
        if faults * 4 > sum(outcomes) > 0:
            maps.resting = 256  # the system maps these files in pages too small to beat reading
    maps.resting -= maps.resting > 0
    return True


def _many_rows(spans: Ints) -> bool:
    return bool(len(spans)) and spans.item(PLANES) * spans.item(ROWS) >= mapped.FEWEST_RUNS


def _usage() -> tuple[int, int]:
    """This process's page faults so far, and the blocks that it has read from storage."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt, usage.ru_inblock


def _announce(files: FileList, spans: Ints, plan: Ints) -> None:
    """Ask the system for all the rows at once, rather than wait for storage row by row."""
    low, high = int(plan[:, OFFSET].min()), int((plan[:, OFFSET] + plan[:, BYTES]).max())
    spans = spans[files.maps.table[spans[:, FILE], KEPT] == 0]
    for file, own in itertools.groupby(sorted(spans.tolist()), lambda span: span[FILE]):
        with contextlib.suppress(DataError, OSError), LocalSource(files.location(file)) as source:
            for start, planes, pitch, rows, stride, length in (it[START:COLUMN] for it in own):
                size = min(length, high) - low
                if stride - size < mmap.PAGESIZE:
                    rows, size = min(rows, 1), (rows - 1) * stride + size
                for plane, row in itertools.product(range(planes), range(rows * (size > 0))):
                    at = start + plane * pitch + row * stride + low
                    os.posix_fadvise(source.handle, at, size, os.POSIX_FADV_WILLNEED)


def map_files(files: FileList, spans: Ints) -> None:
    """Map those of the spans' files that it would pay to."""
    maps = files.maps
    for file, span in {int(span[FILE]): span for span in spans}.items():
        if _would_map(maps.table[file], span):
            with contextlib.suppress(DataError), files.open(file) as source:
                if source.handle >= 0:
                    maps.consider(file, source, _has_short_runs(span))


@kernel
def _has_short_runs(span: Ints) -> bool:
    apart = span[LENGTH] < span[STRIDE] and span[PLANES] * span[ROWS] >= mapped.FEWEST_RUNS
    return apart and span[LENGTH] <= mapped.LONGEST_RUN


@kernel
def _would_map(entry: Ints, span: Ints) -> bool:
    if entry[KEPT] or entry[READ] < 0:
        return False
    return entry[READ] >= span[SIZE] or (not entry[ADDRESS] and _has_short_runs(span))


@kernel
def _read(
    names: Bytes, starts: Ints, maps: Ints, held: Ints, spans: Ints, order: Ints, plan: Ints,
    targets: Ints, handle: int, columns: int, least_kept: int,
) -> int:  # fmt: skip
    """Returns `_FAILED`, `_WOULD_MAP`, or how many rows came from mappings that are not kept."""
    scratch, fd = stack_space(_SCRATCH_BYTES), handle
    would_map, passed, low, high = False, 0, 0, 0  # the pages from low to high are to be let go
    for i in range(len(order)):
        k, after = order[i], order[min(i + 1, len(order) - 1)]
        span, following, inflated = spans[k], spans[after], held[k] if len(held) else 0
        rows, stride, column, good = span[ROWS], span[STRIDE], span[COLUMN], True
        cells, homes = plan[column : column + columns], targets[column : column + columns]
        if fd == _BY_NAME:
            fd = syscalls.open_path(address_of(names) + starts[span[FILE]])
            if fd < 0:
                return _FAILED
        base = inflated or _address(maps, span, least_kept)
        for plane in range(span[PLANES]):
            start, first = span[START] + plane * span[PITCH], span[FIRST] + plane * rows
            if not base:
                good &= _read_rows(fd, start, rows, stride, cells, homes, first, scratch)
                continue
            ahead = span[PITCH]
            if plane + 1 == span[PLANES]:
                ahead = held[after] if inflated else _address(maps, following, least_kept)
                ahead += following[START] - base - start
            _copy_rows(base + start, rows, stride, cells, homes, first, ahead)
            if not inflated and not maps[span[FILE], KEPT]:
                low = min(low, start) if high else start
                high, passed = max(high, start + rows * stride), passed + rows
                if high - low > _WINDOW_BYTES:
                    high = _let_go(base, low, high, span[SIZE])
        if len(maps) and not inflated:
            maps[span[FILE], READ] += span[PLANES] * rows * span[LENGTH]
            would_map |= _would_map(maps[span[FILE]], span)
        last = i + 1 == len(order) or following[FILE] != span[FILE] or not good
        if handle == _BY_NAME and (last or not _same_version(following, span)):
            if high:
                high = _let_go(maps[span[FILE], ADDRESS], low, high, span[SIZE])
            good = good and syscalls.stamp_of(fd) == (span[SIZE], span[MTIME], span[INODE])
            syscalls.close(fd)
            fd = _BY_NAME
        if not good:
            return _FAILED
    return _WOULD_MAP if would_map else passed


@kernel
def _same_version(a: Ints, b: Ints) -> bool:
    return a[SIZE] == b[SIZE] and a[MTIME] == b[MTIME] and a[INODE] == b[INODE]


@kernel
def _address(maps: Ints, span: Ints, least_kept: int) -> int:
    """Where a span's file is mapped, or 0 if that version of it is not."""
    if not len(maps) or maps[span[FILE], KEPT] < least_kept:
        return 0
    entry = maps[span[FILE]]
    address = entry[ADDRESS]
    return address if address and _same_version(entry, span) else 0


@kernel
def _let_go(base: int, low: int, high: int, size: int) -> int:
    """Stop counting some pages of a mapping, and those mapped along with them, as our memory."""
    low = max(low - _HUGE_PAGE, 0) & -_HUGE_PAGE
    _madvise(base + low, min(high + 2 * _HUGE_PAGE, size) - low, mmap.MADV_DONTNEED)
    return 0


@kernel
def _copy_rows(
    at: int, rows: int, stride: int, plan: Ints, targets: Ints, first: int, ahead: int
) -> None:
    """Cells of the rows ``at`` an address, while those ``ahead`` of them load into the cache."""
    step = rows if len(plan) == 1 else syscalls.CACHE_BYTES // max(stride, 1)
    for row in range(0, rows, max(step, 1)):
        count = min(max(step, 1), rows - row)
        for k in range(len(plan)):
            size, width, flip = plan[k, BYTES], plan[k, WIDTH], plan[k, FLIP]
            target = targets[k] + (first + row) * size
            source = at + row * stride + plan[k, OFFSET]
            if count == 1 or size == stride:
                for done in range(0, count * size, _PIECE_BYTES):
                    piece = min(_PIECE_BYTES, count * size - done)
                    for line in range(0, piece, 64):
                        prefetch_once(source + ahead + done + line)
                    copy_swapped(target + done, source + done, piece, width, flip)
            elif size == 4 or size == 8:
                _spread(target, source, size, stride, count)
                swap_in_place(target, count * size, width, flip)
            else:
                lead = min(mapped.AHEAD // max(size, 1), 32, count)
                for r in range(count):
                    later = (r + lead) * stride + (ahead - count * stride) * (r + lead >= count)
                    prefetch_run(source + later, size if lead else 0)
                    copy_swapped(target + r * size, source + r * stride, size, width, flip)


@kernel
def _spread(target: int, source: int, size: int, stride: int, count: int) -> None:
    """The two usual sizes are spelled out, so that their copies need no call."""
    for row in range(count):
        if size == 4:
            copy_bytes(target + row * 4, source + row * stride, 4)
        else:
            copy_bytes(target + row * 8, source + row * stride, 8)


@kernel
def _read_rows(
    handle: int, start: int, rows: int, stride: int, plan: Ints, targets: Ints, first: int,
    scratch: int,
) -> bool:  # fmt: skip
    """Neighbouring cells are read together and then spread. A lone one goes to its target."""
    if len(plan) == 1 and plan[0, BYTES] == stride:
        target, width, flip = targets[0] + first * stride, plan[0, WIDTH], plan[0, FLIP]
        return read_swapped(handle, target, rows * stride, start, width, flip)
    step = _SCRATCH_BYTES // max(stride, 1) if stride <= 2 * _CALL_BYTES else 1
    for row in range(0, rows, step):
        count, at, left = min(step, rows - row), start + row * stride, 0
        while left < len(plan):
            low, right = plan[left, OFFSET], left + 1
            high = low + plan[left, BYTES]
            while right < len(plan):
                stop = max(high, plan[right, OFFSET] + plan[right, BYTES])
                far = step == 1 and plan[right, OFFSET] - high >= _CALL_BYTES
                if far or stop - low > _SCRATCH_BYTES:
                    break
                high, right = stop, right + 1
            if count == 1 and right == left + 1:
                size, width, flip = plan[left, BYTES], plan[left, WIDTH], plan[left, FLIP]
                target = targets[left] + (first + row) * size
                if not read_swapped(handle, target, size, at + low, width, flip):
                    return False
            elif read_at(handle, scratch, (count - 1) * stride + high - low, at + low):
                some = slice(left, right)
                _copy_rows(scratch - low, count, stride, plan[some], targets[some], first + row, 0)
            else:
                return False
            left = right
    return True


@kernel
def owner_of(firsts: Ints, index: int) -> int:
    """The last ``k`` with ``firsts[k] <= index``, where ``firsts`` ends with the total."""
    low, high = 0, len(firsts) - 1
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if firsts[middle] <= index else (low, middle)
    return low
