"""Erasing regions: given ones, by the rules of DALI's operator, or random ones."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.errors import UsageError
from .base import Keys, Part, Transform, named_keys, shared_grid
from .boxes import fill_boxes, fill_boxes_with_noise
from .draws import RandomTransform, draw_boxes
from .layout import B, Batch, each, find_axes, sample_layout, sample_ndim, sizes
from .parameters import Numbers, Range, as_number, as_range, fill_for
from .regions import boxes_of


def erase(
    batch: B,
    anchor: Any,
    shape: Any,
    *,
    layout: str | None = None,
    axes: Sequence[int] | None = None,
    axis_names: str | None = None,
    fill_value: Any = 0,
    normalized: bool = False,
    normalized_anchor: bool = False,
    normalized_shape: bool = False,
    centered_anchor: bool = False,
    inplace: bool = False,
) -> B:
    """Set regions of each sample to ``fill_value``. Shape, dtype and device are kept.

    A region runs from ``trunc(anchor)`` up to ``trunc(anchor + shape)``, computed in float32 and
    clipped to the sample. One whose extent is zero, negative or NaN erases nothing.

    Args:
        batch: ``(N, ...)`` of any dtype, or a RaggedBatch.
        anchor: Where the regions start, or None for zeros. Flat or ``(regions, axes)``, it is
            shared by the batch; ``(N, regions, axes)`` gives each sample its own, and in nested
            lists or a RaggedBatch their numbers of regions may differ.
        shape: The regions' extents, in the same forms.
        layout: A letter for each axis of one sample: W, HW or CHW by default.
        axes: The axes of one sample that the numbers refer to. Others are erased in full.
        axis_names: The same, as letters of the layout. The default is every axis but C.
        fill_value: A number, ``(C,)``, ``(N, 1)`` or ``(N, C)``. On integers its fraction is cut.
        normalized: Sets both ``normalized_anchor`` and ``normalized_shape``.
        normalized_anchor: Anchors are fractions of the sample's size.
        normalized_shape: Extents are fractions of the sample's size.
        centered_anchor: An anchor is the middle of its region.
        inplace: Write into ``batch`` and return it.

    Example:
        >>> erase(torch.ones(1, 2, 4), anchor=[0, 1], shape=[1, 2], fill_value=7)
        tensor([[[1., 7., 7., 1.],
                 [1., 1., 1., 1.]]])
    """
    if normalized and (normalized_anchor or normalized_shape):
        raise UsageError("normalized= sets normalized_anchor and normalized_shape. Give it alone.")
    chosen = _chosen_axes(sample_ndim(batch), layout, axes, axis_names)
    fractions = normalized or normalized_anchor, normalized or normalized_shape
    boxes = boxes_of(anchor, shape, len(batch), sizes(batch, chosen), fractions, centered_anchor)
    return fill_boxes(batch, boxes, chosen, *fill_for(fill_value, batch, layout), inplace)


def _chosen_axes(
    ndim: int, layout: str | None, axes: Sequence[int] | None, names: str | None
) -> list[int]:
    if axes is None:
        layout = sample_layout(layout, ndim)
        chosen = find_axes(layout.replace("C", "") if names is None else names, layout, ndim)
    elif names is not None:
        raise UsageError("axes= and axis_names= both choose the axes. Give only one.")
    else:
        axes = [axes] if isinstance(axes, int) else axes
        if layout:
            sample_layout(layout, ndim)
        chosen = [int(axis) % ndim for axis in axes if -ndim <= axis < ndim]
        if len(set(chosen)) != len(axes):
            raise UsageError(f"axes={axes} must name different axes of a sample, which has {ndim}.")
    if not chosen:
        raise UsageError("No axis is chosen for erasing. Give axes= or axis_names=.")
    return chosen


class Erase(Transform):
    """Erase fixed regions, in ``eval()`` too. The arguments are those of `erase`.

    ``fill_value`` may also map each key to its fill.

    Example:
        >>> Erase([0], [2], fill_value=-1)({"flux": torch.zeros(1, 4), "z": torch.ones(1)})
        {'flux': tensor([[-1., -1.,  0.,  0.]]), 'z': tensor([1.])}
    """

    def __init__(
        self,
        anchor: Any,
        shape: Any,
        *,
        keys: Keys = None,
        layout: str | None = None,
        fill_value: Any = 0,
        **options: Any,
    ) -> None:
        super().__init__(named_keys(keys, fill_value), layout)
        inspect.signature(erase).bind(None, anchor, shape, **options)
        self.anchor, self.shape, self.fill_value, self.options = anchor, shape, fill_value, options

    def transform_all(self, parts: list[Part]) -> dict[Any, Batch]:
        ranks = {sample_ndim(part.data) for part in parts}
        if self.options.get("axes") is not None and len(ranks) > 1:
            raise UsageError("axes= would mean different axes in these outputs. Use axis_names=.")
        return super().transform_all(parts)

    def transform(self, part: Part) -> Batch:
        options = {"layout": part.layout, "fill_value": part.option(self.fill_value, 0)}
        return erase(part.data, self.anchor, self.shape, **options, **self.options)


class RandomErase(RandomTransform):
    """Erase random boxes: different ones in each sample, the same ones in each of its keys.

    Args:
        keys: The outputs to erase in. By default those that ``fill_value`` maps, or the image.
        p: The chance that a sample is erased in at all.
        count: The number of boxes, or its least and most.
        area: The fraction of the sample that a box covers, or its range.
        aspect: A box's width over its height, or its range.
        fill_value: A number, ``(C,)`` or ``"noise"``, or a mapping of keys to those.
        noise: The mean and standard deviation of the normal noise, which needs float data.
        mask_key: Also output a bool mask under this name, true where erased, with length 1 on the
            axes that boxes span. For a lone tensor the result is then ``(erased, mask)``.
        axis_names: The axes that boxes are drawn on: by default D, H and W, where they exist.
        inplace: Write into the batch.

    Example:
        >>> augment = RandomErase(p=1, area=0.25, aspect=1, mask_key="erased", seed=0)
        >>> batch = augment({"image": torch.ones(2, 3, 8, 8)})
        >>> batch["erased"].shape, batch["erased"].sum((1, 2, 3))
        (torch.Size([2, 1, 8, 8]), tensor([16, 16]))
    """

    def __init__(
        self,
        keys: Keys = None,
        *,
        p: float = 0.5,
        count: int | tuple[int, int] = 1,
        area: Range = (0.02, 0.33),
        aspect: Range = (0.3, 3.3),
        fill_value: Any = 0,
        noise: tuple[float, float] = (0.0, 1.0),
        mask_key: str | None = None,
        layout: str | None = None,
        axis_names: str | None = None,
        inplace: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(named_keys(keys, fill_value), layout, seed, axis_names)
        self.p = as_number("p", p, 0, 1)
        self.count = as_range("count", count, 0, math.inf)
        if any(number != int(number) for number in self.count):
            raise UsageError(f"count={count!r} must be whole numbers.")
        self.area = as_range("area", area, 0, 1)
        self.aspect = as_range("aspect", aspect, 1e-6, 1e6)
        as_number("the deviation of noise", noise[1], 0, math.inf)
        self.fill_value, self.noise, self.mask_key = fill_value, noise, mask_key
        self.inplace = inplace

    def draw(self, parts: list[Part]) -> tuple[str, Numbers, int]:
        """The axes, int64 ``(N, regions, 2, axes)`` starts and stops, and a seed for noise."""
        names, grid = shared_grid(parts, self.axis_names)
        u = self.uniform(parts, int(self.count[1]), 4 + len(names))
        boxes = draw_boxes(u, grid, self.area, self.aspect, self.count, self.p)
        return names, boxes, int.from_bytes(u.tobytes()[8:24]) % (2**61 - 1)

    def apply_draw(self, part: Part, drawn: tuple[str, Numbers, int]) -> Batch:
        (names, boxes, seed), data, value = drawn, part.data, part.option(self.fill_value, 0)
        axes = find_axes(names, part.layout, sample_ndim(data))
        if not isinstance(value, str):
            return fill_boxes(data, boxes, axes, *fill_for(value, data, part.layout), self.inplace)
        if value != "noise" or not data.dtype.is_floating_point:
            raise UsageError(
                f"Cannot fill {part.key!r}, which is {data.dtype}, with {value!r}. Float data "
                "takes 'noise'; give other keys a number, in a mapping of keys to fills."
            )
        seed += part.keys.index(part.key)
        return fill_boxes_with_noise(data, boxes, axes, self.noise, seed, self.inplace)

    def add_outputs(self, parts: list[Part], drawn: Any) -> dict[Any, Batch]:
        if self.mask_key is None:
            return {}
        first = parts[0]
        if self.mask_key in first.keys:
            raise UsageError(f"mask_key={self.mask_key!r} is also erased in. Choose another name.")
        names = shared_grid(parts, self.axis_names)[0]
        axes = find_axes(names, first.layout, sample_ndim(first.data))

        def blank(data: Tensor) -> Tensor:
            shape = [n if axis in axes else 1 for axis, n in enumerate(data.shape[1:])]
            return torch.zeros(len(data), *shape, dtype=torch.bool, device=data.device)

        mask = each(first.data, blank)
        if drawn is not None:
            mask = fill_boxes(mask, drawn[1], axes, *fill_for(1, mask, None), inplace=True)
        return {self.mask_key: mask}
