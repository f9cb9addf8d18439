"""A shortcut for virtual datasets that only join or stack arrays: their sources are read directly.

Whatever else a virtual dataset does, and whatever goes wrong here, is left to h5py.
"""

from typing import NamedTuple

import numpy as np

from ..core.batch import Batch
from ..core.errors import DataError
from ..core.files import FileList
from ..core.source import Source, Stamp
from ..core.syscalls import Ints
from . import virtual
from .fields import Field
from .files import open_hdf5
from .found import Found
from .groups import Groups
from .located import stretches
from .probe import Prober, lookup
from .reader import Reader


class _Sources(NamedTuple):
    """Virtual rows from ``firsts[k]`` on are the reader's samples from ``starts[k]`` on."""

    reader: Reader
    firsts: Ints
    starts: Ints


class Joined:
    """The sources of a dataset's virtual fields, as this process has found them."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], tuple[Stamp, _Sources | None]] = {}

    def read(self, found: Found, field: int, batch: Batch, name: str) -> bool:
        """Put a field of rows into the output ``name``. False if h5py must do it."""
        at = found.at
        for some in stretches(at.files):
            source, key = at.source(some.start), (int(at.files[some.start]), field)
            stamp, sources = self._known.get(key, (None, None))
            try:
                if stamp != source.stamp:
                    sources = _find(source, found.fields[field])
                    self._known[key] = source.stamp, sources
                if sources is None:
                    return False
                _read(sources, found, field, some, batch, name)
            except DataError:
                self._known[key] = source.stamp, None
                return False
        return True


def _read(
    sources: _Sources, found: Found, field: int, some: slice, batch: Batch, name: str
) -> None:
    kind, rows, positions = found.kinds[field], found.at.places[some], found.at.positions[some]

    def use(held: Found) -> None:
        stored = held.kinds[0]
        if (stored.shape, stored.dtype, stored.inner) != (kind.shape, kind.dtype, ()):
            raise DataError("HDF5 would reshape or convert it.")
        held.read(0, batch, name, positions[held.at.positions])

    k = sources.firsts.searchsorted(rows, "right") - 1
    indices = rows - sources.firsts[k] + sources.starts[k]
    sources.reader.each(indices, Batch(len(rows), batch.threads), use)


def _find(source: Source, field: Field) -> _Sources | None:
    slabs: list[virtual.Slab] = []
    with open_hdf5(source) as h5:
        dataset, foreign = lookup(h5, "", field, source)
        if not foreign and dataset.dtype.kind in "biufc" and not dataset.dtype.metadata:
            slabs = virtual.slabs(dataset)
    if len({slab.path for slab in slabs}) != 1:
        return None
    files, asked = FileList(slab.file for slab in slabs), [Field(slabs[0].path, part=field.part)]
    firsts, counts, starts = np.array([slab[:3] for slab in slabs]).T
    if (counts == 1).all() and (starts < 0).all():  # each source is one row
        return _Sources(Reader(Groups(files, counts), Prober(asked)), firsts, firsts)
    reader = Reader.of_rows(files, Prober(asked, stacked=True), skip=False)
    held = reader.groups.counts
    if np.where(starts < 0, held != counts, held < starts + counts).any():
        return None
    return _Sources(reader, firsts, reader.groups.firsts[:-1] + starts.clip(0))
