"""From what a user passes as ``files`` to a list of paths."""

import codecs
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from .errors import DataError, UsageError
from .mapped import Maps
from .source import LocalSource, Source

PathLike = str | os.PathLike[str]
Files = PathLike | Iterable[PathLike]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")


class FileKind(NamedTuple):
    """How to tell a format's files: by name in a directory, and by content from a list of paths."""

    name: str
    suffixes: tuple[str, ...]  # in lower case
    text_magic: bytes = rb"(?!)"  # a pattern for the start of a file that could pass for text

    def matches(self, name: str) -> bool:
        """Whether a directory search takes a file of this name."""
        return not name.startswith(".") and name.lower().endswith(self.suffixes)


class FileList(Sequence[str]):
    """Absolute paths or URLs, as ``str``. They lie in one array, which forked workers share.

    Attributes:
        ordered: Whether the user gave the order, rather than a search.
        remote: Whether any is a URL.
        names: Every path, each ending in NUL, for kernels. Path ``i`` is at ``starts[i]``.
    """

    def __init__(
        self,
        paths: Iterable[str],
        *,
        ordered: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.ordered, self.storage_options = ordered, dict(storage_options or {})
        self.names = np.frombuffer(bytearray(os.fsencode("\0".join([*paths, ""]))), np.uint8)
        self.starts = np.append(0, np.flatnonzero(self.names == 0) + 1)
        self.remote = bool((self.names[self.starts[:-1]] != ord("/")).any())
        self._maps: Maps | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maps": None}

    @property
    def maps(self) -> Maps:
        """What this process has mapped of the files."""
        if (maps := self._maps) is None or maps.lost:
            maps = self._maps = Maps(len(self))
        return maps

    def location(self, index: int) -> str:
        """The path or URL to open. Unlike ``self[index]``, it may hold credentials."""
        return os.fsdecode(self.names[self.starts[index] : self.starts[index + 1] - 1].tobytes())

    def open(self, index: int) -> Source:
        """Open a file, for a ``with`` block."""
        location = self.location(index)
        if location.startswith("/"):
            return LocalSource(location, (self, index))
        from .remote import RemoteSource

        return RemoteSource(location, self.storage_options)

    def take(self, indices: Iterable[int]) -> "FileList":
        """The list of those files."""
        paths = map(self.location, indices)
        return FileList(paths, ordered=self.ordered, storage_options=self.storage_options)

    def __len__(self) -> int:
        return len(self.starts) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> "FileList": ...
    def __getitem__(self, index: int | slice) -> "str | FileList":
        chosen = range(len(self))[index]
        return self.take(chosen) if isinstance(chosen, range) else public(self.location(chosen))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FileList | list | tuple):
            return NotImplemented
        return list(self) == [str(path) for path in other]

    def __repr__(self) -> str:
        shown = [repr(path) for path in self[:3]] + [f"... {len(self):,} files"] * (len(self) > 3)
        return f"[{', '.join(shown)}]"


def is_url(path: str) -> bool:
    """Whether ``path`` is for fsspec."""
    return _URL.match(path) is not None


def public(location: str) -> str:
    """A path as it may be shown: a URL loses its user, password and query."""
    return location if location.startswith("/") else re.sub(r"(?<=://)[^/]*@|\?.*", "", location)


def find_files(
    files: Files, kind: FileKind, storage_options: Mapping[str, Any] | None = None
) -> FileList:
    """Resolve a file, a directory, a glob, a text file of paths, or a sequence of any of them."""
    if isinstance(files, FileList) and len(files) and storage_options is None:
        return files
    options = storage_options or {}
    if isinstance(files, str | os.PathLike):
        paths, ordered = _expand(_absolute(files, os.getcwd()), kind, options)
    elif isinstance(files, Iterable):
        paths, ordered = _each(files, os.getcwd(), kind, options)
        ordered &= not isinstance(files, set | frozenset)
        paths = sorted(paths) if isinstance(files, set | frozenset) else paths
    else:
        raise UsageError(f"files is {files!r}. Give a path, a directory, a glob or a list of them.")
    if not paths:
        raise DataError(f"No {kind.name} files: files is empty. Give at least one.")
    return FileList(paths, ordered=ordered, storage_options=options)


def _absolute(path: PathLike, base: str) -> str:
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in (text := os.fsdecode(path)):
        raise UsageError(f"{path!r} is not a path. Give files as str or pathlib.Path.")
    if text.startswith("/") or is_url(text):
        return text
    return os.path.join(base, os.path.expanduser(text.removeprefix("./")))


def _each(
    entries: Iterable[PathLike], base: str, kind: FileKind, options: Mapping[str, Any]
) -> tuple[list[str], bool]:
    paths, ordered = [], True
    for entry in entries:
        path = _absolute(entry, base)
        if path.lower().endswith(kind.suffixes) and "*" not in path:
            paths.append(path)  # not looked at until it is read: a million stats take long
        else:
            found, given = _expand(path, kind, options, lists=False)
            paths += found
            ordered &= given
    return paths, ordered


def _expand(
    path: str, kind: FileKind, options: Mapping[str, Any], lists: bool = True
) -> tuple[list[str], bool]:
    if is_url(path):
        from .remote import expand

        found = expand(path, kind, options)
    elif os.path.isfile(path):
        if lists and _is_list(path, kind):
            return _read_list(path, kind, options)
        found = [path]
    elif os.path.isdir(path):
        found = sorted(_walk(os.path.join(path.removesuffix("/."), ""), kind, frozenset()))
    elif glob.has_magic(path):
        found = sorted(filter(os.path.isfile, glob.glob(path, recursive=True)))
        # "survey/*" means the data in it, but "*.dat" says what the data are called.
        found = [name for name in found if name.lower().endswith(kind.suffixes)] or found
    else:
        raise DataError(f"{path}: no such file or directory. Check the path.")
    if not found:
        raise DataError(
            f"{public(path)}: no {kind.name} files found. A search takes names that end in "
            f"{' '.join(kind.suffixes[:12])}; for other names, give a glob or a list."
        )
    return found, found == [path]


def _walk(folder: str, kind: FileKind, above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link to a folder that holds it
        return
    try:
        with os.scandir(folder) as scan:
            entries = list(scan)
    except OSError as error:
        raise DataError(
            f"{folder}: cannot list the folder: {error.strerror}. Check its permissions."
        ) from None
    for entry in entries:
        if entry.is_dir():
            if not entry.name.startswith("."):
                yield from _walk(entry.path, kind, above | {real})
        elif kind.matches(entry.name):
            yield entry.path


def _is_list(path: str, kind: FileKind) -> bool:
    if path.lower().endswith(kind.suffixes):
        return False
    with LocalSource(path) as source:
        start = os.pread(source.handle, 4096, 0)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DataError(f"{path}: this list is saved as UTF-16. Save it as UTF-8.")
    return not re.match(kind.text_magic, start) and not re.search(rb"[\x00-\x08\x0e-\x1f]", start)


def _read_list(path: str, kind: FileKind, options: Mapping[str, Any]) -> tuple[list[str], bool]:
    lines = Path(path).read_text("utf-8-sig", "surrogateescape").splitlines()
    entries = {n: line.strip().strip('"') for n, line in enumerate(lines, 1)}
    entries = {n: entry for n, entry in entries.items() if entry and not entry.startswith("#")}
    if not entries:
        raise DataError(f"{path}: this list names no files. Put one path on each line.")
    paths, ordered, base = [], True, os.path.dirname(path)
    for number, entry in entries.items():
        try:
            found, given = _each([entry], base, kind, options)
        except DataError as error:
            raise DataError(
                f"{path}, line {number}: {error} A list has one path on each line and nothing "
                "else, but for comments that start with #."
            ) from None
        paths += found
        ordered &= given
    return paths, ordered
