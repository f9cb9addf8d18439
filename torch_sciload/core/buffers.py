"""Memory for batches. Faulting in fresh pages costs as much as reading, so blocks are reused.

A block is lent as a new array. Every view and tensor made of that array keeps it alive, so the
block comes back only when nothing can reach it. In a DataLoader worker blocks are shared memory,
and one that was sent stays out until the receiving process has let go of it too.
"""

import contextlib
import math
import os
import weakref
from multiprocessing import reduction
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from torch.utils.data import get_worker_info

from .shared import Mapping, SharedMemory

SMALL_BYTES = 1 << 17  # below this, malloc reuses memory well and a pipe beats shared memory
SPARE_BYTES = 32 << 20
_MOST_BLOCKS = 48
_ALIGN = 64


class _Block:
    def __init__(self, size: int, shared: bool) -> None:
        self.size = size
        self.shared = SharedMemory(size + _ALIGN) if shared else None
        # The byte before the data is 1 while another process holds the block.
        self.memory = self.shared.bytes if self.shared else np.empty(size + _ALIGN, np.uint8)
        start = _ALIGN - self.memory.ctypes.data % _ALIGN
        self.away = self.memory[start - 1 : start]
        self.away[0] = 0
        self.address = self.memory.ctypes.data + start
        self.data = self.memory[start : start + size].data


_returned: list[_Block] = []  # changed by single list operations only: finalizers may run anywhere
_lent: dict[int, _Block] = {}  # shared blocks, by address


def _forget_blocks() -> None:
    _returned.clear()
    _lent.clear()


os.register_at_fork(after_in_child=_forget_blocks)


def empty(shape: tuple[int, ...], dtype: DTypeLike, *, scratch: bool = False) -> NDArray[Any]:
    """Like ``np.empty``, from warm memory. A ``scratch`` array never leaves this process."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < SMALL_BYTES:
        return np.empty(shape, dtype)
    block = _take(size, shared=not scratch and get_worker_info() is not None)
    loan = np.frombuffer(block.data, np.uint8, size)
    weakref.finalize(loan, _give_back, block, os.getpid()).atexit = False
    if block.shared:
        _lent[block.address] = block
    return loan.view(dtype).reshape(shape)


def _take(size: int, shared: bool) -> _Block:
    for block in _returned[::-1]:
        if size <= block.size <= 2 * size and shared == bool(block.shared) and not block.away[0]:
            with contextlib.suppress(ValueError):  # another thread was first
                _returned.remove(block)
                return block
    _trim(SPARE_BYTES)
    return _Block(size, shared)


def _give_back(block: _Block, owner: int) -> None:
    if owner == os.getpid():
        _lent.pop(block.address, None)
        _returned.append(block)
        # Enough for the next batch, when it has a few outputs as large as the largest.
        _trim(SPARE_BYTES + 3 * max((other.size for other in _returned[:]), default=0))


def _trim(keep: int) -> None:
    for age, block in enumerate(_returned[::-1]):
        idle = not block.away[0]
        keep -= block.size * idle
        if (idle and keep < 0) or age >= _MOST_BLOCKS:
            with contextlib.suppress(ValueError):
                _returned.remove(block)


def send(address: int) -> tuple[Any, int] | None:
    """A ticket with which another process can `receive` the shared block at ``address``, once."""
    block = _lent.pop(address, None)
    if block is None or block.shared is None:
        return None
    block.away[0] = 1
    return reduction.DupFd(block.shared.fd), len(block.memory)


def receive(ticket: tuple[Any, int]) -> NDArray[np.uint8]:
    """The bytes of a block that was sent. Its sender may reuse it once they are unreachable."""
    fd = ticket[0].detach()
    try:
        memory = np.asarray(Mapping(fd, ticket[1], writable=True))
    finally:
        os.close(fd)
    loan = np.frombuffer(memory[_ALIGN:].data, np.uint8)
    weakref.finalize(loan, _release, memory, os.getpid()).atexit = False
    return loan


def _release(memory: NDArray[np.uint8], owner: int) -> None:
    if owner == os.getpid():
        memory[_ALIGN - 1] = 0
