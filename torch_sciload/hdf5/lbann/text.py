"""What LBANN's text files have in common: how they are opened, and their limits."""

import math
import os
import re

from ...core.errors import DataError
from ...core.files import PathLike

MOST_CONFIG_BYTES = 16 << 20
MOST_NESTING = 64

# float() would also take "1_000" and the digits of other scripts.
_NUMBER = re.compile(r"\s*[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)\s*", re.I | re.A)


def read_config(path: PathLike) -> str:
    """The text of a config or schema."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MOST_CONFIG_BYTES + 1)
    except (OSError, ValueError) as error:
        raise DataError(f"{path}: cannot read the file: {error}. Check its path.") from None
    if len(text) > MOST_CONFIG_BYTES:
        raise DataError(f"{path}: a config has at most {MOST_CONFIG_BYTES >> 20} MiB. Is this one?")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8.")
    return text


def to_number(text: str) -> float | None:
    """The number that the whole of ``text`` spells, if it does and float64 can hold it."""
    if not _NUMBER.fullmatch(text) or (math.isinf(float(text)) and "inf" not in text.lower()):
        return None
    return float(text)
