"""JAG bundles: samples of images, scalars and input parameters, as LBANN reads them."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..core.batch import Batch
from ..core.dataset import Options, output_dtypes
from ..core.errors import UsageError
from ..core.files import Files, PathLike
from ..core.syscalls import Ints
from .dataset import Hdf5Dataset, find_groups
from .fields import Field
from .groups import Groups
from .jag_bundles import SUCCESS, find_keys, succeeded
from .jag_fill import Filler
from .jag_keys import Choice, Key
from .jag_npy import find_triple, open_triple
from .jag_schema import PIECES, SPELLINGS, Grouping, JagSchema, Normalize, parse_groups
from .lbann.sample_list import is_sample_list
from .probe import Prober
from .reader import Reader

MOST_IMAGE_VALUES = 1 << 28


class JagDataset(Hdf5Dataset):
    """Simulation runs, from HDF5 bundles in which each sample is a group.

    A sample has float32 ``"images"`` ``(views, C, H, W)``, ``"scalars"`` ``(scalars,)`` and
    ``"inputs"`` ``(inputs,)``. With ``independent`` or ``dependent`` it has instead the flat
    float32 ``"data"`` and ``"response"``. A bare ``dtype`` converts every output, and float64
    keeps every digit of the scalars and inputs.

    Args:
        files: Bundles, an LBANN sample list, or the JAG 10K ``.npy`` files or their folder.
        images: Keys such as ``"(0.0, 0.0)/0.0/emi"``; a view alone means the images beneath it.
            Here and for the next two, None means all that the first sample has, in creation
            order, and ``[]`` omits the output.
        scalars: Keys. Text must be wholly a number. An array or group gives all its values.
        inputs: Likewise. "All" leaves out those that describe the simulation, such as "solver".
        image_shape: ``(C, H, W)`` of an image, which is stored flat with the channel fastest.
            None takes it as ``(1, 1, length)``.
        normalize: ``x * scale + bias``, as ``{"images": [(scale, bias) for each channel],
            "scalars": {key: (scale, bias)}, "inputs": {key: (scale, bias)}}``, or any part of it.
            The ``stats()`` of a dataset that is not normalized give mean 0 and deviation 1.
        independent: The groups of pieces in ``"data"``: ``[["images", "scalars"], ["inputs"]]``.
        dependent: The groups of pieces in ``"response"``.
        image_prefix, scalar_prefix, input_prefix: What comes before a key in its path.
        scalar_filters, input_filters: Keys to leave out of "all".
        scalar_prefix_filters, input_prefix_filters: ``(prefix, length)`` pairs, each of which
            leaves out of "all" the keys with that prefix that are at least that long.
        channels_last: Give images as ``(views, H, W, C)``.
        drop_failed: Leave out samples whose ``performance/success`` is there and is not 1.
            A sample list is always followed as written.
        subset: The ascending sample numbers to keep, or a function that gives them from the total.
        base_dir: Where a sample list's files are now.
        storage_options: For fsspec, with URLs.

    Attributes:
        image_keys, scalar_keys, input_keys: The keys that are read, in order.
        sizes: The number of values in each piece, and in ``"data"`` and ``"response"``.
        slice_points: For ``"data"`` and ``"response"``, 0 and then the end of each group.
        schema: The whole layout, to print.
        dropped: How many failed samples were left out.
    """

    def __init__(
        self,
        files: Files,
        *,
        images: Sequence[str] | None = None,
        scalars: Sequence[str] | None = None,
        inputs: Sequence[str] | None = None,
        image_shape: Sequence[int] | None = (4, 64, 64),
        normalize: Normalize | None = None,
        independent: Grouping | None = None,
        dependent: Grouping | None = None,
        image_prefix: str = "/outputs/images/",
        scalar_prefix: str = "/outputs/scalars/",
        input_prefix: str = "/inputs/",
        scalar_filters: Sequence[str] = (),
        input_filters: Sequence[str] = (),
        scalar_prefix_filters: Sequence[tuple[str, int]] = (),
        input_prefix_filters: Sequence[tuple[str, int]] = (),
        channels_last: bool = False,
        drop_failed: bool = True,
        subset: ArrayLike | Callable[[int], ArrayLike] | None = None,
        base_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        choices = [
            Choice("images", images, image_prefix),
            Choice("scalars", scalars, scalar_prefix, scalar_filters, scalar_prefix_filters),
            Choice("inputs", inputs, input_prefix, input_filters, input_prefix_filters),
        ]
        sides = parse_groups("independent", independent), parse_groups("dependent", dependent)
        grouping = {name: side for name, side in zip(("data", "response"), sides) if side}
        used = {piece for side in grouping.values() for group in side for piece in group}
        for choice in choices:
            choice.keys = choice.keys if choice.piece in used or not grouping else []
        if not (paths := [path for choice in choices for path in choice.paths()]):
            raise UsageError("No keys are chosen. Ask for some images, scalars or inputs.")

        self.dropped, skip = 0, options.get("on_error") == "skip"
        if triple := find_triple(files, storage_options):
            keys, readers = open_triple(triple, choices)
            for reader in readers.values():
                reader.groups = groups = _take(reader.groups, subset)
                subset = groups.places(np.arange(len(groups)), 0)
            self._readers = [(it, {piece: range(1)}) for piece, it in readers.items()]
        else:
            groups = found = find_groups(files, [*paths, SUCCESS], base_dir, storage_options, skip)
            if drop_failed and not is_sample_list(files):
                groups = succeeded(found, skip)
            self.dropped, keys = len(found) - len(groups), find_keys(groups, choices, skip)
            fields: list[Field] = []
            spans = {}
            for piece in filter(keys.get, PIECES):
                start = len(fields)
                fields += [Field(path) for key in keys[piece] for path in key.paths]
                spans[piece] = range(start, len(fields))
            self._readers = [(Reader(_take(groups, subset), Prober(fields)), spans)]

        shape = _image_shape(image_shape, keys["images"])
        schema = self.schema = JagSchema(keys, shape, channels_last, normalize, grouping)
        self.image_keys, self.scalar_keys, self.input_keys = schema.keys.values()
        self.sizes, self.slice_points = schema.sizes, schema.slice_points
        outputs = [name for name in grouping or PIECES if schema.sizes[name]]
        if not isinstance(dtype := options.get("dtype"), Mapping):
            dtype = options["dtype"] = dict.fromkeys(outputs, dtype)
        dtypes = dict.fromkeys(outputs, torch.float32) | output_dtypes(dtype, outputs)
        self._filler = Filler(keys, schema, dtypes)
        self._start(self._readers[0][0], outputs, options, triple)

    def _read(self, indices: Ints, batch: Batch) -> None:
        for reader, pieces in self._readers:
            reader.each(indices, batch, functools.partial(self._filler.fill, batch, pieces))

    def unflatten(
        self,
        vector: Tensor | NDArray[Any],
        output: str = "data",
        *,
        group: int | None = None,
        denormalize: bool = True,
        by_key: bool = False,
    ) -> dict[str, Any]:
        """Split flat vectors, such as a model's output, into named pieces. Gradients pass through.

        Args:
            vector: ``(..., size)``, on any device.
            output: Whose layout it has: ``"data"``, ``"response"``, or a single piece.
            group: The vector is only this group of that output.
            denormalize: Undo the normalization, as `denormalize` does.
            by_key: Split each piece further, into a dict by key.

        Returns:
            Those of ``"images"`` ``(..., views, C, H, W)``, ``"scalars"`` ``(..., scalars)`` and
            ``"inputs"`` ``(..., inputs)`` that it holds; the first copy of any that is repeated.
        """
        pieces = self.schema.split(vector, output, group)
        pieces = self.denormalize(pieces) if denormalize else pieces
        return {p: self.schema.by_key(p, it) for p, it in pieces.items()} if by_key else pieces

    def denormalize(self, pieces: Mapping[str, Any]) -> dict[str, Any]:
        """A sample, a batch or a model's outputs in stored units, on the same device.

        Args:
            pieces: Any of ``"images"`` ``(..., C, H, W)``, ``"scalars"`` ``(..., scalars)`` and
                ``"inputs"`` ``(..., inputs)``. What a transform has added is passed on.

        Returns:
            The same names and shapes, as float32, or as float64 if the values were.
        """
        names = list(pieces) if isinstance(pieces, Mapping) else []
        others = {str(name).lower() for name in names if name not in PIECES}
        if set(names).isdisjoint(PIECES) or others & {*SPELLINGS, *self.slice_points}:
            raise UsageError(
                f"denormalize takes a dict of some of {list(PIECES)}, but was given "
                f"{names or type(pieces).__name__}. Name each so, or use unflatten if it is flat."
            )
        return {p: self.schema.stored(p, it) if p in PIECES else it for p, it in pieces.items()}

    @classmethod
    def from_prototext(
        cls,
        *configs: PathLike,
        files: Files | Mapping[str, Files] | None = None,
        role: str = "train",
        base_dir: PathLike | None = None,
        trainer: int | None = None,
        model: str | None = None,
        seed: int = 0,
        **options: Any,
    ) -> Self:
        """The dataset that LBANN's reader and metadata files describe. This needs protobuf.

        With the metadata's groups, a sample is float32 ``"data"`` and ``"response"``, flat vectors
        whose lengths are in `sizes`. Without any, it is as `JagDataset` gives it.

        Args:
            configs: Prototext files that hold a ``data_reader``, a ``data_set_metadata`` or both.
            files: Replaces the sample list of the "train" reader, or of the only one. It is needed
                if there is no reader. A dict by role replaces those of several readers.
            role: "train", "validate", "test" or "tournament". Without a reader of its own,
                "validate" or "tournament" is the share that the "train" reader holds out.
            base_dir: Where the sample list's files are now.
            trainer: Which trainer's list to read, with ``sample_list_per_trainer``; by default 0.
            model: Whose list to read, with ``sample_list_per_model``; by default "model0".
            seed: Decides the shuffle before samples are split. Give every rank and role the same.
            options: Any argument of `JagDataset`; it overrides the configs.
        """
        from .lbann.config import Config

        config = Config(configs)
        samples = config.samples(role, files, base_dir, trainer, model, seed)
        if "subset" in samples and "subset" in options:
            raise UsageError("The reader's fractions choose the samples. Use torch's Subset.")
        arguments = samples | config.layout(options) | options
        try:
            return cls(**arguments)
        except UsageError as error:
            raise UsageError(f"{config.name}: {error}") from None


def _take(groups: Groups, subset: ArrayLike | Callable[[int], ArrayLike] | None) -> Groups:
    if subset is None:
        return groups
    chosen = np.asarray(subset(len(groups)) if callable(subset) else subset)
    whole = chosen.ndim == 1 and chosen.size and chosen.dtype.kind in "iu"
    if not whole or chosen[0] < 0 or chosen[-1] >= len(groups) or (chosen[1:] <= chosen[:-1]).any():
        raise UsageError(
            f"subset is {chosen!r}. Give ascending sample numbers below {len(groups):,}, each once."
        )
    return groups if len(chosen) == len(groups) else groups.take(chosen)


def _image_shape(given: Sequence[int] | None, keys: Sequence[Key]) -> tuple[int, ...]:
    if given is None:
        return 1, 1, math.prod(keys[0].shapes[0]) if keys else 1
    try:
        shape = tuple(map(operator.index, given))
    except TypeError:
        shape = ()
    if len(shape) < 3 or min(shape) < 1 or math.prod(shape) > MOST_IMAGE_VALUES:
        raise UsageError(
            f"image_shape is {given!r}. Give (channels, height, width), of at most "
            f"{MOST_IMAGE_VALUES:,} values."
        )
    if min(shape[:2]) >= 16 and shape[-1] <= 4:
        raise UsageError(
            f"image_shape is {shape}, which would mean {shape[0]} channels. Put the channels "
            f"first: {(shape[-1], *shape[:-1])}. To have them last, pass channels_last=True."
        )
    return shape
