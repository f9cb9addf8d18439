"""Undoing HDF5's chunk filters: deflate, shuffle, fletcher32, LZF, and those in `plugins`."""

from collections.abc import Sequence

import numpy as np

from ..core.inflate import inflate
from ..core.jit import address_of, array_at, copy_bytes, kernel, stack_space
from ..core.shuffle import unshuffle
from ..core.syscalls import Bytes, Ints, read_at, swap_in_place
from .plugins import BITSHUFFLE, BLOSC, LZ4, ZSTANDARD, expand

DEFLATE, SHUFFLE, FLETCHER32, LZF = 1, 2, 3, 32000
UNREAD, DAMAGED, MISMATCH = -1, -2, -3


def step_of(number: int, values: Sequence[int]) -> tuple[int, int] | None:
    """A filter's number and the size of the items that it shuffles; None if we cannot undo it."""
    if number == SHUFFLE and values:
        return number, values[0]
    if number == BITSHUFFLE and values[4:5] == (2,) and values[2] < 256:  # with LZ4
        return number, values[2]
    return (number, 1) if number in (DEFLATE, FLETCHER32, LZF, BLOSC, LZ4, ZSTANDARD) else None


@kernel
def decode_chunks(
    entries: Ints, filters: Ints, fill: Bytes, targets: Ints, size: int, width: int, spare: Bytes
) -> tuple[int, int]:
    """Read chunks of ``size`` bytes to ``targets``, and reverse their words of ``width`` bytes.

    Args:
        entries: A row for each chunk. Columns 1 to 4 are its offset, its stored size or -1 if it
            is unwritten, its filter mask and its file's handle.
        filters: ``(filters, 2)``: the `step_of` each, in the order applied.
        fill: What an unwritten chunk repeats.
        spare: Two rows, each with room for a chunk at any stage.

    Returns:
        The chunk that failed and how, or ``(-1, 0)``.
    """
    counts = array_at(stack_space(16), 2, np.int64)
    for k in range(len(entries)):
        offset, length, skipped, handle = entries[k, 1], entries[k, 2], entries[k, 3], entries[k, 4]
        if length == -1:
            _repeat(fill, targets[k], size)
            swap_in_place(targets[k], size, width, 0)
            continue
        last = len(filters)  # the filter that writes to the target; checksums only shorten
        for step in range(len(filters) - 1, -1, -1):
            last = last if skipped >> step & 1 else step
        if last < len(filters) and filters[last, 0] == FLETCHER32:
            last = -1
        if not 0 <= length <= spare.shape[1] or (last == len(filters) and length != size):
            return k, DAMAGED
        side = 0
        at = targets[k] if last == len(filters) else address_of(spare)
        if not read_at(handle, at, length, offset):
            return k, UNREAD
        for step in range(len(filters) - 1, -1, -1):
            if skipped >> step & 1:
                continue
            data = array_at(at, length, np.uint8)
            if filters[step, 0] == FLETCHER32:
                if length < 4 or not _sums_agree(data):
                    return k, MISMATCH
                length -= 4
                continue
            side = 1 - side
            to = targets[k] if step == last else address_of(spare) + side * spare.shape[1]
            out = array_at(to, size if step == last else spare.shape[1], np.uint8)
            if filters[step, 0] == DEFLATE:
                length = inflate(False, at, length, to, len(out), counts)
            elif filters[step, 0] == LZF:
                length = _expand_lzf(data, out)
            elif filters[step, 0] != SHUFFLE:
                length = expand(filters[step, 0], filters[step, 1], at, length, to, len(out))
            elif length <= len(out):
                unshuffle(data, out, filters[step, 1])
            if not 0 <= length <= len(out):
                return k, DAMAGED
            at = to
        if length != size:
            return k, DAMAGED
        if at != targets[k]:
            copy_bytes(targets[k], at, size)
        swap_in_place(targets[k], size, width, 0)
    return -1, 0


@kernel
def _sums_agree(data: Bytes) -> bool:
    """Whether the last four bytes are the Fletcher checksum of the rest, as big-endian pairs."""
    size = len(data) - 4
    pairs = array_at(address_of(data), size >> 1, np.uint16)
    low = high = np.int64(0)
    for start in range(0, len(pairs), 1 << 16):
        block = pairs[start : start + (1 << 16)]
        total = weighted = np.int64(0)
        for i in range(len(block)):
            total += np.int64(block[i])
            weighted += np.int64(np.uint32(len(block) - i)) * np.int64(block[i])
        high, low = (high + len(block) * low + weighted) % 65535, (low + total) % 65535
    if size & 1:
        low += np.int64(data[size - 1])
        high += low
    # Modulo 65535, swapping the bytes of every pair swaps those of each sum. HDF5 accepts the sums
    # either way round, since its versions before 1.6.3 wrote them unswapped.
    stated = array_at(address_of(data) + size, 2, np.uint16)
    first, second = np.int64(stated[0]) % 65535, np.int64(stated[1]) % 65535
    swapped = (low << 8) % 65535 == first and (high << 8) % 65535 == second
    return swapped or (low % 65535 == first and high % 65535 == second)


@kernel
def _expand_lzf(data: Bytes, out: Bytes) -> int:
    """The bytes written, or -1 if the stream is damaged or too long."""
    source, target, at, to = address_of(data), address_of(out), np.int64(0), np.int64(0)
    while at < len(data):
        control = np.int64(data[np.uint64(at)])
        at += 1
        if control < 32:
            length = control + 1
            if at + 32 <= len(data) and to + 32 <= len(out):
                copy_bytes(target + to, source + at, 32)  # of a constant size, so not a call
            elif at + length <= len(data) and to + length <= len(out):
                copy_bytes(target + to, source + at, length)
            else:
                return -1
            at += length
        else:
            length = (control >> 5) + 2
            if at + (length == 9) >= len(data):
                return -1
            if length == 9:
                length += np.int64(data[np.uint64(at)])
                at += 1
            back = ((control & 31) << 8) + np.int64(data[np.uint64(at)]) + 1
            at += 1
            if back > to or to + length > len(out):
                return -1
            if back >= 8 and to + length + 8 <= len(out):
                for i in range(to, to + length, 8):
                    copy_bytes(target + i, target + i - back, 8)
            else:
                for i in range(to, to + length):
                    out[np.uint64(i)] = out[np.uint64(i - back)]
        to += length
    return int(to)


@kernel
def _repeat(element: Bytes, target: int, size: int) -> None:
    done = min(len(element), size)
    copy_bytes(target, address_of(element), done)
    while done < size:
        copy_bytes(target + done, target, min(done, size - done))
        done *= 2
