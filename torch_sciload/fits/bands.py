"""Which files or HDUs are the bands of one object or field. Order never decides it."""

import contextlib
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DataError, UsageError
from ..core.files import FileList, Files, find_files
from ..core.syscalls import Ints
from .catalog import normal_path
from .hdus import FITS, FitsFile
from .joins import stem
from .pixels import Image

if TYPE_CHECKING:
    from .sky import Footprint

BandsLike = Sequence[Any] | Mapping[str, Any]

_FILTER_KEYWORDS = "FILTER", "BAND"
_SAME_PLACE = 0.5  # of the distance from an image's centre to its corners


class Bands:
    """Files in groups: one for each object or field, with a file for each band.

    Without ``bands``, each file is a group of one unnamed band.

    Attributes:
        names: The bands, in the order of the channels; None without ``bands``.
        members: ``(groups, bands)`` file numbers, with -1 for a band that is missing.
        selectors: For each output, its HDU in each band.
        in_hdus: Whether a group's bands are HDUs of one file.
    """

    def __init__(self, files: FileList, outputs: Mapping[str, Any], bands: BandsLike | None):
        if not outputs:
            raise UsageError("hdus is empty. Choose at least one HDU.")
        self.files, self.in_hdus = files, False
        self.names: list[str] | None = None
        self.members = np.arange(len(files))[:, None]
        self.selectors = {name: [selector] for name, selector in outputs.items()}
        self._keys: FileList | None = None  # each group's path, less its band
        if bands is None:
            return
        if isinstance(bands, str | set | frozenset) or not 0 < len(set(bands)) == len(bands):
            raise UsageError(f"bands is {bands!r}. List each once, in order, like ['g', 'r', 'i'].")
        self.names = [str(name) for name in bands]
        marks = list(bands.values() if isinstance(bands, Mapping) else bands)
        self.selectors = {
            name: [_with_band(selector, mark) for mark in marks]
            for name, selector in outputs.items()
        }
        if any(map(_names_files, marks)):
            found = _by_pattern(files, self.names, marks)
        else:
            named = all(isinstance(mark, str) for mark in marks)
            found = _by_word(files, marks) if named else {}
            hdus = [mark if own is None else own for mark, own in zip(marks, self.first_selectors)]
            present = self._present(hdus) if len(set(map(str, hdus))) == len(hdus) else 0
            self.in_hdus = not named or present == len(marks) or bool(present and not found)
            if self.in_hdus:
                return self._use_hdus(marks)
            found = found or self._by_filter(marks)
        self._group_by_name(found)

    @property
    def first_selectors(self) -> list[Any]:
        """The first output's HDU in each band."""
        return next(iter(self.selectors.values()))

    def _present(self, hdus: list[Any]) -> int:
        """How many of these HDUs the first readable file has."""
        for index in range(len(self.files)):
            with contextlib.suppress(DataError), FitsFile(self.files, index) as file:
                return sum(has_hdu(file, selector) for selector in hdus)
        return 0

    def _use_hdus(self, marks: list[Any]) -> None:
        self.members = self.members.repeat(len(marks), 1)
        for name, selectors in self.selectors.items():
            if selectors[0] is None:
                self.selectors[name] = marks
            elif len(marks) > 1 and selectors[0] == selectors[1]:
                raise UsageError(
                    f"The bands are HDUs, but hdus gives {name!r} the HDU {selectors[0]!r} in "
                    "every band. Leave hdus out, or mark the band's place, as in 'SCI_{band}'."
                )

    def _by_filter(self, marks: list[str]) -> dict[int, tuple[int, str]]:
        found, seen = {}, set()
        for index in range(len(self.files)):
            with FitsFile(self.files, index) as file:
                hdus = file.image(None), file.hdu(0)
                values = (hdu.get(keyword, None) for keyword in _FILTER_KEYWORDS for hdu in hdus)
                seen.add(value := str(next(filter(None, values), "")).strip())
            if value in marks:
                found[index] = marks.index(value), stem(self.files[index])
        if not found:
            raise UsageError(
                f"No band of {marks} is an HDU of {self.files[0]}, a word in a path, or a FILTER "
                f"(those are {sorted(seen)[:20]}). Give a pattern for each band, as in "
                "bands={'g': '*g.fits', 'r': '*r.fits'}."
            )
        return found

    def _group_by_name(self, found: dict[int, tuple[int, str]]) -> None:
        assert self.names is not None
        groups: dict[str, list[int]] = {}
        for index, (band, key) in found.items():
            group = groups.setdefault(key, [-1] * len(self.names))
            if group[band] >= 0:
                raise DataError(
                    f"{self.files[group[band]]} and {self.files[index]} are both band "
                    f"{self.names[band]!r} of one object. List only one of them."
                )
            group[band] = index
        self.members, self._keys = np.array(list(groups.values())), FileList(groups)
        present = self.members >= 0
        kinds, kind_of = np.unique(present, axis=0, return_inverse=True)
        partial = np.asarray((~(kinds @ kinds.T)).any(1))  # some other group may complete these
        self.regroup_by_sky(partial[kind_of])

    def regroup_by_sky(self, chosen: NDArray[np.bool_]) -> None:
        """Group the files of some groups again by where they lie, unless that adds groups."""
        if self._keys is None or not chosen.any():
            return
        try:
            regrouped = self._by_sky(self.members[chosen])
        except DataError as error:
            if ((self.members >= 0).sum(1) > 1).any():
                return  # the names stand, and their gaps or grids are reported
            raise DataError(
                f"{self.path(0)}: its other bands are missing, or cannot be told. No two paths are "
                f"the same but for the band, and the sky does not pair the files either ({error}) "
                "Name each object's files alike, as in obj7_g.fits and obj7_r.fits."
            ) from None
        if len(regrouped) <= chosen.sum():
            keys = {i: key for key, row in zip(self._keys, self.members.tolist()) for i in row}
            self.members = np.concatenate([self.members[~chosen], regrouped])
            self.members = self.members[self.first_files().argsort()]
            self._keys = FileList(map(keys.__getitem__, self.first_files().tolist()))

    def _by_sky(self, named: Ints) -> Ints:
        """Put each file in the nearest group that the bands before it have made, or a new one."""
        members = np.full((int((named >= 0).sum()), named.shape[1]), -1)
        centers, count = np.empty((len(members), 3)), 0
        for band, indices in enumerate(named.T):
            order = centers[:count, 2].argsort()
            heights = centers[order, 2]
            for index in indices[indices >= 0].tolist():
                with FitsFile(self.files, index) as file:
                    center, radius = footprint_of(file, self.first_selectors[band]).circle()
                reach = _SAME_PLACE * radius
                near = order[slice(*heights.searchsorted([center[2] - reach, center[2] + reach]))]
                gaps = np.linalg.norm(centers[near] - center, axis=1)
                near = near[gaps < min(reach, 2 * gaps.min(initial=2) + 1e-9)]
                if len(near) > 1 or (members[near, band] >= 0).any():
                    raise DataError(f"{self.files[index]}: several files lie at this place.")
                if not len(near):
                    near, centers[count], count = np.array([count]), center, count + 1
                members[near, band] = index
        return members[:count]

    def first_files(self) -> Ints:
        """The number of each group's first file."""
        return self.members[np.arange(len(self.members)), (self.members >= 0).argmax(1)]

    def require_all(self) -> None:
        """Raise if some group lacks a band's file."""
        if len(gaps := np.argwhere(self.members < 0)):
            assert self.names is not None
            group, band = gaps[0].tolist()
            raise DataError(
                f"{self.path(group)}: its band {self.names[band]!r} is missing: no such file "
                f"matches it by name or sky position ({len(gaps):,} missing in all). Add the "
                "files, leave these objects out, or give band_fill=float('nan') to fill them."
            )

    def require_order(self, what: str) -> None:
        """Raise if the groups might not be in the order of ``what``, which has an item for each."""
        present = self.members >= 0
        owns = (indices[has] for indices, has in zip(self.members.T, present.T))
        if not present.all() and any((np.diff(own) < 0).any() for own in owns):
            raise UsageError(
                f"{what} goes by position, but some bands are missing, and the rest put the "
                "objects in different orders. Give files as one list, object by object."
            )
        paths = [] if self.files.ordered else list(map(self.path, range(len(self.members))))
        for first, second in itertools.pairwise(paths):
            if first < second and _as_counted(first) > _as_counted(second):
                raise UsageError(
                    f"{what} goes by position, but a search put {first} before {second}, so they "
                    "might not match. Give files as a list in that order."
                )

    def path(self, group: int) -> str:
        """A group's first file."""
        return self.files[next(index for index in self.members[group].tolist() if index >= 0)]

    def aliases(self) -> list[list[str]]:
        """For each group, the paths that a catalogue may know it by."""
        if self._keys is None:
            return [[path] for path in self.files]
        rows = zip(self._keys, self.members.tolist())
        return [[key, *(self.files[index] for index in row if index >= 0)] for key, row in rows]


def find_bands(
    files: Files | Mapping[str, Files],
    outputs: Mapping[str, Any],
    bands: BandsLike | None,
    catalog: Any,
    storage_options: Mapping[str, Any] | None,
) -> Bands:
    """The groups that a dataset's arguments ask for. A search passes over a FITS catalogue."""
    if isinstance(files, Mapping):
        if bands is not None:
            raise UsageError("files is a dict, which names the bands already. Leave bands out.")
        bands = {name: find_files(own, FITS, storage_options) for name, own in files.items()}
        paths = [own.location(k) for own in bands.values() for k in range(len(own))]
        ordered = all(own.ordered for own in bands.values())
        found = FileList(paths, ordered=ordered, storage_options=storage_options)
        return Bands(found, outputs, bands)
    found = find_files(files, FITS, storage_options)
    if isinstance(catalog, str | os.PathLike) and not found.ordered:
        name = normal_path(catalog)
        kept = [k for k, path in enumerate(found) if normal_path(path) != name]
        found = found.take(kept) if 0 < len(kept) < len(found) else found
    return Bands(found, outputs, bands)


def has_hdu(file: FitsFile, selector: Any) -> bool:
    """Whether a file has this HDU."""
    try:
        file.hdu(selector)
    except DataError:
        return False
    return True


def footprint_of(file: FitsFile, selector: Any) -> "Footprint":
    """Where an image lies on the sky."""
    from .sky import Footprint  # astropy.wcs is slow to import, and most datasets do without

    hdu = file.image(selector)
    return Footprint(hdu, file.source, Image(hdu).shape)


def _as_counted(path: str) -> str:
    """A path that sorts as people count: m2 before m10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(30), path)


def _with_band(selector: Any, mark: Any) -> Any:
    if not isinstance(selector, str | tuple):
        return selector
    if isinstance(selector, tuple):
        return tuple(_with_band(part, mark) for part in selector)
    return mark if selector == "{band}" else selector.replace("{band}", str(mark))


def _names_files(mark: Any) -> bool:
    if isinstance(mark, str):
        return stem(mark) != mark or re.search(r"[*?/]", mark) is not None
    return isinstance(mark, os.PathLike | list | FileList)


def _word(marks: Sequence[str]) -> re.Pattern[str]:
    """Finds a band as a word of a path. The group that matches is named for its number."""
    order = sorted(range(len(marks)), key=lambda band: -len(marks[band]))
    choices = "|".join(f"(?P<b{band}>{re.escape(marks[band])})" for band in order)
    distinct = len({mark.lower() for mark in marks}) == len(marks)
    return re.compile(rf"(?<![^\W_])(?:{choices})(?![^\W_])", re.I if distinct else 0)


def _without(word: re.Pattern[str], text: str) -> str:
    """``text`` less each band in it, and the separator that went with the band."""
    marked = word.sub("\0", text)
    return re.sub(r"[-_. ]\0|\0[-_. ]|(?<![^/])\0/|\0", "", marked)


def _shared_folder(paths: list[str]) -> str:
    return os.path.commonprefix(paths).rpartition("/")[0] + "/"  # noqa: RUF071 (URLs too)


def _by_word(files: FileList, marks: list[str]) -> dict[int, tuple[int, str]]:
    """For each file whose path holds a band: that band, and the path without it."""
    word, paths, found = _word(marks), list(files), {}
    root = _shared_folder(paths)
    for index, path in enumerate(paths):
        rest = stem(path[len(root) :])
        bands = {int(str(match.lastgroup)[1:]) for match in word.finditer(rest)}
        if len(bands) > 1:
            raise UsageError(
                f"{path}: this path names the bands {[marks[band] for band in sorted(bands)]}. "
                "Give a pattern for each band, as in bands={'g': '*_g.fits', 'r': '*_r.fits'}."
            )
        if bands:
            found[index] = bands.pop(), root + _without(word, rest)
    return found


def _by_pattern(files: FileList, names: list[str], marks: list[Any]) -> dict[int, tuple[int, str]]:
    """For each file that a band's pattern picks: that band, and what the wildcards stand for."""
    paths, found = list(files), dict[int, tuple[int, str]]()
    for band, (name, mark) in enumerate(zip(names, marks)):
        if isinstance(mark, list | FileList):
            wanted = set(map(normal_path, mark))
            keys = {k: path for k, path in enumerate(paths) if normal_path(path) in wanted}
            root = _shared_folder(list(keys.values()))
            keys = {k: path[len(root) :] for k, path in keys.items()}
        else:
            matches = enumerate(map(_pattern(str(mark)).search, paths))
            keys = {k: "_".join(filter(None, match.groups())) for k, match in matches if match}
        if not keys:
            raise UsageError(
                f"Band {name!r} is {mark!r}, which picks none of files ({files!r}). Give files "
                "for all the bands, and for each band a pattern that its paths end in."
            )
        word = _word([name])
        for index, key in keys.items():
            if index in found:
                raise UsageError(
                    f"{paths[index]} fits both band {names[found[index][0]]!r} and band {name!r}. "
                    "Make their patterns differ."
                )
            found[index] = band, "/" + _without(word, stem(key))
    return dict(sorted(found.items()))


def _pattern(text: str) -> re.Pattern[str]:
    """A file, a folder or a glob, as a pattern for the end of a path that captures what varies."""
    text = os.path.expanduser(text.removeprefix("./"))
    if stem(text) == text and not re.search(r"[*?]", text):
        text = text.rstrip("/") + "/**"
    wild = {"**": "(.*)", "**/": "(.*/|)", "*": "([^/]*)", "?": "([^/])"}
    parts = (wild.get(part, re.escape(part)) for part in re.split(r"(\*\*/?|[*?])", text))
    return re.compile(f"(?:^|/){''.join(parts)}$")
