"""Finding and parsing header cards. Only a card that is asked for is parsed.

``cards`` is a header's bytes up to its END card. A value's *place* is the offset of its ``=``, or
-1 if the keyword is absent.
"""

import re
from typing import Any

import numpy as np
from numba import types

from ..core.jit import array_at, constant, kernel, load_word, stack_space
from ..core.syscalls import Bytes, external, libc

CARD = 80
MISSING, INTEGER, HUGE, REAL, LOGICAL, OTHER = range(6)  # HUGE is an integer beyond int64
BAD = -(1 << 63)
NO_TEXT = 1  # the digest of an empty string, or of no string

_LOWER = 0x2020202020202020
_SPACE, _QUOTE, _PLUS, _MINUS, _POINT, _SLASH, _ZERO, _NINE, _EQUALS = b" '+-./09="
_TRUE, _FALSE, _D, _E = b"TFde"
_TEXT = re.compile(rb"\s*'((?:[^']|''|'(?![\s/]|$))*)'(?:[\s/]|$)")
_strtod = external("strtod", libc.strtod, types.float64(types.int64, types.int64))


def word_of(keyword: str) -> int:
    """A keyword of up to 8 characters as one integer, whatever its letter case; else 0."""
    spelled = keyword.encode("ascii", "replace").ljust(8)
    return int.from_bytes(spelled, "little") | _LOWER if len(spelled) == 8 else 0


def digest_of(text: str) -> int:
    """What `digest` gives for some text."""
    spelled = text.encode()
    return _digest.py_func(spelled, 0, len(spelled))  # type: ignore[attr-defined]


word, name = constant(word_of), constant(digest_of)


@kernel
def _digest(cards: Bytes, start: int, stop: int) -> int:
    """A nonzero hash of some text, whatever its letter case and the spaces around its words."""
    total, gap = 0, 0
    for at in range(start, stop):
        if cards[at] <= _SPACE:
            gap = 1 if total else 0
        else:
            total, gap = (total * 263 + (cards[at] | 32) * 2 + gap) & ((1 << 54) - 1), 0
    return total + 1


@kernel
def word_at(cards: Bytes, at: int) -> Any:
    """What `word_of` gives for the 8 bytes from ``at``."""
    return np.int64(load_word(cards, at)) | _LOWER


@kernel
def numbered(stem: int, number: int) -> int:
    """The word of a keyword such as NAXIS2, given that of NAXIS."""
    shift = 0
    while shift < 56 and (stem >> shift) & 255 != _SPACE:
        shift += 8
    digits = _ZERO + number % 10
    while number >= 10:
        number //= 10
        digits = digits << 8 | _ZERO + number % 10
    return stem | digits << shift


@kernel
def straighten(cards: Bytes, at: int) -> None:
    """Move a card's keyword to column 1, and an early ``=`` to column 9."""
    equals = 8
    for column in range(7, 0, -1):
        if cards[at + column] == _EQUALS and cards[at + column + 1] == _SPACE:
            equals = column
    if cards[at + equals] == _EQUALS:
        for column in range(CARD - 1, equals - 1, -1):
            cards[at + column] = cards[at + column - 8 + equals] if column >= 8 else _SPACE
        first = _skip_spaces(cards, at, at + 8)
        for column in range(8):
            cards[at + column] = cards[first + column] if first + column < at + 8 else _SPACE


@kernel
def find(cards: Bytes, keyword: int, after: int) -> int:
    """The place of a keyword's first value beyond the place ``after``."""
    for at in range((after // CARD + 1) * CARD, len(cards), CARD):
        if word_at(cards, at) == keyword and cards[at + 8] == _EQUALS:
            return at + 8
    return -1


@kernel
def look_up(cards: Bytes, keyword: int, long_name: int) -> int:
    """The place of a keyword, given as a word and as a digest, with or without HIERARCH."""
    for at in range(0, len(cards), CARD):
        if word_at(cards, at) == word("HIERARCH"):
            equals = at + 8
            while equals < at + CARD and cards[equals] != _EQUALS:
                equals += 1
            if equals < at + CARD and _digest(cards, at + 8, equals) == long_name:
                return equals
        elif word_at(cards, at) == keyword and cards[at + 8] == _EQUALS:
            return at + 8
    return -1


@kernel
def _skip_spaces(cards: Bytes, at: int, end: int) -> int:
    while at + 8 <= end and np.int64(load_word(cards, at)) == _LOWER:  # eight spaces
        at += 8
    while at < end and cards[at] <= _SPACE:
        at += 1
    return at


@kernel
def text_span(cards: Bytes, place: int) -> tuple[int, int]:
    """Where the string at a place starts, past any spaces, and stops. Empty if it is no string."""
    end = (place // CARD + 1) * CARD
    start = stop = _skip_spaces(cards, place + 1, end) + 1
    if start > end or cards[start - 1] != _QUOTE:
        return 0, 0
    while stop < end and cards[stop] != _QUOTE:
        stop += 1
    return _skip_spaces(cards, start, stop), stop


@kernel
def digest(cards: Bytes, place: int) -> int:
    """The hash of the string at a place, to compare with ``name("...")``."""
    start, stop = text_span(cards, place)
    return _digest(cards, start, stop)


@kernel
def number(cards: Bytes, place: int) -> tuple[int, int, float]:
    """The kind of value at a place, and that value as an integer and as a float."""
    if place < 0:
        return MISSING, 0, 0.0
    end = (place // CARD + 1) * CARD
    at = _skip_spaces(cards, place + 1, end)
    space = stack_space(96)
    digits = array_at(space, 96, np.uint8)  # with no point, whose spelling depends on the locale
    kind, sign, count, whole, exponent = INTEGER, 1, 0, 0, 0
    if at < end and (cards[at] == _TRUE or cards[at] == _FALSE):
        kind, count, whole, at = LOGICAL, 1, 1 if cards[at] == _TRUE else 0, at + 1
    else:
        if at < end and (cards[at] == _PLUS or cards[at] == _MINUS):
            sign, at = -1 if cards[at] == _MINUS else 1, _skip_spaces(cards, at + 1, end)
        while at < end and (_ZERO <= cards[at] <= _NINE or (cards[at] == _POINT and kind != REAL)):
            if cards[at] == _POINT:
                kind = REAL
            else:
                digits[count], count, digit = cards[at], count + 1, cards[at] - _ZERO
                if kind == REAL:
                    exponent -= 1
                elif count > 18 and whole > (0x7FFFFFFFFFFFFFFF - digit) // 10:
                    kind = HUGE
                else:
                    whole = whole * 10 + digit
            at += 1
        at = _skip_spaces(cards, at, end)
        if at < end and (cards[at] | 32 == _D or cards[at] | 32 == _E):
            kind, direction, power, at = REAL, 1, -1, _skip_spaces(cards, at + 1, end)
            if at < end and (cards[at] == _PLUS or cards[at] == _MINUS):
                direction, at = -1 if cards[at] == _MINUS else 1, _skip_spaces(cards, at + 1, end)
            while at < end and _ZERO <= cards[at] <= _NINE:
                power, at = min(max(power, 0) * 10 + cards[at] - _ZERO, 900), at + 1
            exponent, count = exponent + direction * power, count if power >= 0 else 0
    at = _skip_spaces(cards, at, end)
    if count == 0 or (at < end and cards[at] != _SLASH):
        return OTHER, 0, 0.0
    if kind != REAL and kind != HUGE:
        return kind, sign * whole, np.float64(sign * whole)
    digits[count], digits[count + 1], digits[count + 5] = _E, _MINUS if exponent < 0 else _PLUS, 0
    exponent = abs(exponent)
    for column in range(count + 4, count + 1, -1):
        digits[column], exponent = _ZERO + exponent % 10, exponent // 10
    return kind, 0, sign * _strtod(space, 0)


@kernel
def integer(cards: Bytes, keyword: int, default: int) -> int:
    """A keyword's whole-number value, ``default`` if it is absent, or `BAD`."""
    kind, whole, real = number(cards, find(cards, keyword, -1))
    if kind == REAL and abs(real) < 1e15 and real == int(real):
        return int(real)
    return whole if kind == INTEGER else default if kind == MISSING else BAD


def value_at(cards: Bytes, place: int) -> bool | int | float | str | None:
    """The value at a place. None if the card has none, or one that cannot be parsed."""
    end = (place // CARD + 1) * CARD
    rest = cards[place + 1 : end].tobytes()
    if (match := _TEXT.match(rest)) is None:
        kind, whole, real = number(cards, place)
        if kind == HUGE:
            return int(re.sub(rb"[\0- ]|/.*", b"", rest, flags=re.S))
        return {INTEGER: whole, REAL: real, LOGICAL: bool(whole)}.get(kind)
    parts = [match[1].rstrip()]
    while cards[end : end + 8].tobytes() == b"CONTINUE" and parts[-1].endswith(b"&"):
        match, end = _TEXT.match(cards[end + 8 : end + CARD].tobytes()), end + CARD
        parts.append(match[1].rstrip() if match else b"")
    text = b"".join(part.removesuffix(b"&") for part in parts) if len(parts) > 1 else parts[0]
    return text.replace(b"''", b"'").decode("latin-1").rstrip()
