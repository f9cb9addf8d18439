"""Where each key of a JAG sample lies in the outputs, how it is normalized, and the way back."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.errors import UsageError
from .jag_keys import Key

PIECES = ("images", "scalars", "inputs")
SPELLINGS = {s: p for p in PIECES for s in (p, p[:-1], f"jag_{p[:-1]}")}

Pair = tuple[float, float]  # scale and bias
Normalize = Mapping[str, Sequence[Pair] | Mapping[str, Pair] | Any]  # or Stats
Grouping = Sequence[Sequence[str] | str]


def parse_groups(argument: str, groups: Grouping | None) -> list[list[str]]:
    """``independent`` or ``dependent``, as lists of `PIECES`. A bare piece is a group of one."""
    try:
        return [
            [SPELLINGS[piece.lower()] for piece in ([group] if isinstance(group, str) else group)]
            for group in ([groups] if isinstance(groups, str) else groups or [])
        ]
    except (KeyError, TypeError, AttributeError):
        raise UsageError(
            f"{argument} is {groups!r}. Give groups of 'images', 'scalars' and 'inputs', like "
            "[['images', 'scalars'], ['inputs']]."
        ) from None


class JagSchema:
    """The layout of a `JagDataset`'s samples. Print it to see every key's place and scale.

    Attributes:
        keys: The keys of each piece.
        shapes: Each piece's shape in one sample.
        sizes: The number of values in each piece, and in ``"data"`` and ``"response"``.
        groups: The groups of pieces that make up ``"data"`` and ``"response"``.
        slice_points: For those two, 0 and then the end of each group.
        scale, bias: By piece, float64 arrays with an entry for each channel, or for each value.
    """

    def __init__(
        self,
        keys: Mapping[str, Sequence[Key]],
        image_shape: tuple[int, ...],
        channels_last: bool,
        normalize: Normalize | None,
        groups: Mapping[str, list[list[str]]],
    ) -> None:
        self.keys = {piece: [key.name for key in keys[piece]] for piece in PIECES}
        self.image_shape, self.channels_last, self.groups = image_shape, channels_last, dict(groups)
        self._widths = {p: [sum(map(math.prod, k.shapes)) for k in keys[p]] for p in PIECES[1:]}
        shown = (*image_shape[1:], image_shape[0]) if channels_last else image_shape
        self.shapes = {"images": (len(keys["images"]), *shown)}
        self.shapes |= {piece: (sum(widths),) for piece, widths in self._widths.items()}
        self.sizes = {piece: math.prod(shape) for piece, shape in self.shapes.items()}
        self.slice_points: dict[str, list[int]] = {}
        for name, grouping in groups.items():
            totals = (sum(self.sizes[piece] for piece in group) for group in grouping)
            self.slice_points[name] = list(itertools.accumulate(totals, initial=0))
            self.sizes[name] = self.slice_points[name][-1]
            if not self.sizes[name]:
                raise UsageError(f"{name!r} would be empty. Choose some keys for {grouping}.")

        normalize = {} if normalize is None else normalize
        if not isinstance(normalize, Mapping) or set(normalize).difference(PIECES):
            raise UsageError(
                f"normalize is {str(normalize)[:200]}. Give a dict like {{'images': [(scale, "
                "bias), ...], 'scalars': {key: (scale, bias), ...}, 'inputs': {...}}."
            )
        self.scale: dict[str, NDArray[np.float64]] = {}
        self.bias: dict[str, NDArray[np.float64]] = {}
        for piece in PIECES:
            channels = range(image_shape[0] if keys["images"] else 0)
            names = channels if piece == "images" else self.keys[piece]
            given: Any = normalize.get(piece) if keys[piece] else None
            widths = self._widths.get(piece, 1)
            if isinstance(std := getattr(given, "std", None), Tensor):  # Stats, for each value
                names, widths = np.repeat(names, widths).tolist(), 1
                std = std.where(std != 0, 1)
                given = torch.stack([1 / std, -given.mean / std], 1).tolist()
            self.scale[piece], self.bias[piece] = _pairs(piece, names, given).repeat(widths, 0).T

    def places(self, output: str, group: int | None = None) -> list[tuple[str, slice]]:
        """The pieces of an output, or of one of its groups, and where each lies when flat."""
        if output not in (*self.groups, *PIECES):
            raise UsageError(f"There is no {output!r}. Choose from {[*self.groups, *PIECES]}.")
        groups = self.groups.get(output, [[output]])
        if group is not None and not -len(groups) <= group < len(groups):
            raise UsageError(f"group is {group}, but {output!r} has {len(groups)} groups.")
        chosen = itertools.chain(*groups) if group is None else groups[group]
        pieces = [piece for piece in chosen if self.sizes[piece]]
        ends = itertools.accumulate(self.sizes[piece] for piece in pieces)
        return [(piece, slice(end - self.sizes[piece], end)) for piece, end in zip(pieces, ends)]

    def split(self, vector: Any, output: str, group: int | None) -> dict[str, Tensor]:
        """The pieces of ``(..., size)`` flat vectors, each in its own shape."""
        if isinstance(vector, Mapping):
            raise UsageError(f"unflatten takes a tensor, not a dict. Pass batch[{output!r}].")
        vector, places = torch.as_tensor(vector), self.places(output, group)
        size = sum(self.sizes[piece] for piece, _ in places)
        if vector.shape[-1:] != (size,):
            raise UsageError(
                f"The vector has shape {tuple(vector.shape)}, but {output!r} has {size} values. "
                f"Name the output, or its group, that it matches: {self.slice_points}."
            )
        pieces: dict[str, Any] = {}
        for piece, place in places:
            pieces.setdefault(piece, vector[..., place].unflatten(-1, self.shapes[piece]))
        return pieces

    def by_key(self, piece: str, values: Tensor) -> dict[str, Tensor]:
        """A piece, split among its keys."""
        if piece == "images":
            return dict(zip(self.keys[piece], values.unbind(-len(self.shapes[piece]))))
        parts = values.split(self._widths[piece], -1)
        return {key: part.squeeze(-1) for key, part in zip(self.keys[piece], parts)}

    def stored(self, piece: str, values: Any) -> Tensor:
        """A piece with its normalization undone."""
        values, shape = torch.as_tensor(values), self.shapes[piece]
        tail = shape[1:] if piece == "images" else shape
        if values.shape[-len(tail) :] != tail:
            raise UsageError(f"{piece!r} has shape {tuple(values.shape)}; end it in {shape}.")
        dtype = torch.promote_types(values.dtype, torch.float32)
        spread = [-1] + [1] * (0 if self.channels_last else len(tail) - 1)
        scale, bias = (
            torch.tensor(terms[piece], dtype=dtype, device=values.device).view(spread)
            for terms in (self.scale, self.bias)
        )
        return (values.to(dtype) - bias) / scale

    def __repr__(self) -> str:
        lines = []
        for name, points in self.slice_points.items():
            lines.append(f"{name}: {self.sizes[name]} values, slice points {points}")
            lines += [f"  {at.start}:{at.stop}  {piece}" for piece, at in self.places(name)]
        for piece in filter(self.keys.get, PIECES):
            lines.append(f"{piece}: shape {self.shapes[piece]}")
            if piece == "images":
                lines += [f"  {view:<7} {key}" for view, key in enumerate(self.keys[piece])]
                rows = [(c, "", f"channel {c}") for c in range(len(self.scale[piece]))]
            else:
                starts = list(itertools.accumulate(self._widths[piece], initial=0))
                spans = zip(starts, starts[1:], self.keys[piece])
                rows = [(a, f"{a}" if b == a + 1 else f"{a}:{b}", key) for a, b, key in spans]
            width = max(len(label) for _, _, label in rows)
            for k, place, label in rows:
                scale, bias = self.scale[piece][k], self.bias[piece][k]
                rule = f"x * {scale:.8g} {'-' if bias < 0 else '+'} {abs(bias):.8g}"
                lines.append(f"  {place:<7} {label:<{width}}  {rule * bool(scale != 1 or bias)}")
        return "\n".join(line.rstrip() for line in lines)


def _pairs(piece: str, names: Sequence[Any], given: Any) -> NDArray[np.float64]:
    """``(len(names), 2)`` scales and biases, from a list in that order or a dict by name."""
    identity, what = (1.0, -0.0), "channels" if piece == "images" else "keys"  # x + -0.0 is x
    if isinstance(given, Mapping):
        missing, unused = [n for n in names if n not in given], [n for n in given if n not in names]
        if missing and unused:  # either alone is a choice; both are likely a slip
            raise UsageError(
                f"normalize[{piece!r}] has {unused[0]!r}, which is not read, and lacks "
                f"{missing[0]!r}, which is. Correct the name, or give that one (1, 0)."
            )
        given = [given.get(name, identity) for name in names]
    try:
        pairs = np.array([identity] * len(names) if given is None else given, np.float64)
        pairs = pairs.reshape(len(pairs), 2)
    except (TypeError, ValueError):
        raise UsageError(
            f"normalize[{piece!r}] is {str(given)[:200]}. Give a (scale, bias) for each of the "
            f"{len(names)} {what}."
        ) from None
    if len(pairs) != len(names):
        raise UsageError(
            f"There are {len(pairs)} normalization entries for the {piece}, but {len(names)} "
            f"{what}: {list(names)}. Give one (scale, bias) for each."
        )
    with np.errstate(over="ignore"):
        used = pairs.astype(np.float32) if piece == "images" else pairs
    for name, (scale, bias) in zip(names, used.tolist()):
        if not (scale and np.isfinite([scale, bias]).all()):
            raise UsageError(
                f"The normalization of {piece} {name!r} has scale {scale} and bias {bias}, which "
                "would erase the data. Give finite numbers, and a scale other than 0."
            )
    return pairs
