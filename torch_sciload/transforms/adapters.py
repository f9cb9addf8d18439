"""Handing a dict of plain tensors to torchvision's v2 transforms."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..core.errors import UsageError
from .base import Transform, images, like, role_of


class ToTVTensors(Transform):
    """Mark a dict's outputs as ``tv_tensors``, uncopied, so that v2 moves them all together.

    Given plain tensors, v2 transforms the first and leaves its mask as it was.

    Args:
        images: The keys to mark as ``Image``, which v2 interpolates and recolours. By default
            ``"image"``, and every float output but a mask whose samples have two axes or more.
        masks: The keys to mark as ``Mask``, which v2 only moves. By default the other outputs
            whose samples have two axes or more.

    Example:
        >>> import torch
        >>> batch = {"image": torch.ones(2, 4, 4), "dq": torch.ones(2, 4, 4, dtype=torch.int16)}
        >>> [type(value).__name__ for value in ToTVTensors()(batch).values()]
        ['Image', 'Mask']
    """

    def __init__(
        self, images: str | Sequence[str] | None = None, masks: str | Sequence[str] | None = None
    ) -> None:
        super().__init__()
        self.images = [images] if isinstance(images, str) else images
        self.masks = [masks] if isinstance(masks, str) else masks

    def _run(self, batch: Any, lone: bool) -> Any:
        from torchvision import tv_tensors

        if not isinstance(batch, Mapping):
            raise UsageError(f"ToTVTensors needs a dict, but got a {type(batch).__name__}.")
        outputs, masks = dict(batch.items()), self.masks
        named = [*(self.images or ()), *(masks or ())]
        rest = [key for key in images(outputs, lone, least=2) if key not in named]
        pictures = self.images
        if pictures is None:
            pictures = [k for k in rest if k == "image" or outputs[k].dtype.is_floating_point]
            pictures = [k for k in pictures if role_of(k, outputs[k]) != "Mask"]
        masks = [key for key in rest if key not in pictures] if masks is None else masks
        for keys, mark in (pictures, tv_tensors.Image), (masks, tv_tensors.Mask):
            for key in keys:
                if not isinstance(outputs.get(key), Tensor):
                    raise UsageError(
                        f"ToTVTensors needs a dense tensor for {key!r}, and has "
                        f"{type(outputs.get(key)).__name__}. Check the keys; pad a RaggedBatch."
                    )
                if key in named or type(outputs[key]) is Tensor:
                    # Not mark(...), which would give a 2-D image another axis.
                    outputs[key] = outputs[key].as_subclass(mark)
        return like(batch, outputs)
