"""A dataset with one image file for each sample."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Unpack

from ..core.batch import Batch
from ..core.dataset import Options, SampleDataset, check_choice, output_dtypes
from ..core.errors import DataError, UsageError
from ..core.files import FileKind, FileList, Files, PathLike, find_files, is_url, public
from ..core.labels import Labels, LabelsLike
from ..core.source import address
from ..core.syscalls import Ints
from . import opening
from .columns import POSITION, SIZE
from .decoder import MAX_PIXELS, Decoder
from .kind import U8
from .pages import Pages
from .table import fetch

_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .tif .tiff .btf .jp2 .j2k .j2c .jpc .jpf .jpx .bmp .webp"
IMAGES = FileKind("image", (*_SUFFIXES.split(), ".pnm", ".pbm", ".pgm", ".ppm"), rb"P[1-6][\s#]")


class ImageDataset(SampleDataset):
    """JPEG, PNG, TIFF, JPEG 2000, BMP, PNM and WebP files, as ``"image"``: ``(C, H, W)``.

    By default an image has 3 channels of RGB, even if it is gray, and keeps its stored dtype.
    ``dtype=torch.float32`` rescales unsigned samples to run from 0 to 1, unless ``rescale=False``.
    ``color``, ``dtype``, ``orient``, ``pages``, ``channels``, ``rescale`` and ``max_pixels`` are
    those of `decode_images`. The other options are every dataset's.

    Args:
        files: A file, a directory, a glob, a text file of paths, or a sequence of them.
        labels: Gives ``"label"``. "folders" makes a class of each folder in the directory, or for
            a glob or a list, of each file's own folder: the label is an int64 index into
            ``classes``. Or give a function of the path, or a value for each file.
        masks: A function from an image's absolute path to its mask's. Gives ``"mask"``,
            ``(1, H, W)``: stored values or palette indices, never rescaled. ``pages`` and
            ``orient`` apply to masks too.
        decode: False gives each file's bytes, 1-D uint8, to pass to `decode_images` after batching.
        storage_options: What fsspec needs to open URLs.
    """

    def __init__(
        self,
        files: Files,
        *,
        color: str = "rgb",
        orient: bool = True,
        pages: Pages = None,
        labels: LabelsLike | Literal["folders"] | None = None,
        masks: Callable[[str], PathLike] | None = None,
        channels: int | Sequence[int] | None = None,
        rescale: bool = True,
        max_pixels: int = MAX_PIXELS,
        decode: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        outputs = ["image", *["mask"] * (masks is not None), *["label"] * (labels is not None)]
        dtype = output_dtypes(options.get("dtype"), outputs).get("image")
        decoder = Decoder(color, dtype, orient, pages, channels, rescale, max_pixels)
        if not decode and (color != "rgb" or any(x is not None for x in (dtype, pages, channels))):
            raise UsageError(
                "decode=False gives bytes. Pass the decoding options to decode_images."
            )
        self.color, self._decoder = color, decoder if decode else None
        found = find_files(files, IMAGES, storage_options)
        self.masks = None if masks is None else _mask_files(found, masks)
        self._mask_decoder = Decoder(
            "index", None, orient, pages, None, False, max_pixels, output="mask"
        )
        if isinstance(labels, str):
            check_choice("labels", labels, ["folders"])
            labels = _class_folder(files)
        self._labels = None if labels is None else Labels(labels, found)
        self.classes = self._labels.classes if self._labels else None
        super().__init__(found, outputs, len(found), **options)

    def _read(self, indices: Ints, batch: Batch) -> None:
        if self._decoder is None:
            opening.from_files(self.files, indices, batch, 0, lambda job: _copy(job.rows, batch))
        else:
            self._decoder.read(self.files, indices, batch)
        if self.masks is not None:
            self._mask_decoder.read(self.masks, indices, batch)
            self._check_masks(self.masks, indices, batch)
        if self._labels is not None:
            self._labels.read(indices, batch)

    def _check_masks(self, files: FileList, indices: Ints, batch: Batch) -> None:
        images, masks = batch.column("image"), batch.column("mask")
        for k in batch.good().tolist() if self._decoder else ():
            if masks[k].shape[1:] != images[k].shape[1:]:
                error = DataError(
                    f"{files[indices[k]]}: this mask measures {masks[k].shape[1:]}, but its image, "
                    f"{self.files[indices[k]]}, measures {images[k].shape[1:]}. Check masks=, and "
                    "if the image has an orientation tag, orient=."
                )
                batch.fail([k], error)


def _copy(rows: Ints, batch: Batch) -> None:
    for row in rows:
        out = batch.slot("image", int(row[POSITION]), (int(row[SIZE]),), U8)
        fetch(row, 0, len(out), address(out))


def _mask_files(images: FileList, mask_of: Callable[[str], PathLike]) -> FileList:
    if not callable(mask_of):
        raise UsageError(
            f"masks is {mask_of!r}. Give a function from an image's path to its mask's, such as "
            "lambda path: path.replace('/images/', '/masks/')."
        )
    paths = []
    for k, image in enumerate(map(images.location, range(len(images)))):
        path = os.fspath(mask_of(image))
        paths.append(path if is_url(path) else os.path.abspath(os.path.expanduser(path)))
        if paths[k] == image:
            raise UsageError(
                f"masks= gives {images[k]} as its own mask. Make it give another file."
            )
    return FileList(paths, storage_options=images.storage_options)


def _class_folder(files: Files) -> Callable[[str], str]:
    """The function that gives a path's class."""
    root = None
    if isinstance(files, str | os.PathLike):
        given = public(name) if "://" in (name := os.fspath(files)) else os.path.expanduser(name)
        root = os.path.join(os.path.abspath(given), "")

    def name_of(path: str) -> str:
        whole = os.path.abspath(path)
        if root is None or not whole.startswith(root):
            return os.path.basename(os.path.dirname(whole))
        folder, inside, _ = whole.removeprefix(root).partition("/")
        if not inside:
            raise UsageError(
                f"{path} is in no class folder, which labels='folders' needs. Move it into one, "
                "or give the directory above."
            )
        return folder

    return name_of
