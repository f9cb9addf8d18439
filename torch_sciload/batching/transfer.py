"""How a batch crosses from a DataLoader worker to the training process.

torch would copy each tensor into new shared memory. Ours are there already, in blocks that the
worker uses again, and small ones are cheaper to send through the pipe.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import buffers


class Parcel(dict[Any, Any]):
    """A batch made in a worker. It arrives as a plain dict."""


class _Packed:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        tensor = self.tensor
        if tensor.nbytes < buffers.SMALL_BYTES:
            payload: Any = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        elif (payload := buffers.send(tensor.data_ptr())) is None:
            return _unchanged, (tensor,)
        return _unpack, (payload, tensor.dtype, tensor.shape)


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _unpack(payload: Any, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    inline = isinstance(payload, bytes)
    data = np.frombuffer(payload, np.uint8).copy() if inline else buffers.receive(payload)
    return torch.from_numpy(data[: shape.numel() * dtype.itemsize]).view(dtype).view(shape)


def portable(value: Any) -> Any:
    """What to pickle in place of ``value`` for another process, which unpickles ``value``."""
    plain = type(value) is Tensor and value.is_cpu and value.layout is torch.strided
    if plain and value.numel() and value.is_contiguous() and not value.requires_grad:
        return _Packed(value)
    return value


ForkingPickler.register(Parcel, lambda it: (dict, ([(k, portable(v)) for k, v in it.items()],)))
