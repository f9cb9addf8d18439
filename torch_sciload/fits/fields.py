"""What a table's header says of its columns, and the physical values of their cells."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError
from . import scan
from .cards import word_of
from .columns import form_of
from .hdus import Hdu

_DTYPES = {"B": "u1", "I": "i2", "J": "i4", "K": "i8", "E": "f4", "D": "f8", "C": "c8", "M": "c16"}
_MOST_AXES = 32


class BadCell(Exception):
    """Its arguments are the cell's number among those read, and the cause with its remedy."""


class Field(NamedTuple):
    """One column. Text, logicals, bits and the numbers of ASCII tables are stored as bytes."""

    name: str
    letter: str  # of TFORM; for a variable-length column, of its elements
    offset: int  # in a row
    size: int  # the bytes to read there
    shape: tuple[int, ...]  # of a cell, with text's length last; -1 first if it is in the heap
    dtype: np.dtype[Any]  # of the numbers, once `flip` has changed their sign bit
    flip: int = 0
    scale: float = 1
    zero: float = 0
    null: int | bytes | None = None
    ascii: bool = False

    @property
    def in_heap(self) -> bool:
        """Whether a row holds only the length and place of the cell."""
        return self.shape[:1] == (-1,)

    @property
    def plain(self) -> bool:
        """Whether a row holds the very numbers that are meant."""
        changes = self.scale, self.zero, self.null, self.ascii, self.in_heap
        return self.letter in _DTYPES and changes == (1, 0, None, False, False)


def column_names(hdu: Hdu) -> list[str]:
    """Every column's name. One that has none is ``col1`` and so on."""
    count = _whole(hdu, "TFIELDS", 0, 999)
    return [str(hdu.get(f"TTYPE{n}", "")).strip() or f"col{n}" for n in range(1, count + 1)]


def table_size(hdu: Hdu) -> tuple[int, int, int]:
    """The bytes in a row, the number of rows, and the heap's offset from the first of them."""
    if hdu.get("ZTABLE", False) is True:
        raise DataError(f"{hdu.where}: the table is tile-compressed. Unpack it with funpack.")
    _whole(hdu, "NAXIS", 2, 2)
    rows = _whole(hdu, "NAXIS2", 0, hdu.length if hdu.get("NAXIS1") else 0)
    width = _whole(hdu, "NAXIS1", 0, hdu.length // rows if rows else 1 << 56)
    heap = width * rows
    if hdu.length > heap and hdu.get("THEAP", 0):
        heap = _whole(hdu, "THEAP", heap, hdu.length)
    return width, rows, heap


def fields_of(hdu: Hdu, wanted: Mapping[str, str]) -> tuple[Field, ...]:
    """The columns that ``wanted`` maps outputs to."""
    names, width = column_names(hdu), table_size(hdu)[0]
    numbers = [_number_of(name, names, hdu.where) for name in wanted.values()]
    if hdu.kind == scan.ASCII_TABLE:
        return tuple(_ascii_field(hdu, n, names[n - 1], width) for n in numbers)
    offsets = [0]
    for n in range(1, len(names) + 1):
        if (size := form_of(hdu.cards, n)[4]) < 0:
            raise _bad(hdu, f"TFORM{n}")
        offsets.append(offsets[-1] + size)
    if offsets[-1] != width:
        raise DataError(
            f"{hdu.where}: by their TFORM cards the columns take {offsets[-1]:,} bytes, but NAXIS1 "
            f"is {width:,}. Correct the header, or get a good copy."
        )
    return tuple(_binary_field(hdu, n, names[n - 1], offsets[n - 1]) for n in numbers)


def _number_of(name: str, names: list[str], where: str) -> int:
    found = [n for n, other in enumerate(names, 1) if other == name]
    found = found or [n for n, other in enumerate(names, 1) if other.lower() == name.lower()]
    if len(found) != 1:
        cause = f"{len(found)} columns are called" if found else "there is no column"
        raise DataError(f"{where}: {cause} {name!r}. In columns=, choose from {names}.")
    return found[0]


def _bad(hdu: Hdu, keyword: str) -> DataError:
    return hdu.bad_card(word_of(keyword))


def _whole(hdu: Hdu, keyword: str, low: int, high: int) -> int:
    value = hdu.get(keyword, None)
    if type(value) not in (int, float) or not low <= value <= high or value != int(value):
        raise _bad(hdu, keyword)
    return int(value)


def _scaling(hdu: Hdu, n: int) -> tuple[Any, Any]:
    values = hdu.get(f"TSCAL{n}", 1), hdu.get(f"TZERO{n}", 0)
    for keyword, value in zip(("TSCAL", "TZERO"), values):
        if type(value) not in (int, float) or not math.isfinite(value):
            raise _bad(hdu, f"{keyword}{n}")
    return values


def _binary_field(hdu: Hdu, n: int, name: str, offset: int) -> Field:
    repeat, code, element, width, size = form_of(hdu.cards, n)
    letter, shape = chr(element or code), _dimensions(hdu, n)
    if letter in "PQ" or (element and repeat > 1):
        raise _bad(hdu, f"TFORM{n}")
    if element:
        shape = (-1, *(shape[1:] if letter in "LBIJKEDCM" else ())) if repeat else (0,)
    elif math.prod(shape) > repeat > 0:
        raise _bad(hdu, f"TDIM{n}")
    else:
        shape = (repeat,) * (repeat != 1 or letter in "AX") if not (shape and repeat) else shape
        size = (math.prod(shape) + 7) // 8 if letter == "X" else math.prod(shape) * width
    field = Field(name, letter, offset, size, shape, np.dtype(_DTYPES.get(letter, "u1")))
    if letter not in _DTYPES:
        return field
    scale, zero = _scaling(hdu, n)
    if letter not in "BIJK":
        return field._replace(scale=scale, zero=zero)
    top, keyword = 1 << (8 * width - 1), f"TNULL{n}"
    null = None if hdu.get(keyword, "") == "" else _whole(hdu, keyword, -(1 << 64), 1 << 64)
    if scale != 1 or zero != (-top if letter == "B" else top):
        return field._replace(scale=scale, zero=zero, null=null)
    # TNULL is a stored value, but astropy writes an unsigned column's as a physical one.
    if null is not None and (letter == "B" or null < 0 or null == top - 1):
        null += int(zero)
    dtype = np.dtype("i1" if letter == "B" else f"u{width}")
    return field._replace(dtype=dtype, flip=-top if width == 8 else top, null=null)


def _dimensions(hdu: Hdu, n: int) -> tuple[int, ...]:
    if (text := hdu.get(f"TDIM{n}", "")) == "":
        return ()
    if not re.fullmatch(rf"\((\d{{1,12}},){{0,{_MOST_AXES}}}\d{{1,12}},?\)", _squeezed(text)):
        raise _bad(hdu, f"TDIM{n}")
    shape = tuple(map(int, re.findall(r"\d+", text)))[::-1]
    return shape if all(shape) else (0,)


def _squeezed(value: Any) -> str:
    return "".join(str(value).split()).encode("ascii", "replace").decode()


def _ascii_field(hdu: Hdu, n: int, name: str, width: int) -> Field:
    from astropy.io import fits

    try:
        form = fits.Column("a", _squeezed(hdu.get(f"TFORM{n}")).upper(), ascii=True).format
    except (fits.VerifyError, TypeError, ValueError):
        raise _bad(hdu, f"TFORM{n}") from None
    offset = _whole(hdu, f"TBCOL{n}", 1, width + 1 - form.width) - 1
    if form.format == "A":
        return Field(name, "A", offset, form.width, (form.width,), np.dtype("u1"))
    null = hdu.get(f"TNULL{n}", None)
    marker = None if null is None else str(null).strip().encode("latin-1")
    dtype, scaling = np.dtype(form.recformat), _scaling(hdu, n)
    return Field(name, form.format, offset, form.width, (), dtype, 0, *scaling, marker, True)


def text_of(cells: NDArray[np.uint8]) -> list[str]:
    """The strings along the last axis. Each ends at its first NUL, and loses trailing spaces."""
    if not cells.shape[-1]:
        return [""] * math.prod(cells.shape[:-1])
    strings = cells.view(f"S{cells.shape[-1]}").ravel().tolist()
    return [s.partition(b"\0")[0].rstrip().decode("utf-8", "backslashreplace") for s in strings]


def bits_of(cells: NDArray[np.uint8], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """``(cells, bytes)`` as ``(cells, *shape)`` bools."""
    bits = np.unpackbits(cells, 1, math.prod(shape))
    return bits.view(np.bool_).reshape(len(cells), *shape)


def physical(field: Field, cells: NDArray[Any], fill: Any) -> NDArray[Any]:
    """The values that numbers or logicals stand for. ``cells`` may be overwritten.

    A null becomes ``fill`` or, with none, NaN where a float holds all the column's values exactly.
    """
    nulls = None
    if field.ascii:
        cells, nulls = _parsed(field, cells)
    elif field.letter == "L":
        nulls, cells = (cells != ord("T")) & (cells != ord("F")), cells == ord("T")
    elif field.null is not None:
        nulls = cells == field.null
    if field.scale != 1 or field.zero != 0:
        with np.errstate(all="ignore"):
            cells = cells.astype(np.result_type(cells, np.float64), copy=False)
            cells *= float(field.scale)
            cells += float(field.zero)
    if cells.dtype.kind in "fc" and fill is not None:
        nulls = np.isnan(cells) if nulls is None else nulls | np.isnan(cells)
    if nulls is None:
        return cells
    if fill is None and cells.dtype.kind in "biu" and (field.letter == "L" or cells.itemsize == 8):
        if nulls.any():
            raise BadCell(
                int(nulls.nonzero()[0][0]),
                f"it is null, which {cells.dtype} cannot say. Give its output a value in nulls=.",
            )
        return cells
    fill = math.nan if fill is None else fill
    if isinstance(fill, float):
        if cells.dtype.kind in "iu" and cells.itemsize == 8:
            with np.errstate(all="ignore"):
                rounded = (cells.astype(np.float64).astype(cells.dtype) != cells) & ~nulls
            if rounded.any():
                cause = f"float64 would round {cells[rounded][0]}. Give nulls= a whole number."
                raise BadCell(int(rounded.nonzero()[0][0]), cause)
        cells = cells.astype(np.result_type(cells, np.float32), copy=False)
    with np.errstate(all="ignore"):
        value = np.array(fill).astype(cells.dtype)
    if np.isinf(value) != math.isinf(fill) or (cells.dtype.kind in "biu" and int(value) != fill):
        raise BadCell(0, f"it is {cells.dtype}, which cannot hold {fill}. Correct nulls=.")
    np.copyto(cells, value, where=nulls)
    return cells


def _parsed(field: Field, cells: NDArray[np.uint8]) -> tuple[NDArray[Any], Any]:
    """The numbers of an ASCII table, and where they are null. A blank float is, as in astropy."""
    cells[(cells | 32) == ord("d")] = ord("E")
    texts = np.strings.strip(cells.view(f"S{field.size}")[:, 0])
    blank, real = texts == b"", field.dtype.kind == "f"
    marker = re.sub(b"[dD]", b"E", field.null) if isinstance(field.null, bytes) else None
    nulls = blank & real if marker is None else (texts == marker) | (blank & real)
    texts[blank | nulls] = b"0"
    try:
        return texts.astype(field.dtype), nulls if real or marker is not None else None
    except (ValueError, OverflowError):
        for k, text in enumerate(texts):
            try:
                text.astype(field.dtype)
            except (ValueError, OverflowError):
                cause = f"{bytes(text)!r} is no {field.dtype}. Correct it, or declare it in TNULL."
                raise BadCell(k, cause) from None
        raise
