"""Memory that several processes see."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from multiprocessing import context, reduction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import SciloadError

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Writable:
    """A base for objects that write to their arrays. Ray unpickles those into read-only memory."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            frozen = isinstance(value, np.ndarray) and not value.flags.writeable
            vars(self)[name] = value.copy() if frozen else value


class Mapping:
    """A file mapped into memory for as long as this object, or an array made of it, lives.

    Unlike ``mmap.mmap`` it holds no descriptor, so a user may keep any number of batches.
    """

    def __init__(self, fd: int, size: int, *, writable: bool, read_ahead: bool = True) -> None:
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        self.address: int = _libc.mmap(None, size, access, mmap.MAP_SHARED, fd, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False
        if not read_ahead:
            _libc.madvise(self.address, size, mmap.MADV_RANDOM)
        data = (self.address, not writable)
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 3}


class SharedMemory:
    """``size`` zeroed bytes that DataLoader workers share, however they were started.

    Pages cost nothing until written. A copy made by ordinary pickling starts afresh.
    """

    def __init__(self, size: int, inherited: Any = None) -> None:
        try:
            self.fd: int = inherited.detach() if inherited else _anonymous_file()
            weakref.finalize(self, os.close, self.fd).atexit = False
            if not inherited:
                os.ftruncate(self.fd, size)
            self.bytes: NDArray[np.uint8] = np.asarray(Mapping(self.fd, size, writable=True))
        except OSError as error:
            raise SciloadError(
                f"Cannot set aside {size:,} bytes of shared memory: {error.strerror}. "
                "Use a smaller batch or cache, or raise the limits on memory and open files."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        starting_worker = context.get_spawning_popen() is not None
        return SharedMemory, (
            len(self.bytes),
            reduction.DupFd(self.fd) if starting_worker else None,
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Exclude every other thread and process. The lock dies with a process that is killed."""
        with _thread_locks.setdefault(os.getpid(), threading.RLock()):
            fcntl.lockf(self.fd, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self.fd, fcntl.LOCK_UN)


_thread_locks: dict[int, threading.RLock] = {}  # by process, as a fork may inherit one that is held


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # memory that the size of /dev/shm does not limit
        return os.memfd_create("sciload")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
