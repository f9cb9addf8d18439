"""What every module shares: finding its tensors in whatever it is given, and putting them back."""

import inspect
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..batching.ragged import RaggedBatch
from ..core.errors import UsageError
from ..core.samples import IN_SAMPLE_TRANSFORM, Sample, SampleTuple
from .layout import Batch, sample_layout

Keys = str | Sequence[Hashable] | None


class Part(NamedTuple):
    """One output that a module is to transform."""

    key: Any
    data: Batch  # always has the batch axis
    layout: str | None
    mark: str | None  # the name of its tv_tensors type


class Transform(nn.Module):
    """Base of the modules. Each takes a tensor, a RaggedBatch, a dict or several tensors.

    A subclass defines `transform`, or `transform_all` if its outputs must be treated together.

    Args:
        keys: The outputs of a dict to transform. The default is ``"image"``, or else the only
            image; a module that moves pixels takes every image, so that masks stay aligned.
        layout: A letter for each axis of one sample: W, HW or CHW by default. Outputs with fewer
            axes than the layout lack its C, or have the default.
    """

    moves_pixels = False

    def __init__(self, keys: Keys = None, layout: str | None = None) -> None:
        super().__init__()
        if not isinstance(keys, Iterable | None):
            raise UsageError(f"keys={keys!r} must list outputs. Give other options by name: p=0.5.")
        self.keys = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
        if self.keys is not None and not 0 < len(self.keys) == len(set(self.keys)):
            raise UsageError(f"keys={keys!r} must name at least one output, and each once.")
        self.layout = layout if layout is None else sample_layout(layout, len(layout))

    def transform(self, part: Part) -> Batch:
        """The new value of one output."""
        raise NotImplementedError

    def transform_all(self, parts: list[Part]) -> dict[Any, Batch]:
        """The new value of each output, and any outputs to add."""
        return {part.key: self.transform(part) for part in parts}

    def forward(self, *inputs: Any) -> Any:
        """Transform a batch, or the sample that a dataset passes to its ``transform=``."""
        batch = inputs[0] if len(inputs) == 1 else inputs
        lone = not torch.compiler.is_compiling() and IN_SAMPLE_TRANSFORM.get()
        return self._run(batch, lone or isinstance(batch, (Sample, SampleTuple)))

    def per_sample(self, sample: Any) -> Any:
        """Transform one sample, which has no batch axis: for use in a Dataset of your own."""
        return self._run(sample, True)

    def extra_repr(self) -> str:
        options = inspect.signature(type(self).__init__).parameters.values()
        values = [(option, getattr(self, option.name, None)) for option in options]
        return ", ".join(
            f"{option.name}={value!r}"
            for option, value in values
            if value is not None and repr(value) != repr(option.default)
        )

    def _run(self, batch: Any, lone: bool) -> Any:
        bare = isinstance(batch, (Tensor, RaggedBatch))
        if bare:
            outputs = chosen = {self.keys[0] if self.keys else "image": batch}
        else:
            outputs = as_outputs(batch)
            chosen = {key: outputs[key] for key in self._choose(outputs, lone)}
        top = max([_rank(value, False) for value in chosen.values()])
        if lone and self.layout is not None and top == len(self.layout):
            lone = False  # the caller has added a batch axis
        if top + lone == 0:
            raise UsageError(f"{type(self).__name__} needs a batch of arrays, not of numbers.")
        if self.layout is not None:
            sample_layout(self.layout, top + lone)

        parts = [self._part(key, value, lone) for key, value in chosen.items()]
        for key, data in self.transform_all(parts).items():
            if key in outputs and key not in chosen:
                raise UsageError(f"The batch already has an output {key!r}. Choose another name.")
            result = data[0] if lone else data
            marked = key in chosen and tv_mark(chosen[key]) and isinstance(result, Tensor)
            outputs[key] = result.as_subclass(type(chosen[key])) if marked else result  # type: ignore[union-attr]
        if bare and len(outputs) == 1:
            return outputs[parts[0].key]
        return like(batch, outputs)

    def _choose(self, outputs: dict[Any, Any], lone: bool) -> list[Any]:
        name = type(self).__name__
        if self.moves_pixels and any(tv_mark(v) in _COORDINATES for v in outputs.values()):
            raise UsageError(f"{name} cannot move boxes or key points. Use torchvision's own.")
        if self.keys is not None:
            for key in self.keys:
                if _rank(outputs.get(key), lone) < 1:
                    raise UsageError(
                        f"{name} was given the key {key!r}, but the outputs that hold arrays are "
                        f"{[k for k, value in outputs.items() if _rank(value, lone) > 0]}."
                    )
            return self.keys
        found = images(outputs, lone, 2) or images(outputs, lone, 1)
        if not self.moves_pixels:
            found = [key for key in found if not _is_mask(outputs[key])]
            found = ["image"] if _rank(outputs.get("image"), lone) > 0 else found
        alike = self.moves_pixels and found and _rank(outputs[found[0]], lone) > 1
        if len(found) != 1 and not alike:
            raise UsageError(
                f"{name} cannot tell which of {found or list(outputs)} to transform. "
                "List them in keys=."
            )
        return found

    def _part(self, key: Any, value: Batch, lone: bool) -> Part:
        layout, rank, mark = self.layout, _rank(value, lone), tv_mark(value)
        if layout is not None and rank < len(layout):
            layout = layout.replace("C", "")
            layout = layout if len(layout) == rank else None
        if lone and isinstance(value, RaggedBatch):
            raise UsageError(f"{key!r} is a RaggedBatch inside one sample. Transform the batch.")
        if isinstance(value, Tensor):
            value = value.as_subclass(Tensor) if mark else value
            value = value[None] if lone else value
        return Part(key, value, layout, mark)


_COORDINATES = ("BoundingBoxes", "KeyPoints")


def _rank(value: Any, lone: bool) -> int:
    """The number of axes of one sample; negative for what is no tensor."""
    if isinstance(value, RaggedBatch):
        return value.ndim
    return value.ndim - (not lone) if isinstance(value, Tensor) else -2


def _is_mask(value: Batch) -> bool:
    return value.dtype == torch.bool or tv_mark(value) == "Mask"


def tv_mark(value: Any) -> str | None:
    """The name of a value's torchvision ``tv_tensors`` type, if it has one."""
    if type(value) is not Tensor and (tv := sys.modules.get("torchvision.tv_tensors")):
        for name in "Image", "Mask", "Video", *_COORDINATES:
            if isinstance(value, getattr(tv, name)):
                return name
    return None


def as_outputs(batch: Any) -> dict[Any, Any]:
    """A new dict of a batch's outputs, by name or by position."""
    if isinstance(batch, Mapping):
        return dict(batch.items())
    if isinstance(batch, (list, tuple)):
        return dict(enumerate(batch))
    raise UsageError(
        f"Expected a tensor, a RaggedBatch or a dict of them, but got a {type(batch).__name__}."
    )


def like(batch: Any, outputs: dict[Any, Any]) -> Any:
    """``outputs`` in the kind of container that ``batch`` is."""
    if isinstance(batch, Mapping):
        return Sample(outputs) if isinstance(batch, Sample) else outputs
    kind = list if isinstance(batch, list) else SampleTuple if type(batch) is SampleTuple else tuple
    named = len(getattr(batch, "_fields", ())) == len(outputs)
    return (batch._make if named else kind)(outputs.values())


def images(outputs: dict[Any, Any], lone: bool, least: int) -> list[Any]:
    """The keys whose samples have at least ``least`` axes."""
    return [
        key
        for key, value in outputs.items()
        if _rank(value, lone) >= least and tv_mark(value) not in _COORDINATES
    ]


def named_keys(keys: Keys, option: Any) -> Keys:
    """``keys``, or else those of an option that is a mapping by key."""
    return list(option) if keys is None and isinstance(option, Mapping) else keys


def for_part(option: Any, part: Part, parts: list[Part], default: Any) -> Any:
    """The value for one output of an option that may be a mapping by key."""
    if not isinstance(option, Mapping):
        return option
    keys = [other.key for other in parts]
    for key in option:
        if key not in keys:
            raise UsageError(f"An option names {key!r}, but the outputs transformed are {keys}.")
    return option.get(part.key, default)
