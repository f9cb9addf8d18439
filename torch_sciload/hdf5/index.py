"""The index: the record of each unit, which is a sample or a whole file of rows.

A record is looked for in memory, then in its file's journal, and last in the file itself. In memory
it follows the stamp of its file, so one kernel finds a batch's records and checks their age.
"""

import dataclasses
import itertools
import json
import math
from typing import Any

import numpy as np

from ..core.errors import DataError
from ..core.jit import array_at, kernel
from ..core.shared import Writable
from ..core.source import Source, address
from ..core.syscalls import Ints
from .fields import Kind
from .files import decode, encode
from .groups import Groups
from .journal import Journal
from .opened import Opened, stretches
from .probe import Prober
from .records import Layout, digest_of, word

MOST_BYTES = 2 << 30  # of records in memory; past it they are dropped, and read again as needed
_STAMP_BYTES = 24
_PYTHON_BYTES = 150  # what an object and its place in a dict add to its own bytes


@dataclasses.dataclass(slots=True)
class _File:
    """The journal of one version of a file: its layouts, and records that no unit has taken yet."""

    journal: Journal
    digests: set[int] = dataclasses.field(default_factory=set)
    records: dict[str, bytes] = dataclasses.field(default_factory=dict)


class Memory:
    """Records at fixed addresses, good for as long as this is kept. Threads may share it.

    Attributes:
        addresses: Of each unit's record, or 0.
        passing: The addresses of records that may be out of date by the next batch.
    """

    def __init__(self, units: int) -> None:
        self.addresses, self.nbytes = np.zeros(units, np.int64), 0
        self.passing: dict[bytes, int] = {}
        self.files: dict[int, _File] = {}
        self._blocks: list[bytearray] = []

    def add(self, stamp: bytes, records: list[bytes]) -> list[int]:
        """Copy in some records, and give their addresses."""
        self._blocks.append(block := bytearray(stamp).join([b"", *records]))
        self.nbytes += len(block) + _PYTHON_BYTES
        sizes = (_STAMP_BYTES + len(record) for record in records[:-1])
        return list(
            itertools.accumulate(
                sizes, initial=address(np.frombuffer(block, np.uint8)) + _STAMP_BYTES
            )
        )


class Index(Writable):
    """The records that ``prober`` makes of ``units``.

    Attributes:
        layouts: By digest, the layout of every record that was handed out.
        rows: If the units are files of rows, how many each had when it was first seen.
        heights: Likewise, how many rows share a chunk of its largest compressed field.
    """

    def __init__(self, units: Groups, prober: Prober) -> None:
        self.units, self.prober, self.memory = units, prober, Memory(len(units))
        self.rows, self.heights = np.full((2, len(units) * prober.stacked), [[-1], [1]])
        self.layouts: dict[int, Layout] = {}
        self._by_kinds: dict[tuple[Kind, ...], Layout] = {}
        asked = [(it.path, it.default, it.members, bool(it.part)) for it in prober.fields]
        self._question = f"records {prober.stacked} {asked!a}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.units, self.prober), {"rows": self.rows, "heights": self.heights}

    def forget(self) -> None:
        """Free the records, once no batch is reading by them."""
        self.memory = Memory(len(self.units))

    def find(self, at: Opened) -> tuple[Memory, Ints]:
        """The memory that holds these samples' records, and ``(2, n)``: address and digest."""
        memory, found = self.memory, np.empty((2, len(at.units)), np.int64)
        if _look_up(memory.addresses, at.units, at.stamps, found):
            missing = np.flatnonzero(found[0] == 0)
            for some in map(missing.__getitem__, stretches(at.files[missing])):
                found[0, some] = self._fetch(memory, at.take(some))
            _look_up(found[0].copy(), np.arange(len(at.units)), at.stamps, found)
            if memory.nbytes > MOST_BYTES and len(memory.files) > 1:
                self.forget()
        return memory, found

    def journal(self, units: Ints) -> None:
        """Make sure that these units, in ascending order, have records."""
        with Opened(self.units, units, units) as at:
            self.find(at)

    def _fetch(self, memory: Memory, at: Opened) -> list[int]:
        """The addresses of the records of one file's samples, which are not in memory yet."""
        file, source, stamp = int(at.files[0]), at.source(0), at.stamps[0].tobytes()
        names = dict(zip(at.units.tolist(), self.units.names_at(at.units)))
        known = memory.files.pop(file, None)  # so that no other thread has it meanwhile
        if known is None or known.journal.stamp != source.stamp:
            known = _File(Journal(source, self.units.files.location(file), self._question))
        waiting = len(known.records)
        try:
            self._read_journal(known)
            passing = self._probe(
                known, source, [n for n in names.values() if n not in known.records]
            )
            if self.prober.stacked:
                self._check_rows(file, source, passing.get("") or known.records[""])
            placed = self._place(memory, known, file, stamp, names)
        finally:
            memory.nbytes += 2 * _PYTHON_BYTES * (len(known.records) - waiting)
            if known.journal.versioned:
                memory.files[file] = known
        for unit, name in names.items():
            if unit not in placed:
                if (key := stamp + passing[name]) not in memory.passing:
                    (memory.passing[key],) = memory.add(stamp, [passing[name]])
                placed[unit] = memory.passing[key]
        return [placed[unit] for unit in at.units.tolist()]

    def _place(
        self, memory: Memory, known: _File, file: int, stamp: bytes, names: dict[int, str]
    ) -> dict[int, int]:
        """Give the journal's records to these units, or to all if that costs little more."""
        records = known.records
        if 4 * len(records) >= self.units.counts[file] > len(names):
            names = dict(enumerate(self.units.names(file), int(self.units.firsts[file])))
            known.records = {}
        taken = {unit: records[name] for unit, name in names.items() if name in records}
        placed = dict(zip(taken, memory.add(stamp, list(taken.values())))) if taken else {}
        memory.addresses[list(placed)] = list(placed.values())
        for name in names.values() if known.records else ():
            records.pop(name, None)
        return placed

    def _read_journal(self, known: _File) -> None:
        """Take in new entries, each a layout's JSON, or a name, a NUL and a record."""
        for entry in known.journal.read():
            name, is_record, record = entry.partition(b"\0")
            if not is_record:
                known.digests.add(digest := digest_of(entry))
                if digest not in self.layouts:
                    self._layout(tuple(Kind(*_frozen(kind)) for kind in json.loads(entry)))
            elif word(record, 0) in self.layouts:
                known.records[decode(name)] = record

    def _probe(self, known: _File, source: Source, names: list[str]) -> dict[str, bytes]:
        """Make these samples' records, and journal those that will stay true. Returns the rest."""
        lasting: dict[str, bytes] = {}
        passing: dict[str, bytes] = {}
        try:
            for name, places, lasts in self.prober.locate(source, names) if names else ():
                record = self._layout(tuple(place[0] for place in places)).pack(places)
                (lasting if lasts and known.journal.versioned else passing)[name] = record
        finally:
            if lasting and not source.changed():
                digests = {word(record, 0) for record in lasting.values()} - known.digests
                entries = [self.layouts[digest].text for digest in digests]
                entries += [encode(name) + b"\0" + record for name, record in lasting.items()]
                known.journal.append(entries)
                known.digests |= digests
                known.records |= lasting
        return passing | {name: it for name, it in lasting.items() if name not in known.records}

    def _layout(self, kinds: tuple[Kind, ...]) -> Layout:
        if (layout := self._by_kinds.get(kinds)) is None:
            layout = Layout(kinds)
            layout = self._by_kinds[kinds] = self.layouts.setdefault(layout.digest, layout)
        return layout

    def _check_rows(self, file: int, source: Source, record: bytes) -> None:
        layout = self.layouts[word(record, 0)]
        fields = zip(self.prober.fields, layout.kinds, layout.starts)
        rows = {field.path: word(record, at + 1) for field, kind, at in fields if kind.stacked}
        if not rows:
            raise DataError(
                f"{source.name}: no field is an array with rows. Pass samples='files' to make each "
                "file a sample."
            )
        if (count := max(rows.values())) != min(rows.values()):
            found = ", ".join(f"{path!r} has {n:,}" for path, n in rows.items())
            raise DataError(
                f"{source.name}: the fields differ in their number of rows: {found}. Choose arrays "
                "that have a row for each sample, or pass samples='files'."
            )
        if self.rows[file] not in (-1, count):
            raise DataError(
                f"{source.name}: the file now has {count:,} rows, but had {self.rows[file]:,} when "
                "the dataset was made. Make the dataset again."
            )
        largest = max(layout.kinds, key=lambda kind: math.prod(kind.shape) * bool(kind.filters))
        self.rows[file], self.heights[file] = count, largest.chunks[0] if largest.filters else 1


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@kernel
def _look_up(addresses: Ints, units: Ints, stamps: Ints, found: Ints) -> bool:
    """Give each unit's address and digest, or 0 if it has none with its stamp. True if any is 0."""
    missing = False
    for k in range(len(units)):
        found[0, k] = found[1, k] = 0
        at = addresses[units[k]]
        if at != 0:
            words = array_at(at - _STAMP_BYTES, 4, np.int64)
            if words[0] == stamps[k, 0] and words[1] == stamps[k, 1] and words[2] == stamps[k, 2]:
                found[0, k], found[1, k] = at, words[3]
        missing |= found[0, k] == 0
    return missing
