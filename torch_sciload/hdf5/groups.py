"""Which samples there are: groups within files."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from h5py import h5a, h5g, h5o
from tqdm.auto import tqdm

from ..core import threads
from ..core.errors import DataError
from ..core.files import FileList
from ..core.source import Source
from ..core.syscalls import Ints
from .files import H5PY_ERRORS, decode, encode, leaves_file, open_hdf5
from .journal import remembered

logger = logging.getLogger("torch_sciload")

T = TypeVar("T")

MOST_DEPTH = 16


class Groups:
    """Samples in the order of their files: ``counts[f]`` in file ``f``, and all of their ``names``.

    Without names, the samples are not groups, but ``rows`` or whole files.

    Attributes:
        firsts: The number of each file's first sample, and then the total.
        skipped: By path, why a file's samples could not be counted and are left out.
    """

    def __init__(
        self,
        files: FileList,
        counts: Any,
        names: Iterable[str] | None = None,
        skipped: dict[str, str] | None = None,
        rows: bool = False,
    ) -> None:
        self.files, self.counts, self.skipped = files, np.asarray(counts, np.int64), skipped or {}
        self.firsts, self.rows = np.append(0, self.counts.cumsum()), rows
        self._ends = self.firsts[1:]
        self._names: _Names | _Remaining | None = None if names is None else _Names(names)
        self._chosen: Ints | None = None  # after `take`, each sample's number in the whole

    @classmethod
    def excluding(cls, files: FileList, counts: Any, excluded: Sequence[Sequence[str]]) -> "Groups":
        """Each root's children, less those excluded. A file is listed when it is first needed."""
        groups = cls(files, counts)
        groups._names = _Remaining(cls(files, counts), excluded)
        return groups

    @classmethod
    def scan(cls, files: FileList, paths: Sequence[str], skip: bool = False) -> "Groups":
        """The groups that hold some of ``paths``, and their like beside them, in creation order."""
        heads = [next(filter(None, path.split("/")), "") for path in paths if path[:1] != "/"]

        def listed(file: int) -> list[str]:
            if heads and (names := _listing(files, file, tuple(dict.fromkeys(heads)))):
                return names
            raise DataError(
                f"{files[file]}: no group holds any of {list(paths)[:8]}. Check the paths, which "
                "start at a sample's group. If the file is one sample, use "
                "Hdf5Dataset(samples='files')."
            )

        found, skipped = cls.survey(files, listed, skip)
        names = itertools.chain.from_iterable(filter(None, found))
        return cls(files, [len(some or ()) for some in found], names, skipped)

    @staticmethod
    def survey(
        files: FileList, look: Callable[[int], T], skip: bool
    ) -> tuple[list[T | None], dict[str, str]]:
        """``look(file)`` for every file, and why any was skipped. One at least must be good."""
        found: list[T | None] = [None] * len(files)
        errors: dict[int, str] = {}

        def attempt(file: int) -> None:
            try:
                found[file] = look(file)
            except DataError as error:
                if not skip:
                    raise
                errors[file] = str(error)
            bar.update()

        with tqdm(desc="Listing samples", total=len(files), unit="file", delay=2) as bar:
            threads.run(attempt, range(len(files)), threads.WAITING_THREADS if files.remote else 1)
        if errors and len(errors) == len(files):
            raise DataError(errors[0])
        skipped = {files[file]: errors[file] for file in sorted(errors)}
        for cause in skipped.values():
            logger.warning("Skipping a file: %s", cause)
        return found, skipped

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def file_of(self, indices: Any) -> Ints:
        """The number of each sample's file."""
        return self._ends.searchsorted(indices, "right")

    def places(self, indices: Any, files: Any) -> Ints:
        """Each sample's row in its file. Rows are only ever taken from a single file."""
        return indices - self.firsts[files] if self._chosen is None else self._chosen[indices]

    def name(self, index: int) -> str:
        """The path of a sample's group; "" for the root."""
        return self.names_at(np.array([index]))[0]

    def names(self, file: int) -> list[str]:
        """The names of a file's samples."""
        return self.names_at(np.arange(self.firsts[file], self._ends[file]))

    def names_at(self, indices: Ints) -> list[str]:
        """The `name` of each sample."""
        if self._names is None:
            return [""] * len(indices)
        return self._names.at(indices if self._chosen is None else self._chosen[indices])

    def origin(self, index: int) -> str:
        """A sample's file and its name or row, for messages."""
        index = range(len(self))[index]
        path = self.files[file := int(self.file_of(index))]
        if self.rows:
            return f"{path}, row {self.places(index, file):,}"
        try:
            return f"{path}, sample {name!r}" if (name := self.name(index)) else path
        except DataError:
            return path

    def take(self, indices: Any) -> "Groups":
        """Some of the samples, given in ascending order."""
        indices = np.asarray(indices, np.int64)
        counts = np.bincount(self.file_of(indices), minlength=len(self.files))
        some = Groups(self.files, counts, skipped=self.skipped, rows=self.rows)
        some._names = self._names
        some._chosen = indices if self._chosen is None else self._chosen[indices]
        return some


class _Names:
    """Names in one buffer, which forked workers share."""

    def __init__(self, names: Iterable[str]) -> None:
        self._text = encode("\0".join([*names, ""]))
        self._starts = np.append(0, np.flatnonzero(np.frombuffer(self._text, "u1") == 0) + 1)

    def at(self, indices: Ints) -> list[str]:
        cuts = map(slice, self._starts[indices].tolist(), self._starts[1:][indices].tolist())
        return decode(b"".join(map(self._text.__getitem__, cuts))).split("\0")[:-1]


class _Remaining:
    """The names that an exclusion list leaves."""

    def __init__(self, groups: Groups, excluded: Sequence[Sequence[str]]) -> None:
        self._groups, self._excluded = groups, excluded
        self._listed: dict[int, list[str]] = {}

    def at(self, indices: Ints) -> list[str]:
        files = self._groups.file_of(indices)
        places = indices - self._groups.firsts[files]
        pairs = zip(files.tolist(), places.tolist())
        return [(self._listed.get(file) or self._list(file))[place] for file, place in pairs]

    def _list(self, file: int) -> list[str]:
        files, count = self._groups.files, self._groups.counts[file]
        children = root_children(files, file)
        excluded = {name.strip("/") for name in self._excluded[file]}
        names = [name for name in children if name not in excluded]
        if unknown := excluded.difference(children):
            problem = f"excludes {min(unknown)!r}, which is not at the file's root"
        elif len(names) != count:
            problem = f"includes {count} samples, but the file has {len(names)} others"
        else:
            return self._listed.setdefault(file, names)
        raise DataError(f"{files[file]}: the sample list {problem}. Write the list again.")


def root_children(files: FileList, file: int) -> list[str]:
    """The names at a file's root, in creation order if the file keeps that."""
    return _listing(files, file, ())


def _listing(files: FileList, file: int, heads: tuple[str, ...]) -> list[str]:
    """The samples that hold some of ``heads``; with none, the root's children."""

    def ask(source: Source) -> tuple[Any, bool]:
        entered: list[str] = []
        with open_hdf5(source) as h5:
            if not heads:
                return (list(map(_text, h5)), []), True
            found = _search(h5, "", heads, frozenset(), entered)
            # What lies behind an external link may change while this file does not.
            return found, not any(leaves_file(h5, encode(name)) for name in entered)

    samples, others = remembered(files, file, f"groups {heads!a}", ask)
    if samples and others:
        _report(files[file], len(others), others[0])
    return list(samples)


_reported: set[str] = set()


def _report(path: str, count: int, name: str) -> None:
    if name not in _reported:  # once, not for each of many files that are alike
        _reported.add(name)
        logger.warning(
            "%s: groups like %r (%d) hold no field, and are not samples.", path, name, count
        )


def _text(name: str | bytes) -> str:
    return name if isinstance(name, str) else decode(name)


def _search(
    group: Any, prefix: str, heads: tuple[str, ...], above: frozenset[Any], entered: list[str]
) -> tuple[list[str], list[str]]:
    """The samples under a group, and the groups there that are not samples.

    ``entered`` gains each group whose own children decided that, and each broken link.
    """
    if group.id in above or len(above) >= MOST_DEPTH:
        return [], []
    holds = {_text(name): _holds(group.id, encode(_text(name)), heads) for name in group}
    first = next((name for name, held in holds.items() if held), None)
    samples, others = [], []
    for name, held in holds.items():
        if held:
            samples.append(prefix + name)
        elif held is not None:
            entered.append(prefix + name)
            try:
                child = group[encode(name)]
            except H5PY_ERRORS:  # a broken link or a damaged group: reading it will say so
                samples.append(prefix + name)
                continue
            # A sample that has lost its fields must fail when it is read, not vanish.
            if first is not None and _alike(name, child, first, group[encode(first)]):
                samples.append(prefix + name)
                continue
            inner, strays = _search(child, f"{prefix}{name}/", heads, above | {group.id}, entered)
            samples += inner
            others += strays if inner else [prefix + name]
    return samples, others


def _holds(parent: Any, name: bytes, heads: tuple[str, ...]) -> bool | None:
    """Whether a child holds one of ``heads``; None if it is not a group."""
    try:
        for head in map(encode, heads):
            owner, mark, attribute = head.partition(b"@")
            if mark and not owner and h5a.exists(parent, attribute, obj_name=name):
                return isinstance(h5o.open(parent, name), h5g.GroupID) or None
            for link in dict.fromkeys([head, owner or head]):
                if parent.links.exists(name + b"/" + link):
                    return True
    except H5PY_ERRORS:
        pass
    try:
        return False if isinstance(h5o.open(parent, name), h5g.GroupID) else None
    except H5PY_ERRORS:
        return False


def _alike(name: str, group: Any, other_name: str, other: Any) -> bool:
    if re.sub(r"\d+", "0", name) == re.sub(r"\d+", "0", other_name):
        return True
    return not set(group).isdisjoint(other) or not (len(group) or len(group.attrs))
