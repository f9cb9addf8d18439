"""Reading boxes of a group's images into a batch, with its bands as channels."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from ..core import buffers, threads
from ..core.batch import Batch, Shape
from ..core.boxes import Boxes
from ..core.dataset import logger
from ..core.errors import DataError, UsageError
from ..core.gather import Part
from ..core.source import Stamp, address
from ..core.syscalls import Ints
from .bands import Bands, footprint_of, has_hdu
from .grids import wcs_checksum
from .hdus import FitsFile, Hdu
from .kept import Kept
from .pixels import Image

T = TypeVar("T")
Fill = float | Mapping[str, float]

_MOST_LAYOUTS = 2048
_PROBED = 16
_NARROW = "\0"  # before an output's name, for its values as they are stored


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

    @property
    def first(self) -> Stack:
        """The first output, which positions refer to."""
        return next(iter(self.stacks.values()))

    @property
    def first_band(self) -> int:
        """The first band that is not missing."""
        return next(band for band, image in enumerate(self.first.images) if image)


class Cut(NamedTuple):
    """How samples are cut from an output's images.

    Attributes:
        shape: That of a sample, in one band.
        box: The same, with as many axes as the image.
        moving: The axes along which samples lie apart.
    """

    shape: Shape
    box: Shape
    moving: slice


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
        grid_tolerance: How many pixels apart two bands may put one place on the sky.
        floats: The outputs that will be converted to floats, and so can be NaN beyond an edge.
    """

    def __init__(
        self,
        bands: Bands,
        channel_axis: bool,
        band_fill: Fill | None,
        grid_tolerance: float,
        floats: frozenset[str] = frozenset(),
    ) -> None:
        check_fill("band_fill", band_fill, bands)
        self.bands, self._channel_axis, self._floats = bands, channel_axis, floats
        self._band_fill, self._tolerance, self._kept = band_fill, grid_tolerance, Kept()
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

    def survey(
        self,
        numbers: Ints,
        look: Callable[[Group], T],
        note: Callable[[int, T], object],
        skip: bool,
    ) -> dict[str, str]:
        """``look`` at each group, many at once if they are remote, then ``note`` each in order.

        Returns:
            With ``skip``, the first file of each group that failed, and its error.
        """
        at_once = threads.WAITING_THREADS if self.bands.files.remote else 1
        found, skipped = dict[int, T | DataError](), {}

        def attempt(number: int) -> None:
            try:
                with Group(self.bands, number) as group:
                    found[number] = look(group)
            except DataError as error:
                found[number] = error

        for k, number in enumerate(numbers.tolist()):
            if k % at_once == 0:
                threads.run(attempt, numbers[k : k + at_once].tolist(), at_once)
            try:
                if isinstance(result := found.pop(number), DataError):
                    raise result
                note(number, result)
            except DataError as error:
                if not skip:
                    raise
                logger.warning("Skipping a file: %s", error)
                skipped[self.bands.path(number)] = str(error)
        return skipped

    def each_group(
        self, numbers: Ints, positions: Ints, read: Callable[[Group, Ints], object], batch: Batch
    ) -> None:
        """Open the groups of the samples at ``positions``, and ``read`` each one's positions."""

        def opened(number: int, own: Ints) -> None:
            with Group(self.bands, number) as group:
                read(group, own)

        batch.each_group(numbers, opened, positions)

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
            layout = self._layouts[group.number] = Layout(stamps, stacks, checksums[0])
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
        self, group: Group, name: str, stack: Stack, cut: Cut, places: Ints, positions: Ints,
        batch: Batch,
    ) -> None:  # fmt: skip
        """Read an output at ``places`` along the moving axes. Beyond an edge, nothing is set."""
        starts = np.zeros((len(places), len(cut.box)), np.int64)
        starts[:, cut.moving] = places
        addresses = batch.addresses(name, positions, self.sample_shape(cut.shape), stack.dtype)
        values: Any
        for band, (file, image) in enumerate(zip(group.files, stack.images)):
            if file is None or image is None:
                values = [fill_value("band_fill", self._band_fill, name, stack.dtype)] * len(places)
            elif image.dtype == stack.dtype:
                targets = addresses + band * math.prod(cut.box) * stack.dtype.itemsize
                self._kept.read(image, file.source, Boxes(starts, cut.box, targets), batch.threads)
                continue
            else:
                values = np.zeros((len(places), *cut.shape), image.dtype)
                targets = np.arange(len(places)) * values.strides[0] + address(values)
                self._kept.read(image, file.source, Boxes(starts, cut.box, targets), batch.threads)
            samples = batch.column(name)
            for position, value in zip(positions.tolist(), values):
                samples[position].reshape(-1, *cut.shape)[band] = value

    def parts(self, group: Group, layout: Layout, cuts: Mapping[str, Cut]) -> list[Part]:
        """A group as `Gather` knows it, or nothing if its values are not stored as they are read.

        Moving axes that come first count as one. Integers that are to be floats are left for
        `widen`.
        """
        parts = []
        for name, (images, array, dtype) in layout.stacks.items():
            shape, box, moving = cuts[name]
            if outer := len(box) - len(shape):
                array, box = (math.prod(array[:outer]), *shape), (1, *shape)
            axis = moving.start if moving.start < moving.stop else None
            if name in self._floats and images[0] and images[0].dtype != dtype:
                name, dtype = _NARROW + name, images[0].dtype
            for file, image in zip(group.files, images):
                if not (file and image and image.dtype == dtype and image.stored):
                    return []
                output = name, self.sample_shape(shape), dtype
                offset, width, flip = image.stored
                parts.append(Part(*output, file.source, offset, array, box, axis, width, flip))
        return parts

    def widen(self, batch: Batch) -> None:
        """Finish what `Gather` has read."""
        for name in self._floats:
            if isinstance(narrow := batch.column(_NARROW + name), np.ndarray):
                wide = buffers.empty(narrow.shape, np.result_type(narrow, np.float32))
                wide[...] = narrow
                batch.adopt(name, wide)


def check_fill(option: str, fill: Fill | None, bands: Bands) -> None:
    """Raise if a fill names an output that is no image."""
    if isinstance(fill, Mapping) and (unknown := fill.keys() - bands.selectors.keys()):
        raise UsageError(f"{option} names {unknown}. Choose from {list(bands.selectors)}.")


def fill_value(option: str, fill: Fill | None, name: str, dtype: np.dtype[Any]) -> Any:
    """What a fill is for one output, which must hold it exactly."""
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
