"""From the command line's arguments, and a look at the files, to the call that makes a dataset."""

import argparse
import ast
import importlib
import inspect
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..core.dataset import Options
from ..core.errors import DataError, SciloadError, UsageError
from ..core.files import FileKind, FileList, find_files, is_url, public
from .cli import CLASSES
from .contents import Entry, arrays, first_listing, hdus


@dataclass
class Recipe:
    """A dataset's class and arguments. As text, it is the Python that makes the dataset.

    Attributes:
        kind: A key of `CLASSES`.
        paths: What the user gave, and ``files`` what that stands for.
        listed: A file, and the entries in it that were looked at.
    """

    kind: str
    paths: str | list[str]
    files: FileList
    options: dict[str, Any]
    listed: tuple[str, list[Entry]]
    configs: list[str]

    def open(self, files: FileList | None = None, **more: Any) -> Any:
        """The dataset, or the same on some of its files."""
        make = getattr(importlib.import_module("torch_sciload"), CLASSES[self.kind])
        known = {*inspect.signature(make).parameters, *Options.__annotations__} - {"files"}
        known |= set(inspect.signature(make.from_prototext).parameters if self.configs else ())
        if unknown := [name for name in self.options if name not in known]:
            raise UsageError(
                f"{CLASSES[self.kind]} has no argument {unknown[0]!r}. Leave out that option, or "
                "choose another --format."
            )
        try:
            if self.configs:
                return make.from_prototext(*self.configs, files=self.paths, **self.options | more)
            return make(files or self.paths, **self.options | more)
        except TypeError as error:
            raise UsageError(f"{self}: {error}. Check the options.") from None

    def __str__(self) -> str:
        paths = [self.paths] if isinstance(self.paths, str) else self.paths
        shown = [_shown(path) for path in paths[:3]]
        files = shown[0] if len(paths) == 1 else f"[{', '.join(shown)}{', ...' * (len(paths) > 3)}]"
        words = [*map(repr, self.configs), f"files={files}"] if self.configs else [files]
        for name, value in self.options.items():
            words.append(f"{name}={'...' if name == 'storage_options' else _shown(value)}")
        return (
            f"sl.{CLASSES[self.kind]}{'.from_prototext' * bool(self.configs)}({', '.join(words)})"
        )


def _shown(value: Any) -> str:
    return repr(public(value) if isinstance(value, str) and is_url(value) else value)


def recipe(args: argparse.Namespace) -> Recipe:
    """What the arguments ask for. What they leave open is told from the first readable file."""
    paths = args.paths[0] if len(args.paths) == 1 else args.paths
    options = _options(args)
    kind = args.format or ("jag" if args.prototext else None)
    family, files = _find(paths, kind, options)
    listed: tuple[str, list[Entry]] = files[0], []
    if family == "fits":
        listed = first_listing(files, hdus)
        kind = kind or _fits_kind(listed[1], options)
        if kind == "cutouts" and not {"catalog", "centers_yx", "stride"} & set(options):
            options["stride"] = options.get("size")
        if kind == "table" and "hdus" in options:
            options["hdu"] = options.pop("hdus")
    elif family == "hdf5":
        listed = first_listing(files, arrays)
        jag = any("/outputs/images/" in entry.name for entry in listed[1])
        kind = kind or ("jag" if jag and not {"fields", "samples"} & set(options) else "hdf5")
        if kind == "hdf5":
            options = _hdf5_options(*listed, options)
    elif family == "images":
        options.setdefault("color", "any")
    return Recipe(kind or family, paths, files, options, listed, args.prototext)


def _options(args: argparse.Namespace) -> dict[str, Any]:
    selectors = list(map(_selector, args.hdu))
    fields = [text.split("=", 1) for text in args.field]
    given = {
        "hdus": selectors[0] if len(selectors) == 1 else selectors,
        "header": {keyword: keyword for keyword in args.header},
        "columns": args.column,
        "bands": args.bands and args.bands.split(","),
        "fields": {parts[0]: parts[-1] for parts in fields},
        "pages": args.pages and _value(args.pages),
    }
    given |= {name: getattr(args, name) for name in ("size", "catalog", "samples", "color")}
    options = {name: value for name, value in given.items() if value not in (None, [], {})}
    for text in args.option:
        name, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"The option {name!r} has no value. Give NAME=VALUE.")
        options[name] = _value(value)
    return options


def _selector(text: str) -> Any:
    name, _, version = text.rpartition(",")
    return (name, int(version)) if name and version.isdecimal() else _value(text)


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError):
        return text


def _families() -> Iterator[tuple[str, FileKind]]:
    """Each is imported only if those before it have no files."""
    from ..fits.hdus import FITS

    yield "fits", FITS
    from ..hdf5.files import HDF5

    yield "hdf5", HDF5
    from ..images.dataset import IMAGES

    yield "images", IMAGES
    yield "jag", FileKind("JAG 10K", (".npy",))


def _find(paths: Any, kind: str | None, options: dict[str, Any]) -> tuple[str, FileList]:
    """The family of formats, and its files. Previews and catalogues beside them are passed over."""
    wanted = {"cutouts": "fits", "table": "fits", "jag": "hdf5"}.get(kind or "", kind)
    storage, errors, unnamed = options.get("storage_options"), [], None
    for family, file_kind in _families():
        if kind and family not in (wanted, kind):
            continue
        if family == "hdf5":
            from ..hdf5.lbann.sample_list import is_sample_list, read_sample_list

            if is_sample_list(paths):
                options.update({"samples": "groups"} if "fields" in options else {})
                return family, read_sample_list(paths, options.get("base_dir"), storage).files
        try:
            files = find_files(paths, file_kind, storage)
        except SciloadError as error:
            errors.append(error)
            continue
        if kind or any(name.lower().endswith(file_kind.suffixes) for name in files[:100]):
            return family, files
        unnamed = unnamed or files
    if unnamed:
        with unnamed.open(0) as source:
            start = source.read(0, min(source.size, 8)).tobytes()
        return {b"SIMP": "fits", b"\x89HDF": "hdf5"}.get(start[:4], "images"), unnamed
    if not kind and isinstance(paths, str) and os.path.isdir(paths):
        raise DataError(
            f"{paths}: no FITS, HDF5 or image files found. For files with unusual names, give a "
            "glob or a list."
        )
    raise errors[0]


def _fits_kind(entries: list[Entry], options: dict[str, Any]) -> str:
    if "size" in options:
        return "cutouts"
    if "catalog" in options:
        return "fits"
    kinds, selector = {entry.kind for entry in entries}, options.get("hdus")
    if isinstance(selector, int | str):
        word = str(selector).upper()
        kinds = {e.kind for e in entries if word in e.name.upper().split(",")[0].split(" ", 1)}
    tables = "table" in kinds and "image" not in kinds
    return "table" if tables or "columns" in options else "fits"


def _hdf5_options(file: str, entries: list[Entry], options: dict[str, Any]) -> dict[str, Any]:
    """Groups that are alike are samples. Otherwise, rows of the largest array and its like are."""
    inner = Counter(entry.name.partition("/")[2] for entry in entries if "/" in entry.name)
    repeated = [path for path, count in inner.items() if count > 1]
    if "fields" in options:
        named = str(options["fields"])
        at_root = any(repr(entry.name) in named for entry in entries)
        in_groups = not at_root and any(repr(path) in named for path in inner)
        return {**options, "samples": options.get("samples", "groups" if in_groups else "rows")}
    if not entries:
        raise DataError(
            f"{file}: no array can be listed. Check the file, or name one with --field."
        )
    largest = max(entries, key=lambda entry: (len(entry.shape), entry.shape))
    parent, _, path = largest.name.partition("/")
    groups = path in repeated and not re.match(r"(?i)train|test|val", parent)
    samples = options.get("samples", "groups" if groups else "rows")
    if samples == "groups":
        paths = repeated or list(inner)
    else:
        rows = largest.shape[:1]
        samples = samples if rows else "files"
        paths = [e.name for e in entries if samples == "files" or e.shape[:1] == rows]
    return {"fields": {path: path for path in paths}, **options, "samples": samples}
