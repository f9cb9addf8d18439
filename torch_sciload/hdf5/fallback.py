"""Reading through h5py: virtual and external data, plugin filters, and unusual types."""

import contextlib
import importlib
from typing import Any

import h5py
import numpy as np
from h5py import h5s, h5t
from numpy.typing import NDArray

from ..core.batch import Batch
from ..core.errors import DataError
from ..core.source import LocalSource, Source
from ..core.syscalls import Ints
from . import virtual
from .fields import Field, Kind, Plan
from .files import decode
from .probe import lookup
from .values import put_values

_MOST_SOURCES = 64  # open at once, if each row has its own


def read(
    h5: Any,
    source: Source,
    name: str,
    field: Field,
    rows: Ints | None,
    batch: Batch,
    output: str,
    at: Ints,
) -> None:
    """Put a field's ``rows``, or with None the whole of it, at the positions ``at``."""
    found, _ = lookup(h5, name, field, source)
    sources = []
    if isinstance(found, h5py.Dataset):
        _load_filters(creation := found.id.get_create_plist())
        sources = virtual.sources(creation)
    if not sources or not isinstance(source, LocalSource):
        return _read(found, field, rows, batch, output, at)
    virtual.check_sources(found, sources)
    many = rows is not None and len({file for file, _ in sources}) > _MOST_SOURCES
    step = _MOST_SOURCES if many else len(at)
    for start in range(0, len(at), step):
        if start:
            found, _ = lookup(h5, name, field, source)
        some = slice(start, start + step)
        _read(found, field, None if rows is None else rows[some], batch, output, at[some])
        virtual.check_handles()
        found.id.close()  # and with it the sources that it has opened


def _read(found: Any, field: Field, rows: Ints | None, batch: Batch, output: str, at: Ints) -> None:
    kind = Kind.of("h5py", rows is not None, found.shape, found.dtype, field)
    plan = Plan.of(kind, field.part)
    box = tuple(slice(start, start + size) for start, size in zip(plan.starts, plan.box))
    if rows is not None and plan.exact and plan.nbytes and not (field.members or kind.inner):
        stored, room = found.id.get_space(), h5s.create_simple(count := (1, *plan.box))
        wanted = h5t.py_create(found.dtype)
        for row, position in zip(rows.tolist(), at.tolist()):
            stored.select_hyperslab((row, *plan.starts), count)
            out = batch.slot(output, position, plan.shape, plan.dtype)
            out.fill(0)  # where nothing is written and no fill is set, HDF5 leaves it as it is
            found.id.read(room, stored, out, wanted)
            if plan.width > 1:
                out.byteswap(inplace=True)
        return
    values = np.empty((1 if rows is None else len(rows), *plan.box), found.dtype)
    if rows is None:
        values[0, ...] = found[(*box, ...)] if box or not found.dtype.hasobject else _alone(found)
    else:
        for k, row in enumerate(rows.tolist()):
            values[k] = found[(row, *box)]
    for member in field.members:
        values = values[member]
    put_values(np.broadcast_to(plan.trim(values), (len(at), *plan.shape)), batch, output, at)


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
