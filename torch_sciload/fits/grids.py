"""Telling quickly whether images have the same WCS cards, and so need no look from astropy."""

import numpy as np

from ..core.jit import kernel
from ..core.syscalls import Bytes
from .cards import CARD, word_at, word_of

WCS_KEYWORD = "*WCS*"  # no card has this keyword; asking for it gives the checksum

_OF_AN_AXIS = "CTYPE{} CRVAL{} CRPIX{} CDELT{} CROTA{} CUNIT{} CD{}_ PC{}_ PV{}_ DP{} DQ{} CNPIX{}"
_STARTS = [start.format(axis) for start in _OF_AN_AXIS.split() for axis in (1, 2)]
_STARTS += ["PC00", "A_", "B_", "LONPOLE", "LATPOLE", "RADE", "EQUINOX", "PLTR", "PLTD", "AMD"]
_MASKS = np.array([(1 << 8 * len(start)) - 1 for start in _STARTS])
_WORDS = np.array([word_of(start) for start in _STARTS]) & _MASKS


@kernel
def wcs_checksum(cards: Bytes) -> int:
    """A number that differs between headers whose WCS cards do; 0 if there are none."""
    total = 0
    for at in range(0, len(cards) - CARD + 1, CARD):
        word, wanted = word_at(cards, at), False
        for k in range(len(_WORDS)):
            wanted |= word & _MASKS[k] == _WORDS[k]
        mixed = 0
        for place in range(at, at + CARD if wanted else at):
            if cards[place] == ord("/"):
                break
            if cards[place] > ord(" "):
                mixed = (mixed ^ mixed >> 29 ^ cards[place]) * 0x2545F4914F6CDD1D
        total += mixed
    return total & (1 << 62) - 1
