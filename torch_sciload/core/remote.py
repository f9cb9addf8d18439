"""Files in object stores: which ranges to ask for, and the bytes that have come."""

import asyncio
import bisect
import contextlib
import ctypes
import gc
import hashlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from . import buffers, threads
from .errors import DataError
from .files import public
from .jit import copy_bytes, kernel
from .source import Source, VirtualSource, address
from .stores import REQUESTS, expand, open_object
from .syscalls import Bytes, Ints, swap_in_place

__all__ = ["RemoteSource", "collector_paused", "expand"]

_HEAD_BYTES = 32 << 10  # fetched on opening: most headers, and the whole of a small stamp
_PART_BYTES = 2 << 20  # a longer range is fetched in parts, at once
_FREE_GAP = 2 << 10  # costs less than the headers of a second request
_LONGEST_GAP = 256 << 10
_SPARE_BYTES = 256 << 20  # the most that is fetched as gaps, or kept from earlier reads


class _Held(NamedTuple):
    """Stretches of a file. None lies within another, so starts and stops both ascend."""

    starts: list[int]
    stops: list[int]
    addresses: list[int]
    arrays: list[Bytes]


class RemoteSource(VirtualSource):
    """A file at an fsspec URL. Opening takes one round trip, and each `prefetch` one more.

    All its bytes are of one version of the file, or it raises. If the store states no versions,
    ``stamp[1]`` is 0.
    """

    def __init__(self, location: str, options: Mapping[str, Any]) -> None:
        self._object = open_object(location, options)
        head, size, self._version = self._object.get(0, _HEAD_BYTES)
        # The first bytes count too: a server's dates are in whole seconds, if it gives any.
        version = _digest(self._version.encode()) if self._version else 0
        stamp = size, version, _digest(head[:_HEAD_BYTES])
        super().__init__(public(location), size, stamp)
        self._held = _holding([(0, np.frombuffer(head, np.uint8))])
        self._lock = threading.Lock()
        self._ahead, self._expected = _HEAD_BYTES, len(head)
        self._fetched = self._differs = False

    def prefetch(self, offsets: Ints, sizes: Ints) -> None:
        self._hold(np.asarray(offsets, np.int64), np.asarray(sizes, np.int64))

    def read_runs(
        self, offsets: Ints, sizes: Ints, addresses: Ints, width: int = 1, flip: int = 0
    ) -> None:
        if len(bad := np.flatnonzero(~self._within(offsets, sizes))):
            raise self.failure(int(offsets[bad[0]]) + int(sizes[bad[0]]))
        held = self._hold(offsets, sizes)
        places = np.searchsorted(held.starts, offsets, "right") - 1
        sources = np.subtract(held.addresses, held.starts)[places] + offsets
        _copy_runs(addresses, sources, sizes, width, flip)

    def fetch(self, target: int, size: int, offset: int) -> None:
        held = self._held
        place = bisect.bisect_right(held.starts, offset) - 1
        if offset + size > held.stops[place]:
            # Nobody announced this. Read further ahead for as long as reads follow one another.
            follows = abs(offset - self._expected) <= 2 * self._ahead
            self._ahead = min(2 * self._ahead, 4 * _PART_BYTES) if follows else _HEAD_BYTES
            self._expected = stop = min(offset + max(size, self._ahead), self.size)
            held = self._hold(np.array([offset]), np.array([stop - offset]))
            place = bisect.bisect_right(held.starts, offset) - 1
        ctypes.memmove(target, held.addresses[place] + offset - held.starts[place], size)

    def changed(self) -> bool:
        if self._fetched and not self._differs and not (self._version and self._object.versioned):
            head, size, version = self._object.get(0, _HEAD_BYTES)
            now = size, version, _digest(head[:_HEAD_BYTES])
            return now != (self.size, self._version, self.stamp[2])
        return self._differs

    def close(self) -> None:
        super().close()
        del self._held

    def _within(self, offsets: Ints, sizes: Ints) -> Any:
        return (offsets >= 0) & (sizes >= 0) & (sizes <= self.size - offsets)

    def _hold(self, offsets: Ints, sizes: Ints) -> _Held:
        """Stretches that hold each of these runs, but for any that is not within the file."""
        wanted = self._within(offsets, sizes) & (sizes > 0)
        starts, stops = offsets[wanted], (offsets + sizes)[wanted]
        held = self._held
        places = np.searchsorted(held.starts, starts, "right") - 1
        missing = stops > np.take(held.stops, places)
        if not missing.any():
            return held
        new = self._download(_merged(starts[missing], stops[missing]))
        used = [(held.starts[k], held.arrays[k]) for k in {0, *places[~missing].tolist()}]
        with self._lock:
            old = list(zip(self._held.starts, self._held.arrays))
            roomy = sum(map(len, self._held.arrays)) <= _SPARE_BYTES
            self._held = _holding(new + used + old * roomy)
            return self._held

    def _download(self, ranges: list[tuple[int, int]]) -> list[tuple[int, Bytes]]:
        def get(part: tuple[int, Bytes]) -> None:
            start, out = part
            data, size, version = self._object.get(start, start + len(out))
            if (size, version) != (self.size, self._version):
                self._differs = True
                raise DataError(f"{self.name}: the file changed while it was being read.")
            out[:] = np.frombuffer(data, np.uint8, len(out))

        self._fetched = True
        new = [(a, buffers.empty((b - a,), np.uint8, scratch=True)) for a, b in ranges]
        parts = [
            (start + at, array[at : at + _PART_BYTES])
            for start, array in new
            for at in range(0, len(array), _PART_BYTES)
        ]
        threads.run(get, parts, REQUESTS if self._object.concurrent else 1)
        return new


_pausers: list[bool] = []  # for each block under way, whether the collector ran before the first
_pause_lock = threading.Lock()


@contextlib.contextmanager
def collector_paused(source: Source) -> Iterator[None]:
    """Wrap reads of a remote ``source`` by a library that holds its own lock, as h5py does.

    A collection may start on fsspec's thread and need that lock to free an object, while the
    library waits for that thread's reply.
    """
    if not isinstance(source, RemoteSource):
        yield
        return
    from fsspec.asyn import get_loop, sync

    with _pause_lock:
        _pausers.append(_pausers[0] if _pausers else gc.isenabled())
        gc.disable()
    try:
        sync(get_loop(), asyncio.sleep, 0)  # a collection that had begun there is now over
        yield
    finally:
        with _pause_lock:
            if _pausers.pop() and not _pausers:
                gc.enable()


def _end_pauses() -> None:
    global _pause_lock
    if any(_pausers):
        gc.enable()
    _pausers.clear()
    _pause_lock = threading.Lock()


os.register_at_fork(after_in_child=_end_pauses)


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:7])


def _holding(stretches: list[tuple[int, Bytes]]) -> _Held:
    held = _Held([], [], [], [])
    for start, array in sorted(stretches, key=lambda it: (it[0], -len(it[1]))):
        if not held.stops or start + len(array) > held.stops[-1]:
            for column, value in zip(held, (start, start + len(array), address(array), array)):
                column.append(value)  # type: ignore[attr-defined]
    return held


def _merged(starts: Ints, stops: Ints) -> list[tuple[int, int]]:
    """Ranges that cover these. Short gaps are fetched too, if there would be a queue otherwise."""
    order = starts.argsort()
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    gaps = starts[1:] - stops[:-1]
    sizes = np.sort(gaps[gaps > _FREE_GAP])
    sizes = sizes[: max(0, len(sizes) + 1 - REQUESTS)]
    sizes = sizes[(sizes <= _LONGEST_GAP) & (sizes.cumsum() <= _SPARE_BYTES)]
    cuts = gaps > _FREE_GAP
    cuts[np.flatnonzero(cuts)[gaps[cuts].argsort(kind="stable")[: len(sizes)]]] = False
    return list(zip(starts[np.append(True, cuts)].tolist(), stops[np.append(cuts, True)].tolist()))


@kernel
def _copy_runs(targets: Ints, sources: Ints, sizes: Ints, width: int, flip: int) -> None:
    for k in range(len(targets)):
        copy_bytes(targets[k], sources[k], sizes[k])
        swap_in_place(targets[k], sizes[k], width, flip)
