"""What users write to choose HDUs and keywords."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.errors import UsageError
from .cards import digest_of, word_of

Selector = int | str | tuple[str, int] | None
Hdus = Selector | Sequence[Selector] | Mapping[str, Selector]


def _is_count(value: Any) -> bool:
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return whole and 0 <= value < 2**62


def _is_versioned(value: Any) -> bool:
    pair = isinstance(value, tuple) and len(value) == 2
    return pair and isinstance(value[0], str) and _is_count(value[1])


def checked(selector: Any) -> Selector:
    """``selector``, if it is one."""
    if selector is None or isinstance(selector, str) or _is_versioned(selector):
        return selector
    if _is_count(selector):
        return int(selector)
    raise UsageError(
        f"{selector!r} does not select an HDU. Give its index from 0, its EXTNAME, or "
        "(EXTNAME, EXTVER)."
    )


def outputs_of(hdus: Hdus) -> dict[str, Selector]:
    """The selector of each output that an ``hdus`` argument asks for."""
    if isinstance(hdus, Mapping):
        outputs = {name: checked(selector) for name, selector in hdus.items()}
    elif isinstance(hdus, list | tuple | range) and not _is_versioned(hdus):
        outputs = {str(checked(selector)): checked(selector) for selector in hdus}
        if len(outputs) < len(hdus):
            raise UsageError(f"hdus is {hdus!r}. To read an HDU twice, give a dict of two names.")
    else:
        outputs = {"image": checked(hdus)}
    return outputs


@functools.lru_cache(1024)
def encoded(selector: Selector) -> tuple[int, int, int]:
    """A selector for kernels: an index or -1, a name's digest or 0, and a version or -1."""
    if isinstance(selector := checked(selector), str | tuple):
        name, version = (selector, -1) if isinstance(selector, str) else selector
        return -1, digest_of(name), int(version)
    return -1 if selector is None else selector, 0, -1


def when_tiled(keyword: str) -> str:
    """The keyword that says of a compressed image what this one says of a plain image."""
    return re.sub(r"(?i)^\s*(?=(bitpix|naxis\d*)\s*$)", "Z", keyword, count=1)


@functools.lru_cache(4096)
def keyword_codes(keyword: str) -> tuple[int, int]:
    """What `cards.look_up` takes for a keyword, which may start with HIERARCH."""
    keyword = re.sub(r"(?i)^hierarch\s+", "", keyword.strip())
    return word_of(keyword), digest_of(keyword)
