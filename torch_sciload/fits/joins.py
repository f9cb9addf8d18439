"""Which catalogue row belongs to which file, by the file's name or an id."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..core.errors import DataError, UsageError
from ..core.syscalls import Ints
from .catalog import Catalog

Index = dict[str | int, list[int]]  # the rows that have each key

_SUFFIXES = re.compile(r"(\.(fits?|fts|fz|gz|bz2|z|zip|xz))+$", re.I)
_KEY_NAMES = re.compile(r"file|path|name|id$|^id|object|image|stamp|source", re.I)


def stem(path: str) -> str:
    """A path without its FITS and compression suffixes."""
    return _SUFFIXES.sub("", path)


def _endings(path: str) -> list[str]:
    """What a catalogue may call a file, the most exact first: its path, less leading folders."""
    starts = [0, *(slash.end() for slash in re.finditer("/", path))]
    return [whole[start:] for whole in dict.fromkeys([path, stem(path)]) for start in starts]


def _tidy(key: str) -> str:
    return re.sub(r"^(\.\.?/)+", "", key.replace("\\", "/"))


def rows_of_files(
    catalog: Catalog,
    column: str | None,
    aliases: Sequence[Sequence[str]],
    identify: Callable[[int], Any] | None = None,
) -> Ints:
    """For each sample, the row that names it, or -1.

    Args:
        column: Holds file names or ids. None takes the column that matches most samples.
        aliases: For each sample, the paths that it goes by.
        identify: Gives a sample's id, if that is not its name or a number in its name.
    """
    if column is not None:
        return _join(catalog, column, aliases, identify)
    joins, failure = {}, None
    for name in filter(_KEY_NAMES.search, catalog.names):
        try:
            joins[name] = _join(catalog, name, aliases, None)
        except (DataError, UsageError) as error:
            failure = failure or error
    most = max(((rows >= 0).sum() for rows in joins.values()), default=0)
    best = [name for name, rows in joins.items() if (rows >= 0).sum() == most]
    if not most and failure:
        raise failure
    if not most or any((joins[name] != joins[best[0]]).any() for name in best):
        raise UsageError(
            f"{catalog.where}: cannot tell which of {best if most else catalog.names[:100]} names "
            f"files such as {aliases[0][0]}. Give join=column for file names or ids in them, or "
            "join=(column, keyword) for ids in the headers."
        )
    return joins[best[0]]


def _join(
    catalog: Catalog,
    column: str,
    aliases: Sequence[Sequence[str]],
    identify: Callable[[int], Any] | None,
) -> Ints:
    where, texts = f"{catalog.where}, column {column!r}", catalog.text(column)
    index: Index = defaultdict(list)
    for row, text in enumerate(texts):
        if re.fullmatch(r"\d\.\d+[eE]\+\d+", text):
            raise DataError(
                f"{where}: row {row} has {text}, an id that was rounded to a float. Save the "
                "catalogue again from its source, with ids as integers or text."
            )
        index[_tidy(text)].append(row)
        if whole := re.fullmatch(r"([-+]?\d{1,30})(\.0*)?", text):
            if not whole[2] or abs(int(whole[1])) < 2**53:
                index[int(whole[1])].append(row)
    index.pop("", None)

    if identify is not None:
        ids = (identify(sample) for sample in range(len(aliases)))
        matches = [_first(index, _spellings(key)) for key in ids]
    else:
        matches = _by_name(index, aliases, where)
    for paths, found in zip(aliases, matches):
        if len(found) > 1:
            raise DataError(
                f"{where}: rows {found[0]} and {found[1]} ({texts[found[0]]} and "
                f"{texts[found[1]]}) both match {paths[0]}. Keep one row for each file."
            )
    rows = np.array([found[0] if found else -1 for found in matches])
    if identify is None:
        _check_shared(rows, aliases, where)
    return rows


def _first(index: Index, keys: Iterable[Any]) -> list[int]:
    return next((index[key] for key in keys if key in index), [])


def _spellings(key: Any) -> list[Any]:
    if not isinstance(key, str):
        return [key]
    return [key.strip(), int(key)] if key.strip().isdecimal() else [key.strip()]


def _by_name(index: Index, aliases: Sequence[Sequence[str]], where: str) -> list[list[int]]:
    """The rows for each sample, by the one rule that matches most: name, words, or nth number."""

    def score(matches: list[list[int]]) -> int:
        return len({found[0] for found in matches if found})

    whole = [_first(index, (end for path in paths for end in _endings(path))) for paths in aliases]
    if all(whole):
        return whole
    names = [stem(paths[0].rpartition("/")[2]) for paths in aliases]
    numbers = [[int(digits) for digits in re.findall(r"\d+", name)] for name in names]
    by_number = [
        [_first(index, found[slot : slot + 1]) for found in numbers]
        for slot in range(max(map(len, numbers)))
    ]
    by_words = [_first(index, _runs_of_words(name)) for name in names]
    best = max([whole, by_words, *by_number], key=score)
    if best is not whole and any(m != best and score(m) == score(best) for m in by_number):
        raise UsageError(
            f"{where}: several parts of a name like {names[0]!r} could be its id. Give "
            "join=(column, function), with a function from a path to its id."
        )
    return best


def _runs_of_words(name: str) -> list[str]:
    """Longest first, and none that is only a number."""
    edges = [0, *(at for mark in re.finditer(r"[-_ .]", name) for at in mark.span()), len(name)]
    runs = [name[start:stop] for start in edges[::2] for stop in edges[1::2] if start < stop]
    return sorted((run for run in runs if not run.isdecimal()), key=len, reverse=True)


def _check_shared(rows: Ints, aliases: Sequence[Sequence[str]], where: str) -> None:
    owners: dict[int, str] = {}
    for row, paths in zip(rows.tolist(), aliases):
        if row >= 0 and owners.setdefault(row, paths[0]) != paths[0]:
            raise DataError(
                f"{where}: row {row} matches both {owners[row]} and {paths[0]}. Put more of each "
                "path in the column; or, if they are one object, give bands or "
                "join=(column, function), with a function from a path to its id."
            )


def files_of_rows(catalog: Catalog, column: str, aliases: Sequence[Sequence[str]]) -> Ints:
    """For each row, the mosaic that it names, or -1."""
    index: dict[str, set[int]] = defaultdict(set)
    for mosaic, paths in enumerate(aliases):
        for ending in (ending for path in paths for ending in _endings(path)):
            index[ending].add(mosaic)
    texts, mosaics = catalog.text(column), {}
    for text in dict.fromkeys(texts):
        if len(found := sorted(index.get(_tidy(text), [-1]))) > 1:
            raise DataError(
                f"{catalog.where}, column {column!r}: {text!r} could be {aliases[found[0]][0]} or "
                f"{aliases[found[1]][0]}. Put more of each path in the column."
            )
        mosaics[text] = found[0]
    return np.fromiter(map(mosaics.__getitem__, texts), np.int64)
