"""Reading through h5py: virtual and external data, plugin filters, and unusual types."""

import contextlib
import importlib
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError
from ..core.source import LocalSource, Source
from ..core.syscalls import Ints
from . import virtual
from .fields import Field, Kind, Plan
from .files import decode
from .probe import lookup

_MOST_SOURCES = 64  # open at once, if each row has its own


def read(h5: Any, source: Source, name: str, field: Field, rows: Ints | None) -> NDArray[Any]:
    """A field's ``rows``, or with None the whole of it as one row."""
    found, _ = lookup(h5, name, field, source)
    sources = []
    if isinstance(found, h5py.Dataset):
        _load_filters(creation := found.id.get_create_plist())
        sources = virtual.sources(creation)
    if not sources or not isinstance(source, LocalSource):
        return _read(found, field, rows)
    virtual.check_sources(found, sources)
    waves, parts = [rows], []
    if rows is not None and len({file for file, _ in sources}) > _MOST_SOURCES:
        waves = list(np.split(rows, range(_MOST_SOURCES, len(rows), _MOST_SOURCES)))
    for some in waves:
        found = lookup(h5, name, field, source)[0] if parts else found
        parts.append(_read(found, field, some))
        virtual.check_handles()
        found.id.close()  # and with it the sources that it has opened
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _read(found: Any, field: Field, rows: Ints | None) -> NDArray[Any]:
    plan = Plan.of(Kind.of("h5py", rows is not None, found.shape, found.dtype, field), field.part)
    box = tuple(slice(start, start + size) for start, size in zip(plan.starts, plan.box))
    values = np.empty((1 if rows is None else len(rows), *plan.box), found.dtype)
    if rows is None:
        values[0, ...] = found[(*box, ...)] if box or not found.dtype.hasobject else _alone(found)
    else:
        for k, row in enumerate(rows.tolist()):
            values[k] = found[(row, *box)]
    for member in field.members:
        values = values[member]
    return plan.trim(values)


def _alone(found: Any) -> NDArray[Any]:
    """A scalar that holds an object, which NumPy must not take for an array of its own."""
    value = np.empty((), found.dtype)
    value[()] = found[()]
    return value


def _load_filters(creation: Any) -> None:
    for number, _, _, name in map(creation.get_filter, range(creation.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            with contextlib.suppress(ImportError):
                importlib.import_module("hdf5plugin")
            if not h5py.h5z.filter_avail(number):
                raise DataError(
                    f"it is compressed with filter {number} ({decode(name)[:60]!r}), which HDF5 "
                    "lacks. Install hdf5plugin, or set HDF5_PLUGIN_PATH."
                )
