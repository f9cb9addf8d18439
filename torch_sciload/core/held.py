"""Files that are compressed as a whole, held inflated so that each batch need not inflate them."""

import copy
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from .files import FileList
from .source import MemorySource, Source
from .syscalls import IN_MEMORY, Ints

MOST_HELD_BYTES = 1 << 30  # in a process. The newest file is held whatever its size


class _Room:
    """For one version of a file. It lasts as long as a list has it, but may be emptied sooner."""

    source: MemorySource | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Room, ()


class _Rooms:
    """The full rooms of all lists, which share those of the files that they have in common."""

    def __init__(self) -> None:
        self.full = weakref.WeakValueDictionary[str, _Room]()  # by location, oldest first
        self.lock, self._at_most = threading.Lock(), 0  # bytes: rooms may have gone unnoticed

    def add(self, location: str, room: _Room, source: MemorySource) -> None:
        with self.lock:
            if old := self.full.pop(location, None):
                old.source = None
            self._at_most += source.size
            if self._at_most > MOST_HELD_BYTES:
                self._make_space(source.size)
            room.source, self.full[location] = source, room

    def _make_space(self, size: int) -> None:
        """Keep the newest rooms, and leave enough to spare that this is seldom needed."""
        self._at_most, budget = size, MOST_HELD_BYTES * 7 // 8
        for location, room in reversed(list(self.full.items())):
            if room.source is not None and self._at_most + room.source.size <= budget:
                self._at_most += room.source.size
            else:
                room.source = None
                del self.full[location]


_rooms = _Rooms()
os.register_at_fork(after_in_child=lambda: setattr(_rooms, "lock", threading.Lock()))


class HeldFiles(FileList):
    """The same files, but opening one gives ``inflate`` of it: itself, or a `MemorySource`."""

    def __init__(self, files: FileList, inflate: Callable[[Source], Source]) -> None:
        vars(self).update(files.__getstate__())
        self._inflate = inflate
        self.rooms: dict[tuple[int, ...], _Room] = {}  # by file number and stamp

    def open(self, index: int) -> Source:
        """Open a file, for a ``with`` block."""
        source, location = super().open(index), self.location(index)
        room = _rooms.full.get(location) or _Room()
        if (held := room.source) is not None and held.stamp == source.stamp:
            source.close()
        elif isinstance(found := self._inflate(source), MemorySource):
            held, room = found, _Room()
            if source.listed or source.stamp[1]:  # or else a store gives no sign of a change
                _rooms.add(location, room, held)
        else:
            return source
        self.rooms[int(index), *source.stamp] = room
        opened = copy.copy(held)
        opened.listed = source.listed
        return opened

    def addresses(self, versions: Ints) -> tuple[Ints, list[MemorySource | None]]:
        """For each file number and stamp, where its inflated bytes are, or 0 if it is plain.

        Also gives what keeps those bytes alive, with None for any that are no longer held.
        """
        rooms = list(map(self.rooms.get, map(tuple, versions.tolist())))
        alive = {room: room.source for room in set(rooms) if room}
        places: dict[Any, int] = {
            room: IN_MEMORY - it.handle + 8 for room, it in alive.items() if it
        }
        return np.array([places.get(room, 0) for room in rooms], np.int64), list(alive.values())
