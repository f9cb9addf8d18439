"""Reading through h5py: virtual and external data, plugin filters, and unusual types."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5s, h5t
from numpy.typing import NDArray

from ..core.errors import DataError
from ..core.source import LocalSource, Source
from ..core.syscalls import Ints
from . import virtual
from .fields import Field, Kind, Plan
from .files import decode
from .probe import lookup

Room = Callable[[int, Plan], NDArray[Any]]

_MOST_SOURCES = 64  # open at once, if each row has its own


def read(
    h5: Any, source: Source, name: str, field: Field, rows: Ints | None, room: Room
) -> Iterator[tuple[slice, NDArray[Any]]]:
    """Read a field's ``rows``, or with None the whole of it as one row.

    Rows of plain numbers go straight to their ``room``. Others are yielded, with which they are.
    """
    found, _ = lookup(h5, name, field, source)
    sources = []
    if isinstance(found, h5py.Dataset):
        _load_filters(creation := found.id.get_create_plist())
        sources = virtual.sources(creation) if isinstance(source, LocalSource) else []
    if sources:
        virtual.check_sources(found, sources)
    count = 1 if rows is None else len(rows)
    step = _MOST_SOURCES if len({file for file, _ in sources}) > _MOST_SOURCES else count
    for start in range(0, count, step):
        found = lookup(h5, name, field, source)[0] if start else found
        plan = Plan.of(
            Kind.of("h5py", rows is not None, found.shape, found.dtype, field), field.part
        )
        if rows is None:
            yield slice(None), _read(found, field, plan, None)
        elif plan.exact and plan.nbytes and not (field.members or plan.kind.inner):
            _read_into(
                found, plan, list(enumerate(rows[start : start + step].tolist(), start)), room
            )
        else:
            yield slice(start, start + step), _read(found, field, plan, rows[start : start + step])
        if sources:
            virtual.check_handles()
            found.id.close()  # and with it the sources that it has opened


def _read_into(found: Any, plan: Plan, rows: list[tuple[int, int]], room: Room) -> None:
    stored, space = found.id.get_space(), h5s.create_simple(count := (1, *plan.box))
    wanted = h5t.py_create(found.dtype)
    for k, row in rows:
        stored.select_hyperslab((row, *plan.starts), count)
        (out := room(k, plan)).fill(0)  # with nothing written and no fill, HDF5 leaves it as it is
        found.id.read(space, stored, out, wanted)
        if plan.width > 1:
            out.byteswap(inplace=True)


def _read(found: Any, field: Field, plan: Plan, rows: Ints | None) -> NDArray[Any]:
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
