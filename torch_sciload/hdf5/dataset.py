"""Samples from HDF5 files: rows of stacked arrays, groups, or whole files."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

from ..core.batch import Batch
from ..core.dataset import Options, SampleDataset, check_choice
from ..core.errors import DataError, UsageError
from ..core.files import FileList, Files, PathLike, find_files
from ..core.syscalls import Ints
from .fields import Field
from .files import HDF5
from .found import Found
from .groups import Groups
from .indexing import index_files
from .lbann import sample_list
from .probe import Prober
from .reader import Reader
from .shortcuts import Shortcuts

_WIDE = ("f16", "c32")


class Hdf5Dataset(SampleDataset):
    """Fields of HDF5 files. Each output has the stored shape and dtype, or is a ``str``.

    Args:
        files: HDF5 files, or an LBANN sample list, whose samples are the groups that it names.
        fields: By output name, a field; or a list of paths, or one, to name each output by its
            path. A field is a dataset's path, ``"path@attribute"``, ``(path, "member")`` for a
            compound type, or ``(path, index)`` for part of each sample, as in
            ``("image", np.s_[0, 8:24])``. With groups, a path starts at the sample's group
            unless it starts with "/".
        samples: "rows" takes the first axis of each array as the samples; an attribute or a scalar
            goes with every row of its file. "groups" takes each group, at any depth, that holds
            the fields. "files" takes each file.
        base_dir: Where a sample list's files are now.
        storage_options: For fsspec, with URLs.

    The other options are those of every dataset: ``dtype``, ``transform``, ``threads``, ``cache``,
    ``cache_bytes`` and ``on_error``.
    """

    _shortcuts: Shortcuts | None = None

    def __init__(
        self,
        files: Files,
        fields: Mapping[str, Any] | Sequence[str] | str,
        *,
        samples: Literal["rows", "groups", "files"] = "rows",
        base_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_choice("samples", samples, ["rows", "groups", "files"])
        self.fields = _named(fields)
        parsed, skip = list(self.fields.values()), options.get("on_error") == "skip"
        listed = base_dir is not None or sample_list.is_sample_list(files)
        if samples == "groups" or listed:
            groups = find_groups(files, [it.path for it in parsed], base_dir, storage_options, skip)
            reader = Reader(groups, Prober(parsed))
        elif samples == "rows":
            found = find_files(files, HDF5, storage_options)
            reader = Reader.of_rows(found, Prober(parsed, stacked=True), skip)
            self._shortcuts = None if found.remote else Shortcuts(found, list(self.fields))
        else:
            found = find_files(files, HDF5, storage_options)
            reader = Reader(Groups(found, np.ones(len(found))), Prober(parsed))
        self._start(reader, list(self.fields), options)

    def _start(
        self,
        reader: Reader,
        outputs: Sequence[str],
        options: Options,
        files: FileList | None = None,
    ) -> None:
        """End ``__init__``. A subclass with its own reader and `_fill` calls just this."""
        self._reader, self.groups = reader, reader.groups
        self.skipped_files = self.groups.skipped
        super().__init__(files or self.groups.files, outputs, len(self.groups), **options)

    def _read(self, indices: Ints, batch: Batch) -> None:
        quick = self._shortcuts
        left = quick.gather.read_rows(batch, indices, self.groups.firsts) if quick else None
        if left is None or len(left):
            self._reader.each(indices, batch, functools.partial(self._fill, batch), left)

    def _fill(self, batch: Batch, found: Found) -> None:
        """Put every output of some samples that are stored alike."""
        for field, (name, kind) in enumerate(zip(self.outputs, found.kinds)):
            if kind.dtype[1:] in _WIDE and name not in self._dtypes:
                raise DataError(
                    f"{found.where(0, field)}: no tensor holds its long doubles. Round them with "
                    f"dtype={{{name!r}: torch.float64}}."
                )
            if not (self._shortcuts and self._shortcuts.read_virtual(found, field, batch)):
                found.read(field, batch, name, found.at.positions)
        if self._shortcuts:
            self._shortcuts.learn(found)

    def origin(self, index: int) -> str:
        """Where a sample comes from, in words: its file, and its row or its group's name."""
        return self.groups.origin(index)

    def _locality(self) -> tuple[Ints, Ints]:
        everyone = np.arange(len(self))
        files = self.groups.file_of(everyone)
        places = self.groups.places(everyone, files)
        return files, places // self._reader.index.heights[files] if self.groups.rows else places

    def index(self, rank: int = 0, world_size: int = 1, workers: int | None = None) -> int:
        """Record now where every sample's fields lie, rather than as each is first read.

        Args:
            rank, world_size: Take only ``files[rank::world_size]``, to share the work among ranks.
            workers: How many processes to use. By default, this rank's cores for a large job.

        Returns:
            The number of samples in those files.
        """
        if not 0 <= rank < world_size or (workers or 0) < 0:
            raise UsageError(
                f"rank is {rank}, world_size {world_size} and workers {workers}. Give a rank from "
                "0 to world_size - 1, and 0 or more workers."
            )
        if not self.groups.rows:  # counting the rows has indexed them
            files = range(rank, len(self.groups.files), world_size)
            index_files(self._reader.index, files, workers, self._skipped is not None)
        return int(self.groups.counts[rank::world_size].sum())

    def write_sample_list(
        self,
        path: PathLike,
        indices: ArrayLike | None = None,
        *,
        form: str = "CONDUIT_HDF5_INCLUSION",
        base_dir: PathLike | None = None,
    ) -> None:
        """Write some samples, by default all, as an LBANN sample list. They must not be rows.

        Args:
            form: The list's first line.
            base_dir: The folder that files are named from; by default the deepest that holds all.
        """
        if self.groups.rows:
            raise UsageError("A sample list names groups, not rows. Save the indices instead.")
        sample_list.write_sample_list(path, self.groups, indices, form=form, base_dir=base_dir)

    @staticmethod
    def from_schemas(
        files: Files,
        data_schema: PathLike,
        experiment_schema: PathLike | None = None,
        **options: Any,
    ) -> "Hdf5Dataset":
        """The dataset that LBANN's two YAML schemas describe.

        Each pack is a flat output of that name, in its fields' common dtype; ``packs`` lists their
        paths. Any other field is an output named by its path, in its stored or coerced dtype:
        ``(channels, *dims)`` if its channel comes first or is moved there, ``(*dims, channels)`` if
        it stays last, and with no ``dims`` flat, or as stored.

        Args:
            files: Bundles, or a sample list.
            data_schema, experiment_schema: YAML or JSON. Without the second, every field is read.
            options: ``base_dir``, ``storage_options``, and those of every dataset.
        """
        from .lbann.packed import SchemaDataset

        return SchemaDataset(files, data_schema, experiment_schema, **options)


def find_groups(
    files: Files,
    paths: Sequence[str],
    base_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
    skip: bool = False,
) -> Groups:
    """The samples that a sample list names, or else the groups that hold some of ``paths``."""
    if sample_list.is_sample_list(files):
        return sample_list.read_sample_list(str(files), base_dir, storage_options)
    if base_dir is not None:
        raise UsageError("base_dir relocates a sample list, but files is not one. Leave it out.")
    return Groups.scan(find_files(files, HDF5, storage_options), paths, skip)


def _named(fields: Any) -> dict[str, Field]:
    listed = [fields] if isinstance(fields, str) else fields
    if isinstance(listed, list | tuple) and all(isinstance(path, str) for path in listed):
        fields = {path: path for path in listed}
    if not isinstance(fields, Mapping) or not fields or not all(isinstance(n, str) for n in fields):
        raise UsageError(
            f"fields is {fields!r}. Map each output's name to a path, like {{'image': 'data/x'}}."
        )
    return {name: Field.parse(spec) for name, spec in fields.items()}
