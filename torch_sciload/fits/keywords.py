"""Header keywords as outputs."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import DataError, UsageError
from .grids import WCS_KEYWORD, wcs_checksum
from .hdus import FitsFile
from .scan import TILED
from .selectors import Selector, checked, when_tiled

Header = Mapping[str, str | tuple[Selector, str]] | list[str]


class Keyword(NamedTuple):
    """Where a keyword is looked up, and whether its output is to be an integer."""

    selector: Selector
    keyword: str
    in_primary: bool
    integer: bool

    def read(self, file: FitsFile) -> Any:
        """The output for one file."""
        if self.keyword == WCS_KEYWORD:
            return np.int64(wcs_checksum(file.hdu(self.selector).cards))
        value, where = self.look_up(file)
        return as_output(value, self, where)

    def look_up(self, file: FitsFile) -> tuple[Any, str]:
        """The card's value, and the HDU that has it, as errors show it."""
        hdu = file.hdu(self.selector)
        keyword = when_tiled(self.keyword) if hdu.kind == TILED else self.keyword
        if keyword not in hdu and self.in_primary and keyword in file.hdu(0):
            hdu = file.hdu(0)
        return hdu.get(keyword), hdu.where


def keywords_of(
    header: Header | None, first: Selector, integers: Collection[str]
) -> dict[str, Keyword]:
    """The `Keyword` of each output that a ``header`` argument asks for."""
    if not isinstance(header, Mapping | list | None):
        raise UsageError(f"header is {header!r}. Give a dict by output, like {{'z': 'REDSHIFT'}}.")
    keywords = {}
    for name in header or ():
        place: Any = header[name] if isinstance(header, Mapping) else name
        paired = isinstance(place, tuple | list) and len(place) == 2
        selector, keyword = place if paired else (first, place)
        if not (isinstance(keyword, str) and keyword.strip()):
            raise UsageError(f"header has {place!r}. Give a keyword, or (HDU, keyword).")
        keywords[name] = Keyword(checked(selector), keyword, not paired, name in integers)
    return keywords


def as_output(value: Any, keyword: Keyword, where: str) -> Any:
    """A card's value as text, a bool, or a number that is exact."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return np.bool_(value)
    if value is None or not (abs(value) < np.inf):
        cause = "is no finite number. Correct the header."
    elif not keyword.integer:
        if float(value) == value:
            return np.float64(value)
        cause = "float64 cannot hold. Ask for integers, as in dtype={'id': torch.int64}."
    elif (
        (-(2**63) <= value < 2**64)
        if isinstance(value, int)
        else value % 1 == 0 and abs(value) < 2**53
    ):
        return np.int64(value) if value < 2**63 else np.uint64(value)
    else:
        cause = "is not exactly a 64-bit integer. Leave this output out of dtype."
    raise DataError(f"{where}: {keyword.keyword} is {value}, which {cause}")
