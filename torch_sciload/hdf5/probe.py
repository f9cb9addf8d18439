"""Finding out how and where each field of a sample is stored. The index keeps the answers."""

import contextlib
import functools
import math
import os
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5i, h5l, h5t

from ..core.batch import Shape
from ..core.errors import DataError
from ..core.source import LocalSource, Source
from . import chunks, headers, virtual
from .fields import Field, Kind
from .files import H5PY_ERRORS, MOST_LINKS, encode, leaves_file, open_hdf5, text_of, unreadable
from .heaps import REFERENCE
from .records import Place

_INLINE_BYTES = 256  # values up to this size are kept in the index
_MOST_SIGNATURES = 4096
_TEXT, _ELSEWHERE = Kind("text"), Kind("h5py")
_NO_HEADER = b"", b"", 0
_NOT_FROM_URL = "it lies in another file, which a URL cannot lead to. Read a local copy."


class Prober:
    """Locates some fields. With ``stacked``, the first axis of a dataset counts samples."""

    def __init__(self, fields: Sequence[Field], stacked: bool = False) -> None:
        self.fields, self.stacked = fields, stacked
        # By field, base and signature: the kind, and the stored shape and bytes.
        self._known: dict[tuple[int, int, bytes], tuple[Kind, Shape, int]] = {}
        self._parents: dict[bytes, list[tuple[int, bytes]]] = {}
        for number, field in enumerate(fields):
            parent, leaf = posixpath.split(encode(field.path).rstrip(b"/"))
            self._parents.setdefault(parent, []).append((number, leaf))

    def locate(self, source: Source, names: list[str]) -> Iterator[tuple[str, list[Place], bool]]:
        """Each sample's name, its fields, and whether what was found rests on this file alone."""
        with open_hdf5(source) as h5:
            file = OpenFile(source, h5)
            for name in dict.fromkeys(names):
                file.lasting = True
                yield name, self._sample(file, name), file.lasting

    def _sample(self, file: "OpenFile", name: str) -> list[Place]:
        places: list[Any] = [None] * len(self.fields)
        root = encode(f"/{name}/")
        for parent, leaves in self._parents.items():
            group = file.group(parent if parent[:1] == b"/" else root + parent)
            for number, leaf in leaves:
                try:
                    places[number] = self._locate(file, name, number, group, leaf)
                except (DataError, MemoryError, *H5PY_ERRORS) as error:
                    cause = error if isinstance(error, DataError) else unreadable(error)
                    where = f"{file.source.name}, sample {name!r}" if name else file.source.name
                    raise DataError(f"{where}: {self.fields[number].path!r}: {cause}") from None
        return places

    def _locate(self, file: "OpenFile", name: str, number: int, group: Any, leaf: bytes) -> Place:
        field = self.fields[number]
        signature, layout, place = file.header(group, leaf)
        extent, key = headers.extent(layout, place, file.base), (number, file.base, signature)
        if known := self._known.get(key):
            kind, shape, size = known
            rows = shape[0] if kind.stacked else -1
            if kind.storage == "chunked":
                return kind, chunks.table(h5d.open(group, leaf), shape, kind.chunks), rows
            if extent and extent[1] == size:
                return self._plain(file, number, kind, *extent, rows)
        if layout:
            found, foreign = h5py.Dataset(h5d.open(group, leaf), readonly=True), False
        elif (found := _attribute(group, leaf)) is not None:
            return _inline(found, field)
        else:
            found, foreign = lookup(file.h5, name, field, file.source)
        if foreign and not self.stacked:
            return _ELSEWHERE, b"", -1
        file.lasting &= not foreign
        if not isinstance(found, h5py.Dataset):
            return _inline(found, field)
        shape, dtype = found.shape, found.dtype
        kind = Kind.of("h5py", self.stacked, shape, dtype, field)
        rows, creation = shape[0] if kind.stacked else -1, found.id.get_create_plist()
        if foreign or creation.get_layout() == h5d.VIRTUAL or creation.get_external_count():
            others = any(file != "." for file, _ in virtual.sources(creation))
            if (others or found.external) and not isinstance(file.source, LocalSource):
                raise DataError(_NOT_FROM_URL)
            file.lasting &= not (self.stacked and None in found.maxshape)
            return kind, b"", rows

        heap, stored = _heap_type(found) if dtype.kind == "O" else "", kind
        if heap:
            stored = kind._replace(heap=heap, base=file.base, itemsize=REFERENCE.itemsize)
        size = math.prod(shape) * stored.itemsize
        small = (
            not kind.stacked and size <= _INLINE_BYTES and (heap == "text" or kind.dtype != "|O")
        )
        if not small if heap else _is_direct(found.id.get_type(), dtype, field.members):
            if extent and extent[1] == size:
                kind = stored._replace(storage="inline" if small else "plain")
                self._remember(key, kind, shape, size)
                return self._plain(file, number, kind, *extent, rows)
            chunky = not small and headers.has_plain_chunks(layout, found.maxshape)
            if chunky and (chunked := chunks.describe(found, creation, stored, file.base)):
                self._remember(key, chunked, shape, size)
                return chunked, chunks.table(found.id, shape, chunked.chunks), rows
        return _inline(found[...], field) if small else (kind, b"", rows)

    def _remember(self, key: tuple[int, int, bytes], kind: Kind, shape: Shape, size: int) -> None:
        if len(self._known) >= _MOST_SIGNATURES:
            self._known.clear()
        if key[2]:
            self._known[key] = kind, shape, size

    def _plain(
        self, file: "OpenFile", number: int, kind: Kind, offset: int, size: int, rows: int
    ) -> Place:
        file.source.require(offset, size)
        if kind.storage == "plain":
            return kind, offset, rows
        if len(data := file.read(size, offset)) < size:
            raise file.source.failure(offset + size)
        if kind.dtype[1] == "S" and not (self.fields[number].part or self.fields[number].members):
            text = text_of(np.frombuffer(data, kind.dtype).reshape(kind.shape + kind.inner))
            return (kind, data, -1) if text is None else (_TEXT, encode(text), -1)
        return kind, data, -1


class OpenFile:
    """A file that is open both as bytes and in h5py.

    Attributes:
        lasting: Whether all that was found so far depends on this file alone.
    """

    def __init__(self, source: Source, h5: Any) -> None:
        self.source, self.h5, self.lasting = source, h5, True
        creation = h5.id.get_create_plist()
        self.base: int = creation.get_userblock()
        self._number = h5.id.fileno if creation.get_sizes() == (8, 8) else None
        self._local = isinstance(source, LocalSource)
        self.read: headers.Read = functools.partial(os.pread, source.handle)
        if not self._local:
            self.read = functools.partial(_read_remote, source)

    def group(self, path: bytes) -> Any:
        """A group's identifier, if it is in this very file."""
        try:
            if self._local or not leaves_file(self.h5, path):
                group = h5g.open(self.h5.id, path)
                return group if group.fileno == self._number else None
        except H5PY_ERRORS:
            pass
        return None

    def header(self, group: Any, name: bytes, depth: int = 0) -> tuple[bytes, bytes, int]:
        """What `headers.parse` makes of a group's child, if it is in this file; else empty."""
        with contextlib.suppress(*H5PY_ERRORS):
            link = None if group is None else group.links.get_info(name)
            if link and link.type == h5l.TYPE_HARD:
                return headers.parse(self.read, self.base, link.u) or _NO_HEADER
            if link and link.type == h5l.TYPE_SOFT and depth < MOST_LINKS:
                target = posixpath.join(h5i.get_name(group), group.links.get_val(name))
                parent, leaf = posixpath.split(target)
                return self.header(self.group(parent), leaf, depth + 1)
        return _NO_HEADER


def _attribute(group: Any, leaf: bytes) -> Any:
    """An attribute of numbers or text, of a group or its own child. `lookup` finds any, slowly."""
    owner, mark, name = leaf.rpartition(b"@")
    with contextlib.suppress(*H5PY_ERRORS):
        if not mark or group is None or group.links.exists(leaf):
            return None
        if not owner or group.links.get_info(owner).type == h5l.TYPE_HARD:
            stored = h5a.open(group, name, obj_name=owner or b".")
            dtype, shape = stored.dtype, stored.shape
            if shape is not None and (dtype.kind in "biufc" or h5py.check_string_dtype(dtype)):
                stored.read(value := np.zeros(shape, dtype))
                return value
    return None


def _read_remote(source: Source, size: int, offset: int) -> bytes:
    size = min(size, source.size - offset)
    return source.read(offset, size).tobytes() if size > 0 else b""


def lookup(h5: Any, name: str, field: Field, source: Source) -> tuple[Any, bool]:
    """A field of the sample ``name``, as a dataset or a value, and if it is in another file."""
    group, path, attribute = posixpath.join("/", name), field.path, None
    while True:
        full = encode(posixpath.join(group, path))
        foreign = leaves_file(h5, full)
        if foreign and not isinstance(source, LocalSource):
            raise DataError(_NOT_FROM_URL)
        present = h5.id.__contains__(full)
        if present or attribute is not None or "@" not in path:
            break
        path, _, attribute = path.rpartition("@")
    if present:
        try:
            found = h5[full]
        except KeyError as error:
            raise DataError(f"cannot follow the link to it: {error}. Restore its target.") from None
        if foreign:
            h5.adopt(found)
        if attribute is None and isinstance(found, h5py.Dataset):
            return found, foreign
        if attribute is None:
            raise DataError(f"it is not a dataset, but holds {_some(found)}. Choose a dataset.")
        if attribute in found.attrs:
            value = found.attrs[attribute]
            if isinstance(value, h5py.Empty) and value.dtype.kind == "S":
                value = ""  # as netCDF and PyTables store it
            if isinstance(value, h5py.Empty):
                raise DataError("it is empty, with no shape. Choose a field that holds values.")
            return np.asarray(value, object if type(value) in (str, bytes) else None), foreign
    if not h5.id.__contains__(encode(group)):
        raise DataError("the file has no such sample. Check the sample's name, or list them again.")
    if field.default is not None:
        return np.array(field.default, np.float64), foreign
    if present:
        raise DataError(f"no such attribute; there are {_some(found.attrs)}. Check the name.")
    while not h5.id.__contains__(full):
        full = posixpath.dirname(full.rstrip(b"/"))
    near = h5[full]
    raise DataError(f"no such field; {near.name!r} holds {_some(near)}. Check the path.")


def _some(names: Any) -> str:
    with contextlib.suppress(*H5PY_ERRORS):
        if not isinstance(names, h5py.Dataset):
            listed = list(names)
            return f"{listed[:12]}" + f" and {len(listed) - 12:,} more" * (len(listed) > 12)
    return "no names"


def _inline(value: Any, field: Field) -> Place:
    """A value that h5py has read, to be kept in the index."""
    kind = Kind.of("inline", False, value.shape, value.dtype, field)
    for member in field.members:
        value = value[member]
    if not field.part and (text := text_of(value)) is not None:
        return _TEXT, encode(text), -1
    if kind.dtype == "|O":
        if None in (texts := list(map(text_of, value.flat))):
            return _ELSEWHERE, b"", -1
        value = np.array([encode(text or "") + b"\0\0" for text in texts], "S").reshape(value.shape)
    return Kind.of("inline", False, value.shape, value.dtype, Field("")), value.tobytes(), -1


def _is_direct(stored: Any, dtype: np.dtype[Any], members: Sequence[str]) -> bool:
    """Whether the values wanted lie together in each element, just as NumPy would have them."""
    if dtype.hasobject:
        return False
    for name in members:
        if dtype.fields is None or stored.get_size() != dtype.itemsize:  # arrays have no fields
            return False
        member = stored.get_member_index(encode(name))
        stored, dtype = stored.get_member_type(member), dtype[name]
    if dtype.kind == "S":
        return bool(stored.get_strpad() != h5t.STR_SPACEPAD)
    return bool(stored == h5t.py_create(dtype, logical=True))


def _heap_type(dataset: Any) -> str:
    """What a variable-length dataset holds, as `Kind.heap` has it; "" if it is anything else."""
    if (held := h5py.check_vlen_dtype(dataset.dtype)) is None:
        return ""
    if held in (str, bytes):
        return "text"
    stored = dataset.id.get_type().get_super()
    held = stored.dtype
    numeric = held.kind in "biufc" and held.char not in "gG"
    return held.str if numeric and _is_direct(stored, held, ()) else ""
