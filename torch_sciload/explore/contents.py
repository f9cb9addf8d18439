"""What one FITS or HDF5 file holds, for people, and for choosing what to read from it."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..core.errors import DataError
from ..core.files import FileList
from ..core.source import Source

_MOST_ENTRIES = 400
_MOST_DEPTH = 8
_MOST_TRIES = 32


class Entry(NamedTuple):
    """An HDU or an HDF5 array."""

    name: str
    shape: tuple[int, ...]
    kind: str  # "image", "table" or "empty"; or an array's dtype
    detail: str = ""


def first_listing(
    files: FileList, read: Callable[[Source], Iterator[Entry]]
) -> tuple[str, list[Entry]]:
    """The first file that can be listed, and its first entries. Bad files are for `check`."""
    for index in range(min(len(files), _MOST_TRIES)):
        try:
            with files.open(index) as source:
                return files[index], list(itertools.islice(read(source), _MOST_ENTRIES))
        except DataError:
            continue
    return files[0], []


def hdus(source: Source) -> Iterator[Entry]:
    """Each HDU, named as ``--hdu`` takes it."""
    from astropy.io import fits

    entries = []
    try:
        with warnings.catch_warnings(action="ignore"), fits.open(source.file()) as file:
            for index, hdu in enumerate(itertools.islice(file, _MOST_ENTRIES)):
                version = f",{hdu.ver}" if "EXTVER" in hdu.header else ""
                name = f"{index} {hdu.name}{version}".strip()
                if isinstance(hdu, fits.BinTableHDU | fits.TableHDU):
                    columns = " ".join(map(str, hdu.columns.names))
                    entries.append(Entry(name, (hdu.header["NAXIS2"],), "table", columns))
                elif hdu.is_image and hdu.shape and math.prod(hdu.shape):
                    packing = getattr(hdu, "compression_type", "")
                    detail = f"BITPIX {hdu.header['BITPIX']} {packing}"
                    entries.append(Entry(name, hdu.shape, "image", detail))
                else:
                    entries.append(Entry(name, (), "empty"))
    except Exception as error:  # astropy fails in many ways on a damaged file
        if not entries:
            raise DataError(f"{source.name}: {error}") from None
    return iter(entries)


def arrays(source: Source) -> Iterator[Entry]:
    """Each HDF5 array, depth first."""
    from ..hdf5.files import open_hdf5

    with open_hdf5(source) as file:
        return iter(list(itertools.islice(_walk(file, ()), _MOST_ENTRIES)))


def _walk(group: Any, above: tuple[str, ...]) -> Iterator[Entry]:
    for name in itertools.islice(group, _MOST_ENTRIES):
        item, path = group.get(name), (*above, str(name))  # None for a broken link
        if hasattr(item, "dtype") and getattr(item, "shape", None) is not None:
            kind = "text" if item.dtype.kind in "SO" else item.dtype.name
            yield Entry("/".join(path), item.shape, kind, " ".join(item.dtype.names or ()))
        elif hasattr(item, "keys") and item != group and len(path) < _MOST_DEPTH:
            yield from _walk(item, path)
