"""The index: for each sample, or each file of rows, a record of how and where its fields lie.

A record is 8-byte words: the digest of its `Layout`, then for each field either its value or one
word, and the count of its rows if it has rows. The word is an offset in the source file or, for
text and chunk tables, in the record itself, where a length and then the bytes follow.
"""

import dataclasses
import hashlib
import itertools
import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.files import FileList
from ..core.source import Source
from ..core.syscalls import Bytes, Ints
from .fields import Field, Kind, Plan
from .files import decode, encode, is_versioned, open_hdf5
from .journal import Journal
from .probe import OpenFile, Place, Prober

MOST_BYTES = 2 << 30  # of records in memory; past it they are dropped, and read again as needed
_RECORD_BYTES = 150  # what Python adds to each
_WORD, _READ_WORD = struct.Struct("=q").pack, struct.Struct("=q").unpack_from

# For each dtype among some fields: the places of its bytes in a record, and its values' columns.
Gathers = list[tuple[str, Ints, Ints]]


class Layout:
    """The kinds of a record's fields. Field ``k`` starts at word ``starts[k]``."""

    def __init__(self, kinds: tuple[Kind, ...]) -> None:
        self.kinds, self.text = kinds, json.dumps(kinds, separators=(",", ":")).encode()
        self.digest = hashlib.blake2b(self.text, digest_size=8).digest()
        sizes = (
            -(-math.prod(kind.shape) * kind.itemsize // 8)
            if kind.storage == "inline"
            else 1 + kind.stacked
            for kind in kinds
        )
        self.starts = list(itertools.accumulate(sizes, initial=1))
        self.size = 8 * self.starts[-1]
        self.stacked = [k for k, kind in enumerate(kinds) if kind.stacked]
        self._plans: dict[int, Plan] = {}
        self._gathers: dict[range, Gathers | None] = {}

    def plan(self, number: int, field: Field) -> Plan:
        """How to read a field."""
        if number not in self._plans:
            self._plans[number] = Plan.of(self.kinds[number], field.part)
        return self._plans[number]

    def extra(self, record: bytes, number: int) -> Bytes:
        """A field's text or chunk table."""
        start = _READ_WORD(record, 8 * self.starts[number])[0]
        return np.frombuffer(record, np.uint8, _READ_WORD(record, start)[0], start + 8)

    def gather(self, numbers: range, fields: Sequence[Field]) -> Gathers | None:
        """How to lay these fields' values end to end; None unless all are real and inline."""
        if numbers not in self._gathers:
            self._gathers[numbers] = self._gather(numbers, fields)
        return self._gathers[numbers]

    def _gather(self, numbers: range, fields: Sequence[Field]) -> Gathers | None:
        by_dtype: dict[str, tuple[list[int], list[int]]] = {}
        column = 0
        for k in numbers:
            kind, start = self.kinds[k], 8 * self.starts[k]
            whole = not (fields[k].part or fields[k].members)
            if kind.storage != "inline" or kind.dtype[1] not in "biuf" or not whole:
                return None
            places, columns = by_dtype.setdefault(kind.dtype, ([], []))
            places += range(start, start + math.prod(kind.shape) * kind.itemsize)
            columns += range(column, column := column + math.prod(kind.shape + kind.inner))
        return [(d, np.array(p, np.int64), np.array(c, np.int64)) for d, (p, c) in by_dtype.items()]

    def pack(self, places: Sequence[Place]) -> bytes:
        """The record of fields that are of these kinds."""
        head, tail, end = [self.digest], [], self.size
        for kind, where, rows in places:
            if isinstance(where, int):
                head.append(_WORD(where))
            elif kind.storage == "inline":
                head.append(where + bytes(-len(where) % 8))
            else:
                head.append(_WORD(end))
                tail.append(_WORD(len(where)) + where + bytes(-len(where) % 8))
                end += len(tail[-1])
            if kind.stacked:
                head.append(_WORD(rows))
        return b"".join(head + tail)


@dataclasses.dataclass(slots=True)
class Known:
    """What is known of one version of a file: records by name, and the layouts in its journal."""

    journal: Journal
    records: dict[str, bytes] = dataclasses.field(default_factory=dict)
    digests: set[bytes] = dataclasses.field(default_factory=set)


class Index:
    """Records for some fields, found in memory, else in a journal, else in the file itself.

    Attributes:
        layouts: By digest, the layout of every record that was handed out.
    """

    def __init__(self, files: FileList, fields: Sequence[Field], stacked: bool) -> None:
        self.files, self.fields, self.stacked = files, fields, stacked
        self.layouts: dict[bytes, Layout] = {}
        self._by_kinds: dict[tuple[Kind, ...], Layout] = {}
        self._known: dict[int, Known] = {}
        self._bytes = 0  # roughly, of the records taken in since the last `keep_only`
        self._prober = Prober(fields, stacked)
        asked = [(field.path, field.default, field.members, bool(field.part)) for field in fields]
        self._question = f"records {stacked} {asked!a}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.files, self.fields, self.stacked)

    def records(self, file: int, source: Source, names: Sequence[str]) -> list[bytes]:
        """The record of each of these samples, in the file as it is now."""
        known = self._known.get(file)
        if known is None or known.journal.stamp != source.stamp:
            known = Known(Journal(source, self.files.location(file), self._question))
            if is_versioned(source):
                self._known[file] = known
        try:
            return list(map(known.records.__getitem__, names))
        except KeyError:
            self._learn(known)
        fresh = self._probe(known, source, [name for name in names if name not in known.records])
        if self._bytes > MOST_BYTES:
            self.keep_only(file)
        return [fresh.get(name) or known.records[name] for name in names]

    def keep_only(self, file: int) -> None:
        """Free the memory that the records of other files take."""
        known = self._known.get(file)
        self._known, self._bytes = {file: known} if known else {}, 0

    def _learn(self, known: Known) -> None:
        """Take in a journal's new entries: a layout's JSON, or a name, a NUL and a record."""
        for entry in known.journal.read():
            name, is_record, record = entry.partition(b"\0")
            if not is_record:
                digest = hashlib.blake2b(entry, digest_size=8).digest()
                if digest not in self.layouts:
                    self._layout(tuple(Kind(*_frozen(kind)) for kind in json.loads(entry)))
                known.digests.add(digest)
            elif record[:8] in self.layouts:
                known.records[decode(name)] = record
                self._bytes += len(entry) + _RECORD_BYTES

    def _probe(self, known: Known, source: Source, names: Sequence[str]) -> dict[str, bytes]:
        """Make the records of these samples, and keep those that depend on this file alone."""
        fresh: dict[str, bytes] = {}
        if not names:
            return fresh
        lasting = {}
        try:
            with open_hdf5(source) as h5:
                file = OpenFile(source, h5)
                for name in dict.fromkeys(names):
                    file.lasting = True
                    places = self._prober.locate(file, name)
                    layout = self._layout(tuple(place[0] for place in places))
                    fresh[name] = layout.pack(places)
                    if file.lasting:
                        lasting[name] = fresh[name]
        finally:
            if lasting and not source.changed():
                digests = {record[:8] for record in lasting.values()} - known.digests
                entries = [self.layouts[digest].text for digest in digests]
                entries += [encode(name) + b"\0" + record for name, record in lasting.items()]
                known.journal.append(entries)
                known.digests |= digests
                known.records.update(lasting)
                self._bytes += sum(map(len, entries)) + _RECORD_BYTES * len(lasting)
        return fresh

    def _layout(self, kinds: tuple[Kind, ...]) -> Layout:
        if (layout := self._by_kinds.get(kinds)) is None:
            layout = Layout(kinds)
            layout = self._by_kinds[kinds] = self.layouts.setdefault(layout.digest, layout)
        return layout


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
