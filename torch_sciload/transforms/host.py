"""Handing CPU tensors to kernels.

Every transform is written in torch ops, which any device, autograd and compilers can run. On the
CPU those make several passes over the batch, so where `on_host` allows, a kernel stands in.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core import tensors, threads

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def on_host(*values: Any) -> bool:
    """Whether a kernel may read these tensors and arrays: on the CPU, with nothing tracing them."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return False
    if torch._C._are_functorch_transforms_active():
        return False
    for t in values:
        if type(t) is np.ndarray:
            continue
        if type(t) is not Tensor or not (t.is_cpu and t.numel()) or t.dtype.is_complex:
            return False
        if t.is_neg() or (t.requires_grad and torch.is_grad_enabled()):
            return False
    return True


def launch(work: Callable[..., object], count: int, nbytes: int, *arguments: Any) -> None:
    """Share ``count`` items among torch's number of threads: ``work(first, last, *arguments)``."""
    if nbytes < 2 * threads.PIECE_BYTES or (workers := torch.get_num_threads()) == 1:
        work(0, count, *arguments)
    else:
        pieces = threads.split(count, nbytes, workers)
        threads.run(lambda piece: work(piece.start, piece.stop, *arguments), pieces, workers)


def array(tensor: Tensor) -> NDArray[Any]:
    """A tensor's values, in order. Kernels have no 16-bit floats, so those become float32."""
    dtype = torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype
    if dtype != tensor.dtype or not tensor.is_contiguous():
        tensor = empty(tensor.shape, dtype).copy_(tensor)
    return tensor.numpy()


def words(tensor: Tensor) -> NDArray[Any]:
    """A tensor's bits, for a kernel that only moves them: one is compiled for each width."""
    return array(tensor.view(_WORDS[tensor.itemsize]))


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Room for a result. Recycling a block takes longer than it saves on one sample."""
    if math.prod(shape) * dtype.itemsize < threads.PIECE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return tensors.empty(tuple(shape), dtype)


def floats_like(tensor: Tensor) -> Tensor:
    """Room for the result of arithmetic on ``tensor``: float32, unless it is float64."""
    return empty(tensor.shape, torch.float64 if tensor.dtype == torch.float64 else torch.float32)
