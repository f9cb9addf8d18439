"""Which of a file's pages make a sample."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ..core.errors import UsageError
from ..core.syscalls import Ints
from .table import Unsupported

Pages = int | Sequence[int] | Literal["all"] | None


class PageChoice:
    """A ``pages`` argument.

    Attributes:
        volume: Whether it gives samples an axis of pages.
        takes_single: Whether a file of one page is simply that image.
        stop: How many pages it needs to look at, if not all.
    """

    def __init__(self, pages: Pages) -> None:
        self._all = isinstance(pages, str) and pages == "all"
        self._wanted = wanted = None if self._all else indices("pages", pages)
        self.stop = max(wanted) + 1 if wanted and min(wanted) >= 0 else None
        self.volume = self._all or (pages is not None and np.ndim(pages) > 0)
        self.takes_single = not self.volume and wanted in (None, (0,), (-1,))

    def check_frames(self, frames: int) -> None:
        """Raise for an animation, unless its first frame was asked for."""
        if frames > 1 and self._wanted != (0,):
            raise Unsupported(
                f"it has {frames} frames, of which only the first can be read. Pass pages=0, or "
                "save the frames as a TIFF stack."
            )

    def take(self, pages: Ints) -> Ints:
        """The chosen elements of an array that has one for each page."""
        count = len(pages)
        if self._wanted is None and count > 1 and not self._all:
            raise Unsupported(
                f"it has {count} pages. Pass pages= an index, a list of them, or 'all'."
            )
        for page in self._wanted or ():
            if not -count <= page < count:
                raise Unsupported(f"it has no page {page}, only 0 to {count - 1}. Check pages=.")
        return pages if self._wanted is None else pages.take(self._wanted, 0)


def indices(name: str, value: Any) -> tuple[int, ...] | None:
    """An argument that is an index or a list of them."""
    try:
        chosen = None if value is None else tuple(map(operator.index, np.atleast_1d(value)))
    except (TypeError, ValueError):
        chosen = ()
    if chosen == ():
        also = ", or 'all'" * (name == "pages")
        raise UsageError(f"{name} is {value!r}. Give an index, or a list of them{also}.")
    return chosen
