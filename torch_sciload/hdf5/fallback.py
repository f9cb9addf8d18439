"""Reading through h5py: virtual and external data, plugin filters, and unusual types."""

import contextlib
import importlib
import os
from typing import Any

import h5py
import numpy as np
from h5py import h5s, h5t
from numpy.typing import NDArray

from ..core.batch import Batch
from ..core.errors import DataError
from ..core.source import Source
from ..core.syscalls import Ints
from .fields import Field, Kind, Plan
from .files import decode
from .probe import lookup
from .values import put_values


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
    kind = Kind.of("h5py", rows is not None, found.shape, found.dtype, field)
    plan = Plan.of(kind, field.part)
    box = tuple(slice(start, start + size) for start, size in zip(plan.starts, plan.box))
    if isinstance(found, h5py.Dataset):
        _load_filters(found)
    if rows is not None and plan.exact and plan.nbytes and not (field.members or kind.inner):
        stored, room = found.id.get_space(), h5s.create_simple(count := (1, *plan.box))
        native = h5t.py_create(found.dtype.newbyteorder("="))
        for row, position in zip(rows.tolist(), at.tolist()):
            stored.select_hyperslab((row, *plan.starts), count)
            out = batch.slot(output, position, plan.shape, plan.dtype)
            found.id.read(room, stored, out, native)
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


def _load_filters(dataset: Any) -> None:
    creation = dataset.id.get_create_plist()
    for number, _, _, name in map(creation.get_filter, range(creation.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            with contextlib.suppress(ImportError):
                importlib.import_module("hdf5plugin")
            if not h5py.h5z.filter_avail(number):
                raise DataError(
                    f"it is compressed with filter {number} ({decode(name)[:60]!r}), which HDF5 "
                    "lacks. Install hdf5plugin, or set HDF5_PLUGIN_PATH."
                )


def check_sources(source: Source, names: bytes) -> None:
    """Raise if a virtual dataset's source is gone, since HDF5 would give the fill value for it."""
    if not names:
        return
    here = os.path.dirname(source.name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", here).split(os.pathsep)
    folders = [here, *prefixes, "", os.path.dirname(os.path.realpath(source.name))]
    for name in decode(names).split("\0"):
        tails = name, os.path.basename(name) if os.path.isabs(name) else name
        paths = (os.path.join(folder, tail) for folder in folders for tail in tails)
        if "%" not in name and not any(map(os.path.exists, paths)):  # "%b" makes a pattern
            raise DataError(f"it is virtual, and its source {name!r} is missing. Restore it.")
