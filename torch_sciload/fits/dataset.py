"""A dataset with one FITS file for each sample."""

from collections.abc import Mapping
from typing import Any, Unpack

from ..core.batch import Batch
from ..core.dataset import Options, SampleDataset, output_dtypes
from ..core.errors import UsageError
from ..core.files import Files, find_files
from ..core.labels import Labels, LabelsLike
from ..core.syscalls import Ints
from .hdus import FITS
from .keywords import Header, keywords_of
from .samples import FileReader
from .selectors import Hdus, outputs_of


class FitsDataset(SampleDataset):
    """One sample for each FITS file: a dict of its images, and of any keywords and label.

    An image has its stored shape, and the values and dtype that astropy gives it.

    Args:
        files: A file, a directory, a glob, a text file of paths, or a sequence of those.
        hdus: An index from 0, an EXTNAME or ``(EXTNAME, EXTVER)``, which gives ``"image"``; a dict
            of them by output name; or a list. None takes the first HDU that holds an image.
        header: Keywords by output name, looked up in the first selected HDU and then the primary,
            or given as ``(HDU, keyword)``. Numbers are float64 scalars, and text is ``str``.
        labels: The output ``"label"``: an array in the order of ``files``, or a function of a path.
        channel_axis: Whether an ``(H, W)`` image becomes ``(1, H, W)``.
        storage_options: For fsspec, when ``files`` has URLs.
        options: ``dtype``, ``transform``, ``threads``, ``cache``, ``cache_bytes`` and ``on_error``.
    """

    def __init__(
        self,
        files: Files,
        hdus: Hdus = None,
        *,
        header: Header | None = None,
        labels: LabelsLike | None = None,
        channel_axis: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        found, images = find_files(files, FITS, storage_options), outputs_of(hdus)
        if not images:
            raise UsageError(f"hdus is {hdus!r}. Choose at least one HDU.")
        self._labels = None if labels is None else Labels(labels, found)
        self.classes = self._labels and self._labels.classes
        outputs = [*images, *(header or ()), *["label"] * (labels is not None)]
        dtypes = output_dtypes(options.get("dtype"), outputs)
        integers = [
            n for n, kind in dtypes.items() if not (kind.is_floating_point or kind.is_complex)
        ]
        keywords = keywords_of(header, next(iter(images.values())), integers)
        self._reader = FileReader(found, images, keywords, channel_axis)
        super().__init__(found, outputs, len(found), **options)

    def _read(self, indices: Ints, batch: Batch) -> None:
        self._reader.read(indices, batch)
        if self._labels is not None:
            self._labels.read(indices, batch)
