"""Catalogues, wherever they come from, as named columns; and those columns as outputs."""

import contextlib
import gzip
import io
import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.batch import Batch
from ..core.errors import DataError, SciloadError, UsageError
from ..core.files import FileList, is_url
from ..core.labels import class_indices
from ..core.source import Source
from ..core.syscalls import Ints
from .delimited import Cells, read_cells

Masked = np.ma.MaskedArray[Any, Any]
ColumnsLike = str | Sequence[str] | Mapping[str, str]
ClassesLike = Sequence[str] | Mapping[str, Sequence[str]]

_Table = tuple[list[Any], Callable[[int], Any], int]  # names, a column by its number, and rows

_FORMATS = {  # by how a file starts
    rb"PAR1": "parquet",
    rb"SIMPLE  =": "fits",
    rb"(\xef\xbb\xbf)?\s*# %ECSV": "ascii.ecsv",
    rb"# +1 +[A-Z_]+ ": "ascii.sextractor",
    rb"(\\.*\n)*\|.*\|\s*\n\|\s*[a-z]+\s*\|": "ascii.ipac",
    rb"\s*<(\?xml|VOTABLE)": "votable",
}


class Catalog:
    """An astropy Table, a DataFrame, a mapping of columns, or a file. Rows count from 0.

    Attributes:
        where: The catalogue, as errors show it.
        names: Its columns.
    """

    def __init__(self, catalog: Any, storage_options: Mapping[str, Any] | None = None) -> None:
        self.where = "The catalogue"
        if isinstance(catalog, str | os.PathLike):
            with FileList([normal_path(catalog)], storage_options=storage_options).open(0) as file:
                self.where = file.name
                with self._explaining():
                    names, self._load, self._length = _read(file)
        else:
            names, self._load, self._length = _in_memory(catalog)
        self.names = [str(name).strip() for name in names]
        if not self._length:
            raise DataError(f"{self.where} is empty. Give a catalogue with some rows.")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except SciloadError:
            raise
        except Exception as error:  # each library has errors of its own
            raise DataError(
                f"{self.where}: cannot read the catalogue: {error}. Give a whole FITS, ECSV or "
                "Parquet table, or CSV saved as UTF-8."
            ) from error

    def __len__(self) -> int:
        return self._length

    def raw(self, name: str) -> Any:
        """A column as it was given. Its name may be in any letter case, if that is unambiguous."""
        found = [k for k, own in enumerate(self.names) if own == name] or [
            k for k, own in enumerate(self.names) if own.lower() == str(name).strip().lower()
        ]
        if len(found) != 1:
            raise UsageError(
                f"{self.where} has {len(found) or 'no'} columns named {name!r}. Name exactly one "
                f"of {', '.join(map(repr, self.names[:100]))}."
            )
        with self._explaining():
            return self._load(found[0])

    def column(self, name: str) -> Masked:
        """A column as native numbers or stripped ``str``, masked where it has no value."""
        where, column = f"{self.where}, column {name!r}", self.raw(name)
        if isinstance(column, Cells):
            return column.values(where)
        values, missing = _values_of(column)
        if values.dtype.kind in "OT":
            values = _from_objects(values, missing, where)
            missing = missing.reshape(-1, *[1] * (values.ndim - 1))
        if values.dtype.kind in "SU":
            text = np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values
            values = np.strings.strip(text)
            missing = missing | (values == "")
        elif values.dtype.kind not in "biufc":
            raise UsageError(f"{where}: no tensor holds {values.dtype}. Convert it to numbers.")
        values = values.astype(values.dtype.newbyteorder("="))
        return np.ma.array(values, mask=np.broadcast_to(missing, values.shape))

    def text(self, name: str) -> list[str]:
        """A column of names or ids as it was written: "007" is not 7. Missing ones are empty."""
        if isinstance(cells := self.raw(name), Cells):
            return cells.text()
        column = self.column(name)
        return np.where(column.mask, "", column.data.astype(str)).tolist()


def normal_path(path: Any) -> str:
    """A URL as it is, or a path as an absolute one."""
    return str(path) if is_url(str(path)) else os.path.abspath(os.path.expanduser(path))


def _read(source: Source) -> _Table:
    """A file's table. Libraries get a local path if they can, so that they read what is used."""
    file: Any = source.file()
    if zipped := file.peek().startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file)
    start, _ = file.read(1 << 20), file.seek(0)
    form = next((form for magic, form in _FORMATS.items() if re.match(magic, start)), None)
    if form is None:
        names, cells, rows = read_cells(file.read(), source.name)
        return names, cells.__getitem__, rows
    if form.startswith("ascii"):
        file = file.read().decode("utf-8-sig").split("\n")
    else:
        file = io.BytesIO(file.read()) if zipped or is_url(source.name) else source.name
    if form == "parquet":
        import pyarrow.parquet

        stored = pyarrow.parquet.ParquetFile(file)
        names, rows = stored.schema_arrow.names, stored.metadata.num_rows
        if b"table_meta_yaml" not in (stored.metadata.metadata or {}):  # astropy's units and masks
            return names, lambda k: stored.read([names[k]], use_threads=False)[names[k]], rows
    from astropy.table import Table
    from astropy.units import UnitsWarning

    with warnings.catch_warnings(action="ignore", category=UnitsWarning):
        mapped = {"memmap": True} if form == "fits" else {}
        return _in_memory(Table.read(file, format=form, **mapped))


def _in_memory(table: Any) -> _Table:
    if hasattr(table, "transform_to"):  # a SkyCoord
        table = {"position": table.reshape(-1)}
    if hasattr(table, "reset_index"):  # pandas, where a named index is a column too
        named = [name for name in table.index.names if name and name not in table.columns]
        table = table.reset_index(named) if named else table
    if hasattr(table, "column_names"):  # pyarrow
        items = list(zip(table.column_names, table.columns))
    elif isinstance(table, np.ndarray) and table.dtype.names:
        items = [(name, table[name]) for name in table.dtype.names]
    elif hasattr(table, "items"):
        items = list(table.items())
    else:
        raise UsageError(
            f"catalog is a {type(table).__name__}. Give an astropy Table, a DataFrame, a mapping "
            "of columns, or the path of a FITS, ECSV, CSV or Parquet file."
        )
    lengths = {len(column) if isinstance(column, Sized) else 0 for _, column in items}
    if len(lengths) > 1:
        raise DataError(f"catalog has columns of {sorted(lengths)} rows. Give each as many.")
    return [name for name, _ in items], lambda k: items[k][1], max(lengths, default=0)


def _values_of(column: Any) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Values and where they are missing. Integers with gaps must not pass through floats."""
    if hasattr(column, "is_null"):  # pyarrow
        missing = column.is_null().to_numpy()
        whole = str(column.type).startswith(("int", "uint"))
        return (column.fill_null(0) if whole else column).to_numpy(), missing
    if hasattr(column, "isna"):  # pandas
        own = isinstance(column.dtype, np.dtype)
        return column.to_numpy(None if own else object), column.isna().to_numpy()
    if isinstance(column, list | tuple):
        values = np.fromiter(column, object)
        return values, np.array([value is None for value in column])
    values = np.asarray(getattr(column, "unmasked", column))
    missing = np.broadcast_to(getattr(column, "mask", False), values.shape)
    if values.dtype == object:
        missing = missing | np.vectorize(lambda value: value is None, [bool])(values)
    return values, missing


def _from_objects(objects: NDArray[Any], missing: NDArray[np.bool_], where: str) -> NDArray[Any]:
    items = objects[~missing].tolist()
    kinds = {isinstance(item, str | bytes) for item in items}
    try:
        whole = bool(items) and all(type(item) is int for item in items)
        present = np.array(items, np.uint64 if whole and max(items) >= 2**63 else None)
        if len(kinds) > 1 or present.dtype == object:
            raise ValueError("the values are of mixed or unknown types")
        if present.dtype.kind == "f" and any(
            type(item) is int and item != value for item, value in zip(items, present.tolist())
        ):
            raise ValueError("floats would round the integers among them")
    except (ValueError, OverflowError) as error:
        raise UsageError(f"{where}: {error}. Give text, or numbers of one shape.") from None
    values = np.zeros((len(objects), *present.shape[1:]), present.dtype)
    values[~missing] = present
    return values


class Columns:
    """Catalogue columns as outputs, for some of its rows.

    Attributes:
        values: Each output, with a row for each of ``rows``. A missing float is NaN.
        classes: For each text output, the names that it indexes: those given, or else all in the
            catalogue, sorted, so that the choice of rows changes no index.
    """

    def __init__(
        self,
        catalog: Catalog,
        columns: ColumnsLike | None,
        rows: Ints,
        classes: ClassesLike | None = None,
    ) -> None:
        self.values: dict[str, NDArray[Any]] = {}
        self.classes: dict[str, list[str]] = {}
        given = dict(classes) if isinstance(classes, Mapping) else {}
        for output, name in named_columns(columns).items():
            column, where = catalog.column(name), f"{catalog.where}, column {name!r}"
            values, missing = column.data[rows], np.ma.getmaskarray(column)[rows]
            if values.dtype.kind in "fc":
                values[missing] = np.nan
            elif len(gaps := rows[missing.reshape(len(rows), -1).any(1)]):
                raise DataError(
                    f"{where}: {len(gaps):,} rows have no value, the first being row {gaps[0]}, "
                    "and only floats can be NaN. Fill those rows, or leave them out."
                )
            if values.dtype.kind == "U":
                if classes is not None and not isinstance(classes, Mapping):
                    given[output], classes = classes, None
                names = given.pop(output, None)
                names = _classes_in(column, where) if names is None else list(names)
                self.classes[output], values = names, _indices_in(names, values, where)
            self.values[output] = values
        if given or not isinstance(classes, Mapping | None):
            raise UsageError("classes names no text output. List its column in columns.")

    @property
    def main_classes(self) -> list[str] | None:
        """The classes of ``"label"``, or without that output, of the first text output."""
        if "label" in self.values:
            return self.classes.get("label")
        return next(iter(self.classes.values()), None)

    def read(self, indices: Ints, batch: Batch) -> None:
        """Add these samples' values to a batch."""
        for name, values in self.values.items():
            batch.assign(name, None, values[indices])


def named_columns(columns: ColumnsLike | None) -> dict[str, str]:
    """Output names, each with its column."""
    if isinstance(columns, Mapping):
        return dict(columns)
    names = [] if columns is None else [columns] if isinstance(columns, str) else columns
    return {name: name for name in names}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def _classes_in(column: Masked, where: str) -> list[str]:
    found = class_indices(column.compressed())[1]
    spellings: dict[str, str] = {}
    for name in sorted({unicodedata.normalize("NFC", name) for name in found}):
        if (other := spellings.setdefault(_folded(name), name)) != name:
            raise DataError(
                f"{where}: are {other!r} and {name!r} one class or two? Give classes=[...], with "
                "one of these spellings or both."
            )
    return list(spellings.values())


def _indices_in(classes: list[str], values: NDArray[Any], where: str) -> Ints:
    if len(set(classes)) < len(classes) or not all(isinstance(name, str) for name in classes):
        raise UsageError(f"classes is {classes[:20]}. List each name once, as text.")
    indices, found = class_indices(values)
    folded = Counter(map(_folded, classes))
    places = {_folded(name): k for k, name in enumerate(classes) if folded[_folded(name)] == 1}
    places |= {name: k for k, name in enumerate(classes)}
    numbers = [places.get(name, places.get(_folded(name), -1)) for name in found]
    if unknown := [name for name, number in zip(found, numbers) if number < 0]:
        raise DataError(f"{where}: classes lacks {unknown[:10]}. Add them, or correct those rows.")
    return np.array(numbers, np.int64)[indices].reshape(values.shape)
