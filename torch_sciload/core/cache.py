"""Samples kept in memory, in one copy that every worker reads and adds to."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .batch import Batch, Column
from .jit import copy_bytes, kernel
from .shared import SharedMemory
from .source import address
from .syscalls import Ints
from .threads import local_ranks

_FULL, _USED = range(2)


class SampleCache:
    """An arena that only grows, after a table of where each sample is.

    A sample is its outputs' bytes, end to end, and a *layout*: JSON that gives each output's dtype
    and shape, or its text. Samples share a layout where they can.
    """

    def __init__(self, length: int, budget: int | None) -> None:
        if budget is None:
            node = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            budget = _memory_limit(node) // 4 // local_ranks()
        self._start = 16 + 16 * length
        self._memory = SharedMemory(self._start + budget)

    def _table(self) -> tuple[Ints, Ints]:
        words = self._memory.bytes[: self._start].view(np.int64)
        return words[:2], words[2:].reshape(-1, 2)  # for each sample: its data, its layout

    @property
    def full(self) -> bool:
        """Whether a sample has been turned away."""
        return bool(self._table()[0][_FULL])

    def find(self, indices: Ints) -> Ints:
        """Each sample's entry, for `read`. The entry of a sample that is not kept is zeros."""
        with self._memory.locked():
            return self._table()[1][indices]

    def read(self, entries: Ints, positions: Ints, batch: Batch) -> None:
        """Copy kept samples to these positions of a batch."""
        memory = self._memory.bytes
        for layout in set(entries[:, 1].tolist()):
            chosen = entries[:, 1] == layout
            sources, places = entries[chosen, 0] + address(memory), positions[chosen]
            size = int.from_bytes(memory[layout : layout + 8].data, "little")
            for name, kind, detail in json.loads(memory[layout + 8 : layout + 8 + size].tobytes()):
                if kind == "text":
                    batch.assign(name, places, [detail] * len(places))
                    continue
                size = int(np.prod(detail)) * np.dtype(kind).itemsize
                _copy_each(batch.addresses(name, places, tuple(detail), kind), sources, size)
                sources += size

    def store(self, indices: Ints, positions: Sequence[int], columns: dict[str, Column]) -> None:
        """Keep the samples at these positions, while the budget lasts."""
        counters, table = self._table()
        if counters[_FULL]:
            return
        uniform = all(isinstance(column, np.ndarray) for column in columns.values())
        layouts: dict[bytes, int] = {}
        layout = b""
        with self._memory.locked():
            for position in positions:
                if table[indices[position], 0]:
                    continue
                values = {name: column[position] for name, column in columns.items()}
                layout = layout if uniform and layout else _layout(values)
                pieces = [value for value in values.values() if not isinstance(value, str)]
                if layout not in layouts:
                    layouts[layout] = self._append([np.frombuffer(layout, np.uint8)])
                if not layouts[layout] or not (data := self._append(pieces)):
                    counters[_FULL] = 1
                    return
                table[indices[position], 1] = layouts[layout]
                table[indices[position], 0] = data  # last, in case this process is killed

    def _append(self, pieces: list[Any]) -> int:
        """Where the pieces now lie, or 0 if there was no room for them."""
        counters = self._table()[0]
        start, size = self._start + int(counters[_USED]), sum(piece.nbytes for piece in pieces)
        if start + size > len(self._memory.bytes):
            return 0
        try:  # a write reports a lack of memory, where a store to the mapping would kill us
            if size and os.pwritev(self._memory.fd, pieces, start) != size:
                return 0
        except OSError:
            return 0
        counters[_USED] += size
        return start


def _memory_limit(node: int) -> int:
    """The node's memory, or a container's share of it."""
    try:
        with open("/sys/fs/cgroup/memory.max") as file:
            return min(node, int(file.read()))
    except (OSError, ValueError):  # no such file, or no limit
        return node


def _layout(values: dict[str, Any]) -> bytes:
    outputs = [
        (name, "text", value) if isinstance(value, str) else (name, value.dtype.str, value.shape)
        for name, value in values.items()
    ]
    text = json.dumps(outputs).encode()
    return len(text).to_bytes(8, "little") + text


@kernel
def _copy_each(targets: Ints, sources: Ints, size: int) -> None:
    for k in range(len(targets)):
        copy_bytes(targets[k], sources[k], size)
