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
from typing import Any

import numpy as np

from .fields import Field, Kind, Plan

_WORD, _READ_WORD = struct.Struct("=q").pack, struct.Struct("=q").unpack_from

# A field's kind; its offset, or its bytes or chunk table; and its rows, if stacked.
Place = tuple[Kind, int | bytes, int]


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
        self._numbers: dict[range, tuple[list[int], Any, Any]] = {}

    def plan(self, number: int, field: Field) -> Plan:
        """How to read a field."""
        if number not in self._plans:
            self._plans[number] = Plan.of(self.kinds[number], field.part)
        return self._plans[number]

    def numbers(self, numbers: range, fields: Sequence[Field]) -> tuple[list[int], Any, Any]:
        """How to join some fields' values as float64, by one cast between compound dtypes.

        Returns:
            Each field's count of values, or nothing unless all are real and inline; and the dtypes.
        """
        if numbers not in self._numbers:
            kinds = [self.kinds[k] for k in numbers if not (fields[k].part or fields[k].members)]
            kinds = [it for it in kinds if it.storage == "inline" and it.dtype[1] in "biuf"]
            counts = [math.prod(it.shape + it.inner) for it in kinds] * (len(kinds) == len(numbers))
            names = [str(k) for k in range(len(counts))]
            stored: Any = {
                "names": names,
                "formats": [(kind.dtype, (count,)) for kind, count in zip(kinds, counts)],
                "offsets": [8 * self.starts[k] for k, _ in zip(numbers, counts)],
                "itemsize": 8 * self.starts[-1],
            }
            joined = np.dtype([(name, "f8", (count,)) for name, count in zip(names, counts)])
            self._numbers[numbers] = counts, np.dtype(stored), joined
        return self._numbers[numbers]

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
