"""Which catalogue row belongs to which file, by the file's name or an id."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..core.errors import DataError, UsageError
from ..core.syscalls import Ints
from .catalog import Catalog

Aliases = Sequence[Sequence[str]]  # for each sample or mosaic, the paths that it goes by

_SUFFIXES = re.compile(r"(\.(fits?|fts|fz|gz|bz2|z|zip|xz))+$", re.I)
_DOTS = re.compile(r"^(\.\.?/)+")
_KEY_NAMES = re.compile(r"file|path|name|id$|^id|object|image|stamp|source", re.I)


def stem(path: str) -> str:
    """A path without its FITS and compression suffixes."""
    return _SUFFIXES.sub("", path)


def _endings(paths: Sequence[str], depth: int) -> Iterator[str]:
    """What a catalogue may call these paths, with up to ``depth`` folders, the most exact first."""
    for path in paths:
        *folders, name = path.split("/")[-depth - 1 :]
        for last in name, stem(name):
            yield from ("/".join([*folders[k:], last]) for k in range(len(folders) + 1))


def _paths_in(texts: list[str]) -> list[str]:
    """A column's paths. Absolute ones keep only the last folder that they share: data move."""
    paths = [text.replace("\\", "/") for text in texts]
    shared = os.path.commonprefix([path for path in paths if path])  # noqa: RUF071 (cut below)
    root = re.match(r"([A-Z]:)?/(.*/)?(?=[^/]+/)", shared)
    return [_DOTS.sub("", path[root.end() if root else 0 :]) for path in paths]


def rows_of_files(
    catalog: Catalog,
    column: str | None,
    aliases: Aliases,
    identify: Callable[[int], Any] | None = None,
) -> Ints:
    """For each sample, the row that names it, or -1.

    Args:
        column: Holds file names or ids. None looks for one: of whole names, or else of ids.
        aliases: For each sample, the paths that it goes by.
        identify: Gives a sample's id, if that is not its name or a part of its name.
    """
    if column is not None:
        return _Key(catalog, column).join(aliases, identify)
    joins, keys, failure = dict[str, Ints](), dict[str, _Key](), None
    for name in filter(_KEY_NAMES.search, catalog.names):
        try:
            keys[name] = _Key(catalog, name)
        except (DataError, UsageError) as error:
            failure = failure or error
    # Rows that name other files are not ours, whatever ids they share with these.
    keys = {name: key for name, key in keys.items() if key.lists_files()} or keys
    for loose in False, True:
        for name, key in keys.items():
            try:
                if ((rows := key.join(aliases, None, loose)) >= 0).any():
                    joins[name] = rows
            except (DataError, UsageError) as error:
                failure = failure or error
        if joins:
            best = max(joins.values(), key=lambda rows: (rows >= 0).sum())
            if all(((rows == best) | (rows < 0)).all() for rows in joins.values()):
                return best
            break
    raise (None if joins else failure) or UsageError(
        f"{catalog.where}: cannot tell which of {list(joins) or catalog.names[:100]} names files "
        f"such as {aliases[0][0]}. Give join=column for file names or ids in them, or "
        "join=(column, keyword) for ids in the headers."
    )


class _Key:
    """A column of file names or ids, indexed by each way of writing them."""

    def __init__(self, catalog: Catalog, column: str) -> None:
        self._where, self._texts = f"{catalog.where}, column {column!r}", catalog.text(column)
        self._rows: dict[str | int, list[int]] = defaultdict(list)
        paths = _paths_in(self._texts)
        self._depth = max(path.count("/") for path in paths)
        for row, text in enumerate(paths):
            if text.isdecimal() and len(text) <= 30:  # the usual id, quickly
                self._rows[text].append(row)
                self._rows[int(text)].append(row)
                continue
            whole = re.fullmatch(r"([-+]?\d{1,30})(\.0*)?", text)
            if re.fullmatch(r"\d\.\d+[eE]\+\d+|\d{16,}\.0*", text):
                raise DataError(
                    f"{self._where}: row {row} has {text}, an id that was rounded to a float. Save "
                    "the catalogue again from its source, with ids as integers or text."
                )
            for key in {text, stem(text), int(whole[1]) if whole else ""} - {""}:
                self._rows[key].append(row)

    def lists_files(self) -> bool:
        """Whether most rows have a FITS file's name, and one of their own."""
        sample = self._texts[:1000]
        return 2 * len({text for text in sample if stem(text) != text}) > len(sample)

    def _first(self, keys: Iterable[Any]) -> list[int]:
        return next((self._rows[key] for key in keys if key in self._rows), [])

    def join(
        self, aliases: Aliases, identify: Callable[[int], Any] | None, loose: bool = True
    ) -> Ints:
        if identify is not None:
            matches = [self._first(_spellings(identify(k))) for k in range(len(aliases))]
        else:
            matches = [self._first(_endings(paths, self._depth)) for paths in aliases]
            if loose and not all(matches):
                matches = self._by_part(matches, aliases)
        for paths, found in zip(aliases, matches):
            if len(found) > 1:
                raise DataError(
                    f"{self._where}: rows {found[0]} and {found[1]} ({self._texts[found[0]]} and "
                    f"{self._texts[found[1]]}) both match {paths[0]}. Keep one row for each file."
                )
        rows = np.array([found[0] if found else -1 for found in matches])
        if identify is None:
            _check_shared(rows, aliases, self._where)
        return rows

    def _by_part(self, whole: list[list[int]], aliases: Aliases) -> list[list[int]]:
        """Each sample's rows, by the one rule that matches most: name, words, or nth number."""

        def score(matches: list[list[int]]) -> int:
            return len({found[0] for found in matches if found})

        names = [stem(paths[0].rpartition("/")[2]) for paths in aliases]
        numbers = [[int(digits) for digits in re.findall(r"\d+", name)] for name in names]
        by_number = [
            [self._first(found[slot : slot + 1]) for found in numbers]
            for slot in range(max(map(len, numbers)))
        ]
        by_words = [self._first(_runs_of_words(name)) for name in names]
        # Where some names match whole, "a_2.fits" is a file with no row, rather than "a".
        best = max([whole if any(whole) else by_words, *by_number], key=score)
        if best is not whole and any(m != best and score(m) == score(best) > 0 for m in by_number):
            raise UsageError(
                f"{self._where}: several parts of a name like {names[0]!r} could be its id. Give "
                "join=(column, function), with a function from a path to its id."
            )
        return best


def _spellings(key: Any) -> list[Any]:
    if not isinstance(key, str):
        return [key]
    return [key.strip(), int(key)] if key.strip().isdecimal() else [key.strip()]


def _runs_of_words(name: str) -> list[str]:
    """Longest first, and none that is only a number."""
    edges = [0, *(at for mark in re.finditer(r"[-_ .]", name) for at in mark.span()), len(name)]
    runs = [name[start:stop] for start in edges[::2] for stop in edges[1::2] if start < stop]
    return sorted((run for run in runs if not run.isdecimal()), key=len, reverse=True)


def _check_shared(rows: Ints, aliases: Aliases, where: str) -> None:
    owners: dict[int, str] = {}
    for row, paths in zip(rows.tolist(), aliases):
        if row >= 0 and owners.setdefault(row, paths[0]) != paths[0]:
            raise DataError(
                f"{where}: row {row} matches both {owners[row]} and {paths[0]}. Put more of each "
                "path in the column; or, if they are one object, give bands or "
                "join=(column, function), with a function from a path to its id."
            )


def files_of_rows(catalog: Catalog, column: str, aliases: Aliases) -> Ints:
    """For each row, the mosaic that it names, or -1."""
    index: dict[str, set[int]] = defaultdict(set)
    for mosaic, paths in enumerate(aliases):
        for ending in _endings(paths, sys.maxsize):
            index[ending].add(mosaic)
    texts, mosaics = catalog.text(column), {}
    distinct = list(dict.fromkeys(texts))
    for text, path in zip(distinct, _paths_in(distinct)):
        if len(found := sorted(index.get(path) or index.get(stem(path), {-1}))) > 1:
            raise DataError(
                f"{catalog.where}, column {column!r}: {text!r} could be {aliases[found[0]][0]} or "
                f"{aliases[found[1]][0]}. Put more of each path in the column."
            )
        mosaics[text] = found[0]
    return np.fromiter(map(mosaics.__getitem__, texts), np.int64)
