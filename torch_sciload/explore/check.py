"""Finding the samples that would stop a long run, before it starts."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from ..core.concat import BatchedDataset
from ..core.errors import SciloadError, UsageError
from ..core.syscalls import Ints
from .scanning import Piece, form, origin, plural, scan, sources

Form = tuple[tuple[int | None, ...], str]  # a shape, with None for a ragged axis, and a dtype


@dataclass(frozen=True, eq=False)
class Group:
    """Samples that can share a batch.

    Attributes:
        indices: ``(N,)`` int64, ascending.
        outputs: Each output's shape, and the name of its dtype.
    """

    indices: Ints
    outputs: dict[Any, Form]


class Selection(BatchedDataset, Subset[Any]):
    """A ``Subset`` that has ``stats``, ``check`` and its dataset's ``classes``."""

    @property
    def classes(self) -> list[str] | None:
        """With text labels, the names that "label" indexes."""
        return getattr(self.dataset, "classes", None)


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `check` found. Print it to read it.

    Attributes:
        dataset: What was checked.
        errors: By index, why each unreadable sample failed. Each message names its file.
        groups: The readable samples, by their outputs' shapes and dtypes. The largest is first.
        skipped_files: By path, why ``on_error="skip"`` left a file out before counting its samples.
    """

    dataset: Any
    errors: dict[int, str]
    groups: list[Group]
    skipped_files: dict[str, str]

    @property
    def ok(self) -> bool:
        """Whether every sample can be read, and any of them can share a batch."""
        return not self.errors and not self.skipped_files and len(self.groups) <= 1

    @property
    def good(self) -> Selection:
        """The largest group: samples that a stock DataLoader reads and stacks."""
        return Selection(self.dataset, self.groups[0].indices.tolist() if self.groups else [])

    @property
    def readable(self) -> Selection:
        """Every sample that can be read, whatever its shape and dtype."""
        indices = np.delete(np.arange(len(self.dataset)), list(self.errors))
        return Selection(self.dataset, indices.tolist())

    def text(self, most: int | None = 10) -> str:
        """The report, with at most that many errors and groups. None gives them all."""
        found = [f"{len(self.errors):,} unreadable" if self.errors else "all readable"]
        if self.groups:
            unlike = f"in {len(self.groups):,} groups by shape and dtype"
            found.append("the rest " * bool(self.errors) + (unlike if self.groups[1:] else "alike"))
        if self.skipped_files:
            found.append(f"but {plural(len(self.skipped_files), 'file')} left out")
        lines = [f"Checked {plural(len(self.dataset), 'sample')}: {', '.join(found)}."]
        causes = [*self.skipped_files.values()] + [
            message + f" ({plural(count, 'sample')})" * (count > 1)
            for message, count in Counter(self.errors.values()).items()
        ]
        groups = [self._describe(group) for group in self.groups[:most]]
        sections = ("Unreadable", causes[:most], causes), ("Groups", groups, self.groups)
        for title, shown, whole in sections:
            more = [f"... and {len(whole) - len(shown):,} more"] * (len(whole) > len(shown))
            lines += [f"{title}:", *(f"  {line}" for line in shown + more)] if shown else []
        return "\n".join(lines)

    def _describe(self, group: Group) -> str:
        usual = {} if group is self.groups[0] else self.groups[0].outputs
        forms = [
            f"{name} {str(shape).replace('None', '*')} {dtype}"
            for name, (shape, dtype) in group.outputs.items()
            if usual.get(name) != (shape, dtype)
        ]
        forms += [f"no {name}" for name in usual if name not in group.outputs]
        count, first = plural(len(group.indices), "sample"), int(group.indices[0])
        return f"{count}: {', '.join(forms)}; first {origin(self.dataset, first)}"

    def __repr__(self) -> str:
        return self.text()


def check(dataset: Any, *, ragged: Iterable[Any] | str = ()) -> Report:
    """Read every sample on the dataset's threads, and report the failures and the differences.

    Samples pass through the dataset's ``transform``, as they will in training. Print the
    `Report` to read it; its ``good`` is a Subset of the samples that can share a batch.

    Args:
        dataset: Any map-style dataset, such as one of ours, a Subset or ``a + b``.
        ragged: Outputs whose shapes may differ, as `Collate` will pad them or keep them ragged.
    """
    free = {ragged} if isinstance(ragged, str) else set(ragged)
    errors: dict[int, str] = {}
    numbers: dict[Any, int] = {}
    membership = np.full(len(dataset), -1)
    for piece in scan(dataset, None, "Checking", survey=True):
        for index, error in piece.errors.items():
            ours = isinstance(error, SciloadError) and not isinstance(error, ValueError)
            errors[index] = str(error) if ours else f"{origin(dataset, index)}: {error!r}"
        if len(piece.indices):
            forms = _forms(piece, free)
            membership[piece.indices] = [numbers.setdefault(f, len(numbers)) for f in forms]
    order = membership.argsort(kind="stable")
    members = np.split(order, np.searchsorted(membership[order], np.arange(len(numbers))))[1:]
    groups = [Group(indices, dict(forms)) for indices, forms in zip(members, numbers)]
    groups.sort(key=lambda group: -len(group.indices))
    left_out: dict[str, str] = {}
    for source, _, _ in sources(dataset):
        left_out |= getattr(source, "skipped_files", {})
    return Report(dataset, dict(sorted(errors.items())), groups, left_out)


def _forms(piece: Piece, ragged: set[Any]) -> Iterable[tuple[tuple[Any, Form], ...]]:
    """Each sample's outputs and their forms; just one sample's, if all were stacked."""
    if unknown := ragged.difference(piece.columns):
        raise UsageError(
            f"ragged names {unknown.pop()!r}, but the outputs are {list(piece.columns)}. "
            "Check the name."
        )
    stacked = all(isinstance(column, Tensor) for column in piece.columns.values())
    for k in range(1 if stacked else len(piece.indices)):
        forms = ((name, *form(column[k])) for name, column in piece.columns.items())
        yield tuple(
            (name, ((None,) * len(shape) if name in ragged else shape, dtype))
            for name, shape, dtype in forms
        )
