"""A dataset with one image file for each sample."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Unpack

from ..core.batch import Batch
from ..core.dataset import Options, SampleDataset, check_choice, output_dtypes
from ..core.errors import UsageError
from ..core.files import FileKind, Files, find_files, public
from ..core.labels import Labels, LabelsLike
from ..core.syscalls import Ints
from .alike import Packed
from .decoder import MAX_PIXELS, Decoder
from .encoded import Encoded, read
from .pages import Pages

_TIFF = (".tif", ".tiff", ".btf")
_OTHERS = ".jpg .jpeg .png .jp2 .j2k .bmp .pnm .pbm .pgm .ppm .webp .jpe .jfif .j2c .jpc .jpf .jpx"
IMAGES = FileKind("image", (*_TIFF, *_OTHERS.split()), rb"P[1-6][\s#]")
_TIFF_HEAD = 1 << 14  # the rest is read as it is needed: only some pages, and into the batch
_REMOTE_HEAD = 1 << 22


class ImageDataset(SampleDataset):
    """JPEG, PNG, TIFF, JPEG 2000, BMP, PNM and WebP files, as ``"image"``: ``(C, H, W)``.

    ``color``, ``dtype``, ``orient``, ``pages``, ``channels``, ``rescale`` and ``max_pixels`` are
    those of `decode_images`. The other options are every dataset's.

    Args:
        files: A file, a directory, a glob, a text file of paths, or a sequence of them.
        labels: Gives ``"label"``. "folders" makes a class of each folder in the directory, or for
            a glob or a list, of each file's own folder: the label is an int64 index into
            ``classes``. Or give a function of the path, or a value for each file.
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
        channels: int | Sequence[int] | None = None,
        rescale: bool = True,
        max_pixels: int = MAX_PIXELS,
        decode: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        outputs = ["image"] if labels is None else ["image", "label"]
        dtype = output_dtypes(options.get("dtype"), outputs).get("image")
        decoder = Decoder(color, dtype, orient, pages, channels, rescale, max_pixels)
        if not decode and (color != "rgb" or any(x is not None for x in (dtype, pages, channels))):
            raise UsageError(
                "decode=False gives bytes. Pass the decoding options to decode_images."
            )
        self.color, self._decoder = color, decoder if decode else None
        found = find_files(files, IMAGES, storage_options)
        if isinstance(labels, str):
            check_choice("labels", labels, ["folders"])
            labels = _class_folder(files)
        self._labels = None if labels is None else Labels(labels, found)
        self.classes = self._labels.classes if self._labels else None
        super().__init__(found, outputs, len(found), **options)

    def _read(self, indices: Ints, batch: Batch) -> None:
        files, decoder = self.files, self._decoder

        def read_file(position: int) -> None:
            with files.open(int(indices[position])) as source:
                size = source.size
                if decoder is None:
                    return batch.put("image", position, source.read(0, size))
                if source.name.lower().endswith(_TIFF):
                    size = min(size, _TIFF_HEAD if source.handle >= 0 else _REMOTE_HEAD)
                decoder.decode(Encoded(read(source, 0, size), source), source.name, batch, position)

        paths = Packed(files.names, files.starts, indices, paths=True)
        batch.each(read_file, decoder.decode_alike(paths, batch) if decoder else None)
        if self._labels is not None:
            self._labels.read(indices, batch)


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
