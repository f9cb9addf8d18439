"""Reading boxes of a group's images into a batch, with its bands as channels."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ..core import buffers
from ..core.batch import Batch
from ..core.boxes import Boxes
from ..core.errors import DataError, UsageError
from ..core.source import Source, Stamp, address
from ..core.syscalls import Ints
from .bands import Bands, footprint_of, has_hdu
from .grids import wcs_checksum
from .hdus import FitsFile, Hdu
from .kept import Kept
from .pixels import Image

Fill = float | Mapping[str, float]
Shape = tuple[int, ...]

_MOST_LAYOUTS = 2048
_PROBED = 16


class _GridError(DataError):
    """Bands lie on different pixel grids."""


class Stack(NamedTuple):
    """One output of a group: its image in each band, or None, and what they have in common."""

    images: list[Image | None]
    shape: Shape
    dtype: np.dtype[Any]


class Layout(NamedTuple):
    """All that reading a group needs. It holds while the files' stamps do."""

    stamps: list[Stamp]
    stacks: dict[str, Stack]
    wcs: int  # a checksum of the first output's WCS cards
    digest: int  # a hash of that and the shapes

    @property
    def first(self) -> Stack:
        """The first output, which positions refer to."""
        return next(iter(self.stacks.values()))

    @property
    def first_band(self) -> int:
        """The first band that is not missing."""
        return next(band for band, image in enumerate(self.first.images) if image)


class Group:
    """The open files of a group, for a ``with`` block: one for each band, or None."""

    def __init__(self, bands: Bands, number: int) -> None:
        members = bands.members[number].tolist()
        self._open: list[FitsFile] = []
        self.files: list[FitsFile | None] = []
        self.number = number
        try:
            for index in members:
                if index >= 0 and not (bands.in_hdus and self._open):
                    self._open.append(FitsFile(bands.files, index))
                self.files.append(self._open[-1] if index >= 0 else None)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            if self._open:
                self._open.pop().__exit__(*error)
        finally:
            if self._open:
                self.__exit__(*error)


class Stacks:
    """Reads the groups of ``bands``, having checked that their bands agree.

    Args:
        band_fill: What a missing band holds. With None, one is an error.
        integer_fill: What integer outputs hold beyond an edge.
        grid_tolerance: How many pixels apart two bands may put one place on the sky.
        floats: The outputs that will be converted to floats, and so can be NaN beyond an edge.
    """

    def __init__(
        self,
        bands: Bands,
        channel_axis: bool,
        band_fill: Fill | None,
        grid_tolerance: float,
        integer_fill: Fill = 0,
        floats: frozenset[str] = frozenset(),
    ) -> None:
        for option, fill in ("band_fill", band_fill), ("integer_fill", integer_fill):
            if isinstance(fill, Mapping) and (unknown := fill.keys() - bands.selectors.keys()):
                raise UsageError(f"{option} names {unknown}. Choose from {list(bands.selectors)}.")
        self.bands, self._channel_axis, self._floats = bands, channel_axis, floats
        self._band_fill, self._integer_fill = band_fill, integer_fill
        self._tolerance, self._kept = grid_tolerance, Kept()
        self._layouts: dict[int, Layout] = {}
        self._agreed: set[int] = set()  # hashes of the checksums of WCSs that were found to agree
        if bands.names is not None and not bands.in_hdus:
            self._check_pairing()

    def _check_pairing(self) -> None:
        """Let the sky pair the bands, if their names turn out to pair unlike grids."""
        try:
            for number in np.flatnonzero((self.bands.members >= 0).all(1))[:_PROBED].tolist():
                with Group(self.bands, number) as group:
                    self.layout(group)
        except _GridError:  # if it stands, reading meets it again
            self.bands.regroup_by_sky(np.ones(len(self.bands.members), bool))
        except DataError:
            pass
        self._layouts.clear()
        if self._band_fill is None:
            self.bands.require_all()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_layouts": {}}

    def layout(self, group: Group) -> Layout:
        """A group's layout, made again if a file has changed."""
        stamps = [file.source.stamp for file in group.files if file]
        if (layout := self._layouts.get(group.number)) is None or layout.stamps != stamps:
            hdus = {name: self._hdus(group, name) for name in self.bands.selectors}
            stacks = {name: self._stack(name, own) for name, own in hdus.items()}
            checksums = [wcs_checksum(hdu.cards) for hdu in next(iter(hdus.values())) if hdu]
            self._check_grids(group, next(iter(hdus.values())), checksums)
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            digest = hash((checksums[0], *(stack.shape for stack in stacks.values())))
            layout = self._layouts[group.number] = Layout(stamps, stacks, checksums[0], digest)
        return layout

    def _hdus(self, group: Group, name: str) -> list[Hdu | None]:
        hdus: list[Hdu | None] = []
        for band, (file, selector) in enumerate(zip(group.files, self.bands.selectors[name])):
            if file and (not self.bands.in_hdus or has_hdu(file, selector)):
                hdus.append(file.image(selector))
            elif self._band_fill is None:
                assert self.bands.names is not None
                raise DataError(
                    f"{self.bands.path(group.number)}: its band {self.bands.names[band]!r} is "
                    f"missing: there is no single HDU {selector!r}. Add it, leave the file out, "
                    "or give band_fill=float('nan') to fill it."
                )
            else:
                hdus.append(None)
        if not any(hdus):
            raise DataError(f"{self.bands.path(group.number)}: every band is missing. Check bands.")
        return hdus

    def _stack(self, name: str, hdus: list[Hdu | None]) -> Stack:
        images = [Image(hdu) if hdu else None for hdu in hdus]
        found = [(hdu.where, image) for hdu, image in zip(hdus, images) if hdu and image]
        (first, model), dtypes = found[0], [image.dtype for _, image in found]
        dtype = np.result_type(*dtypes)
        for where, image in found:
            if image.shape != model.shape:
                raise _GridError(
                    f"The bands' pixel grids disagree: {first} has shape {model.shape}, but "
                    f"{where} has {image.shape}. Resample the bands onto one grid."
                )
            if image.dtype.kind in "iu" and image.dtype.itemsize == 8 and dtype != image.dtype:
                raise DataError(
                    f"{where}: no dtype holds its {image.dtype} values and the other bands' "
                    f"({', '.join(map(str, dtypes))}) exactly. Read it as an output of its own."
                )
        if name in self._floats:
            dtype = np.result_type(dtype, np.float32)
        return Stack(images, model.shape, dtype)

    def _check_grids(self, group: Group, hdus: list[Hdu | None], checksums: list[int]) -> None:
        if self.known_to_agree(checksums):
            return
        present = [(file, hdu) for file, hdu in zip(group.files, hdus) if file and hdu]
        footprints = [footprint_of(file, hdu.index) for file, hdu in present]
        first, *others = [each for each in footprints if each.wcs] or footprints
        for other in others:
            if not (offset := first.offset(other)) <= self._tolerance:
                raise _GridError(
                    f"The bands' pixel grids disagree: by their WCS, {first.where} and "
                    f"{other.where} are up to {offset:.3g} pixels apart. Resample the bands "
                    "onto one grid, or raise grid_tolerance."
                )
        self._agreed.add(hash(tuple(checksums)))

    def known_to_agree(self, checksums: list[int]) -> bool:
        """Whether bands with these `wcs_checksum`s need no closer look."""
        alike = len(set(checksums) - {0}) < 2 or self._tolerance == math.inf
        return alike or hash(tuple(checksums)) in self._agreed

    def sample_shape(self, shape: Shape) -> Shape:
        """An output's shape, given that of one band."""
        if self.bands.names is not None:
            return len(self.bands.names), *shape
        return (1, *shape) if self._channel_axis and len(shape) == 2 else shape

    def read(
        self,
        group: Group,
        name: str,
        stack: Stack,
        starts: Ints,
        box: Shape,
        shape: Shape,
        positions: Ints,
        edges: list[int],
        batch: Batch,
    ) -> None:
        """Read a ``box`` at each of ``starts``, as an array of ``shape`` in each band.

        ``edges`` are those of ``positions`` whose boxes reach beyond the image.
        """
        shape, dtype = self.sample_shape(shape), stack.dtype
        if (block := batch.block(name, shape, dtype)) is None:  # unlike the batch's first sample
            slots: Any = {p: batch.slot(name, p, shape, dtype) for p in positions.tolist()}
            addresses = np.fromiter(map(address, slots.values()), np.int64)
        else:
            slots, addresses = block, batch.addresses(name, positions, shape, dtype)
        edge_fill = np.nan
        if edges and dtype.kind != "f":
            edge_fill = _exactly("integer_fill", self._integer_fill, name, dtype)
        for position in edges:
            slots[position].fill(edge_fill)
        for band, (file, image) in enumerate(zip(group.files, stack.images)):
            if file is None or image is None:
                fill = _exactly("band_fill", self._band_fill, name, dtype)
                for position in positions.tolist():
                    slots[position][band] = fill
            elif image.dtype == dtype:
                targets = addresses + band * math.prod(box) * dtype.itemsize if band else addresses
                self._kept.read(image, file.source, Boxes(starts, box, targets), batch.threads)
            else:
                values = _read_apart(file.source, image, starts, box, batch.threads)
                for position, start, value in zip(positions.tolist(), starts.tolist(), values):
                    inside = overlap(start, image.shape) if edges else ...
                    slots[position].reshape(-1, *box)[band][inside] = value[inside]


def overlap(start: list[int], shape: Shape) -> tuple[slice, ...]:
    """The part of a box at ``start`` that lies within an array of ``shape``."""
    return tuple(slice(max(0, -at), max(0, length - at)) for at, length in zip(start, shape))


def _read_apart(source: Source, image: Image, starts: Ints, box: Shape, threads: int) -> Any:
    values = buffers.empty((len(starts), *box), image.dtype, scratch=True)
    addresses = np.arange(len(starts)) * values.strides[0] + address(values)
    image.read(source, Boxes(starts, box, addresses), threads)
    return values


def _exactly(option: str, fill: Fill | None, name: str, dtype: np.dtype[Any]) -> Any:
    default = np.nan if dtype.kind == "f" else 0
    value: Any = fill.get(name, default) if isinstance(fill, Mapping) else fill
    if dtype.kind != "f" and not (
        np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value % 1 == 0
    ):
        raise UsageError(
            f"{option} is {value!r}, which the {dtype} output {name!r} cannot hold. Give each "
            f"output its own, as in {option}={{{name!r}: 0}}."
        )
    return value
