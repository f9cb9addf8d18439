"""The open JAG 10K set: three ``.npy`` files of rows, read as if they were bundles."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ..core.errors import DataError
from ..core.files import FileKind, FileList, Files, find_files, is_url
from ..core.source import Source
from .fields import Field, Kind
from .files import HDF5
from .jag_keys import Choice, Key
from .probe import Prober
from .reader import Reader
from .records import Place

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


def open_triple(
    files: FileList, choices: Sequence[Choice]
) -> tuple[dict[str, list[Key]], dict[str, Reader]]:
    """Each piece's keys, like ``"scalar_0"`` as columns have no names, and its one-field reader."""
    keys, readers, lengths = {}, {}, []
    for number, choice in enumerate(choices):
        with files.open(number) as source:
            kind, _, rows = _place(source, flat=number > 0)
        lengths.append(rows)
        names = [f"{choice.piece[:-1]}_{k}" for k in range(kind.shape[0] if number else 1)]
        choice.prefix = "/"
        held = dict.fromkeys(names, np.empty(() if number else kind.shape, kind.dtype))
        keys[choice.piece] = choice.resolve(held, files[number])
        if columns := [names.index(key.paths[0]) for key in keys[choice.piece]]:
            field = Field(choice.piece, part=(columns,) if number else ())
            readers[choice.piece] = Reader.of_rows(
                files.take([number]), _Prober([field], True), False
            )
    if len(set(lengths)) > 1:
        raise DataError(f"{files!r}: they have {lengths} rows. Give three files of one set.")
    return keys, readers


class _Prober(Prober):
    def locate(self, source: Source, names: list[str]) -> Iterator[tuple[str, list[Place], bool]]:
        yield "", [_place(source, flat=bool(self.fields[0].part))], True


def _place(source: Source, flat: bool) -> Place:
    """The file's array, as if it were a dataset of rows."""
    file = source.file()
    try:
        wide = npy.read_magic(file) > (1, 0)
        shape, fortran, dtype = (npy.read_array_header_2_0 if wide else npy.read_array_header_1_0)(
            file
        )
    except DataError:
        raise
    except Exception as error:  # NumPy evaluates the header, and that can fail in many ways
        raise DataError(f"{source.name}: not a .npy file: {error}. Get a new copy.") from None
    if dtype.kind not in "fiu" or dtype.itemsize > 8 or len(shape) < 2 or min(shape) < 1:
        raise DataError(f"{source.name}: it holds {dtype} {shape}. Give rows of numbers.")
    rows, width, start = shape[0], math.prod(shape[1:]), file.tell()
    source.require(start, rows * width * dtype.itemsize)
    kind = Kind("plain", True, (width,) if flat else shape[1:], dtype.str, dtype.itemsize)
    if not fortran:
        return kind, start, rows
    # In Fortran order, each column is one unfiltered chunk.
    table, size = np.zeros((width, 4), np.int64), rows * dtype.itemsize
    columns = np.arange(width).reshape(shape[1:], order="F").ravel()
    table[:, 0], table[:, 1], table[:, 2] = range(width), start + size * columns, size
    chunks = (rows, *[1] * len(kind.shape))
    return kind._replace(storage="chunked", chunks=chunks), table.tobytes(), rows
