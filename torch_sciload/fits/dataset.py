"""A dataset with one FITS file for each sample, or one object's bands, or one plane of a cube."""

from collections.abc import Callable, Mapping, Sized
from typing import Any, Unpack

import numpy as np

from ..core.batch import Batch
from ..core.dataset import Options, SampleDataset, output_dtypes
from ..core.errors import DataError, UsageError
from ..core.files import Files
from ..core.labels import Labels, LabelsLike
from ..core.syscalls import Ints
from .bands import BandsLike, find_bands
from .catalog import Catalog, ClassesLike, Columns, ColumnsLike, named_columns
from .hdus import FitsFile
from .joins import rows_of_files
from .keywords import Header, Keyword, keywords_of
from .objects import ObjectReader
from .samples import FileReader
from .selectors import Hdus, outputs_of
from .stacks import Fill, Stacks

Join = str | tuple[str, str | Callable[[str], Any]]


class FitsDataset(SampleDataset):
    """One sample for each FITS file: a dict of its images, and of any keywords, columns and label.

    An image has its stored shape, and the values and dtype that astropy gives it. With ``bands``,
    a sample is an object, and an image is ``(bands, H, W)``.

    Args:
        files: A file, a directory, a glob, a text file of paths, or a sequence of those; or a dict
            of those by band.
        hdus: An index from 0, an EXTNAME or ``(EXTNAME, EXTVER)``, which gives ``"image"``; a dict
            of them by output name; or a list. None takes the first HDU that holds an image.
        bands: Names such as ``["g", "r", "i"]``, found as HDUs, as words in the paths or as FILTER
            values; or a mapping from each name to an HDU or a pattern such as ``"*_g.fits"``.
        header: Keywords by output name, looked up in the first selected HDU and then the primary,
            or given as ``(HDU, keyword)``. Numbers are float64 scalars, and text is ``str``.
        labels: The output ``"label"``: an array in the order of ``files``, a function of a path,
            or a column of ``catalog``. With ``planes``, an array may have a label for each plane.
        catalog: A Table, a DataFrame, or a FITS, ECSV, CSV or Parquet file, with a row a file.
        columns: Its columns to output, or a mapping from output names to them. Text becomes int64
            indices into `classes`.
        join: The column of file names or ids, which by default is looked for; or, to match other
            ids, ``(column, keyword)`` or ``(column, function of a path)``.
        classes: The class names in order, or a mapping from text columns' outputs to theirs.
        drop_unmatched: Leave out the files that have no row, rather than raise.
        planes: Make each plane of a cube a sample. An output with no planes comes with each.
        plane_axes: How many of a cube's last axes a plane has.
        channel_axis: Whether an ``(H, W)`` image becomes ``(1, H, W)``.
        band_fill: What a missing band holds: a number, or one for each output. None raises.
        grid_tolerance: How many pixels apart two bands may put one place on the sky.
        storage_options: For fsspec, when files or the catalogue are URLs.
        options: ``dtype``, ``transform``, ``threads``, ``cache``, ``cache_bytes`` and ``on_error``.

    Attributes:
        bands: The names of the bands, or None.
        rows: Each sample's row in the catalogue, or None.
        classes: The names that ``"label"``, or else the first text column, indexes.
        column_classes: The names for every text column's output.
    """

    def __init__(
        self,
        files: Files | Mapping[str, Files],
        hdus: Hdus = None,
        *,
        bands: BandsLike | None = None,
        header: Header | None = None,
        labels: LabelsLike | None = None,
        catalog: Any = None,
        columns: ColumnsLike | None = None,
        join: Join | None = None,
        classes: ClassesLike | None = None,
        drop_unmatched: bool = False,
        planes: bool = False,
        plane_axes: int = 2,
        channel_axis: bool = False,
        band_fill: Fill | None = None,
        grid_tolerance: float = 0.05,
        storage_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        images = outputs_of(hdus)
        self._bands = find_bands(files, images, bands, catalog, storage_options)
        found, self.bands = self._bands.files, self._bands.names
        if planes not in (True, False) or plane_axes not in (range(1, 9) if planes else [2]):
            raise UsageError(
                "Give planes=True, and for planes that are not 2-D, plane_axes=1 to 8."
            )
        named = named_columns(columns)
        outputs = [*images, *(header or ()), *named, *["label"] * (labels is not None)]
        if isinstance(labels, str):
            named, labels = {**named, "label": labels}, None
        if catalog is None and (named or join or classes):
            raise UsageError("A column, join or classes needs a catalogue. Give catalog too.")
        dtypes = output_dtypes(options.get("dtype"), outputs)
        integers = [
            n for n, kind in dtypes.items() if not (kind.is_floating_point or kind.is_complex)
        ]
        keywords = keywords_of(header, self._bands.first_selectors[0], integers)
        self._reader: FileReader | ObjectReader = FileReader(found, images, keywords, channel_axis)
        if self.bands or planes:
            stacks = Stacks(self._bands, channel_axis, band_fill, grid_tolerance)
            self._reader = ObjectReader(stacks, keywords, plane_axes if planes else None)

        self._groups = groups = np.arange(len(self._bands.members))  # of files, for each sample
        if catalog is not None:
            table = Catalog(catalog, storage_options)
            rows = self._rows_in(table, join, drop_unmatched)
            groups = groups[rows >= 0]
        self._planes = None
        if planes and isinstance(self._reader, ObjectReader):
            self.skipped_files = self._reader.count_planes(
                groups, options.get("on_error") == "skip"
            )
            counts = self._reader.counts[groups]
            groups = groups.repeat(counts)
            self._planes = np.arange(len(groups)) - (counts.cumsum() - counts).repeat(counts)
        self._labels = None
        if labels is not None:
            count = len(labels) if isinstance(labels, Sized) else None
            self._by_sample = planes and count == len(groups) != len(self._groups)
            owners = self._bands.first_files()[groups if self._by_sample else self._groups]
            paths = found.take(owners) if self.bands or planes else found
            paths.ordered |= len(found) == 1
            self._labels = Labels(labels, paths)
            if not callable(labels):
                self._bands.require_order("labels")
        self._groups = groups
        self.rows = None if catalog is None else rows[groups]
        self._columns = None if self.rows is None else Columns(table, named, self.rows, classes)
        self.column_classes = self._columns.classes if self._columns else {}
        if self._labels is not None:
            self.classes = self._labels.classes
        elif self._columns is not None:
            self.classes = self._columns.main_classes
        if drop_unmatched and isinstance(self._reader, FileReader):
            found = found.take(groups)
        super().__init__(found, outputs, len(groups), **options)

    def _rows_in(self, table: Catalog, join: Join | None, drop: bool) -> Ints:
        """Each group's row, or -1."""
        if not isinstance(join, str | None) and len(join) != 2:
            raise UsageError(f"join is {join!r}. Give a column, or (column, keyword or function).")
        column, key = (join, None) if isinstance(join, str | None) else join
        firsts = self._bands.first_files()

        def identify(group: int) -> Any:
            if callable(key):
                return key(self._bands.path(group))
            band = int((self._bands.members[group] >= 0).argmax())
            keyword = Keyword(self._bands.first_selectors[band], str(key), True, False)
            with FitsFile(self._bands.files, firsts[group]) as file:
                return keyword.look_up(file)[0]

        rows = rows_of_files(table, column, self._bands.aliases(), identify if key else None)
        if len(lacking := np.flatnonzero(rows < 0)) and not (drop and len(lacking) < len(rows)):
            raise DataError(
                f"{table.where}: no row matches {len(lacking):,} of the {len(rows):,} files, the "
                f"first being {self._bands.path(lacking[0])}. Check join, add the rows, or give "
                "drop_unmatched=True to leave those files out."
            )
        return rows

    def _read(self, indices: Ints, batch: Batch) -> None:
        groups = self._groups[indices]
        if isinstance(self._reader, FileReader):
            self._reader.read(groups, batch)
        else:
            self._reader.read(
                groups, groups if self._planes is None else self._planes[indices], batch
            )
        if self._labels is not None:
            self._labels.read(indices if self._by_sample else groups, batch)
        if self._columns is not None:
            self._columns.read(indices, batch)

    def origin(self, index: int) -> str:
        """A sample's file, which with bands is the first, and any plane."""
        plane = "" if self._planes is None else f", plane {self._planes[index]}"
        return self._bands.path(self._groups[index]) + plane

    def _locality(self) -> tuple[Ints, Ints]:
        return self._groups, np.zeros(len(self), np.int64) if self._planes is None else self._planes
