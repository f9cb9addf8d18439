"""Cutouts of large images and cubes, read in place."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from ..core.batch import Batch
from ..core.dataset import Options, SampleDataset, output_dtypes
from ..core.errors import DataError, UsageError
from ..core.files import Files
from ..core.gather import Gather
from ..core.held import HeldFiles
from ..core.syscalls import Ints
from .bands import BandsLike, find_bands, footprint_of
from .catalog import Catalog, ClassesLike, Columns, ColumnsLike, named_columns
from .joins import files_of_rows
from .places import Floats, Grid, Listed, corners_of, extents, listed_centers, move_inside, z_order
from .selectors import outputs_of
from .stacks import Cut, Fill, Group, Layout, Stacks, check_fill, fill_value
from .wrapping import unwrapped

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
        floats = frozenset(n for n in images if n in dtypes and dtypes[n].is_floating_point)

        self._bands = find_bands(files, images, bands, catalog, storage_options)
        self._bands.files = HeldFiles(self._bands.files, unwrapped)
        check_fill("integer_fill", integer_fill, self._bands)
        self._stacks = Stacks(self._bands, channel_axis, band_fill, grid_tolerance, floats)
        self._gather = Gather(self._bands.files, len(self._bands.members), len(self.size))
        self.bands, self._skip = self._bands.names, options.get("on_error") == "skip"
        self._first_files, self._integer_fill = self._bands.first_files(), integer_fill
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
        self._limits = self._shapes - self.size  # the last corner that is wholly inside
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
        self._wcs = np.zeros(count, np.int64)

        def look(group: Group) -> tuple[Layout, "Footprint | None"]:
            layout = self._stacks.layout(group)
            cuts = self._cuts(group, layout)
            self._gather.learn(group.number, self._stacks.parts(group, layout, cuts))
            if matcher is None or (file := group.files[layout.first_band]) is None:
                return layout, None
            return layout, footprint_of(file, self._bands.first_selectors[layout.first_band])

        def note(mosaic: int, found: tuple[Layout, "Footprint | None"]) -> None:
            layout, footprint = found
            if matcher is not None and footprint is not None:
                matcher.add(mosaic, footprint)
            image, shape = layout.first.images[layout.first_band], layout.first.shape[-axes:]
            rows = (1,) * (axes - 1) + shape[-1:]
            self._tiles[mosaic] = ((image and image.tile_shape) or rows)[-axes:]
            self._shapes[mosaic], self._wcs[mosaic] = shape, layout.wcs

        self.skipped_files = self._stacks.survey(np.arange(count), look, note, self._skip)

    def _cuts(self, group: Group, layout: Layout) -> dict[str, Cut]:
        """How each output of a mosaic is cut, along the last axes, which they must all share."""
        cuts, axes = {}, len(self.size)
        for name, stack in layout.stacks.items():
            if stack.shape[-axes:] != layout.first.shape[-axes:] or len(stack.shape) < axes:
                raise DataError(
                    f"{self._bands.path(group.number)}: {name!r} has shape {stack.shape}, but "
                    f"cutouts of size {self.size} need {axes} last axes that all outputs share, "
                    f"and the first has {layout.first.shape}. Select images on one pixel grid."
                )
            box = stack.shape[:-axes] + self.size
            cuts[name] = Cut(box, box, slice(len(box) - axes, len(box)))
        return cuts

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
        moved = np.empty_like(corners)  # a cutout at an edge is read from within, then shifted
        at_edges = move_inside(mosaics, corners, self._limits, moved)
        left = self._gather.read(batch, mosaics, moved)
        if len(left) < len(indices):
            self._stacks.widen(batch)
            if self._valid:
                shape = np.shape(batch.column(self.outputs[0]))
                batch.assign("valid", None, np.broadcast_to(True, shape))
        if len(left):
            self._stacks.each_group(
                mosaics, left, lambda it, at: self._read_mosaic(it, corners[at], at, batch), batch
            )
        if at_edges:
            moved[left] = corners[left]
            self._fill_edges(mosaics, corners, corners - moved, batch)
        if self._columns is not None:
            self._columns.read(indices, batch)
        if self._provenance:
            batch.assign("file", None, self._first_files[mosaics])
            batch.assign("corner_yx", None, corners)

    def _read_mosaic(self, group: Group, corners: Ints, positions: Ints, batch: Batch) -> None:
        """The general way, which reads any mosaic, and explains what is wrong with one."""
        layout, mosaic = self._stacks.layout(group), group.number
        same_shape = list(layout.first.shape[-len(self.size) :]) == self._shapes[mosaic].tolist()
        if not same_shape or (self._on_sky and layout.wcs != self._wcs[mosaic]):
            raise DataError(
                f"{self._bands.path(mosaic)}: its shape or WCS has changed since the cutouts were "
                "placed. Make the dataset again."
            )
        cuts = self._cuts(group, layout)
        if not self._gather.knows(mosaic):
            self._gather.learn(mosaic, self._stacks.parts(group, layout, cuts))
        for name, stack in layout.stacks.items():
            self._stacks.read(group, name, stack, cuts[name], corners, positions, batch)
        if self._valid:
            box = cuts[self.outputs[0]].box
            valid = np.empty((len(positions), len(layout.first.images), math.prod(box)), bool)
            valid[...] = [[image is not None] for image in layout.first.images]
            batch.assign("valid", positions, valid.reshape(-1, *self._stacks.sample_shape(box)))

    def _fill_edges(self, mosaics: Ints, corners: Ints, shifts: Ints, batch: Batch) -> None:
        """Shift each cutout at an edge to its place, and fill what lies beyond its mosaic."""
        lows, highs = (-corners).clip(0), np.minimum(self._shapes[mosaics] - corners, self.size)
        edges = np.flatnonzero((highs - lows < self.size).any(1))
        bounds = np.stack([lows, highs, lows + shifts, highs + shifts], 1)[edges].tolist()
        for name in [*self._bands.selectors, *["valid"] * self._valid]:
            samples = batch.column(name)
            for position, (low, high, read_low, read_high) in zip(edges.tolist(), bounds):
                if position not in batch.errors:
                    sample = samples[position]
                    inside = sample[..., *map(slice, read_low, read_high)].copy()
                    sample.fill(self._edge_fill(name, sample.dtype))
                    sample[..., *map(slice, low, high)] = inside

    def _edge_fill(self, name: str, dtype: np.dtype[Any]) -> Any:
        if dtype.kind in "iu":
            return fill_value("integer_fill", self._integer_fill, name, dtype)
        return np.nan if dtype.kind == "f" else False

    def origin(self, index: int) -> str:
        """A sample's file, its first pixel there, and its row."""
        mosaics, corners = self._places.at(np.array([index % len(self._places)]))
        row = "" if self.rows is None else f", row {self.rows[index]}"
        return f"{self._bands.path(mosaics[0])}, cutout from {tuple(corners[0].tolist())}{row}"

    def _locality(self) -> tuple[Ints, Ints]:
        mosaics, corners = self._places.at(np.arange(len(self._places)))
        middles = (corners + np.array(self.size) // 2).clip(0, self._shapes[mosaics] - 1).clip(0)
        return mosaics, z_order(middles // self._tiles[mosaics])
