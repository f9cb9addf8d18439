"""LBANN's sample lists, which say what samples of what files make up a data set."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.concat import checked_indices
from ...core.dataset import check_choice
from ...core.errors import DataError, UsageError
from ...core.files import FileList, PathLike, is_url
from ..groups import Groups, root_children

MOST_LINE_BYTES = 1 << 28
MOST_TEXT_BYTES = 1 << 33  # a list of all 100 million JAG samples has under 2 GiB
MOST_SAMPLES = 1 << 31
MOST_IN_RANGES = 10_000_000  # names that "a ... b" may stand for, in one list


class Form(NamedTuple):
    """How one type of list is laid out."""

    counts: tuple[str, ...]  # on the second line; all but the last are also on each file's line
    excludes: bool = False
    label_line: bool = False


_BOTH = ("included", "excluded", "files")
FORMS = {
    "CONDUIT_HDF5_INCLUSION": Form(_BOTH),
    "CONDUIT_HDF5_EXCLUSION": Form(_BOTH, excludes=True),
    "MULTI-SAMPLE_INCLUSION": Form(_BOTH, label_line=True),
    "MULTI-SAMPLE_EXCLUSION": Form(_BOTH, excludes=True, label_line=True),
    "MULTI-SAMPLE_INCLUSION_V2": Form(("included", "files")),
    "SINGLE-SAMPLE": Form(("files",), label_line=True),
}
_START = re.compile(r"^[\s\"]*(CONDUIT.HDF5.|MULTI.SAMPLE.|SINGLE.SAMPLE)[^\n./]*$", re.I | re.M)
_UNWRITABLE = re.compile(r"\s|^\.\.\.$", re.A)


def is_sample_list(files: object) -> bool:
    """Whether a dataset's ``files`` argument is the path of a local sample list."""
    if isinstance(files, list | tuple) and files and is_sample_list(files[0]):
        raise UsageError(f"{files[0]} is a sample list. Give it alone, and join datasets with +.")
    if not isinstance(files, str | os.PathLike):
        return False
    if not os.path.isfile(path := os.path.expanduser(files)):
        return False
    try:
        with _open(path) as file:
            start = file.read(4096)
    except (OSError, EOFError, zlib.error):
        return path.endswith(".gz")  # reading it will say what is wrong
    # A list in UTF-16, or under a title, is told so rather than taken for a list of paths.
    return "\udc89HDF" not in start and bool(_START.search(re.sub("[\0\udcfe\udcff]", "", start)))


def _open(path: str) -> io.TextIOWrapper:
    with open(path, "rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def read_sample_list(
    path: PathLike,
    base_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Groups:
    """Read a list of any type in `FORMS`, gzipped or not, without opening the files that it names.

    Args:
        base_dir: Replaces the directory or URL on the list's third line. A relative directory on
            that line is taken from the working directory, as in LBANN, unless the first file is
            only to be found from the list's own folder.
    """
    path = os.path.abspath(os.path.expanduser(path))
    try:
        with _open(path) as file:
            return _Parser(path, file).parse(base_dir, storage_options)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path}: cannot read the sample list: {error}. Check the file.") from None


class _Parser:
    def __init__(self, path: str, file: io.TextIOWrapper) -> None:
        self.path, self.number, self.in_ranges = path, 0, 0
        self.lines = self._lines(file)

    def fail(self, problem: str) -> DataError:
        return DataError(f"{self.path}, line {self.number}: {problem}")

    def _lines(self, file: io.TextIOWrapper) -> Iterator[bytes]:
        total = 0
        while line := file.readline(MOST_LINE_BYTES):
            self.number, total = self.number + 1, total + len(line)
            if len(line) == MOST_LINE_BYTES or total > MOST_TEXT_BYTES:
                raise self.fail(
                    f"a sample list has at most {MOST_TEXT_BYTES >> 30} GiB, and "
                    f"{MOST_LINE_BYTES >> 20} MiB on a line. Split it."
                )
            if "\0" in line:
                raise self.fail("this is not UTF-8 text. Save the list as UTF-8.")
            if stripped := os.fsencode(line).strip():
                yield stripped

    def header(self, what: str) -> bytes:
        if (line := next(self.lines, None)) is None:
            self.number += 1
            raise self.fail(f"the list ends where {what} should be. Get a whole copy of it.")
        return line

    def counts(self, words: list[bytes], meanings: Sequence[str]) -> list[int]:
        if len(words) != len(meanings) or not all(w.isdigit() and len(w) < 19 for w in words):
            raise self.fail(
                f"expected {len(meanings)} whole numbers ({', '.join(meanings)}) with spaces "
                f"between, but found {_shown(b' '.join(words))}. Correct the line."
            )
        return [int(word) for word in words]

    def parse(self, base_dir: PathLike | None, options: Mapping[str, Any] | None) -> Groups:
        first = self.header("its type")
        if (form := FORMS.get(name := os.fsdecode(first).upper())) is None:
            raise self.fail(
                f"{_shown(first)} is not a type of sample list. Start with {', '.join(FORMS)}."
            )
        totals = self.counts(self.header("its counts").split(), form.counts)
        totals_line, base = self.number, os.fsdecode(self.header("its base directory"))
        base_line = self.number
        if form.label_line:
            self.header("the name of a label file")
        paths, counts, texts, samples = [], [], [], 0
        for line in self.lines:
            path, *words = line.split()
            count, names = self.entry(form, words)
            if (samples := samples + count) > MOST_SAMPLES:
                raise self.fail(f"a list has at most {MOST_SAMPLES:,} samples. Check its counts.")
            paths.append(os.fsdecode(path).lstrip("/"))
            counts.append(count)
            texts.append(os.fsdecode(b"\0".join(names)))
        self.number = totals_line
        if len(paths) != totals[-1]:
            raise self.fail(
                f"this counts {totals[-1]:,} files, but {len(paths):,} are listed after the "
                f"{3 + form.label_line} lines of a {name} header. Correct the count or the list."
            )
        if not samples:
            raise self.fail("the list includes no samples. Give one that does.")
        self.number = base_line
        base = self.locate(base if base_dir is None else os.fsdecode(base_dir), paths[0], base_dir)
        files = FileList([f"{base}/{path}" for path in paths], storage_options=options)
        if form.excludes:
            return Groups.excluding(files, counts, [t.split("\0") if t else [] for t in texts])
        # Groups ends each name with a NUL, so a line's names can go in as one text.
        return Groups(files, counts, filter(None, texts))

    def entry(self, form: Form, words: list[bytes]) -> tuple[int, list[bytes]]:
        """The number of samples and the names, from what follows the path on a file's line."""
        meanings = form.counts[:-1]
        if not meanings:
            if words:
                raise self.fail("a SINGLE-SAMPLE line is one path, with no spaces. Correct it.")
            return 1, [b"."]
        counts, names = self.counts(words[: len(meanings)], meanings), words[len(meanings) :]
        names = [name.strip(b"/") or b"." for name in names]
        if not form.excludes and b"..." in names:
            names = self.expand(names)
        expected = counts[form.excludes]
        found = len(set(names)) if form.excludes else len(names)
        if not expected == found == len(names):
            raise self.fail(
                f"the line counts {expected:,} {meanings[form.excludes]} samples, but names "
                f"{found:,}{' distinct ones' * (found < len(names))}. Correct the count or the "
                "names, which cannot hold spaces."
            )
        return counts[0], names

    def expand(self, words: list[bytes]) -> list[bytes]:
        """Spell out each range ``a ... b``, with the zeros that ``a`` is padded with."""
        names: list[bytes] = []
        for low, word, high in zip([b"", *words], words, [*words[1:], b""]):
            if word != b"...":
                names.append(word)
                continue
            if not all(w.isdigit() and len(w) < 19 for w in (low, high)) or int(low) >= int(high):
                raise self.fail(
                    f"{_shown(low + b' ... ' + high)} is not a range. Put '...' between a whole "
                    "number and a larger one."
                )
            self.in_ranges += int(high) - int(low)
            if self.in_ranges > MOST_IN_RANGES:
                raise self.fail(f"ranges may span {MOST_IN_RANGES:,} samples in all. Name them.")
            names += [b"%0*d" % (len(low), n) for n in range(int(low) + 1, int(high))]
        return names

    def locate(self, base: str, first: str, given: PathLike | None) -> str:
        if is_url(base):
            if given is None:  # a list from elsewhere must not decide which servers we contact
                raise self.fail("the base directory is a URL. Pass it as base_dir.")
            return base.rstrip("/")
        here = os.path.abspath(os.path.expanduser(base))
        if given is not None:
            return here.rstrip("/")
        beside = os.path.normpath(os.path.join(os.path.dirname(self.path), base))
        for folder in here, beside:
            if os.path.exists(f"{folder}/{first}"):
                return folder.rstrip("/")
        for folder in filter(os.path.isdir, (beside, here)):
            return folder.rstrip("/")
        raise self.fail(f"there is no directory {base[:200]!r}. Give the files' place as base_dir.")


def _shown(text: bytes) -> str:
    return repr(os.fsdecode(text[:80]))


def write_sample_list(
    path: PathLike,
    groups: Groups,
    indices: Any = None,
    *,
    form: str = "CONDUIT_HDF5_INCLUSION",
    base_dir: PathLike | None = None,
) -> None:
    """Write a list that LBANN reads too. It is gzipped if ``path`` ends in ``.gz``.

    Args:
        indices: The samples to list, by default all. Each is listed once, in the dataset's order.
        form: One of `FORMS`.
        base_dir: The folder that the files are named from; by default the deepest that holds all.
    """
    check_choice("form", form := form.upper(), list(FORMS))
    layout, path = FORMS[form], os.path.expanduser(path)
    if os.path.isfile(path) and os.path.getsize(path) and not is_sample_list(path):
        raise UsageError(f"{path} exists and is not a sample list. Choose another name.")
    chosen = np.arange(len(groups))
    if indices is not None:
        chosen = np.unique(checked_indices(indices, len(groups)))
    files, starts = np.unique(groups.file_of(chosen), return_index=True)
    paths = [groups.files.location(file) for file in files]
    if not paths or any(map(is_url, paths)):
        raise UsageError(f"{path}: a sample list names local files. Give at least one, and no URL.")
    base = os.path.commonpath(list(map(os.path.dirname, paths)))
    base = base if base_dir is None else os.path.abspath(os.path.expanduser(base_dir))
    numbers, totals, lines = len(layout.counts) - 1, np.zeros(2, np.int64), []
    for file, location, places in zip(files.tolist(), paths, np.split(chosen, starts[1:])):
        names = groups.names(file)
        included = [names[place] or "." for place in (places - groups.firsts[file]).tolist()]
        children = root_children(groups.files, file) if numbers == 2 else []
        at_root = len(set(included).intersection(children)) == len(included)
        excluded = sorted(set(children).difference(included)) if at_root else []
        if (layout.excludes and not at_root) or (not numbers and included != ["."]):
            raise UsageError(f"{location}: {form} cannot name these samples. Leave form out.")
        names = excluded if layout.excludes else included if numbers else []
        relative, counts = os.path.relpath(location, base), [len(included), len(excluded)]
        if odd := next(filter(_UNWRITABLE.search, [relative, *names]), None):
            raise UsageError(f"{location}: a sample list cannot hold the name {odd!r}. Rename it.")
        lines.append(" ".join([relative, *map(str, counts[:numbers]), *names]))
        totals += counts
    head = [form, " ".join(map(str, [*totals[:numbers], len(paths)])), base]
    head += ["labels.txt"] * layout.label_line  # a line that the HDF5 readers skip
    data = os.fsencode("\n".join([*head, *lines, ""]))
    try:
        with open(path, "wb") as out:
            out.write(gzip.compress(data) if path.endswith(".gz") else data)
    except OSError as error:
        raise DataError(f"{path}: cannot write the list: {error.strerror}. Check it.") from None
