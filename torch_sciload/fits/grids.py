"""Telling quickly whether images have the same WCS cards, and so need no look from astropy."""

import numpy as np

from ..core import syscalls
from ..core.jit import address_of, array_at, kernel
from ..core.syscalls import Bytes, Ints, free, malloc
from . import scan
from .cards import CARD, word_at, word_of
from .scan import HDU, Record

_OF_AN_AXIS = "CTYPE{} CRVAL{} CRPIX{} CDELT{} CROTA{} CUNIT{} CD{}_ PC{}_ PV{}_ DP{} DQ{} CNPIX{}"
_STARTS = [start.format(axis) for start in _OF_AN_AXIS.split() for axis in (1, 2)]
_STARTS += ["PC00", "A_", "B_", "LONPOLE", "LATPOLE", "RADE", "EQUINOX", "PLTR", "PLTD", "AMD"]
_MASKS = np.array([(1 << 8 * len(start)) - 1 for start in _STARTS])
_WORDS = np.array([word_of(start) for start in _STARTS]) & _MASKS
_HDU_BYTES, _HEADER_BYTES = HDU.itemsize, 288 * scan.BLOCK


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


@kernel
def wcs_checksums(names: Bytes, starts: Ints, selector: Record, out: Ints) -> None:
    """The checksum of one HDU in each local file, whose path is at ``starts``; -1 if unknown."""
    work = malloc(_HDU_BYTES + _HEADER_BYTES)
    for n in range(len(starts)):
        out[n] = fd = -1
        if work and names[starts[n]] == ord("/"):
            fd = syscalls.open_path(address_of(names) + starts[n])
        if fd < 0:
            continue
        hdu, size = array_at(work, 1, HDU)[0], syscalls.stamp_of(fd)[0]
        buffer, offset = array_at(work + _HDU_BYTES, _HEADER_BYTES, np.uint8), 0
        for index in range(scan.MOST_HDUS):
            length = scan.read_header(fd, size, offset, buffer)
            if length < 0 or scan.describe(buffer[:length], offset, index, hdu):
                break
            if scan.answers(hdu, selector):
                out[n] = wcs_checksum(buffer[:length])
                break
            offset = scan.next_offset(hdu)
        syscalls.close(fd)
    free(work)
