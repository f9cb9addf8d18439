"""Asking an fsspec store for a range of a file, or for a listing.

Over HTTP and S3 every reply says which bytes of which version it holds, and that is checked.
Libraries' errors may quote a URL or a key, so neither their text nor their chain is passed on.
"""

import math
import os
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from .errors import DataError, UsageError
from .files import FileKind, public
from .threads import WAITING_THREADS

T = TypeVar("T")

REQUESTS = WAITING_THREADS  # made at once
ATTEMPTS = 5
_FIRST_PAUSE_SECONDS = 0.2
_SILENCE_SECONDS = 60
_MOST_UNRANGED_BYTES = 256 << 20
_VERSION_KEYS = "generation", "ETag", "etag", "mtime", "modify", "last_modified", "created", "ino"

_systems: dict[tuple[int, str, str], Any] = {}  # by process: a fork must not use or close these


class Reply(NamedTuple):
    """Bytes from where they were asked for, and the size and version of their file."""

    data: bytes
    size: int
    version: str  # empty if the store has none


class _BadReply(Exception):
    """A reply that cannot be used, in words that are safe to show."""


class RemoteObject:
    """A file in any store that fsspec knows."""

    versioned = False  # whether each reply's version is fresh

    def __init__(self, system: Any, path: str, name: str) -> None:
        self._system, self._path, self._name = system, path, name
        self.concurrent = bool(system.async_impl)
        self._known = 0, ""

    def get(self, start: int, stop: int) -> Reply:
        """At least these bytes, or those up to the end of the file."""

        def attempt() -> Reply:
            reply = self._request(start, stop)
            if len(reply.data) < min(stop, reply.size) - start:
                raise _BadReply("its reply was cut short")
            return reply

        return _retried(attempt, self._name)

    def _request(self, start: int, stop: int) -> Reply:
        if not start:
            self._system.invalidate_cache(self._path)
            info = self._system.info(self._path)
            if info["type"] == "directory":
                raise IsADirectoryError
            version = " ".join(str(info[key]) for key in _VERSION_KEYS if key in info)
            self._known = int(info["size"]), version
        stop = min(stop, self._known[0])
        data = self._system.cat_file(self._path, start=start, end=stop) if stop else b""
        if len(data) > stop - start:
            raise _BadReply("it sent other bytes than were asked for")
        return Reply(data, *self._known)


class _HttpObject(RemoteObject):
    versioned = True

    def _request(self, start: int, stop: int) -> Reply:
        from fsspec.asyn import sync

        return sync(self._system.loop, self._ranged, start, stop)

    async def _ranged(self, start: int, stop: int) -> Reply:
        options = {**self._system.kwargs, "auto_decompress": False}
        ours = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        options["headers"] = {**options.get("headers", {}), **ours}
        session = await self._system.set_session()
        async with session.get(self._system.encode_url(self._path), **options) as response:
            if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return Reply(b"", 0, "")
            response.raise_for_status()
            headers = response.headers
            ranged = response.status == HTTPStatus.PARTIAL_CONTENT
            most, chunks = stop - start if ranged else _MOST_UNRANGED_BYTES, []
            async for chunk in response.content.iter_any():
                chunks.append(chunk)
                most -= len(chunk)
                if not ranged and (
                    most < 0 or (response.content_length or 0) > _MOST_UNRANGED_BYTES
                ):
                    raise DataError(
                        f"{self._name}: the server ignores Range, and the file has more than "
                        f"{_MOST_UNRANGED_BYTES:,} bytes. Put 'simplecache::' before the URL."
                    )
                if most < 0:
                    raise _BadReply("it sent more bytes than were asked for")
        data, version = b"".join(chunks), headers.get("ETag") or headers.get("Last-Modified", "")
        if ranged:
            return Reply(data, _size_in(headers.get("Content-Range", ""), start, data), version)
        if response.status != HTTPStatus.OK or "Content-Range" in headers:
            raise _BadReply(
                f"its reply, of status {response.status}, is neither a range nor a file"
            )
        return Reply(data[start:], len(data), version)


class _S3Object(_HttpObject):
    async def _ranged(self, start: int, stop: int) -> Reply:
        bucket, key, version = self._system.split_path(self._path)
        options = {"VersionId": version} if version else {}
        options |= {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
        try:
            response = await self._system._call_s3("get_object", **options, **self._system.req_kw)
        except OSError as error:
            if _status(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return Reply(b"", 0, "")
            raise
        try:
            data = await response["Body"].read()
        finally:
            response["Body"].close()
        if "ContentRange" not in response:
            return Reply(data[start:], len(data), response.get("ETag", ""))
        return Reply(
            data, _size_in(response["ContentRange"], start, data), response.get("ETag", "")
        )


def _size_in(content_range: str, start: int, data: bytes) -> int:
    """The file's size, from a Content-Range that must describe ``data`` at ``start``."""
    found = re.fullmatch(rf"bytes[ =]{start}-{start + len(data) - 1}/(\d{{1,18}})", content_range)
    if found is None or int(found[1]) < start + len(data):
        raise _BadReply("its reply was cut short, or was not of the range that was asked for")
    return int(found[1])


_KINDS = {"http": _HttpObject, "https": _HttpObject, "s3": _S3Object, "s3a": _S3Object}


def open_object(url: str, options: Mapping[str, Any]) -> RemoteObject:
    """The file at ``url``. Nothing is requested yet."""
    return _kind(url)(*_retried(lambda: _connect(url, options), public(url)), public(url))


def _kind(url: str) -> type[RemoteObject]:
    return _KINDS.get(url.partition("://")[0], RemoteObject)


def _connect(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """The file system of ``url``, and the path in it."""
    import fsspec

    kind, scheme = _kind(url), url.partition("://")[0]
    if kind is RemoteObject:
        return fsspec.core.url_to_fs(url, **options)
    # fsspec would make one for each thread, and each would keep its own connections.
    if (key := (os.getpid(), scheme, repr(options))) not in _systems:
        options = {**fsspec.config.conf.get(scheme, {}), "use_listings_cache": False, **options}
        if kind is _HttpObject:
            from aiohttp import ClientTimeout

            timeout = ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
            options["client_kwargs"] = {"timeout": timeout, **options.get("client_kwargs", {})}
        else:  # s3fs retries, and so do we, so botocore need not
            tuned = {"max_pool_connections": 2 * REQUESTS, "retries": {"max_attempts": 0}}
            options["config_kwargs"] = {**tuned, **options.get("config_kwargs", {})}
        system = fsspec.filesystem(scheme, skip_instance_cache=True, **options)
        fsspec.asyn.sync(system.loop, system.set_session)
        _systems.setdefault(key, system)
    return _systems[key], url if kind is _HttpObject else url.partition("://")[2]


def expand(url: str, kind: FileKind, options: Mapping[str, Any]) -> list[str]:
    """The URLs of the files that a file, a directory or a glob stands for, sorted."""
    pattern = url.partition("?")[0] if _kind(url) is not RemoteObject else url
    starred = re.search(r"[*\[]", re.sub(r"(?<=://)([^/]*@)?(\[[\d:a-f]*\])?", "", pattern))
    if not starred and (pattern.lower().endswith(kind.suffixes) or pattern != url):
        return [url]
    name = public(url)
    system, path = _retried(lambda: _connect(url, options), name)
    system.invalidate_cache()
    if starred:
        from fsspec.utils import glob_translate

        root = re.sub(r"[^/]*[*\[].*", "", path)
        rest = path[len(root) :]
        plain = unquote if _kind(url) is _HttpObject else str
        wanted = re.compile(glob_translate(plain(rest)))
        found = _walk(system, root, math.inf if "**" in rest else rest.count("/"), url)
        paths = [it for it in found if wanted.match(plain(it[len(root) :]))]
        paths = [it for it in paths if it.lower().endswith(kind.suffixes)] or paths
    else:
        info = _retried(lambda: system.info(path), name) if path else {"type": "directory"}
        if info["type"] != "directory" and info.get("mimetype") != "text/html":
            return [url]
        found = _walk(system, path, math.inf, url)
        paths = [it for it in found if it.lower().endswith(kind.suffixes)]
    # As on disk, hidden names are found only when they are asked for.
    paths = [it for it in paths if f"/{it}".count("/.") <= f"/{path}".count("/.")]
    before, _, after = url.rpartition(path) if path else url.partition("://")
    return sorted({before + "://" * (not path) + it + after.lstrip("/") for it in paths})


def _walk(system: Any, folder: str, depth: float, url: str) -> Iterator[str]:
    """The files under a folder. fsspec's own walk would leave out a folder that fails to list."""
    if _kind(url) is _S3Object and depth == math.inf:  # one flat listing, which hides no error
        yield from _retried(lambda: system.find(folder), public(url))
        return
    for entry in _retried(lambda: system.ls(folder, detail=True), public(url)):
        path = entry["name"].replace("/./", "/")
        base = path.rstrip("/")[len(folder.rstrip("/")) :].lstrip("/")
        if base in ("", "..") or (_kind(url) is _HttpObject and re.search("[?#]", base)):
            continue  # a web page's other links
        if entry["type"] != "directory":
            yield path
        elif depth and (not base.startswith(".") or "/." in url):
            yield from _walk(system, path, depth - 1, url)


def _retried(action: Callable[[], T], name: str) -> T:
    for attempt in range(ATTEMPTS):
        if attempt:  # unevenly, so that ranks do not come back together
            pause = _FIRST_PAUSE_SECONDS * 2 ** (attempt - 1)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
        try:
            return action()
        except DataError:
            raise
        except Exception as error:  # each store has errors of its own
            failure, passing = _explained(error, name)
        if not passing:
            break
    raise failure


def _status(error: BaseException | None) -> int:
    """The HTTP status behind an error of aiohttp or botocore, or 0."""
    if error is None:
        return 0
    if isinstance(reply := getattr(error, "response", None), dict):
        return reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return getattr(error, "status", None) or _status(error.__cause__)


def _explained(error: Exception, name: str) -> tuple[Exception, bool]:
    """Our error for a library's, and whether the fault may pass."""
    status, kind = _status(error), type(error).__name__
    cause = f"HTTP {status}" if status else str(error) if isinstance(error, _BadReply) else kind
    passing = status >= 500 or status in (408, 429)
    if isinstance(error, ImportError):
        remedy = "Install torch-sciload[remote], torch-sciload[s3], or its fsspec package."
        return UsageError(f"{name}: a package for this store is missing ({error}). {remedy}"), False
    if not passing:
        if status in (401, 403) or isinstance(error, PermissionError) or "Credentials" in kind:
            remedy = "Give credentials in storage_options, or {'anon': True} for a public bucket."
            return DataError(f"{name}: access is denied ({cause}). {remedy}"), False
        missing = FileNotFoundError | IsADirectoryError | KeyError
        if status in (404, 410) or (isinstance(error, missing) and not error.__cause__):
            return DataError(f"{name}: no such file ({cause}). Check the URL."), False
        if status or (isinstance(error, ValueError | TypeError) and not isinstance(error, OSError)):
            remedy = "Check the URL's protocol, and storage_options."
            return (DataError if status else UsageError)(
                f"{name}: refused ({cause}). {remedy}"
            ), False
    remedy = "Check the URL, the network and the server, then try again."
    return DataError(f"{name}: the store failed {ATTEMPTS} times ({cause}). {remedy}"), True
