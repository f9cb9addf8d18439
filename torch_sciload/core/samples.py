"""What datasets return. Collation knows these types, so a stock DataLoader gets its checks."""

from collections import UserList
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.utils._pytree import register_pytree_node

# True while a dataset's ``transform`` runs, where a bare tensor is one sample and not a batch.
IN_SAMPLE_TRANSFORM = ContextVar("in_sample_transform", default=False)


class Sample(dict[str, Any]):
    """A dict of outputs. ``origin`` says where it was read, for error messages."""

    origin = ""


class SampleTuple(tuple[Any, ...]):
    """A tuple that a transform or a subclass made of a sample."""

    origin = ""


# torchvision's v2 transforms leave alone a container that is not registered.
register_pytree_node(
    Sample, lambda it: (list(it.values()), list(it)), lambda values, keys: Sample(zip(keys, values))
)
register_pytree_node(SampleTuple, lambda it: (list(it), None), lambda it, _: SampleTuple(it))


def mark(value: Any, origin: str) -> Any:
    """Make what user code returned for a sample into one of our types again, if it can be."""
    if type(value) is tuple:
        value = SampleTuple(value)
    elif isinstance(value, Mapping) and not isinstance(value, Sample):
        value = Sample(value)
    if isinstance(value, Sample | SampleTuple):
        value.origin = value.origin or origin
    return value


class Samples(UserList[Any]):
    """A list of samples that are made only if asked for, as views of a finished batch."""

    def __init__(self, columns: dict[str, Any], size: int, origin: Callable[[int], str]) -> None:
        self._columns, self._size, self.origin = columns, size, origin
        self._made: dict[int, tuple[Sample, list[Any]]] = {}
        self._list: list[Any] | None = None

    def _sample(self, position: int) -> Sample:
        if position not in self._made:
            values = [column[position] for column in self._columns.values()]
            sample = Sample(zip(self._columns, values))
            sample.origin = self.origin(position)
            self._made[position] = sample, values
        return self._made[position][0]

    def columns(self) -> dict[str, Any] | None:
        """The finished batch, or None once the list or one of its samples has been edited."""
        if self._list is not None and not _same(self._list, map(self._sample, range(self._size))):
            return None
        for position, (sample, values) in self._made.items():
            if list(sample) != list(self._columns) or not _same(values, sample.values()):
                return None
            for value, column in zip(values, self._columns.values()):
                if isinstance(column, Tensor) and not _is_row(value, column, position):
                    return None
        return self._columns

    @property
    def data(self) -> list[Any]:
        if self._list is None:
            self._list = [self._sample(position) for position in range(self._size)]
        return self._list

    @data.setter
    def data(self, samples: list[Any]) -> None:
        self._list = samples

    def __len__(self) -> int:
        return self._size if self._list is None else len(self._list)

    def __getitem__(self, index: Any) -> Any:
        if self._list is None and not isinstance(index, slice):
            return self._sample(range(self._size)[index])
        return self.data[index]

    # What UserList would answer with another of its own type is a plain list here.
    def __add__(self, other: Iterable[Any]) -> Any:
        return [*self.data, *other]

    def __radd__(self, other: Iterable[Any]) -> Any:
        return [*other, *self.data]

    def __mul__(self, times: int) -> Any:
        return self.data * times

    def copy(self) -> Any:
        return self.data[:]

    __rmul__, __copy__ = __mul__, copy

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)


def _same(items: list[Any], others: Iterable[Any]) -> bool:
    return list(map(id, items)) == list(map(id, others))


def _is_row(value: Tensor, column: Tensor, position: int) -> bool:
    """Whether a view still shows its row: ``t_()``, ``unsqueeze_()`` or ``.data =`` ends that."""
    start = column.data_ptr() + position * value.nbytes
    same_layout = value.shape == column.shape[1:] and value.dtype == column.dtype
    return same_layout and value.is_contiguous() and value.data_ptr() == start
