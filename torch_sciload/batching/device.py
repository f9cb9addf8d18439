"""Reading batches ahead of the training loop, and putting them on its device."""

import atexit
import copy
import dataclasses
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UsageError
from .neighbors import NeighborBatchSampler
from .ragged import RaggedBatch

_PATIENCE_SECONDS = 2  # how long leaving a loop waits for the read that is under way


class DeviceLoader:
    """Wraps any loader: reads ahead on a thread, moves each batch to a device, and transforms it.

    Tensors and `RaggedBatch`es keep their shapes and dtypes, within dicts, lists, tuples and
    dataclasses. For CUDA they are pinned and copied on a side stream. ``len`` and attributes such
    as ``dataset`` and ``sampler`` are the loader's.

    If the loader has ``state_dict`` and ``load_state_dict``, or its batch sampler is a
    `NeighborBatchSampler`, so has this. The state resumes after the last batch that was yielded.

    Args:
        loader: Any iterable of batches.
        device: By default the accelerator, or the CPU if there is none.
        transform: Called on each batch as it is yielded, on the loop's own thread and stream.
            An ``nn.Module`` is moved to the device.
        prefetch: How many batches to read ahead. With 0 there is no thread, and nor is there for
            a loader that Accelerate has prepared.

    Example:
        >>> list(DeviceLoader([torch.ones(2)], "cpu", transform=torch.neg))
        [tensor([-1., -1.])]
    """

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device | str | int | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        prefetch: int = 2,
    ) -> None:
        if not isinstance(prefetch, int | np.integer) or prefetch < 0:
            raise UsageError(f"prefetch is {prefetch!r}. Give a number of batches, 0 or more.")
        if transform is not None and not callable(transform):
            raise UsageError(f"transform is {transform!r}. Give a function or an nn.Sequential.")
        self.loader, self.transform, self.prefetch = loader, transform, prefetch
        self.device = _usable(device)
        if isinstance(transform, torch.nn.Module):
            transform.to(self.device)
        self._progress = _Progress(loader)
        self._side_stream: Any = None  # kept, as torch caches device memory by stream
        if self._progress.keeper is not None:  # Lightning checkpoints whatever has these names
            self.state_dict = self._progress.state_dict
            self.load_state_dict = self._progress.load_state_dict

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):
            raise AttributeError(
                f"This DeviceLoader has no {name}, as its loader cannot resume. Wrap torchdata's "
                "StatefulDataLoader, or a DataLoader whose batch_sampler is a NeighborBatchSampler."
            )
        if name.startswith("_") or name == "loader":
            raise AttributeError(f"'DeviceLoader' object has no attribute {name!r}")
        return getattr(self.loader, name)

    def __repr__(self) -> str:
        return (
            f"DeviceLoader({type(self.loader).__name__}, '{self.device}', "
            f"transform={self.transform!r}, prefetch={self.prefetch})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        options = {"transform": self.transform, "prefetch": self.prefetch}
        return type(self), (self.loader, self.device), options

    def __iter__(self) -> Iterator[Any]:
        progress = self._progress
        # A DataLoader with persistent workers, or with state, has one iterator for all its passes.
        progress.settle(everyone=getattr(self.loader, "_iterator", None) is not None)
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        # Accelerate trims metrics and steps the optimizer as soon as its last batch has been read.
        depth = 0 if hasattr(self.loader, "end_of_dataloader") else self.prefetch
        reader = _Reader(self._staged(), depth, stream)
        progress.readers.add(reader)
        try:
            for batch, state in reader:
                batch = _map(self._hand_over, batch)
                if self.transform is not None:
                    batch = self.transform(batch)
                progress.state = state
                yield batch
            progress.state = None
        finally:
            reader.stop(_PATIENCE_SECONDS)

    def _staged(self) -> Iterator[tuple[Any, Any]]:
        """Each batch, and the state that resumes after it."""
        for count, batch in enumerate(self.loader, 1):
            state = self._progress.snapshot(count)
            yield self._upload(batch) if self.device.type == "cuda" else batch, state

    def _upload(self, batch: Any) -> Any:
        def start(value: Any) -> Any:
            if _strided(value) and value.device.type == "cpu":
                if isinstance(value, Tensor) and 0 in value.stride():
                    value = value.contiguous()  # an expanded tensor cannot be pinned
                return value.pin_memory().to(self.device, non_blocking=True)
            return value

        if self._side_stream is None:
            self._side_stream = torch.cuda.Stream(self.device)
        with torch.cuda.stream(self._side_stream):
            uploaded = _map(start, batch)
        # Waiting here, asleep, makes the copy good on any stream, and lets the loader use the
        # batch's memory again even if it was pinned already.
        done = torch.cuda.Event(blocking=True)
        done.record(self._side_stream)
        done.synchronize()
        return uploaded

    def _hand_over(self, value: Any) -> Any:
        value = value.to(self.device)
        if self.device.type == "cuda" and _strided(value):
            # Or the side stream would get the memory back while the loop's work is queued.
            value.record_stream(torch.cuda.current_stream(self.device))
        return value


class _Progress:
    """Where the loop has got to, which is behind where the loader has."""

    def __init__(self, loader: Any) -> None:
        self.keeper: Any = None
        sampler = getattr(loader, "batch_sampler", None)
        inner = getattr(loader, "base_dataloader", loader)  # Accelerate's all claim to have state
        if hasattr(inner, "state_dict") and hasattr(inner, "load_state_dict"):
            self.keeper = loader
        elif inner is loader and isinstance(sampler, NeighborBatchSampler):
            self.keeper = sampler
        self.state: Any = None  # None when nothing has been read ahead
        self.readers: weakref.WeakSet[_Reader] = weakref.WeakSet()

    def snapshot(self, count: int) -> Any:
        if isinstance(self.keeper, NeighborBatchSampler):  # workers draw from it ahead of us
            return self.keeper.state_dict(consumed=count)
        return None if self.keeper is None else copy.deepcopy(self.keeper.state_dict())

    def settle(self, everyone: bool) -> None:
        """Wait until abandoned passes, or all passes, have let go of the loader."""
        for reader in list(self.readers):
            if everyone or reader.stopped:
                reader.stop(None)

    def state_dict(self) -> Any:
        """A state that resumes after the last batch that was yielded."""
        return self.keeper.state_dict() if self.state is None else copy.deepcopy(self.state)

    def load_state_dict(self, state: Any) -> None:
        """Make the next pass resume from ``state``."""
        self.settle(everyone=True)
        self.keeper.load_state_dict(state)
        self.state = None


class _Reader:
    """One pass over ``items``, kept up to ``depth`` ahead by a thread on the loop's CUDA stream."""

    def __init__(self, items: Iterator[Any], depth: int, stream: Any) -> None:
        self.stopped = False
        self._items, self._depth, self._stream = items, depth, stream
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()  # a token for each free place
        self._thread: threading.Thread | None = None

    def __iter__(self) -> "_Reader":
        return self

    def __next__(self) -> Any:
        if self.stopped:
            raise UsageError("A newer pass has taken over this loader. Make one pass at a time.")
        if self._thread is not None:
            item = self._ready.get()
            self._room.put(None)
            if isinstance(item, BaseException):
                try:
                    raise item
                finally:
                    del item  # or the traceback would hold this frame, and the frame the error
            return item
        # The first is read here: it starts workers and draws seeds, which must not race the loop.
        item = next(self._items)
        if self._depth:
            for _ in range(self._depth):
                self._room.put(None)
            thread = threading.Thread(target=self._work, name="sciload-prefetch", daemon=True)
            thread.start()
            self._thread = thread
            atexit.register(self.stop, _PATIENCE_SECONDS)  # a thread left inside torch aborts
        return item

    def _work(self) -> None:
        try:
            if self._stream is not None:  # a new thread is on device 0, and would take memory there
                torch.cuda.set_device(self._stream.device)
                torch.cuda.set_stream(self._stream)
            while self._room.get() is None and not self.stopped:
                self._ready.put(next(self._items))
        except BaseException as error:  # StopIteration too
            self._ready.put(error)
        finally:
            self._items = iter(())  # which ends a DataLoader's workers

    def stop(self, seconds: float | None) -> None:
        """Read no more, and wait up to ``seconds`` for the read that is under way."""
        self.stopped = True
        self._room.put(None)
        atexit.unregister(self.stop)
        if self._thread not in (None, threading.current_thread()):  # garbage is freed anywhere
            self._thread.join(seconds)
        self._ready = queue.SimpleQueue()


def _usable(device: torch.device | str | int | None) -> torch.device:
    """The device with its index, which a new thread would otherwise take to be 0."""
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UsageError(
            f"Cannot use the device {device!r}: {str(error).splitlines()[0]} "
            "Leave device out to take the accelerator if there is one, and the CPU if not."
        ) from error


def _strided(value: Any) -> bool:
    dense = isinstance(value, Tensor) and value.layout is torch.strided
    return dense or isinstance(value, RaggedBatch)


def _map(function: Callable[[Any], Any], batch: Any) -> Any:
    """``batch`` with ``function`` applied to each part that has a ``to(device)``."""
    if hasattr(batch, "to") and not isinstance(batch, np.ndarray):  # astropy's `to` takes a unit
        return function(batch)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: _map(function, value) for key, value in batch.items()})
        return moved
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))([_map(function, part) for part in batch])
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields, batch = dataclasses.fields(batch), copy.copy(batch)
        for field in fields:  # past `frozen`, and without running __post_init__ again
            object.__setattr__(batch, field.name, _map(function, getattr(batch, field.name)))
    return batch
