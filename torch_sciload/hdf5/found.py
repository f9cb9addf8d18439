"""Samples that are stored alike, in files that are open: reading their fields."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core import buffers, threads
from ..core.batch import Batch, Column
from ..core.boxes import Boxes, read_plain
from ..core.errors import DataError
from ..core.jit import address_of, copy_bytes, kernel
from ..core.source import address
from ..core.syscalls import Ints
from . import fallback, heaps
from .chunks import Chunked
from .fields import Field, Plan, swap_width
from .files import decode, open_hdf5, text_of
from .opened import Opened, stretches
from .records import Layout


class Found:
    """The fields of some samples, numbered as in ``fields``.

    Args:
        records: The address of each sample's record.

    Attributes:
        kinds: How each field is stored.
    """

    def __init__(self, at: Opened, fields: Sequence[Field], layout: Layout, records: Ints) -> None:
        self.at, self.fields, self.kinds = at, fields, layout.kinds
        self._layout, self._records = layout, records
        self._words = np.empty((len(records), layout.starts[-1]), np.int64)
        _copy_rows(records, self._words)

    def where(self, sample: int, field: int) -> str:
        """A sample and a field, for messages."""
        return f"{self.at.groups.origin(int(self.at.indices[sample]))}: {self.fields[field].path!r}"

    def numbers(self, fields: range, sizes: list[int]) -> NDArray[Any] | None:
        """These fields' values end to end, if all are real, in the index, and of these sizes."""
        counts, stored, joined = self._layout.numbers(fields, self.fields)
        return self._words.view(stored).astype(joined).view(np.float64) if counts == sizes else None

    def offsets(self, fields: range) -> Ints:
        """``(n, fields)``: where "plain" fields, all of one size, start in each sample's file."""
        offsets = self._words.take(self._layout.starts[fields.start : fields.stop], 1)
        if (kind := self.kinds[fields.start]).stacked:
            offsets += self.at.places[:, None] * (math.prod(kind.shape) * kind.itemsize)
        return offsets

    def column(self, field: int) -> Column:
        """A field of every sample."""
        batch = Batch(len(self._records), self.at.threads)
        self.read(field, batch, "", np.arange(batch.size))
        return batch.column("")

    def read(self, field: int, batch: Batch, name: str, positions: Ints) -> None:
        """Put a field of every sample at these positions of the output ``name``."""
        try:
            if self.kinds[field].storage == "text":
                batch.assign(name, positions, self._texts(field))
            elif self.kinds[field].storage == "h5py":
                self._read_with_h5py(field, batch, name, positions)
            else:
                self._read_directly(field, batch, name, positions)
            return
        except DataError as error:
            cause = str(error).removeprefix(f"{self.at.source(0).name}: ")
        except MemoryError:
            cause = "it does not fit in memory. Read a part of it, or use smaller batches."
        others = ", or that of another sample in its batch" * (len(positions) > 1)
        raise DataError(f"{self.where(0, field)}{others}: {cause}")

    def _extras(self, field: int) -> Ints:
        """The address of the length of each sample's text or chunk table."""
        return self._records + self._words[:, self._layout.starts[field]]

    def _texts(self, field: int) -> list[str]:
        extras, length = self._extras(field).tolist(), ctypes.c_int64.from_address
        texts = {at: decode(ctypes.string_at(at + 8, length(at).value)) for at in set(extras)}
        return [texts[at] for at in extras]

    def _read_directly(self, field: int, batch: Batch, name: str, positions: Ints) -> None:
        kind, plan = self.kinds[field], self._layout.plan(field, self.fields[field])
        if kind.storage == "inline":
            first = 8 * self._layout.starts[field] + max(plan.run, 0)
            stored = self._words.view(np.uint8)[:, first : first + plan.nbytes].copy()
        elif plan.exact:
            addresses = batch.addresses(name, positions, plan.shape, plan.dtype)
            return self._read_boxes(field, plan, addresses)
        else:
            stored = buffers.empty((len(positions), plan.nbytes), np.uint8, scratch=True)
            self._read_boxes(field, plan, address(stored) + plan.nbytes * np.arange(len(stored)))
        values = plan.trim(np.ndarray((len(stored), *plan.box), plan.element, stored)["value"])
        if kind.heap:
            self._read_heaps(plan, values, batch, name, positions)
        else:
            _put(values, batch, name, positions)

    def _read_boxes(self, field: int, plan: Plan, addresses: Ints) -> None:
        """Read each sample's box to its address."""
        at, kind, path = self.at, plan.kind, self.fields[field].path
        if not plan.nbytes:
            return
        if kind.storage == "chunked":
            if kind.stacked:
                shared = kind.chunks[0] > 1
            else:
                shared = path.startswith("/") and len(self.at.groups) > len(self.at.groups.files)
            shared |= sum(other.path == path for other in self.fields) > 1
            return Chunked(at, plan, self._extras(field), shared).read(addresses)
        offsets = self.offsets(range(field, field + 1))[:, 0]
        if plan.run >= 0 and (at.threads == 1 or plan.nbytes <= threads.PIECE_BYTES):
            sizes = np.full(len(offsets), plan.nbytes)
            return at.read_runs(offsets + plan.run, sizes, addresses, plan.width)

        def read(some: slice) -> None:
            starts = np.empty((some.stop - some.start, 1 + len(plan.starts)), np.int64)
            starts[:, 0], starts[:, 1:] = at.places[some] - at.places[some.start], plan.starts
            read_plain(
                at.source(some.start), int(offsets[some.start]), (starts[-1, 0] + 1, *kind.shape),
                kind.itemsize, Boxes(starts, (1, *plan.box), addresses[some]),
                width=plan.width, thread_count=at.threads,
            )  # fmt: skip

        at_once = threads.WAITING_THREADS if at.remote else at.threads
        threads.run(read, list(stretches(at.units)), at_once)

    def _read_heaps(
        self, plan: Plan, references: NDArray[Any], batch: Batch, name: str, positions: Ints
    ) -> None:
        if references.size != len(references):
            raise _several_values(references.shape[1:])
        is_text = plan.kind.heap == "text"
        stored = np.dtype(np.uint8 if is_text else plan.kind.heap)
        offsets, sizes = heaps.locate(self.at, references.ravel(), plan.kind.base, stored.itemsize)
        native, ends = stored.newbyteorder("="), sizes.cumsum()
        data = buffers.empty((int(ends[-1]),), np.uint8, scratch=True)
        self.at.read_runs(offsets, sizes, address(data) + ends - sizes, swap_width(stored))
        values = data.view(native)
        ends = (ends // stored.itemsize).tolist()
        for position, start, stop in zip(positions.tolist(), [0, *ends], ends):
            value = values[start:stop]
            batch.put(name, position, decode(value.tobytes()) if is_text else value)

    def _read_with_h5py(self, field: int, batch: Batch, name: str, positions: Ints) -> None:
        at, asked = self.at, self.fields[field]

        def read(h5: Any, some: slice) -> None:
            def room(k: int, plan: Plan) -> Any:
                return batch.slot(name, positions.item(some.start + k), plan.shape, plan.dtype)

            rows = at.places[some] if self.kinds[field].stacked else None
            source, sample = at.source(some.start), at.groups.name(at.indices.item(some.start))
            for part, values in fallback.read(h5, source, sample, asked, rows, room):
                chosen = positions[some][part]
                _put(np.broadcast_to(values, (len(chosen), *values.shape[1:])), batch, name, chosen)

        for _, units in itertools.groupby(stretches(at.units), lambda it: at.files[it.start]):
            first, *rest = units
            with open_hdf5(at.source(first.start)) as h5:
                for some in first, *rest:
                    read(h5, some)


def _put(values: NDArray[Any], batch: Batch, name: str, positions: Ints) -> None:
    """Put ``values[k]`` at ``positions[k]`` of an output."""
    if values.dtype.kind in "biufc":
        return batch.assign(name, positions, values)
    for k, position in enumerate(positions.tolist()):
        stored = values[k, ...]
        if (value := text_of(stored)) is None:
            if stored.size != 1:
                raise _several_values(stored.shape)
            value = stored.item()
            if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
                raise DataError(f"no tensor holds {value!r:.80}. Choose numbers or text.")
        batch.put(name, position, value)


def _several_values(shape: tuple[int, ...]) -> DataError:
    """The error for a sample that is an array of texts or of variable-length arrays."""
    return DataError(
        f"a sample of it has {shape} values of variable length. Choose one for each output, with "
        "an index such as (path, 0)."
    )


@kernel
def _copy_rows(addresses: Ints, out: Ints) -> None:
    size = 8 * out.shape[1]
    for k in range(len(addresses)):
        copy_bytes(address_of(out) + k * size, addresses[k], size)
