"""The open JAG 10K set: three ``.npy`` files of rows, read as if they were bundles."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ..core import buffers
from ..core.batch import Batch
from ..core.errors import DataError
from ..core.files import FileKind, FileList, Files, find_files, is_url
from ..core.source import Source, Stamp, address
from ..core.syscalls import Ints
from .fields import Kind
from .files import HDF5
from .groups import Groups
from .jag_keys import Choice, Key

_ENDINGS = {"images": "images.npy", "scalars": "scalars.npy", "inputs": "params.npy"}
_EITHER = FileKind(HDF5.name, (*HDF5.suffixes, *_ENDINGS.values()))


def find_triple(files: Files, storage_options: Mapping[str, Any] | None) -> FileList | None:
    """The images, scalars and inputs, if ``files`` gives those and no bundles."""
    given = [files] if isinstance(files, str | os.PathLike) else files
    if not isinstance(given, Sequence) or not all(map(_may_be_npy, given)):
        return None
    found = find_files(files, _EITHER, storage_options)
    names = [name.lower() for name in found]
    if not all(name.endswith(".npy") for name in names):
        return None
    places = [[k for k, n in enumerate(names) if n.endswith(end)] for end in _ENDINGS.values()]
    if len(names) != 3 or not all(places):
        raise DataError(
            f"{found!r}: JAG in NumPy form is three files, whose names end in "
            f"{', '.join(_ENDINGS.values())}. Give one of each, or their folder."
        )
    return found.take(place for (place,) in places)


def _may_be_npy(path: Any) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    path = os.path.expanduser(path)
    return path.lower().endswith(".npy") or (not is_url(path) and not os.path.isfile(path))


class Rows(Groups):
    """Some rows of the triple. They count as the samples of its first file."""

    def __init__(self, files: FileList, rows: Ints) -> None:
        super().__init__(files, [len(rows), 0, 0])
        self.rows = rows

    def origin(self, index: int) -> str:
        """A sample's file and row, for messages."""
        return f"{self.files[0]}, row {self.rows[index]}"

    def take(self, indices: Any) -> "Rows":
        """Some of the rows."""
        return Rows(self.files, self.rows[indices])


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    start: int
    stamp: Stamp

    @classmethod
    def of(cls, source: Source) -> "_Header":
        file = source.file()
        try:
            wide = npy.read_magic(file) > (1, 0)
            header = (npy.read_array_header_2_0 if wide else npy.read_array_header_1_0)(file)
        except DataError:
            raise
        except Exception as error:  # NumPy evaluates the header, and that can fail in many ways
            raise DataError(f"{source.name}: not a .npy file: {error}. Get a new copy.") from None
        shape, _, dtype = header
        if dtype.kind not in "fiu" or dtype.itemsize > 8 or len(shape) < 2 or min(shape) < 1:
            raise DataError(f"{source.name}: it holds {dtype} {shape}. Give rows of numbers.")
        source.require(file.tell(), math.prod(shape) * dtype.itemsize)
        return cls(*header, file.tell(), source.stamp)


class NpyReader:
    """Stands in for a `Reader`. The columns have no names, so keys are like ``"scalar_0"``."""

    stacked = True

    def __init__(self, files: FileList, choices: Sequence[Choice]) -> None:
        self._headers = []
        for number in range(3):
            with files.open(number) as source:
                self._headers.append(_Header.of(source))
        if len(set(lengths := [header.shape[0] for header in self._headers])) > 1:
            raise DataError(f"{files!r}: they have {lengths} rows. Give three files of one set.")
        self.groups: Groups = Rows(files, np.arange(lengths[0]))
        self.keys: dict[str, list[Key]] = {}
        self._fields: list[tuple[int, int | None]] = []  # a file, and a column or the whole row
        for number, (choice, header) in enumerate(zip(choices, self._headers)):
            width, shape = math.prod(header.shape[1:]), () if number else header.shape[1:]
            names = [f"{choice.piece[:-1]}_{k}" for k in range(width if number else 1)]
            choice.prefix = "/"
            held = dict.fromkeys(names, np.empty(shape, header.dtype))
            keys = self.keys[choice.piece] = choice.resolve(held, files[number])
            self._fields += [
                (number, names.index(key.paths[0]) if number else None) for key in keys
            ]

    def index(self, rank: int, *others: Any) -> int:
        """The rank's samples, as `Reader.index` gives them. Rows need no index."""
        return len(self.groups) * (rank == 0)

    def locality(self) -> tuple[Ints, Ints]:
        """Like `Reader.locality`."""
        return self.groups.locality()

    def each(self, indices: Ints, batch: Batch, use: Callable[[Any], None]) -> None:
        """Like `Reader.each`."""

        def read(_: int, positions: Ints) -> None:
            assert isinstance(self.groups, Rows)
            chosen = indices[positions]
            with contextlib.ExitStack() as stack:
                tables = {}
                for number in dict(self._fields):
                    source = stack.enter_context(self.groups.files.open(number))
                    header = self._header(number, source)
                    tables[number] = _Table(source, header, self.groups.rows[chosen])
                fields = [(tables[number], column) for number, column in self._fields]
                use(_Found(positions, chosen, fields, batch.threads))

        batch.each_group(np.zeros(len(indices), np.int64), read)

    def _header(self, number: int, source: Source) -> _Header:
        if self._headers[number].stamp != source.stamp:
            if (new := _Header.of(source)).shape != self._headers[number].shape:
                raise DataError(f"{source.name}: its shape has changed. Make the dataset again.")
            self._headers[number] = new
        return self._headers[number]


class _Table:
    """Some rows of an open file."""

    def __init__(self, source: Source, header: _Header, rows: Ints) -> None:
        self.source, self.header, self.rows = source, header, rows
        self.size = math.prod(header.shape[1:]) * header.dtype.itemsize
        self.offsets = header.start + rows * self.size  # in C order
        self.cell = Kind("inline", True, (), header.dtype.str)
        self.whole = Kind(
            "h5py" if header.fortran else "plain", True, header.shape[1:], self.cell.dtype
        )

    @functools.cached_property
    def values(self) -> NDArray[Any]:
        (length, *shape), fortran, dtype, start, _ = self.header
        out = buffers.empty(
            (len(self.rows), math.prod(shape)), dtype.newbyteorder("="), scratch=True
        )
        size, offsets = self.size, self.offsets
        if fortran:
            steps = np.arange(out.shape[1]).reshape(shape, order="F").ravel() * length
            size, offsets = (
                dtype.itemsize,
                start + (self.rows[:, None] + steps).ravel() * out.itemsize,
            )
        targets = address(out) + size * np.arange(len(offsets))
        swap = 1 if dtype.isnative else dtype.itemsize
        self.source.read_runs(offsets, np.full(len(offsets), size), targets, swap)
        return out


class _Found:
    """As much of a `Found` as `Filler` uses. Only the first field can be an image."""

    def __init__(
        self, positions: Ints, indices: Ints, fields: list[tuple[_Table, int | None]], threads: int
    ) -> None:
        self.positions, self.indices, self.threads = positions, indices, threads
        self._fields, self._images = fields, fields[0][0]
        self.kinds = [table.whole if column is None else table.cell for table, column in fields]
        self.handles = np.full(len(indices), self._images.source.handle)

    def column(self, field: int) -> NDArray[Any]:
        table, column = self._fields[field]
        return table.values if column is None else table.values[:, column]

    def numbers(self, fields: range) -> NDArray[np.float64]:
        return np.array(list(map(self.column, fields)), np.float64).T

    def offsets(self, _: range) -> Ints:
        images = self._images
        images.source.prefetch(images.offsets, np.full(len(images.rows), images.size))
        return images.offsets.reshape(-1, 1)

    def failure(self, _: int, end: int) -> BaseException:
        return self._images.source.failure(end)
