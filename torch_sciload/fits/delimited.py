"""Catalogues saved as delimited text. Cells stay text until their column is asked for."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError

_SEPARATORS = ",;\t| "
_MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "---", "\\n"}
_NUMBER = re.compile(r"[-+−]?[\d.,' \xa0\u202f]*\d[.,]?([eEdD][-+]?\d+)?")  # noqa: RUF001
_DECIMAL_COMMA = re.compile(r",(?!\d{3}$)|^-?(0|\d{4,}),")  # one that cannot be marking thousands
_WHOLE = re.compile(r"([-+]?\d{1,300})(\.0*)?")
_RULE = re.compile(r"[-=+|: \t]*--[-=+|: \t]*")
_SNIFFED_LINES = 200
_ROWS_AT_ONCE = 256  # their cells fit in the CPU's cache

Rows = list[tuple[int, list[str]]]  # each with its line number


class Cells:
    """A column of a text file. It is kept as runs of cells joined by NUL, which take least room."""

    def __init__(self) -> None:
        self.runs: list[str] = []

    def text(self) -> list[str]:
        """Each cell, as it was written."""
        return list(map(str.strip, "\0".join(self.runs).split("\0")))

    def values(self, where: str) -> np.ma.MaskedArray[Any, Any]:
        """The cells as int64, uint64, float64, bool or text, with the empty ones masked."""
        cells = self.text()
        missing = np.array([len(cell) <= 4 and cell.lower() in _MISSING for cell in cells])
        present = list(itertools.compress(cells, (~missing).tolist()))
        if (found := _numbers(present, where)) is None:
            found = _other_values(present, cells, where)
        if found is None:
            text = np.array(cells)
            return np.ma.array(text, mask=text == "")  # "None" and "NA" may name classes
        values = np.zeros(len(cells), found.dtype)
        values[~missing] = found
        return np.ma.array(values, mask=missing)


def read_cells(text: bytes, where: str) -> tuple[list[str], list[Cells], int]:
    """The names, cells and number of rows, less comments, empty rows and lines above the header."""
    if b"\0" in text:
        raise ValueError("it holds NUL bytes, as UTF-16 and binary files do")
    separator, width, sniffed = _find_separator(text, where)
    start, names = _find_header(sniffed, separator, width, where)
    below = text[: 1 << 20].decode(errors="replace").splitlines()[start : start + 2]
    if len(below) == 2 and _RULE.fullmatch(below[1]) and not re.search(r"\d\.\d", below[0]):
        start += 1  # units, ruled off from the rows, as VizieR writes them
    columns, count = [Cells() for _ in names], 0
    rows = _data_rows(text, separator, start, names, where)
    try:
        while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            count += len(chunk)
            for column, cells in zip(columns, zip(*chunk)):
                column.runs.append("\0".join(cells))
    except csv.Error as error:
        raise DataError(f"{where}: cannot split the text: {error}. Check its quotes.") from None
    return names, columns, count


def _rows(text: bytes, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with its line number."""
    lines: Any = io.TextIOWrapper(io.BytesIO(text), "utf-8-sig")
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for row in reader:
        first = row[0] if row else ""
        if first[:1].isalnum() or ((line := "".join(row).strip()) and not _RULE.fullmatch(line)):
            yield reader.line_num, row


def _find_separator(text: bytes, where: str) -> tuple[str, int, Rows]:
    """The separator that splits the first rows most evenly, their usual width, and those rows."""
    scored = []
    for separator in _SEPARATORS:
        rows: Rows = []
        with contextlib.suppress(csv.Error):  # with the wrong separator, a quote may never close
            rows += itertools.islice(_rows(text, separator), 5 * _SNIFFED_LINES)
        if data := [row for _, row in rows if not row[0].startswith("#")][:_SNIFFED_LINES]:
            width, count = Counter(map(len, reversed(data))).most_common(1)[0]
            evenness = 0 if separator == " " else count / len(data)  # spaces are the last resort
            scored.append(((width > 1, evenness), (separator, width, rows)))
    if not scored:
        raise DataError(f"{where}: the catalogue is empty. It needs a header and rows.")
    return max(scored, key=lambda item: item[0])[1]


def _find_header(rows: Rows, separator: str, width: int, where: str) -> tuple[int, list[str]]:
    """The line that the header ends on, and the names in it."""
    start, names, is_comment = 0, list[str](), True
    for line, row in rows:
        if comment := row[0].startswith("#"):
            row = [row[0].lstrip("# "), *row[1:]][separator == " " and not row[0].strip("#") :]
        cells = [cell.strip() for cell in row]
        named = sum(map(bool, cells))
        if any(map(_NUMBER.fullmatch, cells)) and not comment:
            if len(cells) >= width and named > 1:
                break
        elif len(cells) >= width - 1 and 2 * named > min(width, 3) - (width == 1):
            # Group names, above the header, leave cells empty. So does a header, over an index.
            if is_comment or (not comment and names[0] and named > sum(map(bool, names))):
                start, names, is_comment = line, cells, comment
            elif not comment:
                break
    if not names:
        raise DataError(f"{where}: no line names the columns. Add a header above the rows.")
    return start, names


def _data_rows(
    text: bytes, separator: str, start: int, names: list[str], where: str
) -> Iterator[list[str]]:
    width = len(names)
    for line, row in _rows(text, separator):
        if line <= start or row == names:
            continue
        if row[0].startswith("#") and (
            len(row) != width or row[0][1:2] in " #" or _NUMBER.fullmatch(row[0][1:])
        ):
            continue  # a comment, or a row that was commented out
        if len(row) != width:
            if "".join(row[width:]).strip() or any(names[len(row) :]):
                raise DataError(
                    f"{where}, line {line}: {len(row)} values, but the header on line {start} "
                    f"names {width} columns, separated by {separator!r}. Complete or remove the "
                    "line, and quote values that hold the separator."
                )
            row = (row + [""] * width)[:width]
        yield row


def _numbers(cells: list[str], where: str) -> NDArray[Any] | None:
    text = "".join(cells)
    if "_" in text:  # Python would read the patch 9813_45 as 981345
        return None
    if "\N{MINUS SIGN}" in text:
        cells = [cell.replace("\N{MINUS SIGN}", "-") for cell in cells]
    for parse, dtype in (int, np.int64), (int, np.uint64), (float, np.float64):
        try:
            values = np.fromiter(map(parse, cells), dtype, len(cells))
        except (ValueError, OverflowError):
            continue
        for row in np.flatnonzero(np.abs(values) >= 2**53) if parse is float else []:
            if (whole := _WHOLE.fullmatch(cells[row])) and int(whole[1]) != float(cells[row]):
                raise DataError(
                    f"{where}: a float would round {cells[row]}, and not every value is written "
                    "as a 64-bit integer. Write ids as whole numbers, with no point or exponent."
                )
        return values
    return None


def _other_values(present: list[str], cells: list[str], where: str) -> NDArray[Any] | None:
    """Truths, or numbers with decimal commas. None if the cells are text."""
    distinct = set(present)
    if {cell.lower() for cell in distinct} <= {"true", "false"}:
        return np.array([cell.lower() == "true" for cell in present])
    numeric = {cell for cell in distinct if _NUMBER.fullmatch(cell) and " " not in cell}
    if 2 * len(numeric) <= len(distinct):
        return None
    commas = any(map(_DECIMAL_COMMA.search, numeric)) and "." not in "".join(distinct)
    written = [cell.replace(",", ".") for cell in present] if commas else present
    if (numbers := _numbers(written, where)) is not None:
        return numbers
    row = cells.index(next(a for a, b in zip(present, written) if _numbers([b], where) is None))
    raise DataError(
        f"{where}: most values are numbers, but row {row} has {cells[row]!r}. Write numbers "
        "with a decimal point and no thousands mark, and leave missing ones empty. For text, "
        "save the catalogue as ECSV, FITS or Parquet, which state each column's type."
    )
