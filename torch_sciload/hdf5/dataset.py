"""Samples from HDF5 files: rows of stacked arrays, groups, or whole files."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

from ..core.batch import Batch
from ..core.dataset import Options, SampleDataset, check_choice
from ..core.errors import DataError, UsageError
from ..core.files import Files, PathLike, find_files
from ..core.syscalls import Ints
from .fields import Field
from .files import HDF5
from .found import Found
from .groups import Groups
from .lbann import sample_list
from .reader import Reader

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

    def __init__(
        self,
        files: Files | Groups,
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
        if samples == "groups" or base_dir is not None or _is_listed(files):
            paths = [field.path for field in parsed]
            reader = Reader(find_groups(files, paths, base_dir, storage_options, skip), parsed)
        else:
            assert not isinstance(files, Groups)
            found = find_files(files, HDF5, storage_options)
            if samples == "rows":
                reader = Reader.of_rows(found, parsed, skip)
            else:
                reader = Reader(Groups(found, np.ones(len(found))), parsed)
        self._start(reader, list(self.fields), options)

    def _start(self, reader: Reader, outputs: Sequence[str], options: Options) -> None:
        """End ``__init__``. A subclass with its own reader and `_read` calls just this."""
        self._reader, self.groups = reader, reader.groups
        self.skipped_files = self.groups.skipped
        super().__init__(self.groups.files, outputs, len(self.groups), **options)

    def _read(self, indices: Ints, batch: Batch) -> None:
        def read(found: Found) -> None:
            for field, name in enumerate(self.outputs):
                if found.kinds[field].dtype[1:] in _WIDE and name not in self._dtypes:
                    raise DataError(
                        f"{self.origin(int(found.indices[0]))}: no tensor holds the long doubles "
                        f"of {name!r}. Round them with dtype={{{name!r}: torch.float64}}."
                    )
                found.read(field, batch, name, found.positions)

        if batch.size > 1 or not self._reader.read_row(int(indices[0]), batch, self.outputs):
            self._reader.each(indices, batch, read)

    def origin(self, index: int) -> str:
        return self.groups.origin(index)

    def _locality(self) -> tuple[Ints, Ints]:
        return self._reader.locality()

    def index(self, rank: int = 0, world_size: int = 1, workers: int | None = None) -> int:
        """Record now where every sample's fields lie, rather than as each is first read.

        Args:
            rank, world_size: Take only ``files[rank::world_size]``, to share the work among ranks.
            workers: How many processes to use. By default, this rank's cores for a large job.

        Returns:
            The number of samples in those files.
        """
        return self._reader.index(rank, world_size, workers, self._skipped is not None)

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
        if self._reader.stacked:
            raise UsageError("A sample list names groups, not rows. Save the indices instead.")
        sample_list.write_sample_list(path, self.groups, indices, form=form, base_dir=base_dir)

    @staticmethod
    def from_schemas(
        files: Files,
        data_schema: PathLike,
        experiment_schema: PathLike | None = None,
        **options: Any,
    ) -> "Hdf5Dataset":
        """The dataset that LBANN's two YAML schemas describe: an output for each pack or field."""
        from .lbann.packed import SchemaDataset

        return SchemaDataset(files, data_schema, experiment_schema, **options)


def find_groups(
    files: Files | Groups,
    paths: Sequence[str],
    base_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
    skip: bool = False,
) -> Groups:
    """The samples that a sample list names, or else the groups that hold some of ``paths``."""
    if isinstance(files, Groups):
        return files
    if sample_list.is_sample_list(files):
        return sample_list.read_sample_list(str(files), base_dir, storage_options)
    if base_dir is not None:
        raise UsageError("base_dir relocates a sample list, but files is not one. Leave it out.")
    return Groups.scan(find_files(files, HDF5, storage_options), paths, skip)


def _is_listed(files: Files | Groups) -> bool:
    return isinstance(files, Groups) or sample_list.is_sample_list(files)


def _named(fields: Any) -> dict[str, Field]:
    listed = [fields] if isinstance(fields, str) else fields
    if isinstance(listed, list | tuple) and all(isinstance(path, str) for path in listed):
        fields = {path: path for path in listed}
    if not isinstance(fields, Mapping) or not fields or not all(isinstance(n, str) for n in fields):
        raise UsageError(
            f"fields is {fields!r}. Map each output's name to a path, like {{'image': 'data/x'}}."
        )
    return {name: Field.parse(spec) for name, spec in fields.items()}
