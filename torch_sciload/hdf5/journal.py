"""The index on disk: for each source file and question, a journal of answers in the user's cache.

Answers are only ever appended, whole, by one write. Each has a checksum that covers its source's
stamp, so one that is torn, damaged or out of date is as good as absent. Writers need no lock.
"""

import contextlib
import hashlib
import json
import os
import struct
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import platformdirs

from ..core.files import FileList
from ..core.source import Source
from .files import is_versioned

_HEAD = struct.Struct("=4s8sIq")  # the mark, the version's digest, the body's checksum and size
_MARK = b"\x89SL4"  # to be changed with the meaning of any answer
_TICK_NS = 10_000_000  # two writes this close may leave a file with the same mtime


def folder() -> str:
    """Where journals are kept."""
    root = os.environ.get("SCILOAD_CACHE_DIR") or platformdirs.user_cache_dir("torch-sciload")
    return os.path.join(os.path.expanduser(root), "hdf5")


def is_writable() -> bool:
    """Whether journals can be made."""
    with contextlib.suppress(OSError):
        os.makedirs(folder(), exist_ok=True)
    return os.access(folder(), os.W_OK)


def remembered(
    files: FileList, file: int, question: str, ask: Callable[[Source], tuple[Any, bool]]
) -> Any:
    """The answer to a question about a file, as JSON holds it, so that later runs open no HDF5.

    ``ask`` gives the answer and whether it rests on that file alone.
    """
    with files.open(file) as source:
        journal = Journal(source, files.location(file), question)
        for entry in journal.read():
            return json.loads(entry)
        answer, lasting = ask(source)
    entry = json.dumps(answer).encode()
    journal.append([entry] * lasting)
    return json.loads(entry)


class Journal:
    """The entries about one version of one file. A cache that cannot be used looks empty."""

    __slots__ = ("_end", "_path", "_version", "stamp", "versioned")

    def __init__(self, source: Source, location: str, question: str) -> None:
        subject = _MARK + os.fsencode(location) + question.encode()
        name = hashlib.blake2b(subject, digest_size=16).hexdigest()
        self.versioned = is_versioned(source)
        self._path = os.path.join(folder(), name[:2], name[2:]) if self.versioned else ""
        self._version = hashlib.blake2b(f"{name}{source.stamp}".encode(), digest_size=8).digest()
        self.stamp, self._end = source.stamp, 0
        if 0 <= (age := time.time_ns() - source.stamp[1]) < _TICK_NS:
            time.sleep((_TICK_NS - age) / 1e9)  # so that a later write must change the stamp

    def read(self) -> list[bytes]:
        """The good entries that others have added since the last call. It drops any bad ones."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                start = file.seek(self._end if self._end <= file.seek(0, os.SEEK_END) else 0)
                data = file.readall()
        except OSError:
            return []
        entries, at, clean, seed = [], 0, True, zlib.crc32(self._version)
        while (body := at + _HEAD.size) <= len(data):
            mark, version, checksum, size = _HEAD.unpack_from(data, at)
            ours = mark == _MARK and version == self._version
            entry = data[body : body + size] if ours and 0 < size <= len(data) - body else b""
            if entry and zlib.crc32(entry, seed) == checksum:
                entries.append(entry)
                at = body + size
                continue
            following = data.find(_MARK + self._version, at + 1)
            if following < 0 and ours and size > len(data) - body:
                break  # perhaps it is being written just now
            at, clean = len(data) if following < 0 else following, False
        self._end = start + at if clean else 0
        if not clean and start:
            return self.read()
        if not clean:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
                self.append(entries)
        return entries

    def append(self, entries: Sequence[bytes]) -> None:
        """Add entries, none of them empty."""
        if not entries or not self._path:
            return
        seed = zlib.crc32(self._version)
        data = b"".join(
            _HEAD.pack(_MARK, self._version, zlib.crc32(entry, seed), len(entry)) + entry
            for entry in entries
        )
        with contextlib.suppress(OSError):
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            try:
                handle = os.open(self._path, flags, 0o600)
            except FileNotFoundError:
                os.makedirs(os.path.dirname(self._path), exist_ok=True)
                handle = os.open(self._path, flags, 0o600)
            try:
                written, end = os.write(handle, data), os.lseek(handle, 0, os.SEEK_CUR)
                if written == len(data) == end - self._end:
                    self._end = end
            finally:
                os.close(handle)
