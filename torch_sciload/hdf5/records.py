"""A record says how and where the fields of one sample lie, or those of one file of rows.

It is 8-byte words: the digest of its `Layout`, then for each field either its value or one word,
and the count of its rows if it has rows. The word is an offset in the source file or, for text and
chunk tables, in the record itself, where a length and then the bytes follow.
"""

import hashlib
import itertools
import json
import math
import struct
from collections.abc import Sequence

import numpy as np

from ..core.syscalls import Ints
from .fields import Field, Kind, Plan

_WORD, _READ_WORD = struct.Struct("=q").pack, struct.Struct("=q").unpack_from

# A field's kind; its offset, or its bytes or chunk table; and its rows, if stacked.
Place = tuple[Kind, int | bytes, int]
# For each dtype among some fields: the places of its bytes in a record, and its values' columns.
Gathers = list[tuple[str, Ints, Ints]]


class Layout:
    """The kinds of a record's fields. Field ``k`` starts at word ``starts[k]``."""

    def __init__(self, kinds: tuple[Kind, ...]) -> None:
        self.kinds, self.text = kinds, json.dumps(kinds, separators=(",", ":")).encode()
        self.digest = digest_of(self.text)
        sizes = (
            -(-math.prod(kind.shape) * kind.itemsize // 8)
            if kind.storage == "inline"
            else 1 + kind.stacked
            for kind in kinds
        )
        self.starts = list(itertools.accumulate(sizes, initial=1))
        self._plans: dict[int, Plan] = {}
        self._gathers: dict[range, tuple[list[int], Gathers]] = {}

    def plan(self, number: int, field: Field) -> Plan:
        """How to read a field."""
        if number not in self._plans:
            self._plans[number] = Plan.of(self.kinds[number], field.part)
        return self._plans[number]

    def gather(self, numbers: range, fields: Sequence[Field]) -> tuple[list[int], Gathers]:
        """If all are real and inline: each field's count of values, and how to join them."""
        if numbers not in self._gathers:
            self._gathers[numbers] = self._gather(numbers, fields)
        return self._gathers[numbers]

    def _gather(self, numbers: range, fields: Sequence[Field]) -> tuple[list[int], Gathers]:
        by_dtype: dict[str, tuple[list[int], list[int]]] = {}
        counts, column = [], 0
        for k in numbers:
            kind, start = self.kinds[k], 8 * self.starts[k]
            whole = not (fields[k].part or fields[k].members)
            if kind.storage != "inline" or kind.dtype[1] not in "biuf" or not whole:
                return [], []
            counts.append(math.prod(kind.shape + kind.inner))
            places, columns = by_dtype.setdefault(kind.dtype, ([], []))
            places += range(start, start + math.prod(kind.shape) * kind.itemsize)
            columns += range(column, column := column + counts[-1])
        return counts, [(it, np.array(p, int), np.array(c, int)) for it, (p, c) in by_dtype.items()]

    def pack(self, places: Sequence[Place]) -> bytes:
        """The record of fields that are of these kinds."""
        head, tail, end = [_WORD(self.digest)], [], 8 * self.starts[-1]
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


def word(record: bytes, number: int) -> int:
    """One word of a record."""
    return _READ_WORD(record, 8 * number)[0]


def digest_of(text: bytes) -> int:
    """What records call the layout that has this `Layout.text`."""
    return word(hashlib.blake2b(text, digest_size=8).digest(), 0)
