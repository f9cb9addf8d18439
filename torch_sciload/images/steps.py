"""From a kind's stored samples to the channels, dtype and orientation that were asked for."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ..core import buffers, tensors
from ..core.source import address
from ..core.syscalls import Ints
from ..transforms import mixing
from .columns import HEIGHT, TARGET, WIDTH
from .kind import U8, U16, Array, Job, Kind, developed, look_up, room, share
from .planes import allot, arrange, remove_ink
from .table import Unsupported, spread

COLORS = (*mixing.TARGETS, "index")
_WIDE = torch.int32, torch.uint32  # these hold counts and classes, not brightness
_WORDS = {size: np.empty(0, f"u{size}" if size < 16 else "c16") for size in (1, 2, 4, 8, 16)}


class Wanted(NamedTuple):
    """The options that decide the steps."""

    color: str
    dtype: torch.dtype | None
    channels: tuple[int, ...] | None
    orient: bool
    rescale: bool
    defer: bool  # leave arithmetic to be done on a device


class Steps:
    """What turns images of one kind and orientation into samples.

    Attributes:
        channels, dtype: Of the result.
        picks: The stored samples to make planes of.
        mix: What is then done to the planes, if anything; or ``deferred``, left for a device.
        pixel_bytes: Of the stored samples.
        direct: Whether those are the planes already.
    """

    def __init__(self, kind: Kind, orientation: int, wanted: Wanted) -> None:
        self.kind = kind = _indices(kind) if wanted.color == "index" else developed(kind)
        self._turn = orientation if wanted.orient and orientation else 1
        color = "gray" if wanted.color == "index" else wanted.color
        space, picks = _choose(kind, color, wanted.channels)
        stored, rescale = tensors.torch_dtype(kind.dtype), wanted.rescale and color == wanted.color
        if rescale and wanted.dtype in _WIDE and kind.dtype.kind == "u" and wanted.dtype != stored:
            raise Unsupported(
                f"images are not rescaled to the range of {wanted.dtype}. To keep the values, as "
                "for a mask, pass rescale=False."
            )
        mix = mixing.plan(space, color, len(picks), stored, kind.white, wanted.dtype, rescale)
        self.mix: mixing.Mix | None = None
        self.deferred: mixing.Mix | None = None
        self._table: Array | None = None
        if mix.picks is not None and mix.dtype == stored:
            picks = tuple(picks[k] for k in mix.picks)
        elif wanted.defer and not mix.risky:
            self.deferred = mix
        else:
            inkless = mix._replace(ink=0) if mix.ink == 255 else mix  # after `remove_ink`
            self.mix, self._table = mix, mixing.kernel_table(stored, inkless)
        self.channels = len(mix.rows) if self.mix else len(picks)
        self.dtype = tensors.numpy_dtype(mix.dtype) if self.mix else kind.dtype
        self._levels = _levels(kind, mix, self.dtype) if self.mix and self._table is None else None
        depth = kind.step if kind.order else max(kind.step, kind.channels)
        self.picks, self.pixel_bytes = np.array(picks), depth * kind.dtype.itemsize
        self.direct = self._turn == kind.step == 1 and picks == tuple(range(depth))
        self._like = _WORDS[kind.dtype.itemsize]

    def shape(self, height: int, width: int) -> tuple[int, int, int]:
        """What an image comes to."""
        return (self.channels, width, height) if self._turn > 4 else (self.channels, height, width)

    def describe(self, row: Ints) -> str:
        """All that the pages of a volume must agree on."""
        kind, size = self.kind, self.shape(int(row[HEIGHT]), int(row[WIDTH]))[1:]
        return f"{kind.space} {kind.channels, *size} of {kind.dtype} (white at {kind.white})"

    def decode(self, job: Job, area: int, outs: Array | list[Array]) -> None:
        """Fill a ``(C, H, W)`` array for each image, of up to ``area`` pixels."""
        if isinstance(outs, list):
            planes = outs if self.mix is None else [self.planes_for(out[None]) for out in outs]
            job.rows[:, TARGET] = list(map(address, planes))
            self.read(job, area)
            for given, out in zip(planes, outs if self.mix else ()):
                self.convert(given, out[None], job.threads)
        else:
            spread(job.rows, TARGET, address(block := self.planes_for(outs)), block.strides[0])
            self.read(job, area)
            if self.mix:
                self.convert(block, outs, job.threads)

    def read(self, job: Job, area: int, apart: int = 0) -> None:
        """Read images of up to ``area`` pixels, and `arrange` them at their `TARGET`."""
        (rows, threads, _), kind = job, self.kind
        size = 0 if self.direct and not apart else area * self.pixel_bytes
        samples = room("samples", len(rows) * size)  # kept alive by this name
        allot(rows, samples, size)
        kind.read(kind, job)
        if size:
            how = rows, self.picks, kind.step, self._turn > 1, apart, self._like
            share(arrange, how, size, threads)

    def planes_for(self, out: Array) -> Array:
        """Where `read` should put what is to be in ``out``, ``(N, C, ...)``."""
        if self.mix is None:
            return out
        shape = len(out), len(self.picks), *out.shape[2:]
        return buffers.empty(shape, self.kind.dtype, scratch=True)

    def convert(self, planes: Array, out: Array, threads: int) -> None:
        """Mix the `planes_for` an array into it."""
        if self._table is not None:
            given = planes.reshape(len(out), len(self.picks), -1)
            to = out.reshape(len(out), self.channels, -1)
            if self.mix and self.mix.ink:
                remove_ink(given)
            share(_mix, (given, to, self._table), out.nbytes, threads)
        elif self._levels is not None:
            look_up(planes.ravel(), self._levels, out.ravel().view(self._levels.dtype))
        elif self.mix is not None:
            torch.from_numpy(out).copy_(mixing.apply(torch.from_numpy(planes), self.mix))


def _mix(planes: Array, out: Array, table: Array, part: int, parts: int) -> None:
    area = out.shape[2]
    mixing.mix_planes(planes, out, table, area * part // parts, area * (part + 1) // parts)


def _levels(kind: Kind, mix: mixing.Mix, dtype: np.dtype[Any]) -> Array | None:
    """What each stored value becomes, if a mix does the same to every plane alone."""
    alike = all(row == mix.rows[0]._replace(channels=(k,)) for k, row in enumerate(mix.rows))
    if not alike or mix.ink or mix.risky or kind.dtype not in (U8, U16):
        return None
    every = torch.from_numpy(np.arange(256**kind.dtype.itemsize, dtype=kind.dtype))
    one = mix._replace(rows=mix.rows[:1], picks=mix.picks and (0,))
    levels = mixing.apply(every[None, None], one).to(tensors.torch_dtype(dtype))
    return levels.numpy().ravel().view(_WORDS[dtype.itemsize].dtype)


def _indices(kind: Kind) -> Kind:
    if kind.palette is None and not (kind.space.startswith("gray") or kind.order == (0, 0, 0)):
        raise Unsupported(
            "it has colours or bands, not a palette or gray levels, so it has no indices. Pass "
            "another color=, or save the mask with a palette."
        )
    return kind._replace(space="gray", white=None)


def _choose(kind: Kind, color: str, wanted: tuple[int, ...] | None) -> tuple[str, tuple[int, ...]]:
    """The stored samples that a colour mode needs, and their colour space."""
    count, space = kind.channels, kind.space
    picks = kind.order or tuple(range(count))
    if wanted is not None:
        if not -count <= min(wanted) <= max(wanted) < count:
            raise Unsupported(f"it has channels 0 to {count - 1}, not {wanted}. Check channels=.")
        picks = tuple(picks[channel] for channel in wanted)
        space = {1: "gray", 3: "rgb"}.get(len(picks), "any")
    if color == "any" or space.startswith("cmyk"):
        return space, picks
    if space == "any":
        raise Unsupported(
            f"its {len(picks)} channels are bands with no known colour. Pass color='any' to keep "
            "them, or choose one (gray) or three (red, green, blue) with channels=."
        )
    gray = space.startswith("gray") or kind.order == (0, 0, 0)
    return ("gray", picks[:1]) if gray else ("rgb", picks[:3])
