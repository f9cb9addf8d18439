"""Virtual datasets. For a source that it cannot reach, HDF5 gives the fill value and no error."""

import math
import os
from typing import Any, NamedTuple

from h5py import h5d, h5f, h5s

from ..core.errors import DataError
from ..core.source import LocalSource
from .files import H5PY_ERRORS, encode, open_hdf5

Sources = list[tuple[str, str]]

_MOST_CHECKED = 1 << 17
_checked: dict[tuple[Any, ...], Sources] = {}  # by file, version and path: its own sources


def sources(creation: Any) -> Sources:
    """The file, "." for its own, and the path of each dataset that a virtual one draws on."""
    numbers = range(creation.get_virtual_count() if creation.get_layout() == h5d.VIRTUAL else 0)
    files = map(creation.get_virtual_filename, numbers)
    return list(dict.fromkeys(zip(files, map(creation.get_virtual_dsetname, numbers))))


class Slab(NamedTuple):
    """The ``rows`` from ``first`` on: a source's from ``start`` on, or with -1 all that it has."""

    first: int
    rows: int
    start: int
    file: str
    path: str


def slabs(dataset: Any) -> list[Slab]:
    """A local dataset's rows in order, if each lies whole in one source; or else nothing."""
    creation, owner, found = dataset.id.get_create_plist(), _file_of(dataset.id), []
    for k in range(creation.get_virtual_count() if dataset.is_virtual else 0):
        name, path = creation.get_virtual_filename(k), creation.get_virtual_dsetname(k)
        place, space = (
            owner if name == "." else _find(name, owner),
            creation.get_virtual_srcspace(k),
        )
        first, rows = _rows(creation.get_virtual_vspace(k), dataset.shape)
        whole = space.get_select_type() == h5s.SEL_ALL
        start, taken = (-1, rows) if whole else _rows(space, dataset.shape)
        if not place or "%" in name + path or "@" in path or not 0 < rows == taken:
            return []
        found.append(Slab(first, rows, start, os.path.abspath(place), path))
    found.sort()
    ends = [0, *(slab.first + slab.rows for slab in found)]
    return found if ends == [*(slab.first for slab in found), len(dataset)] else []


def _rows(space: Any, shape: tuple[int, ...]) -> tuple[int, int]:
    """The first row of a selection, and how many it has; 0 unless they are whole and adjacent."""
    if not (count := space.get_select_npoints()):
        return 0, 0
    (first, *low), (last, *high) = space.get_select_bounds()
    fits = not any(low) and tuple(end + 1 for end in high) == shape[1:]
    rows = last + 1 - first
    return first, rows * (fits and count == rows * math.prod(shape[1:]))


def check_sources(dataset: Any, pairs: Sources) -> None:
    """Raise unless a local dataset's `sources`, and theirs in turn, are where HDF5 will look."""
    pending = [(_file_of(dataset.id), pairs)]
    seen: set[tuple[str | None, str]] = set()
    for owner, some in pending:
        for name, path in some:
            place = owner if name == "." else _find(name, owner)
            if "%" in name + path or (place, path) in seen:  # "%b" makes a pattern
                continue
            seen.add((place, path))
            if place is None or (found := _look(place, path)) is None:
                raise DataError(
                    f"it is virtual, and its source {path!r} in {name!r} is missing. Restore it."
                )
            if found[1]:
                pending.append(found)


def check_handles() -> None:
    """After a read, while its sources are open: raise if some may have found no handle free."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        raise DataError(
            "it is virtual, and draws on more files than may be open at once. Raise `ulimit -n`."
        ) from None


def _file_of(node: Any) -> str:
    return os.fsdecode(h5f.get_name(node))


def _find(name: str, owner: str) -> str | None:
    """The file that ``owner`` calls ``name``."""
    here, tail = os.path.dirname(owner), os.path.basename(name) if os.path.isabs(name) else name
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", here).split(os.pathsep)
    places = [name] * os.path.isabs(name)
    places += [os.path.join(folder, tail) for folder in (*filter(None, prefixes), here, "")]
    if place := next(filter(os.path.exists, places), None):
        return place
    place = os.path.join(os.path.dirname(os.path.realpath(owner)), tail)
    return place if os.path.exists(place) else None


def _look(place: str, path: str) -> tuple[str, Sources] | None:
    """The file that really holds a dataset, and its `sources`; None if there is no such dataset."""
    with LocalSource(place) as source:
        if (key := (place, source.stamp, path)) in _checked:
            return place, _checked.get(key, [])
        with open_hdf5(source) as h5:
            try:
                dataset = h5d.open(h5.id, encode(path))
            except H5PY_ERRORS:
                return None
            owner, pairs = _file_of(dataset), sources(dataset.get_create_plist())
            dataset.close()
    if len(_checked) >= _MOST_CHECKED:
        _checked.clear()
    if owner == place:  # what a link leads to may change while this file does not
        _checked[key] = pairs
    return owner, pairs
