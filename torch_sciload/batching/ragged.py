"""A batch whose samples differ in shape."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from torch.utils import _pytree

from ..core import tensors as memory
from ..core.errors import BatchError
from . import padding
from .transfer import portable

_FORM = operator.attrgetter("__class__", "dtype", "ndim", "device")

Out = TypeVar("Out", bound="Tensor | RaggedBatch | Sequence[Tensor]")


class RaggedBatch:
    """Tensors of one dtype, ndim and device, each with its own shape.

    Indexing and iteration give views. The samples may or may not lie in one buffer.

    Example:
        >>> batch = RaggedBatch([torch.ones(2), torch.ones(3)])
        >>> batch
        RaggedBatch(2 samples, shape=(2..3,), dtype=float32, device=cpu)
        >>> batch.pad(-1)
        tensor([[ 1.,  1., -1.],
                [ 1.,  1.,  1.]])
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._flat: Tensor | None = None  # the buffer, when the samples fill one in order
        if not self._tensors:
            raise BatchError("A RaggedBatch takes its dtype from its samples: give at least one.")
        first = self._tensors[0]
        with contextlib.suppress(AttributeError):
            if type(first) is Tensor and len(set(map(_FORM, self._tensors))) == 1:
                return
        for i, tensor in enumerate(self._tensors):
            if not isinstance(tensor, Tensor):
                raise BatchError(f"Sample {i} is a {type(tensor).__name__}. Make it a tensor.")
            for trait in "dtype", "ndim", "device":
                if getattr(tensor, trait) != getattr(first, trait):
                    raise BatchError(
                        f"A RaggedBatch has one {trait}, but sample {i} has "
                        f"{getattr(tensor, trait)} and sample 0 has {getattr(first, trait)}. "
                        "Make them agree first."
                    )

    @property
    def shapes(self) -> list[torch.Size]:
        """Each sample's shape."""
        return [tensor.shape for tensor in self._tensors]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of every sample."""
        return self._tensors[0].dtype

    @property
    def ndim(self) -> int:
        """The number of axes of one sample."""
        return self._tensors[0].ndim

    @property
    def device(self) -> torch.device:
        """The device of every sample."""
        return self._tensors[0].device

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._tensors)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> "RaggedBatch": ...
    def __getitem__(self, index: int | slice) -> "Tensor | RaggedBatch":
        if isinstance(index, slice):
            return RaggedBatch(self._tensors[index])
        return self._tensors[index]

    def __repr__(self) -> str:
        spans = [f"{min(n)}..{max(n)}" if min(n) < max(n) else str(n[0]) for n in zip(*self.shapes)]
        shape = ", ".join(spans) + "," * (self.ndim == 1)
        dtype = str(self.dtype).removeprefix("torch.")
        return (
            f"RaggedBatch({len(self)} samples, shape=({shape}), dtype={dtype}, "
            f"device={self.device})"
        )

    def to(self, *args: Any, **kwargs: Any) -> "RaggedBatch":
        """Like ``Tensor.to``, in one transfer."""
        probe = self._tensors[0].new_empty(0)
        if probe.to(*args, **kwargs) is probe:
            return self
        return _unflatten(self._packed().to(*args, **kwargs), self.shapes)

    def pin_memory(self) -> "RaggedBatch":
        """A copy in page-locked memory, from which a GPU can read while the program goes on."""
        return _unflatten(self._packed().pin_memory(), self.shapes)

    def is_pinned(self) -> bool:
        """Whether every sample is in page-locked memory."""
        return all(tensor.is_pinned() for tensor in self._tensors)

    def record_stream(self, stream: Any) -> None:
        """Like ``Tensor.record_stream``: keep the memory until ``stream`` has done with it."""
        for tensor in self._tensors if self._flat is None else [self._flat]:
            tensor.record_stream(stream)

    def stack(self) -> Tensor:
        """The samples as one ``(N, *shape)`` tensor. They must have one shape."""
        shapes = self.shapes
        for i, shape in enumerate(shapes):
            if shape != shapes[0]:
                raise BatchError(
                    f"Cannot stack: sample {i} has shape {tuple(shape)} but sample 0 has "
                    f"shape {tuple(shapes[0])}. Use pad()."
                )
        return self._packed().view(len(self), *shapes[0])

    def pad(self, fill: complex = 0) -> Tensor:
        """An ``(N, *largest shape)`` tensor with each sample at its start, and ``fill`` after."""
        return padding.pad(self._tensors, fill)

    def mask(self) -> Tensor:
        """A bool tensor of the shape that `pad` gives, true where it holds a sample's value."""
        return padding.mask(self.shapes, self.device)

    def copy_to(self, out: Out) -> Out:
        """Copy the samples into ``out``, which has their dtype, and return it.

        Args:
            out: An ``(N, *shape)`` tensor, or a RaggedBatch or list with this batch's shapes, or
                a 1-D tensor of the total length, which takes the samples end to end.
        """
        targets: Any = out
        if isinstance(out, Tensor) and out.shape == (sum(s.numel() for s in self.shapes),):
            targets = _unflatten(out, self.shapes)
        if len(targets) != len(self):
            raise BatchError(f"out has room for {len(targets)} samples, not {len(self)}.")
        for i, tensor in enumerate(self._tensors):
            if (targets[i].shape, targets[i].dtype) != (tensor.shape, tensor.dtype):
                raise BatchError(
                    f"Sample {i} is {tensor.dtype} {tuple(tensor.shape)} but its place in out is "
                    f"{targets[i].dtype} {tuple(targets[i].shape)}. Give an out that matches."
                )
        for i, tensor in enumerate(self._tensors):
            targets[i].copy_(tensor)
        return out

    def unsafe_flat_buffer(self) -> Tensor:
        """The 1-D tensor in which the samples lie end to end, uncopied.

        Raises:
            BatchError: They do not lie so. No operation promises that they will.
        """
        first = self._tensors[0]
        storage, offset = first.untyped_storage().data_ptr(), int(first.storage_offset())
        for tensor in self._tensors:
            place = tensor.untyped_storage().data_ptr(), tensor.storage_offset()
            if place != (storage, offset) or not tensor.is_contiguous():
                raise BatchError("This RaggedBatch is not one contiguous buffer. Use copy_to().")
            offset += tensor.numel()
        return first.as_strided((offset - int(first.storage_offset()),), (1,))

    def _packed(self) -> Tensor:
        if self._flat is not None and all(t.is_contiguous() for t in self._tensors):
            return self._flat
        pieces = [tensor.reshape(-1) for tensor in self._tensors]
        if torch.compiler.is_compiling() or any(piece.requires_grad for piece in pieces):
            return torch.cat(pieces)
        flat = memory.empty((sum(map(len, pieces)),), self.dtype, self.device)
        return torch.cat(pieces, out=flat)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unflatten, (self._packed(), self.shapes)


def _unflatten(flat: Tensor, shapes: Sequence[torch.Size]) -> RaggedBatch:
    pieces, start = [], 0
    for shape in shapes:
        pieces.append(flat[start : start + shape.numel()].view(shape))
        start += shape.numel()
    batch = RaggedBatch(pieces)
    batch._flat = flat
    return batch


def _from_leaves(leaves: Iterable[Any], _: None) -> RaggedBatch:
    batch = RaggedBatch.__new__(RaggedBatch)  # tree_map may put anything in a tensor's place
    batch._tensors, batch._flat = list(leaves), None
    return batch


ForkingPickler.register(RaggedBatch, lambda it: (_unflatten, (portable(it._packed()), it.shapes)))
_pytree.register_pytree_node(
    RaggedBatch,
    lambda batch: (list(batch), None),
    _from_leaves,
    serialized_type_name="torch_sciload.RaggedBatch",
    flatten_with_keys_fn=lambda batch: (
        [(_pytree.SequenceKey(i), tensor) for i, tensor in enumerate(batch)],
        None,
    ),
)
