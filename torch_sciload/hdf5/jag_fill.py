"""From a JAG sample's stored fields to its outputs: read, reordered and normalized in one pass."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..core import threads
from ..core.batch import Batch
from ..core.errors import DataError, UsageError
from ..core.jit import address_of, array_at, kernel
from ..core.source import address
from ..core.syscalls import Ints, read_at
from .found import Found
from .jag_keys import Key
from .jag_schema import PIECES, JagSchema
from .lbann.text import to_number
from .opened import Opened

Floats = NDArray[np.float32]

_PIECE_VALUES = 1 << 14  # read at once, and still in the cache when they are arranged
_NO_FILES, _INFINITY = np.empty(0, np.int64), np.float32(np.inf)


class Filler:
    """Puts samples into a batch.

    Args:
        dtypes: The dtype that each output will finally have.
    """

    def __init__(
        self,
        keys: Mapping[str, Sequence[Key]],
        schema: JagSchema,
        dtypes: Mapping[str, torch.dtype],
    ) -> None:
        self._schema = schema
        self._sizes = {p: [math.prod(s) for key in keys[p] for s in key.shapes] for p in PIECES[1:]}
        self._outputs = {}
        for name, dtype in dtypes.items():
            wide = dtype.itemsize > 4 or not dtype.is_floating_point
            shape = schema.shapes.get(name, (schema.sizes[name],))
            self._outputs[name] = shape, np.dtype("f8" if wide else "f4"), schema.places(name)
        self._image_size = math.prod(schema.image_shape)
        channels = schema.image_shape[0]
        pixels = max(1, min(self._image_size, _PIECE_VALUES) // channels)
        self._piece, repeats = pixels * channels, pixels if schema.channels_last else 1
        self._image_terms = [
            np.tile(terms["images"].astype(np.float32), repeats)
            for terms in (schema.scale, schema.bias)
        ]

    def fill(self, batch: Batch, pieces: Mapping[str, range], found: Found) -> None:
        """Write some pieces of the samples in ``found``, given the numbers of their fields."""
        for name, (shape, dtype, places) in self._outputs.items():
            if (block := batch.block(name, shape, dtype)) is None:
                raise UsageError(f"{batch.size:,} samples are too many. Use smaller batches.")
            for piece, place in places:
                if fields := pieces.get(piece):
                    out = block.reshape(batch.size, -1)[:, place]
                    if piece == "images":
                        self._images(found, fields, out)
                    else:
                        self._numbers(found, fields, out, piece)

    def _numbers(self, found: Found, fields: range, out: NDArray[Any], piece: str) -> None:
        sizes = self._sizes[piece] if len(fields) > 1 else [out.shape[1]]
        scale, bias = self._schema.scale[piece], self._schema.bias[piece]
        out[found.at.positions], lost = scaled(
            numbers_of(found, fields, sizes), scale, bias, out.dtype
        )
        if lost:
            field = fields[np.searchsorted(np.cumsum(sizes), lost[1], "right")]
            raise _too_large(found, lost[0], field, out.dtype)

    def _images(self, found: Found, views: range, out: NDArray[Any]) -> None:
        size, shape, at = self._image_size, self._schema.image_shape, found.at
        kinds = dict(zip(found.kinds[: len(views)], views))  # images are always the first fields
        for kind, view in kinds.items():
            if kind.shape == shape != (*shape[1:], shape[0]) and shape[0] > 1:
                raise DataError(
                    f"{found.where(0, view)} is stored as {shape}, but a JAG image has its channel "
                    "last. Read it with Hdf5Dataset."
                )
        stored = {(kind.storage, kind.dtype, math.prod(kind.shape + kind.inner)) for kind in kinds}
        starts = address(out) + out.strides[0] * at.positions[:, None]
        targets = starts + np.arange(0, 4 * size * len(views), 4 * size)
        plain = out.dtype == np.float32 and stored == {("plain", "<f4", size)}
        if plain and self._read_and_run(at, found.offsets(views), targets):
            return
        for view in views:
            values = _values(found, view, size)
            if values.dtype == out.dtype == np.float32:
                sources = address(values) + 4 * size * np.arange(len(values))[:, None]
                if self._run(at, _NO_FILES, sources, targets[:, [view]]):
                    continue
            terms = np.array([self._schema.scale["images"], self._schema.bias["images"]])
            scale, bias = terms.astype(np.float32) if values.dtype == np.float32 else terms
            pixels, lost = scaled(values.reshape(len(values), -1, shape[0]), scale, bias, out.dtype)
            if lost:
                raise _too_large(found, lost[0], view, min(scale.dtype, out.dtype))
            pixels = pixels if self._schema.channels_last else pixels.swapaxes(1, 2)
            out[at.positions, view * size : (view + 1) * size] = pixels.reshape(-1, size)

    def _read_and_run(self, at: Opened, offsets: Ints, targets: Ints) -> bool:
        nbytes = 4 * self._image_size
        if at.remote:
            at.prefetch(offsets, np.full(offsets.shape, nbytes))
        else:
            maps, bases = at.mappings(nbytes * offsets.shape[1])
            if bases is not None:
                return (
                    self._run(at, _NO_FILES, bases + offsets, targets, maps.guard) and not maps.lost
                )
        return self._run(at, at.handles, offsets, targets)

    def _run(
        self, at: Opened, handles: Ints, sources: Ints, targets: Ints, call: Any = operator.call
    ) -> bool:
        """Run `_arrange` on the threads."""
        size, outcomes = self._image_size, []

        def work(rows: slice) -> None:
            job = handles[rows], sources[rows], targets[rows], size, np.empty(self._piece, "f4")
            outcomes.append(call(_arrange, *job, *self._image_terms, self._schema.channels_last))

        pieces = threads.split(len(sources), 8 * size * sources.size, at.threads)
        threads.run(work, pieces, at.threads)
        return all(outcomes)


def _too_large(found: Found, row: int, field: int, dtype: Any) -> DataError:
    return DataError(
        f"{found.where(row, field)} is too large for {dtype}. Normalize it, or pass "
        "dtype=torch.float64."
    )


def scaled(
    values: NDArray[Any], scale: NDArray[Any], bias: NDArray[Any], dtype: Any
) -> tuple[NDArray[Any], list[int]]:
    """``values * scale + bias`` as ``dtype``, and the first place that became infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = (values * scale + bias).astype(dtype, copy=False)
    if not (infinite := np.isinf(result)).any():
        return result, []
    return result, np.argwhere(infinite > np.isinf(values))[:1].ravel().tolist()


def numbers_of(found: Found, fields: range, sizes: list[int]) -> NDArray[Any]:
    """``(samples, sum(sizes))`` values of some fields, each of its own size."""
    if (numbers := found.numbers(fields, sizes)) is not None:
        return numbers
    return np.concatenate(list(map(_values, [found] * len(sizes), fields, sizes)), 1, dtype="f8")


def _values(found: Found, field: int, size: int) -> NDArray[Any]:
    """A field as ``(samples, size)`` real numbers, however it is stored."""
    column = found.column(field)
    rows = []
    for row, value in enumerate(column if isinstance(column, list) else column[:1]):
        if isinstance(value, str) and (number := to_number(value)) is not None:
            value = np.array(number)
        if isinstance(value, str):
            problem = f"holds the text {value[:80]!r}, which is not a number. Correct it"
        elif value.dtype.kind not in "fiub":
            problem = f"holds values of type {value.dtype}, which are not real numbers. Correct it"
        elif value.size != size:
            remedy = "Check image_shape if it is an image"
            problem = f"has {value.size:,} values, but {size:,} are expected. {remedy}"
        else:
            rows.append(value.ravel())
            continue
        raise DataError(f"{found.where(row, field)} {problem}, or leave the key out.")
    stacked = np.stack(rows) if isinstance(column, list) else column.reshape(-1, size)
    return np.ascontiguousarray(stacked)


@kernel
def _arrange(
    handles: Ints,
    sources: Ints,
    targets: Ints,
    size: int,
    scratch: Floats,
    scale: Floats,
    bias: Floats,
    channels_last: bool,
) -> bool:
    """Read and normalize ``(samples, views)`` images. False if a read fails or one overflows.

    Without handles, the sources are addresses in memory.
    There is a scale for each channel or, with ``channels_last``, for each value of the scratch.
    """
    views = sources.shape[1]
    for k in range(sources.size):
        out = array_at(targets[k // views, k % views], size, np.float32)
        room = address_of(scratch)
        if size == len(scratch) and k + 1 < sources.size:
            # Reading into the next image's place brings that into the cache for its own turn.
            room = targets[(k + 1) // views, (k + 1) % views]
        for done in range(0, size, len(scratch)):
            start, count = sources[k // views, k % views] + 4 * done, min(len(scratch), size - done)
            if len(handles) and not read_at(handles[k // views], room, 4 * count, start):
                return False
            piece = array_at(room if len(handles) else start, count, np.float32)
            infinite, rest = False, out[done:]
            if channels_last:
                for i in range(count):
                    rest[i] = value = piece[i] * scale[i] + bias[i]
                    infinite |= abs(value) == _INFINITY
            else:
                infinite = _split(piece, out[done // len(scale) :], size // len(scale), scale, bias)
            if infinite:
                return False
    return True


@kernel
def _split(piece: Floats, out: Floats, plane: int, scale: Floats, bias: Floats) -> bool:
    """Deal interleaved channels to planes ``plane`` values apart. True if one is infinite."""
    channels, infinite = len(scale), False
    if channels == 4:  # spelled out, so that the compiler makes one pass with vectors
        out1, out2, out3 = out[plane:], out[2 * plane :], out[3 * plane :]
        scale0, scale1, scale2, scale3 = scale[0], scale[1], scale[2], scale[3]
        bias0, bias1, bias2, bias3 = bias[0], bias[1], bias[2], bias[3]
        for i in range(len(piece) // 4):
            out[i] = a = piece[4 * i] * scale0 + bias0
            out1[i] = b = piece[4 * i + 1] * scale1 + bias1
            out2[i] = c = piece[4 * i + 2] * scale2 + bias2
            out3[i] = d = piece[4 * i + 3] * scale3 + bias3
            infinite |= (abs(a) == _INFINITY) | (abs(b) == _INFINITY)
            infinite |= (abs(c) == _INFINITY) | (abs(d) == _INFINITY)
        return infinite
    for channel in range(channels):
        target, values = out[channel * plane :], piece[channel:]
        times, plus = scale[channel], bias[channel]
        for i in range(len(piece) // channels):
            target[i] = a = values[np.uint64(channels * i)] * times + plus
            infinite |= abs(a) == _INFINITY
    return infinite
