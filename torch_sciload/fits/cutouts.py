"""Cutouts of large images and cubes, read in place."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from ..core import threads
from ..core.batch import Batch
from ..core.dataset import Options, SampleDataset, logger, output_dtypes
from ..core.errors import DataError, UsageError
from ..core.files import Files
from ..core.syscalls import Ints
from .bands import BandsLike, find_bands, footprint_of
from .catalog import Catalog, ClassesLike, Columns, ColumnsLike, named_columns
from .joins import files_of_rows
from .places import Floats, Grid, Listed, corners_of, extents, listed_centers, mark_beyond, z_order
from .selectors import outputs_of
from .stacks import Fill, Group, Layout, Stacks, overlap

if TYPE_CHECKING:
    from .coords import CoordsLike
    from .sky import Footprint, SkyMatcher

_MOST_PIXELS = 1 << 31


class FitsCutoutDataset(SampleDataset):
    """Cutouts of plain or tile-compressed mosaics, equal to astropy's ``Cutout2D``.

    Each image output is ``(H, W)`` in the file's physical dtype. A cube's leading axes come whole
    before that, and with ``bands``, a band axis before all. Beyond an edge, floats are NaN.

    Args:
        files: The mosaics: a file, a directory, a glob, a text file of paths, or a sequence; or a
            dict of those by band.
        size: Pixels: a number, ``(H, W)``, or to cut a cube along three axes, ``(D, H, W)``.
        hdus: As for `FitsDataset`. Positions and the WCS are those of the first.
        bands: Names such as ``["g", "r", "i"]``, found as HDUs, as words in the paths or as FILTER
            values; or a mapping from each name to an HDU or a pattern such as ``"*_g.fits"``.
        centers_yx: ``(N, 2)`` 0-based pixel positions, or one such array for each mosaic.
        stride: Instead, the step of a grid that covers every mosaic, row by row.
        catalog: Instead, a Table, a DataFrame, or a FITS, ECSV, CSV or Parquet file, with a
            sample for each row. Beside ``centers_yx``, it only supplies ``columns``.
        coords: The position columns: ``("ra", "dec")``, ``{"l": ..., "b": ...}``, a SkyCoord
            column, or ``{"x": ..., "y": ..., "origin": 0 or 1}``, to which ``"file"`` adds a
            column that names each row's mosaic. By default, the columns named RA and Dec.
        columns: Catalogue columns to output, or a mapping from output names to them. Text becomes
            int64 indices into `classes`.
        classes: The class names in order, or a mapping from text outputs to theirs.
        channel_axis: Make a 2-D cutout ``(1, H, W)``.
        integer_fill: What integer outputs hold beyond an edge: a number, or one for each output.
        band_fill: What a missing band holds, likewise. By default a missing band is an error.
        grid_tolerance: How many pixels apart two bands may put one place on the sky.
        valid: Add ``"valid"``, bool, shaped as the first output: True where a file has the pixel.
        provenance: Add ``"file"``, an int64 index into `files`, and ``"corner_yx"``, the ``(2,)``
            int64 position there of the cutout's first pixel.
        drop_uncovered: Leave out the positions that no mosaic covers, rather than raise.
        storage_options: For fsspec, when files or the catalogue are URLs.
        **options: ``dtype``, ``transform``, ``threads``, ``cache`` and ``on_error``.

    Attributes:
        bands: The names of the bands, or None.
        rows: Each sample's row in the catalogue or ``centers_yx``. None for a grid.
        dropped: The rows that ``drop_uncovered`` left out.
        classes: The names that ``"label"``, or else the first text output, indexes.
        column_classes: The names for every text output.
    """

    def __init__(
        self,
        files: Files | Mapping[str, Files],
        size: int | Sequence[int],
        *,
        hdus: Any = None,
        bands: BandsLike | None = None,
        centers_yx: Any = None,
        stride: int | Sequence[int] | None = None,
        catalog: Any = None,
        coords: "CoordsLike | None" = None,
        columns: ColumnsLike | None = None,
        classes: ClassesLike | None = None,
        channel_axis: bool = False,
        integer_fill: Fill = 0,
        band_fill: Fill | None = None,
        grid_tolerance: float = 0.05,
        valid: bool = False,
        provenance: bool = False,
        drop_uncovered: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.size, self._valid, self._provenance = extents("size", size), valid, provenance
        if math.prod(self.size) > _MOST_PIXELS:
            raise UsageError(f"size is {size!r}. A cutout may have {_MOST_PIXELS:,} pixels.")
        by_catalog = catalog is not None and (centers_yx is None or coords is not None)
        if (centers_yx is not None) + (stride is not None) + by_catalog != 1:
            raise UsageError("Say where the cutouts are with one of centers_yx, stride or catalog.")
        if catalog is None and not (coords is columns is classes is None):
            raise UsageError("coords, columns and classes describe a catalogue. Give catalog too.")
        if by_catalog and len(self.size) > 2:
            raise UsageError(f"size is {size!r}, but a catalogue has two axes. Give (H, W).")
        images = outputs_of(hdus)
        outputs = [*images, *named_columns(columns)]
        outputs += ["valid"] * valid + ["file", "corner_yx"] * provenance
        dtypes = output_dtypes(options.get("dtype"), outputs)
        floats = frozenset(name for name, dtype in dtypes.items() if dtype.is_floating_point)

        self._bands = find_bands(files, images, bands, catalog, storage_options)
        self._stacks = Stacks(
            self._bands, channel_axis, band_fill, grid_tolerance, integer_fill, floats
        )
        self.bands, self._skip = self._bands.names, options.get("on_error") == "skip"
        self._first_files, self._sizes = self._bands.first_files(), np.array(self.size)
        table = None if catalog is None else Catalog(catalog, storage_options)
        self._on_sky = False
        self.rows: Ints | None = None
        self.dropped = np.empty(0, np.int64)
        self._places: Grid | Listed
        if stride is not None:
            if len(steps := extents("stride", stride, len(self.size))) != len(self.size):
                raise UsageError(f"stride is {stride!r}. Give a step for each axis of {self.size}.")
            self._survey()
            self._places = Grid(self._shapes, self.size, steps)
        else:
            mosaics, centers = self._centers(centers_yx, table, coords)
            self.rows = self._covered(mosaics, centers, table, drop_uncovered)
            self._places = Listed(mosaics[self.rows], centers[self.rows], self.size)
        self._columns = None
        if table is not None and self.rows is not None:
            self._columns = Columns(table, columns, self.rows, classes)
            self.classes = self._columns.main_classes
        self.column_classes = self._columns.classes if self._columns else {}
        super().__init__(self._bands.files, outputs, len(self._places), **options)

    def _survey(self, matcher: "SkyMatcher | None" = None) -> None:
        """Note each mosaic's shape, tiles and WCS. One that is skipped has shape 0."""
        count, axes = len(self._bands.members), len(self.size)
        self._shapes, self._tiles = np.zeros((count, axes), np.int64), np.ones((count, axes), int)
        self._wcs, self._digests = np.zeros((2, count), np.int64)
        self.skipped_files = skipped = dict[str, str]()
        at_once = threads.WAITING_THREADS if self._bands.files.remote else 1
        found: dict[int, Footprint | DataError] = {}

        def look(mosaic: int) -> None:
            try:
                with Group(self._bands, mosaic) as group:
                    layout = self._stacks.layout(group)
                    shape, band = self._cut_shape(mosaic, layout), layout.first_band
                    if matcher is not None and (file := group.files[band]):
                        found[mosaic] = footprint_of(file, self._bands.first_selectors[band])
            except DataError as error:
                found[mosaic] = error
                return
            image, rows = layout.first.images[band], (1,) * (axes - 1) + shape[-1:]
            self._tiles[mosaic] = ((image and image.tile_shape) or rows)[-axes:]
            self._shapes[mosaic], self._wcs[mosaic] = shape, layout.wcs
            self._digests[mosaic] = layout.digest

        for mosaic in range(count):
            if mosaic % at_once == 0:
                threads.run(look, range(count)[mosaic : mosaic + at_once], at_once)
            try:
                if isinstance(result := found.pop(mosaic, None), DataError):
                    raise result
                if matcher is not None and result is not None:
                    matcher.add(mosaic, result)
            except DataError as error:
                if not self._skip:
                    raise
                logger.warning("Skipping a mosaic: %s", error)
                skipped[self._bands.path(mosaic)] = str(error)

    def _cut_shape(self, mosaic: int, layout: Layout) -> tuple[int, ...]:
        """The lengths of the axes that are cut, which every output must share."""
        shape = layout.first.shape[-len(self.size) :]
        for name, stack in layout.stacks.items():
            if stack.shape[-len(self.size) :] != shape or len(shape) < len(self.size):
                raise DataError(
                    f"{self._bands.path(mosaic)}: {name!r} has shape {stack.shape}, but cutouts "
                    f"of size {self.size} need {len(self.size)} last axes that all outputs share, "
                    f"and the first has {layout.first.shape}. Select images on one pixel grid."
                )
        return shape

    def _centers(
        self, centers_yx: Any, table: Catalog | None, coords: "CoordsLike | None"
    ) -> tuple[Ints, Floats]:
        """Each position's mosaic, or -1, and its pixel position there."""
        count = len(self._bands.members)
        if centers_yx is not None:
            mosaics, centers = listed_centers(centers_yx, count, len(self.size))
            self._bands.require_order("centers_yx")
            if table is not None and len(table) != len(centers):
                raise UsageError(
                    f"{table.where} has {len(table):,} rows for {len(centers):,} centres. Give a "
                    "row for each."
                )
            self._survey()
            return mosaics, centers
        from .coords import Pixels, positions_of
        from .sky import SkyMatcher

        assert table is not None
        positions = positions_of(table, coords)
        if not isinstance(positions, Pixels):
            self._on_sky, matcher = True, SkyMatcher(positions, self.size)
            self._survey(matcher)
            return matcher.mosaics, matcher.centers_yx
        if positions.file_column is None and count > 1:
            raise UsageError(
                f"Pixel positions could be in any of {count} mosaics. Add 'file': column to "
                "coords, for the column that names each row's file."
            )
        self._survey()
        if positions.file_column is None:
            return np.zeros(len(table), np.int64), positions.centers_yx
        mosaics = files_of_rows(table, positions.file_column, self._bands.aliases())
        return mosaics, positions.centers_yx

    def _covered(self, mosaics: Ints, centers: Floats, table: Catalog | None, drop: bool) -> Ints:
        """The positions whose cutouts hold some of a mosaic."""
        corners, shapes = corners_of(centers, self.size), self._shapes[mosaics]
        shapes[shapes == 0] = 2**62  # a mosaic that is skipped fails its samples when they are read
        covered = (mosaics >= 0) & ((corners + self.size > 0) & (corners < shapes)).all(1)
        self.dropped = np.flatnonzero(~covered)
        if len(self.dropped) and not (drop and covered.any()):
            raise DataError(
                f"{table.where if table else 'centers_yx'}: no mosaic covers "
                f"{len(self.dropped):,} of the {len(covered):,} positions (the first rows, from "
                f"0: {self.dropped[:5].tolist()}; mosaics: {self._bands.files!r}). Check the "
                "positions and files, or give drop_uncovered=True to keep only those covered."
            )
        return np.flatnonzero(covered)

    def _read(self, indices: Ints, batch: Batch) -> None:
        mosaics, corners = self._places.at(indices)
        beyond = np.empty(len(indices), np.bool_)
        some = mark_beyond(mosaics, corners, self._sizes, self._shapes, beyond)

        def read(mosaic: int, positions: Ints) -> None:
            with Group(self._bands, mosaic) as group:
                layout = self._stacks.layout(group)
                if layout.digest != self._digests[mosaic]:
                    self._check_unmoved(mosaic, layout)
                own = corners.take(positions, 0)
                edges = positions[beyond[positions]].tolist() if some else []
                for name, stack in layout.stacks.items():
                    starts, box = own, stack.shape[: -len(self.size)] + self.size
                    if len(box) > len(self.size):
                        starts = np.zeros((len(own), len(box)), np.int64)
                        starts[:, -len(self.size) :] = own
                    self._stacks.read(group, name, stack, starts, box, box, positions, edges, batch)
            if self._valid:
                self._mark_valid(layout, positions, corners, edges, batch)

        batch.each_group(mosaics, read)
        if self._columns is not None:
            self._columns.read(indices, batch)
        if self._provenance:
            batch.assign("file", None, self._first_files[mosaics])
            batch.assign("corner_yx", None, corners)

    def _check_unmoved(self, mosaic: int, layout: Layout) -> None:
        same_shape = list(self._cut_shape(mosaic, layout)) == self._shapes[mosaic].tolist()
        if not same_shape or (self._on_sky and layout.wcs != self._wcs[mosaic]):
            raise DataError(
                f"{self._bands.path(mosaic)}: its shape or WCS has changed since the cutouts were "
                "placed. Make the dataset again."
            )

    def _mark_valid(
        self, layout: Layout, positions: Ints, corners: Ints, edges: list[int], batch: Batch
    ) -> None:
        images, shape, _ = layout.first
        box = shape[: -len(self.size)] + self.size
        whole = np.empty((len(images), *box), bool)
        whole.T[...] = [image is not None for image in images]
        whole = whole.reshape(self._stacks.sample_shape(box))
        batch.assign("valid", positions, np.broadcast_to(whole, (len(positions), *whole.shape)))
        for position in edges:
            inside = np.zeros(self.size, bool)
            inside[overlap(corners[position].tolist(), shape[-len(self.size) :])] = True
            batch.put("valid", position, whole & inside)

    def origin(self, index: int) -> str:
        """A sample's file, its first pixel there, and its row."""
        mosaics, corners = self._places.at(np.array([index % len(self._places)]))
        row = "" if self.rows is None else f", row {self.rows[index]}"
        return f"{self._bands.path(mosaics[0])}, cutout from {tuple(corners[0].tolist())}{row}"

    def _locality(self) -> tuple[Ints, Ints]:
        mosaics, corners = self._places.at(np.arange(len(self._places)))
        middles = (corners + np.array(self.size) // 2).clip(0, self._shapes[mosaics] - 1).clip(0)
        return mosaics, z_order(middles // self._tiles[mosaics])
