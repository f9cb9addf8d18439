"""Quicker ways to read local files of rows. What they leave, or fail at, goes the general way.

Plain arrays go to `Gather`. A virtual dataset that only joins or stacks arrays is read from those.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.batch import Batch
from ..core.errors import DataError
from ..core.files import FileList
from ..core.gather import Gather, Part
from ..core.source import Source, Stamp
from ..core.syscalls import Ints
from . import virtual
from .fields import Field, Plan
from .files import is_versioned, open_hdf5
from .found import Found
from .groups import Groups
from .opened import stretches
from .probe import Prober, lookup
from .reader import Reader

_MOST_FILES = 4096  # with more, each worker would spend longer learning them than it saved


class _Sources(NamedTuple):
    """Virtual rows from ``firsts[k]`` on are the reader's samples from ``starts[k]`` on."""

    reader: Reader
    firsts: Ints
    starts: Ints


class Shortcuts:
    """What this process has learnt about the ``outputs`` of some files."""

    def __init__(self, files: FileList, outputs: Sequence[str]) -> None:
        self.gather, self._outputs = Gather(files, len(files)), outputs
        self._known: dict[tuple[int, int], tuple[Stamp, _Sources | None]] = {}

    def learn(self, found: Found) -> None:
        """Tell `gather` about any files that are new to it."""
        if len(found.at.groups.files) > _MOST_FILES:
            return
        for file, sample in dict(zip(found.at.files.tolist(), itertools.count())).items():
            if not self.gather.knows(file):
                self.gather.learn(file, self._parts(found, sample))

    def _parts(self, found: Found, sample: int) -> list[Part]:
        at, parts = found.at, []
        for field, (name, kind) in enumerate(zip(self._outputs, found.kinds)):
            if kind.storage != "plain" or not kind.stacked:
                return []
            plan = Plan.of(kind, found.fields[field].part, spare_bytes=0)
            if not (plan.exact and is_versioned(source := at.source(sample))):
                return []
            offset = (
                found.offsets(range(field, field + 1))[sample, 0] - at.places[sample] * plan.stride
            )
            array = int(at.groups.counts[at.files[sample]]), *kind.shape, *kind.inner
            box, corner = (1, *plan.box, *kind.inner), (0, *plan.starts, *[0] * len(kind.inner))
            output = name, plan.shape, plan.dtype
            parts.append(Part(*output, source, int(offset), array, box, 0, plan.width, 0, corner))
        return parts

    def read_virtual(self, found: Found, field: int, batch: Batch) -> bool:
        """Put a field into its output. False unless it is virtual, and all goes well."""
        if found.kinds[field].storage != "h5py" or not found.kinds[field].stacked:
            return False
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
                _read(sources, found, field, some, batch, self._outputs[field])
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
