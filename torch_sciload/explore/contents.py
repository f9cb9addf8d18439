"""What one FITS or HDF5 file holds, for people, and for choosing what to read from it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..core.errors import DataError
from ..core.files import FileList

_MOST_ENTRIES = 400
_MOST_DEPTH = 8
_MOST_TRIES = 32


class Entry(NamedTuple):
    """An HDU or an HDF5 array."""

    name: str
    shape: tuple[int, ...]
    kind: str  # "image", "table", "empty" or "other"; or an array's dtype
    detail: str = ""


def first_listing(
    files: FileList, read: Callable[[FileList, int], Iterator[Entry]]
) -> tuple[str, list[Entry]]:
    """The first file that can be listed, and its first entries. Bad files are for `check`."""
    for index in range(min(len(files), _MOST_TRIES)):
        entries: list[Entry] = []
        with contextlib.suppress(DataError):
            entries.extend(read(files, index))
        if entries:
            return files[index], entries
    return files[0], []


def hdus(files: FileList, index: int) -> Iterator[Entry]:
    """Each HDU, named by its index, EXTNAME and EXTVER."""
    from ..fits import scan
    from ..fits.hdus import FitsFile

    with FitsFile(files, index) as file:
        for hdu in itertools.islice(file, _MOST_ENTRIES):
            version = f",{hdu.get('EXTVER')}" if "EXTVER" in hdu else ""
            name = f"{hdu.index} {hdu.get('EXTNAME', '')}{version}".strip()
            if hdu.kind in (scan.BINARY_TABLE, scan.ASCII_TABLE):
                numbers = range(1, min(hdu.get("TFIELDS"), 999) + 1)
                columns = " ".join(str(hdu.get(f"TTYPE{n}", "?")) for n in numbers)
                yield Entry(name, (hdu.get("NAXIS2"),), "table", columns)
            elif hdu.kind in (scan.IMAGE, scan.TILED):
                z = "Z" * (hdu.kind == scan.TILED)
                shape = tuple(hdu.get(f"{z}NAXIS{n}") for n in range(hdu.get(f"{z}NAXIS"), 0, -1))
                detail = f"BITPIX {hdu.get(z + 'BITPIX')} {hdu.get('ZCMPTYPE', '') if z else ''}"
                yield Entry(name, shape, "image", detail)
            else:
                yield Entry(name, (), "empty" if hdu.kind == scan.EMPTY else "other")


def arrays(files: FileList, index: int) -> Iterator[Entry]:
    """Each HDF5 array, depth first."""
    from ..hdf5.files import open_hdf5

    with files.open(index) as source, open_hdf5(source) as file:
        yield from itertools.islice(_walk(file, ()), _MOST_ENTRIES)


def _walk(group: Any, above: tuple[str, ...]) -> Iterator[Entry]:
    for name in itertools.islice(group, _MOST_ENTRIES):
        item, path = group.get(name), (*above, str(name))  # None for a broken link
        if hasattr(item, "dtype") and getattr(item, "shape", None) is not None:
            kind = "text" if item.dtype.kind in "SO" else item.dtype.name
            yield Entry("/".join(path), item.shape, kind, " ".join(item.dtype.names or ()))
        elif hasattr(item, "keys") and item != group and len(path) < _MOST_DEPTH:
            yield from _walk(item, path)
