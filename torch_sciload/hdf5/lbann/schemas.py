"""LBANN's pair of YAML schemas: which fields of a sample to read, and what to do to each."""

import difflib
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import yaml

from ...core.errors import DataError
from ...core.files import PathLike
from .text import MOST_NESTING, read_config, to_number

logger = logging.getLogger("torch_sciload")

MOST_NODES = 1_000_000  # with aliases spelled out

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_TYPES = {"float": "f4", "float32": "f4", "double": "f8", "float64": "f8"}
_TYPES |= {"int": "i4", "int32": "i4", "long": "i8", "int64": "i8"}
_PACK_ALIASES = {"samples": "datum", "labels": "label", "responses": "response"}
_LAST, _FIRST = ("hwc", "dhwc"), ("chw", "cdhw")
_DIRECTIVES = (
    "pack", "ordering", "coerce", "scale", "bias", "channels", "dims", "layout", "transpose", "hwc"
)  # fmt: skip


class Rule(NamedTuple):
    """One field and its directives.

    Attributes:
        where: The schema's file and line, for messages.
        scale, bias: One entry, one for each channel, or none.
        stored_last: Whether the channel is the fastest axis in the file; None if it is not said.
        to_first: Whether to move the channel to the front.
    """

    path: str
    where: str
    dtype: np.dtype[Any] | None
    scale: tuple[float, ...]
    bias: tuple[float, ...]
    channels: int
    dims: tuple[int, ...]
    stored_last: bool | None
    to_first: bool


class _Value(NamedTuple):
    words: list[str]
    where: str


class _Leaf(NamedTuple):
    path: str
    where: str
    directives: dict[str, _Value]


def read_schemas(
    data_schema: PathLike, experiment_schema: PathLike | None
) -> tuple[dict[str, list[Rule]], set[str]]:
    """Each output's fields in order, and which outputs are packs. None selects every field."""
    stored = list(_Schema(data_schema).leaves())
    under: dict[str, list[int]] = {}
    for number, leaf in enumerate(stored):
        steps = leaf.path.split("/")
        for depth in range(len(steps) + 1):
            under.setdefault("/".join(steps[:depth]), []).append(number)
    chosen: dict[int, dict[str, _Value]] = {}
    for leaf in _Schema(experiment_schema).leaves() if experiment_schema else [_Leaf("", "", {})]:
        if leaf.path not in under:
            close = difflib.get_close_matches(leaf.path, list(under)[:1000], 1)
            raise DataError(
                f"{leaf.where}: {leaf.path!r} is not in {data_schema}. "
                + (f"Write {close[0]!r}, or add it there." if close else "Add it there.")
            )
        for number in under[leaf.path]:
            chosen[number] = chosen.get(number, stored[number].directives) | leaf.directives

    members: dict[tuple[bool, str], list[tuple[float, Rule]]] = {}
    spellings: dict[str, str] = {}
    for number, given in sorted(chosen.items()):
        rule, pack = _rule(stored[number], given), _word(given, "pack")
        name = (
            spellings.setdefault(_PACK_ALIASES.get(pack.lower(), pack.lower()), pack) or rule.path
        )
        if (not pack, name) in members:
            raise DataError(f"{rule.where}: {name!r} names a pack and a field. Rename the pack.")
        (order,) = _numbers(given, "ordering", whole=True, counts=(1,)) or (math.inf,)
        members.setdefault((bool(pack), name), []).append((order, rule))
    outputs = {
        name: [rule for _, rule in sorted(rules, key=lambda pair: pair[0])]
        for (_, name), rules in members.items()
    }
    return outputs, {name for packed, name in members if packed}


def _rule(leaf: _Leaf, given: dict[str, _Value]) -> Rule:
    (channels,) = _numbers(given, "channels", whole=True, counts=(1,)) or (1,)
    dims = _numbers(given, "dims", whole=True)
    scale, bias = (_numbers(given, name, counts=(channels,)) for name in ("scale", "bias"))
    for name, values in ("channels", (channels,)), ("dims", dims):
        if min(values, default=1) < 1 or math.prod(values) >= 1 << 40:
            raise DataError(f"{given[name].where}: {name} is {list(values)}. Give real sizes.")
    if not all(scale):
        raise DataError(f"{given['scale'].where}: a scale of 0 would erase the data. Change it.")
    if scale or bias:
        scale, bias = scale or (1.0,) * channels, bias or (0.0,) * channels
    coerce = _word(given, "coerce", tuple(_TYPES))
    layout, target = _word(given, "layout", _LAST + _FIRST), _word(given, "transpose", _FIRST)
    to_first = bool(target) or "hwc" in given
    stored_last = layout in _LAST if layout else to_first or None
    dtype = np.dtype(_TYPES[coerce]) if coerce else None
    return Rule(leaf.path, leaf.where, dtype, scale, bias, channels, dims, stored_last, to_first)


def _word(given: dict[str, _Value], name: str, choices: tuple[str, ...] = ()) -> str:
    if name not in given:
        return ""
    words, where = given[name]
    if len(words) != 1 or (choices and words[0].lower() not in choices):
        raise DataError(f"{where}: {name} is {words[:8]}. Give {' or '.join(choices) or 'a name'}.")
    return words[0].lower() if choices else words[0]


def _numbers(
    given: dict[str, _Value], name: str, whole: bool = False, counts: tuple[int, ...] = ()
) -> tuple[Any, ...]:
    if name not in given:
        return ()
    (words, where), numbers = given[name], []
    for word in words:
        if (x := to_number(word)) is None or not math.isfinite(x) or (whole and x != int(x)):
            wanted = "a whole number" if whole else "a number like 1.5e-3"
            raise DataError(f"{where}: {name} has {word[:80]!r}. Give {wanted}.")
        numbers.append(int(x) if whole else x)
    if counts and len(numbers) not in counts:
        raise DataError(
            f"{where}: {name} has {len(numbers)} entries. Give {counts[0]}"
            + ("." if whole else ", one for each of the channels.")
        )
    return tuple(numbers)


class _Schema:
    """A YAML or JSON tree. Every key and value stays text, so ``0.0`` and ``on`` are names."""

    def __init__(self, path: PathLike) -> None:
        self.path, self.nodes = path, 0

    def where(self, marked: Any) -> str:
        return f"{self.path}, line {marked.start_mark.line + 1}"

    def leaves(self) -> Iterator[_Leaf]:
        text, depth = read_config(self.path), 0
        try:
            for event in yaml.parse(text, _LOADER):  # composing would recurse without a limit
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                self.count(event, depth)
            root, self.nodes = yaml.compose(text, _LOADER), 0
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
            problem = getattr(error, "problem", None) or getattr(error, "reason", "")
            raise DataError(
                f"{self.path}, line {line + 1}: this is not YAML: {problem}. Correct the line or "
                "the one before it, and indent with spaces."
            ) from None
        if root is None or not set(self.children(root, 0)) - {"metadata"}:
            raise DataError(f"{self.path}, line 1: the schema names no fields. Add some.")
        return self.walk(root, "", "", {}, 0)

    def count(self, node: Any, depth: int) -> None:
        self.nodes += 1
        if depth > MOST_NESTING or self.nodes > MOST_NODES:
            raise DataError(
                f"{self.where(node)}: a schema nests at most {MOST_NESTING} deep, and has at most "
                f"{MOST_NODES:,} entries. Make it smaller."
            )

    def children(self, node: Any, depth: int) -> dict[str, tuple[str, Any]]:
        if isinstance(node, yaml.ScalarNode) and node.value in ("", "null", "~"):
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise DataError(
                f"{self.where(node)}: expected names, each ending in ':'. Write directives one to "
                "a line, indented under 'metadata:'."
            )
        found = {}
        for key, child in node.value:
            self.count(key, depth)
            name = key.value.strip("/") if isinstance(key, yaml.ScalarNode) else ""
            if name in found or name in ("", "<<") or "\0" in name:
                problem = "is given twice" if name in found else "is not a name"
                raise DataError(f"{self.where(key)}: {name[:80]!r} {problem}. Remove it.")
            found[name] = self.where(key), child
        return found

    def walk(
        self, node: Any, path: str, where: str, inherited: dict[str, _Value], depth: int
    ) -> Iterator[_Leaf]:
        children, own = self.children(node, depth), dict(inherited)
        if "metadata" in children:
            for name, (place, value) in self.children(children.pop("metadata")[1], depth).items():
                items = value.value if isinstance(value, yaml.SequenceNode) else [value]
                self.nodes += len(items)
                if name.lower() not in _DIRECTIVES:
                    logger.warning("%s: %r is not a directive, and has no effect.", place, name)
                elif items and all(isinstance(i, yaml.ScalarNode) and i.value for i in items):
                    own[name.lower()] = _Value([item.value for item in items], place)
                else:
                    raise DataError(f"{place}: {name} needs a value or a list of them. Give one.")
        if not children:
            yield _Leaf(path, where, own)
        for name, (place, child) in children.items():
            yield from self.walk(child, f"{path}/{name}".lstrip("/"), place, own, depth + 1)
