"""Which of a file's pages make a sample."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from ..core.errors import UsageError
from .picture import Picture, Unsupported

Pages = int | Sequence[int] | Literal["all"] | None


class PageChoice:
    """A ``pages`` argument. ``volume`` tells whether it gives samples an axis of pages."""

    def __init__(self, pages: Pages) -> None:
        self._all = isinstance(pages, str) and pages == "all"
        self._wanted = wanted = None if self._all else indices("pages", pages)
        self._stop = max(wanted) + 1 if wanted and min(wanted) >= 0 else None
        self.volume = self._all or np.ndim(pages) > 0  # type: ignore[arg-type]

    def choose(self, pictures: Iterable[Picture]) -> list[Picture]:
        """The pages asked for, each as a picture or all as one. Later pages are not looked at."""
        rest = iter(pictures)
        first = next(rest)
        if first.frames > 1 and self._wanted != (0,):
            raise Unsupported(
                f"it has {first.frames} frames, of which only the first can be read. Pass "
                "pages=0, or save the frames as a TIFF stack."
            )
        if self._wanted == (0,):
            return [first]
        if first.stack and (stack := first.stack(self._stop)):
            return [stack.take(self._among(stack.pages))]
        found = [first, *itertools.islice(rest, self._stop and self._stop - 1)]
        return [found[page] for page in self._among(len(found))]

    def _among(self, count: int) -> Sequence[int]:
        if self._wanted is None and count > 1 and not self._all:
            raise Unsupported(
                f"it has {count} pages. Pass pages= an index, a list of them, or 'all'."
            )
        for page in self._wanted or ():
            if not -count <= page < count:
                raise Unsupported(f"it has no page {page}, only 0 to {count - 1}. Check pages=.")
        return self._wanted or range(count)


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
