"""What is asked of each sample, how it is stored, and which bytes of it that comes to."""

import dataclasses
import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.batch import Shape
from ..core.errors import DataError, UsageError
from .heaps import REFERENCE

MOST_BYTES = 1 << 33  # of one field of one sample, and of one chunk
_SPARE_BYTES = 1 << 17  # one read of this much beats a read for each line of a crop


class Field(NamedTuple):
    """A dataset or, as ``"path@name"``, an attribute.

    Attributes:
        path: Relative to the sample, unless it starts with "/".
        default: The number to give where the path is absent. None makes that an error.
        members: The names that lead to a member of a compound type.
        part: An index into one sample's array.
    """

    path: str
    default: float | None = None
    members: tuple[str, ...] = ()
    part: tuple[Any, ...] = ()

    @classmethod
    def parse(cls, spec: Any) -> "Field":
        """From a path, or from a tuple of a path, member names and an index."""
        if isinstance(spec, Field):
            return spec
        path, *rest = spec if isinstance(spec, tuple | list) and spec else [spec]
        index = [item for item in rest if not isinstance(item, str)]
        try:
            part = tuple(index[0] if len(index) == 1 and isinstance(index[0], tuple) else index)
            part = tuple(map(_checked, part))
        except (TypeError, ValueError):
            path = None
        if not isinstance(path, str) or not path or "\0" in path or part.count(...) > 1:
            raise UsageError(
                f"{spec!r} is not a field. Give a path, 'path@attribute', (path, 'member'), or "
                "(path, index) with integers, slices and lists, such as np.s_[0, 8:24]."
            )
        return cls(path, None, tuple(item for item in rest if isinstance(item, str)), part)


def _checked(item: Any) -> Any:
    if isinstance(item, slice):
        item.indices(0)
        return item
    if np.asarray(item).dtype == bool:
        raise TypeError
    if np.ndim(item):
        return list(map(operator.index, item))
    return item if item is ... else operator.index(item)


class Kind(NamedTuple):
    """How a field is stored, less where. Most samples share it.

    Attributes:
        storage: "inline" or "text" (in the index), "plain", "chunked" or "h5py".
        stacked: Whether the dataset has a first axis of samples, which ``shape`` leaves out.
        itemsize: Of one stored element. The values wanted lie ``at`` bytes into it, and are an
            array of ``dtype`` whose shape is ``inner``.
        filters: For each filter of a chunk, its HDF5 number and the size of the items it shuffles.
        fill: One element of an unwritten chunk, in hexadecimal.
        heap: For variable-length values that we read directly, "text" or their dtype.
        base: Where the addresses of their heaps count from.
    """

    storage: str
    stacked: bool = False
    shape: Shape = ()
    dtype: str = "|u1"
    itemsize: int = 1
    at: int = 0
    inner: Shape = ()
    chunks: Shape = ()
    filters: tuple[tuple[int, int], ...] = ()
    fill: str = ""
    heap: str = ""
    base: int = 0

    @classmethod
    def of(cls, storage: str, stacked: bool, shape: Any, dtype: Any, field: Field) -> "Kind":
        """The kind of an array. It raises if the field cannot become a tensor or text."""
        if shape is None:
            raise DataError("it is empty, with no shape. Choose a field that holds values.")
        itemsize, at, inner, dtype = dtype.itemsize, 0, dtype.shape, dtype.base
        for name in field.members:
            if name not in (dtype.names or ()):
                has = f"its members are {list(dtype.names)}" if dtype.names else f"it is {dtype}"
                raise DataError(f"it has no member {name!r}: {has}. Check the name.")
            dtype, offset = dtype.fields[name][:2]
            at, inner, dtype = at + offset, inner + dtype.shape, dtype.base
        if dtype.names:
            raise DataError(
                f"it is a compound of {list(dtype.names)}. Choose one member for each output, "
                f"like {(field.path, *field.members, dtype.names[0])}."
            )
        if dtype.kind not in "biufcSO":
            raise DataError(f"no tensor holds its type, {dtype}. Choose numbers or text.")
        stacked = stacked and len(shape) > 0
        return cls(storage, stacked, tuple(shape[stacked:]), dtype.str, itemsize, at, inner)


@dataclasses.dataclass(slots=True)
class Plan:
    """How to get a field from a stored array: read a box of it, then `trim` that.

    Attributes:
        shape, dtype: Of the result.
        element: The type of a stored element, of which ``["value"]`` is wanted.
        exact: Whether the box is the result, once its words of ``width`` bytes are reversed.
        run: If the box is one run of bytes: their offset within the sample, else -1.
        nbytes, stride: The stored bytes of the box, and of a whole sample.
        filters, fill: The kind's, as kernels take them.
    """

    kind: Kind
    starts: Shape
    box: Shape
    picks: list[range | list[int]]
    shape: Shape
    dtype: np.dtype[Any]
    element: np.dtype[Any]
    exact: bool
    width: int
    run: int
    nbytes: int
    stride: int
    filters: NDArray[np.int64]
    fill: NDArray[np.uint8]

    @classmethod
    def of(cls, kind: Kind, part: tuple[Any, ...], spare_bytes: int = _SPARE_BYTES) -> "Plan":
        """Raises a `DataError` if the part does not fit, or is too large.

        A plain box is widened to one run if that adds no more than ``spare_bytes``.
        """
        picks, shape = _picks(part, kind.shape + kind.inner)
        ends = [(p[0], p[-1]) if isinstance(p, range) and p else p or [0] for p in picks]
        starts = [min(end) for end in ends[: len(kind.shape)]]
        box = [max(end) + 1 - low if p else 0 for end, low, p in zip(ends, starts, picks)]
        if math.prod(box) * kind.itemsize > MOST_BYTES:
            raise DataError(
                f"a sample of shape {tuple(box)} is over the limit of {MOST_BYTES >> 30} GiB. "
                "Read a part of it, or its rows."
            )
        lead = next((axis + 1 for axis, size in enumerate(box) if size != 1), len(box))
        wide = [*box[:lead], *kind.shape[lead:]]
        spare = (math.prod(wide) - math.prod(box)) * kind.itemsize
        if kind.storage == "inline" or (kind.storage == "plain" and spare <= spare_bytes):
            starts, box = starts[:lead] + [0] * (len(box) - lead), wide
        first = sum(low * math.prod(kind.shape[axis + 1 :]) for axis, low in enumerate(starts))
        one_run = box == wide and kind.storage in ("inline", "plain")
        for axis, (pick, low) in enumerate(zip(picks, starts)):
            if isinstance(pick, range):
                picks[axis] = range(pick.start - low, pick.stop - low, pick.step)
            else:
                picks[axis] = [index - low for index in pick]
        stored = np.dtype(kind.dtype)
        exact = stored.kind in "biufc" and stored.char not in "gG"
        exact &= stored.itemsize * math.prod(kind.inner) == kind.itemsize
        exact &= all(pick == range(size) for pick, size in zip(picks, (*box, *kind.inner)))
        value = (REFERENCE if kind.heap else stored, kind.inner)
        element: Any = {"names": ["value"], "formats": [value], "offsets": [kind.at]}
        return cls(
            kind=kind,
            starts=tuple(starts),
            box=tuple(box),
            picks=picks,
            shape=shape,
            dtype=stored.newbyteorder("="),
            element=np.dtype(element | {"itemsize": kind.itemsize}),
            exact=exact,
            width=swap_width(stored) if exact else 1,
            run=first * kind.itemsize if one_run else -1,
            nbytes=math.prod(box) * kind.itemsize,
            stride=math.prod(kind.shape) * kind.itemsize,
            filters=np.array(kind.filters, np.int64).reshape(-1, 2),
            fill=np.frombuffer(bytearray.fromhex(kind.fill or "00"), np.uint8),
        )

    def trim(self, values: NDArray[Any]) -> NDArray[Any]:
        """From ``(N, *box, *inner)`` to ``(N, *shape)``."""
        for axis, pick in enumerate(self.picks, 1):
            if isinstance(pick, range) and pick:
                cut = slice(pick.start, pick.stop if pick.stop >= 0 else None, pick.step)
                values = values[(*[slice(None)] * axis, cut)]
            else:
                values = values.take(np.array(pick, np.int64), axis)
        return values.reshape(len(values), *self.shape)


def swap_width(stored: np.dtype[Any]) -> int:
    """The width of the words whose bytes must be reversed to make these numbers native."""
    return 1 if stored.isnative else stored.itemsize // (2 if stored.kind == "c" else 1)


def _picks(part: tuple[Any, ...], shape: Shape) -> tuple[list[range | list[int]], Shape]:
    """The indices chosen along each axis, and the shape of the result."""
    misfit = DataError(f"the index {part} does not fit a sample of shape {shape}. Change it.")
    items: list[Any] = list(part if ... in part else (*part, ...))
    if len(items) > len(shape) + 1:
        raise misfit
    place = items.index(...)
    items[place : place + 1] = [slice(None)] * (len(shape) + 1 - len(items))
    picks: list[range | list[int]] = []
    for item, size in zip(items, shape):
        axis = range(size)
        try:
            if isinstance(item, int):
                item = slice(axis[item], axis[item] + 1)
            picks.append([axis[index] for index in item] if isinstance(item, list) else axis[item])
        except IndexError:
            raise misfit from None
    return picks, tuple(len(pick) for pick, item in zip(picks, items) if not isinstance(item, int))
