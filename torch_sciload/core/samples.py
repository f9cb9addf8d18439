"""What datasets return. Collation knows these types, so a stock DataLoader gets its checks."""

import functools
from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, SupportsIndex

from torch import Tensor
from torch.utils._pytree import register_pytree_node
from torch.utils.data._utils.collate import default_collate_fn_map

# True while a dataset's ``transform`` runs, where a bare tensor is one sample and not a batch.
IN_SAMPLE_TRANSFORM = ContextVar("in_sample_transform", default=False)


class _Traced:
    """``origin`` says where a sample was read, for error messages. It is worked out if needed."""

    place: tuple[Callable[[Any], str], Any] = str, ""

    @property
    def origin(self) -> str:
        return self.place[0](self.place[1])

    def __getstate__(self) -> dict[str, Any]:
        return {"place": (str, self.origin)}


class Sample(_Traced, dict[str, Any]):
    """A dict of outputs."""


class SampleTuple(_Traced, tuple[Any, ...]):
    """A tuple that a transform or a subclass made of a sample."""


# torchvision's v2 transforms leave alone a container that is not registered.
register_pytree_node(
    Sample, lambda it: (list(it.values()), list(it)), lambda values, keys: Sample(zip(keys, values))
)
register_pytree_node(SampleTuple, lambda it: (list(it), None), lambda it, _: SampleTuple(it))


def _stock_collate(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    if type(samples) is Samples and samples._asked == 1 and samples._list is None:
        samples._made.clear()  # only default_collate has looked, to learn the samples' type
    return _collate()(samples)


@functools.cache
def _collate() -> Callable[[Sequence[Any]], Any]:
    from ..batching.collate import collate  # late, as batching is built on core

    return collate


default_collate_fn_map[Sample] = default_collate_fn_map[SampleTuple] = _stock_collate


def mark(value: Any, place: tuple[Callable[[Any], str], Any]) -> Any:
    """Make what user code returned for a sample into one of our types again, if it can be."""
    kind = type(value)
    if kind is dict or kind is tuple:
        value = Sample(value) if kind is dict else SampleTuple(value)
        value.place = place
    elif isinstance(value, _Traced):
        vars(value).setdefault("place", place)
    elif kind is not Tensor and isinstance(value, Mapping):
        return mark(dict(value), place)
    return value


class Samples(UserList[Any]):
    """A list of samples that are made only if asked for, as views of a finished batch."""

    def __init__(self, columns: dict[str, Any], size: int, origin: Callable[[int], str]) -> None:
        self._columns, self._size, self.origin = columns, size, origin
        self._made: dict[int, tuple[Sample, Sequence[Any]]] = {}
        self._list: list[Any] | None = None
        self._asked = 0

    def _sample(self, position: int) -> Sample:
        if (made := self._made.get(position)) is not None:
            return made[0]
        return self._make(position, [column[position] for column in self._columns.values()])

    def _make(self, position: int, values: Sequence[Any]) -> Sample:
        sample = Sample(zip(self._columns, values))
        sample.place = self.origin, position
        return self._made.setdefault(position, (sample, values))[0]

    def columns(self) -> dict[str, Any] | None:
        """The finished batch, or None once the list or one of its samples has been edited."""
        if self._list is not None and not _same(self._list, map(self._sample, range(self._size))):
            return None
        for position, (sample, values) in self._made.items():
            if list(sample) != list(self._columns):
                return None
            for value, made, column in zip(sample.values(), values, self._columns.values()):
                if value is not made or (type(column) is Tensor and _moved(made, column, position)):
                    return None
        return self._columns

    @property
    def data(self) -> list[Any]:
        if self._list is None:
            self._list = list(map(self._make, range(self._size), zip(*self._columns.values())))
        return self._list

    @data.setter
    def data(self, samples: list[Any]) -> None:
        self._list = samples

    def __len__(self) -> int:
        return self._size if self._list is None else len(self._list)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)

    def __getitem__(self, index: Any) -> Any:
        if self._list is None and not isinstance(index, slice):
            self._asked += 1
            return self._sample(range(self._size)[index])
        return self.data[index]

    # What UserList would answer with another of its own type is a plain list here.
    def __add__(self, other: Iterable[Any]) -> Any:
        return [*self.data, *other]

    def __radd__(self, other: Iterable[Any]) -> Any:
        return [*other, *self.data]

    def __mul__(self, times: SupportsIndex) -> Any:
        return self.data * times

    def copy(self) -> Any:
        return self.data[:]

    __rmul__, __copy__ = __mul__, copy

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)


def _same(items: list[Any], others: Iterable[Any]) -> bool:
    return list(map(id, items)) == list(map(id, others))


def _moved(value: Tensor, column: Tensor, position: int) -> bool:
    """Whether a view has stopped showing its row, by ``t_()``, ``unsqueeze_()`` or ``.data =``."""
    same_layout = (column.shape[0], *value.shape) == column.shape and value.dtype is column.dtype
    start = column.data_ptr() + position * value.nbytes
    return not (same_layout and value.is_contiguous() and value.data_ptr() == start)
