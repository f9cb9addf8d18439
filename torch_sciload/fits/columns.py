"""The columns of a binary table, as TFORM declares them."""

from ..core.jit import char, kernel
from ..core.syscalls import Bytes
from .cards import find, numbered, text_span, word

_LETTERS = tuple(b"LXBIJKAEDCMPQ")
_WIDTHS = 1, 1, 1, 2, 4, 8, 1, 4, 8, 8, 16, 8, 16


@kernel
def _width_of(letter: int) -> int:
    for k in range(len(_LETTERS)):
        if _LETTERS[k] == letter:
            return _WIDTHS[k]
    return 0


@kernel
def form_of(cards: Bytes, field: int) -> tuple[int, int, int, int, int]:
    """What TFORM says of a column, counted from 1. Letters are upper-case ``ord`` values.

    Returns its repeat count; its letter; for P and Q the letter of the elements in the heap, else
    0; the bytes of one element; and the bytes that it takes in a row, or -1 if TFORM is bad.
    """
    at, stop = text_span(cards, find(cards, numbered(word("TFORM"), field), -1))
    repeat, first = 0, at
    while at < stop and char("0") <= cards[at] <= char("9") and repeat < 1 << 40:
        repeat, at = repeat * 10 + cards[at] - char("0"), at + 1
    repeat = repeat if at > first else 1
    letter, element = cards[at] & 0xDF if at < stop else 0, 0
    width = _width_of(letter)
    size = (repeat + 7) // 8 if letter == char("X") else repeat * width
    if letter == char("P") or letter == char("Q"):
        element = cards[at + 1] & 0xDF if at + 1 < stop else 0
        width = _width_of(element)
    return repeat, letter, element, width, size if width else -1
