"""What every module shares: finding its tensors in whatever it is given, and putting them back."""

import inspect
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..batching.ragged import RaggedBatch
from ..core.errors import UsageError
from ..core.samples import IN_SAMPLE_TRANSFORM, Sample, SampleTuple
from .layout import Batch, count_of, find_axes, sample_layout, sample_ndim, sizes, spatial_names

Keys = str | Sequence[Hashable] | None


class Part(NamedTuple):
    """One output that a module is to transform."""

    key: Any
    data: Batch  # always has the batch axis
    layout: str | None
    role: str | None  # see `role_of`
    keys: list[Any]  # of all the outputs that are transformed with it
    outputs: dict[Any, Any]  # all that the module was given
    lone: bool  # whether those lack the batch axis

    def option(self, value: Any, default: Any = None) -> Any:
        """This output's value of an option that may be a mapping by key."""
        if not isinstance(value, Mapping):
            return value
        for key in value:
            if key not in self.keys:
                raise UsageError(
                    f"An option names {key!r}, but the outputs transformed are {self.keys}."
                )
        return value.get(self.key, default)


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
        """Transform a batch, or the sample that a dataset passes to its ``transform=``.

        It is an ``(N, ...)`` tensor or a RaggedBatch, or a dict, tuple or list of them. The result
        is of the same kind, and holds the outputs that were not chosen as they were.
        """
        batch = inputs[0] if len(inputs) == 1 else inputs
        lone = not torch.compiler.is_compiling() and IN_SAMPLE_TRANSFORM.get()
        return self._run(batch, lone or isinstance(batch, (Sample, SampleTuple)))

    def per_sample(self, sample: Any) -> Any:
        """Transform one sample, such as a ``(C, H, W)`` tensor, in a Dataset of your own."""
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
        if isinstance(batch, (Tensor, RaggedBatch)):
            key = self.keys[0] if self.keys else "image"
            results = self._transformed({key: batch}, [key], lone)
            return results[key] if len(results) == 1 else tuple(results.values())
        outputs = as_outputs(batch)
        keys = self._choose(outputs, lone)
        if self.moves_pixels:  # the masks of padding that Collate adds must stay true
            masks = [f"{key}_valid" for key in keys if valid_mask(outputs, key) is not None]
            keys = keys + [mask for mask in masks if mask not in keys]
        for key, value in self._transformed(outputs, keys, lone).items():
            if key in outputs and key not in keys:
                raise UsageError(f"The batch already has an output {key!r}. Choose another name.")
            outputs[key] = value
        return like(batch, outputs)

    def _transformed(self, outputs: dict[Any, Any], keys: list[Any], lone: bool) -> dict[Any, Any]:
        if self.layout is not None:
            top = max([_rank(outputs[key], False) for key in keys])
            lone = lone and top != len(self.layout)  # else the caller has added a batch axis
            sample_layout(self.layout, top + lone)
        parts = [self._part(key, keys, outputs, lone) for key in keys]
        if len(parts) > 1 and self.moves_pixels and self.keys is None:
            names = [spatial_names(part.layout, sample_ndim(part.data)) for part in parts]
            shared_grid(parts, "".join([a for a in names[0] if all(a in n for n in names)]))
        results: dict[Any, Any] = self.transform_all(parts)
        if lone:
            results = {key: data.squeeze(0) for key, data in results.items()}
        for key in keys:
            if type(value := outputs[key]) is not Tensor and tv_mark(value):
                results[key] = results[key].as_subclass(type(value))
        return results

    def _choose(self, outputs: dict[Any, Any], lone: bool) -> list[Any]:
        name = type(self).__name__
        others = {key: value for key, value in outputs.items() if type(value) is not Tensor}
        if self.moves_pixels and any(tv_mark(v) in _COORDINATES for v in others.values()):
            raise UsageError(f"{name} cannot move boxes or key points. Use torchvision's own.")
        if self.keys is not None:
            for key in self.keys:
                if _rank(outputs.get(key), lone) < 1:
                    raise UsageError(
                        f"{name} was given the key {key!r}, but the outputs that hold arrays are "
                        f"{images(outputs, lone, 1)}.{_nesting(others)}"
                    )
            return self.keys
        if not self.moves_pixels:
            if _rank(outputs.get("image"), lone) > 0:
                return ["image"]
            outputs = {k: v for k, v in outputs.items() if role_of(k, v) != "Mask"} or outputs
        lines = self.moves_pixels and len((self.layout or "HW").replace("C", "")) == 1
        found = images(outputs, lone, 1 if lines else 2) or images(outputs, lone, 1)
        if not found or (len(found) > 1 and not self.moves_pixels):
            raise UsageError(
                f"{name} cannot tell which of {found or list(outputs)} to transform. "
                f"List them in keys=.{_nesting(others)}"
            )
        for key, value in outputs.items() if self.moves_pixels and not lone else ():
            if _rank(value, True) > 1 and count_of(value) != count_of(outputs[found[0]]):
                raise UsageError(
                    f"{found[0]!r} and {key!r} differ in their first axis, so this is no batch. "
                    f"For one sample call {name}.per_sample; or list the images in keys=."
                )
        for key, value in others.items() if self.moves_pixels else ():
            if not isinstance(value, (Tensor, RaggedBatch)) and _holds_image(value, 3 - lone):
                raise UsageError(
                    f"{name} would leave behind {key!r}, a {type(value).__name__}. Make each of "
                    "its images a tensor with a key of its own, or list those to move in keys=."
                )
        return found

    def _part(self, key: Any, keys: list[Any], outputs: dict[Any, Any], lone: bool) -> Part:
        value = outputs[key]
        layout, rank, role = self.layout, _rank(value, lone), role_of(key, value)
        if rank == 0:
            raise UsageError(f"{type(self).__name__} needs a batch of arrays, not of numbers.")
        if layout is not None and rank < len(layout):
            layout = layout.replace("C", "")
            layout = layout if len(layout) == rank else None
        if isinstance(value, Tensor):
            value = value.as_subclass(Tensor) if role and tv_mark(value) else value
            value = value.unsqueeze(0) if lone else value
        elif lone:
            raise UsageError(f"{key!r} is a RaggedBatch inside one sample. Transform the batch.")
        return Part(key, value, layout, role, keys, outputs, lone)


_COORDINATES = ("BoundingBoxes", "KeyPoints")


def _rank(value: Any, lone: bool) -> int:
    """The number of axes of one sample; negative for what is no tensor."""
    if isinstance(value, Tensor):
        return value.ndim - (not lone)
    return value.ndim if isinstance(value, RaggedBatch) else -2


def _nesting(outputs: dict[Any, Any]) -> str:
    nested = [key for key, value in outputs.items() if isinstance(value, Mapping)]
    return f" {nested} are dicts, as from a StackDataset: make one flat dict." if nested else ""


def _holds_image(value: Any, ndim: int) -> bool:
    """Whether there is a picture, or an array of ``ndim`` axes or more, anywhere in ``value``."""
    if isinstance(value, (Tensor, np.ndarray)):
        return value.ndim >= ndim
    if isinstance(value, (list, tuple)):  # perhaps of samples
        return any(_holds_image(item, 2) for item in value[:4])
    if isinstance(value, Mapping):
        return any(_holds_image(item, ndim) for item in value.values())
    return _rank(value, True) > 1 or hasattr(value, "getbands")


def role_of(key: Any, value: Any) -> str | None:
    """An output's ``tv_tensors`` type, or else ``"Mask"`` if its name or its dtype says so."""
    if type(value) is not Tensor and (mark := tv_mark(value)):
        return mark
    named = isinstance(key, str) and f"_{key}".lower().endswith(("_mask", "_masks"))
    return "Mask" if named or getattr(value, "dtype", None) is torch.bool else None


def valid_mask(outputs: dict[Any, Any], key: Any) -> Tensor | None:
    """The mask that ``Collate(pad=...)`` has added for an output: false on its padding."""
    mask = outputs.get(f"{key}_valid")
    fits = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim == outputs[key].ndim
    return mask if fits else None


def marks_padding(key: Any) -> bool:
    """Whether an output is named as a `valid_mask` is."""
    return isinstance(key, str) and key.endswith("_valid")


def shared_grid(parts: list[Part], names: str | None) -> tuple[str, list[list[int]]]:
    """The axes to work on, by default D, H and W, and their `sizes`, which all outputs share."""
    first = parts[0]
    names = names or spatial_names(first.layout, sample_ndim(first.data))
    common = sizes(first.data, find_axes(names, first.layout, sample_ndim(first.data)))
    for part in parts[1:]:
        grid = sizes(part.data, find_axes(names, part.layout, sample_ndim(part.data)))
        ours = common * (count_of(first.data) // len(common))
        theirs = grid * (count_of(part.data) // len(grid))
        if ours != theirs:
            counts = f"{len(ours)} samples", len(theirs)
            a, b = next((pair for pair in zip(ours, theirs) if pair[0] != pair[1]), counts)
            raise UsageError(
                f"{first.key!r} and {part.key!r} cannot be kept aligned: their axes {names} "
                f"measure {a} and {b}. List outputs on one pixel grid in keys=, and check layout=."
            )
    return names, common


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
