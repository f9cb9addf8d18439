"""An open FITS file and its HDUs, with the errors that say what is wrong with them."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..core.errors import DataError
from ..core.files import FileKind, FileList
from ..core.source import Source
from ..core.syscalls import Bytes
from . import scan
from .cards import CARD, find, look_up, value_at, word_of
from .selectors import Selector, encoded, keyword_codes, when_tiled
from .wrapping import unwrapped

if TYPE_CHECKING:
    from astropy.io.fits import Header

_NAMES = ".fits", ".fit", ".fts", ".fz"
_WRAPPERS = "", ".gz", ".bz2", ".z", ".xz", ".zip"
FITS = FileKind("FITS", tuple(a + b for b in _WRAPPERS for a in _NAMES), rb"SIMPLE *=")

_PRINTABLE = b" " * 32 + bytes(range(32, 127)) + b"?" * 129  # all that astropy's WCS accepts
_MOST_GAP_BYTES = 64 * scan.BLOCK
_REQUIRED: Any = object()
_KINDS = {
    scan.OTHER: "non-standard data",
    scan.EMPTY: "no data",
    scan.IMAGE: "an image",
    scan.TILED: "an image",
    scan.BINARY_TABLE: "a table",
    scan.ASCII_TABLE: "an ASCII table",
}


class Hdu:
    """One header, and where its data lie.

    Attributes:
        where: The file and the HDU, as errors show them.
        kind: One of the kinds in `scan`.
        start: The offset of the data in the file, whose unpadded size is ``length``.
    """

    def __init__(self, source: Source, cards: Bytes, offset: int, index: int) -> None:
        self.cards, self.where = cards, f"{source.name}, HDU {index}"
        self.record = np.zeros(1, scan.HDU)[0]
        if culprit := scan.describe(cards, offset, index, self.record):
            raise self.bad_card(culprit)
        self.index, self.kind, _, _, self.start, self.length = self.record.item()

    def get(self, keyword: str, default: Any = _REQUIRED) -> Any:
        """A keyword's value: bool, int, float or str. A card with no value counts as absent."""
        place = look_up(self.cards, *keyword_codes(keyword))
        if place >= 0 and (value := value_at(self.cards, place)) is not None:
            return value
        if place >= 0 and (
            default is _REQUIRED or self._card(place).partition("=")[2].strip()[:1] not in "/"
        ):
            raise DataError(
                f"{self.where}: the card {self._card(place)!r} holds no number, text or logical. "
                "Correct the header."
            )
        if default is _REQUIRED:
            raise DataError(f"{self.where}: there is no keyword {keyword!r}. Check its spelling.")
        return default

    def __contains__(self, keyword: str) -> bool:
        return look_up(self.cards, *keyword_codes(keyword)) >= 0

    def _card(self, place: int) -> str:
        return self.cards[place - place % CARD :][:CARD].tobytes().decode("latin-1").rstrip()

    def bad_card(self, word: int) -> DataError:
        """The error for a keyword, given as a word, that a kernel could not use."""
        keyword = word.to_bytes(8, "little").decode().strip().upper()
        place = find(self.cards, word, -1)
        cause = f"{keyword} is missing"
        if place >= 0:
            cause = f"the card {' '.join(self._card(place).split())!r} cannot be right"
        return DataError(f"{self.where}: {cause}. Correct the header, or get a good copy.")

    def header(self) -> "Header":
        """The header as astropy has it; for a compressed image, with the image's axes."""
        from astropy.io.fits import Header

        with warnings.catch_warnings(action="ignore"):
            header = Header.fromstring(self.cards.tobytes().translate(_PRINTABLE))
            if self.kind == scan.TILED:
                axes = [f"NAXIS{n}" for n in range(1, self.get("ZNAXIS") + 1)]
                del header["NAXIS?"]
                header.update(
                    {key: self.get(when_tiled(key)) for key in ["BITPIX", "NAXIS", *axes]}
                )
        return header

    def __str__(self) -> str:
        names, place = [], -1
        while (place := find(self.cards, word_of("EXTNAME"), place)) >= 0:
            names.append(value_at(self.cards, place))
        name = next((name for name in names if name != "COMPRESSED_IMAGE"), None)
        version = int(self.record["version"])
        label = "" if name is None else f" {(name, version) if 'EXTVER' in self else name!r}"
        return f"{self.index}{label} ({_KINDS[self.kind]})"


class FitsFile:
    """File ``index`` of a list, for a ``with`` block. Headers are read as they are needed.

    Attributes:
        source: The file's bytes, with whole-file compression undone.
    """

    def __init__(self, files: FileList, index: int) -> None:
        self.source = unwrapped(files.open(index))
        self._hdus: list[Hdu] = []
        self._ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.source.__exit__(*error)

    def __iter__(self) -> Iterator[Hdu]:
        index = 0
        while index < len(self._hdus) or (not self._ended and self._read_next()):
            yield self._hdus[index]
            index += 1

    def _read_next(self) -> bool:
        source, index = self.source, len(self._hdus)
        offset = scan.next_offset(self._hdus[-1].record) if index else 0
        length, buffer = scan.header_at(lambda _: (source.handle, source.size), offset)
        if length == scan.NO_HEADER and index and offset < source.size:  # blank blocks, perhaps
            gap = source.read(offset, min(source.size - offset, _MOST_GAP_BYTES)).tobytes()
            offset += (len(gap) - len(gap.lstrip(b" \0"))) // scan.BLOCK * scan.BLOCK
            length, buffer = scan.header_at(lambda _: (source.handle, source.size), offset)
        if length >= 0 and index < scan.MOST_HDUS:
            self._hdus.append(Hdu(source, buffer[:length].copy(), offset, index))
            return True
        if length == scan.NO_HEADER and index:  # the end, or stray bytes before it
            self._ended = True
            return False
        if length == scan.UNREADABLE:
            raise source.failure(offset)
        cause = {
            scan.NO_HEADER: "this is not a FITS file: it does not start with SIMPLE. Leave it out.",
            scan.NO_END: "the header has no END: the file is truncated. Get a whole copy of it.",
            scan.NO_ROOM: "the header is past the limit of 200,000 cards. Remove its history.",
        }.get(length, f"the file is past the limit of {scan.MOST_HDUS:,} HDUs. Split it.")
        raise DataError(f"{source.name}, HDU {index}: {cause}")

    def hdu(self, selector: Selector) -> Hdu:
        """The one HDU that a selector means. None means the first image."""
        wanted, found = encoded(selector), []
        try:
            for hdu in self:
                if scan.answers(hdu.record, *wanted):
                    found.append(hdu)
                    if not isinstance(selector, str | tuple):
                        break
        except DataError:  # as in astropy, damage further on does not hide an HDU
            if not found or len(self._hdus) == scan.MOST_HDUS:
                raise
        if len(found) > 1:
            raise DataError(
                f"{self.source.name}: {selector!r} matches the HDUs {_listed(found)}. Choose one "
                "by its index, or as (EXTNAME, EXTVER)."
            )
        if not found:
            raise self._lacks("image" if selector is None else f"HDU {selector!r}")
        return found[0]

    def _lacks(self, what: str) -> DataError:
        last = self._hdus[-1]
        cut = last.start + last.length > self.source.size
        return DataError(
            f"{self.source.name}: there is no {what}. The HDUs are {_listed(self._hdus)}. "
            + ("The file is truncated: get a whole copy of it." if cut else "Choose from those.")
        )

    def _holding(self, hdu: Hdu, what: str, kinds: tuple[int, int]) -> Hdu:
        if hdu.kind not in kinds:
            other = "FitsTableDataset" if what == "an image" else "FitsDataset"
            raise DataError(
                f"{hdu.where}: it holds {_KINDS[hdu.kind]}, not {what}. Choose from the HDUs "
                f"{_listed(list(self))}" + (f", or use {other}." if hdu.kind > scan.EMPTY else ".")
            )
        self.source.require(hdu.start, hdu.length, hdu.where)
        return hdu

    def image(self, selector: Selector) -> Hdu:
        """The HDU that a selector means, which must hold a whole image."""
        return self._holding(self.hdu(selector), "an image", (scan.IMAGE, scan.TILED))

    def table(self, selector: Selector) -> Hdu:
        """The HDU that a selector means, which must hold a whole table. None means the first."""
        kinds = scan.BINARY_TABLE, scan.ASCII_TABLE
        if selector is not None:
            return self._holding(self.hdu(selector), "a table", kinds)
        for hdu in self:
            if hdu.kind in kinds:
                return self._holding(hdu, "a table", kinds)
        raise self._lacks("table")


def _listed(hdus: list[Hdu]) -> str:
    return ", ".join(map(str, hdus[:80])) + f" and {len(hdus) - 80:,} more" * (len(hdus) > 80)
