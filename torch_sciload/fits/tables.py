"""A dataset of the rows of FITS tables, or of whole tables."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np
from tqdm.auto import tqdm

from ..core.batch import Batch, Column
from ..core.dataset import Options, SampleDataset, check_choice, logger, output_dtypes
from ..core.errors import DataError, UsageError
from ..core.files import Files, find_files
from ..core.held import HeldFiles
from ..core.jit import address_of, copy_bytes, kernel
from ..core.labels import Labels, LabelsLike
from ..core.shared import Writable
from ..core.source import Source
from ..core.spans import FILE, FIRST, ROWS, START, STRIDE, owner_of
from ..core.syscalls import Bytes, Ints
from .cards import CARD, word_at, word_of
from .cells import END, Layout, Reading, Unread
from .fields import BadCell, column_names, fields_of, table_size
from .hdus import FITS, FitsFile, Hdu
from .keywords import Header, keywords_of
from .selectors import Selector, checked
from .wrapping import unwrapped

Columns = str | Sequence[str] | Mapping[str, str] | None

# A file's entry in the index is the span of its whole table, and then these.
_LAYOUT, _ACCESS = END + 1, END + 2
_UNSEEN, _BY_NAME, _THROUGH_SOURCE = range(3)
_MOST_HEADERS = 256
_STEMS = tuple(
    word_of(stem) & 0xFFFFFFFF
    for stem in ("XTEN", "TFIE", "TTYP", "TFOR", "TDIM", "TSCA", "TZER", "TNUL", "TBCO", "CONT")
)


class FitsTableDataset(SampleDataset, Writable):
    """One sample for each row of the files' tables, or for each table: a dict of its columns.

    A cell has the shape that TFORM and TDIM give it, and a whole column one more axis, in front.
    Its dtype is the stored one; float64 if it is scaled; bool for logicals and bits. Text is a
    ``str``, with a line for each string if there are several. Variable-length columns, and tables
    of different lengths, need ``Collate(ragged=...)`` or ``Collate(pad=...)``.

    Args:
        files: A file, a directory, a glob, a text file of paths, or a sequence of those.
        columns: A column's name in any letter case, a list of them, or a dict of them by output
            name. None takes every column of the first table.
        hdu: An index from 0, an EXTNAME or ``(EXTNAME, EXTVER)``. None takes the first table.
        samples: ``"rows"``, or ``"files"`` for a whole table as one sample.
        nulls: By output name, the number that a null becomes. By default an integer column that
            declares TNULL is float32 or float64 with NaN, but a null in a 64-bit or a logical
            column is an error.
        header: Keywords by output name, looked up in the table's HDU and then the primary, or
            given as ``(HDU, keyword)``. Numbers are float64 scalars, and text is ``str``.
        labels: The output ``"label"``, one for each file: an array in the order of ``files``, or
            a function of a path.
        storage_options: For fsspec, when ``files`` has URLs.
        options: ``dtype``, ``transform``, ``threads``, ``cache``, ``cache_bytes`` and ``on_error``.

    Attributes:
        skipped_files: By path, why ``on_error="skip"`` left out a file that it could not count.
    """

    def __init__(
        self,
        files: Files,
        columns: Columns = None,
        *,
        hdu: Selector = None,
        samples: Literal["rows", "files"] = "rows",
        nulls: Mapping[str, float] | None = None,
        header: Header | None = None,
        labels: LabelsLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_choice("samples", samples, ["rows", "files"])
        found = find_files(files, FITS, storage_options)
        self.files = found = HeldFiles(found, unwrapped) if samples == "rows" else found
        self._hdu, self._whole, self._nulls = checked(hdu), samples == "files", _fills(nulls)
        self._labels = None if labels is None else Labels(labels, found)
        self.classes = None if self._labels is None else self._labels.classes
        skip = options.get("on_error") == "skip"
        self._columns = _outputs_of(columns) if columns is not None else self._every_column(skip)
        for name in self._nulls:
            check_choice("An output that nulls names", name, list(self._columns))
        outputs = [*self._columns, *(header or ()), *["label"] * (labels is not None)]
        dtypes = output_dtypes(options.get("dtype"), outputs).items()
        integers = [n for n, kind in dtypes if not (kind.is_floating_point or kind.is_complex)]
        self._keywords = keywords_of(header, 0, integers)
        self._index = np.zeros((len(found), _ACCESS + 1), np.int64)
        self._values: dict[int, list[Any]] = {}  # of the keywords, by file
        self._layouts: dict[int, Layout] = {}
        self._headers: dict[tuple[int, bytes], int] = {}
        self.skipped_files: dict[str, str] = {}
        self._firsts = np.arange(len(found) + 1)
        if not self._whole:
            self._count_rows(skip)
        super().__init__(found, outputs, self._firsts[-1], **options)

    def _every_column(self, skip: bool) -> dict[str, str]:
        number = 0
        while True:
            try:
                with FitsFile(self.files, number) as file:
                    if names := column_names(hdu := file.table(self._hdu)):
                        return dict(zip(names, names))
                    raise DataError(f"{hdu.where}: the table has no columns. Choose another hdu=.")
            except DataError:
                if not skip or (number := number + 1) == len(self.files):
                    raise

    def _count_rows(self, skip: bool) -> None:
        failures = 0
        for number in tqdm(range(len(self.files)), "Counting rows", unit="file", delay=2):
            try:
                with FitsFile(self.files, number) as file:
                    self._describe(file, number)
            except DataError as error:
                if not skip or (failures := failures + 1) == len(self.files):
                    raise
                self._index[number], self.skipped_files[self.files[number]] = 0, str(error)
                logger.warning("Skipping a file: %s", error)
        self._firsts = np.append(0, self._index[:, ROWS].cumsum())

    def _describe(self, file: FitsFile, number: int, rows: int | None = None) -> tuple[Hdu, Ints]:
        """A file's table, and its entry, which is noted. It must have ``rows``, if given."""
        hdu, source = file.table(self._hdu), file.source
        stride, count, heap = table_size(hdu)
        if rows not in (None, count):
            raise DataError(
                f"{hdu.where}: the table had {rows:,} rows when the dataset was made, and now has "
                f"{count:,}. Make the dataset again."
            )
        span = number, *source.stamp, hdu.start, 1, 0, count, stride, stride, 0, 0
        access = _BY_NAME if source.listed else _THROUGH_SOURCE
        ends = hdu.start + heap, hdu.start + hdu.length
        entry = np.array([*span, *ends, self._layout_of(hdu, stride), access])
        if self._keywords:  # before the entry, whose stamp vouches for them
            self._values[number] = [
                (it._replace(selector=hdu.index) if it.in_primary else it).read(file)
                for it in self._keywords.values()
            ]
        self._index[number] = entry
        return hdu, entry

    def _layout_of(self, hdu: Hdu, stride: int) -> int:
        """The key of a table's `Layout`. A survey's files repeat a few, each parsed once."""
        room = np.empty_like(hdu.cards)
        cards = stride, room[: _column_cards(hdu.cards, room)].tobytes()
        if (key := self._headers.get(cards)) is None:
            fields = fields_of(hdu, self._columns)
            if (key := hash(repr((fields, stride)))) not in self._layouts:
                named = dict(zip(self._columns, fields))
                self._layouts[key] = Layout(named, self._nulls, self._whole)
            if len(self._headers) >= _MOST_HEADERS:
                self._headers.clear()
            self._headers[cards] = key
        return key

    def _locate(self, indices: Any) -> tuple[Any, Any]:
        numbers = self._firsts.searchsorted(indices, "right") - 1
        return numbers, indices - self._firsts[numbers]

    def origin(self, index: int) -> str:
        """A sample's file and, unless it is a whole table, its row there, counted from 0."""
        number, row = self._locate(range(len(self))[index])
        return self.files[number] + ("" if self._whole else f", row {row}")

    def _locality(self) -> tuple[Ints, Ints]:
        return self._locate(np.arange(len(self)))

    def _read(self, indices: Ints, batch: Batch) -> None:
        if self._whole:
            for number in indices[self._index[indices, _ACCESS] == _UNSEEN].tolist():
                path = self.files[number].lower()  # others cost too much to open twice
                if path.startswith("/") and path.endswith((".fits", ".fit", ".fts")):
                    with contextlib.suppress(DataError), FitsFile(self.files, number) as file:
                        self._describe(file, number)
        try:
            self._read_by_name(indices, batch)
        except (Unread, BadCell):  # the general path reads what it can, and explains the rest
            numbers, rows = self._locate(indices)
            batch.each_group(numbers, lambda n, at: self._read_file(n, rows[at], at, batch))
        if self._labels is not None:
            self._labels.read(self._locate(indices)[0], batch)

    def _spans(self, indices: Ints, firsts: Ints, index: Ints) -> tuple[Ints, bool]:
        """Each sample's span, and whether all are in plain local files of one layout."""
        spans = np.empty((len(indices), _ACCESS + 1), np.int64)
        return spans, _find(indices, firsts, index, self._whole, spans)

    def _read_by_name(self, indices: Ints, batch: Batch) -> None:
        """Read from local, plain files that are as the index has them."""
        spans, alike = self._spans(indices, self._firsts, self._index)
        if alike:
            return _put(batch, None, self._outputs(spans, None, batch))
        if (spans[:, _ACCESS] != _BY_NAME).any():
            raise Unread
        parts = []
        for key in np.unique(spans[:, _LAYOUT]):
            some = spans[at := np.flatnonzero(spans[:, _LAYOUT] == key)]
            some[:, FIRST] = some[:, ROWS].cumsum() - some[:, ROWS]
            parts.append((at, self._outputs(some, None, batch)))
        for at, outputs in parts:
            _put(batch, at, outputs)

    def _read_file(self, number: int, rows: Ints, positions: Ints, batch: Batch) -> None:
        count = None if self._whole else int(self._firsts[number + 1] - self._firsts[number])
        with FitsFile(self.files, number) as file:
            hdu, entry = self._describe(file, number, count)
            spans, _ = self._spans(rows, np.array([0, entry[ROWS]]), entry[None])
            try:
                outputs = self._outputs(spans, file.source, batch)
            except BadCell as error:
                cell, cause = error.args
                row = cell % max(entry[ROWS], 1) if self._whole else rows[min(cell, len(rows) - 1)]
                raise DataError(f"{hdu.where}, row {row}, {cause}") from None
        _put(batch, None if len(rows) == batch.size else positions, outputs)

    def _outputs(self, spans: Ints, source: Source | None, batch: Batch) -> dict[str, Column]:
        reading = Reading(self.files, source, spans, batch.threads)
        outputs: dict[str, Any] = self._layouts[spans.item(_LAYOUT)].read(reading)
        if not self._keywords:
            return outputs
        numbers = spans[:, FILE].tolist()
        for name, values in zip(self._keywords, zip(*map(self._values.__getitem__, numbers))):
            alike = len({*map(type, values)}) == 1 and not isinstance(values[0], str)
            outputs[name] = np.array(values) if alike else list(map(_text_or_array, values))
        return outputs


def _text_or_array(value: Any) -> Any:
    return value if isinstance(value, str) else np.array(value)


def _put(batch: Batch, positions: Ints | None, outputs: dict[str, Any]) -> None:
    for name, values in outputs.items():
        if positions is None:
            batch.adopt(name, values)
        else:
            batch.assign(name, positions, values)


def _outputs_of(columns: Any) -> dict[str, str]:
    several = isinstance(columns, Iterable) and not isinstance(columns, str)
    listed = (
        [*(columns.values() if isinstance(columns, Mapping) else columns)] if several else [columns]
    )
    if not listed or not all(isinstance(name, str) for name in listed):
        raise UsageError(f"columns is {columns!r}. Give a name, or a list or dict of names.")
    outputs = dict(zip(columns if isinstance(columns, Mapping) else map(str, listed), listed))
    if len(outputs) < len(listed):
        raise UsageError(f"columns is {columns!r}. To read one twice, give a dict of two names.")
    return outputs


def _fills(nulls: Any) -> dict[str, float]:
    if isinstance(nulls, Mapping | None):
        fills = {name: np.array(value) for name, value in (nulls or {}).items()}
        if all(fill.ndim == 0 and fill.dtype.kind in "biuf" for fill in fills.values()):
            return {name: fill.item() for name, fill in fills.items()}
    raise UsageError(f"nulls is {nulls!r}. Give a number by output, like {{'id': -1}}.")


@kernel
def _find(indices: Ints, firsts: Ints, index: Ints, whole: bool, spans: Ints) -> bool:
    """Copy each sample's entry in ``index``, narrowed to its rows."""
    alike, rows = True, 0
    for k in range(len(indices)):
        file, span = owner_of(firsts, indices[k]), spans[k]
        for i in range(len(span)):
            span[i] = index[file, i]
        if not whole:
            span[START] += (indices[k] - firsts[file]) * span[STRIDE]
            span[ROWS] = 1
        span[FIRST], rows = rows, rows + span[ROWS]
        alike &= span[_ACCESS] == _BY_NAME and span[_LAYOUT] == spans[0, _LAYOUT]
    return alike


@kernel
def _column_cards(cards: Bytes, out: Bytes) -> int:
    """Copy the cards that may describe columns. Returns their length."""
    length = 0
    for at in range(0, len(cards), CARD):
        if word_at(cards, at) & 0xFFFFFFFF in _STEMS:
            copy_bytes(address_of(out) + length, address_of(cards) + at, CARD)
            length += CARD
    return length
