"""What LBANN's reader and metadata files mean, as the arguments of a `JagDataset`."""

import functools
import glob
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.dataset import check_choice
from ...core.errors import UsageError
from ...core.files import Files, PathLike
from ...core.syscalls import Ints
from ..files import HDF5
from .prototext import Message, read_prototext
from .sample_list import is_sample_list

logger = logging.getLogger("torch_sciload")

ROLES = ("train", "validate", "test", "tournament")
_HELD_OUT = {"validate": "validation_fraction", "tournament": "tournament_fraction"}
_NOT_APPLIED = {
    "gan_labelling": "Make the labels in the training loop",
    "is_partitioned": "Shard with DistributedSampler",
    "max_files_to_load": "Choose the files with files=",
}


class Config:
    """Some prototext files, taken together."""

    def __init__(self, paths: Sequence[PathLike]) -> None:
        if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
            raise UsageError(f"The configs are {paths!r}. Give each path as its own argument.")
        for path in paths:
            if (
                os.path.isdir(path)
                or str(path).lower().endswith(HDF5.suffixes)
                or is_sample_list(path)
            ):
                raise UsageError(f"{path} holds samples, and is not a config. Pass it as files=.")
        self.name = ", ".join(map(str, paths))
        self.readers: dict[str, Message] = {}
        self.metadata: Message | None = None
        self._folders: dict[str, str] = {}
        self._needs_metadata = False
        for path in paths:
            top = read_prototext(path)
            if not top:
                raise top.fail("", "there is no data_reader or data_set_metadata. Check the file.")
            if self.metadata is not None and "data_set_metadata" in top:
                raise top.fail("data_set_metadata", "this is the second metadata. Give just one.")
            self.metadata = top.get("data_set_metadata", self.metadata)
            block = top.get("data_reader", {})
            self._needs_metadata |= block.get("requires_data_set_metadata", False)
            for reader in block.get("reader", []):
                if (role := reader.get("role", "").lower()) not in ROLES or role in self.readers:
                    problem = "has two readers" if role in ROLES else "is not known"
                    raise reader.fail("role", f"role {role!r} {problem}. Use each of {ROLES} once.")
                self.readers[role] = reader
                self._folders[role] = os.path.dirname(os.path.expanduser(path))

    def samples(
        self,
        role: str,
        files: Files | Mapping[str, Files] | None,
        base_dir: PathLike | None,
        trainer: int | None,
        model: str | None,
        seed: int,
    ) -> dict[str, Any]:
        """The ``files``, ``base_dir`` and ``subset`` of a role."""
        check_choice("role", role, ROLES)
        owner = role if role in self.readers else "train"
        files = self._files_of(owner, files)
        if not self.readers:
            if files is None or role != "train" or (trainer, model) != (None, None):
                raise UsageError(
                    f"{self.name}: there is no reader to say which samples {role!r} has. Add the "
                    "reader's prototext, or pass files= with no role, trainer or model."
                )
            return {"files": files, "base_dir": base_dir}
        train = self.readers.get("train", Message())
        held = {r: f for r, f in _HELD_OUT.items() if train.get(f) and r not in self.readers}
        if role not in self.readers and role not in held:
            raise UsageError(
                f"{self.name}: there is no reader or fraction for the role {role!r}. Choose from "
                f"{[*self.readers, *held]}."
            )
        reader = self.readers[owner]
        if (name := reader.get("name", "")).lower() != "jag_conduit":
            raise reader.fail(
                "name",
                f"the reader is {name!r}, not 'jag_conduit'. For an 'hdf5_data_reader', pass its "
                "sample list and schemas to Hdf5Dataset.from_schemas.",
            )
        for field in filter(reader.get, _NOT_APPLIED):
            where = reader.places[field]
            logger.warning("%s: %s is not applied. %s.", where, field, _NOT_APPLIED[field])
        _check_shares(reader)
        subset = functools.partial(_split, reader, held if owner == "train" else {}, role, seed)
        found = _locate(reader, self._folders[owner], files, base_dir, trainer, model)
        return found | {"subset": subset}

    def _files_of(self, owner: str, files: Any) -> Files | None:
        """What replaces a reader's list. Two never share it, or their roles would overlap."""
        if not isinstance(files, Mapping):
            if files is not None and owner != "train" and "train" in self.readers:
                raise UsageError(
                    f"{self.name}: {owner!r} has a reader of its own, and files= is for that of "
                    f"'train'. Give it other samples: files={{'train': ..., {owner!r}: ...}}."
                )
            return files
        for role, given in files.items():
            check_choice("A role in files", role, list(self.readers) or ["train"])
            if role != owner and str(given) == str(files.get(owner)):
                raise UsageError(f"{role!r} and {owner!r} have the same files. Give each its own.")
        return files.get(owner)

    def layout(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """The keys, shape, groups and normalization, for a dataset that also gets ``overrides``."""
        if self.metadata is None:
            if self._needs_metadata and not {"independent", "dependent"} & set(overrides):
                raise UsageError(
                    f"{self.name}: the reader requires a data_set_metadata. Give that file too."
                )
            return {}
        if (schema := self.metadata.get("schema")) is None:
            raise self.metadata.fail("", "the metadata has no schema. Add one.")
        found: dict[str, Any] = {"image_shape": _image_shape(schema)}
        for side in "independent", "dependent":
            found[side] = [group.get("pieces", []) for group in schema.get(side, [])]
        for piece in "image", "scalar", "input":
            found[f"{piece}_prefix"] = schema.get(f"{piece}_prefix") or "/"
            found[f"{piece}s"] = schema.get(f"jag_{piece}_keys") or (
                [] if piece == "image" else None
            )
        for piece in "scalar", "input":
            found[f"{piece}_filters"] = schema.get(f"jag_{piece}_filters", [])
            found[f"{piece}_prefix_filters"] = [
                (rule.get("key_prefix", ""), rule.get("min_len", 0))
                for rule in schema.get(f"jag_{piece}_prefix_filters", [])
            ]
        if "normalize" not in overrides:
            block = self.metadata.get("normalization", Message())
            pieces = "image", "scalar", "input"
            found["normalize"] = {f"{p}s": _terms(block, p, found, overrides) for p in pieces}
        return found


def _image_shape(schema: Message) -> tuple[int, int, int] | None:
    channels = schema.get("image_num_channels") or 1
    height, width = schema.get("image_height"), schema.get("image_width")
    if height and width:
        return channels, height, width
    if height or width or channels > 1:
        given = "image_height" if height else "image_width" if width else "image_num_channels"
        raise schema.fail(given, f"{given} needs both image_height and image_width. Give both.")
    return None


def _terms(
    block: Message, piece: str, found: Mapping[str, Any], overrides: Mapping[str, Any]
) -> list[tuple[float, float]] | dict[str, tuple[float, float]] | None:
    """A piece's scales and biases, bound to the config's keys if other keys are to be read."""
    field, keys = f"jag_{piece}_normalization_params", found[f"{piece}s"]
    pairs = []
    for entry in block.get(field, []):
        pairs.append((scale := entry.get("scale", 0.0), bias := entry.get("bias", 0.0)))
        if not (scale and math.isfinite(scale) and math.isfinite(bias)):
            raise entry.fail(
                "", f"scale {scale} and bias {bias} would erase the data. Give a finite scale."
            )
    if not pairs or np.shape(overrides.get(f"{piece}s", keys)) == (0,):
        return None
    if piece == "image":
        shape = overrides.get("image_shape", found["image_shape"])
        count, what = shape[0] if shape else 1, "channels, which all views share"
    else:
        count, what = len(keys or pairs), "keys"
    if len(pairs) != count:
        raise block.fail(
            field, f"{field} has {len(pairs)} entries for {count} {what}. Give one for each."
        )
    choices = {f"{piece}s", f"{piece}_filters", f"{piece}_prefix_filters"}
    if piece == "image" or choices.isdisjoint(overrides):
        return pairs
    if not keys:
        raise block.fail(
            field,
            f"these entries follow the files' order of keys, so they cannot be matched to other "
            f"{piece}s. List jag_{piece}_keys in the config, or pass normalize=.",
        )
    return dict(zip(keys, pairs))


def _locate(
    reader: Message,
    folder: str,
    files: Files | None,
    base_dir: PathLike | None,
    trainer: int | None,
    model: str | None,
) -> dict[str, Any]:
    tag = f"{model or 'model0'}_" * reader.get("sample_list_per_model", False)
    tag += f"t{trainer or 0}_" * reader.get("sample_list_per_trainer", False)
    if files is not None:
        if tag and (trainer, model) != (None, None):
            if not isinstance(files, str | os.PathLike) or os.path.isdir(files):
                raise UsageError(
                    "trainer and model choose among sample lists, but files is not one. Pass a "
                    "list's path, or leave them out and shard with DistributedSampler."
                )
            files = _tagged(os.fspath(files), tag)
        return {"files": files, "base_dir": base_dir}
    field = next(filter(reader.get, ["sample_list", "index_list", "data_filename"]), "")
    if not field:
        raise reader.fail("", "the reader has no sample_list. Add one, or pass files=.")
    searched, path = field == "data_filename", reader[field]
    path = path if searched else _tagged(path, tag)
    if field != "sample_list":
        path = os.path.join(base_dir or reader.get("data_filedir", ""), path)
    exists: Callable[[str], object] = glob.glob if searched else os.path.isfile
    # Always a local path: a config from elsewhere must not decide which servers we contact.
    for place in os.path.abspath(path), os.path.abspath(os.path.join(folder, path)):
        if "\0" not in place and exists(place):
            return {"files": place, "base_dir": None if searched else base_dir}
    raise reader.fail(field, f"there is no file {path!r}. Say where it is now with files=.")


def _tagged(path: str, tag: str) -> str:
    return os.path.join(os.path.dirname(path), tag + os.path.basename(path))


def _check_shares(reader: Message) -> None:
    for field in "fraction_of_data_to_use", *_HELD_OUT.values():
        if not 0 <= (share := reader.get(field, 0)) <= 1:
            raise reader.fail(field, f"{field} is {share}. Give a share from 0 to 1.")
    if bool(reader.get("absolute_sample_count")) == bool(reader.get("fraction_of_data_to_use")):
        raise reader.fail(
            "absolute_sample_count",
            "set exactly one of absolute_sample_count and fraction_of_data_to_use above 0.",
        )


def _split(reader: Message, held: Mapping[str, str], role: str, seed: int, total: int) -> Ints:
    """The ascending numbers of a role's samples. Held-out shares come off the end of the kept."""
    field = next(filter(reader.get, ["absolute_sample_count", "fraction_of_data_to_use"]))
    kept = reader.get("absolute_sample_count") or int(reader[field] * total)
    if not 0 < kept <= total:
        raise reader.fail(
            field,
            f"{field} asks for {kept:,} of {total:,} samples. Change it, or to read them all, "
            "give only the metadata's config and files=.",
        )
    spans, end = {}, kept
    for name, field in held.items():
        count = int(reader[field] * kept)
        if not 0 < count < end:
            raise reader.fail(
                field,
                f"{field} takes {count:,} of the {end:,} samples that are left. Choose one that "
                "takes some and leaves some.",
            )
        spans[name], end = slice(end - count, end), end - count
    span = spans.get(role, slice(0, end))
    if not reader.get("shuffle") or span == slice(0, total):
        return np.arange(span.start, span.stop)
    # NumPy keeps RandomState's stream fixed, so machines with other versions split alike.
    return np.sort(np.random.RandomState(seed).permutation(total)[span])
