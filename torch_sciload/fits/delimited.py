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
_MISSING = ["", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "---", "\\n"]
_TRUTHS = {"true": True, "false": False}
_NUMBER = re.compile(r"[-+−]?[\d.,' \xa0\u202f]*\d[.,]?([eEdD][-+]?\d+)?")  # noqa: RUF001
_WHOLE = re.compile(r"([-+]?\d{1,300})(\.0*)?")
_RULE = re.compile(r"[-=+|: \t]*--[-=+|: \t]*")
_SNIFFED_LINES = 200
_ROWS_AT_ONCE = 20_000


def read_cells(text: bytes, where: str) -> list[tuple[str, NDArray[Any]]]:
    """Each column's name and cells, less comments, empty rows and lines above the header."""
    try:
        separator, start, names = _find_header(text, where)
        chunks = [np.empty((0, len(names)), "T")]
        rows = _data_rows(text, separator, start, names, where)
        while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            chunks.append(np.array(chunk, "T"))
    except csv.Error as error:
        raise DataError(f"{where}: cannot split the text: {error}. Check its quotes.") from None
    return list(zip(names, np.concatenate(chunks).T))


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


def _find_header(text: bytes, where: str) -> tuple[str, int, list[str]]:
    """The separator, the line that the header ends on, and the names in it."""
    best: tuple[tuple[bool, float], str, int, list[tuple[int, list[str]]]] | None = None
    for separator in _SEPARATORS:
        rows: list[tuple[int, list[str]]] = []
        with contextlib.suppress(csv.Error):  # with the wrong separator, a quote may never close
            rows += itertools.islice(_rows(text, separator), 5 * _SNIFFED_LINES)
        data = [row for _, row in rows if not row[0].startswith("#")][:_SNIFFED_LINES]
        if not data:
            continue
        width, count = Counter(map(len, reversed(data))).most_common(1)[0]
        score = width > 1, count / len(data) if separator != " " else 0
        if best is None or score > best[0]:
            best = score, separator, width, rows
    if best is None:
        raise DataError(f"{where}: the catalogue is empty. It needs a header and rows.")
    _, separator, width, rows = best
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
    below = [line.decode() for line in text[: 1 << 22].splitlines()[start : start + 2]]
    if len(below) == 2 and _RULE.fullmatch(below[1]) and not re.search(r"\d\.\d", below[0]):
        start += 1  # units, ruled off from the rows, as VizieR writes them
    return separator, start, names


def _data_rows(
    text: bytes, separator: str, start: int, names: list[str], where: str
) -> Iterator[list[str]]:
    width = len(names)
    for line, row in _rows(text, separator):
        if line <= start or row == names or (row[0].startswith("#") and len(row) != width):
            continue
        if row[0].startswith("#") and (row[0][1:2] in " #" or _NUMBER.fullmatch(row[0][1:])):
            continue  # a row that was commented out
        if len(row) != width:
            if "".join(row[width:]).strip() or any(names[len(row) :]):
                raise DataError(
                    f"{where}, line {line}: {len(row)} values, but the header on line {start} "
                    f"names {width} columns, separated by {separator!r}. Complete or remove the "
                    "line, and quote values that hold the separator."
                )
            row = (row + [""] * width)[:width]
        yield row


def parse_cells(cells: NDArray[Any], where: str) -> np.ma.MaskedArray[Any, Any]:
    """A column as int64, uint64, float64, bool or text, with its empty cells masked."""
    cells = np.strings.strip(cells)
    missing = np.strings.str_len(cells) <= 4
    missing[missing] = np.isin(np.strings.lower(cells[missing]).astype("U4"), _MISSING)
    filled = np.strings.replace(cells, "\N{MINUS SIGN}", "-")
    filled[missing] = "0"
    if (numbers := _numbers(filled, where)) is not None:
        return np.ma.array(numbers, mask=missing)
    distinct = set(cells[~missing].tolist())
    if {cell.lower() for cell in distinct} <= _TRUTHS.keys():
        return np.ma.array(np.strings.lower(cells) == "true", mask=missing)
    numeric = {cell for cell in distinct if _NUMBER.fullmatch(cell) and " " not in cell}
    if numeric == distinct and any(re.search(r",(?!\d{3}$)|^-?(0|\d{4,}),", c) for c in numeric):
        points = np.strings.replace(filled, ",", ".")  # these commas cannot be marking thousands
        if not any("." in c for c in numeric) and (numbers := _numbers(points, where)) is not None:
            return np.ma.array(numbers, mask=missing)
    if 2 * len(numeric) > len(distinct):
        odd = [cell for cell in distinct if _numbers(np.array([cell], "T"), where) is None]
        row = np.flatnonzero(cells == min(odd))[0] if odd else 0
        raise DataError(
            f"{where}: most values are numbers, but row {row} has {cells[row]!r}. Write numbers "
            "with a decimal point and no thousands mark, and leave missing ones empty. For "
            "text, save the catalogue as ECSV, FITS or Parquet, which state each column's type."
        )
    return np.ma.array(cells.tolist(), mask=cells == "")  # "None" and "NA" may name classes


def _numbers(cells: NDArray[Any], where: str) -> NDArray[Any] | None:
    if (np.strings.find(cells, "_") >= 0).any():  # Python would read the patch 9813_45 as 981345
        return None
    for dtype in np.int64, np.uint64, np.float64:
        try:
            values = cells.astype(dtype)
        except (ValueError, OverflowError):
            continue
        for cell in cells[np.abs(values) >= 2**53].tolist() if dtype is np.float64 else []:
            if (whole := _WHOLE.fullmatch(cell)) and int(whole[1]) != float(cell):
                raise DataError(
                    f"{where}: a float would round {cell}, and not every value is written as a "
                    "64-bit integer. Write ids as whole numbers, with no point or exponent."
                )
        return values
    return None
