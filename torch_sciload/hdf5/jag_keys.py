"""Which keys of a JAG sample to read, settled once from what the first sample holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.errors import DataError, UsageError
from .files import text_of
from .lbann.text import MOST_NESTING, to_number

# Inputs that describe the simulation in words, unless they hold a plain number.
_DESCRIPTIONS = frozenset({
    "ablation_cv_model", "conduction_model_conductivity", "energy_balance_model_ablation_cv_model",
    "fusion_model_reaction", "fusion_model_sv", "fusion_reaction", "hotspot_model",
    "hs_volume_integral", "infalling_model", "mesh_def", "name", "postp_timeseries_vars",
    "radial_profile", "radiation_model", "shape_model", "shape_model_initial_velocity_amplitude",
    "shell_model", "solver", "solver_method", "solver_mode", "stopping_model",
})  # fmt: skip


class Key(NamedTuple):
    """A key and its arrays: one, or if it is a group all those beneath it, depth first."""

    name: str
    paths: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]


@dataclass
class Choice:
    """What the user asked of one piece: ``"images"``, ``"scalars"`` or ``"inputs"``."""

    piece: str
    keys: Sequence[str] | None
    prefix: str
    filters: Sequence[str] = ()
    prefix_filters: Sequence[tuple[str, int]] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.prefix, str):
            raise UsageError(f"{self.piece[:-1]}_prefix is {self.prefix!r}. Give a path, or '/'.")
        if self.keys is not None:
            self.keys = _names(self.piece, self.keys)
        self.filters = _names(f"{self.piece[:-1]}_filters", self.filters)
        try:
            self.prefix_filters = [(start + "", int(n)) for start, n in self.prefix_filters]
        except (TypeError, ValueError):
            raise UsageError(
                f"{self.piece[:-1]}_prefix_filters is {self.prefix_filters!r}. Give a list of "
                "pairs of a prefix and the shortest key to leave out, like [('image_(', 26)]."
            ) from None

    def paths(self) -> list[str]:
        """Paths that a sample has, by which to tell samples from other groups."""
        if self.keys is None:
            return [_join(self.prefix) or "."]
        return [_join(self.prefix + key) for key in self.keys]

    def resolve(self, sample: Mapping[str, Any], where: str) -> list[Key]:
        """The chosen keys, as ``sample`` (an HDF5 group, or a dict of arrays) holds them."""
        found = self._all(sample, where) if self.keys is None else self._listed(sample, where)
        keys = []
        for name, path, node in found:
            leaves = dict(_leaves(path, node, where))
            if self.piece == "images":  # a view stands for each image beneath it
                named = ((name + leaf[len(path) :], leaf) for leaf in leaves)
                keys += [Key(n, (leaf,), (leaves[leaf].shape,)) for n, leaf in named]
                problem = "" if leaves else "is empty"
            elif not (problem := self._not_numeric(name, node, leaves)):
                shapes = (self._shape(p, leaf, where) for p, leaf in leaves.items())
                keys.append(Key(name, tuple(leaves), tuple(shapes)))
            if problem and self.keys is not None:
                raise DataError(f"{where}: {path!r} {problem}. Leave it out of {self.piece}.")
        return keys

    def _all(self, sample: Mapping[str, Any], where: str) -> Iterator[tuple[str, str, Any]]:
        group = _node(sample, self.prefix)
        if not isinstance(group, Mapping):
            raise DataError(
                f"{where}: there is no group {self.prefix!r}; the sample has {list(sample)[:20]}. "
                f"Set {self.piece[:-1]}_prefix, or pass {self.piece}=[] to read none."
            )
        for name in group:
            length = len(name.encode())
            if name not in self.filters and not any(
                name.startswith(start) and length >= least for start, least in self.prefix_filters
            ):
                yield name, _join(f"{self.prefix}/{name}"), group[name]

    def _listed(self, sample: Mapping[str, Any], where: str) -> Iterator[tuple[str, str, Any]]:
        for name in self.keys or ():
            for path in _join(self.prefix + name), _join(f"{self.prefix}/{name}"):
                if (node := _node(sample, path)) is not None:
                    yield name, path, node
                    break
            else:
                group = _node(sample, self.prefix)
                has = f"holds {list(group)[:40]}" if isinstance(group, Mapping) else "is no group"
                raise DataError(
                    f"{where}: there is no key {name!r} in {self.prefix!r}, which {has}. "
                    f"Correct {self.piece} or {self.piece[:-1]}_prefix."
                )

    def _not_numeric(self, name: str, node: Any, leaves: Mapping[str, Any]) -> str:
        if not leaves:
            return "is empty"
        described = self.piece == "inputs" and name in _DESCRIPTIONS
        if described and (isinstance(node, Mapping) or node.dtype.kind not in "biuf"):
            return "is a description, not a number"
        return ""

    def _shape(self, path: str, leaf: Any, where: str) -> tuple[int, ...]:
        if leaf.dtype.kind in "biuf":
            return tuple(leaf.shape)
        text = text_of(leaf[()])
        if text is None or to_number(text) is None:
            held = f"values of type {leaf.dtype}" if text is None else f"the text {text[:80]!r}"
            raise DataError(
                f"{where}: {path!r} holds {held}, which is not a number. Leave it out, with "
                f"{self.piece} or {self.piece[:-1]}_filters."
            )
        return (1,)


def _names(argument: str, names: Any) -> list[str]:
    if isinstance(names, str):
        return [names]
    ordered = hasattr(names, "__iter__") and (
        "filters" in argument or not isinstance(names, set | frozenset)
    )
    listed = list(names) if ordered else [""]
    if not all(isinstance(name, str) and name and "\0" not in name for name in listed):
        raise UsageError(f"{argument} is {names!r}. Give a list of keys, each a str.")
    return list(map(str, listed))


def _join(path: str) -> str:
    return "/".join(filter(None, path.split("/")))


def _node(sample: Mapping[str, Any], path: str) -> Any:
    return sample.get(_join(path)) if path.strip("/") else sample


def _leaves(path: str, node: Any, where: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > MOST_NESTING:
        raise DataError(f"{where}: {path[:80]!r} nests over {MOST_NESTING} deep. Leave it out.")
    if isinstance(node, Mapping):
        for name in node:
            yield from _leaves(f"{path}/{name}", node[name], where, depth + 1)
    elif getattr(node, "size", None):
        yield path, node
